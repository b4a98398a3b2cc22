"""What a derivation is made of."""

from dataclasses import dataclass, field, replace

from loopgrad.show.circuit.variables import Variable
from loopgrad.show.formulas.expressions import Expr, Partial, Ref
from loopgrad.show.formulas.matrices import as_matrices

Words = list[str | Expr]
"""A sentence, with formulas in it."""


@dataclass
class Equation:
    """Forms that are all equal, with a ``remark`` in words after the last."""

    forms: list[Expr]
    remark: str = ""
    for_matrices: Expr | None = None
    """What stands in for the forms after the first, where local slopes are not written."""

    def also(self, *forms: Expr | None) -> "Equation":
        """Add the forms that say something new."""
        for form in forms:
            if form is not None and form not in self.forms:
                self.forms.append(form)
        return self

    def in_matrix_form(self) -> "Equation | None":
        side, *forms = self.forms
        if not isinstance(side, Ref) or (found := as_matrices(side, forms)) == self.forms:
            return self
        found = as_matrices(side, [self.for_matrices]) if self.for_matrices else found
        return Equation(found, self.remark) if found else None


@dataclass
class Entry:
    """One step of the forward or the backward pass: a variable's value, or its gradient."""

    variable: Variable
    parts: list[Words | Equation] = field(default_factory=list)
    moments: dict[int, list[Equation]] = field(default_factory=dict)
    """In a cell, the numbers at each step that is shown, in the order in which they are found."""

    def in_matrix_form(self) -> "Entry":
        """Where all its equations allow it, the local slopes go too, with the words that lead to them."""
        parts = [(x.in_matrix_form() if isinstance(x, Equation) else x) for x in self.parts]
        if None in parts or parts == self.parts:
            return replace(self, parts=[new or old for new, old in zip(parts, self.parts)])
        local = [isinstance(x, Equation) and isinstance(x.forms[0], Partial) for x in parts]
        after = [*local[1:], False]
        kept = [x for x, a, b in zip(parts, local, after) if x and not a and not (b and isinstance(x, list))]
        return replace(self, parts=kept)


def listed(items: list[Expr]) -> Words:
    """a, b and c."""
    words: Words = []
    for i, item in enumerate(items):
        words += [" and " if i == len(items) - 1 else ", "] * (i > 0) + [item]
    return words
