"""Writes one elementwise operation as a C expression, from the expressions of its operands.

    elementwise(ADD, float32, "a", "b * c")    ->    a + (b * c)
    elementwise(ADD, int32, "a", "b")          ->    add_i32(a, b)

Integers go through the functions of ``library``, since C leaves signed overflow undefined and NumPy wraps it.
"""

from typing import Any

import numpy as np

from loopgrad.export.c.library import c_type, function_name
from loopgrad.export.program import Refused
from loopgrad.graph import ops
from loopgrad.graph.core import Node, Op

ERROR_FLAG = "&state->error"
"""The argument through which a check reports its failure. An expression that has it has a side effect."""

_FLOAT_OPERATORS = {
    ops.ADD: "+",
    ops.SUBTRACT: "-",
    ops.MULTIPLY: "*",
    ops.DIVIDE: "/",
    ops.LESS: "<",
    ops.LESS_EQUAL: "<=",
    ops.EQUAL: "==",
    ops.NOT_EQUAL: "!=",
}


def has_own_code(node: Node) -> bool:
    """Whether a node is better printed as it is than as its operation's decomposition.

    ``lower`` asks this of each node. It is true for an indexed update, and where C has an operator or a
    function for the operation. The last operand gives the type, since a ``where`` has its condition first.
    """
    if not node.op.elementwise or node.args[-1].dtype.kind not in "biuf":
        return node.op is ops.UPDATE
    return node.op in _FLOAT_OPERATORS or function_name(node.op.name, node.args[-1].dtype) is not None


def elementwise(op: Op, dtype: np.dtype, /, *args: str, **params: Any) -> str:
    """The expression of ``op`` on these operands. ``dtype`` is their type, which may not be the result's."""
    if op is ops.CAST:
        return _cast(args[0], dtype, params["dtype"])
    if dtype.kind == "f" and op in _FLOAT_OPERATORS:
        return f" {_FLOAT_OPERATORS[op]} ".join(map(_parenthesized, args))
    if dtype.kind == "f" and op is ops.NEGATIVE:
        return f"-{_parenthesized(args[0])}"
    if op is ops.CHECK_INDEX:
        least = -params["size"] if params["wrap"] else 0
        args = (ERROR_FLAG, *args, str(least), str(params["size"]))
    elif op is ops.CHECK:
        args = (ERROR_FLAG, *args)
    name = function_name("pick" if op is ops.WHERE else op.name, dtype)
    if name is None:
        raise Refused(f"it has no code for {op.name} on {dtype}")
    return f"{name}({', '.join(args)})"


def multiply_add(x: str, y: str, total: str | None, dtype: np.dtype) -> str:
    """``total + x * y``, fused where the processor can. With no total yet, it is ``x * y``."""
    if total is None:
        return elementwise(ops.MULTIPLY, dtype, x, y)
    if fused := function_name("madd", dtype):
        return f"{fused}({x}, {y}, {total})"
    return elementwise(ops.ADD, dtype, total, elementwise(ops.MULTIPLY, dtype, x, y))


def _cast(x: str, old: np.dtype, new: np.dtype) -> str:
    """The C expression that converts ``x`` from the dtype ``old`` to ``new``, as ``astype`` does."""
    if old.kind == "f" and new.kind in "iu":  # C's own cast is undefined for a value out of range
        return f"{function_name('from_double', new)}((double){_parenthesized(x)})"
    if old.kind == "f" and new.kind == "b":
        return f"{_parenthesized(x)} != 0"
    return f"({c_type(new)}){_parenthesized(x)}"


def _parenthesized(expression: str) -> str:
    """The expression, in parentheses if it starts with a minus or has an operator outside all brackets.

    We always write spaces round a binary operator, so a space gives one away.
    """
    if expression.startswith("-"):
        return f"({expression})"
    depth = 0
    for character in expression:
        if character in "([":
            depth += 1
        elif character in ")]":
            depth -= 1
        elif character == " " and depth == 0:
            return f"({expression})"
    return expression
