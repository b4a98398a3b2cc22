"""From a graph to machine code. It knows no calculus, and no cell by name."""

from loopgrad.compiler.executable import Executable, get_ready
from loopgrad.compiler.expand import unsupported_reason
from loopgrad.compiler.runtime import run

__all__ = ["Executable", "get_ready", "run", "unsupported_reason"]
