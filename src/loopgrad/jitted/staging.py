"""``jit``'s tracing and its checks, for a caller that runs the program itself on another library's arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from loopgrad import outside, pytree
from loopgrad.autodiff.scanning import intercept
from loopgrad.graph.source import tracing_error
from loopgrad.graph.tracer import Tracer
from loopgrad.jitted.closed import Closed
from loopgrad.jitted.function import Jitted
from loopgrad.jitted.program import compared_bytes, write_taking
from loopgrad.jitted.signature import Tree
from loopgrad.jitted.tracing import Traced


class Staged:
    """A function for arguments of some shapes and types."""

    def __init__(self, traced: Traced, call: Tree) -> None:
        if traced.states:
            raise tracing_error("a wrapped function cannot advance an optimizer; use its init and update")
        self.function, self.arrays = Closed(traced.graph, traced.constants), compared_bytes(traced)
        self._result = traced.result
        self._plain = [None if type(x) is Tracer else np.array(x) for x in traced.result.leaves()]
        source = outside.Source()
        values = write_taking(source, call)
        outside.unchanged(traced.watch.reach, source)
        source.guarded()
        source.lines.append(f"return {source.constant(self)}, [{', '.join(values)}]")
        self.run = source.function("args, kwargs")

    def nested(self, outputs: Sequence[Any], convert: Callable[[np.ndarray], Any]) -> Any:
        """The result, from the outputs of ``function``. ``convert`` is for its constant arrays."""
        rest = iter(outputs)
        return self._result.filled(next(rest) if x is None else convert(x.copy()) for x in self._plain)


class Staging(Jitted):
    """Finds or makes the ``Staged`` of each call."""

    _kind = Staged

    def stage(self, args: Any, kwargs: Any, stand_in: Callable[[Any], Any]) -> tuple[Staged, list[Any]]:
        """With the values that its ``function`` takes, as they are among the arguments.

        ``stand_in`` gives a new NumPy array that is like a foreign one, and any other leaf as it is.
        """
        originals = {}

        def replaced(x: Any) -> Any:
            originals[id(array := stand_in(x))] = x
            return array

        args, kwargs = pytree.map_leaves(replaced, (args, kwargs))
        if (found := self._latest(args, kwargs)) is outside.MISSING:
            with intercept(None):
                found = self._other(args, kwargs)
        staged, values = found
        return staged, [originals.get(id(x), x) for x in values]

    def _without_program(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise tracing_error(
            "a wrapped function cannot be used under loopgrad's own transformations, nor while another "
            "thread changes what it reads; call the plain function there"
        )
