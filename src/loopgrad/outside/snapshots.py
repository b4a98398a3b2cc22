"""Copies of arrays and long containers, kept in order to tell later whether the original has changed.

Every entry is compared, bit for bit: ``0.0`` differs from ``-0.0``, ``1`` from ``1.0``, and NaN equals NaN.
"""

import operator
import zlib
from collections.abc import Iterable
from types import CodeType
from typing import Any

import numpy as np

from loopgrad.outside.trust import is_a


class _Missing:
    def __repr__(self) -> str:
        return "nothing"


MISSING: Any = _Missing()
"""Stands for an attribute or entry that is not there, and is the answer of a check that fails."""
NUMBERS = (int, float, complex, np.number)
_ATOMIC_TYPES = frozenset(
    {type(None), _Missing, type(...), bool, int, float, complex, str, bytes, range, CodeType}
    | {kind for kind in np.sctypeDict.values() if kind not in (np.void, np.object_)}
)
_SMALL = 1 << 12  # bytes below which copying an array is quicker than making a view of it
_HUGE = 1 << 26  # bytes above which checksums are kept in place of a copy
_MOST_DEPTH = 8  # of containers within containers that count as plain data


def is_atom(x: Any) -> bool:
    """Whether ``x`` can never change, and holds nothing that can, as a number or a tuple of strings."""
    if type(x) in (tuple, frozenset):
        return all(map(is_atom, x))
    return type(x) in _ATOMIC_TYPES or is_a(x, np.dtype)


def same(a: Any, b: Any) -> bool:
    """Whether ``a`` is ``b``, or is an atom that no computation can tell from it."""
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) is tuple:
        return len(a) == len(b) and all(map(same, a, b))
    if not is_atom(a):
        return False
    if is_a(a, np.generic):
        return a.dtype == b.dtype and a.tobytes() == b.tobytes()
    return repr(a) == repr(b) if type(a) in (float, complex) else a == b


class Contents:
    """A copy of an array's bits, which equals any array that has the same."""

    __array_ufunc__ = None  # so that array == contents comes here too

    def __init__(self, x: np.ndarray) -> None:
        self.nbytes = x.nbytes
        self._layout = (x.shape, x.dtype, x.strides)
        self._bits = bytearray(_bits(x))

    def __eq__(self, x: Any) -> bool:
        """Whether the array ``x`` has the layout and the bits that the copied array had."""
        return (x.shape, x.dtype, x.strides) == self._layout and self._bits == _bits(x)


def _bits(x: np.ndarray) -> bytes | memoryview:
    """The bytes of ``x``, or a checksum of each block if it is huge."""
    if x.nbytes < _SMALL:
        return np.ndarray.tobytes(x)
    without_repeats = tuple(slice(None if stride else 1) for stride in x.strides)
    x = np.asarray(x)[without_repeats]
    if x.nbytes <= _HUGE:
        return x.ravel("K").view(np.uint8).data
    contiguous: Any = [["readonly", "contig"]]
    blocks: Any = np.nditer(x, ["external_loop", "buffered"], contiguous, buffersize=1 << 16)
    return b"".join(zlib.crc32(block.view(np.uint8)).to_bytes(4) for block in blocks)


class Entries:
    """A copy of a long container's entries, which equals another of the same entries in the same order.

    Entries that are plain data (arrays, and lists, tuples and dicts of atoms and arrays) are copied in
    depth, which is far quicker than following each of them by a read of its own.
    """

    def __init__(self, entries: Iterable[object]) -> None:
        self._entries = tuple(entries)
        self._copies: list[object] = []
        self.others: list[int] = []
        """The positions of the entries that are not plain data, which the caller must follow itself."""
        if _ATOMIC_TYPES.issuperset(map(type, self._entries)):
            return
        for position, entry in enumerate(self._entries):
            try:
                self._copies.append(_copy_of_data(entry, _MOST_DEPTH))
            except _NotData:
                self.others.append(position)

    def __eq__(self, other: Any) -> bool:
        """Whether two copies hold the same entries, and the plain data inside those are unchanged too."""
        a, b = self._entries, other._entries
        if len(a) != len(b) or not (all(map(operator.is_, a, b)) or all(map(same, a, b))):
            return False
        return self._copies == other._copies


class _NotData(Exception):
    """Raised while copying an entry that holds something other than plain data, or is nested too deep."""

    pass


class _Atoms:
    """Atoms, compared by ``same`` and not by ``==``."""

    def __init__(self, atoms: Iterable[object]) -> None:
        self._atoms = tuple(atoms)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Atoms) and same(self._atoms, other._atoms)


def _copy_of_data(x: Any, depth: int) -> object:
    """Something that compares equal for as long as the plain data ``x`` is unchanged."""
    if type(x) is np.ndarray and not x.dtype.hasobject:
        return x.shape, x.dtype, bytes(_bits(x))
    if type(x) in (list, tuple, dict) and depth:
        parts = [*x, *x.values()] if type(x) is dict else x
        if _ATOMIC_TYPES.issuperset(map(type, parts)):
            return type(x), _Atoms(parts)
        return type(x), [_copy_of_data(part, depth - 1) for part in parts]
    if is_atom(x):
        return _Atoms([x])
    raise _NotData
