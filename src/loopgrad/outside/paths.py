"""Reads from bytecode the paths by which a function can reach objects, such as ``config.sizes["h"]``.

``reach`` follows these paths through the real objects. Where a path ends, the object *escapes*: the code may
do anything with it, so all of it counts as read. A longer path therefore means fewer reads. For example::

    def loss(x):                                 globals:    config["gain"], helper
        return helper(x) * config["gain"]        variables:  x

Here ``config["step"]`` may change freely, while ``helper(x, config)`` would make every entry count.

The patterns below only ever lengthen paths. An instruction that they do not know, as a new version of Python
may bring, ends the path. That costs a needless retrace at worst, and never hides a read.
"""

import dis
import inspect
import re
from collections import defaultdict
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple


class Via(Enum):
    """The kinds of step from one object to the next."""

    ATTRIBUTE = auto()  # x.key
    ITEM = auto()  # x[key], for a literal key
    CALL_WITH = auto()  # x(key, ...), which after the attribute ``get`` is a look-up in a dict
    LENGTH = auto()  # len(x), and nothing else of x
    LEND = auto()  # x is handed only to Python functions, as their parameter; see Objects._lend
    IDENTITY = auto()  # nothing of x but which object it is, as for the class in isinstance


class Step(NamedTuple):
    via: Via
    key: Any = None


Path = tuple[Step, ...]
LENT: Path = (Step(Via.LEND),)
ANY_NAME = "*"
ANY_ATTRIBUTE = Step(Via.ATTRIBUTE, ANY_NAME)
"""An attribute whose name is computed, as in ``getattr(x, name)`` or ``vars(x)``."""
UNDERSTOOD_BUILTINS = frozenset({"len", "getattr", "hasattr", "setattr", "vars", "dir", "isinstance"})
READS_ANY_OBJECT = frozenset(
    {"__getattribute__", "__getstate__", "__reduce__", "__reduce_ex__", "format", "format_map"}
)
"""Methods in C that read attributes which no bytecode names. ``"{0.rate}".format(config)`` is one."""


@dataclass
class Paths:
    """All the paths of one function's code."""

    globals: defaultdict[str, set[Path]] = field(default_factory=lambda: defaultdict(set))
    """The paths that start at each global or built-in name."""
    variables: defaultdict[str, set[Path]] = field(default_factory=lambda: defaultdict(set))
    """The paths that start at each closed-over variable, and at each parameter that is never reassigned."""
    unnamed: set[str] = field(default_factory=set)
    """The parameters whose objects it may use in ways that no path shows: ``*args``, ``**kwargs``, any that
    it reassigns, and ``self`` if it calls ``super()``."""
    loose: set[Path] = field(default_factory=set)
    """Paths that start at an attribute of an object which the bytecode does not identify."""
    imports: set[tuple[str, int]] = field(default_factory=set)
    """The name of each imported module, and its number of leading dots."""
    assigned: set[str | int] = field(default_factory=set)
    """The names of the globals, closed-over variables and attributes that it assigns to, and literal keys."""


def tails(path: Path) -> list[Path]:
    """The rest of ``path`` from each of its attributes on: ``a.b[0].c`` gives ``.b[0].c`` and ``.c``.

    These become *loose* paths, tried on every escaped object, when it is not known which object a step gives.
    """
    return [path[i:] for i, step in enumerate(path) if step.via is Via.ATTRIBUTE]


@lru_cache(4096)
def paths_of(code: CodeType, shadowed: frozenset[str] = frozenset()) -> Paths:
    """Scans a function's bytecode for all that it can reach from its globals, closure and parameters.

    ``shadowed`` names the built-ins, such as ``len``, that its module has redefined, so that calls of them
    are not taken for the real ones. A variable that is reassigned may hold any object, so its paths become
    *loose*: they apply to every object that escapes.
    """
    scanner = _Scanner(code, shadowed)
    found = scanner.found
    parameters = set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
    found.unnamed = set(_parameters(code)) - (parameters - scanner.reassigned)
    if "super" in code.co_names:
        found.unnamed.update(code.co_varnames[: min(code.co_argcount, 1)])
    for name in list(found.variables):
        holds_one_object = name in parameters | set(code.co_freevars) and name not in scanner.reassigned
        if not holds_one_object:
            found.loose.update(tail for path in found.variables[name] for tail in tails(path))
            if name not in code.co_freevars:
                del found.variables[name]
    return found


def _parameters(code: CodeType) -> tuple[str, ...]:
    """The names of all the parameters, ``*args`` and ``**kwargs`` included."""
    count = code.co_argcount + code.co_kwonlyargcount
    count += bool(code.co_flags & inspect.CO_VARARGS) + bool(code.co_flags & inspect.CO_VARKEYWORDS)
    return code.co_varnames[:count]


class _Word(NamedTuple):
    """One instruction, spelled alike in every version of Python."""

    kind: str
    value: Any = None


_SPELLINGS = {
    "global": ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"),
    "variable": ("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"),
    "attribute": ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM"),
    "literal": ("LOAD_CONST", "LOAD_SMALL_INT"),
    "constant": ("LOAD_COMMON_CONSTANT",),
    "none test": (
        *("POP_JUMP_IF_NONE", "POP_JUMP_FORWARD_IF_NONE", "POP_JUMP_BACKWARD_IF_NONE"),
        *("POP_JUMP_IF_NOT_NONE", "POP_JUMP_FORWARD_IF_NOT_NONE", "POP_JUMP_BACKWARD_IF_NOT_NONE"),
    ),
    "is": ("IS_OP",),
    "subscript": ("BINARY_SUBSCR",),
    "operator": ("BINARY_OP",),
    "contains": ("CONTAINS_OP",),
    "call": ("CALL",),
    "join": ("BUILD_STRING", "BUILD_TUPLE", "BUILD_LIST"),
    "format": ("FORMAT_SIMPLE", "CONVERT_VALUE"),
    "import": ("IMPORT_NAME",),
    "match class": ("MATCH_CLASS",),
    "store global": ("STORE_GLOBAL", "DELETE_GLOBAL", "STORE_NAME", "DELETE_NAME"),
    "store variable": ("STORE_DEREF", "DELETE_DEREF"),
    "store attribute": ("STORE_ATTR", "DELETE_ATTR"),
    "store item": ("STORE_SUBSCR",),
}
_KINDS = {opname: kind for kind, opnames in _SPELLINGS.items() for opname in opnames}
_NO_EFFECT = {"EXTENDED_ARG", "NOP", "PRECALL", "PUSH_NULL", "NOT_TAKEN"}
_MAKE_CLOSURES = {"LOAD_CLOSURE", "MAKE_CELL"}
_CONSTANTS = ("literal", "constant")
_HAS_FORMAT_SPEC = 4  # a flag of FORMAT_VALUE
_STACK_GROWTH = {"global": 1, "variable": 1, "literal": 1, "constant": 1, "attribute": 0, "format": 0}
_STACK_GROWTH |= {"subscript": -1, "operator": -1}


def _words(code: CodeType) -> list[_Word]:
    """The instructions of ``code``. A "label" stands before each target of a jump, so no pattern spans it."""
    words: list[_Word] = []
    cells = {*code.co_cellvars, *code.co_freevars}
    for instruction in dis.get_instructions(code):
        opname, value = instruction.opname, instruction.argval
        operands = value if isinstance(value, tuple) else (value,)
        if instruction.is_jump_target:
            words.append(_Word("label"))
        if opname in _NO_EFFECT:
            continue
        if opname == "BINARY_OP" and instruction.argrepr == "[]":
            words.append(_Word("subscript"))
        elif opname == "FORMAT_VALUE" and not (instruction.arg or 0) & _HAS_FORMAT_SPEC:
            words.append(_Word("format"))
        elif opname == "BUILD_MAP" and not value:
            words.append(_Word("constant"))
        elif opname == "LOAD_SUPER_ATTR":  # it follows a load of self, but is an attribute of a base class
            words += [_Word("other"), _Word("attribute", value)]
        elif opname in _KINDS:
            words.append(_Word(_KINDS[opname], value))
        elif verbs := re.findall("(LOAD|STORE|DELETE)_FAST", opname):  # some do two, as STORE_FAST_LOAD_FAST
            for verb, name in zip(verbs, operands, strict=True):
                if verb != "LOAD":
                    words.append(_Word("store variable", name))
                elif name in cells:  # from Python 3.13 this loads the cell, for an inner function
                    words.append(_Word("other"))
                else:
                    words.append(_Word("variable", name))
        else:
            words.append(_Word("other"))
            if instruction.opcode in dis.hasname:
                for kind in ("global", "attribute"):
                    words += [_Word(kind, value), _Word("other")]
            elif instruction.opcode in dis.haslocal + dis.hasfree and opname not in _MAKE_CLOSURES:
                for name in operands:
                    words += [_Word("variable", name), _Word("other"), _Word("store variable", name)]
    return [*words, *[_Word("end")] * 3]  # so that patterns can look ahead


class _Alias(NamedTuple):
    """The statement ``variable = start.path``."""

    start: _Word
    path: Path
    variable: str


class _Scanner:
    """One pass over the words of a function. ``found.variables`` still has the paths from every variable.

    A *word* is an instruction, spelled alike in every version of Python. A *loose* path starts at an
    attribute of an object that the bytecode does not identify.
    """

    def __init__(self, code: CodeType, shadowed: frozenset[str]) -> None:
        self.words = _words(code)
        self.found = Paths()
        self.reassigned: set[str] = set()
        self._understood = UNDERSTOOD_BUILTINS - shadowed
        self._last_steps: dict[int, Step] = {}  # for the path that starts at a word, what a call does with it
        self._aliases: list[_Alias] = []
        position = 0
        while position < len(self.words):
            position = self._scan(position)
        for inner in filter(inspect.iscode, code.co_consts):
            self._merge(_Scanner(inner, shadowed), inner.co_freevars)
        self._resolve_aliases(code)
        self.found.assigned |= self.reassigned.intersection(code.co_freevars)

    def _scan(self, start: int) -> int:
        """Record what the word at ``start`` begins, and return the position after that."""
        word = self.words[start]
        if word.kind in ("global", "variable"):
            return self._scan_name(start)
        if word.kind in ("attribute", "store attribute"):
            path, end = self._chain(start)
            self._record_attributes(path)
            self.found.loose.update(tails(path))
            return end
        if word.kind == "literal" and self._is_plain_template(start):
            return start + 2
        if word.kind == "store global":
            self.found.globals[word.value].add((Step(Via.IDENTITY),))
            self.found.assigned.add(word.value)
        elif word.kind == "store variable":
            self.found.variables[word.value].add((Step(Via.IDENTITY),))
            self.reassigned.add(word.value)
        elif word.kind == "import":
            self.found.imports.add((word.value, self.words[start - 2].value))
        elif word.kind == "match class":  # the pattern names attributes in a tuple, or in __match_args__
            self.found.loose.add((ANY_ATTRIBUTE,))
        return start + 1

    def _scan_name(self, start: int) -> int:
        """Record the path that starts at the global or variable at ``start``, and return its end."""
        word, previous = self.words[start], self.words[start - 1]
        path, end = self._chain(start + 1)
        after = self.words[end]
        if start in self._last_steps:
            path += (self._last_steps[start],)
        elif word.kind == "global" and word.value in self._understood and not path:
            if self._understand_call(word.value, end):
                path = (Step(Via.IDENTITY),)
        elif after.kind == "none test" or (after.kind in _CONSTANTS and self.words[end + 1].kind == "is"):
            path += (Step(Via.IDENTITY),)
        elif after.kind == "contains" and _is_key(previous):  # "gain" in config
            path += (Step(Via.ATTRIBUTE, "get"), Step(Via.CALL_WITH, previous.value))
        elif after.kind == "store variable" and self.words[end - 1].kind != "store attribute":
            self._record_attributes(path)
            self._aliases.append(_Alias(word, path, after.value))
            return end + 1
        self._record_attributes(path)
        self._starting_at(word).add(path)
        return end

    def _starting_at(self, word: _Word) -> set[Path]:
        """The set in which paths from this global or variable are collected, for the caller to add to."""
        return (self.found.globals if word.kind == "global" else self.found.variables)[word.value]

    def _record_attributes(self, path: Path) -> None:
        """Note if ``path`` leads to a method that may read any attribute of its arguments."""
        if any(step.via is Via.ATTRIBUTE and step.key in READS_ANY_OBJECT for step in path):
            self.found.loose.add((ANY_ATTRIBUTE,))

    def _chain(self, position: int) -> tuple[Path, int]:
        """The attributes and literal subscripts that are taken from ``position`` on, and where they end."""
        path: Path = ()
        while True:
            word, after = self.words[position : position + 2]
            if word == ("attribute", "get") and _is_key(after) and self._call_of(position + 2):
                return (*path, Step(Via.ATTRIBUTE, "get"), Step(Via.CALL_WITH, after.value)), position + 1
            if word.kind == "attribute":
                path += (Step(Via.ATTRIBUTE, word.value),)
                position += 1
            elif _is_key(word) and after.kind == "subscript":
                path += (Step(Via.ITEM, word.value),)
                position += 2
            elif word.kind == "store attribute":
                self.found.assigned.add(word.value)
                return (*path, Step(Via.ATTRIBUTE, word.value)), position + 1
            elif _is_key(word) and after.kind == "store item":
                self.found.assigned.add(word.value)
                return (*path, Step(Via.ITEM, word.value)), position + 1
            else:
                return path, position

    def _call_of(self, position: int, argument: int = 1) -> int | None:
        """The position of the call that takes the value just before ``position`` as this argument, or None.

        Python evaluates arguments onto a stack. So this counts the values that later words put on top of
        ours, until a call takes exactly those, ours, and the arguments before ours. In ``len(a)`` the call
        comes at once. In ``len(a + b)`` the addition uses ``a`` up first, so the answer is None, as it is at
        any word whose effect on the stack is not known.
        """
        above = 0
        for index in range(position, len(self.words)):
            word = self.words[index]
            if word.kind == "call" and word.value == above + argument:
                return index
            if word.kind == "call":
                above -= word.value
            elif word.kind == "join":
                above -= word.value - 1
            elif word.kind in _STACK_GROWTH:
                above += _STACK_GROWTH[word.kind]
            else:
                return None
            if above < 1:
                return None
        return None

    def _understand_call(self, builtin: str, first: int) -> bool:
        """Note what a call of ``builtin`` does with its first argument, which starts at ``first``.

        Returns False if that argument is not a path. The built-in function itself then escapes.
        """
        if self.words[first].kind not in ("global", "variable"):
            return False
        _, end = self._chain(first + 1)
        call = self._call_of(end)
        if call is None:
            return False
        if builtin == "len":
            self._last_steps[first] = Step(Via.LENGTH)
        elif builtin == "isinstance":
            if all(word.kind in ("global", "attribute", "join") for word in self.words[end:call]):
                self._last_steps |= dict.fromkeys(range(end, call), Step(Via.IDENTITY))
        elif builtin in ("getattr", "hasattr") and self._is_literal_name(end, call):
            self._last_steps[first] = Step(Via.ATTRIBUTE, self.words[end].value)
        else:
            self._last_steps[first] = ANY_ATTRIBUTE
        return True

    def _is_literal_name(self, position: int, call: int) -> bool:
        """Whether the literal at ``position`` is the whole second argument of the call at ``call``.

        So ``getattr(x, "rate")`` reads one attribute, while ``getattr(x, "rate" + suffix)`` may read any.
        """
        if not (_is_key(self.words[position]) and isinstance(self.words[position].value, str)):
            return False
        return self._call_of(position + 1, argument=2) == call

    def _is_plain_template(self, position: int) -> bool:
        """Whether this is ``"...".format``, with no field such as ``{0.rate}`` that reads an attribute.

        Any other use of ``format`` has to count as reading every attribute of every escaped object.
        """
        template, after = self.words[position].value, self.words[position + 1]
        if not isinstance(template, str) or after != ("attribute", "format"):
            return False
        return re.search(r"\{(\w|\[[^\]]*\])*\.", template) is None

    def _merge(self, inner: "_Scanner", shared: tuple[str, ...]) -> None:
        """Add what an inner function does with the variables that it shares with this one.

        Its globals are not added: they count only if it runs, and it is then scanned for itself.
        """
        for name in shared:
            self.found.variables[name] |= inner.found.variables[name]
        self.reassigned |= inner.reassigned.intersection(shared)

    def _resolve_aliases(self, code: CodeType) -> None:
        """After ``sizes = config.sizes``, turn the path ``sizes["h"]`` into ``config.sizes["h"]``.

        That is right only if ``sizes`` can hold nothing else. Otherwise ``config.sizes`` just escapes. The
        aliases are taken last first, so that after ``a = x.a; b = a.b`` the uses of ``b`` reach ``x``.
        """
        targets = [alias.variable for alias in self._aliases]
        have_other_values = {*_parameters(code), *code.co_freevars, *self.reassigned}
        have_other_values.update(name for name in targets if targets.count(name) > 1)
        for index, alias in reversed(list(enumerate(self._aliases))):
            # In a loop, as in ``node = node.next``, a variable is used before its assignment.
            is_used_earlier = any(x.start == ("variable", alias.variable) for x in self._aliases[: index + 1])
            if alias.variable in have_other_values or is_used_earlier:
                self._starting_at(alias.start).add(alias.path)
                self.found.variables[alias.variable].add((Step(Via.IDENTITY),))
                self.reassigned.add(alias.variable)
            else:
                uses = self.found.variables.pop(alias.variable, set()) or {(Step(Via.IDENTITY),)}
                self._starting_at(alias.start).update(alias.path + use for use in uses)


def _is_key(word: _Word) -> bool:
    """Whether an instruction loads a literal string or integer, as in ``x["h"]``, which a path can follow."""
    return word.kind == "literal" and type(word.value) in (str, int)
