"""Putting the engine's numbers into formulas."""

from typing import Any

import numpy as np

from loopgrad.show.circuit.variables import Circuit, Variable
from loopgrad.show.derivation.entries import Entry, Equation
from loopgrad.show.figures import is_small, norm, shape_text
from loopgrad.show.formulas.expressions import (
    Add,
    Apply,
    Array,
    Brace,
    Delta,
    Expr,
    Index,
    Lookup,
    Number,
    Opaque,
    Partial,
    Ref,
    Sum,
    factors_of,
    free_counters,
    rebuilt,
    substitute,
    terms_of,
    walk,
)

MOST_SUMMED = 6
MOST_FIGURES = 18


class _NoNumber(Exception):
    pass


def array(circuit: Circuit, variable: Variable, t: int | None, grad: bool) -> Any:
    return np.asarray((circuit.grad if grad else circuit.value)(variable.gate, t))


def whole(circuit: Circuit, variable: Variable, t: int | None, grad: bool) -> Equation:
    """The entries of a small array, or the norm of a large one."""
    ref = Ref(variable, () if t is None else (Index((), t),), grad)
    value = array(circuit, variable, t, grad)
    if is_small(value.shape):
        return Equation([ref, Array(value)])
    return Equation([Apply("norm", (ref,)), Array(np.asarray(norm(value)))], shape_text(value.shape))


def entry(circuit: Circuit, ref: Ref) -> Any:
    """The number that ``ref`` stands for, once its indices are fixed."""
    variable: Any = ref.symbol
    at = [_position(circuit, index) for index in ref.indices]
    if not all(0 <= i < n for i, n in list(zip(at, variable.shape))[variable.cell is not None :]):
        raise _NoNumber
    if (cell := variable.cell) is None:
        return array(circuit, variable, None, ref.grad)[tuple(at)]
    if 0 <= at[0] < cell.steps:
        return array(circuit, variable, at[0], ref.grad)[tuple(at[1:])]
    if at[0] == cell.first - cell.direction and variable.is_state and not ref.grad:
        return np.asarray(cell.starts[cell.states.index(variable.gate)].value)[tuple(at[1:])]
    raise _NoNumber


def _position(circuit: Circuit, index: Index) -> int:
    looked_up = [stride * int(entry(circuit, x.ref)) for x, stride in index.terms if isinstance(x, Lookup)]
    return index.offset + sum(looked_up)


def filled_in(circuit: Circuit, expr: Expr) -> Expr | None:
    """``expr`` with a number for each variable and its sums written out, if that is short and new."""

    def fill(e: Expr) -> Expr:
        match e:
            case Ref():
                return Array(np.asarray(entry(circuit, e)))
            case Delta(left, right, up_to):
                a, b = _position(circuit, left), _position(circuit, right)
                return Array(np.asarray(int(a <= b if up_to else a == b)))
            case Sum(counter, body, kind) if 0 < counter.size <= MOST_SUMMED:
                terms = [fill(substitute(body, {counter: Index((), i)})) for i in range(counter.size)]
                flat = tuple(x for term in terms for x in terms_of(term))
                return (
                    terms[0] if len(terms) == 1 else Add(flat) if kind == "sum" else Apply(kind, tuple(terms))
                )
            case Sum() | Partial() | Opaque():
                raise _NoNumber
            case Brace(body):
                return fill(body)
            case Add(parts):
                return Add(tuple(x for part in parts for x in terms_of(fill(part))))
        return rebuilt(e, fill, tidy=False)

    try:
        filled = None if free_counters(expr) or _count(expr) > MOST_FIGURES else fill(expr)
    except _NoNumber:
        return None
    return None if isinstance(filled, Array | Number) or _is_signed_figure(filled) else filled


def _is_signed_figure(expr: Expr | None) -> bool:
    factors = factors_of(expr) if expr else ()
    return len(factors) == 2 and factors[0] == Number(-1) and isinstance(factors[1], Array)


def _count(expr: Expr) -> int:
    """How many numbers ``expr`` would hold, written out."""
    sums = [part for part in walk(expr) if isinstance(part, Sum)]
    return sum(isinstance(part, Ref) for part in walk(expr)) + sum(
        (s.counter.size - 1) * _count(s.body) for s in sums
    )


def attach(
    circuit: Circuit, step: Entry, working: list[tuple[Equation, Expr]], steps: list[int], grad: bool
) -> None:
    """Follow equations in symbols with their numbers. Each comes with the form to put the numbers into."""
    variable = step.variable
    sides: list[Any] = [equation.forms[0] for equation, _ in working]
    timed = variable.cell is not None
    single = all(len(x.indices) == len(variable.shape) and len(free_counters(x)) == timed for x in sides)
    if timed:
        for t in steps:
            step.moments[t] = [whole(circuit, variable, t, grad)]
            if single:
                at = [{side.indices[0].terms[0][0]: Index((), t)} for side in sides]
                step.moments[t] = [
                    worked(circuit, Equation([substitute(side, to)]), substitute(form, to))
                    for side, (_, form), to in zip(sides, working, at)
                ]
    elif single:
        for equation, form in working:
            worked(circuit, equation, form)
    if not timed and (not single or len(working) > 1):
        step.parts.append(whole(circuit, variable, None, grad))


def worked(circuit: Circuit, equation: Equation, form: Expr) -> Equation:
    """An equation for one number, continued with the numbers in ``form`` and the result."""
    side, last = equation.forms[0], equation.forms[-1]
    assert isinstance(side, Ref)
    result = np.asarray(entry(circuit, side))
    is_there = isinstance(last, Number) and last.value == result
    return equation.also(filled_in(circuit, form), None if is_there else Array(result))
