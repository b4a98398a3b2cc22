"""Turns what a model file holds back into a model, and checks that its arrays fit."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from loopgrad import nn, storage
from loopgrad.nn.checks import under
from loopgrad.storage import PathLike
from loopgrad.tasks.file_format import Checkpoint, StoredModel
from loopgrad.tasks.migrate import migrate
from loopgrad.tasks.model import Model
from loopgrad.tasks.settings import BUILT_IN, Settings

CellChoice = str | type[nn.Cell] | None


def restore(
    path: PathLike,
    stored: StoredModel,
    checkpoint: Checkpoint | None,
    classes: Sequence[type[Model]],
    cell: CellChoice,
) -> Model:
    """The model that was read from ``path``, as whichever of the ``classes`` reads its meta."""
    try:
        meta = migrate(stored.kind, stored.meta)
        readers = [cls for cls in classes if cls.kind == stored.kind and cls.reads(meta)]
        if not readers:
            raise ValueError(f"this is no {stored.kind} model that loopgrad knows")
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: its metadata cannot be read ({error!r})") from None
    saved, arrays = stored.settings, stored.arrays
    model = readers[0](_with_cell(path, saved, cell), meta)
    template = model.fresh_weights(np.random.default_rng(0))
    try:
        _check_types(arrays | (checkpoint.arrays if checkpoint else {}), storage.named_arrays(template))
        model.weights = storage.fill(template, under("weights.", arrays))
        like = {name: np.broadcast_to(np.float32(0), shape) for name, shape in model.fitted_shapes().items()}
        model.fitted = storage.fill(like, under("fitted.", arrays))
    except ValueError as error:
        cause = (
            f"does not fit the cell {saved.cell_name} as it is now" if saved.has_own_cell else "is damaged"
        )
        raise ValueError(f"{path} {cause}: {error}") from None
    return model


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
