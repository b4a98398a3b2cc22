"""From a dict of answers to their ``Marks``: the work behind ``Work.check``."""

import math
from collections.abc import Mapping
from numbers import Real

import numpy as np

from loopgrad.pytree import PyTree
from loopgrad.show.figures import entry_grid, format_number, is_small
from loopgrad.show.language import translate
from loopgrad.show.marking import messages
from loopgrad.show.marking.answers import Answer, Named, read_answers
from loopgrad.show.marking.chain import running_order
from loopgrad.show.marking.diagnosis import Diagnosis, Finding
from loopgrad.show.marking.marks import Line, Marks, Row
from loopgrad.show.marking.tolerance import Tolerance
from loopgrad.show.settings import current

FOUR_DIGITS = 1e-3  # at most one unit in the fourth significant digit, as a share
MOST_LINES = 12  # steps of one answer that the table shows


def check(work: Named, answers: Mapping[str, PyTree], rtol: float | None, digits: int | None) -> Marks:
    """Mark the answers. ``Work.check`` explains the arguments, and ``digits`` are those of its solution."""
    if not isinstance(answers, Mapping):
        raise TypeError(
            "check takes a dict from the names of variables to their gradients, such as {'x': 1.5}, but "
            f"this is a {type(answers).__name__}"
        )
    if rtol is not None and not (isinstance(rtol, Real) and 0 <= rtol < math.inf):
        raise ValueError(f"rtol is the share by which an answer may be off, such as 0.01, not {rtol!r}")
    tolerance = Tolerance(FOUR_DIGITS, by_hand=True, digits=digits) if rtol is None else Tolerance(rtol)

    read = [x for name, given in answers.items() for x in read_answers(work, name, given, tolerance)]
    compared = [answer for answer in read if not answer.problem]
    findings = Diagnosis(work._wiring, work._circuit, compared, tolerance).findings()
    first = next(iter(findings), None)

    order = running_order(work._wiring)
    compared.sort(key=lambda answer: max(order(slot.place) for slot in answer.slots), reverse=True)
    rows = [_row(answer, findings.get(answer), answer is first, tolerance) for answer in compared]
    for answer in read:
        if answer.problem:
            mark = (
                translate(messages.BLANK)
                if answer.problem == translate(messages.NOT_FILLED)
                else translate(messages.WRONG)
            )
            rows.append(Row(answer.label, [Line("", "", "", mark)], answer.problem))

    failed = {answer.name for answer in read if answer.problem or answer in findings}
    wrong = [name for name in answers if name in failed]
    summary = _summary(len(answers), len(wrong))
    if first is not None:
        step = findings[first].slot.step
        template = messages.FIRST_AT if step is None else messages.FIRST_AT_STEP
        summary += " " + translate(template, name=first.label, step=step)
    first_slip = None if first is None else first.label
    return Marks(bool(answers) and not wrong, wrong, first_slip, summary, rows, current().language)


def _summary(count: int, wrong: int) -> str:
    """The sentence that says how many answers are right."""
    if not count:
        return translate(messages.NO_ANSWERS)
    if wrong:
        return translate(messages.SOME_RIGHT, right=count - wrong, count=count)
    return translate(messages.ONE_RIGHT) if count == 1 else translate(messages.ALL_RIGHT, count=count)


def _row(answer: Answer, finding: Finding | None, is_first: bool, tolerance: Tolerance) -> Row:
    """The table's lines for an answer that was compared. Of many steps, it has those round the first slip."""
    pairs = list(zip(answer.slots, answer.claims))
    focus = next((i for i, (slot, _) in enumerate(pairs) if finding and slot is finding.slot), 0)
    start = max(0, min(focus - MOST_LINES // 2, len(pairs) - MOST_LINES))
    lines, comment = [], finding.comment if finding else ""
    for slot, claim in pairs[start : start + MOST_LINES]:
        step, holds = "" if slot.step is None else str(slot.step), tolerance.holds(claim, slot.grad)
        if finding is None or holds.all():
            lines.append(Line(step, _written(claim), "", translate(messages.RIGHT)))
            continue
        mark = translate(messages.FOLLOWS) if finding.follows else translate(messages.WRONG)
        if slot is finding.slot and is_first:
            mark = translate(messages.FIRST_SLIP)
        lines.append(Line(step, _written(claim), _written(slot.grad), mark))
        if slot is finding.slot and not is_small(claim.shape):
            index = tuple(np.argwhere(~holds)[0].tolist())
            given, correct = format_number(claim[index]), format_number(slot.grad[index])
            comment += " " + translate(messages.FIRST_ENTRY, index=list(index), given=given, correct=correct)
    gap = [Line("…", "", "", "")]
    before, after = gap if start else [], gap if start + MOST_LINES < len(pairs) else []
    return Row(answer.label, before + lines + after, comment)


def _written(array: np.ndarray) -> str:
    """An array as text, with a line for each row."""
    rows = entry_grid(np.asarray(array))
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join("  ".join(entry.rjust(n) for entry, n in zip(row, widths)) for row in rows)
