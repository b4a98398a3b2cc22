"""The interpreter behind ``jvp``. It has no rules of its own: it transposes those of the backward pass."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from loopgrad.autodiff.custom import CUSTOM
from loopgrad.autodiff.derive import active_inputs, marking
from loopgrad.autodiff.scan_op import SCAN, truncated
from loopgrad.autodiff.tape import Tape, backward_pass, closes_over_weights
from loopgrad.graph import ops
from loopgrad.graph.core import INPUT, ITEM, VALUE, Graph, Node, Op, Value, ancestors, placeholder
from loopgrad.graph.loop import Loop
from loopgrad.graph.numpy_api.operands import broadcast
from loopgrad.graph.numpy_api.reductions import NORM
from loopgrad.graph.source import tracing_error
from loopgrad.graph.trace import Trace, to_graph
from loopgrad.graph.tracer import Interpreter, Tracer, concrete

Tangents = Sequence[Value | None]


_FLAT_TIP = replace(ops.TIP, vjp=lambda i, g, y, a, slope, length: ops.TIP(g, slope, length))
_POINTED = (ops.ABS, ops.UFUNCS[np.hypot], NORM)
# The tangent at a tip is 0, which would hide the curvature of a smooth function of it. Its derivative is NaN.
_LEAVING = ops.elementwise(
    "tangent",
    lambda y, leaves, t: t.copy(),
    lambda g, out, y, leaves, t: np.where(leaves, g.dtype.type(np.nan), 0),
    None,
    lambda g, *_: g,
    decompose=lambda y, leaves, t: t.copy(),
)


class _Dual(Node):
    __slots__ = ("tangent",)
    tangent: Value


class Forward(Interpreter):
    """Computes each value with its tangent, and keeps no record. Other values have the tangent 0."""

    def dual(self, value: Value, tangent: Value | None) -> Value:
        if tangent is None:
            return value
        node = _Dual(VALUE, (), {}, value.shape, value.dtype, value)
        node.tangent = tangent
        return Tracer(self, node)

    def lift(self, value: Value, shape: tuple[int, ...]) -> Value:
        tangent = ops.zeros(shape, value.dtype) if value.dtype.kind in "fc" else None
        return self.dual(broadcast(value, shape), tangent)

    def value(self, x: Value) -> Value:
        return x.node.value if self.owns(x) else x

    def tangent(self, x: Value) -> Value:
        return x.node.tangent if self.owns(x) else ops.zeros(x.shape, x.dtype)

    def apply(self, op: Op, args: tuple[Any, ...], params: dict[str, Any]) -> Any:
        if not self.open:
            self.refuse()
        if op is SCAN:
            return self._scan(args, **params)
        values, tangents = (
            list(map(self.value, args)),
            [x.node.tangent if self.owns(x) else None for x in args],
        )
        if op.linearize:
            results, pushed = _transposed(op, values, tangents, params)
            if op is CUSTOM:
                _require_linear(params["rule"], values, [t is not None for t in tangents])
            if any(map(self.owns, results)):
                raise closes_over_weights()
            return list(map(self.dual, results, pushed))
        if op.vjp is None or op.infer(*args, **params)[1].kind not in "fc":
            return op(*values, **params)
        if op.elementwise and op not in (ops.CAST, ops.COMPLEX) and all(x.dtype.kind != "c" for x in args):
            y = op(*values, **params)
            with np.errstate(all="ignore"):  # its Jacobian is diagonal, and so its own transpose
                parts = [op.vjp(i, t, y, *values, **params) for i, t in enumerate(tangents) if t is not None]
                parts = [part for part in parts if part is not None]
                if op is ops.TIP and tangents[1] is not None:  # as NaN as the second derivative in reverse
                    parts.append(np.where((values[2] == 0) & (tangents[1] != 0), y.dtype.type(np.nan), 0))
                if op is ops.KINK and tangents[0] is not None and tangents[2] is not None:
                    parts.append(np.where((values[2] == 0) & (tangents[2] != 0), y.dtype.type(np.nan), 0))
                tangent = broadcast(functools.reduce(ops.ADD, parts), y.shape) if parts else None
        else:
            (y,), (tangent,) = _transposed(op, values, tangents, params)
        if op in _POINTED and type(y) is Tracer:
            moves = functools.reduce(ops.OR, [t != 0 for t in tangents if t is not None])
            moves = np.any(moves, params["axes"], keepdims=True) if op is NORM else moves
            tangent = _LEAVING(y, moves & (y == 0), tangent)
        return self.dual(y, tangent)

    def _scan(self, args: Sequence[Value], *, loop: Loop, truncate: int | None = None, **options: Any) -> Any:
        if truncate:
            counted, operands = truncated(loop, args, truncate)
            results = self._scan(operands, loop=counted, **options)
            return results[: loop.carries] + results[loop.carries + 1 :]
        key: tuple[Any, ...] = (Forward, *map(self.owns, args[: len(loop.step.inputs)]))
        if key not in loop.memo:
            loop.memo[key] = _with_tangents(loop, key[1:])
        both, ins, outs = loop.memo[key]
        operands = [
            np.ones(args[-1].shape, bool)
            if i is None
            else (self.tangent if is_tangent else self.value)(args[i])
            for i, is_tangent in ins
        ]
        found = dict(zip(outs, SCAN(*operands, *args[len(loop.step.inputs) :], loop=both, **options)))
        return [self.dual(found[i, False], found.get((i, True))) for i in range(len(loop.step.outputs))]


def _transposed(op: Op, values: list[Value], tangents: Tangents, params: Any) -> tuple[list[Value], Tangents]:
    """The results and their tangents. A pullback is linear, so its own pullback pushes tangents forward."""
    with Tape() as tape:
        args = [x if t is None else tape.input(x) for x, t in zip(values, tangents)]
        results = op(*args, **params) if op.linearize else [op(*args, **params)]
    with Tape() as second:
        gs = [second.input(ops.zeros(y.shape, y.dtype)) for y in results]
        seeds = [(y.node, g) for y, g in zip(results, gs) if tape.owns(y)]
        pulled = backward_pass(tape.nodes, seeds, [x.node for x in args if tape.owns(x)])
    for node in second.nodes:  # the slope at the tip of a norm is 0 in this direction too
        node.op = _FLAT_TIP if node.op is ops.TIP else node.op
    given = [t for t in tangents if t is not None]
    seeds = [(g.node, t) for g, t in zip(pulled, given) if g is not None and second.owns(g)]
    pushed = backward_pass(second.nodes, seeds, [g.node for g in gs])
    return [y.node.value if tape.owns(y) else y for y in results], pushed


def _require_linear(rule: Any, values: list[Value], wanted: list[bool]) -> None:
    """Only a linear pullback has a transpose. Any other would pass for its slope at a cotangent of 0."""
    results, pullback = rule.linearize(wanted, *values)
    floats = [y for y in results if y.dtype.kind in "fc"]

    def pulled(*gs: Value) -> list[Value]:
        given = iter(gs)
        grads = pullback([next(given) if y.dtype.kind in "fc" else None for y in results])
        return [g for g, want in zip(grads, wanted) if want and g is not None]

    graph, closed = to_graph(pulled, floats, keeps_loops=True)
    at_zero = map(concrete, pulled(*[ops.zeros(y.shape, y.dtype) for y in floats]))
    shifted = any(g is not None and np.any(abs(g) > 0) for g in at_zero)
    unknown = {node: x.node for node, x in zip(graph.inputs, closed) if concrete(x) is None}
    if shifted or not _is_linear(graph, graph.inputs[len(closed) :], unknown):
        raise tracing_error(
            f"jvp transposes the backward rule of {rule.name}, but that rule is not linear in its cotangent, "
            "so no tangent goes with it; use grad or vjp"
        )


def _is_linear(graph: Graph, inputs: Sequence[Node], unknown: dict[Node, Node]) -> bool:
    """``unknown`` says what the other inputs that have no values stand for."""

    def may_be_zero(x: Node) -> bool:
        while x.op.view or x in unknown:
            if (x := unknown.get(x) or x.args[0]).op is INPUT and x.shape and x not in graph.inputs:
                return False
        return not x.args

    moving = set(inputs)
    for node in graph.nodes:
        flags = [arg in moving for arg in node.args]
        if not any(flags):
            continue
        moving.add(node)
        if node.op in (ops.ADD, ops.SUBTRACT):
            if not all(flag or may_be_zero(arg) for flag, arg in zip(flags, node.args)):
                return False
        elif node.op is SCAN or node.op is CUSTOM:
            inner = node.params["loop"].step if node.op is SCAN else node.params["rule"].primal
            flags = active_inputs(node.params["loop"], flags) if node.op is SCAN else flags
            if not _is_linear(inner, list(itertools.compress(inner.inputs, flags)), {}):
                return False
        elif node.op is not ITEM and not _has_fixed_slopes(node, flags):
            return False
    return True


def _has_fixed_slopes(node: Node, moving: list[bool]) -> bool:
    """Whether the derivative by these arguments needs neither their values nor the result's."""
    if node.op.vjp is None or node.dtype is None or node.dtype.kind not in "fc":
        return False
    with Trace() as trace:
        g, y, *args = [trace.input(x.shape, x.dtype) for x in (node, node, *node.args)]
        parts = [node.op.vjp(i, g, y, *args, **node.params) for i, flag in enumerate(moving) if flag]
    if any(part is None for part in parts):
        return False
    needed = ancestors([part.node for part in parts if trace.owns(part)])
    return {x.node for x in (y, *itertools.compress(args, moving))}.isdisjoint(needed)


Slot = tuple[Any, bool]  # an input or output of the first loop, and whether this is its tangent


def _with_tangents(loop: Loop, given: Sequence[bool]) -> tuple[Loop, list[Slot], list[Slot]]:
    """The loop that also carries tangents, and what its inputs and outputs are.

    With lengths it has one more carry, numbered None, which is true for each row.
    """
    active, step = active_inputs(loop, given), loop.step

    def slots(part: Sequence[int], has_tangent: Sequence[bool]) -> list[Slot]:
        return [(i, False) for i in part] + [(i, True) for i in part if has_tangent[i]]

    consts, carries, xs = (slots(part, active) for part in loop.split_inputs(range(len(step.inputs))))
    marker: list[Slot] = [(None, False)] if loop.masked and loop.rows else []
    ins, outs = consts + carries + marker + xs, list[Slot]()

    def both(*args: Value) -> list[Value]:
        known = dict(zip(ins, args))

        def mark(x: Value, axis: int) -> Value:
            if not marker or not forward.owns(x):
                return x
            live = known[None, False].reshape(-1, *[1] * (x.ndim - axis - 1))
            return forward.dual(forward.value(x), np.where(live, forward.tangent(x), 0))

        with Forward() as forward:
            duals = [forward.dual(known[i, False], known.get((i, True))) for i in range(len(step.inputs))]
            results = marking(loop, duals, mark)
        moving = active[loop.consts :][: loop.carries] + list(map(forward.owns, results[loop.carries :]))
        state, ys, totals = (slots(part, moving) for part in loop.split_outputs(range(len(results))))
        outs.extend(state + marker + ys + totals)
        return [
            known[None, False]
            if i is None
            else (forward.tangent if is_tangent else forward.value)(results[i])
            for i, is_tangent in outs
        ]

    size = loop.rows.size if loop.rows else 1
    like = [placeholder((size,), ops.BOOL) if i is None else step.inputs[i] for i, _ in ins]
    graph, _ = to_graph(both, like, fixed=True, keeps_loops=True)
    axes_in, axes_out = loop.axes(loop.flat.inputs), loop.axes(loop.flat.outputs)
    batch = [0 if i is None else axes_in[i] for i, _ in ins[len(consts) :]]
    batch += [0 if i is None else axes_out[i] for i, _ in outs]
    ys = sum(i in range(loop.carries, loop.carries + loop.ys) for i, _ in outs)
    counts: dict[str, Any] = {"consts": len(consts), "carries": len(carries + marker), "ys": ys, "saved": 0}
    return replace(loop, step=graph, batch=tuple(batch), memo={}, **counts), ins, outs
