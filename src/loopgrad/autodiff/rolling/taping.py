"""Rolls what ``grad`` has recorded under ``jit``, so that a Python loop gets the derivative of a scan.

A tape holds only what is differentiated. The rest of a loop, such as ``x[t]``, a comparison or a random key,
is in the trace below it. So the two records are merged into one graph, which is rolled and then run on the
same tape. The unrolled operations stay in the trace, unused.
"""

from contextlib import suppress

from loopgrad import pytree
from loopgrad.autodiff.rolling.sweep import LEAST_STEPS, roll, without_collection
from loopgrad.autodiff.tape import Params, Tape, is_float
from loopgrad.graph.core import CONSTANT, ITEM, Graph, Node, Op, Value, ancestors, constant, placeholder
from loopgrad.graph.trace import Trace, current_trace, innermost_trace
from loopgrad.graph.tracer import Tracer
from loopgrad.pytree import PyTree

Call = tuple[tuple[Node, ...], Params]
"""The operands and parameters of an operation."""


class RollingTape(Tape):
    """A tape that can roll its record, where it runs in the trace of a whole function."""

    def __init__(self) -> None:
        super().__init__()
        trace = current_trace()
        self._trace = trace if trace and trace.keeps_loops and self.watcher is None else None
        self._start = len(self._trace.nodes) if self._trace else 0
        self._staged: dict[Node, Call] = {}
        self._times: dict[Node, int] = {}

    def _keep(self, node: Node) -> None:
        super()._keep(node)
        if self._trace is not None:
            self._times[node] = len(self._trace.nodes)

    def apply(self, op: Op, args: tuple[Value, ...], params: Params) -> Value:
        """Record as a tape does, and also keep a call of a custom function as graphs.

        Its Python functions could not be run again later, since the variables that they read may change.
        """
        results = super().apply(op, args, params)
        if op.stage is None or self._trace is None or innermost_trace(args) is not self._trace:
            return results
        node = next(node for node in reversed(self.nodes) if node.op is op)
        with suppress(Exception):  # a fault in a rule is for the backward pass to report, if that calls it
            args, params = op.stage(args, params)
            nodes = [x.node if self.owns(x) else constant(self._snapshot(x)) for x in args]
            self._staged[node] = tuple(nodes), params
        return results

    def rolled(self, result: PyTree, aux: PyTree) -> PyTree:
        """The function's result, computed by scans where the record repeats. The tape must still be open.

        ``aux`` is the last part of the result, which gets no cotangent from this tape, or None.
        """
        if self._trace is None or len(self.nodes) < LEAST_STEPS:
            return result
        return self._rolled(result, aux, self._trace)

    @without_collection()
    def _rolled(self, result: PyTree, aux: PyTree, trace: Trace) -> PyTree:
        traced = [x for x in pytree.leaves(result) if type(x) is Tracer]
        if innermost_trace(traced) is not trace:
            return result
        merged = _Merged(self, trace, self._start)
        time = self._start
        for node in self.nodes:
            time = self._times.get(node, time)  # a buffer's joined rows enter the tape by themselves
            call = node.args[0] if node.op is ITEM else node
            # A custom function that is not staged cannot be run again, so its results are taken as given.
            if call.op.stage is None or call in self._staged:
                merged.add(node, self._staged.get(node, (node.args, node.params)), time)
        outputs = [merged.of_tape(x.node) if self.owns(x) else merged.of_value(x) for x in traced]
        graph = Graph(merged.inputs, outputs)
        order = sorted(merged.times, key=merged.times.__getitem__)
        rolled = roll(graph, order, aux=sum(type(x) is Tracer for x in pytree.leaves(aux))).graph
        if rolled is graph:
            return result

        rest = Graph(list(merged.values), rolled.outputs)  # what is untouched is on the tape already
        values = iter(rest(*merged.values.values()))
        result = pytree.map_leaves(lambda x: _like(next(values), x) if type(x) is Tracer else x, result)
        used = set(ancestors(x.node for x in pytree.leaves(result) if self.owns(x)))
        self.nodes = [node for node in self.nodes if node in used]
        return result


def _like(new: Value, old: Tracer) -> Value:
    """``new``, standing for the same kind of Python object as ``old``."""
    if type(new) is not Tracer:
        return new
    new = Tracer(new.interpreter, new.node, old.weak)
    if hasattr(old, "stands_for"):
        new.stands_for = old.stands_for
    return new


class _Merged:
    """A copy of a tape's nodes, with the operations of the trace that made their other operands.

    Attributes:
        inputs: The tape's inputs, and the values that were made before it or that cannot be looked into.
        times: For each operation, how long the trace was just after it.
        values: The traced value that each node of the copy already has.
    """

    def __init__(self, tape: Tape, trace: Trace, start: int) -> None:
        self.inputs: list[Node] = []
        self.times: dict[Node, int] = {}
        self.values: dict[Node, Value] = {}
        self._tape, self._trace = tape, trace
        self._recent = {node: time for time, node in enumerate(trace.nodes[start:], start + 1)}
        self._copies: dict[Node, Node] = {}
        self._taped: dict[Node, Node] = {}  # the copy of the tape's node, for the trace's node of its value

    def add(self, node: Node, call: Call, time: int) -> None:
        """Copy one node of the tape."""
        args, params = call
        copy = self._copy(node, tuple(map(self.of_tape, args)), params, Tracer(self._tape, node))
        self.times[copy] = time
        value = node.value
        while type(value) is Tracer and value.interpreter is not self._trace:
            value = value.node.value
        if type(value) is Tracer and value.node in self._recent:
            self._taped.setdefault(value.node, copy)

    def of_tape(self, node: Node) -> Node:
        """The copy of a node of the tape: an operation that has been added, an input or a constant."""
        if node.op is CONSTANT:
            return self.of_value(node.value)
        return self._copies.get(node) or self._input(Tracer(self._tape, node))

    def of_value(self, x: Value) -> Node:
        """The node for a value that the tape takes as a constant."""
        if type(x) is not Tracer:
            return constant(x)
        if x.node in self._copies:
            return self._copies[x.node]
        if x.interpreter is not self._trace:
            return self._input(x)
        for node in ancestors([x.node], args_of=self._operands_to_copy):
            if self._is_open(node):
                blocks = _passes_no_gradient(node)
                args = [
                    self._taped[arg] if blocks and arg in self._taped else self._copies[arg]
                    for arg in node.args
                ]
                copy = self._copy(node, tuple(args), node.params, Tracer(self._trace, node))
                self.times[copy] = self._recent.get(node, 0)
            elif node.op is CONSTANT or type(self._trace.captured.get(node, x)) is not Tracer:
                self._copies[node] = constant(self._trace.captured.get(node, node.value))
            else:
                self._input(Tracer(self._trace, node))
        return self._copies[x.node]

    def _is_open(self, node: Node) -> bool:
        """Whether to copy the operation of a node of the trace, and not to take its value as an input."""
        if node in self._taped:
            return False
        return node in self._recent or node.op.view

    def _operands_to_copy(self, node: Node) -> list[Node]:
        if not self._is_open(node):
            return []
        blocks = _passes_no_gradient(node)
        return [arg for arg in node.args if arg not in self._copies and not (blocks and arg in self._taped)]

    def _copy(self, node: Node, args: tuple[Node, ...], params: Params, value: Tracer) -> Node:
        shape = () if node.dtype is None else node.shape
        copy = self._copies[node] = Node(node.op, args, params, shape, node.dtype)
        if node.dtype is not None:
            self.values[copy] = value
        return copy

    def _input(self, x: Tracer) -> Node:
        copy = self._copies[x.node] = placeholder(x.shape, x.dtype)
        self.inputs.append(copy)
        self.values[copy] = Tracer(x.interpreter, x.node)
        return copy


def _passes_no_gradient(node: Node) -> bool:
    """Whether a tape hands an operation on without recording it, as it does a comparison.

    Only such a node may read the tape's own nodes in the merged graph. Any other would open a new path
    for the gradient.
    """
    if node.op is ITEM or node.op.linearize is not None:
        return False
    return node.op.vjp is None or not is_float(node)
