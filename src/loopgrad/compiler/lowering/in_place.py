"""Finding the states that a step changes only by index, such as ring buffers, and so need not copy."""

from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter

from loopgrad.compiler.lowering.instructions import Value, View, inverse
from loopgrad.graph import ops
from loopgrad.graph.core import Graph, Node

MOST_LINKS = 64


@dataclass
class Change:
    """An update of ``old``, or ``old`` plus ``scatters``: each with its view of the state."""

    old: Node
    scatters: list[tuple[Node, View]]


def changes_in_place(graph: Graph, states: dict[Node, Node]) -> tuple[dict[Node, Change], list[Node]]:
    """The nodes that may overwrite a state, and an order in which all else reads each version before that.

    ``states`` maps each state to its new value.
    """
    changes: dict[Node, Change] = {}
    order, needs = graph.nodes, {node: list(node.args) for node in graph.nodes}
    for state, new in states.items():
        chain: dict[Node, Change] = {}
        whole = View.of(Value(0, state.dtype), state.shape)
        end = _follow(new, state, whole, chain, MOST_LINKS)
        if any(
            0 in x.shape
            for node, change in chain.items()
            for x in (*node.args, *[y for s, _ in change.scatters for y in s.args])
        ):
            continue
        if not chain or end is None or end.squeezed() != whole.squeezed() or len(whole.squeezed().shape) == 0:
            continue
        version = {state: 0} | {node: i for i, node in enumerate(chain, 1)}
        more, links = {node: list(before) for node, before in needs.items()}, list(chain)
        for node in graph.nodes:
            if node.op.view and node.args[0] in version:
                version[node] = version[node.args[0]]
            for i in {version[arg] for arg in node.args if arg in version} - {len(links)}:
                more[links[i]] += [node] if node is not links[i] else []
        # An output is written at the end of the step, and an update cannot read what it is overwriting.
        late = [*graph.outputs, *[arg for node in links if node.op is ops.UPDATE for arg in node.args[1:]]]
        late += [arg for node in graph.nodes if node.op is ops.SCATTER for arg in node.args]
        if any(x in version and not (x is new and graph.outputs.count(x) == late.count(x)) for x in late):
            continue
        try:
            order = [node for node in TopologicalSorter(more).static_order() if node in more]
        except CycleError:
            continue
        needs = more
        changes |= chain
    return changes, order


def _follow(node: Node, state: Node, whole: View, chain: dict[Node, Change], depth: int) -> View | None:
    """``node`` as a view of the state, once the changes that this adds to ``chain`` have been made."""
    if node is state or not depth:
        return whole if node is state else None
    if node.op is ops.ADD:
        for old, term in (node.args, node.args[::-1]):
            if old.shape == term.shape and _scatters(term, None) is not None:
                view = _follow(old, state, whole, chain, depth - 1)
                if view is None or (scatters := _scatters(term, view)) is None:
                    return None
                chain[node] = Change(old, scatters)
                return view
    if node.op not in (ops.RESHAPE, ops.TRANSPOSE, ops.UPDATE):
        return None
    view = _follow(node.args[0], state, whole, chain, depth - 1)
    if view is None or node.op is ops.UPDATE:
        chain[node] = Change(node.args[0], [])
        return view
    return view.reshaped(node.shape) if node.op is ops.RESHAPE else view.transposed(node.params["axes"])


def _scatters(node: Node, view: View | None) -> list[tuple[Node, View]] | None:
    """The scatters whose sum ``node`` is, if it is one, each as a rearrangement of ``view``."""
    found, stack = [], [(node, view or View.of(Value(0, node.dtype), node.shape))]
    while stack:
        node, part = stack.pop()
        if node.op is ops.SCATTER:
            found.append((node, part))
        elif node.op is ops.ADD and node.args[0].shape == node.args[1].shape and len(found) < MOST_LINKS:
            stack += [(arg, part) for arg in node.args]
        elif node.op is ops.TRANSPOSE:
            stack.append((node.args[0], part.transposed(inverse(node.params["axes"]))))
        elif node.op is ops.RESHAPE and (flat := part.reshaped(node.args[0].shape)):
            stack.append((node.args[0], flat))
        else:
            return None
    return found
