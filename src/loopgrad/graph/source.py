"""Errors and warnings that point at the user's own line, and the one way into the user's function.

A *refusal* is the error for something that cannot be traced rightly. All of them are made by
``tracing_error``, and every traced function is run by ``call_user``, which sees to it that a refusal
reaches the user even if their own ``except`` clause has caught it.
"""

import ast
import contextlib
import dis
import inspect
import linecache
import os
import sys
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FrameType
from typing import TypeVar

Result = TypeVar("Result")
_LIBRARIES = {"numpy", "scipy", "pandas", "xarray", "sklearn", "statsmodels", "torch", "jax", "statistics"}
_TYPE_TESTS = {"abc", "typing", "functools", "optree"}
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


class TracingError(TypeError):
    """Something was asked of a traced value that would give a wrong value or gradient."""


class NeedsValues(TracingError):
    """A step does something whose shape or meaning depends on values, so only the plain loop can run it."""


class NeedsDigits(NeedsValues):
    """A traced value is turned into text that may affect the result, so only the plain function is right."""


_refusals: ContextVar[list[TracingError] | None] = ContextVar("refusals", default=None)
"""Those that have been made while the innermost traced function runs."""


def is_ours(frame: FrameType) -> bool:
    """Whether this frame runs loopgrad's own code."""
    return frame.f_code.co_filename.startswith(_PACKAGE)


def package_of(frame: FrameType) -> str:
    """The top-level package of the code that this frame runs."""
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def user_frame() -> FrameType:
    """The innermost frame that is neither loopgrad's nor a numerical library's."""
    frame = sys._getframe(1)
    while frame.f_back is not None and (is_ours(frame) or package_of(frame) in _LIBRARIES):
        frame = frame.f_back
    return frame


def user_line() -> str:
    """The file and line that the user's code is at, as ``model.py:12``."""
    frame = user_frame()
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def is_users(frame: FrameType | None) -> bool:
    """Whether it is the user's code that asks for an object's class in ``frame``.

    The question may come through ``np.isscalar``, an abstract base class or ``functools.singledispatch``.

    ``Tracer`` then answers as the plain value would, so that the user's ``isinstance`` takes the same branch.
    loopgrad and the numerical libraries are told the truth.
    """
    while frame and (package_of(frame) in _TYPE_TESTS or frame.f_code.co_name == "isscalar"):
        frame = frame.f_back
    return frame is not None and not (is_ours(frame) or package_of(frame) in _LIBRARIES)


def library_call() -> str | None:
    """The Python function of a library that the user's line is calling, if any, as that line spells it.

    It lets an error say ``stats.norm.cdf`` when the refusal comes from deep inside SciPy.
    """
    frame, user = sys._getframe(1), user_frame()
    while frame.f_back is not None and frame.f_back is not user:
        frame = frame.f_back
    if package_of(frame) not in _LIBRARIES:
        return None
    at = inspect.getframeinfo(user, 0).positions
    if at and at.lineno and at.lineno == at.end_lineno:
        line = linecache.getline(user.f_code.co_filename, at.lineno).encode()  # columns count bytes
        with contextlib.suppress(SyntaxError, ValueError):
            match ast.parse(line[at.col_offset : at.end_col_offset], mode="eval").body:
                case ast.Call(ast.Attribute() as function):
                    return ast.unparse(function)
    public_module = frame.f_globals["__name__"].partition("._")[0]
    return f"{public_module}.{frame.f_code.co_name}"


def is_assigning_an_item() -> bool:
    """Whether the user's line is at an assignment such as ``h[t] = x``."""
    frame = user_frame()
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] in ("STORE_SUBSCR", "STORE_SLICE")


@lru_cache(1024)
def catches_errors(code: CodeType) -> bool:
    """Whether this code has an ``except`` clause, or uses ``contextlib.suppress``.

    Such code may be relying on an error that compiled code would not raise, or may swallow a refusal.
    """
    if not code.co_exceptiontable:
        return False
    opnames = [instruction.opname for instruction in dis.get_instructions(code)]
    has_bare_except = ("PUSH_EXC_INFO", "POP_TOP") in pairwise(opnames)
    return has_bare_except or "CHECK_EXC_MATCH" in opnames or "suppress" in code.co_names


def warn(message: str) -> None:
    """Give a ``UserWarning`` that points at the user's line."""
    frame = user_frame()
    registry = frame.f_globals.setdefault("__warningregistry__", {})
    warnings.warn_explicit(message, UserWarning, frame.f_code.co_filename, frame.f_lineno, registry=registry)


def tracing_error(message: str, kind: type[TracingError] = TracingError) -> TracingError:
    """A refusal with this message and the user's line, for the caller to raise."""
    error = kind(f"{message} (at {user_line()})")
    _remember(error)
    return error


def has_just_refused() -> bool:
    """Whether the user's present line has met a refusal already, for which NumPy may be writing an error."""
    refusals = _refusals.get()
    return bool(refusals and str(refusals[-1]).endswith(f"(at {user_line()})"))


def _remember(error: TracingError) -> None:
    refusals = _refusals.get()
    if refusals is not None:
        refusals.append(error)


def not_for_complex() -> TracingError:
    """The refusal of complex values, in the name of the function that the user called."""
    frame, user, name = sys._getframe(1), user_frame(), ""
    while frame.f_back is not None and frame is not user and frame.f_code is not call_user.__code__:
        if is_ours(frame):
            # These are the names that Tracer's hooks give to NumPy's function.
            called = frame.f_locals.get("function", frame.f_locals.get("ufunc"))
            name = getattr(called, "__name__", frame.f_code.co_name)
        frame = frame.f_back
    return tracing_error(f"{name} does not take complex values here; give it z.real, z.imag or abs(z)")


def call_user(f: Callable[..., Result], /, *args: object, **kwargs: object) -> Result:
    """Call the user's function ``f`` on traced values, and raise any refusal that was met on the way.

    On plain values the refused call would have worked. So a function that catches the refusal, as by
    ``except Exception: return 1e10``, takes a branch that the plain function would not take.
    """
    refusals: list[TracingError] = []
    token = _refusals.set(refusals)
    try:
        try:
            result = f(*args, **kwargs)
        except ValueError as error:
            if isinstance(error.__cause__, TracingError):  # NumPy wraps it so for buffer[i] = x
                raise error.__cause__.with_traceback(error.__traceback__) from None
            raise
        finally:
            _refusals.reset(token)
        for refusal in refusals:
            if _was_swallowed(refusal):
                refusal.add_note("The traced function caught this error, but it cannot go on without it.")
                raise refusal
    except TracingError as error:
        _remember(error)  # a traced function further out might catch it next
        raise
    return result


def _was_swallowed(refusal: TracingError) -> bool:
    """Whether a refusal that did not come out of the traced function was hidden from the user.

    Its traceback tells how far it got: the outermost frame there is the last one that it reached.
    """
    if refusal.__traceback__ is None:  # it was made, but never raised
        return False
    catcher: FrameType | None = refusal.__traceback__.tb_frame
    if catcher is not None and is_ours(catcher) and not catches_errors(catcher.f_code):
        # It left one of Tracer's methods for compiled code, such as NumPy's, so look at who called that.
        catcher = catcher.f_back
    # Our own code catches a refusal only to take another way, and logging reports a failure by itself.
    return catcher is not None and not is_ours(catcher) and package_of(catcher) != "logging"
