"""The walk back through a record, from entries that are not finite to where they began."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from loopgrad.graph.core import ITEM, Graph, Node
from loopgrad.show.nonfinite.entries import causes
from loopgrad.show.nonfinite.record import Ran, Record

Index = tuple[int, ...]
Masks = dict[Node, Any]


@dataclass
class Place:
    """Where nodes run: at the top of the record, or in one step of a scan."""

    value: Callable[[Node], Any]
    """None for a node that was not computed there."""
    step: int | None = None
    row_axis: Callable[[Node], int | None] = lambda node: None
    live: np.ndarray | None = None
    outer: dict[Node, Node] = field(default_factory=dict)
    """The scan's operand for each input of the step that is not a carry after the first step."""


@dataclass
class Site:
    """An entry of a node's result, and the entry of a given array that it read, if that is to blame."""

    node: Node
    index: Index
    value: float
    place: Place
    given: tuple[Node, Index] | None = None


def _first(mask: np.ndarray) -> Index:
    return tuple(map(int, np.unravel_index(np.argmax(mask), np.shape(mask))))


def _site(node: Node, mask: np.ndarray, place: Place) -> Site:
    return Site(node, _first(mask), float(place.value(node)[_first(mask)]), place)


def _on_rows(flags: np.ndarray, axis: int, ndim: int) -> np.ndarray:
    return flags.reshape(-1, *[1] * (ndim - axis - 1))


class Blame:
    """Sites are found latest first, so each attribute ends up with the earliest of its kind."""

    def __init__(self, record: Record, start: dict[Node, np.ndarray]) -> None:
        self._record = record
        self.began: Site | None = None
        """Where finite numbers gave one that is not, or a given NaN was read."""
        self.infinity: Site | None = None
        """Where a given infinity was read. Masks are written with those, so it is the lesser suspect."""
        self.turned: Site | None = None
        """Where infinities gave NaN."""
        with np.errstate(all="ignore"):
            self._walk(record.nodes, dict(start), Place(lambda node: node.value))

    def _walk(self, nodes: Sequence[Node], masks: dict[Node, np.ndarray], place: Place) -> None:
        """Leaves in ``masks`` what is to blame in the inputs."""
        items: dict[Node, list[tuple[Node, np.ndarray]]] = defaultdict(list)
        for node in reversed(nodes):
            if node in self._record.scans and node in items:
                self._scan(node, items.pop(node), masks, place)
            elif node.dtype is None:
                inside = isinstance(getattr(node.params.get("rule"), "primal", None), Graph)
                for item, mask in items.pop(node, ()):
                    (self._custom if inside else self._operation)(node, item, mask, masks, place)
            elif node.args and node in masks:
                if node.op is ITEM:
                    items[node.args[0]].append((node, masks.pop(node)))
                else:
                    self._operation(node, node, masks.pop(node), masks, place)

    def _operation(self, node: Node, result: Node, mask: np.ndarray, masks: Masks, place: Place) -> None:
        out = place.value(result)
        operands, began, turned = causes(node, mask, out, [place.value(arg) for arg in node.args])
        if turned.any():
            self.turned = _site(result, turned, place)
        if began.any():
            self.began = _site(result, began, place)
        for i, found in operands.items():
            self._pass_on(_site(result, mask, place), node.args[i], found, masks)

    def _custom(self, node: Node, result: Node, mask: np.ndarray, masks: Masks, place: Place) -> None:
        """Inside a step, a function with a rule of its own is a graph, which can be walked too."""
        graph = node.params["rule"].primal
        found = {graph.outputs[result.params["index"]]: mask}
        self._walk(graph.nodes, found, replace(place, value=graph.values([*map(place.value, node.args)]).get))
        for x, arg in zip(graph.inputs, node.args):
            if x in found:
                self._pass_on(_site(result, mask, place), arg, found[x], masks)

    def _pass_on(self, site: Site, arg: Node, found: np.ndarray, masks: Masks) -> None:
        place = site.place
        if place.live is not None and (axis := place.row_axis(arg)) is not None:
            found = found & _on_rows(place.live, axis, found.ndim)
        if found.any():
            masks[arg] = masks.get(arg, False) | found
            if not arg.args and (arg.value is not None or (arg in place.outer and not place.outer[arg].args)):
                self._given(site, arg, found)

    def _given(self, site: Site, leaf: Node, mask: np.ndarray) -> None:
        value = np.asarray(site.place.value(leaf))
        nan = mask & np.isnan(value)
        site.given = leaf, _first(nan if nan.any() else mask)
        if nan.any():
            self.began = site
        else:
            self.infinity = site

    def _scan(self, node: Node, items: list[tuple[Node, np.ndarray]], masks: Masks, place: Place) -> None:
        """Goes back from the final state and from the first step at which each other result is to blame."""
        ran = self._record.scans[node]
        loop, order = ran.loop, -1 if ran.loop.reverse else 1
        _, carries, xs = loop.split_inputs(loop.step.inputs)
        results = [*loop.step.outputs, *carries]
        carried = [np.zeros(x.shape, bool) for x in carries]
        due: dict[int, list[tuple[Node, np.ndarray]]] = defaultdict(list)  # by the count of steps run before
        for item, mask in items:
            i = item.params["index"]
            # All that is left to say if the terms are finite and their sum is not.
            self.infinity = _site(item, mask, place)
            if i < loop.carries:
                carried[i] = mask
            elif not loop.carries + loop.ys <= i < len(loop.step.outputs):
                k = _first(mask[::order])[0]
                due[k].append((results[i], mask[::order][k]))
            elif (spoiled := ran.spoiled[i - loop.carries - loop.ys]).any():
                due[int(spoiled[::order].argmax())].append((results[i], mask))

        alike = _alike_since(ran, node.args[-1].value if loop.masked else None)
        operand = dict(zip(loop.step.inputs, node.args))
        k = ran.steps - 1 if any(map(np.any, carried)) else max(due, default=-1)
        while k >= 0:
            t = range(ran.steps)[::order][k]
            inner = _step(node, ran, t, first=k == 0)
            idle = [_idle(inner, x, mask) for x, mask in zip(carries, carried)]
            found: dict[Node, np.ndarray] = {}
            for y, mask in [*zip(results, (a & ~b for a, b in zip(carried, idle))), *due.pop(k, ())]:
                if (mask := mask & ~np.isfinite(inner.value(y))).any():
                    found[y] = found.get(y, False) | mask
            for y in [y for y in found if not y.args and y in inner.outer and not inner.outer[y].args]:
                self._given(Site(node, (), np.nan, inner), y, found[y])
            self._walk(loop.step.nodes, found, inner)
            entering = [found.pop(x, False) | still for x, still in zip(carries, idle)]
            for x, mask in found.items():
                if x in operand:
                    whole = masks[operand[x]] = masks.get(operand[x], np.zeros(operand[x].shape, bool))
                    if x in xs:
                        whole[t] |= mask
                    else:
                        masks[operand[x]] = whole | mask
            # Steps that look alike pass the blame on alike, so a long stretch of NaN is crossed at once.
            settled, carried = all(map(np.array_equal, entering, carried)), entering
            skip = -1 if not any(map(np.any, carried)) else min(alike[k], k - 1) if settled else k - 1
            k = max([skip, *due])
        for x, mask in zip(carries, carried):
            if mask.any():
                masks[operand[x]] = masks.get(operand[x], False) | mask
                if not operand[x].args and loop.masked:  # a row may start late, or not at all
                    self._given(Site(node, (), np.nan, place), operand[x], mask)


def _idle(place: Place, carry: Node, mask: np.ndarray) -> np.ndarray:
    """The part of ``mask`` in rows that stand still at this step."""
    if place.live is None:
        return np.zeros_like(mask)
    return mask & ~(_on_rows(place.live, place.row_axis(carry) or 0, mask.ndim))


def _alike_since(ran: Ran, lengths: np.ndarray | None) -> np.ndarray:
    """For each step, in the order run: since when the same rows run and the same entries are not finite."""
    changes = np.zeros(ran.steps, bool)
    signs = [test(x) for x in ran.entering for test in (np.isnan, np.isinf)]
    signs += [] if lengths is None else [np.arange(ran.steps)[:, None] < lengths]
    for sign in signs:
        sign = sign[:: -1 if ran.loop.reverse else 1]
        changes[1:] |= (sign[1:] != sign[:-1]).any(tuple(range(1, sign.ndim)))
    return np.maximum.accumulate(np.where(changes, np.arange(ran.steps), 0))


def _step(node: Node, ran: Ran, t: int, first: bool) -> Place:
    """Step ``t`` of a scan, run again in NumPy."""
    loop, step = ran.loop, ran.loop.step
    consts, _, xs = loop.split_inputs([arg.value for arg in node.args])
    varying = [x[t] for x in (*ran.entering, *xs)]
    known = dict(zip(step.inputs, loop.axes(loop.flat.inputs))) | (loop.rows.axis if loop.rows else {})
    inlined = loop.flat.inputs[:1] != step.inputs[:1]  # then the axes were found for copies of the nodes
    shapes = [x.shape for x in varying if x.ndim > 1 or loop.masked]
    size = loop.rows.size if loop.rows else 1 if shapes and shapes[0][:1] == (1,) else None

    def row_axis(x: Node) -> int | None:
        if x in known and loop.rows:
            return known[x]
        return (
            0
            if (inlined or size == 1) and x.shape[:1] == (size,) and x not in step.inputs[: loop.consts]
            else None
        )

    live = t < node.args[-1].value if loop.masked else None
    if live is not None:  # padding may hold anything, so a real row stands in
        rows = np.where(live, np.arange(len(live)), live.argmax())
        axes = map(row_axis, step.inputs[loop.consts :])
        varying = [x if axis is None else x.take(rows, axis) for x, axis in zip(varying, axes)]
    if live is None or live.any():
        values = step.values([*consts, *varying])
    else:
        values = {x: np.zeros(x.shape) for x in (*step.inputs, *step.outputs)}
    _, carries, _ = loop.split_inputs(step.inputs)
    outer = {x: arg for x, arg in zip(step.inputs, node.args) if first or x not in carries}
    return Place(values.get, t, row_axis, live, outer)
