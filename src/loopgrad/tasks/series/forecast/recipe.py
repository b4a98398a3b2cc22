"""The forecaster's default settings and the shape of its window, which both follow the size of the data."""

import math
from typing import NamedTuple

import numpy as np

from loopgrad.readers.arguments import option
from loopgrad.tasks.model import Meta
from loopgrad.tasks.series.data import LARGEST_BATCH
from loopgrad.tasks.series.forecast.data import ForecastData
from loopgrad.tasks.series.forecast.seasons import LONGEST_SEASON
from loopgrad.tasks.series.forecast.windows import RECENT, Shape
from loopgrad.tasks.series.steps import origins_of
from loopgrad.tasks.settings import Settings

MOST_BATCHES = 150
"""In an epoch."""


class Recipe(NamedTuple):
    """How a forecaster's net is trained."""

    settings: Settings
    shape: Shape
    batches: int
    """In an epoch."""


def net_recipe(data: ForecastData, choices: Meta) -> Recipe:
    """The recipe for that data, with the user's ``choices`` of settings in place of the defaults."""
    horizon, actual = data.meta["horizon"], data.actual
    if "shape" in data.meta:  # The weights of ``--from`` fit only their own window.
        shape = Shape(**data.meta["shape"])
        window = choices.get("window", shape.length)
    else:
        window, shape = _window(data, choices.get("window"))
    origins = len(origins_of(data.timeline, actual, data.training & ~np.isnan(actual), horizon))
    width = shape.width(len(data.meta["pooled"]) - 1)
    batch = int(np.clip(2 ** round(math.log2(min(origins / 128, 2**20 / width))), 32, 256))
    settings = default_settings(origins * horizon, {"batch": batch, "window": window} | choices)
    rows = min(settings.batch, origins)
    if rows * width > LARGEST_BATCH:
        raise ValueError(
            f"a batch of {rows:,} windows of {shape.length:,} steps would take gigabytes: it may hold "
            f"{LARGEST_BATCH:,} values at most; lower {option('batch')} or {option('window')}"
        )
    return Recipe(settings, shape, int(np.clip(origins // settings.batch, 4, MOST_BATCHES)))


def default_settings(targets: int, choices: Meta) -> Settings:
    """The settings for that many target values. A small file gets a small net, which is held back more."""
    plenty = float(np.clip(math.log(targets / 50_000, 20), 0, 1))  # 0 up to 50,000, and 1 from a million
    defaults: Meta = {
        "hidden": 16 + 16 * round(2 * plenty),
        "lr": round(0.001 + 0.002 * plenty, 4),
        "dropout": round(0.3 - 0.2 * plenty, 2),
        "weight_decay": 0.05,
        "epochs": 14,
        "patience": 7,
        "average": 0.99,
    }
    return Settings(**defaults | choices)


def _window(data: ForecastData, chosen: int | None) -> tuple[int, Shape]:
    """The steps that the net is to read, and their layout, which rounds them up to two or more patches.

    Unless the user has ``chosen``, they are eight seasons or seven horizons, if the series are that long.
    """
    horizon, others = data.meta["horizon"], len(data.meta["pooled"]) - 1
    lengths = np.bincount(data.timeline.series, data.training)
    longest_patch = lengths.max() - 1 if data.is_season_named else min(lengths.max() - 1, LONGEST_SEASON)
    season = min((season for season in data.seasons if season <= longest_patch), default=0)
    if chosen:
        length = min(chosen, lengths.max())
    else:
        for_seasons = min(8 * season, 2 * season + 2400) if season else 32
        length = min(max(for_seasons, 7 * horizon + season), np.quantile(lengths, 0.75))
    length = max(int(length), RECENT + 1)
    patch = season or max(1, length // 16)
    lag = patch if 2 * horizon >= patch else 1
    other_lags = int(np.clip(min(max(RECENT, horizon), 128 // max(others, 1)), 1, length - 1))
    return length, Shape(patch, max(2, math.ceil(length / patch)), horizon, lag, other_lags)
