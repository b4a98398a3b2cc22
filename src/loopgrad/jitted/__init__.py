"""``jit``: a whole function as one compiled program."""

from loopgrad.jitted.function import jit

__all__ = ["jit"]
