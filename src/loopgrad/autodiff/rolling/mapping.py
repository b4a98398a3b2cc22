"""A loop whose iterations are independent becomes whole-array operations, by ``vmap``, and not a scan.

Read-outs that are computed after the time loop then fuse into it, and a loop over examples becomes a batch. A
running sum does not count as a state::

    for h, y in zip(hs, ys):                  ->       total = total + sum(loss(hs @ v, ys))
        total = total + loss(h @ v, y)
"""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from loopgrad.autodiff.batching import Batching
from loopgrad.autodiff.hoisting import has_custom_rule
from loopgrad.autodiff.rolling.building import Builder
from loopgrad.autodiff.scan_op import SCAN
from loopgrad.graph import ops
from loopgrad.graph.core import Graph, Node, Value
from loopgrad.graph.loop import Loop
from loopgrad.graph.trace import to_graph

_MOST_BYTES = 64 << 20  # of one value for all the iterations; people also write loops in order to save memory
_MOST_GROWTH = 8  # of the operations, past which vmap has looped over the iterations itself


def mapped(builder: Builder, loop: Loop, operands: Sequence[Node], steps: int) -> list[Node] | None:
    """The loop's results, computed for all its steps at once. None if that cannot or should not be done."""
    step = loop.step
    uses = Counter([*step.outputs, *[arg for node in step.nodes for arg in node.args]])
    terms = [_term(old.node, new.node, uses) for old, new in zip(loop.carries, loop.new_carries)]
    sizes = [
        math.prod(x.shape) * x.dtype.itemsize for x in step.nodes if x.dtype is not None and not x.op.view
    ]
    if None in terms or steps * max(sizes, default=0) > _MOST_BYTES:
        return None
    # A custom rule need not be linear, so it may not be given the sum of all the steps' cotangents.
    varying = loop.varying_in(step)
    if any(has_custom_rule(x.op, x.params) and (x.op is SCAN or x not in varying) for x in step.nodes):
        return None
    inputs = [port.node for port in loop.consts + loop.xs]
    body = Graph(inputs, [*filter(None, terms), *[port.node for port in loop.ys]])

    def run(*args: Value) -> list[Value]:
        consts, init, xs = loop.split_inputs(args)
        with Batching(steps) as batch:
            stacks = list(map(batch.stacked, body(*consts, *map(batch.example, xs))))
        sums = [
            new.node.op(x, np.sum(stack, axis=0)) for new, x, stack in zip(loop.new_carries, init, stacks)
        ]
        return sums + stacks[len(sums) :]

    whole, _ = to_graph(run, operands, fixed=True, keeps_loops=True)
    if len(whole.nodes) > _MOST_GROWTH * (len(step.nodes) + 1):
        return None
    new = dict(zip(whole.inputs, operands))
    for node in whole.nodes:
        new[node] = builder.copy(node, tuple([new[arg] for arg in node.args])) if node.args else node
    return [new[y] for y in whole.outputs]


def _term(old: Node, new: Node, uses: Counter[Node]) -> Node | None:
    """What a step adds to a carry, or takes from it, if nothing else reads that carry. Otherwise None."""
    if (
        new.op not in (ops.ADD, ops.SUBTRACT)
        or new.dtype.kind not in "fc"
        or (uses[old], uses[new]) != (1, 1)
    ):
        return None
    left, right = new.args
    if left is old:
        return right
    return left if right is old and new.op is ops.ADD else None
