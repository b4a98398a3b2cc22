"""The sentences of a flow's verdict, its gates and its terms, each as one template with named fields.

The fields ``reach`` and ``distance`` are filled with ``ONE_STEP`` or ``STEPS``.
"""

from typing import NamedTuple


class Opening(NamedTuple):
    """The first sentence of a verdict: on the whole gradient, and on what enters at the last step alone."""

    whole: str
    last: str


ONE_STEP = "1 step"
STEPS = "{count:,} steps"
COUNTLESS_STEPS = "over a million steps"

# The verdict.
NO_GRADIENT = "No gradient reaches this scan's state."
NOT_FINITE = Opening(
    "The gradient is NaN or infinite where it arrives.",
    "The gradient that enters at the last step is NaN or infinite where it arrives.",
)
REACHES = Opening(
    "The gradient reaches {reach} back.",
    "The gradient that enters at the last step reaches {reach} back.",
)
NO_EARLIER_STEP = Opening(
    "The gradient has no earlier step to reach.",
    "The gradient that enters at the last step has no earlier step to reach.",
)
EXPLODES = Opening(
    "The gradient explodes: each step back multiplies it by about {factor}, from {first:.3g} to {peak:.3g} "
    "in {distance}.",
    "The gradient that enters at the last step explodes: each step back multiplies it by about {factor}, "
    "from {first:.3g} to {peak:.3g} in {distance}.",
)
LEVELS_OFF = Opening(
    "The gradient drops under {faded:.0%} of its size in {distance}, but then holds: it reaches {reach} "
    "back, to the start, where it is {ratio:.3g} times its first size.",
    "The gradient that enters at the last step drops under {faded:.0%} of its size in {distance}, but then "
    "holds: it reaches {reach} back, to the start, where it is {ratio:.3g} times its first size.",
)
VANISHES = Opening(
    "The gradient vanishes: it reaches {reach} back, and beyond that stays under {faded:.0%} of its size.",
    "The gradient that enters at the last step vanishes: it reaches {reach} back, and beyond that stays "
    "under {faded:.0%} of its size.",
)
HOLDS = Opening(
    "The gradient holds: it reaches {reach} back, where it is {ratio:.3g} times its first size.",
    "The gradient that enters at the last step holds: it reaches {reach} back, where it is {ratio:.3g} times "
    "its first size.",
)
SHRINKS = Opening(
    "The gradient shrinks: it reaches {reach} back, where it is {ratio:.3g} times its first size.",
    "The gradient that enters at the last step shrinks: it reaches {reach} back, where it is {ratio:.3g} "
    "times its first size.",
)
GROWS = Opening(
    "The gradient grows: it reaches {reach} back, where it is {ratio:.3g} times its first size.",
    "The gradient that enters at the last step grows: it reaches {reach} back, where it is {ratio:.3g} times "
    "its first size.",
)
ALL_THE_WAY = "That is all the way to the start."
ALSO_REACHES = "It reaches {reach} back."
RATE_UNTIL_FADED = "Until then, each step back multiplies it by about {factor} on average."
FROM_TO = "Over {distance}, it goes from {first:.3g} to {last:.3g}."
WOULD_VANISH = (
    "So far each step back multiplies it by about {factor}; at that rate it would vanish within {distance}."
)
WOULD_EXPLODE = (
    "So far each step back multiplies it by about {factor}; at that rate it would explode within {distance}."
)
TURNS_NONFINITE = "It is NaN or infinite from {distance} back."
TRUNCATED = "Beyond {distance} back, truncate={truncate} cuts it off."
UNDERFLOWS = "Further back it is too small for float64."
THEN_ZERO = "Further back it is 0."
TOTAL_REACHES = "With what enters at earlier steps, the total reaches {reach} back."

# The gates.
CALLED = {
    "forget gate": "forget gate {name}",
    "update gate": "update gate {name}",
    "input gate": "input gate {name}",
    "output gate": "output gate {name}",
    "reset gate": "reset gate {name}",
    "gate": "gate {name}",
    "candidate": "candidate {name}",
}
NEVER_RUNS = "Never runs."
GATE_NOT_FINITE = "Is NaN or infinite at some steps."
CANDIDATE = "Mean size {size:.2g}. Its tanh passes on average {slope:.2g} of the gradient."
LEVEL = "Mean level {level:.3g}."
EFFECTS = {
    "input gate": "It lets that share of what is new into the state, and that share of the state's gradient "
    "back to what made it.",
    "output gate": "It lets that share of the state out, and that share of the output's gradient in.",
    "reset gate": "It scales what the candidate reads of the old state, and the gradient on that path.",
}
DIRECT_PATH = "On the direct path through the state, each step back multiplies the gradient by {factor}."
TYPICAL_UNIT = (
    "In a typical unit that compounds to {factor} a step, which leaves under {faded:.0%} after {distance}."
)
BEST_UNIT = "In the unit that keeps most it compounds to {factor}, which does so after {distance}."

# The terms that a page defines, each with its meaning.
TERMS = [
    ("state", "What a cell hands from one step to the next: its memory. Each of its numbers is a unit."),
    ("delta", "The gradient of the loss for the state after a step: how much a change there would matter."),
    ("norm", "The size of many numbers as one: the root of the sum of their squares."),
    (
        "own loss, carried back",
        "The parts of a delta: from that step's outputs, and from the steps after it.",
    ),
    (
        "reach",
        "The most steps back at which the gradient keeps 1% of its size, or has levelled off. What happened"
        " before that teaches the weights almost nothing.",
    ),
    ("gate", "Numbers from 0 (shut) to 1 (open) that the cell computes, and multiplies a signal by."),
    (
        "share",
        "A weight's gradient is a sum over the steps. A step's share is the norm of its term, over the sum "
        "of those norms.",
    ),
]
