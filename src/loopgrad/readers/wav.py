"""Sound files, through libsndfile."""

import io
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from loopgrad.extras import require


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


def wav_bytes(sound: Sound) -> bytes:
    """A 32-bit float WAV, so that peaks above full scale are kept."""
    file = io.BytesIO()
    require("soundfile", "data").write(file, sound.samples, sound.rate, "FLOAT", format="WAV")
    return file.getvalue()
