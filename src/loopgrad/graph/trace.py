"""Tracing with shapes and no values, which turns a Python function into a graph.

A ``Trace`` hands the function ``Tracer``s in place of arrays, and records each operation on them as a node.
``scan`` traces its step this way, and ``jit`` a whole function; the graph then goes to the compiler.
"""

import sys
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from types import FrameType
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from loopgrad.graph import numerics, ops
from loopgrad.graph.core import INPUT, ITEM, Graph, Node, Op, Shape, Value, ancestors, constant, placeholder
from loopgrad.graph.source import NeedsValues, catches_errors, is_ours, tracing_error, user_line
from loopgrad.graph.tracer import Interpreter, Tracer, concrete

MOST_OPERATIONS = 20_000
MOST_TRACED = 500_000
"""The most nodes in the trace of a whole function. Each takes some 30 microseconds and 1 kB."""
MOST_COMPARED = 1024  # entries of a constant that is merged with equal ones
_FACTORIZATIONS = frozenset(
    f"linalg.{name}" for name in ("cholesky", "solve", "solve_triangular", "inv", "eigh", "svd")
)
_MAY_RAISE = _FACTORIZATIONS | {"check", "check_index", "scan"}
"""The operations that can raise an error when they run, depending on the values."""
_MAY_SIGNAL = frozenset({"divide", "log", "log1p", "sqrt", "exp", "power"})
"""The operations that users guard with ``np.errstate(...="raise")``."""
_NEED_A_LOOK = _MAY_RAISE | _MAY_SIGNAL
_entered: ContextVar["Trace | None"] = ContextVar("entered", default=None)
current_trace = _entered.get
"""Gives the innermost trace whose function is running, or None."""


class Shaped(Protocol):
    """Anything with a shape and a type, such as an array or a node."""

    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> np.dtype: ...


class RunTimeCheck(NamedTuple):
    """An operation that may raise an error when it runs, which matters even if its result is never used."""

    results: list[Node]
    name: str
    line: str
    is_caught: bool
    """Whether a ``try`` statement of the traced function may be waiting for that error."""

    @property
    def is_factorization(self) -> bool:
        return self.name in _FACTORIZATIONS


def unchanged(x: np.ndarray, snapshot: np.ndarray) -> bool:
    """Whether two arrays of one shape have the same type and the same bits, so that NaN equals NaN."""
    bits = f"u{x.itemsize}" if x.itemsize <= 8 else x.dtype
    return x.dtype == snapshot.dtype and np.array_equal(x.view(bits), snapshot.view(bits))


def same_values(first: Sequence[Value], second: Sequence[Value]) -> bool:
    """Whether two traces with one graph closed over the same values, as far as those have numbers.

    Values that are only shapes so far count as equal. Two traces of one step that differ here show that the
    step is not repeatable, as when it draws from a generator.
    """
    pairs = zip(map(concrete, first), map(concrete, second))
    return all(a is None or b is None or a.tobytes() == b.tobytes() for a, b in pairs)


class Trace(Interpreter):
    """Builds a graph's nodes, without computing any value.

    Args:
        fixed: Whether plain arrays that the function closes over become constants of the graph. Otherwise
            they become further inputs, in ``captured``, so that new weights need no new machine code.
        keeps_loops: Whether a scan stays one node. Otherwise, as inside a step, a short one is unrolled.
    """

    def __init__(self, fixed: bool = False, keeps_loops: bool = False) -> None:
        super().__init__()
        self.fixed = fixed
        self.keeps_loops = keeps_loops
        self.has_lengths = False
        """Whether it records the step of a scan with lengths."""
        self.captured: dict[Node, Value] = {}
        """The inputs that stand for closed-over values, with those values."""
        self.nodes: list[Node] = []
        self.checks: list[RunTimeCheck] = []
        self._known: dict[object, Node] = {}  # the nodes of outside values that have been met
        self._arrays: list[np.ndarray] = []  # kept alive, so that no id is used twice
        self._entered_from: FrameType | None = None

    def __enter__(self) -> Self:
        self._entered_from = sys._getframe(1)
        self._outer_trace = _entered.get()
        _entered.set(self)
        return super().__enter__()

    def __exit__(self, *error: object) -> None:
        _entered.set(self._outer_trace)
        self._entered_from = self._outer_trace = None
        super().__exit__(*error)

    def input(self, shape: Shape, dtype: np.dtype, weak: bool = False) -> Tracer:
        """A new input of the graph. With ``weak`` it stands for a Python number."""
        return Tracer(self, placeholder(shape, dtype), weak)

    def node(self, x: Value) -> Node:
        """The node for ``x``: its own if it was traced here, and else a constant or a captured input."""
        if type(x) is Tracer:
            if x.interpreter is self:
                return x.node
            if not x.interpreter.open:
                x.interpreter.refuse()
            if x.node not in self._known:
                self._known[x.node] = self._capture(Tracer(x.interpreter, x.node))
            return self._known[x.node]
        if self.fixed:
            return self._constant(x)
        if not isinstance(x, np.ndarray):
            return self._capture(x)  # equal numbers stay apart, so that a coincidence makes no other graph
        node = self._known.get(id(x))
        if node is None or not unchanged(x, self.captured[node]):
            self._arrays.append(x)
            node = self._known[id(x)] = self._capture(numerics.snapshot(x))
        return node

    def _capture(self, x: Value) -> Node:
        """Make a new input of the graph that stands for the closed-over value ``x``."""
        node = Node(INPUT, (), {}, x.shape, x.dtype)
        self.captured[node] = x
        return node

    def _constant(self, x: Value) -> Node:
        """The node for a plain array that is built into the graph. Small equal arrays share one node."""
        if x.size > 1 and not any(x.strides):  # keep the size, which may be B, out of the constant
            return Node(ops.BROADCAST, (constant(x.flat[0]),), {"shape": x.shape}, x.shape, x.dtype)
        if 1 < x.size <= MOST_COMPARED:  # so that equal work on equal tables is seen to be equal
            return self._known.setdefault((x.shape, x.dtype, x.tobytes()), constant(x))
        return constant(x)

    def apply(self, op: Op, args: tuple[Value, ...], params: dict[str, Any]) -> Tracer | list[Tracer]:
        """Record ``op(*args, **params)``, and give its result, or its list of results."""
        if not self.open:
            self.refuse()
        if len(self.nodes) >= MOST_OPERATIONS:
            self._check_length()
        if op.stage is not None:
            args, params = op.stage(args, params)
        nodes = tuple([x.node if type(x) is Tracer and x.interpreter is self else self.node(x) for x in args])
        if op.linearize is None:
            result = self._record(Node(op, nodes, params, *op.infer(*nodes, **params)))
            if op.name in _NEED_A_LOOK:
                self._note_errors(op, [result.node])
            return result
        whole = self._record(Node(op, nodes, params, (), None)).node
        types = op.infer(*nodes, **params)
        results = [self._record(Node(ITEM, (whole,), {"index": i}, *kind)) for i, kind in enumerate(types)]
        if op.name in _NEED_A_LOOK:
            self._note_errors(op, [result.node for result in results])
        return results

    def _check_length(self) -> None:
        """Refuse a trace that is longer than its limit."""
        if not (self.fixed or self.keeps_loops):
            raise tracing_error(
                f"a step may have at most {MOST_OPERATIONS:,} operations; work on whole arrays, or write a "
                "loop in it with lg.scan"
            )
        if self.keeps_loops and len(self.nodes) >= MOST_TRACED:
            raise tracing_error(
                f"a traced function may have at most {MOST_TRACED:,} operations, and a Python loop adds some "
                "with every iteration; write the loop with lg.scan, which traces its step only once"
            )

    def _record(self, node: Node) -> Tracer:
        self.nodes.append(node)
        if self.watcher is not None:
            self.watcher(node)
        return Tracer(self, node)

    def _note_errors(self, op: Op, results: list[Node]) -> None:
        """Add to ``checks`` an operation whose error the user may be relying on."""
        if op.name in _MAY_SIGNAL:
            if "raise" in np.geterr().values() and self.is_inside_try():
                raise tracing_error(
                    "compiled code raises no FloatingPointError for a try statement to catch, so it needs "
                    "a plain value; test with np.isfinite and choose with np.where",
                    NeedsValues,
                )
            return
        is_caught = self.is_inside_try()
        # Under grad a forward value often goes unused, and its derivative then makes the same check.
        if is_caught or (self.is_innermost() and op.name != "scan"):
            self.checks.append(RunTimeCheck(results, op.name, user_line(), is_caught))

    def is_inside_try(self) -> bool:
        """Whether a function between the traced one and this call has an ``except`` clause or a ``suppress``.

        If so, the user may be counting on catching an operation's error, which tracing does not raise.
        loopgrad's own frames do not count.
        """
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame is not self._entered_from:
            if not is_ours(frame) and catches_errors(frame.f_code):
                return True
            frame = frame.f_back
        return False

    def unused_checks(self, outputs: Sequence[Node]) -> list[RunTimeCheck]:
        """The checks that would be dropped from a graph that computes only ``outputs``."""
        if not self.checks:
            return []
        needed = set(ancestors(outputs))
        return [check for check in self.checks if needed.isdisjoint(check.results)]


def to_graph(
    f: Callable[..., Sequence[Value]], like: Sequence[Shaped], **options: bool
) -> tuple[Graph, list[Value]]:
    """Trace ``f`` on arguments that are shaped as ``like``. ``options`` are those of ``Trace``.

    Returns:
        The graph, and the values that ``f`` closed over, which the graph takes before its arguments.
    """
    with Trace(**options) as trace:
        args = [trace.input(x.shape, x.dtype) for x in like]
        inputs = [arg.node for arg in args]
        outputs = [trace.node(y) for y in f(*args)]
    return Graph([*trace.captured, *inputs], outputs), list(trace.captured.values())


def innermost_trace(values: Sequence[Value]) -> Trace | None:
    """The newest trace that any of ``values`` belongs to, or None if they all have numbers."""
    found = None
    for x in values:
        while type(x) is Tracer:
            if isinstance(x.interpreter, Trace) and (found is None or x.interpreter.level > found.level):
                found = x.interpreter
            x = getattr(x.node, "stack", x.node.value)  # under vmap, the stack of all the examples
    return found
