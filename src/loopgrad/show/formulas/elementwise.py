"""Formulas for elementwise operations, and for their slopes.

``lifting`` calls ``entry_formula`` to write a gate, and ``calculus`` calls ``slopes`` to differentiate a
function. There is no table of derivatives here. A slope is found by tracing the operation's own ``vjp`` rule
with a cotangent of 1 and writing that graph as a formula, so it cannot disagree with the engine.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from fractions import Fraction

import numpy as np

from loopgrad.graph import ops
from loopgrad.graph.core import CONSTANT, Graph, Node, Op, make_node, placeholder
from loopgrad.graph.trace import to_graph
from loopgrad.graph.types import Array
from loopgrad.show.formulas.expressions import (
    ONE,
    ZERO,
    Apply,
    Expr,
    Number,
    add,
    divide,
    map_parts,
    multiply,
    number,
    power,
    subtract,
)

_OPPOSITES = {"<": ">=", "<=": ">", "=": "!=", ">=": "<", ">": "<=", "!=": "="}
_REAL = placeholder((), np.dtype(float))
LARGEST_DENOMINATOR = 16  # of a rule's constant that is written as a fraction, such as 1/2

Samples = Callable[[Node], list[Array]]
"""Gives a gate's value at each time step that is shown, or its one value if it is outside every scan."""


def call(op: Op, x: Expr) -> Expr:
    """The formula ``op(x)``, for an elementwise operation on one real number."""
    return Apply(op.name, (x,), node=make_node(op, _REAL))


def compare(relation: str, a: Expr, b: Expr) -> Expr:
    """The indicator of ``a relation b``. A constant is moved to the right, so ``0 < x`` becomes ``x > 0``."""
    if isinstance(a, Number):
        return Apply(relation.translate(str.maketrans("<>", "><")), (b, a))
    return Apply(relation, (a, b))


def _negated(condition: Expr) -> Expr:
    """The logical negation of an expression whose value is 1 or 0."""
    if isinstance(condition, Apply) and condition.function in _OPPOSITES:
        return Apply(_OPPOSITES[condition.function], condition.args)
    return subtract(1, condition)


# The operations that are written as algebra. Any other is written as a call of its name.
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
# Rules that apply in place of those above where the result is boolean.
_LOGIC: dict[Op, Callable[..., Expr]] = {
    ops.AND: multiply,
    ops.XOR: functools.partial(compare, "!="),
    ops.NOT: _negated,
}
_NAMES = {ops.MAXIMUM: "max", ops.MINIMUM: "min", ops.REMAINDER: "mod", ops.STOP_GRADIENT: "stop"}


def entry_formula(node: Node, args: Sequence[Expr]) -> Expr:
    """The formula for one entry of an elementwise node, given the formulas for its arguments' entries."""
    op, is_boolean = node.op, node.dtype.kind == "b"
    if op is ops.CAST:
        source, target = node.args[0].dtype, node.dtype
        if source.kind in "fiu" and is_boolean:
            return compare("!=", args[0], ZERO)
        if source.kind == "f" and target.kind in "iu":
            return Apply("trunc", (args[0],), node=node)
        if target.kind == "u" and not np.can_cast(source, target):  # the value may wrap round
            return Apply(target.name, (args[0],), node=node)
    if op is ops.NOT_EQUAL and args[0] == args[1]:
        return Apply("isnan", (args[0],), node=node)
    if is_boolean and op in (ops.OR, ops.ADD):
        return Apply("max", tuple(args), node=node)
    if is_boolean and op in _LOGIC:
        return _LOGIC[op](*args, **node.params)
    if op in _ALGEBRA:
        return _ALGEBRA[op](*args, **node.params)
    return Apply(_NAMES.get(op, op.name), (*args, *map(number, node.params.values())), node=node)


def _is_writable(node: Node) -> bool:
    """Whether ``entry_formula`` can write ``node``: it is elementwise and real, with numeric parameters."""
    plain = node.op in _ALGEBRA or all(isinstance(x, int | float) for x in node.params.values())
    return node.op.elementwise and plain and all(x.dtype.kind in "fiub" for x in (node, *node.args))


def has_formula(node: Node) -> bool:
    """Whether both ``node`` and every operation in its derivative rules can be written as a formula."""
    if not _is_writable(node):
        return False
    if node.op in _ALGEBRA:
        return True
    rules = filter(None, _vjp_graphs(node))
    return all(x.op is CONSTANT or _is_writable(x) for rule in rules for x in rule.nodes)


def _vjp_graphs(node: Node) -> list[Graph | None]:
    """For each argument of ``node``, its derivative rule as a graph, or None if it gets no gradient.

    Each graph maps the scalars ``(cotangent, result, *args)`` to that argument's cotangent.
    """
    arg_dtypes = tuple(arg.dtype for arg in node.args)
    return _trace_vjps(node.op, tuple(node.params.items()), node.dtype, arg_dtypes)


@functools.cache
def _trace_vjps(
    op: Op, params: tuple[tuple[str, object], ...], dtype: np.dtype, arg_dtypes: tuple[np.dtype, ...]
) -> list[Graph | None]:
    """``_vjp_graphs`` with hashable arguments, so that each kind of node is traced only once."""

    def rule(i: int, *values: Array) -> list[Array]:
        if op.vjp is None or dtype.kind != "f" or arg_dtypes[i].kind != "f":
            return []
        cotangent = op.vjp(i, *values, **dict(params))
        return [] if cotangent is None else [cotangent]

    inputs = [_REAL if x.kind == "f" else placeholder((), x) for x in (dtype, dtype, *arg_dtypes)]
    graphs = [to_graph(functools.partial(rule, i), inputs, fixed=True)[0] for i in range(len(arg_dtypes))]
    return [graph if graph.outputs else None for graph in graphs]


def has_ties(node: Node, samples: Samples) -> bool:
    """Whether the run hit a special case of the node's derivative, such as ``a == b`` in ``maximum(a, b)``.

    ``slopes`` writes the terms for such a case only if it occurred, which keeps the usual formula short.

    Any test of equality in a derivative rule counts as such a case.
    """
    for rule in filter(None, _vjp_graphs(node)):
        tests = [x for x in rule.nodes if x.op is ops.EQUAL]
        if not tests:
            continue
        # The result stands in for the cotangent. An operand from outside the scan has only one value.
        inputs = [samples(x) for x in (node, node, *node.args)]
        for t in range(len(inputs[0])):
            with np.errstate(all="ignore"):
                outcomes = Graph(rule.inputs, tests)(*[values[t % len(values)] for values in inputs])
            if any(map(np.any, outcomes)):
                return True
    return False


def slopes(function: Apply) -> list[Expr]:
    """The formula for the partial derivative of ``function`` with respect to each argument.

    If the run had no ties, the rule's terms for a tie are dropped, and its ``<=`` is written as ``<``.
    """
    assert function.node is not None
    never_equal: list[set[Expr]] = []

    def write(node: Node, args: list[Expr]) -> Expr:
        if node.op is CONSTANT:
            return _constant(node.value)
        if node.op is ops.EQUAL and not function.ties:
            never_equal.append(set(args))
            return ZERO
        if node.op is ops.PATCH:
            return _ALGEBRA[ops.WHERE](*args)
        return entry_formula(node, args)

    def make_strict(expr: Expr) -> Expr:
        if isinstance(expr, Apply) and expr.function in ("<=", ">=") and set(expr.args) in never_equal:
            return replace(expr, function=expr.function.removesuffix("="))
        return expr if expr in function.args else map_parts(expr, make_strict)

    inputs = [ONE, function, *function.args[: len(function.node.args)]]
    return [
        make_strict(rule.values(inputs, write)[rule.outputs[0]]) if rule else ZERO
        for rule in _vjp_graphs(function.node)
    ]


def _constant(value: float) -> Number:
    """A constant of a derivative rule, as a fraction if it is exactly a simple one."""
    if np.isfinite(value):
        fraction = Fraction(float(value)).limit_denominator(LARGEST_DENOMINATOR)
        if float(fraction) == value:
            return number(fraction)
    return number(value)
