"""From the nodes of a run to gates: steps are joined to the tape, and our own functions made whole again."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from loopgrad.graph import ops
from loopgrad.graph.core import CONSTANT, ITEM, Node
from loopgrad.graph.loop import Loop
from loopgrad.graph.tracer import Tracer
from loopgrad.show.circuit import gates as kinds
from loopgrad.show.circuit.gates import Cell, Gate, same
from loopgrad.show.circuit.grouping import squeezed
from loopgrad.show.circuit.history import History
from loopgrad.show.circuit.running import Run

MOST_CELLS = 4  # scans that are opened; the others are one gate each
MOST_STATES = 16
_COMPOSITES = {op.name: op for op in (kinds.SOFTMAX, kinds.LOG_SOFTMAX, kinds.LOGSUMEXP, kinds.CROSS_ENTROPY)}


class Wiring:
    """``gates`` are in an order in which they can run, with the arguments first."""

    def __init__(self, run: Run) -> None:
        self.run, self.names = run, run.names
        self.gates: list[Gate] = []
        self.of: dict[Node, Gate] = {}
        self.cells: list[Cell] = []
        self._constants: dict[Any, Gate] = {}
        self._digests: dict[int, tuple[Any, bytes]] = {}
        self._given: dict[Any, str] = {}
        self._ends = set({call: node for node, call in self.names.calls.items()}.values())
        for argument in run.arguments:
            for path, leaf, node in zip(argument.leaf_names, argument.leaves, argument.nodes):
                if node is not None:
                    self._add(node, ()).name = self.names.get(node) or path
                elif isinstance(leaf, np.ndarray) and leaf.size > 1 and leaf.dtype.kind in "fiub":
                    self._given[self._content(leaf)] = path
        self.inputs = list(self.gates)

        fitting = [node for node, (_, traced) in run.scans.items() if _can_open(traced.loop)]
        opened = {*fitting[: MOST_CELLS // 2], *fitting[-MOST_CELLS // 2 :]}
        results: dict[Node, list[Gate]] = {}
        for node in run.nodes:
            if node in opened:
                results[node] = self._open(node)
            elif node.op is ITEM and node.args[0] in results:
                gate = self.of[node] = results[node.args[0]][node.params["index"]]
                gate.name, gate.value, gate.grad = self.names.get(node), node.value, run.grads.get(node)
            else:
                self._convert(node)

        self.output = self._argument(run.output, run.output)
        if self.output.op in kinds.LEAVES + kinds.PORTS:
            self.output = self._keep(same(self.output))
        self.output.grad = np.ones(self.output.shape, self.output.dtype)[()]
        self._unname_counters()

    def _keep(self, gate: Gate) -> Gate:
        self.gates.append(gate)
        if gate.cell is not None and gate.op not in kinds.PORTS:
            gate.cell.gates.append(gate)
        return gate

    def _add(self, node: Node, args: Sequence[Gate], cell: Cell | None = None) -> Gate:
        name, line, grad = self.names.get(node), self.names.lines.get(node), self.run.grads.get(node)
        gate = Gate(
            node.op, tuple(args), node.params, node.shape, node.dtype, name, line, node.value, grad, cell
        )
        self.of[node] = gate
        return self._keep(gate)

    def _convert(self, node: Node, cell: Cell | None = None) -> None:
        if whole := self._as_composite(node):
            op, args, params = whole
        else:
            op, args, params = node.op, [self._argument(arg, node) for arg in node.args], node.params
        if op is ops.SLICE and (named := self._named_positions(node)):
            op, args, params = kinds.PICK, [*args, *named.values()], params | {"axes": tuple(named)}
        gate = self._add(node, args, cell)
        gate.op, gate.params = op, params
        if gate.name and (source := _under_squeezes(gate)).op is kinds.STACKED and not source.name:
            source.name, gate.name = gate.name, None  # a layer's outputs, less a batch axis of size 1

    def _argument(self, node: Node, user: Node) -> Gate:
        gate = self.of.get(node)
        if gate is None and (comparison := self.run.conditions.get(node)):
            gate = self.of[node] = self._add(comparison, [self._argument(x, user) for x in comparison.args])
        if gate is None:
            return self._constant(node.value, self.names.get(node))
        if gate.op is CONSTANT and gate.name is None:  # what a step closes over
            return self._constant(gate.value, self.names.operand(user, gate.value))
        return gate

    def _content(self, value: Any) -> Any:
        if value.size == 1:
            return value.item()
        if id(value) not in self._digests:
            self._digests[id(value)] = value, hashlib.sha1(np.ascontiguousarray(value).data).digest()
        return value.dtype, tuple(n for n in value.shape if n != 1), self._digests[id(value)][1]

    def _constant(self, value: Any, name: str | None) -> Gate:
        """One gate for each plain value, however many copies the graph holds."""
        content = self._content(value)
        name = name or self._given.get(content)
        key = name, content, value.dtype
        if key not in self._constants:
            self._constants[key] = self._keep(
                Gate(CONSTANT, (), {}, value.shape, value.dtype, name, value=value)
            )
        gate = self._constants[key]
        if gate.shape == value.shape:
            return gate
        return self._keep(
            Gate(ops.RESHAPE, (gate,), {"shape": value.shape}, value.shape, gate.dtype, value=value)
        )

    def _unname_counters(self) -> None:
        """A variable that held several numbers, as a loop's does, is written as those numbers."""
        numbers = defaultdict(list)
        for gate in self._constants.values():
            if gate.name and not gate.shape:
                numbers[gate.name].append(gate)
        for held in numbers.values():
            if len({gate.value.item() for gate in held}) > 1:
                for gate in held:
                    gate.name = None

    def _named_positions(self, node: Node) -> dict[int, Gate]:
        named: dict[int, Gate] = {}
        for axis, part in enumerate(node.params["index"] if node in self.names.operands else ()):
            if part is not None and len(part) == 1:
                taken = [str(gate.name) for gate in named.values()]
                if name := self.names.operand(node, part[0], taken):
                    named[axis] = self._constant(np.int64(part[0]), name)
        return named

    def _as_composite(self, node: Node) -> tuple[Any, list[Gate], dict[str, Any]] | None:
        """The last node of ``softmax`` and its kin stands for the whole call, without its guards."""
        call = self.names.calls[node] if node in self._ends else None
        if call is None or call.function not in _COMPOSITES:
            return None
        params, args = dict(call.arguments), []
        for x in [params.pop(key) for key in ("x", "logits", "labels") if key in params]:
            if type(x) is not Tracer:
                users = [user for user, other in self.names.calls.items() if other is call]
                name = next(filter(None, (self.names.operand(user, x) for user in users)), None)
                args.append(self._constant(np.array(x), name))
            elif x.node in self.of:
                args.append(self.of[x.node])
            else:
                return None
        return _COMPOSITES[call.function], args, params

    def _open(self, scan: Node) -> list[Gate]:
        """Add the gates of a scan's step, and give those of its results."""
        request, traced = self.run.scans[scan]
        loop = traced.loop
        lengths = None
        if request.lengths is not None:
            lengths = self._constant(request.lengths, self.names.get(scan.args[-1]) or "lengths")
        cut = request.truncate and request.truncate < request.steps
        cell = Cell(request.steps, request.reverse, lengths, request.cuts() if cut else None)
        line = self.names.lines.get(scan)
        consts, carries, xs = loop.split_inputs(list(zip(loop.step.inputs, scan.args)))
        for inner, outer in consts:
            self.of[inner] = self._argument(outer, scan) if outer.op is not CONSTANT else _unnamed(outer)
        for i, (inner, outer) in enumerate(carries):
            start = Gate(CONSTANT, (), {"state": i}, outer.shape, outer.dtype, value=outer.value)
            if outer.op is not CONSTANT:
                start.op, start.args = kinds.START, (self._argument(outer, scan),)
            cell.starts.append(self._keep(start))
            cell.previous.append(self._port(kinds.PREVIOUS, inner, start, cell, state=i))
        for inner, outer in xs:
            cell.currents.append(self._port(kinds.CURRENT, inner, self._argument(outer, scan), cell))
        needed = set(loop.step.nodes)
        for node in self.names.lines:  # in the order in which they were written
            if node in needed:
                self._convert(node, cell)

        states, ys, _ = loop.split_outputs([self._argument(y, scan) for y in loop.step.outputs])
        for gate in states:
            own = gate.cell is cell and gate.op not in kinds.PORTS and gate not in cell.states
            cell.states.append(gate if own else self._keep(same(gate, cell)))
        for i, gate in enumerate(cell.states):
            cell.finals.append(Gate(kinds.FINAL, (gate,), {"state": i}, gate.shape, gate.dtype, line=line))
        for gate in ys:
            if gate.cell is not cell or gate.op in kinds.PORTS:
                gate = self._keep(same(gate, cell))
            cell.stacked.append(
                Gate(kinds.STACKED, (gate,), {}, (cell.steps, *gate.shape), gate.dtype, line=line)
            )
        cell.history = History(cell)
        self.cells.append(cell)
        return [self._keep(gate) for gate in cell.finals + cell.stacked]

    def _port(self, op: Any, node: Node, source: Gate, cell: Cell, **params: int) -> Gate:
        self.of[node] = Gate(op, (source,), params, node.shape, node.dtype, self.names.get(node), cell=cell)
        return self._keep(self.of[node])


def _can_open(loop: Loop) -> bool:
    """With lengths, ended rows can be blanked only where every value has its rows first."""
    if loop.carries > MOST_STATES:
        return False
    if not loop.masked:
        return True
    if loop.rows is None:
        return all(y.shape[:1] == (1,) for y in loop.step.outputs)
    return all(axis == 0 for axis in loop.axes(list(loop.varying)))


def _under_squeezes(gate: Gate) -> Gate:
    while gate.op in (ops.RESHAPE, ops.SLICE) and squeezed(gate.shape) == squeezed(gate.args[0].shape):
        if any(part and len(part) > 1 for part in gate.params.get("index", ())):
            break
        gate = gate.args[0]
    return gate


def _unnamed(node: Node) -> Gate:
    return Gate(CONSTANT, (), {}, node.shape, node.dtype, value=node.value)
