"""A bounded pool of large buffers. Fresh memory faults in at a tenth of the speed of reused memory."""

import math
import os
import threading
import weakref
from collections import OrderedDict
from ctypes import addressof, c_char
from typing import Any

import numpy as np

from loopgrad.runtime import machine, threads

SMALLEST = 1 << 16  # bytes; malloc serves smaller arrays from memory that it already holds
ALIGNMENT = 64


class Pool:
    """Lends blocks as arrays, and takes each back when its last view has died."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.idle_bytes = 0
        self._idle: OrderedDict[int, list[memoryview]] = OrderedDict()  # by size, least recently used first
        self._lent: dict[int, tuple[weakref.ref[Any], memoryview]] = {}
        self._returned: list[memoryview] = []
        self._lock = threading.Lock()

    def lend(self, size: int) -> np.ndarray:
        """At least ``size`` aligned bytes."""
        grain = max(ALIGNMENT, 1 << max(size.bit_length() - 4, 0))
        size = -(-size // grain) * grain
        block = None
        with self._lock:
            self._shelve()
            if blocks := self._idle.get(size):
                block = blocks.pop()
                self.idle_bytes -= size
        if block is None:
            raw = np.empty(size + ALIGNMENT, np.uint8)
            start = -raw.ctypes.data % ALIGNMENT
            block = raw[start : start + size].data
        array = np.frombuffer(block, np.uint8)
        watcher = weakref.ref(array, self._take_back)
        self._lent[id(watcher)] = watcher, block
        return array

    def _take_back(self, watcher: "weakref.ref[Any]") -> None:
        self._returned.append(self._lent.pop(id(watcher))[1])
        # The garbage collector may call this while the same thread holds the lock, so never wait for it.
        if self._lock.acquire(blocking=False):
            try:
                self._shelve()
            finally:
                self._lock.release()

    def _shelve(self) -> None:
        while self._returned:
            block = self._returned.pop()
            self._idle.setdefault(len(block), []).append(block)
            self._idle.move_to_end(len(block))
            self.idle_bytes += len(block)
        while self.idle_bytes > self.limit:
            size, blocks = next(iter(self._idle.items()))
            if blocks:
                blocks.pop()
                self.idle_bytes -= size
            else:
                del self._idle[size]

    def unlock(self) -> None:
        self._lock = threading.Lock()


POOL = Pool(min(machine.memory() // 16, 2 << 30))
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=POOL.unlock)


def aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An uninitialised array that starts on a cache line, however small it is."""
    size = math.prod(shape) * dtype.itemsize
    if size >= SMALLEST:
        return np.ndarray(shape, dtype, POOL.lend(size))
    raw = bytearray(size + 2 * ALIGNMENT)
    return np.ndarray(shape, dtype, raw, -addressof(c_char.from_buffer(raw)) % ALIGNMENT)


def empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return np.empty(shape, dtype) if math.prod(shape) * dtype.itemsize < SMALLEST else aligned(shape, dtype)


def assign(target: np.ndarray, source: Any) -> None:
    if target.size > threads.SHARE:
        threads.apply(lambda part, out: np.copyto(out, part), source, out=target)
    else:
        target[...] = source


def zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    if math.prod(shape) * dtype.itemsize < SMALLEST:
        return np.zeros(shape, dtype)
    array = aligned(shape, dtype)
    assign(array, dtype.type(0))
    return array


def copy(array: Any) -> np.ndarray:
    """A C-ordered copy."""
    if array.nbytes < SMALLEST:
        return np.array(array, order="C")
    result = empty(array.shape, array.dtype)
    assign(result, array)
    return result
