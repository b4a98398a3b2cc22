"""Features of a sequence from random dilated convolutions, pooled over time.

The idea is ROCKET's (Dempster, Petitjean and Webb, 2020). Nothing in the kernels is learned, so a linear
read-out of them needs few cases.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

import loopgrad as lg

TAPS = 9
KERNELS = 2048  # over all dilations
LEVELS = 2  # thresholds of each kernel
MOST_DILATIONS = 12
MOST_CHANNELS = 16  # that the kernels of one dilation choose from
EARLINESS = 0.5  # the weight of the features that say when, beside those that say how much
STEEPNESS = 8.0  # passing a threshold is a ramp, an eighth of the response's spread wide


def dilations_for(steps: int) -> list[int]:
    """From 1 to that at which a kernel spans the sequence, evenly in the logarithm."""
    widest = max(1, (steps - 1) // (TAPS - 1))
    return np.rint(np.geomspace(1, widest, MOST_DILATIONS)).astype(int).tolist()


def shapes(dilations: int, channels: int) -> dict[str, tuple[int, ...]]:
    read, each = min(channels, MOST_CHANNELS), KERNELS // dilations
    return {
        "mix": (dilations, channels, read),
        "kernels": (dilations, TAPS * read, each),
        "levels": (dilations, LEVELS, each),
    }


def emphasis(dilations: int) -> np.ndarray:
    """Each feature's weight, once all have the same spread."""
    return np.tile(np.repeat([1] * LEVELS + [EARLINESS] * LEVELS + [1], KERNELS // dilations), dilations)


def draw(
    xs: np.ndarray, lengths: np.ndarray, dilations: Sequence[int], rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Kernels for sequences like xs (T, B, channels). Thresholds are their responses at random steps."""
    drawn = {name: np.zeros(shape, np.float32) for name, shape in shapes(len(dilations), xs.shape[2]).items()}
    (_, channels, read), each = drawn["mix"].shape, drawn["kernels"].shape[2]
    xs = _masked(xs, lengths)
    for dilation, mix, kernels, levels in zip(dilations, *drawn.values()):
        mix[rng.permutation(channels), np.arange(channels) % read] = rng.choice([-1, 1], channels)
        taps = rng.standard_normal((TAPS, read, each))
        taps -= taps.mean(axis=0) * (rng.random(each) < 0.9)  # Most see the shape alone, and some the level.
        used = np.rint(np.exp(rng.uniform(0, np.log(max(1, read / 2)), each)))
        taps *= rng.random((read, each)).argsort(axis=0) < used
        rows = rng.integers(len(lengths), size=500)
        windows = _windows(xs @ mix, dilation)[rng.integers(lengths[rows]), rows]
        responses = windows @ taps.reshape(-1, each)
        gain = STEEPNESS / np.maximum(responses.std(axis=0), 1e-2)
        kernels[:], levels[:] = taps.reshape(-1, each) * gain, rng.permuted(responses, axis=0)[:LEVELS] * gain
    return drawn


def _masked(xs: Any, lengths: Any) -> Any:
    return np.where(lg.mask(lengths, len(xs))[..., None], xs, np.float32(0))


def _windows(xs: Any, dilation: int) -> Any:
    """(T, B, TAPS * channels): what a kernel centred on each step reads, with zeros past the ends."""
    edge = np.zeros((TAPS // 2 * dilation, *xs.shape[1:]), np.float32)
    wide = np.concatenate([edge, xs, edge])
    return np.concatenate([wide[tap * dilation : tap * dilation + len(xs)] for tap in range(TAPS)], axis=2)


def features(drawn: dict[str, np.ndarray], dilations: Sequence[int], xs: Any, lengths: Any) -> Any:
    """(B, features): how often each response is above each threshold, how early that is, and its peak."""
    steps = np.float32(len(xs)) if lengths is None else np.maximum(lengths, 1).astype(np.float32)[:, None]
    xs = xs if lengths is None else _masked(xs, lengths)
    pooled = []
    for dilation, mix, kernels, levels in zip(dilations, drawn["mix"], drawn["kernels"], drawn["levels"]):
        above, early, peak = _pooled(_windows(xs @ mix, dilation), lengths, kernels, levels)
        above, early = above.reshape(len(peak), -1), early.reshape(len(peak), -1)
        pooled += [above / steps, (2 * early / (steps + 1) - above) / steps, peak / STEEPNESS]
    return np.concatenate(pooled, axis=1)


def _pooled(windows: Any, lengths: Any, kernels: np.ndarray, levels: np.ndarray) -> Any:
    def step(state: Any, window: Any) -> tuple[Any, None]:
        (above, early, peak), response = state, window @ kernels
        above = above + np.clip(response[:, None] - levels, 0, 1)
        return (above, early + above, np.maximum(peak, response)), None

    zeros = np.zeros((windows.shape[1], *levels.shape), np.float32)
    return lg.scan(step, (zeros, zeros, zeros[:, 0]), windows, lengths=lengths)[0]
