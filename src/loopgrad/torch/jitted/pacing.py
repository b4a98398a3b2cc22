"""Limits the time that goes into recording a function whose programs are seldom used again.

Recording and compiling a call takes about as long as ten calls in PyTorch. If every call were new, as with
sequences of very many lengths, ``jit`` would only slow the function down. So recordings are paid for from an
allowance, which the calls that programs serve fill up again. A call that finds it empty runs in PyTorch.
"""

_FIRST_RECORDINGS = 12
_MOST_SAVED = 64  # recordings
_HITS_FOR_A_RECORDING = 8
_MISSES_FOR_A_RECORDING = 64  # so that the function gets compiled after all, once it stops changing
_MOST_MISSES = 16  # beyond the hits, before the user is told


class Allowance:
    """The number of recordings that one function may still make."""

    def __init__(self) -> None:
        self._left: float = _FIRST_RECORDINGS
        self._misses = 0

    def hit(self) -> None:
        """Notes that a program served a call."""
        self._left = min(self._left + 1 / _HITS_FOR_A_RECORDING, _MOST_SAVED)
        self._misses = max(self._misses - 1, 0)

    def spend(self) -> bool:
        """Whether a call that no program fits may be recorded. If so, it is paid for."""
        if self._left >= 1:
            self._left -= 1
            return True
        self._left += 1 / _MISSES_FOR_A_RECORDING
        self._misses += 1
        return False

    @property
    def is_mostly_missing(self) -> bool:
        """Whether far more calls have lately run in PyTorch, for lack of a program, than by one."""
        return self._misses >= _MOST_MISSES
