"""From a graph's nodes to instructions on strided views. Rearranging an array costs nothing there."""

import math
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np

from loopgrad.compiler.lowering.instructions import Compute, Value, View, Write
from loopgrad.graph import numerics, ops
from loopgrad.graph.core import CONSTANT, Node, Op, Shape

REDUCTIONS = {ops.SUM: ops.ADD, ops.MAX: ops.MAXIMUM, ops.MIN: ops.MINIMUM}
MOST_PAIRS = 256  # pieces of an array, past which they are added to zeros and not compared


def neutral(combine: Op, dtype: np.dtype) -> Any:
    if combine is ops.ADD:
        return dtype.type(0)
    low, high = (-np.inf, np.inf) if dtype.kind == "f" else (0, 1) if dtype.kind == "b" else _int_range(dtype)
    return dtype.type(low if combine is ops.MAXIMUM else high)


def _int_range(dtype: np.dtype) -> tuple[int, int]:
    return np.iinfo(dtype).min, np.iinfo(dtype).max


def literal(value: Any, shape: Shape = ()) -> View:
    return View(Value(1, value.dtype, literal=value), shape, (0,) * len(shape))


def _spread(view: View, own: str, labels: str, size: dict[str, int]) -> View:
    """A view whose axes are named ``own``, over the axes named ``labels``."""
    strides = dict(zip(own, view.strides))
    return replace(
        view, shape=tuple(size[c] for c in labels), strides=tuple(strides.get(c, 0) for c in labels)
    )


class AsMatrices:
    """An einsum as a stack of (height, depth) times (depth, width): the labels that make up each of those."""

    def __init__(self, node: Node, swap: bool) -> None:
        *names, self.kept = numerics.labels(node.params["spec"])
        self.size = dict(zip("".join(names), node.args[0].shape + node.args[1].shape))
        self.left, self.right = names[::-1] if swap else names
        self.args = node.args[::-1] if swap else node.args
        self.guard = tuple(sorted(1 - i if swap else i for i in node.params.get("guard", ())))
        self.rows = "".join(c for c in self.kept if c not in self.right)
        self.inner = "".join(c for c in self.left if c not in self.kept)
        self.columns = "".join(c for c in self.kept if c not in self.left)
        self.height, self.depth, self.width = (
            math.prod(self.size[c] for c in part) for part in (self.rows, self.inner, self.columns)
        )
        self.stack = "".join(c for c in self.kept if c in self.left and c in self.right)
        self.fits = node.dtype.kind == "f" and not self.stack

    def result(self, matrix: View) -> View:
        """The einsum's own axes, on the (height, width) product."""
        labels = self.stack + self.rows + self.columns
        named = matrix.reshaped(tuple(self.size[c] for c in labels))
        assert named is not None  # splitting an axis takes no copy
        return named.transposed([labels.index(c) for c in self.kept])


def _overlap(a: numerics.Index, b: numerics.Index) -> bool:
    """Whether two slices may share an entry."""

    def meet(p: range, q: range) -> bool:
        return bool(p and q) and min(p[0], p[-1]) <= max(q[0], q[-1]) and min(q[0], q[-1]) <= max(p[0], p[-1])

    return all(p is None or q is None or meet(p, q) for p, q in zip(a, b))


class Lowering:
    """What a step and a whole graph have in common. ``views`` holds the value of each node."""

    sums_in_turn = False
    """Whether pieces that overlap must be added one after another, since threads share each of them."""

    def __init__(self) -> None:
        self.instructions: list[Any] = []
        self.views: dict[Node, Any] = {}

    def _new(self, shape: Shape, dtype: np.dtype, memory_space: Any = None) -> View:
        return View.of(Value(math.prod(shape), dtype, memory_space), shape)

    def _add(self, instruction: Any) -> Any:
        if 0 not in instruction.target.shape:
            instruction.target.base.makers.append(instruction)
            self.instructions.append(instruction)
        return instruction

    def _compute(
        self, op: Op | None, args: list[View], shape: Shape, dtype: np.dtype, /, **params: Any
    ) -> View:
        out = self._new(shape, dtype)
        self._add(Compute(out.squeezed(), [arg.broadcast(shape).squeezed() for arg in args], op, params))
        return out

    def _copy(self, view: View) -> View:
        return self._compute(None, [view], view.shape, view.base.dtype)

    def _write(self, target: View, *args: View, **options: Any) -> Write:
        return self._add(
            Write(target.broadcast(args[0].shape).squeezed(), [x.squeezed() for x in args], **options)
        )

    def _fill(self, out: View, value: Any) -> Write:
        return self._write(out, literal(value, out.shape))

    def _value(self, node: Node) -> View:
        op, params = node.op, node.params
        if op is CONSTANT:
            return literal(node.value)
        args = [self.views[arg] for arg in node.args]
        if op.elementwise:
            return self._compute(op, args, node.shape, node.dtype, **params)
        if op is ops.RESHAPE:
            return self._reshaped(args[0], node.shape)
        if op is ops.TRANSPOSE:
            return args[0].transposed(params["axes"])
        if op is ops.BROADCAST:
            return args[0].broadcast(node.shape)
        if op is ops.SLICE:
            return args[0].sliced(params["index"])
        if op is ops.PLACE:
            return self._place(node, args)
        if op is ops.GATHER:
            table, ids, jump = self._look_up(args[0], args[1], node.shape, params["batch"])
            return self._compute(op, [table, ids], node.shape, node.dtype, **jump)
        if op is ops.UPDATE:
            out = self._new(node.shape, node.dtype)
            self._update(node, out, [self._write(out, args[0])])
            return out
        if op is ops.EINSUM and (product := self._product(node)):
            return product
        return self._reduced(node)

    def _update(self, node: Node, out: View, after: list[Any]) -> Write:
        _, ids, new = (self.views[arg] for arg in node.args)
        target, ids, jump = self._look_up(out, ids, new.shape, node.params["batch"])
        return self._write(target, new, ids, params=jump, after=after)

    def _reshaped(self, view: View, shape: Shape) -> View:
        return view.reshaped(shape) or View.of(self._copy(view).base, shape)

    def _place(self, node: Node, pieces: list[View]) -> View:
        indices, out = node.params["indices"], self._new(node.shape, node.dtype)
        overlap = len(indices) > MOST_PAIRS or any(_overlap(a, b) for a, b in combinations(indices, 2))
        covered = sum(math.prod(piece.shape) for piece in pieces) == out.base.size
        last = [self._fill(out, node.dtype.type(0))] if out.base.size and (overlap or not covered) else []
        for piece, index in zip(pieces, indices):
            write = self._write(out.sliced(index), piece, combine=ops.ADD if overlap else None, after=last)
            last = [write] if overlap and 0 not in piece.shape and self.sums_in_turn else last
        return out

    @staticmethod
    def _look_up(table: View, ids: View, shape: Shape, batch: int) -> tuple[View, View, dict[str, int]]:
        """The table and the indices as views over what is looked up, and how an index moves in the table."""
        strides = table.strides[:batch] + (0,) * (len(ids.shape) - batch) + table.strides[batch + 1 :]
        rest = (0,) * (len(shape) - len(ids.shape))
        jump = {"stride": table.strides[batch], "size": table.shape[batch]}
        return (
            replace(table, shape=shape, strides=strides),
            replace(ids, shape=shape, strides=ids.strides + rest),
            jump,
        )

    def _terms(self, node: Node, out: View) -> tuple[View, list[View], dict[str, int]]:
        """``node`` as terms to combine into ``out``: the target, the source, and any scatter's jump."""
        if node.op is ops.SCATTER:
            source, ids = (self.views[arg] for arg in node.args)
            target, ids, jump = self._look_up(out, ids, source.shape, node.params["batch"])
            return target, [source, ids], jump
        if node.op is not ops.EINSUM:
            return out, [self.views[node.args[0]]], {}
        left, right, kept = numerics.labels(node.params["spec"])
        a, b = (self.views[arg] for arg in node.args)
        size = dict(zip(left + right, a.shape + b.shape))
        larger = left + right if len(a.squeezed().shape) >= len(b.squeezed().shape) else right + left
        summed = math.prod(size[c] for c in left if c not in kept)
        order = "".join(dict.fromkeys(larger if summed != 1 else kept + larger))
        factors = [_spread(a, left, order, size), _spread(b, right, order, size)]
        guard = node.params.get("guard", ())
        terms = self._compute(ops.MULTIPLY, factors, factors[0].shape, node.dtype, fuse=True, guard=guard)
        return _spread(out, kept, order, size), [terms], {}

    def _reduced(self, node: Node) -> View:
        combine = REDUCTIONS.get(node.op, ops.ADD)
        out = self._new(node.shape, node.dtype)
        target, args, jump = self._terms(node, out)
        source = args[0]
        if node.op is ops.EINSUM and source.squeezed() == replace(target.squeezed(), base=source.base):
            return View.of(source.base, node.shape)  # nothing is summed
        return self._combined(out, target, args, combine, jump)

    def _combined(self, out: View, target: View, args: list[View], combine: Op, jump: dict[str, int]) -> View:
        """``out``, once all the terms are in it."""
        shape = args[0].squeezed().shape
        fresh = not jump and out.base.size == 1 and len(shape) == 1 and 0 not in shape
        fill = [] if fresh else [self._fill(out, neutral(combine, out.base.dtype))]
        self._write(target, *args, combine=combine, fresh=fresh, params=jump, after=fill)
        return out

    def _product(self, node: Node) -> View | None:
        """An einsum as a matrix product, unless it is too thin to gain from one."""
        raise NotImplementedError
