"""Fusing the instructions of a stage into loop nests, so that values stay in registers."""

from typing import Any

from loopgrad.compiler.codegen.elementwise import cost_of
from loopgrad.compiler.lowering.instructions import Compute, Instruction, Product, Scratch, Value, View, Write
from loopgrad.compiler.scheduling.plan import Nest
from loopgrad.compiler.tuning import Tuning
from loopgrad.graph import ops
from loopgrad.graph.core import Shape


def in_register(instruction: Any, i: int) -> bool:
    """Whether argument ``i`` needs no memory, if it is computed in the same nest."""
    arg = instruction.args[i]
    if not isinstance(instruction, Compute | Write) or (
        isinstance(instruction, Compute) and instruction.op is ops.GATHER and i == 0
    ):
        return False
    return (
        len(arg.base.makers) == 1
        and isinstance(arg.base.makers[0], Compute)
        and arg.base.makers[0].target == arg
    )


def waves(links: dict[Any, list[tuple[Any, bool]]]) -> dict[Any, int]:
    """The wave of each instruction, given those that it needs and whether memory lies between the two.

    A wave ends where a result must go through memory. Work that starts from memory waits for the last wave
    that it can, and work on what is in registers follows at once.
    """
    wave = dict.fromkeys(links, 0)
    for user in reversed(links):
        for maker, gap in links[user]:
            wave[maker] = min(wave[maker], wave[user] - gap)
    for user, needs in links.items():
        if not all(gap for _, gap in needs):
            wave[user] = max(wave[maker] + gap for maker, gap in needs)
    return wave


def in_waves(instructions: list[Instruction], level: dict[Instruction, Any]) -> list[Instruction]:
    """An order in which what could share a loop is close together."""
    links = {
        user: [
            (maker, not in_register(user, i))
            for i, arg in enumerate(user.args)
            for maker in arg.base.makers
            if arg.base.memory_space is not Scratch.STATE and level[maker] == level[user]
        ]
        for user in instructions
    }
    for user in instructions:
        links[user] += [(x, True) for x in getattr(user, "after", ()) if level[x] == level[user]]
    wave = waves(links)
    return sorted(instructions, key=lambda i: (i.target.base.memory_space is Scratch.STATE, wave[i]))


class Fuser:
    """Puts each instruction of a stage into the latest nest of its shape that it may join."""

    def __init__(self, units: list[Nest | Product], tuning: Tuning) -> None:
        self.units, self.tuning = units, tuning
        self.position: dict[Instruction, int] = {}
        self.latest: dict[tuple[Shape, bool], int] = {}
        self.readers: dict[Value, list[tuple[int, View | None]]] = {}

    def place(self, instruction: Instruction) -> None:
        if isinstance(instruction, Product):
            self.units.append(instruction)
            position = len(self.units) - 1
        else:
            position = self._nest_for(instruction)
            nest = self.units[position]
            assert isinstance(nest, Nest)
            nest.body.append(instruction)
            nest.cost += cost_of(instruction)
        self.position[instruction] = position
        for arg in instruction.args:
            looks_up = getattr(instruction, "op", None) is ops.GATHER
            self.readers.setdefault(arg.base, []).append((position, None if looks_up else arg))

    def _nest_for(self, instruction: Compute | Write) -> int:
        shape = instruction.target.shape
        # Lanes of a scatter may hit one address, unless the index is the same for all of them.
        serial = (
            isinstance(instruction, Write)
            and len(instruction.args) > 1
            and (instruction.args[1].strides[-1:] != (0,) or instruction.target.strides[-1:] == (0,))
        )
        bounds = [0]
        for i, arg in enumerate(instruction.args):
            gap = not in_register(instruction, i)
            bounds += [
                self.position[maker] + gap
                for maker in arg.base.makers
                if maker in self.position and arg.base.memory_space is not Scratch.STATE
            ]
        if isinstance(instruction, Write):
            bounds += [self.position[x] + 1 for x in instruction.after if x in self.position]
            if (
                instruction.target.base.memory_space is Scratch.STATE
            ):  # not before the old state has been read
                bounds += [
                    at + (view != instruction.target)
                    for at, view in self.readers.get(instruction.target.base, ())
                ]
        earliest = max(bounds)
        if isinstance(instruction, Write) and in_register(instruction, 0) and earliest < len(self.units):
            unit = self.units[earliest]  # a write follows its source, if it may
            if (
                isinstance(unit, Nest)
                and (unit.shape, unit.serial) == (shape, serial)
                and unit.cost < 2 * self.tuning.nest_cost
            ):
                return earliest
        latest = self.latest.get((shape, serial), -1)
        if latest < earliest or self.units[latest].cost >= self.tuning.nest_cost:  # type: ignore[union-attr]
            latest = self.latest[shape, serial] = len(self.units)
            self.units.append(Nest(shape, serial))
        return latest


def fused(writes: list[Write], tuning: Tuning) -> list[Nest]:
    fuser = Fuser([], tuning)
    for write in writes:
        fuser.place(write)
    return [unit for unit in fuser.units if isinstance(unit, Nest)]
