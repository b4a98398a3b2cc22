"""A run's program rewritten for reading: steps are joined to the rest, and our own functions made whole."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from loopgrad.autodiff.tap import Tap
from loopgrad.graph import ops
from loopgrad.graph.core import CONSTANT, ITEM, Node, Op, ancestors, constant, made
from loopgrad.graph.loop import Loop, Role
from loopgrad.graph.tracer import Tracer
from loopgrad.show.circuit import gates as kinds
from loopgrad.show.circuit.gates import Cell
from loopgrad.show.formulas.lifting import squeezed
from loopgrad.show.running import Run

MOST_CELLS = 4  # scans that are opened; the others are one gate each
MOST_STATES = 16


class Wiring:
    """``gates`` are the new nodes, in running order; ``of`` gives the one for each old node."""

    def __init__(self, run: Run) -> None:
        self.run, self.names = run, run.names
        self.gates: list[Node] = []
        self.of: dict[Node, Node] = {}
        self.cells: list[Cell] = []
        self.cell: dict[Node, Cell] = {}
        """The cell of each gate of a step."""
        self._constants: dict[Any, Node] = {}
        self._digests: dict[int, tuple[Any, bytes]] = {}
        self._given: dict[Any, str] = {}
        for argument in run.arguments:
            for path, leaf, node in zip(argument.leaf_names, argument.leaves, argument.nodes):
                if node is not None:
                    self._add(node, node.op, (), {}).name = node.name or path
                elif isinstance(leaf, np.ndarray) and leaf.size > 1 and leaf.dtype.kind in "fiub":
                    self._given[self._content(leaf)] = path
        self.inputs = list(self.gates)

        fitting = [x.node for x in run.scans if x.node and x.node.value and _can_open(**x.node.params)]
        opened = {*fitting[: MOST_CELLS // 2], *fitting[-MOST_CELLS // 2 :]}
        results: dict[Node, list[Node]] = {}
        for node in run.nodes:
            if node in opened:
                results[node] = self._open(node)
            elif node.op is ITEM and node.args[0] in results:
                gate = self.of[node] = results[node.args[0]][node.params["index"]]
                gate.name, gate.value = node.name, node.value
            else:
                self._convert(node)

        self.output = self._argument(run.output, run.output)
        if self.output.op in kinds.LEAVES + kinds.PORTS:
            self.output = self._keep(_same(self.output))
        self.grads = {self.of[node]: g for node, g in run.grads.items() if node in self.of}
        """The gradient of each gate outside the cells that gets one."""
        self.grads[self.output] = np.ones(self.output.shape, self.output.dtype)[()]
        self._unname_counters()

    def _keep(self, gate: Node, cell: Cell | None = None, inner: Any = None) -> Node:
        self.gates.append(gate)
        if cell is not None:
            self.cell[gate], cell.inner[gate] = cell, inner
        return gate

    def _add(self, node: Node, op: Op, args: Sequence[Node], params: Any, cell: Cell | None = None) -> Node:
        gate = self.of[node] = Node(op, tuple(args), params, node.shape, node.dtype, node.value)
        gate.name, gate.line = node.name, node.line
        return self._keep(gate, cell, node)

    def _convert(self, node: Node, cell: Cell | None = None) -> Node:
        whole = self._as_composite(node)
        op, args, params = whole or (node.op, [self._argument(arg, node) for arg in node.args], node.params)
        if op is ops.SLICE and (named := self._named_positions(node)):
            op, args, params = kinds.PICK, [*args, *named.values()], params | {"axes": tuple(named)}
        gate = self._add(node, op, args, params, cell)
        if gate.name and (source := _under_squeezes(gate)).op is kinds.STACKED and not source.name:
            source.name, gate.name = gate.name, None  # a layer's outputs, less a batch axis of size 1
        return gate

    def _argument(self, node: Node, user: Node) -> Node:
        gate = self.of.get(node)
        if gate is None:  # a constant, or the comparison behind a where
            return self._convert(node) if node.args else self._constant(node.value, node.name)
        if gate.op is CONSTANT and gate.name is None:  # what a step closes over
            return self._constant(gate.value, self.names.operand(user, gate.value))
        return gate

    def _content(self, value: Any) -> Any:
        if value.size == 1:
            return value.item()
        if id(value) not in self._digests:
            self._digests[id(value)] = value, hashlib.sha1(np.ascontiguousarray(value).data).digest()
        return value.dtype, squeezed(value.shape), self._digests[id(value)][1]

    def _constant(self, value: Any, name: str | None) -> Node:
        """One gate for each plain value, however many copies the graph holds."""
        content = self._content(value)
        name = name or self._given.get(content)
        if (gate := self._constants.get(key := (name, content, value.dtype))) is None:
            gate = self._constants[key] = self._keep(constant(value))
            gate.name = name
        if gate.shape == value.shape:
            return gate
        return self._keep(Node(ops.RESHAPE, (gate,), {"shape": value.shape}, value.shape, gate.dtype, value))

    def _unname_counters(self) -> None:
        """A variable that held several numbers, as a loop's does, is written as those numbers."""
        numbers = defaultdict(list)
        for gate in self._constants.values():
            if gate.name and not gate.shape:
                numbers[gate.name].append(gate)
        for held in numbers.values():
            for gate in held if len({gate.value.item() for gate in held}) > 1 else ():
                gate.name = None

    def _named_positions(self, node: Node) -> dict[int, Node]:
        named: dict[int, Node] = {}
        for axis, part in enumerate(node.params["index"] if node in self.names.operands else ()):
            if part is not None and len(part) == 1:
                taken = [str(gate.name) for gate in named.values()]
                if name := self.names.operand(node, part[0], taken):
                    named[axis] = self._constant(np.int64(part[0]), name)
        return named

    def _as_composite(self, node: Node) -> tuple[Op, list[Node], dict[str, Any]] | None:
        """The last node of ``softmax`` and its kin stands for the whole call, without its guards."""
        call = node.line and node.line.call
        if not call or call.nodes[-1] is not node or call.function not in kinds.COMPOSITES:
            return None
        params, args = dict(call.arguments), []
        for x in [params.pop(key) for key in ("x", "key", "logits", "labels") if key in params]:
            if type(x) is not Tracer:
                name = next(filter(None, (self.names.operand(user, x) for user in call.nodes)), None)
                args.append(self._constant(np.array(x), name))
            elif x.node in self.of:
                args.append(self.of[x.node])
            else:
                return None
        return (
            None if Tracer in map(type, params.values()) else (kinds.COMPOSITES[call.function], args, params)
        )

    def _open(self, scan: Node) -> list[Node]:
        """Add the gates of a scan's step, and give those of its results."""
        tap = Tap(scan, self.run.grads.get(scan, ()))
        loop = tap.loop
        cell = Cell(
            tap, self._constant(tap.lengths, scan.args[-1].name or "lengths") if loop.masked else None
        )
        self.cells.append(cell)
        consts, carries, xs = loop.split_inputs(list(zip(loop.step.inputs, scan.args)))
        for inner, outer in consts:
            self.of[inner] = constant(outer.value) if outer.op is CONSTANT else self._argument(outer, scan)
        for i, (inner, outer) in enumerate(carries):
            start = Node(CONSTANT, (), {"state": i}, outer.shape, outer.dtype, outer.value)
            if outer.op is not CONSTANT:
                start.op, start.args = kinds.START, (self._argument(outer, scan),)
            cell.starts.append(self._keep(start))
            cell.previous.append(self._add(inner, kinds.PREVIOUS, [start], {"state": i}, cell))
        for inner, outer in xs:
            cell.currents.append(self._add(inner, kinds.CURRENT, [self._argument(outer, scan)], {}, cell))
        written = sorted((x for x in loop.step.nodes if x.line), key=lambda x: x.line.order)
        for node in ancestors(written + loop.step.outputs, loop.step.inputs):
            if node.op is not CONSTANT:
                self._convert(node, cell)

        for i, (port, leaving) in enumerate(zip(loop.outputs, tap.outputs)):
            gate, is_state = self._argument(leaving.args[0], scan), port.role is Role.CARRY
            if (
                self.cell.get(gate) is not cell
                or gate.op in kinds.PORTS
                or (is_state and gate in cell.states)
            ):
                gate = self._keep(_same(gate), cell, leaving)
            if is_state:
                cell.states.append(gate)
                cell.finals.append(Node(kinds.FINAL, (gate,), {"state": i}, gate.shape, gate.dtype))
            else:
                cell.stacked.append(Node(kinds.STACKED, (gate,), {}, (cell.steps, *gate.shape), gate.dtype))
        return [self._keep(gate) for gate in cell.finals + cell.stacked]


def _same(gate: Node) -> Node:
    """A second gate with the value of ``gate``, for a second role."""
    same = made(ops.CAST, gate, dtype=gate.dtype)
    same.value = gate.value
    return same


def _can_open(loop: Loop, steps: int, **options: Any) -> bool:
    """With lengths, formulas hold as they are written only where every value has its rows first."""
    is_derived = any(port.role in (Role.SAVED, Role.TOTAL) for port in loop.outputs)
    if not steps or len(loop.carries) > MOST_STATES or is_derived:
        return False
    if not loop.masked:
        return True
    if loop.rows is None:
        return all(y.shape[:1] == (1,) for y in loop.step.outputs)
    return all(axis == 0 for axis in loop.axes(list(loop.varying)))


def _under_squeezes(gate: Node) -> Node:
    while gate.op in (ops.RESHAPE, ops.SLICE) and squeezed(gate.shape) == squeezed(gate.args[0].shape):
        if any(part and len(part) > 1 for part in gate.params.get("index", ())):
            break
        gate = gate.args[0]
    return gate
