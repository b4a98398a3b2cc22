"""The paths by which a piece of code can reach objects, such as ``config.sizes["h"]``, from its bytecode."""

import dis
import inspect
import itertools
from collections import defaultdict
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType
from typing import Any

import numpy as np

ATTRIBUTE, ITEM, LENGTH = ".", "[]", "len"
Path = tuple[tuple[str, Any], ...]
"""Steps from an object. The code may do anything with the object at the end."""

_GLOBAL = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"}
_CELL = {"LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"}
_LOADS = {"LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"}
_LITERALS = {"LOAD_CONST", "LOAD_SMALL_INT"}
_SKIPPED = {"EXTENDED_ARG", "NOP", "PRECALL", "PUSH_NULL", "NOT_TAKEN"}
_ANY_ATTRIBUTE = {
    *("getattr", "hasattr", "setattr", "vars", "dir", "attrgetter", "methodcaller", "format", "format_map"),
    *("__dict__", "__getattribute__", "__getstate__", "__reduce__", "__reduce_ex__"),
}
_ANY_GLOBAL = {"globals", "eval", "exec"}
_WRITERS = {
    *("out", "fill", "sort", "partition", "put", "putmask", "put_along_axis", "place", "copyto", "at"),
    *("fill_diagonal", "shuffle", "setitem", "__setitem__", "setattr", "inplace", "iadd", "isub", "imul"),
    *("append", "appendleft", "extend", "insert", "pop", "popleft", "popitem", "remove", "clear", "reverse"),
    *("rotate", "update", "setdefault", "discard", "move_to_end", "heappush", "heappop", "heapreplace"),
}
_STORES = {"STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR", "STORE_ATTR"}
_ARITHMETIC = {"+", "-", "*", "/", "@", "**"}
_BEFORE_OUT = {"dot": 2, "clip": 3} | {name: f.nin for name, f in vars(np).items() if type(f) is np.ufunc}


@dataclass
class Paths:
    """Those of a function's code, and of the functions defined in it."""

    globals: defaultdict[str, set[Path]] = field(default_factory=lambda: defaultdict(set))
    variables: defaultdict[str, set[Path]] = field(default_factory=lambda: defaultdict(set))
    """From free variables, and from parameters that keep their value."""
    loose: set[Path] = field(default_factory=set)
    """From some object that the bytecode does not identify."""
    imports: set[tuple[str, int]] = field(default_factory=set)
    any_attribute: bool = False
    any_global: bool = False
    writes: bool = False
    """Whether it may write into an array, a container or an attribute."""


def tails(path: Path) -> list[Path]:
    """What is left of ``path`` from each attribute on, for when the object there is not known."""
    return [path[i:] for i, (kind, _) in enumerate(path) if kind == ATTRIBUTE]


@lru_cache(4096)
def paths_of(code: CodeType) -> Paths:
    found, assigned = _scan(code)
    count = code.co_argcount + code.co_kwonlyargcount
    known = {*code.co_freevars, *set(code.co_varnames[:count]) - assigned}
    for name in set(found.variables) - known:
        found.loose.update(tail for path in found.variables.pop(name) for tail in tails(path))
    return found


def _scan(code: CodeType) -> tuple[Paths, set[str]]:
    """With the paths from every variable, and the variables that are assigned."""
    found, assigned = Paths(), set[str]()
    words = _words(code)
    i = 0
    while i < len(words):
        op, value = words[i]
        if op in _GLOBAL or op in _CELL or op == "LOAD_FAST":
            path, end = _chain(words, i + 1)
            caller = words[i - 1][1] if words[i - 1][0] in _GLOBAL else None
            if caller == "len" and words[end] == ("CALL", 1):
                path += ((LENGTH, None),)
            elif caller in ("getattr", "hasattr") and _names_one_attribute(words, end):
                path += ((ATTRIBUTE, words[end][1]),)
            (found.globals if op in _GLOBAL else found.variables)[value].add(path)
            if op in _GLOBAL and value in ("getattr", "hasattr"):
                found.any_attribute |= not _names_one_attribute(words, _chain(words, i + 2)[1])
            elif op in _GLOBAL:
                found.any_attribute |= value in _ANY_ATTRIBUTE and value != "format"
            i = end
            continue
        if op in _LOADS or op in ("STORE_ATTR", "DELETE_ATTR"):
            path, i = _chain(words, i)
            found.loose.update(tails(path))
            continue
        if op in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            found.globals[value].add(())
        elif op in ("STORE_FAST", "STORE_DEREF", "DELETE_DEREF"):
            found.variables[value].add(())
            assigned.add(value)
        elif op == "IMPORT_NAME":
            found.imports.add((value, words[i - 2][1]))
        found.any_attribute |= op == "MATCH_CLASS"
        i += 1
    attributes = {value for op, value in words if op in _LOADS}
    keywords = {word for c in code.co_consts if isinstance(c, tuple) for word in c if isinstance(word, str)}
    found.any_attribute |= not _ANY_ATTRIBUTE.isdisjoint(attributes)
    found.any_global = not _ANY_GLOBAL.isdisjoint(found.globals)
    found.writes = not _WRITERS.isdisjoint({*attributes, *keywords, *found.globals})
    found.writes |= any(op in _STORES for op, _ in words) or _passes_out(code) or _updates_old(words, code)
    for inner in filter(inspect.iscode, code.co_consts):
        _merge(found, assigned, inner)
    return found, assigned


def _updates_old(words: list[tuple[str, Any]], code: CodeType) -> bool:
    """Whether ``+=`` or the like may act on anything but a local result of arithmetic."""
    pairs = list(itertools.pairwise(words))
    old = {
        name for (op, _), (to, name) in pairs if to == "STORE_FAST" and op not in (*_ARITHMETIC, "IN_PLACE")
    }
    old.update(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
    return any(op == "IN_PLACE" and (to != "STORE_FAST" or name in old) for (op, _), (to, name) in pairs)


def _passes_out(code: CodeType) -> bool:
    """Whether a call may give ``out`` by position, as in ``np.multiply(x, 2, x)``."""
    callees: dict[Any, Any] = {}  # by where their expression starts, which is where the call's does
    for x in dis.get_instructions(code):
        start = x.positions and (x.positions.lineno, x.positions.col_offset)
        if x.opname in _LOADS or x.opname in _GLOBAL:
            callees[start] = x.argval
        elif x.opname == "CALL" and x.argval > _BEFORE_OUT.get(callees.get(start, ""), x.argval):
            return True
    return False


def _merge(found: Paths, assigned: set[str], inner: CodeType) -> None:
    """An inner function brings its own globals if it runs, but its free variables are this one's."""
    more, also = _scan(inner)
    for name in inner.co_freevars:
        found.variables[name] |= more.variables[name]
    assigned |= also.intersection(inner.co_freevars)
    found.writes |= more.writes


def _words(code: CodeType) -> list[tuple[str, Any]]:
    """The instructions, spelled alike in every version of Python. A jump's target begins with a LABEL."""
    words: list[tuple[str, Any]] = []
    for instruction in dis.get_instructions(code):
        op, value = instruction.opname, instruction.argval
        if instruction.is_jump_target:
            words.append(("LABEL", None))
        if op == "BINARY_OP":
            op = "IN_PLACE" if instruction.argrepr.endswith("=") else instruction.argrepr
        if "_FAST" in op:  # some stand for two, such as STORE_FAST_LOAD_FAST
            verbs = [f"{verb}_FAST" for verb in op.split("_") if verb in ("LOAD", "STORE")]
            words += zip(verbs, value if isinstance(value, tuple) else [value])
        elif op not in _SKIPPED:
            words.append((ITEM if op == "BINARY_SUBSCR" else op, value))
    return [*words, *[("END", None)] * 3]


def _chain(words: list[tuple[str, Any]], i: int) -> tuple[Path, int]:
    """The attributes and literal subscripts that are taken from word ``i`` on, and where they end."""
    path: list[tuple[str, Any]] = []
    while True:
        (op, value), after = words[i], words[i + 1][0]
        if op in _LOADS:
            path.append((ATTRIBUTE, value))
            i += 1
        elif op in _LITERALS and isinstance(value, str | int) and after in (ITEM, "STORE_SUBSCR"):
            path.append((ITEM, value))
            if after != ITEM:
                return tuple(path), i + 1
            i += 2
        elif op in ("STORE_ATTR", "DELETE_ATTR"):
            return (*path, (ATTRIBUTE, value)), i + 1
        else:
            return tuple(path), i


def _names_one_attribute(words: list[tuple[str, Any]], i: int) -> bool:
    """Whether the rest of a call of ``getattr`` is a literal name, and at most a literal default."""
    rest = words[i + 1 : i + 3]
    ends = rest[0] == ("CALL", 2) or (rest[0][0] in _LITERALS and rest[1] == ("CALL", 3))
    return words[i][0] in _LITERALS and isinstance(words[i][1], str) and ends
