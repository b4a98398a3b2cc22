"""From a graph to machine code. It knows no calculus, and no cell by name."""

from loopgrad.compiler.eager import run
from loopgrad.compiler.executable import Executable, get_ready
from loopgrad.compiler.passes.expand import unsupported_reason

__all__ = ["Executable", "get_ready", "run", "unsupported_reason"]
