"""The backward pass written out: for each variable, from the output back, its links and their chain rule."""

from typing import Any

from loopgrad.show.circuit import gates as kinds
from loopgrad.show.circuit.variables import Circuit, Variable
from loopgrad.show.derivation import numbers
from loopgrad.show.derivation.entries import Entry, Equation, Words, listed
from loopgrad.show.derivation.links import Link, blocks, covers, is_timed, links_to, next_step_links
from loopgrad.show.derivation.recursion import recursion
from loopgrad.show.derivation.slopes import remarks, rule, slope_equations, slope_lines
from loopgrad.show.formulas.expressions import (
    ONE,
    Add,
    Expr,
    Opaque,
    Partial,
    Ref,
    Symbol,
    chain,
    joined,
    powers_of,
    refs_in,
    size,
    walk,
)
from loopgrad.show.formulas.simplify import Piece, simplify, tidy

MOST_PATHS, MOST_LINKS = 3, 6  # of a gradient that is written as whole paths from the output
LONGEST_CLOSED = 14  # a gradient's formula that later lines may put in its place


def backward(circuit: Circuit) -> list[Entry]:
    return _Backward(circuit).entries


class _Backward:
    def __init__(self, circuit: Circuit) -> None:
        self.circuit = circuit
        self.closed: dict[Variable, Piece] = {}
        """Gradients in terms of values and of the states' gradients alone."""
        self.paths: dict[Variable, list[list[Link]]] = {circuit.output: [[]]}
        self.products: dict[Symbol, Piece] = {
            variable: variable.pieces[0] for variable in circuit.variables if _is_product(variable)
        }
        output = Ref(circuit.output, grad=True)
        self.entries = [
            Entry(circuit.output, [["The backward pass starts at the output:"], Equation([output, ONE])])
        ]
        wanted = [x for x in circuit.variables if x.has_gradient and x is not circuit.output]
        for variable in [x for x in wanted[::-1] if x.pieces] + [x for x in wanted if not x.pieces]:
            self.entries.append(entry := Entry(variable))
            if variable.is_state:
                recursion(circuit, entry, self._upstream)
            else:
                self._gradient(entry)

    def _upstream(self, link: Link, closed: bool = False) -> Expr:
        if link.user is self.circuit.output:
            return ONE
        return (
            self.closed[link.user].at(link.top.indices)
            if closed and link.user in self.closed
            else link.upstream
        )

    def _gradient(self, entry: Entry) -> None:
        variable, found = entry.variable, blocks(entry.variable)
        sides = [Ref(variable, at) for at in found]
        links = [self._links(side) for side in sides]
        every = [link for some in links for link in some]
        write = self._by_paths if self.circuit.is_scalar else self._by_users
        working = [write(side, some) for side, some in zip(sides, links)]
        words = self._words(variable, links)
        if all(link.user is self.circuit.output for link in every):
            entry.parts += [words, *remarks(every)]
        elif self.circuit.is_scalar:
            entry.parts += [words, *slope_equations(self.circuit, every), *remarks(every)]
        else:
            entry.parts += [*slope_lines(self.circuit, every), words]
        entry.parts += [equation for equation, _ in working]
        if not covers(variable, found):
            entry.parts.append(["The other entries of ", Ref(variable), " are not used, and get 0."])
        cell = variable.cell
        steps = cell.shown[:: -cell.direction] if cell else []
        numbers.attach(self.circuit, entry, working, steps, grad=True)

    def _links(self, side: Ref) -> list[Link]:
        first = side.symbol.stands_for
        links = next_step_links(Ref(first.symbol, first.indices + side.indices)) if first else links_to(side)
        return [link for link in links if link.user.has_gradient]

    def _by_paths(self, side: Ref, links: list[Link]) -> tuple[Equation, Expr]:
        """A circuit of numbers: the product of the slopes along each path, where paths are few and short."""
        variable: Any = side.symbol
        if any(link.user not in self.paths for link in links):
            return self._by_users(side, links)
        paths = [[*path, link] for link in links for path in self.paths[link.user]]
        if len(paths) > MOST_PATHS or sum(map(len, paths)) > MOST_LINKS:
            return self._by_users(side, links)
        self.paths[variable] = paths
        partials = joined([chain(*[link.partial for link in path]) for path in paths])
        slopes = joined([chain(*[link.plain for link in path]) for path in paths])
        return Equation([Ref(variable, grad=True)]).also(partials, slopes), slopes

    def _by_users(self, side: Ref, links: list[Link]) -> tuple[Equation, Expr]:
        variable: Any = side.symbol
        scalar = self.circuit.is_scalar
        partials = joined([link.term(self._upstream(link), link.partial) for link in links])
        slopes = joined(
            [link.term(self._upstream(link), link.plain if scalar else link.slope) for link in links]
        )
        equation = Equation([Ref(variable, side.indices, grad=True)]).also(partials)
        if scalar:
            return equation.also(slopes), slopes
        put_in = joined([link.term(self._upstream(link, closed=True), link.slope) for link in links])
        tidied, simplest = tidy(put_in), simplify(put_in, self.products)
        is_closed = _is_closed(simplest) and size(simplest) <= LONGEST_CLOSED
        if size(simplest) < size(tidied) - 1 and size(put_in) <= 3 * LONGEST_CLOSED:
            equation.also(put_in, simplest)
        else:
            equation.also(slopes)
            if is_closed or (
                _is_closed(simplest) and not variable.pieces and size(simplest) <= 2 * LONGEST_CLOSED
            ):
                equation.also(None if _reads_the_same(simplest, slopes) else simplest)
            elif size(tidy(slopes)) < size(slopes) - 1:
                equation.also(tidy(slopes))
        if is_closed and _is_whole(variable, side.indices):
            self.closed[variable] = Piece(side.indices, simplest)
        return equation, slopes

    def _words(self, variable: Variable, links: list[list[Link]]) -> Words:
        name: Any = Ref(variable)
        users = list(dict.fromkeys(link.user for some in links for link in some))
        if not users:
            return ["No gradient reaches ", name, ":"]
        through = listed([Ref(user) for user in users])
        if variable.gate.op is kinds.START:
            return ["The first state gets what the first step carries back:"]
        over_time = [link for some in links for link in some if _sums_over_time(link)]
        if over_time and not is_timed(variable) and not variable.times:
            return ["Every step uses the same ", name, ", so its gradient is a sum over time:"]
        if len(links) > 1:
            return ["Each part of ", name, " gets its gradient from where it is used:"]
        if len(users) > 1:
            return ["Since ", name, " is used by ", *through, ", their gradients add:"]
        if users == [self.circuit.output]:
            return ["Straight from the formula for ", *through, f"{rule(links[0])}:"]
        if self.circuit.is_scalar:
            return ["Back through ", *through, " to ", name, f"{rule(links[0])}:"]
        return ["By the chain rule:"]


def _sums_over_time(link: Link) -> bool:
    return is_timed(link.user) and any(term in link.counters for term, _ in link.top.indices[0].terms)


def _is_whole(variable: Variable, at: Any) -> bool:
    return all(x.pattern == (0, (n, 1)) or (n == 1 and not x.terms) for x, n in zip(at, variable.shape))


def _is_product(variable: Variable) -> bool:
    if len(variable.pieces) != 1 or not _is_whole(variable, variable.pieces[0].indices):
        return False
    expr = variable.pieces[0].expr
    return (
        not isinstance(expr, Add | Opaque | Ref) and powers_of(expr)[0] == 1 and size(expr) <= LONGEST_CLOSED
    )


def _is_closed(expr: Expr) -> bool:
    unknown = any(isinstance(part, Partial) for part in walk(expr))
    return not unknown and all(ref.symbol.is_state for ref in refs_in(expr) if ref.grad)


def _reads_the_same(simplest: Expr, slopes: Expr) -> bool:
    return simplest == tidy(slopes) and size(simplest) >= size(slopes)
