"""Reading the values and cotangents inside a scan that has run.

A compiled loop keeps nothing of its inner values, so ``show`` asks a ``Tap`` for them. A tap runs a copy of
the loop with more ports. To **read** a node's value, it makes the node one more y. To **probe** a node's
cotangent, it adds one more x of zeros to the node, and takes the gradient of that x. The backward loop is
then the usual one, so what is shown is what training computes.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from loopgrad.autodiff import truncation
from loopgrad.autodiff.scan_op import SCAN
from loopgrad.autodiff.tape import Cotangents, Tape, backward_pass, is_float
from loopgrad.graph import ops
from loopgrad.graph.core import CONSTANT, Graph, Node, Value, cached_property, evaluate, make_node
from loopgrad.graph.loop import LENGTHS, Loop, LoopBuilder, Name, Role

SHORT = 128  # steps, which run in NumPy sooner than they compile
CHUNK = 1 << 20  # numbers that ``chunks`` finds at once
Arrays = list[np.ndarray]


class Inside(NamedTuple):
    """Arrays for some nodes of a step, shaped (T, *node.shape). Rows past their length hold 0."""

    values: dict[Node, np.ndarray]
    cotangents: dict[Node, np.ndarray]


class _Run(NamedTuple):
    """What one run of a tapped loop found, and the cotangent of each leaf of the state that it began with."""

    inside: Inside
    first_cotangents: Arrays


class Tap:
    """A way into one scan of a recorded program.

    One run finds the state that enters each step and the cotangent that comes back to it. Given those, steps
    no longer depend on each other, and any of them can be run alone.

    Args:
        scan: The scan's node, whose arguments have values.
        cotangents: That of each of its results, or None for zero. Leave it out to read values only.

    Attributes:
        lengths: The scan's lengths, shaped (B,), or None.
        outputs: A node for each output as it leaves the step. Probing it gives only the cotangent that comes
            from outside the step, and none from the output's uses inside.
    """

    def __init__(self, scan: Node, cotangents: Cotangents = ()) -> None:
        self.scan, self.steps = scan, int(scan.params["steps"])
        self.loop: Loop = scan.params["loop"]
        self._operands = self.loop.named_operands([arg.value for arg in scan.args])
        self.lengths = self._operands.get(LENGTHS)
        self.outputs = [make_node(ops.CAST, y, dtype=y.dtype) for y in self.loop.step.outputs]
        self._seeds = list(cotangents) or [None] * len(self.outputs)
        self._tapped_loops: dict[tuple[object, ...], Loop] = {}

    @cached_property
    def cuts(self) -> np.ndarray | None:
        """Booleans shaped (T,) or (T, B): where ``truncate`` cuts the gradient on entering a step."""
        truncate = self.scan.params.get("truncate")
        return truncation.cuts(self.steps, truncate, self.loop.reverse, self.lengths) if truncate else None

    def axis(self, node: Node) -> int | None:
        """The batch axis of a node of the step."""
        _, inlined = self.loop.inlined
        return self.loop.axes([inlined.get(node, node)])[0]

    def whole(self, values: Sequence[Node] = (), cotangents: Sequence[Node] = ()) -> Inside:
        """The values of some nodes and the cotangents of some, by one run from end to end."""
        return self._run(self._operands, self._seeds, values, cotangents, self.steps).inside

    @cached_property
    def _states(self) -> _Run:
        """The run that finds each state as it enters each step, and its cotangent as it leaves."""
        entering = [carry.node for carry in self.loop.carries]
        has_cotangents = any(g is not None for g in self._seeds)
        leaving = self.loop.split_outputs(self.outputs).carries if has_cotangents else []
        return self._run(self._operands, self._seeds, entering, leaving, self.steps)

    @property
    def entering(self) -> Arrays:
        """Each leaf of the state as it enters each step."""
        return list(self._states.inside.values.values())

    @property
    def first_cotangents(self) -> Arrays:
        """The cotangent of each leaf of the scan's ``init``."""
        return self._states.first_cotangents

    @cached_property
    def leaving(self) -> Arrays:
        """The cotangent that each output gets at each step from outside that step."""
        found = self._states.inside.cotangents
        return [found.get(y, given) for y, given in zip(self.outputs, self.given)]

    @property
    def given(self) -> Arrays:
        """The cotangents that the program gave the scan's results, each shaped (T, *output.shape).

        They are known without running the loop, and are 0 where there was none. A y's is its true cotangent
        at each step. A carry's is that of the final state, repeated over time, and so is true only at a row's
        last step.
        """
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
        """The values of some nodes and the cotangents of some, with each step run on its own.

        Args:
            values: The nodes to read.
            cotangents: The nodes to probe.
            times: The steps to run, with no stride.
            leaving: Cotangents for the outputs, shaped (T, ...), in place of the true ones.
            of_many: Whether the other steps will be asked for too, so that compiling may be worth its time.
        """
        span = range(self.steps)[times]
        operands = self._operands.copy()
        for carry, entering in zip(self.loop.carries, self.entering):
            operands[carry.name] = entering[times]
        for x in self.loop.xs:
            operands[x.name] = operands[x.name][times]
        if self.lengths is not None:
            operands[LENGTHS] = np.clip(self.lengths - span.start, 0, len(span))
        seeds = [g[times] for g in leaving or self.leaving]
        return self._run(
            operands, seeds, values, cotangents, len(span), carried=False, of_many=of_many
        ).inside

    def chunks(self, values: Sequence[Node] = (), cotangents: Sequence[Node] = ()) -> Iterator[Inside]:
        """``inside`` for one stretch of time after another, for what would be too large whole."""
        numbers_per_step = sum(math.prod(x.shape) for x in (*values, *cotangents))
        size = max(1, CHUNK // max(1, numbers_per_step))
        for start in range(0, max(self.steps, 1), size):
            yield self.inside(values, cotangents, slice(start, start + size), of_many=True)

    def _run(
        self,
        operands: dict[Name, Value],
        seeds: Cotangents,
        read: Sequence[Node],
        probed: Sequence[Node],
        steps: int,
        carried: bool = True,
        of_many: bool = False,
    ) -> _Run:
        """Run the tapped loop forward, and backward from the outputs' cotangents ``seeds``.

        Unless the state is ``carried``, its operands have a time axis, and the steps are independent.
        """
        loop = self.loop
        floats = tuple(dict.fromkeys(filter(is_float, probed)))
        is_short = (self.steps if of_many else steps) <= SHORT
        key = (tuple(dict.fromkeys(read)), floats, carried, is_short)
        if key not in self._tapped_loops:
            self._tapped_loops[key] = self._tapped_loop(*key)
        tapped = self._tapped_loops[key]
        params = self.scan.params | {"loop": tapped, "steps": steps}
        if not carried:
            params["truncate"] = None

        differentiated = self._differentiated_operands()
        with Tape() as tape, np.errstate(all="ignore"):
            named = {name: tape.input(x) if name in differentiated else x for name, x in operands.items()}
            for node in floats:
                named[node] = tape.input(ops.zeros((steps, *node.shape), node.dtype))
            results = tapped.named_results(SCAN(*tapped.operands(named), **params))
        values = {x: results[x].node.value if tape.owns(results[x]) else results[x] for x in read}

        outputs = zip(loop.results(results), seeds) if probed else ()
        pairs = [(y.node, g) for y, g in outputs if tape.owns(y) and g is not None]
        wanted = [
            name for name in (*[carry.name for carry in loop.carries], *floats) if tape.owns(named[name])
        ]
        found = dict(zip(wanted, backward_pass(tape.nodes, pairs, [named[name].node for name in wanted])))

        def gradient(name: Name) -> np.ndarray:
            g = found.get(name)
            return np.zeros(named[name].shape, named[name].dtype) if g is None else g

        cotangents = {
            x: gradient(x) if is_float(x) else ops.zeros((steps, *x.shape), x.dtype) for x in probed
        }
        return _Run(Inside(values, cotangents), [gradient(carry.name) for carry in loop.carries])

    def _differentiated_operands(self) -> set[Name]:
        """The operands to put on the tape: the state, and with a custom rule all that the user's tape had.

        A rule's ``fwd`` runs only on what is differentiated, and may give other values than its function.
        """
        has_rule = any(node.op.linearize for node in self.loop.step.nodes)
        return {
            port.name
            for port, arg in zip(self.loop.inputs, self.scan.args)
            if is_float(port.node) and (port.role is Role.CARRY or (has_rule and arg.op is not CONSTANT))
        }

    def _tapped_loop(
        self, read: Sequence[Node], probed: Sequence[Node], carried: bool, is_short: bool
    ) -> Loop:
        """The loop with a y for each node that is read and an x for each that is probed, named by the nodes.

        Unless the state is ``carried``, it is one more x, and every output is stacked.
        """
        loop = self.loop
        inputs, outputs = loop.with_axes(loop.inputs), loop.with_axes(loop.outputs)
        if not carried:
            inputs = [replace(x, role=Role.X) if x.role is Role.CARRY else x for x in inputs]
        outputs = [replace(y, role=Role.Y) if y.role is Role.SAVED or not carried else y for y in outputs]

        with LoopBuilder() as new:
            args = new.copy_inputs(inputs)
            zeros = {node: new.add_input(Role.X, node, node, self.axis(node)) for node in probed}

            def with_probe(node: Node, x: Value) -> Value:
                return ops.ADD(x, zeros[node]) if node in zeros else x

            values = Graph(loop.step.inputs, [*self.outputs, *read]).values(
                list(map(with_probe, loop.step.inputs, args)),
                lambda node, xs: with_probe(node, evaluate(node, xs)),
            )
            new.copy_outputs(outputs, [values[y] for y in self.outputs])
            for node in read:
                new.add_output(Role.Y, values[node], node, self.axis(node))
        interpreted = loop.interpreted or is_short
        return replace(loop, inputs=new.inputs, outputs=new.outputs, axes_given=True, interpreted=interpreted)
