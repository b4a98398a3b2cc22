"""Runs one scan at once, as ``lg.scan`` does outside ``jit``: by its kernels, or by NumPy if it has none.

The loop is wrapped in a graph of one node and compiled like any other. Its executables are kept on the loop.
"""

from collections.abc import Sequence

import numpy as np

from loopgrad.compiler import tuning
from loopgrad.compiler.executable import Executable
from loopgrad.compiler.passes.compilable import is_compiled
from loopgrad.compiler.passes.simplify import Builder
from loopgrad.graph.core import Graph, Op, placeholder
from loopgrad.graph.loop import Loop, evaluate

MOST_EXECUTABLES = 512  # for one loop, each for another number of steps

# The real scan operation belongs to `autodiff`. The compiler knows a scan by its parameters alone.
_SCAN = Op("scan", NotImplemented, lambda *_, loop, steps: loop.result_types(steps), linearize=NotImplemented)


def run(loop: Loop, operands: Sequence[np.ndarray], steps: int) -> list[np.ndarray]:
    """Run a loop for so many steps, and return its results. They are those of ``evaluate``, to rounding."""
    executables: dict[int, Executable] = loop.memo.setdefault(tuning.host_tuning(), {})
    if (executable := executables.get(steps)) is None:
        if not is_compiled(loop, steps):
            with np.errstate(all="ignore"):
                return evaluate(loop, operands, steps)
        if len(executables) >= MOST_EXECUTABLES:
            executables.clear()
        executable = executables[steps] = _shortened_or_new(loop, operands, steps, executables)
    return executable(*operands)


def _shortened_or_new(
    loop: Loop, operands: Sequence[np.ndarray], steps: int, executables: dict[int, Executable]
) -> Executable:
    """Make the executable for a new T: if possible, by shortening the one for the next power of two.

    Planning takes longer than running a small scan, and T may change with every batch.
    """
    most = steps if loop.stops is not None else tuning.next_power_of_two(steps)
    longer = executables[most] = executables.get(most) or _compile(loop, operands, most)
    if most == steps:
        return longer
    xs = loop.split_inputs(range(len(loop.inputs))).xs
    ys = loop.split_outputs(range(len(loop.outputs))).ys
    return longer.shortened(steps, xs, ys) or _compile(loop, operands, steps)


def _compile(loop: Loop, operands: Sequence[np.ndarray], steps: int) -> Executable:
    """Compile a graph that is just this loop, for so many steps. ``operands`` give the lengths' shape."""
    inputs = [placeholder(shape, dtype) for shape, dtype in loop.operand_types(steps)]
    if (lengths := loop.lengths(operands)) is not None:
        inputs.append(placeholder(lengths.shape, lengths.dtype))
    outputs = Builder().make_with_results(_SCAN, *inputs, loop=loop, steps=steps)
    return Executable(Graph(inputs, outputs), fuse=False)
