"""Where values live, and how many rows and steps a kernel takes at a time."""

import math
from typing import Any

from loopgrad.compiler.lowering.instructions import Compute, Product, Scratch, Value
from loopgrad.compiler.passes.split import Role
from loopgrad.compiler.scheduling.fusion import in_register
from loopgrad.compiler.scheduling.plan import Nest, Schedule

SLACK_ROWS = 8  # a tile may run past the last row, and a vector past the last column
SLACK_BYTES = 1024


def lay_out(plan: Schedule) -> None:
    _assign_memory_spaces(plan)
    products = [unit for unit in plan.units() if isinstance(unit, Product)]
    _choose_blocks(plan, products)
    _give_addresses(plan, products)


def _assign_memory_spaces(plan: Schedule) -> None:
    """Scratch memory for each value that leaves its nest: for a whole chunk if it leaves its stage."""
    places: dict[Value, set[tuple[int, Any]]] = {}
    for number, stage in enumerate(plan.stages):
        for unit in (*stage.hoisted, *stage.stepped):
            where = -1 - number if unit in stage.hoisted else number
            for instruction in unit.body if isinstance(unit, Nest) else [unit]:
                for i, arg in enumerate(instruction.args):
                    places.setdefault(arg.base, set()).add(
                        (where, unit if in_register(instruction, i) else None)
                    )
                made_in = unit if isinstance(instruction, Compute) else None
                places.setdefault(instruction.target.base, set()).add((where, made_in))
    for value, used in places.items():
        if value.memory_space is None and value.literal is None:
            stages = {where for where, _ in used}
            in_memory = len(used) > 1 or next(iter(used))[1] is None
            if len(stages) > 1 or (min(stages) < 0 and in_memory):
                value.memory_space = Scratch.CHUNK
            elif in_memory:
                value.memory_space = Scratch.LOCAL
    apart = [i for nest in (*plan.enter, *plan.flushes) for i in nest.body]
    others = [*plan.code.outputs, *[view for i in apart for view in (i.target, *i.args)]]
    values = list(dict.fromkeys([*places, *[view.base for view in others]]))
    for value in values:
        value.stride = value.stride or (
            plan.tuning.padded(value.size, value.dtype) if value.is_private else value.size
        )
    plan.values = [value for value in values if value.memory_space is not None]


def _choose_blocks(plan: Schedule, products: list[Product]) -> None:
    tuning, values = plan.tuning, plan.values

    def row_bytes(*spaces: Any) -> int:
        return max(sum(v.stride * v.dtype.itemsize for v in values if v.memory_space in spaces), 1)

    shapes = [(p.target if p.outer else p.args[1]).shape for p in products]
    weights = sum(math.prod(s) * p.target.base.dtype.itemsize for s, p in zip(shapes, products))
    large = weights > tuning.large_weights
    step, chunk = row_bytes(Scratch.LOCAL, Scratch.STATE, Role.ROW), row_bytes(Scratch.CHUNK)
    if not plan.program.one_row:
        fits = max(tuning.step_bytes // step, tuning.large_block if large else 16 if products else 4)
        plan.block = (
            1
            << min(fits, tuning.most_rows, max(tuning.most_block_bytes // (step + chunk), 1)).bit_length() - 1
        )
    items = max(
        tuning.chunk_bytes // chunk,
        min(tuning.large_chunk if large else 64, 2 * tuning.most_block_bytes // chunk),
    )
    plan.items = max(min(items, tuning.most_items) // plan.block, 1) * plan.block


def _give_addresses(plan: Schedule, products: list[Product]) -> None:
    values = plan.values
    plan.operands = [value for value in values if isinstance(value.memory_space, Role)]
    for number, value in enumerate(plan.operands):
        value.address = number
    plan.scratch_bytes = 8 * plan.items + -8 * plan.items % 64  # first, how many rows each step has
    rows = {Scratch.ONE: 1, Scratch.LOCAL: plan.block, Scratch.STATE: plan.block, Scratch.CHUNK: plan.items}
    matrices = [
        view for p in products for view in (p.target, *p.args) if view.base.memory_space is not Scratch.ONE
    ]
    multiplied = {
        view.base.state or view.base: view.strides[0] if view.shape[0] > 1 else view.base.stride
        for view in matrices
    }
    for value in values:
        if isinstance(value.memory_space, Scratch) and not value.state:
            value.address = plan.scratch_bytes
            size = rows[value.memory_space] * value.stride + SLACK_ROWS * multiplied.get(value, 0)
            plan.scratch_bytes += (
                -(-(size * value.dtype.itemsize + SLACK_BYTES) // 64) * 64 + 64
            )  # a spare line, against aliasing
    for value in values:
        if value.state:
            value.address = value.state.address
