"""Errors that point at the user's own line."""

import os
import sys
import warnings
from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy as np

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_NUMPY = os.path.dirname(np.__file__) + os.sep


def user_frame() -> FrameType:
    """The innermost frame that is neither loopgrad's nor NumPy's."""
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_filename.startswith((_PACKAGE, _NUMPY)):
        frame = frame.f_back
    return frame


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


def call_user(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call ``f``, and bring out a refusal that NumPy has wrapped, as it does for ``buffer[i] = x``."""
    try:
        return f(*args, **kwargs)
    except ValueError as error:
        if isinstance(error.__cause__, TracingError):
            raise error.__cause__.with_traceback(error.__traceback__) from None
        raise
