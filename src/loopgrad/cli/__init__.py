"""The ``loopgrad`` command: arguments, progress and messages. Each command is one module."""

from loopgrad.cli.entry import main

__all__ = ["main"]
