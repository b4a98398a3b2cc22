"""What a kernel is made of: values, strided views of them, and four kinds of instruction."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any

import numpy as np

from loopgrad.compiler.passes.split import Role
from loopgrad.graph.core import Op, Shape
from loopgrad.graph.numerics import Index


class Scratch(Enum):
    """Where in its thread's own memory a value lives."""

    LOCAL = "each row of the current step"
    STATE = "each row, from step to step"
    VERSION = "in a state's own memory, after a change by index"
    CHUNK = "each row of each step of the chunk"
    ONE = "one for the thread"


class Buffer(Enum):
    """Where an array of a whole graph lives, if not in the workspace of the call."""

    INPUT = "input"
    OUTPUT = "output"


@dataclass(eq=False)
class Value:
    """``size`` numbers for each row, in an operand of the kernel, in scratch memory or only in registers."""

    size: int
    dtype: np.dtype
    memory_space: Role | Scratch | Buffer | None = None
    stride: int = 0  # from one row to the next, in elements
    address: int = 0  # the operand's number, or the offset in scratch memory in bytes
    literal: Any = None  # a number; in a whole graph also a contiguous array
    state: "Value | None" = field(default=None, repr=False)  # that it is a version of
    makers: list[Any] = field(default_factory=list, repr=False)

    @property
    def is_private(self) -> bool:
        """Whether we lay it out, with room to read past the end of a row."""
        return self.literal is None and not isinstance(self.memory_space, Role)


def dense(shape: Shape) -> Shape:
    return tuple(math.prod(shape[i + 1 :]) for i in range(len(shape)))


def inverse(axes: Shape) -> Shape:
    return tuple(map(axes.index, range(len(axes))))


@dataclass(frozen=True)
class View:
    base: Value
    shape: Shape
    strides: Shape
    offset: int = 0

    @staticmethod
    def of(base: Value, shape: Shape) -> "View":
        return View(base, shape, dense(shape))

    def transposed(self, axes: Sequence[int]) -> "View":
        shape, strides = (tuple([sizes[i] for i in axes]) for sizes in (self.shape, self.strides))
        return View(self.base, shape, strides, self.offset)

    def broadcast(self, shape: Shape) -> "View":
        if shape == self.shape:
            return self
        own = tuple(0 if n == 1 else stride for n, stride in zip(self.shape, self.strides))
        return View(self.base, shape, (0,) * (len(shape) - len(own)) + own, self.offset)

    def squeezed(self) -> "View":
        return self.transposed([i for i, n in enumerate(self.shape) if n != 1]) if 1 in self.shape else self

    def sliced(self, index: Index) -> "View":
        parts = [range(n) if part is None else part for n, part in zip(self.shape, index)]
        offset = self.offset + sum(part.start * stride for part, stride in zip(parts, self.strides))
        strides = tuple(part.step * stride for part, stride in zip(parts, self.strides))
        return View(self.base, tuple(map(len, parts)), strides, offset)

    def reshaped(self, shape: Shape) -> "View | None":
        """None where that takes a copy."""
        if self.strides == dense(self.shape):
            return View(self.base, shape, dense(shape), self.offset)
        strided = np.lib.stride_tricks.as_strided(
            np.empty(1, np.int8), self.shape, self.strides
        )  # never read
        try:
            return replace(self, shape=shape, strides=strided.reshape(shape, copy=False).strides)
        except ValueError:
            return None

    @property
    def is_whole(self) -> bool:
        """Whether it walks through all of its base, in order. It must have been squeezed."""
        return (
            self.offset == 0 and self.strides == dense(self.shape) and math.prod(self.shape) == self.base.size
        )


@dataclass(eq=False)
class Compute:
    """``target = op(*args)``, entry by entry. With no ``op``, a copy."""

    target: View
    args: list[View]
    op: Op | None = None
    params: dict[str, Any] = field(default_factory=dict)


@dataclass(eq=False)
class Write:
    """``target = source``, or ``target = combine(target, source)``, which reduces where a stride is 0.

    ``args`` are the source and, for a scatter, indices, each of which moves the target by ``params``.
    A ``fresh`` reduction starts from nothing and not from what the target holds.
    """

    target: View
    args: list[View]
    combine: Op | None = None
    fresh: bool = False
    params: dict[str, Any] = field(default_factory=dict)
    after: Sequence[Any] = ()  # instructions that must have run, beside the makers of its arguments


@dataclass(frozen=True)
class Tile:
    """The block of a product that is kept in registers: ``rows`` by ``vectors`` of ``lanes`` numbers."""

    rows: int
    vectors: int
    lanes: int

    @property
    def width(self) -> int:
        return self.vectors * self.lanes


@dataclass(eq=False)
class Product:
    """``target = args[0] @ args[1]``, for many rows at once. The weights are packed in panels of one tile.

    With ``outer``, ``target += args[0].T @ args[1]``, summed over all rows: the gradient of a weight.
    """

    target: View
    args: list[View]
    tile: Tile
    outer: bool = False
    guard: tuple[int, ...] = ()  # the arguments whose zeros add 0 whatever they multiply


Instruction = Compute | Write | Product
