"""The cache of loops by their graph, so that an equal step gets the same derivatives and machine code."""

from collections import OrderedDict
from collections.abc import Callable, Hashable

from loopgrad.graph.loop import Loop

MOST_LOOPS = 256
_loops: OrderedDict[Hashable, Loop] = OrderedDict()


def remembered(key: Hashable, make: Callable[[], Loop]) -> Loop:
    """The cached loop for ``key``, or else a new one from ``make``. The least recently used is dropped."""
    # Each call on the dict is atomic, and a race only costs a second derivation.
    known = _loops.pop(key, None)
    known = _loops[key] = make() if known is None else known
    if len(_loops) > MOST_LOOPS:
        _loops.popitem(last=False)
    return known
