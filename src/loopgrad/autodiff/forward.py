"""Forward-mode differentiation: the interpreter behind ``jvp``.

Each value is computed together with its **tangent**, its derivative along the direction that the user gave.
The pair is a **dual**. There are no forward rules. A backward rule is linear in its cotangent, so
differentiating it once more transposes it, and that maps tangents forward. A scan becomes one loop that also
carries the tangents:

    h' = tanh(h @ w)      ->      h' = tanh(h @ w)
                                  dh' = (dh @ w + h @ dw) * (1 - h'**2)

A dual also has a mask of the tangent's live entries, which ``liveness.py`` explains.
"""

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from loopgrad.autodiff import liveness
from loopgrad.autodiff.custom import CUSTOM, CustomRule
from loopgrad.autodiff.derive import active_inputs, run_marked
from loopgrad.autodiff.liveness import ALL, NONE, Mask
from loopgrad.autodiff.scan_op import SCAN
from loopgrad.autodiff.tape import Params, Tape, backward_pass, closes_over_weights, is_float
from loopgrad.autodiff.truncation import run_truncated
from loopgrad.graph import ops
from loopgrad.graph.core import (
    CONSTANT,
    INPUT,
    ITEM,
    VALUE,
    Graph,
    Node,
    Op,
    Shape,
    Value,
    ancestors,
    constant,
    placeholder,
)
from loopgrad.graph.loop import LENGTHS, Loop, LoopBuilder, Name, Port, Role
from loopgrad.graph.numpy_api.operands import broadcast
from loopgrad.graph.numpy_api.reductions import NORM
from loopgrad.graph.source import tracing_error
from loopgrad.graph.trace import Trace, to_graph
from loopgrad.graph.tracer import Interpreter, Tracer, concrete

Tangents = Sequence[Value | None]
"""A tangent for each of several values. None stands for zero."""

_POINTED = (ops.ABS, ops.UFUNCS[np.hypot], NORM)
"""The operations whose graph is a cone, with a **tip** where their value is 0. Their slope there is 0."""

_FLAT_TIP = replace(ops.TIP, vjp=lambda i, g, y, a, slope, length: ops.TIP(g, slope, length))
"""``TIP`` as it must be transposed: with the slope 0 at the tip, where its own derivative is NaN."""

_LEAVING_TIP = ops.elementwise(
    "tangent",
    lambda y, leaves, t: t.copy(),
    lambda g, out, y, leaves, t: np.where(leaves, g.dtype.type(np.nan), 0),
    None,
    lambda g, *_: g,
    decompose=lambda y, leaves, t: t.copy(),
)
"""The tangent ``t`` of a pointed operation's value ``y``, with a derivative of NaN where it ``leaves`` a tip.

A derivative of 0 there would hide the curvature of a smooth function of ``y``, such as ``cos(abs(x))``.
"""


class _Dual(Node):
    """A node whose ``value`` comes with a tangent of the same shape, and the mask of its live entries."""

    __slots__ = ("live", "tangent")
    tangent: Value
    live: Mask


class Forward(Interpreter):
    """An interpreter that computes each value with its tangent, and keeps no record.

    A value that it does not own has the tangent 0.
    """

    def dual(self, value: Value, tangent: Value | None, live: Mask | None = None) -> Value:
        """A traced value with this tangent, or ``value`` itself if that is None.

        Without the mask ``live``, the tangent is the user's own, and is live wherever it is not 0.
        """
        if tangent is None:
            return value
        node = _Dual(VALUE, (), {}, value.shape, value.dtype, value)
        node.tangent, node.live = tangent, liveness.nonzero(tangent) if live is None else live
        return Tracer(self, node)

    def live(self, x: Value) -> Mask:
        """The live entries of the tangent of ``x``."""
        return x.node.live if self.owns(x) else NONE

    def lift(self, value: Value, shape: Shape) -> Value:
        """A constant, broadcast to ``shape``, as a dual with the tangent 0."""
        tangent = ops.zeros(shape, value.dtype) if is_float(value) else None
        return self.dual(broadcast(value, shape), tangent, NONE)

    def value(self, x: Value) -> Value:
        """``x`` without its tangent."""
        return x.node.value if self.owns(x) else x

    def tangent(self, x: Value) -> Value:
        """The tangent of ``x``, which is zeros if it has none."""
        return x.node.tangent if self.owns(x) else ops.zeros(x.shape, x.dtype)

    def apply(self, op: Op, args: tuple[Value, ...], params: Params) -> Value:
        """Compute one operation, and the tangent of its result."""
        if not self.open:
            self.refuse()
        if op is SCAN:
            return self._scan(args, **params)
        values = list(map(self.value, args))
        tangents = [x.node.tangent if self.owns(x) else None for x in args]
        if op.linearize:
            results, result_tangents = _by_transposing(op, values, tangents, params)
            if op is CUSTOM:
                _require_linear(params["rule"], values, [t is not None for t in tangents])
            if any(map(self.owns, results)):
                raise closes_over_weights()
            lives = self._custom_masks(op, args, params) or [ALL] * len(results)
            return list(map(self.dual, results, result_tangents, lives))
        if op.vjp is None or op.infer(*args, **params)[1].kind not in "fc":
            return op(*values, **params)

        if op.elementwise and op not in (ops.CAST, ops.COMPLEX) and all(x.dtype.kind != "c" for x in args):
            y = op(*values, **params)
            tangent, moving = _elementwise_tangent(op, y, values, tangents, params)
        else:
            (y,), (tangent,) = _by_transposing(op, values, tangents, params)
            moving = [i for i, t in enumerate(tangents) if t is not None]
        if tangent is None:
            return y
        nodes = tuple(x.node if self.owns(x) else constant(x) for x in args)
        tangent, live = _with_liveness(Node(op, nodes, params, y.shape, y.dtype, y), tangent, moving)
        if op in _POINTED and type(y) is Tracer:  # the tangent may be differentiated in its turn
            moves = functools.reduce(ops.OR, [t != 0 for t in tangents if t is not None])
            if op is NORM:
                moves = np.any(moves, params["axes"], keepdims=True)
            tangent = _LEAVING_TIP(y, moves & (y == 0), tangent)
        result = self.dual(y, tangent, live)
        if op is ops.SQRT:  # so that a square can go round it, as it does on a tape
            result.node.op, result.node.args = op, nodes
        return result

    def _custom_masks(self, op: Op, args: Sequence[Value], params: Params) -> list[Mask] | None:
        """The live entries of the tangent of each result of a ``custom_vjp`` call, or None if all are live.

        The user's rule is opaque, so it is probed: it is given tangents that are NaN at the live entries and
        0 elsewhere, and whatever comes out nonzero is live.
        """
        if all(x.node.live is ALL for x in args if self.owns(x)):
            return None
        probes = [liveness.nan_where_live(x.node.live, x) if self.owns(x) else None for x in args]
        _, reached = _by_transposing(op, list(map(self.value, args)), probes, params)
        return [NONE if t is None else liveness.nonzero(t) for t in reached]

    def _scan(
        self, args: Sequence[Value], *, loop: Loop, truncate: int | None = None, **options: int
    ) -> list[Value]:
        """Run one loop that carries the tangents beside the values, and so saves nothing for each step."""
        if truncate:
            return run_truncated(SCAN, args, loop, truncate, **options)
        has_tangent = tuple(self.owns(x) for _, x in zip(loop.inputs, args))
        lives = [self.live(x) for _, x in zip(loop.inputs, args)]
        shapes = {
            x.name: liveness.step_shape(live, x) for x, live in zip(loop.inputs, lives) if live is not ALL
        }
        key = (_TangentLoop, has_tangent, *shapes.items())
        if key not in loop.memo:
            traced = _TangentLoop(loop, has_tangent, shapes)
            while traced.wider_masks:  # a carry's mask must have one shape in every step
                shapes |= traced.wider_masks
                traced = _TangentLoop(loop, has_tangent, shapes)
            loop.memo[key] = traced
        both: _TangentLoop = loop.memo[key]

        duals = loop.named_operands(args)
        named = {name: self.value(x) for name, x in duals.items()}
        for name, tangent_name in both.input_tangents.items():
            named[tangent_name] = self.tangent(duals[name])
        for port in both.loop.inputs:
            if type(port.name) is _MaskOf:
                named[port.name] = liveness.as_operand(
                    self.live(duals[port.name.name]), port, options["steps"]
                )
        if loop.masked:
            named[both.marker] = np.ones(named[LENGTHS].shape, bool)
        results = both.loop.named_results(SCAN(*both.loop.operands(named), loop=both.loop, **options))
        tangents = {name: results[tangent_name] for name, tangent_name in both.output_tangents.items()}
        masks = {name: liveness.simplified(results.get(_MaskOf(name, both.marker), ALL)) for name in tangents}
        return [self.dual(results[y.name], tangents.get(y.name), masks.get(y.name)) for y in loop.outputs]


def _with_liveness(node: Node, tangent: Value, moving: list[int]) -> tuple[Value, Mask]:
    """The tangent of a node, with NaN where a live zero met a singular point, and its own mask.

    The node's arguments are duals or constants, and ``moving`` are those whose tangents bear on its own.
    """
    duals = {i: arg for i in moving if isinstance(arg := node.args[i], _Dual)}
    if 0 in node.shape:
        return tangent, ALL
    for i, arg in duals.items() if node.op.singular else ():
        if (singular := liveness.singular_entries(node, i)) is not NONE:
            zeros = liveness.Links(node).reached(i, liveness.live_zeros(arg.live, arg.tangent))
            tangent = liveness.nan_at(liveness.both(singular, zeros), tangent)
    lives = {i: arg.live for i, arg in duals.items()}
    constants = [x.value for x in node.args if x.op is CONSTANT]
    if all(live is ALL for live in lives.values()) and liveness.keeps_all_live(node.op, constants):
        return tangent, ALL
    return tangent, liveness.Links(node).forward(lives)


def _elementwise_tangent(
    op: Op, y: Value, values: list[Value], tangents: Tangents, params: Params
) -> tuple[Value | None, list[int]]:
    """The tangent of ``y = op(*values)``, for a real elementwise operation, and the arguments that add to it.

    Its Jacobian is diagonal, and so its own transpose: the backward rule takes tangents as it is.
    """
    assert op.vjp is not None
    with np.errstate(all="ignore"):
        found = {i: op.vjp(i, t, y, *values, **params) for i, t in enumerate(tangents) if t is not None}
        moving = [i for i, term in found.items() if term is not None]
        terms = [found[i] for i in moving]
        # These two stand in a first derivative. Where reverse mode finds the second NaN, so must this.
        if op is ops.TIP and tangents[1] is not None:
            terms.append(np.where((values[2] == 0) & (tangents[1] != 0), y.dtype.type(np.nan), 0))
        if op is ops.KINK and tangents[0] is not None and tangents[2] is not None:
            terms.append(np.where((values[2] == 0) & (tangents[2] != 0), y.dtype.type(np.nan), 0))
        return broadcast(functools.reduce(ops.ADD, terms), y.shape) if terms else None, moving


def _by_transposing(
    op: Op, values: list[Value], tangents: Tangents, params: Params
) -> tuple[list[Value], Tangents]:
    """The results of any operation, and their tangents.

    The pullback ``g -> J.T @ g`` is recorded on a second tape. Its own pullback is ``t -> J @ t``.
    """
    with Tape() as tape:
        args = [x if t is None else tape.input(x) for x, t in zip(values, tangents)]
        results = op(*args, **params) if op.linearize else [op(*args, **params)]
    with Tape() as second:
        gs = [second.input(ops.zeros(y.shape, y.dtype)) for y in results]
        seeds = [(y.node, g) for y, g in zip(results, gs) if tape.owns(y)]
        pulled = backward_pass(tape.nodes, seeds, [x.node for x in args if tape.owns(x)])
    for node in second.nodes:
        if node.op is ops.TIP:
            node.op = _FLAT_TIP
    given = [t for t in tangents if t is not None]
    seeds = [(g.node, t) for g, t in zip(pulled, given) if g is not None and second.owns(g)]
    pushed = backward_pass(second.nodes, seeds, [g.node for g in gs])
    return [y.node.value if tape.owns(y) else y for y in results], pushed


def _require_linear(rule: CustomRule, values: list[Value], wanted: list[bool]) -> None:
    """Refuse a custom backward rule that is not linear in its cotangent, such as one that clips.

    Only a linear pullback has a transpose. Any other would pass for its slope at a cotangent of 0.
    """
    results, pullback = rule.linearize(wanted, *values)
    floats = [y for y in results if is_float(y)]

    def wanted_gradients(*gs: Value) -> list[Value]:
        given = iter(gs)
        grads = pullback([next(given) if is_float(y) else None for y in results])
        return [g for g, want in zip(grads, wanted) if want and g is not None]

    graph, closed_over = to_graph(wanted_gradients, floats, keeps_loops=True)
    at_zero = map(concrete, wanted_gradients(*[ops.zeros(y.shape, y.dtype) for y in floats]))
    has_offset = any(g is not None and np.any(abs(g) > 0) for g in at_zero)
    unknown = {node: x.node for node, x in zip(graph.inputs, closed_over) if concrete(x) is None}
    if has_offset or not _is_linear(graph, graph.inputs[len(closed_over) :], unknown):
        raise tracing_error(
            f"jvp transposes the backward rule of {rule.name}, but that rule is not linear in its cotangent, "
            "so no tangent goes with it; use grad or vjp"
        )


def _is_linear(graph: Graph, inputs: Sequence[Node], unknown: dict[Node, Node]) -> bool:
    """Whether a graph is linear in some of its inputs, given that it maps zeros to zeros where it can be run.

    ``jvp`` asks this of a ``custom_vjp`` backward rule and its cotangents, since only a linear rule has a
    transpose.

    Args:
        graph: The graph.
        inputs: The inputs in question.
        unknown: For the graph's other inputs that have no values, the node that each stands for outside.
    """

    def may_be_zero(x: Node) -> bool:
        """Whether an added term is a constant, and neither computed nor an array given from outside."""
        while x.op.view or x in unknown:
            x = unknown.get(x) or x.args[0]
            if x.op is INPUT and x.shape and x not in graph.inputs:
                return False
        return not x.args

    dependent = set(inputs)
    for node in graph.nodes:
        depends = [arg in dependent for arg in node.args]
        if not any(depends):
            continue
        dependent.add(node)
        if node.op in (ops.ADD, ops.SUBTRACT):
            is_linear = all(flag or may_be_zero(arg) for flag, arg in zip(depends, node.args))
        elif node.op is SCAN:
            loop = node.params["loop"]
            active = itertools.compress(loop.step.inputs, active_inputs(loop, depends))
            is_linear = _is_linear(loop.step, list(active), {})
        elif node.op is CUSTOM:
            body = node.params["rule"].primal
            is_linear = _is_linear(body, list(itertools.compress(body.inputs, depends)), {})
        else:
            is_linear = node.op is ITEM or _has_fixed_slopes(node, depends)
        if not is_linear:
            return False
    return True


def _has_fixed_slopes(node: Node, chosen: list[bool]) -> bool:
    """Whether the derivative by the ``chosen`` arguments needs neither their values nor the result's.

    If so, the operation is linear in them. ``jvp`` asks this of each node of a ``custom_vjp`` backward rule,
    since it can transpose only a linear one.
    """
    if node.op.vjp is None or not is_float(node):
        return False
    with Trace() as trace:
        g, y, *args = [trace.input(x.shape, x.dtype) for x in (node, node, *node.args)]
        parts = [node.op.vjp(i, g, y, *args, **node.params) for i, flag in enumerate(chosen) if flag]
    if any(part is None for part in parts):
        return False
    needed = ancestors([part.node for part in parts if trace.owns(part)])
    return {x.node for x in (y, *itertools.compress(args, chosen))}.isdisjoint(needed)


class _MaskOf(NamedTuple):
    """The name of the port for the mask of a tangent."""

    name: Name  # of the port whose tangent it is
    owner: object  # tells the masks of one ``jvp`` from those of another round it


class _TangentLoop:
    """A loop that computes the tangents of another's outputs beside their values.

    Args:
        loop: The loop that is differentiated.
        has_tangent: For each of its inputs, whether it is given a tangent.
        mask_shapes: By name, the shape of the mask of each input that is not live throughout.

    Attributes:
        loop: The new loop. The ports for values keep their names.
        input_tangents: For the name of each input that has a tangent, the name of the tangent's port.
        output_tangents: The same for the outputs.
        marker: The name of one more carry that a masked loop has, which is True for every row. It only ties
            tangents to the batch axis, so that sums over the rows leave out the rows that have ended.
        wider_masks: The carries whose masks came out wider than they went in, with the shapes that they need.
            If there are any, there is no ``loop``, and the step must be traced again with those shapes.
    """

    def __init__(self, loop: Loop, has_tangent: Sequence[bool], mask_shapes: Mapping[Name, Shape]) -> None:
        """Trace the step on duals, with a further port for each tangent and each mask of live entries."""
        inputs, outputs = loop.with_axes(loop.inputs), loop.with_axes(loop.outputs)
        outputs = [replace(y, role=Role.Y) if y.role is Role.SAVED else y for y in outputs]
        active = list(itertools.compress(inputs, active_inputs(loop, has_tangent)))
        self.input_tangents = {x.name: object() for x in active}
        self.output_tangents = {x.name: self.input_tangents[x.name] for x in active if x.role is Role.CARRY}
        self.marker = object()
        self.wider_masks: dict[Name, Shape] = {}

        with LoopBuilder(keeps_loops=True) as new:
            values = new.copy_inputs(inputs)
            tangents = {
                x.name: new.add_input(x.role, x.node, self.input_tangents[x.name], x.axis) for x in active
            }
            masks = {}
            for x in active:
                if x.name in mask_shapes:
                    like = placeholder(liveness.port_shape(x, mask_shapes[x.name]), ops.BOOL)
                    masks[x.name] = new.add_input(x.role, like, _MaskOf(x.name, self.marker), x.axis)
            marker = None
            if loop.masked and loop.rows:
                marker = new.add_input(Role.CARRY, placeholder((loop.rows.size,), ops.BOOL), self.marker, 0)
                new.add_output(Role.CARRY, marker, self.marker, 0)

            def mark(x: Value, axis: int) -> Value:
                """``x`` with the same numbers, but with a tangent that is seen to have the batch ``axis``.

                The marker is all True, so the ``where`` changes nothing. It only makes the tangent depend on
                a per-row value, so that a sum over the rows leaves out those that have ended.
                """
                if marker is None or not forward.owns(x):
                    return x
                by_row = marker.reshape(-1, *[1] * (x.ndim - axis - 1))
                return forward.dual(
                    forward.value(x), np.where(by_row, forward.tangent(x), 0), forward.live(x)
                )

            with Forward() as forward:
                duals = [
                    forward.dual(value, tangents.get(x.name), masks.get(x.name, ALL))
                    for x, value in zip(inputs, values)
                ]
                results = run_marked(loop, duals, mark)
            new.copy_outputs(outputs, map(forward.value, results))
            for y, result in zip(outputs, results):
                if y.role is not Role.CARRY and forward.owns(result):
                    self.output_tangents[y.name] = object()
                if y.name in self.output_tangents:
                    new.add_output(y.role, forward.tangent(result), self.output_tangents[y.name], y.axis)
                    self._add_mask(new, y, forward.live(result), masks.get(y.name), loop.masked)
        if not self.wider_masks:
            self.loop = replace(loop, inputs=new.inputs, outputs=new.outputs, axes_given=True)

    def _add_mask(self, new: LoopBuilder, y: Port, live: Mask, old: Mask | None, has_lengths: bool) -> None:
        """Add the output for the mask of the tangent of ``y``, unless it counts as live throughout.

        ``old`` is a carry's mask on entering the step. A total always counts as live, and a padded step
        never.
        """
        if y.role is Role.CARRY:
            if old is None and live is ALL:
                return
            shape = liveness.port_shape(y, live.shape, () if old is None else old.shape)
            if old is None or shape != old.shape:
                self.wider_masks[y.name] = shape
        elif y.role is Role.Y and (live is not ALL or has_lengths):
            shape = liveness.port_shape(y, live.shape)
        else:
            return
        new.add_output(y.role, broadcast(live, shape), _MaskOf(y.name, self.marker), y.axis)
