"""The primitives: for each, its NumPy meaning, its shape rule and its derivative.

The rest of NumPy is composed from these in ``numpy_api``.
"""

import math
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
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


def _elementwise(name: str, run: Any, *rules: Any, dtype: Any = None, save_for_backward: bool = False) -> Op:
    return Op(
        name,
        pooled(run, dtype) if isinstance(run, np.ufunc) else run,
        _broadcast if dtype is None else lambda *args: (_broadcast(*args)[0], dtype),
        _each(*rules) if rules else None,
        elementwise=True,
        save_for_backward=save_for_backward,
    )


def _smooth(name: str, run: Any, slope: Callable[[Value, Value], Value]) -> Op:
    """A function of one number, with ``slope(x, y)`` its derivative at ``x``, where its value is ``y``."""
    return _elementwise(name, run, lambda g, y, x: scale(g, slope(x, y)), save_for_backward=True)


# Arithmetic

ADD = _elementwise("add", np.add, lambda g, y, a, b: g, lambda g, y, a, b: g)
SUBTRACT = _elementwise("subtract", np.subtract, lambda g, y, a, b: g, lambda g, y, a, b: NEGATIVE(g))
NEGATIVE: Op = _elementwise("negative", np.negative, lambda g, y, x: NEGATIVE(g))
MULTIPLY = _elementwise(
    "multiply", np.multiply, lambda g, y, a, b: scale(g, b), lambda g, y, a, b: scale(g, a)
)
DIVIDE = _elementwise(
    "divide", np.divide, lambda g, y, a, b: scale(g, 1 / b), lambda g, y, a, b: scale(g, y * (-1 / b))
)
SCALE: Op = _elementwise(
    "scale",
    numerics.scale,
    lambda g, y, a, slope: scale(g, slope),
    lambda g, y, a, slope: scale(np.where((a == 0) & ~np.isfinite(g), 0, g), a),
)
FLOOR_DIVIDE = _elementwise("floor_divide", np.floor_divide, None, None)
REMAINDER = _elementwise(
    "remainder", np.remainder, lambda g, y, a, b: g, lambda g, y, a, b: scale(g, -(a // b))
)
POWER = _elementwise(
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


WHOLE_POWER = _elementwise("whole_power", numerics.whole_power, _vjp_whole_power)  # n from -1 to 3

# Functions of one number

EXP = _smooth("exp", np.exp, lambda x, y: y)
EXPM1 = _smooth("expm1", np.expm1, lambda x, y: np.exp(x))
LOG = _smooth("log", np.log, lambda x, y: 1 / x)
LOG1P = _smooth("log1p", np.log1p, lambda x, y: 1 / (1 + x))
SQRT = _smooth("sqrt", np.sqrt, lambda x, y: 0.5 / y)
SIN = _smooth("sin", np.sin, lambda x, y: np.cos(x))
COS = _smooth("cos", np.cos, lambda x, y: -np.sin(x))
TAN = _smooth("tan", np.tan, lambda x, y: 1 + y**2)
ARCTAN = _smooth("arctan", np.arctan, lambda x, y: 1 / (1 + x**2))
SINH = _smooth("sinh", np.sinh, lambda x, y: np.cosh(x))
COSH = _smooth("cosh", np.cosh, lambda x, y: np.sinh(x))
TANH = _smooth("tanh", np.tanh, lambda x, y: 1 - y**2)
SIGMOID = _smooth("sigmoid", numerics.sigmoid, lambda x, y: y * (1 - y))
SOFTPLUS = _smooth(
    "softplus", lambda x: np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x))), lambda x, y: SIGMOID(x)
)
ABS = _elementwise("abs", np.absolute, lambda g, y, x: np.where(x == 0, 0, scale(g, np.sign(x))))
RELU = _elementwise("relu", lambda x: np.maximum(x, x.dtype.type(0)), lambda g, y, x: np.where(y <= 0, 0, g))
SIGN = _elementwise("sign", np.sign, None)
FLOOR = _elementwise("floor", np.floor, None)


def _vjp_logaddexp(g: Value, a: Value, b: Value) -> Value:
    return np.where(a == -np.inf, 0, scale(g, SIGMOID(a - b)))


LOGADDEXP = _elementwise(
    "logaddexp",
    np.logaddexp,
    lambda g, y, a, b: _vjp_logaddexp(g, a, b),
    lambda g, y, a, b: _vjp_logaddexp(g, b, a),
    save_for_backward=True,
)

# Choices and logic


def _share(g: Value, loses: Value, ties: Value) -> Value:
    return np.where(loses, 0, np.where(ties, 0.5 * g, g))


MAXIMUM = _elementwise(
    "maximum",
    np.maximum,
    lambda g, y, a, b: _share(g, a < b, a == b),
    lambda g, y, a, b: _share(g, b < a, a == b),
)
MINIMUM = _elementwise(
    "minimum",
    np.minimum,
    lambda g, y, a, b: _share(g, b < a, a == b),
    lambda g, y, a, b: _share(g, a < b, a == b),
)
WHERE = _elementwise(
    "where",
    numerics.where,
    None,
    lambda g, y, c, a, b: np.where(c, g, 0),
    lambda g, y, c, a, b: np.where(c, 0, g),
)
LESS = _elementwise("less", np.less, dtype=BOOL)
LESS_EQUAL = _elementwise("less_equal", np.less_equal, dtype=BOOL)
EQUAL = _elementwise("equal", np.equal, dtype=BOOL)
NOT_EQUAL = _elementwise("not_equal", np.not_equal, dtype=BOOL)
AND = _elementwise("and", np.bitwise_and)
OR = _elementwise("or", np.bitwise_or)
XOR = _elementwise("xor", np.bitwise_xor)
NOT = _elementwise("not", np.invert)
STOP_GRADIENT = _elementwise("stop_gradient", lambda x: x.copy())
CHECK_INDEX = _elementwise(
    "check_index", numerics.checked_index
)  # gives indices from 0 to size - 1, or raises
CHECK = Op(  # x, if all of `ok` (shaped like x) is true; `error` is an exception's class and message
    "check",
    numerics.check,
    lambda ok, x, *, error: _broadcast(ok, x),
    _each(None, lambda g, *_, error: g),
    True,
)
CAST: Op = Op(
    "cast",
    lambda x, *, dtype: x.astype(dtype),
    lambda x, *, dtype: (x.shape, dtype),
    _each(lambda g, y, x, *, dtype: CAST(g, dtype=x.dtype)),
    elementwise=True,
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

# Linear algebra, on stacks of matrices with equal leading shapes

_transposed = partial(np.swapaxes, axis1=-1, axis2=-2)


def _stack_axes(out: Any, *args: Any) -> tuple[list[Labels], Labels]:
    stack = len(args[0].shape) - 2
    return [[*range(stack), None, None]] * len(args), _without(out, range(stack, stack + 2))


SOLVE: Op = Op(
    "linalg.solve",
    np.linalg.solve,
    lambda a, b: (b.shape, b.dtype),
    _each(
        lambda g, y, a, b: -SOLVE(_transposed(a), g) @ _transposed(y),
        lambda g, y, a, b: SOLVE(_transposed(a), g),
    ),
    save_for_backward=True,
    axes=_stack_axes,
)
INV = Op(
    "linalg.inv",
    np.linalg.inv,
    lambda a: (a.shape, a.dtype),
    _each(lambda g, y, a: -_transposed(y) @ g @ _transposed(y)),
    save_for_backward=True,
    axes=_stack_axes,
)
LOGDET = Op(
    "linalg.slogdet",
    lambda a: np.linalg.slogdet(a)[1],
    lambda a: (a.shape[:-2], a.dtype),
    _each(lambda g, y, a: g[..., None, None] * _transposed(INV(a))),
    save_for_backward=True,
    axes=_stack_axes,
)
DET_SIGN = Op(
    "linalg.slogdet",
    lambda a: np.linalg.slogdet(a)[0],
    lambda a: (a.shape[:-2], a.dtype),
    save_for_backward=True,
    axes=_stack_axes,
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
