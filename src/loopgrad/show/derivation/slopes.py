"""The sentences and equations that state local slopes, for ``backward`` and ``recursion``.

A *link* is the local slope ∂top/∂bottom of one variable, the *user*, with respect to one in its formula.
"""

from collections.abc import Iterator

from loopgrad.show.circuit.variables import Circuit, Variable
from loopgrad.show.derivation.entries import Equation, Part, Words
from loopgrad.show.derivation.links import Link
from loopgrad.show.formulas.expressions import (
    Apply,
    Expr,
    Multiply,
    Partial,
    Ref,
    Sum,
    Symbol,
    powers_of,
    refs_in,
    walk,
)
from loopgrad.show.language import message


def slope_lines(circuit: Circuit, links: list[Link]) -> list[Part]:
    """An introducing sentence, the equations and the remarks for some links to one variable."""
    equations = slope_equations(circuit, links)
    if not equations:
        return [*slope_remarks(links)]
    bottom = links[0].bottom
    time_index = bottom.indices[:1] if bottom.symbol.is_state else ()
    is_quotient = needs_quotient_rule(links)
    if len(equations) > 1 and is_quotient:
        template = message("The local slopes of {users} with respect to {variable}, by the quotient rule:")
    elif len(equations) > 1:
        template = message("The local slopes of {users} with respect to {variable}:")
    elif is_quotient:
        template = message("The local slope of {users} with respect to {variable}, by the quotient rule:")
    else:
        template = message("The local slope of {users} with respect to {variable}:")
    sentence = Words(template, users=user_names(links), variable=Ref(bottom.symbol, time_index))
    return [sentence, *equations, *slope_remarks(links)]


def slope_equations(circuit: Circuit, links: list[Link]) -> list[Equation]:
    """An equation ``∂top/∂bottom = slope`` for each link whose slope has a formula."""
    return [
        Equation([link.partial]).also(link.plain, None if circuit.is_scalar else link.slope)
        for link in links
        if not isinstance(link.slope, Partial)
    ]


def slope_remarks(links: list[Link]) -> list[Words]:
    """Sentences that warn of ties in a maximum or minimum, and of slopes that have no formula."""
    found: list[Words] = []
    if any(map(_has_tied_extremum, links)):
        found.append(Words("(Values that tie for a maximum or minimum share its gradient equally.)"))
    if unwritten := user_names([link for link in links if isinstance(link.slope, Partial)]):
        found.append(
            Words("(The slope of {users} is not written out; the numbers include it.)", users=unwritten)
        )
    return found


def user_names(links: list[Link]) -> list[Expr]:
    """The users of the links, once each, for a sentence."""
    return [Ref(user) for user in dict.fromkeys(link.user for link in links)]


def needs_quotient_rule(links: list[Link]) -> bool:
    """Whether the slope of any of the links comes from the quotient rule."""
    return any(map(_is_quotient, links))


def _is_quotient(link: Link) -> bool:
    """Whether the link's bottom is in both the numerator and the denominator of a fraction in its user.

    The derivation then tells the reader that the slope comes from the quotient rule.
    """
    for part in _formula_parts(link.user):
        if isinstance(part, Multiply):
            _, powers = powers_of(part)
            exponents = [n for base, n in powers.items() if _mentions(base, link.bottom.symbol)]
            if exponents and min(exponents) < 0 < max(exponents):
                return True
    return False


def _mentions(expr: Expr, symbol: Symbol) -> bool:
    return any(ref.symbol is symbol for ref in refs_in(expr))


def _formula_parts(variable: Variable) -> Iterator[Expr]:
    """Yield every subexpression of the variable's definition."""
    for piece in variable.pieces:
        yield from walk(piece.expr)


def _has_tied_extremum(link: Link) -> bool:
    """Whether the formula of the link's user has a maximum or minimum in which values tied."""
    for part in _formula_parts(link.user):
        match part:
            case Sum(ties=True) | Apply("max" | "min", ties=True):
                return True
    return False
