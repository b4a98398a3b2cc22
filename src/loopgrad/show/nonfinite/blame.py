"""The walk back through a program and its derivative, from entries that are not finite to their origin."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from loopgrad.autodiff.record import PULLBACK, differentiated
from loopgrad.autodiff.tap import Tap, is_float
from loopgrad.graph import ops
from loopgrad.graph.core import CONSTANT, INPUT, ITEM, Graph, Node, axis_labels, constant
from loopgrad.graph.loop import Role
from loopgrad.show.nonfinite.entries import causes

Index = tuple[int, ...]
Blamed = list[tuple[Node, np.ndarray]]


@dataclass
class Place:
    """Where nodes run: at the top of the program, or in one step of a scan."""

    step: int | None = None
    live: np.ndarray | None = None
    axes: dict[Node, int | None] = field(default_factory=dict)
    """The batch axis of the step's nodes."""

    def axis_from_arguments(self, node: Node) -> int | None:
        if node.op is ITEM:  # a cotangent has the axes of its operand
            parent = node.args[0]
            return (
                self.axes.get(_forward(parent).args[node.params["index"]]) if parent.op is PULLBACK else None
            )
        args, out = axis_labels(node)
        along = [x[axis] for x, arg in zip(args, node.args) if (axis := self.axes.get(arg)) is not None]
        return next((i for i, x in enumerate(out) if x is not None and x in along), None)

    def running(self, node: Node, mask: np.ndarray) -> np.ndarray:
        """The part of ``mask`` in rows that run at this step."""
        if self.live is None or (axis := self.axes.get(node)) is None:
            return mask
        return mask & self.live.reshape(-1, *[1] * (mask.ndim - axis - 1))


@dataclass
class Site:
    """An entry of a node's result, and the entry of a given array that it read, if that is to blame."""

    node: Node
    index: Index
    place: Place
    given: tuple[Node, Index] | None = None


def _forward(node: Node) -> Node:
    return node.params["forward"] if node.op is PULLBACK else node


def _first(mask: np.ndarray) -> Index:
    return tuple(map(int, np.unravel_index(np.argmax(mask), np.shape(mask))))


class Blame:
    """Sites are found latest first, so each attribute ends up with the earliest of its kind."""

    def __init__(self, nodes: Sequence[Node], start: Blamed, pulls: dict[Node, Node]) -> None:
        self.pulls = pulls
        """For each node of a backward pass, the forward node whose derivative it is part of."""
        self.operands: dict[Node, Node] = {}
        """For an input of a step, the given array that it comes from."""
        self.began: Site | None = None
        """Where finite numbers gave one that is not, or a given NaN was read."""
        self.infinity: Site | None = None
        """Where a given infinity was read. Masks are written with those, so it is the lesser suspect."""
        self.turned: Site | None = None
        """Where infinities gave NaN."""
        self._masks: dict[Node, Any] = dict(start)
        self._entering: dict[Node, list[tuple[int, int, np.ndarray]]] = defaultdict(list)
        with np.errstate(all="ignore"):
            self._walk(nodes, Place())

    def _walk(self, nodes: Sequence[Node], place: Place) -> None:
        for node in nodes if place.step is not None else ():
            if node not in place.axes and node.dtype is not None:
                place.axes[node] = place.axis_from_arguments(node)
        items: dict[Node, Blamed] = defaultdict(list)
        for node in reversed(nodes):
            if "loop" in _forward(node).params:
                if node in items or node in self._entering:
                    self._scan(node, items.pop(node, []), place)
            elif node.dtype is None:
                inside = isinstance(getattr(node.params.get("rule"), "primal", None), Graph)
                for item, mask in items.pop(node, ()):
                    (self._custom if inside else self._operation)(node, item, mask, place)
            elif node.op is ITEM and node in self._masks:
                items[node.args[0]].append((node, self._masks.pop(node)))
            elif node.args and node in self._masks:
                self._operation(node, node, self._masks.pop(node), place)

    def _operation(self, node: Node, result: Node, mask: np.ndarray, place: Place) -> None:
        operands, began, turned = causes(node, mask, result.value)
        if turned.any():
            self.turned = Site(result, _first(turned), place)
        if began.any():
            self.began = Site(result, _first(began), place)
        for i, found in operands.items():
            self._pass_on(Site(result, _first(mask), place), node.args[i], found)

    def _custom(self, node: Node, result: Node, mask: np.ndarray, place: Place) -> None:
        """Inside a step, a function with a rule of its own is a graph, which can be walked too."""
        graph = node.params["rule"].primal
        copy = _with_values(graph, node.args, graph.values([arg.value for arg in node.args]))
        self._pass_on(Site(result, _first(mask), place), copy[graph.outputs[result.params["index"]]], mask)
        self._walk([copy[x] for x in graph.nodes], place)

    def _pass_on(self, site: Site, arg: Node, mask: np.ndarray) -> None:
        if (mask := site.place.running(arg, mask)).any():
            self._masks[arg] = self._masks.get(arg, False) | mask
            if not arg.args:
                nan = mask & np.isnan(arg.value)
                site.given = arg, _first(nan if nan.any() else mask)
                setattr(self, "began" if nan.any() else "infinity", site)

    def _scan(self, node: Node, items: Blamed, place: Place) -> None:
        """Go back through a scan, or through its derivative, which runs from its results to its operands.

        The walk starts from the last state, and from the first step at which each other result is to blame.
        """
        scan, back = _forward(node), node.op is PULLBACK
        tap = Tap(scan, [g.value for g in node.args] if back else ())
        loop, count = tap.loop, len(tap.loop.step.inputs)
        _, carries, xs = loop.split_inputs(range(count))
        states, ys, _ = loop.split_outputs(range(len(tap.outputs)))
        (sources, taken, sliced), (made, stacked) = (
            ((node.args, states, ys), (carries, xs)) if back else ((scan.args, carries, xs), (states, ys))
        )
        times = range(tap.steps)[:: -1 if loop.reverse != back else 1]
        carried = [np.zeros(sources[i].shape, bool) for i in taken]
        due: dict[int, list[tuple[int, np.ndarray]]] = defaultdict(list)  # by the count of steps run before
        for item, mask in items:
            self.infinity = Site(item, _first(mask), place)  # all to say if only a sum of terms overflows
            if (i := item.params["index"]) in made:
                carried[made.index(i)] = mask
            elif i in stacked:
                due[k := _first(mask[times])[0]].append((i, mask[times[k]]))
            elif (spoiled := np.concatenate([*_spoiled(tap, i, mask, back)])[times]).any():
                due[int(spoiled.argmax())].append((i, mask))
        for t, i, mask in self._entering.pop(node, ()):
            due[times.index(t)].append((len(tap.outputs) + i, mask))

        alike = _alike_since(
            tap, times, tap.entering + (loop.split_outputs(tap.leaving).carries if back else [])
        )
        k = tap.steps - 1 if any(map(np.any, carried)) else max(due, default=-1)
        while k >= 0:
            inner, inputs, given, results, nodes = _step(self, tap, t := times[k], node, place)
            idle = [mask & ~inner.running(given[i], mask) for i, mask in zip(taken, carried)]
            for i, mask in [*zip(made, [a & ~b for a, b in zip(carried, idle)]), *due.pop(k, ())]:
                self._pass_on(Site(node, (), inner), results[i], mask & ~np.isfinite(results[i].value))
            self._walk(nodes, inner)
            before = [self._masks.pop(given[i], False) | still for i, still in zip(taken, idle)]
            reads = [(inputs[i], scan.args[i]) for i in xs] + [(given[i], sources[i]) for i in sliced if back]
            for x, whole in reads:
                if x in self._masks:
                    self._masks[whole] = self._masks.get(whole, False) | np.zeros(whole.shape, bool)
                    self._masks[whole][t] |= self._masks.pop(x)
            self._entering[scan] += [
                (t, i, self._masks.pop(inputs[i])) for i in carries if inputs[i] in self._masks
            ]
            # Steps that look alike pass the blame on alike, so a long stretch of NaN is crossed at once.
            settled, carried = all(map(np.array_equal, before, carried)), before
            skip = -1 if not any(map(np.any, carried)) else min(alike[k], k - 1) if settled else k - 1
            k = max([skip, *due])
        for i, mask in zip(taken, carried):
            if sources[i].args or loop.masked or not times:  # a row may start late, or not at all
                self._pass_on(Site(node, (), place), sources[i], mask)


def _spoiled(tap: Tap, i: int, mask: np.ndarray, back: bool) -> Iterator[np.ndarray]:
    """For a result that is a sum over time: whether each step's term is not finite in the masked entries."""
    for chunk in tap.chunks([], [tap.loop.step.inputs[i]]) if back else tap.chunks([tap.outputs[i]]):
        (terms,) = (chunk.cotangents | chunk.values).values()
        yield (mask & ~np.isfinite(terms)).any(tuple(range(1, terms.ndim)))


def _alike_since(tap: Tap, times: range, states: list[np.ndarray]) -> np.ndarray:
    """For each step, in the order run: since when the same rows run and the same entries are not finite."""
    changes = np.zeros(tap.steps, bool)
    signs = [test(x) for x in states for test in (np.isnan, np.isinf)]
    signs += [] if tap.lengths is None else [np.arange(tap.steps)[:, None] < tap.lengths]
    for sign in (sign[:: times.step] for sign in signs):
        changes[1:] |= (sign[1:] != sign[:-1]).any(tuple(range(1, sign.ndim)))
    return np.maximum.accumulate(np.where(changes, np.arange(tap.steps), 0))


def _with_values(graph: Graph, inputs: Sequence[Node], values: dict[Node, Any]) -> dict[Node, Node]:
    """A copy of the graph on these inputs, whose nodes hold their values."""
    copy = dict(zip(graph.inputs, inputs))
    for x in graph.nodes:
        value = None if x.dtype is None else values.get(x, x.value)
        copy[x] = Node(x.op, tuple(copy[arg] for arg in x.args), x.params, x.shape, x.dtype, value)
        copy[x].name, copy[x].line = x.name, x.line
    return copy


def _step(blame: Blame, tap: Tap, t: int, node: Node, outer: Place) -> tuple[Any, ...]:
    """Step ``t`` as a program with values: its place, the step's inputs, what this pass is given, what it
    makes, and its nodes. A backward pass is given the outputs' cotangents, and makes those of the inputs."""
    loop, step, scan = tap.loop, tap.loop.step, tap.scan
    changing = [port.node for port in loop.carries + loop.xs]
    read = [x for x in (*changing, *step.nodes) if x.dtype is not None and x.op is not CONSTANT]
    values = {x: value[0] for x, value in tap.inside(read, [], slice(t, t + 1)).values.items()}
    inputs = []
    for port, operand in zip(loop.inputs, scan.args):
        if port.role is Role.CONST:
            inputs.append(operand)
            continue
        x, is_state = port.node, port.role is Role.CARRY
        is_given = not operand.args and (not is_state or t == (tap.steps - 1) * loop.reverse)
        op = CONSTANT if operand.op is CONSTANT and not is_state else INPUT
        inputs.append(Node(op, () if is_given else (scan,), {}, x.shape, x.dtype, values[x]))
        inputs[-1].name, blame.operands[inputs[-1]] = x.name, blame.operands.get(operand, operand)
    copy = _with_values(step, inputs, values)
    place = Place(t if outer.step is None else outer.step, None if tap.lengths is None else t < tap.lengths)
    for x in read:  # a single row is not looked for, and has the first axis
        single = not loop.rows and x.shape[:1] == (1,) and (loop.masked or len(x.shape) > 1)
        place.axes[copy[x]] = 0 if single else tap.axis(x)
    nodes, outputs = [copy[x] for x in step.nodes], [copy[y] for y in step.outputs]
    if node is scan:
        return place, inputs, inputs, outputs + inputs, nodes
    given = [Node(INPUT, (node,), {}, y.shape, y.dtype, g[t]) for y, g in zip(outputs, tap.leaving)]
    for i, (port, y) in enumerate(zip(loop.outputs, outputs)):
        place.axes[given[i]] = 0 if loop.masked and port.role is Role.CARRY else place.axes.get(y)
        if port.role is Role.TOTAL:  # its cotangent is the same in every step
            given[i] = node.args[i]
    wanted = [x for x in inputs if x.op is not CONSTANT and is_float(x)]
    found, backward, pulls = differentiated(nodes, list(zip(outputs, given)), wanted)
    blame.pulls |= pulls
    results = [found.get(x) or constant(ops.zeros(x.shape, x.dtype)) for x in inputs]
    return place, inputs, given, results, nodes + backward
