"""Reading gates as formulas: what one entry of each result is, in terms of the variables before it."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from loopgrad.graph import ops
from loopgrad.graph.core import Op
from loopgrad.graph.numerics import labels
from loopgrad.show.circuit import gates as kinds
from loopgrad.show.circuit.gates import Gate
from loopgrad.show.circuit.grouping import is_view, refinement
from loopgrad.show.formulas.calculus import call
from loopgrad.show.formulas.expressions import (
    Apply,
    Counter,
    Delta,
    Expr,
    Index,
    Lookup,
    Number,
    Ref,
    Sum,
    add,
    divide,
    free_counters,
    fresh,
    multiply,
    power,
    powers_of,
    subtract,
)
from loopgrad.show.formulas.simplify import Piece

Indices = Sequence[Index]
_OPPOSITES = {"<": ">=", "<=": ">", "=": "!=", ">=": "<", ">": "<=", "!=": "="}


def _negated(condition: Expr) -> Expr:
    if isinstance(condition, Apply) and condition.function in _OPPOSITES:
        return call(_OPPOSITES[condition.function], *condition.args)
    return subtract(1, condition)


def _compare(relation: str, mirrored: str) -> Callable[..., Expr]:
    return lambda a, b: call(mirrored, b, a) if isinstance(a, Number) else call(relation, a, b)


def _function(name: str) -> Callable[..., Expr]:
    return lambda *args: call(name, *args)


_FUNCTIONS = (ops.EXP, ops.LOG, ops.SQRT, ops.SIN, ops.COS, ops.TAN, ops.ARCTAN, ops.SINH, ops.COSH, ops.TANH)
_FUNCTIONS += (ops.SIGMOID, ops.SOFTPLUS, ops.ABS, ops.RELU, ops.SIGN, ops.FLOOR)  # type: ignore[assignment]
ELEMENTWISE: dict[Op, Callable[..., Expr]] = {
    **{op: _function(op.name) for op in (*_FUNCTIONS, ops.AND, ops.OR, ops.XOR, ops.NOT)},
    ops.ADD: add,
    ops.SUBTRACT: subtract,
    ops.NEGATIVE: lambda x: multiply(-1, x),
    ops.MULTIPLY: multiply,
    ops.SCALE: multiply,
    ops.DIVIDE: divide,
    ops.FLOOR_DIVIDE: lambda a, b: call("floor", divide(a, b)),
    ops.REMAINDER: _function("mod"),
    ops.POWER: power,
    ops.WHOLE_POWER: lambda x, *, n: power(x, n),
    ops.EXPM1: lambda x: subtract(call("exp", x), 1),
    ops.LOG1P: lambda x: call("log", add(1, x)),
    ops.LOGADDEXP: lambda a, b: call("log", add(call("exp", a), call("exp", b))),
    ops.MAXIMUM: _function("max"),
    ops.MINIMUM: _function("min"),
    ops.WHERE: lambda c, a, b: add(multiply(c, a), multiply(_negated(c), b)),
    ops.LESS: _compare("<", ">"),
    ops.LESS_EQUAL: _compare("<=", ">="),
    ops.EQUAL: _compare("=", "="),
    ops.NOT_EQUAL: lambda a, b: call("isnan", a) if a == b else call("!=", a, b),
    ops.STOP_GRADIENT: _function("stop"),
    ops.CHECK_INDEX: lambda x, *, size, wrap: x,
    ops.CAST: lambda x, *, dtype: x,
    kinds.SAME: lambda x: x,
    kinds.START: lambda x, *, state: x,
}
_LOGIC: dict[Op, Callable[..., Expr]] = {
    ops.AND: multiply,
    ops.OR: _function("max"),
    ops.ADD: _function("max"),
    ops.XOR: _function("!="),
    ops.NOT: _negated,
}


def summed(indices: Indices, body: Expr, kind: str = "sum", ties: bool = False) -> Expr:
    """The sum over those of the indices that run, with its coefficient in front."""
    coefficient = powers_of(body)[0] if kind == "sum" else 1
    if not isinstance(coefficient, int | float) and coefficient:
        body = divide(body, coefficient)
    else:
        coefficient = 1
    for counter in reversed([term for index in indices for term, _ in index.terms]):
        if counter in free_counters(body):
            body = Sum(counter, body, kind, ties)
        elif kind == "sum":
            coefficient *= counter.size
    return multiply(coefficient, body)


class Lifter:
    """Writes one variable. ``named(gate, indices)`` is how a gate is referred to, or None to write it out.

    ``samples(gate)`` are the gate's values at the steps that are shown.
    """

    def __init__(
        self, named: Callable[[Gate, Indices], Expr | None], samples: Callable[[Gate], list[Any]]
    ) -> None:
        self.named, self.samples = named, samples

    def pieces(self, gate: Gate) -> list[Piece]:
        if gate.op is ops.CONCATENATE:
            return self._joined(gate)
        if gate.op is ops.RESHAPE and not is_view(gate):
            return [self._reshaped(gate)]
        at = tuple(map(fresh, gate.shape))
        return [Piece(at, self._written_out(gate, at))]

    def entry(self, gate: Gate, at: Indices) -> Expr:
        """One entry of ``gate``, broadcast as NumPy would to as many axes as there are indices."""
        at = [Index() if n == 1 else i for i, n in zip(at[len(at) - len(gate.shape) :], gate.shape)]
        return self.named(gate, at) or self._written_out(gate, at)

    def _written_out(self, gate: Gate, at: Indices) -> Expr:
        if gate.op not in ELEMENTWISE:
            return STRUCTURED[gate.op](self, gate, at, *gate.args, **gate.params)
        args = [self.entry(arg, at) for arg in gate.args]
        if gate.op is ops.CAST and not gate.is_float and gate.dtype.kind + gate.args[0].dtype.kind != "ib":
            if gate.dtype.kind == "b":
                return call("!=", args[0], Number(0))
            if gate.args[0].is_float:
                return call("trunc", *args)
        rule = _LOGIC.get(gate.op) if gate.dtype.kind == "b" else None
        expr = (rule or ELEMENTWISE[gate.op])(*args, **gate.params)
        if gate.op in (ops.MAXIMUM, ops.MINIMUM) and isinstance(expr, Apply):
            a, b = (self.samples(arg) for arg in gate.args)
            pairs = itertools.product(a, b) if len(a) != len(b) else zip(a, b)
            return Apply(expr.function, expr.args, any(np.any(x == y) for x, y in pairs))
        return expr

    def position(self, ids: Gate, at: Indices, size: int) -> Index:
        expr = self.entry(ids, at)
        if isinstance(expr, Number):
            return Index((), int(expr.value) % size)
        assert isinstance(expr, Ref)
        return Index.of(Lookup(expr, size))

    def _reduce(self, gate: Gate, at: Indices, x: Gate, *, axes: tuple[int, ...]) -> Expr:
        inner = [fresh(x.shape[axis]) if axis in axes else i for axis, i in enumerate(at)]
        ties = gate.op is not ops.SUM and any(
            np.any(np.sum(value == best, axes) > 1)
            for value, best in zip(self.samples(x), self.samples(gate))
        )
        return summed([inner[axis] for axis in axes], self.entry(x, inner), gate.op.name, ties)

    def _cumsum(self, gate: Gate, at: Indices, x: Gate, *, axis: int) -> Expr:
        inner = [fresh(x.shape[axis]) if k == axis else i for k, i in enumerate(at)]
        up_to = Delta(inner[axis], at[axis], up_to=True) if inner[axis].terms else 1
        return summed([inner[axis]], multiply(up_to, self.entry(x, inner)))

    def _einsum(self, gate: Gate, at: Indices, a: Gate, b: Gate, *, spec: str, guard: Any = ()) -> Expr:
        left, right, out = labels(spec)
        inner = {c: fresh(n) for c, n in zip(left + right, a.shape + b.shape) if c not in out}
        index = inner | dict(zip(out, at))
        product = multiply(self.entry(a, [index[c] for c in left]), self.entry(b, [index[c] for c in right]))
        return summed(list(inner.values()), product)

    def _squeeze(self, gate: Gate, at: Indices, x: Gate, *, shape: Any) -> Expr:
        running = iter([i for i, n in zip(at, gate.shape) if n != 1])
        return self.entry(x, [Index() if n == 1 else next(running) for n in x.shape])

    def _transpose(self, gate: Gate, at: Indices, x: Gate, *, axes: tuple[int, ...]) -> Expr:
        return self.entry(x, [at[axes.index(axis)] for axis in range(len(axes))])

    def _slice(self, gate: Gate, at: Indices, x: Gate, *ids: Gate, index: Any, axes: Any = ()) -> Expr:
        inner = [i if part is None else i.scaled(part.step, part.start) for i, part in zip(at, index)]
        for axis, position in zip(axes, ids):
            inner[axis] = self.position(position, [], x.shape[axis])
        return self.entry(x, inner)

    def _gather(self, gate: Gate, at: Indices, x: Gate, ids: Gate, *, batch: int) -> Expr:
        k = len(ids.shape)
        return self.entry(x, [*at[:batch], self.position(ids, at[:k], x.shape[batch]), *at[k:]])

    def _exponentials(self, x: Gate, at: Indices, axis: Any) -> Expr:
        axes = range(len(at)) if axis is None else normalize_axis_tuple(axis, len(at))
        inner = [fresh(x.shape[k]) if k in axes else i for k, i in enumerate(at)]
        return summed([inner[k] for k in axes], call("exp", self.entry(x, inner)))

    def _softmax(self, gate: Gate, at: Indices, x: Gate, *, axis: Any) -> Expr:
        return divide(call("exp", self.entry(x, at)), self._exponentials(x, at, axis))

    def _log_softmax(self, gate: Gate, at: Indices, x: Gate, *, axis: Any = -1) -> Expr:
        return subtract(self.entry(x, at), call("log", self._exponentials(x, at, axis)))

    def _logsumexp(self, gate: Gate, at: Indices, x: Gate, *, axis: Any, keepdims: bool) -> Expr:
        ndim, rest = len(x.shape), iter(at)
        axes = range(ndim) if axis is None else normalize_axis_tuple(axis, ndim)
        at = at if keepdims else [Index() if k in axes else next(rest) for k in range(ndim)]
        return call("log", self._exponentials(x, at, axis))

    def _cross_entropy(self, gate: Gate, at: Indices, x: Gate, labels: Gate) -> Expr:
        if labels.is_float:
            inner = [*at, fresh(x.shape[-1])]
            term = multiply(-1, self.entry(labels, inner), self._log_softmax(gate, inner, x))
            return summed(inner[-1:], term)
        inner = [*at, self.position(labels, at, x.shape[-1])]
        return subtract(call("log", self._exponentials(x, inner, -1)), self.entry(x, inner))

    def _joined(self, gate: Gate) -> list[Piece]:
        pieces, start, axis = [], 0, gate.params["axis"]
        for part in gate.args:
            at = list(map(fresh, part.shape))
            place = tuple(i + start if k == axis else i for k, i in enumerate(at))
            pieces += [Piece(place, self.entry(part, at))] * bool(part.shape[axis])
            start += part.shape[axis]
        return pieces

    def _reshaped(self, gate: Gate) -> Piece:
        strides = refinement(gate.shape, gate.args[0].shape) or []
        counters = {inner: Counter(outer // inner) for outer, inner in itertools.pairwise(strides)}

        def indices(shape: tuple[int, ...]) -> tuple[Index, ...]:
            units = [int(np.prod(shape[axis + 1 :])) for axis in range(len(shape))]
            return tuple(
                Index(tuple((c, s // unit) for s, c in counters.items() if unit <= s < unit * n))
                for unit, n in zip(units, shape)
            )

        return Piece(indices(gate.shape), self.entry(gate.args[0], indices(gate.args[0].shape)))


STRUCTURED: dict[Op, Callable[..., Expr]] = {
    ops.SUM: Lifter._reduce,
    ops.MAX: Lifter._reduce,
    ops.MIN: Lifter._reduce,
    ops.CUMSUM: Lifter._cumsum,
    ops.EINSUM: Lifter._einsum,
    ops.RESHAPE: Lifter._squeeze,
    ops.BROADCAST: lambda lifter, gate, at, x, *, shape: lifter.entry(x, at),
    ops.TRANSPOSE: Lifter._transpose,
    ops.SLICE: Lifter._slice,
    ops.GATHER: Lifter._gather,
    kinds.PICK: Lifter._slice,
    kinds.SOFTMAX: Lifter._softmax,
    kinds.LOG_SOFTMAX: Lifter._log_softmax,
    kinds.LOGSUMEXP: Lifter._logsumexp,
    kinds.CROSS_ENTROPY: Lifter._cross_entropy,
}
