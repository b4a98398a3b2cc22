"""Checks the options of ``train series``, reads the table, and chooses the task that they call for."""

from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any

from loopgrad.readers import Table
from loopgrad.readers.arguments import option
from loopgrad.readers.source import Source
from loopgrad.readers.times.series import read_series
from loopgrad.tasks.continuing import kept, kept_kind
from loopgrad.tasks.model import Meta, Model
from loopgrad.tasks.series import classical
from loopgrad.tasks.series.forecast import data as forecast_data
from loopgrad.tasks.series.forecast.forecaster import Forecaster
from loopgrad.tasks.series.forecast.format_1 import FirstForecaster
from loopgrad.tasks.series.forecast.recipe import default_settings
from loopgrad.tasks.series.forecast.smoother import Smoother
from loopgrad.tasks.series.forecast.smoothing_task import SmoothingTask
from loopgrad.tasks.series.forecast.task import ForecastTask
from loopgrad.tasks.series.model import SeriesModel
from loopgrad.tasks.series.stepwise import data as stepwise_data
from loopgrad.tasks.series.stepwise.model import StepClassifier, StepRegressor, Stepwise
from loopgrad.tasks.series.stepwise.task import StepwiseTask
from loopgrad.tasks.series.updating import kept_columns, read_new_rows
from loopgrad.tasks.task import FROM_SCRATCH, Earlier

LONGEST_HORIZON = 1000
MODELS: tuple[type[SeriesModel], ...] = (Forecaster, Smoother, StepRegressor, StepClassifier, FirstForecaster)


def series_task(
    data: Table | Source,
    choices: Meta,
    target: str | int | None = None,
    horizon: int | None = None,
    *,
    season: int | None = None,
    known: str | Iterable[str | int] = (),
    quantiles: Sequence[float] | None = None,
    classes: bool | None = None,
    earlier: Earlier = FROM_SCRATCH,
    **reading: Any,
) -> SmoothingTask | StepwiseTask:
    """Builds the training task that the options call for: stepwise for a horizon of 0, else a forecast.

    ``choices`` are the settings that the user chose, and ``reading`` the options of ``read_series``.
    ``earlier`` holds the models of ``--from`` and ``--resume``; an option that contradicts the first is
    refused. ``train_series`` explains the other options.
    """
    start, known = earlier.start, [known] if isinstance(known, str) else list(known)
    if start is not None:
        horizon = kept("horizon", horizon, start.meta["horizon"])
    horizon = 1 if horizon is None else horizon
    if not isinstance(horizon, Integral) or not 0 <= horizon <= LONGEST_HORIZON:
        raise ValueError(f"the horizon must be from 0 to {LONGEST_HORIZON} steps, not {horizon}")
    if season is not None and (not isinstance(season, Integral) or season < 1):
        raise ValueError(f"{option('season')} must be a whole number of steps, or 1 for none, not {season}")
    if horizon == 0 and (known or season or quantiles is not None):
        raise ValueError(
            f"{option('known')}, {option('season')} and {option('quantiles')} are for forecasts, so not for "
            f"{option('horizon', 0)}"
        )
    if horizon > 0 and classes:
        raise ValueError(f"classes cannot be forecast; {option('horizon', 0)} gives a class at each step")

    if isinstance(start, Stepwise):
        kept_kind(classes, start)
        return StepwiseTask(
            stepwise_data.prepare_like(start, read_new_rows(start, data, target, reading)), choices
        )
    if isinstance(start, Smoother):
        kept("season", season, start.meta["season"] or 1)
        kept(
            "quantiles",
            None if quantiles is None else forecast_data.checked_quantiles(quantiles),
            start.meta["written"],
        )
        rows = read_new_rows(start, data, target, reading)
        kept_columns("known", rows.table, known, start.meta["known_columns"])
        return _forecast_task(forecast_data.prepare_like(start, rows), choices, net_alone=False)
    if start is not None:
        raise ValueError(
            f"the model of {option('start_from')} is a forecaster of format 1, which still predicts but "
            f"cannot be trained further; train a new one without {option('start_from')}"
        )

    series = read_series(data, target, **reading)
    if horizon == 0:
        return StepwiseTask(stepwise_data.prepare(series, classes), choices)
    net_alone = _had_no_smoothing(earlier.resumed)
    prepared = forecast_data.prepare(series, horizon, season, known, quantiles, net_alone)
    return _forecast_task(prepared, choices, net_alone)


def _had_no_smoothing(model: Model | None) -> bool:
    """Whether a model is a forecaster of format 2, which ``migrate`` marks with ``least_values`` of 0.

    Such a run trained the net without exponential smoothing, and must go on that way when it is resumed.
    """
    return isinstance(model, Forecaster) and model.meta["least_values"] == 0


def _forecast_task(data: forecast_data.ForecastData, choices: Meta, net_alone: bool) -> SmoothingTask:
    """The task that trains a net if the data allow it, or else the one that only smooths."""
    start = data.start
    if not data.can_train_net:
        window = classical.history_length(data.meta["season"] or 1)
        return SmoothingTask(data, default_settings(1, {"window": window} | choices))
    if isinstance(start, Forecaster):
        kept("window", choices.get("window"), start.settings.window)
    elif start is not None and choices.get("window") == start.settings.window:
        choices = choices | {"window": None}  # That was the window of smoothing; the net chooses its own.
    return ForecastTask(
        data, {name: value for name, value in choices.items() if value is not None}, net_alone
    )
