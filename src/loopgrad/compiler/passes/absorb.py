"""The last pass: fuses the work round a scan into its kernel, where the data are in cache::

    xs = gather(table, ids)
    ys = kernel(w, h, xs)                 ->      total = kernel(w, h, table, ids, v, labels)
    total = sum(loss(ys @ v, labels))

The (T, B, ...) arrays in between are then never stored, and with lengths their padded steps are skipped. A
node may move if it treats each step and row on its own, or only sums over them. A *producer* feeds the
kernel, and a *consumer* follows from its outputs. The graph comes from ``expand.py``, and its nodes are
changed in place.
"""

import math
from collections.abc import Collection, Hashable
from dataclasses import replace
from typing import NamedTuple

from loopgrad.compiler.codegen import elementwise
from loopgrad.compiler.passes.axes import (
    NO_LOOP_AXES,
    TIME_MAJOR,
    LoopAxes,
    NodeAxes,
    drop_axes,
    follow_axes,
    inverse_permutation,
    is_identity,
    moved_to_front,
    without_axes,
)
from loopgrad.compiler.passes.compilable import has_code
from loopgrad.compiler.passes.padding import same_lengths, zero_on_padding
from loopgrad.compiler.passes.step_program import KERNEL, Scope, StepProgram, widened_total
from loopgrad.graph import ops
from loopgrad.graph.check import after_rewrite
from loopgrad.graph.core import CONSTANT, ITEM, Graph, Node, axis_labels, make_node, placeholder
from loopgrad.graph.rows import reachable

MOST_KERNELS = 64  # a graph with more is left alone, since each takes a few passes over it
CHEAP = 4  # instructions: such an operation is better done twice than stored
COSTLY = 10  # instructions: a dearer one is better done outside, unless its rows fill vectors well
SHORT_ROW = 8  # entries: a row of fewer fills vectors badly

Moves = dict[Node, NodeAxes]
"""The nodes to move into a kernel, in running order, each with the places of T and B in it."""


def absorb(graph: Graph) -> Graph:
    """Return the graph with producers and consumers fused into its kernels. ``graph`` is spoiled."""
    # A one-row loop has a single thread and no vectors across its steps, so it is best left bare.
    kernels = [x for x in graph.nodes if x.op is KERNEL and not x.params["program"].one_row]
    if not 0 < len(kernels) <= MOST_KERNELS:
        return graph
    sized = _axes_sized_by_loops(graph)
    # Consumers bring new inputs, such as labels, whose producers may then move too.
    for fuse in (_Fusion.fuse_producers, _Fusion.fuse_consumers, _Fusion.fuse_producers):
        for kernel in kernels:
            fusion = _Fusion(graph, kernel, sized)
            if kernel in fusion.users:  # else an earlier move has left it unused
                fuse(fusion)
                graph = after_rewrite(Graph(graph.inputs, graph.outputs))  # a graph remembers its nodes
    for kernel in kernels:
        _Fusion(graph, kernel, sized).drop_unread_padding()
    return graph


def _axes_sized_by_loops(graph: Graph) -> set[Hashable]:
    """Find each ``(node, axis)`` whose size follows from some scan's T or B.

    A kernel's code must not depend on such a size, or a new T or B would compile it again.
    """
    links: dict[Hashable, list[Hashable]] = {}
    seeds: list[Hashable] = []

    def seed(x: Node, scope: Scope, program: StepProgram) -> None:
        seeds.extend((x, axis) for axis in range(len(program.leading_axes(scope, 1, 1))))

    for node in graph.nodes:
        if node.op is KERNEL:
            for arg, scope in zip(node.args, node.params["program"].inputs):
                seed(arg, scope, node.params["program"])
        elif node.op is ITEM:
            if node.args[0].op is KERNEL:
                program = node.args[0].params["program"]
                seed(node, program.outputs[node.params["index"]], program)
        elif node.args:
            # Link the axes that share a label. All that the node mixes have the label None, and count as one.
            arg_labels, result_labels = axis_labels(node)
            for x, labels in zip((node, *node.args), (result_labels, *arg_labels)):
                for axis, label in enumerate(labels):
                    if x.shape[axis] != 1:
                        links.setdefault((x, axis), []).append(("label", node, label))
                        links.setdefault(("label", node, label), []).append((x, axis))
    return reachable(seeds, links)


def _scope_of(axes: LoopAxes) -> Scope:
    """The scope that an array has as a kernel's operand, by which of the axes T and B it has."""
    if axes.step is None:
        return Scope.SHARED if axes.row is None else Scope.ROW
    return Scope.STEP if axes.row is None else Scope.BOTH


def _item_size(node: Node, axes: LoopAxes) -> int:
    """The entries that a node has for one step of one row."""
    return math.prod(drop_axes(node.shape, axes))


def _cost(node: Node) -> int:
    """The instructions that an elementwise node takes. Any other counts as 1."""
    return elementwise.EMITTERS[node.op].cost if node.op in elementwise.EMITTERS else 1


class _Fusion:
    """Decides what to move into one kernel, in the graph as it now stands."""

    def __init__(self, graph: Graph, kernel: Node, sized: set[Hashable]) -> None:
        self.graph, self.kernel, self.sized = graph, kernel, sized
        self.program: StepProgram = kernel.params["program"]
        self.outputs = set(graph.outputs)
        self.users: dict[Node, list[Node]] = {y: [] for y in graph.outputs}
        for node in graph.nodes:
            for arg in node.args:
                self.users.setdefault(arg, []).append(node)

    def _can_move(self, node: Node, axes: NodeAxes) -> bool:
        """Whether a kernel can compute this node, and no slower than it is computed outside."""
        arrays = list(zip((node, *node.args), (axes.result, *axes.args)))
        if not has_code(node) or any(0 in x.shape for x, _ in arrays):
            return False
        if any((x, i) in self.sized for x, own in arrays for i in range(len(x.shape)) if i not in own):
            return False
        if node.op is ops.EINSUM:  # only products with weights, and their gradients, have tiles
            return all(_scope_of(own) in (Scope.BOTH, Scope.SHARED) for _, own in arrays)
        wastes_lanes = _cost(node) > COSTLY and 1 < _item_size(node, axes.result) < SHORT_ROW
        return self.program.masked or not wastes_lanes  # skipping padded steps makes up for the waste

    def fuse_producers(self) -> None:
        """Fuse the producers that add no memory traffic: views, and single-use or cheap operations.

        A cheap one that has other users is computed twice, once in the kernel and once outside.
        """
        moves: Moves = {}
        read_as: dict[Node, set[LoopAxes]] = {}  # the ways in which the kernel, with `moves`, reads each node
        for arg, scope in zip(self.kernel.args, self.program.inputs):
            read_as.setdefault(arg, set()).add(TIME_MAJOR if scope is Scope.BOTH else NO_LOOP_AXES)
        only_inside = {self.kernel}  # what will be computed nowhere but in the kernel
        for node in reversed(self.graph.nodes):
            if len(read_as.get(node, ())) != 1 or not node.args or node.op is ITEM:
                continue
            (own,) = read_as[node]
            axes = follow_axes(node, None, own) if own.has_both else None
            if axes is None or not self._can_move(node, axes):
                continue
            streams = [_item_size(x, its) for x, its in zip(node.args, axes.args) if its.has_both]
            reads_no_more = max(streams, default=0) <= _item_size(node, own)
            single_use = node not in self.outputs and only_inside.issuperset(self.users[node])
            cheap = node.op is ops.GATHER or (node.op.elementwise and _cost(node) <= CHEAP)
            if node.op.view or (reads_no_more and (single_use or (cheap and len(streams) < 2))):
                moves[node] = axes
                if single_use:
                    only_inside.add(node)
                for arg, its in zip(node.args, axes.args):
                    read_as.setdefault(arg, set()).add(its)
        _KernelRewriter(self, dict(reversed(moves.items())), zero_padded=()).rewrite()

    def fuse_consumers(self) -> None:
        """Fuse the consumers of the kernel's stacked outputs.

        With lengths, the kernel skips padded steps. A node whose padded steps matter may then move only if it
        is provably 0 there. Any other is banned, which may expose more such nodes, so the search is repeated.
        """
        if not self.program.masked:
            _KernelRewriter(self, self._consumers(banned=()), zero_padded=()).rewrite()
            return
        proved = zero_on_padding(self.graph, self.kernel.args[-1], self.kernel.params["steps"])
        banned: set[Node] = set()
        while True:
            moves = self._consumers(banned)
            zero_padded = {node for node, axes in moves.items() if proved.get(node) == axes}
            unsafe = self._padding_matters(moves) - zero_padded
            if not unsafe:
                break
            banned |= unsafe
        _KernelRewriter(self, moves, zero_padded).rewrite()

    def _consumers(self, banned: Collection[Node]) -> Moves:
        """Find the nodes that depend on the kernel only through its stacked outputs and one another."""
        moves: Moves = {}
        downstream = {self.kernel}
        available = {  # what the kernel has for each step and row
            item: TIME_MAJOR
            for item in self.users[self.kernel]
            if self.program.outputs[item.params["index"]] is Scope.BOTH
        }
        for node in self.graph.nodes:
            if downstream.isdisjoint(node.args):
                continue
            downstream.add(node)
            from_kernel = {i: arg for i, arg in enumerate(node.args) if arg in downstream}
            if node in banned or not all(arg in available for arg in from_kernel.values()):
                continue
            first = min(from_kernel)
            axes = follow_axes(node, first, available[from_kernel[first]])
            if axes is None or any(axes.args[i] != available[arg] for i, arg in from_kernel.items()):
                continue
            if self._can_move(node, axes):
                moves[node] = axes
                if axes.result.has_both:
                    available[node] = axes.result
        return moves

    def _padding_matters(self, moves: Moves) -> set[Node]:
        """Find the moved nodes whose padded steps count: sums, and those that are read outside the kernel.

        The kernel skips those steps, so such a node may move only if it is proved to be 0 there. A reader
        that skips the same padding does not count.
        """
        matters: set[Node] = set()
        for node in reversed(moves):
            own = moves[node].result
            # A view is no array of its own, so whoever reads it reads this node.
            readers = [x for x in self.users[node] if x not in moves or (x.op.view and x in matters)]
            unread = all(own == TIME_MAJOR and self._skips_padding(reader, node) for reader in readers)
            if not own.has_both or node in self.outputs or not unread:
                matters.add(node)
        return matters

    def _skips_padding(self, user: Node, x: Node) -> bool:
        """Whether ``user``, a node that reads ``x``, is sure never to read its padded steps.

        That holds if it is another kernel with the same lengths, which takes ``x`` only step by step and row
        by row. If all readers are such, this kernel may leave anything in the padding of ``x``: the work that
        makes ``x`` can move into it, and no zeros need be written.
        """
        if user.op is not KERNEL or not user.params["program"].sorts_rows:
            return False
        scopes = {scope for arg, scope in zip(user.args, user.params["program"].inputs) if arg is x}
        return scopes == {Scope.BOTH} and same_lengths(user.args[-1], self.kernel.args[-1])

    def drop_unread_padding(self) -> None:
        """Stop the kernel from writing zeros on the padded steps of outputs where nothing reads those."""
        if not self.program.masked:
            return
        unread = {
            item.params["index"]
            for item in self.users.get(self.kernel, ())
            if item not in self.outputs and all(self._skips_padding(user, item) for user in self.users[item])
        }
        zero_padded = tuple(i for i in self.program.zero_padded if i not in unread)
        self.kernel.params = self.kernel.params | {"program": replace(self.program, zero_padded=zero_padded)}


class _Input(NamedTuple):
    """An input of the enlarged kernel: its argument in the whole graph."""

    outer: Node
    scope: Scope


class _Output(NamedTuple):
    """An output of the enlarged kernel."""

    inner: Node
    scope: Scope
    outer: Node | None
    """The node of the whole graph that will stand for it, if any."""
    zero_padded: bool


class _KernelRewriter:
    """Copies ``moves`` into a step program. *Inner* nodes are the program's, *outer* ones the graph's.

    The kernel node is changed in place. So is each moved consumer that is still used outside, which becomes
    an output of the kernel. Moved producers are left as they are, and vanish from the graph if nothing else
    uses them.
    """

    def __init__(self, fusion: _Fusion, moves: Moves, zero_padded: Collection[Node]) -> None:
        self.graph, self.kernel, self.program = fusion.graph, fusion.kernel, fusion.program
        self.moves, self.zero_padded = moves, zero_padded
        self.items = {item.params["index"]: item for item in fusion.users[fusion.kernel]}
        self.inner = {(item, TIME_MAJOR): self.program.graph.outputs[i] for i, item in self.items.items()}
        """The inner node for one step and row of an outer node, by that node and its loop axes."""
        self.inputs: dict[Node, _Input] = {}  # by the inner placeholder

    def rewrite(self) -> None:
        """Rebuild the kernel with the moves inside it, and point the outer graph at its new outputs.

        Inputs and outputs that are no longer used are dropped, but for the carries.
        """
        program, kernel = self.program, self.kernel
        computed_inside: dict[Node, Node] = {}  # the old inputs whose producers move, with those producers
        for x, arg, scope in zip(program.graph.inputs, kernel.args, program.inputs):
            if scope is Scope.BOTH and arg in self.moves:
                computed_inside[x] = arg
                continue
            self.inputs[x] = _Input(arg, scope)
            if scope is Scope.BOTH:
                self.inner[arg, TIME_MAJOR] = x

        outputs = [
            _Output(y, scope, self.items.get(i), i in program.zero_padded)
            for i, (y, scope) in enumerate(zip(program.graph.outputs, program.outputs))
        ]
        outputs += self._copy_moves()
        used = self._used_outside()
        outputs = [output for output in outputs if output.scope is Scope.STATE or output.outer in used]

        replacements = {x: self.inner[arg, TIME_MAJOR] for x, arg in computed_inside.items()}
        results = _substituted([output.inner for output in outputs], replacements)
        read = {*results, *[arg for node in Graph(list(self.inputs), results).nodes for arg in node.args]}
        inputs = {x: given for x, given in self.inputs.items() if x in read or given.scope is Scope.STATE}

        new_program = replace(
            program,
            graph=after_rewrite(Graph(list(inputs), results)),
            inputs=tuple(given.scope for given in inputs.values()),
            outputs=tuple(output.scope for output in outputs),
            zero_padded=tuple(i for i, output in enumerate(outputs) if output.zero_padded),
        )
        lengths = kernel.args[len(program.inputs) :]  # empty unless it is masked
        kernel.args = (*[given.outer for given in inputs.values()], *lengths)
        kernel.params = kernel.params | {"program": new_program}
        for i, (output, (shape, dtype)) in enumerate(zip(outputs, KERNEL.infer(**kernel.params))):
            if output.outer is not None:
                axes = self.moves[output.outer].result if output.outer in self.moves else NO_LOOP_AXES
                _redirect(output.outer, Node(ITEM, (kernel,), {"index": i}, shape, dtype), axes)

    def _copy_moves(self) -> list[_Output]:
        """Make an inner node for each move. Returns the consumers, views apart, as possible outputs."""
        consumers, outputs = set(self.items.values()), []
        for node, axes in self.moves.items():
            own = axes.result
            args = [self._inner_node(arg, its) for arg, its in zip(node.args, axes.args)]
            y = self.inner[node, own] = without_axes(node, args, own.present, [x.present for x in axes.args])
            if consumers.isdisjoint(node.args):
                continue
            consumers.add(node)
            if node.op.view:  # it is free outside too, as a view of its argument
                continue
            if own.has_both:
                outputs.append(_Output(y, Scope.BOTH, node, node in self.zero_padded))
            else:
                outputs.append(_Output(widened_total(y), _scope_of(own), node, False))
        return outputs

    def _inner_node(self, x: Node, axes: LoopAxes) -> Node:
        """Return the inner node for an outer one, which becomes a new input unless the kernel has it."""
        # Each use of a number is an input of its own, so that two that happen to be equal do not change the
        # code.
        if (x, axes) not in self.inner or (x.op is CONSTANT and not x.shape):
            inner = self.inner[x, axes] = placeholder(drop_axes(x.shape, axes), x.dtype)
            order = moved_to_front(axes.present, len(x.shape))
            time_major = x if is_identity(order) else make_node(ops.TRANSPOSE, x, axes=order)
            self.inputs[inner] = _Input(time_major, _scope_of(axes))
        return self.inner[x, axes]

    def _used_outside(self) -> set[Node]:
        """Find the outer nodes that the graph still needs once the moves are made."""
        used = set(self.graph.outputs)
        for node in self.graph.nodes:
            if node not in self.moves:
                used.update(node.args)
        for node in reversed(self.moves):
            if node.op.view and node in used:
                used.update(node.args)
        return used


def _substituted(outputs: list[Node], replacements: dict[Node, Node]) -> list[Node]:
    """Return ``outputs`` with some of their ancestors replaced. Only what depends on those is copied.

    This splices producers into a step: each input that is now computed inside gives way to the node that
    computes it.
    """
    new = dict(replacements)
    for node in Graph([], outputs).nodes:
        if not new.keys().isdisjoint(node.args):
            args = tuple(new.get(arg, arg) for arg in node.args)
            new[node] = Node(node.op, args, node.params, node.shape, node.dtype)
    return [new.get(y, y) for y in outputs]


def _redirect(node: Node, item: Node, axes: LoopAxes) -> None:
    """Make the graph read a consumer's value from the kernel, now that the kernel computes it.

    ``node`` is changed in place, so that its users need no update. ``item`` is the kernel's output. That has
    the loop ``axes`` first and may be a total in float64, so it is cast and transposed back as needed.
    """
    new = item
    if new.dtype != node.dtype:
        new = make_node(ops.CAST, new, dtype=node.dtype)
    order = moved_to_front(axes.present, len(node.shape))
    if not is_identity(order):
        new = make_node(ops.TRANSPOSE, new, axes=inverse_permutation(order))
    assert new.shape == node.shape
    node.op, node.args, node.params = new.op, new.args, new.params
