"""The user's own name and line for each node, read from the frames that are running as it is recorded."""

import dis
import functools
import linecache
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, NamedTuple

import numpy as np
import optree

from loopgrad import functions, nests
from loopgrad.graph.core import CONSTANT, INPUT, Node
from loopgrad.graph.traced import Traced, watch
from loopgrad.nn import cells
from loopgrad.nn.layer import Layer

MOST_LEAVES = 500  # of a nest whose leaves are to be named
_LIBRARIES = tuple(os.path.dirname(str(module.__file__)) + os.sep for module in (functions, np, optree))
_NESTS = (dict, list, tuple, Layer)


class Line(NamedTuple):
    file: str
    number: int

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.number).strip()

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"


@dataclass(eq=False)
class Call:
    """One call of a function of ours that records several nodes, such as ``softmax``."""

    function: str
    arguments: dict[str, Any]


@dataclass
class _Visit:
    """What is known of one running frame."""

    depth: int
    start: int
    seen: dict[str, Any] = field(default_factory=dict)


class Names:
    """Fills while ``watching()`` is entered. It covers every tape and step that is started inside.

    Of several names for one value, the outermost function's wins, and a variable's over a path such as
    ``p['w']``. A helper's parameters do not rename what is passed to it.
    """

    def __init__(self) -> None:
        self.lines: dict[Node, Line] = {}
        """The user's innermost line, for every recorded node, in the order of recording."""
        self.calls: dict[Node, Call] = {}
        self.bindings: list[tuple[str, int, Node]] = []
        """Each name that a node has had, with the depth of its function, in order."""
        self._best: dict[Node, tuple[tuple[int, bool], str]] = {}
        self._order: dict[Node, int] = {}
        self._visits: dict[FrameType, _Visit] = {}
        self._call: tuple[FrameType, Call] | None = None
        self._base: FrameType | None = None

    def get(self, node: Node) -> str | None:
        """A variable's name, a path such as ``p['w']`` or ``a[0]``, or None. Names repeat: ``h = f(h)``."""
        best = self._best.get(node)
        return best[1] if best else None

    def depth(self, node: Node) -> int:
        """How many of the user's functions lie outside the one that names ``node``."""
        return self._best[node][0][0]

    @contextmanager
    def watching(self) -> Iterator["Names"]:
        self._base = sys._getframe(2)
        try:
            with watch(self.note):
                yield self
        finally:
            self.settle()
            self._visits, self._call, self._base = {}, None, None

    def settle(self) -> None:
        """Take in what was assigned since the last operation. Only needed while still watching."""
        for frame, visit in self._visits.items():
            self._read(frame, visit, again=True)

    def note(self, node: Node) -> None:
        """The watcher. Call it from your own if you have one."""
        stack: list[FrameType] = []
        line = ours = None
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame is not self._base:
            file = frame.f_code.co_filename
            if not file.startswith(_LIBRARIES):
                stack.append(frame)
                line = line or Line(file, frame.f_lineno)
            elif file == cells.__file__:
                stack.append(frame)
            elif file == functions.__file__ and not stack:
                ours = frame
            frame = frame.f_back
        if line is None and stack:
            line = Line(stack[0].f_code.co_filename, stack[0].f_lineno)
        self.lines[node] = line or Line("<unknown>", 0)

        for frame in [frame for frame in self._visits if frame not in stack]:
            self._read(frame, self._visits.pop(frame), again=True)  # a finished frame keeps its variables
        for depth, frame in enumerate(reversed(stack)):
            if frame not in self._visits:
                self._visits[frame] = _Visit(depth, len(self._order))
            self._read(frame, self._visits[frame])
        self._order[node] = len(self._order)

        if ours is not None:
            if self._call is None or self._call[0] is not ours:
                code = ours.f_code
                given = {name: ours.f_locals[name] for name in code.co_varnames[: code.co_argcount]}
                self._call = ours, Call(code.co_name, given)
            self.calls[node] = self._call[1]
        for arg in node.args:
            if arg.op is CONSTANT and stack:
                self._name_constant(arg, stack[0], len(stack) - 1)

    def _read(self, frame: FrameType, visit: _Visit, again: bool = False) -> None:
        for name, value in frame.f_locals.items():
            if name == "_" or (visit.seen.get(name) is value and not (again and isinstance(value, _NESTS))):
                continue
            visit.seen[name] = value
            if type(value) is Traced:
                self._bind(name, value, visit, False)
            elif isinstance(value, _NESTS) and (isinstance(value, Layer) or len(value) <= MOST_LEAVES):
                for path, leaf in _paths(name, value):
                    self._bind(path, leaf, visit, True)

    def _bind(self, name: str, value: Any, visit: _Visit, path: bool) -> None:
        if not name[0].isidentifier():
            return
        while type(value) is Traced:  # under a gradient of a gradient, one value stands for several nodes
            node, value = value.node, value.node.value
            if node.op is INPUT or self._order.get(node, -1) >= visit.start:
                self.bindings.append((name, visit.depth, node))
                if node not in self._best or (visit.depth, path) < self._best[node][0]:
                    self._best[node] = (visit.depth, path), name

    def _name_constant(self, node: Node, frame: FrameType, depth: int) -> None:
        """A tape keeps a copy of a plain array, so it is known by its value, among the names in use."""
        if node.value is not None and (name := name_of_value(node.value, frame)):
            self._best[node] = (depth, False), name


def _paths(root: str, nest: Any) -> list[tuple[str, Traced]]:
    try:
        leaves, structure = nests.flatten(nest)
    except (AttributeError, RecursionError):  # a layer under construction, or a list that holds itself
        return []
    if len(leaves) > MOST_LEAVES or Traced not in map(type, leaves):
        return []
    return [pair for pair in zip(nests.leaf_names(structure, root), leaves) if type(pair[1]) is Traced]


def name_of_value(value: Any, frame: FrameType) -> str | None:
    """The variable that holds this plain value, of those in the expression that ``frame`` is working out."""
    for name in _names_at(frame.f_code, frame.f_lasti):
        known = frame.f_locals.get(name, frame.f_globals.get(name))
        if (
            isinstance(known, np.ndarray | np.generic | float | int)
            and type(value) is not Traced
            and np.shape(known) == value.shape
            and np.array_equal(np.asarray(known).astype(value.dtype), value, equal_nan=True)
        ):
            return name
    return None


@functools.lru_cache(maxsize=4096)
def _names_at(code: CodeType, offset: int) -> list[str]:
    """The variables read within the source span of the instruction at ``offset``."""
    spans = _spans(code)
    start, end = next((span for at, span, _ in reversed(spans) if at <= offset), ((0, 0), (0, 0)))
    return [name for _, (a, b), names in spans if start <= a <= end for name in names]


@functools.lru_cache(maxsize=256)
def _spans(code: CodeType) -> list[tuple[int, Any, tuple[str, ...]]]:
    found = []
    for step in dis.get_instructions(code):
        at = step.positions
        if at and at.lineno is not None and at.col_offset is not None:
            reads = any(
                kind in step.opname for kind in ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME")
            )
            names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
            span = (at.lineno, at.col_offset), (at.end_lineno, at.end_col_offset)
            found.append((step.offset, span, names if reads else ()))
    return found
