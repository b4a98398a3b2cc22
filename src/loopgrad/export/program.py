"""From a function to a graph in the operations that one format has."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from loopgrad.autodiff.masking import Spare, without_lengths, zeros_for_xs
from loopgrad.autodiff.scan_op import SCAN
from loopgrad.graph import numerics, ops
from loopgrad.graph.core import CONSTANT, ITEM, Graph, Node, Op, Value, placeholder
from loopgrad.graph.loop import Loop, LoopBuilder, Role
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
            loop = old.with_step(lowered(old.step, known, instead))
            node.params = {"loop": loop, "steps": node.params["steps"]}
    return graph


def unguarded(a: Value, b: Value, *, spec: str, guard: tuple[int, ...] = ()) -> Value | None:
    """A product in a derivative, in plain products."""
    return numerics.guarded(partial(ops.EINSUM, spec=spec), a, b, guard) if guard else None


def plain_scan(*args: Value, loop: Loop, steps: int, **options: Any) -> list[Value] | None:
    """The same scan forward in time, with at least one x, no lengths, and its totals as carries."""
    if loop.masked:
        if loop.rows and any(loop.axis(port) is None for port in loop.outputs):
            raise Refused(
                "with lengths, a result of the step that has no batch axis, such as a sum over the rows"
            )
        # Nothing is differentiated from here on, so idle rows need only xs that are no bad index.
        loop, operands = without_lengths(loop, args, steps, Spare(None, zeros_for_xs(loop)))
        return SCAN(*operands, loop=loop, steps=steps)
    if loop.xs and not (loop.reverse or loop.totals):
        return None

    order = -1 if loop.reverse else 1
    named = loop.named_operands(args)
    for x in loop.xs:
        named[x.name] = named[x.name][::order]
    sum_names = {total.name: object() for total in loop.totals}
    with LoopBuilder(keeps_loops=True) as new:
        for y, value in zip(loop.outputs, loop.flat(*new.copy_inputs(loop.inputs))):
            if y.role is Role.TOTAL:
                name = sum_names[y.name]
                new.add_output(Role.CARRY, ops.ADD(new.add_input(Role.CARRY, y.node, name), value), name)
                named[name] = ops.zeros(y.node.shape, y.node.dtype)
            else:
                new.add_output(y.role, value, y.name)
        if not loop.xs:
            new.add_input(Role.X, placeholder((), ops.INT), "clock")
            named["clock"] = np.arange(steps)
    plain = Loop(new.inputs, new.outputs)
    results = plain.named_results(SCAN(*plain.operands(named), loop=plain, steps=steps))
    for y in loop.ys:
        results[y.name] = results[y.name][::order]
    for total in loop.totals:
        results[total.name] = results[sum_names[total.name]]
    return loop.results(results)
