"""``Tolerance``: how far an answer may be from a gradient, and still be right."""

from typing import NamedTuple

import numpy as np

NEAR_ZERO = 1e-12  # what still counts as a gradient of 0
DECIMALS = 4  # that a calculation by hand keeps
_DRIFT, _MOST_DRIFT = 3e-4, 0.01  # of such a calculation: as an amount, and as a share of the gradient


class Tolerance(NamedTuple):
    """The share of a gradient by which an answer may be off, and what else is allowed.

    Attributes:
        by_hand: Whether to allow what comes of working with four decimals: rounding, truncation, and a little
            error gathered on the way.
        digits: The significant digits of the printed solution, whose numbers must pass too.
    """

    relative: float
    by_hand: bool = False
    digits: int | None = None

    def holds(self, claimed: np.ndarray, true: np.ndarray) -> np.ndarray:
        """For each entry, whether it is close enough. NaN is close to nothing."""
        true = np.asarray(true)
        sizes = np.where(np.isfinite(true), np.abs(true), 0).astype(float)
        round_off = 8 * np.finfo(true.dtype).eps * sizes.max(initial=0)
        allowed = np.maximum(self.relative * sizes, NEAR_ZERO)
        with np.errstate(all="ignore"):
            is_close = claimed == true
            if self.by_hand:
                allowed = np.maximum(allowed, np.minimum(_DRIFT, _MOST_DRIFT * sizes) + noise(true))
                real, imaginary = (self._is_rounded(part(claimed), part(true)) for part in (np.real, np.imag))
                is_close |= real & imaginary
                has_wrong_sign = np.real(claimed * np.conj(true)) < 0
                is_close |= (np.abs(claimed - true) <= 10.0**-DECIMALS / 2) & ~has_wrong_sign
            return is_close | (np.abs(claimed - true) <= allowed + round_off)

    def _is_rounded(self, claimed: np.ndarray, true: np.ndarray) -> np.ndarray:
        """Whether each claim is its gradient cut short, at four decimals or more, or at ``digits``."""
        true = np.asarray(true, float)
        first = -np.floor(np.log10(np.abs(true)))  # the decimal place of the first significant digit
        places = [np.maximum(DECIMALS, first + more) for more in range(-1, 3)] + [DECIMALS]
        if self.digits is not None:
            places.append(first + self.digits - 1)
        found = np.asarray(claimed == true)
        for place in places:
            scale = 10.0**place
            for cut in (np.round, np.trunc):
                found = found | (np.abs(claimed * scale - cut(true * scale)) < 1e-3)
        return found


def noise(true: np.ndarray) -> float:
    """How large a gradient of this dtype may be, and still be only the round-off in a gradient of 0."""
    return max(NEAR_ZERO, 8 * float(np.finfo(true.dtype).eps))
