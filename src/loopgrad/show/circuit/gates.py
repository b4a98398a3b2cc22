"""The operations that a circuit has beyond the engine's, and the cell that stands for a scan."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from loopgrad import functions, random
from loopgrad.autodiff.scan_args import by_row
from loopgrad.autodiff.tap import Inside, Tap, is_float
from loopgrad.graph import ops
from loopgrad.graph.core import CONSTANT, INPUT, Node, Op, Value

SHORT = 12  # steps, all of which are shown
HEAD, TAIL = 4, 6  # the steps that are shown of a longer scan


class Composite(Op):
    """A function that the engine composes from primitives, but that a reader takes as one gate."""

    def __call__(self, *args: Value, **params: Any) -> Any:
        return self.run(*args, **params)


def _composite(name: str, run: Any = NotImplemented) -> Op:
    return Composite(name, run, NotImplemented)


COMPOSITES = {
    name: _composite(name, getattr(functions, name))
    for name in ("softmax", "log_softmax", "logsumexp", "cross_entropy")
}
SOFTMAX, LOG_SOFTMAX, LOGSUMEXP, CROSS_ENTROPY = COMPOSITES.values()
COMPOSITES |= {
    name: _composite(name, getattr(random, name)) for name in ("split", "uniform", "normal", "bernoulli")
}
PICK = _composite("pick", lambda x, *named, index, axes: ops.SLICE(x, index=index))  # q[y], for a number y

# Where values enter and leave a cell. All but CURRENT and STACKED say which state they belong to.
START = _composite("start", lambda x, *, state: ops.CAST(x, dtype=x.dtype))
PORTS = PREVIOUS, CURRENT, STACKED, FINAL = tuple(
    map(_composite, ("previous", "current", "stacked", "final"))
)
LEAVES = (INPUT, CONSTANT)


@dataclass(eq=False, repr=False)
class Cell:
    """One scan. Each leaf of its state has a gate in ``starts``, ``previous``, ``states`` and ``finals``.

    Its gates have the shape of one step. In their numbers, rows past their length hold 0.
    """

    tap: Tap
    lengths: Node | None
    starts: list[Node] = field(default_factory=list)
    previous: list[Node] = field(default_factory=list)
    currents: list[Node] = field(default_factory=list)
    states: list[Node] = field(default_factory=list)
    stacked: list[Node] = field(default_factory=list)
    finals: list[Node] = field(default_factory=list)
    inner: dict[Node, Node] = field(default_factory=dict)
    """For each of its gates, the node of the step."""

    def __post_init__(self) -> None:
        self.steps, self.reverse, self.cuts = self.tap.steps, self.tap.loop.reverse, self.tap.cuts
        self.direction = -1 if self.reverse else 1
        self.first, self.last = (0, self.steps - 1)[:: self.direction]
        steps = range(self.steps)
        self.shown = list(steps) if self.steps <= SHORT else [*steps[:HEAD], *steps[-TAIL:]]
        self.typical = self.last - self.direction * (self.steps > 1)
        """The last step that has one after it, so that something is carried back."""
        self._at = functools.cache(self._step)

    def _step(self, t: int) -> Inside:
        nodes = [node for node in self.inner.values() if node.dtype is not None]
        return self.tap.inside(nodes, nodes, slice(t, t + 1))

    def value(self, gate: Node, t: int) -> Any:
        return self._at(t).values[self.inner[gate]][0]

    def grad(self, gate: Node, t: int) -> Any:
        return self._past_cuts(gate, self._at(t).cotangents[self.inner[gate]], slice(t, t + 1))[0]

    def whole(self, gate: Node) -> tuple[np.ndarray, np.ndarray]:
        """The value and the gradient of ``gate`` at every step."""
        node = self.inner[gate]
        values, cotangents = self.tap.inside([node], [node])
        return values[node], self._past_cuts(gate, cotangents[node], slice(None))

    def _past_cuts(self, gate: Node, g: np.ndarray, times: slice) -> np.ndarray:
        if gate.op is not PREVIOUS or self.cuts is None:
            return g
        return np.where(by_row(self.cuts[times], g), g.dtype.type(0), g)

    def live(self, t: int, x: Any) -> Any:
        """``x`` with 0 in the rows that have ended by step ``t``."""
        if self.lengths is None or np.shape(x)[:1] != self.lengths.shape:
            return x
        return np.where(by_row(t < self.lengths.value, x), x, x.dtype.type(0))

    def carried(self, state: int, t: int) -> Any:
        """What the step after ``t`` hands back to this state."""
        g = self.tap.leaving[state][t]
        return np.zeros_like(g) if t == self.last else self.live(t + self.direction, g)

    def own(self, state: int, t: int) -> Any:
        """The rest of the state's gradient. It is found by itself: a difference would leave round-off."""
        node, leaving = self.inner[self.states[state]], self.tap.leaving.copy()
        if not is_float(node):
            return np.zeros(node.shape, node.dtype)
        goes_on = self.live(t + self.direction, np.full(node.shape, t != self.last))
        leaving[state] = np.broadcast_to(np.where(goes_on, 0, leaving[state][t]), leaving[state].shape)
        return self.tap.inside([], [node], slice(t, t + 1), leaving).cotangents[node][0]


def between(gate: Node, is_stop: Callable[[Node], bool]) -> tuple[list[Node], list[Node]]:
    """The nearest stops that ``gate`` is computed from, and the gates after them, itself included."""
    seen, stack = {gate: False}, list(gate.args[::-1])
    while stack:
        if (top := stack.pop()) not in seen:
            seen[top] = is_stop(top)
            stack += () if seen[top] else top.args[::-1]
    return [x for x, stops in seen.items() if stops], [x for x, stops in seen.items() if not stops]
