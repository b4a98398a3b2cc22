"""Finds the parts of a step that are so large that several threads can work on them at once.

Threads normally divide a scan's rows. A scan with too few rows, such as one large grid, has threads to spare,
and these take *shares* of each large part. A product is cut along its columns, and a loop nest along one
axis::

    loop over (256, 256): y = sin(x);  s += y      ->      share 0: rows 0 to 127, adding into s
                                                           share 1: rows 128 to 255, adding into a copy of s
                                                           afterwards: s += that copy

``scheduler.py`` calls ``choose_shared_parts``, and ``codegen/shares.py`` emits what it has chosen.
"""

import math

from loopgrad.compiler.codegen.argument_table import Header
from loopgrad.compiler.lowering.instructions import Compute, Product, Value, View, Write
from loopgrad.compiler.scheduling.layout import SLACK_BYTES
from loopgrad.compiler.scheduling.schedule import LoopNest, OwnSum, Part, Schedule, Sharing
from loopgrad.compiler.target import CACHE_LINE
from loopgrad.compiler.tuning import ceil_divide, round_up

LONG_AXIS = 16  # an axis of this length divides evenly enough
HEADER_BYTES = round_up(8 * len(Header), CACHE_LINE)  # where a share records a check that has failed


def choose_shared_parts(schedule: Schedule) -> None:
    """Fill in ``schedule.shared``, and the memory that each share needs. The rest must be laid out."""
    tuning = schedule.tuning
    for stage in schedule.stages:
        # Between the hoisted parts of two chunks, the other threads may well have gone to sleep.
        for part in stage.hoisted:
            _consider(schedule, part, schedule.chunk_items, tuning.thread_cycles)
        for part in stage.stepped:
            _consider(schedule, part, 1, tuning.share_cycles)


def _consider(schedule: Schedule, part: Part, rows: int, least_cycles: int) -> None:
    """Add a part to ``schedule.shared``, if so many of its rows make two shares of ``least_cycles``."""
    cycles = schedule.cycles_of(part)
    if isinstance(part, Product):
        panels = ceil_divide(part.target.shape[1], part.tile.width)
        if panels > 1 and cycles * rows >= 2 * least_cycles:
            schedule.shared[part] = Sharing(cycles / least_cycles, panels)
    elif isinstance(part, LoopNest) and cycles >= 2 * least_cycles:  # its rows are shared one at a time
        # The outermost axis comes first, so that each thread meets the same entries in every nest.
        for axis in sorted(range(len(part.shape)), key=lambda axis: -min(part.shape[axis], LONG_AXIS)):
            sums = _own_sums(part, axis)
            if sums is None:
                continue
            # Each further share adds copies to clear and to combine, which must not eat up the gain.
            vectors = sum(x.base.size / schedule.tuning.target.lanes(x.base.dtype) for x in sums)
            most = min(
                part.shape[axis], int(math.sqrt(cycles / max(vectors * schedule.tuning.copy_cycles, 1)))
            )
            if most > 1:
                schedule.shared[part] = Sharing(cycles / least_cycles, most, axis, sums)
                schedule.share_bytes = max(schedule.share_bytes, sums[-1].end if sums else HEADER_BYTES)
                return


def _own_sums(nest: LoopNest, axis: int) -> list[OwnSum] | None:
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

    sums: list[OwnSum] = []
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
        start = sums[-1].end if sums else HEADER_BYTES
        end = start + round_up(
            max(base.size, base.row_stride) * base.dtype.itemsize + SLACK_BYTES, CACHE_LINE
        )
        sums.append(OwnSum(base, combine, start, end))
    return sums


def _memory_of(view: View) -> Value:
    """The value whose memory a view lies in. All versions of a carry have the same."""
    return view.base.version_of or view.base
