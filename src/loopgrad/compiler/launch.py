"""Calling one kernel: laying out its operands, dealing rows to threads, and gathering the results."""

import math
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from loopgrad import pool, threads
from loopgrad.compiler.frame import Fault, Slot
from loopgrad.compiler.instructions import Value, View
from loopgrad.compiler.ir import I8, I64
from loopgrad.compiler.jit import NativeFunction
from loopgrad.compiler.kernel import emit_kernel
from loopgrad.compiler.lower import Packing, lower
from loopgrad.compiler.schedule import SLACK_BYTES, SLACK_ROWS, schedule
from loopgrad.compiler.split import Program, Role
from loopgrad.compiler.tuning import Tuning
from loopgrad.graph.numerics import index_error

MOST_KERNELS = 512


def allocate(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Memory that a kernel will touch, on a cache line of its own. Tests put guard pages round it."""
    size = math.prod(shape) * dtype.itemsize
    if size >= pool.SMALLEST:
        return pool.empty(shape, dtype)
    raw = np.empty(size + 2 * pool.ALIGNMENT, I8)
    return np.ndarray(shape, dtype, raw, -raw.ctypes.data % pool.ALIGNMENT)


def _zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    array = allocate(shape, dtype)
    array.fill(0)
    return array


def as_operand(array: np.ndarray, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """``array`` laid out as the kernel reads it. Nothing of another shape or type gets past this."""
    if array.shape != shape or array.dtype != dtype:
        raise ValueError(
            f"a kernel takes {dtype} of shape {shape}, but got {array.dtype} of shape {array.shape}"
        )
    flags = array.flags
    return array if flags.c_contiguous and flags.aligned else pool.copy(array)


def _packed(weights: np.ndarray, packing: Packing) -> np.ndarray:
    """(K, N) weights as (panels, K, width), padded with zeros."""
    (depth, columns), width = packing.product.args[1].shape, packing.product.tile.width  # type: ignore[union-attr]
    matrix, whole = weights.transpose(packing.axes).reshape(depth, columns), columns // width
    panels = allocate((-(-columns // width), depth, width), weights.dtype)
    panels[:whole] = matrix[:, : whole * width].reshape(depth, whole, width).transpose(1, 0, 2)
    if whole < len(panels):
        panels[whole] = 0
        panels[whole, :, : columns % width] = matrix[:, whole * width :]
    return panels


class Kernel:
    def __init__(self, program: Program, tuning: Tuning) -> None:
        self.program = program
        self.plan = schedule(program, lower(program, tuning), tuning)
        self.native = NativeFunction(emit_kernel(self.plan), tuning.target)
        self._used = set(self.plan.operands)

    def __call__(
        self,
        inputs: Sequence[np.ndarray],
        steps: int,
        batch: int,
        lengths: np.ndarray | None,
        visible: Sequence[bool],
    ) -> list[np.ndarray]:
        """Operands and results have an axis for steps, then one for rows, as far as their roles say.

        With ``lengths``, the results that are ``visible`` are 0 in the padding.
        """
        plan, program, code = self.plan, self.program, self.plan.code
        lead = {Role.SHARED: (), Role.STEP: (steps,), Role.BOTH: (steps, batch)}
        shared: dict[Value, np.ndarray] = {}
        for array, node, value in zip(inputs, program.graph.inputs, code.inputs, strict=True):
            if value in self._used:
                shared[value] = as_operand(array, lead.get(value.home, (batch,)) + node.shape, node.dtype)  # type: ignore[arg-type]
        for packing in code.packings:
            if (value := packing.product.args[1].base) in self._used:
                shared[value] = _packed(inputs[packing.source], packing)
        results: list[Any] = [None] * len(code.outputs)
        for i, (view, role) in enumerate(zip(code.outputs, program.outputs)):
            if role in (Role.BOTH, Role.ROW, Role.STATE):
                blank = role is Role.ROW or (role is Role.BOTH and lengths is not None and visible[i])
                results[i] = (_zeros if blank else allocate)(
                    lead.get(role, (batch,)) + view.shape, view.base.dtype
                )
                if role is not Role.STATE:
                    shared[view.base] = results[i]

        stop = steps if lengths is None else int(lengths.max(initial=0))
        work = plan.cycles * (stop * batch if lengths is None else int(lengths.sum()))
        count = max(1, min(threads.get_threads(), batch, int(work // plan.tuning.thread_cycles)))
        span = max(1, int(plan.tuning.call_cycles * count / plan.cycles / batch))
        spans = [(t, min(t + span, stop)) for t in range(0, stop, span)][:: -1 if program.reverse else 1]
        addresses = {value: array.ctypes.data for value, array in shared.items()}
        jobs = [
            _Job(self, shared, addresses, steps, batch, rows, lengths)
            for rows in _dealt(batch, count, lengths if program.masked else None)
        ]
        threads.run_all([partial(job.run, spans) for job in jobs], cancel=spans.clear)

        for job in jobs:
            job.raise_fault()
        for i, (view, role) in enumerate(zip(code.outputs, program.outputs)):
            parts = [job.own.get(view.base) for job in jobs]
            if role is Role.STATE:
                for job, part in zip(jobs, parts):
                    results[i].reshape(batch, view.base.size)[job.rows] = part[: job.count, : view.base.size]  # type: ignore[index]
            elif results[i] is None:
                results[i] = _summed(parts, view, lead[role])  # type: ignore[arg-type]
        return results


def _dealt(batch: int, count: int, lengths: np.ndarray | None) -> list[Any]:
    """The rows of each thread. With lengths they are dealt longest first, back and forth, to even out the work."""
    if lengths is None:
        return [slice(batch * i // count, batch * (i + 1) // count) for i in range(count)]
    order, turn = np.argsort(-lengths, kind="stable"), np.arange(batch) % (2 * count)
    return [order[np.minimum(turn, 2 * count - 1 - turn) == i] for i in range(count)]


def _summed(parts: list[np.ndarray], view: View, lead: tuple[int, ...]) -> np.ndarray:
    """The threads' sums, added in a fixed order."""
    total = parts[0]
    for part in parts[1:]:
        total += part
    strides = tuple(stride * total.itemsize for stride in view.strides)
    return np.ndarray(lead + view.shape, total.dtype, total, 0, total.strides[: len(lead)] + strides)


class _Job:
    """One thread's rows, with its own states, sums and scratch memory."""

    def __init__(
        self,
        kernel: Kernel,
        shared: dict[Value, np.ndarray],
        addresses: dict[Value, int],
        steps: int,
        batch: int,
        rows: Any,
        lengths: np.ndarray | None,
    ) -> None:
        plan = kernel.plan
        self.kernel, self.shared, self.rows = kernel, shared, rows
        self.count = len(rows) if plan.program.masked else rows.stop - rows.start
        self.own: dict[Value, np.ndarray] = {}
        for value in plan.operands:
            if value.home is Role.STATE:
                spare = SLACK_ROWS + SLACK_BYTES // (value.stride * value.dtype.itemsize)
                self.own[value] = state = _zeros((self.count + spare, value.stride), value.dtype)
                state[: self.count, : value.size] = shared[value].reshape(batch, value.size)[rows]
            elif value not in shared:
                self.own[value] = allocate(
                    (steps, value.size) if value.home is Role.STEP else (value.size,), value.dtype
                )
        self.scratch = allocate((plan.scratch_bytes,), I8)
        words = [0] * Slot.OPERANDS
        words += [self.own[v].ctypes.data if v in self.own else addresses[v] for v in plan.operands]
        words[Slot.BATCH], words[Slot.ROWS], words[Slot.SCRATCH] = batch, self.count, self.scratch.ctypes.data
        even = -(-self.count // -(-self.count // plan.block))
        words[Slot.BLOCK] = min(even + -even % 16, plan.block)
        if lengths is not None and plan.program.masked:
            self.sorted = [as_operand(x.astype(I64), (self.count,), I64) for x in (rows, lengths[rows])]
            words[Slot.ORDER], words[Slot.LENGTHS] = (x.ctypes.data for x in self.sorted)
        else:
            words[Slot.FIRST_ROW] = rows.start
        self.table = np.array(words, I64)

    def run(self, spans: list[tuple[int, int]]) -> None:
        self.scratch.fill(0)  # stale bits in spare lanes could be subnormal, and slow
        for value, array in self.own.items():
            if value.home is not Role.STATE:
                array.fill(0)
        address = self.table.ctypes.data
        for self.table[Slot.START], self.table[Slot.STOP] in spans:
            self.kernel.native.call(address)
            if self.table[Slot.FAULT]:
                return

    def raise_fault(self) -> None:
        fault, index, size = self.table[: Slot.BATCH].tolist()
        if fault == Fault.POWER:
            raise ValueError("Integers to negative integer powers are not allowed.")
        if fault:
            raise index_error(index, size, wrap=fault == Fault.INDEX)


kernel_for = lru_cache(MOST_KERNELS)(Kernel)
