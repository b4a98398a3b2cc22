"""Judging whether a gradient vanishes or explodes, for the ``trend``, ``reach`` and ``verdict`` of a flow.

The input is a *curve*: ``curve[d]`` is the gradient's norm ``d`` steps back from where it enters the scan.
"""

import math
from dataclasses import dataclass

import numpy as np

FADED = 0.01  # a gradient has vanished below this share of its first size, and exploded above the reciprocal
_LARGEST_EXPONENT = 700  # exp overflows soon after
_NEAR_UNDERFLOW = 1e-280


@dataclass(frozen=True)
class Verdict:
    """The trend in one word, how many steps back the gradient reaches, and both in sentences."""

    trend: str
    reach: int
    words: str


def _steps(count: int) -> str:
    return "1 step" if count == 1 else f"{count:,} steps"


def _factor(curve: np.ndarray, distance: int) -> float:
    """The geometric mean of the factor by which one step back changes the norm, over this distance."""
    return math.exp(min((math.log(curve[distance]) - math.log(curve[0])) / distance, _LARGEST_EXPONENT))


def _rate(curve: np.ndarray, distance: int) -> str:
    """A clause that states ``_factor``, with enough digits to tell a factor near 1 from 1."""
    factor, digits = _factor(curve, distance), 3
    if 0.9 < factor < 1.1 and factor != 1:
        digits = min(2 - math.floor(math.log10(abs(factor - 1))), 9)
    return f"each step back multiplies it by about {factor:.{digits}g}"


def judge(curve: np.ndarray, subject: str = "The gradient", truncate: int | None = None) -> Verdict:
    """The verdict on a curve that starts above 0, in sentences about ``subject``.

    ``truncate`` is the scan's option. A gradient that it cuts off is not said to vanish.
    """
    if not len(curve):
        return Verdict("none", 0, "No gradient reaches this scan's state.")
    if not np.isfinite(curve[0]):
        return Verdict("not finite", 0, f"{subject} is NaN or infinite where it arrives.")
    return _Judge(curve, subject, truncate).verdict()


class _Judge:
    """The landmarks of one curve, and a method that words each possible verdict on it."""

    def __init__(self, curve: np.ndarray, subject: str, truncate: int | None) -> None:
        self.subject = subject
        not_finite = np.flatnonzero(~np.isfinite(curve))
        self.turns_nonfinite = len(not_finite) > 0
        self.curve = curve[: not_finite[0]] if self.turns_nonfinite else curve
        with np.errstate(over="ignore", under="ignore"):
            self.ratio = self.curve / curve[0]
        # The greatest distances at which the gradient is finite, is not 0, and has not faded.
        self.last_finite = len(self.curve) - 1
        self.last_nonzero = int(np.flatnonzero(self.curve)[-1])
        self.reach = int(np.flatnonzero(self.ratio >= FADED)[-1])
        self.is_truncated = (
            truncate is not None
            and not self.turns_nonfinite
            and self.last_nonzero < min(truncate, len(curve) - 1)
        )
        self.ending = ""
        """A last sentence that says why the curve stops early, if it does."""
        if self.turns_nonfinite:
            self.ending = f" It is NaN or infinite from {_steps(self.last_finite + 1)} back."
        elif self.is_truncated:
            self.ending = f" Beyond {_steps(self.last_nonzero)} back, truncate={truncate} cuts it off."

    def verdict(self) -> Verdict:
        """Choose the verdict that applies, taking the worst first."""
        subject, reach = self.subject, self.reach
        peak = int(self.curve.argmax())
        if self.ratio[peak] > 1 / FADED:
            return self._explodes(peak)
        if self.turns_nonfinite:
            return Verdict("not finite", reach, f"{subject} reaches {_steps(reach)} back.{self.ending}")
        if self._has_plateau():
            return self._levels_off()
        if reach < (self.last_nonzero if self.is_truncated else self.last_finite):
            return self._vanishes()
        if reach == 0:
            return Verdict("holds", 0, f"{subject} has no earlier step to reach.{self.ending}")
        return self._holds()

    def _has_plateau(self) -> bool:
        """Whether the gradient fades early, but then keeps a useful size all the way to the first step.

        That is usual in a gated cell: most units forget at once, while a few carry what matters.
        """
        last, halfway = self.last_nonzero, self.last_nonzero // 2
        fades_early = self.reach < halfway
        return (
            fades_early
            and last == self.last_finite
            and self.ratio[last] > max(FADED**2, self.ratio[halfway] / 2)
        )

    def _change(self, distance: int) -> str:
        """A clause with the rate of change over ``distance`` steps, and the norms at both ends."""
        return f"{_rate(self.curve, distance)}, from {self.curve[0]:.3g} to {self.curve[distance]:.3g}"

    def _explodes(self, peak: int) -> Verdict:
        """The verdict on a gradient that has grown most at the distance ``peak``."""
        words = (
            f"{self.subject} explodes: {self._change(peak)} in {_steps(peak)}. "
            f"It reaches {_steps(self.reach)} back.{self.ending}"
        )
        return Verdict("explodes", self.reach, words)

    def _levels_off(self) -> Verdict:
        """The verdict on a gradient with a plateau. It counts as reaching the first step."""
        last = self.last_nonzero
        words = (
            f"{self.subject} drops under {FADED:.0%} of its size in {_steps(self.reach + 1)}, "
            "but then holds: "
            f"it reaches {_steps(last)} back, to the start, "
            f"where it is {self.ratio[last]:.3g} times its first size."
        )
        return Verdict("holds", last, words)

    def _vanishes(self) -> Verdict:
        """The verdict on a gradient that fades before the first step, and stays faded."""
        last = self.last_nonzero
        words = (
            f"{self.subject} vanishes: it reaches {_steps(self.reach)} back, "
            f"and beyond that stays under {FADED:.0%} of its size."
        )
        if last:
            words += f" Over {_steps(last)}, {self._change(last)}."
        if self.ending:
            words += self.ending
        elif last < self.last_finite:
            underflows = self.curve[last] < _NEAR_UNDERFLOW
            words += " Further back it is too small for float64." if underflows else " Further back it is 0."
        return Verdict("vanishes", self.reach, words)

    def _holds(self) -> Verdict:
        """The verdict on a gradient that gets all the way, with a forecast if it keeps changing."""
        final, halfway = self.ratio[self.reach], self.ratio[self.reach // 2]
        is_level = 0.5 <= final <= 2 or 0.8 * halfway < final < 1.25 * halfway
        verb, fate = ("shrinks", "vanish") if final < 1 else ("grows", "explode")
        how_far = (
            f"{_steps(self.reach)} back" if self.is_truncated else f"{_steps(self.reach)} back, to the start"
        )
        words = (
            f"{self.subject} {'holds' if is_level else verb}: it reaches {how_far}, "
            f"where it is {final:.3g} times its first size."
        )
        if not is_level:
            within = math.ceil(abs(math.log(FADED) / math.log(_factor(self.curve, self.reach))))
            rate = _rate(self.curve, self.reach)
            words += f" So far {rate}; at that rate it would {fate} within {_steps(within)}."
        return Verdict("holds", self.reach, words + self.ending)
