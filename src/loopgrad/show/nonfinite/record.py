"""One record of a forward pass and its backward pass, in which each node knows where it came from."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from loopgrad import pytree
from loopgrad.autodiff.derive import derivative
from loopgrad.autodiff.plain_loop import plain_loop
from loopgrad.autodiff.scan_args import Request, cut_gradient
from loopgrad.autodiff.scan_op import SCAN
from loopgrad.autodiff.scanning import intercept, run
from loopgrad.autodiff.step_tracing import trace_step
from loopgrad.autodiff.tape import Tape, backward_pass
from loopgrad.graph import ops
from loopgrad.graph.core import ITEM, Graph, Node, Op, Value, constant
from loopgrad.graph.loop import Loop
from loopgrad.graph.rows import RowsInteract
from loopgrad.graph.source import NeedsValues
from loopgrad.graph.trace import Trace
from loopgrad.graph.tracer import Interpreter, Tracer

Cotangents = Sequence[Value | None]
Pullback = Callable[[Cotangents], Cotangents]
_OPAQUE = Op("derivative", NotImplemented, NotImplemented)


@dataclass
class Ran:
    """One scan. Its results are those of ``loop``, and then ``before``."""

    loop: Loop
    steps: int
    before: list[Value]
    """Each carry on entering each step."""
    spoiled: list[np.ndarray]
    """For each total, ``(T,)``: the steps whose term is not finite."""

    @property
    def entering(self) -> list[np.ndarray]:
        return [x.node.value if type(x) is Tracer else x for x in self.before]


class Record(Tape):
    def __init__(self) -> None:
        super().__init__()
        self.scans: dict[Node, Ran] = {}
        self.pulls: dict[Node, Node] = {}
        """For each node of a backward pass, the forward node whose derivative it is part of."""
        self.unrolled: dict[Node, int] = {}
        """The time step of each node of a scan that could not be traced."""

    def runner(self, request: Request) -> tuple[Any, Any]:
        """Runs a scan with the very nodes that were watched, and so have names and lines."""
        with intercept(None):
            try:
                cut = _with_cuts(request)
                return run(cut, trace_step(cut, fresh=True))
            except NeedsValues:
                times = iter(range(request.steps)[:: -1 if request.reverse else 1])

            def step(state: Any, x: Any) -> Any:
                start, result = len(self.nodes), request.step(state, x)
                self.unrolled.update(dict.fromkeys(self.nodes[start:], next(times)))
                return result

            return plain_loop(replace(request, step=step))

    def apply(self, op: Op, args: tuple[Any, ...], params: dict[str, Any]) -> Any:
        if op is not SCAN or not self.open:
            return super().apply(op, args, params)
        loop, steps = params["loop"], params["steps"]
        values = [x.node.value if self.owns(x) else x for x in args]
        found = SCAN(*values, **params | {"loop": _spied(loop)})
        start, totals = loop.carries + loop.ys, len(loop.step.outputs) - loop.carries - loop.ys
        stop = start + loop.carries
        spoiled, sums = found[stop : stop + totals], found[stop + totals :]
        parent, results = self._several(op, args, params, [*found[:start], *sums, *found[start:stop]])
        self.scans[parent] = Ran(loop, steps, results[start + totals :], [np.isnan(x) for x in spoiled])
        return results[: start + totals]

    def _several(
        self, op: Op, args: Sequence[Value], params: dict[str, Any], results: Cotangents
    ) -> tuple[Node, list[Any]]:
        nodes = tuple(x.node if self.owns(x) else constant(self._snapshot(x)) for x in args)
        parent = Node(op, nodes, params, (len(results),), None)
        self._keep(parent)
        items = [
            y if y is None else self._record(ITEM, (parent,), {"index": i}, y) for i, y in enumerate(results)
        ]
        return parent, items

    def backward(self, loss: Tracer, inputs: Sequence[Node]) -> Cotangents:
        """Records the gradient of ``loss``."""
        seeds = [(loss.node, self.input(loss.dtype.type(1)))]
        return self._swept(self, self.nodes, seeds, inputs, self._pullback)

    def _swept(
        self,
        interpreter: Interpreter,
        nodes: Sequence[Node],
        seeds: Sequence[tuple[Node, Value]],
        inputs: Sequence[Node],
        pullback: Callable[[Node, list[bool]], Pullback],
    ) -> Cotangents:
        """The usual sweep, over stand-ins whose values are the nodes themselves, so that it is recorded."""
        stand_ins = {x: Node(x.op, (), {}, x.shape, x.dtype, Tracer(interpreter, x)) for x in inputs}
        pairs = []
        for node in nodes:
            wanted = [arg in stand_ins for arg in node.args]
            passes = node.op.linearize or ((node.op.vjp or node.op is ITEM) and node.dtype.kind == "f")
            if passes and any(wanted):
                args = tuple(stand_ins.get(arg) or constant(Tracer(interpreter, arg)) for arg in node.args)
                value = pullback(node, wanted) if node.op.linearize else Tracer(interpreter, node)
                shape = node.shape
                if node.op.linearize and not shape:  # a sweep takes the count of results from here
                    shape = (len(node.op.infer(*node.args, **node.params)),)
                stand_ins[node] = Node(node.op, args, node.params, shape, node.dtype, value)
                pairs.append((node, stand_ins[node]))
        order = _Order(pairs)
        interpreter.watcher = lambda node: self.pulls.update({node: order.current} if order.current else {})
        seeds = [(stand_ins[y], g) for y, g in seeds if y in stand_ins]
        return backward_pass(order, seeds, [stand_ins[x] for x in inputs])  # type: ignore[arg-type]

    def _pullback(self, node: Node, wanted: list[bool]) -> Pullback:
        if node.op is SCAN:
            return partial(self._scan_back, node, wanted)
        return partial(self._opaque, node, node.value)

    def _opaque(self, node: Node, pullback: Pullback, gs: Cotangents) -> Cotangents:
        """A rule of the user's own may need plain arrays, so only its results are recorded."""
        found = pullback([g.node.value if type(g) is Tracer else g for g in gs])
        return self._several(_OPAQUE, [g for g in gs if g is not None], {}, found)[1]

    def _scan_back(self, node: Node, wanted: list[bool], gs: Cotangents) -> Cotangents:
        """The backward scan, which computes each forward step again from the state that entered it."""
        ran, operands = self.scans[node], [Tracer(self, arg) for arg in node.args]
        loop, step = ran.loop, ran.loop.step
        gs = gs[: len(step.outputs)]
        plan = derivative(loop, wanted).backward(tuple(g is not None for g in gs))
        consts, carries, xs = loop.split_inputs(range(len(step.inputs)))
        states, stacked, summed = (
            [carries[k] for k in plan.carries],
            *[[i for i in s if wanted[i]] for s in (xs, consts)],
        )
        targets = states + stacked + summed

        trace = Trace(fixed=True)
        given = {
            i: trace.input(step.outputs[i].shape, step.outputs[i].dtype)
            for i in plan.totals + plan.carries + plan.ys
        }

        def custom(node: Node, wanted: list[bool]) -> Pullback:
            args = [Tracer(trace, arg) for arg in node.args]
            return node.op.linearize(wanted, *args, **node.params)[1]  # type: ignore[misc]

        inputs = [step.inputs[i] for i in targets]
        found = self._swept(
            trace, step.nodes, [(step.outputs[i], g) for i, g in given.items()], inputs, custom
        )
        outputs = [trace.node(ops.zeros(x.shape, x.dtype) if g is None else g) for x, g in zip(inputs, found)]
        shared, varying = step.inputs[: loop.consts], step.inputs[loop.consts :]
        graph = Graph([*shared, *[g.node for g in given.values()], *varying], outputs)
        batch = loop.axes(
            [*[loop.flat.outputs[i] for i in plan.carries + plan.ys], *loop.flat.inputs[loop.consts :]]
        )
        back = Loop(
            graph,
            loop.consts + len(plan.totals),
            len(states),
            len(stacked),
            not loop.reverse,
            loop.masked,
            tuple(batch),
        )
        try:
            _ = back.rows
        except RowsInteract:  # the step works on a sum over its rows, which the engine saves and we do not
            values = [arg.value for arg in node.args]
            return self._opaque(node, SCAN.linearize(wanted, *values, **node.params)[1], gs)  # type: ignore[misc]

        seeds = [ops.zeros(g.shape, g.dtype) if gs[i] is None else gs[i] for i, g in given.items()]
        args = (*operands[: loop.consts], *seeds, *ran.before, *operands[loop.consts + loop.carries :])
        results = dict(zip(targets, self.apply(SCAN, args, node.params | {"loop": back})))
        return [results.get(i) for i in range(len(operands))]


class _Order:
    """Stand-ins to be swept, and the node whose turn it is."""

    def __init__(self, pairs: list[tuple[Node, Node]]) -> None:
        self._pairs = pairs
        self.current: Node | None = None

    def __reversed__(self) -> Iterator[Node]:
        for self.current, stand_in in reversed(self._pairs):  # noqa: B020
            yield stand_in


def _with_cuts(request: Request) -> Request:
    """The same scan with its truncation written into the step, where the engine would trace a copy."""
    if not request.truncate:
        return request

    def step(state: Any, x: Any) -> Any:
        return request.step(pytree.map_leaves(partial(cut_gradient, x[1]), state), x[0])

    xs, structure = pytree.flatten((request.x_structure.unflatten(request.xs), request.cuts()))
    return replace(request, step=step, xs=xs, x_structure=structure, truncate=None)


def _spied(loop: Loop) -> Loop:
    """The loop with more ys: each carry as it enters, and NaN where the term of a total is not finite."""
    _, carries, _ = loop.split_inputs(loop.step.inputs)
    new, ys, totals = loop.split_outputs(loop.step.outputs)
    with Trace(fixed=True) as trace:
        trace.watcher = None
        flags = [trace.node(np.sum(Tracer(trace, term) * 0)) for term in totals]
    step = Graph(loop.step.inputs, [*itertools.chain(new, ys, carries, flags, totals)])
    batch = tuple(loop.axes(loop.flat.inputs[loop.consts :]))
    return Loop(step, loop.consts, loop.carries, len(ys + carries + flags), loop.reverse, loop.masked, batch)
