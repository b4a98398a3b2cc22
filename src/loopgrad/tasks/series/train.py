"""``train_series``, the Python form of ``loopgrad train series``."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Unpack

from loopgrad.readers import as_table
from loopgrad.tasks.loop import train
from loopgrad.tasks.model import Data
from loopgrad.tasks.options import TrainOptions
from loopgrad.tasks.run import Run
from loopgrad.tasks.series.choice import MODELS, series_task
from loopgrad.tasks.series.model import SeriesModel


def train_series(
    data: Data,
    target: str | int | None = None,
    horizon: int | None = None,
    *,
    group: str | int | Iterable[str | int] | None = None,
    time: str | int | Iterable[str | int] | None = None,
    freq: str | None = None,
    ignore: Iterable[str | int] = (),
    wide: bool = False,
    gaps: str | None = None,
    missing: Iterable[str | float] = (),
    season: int | None = None,
    known: str | Iterable[str | int] = (),
    quantiles: Sequence[float] | None = None,
    classes: bool | None = None,
    **options: Unpack[TrainOptions],
) -> Run[SeriesModel]:
    """Trains a model that forecasts one column of a table, or predicts it at each step from the others.

    A column is given by its name, or by its position from 1.

    Args:
        data: A vector ``(steps,)``, a matrix ``(steps, columns)``, a dict of columns, a pandas DataFrame
            or Series, or the result of ``read_table``, which has the options for a file, such as
            ``header_line``.
        target: The column to predict; by default the last.
        horizon: The steps to forecast, at most 1,000; by default 1. With 0, the model predicts each step's
            target from the other columns up to that step.
        group: The column, or the columns, that tell several series apart.
        time: The column of times, if it is not found; or the columns of their parts, largest first: year,
            month and day, or a date and a numbered period of that day.
        freq: The step, as a pandas offset such as ``"30min"``, ``"B"`` (weekdays) or ``"SMS"`` (twice a
            month). By default it is found from the times. Nothing is resampled.
        ignore: Columns to leave out.
        wide: Whether each row is a series: its name, then its values.
        gaps: What an absent row means: ``"missing"`` (the default) or ``"zero"``.
        missing: Values that mean missing, each as ``CODE`` or ``"COLUMN=CODE"``.
        season: The steps in a season, or 1 for none; by default found from the calendar or the values.
        known: Columns whose values are known in advance, such as a planned price.
        quantiles: The quantiles to forecast beside the mean; by default 0.1, 0.5 and 0.9.
        classes: With ``horizon=0``, whether a target of numbers holds labels; by default guessed.
        **options: The settings and outputs that all tasks share; see ``TrainOptions``.

    Returns:
        The run, with the trained ``model`` and its validation ``score``.

    Raises:
        ValueError: If the data cannot be read as series, or an option does not fit them. Where the data
            can be read in two ways, the message names the option that settles it.

    Examples:
        >>> from loopgrad.tasks.series import train_series
        >>> wave = np.sin(np.arange(200) / 3)
        >>> run = train_series(wave, horizon=3, epochs=1)
        >>> run.model.predict(wave).shape
        (3,)
    """
    build = partial(
        series_task,
        as_table(data),
        target=target,
        horizon=horizon,
        group=group,
        time=time,
        freq=freq,
        ignore=ignore,
        wide=wide,
        gaps=gaps,
        missing=missing,
        season=season,
        known=known,
        quantiles=quantiles,
        classes=classes,
    )
    return train(build, MODELS, **options)
