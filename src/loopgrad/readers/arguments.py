"""How a message names an option: ``horizon=0`` for a caller in Python, and ``--horizon 0`` in the command.

Every error and note of ``readers`` and ``tasks`` spells its options with ``option``. The command runs inside
``in_the_command``; everywhere else they are Python's arguments.
"""

import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

_is_command = ContextVar("is_command", default=False)
_IN_THE_COMMAND = {"start_from": "--from"}  # any other is its argument's name, with hyphens
_WHEN_FALSE = {"classes": "--regression"}  # any other has "no-" in front
_IN_PYTHON = {"date_format": "read_table's date_format"}  # which is asked for only once a file has been read


@contextmanager
def in_the_command() -> Iterator[None]:
    """A context in which messages name the command's options."""
    token = _is_command.set(True)
    try:
        yield
    finally:
        _is_command.reset(token)


def option(name: str, value: object = None, *, metavar: str = "") -> str:
    """An option as its user would type it.

    Args:
        name: The argument's name in Python, such as ``"header_line"``.
        value: Its value in Python, or None to name the option alone. In the command, True and False are
            flags, and a list repeats the option.
        metavar: What stands for the value in the command if none is given, such as ``"N"``.
    """
    if isinstance(value, np.generic):
        value = value.item()
    if not _is_command.get():
        return f"{_IN_PYTHON.get(name, name)}={'' if value is None else repr(value)}"
    flag = _IN_THE_COMMAND.get(name, "--" + name.replace("_", "-"))
    if value is False:
        return _WHEN_FALSE.get(name, "--no-" + flag.removeprefix("--"))
    if value is None or value is True:
        return f"{flag} {metavar}".rstrip()
    return " ".join(f"{flag} {_for_a_shell(str(x))}" for x in (value if isinstance(value, list) else [value]))


def _for_a_shell(word: str) -> str:
    """A value in quotes if it needs them. A format, or a pair with =, is easier to see in quotes too."""
    quoted = shlex.quote(word)
    return f"'{word}'" if quoted == word and re.search("[%=]", word) else quoted
