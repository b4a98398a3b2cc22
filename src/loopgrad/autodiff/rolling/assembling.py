"""From a matched ``Step`` to a scan: its outputs, its direction, and whether it is worth having."""

import math
from collections.abc import Iterator

import numpy as np

from loopgrad.autodiff.loop_cache import remembered
from loopgrad.autodiff.rolling.building import VIEWS, Builder, is_number
from loopgrad.autodiff.rolling.indexed import loop_key
from loopgrad.autodiff.rolling.mapping import mapped
from loopgrad.autodiff.rolling.matching import Carry, Column, Fixed, Step
from loopgrad.autodiff.rolling.stacking import direction, root, stacked, window_width
from loopgrad.autodiff.scan_args import DEFAULT_MEMORY
from loopgrad.autodiff.scan_op import SCAN
from loopgrad.graph import ops
from loopgrad.graph.core import ITEM, Node, ancestors, constant, placeholder
from loopgrad.graph.loop import Loop

_LARGE = 1 << 15  # entries of an array, from which the work on it outside a loop is shared among threads
_LARGE_WEIGHT = 1024  # entries
_QUICK_TO_COMPILE = 2000  # operations

Uses = dict[Node, list[tuple[int, Node]]]
"""For nodes of the step: the nodes of the trace, each with its iteration, that are used after the loop."""


def assemble(step: Step, least_steps: int) -> bool:
    """Build the scan of a step, and enter in ``step.new`` what now stands for each node that is used later.

    If the iterations are better left as they are, it gives False and enters nothing.
    """
    outer, steps = step.outer, step.repeat.steps
    uses = _later_uses(step)
    ys = [node for node, used in uses.items() if any(t < steps - 1 for t, _ in used)]
    carries = _needed_carries(step.carries, list(uses))
    is_recurrent = bool(carries)
    for node in uses:
        if node not in ys and not any(
            carry.output is node for carry in carries
        ):  # only its last value is used
            zeros = outer.view(ops.BROADCAST, constant(np.zeros((), node.dtype)), {"shape": node.shape})
            carries.append(Carry(placeholder(node.shape, node.dtype), zeros, node))

    pairs = [(carry.input, carry.output or carry.input) for carry in carries]
    read = set(ancestors([*ys, *[output for _, output in pairs]]))
    consts = [(x, value) for x, value in step.consts if x in read]
    xs = {column: x for column, x in step.xs.items() if x in read}
    if not _may_stack(xs, consts, carries if is_recurrent else [], steps, least_steps):
        return False
    directions = set(map(direction, xs))
    reverse = -1 in directions and 1 not in directions
    loop = Loop.of(consts=[x for x, _ in consts], carries=pairs, xs=xs.values(), ys=ys, reverse=reverse)
    loop = loop.with_rows_behind_a_layer()
    if _is_better_unrolled(loop, list(xs), steps):
        return False

    for place, value in step.values.items():
        if isinstance(value, Fixed):
            step.new.update(dict.fromkeys(step.family(place), value.node))
    if all(
        node.line is None for node in loop.step.nodes
    ):  # an equal loop from the cache would lack the names
        loop = remembered(loop_key(loop), lambda: loop)

    operands = [value for _, value in consts] + [carry.init for carry in carries]
    operands += [stacked(outer, column[::-1] if reverse else column) for column in xs]
    results = mapped(outer, loop, operands, steps) or _scanned(outer, loop, operands, steps)
    finals, stacks, _ = loop.split_outputs(results)
    for carry, final in zip(carries, finals):
        step.new.update({old: final for _, old in uses.get(carry.output or carry.input, ())})
    for y, whole in zip(ys, stacks):
        for t, old in uses[y]:
            row = steps - 1 - t if reverse else t
            step.new[old] = outer.reshape(outer.slice_along(whole, 0, range(row, row + 1)), y.shape)
    return True


def _scanned(outer: Builder, loop: Loop, operands: list[Node], steps: int) -> list[Node]:
    """The results of a new scan."""
    scan = Node(SCAN, tuple(operands), {"loop": loop, "steps": steps, "memory": DEFAULT_MEMORY}, (), None)
    outer.order.append(scan)
    return [Node(ITEM, (scan,), {"index": i}, *kind) for i, kind in enumerate(loop.result_types(steps))]


def _later_uses(step: Step) -> Uses:
    """What the rest of the graph reads of the loop.

    Where it reads the same view in most iterations, such as ``h[:, 0]``, the loop gives only that view.
    """
    uses: Uses = {}
    states = {carry.output for carry in step.carries}
    for place, value in step.values.items():
        if not isinstance(value, Node):
            continue
        by_view: dict[tuple[Node, Node], list[tuple[int, Node, Node]]] = {}
        for t, node in enumerate(step.family(place)):
            for view, old_view, whole, old_whole in _read_outside(step, value, node, value, node):
                by_view.setdefault((view, whole), []).append((t, old_view, old_whole))
        for (view, whole), used in by_view.items():
            if view in states or 2 * len(used) > step.repeat.steps:
                uses.setdefault(view, []).extend((t, old_view) for t, old_view, _ in used)
            else:
                uses.setdefault(whole, []).extend((t, old_whole) for t, _, old_whole in used)
    return uses


def _read_outside(
    step: Step, view: Node, old_view: Node, whole: Node, old_whole: Node
) -> Iterator[tuple[Node, Node, Node, Node]]:
    """The views of one result that something outside the loop reads, with that result.

    Each is given as the step's node and then the trace's. Views that only make an array larger, as the first
    half of ``np.stack`` does, are left outside.
    """
    start, stop, period = step.repeat
    is_read = False
    for user in step.trace.users[old_view]:
        if user is None:
            is_read = True
        elif user.op not in VIEWS:
            position = step.trace.position[user]
            is_read = is_read or position >= stop or (position - start) % period not in step.values
        elif user.op is ITEM:
            item = step.builder.copy(user, (view,))
            yield from _read_outside(step, item, user, item, user)
        else:
            found = list(_read_outside(step, step.builder.copy(user, (view,)), user, whole, old_whole))
            if user.op is ops.BROADCAST or len(user.shape) > len(view.shape):
                is_read = is_read or bool(found)
            else:
                yield from found
    if is_read:
        yield view, old_view, whole, old_whole


def _needed_carries(carries: list[Carry], outputs: list[Node]) -> list[Carry]:
    """The states that these nodes of the step depend on, in this iteration or an earlier one."""
    replaced_by = {carry.input: [carry.output] for carry in carries}
    read = set(ancestors(outputs, args_of=lambda node: replaced_by.get(node, node.args)))
    return [carry for carry in carries if carry.input in read]


def _may_stack(
    xs: dict[Column, Node],
    consts: list[tuple[Node, Node]],
    carries: list[Carry],
    steps: int,
    least_steps: int,
) -> bool:
    """Whether to accept the xs that are separate arrays, and so must be copied into one on each call.

    A list of inputs to a recurrence with shared weights is worth that. The weights of the layers of a deep
    net, or the leaves that an optimizer loops over, are not.
    """
    copied = sum(
        math.prod(x.shape) for column, x in xs.items() if 2 * len(set(map(root, column))) > steps + 1
    )
    if not copied:
        return True
    weights = [value for _, value in consts if value.shape or not is_number(value)]
    if not (carries and weights) or 2 * steps < least_steps**2:  # few nets have 32 layers that are alike
        return False
    return copied <= 2 * sum(math.prod(x.shape) for x in [*weights, *[carry.input for carry in carries]])


def _is_better_unrolled(loop: Loop, columns: list[Column], steps: int) -> bool:
    """Whether a loop is quick to compile as it is, and of a kind that runs faster so."""
    work = [node for node in loop.step.nodes if node.op not in VIEWS]
    if steps * len(work) >= _QUICK_TO_COMPILE:
        return False
    if any(
        window_width(column) > steps for column in columns
    ):  # the taps of a filter, each a copy if stacked
        return True
    if loop.rows is None:  # a scan would run on one thread
        # Shared weights do not count: a scan sums their gradient in one product, and not once in each step.
        changing = loop.varying_in(loop.step)
        sizes = [[math.prod(x.shape) for x in (node, *node.args) if x in changing] for node in work]
        return sum(max(own, default=0) for own in sizes) > _LARGE * len(work)
    # The layers of a deep net. A scan's products are tiled only where the steps share their weights.
    products = [node for node in loop.flat.nodes if node.op is ops.EINSUM and node in loop.rows.axis]
    weights = [x for node in products for x in node.args if x in loop.varying and x not in loop.rows.axis]
    return any(math.prod(x.shape) >= _LARGE_WEIGHT for x in weights)
