"""Recognising a recurrent cell's gates, and wording their effect on the gradient, for ``Flow.effects``.

A gate here is an activation inside the step, such as an LSTM's forget gate. Its role is read from what it
multiplies, since its letter proves nothing.
"""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from loopgrad.graph import ops
from loopgrad.graph.core import Node, ancestors
from loopgrad.graph.loop import Loop
from loopgrad.graph.types import Array
from loopgrad.show.flow.verdict import FADED

_EFFECTS = {
    "input gate": "It lets that share of what is new into the state, and that share of the state's gradient "
    "back to what made it.",
    "output gate": "It lets that share of the state out, and that share of the output's gradient in.",
    "reset gate": "It scales what the candidate reads of the old state, and the gradient on that path.",
}


class GateRole(NamedTuple):
    """What an activation does in its cell."""

    kind: str
    """A name such as "forget gate" or "candidate"; "gate" for any other sigmoid, and else "activation"."""
    is_inverse: bool = False
    """Whether the old state is multiplied by 1 minus the gate, and not by the gate itself."""


class _Product(NamedTuple):
    """A node that multiplies ``other`` by a gate, or if ``is_inverse`` by 1 minus the gate."""

    node: Node
    other: Node
    is_inverse: bool


def _terms(node: Node) -> list[Node]:
    """The nodes that ``node`` is the sum of, or just itself if it is no sum.

    ``find_role`` looks among a new state's terms for a product such as ``f * c``, which marks a forget gate.
    """
    return [term for arg in node.args for term in _terms(arg)] if node.op is ops.ADD else [node]


def _products(gate: Node, nodes: list[Node], consts: Mapping[Node, Array]) -> Iterator[_Product]:
    """Yield each multiplication among ``nodes`` by the gate, or by 1 minus the gate.

    ``nodes`` are those of the step, and ``consts`` has the values of its constant inputs, one of which may be
    that 1.
    """
    differences = [x for x in nodes if x.op is ops.SUBTRACT and x.args[1] is gate]
    complements = [x for x in differences if np.all(consts.get(x.args[0], x.args[0].value) == 1)]
    for node in nodes:
        if node.op is ops.MULTIPLY:
            for factor, other in (node.args, node.args[::-1]):
                if factor is gate or factor in complements:
                    yield _Product(node, other, is_inverse=factor is not gate)


def find_role(gate: Node, loop: Loop, consts: Mapping[Node, Array]) -> GateRole:
    """The role of an activation in the loop's step.

    ``consts`` has the values of the step's constant inputs.
    """
    old_states, new_states = [port.node for port in loop.carries], [port.node for port in loop.new_carries]
    if gate.op is not ops.SIGMOID:
        return GateRole("candidate" if gate.op is ops.TANH and gate not in new_states else "activation")
    products = list(_products(gate, loop.step.nodes, consts))
    sums = [_terms(state) for state in new_states]

    for product in products:
        for old_state, terms in zip(old_states, sums):
            if product.other is old_state and product.node in terms:
                # An update gate also lets the new in by its complement, as in z * h + (1 - z) * n.
                mixes = any(x.node in terms and x.is_inverse != product.is_inverse for x in products)
                return GateRole("update gate" if mixes else "forget gate", product.is_inverse)

    feeds_a_tanh = ancestors([node for node in loop.step.nodes if node.op is ops.TANH])
    for product in products:
        if product.is_inverse:
            continue
        sources = set(ancestors([product.other]))
        if product.node in loop.step.outputs and sources.intersection(new_states):
            return GateRole("output gate")
        if any(product.node in terms and len(terms) > 1 for terms in sums):
            return GateRole("input gate")
        if sources.intersection(old_states) and product.node in feeds_a_tanh:
            return GateRole("reset gate")
    return GateRole("gate")


def _steps_to_fade(factor: float) -> str:
    """In words, after how many steps a gradient has faded if each step multiplies it by ``factor``."""
    steps = math.log(FADED) / math.log(factor) if 0 < factor < 1 else 0
    if factor >= 1 or steps >= 1e6:
        return "over a million steps"
    return "1 step" if steps < 1 else f"{math.floor(steps) + 1:,} steps"


def describe_effect(name: str, role: GateRole, value: np.ndarray, is_padded: bool) -> str:
    """A gate's mean level and its effect on the gradient. ``value`` has time first, and is 0 in padding."""
    live = np.ma.masked_array(value, (value == 0) & is_padded)
    if not live.count():
        return "Never runs."
    if not np.isfinite(value).all():
        return "Is NaN or infinite at some steps."
    if role.kind == "candidate":
        slope = (1 - live**2).mean()
        return f"Mean size {abs(live).mean():.2g}. Its tanh passes on average {slope:.2g} of the gradient."
    level = f"Mean level {live.mean():.3g}."
    if role.kind not in ("forget gate", "update gate"):
        return f"{level} {_EFFECTS.get(role.kind, '')}".strip()
    factors, factor_name = (1 - live, f"1 − {name}") if role.is_inverse else (live, name)
    # The factors multiply over the steps, so what counts is each unit's geometric mean.
    means = np.ma.exp(np.ma.log(np.ma.maximum(factors, 1e-300)).mean(0))
    typical, best = float(np.ma.median(means)), float(np.ma.max(means))
    words = (
        f"{level} On the direct path through the state, each step back multiplies the gradient by "
        f"{factor_name}. In a typical unit that compounds to {typical:.3g} a step, which "
        f"leaves under {FADED:.0%} after {_steps_to_fade(typical)}"
    )
    if best > typical * 1.001:
        words += f"; in the one that keeps most, to {best:.3g} and {_steps_to_fade(best)}"
    return f"{words}."
