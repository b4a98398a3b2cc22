"""The model file as plain data: one safetensors file, with JSON in its metadata.

This module knows no kind of model. ``Model.stored`` makes a ``StoredModel``, and ``restoring.restore`` turns
one back into a model. Arrays are named ``weights.*``, ``fitted.*`` and ``resume.*``; docs/training.md
describes every entry.
"""

import dataclasses
import json
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from loopgrad import storage
from loopgrad.nn.checks import under
from loopgrad.storage import PathLike
from loopgrad.tasks.score import Score
from loopgrad.tasks.settings import Settings

FORMAT, FORMAT_VERSION = "loopgrad-model", 2


@dataclass(frozen=True)
class Epoch:
    number: int
    """From 1; 0 stands for first weights that were fitted before training."""
    train_loss: float | None
    """The mean over the epoch's items; None for epoch 0."""
    score: Score
    seconds: float


@dataclass(frozen=True)
class StoredModel:
    """A model as its file holds it."""

    kind: str
    format_version: int
    settings: Settings
    meta: dict[str, Any]
    arrays: dict[str, np.ndarray]
    """Named ``weights.*`` and ``fitted.*``."""


@dataclass(frozen=True)
class Checkpoint:
    """Where training stood after its last whole epoch."""

    fingerprint: str
    history: list[Epoch]
    steps: int
    arrays: dict[str, np.ndarray]
    """The latest weights, their moving average and the optimizer's state."""


def write_file(path: PathLike, model: StoredModel, checkpoint: Checkpoint | None = None) -> None:
    """Writes a model file, atomically. With a checkpoint, training can be resumed from it."""
    settings = {**vars(model.settings), "cell": model.settings.cell_name}
    if model.settings.has_own_cell:  # Its path is left out: it is private, and is never to be run.
        settings["cell"] = f"FILE.py:{settings['cell']}"
    arrays = dict(model.arrays)
    metadata = {"kind": model.kind, "settings": _to_json(settings), "meta": _to_json(model.meta)}
    if checkpoint is not None:
        arrays |= storage.named_arrays({"resume": checkpoint.arrays})
        history = [dataclasses.asdict(epoch) for epoch in checkpoint.history]
        metadata["training"] = _to_json(
            {"fingerprint": checkpoint.fingerprint, "steps": checkpoint.steps, "history": history}
        )
    header = {
        "format": FORMAT,
        "format_version": str(model.format_version),
        "checksum": _checksum(arrays, metadata),
    }
    storage.write_arrays(path, arrays, header | metadata)


def read_file(path: PathLike) -> tuple[StoredModel, Checkpoint | None]:
    """Reads and verifies a model file. The checkpoint is None for a model that was saved alone."""
    arrays, metadata = storage.read_arrays(path)
    if metadata.get("format") != FORMAT:
        raise ValueError(f"{path} holds arrays, but is not a model that `loopgrad train` wrote")
    if (version := metadata.get("format_version")) not in [str(n + 1) for n in range(FORMAT_VERSION)]:
        raise ValueError(
            f"{path} has format version {version}, but this loopgrad reads up to {FORMAT_VERSION}: upgrade it"
        )
    if metadata.get("checksum") != _checksum(arrays, metadata):
        raise ValueError(f"{path} is damaged: its content does not match its checksum")
    try:
        settings, meta = Settings(**json.loads(metadata["settings"])), json.loads(metadata["meta"])
        own = {name: array for name, array in arrays.items() if not name.startswith("resume.")}
        model = StoredModel(metadata["kind"], int(version or 0), settings, meta, own)
        checkpoint = _checkpoint(json.loads(metadata["training"]), arrays) if "training" in metadata else None
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: its metadata cannot be read ({error!r})") from None
    return model, checkpoint


def _checkpoint(training: dict[str, Any], arrays: dict[str, np.ndarray]) -> Checkpoint:
    history = [Epoch(**{**epoch, "score": Score(**epoch["score"])}) for epoch in training["history"]]
    return Checkpoint(training["fingerprint"], history, training["steps"], under("resume.", arrays))


def _checksum(arrays: dict[str, np.ndarray], metadata: dict[str, str]) -> str:
    total = zlib.crc32(
        "".join(metadata.get(key, "") for key in ("kind", "settings", "meta", "training")).encode()
    )
    for name in sorted(arrays):
        total = zlib.crc32(arrays[name].tobytes(), total)
    return f"{total:08x}"


def _to_json(value: Any) -> str:
    return json.dumps(value, default=lambda array: array.tolist())
