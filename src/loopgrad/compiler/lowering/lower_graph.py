"""Lowers a whole graph, after the passes, to the units of ``units.py``. ``Executable`` calls ``lower_graph``.

This adds to ``common.py`` what only a whole graph has: calls of scans' kernels, matrix products of any size,
and calls back into NumPy. ``scheduling/regions.py`` then fuses the remaining instructions. No unit's machine
code depends on a size that T or B could change. For the sum of squares of a scan's outputs::

    ys = kernel(w, h, xs)              Region: pack w into panels
    v = multiply(ys, ys)       ->      KernelCall: T steps of B rows
    total = sum(v)                     Region: multiply, cast to float64, add into
"""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from loopgrad.compiler.codegen.kernel import kernel_for
from loopgrad.compiler.lowering.common import Lowering, MatrixForm, Terms, indexed_views, new_array
from loopgrad.compiler.lowering.instructions import Buffer, Value, View, dense_strides, literal
from loopgrad.compiler.lowering.lowered_step import Packing
from loopgrad.compiler.lowering.units import KernelCall, MatMul, NumPyCall, Repeat, Total, Unit
from loopgrad.compiler.passes.compilable import F32, F64, has_code, is_native
from loopgrad.compiler.passes.step_program import KERNEL, REPEAT, Scope, StepProgram
from loopgrad.compiler.scheduling.regions import schedule_units
from loopgrad.compiler.tuning import Tuning, ceil_divide
from loopgrad.graph import numerics, ops
from loopgrad.graph.core import CONSTANT, ITEM, Graph, Node, Op, Shape
from loopgrad.graph.loop import Loop, Role

FEW_COLUMNS = 8  # of a matrix whose product with itself is left to plain sums


@dataclass
class LoweredGraph:
    """A graph as units, in running order. Each input and output is a contiguous array of its own."""

    inputs: list[View]
    outputs: list[View]
    units: list[Unit]


def lower_graph(graph: Graph, tuning: Tuning) -> LoweredGraph:
    """Lower a graph that ``passes/expand.py`` has made. This also starts compiling its scans' kernels."""
    lowering = _GraphLowering(tuning)
    inputs = [View.of(Value(math.prod(x.shape), x.dtype, Buffer.INPUT), x.shape) for x in graph.inputs]
    outputs = [lowering.as_output(view) for view in lowering.lower_all(graph, inputs)]
    return LoweredGraph(inputs, outputs, schedule_units(lowering.statements, outputs, tuning))


def _run_in_numpy(node: Node, *args: np.ndarray) -> list[np.ndarray]:
    result = node.op.run(*args, **node.params)
    return result if node.dtype is None else [result]


class _GraphLowering(Lowering):
    orders_overlapping_pieces = True

    def __init__(self, tuning: Tuning) -> None:
        super().__init__()
        self.tuning = tuning
        self._result_lists: dict[Node, list[View]] = {}  # of the nodes that have several results
        self._per_task: set[Value] = set()  # sums that may get a copy for each task, and so cannot be outputs
        self._contiguous_copies: dict[View, View] = {}
        self._panels: dict[tuple[View, int], View] = {}  # by the matrix and the panels' width

    def lower_all(self, graph: Graph, args: list[View]) -> list[View]:
        """Lower every node, given views for the graph's inputs, and return those of its outputs."""
        self.views.update(zip(graph.inputs, args))
        for node in graph.nodes:
            if node.op is ITEM:
                self.views[node] = self._result_lists[node.args[0]][node.params["index"]]
            elif node.op is CONSTANT:
                data = np.array(numerics.without_broadcast(node.value), order="C")
                stored = View.of(Value(data.size, data.dtype, literal=data), data.shape)
                self.views[node] = stored.broadcast(node.shape)
            elif node.dtype is None:
                self._result_lists[node] = self._lower_with_several_results(node)
            elif has_code(node) and not any(0 in x.shape for x in (node, *node.args)):
                self.views[node] = self.lower(node)
            else:
                (self.views[node],) = self._call_numpy(node, [new_array(node.shape, node.dtype)])
        return [self.views[y] for y in graph.outputs]

    def as_output(self, view: View) -> View:
        """Give a result an array of its own. Where it can be, it is computed there, and else it is copied."""
        base = view.base
        is_temporary = base.memory_space is None and base.literal is None and base not in self._per_task
        if not (is_temporary and view.is_whole):
            if is_native(base.dtype):
                view = self.copy(view)
            else:
                copy = NumPyCall([new_array(view.shape, base.dtype)], [view], "copy", lambda x: [x])
                (view,) = self._add_unit(copy)
        view.base.memory_space = Buffer.OUTPUT
        return view

    def _lower_with_several_results(self, node: Node) -> list[View]:
        """Lower a scan's kernel or a ``REPEAT``. Any other node with a list of results is left to NumPy."""
        args = [self.views[arg] for arg in node.args]
        if node.op is KERNEL:
            return self._call_kernel(args, **node.params)
        if node.op is REPEAT:
            return self._repeat(args, **node.params)
        types = node.op.infer(*node.args, **node.params)
        return self._call_numpy(node, [new_array(shape, dtype) for shape, dtype in types])

    def _call_numpy(self, node: Node, targets: list[View]) -> list[View]:
        args = [self.views[arg] for arg in node.args]
        return self._add_unit(NumPyCall(targets, args, node.op.name, partial(_run_in_numpy, node)))

    def _add_unit(self, unit: Unit) -> list[View]:
        for target in unit.targets:
            target.base.producers.append(unit)
        self.statements.append(unit)
        return unit.targets

    def _contiguous(self, view: View) -> View:
        """Return the view if it is contiguous, and else a copy, which is made once."""
        if not view.is_contiguous and view not in self._contiguous_copies:
            self._contiguous_copies[view] = self.copy(view)
        return self._contiguous_copies.get(view, view)

    def reduce_into(self, out: View, terms: Terms, combine: Op) -> View:
        """Combine the terms into ``out``. Sums of float32 are made in float64, since they may be long."""
        source, *ids = terms.args
        target_strides = terms.target.broadcast(source.shape).strides
        reduces = any(length > 1 and stride == 0 for length, stride in zip(source.shape, target_strides))
        widens = reduces and combine is ops.ADD and source.base.dtype == F32
        if widens:
            source = self.compute(ops.CAST, [source], source.shape, F64, dtype=F64)
            out.base.dtype = F64
        self.write(terms.target, source, *ids, combine=combine, fresh=True, params=terms.params)
        self._per_task.add(out.base)
        return self.compute(ops.CAST, [out], out.shape, F32, dtype=F32) if widens else out

    def lower_matrix_product(self, node: Node) -> View | None:
        """Lower an einsum to a ``MatMul`` unit, or return None if a fused multiplication and sum is better.

        That is so for integers, for thin products, and for most products of a single vector.
        """
        form = MatrixForm.in_order_of_result(node)
        if node.dtype.kind != "f" or min(form.depth, form.width) < 2:
            return None
        b = self.views[form.args[1]]
        is_vector = form.height < 2
        # The vector-matrix kernel serves one given matrix. Any other is better fused with what computes it.
        is_given_matrix = b.base.memory_space is Buffer.INPUT and len(b.shape) == 2 and 1 in b.strides
        if is_vector and (form.stack or form.guard or not is_given_matrix):
            return None
        a, b = self.as_matrices(form)
        is_few = max(form.height, form.width) <= FEW_COLUMNS
        if is_few and a.base is b.base and a.strides[2] == b.strides[1] == 1:
            return form.result(self._dot_products(a, b, form.guard))
        out = new_array((a.shape[0], form.height, form.width), node.dtype)
        self._add_unit(MatMul([out], [self._contiguous(a) if is_vector else a, b], form.guard))
        return form.result(out)

    def _dot_products(self, a: View, b: View, guard: tuple[int, ...]) -> View:
        """Multiply stacks of matrices entry by entry, each as one sum along the inner axis.

        For ``J.T @ J`` with a few long columns, packing the factors would cost more than that.
        """
        (stack, height, depth), width, dtype = a.shape, b.shape[2], a.base.dtype
        shape = (stack, height, width, depth)
        rows = replace(a, shape=shape, strides=(a.strides[0], a.strides[1], 0, a.strides[2]))
        columns = replace(b, shape=shape, strides=(b.strides[0], 0, b.strides[2], b.strides[1]))
        products = self.compute(ops.MULTIPLY, [rows, columns], shape, dtype, fuse=True, guard=guard)
        out = new_array(shape[:-1], dtype)
        return self.reduce_into(out, Terms(View.of(out.base, (*out.shape, 1)), [products], {}), ops.ADD)

    def _call_kernel(self, args: list[View], program: StepProgram, steps: int, rows: int) -> list[View]:
        """Lower a ``KERNEL`` node: give the kernel contiguous inputs, packed weights and room for results."""
        kernel = kernel_for(program, self.tuning)
        step, used = kernel.schedule.lowered, set(kernel.schedule.operands)
        lengths = self._contiguous(args[-1]) if program.masked else None
        call = KernelCall([], [], kernel, steps, rows, lengths)
        initial: dict[Value, View] = {}
        for operand, scope, arg in zip(step.inputs, program.inputs, args):
            if scope is Scope.STATE:
                initial[operand] = arg
            elif operand in used:
                call.operands[operand] = self._contiguous(arg)
        for packing in step.packings:
            if (panels := packing.product.args[1].base) in used:
                call.operands[panels] = self._pack(args[packing.source], packing)
        for table, source in step.tables.items():
            if table in used:
                data = source if isinstance(source, np.ndarray) else np.array([source()], table.dtype)
                call.operands[table] = View.of(Value(data.size, data.dtype, literal=data), data.shape)
        call.args += [*call.operands.values(), *initial.values()]
        if lengths:
            call.args.append(lengths)

        for output, scope in zip(step.outputs, program.outputs):
            leading = program.leading_axes(scope, steps, rows)
            memory = call.operands[output.base] = new_array((*leading, output.base.size), output.base.dtype)
            result = View(memory.base, leading + output.shape, memory.strides[:-1] + output.strides)
            call.targets.append(result)
            if scope is Scope.STATE:
                call.initial_states[result] = initial[output.base]
            elif scope is not Scope.BOTH:
                call.totals.append(Total(memory, per_task=not scope.by_row))
                if not scope.by_row:
                    self._per_task.add(memory.base)
        return self._add_unit(call)

    def _pack(self, weights: View, packing: Packing) -> View:
        """Copy (K, N) weights into panels: an array of (N / width, K, width), padded with zeros.

        A tile of the product then reads its weights in order. ``width`` is that of the tile.
        """
        shape, width = packing.product.args[1].shape, packing.product.tile.width
        matrix = _rebased(packing.view, weights, shape)
        if matrix is None:
            copy = self._contiguous(weights)
            in_copy = replace(packing.view, base=copy.base, offset=copy.offset + packing.view.offset)
            matrix = self.reshape(in_copy, shape)
        if (matrix, width) not in self._panels:
            (depth, columns), (down, across), dtype = shape, matrix.strides, matrix.base.dtype
            panels = self._panels[matrix, width] = new_array(
                (ceil_divide(columns, width), depth, width), dtype
            )
            source = replace(matrix, shape=panels.shape, strides=(width * across, down, across))
            full, left_over = divmod(columns, width)
            full_panels = (range(full), None, None)
            self.write(panels.sliced(full_panels), source.sliced(full_panels))
            if left_over:
                last = range(full, full + 1)
                real, padding = (last, None, range(left_over)), (last, None, range(left_over, width))
                self.write(panels.sliced(real), source.sliced(real))
                self.fill(panels.sliced(padding), dtype.type(0))
        return self._panels[matrix, width]

    def _repeat(self, args: list[View], step: Loop, steps: int) -> list[View]:
        """Lower a ``REPEAT`` node. Each pass gathers its xs at t, runs the step, and scatters its ys at t."""
        consts, initial, xs = step.split_inputs(args)
        results = [new_array(shape, dtype) for shape, dtype in step.result_types(steps)]
        repeat = Repeat(results, args, steps, counter=Value(1, ops.INT))
        carries, ys, totals = step.split_outputs(results)

        before = _GraphLowering(self.tuning)
        for carry, value in zip(carries, initial):
            before.write(carry, value)
        for total in totals:
            before.fill(total, total.base.dtype.type(0))

        body = _GraphLowering(self.tuning)
        t = View.of(repeat.counter, ())
        if step.reverse:
            t = body.compute(ops.SUBTRACT, [literal(np.asarray(steps - 1, ops.INT)), t], (), ops.INT)
        xs_at_t = []
        for x in xs:
            table, ids, indexing = indexed_views(x, t, x.shape[1:], 0)
            xs_at_t.append(body.compute(ops.GATHER, [table, ids], x.shape[1:], x.base.dtype, **indexing))
        outputs = body.lower_all(step.step, [*consts, *carries, *xs_at_t])
        overwritten = {carry.base for carry in carries}
        outputs = [body.copy(y) if y.base in overwritten else y for y in outputs]

        after = _GraphLowering(self.tuning)
        new_carries, ys_at_t, terms = step.split_outputs(outputs)
        for carry, value in zip(carries, new_carries):
            after.write(carry, value)
        for y, value in zip(ys, ys_at_t):
            target, ids, indexing = indexed_views(y, t, value.shape, 0)
            after.write(target, value, ids, params=indexing)
        for total, value in zip(totals, terms):
            after.write(total, value, combine=ops.ADD)

        if step.stops is not None:
            flags = step.named_operands(args)[step.stops], step.named_results(outputs)[step.stops]
            last = self._make_stop(repeat, step, before, *flags)

        for result in results:  # to all that is outside, the whole loop is their producer
            result.base.producers.clear()
        repeat.before = schedule_units(before.statements, [], self.tuning)
        repeat.body = schedule_units(body.statements, [*outputs, t], self.tuning)
        repeat.body += schedule_units(after.statements, [], self.tuning)
        if step.stops is not None:
            repeat.body += schedule_units(last.statements, [], self.tuning)
        for unit in repeat.body:
            if isinstance(unit, KernelCall) and (step.stops is not None or unit.steps == 1):
                unit.names_steps = False
        return self._add_unit(repeat)

    def _make_stop(
        self, repeat: Repeat, step: Loop, before: "_GraphLowering", starts: View, goes_on: View
    ) -> "_GraphLowering":
        """Make the ``Repeat`` of a loop that stops, such as a ``while_loop``, obey its flag.

        ``starts`` is the flag before the first pass, and ``goes_on`` the flag after each. To the set-up
        ``before`` it adds the test for skipping the loop, and zeros for the ys of passes that never run. It
        returns the instructions that must end each pass: the driver knows only counters, so those end the
        loop by adding all its passes to its counter.
        """
        repeat.starts = Value(1, ops.INT)
        before.write(
            View.of(repeat.starts, ()), before.compute(ops.CAST, [starts], (), ops.INT, dtype=ops.INT)
        )
        for port, y in zip(step.ys, step.split_outputs(repeat.targets).ys):
            if port.role is not Role.SAVED:
                before.fill(y, y.base.dtype.type(0))
        last = _GraphLowering(self.tuning)
        choices = [literal(np.asarray(passes, ops.INT)) for passes in (0, repeat.times)]
        skipped = last.compute(ops.WHERE, [goes_on, *choices], (), ops.INT)
        last.write(View.of(repeat.counter, ()), skipped, combine=ops.ADD)
        return last


def _rebased(view: View, source: View, shape: Shape) -> View | None:
    """Find a product's weight matrix in the real array ``source``, so that packing needs no copy first.

    A step is lowered as if its inputs were contiguous, and ``view`` says where the matrix lies in such an
    input. This gives the same entries as a view of ``source``, in ``shape``, or None if that needs a copy. Of
    a source that is not contiguous, only transposes are handled.
    """
    if source.is_contiguous:
        return replace(view, base=source.base, offset=source.offset + view.offset).reshaped(shape)
    view, source = view.squeezed(), source.squeezed()
    strides = dense_strides(source.shape)
    if view.offset or sorted(zip(view.strides, view.shape)) != sorted(zip(strides, source.shape)):
        return None
    return source.transposed([strides.index(stride) for stride in view.strides]).reshaped(shape)
