"""``find_origin``, and its answer in words."""

import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from loopgrad.autodiff.record import differentiated
from loopgrad.graph import ops
from loopgrad.graph.core import CONSTANT, INPUT, ITEM, Node, constant
from loopgrad.show import running
from loopgrad.show.names import Line
from loopgrad.show.nonfinite.blame import Blame, Index, Site

_SPOKEN = {ops.EINSUM: "a matrix product", ops.WHOLE_POWER: "power", ops.GATHER: "a look-up"}


@dataclass(frozen=True)
class Origin:
    """Where a NaN or an infinity that reaches the result began. Steps and rows count from 0."""

    operation: str
    where: str | None
    """The user's ``file:line``."""
    step: int | None
    row: int | None
    backward: bool
    """Whether it began in the operation's derivative, and not in its value."""
    words: str

    def __str__(self) -> str:
        return self.words


def find_origin(
    f: Callable[..., Any], /, *args: Any, argnums: int | Sequence[int] = 0, first_row: int = 0
) -> Origin | None:
    """Why ``f(*args)``, or else its gradient, is not finite; None if both are.

    ``f`` returns a number, or a pair ``(number, anything)``. ``first_row`` is added to the row.
    """
    function, given = running.by_name(f, args, {})
    names = [list(given)[i] for i in (argnums if isinstance(argnums, Sequence) else [argnums])]
    return search(running.run(function, given, running.numbers(given, names=names)), first_row)


def search(run: running.Run, first_row: int = 0) -> Origin | None:
    """``find_origin`` for a function that has run."""
    nodes, results, pulls = run.nodes, [run.output], dict[Node, Node]()
    sound = bool(np.isfinite(run.output.value).all())
    if sound:
        if all(np.isfinite(run.grads.get(x, 0)).all() for x in run.weights):
            return None
        seed = constant(np.ones(run.output.shape, run.output.dtype))
        grads, backward, pulls = differentiated(nodes, [(run.output, seed)], list(run.weights))
        nodes, results = nodes + backward, list(grads.values())
    elif run.output.op is CONSTANT:
        return Origin(
            "constant", None, None, None, False, "The result is not finite, whatever the weights are."
        )
    start = [(y, mask) for y in results if (mask := ~np.isfinite(y.value)).any()]
    return _Teller(run, Blame(nodes, start, pulls), first_row).origin(sound)


def _kind(value: Any) -> str:
    return "NaN" if np.isnan(value) else "-infinity" if np.real(value) < 0 else "infinity"


@dataclass
class _Teller:
    run: running.Run
    blame: Blame
    first_row: int

    def origin(self, sound: bool) -> Origin:
        blame = self.blame
        site = blame.began or blame.turned or blame.infinity
        if site is None:
            words = (
                f"The result is {self.run.weights.get(self.run.output, 'an argument')}, which is not finite."
            )
            return Origin("argument", None, None, None, False, words)
        words = self._sentence(site, "began")
        if blame.began and blame.turned and not np.isnan(self._value(site)):
            words += " " + self._sentence(blame.turned, "came of that")
        elif site is blame.turned and blame.infinity:
            words += " " + self._sentence(blame.infinity, "began")
        if sound and site.node not in blame.pulls:
            words += " It does not reach the loss, but it does reach the gradient."
        line, (step, row) = self._line(site), self._position(site)
        backward = site.node in blame.pulls and not site.given
        return Origin(self._operation(site), str(line) if line else None, step, row, backward, words)

    def _forward(self, site: Site) -> Node:
        node = self.blame.pulls.get(site.node, site.node)
        return node.args[0] if node.op is ITEM else node

    def _value(self, site: Site) -> Any:
        node, index = site.given or (site.node, site.index)
        return node.value[index]

    def _line(self, site: Site) -> Line | None:
        line = self._forward(site).line
        return line if line and line.number else None

    def _operation(self, site: Site) -> str:
        node = self._forward(site)
        if node.line and node.line.call:
            return node.line.call.function
        return getattr(node.params.get("rule"), "name", None) or _SPOKEN.get(node.op, node.op.name)

    def _position(self, site: Site) -> tuple[int | None, int | None]:
        node, index, step, row = site.node, site.index, site.place.step, None
        if site.given and (step is None or site.place.axes.get(site.given[0]) is not None):
            node, index = site.given
        plain = [x.time for scan in self.run.scans for x in scan.plain if self._forward(site) in x.nodes]
        if plain:
            step, row = plain[0], index[0] if len(index) > 1 else None
        elif step is not None:
            axis = site.place.axes.get(node)
            row = index[axis] if axis is not None and index else None
        elif node.op is not INPUT:
            step, row = self._guess(node, index)
        return step, None if row is None else row + self.first_row

    def _guess(self, node: Node, index: Index) -> tuple[int | None, int | None]:
        """Outside a scan, an array is taken to be laid out like the scan's if its sizes say so."""
        for params in (x.params for x in self.run.nodes if "loop" in x.params):
            steps, size = params["steps"], params["loop"].rows.size if params["loop"].rows else 1
            if node.shape[:2] == (steps, size) and len(index) > 1:
                return index[0], index[1]
            if node.shape[:1] == (steps,) and size == 1 and index:
                return index[0], None
            if node.shape[:1] == (size,) and size not in (1, steps) and index:
                return None, index[0]
        return None, None

    def _operands(self, site: Site) -> str:
        """The numbers that went in, where each entry of the result has its own."""
        node = self._forward(site)
        if not node.op.elementwise or (node.line and node.line.call) or node.shape != site.node.shape:
            return ""
        numbers = [f"{np.broadcast_to(x.value, node.shape)[site.index]:.4g}" for x in node.args]
        return (
            f"({', '.join(numbers + [str(n) for n in node.params.values() if isinstance(n, int | float)])})"
        )

    def _sentence(self, site: Site, verb: str) -> str:
        step, row = self._position(site)
        kind, operation = _kind(self._value(site)), self._operation(site)
        places = [f"time step {step}"] * (step is not None) + [f"row {row}"] * (row is not None)
        if site.given:
            leaf, index = site.given
            outer = self.blame.operands.get(leaf, leaf)
            name = self.run.weights.get(outer) or leaf.name or outer.name
            name = name or ("an array that was passed in" if leaf.shape else "a constant")
            entry = f" (index {list(index)})" * bool(index and (row is None or outer.op is INPUT))
            what = f"The {kind} was already in {name}{entry}, and is first read by {operation}"
        else:
            part = "the derivative of " * (site.node in self.blame.pulls)
            what = f"The {kind} {verb} in {part}{operation}{self._operands(site)}"
            places = places or [f"index {list(site.index)}"] * bool(site.index)
        line = self._line(site)
        text = textwrap.shorten(line.text if line else "", 120, placeholder=" ...")
        source = f", at {line}" * (line is not None) + f" (`{text}`)" * bool(text)
        return f"{what}{source}{', at ' * bool(places)}{', '.join(places)}."
