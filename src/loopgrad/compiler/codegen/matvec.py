"""The kernel for one vector times a matrix outside any scan, as when a model is run one step at a time.

``launch/commands.py`` calls it for a ``MatMul`` unit of one row. Each weight is used once, so packing the
matrix as ``matmul.py`` does would cost more than the product. It is read where it lies.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from loopgrad.compiler.codegen.argument_table import TableReader, task_range
from loopgrad.compiler.codegen.ir import I32, POINTER, Module, Register, Type, Variable
from loopgrad.compiler.codegen.native import NativeFunction
from loopgrad.compiler.codegen.tiles import INDEPENDENT_SUMS
from loopgrad.compiler.tuning import Tuning


@dataclass(frozen=True)
class MatVecCode:
    """One variant of ``c = a @ b``, for a contiguous ``a`` of (depth,) and ``b`` of (depth, width).

    Its table has the depth and the width, the addresses of ``a``, ``b`` and ``c``, and the *pitch* of ``b``:
    the stride from one of its contiguous rows, or columns, to the next. The tasks share the width.
    """

    dtype: np.dtype
    column_major: bool
    """Whether the columns of ``b`` are contiguous. If not, its rows are."""
    tuning: Tuning

    @property
    def vector(self) -> Type:
        return Type(self.dtype, self.tuning.target.lanes(self.dtype))

    def emit(self) -> str:
        """Return the kernel's LLVM text."""
        module = Module(self.tuning.target.vector_bytes)
        f = module.function("kernel", [POINTER])
        table, (dtype, lanes) = f.parameters[0], self.vector
        words = TableReader(table)
        depth, width = words.integers(2)
        a, b, c = (words.pointer() for _ in range(3))
        (pitch,) = words.integers(1)
        vectors, product = (
            (1, self._dot_products) if self.column_major else (INDEPENDENT_SUMS, self._sum_rows)
        )
        down, across = (1, pitch) if self.column_major else (pitch, 1)
        start, stop = task_range(table, width, lanes)
        for k in f.dynamic_loop(0, depth, self.tuning.panel_depth):  # summing in two levels is more accurate
            terms = (depth - k).at_most(self.tuning.panel_depth)
            for j in f.dynamic_loop(start, stop, vectors * lanes):
                sums = product(a.at(k, dtype), b.at(k * down + j * across, dtype), pitch, terms, stop - j)
                for i, total in enumerate(sums):
                    target, mask = c.at(j + i * lanes, dtype), f.first_lanes(stop - j - i * lanes, lanes)
                    target.store(target.load(self.vector, mask & (k > 0)) + total, mask)
        return str(module)

    def _sum_rows(
        self, a: Register, b: Register, pitch: Register, terms: Register, columns_left: Register
    ) -> list[Register]:
        """Compute several vectors of the result, as the rows of ``b`` weighted by the entries of ``a``."""
        f, (dtype, lanes) = a.function, self.vector
        sums = [Variable(f.constant(0, self.vector)) for _ in range(INDEPENDENT_SUMS)]

        def add_rows(masks: Sequence[Register | None]) -> None:
            for k in f.loop(0, terms):
                x, row = a.at(k, dtype).load(Type(dtype)).splat(lanes), b.at(k * pitch, dtype)
                for i, (total, mask) in enumerate(zip(sums, masks)):
                    total.set(x.fma(row.at(i * lanes, dtype).load(self.vector, mask), total.get()))

        with f.when(columns_left >= len(sums) * lanes):
            add_rows([None] * len(sums))
        with f.when(columns_left < len(sums) * lanes):
            add_rows([f.first_lanes(columns_left - i * lanes, lanes) for i in range(len(sums))])
        return [total.get() for total in sums]

    def _dot_products(
        self, a: Register, b: Register, pitch: Register, terms: Register, columns_left: Register
    ) -> list[Register]:
        """Compute one vector of the result, with the dot product of ``a`` and one column in each lane.

        Lanes past the last column repeat it, so that they read nothing outside ``b``.
        """
        f, (dtype, lanes) = a.function, self.vector
        columns = [b.at((columns_left - 1).at_most(i) * pitch, dtype) for i in range(lanes)]
        sums = [Variable(f.constant(0, self.vector)) for _ in columns]

        def add_terms(k: Register, mask: Register | None) -> None:
            x = a.at(k, dtype).load(self.vector, mask)
            for total, column in zip(sums, columns):
                total.set(x.fma(column.at(k, dtype).load(self.vector, mask), total.get()))

        whole = terms & -lanes  # rounded down to whole vectors
        for k in f.dynamic_loop(0, whole, lanes):
            add_terms(k, None)
        with f.when(whole < terms):
            add_terms(whole, f.first_lanes(terms - whole, lanes))
        parts = [total.get() for total in sums]
        while len(parts) > 1:  # reduce every vector's lanes at once
            parts = [_add_neighbours(x, y) for x, y in zip(parts[::2], parts[1::2])]
        return parts


def _add_neighbours(x: Register, y: Register) -> Register:
    """Emit ``[x0 + x1, x2 + x3, ..., y0 + y1, y2 + y3, ...]``.

    Applied in a tree to as many vectors as there are lanes, it leaves the sum of each in one lane, which
    finishes that many dot products at once.
    """
    f = x.function
    even = f.emit(x.type, f"shufflevector {x}, {y}, {f.vector(range(0, 2 * x.lanes, 2), I32)}")
    odd = f.emit(x.type, f"shufflevector {x}, {y}, {f.vector(range(1, 2 * x.lanes, 2), I32)}")
    return even + odd


@cache
def matvec_function(code: MatVecCode) -> NativeFunction:
    return NativeFunction(repr(code), code.emit, code.tuning.target)
