"""Rewrites one graph into another by evaluating it on traced values.

A *rule* computes a node's value from the values of its arguments. Since those are traced, a rule is written
in ordinary NumPy calls, and whatever it computes becomes the new graph. The commonest rewrite is
*decomposition*, by which the compiler and the exports replace the operations that they lack::

    y = cosh(x)          ->          a = exp(x);  b = exp(-x);  y = (a + b) / 2
"""

from collections.abc import Callable, Mapping, Sequence

from loopgrad.graph.check import after_rewrite
from loopgrad.graph.core import Graph, Node, Op, Rule, Value, evaluate
from loopgrad.graph.trace import Trace

Decomposition = Callable[..., Value]
"""``decompose(*args, **params)`` computes an operation in other traced ones, or returns None to decline."""


def rewrite(graph: Graph, rule: Rule) -> tuple[Graph, dict[Node, Node]]:
    """Build the graph in which ``rule`` computes each node. A rule keeps a node by calling ``evaluate``.

    Returns:
        The new graph, and the new node for each old one, other than those that have several results.
    """
    with Trace(fixed=True) as trace:
        trace.watcher = None  # `show` is not to take these nodes for the user's own
        values = graph.values([trace.input(x.shape, x.dtype) for x in graph.inputs], rule)
        new = {node: trace.node(value) for node, value in values.items() if node.dtype is not None}
    return after_rewrite(Graph([new[x] for x in graph.inputs], [new[y] for y in graph.outputs])), new


def decomposing(known: Callable[[Node], bool], instead: Mapping[Op, Decomposition] = {}) -> Rule:
    """Make the rule that decomposes each node that is not ``known``, and then its parts in turn.

    Args:
        known: Whether a back end can take a node as it is.
        instead: That back end's own decompositions. They are used even for nodes that are ``known``.
    """

    def rule(node: Node, args: list[Value]) -> Value:
        decompose = instead.get(node.op, node.op.decompose)
        if decompose is None or (node.op not in instead and known(node)):
            return evaluate(node, args)
        # Trace the decomposition apart, so that this rule can be applied to the nodes that it makes.
        with Trace(fixed=True) as trace:
            trace.watcher = None
            inputs = [trace.input(x.shape, x.dtype) for x in node.args]
            result = decompose(*inputs, **node.params)
            if result is None:
                return evaluate(node, args)
            has_several = isinstance(result, Sequence)
            outputs = [trace.node(y) for y in (result if has_several else [result])]
        values = Graph([x.node for x in inputs], outputs).values(args, rule)
        return [values[y] for y in outputs] if has_several else values[outputs[0]]

    return rule


def decomposed(graph: Graph, known: Callable[[Node], bool]) -> Graph:
    """Return the graph in operations that are ``known``. A node with no decomposition stays as it is."""
    if all(node.op.decompose is None or known(node) for node in graph.nodes):
        return graph
    return rewrite(graph, decomposing(known))[0]
