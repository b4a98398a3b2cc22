"""What a Python function reads and changes outside itself, found while it is traced.

A step or a jitted function that changes something is refused. jit traces anew when a read changes.
"""

from loopgrad.outside.guards import Source, resembling, unchanged
from loopgrad.outside.reads import MISSING
from loopgrad.outside.watching import Watch, current, is_leak

__all__ = ["MISSING", "Source", "Watch", "current", "is_leak", "resembling", "unchanged"]
