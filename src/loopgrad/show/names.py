"""Finding the user's own name and source line for each node, while ``running.run`` records a function.

Whenever a node is recorded, ``Names`` looks at the Python frames that are running. A local variable that
holds a traced value gives its name to that value's node. Plain arrays and numbers have no nodes, so their
names are found another way: the bytecode of the running expression says which variables it reads.

The results are ``node.name``, ``node.line`` and the attributes of ``Names``.
"""

import bisect
import copy
import dis
import functools
import itertools
import linecache
import os
import re
import sys
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import NamedTuple, TypeGuard

import numpy as np
import optree
from numpy.typing import ArrayLike

from loopgrad import functions, pytree, random
from loopgrad.graph.core import CONSTANT, INPUT, Node, underlying_nodes
from loopgrad.graph.numpy_api.filling import last_write
from loopgrad.graph.ops import SLICE
from loopgrad.graph.tracer import Tracer, watch
from loopgrad.nn import cells
from loopgrad.nn.layer import Layer
from loopgrad.pytree import PyTree
from loopgrad.show.loops.places import Place, Places

MOST_LEAVES = 500  # in a pytree whose leaves are still named
_LAST_ENTRIES = 8  # of a longer list or dict, which are enough to name what a loop put into it
_LIBRARIES = tuple(os.path.dirname(str(module.__file__)) + os.sep for module in (functions, np, optree))
_CONTAINERS = (dict, list, tuple, Layer)
_PLAIN = (np.ndarray, np.generic, float, int)
# The bytecode instructions that read a variable, and those that compute a subexpression.
_READS = re.compile("LOAD_(FAST|DEREF|GLOBAL|NAME)")
_COMPUTES = re.compile("BINARY_|UNARY_|CALL|COMPARE_|LOAD_ATTR|LOAD_METHOD")


Operand = tuple[str, ArrayLike]
"""A plain value that an expression reads, with its variable's name. A literal has an empty name."""


@dataclass(eq=False)
class Call:
    """One call of a loopgrad function that records several nodes, such as ``softmax``."""

    function: str
    arguments: dict[str, PyTree]
    nodes: list[Node] = field(default_factory=list)


@dataclass(frozen=True, order=True)
class Line:
    """Where a node was recorded: the innermost line of the user's code. Lines compare by place alone."""

    file: str
    number: int
    order: int = field(default=0, compare=False)
    """How many nodes were recorded before this one."""
    call: Call | None = field(default=None, compare=False)
    """The call of a loopgrad function that the node is part of, if any."""
    place: Place = field(default=Place(), compare=False)
    """The instructions and the iterations of Python loops that were running."""

    @property
    def text(self) -> str:
        """The source code on this line."""
        return linecache.getline(self.file, self.number).strip()

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"


@dataclass
class _Visit:
    """What is known about one running frame of the user's code."""

    depth: int
    """How many of the user's frames lie outside this one."""
    start: int
    """How many nodes had been recorded when the frame was first seen. Later nodes are the frame's own."""
    named: set[str] = field(default_factory=set)
    """The variables that have named a node, in any call of this function."""
    last_held: dict[str, object] = field(default_factory=dict)
    """What each variable held when it was last read, so that unchanged ones can be skipped."""


class Binding(NamedTuple):
    """A name that held a node, and the depth of the function that it belongs to."""

    name: str
    depth: int
    node: Node


class _Rank(NamedTuple):
    """How good a name is. The lowest wins: outer functions first, and variables before paths."""

    depth: int
    is_path: bool


class _Frames(NamedTuple):
    """The running frames that matter for one node."""

    stack: list[FrameType]
    """The frames whose variables give names, innermost first: the user's, and those of the built-in cells."""
    innermost: FrameType | None
    """The frame that gives the node its line."""
    library_call: FrameType | None
    """The frame of the loopgrad function, such as ``softmax``, that the innermost of ``stack`` called."""


class Names:
    """Names the nodes that are recorded while ``watching()`` is entered, including those in scans' steps.

    Of several names for one value, the outermost function's wins, and a variable wins over a path such as
    ``p['w']``. A helper's parameters do not rename what is passed to it. One name may be given to many nodes,
    as by ``h = f(h)`` in a loop.
    """

    def __init__(self) -> None:
        self.bindings: list[Binding] = []
        """Every name that any node has had, in order."""
        self.variables: dict[Node, str] = {}
        """The first variable to hold each node, which is its name only if no outer function has one."""
        self.operands: dict[Node, list[Operand]] = {}
        """The plain values in the expression that made a node."""
        self.plain: dict[str, object] = {}
        """The variables of the outermost function that end up holding plain numbers or arrays."""
        self.pytrees: dict[str, PyTree] = {}
        """The variables of the outermost function that end up holding lists, tuples, dicts or layers."""
        self._ranks: dict[Node, _Rank] = {}
        self._count = 0  # of the nodes recorded so far
        self._visits: dict[FrameType, _Visit] = {}
        self._places = Places()
        self._named: dict[CodeType, set[str]] = {}
        self._call: tuple[FrameType, Call] | None = None
        self._base: FrameType | None = None
        self._stand_in_line = ("<unknown>", 0)
        self._stand_in_operands: list[Operand] = []

    @contextmanager
    def watching(self) -> Iterator["Names"]:
        """Name the nodes that are recorded in this context. Frames outside the caller's are ignored."""
        self._base = sys._getframe(2)  # past this generator and contextlib's __enter__
        try:
            with watch(self._on_node):
                yield self
        finally:
            for frame, visit in self._visits.items():
                self._read_locals(frame, visit, finished=True)  # for assignments after the last operation
                if visit.depth == 0:
                    self.plain = {name: x for name, x in frame.f_locals.items() if isinstance(x, _PLAIN)}
                    self.pytrees = {
                        name: x for name, x in frame.f_locals.items() if isinstance(x, _CONTAINERS)
                    }
            self._visits, self._call, self._base, self._places = {}, None, None, Places()

    def stand_in(self, line: tuple[str, int], variables: Mapping[str, object]) -> None:
        """For a typed formula, which has no frames: set the next line and the variables it reads.

        A typed formula is the text given to ``loopgrad explain``. Its interpreter calls this before each
        statement, with a (file, line number) to report, so that its nodes get lines and operand names as
        Python's do.
        """
        self._stand_in_line = line
        self._stand_in_operands = [(name, x) for name, x in variables.items() if isinstance(x, _PLAIN)]

    def assign(self, name: str, value: object) -> None:
        """For a typed formula: name a value, as an assignment in Python would."""
        self._bind(name, value, _Visit(depth=0, start=0), is_path=False)
        if isinstance(value, _PLAIN):
            self.plain[name] = value

    def operand(self, user: Node, value: object, besides: Container[str] = ()) -> str | None:
        """The name of the variable from which ``user`` took a plain ``value``, other than those ``besides``.

        Graphs keep copies of their constants, so this compares values and not identities.
        """
        for name, known in self.operands.get(user, ()):
            if name not in besides and _equal_values(known, value):
                return name or None
        return None

    def _on_node(self, node: Node) -> None:
        """Give a new node its line, and name the earlier nodes that variables have come to hold since."""
        stack, innermost, library_call = self._running_frames()
        self._update_visits(stack)
        call = None
        if library_call is not None:
            call = self._call_in(library_call)
            call.nodes.append(node)
        line = (innermost.f_code.co_filename, innermost.f_lineno) if innermost else self._stand_in_line
        node.line = Line(*line, self._count, call, self._places.now(stack[::-1]))
        self._count += 1
        if stack and (node.op is SLICE or any(self._is_plain(arg) for arg in node.args)):
            self._note_operands(node, stack[0], depth=len(stack) - 1)
        elif not stack and (node.op is SLICE or library_call is not None):
            self.operands[node] = self._stand_in_operands

    def _running_frames(self) -> _Frames:
        """Walk out through the Python stack, as far as the frame that began watching."""
        stack: list[FrameType] = []
        user_frame = library_call = None
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame is not self._base:
            file = frame.f_code.co_filename
            if not file.startswith(_LIBRARIES):
                stack.append(frame)
                user_frame = user_frame or frame
            elif file == cells.__file__:  # built-in cells name their gates, as a user's cell would
                stack.append(frame)
            elif file in (functions.__file__, random.__file__) and not stack:
                library_call = frame
            frame = frame.f_back
        return _Frames(stack, user_frame or (stack[0] if stack else None), library_call)

    def _update_visits(self, stack: list[FrameType]) -> None:
        """Read the variables of the frames that returned since the last node, then of those that run."""
        for frame in [frame for frame in self._visits if frame not in stack]:
            self._read_locals(frame, self._visits.pop(frame), finished=True)  # it keeps its variables
        for depth, frame in enumerate(reversed(stack)):
            if frame not in self._visits:
                named = self._named.setdefault(frame.f_code, set())
                self._visits[frame] = _Visit(depth, self._count, named)
            self._read_locals(frame, self._visits[frame])

    def _call_in(self, frame: FrameType) -> Call:
        """The ``Call`` for a running loopgrad function. It is created at the function's first node."""
        if self._call is None or self._call[0] is not frame:
            code = frame.f_code
            parameters = code.co_varnames[: code.co_argcount]
            self._call = (
                frame,
                Call(code.co_name, {name: _snapshot(frame.f_locals[name]) for name in parameters}),
            )
        return self._call[1]

    def _is_plain(self, arg: Node) -> bool:
        """Whether a node may come from a plain value: a constant, or a step's input that has no name."""
        return arg.op is CONSTANT or (arg.op is INPUT and arg not in self._ranks)

    def _note_operands(self, node: Node, frame: FrameType, depth: int) -> None:
        """Record the plain variables that the running expression reads, and name constants after them."""
        reads = _reads_at(frame.f_code, frame.f_lasti)
        variables: list[Operand] = []
        for name in reads.direct + reads.nested:
            value = frame.f_locals.get(name, frame.f_globals.get(name))
            # A single number from a subexpression is too often equal to an operand by chance.
            if is_numbers(value) and (name in reads.direct or np.size(value) > 1):
                variables.append((name, value))
        if not variables:
            return
        # Literals come first, so that the 2 in x * 2 is not named after a variable that also holds 2.
        self.operands[node] = [*[("", literal) for literal in reads.literals], *variables]
        for arg in node.args:
            if arg.op is CONSTANT and (variable := self.operand(node, arg.value)):
                self._ranks[arg], arg.name = _Rank(depth, is_path=False), variable

    def _read_locals(self, frame: FrameType, visit: _Visit, finished: bool = False) -> None:
        """Bind each variable of a frame that has changed, and the paths into those that hold pytrees.

        A container may have been filled in place, so all are read once more when the frame has ``finished``.
        """
        for name, value in frame.f_locals.items():
            held = value.node if type(value) is Tracer else value  # x[i] = y gives the tracer x a new node
            is_unchanged = visit.last_held.get(name) is held
            if name == "_" or (is_unchanged and not (finished and isinstance(value, _CONTAINERS))):
                continue
            visit.last_held[name] = held
            if type(value) is Tracer:
                self._bind(name, value, visit, is_path=False)
            elif isinstance(value, _CONTAINERS):
                for path, leaf in _traced_paths(name, _shortened(value)):
                    self._bind(path, leaf, visit, is_path=True)

    def _bind(self, name: str, value: object, visit: _Visit, is_path: bool) -> None:
        """Record that ``name`` holds ``value``, and make it the node's name unless that has a better one."""
        if not name[0].isidentifier():  # a hidden variable, such as the .0 of a comprehension
            return
        if type(value) is Tracer and (write := last_write(value.node)):  # reading it would join its rows
            position, row = write
            row.name = row.name or f"{name}[{position}]"
            return
        rank = _Rank(visit.depth, is_path)
        for node in underlying_nodes(value):
            is_own = node.op is INPUT or (node.line is not None and node.line.order >= visit.start)
            if is_own or name in visit.named:
                self.bindings.append(Binding(name, visit.depth, node))
                visit.named.add(name)
            if is_own and not is_path:
                self.variables.setdefault(node, name)
            if is_own and (node not in self._ranks or rank < self._ranks[node]):
                self._ranks[node], node.name = rank, name


def _snapshot(x: object) -> object:
    """A shallow copy of ``x``, which later assignments into ``x`` do not change.

    A ``Call`` keeps its arguments this way, since the circuit reads them only after the function has
    finished.
    """
    return Tracer(x.interpreter, x.node) if type(x) is Tracer else copy.copy(x)


def _shortened(container: PyTree) -> PyTree:
    """A container as it is, or if it is too long to name all its entries, a dict of the last few."""
    if isinstance(container, Layer) or len(container) <= MOST_LEAVES:
        return container
    keys = container if isinstance(container, dict) else range(len(container))
    return {key: container[key] for key in itertools.islice(reversed(keys), _LAST_ENTRIES)}


def _traced_paths(root: str, tree: PyTree) -> list[tuple[str, Tracer]]:
    """Each traced leaf of the pytree in the variable ``root``, with its path, such as ``p['w']``."""
    try:
        leaves, structure = pytree.flatten(tree)
    except (AttributeError, RecursionError):  # a layer under construction, or a list that holds itself
        return []
    if len(leaves) > MOST_LEAVES or Tracer not in map(type, leaves):
        return []
    paths = pytree.leaf_names(structure, root)
    return [(path, leaf) for path, leaf in zip(paths, leaves) if type(leaf) is Tracer]


def is_numbers(x: object) -> TypeGuard[ArrayLike]:
    """Whether ``x`` is an untraced number or array, or a short list or tuple of numbers."""
    if type(x) is list or type(x) is tuple:
        return len(x) <= MOST_LEAVES and all(type(item) in (int, float) for item in x)
    return isinstance(x, _PLAIN)


def _equal_values(known: ArrayLike, value: object) -> bool:
    """Whether ``value`` could be the graph's copy of ``known``, perhaps rounded or reshaped."""
    if not isinstance(value, _PLAIN) or np.size(known) != np.size(value):
        return False
    original, copied = np.squeeze(known), np.squeeze(value)
    if original.dtype.kind == copied.dtype.kind == "f":
        original = original.astype(copied.dtype)
    return original.dtype.kind in "fiub" and np.array_equal(original, copied, equal_nan=True)


class _Reads(NamedTuple):
    """What one operation in the source reads. For the ``+`` of ``f(a) + b``, b is direct and a is nested."""

    literals: list[float]
    direct: list[str]
    nested: list[str]


class _SourceSpan(NamedTuple):
    """A stretch of source code, between two ``(line, column)`` positions."""

    start: tuple[int, int]
    end: tuple[int, int]

    def contains(self, other: "_SourceSpan") -> bool:
        return self.start <= other.start and other.end <= self.end


@functools.lru_cache(maxsize=4096)
def _reads_at(code: CodeType, offset: int) -> _Reads:
    """The literals and variables that feed the bytecode instruction at ``offset``.

    They are loaded by the instructions just before it whose source lies within its own.
    """
    instructions = _instructions(code)
    last = bisect.bisect_right(instructions, offset, key=lambda pair: pair[0].offset) - 1
    reads = _Reads(literals=[], direct=[], nested=[])
    subexpression = None
    for i in range(last, -1, -1):
        (instruction, span), (_, whole) = instructions[i], instructions[last]
        if not whole.contains(span):
            break
        is_nested = subexpression is not None and subexpression.contains(span)
        argument = instruction.argval
        if _READS.search(instruction.opname):
            names = reads.nested if is_nested else reads.direct
            names[:0] = argument if isinstance(argument, tuple) else [argument]  # one may load two variables
        elif instruction.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
            if not is_nested and type(argument) in (int, float):
                reads.literals.append(argument)
        elif not is_nested and span != whole and _COMPUTES.match(instruction.opname):
            subexpression = span
    return reads


@functools.lru_cache(maxsize=256)
def _instructions(code: CodeType) -> list[tuple[dis.Instruction, _SourceSpan]]:
    """Each instruction of ``code`` that has a place in the source, with that place."""
    found = []
    for instruction in dis.get_instructions(code):
        match instruction.positions:
            case (int(line), int(end_line), int(column), int(end_column)):
                found.append((instruction, _SourceSpan((line, column), (end_line, end_column))))
    return found
