"""Follows paths through the objects that existed before the traced function ran, and records the reads.

``reach`` hands over a starting object and a path such as ``.sizes["h"]``. Each step of it becomes a ``Read``.
Where the path ends, the object *escapes*, which means that any code may now hold it. Then:

- all the contents of an array or a built-in container are read (see ``contents``);
- of any other object, the attributes are read that some code names without saying of which object
  (the *loose* paths), whether that code has run already or runs later;
- an object that the allow-lists in ``trust`` do not cover is recorded as a blind spot.

An object that only becomes a method's ``self`` is *lent*, and does not escape: that method's own paths say
what is read of it. So ``cell.step(x)`` somewhere does not make a trainer's ``self.step`` count as read.

A *look* is an expression, such as ``len(x)``, that can be evaluated again later; a ``Read`` is a look with
the value that it gave. *Unheard* code is that which the profiling hook does not report: Python's own, NumPy's
and loopgrad's.
"""

import io
import operator
import sys
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Mapping
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    GeneratorType,
    GetSetDescriptorType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

from loopgrad.graph.tracer import Tracer
from loopgrad.outside import trust
from loopgrad.outside.contents import COLLECTIONS, ENTRY, looks_into
from loopgrad.outside.paths import ANY_ATTRIBUTE, ANY_NAME, LENT, READS_ANY_OBJECT, Path, Step, Via, tails
from loopgrad.outside.reads import LINK, Kind, Look, Read, attempt, look_at
from loopgrad.outside.snapshots import MISSING, is_atom, same
from loopgrad.outside.trust import is_a, package

MOST_READS = 200_000
ATTRIBUTE = "getattr({0}, {1}, MISSING)"
OWN_ATTRIBUTE = "{0}.__dict__.get({1}, MISSING)"
_TYPE = Look(Kind.OBJECT, "type({0})", suffix=".__class__")
_WRAPPED = ("__self__", "__func__", "__wrapped__", "func", "args", "keywords", "fget", "fset", "fdel")
"""The attributes through which a method, a property or a decorator calls something else."""
_READ_BY_NUMPY = ("shape", "ndim", "size", "dtype", "__array_interface__")
"""The attributes that NumPy's own code reads of any object, as in ``np.shape(x)``."""
_COMPUTED_FROM_CONTENTS = ("T", "mT", "real", "imag", "flat", "data", "__array_interface__")
_REFLECTING = (getattr, hasattr, setattr, vars, dir, operator.attrgetter, operator.methodcaller)


class Objects:
    """The outside objects that the paths so far lead to, and every read that was taken on the way."""

    def __init__(self, foreign: Iterable[str] = ()) -> None:
        self.reads: list[Read] = []
        self.first: dict[int, Read] = {}
        """By the id of an object, the read that reached it first."""
        self.blind_spot: str | None = None
        """The first thing that could not be followed, in words that can follow "it"."""
        self.foreign = set(foreign)
        """The packages that hold a blind spot. Following their insides could no longer make a trace safe."""
        self.reads_a_clock = False
        self.functions: defaultdict[CodeType, list[Read]] = defaultdict(list)
        """The Python functions that have escaped, by their code."""
        self.methods: defaultdict[CodeType, list[tuple[Read, str]]] = defaultdict(list)
        """For the code of each method of a class that has escaped, that class and the method's name.

        Python or NumPy may call one that no code names, as ``__getitem__``. It is read once it runs."""
        self.generators: dict[int, Read] = {}
        """The Python generators that have escaped, by the id of their frames."""
        self.lent: list[Read] = []
        self.named_classes: set[type] = set()
        """The classes that code holds itself, and so may call, as opposed to those of its objects."""
        self._taken: dict[tuple[int, str, object], Read] = {}
        self._waiting: list[tuple[Read, Path]] = []
        self._followed: set[tuple[int, Path]] = set()
        self._loose: defaultdict[str, set[Path]] = defaultdict(set)  # by the name of their first attribute
        self._having: defaultdict[str, list[Read]] = defaultdict(list)  # escaped objects, by attribute
        self._beyond: defaultdict[object, list[Path]] = defaultdict(list)  # see rely_on
        self._unsettled: set[object] = set()

    def root(self, x: object, name: str) -> Read:
        """The read that stands for ``x``, which is a new root if no path has led to it."""
        if id(x) not in self.first:
            self.first[id(x)] = Read(None, Look(Kind.OBJECT, ""), x, name)
            self.reads.append(self.first[id(x)])
        return self.first[id(x)]

    def take(self, holder: Read, look: Look) -> Read:
        """The read of ``look`` at the holder's object. Each is taken once, so it keeps the first value."""
        key = look.key if type(look.key) in (str, int) else (id(look.key),)
        index = (id(holder.value), look.expression, key)
        if index not in self._taken:
            read = self._taken[index] = Read.take(holder, look)
            self.reads.append(read)
            if look.kind is Kind.OBJECT and not is_atom(read.value):
                self.first.setdefault(id(read.value), read)
        return self._taken[index]

    def add(self, read: Read, path: Path = ()) -> None:
        """Queue ``path`` from the object of ``read``, for ``work``. The empty path makes it escape."""
        self._waiting.append((read, path))

    def loosen(self, paths: Iterable[Path]) -> None:
        """Queue paths that may start at any object that escapes, now or later."""
        for path in paths:
            name = ANY_NAME if path[0].key == "__dict__" else path[0].key
            if name == "__self__":  # which gets the object back out of a bound method
                self.release_lent()
            if path not in self._loose[name]:
                self._loose[name].add(path)
                self._waiting += [(read, path) for read in self._having[name]]

    def release_lent(self) -> None:
        """Let all lent objects escape, now and later, since their uses can no longer be told apart."""
        self._loose.setdefault("__self__", set())
        self._waiting += [(read, ()) for read in self.lent]

    def rely_on(self, place: object, rest: Path) -> None:
        """Note that the path ``rest`` was followed only from the object that a place holds at present.

        ``place`` is the name of a variable or attribute, or the id of a container. Take ``stack[0].scale``:
        the function might put another object at ``stack[0]``, read its ``scale``, and put the first one back,
        which leaves no change to be seen. So if any code may assign to that place (``unsettle``), ``.scale``
        is read from every object that escapes.
        """
        if rest and place in self._unsettled:
            self.loosen(tails(rest))
        elif rest:
            self._beyond[place].append(rest)

    def unsettle(self, place: object) -> None:
        """Note that some code may assign to this place; see ``rely_on``."""
        self._unsettled.add(place)
        for rest in self._beyond.pop(place, ()):
            self.loosen(tails(rest))

    def cannot_follow(self, what: str, module: str = "") -> None:
        """Record a blind spot, which lies in the module of this name."""
        self.blind_spot = self.blind_spot or what
        self.reads_a_clock |= module in ("time", "datetime")
        if module and module != "__main__" and not trust.is_pure(module):
            self.foreign.add(package(module))
        if package(module) == "torch" and "torch" in sys.modules:  # any of its functions may draw from this
            self.add(self.root(sys.modules["torch"].default_generator, "PyTorch"))

    def work(self) -> None:
        """Follow all the paths that are queued."""
        while self._waiting:
            read, path = self._waiting.pop()
            if len(self.reads) > MOST_READS:
                self.cannot_follow(f"reads over {MOST_READS:,} objects, {read.name} among them")
                self._waiting.clear()
                return
            x = read.value
            if not path and is_a(x, type) and read.holder is not None and read.look is not _TYPE:
                self.named_classes.add(x)
            if id(x) not in self.first or (id(x), path) in self._followed or type(x) is Tracer:
                continue
            self._followed.add((id(x), path))
            read = self.first[id(x)]
            if not path:
                self._escape(read)
            elif not self._step(read, path):
                self.add(read)
                self.loosen(tails(path[1:]))

    def _step(self, read: Read, path: Path) -> bool:
        """Take the first step of ``path``, and queue the rest.

        Returns False if other code decides what that step gives, as for a property or a ``__getitem__``.
        That code gets the object itself, so the caller lets it escape.
        """
        x, (via, key), rest = read.value, path[0], path[1:]
        if via is Via.IDENTITY:
            return True
        if via is Via.LEND:
            return self._lend(read)
        if via is Via.LENGTH and type(x) in (dict, np.ndarray, *COLLECTIONS):
            self.take(read, Look(Kind.STATE, "len({0})"))
            return True
        if type(x) in (dict, OrderedDict) and key == "get" and rest and rest[0].via is Via.CALL_WITH:
            self.add(self.take(read, Look(Kind.OBJECT, ENTRY, rest[0].key, f"[{rest[0].key!r}]")))
            self.loosen(tails(rest))
            return True
        if via is Via.ITEM and type(x) in (dict, OrderedDict):
            return self._go_on(read, Look(Kind.OBJECT, ENTRY, key, f"[{key!r}]"), rest)
        if via is Via.ITEM and type(x) in (list, tuple) and type(key) is int and -len(x) <= key < len(x):
            return self._go_on(read, Look(Kind.OBJECT, "{0}[{1}]", key, f"[{key}]"), rest)
        if via is not Via.ATTRIBUTE:
            return False
        if type(x) is np.ndarray and key in ("shape", "dtype", "ndim", "size"):
            self.take(read, Look(Kind.STATE, ATTRIBUTE, key))
            return True
        if type(x) is list and key == "append":
            self.take(read, Look(Kind.APPENDED, "{0}.__len__()"))
            self.unsettle(id(x))
            return True
        if key in (ANY_NAME, "__dict__"):
            self._read_every_attribute(read)
            return False
        return self._attribute(read, key, rest)

    def _go_on(self, holder: Read, look: Look, rest: Path) -> bool:
        """Take ``look``, and queue ``rest`` from what it gives. Returns whether it found anything.

        An absent key of a dict counts as found, since no ``__getattr__`` or the like can supply it.
        """
        read = self.take(holder, look)
        self.add(read, rest)
        self.rely_on(look.key, rest)
        self.rely_on(id(holder.value), rest)
        return read.value is not MISSING or type(holder.value) in (dict, OrderedDict)

    def _attribute(self, read: Read, key: str, rest: Path) -> bool:
        """Take the step to the attribute ``key``, as Python would look it up. Returns as ``_step`` does.

        A stored value is read with one ``getattr``, and ``rest`` goes on from it. For a method or a property,
        the function is read from the class, and what it reads in turn is found when it runs.
        """
        x, kind = read.value, type(read.value)
        attribute = Look(Kind.OBJECT, ATTRIBUTE, key, f".{key}")
        if is_a(x, (io.IOBase, *trust.LOCKS)):
            if key not in trust.HARMLESS_METHODS:
                self.cannot_follow(f"reads {read.name}.{key}, the state of a {kind.__name__}")
            return False
        if key in ("__globals__", "__builtins__"):  # which lead to all that the process holds
            self.cannot_follow(f"looks into {read.name}.{key}")
            return True
        member = _member(kind, key)
        own = _member(x, key) if is_a(x, type) else (_own_attributes(x) or {}).get(key, MISSING)
        if is_a(member, GetSetDescriptorType):  # C code computes it, perhaps as a new object each time
            if key != "__class__" and same(look_at(x, attribute), look_at(x, attribute)):
                self._go_on(read, attribute, rest)
            elif key not in ("__class__", *_COMPUTED_FROM_CONTENTS):
                self.cannot_follow(f"reads {read.name}.{key}, which compiled code computes", kind.__module__)
            return False
        if _is_stored(x, own, member):
            return self._go_on(read, attribute, rest)

        # A method, a property or __getattr__ decides. Read where Python looks for it, so that it escapes.
        if not is_a(x, type) and _own_attributes(x) is not None:
            self.add(self.take(read, attribute._replace(expression=OWN_ATTRIBUTE)))
        for cls in (*(x.__mro__ if is_a(x, type) else ()), *kind.__mro__):
            if trust.is_users_class(cls) or (trust.can_be_changed(cls) and key in vars(cls)):
                self.add(
                    self.take(self.root(cls, cls.__name__), attribute._replace(expression=OWN_ATTRIBUTE))
                )
        if is_a(member, MemberDescriptorType) or (is_a(x, type) and is_a(own, trust.BUILT_IN_METHODS)):
            self._follow_built_in_member(read, attribute, member)
        if not _is_python_method(member) or own is not MISSING or is_a(x, type):
            return False
        self.add(read, LENT)
        self.loosen(tails(rest))
        return True

    def _lend(self, read: Read) -> bool:
        """Account for an object that is handed to Python functions alone. False if it must escape instead."""
        kind = type(read.value)
        is_ordinary = all(
            trust.can_be_changed(cls) and not trust.is_trusted(cls.__module__) for cls in kind.__mro__[:-1]
        )
        if not is_ordinary or trust.unknown_base(kind) or "__self__" in self._loose:
            return False
        if not is_a(_member(kind, "__getattribute__"), trust.BUILT_IN_METHODS):
            return False
        self.lent.append(read)
        self.add(self.take(read, _TYPE))
        return True

    def _follow_built_in_member(self, read: Read, attribute: Look, member: object) -> None:
        """Reads what a descriptor written in C gives, so that it escapes too; no Python code would show it.

        That is the value in a ``__slots__`` entry, or a built-in class's method such as ``datetime.now``.
        """
        if is_a(member, MemberDescriptorType):
            self.add(self.take(read, attribute._replace(expression="attempt({1}.__get__, {0})", key=member)))
        else:
            self.add(self.take(read, attribute._replace(expression=LINK, key=look_at(read.value, attribute))))

    def _read_every_attribute(self, read: Read) -> None:
        """Follow each attribute of an object, since code computes the name that it reads."""
        x = read.value
        module = x.__name__ if is_a(x, ModuleType) else (x if is_a(x, type) else type(x)).__module__
        if package(module) in self.foreign:  # its package holds a blind spot already
            return
        if self.blind_spot and is_a(x, ModuleType | type):  # the trace will not be kept, and this is slow
            return
        self.unsettle(id(x))  # such code may also assign to any attribute
        if is_a(x, ModuleType) and trust.is_pure(module) and not module.endswith("random"):
            names = [name for name in vars(x) if name == "random"]  # all else in it is pure
        else:
            classes = filter(trust.is_users_class, (x if is_a(x, type) else type(x)).__mro__)
            names = [name for cls in classes for name in vars(cls)]
            is_ours = _listed_attributes(x) is not None
            names += [name for name in _visible_attributes(x) if not (is_ours and name.startswith("_"))]
        for name in names:
            if not (isinstance(name, str) and name.startswith("__") and name.endswith("__")):
                self.add(read, (Step(Via.ATTRIBUTE, name),))

    def _escape(self, read: Read) -> None:
        """Read all that code which holds the object could get from it without naming an attribute."""
        x = read.value
        if x is sys.stdout or x is sys.stderr:
            return
        if x is sys.modules:
            self.cannot_follow("looks into sys.modules")
            return
        self._check_trust(read)
        looks = self._looks_into(x)
        for look in looks:
            part = self.take(read, look)
            if look.kind is Kind.OBJECT:
                self.add(part)
        if looks:
            self.unsettle(id(x))
        if is_a(x, GeneratorType):
            self.generators[id(x.gi_frame)] = read
        elif is_a(x, FunctionType):
            self.functions[x.__code__].append(read)
            self.function_escaped(read)
        if type(x) is np.ndarray:
            self._offer(read, [] if x.base is None else ["base"])
        elif is_a(x, type):
            self._escape_class(read)
        elif type(x) not in (dict, *COLLECTIONS):
            self._escape_instance(read)

    def _looks_into(self, x: object) -> list[Look]:
        """The looks that cover the contents of an object that escapes."""
        return looks_into(x)

    def is_harmless_call(self, function: object) -> bool:
        """Whether a compiled function or class depends on its arguments alone. A subclass knows of more."""
        return trust.is_harmless_call(function)

    def function_escaped(self, read: Read) -> None:
        """Called for each Python function that escapes. ``Reach`` overrides it to follow the closure."""

    def method_found(self, code: CodeType) -> None:
        """Called for each method of a class that escapes. ``Reach`` overrides it to read those that ran."""

    def _check_trust(self, read: Read) -> None:
        """Record a blind spot if the object is compiled code, or holds state, that we cannot account for."""
        x = read.value
        if any(x is f or type(x) is f for f in _REFLECTING):
            self.loosen([(ANY_ATTRIBUTE,)])
        elif is_a(x, type):
            base = trust.unknown_base(x) or x
            if not trust.can_be_changed(base) or trust.unknown_base(x):
                self._check_call(read, base)
        elif is_a(x, (*trust.BUILT_IN_METHODS, type(np.sum), type(np.random.default_rng))):
            self._check_call(read, x)
            if getattr(x, "__name__", None) in READS_ANY_OBJECT:
                self.loosen([(ANY_ATTRIBUTE,)])
        elif is_a(x, io.IOBase) and (is_a(x, io.StringIO) or attempt(x.readable) is not True):
            pass  # it can be printed to, and what is left to read in a StringIO is its hidden state
        elif (base := trust.unknown_base(type(x))) is not None:
            # A compiled function says best which package it serves.
            module = attempt(getattr, x, "__module__") if callable(x) else base.__module__
            what = f"reads {read.name}, whose state is kept by compiled code ({type(x).__name__})"
            self.cannot_follow(what, module if isinstance(module, str) else base.__module__)

    def _check_call(self, read: Read, function: object) -> None:
        """Records a blind spot unless this compiled function or class depends on its arguments alone."""
        if not self.is_harmless_call(function):
            what = f"uses {read.name}, which may depend on more than its arguments"
            self.cannot_follow(what, trust.home_of(function))

    def _escape_class(self, read: Read) -> None:
        """Offer a class's attributes to the loose paths, and list its methods, in case one of them runs."""
        cls = read.value
        self._offer(read, [ANY_NAME, *[name for base in cls.__mro__ for name in vars(base)]])
        if not trust.can_be_changed(cls) or trust.is_trusted(cls.__module__):
            return
        for other in (*cls.__bases__, type(cls)):
            if trust.can_be_changed(other):
                self.add(self.root(other, other.__name__))
        if trust.is_users_class(cls):  # an attribute that code looked for in vain may be there next time
            self.take(read, Look(Kind.STRUCTURE, "len({0}.__dict__)"))
        is_read_by_us = any(trust.is_trusted(base.__module__) for base in cls.__mro__)
        for name, member in list(vars(cls).items()):
            codes = _codes_of(member)
            for code in codes:
                self.methods[code].append((read, name))
                self.method_found(code)
            if codes or not isinstance(name, str):
                continue
            is_special_method = name.startswith("__") and callable(member) and not is_a(member, type)
            has_defaults = name == "_field_defaults" and bool(member)  # a named tuple's __new__ is not heard
            if is_special_method or has_defaults or (is_read_by_us and not name.startswith("_")):
                self.add(read, (Step(Via.ATTRIBUTE, name),))

    def _escape_instance(self, read: Read) -> None:
        """Offer an object's attributes to the loose paths, and follow those that unheard code may read."""
        x, kind = read.value, type(read.value)
        own = _visible_attributes(x)
        names = {ANY_NAME, *own, *[name for cls in kind.__mro__ for name in vars(cls)]}
        self._offer(read, names)
        for name in _read_by_unheard_code(x, own, names):
            is_lent = name == "__self__" and is_a(x, MethodType) and _is_python_method(x.__func__)
            self.add(read, (Step(Via.ATTRIBUTE, name), *(LENT if is_lent else ())))
        if trust.can_be_changed(kind):
            self.add(self.take(read, _TYPE))

        # An attribute that code looked for in vain may be there the next time.
        if is_a(x, ModuleType | FunctionType):
            if not trust.is_pure(x.__name__ if is_a(x, ModuleType) else x.__globals__.get("__name__")):
                self.take(read, Look(Kind.STRUCTURE, "len({0}.__dict__)"))
        elif _own_attributes(x) is not None and not _is_private_to_us(x):
            self.take(read, Look(Kind.STRUCTURE, "tuple({0}.__dict__)"))

    def _offer(self, read: Read, names: Iterable[str]) -> None:
        """Let the loose paths, of now and of later, start at these attributes of an escaped object.

        The object is indexed under each of ``names``. If any code reads ``.rate`` of an object that it does
        not identify, ``rate`` is thus read from every escaped object that has one.
        """
        for name in names:
            self._having[name].append(read)
            if name in self._loose:
                self._waiting += [(read, path) for path in self._loose[name]]


def _member(cls: type, key: str) -> object:
    """What ``cls`` or its first base has under ``key``, without running any descriptor."""
    for base in cls.__mro__:
        if key in vars(base):
            return vars(base)[key]
    return MISSING


def _is_stored(x: object, own: object, member: object) -> bool:
    """Whether an attribute is a stored value, which reading gives without running any other code.

    ``own`` is what ``x`` itself has under that name, and ``member`` is what its class has.
    """
    has_own_lookup = not is_a(_member(type(x), "__getattribute__"), trust.BUILT_IN_METHODS)
    if has_own_lookup or trust.unknown_base(type(x)):
        return False
    if is_a(member, MemberDescriptorType):
        return attempt(member.__get__, x) is not MISSING  # type: ignore[attr-defined]
    if hasattr(type(member), "__set__"):
        return False
    if own is MISSING:
        return member is not MISSING and not hasattr(type(member), "__get__")
    return not is_a(x, type) or is_a(own, FunctionType) or not hasattr(type(own), "__get__")


def _own_attributes(x: object) -> Mapping[str, object] | None:
    """The object's ``__dict__``, if it has one, found without running any code of its class."""
    lookup = threading.local.__getattribute__ if is_a(x, threading.local) else object.__getattribute__
    found = attempt(lookup, x, "__dict__")
    return found if is_a(found, dict | MappingProxyType) else None


def instance_attributes(x: object) -> list[str]:
    """The names of the attributes that ``x`` stores, in its ``__dict__`` or in slots."""
    if is_a(x, type):
        return []
    members = [item for cls in type(x).__mro__ if trust.can_be_changed(cls) for item in vars(cls).items()]
    slots = [name for name, member in members if is_a(member, MemberDescriptorType)]
    return [name for name in _own_attributes(x) or () if isinstance(name, str)] + slots


def _is_private_to_us(x: object) -> bool:
    """Whether ``x`` is a part of our training loop, which the user's code never gets hold of.

    Its attributes then need no guards, beyond those that its class lists in ``_watched``.
    """
    return _listed_attributes(x) is not None and type(x).__module__.startswith("loopgrad.tasks.")


def _visible_attributes(x: object) -> list[str]:
    """The attributes that ``x`` stores and that the user's code could name."""
    return [] if _is_private_to_us(x) else instance_attributes(x)


def _read_by_unheard_code(x: object, own: list[str], names: set[str]) -> list[str]:
    """The attributes of ``x`` that Python itself, NumPy or loopgrad may read, with no path to show it.

    ``own`` has the attributes that ``x`` stores, and ``names`` also those of its class.
    """
    if (listed := _listed_attributes(x)) is not None:
        found = list(listed)
    elif is_a(x, SimpleNamespace) or any(trust.is_trusted(cls.__module__) for cls in type(x).__mro__):
        # NumPy and loopgrad read all of their own objects, and a SimpleNamespace compares itself in C.
        found = [name for name in own if not name.startswith("__")]
    elif is_a(x, ModuleType):
        found = [name for name in own if name == "__getattr__" and not trust.is_pure(x.__name__)]  # type: ignore[attr-defined]
    else:
        found = [name for name in _READ_BY_NUMPY if name in names]
    is_plain_builtin = is_a(x, type(np.sum)) or (is_a(x, BuiltinFunctionType) and not _is_bound(x))
    if (callable(x) or "__get__" in names) and not is_plain_builtin:
        found += [name for name in _WRAPPED if name in names]
    return found


def _is_python_method(member: object) -> bool:
    """Whether this member of a class hands the object only to Python functions that the hook hears.

    If so, the object need only be lent to it, and does not escape.
    """
    if type(member) is property:
        return all(_is_python_method(f) for f in (member.fget, member.fset, member.fdel) if f is not None)
    if type(member) in (staticmethod, classmethod):
        return _is_python_method(member.__func__)  # type: ignore[attr-defined]
    return type(member) is FunctionType and not trust.is_trusted(member.__globals__.get("__name__"))


def _listed_attributes(x: object) -> tuple[str, ...] | None:
    """The attributes that matter, if the object's class is one of ours that lists them in ``_watched``.

    Our code is unheard, so all attributes of our objects would otherwise count as read. None if there is no
    list.
    """
    if is_a(x, type) or not any(package(cls.__module__) == "loopgrad" for cls in type(x).__mro__):
        return None
    return getattr(type(x), "_watched", None)


def _is_bound(member: Any) -> bool:
    """Whether ``member`` is a method of some object, and not a plain function.

    A bound method holds its object in ``__self__``, which must then be followed too.
    """
    if not is_a(member, (MethodType, *trust.BUILT_IN_METHODS)):
        return False
    return not is_a(getattr(member, "__self__", None), ModuleType | type(None))


def _codes_of(member: Any, depth: int = 4) -> list[CodeType]:
    """The code of the Python functions that run when this member of a class is used.

    Properties and decorators are unwrapped, up to ``depth`` levels. When the hook later reports that code, it
    can be traced back to its class.
    """
    if is_a(member, FunctionType):
        return [member.__code__]
    if is_a(member, property):
        inner = [member.fget, member.fset, member.fdel]
    elif is_a(member, staticmethod | classmethod):
        inner = [member.__func__]
    elif hasattr(type(member), "__get__"):
        inner = [(_own_attributes(member) or {}).get(name) for name in ("__wrapped__", "func")]
    else:
        return []
    return [code for function in inner if depth for code in _codes_of(function, depth - 1)]
