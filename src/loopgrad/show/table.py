"""Values and gradients as a table for terminals."""

import io
from typing import Any

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

from loopgrad.show.circuit.gates import Cell
from loopgrad.show.circuit.variables import Circuit, Variable
from loopgrad.show.derivation.forward import definitions
from loopgrad.show.figures import grid
from loopgrad.show.formulas.expressions import Expr, Ref
from loopgrad.show.formulas.printing import Printer
from loopgrad.show.formulas.styles import PLAIN

MOST_STEPS = 4  # of a cell; with more, the table has the first and the last


def table(circuit: Circuit, width: int) -> str:
    def write(*exprs: Expr) -> str:
        return " = ".join(map(Printer(circuit.notation, PLAIN, exprs), exprs))

    rows = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    rows.add_column("variable", overflow="fold", max_width=46)
    for heading in ["step"] * bool(circuit.cells) + ["value", f"d{write(Ref(circuit.output))}/d(variable)"]:
        rows.add_column(heading, justify="right", overflow="fold")
    for variable in circuit.variables:
        title = "\n".join(write(*equation.forms) for equation in definitions(variable)) or write(
            Ref(variable)
        )
        if not variable.pieces and variable.gate.name not in (None, variable.name):
            title += f" ({variable.gate.name})"
        steps, values, grads = zip(*[_numbers(circuit, variable, t) for t in _steps(variable.cell)])
        rows.add_row(title, *map("\n".join, [steps] * bool(circuit.cells) + [values, grads]))
    console = Console(
        file=(text := io.StringIO()),
        width=width,
        markup=False,
        emoji=False,
        force_jupyter=False,
        color_system=None,
    )
    console.print(rows)
    return "\n".join([*map(str.rstrip, text.getvalue().splitlines()), *circuit.notes])


def _steps(cell: Cell | None) -> list[Any]:
    return (
        [None]
        if cell is None
        else list(range(cell.steps))
        if cell.steps <= MOST_STEPS
        else [0, cell.steps - 1]
    )


def _numbers(circuit: Circuit, variable: Variable, t: int | None) -> tuple[str, str, str]:
    value = _aligned(circuit.value(variable.gate, t))
    grad = _aligned(circuit.grad(variable.gate, t)) if variable.has_gradient else "\n" * value.count("\n")
    return ("" if t is None else f"{t + 1:,}") + "\n" * value.count("\n"), value, grad


def _aligned(array: Any) -> str:
    rows = grid(np.asarray(array))
    if len(rows[0]) > 4 and len(rows) == 1:
        rows = [[entry] for entry in rows[0]]
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join("  ".join(entry.rjust(n) for entry, n in zip(row, widths)) for row in rows)
