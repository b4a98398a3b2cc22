"""Whether a gradient vanishes or explodes, from its norm at each distance, in numbers and in words."""

import math
from dataclasses import dataclass

import numpy as np

FADED = 0.01  # of its first size: below this a gradient has vanished, and above the reciprocal exploded


@dataclass(frozen=True)
class Verdict:
    trend: str
    reach: int
    words: str


def _steps(count: int) -> str:
    return f"{count:,} step{'s' * (count != 1)}"


def _factor(curve: np.ndarray, distance: int) -> float:
    """The mean factor for one step back, over this distance."""
    return math.exp(min((math.log(curve[distance]) - math.log(curve[0])) / distance, 700))


def _rate(curve: np.ndarray, distance: int) -> str:
    factor = _factor(curve, distance)
    digits = (
        3 if not 0.9 < factor < 1.1 or factor == 1 else min(2 - math.floor(math.log10(abs(factor - 1))), 9)
    )
    return f"each step back multiplies it by about {factor:.{digits}g}"


def judge(curve: np.ndarray, subject: str = "The gradient", truncate: int | None = None) -> Verdict:
    """``curve[d]`` is the norm ``d`` steps back from where the gradient arrives; it starts above 0."""
    if not len(curve):
        return Verdict("none", 0, "No gradient reaches this scan's state.")
    if not np.isfinite(curve[0]):
        return Verdict("not finite", 0, f"{subject} is NaN or infinite where it arrives.")
    finite = int(np.argmin(np.append(np.isfinite(curve), False))) - 1
    last = int(np.flatnonzero(curve[: finite + 1])[-1])
    with np.errstate(over="ignore", under="ignore"):
        ratio = curve[: finite + 1] / curve[0]
    reach, peak = int(np.flatnonzero(ratio >= FADED)[-1]), int(curve[: finite + 1].argmax())
    broken = finite < len(curve) - 1
    cut = truncate is not None and last < min(truncate, len(curve) - 1) and not broken
    ending = f" It is NaN or infinite from {_steps(finite + 1)} back." * broken
    ending += f" Beyond {_steps(last)} back, truncate={truncate} cuts it off." * cut

    if ratio[peak] > 1 / FADED:
        size = f"from {curve[0]:.3g} to {curve[peak]:.3g} in {_steps(peak)}"
        words = f"{subject} explodes: {_rate(curve, peak)}, {size}. It reaches {_steps(reach)} back."
        return Verdict("explodes", reach, words + ending)
    if broken:
        return Verdict("not finite", reach, f"{subject} reaches {_steps(reach)} back.{ending}")
    if reach < last // 2 and last == finite and ratio[last] > max(FADED**2, ratio[last // 2] / 2):
        # Most of a gated cell's units forget at once, while a few carry what matters all the way.
        words = f"{subject} drops under {FADED:.0%} of its size in {_steps(reach + 1)}, but then holds: it "
        words += (
            f"reaches {_steps(last)} back, to the start, where it is {ratio[last]:.3g} times its first size."
        )
        return Verdict("holds", last, words)
    if reach < (last if cut else finite):
        words = f"{subject} vanishes: it reaches {_steps(reach)} back, and beyond that stays under "
        words += f"{FADED:.0%} of its size."
        if last:
            size = f"from {curve[0]:.3g} to {curve[last]:.3g}"
            words += f" Over {_steps(last)}, {_rate(curve, last)}, {size}."
        beyond = f" Further back it is {'too small for float64' if curve[last] < 1e-280 else 0}."
        return Verdict("vanishes", reach, words + (ending or beyond * (last < finite)))
    if reach == 0:
        return Verdict("holds", 0, f"{subject} has no earlier step to reach.{ending}")
    level = 0.5 <= ratio[reach] <= 2 or 0.8 * ratio[reach // 2] < ratio[reach] < 1.25 * ratio[reach // 2]
    verb = "holds" if level else "shrinks" if ratio[reach] < 1 else "grows"
    words = f"{subject} {verb}: it reaches {_steps(reach)} back{', to the start' * (not cut)}, "
    words += f"where it is {ratio[reach]:.3g} times its first size."
    if verb != "holds":
        fate = "vanish" if ratio[reach] < 1 else "explode"
        within = math.ceil(abs(math.log(FADED) / math.log(_factor(curve, reach))))
        words += f" So far {_rate(curve, reach)}; at that rate it would {fate} within {_steps(within)}."
    return Verdict("holds", reach, words + ending)
