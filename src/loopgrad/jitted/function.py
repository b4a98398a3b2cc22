"""The function that ``jit`` gives: it finds the program for a call, or makes one."""

import functools
import inspect
import sys
from collections.abc import Callable, Hashable, Sequence
from types import MethodType
from typing import Any

from loopgrad import compiler
from loopgrad.autodiff.hoisting import current_step
from loopgrad.autodiff.scanning import current_runner
from loopgrad.graph.tracer import Tracer, is_watched
from loopgrad.jitted.program import LARGE, Program
from loopgrad.jitted.signature import Tree
from loopgrad.jitted.state import tracing
from loopgrad.jitted.tracing import trace
from loopgrad.outside import MISSING

MOST_SIGNATURES = 128
MOST_VARIANTS = 4  # programs for one signature, such as with a global switch on and off
_jitting = tracing.get


def jit(
    f: Callable[..., Any] | None = None,
    static_argnums: int | Sequence[int] = (),
    static_argnames: str | Sequence[str] = (),
) -> Any:
    """``f``, traced whole and compiled: it gives what ``f`` gives, to rounding.

    Arrays and numbers among the arguments are run-time values, unless they are listed as static. ``f`` is
    traced again for other shapes, types or static arguments, and when anything that it has read has changed.
    """
    if f is None:
        return functools.partial(jit, static_argnums=static_argnums, static_argnames=static_argnames)
    return Jitted(f, static_arguments("jit", f, static_argnums, static_argnames))


def static_arguments(
    owner: str,
    f: Callable[..., Any],
    static_argnums: int | Sequence[int],
    static_argnames: str | Sequence[str],
) -> frozenset[int | str]:
    """The static arguments, whether they come by position or by name."""
    if not callable(f):
        raise TypeError(f"{owner} takes a function, not a {type(f).__name__}")
    numbers = [static_argnums] if isinstance(static_argnums, int) else list(static_argnums)
    names = [static_argnames] if isinstance(static_argnames, str) else list(static_argnames)
    if not (all(isinstance(i, int) for i in numbers) and all(isinstance(name, str) for name in names)):
        raise TypeError("static_argnums holds positions, and static_argnames holds names")
    try:
        parameters = inspect.signature(f).parameters if numbers or names else {}
    except (TypeError, ValueError):
        return frozenset([*numbers, *names])
    kinds = {p.kind for p in parameters.values()}
    positional = [name for name, p in parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    if inspect.Parameter.VAR_POSITIONAL not in kinds:
        if bad := [i for i in numbers if not -len(positional) <= i < len(positional)]:
            raise ValueError(
                f"static_argnums has {bad[0]}, but the function takes {len(positional)} arguments"
            )
        numbers = [i % len(positional) for i in numbers]
    if inspect.Parameter.VAR_KEYWORD not in kinds and (unknown := set(names) - set(parameters)):
        raise ValueError(f"static_argnames has {min(unknown)!r}, but the function takes {list(parameters)}")
    pairs = [(i, name) for i, name in enumerate(positional) if i in numbers or name in names]
    return frozenset([*numbers, *names, *[either for pair in pairs for either in pair]])


def _nothing(args: Any, kwargs: Any) -> Any:
    return MISSING


class Jitted:
    """A function under ``jit``."""

    _watched = ("__wrapped__",)
    _kind: Any = Program
    __wrapped__: Callable[..., Any]

    def __init__(self, f: Callable[..., Any], static: frozenset[int | str]) -> None:
        functools.update_wrapper(self, f, updated=())
        self.traces = 0
        """How many programs it has made."""
        self._static = static
        # Each use of these is atomic, so a race between threads only costs a second trace.
        self._programs: dict[Hashable, list[Program]] = {}
        self._latest: Callable[[Any, Any], Any] = _nothing

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if current_runner() or _jitting() or current_step() or is_watched():
            return self.__wrapped__(*args, **kwargs)
        try:
            result = self._latest(args, kwargs)
        except (IndexError, ValueError) as error:
            raise self._as_eager(error, args, kwargs) from None
        return self._other(args, kwargs) if result is MISSING else result

    def program(self, /, *args: Any, **kwargs: Any) -> Program:
        """The program for these arguments, without running it. Print it, or its ``graph`` or ``plan``."""
        call = Tree.of_call(args, kwargs, self._static)
        return Program(trace(self.__wrapped__, call), call)

    def _other(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A call that is not like the last one."""
        call = Tree.of_call(args, kwargs, self._static)
        if Tracer in map(type, call.leaves()):
            return self._without_program(args, kwargs)
        known = self._programs.get(call.key, [])
        for program in known:
            if (
                program.run is not self._latest
                and (result := self._run(program, args, kwargs)) is not MISSING
            ):
                break
        else:
            compiler.get_ready()
            traced = trace(self.__wrapped__, call)
            if traced.is_nested():
                return self._without_program(args, kwargs)
            program = self._kind(traced, call)
            self.traces += 1
            if (result := self._run(program, args, kwargs)) is MISSING:  # another thread changed what it read
                return self._without_program(args, kwargs)
        others = [other for other in known if other is not program and sum(other.arrays.values()) < LARGE]
        self._programs.pop(call.key, None)
        self._programs[call.key], self._latest = [program, *others][:MOST_VARIANTS], program.run
        if len(self._programs) > MOST_SIGNATURES:
            self._programs.pop(next(iter(list(self._programs))), None)
        return result

    def _without_program(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def _run(self, program: Program, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            return program.run(args, kwargs)
        except (IndexError, ValueError) as error:
            raise self._as_eager(error, args, kwargs) from None

    def _as_eager(self, error: Exception, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Exception:
        """The error of a failed check as the plain function gives it, with the value and the user's line."""
        try:
            self.__wrapped__(*args, **kwargs)
        except (IndexError, ValueError) as eager:
            return eager
        return error

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> Any:
        name = getattr(self, "__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:
            return name
        return type(self), (self.__wrapped__, self._static)

    def __repr__(self) -> str:
        return f"jit({self.__wrapped__!r})"
