"""Rewrites a loop that uses float16 into one that kernels can run, with the same values in float32.

NumPy computes an operation on float16 in float32, and rounds the result. So does the rewritten step::

    c: float16 = a * b          ->          c: float32 = round_to_float16(a * b)

``expand.py`` converts the loop's operands and results, once for the whole loop.
"""

from dataclasses import replace

import numpy as np

from loopgrad.compiler.codegen.elementwise import EMITTERS, ROUND_TO_FLOAT16
from loopgrad.compiler.codegen.ir import F32, F64
from loopgrad.graph import ops
from loopgrad.graph.check import after_rewrite
from loopgrad.graph.core import CONSTANT, ITEM, Graph, Node, constant, make_node, placeholder
from loopgrad.graph.loop import Loop, Role, with_nodes

F16 = np.dtype(np.float16)
_EXACT = {
    *(ops.RESHAPE, ops.BROADCAST, ops.TRANSPOSE, ops.SLICE, ops.CONCATENATE, ops.GATHER, ops.UPDATE),
    *(ops.STOP_GRADIENT, ops.WHERE, ops.MAX, ops.MIN, ops.MAXIMUM, ops.MINIMUM, ops.NEGATIVE, ops.ABS),
}
"""The operations whose results need no rounding."""
_ROUNDED = {ops.SUM, ops.CUMSUM, ops.EINSUM, ops.PLACE, ops.SCATTER, *EMITTERS}


def has_float16(loop: Loop) -> bool:
    """Whether any value of the loop is float16, including in the loops that it holds."""
    return any(
        _is_half(x) or ("loop" in x.params and has_float16(x.params["loop"]))
        for x in (*loop.flat.inputs, *loop.flat.nodes)
    )


def widened_loop(loop: Loop) -> Loop:
    """Return the loop with float32 ports and values in place of float16 ones. It is cached."""
    if widened_loop not in loop.memo:
        step = loop.flat
        new = {x: placeholder(x.shape, _wide_dtype(x)) for x in step.inputs}
        for node in step.nodes:
            new[node] = _widened_node(node, [new[arg] for arg in node.args])
        outputs = [new[y] for y in step.outputs]
        for i, port in enumerate(loop.outputs):
            # A total is rounded once, at the end. Its terms may then be summed over many steps at a time.
            if port.role is Role.TOTAL and outputs[i].op is ROUND_TO_FLOAT16:
                outputs[i] = outputs[i].args[0]
        step = after_rewrite(Graph([new[x] for x in step.inputs], outputs))
        loop.memo[widened_loop] = replace(
            loop,
            inputs=with_nodes(loop.with_axes(loop.inputs), step.inputs),
            outputs=with_nodes(loop.with_axes(loop.outputs), step.outputs),
            axes_given=True,
        )
    return loop.memo[widened_loop]


def _is_half(node: Node) -> bool:
    return node.dtype is not None and node.dtype == F16


def _wide_dtype(node: Node) -> np.dtype:
    return F32 if _is_half(node) else node.dtype


def _widened_node(node: Node, args: list[Node]) -> Node:
    """Rebuild a node on ``args``, which are float32 where its own were float16."""
    op, params = node.op, node.params
    if op is CONSTANT:
        return constant(node.value.astype(F32)) if _is_half(node) else node
    if "loop" in params and has_float16(params["loop"]):
        return Node(op, tuple(args), params | {"loop": widened_loop(params["loop"])}, (), None)
    if op is ITEM and "loop" not in node.args[0].params:  # the operation has kept its dtypes
        return _cast(Node(op, tuple(args), params, node.shape, node.dtype), _wide_dtype(node))
    if op is ITEM or not any(map(_is_half, (node, *node.args))):
        return Node(op, tuple(args), params, node.shape, _wide_dtype(node))
    if op is ops.CAST and _is_half(node):  # a wider number is rounded only once, in its own precision
        return _cast(make_node(ROUND_TO_FLOAT16, _cast(args[0], F32 if args[0].dtype == F32 else F64)), F32)
    if node.dtype is not None and (op in _EXACT or op in _ROUNDED or op.decompose):
        wide = make_node(op, *args, **params)
        if wide.dtype == _wide_dtype(node):
            return make_node(ROUND_TO_FLOAT16, wide) if _is_half(node) and op not in _EXACT else wide
    # Any other operation might mean something else in float32. It keeps float16, and so the loop stays slow.
    narrow_args = tuple(_cast(x, old.dtype) for x, old in zip(args, node.args))
    kept = Node(op, narrow_args, params, node.shape, node.dtype)
    return _cast(kept, F32) if _is_half(node) else kept


def _cast(x: Node, dtype: np.dtype) -> Node:
    return x if x.dtype == dtype else make_node(ops.CAST, x, dtype=dtype)
