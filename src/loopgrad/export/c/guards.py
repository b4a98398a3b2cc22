"""Prints the C that surrounds a step, and reports in ``state->error`` what went wrong in it.

One NaN in a recurrent state would stay there for ever. So a sample that the stream does not accept (see
``streams.Accepts``) sets the bit ``NOT_FINITE`` and gives NaN for that step alone. Where the sample can be
judged beforehand it is *skipped*, and the state is untouched. Where only its effect shows, the old state is
gone, and the stream *restarts* from its first state.

The bit ``CHECK_FAILED`` is set by the step itself, for example for an index out of range. Its state is then
wrong in an unknown way, so every later y is NaN too, until a reset.
"""

import textwrap
from collections.abc import Mapping

import numpy as np

from loopgrad.export.c.expressions import ERROR_FLAG
from loopgrad.export.c.library import function_name
from loopgrad.export.c.printer import INDENT, Field
from loopgrad.export.streams import Accepts

ERROR_BITS = {
    "CHECK_FAILED": "1 /* in error: a bad index or a failed check; a floating y is NaN until a reset */",
    "NOT_FINITE": "2 /* in error: a step met NaN or infinity and gave NaN; later steps are sound */",
}


def guarded_step(
    step: str,
    name: str,
    accepts: Accepts,
    x_type: np.dtype,
    y_type: np.dtype,
    state: Mapping[Field, np.ndarray],
) -> str:
    """The statements of a step, with the guards before and after them.

    Args:
        step: The statements, which read ``x`` and write ``y`` and ``state``.
        name: The prefix of the file's functions and macros.
        accepts: Which samples make sense.
        x_type: The type of the array ``x``.
        y_type: That of ``y``, which is floating whenever ``x`` is.
        state: Each field of the state, with its first value.
    """
    if y_type.kind != "f":
        return step
    give_nan = f"{function_name('fill_nan', y_type)}(y, {name}_OUTPUTS);"
    y_is_not_finite = f"!{function_name('all_finite', y_type)}(y, {name}_OUTPUTS)"
    report = f"state->error |= {name}_NOT_FINITE;"
    # A restart also forgets any check that the bad sample made fail, since nothing of that step is left.
    remember_error = "const int error_before = state->error;"
    restart = [f"{name}_reset(state);", "state->error = error_before;", report, give_nan]

    before, after = [], []
    if x_type.kind == "f" and accepts in (Accepts.FINITE, Accepts.FINITE_OR_NAN):
        is_accepted = accepts_samples(accepts, x_type, "x", f"{name}_INPUTS")
        before += [_if(f"!{is_accepted}", [report, give_nan, "return;"]), remember_error]
        after.append(_if(y_is_not_finite, restart))  # a finite sample can be so large that the step overflows
    elif x_type.kind == "f" and accepts is Accepts.WHAT_KEEPS_THE_STATE_FINITE:
        before.append(f"const bool x_is_finite = {function_name('all_finite', x_type)}(x, {name}_INPUTS);")
        after.append(_if(f"!x_is_finite && {y_is_not_finite}", [report]))
        if state_is_spoiled := _state_is_spoiled(state):
            before.append(remember_error)
            after.append(_if(f"!x_is_finite && ({state_is_spoiled})", restart))
    if ERROR_FLAG in step:
        after.append(_if(f"state->error & {name}_CHECK_FAILED", [give_nan]))

    def indented(blocks: list[str]) -> list[str]:
        return [textwrap.indent(block, INDENT) for block in blocks]

    return "\n".join([*indented(before), step, *indented(after)])


def accepts_samples(accepts: Accepts, dtype: np.dtype, array: str, count: str) -> str:
    """A C condition: whether a layer or a trained model accepts the first ``count`` numbers of ``array``."""
    if dtype.kind != "f":
        return "true"
    test = "all_finite" if accepts is Accepts.FINITE else "no_infinity"
    return f"{function_name(test, dtype)}({array}, {count})"


def _state_is_spoiled(state: Mapping[Field, np.ndarray]) -> str:
    """A C condition: whether the state holds NaN or infinity. It is "" if no field can be judged.

    A field that starts with infinity, such as a running maximum, may hold that. One that starts with NaN may
    hold anything.
    """
    conditions = []
    for field, first in state.items():
        if field.dtype.kind == "f" and first.size and not np.isnan(first).any():
            test = function_name("all_finite" if np.isfinite(first).all() else "no_nan", field.dtype)
            pointer = f"&state->{field.name}" if field.size is None else f"state->{field.name}"
            conditions.append(f"!{test}({pointer}, {first.size})")
    return " || ".join(conditions)


def _if(condition: str, statements: list[str]) -> str:
    """The text of the C block ``if (condition) { statements }``."""
    return "\n".join([f"if ({condition}) {{", *[INDENT + line for line in statements], "}"])
