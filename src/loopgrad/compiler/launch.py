"""Calling one kernel: laying out its operands, dealing rows to threads, and gathering the results."""

from collections.abc import Container, Sequence
from ctypes import addressof, c_char, c_int64
from functools import lru_cache, partial
from typing import Any

import numpy as np

from loopgrad import pool, threads
from loopgrad.compiler.frame import Fault, Slot
from loopgrad.compiler.instructions import View
from loopgrad.compiler.ir import I8, I64
from loopgrad.compiler.jit import NativeFunction
from loopgrad.compiler.kernel import emit_kernel
from loopgrad.compiler.lower import Packing, lower
from loopgrad.compiler.schedule import schedule
from loopgrad.compiler.split import Program, Role
from loopgrad.compiler.tuning import Tuning
from loopgrad.graph.numerics import index_error

MOST_KERNELS = 512


def allocate(shape: tuple[int, ...], dtype: np.dtype, aligned: bool = False) -> np.ndarray:
    """Memory that a kernel will touch. Tests put guard pages round it."""
    return pool.aligned(shape, dtype) if aligned else pool.empty(shape, dtype)


def _address(array: np.ndarray) -> int:
    """``array.ctypes.data``, which for a small scan would be a tenth of the time."""
    return addressof(c_char.from_buffer(array)) if array.flags.writeable and array.size else array.ctypes.data


def as_operand(array: np.ndarray, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """``array`` laid out as the kernel reads it. Nothing of another shape or type gets past this."""
    if array.shape != shape or array.dtype != dtype:
        raise ValueError(
            f"a kernel takes {dtype} of shape {shape}, but got {array.dtype} of shape {array.shape}"
        )
    array = np.asarray(array)
    flags = array.flags
    return array if flags.c_contiguous and flags.aligned else pool.copy(array)


def _packed(weights: np.ndarray, packing: Packing) -> np.ndarray:
    """(K, N) weights as (panels, K, width), padded with zeros."""
    (depth, columns), width = packing.product.args[1].shape, packing.product.tile.width  # type: ignore[union-attr]
    matrix, whole = weights.transpose(packing.axes).reshape(depth, columns), columns // width
    panels = allocate((-(-columns // width), depth, width), weights.dtype, aligned=True)
    pool.assign(panels[:whole], matrix[:, : whole * width].reshape(depth, whole, width).transpose(1, 0, 2))
    if whole < len(panels):
        panels[whole] = 0
        panels[whole, :, : columns % width] = matrix[:, whole * width :]
    return panels


class Kernel:
    """A compiled program. Its operands and results have an axis for steps and then one for rows, as far as
    their roles say; a one-row program has none for rows."""

    def __init__(self, program: Program, tuning: Tuning) -> None:
        self.program = program
        self.plan = plan = schedule(program, lower(program, tuning), tuning)
        self.native = NativeFunction(emit_kernel(plan), tuning.target)
        slot = {value: Slot.OPERANDS + value.address for value in plan.operands}
        code, inputs = plan.code, program.graph.inputs
        self._inputs = [
            (i, slot[value], *_axes(program.inputs[i]), inputs[i].shape, value.dtype)
            for i, value in enumerate(code.inputs)
            if value in slot and value.home is not Role.STATE
        ]
        self._packings = [
            (slot[p.product.args[1].base], p) for p in code.packings if p.product.args[1].base in slot
        ]
        outputs = list(enumerate(zip(code.outputs, program.outputs)))
        self._states = [
            (i, slot[v.base], code.inputs.index(v.base), v) for i, (v, role) in outputs if role is Role.STATE
        ]
        self._by_row = [
            (i, slot[v.base], role is Role.BOTH, v)
            for i, (v, role) in outputs
            if role in (Role.BOTH, Role.ROW)
        ]
        self._sums = [
            (i, slot[v.base], role is Role.STEP, v)
            for i, (v, role) in outputs
            if role in (Role.STEP, Role.SHARED)
        ]

    def __call__(
        self,
        inputs: Sequence[Any],
        steps: int,
        batch: int,
        lengths: np.ndarray | None,
        hidden: Container[int],
    ) -> list[np.ndarray]:
        """With ``lengths``, results are 0 in the padding unless they are ``hidden``."""
        plan, time, rows = self.plan, (steps,), () if self.program.one_row else (batch,)
        operands: dict[int, np.ndarray] = {}
        for i, slot, by_step, by_row, shape, dtype in self._inputs:
            operands[slot] = as_operand(inputs[i], time * by_step + rows * by_row + shape, dtype)
        for slot, packing in self._packings:
            operands[slot] = _packed(inputs[packing.source], packing)
        results: list[Any] = [None] * len(plan.code.outputs)
        for i, slot, source, view in self._states:  # the kernel updates them in place
            results[i] = operands[slot] = allocate(rows + view.shape, view.base.dtype)
            results[i][...] = inputs[source]
        for i, slot, by_step, view in self._by_row:
            results[i] = operands[slot] = allocate(time * by_step + rows + view.shape, view.base.dtype)
            if not by_step or (lengths is not None and i not in hidden):
                pool.assign(results[i], view.base.dtype.type(0))
        words = [0] * (Slot.OPERANDS + len(plan.operands))
        words[Slot.BATCH] = batch
        for slot, array in operands.items():
            words[slot] = _address(array)

        stop = steps if lengths is None else int(lengths.max(initial=0))
        work = plan.cycles * (stop * batch if lengths is None else int(lengths.sum()))
        count = min(batch, int(work // plan.tuning.thread_cycles))
        count = min(count, threads.get_threads()) if count > 1 else 1
        span = max(1, int(plan.tuning.call_cycles * count / plan.cycles / batch))
        spans = [(t, min(t + span, stop)) for t in range(0, stop, span)][:: -1 if self.program.reverse else 1]
        dealt = _dealt(batch, count, lengths if self.program.masked else None)
        jobs = [_Job(self, operands, words.copy(), steps, part, lengths) for part in dealt]
        threads.run_all([partial(job.run, spans) for job in jobs], cancel=spans.clear)
        for k, (i, _, by_step, view) in enumerate(self._sums):
            results[i] = _summed([job.sums[k] for job in jobs], view, time * by_step)
        return results


def _axes(role: Role) -> tuple[bool, bool]:
    return role in (Role.STEP, Role.BOTH), role in (Role.ROW, Role.BOTH)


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
        threads.apply(np.add, total, part, out=total)
    strides = tuple(stride * total.itemsize for stride in view.strides)
    return np.ndarray(lead + view.shape, total.dtype, total, 0, total.strides[: len(lead)] + strides)


class _Job:
    """One thread's rows, with its own sums and scratch memory. It keeps alive all that the kernel touches."""

    def __init__(
        self,
        kernel: Kernel,
        operands: Any,
        words: list[int],
        steps: int,
        rows: Any,
        lengths: np.ndarray | None,
    ) -> None:
        plan = kernel.plan
        self.native, self.operands, self.words = kernel.native, operands, words
        self.sums = []
        for _, slot, by_step, view in kernel._sums:
            self.sums.append(
                allocate((steps,) * by_step + (view.base.size,), view.base.dtype, view.base.size > 256)
            )
            words[slot] = _address(self.sums[-1])
        self.scratch = allocate((plan.scratch_bytes,), I8, aligned=True)
        if lengths is not None and plan.program.masked:
            count = len(rows)
            self.sorted = [as_operand(x, (count,), I64) for x in (rows, lengths[rows])]
            words[Slot.ORDER], words[Slot.LENGTHS] = map(_address, self.sorted)
        else:
            count, words[Slot.FIRST_ROW] = rows.stop - rows.start, rows.start
        even = -(-count // -(-count // plan.block))
        words[Slot.ROWS], words[Slot.BLOCK] = count, min(even + -even % 16, plan.block)
        words[Slot.SCRATCH] = _address(self.scratch)

    def run(self, spans: list[tuple[int, int]]) -> None:
        for total in self.sums:
            total.fill(0)
        table = (c_int64 * len(self.words))(*self.words)
        for table[Slot.START], table[Slot.STOP] in spans:
            self.native.call(table)
            if table[Slot.FAULT] == Fault.POWER:
                raise ValueError("Integers to negative integer powers are not allowed.")
            if table[Slot.FAULT]:
                raise index_error(table[Slot.INDEX], table[Slot.SIZE], wrap=table[Slot.FAULT] == Fault.INDEX)


kernel_for = lru_cache(MOST_KERNELS)(Kernel)
