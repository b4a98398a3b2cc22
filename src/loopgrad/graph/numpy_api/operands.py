"""From what users pass to NumPy to the operands of a primitive: NumPy's promotion, made explicit."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np

from loopgrad.graph import ops
from loopgrad.graph.core import Shape, Value
from loopgrad.graph.source import not_for_complex, tracing_error
from loopgrad.graph.tracer import HANDLERS, Tracer

_USUAL = frozenset(map(np.dtype, (np.float32, np.float64, np.int64, bool)))
_PYTHON = (float, int, complex)
F = TypeVar("F", bound=Callable[..., Any])


HANDLERS["broadcast"] = ops.BROADCAST


def handles(*functions: Any) -> Callable[[F], F]:
    def register(handler: F) -> F:
        HANDLERS.update(dict.fromkeys(functions, handler))
        return handler

    return register


def ordinary(x: Any) -> Any:
    """``x``, unless it has arithmetic of its own, such as pandas' alignment, which tracing would lose."""
    if _has_own_arithmetic(type(x)):  # type: ignore[arg-type]
        library = type(x).__module__.partition(".")[0]
        raise tracing_error(
            f"a {type(x).__name__} of {library} has arithmetic of its own, which a traced value would not "
            "follow; pass np.asarray(x), and mask missing values with np.where"
        )
    return x


@lru_cache(256)
def _has_own_arithmetic(kind: type) -> bool:
    if issubclass(kind, np.ndarray):
        hooks = ("__array_ufunc__", "__array_function__", "__add__", "__mul__")
        return any(getattr(kind, hook) is not getattr(np.ndarray, hook) for hook in hooks)
    hooks = ("__array_ufunc__", "__array_function__", "__array_priority__", "__array_wrap__")
    if issubclass(kind, Tracer | np.generic):
        return False
    return any(hasattr(kind, hook) for hook in hooks) or (
        hasattr(kind, "__array__") and hasattr(kind, "__mul__")
    )


def operand(x: Any) -> Value:
    """``x`` as a traced or a plain array of numbers."""
    if type(x) is Tracer or (type(x) is np.ndarray and x.dtype in _USUAL):
        return x
    if isinstance(x, list | tuple) and _holds_traced(x):
        return HANDLERS[np.stack](x)
    if hasattr(x, "__array_function__"):  # NumPy would leave any of its functions to it
        ordinary(x)
    array = x if isinstance(x, np.generic) else np.asarray(x)
    if array.dtype.kind not in "fciub":
        raise tracing_error(f"only numbers and booleans can be traced, not {array.dtype} ({x!r:.40})")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _holds_traced(x: Any) -> bool:
    return type(x) is Tracer or (isinstance(x, list | tuple) and any(map(_holds_traced, x)))


def weak_operand(x: Any) -> Any:
    """As ``operand``, but a Python number stays one."""
    return x if type(x) is Tracer or type(x) in _PYTHON else operand(x)


def is_weak(x: Any) -> bool:
    return x.weak if type(x) is Tracer else type(x) in _PYTHON


def promotion_type(x: Any) -> Any:
    """A dtype, or the type of a Python number, which adapts to the arrays that it meets."""
    if type(x) is Tracer:
        return (
            {"f": float, "c": complex}.get(x.dtype.kind, int) if x.weak and x.dtype.kind != "b" else x.dtype
        )
    return type(x) if type(x) in _PYTHON else x.dtype


def cast(x: Any, dtype: np.dtype) -> Value:
    if type(x) in _PYTHON and (type(x) is not complex or dtype.kind == "c"):
        return dtype.type(x)
    if (x := np.complex128(x) if type(x) is complex else x).dtype == dtype:
        return x
    if x.dtype.kind == "c" != dtype.kind:
        return x != 0 if dtype.kind == "b" else real_only(x)
    if dtype.kind in "iu" and is_weak(x) and x.dtype.kind == "i" and x.interpreter.checks_integers:
        fits = (x >= np.iinfo(dtype).min) & (x <= min(np.iinfo(dtype).max, np.iinfo(x.dtype).max))
        x = _checked_integer(fits, x, f"must fit in the {dtype} that it meets")
    return ops.CAST(x, dtype=dtype)


@handles("checked integer")
def _checked_integer(ok: Value, x: Value, rule: str) -> Value:
    message = f"under jit a Python integer {rule}; list the argument that it comes from in static_argnums"
    return ops.CHECK(ok, x, error=(ValueError, message))


def real_only(x: Value) -> Value:
    if x.dtype.kind == "c":
        raise not_for_complex()
    return x


@lru_cache(256, typed=True)  # since np.dtype(float) == float
def _result_type(*kinds: Any) -> np.dtype:
    return np.result_type(*[kind() if isinstance(kind, type) else kind for kind in kinds])


def promoted(values: Sequence[Any]) -> list[Value]:
    values = [weak_operand(x) for x in values]
    dtype = _result_type(*map(promotion_type, values))
    return [cast(x, dtype) for x in values]


def floating(x: Any) -> Value:
    x = operand(x)
    return x if x.dtype.kind == "f" else cast(x, np.dtype(np.float64))


def inexact(x: Any) -> Value:
    """As ``floating``, for a function that takes complex values too."""
    x = operand(x)
    return x if x.dtype.kind in "fc" else cast(x, np.dtype(np.float64))


def conjugate(x: Value) -> Value:
    return ops.CONJ(x) if x.dtype.kind == "c" else x


def reshaped(x: Value, shape: Shape) -> Value:
    return x if x.shape == shape else ops.RESHAPE(x, shape=shape)


def broadcast(x: Value, shape: Shape) -> Value:
    return x if x.shape == shape else ops.BROADCAST(x, shape=shape)


def transposed(x: Value, axes: Sequence[int]) -> Value:
    return x if list(axes) == sorted(axes) else ops.TRANSPOSE(x, axes=tuple(axes))


def traced_like(a: Value, value: Value, shape: Shape) -> Value:
    """A new array of ``value``, which is traced where ``a`` is, so that it can take traced entries."""
    while type(a) is Tracer and type(value) is not Tracer:  # a tape leaves integers to the trace below it
        if type(lifted := a.interpreter.lift(value, shape)) is Tracer:
            return lifted.copy()
        a = a.node.value
    return np.broadcast_to(value, shape).copy()


def probe(x: Value) -> np.ndarray:
    """A free array shaped like ``x``, on which NumPy works out shapes and raises its errors."""
    return ops.zeros(x.shape, ops.BOOL)
