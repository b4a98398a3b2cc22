"""The choices that change only speed."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from loopgrad.compiler.lowering.instructions import Tile
from loopgrad.compiler.target import Target, host


@dataclass(frozen=True, eq=False)
class Tuning:
    target: Target
    step_bytes: int = 48 << 10
    """What one step of a block of rows should touch, so that it stays in the first-level cache."""
    chunk_bytes: int = 128 << 10
    """What a chunk of steps should hold, while the weights are small."""
    large_weights: int = 192 << 10
    """Past these bytes, fetching weights is the cost: blocks and chunks grow, and weights are prefetched."""
    large_block: int = 64
    large_chunk: int = 192
    most_rows: int = 256
    most_block_bytes: int = 8 << 20
    most_items: int = 1024
    """Rows times steps in a chunk. Sums over time are also made in runs of this length, for accuracy."""
    panel_depth: int = 256
    panel_columns: int = 384
    """The block of a right factor that a product outside any loop packs at a time."""
    outer_depth: int = 192
    """Rows summed in one pass of a weight's gradient, so that they stay in the nearer caches."""
    prefetch_bytes: int = 256
    """Rows of up to this size are fetched two steps ahead. The CPU streams longer ones by itself."""
    nest_cost: int = 400
    """Instructions in one loop body. LLVM's time grows faster than the size of a basic block."""
    tile_cost: int = 40
    """A loop body that sums is repeated for several results at once, up to this many instructions."""
    inline_cost: int = 1500
    """Past this many instructions, each loop nest becomes a function, to keep compile time linear."""
    thread_cycles: int = 20_000
    """The least work that is worth waking a thread for."""
    step_cycles: int = 100
    """The least work of a thread in each step. With less, threads fight over the cache lines of a row."""
    call_cycles: int = 200_000_000
    """The most work in one native call, after which Ctrl-C is seen."""

    def tile(self, columns: int, dtype: np.dtype, one_row: bool) -> Tile:
        """The widest tile that wastes few columns. One row needs many vectors, to hide latency."""
        lanes = self.target.lanes(dtype)
        lanes = min(lanes, max(1 << (columns - 1).bit_length(), 16 // dtype.itemsize))
        needed = -(-columns // lanes)
        widths = range(8 if one_row else 3, 0, -1)
        vectors = min(widths, key=lambda n: (needed + -needed % n) * (1 + 0.5 / n**2))
        rows = min(8, (self.target.registers - vectors - 1) // vectors)
        return Tile(1 if one_row else rows, vectors, lanes)

    def padded(self, size: int, dtype: np.dtype) -> int:
        """A stride for such rows: whole vectors, and no multiple of 512 bytes, which caches alias."""
        lanes = self.target.lanes(dtype)
        if size < lanes:
            return 1 << max(size - 1, 0).bit_length()
        size += -size % lanes
        return size + 64 // dtype.itemsize if size * dtype.itemsize % 512 == 0 else size


@cache
def host_tuning() -> Tuning:
    return Tuning(host())
