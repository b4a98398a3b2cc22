"""Replaying one step of a scan as ordinary nodes with values, so that ``blame`` can walk through it.

A compiled scan keeps none of its intermediate values. ``replay_step`` computes them again for a single step,
and for a backward pass also records that step's derivative.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from loopgrad.autodiff.record import PULLBACK, differentiated
from loopgrad.autodiff.tap import Tap, is_float
from loopgrad.graph import ops
from loopgrad.graph.core import CONSTANT, INPUT, ITEM, Graph, Node, axis_labels, constant
from loopgrad.graph.loop import Role
from loopgrad.graph.types import Array


@dataclass
class Place:
    """Where nodes run: at the top level of the function, or in one step of a scan."""

    step: int | None = None
    live: np.ndarray | None = None
    """``(B,)``: which rows run at this step, if the scan has lengths."""
    axes: dict[Node, int | None] = field(default_factory=dict)
    """The batch axis of each of the step's nodes."""

    def infer_batch_axis(self, node: Node) -> int | None:
        """The batch axis of a node that the loop does not know, such as one of a derivative."""
        if node.op is ITEM:
            parent = node.args[0]
            if parent.op is not PULLBACK:
                return None
            operand = forward_node(parent).args[node.params["index"]]
            return self.axes.get(operand)  # a cotangent has the axes of its operand
        arg_labels, out_labels = axis_labels(node)
        batch_labels = [
            labels[axis]
            for labels, arg in zip(arg_labels, node.args)
            if (axis := self.axes.get(arg)) is not None
        ]
        return next(
            (i for i, label in enumerate(out_labels) if label is not None and label in batch_labels), None
        )

    def in_live_rows(self, node: Node, mask: np.ndarray) -> np.ndarray:
        """The part of a node's ``mask`` that lies in rows which run at this step.

        ``mask`` marks the entries that are blamed for a NaN. Padding never reaches the result, so it is not
        blamed.
        """
        axis = self.axes.get(node)
        if self.live is None or axis is None:
            return mask
        return mask & self.live.reshape(-1, *[1] * (mask.ndim - axis - 1))


class Step(NamedTuple):
    """One step of a scan's forward or backward pass, as nodes that hold their values."""

    place: Place
    nodes: list[Node]
    inputs: list[Node]
    """The forward step's inputs."""
    given: list[Node]
    """What this pass starts from: the step's inputs, or in a backward pass the cotangents of its outputs."""
    results: list[Node]
    """What this pass makes: the step's outputs and then its inputs, or else the cotangents of its inputs."""
    forward_nodes: dict[Node, Node]
    """For each node of a backward pass, the forward node whose derivative it is part of."""


def forward_node(node: Node) -> Node:
    """The scan or custom function that a ``PULLBACK`` node is the derivative of; any other node as it is."""
    return node.params["forward"] if node.op is PULLBACK else node


def copy_with_values(graph: Graph, inputs: Sequence[Node], values: Mapping[Node, Array]) -> dict[Node, Node]:
    """Copy a graph onto new ``inputs``, with ``values`` in its nodes. Returns the copy of each node."""
    copies = dict(zip(graph.inputs, inputs))
    for x in graph.nodes:
        value = None if x.dtype is None else values.get(x, x.value)
        copies[x] = Node(x.op, tuple(copies[arg] for arg in x.args), x.params, x.shape, x.dtype, value)
        copies[x].name, copies[x].line = x.name, x.line
    return copies


def replay_step(tap: Tap, t: int, node: Node, outer: Place) -> Step:
    """Step ``t`` of ``node``, which is the tapped scan or its ``PULLBACK``, and which runs at ``outer``."""
    loop, graph = tap.loop, tap.loop.step
    varying_inputs = [port.node for port in loop.carries + loop.xs]
    computed = [x for x in (*varying_inputs, *graph.nodes) if x.dtype is not None and x.op is not CONSTANT]
    values = {x: value[0] for x, value in tap.inside(computed, [], slice(t, t + 1)).values.items()}
    inputs = _step_inputs(tap, t, values)
    copies = copy_with_values(graph, inputs, values)

    place = Place(t if outer.step is None else outer.step, None if tap.lengths is None else t < tap.lengths)
    for x in computed:
        # The loop does not look for the batch axis of a batch of one row, so that is taken to be the first.
        has_one_row = not loop.rows and x.shape[:1] == (1,) and (loop.masked or len(x.shape) > 1)
        place.axes[copies[x]] = 0 if has_one_row else tap.axis(x)
    nodes, outputs = [copies[x] for x in graph.nodes], [copies[y] for y in graph.outputs]
    if node is tap.scan:
        return Step(place, nodes, inputs, given=inputs, results=outputs + inputs, forward_nodes={})

    cotangents = []
    for i, (port, y) in enumerate(zip(loop.outputs, outputs)):
        if port.role is Role.TOTAL:  # its cotangent is the same in every step
            cotangents.append(node.args[i])
        else:
            cotangents.append(Node(INPUT, (node,), {}, y.shape, y.dtype, tap.leaving[i][t]))
            place.axes[cotangents[-1]] = 0 if loop.masked and port.role is Role.CARRY else place.axes.get(y)
    wanted = [x for x in inputs if x.op is not CONSTANT and is_float(x)]
    found, backward, forward_nodes = differentiated(nodes, list(zip(outputs, cotangents)), wanted)
    results = [found.get(x) or constant(ops.zeros(x.shape, x.dtype)) for x in inputs]
    return Step(place, nodes + backward, inputs, cotangents, results, forward_nodes)


def _step_inputs(tap: Tap, t: int, values: Mapping[Node, Array]) -> list[Node]:
    """Nodes for the inputs of step ``t``. A const is the scan's own operand.

    The walk takes a node without arguments for the user's data. So an input that was computed, by an earlier
    step or before the scan, gets the scan as a dummy argument.
    """
    first_step = tap.steps - 1 if tap.loop.reverse else 0
    inputs = []
    for port, operand in zip(tap.loop.inputs, tap.scan.args):
        if port.role is Role.CONST:
            inputs.append(operand)
            continue
        x, is_state = port.node, port.role is Role.CARRY
        is_data = not operand.args and (not is_state or t == first_step)
        op = CONSTANT if operand.op is CONSTANT and not is_state else INPUT
        inputs.append(Node(op, () if is_data else (tap.scan,), {}, x.shape, x.dtype, values[x]))
        inputs[-1].name = x.name
    return inputs
