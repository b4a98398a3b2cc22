"""Recognising a recurrent cell's gates, and wording their effect on the gradient, for ``Flow.effects``.

A gate here is an activation inside the step, such as an LSTM's forget gate. Its role is read from what it
multiplies, since its letter proves nothing.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from loopgrad.graph import ops
from loopgrad.graph.core import Node, ancestors
from loopgrad.graph.loop import Loop
from loopgrad.graph.types import Array
from loopgrad.show.flow import messages
from loopgrad.show.flow.verdict import FADED, reach_at, steps_in_words, written_factor
from loopgrad.show.language import translate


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


def _fading(factor: float) -> dict[str, str]:
    """As fields of a sentence: a factor, and after how many steps of it a gradient has faded."""
    steps = reach_at(factor) + 1
    if steps >= 1e6:
        return {"factor": f"{factor:.3g}", "distance": translate(messages.COUNTLESS_STEPS)}
    return {"factor": written_factor(factor), "distance": steps_in_words(int(steps))}


def describe_effect(name: str, role: GateRole, value: np.ndarray, is_padded: bool) -> str:
    """A gate's mean level and its effect on the gradient. ``value`` has time first, and is 0 in padding."""
    live = np.ma.masked_array(value, (value == 0) & is_padded)
    if not live.count():
        return translate(messages.NEVER_RUNS)
    if not np.isfinite(value).all():
        return translate(messages.GATE_NOT_FINITE)
    if role.kind == "candidate":
        return translate(messages.CANDIDATE, size=abs(live).mean(), slope=(1 - live**2).mean())
    sentences = [translate(messages.LEVEL, level=live.mean())]
    if role.kind in messages.EFFECTS:
        sentences.append(translate(messages.EFFECTS[role.kind]))
    elif role.kind in ("forget gate", "update gate"):
        factors, factor_name = (1 - live, f"1 − {name}") if role.is_inverse else (live, name)
        # The factors multiply over the steps, so what counts is each unit's geometric mean.
        means = np.ma.exp(np.ma.log(np.ma.maximum(factors, 1e-300)).mean(0))
        typical, best = float(np.ma.median(means)), float(np.ma.max(means))
        sentences.append(translate(messages.DIRECT_PATH, factor=factor_name))
        sentences.append(translate(messages.TYPICAL_UNIT, faded=FADED, **_fading(typical)))
        if best > typical * 1.001:
            sentences.append(translate(messages.BEST_UNIT, **_fading(best)))
    return " ".join(sentences)
