"""Kernels under strain: other instruction sets, tiny blocks and chunks, and guards round every buffer.

    python -m tests.support.harness --seeds 0 1000

runs the random-step comparison that way. A stray access stops the process, after its seed has been shown.
"""

import ctypes
import math
import mmap
import sys
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cache, partial
from itertools import product
from unittest.mock import patch

import numpy as np
import pytest

from loopgrad.compiler import executable
from loopgrad.compiler import tuning as tunings
from loopgrad.compiler.codegen.argument_table import Header
from loopgrad.compiler.codegen.frame import Slot
from loopgrad.compiler.launch import workspace
from loopgrad.compiler.launch.plan import Plan
from loopgrad.compiler.lowering.instructions import Scratch
from loopgrad.compiler.lowering.units import KernelCall
from loopgrad.compiler.target import Target, host
from loopgrad.compiler.tuning import Tuning
from tests.support import random_steps

PAGE = mmap.PAGESIZE
LIBC = ctypes.CDLL(None) if sys.platform != "win32" else None
X86 = {
    "sse2": ("x86-64", "+sse2"),
    "avx2": ("haswell", "+avx2,+fma"),
    "avx512": ("skylake-avx512", "+avx2,+fma,+avx512f,+avx512vl,+avx512dq,+avx512bw"),
}
TARGETS = {name: Target("x86_64-unknown-linux-gnu", *details) for name, details in X86.items()}
TARGETS["aarch64"] = Target("aarch64-unknown-linux-gnu", "generic", "+neon")


def seeds(values, quick):
    """Parameters for a test, of which only the first few are in the quick tier."""
    return [x if i < quick else pytest.param(x, marks=pytest.mark.slow) for i, x in enumerate(values)]


def runnable():
    """The targets whose code this CPU can run."""
    if not host().is_x86:
        return {"host": host()}
    needs = {name: [feature[1:] for feature in features.split(",")] for name, (_, features) in X86.items()}
    return {
        name: replace(TARGETS[name], triple=host().triple)
        for name in X86
        if all(map(host().has, needs[name]))
    }


@cache
def tuning(target, strained=False, guards=None):
    """Strained, even a small scan has several threads, shares, blocks, chunks, calls and functions.

    Plans are kept by their tuning, so each kind of guards has its own.
    """
    if not strained:
        return Tuning(target)
    limits = dict(most_rows=4, most_items=12, outer_depth=5, nest_cost=40, inline_cost=0, thread_cycles=1)
    return Tuning(
        target,
        step_cycles=1e-9,
        share_cycles=1,
        copy_cycles=0,
        window_entries=2,
        panel_depth=16,
        panel_columns=8,
        large_weights=0,
        call_cycles=20_000,
        **limits,
    )


def using(chosen):
    return patch.object(tunings, "host_tuning", lambda: chosen)


def with_guards(size, pages):
    """Bytes in which the pages at these offsets may not be touched."""
    memory = mmap.mmap(-1, size)
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    for offset in pages:
        assert LIBC.mprotect(ctypes.c_void_p(start + offset), ctypes.c_size_t(PAGE), 0) == 0
    return np.frombuffer(memory, np.uint8)


def fenced(shape, dtype, at_end):
    """An array that starts or ends at a page which may not be touched."""
    size = math.prod(shape) * dtype.itemsize
    inner = size + -size % PAGE
    return np.ndarray(
        shape, dtype, with_guards(inner + 2 * PAGE, (0, PAGE + inner)), PAGE + (inner - size) * at_end
    )


def check_canaries(plan, space):
    for command in plan.commands:
        if (
            isinstance(getattr(command, "unit", None), KernelCall)
            and command.function is command.unit.kernel.native
        ):
            schedule, scratch = command.unit.kernel.schedule, command.words[Slot.SCRATCH - len(Header)]
            starts = sorted({v.address for v in schedule.values if isinstance(v.memory_space, Scratch)})
            for task, end in product(
                range(command.tasks), [*starts[1:], schedule.scratch_bytes] * bool(starts)
            ):
                end += plan.places[scratch.base].offset + task * scratch.per_task
                assert not space[end - 64 : end].any(), "a kernel wrote past a value in scratch memory"


@contextmanager
def guarded(at_end):
    """Each array of a call gets guard pages, and each value in a kernel's scratch memory a canary."""
    call, plan_for, pages, used = executable.Executable.__call__, executable.Executable.runnable, [], []

    def offsets(lives, bytes_of, top):
        places, top = {}, top + -top % PAGE
        pages[:] = [top]
        for value in lives:
            size = bytes_of(value)
            places[value] = top + PAGE + -size % PAGE * at_end
            pages.append(top := top + PAGE + size + -size % PAGE)
        return places, top + PAGE

    class GuardedPlan(Plan):
        def __init__(self, *args):
            super().__init__(*args)
            self.pages = pages.copy()

    def space(plan, kept):
        used.append((plan, with_guards(plan.bytes, plan.pages)))
        return used[-1][1]

    def fenced_plan(self, host=None):
        runnable = plan_for(self, host)
        allocations = [(partial(fenced, at_end=at_end), *kind) for _, *kind in runnable.allocations]
        return runnable._replace(allocations=allocations)

    def fenced_call(self, *args, host=None):
        arrays = list(map(executable.as_operand, args, self._lowered.inputs))
        copies = [fenced(x.shape, x.dtype, at_end) for x in arrays]
        for copy, x in zip(copies, arrays):
            copy[...] = x
        results = call(self, *copies, host=host)
        check_canaries(*used.pop())
        for copy, x in zip(copies, arrays):
            assert copy.tobytes() == x.tobytes(), "a kernel wrote into an input"
        return [y.copy() for y in results]

    with (
        patch.multiple(executable, Plan=GuardedPlan, workspace=space),
        patch.multiple(executable.Executable, __call__=fenced_call, runnable=fenced_plan),
        patch.object(workspace, "offsets", offsets),
    ):
        yield


@contextmanager
def strain(seed, target=None):
    """The seed picks the instruction set, the strain and the side of the guards."""
    targets, at_end = list(runnable().values()), seed % 8 < 6
    chosen = tuning(target or targets[seed % len(targets)], seed % 2 == 1, at_end)
    with using(chosen), guarded(at_end) if sys.platform != "win32" else nullcontext():
        yield


def check(seed, target=None):
    with strain(seed, target):
        return random_steps.check(random_steps.generate(seed, calls=True))


if __name__ == "__main__":
    sys.exit(random_steps.main(check))
