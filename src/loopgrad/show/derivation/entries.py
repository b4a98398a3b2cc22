"""What a derivation is made of."""

from dataclasses import dataclass, field

from loopgrad.show.circuit.variables import Variable
from loopgrad.show.formulas.expressions import Expr

Words = list[str | Expr]
"""A sentence, with formulas in it."""


@dataclass
class Equation:
    """Forms that are all equal, with a ``remark`` in words after the last."""

    forms: list[Expr]
    remark: str = ""

    def also(self, *forms: Expr | None) -> "Equation":
        """Add the forms that say something new."""
        for form in forms:
            if form is not None and form not in self.forms:
                self.forms.append(form)
        return self


@dataclass
class Entry:
    """One step of the forward or the backward pass: a variable's value, or its gradient."""

    variable: Variable
    parts: list[Words | Equation] = field(default_factory=list)
    moments: dict[int, list[Equation]] = field(default_factory=dict)
    """In a cell, the numbers at each step that is shown, in the order in which they are found."""


def listed(items: list[Expr]) -> Words:
    """a, b and c."""
    words: Words = []
    for i, item in enumerate(items):
        words += [" and " if i == len(items) - 1 else ", "] * (i > 0) + [item]
    return words
