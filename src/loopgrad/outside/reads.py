"""One look at an outside object, which can be taken again, and the state that objects keep out of sight."""

import array
import ctypes
import enum
import gc
import io
import operator
import queue
import random
import sys
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from types import CodeType, GeneratorType
from typing import Any

import numpy as np

MISSING: Any = type("Missing", (), {"__repr__": lambda self: "nothing"})()
HUGE = 1 << 26  # bytes
NUMBERS = (int, float, complex, np.number)
_ATOMS = (type(None), type(MISSING), type(...), str, bytes, range, np.dtype, np.bool_, CodeType)
_BUFFERS = (bytearray, array.array, memoryview, np.void, ctypes.Array, ctypes.Structure)
_IN_MEMORY = (io.StringIO, io.BytesIO)
GENERATORS = (
    *(np.random.Generator, np.random.RandomState, np.random.BitGenerator, np.random.SeedSequence),
    random.Random,
)


def is_a(x: Any, kinds: Any) -> bool:
    """``isinstance`` that runs none of the object's own code, which a proxy's ``__class__`` would."""
    return issubclass(type(x), kinds)


def is_atom(x: Any) -> bool:
    """Whether ``x`` can never change, and holds nothing that can."""
    if is_a(x, enum.Enum):
        return is_atom(x._value_)
    return is_a(x, _ATOMS + NUMBERS) or (type(x) in (tuple, frozenset) and all(map(is_atom, x)))


def same(a: Any, b: Any) -> bool:
    """Whether ``a`` is ``b``, or an atom that no computation can tell from it."""
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) is tuple:
        return len(a) == len(b) and all(map(same, a, b))
    return a.tobytes() == b.tobytes() if is_a(a, np.generic) else is_atom(a) and a == b and repr(a) == repr(b)


class Entries:
    """Equal to the same entries in the same order."""

    def __init__(self, entries: Any) -> None:
        self.entries = tuple(entries)

    def __eq__(self, other: Any) -> bool:
        a, b = self.entries, other.entries
        return len(a) == len(b) and (all(map(operator.is_, a, b)) or all(map(same, a, b)))


class Contents:
    """A copy of an array's bits, equal to an array that has them. Of a huge array it keeps checksums."""

    __array_ufunc__ = None  # so that array == contents comes here

    def __init__(self, x: np.ndarray) -> None:
        self.layout, self.size = (x.shape, x.dtype, x.strides), x.nbytes
        self.bits = bytearray(_bits(x))

    def __eq__(self, x: Any) -> bool:
        return (x.shape, x.dtype, x.strides) == self.layout and self.bits == _bits(x)


def _bits(x: np.ndarray) -> Any:
    if x.nbytes < 4096:
        return np.ndarray.tobytes(x)
    x = np.asarray(x)[tuple(slice(None if stride else 1) for stride in x.strides)]
    if x.nbytes <= HUGE:
        return x.ravel("K").view(np.uint8).data
    flags: Any = ["external_loop", "buffered"], [["readonly", "contig"]]
    blocks: Any = np.nditer(x, flags[0], flags[1], buffersize=1 << 16)
    return b"".join(zlib.crc32(block.view(np.uint8)).to_bytes(4) for block in blocks)


def bits(x: np.ndarray) -> bytes:
    return bytes(_bits(x))


def sample(x: np.ndarray) -> bytes:
    """The bits of entries spread through the array."""
    return x.flat[:: x.size // 64 | 1].tobytes()


def is_frozen(x: Any) -> bool:
    """Whether nothing can write to this array's memory."""
    while isinstance(x, np.ndarray) and not x.flags.writeable:
        x = x.base
    return x is None or (not isinstance(x, np.ndarray) and memoryview(x).readonly)


def is_generator(x: Any) -> bool:
    """Of random numbers."""
    return is_a(x, GENERATORS) or is_a(x, getattr(sys.modules.get("torch"), "Generator", ()))


def has_hidden_state(x: Any) -> bool:
    if is_a(x, io.IOBase):
        return not x.closed and (is_a(x, _IN_MEMORY) or not x.writable())
    if is_a(x, Iterator):  # one that is written in Python keeps its state in attributes
        return not hasattr(type(x).__next__, "__code__") and not is_a(x, GeneratorType)
    tensor = getattr(sys.modules.get("torch"), "Tensor", ())
    return is_generator(x) or is_a(x, (*_BUFFERS, queue.SimpleQueue, tensor))


def hidden_state(x: Any) -> Any:
    """Something that is unequal after ``x`` has changed. What cannot be seen is always taken to have."""
    try:
        if is_a(x, np.random.Generator):
            return hidden_state(x.bit_generator)
        if is_a(x, np.random.BitGenerator):
            return _plain(x.state), getattr(x.seed_seq, "n_children_spawned", 0)
        if is_a(x, np.random.RandomState):
            return _plain(x.get_state(legacy=False))
        if is_a(x, random.Random):
            return None if is_a(x, random.SystemRandom) else x.getstate()
        if is_a(x, np.random.SeedSequence):
            return x.n_children_spawned
        if is_a(x, queue.SimpleQueue):
            return x.qsize()
        if is_a(x, _IN_MEMORY):  # what is left to read, which printing to it does not change
            return x.getvalue()[x.tell() :]
        if is_a(x, io.IOBase):
            return x.tell()
        if is_a(x, Iterator):
            return repr(x) if type(x).__name__ in ("count", "repeat") else _plain(x.__reduce__()[1:])
        if type(x).__module__.startswith("torch"):
            tensor = x.get_state() if hasattr(x, "get_state") else x
            return tensor._version, attempt(lambda: tensor.detach().numpy().tobytes())
        return bytes(x)
    except (TypeError, ValueError, OSError, RuntimeError, DeprecationWarning):
        return object()


def _plain(x: Any) -> Any:
    if isinstance(x, dict | tuple | list):
        return [_plain(part) for part in (x.values() if isinstance(x, dict) else x)]
    if isinstance(x, np.ndarray):
        return x.tobytes() if x.size < 1024 else None
    return repr(x) if is_atom(x) else hidden_state(x) if has_hidden_state(x) else None


def cached_results(function: Any) -> list[Any]:
    """What a function under ``functools.cache`` holds, and so may return without running."""
    _, _, most, count = function.cache_info()
    held = [x for x in gc.get_referents(function) if x is not vars(function) and not is_a(x, type)]
    parts = [x.values() if type(x) is dict and len(x) == count and most is None else [x] for x in held]
    return sorted([y for part in parts for y in part], key=id)


def attempt(f: Any, *args: Any) -> Any:
    try:
        return f(*args)
    except Exception:  # such as an empty cell or slot: the function itself would fail there too
        return MISSING


NAMES = {
    "MISSING": MISSING,
    "Entries": Entries,
    "attempt": attempt,
    "bits": bits,
    "cached_results": cached_results,
    "hidden_state": hidden_state,
    "is_frozen": is_frozen,
    "same": same,
    "sample": sample,
}
"""What the expressions of reads may use."""


@cache
def _function(expression: str) -> Any:
    return eval(f"lambda x, key: {expression.format('x', 'key')}", dict(NAMES))


def look(expression: str, x: Any, key: Any) -> Any:
    return attempt(_function(expression), x, key)


@dataclass(eq=False, slots=True)
class Read:
    """``value`` is what ``expression`` gave, with the value of ``holder`` for {0} and ``key`` for {1}."""

    holder: "Read | None"
    expression: str
    key: Any
    value: Any
    name: str
    """As the user would write it."""
    derived: bool = False
    """Whether the value describes the holder, and is compared by ``==``. Else it is an object in it."""

    def now(self) -> Any:
        return look(self.expression, self.holder.value, self.key) if self.holder else self.value

    def holds(self) -> bool:
        return bool(self.value == self.now()) if self.derived else same(self.now(), self.value)
