"""Reports which code runs while a function is traced, through Python's profiling hook.

The hook hears every call of a Python function, and every call that Python code makes to a built-in one.
It drops those of loopgrad and NumPy, and tells a ``Listener`` of the rest.
"""

import gc
import sys
from collections.abc import Callable
from enum import Enum, auto
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any, NamedTuple, Protocol, TypeVar

from loopgrad.graph.source import tracing_error
from loopgrad.outside import trust

Result = TypeVar("Result")
_OUTPUT_FUNCTIONS = (print, breakpoint)
_ENTROPY_SOURCES = ("urandom", "getrandom")


class Role(Enum):
    """What a piece of code is to the watcher."""

    TRUSTED = auto()  # NumPy's or ours: ignored, though the user's code that it calls is not
    IMPURE = auto()  # the same, but a blind spot if the user's code calls it, as np.load
    MACHINERY = auto()  # our compiler: ignored with all that it calls, unless the user passed that in
    OUTPUT = auto()  # logging and the like: the same, but a blind spot if it returns a value
    STANDARD = auto()  # the standard library's: heard if it works for the user's code
    USER = auto()  # everything else, third-party packages included


class Listener(Protocol):
    """Whoever is told what the hook hears."""

    def role_of(self, module: str, function: str) -> Role | None:
        """The role of a function, if the listener has allow-lists of its own that cover it."""

    def expects(self, code: CodeType, as_method: bool) -> bool:
        """Whether the user's code leads to a function (or, if ``as_method``, a method) with this code."""

    def function_called(self, frame: FrameType) -> bool:
        """A Python function is about to run. Returns whether its calls of built-in ones must be told."""

    def builtin_called(self, function: Any) -> None:
        """The user's code is about to call a compiled function."""

    def output_called(self, frame: FrameType | None) -> None:
        """The user's code calls a function for logging, printing or importing. ``print`` has no frame."""

    def output_returned(self, frame: FrameType, value: object) -> None:
        """A function for logging, printing or importing has handed ``value`` back to the user's code."""

    def world_reached(self, name: str) -> None:
        """The user's code calls one of the functions of NumPy or loopgrad that use files or settings."""

    def work_handed_over(self) -> None:
        """Another thread may be about to run the user's code, which the hook will not hear."""

    def entropy_drawn(self) -> None:
        """The operating system is asked for random bits."""


class _Silence(NamedTuple):
    """A stretch in which calls are ignored. It ends when ``frame`` has the event ``until``."""

    frame: FrameType
    until: str


@lru_cache(1 << 14)
def _role_of(module: str, function: str) -> Role:
    """Classifies a function by its module and name, which decides whether the hook reports its calls."""
    if trust.is_trusted(module) and trust.reaches_the_world(module, function):
        return Role.IMPURE
    if trust.is_own_machinery(module) or function == "__del__":  # a finalizer is no part of any result
        return Role.MACHINERY
    if trust.is_trusted(module):
        return Role.TRUSTED
    if module.startswith("namedtuple_"):  # the __new__ that collections.namedtuple writes
        return Role.TRUSTED
    if trust.is_output(module):
        return Role.OUTPUT
    return Role.STANDARD if trust.is_standard(module) else Role.USER


class Hook:
    """The profiling hook of one thread. A profiler that was already there goes on hearing every event."""

    def __init__(self, listener: Listener, entry: CodeType) -> None:
        """``entry`` is the code of ours by which a further watch starts inside this one."""
        self._listener = listener
        self._previous: Any = sys.getprofile()
        self._roles: dict[int, Role] = {id(entry): Role.TRUSTED}  # by the id of the code
        self._alive: list[CodeType] = []  # so that no id is used twice
        self._checked: set[int] = set()  # the code whose calls of built-in functions are told
        self._muted: list[_Silence] = []  # one at most; a list, so that the hook can test it quickly

    def run(self, f: Callable[[], Result], if_unheard: Callable[[], None]) -> Result:
        """``f()`` under the hook. ``if_unheard`` is called first where Python calls no hook, as in pdb."""
        hook, was_collecting = self._as_function(), gc.isenabled()
        try:
            gc.disable()  # a collection runs callbacks and finalizers that are not the function's
            sys.setprofile(hook)
            if not self._is_heard():
                if_unheard()
            result = f()
            if sys.getprofile() is not hook:
                raise tracing_error("a profiler cannot be started inside a traced function; start it outside")
            return result
        finally:
            if sys.getprofile() in (hook, None):
                self._restore_previous()
            if was_collecting:
                gc.enable()

    def _is_heard(self) -> bool:
        """Whether Python is really calling the hook, which it does not at a debugger's prompt."""
        return bool(self._alive)  # the call of this very method has been heard, if any is

    def _restore_previous(self) -> None:
        """Puts back the profiler that was running before the hook, or none if there was none."""
        if hasattr(self._previous, "enable") and not callable(self._previous):  # cProfile, before Python 3.12
            self._previous.enable()
        else:
            sys.setprofile(self._previous if callable(self._previous) else None)

    def _as_function(self) -> Callable[[FrameType, str, Any], None]:
        """The function for ``sys.setprofile``. It hands each event to any earlier profiler, then to us."""
        # This runs for every call in the trace, so it does as little as it can for trusted code.
        previous = self._previous if callable(self._previous) else None
        role_of, muted, trusted, user = self._roles.get, self._muted, Role.TRUSTED, Role.USER

        def hook(frame: FrameType, event: str, arg: Any) -> None:
            if previous is not None:
                previous(frame, event, arg)
            if muted:
                if frame is muted[0].frame or (event == "call" and role_of(id(frame.f_code), user) is user):
                    self._while_muted(frame, event, arg)
            elif event == "call":
                if role_of(id(frame.f_code)) is not trusted:
                    self._on_call(frame)
            elif event == "c_call" and role_of(id(frame.f_code)) is not trusted:
                self._on_builtin_call(frame, arg)

        return hook

    def _role(self, frame: FrameType) -> Role:
        """Whose code this frame runs (the user's, trusted, the standard library's...), cached by its code."""
        code = frame.f_code
        if id(code) not in self._roles:
            self._alive.append(code)
            names = str(frame.f_globals.get("__name__")), code.co_name
            self._roles[id(code)] = self._listener.role_of(*names) or _role_of(*names)
        return self._roles[id(code)]

    def _serves_user(self, frame: FrameType | None) -> bool:
        """Whether this frame is the user's, or one of the standard library's that works for such a frame."""
        while frame is not None and self._role(frame) is Role.STANDARD:
            frame = frame.f_back
        return frame is not None and self._role(frame) is Role.USER

    def _on_call(self, frame: FrameType) -> None:
        """Handles the call of a Python function by its role: mutes the hook during it, or tells the listener.

        The standard library is reported only where it works for the user's code.
        """
        role, code, listener = self._role(frame), frame.f_code, self._listener
        if role in (Role.MACHINERY, Role.OUTPUT):
            self._muted.append(_Silence(frame, "return"))
            if role is Role.OUTPUT and self._serves_user(frame.f_back):
                listener.output_called(frame)
        elif role is Role.IMPURE and self._serves_user(frame.f_back):
            listener.world_reached(code.co_qualname)
        elif role is Role.USER:
            self._tell(frame)
        elif role is Role.STANDARD:
            if code.co_qualname == "Random.seed" and frame.f_locals.get("a", 0) is None:
                listener.entropy_drawn()
            if self._serves_user(frame) or listener.expects(code, as_method=True):
                self._tell(frame)
                if str(frame.f_globals.get("__name__")).startswith(trust.THREAD_POOLS):
                    listener.work_handed_over()

    def _tell(self, frame: FrameType) -> None:
        """Reports a call. If the listener follows that code, its built-in calls will be reported too."""
        if self._listener.function_called(frame):
            self._checked.add(id(frame.f_code))

    def _on_builtin_call(self, frame: FrameType, function: Any) -> None:
        """Handles a compiled function's call: a draw of entropy, a ``print`` to mute, or one to check."""
        if function.__name__ in _ENTROPY_SOURCES:
            self._listener.entropy_drawn()
        elif any(function is output for output in _OUTPUT_FUNCTIONS):
            self._muted.append(_Silence(frame, "c_return"))
            self._listener.output_called(None)
        elif id(frame.f_code) in self._checked:
            self._listener.builtin_called(function)

    def _while_muted(self, frame: FrameType, event: str, arg: Any) -> None:
        """Handles an event inside ignored code, such as our compiler or a logger, until that returns.

        A value that output code hands to the user's code is reported, as is a call back into the user's code.
        """
        silence = self._muted[-1]
        if frame is silence.frame and event.replace("c_exception", "c_return") == silence.until:
            self._muted.pop()
            is_output = silence.until == "return" and self._role(frame) is Role.OUTPUT
            if is_output and arg is not None and self._serves_user(frame.f_back):
                self._listener.output_returned(frame, arg)
        elif event == "call" and self._is_expected(frame):
            # A progress bar runs the user's generator. A log handler, which nothing leads to, stays muted.
            self._tell(frame)

    def _is_expected(self, frame: FrameType) -> bool:
        """Whether ignored code is calling back into a function that the user's traced code leads to."""
        return self._role(frame) is Role.USER and self._listener.expects(frame.f_code, as_method=False)
