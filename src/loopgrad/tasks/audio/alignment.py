"""Lines up two recordings of one performance."""

from collections.abc import Sequence

import numpy as np

MEASURED = 2**20  # samples, from the target's loudest stretch
BANDS = 24
CERTAIN = 10.0  # standard deviations by which a peak must stand out
STRONG = 0.35  # of the highest peak; a weaker one may be ringing
EARLY, LATE = 12, 64  # taps of the filter that checks a lag, on either side of it
SLIGHT = 3  # samples of lag that any filter has, and that are left to the model


def measure_delay(sound: np.ndarray, target: np.ndarray, most: int) -> int | None:
    """The samples by which the start of the target's response lags the sound, up to ``most`` either way.

    Both are (T,). None where no lag stands out, as with silence, a steady tone or unrelated recordings.
    """
    common = min(len(sound), len(target))
    energy = np.add.reduceat(target[:common] ** 2, range(0, common, MEASURED))
    start = min(int(energy.argmax()) * MEASURED, max(0, common - MEASURED))
    sound, target = (x[start : start + MEASURED].astype(float) for x in (sound, target))
    if common < 16 * LATE or not (np.ptp(sound) and np.ptp(target)):
        return None
    sound, target = ((x - x.mean()) / x.std() for x in (sound, target))
    if _is_steady(sound):
        return None
    most = min(most, len(sound) // 2, len(target) // 2)
    # What comes out of a distortion is more like the saturated sound than like the sound.
    responses = (np.abs(_impulse_response(x, target, most)) for x in (sound, np.tanh(8 * sound)))
    response = max(responses, key=lambda each: each.max() / np.median(each))
    floor = CERTAIN * np.median(response) / 0.6745
    if response.max() <= floor:
        return None
    peak = int(response.argmax()) - most
    # A model can wait for an echo, but cannot answer early. So a weaker peak before counts, if it is real.
    first = int(np.argmax(response >= max(floor, STRONG * response.max())))
    first += int(response[first : first + EARLY].argmax()) - most
    if first < peak:
        errors = _errors(sound, target, [*range(peak + LATE, peak - 3, -1), first + 1, first, first - 1])
        peak = first if errors[-1] < 0.85 * errors[-4] else peak
    errors = _errors(sound, target, range(peak + LATE, peak - EARLY - 1, -1))[LATE:]
    if errors[-1] > 0.9:
        return None
    if abs(peak) > LATE and errors[-1] > 0.95 * _errors(sound, target, range(-EARLY, LATE + 1))[-1]:
        return None
    # A filter's response rises before its peak. Where no short filter fits, only its shape tells how long.
    rise = int(np.argmax(errors <= 1.05 * errors[-1] + 2e-5))
    if errors[-1] > 0.05:
        before = response[: peak + most + 1][::-1][:EARLY]
        rise = max(rise, int(np.argmax(before < 0.5 * before[0])) - 1)
    return 0 if 0 < peak - rise <= SLIGHT else peak - rise


def _is_steady(sound: np.ndarray) -> bool:
    """Whether it repeats itself so closely that many lags would fit."""
    repeats = np.fft.irfft(np.abs(np.fft.rfft(sound, 2 * len(sound))) ** 2)
    return bool(repeats[8 * LATE : len(sound)].max() > 0.98 * repeats[0])


def _impulse_response(sound: np.ndarray, target: np.ndarray, most: int) -> np.ndarray:
    """At lags from -most to most, with each broad band made as loud, which sharpens its peaks."""
    size = 1 << (max(len(sound), len(target)) + most).bit_length()
    a, b = (np.fft.rfft(_faded(x), size) for x in (sound, target))
    power = np.abs(a) ** 2
    ratio = a.conj() * b / (power + _envelope(power) + 1e-7 * power.mean())
    level = _envelope(np.abs(ratio))
    return np.fft.irfft(ratio / (level + 1e-2 * level.max()), size)[np.arange(-most, most + 1)]


def _faded(x: np.ndarray) -> np.ndarray:
    """An abrupt start is a click that both recordings share, whatever their delay."""
    from_ends = np.minimum(np.arange(len(x)), np.arange(len(x))[::-1])
    return x * np.sin(np.pi / 2 * np.minimum(1, from_ends / 256)) ** 2


def _envelope(spectrum: np.ndarray) -> np.ndarray:
    medians = [np.median(band) for band in np.array_split(spectrum, BANDS)]
    return np.interp(np.linspace(-0.5, BANDS - 0.5, len(spectrum)), range(BANDS), medians)


def _errors(sound: np.ndarray, target: np.ndarray, lags: Sequence[int]) -> np.ndarray:
    """The share of the target that is left by a filter of the plain and the saturated sound, with taps at
    the first 1, 2, ... of the lags."""
    steps = np.arange(max(0, *lags), min(len(target), len(sound) + min(lags)))
    steps = np.random.default_rng(0).permutation(steps)[:20_000]
    taps, y = sound[steps[:, None] - np.array(lags)], target[steps]
    x = np.stack([taps, np.tanh(taps), np.tanh(4 * taps)], axis=2).reshape(len(steps), 3 * len(lags))
    # By Cholesky's factor, each column's part is what it adds to those before it.
    parts = np.linalg.solve(np.linalg.cholesky(x.T @ x + 1e-6 * max(1, len(x)) * np.eye(x.shape[1])), x.T @ y)
    return 1 - np.cumsum(parts**2)[2::3] / (y @ y + 1e-30)


def shifted(sound: np.ndarray, target: np.ndarray, delay: int) -> tuple[np.ndarray, np.ndarray]:
    """The part that both cover, once the target is ``delay`` samples earlier."""
    sound, target = sound[max(0, -delay) :], target[max(0, delay) :]
    return sound[: len(target)], target[: len(sound)]
