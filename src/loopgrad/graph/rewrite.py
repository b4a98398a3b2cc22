"""From one graph to another, by evaluating it on traced values."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from loopgrad.graph.core import Graph, Node, Op, Rule, evaluate
from loopgrad.graph.trace import Trace


def rewrite(graph: Graph, rule: Rule) -> tuple[Graph, dict[Node, Node]]:
    """The graph with each node as ``rule`` computes it, and the new node for each old one that has a value.

    The rule is written in traced operations, and falls back on ``evaluate``.
    """
    with Trace(fixed=True) as trace:
        trace.watcher = None
        env = graph.values([trace.input(x.shape, x.dtype) for x in graph.inputs], rule)
        new = {node: trace.node(value) for node, value in env.items() if node.dtype is not None}
    return Graph([new[x] for x in graph.inputs], [new[y] for y in graph.outputs]), new


def decomposing(known: Callable[[Node], bool], instead: Mapping[Op, Callable[..., Any]] = {}) -> Rule:
    """The rule that writes out each operation that is not ``known``, as far as decompositions go.

    ``instead`` has a back end's own decompositions, which come first.
    """

    def rule(node: Node, args: list[Any]) -> Any:
        decompose = instead.get(node.op, node.op.decompose)
        if decompose is None or (node.op not in instead and known(node)):
            return evaluate(node, args)
        with Trace(fixed=True) as trace:
            trace.watcher = None
            inputs = [trace.input(x.shape, x.dtype) for x in node.args]
            result = decompose(*inputs, **node.params)
            if result is None:
                return evaluate(node, args)
            many = isinstance(result, Sequence)
            inner = Graph([x.node for x in inputs], [trace.node(y) for y in (result if many else [result])])
        env = inner.values(args, rule)
        results = [env[y] for y in inner.outputs]
        return results if many else results[0]

    return rule


def decomposed(graph: Graph, known: Callable[[Node], bool]) -> Graph:
    """The graph in operations that are ``known``. One with no decomposition stays as it is."""
    if all(node.op.decompose is None or known(node) for node in graph.nodes):
        return graph
    return rewrite(graph, decomposing(known))[0]
