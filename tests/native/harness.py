"""Kernels under strain: other instruction sets, tiny blocks and chunks, and guards round every buffer.

    python -m tests.native.harness --seeds 0 1000

runs the random-step comparison that way. A stray access stops the process, after its seed has been shown.
"""

import ctypes
import math
import mmap
import sys
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache
from itertools import pairwise
from unittest.mock import patch

import numpy as np

from loopgrad.compiler import launch, runtime
from loopgrad.compiler.instructions import Scratch
from loopgrad.compiler.target import Target, host
from loopgrad.compiler.tuning import Tuning
from tests.engine import random_steps

X86 = {
    "sse2": ("x86-64", "+sse2"),
    "avx2": ("haswell", "+avx2,+fma"),
    "avx512": ("skylake-avx512", "+avx2,+fma,+avx512f,+avx512vl,+avx512dq,+avx512bw"),
}
TARGETS = {name: Target("x86_64-unknown-linux-gnu", *details) for name, details in X86.items()}
TARGETS["aarch64"] = Target("aarch64-unknown-linux-gnu", "generic", "+neon")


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
def tuning(target, strained=False):
    """Strained, even a small scan has several threads, blocks, chunks, calls and functions."""
    if not strained:
        return Tuning(target)
    limits = dict(most_rows=4, most_items=12, outer_depth=5, nest_cost=40, inline_cost=0, thread_cycles=1)
    return Tuning(target, small_weights=0, large_weights=0, call_cycles=20_000, **limits)


def using(chosen):
    return patch.object(runtime, "tuning", lambda: chosen)


def fenced(shape, dtype, at_end):
    """An array that starts or ends at a page which may not be touched."""
    size, page = math.prod(shape) * dtype.itemsize, mmap.PAGESIZE
    inner = size + -size % page
    memory = mmap.mmap(-1, inner + 2 * page)
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    for offset in (0, page + inner):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(start + offset), ctypes.c_size_t(page), 0) == 0
    return np.ndarray(shape, dtype, memory, page + (inner - size) * at_end)


@contextmanager
def guarded(at_end):
    """Each operand and each thread's scratch memory gets guard pages, and each value in scratch a canary."""
    run, scratches = launch.Kernel._run, {}

    def scratch(size):
        scratches[launch.threading.get_ident()] = memory = fenced((size,), np.dtype(np.int8), at_end)
        return memory

    def fenced_run(kernel, operands, batch, share, spans):
        copies = [fenced(x.shape, x.dtype, at_end) for x in operands]
        before = [x.copy() for x in operands]
        for copy, x in zip(copies, before):
            copy[...] = x
        run(kernel, copies, batch, share, spans)
        for copy, old, x in zip(copies, before, operands):
            bits = f"u{x.itemsize}"
            if (changed := copy.view(bits) != old.view(bits)).any():  # other threads write the other rows
                x[changed] = copy[changed]
        if spans.starts:
            memory = scratches[launch.threading.get_ident()]
            starts = sorted(v.address for v in kernel.plan.values if isinstance(v.memory_space, Scratch))
            for _, end in pairwise([*starts, len(memory)]):
                assert not memory[end - 64 : end].any(), "a kernel wrote past a value in scratch memory"

    with patch.object(launch, "scratch_memory", scratch), patch.object(launch.Kernel, "_run", fenced_run):
        yield


def check(seed, target=None):
    """One random step. The seed also picks the instruction set, the strain and the side of the guards."""
    targets = list(runnable().values())
    with ExitStack() as stack:
        stack.enter_context(using(tuning(target or targets[seed % len(targets)], strained=seed % 2 == 1)))
        if sys.platform != "win32":
            stack.enter_context(guarded(at_end=seed % 8 < 6))
        return random_steps.check(random_steps.generate(seed))


if __name__ == "__main__":
    sys.exit(random_steps.main(check))
