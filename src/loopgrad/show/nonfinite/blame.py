"""The walk back through a recorded run, from entries that are not finite to the sites where that began.

Each node under suspicion has a boolean *mask* of its entries to blame. The walk visits the nodes in reverse,
and passes each mask on to the entries of the operands that caused it (``entries.causes``). An entry that no
operand explains is where the trouble began. A scan is entered one step at a time (``replay``). ``origin``
words the result.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from loopgrad.autodiff.record import PULLBACK
from loopgrad.autodiff.tap import Tap
from loopgrad.graph.core import ITEM, Graph, Node
from loopgrad.show.nonfinite.entries import causes
from loopgrad.show.nonfinite.replay import Place, Step, copy_with_values, forward_node, replay_step

Position = tuple[int, ...]
"""The index of one entry of an array."""
Blamed = list[tuple[Node, np.ndarray]]
"""Nodes, each with the mask of its entries to blame."""


@dataclass
class Site:
    """An entry of a node's result that is not finite."""

    node: Node
    index: Position
    place: Place
    given: tuple[Node, Position] | None = None
    """The input or constant that the node read, and its entry, if that was not finite already."""


class _BlamedState(NamedTuple):
    """Entries of the state that enters step ``t``, which is the step's input number ``position``."""

    t: int
    position: int
    mask: np.ndarray


def _first_true(mask: np.ndarray) -> Position:
    """The index of a mask's first true entry, which is the one that a report names."""
    return tuple(map(int, np.unravel_index(np.argmax(mask), np.shape(mask))))


class Blame:
    """Walks back through ``nodes`` from the masks in ``start``, and keeps the sites that it finds.

    Sites are found latest first, so ``began``, ``turned`` and ``infinity`` each end up as the earliest of a
    kind.
    """

    def __init__(self, nodes: Sequence[Node], start: Blamed, forward_nodes: dict[Node, Node]) -> None:
        self.forward_nodes = forward_nodes
        """For each node of a backward pass, the forward node whose derivative it is part of."""
        self.operands: dict[Node, Node] = {}
        """For each input of a replayed step, the node outside all scans that it comes from."""
        self.began: Site | None = None
        """Where finite numbers gave one that is not, or where a NaN in the data was read."""
        self.turned: Site | None = None
        """Where infinities gave NaN."""
        self.infinity: Site | None = None
        """Where an infinity in the data was read. Attention masks hold those, so it is the least suspect."""
        self.masks: dict[Node, np.ndarray] = dict(start)
        """The blame on each node that the walk has yet to reach."""
        self.blamed_states: dict[Node, list[_BlamedState]] = defaultdict(list)
        """For each scan, the blame that its backward pass has put on states of its forward pass."""
        with np.errstate(all="ignore"):
            self.walk(nodes, Place())

    def walk(self, nodes: Sequence[Node], place: Place) -> None:
        """Pass the blame back through ``nodes``, which are in running order."""
        if place.step is not None:
            for node in nodes:
                if node not in place.axes and node.dtype is not None:
                    place.axes[node] = place.infer_batch_axis(node)
        items: dict[Node, Blamed] = defaultdict(list)  # the blamed results of each node that has several
        for node in reversed(nodes):
            loop = forward_node(node).params.get("loop")
            if loop is not None and loop.stops is None:  # one that stops counts as a single operation
                if node in items or node in self.blamed_states:
                    _ScanWalk(self, node, place).run(items.pop(node, []))
            elif node.dtype is None:
                has_graph = isinstance(getattr(node.params.get("rule"), "primal", None), Graph)
                through = self._through_custom_function if has_graph else self._through_operation
                for item, mask in items.pop(node, ()):
                    through(node, item, mask, place)
            elif node.op is ITEM and node in self.masks:
                items[node.args[0]].append((node, self.masks.pop(node)))
            elif node.args and node in self.masks:
                self._through_operation(node, node, self.masks.pop(node), place)

    def _through_operation(self, node: Node, result: Node, mask: np.ndarray, place: Place) -> None:
        """Pass on the blame for ``result``, which is the node itself or one of its several results."""
        operands, began, turned = causes(node, mask, result.value)
        if turned.any():
            self.turned = Site(result, _first_true(turned), place)
        if began.any():
            self.began = Site(result, _first_true(began), place)
        for i, entries in operands.items():
            self.accuse(node.args[i], entries, Site(result, _first_true(mask), place))

    def _through_custom_function(self, node: Node, result: Node, mask: np.ndarray, place: Place) -> None:
        """Walk through the body of a ``custom_vjp`` function, which inside a step is known as a graph."""
        graph = node.params["rule"].primal
        copies = copy_with_values(graph, node.args, graph.values([arg.value for arg in node.args]))
        output = copies[graph.outputs[result.params["index"]]]
        self.accuse(output, mask, Site(result, _first_true(mask), place))
        self.walk([copies[x] for x in graph.nodes], place)

    def accuse(self, node: Node, mask: np.ndarray, reader: Site) -> None:
        """Blame entries of a node that ``reader`` read.

        If it is an input or a constant, the trail ends here.
        """
        mask = reader.place.in_live_rows(node, mask)
        if not mask.any():
            return
        self.masks[node] = self.masks.get(node, False) | mask
        if not node.args:
            nans = mask & np.isnan(node.value)
            if nans.any():
                self.began = replace(reader, given=(node, _first_true(nans)))
            else:
                self.infinity = replace(reader, given=(node, _first_true(mask)))


class _ScanWalk:
    """The walk back through one scan, or through its ``PULLBACK``, which is a scan in the other direction.

    So that one walk serves both, positions are those of a replayed ``Step``: ``carries_in`` and ``sliced``
    index its ``given``, and ``carries_out`` and ``stacked`` its ``results``. A *turn* counts steps in the
    order they ran.
    """

    def __init__(self, blame: Blame, node: Node, place: Place) -> None:
        self.blame, self.node, self.place = blame, node, place
        self.is_backward = node.op is PULLBACK
        self.tap = tap = Tap(forward_node(node), [g.value for g in node.args] if self.is_backward else ())
        self.inputs = tap.loop.split_inputs(range(len(tap.loop.inputs)))
        outputs = tap.loop.split_outputs(range(len(tap.outputs)))
        if self.is_backward:
            self.carries_in, self.sliced = outputs.carries, outputs.ys
            self.carries_out, self.stacked = self.inputs.carries, self.inputs.xs
        else:
            self.carries_in, self.sliced = self.inputs.carries, self.inputs.xs
            self.carries_out, self.stacked = outputs.carries, outputs.ys
        self.times = range(tap.steps)[:: -1 if tap.loop.reverse != self.is_backward else 1]
        """The time index of each turn."""
        self.carried = [np.zeros(node.args[i].shape, bool) for i in self.carries_in]
        """The blame on each carry as it leaves the turn that is visited next."""
        self.due: dict[int, list[tuple[int, np.ndarray]]] = defaultdict(list)
        """For each turn, further blame on its results, as pairs of a position and a mask."""

    def run(self, items: Blamed) -> None:
        """Pass the blame on the scan's results ``items`` back to its operands."""
        self._seed(items)
        alike_since = self._alike_since()
        turn = self.tap.steps - 1 if any(map(np.any, self.carried)) else max(self.due, default=-1)
        while turn >= 0:
            after = self.carried
            self.carried = self._through_turn(turn)
            if not any(map(np.any, self.carried)):
                next_turn = -1
            elif all(map(np.array_equal, self.carried, after)):
                # Steps that look alike pass the blame on alike, so a long stretch of NaN is crossed at once.
                next_turn = min(alike_since[turn], turn - 1)
            else:
                next_turn = turn - 1
            turn = max([next_turn, *self.due])
        for i, mask in zip(self.carries_in, self.carried):
            initial = self.node.args[i]
            # Data was blamed in the first step already, unless a row starts late or does not run at all.
            if initial.args or self.tap.loop.masked or not self.times:
                self.blame.accuse(initial, mask, Site(self.node, (), self.place))

    def _seed(self, items: Blamed) -> None:
        """Start the blame at the final carry, and at the first spoiled turn of each other result."""
        for item, mask in items:
            # If only a sum over time overflows, and none of its terms, this site is all there is to report.
            self.blame.infinity = Site(item, _first_true(mask), self.place)
            i = item.params["index"]
            if i in self.carries_out:
                self.carried[self.carries_out.index(i)] = mask
            elif i in self.stacked:
                turn = _first_true(mask[self.times])[0]
                self.due[turn].append((i, mask[self.times[turn]]))
            else:
                is_spoiled = self._spoiled_terms(i, mask)[self.times]
                if is_spoiled.any():
                    self.due[int(is_spoiled.argmax())].append((i, mask))
        for t, position, mask in self.blame.blamed_states.pop(self.node, ()):
            # A forward step's results list its inputs after its outputs.
            self.due[self.times.index(t)].append((len(self.tap.outputs) + position, mask))

    def _spoiled_terms(self, i: int, mask: np.ndarray) -> np.ndarray:
        """For result ``i``, a sum over time: whether each step's term is not finite in any masked entry."""
        tap = self.tap
        chunks = (
            tap.chunks([], [tap.loop.step.inputs[i]]) if self.is_backward else tap.chunks([tap.outputs[i]])
        )
        flags = []
        for chunk in chunks:
            (terms,) = (chunk.cotangents | chunk.values).values()
            flags.append((mask & ~np.isfinite(terms)).any(tuple(range(1, terms.ndim))))
        return np.concatenate(flags)

    def _alike_since(self) -> np.ndarray:
        """For each turn, the turn since which the same rows run and the same carries are NaN or infinite.

        ``run`` skips such a stretch in one jump, so that it need not replay each of thousands of spoiled
        steps.
        """
        tap = self.tap
        carries = list(tap.entering)
        if self.is_backward:
            carries += tap.loop.split_outputs(tap.leaving).carries
        patterns = [test(x) for x in carries for test in (np.isnan, np.isinf)]
        if tap.lengths is not None:
            patterns.append(np.arange(tap.steps)[:, None] < tap.lengths)
        changes = np.zeros(tap.steps, bool)
        for pattern in patterns:
            by_turn = pattern[:: self.times.step]
            changes[1:] |= (by_turn[1:] != by_turn[:-1]).any(tuple(range(1, by_turn.ndim)))
        return np.maximum.accumulate(np.where(changes, np.arange(tap.steps), 0))

    def _through_turn(self, turn: int) -> list[np.ndarray]:
        """Walk back through one replayed step, and return the blame on each carry that entered it."""
        blame, t = self.blame, self.times[turn]
        step = replay_step(self.tap, t, self.node, self.place)
        blame.forward_nodes |= step.forward_nodes
        for i in self.inputs.carries + self.inputs.xs:
            operand = self.tap.scan.args[i]
            blame.operands[step.inputs[i]] = blame.operands.get(operand, operand)

        # A row that does not run at this step hands its carry on unchanged, and so also its blame.
        carries = [step.given[i] for i in self.carries_in]
        live = [step.place.in_live_rows(x, mask) for x, mask in zip(carries, self.carried)]
        idle = [mask & ~running for mask, running in zip(self.carried, live)]
        for i, mask in [*zip(self.carries_out, live), *self.due.pop(turn, ())]:
            result = step.results[i]
            blame.accuse(result, mask & ~np.isfinite(result.value), Site(self.node, (), step.place))
        blame.walk(step.nodes, step.place)
        entering = [blame.masks.pop(x, False) | mask for x, mask in zip(carries, idle)]
        self._blame_operands(step, t)
        return entering

    def _blame_operands(self, step: Step, t: int) -> None:
        """Move the blame on a step's slices to the whole sequences, and set aside that on forward states."""
        masks, scan = self.blame.masks, self.tap.scan
        slices = [(step.inputs[i], scan.args[i]) for i in self.inputs.xs]
        if self.is_backward:
            slices += [(step.given[i], self.node.args[i]) for i in self.sliced]
        for part, sequence in slices:
            if part in masks:
                masks[sequence] = masks.get(sequence, False) | np.zeros(sequence.shape, bool)  # a new array
                masks[sequence][t] |= masks.pop(part)
        self.blame.blamed_states[scan] += [
            _BlamedState(t, i, masks.pop(step.inputs[i]))
            for i in self.inputs.carries
            if step.inputs[i] in masks
        ]
