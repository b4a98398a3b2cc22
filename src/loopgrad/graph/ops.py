"""The primitives: for each, its NumPy meaning, its shape rule and its derivative.

The rest of NumPy is composed from these in ``numpy_api``.
"""

import math
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from loopgrad.graph import numerics
from loopgrad.graph.core import Labels, Op, Shape, Value, broadcast_labels
from loopgrad.graph.numerics import Index, labels, pooled

BOOL, INT = np.dtype(bool), np.dtype(np.int64)


class Piece(NamedTuple):
    """A cotangent that is zero outside ``index``. The pieces of one array are put together once."""

    where: Index
    g: Value


def zeros(shape: Shape, dtype: np.dtype) -> np.ndarray:
    """Zeros that take no memory."""
    return np.ndarray(shape, dtype, bytes(dtype.itemsize), strides=(0,) * len(shape))


def scale(g: Value, slope: Any) -> Value:
    """``g * slope``, except 0 where ``g`` is 0 and the slope is not finite."""
    return SCALE(g, g.dtype.type(slope) if type(slope) in (int, float) else slope)


def _broadcast(*args: Any, **params: Any) -> tuple[Shape, np.dtype]:
    shape = args[0].shape
    for arg in args:
        if arg.shape != shape:
            shape = _common_shape(shape, arg.shape)
    return shape, arg.dtype


_common_shape = lru_cache(1024)(np.broadcast_shapes)


def _each(*rules: Callable[..., Any] | None) -> Callable[..., Any]:
    """A derivative from one rule for each argument: ``rule(g, out, *args, **params)``."""
    return lambda i, *args, **params: rules[i] and rules[i](*args, **params)


def _without(x: Any, axes: Iterable[int]) -> Labels:
    gone = set(axes)
    return [None if i in gone else i for i in range(len(x.shape))]


def _mixes(which: Callable[..., Iterable[int]]) -> Callable[..., Any]:
    """The axis labels of an operation that leaves alone all axes but ``which(**params)``."""

    def axes(out: Any, *args: Any, **params: Any) -> tuple[list[Labels], Labels]:
        kept = _without(out, which(**params))
        return [kept] * len(args), kept

    return axes


def _cut_axes(*indices: Index) -> list[int]:
    return [i for index in indices for i, part in enumerate(index) if part is not None]


UFUNCS: dict[np.ufunc, Op] = {}
"""The operation behind each NumPy ufunc that is one. Making the record enters it here."""


def elementwise(name: str, run: Any, *rules: Any, dtype: Any = None, **fields: Any) -> Op:
    """An operation on single numbers, with ``rule(g, out, *args)`` the cotangent of each argument."""
    op = Op(
        name,
        pooled(run, dtype) if isinstance(run, np.ufunc) else run,
        _broadcast if dtype is None else lambda *args: (_broadcast(*args)[0], dtype),
        _each(*rules) if rules else None,
        elementwise=True,
        **fields,
    )
    if isinstance(run, np.ufunc):
        UFUNCS[run] = op
    return op


def smooth(name: str, run: Any, *slopes: Callable[..., Value], decompose: Any = None) -> Op:
    """A function with ``slope(*args, y)`` its derivative for each argument, where its value is ``y``."""
    rules = [
        lambda g, y, *args, slope=slope, **params: scale(g, slope(*args, y, **params)) for slope in slopes
    ]
    return elementwise(name, run, *rules, save_for_backward=True, decompose=decompose)


# Arithmetic

ADD = elementwise("add", np.add, lambda g, y, a, b: g, lambda g, y, a, b: g)
SUBTRACT = elementwise("subtract", np.subtract, lambda g, y, a, b: g, lambda g, y, a, b: NEGATIVE(g))
NEGATIVE: Op = elementwise("negative", np.negative, lambda g, y, x: NEGATIVE(g))
MULTIPLY = elementwise(
    "multiply", np.multiply, lambda g, y, a, b: scale(g, b), lambda g, y, a, b: scale(g, a)
)
DIVIDE = elementwise(
    "divide", np.divide, lambda g, y, a, b: scale(g, 1 / b), lambda g, y, a, b: scale(g, y * (-1 / b))
)


def _vjp_scale(g: Value, y: Value, a: Value, slope: Value) -> Value:
    return scale(np.where((a == 0) & ~np.isfinite(g), 0, g), a)


SCALE: Op = elementwise(
    "scale",
    numerics.scale,
    lambda g, y, a, slope: scale(g, slope),
    _vjp_scale,
    decompose=lambda g, slope: np.where(g == 0, g, g * slope),
)
FLOOR_DIVIDE = elementwise("floor_divide", np.floor_divide, None, None)
REMAINDER = elementwise(
    "remainder", np.remainder, lambda g, y, a, b: g, lambda g, y, a, b: scale(g, -(a // b))
)
POWER = elementwise(
    "power",
    np.power,
    lambda g, y, a, b: scale(g, b * a ** np.where((a == 0) & (b == 0), 1, b - 1)),
    lambda g, y, a, b: scale(g, y * np.log(np.where(a == 0, 1, a))),
    save_for_backward=True,
)


def _vjp_whole_power(g: Value, y: Value, x: Value, *, n: int) -> Value:
    if n in (0, 1):
        return g if n else None
    return scale(g, -(y * y)) if n == -1 else scale(scale(g, n), x if n == 2 else x * x)


def _multiplied_out(x: Value, *, n: int) -> Value:
    if n < 1:
        return 1 / x if n else np.where(x == x, x.dtype.type(1), x.dtype.type(1))
    return x.copy() if n == 1 else MULTIPLY(_multiplied_out(x, n=n - 1), x)


WHOLE_POWER = elementwise(  # n from -1 to 3
    "whole_power", numerics.whole_power, _vjp_whole_power, decompose=_multiplied_out
)

# Functions of one number. Those that the compiler has no instructions for are in ``mathematics``.


def _expm1(x: Value) -> Value:
    return np.where(abs(x) < 1, np.tanh(x / 2) * (np.exp(x) + 1), np.exp(x) - 1)


def _log1p(x: Value) -> Value:
    u = 1 + x  # the quotient makes up for what this rounding lost
    return np.where((u == 1) | (u == np.inf), x, np.log(u) * (x / (u - 1)))


def _logarithm(name: str, run: np.ufunc, base: int) -> Op:
    def decompose(x: Value) -> Value:
        y = np.log(x) / math.log(base)
        return np.where(base ** np.rint(y) == x, np.rint(y), y)

    return smooth(name, run, lambda x, y: 1 / math.log(base) / x, decompose=decompose)


def _sigmoid(x: Value) -> Value:
    small = np.exp(-abs(x))
    return np.where(x < 0, small, 1) / (1 + small)


def _softplus(x: Value) -> Value:
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


EXP = smooth("exp", np.exp, lambda x, y: y)
EXPM1 = smooth("expm1", np.expm1, lambda x, y: np.exp(x), decompose=_expm1)
LOG = smooth("log", np.log, lambda x, y: 1 / x)
LOG1P = smooth("log1p", np.log1p, lambda x, y: 1 / (1 + x), decompose=_log1p)
LOG2 = _logarithm("log2", np.log2, 2)
LOG10 = _logarithm("log10", np.log10, 10)
SQRT = smooth("sqrt", np.sqrt, lambda x, y: 0.5 / y)
SIN = smooth("sin", np.sin, lambda x, y: np.cos(x))
COS = smooth("cos", np.cos, lambda x, y: -np.sin(x))
TAN = smooth("tan", np.tan, lambda x, y: 1 + y**2, decompose=lambda x: np.sin(x) / np.cos(x))
ARCTAN = smooth("arctan", np.arctan, lambda x, y: 1 / (1 + x**2))
SINH = smooth("sinh", np.sinh, lambda x, y: np.cosh(x), decompose=lambda x: (EXPM1(x) - EXPM1(-x)) / 2)
COSH = smooth("cosh", np.cosh, lambda x, y: np.sinh(x), decompose=lambda x: (EXP(x) + EXP(-x)) / 2)
TANH = smooth("tanh", np.tanh, lambda x, y: 1 - y**2)
SIGMOID = smooth("sigmoid", numerics.sigmoid, lambda x, y: y * (1 - y), decompose=_sigmoid)
SOFTPLUS = smooth("softplus", _softplus, lambda x, y: SIGMOID(x), decompose=_softplus)
ABS = elementwise("abs", np.absolute, lambda g, y, x: KINK(g, np.sign(x), x))
RELU = elementwise(
    "relu",
    lambda x: np.maximum(x, x.dtype.type(0)),
    lambda g, y, x: np.where(y <= 0, 0, g),
    decompose=lambda x: np.maximum(x, 0),
)
SIGN = elementwise("sign", np.sign, None)
FLOOR = elementwise("floor", np.floor, None)


def _vjp_logaddexp(g: Value, a: Value, b: Value) -> Value:
    return np.where(a == -np.inf, 0, scale(g, SIGMOID(a - b)))


LOGADDEXP = elementwise(
    "logaddexp",
    np.logaddexp,
    lambda g, y, a, b: _vjp_logaddexp(g, a, b),
    lambda g, y, a, b: _vjp_logaddexp(g, b, a),
    save_for_backward=True,
    decompose=lambda a, b: np.where(a == b, a + math.log(2), np.maximum(a, b) + LOG1P(EXP(-abs(a - b)))),
)

# Choices and logic


def _share(g: Value, loses: Value, ties: Value) -> Value:
    return np.where(loses, 0, np.where(ties, 0.5 * g, g))


MAXIMUM = elementwise(
    "maximum",
    np.maximum,
    lambda g, y, a, b: _share(g, a < b, a == b),
    lambda g, y, a, b: _share(g, b < a, a == b),
)
MINIMUM = elementwise(
    "minimum",
    np.minimum,
    lambda g, y, a, b: _share(g, b < a, a == b),
    lambda g, y, a, b: _share(g, a < b, a == b),
)
WHERE = elementwise(
    "where",
    numerics.where,
    None,
    lambda g, y, c, a, b: np.where(c, g, 0),
    lambda g, y, c, a, b: np.where(c, 0, g),
)
LESS = elementwise("less", np.less, dtype=BOOL)
LESS_EQUAL = elementwise("less_equal", np.less_equal, dtype=BOOL)
EQUAL = elementwise("equal", np.equal, dtype=BOOL)
NOT_EQUAL = elementwise("not_equal", np.not_equal, dtype=BOOL, decompose=lambda a, b: ~EQUAL(a, b))
AND = elementwise("and", np.bitwise_and)
OR = elementwise("or", np.bitwise_or)
XOR = elementwise("xor", np.bitwise_xor)
NOT = elementwise("not", np.invert)


def _shift(by: Op, x: Value, n: Value) -> Value:
    """In two halves, so that each power of two fits the type."""
    n = np.where((n >= 0) & (n < 8 * n.dtype.itemsize), n, 8 * n.dtype.itemsize)
    return by(by(x, 2 ** (n // 2)), 2 ** (n - n // 2))


LEFT_SHIFT = elementwise("left_shift", np.left_shift, decompose=partial(_shift, MULTIPLY))
RIGHT_SHIFT = elementwise("right_shift", np.right_shift, decompose=partial(_shift, FLOOR_DIVIDE))
PATCH = elementwise(  # where(c, a, b), with the derivative of b everywhere
    "patch", numerics.where, None, None, lambda g, *_: g, decompose=WHERE
)


def _at_tip(g: Value, slope: Value, length: Value) -> Value:
    return np.where((length == 0) & (g == g), 0, SCALE(g, slope))


# `g * slope` for a norm, whose slope is 0 / 0 where its `length` is 0. The gradient there is 0, but its own
# derivative must stay NaN: as 0, it would make the Hessian of a smooth function of the norm 0 too.
TIP = elementwise(
    "tip",
    _at_tip,
    lambda g, y, a, slope, length: scale(g, slope),
    lambda g, y, a, slope, length: _vjp_scale(g, y, a, slope),
    None,
    decompose=_at_tip,
)
# The same for `abs`, whose second derivative stays 0 unless `g` moves too, as in cos(abs(x)).
KINK: Op = elementwise(
    "kink",
    _at_tip,
    lambda g, y, a, sign, x: scale(g, np.where(x == 0, np.nan, sign)),
    None,
    None,
    decompose=_at_tip,
)
STOP_GRADIENT = elementwise("stop_gradient", lambda x: x.copy())
CHECK_INDEX = elementwise(
    "check_index", numerics.checked_index
)  # gives indices from 0 to size - 1, or raises
CHECK = Op(  # x, if all of `ok` (shaped like x) is true; `error` is an exception's class and message
    "check",
    numerics.check,
    lambda ok, x, *, error: _broadcast(ok, x),
    _each(None, lambda g, *_, error: g),
    True,
)


def _vjp_cast(g: Value, y: Value, x: Value, *, dtype: np.dtype) -> Value:
    g = REAL(g) if dtype.kind == "c" != x.dtype.kind else g
    return g if g.dtype == x.dtype else CAST(g, dtype=x.dtype)


CAST: Op = Op(
    "cast",
    lambda x, *, dtype: x.astype(dtype),
    lambda x, *, dtype: (x.shape, dtype),
    _each(_vjp_cast),
    elementwise=True,
)

# Complex numbers. A cotangent is that of the real part plus i times that of the imaginary part, as in
# PyTorch. The backward pass therefore gives every other rule conjugate values.


def _part(name: str, rule: Callable[..., Value]) -> Op:
    return Op(name, attrgetter(name), lambda z: (z.shape, np.finfo(z.dtype).dtype), _each(rule), True)


REAL: Op = _part("real", lambda g, y, z: CAST(g, dtype=z.dtype))
IMAG: Op = _part("imag", lambda g, y, z: COMPLEX(zeros(g.shape, g.dtype), g))
CONJ: Op = elementwise("conj", np.conjugate, lambda g, y, z: CONJ(g))
COMPLEX: Op = Op(  # of two parts with one shape
    "complex",
    numerics.from_parts,
    lambda re, im: (re.shape, np.promote_types(re.dtype, np.complex64)),
    _each(lambda g, *_: REAL(g), lambda g, *_: IMAG(g)),
    True,
)

# Reductions. They keep the reduced axes, with size 1.


def _reduction(name: str, ufunc: np.ufunc, rule: Callable[..., Value]) -> Op:
    def labelled(out: Any, x: Any, *, axes: Shape) -> tuple[list[Labels], Labels]:
        return [_without(x, () if ufunc is np.add else axes)], _without(out, axes)

    return Op(
        name,
        partial(numerics.reduce, ufunc),
        lambda x, *, axes: (tuple(1 if i in axes else n for i, n in enumerate(x.shape)), x.dtype),
        _each(rule),
        save_for_backward=True,
        axes=labelled,
    )


def _vjp_extreme(g: Value, y: Value, x: Value, *, axes: Shape) -> Value:
    wins = (x == y) | (x != x)
    return np.where(wins, g / SUM(wins.astype(x.dtype), axes=axes), 0)


SUM: Op = _reduction("sum", np.add, lambda g, y, x, *, axes: BROADCAST(g, shape=x.shape))
MAX = _reduction("max", np.maximum, _vjp_extreme)
MIN = _reduction("min", np.minimum, _vjp_extreme)
CUMSUM: Op = Op(
    "cumsum",
    lambda x, *, axis: np.cumsum(x, axis, x.dtype),
    lambda x, *, axis: (x.shape, x.dtype),
    _each(lambda g, y, x, *, axis: np.flip(CUMSUM(np.flip(g, axis), axis=axis), axis)),
    save_for_backward=True,
    axes=_mixes(lambda axis: [axis]),
)

# Products. No label repeats within an operand, and each is in at least two of the operands and the result.
# In a derivative, `guard` lists the operands that are cotangents: their zeros add 0 whatever they multiply.


def _infer_einsum(a: Any, b: Any, *, spec: str, guard: Shape = ()) -> tuple[Shape, np.dtype]:
    left, right, out = labels(spec)
    return tuple(map(dict(zip(left + right, a.shape + b.shape)).__getitem__, out)), a.dtype


def _vjp_einsum(i: int, g: Value, y: Value, a: Value, b: Value, *, spec: str, guard: Shape = ()) -> Value:
    guard = (0, 1) if 1 - i in guard else (i,)
    if i == 0:
        return EINSUM(g, b, spec="{2},{1}->{0}".format(*labels(spec)), guard=guard)
    return EINSUM(a, g, spec="{0},{2}->{1}".format(*labels(spec)), guard=guard)


EINSUM: Op = Op(
    "einsum",
    numerics.einsum,
    _infer_einsum,
    _vjp_einsum,
    save_for_backward=True,
    axes=lambda out, a, b, *, spec, guard=(): (list(labels(spec)[:2]), labels(spec)[2]),
)

# Rearrangements


def _given_shape(x: Any, *others: Any, shape: Shape, **params: Any) -> tuple[Shape, np.dtype]:
    return shape, x.dtype


def _reshape_axes(out: Any, x: Any, *, shape: Shape) -> tuple[list[Labels], Labels]:
    old, new = ([(math.prod(s[:i]), n) for i, n in enumerate(s)] for s in (x.shape, shape))
    return [[key if key in new else None for key in old]], [key if key in old else None for key in new]


RESHAPE: Op = Op(
    "reshape",
    lambda x, *, shape: x.reshape(shape),
    _given_shape,
    _each(lambda g, y, x, *, shape: RESHAPE(g, shape=x.shape)),
    view=True,
    axes=_reshape_axes,
)
BROADCAST: Op = Op(
    "broadcast",
    numerics.broadcast,
    _given_shape,
    _each(lambda g, y, x, *, shape: g),
    view=True,
    axes=broadcast_labels,
)
TRANSPOSE: Op = Op(
    "transpose",
    lambda x, *, axes: x.transpose(axes),
    lambda x, *, axes: (tuple(x.shape[i] for i in axes), x.dtype),
    _each(lambda g, y, x, *, axes: TRANSPOSE(g, axes=tuple(map(axes.index, range(len(axes)))))),
    view=True,
    axes=lambda out, x, *, axes: ([range(len(axes))], axes),
)
SLICE = Op(
    "slice",
    lambda x, *, index: x[numerics.as_slices(index)],
    lambda x, *, index: (tuple(n if r is None else len(r) for n, r in zip(x.shape, index)), x.dtype),
    _each(lambda g, y, x, *, index: Piece(index, g)),
    view=True,
    axes=_mixes(lambda index: _cut_axes(index)),
)
PLACE = Op(  # zeros, with each argument added into its own slice
    "place",
    numerics.place,
    _given_shape,
    lambda i, g, y, *pieces, shape, indices: SLICE(g, index=indices[i]),
    axes=_mixes(lambda shape, indices: _cut_axes(*indices)),
)


def along(axis: int, ndim: int, part: range) -> Index:
    return (None,) * axis + (part,) + (None,) * (ndim - axis - 1)


def _vjp_concatenate(i: int, g: Value, y: Value, *parts: Value, axis: int) -> Value:
    start = sum(part.shape[axis] for part in parts[:i])
    return SLICE(g, index=along(axis, len(g.shape), range(start, start + parts[i].shape[axis])))


def _infer_concatenate(*parts: Any, axis: int) -> tuple[Shape, np.dtype]:
    shape = parts[0].shape
    return (*shape[:axis], sum(part.shape[axis] for part in parts), *shape[axis + 1 :]), parts[0].dtype


CONCATENATE = Op(
    "concatenate",
    numerics.concatenate,
    _infer_concatenate,
    _vjp_concatenate,
    axes=_mixes(lambda axis: [axis]),
)

# Look-ups: out[b..., k..., r...] = x[b..., ids[b..., k...], r...], with `batch` axes b.
# The ids come from CHECK_INDEX.


def _gather_axes(found: Any, table: Any, ids: Any, *, batch: int) -> tuple[list[Labels], Labels]:
    plain, k = range(len(found.shape)), len(ids.shape)
    return [[*plain[:batch], None, *plain[k:]], plain[:k]], plain


def _scatter_axes(table: Any, x: Any, ids: Any, *, batch: int, shape: Shape) -> tuple[list[Labels], Labels]:
    (in_table, in_ids), in_x = _gather_axes(x, table, ids, batch=batch)
    return [in_x, in_ids], in_table


GATHER: Op = Op(
    "gather",
    numerics.gather,
    lambda x, ids, *, batch: (ids.shape + x.shape[batch + 1 :], x.dtype),
    _each(lambda g, y, x, ids, *, batch: SCATTER(g, ids, batch=batch, shape=x.shape), None),
    axes=_gather_axes,
)
SCATTER: Op = Op(
    "scatter",
    numerics.scatter,
    _given_shape,
    _each(lambda g, y, x, ids, *, batch, shape: GATHER(g, ids, batch=batch), None),
    axes=_scatter_axes,
)


def _update_axes(out: Any, x: Any, ids: Any, new: Any, *, batch: int) -> tuple[list[Labels], Labels]:
    table = _without(out, [batch])
    in_ids = [*table[:batch], *[None] * (len(ids.shape) - batch)]
    return [table, in_ids, [*in_ids, *table[batch + 1 :]]], table


def _trailing(x: Value, ndim: int) -> Value:
    return x.reshape(x.shape + (1,) * (ndim - len(x.shape)))


def _vjp_update(i: int, g: Value, y: Value, x: Value, ids: Value, new: Value, *, batch: int) -> Value:
    if i < 2:
        return None if i else UPDATE(g, ids, zeros(new.shape, new.dtype), batch=batch)
    found = GATHER(g, ids, batch=batch)
    if len(ids.shape) == batch:
        return found
    turns = np.broadcast_to(np.arange(ids.shape[-1]), ids.shape)
    last = GATHER(UPDATE(zeros(x.shape[: batch + 1], INT), ids, turns, batch=batch), ids, batch=batch)
    return np.where(_trailing(last == turns, len(new.shape)), found, 0)


def _update_by_choice(x: Value, ids: Value, new: Value, *, batch: int) -> Value:
    if min(x.shape[batch], math.prod(ids.shape[batch:])) > 256:  # each id is compared with each place
        return None
    hits = ids[..., None] == np.arange(x.shape[batch])
    if ids.ndim == batch:
        return np.where(_trailing(hits, x.ndim), np.expand_dims(new, batch), x)
    last = np.where(hits, np.arange(ids.shape[-1])[:, None], -1).max(-2)
    return np.where(_trailing(last >= 0, x.ndim), GATHER(new, np.maximum(last, 0), batch=batch), x)


UPDATE: Op = (
    Op(  # x with `new` where GATHER would look. There is at most one axis k, and its last entry wins.
        "update",
        numerics.update,
        lambda x, ids, new, *, batch: (x.shape, x.dtype),
        _vjp_update,
        axes=_update_axes,
        decompose=_update_by_choice,
    )
)

LINEAR = {
    *(ADD, SUBTRACT, NEGATIVE, WHERE, PATCH, STOP_GRADIENT, CHECK, CAST, SUM, CUMSUM),
    *(RESHAPE, BROADCAST, TRANSPOSE, SLICE, PLACE, CONCATENATE, GATHER, SCATTER, UPDATE),
}
"""The operations that treat real and imaginary parts alike and apart."""
