"""Following the paths of the code that runs through the objects that were there before it."""

import builtins
import collections
import contextvars
import functools
import gc
import importlib.util
import math
import operator
import os
import sys
import sysconfig
import weakref
from collections.abc import Mapping
from types import (
    CodeType,
    FunctionType,
    GeneratorType,
    GetSetDescriptorType,
    MappingProxyType,
    MemberDescriptorType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

from loopgrad.graph.source import tracing_error
from loopgrad.graph.tracer import Tracer
from loopgrad.outside import reads
from loopgrad.outside.paths import ATTRIBUTE, ITEM, LENGTH, Path, paths_of, tails
from loopgrad.outside.reads import MISSING, Contents, Read, is_a, is_atom, look

MOST_READS = 200_000
TRUSTED_FROM = 1 << 18  # bytes; a smaller array is compared even if it is read-only, which can be undone
FEW = 16  # entries of a container that are each checked by a line of their own
TRUSTED = frozenset({"loopgrad", "numpy", "optree"})
"""Packages whose results depend on their arguments alone. They may read all of an object of their own."""
SCIENTIFIC = frozenset(
    {"scipy", "pandas", "torch", "jax", "jaxlib", "sklearn", "statsmodels", "xarray", "einops", "sympy"}
)
"""Large packages whose globals, like the standard library's, are taken to be settled."""
_GIVEN = TRUSTED.union(sys.builtin_module_names)

APPENDED = "{0}.__len__()"
CONTENTS, FROZEN = "{0}", "(is_frozen({0}), {0}.shape, sample({0}))"
_ENTRY, _OWN, _ANY = "{0}.get({1}, MISSING)", "{0}.__dict__.get({1}, MISSING)", "getattr({0}, {1}, MISSING)"
_WRAPPED = ("__self__", "__func__", "__wrapped__", "func", "args", "keywords", "fget", "fset")
_COLLECTIONS = (list, tuple, set, frozenset, collections.deque, *map(type, ({}.keys(), {}.values())))
_HOLDERS: Any = (type({}.items()), np.ufunc)  # whose dict or Python function no attribute gives
_PRYING = (getattr, hasattr, vars, dir, operator.attrgetter, operator.methodcaller)
_HEAP = 1 << 9  # the flag of a class that is not built in, and so can be changed
_CACHED = type(functools.cache(len))
_STANDARD = (os.path.join(sysconfig.get_path("stdlib"), ""), "<frozen")


def package(module: Any) -> str:
    return module.partition(".")[0] if isinstance(module, str) else ""


def is_standard(code: CodeType) -> bool:
    """By its file, since a user's module may have the name of one in the standard library."""
    return code.co_filename.startswith(_STANDARD) and "-packages" not in code.co_filename


def is_library(module: Any) -> bool:
    """Whether the module of this name was installed, and so is not the user's own."""
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return package(module) in _GIVEN or file.startswith(_STANDARD) or "-packages" in file


class Reach:
    """The reads that the code entered so far may make. Each is taken before that code can change its value.

    An object *escapes* where a path ends: then any code may hold it. All of an escaped array or container is
    read, and of any other object the attributes that some code names.
    """

    def __init__(self, most_entries: float) -> None:
        self.most_entries = most_entries
        """Of a longer container, the entries are read, and looked into only if some code writes."""
        self.reads: list[Read] = []
        self.first: dict[int, Read] = {}
        """By the id of an object, the read that reached it first."""
        self.functions: dict[CodeType, list[Read]] = {}
        self.entered: set[CodeType] = set()
        self.generators: dict[int, Read] = {}
        """By the id of their frames."""
        self.absent: set[str] = set()
        """Modules that the code imports, and that had not been imported."""
        self.writes = False
        self._scopes: dict[tuple[CodeType, int], dict[str, Any]] = {}
        self._methods: set[tuple[CodeType, type]] = set()
        self._unopened: list[Read] = []
        self._made: dict[Any, Read] = {}
        self._followed: set[tuple[int, Path]] = set()
        self._escaped: dict[int, Read] = {}
        self._having: dict[str, list[Read]] = {}
        self._loose: dict[str, set[Path]] = {}
        self._any_attribute = False
        self._waiting: list[tuple[Read, Path]] = []

    def root(self, x: Any, name: str) -> Read:
        if id(x) not in self.first:
            self.first[id(x)] = Read(None, "", None, x, name)
            self.reads.append(self.first[id(x)])
        return self.first[id(x)]

    def follow(self, read: Read, path: Path = ()) -> None:
        self._waiting.append((read, path))
        self._work()

    def enter(self, code: CodeType, namespace: dict[str, Any]) -> None:
        """Note that ``code``, which has these globals, is about to run."""
        if (code, id(namespace)) in self._scopes:
            return
        self._scopes[code, id(namespace)] = namespace
        self.entered.add(code)
        found = paths_of(code)
        if found.writes and not self.writes:
            self.writes, self.most_entries = True, math.inf
            for read in self._unopened:
                self._escape(read)
        if is_standard(code) or package(namespace.get("__name__")) in SCIENTIFIC:
            if namespace is vars(os) and "environ" in found.globals:
                self._waiting.append((self.root(os.environ, "os.environ"), ()))
            if {"np", "random"} <= set(code.co_names):  # it may fall back on NumPy's global generator
                self._waiting.append((self.root(np.random.random.__self__, "np.random"), ()))  # type: ignore[attr-defined]
        else:
            scope = self.root(namespace, "")
            # A module's own entries, such as __loader__, lead to all of a test runner or a notebook.
            every = {name: ((),) for name in namespace if name[:2] != "__"} if found.any_global else {}
            for name, paths in (found.globals | every).items():
                self._waiting += [(self._read(scope, _ENTRY, name, name), path) for path in paths]
                if name not in namespace and not _is_built_in(name):
                    added = self._read(self.root(vars(builtins), ""), _ENTRY, name, name)
                    self._waiting += [(added, path) for path in paths]
            for name, level in found.imports:
                self.imports("." * level + name, namespace.get("__package__"))
            for function in self.functions.get(code, ()):
                self._open(function)
        self._loosen(list(found.loose))
        if found.any_attribute and package(namespace.get("__name__")) not in SCIENTIFIC:
            self._read_any_attribute()
        self._work()

    def enter_all(self) -> None:
        """Take it that all of the user's code that is in reach runs, where the hook may not see it."""
        while True:
            scopes = [(code, found[0].value.__globals__) for code, found in self.functions.items()]
            for (code, _), namespace in self._scopes.items():
                scopes += [(inner, namespace) for inner in code.co_consts if is_a(inner, CodeType)]
            unrun = [(code, at) for code, at in scopes if code not in self.entered]
            if not (unrun := [(code, at) for code, at in unrun if not is_library(at.get("__name__"))]):
                return
            for code, namespace in unrun:
                self.enter(code, namespace)
                self.call(code, None)

    def call(self, code: CodeType, variables: Mapping[str, Any] | None) -> None:
        """Note the arguments with which ``code`` is about to run. None stands for any."""
        if variables and code.co_argcount:  # it may be a method that no code names, or only ours
            kind = type(variables.get(code.co_varnames[0]))
            if kind is not Tracer and kind.__flags__ & _HEAP and (code, kind) not in self._methods:
                self._methods.add((code, kind))
                for name, x in [member for cls in kind.__mro__ for member in vars(cls).items()]:
                    if name == code.co_name or (is_a(x, FunctionType) and x.__code__ is code):
                        self._waiting.append((self.root(kind, kind.__name__), ((ATTRIBUTE, name),)))
        for name, paths in paths_of(code).variables.items():
            if name in code.co_freevars:
                continue
            if variables is None or name not in variables:
                self._loosen([tail for path in paths for tail in tails(path)])
                continue
            x = variables[name]
            if id(x) in self.first:
                self._waiting += [(self.first[id(x)], path) for path in paths]
                continue
            for path in paths:  # the object is new, but not its class, and perhaps not what it holds
                self._loosen(tails(path[1:]))
                if path and package(type(x).__module__) not in _GIVEN:
                    self._waiting.append((self.root(type(x), type(x).__name__), path))
        self._work()

    def _read(self, holder: Read, expression: str, key: Any, name: str, derived: bool = False) -> Read:
        index = id(holder.value), expression, type(key), key
        if index not in self._made:
            if len(self.reads) >= MOST_READS:
                raise tracing_error(
                    f"a traced function may read at most {MOST_READS:,} objects from outside, and {name} is "
                    "one too many; keep such data in arrays"
                )
            value = look(expression, holder.value, key)
            value = Contents(value) if expression == CONTENTS else value
            self._made[index] = read = Read(holder, expression, key, value, name, derived)
            self.reads.append(read)
            if not derived and (type(value).__dictoffset__ or not is_atom(value)):
                self.first.setdefault(id(value), read)
        return self._made[index]

    def _state(self, holder: Read, expression: str, key: Any = None) -> None:
        self._read(holder, expression, key, holder.name, derived=True)

    def _work(self) -> None:
        while self._waiting:
            read, path = self._waiting.pop()
            read = self.first.get(id(read.value), read)
            if (id(read.value), path) in self._followed or id(read.value) not in self.first:
                continue
            self._followed.add((id(read.value), path))
            if is_a(read.value, Tracer):
                continue
            if not path:
                self._escape(read)
            elif not self._step(read, *path[0], path[1:]):
                self._waiting.append((read, ()))
                self._loosen(tails(path[1:]))

    def _step(self, read: Read, kind: str, key: Any, rest: Path) -> bool:
        """Take one step of a path. False where code that gets the object itself decides what that gives."""
        x = read.value
        if kind == LENGTH and type(x) in (dict, np.ndarray, *_COLLECTIONS):
            self._state(read, "len({0})")
        elif kind == ITEM and type(x) is dict:
            self._waiting.append((self._read(read, _ENTRY, key, f"{read.name}[{key!r}]"), rest))
        elif kind == ITEM and type(x) in (list, tuple) and isinstance(key, int) and -len(x) <= key < len(x):
            self._waiting.append((self._read(read, "{0}[{1}]", key, f"{read.name}[{key}]"), rest))
        elif kind != ATTRIBUTE:
            return False
        elif type(x) is np.ndarray and key in ("shape", "dtype", "ndim", "size"):
            self._state(read, _ANY, key)
        elif type(x) is list and key == "append":
            self._state(read, APPENDED)
        else:
            return self._attribute(read, key, rest)
        return True

    def _attribute(self, read: Read, key: str, rest: Path) -> bool:
        x, name = read.value, f"{read.name}.{key}"
        found = [self._read(read, _OWN, key, name)] if _own(x) is not None and not is_a(x, type) else []
        plain = True
        if not is_library(type(x).__module__):
            self._state(read, "type({0})")
            if is_a(x, type):  # its metaclass
                self._waiting.append((self.root(type(x), read.name), ((ATTRIBUTE, key), *rest)))
        for cls in (x if is_a(x, type) else type(x)).__mro__:
            member = vars(cls).get(key, MISSING)
            if is_a(member, MemberDescriptorType | GetSetDescriptorType) and not is_a(x, type):
                # A C type may compute the attribute anew each time; then there is nothing to hold on to.
                if key[:2] != "__" or key in (*_WRAPPED, "__name__"):
                    stored = reads.same(look(_ANY, x, key), look(_ANY, x, key))
                    found += [self._read(read, _ANY, key, name)] if stored else []
                plain &= is_a(member, MemberDescriptorType) and key != "__dict__"
                continue
            binds = hasattr(type(member), "__get__")
            plain &= not binds
            if not is_library(cls.__module__) or (member is not MISSING and cls.__flags__ & _HEAP):
                inherited = self._read(self.root(cls, cls.__name__), _OWN, key, name)
                self._waiting.append((inherited, () if binds else rest))
                found += [] if binds else [inherited]
        self._waiting += [(one, rest) for one in found]
        return plain and any(one.value is not MISSING for one in found)

    def _escape(self, read: Read) -> None:
        x, name = read.value, read.name
        self._escaped[id(x)] = read
        more: list[Read] = []
        if is_a(x, np.ndarray) and not x.dtype.hasobject:
            frozen = x.nbytes >= TRUSTED_FROM and reads.attempt(reads.is_frozen, x) is True
            self._state(read, FROZEN if frozen else CONTENTS)
            if type(x) is np.ndarray:
                return
        elif is_a(x, np.ndarray):
            self._entries(read, list(x.flat), "{0}.flat", "{0}.flat[{1}]")
        elif is_a(x, dict | MappingProxyType):
            self._state(read, "tuple({0})")
            if len(x) > FEW:
                self._state(read, "Entries({0}.values())")
            items = list(x.items()) if self._opens(read, len(x)) else []
            keys = [key for key, value in items if len(x) <= FEW or not is_atom(value)]
            more = [self._read(read, _ENTRY, key, f"{name}[{key!r:.40}]") for key in keys]
            more += [self.root(key, f"a key of {name}") for key, _ in items if not is_atom(key)]
        elif is_a(x, _COLLECTIONS):
            self._entries(read, list(x), "{0}", "{0}[{1}]" if is_a(x, list | tuple) else "tuple({0})[{1}]")
        elif _may_read_any_attribute(x):
            self._read_any_attribute()
        elif is_a(x, GeneratorType):
            self.generators[id(x.gi_frame)] = read
        elif is_a(x, FunctionType):
            self._read(read, "{0}.__code__", None, name)
            self.functions.setdefault(x.__code__, []).append(read)
            if package(x.__globals__.get("__name__")) in TRUSTED or is_standard(x.__code__):
                # The set that guards a repr against recursion is full when it is first seen.
                cells = enumerate(x.__code__.co_freevars)
                more = [self._cell(read, i) for i, cell in cells if cell != "repr_running"]
            elif x.__code__ in self.entered and package(x.__globals__.get("__name__")) not in SCIENTIFIC:
                self._open(read)
        elif is_a(x, contextvars.ContextVar | weakref.ref):
            more = [self._read(read, "{0}()" if callable(x) else "{0}.get(None)", None, name)]
        elif type(x) is _CACHED and not is_library(getattr(x, "__module__", "")):
            self._state(read, "({0}.cache_info()[1:], Entries(cached_results({0})))")
            more = [self.root(y, f"{name}()") for y in reads.cached_results(x) if not is_atom(y)]
        elif is_a(x, _HOLDERS):
            more = [self.root(y, name) for y in gc.get_referents(x) if is_a(y, dict) or callable(y)]
        elif reads.has_hidden_state(x):
            self._state(read, "hidden_state({0})")
            if is_a(x, collections.abc.Iterator):  # such as map(f, generator)
                inner = [y for part in gc.get_referents(x) for y in (part if type(part) is tuple else [part])]
                more = [self.root(y, name) for y in inner if is_a(y, GeneratorType | FunctionType)]
        self._waiting += [(one, ()) for one in more]
        if type(x) not in (dict, *_COLLECTIONS):
            self._attributes(read)

    def _entries(self, read: Read, entries: list[Any], every: str, one: str) -> None:
        many = len(entries) > FEW
        self._state(read, f"Entries({every})" if many else f"len({every})")
        for i, entry in enumerate(entries if self._opens(read, len(entries)) else ()):
            if not (many and is_atom(entry)):
                self._waiting.append((self._read(read, one, i, f"{read.name}[{i}]"), ()))

    def _opens(self, read: Read, entries: int) -> bool:
        self._unopened += [read] if entries > self.most_entries else []
        return entries <= self.most_entries

    def _attributes(self, read: Read) -> None:
        x = read.value
        classes = (x if is_a(x, type) else type(x)).__mro__
        own = [] if is_a(x, type) else list(_own(x) or ())
        meta = type(x).__mro__[:-2] if is_a(x, type) else ()
        names = {*own, *[name for cls in (*classes, *meta) for name in vars(cls)]}
        whole: Any = ()
        if is_a(x, type | ModuleType):
            if self._any_attribute and not is_library(x.__module__ if is_a(x, type) else x.__name__):
                whole = [name for name in vars(x) if name[:2] != "__"]
        elif "_watched" in names and any(package(cls.__module__) == "loopgrad" for cls in classes):
            whole, names = type(x)._watched, names.difference(own)
        elif (
            self._any_attribute
            or is_a(x, SimpleNamespace)  # its ==, in and repr run in C, and read all of it
            or any(package(cls.__module__) in TRUSTED for cls in classes)
        ):
            slots = [k for cls in classes for k, v in vars(cls).items() if is_a(v, MemberDescriptorType)]
            whole = [name for name in own + slots if name[:2] != "__"]
        if (own or is_a(x, SimpleNamespace) or not is_library(type(x).__module__)) and not is_a(
            x, ModuleType
        ):
            # An attribute that code looks for, and does not find, may be there the next time.
            self._state(read, "(type({0}), len({0}.__dict__))" if _own(x) is not None else "type({0})")
        whole = [*whole, *names.intersection(["__array_interface__"])]
        if (callable(x) or "__get__" in names) and not is_a(x, type):
            whole = [*whole, *names.intersection(_WRAPPED)]
        self._waiting += [(read, ((ATTRIBUTE, name),)) for name in whole]
        for name in names:
            self._having.setdefault(name, []).append(read)
            self._waiting += [(read, path) for path in self._loose.get(name, ())]

    def _read_any_attribute(self) -> None:
        if not self._any_attribute:
            self._any_attribute = True
            for read in list(self._escaped.values()):
                self._attributes(read)

    def _loosen(self, paths: list[Path]) -> None:
        for path in paths:
            known = self._loose.setdefault(path[0][1], set())
            if path not in known:
                known.add(path)
                self._waiting += [(read, path) for read in self._having.get(path[0][1], ())]

    def _open(self, read: Read) -> None:
        """Read the cells and defaults of a function whose code runs."""
        function = read.value
        for i, name in enumerate(function.__code__.co_freevars):
            paths = paths_of(function.__code__).variables.get(name, ())
            self._waiting += [(self._cell(read, i), path) for path in paths]
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                self._waiting.append((self._read(read, f"{{0}}.{name}", None, f"{read.name}.{name}"), ()))

    def _cell(self, read: Read, i: int) -> Read:
        expression = "{0}.__closure__[{1}].cell_contents"
        if look(expression, read.value, i) is MISSING:
            expression = f"attempt(lambda: {expression})"
        return self._read(read, expression, i, read.value.__code__.co_freevars[i])

    def imports(self, name: str, within: str | None) -> None:
        full = reads.attempt(importlib.util.resolve_name, name, within)
        for module in {full, package(full)} if full is not MISSING else ():
            if module in sys.modules:
                self._waiting.append((self.root(sys.modules[module], module), ()))
            else:
                self.absent.add(module)
        self._work()


def _own(x: Any) -> Mapping[str, Any] | None:
    """The object's ``__dict__``, without asking its ``__getattr__``."""
    found = reads.attempt(type(x).__getattribute__, x, "__dict__")
    return found if is_a(found, dict | MappingProxyType) else None


def _is_built_in(name: str) -> bool:
    return getattr(vars(builtins).get(name), "__module__", None) in ("builtins", "io", "_io")


def _may_read_any_attribute(x: Any) -> bool:
    """Whether ``x`` is C code that reads attributes which no bytecode names, under whatever name it goes."""
    if any(x is f or type(x) is f for f in _PRYING):
        return True
    return (x if is_a(x, type | type(len)) else type(x)).__module__ == "_pickle"
