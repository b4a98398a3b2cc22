"""``jit``: a whole function, such as a training step, as one compiled program.

A call goes through these files:

- ``function`` has the callable that ``jit`` returns. It looks for a program that fits the call.
- ``signature`` splits the arguments into run-time values and static ones.
- ``tracing`` runs the function on tracers, under the watcher of ``loopgrad.outside``, and gives a graph.
- ``program`` compiles that graph, and writes the checks that must pass before each use of it.
- ``state`` lets an optimizer's running averages go into and out of a program.
- ``retracing`` warns when a function has to be traced on every call.

``staging`` and ``closed`` offer the same tracing to ``loopgrad.torch`` and ``loopgrad.jax``.
"""

from loopgrad.jitted.function import jit

__all__ = ["jit"]
