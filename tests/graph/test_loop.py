"""Making a loop from ports, and finding operands and results by name."""

from dataclasses import replace

import numpy as np
import pytest

from loopgrad.graph import ops
from loopgrad.graph.core import placeholder
from loopgrad.graph.loop import LENGTHS, InvalidLoop, Loop, LoopBuilder, Port, Role, evaluate

ROW = np.zeros(2)


def weighted_sum(**options):
    """A loop whose ports are made in no particular order."""
    with LoopBuilder() as new:
        x = new.add_input(Role.X, ROW, "x")
        count = new.add_input(Role.CARRY, ROW, "count")
        h = new.add_input(Role.CARRY, ROW, "h")
        w = new.add_input(Role.CONST, np.float64(0), "w")
        new.add_output(Role.TOTAL, np.sum(x), "sum")
        new.add_output(Role.CARRY, h + w * x, "h")
        new.add_output(Role.Y, h, "before")
        new.add_output(Role.CARRY, count + 1, "count")
    return Loop(new.inputs, new.outputs, **options)


def test_ports_in_any_order_are_found_by_name():
    loop = weighted_sum(masked=True)
    named = {"x": np.ones((3, 2)), "w": np.float64(2), "h": ROW + 10, "count": ROW, LENGTHS: np.array([3, 1])}
    results = loop.named_results(evaluate(loop, loop.operands(named), steps=3))
    assert {name: x.tolist() for name, x in results.items()} == {
        "h": [16, 12],
        "count": [3, 1],
        "before": [[10, 10], [12, 0], [14, 0]],
        "sum": 4,
    }
    assert loop.split_inputs(loop.operands({name: name for name in named})) == (["w"], ["count", "h"], ["x"])
    assert [loop.axis(port) for port in loop.outputs] == [0, 0, 0, None]


def test_a_derived_loop_keeps_the_options_and_not_the_memo():
    loop = weighted_sum(reverse=True)
    loop.memo["compiled"] = "kernels"
    derived = replace(loop, outputs=loop.new_carries)
    assert (derived.reverse, derived.memo, derived.ys) == (True, {}, ())


def test_ports_that_make_no_loop_are_refused():
    loop = weighted_sum()
    (w,), (count, h), (x,) = loop.split_inputs(loop.inputs)
    new_count, new_h = loop.new_carries
    faults = {
        "name of its own": ([w, count, h, replace(x, name="w")], loop.outputs),
        "cannot have the role Y": ([w, count, h, replace(x, role=Role.Y)], loop.outputs),
        "no batch axis 1": ([w, count, h, replace(x, axis=1)], loop.outputs),
        "of the same name": (loop.inputs, [new_h]),
        r"leaves as float64\[\]": (loop.inputs, [new_count, replace(new_h, node=w.node)]),
        "placeholder of its own": ([*loop.inputs, Port(new_h.node, Role.X)], loop.outputs),
        "has no port": (loop.inputs, [*loop.outputs, Port(placeholder((), ops.INT), Role.Y)]),
    }
    for message, (inputs, outputs) in faults.items():
        with pytest.raises(InvalidLoop, match=message):
            Loop(inputs, outputs)
