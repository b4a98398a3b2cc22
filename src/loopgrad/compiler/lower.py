"""From a program's graph to instructions on strided views. Rearranging an array costs nothing there."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from loopgrad.compiler.instructions import Compute, Instruction, Product, Scratch, Value, View, Write
from loopgrad.compiler.simplify import simplify
from loopgrad.compiler.split import Program, Role
from loopgrad.compiler.tuning import Tuning
from loopgrad.graph import numerics, ops
from loopgrad.graph.core import CONSTANT, Node, Op, Shape

REDUCTIONS = {ops.SUM: ops.ADD, ops.MAX: ops.MAXIMUM, ops.MIN: ops.MINIMUM}
SMALL_TOTAL = 64  # a row's own total of up to this size is summed in two levels


@dataclass
class Packing:
    """An operand that is input ``source`` as a matrix, cut into the panels of ``product``."""

    source: int
    view: View  # of that input, with its axes in the order of the matrix
    axes: tuple[int, ...]
    product: Product


@dataclass
class Code:
    """A program as instructions, in an order in which they can run. Writes to states come last."""

    instructions: list[Instruction] = field(default_factory=list)
    enter: list[Write] = field(default_factory=list)
    leave: list[Write] = field(default_factory=list)
    """Run before and after a block of rows: they move states between their operands and scratch memory."""
    flushes: list[tuple[Write, Write]] = field(default_factory=list)
    """Run after each chunk: each adds a partial sum to its total, and clears it."""
    blanks: list[Write] = field(default_factory=list)
    """Run for each step past a row's length."""
    inputs: list[Value] = field(default_factory=list)
    outputs: list[View] = field(default_factory=list)
    packings: list[Packing] = field(default_factory=list)


def neutral(combine: Op, dtype: np.dtype) -> Any:
    if combine is ops.ADD:
        return dtype.type(0)
    low, high = (-np.inf, np.inf) if dtype.kind == "f" else (0, 1) if dtype.kind == "b" else _int_range(dtype)
    return dtype.type(low if combine is ops.MAXIMUM else high)


def _int_range(dtype: np.dtype) -> tuple[int, int]:
    return np.iinfo(dtype).min, np.iinfo(dtype).max


def lower(program: Program, tuning: Tuning) -> Code:
    return _Lowering(program, tuning).code


def _literal(value: Any, shape: Shape = ()) -> View:
    return View(Value(1, value.dtype, literal=value), shape, (0,) * len(shape))


def _spread(view: View, own: str, labels: str, size: dict[str, int]) -> View:
    """A view whose axes are named ``own``, over the axes named ``labels``."""
    strides = dict(zip(own, view.strides))
    return replace(
        view, shape=tuple(size[c] for c in labels), strides=tuple(strides.get(c, 0) for c in labels)
    )


class _AsMatrices:
    """An einsum as (height, depth) times (depth, width): the labels that make up each of the three."""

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
        # A label in both operands and the result would make it a stack of products.
        self.fits = node.dtype.kind == "f" and len(self.rows + self.columns) == len(self.kept)

    def result(self, matrix: View) -> View:
        """The einsum's own axes, on the (height, width) product."""
        labels = self.rows + self.columns
        named = matrix.reshaped(tuple(self.size[c] for c in labels))
        assert named is not None  # splitting an axis takes no copy
        return named.transposed([labels.index(c) for c in self.kept])


class _Lowering:
    def __init__(self, program: Program, tuning: Tuning) -> None:
        self.code, self.tuning = Code(), tuning
        self.views: dict[Node, View] = {}
        self._matrices: dict[View, View] = {}
        graph = simplify(program.graph)
        states = []
        for node, role in zip(graph.inputs, program.inputs):
            self.views[node] = operand = self._new(node.shape, node.dtype, role)
            self.code.inputs.append(operand.base)
            if role is Role.STATE:
                self.views[node] = state = self._new(node.shape, node.dtype, Scratch.STATE)
                states.append((operand, state))
                if state.base.size:
                    self.code.enter.append(Write(state.squeezed(), [operand.squeezed()]))
                    self.code.leave.append(Write(operand.squeezed(), [state.squeezed()]))
        read = {arg for node in graph.nodes for arg in node.args}
        read |= {y for y, role in zip(graph.outputs, program.outputs) if role in (Role.STATE, Role.BOTH)}
        for node in graph.nodes:
            if node in read:  # the others only feed sums, and are added straight into them
                self.views[node] = self._value(node)
        updates: list[tuple[View, View]] = []
        for node, role in zip(graph.outputs, program.outputs):
            if role is Role.STATE:
                (target, state), new = states[len(updates)], self.views[node]
                updates.append((state, self._copy(new) if new.base.memory_space is Scratch.STATE else new))
            elif role is Role.BOTH:
                self._write(target := self._new(node.shape, node.dtype, role), self.views[node])
            else:
                target = self._total(node, role)
            self.code.outputs.append(target)
        for view in [self.code.outputs[i].squeezed() for i in program.blanked if program.masked]:
            if view.base.size:
                self.code.blanks.append(Write(view, [_literal(view.base.dtype.type(0), view.shape)]))
        for target, new in updates:
            self._write(target, new)

    def _new(self, shape: Shape, dtype: np.dtype, memory_space: Role | Scratch | None = None) -> View:
        return View.of(Value(math.prod(shape), dtype, memory_space), shape)

    def _add(self, instruction: Any) -> Any:
        if 0 not in instruction.target.shape:
            instruction.target.base.makers.append(instruction)
            self.code.instructions.append(instruction)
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
        return self._write(out, _literal(value, out.shape))

    def _value(self, node: Node) -> View:
        op, params = node.op, node.params
        if op is CONSTANT:
            return _literal(node.value)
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
        if op is ops.EINSUM and (product := self._product(node)):
            return product
        return self._reduced(node)

    def _reshaped(self, view: View, shape: Shape) -> View:
        return view.reshaped(shape) or View.of(self._copy(view).base, shape)

    def _place(self, node: Node, pieces: list[View]) -> View:
        covers = np.zeros(node.shape, np.int32)
        for index in node.params["indices"]:
            covers[numerics.as_slices(index)] += 1
        out = self._new(node.shape, node.dtype)
        fill = None if (covers == 1).all() else self._fill(out, node.dtype.type(0))
        combine = ops.ADD if covers.max(initial=0) > 1 else None
        for piece, index in zip(pieces, node.params["indices"]):
            self._write(out.sliced(index), piece, combine=combine, after=fill)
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
        larger = left + right if math.prod(a.shape) >= math.prod(b.shape) else right + left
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
        fresh = (
            not jump and out.base.size == 1 and len(source.squeezed().shape) == 1 and 0 not in source.shape
        )
        fill = None if fresh else self._fill(out, neutral(combine, node.dtype))
        self._write(target, *args, combine=combine, fresh=fresh, params=jump, after=fill)
        return out

    def _total(self, node: Node, role: Role) -> View:
        """The operand in which ``node`` is summed over steps, rows or both."""
        if role is Role.SHARED and node.op is ops.EINSUM and (outer := self._outer(node)):
            return outer
        total = out = self._new(node.shape, node.dtype, role)
        if node.op is not ops.SCATTER and (
            role is Role.SHARED or (role is Role.ROW and total.base.size <= SMALL_TOTAL)
        ):
            own = role is Role.ROW or total.base.size == 1  # single numbers are summed in vectors of rows
            out = self._new(node.shape, node.dtype, Scratch.LOCAL if own else Scratch.ONE)
            if out.base.size:
                partial, zero = out.squeezed(), _literal(node.dtype.type(0), node.shape).squeezed()
                self.code.flushes.append(
                    (Write(total.squeezed(), [partial], ops.ADD), Write(partial, [zero]))
                )
        if node not in self.views and node.op in (ops.SUM, ops.EINSUM, ops.SCATTER):
            target, args, jump = self._terms(node, out)
            self._write(target, *args, combine=ops.ADD, params=jump)
        else:
            self._write(out, self.views.get(node) or self._value(node), combine=ops.ADD)
        return total

    # Matrix products

    def _matrix(self, view: View, own: str, rows: str, columns: str) -> View:
        """``view`` as a matrix in our own memory, whose rows go on evenly through the batch."""
        view = view.transposed([own.index(c) for c in rows + columns])
        shape = math.prod(view.shape[: len(rows)]), math.prod(view.shape[len(rows) :])
        flat = view.reshaped(shape)
        if flat and shape[0] == 1 and flat.strides[1] == 1 and view.base.is_private:
            return flat
        key = replace(view, shape=(*view.shape, len(rows)))
        if key not in self._matrices:
            self._matrices[key] = matrix = self._new_matrix(shape, shape[1], view.base.dtype)
            self._write(self._reshaped(matrix, view.shape), view)
        return self._matrices[key]

    def _new_matrix(self, shape: Shape, room: int, dtype: np.dtype) -> View:
        stride = self.tuning.padded(room, dtype)
        size = shape[0] * stride if shape[0] > 1 else shape[1]
        return View(Value(size, dtype, stride=shape[0] * stride), shape, (stride, 1))

    def _product(self, node: Node) -> View | None:
        """An einsum with shared weights as a tiled product, unless it is too thin to gain from one."""
        m = _AsMatrices(node, swap=self.views[node.args[0]].base.memory_space is Role.SHARED)
        x, w = (self.views[arg] for arg in m.args)
        if w.base.memory_space is not Role.SHARED or not m.fits or min(m.depth, m.width) < 2 or m.height == 0:
            return None
        source, axes = self.code.inputs.index(w.base), tuple(m.right.index(c) for c in m.inner + m.columns)
        # The schedule may take either tile, so there is room for both.
        tiles = [self.tuning.tile(m.width, node.dtype, one_row) for one_row in (False, True)]
        room = max(m.width + -m.width % tile.width for tile in tiles)
        out = self._new_matrix((m.height, m.width), room, node.dtype)
        weights = View(Value(0, node.dtype, Role.SHARED), (m.depth, m.width), (0, 0))
        factors = [self._matrix(x, m.left, m.rows, m.inner), weights]
        product = self._add(Product(out, factors, tiles[0], guard=m.guard))
        self.code.packings.append(Packing(source, w.transposed(axes), axes, product))
        return m.result(out)

    def _outer(self, node: Node) -> View | None:
        left, _, kept = numerics.labels(node.params["spec"])
        m = _AsMatrices(node, swap=bool(kept) and kept[-1] in left)
        if not m.fits or min(m.height, m.width) < 2 or m.depth == 0:
            return None
        tile = self.tuning.tile(m.width, node.dtype, one_row=False)
        tile = replace(tile, rows=-(-m.height // -(-m.height // tile.rows)))
        stride = self.tuning.padded(m.width + -m.width % tile.width, node.dtype)
        padded = Value((m.height + -m.height % tile.rows) * stride, node.dtype, Role.SHARED)
        total = View(padded, (m.height, m.width), (stride, 1))
        a, b = (self.views[arg] for arg in m.args)
        factors = [self._matrix(a, m.left, m.inner, m.rows), self._matrix(b, m.right, m.inner, m.columns)]
        self._add(Product(total, factors, tile, outer=True, guard=m.guard))
        return m.result(total)
