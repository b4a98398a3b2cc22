"""From units to the driver's commands: how work is shared among threads, and what each kernel is given."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from loopgrad.compiler.codegen import maps
from loopgrad.compiler.codegen.ir import I8, I64
from loopgrad.compiler.codegen.matmul import MatMulCode, matmul_function
from loopgrad.compiler.codegen.matvec import MatVecCode, matvec_function
from loopgrad.compiler.codegen.native import NativeFunction
from loopgrad.compiler.launch.driver import sort_function
from loopgrad.compiler.lowering.instructions import Compute, Value, View, Write
from loopgrad.compiler.lowering.lower import literal, neutral
from loopgrad.compiler.lowering.units import KernelCall, MatMul, NumPyCall, Region, Repeat, Unit
from loopgrad.compiler.tuning import Tuning
from loopgrad.graph import ops
from loopgrad.graph.core import Op


class Address(NamedTuple):
    """A word of a table that points into an array, ``apart`` bytes further for each task."""

    base: Value
    offset: int = 0
    apart: int = 0


@dataclass(eq=False)
class Command:
    """A call of ``function`` on each of ``tasks`` tables. Without one, the driver returns to Python."""

    unit: Unit
    function: NativeFunction | None
    words: Sequence[int | Address]
    tasks: int = 1
    cycles: float = 0
    checks: list[Compute] = field(default_factory=list)


@dataclass(eq=False)
class Jump:
    """Go back to command number ``start`` until what lies between has run so many times."""

    start: int
    times: int
    turn: Value


def _padded(value: Value) -> int:
    """Bytes from one task's copy to the next."""
    size = value.size * value.dtype.itemsize
    return size + -size % 128


def _flat(base: Value, size: int, offset: int = 0) -> View:
    return View(base, (size,), (1,), offset)


class Commands:
    """The commands of some units for a number of threads. That number changes no machine code."""

    def __init__(self, units: list[Unit], tuning: Tuning, threads: int) -> None:
        self.tuning, self.threads = tuning, threads
        self.commands: list[Command | Jump] = []
        self.copies: dict[Value, int] = {}
        """How many times over an array is there, if each task has its own."""
        self.wants_threads = False
        self._no_turns = Value(1, I64, literal=np.zeros((), I64))
        self._add(units)

    def bytes_of(self, value: Value) -> int:
        return (self.copies.get(value, 1) - 1) * _padded(value) + value.size * value.dtype.itemsize

    def _add(self, units: list[Unit]) -> None:
        for unit in units:
            if isinstance(unit, Region):
                self._map(unit, unit.body, {view.base for view in unit.targets})
            elif isinstance(unit, MatMul):
                (self._matmul if unit.args[0].shape[1] > 1 else self._matvec)(unit)
            elif isinstance(unit, KernelCall):
                self._kernel(unit)
            elif isinstance(unit, Repeat):
                self._add(unit.before)
                start = len(self.commands)
                self._add(unit.body)
                self.commands.append(Jump(start, unit.times, unit.turn))
            else:
                assert isinstance(unit, NumPyCall)
                self.commands.append(Command(unit, None, list(map(self._address, unit.args + unit.targets))))

    def _tasks(self, cycles: float, parts: float) -> int:
        wanted = max(int(min(cycles / self.tuning.thread_cycles, parts)), 1)
        self.wants_threads |= wanted > 1
        return min(wanted, self.threads)

    def _address(self, view: View, own: bool = False) -> Address:
        return Address(view.base, view.offset * view.base.dtype.itemsize, _padded(view.base) if own else 0)

    def _scratch(self, size: int, tasks: int) -> Address:
        self.copies[memory := Value(size, I8)] = tasks
        return Address(memory, 0, _padded(memory))

    def _map(self, unit: Unit, body: Sequence[Compute | Write], stored: Any = ()) -> None:
        code = maps.as_map(body, stored)
        function = maps.map_function(len(code.shape), tuple(code.lines), self.tuning.target)
        if 0 in code.shape:
            return
        # The tasks share the first axis. What is reduced along it, each reduces for itself.
        written = [
            view
            for view, line in zip(code.arrays, (x for x in code.lines if x.step is not None))
            if line.stores
        ]
        along = {view.base for view in written if view.strides[:1] == (0,)}
        sums = {x.target.base: x for x in body if isinstance(x, Write) and x.target.base in along}
        parts = [math.prod(code.shape[:1]) / (maps.GRAIN if len(code.shape) == 1 else 1)]
        parts += [math.prod(code.shape) / base.size / 4 if x.fresh else 1 for base, x in sums.items()]
        cycles = maps.cycles(code, self.tuning.target)
        tasks = self._tasks(cycles, min(parts))
        sums = {base: x for base, x in sums.items() if x.fresh}
        self.copies.update(dict.fromkeys(sums, tasks))
        for write in code.fills:
            self._fill(unit, write.target.base, neutral(write.combine, write.target.base.dtype))  # type: ignore[arg-type]
        words: list[Any] = list(code.shape)
        for view in code.arrays:
            words += self._address(view, view.base in sums), *view.strides
        self.commands.append(
            Command(unit, function, words + code.numbers, tasks, cycles / tasks, code.checks)
        )
        for base, write in sums.items():
            self._combine(unit, base, write.combine)  # type: ignore[arg-type]

    def _fill(self, unit: Unit, base: Value, number: Any) -> None:
        size = self.bytes_of(base) // base.dtype.itemsize
        self._map(unit, [Write(_flat(base, size), [literal(number, (size,))])])

    def _combine(self, unit: Unit, base: Value, op: Op) -> None:
        """Each task's part into the first, in a fixed order, so that the same threads give the same bits."""
        tasks, apart = self.copies[base], _padded(base) // base.dtype.itemsize
        size = base.size if tasks > 1 else 0  # one task too has this code made, which more rows would need
        for task in range(1, max(tasks, 2)):
            self._map(unit, [Write(_flat(base, size), [_flat(base, size, task * apart)], op)])

    def _matmul(self, unit: MatMul) -> None:
        (a, b), (c,) = unit.args, unit.targets
        by_columns = a.strides[1] == 1 and a.strides[2] != 1
        a_step, b_step = not by_columns and a.strides[2] != 1, b.strides[2] != 1
        code = MatMulCode(c.base.dtype, by_columns, a_step, b_step, unit.guard, self.tuning)
        sizes, tile = (*a.shape, b.shape[2]), code.tile
        cycles = math.prod(sizes) / tile.lanes
        grains = {0: sizes[0], 1: sizes[1] / tile.rows, 3: sizes[3] / tile.width}
        cut = (
            0
            if sizes[0] >= 4 * self.threads
            else max(grains, key=lambda axis: grains[axis] * (1 + 2 * (axis == 3)))
        )
        tasks = self._tasks(cycles, max(grains.values()))
        scratch = self._scratch(sum(code.areas) * c.base.dtype.itemsize, tasks)
        words: list[Any] = [
            *sizes,
            cut,
            self._address(a),
            *a.strides,
            self._address(b),
            *b.strides,
            self._address(c),
            scratch,
        ]
        self.commands.append(Command(unit, matmul_function(code), words, tasks, cycles / tasks))

    def _matvec(self, unit: MatMul) -> None:
        (a, b), (c,) = unit.args, unit.targets
        (_, depth, width), (_, down, across) = b.shape, b.strides
        assert 1 in (down, across)
        code = MatVecCode(c.base.dtype, across != 1, self.tuning)
        cycles = depth * width / code.kind.lanes
        tasks = self._tasks(cycles, width / code.kind.lanes)
        words: list[Any] = [depth, width, *map(self._address, (a, b, c)), across if code.by_columns else down]
        self.commands.append(Command(unit, matvec_function(code), words, tasks, cycles / tasks))

    def _kernel(self, unit: KernelCall) -> None:
        plan, steps, rows = unit.kernel.plan, unit.steps, unit.rows
        step_cycles = plan.cycles * rows
        tasks = self._tasks(step_cycles * steps, min(rows, step_cycles / self.tuning.step_cycles))
        span = min(max(int(self.tuning.call_cycles * tasks / step_cycles), 1), steps)
        for state, first in unit.states:  # the kernel updates them in place
            self._map(unit, [Write(state.squeezed(), [first.squeezed()])])
        own = {total.base: tasks for total, each in unit.sums if each}
        self.copies.update(own)
        for total, _ in unit.sums:
            self._fill(unit, total.base, total.base.dtype.type(0))
        order: Any = 0
        lengths: Any = self._address(unit.lengths) if unit.lengths else 0
        if plan.program.sorts_rows:
            order, by_length, *spare = (Address(Value(rows, I64)) for _ in range(4))
            words = [rows, steps, tasks, lengths, order, by_length, *spare]
            self.commands.append(Command(unit, sort_function(self.tuning.target), words))
            lengths = by_length
        turn = Value(1, I64) if span < steps else self._no_turns
        words = [
            steps,
            rows,
            span,
            0,
            0,
            Address(turn),
            self._scratch(plan.scratch_bytes, tasks),
            order,
            lengths,
        ]
        words += [
            self._address(view, view.base in own) for view in map(unit.operands.__getitem__, plan.operands)
        ]
        self.commands.append(
            Command(unit, unit.kernel.native, words, tasks, step_cycles * span / tasks, plan.checks)
        )
        if span < steps:
            self.commands.append(Jump(len(self.commands) - 1, -(-steps // span), turn))
        for base in own:
            self._combine(unit, base, ops.ADD)
