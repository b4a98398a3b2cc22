"""The interpreter behind ``vmap``: each operation runs once, on values with one more axis in front.

The user's function sees one **example**. Behind each traced value is the **stack** of all examples, shaped
(size, *shape). A value that has a stack is **mapped**, and any other is **shared** by the examples:

    np.sum(x @ w, axis=0)      ->      np.sum(np.einsum("bij,jk->bik", stack, w), axis=1)

There is no table of batching rules. The parameters that count axes are shifted by one, and the operation's
own ``axes`` rule then says whether the new axis passes through it unmixed. If not, the operation runs once
for each example. ``jacobian`` uses this too, to run many backward passes at once.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from string import ascii_letters
from typing import Any, NamedTuple

import numpy as np

from loopgrad.autodiff.control.stopping import borrowed, consts_computed_on
from loopgrad.autodiff.scan_op import SCAN
from loopgrad.autodiff.tape import Params
from loopgrad.autodiff.truncation import run_truncated
from loopgrad.graph import ops
from loopgrad.graph.core import VALUE, Graph, Node, Op, Shape, Value, axis_labels, make_node, placeholder
from loopgrad.graph.loop import LENGTHS, Loop, LoopBuilder, Name, Port, Role, with_nodes
from loopgrad.graph.numerics import labels
from loopgrad.graph.numpy_api.operands import broadcast, reshaped, transposed
from loopgrad.graph.source import NeedsValues
from loopgrad.graph.trace import to_graph
from loopgrad.graph.tracer import Interpreter, Tracer

MANY_ROWS = 16  # of a scan, which are enough to fill the tiles of its matrix products

_SHIFTED: dict[str, Callable[[Any], object]] = {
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
    """``np.moveaxis`` for one axis, which gives ``x`` itself if nothing moves."""
    axes = [i for i in range(len(x.shape)) if i != source]
    return transposed(x, [*axes[:target], source, *axes[target:]])


class Batching(Interpreter):
    """An interpreter whose traced values each stand for one of ``size`` examples."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def example(self, stack: Value) -> Tracer:
        """The traced value for one example of ``stack``, which is shaped (size, ...)."""
        node = _Example(VALUE, (), {}, stack.shape[1:], stack.dtype)
        node.stack = stack
        return Tracer(self, node)

    def lift(self, value: Value, shape: Shape) -> Value:
        """A shared value, broadcast to ``shape``, as a mapped one."""
        return self.example(broadcast(value, (self.size, *shape)))

    def stacked(self, x: Value) -> Value:
        """The stack of ``x``. A shared value is repeated for each example."""
        return x.node.stack if self.owns(x) else broadcast(x, (self.size, *x.shape))

    def _stack_or_shared(self, x: Value) -> Value:
        """The stack of a mapped ``x``. A shared value stays as it is, with no copy for each example."""
        return x.node.stack if self.owns(x) else x

    def apply(self, op: Op, args: tuple[Value, ...], params: Params) -> Value:
        """Compute one operation for all the examples."""
        if not self.open:
            self.refuse()
        if op is SCAN:
            return self._scan(op, args, params)
        if op.linearize:
            return self._custom(op, args, params)
        if (stack := self._at_once(op, args, params)) is None:
            return self._one_by_one(lambda *xs: [op(*xs, **params)], args)[0]
        return self.example(stack)

    def _at_once(self, op: Op, args: tuple[Value, ...], params: Params) -> Value | None:
        """The stack of results from one call of ``op`` on stacks, or None if that would mix the examples."""
        shape, _ = op.infer(*args, **params)
        shifted: Params = {
            name: _SHIFTED[name](value) if name in _SHIFTED else value for name, value in params.items()
        }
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
            letter = next(c for c in ascii_letters if c not in params["spec"])
            *of_args, of_result = labels(params["spec"])
            spec = ",".join(letter + names if self.owns(x) else names for x, names in zip(args, of_args))
            return op(*map(self._stack_or_shared, args), **params | {"spec": f"{spec}->{letter}{of_result}"})
        if op is ops.GATHER and not self.owns(args[0]):
            ids = moved(args[1].node.stack, 0, params["batch"])
            return moved(op(args[0], ids, **params), params["batch"], 0)

        if op.axes is None:
            return None
        node = make_node(op, *[placeholder((self.size, *x.shape), x.dtype) for x in args], **shifted)
        arg_labels, own_labels = axis_labels(node)
        if node.shape != (self.size, *shape) or own_labels[0] is None:
            return None
        if any(names[0] != own_labels[0] for names in arg_labels):
            return None
        return op(*map(self.stacked, args), **shifted)

    def _one_by_one(self, f: Callable[..., Sequence[Value]], args: Sequence[Value]) -> list[Value]:
        """Call ``f`` on each example in a Python loop, and stack each of its results."""
        if not self.size:  # only a trace can tell the shapes
            graph, _ = to_graph(f, args, keeps_loops=True)
            return [self.example(ops.zeros((0, *y.shape), y.dtype)) for y in graph.outputs]
        results = [f(*[x.node.stack[i] if self.owns(x) else x for x in args]) for i in range(self.size)]
        return [self.example(np.stack(ys)) for ys in zip(*results)]

    def _custom(self, op: Op, args: tuple[Value, ...], params: Params) -> list[Value]:
        """Batch a ``custom_vjp`` call, as one whose function and rules are batched.

        The backward rule gets each example's own cotangent, since it need not be linear. The gradients of a
        shared operand are added up afterwards.
        """
        assert op.stage
        try:
            args, params = op.stage(args, params)
        except NeedsValues:  # it calls another library
            return self._one_by_one(lambda *xs: op(*xs, **params), args)
        rule, is_mapped = params["rule"], list(map(self.owns, args))
        all_results = [True] * len(rule.primal.outputs)
        primal, _ = _batched(rule.primal, self.size, is_mapped, all_results)
        rules = None
        if rule.rules is not None:
            rules, _ = _batched(
                rule.rules, self.size, is_mapped + all_results, [True] * len(rule.rules.outputs)
            )
            outputs, grads = rules.outputs[: len(all_results)], rules.outputs[len(all_results) :]
            # Only the last operands have gradients; the others are what the function closes over.
            for g, mapped in zip(grads, is_mapped[len(is_mapped) - len(grads) :]):
                outputs.append(
                    g
                    if mapped
                    else make_node(ops.RESHAPE, make_node(ops.SUM, g, axes=(0,)), shape=g.shape[1:])
                )
            rules = Graph(rules.inputs, outputs)
        results = op(*map(self._stack_or_shared, args), rule=replace(rule, primal=primal, rules=rules))
        return list(map(self.example, results))

    def _scan(self, op: Op, args: Sequence[Value], params: Params) -> list[Value]:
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
        if loop.stops is not None and self.owns(flags := loop.named_operands(args)[loop.stops]):
            starts = np.any(flags.node.stack, axis=tuple(range(1, 1 + len(flags.shape))))
            for name in consts_computed_on(loop):
                if name in batched.mapped_inputs:
                    named[name] = borrowed(named[name], starts)
        if loop.masked and not keeps_rows:
            named[LENGTHS] = self.stacked(lengths)[:, 0]
        results = op(*batched.loop.operands(named), **params | {"loop": batched.loop})
        return [
            self.example(moved(result, _examples_axis(y), 0)) if y.name in batched.mapped_outputs else result
            for y, result in zip(loop.outputs, results)
        ]

    def _scan_in_turn(self, args: Sequence[Value], params: Params) -> list[Value]:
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
        operands = outer.operands({i: self._stack_or_shared(x) for i, x in enumerate(args)})
        results = SCAN(*operands, loop=outer, steps=self.size, memory=params["memory"])
        return list(map(self.example, results))


def _examples_axis(port: Port) -> int:
    """Where a batched loop's operand or result has its examples: first, or after the time axis."""
    return 1 if port.role.is_stacked else 0


def _fills_tiles(loop: Loop) -> bool:
    """Whether the loop's own rows already fill the tiles of its matrix products.

    vmap then loops over the examples. Making them the rows would give each row weights or sums of its own,
    and such products are slower.
    """
    rows = loop.rows
    return bool(rows and rows.size >= MANY_ROWS and any(node.op is ops.EINSUM for node in rows.axis))


def _batched(
    graph: Graph, size: int, mapped_inputs: list[bool], mapped_outputs: list[bool]
) -> tuple[Graph, list[bool]]:
    """A graph for ``size`` examples.

    Args:
        graph: The graph for one example.
        size: The number of examples.
        mapped_inputs: For each input, whether it is to be a stack.
        mapped_outputs: For each output, whether it must be a stack even if all examples give the same.

    Returns:
        The new graph, and for each output whether it is a stack.
    """
    is_stack: list[bool] = []

    def run(*args: Value) -> list[Value]:
        with Batching(size) as batch:
            results = graph(*[batch.example(x) if mapped else x for x, mapped in zip(args, mapped_inputs)])
        is_stack.extend(mapped or batch.owns(y) for y, mapped in zip(results, mapped_outputs))
        return [batch.stacked(y) if mapped else y for y, mapped in zip(results, is_stack)]

    like = [
        placeholder((size, *x.shape), x.dtype) if mapped else x
        for x, mapped in zip(graph.inputs, mapped_inputs)
    ]
    return to_graph(run, like, fixed=True, keeps_loops=True)[0], is_stack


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
