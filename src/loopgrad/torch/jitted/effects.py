"""Writes the function that ends a compiled call: it builds the result, and repeats the run's assignments.

A program's guards hold only if all that the function reads is as it was when it was recorded, apart from the
values in its tensors. The function would then make the same assignments again, with new tensors. For a
``forward`` that ends in ``self.state = (h.detach(), c.detach()); return ys``, that is::

    def finish(objects, tensors):
        objects[0].__dict__["state"] = (tensors[1], tensors[2])
        return tensors[0]
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from enum import Enum
from types import SimpleNamespace
from typing import Any

import torch

from loopgrad.outside import MISSING, Source, Watch, trust
from loopgrad.outside.contents import ENTRY
from loopgrad.outside.hidden_state import is_random_generator
from loopgrad.outside.objects import ATTRIBUTE, OWN_ATTRIBUTE, instance_attributes
from loopgrad.outside.reach import CELL
from loopgrad.outside.reads import Kind, Read
from loopgrad.outside.repeatable import is_log
from loopgrad.outside.snapshots import is_atom
from loopgrad.outside.trust import is_a
from loopgrad.torch.jitted.watching import VALUES, readable

_DICTS = (dict, OrderedDict)


class CannotRepeat(Exception):
    """The run did something that a compiled call could not do again.

    Args:
        cause: A clause that can follow "because".
        name: The name of what it changed, if that is the trouble.
        line: The line at fault, if it is known.
        may_pass: Whether the next run may be free of it, as after filling a cache.
    """

    def __init__(self, cause: str, name: str = "", line: str | None = None, may_pass: bool = False) -> None:
        self.cause, self.name, self.line, self.may_pass = cause, name, line, may_pass


class Effects:
    """The result and the side effects of one run, as a function of its tensors.

    Attributes:
        tensors: The tensors that the run made, and then returned or stored.
        objects: The outside objects that it returned, stored or assigned into.
        numbers: The names of the numbers that it changed, which may be counters.
        appends: Whether it appends to a list, so that ``finish`` does harm if it is called for that same run.
        finish: ``finish(objects, tensors)`` makes the assignments, and returns the result.

    Raises:
        CannotRepeat: For any other side effect, and for a result that cannot be built again.
    """

    def __init__(self, watch: Watch, result: object) -> None:
        self.tensors: list[torch.Tensor] = []
        self.objects: list[object] = []
        self.numbers: set[str] = set()
        self.appends = False
        self._watch, self._source = watch, Source()
        self._names: dict[int, str | None] = {}  # by the id of an object; None while it is being built
        built = self._build(result, "")
        for change in sorted(watch.changes(), key=lambda change: change.look.kind is not Kind.STRUCTURE):
            self._repeat(change)  # new keys first, so that they come in the order that they had
        self._source.lines.append(f"return {built}")
        self.finish: Callable[[Sequence[object], Sequence[torch.Tensor]], Any]
        self.finish = self._source.function("objects, tensors")

    def _repeat(self, change: Read) -> None:
        """Writes the statements that make one change again."""
        holder = None if change.holder is None else change.holder.value
        look, now, source = change.look, change.now(), self._source
        if is_random_generator(holder):
            name = change.name.removesuffix(".__self__")
            raise CannotRepeat(
                f"it draws random numbers that are not PyTorch's (from {readable(name)})", name
            )

        if look.kind is Kind.OBJECT and type(now) in (int, float) and type(change.value) in (int, float):
            self.numbers.add(change.name)
        entries = self._entries_of(holder, look.expression)
        if look.kind is Kind.APPENDED and is_log(change, self._watch) and now > change.value:
            self.appends = True
            added = "".join(f"{self._build(x, change.name)}, " for x in holder[change.value :])  # type: ignore[index]
            source.lines.append(f"{self._build(holder, '')}.extend(({added}))")
        elif look.kind is Kind.STRUCTURE and entries and _only_gained_keys(change.value, now):
            values = holder if type(holder) in _DICTS else vars(holder)
            for key in now[len(change.value) :]:
                value = self._build(values[key], change.name)  # type: ignore[index]
                source.lines.append(f"{entries}[{source.constant(key)}] = {value}")
        elif (
            look.kind is Kind.OBJECT and entries and now is not MISSING and _is_stored(holder, look.key, now)
        ):
            source.lines.append(f"{entries}[{source.constant(look.key)}] = {self._build(now, change.name)}")
        elif look.expression == CELL and now is not MISSING:
            cell = CELL.format(self._build(holder, ""), source.constant(look.key))
            source.lines.append(f"{cell} = {self._build(now, change.name)}")
        else:
            cause = f"it changes {readable(change.name)} in a way that loopgrad cannot repeat"
            raise CannotRepeat(cause, change.name, may_pass=True)

    def _entries_of(self, holder: Any, expression: str) -> str | None:
        """An expression for the dict or list that a look reads, if plain assignment can change that."""
        if type(holder) in _DICTS and (expression in (ENTRY, "tuple({0})") or "dict." in expression):
            return self._build(holder, "")
        if type(holder) is list and expression == "{0}[{1}]":
            return self._build(holder, "")
        if expression in (ATTRIBUTE, OWN_ATTRIBUTE, "tuple({0}.__dict__)") and not is_a(holder, type):
            return f"{self._build(holder, '')}.__dict__"
        return None

    def _build(self, x: Any, place: str) -> str:
        """An expression for the counterpart of ``x``, which the run stored at ``place``, or else returned."""
        if is_atom(x) or is_a(x, (*VALUES, Enum)):
            return self._source.constant(x)
        if id(x) not in self._names:
            self._names[id(x)] = None
            self._names[id(x)] = self._name_object(x, place)
        if (name := self._names[id(x)]) is None:
            raise _cannot_build("structure that holds itself", place)
        return name

    def _name_object(self, x: Any, place: str) -> str:
        """Finds an outside object or a tensor among the parameters of ``finish``, or makes a container."""
        source, kind = self._source, type(x)
        if self._watch.knows(x):
            self.objects.append(x)
            return f"objects[{len(self.objects) - 1}]"
        if is_a(x, torch.Tensor):
            if vars(x):
                raise _cannot_build("tensor with attributes of its own", place)
            self.tensors.append(x)
            return f"tensors[{len(self.tensors) - 1}]"

        bases = [cls for cls in kind.__mro__ if not trust.can_be_changed(cls)]
        cls = source.constant(kind)
        if is_a(x, tuple | list):
            items = "".join(f"{self._build(item, place)}, " for item in bases[0].__iter__(x))  # type: ignore[attr-defined]
            if kind is tuple or kind.__module__ == "torch.return_types":
                return source.variable(f"{cls}(({items}))")
            if bases[0] is tuple:
                name = source.variable(f"tuple.__new__({cls}, ({items}))")
            elif kind is list:
                return source.variable(f"[{items}]")
            else:
                raise _cannot_build(kind.__name__, place)
        elif bases[0] in (object, SimpleNamespace, *_DICTS) and not trust.unknown_base(kind):
            base = source.constant(bases[0])
            name = source.variable(f"{base}.__new__({cls})")
            for key, value in bases[0].items(x) if is_a(x, dict) else ():  # type: ignore[attr-defined]
                arguments = f"{name}, {self._build(key, place)}, {self._build(value, place)}"
                source.lines.append(f"{base}.__setitem__({arguments})")
        else:
            raise _cannot_build(kind.__name__, place)

        for attribute in instance_attributes(x):
            key = source.constant(attribute)
            if attribute in getattr(x, "__dict__", ()):
                source.lines.append(f"{name}.__dict__[{key}] = {self._build(vars(x)[attribute], place)}")
            elif hasattr(x, attribute):  # a slot
                value = self._build(getattr(x, attribute), place)
                source.lines.append(f"object.__setattr__({name}, {key}, {value})")
        return name


def _cannot_build(what: str, place: str) -> CannotRepeat:
    """The refusal of a new object that the run stored at ``place``, or else returned."""
    if place:
        return CannotRepeat(f"it stores a new {what} in {readable(place)}", place, may_pass=True)
    return CannotRepeat(f"it returns a new {what}, which loopgrad cannot make")


def _only_gained_keys(before: object, after: Any) -> bool:
    """Whether two looks at a dict's keys differ only by further keys at the end."""
    return type(before) is tuple and type(after) is tuple and after[: len(before)] == before


def _is_stored(holder: Any, key: object, value: object) -> bool:
    """Whether ``value`` lies under ``key`` in the holder's own entries, and not in a slot or in its class."""
    return type(holder) in (list, *_DICTS) or getattr(holder, "__dict__", {}).get(key, MISSING) is value
