"""The building blocks of a circuit: operations the engine lacks, and the ``Cell`` that stands for a scan.

``wiring`` creates gates with these operations. They are never compiled or differentiated as such.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from loopgrad import functions, random
from loopgrad.autodiff.scan_args import by_row
from loopgrad.autodiff.tap import Inside, Tap, is_float
from loopgrad.graph import ops
from loopgrad.graph.core import CONSTANT, INPUT, Node, Op, Value
from loopgrad.graph.types import Array

SHORT = 12  # a scan of up to this many steps shows them all
HEAD, TAIL = 4, 6  # how many of the first and of the last steps a longer scan shows


class Composite(Op):
    """A function that the engine composes from primitives, but that a reader takes as one gate."""

    def __call__(self, *args: Value, **params: object) -> Value:
        # ``run`` is written in traced operations, so the call itself is never recorded.
        return self.run(*args, **params)


def _composite(name: str, run: Callable[..., Array] = NotImplemented) -> Op:
    """A gate operation that computes ``run``. It needs no shape rule: ``wiring`` sets gates' shapes.

    A port has no ``run`` either: its numbers are looked up in its ``Cell``.
    """
    return Composite(name, run, NotImplemented)


COMPOSITES = {
    name: _composite(name, getattr(functions, name))
    for name in ("softmax", "log_softmax", "logsumexp", "cross_entropy")
}
SOFTMAX, LOG_SOFTMAX, LOGSUMEXP, CROSS_ENTROPY = COMPOSITES.values()
COMPOSITES |= {
    name: _composite(name, getattr(random, name)) for name in ("split", "uniform", "normal", "bernoulli")
}
# A slice such as q[y], where y is a named integer. It has y as a further argument, so formulas can name it.
PICK = _composite("pick", lambda x, *named, index, axes: ops.SLICE(x, index=index))

# Where values enter and leave a cell. The parameter ``state`` is the position of a state among the carries.
START = _composite("start", lambda x, *, state: ops.CAST(x, dtype=x.dtype))  # an initial state
PREVIOUS = _composite("previous")  # a state as it enters the step
CURRENT = _composite("current")  # this step's slice of an input sequence
STACKED = _composite("stacked")  # an output of the step, stacked over time
FINAL = _composite("final")  # a state after the last step
PORTS = (PREVIOUS, CURRENT, STACKED, FINAL)
LEAVES = (INPUT, CONSTANT)


@dataclass(eq=False, repr=False)
class Cell:
    """A scan in a circuit. It looks up the value and the gradient of its step's gates at any time step.

    Those gates have the shape of one step. In their numbers, rows that are past their length hold 0. The
    lists ``starts``, ``previous``, ``states`` and ``finals`` each have one gate for every leaf of the carry.
    """

    tap: Tap
    lengths: Node | None
    starts: list[Node] = field(default_factory=list)
    previous: list[Node] = field(default_factory=list)
    currents: list[Node] = field(default_factory=list)
    """A ``CURRENT`` port for each input sequence."""
    states: list[Node] = field(default_factory=list)
    """The gates that compute the new carry."""
    stacked: list[Node] = field(default_factory=list)
    """A ``STACKED`` port for each output sequence."""
    finals: list[Node] = field(default_factory=list)
    inner: dict[Node, Node] = field(default_factory=dict)
    """For each of the cell's gates, the node in the scan's traced step that it stands for."""

    def __post_init__(self) -> None:
        self.steps, self.reverse, self.cuts = self.tap.steps, self.tap.loop.reverse, self.tap.cuts
        self.direction = -1 if self.reverse else 1
        # The time indices of the steps that run first and last.
        self.first, self.last = (self.steps - 1, 0) if self.reverse else (0, self.steps - 1)
        steps = range(self.steps)
        self.shown = list(steps) if self.steps <= SHORT else [*steps[:HEAD], *steps[-TAIL:]]
        self.typical = self.last - self.direction if self.steps > 1 else self.last
        """The step that is shown by default: the latest one to which a gradient is carried back."""
        self._at = functools.cache(self._run_step)

    def _run_step(self, t: int) -> Inside:
        """Run step ``t`` alone, forward and backward, and keep the numbers of all its gates."""
        nodes = [node for node in self.inner.values() if node.dtype is not None]
        return self.tap.inside(nodes, nodes, slice(t, t + 1))

    def value(self, gate: Node, t: int) -> Array:
        """The value of ``gate`` at step ``t``."""
        return self._at(t).values[self.inner[gate]][0]

    def grad(self, gate: Node, t: int) -> Array:
        """The gradient of ``gate`` at step ``t``."""
        return self._truncated(gate, self._at(t).cotangents[self.inner[gate]], slice(t, t + 1))[0]

    def whole(self, gate: Node) -> tuple[np.ndarray, np.ndarray]:
        """The value and the gradient of ``gate`` at every step, each of shape ``(T, *gate.shape)``."""
        node = self.inner[gate]
        values, cotangents = self.tap.inside([node], [node])
        return values[node], self._truncated(gate, cotangents[node], slice(None))

    def _truncated(self, gate: Node, g: np.ndarray, times: slice) -> np.ndarray:
        """Zero the gradient ``g`` of an entering state at those of ``times`` where ``truncate`` cuts it."""
        if gate.op is not PREVIOUS or self.cuts is None:
            return g
        return np.where(by_row(self.cuts[times], g), g.dtype.type(0), g)

    def mask_padding(self, t: int, x: Array) -> Array:
        """``x`` with 0 in the rows that are past their length at step ``t``.

        Padded steps do not run, so they must show no gradient. An ``x`` with no batch axis in front is
        unchanged.
        """
        if self.lengths is None or np.shape(x)[:1] != self.lengths.shape:
            return x
        return np.where(by_row(t < self.lengths.value, x), x, x.dtype.type(0))

    def carried(self, state: int, t: int) -> Array:
        """The part of the gradient of carry leaf ``state`` at step ``t`` that the next step passes back.

        Derivations and pictures show it apart from the rest, to make the recursion through time visible.
        """
        g = self.tap.leaving[state][t]
        return np.zeros_like(g) if t == self.last else self.mask_padding(t + self.direction, g)

    def own(self, state: int, t: int) -> Array:
        """The part of the gradient of carry leaf number ``state`` that arises at step ``t`` itself.

        A derivation shows the gradient as this plus the part that is carried back from the following step.

        The step is run backward again without the carried part, since subtracting it would leave round-off.
        """
        node, leaving = self.inner[self.states[state]], self.tap.leaving.copy()
        if not is_float(node):
            return np.zeros(node.shape, node.dtype)
        has_next_step = self.mask_padding(t + self.direction, np.full(node.shape, t != self.last))
        leaving[state] = np.broadcast_to(np.where(has_next_step, 0, leaving[state][t]), leaving[state].shape)
        return self.tap.inside([], [node], slice(t, t + 1), leaving).cotangents[node][0]


class Sources(NamedTuple):
    """The part of a circuit that one formula covers."""

    stops: list[Node]
    """The gates that the formula refers to by name."""
    inner: list[Node]
    """The gates that it writes out, including the one that it defines."""


def nearest_stops(gate: Node, is_stop: Callable[[Node], bool]) -> Sources:
    """Walk back from ``gate`` through its arguments, left to right, as far as the gates that are stops.

    A *stop* is a gate that formulas refer to by name. The walk therefore finds what the formula for ``gate``
    mentions, and which gates it has to write out.
    """
    sources = Sources(stops=[], inner=[gate])
    seen, stack = {gate}, list(reversed(gate.args))
    while stack:
        top = stack.pop()
        if top in seen:
            continue
        seen.add(top)
        if is_stop(top):
            sources.stops.append(top)
        else:
            sources.inner.append(top)
            stack += reversed(top.args)
    return sources
