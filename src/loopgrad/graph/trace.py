"""Tracing with shapes and no values, which turns a Python function into a graph."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from loopgrad.graph import numerics, ops
from loopgrad.graph.core import INPUT, ITEM, Graph, Node, Op, Shape, Value, constant, placeholder
from loopgrad.graph.source import tracing_error
from loopgrad.graph.tracer import Interpreter, Tracer, concrete

MOST_OPERATIONS = 20_000
MOST_COMPARED = 1024  # entries of a constant


def unchanged(x: np.ndarray, snapshot: np.ndarray) -> bool:
    bits = f"u{x.itemsize}" if x.itemsize <= 8 else x.dtype
    return x.dtype == snapshot.dtype and np.array_equal(x.view(bits), snapshot.view(bits))


def same_values(first: Sequence[Value], second: Sequence[Value]) -> bool:
    """Whether two traces with one graph captured the same, as far as that has values."""
    pairs = zip(map(concrete, first), map(concrete, second))
    return all(a is None or b is None or a.tobytes() == b.tobytes() for a, b in pairs)


class Trace(Interpreter):
    """Builds nodes without values. What the function closes over becomes further inputs, ``captured``.

    With ``fixed``, plain values become constants of the graph instead. With ``keeps_loops``, a scan stays
    one node, where inside a step a short one would be unrolled.
    """

    def __init__(self, fixed: bool = False, keeps_loops: bool = False) -> None:
        super().__init__()
        self.fixed = fixed
        self.keeps_loops = keeps_loops
        self.has_lengths = False  # whether it records the step of a scan with lengths
        self.captured: dict[Node, Value] = {}
        self.nodes: list[Node] = []
        self._known: dict[Any, Node] = {}
        self._arrays: list[np.ndarray] = []  # kept alive, so that no id is used twice

    def input(self, shape: Shape, dtype: np.dtype, weak: bool = False) -> Tracer:
        return Tracer(self, placeholder(shape, dtype), weak)

    def node(self, x: Value) -> Node:
        if type(x) is Tracer:
            if x.interpreter is self:
                return x.node
            if not x.interpreter.open:
                x.interpreter.refuse()
        elif self.fixed:
            if x.size > 1 and not any(x.strides):  # keep the size, which may be B, out of the constant
                return Node(ops.BROADCAST, (constant(x.flat[0]),), {"shape": x.shape}, x.shape, x.dtype)
            if 1 < x.size <= MOST_COMPARED:  # so that equal work on equal tables is seen to be equal
                return self._known.setdefault((x.shape, x.dtype, x.tobytes()), constant(x))
            return constant(x)
        # Equal numbers stay apart, so that a coincidence does not make another graph.
        key = x.node if type(x) is Tracer else id(x) if isinstance(x, np.ndarray) else None
        node = self._known.get(key)
        if node is None or key is None or (type(key) is int and not unchanged(x, self.captured[node])):
            node = self._known[key] = Node(INPUT, (), {}, x.shape, x.dtype)
            if type(key) is int:
                self._arrays.append(x)
                x = numerics.snapshot(x)
            self.captured[node] = Tracer(x.interpreter, x.node) if type(x) is Tracer else x
        return node

    def apply(self, op: Op, args: tuple[Any, ...], params: dict[str, Any]) -> Any:
        if not self.open:
            self.refuse()
        if len(self.nodes) >= MOST_OPERATIONS and not (self.fixed or self.keeps_loops):
            raise tracing_error(
                f"a step may have at most {MOST_OPERATIONS:,} operations; work on whole arrays"
            )
        if op.stage is not None:
            args, params = op.stage(args, params)
        nodes = tuple([x.node if type(x) is Tracer and x.interpreter is self else self.node(x) for x in args])
        if op.linearize is None:
            return self._made(Node(op, nodes, params, *op.infer(*nodes, **params)))
        node = self._made(Node(op, nodes, params, (), None)).node
        kinds = op.infer(*nodes, **params)
        return [self._made(Node(ITEM, (node,), {"index": i}, *kind)) for i, kind in enumerate(kinds)]

    def _made(self, node: Node) -> Tracer:
        self.nodes.append(node)
        if self.watcher is not None:
            self.watcher(node)
        return Tracer(self, node)


def to_graph(
    f: Callable[..., Sequence[Value]], like: Sequence[Any], **options: bool
) -> tuple[Graph, list[Value]]:
    """The graph of ``f`` for arguments shaped as ``like``, and the values that it takes before those."""
    with Trace(**options) as trace:
        args = [trace.input(x.shape, x.dtype) for x in like]
        inputs = [arg.node for arg in args]
        outputs = [trace.node(y) for y in f(*args)]
    return Graph([*trace.captured, *inputs], outputs), list(trace.captured.values())


def innermost_trace(values: Sequence[Value]) -> Trace | None:
    """The trace that keeps one of ``values`` from being concrete."""
    found = None
    for x in values:
        while type(x) is Tracer:
            if isinstance(x.interpreter, Trace) and (found is None or x.interpreter.level > found.level):
                found = x.interpreter
            x = getattr(x.node, "stack", x.node.value)  # under vmap, that of all the examples
    return found
