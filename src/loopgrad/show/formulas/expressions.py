"""The expression tree of formulas in index notation, with functions that build, walk and rewrite it.

A *symbol* is a named array, and a ``Ref`` is one of its entries. A *counter* is an index variable, such as
the k in ``x[k]``. An ``Index`` is an affine function of counters, such as ``2k + 1``. A counter is *bound*
inside a ``Sum`` over it, and *free* otherwise. Time is an index like any other: a scan's state is ``H[t,
k]``, and its previous value is ``H[t - 1, k]``.

Expressions are immutable. Terms and factors keep the order in which the user wrote them.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction

import numpy as np

from loopgrad.graph.core import Node, Op

Scalar = Fraction | float
"""A coefficient or an exponent. Whole numbers and ratios are fractions, so that they stay exact."""
LARGEST_EXACT = 1e9  # a whole number of this size or more stays a float
LARGEST_EXPANDED_POWER = 100


@dataclass(eq=False, repr=False)
class Symbol:
    """A named array. Symbols are compared by identity, so their names can be chosen late."""

    name: str
    shape: tuple[int, ...]
    version: int = 0
    """A number from 1 that tells apart symbols with the same name; 0 if the name is unique."""
    times: set[int] = field(default_factory=set)
    """The axes that count time steps. Indices along them are printed from 1."""
    letters: dict[int, str] = field(default_factory=dict)
    """The preferred index letter for each axis."""
    is_state: bool = False
    """Whether this is a scan's carry, whose gradient is printed as δ."""
    stands_for: Ref | None = None
    """What to print in place of the name. An initial state, for example, is printed as ``H[t=0]``."""
    is_identity: bool = False
    """Whether this is an identity matrix."""
    in_linear_algebra: bool = False
    """Whether its function solves, inverts or factors a matrix. Vectors are then written as columns."""

    def __repr__(self) -> str:
        return self.name


def name_parts(name: str) -> tuple[str, str]:
    """Split a name into its base and its tag: ``("W", "hh")`` for W_hh, and ``("b", "1")`` for b1."""
    base, _, tag = name.partition("_")
    if not tag:
        base = name.rstrip("0123456789")
        tag = name[len(base) :]
    return base, tag


@dataclass(eq=False)
class Counter:
    """An index variable that runs from 0 to ``size - 1``. It gets a letter only when it is printed."""

    size: int


@dataclass(frozen=True)
class Lookup:
    """An entry of an array of whole numbers below ``size``, used as an index: the y in ``q[y]``."""

    ref: Ref
    size: int


@dataclass(frozen=True)
class Index:
    """A position along one axis: ``offset`` plus the sum of each term times its stride.

    Different values of the terms always give different positions.
    """

    terms: tuple[tuple[Counter | Lookup, int], ...] = ()
    """Pairs of a counter or a look-up and its stride. A constant index has none."""
    offset: int = 0
    label: str = field(default="", compare=False)
    """How to print a constant time index relative to the number of steps: "T" or "T + 1"."""

    @staticmethod
    def of(term: Counter | Lookup) -> Index:
        """The index that is just ``term``, with stride 1 and no offset."""
        return Index(((term, 1),))

    def scaled(self, stride: int, offset: int = 0) -> Index:
        """The index ``self * stride + offset``."""
        terms = tuple((term, own_stride * stride) for term, own_stride in self.terms)
        return Index(terms, self.offset * stride + offset)

    def __add__(self, other: Index | int) -> Index:
        if isinstance(other, int):
            return Index(self.terms, self.offset + other)
        return Index(self.terms + other.terms, self.offset + other.offset)

    @property
    def counter(self) -> Counter:
        """The counter of an index that is known to consist of one."""
        term, _ = self.terms[0]
        assert isinstance(term, Counter)
        return term

    @property
    def bounds(self) -> tuple[int, int]:
        """The lowest and the highest position that this index can take, both inclusive."""
        spans = [stride * (term.size - 1) for term, stride in self.terms]
        return self.offset + sum(min(x, 0) for x in spans), self.offset + sum(max(x, 0) for x in spans)

    @property
    def pattern(self) -> tuple[int, tuple[tuple[int, int], ...]]:
        """The offset and each term's size and stride: the index apart from its counters.

        Two indices with the same pattern take the same positions, so this compares slices from different
        formulas.
        """
        return self.offset, tuple((term.size, stride) for term, stride in self.terms)

    def stays_within(self, size: int) -> bool:
        """Whether every position that this index can take lies on an axis of ``size`` entries."""
        low, high = self.bounds
        return low >= 0 and high < size


@dataclass(frozen=True)
class Span(Index):
    """The slice ``offset:stop``. It replaces an index in a formula in matrix form."""

    stop: int = 0


def fresh_index(size: int) -> Index:
    """An index with a new counter that runs over a whole axis. An axis of size 1 gets the constant 0."""
    return Index() if size == 1 else Index.of(Counter(size))


class Expr:
    """The base of all expressions, which are immutable."""


@dataclass(frozen=True)
class Number(Expr):
    """A constant in a formula. Build it with ``number``."""

    value: Scalar


@dataclass(frozen=True)
class Ref(Expr):
    """An entry of a symbol, or with ``grad`` of its gradient.

    With fewer indices than axes it is a subarray.
    """

    symbol: Symbol
    indices: tuple[Index, ...] = ()
    grad: bool = False


@dataclass(frozen=True)
class TotalDerivative(Expr):
    """The gradient of ``ref``, always printed as dL/d(ref), even for a state, whose gradient is usually δ."""

    ref: Ref


@dataclass(frozen=True)
class Partial(Expr):
    """The partial derivative ∂top/∂bottom as a symbol, before it is worked out."""

    top: Ref
    bottom: Ref


@dataclass(frozen=True)
class Add(Expr):
    """A sum of several terms. Build it with ``add``."""

    terms: tuple[Expr, ...]


@dataclass(frozen=True)
class Multiply(Expr):
    """A product of several factors, with any coefficient first. Build it with ``multiply``."""

    factors: tuple[Expr, ...]


@dataclass(frozen=True)
class Chain(Expr):
    """A product whose factors are never merged or dropped, so that each link of the chain rule stays visible.

    In matrix form, ``sign`` is "⊙" for an elementwise product and "@" for a matrix product.
    """

    factors: tuple[Expr, ...]
    sign: str = "·"


@dataclass(frozen=True)
class Power(Expr):
    """``base ** exponent``. Division is a power with a negative exponent. Build it with ``power``."""

    base: Expr
    exponent: Expr


@dataclass(frozen=True)
class Apply(Expr):
    """A call of a named function such as tanh, or a comparison such as "<", whose value is 1 or 0."""

    function: str
    args: tuple[Expr, ...]
    ties: bool = False
    """Whether the run hit a special case of the derivative, such as a maximum of two equal arguments."""
    node: Node | None = field(default=None, compare=False)
    """A node that computes the function. Its derivative rule supplies the function's slopes."""


@dataclass(frozen=True)
class MatrixCall(Expr):
    """A function of a whole square matrix, such as ``det S[t]``, or an entry of one, such as ``(S⁻¹)[i,j]``.

    ``linear_algebra`` builds and differentiates it.
    """

    function: str
    """One of "inv", "chol", "det", "sign det", "log abs det" and, for a positive determinant, "log det"."""
    matrix: Expr
    """The argument, in matrix form."""
    at: tuple[Index, ...]
    """The row and the column of the result. There are none for a single number, or in matrix form."""
    op: Op
    """The operation whose derivative rule supplies the slopes."""


@dataclass(frozen=True)
class Opaque(Expr):
    """The entry ``result`` of an operation with no formula, such as ``sort``.

    It prints as ``label(args)``. Operations that are folded into one have no label, and print as "folded".
    """

    label: str
    args: tuple[Expr, ...]
    result: Ref


@dataclass(frozen=True)
class Delta(Expr):
    """An indicator on indices: 1 if ``left == right`` (with ``up_to``, ``left <= right``), else 0."""

    left: Index
    right: Index
    up_to: bool = False

    @property
    def is_kronecker(self) -> bool:
        """Whether this tests two bare counters for equality, and so can be printed as Kronecker's δ."""
        return not self.up_to and _is_bare_counter(self.left) and _is_bare_counter(self.right)


def _is_bare_counter(index: Index) -> bool:
    """Whether an index is just one counter, such as k: no stride, offset or look-up."""
    return any(isinstance(term, Counter) and index == Index.of(term) for term, _ in index.terms)


@dataclass(frozen=True, eq=False)
class Sum(Expr):
    """A reduction of ``body`` over ``counter``. Two that differ only in their bound counter are equal."""

    counter: Counter
    body: Expr
    kind: str = "sum"
    """One of "sum", "max" and "min"."""
    ties: bool = False
    """Whether several entries tied for the maximum or minimum in the run."""

    @functools.cached_property
    def _key(self) -> tuple[str, int, Expr]:
        """What equality compares: the body, with a canonical counter in place of the bound one."""
        inner_sums = sum(isinstance(part, Sum) for part in walk(self.body))
        canonical = Index.of(_canonical_counter(inner_sums, self.counter.size))
        return self.kind, self.counter.size, substitute(self.body, {self.counter: canonical})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sum) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


@functools.cache
def _canonical_counter(inner_sums: int, size: int) -> Counter:
    """The shared counter that replaces a sum's own when sums are compared, so that Σ_i x[i] equals Σ_j x[j].

    Counters compare by identity, hence the cache. ``inner_sums``, the number of sums inside this one, serves
    only as part of its key: it gives nested sums different counters.
    """
    return Counter(size)


@dataclass(frozen=True)
class Brace(Expr):
    """A part of a formula with an underbrace, and ``words`` as its caption."""

    body: Expr
    words: str


@dataclass(frozen=True, eq=False)
class ArrayValue(Expr):
    """Numbers from the run: one number, or a small array that is printed entry by entry."""

    value: np.ndarray


ZERO, ONE = Number(Fraction(0)), Number(Fraction(1))
TRANSPOSED = Expr()
"""The exponent that marks a transpose: ``Power(W, TRANSPOSED)`` is Wᵀ."""
IDENTITY = Ref(Symbol("I", (), is_identity=True))
"""An identity matrix of whatever size a formula in matrix form needs."""

# Constructors, which fold constants and flatten nested sums and products


def number(value: Scalar) -> Number:
    """A constant, which is kept exact if it is a fraction or a whole number."""
    if isinstance(value, Fraction):
        return Number(value)
    if math.isfinite(value) and value == int(value) and abs(value) < LARGEST_EXACT:
        return Number(Fraction(int(value)))
    return Number(float(str(value)))  # by way of text, so that a float32 0.9 stays 0.9


def _as_expr(x: Expr | Scalar) -> Expr:
    return x if isinstance(x, Expr) else number(x)


def terms_of(expr: Expr) -> tuple[Expr, ...]:
    """The terms of an ``Add``. Any other expression is a single term."""
    return expr.terms if isinstance(expr, Add) else (expr,)


def factors_of(expr: Expr) -> tuple[Expr, ...]:
    """The factors of a ``Multiply``. Any other expression is a single factor."""
    return expr.factors if isinstance(expr, Multiply) else (expr,)


def add(*parts: Expr | Scalar) -> Expr:
    """The sum of the parts. Constants are merged at the place of the first one, and zeros are dropped."""
    terms = [term for part in parts for term in terms_of(_as_expr(part))]
    constants = {i: term.value for i, term in enumerate(terms) if isinstance(term, Number)}
    if len(constants) > 1:
        terms = [term for term in terms if not isinstance(term, Number)]
        terms.insert(min(constants), number(sum(constants.values())))
    return unmerged_sum([term for term in terms if term != ZERO])


def subtract(a: Expr | Scalar, b: Expr | Scalar) -> Expr:
    return add(a, multiply(-1, b))


def powers_of(*parts: Expr | Scalar) -> tuple[Scalar, dict[Expr, Scalar]]:
    """Split the product of the parts into a coefficient and each base's exponent.

    For ``2 x y / x³`` the result is ``(2, {x: -2, y: 1})``. Bases that cancel are left out.
    """
    coefficient: Scalar = Fraction(1)
    powers: dict[Expr, Scalar] = {}
    for part in parts:
        for factor in factors_of(_as_expr(part)):
            if isinstance(factor, Number):
                # A factor of 0 cancels even an infinity or a NaN.
                coefficient = 0 if 0 in (coefficient, factor.value) else coefficient * factor.value
            elif isinstance(factor, Power) and isinstance(factor.exponent, Number):
                powers[factor.base] = powers.get(factor.base, 0) + factor.exponent.value
            else:
                powers[factor] = powers.get(factor, 0) + 1
    return coefficient, {base: exponent for base, exponent in powers.items() if exponent}


def multiply(*parts: Expr | Scalar) -> Expr:
    """The product of the parts, with one coefficient in front and repeated factors merged into powers."""
    coefficient, powers = powers_of(*parts)
    if coefficient == 0:
        return ZERO
    factors = [_raised(base, exponent) for base, exponent in powers.items()]
    if coefficient != 1:
        factors.insert(0, number(coefficient))
    if not factors:
        return ONE
    return factors[0] if len(factors) == 1 else Multiply(tuple(factors))


def _raised(base: Expr, exponent: Scalar) -> Expr:
    """``base ** exponent``, omitting an exponent of 1, or a positive one on an indicator."""
    if exponent == 1 or (isinstance(base, Delta) and exponent > 0):
        return base
    return Power(base, number(exponent))


def power(base: Expr | Scalar, exponent: Expr | Scalar) -> Expr:
    """``base ** exponent``.

    A whole exponent is applied to a constant, to each factor, or to an inner power.
    """
    base, exponent = _as_expr(base), _as_expr(exponent)
    if not isinstance(exponent, Number):
        return Power(base, exponent)
    n = exponent.value
    if n == 0:
        return ONE
    if isinstance(n, Fraction) and n.denominator == 1 and abs(n) < LARGEST_EXPANDED_POWER:
        if isinstance(base, Number) and isinstance(base.value, Fraction) and (base.value or n > 0):
            return number(base.value**n)
        if isinstance(base, Multiply):
            return multiply(*[power(factor, n) for factor in base.factors])
        if isinstance(base, Power) and isinstance(base.exponent, Number):
            return _raised(base.base, base.exponent.value * n)
    return _raised(base, n)


def divide(a: Expr | Scalar, b: Expr | Scalar) -> Expr:
    return multiply(a, power(b, -1))


def transposed(matrix: Expr) -> Expr:
    """The transpose of an expression in matrix form."""
    if isinstance(matrix, Power) and matrix.exponent is TRANSPOSED:
        return matrix.base
    return matrix if is_identity_matrix(matrix) else Power(matrix, TRANSPOSED)


def is_identity_matrix(expr: Expr) -> bool:
    return isinstance(expr, Ref) and expr.symbol.is_identity and not expr.indices


def divisor(expr: Expr) -> Expr | None:
    """The denominator of a factor with a negative exponent, such as x² for x⁻². None for any other factor."""
    if isinstance(expr, Power) and isinstance(expr.exponent, Number) and expr.exponent.value < 0:
        return _raised(expr.base, -expr.exponent.value)
    return None


def unmerged_sum(terms: list[Expr]) -> Expr:
    """The sum of the terms exactly as they are given. Unlike ``add``, it merges and drops nothing."""
    if not terms:
        return ZERO
    return terms[0] if len(terms) == 1 else Add(tuple(terms))


def chain(*factors: Expr) -> Expr:
    """The product of the factors, none merged or dropped, so that each link of the chain rule shows."""
    return Chain(factors) if len(factors) > 1 else factors[0]


def delta(a: Index, b: Index) -> Expr:
    """The indicator of ``a == b``, reduced to 0 or 1 where the counters cannot change the answer."""
    if a.terms == b.terms:
        return ONE if a.offset == b.offset else ZERO
    common_stride = math.gcd(*[stride for _, stride in a.terms + b.terms])
    are_disjoint = a.bounds[1] < b.bounds[0] or b.bounds[1] < a.bounds[0]
    if are_disjoint or (a.offset - b.offset) % common_stride:
        return ZERO
    if a.pattern == b.pattern and a.pattern != Index.of(a.terms[0][0]).pattern:
        # 3i + j equals 3k + l only if i = k and j = l, since no position is reached in two ways.
        return multiply(*[delta(Index.of(x), Index.of(y)) for (x, _), (y, _) in zip(a.terms, b.terms)])
    return Delta(a, b)


# Walking and rewriting


def parts_of(expr: Expr) -> tuple[Expr, ...]:
    """The direct subexpressions of ``expr``."""
    match expr:
        case Add(parts) | Multiply(parts) | Chain(parts) | Apply(_, parts):
            return parts
        case Opaque(_, parts, result):
            return (*parts, result)
        case Power(a, b) | Partial(a, b):
            return a, b
        case Sum(_, body) | Brace(body) | TotalDerivative(body) | MatrixCall(_, body):
            return (body,)
    return ()


def indices_of(expr: Expr) -> tuple[Index, ...]:
    """The indices that ``expr`` holds itself, not counting those of its subexpressions."""
    if isinstance(expr, Ref):
        return expr.indices
    if isinstance(expr, Delta):
        return expr.left, expr.right
    if isinstance(expr, MatrixCall):
        return expr.at
    return ()


def walk(expr: Expr) -> Iterator[Expr]:
    """Yield ``expr`` and all its subexpressions, including those in indices, like the y of ``q[y]``."""
    yield expr
    lookups = [term.ref for index in indices_of(expr) for term, _ in index.terms if isinstance(term, Lookup)]
    for part in (*parts_of(expr), *lookups):
        yield from walk(part)


def refs_in(expr: Expr) -> list[Ref]:
    """Every reference to a symbol in ``expr``, in reading order."""
    return [part for part in walk(expr) if isinstance(part, Ref)]


def free_counters(expr: Expr) -> list[Counter]:
    """The counters in ``expr`` that none of its sums binds, in order of first appearance."""
    parts = list(walk(expr))
    bound = {part.counter for part in parts if isinstance(part, Sum)}
    terms = [term for part in parts for index in indices_of(part) for term, _ in index.terms]
    return [term for term in dict.fromkeys(terms) if isinstance(term, Counter) and term not in bound]


def counters_in(index: Index) -> list[Counter]:
    """The counters that ``index`` depends on, including those inside its look-ups."""
    # The Delta only wraps the index in an expression, which is what free_counters can walk.
    return free_counters(Delta(index, index))


def axes_of(counter: Counter, exprs: Sequence[Expr]) -> list[tuple[Symbol, int]]:
    """Each ``(symbol, axis)`` in the expressions along which ``counter`` runs from end to end.

    The printer takes a counter's letter from such an axis. If there is none, it has to state the counter's
    range.
    """
    axes = []
    for expr in exprs:
        for part in walk(expr):
            if isinstance(part, MatrixCall):  # its rows and columns run along those of its matrix
                matrix = refs_in(part.matrix)[0]
                part = Ref(matrix.symbol, matrix.indices + part.at)
            if isinstance(part, Ref):
                for axis, index in enumerate(part.indices):
                    if index.terms == ((counter, 1),) and part.symbol.shape[axis] == counter.size:
                        axes.append((part.symbol, axis))
    return axes


def map_parts(expr: Expr, change: Callable[[Expr], Expr], tidy: bool = True) -> Expr:
    """Rebuild ``expr`` with ``change`` applied to each direct subexpression.

    With ``tidy``, sums, products and powers go through their constructors, which fold constants.
    """
    parts = tuple(map(change, parts_of(expr)))
    if isinstance(expr, Add):
        return add(*parts) if tidy else Add(parts)
    if isinstance(expr, Multiply):
        return multiply(*parts) if tidy else Multiply(parts)
    if isinstance(expr, Power):
        return power(*parts) if tidy else Power(*parts)
    if isinstance(expr, Chain):
        return replace(expr, factors=parts)
    if isinstance(expr, Apply):
        return replace(expr, args=parts)
    if isinstance(expr, Partial):
        return Partial(as_ref(parts[0]), as_ref(parts[1]))
    if isinstance(expr, Opaque):
        return Opaque(expr.label, parts[:-1], as_ref(parts[-1]))
    if isinstance(expr, MatrixCall):
        return replace(expr, matrix=parts[0])
    if isinstance(expr, Sum | Brace):
        return replace(expr, body=parts[0])
    return expr


def as_ref(expr: Expr) -> Ref:
    """``expr``, narrowed for the type checker, where the caller knows it to be a reference to a symbol."""
    assert isinstance(expr, Ref)
    return expr


def substitute_in_index(index: Index, to: Mapping[Counter, Index]) -> Index:
    """``index`` with each counter in ``to`` replaced by its new index, also inside look-ups."""
    if not index.terms:
        return index
    result = Index((), index.offset)
    for term, stride in index.terms:
        if isinstance(term, Lookup):
            new = Index.of(Lookup(as_ref(substitute(term.ref, to)), term.size))
        else:
            new = to.get(term, Index.of(term))
        result += new.scaled(stride)
    return result


def substitute(expr: Expr, to: Mapping[Counter, Index]) -> Expr:
    """``expr`` with each counter in ``to`` replaced by its new index. Every sum gets a new bound counter."""
    match expr:
        case Ref(symbol, indices, grad):
            return Ref(symbol, tuple(substitute_in_index(index, to) for index in indices), grad)
        case Delta(left, right, up_to):
            left, right = substitute_in_index(left, to), substitute_in_index(right, to)
            return Delta(left, right, True) if up_to else delta(left, right)
        case MatrixCall(_, matrix, at):
            at = tuple(substitute_in_index(index, to) for index in at)
            return replace(expr, matrix=substitute(matrix, to), at=at)
        case Sum(counter, body):
            own = Counter(counter.size)  # a new counter, so that this sum cannot capture a substituted one
            return replace(expr, counter=own, body=substitute(body, {**to, counter: Index.of(own)}))
    return map_parts(expr, lambda part: substitute(part, to))


def replace_part(expr: Expr, old: Expr, new: Expr) -> Expr:
    """``expr`` with ``new`` in place of every subexpression that equals ``old``."""
    return new if expr == old else map_parts(expr, lambda part: replace_part(part, old, new))


def complexity(expr: Expr) -> float:
    """Roughly how much there is to read in ``expr``, used to choose the shortest of equal forms."""
    match expr:
        case Number(value):
            return 0.1 if value == -1 else 0.5  # a coefficient of -1 is only a sign
        case Ref():
            return 2
        case Delta():
            return 1
    has_operator = isinstance(expr, Apply | Sum | MatrixCall) or expr is TRANSPOSED
    return sum(map(complexity, parts_of(expr))) + (1.5 if has_operator else 0)
