"""Running a loop: by its kernels, or by NumPy where it has none."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from loopgrad.compiler.launch import kernel_for
from loopgrad.compiler.native import forbidden_reason
from loopgrad.compiler.split import Port, Role, split
from loopgrad.compiler.target import host
from loopgrad.compiler.tuning import Tuning
from loopgrad.graph import ops
from loopgrad.graph.loop import Loop, evaluate

NOT_COMPILED = (ops.SOLVE, ops.INV, ops.LOGDET, ops.DET_SIGN)


@cache
def tuning() -> Tuning:
    return Tuning(host())


def unsupported_reason(loop: Loop) -> str | None:
    """Why the loop cannot be compiled, if it cannot."""
    if unsupported_reason not in loop.memo:
        reasons = []
        for node in (*loop.flat.inputs, *loop.flat.nodes):
            lacking = node.op in NOT_COMPILED or not (node.op.elementwise or node.op.axes or not node.args)
            if node.op.linearize or (lacking and node in loop.varying):
                reasons.append(f"{node.op.name} has no machine code yet")
            elif node.dtype.kind == "f" and node.dtype not in (np.float32, np.float64):
                reasons.append(f"{node.dtype} has no machine code")
        loop.memo[unsupported_reason] = reasons[0] if reasons else forbidden_reason()
    return loop.memo[unsupported_reason]


def run(loop: Loop, operands: Sequence[np.ndarray], steps: int) -> list[np.ndarray]:
    """What ``evaluate`` gives, to rounding."""
    if steps and not loop.interpreted and not unsupported_reason(loop):
        if (key := tuning()) not in loop.memo:
            loop.memo[key] = _Compiled(loop, key)
        return loop.memo[key](operands, steps)
    with np.errstate(all="ignore"):
        return evaluate(loop, operands, steps)


class _Compiled:
    """A loop's parts with their kernels, and where each operand and result of theirs belongs."""

    def __init__(self, loop: Loop, tuning: Tuning) -> None:
        self.split = split(loop)
        self.inputs, self.consts, self.masked = loop.flat.inputs, loop.consts, loop.masked
        self.results = len(loop.flat.outputs)
        self.rows = loop.rows.size if loop.rows else 1
        self.kernels = [kernel_for(part.program, tuning) for part in self.split.parts]

    def __call__(self, operands: Sequence[np.ndarray], steps: int) -> list[np.ndarray]:
        first = dict(zip(self.inputs, operands))
        values = first.copy()  # what varies is here for every step at once
        if self.split.prelude.nodes:
            with np.errstate(all="ignore"):
                values |= self.split.prelude.values(operands[: self.consts])
        results: list[Any] = [None] * self.results
        for part, kernel in zip(self.split.parts, self.kernels):
            inputs = [(first if port.role is Role.STATE else values)[port.node] for port in part.inputs]
            inputs = [_moved(x, port, False) if port.axis else x for x, port in zip(inputs, part.inputs)]
            outputs = kernel(
                inputs, steps, 1 if part.program.one_row else self.rows, operands[-1] if self.masked else None
            )
            for port, output in zip(part.outputs, outputs):
                output = _moved(output, port, True) if port.axis else output
                if port.result is None:
                    values[port.node] = output
                else:
                    results[port.result] = output
        for i, finish in self.split.finish.items():
            (results[i],) = finish(results[i])
        return results


def _moved(array: np.ndarray, port: Port, back: bool) -> np.ndarray:
    """With the batch axis where kernels have it, or back where the graph has."""
    first = int(port.role is Role.BOTH)
    axes = first + (port.axis or 0), first
    return np.moveaxis(array, *axes[:: -1 if back else 1])
