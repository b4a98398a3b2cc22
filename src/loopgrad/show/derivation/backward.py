"""The "Backward" section of a derivation: the chain rule for each variable, from the output back.

A gradient is written in one of two ways. In a small circuit of single numbers it is written *by paths*, as
``df/dx = ∂f/∂q · ∂q/∂p · ∂p/∂x``. Otherwise it is written *by users*, as ``dL/dx = dL/dp · ∂p/∂x``, and then
simplified. A *closed form* of a gradient mentions no other gradient, except the δ of a scan's state.

A variable's *users* are the variables whose formulas mention it, and a *link* is the local slope of one user
with respect to it. ``side`` is the entry whose gradient is the left side of an equation.
"""

from loopgrad.show.circuit import gates as kinds
from loopgrad.show.circuit.variables import Circuit, Variable, variable_of
from loopgrad.show.derivation import numbers
from loopgrad.show.derivation.entries import Entry, Equation, Words
from loopgrad.show.derivation.links import (
    Link,
    covers_all_entries,
    gradient_blocks,
    is_timed,
    links_to,
    next_step_links,
)
from loopgrad.show.derivation.numbers import Working
from loopgrad.show.derivation.recursion import write_recursion
from loopgrad.show.derivation.slopes import (
    needs_quotient_rule,
    slope_equations,
    slope_lines,
    slope_remarks,
    user_names,
)
from loopgrad.show.formulas.expressions import (
    ONE,
    Add,
    Delta,
    Expr,
    Index,
    MatrixCall,
    Opaque,
    Partial,
    Ref,
    Symbol,
    chain,
    complexity,
    powers_of,
    refs_in,
    unmerged_sum,
    walk,
)
from loopgrad.show.formulas.simplify import Piece, simplify, tidy
from loopgrad.show.language import message

MOST_PATHS, MOST_LINKS = 3, 6  # of a gradient that is written as whole paths from the output
LONGEST_CLOSED = 14  # the greatest complexity of a closed form that later equations reuse


def backward(circuit: Circuit) -> list[Entry]:
    """An entry for each variable that has a gradient: computed ones in reverse order, and then the inputs."""
    output = circuit.output
    start = Equation([Ref(output, grad=True), ONE])
    entries = [Entry(output, [Words("The backward pass starts at the output:"), start])]
    wanted = [x for x in circuit.variables if x.has_gradient and x is not output]
    computed = [x for x in reversed(wanted) if x.pieces]
    inputs = [x for x in wanted if not x.pieces]
    writer = _GradientWriter(circuit)
    return entries + [writer.entry(variable) for variable in computed + inputs]


class _GradientWriter:
    """Writes the gradients of variables in backward order, and remembers results that later ones build on."""

    def __init__(self, circuit: Circuit) -> None:
        self.circuit = circuit
        self.closed_forms: dict[Variable, Piece] = {}
        self.paths: dict[Variable, list[list[Link]]] = {circuit.output: [[]]}
        """For each variable that was written by paths, the links of each path to it from the output."""
        self.products: dict[Symbol, Piece] = {
            variable: variable.pieces[0] for variable in circuit.variables if _is_product(variable)
        }

    def entry(self, variable: Variable) -> Entry:
        """The entry for one variable: its local slopes, its chain rule and its numbers."""
        entry = Entry(variable)
        if variable.is_state:
            write_recursion(self.circuit, entry, self._upstream)
            return entry
        blocks = gradient_blocks(variable)
        sides = [Ref(variable, at) for at in blocks]
        links_by_block = [_links_with_gradient(side) for side in sides]
        links = [link for block in links_by_block for link in block]
        write = self._by_paths if self.circuit.is_scalar else self._by_users
        workings = [write(side, block) for side, block in zip(sides, links_by_block)]

        template = self._introduction(variable, links, len(blocks))
        sentence = Words(template, name=Ref(variable), users=user_names(links))
        if all(link.user is self.circuit.output for link in links):  # the slopes are the gradient itself
            entry.parts += [sentence, *slope_remarks(links)]
        elif self.circuit.is_scalar:
            entry.parts += [sentence, *slope_equations(self.circuit, links), *slope_remarks(links)]
        else:
            entry.parts += [*slope_lines(self.circuit, links), sentence]
        entry.parts += [working.equation for working in workings]
        if not covers_all_entries(variable, blocks):
            entry.parts.append(
                Words("The other entries of {name} are not used, and get 0.", name=Ref(variable))
            )
        cell = variable.cell
        steps = cell.shown[:: -cell.direction] if cell else []
        numbers.attach_numbers(self.circuit, entry, workings, steps, grad=True)
        return entry

    def _upstream(self, link: Link, closed: bool = False) -> Expr:
        """The gradient of the link's user: as a symbol, or with ``closed`` in closed form if one is known."""
        if link.user is self.circuit.output:
            return ONE
        if closed and link.user in self.closed_forms:
            return self.closed_forms[link.user].at(link.top.indices)
        return link.upstream

    def _by_paths(self, side: Ref, links: list[Link]) -> Working:
        """Write a gradient as a sum over paths from the output, or by users if those are too many or long."""
        variable = variable_of(side)
        if any(link.user not in self.paths for link in links):
            return self._by_users(side, links)
        paths = [[*path, link] for link in links for path in self.paths[link.user]]
        if len(paths) > MOST_PATHS or sum(map(len, paths)) > MOST_LINKS:
            return self._by_users(side, links)
        self.paths[variable] = paths
        partials = unmerged_sum([chain(*[link.partial for link in path]) for path in paths])
        slopes = unmerged_sum([chain(*[link.plain for link in path]) for path in paths])
        return Working(Equation([Ref(variable, grad=True)]).also(partials, slopes), slopes)

    def _by_users(self, side: Ref, links: list[Link]) -> Working:
        """Write a gradient as the sum of each user's gradient times its local slope."""
        partials = unmerged_sum([link.term(self._upstream(link), link.partial) for link in links])
        equation = Equation([Ref(side.symbol, side.indices, grad=True)]).also(partials)
        if self.circuit.is_scalar:
            slopes = unmerged_sum([link.term(self._upstream(link), link.plain) for link in links])
            return Working(equation.also(slopes), slopes)
        slopes = unmerged_sum([link.term(self._upstream(link), link.slope) for link in links])
        return Working(equation.also(*self._simplifying_forms(side, links, slopes)), slopes)

    def _simplifying_forms(self, side: Ref, links: list[Link], slopes: Expr) -> list[Expr]:
        """The forms that lead from the chain rule to the shortest formula for a gradient.

        ``slopes`` is the chain rule with the users' gradients as symbols. A short closed form is remembered.
        """
        variable = variable_of(side)
        expanded = unmerged_sum([link.term(self._upstream(link, closed=True), link.slope) for link in links])
        simplest = simplify(expanded, self.products)
        is_closed, length = _is_closed(simplest), complexity(simplest)
        if is_closed and length <= LONGEST_CLOSED and _is_whole(variable, side.indices):
            self.closed_forms[variable] = Piece(side.indices, simplest)

        if length < complexity(tidy(expanded)) - 1 and complexity(expanded) <= 3 * LONGEST_CLOSED:
            return [expanded, simplest]  # something cancels, so show what
        # An input's gradient is a final answer, which is worth a longer formula.
        longest = LONGEST_CLOSED if variable.pieces else 2 * LONGEST_CLOSED
        if is_closed and length <= longest:
            return [slopes] if _reads_the_same(simplest, slopes) else [slopes, simplest]
        if complexity(tidy(slopes)) < complexity(slopes) - 1:
            return [slopes, tidy(slopes)]
        return [slopes]

    def _introduction(self, variable: Variable, links: list[Link], block_count: int) -> str:
        """The template of the sentence that says how a variable gets its gradient."""
        users = list(dict.fromkeys(link.user for link in links))
        if not users:
            return message("No gradient reaches {name}:")
        if variable.gate.op is kinds.START:
            return message("The first state gets what the first step carries back:")
        if any(map(_sums_over_time, links)) and not is_timed(variable) and not variable.times:
            return message("Every step uses the same {name}, so its gradient is a sum over time:")
        if block_count > 1:
            return message("Each part of {name} gets its gradient from where it is used:")
        if len(users) > 1:
            return message("Since {name} is used by {users}, their gradients add:")
        if users == [self.circuit.output]:
            if needs_quotient_rule(links):
                return message("Straight from the formula for {users}, by the quotient rule:")
            return message("Straight from the formula for {users}:")
        if self.circuit.is_scalar:
            if needs_quotient_rule(links):
                return message("Back through {users} to {name}, by the quotient rule:")
            return message("Back through {users} to {name}:")
        return message("By the chain rule:")


def _links_with_gradient(side: Ref) -> list[Link]:
    """The links that pass a gradient to the entry ``side``. An initial state gets those of the first step."""
    alias = side.symbol.stands_for
    links = next_step_links(Ref(alias.symbol, alias.indices + side.indices)) if alias else links_to(side)
    return [link for link in links if link.user.has_gradient]


def _sums_over_time(link: Link) -> bool:
    """Whether the link's term in the chain rule is a sum over the time steps of its user."""
    return is_timed(link.user) and any(term in link.counters for term, _ in link.top.indices[0].terms)


def _is_whole(variable: Variable, at: tuple[Index, ...]) -> bool:
    """Whether the indices ``at`` run over every entry of the variable, each axis in its natural order.

    Only a formula at such indices holds for any entry, and so can be substituted into other equations.
    """
    return all(
        index.pattern == (0, ((size, 1),)) or (size == 1 and not index.terms)
        for index, size in zip(at, variable.shape)
    )


def _is_product(variable: Variable) -> bool:
    """Whether a variable is defined by one short product with no coefficient, which ``simplify`` can use."""
    if len(variable.pieces) != 1 or not _is_whole(variable, variable.pieces[0].indices):
        return False
    expr = variable.pieces[0].expr
    if isinstance(expr, Add | Opaque | Ref | MatrixCall):
        return False
    coefficient, powers = powers_of(expr)
    if any(isinstance(base, Delta) for base in powers):  # a diagonal or a triangle reads better by its name
        return False
    return coefficient == 1 and complexity(expr) <= LONGEST_CLOSED


def _is_closed(expr: Expr) -> bool:
    """Whether ``expr`` is a closed form: it has no unworked slope, and no gradient but a state's."""
    unknown = any(isinstance(part, Partial) for part in walk(expr))
    return not unknown and all(ref.symbol.is_state for ref in refs_in(expr) if ref.grad)


def _reads_the_same(simplest: Expr, slopes: Expr) -> bool:
    """Whether ``simplest`` only restates ``slopes`` without being shorter, and so is not worth printing."""
    return simplest == tidy(slopes) and complexity(simplest) >= complexity(slopes)
