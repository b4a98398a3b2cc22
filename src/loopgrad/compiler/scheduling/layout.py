"""A pass of ``scheduler.py``: where each value of a step lives, and the sizes of blocks and chunks.

A temporary's place follows from how far it travels::

    used only in the loop nest that computes it     ->   registers
    used by another part of the same stage          ->   Scratch.LOCAL: one for each row of the block
    used by another stage, or by hoisted work       ->   Scratch.CHUNK: one for each item of the chunk

Blocks and chunks are then made as large as lets that memory stay in the caches.
"""

import math
from typing import NamedTuple

from loopgrad.compiler.lowering.instructions import Call, Compute, Product, Scratch, Value
from loopgrad.compiler.passes.step_program import Scope
from loopgrad.compiler.scheduling.fusion import passes_in_register
from loopgrad.compiler.scheduling.schedule import LoopNest, Part, Schedule
from loopgrad.compiler.target import CACHE_LINE
from loopgrad.compiler.tuning import MOST_TILE_ROWS, round_up

SLACK_BYTES = 1024  # after each value, since a vector or a tile may run past the last column
SCALAR_SLACK_BYTES = 64  # after a scalar, which only one vector across the rows can run past
LEAST_BLOCK, LEAST_BLOCK_WITH_PRODUCTS = 4, 16  # rows, even if they overflow the first-level cache
LEAST_CHUNK = 64  # items


def lay_out(schedule: Schedule) -> None:
    """Fill in the schedule's memory layout, and each value's memory space, row stride and address."""
    _assign_memory_spaces(schedule)
    products = [part for part in schedule.parts() if isinstance(part, Product)]
    _choose_block_and_chunk(schedule, products)
    _assign_addresses(schedule, products)


class _Use(NamedTuple):
    """Where a value is read or written."""

    stage: int
    hoisted: bool
    in_registers_of: Part | None
    """The loop nest, if this use could do without memory there. Otherwise None."""


def _uses(schedule: Schedule) -> dict[Value, set[_Use]]:
    """List where each value is read and written, from which its place in registers or memory follows."""
    uses: dict[Value, set[_Use]] = {}
    for number, stage in enumerate(schedule.stages):
        for hoisted, parts in ((True, stage.hoisted), (False, stage.stepped)):
            in_memory = _Use(number, hoisted, None)
            for part in parts:
                in_registers = _Use(number, hoisted, part)
                for instruction in part.body if isinstance(part, LoopNest) else [part]:
                    for i, arg in enumerate(instruction.args):
                        read = in_registers if passes_in_register(instruction, i) else in_memory
                        uses.setdefault(arg.base, set()).add(read)
                    if isinstance(instruction, Call):
                        for view in instruction.all_memory:
                            uses.setdefault(view.base, set()).add(in_memory)
                    written = in_registers if isinstance(instruction, Compute) else in_memory
                    uses.setdefault(instruction.target.base, set()).add(written)
    return uses


def _space_for_temporary(uses: set[_Use]) -> Scratch | None:
    """Choose the scratch memory for a temporary, or None if it stays in registers."""
    if len({(use.stage, use.hoisted) for use in uses}) > 1:
        return Scratch.CHUNK
    use = next(iter(uses))
    if len(uses) == 1 and use.in_registers_of is not None:
        return None
    return Scratch.CHUNK if use.hoisted else Scratch.LOCAL


def _assign_memory_spaces(schedule: Schedule) -> None:
    """Place the temporaries, give every value its row stride, and list those that are in memory."""
    uses = _uses(schedule)
    for value, own in uses.items():
        if value.memory_space is None and value.literal is None:
            value.memory_space = _space_for_temporary(own)
    views_outside_steps = list(schedule.lowered.outputs)
    for nest in (*schedule.load_states, *schedule.flushes):
        for instruction in nest.body:
            views_outside_steps += instruction.target, *instruction.args
    values = dict.fromkeys([*uses, *[view.base for view in views_outside_steps]])
    for value in values:
        if not value.row_stride:  # the matrices of products have theirs already
            padded = value.is_private
            value.row_stride = schedule.tuning.row_stride(value.size, value.dtype) if padded else value.size
    schedule.values = [value for value in values if value.memory_space is not None]


def _choose_block_and_chunk(schedule: Schedule, products: list[Product]) -> None:
    """Size blocks for the first-level cache and chunks for the second. Large weights call for larger ones."""
    tuning = schedule.tuning

    def bytes_per_row(*spaces: Scratch | Scope) -> int:
        total = sum(x.row_stride * x.dtype.itemsize for x in schedule.values if x.memory_space in spaces)
        return max(total, 1)

    step_bytes = bytes_per_row(Scratch.LOCAL, Scratch.STATE, Scope.ROW)
    item_bytes = bytes_per_row(Scratch.CHUNK)
    weights = [product.target if product.outer else product.args[1] for product in products]
    if sum(math.prod(view.shape) * view.base.dtype.itemsize for view in weights) > tuning.large_weights:
        least_rows, least_items = tuning.large_block, tuning.large_chunk
    else:
        least_rows, least_items = LEAST_BLOCK_WITH_PRODUCTS if products else LEAST_BLOCK, LEAST_CHUNK

    if not schedule.program.one_row:
        rows_in_budget = max(tuning.most_block_bytes // (step_bytes + item_bytes), 1)
        rows = min(max(tuning.step_bytes // step_bytes, least_rows), tuning.most_rows, rows_in_budget)
        schedule.block_rows = 1 << (rows.bit_length() - 1)  # rounded down to a power of two
    least_items = min(least_items, 2 * tuning.most_block_bytes // item_bytes)
    items = min(max(tuning.chunk_bytes // item_bytes, least_items), tuning.most_items)
    schedule.chunk_items = max(items // schedule.block_rows, 1) * schedule.block_rows


def _assign_addresses(schedule: Schedule, products: list[Product]) -> None:
    """Number the operands, and lay out the scratch memory one value after another."""
    schedule.operands = [value for value in schedule.values if isinstance(value.memory_space, Scope)]
    for number, value in enumerate(schedule.operands):
        value.address = number

    copies = {
        Scratch.TASK: 1,
        Scratch.LOCAL: schedule.block_rows,
        Scratch.STATE: schedule.block_rows,
        Scratch.CHUNK: schedule.chunk_items,
    }
    spare_entries: dict[Value, int] = {}  # a product's last tile may run past the last row
    for product in products:
        for view in (product.target, *product.args):
            if view.base.memory_space is not Scratch.TASK:
                spare_entries[view.base.version_of or view.base] = MOST_TILE_ROWS * view.matrix_stride

    # With lengths, scratch memory starts with an int64 for each step of a chunk: how many rows run it. The
    # values of a chunk come last, since a short call clears only the start of each.
    end = round_up(8 * schedule.chunk_items, CACHE_LINE) if schedule.program.sorts_rows else 0
    for value in sorted(schedule.values, key=lambda value: value.memory_space is Scratch.CHUNK):
        if isinstance(value.memory_space, Scratch) and not value.version_of:
            value.address = end
            entries = copies[value.memory_space] * value.row_stride + spare_entries.get(value, 0)
            slack = SLACK_BYTES if value.size > 1 or value in spare_entries else SCALAR_SLACK_BYTES
            end += round_up(entries * value.dtype.itemsize + slack, CACHE_LINE)
            end += CACHE_LINE  # so that values of equal size do not compete for the same cache sets
    schedule.scratch_bytes = end
    for value in schedule.values:
        if value.version_of:
            value.address = value.version_of.address
