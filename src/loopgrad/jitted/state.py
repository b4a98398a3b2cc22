"""State that outlives a call, such as an optimizer's running averages, which a jitted function advances.

A graph has no side effects. So while a function is traced, such an object adds inputs for its old state and
outputs for its new one. Each call of the program then reads the state, runs, and writes the state back.
"""

import os
import threading
import weakref
from contextvars import ContextVar
from typing import Protocol

import numpy as np

from loopgrad.graph import ops
from loopgrad.graph.core import Node, Value, make_node
from loopgrad.graph.trace import Trace


class Turn:
    """The lock that a call holds while it advances one object's state, so that threads take turns.

    It is wrapped in an object so that a forked child can replace a lock that it inherited held.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()


_turns: weakref.WeakKeyDictionary[object, Turn] = weakref.WeakKeyDictionary()


def turn_of(owner: object) -> Turn:
    """The one ``Turn`` of this object, which all programs that advance it share."""
    return _turns.setdefault(owner, Turn())


def _free_turns() -> None:
    """Gives every object a new lock in a forked child, where the thread that held the old one is gone."""
    for turn in _turns.values():
        turn.lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_free_turns)


class State(Protocol):
    """One object's extra inputs and outputs in one program."""

    inputs: list[Node]
    outputs: list[Value]
    turn: Turn

    def read(self) -> list[np.ndarray]:
        """The values of ``inputs`` for a call. The program does not write into them."""

    def write(self, outputs: list[np.ndarray]) -> None:
        """Store the values of ``outputs``. This is not called if the program fails or is interrupted."""


class WholeTrace(Trace):
    """The trace of a whole jitted function, as opposed to that of a scan's step."""

    checks_integers = True

    def __init__(self) -> None:
        super().__init__(keeps_loops=True)
        self.states: dict[int, State] = {}
        """By the id of the object that each belongs to."""

    def node(self, x: Value) -> Node:
        """As for any trace, but an array that repeats one number is not copied at its full size."""
        if type(x) is np.ndarray and x.size > 1 and not any(x.strides):
            return make_node(ops.BROADCAST, super().node(x.flat[0]), shape=x.shape)
        return super().node(x)


tracing: ContextVar[WholeTrace | None] = ContextVar("tracing", default=None)
"""The trace of the jitted function that is being traced, if there is one."""
