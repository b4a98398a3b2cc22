"""Scans with probes: zeros added to values, whose gradients are those values' cotangents."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from loopgrad import compiler, pytree
from loopgrad.autodiff.plain_loop import plain_loop
from loopgrad.autodiff.scan_args import Request, cut_gradient, shape_of
from loopgrad.autodiff.scan_op import SCAN, warn_not_compiled
from loopgrad.autodiff.step_tracing import TracedStep
from loopgrad.autodiff.tape import Tape, backward_pass
from loopgrad.graph import ops
from loopgrad.graph.core import CONSTANT, Graph, Node, Value, placeholder
from loopgrad.graph.loop import Loop
from loopgrad.graph.numpy_api.operands import operand
from loopgrad.graph.trace import to_graph
from loopgrad.graph.tracer import Tracer, concrete
from loopgrad.show.flow.steps import Steps
from loopgrad.show.flow.wide import WIDE, wide, widened

Arrays = list[np.ndarray]


@functools.lru_cache(maxsize=64)
def known_loop(step: Graph, *fields: Any) -> Loop:
    """One loop for all equal steps, so that it is derived and compiled once."""
    return Loop(step, *fields)


def floats(values: Sequence[Any]) -> list[int]:
    return [i for i, x in enumerate(values) if x.dtype.kind == "f"]


def changing(loop: Loop) -> set[Node]:
    """The nodes of ``loop.step`` that depend on the state or on x."""
    varying = set(loop.step.inputs[loop.consts :])
    for node in loop.step.nodes:
        if not varying.isdisjoint(node.args):
            varying.add(node)
    return varying


class Probed(ABC):
    """One scan, run on a tape. Cotangents are kept for the floating-point states and ys only."""

    result: tuple[Any, Any]
    """What ``scan`` would have returned."""
    first: Arrays
    states: Arrays
    y_axes: list[int | None]
    """Where the rows run in each stacked y."""
    deltas: Arrays
    g_ys: Arrays
    g_exits: Arrays
    """What comes to each new state from beyond its step: from the next one, or from the final state."""

    def __init__(self, request: Request, tape: Tape) -> None:
        self.structure, self.truncate = request.state_structure, request.truncate
        self.steps = Steps(request.steps, request.lengths, request.reverse)
        self.probes: list[Node] = []
        self._tape = tape

    def _probe(self, shape: tuple[int, ...]) -> Tracer:
        zero = self._tape.input(ops.zeros(shape, WIDE))
        self.probes.append(zero.node)
        return zero

    def _marked(self, values: Sequence[Value]) -> list[Value]:
        return [wide(x) + self._probe(x.shape) if x.dtype.kind == "f" else x for x in values]

    @abstractmethod
    def read(self, cotangents: Iterator[np.ndarray]) -> None:
        """Take the cotangents of ``probes``, in order, from the sweep over the whole loss."""

    @abstractmethod
    def pull(self, g_ys: Arrays, g_exits: Arrays, alone: bool) -> Arrays:
        """The deltas that these cotangents make. With ``alone`` none passes from a step to another."""


class Compiled(Probed):
    def __init__(self, request: Request, tape: Tape, traced: TracedStep) -> None:
        super().__init__(request, tape)
        step, self.became = widened(traced.loop.step)
        self.loop = loop = replace(traced.loop, step=step, memo={})
        self.memory = request.memory
        self.operands = [wide(x) for x in (*traced.consts, *traced.init, *request.xs)]
        self.lengths = [] if request.lengths is None else [request.lengths]
        self.probed = _with_probes(loop, (len(request.lengths),) if self.lengths else ())  # type: ignore[arg-type]
        if reason := compiler.unsupported_reason(loop):
            warn_not_compiled(reason)
        cuts = request.cuts() if request.truncate else np.False_
        self._cuts = np.broadcast_to(cuts, (request.steps, *self.probed.step.inputs[-1].shape))
        _, init, _ = loop.split_inputs(self.operands)
        self._shapes = [(request.steps, *init[i].shape) for i in floats(init)]

        probes = [self._probe(shape) for shape in self._shapes * 2]
        final, ys, states = self._run(self.operands, probes, self._cuts)
        final = [x if x.shape or type(x) is Tracer else x[()] for x in final]
        self.result = self.structure.unflatten(final), traced.y_structure.unflatten(self._marked(ys))
        self.first, self.states = [concrete(x) for x in init], [concrete(x) for x in states]
        _, axes, _ = loop.split_outputs(loop.axes(loop.flat.outputs))
        self.y_axes = [None if (axis := axes[i]) is None else axis + 1 for i in floats(ys)]

    def _run(self, operands: list[Value], probes: list[Tracer], cuts: np.ndarray) -> tuple[list[Value], ...]:
        options = {"loop": self.probed, "steps": self.steps.count, "memory": self.memory}
        return self.loop.split_outputs(SCAN(*operands, *probes, cuts, *self.lengths, **options))

    def read(self, cotangents: Iterator[np.ndarray]) -> None:
        self.deltas, self.g_exits = ([next(cotangents) for _ in self._shapes] for _ in range(2))
        self.g_ys = [next(cotangents) for _ in self.y_axes]
        self.operands = [x.node.value if type(x) is Tracer else x for x in self.operands]

    def pull(self, g_ys: Arrays, g_exits: Arrays, alone: bool) -> Arrays:
        with Tape() as tape:
            probes = [tape.input(ops.zeros(shape, WIDE)) for shape in self._shapes * 2]
            _, ys, states = self._run(self.operands, probes, self._cuts | alone)
        outputs = [(*ys, *states)[i] for i in floats((*ys, *states))]
        seeds = [(y.node, g) for y, g in zip(outputs, g_ys + g_exits, strict=True) if tape.owns(y)]
        made = [x.node for x in probes[: len(self._shapes)]]
        return filled(made, backward_pass(tape.nodes, seeds, made))


def filled(nodes: Sequence[Node], cotangents: Sequence[Value | None]) -> Arrays:
    return [np.zeros(x.shape) if g is None else np.asarray(g) for x, g in zip(nodes, cotangents)]


def _with_probes(loop: Loop, cut_shape: tuple[int, ...]) -> Loop:
    """The loop with its new states as further ys, and with further xs: a probe where each of those states
    is made, one where it leaves the step, and whether the gradient is cut on entering the step."""
    step, size = loop.step, len(loop.step.inputs)
    leaves = floats(step.outputs[: loop.carries])
    varying = changing(loop)

    def probed(*args: Value) -> list[Value]:
        consts, state, xs = loop.split_inputs(args)
        made, exits, cut = args[size : size + len(leaves)], args[size + len(leaves) : -1], args[-1]
        probes: dict[Node, list[Value]] = {}
        for i, probe in zip(leaves, made):
            if step.outputs[i] in varying:
                probes.setdefault(step.outputs[i], []).append(probe)
        env = dict(zip(step.inputs, [*consts, *[cut_gradient(cut, leaf) for leaf in state], *xs]))
        for node in (*step.inputs, *step.nodes):
            if node.op is CONSTANT:
                env[node] = node.value
            elif node not in env:
                env[node] = node.op(*[env[arg] for arg in node.args], **node.params)
            for probe in probes.get(node, ()):
                env[node] = env[node] + probe
        new, ys, _ = loop.split_outputs([env[y] for y in step.outputs])
        for i, probe, leaving in zip(leaves, made, exits):
            new[i] = (new[i] if step.outputs[i] in varying else new[i] + probe) + leaving
        return [*new, *ys, *new]

    like = [*step.inputs, *[step.outputs[i] for i in leaves] * 2, placeholder(cut_shape, ops.BOOL)]
    graph, _ = to_graph(probed, like, fixed=True)
    return known_loop(graph, loop.consts, loop.carries, loop.ys + loop.carries, loop.reverse, loop.masked)


class Unrolled(Probed):
    """A scan whose step cannot be traced, so that each step is on the tape."""

    def __init__(self, request: Request, tape: Tape) -> None:
        super().__init__(request, tape)
        self._spans: list[slice] = []
        self._made: list[list[Value]] = []
        self._ys: list[list[Value]] = []

        def step(state: Any, x: Any) -> tuple[Any, Any]:
            start = len(tape.nodes)
            new, ys, structure = request.call(pytree.leaves(state), pytree.leaves(x))
            new = [self._owned(wide(operand(leaf))) for leaf in new]
            self._spans.append(slice(start, len(tape.nodes)))
            self._made.append(new)
            self._ys.append([ys[i] for i in floats(ys)])
            return self.structure.unflatten(self._marked(new)), structure.unflatten(self._marked(ys))

        self.first = [concrete(operand(x)) for x in request.init]
        init = [self._owned(x) if shape_of(x) or type(x) is not int else x for x in request.init]
        self.result = plain_loop(replace(request, step=step, init=init))
        self._order = -1 if request.reverse else 1
        self.states = self._stacked([[concrete(x) for x in new] for new in self._made])
        self.y_axes = [1] * len(self._ys[0])

    def _owned(self, x: Value) -> Value:
        return self._tape.input(x) if x.dtype.kind == "f" and type(x) is not Tracer else x

    def _stacked(self, steps: list[Arrays]) -> Arrays:
        return [np.stack(parts[:: self._order]) for parts in zip(*steps)]

    def read(self, cotangents: Iterator[np.ndarray]) -> None:
        count = len(floats(self.states))
        found = self._stacked([[next(cotangents) for _ in range(count + len(ys))] for ys in self._ys])
        self.g_exits, self.g_ys = found[:count], found[count:]
        self.deltas = self.pull(self.g_ys, self.g_exits, alone=True)

    def pull(self, g_ys: Arrays, g_exits: Arrays, alone: bool) -> Arrays:
        made = [[new[i] for i in floats(new)] for new in self._made]
        seeds = [
            [(y.node, g[:: self._order][k]) for y, g in zip(ys + new, g_ys + g_exits) if self._tape.owns(y)]
            for k, (ys, new) in enumerate(zip(self._ys, made))
        ]
        groups = [range(k, k + 1) for k in range(len(made))] if alone else [range(len(made))]
        deltas = []
        for group in groups:
            nodes = self._tape.nodes[self._spans[group[0]].start : self._spans[group[-1]].stop]
            wanted = list(dict.fromkeys(x.node for k in group for x in made[k]))
            kept: dict[Node, Any] = {}
            found = backward_pass(nodes, [seed for k in group for seed in seeds[k]], wanted, kept)
            kept = dict(zip(wanted, filled(wanted, found))) | kept
            deltas += [[kept[x.node] for x in made[k]] for k in group]
        return self._stacked(deltas)
