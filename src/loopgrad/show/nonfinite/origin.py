"""``find_origin``: run a function, let ``blame`` find where its NaN or infinity began, and put that in words.

Training calls ``find_origin`` when a loss is not finite, and ``Work`` calls ``search`` on the run that it
has.

A *site* is one entry of a node's result that is not finite. Its ``given`` is the input or constant that was
not finite already, if there is one.
"""

import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from loopgrad.autodiff.record import differentiated, operation_name
from loopgrad.graph import ops
from loopgrad.graph.core import CONSTANT, INPUT, ITEM, Node, constant
from loopgrad.pytree import PyTree
from loopgrad.show import running
from loopgrad.show.language import message, translate
from loopgrad.show.loops.scans import as_scans
from loopgrad.show.names import Line
from loopgrad.show.nonfinite import messages
from loopgrad.show.nonfinite.blame import Blame, Position, Site

LONGEST_SOURCE = 120  # characters of the user's line that are quoted
# What to call the operations whose own names would mean little to a user.
_SPOKEN = {
    ops.EINSUM: message("a matrix product"),
    ops.WHOLE_POWER: message("power"),
    ops.GATHER: message("a look-up"),
}


@dataclass(frozen=True)
class Origin:
    """Where a NaN or an infinity began, as ``find_origin`` reports it. ``str`` gives it in words.

    Attributes:
        operation: The name of the operation, such as "log", or of the one that first read a NaN in the data.
        where: The user's source line as "file:line", if it is known.
        step: The time step, from 0, of a scan or a Python loop, if it is known. In a scan inside a step,
            it is the outer scan's.
        row: The row of the batch, from 0, if it is known.
        backward: Whether it began in the operation's derivative, and not in its value.
        words: The whole finding in sentences.

    Examples:
        >>> from loopgrad.show.nonfinite import find_origin
        >>> origin = find_origin(np.sqrt, 0.0)
        >>> origin.operation, origin.backward
        ('sqrt', True)
    """

    operation: str
    where: str | None
    step: int | None
    row: int | None
    backward: bool
    words: str

    def __str__(self) -> str:
        return self.words


def find_origin(
    f: Callable[..., object], /, *args: PyTree, argnums: int | Sequence[int] = 0, first_row: int = 0
) -> Origin | None:
    """Find the operation that made a loss, or else its gradient, NaN or infinite.

    The search follows only the entries that reach the result. A ``-inf`` in an attention mask, a branch that
    ``where`` did not take, a masked target and padding are therefore never blamed.

    Args:
        f: A function that returns one number, or a pair ``(number, anything)``.
        *args: The arguments of ``f``.
        argnums: The position or positions of the arguments to differentiate, as for ``grad``.
        first_row: A number to add to the row that is reported, for when the arguments hold only part of a
            batch.

    Returns:
        The origin, or None if the loss and its gradient are finite.

    Raises:
        TypeError: If ``f`` does not return one real number.

    Examples:
        >>> from loopgrad.show.nonfinite import find_origin
        >>> def loss(w, xs):
        ...     return lg.scan(lambda h, x: (w * h + np.log(x), None), 0.0, xs)[0]
        >>> print(find_origin(loss, 0.5, np.array([1.0, -2.0, 3.0])))
        The NaN began in log(-2), at ..., at time step 1.
    """
    function, given = running.by_name(f, args, {})
    names = [list(given)[i] for i in (argnums if isinstance(argnums, Sequence) else [argnums])]
    return search(as_scans(running.run(function, given, running.numbers(given, names=names))), first_row)


def search(run: running.Run, first_row: int = 0) -> Origin | None:
    """Where a NaN or infinity in a recorded run's loss, or else its gradient, began. None if there is none.

    ``first_row`` is added to the row that is reported, for a run on only part of a batch.
    """
    nodes, results = run.nodes, [run.output]
    forward_nodes: dict[Node, Node] = {}
    is_loss_finite = bool(np.isfinite(run.output.value).all())
    if is_loss_finite:
        if all(np.isfinite(run.grads.get(x, 0)).all() for x in run.weights):
            return None
        # Record the backward pass as more nodes, so that the same walk can start from the gradients.
        seed = constant(np.ones(run.output.shape, run.output.dtype))
        grads, backward, forward_nodes = differentiated(nodes, [(run.output, seed)], list(run.weights))
        nodes, results = nodes + backward, list(grads.values())
    elif run.output.op is CONSTANT:
        return _without_place("constant", translate(messages.RESULT_IS_CONSTANT))
    start = [(y, mask) for y in results if (mask := ~np.isfinite(y.value)).any()]
    return _Reporter(run, Blame(nodes, start, forward_nodes), first_row).origin(is_loss_finite)


def _without_place(operation: str, words: str) -> Origin:
    """An origin that lies in no operation of the function."""
    return Origin(operation, where=None, step=None, row=None, backward=False, words=words)


def _kind(value: complex) -> str:
    """The word for a number that is not finite."""
    if np.isnan(value):
        return translate(messages.NAN)
    return translate(messages.MINUS_INFINITY if value.real < 0 else messages.INFINITY)


@dataclass
class _Reporter:
    """Turns the sites that a ``Blame`` has found into an ``Origin``, in the user's own terms."""

    run: running.Run
    blame: Blame
    first_row: int

    def origin(self, is_loss_finite: bool) -> Origin:
        """Report the likeliest cause, and a second site too if an infinity turned into NaN."""
        blame = self.blame
        site = blame.began or blame.turned or blame.infinity
        if site is None:
            name = self.run.weights.get(self.run.output, translate(messages.AN_ARGUMENT))
            return _without_place("argument", translate(messages.RESULT_IS_ARGUMENT, name=name))
        sentences = [self._sentence(site)]
        if blame.began and blame.turned and not np.isnan(self._value(site)):
            sentences.append(self._sentence(blame.turned, has_followed=True))
        elif site is blame.turned and blame.infinity:
            sentences.append(self._sentence(blame.infinity))
        if is_loss_finite and not self._is_in_derivative(site):
            sentences.append(translate(messages.ONLY_IN_GRADIENT))
        line, (step, row) = self._line(site), self._step_and_row(site)
        backward = self._is_in_derivative(site) and not site.given
        return Origin(
            self._operation(site), str(line) if line else None, step, row, backward, " ".join(sentences)
        )

    def _is_in_derivative(self, site: Site) -> bool:
        """Whether a site lies in the backward pass, so that the report must blame a derivative."""
        return site.node in self.blame.forward_nodes

    def _user_node(self, site: Site) -> Node:
        """The operation that the user wrote: the site's own, or the one whose derivative it is part of."""
        node = self.blame.forward_nodes.get(site.node, site.node)
        return node.args[0] if node.op is ITEM else node

    def _value(self, site: Site) -> complex:
        """The number at a site that is not finite."""
        node, index = site.given or (site.node, site.index)
        return node.value[index]

    def _line(self, site: Site) -> Line | None:
        """The user's source line for a site, if it has one."""
        line = self._user_node(site).line
        return line if line and line.number else None

    def _operation(self, site: Site) -> str:
        """The name by which the user knows a site's operation: softmax, say, and not the exp inside it."""
        node = self._user_node(site)
        if node.line and node.line.call:
            return node.line.call.function
        return translate(_SPOKEN[node.op]) if node.op in _SPOKEN else operation_name(node)

    def _step_and_row(self, site: Site) -> tuple[int | None, int | None]:
        """The time step and the batch row of a site, as far as they are known."""
        node, index, step, row = site.node, site.index, site.place.step, None
        if site.given and (step is None or site.place.axes.get(site.given[0]) is not None):
            node, index = site.given
        user_node = self._user_node(site)
        python_steps = [x.time for scan in self.run.scans for x in scan.plain if user_node in x.nodes]
        if python_steps:  # the site is in a scan that ran as a Python loop
            step = python_steps[0]
            row = index[0] if len(index) > 1 else None
        elif step is not None:
            axis = site.place.axes.get(node)
            row = index[axis] if axis is not None and index else None
        elif node.op is not INPUT:
            step, row = self._guess_step_and_row(node, index)
        return step, None if row is None else row + self.first_row

    def _guess_step_and_row(self, node: Node, index: Position) -> tuple[int | None, int | None]:
        """Read the step and row from an index outside any scan, if the leading sizes are a scan's T or B."""
        for params in (x.params for x in self.run.nodes if "loop" in x.params):
            steps, rows = params["steps"], params["loop"].rows
            batch_size = rows.size if rows else 1
            if node.shape[:2] == (steps, batch_size) and len(index) > 1:
                return index[0], index[1]
            if node.shape[:1] == (steps,) and batch_size == 1 and index:
                return index[0], None
            if node.shape[:1] == (batch_size,) and batch_size not in (1, steps) and index:
                return None, index[0]
        return None, None

    def _operands(self, site: Site) -> str:
        """The numbers that went into an elementwise operation, such as "(-2)"; empty for any other."""
        node = self._user_node(site)
        if not node.op.elementwise or (node.line and node.line.call) or node.shape != site.node.shape:
            return ""
        numbers = [f"{np.broadcast_to(x.value, node.shape)[site.index]:.4g}" for x in node.args]
        numbers += [str(n) for n in node.params.values() if isinstance(n, int | float)]
        return f"({', '.join(numbers)})"

    def _given_entry(self, leaf: Node, index: Position, is_row_known: bool) -> str:
        """Name an input or a constant, with the index of the entry unless the step and row say enough."""
        outer = self.blame.operands.get(leaf, leaf)
        name = self.run.weights.get(outer) or leaf.name or outer.name
        if not name:
            name = translate(messages.AN_ARRAY if leaf.shape else messages.A_CONSTANT)
        if index and (not is_row_known or outer.op is INPUT):
            return translate(messages.INDEXED, name=name, index=list(index))
        return name

    def _sentence(self, site: Site, has_followed: bool = False) -> str:
        """One sentence on a site: where a NaN began, or if it ``has_followed``, what an infinity led to."""
        fields = {"kind": _kind(self._value(site)), "operation": self._operation(site)}
        if site.given:
            _, row = self._step_and_row(site)
            finding = messages.WAS_GIVEN
            fields["entry"] = self._given_entry(*site.given, is_row_known=row is not None)
        else:
            fields["operation"] += self._operands(site)
            if self._is_in_derivative(site):
                finding = messages.FOLLOWED_IN_DERIVATIVE if has_followed else messages.BEGAN_IN_DERIVATIVE
            else:
                finding = messages.FOLLOWED if has_followed else messages.BEGAN
        place = self._place(site)
        return translate(finding.placed if place else finding.bare, place=place, **fields)

    def _place(self, site: Site) -> str:
        """A site's line with its source, and its position in time or in its array; empty if none is known."""
        position = self._position(site)
        if not (line := self._line(site)):
            return position
        source = textwrap.shorten(line.text, LONGEST_SOURCE, placeholder=" ...")
        quoted = f"{line} (`{source}`)" if source else str(line)
        return translate(messages.LINE_AND_POSITION, line=quoted, position=position) if position else quoted

    def _position(self, site: Site) -> str:
        """A site's time step and row, or else its index; empty if it has none."""
        step, row = self._step_and_row(site)
        if step is not None:
            return translate(messages.STEP if row is None else messages.STEP_AND_ROW, step=step, row=row)
        if row is not None:
            return translate(messages.ROW, row=row)
        return translate(messages.INDEX, index=list(site.index)) if site.index and not site.given else ""
