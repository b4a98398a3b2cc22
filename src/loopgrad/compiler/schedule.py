"""Putting instructions in order: stages by the cycles of the state, fused loop nests, and memory.

A product that no cycle holds runs over a whole chunk of steps at once. All else steps through time, in the
stage between the products that it needs and those that need it.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from loopgrad.compiler.elementwise import cost_of
from loopgrad.compiler.instructions import Compute, Instruction, Product, Scratch, Value, View, Write
from loopgrad.compiler.lower import Code, Packing
from loopgrad.compiler.split import Program, Role
from loopgrad.compiler.tuning import Tuning
from loopgrad.graph import ops
from loopgrad.graph.core import Shape
from loopgrad.graph.rows import reachable

SLACK_ROWS = 8  # a tile may run past the last row, and a vector past the last column
SLACK_BYTES = 1024


@dataclass(eq=False)
class Nest:
    """Instructions that run in one loop over ``shape``, for each row. A ``serial`` one uses no vectors."""

    shape: Shape
    serial: bool = False
    body: list[Compute | Write] = field(default_factory=list)
    cost: int = 0


@dataclass
class Stage:
    tall: list[Product] = field(default_factory=list)
    """Run first, for the whole chunk."""
    stepped: list[Nest | Product] = field(default_factory=list)
    """Run next, once for each step of the chunk."""


@dataclass
class Schedule:
    program: Program
    code: Code
    tuning: Tuning
    stages: list[Stage]
    setup: list[Nest]
    """Run once in each call."""
    enter: list[Nest]
    leave: list[Nest]
    flushes: list[Nest]
    values: list[Value] = field(default_factory=list)
    """All that is in memory."""
    operands: list[Value] = field(default_factory=list)
    block: int = 1
    """The most rows that go through time together."""
    items: int = 1
    """The most rows times steps in a chunk."""
    scratch_bytes: int = 0
    cycles: float = 0
    """A rough count for one step of one row."""

    def units(self) -> Iterator[Nest | Product]:
        for stage in self.stages:
            yield from (*stage.tall, *stage.stepped)

    def __str__(self) -> str:
        lines = [
            f"blocks of {self.block} rows, chunks of {self.items}, {self.scratch_bytes} bytes of scratch"
        ]
        for number, stage in enumerate(self.stages):
            lines += [f"stage {number}, for a chunk: {_describe(unit)}" for unit in stage.tall]
            lines += [f"stage {number}, each step: {_describe(unit)}" for unit in stage.stepped]
        return "\n".join(lines)


def _describe(unit: Nest | Product) -> str:
    if isinstance(unit, Product):
        return f"{'outer ' * unit.outer}product {unit.args[0].shape} by {unit.args[1].shape} in {unit.tile}"
    names = [
        f"write {i.target.base.home.name}" if isinstance(i, Write) else i.op.name if i.op else "copy"
        for i in unit.body
    ]  # type: ignore[union-attr]
    return f"loop over {unit.shape}: {', '.join(names)}"


def schedule(program: Program, code: Code, tuning: Tuning) -> Schedule:
    instructions = _live(code.instructions)
    level, tall = _levels(instructions)
    instructions = _copy_states(instructions, level, tall)
    stages = [Stage() for _ in range(max(level.values(), default=0) + 1)]
    fusers = [_Fuser(stage.stepped, tuning) for stage in stages]
    for instruction in _in_waves(instructions, level):
        if (
            isinstance(instruction, Product)
            and program.one_row
            and instruction not in tall
            and instruction.target.shape[0] == 1
        ):
            instruction.tile = tuning.tile(
                instruction.target.shape[1], instruction.target.base.dtype, one_row=True
            )
        if instruction in tall:
            stages[level[instruction]].tall.append(instruction)  # type: ignore[arg-type]
        else:
            fusers[level[instruction]].place(instruction)
    flushes = [
        Nest(add.target.shape, body=[add, clear]) for add, clear in zip(code.flushes[::2], code.flushes[1::2])
    ]
    packs = [
        write for packing in code.packings if packing.product in level for write in _packs(packing, tuning)
    ]
    setup, enter, leave = (_fused(writes, tuning) for writes in (packs, code.enter, code.leave))
    result = Schedule(program, code, tuning, stages, setup, enter, leave, flushes)
    _give_homes(result)
    _lay_out(result)
    return result


def _needs(instruction: Instruction) -> list[Instruction]:
    needs = [maker for arg in instruction.args for maker in arg.base.makers]
    return [*needs, instruction.after] if isinstance(instruction, Write) and instruction.after else needs


def _live(instructions: list[Instruction]) -> list[Instruction]:
    needs: dict[Any, Any] = {i: _needs(i) for i in instructions}
    live = reachable([i for i in instructions if i.target.base.home is not None], needs)  # type: ignore[misc]
    return [i for i in instructions if i in live]


def _levels(instructions: list[Instruction]) -> tuple[dict[Instruction, int], set[Instruction]]:
    """The stage of each instruction, and the products that no cycle holds."""
    users: dict[Any, list[Any]] = {i: [] for i in instructions}
    for instruction in instructions:
        for need in _needs(instruction):
            users[need].append(instruction)
    tall: set[Instruction] = {
        i for i in instructions if isinstance(i, Product) and i not in reachable(users[i], users)
    }
    level = dict.fromkeys(instructions, 0)
    pending = instructions[::-1]
    while pending:  # as early as possible
        instruction = pending.pop()
        for user in users[instruction]:
            if level[user] < level[instruction] + (user in tall):
                level[user] = level[instruction] + (user in tall)
                pending.append(user)
    for instruction in reversed(instructions):  # then as late as possible, so that less waits in memory
        if instruction not in tall and instruction.target.base.home is None:
            level[instruction] = min(level[user] - (user in tall) for user in users[instruction])
    return level, tall


def _copy_states(
    instructions: list[Instruction], level: dict[Instruction, int], tall: set[Instruction]
) -> list[Instruction]:
    """A state holds only its current step, so later stages read a copy."""
    copies: dict[Value, Value] = {}
    first: list[Instruction] = []
    for instruction in instructions:
        for i, arg in enumerate(instruction.args):
            state = arg.base
            if state.home is Scratch.STATE and state.makers and level[instruction] != level[state.makers[0]]:
                if state not in copies:
                    copies[state] = Value(state.size, state.dtype)
                    whole = View.of(state, (state.size,)).squeezed()
                    first.append(copy := Compute(replace(whole, base=copies[state]), [whole]))
                    copies[state].makers.append(copy)
                    level[copy] = level[state.makers[0]]
                instruction.args[i] = replace(arg, base=copies[state])
    return first + instructions


def _in_waves(instructions: list[Instruction], level: dict[Instruction, int]) -> list[Instruction]:
    """An order in which what could share a loop is close together.

    A wave ends where a result must go through memory. Work that starts from memory waits for the last wave
    that it can, and work on what is in registers follows at once.
    """
    links = {
        user: [
            (maker, not in_register(user, i))
            for i, arg in enumerate(user.args)
            for maker in arg.base.makers
            if arg.base.home is not Scratch.STATE and level[maker] == level[user]
        ]
        for user in instructions
    }
    for user in instructions:
        if isinstance(user, Write) and user.after and level[user.after] == level[user]:
            links[user].append((user.after, True))
    wave = dict.fromkeys(instructions, 0)
    for user in reversed(instructions):
        for maker, gap in links[user]:
            wave[maker] = min(wave[maker], wave[user] - gap)
    for user in instructions:
        if not all(gap for _, gap in links[user]):
            wave[user] = max(wave[maker] + gap for maker, gap in links[user])
    return sorted(instructions, key=lambda i: (i.target.base.home is Scratch.STATE, wave[i]))


def _packs(packing: Packing, tuning: Tuning) -> list[Write]:
    """Small weights are cut into panels by each thread, which costs less than a call to NumPy."""
    panels, width = packing.product.args[1].base, packing.product.tile.width
    depth, columns = packing.product.args[1].shape
    matrix = packing.view.reshaped((depth, columns))
    if matrix is None or depth * columns * panels.dtype.itemsize > tuning.small_weights:
        return []
    panels.home, panels.size = Scratch.ONE, depth * (columns + -columns % width)
    (down, across), (whole, left) = matrix.strides, divmod(columns, width)
    writes = []
    for first, shape in ((0, (whole, depth, width)), (whole, (1, depth, left))):
        target = View(panels, shape, (depth * width, width, 1), first * depth * width)
        source = View(
            matrix.base, shape, (width * across, down, across), matrix.offset + first * width * across
        )
        writes += [Write(target.squeezed(), [source.squeezed()])] * (0 not in shape)
    return writes


def _fused(writes: list[Write], tuning: Tuning) -> list[Nest]:
    fuser = _Fuser([], tuning)
    for write in writes:
        fuser.place(write)
    return [unit for unit in fuser.units if isinstance(unit, Nest)]


def in_register(instruction: Instruction, i: int) -> bool:
    """Whether argument ``i`` needs no memory, if it is computed in the same nest."""
    arg = instruction.args[i]
    if isinstance(instruction, Product) or (
        isinstance(instruction, Compute) and instruction.op is ops.GATHER and i == 0
    ):
        return False
    return (
        len(arg.base.makers) == 1
        and isinstance(arg.base.makers[0], Compute)
        and arg.base.makers[0].target == arg
    )


class _Fuser:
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
        # Lanes of a scatter may hit one address, unless they run along an axis on which the index stands still.
        serial = (
            isinstance(instruction, Write)
            and len(instruction.args) > 1
            and instruction.args[1].strides[-1:] != (0,)
        )
        bounds = [0]
        for i, arg in enumerate(instruction.args):
            gap = not in_register(instruction, i)
            bounds += [
                self.position[maker] + gap
                for maker in arg.base.makers
                if maker in self.position and arg.base.home is not Scratch.STATE
            ]
        if isinstance(instruction, Write):
            if instruction.after in self.position:
                bounds.append(self.position[instruction.after] + 1)
            if instruction.target.base.home is Scratch.STATE:  # not before the old state has been read
                bounds += [
                    at + (view != instruction.target)
                    for at, view in self.readers.get(instruction.target.base, ())
                ]
        earliest = max(bounds)
        unit = self.units[earliest] if earliest < len(self.units) else None
        if (
            isinstance(instruction, Write)
            and isinstance(unit, Nest)
            and (unit.shape, unit.serial) == (shape, serial)
        ):
            if unit.cost < 2 * self.tuning.nest_cost and in_register(instruction, 0):
                return earliest
        latest = self.latest.get((shape, serial), -1)
        if latest < earliest or self.units[latest].cost >= self.tuning.nest_cost:  # type: ignore[union-attr]
            latest = self.latest[shape, serial] = len(self.units)
            self.units.append(Nest(shape, serial))
        return latest


def _give_homes(plan: Schedule) -> None:
    """Scratch memory for each value that leaves its nest: for a whole chunk if it leaves its stage."""
    places: dict[Value, set[tuple[int, Any]]] = {}
    for number, stage in enumerate(plan.stages):
        for unit in (*stage.tall, *stage.stepped):
            where = -1 - number if unit in stage.tall else number
            for instruction in unit.body if isinstance(unit, Nest) else [unit]:
                for i, arg in enumerate(instruction.args):
                    places.setdefault(arg.base, set()).add(
                        (where, unit if in_register(instruction, i) else None)
                    )
                made_in = unit if isinstance(instruction, Compute) else None
                places.setdefault(instruction.target.base, set()).add((where, made_in))
    for value, used in places.items():
        if value.home is None and value.literal is None:
            stages = {where for where, _ in used}
            if len(stages) > 1 or min(stages) < 0:
                value.home = Scratch.CHUNK
            elif len(used) > 1 or next(iter(used))[1] is None:
                value.home = Scratch.LOCAL
    apart = [i for nest in (*plan.setup, *plan.enter, *plan.flushes) for i in nest.body]
    others = [*plan.code.outputs, *[view for i in apart for view in (i.target, *i.args)]]
    values = list(dict.fromkeys([*places, *[view.base for view in others]]))
    for value in values:
        value.stride = value.stride or (
            plan.tuning.padded(value.size, value.dtype) if value.is_private else value.size
        )
    plan.values = [value for value in values if value.home is not None]


def _lay_out(plan: Schedule) -> None:
    tuning, values = plan.tuning, plan.values

    def row_bytes(*homes: Any) -> int:
        return max(sum(v.stride * v.dtype.itemsize for v in values if v.home in homes), 1)

    products = [unit for unit in plan.units() if isinstance(unit, Product)]
    shapes = [(p.target if p.outer else p.args[1]).shape for p in products]
    large = (
        sum(math.prod(s) * p.target.base.dtype.itemsize for s, p in zip(shapes, products))
        > tuning.large_weights
    )
    step, chunk = row_bytes(Scratch.LOCAL, Scratch.STATE, Role.ROW), row_bytes(Scratch.CHUNK)
    if not plan.program.one_row:
        fits = max(tuning.step_bytes // step, tuning.large_block if large else 16 if products else 4)
        plan.block = 1 << min(fits, tuning.most_rows, max((8 << 20) // (step + chunk), 1)).bit_length() - 1
    items = max(tuning.chunk_bytes // chunk, min(tuning.large_chunk if large else 64, (16 << 20) // chunk))
    plan.items = max(min(items, tuning.most_items) // plan.block, 1) * plan.block

    plan.operands = [value for value in values if isinstance(value.home, Role)]
    for number, value in enumerate(plan.operands):
        value.address = number
    plan.scratch_bytes = 8 * plan.items + -8 * plan.items % 64  # first, how many rows each step has
    rows = {Scratch.ONE: 1, Scratch.LOCAL: plan.block, Scratch.STATE: plan.block, Scratch.CHUNK: plan.items}
    matrices = [view for p in products for view in (p.target, *p.args) if view.base.home is not Scratch.ONE]
    multiplied = {view.base: view.strides[0] if view.shape[0] > 1 else view.base.stride for view in matrices}
    for value in values:
        if isinstance(value.home, Scratch):
            value.address = plan.scratch_bytes
            size = rows[value.home] * value.stride + SLACK_ROWS * multiplied.get(value, 0)
            plan.scratch_bytes += -(-(size * value.dtype.itemsize + SLACK_BYTES) // 64) * 64 + 64

    lanes = tuning.target.vector_bytes // 4
    plan.cycles = 1 + sum(
        math.prod(unit.args[0].shape) * unit.args[1].shape[1] / lanes / 2
        if isinstance(unit, Product)
        else unit.cost
        * (math.ceil(math.prod(unit.shape) / lanes) if unit.shape or plan.program.one_row else 2 / lanes)
        for unit in plan.units()
    )
