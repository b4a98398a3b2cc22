"""What the compiler knows about a CPU."""

from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm
import numpy as np


@dataclass(frozen=True)
class Target:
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
        return _vector_bytes(self)

    @property
    def registers(self) -> int:
        return 32 if self.is_arm or self.vector_bytes == 64 else 16

    def lanes(self, dtype: np.dtype) -> int:
        return self.vector_bytes // max(dtype.itemsize, 4)


@cache
def _vector_bytes(target: Target) -> int:
    return 64 if target.has("avx512vl") else 32 if target.has("avx2") else 16


@cache
def host() -> Target:
    try:
        features = sorted(llvm.get_host_cpu_features().flatten().split(","))
    except RuntimeError:  # LLVM cannot list them on every system; the CPU's name implies the basic ones
        features = []
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), ",".join(features))
