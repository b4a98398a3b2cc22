"""Models of audio effects, learned from a sound and the same sound through the effect."""

from loopgrad.tasks.audio.model import MODELS, AudioModel
from loopgrad.tasks.audio.task import AudioTask, train_audio

__all__ = ["MODELS", "AudioModel", "AudioTask", "train_audio"]
