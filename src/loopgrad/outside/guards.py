"""Reads as straight-line Python, which checks them in some tens of nanoseconds each."""

import functools
import random
import re
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any

from loopgrad.graph.tracer import Tracer
from loopgrad.outside import reads
from loopgrad.outside.reach import APPENDED, CONTENTS, SCIENTIFIC, Reach, package
from loopgrad.outside.reads import NUMBERS, Read, is_a, is_atom

_CLOSURES = (FunctionType, MethodType, functools.partial)
_CHANCE = re.compile(r"(numpy\.random|random|secrets|uuid|time|datetime)\.|.*(urandom|getrandom)")
_DRAWS = re.compile("rand|rvs|sampl|bernoulli|normal|uniform|dropout|multinomial|poisson")


class Source:
    """The body of a function that is being written. Objects come in by name, never as text."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.names: dict[str, Any] = dict(reads.NAMES)
        self._constants: dict[int, str] = {}
        self._variables = 0

    def constant(self, x: Any) -> str:
        name = self._constants.setdefault(id(x), f"c{len(self._constants)}")
        self.names[name] = x
        return name

    def variable(self, expression: str | None = None) -> str:
        self._variables += 1
        if expression is not None:
            self.lines.append(f"v{self._variables} = {expression}")
        return f"v{self._variables}"

    def require(self, condition: str) -> None:
        self.lines.append(f"if not ({condition}): return MISSING")

    def guarded(self) -> None:
        """Make an error in the lines so far count as a condition that failed."""
        body = [f" {line}" for line in self.lines or ["pass"]]
        self.lines = ["try:", *body, "except (LookupError, AttributeError, TypeError, ValueError):"]
        self.lines.append(" return MISSING")

    def function(self, parameters: str) -> Callable[..., Any]:
        code = _compiled("\n ".join([f"def guarded({parameters}):", *self.lines]))
        return FunctionType(code.replace(), self.names | {"__name__": __name__})


@functools.lru_cache(256)
def _compiled(text: str) -> CodeType:
    return next(c for c in compile(text, "<loopgrad>", "exec").co_consts if isinstance(c, CodeType))


def unchanged(reach: Reach, source: Source) -> None:
    """Write the conditions that every read gives what it gave."""
    for read in reach.reads:
        if read.holder is None or read.expression == APPENDED or _cannot_change(read):
            continue
        now = read.expression.format(source.constant(read.holder.value), source.constant(read.key))
        then = source.constant(read.value)
        if read.derived:
            source.require(f"{then} == {now}")
        else:
            source.require(f"{now} is {then}" + (f" or same({now}, {then})" if is_atom(read.value) else ""))


def _cannot_change(read: Read) -> bool:
    assert read.holder is not None
    return type(read.holder.value) in (tuple, MethodType, type(len))


def resembling(reach: Reach, function: Any) -> Callable[[Any], Any] | None:
    """A check that another function can reach only what is as harmless as what ``function`` reaches.

    It gives MISSING, or the numbers and arrays in reach, to be compared after the call. There is no such
    check if something is in reach, on whichever branch, whose use only the hook can see.
    """
    reach.enter_all()
    if any(_is_chancy(read.value) for read in reach.first.values()):
        return None
    source, seen = Source(), []
    names: dict[Read, str] = {}
    long = {read.holder for read in reach.reads if isinstance(read.value, reads.Entries)}
    for read in reach.reads:
        if read.holder is None:
            if not _is_scientific(read.value):
                names[read] = "function" if read.value is function else source.constant(read.value)
            continue
        x, first = read.value, reach.first.get(id(read.value))
        # Long containers and the insides of such things as data frames would take longer than the trace.
        if read.holder not in names or read.holder in long or _is_scientific(read.holder.value):
            if reads.is_generator(read.holder.value) or is_a(read.holder.value, Iterator):
                return None
            if read.holder in long and read.holder in names and read.derived:
                whole = read.expression.format(names[read.holder], source.constant(read.key))
                seen.append(whole if reach.writes else f"len({names[read.holder]})")
            elif reach.writes and (read.holder in long or read.expression == CONTENTS):
                return None  # a write there may have changed nothing this time
            continue
        now = read.expression.format(names[read.holder], source.constant(read.key))
        if read.expression == CONTENTS:
            seen += [f"bits({now})"] if reach.writes else []
        elif read.derived:
            seen.append(now)
            if read.expression.startswith(("len(", "tuple(", "(type(")):  # more entries might be anything
                source.require(f"{now} == {source.constant(x)}")
        elif first in names and type(x) is not Tracer:
            source.require(f"{now} is {names[first]}")
        else:
            names[read] = name = source.variable(now)
            if _may_differ(x):
                source.require(f"type({name}) is {source.constant(type(x))}")
                seen += [name] if is_a(x, NUMBERS) else []
            else:
                source.require(f"{name} is {source.constant(x)} or same({name}, {source.constant(x)})")
    source.lines.insert(0, f"if type(function) is not {source.constant(type(function))}: return MISSING")
    source.lines.append(f"return [{', '.join(seen)}]")
    source.guarded()
    return source.function("function")


def _is_scientific(x: Any) -> bool:
    return package((x if is_a(x, type) else type(x)).__module__) in SCIENTIFIC and not reads.is_generator(x)


def _is_chancy(x: Any) -> bool:
    """Whether using ``x`` may give another result each time, and leave no state changed that can be read."""
    if is_a(x, GeneratorType | random.SystemRandom):
        return True
    if is_a(x, ModuleType) or reads.has_hidden_state(x):
        return False
    if not (is_a(x, (FunctionType, type, type(len))) or "cython" in type(x).__name__):
        return False
    module = getattr(x, "__module__", None)
    return bool(
        _CHANCE.match(f"{module}.{x.__name__}")
        or (package(module) in SCIENTIFIC and _DRAWS.search(x.__name__))
    )


def _may_differ(x: Any) -> bool:
    """Whether another object of this type will do, if what is read from it does."""
    if is_atom(x):
        return is_a(x, NUMBERS) and type(x) is not bool
    if is_a(x, type | ModuleType):
        return False
    return not callable(x) or is_a(x, _CLOSURES) or is_a(type(x).__call__, FunctionType)
