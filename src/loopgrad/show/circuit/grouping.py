"""Which gates a reader sees as variables, which stay inside a formula, and which are folded away."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from loopgrad.graph import ops
from loopgrad.graph.core import Node
from loopgrad.show.circuit import gates as kinds
from loopgrad.show.circuit.gates import Cell, between, is_float
from loopgrad.show.circuit.wiring import Wiring
from loopgrad.show.formulas.lifting import is_opaque, is_view

MOST_SINGLE = 24  # operations of a circuit of numbers in which each is a gate of its own
MOST_IN_FORMULA = 7
MOST_NESTED = 30
MOST_VARIABLES = 64  # outside the cells, and in each
HEAD, TAIL = 4, 4  # the variables that stay on each side of a fold

_ALONE = {ops.CONCATENATE, ops.RESHAPE, ops.MAX, ops.MIN, kinds.SOFTMAX, kinds.START}
_ON_VARIABLES = {ops.GATHER, ops.MAX, ops.MIN, kinds.CURRENT, kinds.SOFTMAX, kinds.LOG_SOFTMAX}
_ON_VARIABLES |= {kinds.LOGSUMEXP, kinds.CROSS_ENTROPY}
_ARITHMETIC = {ops.ADD, ops.SUBTRACT, ops.NEGATIVE, ops.MULTIPLY, ops.SCALE, ops.DIVIDE, ops.WHOLE_POWER}
_ARITHMETIC |= {ops.SUM, ops.WHERE}


@dataclass(eq=False)
class Fold:
    """Gates that are computed and differentiated, but not shown."""

    gates: list[Node]

    def __str__(self) -> str:
        return self._words

    @cached_property
    def _words(self) -> str:
        lines = sorted(line for line, _ in Counter(g.line for g in self.gates if g.line).most_common(3))
        numbers = ", ".join(str(line.number) for line in lines if line.number)
        where = f" (line{'s' * (len(lines) > 1)} {numbers})" if numbers else ""
        return f"{len(self.gates):,} operations{where}"


def _is_named(gate: Node) -> bool:
    return gate.name is not None and (
        gate.name.isidentifier() or (gate.name[-2:] == "']" and not is_view(gate))
    )


class Grouping:
    """``gates`` are those that the output needs; the ``kept`` ones among them become variables."""

    def __init__(self, wiring: Wiring) -> None:
        self.gates, self._cell, output = _needed(wiring), wiring.cell, wiring.output
        needed = set(self.gates)
        self.cells = [cell for cell in wiring.cells if needed.intersection(cell.inner.keys() - cell.currents)]
        self.uses: Counter[Node] = Counter()
        for gate in reversed(self.gates):
            for arg in gate.args:
                self.uses[arg] += (
                    self.uses[gate] if is_view(gate) and not _is_named(gate) and self.uses[gate] else 1
                )
        self.kept = {output, *[gate for cell in self.cells for gate in cell.states if gate in needed]}
        self.kept.update(gate.args[0] for gate in self.gates if gate.op is kinds.STACKED)
        self._roles = set(self.kept)
        self._choose()
        self.folded: dict[Node, Fold] = {}
        for owner in (None, *self.cells):
            self._fold(owner)
        self.kept = {gate for gate in self.kept if gate not in self.folded} | self._roles
        for gate in self.gates:
            if gate not in self.folded and not is_opaque(gate):
                self.kept.update(arg for arg in gate.args if arg in self.folded)

    def is_stop(self, gate: Node) -> bool:
        """Whether a formula names ``gate`` rather than writing it out."""
        return gate in self.kept or gate.op in kinds.LEAVES or gate.op in kinds.PORTS

    def _base(self, gate: Node) -> Node:
        while not self.is_stop(gate) and is_view(gate):
            gate = gate.args[0]
        return gate

    def _keep(self, gate: Node) -> None:
        if not self.is_stop(gate) and gate.dtype is not None:
            self.kept.add(gate)

    def _choose(self) -> None:
        computed = [gate for gate in self.gates if gate.op not in kinds.LEAVES + kinds.PORTS]
        working = [gate for gate in computed if not is_view(gate)]
        if not self.cells and len(working) <= MOST_SINGLE and not any(gate.shape for gate in working):
            self.kept.update(gate for gate in working if is_float(gate))
        for gate in computed:
            alone = not is_view(gate) and (gate.op in _ALONE or self.uses[gate] > 1)
            if alone or _is_named(gate) or is_opaque(gate):
                self._keep(gate)
        sizes: dict[Node, tuple[int, int]] = {}  # the operations in a gate's formula, and how deep they nest

        def size(gate: Node, measure: int = 0) -> int:
            gate = gate if measure else self._base(gate)
            return 0 if self.is_stop(gate) else sizes[gate][measure]

        for gate in self.gates:
            if not gate.args:
                continue
            for arg in gate.args:
                if is_opaque(gate) or size(arg, 1) >= MOST_NESTED:
                    self._keep(arg)
                elif self._needs_variable(gate, self._base(arg), size(arg)):
                    self._keep(self._base(arg))
            while sum(map(size, gate.args)) >= MOST_IN_FORMULA and gate.dtype is not None:
                self._keep(self._base(max(gate.args, key=size)))
            sizes[gate] = 1 + sum(map(size, gate.args)), 1 + max(size(arg, 1) for arg in gate.args)

    def _needs_variable(self, gate: Node, arg: Node, size: int) -> bool:
        """A function of a sum or a product is two links of the chain, as in a = w x + b and h = tanh(a)."""
        if gate.op in _ON_VARIABLES:
            return True
        if gate.op in _ARITHMETIC or is_view(gate) or not size or not is_float(gate):
            return False
        if gate.op is ops.EINSUM and size > 1:
            return True
        inner = between(arg, self.is_stop)[1]
        return size > 2 or any(x.op is ops.EINSUM or (x.op is ops.SUM and size > 1) for x in inner)

    def _fold(self, owner: Cell | None) -> None:
        fixed = (*kinds.LEAVES, *kinds.PORTS, kinds.START)
        own = [gate for gate in self.gates if self._cell.get(gate) is owner and gate.op not in fixed]
        marks = [i for i, gate in enumerate(own) if gate in self.kept]
        if len(marks) > MOST_VARIABLES:
            fold = Fold(own[marks[HEAD - 1] + 1 : marks[-TAIL - 1] + 1])
            self.folded.update(dict.fromkeys(fold.gates, fold))


def _needed(wiring: Wiring) -> list[Node]:
    seen, stack = {wiring.output}, [wiring.output]
    while stack:
        more = list((gate := stack.pop()).args)
        if cell := wiring.cell.get(gate):
            more += [cell.lengths] if cell.lengths else []
            if gate.op is kinds.PREVIOUS:
                more.append(cell.states[gate.params["state"]])
            elif gate in cell.states:
                more.append(cell.starts[cell.states.index(gate)])
        stack += [arg for arg in dict.fromkeys(more) if arg not in seen]
        seen.update(more)
    return [gate for gate in wiring.gates if gate in seen]
