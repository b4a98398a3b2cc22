"""Models of time series: forecasts of one column, or that column at each step from the others.

``train_series`` is the way in, and ``choice`` picks the task. ``forecast`` holds the forecasters and their
tasks, ``classical`` their exponential smoothing and Theta, and ``stepwise`` the models of ``--horizon 0``.
The other modules are shared by both kinds. Reading times and laying rows out as a ``Timeline`` is the job of
``loopgrad.readers.times``.
"""

from loopgrad.tasks.series.choice import MODELS, series_task
from loopgrad.tasks.series.forecast.forecaster import Forecaster
from loopgrad.tasks.series.forecast.format_1 import FirstForecaster
from loopgrad.tasks.series.forecast.smoother import Smoother
from loopgrad.tasks.series.model import SeriesModel
from loopgrad.tasks.series.stepwise.model import StepClassifier, StepRegressor
from loopgrad.tasks.series.train import train_series

__all__ = [
    "MODELS",
    "FirstForecaster",
    "Forecaster",
    "SeriesModel",
    "Smoother",
    "StepClassifier",
    "StepRegressor",
    "series_task",
    "train_series",
]
