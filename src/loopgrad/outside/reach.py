"""Starts the paths of each piece of code that runs: at its globals, its closure and its arguments.

``hook`` reports a call just before its first line runs. ``Reach`` then reads all that the call could reach,
through ``objects``, so every read is taken before that code can change its value.

A *path* is a chain such as ``config.sizes["h"]``, read from the bytecode. Where it ends, the object
*escapes*: all of it counts as read. A *loose* path starts at an unknown object, and so is tried on every
escaped one. An *old* object is one that existed before the trace.
"""

import abc
import builtins
import importlib.util
import sys
from collections.abc import Iterable, Mapping
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

import numpy as np

from loopgrad.graph.tracer import Tracer
from loopgrad.outside import trust
from loopgrad.outside.contents import ENTRY
from loopgrad.outside.hook import Role
from loopgrad.outside.objects import Objects
from loopgrad.outside.paths import ANY_ATTRIBUTE, UNDERSTOOD_BUILTINS, Paths, Step, Via, paths_of, tails
from loopgrad.outside.reads import Kind, Look, Read, attempt, look_at
from loopgrad.outside.snapshots import MISSING
from loopgrad.outside.trust import is_a, package

Namespace = dict[str, Any]
CELL = "{0}.__closure__[{1}].cell_contents"
_REAL_BUILTINS = {name: vars(builtins)[name] for name in UNDERSTOOD_BUILTINS}
_CONSTRUCTORS = ("__new__", "__init__", "__post_init__")
_MAKE_ANY_CLASS = frozenset({"type", "__class__", "cls", "replace"})  # as in type(self)()
_NOT_OPERATORS = frozenset(
    {"__init_subclass__", "__del__", "__repr__", "__str__"}
    | {"__getstate__", "__setstate__", "__reduce__", "__annotate__", "__annotate_func__", "__replace__"}
)


class _Scope(NamedTuple):
    """Code that has been entered, with its globals."""

    code: CodeType
    namespace: Namespace
    paths: Paths
    is_followed: bool
    """Whether its globals are read. Those of the pure standard library and of foreign packages are not."""


class Reach(Objects):
    """Everything outside itself that the code entered so far can read."""

    def __init__(self, foreign: Iterable[str] = ()) -> None:
        super().__init__(foreign)
        self.home: str | None = None
        """The package of the first code that was entered, which never counts as foreign."""
        self.absent: set[str] = set()
        """Modules that the code imports, and that had not been imported before."""
        self._scopes: dict[tuple[int, int], _Scope] = {}
        self.entered: dict[CodeType, _Scope] = {}
        self._inner: dict[CodeType, Namespace] = {}  # functions that the entered code defines
        self._new_arguments: set[tuple[int, str, type]] = set()

    @property
    def has_users_code(self) -> bool:
        """Whether any code but loopgrad's and NumPy's has been entered."""
        return bool(self._scopes)

    def role_of(self, module: str, function: str) -> Role | None:
        """What a function is to the hook. A subclass answers for its framework, and None leaves it open."""
        return None

    def output_made(self, caller: FrameType | None = None) -> None:
        """Called when the run prints, logs or writes to a stream, which is no part of a traced result.

        ``caller`` is the frame that asks for it, unless that is the innermost one of the user's.
        """

    def leads_to(self, code: CodeType) -> bool:
        """Whether the paths so far lead to a function with this code, or to the code that defines one."""
        return code in self.functions or code in self._inner

    def accounts_for(self, code: CodeType) -> bool:
        """Whether we know how this code could come to run. If not, compiled code has kept it from us."""
        return self.leads_to(code) or code in self.methods

    def enter(self, code: CodeType, namespace: Namespace, arguments: Mapping[str, object] | None) -> bool:
        """Read all that ``code`` can reach, just before it runs.

        Args:
            code: The code of the function that is being called.
            namespace: Its globals.
            arguments: Its parameters' values, or None if they could be anything.

        Returns:
            Whether the code is followed, so that the compiled functions that it calls must be checked too.
        """
        scope = self._scopes.get((id(code), id(namespace))) or self._first_entry(code, namespace)
        self.work()  # so that an argument that comes from a default is known to be old
        if arguments is None:
            self.release_lent()
        else:
            for name in scope.paths.unnamed:
                self._release_argument(arguments.get(name))
        for name, paths in scope.paths.variables.items():
            if name in code.co_freevars:
                continue
            x = MISSING if arguments is None else arguments.get(name, MISSING)
            if id(x) in self.first:
                for path in paths:
                    self.add(self.first[id(x)], path)
            elif (id(code), name, type(x)) not in self._new_arguments:
                self._new_arguments.add((id(code), name, type(x)))
                self._new_argument(x, paths)
        self.work()
        return scope.is_followed

    def _release_argument(self, x: object) -> None:
        """Let an old object escape that a call gets with no name for it, such as one in ``*args``."""
        held = [x, *x] if type(x) is tuple else [x, *x.values()] if type(x) is dict else [x]
        for item in held:
            if id(item) in self.first:
                self.add(self.first[id(item)])

    def _new_argument(self, x: object, paths: Iterable[tuple[Step, ...]]) -> None:
        """Queue the paths from an argument that was made during the trace, or that is MISSING (not known).

        Take ``layer.config.rate`` for a new ``layer``. The layer needs no check, since this run made it.
        But ``config`` may be an attribute of its class, which is old, so the path is followed from the class.
        Or it may be an old object that was put into the layer, and has so escaped; ``.rate`` becomes loose.
        """
        for path in paths:
            self.loosen(tails(path if x is MISSING else path[1:]))
            if path and type(x) is not Tracer and trust.is_users_class(type(x)):
                self.add(self.root(type(x), type(x).__name__), path)

    def _should_follow(self, code: CodeType, module: str) -> bool:
        """Whether to read the globals of this code. Records a blind spot if its running is one."""
        if trust.is_standard(module):
            # What it does for itself is trusted as far as the function is that the user's code called.
            return not trust.is_pure(module) and self.accounts_for(code) and not self.blind_spot
        self.home = self.home or package(module)
        if self.is_foreign(module):
            self.cannot_follow(f"calls {module}.{code.co_qualname}, which uses compiled code")
            return False
        if not self.accounts_for(code):
            self.cannot_follow(f"runs {code.co_qualname} by a way that loopgrad cannot follow")
        return True

    def is_foreign(self, module: object) -> bool:
        """Whether the module of this name lies in a package, not the user's, that holds a blind spot."""
        return package(module) in self.foreign and package(module) != self.home

    def _first_entry(self, code: CodeType, namespace: Namespace) -> _Scope:
        """Queue what is the same for every call of this code: its globals, closure and loose paths."""
        module = str(namespace.get("__name__"))
        is_followed = self._should_follow(code, module)
        shadowed = [
            name
            for name, real in _REAL_BUILTINS.items()
            if namespace.get(name, vars(builtins).get(name)) is not real
        ]
        scope = _Scope(code, namespace, paths_of(code, frozenset(shadowed)), is_followed)
        self._scopes[id(code), id(namespace)] = self.entered[code] = scope
        self._inner |= {inner: namespace for inner in code.co_consts if is_a(inner, CodeType)}

        if is_followed:
            self._start_at_globals(scope)
        elif {"np", "random"} <= set(code.co_names):  # a library may fall back on NumPy's global generator
            self.add(self.root(np.random.random.__self__, "np.random"))  # type: ignore[attr-defined]
        elif module == "abc":  # the answer of isinstance changes when a class is registered
            self.take(self.root(abc.get_cache_token, "abc's registry"), Look(Kind.STATE, "{0}()"))
        for name in scope.paths.assigned:
            self.unsettle(name)
        for read in self.functions.get(code, ()):
            self._start_at_closure(read, scope)
        self.method_found(code)
        loose = scope.paths.loose
        if not is_followed and trust.is_pure(module) and self._may_reflect(scope):
            loose = loose | {(ANY_ATTRIBUTE,)}
        if not is_followed and self.blind_spot:  # it is too late to be complete, and this would be slow
            loose = {path for path in loose if path[0] != ANY_ATTRIBUTE and path[0].key != "__dict__"}
        self.loosen(loose)
        return scope

    def _may_reflect(self, scope: _Scope) -> bool:
        """Whether code whose globals we skip uses ``getattr`` or the like on an object we cannot name.

        If so, every attribute of every escaped object has to count as read.
        """
        names = ("getattr", "hasattr", "setattr", "vars", "dir")
        return any(() in scope.paths.globals.get(name, ()) for name in names)

    def _start_at_globals(self, scope: _Scope) -> None:
        """Queues the paths from each global or built-in name that the code uses, and from its imports."""
        for name, paths in scope.paths.globals.items():
            look = Look(Kind.OBJECT, ENTRY, name, name)
            read = self.take(self.root(scope.namespace, ""), look)
            if read.value is MISSING:
                read = self.take(self.root(vars(builtins), ""), look)
            for path in paths:
                self.add(read, path)
                self.rely_on(name, path)
        for name, level in scope.paths.imports:
            self.imports("." * level + name, scope.namespace.get("__package__"))

    def imports(self, name: str, within: str | None) -> None:
        """Note that code in the package ``within`` imports ``name``, so that the module escapes."""
        full = attempt(importlib.util.resolve_name, name, within)
        if full is MISSING:
            return
        for module in {full, package(full)}:
            if module in sys.modules:
                entry = Look(Kind.OBJECT, ENTRY, module, module)
                self.add(self.take(self.root(sys.modules, ""), entry))
            else:
                self.absent.add(module)

    def function_escaped(self, read: Read) -> None:
        """Guards the code of a function that has escaped, and follows its closure where that can matter.

        For the user's functions, that is once their code has run; ``_first_entry`` handles a later run.
        """
        function = read.value
        module = function.__globals__.get("__name__")
        self.take(read, Look(Kind.OBJECT, "{0}.__code__"))
        if trust.is_pure(module) or self.role_of(str(module), function.__code__.co_name):
            # What it wraps lies in its closure, as for grad(f). The set that guards a repr against
            # recursion is left out, since it is full at the time when it is first seen.
            for index, name in enumerate(function.__code__.co_freevars):
                if name != "repr_running":
                    self.add(self._cell(read, index))
        elif function.__code__ in self.entered:
            self._start_at_closure(read, self.entered[function.__code__])

    def method_found(self, code: CodeType) -> None:
        """If this code has run, reads it as a method of its classes, so that replacing it is noticed.

        Python calls some methods, such as ``__getitem__``, with no name in the bytecode to lead to them.
        """
        if code in self.entered:
            for cls, name in self.methods.get(code, ()):
                self.add(cls, (Step(Via.ATTRIBUTE, name),))

    def _start_at_closure(self, read: Read, scope: _Scope) -> None:
        """Queue the paths from the closed-over variables and the defaults of a function that runs."""
        function: FunctionType = read.value
        if not scope.is_followed:
            return
        for index, name in enumerate(function.__code__.co_freevars):
            for path in scope.paths.variables.get(name, ()):
                self.add(self._cell(read, index), path)
                self.rely_on(name, path)
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                self.add(self.take(read, Look(Kind.OBJECT, f"{{0}}.{name}", suffix=f".{name}")))

    def _cell(self, function: Read, index: int) -> Read:
        """The read of a function's closed-over variable number ``index``."""
        look = Look(Kind.OBJECT, CELL, index)
        if look_at(function.value, look) is MISSING:  # not assigned yet, so that reading it raises
            look = look._replace(expression=f"attempt(lambda: {look.expression})")
        read = self.take(function, look)
        read.name = function.value.__code__.co_freevars[index]
        return read

    def enter_all(self, until_blind: bool = False) -> None:
        """Take it that all code in reach runs, for when the hook cannot tell which does.

        With ``until_blind`` it stops at the first blind spot, for a caller that has no use for more.
        """
        while not (until_blind and self.blind_spot):
            unentered = self._unentered()
            if not unentered:
                return
            for code, namespace in unentered:
                self.enter(code, namespace, None)

    def _unentered(self) -> list[tuple[CodeType, Namespace]]:
        """The code in reach that could run but has not been entered, with its globals."""
        self._follow_special_methods()
        functions = [
            (code, read.value.__globals__) for code, reads in self.functions.items() for read in reads
        ]
        unentered = []
        for code, namespace in [*functions, *self._inner.items()]:
            module = namespace.get("__name__")
            is_skipped = trust.is_pure(module) or trust.is_output(str(module)) or self.is_foreign(module)
            if not is_skipped and (id(code), id(namespace)) not in self._scopes:
                unentered.append((code, namespace))
        return unentered

    def _follow_special_methods(self) -> None:
        """Reach the methods that Python could call with no name in the code: operators and constructors."""
        scopes = self._scopes.values()
        may_make_any = any(_MAKE_ANY_CLASS.intersection(x.code.co_names + x.code.co_varnames) for x in scopes)
        may_be_made = {base for cls in self.named_classes for base in cls.__mro__}
        for cls, name in [method for methods in self.methods.values() for method in methods]:
            if name in _CONSTRUCTORS:
                may_run = may_make_any or cls.value in may_be_made
            else:
                may_run = name.startswith("__") and name not in _NOT_OPERATORS
            if may_run:
                self.add(cls, (Step(Via.ATTRIBUTE, name),))
        self.work()
