"""The model file as plain data: one safetensors file, with JSON in its metadata.

This module knows no kind of model. ``Model.stored`` makes a ``StoredModel``, and ``restoring.restore`` turns
one back into a model. Arrays are named ``weights.*``, ``fitted.*``, ``resume.*`` and ``start.*``;
docs/training.md describes every entry.
"""

import dataclasses
import json
import zlib
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from loopgrad import storage
from loopgrad.nn.checks import under
from loopgrad.storage import PathLike
from loopgrad.tasks.score import Score
from loopgrad.tasks.settings import Choices, Settings

FORMAT = "loopgrad-model"
FORMAT_VERSION = 3
"""The newest format that this release reads."""

Meta: TypeAlias = dict[str, Any]
"""A JSON object. Each kind of model lists the entries of its own."""


@dataclass(frozen=True)
class Epoch:
    """One epoch of a run's history.

    Attributes:
        number: From 1. Epoch 0 stands for first weights that were fitted, or trained, before the run.
        train_loss: The mean loss of the epoch's items; None for epoch 0.
        score: The score on the validation part, after the epoch.
        seconds: The time that the epoch and its validation took.

    Examples:
        >>> from loopgrad.tasks.table import train_table
        >>> epoch = train_table(np.arange(20) / 3, ["low"] * 10 + ["high"] * 10, epochs=2).history[-1]
        >>> epoch.number, epoch.score.metric
        (2, 'accuracy')
    """

    number: int
    train_loss: float | None
    score: Score
    seconds: float


@dataclass(frozen=True)
class StoredModel:
    """A model as its file holds it. The arrays are named ``weights.*`` and ``fitted.*``."""

    kind: str
    format_version: int
    settings: Settings
    meta: Meta
    arrays: dict[str, np.ndarray]


@dataclass(frozen=True)
class Checkpoint:
    """Where training stood after its last whole epoch: all that ``--resume`` needs beside the data.

    Attributes:
        fingerprint: A digest of the data, and of how they were read.
        history: The epochs so far.
        steps: The optimizer's count of updates.
        arrays: The latest weights, their moving average and the optimizer's state. After a last fit, also
            the best epoch's weights, as ``validated.*``.
        start: The model that the run started from, if any, which building its task again needs.
    """

    fingerprint: str
    history: list[Epoch]
    steps: int
    arrays: dict[str, np.ndarray]
    start: StoredModel | None = None


def write_file(path: PathLike, model: StoredModel, checkpoint: Checkpoint | None = None) -> None:
    """Writes a model file, atomically. With a checkpoint, training can be resumed from it."""
    arrays = dict(model.arrays)
    metadata = {
        "kind": model.kind,
        "settings": _to_json(_public_settings(model.settings)),
        "meta": _to_json(model.meta),
    }
    if checkpoint is not None:
        arrays |= storage.named_arrays({"resume": checkpoint.arrays})
        training: Meta = {
            "fingerprint": checkpoint.fingerprint,
            "steps": checkpoint.steps,
            "history": [dataclasses.asdict(epoch) for epoch in checkpoint.history],
        }
        if (start := checkpoint.start) is not None:
            arrays |= storage.named_arrays({"start": start.arrays})
            training["start"] = {
                "format_version": start.format_version,
                "settings": _public_settings(start.settings),
                "meta": start.meta,
            }
        metadata["training"] = _to_json(training)
    header = {
        "format": FORMAT,
        "format_version": str(model.format_version),
        "checksum": _checksum(arrays, metadata),
    }
    storage.write_arrays(path, arrays, header | metadata)


def read_file(path: PathLike) -> tuple[StoredModel, Checkpoint | None]:
    """Reads a model file and verifies its checksum. The checkpoint is None if the model was saved alone."""
    arrays, metadata = storage.read_arrays(path)
    if metadata.get("format") != FORMAT:
        raise ValueError(f"{path} holds arrays, but is not a model that `loopgrad train` wrote")
    version = metadata.get("format_version", "none")
    if version not in [str(number) for number in range(1, FORMAT_VERSION + 1)]:
        raise ValueError(
            f"{path} has format version {version}, but this loopgrad reads up to {FORMAT_VERSION}: upgrade it"
        )
    if metadata.get("checksum") != _checksum(arrays, metadata):
        raise ValueError(f"{path} is damaged: its content does not match its checksum")
    try:
        settings, meta = Settings(**json.loads(metadata["settings"])), json.loads(metadata["meta"])
        own = {name: array for name, array in arrays.items() if name.startswith(("weights.", "fitted."))}
        model = StoredModel(metadata["kind"], int(version), settings, meta, own)
        if "training" not in metadata:
            return model, None
        return model, _checkpoint(model.kind, json.loads(metadata["training"]), arrays)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: its metadata cannot be read ({error!r})") from None


def _public_settings(settings: Settings) -> Choices:
    """The settings as JSON, without the path of a user's own cell: it is private, and is never to be run."""
    cell = f"FILE.py:{settings.cell_name}" if settings.has_own_cell else settings.cell_name
    return vars(settings) | {"cell": cell}


def _checkpoint(kind: str, training: Meta, arrays: dict[str, np.ndarray]) -> Checkpoint:
    """Builds the checkpoint from a file's ``training`` entry and all its arrays."""
    history = [Epoch(**epoch | {"score": Score(**epoch["score"])}) for epoch in training["history"]]
    start = None
    if entry := training.get("start"):
        settings = Settings(**entry["settings"])
        start = StoredModel(kind, entry["format_version"], settings, entry["meta"], under("start.", arrays))
    return Checkpoint(training["fingerprint"], history, training["steps"], under("resume.", arrays), start)


def _checksum(arrays: dict[str, np.ndarray], metadata: dict[str, str]) -> str:
    """A CRC-32 of the model's entries in the metadata, and then of the arrays in the order of their names."""
    entries = "".join(metadata.get(key, "") for key in ("kind", "settings", "meta", "training"))
    total = zlib.crc32(entries.encode())
    for name in sorted(arrays):
        total = zlib.crc32(arrays[name].tobytes(), total)
    return f"{total:08x}"


def _to_json(value: Meta) -> str:
    """JSON in which NumPy's arrays and scalars are lists and numbers."""
    return json.dumps(value, default=lambda array: array.tolist())
