"""The machine code by which several threads work on one large part of a step, each on its own *share*.

``scheduling/sharing.py`` chooses such parts. Each becomes a function that computes one share, and
``kernel.py`` calls ``emit_shared`` where the part is due::

    count = as many shares as the part is worth, and as this task has threads
    run_shares(part, count)            # the driver's function: see `launch/mailbox.py`
    for each share but the first, in order:
        combine its copies of sums with the real ones, and take over its failed check

The shares depend only on their count, and not on which thread runs which. So neither do the results.
"""

from collections.abc import Callable, Iterator

from loopgrad.compiler.codegen import elementwise
from loopgrad.compiler.codegen.argument_table import Header, load_word, store_word
from loopgrad.compiler.codegen.frame import Frame, Position, Share, Slot
from loopgrad.compiler.codegen.ir import F64, I8, I64, POINTER, Int, Register, Type
from loopgrad.compiler.codegen.subnormals import subnormals_flushed
from loopgrad.compiler.lowering.instructions import Product, neutral
from loopgrad.compiler.scheduling.schedule import LoopNest, OwnCopy, Part

COUNT_SHIFT = 32
"""A share is passed as one word, ``number + (count << COUNT_SHIFT)``, so that a job fits one cache line."""


def emit_shared(frame: Frame, part: Part, at: Position, emit: Callable[[Frame, Position], None]) -> None:
    """Emit a part in shares. ``emit`` writes its code, for the ``share`` of the frame that it is given."""
    f, sharing = frame.f, frame.schedule.shared[part]
    threads = frame.word(Slot.THREADS).at_most(sharing.most)
    if isinstance(part, Product):  # its shares cover all the rows
        worth = (f.integer(at.rows).astype(F64) * sharing.worth).at_most(sharing.most).astype(I64)
        _run_shares(frame, part, at, threads.at_most(worth).at_least(1), emit)
        return
    count = threads.at_most(int(min(sharing.worth, sharing.most)))
    for r in f.loop(0, at.rows):
        _run_shares(frame, part, at._replace(rows=r), count, emit)
        if not isinstance(part, LoopNest):
            continue
        for number in f.loop(1, count):
            memory = _memory_of_share(frame, number)
            for own in sharing.copies:
                _combine(frame, own, memory, frame.address(own.base, at, r, frame.batch_row(at, r)))
            if _has_checks(frame, part):
                with f.when(load_word(memory, Header.FAULT).differs(0)):
                    _take_over_failure(frame, memory)


def _run_shares(
    frame: Frame, part: Part, at: Position, count: Register, emit: Callable[[Frame, Position], None]
) -> None:
    """Define the function for one share of a part, and emit the calls that run ``count`` shares."""
    f = frame.f
    callee = f.module.function(f"share_{len(f.module.functions)}", [I64, POINTER] + [I64] * len(at))
    word, table, *parameters = callee.parameters
    share = Share(word & ((1 << COUNT_SHIFT) - 1), word >> COUNT_SHIFT, table)
    inner = Frame(callee, table, frame.schedule, share)
    with subnormals_flushed(callee, frame.schedule.tuning.target):  # the mode belongs to each thread
        _prepare_memory(inner, share, part)
        emit(inner, at.passed_as(parameters))

    arguments = [count << COUNT_SHIFT, frame.table, *map(f.integer, at)]
    with f.when(count.equals(1)):
        f.call_void(callee.name, *arguments)
    with f.when(count > 1):
        run_shares, boxes = (load_word(frame.table, x, POINTER) for x in (Header.RUN_SHARES, Header.HELPERS))
        rows = f.integer(at.rows if isinstance(part, Product) else 1)
        cycles = rows * int(frame.schedule.shared[part].cycles)
        f.call_pointer(run_shares, boxes, count, cycles.quotient(count), callee.address_in(f), *arguments)


def _memory_of_share(frame: Frame, number: Int) -> Register:
    """Emit the address of the memory that a share has to itself. The first share has none."""
    return frame.word(Slot.SHARE_MEMORY).at((number - 1) * frame.schedule.share_bytes, I8)


def _has_checks(frame: Frame, part: Part) -> bool:
    return isinstance(part, LoopNest) and not set(part.body).isdisjoint(frame.schedule.checks)


def _prepare_memory(frame: Frame, share: Share, part: Part) -> None:
    """Emit the start of a share: unless it is the first, it clears its own record of failure and its sums."""
    f, memory = frame.f, _memory_of_share(frame, share.number)
    if _has_checks(frame, part):
        share.header = (share.number > 0).select(memory, frame.table)
        with f.when(share.number > 0):
            store_word(memory, Header.FAULT, 0)
    for own in frame.schedule.shared[part].copies:
        copy = share.copies[own.base] = memory.at(own.start, I8)
        if own.combine is not None:
            with f.when(share.number > 0):
                for i, kind, _ in _vectors_of(frame, own):
                    copy.at(i, kind.dtype).store(f.constant(neutral(own.combine, kind.dtype), kind))


def _vectors_of(frame: Frame, own: OwnCopy) -> Iterator[tuple[Register, Type, Register]]:
    """Emit a loop over the entries of a sum. Yields the first entry, the type and the mask of a vector."""
    f, kind = frame.f, Type(own.base.dtype, frame.schedule.tuning.target.lanes(F64))
    for i in f.dynamic_loop(0, own.base.size, kind.lanes):
        yield i, kind, f.first_lanes(own.base.size - i, kind.lanes)


def _combine(frame: Frame, own: OwnCopy, memory: Register, real: Register) -> None:
    """Emit ``real = combine(real, copy)``, for the copy of a sum in one share's memory."""
    assert own.combine is not None
    for i, kind, mask in _vectors_of(frame, own):
        target, terms = real.at(i, kind.dtype), memory.at(own.start, I8).at(i, kind.dtype).load(kind)
        target.store(elementwise.accumulate(own.combine, target.load(kind, mask), terms), mask)


def _take_over_failure(frame: Frame, memory: Register) -> None:
    """Emit a copy of a share's failed check into the task's table, unless an earlier failure is there."""
    with frame.f.when(load_word(frame.table, Header.FAULT).equals(0)):
        for word in (Header.FAULT, Header.VALUE, Header.STEP, Header.ROW):
            store_word(frame.table, word, load_word(memory, word))
