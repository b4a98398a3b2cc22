"""Rewriting formulas from index notation into matrix form, for ``matrix=True`` and the page.

    c[t,k] = f[t,k] c[t-1,k]          ->   c[t] = f[t] ⊙ c[t-1]
    dL/dx[i] = Σ_k dL/df[k] W[i,k]    ->   dL/dx = dL/df Wᵀ

Vectors are rows. Throughout, ``axes`` are the one or two counters that become the matrix's axes, and so
vanish from the formula. A formula that cannot do without them, such as a look-up, stays in index notation.

A *counter* is an index variable, like the k above. It is *free* in a formula unless a sum there runs over it.
"""

from collections.abc import Sequence
from contextlib import suppress

from loopgrad.show.formulas.expressions import (
    ONE,
    TRANSPOSED,
    Add,
    Apply,
    Brace,
    Chain,
    Counter,
    Expr,
    Index,
    Multiply,
    Number,
    Power,
    Ref,
    Span,
    Sum,
    axes_of,
    counters_in,
    divisor,
    free_counters,
    map_parts,
    multiply,
)

Axes = tuple[Counter, ...]


class _NeedsIndices(Exception):
    """Raised where an expression has no matrix form."""


def as_matrices(side: Ref, forms: Sequence[Expr]) -> list[Expr] | None:
    """Rewrite the equation ``side = forms[0] = forms[1] ...`` in matrix form, left side first.

    The matrix axes are the last two of ``side`` that are not time. Forms that need indices are dropped, and
    the result is None if none is left. An equation between single numbers is returned unchanged.
    """
    running = [x for axis, x in enumerate(side.indices) if x.terms and axis not in side.symbol.times]
    axes = tuple(counter for index in running[-2:] for counter in counters_in(index))
    if not axes:
        return [side, *forms]
    try:
        converted = [_to_matrix(side, axes)]
    except _NeedsIndices:
        return None
    for form in forms:
        with suppress(_NeedsIndices):
            converted.append(_to_matrix_or_transpose([form], axes))
    return list(dict.fromkeys(converted)) if len(converted) > 1 else None


def _to_matrix(expr: Expr, axes: Axes) -> Expr:
    """``expr`` as an array with these axes. It may lack the first, and is then a row that is broadcast."""
    own = tuple(x for x in axes if x in free_counters(expr))
    if not own:
        return expr
    if own != axes[-len(own) :]:
        raise _NeedsIndices
    match expr:
        case Ref():
            return _ref_to_matrix(expr, own)
        case Multiply() | Chain():
            return _elementwise_product(_flat_factors(expr), own)
        case Add(terms) if all(set(own) <= set(free_counters(x)) for x in terms):
            return Add(tuple(_to_matrix_or_transpose([x], own) for x in terms))
        case Sum(counter, body, "sum") if not any(axis in x.times for x, axis in axes_of(counter, [body])):
            with suppress(_NeedsIndices):
                return _matrix_product(_flat_factors(body), counter, own)
    if not isinstance(expr, Add | Power | Apply | Sum | Brace):
        raise _NeedsIndices
    return map_parts(expr, lambda part: _to_matrix(part, own), tidy=False)


def _ref_to_matrix(ref: Ref, axes: Axes) -> Expr:
    """Replace the last indices of ``ref``, which must be ``axes`` in order, by slices.

    ``a[t, n, k + 2]`` becomes ``a[t, :, 2:4]``. Trailing slices that take a whole axis are dropped.
    """
    shape, times = ref.symbol.shape, ref.symbol.times
    matrix_axes = [axis for axis, size in enumerate(shape) if size != 1 and axis not in times][-len(axes) :]
    indices = list(ref.indices)
    if len(matrix_axes) < len(axes) or len(indices) < len(shape):
        raise _NeedsIndices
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
    if set(axes) & set(free_counters(array)):  # a counter also indexes another axis, as in a diagonal
        raise _NeedsIndices
    return array


def _flat_factors(expr: Expr) -> list[Expr]:
    """The factors of ``expr``, with nested products and chains flattened."""
    if isinstance(expr, Multiply | Chain):
        return [x for factor in expr.factors for x in _flat_factors(factor)]
    return [expr]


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


def _with_scalars(factors: Sequence[Expr], used: Sequence[Expr], array: Expr) -> Expr:
    """``array``, which was built from the ``used`` factors, with the remaining scalar factors in front."""
    scalar = multiply(*[x for x in factors if x not in used])
    return array if scalar == ONE else Multiply((*_flat_factors(scalar), array))


def _elementwise_product(factors: Sequence[Expr], axes: Axes) -> Expr:
    """A product with no sum in matrix form: an outer product, or else factors joined by ⊙."""
    arrays = _depending_on(factors, *axes)
    columns, rows = _depending_on(arrays, axes[0]), _depending_on(arrays, axes[-1])
    if len(axes) == 2 and set(columns).isdisjoint(rows):
        column = Power(_elementwise_product(columns, axes[:1]), TRANSPOSED)
        return _with_scalars(factors, arrays, Chain((column, _elementwise_product(rows, axes[1:])), "@"))
    parts = [_to_matrix(x, axes) for x in arrays if divisor(x) is None]
    denominators = [_to_matrix(x, axes) for x in map(divisor, arrays) if x is not None]
    if denominators:
        # Gradients are printed as fractions themselves, so they stay beside this fraction.
        grads = [x for x in parts if isinstance(x, Ref) and x.grad]
        others = [x for x in parts if x not in grads]
        numerator = [_chain(others, "⊙")] if others else []
        parts = [*grads, Multiply((*numerator, Power(_chain(denominators, "⊙"), Number(-1))))]
    return _with_scalars(factors, arrays, _chain(parts, "⊙"))


def _matrix_product(factors: Sequence[Expr], inner: Counter, axes: Axes) -> Expr:
    """The sum of the factors' product over ``inner``, as a product of two matrices."""
    right = _depending_on(factors, axes[-1])
    left = [x for x in _depending_on(factors, inner, *axes[:-1]) if x not in right]
    if _depending_on(right, *axes[:-1]) or not (_depending_on(left, inner) and _depending_on(right, inner)):
        raise _NeedsIndices
    pair = (
        _to_matrix_or_transpose(left, (*axes[:-1], inner)),
        _to_matrix_or_transpose(right, (inner, axes[-1])),
    )
    return _with_scalars(factors, left + right, Chain(pair, "@"))


def _to_matrix_or_transpose(factors: Sequence[Expr], axes: Axes) -> Expr:
    """The product of the factors in matrix form, transposed if its axes come in the opposite order."""
    product = factors[0] if len(factors) == 1 else Multiply(tuple(factors))
    with suppress(_NeedsIndices):
        return _to_matrix(product, axes)
    if len(axes) < 2:
        raise _NeedsIndices
    return Power(_to_matrix(product, axes[::-1]), TRANSPOSED)
