"""Shortening a formula by multiplying out, and by putting in and recognising the variables' definitions."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any

from loopgrad.show.formulas.calculus import solve, total
from loopgrad.show.formulas.expressions import (
    ZERO,
    Add,
    Chain,
    Counter,
    Delta,
    Expr,
    Index,
    Multiply,
    Ref,
    Sum,
    Symbol,
    add,
    divide,
    factors_of,
    free_counters,
    moved,
    multiply,
    power,
    powers_of,
    rebuilt,
    refs_in,
    size,
    substitute,
    terms_of,
)

MOST_TERMS = 12
LONGEST = 40  # past this size a formula is only tidied
MOST_GUESSES = 32  # ways to give a variable's indices, when looking for its definition in a term


@dataclass(frozen=True)
class Piece:
    """A variable's definition, or one block of it: the entry at ``indices`` is ``expr``."""

    indices: tuple[Index, ...]
    expr: Expr

    @property
    def counters(self) -> list[Counter]:
        return [term for index in self.indices for term, _ in index.terms if isinstance(term, Counter)]

    @cached_property
    def symbols(self) -> set[Symbol]:
        return {ref.symbol for ref in refs_in(self.expr)}

    def moved(self, to: Mapping[Counter, Index]) -> "Piece":
        return Piece(tuple(moved(index, to) for index in self.indices), substitute(self.expr, to))

    def renewed(self) -> "Piece":
        return self.moved({counter: Index.of(Counter(counter.size)) for counter in self.counters})

    def at(self, indices: tuple[Index, ...]) -> Expr:
        """The formula for another entry. Each of the piece's own indices must be a bare counter, or 0."""
        to: dict[Any, Index] = {own.terms[0][0]: new for own, new in zip(self.indices, indices) if own.terms}
        return substitute(self.expr, to)


def tidy(expr: Expr) -> Expr:
    """``expr`` with its chains multiplied together and its deltas summed over."""
    if isinstance(expr, Chain):
        return multiply(*map(tidy, expr.factors))
    if isinstance(expr, Sum) and expr.kind == "sum":
        return total([expr.counter], tidy(expr.body))
    return rebuilt(expr, tidy)


def simplify(expr: Expr, products: Mapping[Symbol, Piece]) -> Expr:
    """The shortest form found. ``products`` defines the variables that are one product or quotient."""

    def put_in(e: Expr, symbol: Symbol) -> Expr:
        if isinstance(e, Ref) and not e.grad and e.symbol is symbol:
            return products[symbol].at(e.indices)
        return rebuilt(e, lambda part: put_in(part, symbol))

    forms = [expr := tidy(expr)]
    if size(expr) > LONGEST:
        return expr
    used = dict.fromkeys(ref.symbol for ref in refs_in(expr) if not ref.grad and not ref.symbol.is_state)
    for start in (expr, *[put_in(expr, symbol) for symbol in used if symbol in products]):
        if (terms := _multiplied_out(start)) is not None:
            forms.append(_factored(_collected([_shortest(term, products) for term in _collected(terms)])))
    return min(forms, key=size)


def _multiplied_out(expr: Expr) -> list[Expr] | None:
    if isinstance(expr, Sum) and expr.kind == "sum":
        terms = _multiplied_out(expr.body)
        return terms and [x for term in terms for x in terms_of(total([expr.counter], term))]
    if not isinstance(expr, Add | Multiply):
        return [expr]
    found = [_multiplied_out(part) for part in (expr.terms if isinstance(expr, Add) else expr.factors)]
    parts = [part for part in found if part is not None]
    if len(parts) < len(found):
        return None
    if isinstance(expr, Add):
        return [term for part in parts for term in part]
    if math.prod(map(len, parts)) > MOST_TERMS:
        return None
    return [multiply(*choice) for choice in itertools.product(*parts)]


def _collected(terms: list[Expr]) -> list[Expr]:
    alike: dict[Any, tuple[Any, Expr]] = {}
    for term in terms:
        if term != ZERO:
            coefficient, powers = powers_of(term)
            rest = multiply(*[power(base, n) for base, n in powers.items()])
            known, rest = alike.get(key := frozenset(powers.items()), (0, rest))
            alike[key] = known + coefficient, rest
    return [multiply(c, rest) for c, rest in sorted(alike.values(), key=lambda pair: pair[0] < 0) if c]


def _factored(terms: list[Expr]) -> Expr:
    if len(terms) < 2:
        return add(*terms)
    coefficients, powers = zip(*map(powers_of, terms))
    shared = [power(base, n) for base, n in powers[0].items() if all(p.get(base) == n for p in powers)]
    alike = len(set(map(abs, coefficients))) == 1 and isinstance(coefficients[0], Fraction)
    common = multiply(coefficients[0] if alike else 1, *shared)
    return multiply(common, add(*[divide(term, common) for term in terms]))


def _shortest(term: Expr, products: Mapping[Symbol, Piece]) -> Expr:
    """Keep to the best rewriting of one product for as long as that shortens it."""
    best = term
    for start in (term, *_under_deltas(term)):
        while size(shorter := min((start, *_rewritings(start, products)), key=size)) < size(start):
            start = shorter
        best = min(best, start, key=size)
    return best


def _under_deltas(term: Expr) -> Iterator[Expr]:
    """Beside 1(y = k), k may be written y."""
    for equal in factors_of(term):
        if isinstance(equal, Delta) and not equal.up_to:
            rest = multiply(*[factor for factor in factors_of(term) if factor != equal])
            for counter in free_counters(equal):
                if found := solve(equal, counter):
                    yield multiply(equal, substitute(rest, {counter: found}))


def _rewritings(term: Expr, products: Mapping[Symbol, Piece]) -> Iterator[Expr]:
    """The term times a variable and over its definition, or the other way round."""
    free = set(free_counters(term))
    refs = [ref for ref in refs_in(term) if not ref.grad]
    symbols = {ref.symbol for ref in refs}
    by_size: dict[int, dict[Index, None]] = {1: {Index(): None}}
    for ref in refs:
        for index, n in zip(ref.indices, ref.symbol.shape):
            inside = index.bounds[0] >= 0 and index.bounds[1] < n
            if inside and free.issuperset(free_counters(Delta(index, index))):
                by_size.setdefault(n, {})[index] = None
    for symbol, piece in products.items():
        if symbols >= piece.symbols or (symbol in symbols and symbols & piece.symbols):
            guesses = itertools.product(*[by_size.get(n, {}) for n in symbol.shape])
            for indices in itertools.islice(guesses, MOST_GUESSES):
                if (definition := piece.at(indices)) != ZERO:
                    one = divide(Ref(symbol, indices), definition)
                    yield from (multiply(term, one), divide(term, one))
