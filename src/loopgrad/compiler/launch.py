"""Calling one kernel: laying out its operands, dealing rows to threads, and gathering the results."""

import array
import threading
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from loopgrad import pool, threads
from loopgrad.compiler.frame import Fault, Slot
from loopgrad.compiler.instructions import View
from loopgrad.compiler.ir import I8, I64
from loopgrad.compiler.kernel import emit_kernel
from loopgrad.compiler.lower import Packing, lower
from loopgrad.compiler.native import NativeFunction
from loopgrad.compiler.schedule import schedule
from loopgrad.compiler.split import Program, Role
from loopgrad.compiler.tuning import Tuning
from loopgrad.graph.core import Shape
from loopgrad.graph.numerics import index_error

MOST_KERNELS = 512
KEPT_SCRATCH = 2 << 20  # bytes that each thread keeps; more comes from the pool
_thread = threading.local()


def scratch_memory(size: int) -> np.ndarray:
    if size > KEPT_SCRATCH:
        return pool.aligned((size,), I8)
    if not hasattr(_thread, "scratch"):
        _thread.scratch = pool.aligned((KEPT_SCRATCH,), I8)
    return _thread.scratch


def as_operand(x: Any, shape: Shape, dtype: np.dtype) -> np.ndarray:
    """``x`` laid out as the kernel reads it. Nothing of another shape or type gets past this."""
    x = np.asarray(x)
    if x.shape != shape or x.dtype != dtype:
        raise ValueError(f"a kernel takes {dtype} of shape {shape}, but got {x.dtype} of shape {x.shape}")
    flags = x.flags
    return x if flags.c_contiguous and flags.aligned else pool.copy(x)


def _packed(weights: np.ndarray, packing: Packing) -> np.ndarray:
    """(K, N) weights as (panels, K, width), padded with zeros."""
    (depth, columns), width = packing.product.args[1].shape, packing.product.tile.width
    matrix, whole = weights.transpose(packing.axes).reshape(depth, columns), columns // width
    panels = pool.aligned((-(-columns // width), depth, width), packing.product.target.base.dtype)
    pool.assign(panels[:whole], matrix[:, : whole * width].reshape(depth, whole, width).transpose(1, 0, 2))
    if whole < len(panels):
        panels[whole] = 0
        panels[whole, :, : columns % width] = matrix[:, whole * width :]
    return panels


class _Spans:
    """The stretches of time for successive native calls. Between two of them Python sees Ctrl-C."""

    def __init__(self, steps: int, length: int, reverse: bool) -> None:
        self.starts, self.cancelled = range(0, steps, length)[:: -1 if reverse else 1], False
        self.steps, self.length = steps, length

    def cancel(self) -> None:
        self.cancelled = True

    def __iter__(self) -> Iterator[tuple[int, int]]:
        for start in self.starts:
            if self.cancelled:
                return
            yield start, min(start + self.length, self.steps)


class Kernel:
    """A compiled program. Its operands and results have an axis for steps and then one for rows, as far as
    their roles say; a one-row program has none for rows."""

    def __init__(self, program: Program, tuning: Tuning) -> None:
        self.program = program
        self.plan = plan = schedule(program, lower(program, tuning), tuning)
        code, used = plan.code, set(plan.operands)
        identity = f"{program}{tuning}{plan}{code.inputs}{code.outputs}"
        self.native = NativeFunction(identity, partial(emit_kernel, plan), tuning.target)
        # All that does not change from call to call is worked out here, since small scans are made of it.
        self._inputs = [
            (
                i,
                value.address,
                role in (Role.STEP, Role.BOTH),
                role in (Role.ROW, Role.BOTH),
                x.shape,
                x.dtype,
            )
            for i, (value, role, x) in enumerate(zip(code.inputs, program.inputs, program.graph.inputs))
            if value in used and role is not Role.STATE
        ]
        self._packings = [
            (p.product.args[1].base.address, p) for p in code.packings if p.product.args[1].base in used
        ]

        def outputs(*roles: Role) -> list[tuple[int, View, bool]]:
            found = enumerate(zip(code.outputs, program.outputs))
            return [(i, view, role in (Role.STEP, Role.BOTH)) for i, (view, role) in found if role in roles]

        self._states = [(i, view, code.inputs.index(view.base)) for i, view, _ in outputs(Role.STATE)]
        self._by_row = outputs(Role.BOTH, Role.ROW)
        self._sums = outputs(Role.STEP, Role.SHARED)

    def __call__(
        self, inputs: Sequence[Any], steps: int, batch: int, lengths: np.ndarray | None
    ) -> list[np.ndarray]:
        plan, time, rows = self.plan, (steps,), () if self.program.one_row else (batch,)
        operands: list[Any] = [None] * len(plan.operands)
        for i, slot, by_step, by_row, shape, dtype in self._inputs:
            operands[slot] = as_operand(inputs[i], time * by_step + rows * by_row + shape, dtype)
        for slot, packing in self._packings:
            operands[slot] = _packed(inputs[packing.source], packing)
        results: list[Any] = [None] * len(plan.code.outputs)
        for i, view, source in self._states:  # the kernel updates them in place
            results[i] = operands[view.base.address] = pool.empty(rows + view.shape, view.base.dtype)
            results[i][...] = inputs[source]
        for i, view, by_step in self._by_row:
            allocate = (
                pool.zeros
                if not by_step or (self.program.one_row and i in self.program.blanked)
                else pool.empty
            )
            results[i] = operands[view.base.address] = allocate(
                time * by_step + rows + view.shape, view.base.dtype
            )

        stop = steps if lengths is None or self.program.masked else int(lengths.max(initial=0))
        work = plan.cycles * (stop * batch if lengths is None else int(lengths.sum()))
        shares = threads.shares(batch, int(work // plan.tuning.thread_cycles))
        span = max(1, int(plan.tuning.call_cycles * len(shares) / plan.cycles / batch))
        spans = _Spans(stop, span, self.program.reverse)
        jobs, sums = [], []
        for share in _dealt(lengths, len(shares)) if lengths is not None and self.program.masked else shares:
            own = operands.copy()
            for _, view, by_step in self._sums:
                own[view.base.address] = pool.zeros(time * by_step + (view.base.size,), view.base.dtype)
            jobs.append(partial(self._run, own, batch, share, spans))
            sums.append(own)
        threads.run_all(jobs, cancel=spans.cancel)
        for i, view, _ in self._sums:
            total = sums[0][view.base.address]
            for own in sums[1:]:  # in a fixed order, so that the same threads give the same bits
                threads.apply(np.add, total, own[view.base.address], out=total)
            strides = (*total.strides[:-1], *[stride * total.itemsize for stride in view.strides])
            results[i] = np.ndarray(total.shape[:-1] + view.shape, total.dtype, total, 0, strides)
        return results

    def _run(self, operands: list[np.ndarray], batch: int, share: Any, spans: _Spans) -> None:
        """One thread's rows: a slice, or their numbers and lengths. Its arguments keep all memory alive."""
        if type(share) is slice:
            first, count, order, lengths = share.start, share.stop - share.start, None, None
        else:
            first, count, (order, lengths) = 0, len(share[0]), share
        even = -(-count // -(-count // self.plan.block))
        block = min(even + -even % 16, self.plan.block)
        arrays = [scratch_memory(self.plan.scratch_bytes), order, lengths, *operands]
        table = array.array("q", [Fault.NONE, 0, 0, batch, count, block, first, 0, 0, *map(id, arrays)])
        for table[Slot.START], table[Slot.STOP] in spans:
            self.native.call(table.buffer_info()[0])
            if table[Slot.FAULT] == Fault.POWER:
                raise ValueError("Integers to negative integer powers are not allowed.")
            if table[Slot.FAULT]:
                raise index_error(table[Slot.INDEX], table[Slot.SIZE], wrap=table[Slot.FAULT] == Fault.INDEX)


def _dealt(lengths: np.ndarray, count: int) -> list[tuple[np.ndarray, ...]]:
    """Each thread's rows and their lengths. Dealing them longest first, back and forth, is fair."""
    order = (-lengths).argsort(kind="stable")
    hands = [order[places] for places in _turns(len(lengths), count)]
    return [(as_operand(rows, rows.shape, I64), as_operand(lengths[rows], rows.shape, I64)) for rows in hands]


@lru_cache(16)
def _turns(rows: int, count: int) -> list[np.ndarray]:
    turn = np.arange(rows) % (2 * count)
    return [np.flatnonzero(np.minimum(turn, 2 * count - 1 - turn) == i) for i in range(count)]


kernel_for = lru_cache(MOST_KERNELS)(Kernel)
