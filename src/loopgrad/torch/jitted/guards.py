"""Writes the reads of one run as straight-line Python, which also finds the run's tensors again.

``lg.jit`` requires each object that a function read to be the very same at the next call. That would not do
here: a parameter may be replaced, a state is a new tuple of new tensors after every call, and the arguments
are always new. So these guards go by *path*. For ``self.state[0]`` they are, in effect::

    v1 = f.__self__;      if type(v1) is not Model: return "self"
    v2 = v1.state;        if type(v2) is not tuple or len(v2) != 2: return "self.state"
    v3 = v2[0];           if type(v3) is not Tensor or v3.shape != (4, 8): return "self.state[0]"
    return (v3,)
"""

import functools
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from enum import Enum
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from loopgrad.outside import Source, trust
from loopgrad.outside.contents import COLLECTIONS
from loopgrad.outside.guards import require_same
from loopgrad.outside.reads import LINK, Kind, Look, Read
from loopgrad.outside.snapshots import is_atom
from loopgrad.outside.trust import is_a
from loopgrad.torch.jitted.watching import TENSOR_CHANGED, VALUES, TorchReach

Guards = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
"""``guards(f, args, kwargs)`` gives a tuple of objects if they hold, and else the name of what changed."""

_READ_IN_FULL = (object, tuple, list, dict, OrderedDict, SimpleNamespace, MethodType, functools.partial)
"""The built-in classes whose objects hold nothing that the watcher's reads leave out."""
_MOST_READS_OF_A_REFUSAL = 400
_KIND = Look(Kind.STATE, "({0}.dtype, {0}.is_cpu)")


def write_guards(reach: TorchReach, wanted: Sequence[object]) -> Guards:
    """The guards of a run. They give the objects that stand in a later call where ``wanted`` stood in it."""
    needless = _needless_reads(reach, wanted)
    writer = _Writer(reach, [read for read in reach.reads if read not in needless])
    writer.require_distinct()
    return writer.finish(wanted)


def _needless_reads(reach: TorchReach, wanted: Sequence[object]) -> set[Read]:
    """The reads of old values that the run only overwrote. Their shapes are those of the call before."""
    needless: set[Read] = set()
    for read in reach.reads:
        if read.holder in needless or reach.is_only_overwritten(read):
            needless.add(read)
    needed = [*wanted, *[read.value for read in reach.reads if read not in needless]]
    # An object is followed only from the read that reached it first, and another way may lead to it.
    return set() if any(reach.first.get(id(x)) in needless for x in needed) else needless


def write_rough_guards(reach: TorchReach, ignored: str | None, any_shape: bool) -> Guards:
    """Guards that recognise calls which are much like a run that could not be compiled.

    They only save recording such calls again, so they may be wrong, but they must be quick. They leave out
    what the run itself changed, the read with the name ``ignored``, and with ``any_shape`` all shapes.
    """
    slow = (Kind.CONTENTS, Kind.ENTRIES)
    reads = [read for read in reach.reads[:_MOST_READS_OF_A_REFUSAL] if read.look.kind not in slow]
    changed = {read for read in reads if read.holder and (read.name == ignored or not read.is_unchanged())}
    # The next run may well change other entries of the same container.
    containers = {
        read.holder for read in changed if read.holder and is_a(read.holder.value, (dict, *COLLECTIONS))
    }
    containers -= set(reach.roots.values())
    reads = [read for read in reads if read not in changed and read.holder not in containers]
    if any_shape:
        reads = [
            Read.take(read.holder, _KIND) if read.holder and read.look.suffix == TENSOR_CHANGED else read
            for read in reads
        ]
    return _Writer(reach, reads).finish([])


class _Writer:
    """Writes a line or two for each read. A read whose holder is not among ``reads`` is left out."""

    def __init__(self, reach: TorchReach, reads: Iterable[Read]) -> None:
        self._reach, self._source = reach, Source()
        self._names: dict[Read, str] = {}  # the variable or constant that stands for each read's object
        self._variables: dict[str, type] = {}
        # An object that holds others out of reach of any expression cannot be exchanged for another.
        self._fixed = {read.holder for read in reach.reads if read.look.expression == LINK}
        # Nor can any, if the code may use its address as a key. Only a bound method is new each time anyway.
        self._uses_addresses = any(
            scope.is_followed and not scope.paths.globals.keys().isdisjoint(("id", "hash"))
            for scope in reach.entered.values()
        )
        parameters = {read: name for name, read in reach.roots.items()}
        for read in reads:
            if read is reach.roots["f"]:
                self._write_object(read, "f")
            elif read.holder is None:
                self._names[read] = parameters.get(read) or self._source.constant(read.value)
            elif read.holder in self._names:
                self._write_read(read, self._names[read.holder])

    def _write_read(self, read: Read, holder: str) -> None:
        """Requires that a read gives what it gave, or an object that will do as well."""
        if read.look.kind is not Kind.OBJECT or is_atom(read.value):
            require_same(read, holder, self._source, otherwise=read.name)
        else:
            self._write_object(
                read, read.look.expression.format(holder, self._source.constant(read.look.key))
            )

    def _write_object(self, read: Read, now: str) -> None:
        """Requires that the expression ``now`` gives an object like that of ``read``, and names it."""
        x, source = read.value, self._source
        first = self._reach.first[id(x)]
        if is_a(x, VALUES):
            name = self._names[read] = source.constant(x)
            source.require(f"type({now}) is {source.constant(type(x))} and {now} == {name}", read.name)
        elif first is not read:  # it was followed only once, so both ways must lead to one object again
            if first in self._names:
                source.require(f"{now} is {self._names[first]}", read.name)
        elif (
            _may_differ(x) and read not in self._fixed and (type(x) is MethodType or not self._uses_addresses)
        ):
            name = self._names[read] = source.variable(now)
            self._variables[name] = type(x)
            source.require(f"type({name}) is {source.constant(type(x))}", read.name)
            if is_a(x, FunctionType):
                source.require(f"{name}.__globals__ is {source.constant(x.__globals__)}", read.name)
        else:
            name = self._names[read] = source.constant(x)
            source.require(f"{now} is {name}", read.name)

    def require_distinct(self) -> None:
        """Requires that objects which were distinct still are, as two weights that were not tied."""
        kinds = set(self._variables.values())
        constants = [
            name
            for read, name in self._names.items()
            if self._source.is_constant(name) and type(read.value) in kinds
        ]
        names = {*self._variables, *constants}
        if len(names) > 1:
            addresses = ", ".join(f"id({name})" for name in sorted(names))
            self._source.require(f"len({{{addresses}}}) == {len(names)}", "which of its objects are the same")

    def finish(self, wanted: Sequence[object]) -> Guards:
        """The function, which returns the counterparts of ``wanted``."""
        names = [self._names[self._reach.first[id(x)]] for x in wanted]
        self._source.catch_errors()
        self._source.lines.append(f"return ({''.join(f'{name}, ' for name in names)})")
        return self._source.function("f, args, kwargs")


def _may_differ(x: Any) -> bool:
    """Whether another object of the same type will do for ``x``, if all that was read of it will."""
    if is_a(x, torch.Tensor) or type(x) is np.ndarray:
        return True
    if is_a(x, FunctionType):  # a lambda or an inner function may be made anew for each call
        return "<" in x.__code__.co_qualname
    if is_a(x, type | Enum) or type(x) is object:
        return False
    return all(cls in _READ_IN_FULL or trust.is_users_class(cls) for cls in type(x).__mro__)
