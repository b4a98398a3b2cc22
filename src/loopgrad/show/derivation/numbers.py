"""Putting the numbers of the run into equations.

    q = p z   ->   q = p z = 2 · 3 = 6

The result at the end of an equation is always the engine's own value or gradient. No formula is evaluated
here.

A *counter* is an index variable, like the k of ``x[k]``, and a *look-up* is an entry that serves as an index,
like the y of ``q[y]``. A *form* is one of the equal expressions in an equation.
"""

from typing import NamedTuple

import numpy as np

from loopgrad.show.circuit.variables import Circuit, Variable, variable_of
from loopgrad.show.derivation.entries import Entry, Equation
from loopgrad.show.figures import is_small, norm, shape_text
from loopgrad.show.formulas.expressions import (
    Add,
    Apply,
    ArrayValue,
    Brace,
    Delta,
    Expr,
    Index,
    Lookup,
    MatrixCall,
    Multiply,
    Number,
    Opaque,
    Partial,
    Ref,
    Sum,
    free_counters,
    map_parts,
    refs_in,
    substitute,
    terms_of,
    walk,
)

MOST_SUMMED = 6  # terms of a Σ that is written out
MOST_FIGURES = 18  # numbers in one form of an equation


class Working(NamedTuple):
    """An equation in symbols, and the form of its right side into which the numbers are put."""

    equation: Equation
    form: Expr


class _NoNumber(Exception):
    """Raised where a part of a formula cannot be replaced by a number."""


def _array(circuit: Circuit, variable: Variable, t: int | None, grad: bool) -> np.ndarray:
    """The variable's value or gradient, at step ``t`` if it is in a scan."""
    return np.asarray(circuit.grad(variable.gate, t) if grad else circuit.value(variable.gate, t))


def whole_array_equation(circuit: Circuit, variable: Variable, t: int | None, grad: bool) -> Equation:
    """An equation for a value or a gradient at step ``t``: its entries, or its norm if it is large."""
    ref = Ref(variable, () if t is None else (Index((), t),), grad)
    value = _array(circuit, variable, t, grad)
    if is_small(value.shape):
        return Equation([ref, ArrayValue(value)])
    return Equation([Apply("norm", (ref,)), ArrayValue(np.asarray(norm(value)))], shape_text(value.shape))


def entry_value(circuit: Circuit, ref: Ref) -> np.ndarray:
    """The number that ``ref`` stands for. Its indices may hold look-ups, but no counters."""
    variable = variable_of(ref)
    cell = variable.cell
    at = [_position(circuit, index) for index in ref.indices]
    t = at.pop(0) if cell else 0
    if not all(0 <= i < size for i, size in zip(at, variable.gate.shape)):
        raise _NoNumber
    if cell is None or 0 <= t < cell.steps:
        return _array(circuit, variable, t, ref.grad)[tuple(at)]
    if t == cell.first - cell.direction and variable.is_state and not ref.grad:  # the initial state
        return np.asarray(cell.starts[cell.states.index(variable.gate)].value)[tuple(at)]
    raise _NoNumber


def _position(circuit: Circuit, index: Index) -> int:
    """The value of an index that has no counters."""
    position = index.offset
    for term, stride in index.terms:
        if isinstance(term, Lookup):
            position += stride * int(entry_value(circuit, term.ref))
    return position


def with_numbers(circuit: Circuit, expr: Expr) -> Expr | None:
    """``expr`` with a number in place of each variable, and with its sums written out.

    None if that is impossible, or too long, or a single number, which would only repeat the result.
    """
    if free_counters(expr) or _count_numbers(expr) > MOST_FIGURES:
        return None
    try:
        filled = _fill(circuit, expr)
    except _NoNumber:
        return None
    return None if _is_single_number(filled) else filled


def _fill(circuit: Circuit, expr: Expr) -> Expr:
    """Replace each entry and indicator in ``expr`` by its number, without doing any of the arithmetic."""
    match expr:
        case Ref():
            return ArrayValue(np.asarray(entry_value(circuit, expr)))
        case Delta(left, right, up_to):
            a, b = _position(circuit, left), _position(circuit, right)
            return ArrayValue(np.asarray(int(a <= b if up_to else a == b)))
        case Sum(counter, body, kind) if 0 < counter.size <= MOST_SUMMED:
            items = [_fill(circuit, substitute(body, {counter: Index((), i)})) for i in range(counter.size)]
            if len(items) == 1:
                return items[0]
            if kind != "sum":
                return Apply(kind, tuple(items))
            return Add(tuple(term for item in items for term in terms_of(item)))
        case Sum() | Partial() | Opaque() | MatrixCall():
            raise _NoNumber
        case Brace(body):
            return _fill(circuit, body)
        case Add(parts):
            return Add(tuple(term for part in parts for term in terms_of(_fill(circuit, part))))
    return map_parts(expr, lambda part: _fill(circuit, part), tidy=False)


def _is_single_number(expr: Expr) -> bool:
    """Whether ``expr`` is one number, perhaps with a minus sign in front."""
    match expr:
        case ArrayValue() | Number() | Multiply((Number(-1), ArrayValue())):
            return True
    return False


def _count_numbers(expr: Expr) -> int:
    """How many numbers ``expr`` would show with its sums written out. With too many, none is shown."""
    count = len(refs_in(expr))
    for part in walk(expr):
        if isinstance(part, Sum):
            count += (part.counter.size - 1) * _count_numbers(part.body)
    return count


def attach_numbers(
    circuit: Circuit, entry: Entry, workings: list[Working], steps: list[int], grad: bool
) -> None:
    """Add the numbers of a variable, or with ``grad`` of its gradient, to its entry in the derivation.

    An equation for a single number is worked through, and an array is just stated. A variable in a scan gets
    its numbers at each of ``steps``.
    """
    variable = entry.variable
    time_counters = 1 if variable.cell else 0
    are_single_numbers = all(
        len(equation.side.indices) == len(variable.shape)
        and len(free_counters(equation.side)) == time_counters
        for equation, _ in workings
    )
    if variable.cell:
        for t in steps:
            if are_single_numbers:
                entry.numbers_at[t] = [_worked_at_step(circuit, working, t) for working in workings]
            else:
                entry.numbers_at[t] = [whole_array_equation(circuit, variable, t, grad)]
        return
    if are_single_numbers:
        for equation, form in workings:
            _continue_with_numbers(circuit, equation, form)
    if not are_single_numbers or len(workings) > 1:
        entry.parts.append(whole_array_equation(circuit, variable, None, grad))


def _worked_at_step(circuit: Circuit, working: Working, t: int) -> Equation:
    """A new equation that works through the numbers of time step ``t``."""
    side = working.equation.side
    to = {side.indices[0].counter: Index((), t)}
    return _continue_with_numbers(circuit, Equation([substitute(side, to)]), substitute(working.form, to))


def _continue_with_numbers(circuit: Circuit, equation: Equation, form: Expr) -> Equation:
    """Append to an equation for one number both ``form`` with its numbers put in, and the result."""
    result = np.asarray(entry_value(circuit, equation.side))
    last = equation.forms[-1]
    ends_in_result = isinstance(last, Number) and last.value == result
    return equation.also(with_numbers(circuit, form), None if ends_in_result else ArrayValue(result))
