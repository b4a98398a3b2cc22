"""Teams: the worker threads, their mailboxes and the kept workspace that one call in flight uses.

``Executable`` borrows a team from ``IDLE`` for each call, so calls from several Python threads never share
one. The workers run only machine code (see ``mailbox.py``), and never take the GIL.
"""

import ctypes
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np

from loopgrad.compiler.launch.mailbox import BOX_WORDS, Box, HostWord
from loopgrad.runtime import pool, threads

if TYPE_CHECKING:
    from _ctypes import CFuncPtr

KEPT_BYTES = 4 << 20  # of workspace that a team keeps; a call that needs more gets it from the pool

# CPython's own threads and locks work on every system, and need no interpreter.
_api, _pointer = ctypes.pythonapi, ctypes.c_void_p
_new_lock = ctypes.PYFUNCTYPE(_pointer)(("PyThread_allocate_lock", _api))
_acquire = ctypes.PYFUNCTYPE(ctypes.c_int, _pointer, ctypes.c_longlong, ctypes.c_int)(
    ("PyThread_acquire_lock_timed", _api)
)
_release = ctypes.PYFUNCTYPE(None, _pointer)(("PyThread_release_lock", _api))
_start_thread = ctypes.PYFUNCTYPE(ctypes.c_ulong, _pointer, _pointer)(("PyThread_start_new_thread", _api))


def _address_of(function: "CFuncPtr") -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


class Team:
    """Threads that run one call together.

    Attributes:
        size: Their number, the calling thread included.
        boxes: The words of all mailboxes.
        workspace: Memory for calls that need at most ``KEPT_BYTES``.
    """

    def __init__(self, host_words: Mapping[HostWord, int] = {}) -> None:
        """With ``host_words``, OpenMP's threads read the mailboxes, and the team starts none of its own."""
        self.workspace = pool.aligned((KEPT_BYTES,), np.dtype(np.uint8))
        words = np.zeros(
            (threads.MOST_THREADS + 2) * BOX_WORDS, np.int64
        )  # with mailbox 0, and room to align
        misalignment = -words.ctypes.data % (BOX_WORDS * words.itemsize)
        self.boxes = words[misalignment // words.itemsize :]
        for word, address in host_words.items():
            self.boxes[word] = address
        self.size, self._is_hosted = 1, bool(host_words)

    def grow(self, size: int, worker_address: int) -> None:
        """Start workers until the team has this size. If one cannot start, the driver does its tasks."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.boxes))  # workers outlive the interpreter
        while self.size < size:
            # Under OpenMP the calling thread has a mailbox too, so the others' lie one further on.
            box = self.boxes[(self.size + int(self._is_hosted)) * BOX_WORDS :]
            for word in (Box.WORKER_LOCK, Box.CALLER_LOCK):
                box[word] = lock = _new_lock()
                _acquire(lock, 0, 0)
            box[Box.ACQUIRE], box[Box.RELEASE] = _address_of(_acquire), _address_of(_release)
            self.size += 1
            if not self._is_hosted:
                _start_thread(worker_address, box.ctypes.data)


class OpenMP:
    """Another library's OpenMP threads, used in place of our workers.

    PyTorch's threads spin for milliseconds after each of its operations, on the very cores that ours would
    need. So under PyTorch we give our tasks to them.

    Args:
        library: The path of a shared library that is linked to OpenMP. If it is not, our own workers serve.
        count: Returns the number of threads that the library wants in use.
    """

    def __init__(self, library: str, count: Callable[[], int]) -> None:
        self.count = count
        self.idle: list[Team] = []
        self._host_words: dict[HostWord, int] = {}
        with suppress(OSError, AttributeError):  # it was built without OpenMP, or with Microsoft's
            loaded = ctypes.CDLL(library)
            self._host_words = {
                HostWord.PARALLEL: _address_of(loaded.GOMP_parallel),
                HostWord.THREAD_NUMBER: _address_of(loaded.omp_get_thread_num),
            }
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._use_own_workers)

    def _use_own_workers(self) -> None:
        """Stop using OpenMP. In a forked child, GNU's would wait for ever for its parent's threads."""
        self.idle, self._host_words = [], {}

    def new_team(self) -> Team:
        return Team(self._host_words)


IDLE: list[Team] = []
"""The teams that no call is using. A forked child has none of their threads, and so forgets them."""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=IDLE.clear)
