"""``FlowData``: the numbers that ``gradient_flow`` gives for one scan, most of them computed on first use.

It is apart from its subclass ``Flow`` so that the code that draws a flow can import it without a cycle.

A *delta* is the loss's gradient with respect to the state after a step. ``leaving`` lists the cotangents that
the step's outputs (the states, then the ys) get from outside that step.
"""

import copy
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property
from typing import Self

import numpy as np

from loopgrad.autodiff.scan_args import Request
from loopgrad.autodiff.tap import Arrays
from loopgrad.pytree import PyTree
from loopgrad.show.flow import messages
from loopgrad.show.flow.gates import describe_effect
from loopgrad.show.flow.scans import Tapped, Unrolled
from loopgrad.show.flow.steps import Steps, lined_up, norms
from loopgrad.show.flow.titles import Title
from loopgrad.show.flow.verdict import Verdict, judge, steps_in_words
from loopgrad.show.language import translate
from loopgrad.show.settings import Settings, current, presenting


class FlowData:
    """How the gradient of a loss flows back through one scan of T steps.

    Arrays are float64 and have time as their first axis. They are in input order, also with ``reverse``.
    ``lengths`` and ``truncate`` act as they do in training.

    Attributes:
        title: The name of the cell or the step, such as "LSTMCell 2, reverse".
        language: The code of the language of ``title``, ``verdict``, ``effects`` and the page.
        states: The state after each step: a pytree like the scan's ``init``, with leaves ``(T, B, ...)``. In
            padding it stands still. A Python loop with several states gives a dict, by their names.
        deltas: The total gradient dL/d(state after step t), in the same pytree. Later uses in the same step
            count, so an LSTM's ``c`` gets its share through ``h``. It is 0 in padding and for integer leaves.
        norms: ``(T,)``: the Euclidean norm of each step's deltas, over all leaves and rows.
        gates: The names of those ``values`` that come straight out of a sigmoid, tanh, exp, softplus or relu.

    Examples:
        >>> def loss(w):
        ...     _, ys = lg.scan(lambda h, _: (w * h, w * h), 1.0, steps=3)
        ...     return np.sum(ys)
        >>> (flow,) = lg.gradient_flow(loss, 0.5)
        >>> flow.states
        array([0.5  , 0.25 , 0.125])
        >>> flow.terms("w")
        array([1.75, 0.75, 0.25])
    """

    title: str
    language: str
    states: PyTree
    deltas: PyTree
    norms: np.ndarray
    gates: list[str]

    def __init__(self, scan: Tapped | Unrolled, request: Request, title: Title) -> None:
        self._scan, self._structure, self._truncate = scan, request.state_structure, request.truncate
        self.language, self._title, self.title = current().language, title, str(title)
        self.steps = Steps(request.steps, scan.lengths, request.reverse)
        self._y_cotangents = scan.given[len(scan.states) :]
        self.states = self._structure.unflatten(
            [np.array(self.steps.fill_padding(*pair)) for pair in zip(scan.states, scan.initial)]
        )
        self.deltas = self._as_state_pytree(scan.deltas)
        self.norms = norms(scan.deltas, (self.steps.count,))
        self.gates = list(scan.gates)

    def _in_own_language(self) -> AbstractContextManager[None]:
        return presenting(Settings(language=self.language))

    def _translated(self) -> Self:
        """This flow in the current language. A title that the user has set stays."""
        if current().language == self.language:
            return self
        other = copy.copy(self)
        other.language = current().language
        vars(other).pop("_judged", None)
        with self._in_own_language():
            has_own_title = self.title != str(self._title)
        if not has_own_title:
            other.title = str(self._title)
        return other

    def _as_state_pytree(self, deltas: Arrays) -> PyTree:
        """Copies of the deltas as floats, in the structure of the scan's state."""
        return self._structure.unflatten([np.array(g, np.promote_types(g.dtype, float)) for g in deltas])

    def _state_cotangents_at(self, flags: np.ndarray, leaving: Arrays) -> Arrays:
        """The states' cotangents among ``leaving``, zeroed where ``flags``, ``(T, rows)``, is false."""
        return [np.where(lined_up(flags, g), g, 0) for g in leaving[: len(self._scan.states)]]

    def _final_cotangents(self) -> Arrays:
        """The cotangent of the scan's final state, placed at each row's last step, with 0 at all others."""
        return self._state_cotangents_at(self.steps.remaining == 0, self._scan.given)

    @cached_property
    def own(self) -> PyTree:
        """The part of ``deltas`` from the step's own outputs, and at a row's last step from the final state.

        It is a pytree like ``deltas``, and ``own + carried`` gives ``deltas``.
        """
        return self._as_state_pytree(
            self._scan.deltas_within_steps(self._final_cotangents() + self._y_cotangents)
        )

    @cached_property
    def carried(self) -> PyTree:
        """The part of ``deltas`` that is carried back from the next step, as a pytree like ``deltas``."""
        zeros = [np.zeros_like(g) for g in self._y_cotangents]
        exits = self._state_cotangents_at(self.steps.remaining > 0, self._scan.leaving)
        return self._as_state_pytree(self._scan.deltas_within_steps(exits + zeros))

    @cached_property
    def values(self) -> dict[str, np.ndarray]:
        """The step's own variables by name, such as gates, each ``(T, B, ...)`` and 0 in padding."""
        return self._scan.values()

    def called(self, name: str) -> str:
        """The name of a value with its role in the cell.

        Args:
            name: A key of ``values``.

        Returns:
            A phrase such as "forget gate f", or just ``name`` if the value is no gate.

        Examples:
            >>> xs = np.ones((2, 1, 1), np.float32)
            >>> (flow,) = lg.gradient_flow(lambda net: np.sum(net(xs)[0]), lg.nn.LSTM(1, 2))
            >>> flow.called("f")
            'forget gate f'
        """
        kind = self._scan.gates[name].kind if name in self._scan.gates else "activation"
        if kind in ("activation", name):
            return name
        with self._in_own_language():
            return translate(messages.CALLED[kind], name=name)

    @property
    def effects(self) -> dict[str, str]:
        """For each gate, such as "forget gate f": its mean level and its effect on the gradient, in words."""
        is_padded = not self.steps.live.all()
        with self._in_own_language():
            return {
                self.called(name): describe_effect(name, role, self.values[name], is_padded)
                for name, role in self._scan.gates.items()
                if role.kind != "activation"
            }

    @cached_property
    def shares(self) -> dict[str, np.ndarray]:
        """For each weight that the step reads, such as ``"p['wh']"``: the ``(T,)`` norms of its terms."""
        names = list(self._scan.weights)
        sizes = [[norms([x], x.shape[:1]) for x in chunk] for chunk in self._scan.terms(names)]
        return {name: np.concatenate(parts) for name, parts in zip(names, zip(*sizes))}

    def terms(self, weight: str) -> np.ndarray:
        """What each step adds to the gradient of one weight.

        Uses of the weight before or after the scan are not included.

        Args:
            weight: A key of ``shares``: the path to a weight in the loss's first argument.

        Returns:
            An array of shape ``(T, *weight.shape)``.

        Raises:
            KeyError: If the step reads no such weight, or could not be traced.

        Examples:
            >>> def loss(w):
            ...     return lg.scan(lambda h, x: (h + w * x, None), 0.0, np.array([1.0, 2.0, 3.0]))[0]
            >>> lg.gradient_flow(loss, 0.5)[0].terms("w")
            array([1., 2., 3.])
        """
        if isinstance(self._scan, Unrolled):
            raise KeyError(f"the step is not compiled, so the terms of {weight} are not known")
        if weight not in self._scan.weights:
            raise KeyError(f"this step reads no weight called {weight}; it reads {list(self._scan.weights)}")
        return np.concatenate([chunk[0] for chunk in self._scan.terms([weight])])

    def _row_norms(self, arrays: Arrays) -> np.ndarray:
        """The norm over all the arrays for each step and row, shaped ``(T, rows)``."""
        return norms(arrays, self.steps.live.shape)

    @cached_property
    def by_distance(self) -> np.ndarray:
        """The norm of the deltas 0, 1, 2, ... steps back from each row's last step that has a gradient."""
        return self.steps.by_distance(self._row_norms(self._scan.deltas))

    @cached_property
    def echo(self) -> np.ndarray:
        """The norm, 0, 1, 2, ... steps back, of only the gradient from each row's last step with a loss.

        With a loss at every step the total is topped up all the way, and looks healthy even in a net that
        forgets quickly. The verdict is therefore on this curve.
        """
        finals = self._final_cotangents()
        # The batch axis of each output, once time has been put in front.
        axes = [None if axis is None else axis + 1 for axis in self._scan.axes[len(finals) :]]
        enters = self._row_norms(finals) != 0  # (T, rows): where any gradient enters the scan
        for g, axis in zip(self._y_cotangents, axes):
            if axis is None or enters.shape[1] == 1:
                enters |= (norms([g], g.shape[:1]) != 0)[:, None] & self.steps.live
            else:
                enters |= (self._row_norms([np.moveaxis(g, axis, 1)]) != 0) & self.steps.live
        latest = self.steps.latest(enters)
        if np.array_equal(latest, enters):  # it enters only there anyway
            return self.by_distance
        g_ys = [np.where(lined_up(latest, g, axis), g, 0) for g, axis in zip(self._y_cotangents, axes)]
        return self.steps.by_distance(self._row_norms(self._scan.deltas_through_time(finals + g_ys)))

    @cached_property
    def _judged(self) -> Verdict:
        with self._in_own_language():
            return self._judge()

    def _judge(self) -> Verdict:
        """The verdict on ``echo``, with a sentence on the total gradient if that reaches another distance."""
        total = judge(self.by_distance, truncate=self._truncate)
        if self.echo is self.by_distance or not len(self.echo) or not np.isfinite(self.by_distance).all():
            return total
        last = judge(self.echo, self._truncate, is_echo=True)
        if total.reach == last.reach:
            return last
        more = translate(messages.TOTAL_REACHES, reach=steps_in_words(total.reach))
        return replace(last, words=f"{last.words} {more}")

    @property
    def trend(self) -> str:
        """What happens to the gradient on its way back, as one of five words, always in English.

        - "explodes": it grows more than a hundredfold.
        - "vanishes": it falls under 1% of its size and stays there.
        - "holds": it does neither, or it drops but levels off above 0.01%, as in a trained gated cell.
        - "not finite": it turns NaN or infinite without growing first.
        - "none": no gradient reaches the state.
        """
        return self._judged.trend

    @property
    def reach(self) -> int:
        """The most steps back at which the gradient still has 1% of its size, or has levelled off."""
        return self._judged.reach

    @property
    def verdict(self) -> str:
        """The trend and the reach in sentences, with the rate at which each step back changes the gradient.

        If the gradient holds but has halved or doubled and goes on so, they say how soon it would vanish or
        explode.
        """
        return self._judged.words

    def __repr__(self) -> str:
        return f"{self.title}: {self.verdict}"
