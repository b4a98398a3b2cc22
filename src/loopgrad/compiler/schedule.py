"""Putting instructions in order: stages, then fused loop nests, then memory."""

import math

from loopgrad.compiler import layout, stages
from loopgrad.compiler.fusion import Fuser, fused, in_waves
from loopgrad.compiler.instructions import Product, Scratch, View, Write
from loopgrad.compiler.lower import Code, Packing
from loopgrad.compiler.plan import Nest, Schedule, Stage
from loopgrad.compiler.split import Program
from loopgrad.compiler.tuning import Tuning


def schedule(program: Program, code: Code, tuning: Tuning) -> Schedule:
    instructions = stages.live(code.instructions)
    level, hoisted = stages.levels(instructions)
    instructions = stages.copy_states(instructions, level)
    cut = [Stage() for _ in range(max(level.values(), default=0) + 1)]
    fusers = [Fuser(stage.stepped, tuning) for stage in cut]
    for instruction in in_waves(instructions, level):
        if isinstance(instruction, Product):
            if instruction in hoisted:
                cut[level[instruction]].hoisted.append(instruction)
                continue
            rows, columns = instruction.target.shape
            if program.one_row and rows == 1:
                instruction.tile = tuning.tile(columns, instruction.target.base.dtype, one_row=True)
        fusers[level[instruction]].place(instruction)
    packs = [
        write for packing in code.packings if packing.product in level for write in _packs(packing, tuning)
    ]
    setup, enter, leave, blanks = (
        fused(writes, tuning) for writes in (packs, code.enter, code.leave, code.blanks)
    )
    flushes = [Nest(add.target.shape, body=[add, clear]) for add, clear in code.flushes]
    plan = Schedule(program, code, tuning, cut, setup, enter, leave, blanks, flushes)
    layout.lay_out(plan)
    plan.cycles = 1 + sum(_cycles(unit, plan) for unit in plan.units())
    return plan


def _cycles(unit: Nest | Product, plan: Schedule) -> float:
    lanes = plan.tuning.target.vector_bytes // 4
    if isinstance(unit, Product):
        return math.prod(unit.args[0].shape) * unit.args[1].shape[1] / lanes / 2
    across_rows = not unit.shape and not plan.program.one_row
    return unit.cost * (2 / lanes if across_rows else math.ceil(math.prod(unit.shape) / lanes))


def _packs(packing: Packing, tuning: Tuning) -> list[Write]:
    """Small weights are cut into panels by each thread, which costs less than a call to NumPy."""
    panels, width = packing.product.args[1].base, packing.product.tile.width
    depth, columns = packing.product.args[1].shape
    matrix = packing.view.reshaped((depth, columns))
    if matrix is None or depth * columns * panels.dtype.itemsize > tuning.small_weights:
        return []
    panels.memory_space, panels.size = Scratch.ONE, depth * (columns + -columns % width)
    (down, across), (whole, left) = matrix.strides, divmod(columns, width)
    writes = []
    for first, shape in ((0, (whole, depth, width)), (whole, (1, depth, left))):
        target = View(panels, shape, (depth * width, width, 1), first * depth * width)
        source = View(
            matrix.base, shape, (width * across, down, across), matrix.offset + first * width * across
        )
        writes += [Write(target.squeezed(), [source.squeezed()])] * (0 not in shape)
    return writes
