"""Our own words in the reader's language, which is that of ``settings.current()``.

The source holds English. Each sentence or label is one template with named fields, as for ``str.format``, and
is its own key in each other language's catalogue, such as ``ko.toml``::

    translate("There is no step {step}.", step=7)

English that differs in the plural has two templates. A template that is kept for later, in a table say, is
marked by ``message`` or lies in a module called ``messages``, so that the tests of the catalogues find it.
What goes into a field is never read as a template, so it may be the user's text.
"""

import functools
import textwrap
import tomllib
import unicodedata
from collections.abc import Callable, Mapping
from importlib import resources
from string import Formatter
from typing import Any

from loopgrad.show import settings
from loopgrad.show.language import korean

_SECOND_COLUMN = "\N{ZERO WIDTH SPACE}"  # follows a wide character, so that textwrap counts two


def translate(template: str, /, **fields: object) -> str:
    """The template in the current language, with its fields filled in."""
    return "".join(map(str, pieces(template, fields)))


def message(template: str) -> str:
    """Mark a template that is passed to ``translate`` later, and return it as it is."""
    return template


def pieces(template: str, fields: Mapping[str, Any], plain: Callable[[Any], str] = str) -> list[Any]:
    """The translated template's texts and the values of its fields, in reading order.

    A value stays an object, such as a formula, unless its field has a format. ``plain`` gives its plain text,
    since a Korean particle depends on the sound before it.
    """
    language = settings.current().language
    found: list[Any] = []
    for text, name, format_spec, _ in Formatter().parse(catalogue(language).get(template, template)):
        if language == "ko" and found:
            text = korean.with_particle(text, after=plain(found[-1]))
        found.append(text)
        if name is not None:
            found.append(format(fields[name], format_spec) if format_spec else fields[name])
    return found


def columns(text: str) -> int:
    """The width of a text in Latin letters, as in a terminal. An East Asian character counts as two."""
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text)


def wrap(text: str, width: int, indent: str = "", later_indent: str = "") -> list[str]:
    """Break a paragraph at its spaces into lines of at most ``width`` columns."""
    padded = "".join(c + _SECOND_COLUMN * (columns(c) - 1) for c in text)
    lines = textwrap.wrap(padded, width, initial_indent=indent, subsequent_indent=later_indent)
    return [line.replace(_SECOND_COLUMN, "") for line in lines]


@functools.cache
def catalogue(language: str) -> dict[str, str]:
    """Each English template's translation. English itself has no entries."""
    if language == "en":
        return {}
    return tomllib.loads(resources.files(__name__).joinpath(f"{language}.toml").read_text("utf-8"))
