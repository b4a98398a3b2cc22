"""``Tracer``, the stand-in for an array that records what NumPy does to it, and its ``Interpreter``.

This is where a user's function meets loopgrad. ``grad``, ``scan`` and ``jit`` call it with tracers in place
of arrays. NumPy hands every operation on a tracer back to us, through ``__array_ufunc__`` and
``__array_function__``; ``HANDLERS`` turns it into primitives, and the tracer's interpreter records those.

Whatever cannot be recorded, such as ``float(x)`` or ``if x > 0`` in a step, is refused with an error that
names the user's line and the fix. It is never answered with a guess.
"""

from __future__ import annotations

import itertools
import math
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from operator import attrgetter
from types import FrameType
from typing import Any, NoReturn, Self

import numpy as np

from loopgrad.graph.source import (
    NeedsDigits,
    NeedsValues,
    TracingError,
    catches_errors,
    has_just_refused,
    is_assigning_an_item,
    is_users,
    library_call,
    tracing_error,
    user_frame,
)
from loopgrad.graph.text import is_only_shown

HANDLERS: dict[Any, Callable[..., Any]] = {}
"""What each NumPy function does with traced values. The package ``numpy_api`` fills it."""

_NO_NUMBERS = frozenset({type(None), str, list, tuple})
_PYTHON_NUMBERS = (bool, int, float, complex)
_BITWISE = (np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.invert)
_MAY_OVERFLOW = (np.add, np.subtract, np.multiply, np.power, np.left_shift)
_DIVISIONS = (np.divide, np.floor_divide, np.remainder)
_EXACT_BELOW = 2.0**53  # a float64 holds every integer below this
_GIVE_ARRAYS = frozenset(
    {np.copy, np.where, np.broadcast_to, np.zeros_like, np.ones_like, np.empty_like, np.full_like}
)
"""The functions whose result is an array even when it has no axes, where others give a NumPy scalar."""
_KEEP_ARRAYS = frozenset({np.reshape, np.squeeze, np.transpose, np.astype})
"""The functions that give such an array if they are given an array."""

_levels = itertools.count()
_newest = -1  # the level of the interpreter that was made last
_innermost: ContextVar[float] = ContextVar("innermost", default=-1)  # that of the one entered last
_watcher: ContextVar[Callable[[Any], None] | None] = ContextVar("watcher", default=None)


@contextmanager
def watch(callback: Callable[[Any], None]) -> Iterator[None]:
    """Call ``callback(node)`` as each operation is recorded, while the user's frame is on the stack.

    ``explain`` finds the user's names and lines for the nodes this way.
    """
    token = _watcher.set(callback)
    try:
        yield
    finally:
        _watcher.reset(token)


def is_explaining() -> bool:
    """Whether the code runs inside ``watch``, and so should record every operation as the user wrote it."""
    return _watcher.get() is not None


class Interpreter:
    """Records the operations on its tracers, for as long as its ``with`` block lasts.

    Interpreters can be nested, as for ``grad`` inside ``jit``. Each has a ``level``, higher for a newer one.
    An operation goes to the highest interpreter among its operands', which hands it on to those below.
    """

    keeps_values = False
    """Whether it keeps each value that it computes, in its list ``nodes``."""
    checks_integers = False
    """Whether it checks that a Python integer's stand-in does not wrap round, as the integer would not."""

    def __init__(self) -> None:
        global _newest
        self.level: float = next(_levels)
        _newest = max(_newest, int(self.level))
        self.open = True
        self.watcher = _watcher.get()

    @property
    def shows_writes(self) -> bool:
        """Whether each assignment into an array must give a whole new array, for the watcher to show."""
        return self.watcher is not None

    def __enter__(self) -> Self:
        self._outer = _innermost.get()
        _innermost.set(self.level)
        return self

    def __exit__(self, *error: object) -> None:
        self.open = False
        _innermost.set(self._outer)

    def owns(self, x: object) -> bool:
        """Whether ``x`` is one of this interpreter's tracers."""
        return type(x) is Tracer and x.interpreter is self

    def is_innermost(self) -> bool:
        """Whether the running code is this interpreter's own function, and not one transformed inside it."""
        return _innermost.get() == self.level

    def apply(self, op: Any, args: tuple[Any, ...], params: dict[str, Any]) -> Any:
        """Record the primitive ``op(*args, **params)``, and give its result as a tracer."""
        raise NotImplementedError

    def lift(self, value: object, shape: tuple[int, ...]) -> Any:
        """A value from outside this interpreter, broadcast to ``shape`` as one of its own tracers."""
        return self.apply(HANDLERS["broadcast"], (value,), {"shape": shape})

    def refuse(self) -> NoReturn:
        """Raise the error for a tracer that is used after this interpreter has finished."""
        raise tracing_error(
            "a traced value escaped from the step or the differentiated function that made it; "
            "return it instead, among the step's outputs or with has_aux=True"
        )


def concrete(x: Any) -> Any:
    """The NumPy value behind ``x``. It is None in a step and under ``jit``, where there is none yet."""
    while type(x) is Tracer:
        if not x.interpreter.open:
            x.interpreter.refuse()
        x = x.node.value
    return x


def is_array(x: object) -> bool:
    """Whether ``x`` is or stands for an array, which can be changed in place, and not a scalar."""
    if type(x) is Tracer:
        return bool(x.shape) or getattr(x, "stands_for", None) is np.ndarray
    return isinstance(x, np.ndarray)


def _operator(ufunc: Any, swap: bool = False) -> Callable[..., Any]:
    """The method for a Python operator, such as ``__add__``. With ``swap`` it is the reflected one."""

    def method(self: Tracer, *other: Any) -> Any:
        if self.weak and all(type(x) in _PYTHON_NUMBERS or getattr(x, "weak", False) for x in other):
            return _on_python_numbers(ufunc, *((*other, self) if swap else (self, *other)))
        if other and type(other[0]) in _NO_NUMBERS and not self.shape:
            if ufunc in (np.equal, np.not_equal) and type(other[0]) not in (list, tuple):
                return ufunc is np.not_equal  # as in rate == "auto"
            if ufunc is np.multiply and self.dtype.kind in "iu":
                raise _needs_plain(self, "repeating a list or tuple by *", "make it an array to multiply it")
        return HANDLERS[ufunc](*other, self) if swap else HANDLERS[ufunc](self, *other)

    return method


def _on_python_numbers(ufunc: np.ufunc, *args: Any) -> Any:
    """An operator on Python numbers and their stand-ins, by Python's rules and not NumPy's.

    The result stands for a Python number again. Where 64 bits could give another answer than Python's
    unbounded integers, the graph gets a check, which raises when it runs.
    """
    kinds = [x.dtype.kind if type(x) is Tracer else np.dtype(type(x)).kind for x in args]
    if ufunc not in _BITWISE and "b" in kinds:  # True + True is 2
        args = tuple(_as_integer(x) if kind == "b" else x for x, kind in zip(args, kinds))
    # Whether a power of integers is an integer depends on the exponent's sign: 2**-1 is 0.5.
    is_integer_power = ufunc is np.power and set(kinds) <= set("biu")
    is_made_float = is_integer_power and (type(args[1]) is Tracer or args[1] < 0)
    if is_made_float:
        args = (args[0] * 1.0, args[1])
    if ufunc in (np.floor_divide, np.remainder) and _may_be_rounded_integer(args[0]):
        args = (_checked(abs(args[0]) < _EXACT_BELOW, args[0], "must stay below 2**53 after **"), args[1])

    result = HANDLERS[ufunc](*args)
    if type(result) is not Tracer:
        return result.item()
    a, b = args[0], args[-1]
    checks = result.interpreter.checks_integers
    is_integer = result.dtype.kind == "i"
    divides_by_tracer = ufunc in _DIVISIONS and type(b) is Tracer
    if is_made_float and checks:
        result = _checked(abs(result) < _EXACT_BELOW, result, "must stay below 2**53 after **")
    elif is_integer and ufunc in _MAY_OVERFLOW and (checks or _grows_fast(ufunc, a, b, result)):
        a, b = np.multiply(a, 1.0), np.multiply(b, 1.0)
        rough = a * np.exp2(np.minimum(b, 64)) if ufunc is np.left_shift else ufunc(a, b)
        result = _checked(abs(rough) < 2.0**63, result, "must fit in 64 bits")
    elif divides_by_tracer and ((is_integer and checks) or catches_errors(user_frame().f_code)):
        result = _checked(np.not_equal(b, 0), result, "or float cannot be divided by 0")
    result.weak = True
    return result


def _as_integer(x: Tracer | bool) -> Tracer | int:
    return int(x) if isinstance(x, bool) else x.astype(int)


def _checked(is_right: object, x: object, rule: str) -> Tracer:
    """``x``, behind a run-time check that ``is_right``. ``rule`` completes "a Python integer ..."."""
    result: Tracer = HANDLERS["checked integer"](is_right, x, rule)
    result.weak = True
    return result


def _grows_fast(ufunc: np.ufunc, a: object, b: object, result: Tracer) -> bool:
    """Whether repeating this in a step could outgrow 64 bits. A counter, as ``t + 1``, never does.

    ``ufunc(a, b)`` is arithmetic on stand-ins for Python integers, which would never wrap round. If this is
    true, its ``result`` gets a run-time check for overflow.
    """
    if concrete(result) is not None:
        return False
    return ufunc not in (np.add, np.subtract) or (type(a) is Tracer and type(b) is Tracer)


def _may_be_rounded_integer(x: object, depth: int = 8) -> bool:
    """Whether ``x`` is a traced float that was computed from a power, which Python may hold exactly.

    An integer to a traced power is computed as a float, which is exact only below ``2**53``. So ``//`` and
    ``%`` of such a value get a run-time check. The search goes ``depth`` operations back.
    """
    if type(x) is not Tracer or x.dtype.kind != "f":
        return False
    nodes = {x.node}
    for _ in range(depth):
        if any(node.op.name == "power" for node in nodes):
            return True
        nodes = {arg for node in nodes for arg in node.args}
    return False


def _arithmetic(ufunc: np.ufunc) -> tuple[Callable[..., Any], ...]:
    """The three methods of one operator, such as ``__add__``, ``__radd__`` and ``__iadd__``."""
    plain = _operator(ufunc)

    def in_place(self: Tracer, other: object) -> Any:
        result = plain(self, other)
        return HANDLERS["in place"](self, result) if is_array(self) else result

    return plain, _operator(ufunc, swap=True), in_place


def _method(function: object) -> Callable[..., Any]:
    """The array method that means what NumPy's function means, as ``x.sum()`` means ``np.sum(x)``."""
    return lambda self, *args, **kwargs: self.__array_function__(function, (), (self, *args), kwargs)


class _OfSequences:
    """A method that scalars lack, so that ``hasattr(x, "__len__")`` answers as for the plain value."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method

    def __get__(self, x: Tracer | None, owner: type) -> Callable[..., Any]:
        # len(x) comes here too, and should fail with the method's own TypeError. Only a test spells the name.
        is_scalar = x is not None and not is_array(x)
        if is_scalar and self._method.__name__ in sys._getframe(1).f_code.co_consts:
            raise AttributeError(self._method.__name__)
        return self._method.__get__(x, owner)


class _NoMethods:
    __hash__ = None  # type: ignore[assignment]


class _HidesMethods(type):
    """Keeps Tracer's methods from ``collections.abc``, so that only the plain value's class answers there.

    ``isinstance(x, Iterable)`` is true if either ``x.__class__`` or ``type(x)`` has ``__iter__``. Tracer has
    one for arrays, which would make a traced scalar iterable too.
    """

    @property  # type: ignore[misc]
    def __mro__(cls) -> tuple[type, ...]:
        if sys._getframe(1).f_code.co_name == "_check_methods":
            return (_NoMethods,)
        return (cls, object)


class Tracer(metaclass=_HidesMethods):
    """Stands in for an array or a number, under ``grad``, ``vmap`` or ``jit``, or inside a step.

    A node never changes, but an array can. So a tracer is a changeable pointer to a node: after
    ``x[0] = 1`` it points to the node of the updated array, and so do its views.
    """

    __slots__ = (
        *("__weakref__", "born", "copied", "dtype", "interpreter", "node", "origin", "stands_for", "views"),
        *("row_views", "weak"),
    )
    stands_for: type
    """The class of the plain value, where shape and dtype do not tell it. Only set on some tracers."""
    row_views: tuple[int, dict[int, list[weakref.ref[Tracer]]]]
    """An axis, and by row the views of single rows along it. Writes move them here from ``views``."""
    __pandas_priority__ = 5000  # pandas leaves its operators to ours, which refuse it by name

    def __init__(self, interpreter: Interpreter, node: Any, weak: bool = False) -> None:
        self.interpreter = interpreter
        self.node = node
        self.dtype: np.dtype = node.dtype
        self.weak = weak
        """Whether it stands for a Python number, which takes the type of the arrays that it meets."""
        self.born = _newest
        """The level of the newest interpreter at the time when it was made."""
        self.copied = False
        """Whether it is a copy, which may be written to even if its node is an argument's."""
        self.origin: tuple[Tracer, Any, dict[str, Any]] | None = None
        """For a view: the array that it is a view of, and the operation and parameters that made it."""
        self.views: list[weakref.ref[Tracer]] | None = None

    def viewed_as(self, view: Tracer, op: Any, params: dict[str, Any]) -> Tracer:
        """Note that in NumPy ``view``, which is ``op(self, **params)``, would share this array's memory.

        The two are linked so that a later write into either reaches the other. It returns ``view``.
        """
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
        """Whether the innermost function that is being traced made this array.

        Only such an array may be assigned into. A write to an argument or a closed-over array would be a side
        effect, which a trace cannot repeat.
        """
        return self.born >= _innermost.get() and (self.copied or self.node.op.name != "input")

    shape: Any = property(attrgetter("node.shape"))  # read-only, since assigning to it reshapes in NumPy

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The plain value's class, if the user's ``isinstance`` asks, so that a branch goes the same way."""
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
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    device = "cpu"

    @property
    def T(self) -> Any:
        return HANDLERS[np.transpose](self)

    @property
    def mT(self) -> Any:
        return HANDLERS[np.swapaxes](self, -1, -2)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        """NumPy calls this in place of a ufunc, such as ``np.exp``, that has a tracer among its operands."""
        handler = HANDLERS.get(ufunc if method == "__call__" else (ufunc, method))
        if handler is not None and not kwargs:
            return handler(*args)
        name = _ufunc_name(ufunc) + ("" if method == "__call__" else f".{method}")
        if handler is None and name in HANDLERS:  # SciPy's are listed by name, so that we need not import it
            HANDLERS[ufunc] = HANDLERS[name](ufunc)
            return self.__array_ufunc__(ufunc, method, *args, **kwargs)
        (out, *_) = kwargs.get("out", [None])
        if handler and type(out) is Tracer and len(kwargs) == ufunc.nout == 1:
            out[...] = handler(*args)
            return out
        plain = _as_constants(args)
        if plain is not None and type(out) is not Tracer:
            return getattr(ufunc, method)(*plain, **kwargs)
        if isinstance(out, np.ndarray):
            raise _needs_plain(
                self, f"writing {name} into a plain array, by += or out=,", "write total = total + x"
            )
        raise _unsupported(f"{name} with {', '.join(kwargs)}=" if kwargs and handler else name)

    def __array_function__(
        self, function: Callable[..., Any], types: object, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """NumPy calls this in place of any other of its functions, such as ``np.stack``."""
        handler = HANDLERS.get(function)
        if handler is not None:
            try:
                result = handler(*args, **kwargs)
            except TypeError as error:
                raised_inside = error.__traceback__ is None or error.__traceback__.tb_next is not None
                if raised_inside:  # otherwise the handler does not take these arguments
                    raise
            else:
                if type(result) is Tracer and not result.node.shape:
                    return _scalar_or_array(result, function, args)
                return result
        plain = _as_constants(args)
        if plain is not None:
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

    def __hash__(self) -> int:
        if is_array(self):
            raise TypeError("unhashable type: 'numpy.ndarray'")
        return hash(self._plain("looking a value up in a dict or set", "index an array with lg.take").item())

    sum, mean, var, std, prod, max, min = map(
        _method, (np.sum, np.mean, np.var, np.std, np.prod, np.max, np.min)
    )
    argmax, argmin, cumsum, any, all = map(_method, (np.argmax, np.argmin, np.cumsum, np.any, np.all))
    argsort, cumprod, searchsorted = map(_method, (np.argsort, np.cumprod, np.searchsorted))
    dot, trace, diagonal, clip = map(_method, (np.dot, np.trace, np.diagonal, np.clip))
    ravel, squeeze, swapaxes, repeat, take = map(
        _method, (np.ravel, np.squeeze, np.swapaxes, np.repeat, np.take)
    )

    def astype(self, dtype: Any, order: str = "K", casting: Any = "unsafe", copy: bool = True) -> Any:
        np.empty(0, self.dtype).astype(dtype, casting=casting)  # for NumPy's own errors
        result = HANDLERS[np.astype](self, dtype, copy=copy)
        if type(result) is Tracer and not result.shape and is_array(self):
            result.stands_for = np.ndarray
        return result

    def copy(self, order: str = "C") -> Any:
        result = HANDLERS[np.copy](self, order)
        if not result.shape and is_array(self):
            result.stands_for = np.ndarray
        return result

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

    @_OfSequences
    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    @_OfSequences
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
                "write np.where(condition, a, b), np.minimum or np.maximum, or else lg.cond or lg.while_loop"
            )
        return bool(value)

    def _plain(self, what: str, instead: str) -> Any:
        """The plain value, where there is one and no gradient is lost by taking it. Else a refusal.

        ``what`` names the use that needs the value, and ``instead`` says what to write in its place.
        """
        value = concrete(self)
        if value is not None and _as_constants([self]):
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
        return float(
            self._plain("float(x), or math.exp(x) and its kin,", "keep x as it is, or write np.exp(x)")
        )

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        what = "np.array(values), np.asarray(x) or plain_array.dot(x)"
        instead = "write np.stack(values), x itself or plain_array @ x"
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
        return self._without_digits(sys._getframe(1)) if value is None else f"Tracer({value})"

    def __str__(self) -> str:
        value = concrete(self) if self.interpreter.open else None
        return self._without_digits(sys._getframe(1)) if value is None else str(value)

    def __format__(self, spec: str) -> str:
        value = concrete(self)
        return self._without_digits(sys._getframe(1)) if value is None else format(value, spec)

    def _without_digits(self, asker: FrameType) -> str:
        """The text for a value that has no numbers, unless the code in ``asker`` might compute with it."""
        if self.interpreter.open and not is_only_shown(asker) and not has_just_refused():
            raise tracing_error(
                "text made from a traced value, other than for print or a log, needs a plain value, which a "
                "step, jit and vmap lack; print it directly, or return the value and format it outside",
                NeedsDigits,
            )
        return f"Tracer({self.dtype}[{', '.join(map(str, self.shape))}])"


def _scalar_or_array(result: Tracer, function: Callable[..., Any], args: tuple[Any, ...]) -> Tracer:
    """A result with no axes, marked as what NumPy's ``function`` would give: a scalar or a 0-d array.

    The difference shows in the user's code: ``+=`` changes a 0-d array in place, and ``isinstance`` tells
    them apart.
    """
    if function in (np.real, np.imag):
        return result
    gives_array = function in _GIVE_ARRAYS or (function in _KEEP_ARRAYS and args and is_array(args[0]))
    if result.weak or gives_array != is_array(result):  # np.sum(2.0) is no Python number
        result = result.duplicate() if function in _GIVE_ARRAYS else Tracer(result.interpreter, result.node)
        result.weak = False
        if gives_array:
            result.stands_for = np.ndarray
    return result


def _as_constants(args: Sequence[object]) -> list[Any] | None:
    """``args`` as plain arrays, if the traced ones depend on no input, as ``np.ones_like(x)`` does not.

    Any function of NumPy can then run on them, since there is no gradient to lose. Otherwise None.
    """
    pending = [x.node for x in args if type(x) is Tracer]
    seen = set()
    while pending:
        node = pending.pop()
        is_input = not node.args and node.op.name != "constant"
        if node.value is None or is_input:
            return None
        if node not in seen:
            seen.add(node)
            pending += node.args
            if type(node.value) is Tracer:
                pending.append(node.value.node)
    if not seen:
        return None
    return [np.broadcast_to(concrete(x), x.shape) if type(x) is Tracer else x for x in args]


def _ufunc_name(ufunc: np.ufunc) -> str:
    """The name that a user would write, such as "np.exp" or "scipy.special.erf"."""
    name = ufunc.__name__
    for prefix, module in (("np.", np), ("scipy.special.", sys.modules.get("scipy.special"))):
        if getattr(module, name, None) is ufunc:
            return prefix + name
    return name


def _needs_plain(x: Tracer, what: str, instead: str) -> Exception:
    """The refusal for a use of ``x`` that needs its plain value. Arguments are as for ``Tracer._plain``.

    In a step it is a ``NeedsValues``, which tells ``scan`` to try the plain Python loop.
    """
    if (called := library_call()) is not None:
        what, instead = f"{called}, which works on plain arrays,", "write it in NumPy's own functions"
        if (ours := called.rpartition(".")[2]) in sys.modules["loopgrad"].__all__:
            instead = f"write lg.{ours}"
        if called.partition(".")[0] in ("np", "numpy") and getattr(np, ours, None) in HANDLERS:
            # NumPy would have handed us the call, had it seen the traced value among the arguments.
            what, instead = f"{called} of a list", f"write {called}(np.stack(values))"
    elif x.dtype.kind in "fc" and is_assigning_an_item():
        what = "buffer[i] = x, where the buffer is a plain array,"
        instead = "make the buffer with np.zeros_like(w, shape=...), for a weight w among the arguments"
    if concrete(x) is None:
        return tracing_error(
            f"{what} needs a plain value, which a step, jit and vmap lack; {instead}", NeedsValues
        )
    return tracing_error(f"{what} would drop the gradient of a traced value; {instead}")


def _unsupported(name: str) -> TracingError:
    """The refusal for a function that has no handler."""
    if (called := library_call()) is not None:
        name = f"{called} calls {name}, which"
    return tracing_error(
        f"{name} does not take traced values; docs/derivatives.md lists the functions that do"
    )


def _absent(name: str) -> property:
    """A property for an attribute that arrays have and tracers do not. A method refuses when it is called."""

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise _unsupported(f"the array method or attribute .{name}")

    def get(self: Tracer) -> Callable[..., NoReturn]:
        # A Python number lacks it too, and libraries probe their arguments with hasattr.
        if self.weak or not is_users(sys._getframe(1)):
            raise AttributeError(str(_unsupported(f"the array method or attribute .{name}")))
        return refuse if callable(getattr(np.ndarray, name)) else refuse()

    return property(get)


# A __getattr__ would do the same, but slow down every attribute that does exist.
for _name in dir(np.ndarray):
    if not _name.startswith("_") and not hasattr(Tracer, _name):
        setattr(Tracer, _name, _absent(_name))
