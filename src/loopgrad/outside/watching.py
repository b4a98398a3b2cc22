"""Seeing, through Python's profiling hook, which code runs while a function is traced."""

import gc
import importlib
import math
import sys
import threading
from collections.abc import Callable, Iterable
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

import numpy as np

from loopgrad import pytree
from loopgrad.graph.source import tracing_error
from loopgrad.graph.tracer import Tracer
from loopgrad.outside.paths import ATTRIBUTE
from loopgrad.outside.reach import APPENDED, TRUSTED, Reach, is_standard, package
from loopgrad.outside.reads import GENERATORS, Read, is_a, is_generator

_IGNORED, _MUTED, _STANDARD, _WATCHED, _ELSEWHERE = range(5)
# What these do, and all that they call, is no part of a function's result.
_MUTED_MODULES = (
    *("importlib.", "_frozen_importlib", "logging.", "warnings.", "_py_warnings.", "traceback.", "bdb."),
    *("pdb.", "debugpy.", "_pydev", "pydevd", "ipykernel.", "IPython.", "_pytest.", "tqdm.", "rich."),
    *("loguru.", "loopgrad.compiler.", "loopgrad.runtime.threads.", "loopgrad.outside.", "threadpoolctl."),
)
_THREAD_POOLS = ("threading", "concurrent.futures", "multiprocessing.pool", "multiprocessing.dummy")
_OUTPUT = frozenset({"print", "breakpoint"})
_ENTROPY = frozenset({"urandom", "getrandom"})
_CLOCKS = frozenset(
    {"time", "time_ns", "perf_counter", "perf_counter_ns", "monotonic", "now", "process_time"}
)


class _Thread(threading.local):
    watches: tuple["Watch", ...] = ()


_thread = _Thread()


def current() -> "Watch | None":
    """The innermost watch that is running in this thread."""
    return _thread.watches[-1] if _thread.watches else None


class Watch:
    """One run of a function, and what it could reach from ``roots``, which come with their names."""

    def __init__(self, roots: Iterable[tuple[Any, str]], most_entries: float = math.inf) -> None:
        self.reach = Reach(most_entries)
        self.drawn: str | None = None
        """Where randomness came from that no object's state shows."""
        self.doubtful = False
        """Whether something was used that only a second run can show to be harmless, such as a clock."""
        self._roots = list(roots)
        self._resumed: list[Read] = []
        self._error: Exception | None = None

    def run(self, f: Callable[[], Any]) -> Any:
        """``f()``, which calls the function."""
        for x, name in self._roots:
            self.reach.follow(self.reach.root(x, name))
        outer = _thread.watches
        _thread.watches = (*outer, self)
        try:
            result = f() if outer else _Hook().run(f)
        finally:
            _thread.watches = outer
        if self._error is not None:
            raise self._error
        if self.doubtful and any(map(_makes_generators, self.reach.first.values())):
            self.drawn = "a generator that a clock may have seeded"
        self.doubtful |= not self.reach.absent.isdisjoint(sys.modules)
        return result

    def knows(self, x: Any) -> bool:
        """Whether ``x`` was there before the function ran."""
        return id(x) in self.reach.first

    def note(self, x: Any, attribute: str) -> None:
        """Count an attribute as read, for our own code, which is not watched."""
        for watch in _thread.watches:
            if watch.knows(x):
                watch.reach.follow(watch.reach.first[id(x)], ((ATTRIBUTE, attribute),))

    def changes(self) -> list[Read]:
        return self._resumed + [read for read in self.reach.reads if not read.holds()]

    def is_log(self, change: Read) -> bool:
        """Whether this change added to a list that the function never reads."""
        alone = sum(read.holder is change.holder for read in self.reach.reads) == 1
        return change.expression == APPENDED and alone

    def refuse(self, changes: list[Read], subject: str, advice: str) -> Exception:
        """The error for a function that does not do the same each time."""
        holders = [read.holder for read in changes if read.holder and read.derived]
        drawn = self.drawn or next((x.name for x in holders if is_generator(x.value)), None)
        if drawn:
            what = f"draws random numbers (from {drawn})"
        elif changes:
            what = f"changes something outside itself ({min((read.name for read in changes), key=len)})"
        else:
            what = "draws random numbers, reads a clock or changes something outside itself"
        return tracing_error(f"{subject} {what}, but {advice}")

    def _hand_over(self) -> None:
        """Before code that may have another thread call something, which the hook would not see."""
        try:
            self.reach.enter_all()
        except Exception as error:
            self._error = self._error or error

    def _call(self, frame: FrameType) -> None:
        reach, code = self.reach, frame.f_code
        try:
            if id(frame) in reach.generators:
                self._resumed.append(reach.generators[id(frame)])
            reach.enter(code, frame.f_globals)
            reach.call(code, frame.f_locals)
        except Exception as error:  # raised from the hook, it would end the watch, and might be caught
            self._error = self._error or error


def _makes_generators(read: Read) -> bool:
    x = read.value
    return x is np.random.default_rng or (is_a(x, type) and issubclass(x, GENERATORS))


def is_leak(change: Read) -> bool:
    """Whether this change only stored traced values, which refuse to be used afterwards."""
    stored = [] if change.derived else pytree.leaves(change.now())
    return bool(stored) and all(type(x) is Tracer for x in stored)


@lru_cache(None)
def _kind_of(module: str, standard: bool) -> int:
    if f"{module}.".startswith(_MUTED_MODULES):
        return _MUTED
    if standard and module.startswith(_THREAD_POOLS):
        return _ELSEWHERE
    return _IGNORED if package(module) in TRUSTED else _STANDARD if standard else _WATCHED


def _under(hook: Any, f: Callable[[], Any]) -> Any:
    sys.setprofile(hook)  # Python 3.11 heeds a hook again only when it is set anew
    return f()


class _Hook:
    """Tells the watches of this thread what runs, and passes each event on to a profiler that was there."""

    def __init__(self) -> None:
        self.previous: Any = sys.getprofile()
        self.kinds: dict[int, int] = {}
        self.codes: list[CodeType] = []  # kept alive, so that no id is used twice
        self.muted_by: FrameType | None = None
        self.until: tuple[str, ...] = ()

    def run(self, f: Callable[[], Any]) -> Any:
        hook, tracer, collecting = self._hook(), sys.gettrace(), gc.isenabled()
        gc.disable()  # a collection runs callbacks and finalizers that are not the function's
        sys.setprofile(hook)
        try:
            if self._is_heard():
                result = f()
            else:  # at a debugger's prompt, Python holds every hook back
                sys.settrace(None)
                try:
                    result = sys.call_tracing(_under, (hook, f))
                finally:
                    sys.settrace(tracer)
            if sys.getprofile() is not hook:
                raise tracing_error("a profiler cannot be started inside a traced function; start it outside")
            return result
        finally:
            if collecting:
                gc.enable()
            if sys.getprofile() in (hook, None):
                if callable(self.previous) or not hasattr(self.previous, "enable"):
                    sys.setprofile(self.previous if callable(self.previous) else None)
                else:  # cProfile, before Python 3.12
                    self.previous.enable()

    def _is_heard(self) -> bool:
        return bool(self.kinds)

    def _kind(self, frame: FrameType) -> int:
        code = frame.f_code
        if id(code) not in self.kinds:
            self.codes.append(code)
            self.kinds[id(code)] = _kind_of(str(frame.f_globals.get("__name__")), is_standard(code))
        return self.kinds[id(code)]

    def _hook(self) -> Callable[[FrameType, str, Any], None]:
        previous, known = self.previous if callable(self.previous) else None, self.kinds.get

        def hook(frame: FrameType, event: str, arg: Any) -> None:
            if previous is not None:
                previous(frame, event, arg)
            if self.muted_by is not None:
                if self.muted_by is frame and event in self.until:
                    self.muted_by = None
            elif (event == "call" or event == "c_call") and known(id(frame.f_code)) != _IGNORED:
                self._called(frame) if event == "call" else self._called_builtin(frame, arg)

        return hook

    def _called(self, frame: FrameType) -> None:
        kind = self._kind(frame)
        if kind == _MUTED:
            if frame.f_code not in (Watch.run.__code__, _under.__code__):
                self.muted_by, self.until = frame, ("return",)
            for watch in _thread.watches if frame.f_code is importlib.import_module.__code__ else ():
                watch.reach.imports(frame.f_locals["name"], frame.f_locals["package"])
        elif kind == _ELSEWHERE and frame.f_back and self._serves_user(frame.f_back):
            for watch in _thread.watches:
                watch._hand_over()
        elif kind == _WATCHED or (kind == _STANDARD and self._serves_user(frame)):
            for watch in _thread.watches:
                watch._call(frame)
        if kind == _STANDARD and frame.f_code.co_qualname == "Random.seed" and frame.f_locals["a"] is None:
            self._drawn("a generator with no seed")

    def _serves_user(self, frame: FrameType) -> bool:
        while self._kind(frame) == _STANDARD and frame.f_back is not None:
            frame = frame.f_back
        return self._kind(frame) == _WATCHED

    def _called_builtin(self, frame: FrameType, function: Any) -> None:
        name, module = function.__name__, package(getattr(function, "__module__", None))
        if name in _OUTPUT and module == "builtins":
            self.muted_by, self.until = frame, ("c_return", "c_exception")
        elif name in _ENTROPY:
            self._drawn("a generator with no seed")
        elif name in _CLOCKS:
            for watch in _thread.watches:
                watch.doubtful = True
        elif module == "torch" or type(function.__self__).__module__.startswith("torch"):
            for watch in _thread.watches:
                watch.reach.follow(watch.reach.root(sys.modules["torch"].default_generator, "PyTorch"))

    def _drawn(self, source: str) -> None:
        for watch in _thread.watches:
            watch.drawn = source
