"""Finding out how wrong answers came about.

They are taken in the order of the backward pass. An answer *follows* if the slips that were found before it
give its numbers. Otherwise each usual slip is made in turn, and one is named only if it gives those numbers.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from loopgrad.show.circuit.variables import Circuit
from loopgrad.show.circuit.wiring import Wiring
from loopgrad.show.language import translate
from loopgrad.show.marking import messages
from loopgrad.show.marking.answers import Answer, Slot
from loopgrad.show.marking.chain import Chain, Gradients, Place, Slip, can_unroll, running_order
from loopgrad.show.marking.slips import AsClaimed, Catalogue, Usual
from loopgrad.show.marking.tolerance import Tolerance

MOST_EFFORT = 100_000  # derivative rules that one search applies, which takes a few seconds
LEEWAY = 3  # times the tolerance: numbers that were computed from rounded ones are a little further off
NEARLY = Tolerance(0.02, by_hand=True)  # what comes of working with two or three digits


class Finding(NamedTuple):
    """What is known of one wrong answer. ``slot`` is its first wrong one in the backward pass."""

    slot: Slot
    comment: str
    follows: bool = False


class Diagnosis:
    """The search for the slips behind the answers that could be compared."""

    def __init__(
        self, wiring: Wiring, circuit: Circuit, answers: Sequence[Answer], tolerance: Tolerance
    ) -> None:
        self._wiring, self._circuit, self._answers, self._tolerance = wiring, circuit, answers, tolerance
        self._loose = tolerance._replace(relative=LEEWAY * tolerance.relative)
        self._made: list[tuple[Answer, Slip]] = []  # each slip so far, with the answer that showed it

    def findings(self) -> dict[Answer, Finding]:
        """A finding for each wrong answer, in the order of the backward pass."""
        order, first_wrong = running_order(self._wiring), {}
        for answer in self._answers:
            pairs = zip(answer.slots, answer.claims)
            if wrong := [slot for slot, x in pairs if not self._tolerance.holds(x, slot.grad).all()]:
                first_wrong[answer] = max(wrong, key=lambda slot: (order(slot.place), slot.part))
        in_order = sorted(first_wrong, key=lambda answer: order(first_wrong[answer].place), reverse=True)
        return {answer: self._explain(answer, first_wrong[answer]) for answer in in_order}

    @cached_property
    def _chain(self) -> Chain | None:
        """The backward pass; None if it is too large, or if without slips it does not give the gradients."""
        if not can_unroll(self._wiring):
            return None
        chain = Chain(self._wiring)
        for slot in (slot for answer in self._answers for slot in answer.slots):
            if not np.allclose(_at(chain.true, slot), slot.grad, 1e-4, 1e-5, equal_nan=True):
                return None
        return chain

    def _explain(self, answer: Answer, slot: Slot) -> Finding:
        if np.isnan(slot.grad).any():
            return Finding(slot, translate(messages.TRUE_NAN))
        if cause := self._cause(answer):
            return Finding(slot, translate(messages.FOLLOWS_FROM, name=cause.label), follows=True)
        comment, slip = self._in_writing(answer), None
        if not comment and (slip := self._search(answer, slot)):
            comment = slip.sentence
            if slip.at is not None:
                comment += " " + translate(messages.AT_ONE_STEP, step=slip.at + 1)
        if not comment and answer.is_right(NEARLY):
            comment = translate(messages.NEARLY_RIGHT)
        if not comment:
            is_complete = self._chain is not None and self._chain.effort <= MOST_EFFORT
            comment = translate(messages.UNEXPLAINED) if is_complete else translate(messages.UNSEARCHED)
        self._made.append((answer, slip or _as_claimed(answer)))
        return Finding(slot, comment)

    def _gives(self, answer: Answer, numbers: Sequence[np.ndarray]) -> bool:
        """Whether ``numbers`` are what a wrong answer claims, and are themselves clearly not the gradient."""
        is_gradient = all(self._loose.holds(x, slot.grad).all() for x, slot in zip(numbers, answer.slots))
        return answer.agrees(numbers, self._loose) and not is_gradient

    def _is_result(self, answer: Answer, gradients: Gradients) -> bool:
        """Whether a wrong answer is what a backward pass with slips gave."""
        return self._gives(answer, [_at(gradients, slot) for slot in answer.slots])

    def _cause(self, answer: Answer) -> Answer | None:
        """The earlier wrong answer from which this one follows, alone or with those before it."""
        if self._chain is None:
            return None
        for count, (earlier, slip) in enumerate(self._made, 1):
            # Going on from the claims also covers a slip that another, with the same numbers, was taken for.
            trials: list[list[Slip]] = [[x for _, x in self._made[:count]], [slip], [_as_claimed(earlier)]]
            for slips in trials:
                if self._chain.effort <= MOST_EFFORT and self._is_result(
                    answer, self._chain.gradients(slips)
                ):
                    return earlier
        return None

    def _in_writing(self, answer: Answer) -> str:
        """The sentence for a slip that needs no backward pass to be seen, or an empty string."""
        grads = [slot.grad for slot in answer.slots]
        value_given = translate(messages.VALUE_GIVEN, name=answer.label)
        forms = {
            translate(messages.OPPOSITE_SIGN): [-g for g in grads],
            value_given: [x.value for x in answer.slots],
        }
        if grads[0].ndim >= 2 and grads[0].shape[-1] == grads[0].shape[-2]:
            forms[translate(messages.TRANSPOSED_ANSWER)] = [np.swapaxes(g, -1, -2) for g in grads]
        forms[translate(messages.REVERSED_STEPS)] = grads[::-1]
        one_later = {slot.step - 1: slot.grad for slot in answer.all_slots if slot.step is not None}
        if all(slot.step in one_later for slot in answer.slots) and answer.slots[0].step == 0:
            forms[translate(messages.SHIFTED_STEPS)] = [one_later[slot.step or 0] for slot in answer.slots]
        return next((sentence for sentence, numbers in forms.items() if self._gives(answer, numbers)), "")

    def _search(self, answer: Answer, slot: Slot) -> Usual | None:
        """The usual slip that gives an answer: at every step if there is one, and else at a single step."""
        if self._chain is None:
            return None
        slips = list(Catalogue(self._chain, self._circuit).toward([x.place for x in answer.slots]))
        best = self._best(self._chain, answer, slips)
        if best is None and slot.place.t is not None:
            cell = self._wiring.cell[slot.place.gate]
            times = [t for t in (slot.place.t, slot.place.t + cell.direction) if 0 <= t < cell.steps]
            best = self._best(self._chain, answer, [slip.only_at(t) for t in times for slip in slips])
        return best

    def _best(self, chain: Chain, answer: Answer, slips: Iterable[Usual]) -> Usual | None:
        """Of the slips that give an answer, the first that agrees with the most other answers too.

        Each is tried on top of the slips that were found earlier, and alone.
        """
        earlier = [slip for _, slip in self._made]
        best, most = None, 0
        for slip in slips:
            trials: list[list[Slip]] = [[*earlier, slip], [slip]] if earlier else [[slip]]
            for made in trials:
                if chain.effort > MOST_EFFORT or most == len(self._answers):
                    return best
                gradients = chain.gradients(made)
                if self._is_result(answer, gradients):
                    count = sum(
                        other.agrees([_at(gradients, slot) for slot in other.slots], self._loose)
                        for other in self._answers
                    )
                    if count > most:
                        best, most = slip, count
        return best


def _at(gradients: Gradients, slot: Slot) -> np.ndarray:
    """A slot's gradient in a backward pass. It is 0 if the output does not depend on its place."""
    if slot.place not in gradients:
        return np.zeros_like(slot.grad)
    return np.asarray(gradients[slot.place], np.result_type(gradients[slot.place], slot.grad))[slot.part]


def _as_claimed(answer: Answer) -> AsClaimed:
    """The slip of taking an answer's claims for the gradients."""
    claims: dict[Place, np.ndarray] = {}
    for slot, claim in zip(answer.slots, answer.claims):
        claim = claim if np.iscomplexobj(slot.grad) else claim.real
        if not slot.part:
            claims[slot.place] = claim
            continue
        if slot.place not in claims:  # the steps of a sequence that were not answered stay as they are
            claims[slot.place] = np.stack([x.grad for x in answer.all_slots])
        claims[slot.place][slot.part] = claim
    return AsClaimed(claims)
