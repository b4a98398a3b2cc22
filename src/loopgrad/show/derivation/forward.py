"""The forward pass written out: what is given, and each variable's formula and value."""

from loopgrad.show.circuit.gates import Cell
from loopgrad.show.circuit.variables import Circuit, Variable
from loopgrad.show.derivation import numbers
from loopgrad.show.derivation.entries import Entry, Equation, Words
from loopgrad.show.formulas.expressions import Opaque, Ref, Symbol


def given(circuit: Circuit) -> list[Equation]:
    equations = []
    for variable in circuit.variables:
        if not variable.pieces:
            equations.append(equation := numbers.whole(circuit, variable, None, grad=False))
            source = variable.gate.name if variable.gate.name != variable.name else ""
            equation.remark = ", ".join(filter(None, (source, equation.remark)))
    return equations


def definitions(variable: Variable, matrix: bool = False) -> list[Equation]:
    """One equation for each piece. An operation without a formula is written on whole arrays."""
    kept = slice(1 if variable.cell else 0)
    equations = [
        Equation(
            [
                Ref(variable, piece.indices[kept] if isinstance(piece.expr, Opaque) else piece.indices),
                piece.expr,
            ]
        )
        for piece in variable.pieces
    ]
    return [x.in_matrix_form() or x for x in equations] if matrix else equations


def forward(circuit: Circuit) -> list[Entry]:
    entries, cell, folds = [], None, []
    for variable in circuit.variables:
        if variable.pieces:
            entries.append(entry := Entry(variable))
            if variable.cell is not cell:
                entry.parts.append(
                    ["Outside the scan:"] if variable.cell is None else _opening(circuit, variable.cell)
                )
                cell = variable.cell
            if (fold := circuit.grouping.folded.get(variable.gate)) and fold not in folds:
                entry.parts.append([f"Here {fold} are folded into one link:"])
                folds.append(fold)
            equations = definitions(variable)
            entry.parts += equations
            steps = cell.shown[:: cell.direction] if cell else []
            numbers.attach(circuit, entry, [(x, x.forms[-1]) for x in equations], steps, grad=False)
    return entries


def _opening(circuit: Circuit, cell: Cell) -> Words:
    order = "from the last to the first" if cell.reverse else "in turn"
    words = f" steps {order}, with the same weights every time"
    if cell.lengths is not None:
        words += " (each row runs for its own length; beyond it, its outputs and gradients are 0)"
    horizon: Words = [Ref(Symbol("T", ())), " = "] if circuit.notation.has_horizon else []
    return ["At each of the ", *horizon, f"{cell.steps:,}{words}:"]
