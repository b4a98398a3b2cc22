"""Turning a derivation into a worksheet: its inputs and formulas stay, and each answer becomes a blank.

    q = p z = 2 · 3 = 6   ->   q = p z = ______

The numbers are removed before anything is printed, so not even a line break depends on an answer.
"""

from dataclasses import replace

from loopgrad.show import settings
from loopgrad.show.circuit.variables import Circuit
from loopgrad.show.derivation.entries import Entry, Equation, Part
from loopgrad.show.derivation.writing import Derivation
from loopgrad.show.figures import blanks
from loopgrad.show.formulas.expressions import (
    ZERO,
    ArrayValue,
    Brace,
    Delta,
    Expr,
    Partial,
    Ref,
    map_parts,
    walk,
)
from loopgrad.show.language import message

INSTRUCTION = message(
    "Fill in the blanks: first the values, going forward, and then the gradients, going backward."
)
NAME = message("Name:")


def derive(circuit: Circuit, matrix: bool = False) -> Derivation:
    """The derivation of a circuit, with blanks if the current settings ask for a worksheet."""
    derivation = Derivation(circuit, matrix)
    if settings.current().worksheet:
        derivation.forward = [_blank_entry(entry, is_forward=True) for entry in derivation.forward]
        derivation.backward = [_blank_entry(entry, is_forward=False) for entry in derivation.backward]
    return derivation


def is_constant(expr: Expr) -> bool:
    """Whether ``expr`` holds only numbers. As a slope or a gradient, it is then the answer itself."""
    return not any(isinstance(part, Ref | Partial | Delta) for part in walk(expr))


def _blank_entry(entry: Entry, is_forward: bool) -> Entry:
    """An entry with blanks in its equations, and without the sentences that tell of its result."""
    equations = [part for part in entry.parts if isinstance(part, Equation)]
    gradients = [x for x in equations if isinstance(x.forms[0], Ref) and x.forms[0].grad]
    # The sentence before a gradient of 0 says that it is 0, and those after any gradient remark on it.
    keeps_sentences = not any(equation.forms[1:2] == [ZERO] for equation in gradients)
    parts: list[Part] = []
    for part in entry.parts:
        if isinstance(part, Equation):
            parts.append(_blank_equation(part, keeps_constants=is_forward))
            keeps_sentences = keeps_sentences and part not in gradients
        elif keeps_sentences:
            parts.append(part)
    numbers_at = {t: list(map(_blank_equation, at_step)) for t, at_step in entry.numbers_at.items()}
    return replace(entry, parts=parts, numbers_at=numbers_at)


def _blank_equation(equation: Equation, keeps_constants: bool = False) -> Equation:
    """An equation with its formulas, without its working in numbers, and with a blank for its result.

    ``keeps_constants`` is for definitions, in which a constant is part of the question.
    """
    side, *forms = equation.forms
    kept = [side]
    for form in forms:
        kinds = set(map(type, walk(form)))
        if isinstance(form, ArrayValue) or {ArrayValue, Brace} <= kinds:  # the result, or its captioned parts
            kept.append(_with_blanks(form))
        elif ArrayValue not in kinds and (keeps_constants or not is_constant(form)):
            kept.append(form)
        elif form is forms[-1]:
            kept.append(ArrayValue(blanks(())))
    return replace(equation, forms=kept)


def _with_blanks(expr: Expr) -> Expr:
    if isinstance(expr, ArrayValue):
        return ArrayValue(blanks(expr.value.shape))
    return map_parts(expr, _with_blanks, tidy=False)
