"""The choices that change only speed: the sizes of tiles, blocks and chunks, and when to use threads.

Every stage from lowering on is given one ``Tuning``. Users get ``host_tuning()``; the tests shrink the
limits, so that small programs cross every boundary. ``scheduling/schedule.py`` defines block, chunk and item.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np

from loopgrad.compiler.target import CACHE_LINE, Target, host

NARROWEST_VECTOR = 16  # bytes
MOST_TILE_ROWS = 8
ALIASING_STRIDE = 512  # rows that are a multiple of so many bytes apart compete for the same cache sets


def ceil_divide(size: int, divisor: int) -> int:
    return -(-size // divisor)


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def next_power_of_two(size: int) -> int:
    """Return the least power of two that is at least ``size``."""
    return 1 << max(size - 1, 0).bit_length()


@dataclass(frozen=True)
class Tile:
    """The block of a product that is kept in registers: ``rows`` by ``vectors`` of ``lanes`` numbers."""

    rows: int
    vectors: int
    lanes: int

    @property
    def width(self) -> int:
        """Its number of columns."""
        return self.vectors * self.lanes


@dataclass(frozen=True, eq=False)
class Tuning:
    """A target, with the limits that the compiler works to on it."""

    target: Target
    step_bytes: int = 48 << 10
    """The memory that one step of a block of rows should touch, so that it stays in the first-level cache."""
    chunk_bytes: int = 128 << 10
    """The memory that a chunk of steps should hold, while the weights are small."""
    large_weights: int = 192 << 10
    """Past these bytes, fetching weights is the cost: blocks and chunks grow, and weights are prefetched."""
    large_block: int = 64
    """With large weights, the least rows in a block."""
    large_chunk: int = 192
    """With large weights, the least items in a chunk."""
    most_rows: int = 256
    """The most rows in a block."""
    most_block_bytes: int = 8 << 20
    """The most scratch memory for one step of a block. A chunk may take twice as much."""
    most_items: int = 1024
    """The most items in a chunk. Sums over time are also made in runs of this length, for accuracy."""
    panel_depth: int = 256
    panel_columns: int = 384
    """With ``panel_depth``, the block of its right factor that a product outside any scan packs at a time."""
    outer_depth: int = 192
    """The rows summed in one pass of a weight's gradient, so that they stay in the nearer caches."""
    called_product: int = 32
    """In a step, two varying matrices are packed for their product if its three sizes all reach this."""
    window_entries: int = 32
    """A shifted or padded array of so many entries is read where its pieces lie, and not copied."""
    prefetch_bytes: int = 256
    """Rows of up to this size are fetched two steps ahead."""
    stream_bytes: int = 4096
    """Rows of at least this size, such as the saved states of a grid, are fetched so far ahead."""
    nest_cost: int = 400
    """The instructions in one loop body. LLVM's time grows faster than the size of a basic block."""
    tile_cost: int = 40
    """A loop body that sums is repeated for several results at once, up to this many instructions."""
    inline_cost: int = 1500
    """Past this many instructions, each loop nest becomes a function, to keep compile time linear."""
    thread_cycles: int = 20_000
    """The least work that is worth waking a thread for."""
    step_cycles: int = 100
    """The least work of a thread in each step. With less, threads fight over the cache lines of a row."""
    share_cycles: int = 3_000
    """The least work in a share of one loop nest or product, for a thread that is awake already."""
    copy_cycles: float = 16
    """The time to clear and to combine one vector of a share's own copy of a sum, or to fetch one from
    another core's cache."""
    call_cycles: int = 200_000_000
    """The most work in one native call, after which Ctrl-C is seen."""

    def tile(self, columns: int, dtype: np.dtype, one_row: bool) -> Tile:
        """Choose the register tile for a product whose result has so many columns.

        It is the widest that wastes few columns. A tile of ``one_row`` may have more vectors, since it needs
        that many independent sums to hide the latency of a multiply-add.
        """
        lanes_needed = max(next_power_of_two(columns), NARROWEST_VECTOR // dtype.itemsize)
        lanes = min(self.target.lanes(dtype), lanes_needed)

        def cost(vectors: int) -> float:
            """The vectors computed, padding included, with a penalty for a narrow tile's extra loads."""
            return round_up(ceil_divide(columns, lanes), vectors) * (1 + 0.5 / vectors**2)

        vectors = min(range(8 if one_row else 3, 0, -1), key=cost)
        free_registers = self.target.registers - vectors - 1  # beside a row of weights and one input
        return Tile(1 if one_row else min(MOST_TILE_ROWS, free_registers // vectors), vectors, lanes)

    def row_stride(self, size: int, dtype: np.dtype) -> int:
        """Choose the stride of rows of ``size`` in scratch memory: whole vectors, that do not alias."""
        lanes = self.target.lanes(dtype)
        if size < lanes:
            return next_power_of_two(size)
        stride = round_up(size, lanes)
        if stride * dtype.itemsize % ALIASING_STRIDE == 0:
            stride += CACHE_LINE // dtype.itemsize
        return stride


@cache
def host_tuning() -> Tuning:
    return Tuning(host())
