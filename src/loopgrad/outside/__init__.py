"""Finds what a Python function reads and changes outside itself, while it is traced.

Tracing runs a function once, and the graph then stands for many runs: every call of a jitted function, or
every step of a scan. That is right only if the function changes nothing outside itself, and only for as long
as the globals, attributes and arrays that it read stay as they were. This package checks both.

It trusts by allow-list. Whatever it cannot follow completely (compiled code with state of its own, a file, a
clock) is a *blind spot*, and a trace with a blind spot is never reused.

The files, in the order in which they take part:

- ``hook`` tells which code runs, through Python's profiling hook.
- ``paths`` reads from that code's bytecode the ways in which it can reach objects, such as ``config.rate``.
- ``reach`` starts those paths at the code's globals and arguments, and ``objects`` follows them through the
  real objects. Each look is recorded as a ``Read`` (``reads``). ``contents``, ``snapshots`` and
  ``hidden_state`` say how to look into built-in objects, and ``trust`` has the allow-lists.
- ``watching`` joins these into a ``Watch`` over one run.
- ``repeatable`` refuses a function that does not do the same when it is run again.
- ``guards`` writes the reads as a quick check for ``jit``, and ``lookalike`` as one for a scan's step.
"""

from loopgrad.outside.guards import Source, require_unchanged
from loopgrad.outside.lookalike import trace_step_repeatably
from loopgrad.outside.repeatable import JITTED, trace_repeatably
from loopgrad.outside.snapshots import MISSING
from loopgrad.outside.watching import Root, Watch, current

__all__ = [
    "JITTED",
    "MISSING",
    "Root",
    "Source",
    "Watch",
    "current",
    "require_unchanged",
    "trace_repeatably",
    "trace_step_repeatably",
]
