"""A ``Watch``: one run of a function, with all that it could read and all that it changed.

It joins the profiling hook (``hook``) to the record of reads (``reach``). Watches can be nested, as when a
jitted function holds a scan; the one hook of the thread then tells each of them.
"""

import gc
import inspect
import io
import logging
import sys
import threading
from collections.abc import Callable, Iterable
from types import CodeType, FrameType, ModuleType
from typing import Any, NamedTuple, TypeVar

import numpy as np

from loopgrad.outside import trust
from loopgrad.outside.hidden_state import is_random_generator
from loopgrad.outside.hook import Hook, Role
from loopgrad.outside.paths import LENT, Step, Via
from loopgrad.outside.reach import Reach
from loopgrad.outside.reads import Kind, Look, Read
from loopgrad.outside.trust import is_a, package

Result = TypeVar("Result")
_UNSEEDED = "a generator with no seed"
_LOG_LEVELS = {
    **{name: getattr(logging, name.upper()) for name in ("debug", "info", "warning", "error", "critical")},
    "exception": logging.ERROR,
}
_LOGGING_QUERIES = ("getLogger", "getChild", "isEnabledFor")


class Root(NamedTuple):
    """An object that a watched run starts from."""

    value: object
    name: str
    is_argument: bool = False
    """Whether it is passed straight to a Python function, whose paths then say what is read of it."""


class Watch:
    """Watches one run of a function.

    Args:
        roots: The objects that the run starts from: the function and its arguments.
        reach: The record of reads to fill. A subclass of ``Reach`` can follow another framework's objects.
    """

    def __init__(self, roots: Iterable[Root], reach: Reach | None = None) -> None:
        self.reach = reach or Reach()
        self.drawn: str | None = None
        """Where random numbers came from, if no outside object's state shows the draw."""
        self._roots = list(roots)
        self._resumed: list[Read] = []
        self._maybe_reseeded: list[np.random.MT19937] = []
        self._error: Exception | None = None

    @property
    def blind_spot(self) -> str | None:
        """The first thing that the run did which we could not follow, in words that can follow "it"."""
        return self.reach.blind_spot

    @property
    def imported_something(self) -> bool:
        """Whether the run imported a module for the first time, so that its reads there were not seen."""
        return not self.reach.absent.isdisjoint(sys.modules)

    def run(self, f: Callable[[], Result]) -> Result:
        """``f()``, which calls the function that is to be watched."""
        self._start()
        outer = _thread.watches
        _thread.watches = (*outer, self)
        try:
            if not outer:
                result = Hook(_Watches(), Watch.run.__code__).run(f, self._go_unheard)
            else:
                if outer[0].blind_spot == _UNHEARD:
                    self._go_unheard()
                result = f()
        finally:
            _thread.watches = outer
        if self._error is not None:
            raise self._error
        if any(generator.seed_seq is not None for generator in self._maybe_reseeded):
            self.drawn = _UNSEEDED
        return result

    def _start(self) -> None:
        """Reads the function and its arguments before the run, so that their first values are on record."""
        for x, name, is_argument in self._roots:
            self.reach.add(self.reach.root(x, name), LENT if is_argument else ())
        self.reach.work()

    def _go_unheard(self) -> None:
        """Copes without the hook, as at a debugger's prompt: all code in reach is taken to run.

        That is also a blind spot, so the trace will not be reused.
        """
        self.reach.blind_spot = _UNHEARD
        self.reach.enter_all()

    def knows(self, x: object) -> bool:
        """Whether ``x`` is an outside object that the run has reached."""
        return id(x) in self.reach.first

    def note(self, x: object, attribute: str) -> None:
        """Counts ``x.attribute`` as read in every running watch, so that a change to it causes a new trace.

        The hook ignores loopgrad's own code, so that code must report such reads itself, as an optimizer
        does.
        """
        for watch in _thread.watches:
            if watch.knows(x):
                watch.reach.add(watch.reach.first[id(x)], (Step(Via.ATTRIBUTE, attribute),))
                watch.reach.work()

    def changes(self) -> list[Read]:
        """The reads that give something else now than before the run: its side effects."""
        changed = [read for read in self.reach.reads if not read.is_unchanged()]
        if self.blind_spot is not None:
            changed = [read for read in changed if not self._is_bookkeeping(read)]
        return self._resumed + changed

    def _is_bookkeeping(self, change: Read) -> bool:
        """Whether a change lies in a library's own state, such as a thread pool's count of its threads.

        Such a change is not the user's side effect, and so is no reason to refuse the function.
        """
        holder = change.holder
        if holder is not None and is_random_generator(holder.value):
            return False
        while holder is not None:
            x = holder.value
            if type(x).__module__.startswith(trust.THREAD_POOLS):
                return True
            if is_a(x, type | ModuleType):
                module = str(x.__module__ if is_a(x, type) else x.__name__)
                if self.reach.is_foreign(module) or (trust.is_standard(module) and not trust.is_pure(module)):
                    return True
            holder = holder.holder
        return False

    def _function_called(self, frame: FrameType) -> bool:
        """Records all that a function can reach, just before it runs. Returns whether its code is followed.

        Resuming a generator from outside counts as a side effect.
        """
        reach = self.reach
        if id(frame) in reach.generators:
            self._resumed.append(reach.generators[id(frame)])
        was_blind = reach.blind_spot is not None
        is_followed = reach.enter(frame.f_code, frame.f_globals, frame.f_locals)
        if reach.blind_spot is not None and not was_blind:
            self._name_the_users_call(frame)
        return is_followed

    def _name_the_users_call(self, frame: FrameType) -> None:
        """Reword a blind spot deep inside a library, so that it starts with what the user's code called."""
        called = None
        caller: FrameType | None = frame
        while caller is not None and package(caller.f_globals.get("__name__")) != self.reach.home:
            if not trust.is_trusted(caller.f_globals.get("__name__")):
                called = caller
            caller = caller.f_back
        if called is None or caller is None:
            return
        what = package(called.f_globals.get("__name__"))
        if "<" not in called.f_code.co_qualname:  # as it is for a decorator's wrapper, which says nothing
            what += f"'s {called.f_code.co_qualname}"
        receiver = _first_argument(called)
        if self.knows(receiver):
            what += f" on {self.reach.first[id(receiver)].name}"
        self.reach.blind_spot = f"calls {what}, which {self.reach.blind_spot}"


def _first_argument(frame: FrameType) -> object:
    """The first positional argument of a running call, which for a method is its object.

    A warning uses it to say on which of the user's objects a library's method was called.
    """
    names, rest, _, values = inspect.getargvalues(frame)
    if frame.f_code.co_argcount:
        return values.get(names[0])
    arguments = values.get(rest) if rest else None
    return arguments[0] if type(arguments) is tuple and arguments else None


_UNHEARD = "is traced at a debugger's prompt, where Python does not tell which code runs"


class _Thread(threading.local):
    watches: tuple[Watch, ...] = ()


_thread = _Thread()


def current() -> Watch | None:
    """The innermost watch that is running in this thread."""
    return _thread.watches[-1] if _thread.watches else None


class _Watches:
    """The hook's listener, which passes each event on to every watch that is running in this thread."""

    def _each(self, action: Callable[[Watch], object]) -> bool:
        """Do ``action`` for each watch, and return whether it gave a true value for any."""
        answer = False
        for watch in _thread.watches:
            try:
                answer |= bool(action(watch))
                watch.reach.work()
            except Exception as error:  # raised from the hook, it would end the watch, and might be caught
                watch._error = watch._error or error
        return answer

    def role_of(self, module: str, function: str) -> Role | None:
        """The role that the outermost watch, which started the hook, gives to a framework's function."""
        return _thread.watches[0].reach.role_of(module, function)

    def expects(self, code: CodeType, as_method: bool) -> bool:
        """Whether any watch has found a way to this code from the user's, so that its call must be heard.

        Functions always count; with ``as_method``, so do the methods of the classes in reach.
        """
        if as_method:
            return any(watch.reach.accounts_for(code) for watch in _thread.watches)
        return any(watch.reach.leads_to(code) for watch in _thread.watches)

    def function_called(self, frame: FrameType) -> bool:
        """Has each watch read what this call can reach. Returns whether any follows its code."""
        return self._each(lambda watch: watch._function_called(frame))

    def builtin_called(self, function: Any) -> None:
        """Records a blind spot if the user's code calls a compiled function that is not known to be pure."""
        if is_a(getattr(function, "__self__", None), io.IOBase):
            self._each(lambda watch: watch.reach.output_made())
        if not all(watch.reach.is_harmless_call(function) for watch in _thread.watches):
            what = f"calls {function.__qualname__}, which may depend on more than its arguments"
            self._each(lambda watch: watch.reach.cannot_follow(what, trust.home_of(function)))

    def output_called(self, frame: FrameType | None) -> None:
        """Tells each watch if this call puts something out. A logger's level is read like any value."""
        if frame is not None:
            module, name, values = str(frame.f_globals.get("__name__")), frame.f_code.co_name, frame.f_locals
            if trust.is_silent(module) or (module == "logging" and name in _LOGGING_QUERIES):
                return
            if module == "logging" and (name in _LOG_LEVELS or name == "log"):
                logger, level = values.get("self", logging.root), _LOG_LEVELS.get(name, values.get("level"))
                if type(logger) in (logging.Logger, logging.RootLogger) and type(level) is int:
                    self._read_level(logger, level)
                    if not logger.isEnabledFor(level):
                        return
        self._each(lambda watch: watch.reach.output_made(frame and frame.f_back))

    def _read_level(self, logger: logging.Logger, level: int) -> None:
        """Has the guards ask again whether a logger takes messages of this level."""
        asked = Look(Kind.STATE, "{0}.isEnabledFor({1})", level)
        self._each(lambda watch: watch.reach.take(watch.reach.root(logger, logger.name), asked))

    def output_returned(self, frame: FrameType, value: Any) -> None:
        """Accounts for a ``value`` that logging, printing or importing code hands to the user's code.

        Such code is not followed, so what it returns is a blind spot. The exceptions are a logger's
        ``isEnabledFor``, a module and a logger, which can be watched like any other read.
        """
        name = frame.f_code.co_qualname
        if name == "ModuleSpec.parent":  # a relative import asks for its package's name
            return
        if frame.f_code is logging.Logger.isEnabledFor.__code__:  # so common that the guards ask it again
            self._read_level(frame.f_locals["self"], frame.f_locals["level"])
        elif is_a(value, ModuleType):
            self._each(lambda watch: watch.reach.imports(value.__name__, None))
        elif is_a(value, logging.Logger):  # the same one for the same name, so it is an ordinary object
            self._each(lambda watch: watch.reach.add(watch.reach.root(value, f"the logger {value.name!r}")))
        else:
            self._each(lambda watch: watch.reach.cannot_follow(f"uses what {name} returns"))

    def world_reached(self, name: str) -> None:
        """Records a blind spot for a function of NumPy or ours, such as ``np.load``, that is not pure."""
        self._each(lambda watch: watch.reach.cannot_follow(f"calls {name}, which uses a file or a setting"))

    def work_handed_over(self) -> None:
        """Takes all code in reach to run, since another thread may run it where the hook cannot hear."""

        def assume_everything_runs(watch: Watch) -> None:
            if watch.blind_spot is not None:  # as it is by the time that a thread can start
                watch.reach.enter_all()

        self._each(assume_everything_runs)

    def entropy_drawn(self) -> None:
        """Notes that the system was asked for random bits, so that a trace would freeze one random draw.

        A ``RandomState`` under construction may yet be given a seed, so it is judged after the run.
        """
        generator = _legacy_generator_being_made()
        for watch in _thread.watches:
            if generator is None:
                watch.drawn = _UNSEEDED
            else:
                watch._maybe_reseeded.append(generator)


def _legacy_generator_being_made() -> np.random.MT19937 | None:
    """The bit generator of a ``RandomState`` whose constructor is running, if there is one.

    ``RandomState(0)`` seeds itself from the operating system first and from 0 afterwards, so whether those
    random bits matter shows only later. The constructor is compiled and has no frame to look into, but the
    garbage collector, which is paused, still lists its generator among the newest objects.
    """
    for x in gc.get_objects(generation=0):
        if type(x) is np.random.MT19937 and not x.state["state"]["key"].any():
            return x
    return None
