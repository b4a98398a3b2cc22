"""Features of a sequence from random dilated convolutions, pooled over time.

The idea is ROCKET's (Dempster, Petitjean and Webb, 2020). Nothing in the kernels is learned, so a linear
read-out of the features (``read_out.py``) needs few cases. Three arrays are drawn, each with a first axis of
dilations: ``mix`` folds many channels into at most 16, ``kernels`` holds the taps, and ``levels`` holds the
thresholds that each kernel's response is compared with.
"""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

import loopgrad as lg
from loopgrad.graph.types import Array

TAPS = 9
KERNELS = 2048  # over all dilations
LEVELS = 2  # thresholds of each kernel
DILATIONS = 12
MOST_CHANNELS = 16  # that the kernels of one dilation choose from
EARLINESS = 0.5  # the weight of the features that say when, beside those that say how much
STEEPNESS = 8.0  # passing a threshold is a ramp, an eighth of the response's spread wide
ZERO_SUM_SHARE = 0.9  # of the kernels see a shape alone; the others see the level too
SAMPLED_WINDOWS = 500  # whose responses set a kernel's scale and thresholds

_Pools: TypeAlias = tuple[Array, Array, Array]


def dilations_for(steps: int) -> list[int]:
    """Dilations from 1 to that at which a kernel spans a sequence of ``steps``, even in the logarithm."""
    widest = max(1, (steps - 1) // (TAPS - 1))
    return np.rint(np.geomspace(1, widest, DILATIONS)).astype(int).tolist()


def shapes(dilations: int, channels: int) -> dict[str, tuple[int, ...]]:
    """The shapes of the arrays that ``draw`` gives, for that many dilations and channels."""
    mixed, per_dilation = min(channels, MOST_CHANNELS), KERNELS // dilations
    return {
        "mix": (dilations, channels, mixed),
        "kernels": (dilations, TAPS * mixed, per_dilation),
        "levels": (dilations, LEVELS, per_dilation),
    }


def emphasis(dilations: int) -> np.ndarray:
    """The weight of each of ``features``' columns in the ridge regression, once all have the same spread."""
    of_one_kernel = [1] * LEVELS + [EARLINESS] * LEVELS + [1]
    return np.tile(np.repeat(of_one_kernel, KERNELS // dilations), dilations)


def draw(
    xs: np.ndarray, lengths: np.ndarray, dilations: Sequence[int], rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Draws kernels for sequences like ``xs`` (T, B, channels). Thresholds are responses at random steps."""
    drawn = {name: np.zeros(shape, np.float32) for name, shape in shapes(len(dilations), xs.shape[2]).items()}
    (_, channels, mixed), count = drawn["mix"].shape, drawn["kernels"].shape[2]
    xs = _masked(xs, lengths)
    for dilation, mix, kernels, levels in zip(dilations, drawn["mix"], drawn["kernels"], drawn["levels"]):
        mix[rng.permutation(channels), np.arange(channels) % mixed] = rng.choice([-1, 1], channels)
        taps = rng.standard_normal((TAPS, mixed, count))
        taps -= taps.mean(axis=0) * (rng.random(count) < ZERO_SUM_SHARE)
        # Each kernel reads from one to half of the channels, and more often few.
        channels_read = np.rint(np.exp(rng.uniform(0, np.log(max(1, mixed / 2)), count)))
        taps *= rng.random((mixed, count)).argsort(axis=0) < channels_read
        rows = rng.integers(len(lengths), size=SAMPLED_WINDOWS)
        windows = _windows(xs @ mix, dilation)[rng.integers(lengths[rows]), rows]
        responses = windows @ taps.reshape(-1, count)
        gain = STEEPNESS / np.maximum(responses.std(axis=0), 1e-2)
        kernels[:] = taps.reshape(-1, count) * gain
        levels[:] = rng.permuted(responses, axis=0)[:LEVELS] * gain
    return drawn


def features(
    drawn: dict[str, np.ndarray], dilations: Sequence[int], xs: Array, lengths: Array | None
) -> Array:
    """The features ``(B, features)`` of sequences ``xs`` (T, B, channels).

    Each kernel gives the share of steps at which its response is above each threshold, how much earlier than
    the middle those steps lie, and its peak response.
    """
    steps = np.float32(len(xs)) if lengths is None else np.maximum(lengths, 1).astype(np.float32)[:, None]
    xs = xs if lengths is None else _masked(xs, lengths)
    pooled = []
    for dilation, mix, kernels, levels in zip(dilations, drawn["mix"], drawn["kernels"], drawn["levels"]):
        above, early, peak = _pooled(_windows(xs @ mix, dilation), lengths, kernels, levels)
        above, early = above.reshape(len(peak), -1), early.reshape(len(peak), -1)
        pooled += [above / steps, (2 * early / (steps + 1) - above) / steps, peak / STEEPNESS]
    return np.concatenate(pooled, axis=1)


def _masked(xs: Array, lengths: Array) -> Array:
    """``xs`` (T, B, channels) with zeros after each row's end."""
    return np.where(lg.mask(lengths, len(xs))[..., None], xs, np.float32(0))


def _windows(xs: Array, dilation: int) -> Array:
    """(T, B, TAPS * channels): what a kernel centred on each step reads, with zeros past the ends."""
    edge = np.zeros((TAPS // 2 * dilation, *xs.shape[1:]), np.float32)
    wide = np.concatenate([edge, xs, edge])
    return np.concatenate([wide[tap * dilation : tap * dilation + len(xs)] for tap in range(TAPS)], axis=2)


def _pooled(windows: Array, lengths: Array | None, kernels: np.ndarray, levels: np.ndarray) -> _Pools:
    """Pools one dilation's responses in a scan, so that those of all steps are never held at once.

    Returns:
        The count of steps above each threshold, ``(B, LEVELS, kernels)``; the sum of that count over time, in
        which an earlier step weighs more; and the peak response, ``(B, kernels)``.
    """

    def step(pools: _Pools, window: Array) -> tuple[_Pools, None]:
        (above, early, peak), response = pools, window @ kernels
        above = above + np.clip(response[:, None] - levels, 0, 1)
        return (above, early + above, np.maximum(peak, response)), None

    zeros = np.zeros((windows.shape[1], *levels.shape), np.float32)
    return lg.scan(step, (zeros, zeros, zeros[:, 0]), windows, lengths=lengths)[0]
