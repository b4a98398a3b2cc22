"""A traced function together with the values that it closed over, for PyTorch or JAX to run.

``staging`` makes a ``Closed`` from a trace. The framework needs a forward and a backward function from it,
with the saved intermediate values (*residuals*) passing from one to the other. ``Closed.vjp`` derives that
pair, and ``Closed.vmap`` the batched form. Each is compiled when it is first called.
"""

from collections.abc import Callable, Container, Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from loopgrad import compiler
from loopgrad.autodiff import vmap
from loopgrad.autodiff.tape import Tape, backward_pass
from loopgrad.compiler.launch.team import OpenMP
from loopgrad.graph import loop, ops
from loopgrad.graph.core import Graph, Node, Value, ancestors, cached_property, evaluate, placeholder
from loopgrad.graph.numpy_api.operands import cast
from loopgrad.jitted.program import executable_for
from loopgrad.jitted.state import WholeTrace
from loopgrad.jitted.tracing import pack_constants


class Closed:
    """A function from a flat list of arrays to another, run by one native call.

    It holds its own copies of what the user's function closed over, so no later change reaches it.
    """

    def __init__(self, graph: Graph, constants: Sequence[Value]) -> None:
        self.graph, self.constants = graph, [np.ascontiguousarray(x) for x in constants]
        self.inputs, self.outputs = graph.inputs[len(constants) :], graph.outputs
        self._vjps: dict[Hashable, Vjp] = {}
        self._derived: dict[Hashable, Closed] = {}

    @cached_property
    def _executable(self) -> compiler.Executable:
        """The graph as machine code, compiled at the first call, since some graphs are never run."""
        return executable_for(self.graph)

    def compile(self) -> None:
        """Make the machine code now, and not at the first call."""
        _ = self._executable

    def __call__(self, *args: Value, host: OpenMP | None = None) -> list[np.ndarray]:
        """Run it. ``host`` lends the framework's own threads to the call."""
        return self._executable(*self.constants, *args, host=host)

    def vjp(self, wanted: tuple[bool, ...]) -> "Vjp":
        """The forward and backward programs for the gradients of the inputs that are ``wanted``."""
        if wanted not in self._vjps:
            self._vjps[wanted] = _derive_vjp(self, wanted)
        return self._vjps[wanted]

    def vjp_of_some(self, wanted: tuple[bool, ...], seeded: tuple[int, ...]) -> "Vjp":
        """``vjp(wanted)`` for when only the results at the positions ``seeded`` get a cotangent.

        Its ``backward`` takes the residuals of ``vjp(wanted).forward``, which has run before anyone knows
        which results the loss will use.
        """
        if (wanted, seeded) not in self._vjps:
            self._vjps[wanted, seeded] = _derive_vjp(self, wanted, seeded, self.vjp(wanted))
        return self._vjps[wanted, seeded]

    def vmap(self, mapped: tuple[bool, ...], size: int) -> "Closed":
        """The function for ``size`` examples, along a new first axis of ``mapped`` inputs and all outputs."""
        if (mapped, size) not in self._derived:
            like = [placeholder((size, *x.shape), x.dtype) if m else x for x, m in zip(self.inputs, mapped)]
            axes = [0 if m else None for m in mapped]
            self._derived[mapped, size] = _closed(vmap(self.traced, axes), like)
        return self._derived[mapped, size]

    def cast(self, dtypes: tuple[np.dtype, ...]) -> "Closed":
        """The function with its outputs cast to these types."""
        if all(y.dtype == dtype for y, dtype in zip(self.outputs, dtypes)):
            return self
        if (cast, dtypes) not in self._derived:
            self._derived[cast, dtypes] = _closed(
                lambda *xs: list(map(cast, self.traced(*xs), dtypes)), self.inputs
            )
        return self._derived[cast, dtypes]

    def traced(self, *args: Value) -> list[Value]:
        """The function applied to tracers, so that another transformation can record it."""
        return self.graph(*self.constants, *args)

    def in_numpy(self, *args: Value) -> list[np.ndarray]:
        """The function applied to arrays, with nothing compiled, not even its scans."""

        def rule(node: Node, values: list[Value]) -> Value:
            if "loop" in node.params:
                return loop.evaluate(node.params["loop"], values, node.params["steps"])
            return evaluate(node, values)

        with np.errstate(all="ignore"):
            values = self.graph.values([*self.constants, *args], rule)
        return [np.array(values[node]) for node in self.graph.outputs]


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
    """The positions, among the outputs of ``forward``, of the values that ``backward`` takes."""
    seeded: list[int]
    """The positions of the results that depend on a wanted argument, and so take a cotangent."""
    reached: list[int]
    """The positions of the wanted arguments on which a result depends, and which so get a gradient."""
    saved_nodes: list[int]
    """The positions of the residuals among the nodes of the forward trace."""


def _closed(f: Callable[..., Sequence[Value]], like: Sequence[Node]) -> Closed:
    """Trace ``f`` on arguments that are shaped as ``like``."""
    with WholeTrace() as whole:
        args = [whole.input(x.shape, x.dtype) for x in like]
        inputs = [x.node for x in args]
        outputs = [whole.node(y) for y in f(*args)]
    constants = pack_constants(whole.captured, outputs)
    return Closed(Graph([*constants, *inputs], outputs), list(constants.values()))


def _derive_vjp(
    function: Closed, wanted: tuple[bool, ...], seeded: Sequence[int] = (), full: Vjp | None = None
) -> Vjp:
    """Trace the value and its backward pass as one graph, and cut that graph where the value was complete.

    The nodes from before the cut that the backward part reads are the residuals. With ``full``, only the
    results at ``seeded`` take a cotangent, and the forward program and its residuals are those of ``full``.
    """
    with WholeTrace() as whole:
        args = [whole.input(x.shape, x.dtype) for x in function.inputs]
        inputs = [x.node for x in args]
        with Tape() as tape:
            taped = {i: tape.input(x) for i, x in enumerate(args) if wanted[i]}
            ys = function.traced(*[taped.get(i, x) for i, x in enumerate(args)])
        results = [whole.node(y.node.value if tape.owns(y) else y) for y in ys]
        forward_nodes = {node: position for position, node in enumerate(whole.nodes)}

        if full is None:
            seeded = [i for i, y in enumerate(ys) if tape.owns(y)]
        cotangents = {i: whole.input(ys[i].shape, ys[i].dtype) for i in seeded}
        cotangent_nodes = [g.node for g in cotangents.values()]
        seeds = [(ys[i].node, g) for i, g in cotangents.items()]
        found = backward_pass(tape.nodes, seeds, [x.node for x in taped.values()])
        grads = {i: whole.node(g) for i, g in zip(taped, found) if g is not None}
    grad_nodes = list(grads.values())
    constants = pack_constants(whole.captured, results + grad_nodes)

    def closed(more_inputs: list[Node], outputs: list[Node]) -> Closed:
        return Closed(Graph([*constants, *inputs, *more_inputs], outputs), list(constants.values()))

    if full is None:
        worth_saving = forward_nodes.keys() - _cheap_to_recompute(whole.nodes, forward_nodes)
        backward_nodes = ancestors(grad_nodes, worth_saving)
        read_by_backward = grad_nodes + [arg for node in backward_nodes for arg in node.args]
        residuals = [node for node in dict.fromkeys(read_by_backward) if node in worth_saving]
    else:
        residuals = [whole.nodes[position] for position in full.saved_nodes]
    outputs = results + [node for node in residuals if node not in results]
    assert full is None or [(y.op, y.shape) for y in outputs] == [
        (y.op, y.shape) for y in full.forward.outputs
    ]
    return Vjp(
        forward=closed([], outputs) if full is None else full.forward,
        backward=closed(residuals + cotangent_nodes, grad_nodes),
        whole=closed(cotangent_nodes, grad_nodes),
        residuals=[outputs.index(node) for node in residuals],
        seeded=list(cotangents),
        reached=list(grads),
        saved_nodes=[forward_nodes[node] for node in residuals],
    )


def _cheap_to_recompute(nodes: Sequence[Node], forward_nodes: Container[Node]) -> set[Node]:
    """The nodes that are cheaper to compute again than to save: views, and arithmetic on the arguments."""
    views: set[Node] = set()
    arithmetic: set[Node] = set()
    for node in nodes:
        is_view = node.op.view or node.op is ops.BROADCAST
        if is_view:
            views.add(node)
        is_cheap = is_view or (node.op.elementwise and not node.op.save_for_backward)
        if is_cheap and all(x in arithmetic or x not in forward_nodes for x in node.args):
            arithmetic.add(node)
    return views | arithmetic
