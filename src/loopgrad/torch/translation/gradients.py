"""Turns the backward of an ``autograd.Function`` into a custom derivative of our graph.

The function's forward is already in the graph, with no gradient. What remains is an operation that returns
those values as they are, and whose derivative is the backward. Its operands are the values, then whatever
else the backward reads (*residuals*), then the arguments that get a gradient.
"""

from collections.abc import Sequence

from loopgrad.autodiff.custom import CUSTOM, ORDERS, _Staged
from loopgrad.graph.core import Graph, Node, Value, placeholder
from loopgrad.graph.trace import to_graph


def custom_rule(name: str, backward: Graph, count: int, orders: int = ORDERS) -> _Staged:
    """The parameter of ``CUSTOM`` for a function with ``count`` results.

    ``backward`` takes the results, the residuals and the results' cotangents, and gives the gradients.
    """
    operands: Sequence[Node] = [*backward.inputs[:-count], *backward.outputs]
    inputs = [placeholder(x.shape, x.dtype) for x in operands]
    primal = Graph(inputs, inputs[:count])
    if orders == 0:
        return _Staged(primal, None, 0, name)
    # A second derivative passes through the function's results again, and must use the same backward.
    again = custom_rule(name, backward, count, orders - 1)

    def both_passes(*args: Value) -> list[Value]:
        results = CUSTOM(*args[:-count], rule=again)
        residuals = args[count : len(backward.inputs) - count]
        return [*results, *backward(*results, *residuals, *args[-count:])]

    rules, _ = to_graph(both_passes, [*operands, *backward.inputs[-count:]], fixed=True)
    return _Staged(primal, rules, 0, name)
