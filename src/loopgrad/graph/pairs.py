"""A rewrite that turns complex values into pairs of real ones, for back ends that know only real numbers.

The compiler and the exports run it first, on a graph (``as_real_pairs``) or a loop (``paired_loop``) whose
derivatives have already been taken. For complex ``a`` and ``b``:

    c = a * b           ->      c_re = a_re * b_re - a_im * b_im
    y = real(c)                 c_im = a_re * b_im + a_im * b_re      (dropped, since nothing uses it)
                                y = c_re

While it runs, a complex node's value is a ``Pair`` of traced arrays, each with the shape of that node.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from loopgrad.graph import ops
from loopgrad.graph.core import (
    CONSTANT,
    ITEM,
    AxisLabels,
    Graph,
    Node,
    Op,
    Rule,
    Shape,
    ShapeAndType,
    Shaped,
    Value,
    axis_labels,
    evaluate,
    make_node,
    placeholder,
)
from loopgrad.graph.loop import Loop, Port, with_nodes
from loopgrad.graph.numpy_api.operands import broadcast
from loopgrad.graph.rewrite import decomposed
from loopgrad.graph.trace import Trace
from loopgrad.graph.types import Array


class Pair(NamedTuple):
    """A complex value as two real arrays of one shape."""

    re: Array
    im: Array | None = None
    """None for 0, so that a real factor costs no more than it must."""

    @property
    def parts(self) -> tuple[Array, Array]:
        """Both parts as arrays, with zeros in place of None."""
        return self.re, ops.zeros(self.re.shape, self.re.dtype) if self.im is None else self.im


Rewritten = Array | Pair
"""What a node becomes: a ``Pair`` if it is complex, and an array otherwise."""


def is_complex(x: Shaped) -> bool:
    """Whether an array or a node is complex. A node with several results has no dtype, and is not."""
    return x.dtype is not None and x.dtype.kind == "c"


def has_complex(graph: Graph) -> bool:
    """Whether any value in the graph is complex, including in the steps of its loops."""
    return any(
        is_complex(x) or ("loop" in x.params and has_complex(x.params["loop"].step))
        for x in (*graph.inputs, *graph.nodes)
    )


def _product(op: Op, a: Pair, b: Pair, **params: object) -> Pair:
    """The complex form of ``op``, which is any product that is linear in each factor. Terms that are 0 are
    left out.
    """
    times = partial(op, **params)
    if a.im is None:
        return Pair(times(a.re, b.re), None if b.im is None else times(a.re, b.im))
    if b.im is None:
        return Pair(times(a.re, b.re), times(a.im, b.re))
    return Pair(times(a.re, b.re) - times(a.im, b.im), times(a.re, b.im) + times(a.im, b.re))


def _divide(a: Pair, b: Pair) -> Pair:
    """``a * conj(b) / abs(b)**2``, with ``b`` first divided by its larger part, so that no square
    overflows."""
    if b.im is None:
        return Pair(a.re / b.re, a.parts[1] / b.re)
    size = np.maximum(abs(b.re), abs(b.im))
    # The larger part becomes its sign, which also serves if it is infinite. A divisor of 0 becomes 1 + 0j.
    c = np.where(abs(b.re) == size, np.sign(b.re) + (size == 0), b.re / size)
    d = np.where(abs(b.im) == size, np.sign(b.im), b.im / size)
    re, im = _product(ops.MULTIPLY, a, Pair(c, -d)).parts
    divisor = (c * c + d * d) * size
    return Pair(re / divisor, im / divisor)


def _from_polar(length: Array, angle: Array) -> Pair:
    """``length * exp(1j * angle)``. At the angle 0 it is real, even for an infinite length."""
    return Pair(length * np.cos(angle), ops.SCALE(np.sin(angle), length))


def _log(x: Array, y: Array) -> Pair:
    return Pair(np.log(np.hypot(x, y)), np.arctan2(y, x))


def _sqrt(x: Array, y: Array) -> Pair:
    """The principal root of ``x + iy``. Its larger part is found first, since nothing cancels there."""
    large = np.sqrt(abs(x) / 2 + np.hypot(x, y) / 2)
    small = np.where(y == 0, 0, abs(y) / (2 * large))
    return Pair(np.where(x < 0, small, large), np.copysign(np.where(x < 0, large, small), y))


def _power(a: Pair, b: Pair) -> Pair:
    """``exp(b * log(a))``. The product is a ``scale``, so that ``0**0`` is 1."""
    x, y = _product(ops.SCALE, b, _log(*a.parts)).parts
    return _from_polar(np.exp(x), np.where(x == -np.inf, 0, y))


def _tanh(x: Array, y: Array) -> Pair:
    """``tanh(x + iy)``, from the real ``tanh`` and ``tan``, so that a large ``x`` does not overflow."""
    h, t = np.tanh(x), np.tan(y)
    divisor = 1 + (h * t) ** 2
    return Pair(h * (1 + t * t) / divisor, t / np.cosh(x) ** 2 / divisor)


# Functions of one complex number, from its real part x and its imaginary part y.
_ON_PARTS: dict[Op, Callable[[Array, Array], Rewritten]] = {
    ops.REAL: lambda x, y: x,
    ops.IMAG: lambda x, y: y,
    ops.EXP: lambda x, y: _from_polar(np.exp(x), y),
    ops.EXPM1: lambda x, y: Pair(
        np.expm1(x) * np.cos(y) - 2 * np.sin(y / 2) ** 2, _from_polar(np.exp(x), y).im
    ),
    ops.LOG: _log,
    ops.SQRT: _sqrt,
    ops.SIN: lambda x, y: Pair(np.sin(x) * np.cosh(y), np.cos(x) * np.sinh(y)),
    ops.COS: lambda x, y: Pair(np.cos(x) * np.cosh(y), -np.sin(x) * np.sinh(y)),
    ops.SINH: lambda x, y: Pair(np.sinh(x) * np.cos(y), np.cosh(x) * np.sin(y)),
    ops.COSH: lambda x, y: Pair(np.cosh(x) * np.cos(y), np.sinh(x) * np.sin(y)),
    ops.TANH: _tanh,
}
# Each operation that does not act on the parts separately, as a function of the rewritten arguments.
_RULES: dict[Op, Callable[..., Rewritten]] = {
    **{op: partial(_product, op) for op in (ops.MULTIPLY, ops.SCALE, ops.EINSUM)},
    **{op: lambda z, f=f: f(*z.parts) for op, f in _ON_PARTS.items()},
    ops.COMPLEX: lambda x, y: Pair(x, y),
    ops.CONJ: lambda z: Pair(z.re, None if z.im is None else -z.im),
    ops.DIVIDE: _divide,
    ops.POWER: _power,
    ops.EQUAL: lambda a, b: (a.re == b.re) & (a.parts[1] == b.parts[1]),
}


def _on_each_part(node: Node, args: list[Rewritten]) -> Pair:
    """Apply one of ``ops.LINEAR`` to the real parts, and then to the imaginary ones."""
    params = node.params | ({"dtype": np.finfo(node.dtype).dtype} if node.op is ops.CAST else {})
    re = node.op(*[x.re if type(x) is Pair else x for x in args], **params)
    if all(x.im is None for x in args if type(x) is Pair):
        return Pair(re)
    if node.op.elementwise:  # where one zero serves for a whole array of them
        args = [Pair(re.dtype.type(0)) if type(x) is Pair and x.im is None else x for x in args]
    return Pair(re, node.op(*[x.parts[1] if type(x) is Pair else x for x in args], **params))


def _with_shape(value: Rewritten, shape: Shape) -> Rewritten:
    """A rule's result with each part in the node's shape. A part may have come from the narrower operands."""
    if not isinstance(value, Pair):
        return broadcast(value, shape)
    return Pair(broadcast(value.re, shape), None if value.im is None else broadcast(value.im, shape))


def _flatten_pairs(values: Sequence[Rewritten]) -> list[Array]:
    """The values, with two arrays in place of each pair."""
    return [part for x in values for part in (x.parts if isinstance(x, Pair) else [x])]


def _unflatten_pairs(parts: Sequence[Array], kinds: Sequence[np.dtype]) -> list[Rewritten]:
    """The inverse of ``_flatten_pairs``, given the dtypes of the original values."""
    rest = iter(parts)
    return [Pair(next(rest), next(rest)) if dtype.kind == "c" else next(rest) for dtype in kinds]


def _as_pair_if_complex(z: Array) -> Rewritten:
    return Pair(ops.REAL(z), ops.IMAG(z)) if is_complex(z) else z


@cache
def on_parts(op: Op) -> Op:
    """The form of an operation with no rule here, such as an FFT, that takes and gives real arrays.

    Its parameter ``parts`` says, for each argument of ``op``, how many arrays stand for it: 0 for an argument
    that is passed as it is, 1 for a complex one that has only a real part, and 2 for both parts. A complex
    result gets a last axis of two parts.
    """

    def run(*arrays: np.ndarray, parts: Shape, **params: object) -> np.ndarray:
        rest, args = iter(arrays), []
        for count in parts:
            x = next(rest)
            args.append(ops.COMPLEX(x, next(rest) if count == 2 else np.zeros_like(x)) if count else x)
        y = np.asarray(op.run(*args, **params))
        return np.ascontiguousarray(y[..., None]).view(y.real.dtype) if is_complex(y) else y

    def original(args: Sequence[Shaped], parts: Shape, params: dict[str, object]) -> Node:
        """A node of ``op`` itself, on arguments of the shapes and dtypes that these stand for."""
        inputs, position = [], 0
        for count in parts:
            x = args[position]
            inputs.append(placeholder(x.shape, np.promote_types(x.dtype, np.complex64) if count else x.dtype))
            position += max(count, 1)
        return make_node(op, *inputs, **params)

    def infer(*args: Shaped, parts: Shape, **params: object) -> ShapeAndType:
        y = original(args, parts, params)
        return ((*y.shape, 2), np.finfo(y.dtype).dtype) if is_complex(y) else (y.shape, y.dtype)

    def axes(out: Shaped, *args: Shaped, parts: Shape, **params: object) -> AxisLabels:
        """Label the axes as ``op`` itself does, once for each part. The result's axis of parts gets None."""
        y = original(args, parts, params)
        of_args, of_result = axis_labels(y)
        of_parts = [labels for labels, count in zip(of_args, parts) for _ in range(max(count, 1))]
        return of_parts, [*of_result, None] if is_complex(y) else of_result

    return Op(op.name, run, infer, axes=axes)


def _call_on_parts(node: Node, args: list[Rewritten]) -> Rewritten:
    """Compute a complex operation that has no rule in real arithmetic here, such as an FFT.

    It stays one node, of the form that ``on_parts`` makes, which takes the parts as separate real arrays and
    gives a complex result with a last axis of two.
    """
    arrays, counts = [], []
    for arg in args:
        own = [part for part in arg if part is not None] if isinstance(arg, Pair) else [arg]
        arrays += [broadcast(x, node.shape) for x in own] if node.op.elementwise else own
        counts.append(len(own) if isinstance(arg, Pair) else 0)
    y = on_parts(node.op)(*arrays, parts=tuple(counts), **node.params)
    return Pair(y[..., 0], y[..., 1]) if is_complex(node) else y


def _rewrite_node(node: Node, args: list[Value], keeps_rows: bool = False) -> Rewritten | list[Rewritten]:
    """The rewrite's rule: a node's value from the rewritten values of its arguments.

    With ``keeps_rows``, the imaginary part of a real value is zeros that depend on it, and so have its rows.
    """
    if "loop" in node.params and has_complex((loop := node.params["loop"]).step):
        results = node.op(*_flatten_pairs(args), **node.params | {"loop": paired_loop(loop)})
        return _unflatten_pairs(results, [y.dtype for y in loop.step.outputs])
    if node.op is ITEM or not any(map(is_complex, (node, *node.args))):
        return evaluate(node, args)
    if node.op is CONSTANT:
        return Pair(node.value.real, node.value.imag if node.value.imag.any() else None)
    if keeps_rows and node.op is ops.CAST and type(args[0]) is not Pair:
        x = _on_each_part(node, args).re
        return Pair(x, np.where(x == x, x.dtype.type(0), 0))
    if node.op in _RULES:
        return _with_shape(_RULES[node.op](*args, **node.params), node.shape)
    if node.op in ops.LINEAR:
        return _with_shape(_on_each_part(node, args), node.shape)
    if node.dtype is not None:
        return _call_on_parts(node, args)
    # An operation with several results stays complex, and NumPy will run it.
    results = evaluate(node, [ops.COMPLEX(*x.parts) if type(x) is Pair else x for x in args])
    return list(map(_as_pair_if_complex, results))


def _has_rule(node: Node) -> bool:
    """Whether ``_rewrite_node`` can take this node as it is. Others are decomposed first, if they can be."""
    plain = not node.op.stage and not any(map(is_complex, (node, *node.args)))
    return plain or node.op in _RULES or node.op in ops.LINEAR


def _rewrite_graph(
    graph: Graph,
    like: list[Node],
    enter: Callable[[list[Value]], list[Rewritten]],
    leave: Callable[[list[Rewritten]], list[Array]],
    rule: Rule = _rewrite_node,
) -> Graph:
    """Trace the graph again in pairs.

    Args:
        graph: The graph to rewrite.
        like: The shapes and dtypes of the new graph's inputs.
        enter: Makes the values of the old graph's inputs from the new graph's.
        leave: Makes the new graph's outputs from the values of the old graph's.
        rule: The rule for each node.
    """
    graph = decomposed(graph, _has_rule)
    with Trace(fixed=True, keeps_loops=True) as trace, np.errstate(all="ignore"):
        trace.watcher = None
        inputs = [trace.input(x.shape, x.dtype) for x in like]
        env = graph.values(enter(inputs), rule)
        return Graph([x.node for x in inputs], list(map(trace.node, leave([env[y] for y in graph.outputs]))))


def as_real_pairs(graph: Graph) -> Graph:
    """The graph in real numbers. A complex input or output gets a last axis of two parts, as in memory.

    An operation that has neither a rule here nor a decomposition gives way to its ``on_parts`` form.
    """

    def enter(inputs: list[Array]) -> list[Rewritten]:
        return [Pair(x[..., 0], x[..., 1]) if is_complex(z) else x for x, z in zip(inputs, graph.inputs)]

    def leave(outputs: list[Rewritten]) -> list[Array]:
        return [np.stack(y.parts, -1) if isinstance(y, Pair) else y for y in outputs]

    like = [placeholder((*x.shape, 2), np.finfo(x.dtype).dtype) if is_complex(x) else x for x in graph.inputs]
    return _rewrite_graph(graph, like, enter, leave)


def paired_loop(loop: Loop) -> Loop:
    """The loop in real numbers, with two ports in place of each complex one. It is cached."""
    if paired_loop not in loop.memo:
        step = loop.flat

        def parts(ports: Sequence[Port]) -> list[Port]:
            """Each real port as it is, and two ports for each complex one."""
            found = []
            for port in loop.with_axes(ports):
                if is_complex(port.node):
                    real = placeholder(port.node.shape, np.finfo(port.node.dtype).dtype)
                    found += [replace(port, node=real, name=(port.name, part)) for part in Pair._fields]
                else:
                    found.append(port)
            return found

        inputs, outputs = parts(loop.inputs), parts(loop.outputs)
        enter = partial(_unflatten_pairs, kinds=[x.dtype for x in step.inputs])
        # A 0 that came from no row would let rows past their length count in a sum.
        rule = partial(_rewrite_node, keeps_rows=bool(loop.masked and loop.rows and loop.rows.sums))
        step = _rewrite_graph(step, [port.node for port in inputs], enter, _flatten_pairs, rule)
        loop.memo[paired_loop] = replace(
            loop,
            inputs=with_nodes(inputs, step.inputs),
            outputs=with_nodes(outputs, step.outputs),
            axes_given=True,
        )
    return loop.memo[paired_loop]
