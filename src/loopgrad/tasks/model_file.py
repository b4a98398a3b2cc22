"""The model file: one safetensors file with the best weights, and all that using or resuming them needs.

Arrays are named ``weights.*`` (the best), ``fitted.*`` and ``resume.*``. The metadata are JSON; see
docs/training.md.
"""

import dataclasses
import json
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from loopgrad import nn, storage
from loopgrad.nn.checks import under
from loopgrad.storage import PathLike
from loopgrad.tasks.model import Model, model_class
from loopgrad.tasks.run import Epoch
from loopgrad.tasks.settings import BUILT_IN, Settings
from loopgrad.tasks.task import Score

FORMAT, FORMAT_VERSION = "loopgrad-model", 2
CellChoice = str | type[nn.Cell] | None


@dataclass(frozen=True)
class Checkpoint:
    """Where training stood after its last whole epoch."""

    fingerprint: str
    history: list[Epoch]
    steps: int
    arrays: dict[str, np.ndarray]
    """The latest weights, their moving average and the optimizer's state."""


def load_model(path: PathLike, cell: CellChoice = None) -> Model:
    """Opens a model. That runs no code, so one trained with a user's own cell needs ``cell`` again."""
    return read(path, cell)[0]


def write(path: PathLike, model: Model, checkpoint: Checkpoint | None = None) -> None:
    settings = {**vars(model.settings), "cell": model.settings.cell_name}
    if model.settings.has_own_cell:  # Its path is left out: it is private, and is never to be run.
        settings["cell"] = f"FILE.py:{settings['cell']}"
    arrays = storage.named_arrays({"weights": model.weights, "fitted": model.fitted})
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


def read(path: PathLike, cell: CellChoice = None) -> tuple[Model, Checkpoint | None]:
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
        saved = Settings(**json.loads(metadata["settings"]))
        meta = json.loads(metadata["meta"])
        kind = model_class(metadata["kind"], meta)
        checkpoint = _checkpoint(json.loads(metadata["training"]), arrays) if "training" in metadata else None
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: its metadata cannot be read ({error!r})") from None
    model = kind(_with_cell(path, saved, cell), meta)
    template = model.fresh_weights(np.random.default_rng(0))
    try:
        _check_types(arrays, storage.named_arrays(template))
        model.weights = storage.fill(template, under("weights.", arrays))
        like = {name: np.broadcast_to(np.float32(0), shape) for name, shape in model.fitted_shapes().items()}
        model.fitted = storage.fill(like, under("fitted.", arrays))
    except ValueError as error:
        cause = (
            f"does not fit the cell {saved.cell_name} as it is now" if saved.has_own_cell else "is damaged"
        )
        raise ValueError(f"{path} {cause}: {error}") from None
    return model, checkpoint


def _check_types(arrays: dict[str, np.ndarray], expected: dict[str, np.ndarray]) -> None:
    """The checksum covers the arrays' bytes, but not the types that the header gives them."""
    whole = tuple(f".{name}" for name, array in expected.items() if array.dtype.kind not in "fc")
    kinds = "fc" if any(map(np.iscomplexobj, expected.values())) else "f"
    for name, array in arrays.items():
        if array.dtype.kind not in kinds and not name.endswith(whole):
            raise ValueError(f"{name} is {array.dtype}, where floats are expected")


def _with_cell(path: PathLike, saved: Settings, cell: CellChoice) -> Settings:
    if cell is None:
        if saved.cell in BUILT_IN:
            return saved
        raise ValueError(
            f"{path} was trained with the cell {saved.cell_name}, and opening a model never runs code: "
            f"name the cell again, with --cell FILE.py:{saved.cell_name}"
        )
    settings = dataclasses.replace(saved, cell=cell)
    if (settings.cell_name, settings.has_own_cell) != (saved.cell_name, saved.has_own_cell):
        raise ValueError(f"{path} was trained with the cell {saved.cell_name}, not {settings.cell_name}")
    return settings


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
