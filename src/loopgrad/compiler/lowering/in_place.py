"""Finds the carries that a step changes only by index, such as ring buffers, so that they need no copy.

A graph has no mutation, so ``buffer[i] = x`` makes a whole new buffer, and its derivative adds a whole array
of zeros with one entry set. Where nothing needs the old buffer afterwards, ``lower_step.py`` overwrites it::

    new = update(buffer, i, x)          ->      buffer[i] = x
    new = buffer + scatter(g, i)        ->      buffer[i] += g

Each such change makes a new *version* of the carry, and a *chain* is the changes from a carry to its new
value.
"""

from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter

from loopgrad.compiler.lowering.instructions import Value, View
from loopgrad.compiler.passes.axes import inverse_permutation
from loopgrad.graph import ops
from loopgrad.graph.core import Graph, Node

LONGEST_CHAIN = 64  # nodes followed back from a new carry, and scatters in one sum


@dataclass
class Change:
    """How a node changes the version ``old``: it adds these scatters. With none, it is an update."""

    old: Node
    scatters: list[tuple[Node, View]]
    """Each scatter node, with the view of the carry that its result lines up with."""


Chain = dict[Node, Change]
Dependencies = dict[Node, list[Node]]


def changes_in_place(graph: Graph, states: dict[Node, Node]) -> tuple[Chain, list[Node]]:
    """Find the nodes that may overwrite a carry. ``states`` maps each carry to its new value.

    Returns those nodes, and an order of all nodes in which each version is read before it is overwritten.
    """
    changes: Chain = {}
    order = graph.nodes
    dependencies = {node: list(node.args) for node in graph.nodes}
    for state, new in states.items():
        chain = _chain_of(state, new)
        if not chain:
            continue
        versions = _versions(graph, state, chain)
        if _is_read_too_late(graph, new, chain, versions):
            continue
        stricter = _with_reads_before_changes(dependencies, list(chain), versions)
        try:
            order = [node for node in TopologicalSorter(stricter).static_order() if node in stricter]
        except CycleError:  # something needs two versions at once
            continue
        dependencies = stricter
        changes |= chain
    return changes, order


def _chain_of(state: Node, new: Node) -> Chain:
    """Return the changes that lead from a carry to its new value, in order, or none if anything else does."""
    chain: Chain = {}
    whole = View.of(Value(0, state.dtype), state.shape)
    end = _follow_back(new, state, whole, chain, LONGEST_CHAIN)
    if end is None or end.squeezed() != whole.squeezed() or not whole.squeezed().shape:
        return {}
    nodes = [*chain, *[scatter for change in chain.values() for scatter, _ in change.scatters]]
    has_empty_operand = any(0 in arg.shape for node in nodes for arg in node.args)
    return {} if has_empty_operand else chain


def _follow_back(node: Node, state: Node, whole: View, chain: Chain, depth: int) -> View | None:
    """Follow ``node`` back to the carry, at most ``depth`` nodes, and add the changes passed to ``chain``.

    Returns ``node`` as a view of the carry's memory, ``whole``, or None if it is not one.
    """
    if node is state:
        return whole
    if depth == 0:
        return None
    if node.op is ops.ADD:
        for old, term in (node.args, node.args[::-1]):
            if old.shape == term.shape and _scatters_in(term, None) is not None:
                view = _follow_back(old, state, whole, chain, depth - 1)
                if view is None or (scatters := _scatters_in(term, view)) is None:
                    return None
                chain[node] = Change(old, scatters)
                return view
    if node.op not in (ops.RESHAPE, ops.TRANSPOSE, ops.UPDATE):
        return None
    view = _follow_back(node.args[0], state, whole, chain, depth - 1)
    if view is None:
        return None
    if node.op is ops.UPDATE:
        chain[node] = Change(node.args[0], [])
        return view
    return view.reshaped(node.shape) if node.op is ops.RESHAPE else view.transposed(node.params["axes"])


def _scatters_in(term: Node, view: View | None) -> list[tuple[Node, View]] | None:
    """If ``term`` is a sum of reshaped and transposed scatters, list them. Otherwise return None.

    ``view`` is the memory that ``term`` is added to. Each scatter comes with its own arrangement of that.
    """
    found = []
    stack = [(term, view or View.of(Value(0, term.dtype), term.shape))]
    while stack:
        node, part = stack.pop()
        if node.op is ops.SCATTER:
            found.append((node, part))
        elif node.op is ops.ADD and node.args[0].shape == node.args[1].shape and len(found) < LONGEST_CHAIN:
            stack += [(arg, part) for arg in node.args]
        elif node.op is ops.TRANSPOSE:
            stack.append((node.args[0], part.transposed(inverse_permutation(node.params["axes"]))))
        elif node.op is ops.RESHAPE and (reshaped := part.reshaped(node.args[0].shape)):
            stack.append((node.args[0], reshaped))
        else:
            return None
    return found


def _versions(graph: Graph, state: Node, chain: Chain) -> dict[Node, int]:
    """Number the nodes that lie in the carry's memory, views included, by the changes made before them.

    The numbers tell which change would overwrite each node, and so must wait for that node's readers.
    """
    versions = {node: number for number, node in enumerate([state, *chain])}
    for node in graph.nodes:
        if node.op.view and node.args[0] in versions:
            versions[node] = versions[node.args[0]]
    return versions


def _is_read_too_late(graph: Graph, new: Node, chain: Chain, versions: dict[Node, int]) -> bool:
    """Whether some version is read where no ordering can put the read before the next change.

    Outputs and scatters are written at the end of the step, and an update cannot read what it overwrites.
    Only the last version may be an output.
    """
    operands = [arg for node in chain if node.op is ops.UPDATE for arg in node.args[1:]]
    operands += [arg for node in graph.nodes if node.op is ops.SCATTER for arg in node.args]
    return any(x in versions for x in operands) or any(y in versions and y is not new for y in graph.outputs)


def _with_reads_before_changes(
    dependencies: Dependencies, chain: list[Node], versions: dict[Node, int]
) -> Dependencies:
    """Copy ``dependencies`` so that each change also waits for the readers of the last version."""
    stricter = {node: list(before) for node, before in dependencies.items()}
    for reader in dependencies:
        for version in {versions[arg] for arg in reader.args if arg in versions}:
            if version < len(chain) and reader is not chain[version]:
                stricter[chain[version]].append(reader)
    return stricter
