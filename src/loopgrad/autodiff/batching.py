"""The interpreter behind ``vmap``: each operation runs once, on values with one more axis in front."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from string import ascii_letters
from typing import Any

import numpy as np

from loopgrad.autodiff.scan_op import SCAN, truncated
from loopgrad.graph import ops
from loopgrad.graph.core import VALUE, Graph, Node, Op, Value, axis_labels, made, placeholder
from loopgrad.graph.loop import Loop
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

    def _scan(self, op: Op, args: tuple[Any, ...], params: dict[str, Any]) -> list[Value]:
        loop: Loop = params["loop"]
        if self.size < 2:  # an axis of size 1 cannot be followed through a step
            return self._one_by_one(lambda *xs: op(*xs, **params), args)
        # Lengths for each example and row would be two axes of rows.
        if (loop.masked and self.owns(args[-1]) and args[-1].shape != (1,)) or _fills_tiles(loop):
            return self._in_turn(args, params)
        keeps_rows = loop.masked and args[-1].shape != (1,)
        if keeps_rows and params.get("truncate"):  # which takes the rows to come first
            counted, operands = truncated(loop, args, params["truncate"])
            results = op(*operands, **params | {"loop": counted, "truncate": None})
            return results[: loop.carries] + results[loop.carries + 1 :]

        key: tuple[Any, ...] = (
            Batching,
            self.size,
            keeps_rows,
            *map(self.owns, args[: len(loop.step.inputs)]),
        )
        if key not in loop.memo:
            loop.memo[key] = _batched_loop(loop, self.size, keeps_rows, list(key[3:]))
        batched, ins, outs = loop.memo[key]
        first_x, ys = loop.consts + loop.carries, range(loop.carries, loop.carries + loop.ys)
        operands = [
            moved(self.stacked(x), 0, int(i >= first_x)) if own else x
            for i, (x, own) in enumerate(zip(args, ins))
        ]
        if loop.masked:
            operands.append(args[-1] if keeps_rows else self.stacked(args[-1])[:, 0])
        results = op(*operands, **params | {"loop": batched})
        return [self.example(moved(y, int(i in ys), 0)) if outs[i] else y for i, y in enumerate(results)]

    def _in_turn(self, args: tuple[Any, ...], params: dict[str, Any]) -> list[Value]:
        """A loop over the examples, whose step is the scan."""
        loop, order = params["loop"], sorted(range(len(args)), key=lambda i: self.owns(args[i]))
        shared = len(args) - sum(map(self.owns, args))
        key = (Batching, *map(self.owns, args))
        if (known := loop.memo.get(key)) is None or known[
            0
        ] != params:  # the latest alone is kept, since T is among these
            inputs = [placeholder(x.shape, x.dtype) for x in args]
            step, _ = to_graph(partial(SCAN, **params), inputs, fixed=True, keeps_loops=True)
            step = Graph([step.inputs[i] for i in order], step.outputs)
            known = loop.memo[key] = (
                params,
                Loop(step, shared, 0, len(step.outputs), interpreted=loop.interpreted),
            )
        operands = [self.lowered(args[i]) for i in order]
        results = SCAN(*operands, loop=known[1], steps=self.size, memory=params["memory"])
        return list(map(self.example, results))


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


def _batched_loop(
    loop: Loop, size: int, keeps_rows: bool, ins: list[bool]
) -> tuple[Loop, list[bool], list[bool]]:
    """The loop with the examples as its rows, or inside each row; and which inputs and outputs have them."""
    state = slice(loop.consts, loop.consts + loop.carries)
    own_lengths = loop.masked and not keeps_rows  # so that nothing that varies can be shared
    if own_lengths:
        ins[loop.consts :] = [True] * (len(ins) - loop.consts)
    while True:
        others = [own_lengths] * (len(loop.step.outputs) - loop.carries)
        step, outs = _batched(loop.step, size, ins, ins[state] + others)
        if outs[: loop.carries] == ins[state]:
            break
        ins[state] = outs[: loop.carries]
    mapped = ins[loop.consts :] + outs
    if keeps_rows:
        batch = tuple(None if axis is None else axis + own for axis, own in zip(loop.batch_axes, mapped))
    else:
        batch = tuple(0 if own else None for own in mapped)
    return replace(loop, step=step, batch=batch, memo={}), ins, outs
