"""From a function to a graph in the operations that one format has."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from loopgrad.autodiff.scan_args import by_row
from loopgrad.autodiff.scan_op import SCAN
from loopgrad.graph import numerics, ops
from loopgrad.graph.core import CONSTANT, ITEM, Graph, Node, Op, Value, placeholder
from loopgrad.graph.loop import Loop
from loopgrad.graph.numpy_api.operands import operand
from loopgrad.graph.pairs import has_complex, is_complex, paired
from loopgrad.graph.rewrite import decomposing, rewrite
from loopgrad.graph.source import NeedsValues, call_user
from loopgrad.graph.trace import to_graph


class Refused(ValueError):
    """The message says what the format cannot hold."""


@contextmanager
def exporting(to: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "this scan is not compiled")
            yield
    except (Refused, NeedsValues) as error:
        raise ValueError(f"cannot export to {to}: {error}") from None


def traced(f: Callable[..., Sequence[Value]], like: Sequence[Any]) -> Graph:
    """The program of ``f``, with what it closes over as constants."""
    return to_graph(
        lambda *args: list(map(operand, call_user(f, *args))), like, fixed=True, keeps_loops=True
    )[0]


def lowered(graph: Graph, known: Callable[[Node], bool], instead: Mapping[Op, Callable[..., Any]]) -> Graph:
    """The graph and the steps in it, with each operation as ``instead`` writes it, or else as its own record
    decomposes it unless it is ``known``. What is left that the format lacks is for its writer to refuse."""
    if any(map(is_complex, graph.inputs + graph.outputs)):
        raise Refused("a complex input or output of a function; pass z.real and z.imag, and join them inside")
    graph, expand = paired(graph) if has_complex(graph) else graph, decomposing(known, instead)

    def rule(node: Node, args: list[Any]) -> Any:
        return np.zeros(node.shape, node.dtype) if 0 in node.shape else expand(node, args)

    with np.errstate(all="ignore"):
        graph = rewrite(graph, rule)[0]
    for node in graph.nodes:
        if node.op not in (ops.COMPLEX, CONSTANT, ITEM) and any(map(is_complex, (node, *node.args))):
            raise Refused(f"it has no code for {node.op.name} of complex values")
        if node.op is SCAN:
            old = node.params["loop"]
            loop = Loop(
                lowered(old.step, known, instead), old.consts, old.carries, old.ys, old.reverse, old.masked
            )
            node.params = {"loop": loop, "steps": node.params["steps"]}
    return graph


def unguarded(a: Value, b: Value, *, spec: str, guard: tuple[int, ...] = ()) -> Value | None:
    """A product in a derivative, in plain products."""
    return numerics.guarded(partial(ops.EINSUM, spec=spec), a, b, guard) if guard else None


def plain_scan(*args: Value, loop: Loop, steps: int, **options: Any) -> list[Value] | None:
    """The same scan forward in time, with at least one x, no lengths, and its totals as carries."""
    consts, init, xs = loop.split_inputs(args)
    _, _, totals = loop.split_outputs(loop.flat.outputs)
    if xs and not (loop.masked or loop.reverse or totals):
        return None
    inputs, outputs = loop.axes(loop.flat.inputs), loop.axes(loop.flat.outputs)
    if loop.masked and loop.rows and None in outputs:
        raise Refused(
            "with lengths, a result of the step that has no batch axis, such as a sum over the rows"
        )
    clock = [np.arange(steps)[:, None] < args[-1]] if loop.masked else [] if xs else [np.arange(steps)]
    sums = [ops.zeros(total.shape, total.dtype) for total in totals]

    def step(*values: Value) -> list[Value]:
        def where_live(x: Value, axis: int | None, other: Value = None) -> Value:
            if not loop.masked:
                return x
            live = values[-1][0] if axis is None else values[-1].reshape(*[1] * axis, -1)  # None: one row
            return np.where(by_row(live, x), x, x.dtype.type(0) if other is None else other)

        before = values[loop.consts : loop.consts + len(sums)]
        shared, state, x = loop.split_inputs(values[: loop.consts] + values[loop.consts + len(sums) :])
        x = list(map(where_live, x, inputs[loop.consts + loop.carries :]))  # padding may be a bad index
        results = map(where_live, loop.flat(*shared, *state, *x), outputs, state + [None] * len(outputs))
        state, ys, terms = loop.split_outputs(list(results))
        return [*map(ops.ADD, before, terms), *state, *ys]

    order = -1 if loop.reverse else 1
    xs = [x[::order] for x in xs + clock]
    graph = traced(step, [*consts, *sums, *init, *[placeholder(x.shape[1:], x.dtype) for x in xs]])
    plain = Loop(graph, loop.consts, len(sums) + loop.carries, loop.ys)
    results = SCAN(*consts, *sums, *init, *xs, loop=plain, steps=steps)
    state, ys, _ = plain.split_outputs(results)
    return [*state[len(sums) :], *[y[::order] for y in ys], *state[: len(sums)]]
