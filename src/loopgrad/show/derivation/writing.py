"""``Derivation``: all sections of a circuit's derivation, with the line breaking that its renderers share.

``Derivation.text`` renders it as plain text. ``show.latex`` and ``show.page`` call ``sentence`` and ``rows``.
"""

from collections.abc import Callable, Collection, Iterator
from functools import cached_property
from typing import NamedTuple

from loopgrad.show.circuit.variables import Circuit
from loopgrad.show.derivation import forward
from loopgrad.show.derivation.backward import backward
from loopgrad.show.derivation.conventions import conventions
from loopgrad.show.derivation.entries import Entry, Equation, Part, Words
from loopgrad.show.formulas.expressions import ArrayValue, Expr
from loopgrad.show.formulas.printing import Printer
from loopgrad.show.formulas.styles import LATEX, PLAIN, Style
from loopgrad.show.language import columns, message, translate, wrap

MOST_STEPS_IN_PRINT = 4  # with more, a printed derivation has the numbers of one step only
_LEFT_SIDE_WIDTH = 16  # characters that plain text reserves for the indent and an equation's left side
_TYPESET_WIDTH = 0.62  # of a typeset character, on average, as a share of its width in plain text


class Rows(NamedTuple):
    """A printed equation, broken into rows."""

    left: str
    right: list[str]
    remark: str


class Derivation:
    """The inputs, the forward pass and the backward pass of a circuit; with ``matrix``, in matrix form."""

    def __init__(self, circuit: Circuit, matrix: bool = False) -> None:
        self.circuit, self.matrix = circuit, matrix
        self.given = forward.given(circuit)
        self.forward = forward.forward(circuit)
        self.backward = backward(circuit)
        if matrix:
            self.forward = [entry.in_matrix_form() for entry in self.forward]
            self.backward = [entry.in_matrix_form() for entry in self.backward]

    def sections(self) -> Iterator[tuple[str, list[Part]]]:
        """Yield each section's English title and its parts, for outputs that cannot switch between steps."""
        yield message("Given"), [*self.given]
        yield message("Forward"), self._printed_parts(self.forward)
        yield message("Backward"), [*self.conventions, *self._printed_parts(self.backward)]

    @cached_property
    def conventions(self) -> list[Words]:
        """The sentences that explain the notation, as far as this derivation uses it."""
        return conventions(self.circuit, self.forward + self.backward, self.matrix)

    def _printed_parts(self, entries: list[Entry]) -> list[Part]:
        """The parts of the entries, with their numbers at every step, or at one step of a long scan."""
        parts: list[Part] = []
        for entry in entries:
            parts += entry.parts
            cell = entry.variable.cell
            is_long = cell is not None and cell.steps > MOST_STEPS_IN_PRINT
            for t, equations in entry.numbers_at.items():
                if not is_long or t == entry.variable.own_cell.typical:
                    parts += equations
        return parts

    def sentence(
        self, words: Words, style: Style, text: Callable[[str], str], math: Callable[[str], str]
    ) -> str:
        """Print a sentence. ``text`` escapes its words, and ``math`` wraps its printed formulas."""
        pieces = list(words.pieces(lambda x: Printer(self.circuit.notation, PLAIN, [x])(x)))
        printer = Printer(self.circuit.notation, style, [x for x in pieces if isinstance(x, Expr)])
        return "".join(math(printer(x)) if isinstance(x, Expr) else text(x) for x in pieces)

    def rows(self, equation: Equation, style: Style, width: float) -> Rows:
        """Print an equation, breaking its right side into rows of about ``width`` characters.

        A form starts a new row if it does not fit on the current one, and a long sum breaks between its
        terms.
        """
        printer = Printer(self.circuit.notation, style, equation.forms)
        plain_printer = Printer(self.circuit.notation, PLAIN, equation.forms)  # markup takes no room
        rows: list[str] = []
        room = 0.0
        for form in equation.forms[1:]:
            lengths = [_printed_length(text, style) + len("= ") for text in plain_printer.terms(form)]
            if sum(lengths) > room or (isinstance(form, ArrayValue) and form.value.size > 1):
                rows.append("")
                room = width
            for i, (term, length) in enumerate(zip(printer.terms(form), lengths)):
                if i > 0 and length > room:
                    rows.append(r"\quad{}" if style is LATEX else "  ")
                    room = width
                rows[-1] += f" {term}" if i > 0 else f" = {term}"
                room -= length
        remark = "; ".join(filter(None, [equation.remark, *printer.ranges(equation.forms)]))
        return Rows(printer(equation.forms[0]), rows or [""], remark)

    def text(self, sections: Collection[str], width: int = 100) -> str:
        """The sections with these titles, as plain text of about ``width`` columns."""
        lines = []
        for title, parts in self.sections():
            if title not in sections:
                continue
            lines += ["", translate(title)]
            for part in parts:
                if isinstance(part, Equation):
                    left, rows, remark = self.rows(part, PLAIN, width - _LEFT_SIDE_WIDTH)
                    if remark:
                        rows[-1] += f"   ({remark})"
                    lines.append(f"    {left}{rows[0]}")
                    lines += [f"    {' ' * columns(left)}{row}" for row in rows[1:]]
                else:
                    sentence = self.sentence(part, PLAIN, str, str)
                    lines += wrap(sentence, width, indent="  ", later_indent="  ")
        return "\n".join(lines[1:])


def _printed_length(plain: str, style: Style) -> float:
    """Estimate a formula's width from its plain text. Typesetting shrinks indices and stacks fractions.

    ``Derivation.rows`` breaks lines by this, since the length of LaTeX source says little about its width.
    """
    if style is PLAIN:
        return len(plain)
    digits = sum(c.isdigit() or c == "." for c in plain)
    return digits + _TYPESET_WIDTH * (len(plain) - digits)
