"""The derivative of a loop: a forward loop that saves residuals, and a backward loop that reads them.

This is backpropagation through time as a rewrite of graphs. A ``Loop`` comes in, and two come out, which
``scan_op.py`` runs. For the step ``h' = tanh(h @ w + x)``:

    forward     const w; carry h; x            ->  carry h'; saved h, h'
    backward    const w; carry g; x h, h'      ->  carry d @ w.T; y d; total h.T @ d     (d = g * (1 - h'**2))

The backward loop runs the other way in time. It carries the cotangents of the carries, stacks those of the
xs and sums those of the consts. A **residual** is a value of the forward step that the backward step needs.
Expensive ones are saved for every step, and cheap ones are recomputed from those.

Where ``liveness.py`` needs masks, those that are not all true get ports of their own beside the cotangents.
"""

import math
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import reduce
from typing import NamedTuple

import numpy as np

from loopgrad.autodiff.hoisting import stepping
from loopgrad.autodiff.liveness import ALL, NONE, Liveness, LoopMasks, Mask, either, port_shape, step_shape
from loopgrad.autodiff.tape import Tape, backward_pass, cotangent_sources, is_float
from loopgrad.graph import ops
from loopgrad.graph.core import CONSTANT, ITEM, Graph, Node, Op, Shape, Value, ancestors, capturing, evaluate
from loopgrad.graph.loop import Loop, Name, Port, Role, with_nodes
from loopgrad.graph.numpy_api.operands import broadcast, cast
from loopgrad.graph.rows import Rows, RowsInteract, reachable
from loopgrad.graph.trace import Trace, to_graph
from loopgrad.graph.tracer import Tracer

MOST_TERMS = 64  # into which the cotangent of one const is split
MOST_RECOMPUTED = 32  # operations that the backward step may spend to avoid saving one residual

_MARK = Op(
    "mark",
    NotImplemented,
    NotImplemented,
    lambda i, g, y, x, *, marker: np.where(marker, g, 0),
    elementwise=True,
)
"""The identity, on a tape only. Its derivative ties the cotangent to the rows: see ``run_marked``."""


class Source(Enum):
    """Where an operand of a backward loop comes from."""

    OPERAND = auto()  # of the forward loop
    RESULT = auto()  # of the forward loop: a residual
    COTANGENT = auto()  # of one of the forward loop's results
    MASK = auto()  # the live entries of such a cotangent
    MARKER = auto()  # True for each step and row: see ``run_marked``


class Feed(NamedTuple):
    """One operand of a backward loop: its source, and the name of the forward loop's port there."""

    source: Source
    name: Name


@dataclass
class Backward:
    """A backward loop, and how it connects to the forward loop.

    Attributes:
        loop: The backward loop.
        feeds: Where the operand of each of its inputs comes from.
        targets: For each of its results, the forward input to whose cotangent or mask it adds. An input
            whose mask was asked for and is not among these is live throughout.
    """

    loop: Loop
    feeds: list[Feed]
    targets: list[Feed]


class _BackwardStep(NamedTuple):
    """One traced backward step. Everything is keyed by the names of the forward loop's ports."""

    given: dict[Name, Node]
    """A placeholder for the cotangent of each seeded output."""
    cotangents: dict[Name, Node]
    """The cotangent that follows for each input that they reach."""
    given_masks: dict[Name, Node]
    """A placeholder for the mask of each seeded output that is not live throughout."""
    masks: dict[Name, list[Mask]]
    """For each input that was asked for, masks whose union is its own."""


class Derivative:
    """A loop, differentiated with respect to some of its inputs. Get one from ``derivative``.

    The step is run once on a tape whose values are themselves traced. Each backward pass over that tape
    therefore leaves a graph behind, which is the step of a backward loop.

    Attributes:
        loop: The loop that is differentiated.
        wanted: For each input, whether it needs a cotangent.
        forward: The loop with the residuals as further outputs.
        unsaved: The forward loop without those. Unlike ``loop``, it runs the ``fwd`` of custom functions.
        saved_bytes: The size of the residuals of one step.
        is_singular: Whether the step differentiates an operation that has singular points, such as ``sqrt``.
    """

    def __init__(self, loop: Loop, wanted: Sequence[bool]) -> None:
        self.loop = loop
        self.wanted = active_inputs(loop, wanted)
        self._sources = _sources_in(loop)
        self._backward_loops: dict[Hashable, Backward] = {}

        self._trace = Trace(fixed=True)
        self._trace.watcher = None
        args = [self._trace.input(x.shape, x.dtype) for x in loop.step.inputs]
        inputs = with_nodes(loop.with_axes(loop.inputs), [x.node for x in args])
        self._marker = self._trace.input((loop.rows.size if loop.rows else 1,), ops.BOOL)
        with Tape() as self._tape:
            self._tape.watcher = None
            args = [self._tape.input(x) if want else x for x, want in zip(args, self.wanted)]
            results = run_marked(loop, args, self._mark)
        self._taped_inputs = self._on_tape(loop.named_operands(args))
        self._taped_outputs = self._on_tape(loop.named_results(results))
        nodes = [self._trace.node(y.node.value if self._tape.owns(y) else y) for y in results]
        outputs = with_nodes(loop.with_axes(loop.outputs), nodes)
        self.unsaved = replace(loop, inputs=inputs, outputs=outputs, axes_given=True)

        self.is_singular = bool(Liveness(self._tape.nodes).exposed)
        step = self._backward_pass([y for y in outputs if y.name in self._taped_outputs])
        self._residuals = _choose_residuals(self.unsaved, list(step.cotangents.values()))
        # A y that is also a residual is not saved twice. Only floats are out of the user's reach, on a tape.
        stacked = {y.node: y.name for y in self.unsaved.ys if is_float(y.node)}
        saved = [Port(node, Role.SAVED) for node in self._residuals if node not in stacked]
        self._result_name = stacked | {port.node: port.name for port in saved}
        outputs = [replace(y, role=Role.Y) if y.role is Role.SAVED else y for y in outputs]
        self.forward = replace(self.unsaved, outputs=outputs + saved)
        _check_rows(self.forward)
        self.saved_bytes = sum(_bytes(port.node) for port in saved)

    def _on_tape(self, values: dict[Name, Value]) -> dict[Name, Node]:
        """The tape's nodes for those of the values that are differentiated."""
        return {name: x.node for name, x in values.items() if self._tape.owns(x)}

    def _mark(self, x: Value, axis: int) -> Value:
        """``x`` unchanged, but with a cotangent that is seen to have the batch ``axis``.

        The cotangent passes through a ``where`` on the marker, an input that is True for every row. Without
        that tie, the cotangent of a sum over the rows would be a mere broadcast, and rows past their length
        would count in the gradient.
        """
        if not self._tape.owns(x):
            return x
        marker = self._marker.reshape(-1, *[1] * (x.ndim - axis - 1))
        node = Node(_MARK, (x.node,), {"marker": marker}, x.shape, x.dtype, x.node.value)
        self._tape.nodes.append(node)
        return Tracer(self._tape, node)

    def _backward_pass(
        self,
        outputs: Sequence[Port],
        mask_shapes: dict[Name, Shape] | None = None,
        asked: Collection[Name] = (),
    ) -> _BackwardStep:
        """Trace one backward step.

        Args:
            outputs: The outputs that have cotangents.
            mask_shapes: The shapes of their masks, for those that are not live throughout. With None the step
                takes no masks, and a cotangent is live wherever it is not 0.
            asked: The inputs whose masks are wanted.
        """
        given = {y.name: self._trace.input(y.node.shape, y.node.dtype) for y in outputs}
        given_masks = {
            name: self._trace.input(shape, ops.BOOL) for name, shape in (mask_shapes or {}).items()
        }
        seeded = {name: self._taped_outputs[name] for name in given if name in self._taped_outputs}
        exposed = {name: node for name, node in self._taped_inputs.items() if name in asked}
        liveness = None
        if mask_shapes is not None:
            liveness = Liveness(self._tape.nodes, exposed.values())
            for name, node in seeded.items():
                liveness.add(node, given_masks.get(name, ALL))
        seeds = [(node, given[name]) for name, node in seeded.items()]
        found = backward_pass(self._tape.nodes, seeds, list(self._taped_inputs.values()), liveness=liveness)
        return _BackwardStep(
            {name: g.node for name, g in given.items()},
            {name: self._trace.node(g) for name, g in zip(self._taped_inputs, found) if g is not None},
            {name: mask.node for name, mask in given_masks.items()},
            {name: liveness.pop_terms(node) for name, node in exposed.items()} if liveness else {},
        )

    def _backward_pass_with_masks(self, seeded: Sequence[Port], masks: LoopMasks) -> _BackwardStep:
        """Trace a backward step that takes and gives masks.

        A carry's mask must have one shape in every step. It starts as narrow as the given one, and the step
        is traced again until none comes out wider than it went in. A buffer that the step writes by index
        counts as live throughout, since its mask would cost a pass over the whole buffer in every step.
        """
        ports = [y for y in self.forward.with_axes(seeded) if not _is_buffer(y)]
        given = {y: masks.given.get(y.name, NONE) for y in ports}
        shapes = {y.name: port_shape(y, step_shape(mask, y)) for y, mask in given.items() if mask is not ALL}
        carries = [y for y in ports if y.role is Role.CARRY]
        while True:
            step = self._backward_pass(seeded, shapes, masks.asked | {y.name for y in carries})
            widened = dict(shapes)
            for y in carries:
                mask = reduce(either, step.masks[y.name], NONE)
                if mask is not ALL:
                    widened[y.name] = port_shape(y, shapes.get(y.name, ()), mask.shape)
            if widened == shapes:
                return step
            shapes = widened

    def backward(self, present: tuple[bool, ...], masks: LoopMasks | None = None) -> Backward:
        """The backward loop for when only the outputs that are ``present`` have cotangents, with these
        masks."""
        key: Hashable = present
        if masks is not None:
            given = [(y, masks.given.get(y.name, NONE)) for y in self.loop.outputs]
            key = (present, masks.asked, *[None if mask is ALL else step_shape(mask, y) for y, mask in given])
        if key not in self._backward_loops:
            with stepping(None), capturing(None):  # this trace may be older than the step that asks
                self._backward_loops[key] = self._derive_backward(present, masks)
        return self._backward_loops[key]

    def _outputs_with_cotangents(self, present: tuple[bool, ...]) -> list[Port]:
        """The forward loop's outputs that get a cotangent: from outside, or a carry from the next step."""
        loop = self.loop
        given = [y for y, has_cotangent in zip(loop.outputs, present) if has_cotangent]
        reached = reachable([y.node for y in given], self._sources)
        names = {y.name for y in given if y.role is not Role.CARRY and y.name in self._taped_outputs}
        for old, new in zip(loop.carries, loop.new_carries):
            if old.name in self._taped_inputs and (new in given or old.node in reached):
                names.add(new.name)
        return [y for y in self.forward.outputs if y.name in names]

    def _derive_backward(self, present: tuple[bool, ...], masks: LoopMasks | None) -> Backward:
        seeded = self._outputs_with_cotangents(present)
        traced = (
            self._backward_pass(seeded) if masks is None else self._backward_pass_with_masks(seeded, masks)
        )
        targets = self._backward_outputs(seeded, traced.cotangents)
        if masks is not None:
            targets |= self._mask_outputs(traced, masks.asked, [y.node for y in targets])
        outputs = list(targets)
        feeds = self._backward_inputs(seeded, traced, outputs)

        # The residuals are inner nodes of the trace. Tracing again from them turns them into placeholders.
        inputs = list(feeds.values())
        cut = [x.node for x in inputs]
        step, _ = to_graph(Graph(cut, [y.node for y in outputs]), cut, fixed=True)
        back = replace(
            self.forward,
            inputs=with_nodes(inputs, step.inputs),
            outputs=with_nodes(outputs, step.outputs),
            reverse=not self.loop.reverse,
        )
        _check_rows(back)
        feed_named = {port.name: feed for feed, port in feeds.items()}
        target_named = {port.name: target for port, target in targets.items()}
        return Backward(back, [feed_named[port.name] for port in back.inputs], back.results(target_named))

    def _backward_outputs(self, seeded: Sequence[Port], cotangents: dict[Name, Node]) -> dict[Port, Feed]:
        """The outputs of the backward step for cotangents, and the forward input that each adds to."""
        carried = {y.name for y in seeded if y.role is Role.CARRY}
        targets: dict[Port, Feed] = {}
        for x in self.forward.inputs:
            if x.role is Role.CARRY and x.name in carried:
                g = cotangents.get(x.name) or self._trace.node(ops.zeros(x.node.shape, x.node.dtype))
                ports = [Port(g, Role.CARRY, name=Feed(Source.COTANGENT, x.name))]
            elif x.role is Role.X and x.name in cotangents:
                ports = [Port(cotangents[x.name], Role.Y)]
            elif x.role is Role.CONST and x.name in cotangents:
                # Each use of a weight gets a total of its own, since one may be per-row and another shared.
                ports = [Port(term, Role.TOTAL) for term in _terms(cotangents[x.name])]
            else:
                continue
            targets |= dict.fromkeys(ports, Feed(Source.COTANGENT, x.name))
        return targets

    def _mask_outputs(
        self, step: _BackwardStep, asked: Collection[Name], others: list[Node]
    ) -> dict[Port, Feed]:
        """The output ports of the backward step for liveness masks, and the forward input that each is for.

        A mask marks the entries of a cotangent that no choice has made zero. An x's is stacked, a const's is
        summed as a count, and a carry's is carried. A carry's is left out unless its name is among those
        ``asked`` for, or an output reads it. ``others`` are the step's outputs for cotangents.
        """
        targets: dict[Port, Feed] = {}
        carried: dict[Node, tuple[Port, Feed]] = {}  # by the placeholder that each replaces
        for x in self.forward.with_axes(self.forward.inputs):
            terms, target = step.masks.get(x.name), Feed(Source.MASK, x.name)
            if terms is None:
                continue
            if x.role is Role.CONST:  # each use counts its live steps apart, as for the cotangent
                counts = [cast(term, np.dtype(np.float32)) for term in terms or [NONE] if term is not ALL]
                targets |= {Port(self._trace.node(count), Role.TOTAL): target for count in counts}
                continue
            mask = reduce(either, terms, NONE)
            if x.role is Role.X and (mask is not ALL or self.loop.masked):  # no padded step is live
                mask = broadcast(mask, port_shape(x, mask.shape))
                targets[Port(self._trace.node(mask), Role.Y, x.axis)] = target
            elif x.role is Role.CARRY and x.name in step.given_masks:
                old = step.given_masks[x.name]
                new = Port(self._trace.node(broadcast(mask, old.shape)), Role.CARRY, x.axis, target)
                carried[old] = new, target
                if x.name in asked:
                    targets[new] = target

        def read_by(node: Node) -> Sequence[Node]:
            return [carried[node][0].node] if node in carried else node.args

        read = ancestors([*others, *[y.node for y in targets]], self._residuals, read_by)
        return targets | dict(carried[node] for node in read if node in carried)

    def _backward_inputs(
        self, seeded: Sequence[Port], step: _BackwardStep, outputs: list[Port]
    ) -> dict[Feed, Port]:
        """The inputs of the backward step: the cotangents, and whatever else ``outputs`` read."""
        forward = self.forward
        results, output_names = [y.node for y in outputs], {y.name for y in outputs}
        needed = ancestors(results, self._residuals)
        used = {*results, *needed, *[arg for node in needed for arg in node.args]}
        inputs: dict[Feed, Port] = {}

        def add(feed: Feed, node: Node, role: Role, axis: int | None = None) -> None:
            inputs[feed] = Port(node, role, axis, feed)

        for const in forward.consts:
            if const.node in used:
                add(Feed(Source.OPERAND, const.name), const.node, Role.CONST)
        for y in seeded:
            if y.role is Role.TOTAL:
                role, axis = Role.CONST, None
            else:
                role, axis = Role.X if y.role.is_stacked else Role.CARRY, forward.axis(y)
            add(Feed(Source.COTANGENT, y.name), step.given[y.name], role, axis)
            feed, mask = Feed(Source.MASK, y.name), step.given_masks.get(y.name)
            if mask is not None and (mask in used or feed in output_names):
                add(feed, mask, role, axis)
        for x in forward.xs:
            if x.node in used:
                add(Feed(Source.OPERAND, x.name), x.node, Role.X, forward.axis(x))
        axis_of_result = {y.name: forward.axis(y) for y in forward.ys}
        for residual in self._residuals:
            if residual in used:
                name = self._result_name[residual]
                add(Feed(Source.RESULT, name), residual, Role.X, axis_of_result[name])
        if self._marker.node in used:
            add(Feed(Source.MARKER, None), self._marker.node, Role.X, 0)
        return inputs


def derivative(loop: Loop, wanted: Sequence[bool]) -> Derivative:
    """The derivative of ``loop`` with respect to the operands that are ``wanted``. It is cached."""
    key = (Derivative, *wanted[: len(loop.inputs)])
    if key not in loop.memo:
        # Two requests that differ only in carries which become active anyway share one derivative.
        found = Derivative(loop, wanted)
        loop.memo[key] = loop.memo.setdefault((Derivative, *found.wanted), found)
    return loop.memo[key]


def _check_rows(loop: Loop) -> None:
    """Refuse a derived loop whose rows interact. The step's own did not, so a custom rule is the cause."""
    try:
        _ = loop.rows
    except RowsInteract as error:
        raise ValueError(f"with lengths, rows may not interact, but in a custom derivative {error}") from None


def run_marked(loop: Loop, args: Sequence[Value], mark: Callable[[Value, int], Value]) -> list[Value]:
    """Run the step, with ``mark(x, batch_axis)`` on each per-row value that is summed over rows or steps.

    The cotangent of such a sum is the same for every row. It would come back as a broadcast, with nothing to
    show that it has a batch axis, and rows past their length would then count in the gradient. So ``mark``
    passes it through a ``where`` on the **marker**, an input that is True for each row, and that ties it to
    the batch axis. ``jvp`` marks tangents for the same reason.
    """
    rows = loop.rows or Rows(1)
    _, inlined = loop.inlined

    def marked(values: Sequence[Value], axes: Sequence[int | None]) -> list[Value]:
        return [x if axis is None else mark(x, axis) for x, axis in zip(values, axes)]

    def rule(node: Node, values: list[Value]) -> Value:
        flat_node = inlined.get(node, node)
        if node.op.stage and rows.sums:  # the sum may be inside this custom function
            values = marked(values, [rows.axis.get(inlined[arg]) for arg in node.args])
        elif flat_node in rows.sums and node.op is not ITEM:
            values = marked(values, argument_axes(rows, flat_node))
        return evaluate(node, values)

    values = loop.step.values(args, rule)
    axes = [loop.axis(y) if y.role is Role.TOTAL else None for y in loop.outputs]
    return marked([values[y.node] for y in loop.outputs], axes)


def argument_axes(rows: Rows, node: Node) -> list[int | None]:
    """The batch axis of each argument of ``node``, counting consts that line up with the rows there."""
    return [rows.axis.get(arg, rows.used_as.get((node, i))) for i, arg in enumerate(node.args)]


def active_inputs(loop: Loop, wanted: Sequence[bool]) -> list[bool]:
    """For each input, whether it is ``wanted``, or is a carry that comes to depend on one that is."""
    users: dict[Node, list[Node]] = {}
    for node, sources in _sources_in(loop).items():
        for source in sources:
            users.setdefault(source, []).append(node)
    active = reachable([x for x, want in zip(loop.step.inputs, wanted) if want], users)
    return [x in active for x in loop.step.inputs]


def _sources_in(loop: Loop) -> dict[Node, list[Node]]:
    """For each node, those to which it passes a cotangent. A carry passes it to the step before."""
    sources = {node: cotangent_sources(node) for node in loop.step.nodes}
    for old, new in zip(loop.carries, loop.new_carries):
        if is_float(old.node):
            sources[old.node] = [new.node]
    return sources


def _terms(total: Node) -> list[Node]:
    """Split a sum ``a + b + c`` of equal shapes into its terms.

    Each use of a weight adds one term to its cotangent, and the backward loop gives each a total of its own,
    since one may be per-row and another shared. There are at most about ``MOST_TERMS``.
    """
    terms: list[Node] = []
    stack = [total]
    while stack:
        node = stack.pop()
        is_sum = node.op is ops.ADD and all(arg.shape == node.shape for arg in node.args)
        if is_sum and len(terms) + len(stack) < MOST_TERMS:
            stack += node.args
        else:
            terms.append(node)
    return terms


def _bytes(node: Node) -> int:
    return math.prod(node.shape) * node.dtype.itemsize


def _cannot_recompute(node: Node) -> bool:
    """Whether a value is an input, or too expensive for the backward step to compute again."""
    if node.op is ops.EINSUM:  # an outer product costs no more than a multiplication
        return math.prod(node.args[0].shape) * math.prod(node.args[1].shape) > math.prod(node.shape)
    return not node.args or node.op.save_for_backward or node.op is ITEM


def _choose_residuals(loop: Loop, cotangents: list[Node]) -> list[Node]:
    """The forward values to save, from which the backward step can cheaply recompute the others it needs.

    Args:
        loop: The forward loop.
        cotangents: The outputs of the backward step, in the same trace as that loop's step.
    """
    consts, carries, xs = loop.split_inputs(loop.step.inputs)
    forward = ancestors(loop.step.outputs, loop.step.inputs)
    computed = set(forward)  # and with one result of an operation come its other results
    forward += [x for x in ancestors(cotangents, computed) if x.op is ITEM and x.args[0] in computed]

    available = {*consts, *xs}  # what the backward step has without saving more
    varying = {*carries, *xs}
    for node in forward:
        if varying.isdisjoint(node.args):
            available.add(node)
        else:
            varying.add(node)
    backward = ancestors(cotangents, [*loop.step.inputs, *forward])
    read = {*cotangents, *[arg for node in backward for arg in node.args]}
    needed = [node for node in (*carries, *forward) if node in read and node not in available]

    saved = [node for node in needed if node.op is not CONSTANT and _cannot_recompute(node)]
    available.update(saved)
    for node in needed:
        if node in available:
            continue
        recipe = _recipe(node, available)
        if recipe is None or sum(map(_bytes, recipe.to_save)) >= _bytes(node):
            saved.append(node)
            available.add(node)
        else:
            saved += recipe.to_save
            available |= recipe.nodes
    return saved


class _Recipe(NamedTuple):
    """How to recompute a value: the further residuals that it takes, and all the nodes on the way."""

    to_save: list[Node]
    nodes: set[Node]


def _recipe(node: Node, available: Collection[Node]) -> _Recipe | None:
    """How to recompute ``node`` by cheap operations, or None if that takes too many."""
    recipe = _Recipe([], {node})
    stack = [node]
    while stack and len(recipe.nodes) < MOST_RECOMPUTED:
        for arg in stack.pop().args:
            if arg in recipe.nodes or arg in available:
                continue
            recipe.nodes.add(arg)
            if _cannot_recompute(arg):
                recipe.to_save.append(arg)
            else:
                stack.append(arg)
    return None if stack else recipe


def _is_buffer(port: Port) -> bool:
    """Whether an output of a step is a carry that ``buffer[i] = x`` has changed, for a traced ``i``."""
    node = port.node
    while node.op in (ops.RESHAPE, ops.TRANSPOSE):
        node = node.args[0]
    return port.role is Role.CARRY and node.op is ops.UPDATE
