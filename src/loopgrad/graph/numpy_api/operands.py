"""From what users pass to NumPy to the operands of a primitive. Every handler starts with these helpers.

Primitives take arrays of one dtype, so NumPy's type promotion is made explicit here, as casts. A *weak* value
is a Python number, or the tracer that stands in for one. As in NumPy 2, it takes the dtype of the array that
it meets: ``2.0 * x`` stays float32.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np

from loopgrad.graph import ops
from loopgrad.graph.core import Shape, Shaped, Value
from loopgrad.graph.running_rows import with_rows_of
from loopgrad.graph.source import not_for_complex, tracing_error
from loopgrad.graph.tracer import HANDLERS, Tracer
from loopgrad.graph.types import Array

_COMMON_DTYPES = frozenset(map(np.dtype, (np.float32, np.float64, np.int64, bool)))
_PYTHON_NUMBERS = (float, int, complex)
Item = TypeVar("Item")
Handler = TypeVar("Handler", bound=Callable[..., Any])


HANDLERS["broadcast"] = ops.BROADCAST  # for the tracer, which cannot import the primitives


def handles(*functions: Hashable) -> Callable[[Handler], Handler]:
    """A decorator that registers the handler of these NumPy functions."""

    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(functions, handler))
        return handler

    return register


def refuse_foreign_array(x: Item) -> Item:
    """``x`` itself, or an error if it has arithmetic of its own that tracing would lose, such as pandas'
    alignment.
    """
    if _has_own_arithmetic(type(x)):  # type: ignore[arg-type]
        library = type(x).__module__.partition(".")[0]
        raise tracing_error(
            f"a {type(x).__name__} of {library} has arithmetic of its own, which a traced value would not "
            "follow; pass np.asarray(x), and mask missing values with np.where"
        )
    return x


@lru_cache(256)
def _has_own_arithmetic(kind: type) -> bool:
    """Whether a class overrides NumPy's arithmetic, as a masked array, a Series or a tensor does."""
    if issubclass(kind, Tracer | np.generic):
        return False
    if issubclass(kind, np.ndarray):
        hooks = ("__array_ufunc__", "__array_function__", "__add__", "__mul__")
        return any(getattr(kind, hook) is not getattr(np.ndarray, hook) for hook in hooks)
    hooks = ("__array_ufunc__", "__array_function__", "__array_priority__", "__array_wrap__")
    is_array_with_operators = hasattr(kind, "__array__") and hasattr(kind, "__mul__")
    return is_array_with_operators or any(hasattr(kind, hook) for hook in hooks)


def operand(x: object) -> Array:
    """``x`` as a traced or plain array of numbers. A list that holds traced values is stacked."""
    if type(x) is Tracer or (type(x) is np.ndarray and x.dtype in _COMMON_DTYPES):
        return x  # type: ignore[return-value]
    if isinstance(x, list | tuple) and _holds_traced(x):
        return HANDLERS[np.stack](x)
    if hasattr(x, "__array_function__"):  # NumPy would leave any of its functions to it
        refuse_foreign_array(x)
    array: Value = x if isinstance(x, np.generic) else np.asarray(x)
    if array.dtype.kind not in "fciub":
        raise tracing_error(f"only numbers and booleans can be traced, not {array.dtype} ({x!r:.40})")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _holds_traced(x: object) -> bool:
    return type(x) is Tracer or (isinstance(x, list | tuple) and any(map(_holds_traced, x)))


def weak_operand(x: object) -> Any:
    """``x`` as a traced or plain array, except that a Python number stays one, and so stays weak."""
    return x if type(x) is Tracer or type(x) in _PYTHON_NUMBERS else operand(x)


def is_weak(x: object) -> bool:
    """Whether ``x`` is a Python number, or stands in for one."""
    return x.weak if type(x) is Tracer else type(x) in _PYTHON_NUMBERS


def promotion_type(x: Any) -> np.dtype | type:
    """What ``x`` counts as in type promotion: its dtype, or ``int``, ``float`` or ``complex`` if it is
    weak."""
    if type(x) is not Tracer:
        return type(x) if type(x) in _PYTHON_NUMBERS else x.dtype
    if not x.weak or x.dtype.kind == "b":
        return x.dtype
    return {"f": float, "c": complex}.get(x.dtype.kind, int)


def cast(x: Any, dtype: np.dtype) -> Array:
    """An array or a Python number in ``dtype``. A complex value may not become real, since that loses a
    part."""
    if type(x) in _PYTHON_NUMBERS:
        if type(x) is not complex or dtype.kind == "c":
            return dtype.type(x)
        x = np.complex128(x)
    if x.dtype == dtype:
        return x
    if x.dtype.kind == "c" and dtype.kind != "c":
        if dtype.kind != "b":
            raise not_for_complex()
        return x != 0
    if dtype.kind in "iu" and is_weak(x) and x.dtype.kind == "i":
        # NumPy raises an error for a Python integer that does not fit, where a cast would wrap round.
        fits = (x >= np.iinfo(dtype).min) & (x <= min(np.iinfo(dtype).max, np.iinfo(x.dtype).max))
        x = _checked_integer(fits, x, f"must fit in the {dtype} that it meets")
    return ops.CAST(x, dtype=dtype)


@handles("checked integer")
def _checked_integer(ok: Array, x: Array, rule: str) -> Array:
    """``x``, a tracer for a Python integer, behind a check that raises at run time unless ``ok`` holds.

    Python's integers are unbounded and compiled ones wrap round, so this turns a wrong answer into an error.
    ``rule`` completes the message, as in "must fit in 64 bits".
    """
    message = f"under jit a Python integer {rule}; list the argument that it comes from in static_argnums"
    return ops.CHECK(ok, x, error=(ValueError, message))


def real_only(x: Array) -> Array:
    """``x`` itself, or an error that names the user's call if it is complex."""
    if x.dtype.kind == "c":
        raise not_for_complex()
    return x


@lru_cache(256, typed=True)  # since np.dtype(float) == float
def _result_type(*kinds: np.dtype | type) -> np.dtype:
    """``np.result_type`` for the results of ``promotion_type``."""
    return np.result_type(*[kind() if isinstance(kind, type) else kind for kind in kinds])


def promoted(values: Sequence[object]) -> list[Array]:
    """The values, cast to the one dtype that NumPy would compute in."""
    values = [weak_operand(x) for x in values]
    dtype = _result_type(*map(promotion_type, values))
    return [cast(x, dtype) for x in values]


def floating(x: object) -> Array:
    """``x`` as an array of real floats. Integers and booleans become float64."""
    x = operand(x)
    return x if x.dtype.kind == "f" else cast(x, np.dtype(np.float64))


def inexact(x: object) -> Array:
    """``x`` as an array of real or complex floats. Integers and booleans become float64, as in NumPy."""
    x = operand(x)
    return x if x.dtype.kind in "fc" else cast(x, np.dtype(np.float64))


def conjugate(x: Array) -> Array:
    """The complex conjugate. A real array is returned as it is, with no node recorded."""
    return ops.CONJ(x) if x.dtype.kind == "c" else x


def reshaped(x: Array, shape: Shape) -> Array:
    """``x`` in a shape that is known to fit. No node is recorded if nothing changes."""
    return x if x.shape == shape else ops.RESHAPE(x, shape=shape)


def broadcast(x: Array, shape: Shape) -> Array:
    """``x`` broadcast to a shape that is known to fit. No node is recorded if nothing changes."""
    return x if x.shape == shape else ops.BROADCAST(x, shape=shape)


def transposed(x: Array, axes: Sequence[int]) -> Array:
    """``x`` with its axes in this order. No node is recorded if nothing changes."""
    return x if list(axes) == sorted(axes) else ops.TRANSPOSE(x, axes=tuple(axes))


def traced_like(a: Array, value: Array, shape: Shape) -> Array:
    """A new array of ``shape`` filled with ``value``. It is traced if ``a`` is, so that traced entries can be
    assigned into it.
    """
    new = _filled_by_interpreter(a, value, shape)
    return with_rows_of(new, a) if shape == a.shape else new


def _filled_by_interpreter(a: Array, value: Array, shape: Shape) -> Array:
    """A new array of ``shape`` filled with ``value``, traced by the same transformation as ``a``.

    This is what lets traced entries be assigned into ``np.zeros_like(a)``. Where transformations are nested,
    the innermost that will trace the value does so. If none will, the array is plain.
    """
    while type(a) is Tracer and type(value) is not Tracer:  # a tape leaves integers to the trace below it
        if type(lifted := a.interpreter.lift(value, shape)) is Tracer:
            return lifted.copy()
        a = a.node.value
    return np.broadcast_to(value, shape).copy()


def probe(x: Shaped) -> np.ndarray:
    """An array shaped like ``x`` that takes no memory. NumPy's own function, called on it, works out a
    result's shape or raises the usual error.
    """
    return ops.zeros(x.shape, ops.BOOL)
