"""The machine code of matrix products outside any loop, whose sizes and strides it is given when it runs."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from loopgrad.compiler.codegen.ir import I32, I64, POINTER, Function, Module, Register, Type
from loopgrad.compiler.codegen.native import NativeFunction
from loopgrad.compiler.codegen.products import TileCode
from loopgrad.compiler.codegen.table import Words, share
from loopgrad.compiler.lowering.instructions import Tile
from loopgrad.compiler.tuning import Tuning


@dataclass(frozen=True)
class MatMulCode:
    """``c = a @ b`` on stacks. A block of ``b`` is packed, and a few rows of ``a`` at a time pass over it.

    The table has the sizes (stack, height, depth, width), which of them the tasks share, the address and
    strides of ``a`` and of ``b``, and the addresses of ``c`` and of the task's scratch memory.
    """

    dtype: np.dtype
    a_by_columns: bool  # whether the entries of a column of `a` lie side by side
    a_step: bool  # whether neither they nor those of a row do
    b_step: bool  # whether those of a row of `b` do not
    guard: tuple[int, ...]
    tuning: Tuning

    @property
    def tile(self) -> Tile:
        target = self.tuning.target
        return Tile(12 if target.registers == 32 else 6, 2, target.lanes(self.dtype))

    @property
    def areas(self) -> list[int]:
        """The entries of scratch memory for the rows of ``a``, a tile of ``c`` and the block of ``b``."""
        depth = self.tuning.panel_depth
        return [16 * (depth + 16), 16 * self.tile.width, depth * self._columns]

    @property
    def _columns(self) -> int:
        return self.tuning.panel_columns + -self.tuning.panel_columns % self.tile.width

    def emit(self) -> str:
        module = Module(self.tuning.target.vector_bytes)
        f = module.function("kernel", [POINTER])
        table, dtype, tile, most = f.parameters[0], self.dtype, self.tile, self.tuning.panel_depth
        words = Words(table)
        count, height, depth, width, cut = words.numbers(5)
        (a, a_strides), (b, b_strides) = ((words.pointer(), words.numbers(3)) for _ in range(2))
        c, rows = words.pointer(), words.pointer()
        sums = rows.at(self.areas[0], dtype)
        block = sums.at(self.areas[1], dtype)
        spans = []
        for axis, size, grain in ((0, count, 1), (1, height, tile.rows), (3, width, tile.width)):
            start, stop = share(table, size, grain)
            spans.append((cut.equals(axis).choose(start, 0), cut.equals(axis).choose(stop, size)))
        pitch = 16 if self.a_by_columns else most + 16
        a_steps = (1, pitch) if self.a_by_columns else (pitch, 1)
        code = TileCode(tile, dtype, a_steps, tile.width, tile.width, None, 0, self.guard)
        zero = f.constant(0, Type(dtype, tile.lanes))
        for k in f.loop(0, self.areas[0], tile.lanes):  # spare rows must hold nothing slow
            rows.at(k, dtype).store(zero)

        for s in f.loop(*spans[0]):
            for first in f.loop(*spans[2], self._columns):
                last = (first + self._columns).at_most(spans[2][1])
                for k in f.loop(0, depth, most):
                    deep = (depth - k).at_most(most)
                    for j in f.loop(first, last, tile.width):
                        source = b.at(s * b_strides[0] + k * b_strides[1] + j * b_strides[2], dtype)
                        panel = block.at((j - first) * deep, dtype)
                        steps = b_strides[1], b_strides[2] if self.b_step else None
                        self._pack(f, panel, tile.width, source, steps, deep, last - j, tile.width)
                    for i in f.loop(*spans[1], tile.rows):
                        high = (spans[1][1] - i).at_most(tile.rows)
                        source = a.at(s * a_strides[0] + i * a_strides[1] + k * a_strides[2], dtype)
                        if self.a_by_columns:
                            self._pack(f, rows, pitch, source, (a_strides[2], None), deep, high, tile.rows)
                        else:
                            steps = a_strides[1], a_strides[2] if self.a_step else None
                            self._pack(f, rows, pitch, source, steps, high, deep, deep)
                        for j in f.loop(first, last, tile.width):
                            for entry in f.loop(0, tile.rows * tile.width, tile.lanes):
                                sums.at(entry, dtype).store(zero)
                            code.call(f, rows, block.at((j - first) * deep, dtype), sums, block, deep)
                            corner = c.at((s * height + i) * width + j, dtype)
                            self._add(f, corner, width, sums, high, last - j, k > 0)
        return str(module)

    def _mask(self, f: Function, left: Register) -> Register:
        return f.vector(range(self.tile.lanes), I32) < left.at_most(self.tile.lanes).astype(I32)

    def _pack(
        self,
        f: Function,
        to: Register,
        pitch: int,
        source: Register,
        steps: Any,
        rows: Any,
        real: Any,
        room: Any,
    ) -> None:
        """Copy ``real`` entries of each of ``rows``, and then zeros up to ``room``."""
        dtype, lanes = self.dtype, self.tile.lanes
        for i in f.loop(0, rows):
            row = source.at(i * steps[0], dtype)
            for j in range(0, room, lanes) if isinstance(room, int) else f.loop(0, room, lanes):
                place = j if steps[1] is None else (f.vector(range(lanes), I64) + j) * steps[1]
                value = row.at(place, dtype).load(Type(dtype, lanes), self._mask(f, real - j))
                to.at(i * pitch + j, dtype).store(value)

    def _add(
        self, f: Function, c: Register, pitch: Register, sums: Register, rows: Any, real: Any, adds: Any
    ) -> None:
        dtype, kind = self.dtype, Type(self.dtype, self.tile.lanes)
        for i in f.loop(0, rows):
            for j in range(0, self.tile.width, kind.lanes):
                target, mask = c.at(i * pitch + j, dtype), self._mask(f, real - j)
                before = target.load(kind, mask & adds)
                target.store(before + sums.at(i * self.tile.width + j, dtype).load(kind), mask)


@cache
def matmul_function(code: MatMulCode) -> NativeFunction:
    return NativeFunction(repr(code), code.emit, code.tuning.target)
