"""Finds the custom rules that a backward pass would not call, so that rolling does not start to call them.

The backward pass of a Python loop skips an iteration that no cotangent reaches, as before a
``stop_gradient`` or in a part that only feeds ``aux``. That of a scan runs it with a cotangent of 0. Built-in
rules then give 0, but a user's need not: it may normalize, add noise, or multiply by a NaN.

So a node is **idle** if it gets no cotangent, and would pass one on to a custom rule. ``matching.py`` keeps
idle operations and others apart. Whatever reads an idle node is idle too, so a scan gives them none either.
"""

from collections.abc import Sequence

from loopgrad.autodiff.hoisting import has_custom_rule
from loopgrad.autodiff.tape import cotangent_sources, is_float
from loopgrad.graph.core import Node


def idle_nodes(nodes: Sequence[Node], seeded: Sequence[Node]) -> set[Node]:
    """The idle ones among ``nodes``, which are in running order, if those in ``seeded`` get cotangents."""
    calls = {node for node in nodes if node.dtype is None and has_custom_rule(node.op, node.params)}
    if not calls:
        return set()
    reached = set(filter(is_float, seeded))
    for node in reversed(nodes):
        if node in reached:
            reached.update(cotangent_sources(node))
    idle: set[Node] = set()
    for node in nodes:
        if node not in reached and (node in calls or not idle.isdisjoint(cotangent_sources(node))):
            idle.add(node)
    return idle
