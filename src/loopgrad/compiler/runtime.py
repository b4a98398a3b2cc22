"""Running a loop: by its kernels, or by NumPy where it has none."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from loopgrad.compiler.launch import kernel_for
from loopgrad.compiler.split import Port, Role, split
from loopgrad.compiler.target import host
from loopgrad.compiler.tuning import Tuning
from loopgrad.graph import ops
from loopgrad.graph.loop import Loop, evaluate

NOT_COMPILED = (ops.SOLVE, ops.INV, ops.LOGDET, ops.DET_SIGN)


@cache
def tuning() -> Tuning:
    return Tuning(host())


def obstacle(loop: Loop) -> str | None:
    """Why the loop cannot be compiled, if it cannot."""
    if obstacle not in loop.memo:
        reasons = []
        for node in (*loop.flat.inputs, *loop.flat.nodes):
            if node.op.linearize or (node.op in NOT_COMPILED and node in loop.varying):
                reasons.append(f"{node.op.name} has no machine code yet")
            elif node.dtype.kind == "f" and node.dtype not in (np.float32, np.float64):
                reasons.append(f"{node.dtype} has no machine code")
        loop.memo[obstacle] = reasons[0] if reasons else None
    return loop.memo[obstacle]


def run(loop: Loop, operands: Sequence[np.ndarray], steps: int) -> list[np.ndarray]:
    """What ``evaluate`` gives, to rounding."""
    if steps and not obstacle(loop):
        return _run_kernels(loop, operands, steps)
    with np.errstate(all="ignore"):
        return evaluate(loop, operands, steps)


def _run_kernels(loop: Loop, operands: Sequence[np.ndarray], steps: int) -> list[np.ndarray]:
    if (key := tuning()) not in loop.memo:
        cut = split(loop)
        loop.memo[key] = cut, [kernel_for(part.program, key) for part in cut.parts]
    cut, kernels = loop.memo[key]
    consts, _, _ = loop.split_inputs(operands)
    with np.errstate(all="ignore"):
        values = dict(zip(cut.prelude.outputs, cut.prelude(*consts)))
    given = dict(zip(loop.flat.inputs, operands))
    hidden = range(loop.carries + loop.ys - loop.saved, loop.carries + loop.ys)
    results: list[Any] = [None] * len(loop.flat.outputs)
    for part, kernel in zip(cut.parts, kernels):
        batch = 1 if part.program.one_row else loop.rows.size  # type: ignore[union-attr]
        lengths = operands[-1] if loop.masked else None
        inputs = [
            _rows_first(
                given[port.node] if port.role is Role.STATE or port.node not in values else values[port.node],
                port,
            )
            for port in part.inputs
        ]
        outputs = kernel(inputs, steps, batch, lengths, [port.result not in hidden for port in part.outputs])
        for port, output in zip(part.outputs, outputs):
            output = _rows_in_place(output, port)
            if port.result is None:
                values[port.node] = output
            else:
                results[port.result] = (
                    cut.finish[port.result](output)[0] if port.result in cut.finish else output
                )
    return results


def _rows_first(array: Any, port: Port) -> np.ndarray:
    array, first = np.asarray(array), int(port.role is Role.BOTH)
    if port.role in (Role.SHARED, Role.STEP) or port.axis == 0:
        return array
    return np.expand_dims(array, first) if port.axis is None else np.moveaxis(array, first + port.axis, first)


def _rows_in_place(array: np.ndarray, port: Port) -> np.ndarray:
    first = int(port.role is Role.BOTH)
    if port.role in (Role.SHARED, Role.STEP) or port.axis == 0:
        return array
    return array.squeeze(first) if port.axis is None else np.moveaxis(array, first, first + port.axis)
