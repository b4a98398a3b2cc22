"""Reads the state that random generators, iterators, streams and buffers keep outside their attributes.

Comparing it before and after a trace shows that the function drew a random number or advanced an iterator.
"""

import array
import ctypes
import io
import queue
import random
import sys
from collections.abc import Iterator
from types import GeneratorType
from typing import Any

import numpy as np

from loopgrad.outside.snapshots import is_atom
from loopgrad.outside.trust import is_a

RANDOM_GENERATORS = (
    *(np.random.Generator, np.random.RandomState, np.random.BitGenerator, np.random.SeedSequence),
    random.Random,
)
_BUFFERS = (bytearray, array.array, memoryview, np.void, ctypes.Array, ctypes.Structure)
_IN_MEMORY_STREAMS = (io.StringIO, io.BytesIO)
_MOST_ENTRIES = 1024  # of an array inside a state; a longer one is what an iterator runs over


def _torch_class(name: str) -> Any:
    """PyTorch's class of this name, or no class at all if the user has not imported PyTorch."""
    return getattr(sys.modules.get("torch"), name, ())


def is_random_generator(x: object) -> bool:
    """Whether ``x`` is a generator of NumPy, Python or PyTorch, so that a change in it is a random draw."""
    return is_a(x, RANDOM_GENERATORS) or is_a(x, _torch_class("Generator"))


def has_hidden_state(x: Any) -> bool:
    """Whether ``hidden_state`` has something to say about ``x``."""
    if is_a(x, io.IOBase):
        return not x.closed and (is_a(x, _IN_MEMORY_STREAMS) or not x.writable())
    if is_a(x, Iterator):  # one that is written in Python keeps its state in attributes
        return not hasattr(type(x).__next__, "__code__") and not is_a(x, GeneratorType)
    return is_random_generator(x) or is_a(x, (*_BUFFERS, queue.SimpleQueue, _torch_class("Tensor")))


def hidden_state(x: Any) -> object:
    """A value that is unequal after ``x`` has changed. A state that cannot be read never equals anything."""
    try:
        return _state_of(x)
    except (TypeError, ValueError, OSError, RuntimeError, DeprecationWarning):
        return object()


def _state_of(x: Any) -> object:
    """Reads the state of ``x`` in the way that its type allows, without advancing it. It may raise."""
    if is_a(x, np.random.Generator):
        return _state_of(x.bit_generator)
    if is_a(x, np.random.BitGenerator):
        return _comparable(x.state), getattr(x.seed_seq, "n_children_spawned", 0)
    if is_a(x, np.random.RandomState):
        return _comparable(x.get_state(legacy=False))
    if is_a(x, random.Random):
        return None if is_a(x, random.SystemRandom) else x.getstate()
    if is_a(x, np.random.SeedSequence):
        return x.n_children_spawned
    if is_a(x, queue.SimpleQueue):
        return x.qsize()
    if is_a(x, _IN_MEMORY_STREAMS):  # what is left to read, which printing to the stream does not change
        return x.getvalue()[x.tell() :]
    if is_a(x, io.IOBase):
        return x.tell()
    if is_a(x, Iterator):
        if type(x).__name__ in ("count", "repeat"):
            return repr(x)
        return _comparable(x.__reduce__()[1:])
    if is_a(x, _torch_class("Generator")):
        return x.get_state().numpy().tobytes()
    if is_a(x, _torch_class("Tensor")):
        return 0 if x.is_inference() else x._version
    return bytes(x)


def _comparable(x: object) -> object:
    """A state made of dicts, tuples and arrays, as something that ``==`` compares."""
    if isinstance(x, dict | tuple | list):
        return [_comparable(part) for part in (x.values() if isinstance(x, dict) else x)]
    if isinstance(x, np.ndarray):
        return x.tobytes() if x.size < _MOST_ENTRIES else None
    if is_atom(x):
        return repr(x)
    return hidden_state(x) if has_hidden_state(x) else None
