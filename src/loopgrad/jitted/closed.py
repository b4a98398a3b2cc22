"""A traced function with the values that it closed over: what another framework runs and differentiates."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from loopgrad.autodiff import vmap
from loopgrad.autodiff.tape import Tape, backward_pass
from loopgrad.compiler.launch.team import OpenMP
from loopgrad.graph import ops
from loopgrad.graph.core import Graph, Node, Value, ancestors, once, placeholder
from loopgrad.graph.numpy_api.operands import cast
from loopgrad.jitted.program import shared
from loopgrad.jitted.state import WholeTrace
from loopgrad.jitted.tracing import packed


class Closed:
    """A function of flat arrays, run by one native call. No later change to the outside reaches it."""

    def __init__(self, graph: Graph, constants: Sequence[Value]) -> None:
        self.graph, self.constants = graph, [np.ascontiguousarray(x) for x in constants]
        self.inputs, self.outputs = graph.inputs[len(constants) :], graph.outputs
        self._derived: dict[Hashable, Any] = {}

    @once
    def _shared(self) -> Any:
        return shared(self.graph, {})

    def __call__(self, *args: Any, host: OpenMP | None = None) -> list[np.ndarray]:
        return self._shared.executable(*self.constants, *args, host=host)

    def vjp(self, wanted: tuple[bool, ...]) -> "Vjp":
        """For the gradients of the ``wanted`` inputs."""
        if wanted not in self._derived:
            self._derived[wanted] = _cut(self, wanted)
        return self._derived[wanted]

    def vmap(self, mapped: tuple[bool, ...], size: int) -> "Closed":
        """For ``size`` examples, along a new first axis of the ``mapped`` inputs and of every output."""
        if (mapped, size) not in self._derived:
            like = [placeholder((size, *x.shape), x.dtype) if m else x for x, m in zip(self.inputs, mapped)]
            axes = [0 if m else None for m in mapped]
            self._derived[mapped, size] = _closed(vmap(self.traced, axes), like)
        return self._derived[mapped, size]

    def cast(self, dtypes: tuple[np.dtype, ...]) -> "Closed":
        """With outputs of these types."""
        if all(y.dtype == dtype for y, dtype in zip(self.outputs, dtypes)):
            return self
        if (cast, dtypes) not in self._derived:
            self._derived[cast, dtypes] = _closed(
                lambda *xs: list(map(cast, self.traced(*xs), dtypes)), self.inputs
            )
        return self._derived[cast, dtypes]

    def traced(self, *args: Value) -> list[Value]:
        """The same in traced operations."""
        return self.graph(*self.constants, *args)


@dataclass
class Vjp:
    """A function and its pullback as two programs."""

    forward: Closed
    """From the arguments to the results, and then to the further values that ``backward`` needs."""
    backward: Closed
    """From the arguments, ``residuals`` and cotangents of ``seeded`` to gradients of ``reached``."""
    whole: Closed
    """``backward`` without residuals, which it computes again. Second derivatives are taken of this."""
    residuals: list[int]
    """Places among the outputs of ``forward``."""
    seeded: list[int]
    """The results that depend on a wanted argument."""
    reached: list[int]
    """The wanted arguments on which a result depends."""


def _closed(f: Callable[..., Sequence[Value]], like: Sequence[Node]) -> Closed:
    with WholeTrace() as whole:
        args = [whole.input(x.shape, x.dtype) for x in like]
        inputs = [x.node for x in args]
        outputs = [whole.node(y) for y in f(*args)]
    constants = packed(whole.captured, outputs)
    return Closed(Graph([*constants, *inputs], outputs), list(constants.values()))


def _cut(function: Closed, wanted: tuple[bool, ...]) -> Vjp:
    """Trace the value and the pullback as one graph, and cut it where the value was complete."""
    with WholeTrace() as whole:
        args = [whole.input(x.shape, x.dtype) for x in function.inputs]
        inputs = [x.node for x in args]
        with Tape() as tape:
            taped = {i: tape.input(x) for i, x in enumerate(args) if wanted[i]}
            ys = function.traced(*[taped.get(i, x) for i, x in enumerate(args)])
        results = [whole.node(y.node.value if tape.owns(y) else y) for y in ys]
        early = set(whole.nodes)
        gs = {i: whole.input(y.shape, y.dtype) for i, y in enumerate(ys) if tape.owns(y)}
        seeds = [g.node for g in gs.values()]
        pairs = [(ys[i].node, g) for i, g in gs.items()]
        found = backward_pass(tape.nodes, pairs, [x.node for x in taped.values()])
        grads = {i: whole.node(g) for i, g in zip(taped, found) if g is not None}
    constants = packed(whole.captured, [*results, *grads.values()])

    def closed(more: list[Node], outputs: list[Node]) -> Closed:
        return Closed(Graph([*constants, *inputs, *more], outputs), list(constants.values()))

    kept = early - _made_again(whole.nodes, early)
    later = ancestors(grads.values(), kept)
    read = [*grads.values(), *[arg for node in later for arg in node.args]]
    residuals = [node for node in dict.fromkeys(read) if node in kept]
    outputs = results + [node for node in residuals if node not in results]
    return Vjp(
        closed([], outputs),
        closed(residuals + seeds, list(grads.values())),
        closed(seeds, list(grads.values())),
        [outputs.index(node) for node in residuals],
        list(gs),
        list(grads),
    )


def _made_again(nodes: Sequence[Node], early: set[Node]) -> set[Node]:
    """What is cheaper to make again than to keep: any view, and plain arithmetic on the arguments."""
    views, arithmetic = set[Node](), set[Node]()
    for node in nodes:
        if is_view := node.op.view or node.op is ops.BROADCAST:
            views.add(node)
        cheap = is_view or (node.op.elementwise and not node.op.save_for_backward)
        if cheap and all(x in arithmetic or x not in early for x in node.args):
            arithmetic.add(node)
    return views | arithmetic
