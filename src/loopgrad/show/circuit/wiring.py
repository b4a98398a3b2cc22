"""Rewriting a recorded ``Run`` into the gates of a circuit. ``Work`` does this first.

The engine's graph is changed in three ways, to match what the user wrote:

- A scan is *opened*: its one node gives way to the gates of its step, joined to the rest by ports.
  ``ys = scan(step, h0, xs)`` becomes ``h = step(PREVIOUS(START(h0)), CURRENT(xs))`` and ``ys = STACKED(h)``.
- The many nodes of a call such as ``softmax(x)`` or ``np.diag(v)`` become one gate.
- Equal constants become one gate, under the user's name for them.

A *gate* is a graph node with its value, and a *cell* is an opened scan.
"""

import hashlib
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from loopgrad.autodiff.tap import Tap
from loopgrad.graph import ops
from loopgrad.graph.core import CONSTANT, ITEM, Node, Op, ancestors, constant, make_node
from loopgrad.graph.loop import Loop, Role
from loopgrad.graph.tracer import Tracer
from loopgrad.graph.types import Array
from loopgrad.show.circuit import gates as kinds
from loopgrad.show.circuit.gates import Cell
from loopgrad.show.formulas.idioms import recognised
from loopgrad.show.formulas.lifting import squeezed
from loopgrad.show.running import Run

MOST_CELLS = 4  # scans that are opened; the others are one gate each
MOST_STATES = 16  # leaves in the carry of a scan that is opened
_ARRAY_PARAMETERS = ("x", "key", "logits", "labels")  # of the composite functions


class _Operation(NamedTuple):
    """What a new gate computes."""

    op: Op
    args: Sequence[Node]
    params: Mapping[str, object]


class Wiring:
    """The gates of one run."""

    def __init__(self, run: Run) -> None:
        self.run, self.names = run, run.names
        self.gates: list[Node] = []
        """All gates, in running order."""
        self.of: dict[Node, Node] = {}
        """The gate for each node of the run, and of each opened step."""
        self.cells: list[Cell] = []
        self.cell: dict[Node, Cell] = {}
        """The cell of each gate that lies in a step."""
        self._constants: dict[Hashable, Node] = {}
        self._digests: dict[int, tuple[Array, bytes]] = {}  # by id; holding the array keeps that id its own
        self._argument_paths: dict[
            Hashable, str
        ] = {}  # of the arrays that are not differentiated, by content
        self._add_arguments()
        self.inputs = list(self.gates)
        self._add_operations()

        self.output = self._gate_for(run.output, user=run.output)
        if self.output.op in kinds.LEAVES + kinds.PORTS:  # the output must be a computed variable
            self.output = self._append(_alias(self.output))
        self.grads = {self.of[node]: g for node, g in run.grads.items() if node in self.of}
        """The gradient of each gate outside the cells that gets one."""
        self.grads[self.output] = np.ones(self.output.shape, self.output.dtype)[()]
        self._unname_loop_counters()
        self.by_step = {name: self.of[node] for name, node in run.by_step.items() if node in self.of}
        """The gate in a cell for each variable of a Python loop that is shown as that cell."""
        for node, g in run.replaced.items():  # they are no part of the circuit, but can be asked for by name
            self.of[node] = node
            if g is not None:
                self.grads[node] = g

    def _add_arguments(self) -> None:
        """Add a gate for each differentiated leaf, and note the paths of other arrays, to name them later."""
        for argument in self.run.arguments:
            for path, leaf, node in zip(argument.leaf_names, argument.leaves, argument.nodes):
                if node is not None:
                    gate = self._add(node, _Operation(node.op, (), {}))
                    gate.name = node.name or path
                elif isinstance(leaf, np.ndarray) and leaf.size > 1 and leaf.dtype.kind in "fiub":
                    self._argument_paths[self._content_key(leaf)] = path

    def _add_operations(self) -> None:
        """Add the gates for the run's nodes, opening the first and the last few scans that allow it."""
        openable = [x.node for x in self.run.scans if x.node and x.node.value and _can_open(**x.node.params)]
        opened = {*openable[: MOST_CELLS // 2], *openable[-MOST_CELLS // 2 :]}
        results: dict[Node, list[Node]] = {}
        for node in self.run.nodes:
            if node in opened:
                results[node] = self._open(node)
            elif node.op is ITEM and node.args[0] in results:
                port = self.of[node] = results[node.args[0]][node.params["index"]]
                port.name, port.value = node.name, node.value
            else:
                self._convert(node)

    def _append(self, gate: Node) -> Node:
        self.gates.append(gate)
        return gate

    def _put_in_cell(self, gate: Node, cell: Cell, inner: Node) -> None:
        """Record that ``gate`` lies in ``cell``, and stands for the node ``inner`` of its step."""
        self.cell[gate], cell.inner[gate] = cell, inner

    def _add(self, node: Node, operation: _Operation, cell: Cell | None = None) -> Node:
        """Add a gate that stands for ``node``, with its value, name and line, but computes ``operation``."""
        op, args, params = operation
        gate = self.of[node] = Node(op, tuple(args), dict(params), node.shape, node.dtype, node.value)
        gate.name, gate.line = node.name, node.line
        if cell is not None:
            self._put_in_cell(gate, cell, node)
        return self._append(gate)

    def _convert(self, node: Node, cell: Cell | None = None) -> Node:
        """Add the gate for an operation that is not an opened scan."""
        operation = self._as_composite(node)
        if operation is None:
            args = [self._gate_for(arg, user=node) for arg in node.args]
            operation = _Operation(*recognised(node, node.op, args, node.params))
            if operation.op is ops.SLICE and (named := self._named_positions(node)):
                operation = _Operation(
                    kinds.PICK, [*args, *named.values()], node.params | {"axes": tuple(named)}
                )
        gate = self._add(node, operation, cell)
        # A layer's outputs may be named only once a batch axis of size 1 is dropped. The name is the port's.
        if gate.name and (source := _before_squeezes(gate)).op is kinds.STACKED and not source.name:
            source.name, gate.name = gate.name, None
        return gate

    def _gate_for(self, node: Node, user: Node) -> Node:
        """The gate for an argument of ``user``. It is added now if the run did not list that node."""
        gate = self.of.get(node)
        if gate is None:  # the comparison behind a where, or a constant
            return self._convert(node) if node.args else self._constant(node.value, node.name)
        if gate.op is CONSTANT and gate.name is None:  # a plain value that a step closes over
            return self._constant(gate.value, self.names.operand(user, gate.value))
        return gate

    def _content_key(self, value: Array) -> Hashable:
        """A key that is equal for arrays with the same entries, whatever axes of size 1 they have.

        The graph holds copies of the user's plain arrays, so only their content shows which are the same
        constant, and which argument each came from.
        """
        if value.size == 1:
            return value.item()
        if id(value) not in self._digests:
            self._digests[id(value)] = value, hashlib.sha1(np.ascontiguousarray(value).data).digest()
        _, digest = self._digests[id(value)]
        return value.dtype, squeezed(value.shape), digest

    def _constant(self, value: Array, name: str | None) -> Node:
        """The one gate for a plain value of this name, however many copies of it the graph holds."""
        content = self._content_key(value)
        name = name or self._argument_paths.get(content)
        key = name, content, value.dtype
        if key not in self._constants:
            self._constants[key] = self._append(constant(value))
            self._constants[key].name = name
        gate = self._constants[key]
        if gate.shape == value.shape:
            return gate
        return self._append(
            Node(ops.RESHAPE, (gate,), {"shape": value.shape}, value.shape, gate.dtype, value)
        )

    def _unname_loop_counters(self) -> None:
        """Drop the name of a variable that held several plain numbers, so that formulas show the numbers."""
        by_name = defaultdict(list)
        for gate in self._constants.values():
            if gate.name and not gate.shape:
                by_name[gate.name].append(gate)
        for gates in by_name.values():
            if len({gate.value.item() for gate in gates}) > 1:
                for gate in gates:
                    gate.name = None

    def _named_positions(self, node: Node) -> dict[int, Node]:
        """The named constants that a slice uses as positions, like the y of ``q[y]``, by axis.

        They let the formula say ``q[y]``, where the graph holds only the number that y was.
        """
        named: dict[int, Node] = {}
        if node not in self.names.operands:
            return named
        for axis, positions in enumerate(node.params["index"]):
            if positions is not None and len(positions) == 1:
                used = [str(gate.name) for gate in named.values()]
                if name := self.names.operand(node, positions[0], besides=used):
                    named[axis] = self._constant(np.array(positions[0], np.int64)[()], name)
        return named

    def _as_composite(self, node: Node) -> _Operation | None:
        """If ``node`` is the last of a call such as ``softmax(x)``, the one operation for that whole call.

        The call's other nodes, such as those that subtract the maximum, are then unused, and are not shown.
        """
        call = node.line and node.line.call
        if not call or call.nodes[-1] is not node or call.function not in kinds.COMPOSITES:
            return None
        params, args = dict(call.arguments), []
        for x in [params.pop(key) for key in _ARRAY_PARAMETERS if key in params]:
            if type(x) is not Tracer:
                name = next(filter(None, (self.names.operand(user, x) for user in call.nodes)), None)
                args.append(self._constant(np.array(x), name))
            elif x.node in self.of:
                args.append(self.of[x.node])
            else:
                return None
        if Tracer in map(type, params.values()):
            return None
        return _Operation(kinds.COMPOSITES[call.function], args, params)

    def _open(self, scan: Node) -> list[Node]:
        """Add a cell for a scan, with the gates of its step, and return the ports of the scan's results."""
        tap = Tap(scan, self.run.grads.get(scan, ()))
        step, lengths = tap.loop.step, tap.loop.lengths(scan.args)
        cell = Cell(tap, self._constant(lengths.value, lengths.name or "lengths") if lengths else None)
        self.cells.append(cell)
        self._add_input_ports(cell, scan)
        in_written_order = sorted((x for x in step.nodes if x.line), key=lambda x: x.line.order)
        for node in ancestors(in_written_order + step.outputs, step.inputs):
            if node.op is not CONSTANT:
                self._convert(node, cell)
        self._add_output_ports(cell, scan)
        return [self._append(port) for port in cell.finals + cell.stacked]

    def _add_input_ports(self, cell: Cell, scan: Node) -> None:
        """Connect the step's inputs to the scan's operands: consts directly, and the rest through ports."""
        loop = cell.tap.loop
        consts, carries, xs = loop.split_inputs(list(zip(loop.step.inputs, scan.args)))
        for inner, outer in consts:
            self.of[inner] = constant(outer.value) if outer.op is CONSTANT else self._gate_for(outer, scan)
        for i, (inner, outer) in enumerate(carries):
            start = Node(CONSTANT, (), {"state": i}, outer.shape, outer.dtype, outer.value)
            if outer.op is not CONSTANT:
                start.op, start.args = kinds.START, (self._gate_for(outer, scan),)
            cell.starts.append(self._append(start))
            cell.previous.append(self._add(inner, _Operation(kinds.PREVIOUS, [start], {"state": i}), cell))
        for inner, outer in xs:
            sequence = self._gate_for(outer, scan)
            cell.currents.append(self._add(inner, _Operation(kinds.CURRENT, [sequence], {}), cell))

    def _add_output_ports(self, cell: Cell, scan: Node) -> None:
        """Fill in the cell's ``states``, and create its ``finals`` and ``stacked`` ports."""
        for i, (port, leaving) in enumerate(zip(cell.tap.loop.outputs, cell.tap.outputs)):
            gate, is_state = self._gate_for(leaving.args[0], scan), port.role is Role.CARRY
            # Each output needs a computed gate in this cell, and no two states may share one.
            is_computed_here = self.cell.get(gate) is cell and gate.op not in kinds.PORTS
            if not is_computed_here or (is_state and gate in cell.states):
                gate = self._append(_alias(gate))
                self._put_in_cell(gate, cell, leaving)
            if is_state:
                cell.states.append(gate)
                cell.finals.append(Node(kinds.FINAL, (gate,), {"state": i}, gate.shape, gate.dtype))
            else:
                cell.stacked.append(Node(kinds.STACKED, (gate,), {}, (cell.steps, *gate.shape), gate.dtype))


def _alias(gate: Node) -> Node:
    """A new gate that only copies ``gate``, so that one value can play two roles."""
    alias = make_node(ops.CAST, gate, dtype=gate.dtype)
    alias.value = gate.value
    return alias


def _can_open(loop: Loop, steps: int, **options: object) -> bool:
    """Whether a scan with these parameters can be shown as a cell.

    With lengths, the step's formulas hold as they are written only if every value has its batch axis first.
    """
    is_derived = any(port.role in (Role.SAVED, Role.TOTAL) for port in loop.outputs)
    if not steps or len(loop.carries) > MOST_STATES or is_derived:
        return False
    if not loop.masked:
        return True
    if loop.rows is None:
        return all(y.shape[:1] == (1,) for y in loop.step.outputs)
    return all(axis == 0 for axis in loop.axes(list(loop.varying)))


def _before_squeezes(gate: Node) -> Node:
    """The gate behind any reshapes and slices that only add or drop axes of size 1.

    If that is a scan's stacked output, ``_convert`` moves the user's name for the squeezed array onto it.
    """
    while gate.op in (ops.RESHAPE, ops.SLICE) and squeezed(gate.shape) == squeezed(gate.args[0].shape):
        if any(part and len(part) > 1 for part in gate.params.get("index", ())):
            break
        gate = gate.args[0]
    return gate
