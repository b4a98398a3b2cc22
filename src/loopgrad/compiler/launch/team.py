"""The native threads and the kept workspace of one call in flight."""

import ctypes
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from loopgrad.compiler.launch.driver import BOX_WORDS, Box, Host
from loopgrad.runtime import pool, threads

KEPT_BYTES = 4 << 20  # of workspace; more comes from the pool


def _python(name: str, result: Any, *args: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *args)((name, ctypes.pythonapi))


# CPython's own threads and locks work on every system, and need no interpreter.
_new_lock = _python("PyThread_allocate_lock", ctypes.c_void_p)
_acquire = _python("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)
_release = _python("PyThread_release_lock", None, ctypes.c_void_p)
_start = _python("PyThread_start_new_thread", ctypes.c_ulong, ctypes.c_void_p, ctypes.c_void_p)


class Team:
    def __init__(self) -> None:
        self.space = pool.aligned((KEPT_BYTES,), np.dtype(np.uint8))
        self.boxes = np.zeros((threads.MOST_THREADS + 2, BOX_WORDS), np.int64)
        self.boxes = self.boxes.reshape(-1)[-self.boxes.ctypes.data % (8 * BOX_WORDS) // 8 :]
        self.size = 1

    def grow(self, size: int, serve: int) -> None:
        """Start workers at the address ``serve``. The caller does the tasks of any that cannot start."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.boxes))  # workers outlive the interpreter
        while self.size < size:
            box = self.boxes[self.size * BOX_WORDS :]
            for slot in (Box.LOCK, Box.CALLER_LOCK):
                box[slot] = lock = _new_lock()
                _acquire(lock, 0)
            box[Box.WAIT], box[Box.WAKE] = (
                ctypes.cast(f, ctypes.c_void_p).value or 0 for f in (_acquire, _release)
            )
            self.size += 1
            _start(serve, box.ctypes.data)


class OpenMP:
    """Another library's threads, in place of ours. They spin for milliseconds after each of its operations,
    on the cores that ours would need. ``count`` says how many it wants in use."""

    def __init__(self, library: str, count: Callable[[], int]) -> None:
        self.count = count
        self.idle: list[Team] = []
        self._functions: list[Any] = []
        with suppress(OSError, AttributeError):  # it was built without OpenMP, or with Microsoft's
            loaded = ctypes.CDLL(library)
            self._functions = [loaded.GOMP_parallel, loaded.omp_get_thread_num]
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._give_up)

    def _give_up(self) -> None:
        """In a forked child, GNU's OpenMP would wait for ever for its parent's threads."""
        self.idle, self._functions = [], []

    def team(self) -> Team:
        team = Team()
        for slot, function in zip((Host.PARALLEL, Host.THREAD), self._functions):
            team.boxes[slot] = ctypes.cast(function, ctypes.c_void_p).value or 0
            team.size = threads.MOST_THREADS  # so that it starts no worker
        return team


IDLE: list[Team] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=IDLE.clear)
