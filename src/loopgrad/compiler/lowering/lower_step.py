"""From a program to the instructions of its kernel: states, sums over time, and tiled products."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from loopgrad.compiler.lowering.in_place import Change, changes_in_place
from loopgrad.compiler.lowering.instructions import Instruction, Product, Scratch, Value, View, Write
from loopgrad.compiler.lowering.lower import AsMatrices, Lowering, literal
from loopgrad.compiler.passes.simplify import simplify
from loopgrad.compiler.passes.split import Program, Role
from loopgrad.compiler.tuning import Tuning
from loopgrad.graph import numerics, ops
from loopgrad.graph.core import Node, Shape

KEPT = (Scratch.STATE, Scratch.VERSION)
SMALL_TOTAL = 64  # a row's own total of up to this size is summed in two levels


@dataclass
class Packing:
    """An operand that is input ``source`` as a matrix, cut into the panels of ``product``."""

    source: int
    view: View  # of that input, with its axes in the order of the matrix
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


def lower_step(program: Program, tuning: Tuning) -> Code:
    return _StepLowering(program, tuning).code


class _StepLowering(Lowering):
    def __init__(self, program: Program, tuning: Tuning) -> None:
        super().__init__()
        self.code, self.tuning = Code(self.instructions), tuning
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
        olds = [x for x, role in zip(graph.inputs, program.inputs) if role is Role.STATE]
        news = [y for y, role in zip(graph.outputs, program.outputs) if role is Role.STATE]
        changes, order = changes_in_place(graph, dict(zip(olds, news)))
        read = {y for y, role in zip(graph.outputs, program.outputs) if role in (Role.STATE, Role.BOTH)}
        outputs = set(graph.outputs)
        for node in reversed(order):
            if node in changes and node.op is ops.ADD:
                read.update([changes[node].old], *[x.args for x, _ in changes[node].scatters])
            elif node in read or node in outputs:
                read.update(node.args)
        for node in order:
            if node in changes:
                self.views[node] = self._changed(node, changes[node])
            elif node in read:
                self.views[node] = self._value(node)
            elif (
                node in outputs
                and changes
                and any(self.views[x].base.memory_space in KEPT for x in node.args)
            ):
                self.views[node] = self._value(
                    node
                )  # the other sums wait, and are added straight into totals
        updates: list[tuple[View, View]] = []
        for node, role in zip(graph.outputs, program.outputs):
            if role is Role.STATE:
                (target, state), new = states[len(updates)], self.views[node]
                updates.append(
                    (
                        state,
                        self._copy(new)
                        if new.base.memory_space in KEPT and new.base.state is not state.base
                        else new,
                    )
                )
            elif role is Role.BOTH:
                self._write(target := self._new(node.shape, node.dtype, role), self.views[node])
            else:
                target = self._total(node, role)
            self.code.outputs.append(target)
        for view in [self.code.outputs[i].squeezed() for i in program.blanked if program.masked]:
            if view.base.size:
                self.code.blanks.append(Write(view, [literal(view.base.dtype.type(0), view.shape)]))
        for target, new in updates:
            if new.base.state is target.base:  # all that reads it belongs to the state's cycle
                target.base.makers += new.base.makers + self._readers(new.base)
            else:
                self._write(target, new)

    def _readers(self, value: Value) -> list[Instruction]:
        return [i for i in self.instructions if any(arg.base is value for arg in i.args)]

    def _changed(self, node: Node, change: Change) -> View:
        """The next version of a state, made in its memory once the last has been read."""
        old = self.views[change.old]
        state = old.base.state or old.base
        new = replace(old, base=Value(state.size, state.dtype, Scratch.VERSION, state=state))
        after = old.base.makers + self._readers(old.base)
        if node.op is ops.UPDATE:
            self._update(node, new, after)
        for scatter, view in change.scatters:
            target, args, jump = self._terms(scatter, replace(view, base=new.base))
            after = [self._write(target, *args, combine=ops.ADD, params=jump, after=after)]
        return new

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
                partial, zero = out.squeezed(), literal(node.dtype.type(0), node.shape).squeezed()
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
        m = AsMatrices(node, swap=self.views[node.args[0]].base.memory_space is Role.SHARED)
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
        self.code.packings.append(Packing(source, w.transposed(axes), product))
        return m.result(out)

    def _outer(self, node: Node) -> View | None:
        left, _, kept = numerics.labels(node.params["spec"])
        m = AsMatrices(node, swap=bool(kept) and kept[-1] in left)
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
