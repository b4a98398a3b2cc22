"""Rendering a ``Circuit`` as a table of formulas, values and gradients, for ``print(work)``."""

import io
from collections.abc import Sequence

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

from loopgrad.graph.types import Array
from loopgrad.show.circuit.gates import Cell
from loopgrad.show.circuit.variables import Circuit, Variable
from loopgrad.show.derivation.forward import definitions
from loopgrad.show.figures import answer, entry_grid
from loopgrad.show.formulas.expressions import Expr, Ref
from loopgrad.show.formulas.printing import Printer
from loopgrad.show.formulas.styles import PLAIN
from loopgrad.show.language import translate

MOST_STEPS = 4  # of a cell; with more, the table has the first and the last
MOST_ACROSS = 4  # entries of a vector that are printed in a row; a longer one becomes a column


def table(circuit: Circuit, width: int) -> str:
    """The table in at most ``width`` columns of text, with a row for each variable, and any notes."""
    rows = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    rows.add_column(translate("variable"), overflow="fold", max_width=46)
    output = _equation_text(circuit, [Ref(circuit.output)])
    headings = [translate("step")] if circuit.cells else []
    headings += [translate("value"), translate("d{output}/d(variable)", output=output)]
    for heading in headings:
        rows.add_column(heading, justify="right", overflow="fold")
    for variable in circuit.variables:
        steps, values, grads = zip(*[_cells(circuit, variable, t) for t in _steps_shown(variable.cell)])
        columns = [steps, values, grads] if circuit.cells else [values, grads]
        rows.add_row(_title(circuit, variable), *map("\n".join, columns))
    text = io.StringIO()
    console = Console(
        file=text, width=width, markup=False, emoji=False, force_jupyter=False, color_system=None
    )
    console.print(rows)
    return "\n".join([*map(str.rstrip, text.getvalue().splitlines()), *circuit.notes])


def _equation_text(circuit: Circuit, forms: list[Expr]) -> str:
    printer = Printer(circuit.notation, PLAIN, forms)
    return " = ".join(map(printer, forms))


def _title(circuit: Circuit, variable: Variable) -> str:
    """A computed variable's definition, or an input's name, with its full path if the name was shortened."""
    if variable.pieces:
        return "\n".join(_equation_text(circuit, equation.forms) for equation in definitions(variable))
    name = _equation_text(circuit, [Ref(variable)])
    return name if variable.gate.name in (None, variable.name) else f"{name} ({variable.gate.name})"


def _steps_shown(cell: Cell | None) -> Sequence[int | None]:
    """The time steps that the table has for a variable of ``cell``. Outside a cell there is just None."""
    if cell is None:
        return [None]
    return range(cell.steps) if cell.steps <= MOST_STEPS else [0, cell.steps - 1]


def _cells(circuit: Circuit, variable: Variable, t: int | None) -> tuple[str, str, str]:
    """The texts for the step, the value and the gradient at step ``t``, all with the same number of lines."""
    numbers = circuit.value(variable.gate, t)
    value = _aligned(answer(numbers) if variable.pieces else numbers)
    blank_lines = "\n" * value.count("\n")
    grad = _aligned(answer(circuit.grad(variable.gate, t))) if variable.has_gradient else blank_lines
    step = "" if t is None else f"{t + 1:,}"
    return step + blank_lines, value, grad


def _aligned(array: Array) -> str:
    """The entries of an array in right-aligned columns."""
    rows = entry_grid(np.asarray(array))
    if len(rows[0]) > MOST_ACROSS and len(rows) == 1:
        rows = [[entry] for entry in rows[0]]
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join("  ".join(entry.rjust(n) for entry, n in zip(row, widths)) for row in rows)
