"""A step to be run through time, and the NumPy evaluator that says what running it means."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from loopgrad.graph import core, ops
from loopgrad.graph.core import ITEM, Graph, Node, Shape, once
from loopgrad.graph.rewrite import decomposing, rewrite
from loopgrad.graph.rows import Axes, Rows, RowsInteract

Item = TypeVar("Item")


@dataclass(eq=False)
class Loop:
    """``step`` maps (consts, carries, xs) to (carries, ys, totals). The ys are stacked over time, and the
    totals summed. The operands of a run are the consts, first carries and xs, then lengths if ``masked``.

    The inputs of ``step`` are placeholders, never other nodes at which a larger graph was cut.
    """

    step: Graph
    consts: int
    carries: int
    ys: int
    reverse: bool = False
    masked: bool = False
    batch: tuple[int | None, ...] | None = None
    """The batch axis of each carry and x, and then of any outputs. If this is None, it is looked for."""
    saved: int = 0
    """How many of the last ys only a backward loop reads. Their padding may hold anything."""
    interpreted: bool = False
    """Whether it, and what is derived from it, is to be run by NumPy."""
    memo: dict[Any, Any] = field(default_factory=dict, repr=False)
    """What has been derived or compiled from this loop, which so lives as long as it does."""

    def split_inputs(self, items: Sequence[Item]) -> tuple[list[Item], list[Item], list[Item]]:
        a, b = self.consts, self.consts + self.carries
        return list(items[:a]), list(items[a:b]), list(items[b : len(self.step.inputs)])

    def split_outputs(self, items: Sequence[Item]) -> tuple[list[Item], list[Item], list[Item]]:
        a, b = self.carries, self.carries + self.ys
        return list(items[:a]), list(items[a:b]), list(items[b:])

    def result_types(self, steps: int) -> list[tuple[Shape, np.dtype]]:
        stacked = range(self.carries, self.carries + self.ys)
        return [((steps,) * (i in stacked) + y.shape, y.dtype) for i, y in enumerate(self.step.outputs)]

    @once
    def inlined(self) -> tuple[Graph, dict[Node, Node]]:
        """The step with custom derivatives left out, and the nodes there that stand for other ones here."""
        if not any(node.op.stage for node in self.step.nodes):
            return self.step, {}
        return rewrite(self.step, decomposing(lambda node: not node.op.stage))

    @once
    def flat(self) -> Graph:
        """The inlined step, with every output a value that varies."""
        step, _ = self.inlined
        varying = _varying(step, self.consts)
        outputs = [
            y if y in varying else Node(ops.STOP_GRADIENT, (y,), {}, y.shape, y.dtype) for y in step.outputs
        ]
        return Graph(step.inputs, outputs)

    @once
    def varying(self) -> set[Node]:
        """The nodes of ``flat`` that may differ from step to step."""
        return _varying(self.flat, self.consts) | set(self.flat.outputs)

    @once
    def rows(self) -> Rows | None:
        """The independent rows of ``flat``. None if there is one, or if they interact and so run as one."""
        _, carries, xs = self.split_inputs(self.flat.inputs)
        axes = Axes(self.flat, self.varying, dict(zip(carries, self.flat.outputs)))
        if self.batch is not None:
            known = zip(carries + xs + self.flat.outputs, self.batch)
            seeds = [(node, axis) for node, axis in known if axis is not None]
            try:
                return axes.rows(seeds) if seeds else None
            except RowsInteract:
                if self.masked:
                    raise
                return None
        leading = sorted((x for x in xs + carries if x.shape and x.shape[0] > 1), key=lambda x: -len(x.shape))
        for size in dict.fromkeys(x.shape[0] for x in leading):
            seeds = [(x, 0) for x in leading if x.shape[0] == size]
            if rows := axes.rows(seeds) if self.masked else _guess(axes, seeds):
                loose = [y for y in self.flat.outputs if y not in rows.axis and y not in rows.after]
                if more := [(y, 0) for y in loose if y.shape[:1] == (size,)]:  # such as np.zeros((B, H))
                    with suppress(RowsInteract):
                        return axes.rows([*rows.axis.items(), *more])
                return rows
        return None

    @once
    def batch_axes(self) -> tuple[int | None, ...]:
        """What was found, in the form of ``batch``."""
        return tuple(self.axes(self.flat.inputs[self.consts :] + self.flat.outputs))

    def axes(self, nodes: Sequence[Node]) -> list[int | None]:
        """The batch axis of each of these nodes of ``flat``."""
        return [self.rows.axis.get(node) if self.rows else None for node in nodes]


def _guess(axes: Axes, seeds: list[tuple[Node, int]]) -> Rows | None:
    """Leading axes of one size need not all be the batch, and an unbatched state has none."""
    for attempt in (seeds, seeds[:1]):
        with suppress(RowsInteract):
            rows = axes.rows(attempt)
            # Splitting a product with shared weights along its own features is right, but slow.
            split = [node for node, i in rows.used_as if node.op is ops.EINSUM]
            if all(node in rows.axis and any(arg in rows.axis for arg in node.args) for node in split):
                return rows
    return None


def _varying(step: Graph, consts: int) -> set[Node]:
    varying = set(step.inputs[consts:])
    for node in step.nodes:
        if not varying.isdisjoint(node.args):
            varying.add(node)
    return varying


def evaluate(loop: Loop, operands: Sequence[np.ndarray], steps: int) -> list[np.ndarray]:
    """Run the loop in NumPy. This is the specification that kernels are tested against."""
    consts, first, xs = loop.split_inputs(operands)
    results = [np.zeros(*kind) for kind in loop.result_types(steps)]
    carries, ys, narrow = loop.split_outputs(results)
    # A total may have millions of terms, more than float32 can add one by one.
    totals = [x.astype(np.promote_types(x.dtype, np.float64)) if x.dtype.kind in "fc" else x for x in narrow]
    for carry, value in zip(carries, first):
        carry[...] = value
    axes_in, axes_out = loop.axes(loop.flat.inputs), loop.axes(loop.flat.outputs)
    for t in range(steps)[:: -1 if loop.reverse else 1]:
        live = np.flatnonzero(t < operands[-1]) if loop.masked else slice(None)
        if loop.masked and not np.size(live):  # type: ignore[arg-type]
            continue
        inputs = [*consts, *[carry.copy() for carry in carries], *[x[t] for x in xs]]
        values = _step(loop, [x[_on(axis, live)] for x, axis in zip(inputs, axes_in)], live)
        for i, (target, value) in enumerate(zip([*carries, *[y[t, ...] for y in ys], *totals], values)):
            where = _on(axes_out[i], live)
            target[where] = value if i < loop.carries + loop.ys else target[where] + value
    return [*carries, *ys, *[total.astype(x.dtype, copy=False) for total, x in zip(totals, narrow)]]


def _on(axis: int | None, live: Any) -> Any:
    return ... if axis is None else (*[slice(None)] * axis, live)


def _step(loop: Loop, inputs: list[np.ndarray], live: Any) -> list[np.ndarray]:
    """One step of the rows that are ``live``; the others are not computed at all."""
    rows = loop.rows if loop.masked else None
    if rows is None:
        return loop.flat(*inputs)

    def on_live_rows(node: Node, args: list[Any]) -> Any:
        if node.op is not ITEM:
            args = [arg[_on(rows.used_as.get((node, i)), live)] for i, arg in enumerate(args)]
        if "shape" in node.params and node in rows.axis:
            shape = tuple(len(live) if i == rows.axis[node] else n for i, n in enumerate(node.shape))
            return node.op(*args, **node.params | {"shape": shape})
        return core.evaluate(node, args)

    env = loop.flat.values(inputs, on_live_rows)
    return [env[node] for node in loop.flat.outputs]
