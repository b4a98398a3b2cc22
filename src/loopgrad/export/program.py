"""Traces a function, and lowers its graph to the operations that one export format has.

This is the part that ONNX and C share. Each format supplies a table of *replacements*, which write an
operation in simpler ones. An operation with no replacement falls back on the decomposition in its own record:

    y = softplus(x)    ->    y = maximum(x, 0) + log1p(exp(-abs(x)))
"""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Literal, TypeAlias

import numpy as np

from loopgrad.autodiff.masking import Spare, without_lengths, zeros_for_xs
from loopgrad.autodiff.promotion import promotion_matters
from loopgrad.autodiff.rolling import roll
from loopgrad.autodiff.scan_args import Request, ScanResult
from loopgrad.autodiff.scan_op import SCAN
from loopgrad.autodiff.scanning import compiled, intercept, run_traced
from loopgrad.autodiff.step_tracing import MOST_UNROLLED, trace_step
from loopgrad.graph import numerics, ops
from loopgrad.graph.check import check_graph
from loopgrad.graph.core import CONSTANT, ITEM, Graph, Node, Op, Value, make_node, placeholder
from loopgrad.graph.loop import Loop, LoopBuilder, Role
from loopgrad.graph.numpy_api.operands import operand
from loopgrad.graph.pairs import as_real_pairs, has_complex, is_complex
from loopgrad.graph.rewrite import decomposing, rewrite
from loopgrad.graph.source import NeedsValues, call_user
from loopgrad.graph.trace import Trace

Rolling: TypeAlias = Literal["always", "if long", "never"]
"""When the Python loops of a trace become scans."""
Replacements: TypeAlias = Mapping[Op, Callable[..., Value | list[Value] | None]]
"""For an operation, a function of its operands and parameters that computes its result in other traced
operations. The function returns None to keep the operation as it is."""


class Refused(ValueError):
    """A format cannot hold something. The message names it, and follows "cannot export to FORMAT:"."""


@contextmanager
def exporting(format_name: str) -> Iterator[None]:
    """Surrounds an export, and turns a refusal into the ValueError that the user sees."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "this (scan|while_loop) is not compiled")  # none runs here
            yield
    except (Refused, NeedsValues) as error:
        raise ValueError(f"cannot export to {format_name}: {error}") from None


def trace(
    f: Callable[..., Sequence[Value]], examples: Sequence[Value], rolling: Rolling = "if long"
) -> Graph:
    """The graph of ``f`` for arguments shaped like ``examples``. What ``f`` closes over becomes constants."""
    with Trace(fixed=True, keeps_loops=True) as whole:
        args = [whole.input(x.shape, x.dtype) for x in examples]
        inputs = [arg.node for arg in args]
        outputs = [whole.node(operand(result)) for result in call_user(f, *args)]
    graph = Graph([*whole.captured, *inputs], outputs)
    if rolling == "never":
        return graph
    if rolling == "always" or len(graph.nodes) > MOST_UNROLLED:
        graph = _reading_final_states(roll(graph, whole.nodes).graph)
    for node in graph.nodes:
        if node.op is SCAN and len(node.params["loop"].step.nodes) > MOST_UNROLLED:
            node.params = node.params | {"loop": _with_rolled_step(node)}
    return graph


def _reading_final_states(graph: Graph) -> Graph:
    """Reads a state's last step as the scan's final state, which is there even if the scan has no steps."""
    for node in graph.nodes:
        if node.op is not ops.SLICE or (ys := node.args[0]).op is not ITEM or ys.args[0].op is not SCAN:
            continue
        (scan,), (times, *rest) = ys.args, node.params["index"]
        loop = scan.params["loop"]
        port, states = loop.outputs[ys.params["index"]], [state.node for state in loop.new_carries]
        is_last = times is not None and list(times) == [0 if loop.reverse else scan.params["steps"] - 1]
        if is_last and port.role is Role.Y and port.node in states and not loop.masked and loop.stops is None:
            final = Node(ITEM, (scan,), {"index": states.index(port.node)}, port.node.shape, ys.dtype)
            node.args = (make_node(ops.RESHAPE, final, shape=(1, *final.shape)),)
            node.params = {"index": (None, *rest)}
    return Graph(graph.inputs, graph.outputs)


def _with_rolled_step(scan: Node) -> Loop:
    """The loop of a scan, with the Python loops in its step as scans."""
    loop = scan.params["loop"]
    if loop.masked:  # which rows run is followed through a step's operations, but not through a scan in it
        return loop
    # Each use of a number is a const of its own, and only their values show that the iterations are alike.
    known = {
        i: x.value
        for i, x in enumerate(loop.split_inputs(scan.args).consts)
        if x.op is CONSTANT and not x.shape
    }

    def with_numbers(*inputs: Value) -> list[Value]:
        return loop.step(*[known.get(i, x) for i, x in enumerate(inputs)])

    return loop.with_step(trace(with_numbers, loop.step.inputs))


def scan_as_one_loop(request: Request) -> ScanResult:
    """Stands in for ``scan`` during an export, and makes sure that all its steps are one and the same loop.

    Usually, if the first step changes the state's dtype in a way that matters, it runs apart from the loop
    (``autodiff.promotion``). Such a scan is refused here, and any other is traced as usual.

    An exported stream has one type for its state, and cannot tell its first step from the others.
    """
    with intercept(None):
        try:
            traced = trace_step(request)
        except NeedsValues:
            return compiled(request)  # which tries a Python loop
        if promotion_matters(request, traced):
            raise Refused(
                "a state whose dtype changes what the first step computes, such as one that starts real and "
                "turns complex; give the first state the dtype that the step returns"
            )
        return run_traced(request, traced)


def lower(graph: Graph, is_known: Callable[[Node], bool], replacements: Replacements) -> Graph:
    """Rewrites a graph, and the step of every scan in it, into a format's operations.

    Complex values become pairs of real ones, and empty arrays become constants. An operation takes its entry
    in ``replacements``, or else its own decomposition unless it ``is_known`` to the format. One that has
    neither stays, for the format's writer to write or to refuse. The result has passed the graph checker.
    """
    if any(map(is_complex, graph.inputs + graph.outputs)):
        raise Refused("a complex input or output of a function; pass z.real and z.imag, and join them inside")
    if has_complex(graph):
        graph = as_real_pairs(graph)

    def lower_scan(*args: Value, loop: Loop, **options: object) -> Value:
        if loop.stops is not None:
            raise Refused("it has no code for lg.while_loop, or for an lg.cond that skips a branch")
        return replacements[SCAN](*args, loop=loop, **options)

    decompose = decomposing(is_known, {**replacements, SCAN: lower_scan})

    def lower_node(node: Node, args: list[Value]) -> Value:
        return np.zeros(node.shape, node.dtype) if 0 in node.shape else decompose(node, args)

    with np.errstate(all="ignore"):  # operations on constants are computed on the way
        graph, _ = rewrite(graph, lower_node)
    for node in graph.nodes:
        if node.op not in (ops.COMPLEX, CONSTANT, ITEM) and any(map(is_complex, (node, *node.args))):
            raise Refused(f"it has no code for {node.op.name} of complex values")
        if node.op is SCAN:  # its other options bear only on derivatives, and are dropped
            loop = node.params["loop"]
            lowered_loop = loop.with_step(lower(loop.step, is_known, replacements))
            node.params = {"loop": lowered_loop, "steps": node.params["steps"]}
    check_graph(graph)  # exported code trusts these shapes, as our own machine code does
    return graph


def unguarded_product(a: Value, b: Value, *, spec: str, guard: tuple[int, ...] = ()) -> Value | None:
    """Writes a guarded product in plain ones. A product in a derivative is *guarded*: the zeros of its
    cotangent add 0 even where they meet NaN or infinity, which no format's own product does."""
    if not guard:
        return None
    return numerics.guarded(partial(ops.EINSUM, spec=spec), a, b, guard)


def plain_scan(*args: Value, loop: Loop, steps: int, **options: object) -> list[Value] | None:
    """Rewrites a scan into the one form that ONNX's ``Scan`` has, or returns None if it is in that form.

    with lengths     ->    each carry becomes where(t < lengths, new, old)
    in reverse       ->    forward, with its xs and ys flipped in time
    with totals      ->    each total becomes a carry that starts at 0
    without any x    ->    given arange(steps) as an x, from which Scan counts the steps
    """
    if loop.masked:
        return _scan_with_masks(loop, args, steps)
    if loop.xs and not (loop.reverse or loop.totals):
        return None

    direction = -1 if loop.reverse else 1
    named = loop.named_operands(args)
    for x in loop.xs:
        named[x.name] = named[x.name][::direction]
    sum_names = {total.name: object() for total in loop.totals}
    with LoopBuilder(keeps_loops=True) as new:
        for y, value in zip(loop.outputs, loop.flat(*new.copy_inputs(loop.inputs))):
            if y.role is Role.TOTAL:
                name = sum_names[y.name]
                sum_so_far = new.add_input(Role.CARRY, y.node, name)
                new.add_output(Role.CARRY, ops.ADD(sum_so_far, value), name)
                named[name] = ops.zeros(y.node.shape, y.node.dtype)
            else:
                new.add_output(y.role, value, y.name)
        if not loop.xs:
            new.add_input(Role.X, placeholder((), ops.INT), "clock")
            named["clock"] = np.arange(steps)
    plain = Loop(new.inputs, new.outputs)
    results = plain.named_results(SCAN(*plain.operands(named), loop=plain, steps=steps))
    for y in loop.ys:
        results[y.name] = results[y.name][::direction]
    for total in loop.totals:
        results[total.name] = results[sum_names[total.name]]
    return loop.results(results)


def _scan_with_masks(loop: Loop, args: Sequence[Value], steps: int) -> list[Value]:
    """A scan with lengths as one that computes every row, and keeps the results of those that are running.

    Nothing is differentiated from here on, so a finished row needs only xs that are no bad index: zeros.
    """
    if loop.rows and any(loop.axis(port) is None for port in loop.outputs):
        raise Refused(
            "with lengths, a result of the step that has no batch axis, such as a sum over the rows"
        )
    unmasked, operands = without_lengths(loop, args, steps, Spare(None, zeros_for_xs(loop)))
    # Those zeros have come in as further consts. They become scalars inside the step, since OpenVINO cannot
    # load a Scan whose body reads a computed value from outside.
    zeros = {port.name for port in unmasked.consts} - {port.name for port in loop.consts}
    with LoopBuilder(keeps_loops=True) as new:
        inputs = [
            port.node.dtype.type(0) if port.name in zeros else new.add_input(port.role, port.node, port.name)
            for port in unmasked.inputs
        ]
        new.copy_outputs(unmasked.outputs, unmasked.flat(*inputs))
    result = Loop(new.inputs, new.outputs, reverse=loop.reverse)
    # This scan comes back to plain_scan for the other rewrites.
    return SCAN(*result.operands(unmasked.named_operands(operands)), loop=result, steps=steps)
