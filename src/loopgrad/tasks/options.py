"""The keywords that every ``train_*`` function takes, as a type."""

from typing import TypedDict

from loopgrad import nn
from loopgrad.parallel import World
from loopgrad.storage import PathLike
from loopgrad.tasks.model import Model
from loopgrad.tasks.run import Watcher


class TrainOptions(TypedDict, total=False):
    """The keywords that every ``train_*`` function takes.

    Beside those below, each field of ``Settings`` is one, such as ``hidden`` or ``epochs``. A setting that is
    absent or None is taken from the earlier model, if there is one, and is otherwise chosen by the task.

    Attributes:
        out: The model file, which is written after each epoch. Without it, nothing is written.
        resume: Whether to go on with the run whose file is at ``out``, on the same data.
        force: Whether to replace a file at ``out``.
        start_from: A trained model, or its file, whose weights, settings and columns start a run on new data.
        watcher: A ``Watcher`` to tell of the progress.
        world: ``lg.parallel.connect()``, to share each batch among MPI ranks. Only rank 0 writes.

    Examples:
        >>> from loopgrad.tasks.table import train_table
        >>> x, labels = np.arange(20) / 3, ["low"] * 10 + ["high"] * 10
        >>> first = train_table(x, labels, hidden=4, epochs=1, out="first.safetensors")
        >>> train_table(x + 0.1, labels, start_from="first.safetensors").model.settings.hidden
        4
    """

    out: PathLike | None
    resume: bool
    force: bool
    start_from: Model | PathLike | None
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
