"""Running in float64, whatever types the user's code asks for."""

import dataclasses
from typing import Any

import numpy as np

from loopgrad.autodiff.tape import Tape
from loopgrad.graph import ops
from loopgrad.graph.core import CONSTANT, Graph, Node, Op, constant, placeholder
from loopgrad.graph.tracer import Tracer

WIDE = np.dtype(np.float64)


def wide(x: Any) -> Any:
    """``x`` in float64 if it is floating-point, and else as it is."""
    if type(x) is float:
        return np.float64(x)
    return ops.CAST(x, dtype=WIDE) if hasattr(x, "dtype") and x.dtype != _type(x.dtype) else x


def _type(dtype: Any) -> Any:
    return WIDE if dtype is not None and dtype.kind == "f" else dtype


class WideTape(Tape):
    """A tape on which no value is narrowed, so no cotangent is."""

    def apply(self, op: Op, args: tuple[Any, ...], params: dict[str, Any]) -> Any:
        if op is ops.CAST and params["dtype"].kind == "f" and self.open:
            return Tracer(self, args[0].node)
        return super().apply(op, tuple(map(wide, args)), params)


def widened(graph: Graph) -> tuple[Graph, dict[Node, Node]]:
    """The same graph in float64, and what each node has become."""
    new = {x: placeholder(x.shape, _type(x.dtype)) for x in graph.inputs}
    for node in graph.nodes:
        args, params, dtype = tuple(new[arg] for arg in node.args), node.params, _type(node.dtype)
        if node.op is CONSTANT:
            new[node] = constant(wide(node.value))
        elif node.op is ops.CAST and args[0].dtype == dtype:
            new[node] = args[0]
        else:
            if node.op is ops.CAST:
                params = {"dtype": dtype}
            elif node.op.stage:
                rule = params["rule"]
                rules = rule.rules and widened(rule.rules)[0]
                params = {"rule": dataclasses.replace(rule, primal=widened(rule.primal)[0], rules=rules)}
            new[node] = Node(node.op, args, params, node.shape, dtype)
    return Graph([new[x] for x in graph.inputs], [new[y] for y in graph.outputs]), new
