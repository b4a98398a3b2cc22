"""From the options for a series to its task."""

from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any

from loopgrad.readers import Table
from loopgrad.readers.source import Source
from loopgrad.readers.times.series import read_series
from loopgrad.tasks.series.forecaster import Forecaster
from loopgrad.tasks.series.format_1 import FirstForecaster
from loopgrad.tasks.series.stepwise import StepClassifier, StepRegressor
from loopgrad.tasks.series.stepwise_task import StepwiseTask
from loopgrad.tasks.series.task import ForecastTask
from loopgrad.tasks.task import FROM_SCRATCH, Earlier

LONGEST_HORIZON = 1000
Name = str | int | None


MODELS = (Forecaster, StepRegressor, StepClassifier, FirstForecaster)


def series_task(
    data: Table | Source,
    choices: dict[str, Any],
    target: Name = None,
    horizon: int | None = None,
    *,
    season: int | None = None,
    known: str | Iterable[str | int] = (),
    quantiles: Sequence[float] | None = None,
    classes: bool | None = None,
    earlier: Earlier = FROM_SCRATCH,
    **reading: Any,
) -> ForecastTask | StepwiseTask:
    """``choices`` are settings, and ``reading`` the options of ``read_series``."""
    horizon = 1 if horizon is None else horizon
    if not isinstance(horizon, Integral) or not 0 <= horizon <= LONGEST_HORIZON:
        raise ValueError(f"the horizon must be from 0 to {LONGEST_HORIZON} steps, not {horizon}")
    if season is not None and (not isinstance(season, Integral) or season < 1):
        raise ValueError(f"--season must be a whole number of steps, or 1 for none, not {season}")
    known = [known] if isinstance(known, str) else list(known)
    if horizon == 0 and (known or season or quantiles is not None):
        raise ValueError("--known, --season and --quantiles are for forecasts, so not for --horizon 0")
    if horizon > 0 and classes:
        raise ValueError("classes cannot be forecast; --horizon 0 gives a class at each step")
    series = read_series(data, target, **reading)
    if horizon == 0:
        return StepwiseTask(series, classes, choices)
    return ForecastTask(series, horizon, season, known, quantiles, choices)
