"""Elementwise operations as formulas, and their slopes, which are the engine's own rules written out."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np

from loopgrad.graph import ops
from loopgrad.graph.core import CONSTANT, Graph, Node, Op, made, placeholder
from loopgrad.graph.trace import to_graph
from loopgrad.show.formulas.expressions import (
    ONE,
    ZERO,
    Apply,
    Expr,
    Number,
    add,
    divide,
    multiply,
    number,
    power,
    rebuilt,
    subtract,
)

_OPPOSITES = {"<": ">=", "<=": ">", "=": "!=", ">=": "<", ">": "<=", "!=": "="}
_REAL = placeholder((), np.dtype(float))


def call(op: Op, x: Expr) -> Expr:
    """A function of one real number."""
    return Apply(op.name, (x,), node=made(op, _REAL))


def compare(relation: str, a: Expr, b: Expr) -> Expr:
    """1 where the relation holds, and else 0. A number goes on the right."""
    mirrored = relation.translate(str.maketrans("<>", "><"))
    return Apply(mirrored, (b, a)) if isinstance(a, Number) else Apply(relation, (a, b))


def _negated(condition: Expr) -> Expr:
    if isinstance(condition, Apply) and condition.function in _OPPOSITES:
        return Apply(_OPPOSITES[condition.function], condition.args)
    return subtract(1, condition)


# What is written as algebra. Any other operation is a function of its own name.
_ALGEBRA: dict[Op, Callable[..., Expr]] = {
    ops.ADD: add,
    ops.SUBTRACT: subtract,
    ops.NEGATIVE: lambda x: multiply(-1, x),
    ops.MULTIPLY: multiply,
    ops.SCALE: multiply,
    ops.TIP: lambda g, slope, length: multiply(g, slope),
    ops.KINK: lambda g, sign, x: multiply(g, sign),
    ops.PATCH: lambda where, value, same: same,
    ops.DIVIDE: divide,
    ops.FLOOR_DIVIDE: lambda a, b: call(ops.FLOOR, divide(a, b)),
    ops.POWER: power,
    ops.WHOLE_POWER: lambda x, *, n: power(x, n),
    ops.EXPM1: lambda x: subtract(call(ops.EXP, x), 1),
    ops.LOG1P: lambda x: call(ops.LOG, add(1, x)),
    ops.LOGADDEXP: lambda a, b: call(ops.LOG, add(call(ops.EXP, a), call(ops.EXP, b))),
    ops.WHERE: lambda c, a, b: add(multiply(c, a), multiply(_negated(c), b)),
    ops.LESS: functools.partial(compare, "<"),
    ops.LESS_EQUAL: functools.partial(compare, "<="),
    ops.EQUAL: functools.partial(compare, "="),
    ops.NOT_EQUAL: functools.partial(compare, "!="),
    ops.CHECK_INDEX: lambda x, **checks: x,
    ops.CHECK: lambda ok, x, **checks: x,
    ops.CAST: lambda x, *, dtype: x,
}
_LOGIC: dict[Op, Callable[..., Expr]] = {
    ops.AND: multiply,
    ops.XOR: functools.partial(compare, "!="),
    ops.NOT: _negated,
}
_NAMES = {ops.MAXIMUM: "max", ops.MINIMUM: "min", ops.REMAINDER: "mod", ops.STOP_GRADIENT: "stop"}


def written(node: Node, args: Sequence[Expr]) -> Expr:
    """One entry of an elementwise node, from those of its arguments."""
    op, kinds = node.op, node.args[0].dtype.kind + node.dtype.kind
    if op is ops.CAST and kinds in ("fb", "ib", "ub"):
        return compare("!=", args[0], ZERO)
    if op is ops.CAST and kinds in ("fi", "fu"):
        return Apply("trunc", (args[0],), node=node)
    if (
        op is ops.CAST and kinds[1] == "u" and not np.can_cast(node.args[0].dtype, node.dtype)
    ):  # it wraps round
        return Apply(node.dtype.name, (args[0],), node=node)
    if op is ops.NOT_EQUAL and args[0] == args[1]:
        return Apply("isnan", (args[0],), node=node)
    if node.dtype.kind == "b" and op in (ops.OR, ops.ADD):
        return Apply("max", tuple(args), node=node)
    if rule := (node.dtype.kind == "b" and _LOGIC.get(op)) or _ALGEBRA.get(op):
        return rule(*args, **node.params)
    return Apply(_NAMES.get(op, op.name), (*args, *map(number, node.params.values())), node=node)


def _is_writable(node: Node) -> bool:
    plain = node.op in _ALGEBRA or all(isinstance(x, int | float) for x in node.params.values())
    return node.op.elementwise and plain and all(x.dtype.kind in "fiub" for x in (node, *node.args))


def has_formula(node: Node) -> bool:
    """Whether ``node`` is an elementwise operation on real numbers, and its derivative is made of such."""
    if not _is_writable(node):
        return False
    rules = [] if node.op in _ALGEBRA else filter(None, _rules(node))
    return all(x.op is CONSTANT or _is_writable(x) for rule in rules for x in rule.nodes)


def _rules(node: Node) -> list[Graph | None]:
    """For each argument, its cotangent from that of the result, the result and the arguments; None for 0."""
    return _traced_rules(node.op, tuple(node.params.items()), *[x.dtype for x in (node, *node.args)])


@functools.cache
def _traced_rules(op: Op, params: Any, *dtypes: np.dtype) -> list[Graph | None]:
    def rule(i: int, *values: Any) -> list[Any]:
        g = (
            op.vjp(i, *values, **dict(params))
            if op.vjp and dtypes[0].kind + dtypes[i + 1].kind == "ff"
            else None
        )
        return [] if g is None else [g]

    like = [_REAL if dtype.kind == "f" else placeholder((), dtype) for dtype in (dtypes[0], *dtypes)]
    graphs = [to_graph(functools.partial(rule, i), like, fixed=True)[0] for i in range(len(dtypes) - 1)]
    return [graph if graph.outputs else None for graph in graphs]


def has_ties(node: Node, samples: Callable[[Node], list[Any]]) -> bool:
    """Whether an equality that the node's derivative tests, as for a tie or a kink, holds in its values."""
    for rule in filter(None, _rules(node)):
        if tests := [x for x in rule.nodes if x.op is ops.EQUAL]:
            values = [samples(x) for x in (node, node, *node.args)]
            with np.errstate(all="ignore"):
                for t in range(len(values[0])):
                    if any(map(np.any, Graph(rule.inputs, tests)(*[x[t % len(x)] for x in values]))):
                        return True
    return False


def slopes(function: Apply) -> list[Expr]:
    """The slope of a function for each argument of its node. Without ties, their case is left out."""
    assert function.node is not None
    untied: list[set[Expr]] = []

    def write(node: Node, args: list[Expr]) -> Expr:
        if node.op is CONSTANT:
            near = Fraction(float(node.value)).limit_denominator(16) if np.isfinite(node.value) else None
            return number(near if near is not None and float(near) == node.value else node.value)
        if node.op is ops.EQUAL and not function.ties:
            untied.append(set(args))
            return ZERO
        return _ALGEBRA[ops.WHERE](*args) if node.op is ops.PATCH else written(node, args)

    def strict(e: Expr) -> Expr:
        if isinstance(e, Apply) and e.function in ("<=", ">=") and set(e.args) in untied:
            return replace(e, function=e.function[0])
        return e if e in function.args else rebuilt(e, strict)

    args = [ONE, function, *function.args[: len(function.node.args)]]
    return [
        strict(rule.values(args, write)[rule.outputs[0]]) if rule else ZERO for rule in _rules(function.node)
    ]
