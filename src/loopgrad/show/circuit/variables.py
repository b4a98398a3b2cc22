"""The circuit that is shown: variables with formulas, in the order in which they are computed."""

import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from loopgrad.autodiff import vjp
from loopgrad.graph import ops
from loopgrad.graph.core import CONSTANT, ITEM, Graph, Node
from loopgrad.show.circuit import gates as kinds
from loopgrad.show.circuit import naming
from loopgrad.show.circuit.gates import SHORT, Cell, between, is_float
from loopgrad.show.circuit.grouping import Fold, Grouping
from loopgrad.show.circuit.wiring import Wiring
from loopgrad.show.formulas.expressions import (
    Counter,
    Expr,
    Index,
    Opaque,
    Ref,
    Symbol,
    fresh,
    name_parts,
    number,
    refs_in,
)
from loopgrad.show.formulas.lifting import Indices, Lifter, is_opaque
from loopgrad.show.formulas.printing import Notation
from loopgrad.show.formulas.simplify import Piece

MOST_LEAVES = 24  # beyond those that the formulas shown need
MOST_REPLAYED = 500


@dataclass(eq=False, repr=False, kw_only=True)
class Variable(Symbol):
    """A variable of a cell has time as its first axis. One without ``pieces`` is given."""

    gate: Node
    cell: Cell | None = None
    pieces: list[Piece] = field(default_factory=list)
    users: list["Variable"] = field(default_factory=list)

    @property
    def has_gradient(self) -> bool:
        return is_float(self.gate) and self.gate.op is not CONSTANT


class Circuit:
    def __init__(self, wiring: Wiring) -> None:
        self._wiring = wiring
        self.grouping = grouping = Grouping(wiring)
        self.cells = grouping.cells
        self.folds: list[Fold] = list(dict.fromkeys(grouping.folded.values()))
        # The outputs of a cell need no second name, unless the cell goes on to use them itself.
        self._merged = {
            gate: gate.args[0]
            for gate in grouping.gates
            if gate.op is kinds.STACKED
            and grouping.uses[gate.args[0]] == 1
            and gate.args[0] not in self.cell_of(gate).states
        }
        stacked = {gate for gate in grouping.gates if gate.op is kinds.STACKED and gate not in self._merged}
        computed = [gate for gate in grouping.gates if gate in grouping.kept or gate in stacked]
        self.sources = {gate: between(gate, grouping.is_stop) for gate in computed}
        """For each variable and port: the stops that it is computed from, and the gates in between."""
        self.sources |= {
            gate: between(gate, grouping.is_stop) for gate in grouping.gates if gate.op in kinds.PORTS
        }
        leaves, self.left_out = self._leaves(wiring.inputs)
        self.of = {gate: _variable(gate, self.cell(gate)) for gate in leaves + computed}
        self.variables = list(self.of.values())
        self.output = self.of[wiring.output]
        for gate in computed:
            self.of[gate].pieces = self._define(gate)
        for variable in self.variables:
            used = [ref.symbol for piece in variable.pieces for ref in _operands(piece.expr)]
            for source in dict.fromkeys(used):
                source.users.append(variable)  # type: ignore[attr-defined]
        self.notation = self._name()

    @property
    def is_scalar(self) -> bool:
        """Whether this is a circuit of single numbers, with no cell."""
        return not any(variable.shape for variable in self.variables)

    @property
    def notes(self) -> list[str]:
        """What is not shown."""
        notes = [f"Folded: {fold}. Every value and gradient includes them." for fold in self.folds]
        for steps in dict.fromkeys(cell.steps for cell in self.cells if cell.steps > SHORT):
            notes.append(f"Folded: {steps:,} steps into one cell. The gradients outside it include them all.")
        if any(variable.gate.dtype.kind == "c" for variable in self.variables):
            notes.append("Complex values have numbers only. The gradient of x + iy is x's plus i times y's.")
        return notes + [f"Left out: {self.left_out:,} more inputs."] * bool(self.left_out)

    def cell(self, gate: Node) -> Cell | None:
        """The cell in whose step a gate lies."""
        return self._wiring.cell.get(gate)

    def value(self, gate: Node, t: Any = None) -> Any:
        return cell.value(gate, t) if (cell := self.cell(gate)) else gate.value

    def grad(self, gate: Node, t: Any = None) -> Any:
        if cell := self.cell(gate):
            return cell.grad(gate, t)
        if gate.op is kinds.START:
            return self.cell_of(gate).tap.first_cotangents[gate.params["state"]]
        return self._wiring.grads.get(gate, ops.zeros(gate.shape, gate.dtype))

    def cell_of(self, gate: Node) -> Cell:
        """The cell that a port or a first state belongs to."""
        return self.cell(gate) or next(x for x in self.cells if gate in x.starts + x.finals + x.stacked)

    def pull(self, gate: Node, t: int | None, seed: Any) -> dict[Node, Any] | None:
        """What a gradient at ``gate`` hands to each of its sources; None where that would be a long job."""
        stops, inner = self.sources[gate]
        if len(inner) > MOST_REPLAYED or any("loop" in x.params or x.op in kinds.PORTS for x in inner):
            return None
        values = {x: self.value(x, t) for x in stops}
        wanted = [x for x in stops if is_float(x) and x.op is not CONSTANT]

        def f(*args: Any) -> Any:
            return Graph(stops, [gate])(*(values | dict(zip(wanted, args))).values())[0]

        with np.errstate(all="ignore"):
            return dict(zip(wanted, vjp(f, *[values[x] for x in wanted])[1](seed)))

    def refer(self, gate: Node, at: Indices, now: Index) -> Expr | None:
        """How a formula of step ``now`` writes an entry of ``gate``; None if it must write the gate out."""
        if gate in self.of:
            return Ref(self.of[gate], (now, *at) if self.cell(gate) else tuple(at))
        if gate in self._merged:
            return Ref(self.of[self._merged[gate]], tuple(at))
        if gate.op is CONSTANT:
            return number(gate.value.flat[0] if gate.value.size else 0)
        if gate.op is kinds.CURRENT:
            return self._lifter(now).entry(gate.args[0], [now, *at])
        if gate.op not in (kinds.PREVIOUS, kinds.FINAL):
            return None
        cell = self.cell_of(gate)
        step = now + -cell.direction if gate.op is kinds.PREVIOUS else self._last_step(cell, at)
        return Ref(self.of[cell.states[gate.params["state"]]], (step, *at))

    def _last_step(self, cell: Cell, at: Indices) -> Index:
        if cell.lengths is None or cell.reverse or not at:
            return Index((), cell.last, "" if cell.reverse else "T")
        return self._lifter(Index()).position(cell.lengths, at[:1], cell.steps + 1) + -1

    def _lifter(self, now: Index) -> Lifter:
        def samples(gate: Node) -> list[Any]:
            return [self.value(gate, t) for t in cell.shown] if (cell := self.cell(gate)) else [gate.value]

        return Lifter(lambda gate, at: self.refer(gate, at, now), samples)

    def _leaves(self, inputs: list[Node]) -> tuple[list[Node], int]:
        starts = {gate for cell in self.cells for gate in cell.starts}
        fed = {x for gate, (stops, _) in self.sources.items() if gate.op is kinds.CURRENT for x in stops}
        needed = starts | {cell.lengths for cell in self.cells}
        needed |= {x for gate, (stops, _) in self.sources.items() if not self._is_opaque(gate) for x in stops}
        leaves = [gate for gate in self.grouping.gates if gate.op is CONSTANT]
        leaves = inputs + [
            gate for gate in leaves if gate.name or gate in starts | fed or _needs_a_name(gate.value)
        ]
        dropped = set([gate for gate in leaves if gate not in needed][MOST_LEAVES:])
        return [gate for gate in leaves if gate not in dropped], len(dropped)

    def _is_opaque(self, gate: Node) -> bool:
        return gate in self.grouping.folded or is_opaque(gate)

    def _define(self, gate: Node) -> list[Piece]:
        cell = self.cell(gate.args[0] if gate.op is kinds.STACKED else gate)
        now = Index.of(Counter(cell.steps)) if cell else Index()
        time = (now,) if cell else ()
        if gate.op is kinds.STACKED:
            at = (now, *map(fresh, gate.shape[1:]))
            return [Piece(at, Ref(self.of[gate.args[0]], at))]
        if not self._is_opaque(gate):
            return [Piece(time + piece.indices, piece.expr) for piece in self._lifter(now).pieces(gate)]
        stops = self.sources[gate][0]
        stops = [x for stop in stops for x in (self.sources[stop][0] if stop.op is kinds.CURRENT else [stop])]
        args = [self.refer(stop, (), now) for stop in stops if stop in self.of or stop.op not in kinds.LEAVES]
        at = (*time, *map(fresh, gate.shape))
        label = "folded" if gate in self.grouping.folded else _operation(gate)
        return [Piece(at, Opaque(label, tuple(dict.fromkeys(filter(None, args))), Ref(self.of[gate], at)))]

    def _name(self) -> Notation:
        starts = self._name_from_the_code()
        shown = [variable for variable in self.variables if variable not in starts]
        if any(x.name == self.output.name and not x.pieces for x in shown):  # as in x = f(x); return x
            self.output.name = ""
        naming.name_pre_activations([x for x in shown if not self.is_scalar and _is_pre_activation(x)], shown)
        nameless = [variable for variable in shown if not variable.name]
        given = [variable for variable in nameless if not variable.pieces]
        states = [variable for variable in nameless if variable.is_state]
        outputs = [variable for variable in nameless if variable.gate.op is kinds.STACKED]
        outputs += [variable for variable in nameless if variable.gate in self._merged.values()]
        output = [self.output] if self.output in nameless else []
        rest = [variable for variable in nameless if variable not in given + states + outputs + output]
        letters = ("fLF" if self.is_scalar else "LEJ", "hsH", "yOY", "cCK", "uvwz")
        naming.name_the_rest(zip(letters, (output, states, outputs, given, rest)), shown)
        naming.tell_apart(shown, {variable for variable in shown if not variable.pieces} | {self.output})
        if self.folds:
            self._count_through_folds()
        taken = {name_parts(variable.name)[0] for variable in shown}
        naming.letter_axes({variable: variable.pieces for variable in self.variables}, taken)
        one_length = len({cell.steps for cell in self.cells}) == 1
        states = [variable for variable in self.variables if variable.is_state]
        return Notation(self.output, taken, one_length and "T" not in taken, len(states))

    def _count_through_folds(self) -> None:
        """After a fold, a variable's version still says which of its values this is."""
        seen: dict[Any, int] = {}
        for gate in self.grouping.gates:
            if gate.name and gate.op not in kinds.LEAVES + kinds.PORTS:
                name = naming.short_name(gate.name)
                seen[name] = seen.get(name, 0) + 1
                if (variable := self.of.get(gate)) and variable.name == name and variable.version:
                    variable.version = max(variable.version, seen[name])

    def _plain_name(self, gate: Node) -> str:
        """The gate's name, unless it is only a place in a list."""
        name = "" if re.search(r"\[\d+\]$", gate.name or "") else naming.short_name(gate.name)
        return name.removesuffix("_t") if self.cell(gate) else name  # the step is written as an index anyway

    def _name_from_the_code(self) -> list[Variable]:
        """Give variables the user's names. Returns the first states, which are written as step 0 instead."""
        for gate in self.grouping.gates:  # a = np.split(...) names what was split
            if gate.op is ops.SLICE and gate.name and gate.args[0] in self.of and gate.name.count("[") == 1:
                self.of[gate.args[0]].name = naming.short_name(gate.name.partition("[")[0])
        for variable in self.variables:
            gate = variable.gate
            own = naming.short_name(gate.name) if gate.op in kinds.LEAVES else self._plain_name(gate)
            variable.name = own or variable.name
        for outer, inner in self._merged.items():
            self.of[inner].name = self.of[inner].name or self._plain_name(outer)
        starts = []
        for cell in self.cells:
            for port in cell.currents:  # a step's x reads better than the xs that it comes from
                source = self.of.get(self.sources[port][0][0]) if port in self.sources else None
                if source and not source.pieces and len(self._plain_name(source.gate)) != 1:
                    source.name = self._plain_name(port) or source.name
            for start, *roles in zip(cell.starts, cell.states, cell.previous, cell.finals):
                if state := self.of.get(roles[0]):
                    state.name = naming.state_name(*map(self._plain_name, roles[:2]))
                    state.name = state.name or self._plain_name(roles[2])
                    before = Index((), cell.first - cell.direction, "T + 1" if cell.reverse else "")
                    starts.append(self.of[start])
                    starts[-1].stands_for = Ref(state, (before,))
        return starts


def _variable(gate: Node, cell: Cell | None) -> Variable:
    if cell is None:
        return Variable("", gate.shape, gate=gate)
    return Variable(
        "", (cell.steps, *gate.shape), times={0}, is_state=gate in cell.states, gate=gate, cell=cell
    )


def _is_pre_activation(variable: Variable) -> bool:
    if variable.name or not variable.pieces or variable.is_state or len(variable.users) != 1:
        return False
    (user,) = variable.users
    return bool(user.name) and user.gate.op in (ops.TANH, ops.SIGMOID, ops.RELU, ops.SOFTPLUS)


def _needs_a_name(value: Any) -> bool:
    """Whether a constant is more than one real number."""
    return np.iscomplexobj(value) or (value.size > 1 and bool(np.any(value != value.flat[0])))


def _operands(expr: Expr) -> list[Ref]:
    return [ref for arg in expr.args for ref in refs_in(arg)] if isinstance(expr, Opaque) else refs_in(expr)


def _operation(gate: Node) -> str:
    source = gate.args[0] if gate.op is ITEM else gate
    name = getattr(source.params.get("rule"), "name", source.op.name)
    return naming.short_name(name.removeprefix("linalg.")) or "custom"
