"""Telling which iteration of which Python loop is running, each time that an operation is recorded.

The loops of a function are the backward jumps in its bytecode. A loop has come round between two operations
if the later one stands earlier in the code, or if a variable has changed that nothing between them assigns.
This sets no trace function, so debuggers and coverage keep working.
"""

import dis
import functools
import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import NamedTuple


@dataclass(eq=False)
class PythonLoop:
    """One run of a ``for`` or ``while`` statement, or of a comprehension.

    Attributes:
        owner: The name of the function that it is in, or for a method that of its object's class.
        depth: How many of the user's frames lie outside its own.
        variables: What the function's variables held at the loop's first recorded operation.
        assigned: For each turn, what it had assigned to the function's variables by its last such operation.
        began: For each turn, what the variables held at its first.
        steppers: The classes whose method ``step`` it calls, such as a cell's.
    """

    owner: str
    depth: int
    variables: dict[str, object]
    assigned: dict[int, dict[str, object]] = field(default_factory=dict)
    began: dict[int, dict[str, object]] = field(default_factory=dict)
    steppers: set[type] = field(default_factory=set)


class Turn(NamedTuple):
    """One iteration of a loop, counted from 0 among those that record an operation."""

    loop: PythonLoop
    number: int


class Place(NamedTuple):
    """Where an operation was recorded: by which instruction of each frame, and in which turn of each loop.

    Both are listed from the outermost.
    """

    site: tuple[tuple[int, int], ...] = ()
    turns: tuple[Turn, ...] = ()


class _Layout(NamedTuple):
    """What the bytecode of one function says about its loops."""

    loops: list[range]
    """The offsets that each loop covers. An outer loop comes before those inside it."""
    stores: dict[str, list[int]]
    """For each variable, the offsets at which it is assigned."""
    targets: dict[int, list[str]]
    """For the first offset of each ``for`` statement, its variables: i and x in ``for i, x in ...``."""
    instruction_at: dict[int, int]
    """For each offset that a frame may report, that of its instruction."""


@functools.lru_cache(maxsize=1024)
def _layout(code: CodeType) -> _Layout:
    instructions = list(dis.get_instructions(code))
    ends = [instruction.offset for instruction in instructions[1:]] + [len(code.co_code)]
    layout = _Layout([], defaultdict(list), defaultdict(list), {})
    spans, previous, header = [], instructions[0], None
    for instruction, end in zip(instructions, ends):
        name, offset, argument = instruction.opname, instruction.offset, instruction.argval
        # Once Python 3.11 has specialised a call, it makes it from the instruction before.
        start = previous.offset if previous.opname == "PRECALL" else offset
        layout.instruction_at.update(dict.fromkeys(range(offset, end, 2), start))
        if "JUMP_BACKWARD" in name and "NO_INTERRUPT" not in name and previous.opname != "POP_EXCEPT":
            spans.append(range(argument, end))
        elif name.startswith(("STORE_FAST", "STORE_DEREF")):
            variables = argument if isinstance(argument, tuple) else (argument,)
            for variable in variables[: name.count("STORE")]:
                layout.stores[variable].append(offset)
                if header is not None:
                    layout.targets[header].append(variable)
        elif name == "FOR_ITER":
            header = previous.offset if previous.opname == "EXTENDED_ARG" else offset
        elif not name.startswith("UNPACK"):
            header = None
        previous = instruction
    for span in sorted(spans, key=lambda span: (span.start, -span.stop)):
        # A `continue` is a second jump back, whose span overlaps that of its loop.
        for i, loop in enumerate(layout.loops):
            if span.start == loop.start or (span.start in loop and span.stop > loop.stop):
                layout.loops[i] = range(loop.start, max(loop.stop, span.stop))
                break
        else:
            layout.loops.append(span)
    return layout


@functools.lru_cache(maxsize=4096)
def _assigned_by(code: CodeType, loop: range, offset: int) -> list[str]:
    """The variables that a loop assigns before it comes to ``offset``, and not after."""
    inside = {name: [at for at in stores if at in loop] for name, stores in _layout(code).stores.items()}
    return [name for name, stores in inside.items() if stores and max(stores) < offset]


@dataclass
class _Progress:
    """Where one frame stood at its last recorded operation."""

    offset: int = -1
    callee: FrameType | None = None
    held: dict[str, object] = field(default_factory=dict)
    turns: dict[range, Turn] = field(default_factory=dict)


class Places:
    """Follows the loops of the running frames from one recorded operation to the next."""

    def __init__(self) -> None:
        self._progress: dict[FrameType, _Progress] = defaultdict(_Progress)

    def now(self, stack: Sequence[FrameType]) -> Place:
        """The place of the operation that is being recorded. ``stack`` has the frames, outermost first."""
        site: list[tuple[int, int]] = []
        turns: list[Turn] = []
        for depth, frame in enumerate(stack):
            layout = _layout(frame.f_code)
            offset = layout.instruction_at[frame.f_lasti]
            site.append((id(frame.f_code), offset))
            if turns and frame.f_code.co_name == "step" and "self" in frame.f_locals:
                for loop, _ in turns:
                    loop.steppers.add(type(frame.f_locals["self"]))
            if layout.loops:
                callee = stack[depth + 1] if depth + 1 < len(stack) else None
                turns += self._advance(frame, depth, offset, callee)
        return Place(tuple(site), tuple(turns))

    def _advance(self, frame: FrameType, depth: int, offset: int, callee: FrameType | None) -> list[Turn]:
        """The turns of the frame's loops, now that it has come to ``offset`` and is calling ``callee``."""
        layout, before, variables = _layout(frame.f_code), self._progress[frame], frame.f_locals
        now = _Progress(offset, callee, {name: variables.get(name) for name in layout.stores})
        running = [span for span in layout.loops if offset in span]
        repeated = _loop_that_came_round(layout, before, now, [x for x in running if x in before.turns])
        is_new = False
        for span in running:
            if is_new or span not in before.turns:
                now.turns[span] = Turn(_python_loop(frame, depth), 0)
            elif span == repeated:
                now.turns[span] = Turn(before.turns[span].loop, before.turns[span].number + 1)
                is_new = True  # the loops inside it start afresh
            else:
                now.turns[span] = before.turns[span]
            loop, number = now.turns[span]
            loop.began.setdefault(number, now.held)
            loop.assigned[number] = {
                name: now.held[name] for name in _assigned_by(frame.f_code, span, offset)
            }
        self._progress[frame] = now
        return list(now.turns.values())


def _loop_that_came_round(
    layout: _Layout, before: _Progress, now: _Progress, loops: list[range]
) -> range | None:
    """The outermost of ``loops`` that must have begun another iteration between two operations."""
    if not loops:
        return None
    candidates = []
    old, new = before.callee, now.callee
    is_called_again = old is not None and new is not None and old is not new and old.f_code is new.f_code
    if now.offset < before.offset or (now.offset == before.offset and is_called_again):
        candidates.append(loops[-1])
    # All of an inner loop may have run, if either operation lies in it and the other does not.
    others = [loop for loop in layout.loops if loop not in loops]
    start = min([before.offset, *[loop.start for loop in others if before.offset in loop]])
    stop = max([now.offset, *[loop.stop for loop in others if now.offset in loop]])
    for name, value in now.held.items():
        stores = layout.stores[name]
        if value is not before.held[name] and not any(start < at < stop for at in stores):
            candidates += [loop for loop in loops if any(at in loop for at in stores)][-1:]
    # In `for x in xs: for layer in layers: x = layer(x)` both loops assign x. The outer one has come round
    # if the inner one is at its first item again.
    for inner, outer in itertools.pairwise(reversed(loops)):
        first, targets = before.turns[inner].loop.variables, layout.targets[inner.start]
        is_at_first = bool(targets) and all(now.held[name] is first.get(name) for name in targets)
        has_moved = any(now.held[name] is not before.held[name] for name in layout.targets[outer.start])
        if inner in candidates and is_at_first and has_moved:
            candidates.append(outer)
    return max(candidates, key=len, default=None)


def _python_loop(frame: FrameType, depth: int) -> PythonLoop:
    code = frame.f_code
    variables = {name: frame.f_globals[name] for name in code.co_names if name in frame.f_globals}
    variables |= frame.f_locals
    is_method = code.co_argcount > 0 and code.co_varnames[0] == "self" and "self" in variables
    functions = [name for name in code.co_qualname.split(".") if name.isidentifier()] or [code.co_name]
    return PythonLoop(type(variables["self"]).__name__ if is_method else functions[-1], depth, variables)
