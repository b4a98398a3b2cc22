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
        xs = loop.split_inputs(range(len(loop.inputs))).xs
        ys = loop.split_outputs(range(len(loop.outputs))).ys
        executable = longer if most == steps else longer.shortened(steps, xs, ys)
        executable = plans[steps] = executable or _executable(loop, operands, steps)
    return executable(*operands)


def _executable(loop: Loop, operands: Sequence[np.ndarray], steps: int) -> Executable:
    inputs = [placeholder(*kind) for kind in loop.operand_types(steps)]
    if (lengths := loop.lengths(operands)) is not None:
        inputs.append(placeholder(lengths.shape, lengths.dtype))
    node = Node(_SCAN, tuple(inputs), {"loop": loop, "steps": steps}, (), None)
    outputs = [Node(ITEM, (node,), {"index": i}, *kind) for i, kind in enumerate(loop.result_types(steps))]
    return Executable(Graph(inputs, outputs), fuse=False)
