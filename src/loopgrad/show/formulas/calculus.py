"""Symbolic differentiation in index notation, and sums that eliminate the indicators it produces.

Differentiating ``x[i]`` with respect to ``x[k]`` gives the indicator (``Delta``) 1(i = k). Summing over i
then keeps one term:

    d/dx[k] Σ_i W[i] x[i]   ->   Σ_i W[i] 1(i = k)   ->   W[k]

``derivation.links`` calls ``differentiate`` to find local slopes.
"""

from collections.abc import Callable, Sequence

from loopgrad.graph import ops
from loopgrad.show.formulas.elementwise import call, compare, slopes
from loopgrad.show.formulas.expressions import (
    ONE,
    ZERO,
    Add,
    Apply,
    Counter,
    Delta,
    Expr,
    Index,
    MatrixCall,
    Multiply,
    Number,
    Opaque,
    Partial,
    Power,
    Ref,
    Sum,
    add,
    counters_in,
    delta,
    divide,
    factors_of,
    free_counters,
    fresh_index,
    multiply,
    power,
    powers_of,
    substitute,
    subtract,
)
from loopgrad.show.formulas.linear_algebra import entry_of, matrix_slope, size_of


def differentiate(expr: Expr, by: Ref, inner: Callable[[Ref], Expr] = lambda ref: ZERO) -> Expr:
    """The derivative of ``expr`` with respect to the entry ``by``.

    ``inner(ref)`` is the derivative of any other entry in ``expr``. By default these are held fixed, which
    gives the partial derivative.
    """

    def slope(part: Expr) -> Expr:
        match part:
            case Ref(symbol, indices):
                direct = multiply(*map(delta, indices, by.indices)) if symbol is by.symbol else ZERO
                return inner(part) if direct == ZERO else direct
            case Add(terms):
                return add(*sorted(map(slope, terms), key=_is_negative))  # a - b reads better than -b + a
            case Multiply():
                return _product_rule(part, slope)
            case Power(base, exponent):
                through_base = multiply(exponent, power(base, add(exponent, -1)), slope(base))
                return add(through_base, multiply(part, call(ops.LOG, base), slope(exponent)))
            case Number() | Delta() | Apply("<" | "<=" | "=" | "!=" | ">=" | ">"):
                return ZERO
            case Apply(_, args):
                return add(*[multiply(outer, slope(arg)) for outer, arg in zip(slopes(part), args)])
            case Sum(counter, body, "sum"):
                return sum_over([counter], slope(body))
            case Sum():
                return _extremum_rule(part, slope)
            case MatrixCall():
                return _matrix_rule(part, slope)
            case Opaque(_, args, result):
                return Partial(result, by) if any(slope(arg) != ZERO for arg in args) else ZERO
        raise AssertionError(part)

    return slope(expr)


def _is_negative(term: Expr) -> bool:
    """Whether a term would be printed with a minus sign. Such terms are put last in a sum."""
    coefficient, _ = powers_of(term)
    return coefficient < 0


def _product_rule(product: Multiply, slope: Callable[[Expr], Expr]) -> Expr:
    """Differentiate a product, by the quotient rule if both its numerator and its denominator vary."""
    coefficient, powers = powers_of(product)
    top = multiply(*[power(base, n) for base, n in powers.items() if n > 0])
    bottom = multiply(*[power(base, -n) for base, n in powers.items() if n < 0])
    if bottom != ONE and (d_top := slope(top)) != ZERO and (d_bottom := slope(bottom)) != ZERO:
        numerator = subtract(multiply(d_top, bottom), multiply(top, d_bottom))
        return multiply(coefficient, numerator, power(bottom, -2))
    factors = product.factors
    return add(*[multiply(*factors[:i], *factors[i + 1 :], slope(x)) for i, x in enumerate(factors)])


def _matrix_rule(function: MatrixCall, slope: Callable[[Expr], Expr]) -> Expr:
    """Differentiate a function of a matrix, by the chain rule through each entry of that matrix."""
    row, column = (fresh_index(size_of(function.matrix)) for _ in range(2))
    inner = slope(entry_of(function.matrix, row, column))
    if inner == ZERO:
        return ZERO
    outer = matrix_slope(function, row, column, sum_over)
    return sum_over([row.counter, column.counter], multiply(outer, inner))


def _extremum_rule(extremum: Sum, slope: Callable[[Expr], Expr]) -> Expr:
    """Differentiate a maximum or minimum: the slope of the winning entry, or the mean over those that tie."""
    counters: list[Counter] = []
    body: Expr = extremum
    while isinstance(body, Sum) and body.kind == extremum.kind:
        counters.append(body.counter)
        body = body.body
    # Substituting nothing renews the bound counters, so that the nested copies do not share them.
    wins = compare("=", body, substitute(extremum, {}))
    winners = substitute(sum_over(counters, wins), {}) if extremum.ties else ONE
    return divide(sum_over(counters, multiply(wins, slope(body))), winners)


def solve_delta(equal: Delta, counter: Counter) -> Index | None:
    """Solve the indicator's equation for ``counter``. None unless the solution always lies in its range."""
    for side, other in ((equal.left, equal.right), (equal.right, equal.left)):
        if side.terms in (((counter, 1),), ((counter, -1),)):
            _, stride = side.terms[0]
            solution = other if side == Index.of(counter) else (other + -side.offset).scaled(stride)
            if solution.stays_within(counter.size) and counter not in counters_in(other):
                return solution
    return None


def required_deltas(expr: Expr) -> list[Delta]:
    """The indicators of equality that must all be 1 for ``expr`` to be nonzero.

    A sum over an index that one of them fixes has only one term, so it can be written without a Σ.
    """
    match expr:
        case Delta(up_to=False):
            return [expr]
        case Multiply(factors):
            return [x for factor in factors for x in required_deltas(factor)]
        case Add(terms):
            first, *others = map(required_deltas, terms)
            for other in others:  # every term must require it, with its sides in either order
                first = [x for x in first if x in other or Delta(x.right, x.left) in other]
            return first
        case Power(base, Number(n)) if n > 0:
            return required_deltas(base)
        case Sum(counter, body, "sum"):
            return [x for x in required_deltas(body) if counter not in free_counters(x)]
    return []


def only_nonzero_index(counter: Counter, expr: Expr) -> Index | None:
    """The only value of ``counter`` at which ``expr`` can be nonzero, or None if no indicator fixes one."""
    for equal in required_deltas(expr):
        if solution := solve_delta(equal, counter):
            return solution
    return None


def sum_over(counters: Sequence[Counter], body: Expr) -> Expr:
    """The sum of ``body`` over the counters, with indicators eliminated and constants moved outside."""
    for counter in reversed(counters):
        body = _sum_over_one(counter, body)
    return body


def _sum_over_one(counter: Counter, body: Expr) -> Expr:
    """The sum of ``body`` over one counter (index variable), with no Σ if an indicator leaves one term.

    Otherwise the factors that do not depend on the counter are moved in front of the Σ.
    """
    if counter not in free_counters(body):
        return multiply(counter.size, body)
    if index := only_nonzero_index(counter, body):
        return substitute(body, {counter: index})
    if (term := _guarded_term(counter, body)) is not None:
        return term
    inside = [factor for factor in factors_of(body) if counter in free_counters(factor)]
    outside = [factor for factor in factors_of(body) if factor not in inside]
    for i, factor in enumerate(inside):
        if not isinstance(factor, Add):
            continue
        # Distribute over a bracket only where that lets sums collapse, so that the formula gets shorter.
        collapses = [only_nonzero_index(counter, x) or _guarded_term(counter, x) for x in factor.terms]
        if all(collapses) or (len(inside) == 1 and any(collapses)):
            products = [multiply(*inside[:i], x, *inside[i + 1 :]) for x in factor.terms]
            return multiply(*outside, add(*[_sum_over_one(counter, product) for product in products]))
    bound = Counter(counter.size)
    return multiply(*outside, Sum(bound, substitute(multiply(*inside), {counter: Index.of(bound)})))


def _guarded_term(counter: Counter, body: Expr) -> Expr | None:
    """Collapse a sum whose one nonzero term may lie outside the counter's range. None if it has no such form.

    The sum over k of ``f(k) 1(k + 2 = j)`` becomes ``f(j - 2) 1(2 ≤ j)``.
    """
    for equal in required_deltas(body):
        for side, other in ((equal.left, equal.right), (equal.right, equal.left)):
            if side.terms == ((counter, 1),) and counter not in counters_in(other):
                low, high = side.bounds
                guards = []
                if other.bounds[0] < low:
                    guards.append(Delta(Index((), low), other, up_to=True))
                if other.bounds[1] > high:
                    guards.append(Delta(other, Index((), high), up_to=True))
                return multiply(substitute(body, {counter: other + -side.offset}), *guards)
    return None
