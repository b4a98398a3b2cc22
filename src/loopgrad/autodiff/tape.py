"""The tape, which records operations as they are computed, and the backward pass over that record.

This is reverse-mode differentiation, and all of ``grad``, ``vjp`` and a loop's derivative are built on it.
A function runs on a ``Tape``'s traced values and leaves a list of nodes. ``backward_pass`` walks that list
from its end, and asks each operation's own rule (``Op.vjp``) for the cotangents of its arguments.

The **cotangent** of a value, ``g`` in the code, is the gradient of the final loss with respect to it. A
**pullback** is a function from the cotangents of some results to those of the operands.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from loopgrad.autodiff.liveness import Liveness, nonzero
from loopgrad.graph import numerics, ops
from loopgrad.graph.core import CONSTANT, INPUT, ITEM, Node, Op, Shape, Value, capturing, constant
from loopgrad.graph.numpy_api.operands import conjugate, reshaped
from loopgrad.graph.source import tracing_error
from loopgrad.graph.trace import innermost_trace, unchanged
from loopgrad.graph.tracer import Interpreter, Tracer

Params = dict[str, Any]
"""The keyword parameters of one use of an operation, such as its ``axes``."""
Cotangents = Sequence[Value | None]
"""A cotangent for each of several values. None stands for zero."""
Pullback = Callable[[Cotangents], Cotangents]
"""From the cotangents of an operation's results to those of its operands."""
Linearized = tuple[list[Value], Pullback]
"""The results of an operation, and their pullback."""

SMALL_ARRAY = 1024  # entries, below which copying an array is cheaper than looking for an earlier copy


def is_float(x: Node | Value) -> bool:
    """Whether a node or an array is of real or complex floats, and so can have a derivative."""
    return x.dtype is not None and x.dtype.kind in "fc"


def cotangent_sources(node: Node) -> list[Node]:
    """The operands to which a node of a graph passes its cotangent."""
    if node.op.linearize or ((node.op.vjp or node.op is ITEM) and is_float(node)):
        return [arg for arg in node.args if arg.dtype is None or is_float(arg)]
    return []


class Tape(Interpreter):
    """An interpreter that computes each operation at once, and keeps it with its value in ``nodes``.

    Only results that can have a gradient are recorded; integers and booleans come back as plain values. When
    a tape runs under another, or inside a step, its values are themselves traced. That is all there is to
    higher derivatives.

    An operation with several results, such as a scan, gets one node whose value is its pullback, and an
    ``ITEM`` node for each result.
    """

    keeps_values = True

    def __init__(self) -> None:
        super().__init__()
        self.nodes: list[Node] = []
        self._copies: dict[Hashable, np.ndarray] = {}

    def _snapshot(self, x: Value) -> Value:
        """A copy of ``x``, so that the user may change it before the backward pass reads it.

        A large array that is used many times unchanged is copied once.
        """
        if type(x) is Tracer:
            return Tracer(x.interpreter, x.node)
        if not isinstance(x, np.ndarray):
            return x
        if x.size < SMALL_ARRAY:
            return x.copy("K")
        key = (id(x if x.base is None else x.base), x.shape, x.strides)
        if key not in self._copies or not unchanged(x, self._copies[key]):
            self._copies[key] = numerics.snapshot(x)
        return self._copies[key]

    def input(self, value: Value, weak: bool = False) -> Tracer:
        """A traced value to differentiate with respect to. If ``weak``, it stands for a Python number."""
        return Tracer(self, Node(INPUT, (), {}, value.shape, value.dtype, self._snapshot(value)), weak)

    def apply(self, op: Op, args: tuple[Value, ...], params: Params) -> Value:
        """Compute one operation, and record it if it has a derivative."""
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

    def _record(self, op: Op, args: tuple[Node, ...], params: Params, value: Value) -> Value:
        """Add a node for one result and give its traced value, or the value itself if it is no float."""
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
    """The error for a custom function that reads a differentiated value which is not among its arguments."""
    return tracing_error(
        "a custom_vjp function closes over a value that is being differentiated, so its rule cannot give "
        "that gradient; pass the value as an argument"
    )


def unbroadcast(g: Value, shape: Shape) -> Value:
    """The cotangent of an array of this shape, from that of its broadcast: a sum over the added axes."""
    if g.shape == shape:
        return g
    padded = (1,) * (len(g.shape) - len(shape)) + shape
    axes = tuple(i for i, n in enumerate(g.shape) if n != padded[i])
    return reshaped(ops.SUM(g, axes=axes) if axes else g, shape)


def contributions(node: Node, g: Value) -> Iterator[tuple[Node, Value | ops.Piece]]:
    """Apply the derivative rule of one node of a tape.

    Args:
        node: The node, whose arguments have values.
        g: Its cotangent, or for a node with several results a list of theirs.

    Yields:
        An argument, and what to add to its cotangent: an array of its shape, or a ``Piece`` for one slice.
    """
    if node.op.vjp is None:
        pullback = node.value
        yield from ((arg, part) for arg, part in zip(node.args, pullback(g)) if part is not None)
        return
    if type(node.value) is Tracer and type(g) is np.ndarray and g.size > 1 and not any(g.strides):
        # This is a broadcast constant under jit. NumPy would fill a small one in and not a large one, so that
        # a new size would make a new program. As a traced broadcast it is the same at every size.
        trace = innermost_trace([node.value])
        if trace is not None and trace.keeps_loops:
            g = trace.lift(g.flat[0], g.shape)

    values = [g, node.value]
    if node.op is not ops.PLACE:  # whose rule needs none of its arguments, which may be very many
        values += [arg.value for arg in node.args]
    if node.dtype.kind == "c" and node.op not in ops.LINEAR:
        values[1:] = map(conjugate, values[1:])  # so that the rules for real numbers serve unchanged
    uses_pool = (
        node.op.save_for_backward
        and node.op.elementwise
        and type(g) is np.ndarray
        and g.size >= numerics.LARGE
        and Tracer not in map(type, values)
    )
    if uses_pool:
        values = [Tracer(_POOLED, constant(x)) for x in values]

    for i, arg in enumerate(node.args):
        if arg.op is CONSTANT:
            continue
        if uses_pool:
            with capturing(None):  # these are plain arrays, which a branch of cond must not take for traced
                part = node.op.vjp(i, *values, **node.params)
        else:
            part = node.op.vjp(i, *values, **node.params)
        if part is None:
            continue
        if uses_pool:
            part = part.node.value
        if type(part) is not ops.Piece and part.shape != arg.shape:
            part = unbroadcast(part, arg.shape)
        yield arg, part


class _Pooled(Interpreter):
    """An interpreter that records nothing, for rules on large arrays.

    It sends their arithmetic through our primitives, which reuse memory from the pool. NumPy's own operators
    would allocate fresh pages for each temporary.
    """

    def apply(self, op: Op, args: tuple[Value, ...], params: Params) -> Value:
        values = [x.node.value if type(x) is Tracer else x for x in args]
        return Tracer(self, constant(op.run(*values, **params)))


_POOLED = _Pooled()


class _CotangentSums:
    """The running sum of the contributions to each node's cotangent.

    Contributions to a slice or to looked-up rows wait until the sum is needed. So ``n`` of them cost one
    array of the node's size, and not ``n``.
    """

    def __init__(self) -> None:
        self._whole: dict[Node, Value] = {}
        self._pieces: dict[Node, list[ops.Piece]] = {}
        self._look_ups: dict[Node, list[tuple[np.ndarray, np.ndarray]]] = {}

    def add(self, node: Node, g: Value | ops.Piece) -> None:
        """Add a contribution to the cotangent of ``node``."""
        if type(g) is ops.Piece:
            self._pieces.setdefault(node, []).append(g)
        else:
            self._whole[node] = ops.ADD(self._whole[node], g) if node in self._whole else g

    def add_item(self, item: Node, g: Value) -> None:
        """Enter the cotangent of one result in the list of them that its operation gets."""
        (parent,) = item.args
        self._whole.setdefault(parent, [None] * parent.shape[0])[item.params["index"]] = g

    def add_look_up(self, gather: Node, g: np.ndarray) -> None:
        """Note the cotangent of ``table[ids]``, to be scattered into that of the table later."""
        table, ids = gather.args
        rows = g.reshape(ids.value.size, *table.shape[1:])
        self._look_ups.setdefault(table, []).append((ids.value.ravel(), rows))

    def pop(self, node: Node) -> Value | None:
        """Remove and give the whole cotangent of ``node``, or None if nothing reached it."""
        if pieces := self._pieces.pop(node, None):
            indices, parts = zip(*pieces)
            self.add(node, ops.PLACE(*parts, shape=node.shape, indices=indices))
        if look_ups := self._look_ups.pop(node, None):
            ids, rows = (np.concatenate(parts) for parts in zip(*look_ups))
            self.add(node, ops.SCATTER(rows, ids, batch=0, shape=node.shape))
        return self._whole.pop(node, None)


def _is_small_look_up(node: Node, g: Value) -> bool:
    """Whether ``node`` is ``table[ids]`` on plain arrays, for fewer ids than the table has rows.

    The cotangents of such look-ups are collected and scattered once, since each alone would cost an array of
    the whole table's size.
    """
    if node.op is not ops.GATHER or node.params["batch"] or Tracer in (type(g), type(node.args[1].value)):
        return False
    return node.args[1].value.size < node.args[0].shape[0]


def backward_pass(
    nodes: Sequence[Node],
    seeds: Iterable[tuple[Node, Value]],
    inputs: Sequence[Node],
    keep: dict[Node, Value] | None = None,
    liveness: Liveness | None = None,
) -> list[Value | None]:
    """Backpropagate through the nodes of a tape.

    Args:
        nodes: The recorded nodes, in the order in which they were computed.
        seeds: Pairs of a node and its cotangent to start from, such as the loss and 1.
        inputs: The nodes whose cotangents are wanted.
        keep: If given, it is filled with the cotangent of each of ``nodes`` that has one.
        liveness: The masks to follow, with those of the seeds already added. By default a seed is live
            wherever it is not 0.

    Returns:
        The cotangent of each input, or None where no seed depends on it.
    """
    sums = _CotangentSums()
    with np.errstate(all="ignore"):  # slopes may be infinite where no cotangent meets them
        masks = liveness or Liveness(nodes)
        for node, g in seeds:
            sums.add(node, g)
            if liveness is None and node in masks.exposed:
                masks.add(node, nonzero(g))
        for node in reversed(nodes):
            if (g := sums.pop(node)) is None:
                continue
            if keep is not None:
                keep[node] = g
            is_exposed = node in masks.exposed
            if node.op is ITEM:
                sums.add_item(node, g)
                if is_exposed:
                    masks.pull_item(node)
            elif not is_exposed and _is_small_look_up(node, g):
                sums.add_look_up(node, g)
            else:
                for arg, part in masks.pull(node, g, contributions) if is_exposed else contributions(node, g):
                    if arg.op is not CONSTANT:
                        sums.add(arg, part)
        return [sums.pop(node) for node in inputs]
