"""A bounded pool of large buffers, and NumPy-like constructors (``empty``, ``zeros``, ``copy``) that use it.

A training loop allocates the same large arrays in every step. Fresh memory from the system must be faulted in
page by page, at a tenth of the speed of reused memory. So the NumPy evaluator, the compiled programs and the
optimizers take their large arrays from here. These are ordinary arrays: nothing has to be freed by hand.
"""

import math
import os
import threading
import weakref
from collections import OrderedDict
from ctypes import addressof, c_char

import numpy as np

from loopgrad.runtime import machine, threads

SMALLEST = 1 << 16
"""The fewest bytes worth pooling. malloc serves smaller arrays from memory that it already holds."""
ALIGNMENT = 64
"""The bytes in a cache line, which is also the widest vector register."""


class Pool:
    """Lends blocks of memory as arrays, and takes a block back when the last view of its array has died.

    At most ``limit`` bytes are kept idle. Beyond that, blocks of the least recently used size are freed.

    Ctrl-C can strike after any call. So ``idle_bytes`` is changed just before the call that moves a block,
    and the lock is taken only by ``with``. At worst, an interrupt costs the pool one block.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.idle_bytes = 0
        # The idle blocks of each size, with the least recently used size first.
        self._idle: OrderedDict[int, list[memoryview]] = OrderedDict()
        # Each lent block, with the weak reference that reports its array's death, by that reference's id.
        self._lent: dict[int, tuple[weakref.ref[np.ndarray], memoryview]] = {}
        # Blocks that have come back but are not yet in _idle. Appending to this list needs no lock.
        self._returned: list[memoryview] = []
        self._lock = threading.Lock()

    def lend(self, size: int) -> np.ndarray:
        """Returns an uninitialised, aligned array of at least ``size`` bytes."""
        # Round up to one of eight sizes between two powers of two, so that similar requests share blocks.
        granularity = max(ALIGNMENT, 1 << max(size.bit_length() - 4, 0))
        size += -size % granularity
        block = None
        with self._lock:
            self._store_returned_blocks()
            if blocks := self._idle.get(size):
                self.idle_bytes -= size
                block = blocks.pop()
        if block is None:
            raw = np.empty(size + ALIGNMENT, np.uint8)
            start = -raw.ctypes.data % ALIGNMENT
            block = raw[start : start + size].data
        # The block is a memoryview, so NumPy makes this array the base of all views, and it outlives them.
        array = np.frombuffer(block, np.uint8)
        reference = weakref.ref(array, self._take_back)
        self._lent[id(reference)] = reference, block
        return array

    def _take_back(self, reference: "weakref.ref[np.ndarray]") -> None:
        """Reclaims the block of an array that has died. This is the callback of its weak reference."""
        loan = self._lent.pop(id(reference), None)
        if loan is None:  # lend was interrupted before it recorded the loan.
            return
        _, block = loan
        self._returned.append(block)
        # The garbage collector may call this while the same thread holds the lock, and waiting would hang.
        if not self._lock.locked():
            with self._lock:
                self._store_returned_blocks()

    def _store_returned_blocks(self) -> None:
        """Makes the returned blocks available, then frees blocks down to the limit. The lock must be held."""
        while self._returned:
            block = self._returned.pop()
            size = len(block)
            blocks = self._idle.setdefault(size, [])
            self._idle.move_to_end(size)
            self.idle_bytes += size
            blocks.append(block)
        while self.idle_bytes > self.limit:
            size, blocks = next(iter(self._idle.items()))
            if blocks:
                self.idle_bytes -= size
                blocks.pop()
            else:
                del self._idle[size]

    def reset_lock(self) -> None:
        """Replaces the lock in a forked child, where the thread that may have held it does not exist."""
        self._lock = threading.Lock()


POOL = Pool(limit=min(machine.memory() // 16, 2 << 30))
"""The process's pool, which keeps at most a sixteenth of the memory idle, and at most 2 GiB."""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=POOL.reset_lock)


def aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Returns an uninitialised array that starts on a cache line, however small it is."""
    size = math.prod(shape) * dtype.itemsize
    if size >= SMALLEST:
        return np.ndarray(shape, dtype, POOL.lend(size))
    raw = bytearray(size + 2 * ALIGNMENT)
    offset = -addressof(c_char.from_buffer(raw)) % ALIGNMENT
    return np.ndarray(shape, dtype, raw, offset)


def empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Works as ``np.empty``, but takes a large array from the pool."""
    if math.prod(shape) * dtype.itemsize < SMALLEST:
        return np.empty(shape, dtype)
    return aligned(shape, dtype)


def assign(target: np.ndarray, source: np.ndarray | np.generic) -> None:
    """Does ``target[...] = source``, on several threads if the target is large."""
    if target.size > threads.SHARE:
        threads.apply(lambda part, out: np.copyto(out, part), source, out=target)
    else:
        target[...] = source


def zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Works as ``np.zeros``, but takes a large array from the pool."""
    if math.prod(shape) * dtype.itemsize < SMALLEST:
        return np.zeros(shape, dtype)
    array = aligned(shape, dtype)
    assign(array, dtype.type(0))
    return array


def copy(array: np.ndarray | np.generic) -> np.ndarray:
    """Returns a C-ordered copy, which comes from the pool if it is large."""
    if array.nbytes < SMALLEST:
        return np.array(array, order="C")
    result = empty(array.shape, array.dtype)
    assign(result, array)
    return result
