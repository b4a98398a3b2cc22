"""From a whole graph to units. Their machine code depends on no size that T or B could change."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from loopgrad.compiler.codegen.kernel import kernel_for
from loopgrad.compiler.lowering.instructions import Buffer, Value, View, dense
from loopgrad.compiler.lowering.lower import AsMatrices, Lowering, literal
from loopgrad.compiler.lowering.lower_step import Packing
from loopgrad.compiler.lowering.regions import in_order
from loopgrad.compiler.lowering.units import KernelCall, MatMul, NumPyCall, Repeat, Unit
from loopgrad.compiler.passes.expand import F32, F64, KERNEL, REPEAT, has_code, is_native, leading
from loopgrad.compiler.passes.split import Program, Role
from loopgrad.compiler.tuning import Tuning
from loopgrad.graph import numerics, ops
from loopgrad.graph.core import CONSTANT, ITEM, Graph, Node, Op, Shape


@dataclass
class Lowered:
    inputs: list[View]
    outputs: list[View]
    units: list[Unit]


def lower_graph(graph: Graph, tuning: Tuning) -> Lowered:
    lowering = _GraphLowering(tuning)
    inputs = [View.of(Value(math.prod(x.shape), x.dtype, Buffer.INPUT), x.shape) for x in graph.inputs]
    outputs = list(map(lowering.output, lowering.values(graph, inputs)))
    return Lowered(inputs, outputs, in_order(lowering.instructions, outputs, tuning))


def _is_dense(view: View) -> bool:
    view = view.squeezed()
    return view.strides == dense(view.shape)


def _is_given_matrix(view: View) -> bool:
    """Any other factor of a vector is better fused with what makes it."""
    return view.base.memory_space is Buffer.INPUT and len(view.shape) == 2 and 1 in view.strides


def _in_numpy(node: Node, *args: Any) -> list[Any]:
    result = node.op.run(*args, **node.params)
    return result if node.dtype is None else [result]


class _GraphLowering(Lowering):
    sums_in_turn = True

    def __init__(self, tuning: Tuning) -> None:
        super().__init__()
        self.tuning = tuning
        self._sums: set[Value] = set()  # which have room for each task's part, so that none can be an output
        self._copies: dict[Any, View] = {}

    def values(self, graph: Graph, args: list[View]) -> list[View]:
        self.views.update(zip(graph.inputs, args))
        for node in graph.nodes:
            self.views[node] = self._any(node, [self.views[arg] for arg in node.args])
        return [self.views[y] for y in graph.outputs]

    def output(self, view: View) -> View:
        """``view`` in an array of its own, which is where it is made if that can be."""
        base = view.base
        if (
            base.memory_space
            or base.literal is not None
            or base in self._sums
            or not view.squeezed().is_whole
        ):
            if is_native(base.dtype):
                view = self._copy(view)
            else:
                copy = NumPyCall([self._new(view.shape, base.dtype)], [view], "copy", lambda x: [x])
                (view,) = self._call(copy)
        view.base.memory_space = Buffer.OUTPUT
        return view

    def _any(self, node: Node, args: list[Any]) -> Any:
        if node.op is ITEM:
            return args[0][node.params["index"]]
        if node.op is CONSTANT:
            data = np.array(numerics.compact(node.value), order="C")
            return View.of(Value(data.size, data.dtype, literal=data), data.shape).broadcast(node.shape)
        if node.op is KERNEL:
            return self._kernel(args, **node.params)
        if node.op is REPEAT:
            return self._repeat(args, **node.params)
        if has_code(node) and not any(0 in x.shape for x in (node, *node.args)):
            return self._value(node)
        kinds = node.op.infer(*node.args, **node.params) if node.dtype is None else [(node.shape, node.dtype)]
        targets = [self._new(*kind) for kind in kinds]
        results = self._call(NumPyCall(targets, args, node.op.name, partial(_in_numpy, node)))
        return results if node.dtype is None else results[0]

    def _call(self, unit: Unit) -> list[View]:
        for target in unit.targets:
            target.base.makers.append(unit)
        self.instructions.append(unit)
        return unit.targets

    def _dense(self, view: View) -> View:
        if not _is_dense(view) and view not in self._copies:
            self._copies[view] = self._copy(view)
        return self._copies.get(view, view)

    def _combined(self, out: View, target: View, args: list[View], combine: Op, jump: dict[str, int]) -> View:
        """Sums of float32 are made in float64, since they may have any number of terms."""
        source = args[0]
        many = any(
            n > 1 and not stride for n, stride in zip(source.shape, target.broadcast(source.shape).strides)
        )
        widens = many and combine is ops.ADD and source.base.dtype == F32
        if widens:
            source = self._compute(ops.CAST, [source], source.shape, F64, dtype=F64)
            out.base.dtype = F64
        self._write(target, source, *args[1:], combine=combine, fresh=True, params=jump)
        self._sums.add(out.base)
        return self._compute(ops.CAST, [out], out.shape, F32, dtype=F32) if widens else out

    def _product(self, node: Node) -> View | None:
        _, right, kept = numerics.labels(node.params["spec"])
        m = AsMatrices(node, swap=bool(kept) and kept[-1] not in right)
        if node.dtype.kind != "f" or min(m.depth, m.width) < 2:
            return None
        if m.height < 2 and (m.stack or m.guard or not _is_given_matrix(self.views[m.args[1]])):
            return None

        def matrices(view: View, own: str, *groups: str) -> View:
            view = view.transposed([own.index(c) for c in "".join(groups)])
            return self._reshaped(view, tuple(math.prod(m.size[c] for c in group) for group in groups))

        a = matrices(self.views[m.args[0]], m.left, m.stack, m.rows, m.inner)
        b = matrices(self.views[m.args[1]], m.right, m.stack, m.inner, m.columns)
        out = self._new((a.shape[0], m.height, m.width), node.dtype)
        self._call(MatMul([out], [a if m.height > 1 else self._dense(a), b], m.guard))
        return m.result(out)

    def _kernel(self, args: list[View], program: Program, steps: int, rows: int) -> list[View]:
        kernel = kernel_for(program, self.tuning)
        code, used = kernel.plan.code, set(kernel.plan.operands)
        call = KernelCall(
            [], [], kernel, {}, [], [], self._dense(args[-1]) if program.masked else None, steps, rows
        )
        first = {}
        for own, role, x, arg in zip(code.inputs, program.inputs, program.graph.inputs, args):
            assert (arg.shape, arg.base.dtype) == (leading(role, program, steps, rows) + x.shape, x.dtype)
            if role is Role.STATE:
                first[own] = arg
            elif own in used:
                call.operands[own] = self._dense(arg)
        for packing in code.packings:
            if (panels := packing.product.args[1].base) in used:
                call.operands[panels] = self._packed(args[packing.source], packing)
        call.args += [*call.operands.values(), *first.values(), *filter(None, [call.lengths])]
        for view, role in zip(code.outputs, program.outputs):
            lead = leading(role, program, steps, rows)
            whole = call.operands[view.base] = self._new((*lead, view.base.size), view.base.dtype)
            call.targets.append(
                result := View(whole.base, lead + view.shape, whole.strides[:-1] + view.strides)
            )
            if role is Role.STATE:
                call.states.append((result, first[view.base]))
            elif role is not Role.BOTH:
                call.sums.append((whole, not role.by_row))
                self._sums.update([] if role.by_row else [whole.base])
        return self._call(call)

    def _packed(self, weights: View, packing: Packing) -> View:
        """(K, N) weights as (panels, K, width), padded with zeros."""
        (depth, columns), width = packing.product.args[1].shape, packing.product.tile.width
        matrix = _through(packing.view, weights, (depth, columns))
        if matrix is None:
            matrix = _through(packing.view, self._dense(weights), packing.view.shape)
            matrix = self._reshaped(matrix, (depth, columns))  # type: ignore[arg-type]
        if (matrix, width) not in self._copies:
            whole, left = divmod(columns, width)
            panels = self._new((whole + bool(left), depth, width), matrix.base.dtype)
            down, across = matrix.strides
            source = replace(matrix, shape=panels.shape, strides=(width * across, down, across))
            last = (range(whole, whole + bool(left)), None)
            for index in ((range(whole), None, None), (*last, range(left))):
                self._write(panels.sliced(index), source.sliced(index))
            if left:
                self._fill(panels.sliced((*last, range(left, width))), matrix.base.dtype.type(0))
            self._copies[matrix, width] = panels
        return self._copies[matrix, width]

    def _repeat(self, args: list[View], step: Any, steps: int) -> list[View]:
        """The step reads its xs and writes its ys at an index, which follows from the count of turns."""
        consts, first, xs = step.split_inputs(args)
        repeat = Repeat(
            [self._new(*kind) for kind in step.result_types(steps)], args, steps, Value(1, ops.INT)
        )
        carries, ys, totals = step.split_outputs(repeat.targets)
        before, body, after = (_GraphLowering(self.tuning) for _ in range(3))
        for carry, value in zip(carries, first):
            before._write(carry, value)
        for total in totals:
            before._fill(total, total.base.dtype.type(0))
        t = View.of(repeat.turn, ())
        if step.reverse:
            t = body._compute(ops.SUBTRACT, [literal(np.int64(steps - 1)), t], (), ops.INT)
        inputs = []
        for x in xs:
            table, ids, jump = self._look_up(x, t, x.shape[1:], 0)
            inputs.append(body._compute(ops.GATHER, [table, ids], x.shape[1:], x.base.dtype, **jump))
        results = body.values(step.step, [*consts, *carries, *inputs])
        bases = {carry.base for carry in carries}
        results = [body._copy(y) if y.base in bases else y for y in results]
        new, outputs, terms = step.split_outputs(results)
        for carry, value in zip(carries, new):
            after._write(carry, value)
        for y, value in zip(ys, outputs):
            target, ids, jump = self._look_up(y, t, value.shape, 0)
            after._write(target, value, ids, params=jump)
        for total, value in zip(totals, terms):
            after._write(total, value, combine=ops.ADD)
        for target in repeat.targets:  # the loop makes them, as far as anything else can see
            target.base.makers.clear()
        repeat.before = in_order(before.instructions, [], self.tuning)
        repeat.body = in_order(body.instructions, [*results, t], self.tuning)
        repeat.body += in_order(after.instructions, [], self.tuning)
        return self._call(repeat)


def _through(view: View, source: View, shape: Shape) -> View | None:
    """``view`` of a dense array, reshaped, as a view of ``source`` in that array's place, if there is one."""
    if _is_dense(source):
        return replace(view, base=source.base, offset=source.offset + view.offset).reshaped(shape)
    own, source = view.squeezed(), source.squeezed()
    order = dense(source.shape)
    if own.offset or sorted(zip(own.strides, own.shape)) != sorted(zip(order, source.shape)):
        return None
    return source.transposed([order.index(stride) for stride in own.strides]).reshaped(shape)
