"""``find_origin``, and its answer in words."""

import inspect
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from loopgrad import pytree
from loopgrad.autodiff.scanning import intercept
from loopgrad.autodiff.transforms import weights
from loopgrad.graph import ops
from loopgrad.graph.core import INPUT, ITEM, Node
from loopgrad.graph.numpy_api.operands import floating, is_weak
from loopgrad.graph.source import call_user
from loopgrad.graph.tracer import Tracer
from loopgrad.show.names import Line, Names
from loopgrad.show.nonfinite.blame import Blame, Index, Site
from loopgrad.show.nonfinite.record import Record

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
    names, given = Names(), list(args)
    paths: dict[Node, str] = {}
    parameters = list(inspect.signature(f).parameters)
    with names.watching(), Record() as record, intercept(record.runner), np.errstate(all="ignore"):
        for i in argnums if isinstance(argnums, Sequence) else [argnums]:
            leaves, structure = weights(args[i])
            leaves = [record.input(floating(leaf), is_weak(leaf)) for leaf in leaves]
            given[i], root = structure.unflatten(leaves), "".join(parameters[i:][:1]) or "argument"
            paths |= dict(zip([x.node for x in leaves], pytree.leaf_names(structure, root)))
        result = call_user(f, *given)
        loss = result[0] if isinstance(result, tuple | list) else result
        if not record.owns(loss):
            words = "The result is not finite, whatever the weights are."
            return None if np.isfinite(loss).all() else Origin("constant", None, None, None, False, words)
        names.settle()
        sound = bool(np.isfinite(loss.node.value).all())
        outputs = record.backward(loss, list(paths)) if sound and not loss.shape else [loss]
    start = {y.node: ~np.isfinite(y.node.value) for y in outputs if type(y) is Tracer}
    start = {node: mask for node, mask in start.items() if mask.any()}
    return (
        _Teller(record, names, paths, first_row).origin(Blame(record, start), start, sound) if start else None
    )


def _kind(value: float) -> str:
    return "NaN" if np.isnan(value) else "infinity" if value > 0 else "-infinity"


@dataclass
class _Teller:
    record: Record
    names: Names
    paths: dict[Node, str]
    first_row: int

    def origin(self, blame: Blame, start: dict[Node, Any], sound: bool) -> Origin:
        site = blame.began or blame.turned or blame.infinity
        if site is None:
            words = f"The result is {self.paths.get(next(iter(start)), 'an argument')}, which is not finite."
            return Origin("argument", None, None, None, False, words)
        words = self._sentence(site, "began")
        if blame.began and blame.turned and not np.isnan(self._value(site)):
            words += " " + self._sentence(blame.turned, "came of that")
        elif site is blame.turned and blame.infinity:
            words += " " + self._sentence(blame.infinity, "began")
        if sound and site.node not in self.record.pulls:
            words += " It does not reach the loss, but it does reach the gradient, since 0 times it is NaN."
        line, (step, row) = self._line(site), self._position(site)
        backward = site.node in self.record.pulls and not site.given
        return Origin(self._operation(site), str(line) if line else None, step, row, backward, words)

    def _forward(self, site: Site) -> Node:
        node = self.record.pulls.get(site.node, site.node)
        return node.args[0] if node.op is ITEM else node

    def _value(self, site: Site) -> float:
        return float(site.place.value(site.given[0])[site.given[1]]) if site.given else site.value

    def _line(self, site: Site) -> Line | None:
        line = self.names.lines.get(self._forward(site))
        return line if line and line.number else None

    def _operation(self, site: Site) -> str:
        node = self._forward(site)
        if node in self.names.calls:
            return self.names.calls[node].function
        return getattr(node.params.get("rule"), "name", None) or _SPOKEN.get(node.op, node.op.name)

    def _position(self, site: Site) -> tuple[int | None, int | None]:
        node, index, step, row = site.node, site.index, site.place.step, None
        if site.given and (step is None or site.place.row_axis(site.given[0]) is not None):
            node, index = site.given
        if step is not None:
            axis = site.place.row_axis(node)
            row = index[axis] if axis is not None and index else None
        elif (forward := self._forward(site)) in self.record.unrolled:
            step, row = self.record.unrolled[forward], index[0] if len(index) > 1 else None
        elif node.op is not INPUT:
            step, row = self._guess(node, index)
        return step, None if row is None else row + self.first_row

    def _guess(self, node: Node, index: Index) -> tuple[int | None, int | None]:
        """Outside a scan, an array is taken to be laid out like the scan's if its sizes say so."""
        for ran in self.record.scans.values():
            size = ran.loop.rows.size if ran.loop.rows else 1
            if node.shape[:2] == (ran.steps, size) and len(index) > 1:
                return index[0], index[1]
            if node.shape[:1] == (ran.steps,) and size == 1 and index:
                return index[0], None
            if node.shape[:1] == (size,) and size not in (1, ran.steps) and index:
                return None, index[0]
        return None, None

    def _operands(self, site: Site) -> str:
        """The numbers that went in, where each entry of the result has its own."""
        node = self._forward(site)
        values = [site.place.value(arg) for arg in node.args]
        if not node.op.elementwise or node in self.names.calls or node.shape != site.node.shape:
            return ""
        if any(x is None for x in values):
            return ""
        numbers = [f"{np.broadcast_to(x, node.shape)[site.index]:.4g}" for x in values]
        return f"({', '.join(numbers + [str(n) for n in node.params.values()])})"

    def _sentence(self, site: Site, verb: str) -> str:
        step, row = self._position(site)
        kind, operation = _kind(self._value(site)), self._operation(site)
        places = [f"time step {step}"] * (step is not None) + [f"row {row}"] * (row is not None)
        if site.given:
            leaf, index = site.given
            outer = site.place.outer.get(leaf, leaf)
            name = self.paths.get(outer) or self.names.get(leaf) or self.names.get(outer)
            name = name or ("an array that was passed in" if leaf.shape else "a constant")
            entry = f" (index {list(index)})" * bool(index and (row is None or outer.op is INPUT))
            what = f"The {kind} was already in {name}{entry}, and is first read by {operation}"
        else:
            part = "the derivative of " * (site.node in self.record.pulls)
            what = f"The {kind} {verb} in {part}{operation}{self._operands(site)}"
            places = places or [f"index {list(site.index)}"] * bool(site.index)
        line = self._line(site)
        text = textwrap.shorten(line.text if line else "", 120, placeholder=" ...")
        source = f", at {line}" * (line is not None) + f" (`{text}`)" * bool(text)
        return f"{what}{source}{', at ' * bool(places)}{', '.join(places)}."
