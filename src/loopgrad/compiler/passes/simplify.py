"""Algebraic rewrites that leave fewer kinds of operation, and fewer passes over memory.

``Builder`` applies these as it makes nodes, and makes equal nodes only once (common subexpressions)::

    reshape(reshape(x))          ->   reshape(x)
    tanh(broadcast(x))           ->   broadcast(tanh(x))
    concatenate(a, b)            ->   place(a, b)
    cumsum(x)                    ->   x + x shifted by 1, then that + that shifted by 2, and so on

``expand.py`` builds the whole graph so. ``simplify``, for the step of a scan, also pushes slices up::

    slice(a + b)                 ->   slice(a) + slice(b)
"""

import math
from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np

from loopgrad.compiler.lowering.instructions import Params
from loopgrad.compiler.passes.axes import is_identity
from loopgrad.graph import ops
from loopgrad.graph.core import CONSTANT, ITEM, Graph, Node, Op, Shape, constant, make_node
from loopgrad.graph.numerics import Index, labels

SMALLEST_SLICE = 4  # entries: work is not moved onto smaller slices, which would fill vectors badly


def simplify(step: Graph) -> Graph:
    """Return the step with all these rewrites applied. It keeps its inputs."""
    return _push_slices(Graph(step.inputs, Builder().inline(step, step.inputs)))


class Builder:
    """Makes nodes, each distinct one only once and in its simplest form."""

    def __init__(self) -> None:
        self._made: dict[Hashable, Node] = {}

    def make(self, op: Op, *args: Node, **params: object) -> Node:
        """Return a node whose value is ``op(*args, **params)``."""
        key = (op, args, *params.items())
        if key not in self._made:
            simpler = self._merge_views(op, args, params) or self._replace_op(op, args, params)
            self._made[key] = simpler or make_node(op, *args, **params)
        return self._made[key]

    def make_constant(self, value: np.ndarray) -> Node:
        """Return a constant. Single numbers are compared by value, and arrays by identity."""
        key = (value.dtype, value.shape, value.tobytes() if value.size <= 1 else id(value))
        return self._made.setdefault(key, constant(value))

    def make_with_results(self, op: Op, *args: Node, **params: object) -> list[Node]:
        """Make a node of an operation with several results, and return a node for each of those."""
        node = Node(op, args, params, (), None)
        types = op.infer(*args, **params)
        return [Node(ITEM, (node,), {"index": i}, shape, dtype) for i, (shape, dtype) in enumerate(types)]

    def copy_with_results(self, node: Node, args: list[Node]) -> list[Node]:
        """Rebuild a node with several results, such as a scan, on new arguments."""
        return self.make_with_results(node.op, *args, **node.params)

    def inline(self, graph: Graph, args: Sequence[Node]) -> list[Node]:
        """Rebuild ``graph`` with ``args`` for its inputs, and return its outputs."""
        uses = Counter([*graph.outputs, *[arg for node in graph.nodes for arg in node.args]])
        new = dict(zip(graph.inputs, args, strict=True))
        results: dict[Node, list[Node]] = {}
        for node in graph.nodes:
            if node.op is CONSTANT:
                new[node] = self.make_constant(node.value)
            elif node.op is ITEM:
                new[node] = results[node.args[0]][node.params["index"]]
            elif node.dtype is None:
                results[node] = self.copy_with_results(node, [new[arg] for arg in node.args])
            elif (
                node.op is ops.TRANSPOSE
                and (x := node.args[0]).op is new[x].op is ops.EINSUM
                and uses[x] == 1
            ):
                new[node] = self._transposed_einsum(new[x], node.params["axes"])
            else:
                new[node] = self.make(node.op, *[new[arg] for arg in node.args], **node.params)
        return [new[node] for node in graph.outputs]

    def _transposed_einsum(self, einsum: Node, axes: Shape) -> Node:
        """Fold a transpose into the einsum before it, by reordering the labels of the result."""
        left, right, out = labels(einsum.params["spec"])
        spec = f"{left},{right}->{''.join(out[i] for i in axes)}"
        return self.make(ops.EINSUM, *einsum.args, **einsum.params | {"spec": spec})

    def _merge_views(self, op: Op, args: tuple[Node, ...], params: Params) -> Node | None:
        """Drop or merge rearrangements, and move broadcasts after the work on them, or return None."""
        x = args[0]
        if op in (ops.RESHAPE, ops.BROADCAST):
            if params["shape"] == x.shape:
                return x
            if x.op is op:
                return self.make(op, x.args[0], **params)
        if op is ops.TRANSPOSE:
            if is_identity(params["axes"]):
                return x
            if x.op is op:
                return self.make(op, x.args[0], axes=tuple(x.params["axes"][i] for i in params["axes"]))
        if op.view and x.op is ops.BROADCAST and math.prod(x.args[0].shape) == 1:
            number = self.make(ops.RESHAPE, x.args[0], shape=())
            return self.make(ops.BROADCAST, number, shape=make_node(op, x, **params).shape)
        if op.elementwise and any(arg.op is ops.BROADCAST and 0 not in arg.shape for arg in args):
            small_args = [arg.args[0] if arg.op is ops.BROADCAST else arg for arg in args]
            small = self.make(op, *small_args, **params)
            return self.make(ops.BROADCAST, small, shape=make_node(op, *args, **params).shape)
        return None

    def _replace_op(self, op: Op, args: tuple[Node, ...], params: Params) -> Node | None:
        """Drop an operation that does nothing, or write one in simpler ones. None if nothing applies."""
        x = args[0]
        if op is ops.STOP_GRADIENT or (op is ops.WHOLE_POWER and params["n"] == 1):
            return x
        if op in (ops.SUM, ops.MAX, ops.MIN) and all(x.shape[i] == 1 for i in params["axes"]):
            return x
        if op is ops.WHERE and args[1] is args[2] and make_node(op, *args).shape == args[1].shape:
            return args[1]
        if op is ops.SCALE and args[1].op is CONSTANT and not args[1].shape and np.isfinite(args[1].value):
            return self.make(ops.MULTIPLY, *args)
        if op is ops.EINSUM and min(math.prod(arg.shape) for arg in args) == 1:
            return self._einsum_as_scaling(args, params)
        if op is ops.CONCATENATE:
            return x if len(args) == 1 else self._concatenate_as_place(args, params["axis"])
        if op is ops.CUMSUM:
            return self._cumsum_by_doubling(x, params["axis"])
        return None

    def _einsum_as_scaling(self, args: tuple[Node, ...], params: Params) -> Node | None:
        """Write an einsum of one number and an array as an elementwise product, which can be fused.

        An operand in ``guard`` is a cotangent whose zeros must cancel infinity and NaN, so it becomes the
        first factor of a ``SCALE``. None if both are guarded.
        """
        guard = params.get("guard", ())
        if len(guard) == 2:  # `scale` guards only its first factor
            return None
        *arg_labels, out = labels(params["spec"])
        number, array = sorted(range(2), key=lambda i: math.prod(args[i].shape))  # their positions
        axes = sorted(range(len(arg_labels[array])), key=lambda i: out.find(arg_labels[array][i]))
        in_order = self.make(ops.TRANSPOSE, args[array], axes=tuple(axes))
        factors = {
            array: self.make(ops.RESHAPE, in_order, shape=make_node(ops.EINSUM, *args, **params).shape),
            number: self.make(ops.RESHAPE, args[number], shape=()),
        }
        if guard:
            return self.make(ops.SCALE, factors[guard[0]], factors[1 - guard[0]])
        return self.make(ops.MULTIPLY, factors[number], factors[array])

    def _concatenate_as_place(self, parts: tuple[Node, ...], axis: int) -> Node:
        """Write a concatenation as a ``PLACE`` of its parts, so that lowering needs only the one form."""
        shape = make_node(ops.CONCATENATE, *parts, axis=axis).shape
        start, indices = 0, []
        for part in parts:
            indices.append(ops.slice_along(axis, len(shape), range(start, start + part.shape[axis])))
            start += part.shape[axis]
        return self.make(ops.PLACE, *parts, shape=shape, indices=tuple(indices))

    def _cumsum_by_doubling(self, x: Node, axis: int) -> Node:
        """Add the array to itself shifted by 1, 2, 4 and so on. Unlike a running sum, that vectorizes."""
        rank, length, shift = len(x.shape), x.shape[axis], 1
        while shift < length:
            head = self.make(ops.SLICE, x, index=ops.slice_along(axis, rank, range(length - shift)))
            tail = ops.slice_along(axis, rank, range(shift, length))
            x = self.make(ops.ADD, x, self.make(ops.PLACE, head, shape=x.shape, indices=(tail,)))
            shift *= 2
        return x


def _push_slices(graph: Graph) -> Graph:
    """Do elementwise work that is only read in slices on each slice, so that it fuses with its readers.

    So an LSTM's ``np.split(x @ w + h @ u + b, 4)`` never stores the sum.
    """
    slices_of = _nodes_to_slice(graph)
    whole = {node: node for node in graph.inputs}
    pieces: dict[tuple[Node, Index], Node] = {}

    def sliced(node: Node, index: Index, full_shape: Shape) -> Node:
        """Return the new node for a slice of ``node``, where that is broadcast to ``full_shape``."""
        if node in slices_of:
            return pieces[node, index]
        missing = len(full_shape) - len(node.shape)
        axes = zip(index[missing:], node.shape, full_shape[missing:])
        own_index = tuple(part if size == full_size else None for part, size, full_size in axes)
        if all(part is None for part in own_index):
            return whole[node]
        return make_node(ops.SLICE, whole[node], index=own_index)

    for node in graph.nodes:
        if node.op is CONSTANT:
            whole[node] = node
        elif node in slices_of:
            for index in slices_of[node]:
                args = [sliced(arg, index, node.shape) for arg in node.args]
                pieces[node, index] = make_node(node.op, *args, **node.params)
        elif node.op is ops.SLICE:
            whole[node] = sliced(node.args[0], node.params["index"], node.args[0].shape)
        else:
            whole[node] = make_node(node.op, *[whole[arg] for arg in node.args], **node.params)
    return Graph(graph.inputs, [whole[node] for node in graph.outputs])


def _nodes_to_slice(graph: Graph) -> dict[Node, list[Index]]:
    """Find the elementwise nodes that are read only in slices, with those, if they add up to no more work."""
    read_in: dict[Node, dict[Index, None]] = {}  # the inner dicts are ordered sets
    read_whole = set(graph.outputs)
    chosen: dict[Node, list[Index]] = {}
    for node in reversed(graph.nodes):
        if node.op.elementwise and node not in read_whole:
            sizes = [math.prod(make_node(ops.SLICE, node, index=index).shape) for index in read_in[node]]
            if min(sizes) >= SMALLEST_SLICE and sum(sizes) <= math.prod(node.shape):
                chosen[node] = list(read_in[node])
        for arg in node.args:
            if node.op is ops.SLICE:
                read_in.setdefault(arg, {})[node.params["index"]] = None
            elif node in chosen and arg.shape == node.shape:
                read_in.setdefault(arg, {}).update(read_in[node])
            else:
                read_whole.add(arg)
    return chosen
