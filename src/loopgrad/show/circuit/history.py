"""The numbers inside a cell. One pass finds every state and its gradient, and any step follows."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from loopgrad.autodiff import interpreted, scan, vjp
from loopgrad.autodiff.scan_args import by_row, cut_gradient
from loopgrad.autodiff.scanning import intercept
from loopgrad.autodiff.tape import Tape, backward_pass
from loopgrad.graph import ops
from loopgrad.graph.core import Node
from loopgrad.show.circuit.gates import Cell, Gate, replay

SHORT = 12  # steps, all of which are shown; they also run faster than they compile
HEAD, TAIL = 4, 6  # the steps that are shown of a longer scan


@dataclass
class Moment:
    """The values and gradients of a cell's gates at one step. Rows past their length hold 0."""

    values: dict[Gate, Any]
    grads: dict[Gate, Any]


@dataclass
class _Probe:
    entering: list[np.ndarray]
    """Each state as it enters each step."""
    leaving: list[np.ndarray]
    """The gradient that reaches each state, as it leaves each step, from all that follows."""
    starts: list[np.ndarray]
    values: list[np.ndarray]
    grads: list[np.ndarray]


class History:
    def __init__(self, cell: Cell) -> None:
        self.cell = cell
        self._moments: dict[int, Moment] = {}

    @property
    def shown(self) -> list[int]:
        steps = range(self.cell.steps)
        return list(steps) if len(steps) <= SHORT else [*steps[:HEAD], *steps[-TAIL:]]

    @property
    def typical(self) -> int:
        """The last step that has one after it, so that something is carried back."""
        return self.cell.last - self.cell.direction * (self.cell.steps > 1)

    def start_grad(self, state: int) -> Any:
        return self._states.starts[state]

    def carried(self, state: int, t: int) -> Any:
        """What the step after ``t`` hands back to this state."""
        after, port = t + self.cell.direction, self.cell.previous[state]
        return (
            self.at(after).grads[port] if 0 <= after < self.cell.steps else np.zeros(port.shape, port.dtype)
        )

    def whole(self, gate: Gate) -> tuple[np.ndarray, np.ndarray]:
        """The value and the gradient of ``gate`` at every step."""
        if self.cell.steps > SHORT:
            probe = self._probe([gate])
            return probe.values[0], probe.grads[0]
        moments = [self.at(t) for t in range(self.cell.steps)]
        return np.stack([m.values[gate] for m in moments]), np.stack([m.grads[gate] for m in moments])

    def at(self, t: int) -> Moment:
        if t not in self._moments:
            with np.errstate(all="ignore"):
                self._moments[t] = self._step(t)
        return self._moments[t]

    def live(self, t: int, x: Any) -> Any:
        """``x`` with 0 in the rows that have ended by step ``t``."""
        lengths = self.cell.lengths
        if lengths is None or np.shape(x)[:1] != lengths.shape:
            return x
        return np.where(by_row(t < lengths.value, x), x, x.dtype.type(0))

    def _step(self, t: int) -> Moment:
        cell = self.cell
        inputs: list[Node] = []

        def traced(gate: Gate, x: Any) -> Any:
            if not gate.is_float or tape.owns(x):
                return x
            inputs.append((x := tape.input(x)).node)
            return x

        with Tape() as tape:
            entering = {port: traced(port, x[t]) for port, x in zip(cell.previous, self._states.entering)}
            env = {
                port: x if cell.cuts is None else cut_gradient(cell.cuts[t], x)
                for port, x in entering.items()
            }
            env |= {port: traced(port, self.live(t, port.args[0].value[t])) for port in cell.currents}
            replay(cell.gates, env, traced)
        seeds = [(gate, g[t]) for gate, g in zip(cell.states, self._states.leaving)]
        seeds += [(y.args[0], self.live(t, y.grad[t])) for y in cell.stacked if y.grad is not None]
        found: dict[Any, Any] = {}
        taped = [(env[gate].node, g) for gate, g in seeds if tape.owns(env[gate])]
        found.update(zip(inputs, backward_pass(tape.nodes, taped, inputs, found)))
        moment = Moment({}, {})
        for gate, x in (env | entering).items():
            if gate.dtype is not None:
                g = found.get(x.node) if tape.owns(x) else None
                moment.values[gate] = self.live(t, x.node.value if tape.owns(x) else x)
                moment.grads[gate] = np.zeros(gate.shape, gate.dtype) if g is None else self.live(t, g)
        return moment

    @cached_property
    def _states(self) -> _Probe:
        return self._probe([])

    def _probe(self, tapped: Sequence[Gate]) -> _Probe:
        """Run the scan again with a zero added to each value of interest: its gradient is that value's."""
        cell = self.cell
        watched = [*cell.states, *tapped]

        def step(state: list[Any], x: Any) -> Any:
            currents, cut, zeros = x
            taps = dict(zip(tapped, zeros[len(state) :]))

            def tap(gate: Gate, value: Any) -> Any:
                return value if taps.get(gate) is None else value + taps[gate]

            env = {port: tap(port, x) for port, x in zip(cell.previous + cell.currents, [*state, *currents])}
            if cut is not None:
                env |= {port: cut_gradient(cut, env[port]) for port in cell.previous}
            replay(cell.gates, env, tap)
            new = [env[gate] if zero is None else env[gate] + zero for gate, zero in zip(cell.states, zeros)]
            return new, ([env[y.args[0]] for y in outputs], state, [env[gate] for gate in tapped])

        def run(starts: list[Any], zeros: list[Any]) -> Any:
            init = [gate.value if x is None else x for gate, x in zip(cell.starts, starts)]
            xs = tuple(port.args[0].value for port in cell.currents), cell.cuts, tuple(zeros)
            lengths = cell.lengths and cell.lengths.value
            final, (ys, *seen) = scan(step, init, xs, steps=cell.steps, lengths=lengths, reverse=cell.reverse)
            return (final, ys), seen

        outputs = [y for y in cell.stacked if y.grad is not None]
        starts = [gate.value if gate.is_float else None for gate in cell.starts]
        blank = [ops.zeros((cell.steps, *gate.shape), gate.dtype) for gate in watched]
        with interpreted() if cell.steps <= SHORT else intercept(None), np.errstate(all="ignore"):
            zeros = [x if gate.is_float else None for gate, x in zip(watched, blank)]
            _, pullback, (entering, values) = vjp(run, starts, zeros, has_aux=True)
            g_starts, found = pullback(([gate.grad for gate in cell.finals], [y.grad for y in outputs]))
        grads = [zero if g is None else g for zero, g in zip(blank, found)]
        return _Probe(entering, grads[: len(starts)], g_starts, values, grads[len(starts) :])
