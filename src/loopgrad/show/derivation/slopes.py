"""The lines that state local slopes."""

from loopgrad.show.circuit.variables import Circuit
from loopgrad.show.derivation.entries import Equation, Words, listed
from loopgrad.show.derivation.links import Link
from loopgrad.show.formulas.expressions import Apply, Multiply, Partial, Ref, Sum, powers_of, refs_in, walk


def slope_lines(circuit: Circuit, links: list[Link]) -> list[Words | Equation]:
    """The slopes of some links to one variable, after a sentence that says so."""
    if not (equations := slope_equations(circuit, links)):
        return [*remarks(links)]
    bottom = links[0].bottom
    users = listed([Ref(user) for user in dict.fromkeys(link.user for link in links)])
    words: Words = [
        f"The local slope{'s' * (len(equations) > 1)} of ",
        *users,
        " with respect to ",
        Ref(bottom.symbol, bottom.indices[: bottom.symbol.is_state]),
    ]
    return [[*words, f"{rule(links)}:"], *equations, *remarks(links)]


def slope_equations(circuit: Circuit, links: list[Link]) -> list[Equation]:
    return [
        Equation([link.partial]).also(link.plain, None if circuit.is_scalar else link.slope)
        for link in links
        if not isinstance(link.slope, Partial)
    ]


def remarks(links: list[Link]) -> list[Words]:
    found: list[Words] = []
    if any(map(_has_kink, links)):
        found.append(["(Values that tie for a maximum or minimum share its gradient equally.)"])
    if unwritten := [Ref(link.user) for link in links if isinstance(link.slope, Partial)]:
        users = listed(list(dict.fromkeys(unwritten)))
        found.append(["(The slope of ", *users, " is not written out; the numbers include it.)"])
    return found


def rule(links: list[Link]) -> str:
    return ", by the quotient rule" if any(map(_is_quotient, links)) else ""


def _is_quotient(link: Link) -> bool:
    """Whether the variable is both above and below the line in its user's formula."""
    for part in (part for piece in link.user.pieces for part in walk(piece.expr)):
        if isinstance(part, Multiply):
            powers = powers_of(part)[1].items()
            signs = {
                n > 0 for base, n in powers if any(ref.symbol is link.bottom.symbol for ref in refs_in(base))
            }
            if len(signs) == 2:
                return True
    return False


def _has_kink(link: Link) -> bool:
    parts = [part for piece in link.user.pieces for part in walk(piece.expr)]
    return any(
        isinstance(x, Apply | Sum) and x.ties and getattr(x, "function", "max") in ("max", "min")
        for x in parts
    )
