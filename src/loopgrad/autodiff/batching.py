"""The interpreter behind ``vmap``: each operation runs once, on values with one more axis in front."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from string import ascii_letters
from typing import Any, NamedTuple

import numpy as np

from loopgrad.autodiff.scan_op import SCAN
from loopgrad.autodiff.truncation import run_truncated
from loopgrad.graph import ops
from loopgrad.graph.core import VALUE, Graph, Node, Op, Value, axis_labels, made, placeholder
from loopgrad.graph.loop import LENGTHS, Loop, LoopBuilder, Name, Port, Role, with_nodes
from loopgrad.graph.numerics import labels
from loopgrad.graph.numpy_api.operands import broadcast, reshaped, transposed
from loopgrad.graph.source import NeedsValues
from loopgrad.graph.trace import to_graph
from loopgrad.graph.tracer import Interpreter, Tracer

MANY_ROWS = 16
_SHIFTED: dict[str, Callable[[Any], Any]] = {
    "axis": lambda axis: axis + 1,
    "batch": lambda count: count + 1,
    "axes": lambda axes: tuple(axis + 1 for axis in axes),
    "index": lambda index: (None, *index),
    "indices": lambda indices: tuple((None, *index) for index in indices),
}
"""The parameters that count axes, by name, and what a new first axis makes of each."""


class _Example(Node):
    """One of the examples in ``stack``. It has no ``value``, since no one number stands for them all."""

    __slots__ = ("stack",)
    stack: Value


def moved(x: Value, source: int, target: int) -> Value:
    axes = [i for i in range(len(x.shape)) if i != source]
    return transposed(x, [*axes[:target], source, *axes[target:]])


class Batching(Interpreter):
    """Its tracers stand for one of ``size`` examples. Other values are the same for all."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def example(self, stack: Value) -> Tracer:
        node = _Example(VALUE, (), {}, stack.shape[1:], stack.dtype)
        node.stack = stack
        return Tracer(self, node)

    def lift(self, value: Value, shape: tuple[int, ...]) -> Value:
        return self.example(broadcast(value, (self.size, *shape)))

    def stacked(self, x: Value) -> Value:
        return x.node.stack if self.owns(x) else broadcast(x, (self.size, *x.shape))

    def lowered(self, x: Value) -> Value:
        return x.node.stack if self.owns(x) else x

    def apply(self, op: Op, args: tuple[Any, ...], params: dict[str, Any]) -> Any:
        if not self.open:
            self.refuse()
        if op.linearize:
            return (self._scan if op is SCAN else self._custom)(op, args, params)
        if (stack := self._at_once(op, args, params)) is None:
            return self._one_by_one(lambda *xs: [op(*xs, **params)], args)[0]
        return self.example(stack)

    def _at_once(self, op: Op, args: tuple[Any, ...], params: dict[str, Any]) -> Value | None:
        """The operation on stacks, if its ``axes`` say that the new axis of each runs side by side."""
        shape, _ = op.infer(*args, **params)
        shifted = {name: _SHIFTED.get(name, lambda x: x)(value) for name, value in params.items()}
        if "shape" in params:
            shifted["shape"] = (self.size, *params["shape"])
        if op is ops.TRANSPOSE:
            shifted["axes"] = (0, *shifted["axes"])

        # These three take shared operands as they are, which spares a copy of the weights for each example.
        if op.elementwise or op is ops.BROADCAST:
            padded = [(self.size, *[1] * (len(shape) - len(x.shape)), *x.shape) for x in args]
            values = [reshaped(x.node.stack, to) if self.owns(x) else x for x, to in zip(args, padded)]
            return broadcast(op(*values, **shifted), (self.size, *shape))
        if op is ops.EINSUM:
            new = next(c for c in ascii_letters if c not in params["spec"])
            *names, kept = labels(params["spec"])
            spec = ",".join(new + name if self.owns(x) else name for x, name in zip(args, names))
            return op(*map(self.lowered, args), **params | {"spec": f"{spec}->{new}{kept}"})
        if op is ops.GATHER and not self.owns(args[0]):
            ids = moved(args[1].node.stack, 0, params["batch"])
            return moved(op(args[0], ids, **params), params["batch"], 0)

        if op.axes is None:
            return None
        node = made(op, *[placeholder((self.size, *x.shape), x.dtype) for x in args], **shifted)
        ins, out = axis_labels(node)
        if node.shape != (self.size, *shape) or out[0] is None or any(names[0] != out[0] for names in ins):
            return None
        return op(*map(self.stacked, args), **shifted)

    def _one_by_one(self, f: Callable[..., Sequence[Value]], args: Sequence[Value]) -> list[Value]:
        if not self.size:
            graph, _ = to_graph(f, args, keeps_loops=True)
            return [self.example(ops.zeros((0, *y.shape), y.dtype)) for y in graph.outputs]
        each = [f(*[x.node.stack[i] if self.owns(x) else x for x in args]) for i in range(self.size)]
        return [self.example(np.stack(ys)) for ys in zip(*each)]

    def _custom(self, op: Op, args: tuple[Any, ...], params: dict[str, Any]) -> list[Value]:
        """The rule gets each example's own cotangent. A shared operand's gradients are added afterwards."""
        assert op.stage
        try:
            args, params = op.stage(args, params)
        except NeedsValues:  # it calls another library
            return self._one_by_one(lambda *xs: op(*xs, **params), args)
        rule, mapped = params["rule"], list(map(self.owns, args))
        count = len(rule.primal.outputs)
        primal, _ = _batched(rule.primal, self.size, mapped, [True] * count)
        rules = None
        if rule.rules is not None:
            rules, _ = _batched(
                rule.rules, self.size, mapped + [True] * count, [True] * len(rule.rules.outputs)
            )
            grads = rules.outputs[count:]
            grads = [
                g if own else made(ops.RESHAPE, made(ops.SUM, g, axes=(0,)), shape=g.shape[1:])
                for g, own in zip(grads, mapped[len(mapped) - len(grads) :])
            ]
            rules = Graph(rules.inputs, rules.outputs[:count] + grads)
        results = op(*map(self.lowered, args), rule=replace(rule, primal=primal, rules=rules))
        return list(map(self.example, results))

    def _scan(self, op: Op, args: Sequence[Value], params: dict[str, Any]) -> list[Value]:
        """Batch a scan. The examples become the rows of its loop, or an axis inside each row that it has."""
        loop: Loop = params["loop"]
        if self.size < 2:  # an axis of size 1 cannot be followed through a step
            return self._one_by_one(lambda *xs: op(*xs, **params), args)
        lengths = loop.lengths(args)
        keeps_rows = lengths is not None and lengths.shape != (1,)
        # Lengths for each example and each row would need two axes of rows.
        if (keeps_rows and self.owns(lengths)) or _fills_tiles(loop):
            return self._scan_in_turn(args, params)
        if keeps_rows and params.get("truncate"):  # the cuts need the rows first, so write them in now
            return run_truncated(op, args, **params)

        is_mapped = tuple(self.owns(x) for _, x in zip(loop.inputs, args))
        key = (_batched_loop, self.size, keeps_rows, is_mapped)
        if key not in loop.memo:
            loop.memo[key] = _batched_loop(loop, self.size, keeps_rows, is_mapped)
        batched: _BatchedLoop = loop.memo[key]

        named = loop.named_operands(args)
        for x in loop.inputs:
            if x.name in batched.mapped_inputs:
                named[x.name] = moved(self.stacked(named[x.name]), 0, _examples_axis(x))
        if loop.masked and not keeps_rows:
            named[LENGTHS] = self.stacked(lengths)[:, 0]
        results = op(*batched.loop.operands(named), **params | {"loop": batched.loop})
        return [
            self.example(moved(result, _examples_axis(y), 0)) if y.name in batched.mapped_outputs else result
            for y, result in zip(loop.outputs, results)
        ]

    def _scan_in_turn(self, args: Sequence[Value], params: dict[str, Any]) -> list[Value]:
        """Batch a scan as an outer loop over the examples, whose step is the scan."""
        loop: Loop = params["loop"]
        key = (Batching._scan_in_turn, *map(self.owns, args))
        # Only the latest outer loop is kept, since the number of steps is among the parameters.
        known_params, outer = loop.memo.get(key, (None, None))
        if known_params != params:
            with LoopBuilder(keeps_loops=True) as new:
                inputs = [
                    new.add_input(Role.X if self.owns(x) else Role.CONST, x, i) for i, x in enumerate(args)
                ]
                for i, y in enumerate(SCAN(*inputs, **params)):
                    new.add_output(Role.Y, y, i)
            outer = Loop(new.inputs, new.outputs, interpreted=loop.interpreted)
            loop.memo[key] = params, outer
        operands = outer.operands({i: self.lowered(x) for i, x in enumerate(args)})
        results = SCAN(*operands, loop=outer, steps=self.size, memory=params["memory"])
        return list(map(self.example, results))


def _examples_axis(port: Port) -> int:
    """Where a batched loop's operand or result has its examples: first, or after the time axis."""
    return 1 if port.role.is_stacked else 0


def _fills_tiles(loop: Loop) -> bool:
    """Whether its own rows are enough for fast products, which weights or sums for each row would spoil."""
    rows = loop.rows
    return bool(rows and rows.size >= MANY_ROWS and any(node.op is ops.EINSUM for node in rows.axis))


def _batched(graph: Graph, size: int, ins: list[bool], outs: list[bool]) -> tuple[Graph, list[bool]]:
    """The graph for stacks in the places ``ins``, and which results are stacks: at least ``outs``."""
    found: list[bool] = []

    def f(*args: Value) -> list[Value]:
        with Batching(size) as batch:
            results = graph(*[batch.example(x) if own else x for x, own in zip(args, ins)])
        found.extend(own or batch.owns(y) for y, own in zip(results, outs))
        return [batch.stacked(y) if own else y for y, own in zip(results, found)]

    like = [placeholder((size, *x.shape), x.dtype) if own else x for x, own in zip(graph.inputs, ins)]
    return to_graph(f, like, fixed=True, keeps_loops=True)[0], found


class _BatchedLoop(NamedTuple):
    """A loop for many examples, and the names of the ports that have an axis of examples in front."""

    loop: Loop
    mapped_inputs: set[Name]
    mapped_outputs: set[Name]


def _batched_loop(loop: Loop, size: int, keeps_rows: bool, is_mapped: Sequence[bool]) -> _BatchedLoop:
    """The loop for ``size`` examples, in which the inputs flagged by ``is_mapped`` differ between them.

    The examples become the rows, unless the loop ``keeps_rows`` of its own because they have lengths.
    """
    inputs = {x.name for x, mapped in zip(loop.inputs, is_mapped) if mapped}
    outputs: set[Name] = set()
    if loop.masked and not keeps_rows:  # each example stops at its own length, so only consts can be shared
        inputs |= {x.name for x in loop.carries + loop.xs}
        outputs |= {y.name for y in loop.outputs}

    # A shared carry that comes to depend on a mapped value must be mapped from the start.
    carries = {carry.name for carry in loop.carries}
    while True:
        outputs |= inputs & carries
        step, found = _batched(
            loop.step,
            size,
            [x.name in inputs for x in loop.inputs],
            [y.name in outputs for y in loop.outputs],
        )
        outputs = {y.name for y, mapped in zip(loop.outputs, found) if mapped}
        if outputs & carries <= inputs:
            break
        inputs |= outputs & carries

    def batched_ports(ports: Sequence[Port], nodes: Sequence[Node], mapped: set[Name]) -> list[Port]:
        with_axes = []
        for port in ports:
            if keeps_rows:
                axis = loop.axis(port)
                if axis is not None and port.name in mapped:
                    axis += 1
            else:
                axis = 0 if port.name in mapped and port.role is not Role.CONST else None
            with_axes.append(replace(port, axis=axis))
        return with_nodes(with_axes, nodes)

    batched = replace(
        loop,
        inputs=batched_ports(loop.inputs, step.inputs, inputs),
        outputs=batched_ports(loop.outputs, step.outputs, outputs),
        axes_given=True,
    )
    return _BatchedLoop(batched, inputs, outputs)
