"""What happens inside each step: its named values, and its term of each weight's gradient.

Once every state and cotangent is known, steps no longer depend on each other. Both are loops without a state.
"""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from loopgrad.autodiff.scan_op import SCAN
from loopgrad.autodiff.tape import Tape, backward_pass
from loopgrad.graph import ops
from loopgrad.graph.core import Graph, Node, Value, ancestors, placeholder
from loopgrad.graph.trace import to_graph
from loopgrad.graph.tracer import Tracer
from loopgrad.show.flow.probes import Arrays, Compiled, changing, floats, known_loop
from loopgrad.show.flow.steps import norms
from loopgrad.show.names import Names

CHUNK = 1 << 22  # numbers computed at once


class Inside:
    def __init__(self, scan: Compiled, names: Names, weights: dict[Node, str]) -> None:
        self.scan = scan
        self._named = _named_values(scan, names)
        # A step reads weights through whatever was computed from them alone, such as a transpose.
        consts, _, _ = scan.loop.split_inputs(scan.operands)
        self._slots, used = [], set()
        for i, const in enumerate(consts):
            nodes = ancestors([const.node]) if type(const) is Tracer else []
            if not any(node.op.linearize for node in nodes) and (found := weights.keys() & set(nodes)):
                self._slots.append(i)
                used |= found
        self._weights = {name: node for node, name in weights.items() if node in used}
        self._prepare = Graph(list(self._weights.values()), [consts[i].node for i in self._slots])

    def _each_step(
        self, f: Callable[..., Sequence[Value]], more: Arrays, axes: Sequence[int | None]
    ) -> Iterator[Arrays]:
        """``f(consts, state and x, more)`` for every step, in chunks of time. Rows run along ``axes``."""
        scan, loop = self.scan, self.scan.loop
        consts, _, xs = loop.split_inputs(scan.operands)
        states = [scan.steps.standing(*pair) for pair in zip(scan.states, scan.first)]
        xs = [scan.steps.entering(*pair) for pair in zip(states, scan.first)] + xs + more
        own = len(xs) - len(more)
        like = [placeholder(x.shape[1:], x.dtype) for x in xs]
        graph, captured = to_graph(lambda *args: f(consts, args[:own], args[own:]), like)
        if not graph.outputs:
            return
        batch = (*loop.axes(loop.flat.inputs[loop.consts :]), *axes)
        each = known_loop(graph, len(captured), 0, len(graph.outputs), False, loop.masked, batch)
        size = max(1, CHUNK // max(1, sum(math.prod(y.shape) for y in graph.outputs)))
        for start in range(0, max(scan.steps.count, 1), size):
            count = min(size, scan.steps.count - start)
            lengths = [np.clip(n - start, 0, count) for n in scan.lengths]
            chunk = [x[start : start + count] for x in xs]
            yield SCAN(*captured, *chunk, *lengths, loop=each, steps=count, memory=scan.memory)

    def values(self) -> dict[str, np.ndarray]:
        named = Graph(self.scan.loop.step.inputs, list(self._named.values()))
        chunks = self._each_step(lambda consts, xs, more: named(*consts, *xs), [], [])
        return {name: np.concatenate(parts) for name, parts in zip(self._named, zip(*chunks))}

    def gates(self) -> list[str]:
        """The names of the values that come out of a squashing function."""
        squashing = (ops.SIGMOID, ops.TANH, ops.EXP, ops.SOFTPLUS, ops.RELU)
        return [name for name, node in self._named.items() if node.op in squashing]

    def _terms(self, names: Sequence[str]) -> Iterator[Arrays]:
        scan, loop = self.scan, self.scan.loop
        outputs = floats(loop.step.outputs)

        def terms(consts: list[Value], xs: Sequence[Value], gs: Sequence[Value]) -> list[Value]:
            with Tape() as tape:
                weights = {
                    name: tape.input(node.value) if name in names else node.value
                    for name, node in self._weights.items()
                }
                prepared = dict(zip(self._slots, self._prepare(*weights.values())))
                results = loop.step(*[prepared.get(i, x) for i, x in enumerate(consts)], *xs)
            seeds = [(results[i].node, g) for i, g in zip(outputs, gs) if tape.owns(results[i])]
            wanted = [weights[name].node for name in names]
            found = backward_pass(tape.nodes, seeds, wanted)
            return [ops.zeros(x.shape, x.dtype) if g is None else g for x, g in zip(wanted, found)]

        axes = loop.axes([loop.flat.outputs[i] for i in outputs])
        return self._each_step(terms, scan.g_exits + scan.g_ys, axes)

    def terms(self, name: str) -> np.ndarray:
        if name not in self._weights:
            raise KeyError(f"this step reads no weight called {name}; it reads {list(self._weights)}")
        return np.concatenate([chunk[0] for chunk in self._terms([name])])

    def shares(self) -> dict[str, np.ndarray]:
        sizes = [[norms([x], x.shape[:1]) for x in chunk] for chunk in self._terms(list(self._weights))]
        return {name: np.concatenate(parts) for name, parts in zip(self._weights, zip(*sizes))}


def _named_values(scan: Compiled, names: Names) -> dict[str, Node]:
    """The step's variables that change with time. A name that is used again keeps its last value."""
    varying = changing(scan.loop)
    found = {}
    for old in names.lines:  # in the order of the source
        node = scan.became.get(old)
        if node is not None and node in varying and node.args and (name := names.get(old)):
            is_part = not name.isidentifier() and node.op.view  # such as a[0]
            if node.dtype is not None and not is_part:
                found[name] = node
    return found
