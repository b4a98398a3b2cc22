"""The parts of a derivation before they are printed: sentences, equations, and an entry for each variable."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from loopgrad.show import language
from loopgrad.show.circuit.variables import Variable
from loopgrad.show.formulas.expressions import Expr, Partial, Ref, as_ref
from loopgrad.show.formulas.matrices import as_matrices


class Words:
    """A whole sentence: one template with named fields, so that a translation can put them in its own order.

    A field holds a formula, a list of formulas, which is printed as "a, b and c", or text such as a count.
    """

    def __init__(self, template: str, **fields: Expr | list[Expr] | str) -> None:
        self.template, self.fields = template, fields

    def pieces(self, plain: Callable[[Expr], str]) -> Iterator[str | Expr]:
        """Yield the sentence's text in the current language, and its formulas, in reading order.

        ``plain`` prints a formula as plain text, for a language whose next word depends on how that ends.
        """

        def ending(value: Expr | list[Expr] | str) -> str:
            last = value[-1] if isinstance(value, list) else value
            return last if isinstance(last, str) else plain(last)

        for piece in language.pieces(self.template, self.fields, ending):
            yield from _listed(piece, plain) if isinstance(piece, list) else [piece]


def _listed(items: list[Expr], plain: Callable[[Expr], str]) -> Iterator[str | Expr]:
    """Yield the pieces of "a, b and c"."""
    for item in items[:-2]:
        yield from (item, ", ")
    if len(items) > 1:
        yield from Words("{first} and {second}", first=items[-2], second=items[-1]).pieces(plain)
    else:
        yield from items


@dataclass
class Equation:
    """A chain of equal expressions, ``forms[0] = forms[1] = ...``."""

    forms: list[Expr]
    remark: str = ""
    """Words that are printed in brackets after the last form."""
    for_matrices: Expr | None = None
    """A right side to use in matrix form in place of all the others, which refer to local slopes."""

    @property
    def side(self) -> Ref:
        """The left side of an equation that gives an entry of a variable or of its gradient."""
        return as_ref(self.forms[0])

    def also(self, *forms: Expr | None) -> "Equation":
        """Append the forms that are neither None nor already there, and return this equation.

        Callers can thus offer every stage of a calculation, and a stage that changes nothing is not printed
        twice.
        """
        for form in forms:
            if form is not None and form not in self.forms:
                self.forms.append(form)
        return self

    def in_matrix_form(self) -> "Equation | None":
        """The equation on whole arrays; itself if it has no indices to remove; None if it needs them."""
        side, *forms = self.forms
        if not isinstance(side, Ref):
            return self
        converted = as_matrices(side, forms)
        if converted == self.forms:
            return self
        if self.for_matrices:
            converted = as_matrices(side, [self.for_matrices])
        return Equation(converted, self.remark) if converted else None


Part = Words | Equation


@dataclass
class Entry:
    """What a derivation says about one variable's value, or about its gradient."""

    variable: Variable
    parts: list[Part] = field(default_factory=list)
    numbers_at: dict[int, list[Equation]] = field(default_factory=dict)
    """For a variable in a scan, its numbers at each time step that is shown, in the order of computation."""

    def in_matrix_form(self) -> "Entry":
        """The entry with its equations in matrix form where they have one.

        If they all have one, the local slopes are dropped, together with the sentences that introduce them.
        """
        converted = [part.in_matrix_form() if isinstance(part, Equation) else part for part in self.parts]
        parts = [new or old for new, old in zip(converted, self.parts)]
        if None in converted or parts == self.parts:
            return replace(self, parts=parts)
        kept = []
        for part, following in itertools.zip_longest(parts, parts[1:]):
            introduces_slope = not isinstance(part, Equation) and _is_local_slope(following)
            if not _is_local_slope(part) and not introduces_slope:
                kept.append(part)
        return replace(self, parts=kept)


def _is_local_slope(part: Part | None) -> bool:
    """Whether a part is an equation ``∂y/∂x = ...``, which an entry in matrix form leaves out."""
    return isinstance(part, Equation) and isinstance(part.forms[0], Partial)
