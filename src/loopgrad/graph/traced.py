"""The array that records what NumPy does to it."""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NoReturn, Self

import numpy as np

from loopgrad.graph.source import NeedsValues, refusal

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


class Recorder:
    """Records operations while it is entered. Where several meet, the one made last takes the call."""

    def __init__(self) -> None:
        self.level: float = next(_levels)
        self.open = True
        self.watcher = _watcher.get()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.open = False

    def apply(self, op: Op, args: tuple[Any, ...], params: dict[str, Any]) -> Any:
        raise NotImplementedError

    def refuse(self) -> NoReturn:
        raise refusal(
            "a traced value escaped from the step or the differentiated function that made it; "
            "return it instead, among the step's outputs or with has_aux=True"
        )


class _Overwritten(Recorder):
    """Stands behind other names for an array after ``x += y``, which NumPy would have changed too."""

    def __init__(self) -> None:
        self.level, self.open = math.inf, False

    def apply(self, op: Op, args: tuple[Any, ...], params: dict[str, Any]) -> Any:
        self.refuse()

    def refuse(self) -> NoReturn:
        raise refusal(
            "this array was changed in place under another name, which cannot be traced; "
            "write x = x + y in place of x += y"
        )


_OVERWRITTEN = _Overwritten()


def concrete(x: Any) -> Any:
    """The NumPy value behind ``x``, or None inside a step, where there is none."""
    while type(x) is Traced:
        if not x.recorder.open:
            x.recorder.refuse()
        x = x.node.value
    return x


def _operator(ufunc: np.ufunc, swap: bool = False) -> Callable[..., Any]:
    def method(self: Traced, *other: Any) -> Any:
        result = HANDLERS[ufunc](*other, self) if swap else HANDLERS[ufunc](self, *other)
        if self.weak and type(result) is Traced:  # arithmetic on Python numbers gives a Python number
            result.weak = all(type(x) in (int, float) or getattr(x, "weak", False) for x in other)
        return result

    return method


def _in_place(ufunc: np.ufunc) -> Callable[..., Any]:
    plain = _operator(ufunc)

    def method(self: Traced, other: Any) -> Any:
        result = plain(self, other)
        if not self.shape:
            return result
        if result.shape != self.shape or not np.can_cast(result.dtype, self.dtype, "same_kind"):
            raise ValueError(f"{self!r} cannot hold {result!r}; write x = x + y in place of x += y")
        result = result.astype(self.dtype)
        self.recorder = _OVERWRITTEN
        for reference in self.aliases or ():
            alias = reference()
            if alias is not None and not _apart(alias.node, self.node):
                alias.recorder = _OVERWRITTEN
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


class Traced:
    """Stands in for an array under ``grad``, or inside a step. ``weak`` marks a Python number's stand-in."""

    __slots__ = ("__weakref__", "aliases", "dtype", "node", "recorder", "shape", "weak")

    def __init__(self, recorder: Recorder, node: Node, weak: bool = False) -> None:
        self.recorder = recorder
        self.node = node
        self.shape = node.shape
        self.dtype: np.dtype = node.dtype
        self.weak = weak
        self.aliases: list[weakref.ref[Traced]] | None = None

    def viewed_as(self, view: Traced) -> Traced:
        """Note that ``view`` would share memory with this array in NumPy."""
        if view is not self and view.shape:
            view.aliases = self.aliases = self.aliases or [weakref.ref(self)]
            view.aliases.append(weakref.ref(view))
        return view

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
            raise refusal(
                f"np.{ufunc.__name__} cannot write a traced value into an existing array; "
                "write total = total + x in place of total += x or out="
            )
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

    def astype(self, dtype: Any, copy: bool = True) -> Any:
        return HANDLERS[np.astype](self, dtype)

    def flatten(self) -> Any:
        return HANDLERS[np.ravel](self.copy())

    def reshape(self, *shape: Any, **kwargs: Any) -> Any:
        return np.reshape(self, shape[0] if len(shape) == 1 else shape, **kwargs)

    def transpose(self, *axes: Any) -> Any:
        return HANDLERS[np.transpose](self, axes[0] if len(axes) == 1 else axes or None)

    def __getitem__(self, index: Any) -> Any:
        return HANDLERS[np.ndarray.__getitem__](self, index)

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise refusal(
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
        raise refusal("a traced value cannot be pickled; return it, or use lg.stop_gradient(x)")

    def __bool__(self) -> bool:
        value = concrete(self)
        if value is None:
            raise refusal(
                "a step is traced once, so it cannot branch on a value with if, while, and, or, min or max; "
                "write np.where(condition, a, b), np.minimum or np.maximum"
            )
        return bool(value)

    def _plain(self, what: str, instead: str) -> NoReturn:
        if concrete(self) is None and self.dtype.kind != "f":
            raise refusal(
                "it uses a traced index or mask as a plain value, as in plain_array[traced_ids]; "
                "write lg.take(plain_array, traced_ids)",
                NeedsValues,
            )
        raise refusal(
            f"{what} would drop the gradient of a traced value; {instead}, "
            "or call lg.stop_gradient(x) first, outside a step, to drop it on purpose"
        )

    def __float__(self) -> NoReturn:
        self._plain(
            "float(x), math.exp(x) and its kin, or buffer[i] = x",
            "keep x as it is, write np.exp(x), or collect values in a list for np.stack",
        )

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        self._plain(
            "np.asarray(x), np.array([x, y]) or buffer[i] = x",
            "use x as it is, or join values with np.stack([x, y]) or np.concatenate",
        )

    def item(self) -> NoReturn:
        self._plain("x.item() or x.tolist()", "keep x as it is")

    tolist = item

    def __int__(self) -> int:
        value = concrete(self)
        if value is None:
            self._plain("int(x)", "write x.astype(int)")
        return int(value)

    def __index__(self) -> NoReturn:
        self._plain("a float used as an index", "write x.astype(int)")

    def __repr__(self) -> str:
        value = concrete(self) if self.recorder.open else None
        if value is None:
            return f"Traced({self.dtype}[{', '.join(map(str, self.shape))}])"
        return f"Traced({value})"

    def __format__(self, spec: str) -> str:
        value = concrete(self)
        return repr(self) if value is None else format(value, spec)


def _unsupported(name: str) -> Exception:
    return refusal(f"{name} does not take traced values; docs/derivatives.md lists the functions that do")


def _absent(name: str) -> property:
    def refuse(self: Traced) -> NoReturn:
        raise AttributeError(str(_unsupported(f"the array method or attribute .{name}")))

    return property(refuse)


# A __getattr__ would do the same, but slow down every attribute that does exist.
for _name in dir(np.ndarray):
    if not _name.startswith("_") and not hasattr(Traced, _name):
        setattr(Traced, _name, _absent(_name))
