"""Turns the units of a lowered graph into commands: calls of kernels, with the words of their tables.

This is where work is divided among threads. Where the tasks of a command add to one array, each gets a copy
of its own, and further commands clear those and add them up. For ``x.sum()`` on two threads::

    Region(add into s)      ->      fill both copies of s with 0;  the region, in 2 tasks;  s[0] += s[1]

``plan.py`` encodes the result. The number of threads changes the commands, but no machine code.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from loopgrad.compiler.codegen import region_kernel
from loopgrad.compiler.codegen.ir import I8, I64
from loopgrad.compiler.codegen.matmul import MatMulCode, SharedAxis, matmul_function
from loopgrad.compiler.codegen.matvec import MatVecCode, matvec_function
from loopgrad.compiler.codegen.native import NativeFunction
from loopgrad.compiler.codegen.sort_rows import sort_function
from loopgrad.compiler.lowering.instructions import (
    Compute,
    Convention,
    Product,
    Value,
    View,
    Write,
    literal,
    neutral,
)
from loopgrad.compiler.lowering.units import KernelCall, MatMul, NumPyCall, Region, Repeat, Unit
from loopgrad.compiler.target import CACHE_LINE
from loopgrad.compiler.tuning import MOST_TILE_ROWS, Tuning, ceil_divide, round_up
from loopgrad.graph import ops
from loopgrad.graph.core import Op

LINE_PAIR = (
    2 * CACHE_LINE
)  # what different threads write is so far apart, since some CPUs fetch lines in pairs
LEAST_TERMS = 4  # that a task adds to each entry of its own copy of a sum; with fewer, the copy is the cost
LEAST_MATRICES = 4  # for each thread, for a stack of products to be shared out whole
WIDTH_PREFERENCE = 3  # tasks that share a product's height would each pack all of its right factor
MOSTLY = 3 / 4  # of a step, for its products to decide how it is divided among threads
LIKELY_STEPS_TO_STOP = 16  # a guess for a loop that stops, by which its threads are counted


class Address(NamedTuple):
    """A word of a table that points into an array. It is resolved when the plan runs."""

    base: Value
    offset: int = 0
    """In bytes."""
    per_task: int = 0
    """The bytes to add for each task, if each has its own copy."""


Word = int | Address


@dataclass(eq=False)
class Command:
    """A call of ``function`` in each of ``tasks`` tasks. Without a function, the driver returns to Python."""

    unit: Unit
    function: NativeFunction | None
    words: Sequence[Word]
    """The kernel's table, after the header."""
    tasks: int = 1
    cycles: float = 0
    """The estimated time of one task."""
    checks: list[Compute] = field(default_factory=list)
    """The instructions that may fail, in the order in which the kernel numbers them."""
    helpers: int = 0
    """The further threads of each task, which take shares of its large loop nests and products."""
    repeats: bool = False
    """Whether it is in the body of a loop that the driver runs."""

    @property
    def keeps_table(self) -> bool:
        """Whether it has a table of its own, which is filled once in each call. A tiny kernel in a loop would
        take less time to run than its table takes to fill.
        """
        return self.repeats and self.function is not None and self.tasks == 1 and not self.helpers


@dataclass(eq=False)
class Jump:
    """Add 1 to the counter, and go to command number ``start`` if it is below ``times``; else set it to 0.

    A jump back so repeats what lies between. Commands may write the counter, to end a loop or to skip one.
    """

    start: int
    times: int
    counter: Value


def _copy_stride(value: Value) -> int:
    """The bytes from one task's copy of an array to the next."""
    return round_up(value.size * value.dtype.itemsize, LINE_PAIR)


def _address(view: View, per_task: bool = False) -> Address:
    """The table word for where a view starts. With ``per_task``, each task gets its own copy's address."""
    return Address(
        view.base, view.offset * view.base.dtype.itemsize, _copy_stride(view.base) if per_task else 0
    )


def _flat(base: Value, size: int, offset: int = 0) -> View:
    return View(base, (size,), (1,), offset)


class CommandList:
    """The commands that run some units on at most ``threads`` threads.

    Attributes:
        commands: The commands and jumps, in order.
        wants_threads: Whether any command would have had several tasks, given enough threads.
    """

    def __init__(self, units: list[Unit], tuning: Tuning, threads: int) -> None:
        self.tuning, self.threads = tuning, threads
        self.commands: list[Command | Jump] = []
        self.wants_threads = False
        self._copies: dict[Value, int] = {}  # of the arrays of which each task has its own
        self._zero = Value(1, I64, literal=np.zeros((), I64))
        self._add_units(units)

    def bytes_of(self, value: Value) -> int:
        """The memory that an array needs, with all its copies."""
        return (self._copies.get(value, 1) - 1) * _copy_stride(value) + value.size * value.dtype.itemsize

    def _add_units(self, units: list[Unit]) -> None:
        for unit in units:
            if isinstance(unit, Region):
                self._add_region(unit, unit.body, stored={view.base for view in unit.targets})
            elif isinstance(unit, MatMul) and unit.args[0].shape[1] > 1:
                self._add_matmul(unit)
            elif isinstance(unit, MatMul):
                self._add_matvec(unit)
            elif isinstance(unit, KernelCall):
                self._add_scan(unit)
            elif isinstance(unit, Repeat):
                self._add_repeat(unit)
            else:
                assert isinstance(unit, NumPyCall)  # its words only tell the workspace which arrays it needs
                self.commands.append(Command(unit, None, [_address(x) for x in unit.args + unit.targets]))

    def _add_repeat(self, unit: Repeat) -> None:
        """Add a loop that the driver runs: its set-up, its body, and a jump back to the body's start.

        A loop that stops also gets a jump over the body, for when it must not run even once.
        """
        self._add_units(unit.before)
        skip = None if unit.starts is None else Jump(0, 2, unit.starts)  # taken if that is 0, and not if 1
        if skip:
            self.commands.append(skip)
        start = len(self.commands)
        self._add_units(unit.body)
        for command in self.commands[start:]:
            if isinstance(command, Command):
                command.repeats = True
        self.commands.append(Jump(start, unit.times, unit.counter))
        if skip:
            skip.start = len(self.commands)

    def _count_tasks(self, cycles: float, most: float) -> int:
        """Decide the number of tasks for work of so many cycles, which can be cut into at ``most`` parts."""
        wanted = max(int(min(cycles / self.tuning.thread_cycles, most)), 1)
        self.wants_threads |= wanted > 1
        return min(wanted, self.threads)

    def _new_scratch(self, size: int, tasks: int) -> Address:
        """Reserve ``size`` bytes for each task."""
        memory = Value(size, I8)
        self._copies[memory] = tasks
        return Address(memory, 0, _copy_stride(memory))

    def _add_region(
        self, unit: Unit, body: Sequence[Compute | Write], stored: Collection[Value] = ()
    ) -> None:
        """Add one pass over memory, whose tasks share its outermost loop."""
        call = region_kernel.describe_region(body, stored)
        function = region_kernel.region_function(len(call.shape), tuple(call.lines), self.tuning.target)
        if 0 in call.shape:
            return
        most = math.prod(call.shape[:1]) / (region_kernel.GRAIN if len(call.shape) == 1 else 1)
        written_by_all = {view.base for view in call.written if view.strides[:1] == (0,)}
        sums: dict[Value, Op] = {}  # the reductions over the shared loop, which each task makes for itself
        for write in body:
            base = write.target.base
            if not isinstance(write, Write) or base not in written_by_all:
                continue
            if write.fresh and write.combine:
                sums[base] = write.combine
                most = min(most, math.prod(call.shape) / base.size / LEAST_TERMS)
            else:  # it changes what is there, so it cannot have copies
                most = min(most, 1)
        cycles = call.cycles(self.tuning.target)
        tasks = self._count_tasks(cycles, most)
        self._copies.update(dict.fromkeys(sums, tasks))

        for base, combine in call.to_initialize.items():
            self._fill_copies(unit, base, neutral(combine, base.dtype))
        words: list[Word] = list(call.shape)
        for view in call.arrays:
            words += _address(view, per_task=view.base in sums), *view.strides
        words += call.runtime_params
        self.commands.append(Command(unit, function, words, tasks, cycles / tasks, call.checks))
        for base, combine in sums.items():
            self._combine_copies(unit, base, combine)

    def _fill_copies(self, unit: Unit, base: Value, number: np.ndarray) -> None:
        """Set every entry of every copy of an array to a NumPy scalar."""
        size = self.bytes_of(base) // base.dtype.itemsize
        self._add_region(unit, [Write(_flat(base, size), [literal(number, (size,))])])

    def _combine_copies(self, unit: Unit, base: Value, combine: Op) -> None:
        """Reduce the tasks' copies into the first, in a fixed order, so that runs give the same bits."""
        tasks, stride = self._copies[base], _copy_stride(base) // base.dtype.itemsize
        if tasks == 1:  # add no command, but compile the code now, so that a larger B compiles nothing
            self._add_region(unit, [Write(_flat(base, 0), [_flat(base, 0, stride)], combine)])
        for task in range(1, tasks):
            copy = _flat(base, base.size, task * stride)
            self._add_region(unit, [Write(_flat(base, base.size), [copy], combine)])

    def _add_matmul(self, unit: MatMul) -> None:
        """Add the call of a matrix product, whose tasks share whichever axis divides into most parts."""
        (a, b), (c,) = unit.args, unit.targets
        (stack, height, depth), width = a.shape, b.shape[2]
        code = MatMulCode.for_factors(a, b, unit.guard, self.tuning)
        parts = {
            SharedAxis.STACK: stack,
            SharedAxis.HEIGHT: height / code.tile.rows,
            SharedAxis.WIDTH: width / code.tile.width,
        }
        if stack >= LEAST_MATRICES * self.threads:
            shared = SharedAxis.STACK
        else:
            merit = parts | {SharedAxis.WIDTH: parts[SharedAxis.WIDTH] * WIDTH_PREFERENCE}
            shared = max(merit, key=merit.__getitem__)
        cycles = stack * height * depth * width / code.tile.lanes
        tasks = self._count_tasks(cycles, max(parts.values()))
        words: list[Word] = [stack, height, depth, width, shared]
        words += _address(a), *a.strides, _address(b), *b.strides, _address(c)
        words.append(self._new_scratch(sum(code.scratch_sizes) * c.base.dtype.itemsize, tasks))
        self.commands.append(Command(unit, matmul_function(code), words, tasks, cycles / tasks))

    def _add_matvec(self, unit: MatMul) -> None:
        """Add the call of a vector times a matrix, whose tasks share the columns."""
        (a, b), (c,) = unit.args, unit.targets
        (_, depth, width), (_, down, across) = b.shape, b.strides
        assert 1 in (down, across)
        code = MatVecCode(c.base.dtype, column_major=across != 1, tuning=self.tuning)
        cycles = depth * width / code.vector.lanes
        tasks = self._count_tasks(cycles, width / code.vector.lanes)
        pitch = across if code.column_major else down
        words: list[Word] = [depth, width, _address(a), _address(b), _address(c), pitch]
        self.commands.append(Command(unit, matvec_function(code), words, tasks, cycles / tasks))

    def _add_scan(self, unit: KernelCall) -> None:
        """Add the call of a scan's kernel, whose tasks share the rows, with what precedes and follows it."""
        schedule, steps, rows = unit.kernel.schedule, unit.steps, unit.rows
        step_cycles = schedule.cycles * rows
        most = min(ceil_divide(rows, schedule.row_grain), step_cycles / self.tuning.step_cycles)
        if Convention.WHOLE_BLOCK in schedule.conventions:  # callbacks stay on the caller's thread
            most = 1
        likely_steps = min(steps, LIKELY_STEPS_TO_STOP) if schedule.program.stops else steps
        tasks = min(self._count_tasks(step_cycles * likely_steps, most), self._most_tasks(unit))
        helpers = self._count_helpers(unit, likely_steps, tasks)

        for state, initial in unit.initial_states.items():
            self._add_region(unit, [Write(state.squeezed(), [initial.squeezed()])])
        copied = {total.view.base: tasks for total in unit.totals if total.per_task}
        self._copies.update(copied)
        for total in unit.totals:
            self._fill_copies(unit, total.view.base, total.view.base.dtype.type(0))
        order: Word = 0
        lengths: Word = _address(unit.lengths) if unit.lengths else 0
        if schedule.program.sorts_rows:
            order, lengths = self._add_sort(unit, lengths, tasks)

        # A long scan is run a span of steps at a time, so that the driver can pause for Ctrl-C in between.
        span = min(max(int(self.tuning.call_cycles * tasks / step_cycles), 1), steps)
        spans_done = Value(1, I64) if span < steps else self._zero
        scratch = self._new_scratch(schedule.scratch_bytes, tasks)
        share_memory = self._new_scratch(schedule.share_bytes * helpers, tasks) if helpers else 0
        words: list[Word] = [steps, rows, span, 1 + helpers, 0, 0]  # see `Slot`
        words += Address(spans_done), scratch, share_memory, order, lengths
        for operand in schedule.operands:
            view = unit.operands[operand]
            words.append(_address(view, per_task=view.base in copied))
        cycles = step_cycles * span / tasks
        self.commands.append(
            Command(unit, unit.kernel.native, words, tasks, cycles, schedule.checks, helpers)
        )
        if span < steps:
            self.commands.append(Jump(len(self.commands) - 1, ceil_divide(steps, span), spans_done))
        for base in copied:
            self._combine_copies(unit, base, ops.ADD)

    def _most_tasks(self, unit: KernelCall) -> int:
        """Limit the tasks of a scan whose time goes on fetching large weights, if it has few rows.

        Each task would fetch all the weights for less than a tile of rows. Threads that share one task fetch
        only their own columns.
        """
        schedule = unit.kernel.schedule
        products = {part: x for part, x in schedule.shared.items() if isinstance(part, Product)}
        stepped = [part for part in products if any(part in stage.stepped for stage in schedule.stages)]
        if not stepped or sum(x.cycles for x in products.values()) < MOSTLY * schedule.cycles:
            return self.threads
        rows_each = ceil_divide(unit.rows, self.threads) * stepped[0].target.shape[0]
        together = min(MOST_TILE_ROWS // rows_each, *[products[part].most for part in stepped], self.threads)
        return self.threads // max(together, 1)

    def _count_helpers(self, unit: KernelCall, steps: int, tasks: int) -> int:
        """Decide how many of the threads that a scan's rows leave over are to help each of its tasks."""
        schedule = unit.kernel.schedule
        cycles = sum(x.cycles for x in schedule.shared.values()) * unit.rows * steps / tasks
        most = max([sharing.most for sharing in schedule.shared.values()], default=1)
        return min(self._count_tasks(cycles, most), self.threads // tasks) - 1

    def _add_sort(self, unit: KernelCall, lengths: Word, tasks: int) -> tuple[Address, Address]:
        """Add the command that sorts a scan's rows. Returns where their order and their lengths will be."""
        order, ordered_lengths, *spare = (Address(Value(unit.rows, I64)) for _ in range(4))
        words = [unit.rows, unit.steps, tasks, lengths, order, ordered_lengths, *spare]
        self.commands.append(Command(unit, sort_function(self.tuning.target), words))
        return order, ordered_lengths
