"""Arithmetic, comparisons, logic and choices."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from loopgrad.graph import ops
from loopgrad.graph.core import Value
from loopgrad.graph.numpy_api.operands import cast, handles, operand, promoted, promotion_type, weak_operand
from loopgrad.graph.source import tracing_error
from loopgrad.graph.tracer import HANDLERS, Tracer

_COMPARISONS = (np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal)


def _typed(ufunc: np.ufunc, compute: Callable[..., Value]) -> Callable[..., Value]:
    """``compute`` on arguments cast to the types in which ``ufunc`` would work."""

    @lru_cache(None, typed=True)  # since np.dtype(float) == float
    def resolve(*kinds: Any) -> tuple[np.dtype, ...]:
        types = ufunc.resolve_dtypes((*kinds, None))[:-1]
        if any(dtype.kind == "O" for dtype in types):  # NumPy compares two Python integers as objects
            return (ops.INT,) * len(types)
        if types[0].kind in "iu" and types[0].itemsize < 8 and ufunc in _COMPARISONS:
            return (ops.INT,) * len(types)  # a Python integer need not fit the array's type
        return (np.result_type(*types),) * len(types)

    def handler(*args: Any) -> Value:
        operands = [weak_operand(x) for x in args]
        return compute(*map(cast, operands, resolve(*map(promotion_type, operands))))

    def unary(x: Tracer) -> Value:
        return compute(x) if x.dtype.kind == "f" else handler(x)

    def binary(a: Any, b: Any) -> Value:
        """Most calls need no promotion, and tracing is much of a small scan's time."""
        x, other = (a, b) if type(a) is Tracer else (b, a)
        if x.dtype.kind == "f" and not x.weak:
            kind = type(other)
            if kind is float or kind is int:
                return compute(a, x.dtype.type(b)) if x is a else compute(x.dtype.type(a), b)
            if (kind is Tracer or kind is np.ndarray or kind is x.dtype.type) and other.dtype is x.dtype:
                return compute(a, b)
        return handler(a, b)

    if "f" * ufunc.nin not in [types[: ufunc.nin] for types in ufunc.types]:
        return handler
    return unary if ufunc.nin == 1 else binary


def _multiply(a: Value, b: Value) -> Value:
    return ops.WHOLE_POWER(a, n=2) if a is b and a.dtype.kind == "f" else ops.MULTIPLY(a, b)


def _power(a: Value, b: Value) -> Value:
    if type(b) is not Tracer and not b.shape:
        if b in (0, 1, 2, 3) or (b == -1 and a.dtype.kind == "f"):
            return ops.WHOLE_POWER(a, n=int(b))
        if b == 0.5:
            return ops.SQRT(a)
    return ops.POWER(a, b)


def _rint(x: Value) -> Value:
    """To the nearest whole number, and at a tie to the even one."""
    low = ops.FLOOR(x)
    odd = ops.FLOOR(low / 2) * 2 != low
    return np.where((x > low + 0.5) | ((x == low + 0.5) & (x != low) & odd), low + 1, low)


def _truth(x: Value) -> Value:
    return cast(x, ops.BOOL)


def duplicate(x: Value) -> Value:
    """The same value under a name of its own, which ``+=`` on the original leaves alone."""
    return Tracer(x.interpreter, x.node, x.weak) if type(x) is Tracer else x.copy()


_UFUNCS: dict[np.ufunc, Callable[..., Value]] = {
    np.add: ops.ADD,
    np.subtract: ops.SUBTRACT,
    np.multiply: _multiply,
    np.divide: ops.DIVIDE,
    np.floor_divide: ops.FLOOR_DIVIDE,
    np.remainder: ops.REMAINDER,
    np.negative: ops.NEGATIVE,
    np.positive: duplicate,
    np.power: _power,
    np.square: lambda x: ops.WHOLE_POWER(x, n=2),
    np.reciprocal: lambda x: ops.WHOLE_POWER(x, n=-1) if x.dtype.kind == "f" else (1 / x).astype(x.dtype),
    np.sqrt: ops.SQRT,
    np.exp: ops.EXP,
    np.expm1: ops.EXPM1,
    np.log: ops.LOG,
    np.log1p: ops.LOG1P,
    np.log2: lambda x: ops.LOG(x) / math.log(2),
    np.log10: lambda x: ops.LOG(x) / math.log(10),
    np.logaddexp: ops.LOGADDEXP,
    np.absolute: ops.ABS,
    np.fabs: ops.ABS,
    np.sign: ops.SIGN,
    np.floor: ops.FLOOR,
    np.ceil: lambda x: -ops.FLOOR(-x),
    np.rint: _rint,
    np.sin: ops.SIN,
    np.cos: ops.COS,
    np.tan: ops.TAN,
    np.arctan: ops.ARCTAN,
    np.sinh: ops.SINH,
    np.cosh: ops.COSH,
    np.tanh: ops.TANH,
    np.maximum: ops.MAXIMUM,
    np.minimum: ops.MINIMUM,
    np.less: ops.LESS,
    np.less_equal: ops.LESS_EQUAL,
    np.greater: lambda a, b: ops.LESS(b, a),
    np.greater_equal: lambda a, b: ops.LESS_EQUAL(b, a),
    np.equal: ops.EQUAL,
    np.not_equal: ops.NOT_EQUAL,
    np.isnan: lambda x: ops.NOT_EQUAL(x, x),
    np.isinf: lambda x: abs(x) == np.inf,
    np.isfinite: lambda x: abs(x) < np.inf,
    np.bitwise_and: ops.AND,
    np.bitwise_or: ops.OR,
    np.bitwise_xor: ops.XOR,
    np.invert: ops.NOT,
    np.logical_and: lambda a, b: ops.AND(_truth(a), _truth(b)),
    np.logical_or: lambda a, b: ops.OR(_truth(a), _truth(b)),
    np.logical_xor: lambda a, b: ops.XOR(_truth(a), _truth(b)),
    np.logical_not: lambda x: ops.NOT(_truth(x)),
}
HANDLERS.update({ufunc: _typed(ufunc, compute) for ufunc, compute in _UFUNCS.items()})


@handles(np.where)
def where(condition: Any, x: Any, y: Any) -> Value:
    return ops.WHERE(_truth(operand(condition)), *promoted([x, y]))


@handles(np.clip)
def clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Value:
    low, high = (a_min if min is None else min), (a_max if max is None else max)
    a = operand(a)
    a = duplicate(a) if low is None else np.maximum(a, low)
    return a if high is None else np.minimum(a, high)


@handles(np.round, np.around)
def round(a: Value, decimals: int = 0) -> Value:
    if a.dtype.kind != "f" and decimals >= 0:
        return duplicate(a)
    return cast(np.rint(a * 10.0**decimals) / 10.0**decimals, a.dtype) if decimals else np.rint(a)


@handles(np.astype)
def astype(x: Value, dtype: Any, *, copy: bool = True) -> Value:
    dtype = np.dtype(dtype)
    if dtype.kind not in "fiub":
        raise tracing_error(f"a traced value cannot become {dtype}")
    return Tracer(x.interpreter, x.node) if x.dtype == dtype else cast(x, dtype)


@handles(np.copy)
def copy(a: Value, order: str = "K") -> Value:
    return duplicate(a)
