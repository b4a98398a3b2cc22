"""``jit``, and the callable that it returns, which finds the program for each call or makes one.

A call takes the first of these ways that applies:

1. Inside another transformation, it calls the plain function, whose operations that one then records.
2. It tries the program that ran last, whose guards check the arguments and all that the function read.
3. It tries the other programs that were made for arguments of these shapes and types.
4. It traces the function. The new program is kept only if the watcher could follow everything.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import MethodType
from typing import Any, Protocol, Self, overload

from loopgrad import compiler
from loopgrad.autodiff.hoisting import current_step
from loopgrad.autodiff.scanning import current_runner
from loopgrad.graph.source import NeedsDigits, warn
from loopgrad.graph.tracer import Tracer, is_explaining
from loopgrad.jitted.program import LARGE, Program
from loopgrad.jitted.retracing import Retracing
from loopgrad.jitted.signature import Args, Kwargs, Tree
from loopgrad.jitted.state import tracing
from loopgrad.jitted.tracing import Traced, trace, trace_unwatched
from loopgrad.outside import MISSING
from loopgrad.outside.reads import Read
from loopgrad.pytree import PyTree

MOST_SIGNATURES = 128
MOST_VARIANTS = 4  # programs for one signature, such as with a global switch on and off
_FAILED_CHECKS = (IndexError, ValueError)  # what a program raises; LinAlgError is a ValueError
_jitting = tracing.get

Function = Callable[..., PyTree]
Positions = int | Sequence[int]
Names = str | Sequence[str]


@overload
def jit(f: Function, static_argnums: Positions = (), static_argnames: Names = ()) -> "Jitted": ...


@overload
def jit(
    f: None = None, static_argnums: Positions = (), static_argnames: Names = ()
) -> Callable[[Function], "Jitted"]: ...


def jit(
    f: Function | None = None, static_argnums: Positions = (), static_argnames: Names = ()
) -> "Jitted | Callable[[Function], Jitted]":
    """Compile a whole function, such as a training step, into one native call.

    The result gives what ``f`` gives, to rounding. Arrays and numbers among the arguments, in any pytree,
    are run-time values: new values reuse the program, but ``f`` cannot use one in an ``if`` or as a size.
    All other arguments are static: ``None``, booleans, strings, functions, a layer's fixed fields, and
    objects such as ``self``.

    ``f`` is traced again for other shapes, types or static arguments, and whenever something else that it
    read has changed, such as a global, an attribute or the contents of an array. If it uses something whose
    changes cannot be seen, such as a file or a pandas object, it is traced on every call, with a warning.

    Args:
        f: The function. It returns arrays and numbers, in any pytree. It may call ``optimizer.step``, but
            may have no other side effect. Leave it out to get a decorator with the options below.
        static_argnums: The positions of arguments that are static even if they are numbers.
        static_argnames: The same, by name.

    Returns:
        A function like ``f``. Its ``traces`` counts the traces so far, and its ``program(*args)`` gives
        the compiled program for some arguments, to be printed.

    Raises:
        TypeError: When the result is called, if ``f`` branches on a run-time value, changes an argument or
            something outside itself, or draws from a random generator.
        ValueError: A static position or name is not among the parameters of ``f``.

    Examples:
        >>> @lg.jit(static_argnames="n")
        ... def first_squares(x, n):
        ...     return np.sum(x[:n] ** 2)
        >>> float(first_squares(np.array([1.0, 2.0, 3.0]), 2))
        5.0
        >>> float(first_squares(np.array([3.0, 4.0, 5.0]), 2)), first_squares.traces
        (25.0, 1)
    """
    if f is None:
        return lambda f: jit(f, static_argnums, static_argnames)
    return Jitted(f, static_arguments("jit", f, static_argnums, static_argnames))


def static_arguments(
    owner: str, f: Function, static_argnums: Positions, static_argnames: Names
) -> frozenset[int | str]:
    """The positions and the names of the static arguments of ``f``, since a call may pass each either way.

    ``owner`` is the name of the public function that was called, for errors.
    """
    if not callable(f):
        raise TypeError(f"{owner} takes a function, not a {type(f).__name__}")
    numbers = [static_argnums] if isinstance(static_argnums, int) else list(static_argnums)
    names = [static_argnames] if isinstance(static_argnames, str) else list(static_argnames)
    if not (all(isinstance(i, int) for i in numbers) and all(isinstance(name, str) for name in names)):
        raise TypeError("static_argnums holds positions, and static_argnames holds names")
    if not numbers and not names:
        return frozenset()
    try:
        parameters = inspect.signature(f).parameters
    except (TypeError, ValueError):  # some compiled functions have no signature
        return frozenset([*numbers, *names])

    kinds = {parameter.kind for parameter in parameters.values()}
    positional = [name for name, p in parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    if inspect.Parameter.VAR_POSITIONAL not in kinds:
        for i in numbers:
            if not -len(positional) <= i < len(positional):
                raise ValueError(
                    f"static_argnums has {i}, but the function takes {len(positional)} arguments"
                )
        numbers = [i % len(positional) for i in numbers]
    if inspect.Parameter.VAR_KEYWORD not in kinds:
        for name in names:
            if name not in parameters:
                raise ValueError(f"static_argnames has {name!r}, but the function takes {list(parameters)}")
    static: set[int | str] = {*numbers, *names}
    for i, name in enumerate(positional):
        if i in numbers or name in names:
            static |= {i, name}
    return frozenset(static)


class Guarded(Protocol):
    """What a trace is turned into: a ``Program``, or a ``Staged`` for another framework."""

    run: Callable[[Args, Kwargs], Any]
    """Gives the result for a call, or MISSING if its guards find that it is not for this call."""
    reads: list[Read]
    arrays: dict[str, int]

    def __init__(self, traced: Traced, call: Tree) -> None: ...


@dataclass
class _Untrusted:
    """The record of a signature whose trace had a blind spot, and so is made anew for each call."""

    calls: int = 0
    needs_digits: bool = False
    """Whether the function cannot be traced at all, since it may compute with a value's text."""
    last: Guarded | None = None
    """Never run again. It is held so that the next trace finds its machine code still in memory."""

    def is_due_for_watching(self) -> bool:
        """Whether to look again, as the blind spot may be gone: a file may have been read into a cache.

        Watching is slow, so it is done at calls 2, 4, 8 and so on.
        """
        return (self.calls + 1).bit_count() == 1


def _no_program(args: Args, kwargs: Kwargs) -> object:
    """Stands in for the latest program's ``run`` and fits no call, which sends it to the slower look-up."""
    return MISSING


class Decorated:
    """What makes an object stand in for the function that it wraps: its name, binding and pickling."""

    _watched = ("__wrapped__",)  # all that matters of it to a traced function that calls it
    __wrapped__: Function
    __call__: Function

    def __init__(self, f: Function) -> None:
        functools.update_wrapper(self, f, updated=())

    def _options(self) -> tuple[object, ...]:
        """The constructor's arguments after the function."""
        return ()

    def __get__(self, instance: object, owner: type | None = None) -> Self | MethodType:
        """Binds ``self`` as a plain function would, so that ``@jit`` works on methods."""
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> str | tuple[type, tuple[object, ...]]:
        """Pickle it by name, as a function is, or else as the plain function with its options."""
        name = getattr(self, "__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:
            return name
        return type(self), (self.__wrapped__, *self._options())

    def __repr__(self) -> str:
        return f"jit({self.__wrapped__!r})"


class Jitted(Decorated):
    """A function under ``jit``. Call it as you would the function."""

    _kind: type[Guarded] = Program

    def __init__(self, f: Function, static: frozenset[int | str]) -> None:
        super().__init__(f)
        self._traces = 0
        self._static = static
        # Each use of these is atomic, so a race between threads only costs a second trace.
        self._programs: dict[Hashable, list[Guarded] | _Untrusted] = {}
        self._latest: Callable[[Args, Kwargs], Any] = _no_program
        self._retracing = Retracing(getattr(f, "__name__", type(f).__name__))
        _follow_autoreload()

    @property
    def traces(self) -> int:
        """How many times the function has been traced into a program."""
        return self._traces

    def __call__(self, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        """Runs the latest program if it fits, or else finds or traces one; see the module's list of ways."""
        if current_runner() or _jitting() or current_step() or is_explaining():
            return self.__wrapped__(*args, **kwargs)
        try:
            result = self._latest(args, kwargs)
        except _FAILED_CHECKS:
            pass  # see _run
        else:
            return self._find_or_trace(args, kwargs) if result is MISSING else result
        return self.__wrapped__(*args, **kwargs)

    def program(self, /, *args: PyTree, **kwargs: PyTree) -> Program:
        """Trace and compile the function for these arguments, without running it.

        Args:
            *args: Arguments, as for a call.
            **kwargs: Keyword arguments, as for a call.

        Returns:
            The program. Print it, or its ``graph``, its ``plan`` or the names in its ``watched``.

        Examples:
            >>> print(lg.jit(np.exp).program(np.ones(3)).graph)
            graph(v0: float64[3]):
              v1: float64[3] = exp(v0)
              return v1
        """
        call = Tree.of_call(args, kwargs, self._static)
        return Program(trace(self.__wrapped__, call), call)

    def _find_or_trace(self, args: Args, kwargs: Kwargs) -> Any:
        """Runs a call that the latest program does not fit: by another stored program, or by a new trace.

        A new program is kept for later calls only if it was watched and has no blind spot.
        """
        call = Tree.of_call(args, kwargs, self._static)
        if Tracer in map(type, call.leaves()):
            return self._without_program(args, kwargs)
        entry = self._programs.get(call.key, [])
        if isinstance(entry, _Untrusted) and entry.needs_digits:
            return self._without_program(args, kwargs)
        known = entry if isinstance(entry, list) else []
        for program in known:
            if program.run is not self._latest:
                result = self._run(program, args, kwargs)
                if result is not MISSING:
                    self._keep(call, program, known)
                    if self._retracing.reused():
                        self._latest = program.run
                    return result

        compiler.get_ready()
        untrusted = entry if isinstance(entry, _Untrusted) else _Untrusted()
        needs_watching = untrusted.is_due_for_watching()
        try:
            traced = (trace if needs_watching else trace_unwatched)(self.__wrapped__, call)
        except NeedsDigits as error:
            if self._kind is not Program:  # another framework needs a graph
                raise
            warn(f"{self!r} is not compiled, and runs as the plain function: {error}")
            self._remember(call, _Untrusted(needs_digits=True))
            return self._without_program(args, kwargs)
        if traced.is_nested():
            return self._without_program(args, kwargs)
        program = self._kind(traced, call)
        self._traces += 1
        self._latest = _no_program  # so that the next call comes here, and a reuse is counted
        if needs_watching and traced.blind_spot is None:
            self._keep(call, program, known)
            self._retracing.traced(call, known[0].reads if known else [])
        else:
            untrusted.calls, untrusted.last = untrusted.calls + 1, program
            self._remember(call, untrusted)
            if traced.blind_spot is not None:
                self._retracing.blind(traced.blind_spot)
        result = self._run(program, args, kwargs)
        if result is MISSING:  # another thread has just changed something that the function read
            return self._without_program(args, kwargs)
        return result

    def _keep(self, call: Tree, program: Guarded, known: list[Guarded]) -> None:
        """Put ``program`` first among those for this call's signature."""
        # A program holds copies of the arrays that it compares, so an outdated one with large ones must go.
        others = [other for other in known if other is not program and sum(other.arrays.values()) < LARGE]
        self._remember(call, [program, *others][:MOST_VARIANTS])

    def _remember(self, call: Tree, entry: list[Guarded] | _Untrusted) -> None:
        """Store ``entry`` as the most recently used, and drop the least recently used if there are many."""
        self._programs.pop(call.key, None)
        self._programs[call.key] = entry
        if len(self._programs) > MOST_SIGNATURES:
            self._programs.pop(next(iter(list(self._programs))), None)

    def _without_program(self, args: Args, kwargs: Kwargs) -> Any:
        """Runs the plain function, for a call that no program can serve. ``Staging`` raises here instead."""
        return self.__wrapped__(*args, **kwargs)

    def _run(self, program: Guarded, args: Args, kwargs: Kwargs) -> Any:
        """The program's result, or the plain function's if the program fails a check such as an index's.

        The failed program has changed nothing. The plain function either raises the error itself, with the
        value and the user's line, or catches it and goes on, which no compiled program can.
        """
        with suppress(*_FAILED_CHECKS):
            return program.run(args, kwargs)
        return self.__wrapped__(*args, **kwargs)

    def _options(self) -> tuple[object, ...]:
        return (self._static,)


def _follow_autoreload() -> None:
    """Have IPython's ``%autoreload`` update a jitted function that was imported by name, like any other."""
    rules = getattr(sys.modules.get("IPython.extensions.autoreload"), "UPDATE_RULES", None)
    if rules is not None and _RELOAD_RULE not in rules:
        rules.append(_RELOAD_RULE)


def _are_both_jitted(old: object, new: object) -> bool:
    """Tells IPython's ``%autoreload`` whether our rule applies to an object and its reloaded version."""
    return isinstance(old, Jitted) and isinstance(new, Jitted)


def _become(old: Jitted, new: Jitted) -> None:
    """Makes ``old`` act as its reloaded version, for ``%autoreload``, so existing references see the edit."""
    old.__dict__ = new.__dict__


_RELOAD_RULE = (_are_both_jitted, _become)
