"""From the options for a series to its task."""

from collections.abc import Iterable, Sequence
from functools import partial
from numbers import Integral
from typing import Any

from loopgrad.readers import Table, as_table
from loopgrad.tasks.loop import Run, train
from loopgrad.tasks.series.reading import read_series
from loopgrad.tasks.series.stepwise_task import StepwiseTask
from loopgrad.tasks.series.task import ForecastTask

LONGEST_HORIZON = 1000
Name = str | int | None


def series_task(
    table: Table,
    choices: dict[str, Any],
    target: Name = None,
    horizon: int = 1,
    *,
    season: int | None = None,
    known: str | Iterable[str | int] = (),
    quantiles: Sequence[float] | None = None,
    classes: bool | None = None,
    **reading: Any,
) -> ForecastTask | StepwiseTask:
    """``choices`` are settings, and ``reading`` the options of ``read_series``."""
    if not isinstance(horizon, Integral) or not 0 <= horizon <= LONGEST_HORIZON:
        raise ValueError(f"the horizon must be from 0 to {LONGEST_HORIZON} steps, not {horizon}")
    if season is not None and (not isinstance(season, Integral) or season < 1):
        raise ValueError(f"--season must be a whole number of steps, or 1 for none, not {season}")
    known = [known] if isinstance(known, str) else list(known)
    if horizon == 0 and (known or season or quantiles is not None):
        raise ValueError("--known, --season and --quantiles are for forecasts, so not for --horizon 0")
    if horizon > 0 and classes:
        raise ValueError("classes cannot be forecast; --horizon 0 gives a class at each step")
    data = read_series(table, target, **reading)
    if horizon == 0:
        return StepwiseTask(data, classes, choices)
    return ForecastTask(data, horizon, season, known, quantiles, choices)


def train_series(
    data: Any,
    target: Name = None,
    horizon: int = 1,
    *,
    group: Name | Iterable[str | int] = None,
    time: Name = None,
    ignore: Iterable[str | int] = (),
    wide: bool = False,
    gaps: str = "missing",
    missing: Iterable[str | float] = (),
    season: int | None = None,
    known: str | Iterable[str | int] = (),
    quantiles: Sequence[float] | None = None,
    classes: bool | None = None,
    **options: Any,
) -> Run:
    """Trains on a vector, a matrix (steps, columns), a dict of columns, a DataFrame or a table.

    The target is by default the last column. The named arguments are those of ``loopgrad train series``,
    and ``options`` those of ``loopgrad.tasks.loop.train``.
    """
    task: dict[str, Any] = {"target": target, "horizon": horizon, "season": season, "known": known}
    task |= {"quantiles": quantiles, "classes": classes, "group": group, "time": time, "ignore": ignore}
    return train(
        partial(series_task, as_table(data), wide=wide, gaps=gaps, missing=missing, **task), **options
    )
