"""The machine code of a whole kernel: for each block of rows, for each chunk of steps, each stage."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

from loopgrad.compiler.codegen.frame import Frame, Slot, Step
from loopgrad.compiler.codegen.ir import I8, I32, I64, POINTER, Module, Register, Type, Variable
from loopgrad.compiler.codegen.loop_nests import emit_nest
from loopgrad.compiler.codegen.native import NativeFunction
from loopgrad.compiler.codegen.products import emit_outer, emit_product
from loopgrad.compiler.codegen.table import share
from loopgrad.compiler.lowering.instructions import Product, Scratch
from loopgrad.compiler.lowering.lower_step import lower_step
from loopgrad.compiler.passes.split import Program
from loopgrad.compiler.scheduling.plan import Nest, Schedule
from loopgrad.compiler.scheduling.schedule import schedule
from loopgrad.compiler.tuning import Tuning

MOST_KERNELS = 512


class Kernel:
    """A program with its schedule and its machine code."""

    def __init__(self, program: Program, tuning: Tuning) -> None:
        self.plan = plan = schedule(program, lower_step(program, tuning), tuning)
        identity = f"{program}{tuning}{plan}{plan.code.inputs}{plan.code.outputs}"
        self.native = NativeFunction(identity, partial(_emit, plan), tuning.target)


kernel_for = lru_cache(MOST_KERNELS)(Kernel)


def _emit(plan: Schedule) -> str:
    """The LLVM text of ``void kernel(table)``, which runs one task's rows through one span of steps."""
    module = Module(plan.tuning.target.vector_bytes)
    f = module.function("kernel", [POINTER])
    frame = Frame(f, f.parameters[0], plan)
    with f.at_entry():
        first, stop = share(frame.table, frame.table.at(Slot.BATCH, I64).load(Type(I64)))
        frame.table.at(Slot.FIRST_ROW, I64).store(first)
        frame.table.at(Slot.ROWS, I64).store(rows := stop - first)
    steps, span = frame.word(Slot.STEPS), frame.word(Slot.SPAN)
    done = frame.word(Slot.TURN).load(Type(I64)) * span
    start, stop = done, (done + span).at_most(steps)
    if plan.program.reverse:
        start, stop = steps - stop, steps - start
    for offset in f.loop(0, plan.scratch_bytes, 64):  # stale bits in spare lanes could be subnormal, and slow
        frame.word(Slot.SCRATCH).at(offset, I8).store(f.constant(0, Type(I32, 16)))
    with _subnormals_flushed(frame):
        if plan.program.one_row:
            _block(frame, 0, 1, start, stop)
        else:
            blocks = (rows + (plan.block - 1)).quotient(plan.block)
            even = (rows + blocks - 1).quotient(blocks)
            block = (even + 15 & -16).at_most(plan.block)
            for first in f.loop(0, rows, block):
                _block(frame, first, (rows - first).at_most(block), start, stop)
    return str(module)


@contextmanager
def _subnormals_flushed(frame: Frame) -> Iterator[None]:
    """Vanishing gradients end as subnormal numbers, on which many CPUs are a hundred times slower."""
    f, target = frame.f, frame.plan.tuning.target
    if target.is_x86:
        word = Variable(f.constant(0, Type(I32)))
        f.call(None, "llvm.x86.sse.stmxcsr", word.slot)
        before = word.get()

        def control(value: Register) -> None:
            word.set(value)
            f.call(None, "llvm.x86.sse.ldmxcsr", word.slot)

        control(before | 0x8000)  # results only: a subnormal input still counts as itself
        yield
        control(before)
    elif target.is_arm:
        before = f.call(Type(I64), "llvm.aarch64.get.fpcr")
        f.call(None, "llvm.aarch64.set.fpcr", before | 1 << 24)
        yield
        f.call(None, "llvm.aarch64.set.fpcr", before)
    else:
        yield


def _block(frame: Frame, first: Any, rows: Any, start: Register, end: Register) -> None:
    f, plan, stop = frame.f, frame.plan, end
    counts = frame.word(Slot.SCRATCH)
    if plan.program.masked:
        lengths = frame.word(Slot.LENGTHS).at(frame.word(Slot.FIRST_ROW) + first, I64)
        stop = stop.at_most(lengths.load(Type(I64)))
    most = f.constant(plan.items).quotient(rows)

    if plan.blanks:
        for t in f.loop(start, end):
            count = _running(frame, lengths, rows, t)
            for nest in plan.blanks:
                _unit(frame, nest, Step(t, first + count, 0, rows - count))
    for nest in plan.enter:
        _unit(frame, nest, Step(0, first, 0, rows))
    for done in f.loop(0, stop - start, most):
        size = (stop - start - done).at_most(most)

        def steps(done: Register = done, size: Register = size) -> Iterator[tuple[Register, Register]]:
            for s in f.loop(0, size):
                yield s, stop - 1 - done - s if plan.program.reverse else start + done + s

        items = Variable(f.constant(0) if plan.program.sorts_rows else size * rows)
        if plan.program.sorts_rows:
            for s, t in steps():
                count = _running(frame, lengths, rows, t)
                counts.at(s, I64).store(count)
                items.set(items.get() + count)

        earliest = stop - done - size if plan.program.reverse else start + done
        for stage in plan.stages:
            for unit in stage.hoisted:
                _unit(frame, unit, Step(earliest, first, 0, items.get()), hoisted=True)
            if stage.stepped:
                item = Variable(f.constant(0))
                for s, t in steps():
                    count = counts.at(s, I64).load(Type(I64)) if plan.program.sorts_rows else rows
                    step = Step(t, first, t - earliest if plan.program.one_row else item.get(), count)
                    for unit in stage.stepped:
                        _unit(frame, unit, step)
                    item.set(step.item + count)
        for nest in plan.flushes:
            once = nest.body[0].args[0].base.memory_space is Scratch.ONE
            _unit(frame, nest, Step(0, first, 0, 1 if once else rows))
    for nest in plan.leave:
        _unit(frame, nest, Step(0, first, 0, rows))


def _running(frame: Frame, lengths: Register, rows: Any, t: Register) -> Register:
    """How many of a block's rows run step ``t``. They are sorted by length, so those come first."""
    count = Variable(frame.f.constant(0))
    for r in frame.f.loop(0, rows):
        count.set(count.get() + (t < lengths.at(r, I64).load(Type(I64))).astype(I64))
    return count.get()


def _unit(frame: Frame, unit: Nest | Product, step: Step, hoisted: bool = False) -> None:
    if frame.plan.is_outlined:
        given = [step.t, step.first, step.item, step.rows]
        f = frame.f.module.function(f"part_{len(frame.f.module.functions)}", [POINTER] + [I64] * len(given))
        frame.f.call(None, f.name, frame.table, *given)
        frame = Frame(f, f.parameters[0], frame.plan)
        step = Step(
            *[x if isinstance(x, int) else parameter for x, parameter in zip(given, f.parameters[1:])]
        )
    if isinstance(unit, Nest):
        emit_nest(frame, unit, step)
    elif unit.outer:
        emit_outer(frame, unit, step)
    else:
        emit_product(frame, unit, step, hoisted)
