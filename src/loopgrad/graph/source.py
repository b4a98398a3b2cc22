"""Errors that point at the user's own line."""

import ast
import contextlib
import inspect
import linecache
import os
import sys
import warnings
from collections.abc import Callable
from types import FrameType
from typing import Any

_LIBRARIES = {"numpy", "scipy", "pandas", "xarray", "sklearn", "statsmodels", "torch", "jax", "statistics"}
_TYPE_TESTS = {"abc", "typing", "functools", "optree"}
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def _is_ours(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_PACKAGE)


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def user_frame() -> FrameType:
    """The innermost frame that is neither loopgrad's nor a numerical library's."""
    frame = sys._getframe(1)
    while frame.f_back is not None and (_is_ours(frame) or _package(frame) in _LIBRARIES):
        frame = frame.f_back
    return frame


def is_users(frame: FrameType | None) -> bool:
    """Whether the user's code asks for an object's class here, itself or through a test of types."""
    while frame and (_package(frame) in _TYPE_TESTS or frame.f_code.co_name == "isscalar"):
        frame = frame.f_back
    return frame is not None and not (_is_ours(frame) or _package(frame) in _LIBRARIES)


def library_call() -> str | None:
    """The library's Python function that the user's line is calling, if any, as that line spells it."""
    frame, user = sys._getframe(1), user_frame()
    while frame.f_back is not None and frame.f_back is not user:
        frame = frame.f_back
    if _package(frame) not in _LIBRARIES:
        return None
    at = inspect.getframeinfo(user, 0).positions
    if at and at.lineno and at.lineno == at.end_lineno:
        line = linecache.getline(user.f_code.co_filename, at.lineno).encode()[
            at.col_offset : at.end_col_offset
        ]
        with contextlib.suppress(SyntaxError, ValueError):
            match ast.parse(line, mode="eval").body:
                case ast.Call(ast.Attribute() as function):
                    return ast.unparse(function)
    return f"{frame.f_globals['__name__'].partition('._')[0]}.{frame.f_code.co_name}"


def user_line() -> str:
    frame = user_frame()
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def warn(message: str) -> None:
    frame = user_frame()
    registry = frame.f_globals.setdefault("__warningregistry__", {})
    warnings.warn_explicit(message, UserWarning, frame.f_code.co_filename, frame.f_lineno, registry=registry)


class TracingError(TypeError):
    """Something was asked of a traced value that would give a wrong value or gradient."""


class NeedsValues(TracingError):
    """A step does something whose shape or meaning depends on values, so only the plain loop can run it."""


def tracing_error(message: str, kind: type[TracingError] = TracingError) -> TracingError:
    return kind(f"{message} (at {user_line()})")


def not_for_complex() -> TracingError:
    """The refusal of complex values, in the name of the function that the user called."""
    frame, user, name = sys._getframe(1), user_frame(), ""
    while frame.f_back is not None and frame is not user and frame.f_code is not call_user.__code__:
        if _is_ours(frame):
            numpy = frame.f_locals.get("function", frame.f_locals.get("ufunc"))  # as the tracer calls them
            name = getattr(numpy, "__name__", frame.f_code.co_name)
        frame = frame.f_back
    return tracing_error(f"{name} does not take complex values here; give it z.real, z.imag or abs(z)")


def call_user(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call ``f``, and bring out a refusal that NumPy has wrapped, as it does for ``buffer[i] = x``."""
    try:
        return f(*args, **kwargs)
    except ValueError as error:
        if isinstance(error.__cause__, TracingError):
            raise error.__cause__.with_traceback(error.__traceback__) from None
        raise
