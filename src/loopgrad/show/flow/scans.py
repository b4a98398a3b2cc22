"""Reading the states and the deltas of one recorded scan, for ``FlowData``.

There are two readers with the same interface. ``Tapped`` reads a scan that is a single node, and ``Unrolled``
one that ran as a Python loop. All arrays have time as their first axis. A list called ``leaving`` has the
cotangent that each output of the step (the states, then the ys) gets at each step from outside that step.

A *delta* is the loss's gradient with respect to the state after a step.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from loopgrad.autodiff import scan, vjp
from loopgrad.autodiff.record import PlainStep, Scanned
from loopgrad.autodiff.tap import Arrays, Tap
from loopgrad.autodiff.tape import backward_pass
from loopgrad.graph import ops
from loopgrad.graph.core import Graph, Node, ancestors
from loopgrad.graph.loop import Loop
from loopgrad.graph.tracer import Tracer
from loopgrad.graph.types import Array
from loopgrad.show.flow.gates import GateRole, find_role
from loopgrad.show.running import Cotangents, Run

_ACTIVATIONS = (ops.SIGMOID, ops.TANH, ops.EXP, ops.SOFTPLUS, ops.RELU)


class Tapped:
    """A scan that is one node of the run. ``seeds`` are the cotangents of its results."""

    def __init__(self, node: Node, run: Run, seeds: Sequence[Array | None]) -> None:
        self._tap = tap = Tap(node, seeds)
        loop = tap.loop
        consts, initial, _ = loop.split_inputs(node.args)
        self._new_states = [port.node for port in loop.new_carries]
        self.initial, self.lengths = [x.value for x in initial], tap.lengths
        self.given = tap.given
        """The cotangents of the scan's results. That of a state is right only at a row's last step."""
        self.axes = [tap.axis(y) for y in loop.step.outputs]
        """The batch axis of each of the step's outputs."""
        values, cotangents = tap.whole(self._new_states, self._new_states)
        self.states = [values[x] for x in self._new_states]
        self.deltas = [cotangents[x] for x in self._new_states]

        outer_nodes = {port.node: outer for port, outer in zip(loop.consts, consts)}
        const_values = {inner: outer.value for inner, outer in outer_nodes.items()}
        self._named = _named_values(loop)
        self.gates = {
            name: find_role(x, loop, const_values) for name, x in self._named.items() if x.op in _ACTIVATIONS
        }

        self._weight_inputs: dict[Node, Node] = {}
        """The step's constant inputs that come from weights, say by a transpose, each with its outer node."""
        used: set[Node] = set()
        for inner, outer in outer_nodes.items():
            sources = ancestors([outer])
            weights = run.weights.keys() & set(sources)
            if weights and not any(x.op.linearize for x in sources):  # not by way of another scan
                self._weight_inputs[inner] = outer
                used |= weights
        self.weights = {name: x for x, name in run.weights.items() if x in used}
        """The weights that the step reads, by their paths."""

    @property
    def leaving(self) -> Arrays:
        """The true cotangents that the step's outputs get from outside their step."""
        return self._tap.leaving

    def deltas_within_steps(self, leaving: Arrays) -> Arrays:
        """The deltas that these cotangents cause in their own steps, with nothing carried further back.

        ``FlowData`` splits each delta into its own and its carried part with this.
        """
        cotangents = self._tap.inside([], self._new_states, leaving=leaving).cotangents
        return [cotangents[x] for x in self._new_states]

    def deltas_through_time(self, leaving: Arrays) -> Arrays:
        """The deltas that these cotangents cause in all steps. A state's must be at each row's last step.

        ``FlowData.echo`` uses it to follow only the gradient that enters at the last step.
        """
        count = len(self._new_states)
        seeds = [*[g.sum(0) for g in leaving[:count]], *leaving[count:]]
        cotangents = Tap(self._tap.scan, seeds).whole([], self._new_states).cotangents
        return [cotangents[x] for x in self._new_states]

    def values(self) -> dict[str, np.ndarray]:
        """Each of the step's named variables at every step."""
        values = self._tap.inside(list(self._named.values())).values
        return {name: values[x] for name, x in self._named.items()}

    def terms(self, names: Sequence[str]) -> Iterator[Sequence[np.ndarray]]:
        """Yield what each step adds to these weights' gradients, in chunks of time that bound the memory.

        A chunk has an array ``(steps, *weight.shape)`` for each name.
        """
        weights = [self.weights[name] for name in names]
        inputs = {
            x: outer for x, outer in self._weight_inputs.items() if set(weights) & set(ancestors([outer]))
        }
        if not inputs:
            return
        to_inputs = Graph(list(self.weights.values()), list(inputs.values()))

        def step_inputs(*values: Array) -> list[Array]:
            chosen = dict(zip(weights, values))
            return to_inputs(*[chosen.get(x, x.value) for x in to_inputs.inputs])

        _, pullback = vjp(step_inputs, *[x.value for x in weights])
        for chunk in self._tap.chunks([], list(inputs)):
            # Pull each step's cotangents back from the step's inputs to the weights, one step at a time.
            _, terms = scan(lambda _, gs: (None, pullback(list(gs))), None, tuple(chunk.cotangents.values()))
            yield terms


def _named_values(loop: Loop) -> dict[str, Node]:
    """The step's computed variables that vary with time, by name. Of two with one name, the later wins."""
    computed = [x for x in loop.varying_in(loop.step) if x.args and x.line]
    named = {}
    for node in sorted(computed, key=lambda x: x.line.order):
        if node.name and (node.name.isidentifier() or not node.op.view):  # skip slices such as parts[0]
            named[node.name] = node
    return named


class Unrolled:
    """A scan whose step could not be traced, so that each step is a stretch of the run's own nodes.

    It has the attributes and methods of ``Tapped``, but knows no gates, values or weights.
    """

    def __init__(self, scanned: Scanned, run: Run) -> None:
        self._steps, self._nodes, self._reverse = scanned.plain, run.nodes, scanned.request.reverse
        self.initial, self.lengths = scanned.request.init, scanned.request.lengths
        self.leaving = self._stacked([_cotangents(step.outputs, run.grads) for step in self._steps])
        self.given, self.axes = self.leaving, [0] * len(self.leaving)
        self.states = self._stacked(
            [[x.node.value if type(x) is Tracer else x for x in step.states] for step in self._steps]
        )
        self.deltas = self.deltas_within_steps(self.leaving)
        self.gates: dict[str, GateRole] = {}
        self.weights: dict[str, Node] = {}

    def _stacked(self, steps: list[Arrays]) -> Arrays:
        """Stack each step's leaves over time.

        ``steps`` are in running order, and the result in input order.
        """
        in_input_order = steps[::-1] if self._reverse else steps
        return [np.stack(parts) for parts in zip(*in_input_order)]

    def _backward(self, steps: Sequence[PlainStep], nodes: list[Node], leaving: Arrays) -> list[Arrays]:
        """Seed these steps' outputs with ``leaving``, go back through ``nodes``, and give their deltas."""
        seeds = []
        for step in steps:
            seeds += [(y.node, g[step.time]) for y, g in zip(step.outputs, leaving) if type(y) is Tracer]
        states = list(dict.fromkeys(x.node for step in steps for x in step.states if type(x) is Tracer))
        among_nodes: Cotangents = {}
        before_nodes = backward_pass(nodes, seeds, states, among_nodes)
        cotangents = dict(zip(states, before_nodes)) | among_nodes
        return [_cotangents(step.states, cotangents) for step in steps]

    def deltas_within_steps(self, leaving: Arrays) -> Arrays:
        """The deltas that these cotangents cause in their own steps, with nothing carried further back.

        ``FlowData`` splits each delta into its own and its carried part with this.
        """
        return self._stacked([self._backward([step], step.nodes, leaving)[0] for step in self._steps])

    def deltas_through_time(self, leaving: Arrays) -> Arrays:
        """The deltas that these cotangents cause in all steps, by a backward pass through the whole run.

        ``FlowData.echo`` uses it to follow only the gradient that enters at the last step.
        """
        return self._stacked(self._backward(self._steps, self._nodes, leaving))

    def values(self) -> dict[str, np.ndarray]:
        """No variables: a step that was not traced has no one graph in which to find them by name."""
        return {}

    def terms(self, names: Sequence[str]) -> Iterator[Sequence[np.ndarray]]:
        """Yield nothing: what each step adds to a weight's gradient is known only for a traced step."""
        return iter(())


def _cotangents(values: Sequence[Array | Tracer], found: Cotangents) -> Arrays:
    """The cotangent of each value, with zeros for one that is not traced or got none."""
    grads = [found.get(x.node) if type(x) is Tracer else None for x in values]
    return [np.zeros(np.shape(x)) if g is None else g for x, g in zip(values, grads)]
