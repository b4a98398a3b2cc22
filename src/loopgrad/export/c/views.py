"""How the printing of C refers to arrays: as a ``View`` of stored memory, or as a ``Formula``.

Both have a method ``at``, which gives the C expression of one entry from an *index*: one C expression for
each axis, such as ``["i", "j"]``. For a (3, 4) variable ``v1``:

    view.at(["i", "j"])        ->    v1[4 * i + j]
    view[1:, 2].at(["i"])      ->    v1[4 * i + 6]
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from loopgrad.export.c.library import literal
from loopgrad.graph.core import Shape

Index: TypeAlias = Sequence[str]


class Shaped(Protocol):
    """Anything with a shape and a dtype: an array, a node, a view or a formula."""

    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> np.dtype: ...


class ArrayType(NamedTuple):
    """A shape and a dtype, with no array."""

    shape: Shape
    dtype: np.dtype


@dataclass(frozen=True, eq=False)
class View:
    """A strided view of a flat C variable.

    Attributes:
        name: The variable, such as ``v3`` or ``state->h``.
        dtype: The type of its entries.
        positions: Where each entry of the view lies in the variable. Slicing, transposing or broadcasting
            this NumPy array does the same to the view, and its strides are the view's.
        offset: A C expression to add to each position, such as the start of a loop's current row, or "".
        is_scalar: Whether the variable is a plain number, and so takes no subscript.
        values: For a constant, the entries of the variable.
    """

    name: str
    dtype: np.dtype
    positions: np.ndarray
    offset: str = ""
    is_scalar: bool = False
    values: np.ndarray | None = None

    @classmethod
    def contiguous(cls, name: str, like: Shaped, first: int = 0, is_scalar: bool = False) -> "View":
        """A row-major view with the shape and dtype of ``like``, from position ``first`` on."""
        positions = np.arange(first, first + math.prod(like.shape)).reshape(like.shape)
        return cls(name, like.dtype, positions, is_scalar=is_scalar)

    @property
    def shape(self) -> Shape:
        return self.positions.shape

    def __getitem__(self, index: int | tuple[slice, ...]) -> "View":
        return replace(self, positions=np.asarray(self.positions[index]))

    def sliced(self, axis: int, part: slice) -> "View":
        """This view, cut along one axis."""
        return self[(slice(None),) * axis + (part,)]

    def broadcast_to(self, shape: Sequence[int]) -> "View":
        return replace(self, positions=np.broadcast_to(self.positions, shape))

    def row(self, i: str) -> "View":
        """``self[i]``, for a C expression ``i`` that is known only at run time."""
        return replace(self[0], offset=" + ".join(self._run_time_terms([i])))

    def at(self, index: Index) -> str:
        """The C expression of one entry. The index may have more axes than the view, as in broadcasting."""
        terms = self._run_time_terms(index[len(index) - len(self.shape) :])
        first = self.positions.flat[0]
        if self.values is not None and not terms:
            return literal(self.values[first])
        if self.is_scalar:
            return self.name
        if first or not terms:
            terms.append(str(first))
        return f"{self.name}[{' + '.join(terms).replace('+ -', '- ')}]"

    def _run_time_terms(self, index: Index) -> list[str]:
        """The parts of a C subscript that vary at run time: any offset, and ``stride * i`` for each axis.

        ``index`` has a C expression for each leading axis. An axis of size 1, or a broadcast one, adds no
        term.
        """
        terms = [self.offset] if self.offset else []
        for i, size, byte_stride in zip(index, self.shape, self.positions.strides):
            stride = byte_stride // self.positions.itemsize
            if size > 1 and stride:
                terms.append(i if stride == 1 else f"{stride} * {i}")
        return terms


@dataclass(frozen=True)
class Formula:
    """An array that is not stored. Its one reader computes each entry in place, which fuses their loops."""

    shape: Shape
    dtype: np.dtype
    at: Callable[[Index], str]


Operand: TypeAlias = View | Formula
