"""Checks that a traced function would do the same if it ran again, and refuses it if not.

One trace stands for many runs, of a scan's step or of a jitted function. That is wrong for a function that
draws random numbers or changes something outside itself. But a first run may also change things harmlessly,
by filling a cache or importing a module. So a run that leaves any doubt is followed by a second one: if that
changes nothing and gives the same trace, no later run would differ.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, Self, TypeVar

import numpy as np

from loopgrad import pytree
from loopgrad.graph.source import tracing_error, warn
from loopgrad.graph.tracer import Tracer
from loopgrad.outside.hidden_state import RANDOM_GENERATORS, is_random_generator
from loopgrad.outside.reach import Reach
from loopgrad.outside.reads import Kind, Read
from loopgrad.outside.trust import is_a
from loopgrad.outside.watching import Root, Watch


class Comparable(Protocol):
    def is_same_as(self, other: Self) -> bool:
        """Whether two traces have the same graph and the same constants."""


Traced = TypeVar("Traced", bound=Comparable)


@dataclass(frozen=True)
class Subject:
    """The kind of function that is traced: what errors call it, and what it is allowed."""

    name: str
    advice: str
    """Why side effects cannot work, and what to write in their place."""
    is_step: bool
    """A step's one trace must serve all time steps, while a jitted function can be traced for each call."""


STEP = Subject(
    "the step",
    "it is traced once and not run at every step; keep counters and buffers in the state, and pass noise "
    "in xs or draw it with lg.random",
    is_step=True,
)
JITTED = Subject(
    "the jitted function",
    "it is traced once and not run at every call; return what should be kept, and pass noise in or draw it "
    "with lg.random",
    is_step=False,
)


def trace_repeatably(
    trace: Callable[[Watch], Traced],
    roots: Sequence[Root],
    subject: Subject,
    first: Traced | None = None,
) -> tuple[Traced, Watch]:
    """Trace a function under a watch, once or twice, and return the last trace with its watch.

    Args:
        trace: Makes one trace, and runs the user's function through the ``run`` of the watch that it gets.
        roots: The function and the objects that it is given.
        subject: ``STEP`` or ``JITTED``.
        first: A trace that the caller has just made, and that changed something.

    Raises:
        TracingError: The function draws random numbers or has a side effect.
    """
    foreign: set[str] = set()
    first_blind_spot = None
    if first is None:
        watch = Watch(roots)
        first = trace(watch)
        needs_comparing = subject.is_step and watch.blind_spot is not None
        if not (watch.drawn or watch.imported_something or needs_comparing or watch.changes()):
            return first, watch
        foreign, first_blind_spot = watch.reach.foreign, watch.blind_spot

    watch = Watch(roots, Reach(foreign))
    second = trace(watch)
    if watch.blind_spot and first_blind_spot:  # the first run saw more of it, and so tells it better
        watch.reach.blind_spot = first_blind_spot
    changes = watch.changes()
    logs: list[Read] = []
    if subject.is_step:
        logs = [change for change in changes if is_log(change, watch)]
        changes = [change for change in changes if change not in logs and not _is_leak(change)]
    drawn = watch.drawn or _generator_among(changes)
    is_reused = subject.is_step or watch.blind_spot is None
    if is_reused and watch.reach.reads_a_clock and any(map(_makes_generators, watch.reach.first.values())):
        drawn = "a generator that a clock may have seeded"

    if drawn:
        fault = f"draws random numbers (from {drawn})"
    elif changes:
        fault = f"changes something outside itself ({min((change.name for change in changes), key=len)})"
    elif is_reused and not first.is_same_as(second):
        fault = "draws random numbers, reads a clock or changes something outside itself"
    else:
        for log in logs:
            warn(f"the step is traced, so {log.name} gets no entry for each step; return the entries in y")
        return second, watch
    raise tracing_error(f"{subject.name} {fault}, but {subject.advice}")


def is_log(change: Read, watch: Watch) -> bool:
    """Whether this change appended to a list that the function never reads.

    That cannot change a step's result, so it gets a warning and not a refusal.
    """
    if change.look.kind is not Kind.APPENDED:
        return False
    return sum(read.holder is change.holder for read in watch.reach.reads) == 1


def _is_leak(change: Read) -> bool:
    """Whether this change only stored traced values, which raise an error if they are used afterwards.

    It cannot lead to a silently wrong result, so a step is not refused for it.
    """
    stored = pytree.leaves(change.now()) if change.look.kind is Kind.OBJECT else []
    return bool(stored) and all(type(x) is Tracer for x in stored)


def _generator_among(changes: Sequence[Read]) -> str | None:
    """The name of a random generator whose state is among ``changes``."""
    for change in changes:
        if change.holder is not None and is_random_generator(change.holder.value):
            is_global = change.holder.value is np.random.random.__self__  # type: ignore[attr-defined]
            return "np.random" if is_global else change.holder.name.removesuffix(".__self__")
    return None


def _makes_generators(read: Read) -> bool:
    """Whether a read gave ``default_rng`` or a generator's class, which could be seeded by a clock."""
    x = read.value
    return x is np.random.default_rng or (is_a(x, type) and issubclass(x, RANDOM_GENERATORS))
