"""The base of every series model: it reads a table as the training table was read, and picks rows to score.

Subclasses forecast (``forecast``) or predict a target at each step (``stepwise``). The commands
``predict``, ``evaluate`` and ``flow`` call the methods here.

A *timeline* lays all of a table's series end to end, and a *step* is an index into it. ``actual`` is the
target at each step, NaN where missing. The *meta* is what a model's file holds beside the weights.
"""

import zlib
from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from loopgrad.readers import Table
from loopgrad.readers.arguments import option
from loopgrad.readers.features import Feature, feature_matrix
from loopgrad.readers.levels import level_codes
from loopgrad.readers.source import Source
from loopgrad.readers.table import as_column, counted
from loopgrad.readers.times.series import read_series_like
from loopgrad.readers.times.timeline import Timeline
from loopgrad.runtime.extras import require
from loopgrad.tasks.model import Data, FlowCase, Meta, Model
from loopgrad.tasks.score import Score
from loopgrad.tasks.series.steps import last_known

if TYPE_CHECKING:
    import pandas as pd

OPENING = 16
"""A series without times is recognised again by a checksum of this many of its first values."""

Columns = dict[str, Any]
"""A table of results: each column's name, and its cells as a list, an array or a pandas index."""


class SeriesModel(Model):
    """A trained model of one or many time series.

    Its methods take ``data`` in any form that ``train_series`` takes, with the columns that training had.

    ``forward`` reads ``(T, B, inputs)`` in the table's units, with NaN where a value is missing, and
    ``meta["inputs"]`` names those inputs. For a model of many series, the last of them is the series' index
    into ``meta["groups"]``.
    """

    kind = "series"
    format_version = 2
    variant: ClassVar[str | None] = ""
    """The ``meta["variant"]`` of the files that this class reads."""

    @classmethod
    def reads(cls, meta: Meta) -> bool:
        """Whether a file with this meta is this class's. Loading picks among series models by it."""
        return meta["variant"] == cls.variant

    @property
    @abstractmethod
    def description(self) -> str:
        """Which model this is, in words, such as "exponential smoothing and Theta"."""

    if TYPE_CHECKING:  # At run time this would hide the ``predict`` that a stepwise model inherits.

        def predict(self, data: Data) -> np.ndarray: ...

    def evaluate(self, data: Data | Source, last: int | None = None, by: str | None = None) -> Score:
        """Scores the model on a table, beside the strongest plain rule.

        Args:
            data: A table that holds the target.
            last: Score only each series' last rows, this many; the earlier ones serve as history.
            by: ``"lead"`` or ``"series"``, to add a table of scores as ``extra["by_lead"]`` or
                ``extra["by_series"]``.

        Returns:
            The score. Its ``extra["seen_in_training"]`` counts the scored rows that training saw.

        Raises:
            ValueError: If a column is absent, or no row can be scored.

        Examples:
            >>> from loopgrad.tasks.series import train_series
            >>> sales = np.arange(12.0) + np.arange(12) % 2
            >>> train_series(sales[:8]).model.evaluate(sales, last=4).count
            4
        """
        return self._evaluate(data, last, by)

    @abstractmethod
    def _evaluate(self, data: Data | Source, last: int | None, by: str | None) -> Score:
        """Scores the model on a table, in each subclass's own way, for the public ``evaluate``.

        ``last`` limits the score to each series' last rows; ``by`` adds a table by "lead" or "series".
        """

    @abstractmethod
    def predicted_columns(self, data: Data | Source, typed: bool) -> tuple[Columns, list[str]]:
        """The predictions with their series and times, and notes for the user.

        If ``typed``, times are dates or numbers; otherwise they are text, spelled as the table spelled them.
        """

    @abstractmethod
    def flow_at_end(self, timeline: Timeline, inputs: np.ndarray) -> FlowCase:
        """The longest series' last prediction, as a loss whose gradient can be followed back in time."""

    def example_input(self) -> np.ndarray:
        """A small input for ``forward``, 3 steps of 2 series, which shows an export its shape and type."""
        return np.zeros((3, 2, len(self.meta["inputs"])), np.float32)

    def read(self, data: Data | Source) -> tuple[Table, Timeline, np.ndarray]:
        """The table, its timeline, and each step's columns and calendar, ``(steps, columns + waves)``."""
        table, timeline = read_series_like(data, self.meta)
        return table, timeline, timeline_inputs(table, timeline, self.meta["features"], noting_unseen=True)

    def lay_out(self, data: Data) -> tuple[Table, Timeline, np.ndarray]:
        """Turns a table into the inputs of ``forward``, and so of an exported model.

        Args:
            data: A table with the columns that training had.

        Returns:
            The table, its timeline, and the inputs ``(steps, inputs)``, which lack only the group's index.
                Many series lie end to end; ``timeline.spans`` has each one's slice.
        """
        return self.read(data)

    def predict_frame(self, data: Data) -> "pd.DataFrame":
        """Predicts, and gives what ``loopgrad predict`` writes.

        Args:
            data: A table with the columns that training had.

        Returns:
            A DataFrame of each prediction's series and time, ``prediction``, and a forecaster's quantiles.

        Raises:
            ValueError: If a column is absent, or there is nothing to predict from.

        Examples:
            >>> from loopgrad.tasks.series import train_series
            >>> sales = np.array([12.0, 15.0, 14.0])
            >>> list(train_series(sales, horizon=2).model.predict_frame(sales))
            ['row', 'prediction', 'q0.1', 'q0.5', 'q0.9']
        """
        return require("pandas", "data").DataFrame(self.predicted_columns(data, typed=True)[0])

    def predict_file(self, source: Source) -> tuple[Columns, list[str]]:
        """The columns that ``loopgrad predict`` writes, and notes for the user."""
        return self.predicted_columns(source, typed=False)

    def evaluate_file(self, source: Source, target: Source | None = None, last: int | None = None) -> Score:
        """Scores a file for ``loopgrad evaluate``. A second file, ``target``, is refused for series."""
        if target is not None:
            raise ValueError("a series model is scored on one file, which holds its target column")
        return self.evaluate(source, last)

    def flow_case(self, source: str | Source) -> FlowCase:
        """What ``loopgrad flow`` differentiates for a table: the last prediction of its longest series."""
        if isinstance(source, str):
            raise ValueError(f"a series model follows a table, and there is no file {source!r}")
        _, timeline, inputs = self.read(source)
        return self.flow_at_end(timeline, inputs)

    def group_indices(self, timeline: Timeline) -> np.ndarray:
        """(series,): each series' index into ``meta["groups"]``, negative if it is new to the model."""
        if not self.meta["group"]:
            return np.zeros(1, int)
        return level_codes(as_column("", timeline.names), self.meta["groups"])

    def constant(self, name: str) -> np.ndarray:
        """An entry of the meta as a float32 array, which is converted only once."""
        if name not in self._constants:
            self._constants[name] = np.array(self.meta[name], np.float32)
        return self._constants[name]

    @cached_property
    def _constants(self) -> dict[str, np.ndarray]:
        """The arrays that ``constant`` has converted so far, by name; each model starts with none."""
        return {}

    def last_rows(self, timeline: Timeline, actual: np.ndarray, last: int | None) -> np.ndarray:
        """(steps,): a mask of each series' ``last`` rows, or of all for None.

        Rows after a series' last target are the steps to forecast, and do not count towards ``last``.
        """
        rows = np.bincount(timeline.series[timeline.rows >= 0])
        if last is not None and not 1 <= last <= rows.max():
            raise ValueError(
                f"{option('last')} must be from 1 to the {rows.max():,} rows that a series here has"
            )
        is_future = np.arange(len(actual)) > last_known(timeline, actual)[timeline.series]
        future_rows = np.bincount(timeline.series, is_future & (timeline.rows >= 0)).astype(int)
        return timeline.last_rows((last or rows) + future_rows)

    def seen_steps(self, timeline: Timeline, actual: np.ndarray) -> np.ndarray:
        """(steps,): a mask of the steps that lie in the period which training saw of their series."""
        index, seen = self.group_indices(timeline), np.zeros(len(actual), bool)
        if self.meta["seen"] is None:
            return seen
        for series in np.flatnonzero(index >= 0):
            span, (first, last, checksum) = timeline.spans[series], self.meta["seen"][index[series]]
            # Row numbers start anew in every file, so without times the values must show the same series.
            if timeline.clock.roles or checksum == _checksum(actual[span][: min(OPENING, int(last) + 1)]):
                seen[span] = (first <= timeline.times[span]) & (timeline.times[span] <= last)
        return seen

    def note_overlap(self, table: Table, timeline: Timeline, actual: np.ndarray, chosen: np.ndarray) -> int:
        """Counts the ``chosen`` steps that training saw, and if there are any, says so in a note."""
        scored = chosen & ~np.isnan(actual)
        overlap = int(np.sum(self.seen_steps(timeline, actual) & scored))
        if overlap:
            table.note(
                f"training saw {overlap:,} of the {counted(int(scored.sum()), 'scored row')}, so the score "
                f"flatters the model; for a clean one, score only later rows, with {option('last')}"
            )
        return overlap


def timeline_inputs(
    table: Table, timeline: Timeline, features: Sequence[Feature], noting_unseen: bool
) -> np.ndarray:
    """(steps, columns + waves): the features in the table's units, then the calendar's sines and cosines."""
    values = timeline.spread(feature_matrix(table, features, noting_unseen))
    return np.concatenate([values, timeline.clock.calendar(timeline.times)], axis=1)


def periods_seen(timeline: Timeline, actual: np.ndarray, chosen: np.ndarray) -> list[list[float]]:
    """For ``meta["seen"]``: each series' first and last ``chosen`` time, and the checksum of its opening.

    The model stores these, so that ``evaluate`` can tell when it is given rows that training saw.
    """
    ends = np.maximum(last_known(timeline, np.where(chosen, actual, np.nan)), timeline.starts[:-1])
    periods = []
    for start, end in zip(timeline.starts, ends):
        opening = actual[start : min(start + OPENING, end + 1)]
        periods.append([timeline.times[start], timeline.times[end], _checksum(opening)])
    return periods


def _checksum(values: np.ndarray) -> int:
    """A checksum of a series' first values, by which one that has no times is recognised in another file.

    NaN is replaced first, since it has many bit patterns.
    """
    return zlib.crc32(np.nan_to_num(values, nan=np.inf).astype("<f4").tobytes())
