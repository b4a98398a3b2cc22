"""Places the temporary arrays of one call in a single block of memory, the workspace. ``plan.py`` asks.

Arrays that are never needed at the same time share memory, as registers are shared in a compiler::

    a = f(x);  b = g(a);  c = h(b);  y = k(c)          ->          c takes the place of a
"""

from bisect import insort
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from loopgrad.compiler.launch.commands import LINE_PAIR, Address, Command, Jump
from loopgrad.compiler.lowering.instructions import Value
from loopgrad.compiler.tuning import round_up


@dataclass
class Lifetime:
    """The numbers of the first and the last command that need an array."""

    first: int
    last: int


def lifetimes(commands: Sequence[Command | Jump]) -> dict[Value, Lifetime]:
    """Find the lifetime of every array that the commands mention."""
    lives: dict[Value, Lifetime] = {}
    for i, command in enumerate(commands):
        if isinstance(command, Command):
            for word in command.words:
                if isinstance(word, Address):
                    lives.setdefault(word.base, Lifetime(i, i)).last = i
    for end, jump in enumerate(commands):
        if isinstance(jump, Jump):
            for life in lives.values():
                if life.first < jump.start <= life.last < end:  # the next pass reads it again
                    life.last = end
                elif jump.start <= life.first <= end <= life.last:  # each pass adds to it
                    life.first = jump.start
    return lives


def offsets(
    lives: dict[Value, Lifetime], bytes_of: Callable[[Value], int], start: int
) -> tuple[dict[Value, int], int]:
    """Give each array an offset, from ``start`` on. Returns those, and the size that the workspace needs."""
    # Each gets some spare bytes, so that large arrays do not compete for the same cache sets.
    exact = {value: bytes_of(value) for value in lives}
    sizes = {value: round_up(size, LINE_PAIR) + LINE_PAIR for value, size in exact.items()}
    # At each command, allocate before freeing, and take the largest array first.
    events = [(life.first, False, value) for value, life in lives.items()]
    events += [(life.last, True, value) for value, life in lives.items()]
    events.sort(key=lambda event: (event[0], event[1], -exact[event[2]]))
    allocator, placed = _Allocator(start), dict[Value, int]()
    for _, dies, value in events:
        if dies:
            allocator.free(placed[value], sizes[value])
        else:
            placed[value] = allocator.allocate(sizes[value])
    return placed, allocator.top


class _Gap(NamedTuple):
    start: int
    stop: int


class _Allocator:
    """A best-fit allocator of offsets. ``top`` is the end of all that it has ever handed out."""

    def __init__(self, start: int) -> None:
        self.top = start
        self._gaps: list[_Gap] = []  # the free ranges below the top, in order

    def allocate(self, size: int) -> int:
        """Take the smallest gap that is large enough. Failing that, grow the workspace."""
        fitting = [gap for gap in self._gaps if gap.stop - gap.start >= size]
        if fitting:
            gap = min(fitting, key=lambda gap: gap.stop - gap.start)
            self._gaps.remove(gap)
        elif self._gaps and self._gaps[-1].stop == self.top:
            gap = self._gaps.pop()
        else:
            gap = _Gap(self.top, self.top)
        if gap.start + size < gap.stop:
            insort(self._gaps, _Gap(gap.start + size, gap.stop))
        self.top = max(self.top, gap.start + size)
        return gap.start

    def free(self, start: int, size: int) -> None:
        """Give back a range, and merge it with the gaps on either side."""
        stop = start + size
        for gap in [gap for gap in self._gaps if gap.stop == start or gap.start == stop]:
            self._gaps.remove(gap)
            start, stop = min(start, gap.start), max(stop, gap.stop)
        insort(self._gaps, _Gap(start, stop))
