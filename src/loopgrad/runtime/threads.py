"""The number of threads, and Python worker threads for large NumPy operations.

``get_threads`` serves the whole library. The workers here serve the NumPy evaluator and the optimizers, whose
operations release the GIL. Compiled programs have native workers of their own (``compiler.launch.team``).

The second half of the module keeps two hazards away. BLAS's own threads would compete with ours
(``serial_blas``), and a ``fork`` in the middle of a BLAS call would hang it (``between_forks``).
"""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import cache, partial
from numbers import Integral
from queue import SimpleQueue
from typing import Protocol, TypeAlias, TypeGuard

import numpy as np
from threadpoolctl import LibController, ThreadpoolController

from loopgrad.runtime import machine

MOST_THREADS = 1024
SHARE = 1 << 17
"""The fewest array elements that are worth waking a thread for."""

Job: TypeAlias = Callable[[], object]

_chosen: int | None = None  # What set_threads was last given.


def set_threads(n: int | None) -> None:
    """Sets the most threads that loopgrad uses from now on, in the whole process.

    Args:
        n: From 1 to 1024. None restores the default: the environment variable ``LOOPGRAD_THREADS`` if it is
            set, and otherwise the cores that this process may use, within any container's CPU quota.

    Raises:
        ValueError: If ``n`` is not a whole number in that range.

    Examples:
        >>> lg.set_threads(1)
        >>> lg.get_threads()
        1
        >>> lg.set_threads(None)
    """
    global _chosen
    _chosen = None if n is None else _checked_count(n, "set_threads")


def get_threads() -> int:
    """Tells the most threads that loopgrad will use. A small computation uses fewer.

    Returns:
        The number given to ``set_threads``; or else ``LOOPGRAD_THREADS``; or else the usable cores.

    Raises:
        ValueError: If ``LOOPGRAD_THREADS`` is not a whole number from 1 to 1024.

    Examples:
        >>> lg.get_threads() >= 1
        True
    """
    if _chosen is not None:
        return _chosen
    if text := os.environ.get("LOOPGRAD_THREADS", "").strip():
        return _checked_count(int(text) if text.isdecimal() else text, "LOOPGRAD_THREADS")
    return min(machine.cores(), MOST_THREADS)


def _checked_count(n: object, source: str) -> int:
    """Returns a valid number of threads as an int, or raises ``ValueError`` naming where it came from."""
    if not isinstance(n, Integral) or not 1 <= int(n) <= MOST_THREADS:
        raise ValueError(f"{source} takes a whole number of threads from 1 to {MOST_THREADS}, not {n!r}")
    return int(n)


class _Worker:
    """A thread that runs one job at a time. An executor's futures would cost a fifth of a small scan."""

    def __init__(self) -> None:
        # Each job comes with the queue on which to report its exception, or None for success.
        self.jobs: SimpleQueue[tuple[Job, SimpleQueue[BaseException | None]]] = SimpleQueue()
        threading.Thread(target=self._serve, name="loopgrad", daemon=True).start()

    def _serve(self) -> None:
        """Runs jobs for as long as the process lives, and rejoins the idle workers after each."""
        while True:
            job, outcomes = self.jobs.get()
            failure = None
            try:
                job()
            except BaseException as error:
                failure = error
            del job  # It holds buffers that belong back in the pool.
            _idle_workers.append(self)
            outcomes.put(failure)


_idle_workers: list[_Worker] = []


def run_all(jobs: Sequence[Job]) -> None:
    """Runs the jobs in parallel, the first on this thread, and waits for them or for an exception.

    After an exception or Ctrl-C, the other jobs run on by themselves. So each job must hold a reference to
    the memory that it writes.
    """
    if len(jobs) == 1:
        jobs[0]()
        return
    outcomes: SimpleQueue[BaseException | None] = SimpleQueue()
    for job in jobs[1:]:
        try:
            worker = _idle_workers.pop()
        except IndexError:
            worker = _Worker()
        # The caller's context holds NumPy's error settings (np.errstate).
        worker.jobs.put((partial(copy_context().run, job), outcomes))
    jobs[0]()
    for _ in jobs[1:]:
        if failure := outcomes.get():
            raise failure


def shares(length: int, work: int) -> list[slice]:
    """Cuts ``range(length)`` into even slices, one for each thread.

    ``work`` is the number of threads that the computation is large enough to keep busy.
    """
    if work < 2:
        return [slice(0, length)]
    count = max(1, min(get_threads(), work, length))
    return [slice(length * i // count, length * (i + 1) // count) for i in range(count)]


def apply(function: Callable[..., object], *args: np.ndarray | np.generic, out: np.ndarray) -> None:
    """Computes an elementwise ``function(*args, out=out)``. If it is large, threads share the first axis."""
    if out.size < 2 * SHARE:
        function(*args, out=out)
        return
    jobs = []
    for rows in shares(len(out), out.size // SHARE):
        # An argument that is broadcast along the first axis goes whole to every thread.
        parts = [x[rows] if _spans_first_axis(x, out) else x for x in args]
        jobs.append(partial(function, *parts, out=out[rows]))
    run_all(jobs)


def _spans_first_axis(x: np.ndarray | np.generic, out: np.ndarray) -> TypeGuard[np.ndarray]:
    """True if an operand has entries of its own along the first axis of ``out``, and is not broadcast.

    Only such an operand is cut into each thread's rows; any other goes whole to every thread.
    """
    return x.ndim == out.ndim and np.shape(x)[0] > 1


class _Lock(Protocol):
    """A lock of any kind, reentrant or not."""

    def acquire(self) -> object: ...

    def release(self) -> None: ...


FORK_LOCKS: list[_Lock] = []
"""Locks that are held during a fork, so that no child inherits what they guard in the middle of a change."""

_fork_gate = threading.Lock()  # A fork holds it, so that no new BLAS call begins.
_blas_call_ended = threading.Condition(threading.Lock())  # It also guards _blas_calls.
_blas_calls = 0  # The number of threads that are inside between_forks.
_in_blas_call = ContextVar("in a call of BLAS", default=False)


@contextmanager
def between_forks() -> Iterator[None]:
    """Makes any ``fork`` in another thread wait until this block has ended.

    OpenBLAS stops its threads at a fork, which hangs a call that is under way. This also serves as a
    decorator: ``between_forks()(np.linalg.solve)``.
    """
    global _blas_calls
    if _in_blas_call.get():
        # A waiting fork holds the gate until the outer block ends, so a nested block must not wait there.
        yield
        return
    with _fork_gate, _blas_call_ended:
        _blas_calls += 1
    try:
        _in_blas_call.set(True)
        yield
    finally:
        _in_blas_call.set(False)
        with _blas_call_ended:
            _blas_calls -= 1
            _blas_call_ended.notify()


def _before_fork() -> None:
    """Keeps new BLAS calls out, waits for those of other threads to end, and takes the ``FORK_LOCKS``."""
    _fork_gate.acquire()
    _blas_call_ended.acquire()
    own_calls = 1 if _in_blas_call.get() else 0
    _blas_call_ended.wait_for(lambda: _blas_calls <= own_calls)
    for lock in FORK_LOCKS:  # These come last, since a thread that was waited for may have needed one.
        lock.acquire()


def _after_fork() -> None:
    """Releases what ``_before_fork`` took, in the parent and in the child."""
    for lock in FORK_LOCKS:
        lock.release()
    _blas_call_ended.release()
    _fork_gate.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
    os.register_at_fork(after_in_child=_idle_workers.clear)  # A child has none of its parent's threads.


@cache
def _blas_libraries() -> list[LibController]:
    """Finds the loaded BLAS libraries, once, since the search is slow."""
    return ThreadpoolController().select(user_api="blas").lib_controllers


def find_blas_again() -> None:
    """Makes ``serial_blas`` cover the BLAS libraries that have been loaded since it last looked."""
    _blas_libraries.cache_clear()


_serial_lock = threading.Lock()  # It guards the next two.
_serial_users = 0  # The number of serial_blas blocks that are running.
_saved_thread_counts: list[tuple[LibController, int]] = []  # The settings from before the first of them.


@contextmanager
def serial_blas() -> Iterator[None]:
    """Limits BLAS to its caller's thread during this block.

    BLAS's workers keep spinning after a product, and would slow the kernel that runs next. The setting is
    global, so the first block to begin changes it, and the last one to end restores it.
    """
    global _serial_users
    with between_forks():
        with _serial_lock:
            if _serial_users == 0:
                _saved_thread_counts[:] = [
                    (library, library.get_num_threads()) for library in _blas_libraries()
                ]
                for library, _ in _saved_thread_counts:
                    library.set_num_threads(1)
            _serial_users += 1
        try:
            yield
        finally:
            with _serial_lock:
                _serial_users -= 1
                if _serial_users == 0:
                    for library, count in _saved_thread_counts:
                        library.set_num_threads(count)
