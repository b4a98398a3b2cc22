"""Lowers the step of a scan, for one row, to instructions. ``codegen/kernel.py`` calls ``lower_step``.

This adds to ``common.py`` what only a scan has: carries (*states*) that live in scratch memory, totals that
are summed over time, and products with shared weights. For ``h = tanh(h @ w + x)``, with h also an output::

    before the steps:   Write(state, [operand h])
    each step:          Product(a, [state, packed w]);  Compute(b, [a, x], add);  Compute(c, [b], tanh)
                        Write(operand ys, [c]);  Write(state, [c])
    after the steps:    Write(operand h, [state])
"""

import math
from dataclasses import replace

import numpy as np

from loopgrad.compiler.lowering.calls import CallLowering
from loopgrad.compiler.lowering.common import MatrixForm, new_array
from loopgrad.compiler.lowering.fourier import lower_fft
from loopgrad.compiler.lowering.in_place import Change, changes_in_place
from loopgrad.compiler.lowering.instructions import (
    Instruction,
    Product,
    Scratch,
    Statement,
    Value,
    View,
    Write,
    literal,
)
from loopgrad.compiler.lowering.lapack import Lapack, has_routine
from loopgrad.compiler.lowering.lowered_step import Flush, LoweredStep, Packing
from loopgrad.compiler.lowering.planes import lower_in_planes
from loopgrad.compiler.lowering.windows import Windows
from loopgrad.compiler.passes.compilable import can_be_called, has_code
from loopgrad.compiler.passes.scalarize import scalarize
from loopgrad.compiler.passes.simplify import simplify
from loopgrad.compiler.passes.step_program import Scope, StepProgram
from loopgrad.compiler.tuning import Tuning, ceil_divide, round_up
from loopgrad.graph import numerics, ops
from loopgrad.graph.check import after_rewrite, check_graph
from loopgrad.graph.core import Graph, Node, Shape
from loopgrad.graph.numpy_api.fourier import FFT
from loopgrad.graph.numpy_api.sorting import ORDER
from loopgrad.graph.pairs import on_parts

SMALL_TOTAL = 64  # a row's own total of up to so many entries is summed in two levels


def lower_step(program: StepProgram, tuning: Tuning) -> LoweredStep:
    """Simplify a step program, check it, and lower it."""
    graph = simplify(program.graph)
    check_graph(graph)
    return _StepLowering(replace(program, graph=graph), tuning).run()


def is_native_only_in_kernel(node: Node) -> bool:
    """Whether a kernel has a native form for a node that NumPy would run outside one."""
    has_form = node.op in (ORDER, on_parts(FFT)) or has_routine(node)
    return has_form and can_be_called(node)


def _parts_of(operand: View, count: int) -> list[View]:
    """View an operand whole, or entry by entry if ``passes/scalarize.py`` has split it into so many."""
    return [operand] if count == 1 else [View(operand.base, (), (), i) for i in range(count)]


def _is_in_state(view: View) -> bool:
    """Whether the view lies in a state's memory, which the step overwrites."""
    return view.base.memory_space in (Scratch.STATE, Scratch.VERSION)


class _StepLowering(CallLowering):
    def __init__(self, program: StepProgram, tuning: Tuning) -> None:
        super().__init__(tuning)
        self.given = program  # whose inputs and outputs are the kernel's operands
        self.scalarized = scalarize(program)
        self.program = self.scalarized.program
        after_rewrite(self.program.graph)
        self.result = LoweredStep(tables=self.tables)
        self._lapack = Lapack(self)
        self._windows = Windows(self, self.program.graph, tuning.window_entries)
        self._state_operands: list[View] = []
        self._states: list[View] = []  # in scratch memory
        self._matrices: dict[tuple[View, int], View] = {}

    def run(self) -> LoweredStep:
        self._lower_inputs()
        self._lower_nodes()
        self._lower_outputs()
        self.result.instructions = [x for x in self.statements if isinstance(x, Instruction)]
        return self.result

    def lower(self, node: Node) -> View:
        """Lower a node to instructions if it has them, and otherwise as ``calls.py`` describes."""
        if self.tuning.target.has_masked_loads and (shifted := self._windows.lower(node)):
            return shifted
        if has_code(node):
            return lower_in_planes(self, node) or super().lower(node)
        if node.op is ORDER:
            return self.call_argsort(node)
        if has_routine(node):
            return self._lapack.lower(node)
        if node.op is on_parts(FFT) and (transformed := lower_fft(self, node)):
            return transformed
        return self.call_numpy(node)

    def _lower_inputs(self) -> None:
        """Make the kernel's operand for each input. A carry also gets a place in scratch memory.

        It is copied there before the steps, and back to its operand after them.
        """
        for whole, scope, parts in zip(self.given.graph.inputs, self.given.inputs, self.scalarized.inputs):
            operand = new_array(whole.shape, whole.dtype, scope)
            self.result.inputs.append(operand.base)
            if scope is not Scope.STATE:
                self.views[whole] = operand
                continue
            self._state_operands.append(operand)
            for node, part in zip(parts, _parts_of(operand, len(parts))):
                self.views[node] = state = new_array(node.shape, node.dtype, Scratch.STATE)
                self._states.append(state)
                if state.base.size:
                    self.result.load_states.append(Write(state.squeezed(), [part.squeezed()]))
                    self.result.store_states.append(Write(part.squeezed(), [state.squeezed()]))

    def _lower_nodes(self) -> None:
        """Lower every node but the totals that nothing else reads. Those are added straight into memory."""
        graph = self.program.graph
        old_states = [x for x, scope in zip(graph.inputs, self.program.inputs) if scope is Scope.STATE]
        new_states = [y for y, scope in zip(graph.outputs, self.program.outputs) if scope is Scope.STATE]
        changes, order = changes_in_place(graph, dict(zip(old_states, new_states)))
        needed, outputs = self._needed_values(graph, changes, order), set(graph.outputs)
        for node in order:
            if node in changes:
                self.views[node] = self._change_in_place(node, changes[node])
            elif node in needed:
                self.views[node] = self.lower(node)
            elif changes and node in outputs and any(_is_in_state(self.views[x]) for x in node.args):
                self.views[node] = self.lower(node)  # it cannot wait, since a state may change under it

    def _needed_values(self, graph: Graph, changes: dict[Node, Change], order: list[Node]) -> set[Node]:
        """Find the nodes that must exist as arrays: not the terms of totals, nor scatters done in place."""
        needed = {
            y for y, scope in zip(graph.outputs, self.program.outputs) if scope in (Scope.STATE, Scope.BOTH)
        }
        outputs = set(graph.outputs)
        for node in reversed(order):
            if node in changes and node.op is ops.ADD:
                needed.add(changes[node].old)
                for scatter, _ in changes[node].scatters:
                    needed.update(scatter.args)
            elif node in needed or node in outputs:
                needed.update(node.args)
        return needed

    def _lower_outputs(self) -> None:
        """Add the writes that end a step: store the ys, add to the totals, and last replace the carries.

        It also makes each output's operand, and the writes of zeros for the steps past a row's length.
        """
        updates: list[tuple[View, View]] = []  # each state, and its new value
        state_operands = iter(self._state_operands)
        for whole, scope, parts in zip(self.given.graph.outputs, self.given.outputs, self.scalarized.outputs):
            if scope is Scope.STATE:
                operand = next(state_operands)
                for node in parts:
                    state, new = self._states[len(updates)], self.views[node]
                    if _is_in_state(new) and new.base.version_of is not state.base:
                        new = self.copy(new)  # as when two states swap: it may be overwritten before its use
                    updates.append((state, new))
            elif scope is Scope.SHARED and (gradient := self._lower_outer_product(parts[0])):
                operand = gradient
            else:
                operand = new_array(whole.shape, whole.dtype, scope)
                for node, part in zip(parts, _parts_of(operand, len(parts))):
                    if scope is Scope.BOTH:
                        self.write(part, self.views[node])
                    else:
                        self._lower_total(node, part, scope)
            self.result.outputs.append(operand)

        for i in self.program.zero_padded if self.program.masked else ():
            output = self.result.outputs[i].squeezed()
            if output.base.size:
                zeros = literal(output.base.dtype.type(0), output.shape)
                self.result.zero_padding.append(Write(output, [zeros]))

        for state, new in updates:
            if new.base.version_of is state.base:
                # It is in place already. All that reads this last version must run before the next step.
                state.base.producers += new.base.producers + self._readers(new.base)
            else:
                self.write(state, new)

    def _readers(self, value: Value) -> list[Statement]:
        """The statements so far that read ``value``, and so must run before it is overwritten in place."""
        return [x for x in self.statements if any(arg.base is value for arg in x.args)]

    def _change_in_place(self, node: Node, change: Change) -> View:
        """Make the next version of a state in that state's memory, after all that reads the last version."""
        self._windows.forget()
        old = self.views[change.old]
        state = old.base.version_of or old.base
        new = replace(old, base=Value(state.size, state.dtype, Scratch.VERSION, version_of=state))
        after = old.base.producers + self._readers(old.base)
        if node.op is ops.UPDATE:
            self.write_update(node, new, after)
        for scatter, view in change.scatters:
            target, args, indexing = self.terms_of(scatter, replace(view, base=new.base))
            after = [self.write(target, *args, combine=ops.ADD, params=indexing, after=after)]
        return new

    def _lower_total(self, node: Node, total: View, scope: Scope) -> None:
        """Add ``node`` into the operand ``total``, which so sums it over steps, rows or both."""
        accumulator = total
        is_small_row = scope is Scope.ROW and total.base.size <= SMALL_TOTAL
        if node.op is not ops.SCATTER and (scope is Scope.SHARED or is_small_row):
            accumulator = self._partial_sum(total, scope)
        if node not in self.views and node.op in (ops.SUM, ops.EINSUM, ops.SCATTER):
            target, args, indexing = self.terms_of(node, accumulator)
            self.write(target, *args, combine=ops.ADD, params=indexing)
        else:
            self.write(accumulator, self.views.get(node) or self.lower(node), combine=ops.ADD)

    def _partial_sum(self, total: View, scope: Scope) -> View:
        """Make an accumulator in scratch memory, which is flushed into ``total`` after each chunk.

        Summing in these two levels keeps a long float32 total accurate.
        """
        dtype = total.base.dtype
        per_row = scope is Scope.ROW or math.prod(total.shape) == 1  # scalars are summed across the rows
        accumulator = new_array(total.shape, dtype, Scratch.LOCAL if per_row else Scratch.TASK)
        if accumulator.base.size:
            partial = accumulator.squeezed()
            add = Write(total.squeezed(), [partial], ops.ADD)
            self.result.flushes.append(Flush(add, Write(partial, [literal(dtype.type(0), partial.shape)])))
        return accumulator

    # Matrix products

    def lower_matrix_product(self, node: Node) -> View | None:
        """Lower a product with weights that all rows and steps share, which the caller packs beforehand.

        A large product of other matrices becomes a call, which packs them each time.
        """
        form = MatrixForm(node, swap=self.views[node.args[0]].base.memory_space is Scope.SHARED)
        x, weights = (self.views[arg] for arg in form.args)
        if weights.base.memory_space is not Scope.SHARED or not form.is_single_float_product:
            return self._lower_large_product(node)
        if min(form.depth, form.width) < 2 or form.height == 0:
            return None
        # The scheduler may take either tile, so the result has room for both.
        tiles = [self.tuning.tile(form.width, node.dtype, one_row) for one_row in (False, True)]
        padded_width = max(round_up(form.width, tile.width) for tile in tiles)
        out = self._new_matrix((form.height, form.width), padded_width, node.dtype)
        panels = View(Value(0, node.dtype, Scope.SHARED), (form.depth, form.width), (0, 0))
        factors = [self._as_matrix(x, form.left, form.rows, form.inner), panels]
        product = self.add(Product(out, factors, tiles[0], guard=form.guard))
        in_matrix_order = weights.transposed([form.right.index(c) for c in form.inner + form.columns])
        self.result.packings.append(Packing(self.result.inputs.index(weights.base), in_matrix_order, product))
        return form.result(out)

    def _lower_large_product(self, node: Node) -> View | None:
        """Lower a product without shared weights to a call of the packing matmul kernel, if it is large.

        Otherwise return None, and it becomes a fused multiplication and sum.
        """
        form = MatrixForm.in_order_of_result(node)
        is_large = min(form.height, form.depth, form.width) >= self.tuning.called_product
        return self.call_matmul(form) if is_large and node.dtype.kind == "f" else None

    def _lower_outer_product(self, node: Node) -> View | None:
        """Lower an einsum that is summed over all rows and steps, as a weight's gradient is, to a product.

        Returns the operand that holds the total, which is padded to whole tiles, or None if the node is no
        einsum or is too thin.
        """
        if node.op is not ops.EINSUM:
            return None
        left, _, kept = numerics.labels(node.params["spec"])
        form = MatrixForm(node, swap=bool(kept) and kept[-1] in left)  # the last axis becomes the columns
        if not form.is_single_float_product or min(form.height, form.width) < 2 or form.depth == 0:
            return None
        tile = self.tuning.tile(form.width, node.dtype, one_row=False)
        tiles_high = ceil_divide(form.height, tile.rows)
        tile = replace(tile, rows=ceil_divide(form.height, tiles_high))  # as many tiles, with the least waste
        stride = self.tuning.row_stride(round_up(form.width, tile.width), node.dtype)
        padded = Value(round_up(form.height, tile.rows) * stride, node.dtype, Scope.SHARED)
        total = View(padded, (form.height, form.width), (stride, 1))
        a = self._as_matrix(self.views[form.args[0]], form.left, form.inner, form.rows)
        b = self._as_matrix(self.views[form.args[1]], form.right, form.inner, form.columns)
        self.add(Product(total, [a, b], tile, outer=True, guard=form.guard))
        return form.result(total)

    def _as_matrix(self, view: View, own: str, rows: str, columns: str) -> View:
        """View or copy a factor as a matrix in scratch memory, where successive batch rows stack evenly.

        ``own`` labels the axes of ``view``, and ``rows`` and ``columns`` say which go where.
        """
        view = view.transposed([own.index(c) for c in rows + columns])
        shape = math.prod(view.shape[: len(rows)]), math.prod(view.shape[len(rows) :])
        flat = view.reshaped(shape)
        if flat and shape[0] == 1 and flat.strides[1] == 1 and view.base.is_private:
            return flat
        key = view, len(rows)
        if key not in self._matrices:
            self._matrices[key] = matrix = self._new_matrix(shape, shape[1], view.base.dtype)
            self.write(self.reshape(matrix, view.shape), view)
        return self._matrices[key]

    def _new_matrix(self, shape: Shape, padded_width: int, dtype: np.dtype) -> View:
        """Make a matrix for each batch row, whose own rows have room for ``padded_width`` entries."""
        (height, width), stride = shape, self.tuning.row_stride(padded_width, dtype)
        size = height * stride if height > 1 else width
        return View(Value(size, dtype, row_stride=height * stride), shape, (stride, 1))
