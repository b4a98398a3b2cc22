"""The machine code of a fused loop nest. Vectors run along one axis, or across rows if there is none."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from loopgrad.compiler.codegen import elementwise
from loopgrad.compiler.codegen.frame import Frame, Slot, Step
from loopgrad.compiler.codegen.ir import BOOL, F32, F64, I32, I64, Function, Register, Type, Variable
from loopgrad.compiler.codegen.table import report
from loopgrad.compiler.lowering.instructions import Compute, Value, View, Write
from loopgrad.compiler.lowering.lower import neutral
from loopgrad.compiler.passes.split import Role
from loopgrad.compiler.scheduling.fusion import in_register
from loopgrad.compiler.scheduling.plan import Nest
from loopgrad.graph import ops
from loopgrad.graph.core import Op


def emit_nest(frame: Frame, nest: Nest, step: Step) -> None:
    f, made = frame.f, [i.target.base.dtype for i in nest.body]
    lanes = 1 if nest.serial else frame.plan.tuning.target.lanes(F64 if F64 in made else F32)
    views = [view for i in nest.body for view in (i.target, *i.args)]
    if not nest.shape and lanes > 1 and not isinstance(step.rows, int):
        for r in f.loop(0, step.rows, lanes):
            mask = f.vector(range(lanes), I32) < (step.rows - r).astype(I32)
            _Body(
                _Row(frame, step, r, frame.row(step, r, lanes, mask)), nest, [], lanes, mask, across_rows=True
            ).emit()
        return
    axes = _loop_order(nest, views, lanes)
    summed = _summed_axis(nest, axes)
    for r in f.loop(0, step.rows):
        row = _Row(frame, step, r, frame.row(step, r))
        for view in views:  # outside the inner loops
            if view.base.memory_space is not None:
                row.address(view.base)
        if summed:
            _tiled_loops(row, nest, [axis for axis in axes if axis != summed], summed, lanes)
            continue
        for index in _ranges(f, [(axis, range(n)) for axis, n in axes[:-1]]):
            _inner_loop(row, nest, index, axes[-1] if axes else (None, 1), lanes)


Axis = tuple[Any, int]  # which axis of the views, and its length


def _loop_order(nest: Nest, views: list[View], lanes: int) -> list[Axis]:
    """The loops, with the best one for vectors last. Axes that every view walks as one are merged."""
    axes: list[Axis] = []
    for axis, n in enumerate(nest.shape):
        if axes and all(view.strides[axis - 1] == view.strides[axis] * n for view in views):
            n *= axes.pop()[1]
        axes.append((axis, n))
    if len(axes) < 2 or _scatters(nest):
        return axes

    def cost(candidate: Axis) -> float:
        axis, n = candidate
        gathers = sum(
            view.strides[axis] not in (0, 1) for view in views if view.base.memory_space is not None
        )
        folds = sum(isinstance(i, Write) and i.target.strides[axis] == 0 for i in nest.body)
        return (math.ceil(n / lanes) * (nest.cost + gathers * min(n, lanes) * 2) + folds * 10) / n

    best = min(axes[::-1], key=cost)
    return [axis for axis in axes if axis != best] + [best]


def _scatters(nest: Nest) -> bool:
    return any(isinstance(i, Write) and len(i.args) > 1 for i in nest.body)


def _ranges(f: Function, loops: list[tuple[int, range]]) -> Iterator[list[tuple[int, Any]]]:
    if not loops:
        yield []
        return
    axis, span = loops[0]
    for i in f.loop(span.start, span.stop, span.step):
        for inner in _ranges(f, loops[1:]):
            yield [(axis, i), *inner]


def _vectors(f: Function, n: int, lanes: int) -> Iterator[tuple[range, Register | None]]:
    """Whole vectors, then one narrower or masked vector for what is left: their starts, and the mask."""
    whole, left = n - n % lanes, n % lanes
    if whole:
        yield range(0, whole, lanes), None
    if left:
        width = 1 << (left - 1).bit_length()
        mask = f.vector([lane < left for lane in range(width)], BOOL) if left < width else None
        yield range(whole, n, width), mask


def _accumulators(f: Function, reductions: dict[Write, Op], lanes: int) -> dict[Write, Variable]:
    return {
        i: Variable(f.constant(neutral(op, i.target.base.dtype), Type(i.target.base.dtype, lanes)))
        for i, op in reductions.items()
    }


def _reductions(nest: Nest, axis: int) -> dict[Write, Op]:
    return {
        i: i.combine for i in nest.body if isinstance(i, Write) and i.combine and not i.target.strides[axis]
    }


def _summed_axis(nest: Nest, axes: list[Axis]) -> Axis | None:
    """An outer axis that is best run innermost, because a matrix product or the like reduces over it."""
    if len(axes) < 2 or _reductions(nest, axes[-1][0]) or _scatters(nest):
        return None
    return max((a for a in axes[:-1] if _reductions(nest, a[0])), key=lambda a: a[1], default=None)


def _tiled_loops(row: "_Row", nest: Nest, axes: list[Axis], summed: Axis, lanes: int) -> None:
    """A few vectors of results stay in registers while all their terms pass."""
    f, (*outer, (along, n)) = row.frame.f, axes
    reductions = _reductions(nest, summed[0])
    most = max(row.frame.plan.tuning.tile_cost // nest.cost, 1)
    for starts, mask in _vectors(f, n, lanes):
        loops = [*((axis, range(length)) for axis, length in outer), (along, starts)]
        # The tile lies along the loop that it divides best.
        count, tiled = max(
            (c, k) for k, (_, r) in enumerate(loops) for c in range(1, 5) if len(r) % c == 0 and c <= most
        )
        (axis, span), width = loops[tiled], starts.step
        loops[tiled] = axis, span[::count]
        for index in _ranges(f, loops):
            tile = [
                [(a, i + c * span.step if c and a == axis else i) for a, i in index] for c in range(count)
            ]
            sums = [_accumulators(f, reductions, width) for _ in tile]
            for k in f.loop(0, summed[1]):
                for at, own in zip(tile, sums):
                    _Body(row, nest, [(summed[0], k), *at], width, mask, sums=own).emit()
            for at, own in zip(tile, sums):
                for write, total in own.items():
                    _Body(row, nest, at, width, mask).put(write, total.get())


def _inner_loop(row: "_Row", nest: Nest, outer: list[tuple[int, Any]], along: Axis, lanes: int) -> None:
    """The loop over vectors. Reductions along it stay in registers."""
    f, (axis, n) = row.frame.f, along
    reductions = _reductions(nest, axis) if lanes > 1 and n > 1 else {}
    totals: dict[Write, Register] = {}
    for starts, mask in _vectors(f, n, lanes):
        sums = _accumulators(f, reductions, starts.step)
        for j in f.loop(starts.start, starts.stop, starts.step):
            _Body(row, nest, outer + [(axis, j)] * (axis is not None), starts.step, mask, sums=sums).emit()
        for write, variable in sums.items():
            combine = partial(elementwise.combined, reductions[write])
            total = variable.get().fold(combine)
            totals[write] = combine(totals[write], total) if write in totals else total
    for write, total in totals.items():
        _Body(row, nest, outer, 1, None).put(write, total)


class _Row:
    """The addresses of one row, or of a vector of rows."""

    def __init__(self, frame: Frame, step: Step, r: Any, place: Any) -> None:
        self.frame, self.step, self.r, self.place = frame, step, r, place
        self._addresses: dict[Value, Register] = {}

    def address(self, value: Value) -> Register:
        if value not in self._addresses:
            self._addresses[value] = self.frame.address(value, self.step, self.r, self.place)
        return self._addresses[value]


@dataclass
class _Body:
    """The nest's instructions at one index, on ``lanes`` entries. Every load comes before every write."""

    row: _Row
    nest: Nest
    index: list[tuple[int, Any]]
    lanes: int
    mask: Register | None
    across_rows: bool = False
    sums: dict[Write, Variable] | None = None

    def __post_init__(self) -> None:
        self.frame, self.f = self.row.frame, self.row.frame.f
        self.known: dict[View, Register] = {}

    def emit(self) -> None:
        writes = []
        for instruction in self.nest.body:
            if isinstance(instruction, Write):
                writes.append((instruction, self.read(instruction.args[0])))
                continue
            result = self.known[instruction.target] = self.compute(instruction)
            if instruction.target.base.memory_space is not None:
                self.store(instruction.target, result)
        for write, value in writes:
            self.write(write, value)

    def compute(self, instruction: Compute) -> Register:
        if instruction.op is ops.GATHER:
            return self.load(instruction.args[0], self.jump(instruction))
        args = [self.read(arg) for arg in instruction.args]
        return (
            args[0]
            if instruction.op is None
            else elementwise.emit(instruction.op, partial(self.fail, instruction), args, instruction.params)
        )

    def jump(self, instruction: Compute | Write) -> Register:
        """How far a look-up moves in its table: one number if all lanes agree. It cannot leave the table."""
        view = instruction.args[1]
        if view.base.literal is not None:
            ids = self.f.constant(view.base.literal)
        elif self.lane_stride(view) == 0 and not (in_register(instruction, 1) and view in self.known):
            ids = self.pointer(view).load(Type(I64))
        else:
            ids = self.read(view)
        return ids.at_least(0).at_most(instruction.params["size"] - 1) * instruction.params["stride"]

    def write(self, write: Write, value: Register) -> None:
        in_sums = self.sums is not None and write in self.sums
        if write.combine is None or not (
            in_sums or (self.across_rows and self.lane_stride(write.target) == 0)
        ):
            self.put(write, value)
            return
        if self.mask is not None and self.lane_stride(write.target) == 0:  # the lanes will be folded
            value = self.mask.choose(value, neutral(write.combine, value.dtype))
        if self.sums:
            self.sums[write].set(elementwise.combined(write.combine, self.sums[write].get(), value))
        else:
            total = value.fold(partial(elementwise.combined, write.combine))
            _Body(self.row, self.nest, self.index, 1, None).put(write, total)

    def put(self, write: Write, value: Register) -> None:
        jump = self.jump(write) if len(write.args) > 1 else None
        if write.combine is not None and not write.fresh:
            value = elementwise.combined(write.combine, self.load(write.target, jump), value)
        self.store(write.target, value, jump)

    # Memory

    def lane_stride(self, view: View) -> int:
        if self.across_rows:
            return 0 if self.frame.is_uniform(view.base) else view.base.stride or 1
        return view.strides[self.index[-1][0]] if self.lanes > 1 else 0

    def pointer(self, view: View, jump: Register | None = None) -> Register:
        """To the first lane if the lanes lie side by side or coincide, and else to each."""
        dtype, stride = view.base.dtype, self.lane_stride(view)
        pointer = self.row.address(view.base)
        scattered = pointer.lanes > 1  # rows in the order of their lengths
        for axis, i in self.index:
            if view.strides[axis]:
                pointer = pointer.at(i if view.strides[axis] == 1 else i * view.strides[axis], dtype)
        pointer = pointer.at(view.offset, dtype)
        if not scattered and (stride not in (0, 1) or (stride and jump is not None and jump.lanes > 1)):
            kind = I32 if abs(stride) < 1 << 24 else I64
            pointer = pointer.at(self.f.vector([lane * stride for lane in range(self.lanes)], kind), dtype)
        if jump is not None:
            return pointer.at(jump, dtype)
        if (
            view.base.memory_space is Role.BOTH
            and view.base.size * dtype.itemsize <= self.frame.plan.tuning.prefetch_bytes
            and pointer.lanes == 1
            and stride
            and not self.frame.plan.program.one_row
        ):
            ahead = 2 * view.base.stride * (-1 if self.frame.plan.program.reverse else 1)
            pointer.at(self.frame.word(Slot.BATCH) * ahead, dtype).prefetch(2)
        return pointer

    def read(self, view: View) -> Register:
        if view not in self.known:
            self.known[view] = self.load(view)
        return self.known[view]

    def load(self, view: View, jump: Register | None = None) -> Register:
        kind = Type(view.base.dtype, self.lanes)
        if view.base.literal is not None:
            return self.f.constant(view.base.literal, kind)
        pointer = self.pointer(view, jump)
        if pointer.lanes == 1 and self.lane_stride(view) == 0:
            return pointer.load(Type(kind.dtype)).spread(self.lanes)
        return pointer.load(kind, None if pointer.lanes == 1 and view.base.is_private else self.mask)

    def store(self, view: View, value: Register, jump: Register | None = None) -> None:
        # Spare lanes may go into a row's padding. A masked store would stall the load that follows it.
        spare = view.base.is_private and len(view.shape) == 1 and view.is_whole and jump is None
        spare = spare and view.base.stride >= view.base.size + -view.base.size % self.lanes
        self.pointer(view, jump).store(value, None if spare else self.mask)

    def fail(self, instruction: Compute, bad: Register, value: Register | None) -> None:
        program, step, row = self.frame.plan.program, self.row.step.t, self.row.place
        lanes = self.f.vector(range(self.lanes), I64) if self.across_rows else 0
        if program.one_row:
            step = lanes + (step + self.row.r)
        elif not program.masked:
            row = lanes + row
        bad = bad if self.mask is None else bad & self.mask
        report(self.frame.table, self.frame.plan.checks.index(instruction), bad, value, step, row)
