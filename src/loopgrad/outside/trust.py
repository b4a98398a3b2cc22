"""The allow-lists: which code and which objects the watcher can account for completely.

Python code can always be followed, wherever it is installed. Compiled code cannot, so it is trusted only if
it is listed here as *pure*: its result depends on its arguments alone. Everything else is a blind spot.
"""

import array
import collections
import contextvars
import functools
import io
import os
import re
import sys
import threading
import types
import weakref
from abc import ABC
from typing import Any

import numpy as np

_TRUSTED = (
    *("loopgrad.", "numpy.", "optree."),
    *("scipy.special.", "scipy.linalg.", "scipy._lib.", "scipy._external."),
)
_PURE_STANDARD = frozenset(
    """abc array bisect builtins cmath collections collections_abc contextlib contextvars copy copyreg
    dataclasses datetime enum fractions functools hashlib heapq itertools json math numbers operator random
    re reprlib sre statistics string struct textwrap types typing unicodedata warnings weakref weakrefset
    zlib""".split()  # noqa: SIM905
)
_IMPURE_NAMES = frozenset(
    """open input eval exec globals locals __import__ __subclasses__ copy_context
    now today utcnow astimezone timestamp fromtimestamp datetime64
    load loadtxt genfromtxt fromfile fromregex memmap open_memmap save savetxt savez savez_compressed tofile
    geterr get_printoptions get_threads""".split()  # noqa: SIM905
)
"""The few functions in those packages that reach the world, or the variables of the running code."""
_OWN_IMPURE_PARTS = ("loopgrad.parallel.", "loopgrad.readers.", "loopgrad.tasks.", "loopgrad.export.")

# What these do is no part of a function's result, as long as they return nothing.
_SILENT_MODULES = ("importlib.", "_frozen_importlib", "warnings.", "_py_warnings.")
_OUTPUT_MODULES = (
    *(*_SILENT_MODULES, "logging.", "traceback.", "bdb."),
    *("pdb.", "debugpy.", "_pydev", "pydevd", "ipykernel.", "IPython.", "_pytest.", "tqdm.", "rich."),
    "loguru.",
)
_OWN_MACHINERY = ("loopgrad.compiler.", "loopgrad.runtime.threads.", "loopgrad.outside.", "threadpoolctl.")
_RUN_USERS_FUNCTIONS = ("loopgrad.outside.lookalike", "loopgrad.outside.repeatable")
THREAD_POOLS = ("threading", "concurrent.futures", "multiprocessing.pool", "multiprocessing.dummy")

CACHED_FUNCTION: type = type(functools.cache(len))
BUILT_IN_METHODS = (
    *(types.BuiltinFunctionType, types.MethodWrapperType, types.MethodDescriptorType),
    *(types.WrapperDescriptorType, types.ClassMethodDescriptorType),
)
DICT_VIEWS: tuple[type, ...] = (type({}.keys()), type({}.values()), type({}.items()))
LOCKS = (type(threading.Lock()), type(threading.RLock()))
HARMLESS_METHODS = frozenset({"write", "writelines", "flush", "__enter__", "__exit__", "release"})
"""All that may be done with a stream or a lock. Any other method tells something of its state."""

_KNOWN_TYPES = frozenset(
    {
        *(object, type, type(None), type(...), type(NotImplemented), bool, int, float, complex, str, bytes),
        *(tuple, list, dict, set, frozenset, range, slice, bytearray, memoryview, array.array, *DICT_VIEWS),
        *(collections.deque, collections.OrderedDict, collections.defaultdict, types.MappingProxyType),
        *(types.SimpleNamespace, types.ModuleType, types.FunctionType, types.MethodType, types.CodeType),
        *(types.MemberDescriptorType, types.GetSetDescriptorType, types.GenericAlias, types.UnionType),
        *(property, staticmethod, classmethod, functools.partial, CACHED_FUNCTION, *BUILT_IN_METHODS),
        *(weakref.ref, contextvars.ContextVar, threading.local, re.Pattern, *LOCKS),
        *(np.ndarray, np.ufunc, type(np.sum), type(np.random.default_rng)),
        type(vars(ABC)["_abc_impl"]),
        type(vars(collections.namedtuple("_", "a"))["a"]),
    }
)
"""The types written in C whose state ``contents`` can read in full, or which have none."""
_MODULES_OF_KNOWN_TYPES = ("typing.", "datetime.", "operator.", "_random.", "numpy.random.")
_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9  # bits of a class's __flags__


def is_a(x: object, kinds: Any) -> bool:
    """``isinstance`` that runs none of the object's own code, which a proxy's ``__class__`` would."""
    return issubclass(type(x), kinds)


def package(module: object) -> str:
    """The top-level package in a module's name: "scipy" for "scipy.stats"."""
    return module.partition(".")[0] if isinstance(module, str) else ""


def is_trusted(module: object) -> bool:
    """Whether the module of this name is part of loopgrad or NumPy, whose code is not followed."""
    return f"{module}.".startswith(_TRUSTED)


def is_output(module: str) -> bool:
    """Whether the module of this name prints, logs, debugs or imports.

    The hook ignores what such code does, unless it returns a value to the user's code.
    """
    return f"{module}.".startswith(_OUTPUT_MODULES)


def is_silent(module: str) -> bool:
    """Whether such a module shows nothing in a second call like the first, as for an import or a warning."""
    return f"{module}.".startswith(_SILENT_MODULES)


def is_own_machinery(module: str) -> bool:
    """Whether the module is our compiler or watcher, whose many calls are of no interest to the watcher."""
    return f"{module}.".startswith(_OWN_MACHINERY) and module not in _RUN_USERS_FUNCTIONS


@functools.lru_cache(1024)
def is_standard(module: str) -> bool:
    """Whether the module of this name is the standard library's, and not a user's own with such a name."""
    top = package(module)
    if top not in sys.stdlib_module_names:
        return False
    file = getattr(sys.modules.get(top), "__file__", None)
    if file is None:
        return True
    # Symbolic links are resolved on both sides, since some installations, such as Homebrew's, use them.
    standard = os.path.realpath(os.path.dirname(functools.__file__))
    folder = os.path.realpath(os.path.dirname(file))
    is_extension = not file.endswith((".py", ".pyc"))
    return is_extension or folder in (standard, os.path.join(standard, top))


def is_pure(module: object) -> bool:
    """Whether the functions of this module depend on their arguments alone, bar ``_IMPURE_NAMES``."""
    if not isinstance(module, str):
        return False
    return is_trusted(module) or (package(module).lstrip("_") in _PURE_STANDARD and is_standard(module))


def reaches_the_world(module: str, name: str) -> bool:
    """Whether a function of a pure module is one of the exceptions, such as ``np.load``."""
    if module == "loopgrad.tasks.task":  # the batch, which a task's loss looks into
        return False
    return name in _IMPURE_NAMES or f"{module}.".startswith(_OWN_IMPURE_PARTS)


def home_of(function: Any) -> str:
    """The name of the module that defines a compiled function, method or class.

    The allow-lists go by module, and a built-in method has no ``__module__``, so its owner is asked.
    """
    if is_a(function, BUILT_IN_METHODS):
        owner = getattr(function, "__objclass__", None) or getattr(function, "__self__", None)
        if is_a(owner, types.ModuleType):
            return str(getattr(owner, "__name__", ""))
        if owner is not None:
            classes = (*(owner.__mro__ if is_a(owner, type) else ()), *type(owner).__mro__)
            defining = next((cls for cls in classes if function.__name__ in vars(cls)), type(owner))
            return str(defining.__module__)
    return str(getattr(function, "__module__", ""))


def is_harmless_call(function: Any) -> bool:
    """Whether calling this compiled function, method or class reads nothing but its arguments."""
    name = getattr(function, "__name__", "")
    if is_a(getattr(function, "__self__", None), (io.IOBase, *LOCKS)):
        return name in HARMLESS_METHODS
    return is_pure(home_of(function)) and name not in _IMPURE_NAMES


def can_be_changed(cls: type) -> bool:
    """Whether attributes can be set on this class, as on any that a ``class`` statement made."""
    return cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE


def is_users_class(cls: type) -> bool:
    """Whether this class may change in ways that matter: it is neither built in nor of a pure module."""
    if not can_be_changed(cls) or is_trusted(cls.__module__):
        return False
    # A class that the standard library made for the user, as by make_dataclass, may bear its module's name.
    return not (is_pure(cls.__module__) and is_in_its_module(cls))


def is_in_its_module(x: object) -> bool:
    """Whether a class or function is the one that the module which it names has under its name.

    This tells a library's own object from one that the library made for the user, which only bears its name.
    """
    module = sys.modules.get(getattr(x, "__module__", ""))
    return getattr(module, getattr(x, "__name__", ""), None) is x


def _is_compiled(cls: type) -> bool:
    """Whether this class itself is written in C, Rust or the like, and so can hold state out of sight."""
    if not can_be_changed(cls):
        return True
    for name, member in vars(cls).items():
        if is_a(member, BUILT_IN_METHODS) or is_a(member, types.GetSetDescriptorType):
            owner = getattr(member, "__objclass__", None) or getattr(member, "__self__", None)
            if owner is cls and name not in ("__dict__", "__weakref__"):
                return True
    return False


def _is_known(cls: type) -> bool:
    """Whether a compiled class is on the allow-list: the watcher can read all its state, or it has none."""
    if cls in _KNOWN_TYPES or issubclass(cls, (np.generic, np.dtype, BaseException, type(np.dtype))):
        return True
    if issubclass(cls, tuple) and not can_be_changed(cls):  # such as sys.float_info
        return True
    return f"{cls.__module__}.".startswith(_MODULES_OF_KNOWN_TYPES)


_unknown_bases: weakref.WeakKeyDictionary[type, int] = weakref.WeakKeyDictionary()


def unknown_base(cls: type) -> type | None:
    """The first compiled class among ``cls`` and its bases whose state we cannot read, if there is one."""
    if cls not in _unknown_bases:
        unknown = [_is_compiled(base) and not _is_known(base) for base in cls.__mro__]
        _unknown_bases[cls] = unknown.index(True) if any(unknown) else -1
    return cls.__mro__[_unknown_bases[cls]] if _unknown_bases[cls] >= 0 else None
