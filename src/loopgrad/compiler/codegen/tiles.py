"""Matrix products in a scan's kernel, built from register tiles. ``kernel.py`` calls the two ``emit_*``.

A *tile* is a block of the result, a few rows by a few vectors, whose sums stay in registers while the whole
inner axis (the *depth*) passes. ``TileCode`` is the function that computes one; BLAS libraries call it the
microkernel, and ``matmul.py`` uses it too. A *panel* is the columns of the right factor that one tile needs.
"""

import hashlib
from dataclasses import dataclass, replace

import numpy as np

from loopgrad.compiler.codegen.elementwise import multiply
from loopgrad.compiler.codegen.frame import Frame, Position
from loopgrad.compiler.codegen.ir import I8, I64, POINTER, Function, Int, Module, Register, Type, Variable
from loopgrad.compiler.lowering.instructions import Product, View
from loopgrad.compiler.target import CACHE_LINE
from loopgrad.compiler.tuning import Tile

INDEPENDENT_SUMS = 8  # so many must be in flight to keep the CPU's multipliers busy
PREFETCH_DEPTH = 8  # how many k ahead the left factor is prefetched

Cell = tuple[int, int]
"""One register of a tile: its row, and which vector of that row."""


@dataclass(frozen=True)
class TileCode:
    """The function that computes one tile: ``c[i, j] = sum over k of a[i, k] * b[k, j]``.

    Strides are in elements. The rows of ``b`` and ``c`` are contiguous.
    """

    tile: Tile
    dtype: np.dtype
    a_strides: tuple[int, int]
    b_stride: int
    c_stride: int
    depth: int | None
    """If None, the depth is given at run time, and the result is added to ``c``."""
    prefetch_stride: int
    """Unless 0, one cache line of the next panel is prefetched for each k, this many bytes apart."""
    guard: tuple[int, ...]
    """The factors (0 for a, 1 for b) whose zeros add 0 even if they multiply infinity or NaN."""

    def call(
        self, f: Function, a: Register, b: Register, c: Register, next_panel: Register, depth: Int = 0
    ) -> None:
        """Emit a call in ``f``. The first call in a module also defines the function."""
        name = "tile_" + hashlib.sha256(repr(self).encode()).hexdigest()[:12]
        if name not in f.module.functions:
            self._define(f.module, name)
        f.call_void(name, a, b, c, next_panel, depth)

    def _define(self, module: Module, name: str) -> None:
        """Define the tile's LLVM function, whose parameters are (a, b, c, next panel, depth).

        It sums the whole depth in registers and then stores the tile. With ``guard``, a tile that comes out
        not finite is computed again the slow way.
        """
        f = module.function(name, [POINTER] * 4 + [I64])
        _, _, c, _, given_depth = f.parameters
        tile, kind = self.tile, Type(self.dtype, self.tile.lanes)
        cells = [(i, j) for i in range(tile.rows) for j in range(tile.vectors)]
        # A small tile takes several k in each pass, each into its own set of sums.
        unroll = max(1, min(INDEPENDENT_SUMS // len(cells), self.depth or 1))
        sums = [{cell: Variable(f.constant(0, kind)) for cell in cells} for _ in range(unroll)]
        targets = {(i, j): c.at(i * self.c_stride + j * tile.lanes, self.dtype) for i, j in cells}
        if self.prefetch_stride:
            for target in targets.values():
                target.prefetch(2)

        left_over = (self.depth or 0) % unroll
        stop = given_depth if self.depth is None else self.depth - left_over
        for k in f.loop(0, stop, unroll):
            self._add_terms(f, k, sums)
        if left_over:
            self._add_terms(f, stop, sums[:left_over])

        results = {cell: _pairwise_sum([own[cell].get() for own in sums]) for cell in cells}
        if self.guard:
            # What is not finite in b spoils its whole column, so one row shows it; likewise for a.
            edge = [cell for cell in cells if any(cell[factor] == 0 for factor in self.guard)]
            probe = _pairwise_sum([results[cell] for cell in edge])
            with f.when((probe - probe).differs(0).any()):
                self._recompute_guarded(f)
                f.statement("ret void")
        for cell, target in targets.items():
            self._store(target, results[cell])

    def _add_terms(self, f: Function, k: Int, sums: list[dict[Cell, Variable]]) -> None:
        """Emit the terms for k, k + 1 and so on, one into each set of ``sums``."""
        a, b, _, next_panel, _ = f.parameters
        tile, dtype = self.tile, self.dtype
        a_down, a_across = self.a_strides
        column, row = a.at(k * a_across, dtype), b.at(k * self.b_stride, dtype)
        if self.prefetch_stride:
            next_panel.at(k * self.prefetch_stride, I8).prefetch(2)
        if self.depth is None:
            column.at(PREFETCH_DEPTH * a_across, dtype).prefetch(1)
        for n, own in enumerate(sums):
            b_vectors = [
                row.at(n * self.b_stride + j * tile.lanes, dtype).load(Type(dtype, tile.lanes))
                for j in range(tile.vectors)
            ]
            for i in range(tile.rows):
                x = column.at(i * a_down + n * a_across, dtype).load(Type(dtype)).splat(tile.lanes)
                for j, w in enumerate(b_vectors):
                    own[i, j].set(x.fma(w, own[i, j].get()))

    def _store(self, target: Register, value: Register) -> None:
        """Emit the store of one vector of the tile. With a run-time depth it is added to what ``c`` holds."""
        target.store(value + target.load(value.type) if self.depth is None else value)

    def _recompute_guarded(self, f: Function) -> None:
        """Emit the slow path for a tile that is not finite: it leaves out terms whose guarded factor is 0."""
        a, b, c, _, given_depth = f.parameters
        dtype, kind = self.dtype, Type(self.dtype, self.tile.lanes)
        for i in f.loop(0, self.tile.rows):
            sums = {j: Variable(f.constant(0, kind)) for j in range(0, self.tile.width, kind.lanes)}
            for k in f.loop(0, self.depth or given_depth):
                x = a.at(i * self.a_strides[0] + k * self.a_strides[1], dtype).load(Type(dtype))
                for j, total in sums.items():
                    w = b.at(k * self.b_stride + j, dtype).load(kind)
                    so_far = total.get()
                    total.set(so_far.fusable_plus(multiply(x.splat(kind.lanes), w, True, self.guard)))
            for j, total in sums.items():
                self._store(c.at(i * self.c_stride + j, dtype), total.get())


def _pairwise_sum(terms: list[Register]) -> Register:
    while len(terms) > 1:
        terms = [*terms[2:], terms[0] + terms[1]]
    return terms[0]


def _matrix_start(frame: Frame, view: View, at: Position) -> Register:
    """Emit the address of a matrix whose rows go on through all rows of the block, or items of the chunk."""
    return frame.address(view.base, at, 0).at(view.offset, view.base.dtype)


def _prefetch_share(i: Int, tile: Tile, dtype: np.dtype) -> Int:
    """Say which share of the next panel the tile at row ``i`` prefetches.

    A panel has as many shares as it is cache lines wide. The tiles above one another take one each.
    """
    last = (tile.width * dtype.itemsize - 1) // CACHE_LINE
    return min(i // tile.rows, last) if isinstance(i, int) else i.quotient(tile.rows).at_most(last)


def _tile_heights(frame: Frame, tile: Tile, rows: Int, hoisted: bool) -> list[int]:
    """List the heights of tile to emit, lowest first. Left-over rows get the lowest that holds them."""
    if isinstance(rows, int):
        return [rows % tile.rows, tile.rows] if rows % tile.rows else [tile.rows]
    if hoisted:  # a chunk has so many rows that one wasteful tile does not matter
        return [tile.rows]
    heights = {1, (tile.rows + 1) // 2, tile.rows}
    if frame.schedule.program.sorts_rows:  # as rows end, every count comes up
        heights.update(range(2, tile.rows, 2))
    return sorted(heights)


def emit_product(frame: Frame, product: Product, at: Position, hoisted: bool) -> None:
    """Emit ``out = x @ weights`` for all rows at this position. The weights are packed in panels.

    Tiles may run past the last row and column, into room that ``scheduling/layout.py`` keeps for them.
    """
    f, tile, dtype = frame.f, product.tile, product.target.base.dtype
    x_view, weights = product.args
    x, out = _matrix_start(frame, x_view, at), _matrix_start(frame, product.target, at)
    x_stride, out_stride = x_view.matrix_stride, product.target.matrix_stride
    depth, width = weights.shape
    rows = at.rows * product.target.shape[0]
    is_large = depth * width * dtype.itemsize > frame.schedule.tuning.large_weights
    prefetch_stride = CACHE_LINE if is_large and tile.rows > 1 else 0
    full = TileCode(tile, dtype, (x_stride, 1), tile.width, out_stride, depth, prefetch_stride, product.guard)
    *low_heights, _ = _tile_heights(frame, tile, rows, hoisted)
    most_left_over = max(low_heights, default=0)

    def emit_tile(height: int, i: Int, j: Int, panel: Register, next_panel: Register) -> None:
        replace(full, tile=replace(tile, rows=height)).call(
            f,
            x.at(i * x_stride, dtype),
            panel,
            out.at(i * out_stride + j, dtype),
            next_panel.at(_prefetch_share(i, tile, dtype) * depth * CACHE_LINE, I8),
        )

    start, stop = frame.piece_of(range(0, width, tile.width))
    for j in f.loop(start, stop, tile.width):
        if is_large and tile.rows == 1:
            # Odd steps take the panels backwards, and so begin with those that are still in the cache.
            j = (f.integer(at.t) & 1).equals(1).select(f.integer(start + stop - tile.width - j), j)
        panel = frame.start_of(weights.base).at(j * depth, dtype)
        next_panel = panel.at(tile.width * depth, dtype)
        for i in f.loop(0, rows - most_left_over, tile.rows):
            emit_tile(tile.rows, i, j, panel, next_panel)
        if not low_heights:
            continue
        if isinstance(rows, int):
            emit_tile(most_left_over, rows - most_left_over, j, panel, next_panel)
            continue
        done = rows.quotient(tile.rows) * tile.rows
        for too_low, height in zip([0, *low_heights], low_heights):
            with f.when((rows - done > too_low) & (rows - done <= height)):
                emit_tile(height, done, j, panel, next_panel)


def emit_outer_product(frame: Frame, product: Product, at: Position) -> None:
    """Emit ``total += a.T @ b``, which sums over all rows at this position: the gradient of a weight."""
    f, tile, dtype = frame.f, product.tile, product.target.base.dtype
    a, b = (_matrix_start(frame, view, at) for view in product.args)
    a_stride, b_stride = (view.matrix_stride for view in product.args)
    total, total_stride = frame.start_of(product.target.base), product.target.strides[0]
    height, width = product.target.shape
    rows = at.rows * product.args[0].shape[0]
    rows_per_pass = frame.schedule.tuning.outer_depth
    prefetch_stride = b_stride * dtype.itemsize
    code = TileCode(tile, dtype, (1, a_stride), b_stride, total_stride, None, prefetch_stride, product.guard)
    for k in f.loop(0, rows, rows_per_pass):
        depth = f.integer(rows - k).at_most(rows_per_pass)
        for j in f.loop(*frame.piece_of(range(0, width, tile.width)), tile.width):
            panel = b.at(k * b_stride + j, dtype)
            for i in f.loop(0, height, tile.rows):
                next_panel = panel.at(tile.width, dtype).at(_prefetch_share(i, tile, dtype) * CACHE_LINE, I8)
                columns_of_a = a.at(k * a_stride + i, dtype)
                code.call(f, columns_of_a, panel, total.at(i * total_stride + j, dtype), next_panel, depth)
