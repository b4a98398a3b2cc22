"""Which gates a reader sees as variables, which stay inside a formula, and which are folded away."""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from loopgrad.graph import ops
from loopgrad.graph.core import ITEM
from loopgrad.show.circuit import gates as kinds
from loopgrad.show.circuit.gates import Cell, Gate, between

MOST_SINGLE = 24  # operations of a circuit of numbers in which each is a gate of its own
MOST_IN_FORMULA = 7
MOST_NESTED = 30
MOST_PIECES = 12
MOST_VARIABLES = 64  # outside the cells, and in each
HEAD, TAIL = 4, 4  # the variables that stay on each side of a fold

_VIEWS = {
    ops.TRANSPOSE,
    ops.SLICE,
    ops.BROADCAST,
    ops.CAST,
    ops.CHECK_INDEX,
    ops.GATHER,
    kinds.PICK,
    kinds.SAME,
}
OPAQUE = {ITEM, ops.SOLVE, ops.INV, ops.LOGDET, ops.DET_SIGN, ops.PLACE, ops.SCATTER}
_ALONE = {ops.CONCATENATE, ops.RESHAPE, ops.MAX, ops.MIN, kinds.SOFTMAX, kinds.START}
_ON_VARIABLES = {ops.GATHER, ops.MAX, ops.MIN, kinds.CURRENT, kinds.SOFTMAX, kinds.LOG_SOFTMAX}
_ON_VARIABLES |= {kinds.LOGSUMEXP, kinds.CROSS_ENTROPY}
_ARITHMETIC = {ops.ADD, ops.SUBTRACT, ops.NEGATIVE, ops.MULTIPLY, ops.SCALE, ops.DIVIDE, ops.WHOLE_POWER}
_ARITHMETIC |= {ops.SUM, ops.WHERE}


@dataclass(eq=False)
class Fold:
    """Gates that are computed and differentiated, but not shown."""

    gates: list[Gate]

    def __str__(self) -> str:
        return self._words

    @cached_property
    def _words(self) -> str:
        lines = sorted(line for line, _ in Counter(g.line for g in self.gates if g.line).most_common(3))
        numbers = ", ".join(str(line.number) for line in lines if line.number)
        where = f" (line{'s' * (len(lines) > 1)} {numbers})" if numbers else ""
        return f"{len(self.gates):,} operations{where}"


def squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(n for n in shape if n != 1)


def refinement(a: tuple[int, ...], b: tuple[int, ...]) -> list[int] | None:
    """The strides of the axes into which both shapes split, largest first, if there are such axes."""
    strides = sorted({math.prod(shape[i:]) for shape in (a, b) for i in range(len(shape) + 1)}, reverse=True)
    return strides if strides[-1] and not any(x % y for x, y in pairwise(strides)) else None


def is_view(gate: Gate) -> bool:
    """Whether ``gate`` only changes the indices with which its first argument is written."""
    return gate.op in _VIEWS or (
        gate.op is ops.RESHAPE and squeezed(gate.shape) == squeezed(gate.args[0].shape)
    )


def is_opaque(gate: Gate) -> bool:
    """Whether ``gate`` has no formula in index notation."""
    if gate.op is ops.RESHAPE and not is_view(gate):
        return refinement(gate.shape, gate.args[0].shape) is None
    return gate.op in OPAQUE or len(gate.args) > MOST_PIECES or gate.dtype is None


def _is_named(gate: Gate) -> bool:
    return gate.name is not None and (
        gate.name.isidentifier() or (gate.name[-2:] == "']" and not is_view(gate))
    )


class Grouping:
    """``gates`` are those that the output needs; the ``kept`` ones among them become variables."""

    def __init__(self, gates: list[Gate], output: Gate, cells: list[Cell]) -> None:
        self.gates = _needed(gates, output)
        needed = set(self.gates)
        self.cells = [cell for cell in cells if needed.intersection(cell.previous + cell.gates)]
        self.uses: Counter[Gate] = Counter()
        for gate in reversed(self.gates):
            for arg in gate.args:
                self.uses[arg] += (
                    self.uses[gate] if is_view(gate) and not _is_named(gate) and self.uses[gate] else 1
                )
        self.kept = {output, *[gate for cell in self.cells for gate in cell.states if gate in needed]}
        self.kept.update(gate.args[0] for gate in self.gates if gate.op is kinds.STACKED)
        self._roles = set(self.kept)
        self._choose()
        self.folded: dict[Gate, Fold] = {}
        for owner in (None, *self.cells):
            self._fold(owner)
        self.kept = {gate for gate in self.kept if gate not in self.folded} | self._roles
        for gate in self.gates:
            if gate not in self.folded and not is_opaque(gate):
                self.kept.update(arg for arg in gate.args if arg in self.folded)

    def is_stop(self, gate: Gate) -> bool:
        """Whether a formula names ``gate`` rather than writing it out."""
        return gate in self.kept or gate.op in kinds.LEAVES or gate.op in kinds.PORTS

    def _base(self, gate: Gate) -> Gate:
        while not self.is_stop(gate) and is_view(gate):
            gate = gate.args[0]
        return gate

    def _keep(self, gate: Gate) -> None:
        if not self.is_stop(gate) and gate.dtype is not None:
            self.kept.add(gate)

    def _choose(self) -> None:
        computed = [gate for gate in self.gates if gate.op not in kinds.LEAVES + kinds.PORTS]
        working = [gate for gate in computed if not is_view(gate)]
        if not self.cells and len(working) <= MOST_SINGLE and not any(gate.shape for gate in working):
            self.kept.update(gate for gate in working if gate.is_float)
        for gate in computed:
            alone = not is_view(gate) and (gate.op in _ALONE or self.uses[gate] > 1)
            if alone or _is_named(gate) or is_opaque(gate):
                self._keep(gate)
        sizes: dict[Gate, tuple[int, int]] = {}  # the operations in a gate's formula, and how deep they nest

        def size(gate: Gate, measure: int = 0) -> int:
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

    def _needs_variable(self, gate: Gate, arg: Gate, size: int) -> bool:
        """A function of a sum or a product is two links of the chain, as in a = w x + b and h = tanh(a)."""
        if gate.op in _ON_VARIABLES:
            return True
        if gate.op in _ARITHMETIC or is_view(gate) or not size or not gate.is_float:
            return False
        if gate.op is ops.EINSUM and size > 1:
            return True
        inner = between(arg, self.is_stop)[1]
        return size > 2 or any(x.op is ops.EINSUM or (x.op is ops.SUM and size > 1) for x in inner)

    def _fold(self, owner: Cell | None) -> None:
        fixed = (*kinds.LEAVES, *kinds.PORTS, kinds.START)
        own = [gate for gate in self.gates if gate.cell is owner and gate.op not in fixed]
        marks = [i for i, gate in enumerate(own) if gate in self.kept]
        if len(marks) > MOST_VARIABLES:
            fold = Fold(own[marks[HEAD - 1] + 1 : marks[-TAIL - 1] + 1])
            self.folded.update(dict.fromkeys(fold.gates, fold))


def _needed(gates: list[Gate], output: Gate) -> list[Gate]:
    seen, stack = {output}, [output]
    while stack:
        gate = stack.pop()
        more = list(gate.args)
        if gate.cell is not None:
            more += [gate.cell.lengths] if gate.cell.lengths else []
            if gate.op is kinds.PREVIOUS:
                more.append(gate.cell.states[gate.params["state"]])
            elif gate in gate.cell.states:
                more.append(gate.cell.starts[gate.cell.states.index(gate)])
        stack += [arg for arg in dict.fromkeys(more) if arg not in seen]
        seen.update(more)
    return [gate for gate in gates if gate in seen]
