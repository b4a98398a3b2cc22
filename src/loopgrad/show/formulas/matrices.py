"""Formulas on whole arrays in place of their entries: ``f ⊙ c + i ⊙ g``, ``δ Wᵀ``. Vectors are rows."""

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
    Delta,
    Expr,
    Index,
    Multiply,
    Number,
    Power,
    Ref,
    Span,
    Sum,
    axes_of,
    divisor,
    free_counters,
    multiply,
    rebuilt,
)

Axes = tuple[Counter, ...]


class _NeedsIndices(Exception):
    pass


def as_matrices(side: Ref, forms: Sequence[Expr]) -> list[Expr] | None:
    """``side``, and those of its equal ``forms`` that can be written on its last two axes but time.

    None if no form can. An equation between single numbers has no such axes, and is given as it is.
    """
    running = [x for axis, x in enumerate(side.indices) if x.terms and axis not in side.symbol.times]
    axes = tuple(x for index in running[-2:] for x in free_counters(Delta(index, index)))
    if not axes:
        return [side, *forms]
    found = []
    for form in (side, *forms):
        try:
            found.append(_whole(form, axes) if form is side else _either_way([form], axes))
        except _NeedsIndices:
            if form is side:
                return None
    return list(dict.fromkeys(found)) if len(found) > 1 else None


def _whole(expr: Expr, axes: Axes) -> Expr:
    """``expr`` as an array with these axes, or with the last alone, which is then the same for every row."""
    own = tuple(x for x in axes if x in free_counters(expr))
    if not own:
        return expr
    if own != axes[-len(own) :]:
        raise _NeedsIndices
    match expr:
        case Ref():
            return _array(expr, own)
        case Multiply() | Chain():
            return _entrywise(_factors(expr), own)
        case Add(terms) if all(set(own) <= set(free_counters(x)) for x in terms):
            return Add(tuple(_either_way([x], own) for x in terms))
        case Sum(counter, body, "sum") if not any(axis in x.times for x, axis in axes_of(counter, [body])):
            with suppress(_NeedsIndices):
                return _product(_factors(body), counter, own)
    if not isinstance(expr, Add | Power | Apply | Sum | Brace):
        raise _NeedsIndices
    return rebuilt(expr, lambda part: _whole(part, own), tidy=False)


def _array(ref: Ref, axes: Axes) -> Expr:
    """The axes must be the last of ``ref``, in order. Each may be a stretch, as a gate's is."""
    shape = ref.symbol.shape
    own = [axis for axis, n in enumerate(shape) if n != 1 and axis not in ref.symbol.times][-len(axes) :]
    indices = list(ref.indices)
    if len(own) < len(axes) or len(indices) < len(shape):
        raise _NeedsIndices
    for axis, counter in zip(own, axes):
        low, high = indices[axis].bounds
        if indices[axis].terms != ((counter, 1),) or low < 0 or high >= shape[axis]:
            raise _NeedsIndices
        indices[axis] = Span((), low, stop=high + 1)
    while (axis := len(indices) - 1) >= 0 and axis not in ref.symbol.times:
        if indices[axis] != (Index() if shape[axis] == 1 else Span((), stop=shape[axis])):
            break
        indices.pop()
    if set(axes) & set(free_counters(array := Ref(ref.symbol, tuple(indices), ref.grad))):
        raise _NeedsIndices
    return array


def _factors(expr: Expr) -> list[Expr]:
    if isinstance(expr, Multiply | Chain):
        return [x for factor in expr.factors for x in _factors(factor)]
    return [expr]


def _having(factors: Sequence[Expr], *counters: Counter) -> list[Expr]:
    return [x for x in factors if not set(counters).isdisjoint(free_counters(x))]


def _joined(factors: Sequence[Expr], sign: str) -> Expr:
    return Chain(tuple(factors), sign) if len(factors) > 1 else factors[0] if factors else ONE


def _scaled(factors: Sequence[Expr], used: Sequence[Expr], array: Expr) -> Expr:
    """``array`` times the factors that it has not ``used``, which are numbers."""
    scalar = multiply(*[x for x in factors if x not in used])
    return array if scalar == ONE else Multiply((*_factors(scalar), array))


def _entrywise(factors: Sequence[Expr], axes: Axes) -> Expr:
    arrays = _having(factors, *axes)
    columns, rows = _having(arrays, axes[0]), _having(arrays, axes[-1])
    if len(axes) == 2 and not set(columns) & set(rows):  # an outer product
        outer = Power(_entrywise(columns, axes[:1]), TRANSPOSED), _entrywise(rows, axes[1:])
        return _scaled(factors, arrays, Chain(outer, "@"))
    top = [_whole(x, axes) for x in arrays if divisor(x) is None]
    if bottom := [_whole(under, axes) for x in arrays if (under := divisor(x)) is not None]:
        grads = [x for x in top if isinstance(x, Ref) and x.grad]  # which are written as fractions themselves
        over = [_joined(rest, "⊙")] if (rest := [x for x in top if x not in grads]) else []
        top = [*grads, Multiply((*over, Power(_joined(bottom, "⊙"), Number(-1))))]
    return _scaled(factors, arrays, _joined(top, "⊙"))


def _product(factors: Sequence[Expr], inner: Counter, axes: Axes) -> Expr:
    """The sum over ``inner`` as a product of matrices."""
    right = _having(factors, axes[-1])
    left = [x for x in _having(factors, inner, *axes[:-1]) if x not in right]
    if _having(right, *axes[:-1]) or not (_having(left, inner) and _having(right, inner)):
        raise _NeedsIndices
    pair = _either_way(left, (*axes[:-1], inner)), _either_way(right, (inner, axes[-1]))
    return _scaled(factors, left + right, Chain(pair, "@"))


def _either_way(factors: Sequence[Expr], axes: Axes) -> Expr:
    """The product of the factors on these axes, or else the transpose of that on the axes reversed."""
    product = factors[0] if len(factors) == 1 else Multiply(tuple(factors))
    with suppress(_NeedsIndices):
        return _whole(product, axes)
    if len(axes) < 2:
        raise _NeedsIndices
    return Power(_whole(product, axes[::-1]), TRANSPOSED)
