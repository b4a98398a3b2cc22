"""Which dtypes, operations and loops have machine code, and why a loop has none.

An operation without machine code is decomposed into others where it can be. What is left is a call: of
NumPy outside a scan, and inside one as ``lowering/calls.py`` describes. Only a dtype that kernels cannot hold
leaves a whole scan to NumPy's evaluator; float16 is held as float32 (``half.py``).
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from loopgrad.compiler.codegen import elementwise
from loopgrad.compiler.codegen.native import forbidden_reason
from loopgrad.compiler.passes.half import has_float16, widened_loop
from loopgrad.graph import ops
from loopgrad.graph.core import CONSTANT, ITEM, Graph, Node, placeholder
from loopgrad.graph.loop import Loop
from loopgrad.graph.pairs import has_complex, paired_loop
from loopgrad.graph.rewrite import decomposed

F32, F64 = np.dtype(np.float32), np.dtype(np.float64)
COMPILED_OPS = {
    *(CONSTANT, ops.STOP_GRADIENT, ops.SUM, ops.MAX, ops.MIN, ops.CUMSUM, ops.EINSUM),
    *(ops.RESHAPE, ops.BROADCAST, ops.TRANSPOSE, ops.SLICE, ops.PLACE, ops.CONCATENATE),
    *(ops.GATHER, ops.SCATTER, ops.UPDATE),
    *elementwise.EMITTERS,
}


def is_native(dtype: np.dtype) -> bool:
    """Whether kernels can compute in this dtype: booleans, integers, float32 and float64."""
    return dtype.kind in "biu" or dtype in (F32, F64)


def has_code(node: Node) -> bool:
    """Whether the node can be compiled as it is."""
    return node.op in COMPILED_OPS and all(is_native(x.dtype) for x in (node, *node.args))


def decompose_for_compiler(graph: Graph) -> Graph:
    """Write out the operations that have no machine code in others that have, as far as that is possible."""
    return decomposed(graph, _stays_whole)


def _stays_whole(node: Node) -> bool:
    """Whether to keep an operation: it has machine code, or in its dtype its parts would have none either."""
    if node.op in COMPILED_OPS:
        return True
    if node.op.stage:  # a custom_vjp call, which only wraps its body
        return False
    return any(x.dtype is not None and not is_native(x.dtype) for x in node.args)


def is_compiled(loop: Loop, steps: int) -> bool:
    """Whether a run of this loop uses kernels. One with no steps or no rows is left to NumPy."""
    if steps == 0 or loop.interpreted or unsupported_reason(loop):
        return False
    return loop.rows is None or loop.rows.size > 0


def holds_scan(loop: Loop) -> bool:
    """Whether the loop's step runs another scan, which cannot be hoisted out of it."""
    return any("loop" in node.params and node in loop.varying for node in loop.flat.nodes)


def unsupported_reason(loop: Loop) -> str | None:
    """Say why a loop cannot be compiled, for a warning to the user. Returns None if it can be."""
    if unsupported_reason not in loop.memo:
        loop.memo[unsupported_reason] = next(_obstacles(loop), None) or forbidden_reason()
    return loop.memo[unsupported_reason]


def _obstacles(loop: Loop) -> Iterator[str]:
    """Yield a description of each thing in the loop's step that has no machine code."""
    if loop.masked and holds_scan(loop):  # it has no rows of its own, and will be run without lengths
        loop = replace(loop, masked=False)
    if has_complex(loop.flat):
        loop = paired_loop(loop)
    if has_float16(loop):
        loop = widened_loop(loop)
    for node in (*loop.flat.inputs, *loop.flat.nodes):
        if node.dtype is not None and not is_native(node.dtype):
            yield f"{node.dtype} has no machine code"
    for node in loop.flat.nodes:
        # What does not vary runs before the loop, where NumPy may be called.
        if node not in loop.varying or node.op in COMPILED_OPS or node.op is ITEM:
            continue
        if "loop" in node.params:
            if reason := unsupported_reason(node.params["loop"]):
                yield reason
        elif node.dtype is None or not _runs_in_kernel(node):
            yield f"{node.op.name} has no machine code"


def _runs_in_kernel(node: Node) -> bool:
    """Whether the node can be written out in operations that a kernel either computes or calls."""
    inputs = [placeholder(x.shape, x.dtype) for x in node.args]
    alone = Graph(inputs, [Node(node.op, tuple(inputs), node.params, node.shape, node.dtype)])
    return all(has_code(part) or can_be_called(part) for part in decompose_for_compiler(alone).nodes)


def can_be_called(node: Node) -> bool:
    """Whether a kernel has memory for the node's arguments and result."""
    return all(x.dtype is not None and is_native(x.dtype) and 0 not in x.shape for x in (node, *node.args))
