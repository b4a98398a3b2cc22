"""Turns what a model file holds back into a model, and checks that its arrays fit that model.

Both ``load_model`` and the training loop call this. Each passes the classes that it knows, so that this
module need import no kind of task.
"""

import dataclasses
from collections.abc import Sequence
from typing import TypeAlias, TypeVar

import numpy as np

from loopgrad import nn, storage
from loopgrad.nn.checks import under
from loopgrad.readers.arguments import option
from loopgrad.storage import PathLike
from loopgrad.tasks.file_format import Checkpoint, StoredModel
from loopgrad.tasks.migrate import migrate
from loopgrad.tasks.model import Model
from loopgrad.tasks.settings import Settings

CellChoice: TypeAlias = str | type[nn.Cell] | None
"""The cell that the user named, as for ``Settings.cell``; None if they named none."""
M = TypeVar("M", bound=Model)


def restore(
    path: PathLike,
    stored: StoredModel,
    checkpoint: Checkpoint | None,
    classes: Sequence[type[M]],
    cell: CellChoice,
) -> M:
    """Builds the model that a file holds.

    Args:
        path: The file, for error messages.
        stored: Its model.
        checkpoint: Its checkpoint, whose arrays are checked too.
        classes: The classes that the model may have. The first that ``reads`` its meta is taken.
        cell: The cell that the user named, which a model with a user's own cell needs.
    """
    try:
        meta = migrate(stored.kind, stored.meta)
        readers = [cls for cls in classes if cls.kind == stored.kind and cls.reads(meta)]
        if not readers:
            raise ValueError(f"this is no {stored.kind} model that loopgrad knows")
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: its metadata cannot be read ({error!r})") from None
    model = readers[0](with_cell(path, stored.settings, cell), meta)
    template = model.fresh_weights(np.random.default_rng(0))
    try:
        _check_dtypes(
            stored.arrays | (checkpoint.arrays if checkpoint else {}), storage.named_arrays(template)
        )
        model.weights = storage.fill(template, under("weights.", stored.arrays))
        like = {name: np.broadcast_to(np.float32(0), shape) for name, shape in model.fitted_shapes().items()}
        model.fitted = storage.fill(like, under("fitted.", stored.arrays))
    except ValueError as error:
        if stored.settings.has_own_cell:
            name = stored.settings.cell_name
            raise ValueError(f"{path} does not fit the cell {name} as it is now: {error}") from None
        raise ValueError(f"{path} is damaged: {error}") from None
    return model


def with_cell(path: PathLike, saved: Settings, cell: CellChoice) -> Settings:
    """A file's settings, with the cell that the user named in place of the bare name in the file."""
    if cell is None:
        if not saved.has_own_cell:
            return saved
        raise ValueError(
            f"{path} was trained with the cell {saved.cell_name}, and opening a model never runs code: name "
            f"the cell again, with {option('cell', 'FILE.py:' + saved.cell_name)}"
        )
    settings = dataclasses.replace(saved, cell=cell)
    if (settings.cell_name, settings.has_own_cell) != (saved.cell_name, saved.has_own_cell):
        raise ValueError(f"{path} was trained with the cell {saved.cell_name}, not {settings.cell_name}")
    return settings


def _check_dtypes(arrays: dict[str, np.ndarray], weights: dict[str, np.ndarray]) -> None:
    """Refuses arrays that are not floats, unless the model's own ``weights`` of that name are not either.

    The checksum covers the arrays' bytes, but not the dtypes that the file's header gives them.
    """
    not_floats = tuple(f".{name}" for name, array in weights.items() if array.dtype.kind not in "fc")
    kinds = "fc" if any(map(np.iscomplexobj, weights.values())) else "f"
    for name, array in arrays.items():
        if array.dtype.kind not in kinds and not name.endswith(not_floats):
            raise ValueError(f"{name} is {array.dtype}, where floats are expected")
