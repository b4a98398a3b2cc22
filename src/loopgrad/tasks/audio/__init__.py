"""Models of audio effects, learned from a sound and the same sound through the effect."""

from loopgrad.tasks.audio.model import AudioModel
from loopgrad.tasks.audio.task import MODELS, AudioTask, train_audio

__all__ = ["MODELS", "AudioModel", "AudioTask", "train_audio"]
