"""The facts about a CPU that the compiler uses: its vector width and its number of registers.

Programs are compiled for ``host()``. The tests make other targets, to check the code for every instruction
set.
"""

from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm
import numpy as np

CACHE_LINE = 64  # bytes


@dataclass(frozen=True)
class Target:
    """A CPU as LLVM names it, such as ``Target("x86_64-unknown-linux-gnu", "haswell", "+avx2,+fma")``."""

    triple: str
    cpu: str
    features: str

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def vector_bytes(self) -> int:
        """The width of a SIMD register: 64 with AVX-512, 32 with AVX2, and 16 with SSE2 or NEON."""
        return _vector_bytes(self)

    @property
    def registers(self) -> int:
        """The number of SIMD registers."""
        return 32 if self.is_arm or self.vector_bytes == 64 else 16

    @property
    def has_masked_loads(self) -> bool:
        """Whether one instruction loads only some lanes of a vector. Without, each lane takes a branch."""
        return self.has("avx2")

    def lanes(self, dtype: np.dtype) -> int:
        """The entries in one vector. Types narrower than 32 bits get no more lanes than float32."""
        return self.vector_bytes // max(dtype.itemsize, 4)


@cache
def _vector_bytes(target: Target) -> int:
    if target.has("avx512vl"):
        return 64
    return 32 if target.has("avx2") else 16


@cache
def host() -> Target:
    """Describe the CPU that this process runs on."""
    try:
        features = sorted(llvm.get_host_cpu_features().flatten().split(","))
    except RuntimeError:  # LLVM cannot list them on every system; the CPU's name implies the basic ones
        features = []
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), ",".join(features))
