"""Random numbers, which PyTorch's own generator draws before each call, and the graph takes as inputs.

Each random operator is a *fill*, an in-place method such as ``bernoulli_(0.9)`` that depends on no tensor.
The fills are repeated in their order, so one seed gives the bits that it gives without us. Equal fills go
into the rows of one tensor, whose slices roll into a scan's ``xs``.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from loopgrad.graph.core import Shape, Value
from loopgrad.torch.recording.events import Call, Event, NotCompiled, Variable
from loopgrad.torch.translation.rules import as_dtype, checked, name_of, stopped

_OPTIONS = {"dtype", "layout", "device", "pin_memory", "memory_format", "generator"}


class Fill(NamedTuple):
    """A call such as ``x.uniform_(0, 1)``. The order in which entries are drawn depends on the strides."""

    method: str
    args: tuple[Any, ...]
    shape: Shape
    strides: Shape
    dtype: np.dtype


class Random(NamedTuple):
    """How a random operator is made of a fill."""

    method: str
    args: Callable[..., tuple[Any, ...]]
    """The fill's arguments, from the operator's."""
    finish: Callable[..., Value] | None = None
    """``finish(drawn, *args)`` is the operator's result, where that is more than what was drawn.

    An in-place operator's target is not among ``args``.
    """


def _below(drawn: Value, p: Value) -> Value:
    return drawn < checked((p >= 0) & (p <= 1), p, "a probability must be from 0 to 1")


def _normal(drawn: Value, mean: Value, std: Value) -> Value:
    std = checked(std >= 0, std, "a standard deviation must not be negative")
    return stopped(drawn * as_dtype(std, drawn.dtype) + as_dtype(mean, drawn.dtype))


def _race(drawn: Value, weights: Value, count: int, replacement: bool = False) -> Value:
    """One sample from each row of ``weights``: the entry whose exponential clock runs out first."""
    if count != 1:
        raise NotCompiled("it draws several samples from each row with multinomial")
    is_valid = (weights >= 0) & (weights < np.inf) & (np.sum(weights, -1, keepdims=True) > 0)
    return np.argmax(checked(is_valid, weights, "these are not the weights of a distribution") / drawn, -1)


def _in_place(method: str) -> Random:
    return Random(method, lambda x, *args: args)


RANDOM: dict[str, Random] = {
    "bernoulli_.float": _in_place("bernoulli_"),
    "bernoulli.p": _in_place("bernoulli_"),
    "bernoulli": Random("uniform_", lambda p: (), _below),
    "bernoulli_.Tensor": Random("uniform_", lambda x, p: (), _below),
    **{name: _in_place(name) for name in ("uniform_", "normal_", "exponential_", "log_normal_", "cauchy_")},
    **dict.fromkeys(["random_", "random_.from", "random_.to"], _in_place("random_")),
    **dict.fromkeys(["rand", "rand_like"], Random("uniform_", lambda size: ())),
    **dict.fromkeys(["randn", "randn_like"], Random("normal_", lambda size: ())),
    "randint": Random("random_", lambda high, size: (0, high)),
    "randint.low": Random("random_", lambda low, high, size: (low, high)),
    "randint_like": Random("random_", lambda x, high: (0, high)),
    "randint_like.low_dtype": Random("random_", lambda x, low, high: (low, high)),
    "multinomial": Random("exponential_", lambda *args: (), _race),
    "normal.float_float": Random("normal_", lambda mean, std, size: (mean, std)),
    "normal.Tensor_float": Random(
        "normal_", lambda mean, std=1.0: (0.0, std), lambda drawn, mean, std=1.0: stopped(drawn + mean)
    ),
    **dict.fromkeys(
        ["normal.float_Tensor", "normal.Tensor_Tensor"], Random("normal_", lambda mean, std: (), _normal)
    ),
}


def _is_dense(x: Variable) -> bool:
    """Whether a tensor's entries fill a block of memory, in some order of its axes."""
    expected = 1
    for stride, size in sorted(zip(x.strides, x.shape)):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True


def _fill_of(call: Call, random: Random) -> Fill:
    out = call.args[0] if name_of(call.operator) == "multinomial" else call.results[0]
    assert out is not None
    if call.kwargs.get("generator") is not None or not _OPTIONS.issuperset(call.kwargs):
        raise NotCompiled("it draws random numbers from a generator of its own", call.line)
    if not _is_dense(out):
        raise NotCompiled("it draws random numbers into a slice of a tensor", call.line)
    # With probabilities in a tensor, PyTorch draws uniform numbers of that tensor's dtype.
    dtype = call.args[1].dtype if name_of(call.operator) == "bernoulli_.Tensor" else out.dtype
    return Fill(random.method, tuple(random.args(*call.args)), out.shape, out.strides, dtype)


class _Run(NamedTuple):
    """One call of a fill's method, for the rows from ``start`` to ``stop`` of its tensor."""

    group: int
    start: int
    stop: int


class Draws:
    """The random numbers of a run.

    Attributes:
        groups: Each different fill, with how often it is made. Each has one tensor, with a row for each time.
        rows: The group and the row of each random call, in order.
    """

    def __init__(self, events: Sequence[Event], states: Sequence[torch.Tensor]) -> None:
        """``states`` are those of PyTorch's generator before and after the run."""
        counts: Counter[Fill] = Counter()
        positions: dict[Fill, int] = {}
        self.rows: list[tuple[int, int]] = []
        randoms: dict[int, Random | None] = {}
        for call in events:
            if type(call) is Call:
                if id(call.operator) not in randoms:
                    randoms[id(call.operator)] = RANDOM.get(name_of(call.operator))
                if (random := randoms[id(call.operator)]) is not None:
                    fill = _fill_of(call, random)
                    self.rows.append((positions.setdefault(fill, len(positions)), counts[fill]))
                    counts[fill] += 1
        self.groups = list(counts.items())
        self._runs = [_Run(group, row, row + 1) for group, row in self.rows]

        generator = torch.Generator()
        expected = self.draw(generator.set_state(states[0]))
        self.explain_the_state = torch.equal(generator.get_state(), states[1])
        """False if anything else has drawn from the generator, or seeded it."""

        # Whether one long fill gives the bits of several short ones depends on the method, the sizes and
        # how PyTorch was built, but not on the seed. So we try it.
        single, self._runs = self._runs, _merged(self._runs)
        if len(self._runs) < len(single):
            found = self.draw(generator.set_state(states[0]))
            if not (torch.equal(generator.get_state(), states[1]) and all(map(torch.equal, found, expected))):
                self._runs = single

    def draw(self, generator: torch.Generator | None = None) -> list[torch.Tensor]:
        """Draw anew, by default from PyTorch's own generator. It gives one tensor for each group."""
        stacks = [
            torch.empty_strided(
                (count, *fill.shape),
                (math.prod(fill.shape), *fill.strides),
                dtype=getattr(torch, fill.dtype.name),
                device="cpu",
            )
            for fill, count in self.groups
        ]
        is_row_by_row = len(self._runs) == len(self.rows)
        rows = [stack.unbind() if is_row_by_row else () for stack in stacks]
        methods = [(getattr(torch.Tensor, fill.method), fill.args) for fill, _ in self.groups]
        for group, start, stop in self._runs:
            method, args = methods[group]
            method(
                rows[group][start] if is_row_by_row else stacks[group][start:stop], *args, generator=generator
            )
        return [stack.contiguous() for stack in stacks]


def _merged(runs: Sequence[_Run]) -> list[_Run]:
    """The runs, with neighbours of one group joined."""
    merged: list[_Run] = []
    for run in runs:
        if merged and merged[-1].group == run.group:
            merged[-1] = merged[-1]._replace(stop=run.stop)
        else:
            merged.append(run)
    return merged
