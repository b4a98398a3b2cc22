"""The first pass: replaces each scan by kernels, and decomposes the operations that have no machine code::

                                               u = exp(w)                    (the prelude: see split.py)
    h, ys = scan(step, w, h0, xs)      ->      h, ys = kernel(u, h0, xs)
    z = cumsum(h)                              z = h + place(slice(h))       (see simplify.py)

A scan whose step holds another scan becomes a ``REPEAT`` node, with kernels in its step. So does a loop that
stops, whose kernels run several steps in each pass. A scan or operation that cannot be compiled stays as it
is, for NumPy to run. ``Executable`` hands the result to ``absorb.py``.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from loopgrad.compiler.lowering.instructions import Params
from loopgrad.compiler.lowering.lower_step import is_native_only_in_kernel
from loopgrad.compiler.passes.axes import inverse_permutation, moved_to_front
from loopgrad.compiler.passes.bundle import bundle_size, bundled
from loopgrad.compiler.passes.compilable import F32, decompose_for_compiler, holds_scan, is_compiled
from loopgrad.compiler.passes.half import F16, has_float16, widened_loop
from loopgrad.compiler.passes.simplify import Builder
from loopgrad.compiler.passes.split import Connection, Piece, SplitLoop, split
from loopgrad.compiler.passes.step_program import KERNEL, REPEAT, Scope, StepProgram, widened_total
from loopgrad.graph import ops, routines
from loopgrad.graph.check import after_rewrite
from loopgrad.graph.core import CONSTANT, Graph, Node, Op, ancestors, constant, make_node, placeholder
from loopgrad.graph.loop import Loop, Port, Role, with_nodes
from loopgrad.graph.trace import to_graph

LONGEST_PASS = 1024  # steps, for a kernel that stops by itself


def expand(graph: Graph) -> Graph:
    """Return an equivalent graph with kernels for scans. Its nodes are all new, so they may be changed."""
    graph = decompose_for_compiler(graph)
    inputs = [placeholder(x.shape, x.dtype) for x in graph.inputs]
    return after_rewrite(Graph(inputs, _Expander().inline(graph, inputs)))


class _Expander(Builder):
    """A builder that replaces scans as it copies a graph."""

    def __init__(self, in_loop: bool = False) -> None:
        super().__init__()
        self._in_loop = in_loop  # whether it is building the step of a `REPEAT`

    def copy_with_results(self, node: Node, args: list[Node]) -> list[Node]:
        loop = node.params.get("loop")
        if loop is None or not is_compiled(loop, node.params["steps"]):
            return super().copy_with_results(node, args)
        if has_float16(loop):
            return self._in_float32(loop, args, node.params["steps"])
        return self._compiled(loop, args, node.params["steps"])

    def _compiled(self, loop: Loop, operands: Sequence[Node], steps: int) -> list[Node]:
        """Build whatever runs a loop in machine code. Returns the loop's results."""
        if loop.stops is not None:
            return self._as_stopping_repeat(loop, operands, steps)
        if holds_scan(loop):
            return self._as_repeat(loop, operands, steps)
        return self._as_kernels(loop, operands, steps)

    def _in_float32(self, loop: Loop, operands: Sequence[Node], steps: int) -> list[Node]:
        """Build the widened form of a loop with float16 values, between conversions that NumPy makes."""
        wide = [self.make(ops.CAST, x, dtype=F32) if x.dtype == F16 else x for x in operands]
        results = zip(self._compiled(widened_loop(loop), wide, steps), loop.outputs)
        return [self.make(ops.CAST, y, dtype=F16) if port.node.dtype == F16 else y for y, port in results]

    def _as_kernels(self, loop: Loop, operands: Sequence[Node], steps: int) -> list[Node]:
        """Build the prelude, a kernel for each piece, and the epilogues. Returns the loop's results."""
        cut, prelude = _split_and_decompose(loop)
        operand_of = dict(zip(loop.flat.inputs, operands))
        hoisted = self.inline(prelude, loop.split_inputs(operands).consts)
        # The whole array for each node of the step that a piece reads: stacked over time, if it varies.
        arrays = operand_of | dict(zip(cut.prelude.outputs, hoisted))
        results: dict[int, Node] = {}
        for piece in cut.pieces:
            # A state starts from its operand, even if a later piece reads its history from `arrays`.
            args = [operand_of[x.node] if x.scope is Scope.STATE else arrays[x.node] for x in piece.inputs]
            for output, y in zip(
                piece.outputs, self._kernel(loop, piece, args, loop.lengths(operands), steps)
            ):
                if output.result is None:
                    arrays[output.node] = y
                else:
                    results[output.result] = y
        for i, epilogue in cut.epilogues.items():
            (results[i],) = self.inline(epilogue, [results[i]])
        return [results[i] for i in range(len(loop.outputs))]

    def _kernel(
        self, loop: Loop, piece: Piece, args: list[Node], lengths: Node | None, steps: int
    ) -> list[Node]:
        """Build the kernel of one piece. Its arguments and results have the loop's axes and dtypes."""
        args = [self._move_batch_axis(x, connection) for x, connection in zip(args, piece.inputs)]
        if piece.bundle > 1:
            args = [self._bundle_rows(x, scope, piece.bundle) for x, scope in zip(args, piece.program.inputs)]
        one_row = piece.program.one_row
        if lengths is not None:  # what all rows share runs as long as the longest of them
            args.append(self.make(ops.MAX, lengths, axes=(0,)) if one_row else lengths)
        rows = loop.rows.size // piece.bundle if loop.rows and not one_row else 1
        outputs = self.make_with_results(KERNEL, *args, program=piece.program, steps=steps, rows=rows)
        results = []
        for y, connection in zip(outputs, piece.outputs):
            if y.dtype != connection.node.dtype:  # a total that was widened
                y = self.make(ops.CAST, y, dtype=connection.node.dtype)
            if piece.bundle > 1:
                y = self._unbundle_rows(y, connection.scope)
            results.append(self._move_batch_axis(y, connection, back=True))
        return results

    def _move_batch_axis(self, x: Node, connection: Connection, back: bool = False) -> Node:
        """Transpose an array so that B comes first, or just after T, as in a kernel; or ``back`` again."""
        axis = connection.axis
        if axis is None or axis == 0:
            return x
        axes = moved_to_front((0, axis + 1) if connection.scope.by_step else (axis,), len(x.shape))
        return self.make(ops.TRANSPOSE, x, axes=inverse_permutation(axes) if back else axes)

    def _bundle_rows(self, x: Node, scope: Scope, size: int) -> Node:
        """Turn an operand (T, B, ...) into (T, B / size, ..., size). It may lack T, or B."""
        if not scope.by_row:
            return x
        axis = 1 if scope.by_step else 0
        shape = (*x.shape[:axis], x.shape[axis] // size, size, *x.shape[axis + 1 :])
        axes = (*range(axis + 1), *range(axis + 2, len(shape)), axis + 1)
        return self.make(ops.TRANSPOSE, self.make(ops.RESHAPE, x, shape=shape), axes=axes)

    def _unbundle_rows(self, y: Node, scope: Scope) -> Node:
        """The inverse of ``_bundle_rows``, for a result."""
        if not scope.by_row:
            return y
        axis, last = 1 if scope.by_step else 0, len(y.shape) - 1
        shape = (*y.shape[:axis], y.shape[axis] * y.shape[last], *y.shape[axis + 1 : last])
        axes = (*range(axis + 1), last, *range(axis + 1, last))
        return self.make(ops.RESHAPE, self.make(ops.TRANSPOSE, y, axes=axes), shape=shape)

    def _as_repeat(self, loop: Loop, operands: Sequence[Node], steps: int) -> list[Node]:
        """Build a ``REPEAT`` node round the expanded step. What does not vary is hoisted, as a const."""
        assert not loop.masked  # autodiff writes the lengths of such a loop as `where`s
        given = loop.split_inputs(operands)
        changing = [placeholder(port.node.shape, port.node.dtype) for port in loop.carries + loop.xs]
        inputs = [*given.consts, *changing]
        was_in_loop, self._in_loop = self._in_loop, True
        body = Graph(inputs, self.inline(decompose_for_compiler(loop.flat), inputs))
        self._in_loop = was_in_loop
        varying = loop.varying_in(body)
        read = [*body.outputs, *[arg for node in body.nodes if node in varying for arg in node.args]]
        hoisted = [node for node in dict.fromkeys(read) if node not in varying]
        # `absorb` changes the outer nodes in place, so the step gets a copy that shares none of them.
        ports = [Port(x, Role.CONST) for x in hoisted] + [*loop.carries, *loop.xs]
        own_inputs = [placeholder(port.node.shape, port.node.dtype) for port in ports]
        own_outputs = Builder().inline(Graph(hoisted + changing, body.outputs), own_inputs)
        step = Loop(with_nodes(ports, own_inputs), with_nodes(loop.outputs, own_outputs), loop.reverse)
        return self.make_with_results(REPEAT, *hoisted, *given.carries, *given.xs, step=step, steps=steps)

    def _as_stopping_repeat(self, loop: Loop, operands: Sequence[Node], steps: int) -> list[Node]:
        """Build a ``REPEAT`` node that stops, by one more carry: whether any of the loop's flags is true.

        Nothing is hoisted out of it, since a loop that never starts may raise nothing.
        """
        size, inner = loop.steps_per_pass(steps), _Expander(in_loop=True)
        inputs = [placeholder(port.node.shape, port.node.dtype) for port in loop.inputs]
        if size > 1:
            if _split_and_decompose(loop)[0].pieces[0].program.stops:  # it runs no idle steps
                size = max(count for count in range(1, LONGEST_PASS + 1) if steps % count == 0)
            outputs = inner._as_kernels(loop, inputs, size)
        else:
            args = loop.named_operands(inputs)
            if not args[loop.stops].shape:  # a single flag is true in any step that runs
                args[loop.stops] = inner.make_constant(np.array(True))
            outputs = inner.inline(decompose_for_compiler(loop.flat), loop.operands(args))

        flag = Port(placeholder((), ops.BOOL), Role.CARRY)
        new_flag = replace(flag, node=inner._any(loop.named_results(outputs)[loop.stops]))
        read = set(ancestors(outputs))
        ports = [x for x in with_nodes(loop.inputs, inputs) if x.role is Role.CARRY or x.node in read]
        step = Loop([*ports, flag], [*with_nodes(loop.outputs, outputs), new_flag], stops=flag.name)
        named = loop.named_operands(operands)
        named[flag.name] = self._any(named[loop.stops])
        results = self.make_with_results(REPEAT, *step.operands(named), step=step, steps=steps // size)
        return loop.results(step.named_results(results))

    def _any(self, flags: Node) -> Node:
        """Build ``np.any(flags)``: the one boolean that tells whether any example of a loop still runs."""
        graph, _ = to_graph(lambda x: [np.any(x)], [flags], fixed=True)
        return self.inline(decompose_for_compiler(graph), [flags])[0]

    def _as_kernel_of_one_step(self, node: Node) -> Node:
        """Wrap one operation in a kernel, from which it can call LAPACK or the like."""
        inputs = [placeholder(x.shape, x.dtype) for x in node.args]
        program = StepProgram(
            Graph(inputs, [make_node(node.op, *inputs, **node.params)]),
            inputs=(Scope.SHARED,) * len(inputs),
            outputs=(Scope.BOTH,),
            reverse=False,
            masked=False,
            one_row=True,
            zero_padded=(),
        )
        (stacked,) = self.make_with_results(KERNEL, *node.args, program=program, steps=1, rows=1)
        return self.make(ops.RESHAPE, stacked, shape=node.shape)

    def _replace_op(self, op: Op, args: tuple[Node, ...], params: Params) -> Node | None:
        """Simplify as ``Builder`` does, and also turn ``where(True, a, b)`` into ``a``.

        The step of a loop that stops chooses by its flag, which is a constant True where there is only one.
        Inside a loop, an operation that would return to NumPy becomes a kernel of one step. So does one
        of ``routines`` anywhere, since XLA calls the programs that hold them, and should not wait for Python.
        """
        avoids_python = self._in_loop or op in routines.ALL
        if avoids_python and is_native_only_in_kernel(node := make_node(op, *args, **params)):
            return self._as_kernel_of_one_step(node)
        flag = args[0]
        is_true = op is ops.WHERE and flag.op is CONSTANT and not flag.shape and flag.value
        if is_true and args[1].shape == make_node(op, *args).shape:
            return args[1]
        return super()._replace_op(op, args, params)


def _split_and_decompose(loop: Loop) -> tuple[SplitLoop, Graph]:
    """Split a loop, once, into pieces that have machine code. Also returns its prelude, decomposed."""
    if _split_and_decompose not in loop.memo:
        cut = split(loop)
        for piece in cut.pieces:
            _decompose_piece(piece, cut.prelude)
            piece.bundle = bundle_size(piece.program, loop.rows.size if loop.rows else 1)
            if piece.bundle > 1:
                piece.program = bundled(piece.program, piece.bundle)
        if loop.stops is not None and len(cut.pieces) == 1:
            _let_kernel_stop(cut.pieces[0], [port.name for port in loop.outputs].index(loop.stops))
        loop.memo[_split_and_decompose] = cut, decompose_for_compiler(cut.prelude)
    return loop.memo[_split_and_decompose]


def _let_kernel_stop(piece: Piece, flag_result: int) -> None:
    """Have the only piece of a loop that stops look at its own flag, if each row has a single one.

    ``flag_result`` is the flag's place among the loop's results. It moves to the front of the states.
    """
    program, graph = piece.program, piece.program.graph
    place = [output.result for output in piece.outputs].index(flag_result)
    if graph.outputs[place].shape or any(scope is not Scope.STATE for scope in program.outputs):
        return
    # The states are the first inputs, so the flag has the same place on both sides.
    input_order = moved_to_front((place,), len(graph.inputs))
    output_order = moved_to_front((place,), len(graph.outputs))
    graph = Graph([graph.inputs[i] for i in input_order], [graph.outputs[i] for i in output_order])
    if program.one_row:  # the flag is then true in any step that runs
        builder = _Expander()
        outputs = builder.inline(graph, [builder.make_constant(np.array(True)), *graph.inputs[1:]])
        graph = Graph(graph.inputs, outputs)
    piece.inputs = [piece.inputs[i] for i in input_order]
    piece.outputs = [piece.outputs[i] for i in output_order]
    piece.program = replace(program, graph=graph, stops=True)


def _decompose_piece(piece: Piece, prelude: Graph) -> None:
    """Decompose a piece's program in place, and widen its totals.

    A decomposition may bring in constant arrays. A kernel holds only single numbers, so those become inputs,
    which the prelude supplies.
    """
    program = piece.program
    graph = decompose_for_compiler(program.graph)
    tables = [node for node in graph.nodes if node.op is CONSTANT and node.shape]
    for table in tables:
        prelude.outputs.append(constant(table.value))
        piece.inputs.append(Connection(prelude.outputs[-1], Scope.SHARED))
    outputs = [
        widened_total(y) if scope in (Scope.SHARED, Scope.ROW) else y
        for y, scope in zip(graph.outputs, program.outputs)
    ]
    scopes = program.inputs + (Scope.SHARED,) * len(tables)
    piece.program = replace(program, graph=Graph(graph.inputs + tables, outputs), inputs=scopes)
