"""From a loop's graph to machine code."""

from loopgrad.graph.loop import Loop
from loopgrad.graph.loop import evaluate as run


def obstacle(loop: Loop) -> str | None:
    return None


__all__ = ["obstacle", "run"]
