"""The worker threads, keeping BLAS's own threads out of their way, and forking safely beside both."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import cache, partial
from numbers import Integral
from queue import SimpleQueue
from typing import Any

from threadpoolctl import ThreadpoolController

from loopgrad.runtime import machine

MOST_THREADS = 1024
SHARE = 1 << 17  # the fewest array elements that are worth waking a thread for
_chosen: int | None = None


def set_threads(n: int | None) -> None:
    """Use ``n`` threads from now on. ``None`` goes back to ``LOOPGRAD_THREADS`` or the usable cores."""
    global _chosen
    _chosen = None if n is None else _checked(n, "set_threads")


def get_threads() -> int:
    """The most threads that a scan will use."""
    if _chosen is not None:
        return _chosen
    if text := os.environ.get("LOOPGRAD_THREADS", "").strip():
        return _checked(int(text) if text.isdecimal() else text, "LOOPGRAD_THREADS")
    return min(machine.cores(), MOST_THREADS)


def _checked(n: Any, source: str) -> int:
    if not isinstance(n, Integral) or not 1 <= int(n) <= MOST_THREADS:
        raise ValueError(f"{source} takes a whole number of threads from 1 to {MOST_THREADS}, not {n!r}")
    return int(n)


class _Worker:
    """A thread that runs one job at a time. An executor's futures would cost a fifth of a small scan."""

    def __init__(self) -> None:
        self.jobs: SimpleQueue[tuple[Callable[[], Any], SimpleQueue[BaseException | None]]] = SimpleQueue()
        threading.Thread(target=self._serve, name="loopgrad", daemon=True).start()

    def _serve(self) -> None:
        while True:
            job, done = self.jobs.get()
            failure = None
            try:
                job()
            except BaseException as error:
                failure = error
            del job  # it holds buffers that belong back in the pool
            _idle.append(self)
            done.put(failure)


_idle: list[_Worker] = []


def run_all(jobs: Sequence[Callable[[], Any]], cancel: Callable[[], None] = lambda: None) -> None:
    """Run the jobs at once, the first on this thread. On an error or Ctrl-C, ``cancel`` tells the rest.

    Each job must itself keep alive the memory that it writes, since it may outlast an interrupted call.
    """
    if len(jobs) == 1:
        jobs[0]()
        return
    done: SimpleQueue[BaseException | None] = SimpleQueue()
    try:
        for job in jobs[1:]:
            try:
                worker = _idle.pop()
            except IndexError:
                worker = _Worker()
            worker.jobs.put((partial(copy_context().run, job), done))  # which holds NumPy's error settings
        jobs[0]()
        for _ in jobs[1:]:
            if failure := done.get():
                raise failure
    except BaseException:
        cancel()
        raise


def shares(length: int, work: int) -> list[slice]:
    """``range(length)`` cut evenly, in as many parts as there are threads and units of ``work``."""
    if work < 2:
        return [slice(0, length)]
    count = max(1, min(get_threads(), work, length))
    return [slice(length * i // count, length * (i + 1) // count) for i in range(count)]


def apply(function: Callable[..., Any], *args: Any, out: Any) -> None:
    """An elementwise ``function(*args, out=out)``, over several threads if it is large."""
    if out.size < 2 * SHARE:
        function(*args, out=out)
        return
    parts = shares(len(out), out.size // SHARE)
    cut = [len(parts) > 1 and x.ndim == out.ndim and len(x) > 1 for x in args]
    run_all([partial(function, *[x[p] if c else x for x, c in zip(args, cut)], out=out[p]) for p in parts])


@cache
def _blas_libraries() -> list[Any]:
    return ThreadpoolController().select(user_api="blas").lib_controllers


_turnstile = threading.Lock()  # a fork holds it, so that no new call of BLAS begins
_idle_blas = threading.Condition(threading.Lock())
_calls = 0
_calling = ContextVar("in a call of BLAS", default=False)

FORK_LOCKS: list[Any] = []
"""Locks that a fork holds, so that no child inherits what they guard in mid-change."""


@contextmanager
def between_forks() -> Iterator[None]:
    """Hold back any fork. OpenBLAS stops its threads at one, which hangs a call that is under way.

    Also a decorator: ``between_forks()(np.linalg.solve)``.
    """
    global _calls
    if _calling.get():  # the waiting fork would never let an inner call through
        yield
        return
    with _turnstile, _idle_blas:
        _calls += 1
    try:
        _calling.set(True)
        yield
    finally:
        _calling.set(False)
        with _idle_blas:
            _calls -= 1
            _idle_blas.notify()


_blas_lock = threading.Lock()
_blas_users = 0
_blas_threads: list[int] = []


@contextmanager
def serial_blas() -> Iterator[None]:
    """Keep BLAS on its caller's thread: its workers spin after a product and would slow the next kernel."""
    global _blas_users
    with between_forks():
        with _blas_lock:
            if _blas_users == 0:
                _blas_threads[:] = [library.get_num_threads() for library in _blas_libraries()]
                for library in _blas_libraries():
                    library.set_num_threads(1)
            _blas_users += 1
        try:
            yield
        finally:
            with _blas_lock:
                _blas_users -= 1
                if _blas_users == 0:
                    for library, count in zip(_blas_libraries(), _blas_threads):
                        library.set_num_threads(count)


def _before_fork() -> None:
    _turnstile.acquire()
    _idle_blas.acquire()
    _idle_blas.wait_for(lambda: _calls <= _calling.get())
    for lock in FORK_LOCKS:  # last, since a thread that was waited for may have needed one
        lock.acquire()


def _after_fork() -> None:
    for lock in FORK_LOCKS:
        lock.release()
    _idle_blas.release()
    _turnstile.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
    os.register_at_fork(after_in_child=_idle.clear)
