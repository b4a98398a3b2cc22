"""``jit``'s tracing and guards, for a caller that runs the program itself on another framework's arrays.

``loopgrad.torch.wrap`` and ``loopgrad.jax.wrap`` are built on ``Staging``. For each call it finds or traces a
graph just as ``jit`` does, but hands it back (as a ``Closed``) and does not run it. The wrapper can then run
it as one differentiable operation of its framework.
"""

from collections.abc import Callable, Sequence
from typing import NoReturn

import numpy as np

from loopgrad import outside, pytree
from loopgrad.autodiff.scanning import intercept
from loopgrad.graph.source import tracing_error
from loopgrad.graph.tracer import Tracer
from loopgrad.jitted.closed import Closed
from loopgrad.jitted.function import Jitted
from loopgrad.jitted.program import compared_bytes
from loopgrad.jitted.signature import Args, Kwargs, Tree
from loopgrad.jitted.tracing import Traced
from loopgrad.pytree import PyTree


class Staged:
    """A traced function for arguments of certain shapes and types, with its guards.

    Attributes:
        function: Its graph, from the run-time values among the arguments to those of the result.
    """

    def __init__(self, traced: Traced, call: Tree) -> None:
        if traced.states:
            raise tracing_error("a wrapped function cannot advance an optimizer; use its init and update")
        self.function = Closed(traced.graph, traced.constants)
        self.reads, self.arrays = traced.reads, compared_bytes(traced)
        self._result = traced.result
        # For each leaf of the result: None if the graph computes it, and else its constant value.
        self._constants = [None if type(x) is Tracer else np.array(x) for x in traced.result.leaves()]

        source = outside.Source()
        values = call.write_taking_call(source)
        outside.require_unchanged(traced.reads, source)
        source.catch_errors()
        source.lines.append(f"return {source.constant(self)}, [{', '.join(values)}]")
        self.run = source.function("args, kwargs")

    def unflatten(self, outputs: Sequence[object], convert: Callable[[np.ndarray], object]) -> PyTree:
        """The function's result as a pytree, from the outputs of ``function``.

        ``convert`` turns a leaf that is a constant into an array of the framework.
        """
        rest = iter(outputs)
        return self._result.filled(next(rest) if x is None else convert(x.copy()) for x in self._constants)


class Staging(Jitted):
    """Finds or makes the ``Staged`` of each call."""

    _kind = Staged

    def stage(
        self, args: Args, kwargs: Kwargs, stand_in: Callable[[PyTree], PyTree]
    ) -> tuple[Staged, list[PyTree]]:
        """The ``Staged`` for a call, and the framework's arrays and numbers that its ``function`` takes.

        ``stand_in`` gives a new NumPy array with the shape and type of a framework's array, and any other
        leaf as it is. Only those shapes and types are used.
        """
        originals = {}

        def replaced(x: PyTree) -> PyTree:
            array = stand_in(x)
            originals[id(array)] = x
            return array

        args, kwargs = pytree.map_leaves(replaced, (args, kwargs))
        found = self._latest(args, kwargs)
        if found is outside.MISSING:
            with intercept(None):  # trace scans as scans, even under lg.interpreted()
                found = self._find_or_trace(args, kwargs)
        staged, values = found
        return staged, [originals.get(id(x), x) for x in values]

    def _without_program(self, args: Args, kwargs: Kwargs) -> NoReturn:
        """Raises where ``jit`` would fall back on the plain function, since the framework needs a graph."""
        raise tracing_error(
            "a wrapped function cannot be used under loopgrad's own transformations, nor while another "
            "thread changes what it reads; call the plain function there"
        )
