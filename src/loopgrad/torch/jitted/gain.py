"""Judges from a graph whether compiling it would make a call slower.

A convolution outside any loop runs PyTorch's own code, with copies and a backward pass in two parts, and so
takes about a third longer than in PyTorch. The rest of the graph has to make up for that. What it saves is
counted in the multiplications of such a convolution that would lose the same time. The rates are rough.
"""

import math

from loopgrad.autodiff.rolling.building import VIEWS
from loopgrad.graph import ops
from loopgrad.graph.core import Graph, Node
from loopgrad.torch.translation.convolution import CONVOLUTION

_SAVED_BY_OPERATION = 400_000  # PyTorch's cost of calling an operator and its derivative
_SAVED_BY_ENTRY = 50  # a pass over memory that fusing avoids


def is_dominated_by_convolutions(graph: Graph) -> bool:
    """Whether the convolutions outside its loops would lose more time than the rest of it would save."""
    lost = sum(_lost(node) for node in graph.nodes if node.op is CONVOLUTION)
    return lost > 0 and lost > _saved(graph)


def _lost(convolution: Node) -> int:
    """The multiplications of a convolution, and a pass over its input."""
    x, kernel = convolution.args
    positions = x.shape if convolution.params["options"].transposed else convolution.shape
    return math.prod(positions) * math.prod(kernel.shape[1:]) + _SAVED_BY_ENTRY * math.prod(x.shape)


def _saved(graph: Graph) -> float:
    """What compiling saves in all operations but those convolutions."""
    saved = 0.0
    for node in graph.nodes:
        if "loop" in node.params:
            saved += node.params["steps"] * _saved(node.params["loop"].step)
        elif node.op is ops.EINSUM:
            # Each axis of a product is in two of these three arrays, or in all, so this is at least its work.
            saved += _SAVED_BY_OPERATION + math.sqrt(
                math.prod(math.prod(x.shape) for x in (node, *node.args))
            )
        elif node.op is not CONVOLUTION and node.op not in VIEWS:
            saved += _SAVED_BY_OPERATION + _SAVED_BY_ENTRY * math.prod(node.shape)
    return saved
