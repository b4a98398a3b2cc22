"""Fuses the instructions of a stage into loop nests, so that the values between them stay in registers::

    loop over (H,): a = x + b                 loop over (H,): a = x + b;  c = tanh(a);  s += c
    loop over (H,): c = tanh(a)       ->      loop over (H,): y = c / s
    loop over (H,): s += c
    loop over (H,): y = c / s

The last line starts a new nest, because it needs the finished sum. A *wave* is the instructions between two
such points, where a result must go through memory. ``scheduler.py`` sorts a step by wave and gives it to a
``Fuser``; ``regions.py`` uses the waves too.
"""

import math
from collections.abc import Callable, Hashable
from typing import NamedTuple

from loopgrad.compiler.codegen.elementwise import cost_of
from loopgrad.compiler.lowering.instructions import (
    Call,
    Compute,
    Instruction,
    Product,
    Scratch,
    Statement,
    Value,
    View,
    Write,
)
from loopgrad.compiler.scheduling.schedule import LoopNest, Part
from loopgrad.compiler.tuning import Tuning
from loopgrad.graph.core import Shape

LONG_LOOP = 256  # entries, from which a loop is cut between two gathers of which one needs the other


class Dependency(NamedTuple):
    """One statement's need of another."""

    producer: Statement
    through_memory: bool
    """Whether the producer's loop must finish first. If not, the two may share a loop."""


def passes_in_register(user: Statement, i: int) -> bool:
    """Whether argument ``i`` needs no memory if it is computed in the same loop.

    That is so if one ``Compute`` makes it, and the user reads it entry for entry, through the very same view.
    """
    if not isinstance(user, Compute | Write):
        return False
    if isinstance(user, Compute) and user.reads_elsewhere and i == 0:
        return False
    producers = user.args[i].base.producers
    return len(producers) == 1 and isinstance(producers[0], Compute) and producers[0].target == user.args[i]


def dependencies_of(user: Statement) -> list[Dependency]:
    """List what must run before a statement. The writes to a carry are left out: they serve the next step."""
    needs = [
        Dependency(producer, not passes_in_register(user, i))
        for i, arg in enumerate(user.args)
        if arg.base.memory_space is not Scratch.STATE
        for producer in arg.base.producers
    ]
    return needs + [Dependency(producer, True) for producer in user.after]


def assign_waves(dependencies: dict[Statement, list[Dependency]]) -> dict[Statement, int]:
    """Number the waves of statements, which are given in running order. Later waves have higher numbers.

    Work that reads only memory waits for the last wave that it can. Work on what is in registers follows its
    producers at once.
    """
    wave = dict.fromkeys(dependencies, 0)
    for user in reversed(dependencies):
        for producer, through_memory in dependencies[user]:
            wave[producer] = min(wave[producer], wave[user] - int(through_memory))
    for user, needs in dependencies.items():
        if not all(need.through_memory for need in needs):
            wave[user] = max(wave[producer] + int(through_memory) for producer, through_memory in needs)
    return wave


def order_for_fusion(
    instructions: list[Instruction], group_of: Callable[[Statement], Hashable]
) -> list[Instruction]:
    """Sort a step by wave, so that what could share a loop is close together. Writes to carries come last.

    Only instructions of one group can be fused, so dependencies between groups are ignored.
    """
    dependencies: dict[Statement, list[Dependency]] = {}
    for user in instructions:
        group = group_of(user)
        dependencies[user] = [need for need in dependencies_of(user) if group_of(need.producer) == group]
    wave = assign_waves(dependencies)
    return sorted(instructions, key=lambda x: (x.target.base.memory_space is Scratch.STATE, wave[x]))


def _needs_serial_loop(instruction: Compute | Write) -> bool:
    """Whether it is a scatter whose lanes could hit one address.

    They cannot if, along the last axis, the index stays the same and the target moves.
    """
    if not (isinstance(instruction, Write) and instruction.is_indexed):
        return False
    return instruction.args[1].strides[-1:] != (0,) or instruction.target.strides[-1:] == (0,)


def _is_long_gather(instruction: Compute | Write) -> bool:
    """Whether it is a look-up of so many entries that it should not share a loop with one that it needs."""
    is_gather = isinstance(instruction, Compute) and instruction.is_indexed
    return is_gather and math.prod(instruction.target.shape) >= LONG_LOOP


class Fuser:
    """Builds a list of ``parts``: each instruction joins the latest loop nest of its shape, if it may."""

    def __init__(self, parts: list[Part], tuning: Tuning) -> None:
        self.parts, self.tuning = parts, tuning
        self._position: dict[Statement, int] = {}  # in `parts`
        self._latest_nest: dict[tuple[Shape, bool], tuple[int, LoopNest]] = {}  # by its shape and `serial`
        self._reads: dict[Value, list[tuple[int, View | None]]] = {}  # where, and the view if entry for entry
        self._after_gather: set[Statement] = set()  # gathers, and what follows from one in its loop nest

    def place(self, instruction: Instruction) -> None:
        """Add an instruction. All that it needs must have been placed."""
        if isinstance(instruction, Product | Call):
            position = len(self.parts)
            self.parts.append(instruction)
        else:
            position, nest = self._nest_for(instruction)
            nest.body.append(instruction)
            nest.cost += cost_of(instruction)
        self._position[instruction] = position
        is_gather = isinstance(instruction, Compute) and instruction.is_indexed
        if is_gather or any(self._position[x] == position for x in self._gathers_before(instruction)):
            self._after_gather.add(instruction)
        reads_elsewhere = isinstance(instruction, Compute) and instruction.reads_elsewhere
        for arg in instruction.args:
            self._reads.setdefault(arg.base, []).append((position, None if reads_elsewhere else arg))

    def _gathers_before(self, instruction: Instruction) -> list[Statement]:
        """The producers of an instruction's arguments that are gathers, or follow from one in their nest.

        A long gather goes in a later loop than these, so that the CPU can overlap the loads of many entries.
        """
        return [x for arg in instruction.args for x in arg.base.producers if x in self._after_gather]

    def _earliest_position(self, instruction: Compute | Write) -> int:
        """Find the first place in ``parts`` at which an instruction could run."""
        earliest = 0
        for producer, through_memory in dependencies_of(instruction):
            if producer in self._position:
                earliest = max(earliest, self._position[producer] + int(through_memory))
        if _is_long_gather(instruction):
            # In a chain of gathers, as in a binary search, each waits long for the last. With a loop for
            # each, the CPU overlaps the gathers of many entries.
            earliest = max([earliest, *[self._position[x] + 1 for x in self._gathers_before(instruction)]])
        if instruction.target.base.memory_space is Scratch.STATE:
            # The old carry must have been read. A loop that reads the same entries may also overwrite them.
            for position, view in self._reads.get(instruction.target.base, ()):
                earliest = max(earliest, position if view == instruction.target else position + 1)
        return earliest

    def _nest_for(self, instruction: Compute | Write) -> tuple[int, LoopNest]:
        """Choose or start the loop nest for an instruction. Returns its place in ``parts``, and the nest."""
        kind = instruction.target.shape, _needs_serial_loop(instruction)
        earliest, most = self._earliest_position(instruction), self.tuning.nest_cost
        if (
            isinstance(instruction, Write)
            and passes_in_register(instruction, 0)
            and earliest < len(self.parts)
        ):
            # A write joins the nest that computes its source, even a full one, to save a trip through memory.
            part = self.parts[earliest]
            if isinstance(part, LoopNest) and (part.shape, part.serial) == kind and part.cost < 2 * most:
                return earliest, part
        if kind in self._latest_nest:
            position, nest = self._latest_nest[kind]
            if position >= earliest and nest.cost < most:
                return position, nest
        nest = LoopNest(*kind)
        self._latest_nest[kind] = len(self.parts), nest
        self.parts.append(nest)
        return self._latest_nest[kind]


def fuse_writes(writes: list[Write], tuning: Tuning) -> list[LoopNest]:
    """Fuse independent writes, such as those that load the carries, into one loop nest for each shape."""
    fuser = Fuser([], tuning)
    for write in writes:
        fuser.place(write)
    return [part for part in fuser.parts if isinstance(part, LoopNest)]
