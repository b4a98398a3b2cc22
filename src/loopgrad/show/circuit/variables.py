"""``Circuit``: the variables that a reader sees, with their names, formulas, values and gradients.

It is built from a ``Wiring``, and is what the table, the derivation and the pictures all read.

A *gate* is a graph node with its value, and a *variable* is a gate that the reader sees under a name. A
*cell* is a scan whose step is shown, and its *ports* are the gates by which values enter and leave that step.
A *fold* hides the middle of a long computation. An *opaque* gate, such as ``sort``, has no formula.
"""

import re
from dataclasses import dataclass, field

import numpy as np

from loopgrad.autodiff import vjp
from loopgrad.autodiff.record import operation_name
from loopgrad.graph import ops
from loopgrad.graph.core import CONSTANT, ITEM, Graph, Node
from loopgrad.graph.types import Array
from loopgrad.show.circuit import gates as kinds
from loopgrad.show.circuit import naming
from loopgrad.show.circuit.gates import SHORT, Cell, is_float, nearest_stops
from loopgrad.show.circuit.grouping import Fold, Grouping
from loopgrad.show.circuit.wiring import Wiring
from loopgrad.show.formulas.expressions import (
    Counter,
    Expr,
    Index,
    Opaque,
    Ref,
    Symbol,
    fresh_index,
    name_parts,
    number,
    refs_in,
)
from loopgrad.show.formulas.idioms import is_identity
from loopgrad.show.formulas.lifting import Indices, Lifter, is_opaque
from loopgrad.show.formulas.printing import Notation
from loopgrad.show.formulas.simplify import Piece
from loopgrad.show.language import translate

MOST_LEAVES = 24  # inputs that are shown although no visible formula needs them
MOST_REPLAYED = 500  # gates that ``Circuit.pull`` will run again


@dataclass(eq=False, repr=False, kw_only=True)
class Variable(Symbol):
    """A symbol that stands for a gate. In a cell, its shape is the gate's with time as a first axis."""

    gate: Node
    cell: Cell | None = None
    pieces: list[Piece] = field(default_factory=list)
    """The variable's definition. An input or a constant has none."""
    users: list["Variable"] = field(default_factory=list)
    """The variables whose definitions mention this one."""

    @property
    def has_gradient(self) -> bool:
        return is_float(self.gate) and self.gate.op is not CONSTANT

    @property
    def own_cell(self) -> Cell:
        """``cell``, for a variable that is known to lie in one, such as a state."""
        assert self.cell is not None
        return self.cell


def variable_of(ref: Ref) -> Variable:
    """The variable that a reference in one of a circuit's formulas points to.

    ``Ref.symbol`` is typed as any ``Symbol``. This narrows it for callers that need the gate or the
    definition.
    """
    assert isinstance(ref.symbol, Variable)
    return ref.symbol


class Circuit:
    """The variables of one run, in the order of computation, with the inputs first."""

    def __init__(self, wiring: Wiring) -> None:
        self._wiring = wiring
        self.grouping = grouping = Grouping(wiring)
        self.cells = grouping.cells
        self.folds: list[Fold] = list(dict.fromkeys(grouping.folded.values()))
        ports = [gate for gate in grouping.gates if gate.op in kinds.PORTS]
        stacked = [gate for gate in ports if gate.op is kinds.STACKED]
        self._merged = {gate: gate.args[0] for gate in stacked if self._is_only_stacked(gate)}
        """The ``STACKED`` ports that are no variables, since the step's output can stand for them."""
        shown = grouping.kept | (set(stacked) - self._merged.keys())
        computed = [gate for gate in grouping.gates if gate in shown]
        self.sources = {gate: nearest_stops(gate, grouping.is_stop) for gate in computed + ports}
        """What each computed variable and each port is computed from."""
        leaves, self.left_out = self._choose_leaves(wiring.inputs)
        self.of = {gate: _new_variable(gate, self.cell(gate)) for gate in leaves + computed}
        """The variable of each gate that has one."""
        self.variables = list(self.of.values())
        self.output = self.of[wiring.output]
        for gate in computed:
            self.of[gate].pieces = self._define(gate)
        for variable in self.variables:
            used = [variable_of(ref) for piece in variable.pieces for ref in _operands(piece.expr)]
            for source in dict.fromkeys(used):
                source.users.append(variable)
        for variable in self.variables:
            variable.in_linear_algebra = grouping.has_linear_algebra
        self.notation = self._assign_names()

    def _is_only_stacked(self, port: Node) -> bool:
        """Whether the step's output that ``port`` stacks has no other use, and is not a state.

        Then one variable, ``y[t]``, stands for both the step's output and the whole sequence.
        """
        (output,) = port.args
        return self.grouping.uses[output] == 1 and output not in self.cell_of(port).states

    @property
    def is_scalar(self) -> bool:
        """Whether this is a circuit of single numbers, with no cell."""
        return not any(variable.shape for variable in self.variables)

    @property
    def notes(self) -> list[str]:
        """Sentences that tell the reader what has been folded or left out."""
        notes = [
            translate("Folded: {fold}. Every value and gradient includes them.", fold=fold)
            for fold in self.folds
        ]
        for steps in dict.fromkeys(cell.steps for cell in self.cells if cell.steps > SHORT):
            notes.append(
                translate(
                    "Folded: {count:,} steps into one cell. The gradients outside it include them all.",
                    count=steps,
                )
            )
        if any(variable.gate.dtype.kind == "c" for variable in self.variables):
            notes.append(
                translate("Complex values have numbers only. The gradient of x + iy is x's plus i times y's.")
            )
        if self.left_out:
            notes.append(translate("Left out: {count:,} more inputs.", count=self.left_out))
        return notes

    def cell(self, gate: Node) -> Cell | None:
        """The cell in whose step a gate lies."""
        return self._wiring.cell.get(gate)

    def value(self, gate: Node, t: int | None = None) -> Array:
        """The value of a gate. One in a cell needs the time step ``t``."""
        if cell := self.cell(gate):
            assert t is not None
            return cell.value(gate, t)
        return gate.value

    def grad(self, gate: Node, t: int | None = None) -> Array:
        """The gradient of the output with respect to a gate. One in a cell needs the time step ``t``."""
        if cell := self.cell(gate):
            assert t is not None
            return cell.grad(gate, t)
        if gate.op is kinds.START:
            return self.cell_of(gate).tap.first_cotangents[gate.params["state"]]
        return self._wiring.grads.get(gate, ops.zeros(gate.shape, gate.dtype))

    def cell_of(self, gate: Node) -> Cell:
        """The cell that a port or a first state belongs to."""
        return self.cell(gate) or next(x for x in self.cells if gate in x.starts + x.finals + x.stacked)

    def pull(self, gate: Node, t: int | None, cotangent: Array) -> dict[Node, Array]:
        """Pull a cotangent of ``gate`` back through its formula, to each source that has a gradient.

        This gives the numbers on a picture's arrows. The result is empty where it would be slow to compute.
        """
        stops, inner = self.sources[gate]
        if len(inner) > MOST_REPLAYED or any("loop" in x.params or x.op in kinds.PORTS for x in inner):
            return {}
        values = {x: self.value(x, t) for x in stops}
        wanted = [x for x in stops if is_float(x) and x.op is not CONSTANT]

        def formula(*args: Array) -> Array:
            inputs = values | dict(zip(wanted, args))
            return Graph(stops, [gate])(*inputs.values())[0]

        with np.errstate(all="ignore"):
            _, pullback = vjp(formula, *[values[x] for x in wanted])
            return dict(zip(wanted, pullback(cotangent)))

    def refer(self, gate: Node, at: Indices, now: Index) -> Expr | None:
        """The expression by which a formula at step ``now`` names the entry ``at`` of a gate.

        None if the gate has no name, and so must be written out. Ports become time indices: the state that
        enters the step is ``h[now - 1]``, and the final state is ``h[T]``.
        """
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
        """The time index of the final state. With lengths it is ``lengths[n] - 1``, for row n of ``at``."""
        if cell.lengths is None or cell.reverse or not at:
            return Index((), cell.last, "" if cell.reverse else "T")
        return self._lifter(Index()).as_index(cell.lengths, at[:1], cell.steps + 1) + -1

    def _lifter(self, now: Index) -> Lifter:
        """A ``Lifter``, which writes gates as formulas in this circuit's variables, at time ``now``.

        It is also given each gate's values at the steps that are shown, to find out whether a maximum had
        ties.
        """

        def samples(gate: Node) -> list[Array]:
            return [self.value(gate, t) for t in cell.shown] if (cell := self.cell(gate)) else [gate.value]

        return Lifter(lambda gate, at: self.refer(gate, at, now), samples)

    def _choose_leaves(self, inputs: list[Node]) -> tuple[list[Node], int]:
        """The inputs and constants that become variables, and how many more were left out.

        A constant that is a single unnamed number is no variable, and is written into formulas as that
        number.
        """
        starts = {gate for cell in self.cells for gate in cell.starts}
        sequences: set[Node] = set()
        needed = starts | {cell.lengths for cell in self.cells}
        for gate, sources in self.sources.items():
            if gate.op is kinds.CURRENT:
                sequences.update(sources.stops)
            if not self._is_opaque(gate):
                needed.update(sources.stops)
        leaves = list(inputs)
        for gate in self.grouping.gates:
            if gate.op is CONSTANT and (
                gate.name or gate in starts or gate in sequences or _needs_a_name(gate.value)
            ):
                leaves.append(gate)
        unneeded = [gate for gate in leaves if gate not in needed]
        dropped = set(unneeded[MOST_LEAVES:])
        return [gate for gate in leaves if gate not in dropped], len(dropped)

    def _is_opaque(self, gate: Node) -> bool:
        """Whether a gate's definition is shown only as a label with arguments."""
        return gate in self.grouping.folded or is_opaque(gate)

    def _define(self, gate: Node) -> list[Piece]:
        """The definition of a computed variable. In a cell, each piece gets a time index in front."""
        cell = self.cell(gate.args[0] if gate.op is kinds.STACKED else gate)
        now = Index.of(Counter(cell.steps)) if cell else Index()
        time = (now,) if cell else ()
        if gate.op is kinds.STACKED:
            at = (now, *map(fresh_index, gate.shape[1:]))
            return [Piece(at, Ref(self.of[gate.args[0]], at))]
        if not self._is_opaque(gate):
            return [Piece(time + piece.indices, piece.expr) for piece in self._lifter(now).pieces(gate)]
        at = (*time, *map(fresh_index, gate.shape))
        label = "" if gate in self.grouping.folded else _operation_name(gate)
        return [Piece(at, Opaque(label, self._opaque_arguments(gate, now), Ref(self.of[gate], at)))]

    def _opaque_arguments(self, gate: Node, now: Index) -> tuple[Expr, ...]:
        """The variables that an opaque gate is computed from, as whole arrays and without repeats."""
        stops: list[Node] = []
        for stop in self.sources[gate].stops:
            stops += self.sources[stop].stops if stop.op is kinds.CURRENT else [stop]
        args = [self.refer(stop, (), now) for stop in stops if stop in self.of or stop.op not in kinds.LEAVES]
        return tuple(dict.fromkeys(filter(None, args)))

    def _assign_names(self) -> Notation:
        """Give every variable a name and its axes letters, and return what the printer must know of them."""
        self._take_user_names()
        shown = [variable for variable in self.variables if not variable.stands_for]
        if any(x.name == self.output.name and not x.pieces for x in shown):  # as in x = f(x); return x
            self.output.name = ""
        identity = naming.name_identities(shown)
        self._invent_names(shown)
        given: set[Symbol] = {variable for variable in shown if not variable.pieces}
        naming.tell_apart(shown, given | {self.output})
        if self.folds:
            self._count_through_folds()
        taken = {name_parts(variable.name)[0] for variable in shown}
        naming.letter_axes({variable: variable.pieces for variable in self.variables}, taken)
        has_one_length = len({cell.steps for cell in self.cells}) == 1
        state_count = sum(variable.is_state for variable in self.variables)
        return Notation(self.output, taken, has_one_length and "T" not in taken, state_count, identity)

    def _invent_names(self, shown: list[Variable]) -> None:
        """Give each nameless variable a customary letter for its role, such as h for a state."""
        if not self.is_scalar:
            naming.name_pre_activations({x: x.users[0] for x in shown if _is_pre_activation(x)}, shown)
        nameless = [variable for variable in shown if not variable.name]
        output = [self.output] if self.output in nameless else []
        states = [variable for variable in nameless if variable.is_state]
        sequences = [variable for variable in nameless if variable.gate.op is kinds.STACKED]
        sequences += [variable for variable in nameless if variable.gate in self._merged.values()]
        given = [variable for variable in nameless if not variable.pieces]
        rest = [variable for variable in nameless if variable not in output + states + sequences + given]
        naming.name_with_free_letter(output, "fLF" if self.is_scalar else "LEJ", shown)
        naming.name_with_free_letter(states, "hsH", shown)
        naming.name_with_free_letter(sequences, "yOY", shown)
        naming.name_with_free_letter(given, "cCK", shown)
        naming.name_with_free_letter(rest, "uvwz", shown)

    def _count_through_folds(self) -> None:
        """Make versions count the folded values too, so that the 100th value of h is still ``h#100``."""
        seen: dict[str, int] = {}
        for gate in self.grouping.gates:
            if gate.name and gate.op not in kinds.LEAVES + kinds.PORTS:
                name = naming.short_name(gate.name)
                seen[name] = seen.get(name, 0) + 1
                if (variable := self.of.get(gate)) and variable.name == name and variable.version:
                    variable.version = max(variable.version, seen[name])

    def _plain_name(self, gate: Node) -> str:
        """The short form of the user's name for a gate; empty if that is only a position in a list."""
        name = "" if re.search(r"\[\d+\]$", gate.name or "") else naming.short_name(gate.name)
        return name.removesuffix("_t") if self.cell(gate) else name  # the step is written as an index anyway

    def _take_user_names(self) -> None:
        """Name variables as the user's code does."""
        for gate in self.grouping.gates:  # in a = np.split(...), the slices a[0], a[1] name what was split
            if gate.op is ops.SLICE and gate.name and gate.args[0] in self.of and gate.name.count("[") == 1:
                self.of[gate.args[0]].name = naming.short_name(gate.name.partition("[")[0])
        for variable in self.variables:
            gate = variable.gate
            own = naming.short_name(gate.name) if gate.op in kinds.LEAVES else self._plain_name(gate)
            variable.name = own or variable.name
        for port, output in self._merged.items():
            self.of[output].name = self.of[output].name or self._plain_name(port)
        for cell in self.cells:
            self._name_sequences(cell)
            self._name_states(cell)

    def _name_sequences(self, cell: Cell) -> None:
        """Name each input sequence as the step does (x[t], not xs[t]), unless its own name is one letter."""
        for port in cell.currents:
            sequence = self.of.get(self.sources[port].stops[0]) if port in self.sources else None
            if sequence and not sequence.pieces and len(self._plain_name(sequence.gate)) != 1:
                sequence.name = self._plain_name(port) or sequence.name

    def _name_states(self, cell: Cell) -> None:
        """Give each state one name for all steps, and write its initial value as step 0."""
        for start, new, previous, final in zip(cell.starts, cell.states, cell.previous, cell.finals):
            if state := self.of.get(new):
                name = naming.state_name(self._plain_name(new), self._plain_name(previous))
                state.name = name or self._plain_name(final)
                before_first = Index((), cell.first - cell.direction, "T + 1" if cell.reverse else "")
                self.of[start].stands_for = Ref(state, (before_first,))


def _new_variable(gate: Node, cell: Cell | None) -> Variable:
    """A variable for ``gate`` that has no name or definition yet."""
    if cell is None:
        return Variable("", gate.shape, is_identity=is_identity(gate), gate=gate)
    return Variable(
        "", (cell.steps, *gate.shape), times={0}, is_state=gate in cell.states, gate=gate, cell=cell
    )


def _is_pre_activation(variable: Variable) -> bool:
    """Whether a nameless computed variable is used only as the input of a named activation.

    Such a variable gets the customary name, as in ``a = x @ W + b`` and ``h = tanh(a)``.
    """
    if variable.name or not variable.pieces or variable.is_state or len(variable.users) != 1:
        return False
    (user,) = variable.users
    return bool(user.name) and user.gate.op in (ops.TANH, ops.SIGMOID, ops.RELU, ops.SOFTPLUS)


def _needs_a_name(value: Array) -> bool:
    """Whether a constant cannot be written into a formula as one real number, and so must be a variable."""
    return np.iscomplexobj(value) or (value.size > 1 and bool(np.any(value != value.flat[0])))


def _operands(expr: Expr) -> list[Ref]:
    """The entries that a definition reads. An ``Opaque`` also refers to its own result, which is left out."""
    return [ref for arg in expr.args for ref in refs_in(arg)] if isinstance(expr, Opaque) else refs_in(expr)


def _operation_name(gate: Node) -> str:
    """The label for an opaque gate: the name of its operation, or of its function if it has a custom rule."""
    source = gate.args[0] if gate.op is ITEM else gate
    name = operation_name(source)
    return naming.short_name(name.removeprefix("linalg.")) or "custom"
