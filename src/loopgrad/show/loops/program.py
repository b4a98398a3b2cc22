"""``Program``: the nodes of a recorded run, sorted into their Python loops, with the means to edit them.

New nodes are made by running NumPy code on a tape, so that they have values as the recorded ones do.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from loopgrad.autodiff.tape import Tape, is_float
from loopgrad.graph import ops
from loopgrad.graph.core import CONSTANT, Node, Value, ancestors, constant
from loopgrad.graph.tracer import Tracer
from loopgrad.show.loops.places import Place, PythonLoop
from loopgrad.show.running import Cotangents, Run


class Program:
    """A run that is being edited. Nodes keep their values, but their arguments are changed in place."""

    def __init__(self, run: Run) -> None:
        self.run, self.output = run, run.output
        self.tape = Tape()
        self.removed: set[Node] = set()
        """The nodes that others now stand for."""
        self.filled: set[Node] = set()
        """The arrays that a loop assigns into, as they are after each assignment."""
        self.grads: Cotangents = {}
        """The cotangents of the nodes as they were recorded."""
        self.nodes = run.nodes
        self.survey()

    def keep_grads(self) -> None:
        """Call this before an edit, after which the recorded nodes no longer have a backward pass."""
        self.grads = self.run.grads

    def survey(self) -> None:
        """Drop the nodes that neither the output nor a variable needs, and index the others."""
        scans = {scanned.node for scanned in self.run.scans}
        scans.update(node for scanned in self.run.scans for step in scanned.plain for node in step.nodes)
        wanted = [x for x in self.nodes if (x.name or x in scans) and x not in self.removed]
        needed = set(ancestors([*wanted, self.output]))
        in_order = ancestors([*(x for x in self.nodes if x in needed), self.output])
        self.nodes = [x for x in in_order if x.args]
        self.users: dict[Node, list[Node]] = defaultdict(list)
        self.note_uses(self.nodes)

        self.places: dict[Node, Place] = {}
        for node in reversed(self.nodes):
            if node.line is not None:
                self.places[node] = node.line.place
            else:  # such as the comparison behind a where, which counts as part of its first reader
                self.places[node] = self.places[self.users[node][0]] if self.users[node] else Place()
        self.iterations: dict[PythonLoop, dict[int, list[Node]]] = defaultdict(lambda: defaultdict(list))
        """The nodes of each turn of each loop, with those of the loops inside it."""
        self.inner_loops: dict[PythonLoop | None, list[PythonLoop]] = defaultdict(list)
        """The loops directly inside each loop, and under None the outermost ones, in running order."""
        for node in self.nodes:
            outer = None
            for loop, number in self.places[node].turns:
                if loop not in self.iterations:
                    self.inner_loops[outer].append(loop)
                self.iterations[loop][number].append(node)
                outer = loop

    def note_uses(self, nodes: Iterable[Node]) -> None:
        """Enter new nodes among the users of their arguments."""
        for node in nodes:
            for arg in node.args:
                self.users[arg].append(node)

    def value(self, node: Node) -> Value:
        """A node as a value to compute with: traced by ``tape`` if it can have a gradient."""
        return Tracer(self.tape, node) if is_float(node) and node.op is not CONSTANT else node.value

    def node(self, value: Value) -> Node:
        """The inverse of ``value``."""
        return value.node if type(value) is Tracer else constant(np.asarray(value))

    def replace(self, new: dict[Node, Node]) -> None:
        """Make all that reads a key of ``new`` read its value instead."""
        self.removed.update(new)
        users = {user: None for old in new for user in self.users[old] if user not in self.removed}
        for user in users:
            for arg in user.args:
                if arg in new:
                    self.users[new[arg]].append(user)
            user.args = tuple(new.get(arg, arg) for arg in user.args)
            if user.line and user.line.call:
                arguments = user.line.call.arguments
                for name, x in arguments.items():
                    if type(x) is Tracer and x.node in new:
                        arguments[name] = Tracer(x.interpreter, new[x.node])
        self.output = new.get(self.output, self.output)

    def rewrite(self, old: Node, value: Value) -> None:
        """Replace ``old`` by a value that was computed in another way, and pass on the user's name for it."""
        new = self.node(value)
        if new not in self.places and new.args:
            new.name, new.line = old.name or new.name, old.line
        self.replace({old: new})

    def stacked(self, nodes: Sequence[Node], shape: tuple[int, ...]) -> Value:
        """``np.stack`` of nodes, each reshaped to ``shape``. Rows of one array are taken from it at once."""
        parts = []
        for source, group in itertools.groupby(nodes, _sliced_array):
            rows = list(group)
            part = None if source is None else self._rows_of(source, rows)
            if part is None:
                part = np.stack([self.value(row).reshape(shape) for row in rows])
            parts.append(part if part.shape[1:] == shape else part.reshape(len(rows), *shape))
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def _rows_of(self, source: Node, rows: list[Node]) -> Value | None:
        """Slices of ``source`` that differ only in their position on one axis, with that axis in front."""
        indices = [before_reshapes(row).params["index"] for row in rows]
        moving = moving_axes(indices)
        if moving is None or len(moving) != 1:
            return None
        (axis,) = moving
        positions, index = [index[axis][0] for index in indices], list(indices[0])
        stride = positions[1] - positions[0] or 1
        evenly = range(positions[0], positions[-1] + (1 if stride > 0 else -1), stride)
        is_even = list(evenly) == positions
        index[axis] = evenly if is_even and evenly != range(source.shape[axis]) else None
        array = self.value(source)
        if any(part is not None for part in index):
            array = ops.SLICE(array, index=tuple(index))
        if axis:
            array = np.moveaxis(array, axis, 0)
        return array if is_even else array[np.array(positions)]

    def join_rows(self, join: Node) -> None:
        """Rewrite a concatenation of single rows, as ``np.stack`` makes, to take the rows at once."""
        axis = join.params["axis"]
        if all(arg.shape[axis] == 1 for arg in join.args):
            rows = self.stacked(join.args, join.shape[:axis] + join.shape[axis + 1 :])
            self.rewrite(join, np.moveaxis(rows, 0, axis) if axis else rows)


def before_reshapes(node: Node) -> Node:
    """The node that ``node`` is a reshape of, or else itself."""
    while node.op is ops.RESHAPE:
        node = node.args[0]
    return node


def _sliced_array(node: Node) -> Node | None:
    node = before_reshapes(node)
    return node.args[0] if node.op is ops.SLICE else None


def moving_axes(indices: Sequence[tuple[range | None, ...]]) -> list[int] | None:
    """The axes on which some slices' indices differ. None unless each takes a single position there."""
    moving = [axis for axis, parts in enumerate(zip(*indices)) if len(set(parts)) > 1]
    is_single = all(
        index[axis] is not None and len(index[axis] or ()) == 1 for index in indices for axis in moving
    )
    return moving if is_single else None
