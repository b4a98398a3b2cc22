"""The kernel of a scan: takes a ``StepProgram`` through lowering and scheduling, and emits its outer loops.

``lowering/lower_graph.py`` asks ``kernel_for`` for one, and equal programs share it. The code that comes out
runs one task's rows through one span of steps::

    for each block of rows:
        write zeros on the steps past each row's length
        load the carries into scratch memory
        for each chunk of steps:
            for each stage:
                run its hoisted parts once, on all steps and rows of the chunk
                for each step of the chunk:
                    run its stepped parts
            add the chunk's partial sums to their totals
        store the carries

If the program stops, a chunk is a single step, and a block ends as soon as none of its rows is running.

The parts are emitted by ``loop_nests.py``, ``tiles.py`` and ``calls.py``, and ``shares.py`` divides the large
ones among threads. ``scheduling/schedule.py`` defines the terms.
"""

from collections.abc import Iterator
from functools import lru_cache, partial

from loopgrad.compiler.codegen.argument_table import load_word, store_word, task_range
from loopgrad.compiler.codegen.calls import emit_call
from loopgrad.compiler.codegen.frame import Frame, Position, Slot
from loopgrad.compiler.codegen.ir import I8, I32, I64, POINTER, Int, Module, Register, Type, Variable
from loopgrad.compiler.codegen.loop_nests import emit_nest
from loopgrad.compiler.codegen.native import NativeFunction
from loopgrad.compiler.codegen.shares import emit_shared
from loopgrad.compiler.codegen.subnormals import subnormals_flushed
from loopgrad.compiler.codegen.tiles import emit_outer_product, emit_product
from loopgrad.compiler.lowering.instructions import Call, Scratch
from loopgrad.compiler.lowering.lower_step import lower_step
from loopgrad.compiler.passes.step_program import StepProgram
from loopgrad.compiler.scheduling.schedule import LoopNest, Part, Schedule
from loopgrad.compiler.scheduling.scheduler import make_schedule
from loopgrad.compiler.target import CACHE_LINE
from loopgrad.compiler.tuning import Tuning

MOST_KERNELS = 512  # kept in memory
ROW_GRAIN = 16  # blocks are multiples of this where they can be, so that rows fill whole vectors


class Kernel:
    """The schedule of a step program, and the machine code that runs it for any T and B."""

    def __init__(self, program: StepProgram, tuning: Tuning) -> None:
        lowered = lower_step(program, tuning)
        self.schedule = make_schedule(program, lowered, tuning)
        identity = f"{program}{tuning}{self.schedule}{lowered.inputs}{lowered.outputs}"
        self.native = NativeFunction(identity, partial(_emit_kernel, self.schedule), tuning.target)


kernel_for = lru_cache(MOST_KERNELS)(Kernel)


def _emit_kernel(schedule: Schedule) -> str:
    """Return the LLVM text of ``void kernel(table)``."""
    module = Module(schedule.tuning.target.vector_bytes)
    f = module.function("kernel", [POINTER])
    table = f.parameters[0]
    frame = Frame(f, table, schedule)
    with f.at_entry():
        first_row, stop_row = task_range(table, load_word(table, Slot.BATCH))
        store_word(table, Slot.FIRST_ROW, first_row)
        table.at(Slot.ROWS, I64).store(rows := stop_row - first_row)

    steps, span = frame.word(Slot.STEPS), frame.word(Slot.SPAN)
    start = frame.word(Slot.SPANS_DONE).load(Type(I64)) * span
    stop = (start + span).at_most(steps)
    if schedule.program.reverse:
        start, stop = steps - stop, steps - start

    _clear_scratch(frame, items=rows * (stop - start))
    with subnormals_flushed(f, schedule.tuning.target):
        if schedule.program.one_row:
            _emit_block(frame, 0, 1, start, stop)
        else:  # make the blocks about equal, so that the last is not nearly empty
            blocks = (rows + (schedule.block_rows - 1)).quotient(schedule.block_rows)
            even = (rows + blocks - 1).quotient(blocks)
            block = ((even + (ROW_GRAIN - 1)) & -ROW_GRAIN).at_most(schedule.block_rows)
            for first in f.loop(0, rows, block):
                _emit_block(frame, first, (rows - first).at_most(block), start, stop)
    return str(module)


def _clear_scratch(frame: Frame, items: Register) -> None:
    """Emit zeros for the scratch memory that a call with so many items uses.

    Partial sums start from those, and stale bits in spare lanes could be subnormal numbers, which are slow. A
    loop in another's step makes many short calls, which would take longer to clear whole chunks than to run.
    """
    f, schedule = frame.f, frame.schedule
    clear = f.module.function("clear", [POINTER, I64])
    memory, size = clear.parameters
    for offset in clear.loop(0, size, CACHE_LINE):
        memory.at(offset, I8).store(clear.constant(0, Type(I32, CACHE_LINE // 4)))

    chunks = [value for value in schedule.values if value.memory_space is Scratch.CHUNK]
    starts = [*[value.address for value in chunks], schedule.scratch_bytes]
    f.call_void(clear.name, frame.word(Slot.SCRATCH), starts[0])
    unused = schedule.chunk_items - items.at_most(schedule.chunk_items)
    for value, start, end in zip(chunks, starts, starts[1:]):
        used_bytes = end - start - unused * (value.row_stride * value.dtype.itemsize)
        f.call_void(clear.name, frame.start_of(value), used_bytes)


class _Block:
    """One block of a task's rows, and the steps from ``start`` to ``stop`` that it runs in this call."""

    def __init__(self, frame: Frame, first_row: Int, rows: Int, start: Register, stop: Register) -> None:
        self.frame, self.first_row, self.rows, self.start, self.stop = frame, first_row, rows, start, stop
        self.row_counts = frame.word(Slot.SCRATCH)  # with lengths: how many rows run each step of the chunk
        if frame.schedule.program.masked:
            self.lengths = frame.word(Slot.LENGTHS).at(frame.word(Slot.FIRST_ROW) + first_row, I64)
            self.stop = stop.at_most(self.lengths.load(Type(I64)))  # the first row is the longest

    def rows_running(self, t: Register) -> Register:
        """Count the rows that are longer than ``t``. Rows are sorted by length, so those come first."""
        f = self.frame.f
        count = Variable(f.constant(0))
        for r in f.loop(0, self.rows):
            count.set(count.get() + (t < load_word(self.lengths, r)).astype(I64))
        return count.get()

    def steps_of_chunk(self, done: Register, size: Register) -> Iterator[tuple[Register, Register]]:
        """Emit a loop over ``size`` steps, after ``done`` others. Yields the step in the chunk, and t."""
        reverse = self.frame.schedule.program.reverse
        for s in self.frame.f.dynamic_loop(0, size):
            yield s, self.stop - 1 - done - s if reverse else self.start + done + s


def _emit_block(frame: Frame, first_row: Int, rows: Int, start: Register, stop: Register) -> None:
    """Emit all that one block of rows does, for the steps from ``start`` to ``stop``."""
    f, schedule = frame.f, frame.schedule
    block = _Block(frame, first_row, rows, start, stop)
    chunk_steps = f.constant(schedule.chunk_items).quotient(rows)
    if schedule.zero_padding:
        for t in f.dynamic_loop(start, stop):
            running = block.rows_running(t)
            for nest in schedule.zero_padding:
                _emit_part(frame, nest, Position(t, first_row + running, 0, rows - running))
    for nest in schedule.load_states:
        _emit_part(frame, nest, Position(0, first_row, 0, rows))
    if schedule.program.stops:
        _emit_steps_while_running(block)
    else:
        for done in f.dynamic_loop(0, block.stop - start, chunk_steps):
            _emit_chunk(block, done, (block.stop - start - done).at_most(chunk_steps))
    for nest in schedule.store_states:
        _emit_part(frame, nest, Position(0, first_row, 0, rows))


def _emit_steps_while_running(block: _Block) -> None:
    """Emit the steps of a program that stops, for as long as the flag of any row of the block is true."""
    frame, f = block.frame, block.frame.f
    flags = frame.schedule.lowered.load_states[0].target.base
    # A row that has stopped never starts again, so it is enough to watch one row at a time.
    watched, done = Variable(f.constant(0)), Variable(f.constant(0))
    with f.forever() as break_if:
        row, steps_done = watched.get(), done.get()
        break_if(row.equals(block.rows) | steps_done.equals(block.stop - block.start))
        flag = frame.address(flags, Position(0, block.first_row, 0, block.rows), row).load(Type(I8))
        with f.when(flag.equals(0)):
            watched.set(row + 1)
        with f.when(flag > 0):
            _emit_chunk(block, steps_done, f.constant(1))
            done.set(steps_done + 1)


def _emit_chunk(block: _Block, done: Register, size: Register) -> None:
    """Emit every stage for a chunk of ``size`` steps, which follows ``done`` steps of this call."""
    frame, first_row, rows = block.frame, block.first_row, block.rows
    f, schedule, program = frame.f, frame.schedule, frame.schedule.program

    items = Variable(f.constant(0) if program.sorts_rows else size * rows)
    if program.sorts_rows:  # rows that have ended take no room in the chunk
        for s, t in block.steps_of_chunk(done, size):
            count = block.rows_running(t)
            store_word(block.row_counts, s, count)
            items.set(items.get() + count)

    lowest_t = block.stop - done - size if program.reverse else block.start + done
    for stage in schedule.stages:
        for part in stage.hoisted:
            _emit_part(frame, part, Position(lowest_t, first_row, 0, items.get()), hoisted=True)
        if stage.stepped:
            next_item = Variable(f.constant(0))
            for s, t in block.steps_of_chunk(done, size):
                running = load_word(block.row_counts, s) if program.sorts_rows else rows
                first_item = t - lowest_t if program.one_row else next_item.get()
                for part in stage.stepped:
                    _emit_part(frame, part, Position(t, first_row, first_item, running))
                next_item.set(first_item + running)

    for nest in schedule.flushes:
        shared_by_rows = nest.body[0].args[0].base.memory_space is Scratch.TASK
        _emit_part(frame, nest, Position(0, first_row, 0, 1 if shared_by_rows else rows))


def _emit_part(frame: Frame, part: Part, at: Position, hoisted: bool = False) -> None:
    """Emit one loop nest, product or call. In a large kernel it goes in a function of its own."""

    def emit(frame: Frame, at: Position) -> None:
        if isinstance(part, LoopNest):
            emit_nest(frame, part, at)
        elif isinstance(part, Call):
            emit_call(frame, part, at)
        elif part.outer:
            emit_outer_product(frame, part, at)
        else:
            emit_product(frame, part, at, hoisted)

    if part in frame.schedule.shared:
        emit_shared(frame, part, at, emit)
    elif frame.schedule.is_outlined:
        module = frame.f.module
        callee = module.function(f"part_{len(module.functions)}", [POINTER] + [I64] * len(at))
        frame.f.call_void(callee.name, frame.table, *at)
        table, *parameters = callee.parameters
        emit(Frame(callee, table, frame.schedule), at.passed_as(parameters))
    else:
        emit(frame, at)
