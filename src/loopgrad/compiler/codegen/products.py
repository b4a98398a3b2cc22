"""The machine code of matrix products: a tile of the result stays in registers while its operands pass."""

import hashlib
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from loopgrad.compiler.codegen.elementwise import multiply
from loopgrad.compiler.codegen.frame import Frame, Step
from loopgrad.compiler.codegen.ir import I8, I64, POINTER, Function, Module, Register, Type, Variable
from loopgrad.compiler.lowering.instructions import Product, Tile, View

LINE = 64  # bytes in a cache line
IN_FLIGHT = 8  # independent sums that keep the multipliers busy


@dataclass(frozen=True)
class TileCode:
    """``c[i, j] (+)= sum over k of a[i, k] * b[k, j]`` for one tile. Strides are in elements."""

    tile: Tile
    dtype: np.dtype
    a_strides: tuple[int, int]
    b_stride: int
    c_stride: int
    depth: int | None  # None: given at run time, and the result is added to c
    stream: int  # unless 0, a line of what comes next is prefetched for each k, this many bytes apart
    guard: tuple[int, ...]

    def call(
        self, f: Function, a: Register, b: Register, c: Register, coming: Register, depth: Any = 0
    ) -> None:
        name = "tile_" + hashlib.sha256(repr(self).encode()).hexdigest()[:12]
        if name not in f.module.functions:
            self._define(f.module, name)
        f.call(None, name, a, b, c, coming, depth)

    def _define(self, module: Module, name: str) -> None:
        f = module.function(name, [POINTER] * 4 + [I64])
        a, b, c, coming, depth = f.parameters
        tile, dtype, kind = self.tile, self.dtype, Type(self.dtype, self.tile.lanes)
        cells = [(i, j) for i in range(tile.rows) for j in range(tile.vectors)]
        ways = max(1, min(IN_FLIGHT // len(cells), self.depth or 1))  # a small tile takes several k at once
        sums = [{cell: Variable(f.constant(0, kind)) for cell in cells} for _ in range(ways)]
        targets = {(i, j): c.at(i * self.c_stride + j * tile.lanes, dtype) for i, j in cells}

        def add_terms(k: Any, count: int) -> None:
            column, row = a.at(k * self.a_strides[1], dtype), b.at(k * self.b_stride, dtype)
            if self.stream:
                coming.at(k * self.stream, I8).prefetch(2)
            if self.depth is None:
                column.at(8 * self.a_strides[1], dtype).prefetch(1)
            for way in range(count):
                weights = [
                    row.at(way * self.b_stride + j * tile.lanes, dtype).load(kind)
                    for j in range(tile.vectors)
                ]
                for i in range(tile.rows):
                    entry = column.at(i * self.a_strides[0] + way * self.a_strides[1], dtype)
                    x = entry.load(Type(dtype)).spread(tile.lanes)
                    for j, w in enumerate(weights):
                        sums[way][i, j].set(x.fma(w, sums[way][i, j].get()))

        if self.stream:
            for target in targets.values():
                target.prefetch(2)
        left = (self.depth or 0) % ways
        for k in f.loop(0, depth if self.depth is None else self.depth - left, ways):
            add_terms(k, ways)
        if self.depth and left:
            add_terms(self.depth - left, left)
        results = {cell: _total([way[cell].get() for way in sums]) for cell in cells}
        if self.guard:  # what is not finite in a spoils its whole row of the tile, and in b its whole column
            seen = _total([results[cell] for cell in cells if any(cell[i] == 0 for i in self.guard)])
            with f.when((seen - seen).differs(0).any()):
                self._guarded(f)
                f.statement("ret void")
        for cell, target in targets.items():
            self._store(target, results[cell])

    def _store(self, target: Register, value: Register) -> None:
        target.store(value + target.load(value.type) if self.depth is None else value)

    def _guarded(self, f: Function) -> None:
        """The tile again, slowly, with no term whose guarded factor is 0."""
        a, b, c, _, depth = f.parameters
        dtype, kind = self.dtype, Type(self.dtype, self.tile.lanes)
        for i in f.loop(0, self.tile.rows):
            sums = {j: Variable(f.constant(0, kind)) for j in range(0, self.tile.width, kind.lanes)}
            for k in f.loop(0, self.depth or depth):
                x = a.at(i * self.a_strides[0] + k * self.a_strides[1], dtype).load(Type(dtype))
                for j, total in sums.items():
                    w = b.at(k * self.b_stride + j, dtype).load(kind)
                    total.set(total.get().fusable_plus(multiply(x.spread(kind.lanes), w, True, self.guard)))
            for j, total in sums.items():
                self._store(c.at(i * self.c_stride + j, dtype), total.get())


def _total(parts: list[Register]) -> Register:
    while len(parts) > 1:
        parts = [*parts[2:], parts[0] + parts[1]]
    return parts[0]


def _start(frame: Frame, view: View, step: Step) -> tuple[Register, int]:
    """The address of a matrix, and the stride of its rows."""
    stride = view.strides[0] if view.shape[0] > 1 else view.base.stride
    return frame.address(view.base, step, 0).at(view.offset, view.base.dtype), stride


def _turn(i: Any, tile: Tile, dtype: np.dtype) -> Any:
    """Which share of the next panel the tile at row ``i`` prefetches, of as many as a panel is lines wide."""
    last = (tile.width * dtype.itemsize - 1) // LINE
    return min(i // tile.rows, last) if isinstance(i, int) else i.quotient(tile.rows).at_most(last)


def emit_product(frame: Frame, product: Product, step: Step, hoisted: bool) -> None:
    """Tiles may run past the last row and column, into room that is kept for them."""
    f, tile, dtype = frame.f, product.tile, product.target.base.dtype
    (x, x_stride), (out, out_stride) = (
        _start(frame, view, step) for view in (product.args[0], product.target)
    )
    (depth, width), rows = product.args[1].shape, step.rows * product.target.shape[0]
    streams = depth * width * dtype.itemsize > frame.plan.tuning.large_weights
    full = TileCode(tile, dtype, (x_stride, 1), tile.width, out_stride, depth, LINE * streams, product.guard)
    # What is left after whole tiles gets the lowest of these that holds it.
    heights = sorted({tile.rows} if hoisted else {1, (tile.rows + 1) // 2, tile.rows})
    if frame.plan.program.sorts_rows and not hoisted:  # every count of rows comes up
        heights = sorted({*heights, *range(2, tile.rows, 2)})
    if isinstance(rows, int):
        heights = [tile.rows] if rows % tile.rows == 0 else [rows % tile.rows, tile.rows]
    below = heights[-2] if len(heights) > 1 else 0

    for j in f.loop(0, width, tile.width):
        panel = frame.start_of(product.args[1].base).at(j * depth, dtype)
        following = panel.at(tile.width * depth, dtype)

        def run(
            height: int, i: Any, j: Any = j, panel: Register = panel, following: Register = following
        ) -> None:
            code = replace(full, tile=replace(tile, rows=height))
            code.call(
                f,
                x.at(i * x_stride, dtype),
                panel,
                out.at(i * out_stride + j, dtype),
                following.at(_turn(i, tile, dtype) * depth * LINE, I8),
            )

        for i in f.loop(0, rows - below, tile.rows):
            run(tile.rows, i)
        if isinstance(rows, int):
            if below:
                run(below, rows - below)
        elif below:
            done = rows.quotient(tile.rows) * tile.rows
            for least, height in zip([0, *heights], heights[:-1]):
                with f.when((rows - done > least) & (rows - done <= height)):
                    run(height, done)


def emit_outer(frame: Frame, product: Product, step: Step) -> None:
    f, tile, dtype = frame.f, product.tile, product.target.base.dtype
    (a, a_stride), (b, b_stride) = (_start(frame, view, step) for view in product.args)
    total, stride = frame.start_of(product.target.base), product.target.strides[0]
    (height, width), rows = product.target.shape, step.rows * product.args[0].shape[0]
    code = TileCode(
        tile, dtype, (1, a_stride), b_stride, stride, None, b_stride * dtype.itemsize, product.guard
    )
    for k in f.loop(0, rows, frame.plan.tuning.outer_depth):
        depth = (rows - k).at_most(frame.plan.tuning.outer_depth)
        for j in f.loop(0, width, tile.width):
            panel = b.at(k * b_stride + j, dtype)
            for i in f.loop(0, height, tile.rows):
                coming = panel.at(tile.width, dtype).at(_turn(i, tile, dtype) * LINE, I8)
                code.call(
                    f, a.at(k * a_stride + i, dtype), panel, total.at(i * stride + j, dtype), coming, depth
                )
