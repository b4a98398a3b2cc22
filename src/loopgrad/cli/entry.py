"""Runs a command, and turns whatever stops it into one message and an exit status."""

import contextlib
import io
import os
import sys
import traceback
from collections.abc import Sequence

from loopgrad import parallel
from loopgrad.cli.app import app
from loopgrad.cli.progress import signs_of_life
from loopgrad.readers.arguments import in_the_command
from loopgrad.runtime.extras import MissingExtra
from loopgrad.tasks.cells import MODULE_PREFIX

_USER_ERRORS = (ValueError, OSError, FloatingPointError, MissingExtra, MemoryError)
_WHILE_SILENT = {
    "train": "Preparing the data",
    "predict": "Predicting",
    "evaluate": "Scoring",
    "export": "Exporting",
    "explain": "Deriving",
    "flow": "Following the gradient",
    "sample": "Writing",
}
# These say it again and again. The other commands print as they go, which later lines would break into.
_LONG_SILENT = ("train", "predict", "evaluate")


def main(args: Sequence[str] | None = None) -> None:
    """Runs ``loopgrad`` with those arguments, or with the process's own. It always ends in ``SystemExit``.

    Under MPI, only rank 0 prints, and a failure on any rank ends the whole job.
    """
    is_own_process = args is None
    args = sys.argv[1:] if args is None else list(args)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # A console that lacks a character must not end a run.
            stream.reconfigure(errors="backslashreplace")
    world = parallel.World()
    try:
        if "train" in args[:2]:
            world = parallel.connect()
        with in_the_command(), contextlib.ExitStack() as stack:
            if world.rank > 0:
                nowhere = stack.enter_context(open(os.devnull, "w", encoding="utf-8"))
                stack.enter_context(contextlib.redirect_stdout(nowhere))
                stack.enter_context(contextlib.redirect_stderr(nowhere))
            command = next((word for word in args if not word.startswith("-")), "")
            if is_own_process and command in _WHILE_SILENT:
                stack.enter_context(signs_of_life(_WHILE_SILENT[command], repeat=command in _LONG_SILENT))
            app(args, prog_name="loopgrad")
    except SystemExit as stop:
        if stop.code:
            world.fail("", stop.code if isinstance(stop.code, int) else 1)
        raise
    except Exception as error:
        message = None if args[:1] == ["--traceback"] else describe(error)
        world.fail(traceback.format_exc().rstrip() if message is None else f"Error: {message}")
        raise SystemExit(1) from None


def describe(error: Exception) -> str | None:
    """The message for an error that the user can mend; None for a fault of ours, which gets a traceback."""
    notes = "".join(f"\n{note}" for note in getattr(error, "__notes__", ()))
    in_users_cell = [
        f"{frame.f_code.co_filename}, line {line}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").startswith(MODULE_PREFIX)
    ]
    if in_users_cell:
        return f"{in_users_cell[-1]}: {type(error).__name__}: {error}{notes}"
    if isinstance(error, MemoryError):
        return f"out of memory ({error}); try a smaller --batch, --window or --hidden{notes}"
    if isinstance(error, OSError) and error.filename is not None:
        return f"{error.filename}: {error.strerror}{notes}"
    if isinstance(error, _USER_ERRORS):
        return f"{error}{notes}"
    if any(name.startswith(MODULE_PREFIX) for name in sys.modules) or isinstance(error, SyntaxError):
        # A cell can also go wrong outside its own lines: in its signature, or in what it returns.
        return f"the cell does not work: {type(error).__name__}: {error}{notes}"
    return None
