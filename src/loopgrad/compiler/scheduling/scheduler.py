"""Makes the ``Schedule`` of a lowered step: stages, then fused loop nests, then memory.

``codegen/kernel.py`` calls ``make_schedule`` between lowering a step and emitting it.
"""

from loopgrad.compiler.lowering.instructions import Instruction, Product
from loopgrad.compiler.lowering.lowered_step import LoweredStep
from loopgrad.compiler.passes.step_program import StepProgram
from loopgrad.compiler.scheduling import fusion, layout, sharing, stages
from loopgrad.compiler.scheduling.schedule import LoopNest, Schedule, Stage
from loopgrad.compiler.tuning import Tuning


def make_schedule(program: StepProgram, lowered: LoweredStep, tuning: Tuning) -> Schedule:
    """Schedule a step. This takes over ``lowered``: its instructions and values are changed in place."""
    instructions = stages.remove_dead_code(lowered.instructions)
    stage_of, hoisted = stages.assign_stages(instructions, program.one_row)
    instructions = stages.copy_states_for_other_stages(instructions, stage_of)

    all_stages = [Stage() for _ in range(max(stage_of.values(), default=0) + 1)]
    stepped_fusers = [fusion.Fuser(stage.stepped, tuning) for stage in all_stages]
    hoisted_fusers = [fusion.Fuser(stage.hoisted, tuning) for stage in all_stages]
    for instruction in fusion.order_for_fusion(instructions, lambda x: (stage_of[x], x in hoisted)):
        if instruction in hoisted:
            hoisted_fusers[stage_of[instruction]].place(instruction)
        else:
            if program.one_row:
                _widen_tile_of_one_row(instruction, tuning)
            stepped_fusers[stage_of[instruction]].place(instruction)

    schedule = Schedule(
        program,
        lowered,
        tuning,
        all_stages,
        load_states=fusion.fuse_writes(lowered.load_states, tuning),
        store_states=fusion.fuse_writes(lowered.store_states, tuning),
        zero_padding=fusion.fuse_writes(lowered.zero_padding, tuning),
        flushes=[LoopNest(flush.add_to_total.target.shape, body=list(flush)) for flush in lowered.flushes],
    )
    layout.lay_out(schedule)
    schedule.cycles = 1 + sum(map(schedule.cycles_of, schedule.parts()))
    sharing.choose_shared_parts(schedule)
    return schedule


def _widen_tile_of_one_row(instruction: Instruction, tuning: Tuning) -> None:
    """In a loop with no batch axis, give a vector times a matrix a register tile of one wide row.

    The usual tile has several rows, which only a batch or a hoisted chunk of steps can fill.
    """
    if isinstance(instruction, Product) and instruction.target.shape[0] == 1:
        instruction.tile = tuning.tile(
            instruction.target.shape[1], instruction.target.base.dtype, one_row=True
        )
