"""What ``gradient_flow`` gives for one scan."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from loopgrad.autodiff.tap import Arrays
from loopgrad.show.flow.gates import effect
from loopgrad.show.flow.scans import Tapped, Unrolled
from loopgrad.show.flow.steps import Steps, lined_up, norms
from loopgrad.show.flow.verdict import Verdict, judge


class FlowData:
    """The gradient's way back through one scan. Arrays are float64, in input order, with time first."""

    title: str
    states: Any
    """The state after each step, in the nest of ``init``."""
    deltas: Any
    """The total dL/d(state after each step), in the same nest; 0 in padding and for integers."""
    norms: np.ndarray
    """``(T,)``: the Euclidean norm of each step's deltas, over all leaves and rows."""

    def __init__(self, scan: Tapped | Unrolled, request: Any, title: str) -> None:
        self._scan, self._structure, self._truncate = scan, request.state_structure, request.truncate
        self.title, self.steps = title, Steps(request.steps, scan.lengths, request.reverse)
        self._g_ys = scan.given[len(scan.states) :]
        self.states = self._structure.unflatten(
            [np.array(self.steps.standing(*pair)) for pair in zip(scan.states, scan.first)]
        )
        self.deltas = self._nested(scan.deltas)
        self.norms = norms(scan.deltas, (self.steps.count,))
        self.gates = list(scan.gates)
        """Which of ``values`` come straight out of a sigmoid, tanh, exp, softplus or relu."""

    def _nested(self, deltas: Arrays) -> Any:
        return self._structure.unflatten([np.array(g, np.promote_types(g.dtype, float)) for g in deltas])

    def _exits_at(self, flags: np.ndarray, leaving: Arrays) -> Arrays:
        return [np.where(lined_up(flags, g), g, 0) for g in leaving[: len(self._scan.states)]]

    def _finals(self) -> Arrays:
        return self._exits_at(self.steps.remaining == 0, self._scan.given)

    @cached_property
    def own(self) -> Any:
        """The part of each delta that comes from the step's own outputs, or from the final state."""
        return self._nested(self._scan.alone(self._finals() + self._g_ys))

    @cached_property
    def carried(self) -> Any:
        """The rest of each delta, which is carried back from the next step."""
        zeros = [np.zeros_like(g) for g in self._g_ys]
        exits = self._exits_at(self.steps.remaining > 0, self._scan.leaving)
        return self._nested(self._scan.alone(exits + zeros))

    @cached_property
    def values(self) -> dict[str, np.ndarray]:
        """The step's own variables by name, such as gates, each stacked over time; 0 in padding."""
        return self._scan.values()

    def called(self, name: str) -> str:
        """One of ``values`` with what it is for, such as "forget gate f"."""
        kind = self._scan.gates[name].kind if name in self._scan.gates else "activation"
        return name if kind in ("activation", name) else f"{kind} {name}"

    @property
    def effects(self) -> dict[str, str]:
        """For each gate, as ``called`` names it: its level and what that does to the gradient, in words."""
        return {
            self.called(name): effect(name, role, self.values[name], not self.steps.live.all())
            for name, role in self._scan.gates.items()
            if role.kind != "activation"
        }

    @cached_property
    def shares(self) -> dict[str, np.ndarray]:
        """For each weight that the step reads, ``(T,)``: the norm of each step's term of its gradient."""
        names = list(self._scan.weights)
        sizes = [[norms([x], x.shape[:1]) for x in chunk] for chunk in self._scan.terms(names)]
        return {name: np.concatenate(parts) for name, parts in zip(names, zip(*sizes))}

    def terms(self, weight: str) -> np.ndarray:
        """``(T, *weight.shape)``: what each step adds to the gradient of a weight named in ``shares``."""
        if isinstance(self._scan, Unrolled):
            raise KeyError(f"the step is not compiled, so the terms of {weight} are not known")
        if weight not in self._scan.weights:
            raise KeyError(f"this step reads no weight called {weight}; it reads {list(self._scan.weights)}")
        return np.concatenate([chunk[0] for chunk in self._scan.terms([weight])])

    def _by_row(self, arrays: Arrays) -> np.ndarray:
        return norms(arrays, self.steps.live.shape)

    @cached_property
    def by_distance(self) -> np.ndarray:
        """The norm of the deltas 0, 1, 2, ... steps back from each row's last step that has a gradient."""
        return self.steps.by_distance(self._by_row(self._scan.deltas))

    @cached_property
    def echo(self) -> np.ndarray:
        """As ``by_distance``, but of the gradient that arrives at each row's last such step alone."""
        finals = self._finals()
        axes = [None if axis is None else axis + 1 for axis in self._scan.axes[len(finals) :]]
        arrives = self._by_row(finals) != 0
        for g, axis in zip(self._g_ys, axes):
            if axis is None or arrives.shape[1] == 1:
                arrives |= (norms([g], g.shape[:1]) != 0)[:, None] & self.steps.live
            else:
                arrives |= (self._by_row([np.moveaxis(g, axis, 1)]) != 0) & self.steps.live
        latest = self.steps.latest(arrives)
        if np.array_equal(latest, arrives):
            return self.by_distance
        g_ys = [np.where(lined_up(latest, g, axis), g, 0) for g, axis in zip(self._g_ys, axes)]
        return self.steps.by_distance(self._by_row(self._scan.onward(finals + g_ys)))

    @cached_property
    def _judged(self) -> Verdict:
        # Where many steps have a loss, the total is topped up on the way, which hides how each part fades.
        total = judge(self.by_distance, truncate=self._truncate)
        if self.echo is self.by_distance or not len(self.echo) or not np.isfinite(self.by_distance).all():
            return total
        last = judge(self.echo, "The gradient that enters at the last step", self._truncate)
        more = f" With what enters at earlier steps, the total reaches {total.reach:,} back."
        return replace(last, words=last.words + more * (total.reach != last.reach))

    @property
    def trend(self) -> str:
        """One of "vanishes", "explodes", "holds", "not finite" or "none"."""
        return self._judged.trend

    @property
    def reach(self) -> int:
        """The most steps back at which the gradient still has 1% of its size, or has levelled off."""
        return self._judged.reach

    @property
    def verdict(self) -> str:
        return self._judged.words

    def __repr__(self) -> str:
        return f"{self.title}: {self.verdict}"
