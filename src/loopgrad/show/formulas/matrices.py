"""Rewriting formulas from index notation into matrix form, for ``matrix=True`` and the page.

    c[t,k] = f[t,k] c[t-1,k]          ->   c[t] = f[t] ⊙ c[t-1]
    dL/dx[i] = Σ_k dL/df[k] W[i,k]    ->   dL/dx = dL/df Wᵀ

Vectors are rows, as in deep learning. In a function that solves, inverts or factors a matrix they are
columns, as in the books on that, and sums that give one number are rewritten too: ``vᵀ S⁻¹ v``.

Throughout, ``axes`` are the one or two counters that become the matrix's axes, and so vanish from the
formula. A formula that cannot do without them, such as a look-up, stays in index notation.

A *counter* is an index variable, like the k above. It is *free* in a formula unless a sum there runs over it,
and then it is *bound*.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction

from loopgrad.show.formulas.calculus import sum_over
from loopgrad.show.formulas.expressions import (
    IDENTITY,
    ONE,
    TRANSPOSED,
    Add,
    Apply,
    Brace,
    Chain,
    Counter,
    Delta,
    Expr,
    Index,
    MatrixCall,
    Multiply,
    Number,
    Partial,
    Power,
    Ref,
    Span,
    Sum,
    add,
    axes_of,
    counters_in,
    divisor,
    factors_of,
    free_counters,
    is_identity_matrix,
    map_parts,
    multiply,
    number,
    refs_in,
    substitute,
    terms_of,
    transposed,
    unmerged_sum,
    walk,
)
from loopgrad.show.formulas.linear_algebra import size_of

Axes = tuple[Counter, ...]
MOST_TERMS = 8  # of a bracket that is multiplied out, so that each term can be a product of matrices


class _NeedsIndices(Exception):
    """Raised where an expression has no matrix form."""


def as_matrices(side: Ref, forms: Sequence[Expr]) -> list[Expr] | None:
    """Rewrite the equation ``side = forms[0] = forms[1] ...`` in matrix form, left side first.

    The matrix axes are the last two of ``side`` that are not time. Forms that need indices are dropped, and
    the result is None if none is left. An equation between single numbers keeps what it cannot rewrite.
    """
    converter = _Converter(columns=side.symbol.in_linear_algebra)
    running = [x for axis, x in enumerate(side.indices) if x.terms and axis not in side.symbol.times]
    if converter.columns:
        stacks = _stack_counters(forms)
        running = [index for index in running if stacks.isdisjoint(counters_in(index))]
    axes = tuple(counter for index in running[-2:] for counter in counters_in(index))
    if not axes:
        converted = [converter.array(form, ()) for form in forms]
        if converted == list(forms):
            return [side, *forms]
        return list(dict.fromkeys([side, *[form for form in converted if not _has_local_slope(form)]]))
    try:
        converted = [converter.array(side, axes)]
    except _NeedsIndices:
        return None
    for form in forms:
        with suppress(_NeedsIndices):
            converted.append(converter.array_or_transpose([form], axes))
    if isinstance(converted[0], Power):  # the left side is a row
        converted = list(map(_transposed_by_parts, converted))
    return list(dict.fromkeys(converted)) if len(converted) > 1 else None


def _has_local_slope(form: Expr) -> bool:
    return any(isinstance(part, Partial) for part in walk(form))


def _array_axes(ref: Ref) -> list[int]:
    """The axes of a symbol that can be rows or columns: all but time and those of size 1."""
    return [axis for axis, size in enumerate(ref.symbol.shape) if size != 1 and axis not in ref.symbol.times]


def _is_indicator_of(expr: Expr, axes: Axes) -> bool:
    return isinstance(expr, Delta) and set(axes) <= set(free_counters(expr))


def _is_row(vector: Expr) -> bool:
    """Whether a vector is a matrix of one row, like the H of a filter with one observation."""
    if not isinstance(vector, Ref):
        return False
    shape = [size for axis, size in enumerate(vector.symbol.shape) if axis not in vector.symbol.times]
    return len(shape) == 2 and shape[0] == 1


def _transposed_by_parts(array: Expr) -> Expr:
    """The transpose of an array in matrix form, taken inside its sums and products."""
    match array:
        case Add() | Brace() | Chain(_, "⊙"):
            return map_parts(array, _transposed_by_parts, tidy=False)
        case Chain(_, "@"):
            return _matrix_chain([transposed(array)])
        case Multiply((*scalars, last)) if divisor(last) is None:
            return Multiply((*scalars, _transposed_by_parts(last)))
        case Sum(_, body, "sum"):
            return replace(array, body=_transposed_by_parts(body))
    return transposed(array)


def _stack_counters(exprs: Sequence[Expr]) -> set[Counter]:
    """The counters that pick one matrix of a stack, like the n of ``P[t,n,i,j]``. They stay indices."""
    refs = [ref for expr in exprs for ref in refs_in(expr)]
    indices = [ref.indices[axis] for ref in refs for axis in _array_axes(ref)[:-2] if axis < len(ref.indices)]
    return {counter for index in indices for counter in counters_in(index)}


class _Converter:
    """Rewrites expressions in matrix form. With ``columns``, vectors are columns and not rows."""

    def __init__(self, columns: bool) -> None:
        self.columns = columns

    def array(self, expr: Expr, axes: Axes) -> Expr:
        """``expr`` as an array with these axes. If it lacks the first, it is a row that is broadcast."""
        free = free_counters(expr)
        own = tuple(x for x in axes if x in free)
        if not own:
            return self._number(expr) if self.columns else expr
        if own != axes[-len(own) :]:
            raise _NeedsIndices
        if self.columns and len(own) < len(axes):
            return transposed(self.array(expr, own))
        match expr:
            case Ref():
                array = _ref_to_matrix(expr, own)
                return transposed(array) if self.columns and len(own) == 1 and _is_row(array) else array
            case MatrixCall():
                return _call_to_matrix(expr, own)
            case Multiply() | Chain() | Delta():
                return self._elementwise_product(_flat_factors(expr), own)
            case Add(terms) if all(set(own) <= set(free_counters(x)) for x in terms):
                return _flat_sum([self.array_or_transpose([x], own) for x in terms])
            case Add() if len(own) == 2 and any(_is_indicator_of(part, own) for part in walk(expr)):
                raise _NeedsIndices  # I - 1/3 would read as I - I/3
            case Sum() if self._can_vanish(expr):
                with suppress(_NeedsIndices):
                    return self._contraction(_flat_factors(expr.body), [expr.counter], own)
        if not isinstance(expr, Add | Power | Apply | Sum | Brace):
            raise _NeedsIndices
        return map_parts(expr, lambda part: self.array(part, own), tidy=False)

    def array_or_transpose(self, factors: Sequence[Expr], axes: Axes) -> Expr:
        """The product of the factors in matrix form, transposed if its axes come in the opposite order."""
        product = factors[0] if len(factors) == 1 else Multiply(tuple(factors))
        with suppress(_NeedsIndices):
            return self.array(product, axes)
        if len(axes) < 2:
            raise _NeedsIndices
        return transposed(self.array(product, axes[::-1]))

    def _number(self, expr: Expr) -> Expr:
        """A single number, with each sum in it that is an inner product or a trace written as one."""
        if isinstance(expr, Sum) and self._can_vanish(expr):
            with suppress(_NeedsIndices):
                return self._contraction(_flat_factors(expr.body), [expr.counter], ())
        return map_parts(expr, self._number, tidy=False)

    def _can_vanish(self, total: Sum) -> bool:
        """Whether a matrix product may take the place of this Σ. One over time or over a stack stays."""
        if total.kind != "sum" or any(axis in x.times for x, axis in axes_of(total.counter, [total.body])):
            return False
        return total.counter not in _stack_counters([total.body])

    # Products with no sum

    def _elementwise_product(self, factors: Sequence[Expr], axes: Axes) -> Expr:
        """A product with no sum in matrix form: an outer product, or else factors joined by ⊙."""
        arrays = _depending_on(factors, *axes)
        scalars = [self.array(x, ()) for x in factors if x not in arrays]
        if len(axes) == 2 and (special := self._structured_matrix(arrays, axes)) is not None:
            return _scaled(scalars, special)
        if any(isinstance(x, Delta) for x in arrays):
            raise _NeedsIndices

        def convert(factor: Expr) -> Expr:
            return self.array_or_transpose([factor], axes) if self.columns else self.array(factor, axes)

        parts = [convert(x) for x in arrays if divisor(x) is None]
        denominators = [convert(x) for x in map(divisor, arrays) if x is not None]
        if denominators:
            # Gradients are printed as fractions themselves, so they stay beside this fraction.
            grads = [x for x in parts if isinstance(x, Ref) and x.grad]
            others = [x for x in parts if x not in grads]
            numerator = [_chain(others, "⊙")] if others else []
            parts = [*grads, Multiply((*numerator, Power(_chain(denominators, "⊙"), Number(-1))))]
        return _scaled(scalars, _chain(parts, "⊙"))

    def _structured_matrix(self, factors: list[Expr], axes: Axes) -> Expr | None:
        """A product that is a diagonal or triangular matrix, an outer product, or has rows or columns scaled.

        None if it is none of these.
        """
        row, column = map(Index.of, axes)
        others = [x for x in factors if x not in (Delta(row, column), Delta(column, row))]
        if others != factors:
            if axes[0].size != axes[1].size:  # such an indicator picks a slice, and is no identity
                raise _NeedsIndices
            diagonal = [substitute(x, {axes[1]: row}) for x in others]
            return Apply("diag", (self._elementwise_product(diagonal, axes[:1]),)) if others else IDENTITY
        if (triangle := self._triangle(factors, axes)) is not None:
            return triangle
        by_row = [x for x in factors if axes[1] not in free_counters(x)]
        by_column = [x for x in factors if axes[0] not in free_counters(x)]
        by_both = [x for x in factors if x not in by_row + by_column]
        if not by_both:
            u, v = self._elementwise_product(by_row, axes[:1]), self._elementwise_product(by_column, axes[1:])
            return _matrix_chain([u, transposed(v)] if self.columns else [transposed(u), v])
        if not self.columns or by_both == factors:
            return None
        parts = [self._elementwise_product(by_both, axes)]
        if by_row:
            parts.insert(0, Apply("diag", (self._elementwise_product(by_row, axes[:1]),)))
        if by_column:
            parts.append(Apply("diag", (self._elementwise_product(by_column, axes[1:]),)))
        return _matrix_chain(parts)

    def _triangle(self, factors: list[Expr], axes: Axes) -> Expr | None:
        """A product with an indicator such as 1(j ≤ i), as a triangle of its other factors; else None."""
        row, column = map(Index.of, axes)
        lower, upper = Delta(column, row, up_to=True), Delta(row, column, up_to=True)
        strictly_lower = Delta(column + 1, row, up_to=True)
        halved = [add(1, multiply(Fraction(-1, 2), x)) for x in (Delta(row, column), Delta(column, row))]
        mask = next((x for x in factors if x in (lower, upper, strictly_lower)), None)
        if mask is None:
            return None
        half = [x for x in factors if x in halved][:1]
        if half and mask == upper:
            return transposed(self._elementwise_product(factors, axes[::-1]))
        is_halved = bool(half) and mask == lower
        others = [x for x in factors if x != mask and not (is_halved and x in half)]
        if not all(_depending_on(others, counter) for counter in axes):
            raise _NeedsIndices
        inner = self.array_or_transpose(others, axes)
        if mask == strictly_lower:
            return Apply("tril", (inner, number(-1)))
        if is_halved:
            return Apply("Phi", (inner,))
        return Apply("tril" if mask == lower else "triu", (inner,))

    # Products that are summed over

    def _contraction(self, factors: list[Expr], bound: list[Counter], axes: Axes) -> Expr:
        """The sum of the factors' product over the counters ``bound``, as products of matrices."""
        summed = _depending_on(factors, *bound)
        for i, factor in enumerate(factors):
            others = factors[:i] + factors[i + 1 :]
            # A factor with three counters is no matrix, so it is opened: a Σ joins this one, and a bracket is
            # multiplied out.
            is_matrix = len({*bound, *axes}.intersection(free_counters(factor))) <= 2
            if isinstance(factor, Sum) and (summed == [factor] or not is_matrix) and self._can_vanish(factor):
                own = Counter(factor.counter.size)
                body = substitute(factor.body, {factor.counter: Index.of(own)})
                opened = factors[:i] + _flat_factors(body) + factors[i + 1 :]
                return self._contraction(opened, [*bound, own], axes)
            if isinstance(factor, Add) and not is_matrix and len(factor.terms) <= MOST_TERMS:
                terms = [sum_over(bound, multiply(*others, term)) for term in factor.terms]
                return _flat_sum([self.array_or_transpose([term], axes) for term in terms])

        if not all(_depending_on(factors, counter) for counter in bound):
            raise _NeedsIndices
        groups = _connected(factors, bound)
        if len(groups) > 1:  # each group has sums of its own, so together they are a product with no sum
            parts = [_summed(group, bound) for group in groups]
            if not axes:
                return multiply(*map(self._number, parts))
            return self._elementwise_product(parts, axes)
        return self._matrix_product(factors, bound, axes) if axes else self._inner_product(factors, bound)

    def _matrix_product(self, factors: list[Expr], bound: list[Counter], axes: Axes) -> Expr:
        """Split a contraction in two, at a counter that is the only connection between its sides."""
        for inner in bound:
            others = [counter for counter in bound if counter is not inner]
            groups = _connected(factors, others)
            right = [_summed(group, others) for group in groups if _depending_on(group, axes[-1])]
            left = [_summed(group, others) for group in groups if not _depending_on(group, axes[-1])]
            if not left or _depending_on(right, *axes[:-1]):
                continue
            if self.columns and len(axes) == 1:
                pair = [
                    self.array_or_transpose(right, (*axes, inner)),
                    self.array_or_transpose(left, (inner,)),
                ]
            else:
                pair = [
                    self.array_or_transpose(left, (*axes[:-1], inner)),
                    self.array_or_transpose(right, (inner, axes[-1])),
                ]
            return _matrix_chain(pair)
        raise _NeedsIndices

    def _inner_product(self, factors: list[Expr], bound: list[Counter]) -> Expr:
        """A contraction that leaves one number: ``uᵀ v``, ``tr(A)`` or ``tr(Aᵀ B)``."""
        match factors:
            case [Power(Ref() as vector, Number(2))]:
                factors = [vector, vector]
            case [Ref() as entry] if len(bound) == 1:
                match self.array(entry, tuple(bound)):
                    case Apply("diag", matrix):
                        return Apply("tr", matrix)
        for inner in bound:
            others = [counter for counter in bound if counter is not inner]
            first, *rest = (_summed(group, others) for group in _connected(factors, others))
            if rest:
                u, v = self.array(first, (inner,)), self.array_or_transpose(rest, (inner,))
                return _matrix_chain([transposed(u), v])
        first, *rest = factors
        axes = tuple(counter for counter in free_counters(first) if counter in bound)
        if len(axes) != 2 or not all(_depending_on(rest, counter) for counter in axes):
            raise _NeedsIndices
        others = [counter for counter in bound if counter not in axes]
        a, b = self.array_or_transpose([first], axes), self.array_or_transpose([_summed(rest, others)], axes)
        product = a if is_identity_matrix(b) else _matrix_chain([transposed(a), b])
        return Apply("tr", (product,))


def _connected(factors: Sequence[Expr], counters: Sequence[Counter]) -> list[list[Expr]]:
    """The factors in groups, in their order, such that no two groups share any of the counters."""
    groups: list[tuple[set[Counter], list[int]]] = []
    for i, factor in enumerate(factors):
        own, members = set(counters).intersection(free_counters(factor)), [i]
        for group in [group for group in groups if group[0] & own]:
            groups.remove(group)
            own, members = own | group[0], group[1] + members
        groups.append((own, members))
    return [[factors[i] for i in members] for members in sorted(sorted(members) for _, members in groups)]


def _summed(factors: Sequence[Expr], counters: Sequence[Counter]) -> Expr:
    """The product of the factors, summed over those of the counters that it has."""
    total = factors[0] if len(factors) == 1 else Multiply(tuple(factors))
    for counter in reversed(counters):
        if counter in free_counters(total):
            total = Sum(counter, total)
    return total


def _ref_to_matrix(ref: Ref, axes: Axes) -> Expr:
    """Replace the last indices of ``ref``, which must be ``axes`` in order, by slices.

    ``a[t, n, k + 2]`` becomes ``a[t, :, 2:4]``, and ``a[k, k]`` becomes ``diag(a)``. Trailing slices that
    take a whole axis are dropped.
    """
    shape, times = ref.symbol.shape, ref.symbol.times
    matrix_axes = _array_axes(ref)[-len(axes) :]
    indices = list(ref.indices)
    if len(matrix_axes) < len(axes) or len(indices) < len(shape):
        raise _NeedsIndices
    if len(axes) == 1 and indices[-2:] == [Index.of(axes[0])] * 2:
        column = Counter(axes[0].size)
        matrix = replace(ref, indices=(*indices[:-1], Index.of(column)))
        return Apply("diag", (_ref_to_matrix(matrix, (*axes, column)),))
    for axis, counter in zip(matrix_axes, axes):
        if indices[axis].terms != ((counter, 1),) or not indices[axis].stays_within(shape[axis]):
            raise _NeedsIndices
        low, high = indices[axis].bounds
        indices[axis] = Span((), low, stop=high + 1)
    for axis in reversed(range(len(indices))):
        whole_axis = Index() if shape[axis] == 1 else Span((), stop=shape[axis])
        if axis in times or indices[axis] != whole_axis:
            break
        indices.pop()
    array = Ref(ref.symbol, tuple(indices), ref.grad)
    if set(axes) & set(free_counters(array)):  # a counter also indexes another axis
        raise _NeedsIndices
    return array


def _call_to_matrix(call: MatrixCall, axes: Axes) -> Expr:
    """The whole inverse or factor, or its diagonal, of which ``call`` is an entry."""
    whole = replace(call, at=())
    is_partial = any(counter.size != size_of(call.matrix) for counter in axes)
    if is_partial or set(axes) & set(free_counters(whole)):
        raise _NeedsIndices
    if call.at == (Index.of(axes[0]), Index.of(axes[-1])):
        return whole if len(axes) == 2 else Apply("diag", (whole,))
    raise _NeedsIndices


def _flat_factors(expr: Expr) -> list[Expr]:
    """The factors of ``expr``, which is in index notation, with nested products and chains flattened."""
    if isinstance(expr, Multiply | Chain):
        return [x for factor in expr.factors for x in _flat_factors(factor)]
    return [expr]


def _flat_sum(terms: Sequence[Expr]) -> Expr:
    return unmerged_sum([part for term in terms for part in terms_of(term)])


def _depending_on(factors: Sequence[Expr], *counters: Counter) -> list[Expr]:
    """The factors in which at least one of the counters is free.

    This sorts a product's factors into scalars and arrays, or into the two sides of a matrix product.
    """
    return [x for x in factors if not set(counters).isdisjoint(free_counters(x))]


def _chain(factors: Sequence[Expr], sign: str) -> Expr:
    """The factors joined by ``sign``. The product of no factors is 1."""
    if not factors:
        return ONE
    return factors[0] if len(factors) == 1 else Chain(tuple(factors), sign)


def _matrix_chain(matrices: Sequence[Expr]) -> Expr:
    """The product of matrices, with no brackets round inner products, and no identity matrices."""
    flat: list[Expr] = []
    for matrix in matrices:
        match matrix:
            case Chain(factors, "@"):
                flat += factors
            case Power(Chain(factors, "@"), exponent) if exponent is TRANSPOSED:
                flat += map(transposed, reversed(factors))
            case _:
                flat.append(matrix)
    return _chain([x for x in flat if not is_identity_matrix(x)] or flat[:1], "@")


def _scaled(scalars: Sequence[Expr], array: Expr) -> Expr:
    """``array`` with the scalar factors in front, and one coefficient in front of those."""
    *inner, last = array.factors if isinstance(array, Multiply) else [array]
    if isinstance(last, Power) and divisor(last) is not None:  # an elementwise fraction stays whole
        inner, last = [], array
    scalar = multiply(*scalars, *inner)
    return last if scalar == ONE else Multiply((*factors_of(scalar), last))
