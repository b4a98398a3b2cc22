"""From a loop's graph to machine code. It knows no calculus, and no cell by name."""

from loopgrad.compiler.runtime import obstacle, run

__all__ = ["obstacle", "run"]
