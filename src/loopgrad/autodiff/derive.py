"""The derivative of a loop: a forward loop that saves what is dear, and a backward loop that uses it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from loopgrad.autodiff.hoisting import stepping
from loopgrad.autodiff.tape import Tape, backward_pass
from loopgrad.graph import ops
from loopgrad.graph.core import CONSTANT, ITEM, Graph, Node, Op, Value, ancestors, evaluate
from loopgrad.graph.loop import Loop
from loopgrad.graph.rows import Rows, RowsInteract, reachable
from loopgrad.graph.trace import Trace, to_graph
from loopgrad.graph.tracer import Tracer

_MARK = Op("mark", NotImplemented, NotImplemented, lambda i, g, y, x, *, marker: np.where(marker, g, 0))


@dataclass
class Backward:
    """A backward loop, and where its operands come from and its results go."""

    loop: Loop
    consts: list[int]  # its consts are these inputs of the forward step, then the cotangents of `totals`
    totals: list[int]
    carries: list[int]  # it carries the cotangents of these outputs
    ys: list[int]  # its xs are the cotangents of these outputs, then `xs` of the inputs, then results `saved`
    xs: list[int]
    saved: list[int]
    marked: bool  # whether a last x follows, which is true for each step and row
    targets: list[int]  # for each result, the forward input to whose cotangent it adds


class Derivative:
    """``loop`` differentiated for the inputs that are ``wanted``.

    The step is run once on a tape whose values are traced, so that each sweep leaves a graph behind.
    """

    def __init__(self, loop: Loop, wanted: Sequence[bool]) -> None:
        self.loop = loop
        self._sources = _sources(loop)
        self.wanted = active_inputs(loop, wanted)

        self._trace = Trace(fixed=True)
        self._trace.watcher = None
        args = [self._trace.input(x.shape, x.dtype) for x in loop.step.inputs]
        self._inputs = [x.node for x in args]
        self._marker = self._trace.input((loop.rows.size if loop.rows else 1,), ops.BOOL)
        with Tape() as self._tape:
            self._tape.watcher = None
            args = [self._tape.input(x) if want else x for x, want in zip(args, self.wanted)]
            results = marking(loop, args, self._marked)
        self._taped_inputs = {i: x.node for i, x in enumerate(args) if self.wanted[i]}
        self._taped_results = {i: y.node for i, y in enumerate(results) if self._tape.owns(y)}
        outputs = [self._trace.node(y.node.value if self._tape.owns(y) else y) for y in results]

        _, cotangents = self._backward_pass(list(self._taped_results))
        self._residuals = _worth_saving(loop, self._inputs, list(cotangents.values()), outputs)
        split = loop.carries + loop.ys
        # An output that the backward loop needs is not saved again. Only floats are out of the user's reach.
        stacked = {y: i for i, y in enumerate(outputs) if loop.carries <= i < split and y.dtype.kind in "fc"}
        extra = [node for node in self._residuals if node not in stacked]
        self._result_of = stacked | {node: split + k for k, node in enumerate(extra)}
        step = Graph(self._inputs, [*outputs[:split], *extra, *outputs[split:]])
        axes, end = loop.batch_axes, len(self._inputs) - loop.consts + split
        batch = (*axes[:end], *[None] * len(extra), *axes[end:])
        self.forward = replace(
            loop, step=step, ys=loop.ys + len(extra), batch=batch, saved=len(extra), memo={}
        )
        _check_rows(self.forward)
        self.unsaved = replace(loop, step=Graph(self._inputs, outputs), batch=loop.batch_axes, memo={})
        """The forward loop without what it saves. Unlike ``loop``, it runs custom functions' ``fwd``."""
        self.saved_bytes = sum(map(_bytes, extra))
        self._backward: dict[tuple[bool, ...], Backward] = {}

    def _marked(self, x: Value, axis: int) -> Value:
        if not self._tape.owns(x):
            return x
        marker = self._marker.reshape(-1, *[1] * (x.ndim - axis - 1))
        node = Node(_MARK, (x.node,), {"marker": marker}, x.shape, x.dtype, x.node.value)
        self._tape.nodes.append(node)
        return Tracer(self._tape, node)

    def _backward_pass(self, given: list[int]) -> tuple[dict[int, Node], dict[int, Node]]:
        """Placeholders for the cotangents of these outputs, and those of the inputs that they reach."""
        gs = {
            i: self._trace.input(self.loop.step.outputs[i].shape, self.loop.step.outputs[i].dtype)
            for i in given
        }
        seeds = [(self._taped_results[i], g) for i, g in gs.items() if i in self._taped_results]
        found = backward_pass(self._tape.nodes, seeds, list(self._taped_inputs.values()))
        cotangents = {i: self._trace.node(g) for i, g in zip(self._taped_inputs, found) if g is not None}
        return {i: g.node for i, g in gs.items()}, cotangents

    def backward(self, present: tuple[bool, ...]) -> Backward:
        """The backward loop for when only the outputs that are ``present`` have cotangents."""
        if present not in self._backward:
            with stepping(None):  # this trace may be older than the step that asks
                self._backward[present] = self._derive(present)
        return self._backward[present]

    def _derive(self, present: tuple[bool, ...]) -> Backward:
        loop, inputs = self.loop, self._inputs
        const_slots, carry_slots, x_slots = loop.split_inputs(range(len(inputs)))
        live = reachable([y for y, has in zip(loop.step.outputs, present) if has], self._sources)
        carries = [
            k
            for k, i in enumerate(carry_slots)
            if self.wanted[i] and (present[k] or loop.step.inputs[i] in live)
        ]
        _, ys, totals = loop.split_outputs(range(len(present)))
        ys, totals = ([i for i in part if present[i] and i in self._taped_results] for part in (ys, totals))
        gs, cotangents = self._backward_pass(carries + ys + totals)

        results = [
            (i, cotangents.get(i) or self._zeros(inputs[i])) for i in (carry_slots[k] for k in carries)
        ]
        results += [(i, cotangents[i]) for i in x_slots if i in cotangents]
        stacked = len(results) - len(carries)
        # Each use of a weight gets a total of its own, since one may be per-row and another shared.
        results += [(i, term) for i in const_slots if i in cotangents for term in _terms(cotangents[i])]
        outputs = [node for _, node in results]

        needed = ancestors(outputs, self._residuals)
        used = {*outputs, *needed, *[arg for node in needed for arg in node.args]}
        consts, xs = ([i for i in slots if inputs[i] in used] for slots in (const_slots, x_slots))
        saved = [node for node in self._residuals if node in used]
        cut = [inputs[i] for i in consts] + [gs[i] for i in totals + carries + ys] + [inputs[i] for i in xs]
        marked = self._marker.node in used
        cut += saved + [self._marker.node] * marked
        step, _ = to_graph(Graph(cut, outputs), cut, fixed=True)

        axes_in, axes_out = (
            self.forward.axes(self.forward.flat.inputs),
            self.forward.axes(self.forward.flat.outputs),
        )
        batch = [axes_out[i] for i in carries + ys] + [axes_in[i] for i in xs]
        kept = [self._result_of[node] for node in saved]
        batch += [axes_out[i] for i in kept] + [0] * marked
        back = Loop(
            step,
            len(consts + totals),
            len(carries),
            stacked,
            not loop.reverse,
            loop.masked,
            tuple(batch),
            interpreted=loop.interpreted,
        )
        _check_rows(back)
        return Backward(back, consts, totals, carries, ys, xs, kept, marked, [i for i, _ in results])

    def _zeros(self, like: Node) -> Node:
        return self._trace.node(ops.zeros(like.shape, like.dtype))


def _check_rows(loop: Loop) -> None:
    try:
        _ = loop.rows
    except RowsInteract as error:
        raise ValueError(f"with lengths, rows may not interact, but in a custom derivative {error}") from None


def marking(loop: Loop, args: Sequence[Value], mark: Callable[[Value, int], Value]) -> list[Value]:
    """The results of the step, with ``mark(x, batch axis)`` wherever a per-row value leaves the rows.

    The cotangent of a sum over rows or steps is the same for all, and would come back with nothing
    to show that it has a batch axis. Rows past their length would then count. So it is with tangents.
    """
    rows, (_, inlined) = loop.rows or Rows(1), loop.inlined

    def marked(values: Sequence[Value], axes: Sequence[int | None]) -> list[Value]:
        return [x if axis is None else mark(x, axis) for x, axis in zip(values, axes)]

    def rule(node: Node, values: list[Any]) -> Any:
        if node.op.stage and rows.sums:  # the sum may be inside it
            values = marked(values, [rows.axis.get(inlined[arg]) for arg in node.args])
        elif (flat := inlined.get(node, node)) in rows.sums and node.op is not ITEM:
            axes = [rows.axis.get(arg, rows.used_as.get((flat, i))) for i, arg in enumerate(flat.args)]
            values = marked(values, axes)
        return evaluate(node, values)

    env = loop.step.values(args, rule)
    carries, ys, totals = loop.split_outputs([env[y] for y in loop.step.outputs])
    return [*carries, *ys, *marked(totals, loop.split_outputs(loop.axes(loop.flat.outputs))[2])]


def derivative(loop: Loop, wanted: Sequence[bool]) -> Derivative:
    key = (Derivative, *wanted[: len(loop.step.inputs)])
    if key not in loop.memo:
        found = Derivative(loop, wanted)
        loop.memo[key] = loop.memo.setdefault((Derivative, *found.wanted), found)
    return loop.memo[key]


def active_inputs(loop: Loop, wanted: Sequence[bool]) -> list[bool]:
    """The inputs of the step that are ``wanted``, and the carries that come to depend on those."""
    users: dict[Node, list[Node]] = {}
    for node, sources in _sources(loop).items():
        for source in sources:
            users.setdefault(source, []).append(node)
    active = reachable([x for x, want in zip(loop.step.inputs, wanted) if want], users)
    return [x in active for x in loop.step.inputs]


def _sources(loop: Loop) -> dict[Node, list[Node]]:
    """For each value, those to which it passes a cotangent. A carry passes it to the step before."""
    sources = {
        node: [arg for arg in node.args if arg.dtype is None or arg.dtype.kind in "fc"]
        for node in loop.step.nodes
        if node.op.linearize or ((node.op.vjp or node.op is ITEM) and node.dtype.kind in "fc")
    }
    _, carries, _ = loop.split_inputs(loop.step.inputs)
    return sources | {
        carry: [new] for carry, new in zip(carries, loop.step.outputs) if carry.dtype.kind in "fc"
    }


def _terms(total: Node) -> list[Node]:
    terms: list[Node] = []
    stack = [total]
    while stack:
        node = stack.pop()
        if (
            node.op is ops.ADD
            and all(arg.shape == node.shape for arg in node.args)
            and len(terms) + len(stack) < 64
        ):
            stack += node.args
        else:
            terms.append(node)
    return terms


def _bytes(node: Any) -> int:
    return math.prod(node.shape) * node.dtype.itemsize


def _is_expensive(node: Node) -> bool:
    if node.op is ops.EINSUM:  # an outer product is no dearer than a multiplication
        return math.prod(node.args[0].shape) * math.prod(node.args[1].shape) > math.prod(node.shape)
    return node.op.save_for_backward or node.op is ITEM


def _worth_saving(loop: Loop, inputs: list[Node], cotangents: list[Node], outputs: list[Node]) -> list[Node]:
    """The forward values from which the backward step can cheaply recompute the others that it needs."""
    consts, carries, xs = loop.split_inputs(inputs)
    forward = ancestors(outputs, inputs)
    known = set(forward)  # and with one result of an operation come the others
    forward += [x for x in ancestors(cotangents, known) if x.op is ITEM and x.args[0] in known]
    free = {*consts, *xs}  # at hand in the backward loop without being saved
    varying = {*carries, *xs}
    for node in forward:
        (free if varying.isdisjoint(node.args) else varying).add(node)
    backward = ancestors(cotangents, [*inputs, *forward])
    read = {*cotangents, *[arg for node in backward for arg in node.args]}
    needed = [node for node in (*carries, *forward) if node in read and node not in free]

    def is_source(node: Node) -> bool:
        return not node.args or _is_expensive(node)

    saved = [node for node in needed if node.op is not CONSTANT and is_source(node)]
    free.update(saved)
    for node in needed:
        if node in free:
            continue
        seen, stack = {node}, [node]
        sources: list[Node] = []
        while stack and len(seen) < 32:
            for arg in stack.pop().args:
                if arg not in seen and arg not in free:
                    seen.add(arg)
                    (sources if is_source(arg) else stack).append(arg)
        if stack or sum(_bytes(source) for source in sources) >= _bytes(node):
            saved.append(node)
            free.add(node)
        else:
            saved += sources
            free |= seen
    return saved
