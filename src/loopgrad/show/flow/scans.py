"""What a flow needs of one scan, whether it is a node of the program or ran as a Python loop."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from loopgrad.autodiff import scan, vjp
from loopgrad.autodiff.record import Scanned
from loopgrad.autodiff.tap import Arrays, Tap
from loopgrad.autodiff.tape import backward_pass
from loopgrad.graph import ops
from loopgrad.graph.core import Graph, Node, ancestors
from loopgrad.graph.tracer import Tracer
from loopgrad.show.flow.gates import Role, role
from loopgrad.show.running import Run

_SQUASHING = (ops.SIGMOID, ops.TANH, ops.EXP, ops.SOFTPLUS, ops.RELU)


class Tapped:
    """A scan that is one node. Arrays have time first."""

    def __init__(self, node: Node, run: Run, seeds: Sequence[Any]) -> None:
        self._tap = tap = Tap(node, seeds)
        consts, first, _ = tap.loop.split_inputs(node.args)
        self._made = [port.node for port in tap.loop.new_carries]
        self.first, self.lengths = [x.value for x in first], tap.lengths
        self.given = tap.given
        """As ``leaving``, but a state's holds only at a row's last step."""
        self.axes = [tap.axis(y) for y in tap.loop.step.outputs]
        values, cotangents = tap.whole(self._made, self._made)
        self.states, self.deltas = [values[x] for x in self._made], [cotangents[x] for x in self._made]

        varying = tap.loop.varying_in(tap.loop.step)
        named = [
            x for x in varying if x.args and x.name and x.line and (x.name.isidentifier() or not x.op.view)
        ]
        self._named = {str(x.name): x for x in sorted(named, key=lambda x: x.line.order)}
        given = {inner: outer.value for inner, outer in zip(tap.loop.step.inputs, consts)}
        self.gates = {name: role(x, tap.loop, given) for name, x in self._named.items() if x.op in _SQUASHING}

        # A step reads weights through whatever was computed from them alone, such as a transpose.
        self._read: dict[Node, Node] = {}
        used: set[Node] = set()
        for inner, outer in zip(tap.loop.step.inputs, consts):
            nodes = ancestors([outer])
            if not any(x.op.linearize for x in nodes) and (found := run.weights.keys() & set(nodes)):
                self._read[inner] = outer
                used |= found
        self.weights = {name: x for x, name in run.weights.items() if x in used}

    @property
    def leaving(self) -> Arrays:
        """The cotangent that comes to each state, and then to each y, from outside its step."""
        return self._tap.leaving

    def alone(self, leaving: Arrays) -> Arrays:
        """The deltas that these cotangents make, each in its own step."""
        cotangents = self._tap.inside([], self._made, leaving=leaving).cotangents
        return [cotangents[x] for x in self._made]

    def onward(self, leaving: Arrays) -> Arrays:
        """The deltas that they make in all steps. Those of the states come at each row's last step."""
        count = len(self._made)
        tap = Tap(self._tap.scan, [*[g.sum(0) for g in leaving[:count]], *leaving[count:]])
        cotangents = tap.whole([], self._made).cotangents
        return [cotangents[x] for x in self._made]

    def values(self) -> dict[str, np.ndarray]:
        values = self._tap.inside(list(self._named.values())).values
        return {name: values[x] for name, x in self._named.items()}

    def terms(self, names: Sequence[str]) -> Iterator[Any]:
        """What each step adds to the gradients of these weights, a stretch of time after another."""
        weights = [self.weights[name] for name in names]
        read = {x: outer for x, outer in self._read.items() if set(weights) & set(ancestors([outer]))}
        prepare = Graph(list(self.weights.values()), list(read.values()))

        def prepared(*args: Any) -> list[Any]:
            given = dict(zip(weights, args))
            return prepare(*[given.get(x, x.value) for x in prepare.inputs])

        pullback = vjp(prepared, *[x.value for x in weights])[1]
        for chunk in self._tap.chunks([], list(read)) if read else ():
            yield scan(lambda _, gs: (None, pullback(list(gs))), None, tuple(chunk.cotangents.values()))[1]


class Unrolled:
    """The same for a scan whose step cannot be traced, so that each step is a stretch of the program."""

    def __init__(self, scanned: Scanned, run: Run) -> None:
        self._steps, self._nodes, self._order = scanned.plain, run.nodes, -1 if scanned.request.reverse else 1
        self.first, self.lengths = scanned.request.init, scanned.request.lengths
        self.leaving = self._stacked([_cotangents(step.outputs, run.grads) for step in self._steps])
        self.given, self.axes = self.leaving, [0] * len(self.leaving)
        self.states = self._stacked(
            [[x.node.value if type(x) is Tracer else x for x in step.states] for step in self._steps]
        )
        self.deltas = self.alone(self.leaving)
        self.gates, self.weights = dict[str, Role](), dict[str, Node]()

    def _stacked(self, steps: list[Arrays]) -> Arrays:
        return [np.stack(parts[:: self._order]) for parts in zip(*steps)]

    def _pulled(self, steps: Sequence[Any], nodes: list[Node], leaving: Arrays) -> list[Arrays]:
        pairs = [(y, g[step.time]) for step in steps for y, g in zip(step.outputs, leaving)]
        made = list(dict.fromkeys(x.node for step in steps for x in step.states if type(x) is Tracer))
        found: dict[Node, Any] = {}
        rest = backward_pass(nodes, [(y.node, g) for y, g in pairs if type(y) is Tracer], made, found)
        found = dict(zip(made, rest)) | found
        return [_cotangents(step.states, found) for step in steps]

    def alone(self, leaving: Arrays) -> Arrays:
        return self._stacked([self._pulled([step], step.nodes, leaving)[0] for step in self._steps])

    def onward(self, leaving: Arrays) -> Arrays:
        return self._stacked(self._pulled(self._steps, self._nodes, leaving))

    def values(self) -> dict[str, np.ndarray]:
        return {}

    def terms(self, names: Sequence[str]) -> Iterator[Any]:
        return iter(())


def _cotangents(values: Sequence[Any], found: dict[Node, Any]) -> Arrays:
    grads = [found.get(x.node) if type(x) is Tracer else None for x in values]
    return [np.zeros(np.shape(x)) if g is None else g for x, g in zip(values, grads)]
