"""The machine code of one fused loop nest in a scan's kernel. ``kernel.py`` calls ``emit_nest``.

A nest runs its body for each row, at each index of its shape. There are three ways to vectorize it:

- Along one axis of the shape, which is the usual way (``_emit_inner_loop``).
- Along one axis, with a reduction over another as the innermost loop, so that a tile of sums stays in
  registers (``_emit_tiled_loops``). A product of two per-row matrices is done so.
- Across the rows, if the shape has no axes (``_emit_across_rows``).
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from loopgrad.compiler.codegen import elementwise
from loopgrad.compiler.codegen.argument_table import report_failure
from loopgrad.compiler.codegen.frame import Frame, Position, Slot
from loopgrad.compiler.codegen.ir import BOOL, F32, F64, I8, I32, I64, Function, Int, Register, Type, Variable
from loopgrad.compiler.lowering.instructions import Compute, Value, View, Write, neutral
from loopgrad.compiler.passes.step_program import Scope
from loopgrad.compiler.scheduling.fusion import passes_in_register
from loopgrad.compiler.scheduling.schedule import LoopNest
from loopgrad.compiler.tuning import next_power_of_two, round_up
from loopgrad.graph import ops
from loopgrad.graph.core import Op

GATHER_COST = 2  # instructions for each lane of a strided load or store
LANE_REDUCTION_COST = 10  # instructions to reduce a vector's lanes to one number
LARGEST_TILE = 4  # vectors of sums
LARGEST_I32_STRIDE = 1 << 24  # times a lane's number, it still fits the 32-bit offsets of a fast gather
PREFETCH_STEPS = 2

Index = list[tuple[int, Int]]
"""The axis and the counter of each open loop, outermost first. Vectors run along the last."""


class Axis(NamedTuple):
    """One loop of a nest: which axis of the views it walks, and how far."""

    number: int
    length: int
    is_shared: bool = False
    """Whether this function runs only its share of the loop (see ``shares.py``)."""


def emit_nest(frame: Frame, nest: LoopNest, at: Position) -> None:
    """Emit the loops of a nest, for the rows that run at this position."""
    has_float64 = any(instruction.target.base.dtype == F64 for instruction in nest.body)
    lanes = 1 if nest.serial else frame.schedule.tuning.target.lanes(F64 if has_float64 else F32)
    if not nest.shape and lanes > 1 and isinstance(at.rows, Register):
        _emit_across_rows(frame, nest, at, at.rows, lanes)
        return
    views = [view for instruction in nest.body for view in (instruction.target, *instruction.args)]
    axes = _loop_order(nest, views, lanes)
    if frame.share:
        shared = _loop_that_walks(frame.schedule.shared[nest].axis, [axis.number for axis in axes])
        axes = [axis._replace(is_shared=axis.number == shared) for axis in axes]
    reduced = _reduced_outer_axis(nest, axes)
    for r in frame.rows(at):
        row = _Row(frame, at, r, frame.batch_row(at, r))
        for view in views:  # compute the row's addresses here, outside the inner loops
            if view.base.memory_space is not None:
                row.address(view.base)
        if reduced:
            _emit_tiled_loops(row, nest, [axis for axis in axes if axis != reduced], reduced, lanes)
        elif axes:
            for index in _nested_loops(frame, [(axis, range(axis.length)) for axis in axes[:-1]]):
                _emit_inner_loop(row, nest, index, axes[-1], lanes)
        else:
            _Body(row, [], 1).emit(nest)


def _emit_across_rows(frame: Frame, nest: LoopNest, at: Position, rows: Register, lanes: int) -> None:
    """Emit a nest of scalars, with one row in each lane."""
    f = frame.f
    for r in f.loop(0, rows, lanes):
        mask = f.vector(range(lanes), I32) < (rows - r).astype(I32)
        row = _Row(frame, at, r, frame.batch_row(at, r, lanes, mask))
        _Body(row, [], lanes, mask, across_rows=True).emit(nest)


def _loop_order(nest: LoopNest, views: list[View], lanes: int) -> list[Axis]:
    """Choose the loops, with the one to vectorize last. Axes that every view walks as one are merged."""
    axes: list[Axis] = []
    bounds = [x.params["bounds"] for x in nest.body if isinstance(x, Compute) and x.is_window]
    for axis, length in enumerate(nest.shape):
        may_merge = bool(axes) and all(len(ranges[axis]) == length for ranges in bounds)
        if may_merge and all(view.strides[axis - 1] == view.strides[axis] * length for view in views):
            length *= axes.pop().length
        axes.append(Axis(axis, length))
    if len(axes) < 2 or _has_scatter(nest):
        return axes

    def cost_per_entry(candidate: Axis) -> float:
        axis, length, _ = candidate
        in_memory = [view for view in views if view.base.memory_space is not None]
        gathers = sum(view.strides[axis] not in (0, 1) for view in in_memory)
        reductions = sum(isinstance(x, Write) and x.target.strides[axis] == 0 for x in nest.body)
        per_vector = nest.cost + gathers * min(length, lanes) * GATHER_COST
        return (math.ceil(length / lanes) * per_vector + reductions * LANE_REDUCTION_COST) / length

    best = min(axes[::-1], key=cost_per_entry)
    return [axis for axis in axes if axis != best] + [best]


def _loop_that_walks(axis: int, loops: list[int]) -> int:
    """Find the loop for an axis of a nest. One that walks several axes has the number of the last."""
    return min(number for number in loops if number >= axis)


def _has_scatter(nest: LoopNest) -> bool:
    """Whether the nest writes at indices that are data. Its loops must then keep their order."""
    return any(isinstance(x, Write) and x.is_indexed for x in nest.body)


def _reductions_over(nest: LoopNest, axis: int) -> dict[Write, Op]:
    """Find the writes that reduce over this axis, each with the operation that combines its terms."""
    return {
        x: x.combine for x in nest.body if isinstance(x, Write) and x.combine and not x.target.strides[axis]
    }


def _reduced_outer_axis(nest: LoopNest, axes: list[Axis]) -> Axis | None:
    """Find the longest outer axis that the nest reduces over, unless it reduces over the vectorized one.

    That axis then becomes the innermost loop, so that its sums stay in registers. None if there is no such
    axis, or the nest has a scatter.
    """
    if len(axes) < 2 or _reductions_over(nest, axes[-1].number) or _has_scatter(nest):
        return None
    reduced = [axis for axis in axes[:-1] if _reductions_over(nest, axis.number)]
    return max(reduced, key=lambda axis: axis.length, default=None)


def _loop(frame: Frame, axis: Axis, span: range) -> Iterator[Int]:
    """Emit a loop over a range of an axis."""
    start, stop = frame.piece_of(span) if axis.is_shared else (span.start, span.stop)
    return frame.f.loop(start, stop, span.step)


def _nested_loops(frame: Frame, loops: list[tuple[Axis, range]]) -> Iterator[Index]:
    """Emit a loop for each axis and range, one inside another, and yield their counters."""
    if not loops:
        yield []
        return
    axis, span = loops[0]
    for i in _loop(frame, axis, span):
        for inner in _nested_loops(frame, loops[1:]):
            yield [(axis.number, i), *inner]


def _cut_into_vectors(f: Function, length: int, lanes: int) -> Iterator[tuple[range, Register | None]]:
    """Cover an axis with whole vectors, and then one narrower or masked vector for what is left.

    Yields, for each of the two, the range of the vectors' starts, whose step is their width, and the mask.
    """
    left = length % lanes
    whole = length - left
    if whole:
        yield range(0, whole, lanes), None
    if left:
        width = next_power_of_two(left)
        mask = f.vector([lane < left for lane in range(width)], BOOL) if left < width else None
        yield range(whole, length, width), mask


def _new_accumulators(f: Function, reductions: dict[Write, Op], lanes: int) -> dict[Write, Variable]:
    """Make a vector for each reduction, which starts at its neutral value."""
    accumulators = {}
    for write, op in reductions.items():
        dtype = write.target.base.dtype
        accumulators[write] = Variable(f.constant(neutral(op, dtype), Type(dtype, lanes)))
    return accumulators


def _emit_inner_loop(row: "_Row", nest: LoopNest, outer: Index, along: Axis, lanes: int) -> None:
    """Emit the vectorized loop. Reductions along it stay in registers, and are written once, after it."""
    f = row.frame.f
    reductions = _reductions_over(nest, along.number) if lanes > 1 and along.length > 1 else {}
    totals: dict[Write, Register] = {}
    for starts, mask in _cut_into_vectors(f, along.length, lanes):
        accumulators = _new_accumulators(f, reductions, starts.step)
        for j in _loop(row.frame, along, starts):
            _Body(row, [*outer, (along.number, j)], starts.step, mask, accumulators).emit(nest)
        for write, accumulator in accumulators.items():
            combine = partial(elementwise.accumulate, reductions[write])
            total = accumulator.get().reduce(combine)
            totals[write] = combine(totals[write], total) if write in totals else total
    for write, total in totals.items():
        _Body(row, outer, 1).write_to_memory(write, total)


def _emit_tiled_loops(row: "_Row", nest: LoopNest, axes: list[Axis], reduced: Axis, lanes: int) -> None:
    """Emit loops over ``axes`` with ``reduced`` innermost, where a tile of results stays in registers."""
    f = row.frame.f
    *outer, along = axes
    reductions = _reductions_over(nest, reduced.number)
    largest = min(max(row.frame.schedule.tuning.tile_cost // nest.cost, 1), LARGEST_TILE)
    for starts, mask in _cut_into_vectors(f, along.length, lanes):
        width = starts.step
        loops = [(axis, range(axis.length)) for axis in outer] + [(along, starts)]
        # Take the largest tile that divides one of the loops, and the innermost such loop.
        tile_size, tiled = max(
            (size, k)
            for k, (_, span) in enumerate(loops)
            for size in range(1, largest + 1)
            if len(span) % size == 0
        )
        tiled_axis, span = loops[tiled]
        loops[tiled] = tiled_axis, span[::tile_size]
        for corner in _nested_loops(row.frame, loops):
            tile = [_shifted(corner, tiled_axis.number, place * span.step) for place in range(tile_size)]
            sums = [_new_accumulators(f, reductions, width) for _ in tile]
            for k in _loop(row.frame, reduced, range(reduced.length)):
                for index, accumulators in zip(tile, sums):
                    _Body(row, [(reduced.number, k), *index], width, mask, accumulators).emit(nest)
            for index, accumulators in zip(tile, sums):
                for write, total in accumulators.items():
                    _Body(row, index, width, mask).write_to_memory(write, total.get())


def _shifted(index: Index, along: int, distance: int) -> Index:
    """Return ``index`` moved by ``distance`` along one axis."""
    return [(axis, i + distance if distance and axis == along else i) for axis, i in index]


def _bounds_of_loops(window: Compute, loops: list[int]) -> dict[int, range]:
    """Find the values of each loop's counter at which a window is open, for the loops that it limits.

    Of the axes that one loop walks, only the first may have bounds (see ``_loop_order``).
    """
    shape, found = window.target.shape, {}
    for axis, span in enumerate(window.params["bounds"]):
        if len(span) < shape[axis]:
            loop = _loop_that_walks(axis, loops)
            inner = math.prod(shape[axis + 1 : loop + 1])
            found[loop] = range(span.start * inner, span.stop * inner)
    return found


def _is_within(position: Register, start: int, count: Int) -> Register:
    """Emit ``start <= position < start + count``, as one comparison of unsigned numbers."""
    distance, limit = position - start, position.like(count)
    return position.function.emit(Type(BOOL, position.lanes), f"icmp ult {distance}, {limit.name}")


class _Row:
    """The address of each value for row ``r`` of the block, or for a vector of rows that starts there."""

    def __init__(self, frame: Frame, at: Position, r: Int, batch_row: Int) -> None:
        self.frame, self.at, self.r, self.batch_row = frame, at, r, batch_row
        self._addresses: dict[Value, Register] = {}

    def address(self, value: Value) -> Register:
        if value not in self._addresses:
            self._addresses[value] = self.frame.address(value, self.at, self.r, self.batch_row)
        return self._addresses[value]


@dataclass
class _Body:
    """Emits a nest's instructions once, for the ``lanes`` entries that start at ``index``."""

    row: _Row
    index: Index
    lanes: int
    mask: Register | None = None
    accumulators: dict[Write, Variable] = field(default_factory=dict)
    """The reductions that an enclosing loop keeps in registers."""
    across_rows: bool = False

    def __post_init__(self) -> None:
        self.frame, self.f = self.row.frame, self.row.frame.f
        self.registers: dict[View, Register] = {}  # what has been loaded or computed so far

    def emit(self, nest: LoopNest) -> None:
        """Emit the body. Each ``Write`` waits for the end, so that it may overwrite what the body reads."""
        writes = []
        for instruction in nest.body:
            if isinstance(instruction, Write):
                writes.append((instruction, self.read(instruction.args[0])))
                continue
            result = self.registers[instruction.target] = self.compute(instruction)
            if instruction.target.base.memory_space is not None:
                self.store(instruction.target, result)
        for write, value in writes:
            self.write(write, value)

    def compute(self, instruction: Compute) -> Register:
        if instruction.op is ops.GATHER:
            return self.load(instruction.args[0], self.table_offset(instruction))
        if instruction.is_window:
            return self.window(instruction)
        args = [self.read(arg) for arg in instruction.args]
        if instruction.op is None:  # a copy
            return args[0]
        if instruction.op is ops.SCALE and self.across_rows and self.rows_share(instruction.args[1]):
            return elementwise.scale_by_shared(*args)
        return elementwise.emit(instruction.op, partial(self.fail, instruction), args, instruction.params)

    def window(self, instruction: Compute) -> Register:
        """Emit a window: the first argument in the lanes that are within its bounds, and else the second."""
        (view, otherwise), f = instruction.args, self.f
        bounds = _bounds_of_loops(instruction, [axis for axis, _ in self.index])
        along, j = self.index[-1]
        # Outside its bounds, a counter is replaced by one inside them. The address is then always a good one,
        # but for the lanes of a vector, which are masked.
        inside, safe_index = f.constant(True, Type(BOOL)), Index()
        for axis, i in self.index:
            if axis in bounds and (axis != along or self.lanes == 1):
                is_within = _is_within(f.integer(i), bounds[axis].start, len(bounds[axis]))
                inside, i = inside & is_within, is_within.select(f.integer(i), bounds[axis].start)
            safe_index.append((axis, i))
        if along in bounds and self.lanes > 1:  # these bounds also mask the end of the row
            positions = f.vector(range(self.lanes), I32) + f.integer(j).astype(I32)
            count = inside.select(f.constant(len(bounds[along]), Type(I32)), 0)
            inside = _is_within(positions, bounds[along].start, count)
            value = _Body(self.row, safe_index, self.lanes, inside).load(view, may_overrun=False)
        else:
            value = _Body(self.row, safe_index, self.lanes, self.mask).load(view)
        return inside.select(value, self.read(otherwise))

    def rows_share(self, view: View) -> bool:
        """Whether every lane reads the same number from memory."""
        return view.base.memory_space is not None and self.lane_stride(view) == 0

    def table_offset(self, instruction: Compute | Write) -> Register:
        """Emit how many elements into its table a gather or scatter goes: a scalar, if all lanes agree.

        The index has been checked before. It is clamped again, so that it can never leave the table.
        """
        view = instruction.args[1]
        in_register = passes_in_register(instruction, 1) and view in self.registers
        if view.base.literal is not None:
            ids = self.f.constant(view.base.literal)
        elif self.lane_stride(view) == 0 and not in_register:
            ids = self.pointer(view).load(Type(I64))
        else:
            ids = self.read(view)
        return ids.at_least(0).at_most(instruction.params["size"] - 1) * instruction.params["stride"]

    def write(self, write: Write, value: Register) -> None:
        """Send a value to its accumulator, or to memory, reducing its lanes first if they share a target."""
        lanes_share_target = self.lane_stride(write.target) == 0
        sums_rows = self.across_rows and lanes_share_target
        if write.combine is None or not (write in self.accumulators or sums_rows):
            self.write_to_memory(write, value)
            return
        if self.mask is not None and lanes_share_target:
            value = self.mask.select(value, neutral(write.combine, value.dtype))
        if sums_rows:
            total = value.reduce(partial(elementwise.accumulate, write.combine))
            _Body(self.row, self.index, 1).write_to_memory(write, total)
        else:
            accumulator = self.accumulators[write]
            accumulator.set(elementwise.accumulate(write.combine, accumulator.get(), value))

    def write_to_memory(self, write: Write, value: Register) -> None:
        """Store a value in the target, combined with what is there if the write says so."""
        offset = self.table_offset(write) if write.is_indexed else None
        if write.combine is not None and not write.fresh:
            value = elementwise.accumulate(write.combine, self.load(write.target, offset), value)
        self.store(write.target, value, offset)

    def fail(self, instruction: Compute, bad: Register, value: Register | None) -> None:
        """Report a failed check, with the step and the row of the lanes that are ``bad``."""
        schedule, step, row = self.frame.schedule, self.row.at.t, self.row.batch_row
        lane_numbers: Int = self.f.vector(range(self.lanes), I64) if self.across_rows else 0
        if schedule.program.one_row:
            step = lane_numbers + (step + self.row.r)
        elif not schedule.program.masked:
            row = lane_numbers + row
        if self.mask is not None:
            bad = bad & self.mask
        header = self.frame.share.header if self.frame.share else self.frame.table
        report_failure(header, schedule.checks.index(instruction), bad, value, step, row)

    # Memory

    def lane_stride(self, view: View) -> int:
        """The distance, in elements, between the entries of a view that neighbouring lanes hold."""
        if self.across_rows:
            return 0 if self.frame.is_uniform(view.base) else view.base.row_stride or 1
        return view.strides[self.index[-1][0]] if self.lanes > 1 else 0

    def pointer(self, view: View, table_offset: Register | None = None) -> Register:
        """Emit one pointer if the lanes are contiguous or coincide, and else a vector of pointers."""
        dtype, stride = view.base.dtype, self.lane_stride(view)
        pointer = self.row.address(view.base)
        is_vector_already = pointer.lanes > 1  # across rows that are sorted by length
        for axis, i in self.index:
            if view.strides[axis]:
                pointer = pointer.at(i if view.strides[axis] == 1 else i * view.strides[axis], dtype)
        pointer = pointer.at(view.offset, dtype)
        offsets_differ = table_offset is not None and table_offset.lanes > 1
        if not is_vector_already and stride != 0 and (stride != 1 or offsets_differ):
            kind = I32 if abs(stride) < LARGEST_I32_STRIDE else I64
            pointer = pointer.at(self.f.vector([lane * stride for lane in range(self.lanes)], kind), dtype)
        if table_offset is not None:
            return pointer.at(table_offset, dtype)
        if pointer.lanes == 1 and stride:
            self._prefetch(view.base, pointer)
        return pointer

    def _prefetch(self, value: Value, pointer: Register) -> None:
        """Prefetch what comes later of a (T, B, ...) operand, where the CPU does that badly by itself.

        The steps of a short row are too far apart for it to guess. In a long one it stops at each page.
        """
        schedule, row_bytes = self.frame.schedule, value.size * value.dtype.itemsize
        if value.memory_space in (Scope.BOTH, Scope.STEP) and row_bytes >= schedule.tuning.stream_bytes:
            pointer.at(schedule.tuning.stream_bytes, I8).prefetch(1)
        is_short = row_bytes <= schedule.tuning.prefetch_bytes
        if value.memory_space is Scope.BOTH and is_short and not schedule.program.one_row:
            steps = -PREFETCH_STEPS if schedule.program.reverse else PREFETCH_STEPS
            pointer.at(self.frame.word(Slot.BATCH) * (steps * value.row_stride), value.dtype).prefetch(2)

    def read(self, view: View) -> Register:
        """Return a view's entries in a register, loading them unless this body has them already."""
        if view not in self.registers:
            self.registers[view] = self.load(view)
        return self.registers[view]

    def load(self, view: View, table_offset: Register | None = None, may_overrun: bool = True) -> Register:
        """Emit a load of a view's entries as a vector. ``table_offset`` is where a gather's indices move it.

        A literal is a constant, and an entry that all lanes share is loaded once and broadcast.
        """
        kind = Type(view.base.dtype, self.lanes)
        if view.base.literal is not None:
            return self.f.constant(view.base.literal, kind)
        pointer = self.pointer(view, table_offset)
        if pointer.lanes == 1 and self.lane_stride(view) == 0:
            return pointer.load(Type(kind.dtype)).splat(self.lanes)
        has_room = pointer.lanes == 1 and view.base.is_private  # scratch memory has some to spare
        return pointer.load(kind, None if may_overrun and has_room else self.mask)

    def store(self, view: View, value: Register, table_offset: Register | None = None) -> None:
        """Emit a store of a vector into a view. ``table_offset`` is where a scatter's indices move it.

        The mask is left out where the spare lanes fall in the padding of a row of scratch memory.
        """
        # Spare lanes may go into a row's padding. A masked store would stall the load that follows it.
        base = view.base
        fills_own_row = base.is_private and len(view.shape) == 1 and view.is_whole and table_offset is None
        may_overrun = fills_own_row and base.row_stride >= round_up(base.size, self.lanes)
        self.pointer(view, table_offset).store(value, None if may_overrun else self.mask)
