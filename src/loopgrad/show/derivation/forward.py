"""The "Given" and "Forward" sections of a derivation: the inputs, and each variable's formula and value."""

from loopgrad.show.circuit.gates import Cell
from loopgrad.show.circuit.variables import Circuit, Variable
from loopgrad.show.derivation import numbers
from loopgrad.show.derivation.entries import Entry, Equation, Words
from loopgrad.show.formulas.expressions import Opaque, Ref, Symbol
from loopgrad.show.language import message


def given(circuit: Circuit) -> list[Equation]:
    """An equation with the value of each input.

    One whose name was shortened has its full path as a remark.
    """
    equations = []
    for variable in circuit.variables:
        if not variable.pieces:
            equation = numbers.whole_array_equation(circuit, variable, None, grad=False)
            path = variable.gate.name if variable.gate.name != variable.name else ""
            equation.remark = ", ".join(filter(None, (path, equation.remark)))
            equations.append(equation)
    return equations


def definitions(variable: Variable, matrix: bool = False) -> list[Equation]:
    """The equations that define a variable, as the derivation, the table and the pictures print them.

    There is one for each piece: a concatenation has a piece for each joined array, and any other computed
    variable has one. With ``matrix``, an equation is written on whole arrays if it can do without indices.
    """
    equations = []
    for piece in variable.pieces:
        indices = piece.indices
        if isinstance(piece.expr, Opaque):  # it is written on whole arrays, so only a time index stays
            indices = indices[:1] if variable.cell else ()
        equation = Equation([Ref(variable, indices), piece.expr])
        if matrix:
            equation = equation.in_matrix_form() or equation
        equations.append(equation)
    return equations


def forward(circuit: Circuit) -> list[Entry]:
    """An entry for each computed variable, in order. A sentence marks where a scan or a fold begins."""
    entries = []
    cell = None
    mentioned_folds = set()
    for variable in circuit.variables:
        if not variable.pieces:
            continue
        entry = Entry(variable)
        if variable.cell is not cell:
            cell = variable.cell
            entry.parts += [Words("Outside the scan:")] if cell is None else _introduce_scan(circuit, cell)
        fold = circuit.grouping.folded.get(variable.gate)
        if fold and fold not in mentioned_folds:
            entry.parts.append(Words("Here {operations} are folded into one link:", operations=str(fold)))
            mentioned_folds.add(fold)
        equations = definitions(variable)
        entry.parts += equations
        steps = cell.shown[:: cell.direction] if cell else []
        workings = [numbers.Working(equation, equation.forms[-1]) for equation in equations]
        numbers.attach_numbers(circuit, entry, workings, steps, grad=False)
        entries.append(entry)
    return entries


def _introduce_scan(circuit: Circuit, cell: Cell) -> list[Words]:
    """The sentences that come before the formulas of a scan's step."""
    sentences = []
    if cell.lengths is not None:
        sentences.append(
            Words("Each row runs for its own length. Beyond it, its outputs and gradients are 0.")
        )
    if circuit.notation.has_horizon and cell.reverse:
        template = message(
            "At each of the {T} = {count} steps, last to first, with the same weights every time:"
        )
    elif circuit.notation.has_horizon:
        template = message("At each of the {T} = {count} steps in turn, with the same weights every time:")
    elif cell.reverse:
        template = message("At each of the {count} steps, last to first, with the same weights every time:")
    else:
        template = message("At each of the {count} steps in turn, with the same weights every time:")
    return [*sentences, Words(template, T=Ref(Symbol("T", ())), count=f"{cell.steps:,}")]
