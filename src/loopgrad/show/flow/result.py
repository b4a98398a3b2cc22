"""What ``gradient_flow`` gives for one scan."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from loopgrad.show.flow.inside import Inside
from loopgrad.show.flow.probes import Arrays, Probed, floats
from loopgrad.show.flow.steps import lined_up, norms
from loopgrad.show.flow.verdict import Verdict, judge


class Flow:
    """The gradient's way back through one scan. Arrays are float64, in input order, with time first."""

    title: str
    states: Any
    """The state after each step, in the nest of ``init``."""
    deltas: Any
    """The total dL/d(state after each step), in the same nest; 0 in padding and for integers."""
    norms: np.ndarray
    """``(T,)``: the Euclidean norm of each step's deltas, over all leaves and rows."""

    def __init__(self, scan: Probed, inside: Inside | None, title: str) -> None:
        self._scan, self._inside, self.title, self.steps = scan, inside, title, scan.steps
        self.states = scan.structure.unflatten(
            [np.array(self.steps.standing(*pair)) for pair in zip(scan.states, scan.first)]
        )
        self.deltas = self._nested(scan.deltas)
        self.norms = norms(scan.deltas, (self.steps.count,))

    def _nested(self, deltas: Arrays) -> Any:
        found = dict(zip(floats(self._scan.states), deltas))
        return self._scan.structure.unflatten(
            [np.array(found[i]) if i in found else np.zeros(x.shape) for i, x in enumerate(self._scan.states)]
        )

    def _exits(self, flags: np.ndarray) -> Arrays:
        return [np.where(lined_up(flags, g), g, 0) for g in self._scan.g_exits]

    @cached_property
    def own(self) -> Any:
        """The part of each delta that comes from the step's own outputs, or from the final state."""
        return self._nested(self._scan.pull(self._scan.g_ys, self._exits(self.steps.remaining == 0), True))

    @cached_property
    def carried(self) -> Any:
        """The rest of each delta, which is carried back from the next step."""
        zeros = [np.zeros_like(g) for g in self._scan.g_ys]
        return self._nested(self._scan.pull(zeros, self._exits(self.steps.remaining > 0), True))

    @cached_property
    def values(self) -> dict[str, np.ndarray]:
        """The step's own variables by name, such as gates, each stacked over time; 0 in padding."""
        return self._inside.values() if self._inside else {}

    @property
    def gates(self) -> list[str]:
        """Which of ``values`` come straight out of a sigmoid, tanh, exp, softplus or relu."""
        return self._inside.gates() if self._inside else []

    @cached_property
    def shares(self) -> dict[str, np.ndarray]:
        """For each weight that the step reads, ``(T,)``: the norm of each step's term of its gradient."""
        return self._inside.shares() if self._inside else {}

    def terms(self, weight: str) -> np.ndarray:
        """``(T, *weight.shape)``: what each step adds to the gradient of a weight named in ``shares``."""
        if self._inside is None:
            raise KeyError(f"the step is not compiled, so the terms of {weight} are not known")
        return self._inside.terms(weight)

    def _by_row(self, arrays: Arrays) -> np.ndarray:
        return norms(arrays, self.steps.live.shape)

    @cached_property
    def by_distance(self) -> np.ndarray:
        """The norm of the deltas 0, 1, 2, ... steps back from each row's last step that has a gradient."""
        return self.steps.by_distance(self._by_row(self._scan.deltas))

    @cached_property
    def echo(self) -> np.ndarray:
        """As ``by_distance``, but of the gradient that arrives at each row's last such step alone."""
        scan, finals = self._scan, self._exits(self.steps.remaining == 0)
        arrives = self._by_row(finals) != 0
        for g, axis in zip(scan.g_ys, scan.y_axes):
            if axis is None or arrives.shape[1] == 1:
                arrives |= (norms([g], g.shape[:1]) != 0)[:, None] & self.steps.live
            else:
                arrives |= (self._by_row([np.moveaxis(g, axis, 1)]) != 0) & self.steps.live
        latest = self.steps.latest(arrives)
        if np.array_equal(latest, arrives):
            return self.by_distance
        g_ys = [np.where(lined_up(latest, g, axis), g, 0) for g, axis in zip(scan.g_ys, scan.y_axes)]
        return self.steps.by_distance(self._by_row(scan.pull(g_ys, finals, False)))

    @cached_property
    def _judged(self) -> Verdict:
        # Where many steps have a loss, the total is topped up on the way, which hides how each part fades.
        total = judge(self.by_distance, truncate=self._scan.truncate)
        if self.echo is self.by_distance or not len(self.echo) or not np.isfinite(self.by_distance).all():
            return total
        last = judge(self.echo, "The gradient that enters at the last step", self._scan.truncate)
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

    def save(self, path: str | os.PathLike[str], labels: Sequence[str] | None = None) -> None:
        """Writes an .html page, or an .svg or .png picture. ``labels`` name the steps."""
        from loopgrad.show.flow import page

        page.save(path, [self], labels)

    def _repr_html_(self) -> str:
        from loopgrad.show.flow import page

        return page.fragment([self])

    def __repr__(self) -> str:
        return f"{self.title}: {self.verdict}"
