"""The user's own name and line for each node, read from the frames that are running as it is recorded."""

import bisect
import copy
import dis
import functools
import linecache
import os
import re
import sys
from collections.abc import Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, TypeGuard

import numpy as np
import optree

from loopgrad import functions, pytree, random
from loopgrad.graph.core import CONSTANT, INPUT, Node, behind
from loopgrad.graph.ops import SLICE
from loopgrad.graph.tracer import Tracer, watch
from loopgrad.nn import cells
from loopgrad.nn.layer import Layer

MOST_LEAVES = 500  # of a nest whose leaves are to be named
_LIBRARIES = tuple(os.path.dirname(str(module.__file__)) + os.sep for module in (functions, np, optree))
_NESTS = (dict, list, tuple, Layer)
_PLAIN = (np.ndarray, np.generic, float, int)
_READS = re.compile("LOAD_(FAST|DEREF|GLOBAL|NAME)")
_COMPUTES = re.compile("BINARY_|UNARY_|CALL|COMPARE_|LOAD_ATTR|LOAD_METHOD")


@dataclass(eq=False)
class Call:
    """One call of a function of ours that records several nodes, such as ``softmax``."""

    function: str
    arguments: dict[str, Any]
    nodes: list[Node] = field(default_factory=list)


@dataclass(frozen=True, order=True)
class Line:
    """The user's innermost line, and for a node how many were recorded before it and in which ``call``."""

    file: str
    number: int
    order: int = field(default=0, compare=False)
    call: Call | None = field(default=None, compare=False)

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.number).strip()

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"


@dataclass
class _Visit:
    """What is known of one running frame."""

    depth: int
    start: int
    named: set[str] = field(default_factory=set)
    """The variables that have named a node, in any call of this function."""
    seen: dict[str, Any] = field(default_factory=dict)


class Names:
    """Names nodes while ``watching()`` is entered, in every tape and step that is started inside.

    Of several names for one value, the outermost function's wins, and a variable's over a path such as
    ``p['w']``. A helper's parameters do not rename what is passed to it. Names repeat: ``h = f(h)``.
    """

    def __init__(self) -> None:
        self.bindings: list[tuple[str, int, Node]] = []
        """Each name that a node has had, with the depth of its function, in order."""
        self.operands: dict[Node, list[tuple[str, Any]]] = {}
        """The plain values in the expression that made a node, by name. A literal's name is empty."""
        self.plain: dict[str, Any] = {}
        """The variables of the outermost function that end up holding plain numbers or arrays."""
        self.nests: dict[str, Any] = {}
        """Those that end up holding lists, tuples, dicts or layers."""
        self._best: dict[Node, tuple[int, bool]] = {}
        self._count = 0
        self._visits: dict[FrameType, _Visit] = {}
        self._named: dict[CodeType, set[str]] = {}
        self._call: tuple[FrameType, Call] | None = None
        self._base: FrameType | None = None
        self._stand_in: tuple[tuple[str, int], list[tuple[str, Any]]] = ("<unknown>", 0), []

    @contextmanager
    def watching(self) -> Iterator["Names"]:
        self._base = sys._getframe(2)
        try:
            with watch(self._note):
                yield self
        finally:
            for frame, visit in self._visits.items():
                self._read(frame, visit, again=True)  # for what was assigned after the last operation
                if visit.depth == 0:
                    self.plain = {name: x for name, x in frame.f_locals.items() if isinstance(x, _PLAIN)}
                    self.nests = {name: x for name, x in frame.f_locals.items() if isinstance(x, _NESTS)}
            self._visits, self._call, self._base = {}, None, None

    def _note(self, node: Node) -> None:
        stack: list[FrameType] = []
        line = ours = None
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame is not self._base:
            file = frame.f_code.co_filename
            if not file.startswith(_LIBRARIES):
                stack.append(frame)
                line = line or frame
            elif file == cells.__file__:
                stack.append(frame)
            elif file in (functions.__file__, random.__file__) and not stack:
                ours = frame
            frame = frame.f_back
        for frame in [frame for frame in self._visits if frame not in stack]:
            self._read(frame, self._visits.pop(frame), again=True)  # a finished frame keeps its variables
        for depth, frame in enumerate(reversed(stack)):
            if frame not in self._visits:
                named = self._named.setdefault(frame.f_code, set())
                self._visits[frame] = _Visit(depth, self._count, named)
            self._read(frame, self._visits[frame])

        call = None
        if ours is not None:
            if self._call is None or self._call[0] is not ours:
                code = ours.f_code
                given = {name: _as_now(ours.f_locals[name]) for name in code.co_varnames[: code.co_argcount]}
                self._call = ours, Call(code.co_name, given)
            (call := self._call[1]).nodes.append(node)
        frame = line or (stack[0] if stack else None)
        place = (frame.f_code.co_filename, frame.f_lineno) if frame else self._stand_in[0]
        node.line, self._count = Line(*place, self._count, call), self._count + 1
        if stack and (node.op is SLICE or any(self._is_plain(arg) for arg in node.args)):
            self._note_operands(node, stack[0], len(stack) - 1)
        elif not stack and (node.op is SLICE or ours is not None):
            self.operands[node] = self._stand_in[1]

    def stand_in(self, line: tuple[str, int], variables: dict[str, Any]) -> None:
        """For code that is not Python's: the line that runs from now on, and the variables that it reads."""
        self._stand_in = line, [(name, x) for name, x in variables.items() if isinstance(x, _PLAIN)]

    def assign(self, name: str, value: Any) -> None:
        """Name a value that no Python variable holds."""
        self._bind(name, value, _Visit(0, 0), False)
        if isinstance(value, _PLAIN):
            self.plain[name] = value

    def operand(self, user: Node, value: Any, besides: Container[str] = ()) -> str | None:
        """The variable from which ``user`` took this plain value. Graphs keep copies: values decide."""
        for name, known in self.operands.get(user, ()):
            if name not in besides and _same(known, value):
                return name or None
        return None

    def _is_plain(self, arg: Node) -> bool:
        return arg.op is CONSTANT or (arg.op is INPUT and arg not in self._best)

    def _note_operands(self, node: Node, frame: FrameType, depth: int) -> None:
        literals, direct, nested = _operands_at(frame.f_code, frame.f_lasti)
        found = [
            (name, value)
            for name in direct + nested
            if _is_numbers(value := frame.f_locals.get(name, frame.f_globals.get(name)))
            and (name in direct or np.size(value) > 1)  # two numbers are too often equal by chance
        ]
        if found:
            self.operands[node] = [("", literal) for literal in literals] + found
            for arg in node.args:
                if arg.op is CONSTANT and (name := self.operand(node, arg.value)):
                    self._best[arg], arg.name = (depth, False), name

    def _read(self, frame: FrameType, visit: _Visit, again: bool = False) -> None:
        for name, value in frame.f_locals.items():
            held = value.node if type(value) is Tracer else value  # an assignment gives a tracer a new node
            if name == "_" or (visit.seen.get(name) is held and not (again and isinstance(value, _NESTS))):
                continue
            visit.seen[name] = held
            if type(value) is Tracer:
                self._bind(name, value, visit, False)
            elif isinstance(value, _NESTS) and (isinstance(value, Layer) or len(value) <= MOST_LEAVES):
                for path, leaf in _paths(name, value):
                    self._bind(path, leaf, visit, True)

    def _bind(self, name: str, value: Any, visit: _Visit, path: bool) -> None:
        if not name[0].isidentifier():
            return
        for node in behind(value):
            is_own = node.op is INPUT or (node.line is not None and node.line.order >= visit.start)
            if is_own or name in visit.named:
                self.bindings.append((name, visit.depth, node))
                visit.named.add(name)
            if is_own and (node not in self._best or (visit.depth, path) < self._best[node]):
                self._best[node], node.name = (visit.depth, path), name


def _as_now(x: Any) -> Any:
    """``x``, safe from later assignments into it."""
    return Tracer(x.interpreter, x.node) if type(x) is Tracer else copy.copy(x)


def _paths(root: str, nest: Any) -> list[tuple[str, Tracer]]:
    try:
        leaves, structure = pytree.flatten(nest)
    except (AttributeError, RecursionError):  # a layer under construction, or a list that holds itself
        return []
    if len(leaves) > MOST_LEAVES or Tracer not in map(type, leaves):
        return []
    return [pair for pair in zip(pytree.leaf_names(structure, root), leaves) if type(pair[1]) is Tracer]


def _is_numbers(x: Any) -> TypeGuard[Any]:
    if type(x) in (list, tuple):
        return len(x) <= MOST_LEAVES and all(type(item) in (int, float) for item in x)
    return isinstance(x, _PLAIN)


def _same(known: Any, value: Any) -> bool:
    if not isinstance(value, _PLAIN) or np.size(known) != np.size(value):
        return False
    known, value = np.squeeze(known), np.squeeze(value)
    if known.dtype.kind == value.dtype.kind == "f":
        known = known.astype(value.dtype)
    return known.dtype.kind in "fiub" and np.array_equal(known, value, equal_nan=True)


@functools.lru_cache(maxsize=4096)
def _operands_at(code: CodeType, offset: int) -> tuple[list[float], list[str], list[str]]:
    """The numbers and variables that the instruction at ``offset`` takes itself, and those deeper within."""
    steps = _instructions(code)
    last = bisect.bisect_right(steps, offset, key=lambda step: step[0].offset) - 1
    literals: list[float] = []
    direct: list[str] = []
    nested: list[str] = []
    inner = None
    for step, span in (steps[i] for i in range(last, -1, -1)):
        if not _within(span, steps[last][1]):
            break
        deep = inner is not None and _within(span, inner)
        if _READS.search(step.opname):
            names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
            (nested if deep else direct)[:0] = names
        elif step.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
            literals += [step.argval] * (not deep and type(step.argval) in (int, float))
        elif not deep and span != steps[last][1] and _COMPUTES.match(step.opname):
            inner = span
    return literals, direct, nested


def _within(span: Any, outer: Any) -> bool:
    return outer[0] <= span[0] and span[1] <= outer[1]


@functools.lru_cache(maxsize=256)
def _instructions(code: CodeType) -> list[tuple[dis.Instruction, Any]]:
    """Each instruction, with the span of source that it stands for."""
    return [
        (step, ((at.lineno, at.col_offset), (at.end_lineno, at.end_col_offset)))
        for step in dis.get_instructions(code)
        if (at := step.positions) and None not in at
    ]
