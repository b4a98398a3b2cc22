"""The data structures that every stage of the pipeline shares: operations, nodes and graphs.

- An ``Op`` is a primitive, such as ``add``, with its rules. ``graph.ops`` defines most of them.
- A ``Node`` is one use of an ``Op`` on other nodes. It knows its shape and dtype.
- A ``Graph`` is a function from input nodes to output nodes, like a jaxpr.

A graph is evaluated by calling each node's ``Op`` in turn. On NumPy arrays that computes the results; on
traced values it records a new graph, which is how derivatives and compiler passes are written.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from loopgrad.graph.tracer import Interpreter, Tracer

Item = TypeVar("Item")
Result = TypeVar("Result")
Shape = tuple[int, ...]
ShapeAndType = tuple[Shape, np.dtype]
AxisArg = int | tuple[int, ...] | None
"""What NumPy's reductions take as ``axis``: one axis, several, or None for all."""
Labels = Sequence[Hashable]
"""A label for each axis of one array. See ``axis_labels``."""
AxisLabels = tuple[list[Labels], Labels]
"""The labels of each argument of an operation, and those of its result."""
Value = Any  # a NumPy array, a NumPy scalar or a Tracer: anything with a shape and a dtype


class Shaped(Protocol):
    """Whatever has a shape and a dtype: a node, a traced value or a NumPy array."""

    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> np.dtype: ...


_capturing: ContextVar[Interpreter | None] = ContextVar("capturing", default=None)


@contextmanager
def capturing(interpreter: Interpreter | None) -> Iterator[None]:
    """A context in which ``interpreter`` also takes the operations that would go to an older one.

    A branch of ``cond`` is traced so, to keep its work on closed-over values inside it. None turns that off.
    """
    token = _capturing.set(interpreter)
    try:
        yield
    finally:
        _capturing.reset(token)


@dataclass(frozen=True, eq=False, repr=False)
class Op:
    """One primitive operation, with all the rules that the pipeline needs for it.

    Calling it computes the result or, if an argument is traced, hands the call to the newest interpreter
    among the arguments. The caller casts the operands to a common dtype first. Parameters are passed by
    keyword, are fixed when the graph is traced, and must be hashable.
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
    """Whether it works entry by entry. If so, ``run`` and ``infer`` must broadcast all of its arguments."""
    view: bool = False
    """Whether the result only rearranges the first argument, with no copy."""
    save_for_backward: bool = False
    """Whether a backward scan should save the result rather than compute it again."""
    linearize: Callable[..., Any] | None = None
    """In place of ``vjp`` for an operation with a list of results, which ``ITEM`` nodes pick from:
    ``linearize(wanted, *args, **params)`` gives ``(results, pullback)``."""
    stage: Callable[..., Any] | None = None
    """Turns Python functions among the parameters into graphs: ``stage(args, params)`` gives both anew."""
    axes: Callable[..., AxisLabels] | None = None
    """``axes(out, *args, **params)`` labels the axes of each argument and of the result: see ``axis_labels``.
    An elementwise operation needs none."""
    decompose: Callable[..., Any] | None = None
    """``decompose(*args, **params)`` is the result in other traced operations, for back ends that lack this
    one, or None at sizes where NumPy serves better. It is never differentiated."""
    selects: Callable[..., Value | None] | None = None
    """For a choice such as ``where``: ``selects(i, out, *args, **params)`` is true at the entries where the
    result is taken from argument ``i``, or None for all of them. ``autodiff.liveness`` reads it."""
    singular: Callable[..., Value | None] | None = None
    """``singular(i, out, *args, **params)`` is true at the entries of the result whose slope for argument
    ``i`` is infinite or undefined, as for ``sqrt`` at 0, or None for none. ``autodiff.liveness`` reads it."""

    def __call__(self, *args: Value, **params: Any) -> Any:
        newest = None
        for arg in args:
            if type(arg) is Tracer and (newest is None or arg.interpreter.level > newest.level):
                newest = arg.interpreter
        if newest is None:
            return self.run(*args, **params)
        if (branch := _capturing.get()) is not None and branch.level > newest.level:
            newest = branch
        result = newest.apply(self, args, params)
        return args[0].viewed_as(result, self, params) if self.view else result

    def __repr__(self) -> str:
        return self.name


class Node:
    """One use of an operation in a graph.

    Attributes:
        op: The operation.
        args: The nodes that it is applied to.
        params: Its keyword parameters.
        shape: The shape of the result.
        dtype: The dtype of the result. None if there is a list of results, which ``ITEM`` nodes pick from.
        value: The result itself, on constants and on every node of a tape. Otherwise None.
        name: The user's variable for it, set only while ``show`` watches.
        line: The user's line of code that made it, set only while ``show`` watches.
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
    """Define a kind of node that has no arguments, and so is never run."""
    return Op(name, NotImplemented, NotImplemented)


INPUT = _leaf("input")
CONSTANT = _leaf("constant")
VALUE = _leaf("value")  # a result of an interpreter that keeps no graph, as under vmap and jvp
ITEM = Op("item", lambda results, *, index: results[index], NotImplemented)


def placeholder(shape: Shape, dtype: np.dtype) -> Node:
    """A node for an input of a graph."""
    return Node(INPUT, (), {}, shape, dtype)


def constant(value: Value) -> Node:
    """A node that holds a fixed value."""
    return Node(CONSTANT, (), {}, value.shape, value.dtype, value)


def describe(x: Shaped) -> str:
    """The dtype and shape of an array or node as text, such as ``float32[8, 3]``."""
    return f"{x.dtype}[{', '.join(map(str, x.shape))}]"


def make_node(op: Op, *args: Node, **params: Any) -> Node:
    """A new node for ``op(*args, **params)``, with its shape and dtype inferred."""
    return Node(op, args, params, *op.infer(*args, **params))


def broadcast_labels(out: Shaped, *args: Shaped, **params: object) -> AxisLabels:
    """The ``axes`` rule of elementwise operations: which axis of the result each argument's axes run along.

    An axis is labelled with the number of the result's axis that broadcasting lines it up with, or with None
    if it is stretched from size 1. The batch axis is followed through a step by such labels.
    """
    own = range(len(out.shape))
    of_args: list[Labels] = []
    for arg in args:
        aligned = own[len(own) - len(arg.shape) :]
        of_args.append([i if n == out.shape[i] else None for i, n in zip(aligned, arg.shape)])
    return of_args, own


def axis_labels(node: Node) -> AxisLabels:
    """Label the axes of each argument and of the result, as ``einsum`` does.

    Axes with the same label run side by side: entry ``n`` of one meets only entry ``n`` of the other. A label
    that the result lacks is summed over. None marks an axis whose entries are mixed or moved. A matrix
    product has ``(["ij", "jk"], "ik")``. This is how the batch axis is followed through a step.
    """
    if rule := broadcast_labels if node.op.elementwise else node.op.axes:
        return rule(node, *node.args, **node.params)
    return [[None] * len(arg.shape) for arg in node.args], [None] * len(node.shape)


def ancestors(
    outputs: Iterable[Item], known: Iterable[Item] = (), args_of: Callable[[Item], Any] = attrgetter("args")
) -> list[Item]:
    """Every node that ``outputs`` depend on, themselves included, in topological order.

    The search stops at the nodes in ``known``, and leaves them out. It keeps its own stack, since a graph can
    be far deeper than Python's recursion limit.
    """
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


def fingerprint(
    inputs: Sequence[Node], nodes: Sequence[Node], outputs: Sequence[Node]
) -> tuple[Hashable, ...]:
    """A hashable value that is equal for equal computations. ``nodes`` are in running order.

    It is the key by which graphs are compared, so that tracing the same step again finds its cached loop and
    machine code.
    """
    number = dict(zip([*inputs, *nodes], itertools.count())).__getitem__
    parts: list[Hashable] = [(node.shape, node.dtype) for node in inputs]
    for node in nodes:
        if node.op is CONSTANT:
            parts += node.op, node.shape, node.dtype, node.value.tobytes()
        else:
            parts += node.op, *map(number, node.args), *node.params.items()
    return (*parts, None, *map(number, outputs))


class cached_property(Generic[Result]):
    """``functools.cached_property`` without its lock, which a forked child can inherit held."""

    def __init__(self, method: Callable[[Any], Result]) -> None:
        self.method, self.__doc__ = method, method.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> Result:
        if instance is None:
            return self  # type: ignore[return-value]
        return instance.__dict__.setdefault(self.method.__name__, self.method(instance))


Rule = Callable[[Node, list[Value]], Any]
"""``rule(node, values of its arguments)`` gives the node's value. A rewrite of a graph is such a rule."""


def evaluate(node: Node, args: list[Value]) -> Any:
    """The default rule: apply the node's operation to the values of its arguments."""
    return node.value if node.op is CONSTANT else node.op(*args, **node.params)


def underlying_nodes(x: object) -> Iterator[Node]:
    """The node of a traced value, then the node that it wraps in each interpreter further out.

    Under ``jit(grad(f))`` a value has a node on the tape, whose own value is traced by ``jit``.

    A tape here is the record that ``grad`` keeps. ``Graph.values`` walks these nodes to give each copy of an
    operation the user's variable name and line.
    """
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

    @cached_property
    def nodes(self) -> list[Node]:
        """The nodes between the inputs and the outputs, in topological order."""
        return ancestors(self.outputs, self.inputs)

    def values(self, args: Sequence[Value], rule: Rule = evaluate) -> dict[Node, Any]:
        """The value of every node, as ``rule`` gives it. Traced arguments give traced values."""
        env = dict(zip(self.inputs, args, strict=True))
        for node in self.nodes:
            env[node] = rule(node, [env[arg] for arg in node.args])
            if node.line is not None:  # a copy keeps the user's name and line
                for copy in underlying_nodes(env[node]):
                    if copy.op is node.op:
                        copy.name, copy.line = node.name, node.line
        return env

    def __call__(self, *args: Value) -> list[Value]:
        env = self.values(args)
        return [env[node] for node in self.outputs]

    @cached_property
    def key(self) -> tuple[Hashable, ...]:
        """The graph's ``fingerprint``, by which graphs are compared and hashed."""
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
