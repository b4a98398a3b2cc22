"""Finds the parts of a step that are so large that several threads can work on them at once.

Threads normally divide a scan's rows. A scan with too few rows, such as one large grid, has threads to spare,
and these take *shares* of each large part. A product with weights is cut along its columns, one of two
varying matrices along its rows, and a loop nest along one axis::

    loop over (256, 256): y = sin(x);  s += y      ->      share 0: rows 0 to 127, adding into s
                                                           share 1: rows 128 to 255, adding into a copy of s
                                                           afterwards: s += that copy

``scheduler.py`` calls ``choose_shared_parts``, and ``codegen/shares.py`` emits what it has chosen.
"""

import math
from statistics import fmean

from loopgrad.compiler.codegen.argument_table import Header
from loopgrad.compiler.lowering.instructions import Call, Compute, Product, Scratch, Value, View, Write
from loopgrad.compiler.scheduling.layout import SLACK_BYTES
from loopgrad.compiler.scheduling.schedule import LoopNest, OwnCopy, Part, Schedule, Sharing
from loopgrad.compiler.target import CACHE_LINE
from loopgrad.compiler.tuning import ceil_divide, round_up
from loopgrad.graph.core import Op

INSTRUCTIONS_PER_CYCLE = 2  # the estimates for loop nests and calls count instructions
CALL_PENALTY = 4  # each share of a called product packs its whole right factor, from all cores' caches
LONG_AXIS = 16  # an axis of this length divides evenly enough
HEADER_BYTES = round_up(8 * len(Header), CACHE_LINE)  # where a share records a check that has failed


def choose_shared_parts(schedule: Schedule) -> None:
    """Fill in ``schedule.shared``, and the memory that each share needs. The rest must be laid out."""
    tuning = schedule.tuning
    for stage in schedule.stages:
        # Between the hoisted parts of two chunks, the other threads may well have gone to sleep.
        _choose_among(schedule, stage.hoisted, schedule.chunk_items, tuning.thread_cycles)
        _choose_among(schedule, stage.stepped, 1, tuning.share_cycles)
    ends = [copy.end for sharing in schedule.shared.values() for copy in sharing.copies]
    schedule.share_bytes = max(ends, default=HEADER_BYTES)


def _choose_among(schedule: Schedule, parts: list[Part], rows: int, least_cycles: int) -> None:
    """Share those of these parts that make two shares of ``least_cycles``, if they run on so many rows."""
    for product in [part for part in parts if isinstance(part, Product)]:
        cycles = schedule.cycles_of(product)
        panels = ceil_divide(product.target.shape[1], product.tile.width)
        if panels > 1 and cycles * rows >= 2 * least_cycles:
            schedule.shared[product] = Sharing(cycles, cycles / least_cycles, panels)

    for call in [part for part in parts if isinstance(part, Call) and part.most_tasks > 1]:
        cycles = call.cycles / INSTRUCTIONS_PER_CYCLE
        if (worth := cycles / least_cycles / CALL_PENALTY) >= 2:
            sharing = schedule.shared[call] = Sharing(cycles, worth, call.most_tasks)
            for view in call.all_memory:
                if view.base.memory_space is Scratch.TASK:  # its table and its work memory
                    _add_copy(sharing.copies, view.base, None)

    # Nests of about one size work on the same arrays, so they are shared alike, by their mean cost. A cheap
    # one that ran alone would pull those arrays into one core's cache, and the next would pull them back.
    sizes = {part: math.prod(part.shape) for part in parts if isinstance(part, LoopNest) and part.shape}
    alone: list[LoopNest] = []  # the smaller nests that are not shared
    for size in sorted(set(sizes.values())):
        alike = [nest for nest in sizes if size / 2 < sizes[nest] < size * 2]
        others = [nest for nest in alone if nest not in alike]
        moving = _vectors_exchanged(schedule, alike, others) * schedule.tuning.copy_cycles / len(alike)
        worth = (fmean(map(schedule.cycles_of, alike)) / INSTRUCTIONS_PER_CYCLE - moving) / least_cycles
        for nest in [nest for nest in alike if sizes[nest] == size]:
            if worth >= 2:  # for one row, since a nest's rows are shared one by one
                _share_nest(schedule, nest, worth)
            if nest not in schedule.shared:
                alone.append(nest)


def _vectors_exchanged(schedule: Schedule, nests: list[LoopNest], others: list[LoopNest]) -> float:
    """Count the vectors that pass between two groups of nests.

    If only the first group is shared, those travel between the cores' caches in each step.
    """
    written = {_memory_of(x.target) for nest in nests for x in nest.body}
    read = {_memory_of(arg) for nest in nests for x in nest.body for arg in x.args}
    entries: dict[Value, int] = {}
    for instruction in [x for nest in others for x in nest.body]:
        views = [arg for arg in instruction.args if _memory_of(arg) in written]
        if _memory_of(instruction.target) in read:
            views.append(instruction.target)
        for view in views:
            memory = _memory_of(view)
            entries[memory] = max(entries.get(memory, 0), min(math.prod(view.shape), memory.size))
    return sum(count / schedule.tuning.target.lanes(memory.dtype) for memory, count in entries.items())


def _share_nest(schedule: Schedule, nest: LoopNest, worth: float) -> None:
    """Share a nest along the first axis that allows it, if there is one."""
    tuning = schedule.tuning
    # The outermost long axis comes first, so that each thread meets the same entries in every nest.
    for axis in sorted(range(len(nest.shape)), key=lambda axis: -min(nest.shape[axis], LONG_AXIS)):
        if (sums := _own_sums(nest, axis)) is None:
            continue
        # Each further share adds copies to clear and to combine, which must not eat up the gain.
        copying = sum(x.base.size / tuning.target.lanes(x.base.dtype) for x in sums) * tuning.copy_cycles
        most = min(nest.shape[axis], int(math.sqrt(schedule.cycles_of(nest) / max(copying, 1))))
        if most > 1:
            cycles = schedule.cycles_of(nest) / INSTRUCTIONS_PER_CYCLE
            schedule.shared[nest] = Sharing(cycles, worth, most, axis, sums)
            return


def _own_sums(nest: LoopNest, axis: int) -> list[OwnCopy] | None:
    """List the values that several shares of this axis would add to, so that each needs a copy of its own.

    Returns None if the shares would get in each other's way even so.
    """
    writes: dict[Value, list[Compute | Write]] = {}
    reads: dict[Value, set[View | None]] = {}  # None for a read at other entries than the loop's own
    for instruction in nest.body:
        writes.setdefault(_memory_of(instruction.target), []).append(instruction)
        for i, arg in enumerate(instruction.args):
            is_table = i == 0 and isinstance(instruction, Compute) and instruction.reads_elsewhere
            reads.setdefault(_memory_of(arg), set()).add(None if is_table else arg)

    sums: list[OwnCopy] = []
    for memory, writers in writes.items():
        targets = {x.target for x in writers}
        is_scatter = any(isinstance(x, Write) and x.is_indexed for x in writers)
        combines = {x.combine if isinstance(x, Write) else None for x in writers}
        if all(view.strides[axis] for view in targets) and not is_scatter:
            if len(targets | reads.get(memory, set())) == 1:  # each entry is one share's alone
                continue
            if combines == {None} and memory not in reads:  # the pieces of a `place`, which do not overlap
                continue
        combine, *other_combines = combines
        base, *other_bases = {view.base for view in targets}
        if combine is None or other_combines or other_bases or memory in reads:
            return None
        _add_copy(sums, base, combine)
    return sums


def _add_copy(copies: list[OwnCopy], base: Value, combine: Op | None) -> None:
    """Place a copy of a value in the memory of a share, after the others."""
    start = copies[-1].end if copies else HEADER_BYTES
    size = max(base.size, base.row_stride) * base.dtype.itemsize + SLACK_BYTES
    copies.append(OwnCopy(base, combine, start, start + round_up(size, CACHE_LINE)))


def _memory_of(view: View) -> Value:
    """The value whose memory a view lies in. All versions of a carry have the same."""
    return view.base.version_of or view.base
