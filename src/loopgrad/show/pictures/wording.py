"""A picture's formulas: the titles of boxes and the slopes on arrows, for ``circuits`` and ``neurons``.

A *gate* is a graph node with its value, and has a box in the picture. A *port* is a gate by which a value
enters or leaves a scan's step.
"""

import functools

from loopgrad import nn
from loopgrad.graph.core import Node
from loopgrad.show import settings
from loopgrad.show.circuit import gates as kinds
from loopgrad.show.circuit.gates import Cell
from loopgrad.show.circuit.variables import Circuit, Variable
from loopgrad.show.derivation.forward import definitions
from loopgrad.show.derivation.links import Link, gradient_blocks, links_from
from loopgrad.show.figures import BLANK
from loopgrad.show.formulas.expressions import Counter, Expr, Index, Partial, Ref, substitute
from loopgrad.show.formulas.printing import Printer
from loopgrad.show.formulas.styles import Style, unmarked
from loopgrad.show.language import translate
from loopgrad.show.worksheet import is_constant

LINE, MOST_LINES = 44, 4  # characters in a line of a box's formula, and lines


def cell_kind(circuit: Circuit, cell: Cell) -> str:
    """What the ``nn.Cell`` whose step a scan runs is called, such as "LSTM". Empty for any other step."""
    for scanned in circuit._wiring.run.scans:
        if scanned.node is cell.tap.scan:
            if scanned.cell is not None:
                return scanned.cell.__name__.removesuffix("Cell")
            step = scanned.request.step
            owner = getattr(step.func if isinstance(step, functools.partial) else step, "__self__", None)
            if isinstance(owner, nn.Cell):
                return type(owner).__name__.removesuffix("Cell")
    return ""


def cell_title(circuit: Circuit, cell: Cell, words: str) -> str:
    """The title of a cell's frame: ``words``, after the cell's kind if that is known."""
    kind = cell_kind(circuit, cell)
    return f"{kind}: {words}" if kind else words


class Wording:
    """Prints a circuit's formulas in one style.

    Given a step ``t``, they have its number in place of a letter.
    """

    def __init__(self, circuit: Circuit, style: Style, matrix: bool = False) -> None:
        self.circuit, self.style, self.matrix = circuit, style, matrix

    def write(self, expr: Expr) -> str:
        """Print one expression."""
        return Printer(self.circuit.notation, self.style, [expr])(expr)

    def variable(self, gate: Node) -> Variable | None:
        """The variable whose entries a gate holds.

        A port holds those of the state or the sequence behind it.
        """
        if gate.op is kinds.PREVIOUS:
            gate = self.circuit.cell_of(gate).states[gate.params["state"]]
        elif gate not in self.circuit.of:
            gate = self.circuit.sources[gate].stops[0]
        return self.circuit.of.get(gate) or (self.variable(gate) if gate.op in kinds.PORTS else None)

    def _ref(self, gate: Node, t: int | None) -> Ref | None:
        """A gate as a whole array, with at most a time index, such as ``h[t-1]``.

        None if it has no variable.
        """
        variable = self.variable(gate)
        if variable is None:
            return None
        if gate.op in (kinds.STACKED, kinds.CURRENT):
            has_time_index = self.circuit.cell(gate) and 0 in variable.times
            return Ref(variable, (self._now(gate, t),) if has_time_index else ())
        found = self.circuit.refer(gate, (), self._now(gate, t))
        return found if isinstance(found, Ref) else None

    def name(self, gate: Node, t: int | None) -> str:
        """The name of a gate's value."""
        return self.write(ref) if (ref := self._ref(gate, t)) else translate("input")

    def gradient_name(self, gate: Node, t: int | None) -> str:
        """The label of the gradient in a gate's box.

        A port has only part of a gradient, and is labelled in words.
        """
        if gate.op is kinds.PREVIOUS:
            return translate("to the step before")
        ref = self._ref(gate, t)
        if ref is None or gate.op in (kinds.FINAL, kinds.CURRENT):
            return translate("back")
        return self.write(Ref(ref.symbol, ref.indices, grad=True))

    def title(self, gate: Node, t: int | None) -> list[str]:
        """The lines at the top of a gate's box: its definition if that is short enough, or else its name."""
        name, variable = self.name(gate, t), self.circuit.of.get(gate)
        if variable is None or not variable.pieces or gate in self.circuit.grouping.folded:
            return [translate("{name}, at every step", name=name) if gate.op is kinds.STACKED else name]
        lines: list[str] = []
        for equation in definitions(variable, self.matrix):
            to = {} if t is None else {equation.side.indices[0].counter: Index((), t)}
            side, formula = (substitute(form, to) for form in equation.forms)
            printer = Printer(self.circuit.notation, self.style, [side, formula])
            first, *terms = printer.terms(formula)
            lines.append(f"{printer(side)} = {first}")
            for term in terms:
                if len(unmarked(lines[-1] + term)) > LINE:
                    lines.append(term)
                else:
                    lines[-1] += f" {term}"
        fits = len(lines) <= MOST_LINES and all(len(unmarked(line)) <= 1.5 * LINE for line in lines)
        return lines if fits else [name]

    def slope(self, source: Node, target: Node, t: int | None) -> tuple[str, str]:
        """The symbol and the formula for an arrow's slope. Either is empty where it cannot be put briefly."""
        links = self._links(source, target, t)
        if len(links) != 1:
            return "", ""
        (link,) = links
        slope = link.plain if self.circuit.is_scalar else link.slope
        printer = Printer(self.circuit.notation, self.style, [link.partial, slope])
        name, formula = printer(link.partial), printer(slope)
        if isinstance(slope, Partial) or len(unmarked(formula)) > LINE:
            return name, ""
        if settings.current().worksheet and is_constant(slope):
            return name, BLANK
        return name, formula

    def _links(self, source: Node, target: Node, t: int | None) -> list[Link]:
        """The links of the chain rule that the arrow from ``source`` to ``target`` stands for."""
        variable = self.variable(source)
        assert variable is not None
        user, now = self.circuit.of[target], self._now(target, t)
        links: list[Link] = []
        for at in gradient_blocks(variable):
            if source.op in (kinds.CURRENT, kinds.STACKED):
                links += links_from(user, Ref(variable, at))
                continue
            without_time = at[len(at) - len(source.shape) :]
            bottom = self.circuit.refer(source, without_time, now)
            if isinstance(bottom, Ref):
                links += links_from(user, bottom, now if user.cell else None)
        return links

    def _now(self, gate: Node, t: int | None) -> Index:
        """The time index for a gate's formula: the step ``t``, or a new counter for any step."""
        cell = self.circuit.cell(gate)
        return Index.of(Counter(cell.steps)) if cell and t is None else Index((), t or 0)
