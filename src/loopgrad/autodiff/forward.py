"""The interpreter behind ``jvp``. It has no rules of its own: it transposes those of the backward pass."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from loopgrad.autodiff.custom import CUSTOM
from loopgrad.autodiff.derive import active_inputs, run_marked
from loopgrad.autodiff.scan_op import SCAN
from loopgrad.autodiff.tape import Tape, backward_pass, closes_over_weights
from loopgrad.autodiff.truncation import run_truncated
from loopgrad.graph import ops
from loopgrad.graph.core import INPUT, ITEM, VALUE, Graph, Node, Op, Value, ancestors, placeholder
from loopgrad.graph.loop import LENGTHS, Loop, LoopBuilder, Role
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

    def _scan(
        self, args: Sequence[Value], *, loop: Loop, truncate: int | None = None, **options: int
    ) -> list[Value]:
        """Run one loop that carries the tangents beside the values, and so saves nothing for each step."""
        if truncate:
            return run_truncated(SCAN, args, loop, truncate, **options)
        has_tangent = tuple(self.owns(x) for _, x in zip(loop.inputs, args))
        key = (_TangentLoop, has_tangent)
        if key not in loop.memo:
            loop.memo[key] = _TangentLoop(loop, has_tangent)
        both: _TangentLoop = loop.memo[key]

        duals = loop.named_operands(args)
        named = {name: self.value(x) for name, x in duals.items()}
        for name, tangent_name in both.input_tangents.items():
            named[tangent_name] = self.tangent(duals[name])
        if loop.masked:
            named[both.marker] = np.ones(named[LENGTHS].shape, bool)
        results = both.loop.named_results(SCAN(*both.loop.operands(named), loop=both.loop, **options))
        tangents = {name: results[tangent_name] for name, tangent_name in both.output_tangents.items()}
        return [self.dual(results[y.name], tangents.get(y.name)) for y in loop.outputs]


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


class _TangentLoop:
    """A loop that computes the tangents of another's outputs beside their values.

    Args:
        loop: The loop that is differentiated.
        has_tangent: For each of its inputs, whether it is given a tangent.

    Attributes:
        loop: The new loop. The ports for values keep their names.
        input_tangents: For the name of each input that has a tangent, the name of the tangent's port.
        output_tangents: The same for the outputs.
        marker: The name of one more carry that a masked loop has, True for each row: see ``run_marked``.
    """

    def __init__(self, loop: Loop, has_tangent: Sequence[bool]) -> None:
        inputs, outputs = loop.with_axes(loop.inputs), loop.with_axes(loop.outputs)
        outputs = [replace(y, role=Role.Y) if y.role is Role.SAVED else y for y in outputs]
        active = list(itertools.compress(inputs, active_inputs(loop, has_tangent)))
        self.input_tangents = {x.name: object() for x in active}
        self.output_tangents = {x.name: self.input_tangents[x.name] for x in active if x.role is Role.CARRY}
        self.marker = object()

        with LoopBuilder(keeps_loops=True) as new:
            values = new.copy_inputs(inputs)
            tangents = {
                x.name: new.add_input(x.role, x.node, self.input_tangents[x.name], x.axis) for x in active
            }
            marker = None
            if loop.masked and loop.rows:
                marker = new.add_input(Role.CARRY, placeholder((loop.rows.size,), ops.BOOL), self.marker, 0)
                new.add_output(Role.CARRY, marker, self.marker, 0)

            def mark(x: Value, axis: int) -> Value:
                if marker is None or not forward.owns(x):
                    return x
                by_row = marker.reshape(-1, *[1] * (x.ndim - axis - 1))
                return forward.dual(forward.value(x), np.where(by_row, forward.tangent(x), 0))

            with Forward() as forward:
                duals = [forward.dual(value, tangents.get(x.name)) for x, value in zip(inputs, values)]
                results = run_marked(loop, duals, mark)
            new.copy_outputs(outputs, map(forward.value, results))
            for y, result in zip(outputs, results):
                if y.role is not Role.CARRY and forward.owns(result):
                    self.output_tangents[y.name] = object()
                if y.name in self.output_tangents:
                    new.add_output(y.role, forward.tangent(result), self.output_tangents[y.name], y.axis)
        self.loop = replace(loop, inputs=new.inputs, outputs=new.outputs, axes_given=True)
