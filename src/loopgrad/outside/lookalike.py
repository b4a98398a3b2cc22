"""The shortcut for a scan's step that is like one that has been watched before.

An eager ``scan`` traces its step on every call, and the profiling hook would make that several times as slow.
But a training loop passes much the same step each time: the same code, closing over new weights. Once such a
step has been watched and found harmless, a generated check recognises the next. It goes by the same rule as
``jit``: there is a check only if all that the step can reach, on any branch, could be followed.

The check confirms that the new step leads to the same code and the same types of object. It also copies every
number and array in reach, so that comparing them after the trace shows any side effect.
"""

import functools
import random
from collections.abc import Callable
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from loopgrad.graph.tracer import Tracer
from loopgrad.outside import trust
from loopgrad.outside.guards import Source
from loopgrad.outside.hidden_state import RANDOM_GENERATORS
from loopgrad.outside.reach import Reach
from loopgrad.outside.reads import LINK, Kind, Read
from loopgrad.outside.repeatable import STEP, Traced, trace_repeatably
from loopgrad.outside.snapshots import MISSING, NUMBERS, Contents, is_atom
from loopgrad.outside.trust import is_a
from loopgrad.outside.watching import Root

MOST_CODES, MOST_CHECKS_OF_A_CODE = 256, 8

Check = Callable[[object, Callable[[np.ndarray], object]], list[object]]
"""``check(step, snapshot)`` gives MISSING if ``step`` is no lookalike. Otherwise it gives the numbers and
states in the step's reach, and ``snapshot(x)`` for each array there."""

_checks: dict[object, list[Check]] = {}
"""By the code of a step, the checks for the steps that have been watched and found harmless."""


def trace_step_repeatably(step: object, trace: Callable[[], Traced]) -> Traced:
    """``trace()``, which calls ``step`` once. A step that draws or has side effects is refused."""
    code = getattr(getattr(step, "func", step), "__code__", type(step))
    first = None
    for check in _checks.get(code, ()):
        before = check(step, Contents)
        if before is not MISSING:
            first = trace()
            if before == check(step, np.asarray):
                return first
            break

    traced, watch = trace_repeatably(lambda watch: watch.run(trace), [Root(step, "step")], STEP, first)
    if first is None and not watch.changes() and (new := _lookalike_check(watch.reach, step)):
        # Each call on the dict is atomic, and a race only costs one more watch.
        _checks[code] = [new, *_checks.pop(code, ())][:MOST_CHECKS_OF_A_CODE]
        if len(_checks) > MOST_CODES:
            _checks.pop(next(iter(list(_checks))), None)
    return traced


def _lookalike_check(reach: Reach, step: object) -> Check | None:
    """The check for steps like ``step``, whose watch found ``reach``. None if each must be watched itself."""
    reach.enter_all(until_blind=True)  # another step may take a branch that this one did not
    if reach.blind_spot or reach.absent:
        return None
    if any(_may_draw_unseen(read.value) for read in reach.first.values()):
        return None
    return _CheckWriter(reach, step).finish()


class _CheckWriter:
    """Writes a ``Check``: the reads of a watched step, taken again from another step."""

    def __init__(self, reach: Reach, step: object) -> None:
        self._reach, self._source = reach, Source()
        self._names: dict[Read, str] = {}  # the variable that holds each read's counterpart for the new step
        self._compared: list[str] = []  # what must be the same after the trace as before it
        # An object that holds others out of reach of any expression cannot be exchanged for another.
        self._fixed = {read.holder for read in reach.reads if read.look.expression == LINK}
        self._source.require(f"type(step) is {self._source.constant(type(step))}")
        for read in reach.reads:
            if read.holder is None:
                self._names[read] = "step" if read.value is step else self._source.constant(read.value)
                continue
            now = read.look.expression.format(self._names[read.holder], self._source.constant(read.look.key))
            if read.look.kind is Kind.OBJECT:
                self._write_object(read, now)
            else:
                self._write_description(read, now)

    def _write_object(self, read: Read, now: str) -> None:
        """Require that the expression ``now`` gives the object that ``read`` gave, or one as harmless."""
        x, source = read.value, self._source
        first = self._reach.first.get(id(x), read)
        if first is not read and type(x) is not Tracer:  # it was followed only once, so it must be one object
            source.require(f"{now} is {self._names[first]}")
            return
        name = self._names[read] = source.variable(now)
        if not _may_differ(x) or read in self._fixed:
            source.require(f"{name} is {source.constant(x)} or same({name}, {source.constant(x)})")
            return
        source.require(f"type({name}) is {source.constant(type(x))}")
        if is_a(x, NUMBERS):
            self._compared.append(name)

    def _write_description(self, read: Read, now: str) -> None:
        """Handle a read that describes its holder, such as a dict's keys or an array's contents."""
        kind, source = read.look.kind, self._source
        if kind is Kind.STRUCTURE:  # other keys or more entries could lead anywhere
            source.require(f"{now} == {source.constant(read.value)}")
        elif kind is Kind.ENTRIES:  # plain data may differ, but all else must be where it was
            entries = source.variable(now)
            source.require(f"{entries}.others == {source.constant(read.value.others)}")
            self._compared.append(entries)
        elif kind is not Kind.CONTENTS:
            self._compared.append(now)
        elif self._reach.has_users_code:  # ours never writes into an outside array
            self._compared.append(f"snapshot({now})")

    def finish(self) -> Check:
        """Compiles the check, after requiring that each function that was followed has the same globals.

        The same code with another module's globals could read quite different objects.
        """
        source = self._source
        for read, name in self._names.items():
            if is_a(read.value, FunctionType) and read.value.__code__ in self._reach.entered:
                source.require(f"{name}.__globals__ is {source.constant(read.value.__globals__)}")
        source.lines.append(f"return [{', '.join(self._compared)}]")
        source.catch_errors()
        return source.function("step, snapshot")


def _may_draw_unseen(x: Any) -> bool:
    """Whether ``x`` can give random numbers that change no outside state, so that only the hook sees them.

    A step that can reach such an object gets no shortcut, and is watched on every call.
    """
    if is_a(x, type):
        return issubclass(x, RANDOM_GENERATORS)
    if is_a(x, random.SystemRandom) or x is np.random.default_rng:
        return True
    # A function of ours may make its own generator, as a layer's constructor does.
    return is_a(x, FunctionType) and "default_rng" in x.__code__.co_names


def _may_differ(x: object) -> bool:
    """Whether another object of the same type will do in the place of ``x``, if all that it holds will.

    True for numbers, arrays, containers and closures, which are new on each call of a training loop. Classes,
    modules, strings, booleans and compiled functions must be the very same.
    """
    if is_atom(x):
        return is_a(x, NUMBERS) and type(x) is not bool
    if is_a(x, type | ModuleType):
        return False
    if is_a(x, FunctionType | MethodType | functools.partial):
        return True
    return not callable(x) or trust.can_be_changed(type(x))
