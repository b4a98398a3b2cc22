"""The kernel of a region: fused elementwise work and reductions outside any scan, in one pass over memory.

``launch/commands.py`` calls ``describe_region``, which separates *what* is computed (the ``Line`` list) from
the sizes, strides and addresses. Only the lines reach ``region_function``, so a new T or B needs no new code.
For ``total = np.sum(x * y)`` the lines are::

    0: load          1: load          2: multiply(0, 1)          3: store(2), combining by add
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from loopgrad.compiler.codegen import elementwise
from loopgrad.compiler.codegen.argument_table import TableReader, report_failure, task_range
from loopgrad.compiler.codegen.ir import F32, F64, I64, POINTER, Int, Module, Register, Type, Variable
from loopgrad.compiler.codegen.native import NativeFunction
from loopgrad.compiler.lowering.instructions import Compute, Params, Value, View, Write, neutral
from loopgrad.compiler.target import Target
from loopgrad.graph import ops
from loopgrad.graph.core import Op, Shape

GRAIN = 64  # in a region of one axis, a task gets a multiple of so many entries
MOST_FUNCTIONS = 2048  # kept in memory
RUNTIME_PARAMS = ("size", "stride")  # of a table that is indexed. T or B may set them, so they are not code.


class Access(IntEnum):
    """How a load or store moves through its array along the innermost loop."""

    FIXED = 0
    CONTIGUOUS = 1
    STRIDED = 2


ACCESS_CYCLES = {Access.FIXED: 1, Access.CONTIGUOUS: 4, Access.STRIDED: 13}  # roughly, for each vector


class Line(NamedTuple):
    """One statement of a region's kernel: a load, a store, or ``op(*args)``."""

    dtype: np.dtype
    args: tuple[int, ...] = ()
    """The numbers of earlier lines. A store has its value first. A gather or scatter has its index last."""
    op: Op | None = None
    """For a store: the operation that combines the value with what is in memory, if it is a reduction."""
    params: tuple[tuple[str, object], ...] = ()
    runtime_params: tuple[str, ...] = ()
    """The names of further parameters, whose values are words of the table."""
    access: Access | None = None
    """None unless it is a load or a store."""
    stores: bool = False
    overwrites: bool = False
    """Whether a reduction gets all its terms in one run of the inner loop, and so ignores what was there."""

    @property
    def moves(self) -> bool:
        """Whether it is a load or store whose address changes along the innermost loop."""
        return self.access in (Access.CONTIGUOUS, Access.STRIDED)


@dataclass
class RegionCall:
    """A region as its code, which is ``lines`` in loops over ``shape``, and what the code is called with."""

    shape: Shape
    lines: list[Line] = field(default_factory=list)
    arrays: list[View] = field(default_factory=list)
    """One for each load and store, with the axes of ``shape``."""
    runtime_params: list[int] = field(default_factory=list)
    checks: list[Compute] = field(default_factory=list)
    """The instructions that may fail, in the order in which the kernel numbers them."""
    to_initialize: dict[Value, Op] = field(default_factory=dict)
    """The targets of reductions that must first be set to the neutral value of their operation."""

    @property
    def written(self) -> list[View]:
        accesses = [line for line in self.lines if line.access is not None]
        return [view for view, line in zip(self.arrays, accesses) if line.stores]

    def cycles(self, target: Target) -> float:
        """Estimate the time of the whole pass, to decide how many threads it is worth."""
        vectors = math.prod(self.shape[:-1]) * math.ceil(math.prod(self.shape[-1:]) / target.lanes(F32))
        return vectors * sum(
            elementwise.cost_of_op(line.op) / 2 if line.access is None else ACCESS_CYCLES[line.access]
            for line in self.lines
        )


def describe_region(body: Sequence[Compute | Write], stored: Collection[Value]) -> RegionCall:
    """Turn instructions of one shape into lines. Of the values that they compute, only ``stored`` is kept."""
    loops = _choose_loops(body)
    call = RegionCall(tuple(loops.values()))
    line_of: dict[View, int] = {}

    def add(line: Line, params: Params, view: View | None = None) -> int:
        """Append a line, which loads or stores ``view`` if that is given, and return its number."""
        runtime = tuple(name for name in RUNTIME_PARAMS if name in params)
        call.runtime_params += [params[name] for name in runtime]
        fixed = tuple(item for item in params.items() if item[0] not in (*RUNTIME_PARAMS, "error"))
        access = None
        if view is not None:
            strides = tuple(view.strides[axis] for axis in loops)
            call.arrays.append(View(view.base, call.shape, strides, view.offset))
            inner_stride = strides[-1] if strides else 0
            access = Access(inner_stride) if inner_stride in (0, 1) else Access.STRIDED
        call.lines.append(line._replace(params=fixed, runtime_params=runtime, access=access))
        return len(call.lines) - 1

    def read(view: View) -> int:
        # Each use of a constant is loaded apart, so that two that happen to be equal do not change the code.
        if view not in line_of or view.base.literal is not None:
            line_of[view] = add(Line(view.base.dtype), {}, view)
        return line_of[view]

    stores: list[tuple[Line, Params, View]] = []
    for instruction in body:
        target, dtype = instruction.target, instruction.target.base.dtype
        if isinstance(instruction, Write):
            overwrites = instruction.fresh and _reduces_only_inner_loop(instruction, list(loops))
            if instruction.fresh and instruction.combine and not overwrites:
                call.to_initialize[target.base] = instruction.combine
            args = tuple(map(read, instruction.args))
            line = Line(dtype, args, instruction.combine, stores=True, overwrites=overwrites)
            stores.append((line, instruction.params, target))
            continue
        if instruction.op is ops.GATHER:
            table, ids = instruction.args
            line_of[target] = add(Line(dtype, (read(ids),)), instruction.params, table)
        elif instruction.op is None:  # a copy
            line_of[target] = read(instruction.args[0])
        else:
            args = tuple(map(read, instruction.args))
            line_of[target] = add(Line(dtype, args, instruction.op), instruction.params)
            if elementwise.can_fail(instruction.op, dtype):
                call.checks.append(instruction)
        if target.base in stored:
            stores.append((Line(dtype, (line_of[target],), stores=True), {}, target))
    for store in stores:  # after every load, so that a result may take the place of an input
        add(*store)
    return call


def _reduces_only_inner_loop(write: Write, axes: list[int]) -> bool:
    """Whether each entry of the target is visited by exactly one whole run of the innermost loop.

    Its total is then complete in a register and can simply be stored, so the target need not be cleared
    first. ``axes`` are the loops, outermost first.
    """
    strides = [write.target.strides[axis] for axis in axes]
    return not write.is_indexed and all(strides[:-1]) and not any(strides[-1:])


def _choose_loops(body: Sequence[Compute | Write]) -> dict[int, int]:
    """Choose the loops, outermost first, as a dict from the axis that each walks to its length.

    The innermost is the axis along which most arrays are contiguous. Axes that all walk as one are merged.
    """
    shape = body[0].target.shape
    if len(shape) < 2:
        return dict(enumerate(shape))
    views = [view for instruction in body for view in (instruction.target, *instruction.args)]
    order = list(range(len(shape)))
    if not any(instruction.is_indexed for instruction in body):
        inner = min(order[::-1], key=lambda axis: sum(view.strides[axis] not in (0, 1) for view in views))
        order.append(order.pop(inner))
    loops: dict[int, int] = {}
    for outer, axis in zip([None, *order], order):
        length = shape[axis]
        if outer is not None and all(view.strides[outer] == view.strides[axis] * length for view in views):
            length *= loops.pop(outer)
        loops[axis] = length
    return loops


@lru_cache(MOST_FUNCTIONS)
def region_function(rank: int, lines: tuple[Line, ...], target: Target) -> NativeFunction:
    """Compile ``lines`` in ``rank`` loops. The tasks share the outermost.

    The table has the loops' lengths, then each array's address and strides, then the run-time parameters.
    """
    identity = f"region{rank}{lines}"
    return NativeFunction(identity, lambda: _Emitter(rank, lines, target).emit(), target, hastily=rank == 0)


class _Array(NamedTuple):
    """Where the open loops stand in an array, and its strides for the loops that are still to open."""

    pointer: Register
    strides: list[Register]


class _Emitter:
    """Writes the LLVM text of a region's kernel. Making it emits the loads from the table.

    Lines are known by their numbers. Those that are *varying* change along the innermost loop, and are
    computed there on vectors. The others are computed before that loop, on scalars.
    """

    def __init__(self, rank: int, lines: tuple[Line, ...], target: Target) -> None:
        self.f = Module(target.vector_bytes).function("kernel", [POINTER])
        self.lines, self.table = lines, self.f.parameters[0]
        self.masks_are_free = target.vector_bytes == 64  # with AVX-512

        words = TableReader(self.table)
        self.lengths = words.integers(rank)
        self.arrays = {
            i: _Array(words.pointer(), words.integers(rank))
            for i, line in enumerate(lines)
            if line.access is not None
        }
        self.runtime_params = [
            dict(zip(line.runtime_params, words.integers(len(line.runtime_params)))) for line in lines
        ]
        self.checks = [i for i, line in enumerate(lines) if elementwise.can_fail(line.op, line.dtype)]

        self.varying: set[int] = set()
        for i, line in enumerate(lines):
            if line.moves or not self.varying.isdisjoint(line.args) or (line.stores and rank > 0):
                self.varying.add(i)
        is_narrow = any(line.dtype.itemsize <= 4 and line.dtype.kind != "b" for line in lines)
        is_serial = rank == 0 or any(map(self._lanes_may_collide, lines))
        self.lanes = 1 if is_serial else target.lanes(F32 if is_narrow else F64)

        self.values: dict[int, Register] = {}
        self.splats: dict[int, Register] = {}  # vectors of the values that do not vary
        self.accumulators: dict[int, Variable] = {}

    def _has_varying_index(self, store: Line) -> bool:
        """Whether a store is a scatter whose index changes along the innermost loop.

        Its lanes could then hit one address, and it cannot be summed in a register.
        """
        return not self.varying.isdisjoint(store.args[1:])

    def _lanes_may_collide(self, line: Line) -> bool:
        """Whether two lanes of a store could hit one address, other than in a plain reduction."""
        return line.stores and (self._has_varying_index(line) or not (line.moves or line.op))

    def emit(self) -> str:
        ranges: list[tuple[Int, Register]] = [(0, length) for length in self.lengths]
        if ranges:
            ranges[0] = task_range(self.table, self.lengths[0], GRAIN if len(ranges) == 1 else 1)
        for arrays in self._outer_loops(self.arrays, ranges[:-1]):
            self.arrays = arrays
            for i in range(len(self.lines)):
                if i not in self.varying:
                    self._emit_line(i, 0, 1, None)
            if ranges:
                self._inner_loop(*ranges[-1])
        return str(self.f.module)

    def _outer_loops(
        self, arrays: dict[int, _Array], ranges: list[tuple[Int, Register]]
    ) -> Iterator[dict[int, _Array]]:
        """Emit a loop for each range, one inside another, and yield where the arrays stand inside them."""
        if not ranges:
            yield arrays
            return
        for k in self.f.loop(*ranges[0]):
            moved = {
                i: _Array(pointer.at(k * strides[0], self.lines[i].dtype), strides[1:])
                for i, (pointer, strides) in arrays.items()
            }
            yield from self._outer_loops(moved, ranges[1:])

    def _inner_loop(self, start: Int, stop: Register) -> None:
        """Emit the vectorized loop. Reductions along it stay in registers, and are stored once, after it."""
        f, lanes = self.f, self.lanes
        reductions = {
            i: line.op
            for i, line in enumerate(self.lines)
            if line.stores and line.op and not line.moves and not self._has_varying_index(line)
        }
        for i, op in reductions.items():
            dtype = self.lines[i].dtype
            self.accumulators[i] = Variable(f.constant(neutral(op, dtype), Type(dtype, lanes)))
        uniform_args = {arg for i in self.varying for arg in self.lines[i].args} - self.varying
        self.splats = {i: self.values[i].splat(lanes) for i in uniform_args}

        def emit_loop(first: Int, last: Register, masked: bool) -> None:
            for j in f.loop(first, last, lanes):
                mask = f.first_lanes(stop - j, lanes) if masked else None
                for i in sorted(self.varying):
                    self._emit_line(i, j, lanes, mask)

        if lanes == 1:
            emit_loop(start, stop, masked=False)
        else:
            end_of_whole_vectors = stop - ((stop - start) & (lanes - 1))
            if self.masks_are_free:
                emit_loop(start, stop, masked=True)
            else:
                emit_loop(start, end_of_whole_vectors, masked=False)
                emit_loop(end_of_whole_vectors, stop, masked=True)
        for i, op in reductions.items():
            self._store(i, self.accumulators[i].get().reduce(partial(elementwise.accumulate, op)), 0, None)

    def _emit_line(self, i: int, j: Int, lanes: int, mask: Register | None) -> None:
        """Emit line ``i`` for the ``lanes`` entries that start at place ``j`` of the innermost loop."""
        line, in_loop = self.lines[i], i in self.varying
        args = [self.splats[k] if in_loop and k not in self.varying else self.values[k] for k in line.args]
        if line.access is None:
            assert line.op is not None
            params: Mapping[str, object] = {**dict(line.params), **self.runtime_params[i]}
            self.values[i] = elementwise.emit(line.op, partial(self._fail, i, mask), args, params)
        elif not line.stores:
            self.values[i] = self._pointer(i, j, lanes).load(Type(line.dtype, lanes), mask)
        elif line.op and i in self.accumulators:
            term = args[0] if mask is None else mask.select(args[0], neutral(line.op, line.dtype))
            self.accumulators[i].set(elementwise.accumulate(line.op, self.accumulators[i].get(), term))
        else:
            self._store(i, args[0], j, mask)

    def _fail(self, i: int, mask: Register | None, bad: Register, value: Register | None) -> None:
        """Emit code that records a failed check of line ``i``, in the ``bad`` lanes that hold real data."""
        report_failure(self.table, self.checks.index(i), bad if mask is None else bad & mask, value)

    def _store(self, i: int, value: Register, j: Int, mask: Register | None) -> None:
        """Emit the store of line ``i`` at place ``j``. A reduction first combines it with what is there."""
        line, pointer = self.lines[i], self._pointer(i, j, value.lanes)
        if line.op and not line.overwrites:
            value = elementwise.accumulate(line.op, pointer.load(value.type, mask), value)
        pointer.store(value, mask)

    def _pointer(self, i: int, j: Int, lanes: int) -> Register:
        """Emit the address for line ``i``: one pointer if its lanes are contiguous, and else one for each.

        The index of a gather or scatter is clamped, so that it can never leave its table.
        """
        line, (pointer, strides), params = self.lines[i], self.arrays[i], self.runtime_params[i]
        if line.moves:
            pointer = pointer.at(j if line.access is Access.CONTIGUOUS else strides[-1] * j, line.dtype)
        ids = self.values[line.args[-1]] if "stride" in params else None
        ids_differ = ids is not None and ids.lanes > 1
        if lanes > 1 and (line.access is Access.STRIDED or (line.moves and ids_differ)):
            pointer = pointer.at(self.f.vector(range(lanes), I64) * strides[-1], line.dtype)
        if ids is not None:
            pointer = pointer.at(ids.at_least(0).at_most(params["size"] - 1) * params["stride"], line.dtype)
        return pointer
