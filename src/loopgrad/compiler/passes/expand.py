"""From a graph with scans to one with kernels, and with only such other operations as have machine code."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from loopgrad.compiler.codegen import elementwise
from loopgrad.compiler.codegen.native import forbidden_reason
from loopgrad.compiler.lowering.instructions import inverse
from loopgrad.compiler.passes.simplify import Builder
from loopgrad.compiler.passes.split import Program, Role, Split, split
from loopgrad.graph import ops
from loopgrad.graph.core import CONSTANT, ITEM, Graph, Node, Op, Shape, constant, made, placeholder
from loopgrad.graph.loop import Loop, Port, with_nodes
from loopgrad.graph.loop import Role as PortRole
from loopgrad.graph.pairs import has_complex, is_complex, paired_loop
from loopgrad.graph.rewrite import decomposed

F32, F64 = np.dtype(np.float32), np.dtype(np.float64)
LOWERED = {
    *(
        CONSTANT,
        ops.STOP_GRADIENT,
        ops.SUM,
        ops.MAX,
        ops.MIN,
        ops.CUMSUM,
        ops.EINSUM,
        ops.GATHER,
        ops.SCATTER,
    ),
    *(ops.RESHAPE, ops.BROADCAST, ops.TRANSPOSE, ops.SLICE, ops.PLACE, ops.CONCATENATE, ops.UPDATE),
    *elementwise.PLAIN,
    *elementwise.CHECKED,
}


def is_native(dtype: np.dtype) -> bool:
    return dtype.kind in "biu" or dtype in (F32, F64)


def has_code(node: Node) -> bool:
    return node.op in LOWERED and all(is_native(x.dtype) for x in (node, *node.args))


def _stays(node: Node) -> bool:
    """Whether to keep an operation whole: it has machine code, or its parts would have none either."""
    return node.op in LOWERED or not (
        node.op.stage or all(x.dtype is None or is_native(x.dtype) for x in node.args)
    )


def leading(role: Role, program: Program, steps: int, rows: int) -> Shape:
    """The axes that an operand of a kernel has before those of one step of one row."""
    return ((steps,) if role.by_step else ()) + ((rows,) if role.by_row and not program.one_row else ())


def _kernel_results(*args: Node, program: Program, steps: int, rows: int) -> list[tuple[Shape, np.dtype]]:
    outputs = zip(program.graph.outputs, program.outputs)
    return [(leading(role, program, steps, rows) + y.shape, y.dtype) for y, role in outputs]


def _repeat_results(*args: Node, step: Loop, steps: int) -> list[tuple[Shape, np.dtype]]:
    return step.result_types(steps)


KERNEL = Op("kernel", NotImplemented, _kernel_results)
"""Runs a program. Its arguments are the program's inputs, and then lengths if it is masked."""
REPEAT = Op("repeat", NotImplemented, _repeat_results)
"""A loop whose step holds kernels, which the driver runs one after another."""


def expanded(graph: Graph) -> Graph:
    """An equal graph of nodes of its own. A scan that cannot be compiled stays, for NumPy to run."""
    graph = decomposed(graph, _stays)
    inputs = [placeholder(x.shape, x.dtype) for x in graph.inputs]
    return Graph(inputs, _Expander().inline(graph, inputs))


def is_compiled(loop: Loop, steps: int) -> bool:
    return steps > 0 and not (
        loop.interpreted or unsupported_reason(loop) or (loop.rows and not loop.rows.size)
    )


def unsupported_reason(loop: Loop) -> str | None:
    """Why the loop cannot be compiled, if it cannot."""
    if unsupported_reason not in loop.memo:
        loop.memo[unsupported_reason] = next(filter(None, _reasons(loop)), forbidden_reason())
    return loop.memo[unsupported_reason]


def _reasons(loop: Loop) -> Any:
    if has_complex(loop.flat):
        loop = paired_loop(loop)
        stay = [
            x for x in loop.flat.nodes if any(map(is_complex, x.args)) and x.op not in (ops.REAL, ops.IMAG)
        ]
        yield from (f"{x.op.name} has no machine code for complex values" for x in stay)
    for node in (*loop.flat.inputs, *loop.flat.nodes):
        if node.dtype is not None and not is_native(node.dtype):
            yield f"{node.dtype} has no machine code"
    for node in loop.flat.nodes:
        if node in loop.varying and node.op not in LOWERED and node.op is not ITEM:
            if "loop" in node.params:
                yield unsupported_reason(node.params["loop"])
                continue
            inputs = [placeholder(x.shape, x.dtype) for x in node.args]
            alone = Graph(inputs, [Node(node.op, tuple(inputs), node.params, node.shape, node.dtype)])
            if node.dtype is None or not all(map(has_code, decomposed(alone, _stays).nodes)):
                yield f"{node.op.name} has no machine code"


def widened(total: Node) -> Node:
    """A sum over steps or rows, as a kernel should make it. Any number of look-ups may hit one entry."""
    if total.op is not ops.SCATTER or total.dtype != F32:
        return total
    return made(ops.SCATTER, made(ops.CAST, total.args[0], dtype=F64), total.args[1], **total.params)


def to_front(axes: Sequence[int], rank: int) -> Shape:
    return (*axes, *[i for i in range(rank) if i not in axes])


class _Expander(Builder):
    def several(self, op: Op, *args: Node, **params: Any) -> list[Node]:
        loop, steps = params.get("loop"), params.get("steps", 0)
        if loop is None or not is_compiled(loop, steps):
            return super().several(op, *args, **params)
        if any("loop" in node.params and node in loop.varying for node in loop.flat.nodes):
            return self._repeat(loop, args, steps)
        return self._kernels(loop, args, steps)

    def _kernels(self, loop: Loop, operands: Sequence[Node], steps: int) -> list[Node]:
        cut, constants = _split(loop)
        first = dict(zip(loop.flat.inputs, operands))
        consts, lengths = loop.split_inputs(operands).consts, loop.lengths(operands)
        values = first | dict(zip(cut.prelude.outputs, self.inline(constants, consts)))
        results: list[Any] = [None] * len(loop.flat.outputs)
        for part in cut.parts:  # what varies is in `values` for every step at once
            args = [(first if port.role is Role.STATE else values)[port.node] for port in part.inputs]
            args = [self._rows_first(x, port.role, port.axis) for x, port in zip(args, part.inputs)]
            if lengths is not None:
                args.append(self(ops.MAX, lengths, axes=(0,)) if part.program.one_row else lengths)
            rows = loop.rows.size if loop.rows and not part.program.one_row else 1
            outputs = super().several(KERNEL, *args, program=part.program, steps=steps, rows=rows)
            for port, y in zip(part.outputs, outputs):
                y = y if y.dtype == port.node.dtype else self(ops.CAST, y, dtype=port.node.dtype)
                y = self._rows_first(y, port.role, port.axis, back=True)
                if port.result is None:
                    values[port.node] = y
                else:
                    results[port.result] = y
        for i, finish in cut.finish.items():
            (results[i],) = self.inline(finish, [results[i]])
        return results

    def _rows_first(self, x: Node, role: Role, axis: int | None, back: bool = False) -> Node:
        """With the batch axis where kernels have it, or back where the graph has."""
        if not axis:
            return x
        axes = to_front((0, axis + 1) if role.by_step else (axis,), len(x.shape))
        return self(ops.TRANSPOSE, x, axes=inverse(axes) if back else axes)

    def _repeat(self, loop: Loop, operands: Sequence[Node], steps: int) -> list[Node]:
        """What does not change from step to step is done once, before, and becomes a const."""
        assert not loop.masked
        step = decomposed(loop.flat, _stays)
        given = loop.split_inputs(operands)
        inputs = [placeholder(port.node.shape, port.node.dtype) for port in loop.carries + loop.xs]
        body = Graph([*given.consts, *inputs], [])
        body.outputs = self.inline(step, body.inputs)
        varying = set(inputs)
        for node in body.nodes:
            if not varying.isdisjoint(node.args):
                varying.add(node)
        read = [*body.outputs, *[arg for node in body.nodes if node in varying for arg in node.args]]
        consts = [node for node in dict.fromkeys(read) if node not in varying]
        # Later passes change the outer nodes in place, so the step must not share them.
        ports = [Port(x, PortRole.CONST) for x in consts] + [*loop.carries, *loop.xs]
        own = [placeholder(port.node.shape, port.node.dtype) for port in ports]
        outputs = Builder().inline(Graph(consts + inputs, body.outputs), own)
        inner = Loop(with_nodes(ports, own), with_nodes(loop.outputs, outputs), loop.reverse)
        return super().several(REPEAT, *consts, *given.carries, *given.xs, step=inner, steps=steps)


def _split(loop: Loop) -> tuple[Split, Graph]:
    """The loop's parts in operations that have machine code, and its prelude likewise."""
    if _split not in loop.memo:
        cut = split(loop)
        for part in cut.parts:
            graph = decomposed(part.program.graph, _stays)
            tables = [node for node in graph.nodes if node.op is CONSTANT and node.shape]
            for node in tables:  # which decompositions bring; a program has only single numbers in it
                part.inputs.append(
                    replace(part.outputs[0], node=constant(node.value), role=Role.SHARED, axis=None)
                )
                cut.prelude.outputs.append(part.inputs[-1].node)
            summed = [role in (Role.SHARED, Role.ROW) for role in part.program.outputs]
            outputs = [widened(y) if total else y for y, total in zip(graph.outputs, summed)]
            roles = part.program.inputs + (Role.SHARED,) * len(tables)
            part.program = replace(part.program, graph=Graph(graph.inputs + tables, outputs), inputs=roles)
        loop.memo[_split] = cut, decomposed(cut.prelude, _stays)
    return loop.memo[_split]
