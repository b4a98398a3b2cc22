"""Cuts a loop into step programs, in which neither T nor B appears. ``expand.py`` makes a kernel of each.

Work on consts alone is hoisted into a *prelude*, which runs once. The rest falls into up to three loops::

    def step((h, t), x):                     prelude:       u = exp(w)
        rate = 1 / t                         before rows:   rate = 1 / t;  t = t + 1           (one row)
        h = rate * h + x @ exp(w)     ->     rows:          h = rate * h + x @ u;  s += h      (each row)
        y = log(h.sum(0))                    after rows:    y = log(s)                         (one row)
        return (h, t + 1), y

Values pass from one loop to the next stacked over time. So the rows never wait for one another, and can be
divided among threads. Most scans have only the middle loop.
"""

from dataclasses import dataclass, field
from enum import IntEnum

from loopgrad.compiler.passes.axes import drop_axes, without_axes
from loopgrad.compiler.passes.step_program import Scope, StepProgram
from loopgrad.graph import ops
from loopgrad.graph.check import after_rewrite
from loopgrad.graph.core import CONSTANT, Graph, Node, ancestors, placeholder
from loopgrad.graph.loop import Loop, Role
from loopgrad.graph.rows import Rows

NARROWEST_GRADIENT = 32  # columns of a weight's gradient, below which it is better summed as its transpose


class Phase(IntEnum):
    """Which of the three loops computes a node. A loop with no batch axis is all ``BEFORE_ROWS``."""

    BEFORE_ROWS = 0
    ROWS = 1
    AFTER_ROWS = 2


@dataclass(frozen=True)
class Connection:
    """What an input or output of a step program stands for in the whole loop."""

    node: Node
    """The node of the loop's step."""
    scope: Scope
    axis: int | None = None
    """That node's batch axis."""
    result: int | None = None
    """For an output: which of the loop's results it is. None if it only feeds a later piece."""


@dataclass
class Piece:
    """The step program of one phase, with a connection for each of its inputs and outputs."""

    program: StepProgram
    inputs: list[Connection]
    outputs: list[Connection]
    bundle: int = 1
    """How many of the loop's rows make one row of the program: see ``bundle.py``."""


@dataclass
class SplitLoop:
    prelude: Graph
    """From the loop's consts to the hoisted values that the pieces read."""
    pieces: list[Piece] = field(default_factory=list)
    """In running order."""
    epilogues: dict[int, Graph] = field(default_factory=dict)
    """For some totals, by their result's number: reshapes, transposes and casts to apply to the sum."""


def split(loop: Loop) -> SplitLoop:
    """Cut a loop that holds no other loop into a prelude and step programs."""
    rows = loop.rows or Rows(1)
    consts, carries, xs = loop.split_inputs(loop.flat.inputs)
    result, given = SplitLoop(prelude=Graph(consts, [])), set(xs)
    outputs = _outputs_by_phase(loop, rows, result.epilogues)
    for phase in reversed(Phase):  # last first, since each says what it needs of the earlier ones
        if not outputs[phase]:
            continue
        states = [x for x in carries if _phase_of(x, rows) is phase]
        own = {node for node in loop.varying if _phase_of(node, rows) is phase} - given
        piece = _PieceBuilder(loop, rows if phase is Phase.ROWS else None, own, states).build(outputs[phase])
        result.pieces.insert(0, piece)
        for needed in piece.inputs:
            node = needed.node
            if node not in loop.varying:
                result.prelude.outputs.append(node)
            elif needed.scope is not Scope.STATE and node not in given:
                outputs[_phase_of(node, rows)].append(Connection(node, _stacked_scope(node, rows)))
    return result


def _phase_of(node: Node, rows: Rows) -> Phase:
    """Which of the three loops computes a node: that of the rows, or the one before or after it."""
    if node in rows.axis or node in rows.sums:
        return Phase.ROWS
    return Phase.AFTER_ROWS if node in rows.after else Phase.BEFORE_ROWS


def _stacked_scope(node: Node, rows: Rows) -> Scope:
    """The scope of an output that is kept for every step. That of a sum over the rows lacks them."""
    return Scope.STEP if node in rows.sums else Scope.BOTH


def _outputs_by_phase(loop: Loop, rows: Rows, epilogues: dict[int, Graph]) -> dict[Phase, list[Connection]]:
    """Say which phase makes each of the loop's results, and fill in the ``epilogues`` of its totals."""
    carries = loop.split_inputs(loop.flat.inputs).carries
    outputs: dict[Phase, list[Connection]] = {phase: [] for phase in Phase}
    for i, (port, node) in enumerate(zip(loop.outputs, loop.flat.outputs)):
        axis = rows.axis.get(node)
        if port.role is Role.CARRY:
            outputs[_phase_of(carries[i], rows)].append(Connection(node, Scope.STATE, axis, i))
        elif port.role.is_stacked:
            outputs[_phase_of(node, rows)].append(Connection(node, _stacked_scope(node, rows), axis, i))
        elif axis is not None:
            outputs[Phase.ROWS].append(Connection(node, Scope.ROW, axis, i))
        else:
            term = node
            while _is_better_after_sum(term, loop):
                term = term.args[0]
            if term is not node:
                epilogues[i] = Graph([term], [node])
            outputs[_phase_of(term, rows)].append(Connection(term, Scope.SHARED, None, i))
    return outputs


def _is_better_after_sum(node: Node, loop: Loop) -> bool:
    """Whether a total's last operation should be applied once to the sum, and not to each step's term."""
    if node.op not in (ops.RESHAPE, ops.TRANSPOSE, ops.CAST):
        return False
    (arg,) = node.args
    if node.op is ops.TRANSPOSE and arg.op is ops.EINSUM and node.shape[-1] >= NARROWEST_GRADIENT:
        return False  # the product can just as well be computed transposed
    return arg in loop.varying and arg.dtype.kind == node.dtype.kind == "f"


class _PieceBuilder:
    """Rebuilds the nodes of one phase, ``own``, without their batch axis. Any other node becomes an input."""

    def __init__(self, loop: Loop, rows: Rows | None, own: set[Node], states: list[Node]) -> None:
        self.loop, self.own, self.one_row = loop, own, rows is None
        self.rows = rows or Rows(1)
        self.inputs: dict[Connection, Node] = {}
        self.rebuilt = {x: self._input(Connection(x, Scope.STATE, self.rows.axis.get(x))) for x in states}

    def build(self, outputs: list[Connection]) -> Piece:
        """Make the step program that computes these outputs for one row, with the inputs that it needs."""
        loop = self.loop
        foreign = [node for node in (*loop.flat.inputs, *loop.flat.nodes) if node not in self.own]
        for node in ancestors([output.node for output in outputs], [*foreign, *self.rebuilt]):
            self.rebuilt[node] = self._without_batch_axis(node)
        results = [self._for_one_row(output.node, output.axis) for output in outputs]
        saved = [i for i, port in enumerate(loop.outputs) if port.role is Role.SAVED]
        zero_padded = [
            i
            for i, output in enumerate(outputs)
            if loop.masked and output.scope is Scope.BOTH and output.result not in saved
        ]
        program = StepProgram(
            after_rewrite(Graph(list(self.inputs.values()), results)),
            inputs=tuple(connection.scope for connection in self.inputs),
            outputs=tuple(connection.scope for connection in outputs),
            reverse=loop.reverse,
            masked=loop.masked,
            one_row=self.one_row,
            zero_padded=tuple(zero_padded),
        )
        return Piece(program, list(self.inputs), outputs)

    def _input(self, connection: Connection) -> Node:
        """Return the program's input for a connection, adding it if it is new."""
        if connection not in self.inputs:
            node = connection.node
            self.inputs[connection] = placeholder(drop_axes(node.shape, [connection.axis]), node.dtype)
        return self.inputs[connection]

    def _for_one_row(self, node: Node, axis: int | None) -> Node:
        """Return the program's node for one row of a node of the loop, whose rows run along ``axis``."""
        if node in self.own:
            return self.rebuilt[node]
        if node.op is CONSTANT and not node.shape:
            return node
        if node in self.loop.varying:
            return self._input(Connection(node, Scope.STEP if axis is None else Scope.BOTH, axis))
        return self._input(Connection(node, Scope.SHARED if axis is None else Scope.ROW, axis))

    def _without_batch_axis(self, node: Node) -> Node:
        """Rebuild a node of this phase as the same operation on one row."""
        rows = self.rows
        axes = [rows.axis.get(arg, rows.used_as.get((node, i))) for i, arg in enumerate(node.args)]
        args = [self._for_one_row(arg, axis) for arg, axis in zip(node.args, axes)]
        result_axes = (rows.axis[node],) if node in rows.axis else ()
        return without_axes(node, args, result_axes, [() if axis is None else (axis,) for axis in axes])
