"""The handlers of NumPy's ufuncs, and of its other functions that work entry by entry.

A ufunc is either a primitive (``ops.UFUNCS``) or composed from primitives here (``_COMPOSED``). Either way
``_with_promotion`` wraps it, so that the function that computes gets arguments of one dtype.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import lru_cache, partial, reduce
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from loopgrad.graph import mathematics, ops, special
from loopgrad.graph.core import Node, Value
from loopgrad.graph.numpy_api.operands import (
    cast,
    handles,
    operand,
    promoted,
    promotion_type,
    real_only,
    refuse_foreign_array,
    reshaped,
    weak_operand,
)
from loopgrad.graph.numpy_api.reductions import NORM
from loopgrad.graph.source import not_for_complex, tracing_error
from loopgrad.graph.tracer import HANDLERS, Tracer
from loopgrad.graph.types import Array

_COMPARISONS = (np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal)
_TAKE_COMPLEX = {
    *(np.add, np.subtract, np.multiply, np.divide, np.negative, np.positive, np.conjugate, np.absolute),
    *(np.power, np.float_power, np.square, np.reciprocal, np.sqrt, np.exp, np.expm1, np.log),
    *(np.sin, np.cos, np.sinh, np.cosh, np.tanh, np.equal, np.not_equal, np.isnan, np.isinf, np.isfinite),
}


def _with_promotion(ufunc: np.ufunc, compute: Callable[..., Array]) -> Callable[..., Array]:
    """The handler of ``ufunc``. It casts the arguments to the dtype in which NumPy would work, and calls
    ``compute``.
    """

    @lru_cache(None, typed=True)  # since np.dtype(float) == float
    def resolve(*kinds: np.dtype | type) -> tuple[np.dtype, ...]:
        """The dtype to cast each argument to, given their dtypes, or their classes for Python numbers."""
        types = ufunc.resolve_dtypes((*kinds, *[None] * ufunc.nout))[: ufunc.nin]
        if any(dtype.kind == "O" for dtype in types):  # NumPy compares two Python integers as objects
            return (ops.INT,) * len(types)
        if types[0].kind in "iu" and types[0].itemsize < 8 and ufunc in _COMPARISONS:
            return (ops.INT,) * len(types)  # a Python integer need not fit the array's type
        return (np.result_type(*types),) * len(types)

    def handler(*args: object) -> Array:
        operands = [weak_operand(refuse_foreign_array(x)) for x in args]
        if ufunc not in _TAKE_COMPLEX and any(map(np.iscomplexobj, operands)):
            raise not_for_complex()
        return compute(*map(cast, operands, resolve(*map(promotion_type, operands))))

    def unary(x: Tracer) -> Array:
        """A fast path that skips type promotion for a float in which the ufunc works as it is."""
        return compute(x) if x.dtype.char in native_floats else handler(x)

    def binary(a: Any, b: Any) -> Array:
        """A fast path for floats of one dtype, which most calls are. Tracing is much of a small scan's
        time."""
        x, other = (a, b) if type(a) is Tracer else (b, a)
        if x.dtype.char in native_floats and not x.weak:
            kind = type(other)
            if kind is float or kind is int:
                return compute(a, x.dtype.type(b)) if x is a else compute(x.dtype.type(a), b)
            if (kind is Tracer or kind is np.ndarray or kind is x.dtype.type) and other.dtype is x.dtype:
                return compute(a, b)
        return handler(a, b)

    # The codes of the float dtypes in which the ufunc works without a cast.
    native_floats = {
        char for char in "efdg" if any(types.startswith(char * ufunc.nin) for types in ufunc.types)
    }
    return unary if ufunc.nin == 1 else binary


def _square(x: Array) -> Array:
    """``x**2``. If ``x`` is an absolute value, a norm or a root, the square is taken of what went into it.

    Those functions have no slope at 0, but their squares are smooth. Writing ``norm(v)**2`` as ``sum(v**2)``
    gives it its true first and second derivatives there. ``show`` is left the user's own formula.
    """
    if type(x) is Tracer and x.interpreter.open and x.interpreter.watcher is None:
        node = x.node.args[0] if x.node.op is ops.RESHAPE else x.node
        if node.op is ops.ABS and node.args[0].dtype == x.dtype:
            return reshaped(_square(_argument(x, node, 0)), x.shape)
        if node.op is ops.UFUNCS[np.hypot] and x.dtype != np.float16:
            return reshaped(_square(_argument(x, node, 0)) + _square(_argument(x, node, 1)), x.shape)
        if node.op is ops.SQRT and x.dtype.kind == "f":  # the value stays NaN for a negative argument
            return ops.PATCH(np.True_, ops.WHOLE_POWER(x, n=2), reshaped(_argument(x, node, 0), x.shape))
        if node.op is NORM and node.params["ord"] == 2 and node.args[0].dtype == x.dtype != np.float16:
            total = ops.SUM(_square(_argument(x, node, 0)), axes=node.params["axes"])
            return reshaped(total / node.params["count"], x.shape)
    return ops.WHOLE_POWER(x, n=2)


def _argument(x: Tracer, node: Node, i: int) -> Value:
    """Argument ``i`` of a node, as a traced value of the interpreter that ``x`` belongs to.

    ``_square`` uses it to get at what went into an ``abs``, a norm or a root, and to square that instead.
    """
    return Tracer(x.interpreter, node.args[i])


def _multiply(a: Array, b: Array) -> Array:
    """``a * b``. A float times itself goes to ``_square``, which keeps ``abs(x) * abs(x)`` smooth at 0."""
    return _square(a) if a is b and a.dtype.kind == "f" else ops.MULTIPLY(a, b)


def _power(a: Array, b: Array) -> Array:
    """``a**b``, with cheaper primitives for the exponents -1, 0, 0.5, 1, 2 and 3."""
    if type(b) is not Tracer and not b.shape:
        if b in (0, 1, 2, 3) or (b == -1 and a.dtype.kind in "fc"):
            return _square(a) if b == 2 else ops.WHOLE_POWER(a, n=int(b.real))
        if b == 0.5:
            return ops.SQRT(a)
    return ops.POWER(a, b)


def _ignoring_nan(choose: Callable[..., Array]) -> Callable[..., Array]:
    """``choose`` as a function that takes the other argument where one is NaN, as ``fmax`` does."""
    return lambda a, b: np.where(b != b, a, np.where(a != a, b, choose(a, b)))


def _fmod(a: Array, b: Array) -> Array:
    """The remainder with the sign of ``a``, where ``%`` gives that of ``b``."""
    if a.dtype.kind != "f":  # nothing may be negated here, since the lowest integer has no opposite
        rest = a % b
        return np.where((rest != 0) & ((a < 0) != (b < 0)), rest - b, rest)
    is_negative = mathematics.is_negative(a)
    rest = np.where(is_negative, -a, a) % abs(b)
    return np.where(is_negative, -rest, rest)


def _as_bool(x: Array) -> Array:
    return cast(x, ops.BOOL)


def duplicate(x: Array) -> Array:
    """The same value as a new array, for handlers such as ``np.positive`` that change no entry.

    Returning ``x`` itself would let a later write into the result change ``x`` too. No node is recorded.
    """
    return x.duplicate() if type(x) is Tracer else x.copy()


_COMPOSED: dict[np.ufunc, Callable[..., Value]] = {
    np.multiply: _multiply,
    np.power: _power,
    np.float_power: _power,
    np.square: _square,
    np.positive: duplicate,
    np.reciprocal: lambda x: ops.WHOLE_POWER(x, n=-1) if x.dtype.kind in "fc" else (1 / x).astype(x.dtype),
    np.divmod: lambda a, b: (a // b, a % b),
    np.fmod: _fmod,
    np.fabs: ops.ABS,
    np.absolute: lambda x: np.hypot(x.real, x.imag) if x.dtype.kind == "c" else ops.ABS(x),
    np.conjugate: lambda x: ops.CONJ(x) if x.dtype.kind == "c" else duplicate(x),
    np.fmax: _ignoring_nan(ops.MAXIMUM),
    np.fmin: _ignoring_nan(ops.MINIMUM),
    np.heaviside: lambda x, h: np.where(x == 0, h, np.maximum(np.sign(x), 0)),
    np.copysign: lambda a, b: np.where(mathematics.is_negative(b), -abs(a), abs(a)),
    np.radians: np.deg2rad,
    np.degrees: np.rad2deg,
    np.greater: lambda a, b: ops.LESS(b, a),
    np.greater_equal: lambda a, b: ops.LESS_EQUAL(b, a),
    np.isnan: lambda x: ops.NOT_EQUAL(x, x),
    np.isinf: lambda x: abs(x) == np.inf,
    np.isfinite: lambda x: abs(x) < np.inf if x.dtype.kind != "c" else x - x == 0,
    np.logical_and: lambda a, b: ops.AND(_as_bool(a), _as_bool(b)),
    np.logical_or: lambda a, b: ops.OR(_as_bool(a), _as_bool(b)),
    np.logical_xor: lambda a, b: ops.XOR(_as_bool(a), _as_bool(b)),
    np.logical_not: lambda x: ops.NOT(_as_bool(x)),
}
HANDLERS.update(
    {ufunc: _with_promotion(ufunc, compute) for ufunc, compute in (ops.UFUNCS | _COMPOSED).items()}
)
# SciPy's ufuncs are met by name, so that SciPy is imported by those who use it.
HANDLERS.update(
    {f"scipy.special.{name}": partial(_with_promotion, compute=f) for name, f in special.UFUNCS.items()}
)


HANDLERS[np.real] = lambda z: z.viewed_as(ops.REAL(z), ops.REAL, {}) if z.dtype.kind == "c" else z
HANDLERS[np.imag] = lambda z: (
    z.viewed_as(ops.IMAG(z), ops.IMAG, {}) if z.dtype.kind == "c" else np.zeros_like(z)
)
HANDLERS[np.iscomplexobj] = lambda x: x.dtype.kind == "c"
HANDLERS[np.isrealobj] = lambda x: x.dtype.kind != "c"


@handles(np.angle)
def angle(z: Array, deg: bool = False) -> Array:
    """The argument of a complex number. At 0 its gradient is 0, as in PyTorch."""
    zero = z == 0
    y = np.arctan2(z.imag, np.where(zero, np.copysign(1, z.real), z.real))
    y = np.where(zero, ops.STOP_GRADIENT(y), y)
    return y * (180 / np.pi) if deg else y


@handles(np.where)
def where(condition: ArrayLike, x: ArrayLike, y: ArrayLike) -> Array:
    return ops.WHERE(_as_bool(operand(condition)), *promoted([x, y]))


@handles(np.select)
def select(condlist: Sequence[ArrayLike], choicelist: Sequence[ArrayLike], default: ArrayLike = 0) -> Array:
    if len(condlist) != len(choicelist) or not len(condlist):
        raise ValueError("select needs as many choices as conditions, and at least one")
    *choices, result = promoted([*choicelist, default])
    for condition, choice in reversed(list(zip(map(operand, condlist), choices))):
        if condition.dtype != bool:
            raise TypeError(f"select needs boolean conditions, not {condition.dtype}")
        result = ops.WHERE(condition, choice, result)
    return result


@handles(np.clip)
def clip(
    a: ArrayLike,
    a_min: ArrayLike | None = None,
    a_max: ArrayLike | None = None,
    *,
    min: ArrayLike | None = None,
    max: ArrayLike | None = None,
) -> Array:
    low, high = (a_min if min is None else min), (a_max if max is None else max)
    a = operand(refuse_foreign_array(a))
    if a.dtype.kind in "iu":  # a Python integer need not fit the array's type
        low = None if type(low) is int and low <= np.iinfo(a.dtype).min else low
        high = None if type(high) is int and high >= np.iinfo(a.dtype).max else high
    a = duplicate(a) if low is None else np.maximum(a, low)
    return a if high is None else np.minimum(a, high)


@handles(np.round, np.around)
def round(a: Array, decimals: int = 0) -> Array:
    """NumPy's own method: scale by a power of ten, round to a whole number, and scale back."""
    if a.dtype.kind in "iu" and decimals >= 0:
        return duplicate(a)
    factor = 10.0 ** abs(operator.index(decimals))
    if decimals < 0:
        return cast(np.rint(a / factor) * factor, a.dtype)
    return np.rint(a * factor) / factor if decimals else np.rint(a)


HANDLERS[np.fix] = np.trunc
HANDLERS[np.isposinf] = lambda x: x == np.inf
HANDLERS[np.isneginf] = lambda x: x == -np.inf


@handles(np.isclose)
def isclose(a: Any, b: Any, rtol: ArrayLike = 1e-5, atol: ArrayLike = 1e-8, equal_nan: bool = False) -> Array:
    a, b = weak_operand(a), weak_operand(b) * 1.0
    close = (abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b) | (a == b)
    return close | (np.isnan(a) & np.isnan(b)) if equal_nan else close


@handles(np.nan_to_num)
def nan_to_num(
    x: Array,
    copy: bool = True,
    nan: ArrayLike = 0.0,
    posinf: ArrayLike | None = None,
    neginf: ArrayLike | None = None,
) -> Array:
    result = duplicate(real_only(x))
    if x.dtype.kind == "f":
        top = np.finfo(x.dtype).max
        fills = [nan, top if posinf is None else posinf, -top if neginf is None else neginf]
        conditions = [x != x, x == np.inf, x == -np.inf]
        result = select(conditions, [cast(weak_operand(fill), x.dtype) for fill in fills], x)
    if copy or not x.shape:
        return result
    x[...] = result
    return x


@handles(np.sinc)
def sinc(x: Array) -> Array:
    """``sin(y) / y`` for ``y = pi * x``. Near 0 it is Taylor's series, since the quotient's slopes cancel."""
    y = np.pi * x
    is_near = abs(y) < 0.5
    square, far = np.where(is_near, y, 0) ** 2, np.where(is_near, 1, y)
    series = mathematics.polynomial(square, [(-1) ** k / math.factorial(2 * k + 1) for k in range(9)])
    return np.where(is_near, series, np.sin(far) / far)


@handles(np.polyval)
def polyval(p: ArrayLike, x: ArrayLike) -> Array:
    x = operand(refuse_foreign_array(x))
    return reduce(lambda y, coefficient: y * x + coefficient, operand(p), np.zeros_like(x))


@handles(np.astype)
def astype(x: Value, dtype: DTypeLike, *, copy: bool = True) -> Array:
    """``np.astype`` and ``x.astype``. A stand-in for a Python number stops being weak, even with no cast."""
    dtype = np.dtype(dtype)
    if dtype.kind not in "fciub":
        raise tracing_error(f"a traced value cannot become {dtype}")
    if x.dtype != dtype or not (copy or x.weak):
        return cast(x, dtype)
    x = x.duplicate()
    x.weak = False
    return x


@handles(np.copy)
def copy(a: Array, order: str = "K") -> Array:
    return duplicate(a)
