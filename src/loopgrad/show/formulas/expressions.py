"""Expressions in index notation. They keep the order in which they were written, as a textbook would.

Time is an index like any other: the state of a cell is ``H[t, k]``, and its previous value ``H[t - 1, k]``.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any


@dataclass(eq=False, repr=False)
class Symbol:
    """A named array. ``W_hh`` has the base W and the tag hh; versions tell equal names apart."""

    name: str
    shape: tuple[int, ...]
    version: int = 0
    times: set[int] = field(default_factory=set)
    """The axes that count steps, from 1."""
    letters: dict[int, str] = field(default_factory=dict)
    is_state: bool = False
    stands_for: Ref | None = None
    """How it is written if it has no name of its own, as with the first state, ``H[0]``."""

    def __repr__(self) -> str:
        return self.name


def name_parts(name: str) -> tuple[str, str]:
    """The base of a name and its tag: (W, hh) for W_hh, and (b, 1) for b1."""
    base, _, tag = name.partition("_")
    if not tag:
        base = name.rstrip("0123456789")
        tag = name[len(base) :]
    return base, tag


@dataclass(eq=False)
class Counter:
    """An index that runs from 0 to ``size - 1``."""

    size: int


@dataclass(frozen=True)
class Lookup:
    """An entry of an array of whole numbers below ``size``, used as an index: the y in ``q[y]``."""

    ref: Ref
    size: int


@dataclass(frozen=True)
class Index:
    """``offset`` plus each counter or look-up times its stride. No two settings of them give one position."""

    terms: tuple[tuple[Counter | Lookup, int], ...] = ()
    offset: int = 0
    label: str = field(default="", compare=False)

    @staticmethod
    def of(term: Counter | Lookup) -> Index:
        return Index(((term, 1),))

    def scaled(self, stride: int, offset: int = 0) -> Index:
        return Index(tuple((term, s * stride) for term, s in self.terms), self.offset * stride + offset)

    def __add__(self, other: Index | int) -> Index:
        if isinstance(other, int):
            return Index(self.terms, self.offset + other)
        return Index(self.terms + other.terms, self.offset + other.offset)

    @property
    def bounds(self) -> tuple[int, int]:
        spans = [stride * (term.size - 1) for term, stride in self.terms]
        return self.offset + sum(min(x, 0) for x in spans), self.offset + sum(max(x, 0) for x in spans)

    @property
    def pattern(self) -> tuple[Any, ...]:
        return self.offset, *[(term.size, stride) for term, stride in self.terms]


@dataclass(frozen=True)
class Span(Index):
    """The entries from ``offset`` up to ``stop``, in a formula on whole arrays."""

    stop: int = 0


def fresh(size: int) -> Index:
    """An index over a whole axis. An axis of size 1 needs none."""
    return Index() if size == 1 else Index.of(Counter(size))


class Expr:
    """The base of all expressions, which are immutable."""


@dataclass(frozen=True)
class Number(Expr):
    value: Any


@dataclass(frozen=True)
class Ref(Expr):
    """An entry of a symbol or of its gradient. With fewer indices than axes it is a whole array."""

    symbol: Symbol
    indices: tuple[Index, ...] = ()
    grad: bool = False


@dataclass(frozen=True)
class Total(Expr):
    """The gradient of ``ref`` written as a derivative, also where it has a letter of its own."""

    ref: Ref


@dataclass(frozen=True)
class Partial(Expr):
    """A local slope, not yet worked out."""

    top: Ref
    bottom: Ref


@dataclass(frozen=True)
class Add(Expr):
    terms: tuple[Expr, ...]


@dataclass(frozen=True)
class Multiply(Expr):
    factors: tuple[Expr, ...]


@dataclass(frozen=True)
class Chain(Expr):
    """A product whose factors stay apart, ones included: the links of the chain rule.

    Between whole arrays its ``sign`` is ⊙, entry by entry, or @ for a product of matrices.
    """

    factors: tuple[Expr, ...]
    sign: str = "·"


@dataclass(frozen=True)
class Power(Expr):
    base: Expr
    exponent: Expr


@dataclass(frozen=True)
class Apply(Expr):
    """A comparison, which is 1 or 0, or the function that ``node`` computes.

    With ``ties`` it meets a special case of its derivative somewhere, as a maximum of equal arguments does.
    """

    function: str
    args: tuple[Expr, ...]
    ties: bool = False
    node: Any = field(default=None, compare=False)


@dataclass(frozen=True)
class Opaque(Expr):
    """The entry ``result`` of an operation on whole arrays that has no formula here."""

    label: str
    args: tuple[Expr, ...]
    result: Ref


@dataclass(frozen=True)
class Delta(Expr):
    """1 where two indices are equal, or with ``up_to`` where the first is no greater, and else 0."""

    left: Index
    right: Index
    up_to: bool = False

    @property
    def is_kronecker(self) -> bool:
        """Whether it compares two bare counters."""
        sides = [
            side for side in (self.left, self.right) if side.terms and isinstance(side.terms[0][0], Counter)
        ]
        return not self.up_to and sum(side == Index.of(side.terms[0][0]) for side in sides) == 2


@dataclass(frozen=True, eq=False)
class Sum(Expr):
    """A sum, or a maximum or minimum. Sums that differ only in their counter are equal."""

    counter: Counter
    body: Expr
    kind: str = "sum"
    ties: bool = False

    @functools.cached_property
    def _key(self) -> Any:
        height = sum(isinstance(part, Sum) for part in walk(self.body))
        standard = Index.of(_standard_counter(height, self.counter.size))
        return self.kind, self.counter.size, substitute(self.body, {self.counter: standard})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sum) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


@functools.cache
def _standard_counter(height: int, size: int) -> Counter:
    return Counter(size)


@dataclass(frozen=True)
class Brace(Expr):
    """A part of a formula, with words under it."""

    body: Expr
    words: str


@dataclass(frozen=True, eq=False)
class Array(Expr):
    """The entries of a small array."""

    value: Any


ZERO, ONE = Number(Fraction(0)), Number(Fraction(1))
TRANSPOSED = Expr()
"""As an exponent."""

# Constructors that tidy as they build


def number(value: Any) -> Number:
    if isinstance(value, Fraction) or (math.isfinite(value) and value == int(value) and abs(value) < 1e9):
        return Number(Fraction(value if isinstance(value, Fraction) else int(value)))
    return Number(float(str(value)))  # by way of text, so that a float32 0.9 stays 0.9


def _expr(x: Any) -> Expr:
    return x if isinstance(x, Expr) else number(x)


def terms_of(expr: Expr) -> tuple[Expr, ...]:
    return expr.terms if isinstance(expr, Add) else (expr,)


def factors_of(expr: Expr) -> tuple[Expr, ...]:
    return expr.factors if isinstance(expr, Multiply) else (expr,)


def add(*parts: Any) -> Expr:
    terms = [term for part in parts for term in terms_of(_expr(part))]
    if len(places := [i for i, term in enumerate(terms) if isinstance(term, Number)]) > 1:
        constant = number(sum(term.value for term in terms if isinstance(term, Number)))
        terms = [constant if i == places[0] else term for i, term in enumerate(terms) if i not in places[1:]]
    terms = [term for term in terms if term != ZERO]
    return Add(tuple(terms)) if len(terms) > 1 else terms[0] if terms else ZERO


def subtract(a: Any, b: Any) -> Expr:
    return add(a, multiply(-1, b))


def powers_of(*parts: Any) -> tuple[Any, dict[Expr, Any]]:
    """A product as its coefficient and the exponent of each other factor."""
    coefficient: Any = Fraction(1)
    powers: dict[Expr, Any] = {}
    for factor in (factor for part in parts for factor in factors_of(_expr(part))):
        if isinstance(factor, Number):
            coefficient = 0 if 0 in (coefficient, factor.value) else coefficient * factor.value
        elif isinstance(factor, Power) and isinstance(factor.exponent, Number):
            powers[factor.base] = powers.get(factor.base, 0) + factor.exponent.value
        else:
            powers[factor] = powers.get(factor, 0) + 1
    return coefficient, {base: n for base, n in powers.items() if n}


def multiply(*parts: Any) -> Expr:
    coefficient, powers = powers_of(*parts)
    if coefficient == 0:
        return ZERO
    factors = [number(coefficient)] * (coefficient != 1) + [_raised(base, n) for base, n in powers.items()]
    return Multiply(tuple(factors)) if len(factors) > 1 else factors[0] if factors else ONE


def _raised(base: Expr, n: Any) -> Expr:
    return base if n == 1 or (isinstance(base, Delta) and n > 0) else Power(base, number(n))


def power(base: Any, exponent: Any) -> Expr:
    base, exponent = _expr(base), _expr(exponent)
    if not isinstance(exponent, Number):
        return Power(base, exponent)
    n = exponent.value
    if n == 0:
        return ONE
    if isinstance(n, Fraction) and n.denominator == 1 and abs(n) < 100:
        if isinstance(base, Number) and isinstance(base.value, Fraction) and (base.value or n > 0):
            return number(base.value**n)
        if isinstance(base, Multiply):
            return multiply(*[power(factor, n) for factor in base.factors])
        if isinstance(base, Power) and isinstance(base.exponent, Number):
            return _raised(base.base, base.exponent.value * n)
    return _raised(base, n)


def divide(a: Any, b: Any) -> Expr:
    return multiply(a, power(b, -1))


def divisor(expr: Expr) -> Expr | None:
    """What a factor divides by, if it does."""
    if isinstance(expr, Power) and isinstance(expr.exponent, Number) and expr.exponent.value < 0:
        return _raised(expr.base, -expr.exponent.value)
    return None


def joined(terms: list[Expr]) -> Expr:
    """A sum whose terms stay apart."""
    return Add(tuple(terms)) if len(terms) > 1 else terms[0] if terms else ZERO


def chain(*factors: Expr) -> Expr:
    return Chain(factors) if len(factors) > 1 else factors[0]


def delta(a: Index, b: Index) -> Expr:
    if a.terms == b.terms:
        return ONE if a.offset == b.offset else ZERO
    stride = math.gcd(*[stride for _, stride in a.terms + b.terms])
    if a.bounds[1] < b.bounds[0] or b.bounds[1] < a.bounds[0] or (a.offset - b.offset) % stride:
        return ZERO
    if a.pattern == b.pattern and a.pattern != Index.of(a.terms[0][0]).pattern:
        return multiply(*[delta(Index.of(x), Index.of(y)) for (x, _), (y, _) in zip(a.terms, b.terms)])
    return Delta(a, b)


# Walking and rewriting


def parts_of(expr: Expr) -> tuple[Expr, ...]:
    match expr:
        case Add(parts) | Multiply(parts) | Chain(parts) | Apply(_, parts):
            return parts
        case Opaque(_, parts, result):
            return (*parts, result)
        case Power(a, b) | Partial(a, b):
            return a, b
        case Sum(_, body) | Brace(body) | Total(body):
            return (body,)
    return ()


def indices_of(expr: Expr) -> tuple[Index, ...]:
    return (
        expr.indices if isinstance(expr, Ref) else (expr.left, expr.right) if isinstance(expr, Delta) else ()
    )


def walk(expr: Expr) -> Iterator[Expr]:
    """``expr`` and all within it, the arrays that serve as indices included."""
    yield expr
    lookups = [term.ref for index in indices_of(expr) for term, _ in index.terms if isinstance(term, Lookup)]
    for part in (*parts_of(expr), *lookups):
        yield from walk(part)


def refs_in(expr: Expr) -> list[Ref]:
    return [part for part in walk(expr) if isinstance(part, Ref)]


def free_counters(expr: Expr) -> list[Counter]:
    parts = list(walk(expr))
    bound = {part.counter for part in parts if isinstance(part, Sum)}
    terms = [term for part in parts for index in indices_of(part) for term, _ in index.terms]
    return [term for term in dict.fromkeys(terms) if isinstance(term, Counter) and term not in bound]


def axes_of(counter: Counter, exprs: Sequence[Expr]) -> list[tuple[Symbol, int]]:
    """The axes that a counter runs along from end to end."""
    return [
        (ref.symbol, axis)
        for expr in exprs
        for ref in refs_in(expr)
        for axis, index in enumerate(ref.indices)
        if index.terms == ((counter, 1),) and ref.symbol.shape[axis] == counter.size
    ]


def rebuilt(expr: Expr, change: Callable[[Expr], Any], tidy: bool = True) -> Expr:
    """``expr`` with ``change`` applied to each of its direct parts."""
    parts = tuple(map(change, parts_of(expr)))
    match expr:
        case Add():
            return add(*parts) if tidy else Add(parts)
        case Multiply():
            return multiply(*parts) if tidy else Multiply(parts)
        case Power():
            return power(*parts) if tidy else Power(*parts)
        case Chain():
            return replace(expr, factors=parts)
        case Partial():
            return Partial(*parts)
        case Apply():
            return replace(expr, args=parts)
        case Opaque():
            return Opaque(expr.label, parts[:-1], parts[-1])
        case Sum() | Brace():
            return replace(expr, body=parts[0])
    return expr


def moved(index: Index, to: Mapping[Counter, Index]) -> Index:
    if not index.terms:
        return index
    result = Index((), index.offset)
    for term, stride in index.terms:
        if isinstance(term, Lookup):
            term = Lookup(replace(term.ref, indices=tuple(moved(i, to) for i in term.ref.indices)), term.size)
        result += (to[term] if isinstance(term, Counter) and term in to else Index.of(term)).scaled(stride)
    return result


def substitute(expr: Expr, to: Mapping[Counter, Index]) -> Expr:
    """``expr`` with other indices in place of some counters."""
    match expr:
        case Ref(symbol, indices, grad):
            return Ref(symbol, tuple(moved(index, to) for index in indices), grad)
        case Delta(left, right, up_to):
            left, right = moved(left, to), moved(right, to)
            return Delta(left, right, True) if up_to else delta(left, right)
        case Sum(counter, body):
            own = Counter(counter.size)  # so that no index that is put in can be caught by this sum
            return replace(expr, counter=own, body=substitute(body, {**to, counter: Index.of(own)}))
    return rebuilt(expr, lambda part: substitute(part, to))


def replaced(expr: Expr, old: Expr, new: Expr) -> Expr:
    return new if expr == old else rebuilt(expr, lambda part: replaced(part, old, new))


def size(expr: Expr) -> float:
    """About how much there is to read."""
    match expr:
        case Number(value):
            return 0.1 if value == -1 else 0.5
        case Ref():
            return 2
        case Delta():
            return 1
    return sum(map(size, parts_of(expr))) + (
        1.5 if isinstance(expr, Apply | Sum) or expr is TRANSPOSED else 0
    )
