"""The values and cotangents inside a scan that has run.

A value is read by making it one more output of the step. Its cotangent is the gradient of a zero that is
added to it, so the backward loop is the usual one.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from loopgrad.autodiff import scan_args
from loopgrad.autodiff.scan_op import SCAN
from loopgrad.autodiff.tape import Tape, backward_pass
from loopgrad.graph import ops
from loopgrad.graph.core import CONSTANT, Graph, Node, Value, evaluate, made, once
from loopgrad.graph.loop import Loop
from loopgrad.graph.trace import to_graph

SHORT = 128  # steps, which run in NumPy sooner than they compile
CHUNK = 1 << 20  # numbers that ``chunks`` finds at once
Arrays = list[np.ndarray]


class Inside(NamedTuple):
    """Arrays for some nodes of a step, with time first. Rows past their length hold 0."""

    values: dict[Node, np.ndarray]
    cotangents: dict[Node, np.ndarray]


def is_float(x: Any) -> bool:
    return x.dtype is not None and x.dtype.kind in "fc"


class Tap:
    """A scan's node, whose arguments have values, and the cotangents of its results.

    One run finds the state that enters each step and the cotangent that comes back to it. Given those, steps
    no longer depend on each other, and any of them can be run alone.
    """

    def __init__(self, scan: Node, cotangents: Sequence[Value | None] = ()) -> None:
        self.scan, self.steps = scan, int(scan.params["steps"])
        self.loop: Loop = scan.params["loop"]
        self.lengths = scan.args[-1].value if self.loop.masked else None
        self.outputs = [made(ops.CAST, y, dtype=y.dtype) for y in self.loop.step.outputs]
        """A node for each output as it leaves the step, with none of its uses inside."""
        self._seeds = list(cotangents) or [None] * len(self.outputs)
        self._loops: dict[Any, Loop] = {}

    @once
    def cuts(self) -> np.ndarray | None:
        """Booleans shaped (T,) or (T, B): where ``truncate`` cuts the gradient on entering a step."""
        truncate = self.scan.params.get("truncate")
        return scan_args.cuts(self.steps, truncate, self.loop.reverse, self.lengths) if truncate else None

    def axis(self, node: Node) -> int | None:
        """The batch axis of a node of the step."""
        return self.loop.axes([self.loop.inlined[1].get(node, node)])[0]

    def whole(self, values: Sequence[Node] = (), cotangents: Sequence[Node] = ()) -> Inside:
        """The values of some nodes and the cotangents of some, by one run from end to end."""
        return self._run([arg.value for arg in self.scan.args], self._seeds, values, cotangents, None)[0]

    @once
    def _through(self) -> tuple[Inside, Arrays]:
        _, carries, _ = self.loop.split_inputs(self.loop.step.inputs)
        exits = self.outputs[: len(carries)] if any(g is not None for g in self._seeds) else []
        return self._run([arg.value for arg in self.scan.args], self._seeds, carries, exits, None)

    @property
    def entering(self) -> Arrays:
        """Each state as it enters each step."""
        return list(self._through[0].values.values())

    @property
    def first_cotangents(self) -> Arrays:
        return self._through[1]

    @once
    def leaving(self) -> Arrays:
        """The cotangent that each output gets at each step from outside that step."""
        return [self._through[0].cotangents.get(y, g) for y, g in zip(self.outputs, self.given)]

    @property
    def given(self) -> Arrays:
        """As ``leaving``, with no run: a state's is that of the final state, so it holds at a last step."""
        return [
            np.broadcast_to(y.dtype.type(0) if g is None else g, (self.steps, *y.shape))
            for y, g in zip(self.outputs, self._seeds)
        ]

    def inside(
        self,
        values: Sequence[Node] = (),
        cotangents: Sequence[Node] = (),
        times: slice = slice(None),
        leaving: Arrays | None = None,
        of_many: bool = False,
    ) -> Inside:
        """The values of some nodes and the cotangents of some, with ``leaving`` in place of the true ones.

        One stretch ``of_many`` is compiled if all the steps together are worth it.
        """
        span = range(self.steps)[times]
        consts, _, xs = self.loop.split_inputs([arg.value for arg in self.scan.args])
        lengths = [] if self.lengths is None else [np.clip(self.lengths - span.start, 0, len(span))]
        operands = [*consts, *[x[times] for x in self.entering + xs], *lengths]
        seeds = [g[times] for g in leaving or self.leaving]
        return self._run(operands, seeds, values, cotangents, len(span), of_many)[0]

    def chunks(self, values: Sequence[Node] = (), cotangents: Sequence[Node] = ()) -> Iterator[Inside]:
        """``inside``, a stretch of time after another, for what would be too large whole."""
        size = max(1, CHUNK // max(1, sum(math.prod(x.shape) for x in (*values, *cotangents))))
        for start in range(0, max(self.steps, 1), size):
            yield self.inside(values, cotangents, slice(start, start + size), of_many=True)

    def _run(
        self,
        operands: list[Value],
        seeds: Sequence[Value | None],
        read: Sequence[Node],
        probed: Sequence[Node],
        apart: int | None,
        of_many: bool = False,
    ) -> tuple[Inside, Arrays]:
        """Run the whole scan, or so many steps ``apart``. Also gives the first state's cotangent."""
        loop, steps = self.loop, self.steps if apart is None else apart
        floats = tuple(dict.fromkeys(filter(is_float, probed)))
        short = (self.steps if of_many else steps) <= SHORT
        if (key := (tuple(read), floats, apart is None, short)) not in self._loops:
            self._loops[key] = self._tapped(*key)
        params = self.scan.params | {"loop": self._loops[key], "steps": steps}
        count, carries = len(loop.step.inputs), loop.split_inputs(range(len(operands)))[1]
        # What was differentiated is so again where a custom rule's fwd may differ from its function.
        ruled = any(node.op.linearize for node in loop.step.nodes)
        with Tape() as tape, np.errstate(all="ignore"):
            args = [
                tape.input(x) if is_float(x) and (i in carries or (ruled and arg.op is not CONSTANT)) else x
                for i, (x, arg) in enumerate(zip(operands, self.scan.args))
            ]
            zeros = [tape.input(ops.zeros((steps, *x.shape), x.dtype)) for x in floats]
            options = params if apart is None else params | {"truncate": None}
            results = SCAN(*args[:count], *zeros, *args[count:], **options)
        start = loop.carries + loop.ys
        values = [y.node.value if tape.owns(y) else y for y in results[start : start + len(read)]]
        outputs = results[:start] + results[start + len(read) :]
        pairs = [(y.node, g) for y, g in zip(outputs, seeds) if tape.owns(y) and g is not None and probed]
        wanted = [args[i] for i in carries] + zeros
        found: list[Any] = backward_pass(
            tape.nodes, pairs, [x.node if tape.owns(x) else self.scan for x in wanted]
        )
        found = [np.zeros(x.shape, x.dtype) if g is None else g for x, g in zip(wanted, found)]
        cotangents = {x: ops.zeros((steps, *x.shape), x.dtype) for x in probed}
        cotangents.update(zip(floats, found[len(carries) :]))
        return Inside(dict(zip(read, values)), cotangents), found[: len(carries)]

    def _tapped(self, read: Sequence[Node], probed: Sequence[Node], carried: bool, short: bool) -> Loop:
        """The loop with further ys, and a further x added to each probed node.

        Unless the state is ``carried``, it is one more x, and every output is stacked.
        """
        loop, inputs, start = self.loop, self.loop.step.inputs, self.loop.carries + self.loop.ys
        graph = Graph(inputs, [*self.outputs[:start], *read, *self.outputs[start:]])

        def step(*args: Value) -> list[Value]:
            zeros = dict(zip(probed, args[len(inputs) :]))

            def added(node: Node, x: Value) -> Value:
                return ops.ADD(x, zeros[node]) if node in zeros else x

            env = graph.values([*map(added, inputs, args)], lambda node, xs: added(node, evaluate(node, xs)))
            return [env[y] for y in graph.outputs]

        known, end = loop.batch_axes, len(inputs) - loop.consts
        axes_in, axes_out = [*known[:end], *map(self.axis, probed)], known[end:]
        return replace(
            loop,
            step=to_graph(step, [*inputs, *probed], fixed=True)[0],
            carries=loop.carries if carried else 0,
            ys=loop.ys + len(read) if carried else len(graph.outputs),
            batch=(*axes_in, *axes_out[:start], *map(self.axis, read), *axes_out[start:]),
            saved=0,
            interpreted=loop.interpreted or short,
            memo={},
        )
