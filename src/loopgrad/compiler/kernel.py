"""The machine code of a whole kernel: for each block of rows, for each chunk of steps, each stage."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from loopgrad.compiler.frame import Frame, Slot, Step
from loopgrad.compiler.instructions import Product, Scratch
from loopgrad.compiler.ir import I8, I32, I64, POINTER, Module, Register, Type, Variable
from loopgrad.compiler.loop_nests import emit_nest
from loopgrad.compiler.plan import Nest, Schedule
from loopgrad.compiler.products import emit_outer, emit_product


def emit_kernel(plan: Schedule) -> str:
    """The LLVM text of ``void kernel(table)``."""
    bits = 8 * plan.tuning.target.vector_bytes
    module = Module(f'noinline nounwind "min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}"')
    f = module.function("kernel", [POINTER])
    frame = Frame(f, f.parameters[0], plan)
    for offset in f.loop(0, plan.scratch_bytes, 64):  # stale bits in spare lanes could be subnormal, and slow
        frame.word(Slot.SCRATCH).at(offset, I8).store(f.constant(0, Type(I32, 16)))
    for nest in plan.setup:
        emit_nest(frame, nest, Step(0, 0, 0, 1))
    with _subnormals_flushed(frame):
        if plan.program.one_row:
            _block(frame, 0, 1)
        else:
            for first in f.loop(0, frame.word(Slot.ROWS), frame.word(Slot.BLOCK)):
                _block(frame, first, (frame.word(Slot.ROWS) - first).at_most(frame.word(Slot.BLOCK)))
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


def _block(frame: Frame, first: Any, rows: Any) -> None:
    f, plan = frame.f, frame.plan
    start, stop = frame.word(Slot.START), frame.word(Slot.STOP)
    counts = frame.word(Slot.SCRATCH)
    if plan.program.masked:
        lengths = frame.word(Slot.LENGTHS).at(first, I64)
        stop = stop.at_most(lengths.load(Type(I64)))
    most = f.constant(plan.items).quotient(rows)
    outline = (
        sum(unit.cost if isinstance(unit, Nest) else 20 for unit in plan.units()) > plan.tuning.inline_cost
    )

    if plan.blanks:
        for t in f.loop(start, frame.word(Slot.STOP)):
            count = _running(frame, lengths, rows, t)
            for nest in plan.blanks:
                _unit(frame, nest, Step(t, first + count, 0, rows - count), outline)
    for nest in plan.enter:
        _unit(frame, nest, Step(0, first, 0, rows), outline)
    for done in f.loop(0, stop - start, most):
        size = (stop - start - done).at_most(most)

        def steps(done: Register = done, size: Register = size) -> Iterator[tuple[Register, Register]]:
            for s in f.loop(0, size):
                yield s, stop - 1 - done - s if plan.program.reverse else start + done + s

        items = Variable(f.constant(0) if plan.program.masked else size * rows)
        if plan.program.masked:
            for s, t in steps():
                count = _running(frame, lengths, rows, t)
                counts.at(s, I64).store(count)
                items.set(items.get() + count)

        for stage in plan.stages:
            for product in stage.hoisted:
                _unit(frame, product, Step(0, first, 0, items.get()), outline, hoisted=True)
            if stage.stepped:
                item = Variable(f.constant(0))
                for s, t in steps():
                    step = Step(
                        t,
                        first,
                        item.get(),
                        counts.at(s, I64).load(Type(I64)) if plan.program.masked else rows,
                    )
                    for unit in stage.stepped:
                        _unit(frame, unit, step, outline)
                    item.set(step.item + step.rows)
        for nest in plan.flushes:
            once = nest.body[0].args[0].base.memory_space is Scratch.ONE
            _unit(frame, nest, Step(0, first, 0, 1 if once else rows), outline)
    for nest in plan.leave:
        _unit(frame, nest, Step(0, first, 0, rows), outline)


def _running(frame: Frame, lengths: Register, rows: Register, t: Register) -> Register:
    """How many of a block's rows run step ``t``. They are sorted by length, so those come first."""
    count = Variable(frame.f.constant(0))
    for r in frame.f.loop(0, rows):
        count.set(count.get() + (t < lengths.at(r, I64).load(Type(I64))).astype(I64))
    return count.get()


def _unit(frame: Frame, unit: Nest | Product, step: Step, outline: bool, hoisted: bool = False) -> None:
    if outline:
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
