"""What each gate of a cell is for, read from what it multiplies, and what its level does to the gradient."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from loopgrad.graph import ops
from loopgrad.graph.core import Node, ancestors
from loopgrad.graph.loop import Loop
from loopgrad.show.flow.verdict import FADED

_EFFECTS = {
    "input gate": "It lets that share of what is new into the state, and that share of the state's gradient "
    "back to what made it.",
    "output gate": "It lets that share of the state out, and that share of the output's gradient in.",
    "reset gate": "It scales what the candidate reads of the old state, and the gradient on that path.",
}


class Role(NamedTuple):
    kind: str
    is_inverse: bool = False  # whether the old state is kept by 1 minus the gate


def _terms(node: Node) -> list[Node]:
    return [term for arg in node.args for term in _terms(arg)] if node.op is ops.ADD else [node]


def _products(gate: Node, nodes: list[Node], given: dict[Node, Any]) -> Iterator[tuple[Node, Node, bool]]:
    """Each product of the gate or of 1 minus it: the product, its other factor, and which of the two."""
    differences = [x for x in nodes if x.op is ops.SUBTRACT and x.args[1] is gate]
    complements = [x for x in differences if np.all(given.get(x.args[0], x.args[0].value) == 1)]
    for node in nodes:
        for mine, other in (node.args, node.args[::-1]) if node.op is ops.MULTIPLY else ():
            if mine is gate or mine in complements:
                yield node, other, mine is not gate


def role(gate: Node, loop: Loop, given: dict[Node, Any]) -> Role:
    """From the step's arithmetic alone, since a gate's letter proves nothing. ``given`` are its constants."""
    old, new = [port.node for port in loop.carries], [port.node for port in loop.new_carries]
    if gate.op is not ops.SIGMOID:
        return Role("candidate" if gate.op is ops.TANH and gate not in new else "activation")
    products, sums = list(_products(gate, loop.step.nodes, given)), [_terms(state) for state in new]
    for product, other, is_inverse in products:
        for before, terms in zip(old, sums):
            if other is before and product in terms:
                mixes = any(x in terms and way != is_inverse for x, _, way in products)
                return Role("update gate" if mixes else "forget gate", is_inverse)
    for product, other in [(x, y) for x, y, is_inverse in products if not is_inverse]:
        sources = {other, *ancestors([other])}
        if product in loop.step.outputs and sources.intersection(new):
            return Role("output gate")
        if any(product in terms and len(terms) > 1 for terms in sums):
            return Role("input gate")
        squashed = ancestors([node for node in loop.step.nodes if node.op is ops.TANH])
        if sources.intersection(old) and product in squashed:
            return Role("reset gate")
    return Role("gate")


def _fading(factor: float) -> str:
    steps = math.log(FADED) / math.log(factor) if 0 < factor < 1 else math.inf if factor else 0
    return f"{math.floor(steps) + 1:,} step{'s' * (steps >= 1)}" if steps < 1e6 else "over a million steps"


def effect(name: str, role: Role, value: np.ndarray, is_padded: bool) -> str:
    """A gate's level and its effect, in words. ``value`` has time first, and is 0 in padding."""
    live = np.ma.masked_array(value, (value == 0) & is_padded)
    if not live.count() or not np.isfinite(value).all():
        return "Is NaN or infinite at some steps." if live.count() else "Never runs."
    if role.kind == "candidate":
        slope = (1 - live**2).mean()
        return f"Mean size {abs(live).mean():.2g}. Its tanh passes on average {slope:.2g} of the gradient."
    level = f"Mean level {live.mean():.3g}."
    if role.kind not in ("forget gate", "update gate"):
        return f"{level} {_EFFECTS.get(role.kind, '')}".strip()
    # Factors multiply over the steps, so what counts is each unit's geometric mean.
    kept = np.ma.exp(np.ma.log(np.ma.maximum(1 - live if role.is_inverse else live, 1e-300)).mean(0))
    typical, best = float(np.ma.median(kept)), float(np.ma.max(kept))
    words = (
        f"{level} On the direct path through the state, each step back multiplies the gradient by "
        f"{'1 − ' * role.is_inverse}{name}. In a typical unit that compounds to {typical:.3g} a step, which "
        f"leaves under {FADED:.0%} after {_fading(typical)}"
    )
    more = f"; in the one that keeps most, to {best:.3g} and {_fading(best)}"
    return words + more * (best > typical * 1.001) + "."
