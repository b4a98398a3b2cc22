"""Tells whether text that is made from a traced value is only there to be shown.

In a step or under ``jit`` a traced value has no digits, so ``f"task{i}"`` gives "taskTracer(int64[])".
That is harmless in ``print``, but as the key of a dict it would silently pick the wrong entry. So ``Tracer``
refuses to become text unless the code that asks is seen to print it, log it, raise it or drop it.

An instruction is taken to be part of an expression if its span in the source lies inside the expression's.
"""

import dis
from functools import lru_cache
from types import CodeType, FrameType

from loopgrad.graph.source import call_user, is_ours, package_of

_DISPLAYING_PACKAGES = frozenset(
    {"logging", "loguru", "warnings", "traceback", "rich", "icecream", "IPython", "ipykernel", "_pytest"}
    | {"bdb", "pdb", "debugpy", "pydevd", "_pydevd_bundle"}
)
_DISPLAYING_FUNCTIONS = frozenset(
    {"print", "pprint", "display", "echo", "write", "set_description", "set_postfix"}
    | {"log", "debug", "info", "warn", "warning", "error", "exception", "critical"}
)
_BUILD_A_VALUE = ("LOAD", "FORMAT", "CONVERT", "BUILD", "BINARY", "PRECALL", "CALL", "PUSH_NULL", "KW_NAMES")
"""How the names of the instructions start that only work towards the value of an expression."""


def is_only_shown(frame: FrameType) -> bool:
    """Whether the text that ``frame`` is asking for will have no effect on the traced function's result."""
    if is_ours(frame) or _Uses.of(frame.f_code).is_dropped(frame.f_lasti):
        return True
    caller: FrameType | None = frame
    while caller is not None and caller.f_code is not call_user.__code__:
        if package_of(caller) in _DISPLAYING_PACKAGES:
            return True
        if not is_ours(caller) and _Uses.of(caller.f_code).is_shown(caller.f_lasti):
            return True
        caller = caller.f_back
    return False


class _Uses:
    """Answers what becomes of the value that an instruction of one function computes."""

    def __init__(self, code: CodeType) -> None:
        self._instructions = list(dis.get_instructions(code))

    @staticmethod
    @lru_cache(256)
    def of(code: CodeType) -> "_Uses":
        return _Uses(code)

    def is_dropped(self, offset: int) -> bool:
        """Whether the instruction at this byte offset makes text as a statement, which keeps nothing."""
        index = self._index(offset)
        makes_text = self._callee(index) in (None, "format", "str", "repr")
        return makes_text and self._instructions[index + 1].opname == "POP_TOP"

    def is_shown(self, offset: int) -> bool:
        """Whether the value made at this byte offset goes only into calls such as ``print``, or an error."""
        return self._is_shown(self._index(offset), set())

    def _index(self, offset: int) -> int:
        """The number of the instruction that is running when a frame stands at this byte offset."""
        index = max(i for i, x in enumerate(self._instructions) if x.offset <= offset)
        is_early = self._instructions[index].opname == "PRECALL"  # where Python 3.11 may make the call
        return index + 1 if is_early else index

    def _is_shown(self, index: int, followed: set[str]) -> bool:
        """Whether the value that instruction ``index`` makes is only printed, logged or raised.

        If it is assigned to a local variable, every load of that variable must be too. ``followed`` has the
        variables that are being checked already, which ends the recursion.
        """
        for later in range(index, len(self._instructions)):
            if self._displays(later) and _is_inside(self._instructions[index], self._instructions[later]):
                return True
        variable = self._assigned_to(index)
        if variable is None or variable in followed:
            return variable is not None
        followed.add(variable)
        loads = [i for i, x in enumerate(self._instructions) if _loads(x, variable)]
        return all(self._is_shown(load, followed) for load in loads)

    def _displays(self, index: int) -> bool:
        """Whether this instruction raises an error, or calls a function such as ``print``."""
        if self._instructions[index].opname == "RAISE_VARARGS":
            return True
        name = self._callee(index)
        if name == "log":  # the result of logger.log is dropped, and that of np.log is not
            return self._instructions[index + 1].opname == "POP_TOP"
        return name in _DISPLAYING_FUNCTIONS

    def _callee(self, index: int) -> str | None:
        """The name of the function that this instruction calls, such as "info", or None if it is no call."""
        call = self._instructions[index]
        if not call.opname.startswith("CALL"):
            return None
        # That name is loaded by the last instruction that starts where the call does.
        loads = [x for x in self._instructions[:index] if "LOAD" in x.opname and _start(x) == _start(call)]
        names = [x.argval for x in loads if x.opname != "LOAD_CONST"]  # a constant lists the keywords
        return str(names[-1]) if names else ""

    def _assigned_to(self, index: int) -> str | None:
        """The variable ``name``, if this instruction is part of a plain statement ``name = ...``."""
        while self._instructions[index].opname.startswith(_BUILD_A_VALUE):
            index += 1
        store = self._instructions[index]
        if store.opname not in ("STORE_FAST", "STORE_FAST_LOAD_FAST"):
            return None
        if self._instructions[index + 1].opname.startswith("STORE"):  # as in a, b = ...
            return None
        return str(store.argval[0] if isinstance(store.argval, tuple) else store.argval)


def _loads(instruction: dis.Instruction, variable: str) -> bool:
    """Whether this instruction loads the local variable of this name."""
    if "LOAD_FAST" not in instruction.opname:
        return False
    names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
    if instruction.opname.startswith("STORE"):  # STORE_FAST_LOAD_FAST loads only its second
        names = names[1:]
    return variable in names


def _start(instruction: dis.Instruction) -> tuple[int, int]:
    at = instruction.positions or dis.Positions()
    return at.lineno or 0, at.col_offset or 0


def _end(instruction: dis.Instruction) -> tuple[int, int]:
    at = instruction.positions or dis.Positions()
    return at.end_lineno or 0, at.end_col_offset or 0


def _is_inside(inner: dis.Instruction, outer: dis.Instruction) -> bool:
    """Whether ``inner`` is part of the expression of ``outer``, such as an argument of its call."""
    return _start(outer) <= _start(inner) and _end(inner) <= _end(outer)
