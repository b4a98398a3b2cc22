"""Judging whether a gradient vanishes or explodes, for the ``trend``, ``reach`` and ``verdict`` of a flow.

The input is a *curve*: ``curve[d]`` is the gradient's norm ``d`` steps back from where it enters the scan.
"""

import math
from dataclasses import dataclass

import numpy as np

from loopgrad.show.flow import messages
from loopgrad.show.language import translate

FADED = 0.01  # a gradient has vanished below this share of its first size, and exploded above the reciprocal
_LARGEST_EXPONENT = 700  # exp overflows soon after
_NEAR_UNDERFLOW = 1e-280
_MOST_DIGITS = 9


@dataclass(frozen=True)
class Verdict:
    """The trend in one word, how many steps back the gradient reaches, and both in sentences."""

    trend: str
    reach: int
    words: str


def steps_in_words(count: int) -> str:
    """Such as "1 step" or "1,000 steps"."""
    return translate(messages.ONE_STEP if count == 1 else messages.STEPS, count=count)


def reach_at(factor: float) -> float:
    """The reach of a gradient that each step back multiplies by ``factor``: a whole number, or infinity."""
    if factor >= 1:
        return math.inf
    return math.floor(math.log(FADED) / math.log(factor)) if factor > 0 else 0


def written_factor(factor: float) -> str:
    """A factor with enough digits to tell it from 1, and to let a reader work out the same reach from it."""
    digits = 3
    if 0.9 < factor < 1.1 and factor != 1:
        digits = min(2 - math.floor(math.log10(abs(factor - 1))), _MOST_DIGITS)
    while digits < _MOST_DIGITS and reach_at(float(f"{factor:.{digits}g}")) != reach_at(factor):
        digits += 1
    return f"{factor:.{digits}g}"


def _factor(curve: np.ndarray, distance: int) -> float:
    """The geometric mean of the factor by which one step back changes the norm, over this distance."""
    return math.exp(min((math.log(curve[distance]) - math.log(curve[0])) / distance, _LARGEST_EXPONENT))


def judge(curve: np.ndarray, truncate: int | None = None, is_echo: bool = False) -> Verdict:
    """The verdict on a curve that starts above 0.

    ``truncate`` is the scan's option: a gradient that it cuts off is not said to vanish. With ``is_echo`` the
    curve is that of only the gradient that enters at the last step.
    """
    if not len(curve):
        return Verdict("none", 0, translate(messages.NO_GRADIENT))
    if not np.isfinite(curve[0]):
        return Verdict("not finite", 0, translate(messages.NOT_FINITE[is_echo]))
    return _Judge(curve, truncate, is_echo).verdict()


class _Judge:
    """The landmarks of one curve, and a method that words each possible verdict on it."""

    def __init__(self, curve: np.ndarray, truncate: int | None, is_echo: bool) -> None:
        self.is_echo = is_echo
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
        self.ending: list[str] = []
        """A last sentence that says why the curve stops early, if it does."""
        if self.turns_nonfinite:
            self.ending = [translate(messages.TURNS_NONFINITE, distance=steps_in_words(self.last_finite + 1))]
        elif self.is_truncated:
            distance = steps_in_words(self.last_nonzero)
            self.ending = [translate(messages.TRUNCATED, distance=distance, truncate=truncate)]

    def _opening(self, opening: messages.Opening, reach: int, **fields: object) -> str:
        """The first sentence of a verdict."""
        template = opening.last if self.is_echo else opening.whole
        return translate(template, reach=steps_in_words(reach), faded=FADED, **fields)

    def _verdict(self, trend: str, *sentences: str) -> Verdict:
        return Verdict(trend, self.reach, " ".join([*sentences, *self.ending]))

    def verdict(self) -> Verdict:
        """Choose the verdict that applies, taking the worst first."""
        peak = int(self.curve.argmax())
        if self.ratio[peak] > 1 / FADED:
            return self._explodes(peak)
        if self.turns_nonfinite:
            return self._verdict("not finite", self._opening(messages.REACHES, self.reach))
        if self._has_plateau():
            return self._levels_off()
        if self.reach < (self.last_nonzero if self.is_truncated else self.last_finite):
            return self._vanishes()
        if self.reach == 0:
            return self._verdict("holds", self._opening(messages.NO_EARLIER_STEP, 0))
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

    def _explodes(self, peak: int) -> Verdict:
        """The verdict on a gradient that has grown most at the distance ``peak``."""
        opening = self._opening(
            messages.EXPLODES,
            self.reach,
            factor=written_factor(_factor(self.curve, peak)),
            first=self.curve[0],
            peak=self.curve[peak],
            distance=steps_in_words(peak),
        )
        return self._verdict(
            "explodes", opening, translate(messages.ALSO_REACHES, reach=steps_in_words(self.reach))
        )

    def _levels_off(self) -> Verdict:
        """The verdict on a gradient with a plateau. It counts as reaching the first step."""
        last, distance = self.last_nonzero, steps_in_words(self.reach + 1)
        words = self._opening(messages.LEVELS_OFF, last, distance=distance, ratio=self.ratio[last])
        return Verdict("holds", last, words)

    def _vanishes(self) -> Verdict:
        """The verdict on a gradient that fades before the first step, and stays faded."""
        last = self.last_nonzero
        sentences = [self._opening(messages.VANISHES, self.reach)]
        if last > self.reach:
            sentences.append(
                translate(messages.RATE_UNTIL_FADED, factor=written_factor(self._fading_factor()))
            )
        if last:
            ends = {"first": self.curve[0], "last": self.curve[last]}
            sentences.append(translate(messages.FROM_TO, distance=steps_in_words(last), **ends))
        if not self.ending and last < self.last_finite:
            sentences.append(
                translate(messages.UNDERFLOWS if self.curve[last] < _NEAR_UNDERFLOW else messages.THEN_ZERO)
            )
        return self._verdict("vanishes", *sentences)

    def _fading_factor(self) -> float:
        """The constant factor at which a gradient would fade just where this one does.

        A gradient often falls fastest at first. Its mean factor over the whole curve would then promise a
        reach that it does not have.
        """
        before, after = np.log(self.curve[self.reach : self.reach + 2]) - np.log(self.curve[0])
        crossing = self.reach + (before - math.log(FADED)) / (before - after)
        return math.exp(math.log(FADED) / crossing)

    def _holds(self) -> Verdict:
        """The verdict on a gradient that gets all the way, with a forecast if it keeps changing."""
        final, halfway = self.ratio[self.reach], self.ratio[self.reach // 2]
        is_level = 0.5 <= final <= 2 or 0.8 * halfway < final < 1.25 * halfway
        opening, fate = (
            (messages.SHRINKS, messages.WOULD_VANISH)
            if final < 1
            else (messages.GROWS, messages.WOULD_EXPLODE)
        )
        sentences = [self._opening(messages.HOLDS if is_level else opening, self.reach, ratio=final)]
        if not self.is_truncated:
            sentences.append(translate(messages.ALL_THE_WAY))
        if not is_level:
            factor = _factor(self.curve, self.reach)
            within = math.ceil(abs(math.log(FADED) / math.log(factor)))
            sentences.append(translate(fate, factor=written_factor(factor), distance=steps_in_words(within)))
        return self._verdict("holds", *sentences)
