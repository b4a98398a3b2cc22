"""Differentiating a formula for one entry of an array, and summing over the deltas that this leaves."""

import functools
from collections.abc import Callable, Iterable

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
    Multiply,
    Number,
    Opaque,
    Partial,
    Power,
    Ref,
    Sum,
    add,
    delta,
    divide,
    factors_of,
    free_counters,
    multiply,
    power,
    powers_of,
    substitute,
    subtract,
    terms_of,
)


def differentiate(expr: Expr, by: Ref, inner: Callable[[Ref], Expr] = lambda ref: ZERO) -> Expr:
    """The slope of ``expr`` for the entry ``by``. ``inner`` gives the slope of any other symbol in it."""

    def slope(e: Expr) -> Expr:
        match e:
            case Ref(symbol, indices):
                direct = multiply(*map(delta, indices, by.indices)) if symbol is by.symbol else ZERO
                return inner(e) if direct == ZERO else direct
            case Add(terms):
                return add(*sorted(map(slope, terms), key=lambda term: powers_of(term)[0] < 0))
            case Multiply():
                return of_product(e)
            case Power(base, exponent):
                through_base = multiply(exponent, power(base, add(exponent, -1)), slope(base))
                return add(through_base, multiply(e, call(ops.LOG, base), slope(exponent)))
            case Number() | Delta() | Apply("<" | "<=" | "=" | "!=" | ">=" | ">"):
                return ZERO
            case Apply(_, args):
                return add(*[multiply(outer, slope(x)) for outer, x in zip(slopes(e), args)])
            case Sum(counter, body, "sum"):
                return total([counter], slope(body))
            case Sum():
                return of_extreme(e)
            case Opaque(_, args, result):
                return Partial(result, by) if any(slope(arg) != ZERO for arg in args) else ZERO
        raise AssertionError(e)

    def of_product(e: Multiply) -> Expr:
        coefficient, powers = powers_of(e)
        top = multiply(*[power(base, n) for base, n in powers.items() if n > 0])
        bottom = multiply(*[power(base, -n) for base, n in powers.items() if n < 0])
        if bottom != ONE and (d_top := slope(top)) != ZERO and (d_bottom := slope(bottom)) != ZERO:
            quotient_rule = subtract(multiply(d_top, bottom), multiply(top, d_bottom))
            return multiply(coefficient, quotient_rule, power(bottom, -2))
        factors = e.factors
        return add(*[multiply(*factors[:i], *factors[i + 1 :], slope(x)) for i, x in enumerate(factors)])

    def of_extreme(e: Sum) -> Expr:
        counters: list[Counter] = []
        body: Expr = e
        while isinstance(body, Sum) and body.kind == e.kind:
            counters, body = [*counters, body.counter], body.body
        wins = compare("=", body, substitute(e, {}))
        count = substitute(total(counters, wins), {}) if e.ties else ONE
        return divide(total(counters, multiply(wins, slope(body))), count)

    return slope(expr)


def solve(equal: Delta, counter: Counter) -> Index | None:
    """The one value of ``counter`` at which the delta is 1, if that always lies in the counter's range."""
    for side, other in ((equal.left, equal.right), (equal.right, equal.left)):
        if len(side.terms) == 1 and side.terms[0] in ((counter, 1), (counter, -1)):
            found = other if side == Index.of(counter) else (other + -side.offset).scaled(side.terms[0][1])
            inside = found.bounds[0] >= 0 and found.bounds[1] < counter.size
            if inside and counter not in free_counters(Delta(other, other)):
                return found
    return None


def certain(expr: Expr) -> list[Delta]:
    """The deltas without which ``expr`` is 0."""
    match expr:
        case Delta(up_to=False):
            return [expr]
        case Multiply(factors):
            return [x for factor in factors for x in certain(factor)]
        case Add(terms):
            first, *others = map(certain, terms)
            return [x for x in first if all(x in more or Delta(x.right, x.left) in more for more in others)]
        case Power(base, Number(n)) if n > 0:
            return certain(base)
        case Sum(counter, body, "sum"):
            return [x for x in certain(body) if counter not in free_counters(x)]
    return []


def settle(counter: Counter, expr: Expr) -> Index | None:
    """The only value of ``counter`` at which ``expr`` is not 0, if there is one."""
    return next(filter(None, (solve(x, counter) for x in certain(expr))), None)


def total(counters: Iterable[Counter], body: Expr) -> Expr:
    """The sum of ``body`` over the counters. A delta picks its one term, and fixed factors move outside."""
    return functools.reduce(lambda inner, counter: _total(counter, inner), reversed(list(counters)), body)


def _total(counter: Counter, body: Expr) -> Expr:
    if counter not in free_counters(body):
        return multiply(counter.size, body)
    if found := settle(counter, body):
        return substitute(body, {counter: found})
    if (shifted := _shifted(counter, body)) is not None:
        return shifted
    inside = [x for x in factors_of(body) if counter in free_counters(x)]
    outside = [x for x in factors_of(body) if x not in inside]
    for i, factor in enumerate(inside):
        picks = [settle(counter, x) or _shifted(counter, x) for x in terms_of(factor)]
        if isinstance(factor, Add) and (any(picks) if len(inside) == 1 else all(picks)):
            parts = [_total(counter, multiply(*inside[:i], x, *inside[i + 1 :])) for x in factor.terms]
            return multiply(*outside, add(*parts))
    own = Counter(counter.size)
    return multiply(*outside, Sum(own, substitute(multiply(*inside), {counter: Index.of(own)})))


def _shifted(counter: Counter, body: Expr) -> Expr | None:
    """The sum over k of f(k) 1(k + 2 = j) is f(j - 2), where that k exists."""
    for equal in certain(body):
        for side, other in ((equal.left, equal.right), (equal.right, equal.left)):
            if side.terms == ((counter, 1),) and counter not in free_counters(Delta(other, other)):
                low, high = (Index((), bound) for bound in side.bounds)
                guards = [Delta(low, other, True)] * (other.bounds[0] < low.offset)
                guards += [Delta(other, high, True)] * (other.bounds[1] > high.offset)
                return multiply(substitute(body, {counter: other + -side.offset}), *guards)
    return None
