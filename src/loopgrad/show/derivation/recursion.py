"""Backpropagation through time: the entry of a derivation for a scan's state. ``backward`` calls it.

The state's gradient δ[t] has two parts. The *own* part comes from the state's users at step t, and the
*carried* part from step t + 1:

    δ[t] = dL/dO[t] · ∂O[t]/∂H[t] + δ[t+1] · ∂H[t+1]/∂H[t]

A *link* is one local slope, such as ∂O[t]/∂H[t], and a *cell* is a scan as the circuit shows it.
"""

from collections.abc import Callable

import numpy as np

from loopgrad.graph.core import constant
from loopgrad.show.circuit.gates import Cell
from loopgrad.show.circuit.variables import Circuit, Variable, variable_of
from loopgrad.show.derivation import numbers
from loopgrad.show.derivation.entries import Entry, Equation, Words
from loopgrad.show.derivation.links import Link, fresh_indices, jacobians, links_to, next_step_links
from loopgrad.show.derivation.slopes import slope_lines
from loopgrad.show.figures import is_small
from loopgrad.show.formulas.expressions import (
    ZERO,
    ArrayValue,
    Brace,
    Expr,
    Index,
    Ref,
    TotalDerivative,
    chain,
    complexity,
    substitute,
    terms_of,
    unmerged_sum,
)
from loopgrad.show.language import message, translate

LONGEST_PUT_IN = 12  # the greatest complexity of a Jacobian that is written out inside the recursion


def write_recursion(circuit: Circuit, entry: Entry, upstream: Callable[[Link], Expr]) -> None:
    """Fill in a state's entry: its local slopes, the recursion for δ, and the numbers at each step.

    ``upstream(link)`` is how to write the gradient of a user in the state's own step.
    """
    state = entry.variable
    cell = state.own_cell
    at = fresh_indices(state)
    side = Ref(state, at)
    own_links = [link for link in links_to(side) if link.user.has_gradient]
    next_links = [link for link in next_step_links(side) if link.user.has_gradient]
    ends = _step_results(circuit, cell)
    step_jacobians = jacobians(side, ends) or []

    delta, gradient = Ref(state, at[:1], grad=True), TotalDerivative(Ref(state, at[:1]))
    template = message("Write {delta} for {gradient}, the whole gradient of the state.")
    entry.parts.append(Words(template, delta=delta, gradient=gradient))
    entry.parts += slope_lines(circuit, own_links)

    # The carried part is stated with the Jacobians of a whole step, or failing that with the state's direct
    # users in the next step. It is worked out with the Jacobians only if they are short.
    stated = step_jacobians or next_links
    are_short = all(complexity(link.slope) <= LONGEST_PUT_IN for link in step_jacobians)
    worked_out = stated if are_short else next_links
    if stated:
        entry.parts.append(_introduce_step(cell, bool(step_jacobians)))
        entry.parts += [Equation([link.partial]).also(link.slope) for link in stated]
    if not are_short:
        entry.parts += [Equation([x.partial]).also(x.slope) for x in next_links if x.user not in ends]

    mask = _truncation_mask(state, at)
    own_partials = unmerged_sum([link.term(upstream(link), link.partial) for link in own_links])
    own_slopes = unmerged_sum([link.term(upstream(link), link.slope) for link in own_links])
    carried_partials = _masked_sum([link.term(link.upstream, link.partial) for link in stated], mask)
    carried_slopes = _masked_sum([link.term(link.upstream, link.slope) for link in worked_out], mask)
    nonzero = [part for part in (own_slopes, carried_slopes) if part != ZERO]
    slopes = unmerged_sum([term for part in nonzero for term in terms_of(part)])

    caption = (
        translate("own step") if any(link.user.is_state for link in own_links) else translate("own loss")
    )
    equation = Equation(
        [Ref(state, at, grad=True), _captioned_sum(own_partials, caption, carried_partials)],
        for_matrices=_captioned_sum(own_slopes, caption, carried_slopes),
    )
    entry.parts += [*_introduction(cell, bool(next_links), mask), equation.also(slopes)]
    if remark := _long_range_remark(side, step_jacobians):
        entry.parts.append(remark)
    for t in cell.shown[:: -cell.direction]:
        entry.numbers_at[t] = [
            _numbers_at_step(circuit, state, at, t, own_slopes if t == cell.last else slopes)
        ]


def _step_results(circuit: Circuit, cell: Cell) -> list[Variable]:
    """The variables through which a gradient enters a cell's step: its new states and its outputs.

    The Jacobians of a whole step, such as ∂H[t+1]/∂H[t], are written for these.
    """
    gates = cell.states + [port.args[0] for port in cell.stacked]
    return [variable for variable in circuit.variables if variable.gate in gates and variable.has_gradient]


def _masked_sum(terms: list[Expr], mask: Expr | None) -> Expr:
    """The sum of the terms, times the truncation mask if there is one."""
    total = unmerged_sum(terms)
    return chain(mask, total) if mask and terms else total


def _captioned_sum(own: Expr, own_caption: str, carried: Expr) -> Expr:
    """``own + carried``, with a captioned brace under each part that is not 0."""
    parts = Brace(own, own_caption), Brace(carried, translate("carried back"))
    return unmerged_sum([part for part in parts if part.body != ZERO])


def _truncation_mask(state: Variable, at: tuple[Index, ...]) -> Expr | None:
    """The factor ``kept[t+1]``, which is 0 where ``truncate`` cuts the gradient. None without truncation."""
    cell = state.own_cell
    if cell.cuts is None:
        return None
    kept = (~cell.cuts).astype(np.int64)
    symbol = Variable(translate("kept"), kept.shape, times={0}, letters=state.letters, gate=constant(kept))
    return Ref(symbol, (at[0] + cell.direction, *at[1 : kept.ndim]))


def _introduce_step(cell: Cell, spans_whole_step: bool) -> Words:
    """The sentence that comes before the slopes from one step to the next."""
    if spans_whole_step and cell.reverse:
        return Words(
            "From one step to the one that runs next, multiplying the slopes along each path and adding the "
            "paths:"
        )
    if spans_whole_step:
        return Words(
            "From one step to the next, multiplying the slopes along each path and adding the paths:"
        )
    return Words(
        message("From one step to the one that runs next:")
        if cell.reverse
        else message("From one step to the next:")
    )


def _introduction(cell: Cell, is_carried: bool, mask: Expr | None) -> list[Words]:
    """The sentences that come before the recursion."""
    if not is_carried:
        return [Words("No later step passes a gradient to this state, so")]
    sentences = []
    if mask is not None:
        template = message("The factor {mask} is 0 where truncation cuts the gradient, and 1 elsewhere.")
        sentences.append(Words(template, mask=mask))
    if cell.reverse:
        template = message(
            "This gives a recursion that runs backward. At the step that runs last nothing is carried back:"
        )
    else:
        template = message(
            "This gives a recursion that runs backward. At the last step nothing is carried back:"
        )
    return [*sentences, Words(template)]


def _long_range_remark(side: Ref, step_jacobians: list[Link]) -> Words | None:
    """A remark on vanishing gradients, if each entry of the state is carried on by itself."""
    for link in step_jacobians:
        if link.user is not side.symbol or link.counters:
            continue
        if isinstance(link.slope, Ref) and variable_of(link.slope).cell is not None:  # such as a forget gate
            return Words(
                "The direct path from {state} to {next_state} passes no weight matrix and no squashing "
                "function: each step only multiplies the gradient by {factor}. While that stays near 1, the "
                "gradient travels far.",
                state=Ref(side.symbol, side.indices[:1]),
                next_state=Ref(side.symbol, link.top.indices[:1]),
                factor=Ref(link.slope.symbol, link.slope.indices[:1]),
            )
        return Words(
            "Along this path, each step back multiplies the gradient by one more {factor}. It vanishes if "
            "these factors stay below 1 in size, and explodes if they stay above.",
            factor=link.partial,
        )
    return None


def _numbers_at_step(
    circuit: Circuit, state: Variable, at: tuple[Index, ...], t: int, form: Expr
) -> Equation:
    """δ at step ``t`` in numbers, split into its two parts.

    A single number is also worked out from ``form``.
    """
    cell = state.own_cell
    equation = numbers.whole_array_equation(circuit, state, t, grad=True)
    if not is_small(state.gate.shape):
        return equation
    side, total = equation.forms
    position = cell.states.index(state.gate)
    own, carried = np.asarray(cell.own(position, t)), np.asarray(cell.carried(position, t))
    equation = Equation([side])
    if carried.size == 1:
        equation.also(numbers.with_numbers(circuit, substitute(form, {at[0].counter: Index((), t)})))
    if t != cell.last:
        equation.also(
            unmerged_sum(
                [
                    Brace(ArrayValue(own), translate("own")),
                    Brace(ArrayValue(carried), translate("carried back")),
                ]
            )
        )
    return equation.also(total)
