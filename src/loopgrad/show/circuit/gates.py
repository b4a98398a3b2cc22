"""Gates: the nodes of the tape and of every step as one graph, with their names, values and gradients."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from loopgrad import functions
from loopgrad.graph import ops
from loopgrad.graph.core import CONSTANT, INPUT, Op, Shape, Value
from loopgrad.show.names import Line


class Composite(Op):
    """A function that the engine composes from primitives, but that a reader takes as one gate."""

    def __call__(self, *args: Value, **params: Any) -> Any:
        return self.run(*args, **params)


def _composite(name: str, run: Any = NotImplemented) -> Op:
    return Composite(name, run, NotImplemented)


SOFTMAX = _composite("softmax", functions.softmax)
LOG_SOFTMAX = _composite("log_softmax", functions.log_softmax)
LOGSUMEXP = _composite("logsumexp", functions.logsumexp)
CROSS_ENTROPY = _composite("cross_entropy", functions.cross_entropy)
SAME = _composite("same", lambda x: ops.CAST(x, dtype=x.dtype))
PICK = _composite("pick", lambda x, *named, index, axes: ops.SLICE(x, index=index))  # q[y], for a number y

# Where values enter and leave a cell. All but CURRENT and STACKED say which state they belong to.
START = _composite("start", lambda x, *, state: SAME(x))
PREVIOUS = _composite("previous")
CURRENT = _composite("current")
STACKED = _composite("stacked")
FINAL = _composite("final")
PORTS = (PREVIOUS, CURRENT, STACKED, FINAL)
LEAVES = (INPUT, CONSTANT)


@dataclass(eq=False, slots=True, repr=False)
class Gate:
    """A gate of a step has the shape of one step and a ``cell``; its numbers are in that cell's history."""

    op: Op
    args: tuple[Gate, ...]
    params: dict[str, Any]
    shape: Shape
    dtype: Any
    name: str | None = None
    line: Line | None = None
    value: Any = None
    grad: Any = None
    cell: Cell | None = None

    @property
    def is_float(self) -> bool:
        return self.dtype is not None and self.dtype.kind == "f"

    def __repr__(self) -> str:
        return f"<{self.op.name} {self.name or ''} {self.shape}>"


@dataclass(eq=False, repr=False)
class Cell:
    """One scan. Each leaf of its state has a gate in ``starts``, ``previous``, ``states`` and ``finals``."""

    steps: int
    reverse: bool
    lengths: Gate | None
    cuts: np.ndarray | None
    """Where ``truncate`` cuts the state's gradient on entering a step, shaped (T,) or (T, B)."""
    starts: list[Gate] = field(default_factory=list)
    previous: list[Gate] = field(default_factory=list)
    currents: list[Gate] = field(default_factory=list)
    gates: list[Gate] = field(default_factory=list)
    """What the step computes, in order."""
    states: list[Gate] = field(default_factory=list)
    stacked: list[Gate] = field(default_factory=list)
    finals: list[Gate] = field(default_factory=list)
    history: Any = None

    @property
    def direction(self) -> int:
        return -1 if self.reverse else 1

    @property
    def first(self) -> int:
        return self.steps - 1 if self.reverse else 0

    @property
    def last(self) -> int:
        return 0 if self.reverse else self.steps - 1


def same(gate: Gate, cell: Cell | None = None) -> Gate:
    """A second gate with the value of ``gate``, for a second role."""
    return Gate(SAME, (gate,), {}, gate.shape, gate.dtype, value=gate.value, cell=cell)


def replay(
    gates: Iterable[Gate], env: dict[Gate, Any], tap: Callable[[Gate, Any], Any] = lambda gate, value: value
) -> None:
    """Compute ``gates`` into ``env``. An argument that is not there brings its own value."""
    for gate in gates:
        args = [env.get(arg, arg.value) for arg in gate.args]
        env[gate] = tap(gate, gate.op(*args, **gate.params))


def between(gate: Gate, is_stop: Callable[[Gate], bool]) -> tuple[list[Gate], list[Gate]]:
    """The nearest stops that ``gate`` is computed from, and the gates after them in order, itself last."""
    stops: list[Gate] = []
    inner: list[Gate] = []
    seen, stack = set(), [(gate, False)]
    while stack:
        top, ready = stack.pop()
        if ready:
            inner.append(top)
        elif top not in seen:
            seen.add(top)
            if top is not gate and is_stop(top):
                stops.append(top)
            else:
                stack.append((top, True))
                stack.extend((arg, False) for arg in reversed(top.args))
    return stops, inner
