"""Running one loop at once: by its kernels, or by NumPy where it has none."""

from collections.abc import Sequence

import numpy as np

from loopgrad.compiler import tuning
from loopgrad.compiler.executable import Executable
from loopgrad.compiler.passes.expand import is_compiled
from loopgrad.graph.core import ITEM, Graph, Node, Op, placeholder
from loopgrad.graph.loop import Loop, evaluate

MOST_PLANS = 512  # for one loop, each for another number of steps

_SCAN = Op("scan", NotImplemented, lambda *_, loop, steps: loop.result_types(steps), linearize=NotImplemented)


def run(loop: Loop, operands: Sequence[np.ndarray], steps: int) -> list[np.ndarray]:
    """What ``evaluate`` gives, to rounding."""
    plans = loop.memo.setdefault(tuning.host_tuning(), {})
    if (executable := plans.get(steps)) is None:
        if not is_compiled(loop, steps):
            with np.errstate(all="ignore"):
                return evaluate(loop, operands, steps)
        if len(plans) >= MOST_PLANS:
            plans.clear()
        # Planning takes longer than a small scan, so one plan serves a whole octave of T where it can.
        most = 1 << (steps - 1).bit_length()
        longer = plans[most] = plans.get(most) or _executable(loop, operands, most)
        xs, ys = loop.split_inputs(range(len(operands)))[2], range(loop.carries, loop.carries + loop.ys)
        executable = longer if most == steps else longer.shortened(steps, xs, ys)
        executable = plans[steps] = executable or _executable(loop, operands, steps)
    return executable(*operands)


def _executable(loop: Loop, operands: Sequence[np.ndarray], steps: int) -> Executable:
    consts, carries, xs = loop.split_inputs(loop.step.inputs)
    inputs = [placeholder(x.shape, x.dtype) for x in consts + carries]
    inputs += [placeholder((steps, *x.shape), x.dtype) for x in xs]
    inputs += [placeholder(x.shape, x.dtype) for x in operands[len(inputs) :]]
    node = Node(_SCAN, tuple(inputs), {"loop": loop, "steps": steps}, (), None)
    outputs = [Node(ITEM, (node,), {"index": i}, *kind) for i, kind in enumerate(loop.result_types(steps))]
    return Executable(Graph(inputs, outputs), fuse=False)
