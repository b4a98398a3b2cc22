"""Rewrites of a graph that leave fewer kinds of operation, and fewer passes over memory."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from loopgrad.graph import ops
from loopgrad.graph.core import CONSTANT, ITEM, Graph, Node, Op, constant, made
from loopgrad.graph.numerics import Index, labels

SMALLEST_SLICE = 4


def simplify(step: Graph) -> Graph:
    return _push_slices(Graph(step.inputs, Builder().inline(step, step.inputs)))


class Builder:
    """Makes nodes: each value once, in its simplest form, with joins and running sums as ``place``."""

    def __init__(self) -> None:
        self._known: dict[Any, Any] = {}

    def __call__(self, op: Op, *args: Node, **params: Any) -> Node:
        key = (op, args, *params.items())
        if key not in self._known:
            simpler = _merged_views(self, op, args, params) or _simpler(self, op, args, params)
            self._known[key] = simpler or made(op, *args, **params)
        return self._known[key]

    def constant(self, value: Any) -> Node:
        key = (value.dtype, value.shape, value.tobytes() if value.size <= 1 else id(value))
        return self._known.setdefault(key, constant(value))

    def several(self, op: Op, *args: Node, **params: Any) -> list[Node]:
        """The results of an operation that has a list of them."""
        node = Node(op, args, params, (), None)
        return [Node(ITEM, (node,), {"index": i}, *kind) for i, kind in enumerate(op.infer(*args, **params))]

    def inline(self, graph: Graph, args: Sequence[Node]) -> list[Node]:
        """The outputs of ``graph``, built anew on ``args``."""
        uses = Counter([*graph.outputs, *[arg for node in graph.nodes for arg in node.args]])

        def rule(node: Node, args: list[Any]) -> Any:
            if node.op is CONSTANT:
                return self.constant(node.value)
            if node.op is ITEM:
                return args[0][node.params["index"]]
            if (
                node.op is ops.TRANSPOSE
                and node.args[0].op is args[0].op is ops.EINSUM
                and uses[node.args[0]] == 1
            ):
                left, right, out = labels(args[0].params["spec"])
                spec = f"{left},{right}->{''.join(out[i] for i in node.params['axes'])}"
                return self(ops.EINSUM, *args[0].args, **args[0].params | {"spec": spec})
            return (self.several if node.dtype is None else self)(node.op, *args, **node.params)

        env = graph.values(args, rule)
        return [env[node] for node in graph.outputs]


def _merged_views(build: Builder, op: Op, args: tuple[Node, ...], params: dict[str, Any]) -> Node | None:
    """One rearrangement for two, and broadcasts after the work on them."""
    x = args[0]
    if op in (ops.RESHAPE, ops.BROADCAST):
        if params["shape"] == x.shape:
            return x
        if x.op is op:
            return build(op, x.args[0], **params)
    if op is ops.TRANSPOSE:
        if list(params["axes"]) == sorted(params["axes"]):
            return x
        if x.op is op:
            return build(op, x.args[0], axes=tuple(x.params["axes"][i] for i in params["axes"]))
    if op.view and x.op is ops.BROADCAST and math.prod(x.args[0].shape) == 1:
        return build(
            ops.BROADCAST, build(ops.RESHAPE, x.args[0], shape=()), shape=made(op, x, **params).shape
        )
    if op.elementwise and any(arg.op is ops.BROADCAST and 0 not in arg.shape for arg in args):
        narrow = build(op, *[arg.args[0] if arg.op is ops.BROADCAST else arg for arg in args], **params)
        return build(ops.BROADCAST, narrow, shape=made(op, *args, **params).shape)
    return None


def _simpler(build: Builder, op: Op, args: tuple[Node, ...], params: dict[str, Any]) -> Node | None:
    x, rank = args[0], len(args[0].shape)
    if op is ops.STOP_GRADIENT or (op is ops.WHOLE_POWER and params["n"] == 1):
        return x
    if op is ops.CONCATENATE and len(args) == 1:
        return x
    if op is ops.WHERE and args[1] is args[2] and made(op, *args).shape == args[1].shape:
        return args[1]
    if op is ops.SCALE and args[1].op is CONSTANT and not args[1].shape and np.isfinite(args[1].value):
        return build(ops.MULTIPLY, *args)
    if op in (ops.SUM, ops.MAX, ops.MIN) and all(x.shape[i] == 1 for i in params["axes"]):
        return x
    if op is ops.EINSUM and min(math.prod(arg.shape) for arg in args) == 1:  # one number times an array
        *names, out = labels(params["spec"])
        number, array = sorted(range(2), key=lambda i: math.prod(args[i].shape))
        axes = sorted(range(len(names[array])), key=lambda i: out.find(names[array][i]))
        factor = args[array] if axes == sorted(axes) else build(ops.TRANSPOSE, args[array], axes=tuple(axes))
        factor = build(ops.RESHAPE, factor, shape=made(op, *args, **params).shape)
        factors = {number: build(ops.RESHAPE, args[number], shape=()), array: factor}
        guard = params.get("guard", ())
        if len(guard) < 2:
            first = guard[0] if guard else number
            return build(ops.SCALE if guard else ops.MULTIPLY, factors[first], factors[1 - first])
    if op is ops.CONCATENATE:
        axis, start, indices = params["axis"], 0, []
        for part in args:
            indices.append(ops.along(axis, rank, range(start, start := start + part.shape[axis])))
        return build(ops.PLACE, *args, shape=made(op, *args, **params).shape, indices=tuple(indices))
    if op is ops.CUMSUM:  # add the array to itself, shifted by 1, 2, 4, ...
        axis, n = params["axis"], x.shape[params["axis"]]
        for shift in (1 << i for i in range(max(n - 1, 0).bit_length())):
            head = build(ops.SLICE, x, index=ops.along(axis, rank, range(n - shift)))
            x = build(
                ops.ADD,
                x,
                build(ops.PLACE, head, shape=x.shape, indices=(ops.along(axis, rank, range(shift, n)),)),
            )
        return x
    return None


def _push_slices(graph: Graph) -> Graph:
    """Elementwise work that is only read in slices is done on each slice, in the loop that reads it.

    So ``np.split(x @ w + h @ u + b, 4)`` never stores the sum.
    """
    wanted: dict[Node, dict[Index, None]] = {}  # the slices in which a node is read
    whole = set(graph.outputs)
    pushed = set()
    for node in reversed(graph.nodes):
        parts = wanted.get(node, {})
        sizes = [math.prod(made(ops.SLICE, node, index=index).shape) for index in parts]
        if (
            node.op.elementwise
            and node not in whole
            and min(sizes) >= SMALLEST_SLICE
            and sum(sizes) <= math.prod(node.shape)
        ):
            pushed.add(node)
        for arg in node.args:
            if node.op is ops.SLICE:
                wanted.setdefault(arg, {})[node.params["index"]] = None
            elif node in pushed and arg.shape == node.shape:
                wanted.setdefault(arg, {}).update(parts)
            else:
                whole.add(arg)

    new: dict[Any, Node] = {node: node for node in graph.inputs}

    def sliced(node: Node, index: Index, full: tuple[int, ...]) -> Node:
        if node in pushed:
            return new[node, index]
        skip = len(full) - len(node.shape)
        index = tuple(part if n == m else None for part, n, m in zip(index[skip:], node.shape, full[skip:]))
        return new[node] if all(part is None for part in index) else made(ops.SLICE, new[node], index=index)

    for node in graph.nodes:
        if node.op is CONSTANT:
            new[node] = node
        elif node in pushed:
            for index in wanted[node]:
                new[node, index] = made(
                    node.op, *[sliced(arg, index, node.shape) for arg in node.args], **node.params
                )
        elif node.op is ops.SLICE:
            new[node] = sliced(node.args[0], node.params["index"], node.args[0].shape)
        else:
            new[node] = made(node.op, *[new[arg] for arg in node.args], **node.params)
    return Graph(graph.inputs, [new[node] for node in graph.outputs])
