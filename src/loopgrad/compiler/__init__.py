"""From a graph to machine code. It knows no calculus, and no cell by name."""

from loopgrad.compiler.executable import Executable
from loopgrad.compiler.runtime import run, unsupported_reason

__all__ = ["Executable", "run", "unsupported_reason"]
