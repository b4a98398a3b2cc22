"""The kernel for matrix products outside any scan. It is told its sizes and strides when it runs.

``launch/commands.py`` calls it for each ``MatMul`` unit, and a scan's kernel for a large product of two
matrices that both vary. It works as a BLAS does: it copies (*packs*) a block
of ``b`` into panels that fit the cache, then packs a few rows of ``a`` at a time and multiplies them by each
panel, with the register tile of ``tiles.py``.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from typing import NamedTuple

import numpy as np

from loopgrad.compiler.codegen.argument_table import TableReader, task_range
from loopgrad.compiler.codegen.ir import I64, POINTER, Int, Module, Register, Type
from loopgrad.compiler.codegen.native import NativeFunction
from loopgrad.compiler.codegen.tiles import TileCode
from loopgrad.compiler.lowering.instructions import View
from loopgrad.compiler.tuning import Tile, Tuning, round_up

ROOM = 16  # entries: no fewer than a tile has rows, or a vector has lanes


class SharedAxis(IntEnum):
    """The axis that is divided among the tasks, as its place in (stack, height, depth, width)."""

    STACK = 0
    HEIGHT = 1
    WIDTH = 3


class ScratchSizes(NamedTuple):
    """The entries of each task's scratch memory, in the order in which they lie there."""

    rows_of_a: int
    tile_of_c: int
    block_of_b: int


@dataclass(frozen=True)
class MatMulCode:
    """One variant of ``c = a @ b``, for ``a`` of (stack, height, depth) and ``b`` of (stack, depth, width).

    Its table has those four sizes, the ``SharedAxis``, the address and three strides of ``a``, the same of
    ``b``, and the addresses of ``c``, which is contiguous, and of the task's scratch memory.
    """

    dtype: np.dtype
    a_column_major: bool
    a_strided: bool
    """Whether neither the rows nor the columns of ``a`` are contiguous."""
    b_strided: bool
    """Whether the rows of ``b`` are not contiguous."""
    guard: tuple[int, ...]
    """As in ``TileCode``."""
    tuning: Tuning

    @staticmethod
    def for_factors(a: View, b: View, guard: tuple[int, ...], tuning: Tuning) -> "MatMulCode":
        """Choose the variant that suits the strides of these factors."""
        column_major = a.strides[1] == 1 and a.strides[2] != 1
        a_strided, b_strided = not column_major and a.strides[2] != 1, b.strides[2] != 1
        return MatMulCode(a.base.dtype, column_major, a_strided, b_strided, guard, tuning)

    @property
    def tile(self) -> Tile:
        target = self.tuning.target
        return Tile(rows=12 if target.registers == 32 else 6, vectors=2, lanes=target.lanes(self.dtype))

    @property
    def block_columns(self) -> int:
        """How many columns of ``b`` are packed at a time."""
        return round_up(self.tuning.panel_columns, self.tile.width)

    @property
    def scratch_sizes(self) -> ScratchSizes:
        depth = self.tuning.panel_depth
        return ScratchSizes(ROOM * (depth + ROOM), ROOM * self.tile.width, depth * self.block_columns)

    def scratch_for(self, depth: int, width: int) -> int:
        """The entries of scratch memory that suffice where the size of ``b`` is known."""
        sizes = self.scratch_sizes
        return (
            sizes.rows_of_a
            + sizes.tile_of_c
            + min(sizes.block_of_b, depth * round_up(width, self.tile.width))
        )


@cache
def matmul_function(code: MatMulCode) -> NativeFunction:
    return NativeFunction(repr(code), lambda: _Emitter(code).emit(), code.tuning.target)


class _Emitter:
    """Writes the LLVM text of one variant. Making it emits the loads from the table."""

    def __init__(self, code: MatMulCode) -> None:
        self.code, self.dtype, self.tile = code, code.dtype, code.tile
        self.f = Module(code.tuning.target.vector_bytes).function("kernel", [POINTER])
        words = TableReader(self.f.parameters[0])
        self.stack, self.height, self.depth, self.width, self.shared_axis = words.integers(5)
        self.a, self.a_strides = words.pointer(), words.integers(3)
        self.b, self.b_strides = words.pointer(), words.integers(3)
        self.c = words.pointer()
        self.packed_a = words.pointer()
        self.sums = self.packed_a.at(code.scratch_sizes.rows_of_a, code.dtype)
        self.packed_b = self.sums.at(code.scratch_sizes.tile_of_c, code.dtype)
        self.a_pitch = ROOM if code.a_column_major else code.tuning.panel_depth + ROOM

    def emit(self) -> str:
        """Emit the loops over this task's blocks, which pack both factors and multiply them tile by tile."""
        f, code, dtype, tile = self.f, self.code, self.dtype, self.tile
        matrices = self._own_range(SharedAxis.STACK, self.stack, 1)
        first_row, stop_row = self._own_range(SharedAxis.HEIGHT, self.height, tile.rows)
        first_column, stop_column = self._own_range(SharedAxis.WIDTH, self.width, tile.width)
        packed_strides = (1, self.a_pitch) if code.a_column_major else (self.a_pitch, 1)
        tile_code = TileCode(tile, dtype, packed_strides, tile.width, tile.width, None, 0, code.guard)
        self._clear(self.packed_a, code.scratch_sizes.rows_of_a)  # spare rows must hold no slow subnormals

        for s in f.dynamic_loop(*matrices):
            for left in f.dynamic_loop(first_column, stop_column, code.block_columns):
                right = (left + code.block_columns).at_most(stop_column)
                for k in f.dynamic_loop(0, self.depth, code.tuning.panel_depth):
                    depth = (self.depth - k).at_most(code.tuning.panel_depth)
                    self._pack_block_of_b(s, k, depth, left, right)
                    for i in f.dynamic_loop(first_row, stop_row, tile.rows):
                        rows = (stop_row - i).at_most(tile.rows)
                        self._pack_rows_of_a(s, i, rows, k, depth)
                        for j in f.dynamic_loop(left, right, tile.width):
                            self._clear(self.sums, tile.rows * tile.width)
                            panel = self.packed_b.at((j - left) * depth, dtype)
                            tile_code.call(f, self.packed_a, panel, self.sums, self.packed_b, depth)
                            corner = self.c.at((s * self.height + i) * self.width + j, dtype)
                            self._write_tile(corner, rows, columns=right - j, add=k > 0)
        return str(f.module)

    def _own_range(self, axis: SharedAxis, size: Register, grain: int) -> tuple[Register, Register]:
        """Emit this task's part of an axis: all of it, unless it is the one that the tasks share."""
        start, stop = task_range(self.f.parameters[0], size, grain)
        return self.shared_axis.equals(axis).select(start, 0), self.shared_axis.equals(axis).select(
            stop, size
        )

    def _clear(self, memory: Register, entries: int) -> None:
        for k in self.f.loop(0, entries, self.tile.lanes):
            memory.at(k, self.dtype).store(self.f.constant(0, Type(self.dtype, self.tile.lanes)))

    def _pack_block_of_b(
        self, s: Register, k: Register, depth: Register, left: Register, right: Register
    ) -> None:
        """Copy ``b[s, k : k + depth, left:right]`` into panels of one tile's width."""
        apart, down, across = self.b_strides
        width = self.tile.width
        for j in self.f.dynamic_loop(left, right, width):
            source = self.b.at(s * apart + k * down + j * across, self.dtype)
            panel = self.packed_b.at((j - left) * depth, self.dtype)
            strides = down, across if self.code.b_strided else None
            self._pack(panel, width, source, strides, depth, right - j, width)

    def _pack_rows_of_a(self, s: Register, i: Register, rows: Register, k: Register, depth: Register) -> None:
        """Copy ``a[s, i : i + rows, k : k + depth]``. If it is column-major, so is the copy."""
        apart, down, across = self.a_strides
        source = self.a.at(s * apart + i * down + k * across, self.dtype)
        if self.code.a_column_major:
            self._pack(self.packed_a, self.a_pitch, source, (across, None), depth, rows, self.tile.rows)
        else:
            strides = down, across if self.code.a_strided else None
            self._pack(self.packed_a, self.a_pitch, source, strides, rows, depth, depth)

    def _pack(
        self,
        target: Register,
        pitch: int,
        source: Register,
        strides: tuple[Register, Register | None],
        rows: Register,
        columns: Register,
        padded_columns: Int,
    ) -> None:
        """Copy a matrix to ``target``, with rows ``pitch`` apart and filled with zeros to ``padded_columns``.

        ``strides`` are the source's. The second is None if its rows are contiguous.
        """
        f, dtype, lanes = self.f, self.dtype, self.tile.lanes
        down, across = strides
        for i in f.loop(0, rows):
            row = source.at(i * down, dtype)
            starts: Iterable[Int]
            if isinstance(padded_columns, int):
                starts = range(0, padded_columns, lanes)  # unrolled
            else:
                starts = f.loop(0, padded_columns, lanes)
            for j in starts:
                place = j if across is None else (f.vector(range(lanes), I64) + j) * across
                value = row.at(place, dtype).load(Type(dtype, lanes), f.first_lanes(columns - j, lanes))
                target.at(i * pitch + j, dtype).store(value)

    def _write_tile(self, corner: Register, rows: Register, columns: Register, add: Register) -> None:
        """Copy the real part of the finished tile into ``c``, or add it to what earlier depths left there."""
        f, dtype, kind = self.f, self.dtype, Type(self.dtype, self.tile.lanes)
        for i in f.loop(0, rows):
            for j in range(0, self.tile.width, kind.lanes):
                target, mask = corner.at(i * self.width + j, dtype), f.first_lanes(columns - j, kind.lanes)
                before = target.load(kind, mask & add)
                target.store(before + self.sums.at(i * self.tile.width + j, dtype).load(kind), mask)
