"""Putting instructions in order: stages, then fused loop nests, then memory."""

import math

from loopgrad.compiler.lowering.instructions import Product
from loopgrad.compiler.lowering.lower_step import Code
from loopgrad.compiler.passes.split import Program
from loopgrad.compiler.scheduling import layout, stages
from loopgrad.compiler.scheduling.fusion import Fuser, fused, in_waves
from loopgrad.compiler.scheduling.plan import Nest, Schedule, Stage
from loopgrad.compiler.tuning import Tuning


def schedule(program: Program, code: Code, tuning: Tuning) -> Schedule:
    instructions = stages.live(code.instructions)
    level, hoisted = stages.levels(instructions, program.one_row)
    instructions = stages.copy_states(instructions, level)
    cut = [Stage() for _ in range(max(level.values(), default=0) + 1)]
    fusers = [(Fuser(stage.stepped, tuning), Fuser(stage.hoisted, tuning)) for stage in cut]
    for instruction in in_waves(instructions, {i: (level[i], i in hoisted) for i in instructions}):
        if isinstance(instruction, Product) and instruction not in hoisted:
            rows, columns = instruction.target.shape
            if program.one_row and rows == 1:
                instruction.tile = tuning.tile(columns, instruction.target.base.dtype, one_row=True)
        fusers[level[instruction]][instruction in hoisted].place(instruction)
    enter, leave, blanks = (fused(writes, tuning) for writes in (code.enter, code.leave, code.blanks))
    flushes = [Nest(add.target.shape, body=[add, clear]) for add, clear in code.flushes]
    plan = Schedule(program, code, tuning, cut, enter, leave, blanks, flushes)
    layout.lay_out(plan)
    plan.cycles = 1 + sum(_cycles(unit, plan) for unit in plan.units())
    return plan


def _cycles(unit: Nest | Product, plan: Schedule) -> float:
    lanes = plan.tuning.target.vector_bytes // 4
    if isinstance(unit, Product):
        return math.prod(unit.args[0].shape) * unit.args[1].shape[1] / lanes / 2
    across_rows = not unit.shape and not plan.program.one_row
    return unit.cost * (2 / lanes if across_rows else math.ceil(math.prod(unit.shape) / lanes))
