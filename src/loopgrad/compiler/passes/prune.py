"""Removes from each kernel the boolean outputs that nothing uses, and the carries that only they need.

Derivatives carry masks of which entries are live, in case a later operation is singular. Mostly none is, and
then a mask is computed from step to step only to be thrown away::

    (h, mask), (ys, masks) = kernel(w, h, mask)          ->          h, ys = kernel(w, h)

``Executable`` runs this on the graph from ``expand.py``, whose nodes are changed in place.
"""

from dataclasses import replace

from loopgrad.compiler.codegen.elementwise import can_fail
from loopgrad.compiler.passes.compilable import has_code
from loopgrad.compiler.passes.step_program import KERNEL, Scope, StepProgram
from loopgrad.graph import ops
from loopgrad.graph.core import ITEM, Graph, Node
from loopgrad.graph.rows import reachable


def prune(graph: Graph) -> Graph:
    """Return the graph with its kernels pruned. They are taken last first, since one may feed the next."""
    used = set(graph.outputs)
    items: dict[Node, list[Node]] = {}
    for node in reversed(graph.nodes):
        if node not in used:
            continue
        if node.op is ITEM:
            items.setdefault(node.args[0], []).append(node)
        elif node.op is KERNEL:
            _prune_kernel(node, items[node])
        used.update(node.args)
    return Graph(graph.inputs, graph.outputs)


def _prune_kernel(kernel: Node, items: list[Node]) -> None:
    """Prune one kernel, and renumber the ``items`` that pick its results that are used."""
    program: StepProgram = kernel.params["program"]
    step, picked = program.graph, {item.params["index"] for item in items}
    wanted = [i for i, y in enumerate(step.outputs) if i in picked or y.dtype != ops.BOOL]
    if len(wanted) == len(step.outputs):
        return
    old_states = [x for x, scope in zip(step.inputs, program.inputs) if scope is Scope.STATE]
    state_of = dict(zip([i for i, scope in enumerate(program.outputs) if scope is Scope.STATE], old_states))
    needs = {node: list(node.args) for node in step.nodes} | {
        x: [step.outputs[i]] for i, x in state_of.items()
    }
    needed = reachable([state_of.get(i, step.outputs[i]) for i in wanted], needs)
    if any(not has_code(x) or can_fail(x.op, x.dtype) for x in step.nodes if x not in needed):
        return  # its error may be wanted

    inputs = [i for i, x in enumerate(step.inputs) if x in needed]
    outputs = sorted({*wanted, *[i for i, x in state_of.items() if x in needed]})
    pruned = replace(
        program,
        graph=Graph([step.inputs[i] for i in inputs], [step.outputs[i] for i in outputs]),
        inputs=tuple(program.inputs[i] for i in inputs),
        outputs=tuple(program.outputs[i] for i in outputs),
        zero_padded=tuple(outputs.index(i) for i in program.zero_padded if i in outputs),
    )
    lengths = kernel.args[len(step.inputs) :]  # empty unless it is masked
    kernel.args = (*[kernel.args[i] for i in inputs], *lengths)
    kernel.params = kernel.params | {"program": pruned}
    for item in items:
        item.params = {"index": outputs.index(item.params["index"])}
