"""Limits the time that goes into recording a function whose programs are seldom used again.

Recording and compiling a call takes about as long as twenty calls in PyTorch. If every call were new, ``jit``
would only slow the function down. So recordings are paid for from an allowance, which the calls that programs
serve fill up again. A call that finds it empty runs in PyTorch, unless its shapes have just come for the
second time: the lengths of a data set's sequences are few, and come again in every epoch.
"""

from collections import Counter

_FIRST_RECORDINGS = 12
_MOST_SAVED = 64  # recordings
_HITS_FOR_A_RECORDING = 16
_MISSES_FOR_A_RECORDING = 128  # so that the function gets compiled after all, once it stops changing
_MOST_MISSES = 32  # beyond the hits, before the user is told
_MOST_SHAPES = 256  # that are remembered, and so get a recording for nothing


class Allowance:
    """The number of recordings that one function may still make."""

    def __init__(self) -> None:
        self._left: float = _FIRST_RECORDINGS
        self._misses = 0
        self._turned_away: Counter[str] = Counter()

    def hit(self) -> None:
        """Notes that a program served a call."""
        self._left = min(self._left + 1 / _HITS_FOR_A_RECORDING, _MOST_SAVED)
        self._misses = max(self._misses - 1, 0)

    def spend(self, shapes: str) -> bool:
        """Whether a call with these shapes, which no program fits, may be recorded. If so, it is paid for."""
        if self._left >= 1:
            self._left -= 1
            return True
        if shapes in self._turned_away or len(self._turned_away) < _MOST_SHAPES:
            self._turned_away[shapes] += 1
        if self._turned_away[shapes] == 2:
            self._misses = max(self._misses - 1, 0)
            return True
        self._left += 1 / _MISSES_FOR_A_RECORDING
        self._misses += 1
        return False

    @property
    def is_mostly_missing(self) -> bool:
        """Whether far more calls have lately run in PyTorch, for lack of a program, than by one."""
        return self._misses >= _MOST_MISSES
