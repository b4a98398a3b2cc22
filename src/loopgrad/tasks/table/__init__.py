"""A class or a number for each row of a table: a linear model, with hidden layers on request."""

from loopgrad.tasks.table.model import MODELS, TableModel, TableNet, TableRegressor
from loopgrad.tasks.table.task import TableTask, train_table

__all__ = ["MODELS", "TableModel", "TableNet", "TableRegressor", "TableTask", "train_table"]
