"""The array that records what NumPy does to it."""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NoReturn, Self

import numpy as np

from loopgrad.graph.source import NeedsValues, tracing_error

if TYPE_CHECKING:
    from loopgrad.graph.core import Node, Op

HANDLERS: dict[Any, Callable[..., Any]] = {}
"""What each NumPy function does with traced values. The package ``numpy_api`` fills it."""

_levels = itertools.count()
_watcher: ContextVar[Callable[[Node], None] | None] = ContextVar("watcher", default=None)


@contextmanager
def watch(callback: Callable[[Node], None]) -> Iterator[None]:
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

    def __init__(self) -> None:
        self.level: float = next(_levels)
        self.open = True
        self.watcher = _watcher.get()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.open = False

    def owns(self, x: Any) -> bool:
        return type(x) is Tracer and x.interpreter is self

    def apply(self, op: Op, args: tuple[Any, ...], params: dict[str, Any]) -> Any:
        raise NotImplementedError

    def refuse(self) -> NoReturn:
        raise tracing_error(
            "a traced value escaped from the step or the differentiated function that made it; "
            "return it instead, among the step's outputs or with has_aux=True"
        )


class _Overwritten(Interpreter):
    """Stands behind other names for an array after ``x += y``, which NumPy would have changed too."""

    def __init__(self) -> None:
        self.level, self.open = math.inf, False

    def apply(self, op: Op, args: tuple[Any, ...], params: dict[str, Any]) -> Any:
        self.refuse()

    def refuse(self) -> NoReturn:
        raise tracing_error(
            "this array was changed in place under another name, which cannot be traced; "
            "write x = x + y in place of x += y"
        )


_OVERWRITTEN = _Overwritten()


def concrete(x: Any) -> Any:
    """The NumPy value behind ``x``, or None inside a step, where there is none."""
    while type(x) is Tracer:
        if not x.interpreter.open:
            x.interpreter.refuse()
        x = x.node.value
    return x


def _operator(ufunc: np.ufunc, swap: bool = False) -> Callable[..., Any]:
    def method(self: Tracer, *other: Any) -> Any:
        if self.weak and all(type(x) in (bool, int, float) or getattr(x, "weak", False) for x in other):
            return _as_python(ufunc, *((*other, self) if swap else (self, *other)))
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
    result.weak = True
    return result


def _in_place(ufunc: np.ufunc) -> Callable[..., Any]:
    plain = _operator(ufunc)

    def method(self: Tracer, other: Any) -> Any:
        result = plain(self, other)
        if not self.shape:
            return result
        if result.shape != self.shape or not np.can_cast(result.dtype, self.dtype, "same_kind"):
            raise ValueError(f"{self!r} cannot hold {result!r}; write x = x + y in place of x += y")
        result = result.astype(self.dtype)
        self.interpreter = _OVERWRITTEN
        for reference in self.aliases or ():
            alias = reference()
            if alias is not None and not _apart(alias.node, self.node):
                alias.interpreter = _OVERWRITTEN
        return result

    return method


def _apart(a: Node, b: Node) -> bool:
    """Whether two views are slices of one array that share no entry, like the gates of a cell."""
    if not (a.op.name == b.op.name == "slice" and a.args == b.args):
        return False
    return any(p and q and set(p).isdisjoint(q) for p, q in zip(a.params["index"], b.params["index"]))


def _arithmetic(ufunc: np.ufunc) -> tuple[Any, Any, Any]:
    return _operator(ufunc), _operator(ufunc, swap=True), _in_place(ufunc)


def _method(function: Any) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: self.__array_function__(function, (), (self, *args), kwargs)


class Tracer:
    """Stands in for an array under ``grad``, or inside a step. ``weak`` marks a Python number's stand-in."""

    __slots__ = ("__weakref__", "aliases", "dtype", "interpreter", "node", "weak")

    def __init__(self, interpreter: Interpreter, node: Node, weak: bool = False) -> None:
        self.interpreter = interpreter
        self.node = node
        self.dtype: np.dtype = node.dtype
        self.weak = weak
        self.aliases: list[weakref.ref[Tracer]] | None = None

    def viewed_as(self, view: Tracer) -> Tracer:
        """Note that ``view`` would share memory with this array in NumPy."""
        if view is not self and view.shape:
            view.aliases = self.aliases = self.aliases or [weakref.ref(self)]
            view.aliases.append(weakref.ref(view))
        return view

    shape: Any = property(attrgetter("node.shape"))  # read-only, since assigning to it reshapes in NumPy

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
        handler = HANDLERS.get(ufunc)
        if handler is not None and method == "__call__" and not kwargs:
            return handler(*args)
        if "out" in kwargs:
            what = f"writing np.{ufunc.__name__} into a plain array, by += or out=,"
            raise _needs_plain(self, what, "write total = total + x")
        name = f"np.{ufunc.__name__}" + ("" if method == "__call__" else f".{method}")
        raise _unsupported(f"{name} with {', '.join(kwargs)}=" if kwargs and handler else name)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        handler = HANDLERS.get(function)
        if handler is not None:
            try:
                return handler(*args, **kwargs)
            except TypeError as error:
                if error.__traceback__ is None or error.__traceback__.tb_next is not None:
                    raise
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
    __neg__, __pos__, __abs__, __invert__ = map(_operator, (np.negative, np.positive, np.absolute, np.invert))
    __lt__, __le__, __gt__, __ge__ = map(_operator, (np.less, np.less_equal, np.greater, np.greater_equal))
    __eq__, __ne__ = map(_operator, (np.equal, np.not_equal))
    __hash__ = None  # type: ignore[assignment]

    sum, mean, var, std, prod, max, min = map(
        _method, (np.sum, np.mean, np.var, np.std, np.prod, np.max, np.min)
    )
    argmax, argmin, cumsum, any, all = map(_method, (np.argmax, np.argmin, np.cumsum, np.any, np.all))
    dot, trace, diagonal, clip, copy = map(_method, (np.dot, np.trace, np.diagonal, np.clip, np.copy))
    ravel, squeeze, swapaxes, repeat, take = map(
        _method, (np.ravel, np.squeeze, np.swapaxes, np.repeat, np.take)
    )

    def astype(self, dtype: Any, order: str = "K", casting: Any = "unsafe", copy: bool = True) -> Any:
        np.empty(0, self.dtype).astype(dtype, casting=casting)  # for NumPy's own errors
        return HANDLERS[np.astype](self, dtype)

    def flatten(self, order: str = "C") -> Any:
        return HANDLERS[np.ravel](self.copy(), order)

    round = __round__ = _method(np.round)

    def reshape(self, *shape: Any, **kwargs: Any) -> Any:
        return np.reshape(self, shape[0] if len(shape) == 1 else shape, **kwargs)

    def transpose(self, *axes: Any) -> Any:
        return HANDLERS[np.transpose](self, axes[0] if len(axes) == 1 else axes or None)

    def __getitem__(self, index: Any) -> Any:
        return HANDLERS[np.ndarray.__getitem__](self, index)

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise tracing_error(
            "a traced array cannot be assigned into; build the new one with np.where, "
            "np.stack or np.concatenate"
        )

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
        if self.dtype.kind != "f":
            if value is not None:
                return value
            what, instead = "plain_array[traced_ids], or the like,", "write lg.take(plain_array, traced_ids)"
        raise _needs_plain(
            self,
            what,
            f"{instead}, or drop it on purpose with lg.stop_gradient(x)" if value is not None else instead,
        )

    def __float__(self) -> float:
        what = "float(x), math.exp(x) and its kin, or buffer[i] = x"
        return float(
            self._plain(what, "keep x as it is, write np.exp(x), or collect values in a list for np.stack")
        )

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        what = "np.asarray(x), np.array([x, y]), buffer[i] = x or plain_array.dot(x)"
        instead = (
            "use x as it is, join values with np.stack([x, y]) or np.concatenate, or write plain_array @ x"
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


def _needs_plain(x: Tracer, what: str, instead: str) -> Exception:
    """A step may still run as the plain loop, where ``x`` is plain unless it carries a gradient."""
    if concrete(x) is None:
        return tracing_error(
            f"{what} needs a plain value, which a step, jit and vmap lack; {instead}", NeedsValues
        )
    return tracing_error(f"{what} would drop the gradient of a traced value; {instead}")


def _unsupported(name: str) -> Exception:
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
