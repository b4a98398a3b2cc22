"""Series: forecasts of one column from the past of all, or that column at each step from the others."""

from loopgrad.tasks.series.choice import MODELS, series_task
from loopgrad.tasks.series.forecaster import Forecaster
from loopgrad.tasks.series.format_1 import FirstForecaster
from loopgrad.tasks.series.model import SeriesModel
from loopgrad.tasks.series.stepwise import StepClassifier, StepRegressor
from loopgrad.tasks.series.train import train_series

__all__ = [
    "MODELS",
    "FirstForecaster",
    "Forecaster",
    "SeriesModel",
    "StepClassifier",
    "StepRegressor",
    "series_task",
    "train_series",
]
