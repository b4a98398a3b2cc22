"""A whole graph, ready to be called."""

from typing import Any

import numpy as np

from loopgrad.graph.core import Graph


class Executable:
    """Gives what the graph gives, to rounding, as arrays that the caller owns.

    ``donate`` maps inputs that are private to the caller to the outputs that may be written into them.
    """

    def __init__(self, graph: Graph, donate: dict[int, int] | None = None) -> None:
        self.graph = graph

    def __call__(self, *args: Any) -> list[np.ndarray]:
        arrays = [np.asarray(x, node.dtype) for x, node in zip(args, self.graph.inputs, strict=True)]
        with np.errstate(all="ignore"):
            return [np.array(y) for y in self.graph(*arrays)]

    def __str__(self) -> str:
        return repr(self.graph)
