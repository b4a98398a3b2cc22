"""Shortening the formula of a gradient, as one would by hand. ``derivation.backward`` calls it.

``simplify`` multiplies a formula out, rewrites each term with the definitions of the user's variables,
collects like terms, and keeps the shortest result. With the definition ``q[k] = s[k] / Σ_j s[j]``:

    (1 / Σ_j s[j] - 1(y = k) / s[y]) s[k]   ->   q[k] - 1(y = k)

Throughout, ``products`` holds the definition of each variable that is a single product or quotient.

A *counter* is an index variable, like the k above. An *indicator* (``Delta``) is a factor such as 1(y = k).
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

from loopgrad.show.formulas.calculus import solve_delta, sum_over
from loopgrad.show.formulas.expressions import (
    ZERO,
    Add,
    Chain,
    Counter,
    Delta,
    Expr,
    Index,
    MatrixCall,
    Multiply,
    Partial,
    Ref,
    Scalar,
    Sum,
    Symbol,
    add,
    complexity,
    counters_in,
    divide,
    factors_of,
    free_counters,
    map_parts,
    multiply,
    power,
    powers_of,
    refs_in,
    substitute,
    substitute_in_index,
    terms_of,
)

MOST_TERMS = 12  # that multiplying out one product may give
LONGEST = 40  # a formula of greater complexity is only tidied
MOST_GUESSES = 32  # ways to give a variable's indices, when looking for its definition in a term


@dataclass(frozen=True)
class Piece:
    """A variable's definition, or one block of it: the entry at ``indices`` equals ``expr``."""

    indices: tuple[Index, ...]
    expr: Expr

    @property
    def counters(self) -> list[Counter]:
        """The counters on the left side of the definition."""
        return [term for index in self.indices for term, _ in index.terms if isinstance(term, Counter)]

    @cached_property
    def symbols(self) -> set[Symbol]:
        """The symbols on the right side of the definition."""
        return {ref.symbol for ref in refs_in(self.expr)}

    def substituted(self, to: Mapping[Counter, Index]) -> "Piece":
        """The piece with each counter in ``to`` replaced, on both sides."""
        indices = tuple(substitute_in_index(index, to) for index in self.indices)
        return Piece(indices, substitute(self.expr, to))

    def with_fresh_counters(self) -> "Piece":
        """A copy that shares no counter with any other formula."""
        return self.substituted({counter: Index.of(Counter(counter.size)) for counter in self.counters})

    def at(self, indices: tuple[Index, ...]) -> Expr:
        """The formula for the entry at ``indices``. Each of the piece's own must be a bare counter, or 0."""
        to = {own.counter: new for own, new in zip(self.indices, indices) if own.terms}
        return substitute(self.expr, to)


def tidy(expr: Expr) -> Expr:
    """``expr`` with its chains turned into ordinary products, and its sums over indicators collapsed.

    A ``Chain`` keeps each factor of the chain rule visible, even a 1. This is the first step in shortening
    it.
    """
    if isinstance(expr, Chain):
        return multiply(*map(tidy, expr.factors))
    if isinstance(expr, Sum) and expr.kind == "sum":
        return sum_over([expr.counter], tidy(expr.body))
    return map_parts(expr, tidy)


def simplify(expr: Expr, products: Mapping[Symbol, Piece]) -> Expr:
    """The shortest form of ``expr`` that a greedy search finds.

    The search starts from ``expr`` itself, and again with each one of its variables replaced by its
    definition.
    """

    def inline(part: Expr, symbol: Symbol) -> Expr:
        if isinstance(part, Ref) and not part.grad and part.symbol is symbol:
            return products[symbol].at(part.indices)
        if isinstance(part, Partial | MatrixCall):  # ∂y/∂x and S⁻¹ need their variables by name
            return part
        return map_parts(part, lambda inner: inline(inner, symbol))

    expr = tidy(expr)
    if complexity(expr) > LONGEST:
        return expr
    used = dict.fromkeys(ref.symbol for ref in refs_in(expr) if not ref.grad and not ref.symbol.is_state)
    starts = [expr, *[inline(expr, symbol) for symbol in used if symbol in products]]
    forms = [expr]
    for start in starts:
        terms = _multiplied_out(start)
        if terms is not None:
            shortened = [_shorten_term(term, products) for term in _collect_like_terms(terms)]
            forms.append(_factor_sum(_collect_like_terms(shortened)))
    return min(forms, key=complexity)


def _multiplied_out(expr: Expr) -> list[Expr] | None:
    """The terms of ``expr`` once all brackets are multiplied out, or None if there would be too many."""
    if isinstance(expr, Sum) and expr.kind == "sum":
        terms = _multiplied_out(expr.body)
        return terms and [x for term in terms for x in terms_of(sum_over([expr.counter], term))]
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


def _collect_like_terms(terms: list[Expr]) -> list[Expr]:
    """Merge the terms that differ only in their coefficient, drop zeros, and put negative terms last."""
    # For each set of powers: the sum of the coefficients, and the product in the order first seen.
    merged: dict[frozenset[tuple[Expr, Scalar]], tuple[Scalar, Expr]] = {}
    for term in terms:
        if term != ZERO:
            coefficient, powers = powers_of(term)
            key = frozenset(powers.items())
            product = multiply(*[power(base, n) for base, n in powers.items()])
            total, product = merged.get(key, (0, product))
            merged[key] = total + coefficient, product
    ordered = sorted(merged.values(), key=lambda pair: pair[0] < 0)
    return [multiply(coefficient, product) for coefficient, product in ordered if coefficient]


def _factor_sum(terms: list[Expr]) -> Expr:
    """The sum of the terms, with shared factors in front: ``2ab - 2ac`` becomes ``2a (b - c)``."""
    if len(terms) < 2:
        return add(*terms)
    coefficients, powers = zip(*map(powers_of, terms))
    shared = [power(base, n) for base, n in powers[0].items() if all(p.get(base) == n for p in powers)]
    alike = len(set(map(abs, coefficients))) == 1 and isinstance(coefficients[0], Fraction)
    common = multiply(coefficients[0] if alike else 1, *shared)
    return multiply(common, add(*[divide(term, common) for term in terms]))


def _shorten_term(term: Expr, products: Mapping[Symbol, Piece]) -> Expr:
    """Apply the best rewriting to one product, again and again, until none makes it shorter."""
    best = term
    for current in (term, *_rewritings_by_deltas(term)):
        while True:
            shortest = min((current, *_rewritings_by_definitions(current, products)), key=complexity)
            if complexity(shortest) >= complexity(current):
                break
            current = shortest
        best = min(best, current, key=complexity)
    return best


def _rewritings_by_deltas(term: Expr) -> Iterator[Expr]:
    """Yield equal forms of a product that has an indicator: ``1(y = k) s[k]`` is also ``1(y = k) s[y]``."""
    for equal in factors_of(term):
        if isinstance(equal, Delta) and not equal.up_to:
            rest = multiply(*[factor for factor in factors_of(term) if factor != equal])
            for counter in free_counters(equal):
                if found := solve_delta(equal, counter):
                    yield multiply(equal, substitute(rest, {counter: found}))


def _rewritings_by_definitions(term: Expr, products: Mapping[Symbol, Piece]) -> Iterator[Expr]:
    """Yield equal forms of a product, multiplied or divided by ``variable / definition``, which is 1.

    Cancellation then replaces a definition by its variable, or the reverse. The variable's indices are
    guessed from those that the term already uses.
    """
    refs = [ref for ref in refs_in(term) if not ref.grad]
    symbols = {ref.symbol for ref in refs}
    indices_by_size = _free_indices_by_size(refs, set(free_counters(term)))
    for symbol, piece in products.items():
        may_cancel = symbols >= piece.symbols or (symbol in symbols and symbols & piece.symbols)
        if not may_cancel:
            continue
        guesses = itertools.product(*[indices_by_size.get(size, []) for size in symbol.shape])
        for indices in itertools.islice(guesses, MOST_GUESSES):
            definition = piece.at(indices)
            if definition != ZERO:
                one = divide(Ref(symbol, indices), definition)
                yield multiply(term, one)
                yield divide(term, one)


def _free_indices_by_size(refs: list[Ref], free: set[Counter]) -> dict[int, list[Index]]:
    """For each axis size, the indices in ``refs`` that fit such an axis and use only ``free`` counters.

    They are the guesses for a variable's indices, when ``_rewritings_by_definitions`` looks for it in a term.
    """
    found = {1: [Index()]}
    for ref in refs:
        for index, size in zip(ref.indices, ref.symbol.shape):
            is_usable = index.stays_within(size) and free.issuperset(counters_in(index))
            if is_usable and index not in found.setdefault(size, []):
                found[size].append(index)
    return found
