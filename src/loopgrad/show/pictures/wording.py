"""The formulas on a picture: what a box is called, and which slope an arrow stands for."""

from typing import Any

from loopgrad.graph.core import Node
from loopgrad.show.circuit import gates as kinds
from loopgrad.show.circuit.variables import Circuit, Variable
from loopgrad.show.derivation.forward import definitions
from loopgrad.show.derivation.links import Link, blocks, links_from
from loopgrad.show.formulas.expressions import Counter, Expr, Index, Partial, Ref, substitute
from loopgrad.show.formulas.printing import Printer
from loopgrad.show.formulas.styles import Style, unmarked

LINE, MOST_LINES = 44, 4  # of a formula in a box


class Wording:
    """Where a step ``t`` is given, formulas have its number in place of the letter."""

    def __init__(self, circuit: Circuit, style: Style, matrix: bool = False) -> None:
        self.circuit, self.style, self.matrix = circuit, style, matrix

    def write(self, expr: Expr) -> str:
        return Printer(self.circuit.notation, self.style, [expr])(expr)

    def variable(self, gate: Node) -> Variable | None:
        """The variable whose entries a gate holds."""
        if gate.op is kinds.PREVIOUS:
            gate = self.circuit.cell_of(gate).states[gate.params["state"]]
        elif gate not in self.circuit.of:
            gate = self.circuit.sources[gate][0][0]
        return self.circuit.of.get(gate) or (self.variable(gate) if gate.op in kinds.PORTS else None)

    def _ref(self, gate: Node, t: int | None) -> Ref | None:
        if (variable := self.variable(gate)) is None:
            return None
        if gate.op in (kinds.STACKED, kinds.CURRENT):
            return Ref(
                variable, (self._now(gate, t),) if self.circuit.cell(gate) and 0 in variable.times else ()
            )
        found = self.circuit.refer(gate, (), self._now(gate, t))
        return found if isinstance(found, Ref) else None

    def name(self, gate: Node, t: int | None) -> str:
        return self.write(ref) if (ref := self._ref(gate, t)) else "input"

    def gradient_name(self, gate: Node, t: int | None) -> str:
        if gate.op is kinds.PREVIOUS:
            return "to the step before"
        ref = self._ref(gate, t)
        if ref is None or gate.op in (kinds.FINAL, kinds.CURRENT):  # these hold only one use's part
            return "back"
        return self.write(Ref(ref.symbol, ref.indices, grad=True))

    def title(self, gate: Node, t: int | None) -> list[str]:
        name, variable = self.name(gate, t), self.circuit.of.get(gate)
        if variable is None or not variable.pieces or gate in self.circuit.grouping.folded:
            return [f"{name}, at every step" if gate.op is kinds.STACKED else name]
        lines: list[str] = []
        for equation in definitions(variable, self.matrix):
            side: Any = equation.forms[0]
            to = {} if t is None else {side.indices[0].terms[0][0]: Index((), t)}
            side, formula = (substitute(form, to) for form in equation.forms)
            printer = Printer(self.circuit.notation, self.style, [side, formula])
            lines.append(f"{printer(side)} =")
            for i, term in enumerate(printer.terms(formula)):
                if i and len(unmarked(lines[-1] + term)) > LINE:
                    lines.append(term)
                else:
                    lines[-1] += f" {term}"
        fits = len(lines) <= MOST_LINES and all(len(unmarked(line)) <= 1.5 * LINE for line in lines)
        return lines if fits else [name]

    def slope(self, source: Node, target: Node, t: int | None) -> tuple[str, str]:
        """The name of an arrow's slope, and its formula. Either is empty where it cannot be put shortly."""
        variable: Any = self.variable(source)
        user, now = self.circuit.of[target], self._now(target, t)
        found: list[Link] = []
        for at in blocks(variable):
            if source.op in (kinds.CURRENT, kinds.STACKED):
                found += links_from(user, Ref(variable, at))
            elif isinstance(
                bottom := self.circuit.refer(source, at[len(at) - len(source.shape) :], now), Ref
            ):
                found += links_from(user, bottom, now if user.cell else None)
        if len(found) != 1:
            return "", ""
        (link,) = found
        slope = link.plain if self.circuit.is_scalar else link.slope
        name, formula = map(
            Printer(self.circuit.notation, self.style, [link.partial, slope]), (link.partial, slope)
        )
        return name, "" if isinstance(slope, Partial) or len(unmarked(formula)) > LINE else formula

    def _now(self, gate: Node, t: int | None) -> Index:
        cell = self.circuit.cell(gate)
        return Index.of(Counter(cell.steps)) if cell and t is None else Index((), t or 0)
