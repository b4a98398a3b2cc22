"""Forecasts of one column from the past of all: a linear autoregression, corrected by a recurrent net."""

from loopgrad.tasks.series.model import SeriesModel
from loopgrad.tasks.series.task import SeriesTask, train_series

__all__ = ["SeriesModel", "SeriesTask", "train_series"]
