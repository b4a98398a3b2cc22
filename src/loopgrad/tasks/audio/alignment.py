"""Measures the delay between two recordings of one performance: the dry sound, and the effect's output.

A causal model can wait for a late target, but cannot answer before its input. So removing too much delay
ruins a model, while removing a little too little costs almost nothing, and every doubt here is settled
towards less.

A *lag* is a number of samples by which the target follows the sound. The steps are to estimate the impulse
response, take its first real peak, check that peak with a short least-squares filter, and go back from the
peak to where the response begins.
"""

from collections.abc import Sequence

import numpy as np

MEASURED = 2**20  # samples that are looked at, from the target's loudest stretch
BANDS = 24  # of the spectrum, each of which is made equally loud
CERTAIN = 10.0  # standard deviations by which a peak must stand out
STRONG = 0.35  # of the highest peak; a weaker one may be ringing
EARLY, LATE = 12, 64  # taps of the filter that checks a lag, before and after it
MARGIN = 5  # samples by which a filtering effect's response may begin before it can be seen
SLIGHT = 3  # samples of lag that any filter has, and that are left to the model
_MEDIAN_DEVIATIONS = 0.6745  # the median of the absolute value of a standard normal


def measure_delay(sound: np.ndarray, target: np.ndarray, most: int) -> int | None:
    """Measures the samples by which the start of the target's response lags the sound.

    Args:
        sound: ``(T,)``, the effect's input.
        target: ``(T',)``, its output.
        most: The longest delay to look for, either way.

    Returns:
        The delay, negative if the target leads. None where no lag stands out, as with silence, a steady tone
        or unrelated recordings.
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
    # What comes out of a distortion is more like the saturated sound than like the sound, so both are tried.
    responses = (np.abs(_impulse_response(x, target, most)) for x in (sound, np.tanh(8 * sound)))
    response = max(responses, key=lambda each: each.max() / np.median(each))
    peak = _first_peak(sound, target, response)
    if peak is None:
        return None
    # errors[i] is what a filter leaves whose taps begin i samples before the peak.
    errors = _filter_errors(sound, target, range(peak + LATE, peak - EARLY - 1, -1))[LATE:]
    if errors[-1] > 0.9:
        return None
    if abs(peak) > LATE and errors[-1] > 0.95 * _filter_errors(sound, target, range(-EARLY, LATE + 1))[-1]:
        return None  # No delay at all explains the target as well.

    onset = peak - _rise(errors, response[: peak + most + 1][::-1][:EARLY])
    margin = 0 if _has_sharp_onset(sound, target, onset, errors[-1]) else MARGIN
    # Most recordings are already in step, so an onset near 0 is taken as 0 unless a lead is plainly needed.
    if 0 <= onset <= margin + SLIGHT:
        return 0
    if -margin <= onset < 0 and _filter_errors(sound, target, range(LATE + 1))[-1] <= 1.1 * errors[-1] + 2e-5:
        return 0
    return onset - margin


def shifted(sound: np.ndarray, target: np.ndarray, delay: int) -> tuple[np.ndarray, np.ndarray]:
    """The parts of both recordings that overlap, once the target has been moved ``delay`` samples earlier."""
    sound, target = sound[max(0, -delay) :], target[max(0, delay) :]
    return sound[: len(target)], target[: len(sound)]


def _is_steady(sound: np.ndarray) -> bool:
    """Whether the sound repeats itself so closely that many lags would fit.

    No delay can be measured from such a sound, a steady tone for example.
    """
    autocorrelation = np.fft.irfft(np.abs(np.fft.rfft(sound, 2 * len(sound))) ** 2)
    return bool(autocorrelation[8 * LATE : len(sound)].max() > 0.98 * autocorrelation[0])


def _first_peak(sound: np.ndarray, target: np.ndarray, response: np.ndarray) -> int | None:
    """The lag of the response's first real peak, or None if nothing stands out of the noise.

    The highest peak may be an echo. So a weaker one before it is taken, if a filter is clearly better for
    having taps there.
    """
    zero_lag = len(response) // 2
    noise_limit = CERTAIN * np.median(response) / _MEDIAN_DEVIATIONS
    if response.max() <= noise_limit:
        return None
    highest = int(response.argmax()) - zero_lag
    first = int(np.argmax(response >= max(noise_limit, STRONG * response.max())))
    first += int(response[first : first + EARLY].argmax()) - zero_lag
    if first >= highest:
        return highest
    errors = _filter_errors(
        sound, target, [*range(highest + LATE, highest - 3, -1), first + 1, first, first - 1]
    )
    without_first, with_first = errors[-4], errors[-1]
    return first if with_first < 0.85 * without_first else highest


def _rise(errors: np.ndarray, before_peak: np.ndarray) -> int:
    """The samples over which the response is seen to rise to its peak.

    Args:
        errors: What a filter leaves whose taps begin 0, 1, ... samples before the peak.
        before_peak: The response's size 0, 1, ... samples before the peak.
    """
    rise = int(np.argmax(errors <= 1.05 * errors[-1] + 2e-5))
    if (
        errors[-1] > 0.05
    ):  # No short filter fits, so the response's own shape must tell: back to half its peak.
        rise = max(rise, int(np.argmax(before_peak < 0.5 * before_peak[0])) - 1)
    return rise


def _has_sharp_onset(sound: np.ndarray, target: np.ndarray, onset: int, least_error: float) -> bool:
    """Whether the response is sure to begin at that lag, given the least error that any short filter leaves.

    It is if the one tap there does as well as a whole filter, as for a plain distortion. It also is if a
    filter from there fits exactly, and is far worse without its first tap. Otherwise the response may creep
    in earlier, hidden by what the filter cannot fit, or by a smooth sound whose next samples are easy to
    guess.
    """
    if _filter_errors(sound, target, [onset])[0] <= 1.25 * least_error + 2e-5:
        return True
    without_first, with_first = _filter_errors(sound, target, range(onset + LATE, onset - 1, -1))[-2:]
    return bool(with_first < 1e-3 and without_first > 100 * with_first)


def _impulse_response(sound: np.ndarray, target: np.ndarray, most: int) -> np.ndarray:
    """The response at lags from ``-most`` to ``most``, with its bands equally loud to sharpen peaks."""
    size = 1 << (max(len(sound), len(target)) + most).bit_length()
    sound_spectrum, target_spectrum = (np.fft.rfft(_faded(x), size) for x in (sound, target))
    power = np.abs(sound_spectrum) ** 2
    transfer = sound_spectrum.conj() * target_spectrum / (power + _envelope(power) + 1e-7 * power.mean())
    level = _envelope(np.abs(transfer))
    return np.fft.irfft(transfer / (level + 1e-2 * level.max()), size)[np.arange(-most, most + 1)]


def _faded(x: np.ndarray) -> np.ndarray:
    """The recording faded in and out. An abrupt start is a click that both share, whatever the delay."""
    from_ends = np.minimum(np.arange(len(x)), np.arange(len(x))[::-1])
    return x * np.sin(np.pi / 2 * np.minimum(1, from_ends / 256)) ** 2


def _envelope(spectrum: np.ndarray) -> np.ndarray:
    """The spectrum smoothed: the medians of its broad bands, joined by straight lines.

    ``_impulse_response`` divides by it, to make all bands equally loud.
    """
    medians = [np.median(band) for band in np.array_split(spectrum, BANDS)]
    return np.interp(np.linspace(-0.5, BANDS - 0.5, len(spectrum)), range(BANDS), medians)


def _filter_errors(sound: np.ndarray, target: np.ndarray, lags: Sequence[int]) -> np.ndarray:
    """The share of the target's power that a least-squares filter leaves, with the first 1, 2, ... lags.

    Comparing these shows which lags help to explain the target, and so where its response begins.

    Each lag has three taps: on the sound, and on two saturations of it. At most 20,000 samples are fitted.
    """
    steps = np.arange(max(0, *lags), min(len(target), len(sound) + min(lags)))
    steps = np.random.default_rng(0).permutation(steps)[:20_000]
    taps, y = sound[steps[:, None] - np.array(lags)], target[steps]
    x = np.stack([taps, np.tanh(taps), np.tanh(4 * taps)], axis=2).reshape(len(steps), 3 * len(lags))
    # Solving with the Cholesky factor alone gives what each column explains beyond those before it.
    gram = x.T @ x + 1e-6 * max(1, len(x)) * np.eye(x.shape[1])
    explained = np.linalg.solve(np.linalg.cholesky(gram), x.T @ y) ** 2
    return 1 - np.cumsum(explained)[2::3] / (y @ y + 1e-30)
