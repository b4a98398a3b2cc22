"""Rolls the trace of a Python loop into a scan, whichever front end recorded it.

- ``sweep`` has ``roll``, which runs the other stages.
- ``buffers`` turns writes such as ``h[t] = ...`` into lists of rows, and ``writes`` finds them.
- ``indexed`` lists the operations in running order, and ``repeats`` finds the stretches of them that repeat.
- ``matching`` makes one step of such a stretch, or says where its iterations differ.
- ``idle_rules`` finds the custom rules that get no cotangent, which must stay so.
- ``assembling`` makes a scan of the step, and ``stacking`` makes its ``xs`` and joins its ``ys``.
- ``mapping`` runs the iterations all at once where they are independent.
- ``distributing`` keeps an iteration that differs from costing a copy of all the outputs.
- ``building`` makes the nodes.
- ``taping`` rolls what ``grad`` has recorded under ``jit``, before the backward pass.
"""

from loopgrad.autodiff.rolling.sweep import LEAST_STEPS, MOST_UNROLLED, Rolled, roll, roll_trace
from loopgrad.graph.trace import MOST_TRACED

__all__ = ["LEAST_STEPS", "MOST_TRACED", "MOST_UNROLLED", "Rolled", "roll", "roll_trace"]
