"""The compiler's own representation between graphs and machine code: values, views and instructions.

A ``Value`` is a piece of memory, or of registers, and a ``View`` is a strided array in it. An instruction
reads views and writes one. All views of a ``Compute`` or ``Write`` have one shape, with no axis of size 1;
broadcasting and reduction are both written as a stride of 0. Inside a scan, a view describes one step of one
row, and the kernel adds the loops over steps and rows.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from loopgrad.compiler.passes.step_program import Scope
from loopgrad.compiler.tuning import Tile
from loopgrad.graph import ops
from loopgrad.graph.core import Op, Shape
from loopgrad.graph.numerics import Index

Params = dict[str, Any]
"""An operation's keyword parameters, whose types differ from one operation to the next."""


class Scratch(Enum):
    """The kinds of value in a scan kernel's scratch memory, which each task has to itself."""

    LOCAL = "one for each row of the block, used within a step"
    STATE = "a carry: one for each row of the block, kept from step to step"
    VERSION = "a carry after an update in place, in the carry's own memory"
    CHUNK = "one for each row of each step of the chunk"
    TASK = "one for the whole task"


class Buffer(Enum):
    """Where an array of a whole graph lives, if not in the workspace of the call."""

    INPUT = "input"
    OUTPUT = "output"


class Statement:
    """Anything that reads views and produces values: an instruction, or a unit of ``units.py``."""

    args: list[View]
    after: Sequence[Statement] = ()
    """What must have run first, beside the producers of its arguments."""


@dataclass(eq=False)
class Value:
    """Storage for ``size`` numbers. In a scan, that is the size for one row."""

    size: int
    dtype: np.dtype
    memory_space: Scope | Scratch | Buffer | None = None
    """A ``Scope`` for an operand of a scan's kernel. None for a temporary, which may stay in registers."""
    row_stride: int = 0
    """In a scan: the elements from one row's numbers to the next row's."""
    address: int = 0
    """In a scan: the operand's number, or the offset in scratch memory in bytes."""
    literal: np.ndarray | None = None
    """The contents, if it is a constant: one number, or outside scans also a contiguous array."""
    version_of: Value | None = field(default=None, repr=False)
    """For ``Scratch.VERSION``: the carry whose memory it shares."""
    producers: list[Statement] = field(default_factory=list, repr=False)
    """All that writes to it."""

    @property
    def is_private(self) -> bool:
        """Whether a scan's kernel lays it out itself, with room to read past the end of a row."""
        return self.literal is None and not isinstance(self.memory_space, Scope)


def dense_strides(shape: Shape) -> Shape:
    """Return the strides, in elements, of a C-contiguous array."""
    return tuple(math.prod(shape[i + 1 :]) for i in range(len(shape)))


@dataclass(frozen=True)
class View:
    """An array in the memory of ``base``. Its strides and offset count elements, not bytes."""

    base: Value
    shape: Shape
    strides: Shape
    offset: int = 0

    @staticmethod
    def of(base: Value, shape: Shape) -> View:
        """Make the C-contiguous view that starts where ``base`` does."""
        return View(base, shape, dense_strides(shape))

    def transposed(self, axes: Sequence[int]) -> View:
        """Reorder the axes. Any that ``axes`` leaves out are dropped."""
        shape = tuple([self.shape[i] for i in axes])
        return View(self.base, shape, tuple([self.strides[i] for i in axes]), self.offset)

    def broadcast(self, shape: Shape) -> View:
        if shape == self.shape:
            return self
        own = tuple(0 if n == 1 else stride for n, stride in zip(self.shape, self.strides))
        return View(self.base, shape, (0,) * (len(shape) - len(own)) + own, self.offset)

    def squeezed(self) -> View:
        """Drop the axes of size 1."""
        return self.transposed([i for i, n in enumerate(self.shape) if n != 1]) if 1 in self.shape else self

    def sliced(self, index: Index) -> View:
        parts = [range(n) if part is None else part for n, part in zip(self.shape, index)]
        offset = self.offset + sum(part.start * stride for part, stride in zip(parts, self.strides))
        strides = tuple(part.step * stride for part, stride in zip(parts, self.strides))
        return View(self.base, tuple(map(len, parts)), strides, offset)

    def reshaped(self, shape: Shape) -> View | None:
        """Return the same entries in another shape, or None where NumPy's ``reshape`` would have to copy."""
        if shape == self.shape and self.strides != dense_strides(shape):
            return self
        if 0 in shape or self.is_contiguous:
            return View(self.base, shape, dense_strides(shape), self.offset)
        # Merge the axes into runs of evenly spaced entries. Each new axis must lie within one run.
        runs: list[tuple[int, int]] = []  # the length and stride of each, outermost first
        own = self.squeezed()
        for length, stride in zip(own.shape, own.strides):
            if runs and runs[-1][1] == stride * length:
                length *= runs.pop()[0]
            runs.append((length, stride))
        strides: list[int] = []
        left, stride = runs.pop()
        for length in reversed(shape):
            if left == 1 and runs and length > 1:
                left, stride = runs.pop()
            if left % length:
                return None
            strides.append(stride)
            left, stride = left // length, stride * length
        return View(self.base, shape, tuple(reversed(strides)), self.offset)

    @property
    def is_contiguous(self) -> bool:
        own = self.squeezed()
        return own.strides == dense_strides(own.shape)

    @property
    def is_whole(self) -> bool:
        """Whether it walks through all of its base, in order."""
        return self.offset == 0 and math.prod(self.shape) == self.base.size and self.is_contiguous

    @property
    def matrix_stride(self) -> int:
        """For a factor or result of a ``Product``: the stride from a matrix row to the next.

        The matrices of successive batch rows are stacked, so a matrix of one row takes its base's stride.
        """
        return self.strides[0] if self.shape[0] > 1 else self.base.row_stride


def literal(value: np.ndarray, shape: Shape = ()) -> View:
    """Make a view of one constant, a NumPy scalar, broadcast to ``shape``."""
    return View(Value(1, value.dtype, literal=value), shape, (0,) * len(shape))


def neutral(combine: Op, dtype: np.dtype) -> np.ndarray:
    """Return the NumPy scalar that a reduction by ``ADD``, ``MAXIMUM`` or ``MINIMUM`` starts from."""
    if combine is ops.ADD:
        return dtype.type(0)
    if dtype.kind == "f":
        lowest, highest = -np.inf, np.inf
    elif dtype.kind == "b":
        lowest, highest = False, True
    else:
        lowest, highest = np.iinfo(dtype).min, np.iinfo(dtype).max
    return dtype.type(lowest if combine is ops.MAXIMUM else highest)


@dataclass(eq=False)
class Compute(Statement):
    """``target = op(*args)``, entry by entry. With no ``op``, a copy. It alone produces its target's base.

    For a gather, ``args`` are the table and the indices. Each index moves ``params["stride"]`` elements along
    an axis of the table, whose length is ``params["size"]``.

    With the operation ``PLACE`` it is a *window*: ``args[0]`` inside ``params["bounds"]``, which has a range
    for each axis, and ``args[1]`` outside them. There, the first view may lie outside its memory.
    """

    target: View
    args: list[View]
    op: Op | None = None
    params: Params = field(default_factory=dict)

    @property
    def is_indexed(self) -> bool:
        """Whether it is a gather."""
        return self.op is ops.GATHER

    @property
    def is_window(self) -> bool:
        return self.op is ops.PLACE

    @property
    def reads_elsewhere(self) -> bool:
        """Whether it reads other entries of its first argument than those at which the loop stands."""
        return self.is_indexed or self.is_window

    @property
    def name(self) -> str:
        if self.is_window:
            return "window"
        return self.op.name if self.op else "copy"


@dataclass(eq=False)
class Write(Statement):
    """``target = source``, or ``target = combine(target, source)``, which reduces where a stride is 0.

    Its target is always in memory, and other writes may fill other parts of the same base. ``args`` are the
    source and, for a scatter, indices, which move the target as those of a gather move in its table.
    """

    target: View
    args: list[View]
    combine: Op | None = None
    fresh: bool = False
    """Whether the reduction starts from its neutral value, and not from what the target holds."""
    params: Params = field(default_factory=dict)
    after: Sequence[Statement] = ()

    @property
    def is_indexed(self) -> bool:
        """Whether it is a scatter, or an update by index."""
        return len(self.args) > 1

    @property
    def name(self) -> str:
        return f"{self.combine.name} into" if self.combine else "write"


@dataclass(eq=False)
class Product(Statement):
    """In a scan: ``target = args[0] @ args[1]``, for many rows at once. ``args[1]`` is packed weights.

    With ``outer``, ``target += args[0].T @ args[1]``, summed over all rows: the gradient of a weight.
    """

    target: View
    args: list[View]
    tile: Tile
    outer: bool = False
    guard: tuple[int, ...] = ()
    """The arguments that are cotangents. Their zeros add 0 even if they multiply infinity or NaN."""


class Convention(Enum):
    """How a ``Call`` passes its parameters."""

    FORTRAN = "each by reference, with integers of 32 bits; one call for each problem"
    TABLE = "as the words of a table, after its header; one call for each problem"
    WHOLE_BLOCK = "as the words of a table, after the number of rows; one call for all the rows"


class ArrayAt(NamedTuple):
    """A parameter of a ``Call``: the address of one of its ``arrays``."""

    position: int


Parameter = ArrayAt | int | str | np.floating
"""What a ``Call`` passes: an array, an integer, one character or a float."""


@dataclass(eq=False)
class Call(Statement):
    """In a scan: a call of another function, such as LAPACK's, which reads ``args`` and writes ``results``.

    The first axis of each of those views is a stack of separate problems.
    """

    name: str
    function: View
    """The operand that holds the function's address."""
    convention: Convention
    results: list[View]
    args: list[View]
    parameters: list[Parameter]
    cycles: float
    """Its estimated time for one row."""
    table: View | None = None
    """The memory for its table, if its convention has one."""
    most_tasks: int = 1
    """If the function reads from its table's header which piece of the work to do, the most pieces."""

    @property
    def target(self) -> View:
        return self.results[0]

    @property
    def count(self) -> int:
        """The number of problems in the stack."""
        return self.target.shape[0]

    @property
    def arrays(self) -> list[View]:
        """What an ``ArrayAt`` counts in."""
        return self.results + self.args

    @property
    def all_memory(self) -> list[View]:
        return [*self.arrays, self.function, *([self.table] if self.table else [])]


Instruction = Compute | Write | Product | Call
