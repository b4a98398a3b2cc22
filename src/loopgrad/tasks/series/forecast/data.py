"""Prepares a table for a forecasting task: its inputs, its split, and the meta that no fit changes.

``prepare`` does so from the user's options, and ``prepare_like`` from an earlier model, for ``--from``. The
result says whether there is enough to train a net (``task``), or only to smooth (``smoothing_task``).
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from loopgrad.readers import Table
from loopgrad.readers.arguments import option
from loopgrad.readers.features import Feature, choose_features, input_names, number_inputs
from loopgrad.readers.table import counted, listed
from loopgrad.readers.times.series import SeriesData
from loopgrad.readers.times.timeline import Timeline
from loopgrad.tasks.model import Meta
from loopgrad.tasks.series.data import group_input, shared_scales, training_steps, trending, unseen_split
from loopgrad.tasks.series.forecast.base import named
from loopgrad.tasks.series.forecast.forecaster import Forecaster
from loopgrad.tasks.series.forecast.seasons import LONGEST_SEASON, barely_seen_season, find_seasons
from loopgrad.tasks.series.forecast.smoother import Smoother
from loopgrad.tasks.series.model import timeline_inputs
from loopgrad.tasks.series.steps import last_known, origins_of, whole_origins
from loopgrad.tasks.series.updating import NewRows
from loopgrad.tasks.task import fingerprint

QUANTILES = (0.1, 0.5, 0.9)
MOST_QUANTILES = 99
FEWEST_ORIGINS = 8
"""The whole horizons that must lie in the training part, for a net to be trained."""


@dataclass(frozen=True)
class ForecastData:
    """A table, ready for a forecasting task."""

    timeline: Timeline
    inputs: np.ndarray
    """(steps, columns + waves) in the table's units. The target is column 0."""
    training: np.ndarray
    """A mask of the steps that a net would train on."""
    meta: Meta
    notes: list[str]
    can_train_net: bool
    seasons: list[int]
    """The steps in each season, the strongest first."""
    is_season_named: bool = False
    start: Smoother | None = None
    """The model of ``--from``."""
    is_validation_new: bool = True
    """False if ``start`` was trained on the steps that validate."""

    @property
    def actual(self) -> np.ndarray:
        """(steps,): the target."""
        return self.inputs[:, 0]

    @property
    def fingerprint(self) -> str:
        """A hash of the data and the meta, by which ``--resume`` checks that it has the same ones again."""
        return fingerprint(self.inputs, self.timeline.times, self.meta)


def prepare(
    data: SeriesData,
    horizon: int,
    season: int | None,
    known: Iterable[str | int],
    quantiles: Sequence[float] | None,
    net_alone: bool,
) -> ForecastData:
    """Prepares a table by the options of ``train_series``.

    ``net_alone`` is for resuming a format 2 file, whose run had no smoothing.
    """
    table, column, timeline = data.table, data.target, data.timeline
    if column.holds != "numbers":
        raise ValueError(
            f"{table.origin}: column {column.name!r} has no numbers to forecast; use {option('target')}, or "
            f"{option('horizon', 0)} for a class at each step"
        )
    actual = timeline.spread(table.numbers(column)[:, None])[:, 0]
    _check_has_values(table, actual, column.name)
    training = training_steps(timeline, actual, horizon)
    can_train_net = _can_train_net(timeline, actual, training, horizon)
    describing = training if can_train_net else np.ones_like(training)
    meta, inputs, notes = _describe_inputs(data, describing, horizon, known)

    if season is None:
        seasons = find_seasons(timeline, actual, describing)
        if not seasons and not net_alone:
            seasons = barely_seen_season(timeline)
    elif season > max(longest := int(timeline.age.max()) + 1, LONGEST_SEASON):
        raise ValueError(f"{option('season', season)} is too long: no series has more than {longest} steps")
    else:
        seasons = [season] if season > 1 else []
    written = checked_quantiles(QUANTILES if quantiles is None else quantiles)
    meta |= {"written": written, "quantiles": sorted({0.5, *written}), "season": next(iter(seasons), None)}
    notes = [*table.notes, *notes, *_note_empty(timeline, actual)]
    return ForecastData(timeline, inputs, training, meta, notes, can_train_net, seasons, season is not None)


def prepare_like(start: Smoother, rows: NewRows) -> ForecastData:
    """Prepares new rows, to go on from an earlier model."""
    table, timeline, inputs, meta = rows
    actual, horizon, season = inputs[:, 0], start.meta["horizon"], start.meta["season"]
    _check_has_values(table, actual, start.meta["layout"]["target"])
    training = training_steps(timeline, actual, horizon)
    can_train_net, is_validation_new = _can_train_net(timeline, actual, training, horizon), True
    if isinstance(start, Forecaster):
        # A net that is already trained can learn from less: a forecast need not have all of its leads.
        if not can_train_net:
            training = training_steps(timeline, actual, 0)
        training, is_validation_new = unseen_split(start, timeline, actual, training)
        can_train_net = True
        for part in (training, ~training):
            if not len(origins_of(timeline, actual, part & ~np.isnan(actual), horizon)):
                values = counted(int(np.sum(~np.isnan(actual))), "value")
                raise ValueError(
                    f"{table.origin} is too short to update a net: {values} cannot both train and validate; "
                    "add the earlier rows, or just predict, which reads new rows without training"
                )
    seasons = [season] if season else []
    notes = [*table.notes, *_note_empty(timeline, actual)]
    return ForecastData(
        timeline, inputs, training, meta, notes, can_train_net, seasons, True, start, is_validation_new
    )


def checked_quantiles(quantiles: Sequence[float]) -> list[float]:
    """The user's quantiles, sorted, and rounded to the digits that their columns' names have."""
    levels = sorted({float(f"{level:g}") for level in quantiles})
    if not 0 < len(levels) <= MOST_QUANTILES or not all(0 < level < 1 for level in levels):
        raise ValueError(
            f"{option('quantiles')} takes 1 to {MOST_QUANTILES} numbers between 0 and 1, such as "
            f"0.05,0.5,0.95, not {listed([f'{level:g}' for level in levels]) or 'none'}"
        )
    return levels


def _check_has_values(table: Table, actual: np.ndarray, target: str) -> None:
    if np.isnan(actual).all():
        raise ValueError(f"{table.origin} has no value of {target!r} to forecast from")


def _note_empty(timeline: Timeline, actual: np.ndarray) -> list[str]:
    """A note on the series that have no value of the target, if there are any."""
    is_empty = last_known(timeline, actual) < 0
    return [f"no value of the target to learn from: {named(timeline, is_empty)}"] if is_empty.any() else []


def _can_train_net(timeline: Timeline, actual: np.ndarray, training: np.ndarray, horizon: int) -> bool:
    """Whether enough whole horizons lie in the training part, and one in the validation part."""
    fitted, held_out = (whole_origins(timeline, actual, part, horizon) for part in (training, ~training))
    return len(fitted) >= FEWEST_ORIGINS and len(held_out) > 0


def _describe_inputs(
    data: SeriesData, chosen: np.ndarray, horizon: int, known: Iterable[str | int]
) -> tuple[Meta, np.ndarray, list[str]]:
    """Chooses the inputs by the ``chosen`` steps. Gives their meta, their values, and notes on the columns.

    The order of the meta's entries is part of the fingerprint, so changing it stops old files from resuming.
    """
    table, column, timeline = data.table, data.target, data.timeline
    others, _, readings = choose_features(table, data.others, timeline.rows[chosen & (timeline.rows >= 0)])
    in_advance = list(dict.fromkeys(table.column(name).name for name in known))
    for name in in_advance:
        if name not in [feature["name"] for feature in others]:
            why = next(
                (line for line in readings if name in line), "it is the target, a time, a key or ignored"
            )
            raise ValueError(
                f"{table.origin}: {option('known')} names {name!r}, which the model does not read ({why})"
            )
    is_known = [feature["name"] in in_advance for feature in others for _ in input_names([feature])]
    known_inputs = np.array(input_names(others), object)[is_known]
    ahead = [f"{name} +{lead}" for lead in range(1, horizon + 1) for name in known_inputs]

    target = Feature(name=column.name, kind="number", spelling=table.decimal_to_keep(column), levels=[])
    features, waves = [target, *others], timeline.clock.calendar_names()
    inputs = timeline_inputs(table, timeline, features, noting_unseen=False)
    measured = inputs[:, : inputs.shape[1] - len(waves)]
    pooled = shared_scales(timeline, measured, chosen, number_inputs(features))
    meta = data.meta | {
        "variant": Forecaster.variant,
        "features": features,
        "inputs": input_names(features) + waves + ahead + group_input(data.meta),
        "waves": len(waves),
        "known": np.flatnonzero(is_known).tolist(),
        "known_columns": in_advance,
        "pooled": [None, *pooled[1:]],
        # The future would hold levels that training never saw, so only a trending column's changes are read.
        "shown": (~trending(timeline, measured, chosen)).astype(int).tolist(),
        "groups": timeline.names,
        "horizon": horizon,
    }
    missing = int(np.isnan(inputs[timeline.rows >= 0, 0]).sum())
    notes = [f"{column.name}: the target" + (f", {missing:,} missing" if missing else "")]
    notes += [*data.notes, *readings]
    if in_advance:
        notes.append(f"{listed(in_advance, 100)}: known in advance")
    return meta, inputs, notes
