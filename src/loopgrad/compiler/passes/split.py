"""Cutting a loop into programs for one row each, in which neither T nor B appears.

Work on closed-over values alone runs once, outside. What changes with time but not with the row runs as a
one-row loop before the rows, and what follows from a sum over rows as another one after them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from loopgrad.graph import ops
from loopgrad.graph.core import CONSTANT, Graph, Node, Shape, ancestors, made, placeholder
from loopgrad.graph.loop import Loop
from loopgrad.graph.loop import Role as PortRole
from loopgrad.graph.numerics import labels
from loopgrad.graph.rows import Rows

NARROWEST = 32  # columns of a weight's gradient, below which it is better summed as its transpose


class Role(Enum):
    """What an operand of a kernel varies with. A result is summed over whatever its role lacks."""

    SHARED = ""
    ROW = "row"
    STEP = "step"
    BOTH = "step and row"
    STATE = "state"

    @property
    def by_step(self) -> bool:
        return self in (Role.STEP, Role.BOTH)

    @property
    def by_row(self) -> bool:
        return self in (Role.ROW, Role.BOTH, Role.STATE)


@dataclass(frozen=True)
class Program:
    """One step of one row. The i-th output with the role STATE replaces the i-th such input."""

    graph: Graph
    inputs: tuple[Role, ...]
    outputs: tuple[Role, ...]
    reverse: bool
    masked: bool
    one_row: bool
    blanked: tuple[int, ...]
    """The outputs that must be 0 past a row's length. Only a backward loop reads the other stacked ones."""

    @property
    def sorts_rows(self) -> bool:
        return self.masked and not self.one_row


@dataclass(frozen=True)
class Port:
    """An operand or result of a program, as a value of the whole loop."""

    node: Node
    role: Role
    axis: int | None = None  # the batch axis of the node
    result: int | None = None  # which of the loop's results it is


@dataclass
class Part:
    program: Program
    inputs: list[Port]
    outputs: list[Port]


@dataclass
class Split:
    prelude: Graph
    """From the consts to the closed-over values that the parts read."""
    parts: list[Part]
    finish: dict[int, Graph] = field(default_factory=dict)
    """For some totals, a rearrangement that is done once on the sum."""


BEFORE, ROWS, AFTER = range(3)


def split(loop: Loop) -> Split:
    step, rows = loop.flat, loop.rows or Rows(1)
    consts, carries, xs = loop.split_inputs(step.inputs)
    given = set(xs)

    def group(node: Node) -> int:
        return ROWS if node in rows.axis or node in rows.sums else AFTER if node in rows.after else BEFORE

    result = Split(Graph(consts, []), [])
    wanted: list[list[Port]] = [[], [], []]
    for i, (output, node) in enumerate(zip(loop.outputs, step.outputs)):
        if output.role is PortRole.CARRY:
            wanted[group(carries[i])].append(Port(node, Role.STATE, rows.axis.get(node), i))
        elif output.role.is_stacked:
            role = Role.STEP if node in rows.sums else Role.BOTH
            wanted[group(node)].append(Port(node, role, rows.axis.get(node), i))
        elif node in rows.axis:
            wanted[ROWS].append(Port(node, Role.ROW, rows.axis[node], i))
        else:
            core = node
            while core.op in (ops.RESHAPE, ops.TRANSPOSE, ops.CAST) and _may_follow_sum(core, loop):
                core = core.args[0]
            if core is not node:
                result.finish[i] = Graph([core], [node])
            wanted[group(core)].append(Port(core, Role.SHARED, None, i))

    for which in (AFTER, ROWS, BEFORE):
        if not wanted[which]:
            continue
        states = [carries[port.result] for port in wanted[which] if port.role is Role.STATE]  # type: ignore[index]
        own = {node for node in loop.varying if group(node) == which} - given
        part = _Projection(loop, rows if which == ROWS else None, own, states).part(wanted[which])
        result.parts.insert(0, part)
        for port in part.inputs:
            if port.node not in loop.varying:
                result.prelude.outputs.append(port.node)
            elif port.role is not Role.STATE and port.node not in given:
                wanted[group(port.node)].append(
                    Port(port.node, Role.STEP if port.node in rows.sums else Role.BOTH)
                )
    return result


def _may_follow_sum(node: Node, loop: Loop) -> bool:
    (arg,) = node.args
    if node.op is ops.TRANSPOSE and arg.op is ops.EINSUM and node.shape[-1] >= NARROWEST:
        return False
    return arg in loop.varying and arg.dtype.kind == node.dtype.kind == "f"


def dropped(items: Any, axes: Sequence[int | None]) -> tuple[Any, ...]:
    return tuple(item for i, item in enumerate(items) if i not in axes)


def without_axes(node: Node, args: list[Node], own: Shape, of_args: Sequence[Shape]) -> Node:
    """``node`` at one index of some axes: its ``own``, and those of its arguments, which ``args`` lack.

    Where the node sums over such an axis, this is one term of the sum.
    """
    op, params = node.op, dict(node.params)
    if not own and not any(of_args):
        return made(op, *args, **params)

    def renumbered(axis: int, gone: Shape) -> int:
        return axis - sum(i < axis for i in gone)

    if "shape" in params:
        params["shape"] = dropped(params["shape"], own)
    if op.elementwise or op is ops.BROADCAST:
        for i, old in enumerate(node.args):  # an argument may have an axis of size 1 where the rows are
            shape = dropped(old.shape, [axis - len(node.shape) + len(old.shape) for axis in own])
            args[i] = args[i] if shape == args[i].shape else made(ops.RESHAPE, args[i], shape=shape)
    elif op is ops.EINSUM:
        gone = {names[i] for names, axes in zip(labels(params["spec"]), of_args) for i in axes}
        params["spec"] = "".join(c for c in params["spec"] if c not in gone)
    elif op is ops.SUM:  # which keeps the summed axes
        shape = dropped([1 if i in of_args[0] else n for i, n in enumerate(node.args[0].shape)], own)
        args = [made(ops.RESHAPE, args[0], shape=shape)]
        params["axes"] = tuple(renumbered(i, own) for i in params["axes"])
    elif "batch" in params:
        params["batch"] = renumbered(params["batch"], of_args[1])
    elif "axes" in params:
        params["axes"] = tuple(renumbered(i, of_args[0]) for i in params["axes"] if i not in of_args[0])
    elif "axis" in params:
        params["axis"] = renumbered(params["axis"], own)
    elif op is ops.SLICE:
        params["index"] = dropped(params["index"], own)
    elif op is ops.PLACE:
        params["indices"] = tuple(dropped(index, own) for index in params["indices"])
    return made(op, *args, **params)


class _Projection:
    """Rebuilds the nodes that are ``own`` without their batch axis."""

    def __init__(self, loop: Loop, rows: Rows | None, own: set[Node], states: list[Node]) -> None:
        self.loop, self.own, self.one_row = loop, own, rows is None
        self.rows = rows or Rows(1)
        self.ports: dict[Port, Node] = {}
        self.new = {node: self._input(Port(node, Role.STATE, self.rows.axis.get(node))) for node in states}

    def _input(self, port: Port) -> Node:
        if port not in self.ports:
            self.ports[port] = placeholder(dropped(port.node.shape, [port.axis]), port.node.dtype)
        return self.ports[port]

    def _value(self, node: Node, axis: int | None) -> Node:
        if node in self.own:
            return self.new[node]
        if node.op is CONSTANT and not node.shape:
            return node
        if node not in self.loop.varying:
            return self._input(Port(node, Role.SHARED if axis is None else Role.ROW, axis))
        return self._input(Port(node, Role.STEP if axis is None else Role.BOTH, axis))

    def part(self, outputs: list[Port]) -> Part:
        foreign = [node for node in (*self.loop.flat.inputs, *self.loop.flat.nodes) if node not in self.own]
        for node in ancestors([port.node for port in outputs], [*foreign, *self.new]):
            self.new[node] = self._without_batch(node)
        results = [self._value(port.node, port.axis) for port in outputs]
        takes, gives = (tuple(port.role for port in ports) for ports in (self.ports, outputs))
        graph = Graph(list(self.ports.values()), results)
        loop = self.loop
        saved = [i for i, output in enumerate(loop.outputs) if output.role is PortRole.SAVED]
        stacked = [i for i, port in enumerate(outputs) if port.role is Role.BOTH and loop.masked]
        blanked = tuple(i for i in stacked if outputs[i].result not in saved)
        program = Program(graph, takes, gives, loop.reverse, loop.masked, self.one_row, blanked)
        return Part(program, list(self.ports), outputs)

    def _without_batch(self, node: Node) -> Node:
        axes = [self.rows.axis.get(arg, self.rows.used_as.get((node, i))) for i, arg in enumerate(node.args)]
        own, *of_args = (() if axis is None else (axis,) for axis in (self.rows.axis.get(node), *axes))
        return without_axes(node, list(map(self._value, node.args, axes)), own, of_args)
