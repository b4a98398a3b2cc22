"""The backward pass of a circuit, link by link, so that it can be run again with a slip in it.

A *place* is a gate at one time step: every scan is unrolled. A *link* is the way back from a place to one of
its arguments. Each link uses the engine's own derivative rule, recorded on a small tape of its own.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from loopgrad.autodiff.scan_args import by_row
from loopgrad.autodiff.tape import Tape, backward_pass, is_float
from loopgrad.graph.core import CONSTANT, ITEM, Node, Value, ancestors
from loopgrad.show.circuit import gates as kinds
from loopgrad.show.circuit.gates import Cell
from loopgrad.show.circuit.wiring import Wiring

MOST_PLACES, MOST_NUMBERS = 5000, 2_000_000  # of a circuit that is unrolled


class Place(NamedTuple):
    """A gate, with the index of its time step if it lies in a cell."""

    gate: Node
    t: int | None = None


class Link(NamedTuple):
    """The way back from ``user`` to ``source``, which is its argument number ``position``."""

    user: Place
    position: int
    source: Place


Gradients = dict[Place, Value]
_Pullback = Callable[[Value], list[Value]]


class Slip:
    """A change to the backward pass. This base class changes nothing."""

    def gradient(self, place: Place, g: Value) -> Value:
        """The gradient that is taken for ``place``, where the links into it add up to ``g``."""
        return g

    def term(self, link: Link, g: Value, term: Value) -> Value:
        """What ``link`` passes back, where its user has the gradient ``g`` and it should pass ``term``."""
        return term


def running_order(wiring: Wiring) -> Callable[[Place], tuple[int, int, int]]:
    """A key that sorts places as the forward pass computes them."""
    position = {gate: i for i, gate in enumerate(wiring.gates)}
    ends = {cell: max(position[gate] for gate in cell.inner) for cell in wiring.cells}

    def key(place: Place) -> tuple[int, int, int]:
        own = position.get(place.gate, -1)
        if place.t is None:
            return own, 0, 0
        cell = wiring.cell[place.gate]
        return ends[cell], place.t * cell.direction, own

    return key


def can_unroll(wiring: Wiring) -> bool:
    """Whether the circuit is small enough for a ``Chain``."""
    counts = {gate: wiring.cell[gate].steps if gate in wiring.cell else 1 for gate in wiring.gates}
    numbers = sum(count * math.prod(gate.shape) for gate, count in counts.items())
    return sum(counts.values()) <= MOST_PLACES and numbers <= MOST_NUMBERS


class Chain:
    """The places that the output depends on, with their values and links.

    Attributes:
        places: In running order.
        links: The links that leave each place, toward the inputs.
        effort: The rules that have been applied so far, by which a search limits itself.
    """

    def __init__(self, wiring: Wiring) -> None:
        self.wiring, self.output, self.effort = wiring, Place(wiring.output), 0
        self._starts = {gate for cell in wiring.cells for gate in cell.starts}
        self.places = sorted(ancestors([self.output], args_of=self.sources), key=running_order(wiring))
        self.values: dict[Place, Value] = {}
        self.links: dict[Place, list[Link]] = {}
        self._pullbacks: dict[Place, _Pullback] = {}
        for place in self.places:
            sources = self.sources(place)
            self.links[place] = []
            if not sources:
                self.values[place] = place.gate.value
                continue
            self.values[place], self._pullbacks[place] = self.record(place, [self.values[x] for x in sources])
            if is_float(place.gate):
                self.links[place] = [Link(place, i, x) for i, x in enumerate(sources) if self._varies(x.gate)]
        self._true_terms: dict[Place, tuple[Value, list[Value]]] = {}
        self.true = self.gradients([])

    def _varies(self, gate: Node) -> bool:
        """Whether a gate has a gradient. An initial state has one even if it is a constant."""
        return is_float(gate) and (gate.op is not CONSTANT or gate in self._starts)

    def _cell_of(self, place: Place) -> Cell:
        """The cell of a port."""
        return self.wiring.cell[place.gate.args[0] if place.t is None else place.gate]

    def sources(self, place: Place) -> list[Place]:
        """The places that are the arguments of a place."""
        gate, t = place
        if gate.op is kinds.STACKED:
            return [Place(gate.args[0], step) for step in range(gate.shape[0])]
        if gate.op in (kinds.PREVIOUS, kinds.FINAL):
            cell, state = self._cell_of(place), gate.params["state"]
            if t == cell.first:
                return [Place(cell.starts[state])]
            before = cell.last if t is None else t - cell.direction
            computed = Place(cell.states[state], before)
            # A row that is past its length keeps the state that it had.
            return [computed] if cell.lengths is None else [computed, Place(cell.previous[state], before)]
        args = gate.args[0].args if gate.op is ITEM else gate.args
        return [Place(arg, t if arg in self.wiring.cell else None) for arg in args]

    def _compute(self, place: Place, args: Sequence[Value]) -> Value:
        """The value of a place, from those of its ``sources``."""
        gate, t = place
        if gate.op is ITEM:
            return gate.args[0].op(*args, **gate.args[0].params)[gate.params["index"]]
        if gate.op not in kinds.PORTS:
            return gate.op(*args, **gate.params)
        if gate.op is kinds.CURRENT:
            return args[0][t]
        cell = self._cell_of(place)

        def if_running(step: int | None, x: Value, otherwise: Value) -> Value:
            if cell.lengths is None:
                return x
            return np.where(by_row(step < cell.lengths.value, x), x, otherwise)

        if gate.op is kinds.STACKED:
            return np.stack([if_running(step, y, gate.dtype.type(0)) for step, y in enumerate(args)])
        return args[0] if len(args) == 1 else if_running(self.sources(place)[0].t, *args)

    def record(self, place: Place, args: Sequence[Value]) -> tuple[Value, _Pullback]:
        """Compute a place from those arguments. The pullback gives a term, or None, for each of them."""
        with Tape() as tape, np.errstate(all="ignore"):
            varies = [self._varies(source.gate) for source in self.sources(place)]
            traced = [tape.input(x) if is_wanted else x for x, is_wanted in zip(args, varies)]
            result = self._compute(place, traced)
        if not tape.owns(result):
            return result, lambda g: [None] * len(args)
        inputs = [x.node for x in traced if tape.owns(x)]

        def pullback(g: Value) -> list[Value]:
            self.effort += 1
            seed = np.asarray(g, result.dtype)[()]
            terms = iter(backward_pass(tape.nodes, [(result.node, seed)], inputs))
            return [next(terms) if is_wanted else None for is_wanted in varies]

        return result.node.value, pullback

    def terms(self, place: Place, g: Value) -> list[Value]:
        """What a place passes back to each of its arguments, if its gradient is ``g``."""
        if place not in self._true_terms:
            self._true_terms[place] = g, self._pullbacks[place](g)
        known, terms = self._true_terms[place]
        return terms if g is known or np.array_equal(g, known) else self._pullbacks[place](g)

    def gradients(self, slips: Sequence[Slip]) -> Gradients:
        """The gradient of every place, by a backward pass in which those slips are made."""
        found: Gradients = {self.output: np.ones(self.output.gate.shape, self.output.gate.dtype)}
        self.effort += len(self.places) // 8  # for the places whose terms are known already
        with np.errstate(all="ignore"):
            for place in reversed(self.places):
                gate = place.gate
                if not self._varies(gate):
                    continue
                g = self._cut(place, found[place]) if place in found else np.zeros(gate.shape, gate.dtype)
                for slip in slips:
                    g = slip.gradient(place, g)
                found[place] = g
                terms = self.terms(place, g) if self.links[place] else []
                for link in self.links[place]:
                    if (term := terms[link.position]) is None:
                        continue
                    for slip in slips:
                        term = slip.term(link, g, term)
                    found[link.source] = found[link.source] + term if link.source in found else term
        return found

    def _cut(self, place: Place, g: Value) -> Value:
        """``g``, or 0 where the scan's ``truncate`` stops the gradient of a state that enters a step."""
        if place.gate.op is not kinds.PREVIOUS or (cuts := self._cell_of(place).cuts) is None:
            return g
        return np.where(by_row(cuts[place.t], g), 0, g)

    def links_toward(self, places: Iterable[Place]) -> list[Link]:
        """The links through which a gradient passes on its way to any of ``places``, the nearest first."""
        reached, found = set(places), []
        for place in self.places:
            links = [link for link in self.links[place] if link.source in reached]
            if links:
                reached.add(place)
                found += links
        return found

    def uses(self) -> dict[Node, list[tuple[Node, int]]]:
        """For each gate, the gates that use it, each with the position of that argument."""
        uses: dict[Node, dict[tuple[Node, int], None]] = defaultdict(dict)
        for links in self.links.values():
            for link in links:
                uses[link.source.gate][use_of(link)] = None
        return {gate: list(own) for gate, own in uses.items()}


def use_of(link: Link) -> tuple[Node, int]:
    """What the copies of a link at all time steps have in common: the user's gate, and the position."""
    return link.user.gate, 0 if link.user.gate.op is kinds.STACKED else link.position
