"""The links of the chain: the local slope of one variable for another, and of one state for the last."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from loopgrad.show.circuit.variables import Variable
from loopgrad.show.formulas.calculus import differentiate, settle, total
from loopgrad.show.formulas.expressions import (
    ONE,
    ZERO,
    Apply,
    Counter,
    Expr,
    Index,
    Lookup,
    Partial,
    Ref,
    Sum,
    add,
    chain,
    delta,
    fresh,
    multiply,
    refs_in,
    replaced,
    size,
    substitute,
)
from loopgrad.show.formulas.simplify import Piece

MOST_BLOCKS = 8
LONGEST_JACOBIAN = 110
MOST_EXPANSIONS = 200


@dataclass
class Link:
    """``slope`` is the derivative of ``top`` for ``bottom``. The chain rule sums over ``counters``.

    Indices at which it would be 0 but for being equal are written with one letter.
    """

    top: Ref
    bottom: Ref
    counters: list[Counter]
    slope: Expr
    plain: Expr
    """The slope before the top's own value is recognised in it: exp(f), where ``slope`` is s."""

    @property
    def user(self) -> Any:
        return self.top.symbol

    @property
    def partial(self) -> Partial:
        return Partial(self.top, self.bottom)

    @property
    def upstream(self) -> Ref:
        return Ref(self.top.symbol, self.top.indices, grad=True)

    def term(self, upstream: Expr, slope: Expr) -> Expr:
        """This link's term in the chain rule."""
        term = (
            slope
            if upstream == ONE
            else upstream
            if slope == ONE and self.top.indices
            else chain(upstream, slope)
        )
        for counter in reversed(self.counters):
            term = Sum(counter, term)
        return term


def is_timed(variable: Any) -> bool:
    return variable.cell is not None


def own_indices(variable: Variable) -> tuple[Index, ...]:
    first = [Index.of(Counter(variable.shape[0]))] if is_timed(variable) else []
    return (*first, *map(fresh, variable.shape[len(first) :]))


def blocks(variable: Variable) -> list[tuple[Index, ...]]:
    """The indices for which to write the gradient: one set for each part, where only parts are used."""
    at = own_indices(variable)
    refs = [ref for user in variable.users for piece in user.pieces for ref in refs_in(piece.expr)]
    refs = [ref for ref in refs if ref.symbol is variable]
    for axis in range(len(at)):
        if variable.is_state or axis in variable.times or any(len(ref.indices) <= axis for ref in refs):
            continue
        parts = {ref.indices[axis].pattern: ref.indices[axis] for ref in refs}
        looked_up = any(isinstance(term, Lookup) for ref in refs for term, _ in ref.indices[axis].terms)
        if 0 < len(parts) <= MOST_BLOCKS and not looked_up and at[axis].pattern not in parts:
            found = [_renewed(part) for part in sorted(parts.values(), key=lambda part: part.offset)]
            # One entry, as in q[1], reads better with an indicator, and a reversal is no part at all.
            is_no_block = len(found) == 1 and found[0].pattern[1:] in ((), ((variable.shape[axis], -1),))
            if not is_no_block and all(delta(a, b) == ZERO for i, a in enumerate(found) for b in found[:i]):
                return [(*at[:axis], part, *at[axis + 1 :]) for part in found]
    return [at]


def covers(variable: Variable, found: list[tuple[Index, ...]]) -> bool:
    entries = sum(math.prod(term.size for index in at for term, _ in index.terms) for at in found)
    return entries == math.prod(variable.shape)


def _renewed(index: Index) -> Index:
    return Index(tuple((Counter(term.size), stride) for term, stride in index.terms), index.offset)


def _at_step(piece: Piece, step: Index | None) -> Piece:
    piece = piece.renewed()
    return piece if step is None else piece.moved({piece.counters[0]: step})


def _recognised(slope: Expr, user: Variable, piece: Piece) -> Expr:
    is_function = isinstance(piece.expr, Apply) or (isinstance(piece.expr, Sum) and piece.expr.kind != "sum")
    return replaced(slope, piece.expr, Ref(user, piece.indices)) if is_function else slope


def _link(top: Ref, bottom: Ref, counters: list[Counter], slope: Expr, plain: Expr) -> Link:
    for _ in range(2):  # fixing one counter may settle another
        for counter in list(counters):
            if found := settle(counter, plain):
                counters = [other for other in counters if other is not counter]
                top, slope, plain = (substitute(x, {counter: found}) for x in (top, slope, plain))  # type: ignore[assignment]
    return Link(top, bottom, counters, slope, plain)


def links_from(user: Variable, bottom: Ref, step: Index | None = None) -> Iterator[Link]:
    """The links from each piece of ``user``, taken at one ``step`` or at all, to the entry ``bottom``."""
    for piece in user.pieces:
        counters = slice(None) if step is None else slice(len(step.terms), None)
        piece = _at_step(piece, step)
        if (plain := differentiate(piece.expr, bottom)) != ZERO:
            top = Ref(user, piece.indices)
            yield _link(top, bottom, piece.counters[counters], _recognised(plain, user, piece), plain)


def links_to(bottom: Ref) -> list[Link]:
    """Every use of an entry, but for those that a state has in the following step."""
    variable: Any = bottom.symbol
    found: list[Link] = []
    for user in variable.users:
        in_step = is_timed(variable) and user.cell is variable.cell
        found += links_from(user, bottom, bottom.indices[0] if in_step else None)
    return found


def next_step_links(bottom: Ref) -> list[Link]:
    """The uses of a state in the step after the one that made it."""
    state: Any = bottom.symbol
    after = bottom.indices[0] + state.cell.direction
    return [
        link for user in state.users if user.cell is state.cell for link in links_from(user, bottom, after)
    ]


class _TooLong(Exception):
    pass


def jacobians(bottom: Ref, ends: list[Variable]) -> list[Link] | None:
    """The slope of each of ``ends`` in the next step for a state, along the paths that pass no other of them.

    None if that is too long to read.
    """
    state: Any = bottom.symbol
    after, budget = bottom.indices[0] + state.cell.direction, iter(range(MOST_EXPANSIONS))

    def onward(ref: Ref) -> Expr:
        variable: Any = ref.symbol
        if variable.cell is not state.cell or variable in ends or ref.indices[0] != after:
            return ZERO
        return of(ref)

    def of(ref: Ref) -> Expr:
        variable: Any = ref.symbol
        parts = []
        for piece in variable.pieces:
            if next(budget, None) is None or len(ref.indices) < len(variable.shape):
                raise _TooLong
            piece = _at_step(piece, after)
            slope = _recognised(differentiate(piece.expr, bottom, onward), variable, piece)
            parts.append(total(piece.counters[1:], multiply(*map(delta, piece.indices, ref.indices), slope)))
        if size(slope := add(*parts)) > LONGEST_JACOBIAN:
            raise _TooLong
        return slope

    found = []
    for end in ends:
        top = Ref(end, (after, *own_indices(end)[1:]))
        try:
            slope = of(top)
        except _TooLong:
            return None
        if slope != ZERO:
            found.append(_link(top, bottom, Piece(top.indices[1:], slope).counters, slope, slope))
    return found
