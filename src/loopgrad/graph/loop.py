"""``Loop``, a step that is run through time, and the NumPy evaluator that defines what running it means.

``scan`` traces a user's step into a loop. ``autodiff`` derives other loops from it, such as the backward
loop, and the compiler, the exports and ``show`` read them all.

Terms:

- The **step** is the graph of one iteration.
- A **port** is one input or output of the step: its node, its role, its batch axis and its name.
- The **operands** and **results** are the arrays that a whole run takes and gives, one for each port. Those
  of an x or a y have a time axis in front. A loop that is **masked** takes ``lengths`` as a last operand.
- A loop that **stops** may end before its last step: see ``Loop.stops``.
- A **row** is one entry along the batch axis: one sequence.

A node of a graph holds its operands in a flat list, and only this module knows their order. Other code
takes such a list apart by role (``split_inputs``) or by name (``named_operands``). A loop that is derived
from another keeps the names of the ports that they share, so running it in the other's place reads:

    named = loop.named_operands(operands) | {COUNTER: np.int64(0)}
    results = evaluate(counted, counted.operands(named), steps)
    return loop.results(counted.named_results(results))
"""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import Enum
from types import EllipsisType
from typing import Any, Generic, NamedTuple, Self, TypeAlias, TypeVar

import numpy as np

from loopgrad.graph import core, ops
from loopgrad.graph.core import INPUT, ITEM, Graph, Node, Shape, Value, ancestors, cached_property, describe
from loopgrad.graph.rewrite import decomposing, rewrite
from loopgrad.graph.rows import Axes, Rows, RowsInteract
from loopgrad.graph.trace import Trace

Item = TypeVar("Item")
Name: TypeAlias = Hashable
"""What identifies a port among a loop's inputs, or among its outputs. ``object()`` makes a fresh one."""

LENGTHS: Name = "lengths"
"""The name of a masked loop's last operand, integers shaped (B,). It has no port: the step never sees it."""

MOST_STEPS_PER_PASS = 8
_STEPS_PER_PASS = ((256, MOST_STEPS_PER_PASS), (100_000, 4), (math.inf, 2))  # by the entries of one step


class Role(Enum):
    """What a loop does with one input or output of its step."""

    CONST = "const"
    """An input that is the same in every step, such as a weight."""
    CARRY = "carry"
    """A state: an input, and an output of the same name that replaces it for the next step."""
    X = "x"
    """An input that is read from a (T, ...) operand, one entry for each step."""
    Y = "y"
    """An output that is stacked into a (T, ...) result. It is 0 past a row's length."""
    SAVED = "saved"
    """A y that only a backward loop reads (a residual). Past a row's length it may hold anything."""
    TOTAL = "total"
    """An output that is summed over the steps, such as a weight's gradient."""

    @property
    def is_stacked(self) -> bool:
        """Whether the operand or result has a time axis in front of the port's shape."""
        return self in (Role.X, Role.Y, Role.SAVED)


_INPUT_ROLES = (Role.CONST, Role.CARRY, Role.X)
_OUTPUT_ROLES = (Role.CARRY, Role.Y, Role.SAVED, Role.TOTAL)


@dataclass(frozen=True, eq=False)
class Port:
    """One input or output of a loop's step.

    Attributes:
        node: The step's node, with the shape of one step. That of an input is a placeholder.
        role: What the loop does with it.
        axis: Its batch axis, where whoever made the loop knew it. This only seeds the search for the rows:
            ``Loop.axis`` gives the answer for any port.
        name: What identifies it. The input and the output of a carry share their name.
    """

    node: Node
    role: Role
    axis: int | None = None
    name: Name = field(default_factory=object)


class Inputs(NamedTuple, Generic[Item]):
    """One item for each input of a loop, by role."""

    consts: list[Item]
    carries: list[Item]
    xs: list[Item]


class Outputs(NamedTuple, Generic[Item]):
    """One item for each output of a loop, by role. The saved outputs count among the ys."""

    carries: list[Item]
    ys: list[Item]
    totals: list[Item]


class InvalidLoop(ValueError):
    """The ports do not make a loop. This is a fault in the code that built them, not in a user's step."""


@dataclass(eq=False)
class Loop:
    """A step from (consts, carries, xs) to (carries, ys, totals), to be run for any number of steps.

    The ports may be given in any order: they are checked, and sorted by role. Make a loop from the nodes of
    a graph with ``Loop.of``, by tracing with ``LoopBuilder``, or from another with ``dataclasses.replace``.
    Loops are equal only to themselves.

    Attributes:
        inputs: The ports of the step's inputs, in the order of the operands.
        outputs: The ports of its outputs, in the order of the results.
        reverse: Whether time runs from the last step to the first.
        masked: Whether each row stops at its own length. The rows must then be independent.
        axes_given: Whether the ports' ``axis`` say where the rows are. If not, leading axes are tried.
        interpreted: Whether NumPy is to run this loop and those derived from it, with no compilation.
        stops: The name of a boolean carry, or None. Whoever gives it promises that once all its entries are
            false, a step changes no carry and gives ys of 0. The loop then ends there, and nothing in its
            step is computed if they are false from the start. It has no xs, totals or lengths.
        step: The graph from the inputs' nodes to the outputs'.
        consts: The inputs of that role, and likewise ``carries`` and ``xs``.
        new_carries: The outputs that replace the carries, and likewise ``ys`` and ``totals``.
        memo: What has been derived or compiled from this loop, which so lives as long as the loop does.

    Raises:
        InvalidLoop: If a port has a role that its side cannot have, a name is used twice, a carry lacks its
            other half or changes its type, or the outputs need an input that has no port.
    """

    inputs: Sequence[Port]
    outputs: Sequence[Port]
    reverse: bool = False
    masked: bool = False
    axes_given: bool = False
    interpreted: bool = False
    stops: Name | None = None

    def __post_init__(self) -> None:
        _check_ports(self.inputs, self.outputs)
        self.consts = _with_role(self.inputs, Role.CONST)
        self.carries = _with_role(self.inputs, Role.CARRY)
        self.xs = _with_role(self.inputs, Role.X)
        output_named = {port.name: port for port in self.outputs}
        self.new_carries = tuple(output_named[carry.name] for carry in self.carries)
        self.ys = _with_role(self.outputs, Role.Y) + _with_role(self.outputs, Role.SAVED)
        self.totals = _with_role(self.outputs, Role.TOTAL)

        self.inputs = self.consts + self.carries + self.xs
        self.outputs = self.new_carries + self.ys + self.totals
        self.step = Graph([port.node for port in self.inputs], [port.node for port in self.outputs])
        self.memo: dict[Hashable, Any] = {}
        self._operand_names = [port.name for port in self.inputs] + ([LENGTHS] if self.masked else [])
        self._result_names = [port.name for port in self.outputs]
        if self.stops is not None:
            self._check_stopping()

    def _check_stopping(self) -> None:
        if not any(port.name == self.stops and port.node.dtype == ops.BOOL for port in self.carries):
            raise InvalidLoop("a loop that stops needs a boolean carry of the name that it gives")
        if self.xs or self.totals or self.masked or self.reverse:
            raise InvalidLoop("a loop that stops runs forwards, and has no xs, totals or lengths")

    def __repr__(self) -> str:
        def listed(ports: Sequence[Port]) -> str:
            return ", ".join(f"{port.role.value} {describe(port.node)}" for port in ports)

        return f"Loop({listed(self.inputs)} -> {listed(self.outputs)})"

    @classmethod
    def of(
        cls,
        *,
        consts: Iterable[Node] = (),
        carries: Iterable[tuple[Node, Node]] = (),
        xs: Iterable[Node] = (),
        ys: Iterable[Node] = (),
        totals: Iterable[Node] = (),
        reverse: bool = False,
        masked: bool = False,
    ) -> Self:
        """Make a loop from the nodes of a step, with fresh names. Each carry is a pair (input, output)."""
        inputs = [Port(node, Role.CONST) for node in consts] + [Port(node, Role.X) for node in xs]
        outputs = [Port(node, Role.Y) for node in ys] + [Port(node, Role.TOTAL) for node in totals]
        for old, new in carries:
            carry = Port(old, Role.CARRY)
            inputs.append(carry)
            outputs.append(replace(carry, node=new))
        return cls(inputs, outputs, reverse, masked)

    def with_step(self, step: Graph) -> Self:
        """The same loop round a rewritten step, whose inputs and outputs are in the order of this one's."""
        inputs, outputs = with_nodes(self.inputs, step.inputs), with_nodes(self.outputs, step.outputs)
        return replace(self, inputs=inputs, outputs=outputs)

    # Flat lists, by role and by name. The items may be anything: arrays, nodes, flags or positions.

    def split_inputs(self, items: Sequence[Item]) -> Inputs[Item]:
        """Group one item for each input by role. A last item for the lengths is left out."""
        first_carry = len(self.consts)
        first_x = first_carry + len(self.carries)
        return Inputs(
            list(items[:first_carry]),
            list(items[first_carry:first_x]),
            list(items[first_x : len(self.inputs)]),
        )

    def split_outputs(self, items: Sequence[Item]) -> Outputs[Item]:
        """Group one item for each output by role."""
        first_y = len(self.carries)
        first_total = first_y + len(self.ys)
        return Outputs(list(items[:first_y]), list(items[first_y:first_total]), list(items[first_total:]))

    def lengths(self, operands: Sequence[Item]) -> Item | None:
        """The lengths among the operands, or None if the loop is not masked."""
        return operands[-1] if self.masked else None

    def named_operands(self, items: Sequence[Item]) -> dict[Name, Item]:
        """Key one item for each input by its port's name, and any item for the lengths by ``LENGTHS``."""
        return dict(zip(self._operand_names, items))

    def named_results(self, items: Sequence[Item]) -> dict[Name, Item]:
        """Key one item for each output by its port's name."""
        return dict(zip(self._result_names, items, strict=True))

    def operands(self, named: Mapping[Name, Item]) -> list[Item]:
        """Pick this loop's operands from ``named``, in order. The inverse of ``named_operands``."""
        return [named[name] for name in self._operand_names]

    def results(self, named: Mapping[Name, Item]) -> list[Item]:
        """Pick this loop's results from ``named``, in order. The inverse of ``named_results``."""
        return [named[name] for name in self._result_names]

    def operand_types(self, steps: int) -> list[tuple[Shape, np.dtype]]:
        """The shape and dtype of each input's operand, for a run of so many steps. Lengths are left out."""
        return [_whole_type(port, steps) for port in self.inputs]

    def result_types(self, steps: int) -> list[tuple[Shape, np.dtype]]:
        """The shape and dtype of each result, for a run of so many steps."""
        return [_whole_type(port, steps) for port in self.outputs]

    def steps_per_pass(self, steps: int) -> int:
        """For a loop that stops, how many steps to run between two looks at its flag. It divides ``steps``.

        A look costs a call of a kernel, and the last pass wastes its idle steps. So cheap steps go in longer
        passes. Steps that hold a loop or stack ys go one by one.
        """
        nodes = self.flat.nodes
        if self.ys or any("loop" in node.params for node in nodes):
            return 1
        entries = sum(math.prod(node.shape) for node in nodes if not node.op.view)
        return math.gcd(steps, next(count for most, count in _STEPS_PER_PASS if entries <= most))

    # The step as back ends read it, and its rows.

    @cached_property
    def inlined(self) -> tuple[Graph, dict[Node, Node]]:
        """The step with each ``custom_vjp`` call replaced by its body, and the new node for each old one.

        A step without such calls comes back as it is, with an empty dict.
        """
        if not any(node.op.stage for node in self.step.nodes):
            return self.step, {}
        return rewrite(self.step, decomposing(lambda node: not node.op.stage))

    @cached_property
    def flat(self) -> Graph:
        """The step as the compiler and the NumPy evaluator read it, with ``custom_vjp`` calls inlined.

        An output that depends on consts alone is wrapped in an identity (``STOP_GRADIENT``). That node counts
        as varying, so that every output is made inside the loop and can have a batch axis.
        """
        step, _ = self.inlined
        varying = self.varying_in(step)
        outputs = [
            y if y in varying else Node(ops.STOP_GRADIENT, (y,), {}, y.shape, y.dtype) for y in step.outputs
        ]
        return Graph(step.inputs, outputs)

    @cached_property
    def varying(self) -> set[Node]:
        """The nodes of ``flat`` that may differ from step to step."""
        return self.varying_in(self.flat) | set(self.flat.outputs)

    def varying_in(self, step: Graph) -> set[Node]:
        """The nodes that depend on a carry or an x, in the step or in a rewritten form of it."""
        _, carries, xs = self.split_inputs(step.inputs)
        varying = {*carries, *xs}
        for node in step.nodes:
            if not varying.isdisjoint(node.args):
                varying.add(node)
        return varying

    @cached_property
    def rows(self) -> Rows | None:
        """The independent rows of ``flat``. None if there is one, or if they interact and so run as one.

        Raises:
            RowsInteract: If the loop is masked and its rows interact, since they then cannot stop apart.
        """
        carries = self.split_inputs(self.flat.inputs).carries
        new_carries = self.split_outputs(self.flat.outputs).carries
        axes = Axes(self.flat, self.varying, dict(zip(carries, new_carries)))
        return self._given_rows(axes) if self.axes_given else self._leading_rows(axes)

    def _given_rows(self, axes: Axes) -> Rows | None:
        """The rows that run along the axes which the ports declare."""
        seeds = [(node, port.axis) for port, node in self._flat_nodes.items() if port.axis is not None]
        try:
            return axes.rows(seeds) if seeds else None
        except RowsInteract:
            if self.masked:
                raise
            return None

    def _leading_rows(self, axes: Axes) -> Rows | None:
        """Find the batch where no port declares it, by trying the first axes of the carries and xs.

        Their sizes are tried in turn, from that of the input with most axes. None if no size gives
        independent rows.
        """
        _, carries, xs = self.split_inputs(self.flat.inputs)
        candidates = [x for x in xs + carries if x.shape and x.shape[0] > 1]
        candidates.sort(key=lambda x: -len(x.shape))
        for size in dict.fromkeys(x.shape[0] for x in candidates):
            seeds = [(x, 0) for x in candidates if x.shape[0] == size]
            rows = axes.rows(seeds) if self.masked else _guess_rows(axes, seeds)
            if rows is None:
                continue
            # An output such as np.zeros((B, H)) is tied to no input, but has rows all the same.
            untied = [y for y in self.flat.outputs if y not in rows.axis and y not in rows.after]
            if more_seeds := [(y, 0) for y in untied if y.shape[:1] == (size,)]:
                with suppress(RowsInteract):
                    return axes.rows([*rows.axis.items(), *more_seeds])
            return rows
        return None

    def with_rows_behind_a_layer(self) -> Self:
        """This loop with ``B`` as its batch axis, if it has no rows but a state ``(1, B, H)`` gives it some.

        PyTorch's recurrent layers have such states. ``rows`` does not try this by itself, since in a scan
        that the user wrote, such a state is one sequence, and is shown as one.
        """
        carries = self.split_inputs(self.flat.inputs).carries
        lone = [x for x in carries if len(x.shape) == 3 and x.shape[0] == 1 and x.shape[1] > 1]
        if not lone or self.rows is not None:
            return self
        feeds = dict(zip(carries, self.split_outputs(self.flat.outputs).carries))
        rows = _guess_rows(Axes(self.flat, self.varying, feeds), [(lone[0], 1)])
        if rows is None:
            return self
        inputs, outputs = (
            [replace(port, axis=rows.axis.get(self._flat_nodes[port])) for port in ports]
            for ports in (self.inputs, self.outputs)
        )
        return replace(self, inputs=inputs, outputs=outputs, axes_given=True)

    @cached_property
    def _flat_nodes(self) -> dict[Port, Node]:
        """The node of ``flat`` for each port."""
        return dict(zip([*self.inputs, *self.outputs], self.flat.inputs + self.flat.outputs))

    def axis(self, port: Port) -> int | None:
        """The batch axis of one of this loop's ports, or None if it has none. A const has none."""
        return self.rows.axis.get(self._flat_nodes[port]) if self.rows else None

    def axes(self, nodes: Sequence[Node]) -> list[int | None]:
        """The batch axis of each of these nodes of ``flat``."""
        return [self.rows.axis.get(node) if self.rows else None for node in nodes]

    def with_axes(self, ports: Iterable[Port]) -> list[Port]:
        """Copies of some of this loop's ports that declare the axes found here, for a derived loop."""
        return [replace(port, axis=self.axis(port)) for port in ports]


def with_nodes(ports: Iterable[Port], nodes: Iterable[Node]) -> list[Port]:
    """Copies of the ports on other nodes, such as those of a rewritten step."""
    return [replace(port, node=node) for port, node in zip(ports, nodes, strict=True)]


class LoopBuilder:
    """Makes the ports of a loop while its step is traced.

    The step is the body of a ``with`` block. Plain arrays that it uses become constants of the graph. Give
    ``inputs`` and ``outputs`` to ``Loop``, or to ``dataclasses.replace`` to keep another loop's options.

    Args:
        keeps_loops: Whether a short scan inside the step stays a loop, and is not unrolled.

    Examples:
        >>> from loopgrad.graph.loop import Loop, LoopBuilder, Role, evaluate
        >>> with LoopBuilder() as new:
        ...     x = new.add_input(Role.X, np.float64(0), "x")
        ...     total = new.add_input(Role.CARRY, x, "sum")
        ...     new.add_output(Role.CARRY, total + x, "sum")
        >>> loop = Loop(new.inputs, new.outputs)
        >>> evaluate(loop, loop.operands({"x": np.arange(4.0), "sum": np.zeros(())}), steps=4)
        [array(6.)]
    """

    def __init__(self, keeps_loops: bool = False) -> None:
        self.inputs: list[Port] = []
        self.outputs: list[Port] = []
        self._trace = Trace(fixed=True, keeps_loops=keeps_loops)

    def __enter__(self) -> Self:
        self._trace.__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        self._trace.__exit__(*error)

    def add_input(self, role: Role, like: Node | Value, name: Name, axis: int | None = None) -> Value:
        """Add an input with the shape and dtype of ``like``, and give its traced value."""
        x = self._trace.input(like.shape, like.dtype)
        self.inputs.append(Port(x.node, role, axis, name))
        return x

    def add_output(self, role: Role, value: Value, name: Name, axis: int | None = None) -> None:
        """Add an output with this value."""
        self.outputs.append(Port(self._trace.node(value), role, axis, name))

    def copy_inputs(self, ports: Iterable[Port]) -> list[Value]:
        """Add an input like each of another loop's ports, and give their traced values."""
        return [self.add_input(port.role, port.node, port.name, port.axis) for port in ports]

    def copy_outputs(self, ports: Iterable[Port], values: Iterable[Value]) -> None:
        """Add an output like each of another loop's ports, with these values."""
        for port, value in zip(ports, values, strict=True):
            self.add_output(port.role, value, port.name, port.axis)


def _with_role(ports: Iterable[Port], role: Role) -> tuple[Port, ...]:
    return tuple(port for port in ports if port.role is role)


def _whole_type(port: Port, steps: int) -> tuple[Shape, np.dtype]:
    """The shape and dtype of a port's operand or result."""
    shape = port.node.shape
    return (steps, *shape) if port.role.is_stacked else shape, port.node.dtype


def _check_ports(inputs: Sequence[Port], outputs: Sequence[Port]) -> None:
    """Raise ``InvalidLoop`` unless these ports make a loop."""
    for side, ports, roles in (("input", inputs, _INPUT_ROLES), ("output", outputs, _OUTPUT_ROLES)):
        if len({LENGTHS, *[port.name for port in ports]}) <= len(ports):
            raise InvalidLoop(f"each {side} of a loop needs a name of its own, other than {LENGTHS!r}")
        for port in ports:
            if port.role not in roles:
                raise InvalidLoop(f"an {side} of a loop cannot have the role {port.role.name}")
            if port.axis is not None and (port.role is Role.CONST or port.axis >= len(port.node.shape)):
                raise InvalidLoop(f"a {port.role.value} {describe(port.node)} has no batch axis {port.axis}")

    old, new = ({port.name: port.node for port in _with_role(side, Role.CARRY)} for side in (inputs, outputs))
    if old.keys() != new.keys():
        raise InvalidLoop("each carry of a loop needs an input and an output of the same name")
    for name, node in old.items():
        if (node.shape, node.dtype) != (new[name].shape, new[name].dtype):
            raise InvalidLoop(
                f"a carry enters the step as {describe(node)}, and leaves as {describe(new[name])}"
            )

    placeholders = {port.node for port in inputs if port.node.op is INPUT}
    if len(placeholders) < len(inputs):
        raise InvalidLoop("each input of a loop needs a placeholder of its own")
    for node in ancestors([port.node for port in outputs], placeholders):
        if node.op is INPUT:
            raise InvalidLoop(f"the step of a loop reads an input {describe(node)} that has no port")


def _guess_rows(axes: Axes, seeds: list[tuple[Node, int]]) -> Rows | None:
    """Find the batch of a loop that does not declare it, or None if no guess gives independent rows.

    ``seeds`` are the leading axes, as (node, axis), that may be the batch. They are tried all together, and
    then the first alone: leading axes of one size need not all be the batch, and that of an unbatched state
    holds its features.
    """
    for attempt in (seeds, seeds[:1]):
        with suppress(RowsInteract):
            rows = axes.rows(attempt)
            # Splitting a product with shared weights along its own features is right, but slow.
            products = [node for node, _ in rows.used_as if node.op is ops.EINSUM]
            if all(node in rows.axis and any(arg in rows.axis for arg in node.args) for node in products):
                return rows
    return None


def evaluate(loop: Loop, operands: Sequence[np.ndarray], steps: int) -> list[np.ndarray]:
    """Run the loop in NumPy. This is the specification that kernels are tested against."""
    consts, init, xs = loop.split_inputs(operands)
    lengths = loop.lengths(operands)
    carries, ys, totals = loop.split_outputs([np.zeros(*kind) for kind in loop.result_types(steps)])
    # A total may have millions of terms, more than float32 can add one by one.
    sums = [x.astype(np.promote_types(x.dtype, np.float64)) if x.dtype.kind in "fc" else x for x in totals]
    for carry, value in zip(carries, init):
        carry[...] = value
    input_axes, output_axes = loop.axes(loop.flat.inputs), loop.axes(loop.flat.outputs)
    flags = {port.name: carry for port, carry in zip(loop.carries, carries)}.get(loop.stops)

    for t in reversed(range(steps)) if loop.reverse else range(steps):
        if flags is not None and not flags.any():
            break
        running = None if lengths is None else np.flatnonzero(t < lengths)
        if running is not None and not running.size:
            continue
        inputs = [*consts, *[carry.copy() for carry in carries], *[x[t] for x in xs]]
        inputs = [x[_index_of(running, axis)] for x, axis in zip(inputs, input_axes)]
        values = _run_step(loop, inputs, running)
        targets = [*carries, *[y[t, ...] for y in ys], *sums]
        for port, target, value, axis in zip(loop.outputs, targets, values, output_axes):
            index = _index_of(running, axis)
            target[index] = target[index] + value if port.role is Role.TOTAL else value
    return [*carries, *ys, *[wide.astype(total.dtype, copy=False) for wide, total in zip(sums, totals)]]


def _index_of(running: np.ndarray | None, axis: int | None) -> EllipsisType | tuple[slice | np.ndarray, ...]:
    """The NumPy index that picks the running rows along ``axis``. None for ``running`` means all rows."""
    if running is None or axis is None:
        return ...
    return (*[slice(None)] * axis, running)


def _run_step(loop: Loop, inputs: list[np.ndarray], running: np.ndarray | None) -> list[np.ndarray]:
    """One step of the rows numbered in ``running``, to which the carries and xs have been cut down."""
    rows = loop.rows
    if running is None or rows is None:
        return loop.flat(*inputs)

    def on_running_rows(node: Node, args: list[Value]) -> Value:
        if node.op is not ITEM:  # a const with an entry for each row is cut down where it is used
            args = [arg[_index_of(running, rows.used_as.get((node, i)))] for i, arg in enumerate(args)]
        if "shape" in node.params and node in rows.axis:
            shape = list(node.shape)
            shape[rows.axis[node]] = len(running)
            return node.op(*args, **node.params | {"shape": tuple(shape)})
        return core.evaluate(node, args)

    values = loop.flat.values(inputs, on_running_rows)
    return [values[node] for node in loop.flat.outputs]
