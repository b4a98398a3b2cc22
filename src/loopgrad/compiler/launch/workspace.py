"""Where the arrays of one call lie in its workspace. Those that are never needed together share memory."""

from bisect import insort
from collections.abc import Callable, Sequence

from loopgrad.compiler.launch.commands import Address, Command, Jump
from loopgrad.compiler.lowering.instructions import Value

LINE = 128  # bytes; some CPUs fetch cache lines in pairs


def lifetimes(commands: Sequence[Command | Jump]) -> dict[Value, list[int]]:
    """The first and the last command that needs each array."""
    spans: dict[Value, list[int]] = {}
    for i, command in enumerate(commands):
        if isinstance(command, Command):
            for word in command.words:
                if isinstance(word, Address):
                    spans.setdefault(word.base, [i, i])[1] = i
    for i, jump in [(i, x) for i, x in enumerate(commands) if isinstance(x, Jump)]:
        for span in spans.values():
            first, last = span
            if first < jump.start <= last < i:  # the next turn reads it again
                span[1] = i
            elif jump.start <= first <= i <= last:  # each turn adds to it
                span[0] = jump.start
    return spans


def offsets(
    spans: dict[Value, list[int]], bytes_of: Callable[[Value], int], start: int
) -> tuple[dict[Value, int], int]:
    """Each array's offset from ``start`` on, and the end of the last."""
    events = [
        (span[ends], ends, -bytes_of(x), k, x) for k, (x, span) in enumerate(spans.items()) for ends in (0, 1)
    ]
    places: dict[Value, int] = {}
    gaps: list[tuple[int, int]] = []  # in order; the last reaches to the top of what has been used
    top = start
    for _, ends, size, _, value in sorted(events):
        size = LINE - size + size % LINE  # a spare line, so that large arrays do not alias in the caches
        if ends:
            _release(gaps, places[value], places[value] + size)
            continue
        fits = [gap for gap in gaps if gap[1] - gap[0] >= size] or [gap for gap in gaps[-1:] if gap[1] == top]
        first, last = gap = min(fits, key=lambda gap: gap[1] - gap[0], default=(top, top))
        if fits:
            gaps.remove(gap)
        if first + size < last:
            insort(gaps, (first + size, last))
        places[value], top = first, max(top, first + size)
    return places, top


def _release(gaps: list[tuple[int, int]], first: int, last: int) -> None:
    for gap in [gap for gap in gaps if gap[1] == first or gap[0] == last]:
        gaps.remove(gap)
        first, last = min(first, gap[0]), max(last, gap[1])
    insort(gaps, (first, last))
