"""State that outlives a call, such as an optimizer's, which a jitted function reads and advances."""

import os
import threading
import weakref
from contextvars import ContextVar
from typing import Any, Protocol

import numpy as np

from loopgrad.graph import ops
from loopgrad.graph.core import Node, Value, made
from loopgrad.graph.trace import Trace


class Turn:
    """Held by a call while it advances one object's state. A forked child starts with it free."""

    def __init__(self) -> None:
        self.lock = threading.RLock()


_turns: weakref.WeakKeyDictionary[Any, Turn] = weakref.WeakKeyDictionary()


def turn_of(owner: Any) -> Turn:
    return _turns.setdefault(owner, Turn())


def _free_turns() -> None:
    for turn in _turns.values():
        turn.lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_free_turns)


class State(Protocol):
    """One object's part in one program. The last of its ``inputs`` are replaced by its ``outputs``."""

    inputs: list[Node]
    outputs: list[Value]
    turn: Turn

    def read(self) -> list[Any]:
        """The values of ``inputs`` for a call. Those that ``outputs`` replace may be overwritten."""

    def write(self, outputs: list[Any]) -> None:
        """Take the values of ``outputs`` after a call."""


class WholeTrace(Trace):
    """The trace of a jitted function."""

    checks_integers = True

    def __init__(self) -> None:
        super().__init__(keeps_loops=True)
        self.states: dict[int, State] = {}
        """By the id of the object that they belong to."""

    def node(self, x: Value) -> Node:
        if type(x) is np.ndarray and x.size > 1 and not any(x.strides):  # such as zeros that take no memory
            return made(ops.BROADCAST, super().node(x.flat[0]), shape=x.shape)
        return super().node(x)


tracing: ContextVar[WholeTrace | None] = ContextVar("tracing", default=None)
"""The jitted function that is being traced."""
