"""The machine code of one vector times a matrix outside any loop, as in a streamed step.

Each weight is used once, so packing would cost more than the product. The matrix is read where it lies.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from loopgrad.compiler.codegen.ir import I32, POINTER, Function, Module, Register, Type, Variable
from loopgrad.compiler.codegen.native import NativeFunction
from loopgrad.compiler.codegen.products import IN_FLIGHT
from loopgrad.compiler.codegen.table import Words, share
from loopgrad.compiler.tuning import Tuning


@dataclass(frozen=True)
class MatVecCode:
    """``c = a @ b``. The table has depth and width, the three addresses, and the pitch of ``b``."""

    dtype: np.dtype
    by_columns: bool  # whether the entries of a column of `b` lie side by side; else those of a row do
    tuning: Tuning

    @property
    def kind(self) -> Type:
        return Type(self.dtype, self.tuning.target.lanes(self.dtype))

    def emit(self) -> str:
        module = Module(self.tuning.target.vector_bytes)
        f = module.function("kernel", [POINTER])
        words, dtype, lanes = Words(f.parameters[0]), self.dtype, self.kind.lanes
        depth, width = words.numbers(2)
        a, b, c = (words.pointer() for _ in range(3))
        (pitch,) = words.numbers(1)
        count, product = (1, self._dots) if self.by_columns else (IN_FLIGHT, self._rows)
        down, across = (1, pitch) if self.by_columns else (pitch, 1)
        start, stop = share(f.parameters[0], width, lanes)
        for k in f.loop(0, depth, self.tuning.panel_depth):  # sums are made in two levels
            deep = (depth - k).at_most(self.tuning.panel_depth)
            for j in f.loop(start, stop, count * lanes):
                sums = product(a.at(k, dtype), b.at(k * down + j * across, dtype), pitch, deep, stop - j)
                for i, total in enumerate(sums):
                    target, mask = c.at(j + i * lanes, dtype), self._mask(f, stop - j - i * lanes)
                    target.store(target.load(self.kind, mask & (k > 0)) + total, mask)
        return str(module)

    def _mask(self, f: Function, left: Register) -> Register:
        return f.vector(range(self.kind.lanes), I32) < left.at_most(self.kind.lanes).astype(I32)

    def _rows(
        self, a: Register, b: Register, pitch: Register, deep: Register, left: Register
    ) -> list[Register]:
        """Several vectors of the result, as a weighted sum of rows."""
        f, (dtype, lanes) = a.function, self.kind
        sums = [Variable(f.constant(0, self.kind)) for _ in range(IN_FLIGHT)]

        def add(masks: list[Any]) -> None:
            for k in f.loop(0, deep):
                x, row = a.at(k, dtype).load(Type(dtype)).spread(lanes), b.at(k * pitch, dtype)
                for i, (total, mask) in enumerate(zip(sums, masks)):
                    total.set(x.fma(row.at(i * lanes, dtype).load(self.kind, mask), total.get()))

        with f.when(left >= IN_FLIGHT * lanes):
            add([None] * IN_FLIGHT)
        with f.when(left < IN_FLIGHT * lanes):
            add([self._mask(f, left - i * lanes) for i in range(IN_FLIGHT)])
        return [total.get() for total in sums]

    def _dots(
        self, a: Register, b: Register, pitch: Register, deep: Register, left: Register
    ) -> list[Register]:
        """One vector of the result, with a column's dot product in each lane. Spare lanes repeat the last."""
        f, (dtype, lanes) = a.function, self.kind
        columns = [b.at((left - 1).at_most(i) * pitch, dtype) for i in range(lanes)]
        sums = [Variable(f.constant(0, self.kind)) for _ in columns]

        def add(k: Register, mask: Register | None) -> None:
            x = a.at(k, dtype).load(self.kind, mask)
            for total, column in zip(sums, columns):
                total.set(x.fma(column.at(k, dtype).load(self.kind, mask), total.get()))

        whole = deep & -lanes
        for k in f.loop(0, whole, lanes):
            add(k, None)
        with f.when(whole < deep):
            add(whole, self._mask(f, deep - whole))
        parts = [total.get() for total in sums]
        while len(parts) > 1:
            parts = [_neighbours_added(*pair) for pair in zip(parts[::2], parts[1::2])]
        return parts


def _neighbours_added(x: Register, y: Register) -> Register:
    """``[x0 + x1, x2 + x3, ..., y0 + y1, ...]``."""
    f = x.function
    even, odd = (
        f.emit(x.type, f"shufflevector {x}, {y}, {f.vector(range(first, 2 * x.lanes, 2), I32)}")
        for first in (0, 1)
    )
    return even + odd


@cache
def matvec_function(code: MatVecCode) -> NativeFunction:
    return NativeFunction(repr(code), code.emit, code.tuning.target)
