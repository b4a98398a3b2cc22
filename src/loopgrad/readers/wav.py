"""Reads and writes sound files for the audio task, through libsndfile (the ``soundfile`` package)."""

import io
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from loopgrad.runtime.extras import require

# How each format stores a sample. Floats keep peaks above full scale, but FLAC has no floats.
SAMPLE_TYPES = {"WAV": "FLOAT", "FLAC": "PCM_24", "AIFF": "FLOAT", "CAF": "FLOAT", "W64": "FLOAT"}


@dataclass(frozen=True)
class Sound:
    """A recording.

    Attributes:
        samples: ``(T, channels)`` float32, where full scale is 1.
        rate: Samples per second.

    Examples:
        >>> from loopgrad.readers import Sound
        >>> sound = Sound(samples=np.zeros((4000, 1), np.float32), rate=8000)
        >>> len(sound.samples) / sound.rate
        0.5
    """

    samples: np.ndarray
    rate: int


def read_wav(path: str | Path) -> Sound:
    """Reads a WAV file, or any other sound file that libsndfile reads. It needs the ``data`` extra.

    Args:
        path: The file.

    Returns:
        The samples ``(T, channels)`` as float32, and their rate.

    Raises:
        ValueError: If the file is not sound, is empty, or has a sample that is NaN or infinite.

    Examples:
        >>> import soundfile
        >>> from loopgrad.readers import read_wav
        >>> soundfile.write("silence.wav", np.zeros(100), 8000)
        >>> sound = read_wav("silence.wav")
        >>> sound.samples.shape, sound.rate
        ((100, 1), 8000)
    """
    soundfile = require("soundfile", "data")
    with open(path, "rb") as file:
        try:
            samples, rate = soundfile.read(file, dtype="float32", always_2d=True)
        except soundfile.LibsndfileError as error:
            raise ValueError(f"{path} cannot be read as sound: {error.error_string}") from None
    if not len(samples):
        raise ValueError(f"{path} has no samples")
    is_bad = ~np.isfinite(samples).all(axis=1)
    if is_bad.any():
        raise ValueError(
            f"{path} has a sample that is not a finite number, at {is_bad.argmax() / rate:.3f} s"
        )
    return Sound(samples, rate)


def sound_format(path: Path) -> str:
    """The format that a file's ending asks for; WAV if it has none."""
    ending = path.suffix[1:].upper()
    name = {"": "WAV", "WAVE": "WAV", "AIF": "AIFF"}.get(ending, ending)
    if name not in SAMPLE_TYPES:
        raise ValueError(f"sound is written as .wav, .flac, .aiff, .caf or .w64, so it cannot go to {path}")
    return name


def clipped_samples(sound: Sound, form: str) -> int:
    """How many samples lie above full scale, and would be clipped when written in the format ``form``."""
    return 0 if SAMPLE_TYPES[form] == "FLOAT" else int(np.sum(np.abs(sound.samples) > 1))


def sound_bytes(sound: Sound, form: str = "WAV") -> bytes:
    """The contents of a sound file in the format ``form``, which is a key of ``SAMPLE_TYPES``."""
    soundfile = require("soundfile", "data")
    file, kind = io.BytesIO(), SAMPLE_TYPES[form]
    samples = sound.samples if kind == "FLOAT" else np.clip(sound.samples, -1, 1)
    try:
        soundfile.write(file, samples, sound.rate, kind, format=form)
    except soundfile.LibsndfileError as error:
        raise ValueError(f"{form} cannot hold this sound ({error.error_string}); write a .wav") from None
    return file.getvalue()
