"""Following a state through ``stop_gradient``, as in truncated backpropagation through time.

A tape takes what comes out of ``stop_gradient`` for a constant, which would end the state there. Inside a
scan it is an operation like any other, so here it is made one for as long as the loops are being rolled.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from loopgrad.graph import ops
from loopgrad.graph.core import CONSTANT, Node
from loopgrad.show.running import Run


@contextmanager
def as_operations(run: Run) -> Iterator[None]:
    """A block in which each stopped value that a later iteration reads is an operation on its source."""
    readings = [(x, node) for node in run.nodes for x in node.args if x in run.cuts] if run.cuts else []
    cuts = {x for x, reader in readings if _is_in_later_turn(reader, run.cuts[x])}
    for cut in cuts:
        cut.op, cut.args, cut.name = ops.STOP_GRADIENT, (run.cuts[cut],), None
    try:
        yield
    finally:
        for cut in cuts:
            cut.op, cut.args = CONSTANT, ()


def is_cut(node: Node) -> bool:
    """Whether a node stops the gradient. PyTorch's ``detach`` is replayed as a copy of that operation."""
    return node.op.name == ops.STOP_GRADIENT.name


def _is_in_later_turn(reader: Node, source: Node) -> bool:
    if reader.line is None or source.line is None:
        return False
    pairs = zip(reader.line.place.turns, source.line.place.turns)
    return any(now.loop is then.loop and now.number > then.number for now, then in pairs)
