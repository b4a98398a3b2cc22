"""Cutting a loop into programs for one row each, in which neither T nor B appears.

Work on closed-over values alone runs once, in NumPy. What changes with time but not with the row runs as a
one-row loop before the rows, and what follows from a sum over rows as another one after them.
"""

from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from loopgrad.graph import ops
from loopgrad.graph.core import CONSTANT, Graph, Node, ancestors, made, placeholder
from loopgrad.graph.loop import Loop
from loopgrad.graph.numerics import labels
from loopgrad.graph.rows import Rows


class Role(Enum):
    """What an operand of a kernel varies with. A result is summed over whatever its role lacks."""

    SHARED = ""
    ROW = "row"
    STEP = "step"
    BOTH = "step and row"
    STATE = "state"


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
    for i, node in enumerate(step.outputs):
        if i < loop.carries:
            wanted[group(carries[i])].append(Port(node, Role.STATE, rows.axis.get(node), i))
        elif i < loop.carries + loop.ys:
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
    return arg in loop.varying and arg.dtype.kind == node.dtype.kind == "f"


def _dropped(items: Any, axis: int | None) -> Any:
    return items if axis is None else items[:axis] + items[axis + 1 :]


class _Projection:
    """Rebuilds the nodes that are ``own`` without their batch axis."""

    def __init__(self, loop: Loop, rows: Rows | None, own: set[Node], states: list[Node]) -> None:
        self.loop, self.own, self.one_row = loop, own, rows is None
        self.rows = rows or Rows(1)
        self.ports: dict[Port, Node] = {}
        self.new = {node: self._input(Port(node, Role.STATE, self.rows.axis.get(node))) for node in states}

    def _input(self, port: Port) -> Node:
        if port not in self.ports:
            self.ports[port] = placeholder(_dropped(port.node.shape, port.axis), port.node.dtype)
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
        loop, stop = self.loop, self.loop.carries + self.loop.ys
        stacked = [i for i, port in enumerate(outputs) if port.role is Role.BOTH and loop.masked]
        blanked = tuple(i for i in stacked if outputs[i].result not in range(stop - loop.saved, stop))
        program = Program(
            graph, takes, gives, loop.reverse, loop.masked and not self.one_row, self.one_row, blanked
        )
        return Part(program, list(self.ports), outputs)

    def _without_batch(self, node: Node) -> Node:
        op, params, axis = node.op, dict(node.params), self.rows.axis.get(node)
        axes = [self.rows.axis.get(arg, self.rows.used_as.get((node, i))) for i, arg in enumerate(node.args)]
        args = list(map(self._value, node.args, axes))
        inner = next((found for found in axes if found is not None), None)  # the batch axis of an argument
        if axis is None and inner is None:
            return made(op, *args, **params)
        if "shape" in params:
            params["shape"] = _dropped(params["shape"], axis)
        if op.elementwise or op is ops.BROADCAST:
            for i, arg in enumerate(args):  # an argument may have an axis of size 1 where the rows are
                place = axis - len(node.shape) + len(arg.shape)  # type: ignore[operator]
                if axes[i] is None and place >= 0:
                    args[i] = made(ops.RESHAPE, arg, shape=_dropped(arg.shape, place))
        elif op is ops.EINSUM:
            label = next(names[i] for names, i in zip(labels(params["spec"]), axes) if i is not None)
            params["spec"] = params["spec"].replace(label, "")
        elif op in (ops.GATHER, ops.SCATTER):
            params["batch"] -= axes[1] is not None and axes[1] < params["batch"]
        elif op is ops.SUM and axis is None:  # one row's term of the sum, which keeps that axis
            shape = tuple(1 if i == inner else n for i, n in enumerate(node.args[0].shape))
            args = [made(ops.RESHAPE, args[0], shape=shape)]
        elif "axes" in params:
            params["axes"] = tuple(i - (i > inner) for i in params["axes"] if i != inner)
        elif "axis" in params:
            params["axis"] -= params["axis"] > axis
        elif op is ops.SLICE:
            params["index"] = _dropped(params["index"], axis)
        elif op is ops.PLACE:
            params["indices"] = tuple(_dropped(index, axis) for index in params["indices"])
        return made(op, *args, **params)
