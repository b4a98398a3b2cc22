"""Sound files, through libsndfile."""

import io
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from loopgrad.runtime.extras import require

# Floats keep peaks above full scale, but FLAC has none.
SAMPLE_TYPES = {"WAV": "FLOAT", "FLAC": "PCM_24", "AIFF": "FLOAT", "CAF": "FLOAT", "W64": "FLOAT"}


@dataclass(frozen=True)
class Sound:
    samples: np.ndarray  # (T, channels) float32; full scale is 1
    rate: int


def read_wav(path: str | Path) -> Sound:
    soundfile = require("soundfile", "data")
    with open(path, "rb") as file:
        try:
            samples, rate = soundfile.read(file, dtype="float32", always_2d=True)
        except soundfile.LibsndfileError as error:
            raise ValueError(f"{path} cannot be read as sound: {error.error_string}") from None
    if not len(samples):
        raise ValueError(f"{path} has no samples")
    for sample in np.flatnonzero(~np.isfinite(samples).all(axis=1))[:1]:
        raise ValueError(f"{path} has a sample that is not a finite number, at {sample / rate:.3f} s")
    return Sound(samples, rate)


def sound_format(path: Path) -> str:
    """The format that a file's ending asks for; WAV if it has none."""
    name = {"": "WAV", "WAVE": "WAV", "AIF": "AIFF"}.get(ending := path.suffix[1:].upper(), ending)
    if name not in SAMPLE_TYPES:
        raise ValueError(f"sound is written as .wav, .flac, .aiff, .caf or .w64, so it cannot go to {path}")
    return name


def clipped_samples(sound: Sound, form: str) -> int:
    return 0 if SAMPLE_TYPES[form] == "FLOAT" else int(np.sum(np.abs(sound.samples) > 1))


def sound_bytes(sound: Sound, form: str = "WAV") -> bytes:
    soundfile, file, kind = require("soundfile", "data"), io.BytesIO(), SAMPLE_TYPES[form]
    samples = sound.samples if kind == "FLOAT" else np.clip(sound.samples, -1, 1)
    try:
        soundfile.write(file, samples, sound.rate, kind, format=form)
    except soundfile.LibsndfileError as error:
        raise ValueError(f"{form} cannot hold this sound ({error.error_string}); write a .wav") from None
    return file.getvalue()
