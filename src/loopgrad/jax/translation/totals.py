"""Makes a ``Loop`` of a scan's step, with totals in place of the carries that only accumulate.

A backward scan of JAX's sums each weight's gradient in a carry, which makes the rows of a batch seem to
depend on each other. A total may be summed in any order, so the rows stay apart and the products of many
steps become one. Whatever only rearranges such a product moves out of the loop, into an *epilogue*::

    step:  g_w = g_w + transpose(x.T @ g)        ->        step:      total += x.T @ g
                                                           epilogue:  g_w = g_w + transpose(total)
"""

from collections import Counter
from collections.abc import Sequence
from functools import partial, reduce

from loopgrad.autodiff.scan_args import DEFAULT_MEMORY
from loopgrad.autodiff.scan_op import SCAN
from loopgrad.autodiff.step_tracing import remembered
from loopgrad.graph import ops
from loopgrad.graph.core import Graph, Node, Value, ancestors, make_node
from loopgrad.graph.loop import Loop
from loopgrad.jax.translation.profit import refuse_if_slower

_SUMS = (ops.EINSUM, ops.SUM, ops.SCATTER)
_REARRANGING = (ops.ADD, ops.SLICE, ops.TRANSPOSE, ops.RESHAPE, ops.BROADCAST, ops.PLACE, ops.CONCATENATE)


def run_as_loop(
    step: Graph,
    consts: Sequence[Value],
    init: Sequence[Value],
    xs: Sequence[Value],
    length: int,
    reverse: bool,
) -> list[Value]:
    """Scan a step from (consts, carries, xs) to (carries, ys). Gives the final carries and the stacked ys."""
    first_x = len(consts) + len(init)
    carries = list(zip(step.inputs[len(consts) : first_x], step.outputs))
    terms = _terms_by_carry(step, carries)
    every_term = [term for own in terms.values() for term in own]
    epilogue = Graph(_summed_in_loop(every_term), every_term)

    kept = [i for i in range(len(init)) if i not in terms]
    loop = Loop.of(
        consts=step.inputs[: len(consts)],
        carries=[carries[i] for i in kept],
        xs=step.inputs[first_x:],
        ys=step.outputs[len(init) :],
        totals=epilogue.inputs,
        reverse=reverse,
    )
    refuse_if_slower(loop)
    # Loops are equal only to themselves. With the same one, a function that is traced again reuses its code.
    roles = tuple(port.role for port in (*loop.inputs, *loop.outputs))
    loop = remembered((run_as_loop, loop.step.key, roles, reverse), lambda: loop)
    results = SCAN(
        *consts, *[init[i] for i in kept], *xs, loop=loop, steps=int(length), memory=DEFAULT_MEMORY
    )
    final, ys, totals = loop.split_outputs(results)

    total_of = dict(zip(every_term, epilogue(*totals)))
    by_position = dict(zip(kept, final))
    for i, own in terms.items():
        by_position[i] = reduce(ops.ADD, [total_of[term] for term in own], init[i])
    return [*[by_position[i] for i in range(len(init))], *ys]


def _rearranged_sums(nodes: Sequence[Node]) -> set[Node]:
    """Those of the nodes, which are in running order, that are sums or that only rearrange and add sums."""
    found: set[Node] = set()
    for node in nodes:
        if node.op in _SUMS or (node.op in _REARRANGING and found.issuperset(node.args)):
            found.add(node)
    return found


def _terms_by_carry(step: Graph, carries: Sequence[tuple[Node, Node]]) -> dict[int, list[Node]]:
    """What the step adds to each carry, by its position, if that is all that the step does with it."""
    uses = Counter([*step.outputs, *[arg for node in step.nodes for arg in node.args]])
    sums, found = _rearranged_sums(step.nodes), {}
    for i, (old, new) in enumerate(carries):
        if old.dtype.kind not in "fc" or uses[old] != 1:
            continue
        terms, pending = [], [new]
        while pending:
            node = pending.pop()
            if node.op is ops.ADD and uses[node] == 1:
                pending.extend(reversed(node.args))
            else:
                terms.append(node)
        if old in terms and len(terms) > 1:
            found[i] = [term for term in terms if term in sums]
            if others := [term for term in terms if term not in sums and term is not old]:
                found[i].append(reduce(partial(make_node, ops.ADD), others))
    return found


def _summed_in_loop(terms: Sequence[Node]) -> list[Node]:
    """The nodes that the loop must sum, so that the epilogue can make the terms' sums of them."""
    sums = _rearranged_sums(ancestors(terms))

    def moves_out(node: Node) -> bool:
        return node in sums and node.op not in _SUMS

    reached = ancestors(terms, args_of=lambda node: node.args if moves_out(node) else ())
    return [node for node in reached if not moves_out(node)]
