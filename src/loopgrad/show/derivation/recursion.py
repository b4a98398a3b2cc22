"""Backpropagation through time: a state's gradient from its own step and from the step after."""

from collections.abc import Callable
from typing import Any

import numpy as np

from loopgrad.graph.core import constant
from loopgrad.show.circuit.gates import Cell
from loopgrad.show.circuit.variables import Circuit, Variable
from loopgrad.show.derivation import numbers
from loopgrad.show.derivation.entries import Entry, Equation, Words
from loopgrad.show.derivation.links import Link, jacobians, links_to, next_step_links, own_indices
from loopgrad.show.derivation.slopes import slope_lines
from loopgrad.show.figures import is_small
from loopgrad.show.formulas.expressions import (
    ZERO,
    Array,
    Brace,
    Expr,
    Index,
    Ref,
    Total,
    chain,
    free_counters,
    joined,
    size,
    substitute,
    terms_of,
)

LONGEST_PUT_IN = 12  # a slope between states that the recursion repeats in full


def recursion(circuit: Circuit, entry: Entry, upstream: Callable[[Link], Expr]) -> None:
    state = entry.variable
    cell: Any = state.cell
    at = own_indices(state)
    side, now = Ref(state, at), Ref(state, at[:1])
    own = [link for link in links_to(side) if link.user.has_gradient]
    direct = [link for link in next_step_links(side) if link.user.has_gradient]
    outputs = [y.args[0] for y in cell.stacked]
    ends = [x for x in circuit.variables if x.gate in cell.states + outputs and x.has_gradient]
    between = jacobians(side, ends)
    after = "one that runs next" if cell.reverse else "next"

    entry.parts.append(
        ["Write ", Ref(state, at[:1], grad=True), " for ", Total(now), ", the whole gradient of the state."]
    )
    entry.parts += slope_lines(circuit, own)
    if carriers := between or direct:
        how = ", multiplying the slopes along each path and adding the paths" if between else ""
        entry.parts.append([f"From one step to the {after}{how}:"])
        entry.parts += [Equation([link.partial]).also(link.slope) for link in carriers]
    short = bool(between) and all(size(link.slope) <= LONGEST_PUT_IN for link in carriers)
    entry.parts += [
        Equation([x.partial]).also(x.slope) for x in direct if between and not short and x.user not in ends
    ]
    uncut = _uncut(cell, at, state.letters)

    def carried(links: list[Link], slope: Callable[[Link], Expr]) -> Expr:
        terms = joined([link.term(link.upstream, slope(link)) for link in links])
        return chain(uncut, terms) if uncut and links else terms

    own_partials = joined([link.term(upstream(link), link.partial) for link in own])
    own_slopes = joined([link.term(upstream(link), link.slope) for link in own])
    back = carried(carriers if short else direct, lambda link: link.slope)

    def braced(*parts: Expr) -> Expr:
        words = "own step" if any(link.user.is_state for link in own) else "own loss", "carried back"
        return joined([Brace(*pair) for pair in zip(parts, words) if pair[0] != ZERO])

    slopes = joined([term for part in (own_slopes, back) if part != ZERO for term in terms_of(part)])
    partials = braced(own_partials, carried(carriers, lambda link: link.partial))
    equation = Equation([Ref(state, at, grad=True), partials], for_matrices=braced(own_slopes, back))
    entry.parts += [_introduction(cell, bool(direct), uncut), equation.also(slopes)]
    entry.parts += _reach(side, between or [])

    for t in cell.shown[:: -cell.direction]:
        entry.moments[t] = [_at_step(circuit, state, at, t, own_slopes if t == cell.last else slopes)]


def _uncut(cell: Cell, at: tuple[Index, ...], letters: dict[int, str]) -> Expr | None:
    """The factor by which ``truncate`` cuts the carried gradient."""
    if cell.cuts is None:
        return None
    kept = (~cell.cuts).astype(np.int64)
    indices = (at[0] + cell.direction, *at[1 : kept.ndim])
    return Ref(Variable("kept", kept.shape, times={0}, letters=letters, gate=constant(kept)), indices)


def _introduction(cell: Cell, is_carried: bool, uncut: Expr | None) -> Words:
    if not is_carried:
        return ["No later step passes a gradient to this state, so"]
    last = "At the step that runs last" if cell.reverse else "At the last step"
    words: Words = [f"This gives a recursion that runs backward. {last} nothing is carried back"]
    return words + (
        [", and ", uncut, " is 0 where truncation cuts the gradient and 1 elsewhere:"] if uncut else [":"]
    )


def _reach(side: Ref, between: list[Link]) -> list[Words]:
    """What the repeated product does, where the state reaches itself entry by entry."""
    for link in between:
        if link.user is side.symbol and not link.counters:
            if isinstance(link.slope, Ref) and link.slope.symbol.cell is not None:  # type: ignore[attr-defined]
                return [
                    [
                        "The direct path from ",
                        Ref(side.symbol, side.indices[:1]),
                        " to ",
                        Ref(side.symbol, link.top.indices[:1]),
                        " passes no weight matrix and no squashing function: ",
                        "each step only multiplies the gradient by ",
                        Ref(link.slope.symbol, link.slope.indices[:1]),
                        ". While that stays near 1, the gradient travels far.",
                    ]
                ]
            words = ". It vanishes if these factors stay below 1 in size, and explodes if they stay above."
            return [
                [
                    "Along this path, each step back multiplies the gradient by one more ",
                    link.partial,
                    words,
                ]
            ]
    return []


def _at_step(circuit: Circuit, state: Variable, at: tuple[Index, ...], t: int, form: Expr) -> Equation:
    cell: Any = state.cell
    equation = numbers.whole(circuit, state, t, grad=True)
    if not is_small(state.gate.shape):
        return equation
    side, total = equation.forms
    own, carried = (np.asarray(part(cell.states.index(state.gate), t)) for part in (cell.own, cell.carried))
    split = joined([Brace(Array(own), "own"), Brace(Array(carried), "carried back")])
    form = substitute(form, {free_counters(Ref(state, at))[0]: Index((), t)})
    filled = numbers.filled_in(circuit, form) if carried.size == 1 else None
    return Equation([side]).also(filled, None if t == cell.last else split, total)
