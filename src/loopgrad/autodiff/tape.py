"""Recording operations as they are computed, and the backward sweep over that record."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from loopgrad.graph import numerics, ops
from loopgrad.graph.core import CONSTANT, INPUT, ITEM, Node, Op, Value, constant
from loopgrad.graph.numpy_api.operands import conjugate, reshaped
from loopgrad.graph.source import tracing_error
from loopgrad.graph.trace import innermost_trace, unchanged
from loopgrad.graph.tracer import Interpreter, Tracer

Cotangents = Sequence[Value | None]
"""A cotangent for each of several values. None stands for zero."""
Pullback = Callable[[Cotangents], Cotangents]
"""From the cotangents of an operation's results to those of its operands."""
Linearized = tuple[list[Value], Pullback]
"""The results of an operation, and their pullback."""


def is_float(x: Node | Value) -> bool:
    """Whether a node or an array is of real or complex floats, and so can have a derivative."""
    return x.dtype is not None and x.dtype.kind in "fc"


class Tape(Interpreter):
    """Computes each operation at once and keeps it, with its value, in ``nodes``.

    The values are themselves traced when a tape runs under another or inside a step. That is all there is
    to higher derivatives. A node with a list of results holds their pullback as its value.
    """

    keeps_values = True

    def __init__(self) -> None:
        super().__init__()
        self.nodes: list[Node] = []
        self._copies: dict[Any, np.ndarray] = {}

    def _snapshot(self, x: Value) -> Value:
        """``x`` as it is now, for good. An array that is used many times unchanged is copied once."""
        if type(x) is Tracer:
            return Tracer(x.interpreter, x.node)
        if not isinstance(x, np.ndarray):
            return x
        if x.size < 1024:
            return x.copy("K")
        key = (id(x if x.base is None else x.base), x.shape, x.strides)
        if key not in self._copies or not unchanged(x, self._copies[key]):
            self._copies[key] = numerics.snapshot(x)
        return self._copies[key]

    def input(self, value: Value, weak: bool = False) -> Tracer:
        return Tracer(self, Node(INPUT, (), {}, value.shape, value.dtype, self._snapshot(value)), weak)

    def apply(self, op: Op, args: tuple[Any, ...], params: dict[str, Any]) -> Any:
        if not self.open:
            self.refuse()
        if op.vjp is None and op.linearize is None:
            return op(*[x.node.value if self.owns(x) else x for x in args], **params)
        nodes = tuple(
            [
                x.node if type(x) is Tracer and x.interpreter is self else constant(self._snapshot(x))
                for x in args
            ]
        )
        values = [node.value for node in nodes]
        if op.linearize is None:
            return self._record(op, nodes, params, op(*values, **params))
        results, pullback = op.linearize([node.op is not CONSTANT for node in nodes], *values, **params)
        if any(type(y) is Tracer and y.interpreter.level >= self.level for y in results):
            raise closes_over_weights()
        parent = Node(op, nodes, params, (len(results),), None, pullback)
        self._keep(parent)
        return [self._record(ITEM, (parent,), {"index": i}, y) for i, y in enumerate(results)]

    def _record(self, op: Op, args: tuple[Node, ...], params: dict[str, Any], value: Value) -> Value:
        if value.dtype.kind not in "fc":
            return value
        node = Node(op, args, params, value.shape, value.dtype, value)
        self._keep(node)
        return Tracer(self, node)

    def _keep(self, node: Node) -> None:
        self.nodes.append(node)
        if self.watcher is not None:
            self.watcher(node)


def closes_over_weights() -> Exception:
    return tracing_error(
        "a custom_vjp function closes over a value that is being differentiated, so its rule cannot give "
        "that gradient; pass the value as an argument"
    )


def unbroadcast(g: Value, shape: tuple[int, ...]) -> Value:
    """The cotangent of an array of this shape, from that of its broadcast."""
    if g.shape == shape:
        return g
    padded = (1,) * (len(g.shape) - len(shape)) + shape
    axes = tuple(i for i, n in enumerate(g.shape) if n != padded[i])
    return reshaped(ops.SUM(g, axes=axes) if axes else g, shape)


def contributions(node: Node, g: Any) -> Iterator[tuple[Node, Any]]:
    """What the cotangent of ``node`` adds to that of each argument: an array, or an ``ops.Piece``."""
    if node.op.vjp is None:
        yield from ((arg, part) for arg, part in zip(node.args, node.value(g)) if part is not None)
        return
    if type(node.value) is Tracer and type(g) is np.ndarray and g.size > 1 and not any(g.strides):
        # NumPy would fill a small one in and not a large one, so that a new size would make a new program.
        trace = innermost_trace([node.value])
        g = trace.lift(g.flat[0], g.shape) if trace is not None and trace.keeps_loops else g
    values = [g, node.value]
    if node.op is not ops.PLACE:  # whose rule needs none of its arguments, which may be very many
        values += [arg.value for arg in node.args]
    if node.dtype.kind == "c" and node.op not in ops.LINEAR:
        values[1:] = map(conjugate, values[1:])
    pooled = (
        node.op.save_for_backward
        and node.op.elementwise
        and type(g) is np.ndarray
        and g.size >= numerics.LARGE
    )
    if pooled := pooled and Tracer not in map(type, values):
        values = [Tracer(_POOLED, constant(x)) for x in values]
    for i, arg in enumerate(node.args):
        if arg.op is not CONSTANT and (part := node.op.vjp(i, *values, **node.params)) is not None:
            part = part.node.value if pooled else part
            yield (
                arg,
                part if type(part) is ops.Piece or part.shape == arg.shape else unbroadcast(part, arg.shape),
            )


class _Pooled(Interpreter):
    """Records nothing. It sends a rule's arithmetic through the primitives, which reuse memory."""

    def apply(self, op: Op, args: tuple[Any, ...], params: dict[str, Any]) -> Any:
        return Tracer(
            self, constant(op.run(*[x.node.value if type(x) is Tracer else x for x in args], **params))
        )


_POOLED = _Pooled()


class _CotangentSums:
    """Sums of contributions. Slices and look-ups wait, so that ``n`` of them cost one array and not ``n``."""

    def __init__(self) -> None:
        self._whole: dict[Node, Any] = {}
        self._pieces: dict[Node, list[ops.Piece]] = {}
        self._look_ups: dict[Node, list[tuple[np.ndarray, np.ndarray]]] = {}

    def add(self, node: Node, g: Any) -> None:
        if type(g) is ops.Piece:
            self._pieces.setdefault(node, []).append(g)
        else:
            self._whole[node] = ops.ADD(self._whole[node], g) if node in self._whole else g

    def add_item(self, item: Node, g: Value) -> None:
        (parent,) = item.args
        self._whole.setdefault(parent, [None] * parent.shape[0])[item.params["index"]] = g

    def add_look_up(self, gather: Node, g: np.ndarray) -> None:
        table, ids = gather.args
        self._look_ups.setdefault(table, []).append(
            (ids.value.ravel(), g.reshape(ids.value.size, *table.shape[1:]))
        )

    def pop(self, node: Node) -> Any:
        """The whole cotangent of ``node``, or None if nothing reached it."""
        if pieces := self._pieces.pop(node, None):
            indices, parts = zip(*pieces)
            self.add(node, ops.PLACE(*parts, shape=node.shape, indices=indices))
        if look_ups := self._look_ups.pop(node, None):
            ids, rows = (np.concatenate(parts) for parts in zip(*look_ups))
            self.add(node, ops.SCATTER(rows, ids, batch=0, shape=node.shape))
        return self._whole.pop(node, None)


def _is_small_look_up(node: Node, g: Any) -> bool:
    if node.op is not ops.GATHER or node.params["batch"] or Tracer in (type(g), type(node.args[1].value)):
        return False
    return node.args[1].value.size < node.args[0].shape[0]


def backward_pass(
    nodes: Sequence[Node],
    seeds: Iterable[tuple[Node, Value]],
    inputs: Sequence[Node],
    keep: dict[Node, Any] | None = None,
) -> list[Value | None]:
    """The cotangents of ``inputs``, given those of some results. ``keep`` gets every other node's."""
    sums = _CotangentSums()
    with np.errstate(all="ignore"):  # slopes may be infinite where no cotangent meets them
        for node, g in seeds:
            sums.add(node, g)
        for node in reversed(nodes):
            if (g := sums.pop(node)) is None:
                continue
            if keep is not None:
                keep[node] = g
            if node.op is ITEM:
                sums.add_item(node, g)
                continue
            if _is_small_look_up(node, g):
                sums.add_look_up(node, g)
                continue
            for arg, part in contributions(node, g):
                if arg.op is not CONSTANT:
                    sums.add(arg, part)
        return [sums.pop(node) for node in inputs]
