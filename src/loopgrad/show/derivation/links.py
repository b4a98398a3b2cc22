"""Finding the links of the chain rule, for ``backward``, ``recursion`` and the labels of arrows in pictures.

A *user* of a variable is a variable whose formula mentions it. A *link* is the local slope (partial
derivative) of one user with respect to it. The variable's gradient is a sum with one term for each link:

    dL/dx[i] = Σ_k dL/df[k] · ∂f[k]/∂x[i]

Here ``f[k]`` is the link's *top*, ``x[i]`` is its *bottom*, and ``dL/df[k]`` is the *upstream* gradient.

A *counter* is an index variable, such as that k. A *piece* is a variable's definition, or one block of it.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from loopgrad.show.circuit.variables import Variable, variable_of
from loopgrad.show.formulas.calculus import differentiate, only_nonzero_index, sum_over
from loopgrad.show.formulas.expressions import (
    ONE,
    ZERO,
    Apply,
    Counter,
    Expr,
    Index,
    Lookup,
    MatrixCall,
    Partial,
    Ref,
    Sum,
    add,
    as_ref,
    chain,
    complexity,
    delta,
    fresh_index,
    map_parts,
    multiply,
    refs_in,
    replace_part,
    substitute,
)
from loopgrad.show.formulas.simplify import Piece

MOST_BLOCKS = 8  # into which one variable's gradient is split
LONGEST_JACOBIAN = 110  # the greatest complexity of a slope from one state to the next
MOST_EXPANSIONS = 200  # definitions that are differentiated in search of such a slope


@dataclass
class Link:
    """The local slope of the entry ``top`` with respect to the entry ``bottom``.

    Where the slope is 0 unless two indices are equal, ``top`` and ``bottom`` share that index.
    """

    top: Ref
    bottom: Ref
    counters: list[Counter]
    """The counters of ``top`` that the chain rule sums over."""
    slope: Expr
    """The slope, using the top's own value where that helps: for ``s = exp(f)`` it is ``s``."""
    plain: Expr
    """The slope as differentiation gave it: for ``s = exp(f)`` it is ``exp(f)``."""

    @property
    def user(self) -> Variable:
        return variable_of(self.top)

    @property
    def partial(self) -> Partial:
        """The slope as a symbol, ∂top/∂bottom."""
        return Partial(self.top, self.bottom)

    @property
    def upstream(self) -> Ref:
        """The gradient of ``top``."""
        return Ref(self.top.symbol, self.top.indices, grad=True)

    def term(self, upstream: Expr, slope: Expr) -> Expr:
        """This link's term in the chain rule, ``Σ upstream · slope``, from these two factors."""
        if upstream == ONE:
            term = slope
        elif slope == ONE and self.top.indices:  # between single numbers, the factor 1 is shown
            term = upstream
        else:
            term = chain(upstream, slope)
        for counter in reversed(self.counters):
            term = Sum(counter, term)
        return term


def is_timed(variable: Variable) -> bool:
    """Whether a variable belongs to a scan's step, and so has time as its first axis."""
    return variable.cell is not None


def fresh_indices(variable: Variable) -> tuple[Index, ...]:
    """Indices with new counters for every entry of ``variable``.

    Time gets one even if there is a single step.
    """
    first = [Index.of(Counter(variable.shape[0]))] if is_timed(variable) else []
    return (*first, *map(fresh_index, variable.shape[len(first) :]))


def gradient_blocks(variable: Variable) -> list[tuple[Index, ...]]:
    """The indices of each block for which the variable's gradient gets an equation.

    Usually the whole variable is one block. If its users read disjoint slices of an axis, as the four gates
    of an LSTM do, each slice is a block.
    """
    at = fresh_indices(variable)
    if variable.is_state:
        return [at]
    refs = [ref for user in variable.users for piece in user.pieces for ref in refs_in(piece.expr)]
    uses = [ref for ref in refs if ref.symbol is variable]
    for axis in range(len(at)):
        if axis in variable.times or any(len(ref.indices) <= axis for ref in uses):
            continue
        if slices := _disjoint_slices([ref.indices[axis] for ref in uses], variable.shape[axis]):
            return [(*at[:axis], part, *at[axis + 1 :]) for part in slices]
    return [at]


def _disjoint_slices(indices: list[Index], size: int) -> list[Index]:
    """The distinct slices that ``indices`` take of one axis, or none unless they split it into blocks."""
    distinct = {index.pattern: index for index in indices}
    has_lookup = any(isinstance(term, Lookup) for index in indices for term, _ in index.terms)
    if len(distinct) > MOST_BLOCKS or has_lookup or fresh_index(size).pattern in distinct:
        return []
    slices = [_with_fresh_counters(x) for x in sorted(distinct.values(), key=lambda x: x.offset)]
    if len(slices) == 1:
        _, terms = slices[0].pattern
        # One entry, as in q[1], reads better with an indicator, and a reversal takes the whole axis.
        if terms in ((), ((size, -1),)):
            return []
    overlaps = any(delta(later, earlier) != ZERO for earlier, later in itertools.combinations(slices, 2))
    return [] if overlaps else slices


def covers_all_entries(variable: Variable, blocks: list[tuple[Index, ...]]) -> bool:
    """Whether these disjoint blocks together make up the whole variable.

    If not, the derivation adds that the other entries are unused and get a gradient of 0.
    """
    entries = sum(math.prod(term.size for index in at for term, _ in index.terms) for at in blocks)
    return entries == math.prod(variable.shape)


def _with_fresh_counters(index: Index) -> Index:
    """``index`` with new counters, so that a block's equation shares none with the formula it came from."""
    return Index(tuple((Counter(term.size), stride) for term, stride in index.terms), index.offset)


def _at_step(piece: Piece, step: Index | None) -> Piece:
    """A copy of ``piece`` with new counters, and with ``step`` as its time index if that is given.

    The new counters keep the user's indices apart from those of the entry that it is differentiated by.
    """
    piece = piece.with_fresh_counters()
    return piece if step is None else piece.substituted({piece.counters[0]: step})


def _in_terms_of_result(slope: Expr, user: Variable, piece: Piece) -> Expr:
    """Name the user's own value where it appears in its slope: ``1 - tanh(a)²`` becomes ``1 - h²``."""
    if (
        isinstance(piece.expr, MatrixCall)
        and piece.expr.function == "chol"
        and piece.expr.at == piece.indices[-2:]
    ):
        return _with_matrix_named(slope, replace(piece.expr, at=()), Ref(user, piece.indices[:-2]))
    is_function = isinstance(piece.expr, Apply) or (isinstance(piece.expr, Sum) and piece.expr.kind != "sum")
    return replace_part(slope, piece.expr, Ref(user, piece.indices)) if is_function else slope


def _with_matrix_named(expr: Expr, matrix: MatrixCall, name: Ref) -> Expr:
    """``expr`` with ``name`` in place of ``matrix``, both as a whole and in each of its entries."""
    if isinstance(expr, MatrixCall) and replace(expr, at=()) == matrix:
        return Ref(name.symbol, name.indices + expr.at)
    return map_parts(expr, lambda part: _with_matrix_named(part, matrix, name))


def _reduced_link(top: Ref, bottom: Ref, counters: list[Counter], slope: Expr, plain: Expr) -> Link:
    """Build a link, eliminating each counter that an indicator in the slope fixes to one value.

    So the chain rule for ``h[k] = tanh(a[k])`` has the one term ``∂h[i]/∂a[i]``, and no sum over k.
    """
    for _ in range(2):  # fixing one counter may fix another
        for counter in list(counters):
            if index := only_nonzero_index(counter, plain):
                counters = [other for other in counters if other is not counter]
                to = {counter: index}
                top, slope, plain = as_ref(substitute(top, to)), substitute(slope, to), substitute(plain, to)
    return Link(top, bottom, counters, slope, plain)


def links_from(user: Variable, bottom: Ref, step: Index | None = None) -> Iterator[Link]:
    """Yield the link from each piece of ``user`` that depends on the entry ``bottom``.

    With ``step``, the user is taken at that time step alone. Otherwise its links sum over time too.
    """
    time_counters = 0 if step is None else len(step.terms)
    for piece in user.pieces:
        piece = _at_step(piece, step)
        plain = differentiate(piece.expr, bottom)
        if plain != ZERO:
            slope = _in_terms_of_result(plain, user, piece)
            yield _reduced_link(
                Ref(user, piece.indices), bottom, piece.counters[time_counters:], slope, plain
            )


def links_to(bottom: Ref) -> list[Link]:
    """The links from all users of the entry ``bottom``, except those of ``next_step_links``."""
    variable = variable_of(bottom)
    found: list[Link] = []
    for user in variable.users:
        in_step = is_timed(variable) and user.cell is variable.cell
        found += links_from(user, bottom, bottom.indices[0] if in_step else None)
    return found


def next_step_links(bottom: Ref) -> list[Link]:
    """The links to an entry of a scan's state from its users in the following time step."""
    state = variable_of(bottom)
    next_step = bottom.indices[0] + state.own_cell.direction
    users = [user for user in state.users if user.cell is state.cell]
    return [link for user in users for link in links_from(user, bottom, next_step)]


class _TooLong(Exception):
    """Raised to abandon a Jacobian whose formula would be too long to read."""


def jacobians(bottom: Ref, ends: list[Variable]) -> list[Link] | None:
    """Links that span a whole time step, such as ∂h[t+1]/∂h[t]; None if one is too long to read.

    Each is the derivative of one of ``ends`` at the next step with respect to the state entry ``bottom``. It
    follows every path through the step's other variables, but none that passes through another of ``ends``.
    """
    state = variable_of(bottom)
    next_step = bottom.indices[0] + state.own_cell.direction
    expansions = 0

    def through(ref: Ref) -> Expr:
        """The derivative of an entry that a formula mentions, or 0 if paths stop there."""
        variable = variable_of(ref)
        if variable.cell is not state.cell or variable in ends or ref.indices[0] != next_step:
            return ZERO
        return derivative(ref)

    def derivative(ref: Ref) -> Expr:
        """The derivative of an entry of the next step, from the definition of its variable."""
        nonlocal expansions
        variable = variable_of(ref)
        parts = []
        for piece in variable.pieces:
            expansions += 1
            if expansions > MOST_EXPANSIONS or len(ref.indices) < len(variable.shape):
                raise _TooLong
            piece = _at_step(piece, next_step)
            slope = _in_terms_of_result(differentiate(piece.expr, bottom, through), variable, piece)
            is_this_entry = map(delta, piece.indices, ref.indices)
            parts.append(sum_over(piece.counters[1:], multiply(*is_this_entry, slope)))
        total = add(*parts)
        if complexity(total) > LONGEST_JACOBIAN:
            raise _TooLong
        return total

    links = []
    for end in ends:
        top = Ref(end, (next_step, *fresh_indices(end)[1:]))
        try:
            slope = derivative(top)
        except _TooLong:
            return None
        if slope != ZERO:
            counters = [index.counter for index in top.indices[1:] if index.terms]
            links.append(_reduced_link(top, bottom, counters, slope, slope))
    return links
