"""Runs several rows as one, along a new last axis, where a step looks up and scatters single entries.

In one row, ``h[ids]`` moves one number at a time, and ``np.add.at`` cannot use vectors at all. If the rows
share their ids, as the nodes and edges of one graph do, a *bundle* of L rows moves a whole vector each time::

    h: (N,)     y = gather(h, ids): (E,)          ->          h: (N, L)     y = gather(h, ids): (E, L)

This is ``vmap`` with the new axis last. The kernel then has B / L rows, and ``expand.py`` transposes its
operands to match. The residuals of a forward kernel reach its backward kernel with no transpose.
"""

import math
from dataclasses import replace
from string import ascii_letters

from loopgrad.compiler.codegen.elementwise import EMITTERS, can_fail
from loopgrad.compiler.passes.step_program import StepProgram
from loopgrad.graph import ops
from loopgrad.graph.check import after_rewrite
from loopgrad.graph.core import CONSTANT, Graph, Node, make_node, placeholder
from loopgrad.graph.numerics import labels

LEAST_INDEXED = 128  # entries that a row looks up or scatters one by one, below which little is to be gained
SHORT_ROW = 4  # entries that one id moves, below which they count as moved one by one
LEAST_BUNDLE, BEST_BUNDLE, LARGEST_BUNDLE = 4, 16, 64

_LOOKUPS = (ops.GATHER, ops.SCATTER, ops.UPDATE)
_WITH_SAME_PARAMS = (ops.SUM, ops.MAX, ops.MIN, ops.CUMSUM, ops.CONCATENATE, ops.STOP_GRADIENT)
_REARRANGEMENTS = (ops.RESHAPE, ops.BROADCAST, ops.TRANSPOSE, ops.SLICE, ops.PLACE)
_KNOWN = {*EMITTERS, *_LOOKUPS, *_WITH_SAME_PARAMS, *_REARRANGEMENTS, ops.EINSUM}


def bundle_size(program: StepProgram, rows: int) -> int:
    """Choose how many rows to run as one. 1 leaves the program as it is."""
    sizes = [size for size in range(LEAST_BUNDLE, LARGEST_BUNDLE + 1) if rows % size == 0]
    if program.masked or program.one_row or not sizes:
        return 1
    graph, per_row = program.graph, _per_row_nodes(program)
    indexed = transposed = 0
    for node in per_row.intersection(graph.nodes):
        if node.op not in _KNOWN or can_fail(node.op, node.dtype):  # an error must name its own row
            return 1
        if node.op in _LOOKUPS:
            ids = node.args[1]
            moved = {ops.GATHER: node, ops.SCATTER: node.args[0], ops.UPDATE: node.args[-1]}[node.op]
            if ids in per_row:
                return 1
            if _size(moved) < SHORT_ROW * _size(ids):
                indexed += _size(moved)
        elif node.op is ops.EINSUM:  # a product wants its factors row by row again
            transposed += sum(_size(x) for x in (node, *node.args) if x in per_row)
    for node, scope in zip(graph.inputs + graph.outputs, program.inputs + program.outputs):
        if scope.by_step and scope.by_row:
            transposed += _size(node)
    if indexed < max(LEAST_INDEXED, transposed):
        return 1
    return min(sizes, key=lambda size: (size < BEST_BUNDLE, abs(size - BEST_BUNDLE)))


def bundled(program: StepProgram, size: int) -> StepProgram:
    """Return the program for ``size`` rows at once. Each operand that has rows gets them as its last axis."""
    graph, bundler = program.graph, _Bundler(_per_row_nodes(program), size)
    for x in graph.inputs:
        bundler.new[x] = placeholder((*x.shape, size), x.dtype) if x in bundler.per_row else x
    for node in graph.nodes:
        bundler.new[node] = bundler.rebuild(node)
    outputs = [
        bundler.with_rows(y) if scope.by_row else bundler.summed_over_rows(y)
        for y, scope in zip(graph.outputs, program.outputs)
    ]
    return replace(program, graph=after_rewrite(Graph([bundler.new[x] for x in graph.inputs], outputs)))


def _size(node: Node) -> int:
    return math.prod(node.shape)


def _per_row_nodes(program: StepProgram) -> set[Node]:
    """The nodes that depend on an input with rows, and so get the bundle's new last axis."""
    found = {x for x, scope in zip(program.graph.inputs, program.inputs) if scope.by_row}
    for node in program.graph.nodes:
        if found.intersection(node.args):
            found.add(node)
    return found


class _Bundler:
    """Rebuilds nodes, with a last axis of ``size`` rows on those that are ``per_row``."""

    def __init__(self, per_row: set[Node], size: int) -> None:
        self.per_row, self.size = per_row, size
        self.new: dict[Node, Node] = {}

    def _with_last_axis(self, node: Node) -> Node:
        """The new node, with a last axis of size 1 if all rows share it."""
        if node in self.per_row:
            return self.new[node]
        return make_node(ops.RESHAPE, self.new[node], shape=(*node.shape, 1))

    def with_rows(self, node: Node) -> Node:
        """The new node, with an entry for each row even if all rows share it."""
        if node in self.per_row:
            return self.new[node]
        return make_node(ops.BROADCAST, self._with_last_axis(node), shape=(*node.shape, self.size))

    def summed_over_rows(self, node: Node) -> Node:
        """The sum of a total's terms. A product makes that sum itself, so that its terms are never stored."""
        if node.op is ops.EINSUM and self.per_row.issuperset(node.args):
            return self._einsum(node, keeps_rows=False)
        total = make_node(ops.SUM, self.with_rows(node), axes=(len(node.shape),))
        return make_node(ops.RESHAPE, total, shape=node.shape)

    def rebuild(self, node: Node) -> Node:
        """The node for a whole bundle, from the rebuilt arguments. The ids of a look-up stay shared."""
        op, params = node.op, dict(node.params)
        if op is CONSTANT:
            return node
        if node not in self.per_row:
            return make_node(op, *[self.new[arg] for arg in node.args], **params)
        if op is ops.EINSUM:
            return self._einsum(node, keeps_rows=True)
        if op.elementwise:
            args = [self._with_last_axis(x) if x.shape else self.new[x] for x in node.args]
            return make_node(op, *args, **params)
        args = [
            self.new[x] if op in _LOOKUPS and i == 1 else self.with_rows(x) for i, x in enumerate(node.args)
        ]
        if "shape" in params:
            params["shape"] = (*params["shape"], self.size)
        if op is ops.TRANSPOSE:
            params["axes"] = (*params["axes"], len(node.shape))
        elif op is ops.SLICE:
            params["index"] = (*params["index"], None)
        elif op is ops.PLACE:
            params["indices"] = tuple((*index, None) for index in params["indices"])
        return make_node(op, *args, **params)

    def _einsum(self, node: Node, keeps_rows: bool) -> Node:
        """Rebuild a product with one more label, for the rows, on each factor that has them.

        With ``keeps_rows`` the result has that label too. Without it the product sums over the rows, as a
        total does.
        """
        *factors, result = labels(node.params["spec"])
        row = next(c for c in ascii_letters if c not in node.params["spec"])
        left, right = (own + row if x in self.per_row else own for own, x in zip(factors, node.args))
        spec = f"{left},{right}->{result + row if keeps_rows else result}"
        return make_node(ops.EINSUM, *[self.new[x] for x in node.args], **node.params | {"spec": spec})
