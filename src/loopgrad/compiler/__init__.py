"""From a loop's graph to machine code. It knows no calculus, and no cell by name."""

from loopgrad.compiler.runtime import run, unsupported_reason

__all__ = ["run", "unsupported_reason"]
