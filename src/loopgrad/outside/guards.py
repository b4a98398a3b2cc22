"""Writes the reads of a trace as straight-line Python, which checks each in some tens of nanoseconds.

``jit`` runs such a function, its *guards*, before each call of a compiled program. For a function that read
``config["gain"]``, the guards are, in effect::

    if not (the_globals.get("config", MISSING) is that_dict): return MISSING
    if not (that_dict.get("gain", MISSING) is that_number or same(...)): return MISSING
"""

import functools
from collections.abc import Callable, Iterable
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType
from typing import Any

from loopgrad.outside.reads import LINK, NAMES, Kind, Read
from loopgrad.outside.snapshots import MISSING, is_atom


class Source:
    """The body of a function that is being written. Objects come in by name, never as text."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._globals = dict(NAMES)
        self._constants: dict[int, str] = {}
        self._variables = 0

    def constant(self, x: object) -> str:
        """The name by which the function can use the object ``x``."""
        name = self._constants.setdefault(id(x), f"c{len(self._constants)}")
        self._globals[name] = x
        return name

    def is_constant(self, name: str) -> bool:
        """Whether ``name`` came from ``constant``, and so stands for the same object in every call."""
        return name in self._globals

    def variable(self, expression: str | None = None) -> str:
        """The name of a new local variable, which is assigned ``expression`` if there is one."""
        self._variables += 1
        name = f"v{self._variables}"
        if expression is not None:
            self.lines.append(f"{name} = {expression}")
        return name

    def require(self, condition: str, otherwise: object = MISSING) -> None:
        """Add a line that returns ``otherwise`` unless ``condition`` holds."""
        self.lines.append(f"if not ({condition}): return {self.constant(otherwise)}")

    def catch_errors(self) -> None:
        """Make an error in any line so far count as a condition that failed."""
        body = [f" {line}" for line in self.lines or ["pass"]]
        self.lines = ["try:", *body, "except Exception:", " return MISSING"]

    def function(self, parameters: str) -> Callable[..., Any]:
        """The finished function, with these comma-separated parameters."""
        code = _compiled("\n ".join([f"def guarded({parameters}):", *self.lines]))
        # Each function gets its own copy of the code, since Python tunes code to the globals that it meets.
        return FunctionType(code.replace(), self._globals | {"__name__": __name__})


@functools.lru_cache(256)
def _compiled(text: str) -> CodeType:
    """The code of the one function that ``text`` defines."""
    return next(c for c in compile(text, "<loopgrad>", "exec").co_consts if isinstance(c, CodeType))


def require_unchanged(reads: Iterable[Read], source: Source) -> None:
    """Add to ``source`` the conditions that every read still gives what it gave."""
    for read in reads:
        if read.holder is not None:
            require_same(read, source.constant(read.holder.value), source)


def require_same(read: Read, holder: str, source: Source, otherwise: object = MISSING) -> None:
    """Add the condition that a read gives what it gave, when it is taken of the object named ``holder``."""
    assert read.holder is not None
    if read.look.kind is Kind.APPENDED or read.look.expression == LINK:
        return
    is_immutable = type(read.holder.value) in (tuple, MethodType, BuiltinFunctionType)
    # A long tuple's arrays can still change.
    if is_immutable and source.is_constant(holder) and read.look.kind is not Kind.ENTRIES:
        return
    now, then = (
        read.look.expression.format(holder, source.constant(read.look.key)),
        source.constant(read.value),
    )
    if read.look.kind is not Kind.OBJECT:
        source.require(f"{then} == {now}", otherwise)
    elif is_atom(read.value):
        source.require(f"{now} is {then} or same({now}, {then})", otherwise)
    else:
        source.require(f"{now} is {then}", otherwise)
