"""The sentences that say where a NaN began, each as one template with named fields."""

from typing import NamedTuple


class Finding(NamedTuple):
    """A sentence on one site: as it is without a place, and with one."""

    bare: str
    placed: str


BEGAN = Finding("The {kind} began in {operation}.", "The {kind} began in {operation}, at {place}.")
BEGAN_IN_DERIVATIVE = Finding(
    "The {kind} began in the derivative of {operation}.",
    "The {kind} began in the derivative of {operation}, at {place}.",
)
FOLLOWED = Finding(
    "The {kind} came of that in {operation}.", "The {kind} came of that in {operation}, at {place}."
)
FOLLOWED_IN_DERIVATIVE = Finding(
    "The {kind} came of that in the derivative of {operation}.",
    "The {kind} came of that in the derivative of {operation}, at {place}.",
)
WAS_GIVEN = Finding(
    "The {kind} was already in {entry}, and is first read by {operation}.",
    "The {kind} was already in {entry}, and is first read by {operation}, at {place}.",
)
ONLY_IN_GRADIENT = "It does not reach the loss, but it does reach the gradient."
RESULT_IS_CONSTANT = "The result is not finite, whatever the weights are."
RESULT_IS_ARGUMENT = "The result is {name}, which is not finite."

# What fills the field ``kind``.
NAN, INFINITY, MINUS_INFINITY = "NaN", "infinity", "-infinity"

# What fills the field ``place``.
STEP = "time step {step}"
ROW = "row {row}"
STEP_AND_ROW = "time step {step}, row {row}"
INDEX = "index {index}"
LINE_AND_POSITION = "{line}, at {position}"

# What fills the fields ``entry`` and ``name``, where the user has no name for it.
AN_ARGUMENT = "an argument"
AN_ARRAY = "an array that was passed in"
A_CONSTANT = "a constant"
INDEXED = "{name} (index {index})"
