"""The types of the keywords that every ``train_*`` function takes."""

from typing import TypedDict

from loopgrad import nn
from loopgrad.parallel import World
from loopgrad.storage import PathLike
from loopgrad.tasks.run import Watcher


class TrainOptions(TypedDict, total=False):
    """The keywords that every ``train_*`` function takes. The task chooses what is absent or None."""

    out: PathLike | None
    resume: bool
    force: bool
    watcher: Watcher | None
    world: World | None
    cell: str | type[nn.Cell] | None
    hidden: int | None
    layers: int | None
    epochs: int | None
    batch: int | None
    window: int | None
    lr: float | None
    seed: int | None
    clip: float | None
    weight_decay: float | None
    dropout: float | None
    patience: int | None
    schedule: str | None
    average: float | None
