"""The array that records what NumPy does to it."""

from __future__ import annotations

import itertools
import math
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from operator import attrgetter
from typing import Any, NoReturn, Self

import numpy as np

from loopgrad.graph.source import NeedsValues, is_users, library_call, tracing_error

HANDLERS: dict[Any, Callable[..., Any]] = {}
"""What each NumPy function does with traced values. The package ``numpy_api`` fills it."""

_NO_NUMBERS = frozenset({type(None), str, list, tuple})
_MAY_OVERFLOW = (np.add, np.subtract, np.multiply, np.power, np.left_shift)
_levels = itertools.count()
_newest = -1  # the level of the interpreter that was made last
_innermost: ContextVar[float] = ContextVar("innermost", default=-1)  # that of the one entered last
_watcher: ContextVar[Callable[[Any], None] | None] = ContextVar("watcher", default=None)


@contextmanager
def watch(callback: Callable[[Any], None]) -> Iterator[None]:
    """Call ``callback(node)`` as each operation is recorded, while the user's frame is on the stack."""
    token = _watcher.set(callback)
    try:
        yield
    finally:
        _watcher.reset(token)


def is_watched() -> bool:
    return _watcher.get() is not None


class Interpreter:
    """Records operations while it is entered. Where several meet, the one made last takes the call."""

    keeps_values = False
    """Whether it keeps each value that it computes, in its list ``nodes``."""
    checks_integers = False
    """Whether it is an error for a Python integer's stand-in to wrap round, as the integer would not."""

    def __init__(self) -> None:
        global _newest
        self.level: float = next(_levels)
        _newest = max(_newest, int(self.level))
        self.open = True
        self.watcher = _watcher.get()

    def __enter__(self) -> Self:
        self._outer = _innermost.get()
        _innermost.set(self.level)
        return self

    def __exit__(self, *error: object) -> None:
        self.open = False
        _innermost.set(self._outer)

    def owns(self, x: Any) -> bool:
        return type(x) is Tracer and x.interpreter is self

    def apply(self, op: Any, args: tuple[Any, ...], params: dict[str, Any]) -> Any:
        raise NotImplementedError

    def lift(self, value: Any, shape: tuple[int, ...]) -> Any:
        """``value``, which is not ours, spread over ``shape`` as one of ours."""
        return self.apply(HANDLERS["broadcast"], (value,), {"shape": shape})

    def refuse(self) -> NoReturn:
        raise tracing_error(
            "a traced value escaped from the step or the differentiated function that made it; "
            "return it instead, among the step's outputs or with has_aux=True"
        )


def concrete(x: Any) -> Any:
    """The NumPy value behind ``x``, or None inside a step, where there is none."""
    while type(x) is Tracer:
        if not x.interpreter.open:
            x.interpreter.refuse()
        x = x.node.value
    return x


def _operator(ufunc: Any, swap: bool = False) -> Callable[..., Any]:
    def method(self: Tracer, *other: Any) -> Any:
        if self.weak and all(
            type(x) in (bool, int, float, complex) or getattr(x, "weak", False) for x in other
        ):
            return _as_python(ufunc, *((*other, self) if swap else (self, *other)))
        if other and type(other[0]) in _NO_NUMBERS and not self.shape:
            if ufunc in (np.equal, np.not_equal) and type(other[0]) not in (list, tuple):
                return ufunc is np.not_equal  # as in rate == "auto"
            if ufunc is np.multiply and self.dtype.kind in "iu":
                raise _needs_plain(self, "repeating a list or tuple by *", "make it an array to multiply it")
        return HANDLERS[ufunc](*other, self) if swap else HANDLERS[ufunc](self, *other)

    return method


def _as_python(ufunc: np.ufunc, *args: Any) -> Any:
    """An operator on stand-ins for Python numbers, by Python's rules: it gives a Python number again."""
    kinds = [x.dtype.kind if type(x) is Tracer else np.dtype(type(x)).kind for x in args]
    if ufunc not in (np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.invert):  # True + True is 2
        args = tuple(
            x if kind != "b" else int(x) if type(x) is bool else x.astype(int) for x, kind in zip(args, kinds)
        )
    if ufunc is np.power and "f" not in kinds and (type(args[1]) is Tracer or args[1] < 0):  # 2**-1 is 0.5
        args = (args[0] * 1.0, args[1])
    result = HANDLERS[ufunc](*args)
    if type(result) is not Tracer:
        return result.item()
    if result.dtype.kind == "i" and result.interpreter.checks_integers:
        a, b = args[0], args[-1]
        if ufunc in _MAY_OVERFLOW:
            a, b = np.multiply(a, 1.0), np.multiply(b, 1.0)
            rough = a * np.exp2(np.minimum(b, 64)) if ufunc is np.left_shift else ufunc(a, b)
            result = HANDLERS["checked integer"](abs(rough) < 2.0**63, result, "must fit in 64 bits")
        elif ufunc in (np.floor_divide, np.remainder) and type(b) is Tracer:
            result = HANDLERS["checked integer"](np.not_equal(b, 0), result, "cannot be divided by 0")
    result.weak = True
    return result


def _arithmetic(ufunc: np.ufunc) -> tuple[Any, Any, Any]:
    plain = _operator(ufunc)

    def in_place(self: Tracer, other: Any) -> Any:
        return HANDLERS["in place"](self, plain(self, other)) if self.shape else plain(self, other)

    return plain, _operator(ufunc, swap=True), in_place


def _method(function: Any) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: self.__array_function__(function, (), (self, *args), kwargs)


class Tracer:
    """Stands in for an array under ``grad``, or inside a step. ``weak`` marks a Python number's stand-in."""

    __slots__ = (
        *("__weakref__", "born", "copied", "dtype", "interpreter", "node", "origin", "stands_for", "views"),
        "weak",
    )
    stands_for: type  # set on an argument
    __pandas_priority__ = 5000  # pandas leaves its operators to ours, which refuse it by name

    def __init__(self, interpreter: Interpreter, node: Any, weak: bool = False) -> None:
        self.interpreter = interpreter
        self.node = node
        self.dtype: np.dtype = node.dtype
        self.weak = weak
        self.born = _newest
        self.copied = False
        self.origin: tuple[Tracer, Any, dict[str, Any]] | None = None
        self.views: list[weakref.ref[Tracer]] | None = None

    def viewed_as(self, view: Tracer, op: Any, params: dict[str, Any]) -> Tracer:
        """Note that in NumPy ``view``, which is ``op(self, **params)``, would share this array's memory."""
        if view is not self and view.node.shape and self.node.shape:
            view.origin = self, op, params
            self.views = self.views or []
            self.views.append(weakref.ref(view))
        return view

    def duplicate(self) -> Tracer:
        """The same value as a new array."""
        new = Tracer(self.interpreter, self.node, self.weak)
        new.copied = True
        return new

    def is_local(self) -> bool:
        """Whether the innermost function that is being traced made this array."""
        return self.born >= _innermost.get() and (self.copied or self.node.op.name != "input")

    shape: Any = property(attrgetter("node.shape"))  # read-only, since assigning to it reshapes in NumPy

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """To the user's ``isinstance``, that of the plain value, so that a branch on it goes the same way."""
        if not is_users(sys._getframe().f_back):
            return Tracer
        if self.weak:
            return type(self.dtype.type(0).item())
        return getattr(self, "stands_for", np.ndarray if self.shape else self.dtype.type)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def T(self) -> Any:
        return HANDLERS[np.transpose](self)

    @property
    def mT(self) -> Any:
        return HANDLERS[np.swapaxes](self, -1, -2)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        handler = HANDLERS.get(ufunc if method == "__call__" else (ufunc, method))
        if handler is not None and not kwargs:
            return handler(*args)
        name = _ufunc_name(ufunc) + ("" if method == "__call__" else f".{method}")
        if handler is None and name in HANDLERS:
            HANDLERS[ufunc] = HANDLERS[name](ufunc)
            return self.__array_ufunc__(ufunc, method, *args, **kwargs)
        (out, *_) = kwargs.get("out", [None])
        if handler and type(out) is Tracer and len(kwargs) == ufunc.nout == 1:
            out[...] = handler(*args)
            return out
        if (plain := _constants(args)) is not None and type(out) is not Tracer:
            return getattr(ufunc, method)(*plain, **kwargs)
        if isinstance(out, np.ndarray):
            raise _needs_plain(
                self, f"writing {name} into a plain array, by += or out=,", "write total = total + x"
            )
        raise _unsupported(f"{name} with {', '.join(kwargs)}=" if kwargs and handler else name)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        handler = HANDLERS.get(function)
        if handler is not None:
            try:
                result = handler(*args, **kwargs)
                if type(result) is Tracer and result.weak and function not in (np.copy, np.real, np.imag):
                    return Tracer(result.interpreter, result.node)  # np.sum(2.0) is no Python number
                return result
            except TypeError as error:
                if error.__traceback__ is None or error.__traceback__.tb_next is not None:
                    raise
        if (plain := _constants(args)) is not None:
            return function(*plain, **kwargs)
        name = f"{function.__module__.replace('numpy', 'np')}.{function.__name__}"
        raise _unsupported(f"{name} with these arguments ({', '.join(kwargs)})" if handler else name)

    __add__, __radd__, __iadd__ = _arithmetic(np.add)
    __sub__, __rsub__, __isub__ = _arithmetic(np.subtract)
    __mul__, __rmul__, __imul__ = _arithmetic(np.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _arithmetic(np.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _arithmetic(np.floor_divide)
    __mod__, __rmod__, __imod__ = _arithmetic(np.remainder)
    __pow__, __rpow__, __ipow__ = _arithmetic(np.power)
    __matmul__, __rmatmul__, __imatmul__ = _arithmetic(np.matmul)
    __and__, __rand__, __iand__ = _arithmetic(np.bitwise_and)
    __or__, __ror__, __ior__ = _arithmetic(np.bitwise_or)
    __xor__, __rxor__, __ixor__ = _arithmetic(np.bitwise_xor)
    __lshift__, __rlshift__, __ilshift__ = _arithmetic(np.left_shift)
    __rshift__, __rrshift__, __irshift__ = _arithmetic(np.right_shift)
    __divmod__, __rdivmod__ = (lambda a, b: (a // b, a % b)), (lambda b, a: (a // b, a % b))
    __neg__, __pos__, __abs__, __invert__ = map(_operator, (np.negative, np.positive, np.absolute, np.invert))
    __lt__, __le__, __gt__, __ge__ = map(_operator, (np.less, np.less_equal, np.greater, np.greater_equal))
    __eq__, __ne__ = map(_operator, (np.equal, np.not_equal))
    __hash__ = None  # type: ignore[assignment]

    sum, mean, var, std, prod, max, min = map(
        _method, (np.sum, np.mean, np.var, np.std, np.prod, np.max, np.min)
    )
    argmax, argmin, cumsum, any, all = map(_method, (np.argmax, np.argmin, np.cumsum, np.any, np.all))
    argsort, cumprod, searchsorted = map(_method, (np.argsort, np.cumprod, np.searchsorted))
    dot, trace, diagonal, clip, copy = map(_method, (np.dot, np.trace, np.diagonal, np.clip, np.copy))
    ravel, squeeze, swapaxes, repeat, take = map(
        _method, (np.ravel, np.squeeze, np.swapaxes, np.repeat, np.take)
    )

    def astype(self, dtype: Any, order: str = "K", casting: Any = "unsafe", copy: bool = True) -> Any:
        np.empty(0, self.dtype).astype(dtype, casting=casting)  # for NumPy's own errors
        return HANDLERS[np.astype](self, dtype, copy=copy)

    def flatten(self, order: str = "C") -> Any:
        return HANDLERS[np.ravel](self, order).copy()

    round = _method(np.round)

    def __round__(self, digits: int | None = None) -> Any:
        y = self.round(digits or 0)
        y = y.astype(int) if digits is None and not self.shape else y
        return Tracer(y.interpreter, y.node, True) if type(y) is Tracer and self.weak else y

    real, imag = map(property, map(_operator, (np.real, np.imag)))
    conj = conjugate = _operator(np.conjugate)

    def reshape(self, *shape: Any, **kwargs: Any) -> Any:
        return np.reshape(self, shape[0] if len(shape) == 1 else shape, **kwargs)

    def transpose(self, *axes: Any) -> Any:
        return HANDLERS[np.transpose](self, axes[0] if len(axes) == 1 else axes or None)

    def __getitem__(self, index: Any) -> Any:
        return HANDLERS[np.ndarray.__getitem__](self, index)

    def __setitem__(self, index: Any, value: Any) -> None:
        HANDLERS[np.ndarray.__setitem__](self, index, value)

    def fill(self, value: Any) -> None:
        self[...] = value

    def sort(self, *args: Any, **kwargs: Any) -> None:
        self[...] = np.sort(self, *args, **kwargs)

    @property
    def at(self) -> NoReturn:
        what = "x.at is JAX's: write x = x.copy(), then x[i] = v for .set(v), or np.add.at(x, i, v) for .add"
        raise AttributeError(str(tracing_error(what)))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    def __copy__(self) -> Any:
        return self.copy()

    def __deepcopy__(self, memo: Any) -> Any:
        return self.copy()

    def __reduce__(self) -> NoReturn:
        raise tracing_error("a traced value cannot be pickled; return it, or use lg.stop_gradient(x)")

    def __bool__(self) -> bool:
        value = concrete(self)
        if value is None:
            raise tracing_error(
                "a step, or a function under jit or vmap, is traced once, so it cannot branch on a value "
                "with if, while, and, or, min or max; "
                "write np.where(condition, a, b), np.minimum or np.maximum"
            )
        return bool(value)

    def _plain(self, what: str, instead: str) -> Any:
        """The plain value of integers or booleans, where there is one. Floats would lose their gradient."""
        value = concrete(self)
        if value is not None and _constants([self]):
            return value
        if self.dtype.kind not in "fc":
            if value is not None:
                return value
            what, instead = (
                "a size, a slice, plain_array[traced_ids] or the like",
                "write lg.take(plain_array, traced_ids)",
            )
        raise _needs_plain(
            self,
            what,
            f"{instead}, or drop it on purpose with lg.stop_gradient(x)" if value is not None else instead,
        )

    def __float__(self) -> float:
        what = "float(x), math.exp(x) and its kin, or buffer[i] = x"
        return float(
            self._plain(
                what, "keep x as it is, write np.exp(x), or make the buffer with np.zeros_like(x, shape=...)"
            )
        )

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        what = "np.asarray(x), np.array([x, y]), buffer[i] = x or plain_array.dot(x)"
        instead = (
            "use x as it is, join values with np.stack([x, y]), make the buffer with "
            "np.zeros_like(x, shape=...), or write plain_array @ x"
        )
        return np.array(self._plain(what, instead), dtype)

    def item(self) -> Any:
        return self._plain("x.item()", "keep x as it is").item()

    def tolist(self) -> Any:
        return self._plain("x.tolist()", "write list(x)").tolist()

    def __int__(self) -> int:
        value = concrete(self)
        return int(self._plain("int(x)", "write x.astype(int)") if value is None else value)

    def __index__(self) -> int:
        return self._plain("a float used as an index", "write x.astype(int)").__index__()

    def __repr__(self) -> str:
        value = concrete(self) if self.interpreter.open else None
        if value is None:
            return f"Tracer({self.dtype}[{', '.join(map(str, self.shape))}])"
        return f"Tracer({value})"

    def __format__(self, spec: str) -> str:
        value = concrete(self)
        return repr(self) if value is None else format(value, spec)


def _constants(args: Any) -> list[Any] | None:
    """``args`` as plain arrays, if the traced ones, like ``np.ones_like(x)``, follow from no input."""
    stack, seen = [x.node for x in args if type(x) is Tracer], set()
    while stack:
        node = stack.pop()
        if node.value is None or not (node.args or node.op.name == "constant"):
            return None
        if node not in seen:
            seen.add(node)
            stack += [*node.args, node.value.node] if type(node.value) is Tracer else node.args
    frozen = [np.broadcast_to(concrete(x), x.shape) if type(x) is Tracer else x for x in args]
    return frozen if seen else None


def _ufunc_name(ufunc: np.ufunc) -> str:
    name = ufunc.__name__
    for prefix, module in (("np.", np), ("scipy.special.", sys.modules.get("scipy.special"))):
        if getattr(module, name, None) is ufunc:
            return prefix + name
    return name


def _needs_plain(x: Tracer, what: str, instead: str) -> Exception:
    """A step may still run as the plain loop, where ``x`` is plain unless it carries a gradient."""
    if (called := library_call()) is not None:
        what, instead = f"{called}, which works on plain arrays,", "write it in NumPy's own functions"
        if (ours := called.rpartition(".")[2]) in sys.modules["loopgrad"].__all__:
            instead = f"write lg.{ours}"
    if concrete(x) is None:
        return tracing_error(
            f"{what} needs a plain value, which a step, jit and vmap lack; {instead}", NeedsValues
        )
    return tracing_error(f"{what} would drop the gradient of a traced value; {instead}")


def _unsupported(name: str) -> Exception:
    if (called := library_call()) is not None:
        name = f"{called} calls {name}, which"
    return tracing_error(
        f"{name} does not take traced values; docs/derivatives.md lists the functions that do"
    )


def _absent(name: str) -> property:
    def refuse(self: Tracer) -> NoReturn:
        raise AttributeError(str(_unsupported(f"the array method or attribute .{name}")))

    return property(refuse)


# A __getattr__ would do the same, but slow down every attribute that does exist.
for _name in dir(np.ndarray):
    if not _name.startswith("_") and not hasattr(Tracer, _name):
        setattr(Tracer, _name, _absent(_name))
