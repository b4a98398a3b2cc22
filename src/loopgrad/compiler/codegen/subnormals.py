"""The CPU's mode for subnormal numbers, which a scan's kernel sets on every thread that works for it."""

from collections.abc import Iterator
from contextlib import contextmanager

from loopgrad.compiler.codegen.ir import I32, I64, Function, Register, Type, Variable
from loopgrad.compiler.target import Target

X86_FLUSH_TO_ZERO = 1 << 15  # in MXCSR. It affects results only: a subnormal input still counts as itself.
ARM_FLUSH_TO_ZERO = 1 << 24  # in FPCR


@contextmanager
def subnormals_flushed(f: Function, target: Target) -> Iterator[None]:
    """Have the CPU flush subnormal results to zero in the code that the block emits, and restore its mode.

    Vanishing gradients end as subnormal numbers, on which many CPUs are a hundred times slower.
    """
    if target.is_x86:
        mode = Variable(f.constant(0, Type(I32)))
        f.call_void("llvm.x86.sse.stmxcsr", mode.slot)
        before = mode.get()

        def set_mode(value: Register) -> None:
            mode.set(value)
            f.call_void("llvm.x86.sse.ldmxcsr", mode.slot)

        set_mode(before | X86_FLUSH_TO_ZERO)
        yield
        set_mode(before)
    elif target.is_arm:
        before = f.call(Type(I64), "llvm.aarch64.get.fpcr")
        f.call_void("llvm.aarch64.set.fpcr", before | ARM_FLUSH_TO_ZERO)
        yield
        f.call_void("llvm.aarch64.set.fpcr", before)
    else:
        yield
