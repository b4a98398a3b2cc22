"""Complex values as pairs of real ones, for back ends that know only real numbers."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from loopgrad.graph import ops
from loopgrad.graph.core import CONSTANT, ITEM, Graph, Node, Op, Value, evaluate, placeholder
from loopgrad.graph.loop import Loop, Port, with_nodes
from loopgrad.graph.numpy_api.operands import broadcast
from loopgrad.graph.rewrite import decomposed
from loopgrad.graph.trace import Trace


class Pair(NamedTuple):
    re: Value
    im: Value = None
    """None for 0, so that a real factor costs no more than it must."""

    @property
    def parts(self) -> tuple[Value, Value]:
        return self.re, ops.zeros(self.re.shape, self.re.dtype) if self.im is None else self.im


def is_complex(x: Any) -> bool:
    return x.dtype is not None and x.dtype.kind == "c"


def has_complex(graph: Graph) -> bool:
    return any(
        is_complex(x) or ("loop" in x.params and has_complex(x.params["loop"].step))
        for x in (*graph.inputs, *graph.nodes)
    )


def _product(op: Op, a: Pair, b: Pair, **params: Any) -> Pair:
    times = partial(op, **params)
    if a.im is None:
        return Pair(times(a.re, b.re), None if b.im is None else times(a.re, b.im))
    if b.im is None:
        return Pair(times(a.re, b.re), times(a.im, b.re))
    return Pair(times(a.re, b.re) - times(a.im, b.im), times(a.re, b.im) + times(a.im, b.re))


def _divide(a: Pair, b: Pair) -> Pair:
    if b.im is None:
        return Pair(a.re / b.re, a.parts[1] / b.re)
    size = np.maximum(abs(b.re), abs(b.im))  # keeps the squares in range
    c, d = (np.where(abs(x) == size, np.sign(x) + (size == 0) * (x is b.re), x / size) for x in b)
    re, im = _product(ops.MULTIPLY, a, Pair(c, -d))
    return Pair(re / (norm := (c * c + d * d) * size), im / norm)


def _turned(length: Value, angle: Value) -> Pair:
    return Pair(length * np.cos(angle), ops.SCALE(np.sin(angle), length))


def _log(x: Value, y: Value) -> Pair:
    return Pair(np.log(np.hypot(x, y)), np.arctan2(y, x))


def _sqrt(x: Value, y: Value) -> Pair:
    large = np.sqrt(abs(x) / 2 + np.hypot(x, y) / 2)
    small = np.where(y == 0, 0, abs(y) / (2 * large))
    return Pair(np.where(x < 0, small, large), np.copysign(np.where(x < 0, large, small), y))


def _power(a: Pair, b: Pair) -> Pair:
    x, y = _product(ops.SCALE, b, _log(*a.parts))
    return _turned(np.exp(x), np.where(x == -np.inf, 0, y))


def _tanh(x: Value, y: Value) -> Pair:
    h, t = np.tanh(x), np.tan(y)
    return Pair(h * (1 + t * t) / (norm := 1 + (h * t) ** 2), t / np.cosh(x) ** 2 / norm)


_FUNCTIONS: dict[Op, Callable[[Value, Value], Any]] = {
    ops.REAL: lambda x, y: x,
    ops.IMAG: lambda x, y: y,
    ops.EXP: lambda x, y: _turned(np.exp(x), y),
    ops.EXPM1: lambda x, y: Pair(np.expm1(x) * np.cos(y) - 2 * np.sin(y / 2) ** 2, _turned(np.exp(x), y).im),
    ops.LOG: _log,
    ops.SQRT: _sqrt,
    ops.SIN: lambda x, y: Pair(np.sin(x) * np.cosh(y), np.cos(x) * np.sinh(y)),
    ops.COS: lambda x, y: Pair(np.cos(x) * np.cosh(y), -np.sin(x) * np.sinh(y)),
    ops.SINH: lambda x, y: Pair(np.sinh(x) * np.cos(y), np.cosh(x) * np.sin(y)),
    ops.COSH: lambda x, y: Pair(np.cosh(x) * np.cos(y), np.sinh(x) * np.sin(y)),
    ops.TANH: _tanh,
}
_RULES: dict[Op, Callable[..., Any]] = {
    **{op: partial(_product, op) for op in (ops.MULTIPLY, ops.SCALE, ops.EINSUM)},
    **{op: lambda z, f=f: f(*z.parts) for op, f in _FUNCTIONS.items()},
    ops.COMPLEX: lambda x, y: Pair(x, y),
    ops.CONJ: lambda z: Pair(z.re, None if z.im is None else -z.im),
    ops.DIVIDE: _divide,
    ops.POWER: _power,
    ops.EQUAL: lambda a, b: (a.re == b.re) & (a.parts[1] == b.parts[1]),
}


def _linear(node: Node, args: list[Any]) -> Pair:
    """The operation on each part."""
    params = node.params | ({"dtype": np.finfo(node.dtype).dtype} if node.op is ops.CAST else {})
    re = node.op(*[x.re if type(x) is Pair else x for x in args], **params)
    if all(x.im is None for x in args if type(x) is Pair):
        return Pair(re)
    if node.op.elementwise:
        args = [Pair(re.dtype.type(0)) if type(x) is Pair and x.im is None else x for x in args]
    im = node.op(*[x.parts[1] if type(x) is Pair else x for x in args], **params)
    return Pair(re, broadcast(im, node.shape))


def _spread(values: Sequence[Any]) -> list[Value]:
    return [part for x in values for part in (x.parts if type(x) is Pair else [x])]


def _gathered(parts: Sequence[Value], kinds: Sequence[np.dtype]) -> list[Any]:
    rest = iter(parts)
    return [Pair(next(rest), next(rest)) if dtype.kind == "c" else next(rest) for dtype in kinds]


def _taken_apart(z: Value) -> Any:
    return Pair(ops.REAL(z), ops.IMAG(z)) if is_complex(z) else z


def _rule(node: Node, args: list[Any], keeps_rows: bool = False) -> Any:
    if "loop" in node.params and has_complex((loop := node.params["loop"]).step):
        results = node.op(*_spread(args), **node.params | {"loop": paired_loop(loop)})
        return _gathered(results, [y.dtype for y in loop.step.outputs])
    if node.op is ITEM or not any(map(is_complex, (node, *node.args))):
        return evaluate(node, args)
    if node.op is CONSTANT:
        return Pair(node.value.real, node.value.imag if node.value.imag.any() else None)
    if keeps_rows and node.op is ops.CAST and type(args[0]) is not Pair:
        x = _linear(node, args).re
        return Pair(x, np.where(x == x, x.dtype.type(0), 0))
    if node.op in _RULES:
        return _RULES[node.op](*args, **node.params)
    if node.op in ops.LINEAR:
        return _linear(node, args)
    result = evaluate(node, [ops.COMPLEX(*x.parts) if type(x) is Pair else x for x in args])  # for NumPy
    return list(map(_taken_apart, result)) if node.dtype is None else _taken_apart(result)


def _has_rule(node: Node) -> bool:
    plain = not node.op.stage and not any(map(is_complex, (node, *node.args)))
    return plain or node.op in _RULES or node.op in ops.LINEAR


def _rewritten(graph: Graph, like: list[Node], enter: Any, leave: Any, rule: Any = _rule) -> Graph:
    graph = decomposed(graph, _has_rule)
    with Trace(fixed=True, keeps_loops=True) as trace, np.errstate(all="ignore"):
        trace.watcher = None
        inputs = [trace.input(x.shape, x.dtype) for x in like]
        env = graph.values(enter(inputs), rule)
        return Graph([x.node for x in inputs], list(map(trace.node, leave([env[y] for y in graph.outputs]))))


def paired(graph: Graph) -> Graph:
    """The graph in real numbers. A complex input or output gets a last axis of two parts, as in memory.

    An operation that has neither a rule here nor a decomposition stays complex, for NumPy to run.
    """
    return _rewritten(
        graph,
        [placeholder((*x.shape, 2), np.finfo(x.dtype).dtype) if is_complex(x) else x for x in graph.inputs],
        lambda xs: [Pair(x[..., 0], x[..., 1]) if is_complex(z) else x for x, z in zip(xs, graph.inputs)],
        lambda ys: [np.stack(y.parts, -1) if type(y) is Pair else y for y in ys],
    )


def paired_loop(loop: Loop) -> Loop:
    """The loop in which each complex operand and result is two."""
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
        enter = partial(_gathered, kinds=[x.dtype for x in step.inputs])
        # A 0 that came from no row would let rows past their length count in a sum.
        rule = partial(_rule, keeps_rows=bool(loop.masked and loop.rows and loop.rows.sums))
        step = _rewritten(step, [port.node for port in inputs], enter, _spread, rule)
        loop.memo[paired_loop] = replace(
            loop,
            inputs=with_nodes(inputs, step.inputs),
            outputs=with_nodes(outputs, step.outputs),
            axes_given=True,
        )
    return loop.memo[paired_loop]
