"""``cond``: a choice between two functions, by a value that may be known only when the program runs.

A branch becomes a loop of at most one step (``stopping.py``), whose state is the result:

    result = zeros
    while pred:  result = true_fun(*operands);  break
    while not pred:  result = false_fun(*operands);  break

A branch that is small and cannot fail is computed in any case, and chosen by ``where``. Nobody can tell but
by the time, which is less, since a step that holds no loop stays one kernel.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from loopgrad import outside, pytree
from loopgrad.autodiff.control.looping import known, predicate
from loopgrad.autodiff.control.stopping import Iteration, run_stopping, stopping_loop
from loopgrad.autodiff.custom import as_python_number
from loopgrad.autodiff.hoisting import current_step
from loopgrad.autodiff.loop_cache import remembered
from loopgrad.autodiff.scan_args import DEFAULT_MEMORY, make_request
from loopgrad.autodiff.scan_op import SCAN
from loopgrad.autodiff.scanning import intercept
from loopgrad.autodiff.step_tracing import StateType, common_type, trace_once, type_of
from loopgrad.graph import ops
from loopgrad.graph.core import CONSTANT, Graph, Node, Value, capturing
from loopgrad.graph.numpy_api.operands import cast, weak_operand
from loopgrad.graph.source import call_user
from loopgrad.graph.trace import Trace
from loopgrad.graph.tracer import Tracer
from loopgrad.pytree import PyTree

MOST_UNSKIPPED = 2048  # entries that a branch may compute, if it is to run whether it is taken or not
_NEVER_FAIL = {CONSTANT, ops.BROADCAST, ops.CONCATENATE, ops.PLACE, ops.SUM, ops.MAX, ops.MIN, ops.EINSUM}


def cond(
    pred: PyTree, true_fun: Callable[..., PyTree], false_fun: Callable[..., PyTree], *operands: PyTree
) -> PyTree:
    """Call one of two functions, by a condition that may be traced.

    It equals ``true_fun(*operands) if pred else false_fun(*operands)``, and where ``pred`` has a value it is
    just that. In a step and under ``jit`` and ``vmap``, both functions are traced, as a step is. The branch
    that is not taken raises nothing, such as for an index out of bounds, and adds nothing to a gradient.
    Under ``vmap`` each example takes its own branch, and a branch that none takes is skipped.

    Args:
        pred: One boolean. A number is true unless it is 0.
        true_fun: The function to call if it is true. It may close over traced values.
        false_fun: The function to call if not. Its result has the same structure and shapes.
        *operands: The arguments of either, which are pytrees of arrays and numbers.

    Returns:
        The result of the branch that is taken. If both are traced, each leaf has a dtype that holds both.

    Raises:
        TypeError: If traced branches differ in the structure of their results, or have a side effect.
        ValueError: If they differ in a shape, or ``pred`` is more than one value.
        OverflowError: If one gives a Python integer that does not fit in the other's integer dtype.

    Examples:
        >>> table = np.array([10.0, 20.0])
        >>> def look_up(i):
        ...     return lg.cond(i < len(table), lambda: lg.take(table, i), lambda: 0.0)
        >>> lg.vmap(look_up)(np.array([1, 5, 0]))
        array([20.,  0., 10.])
    """
    flag = predicate(pred, "pred")
    if (value := known(flag)) is not None:
        return call_user(true_fun if value else false_fun, *operands)
    with intercept(None):  # a scan in a branch is part of the branch
        if_true, if_false = _trace_branch(true_fun, operands), _trace_branch(false_fun, operands)
        _require_alike(if_true, if_false)
        types = list(map(common_type, if_true.types, if_false.types))
        if any(map(_may_overflow, if_true.types, types)):
            if_true = _trace_branch(true_fun, operands, types)
        if any(map(_may_overflow, if_false.types, types)):
            if_false = _trace_branch(false_fun, operands, types)

    branches = [(if_true, flag), (if_false, ops.NOT(flag))]
    results = [ops.zeros(y.shape, kind.dtype) for y, kind in zip(if_true.graph.outputs, types)]
    for branch, is_taken in branches:
        results = _where_taken(branch, is_taken, results)
    leaves = [as_python_number(y) if kind.weak else y for y, kind in zip(results, types)]
    return pytree.unflatten(if_true.structure, leaves)


@dataclass
class _Branch:
    """One traced branch.

    Attributes:
        graph: From ``args`` to the leaves of its result.
        args: What it closes over, and the leaves of the operands.
        structure: That of its result.
        types: Those of the result's leaves.
        key: Equal for equal graphs.
    """

    graph: Graph
    args: list[Value]
    structure: pytree.Structure
    types: list[StateType]
    key: tuple[object, ...]


def _may_overflow(own: StateType, common: StateType) -> bool:
    """Whether a branch gives a Python integer that must take the other branch's integer dtype."""
    return own.weak and own.dtype.kind == "i" and common.dtype.kind in "iu" and common.dtype != own.dtype


def _trace_branch(
    f: Callable[..., PyTree], operands: PyTree, result_types: list[StateType] | None = None
) -> _Branch:
    """Trace a branch as a step, whose state is the operands and whose y is the result.

    With ``result_types`` the result is cast inside the branch. There a Python integer is still known as one,
    and so is checked where a later cast would wrap it round.
    """
    types: list[StateType] = []

    def step(state: PyTree, _: None) -> tuple[PyTree, PyTree]:
        # Work on closed-over values must not be hoisted out of a branch: it might fail, or be dear.
        unchanged = pytree.map_leaves(lambda x: Tracer(x.interpreter, x.node, x.weak), state)
        with capturing(current_step()):
            result = call_user(f, *state)
            if result_types is not None:
                leaves, structure = pytree.flatten(result)
                leaves = [cast(weak_operand(y), kind.dtype) for y, kind in zip(leaves, result_types)]
                result = structure.unflatten(leaves)
        types[:] = [type_of(weak_operand(leaf)) for leaf in pytree.leaves(result)]
        return unchanged, result

    request = make_request(step, operands, None, 1, None, False, None, None)
    given = list(map(type_of, request.init))
    traced = outside.trace_step_repeatably(f, lambda: trace_once(request, given, Trace()))
    graph = Graph(traced.step.inputs, traced.step.outputs[len(given) :])
    return _Branch(graph, [*traced.consts, *traced.init], traced.y_structure, types, traced.key)


def _require_alike(if_true: _Branch, if_false: _Branch) -> None:
    if if_true.structure != if_false.structure:
        raise TypeError(
            f"the branches of cond must return the same structure, but true_fun gives {if_true.structure} "
            f"and false_fun {if_false.structure}"
        )
    names = pytree.leaf_names(if_true.structure, "result")
    for name, a, b in zip(names, if_true.graph.outputs, if_false.graph.outputs):
        if a.shape != b.shape:
            raise ValueError(
                f"the branches of cond must return the same shapes, but {name} has the shape {a.shape} from "
                f"true_fun and {b.shape} from false_fun"
            )


def _where_taken(branch: _Branch, is_taken: Value, otherwise: list[Value]) -> list[Value]:
    """The results of a branch if it ``is_taken``, and else ``otherwise``, in the dtypes of those."""

    def results_of(args: list[Value]) -> list[Value]:
        return [cast(y, other.dtype) for y, other in zip(branch.graph(*args), otherwise)]

    if _may_always_run(branch.graph):
        with np.errstate(all="ignore"):
            return [ops.WHERE(is_taken, y, other) for y, other in zip(results_of(branch.args), otherwise)]

    def run_once(args: list[Value], state: list[Value]) -> Iteration:
        return Iteration(results_of(args), np.False_)

    key = (cond, branch.key, *[x.dtype for x in otherwise])
    loop = remembered(key, lambda: stopping_loop(run_once, branch.args, otherwise))
    results, _ = run_stopping(SCAN, loop, branch.args, otherwise, is_taken, 1, DEFAULT_MEMORY)
    return results


def _may_always_run(graph: Graph) -> bool:
    """Whether a branch cannot fail, and is cheaper to compute than to skip."""
    return all(map(_cannot_fail, graph.nodes)) and sum(map(_entries, graph.nodes)) <= MOST_UNSKIPPED


def _cannot_fail(node: Node) -> bool:
    """Whether a node is known to raise no error on any values, and so is safe in a branch not taken."""
    if node.op in (ops.CHECK, ops.CHECK_INDEX) or (node.op is ops.POWER and node.dtype.kind in "iu"):
        return False
    return node.op.elementwise or node.op.view or node.op in _NEVER_FAIL


def _entries(node: Node) -> int:
    """How many entries an operation reads or writes in its largest array. A view touches none."""
    return 0 if node.op.view else max(math.prod(x.shape) for x in (node, *node.args))
