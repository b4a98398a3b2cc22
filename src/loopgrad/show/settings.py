"""The settings that decide how a result is presented, such as the digits shown and the language.

A public method wraps its work in ``with presenting(settings)``. Any code under it that writes a number or a
word reads ``current()``, so no function in between has to pass the settings on.
"""

import inspect
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, TypedDict

import numpy as np

MOST_DIGITS = 17  # that a float64 has
LANGUAGES = {"en": "English", "ko": "Korean"}  # each but English has a catalogue in show/language


class Options(TypedDict, total=False):
    """The fields of ``Settings``, as the keyword arguments of an output. None keeps what a field was."""

    worksheet: bool | None
    digits: int | None
    language: str | None


NAMES = tuple(Options.__annotations__)


@dataclass(frozen=True)
class Settings:
    """How to present a result. A value that makes no sense is refused at once."""

    worksheet: bool = False
    """Whether blanks stand in place of the computed values and the gradients."""
    digits: int | None = None
    """The significant digits of a number. None gives six decimals, or five digits of a float32."""
    language: str = "en"
    """The code of the language of our own words."""

    def __post_init__(self) -> None:
        if not isinstance(self.worksheet, bool | np.bool_):
            raise TypeError(f"worksheet must be True or False, not {self.worksheet!r}")
        if not isinstance(self.language, str) or self.language not in LANGUAGES:
            choices = " or ".join(f'"{code}" ({name})' for code, name in LANGUAGES.items())
            raise ValueError(f"language must be {choices}, not {self.language!r}")
        if self.digits is None:
            return
        problem = f"digits must be a whole number from 1 to {MOST_DIGITS}, not {self.digits!r}"
        if isinstance(self.digits, bool) or not isinstance(self.digits, Integral):
            raise TypeError(problem)
        if not 1 <= self.digits <= MOST_DIGITS:
            raise ValueError(problem)

    def changed(self, **options: Any) -> "Settings":
        """A copy with each option that is not None."""
        for name in options:
            if name not in NAMES:
                raise TypeError(f"unexpected keyword argument {name!r}; the settings are {', '.join(NAMES)}")
        return replace(self, **{name: value for name, value in options.items() if value is not None})


DEFAULTS = Settings()
_CURRENT = ContextVar("settings", default=DEFAULTS)


def split_off(
    f: Callable[..., object], kwargs: dict[str, Any], names: Collection[str] = NAMES
) -> tuple[Settings, dict[str, Any]]:
    """Divide keyword arguments into these settings and those for ``f``, which gets any that it can take."""
    ours = {name: x for name, x in kwargs.items() if name in names and not _takes(f, name)}
    return DEFAULTS.changed(**ours), {name: x for name, x in kwargs.items() if name not in ours}


def _takes(f: Callable[..., object], keyword: str) -> bool:
    try:
        inspect.signature(f).bind_partial(**{keyword: None})
    except (TypeError, ValueError):  # a ValueError means that f has no signature, like some of NumPy's
        return False
    return True


def current() -> Settings:
    """The settings of the innermost ``presenting`` block in this thread, or else the defaults."""
    return _CURRENT.get()


@contextmanager
def presenting(settings: Settings) -> Iterator[None]:
    """Make ``settings`` the current ones inside a ``with`` block."""
    token = _CURRENT.set(settings)
    try:
        yield
    finally:
        _CURRENT.reset(token)
