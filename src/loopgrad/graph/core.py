"""Operations, the nodes that record their use, and graphs of nodes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Generic, TypeVar

import numpy as np

from loopgrad.graph.tracer import Tracer

Item = TypeVar("Item")
Result = TypeVar("Result")
Shape = tuple[int, ...]
Labels = Sequence[Hashable]
Value = Any  # a NumPy array, a NumPy scalar or a Tracer: anything with a shape and a dtype


@dataclass(frozen=True, eq=False, repr=False)
class Op:
    """One primitive. Calling it computes, or records the call where an argument is traced.

    Operands have been cast to a common type beforehand, and parameters are hashable.
    """

    name: str
    run: Callable[..., Any]
    """The NumPy meaning: ``run(*arrays, **params)``."""
    infer: Callable[..., Any]
    """``infer(*args, **params)`` gives ``(shape, dtype)`` from the arguments' shapes and dtypes."""
    vjp: Callable[..., Any] | None = None
    """``vjp(i, g, out, *args, **params)`` is the cotangent of argument ``i``, or None for zero. It is
    written in traced operations and may leave broadcasting in. Without it the result is a constant."""
    elementwise: bool = False
    view: bool = False
    """Whether the result only rearranges the first argument, with no copy."""
    save_for_backward: bool = False
    """Whether a backward scan should save the result rather than compute it again."""
    linearize: Callable[..., Any] | None = None
    """In place of ``vjp`` for an operation with a list of results, which ``ITEM`` nodes pick from:
    ``linearize(wanted, *args, **params)`` gives ``(results, pullback)``."""
    stage: Callable[..., Any] | None = None
    """Turns Python functions among the parameters into graphs: ``stage(args, params)`` gives both anew."""
    axes: Callable[..., tuple[list[Labels], Labels]] | None = None
    """``axes(out, *args, **params)`` labels the axes of each argument and of the result: see ``axis_labels``.
    An elementwise operation needs none."""
    decompose: Callable[..., Any] | None = None
    """``decompose(*args, **params)`` is the result in other traced operations, for back ends that lack this
    one, or None at sizes where NumPy serves better. It is never differentiated."""

    def __call__(self, *args: Value, **params: Any) -> Any:
        top = None
        for arg in args:
            if type(arg) is Tracer and (top is None or arg.interpreter.level > top.level):
                top = arg.interpreter
        if top is None:
            return self.run(*args, **params)
        result = top.apply(self, args, params)
        return args[0].viewed_as(result, self, params) if self.view else result

    def __repr__(self) -> str:
        return self.name


class Node:
    """One use of an operation. ``value`` is set on constants, and on every node of a tape.

    The user's ``name`` for it and their ``line`` are set only while ``show`` watches.
    """

    __slots__ = ("args", "dtype", "line", "name", "op", "params", "shape", "value")

    def __init__(
        self,
        op: Op,
        args: tuple[Node, ...],
        params: dict[str, Any],
        shape: Shape,
        dtype: Any,
        value: Any = None,
    ) -> None:
        self.op = op
        self.args = args
        self.params = params
        self.shape = shape
        self.dtype = dtype
        self.value = value
        self.name: str | None = None
        self.line: Any = None

    def __repr__(self) -> str:
        return f"<{self.op.name} {describe(self)}>"


def _leaf(name: str) -> Op:
    return Op(name, NotImplemented, NotImplemented)


INPUT = _leaf("input")
CONSTANT = _leaf("constant")
VALUE = _leaf("value")  # what an interpreter that keeps no record has made
ITEM = Op("item", lambda results, *, index: results[index], NotImplemented)


def placeholder(shape: Shape, dtype: np.dtype) -> Node:
    return Node(INPUT, (), {}, shape, dtype)


def constant(value: Value) -> Node:
    return Node(CONSTANT, (), {}, value.shape, value.dtype, value)


def describe(x: Any) -> str:
    return f"{x.dtype}[{', '.join(map(str, x.shape))}]"


def made(op: Op, *args: Node, **params: Any) -> Node:
    return Node(op, args, params, *op.infer(*args, **params))


def broadcast_labels(out: Any, *args: Any, **params: Any) -> tuple[list[Labels], Labels]:
    plain = range(len(out.shape))
    tails = [zip(plain[len(plain) - len(arg.shape) :], arg.shape) for arg in args]
    return [[i if n == out.shape[i] else None for i, n in tail] for tail in tails], plain


def axis_labels(node: Node) -> tuple[list[Labels], Labels]:
    """Labels for the axes of each argument and of the result. Axes with one label run side by side.

    A label that the result lacks is summed over. None marks an axis whose entries are mixed or moved.
    """
    if rule := broadcast_labels if node.op.elementwise else node.op.axes:
        return rule(node, *node.args, **node.params)
    return [[None] * len(arg.shape) for arg in node.args], [None] * len(node.shape)


def ancestors(
    outputs: Iterable[Item], known: Iterable[Item] = (), args_of: Callable[[Item], Any] = attrgetter("args")
) -> list[Item]:
    """Every node that ``outputs`` need, short of ``known``, with arguments before their users."""
    seen, order = set(known), []
    stack = [(node, False) for node in reversed(list(outputs))]
    while stack:
        node, ready = stack.pop()
        if ready:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            stack.extend((arg, False) for arg in reversed(args_of(node)))
    return order


def fingerprint(inputs: Sequence[Node], nodes: Sequence[Node], outputs: Sequence[Node]) -> tuple[Any, ...]:
    """A hashable value that is equal for equal computations. ``nodes`` are in running order."""
    number = dict(zip([*inputs, *nodes], itertools.count())).__getitem__
    parts: list[Any] = [(node.shape, node.dtype) for node in inputs]
    for node in nodes:
        if node.op is CONSTANT:
            parts += node.op, node.shape, node.dtype, node.value.tobytes()
        else:
            parts += node.op, *map(number, node.args), *node.params.items()
    return (*parts, None, *map(number, outputs))


class once(Generic[Result]):
    """``functools.cached_property`` without its lock, which a forked child can inherit held."""

    def __init__(self, method: Callable[[Any], Result]) -> None:
        self.method, self.__doc__ = method, method.__doc__

    def __get__(self, instance: Any, owner: Any = None) -> Result:
        if instance is None:
            return self  # type: ignore[return-value]
        return instance.__dict__.setdefault(self.method.__name__, self.method(instance))


Rule = Callable[[Node, list[Any]], Any]
"""Gives a node's value from those of its arguments."""


def evaluate(node: Node, args: list[Any]) -> Any:
    """The rule that says what a graph means."""
    return node.value if node.op is CONSTANT else node.op(*args, **node.params)


def behind(x: Any) -> Iterator[Node]:
    """The node of a traced value, and those that it stands for in the interpreters further out."""
    while type(x) is Tracer:
        yield x.node
        x = getattr(x.node, "stack", x.node.value)  # an example of vmap stands for its stack


class Graph:
    """A function from ``inputs`` to ``outputs``. Any node may serve as an input: that cuts a graph there.

    Graphs are equal when they compute the same thing in the same way.
    """

    def __init__(self, inputs: Sequence[Node], outputs: Sequence[Node]) -> None:
        self.inputs = list(inputs)
        self.outputs = list(outputs)

    @once
    def nodes(self) -> list[Node]:
        """What lies between the inputs and the outputs, in an order in which it can run."""
        return ancestors(self.outputs, self.inputs)

    def values(self, args: Sequence[Value], rule: Rule = evaluate) -> dict[Node, Any]:
        """The value of every node, as ``rule`` gives it. Traced arguments give traced values."""
        env = dict(zip(self.inputs, args, strict=True))
        for node in self.nodes:
            env[node] = rule(node, [env[arg] for arg in node.args])
            if node.line is not None:  # a copy keeps the user's name and line
                for copy in behind(env[node]):
                    if copy.op is node.op:
                        copy.name, copy.line = node.name, node.line
        return env

    def __call__(self, *args: Value) -> list[Any]:
        env = self.values(args)
        return [env[node] for node in self.outputs]

    @once
    def key(self) -> tuple[Any, ...]:
        return fingerprint(self.inputs, self.nodes, self.outputs)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Graph) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        name = {node: f"v{i}" for i, node in enumerate([*self.inputs, *self.nodes])}
        lines = [f"graph({', '.join(f'{name[node]}: {describe(node)}' for node in self.inputs)}):"]
        for node in self.nodes:
            words = [name[arg] for arg in node.args] + [f"{k}={v!r}" for k, v in node.params.items()]
            if node.op is CONSTANT:
                words = [repr(node.value.tolist())]
            lines.append(f"  {name[node]}: {describe(node)} = {node.op.name}({', '.join(words)})")
        return "\n".join([*lines, f"  return {', '.join(name[node] for node in self.outputs)}"])
