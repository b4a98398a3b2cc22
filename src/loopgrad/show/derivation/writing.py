"""A whole derivation, and its lines as plain text and as LaTeX formulas."""

import textwrap
from collections.abc import Callable, Collection, Iterator
from functools import cached_property

from loopgrad.show.circuit.variables import Circuit
from loopgrad.show.derivation import forward
from loopgrad.show.derivation.backward import backward
from loopgrad.show.derivation.entries import Entry, Equation, Words
from loopgrad.show.formulas.expressions import Apply, Array, Delta, Expr, Ref, walk
from loopgrad.show.formulas.printing import Printer
from loopgrad.show.formulas.styles import LATEX, PLAIN, RELATIONS, Style

MOST_STEPS_IN_PRINT = 4  # with more, a printed derivation has the numbers of one step only
Part = Words | Equation


class Derivation:
    """With ``matrix``, formulas are on whole arrays where they allow it."""

    def __init__(self, circuit: Circuit, matrix: bool = False) -> None:
        self.circuit, self.matrix = circuit, matrix
        self.given = forward.given(circuit)
        self.forward = forward.forward(circuit)
        self.backward = backward(circuit)
        if matrix:
            self.forward = [entry.in_matrix_form() for entry in self.forward]
            self.backward = [entry.in_matrix_form() for entry in self.backward]

    def sections(self) -> Iterator[tuple[str, list[Part]]]:
        """The derivation for print, under its headings."""
        yield "Given", [*self.given]
        for title, entries in (("Forward", self.forward), ("Backward", self.backward)):
            parts = [part for entry in entries for part in (*entry.parts, *self._printed_moments(entry))]
            yield title, [*self.conventions * (title == "Backward"), *parts]

    @cached_property
    def conventions(self) -> list[Words]:
        equations = [
            x for entry in self.forward + self.backward for x in entry.parts if isinstance(x, Equation)
        ]
        parts = [part for equation in equations for form in equation.forms for part in walk(form)]
        words = "A slope written with ∂ is local: it holds the other variables of its formula fixed."
        if any(isinstance(x, Delta) or (isinstance(x, Apply) and x.function in RELATIONS) for x in parts):
            words += " The indicator 1(…) is 1 where its condition holds and 0 elsewhere"
            has_delta = not self.circuit.notation.states and any(
                isinstance(x, Delta) and x.is_kronecker for x in parts
            )
            words += "; Kronecker's δ is the same for two equal indices." if has_delta else "."
        if not self.circuit.is_scalar:
            words += (
                " Steps count from 1, and other indices from 0."
                if self.circuit.cells
                else " Indices count from 0."
            )
        if self.matrix and any(isinstance(x, Ref) and len(x.indices) < len(x.symbol.shape) for x in parts):
            words += " Vectors are rows. Functions, powers, fractions and ⊙ act entry by entry."
        return [[words]]

    def _printed_moments(self, entry: Entry) -> list[Equation]:
        cell = entry.variable.cell
        if cell is not None and cell.steps > MOST_STEPS_IN_PRINT:
            return entry.moments[cell.typical]
        return [equation for equations in entry.moments.values() for equation in equations]

    def sentence(
        self, words: Words, style: Style, text: Callable[[str], str], math: Callable[[str], str]
    ) -> str:
        printer = Printer(self.circuit.notation, style, [word for word in words if isinstance(word, Expr)])
        return "".join(math(printer(word)) if isinstance(word, Expr) else text(word) for word in words)

    def rows(self, equation: Equation, style: Style, width: float) -> tuple[str, list[str], str]:
        """The left side, the rest broken into rows of about ``width`` characters, and a remark."""
        printer = Printer(self.circuit.notation, style, equation.forms)
        ruler = Printer(self.circuit.notation, PLAIN, equation.forms)
        rows: list[str] = []
        room = 0.0
        for form in equation.forms[1:]:
            lengths = [_length(text, style) + 2 for text in ruler.terms(form)]
            if sum(lengths) > room or (isinstance(form, Array) and form.value.size > 1):
                rows.append("")
                room = width
            for i, (term, length) in enumerate(zip(printer.terms(form), lengths)):
                if i and length > room:
                    rows.append(r"\quad{}" if style is LATEX else "  ")
                    room = width
                rows[-1] += f" {term}" if i else f" = {term}"
                room -= length
        remark = "; ".join(filter(None, [equation.remark, *printer.ranges(equation.forms)]))
        return printer(equation.forms[0]), rows or [""], remark

    def text(self, sections: Collection[str], width: int = 100) -> str:
        lines = []
        for title, parts in (section for section in self.sections() if section[0] in sections):
            lines += ["", title]
            for part in parts:
                if isinstance(part, Equation):
                    left, rows, remark = self.rows(part, PLAIN, width - 16)
                    rows[-1] += f"   ({remark})" if remark else ""
                    lines += [f"    {left if i == 0 else ' ' * len(left)}{row}" for i, row in enumerate(rows)]
                else:
                    sentence = self.sentence(part, PLAIN, str, str)
                    lines += textwrap.wrap(sentence, width, initial_indent="  ", subsequent_indent="  ")
        return "\n".join(lines[1:])


def _length(plain: str, style: Style) -> float:
    """Typeset, indices shrink and fractions stack."""
    digits = sum(c.isdigit() or c == "." for c in plain)
    return len(plain) if style is PLAIN else digits + 0.62 * (len(plain) - digits)
