"""Choosing which gates become variables, which stay inside a formula, and which are folded away.

It takes the gates from ``wiring``, and ``variables.Circuit`` writes a formula for each one that is *kept*.
The aim is formulas of textbook size. For example, ``h = tanh(x @ W + b)`` gives two variables:

    a = x @ W + b
    h = tanh(a)

A *stop* is a gate that formulas refer to by name: a kept gate, an input, a constant or a port.

A *view*, such as a transpose or a slice, only changes the indices in a formula. An *opaque* gate, such as
``sort``, has no formula. A *fold* hides the middle of a computation that has too many variables to show.
"""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from loopgrad.graph import ops
from loopgrad.graph.core import Node
from loopgrad.show.circuit import gates as kinds
from loopgrad.show.circuit.gates import Cell, is_float, nearest_stops
from loopgrad.show.circuit.wiring import Wiring
from loopgrad.show.formulas.idioms import matrix_operand
from loopgrad.show.formulas.lifting import is_opaque, is_view
from loopgrad.show.formulas.linear_algebra import MATRIX_OPS
from loopgrad.show.language import translate

MOST_SINGLE = 24  # in a circuit of single numbers with up to this many operations, each becomes a variable
MOST_IN_FORMULA = 7  # operations, not counting views
MOST_NESTED = 30  # levels in a formula, views included; this bounds the recursion that writes it
MOST_VARIABLES = 64  # outside the cells, and in each
HEAD, TAIL = 4, 4  # the variables that stay on each side of a fold

# Operations whose result always becomes a variable.
_ALONE = {ops.CONCATENATE, ops.RESHAPE, ops.MAX, ops.MIN, kinds.SOFTMAX, kinds.START}
# Operations whose arguments always become variables.
_ON_VARIABLES = {ops.GATHER, ops.MAX, ops.MIN, kinds.CURRENT, kinds.SOFTMAX, kinds.LOG_SOFTMAX}
_ON_VARIABLES |= {kinds.LOGSUMEXP, kinds.CROSS_ENTROPY}
# Operations that may share a formula with whatever computes their arguments.
_ARITHMETIC = {ops.ADD, ops.SUBTRACT, ops.NEGATIVE, ops.MULTIPLY, ops.SCALE, ops.DIVIDE, ops.WHOLE_POWER}
_ARITHMETIC |= {ops.SUM, ops.WHERE}
# The parts of a product of several matrices.
_PRODUCTS = {ops.EINSUM, *MATRIX_OPS}


@dataclass(eq=False)
class Fold:
    """The middle of a long computation, which is shown as one link. Its ``str`` says how large it is."""

    gates: list[Node]

    def __str__(self) -> str:
        """Such as "180 operations (lines 4, 5)"."""
        count, lines = len(self.gates), self._line_numbers
        numbers = ", ".join(map(str, lines))
        if not numbers:
            return translate("{count:,} operations", count=count)
        if len(lines) > 1:
            return translate("{count:,} operations (lines {numbers})", count=count, numbers=numbers)
        return translate("{count:,} operations (line {numbers})", count=count, numbers=numbers)

    @cached_property
    def _line_numbers(self) -> list[int]:
        """The source lines that have the most gates, in order."""
        gates_by_line = Counter(gate.line for gate in self.gates if gate.line)
        lines = sorted(line for line, _ in gates_by_line.most_common(3))
        return [line.number for line in lines if line.number]


def _is_named(gate: Node) -> bool:
    """Whether the user named the gate: by a variable, or by a dict's key unless the gate is only a view."""
    if gate.name is None:
        return False
    return gate.name.isidentifier() or (gate.name.endswith("']") and not is_view(gate))


class Grouping:
    """The choice of variables for one circuit."""

    def __init__(self, wiring: Wiring) -> None:
        self._cell = wiring.cell
        self.gates = _needed_gates(wiring)
        """The gates that the output depends on, in running order."""
        needed = set(self.gates)
        self.cells = [cell for cell in wiring.cells if needed.intersection(cell.inner.keys() - cell.currents)]
        self.uses = _count_uses(self.gates)
        self.has_linear_algebra = any(gate.op in MATRIX_OPS for gate in self.gates)

        # The output, the states and the steps' outputs are variables even inside a fold.
        essential = {wiring.output}
        essential.update(gate for cell in self.cells for gate in cell.states if gate in needed)
        essential.update(gate.args[0] for gate in self.gates if gate.op is kinds.STACKED)
        self.kept = set(essential)
        """The computed gates that become variables."""
        self._keep_notable_gates()
        self._split_long_formulas()

        self.folded: dict[Node, Fold] = {}
        """The fold of each gate that lies in one."""
        for owner in (None, *self.cells):
            self._fold_middle(owner)
        self.kept = {gate for gate in self.kept if gate not in self.folded} | essential
        for gate in self.gates:  # a formula after a fold needs names for the values that come out of it
            if gate not in self.folded and not is_opaque(gate):
                self.kept.update(arg for arg in gate.args if arg in self.folded)

    def is_stop(self, gate: Node) -> bool:
        """Whether a formula names ``gate`` rather than writing it out."""
        return gate in self.kept or gate.op in kinds.LEAVES or gate.op in kinds.PORTS

    def _behind_views(self, gate: Node) -> Node:
        """The first gate, going back from ``gate``, that is a stop or does real work.

        Views cost a formula nothing, so it is the gate behind them that is counted, and made a variable if
        need be.
        """
        while not self.is_stop(gate) and is_view(gate):
            gate = gate.args[0]
        return gate

    def _keep(self, gate: Node) -> None:
        """Make ``gate`` a variable, unless it is a stop already or gives a list of results."""
        if not self.is_stop(gate) and gate.dtype is not None:
            self.kept.add(gate)

    def _keep_notable_gates(self) -> None:
        """Keep each gate that is named, used twice or hard to inline; in a small scalar circuit, keep all."""
        computed = [gate for gate in self.gates if gate.op not in kinds.LEAVES + kinds.PORTS]
        working = [gate for gate in computed if not is_view(gate)]
        if not self.cells and len(working) <= MOST_SINGLE and not any(gate.shape for gate in working):
            self.kept.update(gate for gate in working if is_float(gate))
        for gate in computed:
            stands_alone = not is_view(gate) and (gate.op in _ALONE or self.uses[gate] > 1)
            if stands_alone or _is_named(gate) or is_opaque(gate):
                self._keep(gate)
            if gate.op in MATRIX_OPS:
                self._keep(matrix_operand(gate))

    def _split_long_formulas(self) -> None:
        """Keep further gates, in running order, wherever a formula would grow too long or too deep."""
        operation_counts: dict[Node, int] = {}
        depths: dict[Node, int] = {}

        def operations(gate: Node) -> int:
            gate = self._behind_views(gate)
            return 0 if self.is_stop(gate) else operation_counts[gate]

        def depth(gate: Node) -> int:
            return 0 if self.is_stop(gate) else depths[gate]

        for gate in self.gates:
            if not gate.args:
                continue
            for arg in gate.args:
                if is_opaque(gate) or depth(arg) >= MOST_NESTED:
                    self._keep(arg)
                elif self._needs_variable(gate, self._behind_views(arg), operations(arg)):
                    self._keep(self._behind_views(arg))
            while sum(map(operations, gate.args)) >= MOST_IN_FORMULA and gate.dtype is not None:
                self._keep(self._behind_views(max(gate.args, key=operations)))
            operation_counts[gate] = 1 + sum(map(operations, gate.args))
            depths[gate] = 1 + max(map(depth, gate.args))

    def _needs_variable(self, gate: Node, arg: Node, operations: int) -> bool:
        """Whether ``arg``, whose formula has so many ``operations``, should be named in that of ``gate``.

        A function of a long expression or of a matrix product makes two links of the chain rule, as in
        ``a = x @ W + b`` and ``h = tanh(a)``.
        """
        if gate.op in _ON_VARIABLES:
            return True
        if gate.op in _ARITHMETIC or is_view(gate) or not operations or not is_float(gate):
            return False
        if self.has_linear_algebra and operations <= 2 and {gate.op, arg.op} <= _PRODUCTS:
            return False  # H P Hᵀ stays whole, as the books write it
        if operations > 2 or (gate.op is ops.EINSUM and operations > 1):
            return True
        inner = nearest_stops(arg, self.is_stop).inner
        return any(x.op is ops.EINSUM or (x.op is ops.SUM and operations > 1) for x in inner)

    def _fold_middle(self, owner: Cell | None) -> None:
        """If a cell (or with None, the rest) has too many variables, fold all but the first and last few."""
        unfoldable = (*kinds.LEAVES, *kinds.PORTS, kinds.START)
        own = [gate for gate in self.gates if self._cell.get(gate) is owner and gate.op not in unfoldable]
        kept_at = [i for i, gate in enumerate(own) if gate in self.kept]
        if len(kept_at) > MOST_VARIABLES:
            fold = Fold(own[kept_at[HEAD - 1] + 1 : kept_at[-TAIL - 1] + 1])
            self.folded.update(dict.fromkeys(fold.gates, fold))


def _count_uses(gates: list[Node]) -> Counter[Node]:
    """How often formulas would mention each gate. Every use of an unnamed view is a use of its argument.

    A gate that is mentioned twice becomes a variable, so that its formula is not written out twice.
    """
    uses: Counter[Node] = Counter()
    for gate in reversed(gates):
        is_transparent = is_view(gate) and not _is_named(gate)
        for arg in gate.args:
            uses[arg] += max(uses[gate], 1) if is_transparent else 1
    return uses


def _needed_gates(wiring: Wiring) -> list[Node]:
    """The gates that the output depends on, also by way of a scan's earlier steps, in running order."""
    seen, stack = {wiring.output}, [wiring.output]
    while stack:
        gate = stack.pop()
        sources = set(gate.args)
        if cell := wiring.cell.get(gate):
            if cell.lengths:
                sources.add(cell.lengths)
            if gate.op is kinds.PREVIOUS:
                sources.add(cell.states[gate.params["state"]])
            elif gate in cell.states:
                sources.add(cell.starts[cell.states.index(gate)])
        stack += sources - seen
        seen |= sources
    return [gate for gate in wiring.gates if gate in seen]
