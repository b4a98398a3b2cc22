"""What every series model does with a table: lay it out, choose the rows to score, and write predictions."""

import zlib
from abc import abstractmethod
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from loopgrad.readers import Table
from loopgrad.readers.features import feature_matrix
from loopgrad.readers.levels import level_codes
from loopgrad.readers.source import Source
from loopgrad.readers.table import as_column, counted
from loopgrad.readers.times.series import read_series_like
from loopgrad.readers.times.timeline import Timeline
from loopgrad.runtime.extras import require
from loopgrad.tasks.model import FlowCase, Model
from loopgrad.tasks.score import Score

OPENING = 16  # steps by which a series without times is known again


class SeriesModel(Model):
    """``forward`` reads (T, B, inputs) in the table's units, NaN where missing.

    ``meta["inputs"]`` names them. For a model of many series, the last is the index into ``meta["groups"]``.
    """

    kind = "series"
    format_version = 2
    variant: ClassVar[str | None] = ""

    @classmethod
    def reads(cls, meta: dict[str, Any]) -> bool:
        return meta["variant"] == cls.variant

    @abstractmethod
    def evaluate(self, data: Any, last: int | None = None, by: str | None = None) -> Score:
        """The score on each series' ``last`` rows, or on all, with the earlier rows as history.

        ``by`` is "lead" or "series", and adds a table of scores to ``extra["by_lead"]`` or ``["by_series"]``.
        """

    @abstractmethod
    def predicted_columns(self, data: Any, typed: bool) -> tuple[dict[str, Any], list[str]]:
        """Each prediction's series, time and values, and notes. Unless ``typed``, times are as written."""

    @abstractmethod
    def flow_at_end(self, timeline: Timeline, inputs: np.ndarray) -> FlowCase:
        """The gradient of the longest series' last prediction."""

    def example_input(self) -> np.ndarray:
        return np.zeros((3, 2, len(self.meta["inputs"])), np.float32)

    def read(self, data: Any) -> tuple[Table, Timeline, np.ndarray]:
        """The table, its timeline, and each step's columns and calendar."""
        table, timeline = read_series_like(data, self.meta)
        return table, timeline, timeline_inputs(table, timeline, self.meta["features"], noting_unseen=True)

    def lay_out(self, data: Any) -> tuple[Table, Timeline, np.ndarray]:
        """The table, its timeline, and the inputs of ``forward``, (steps, inputs), less the group's index."""
        return self.read(data)

    def predict_frame(self, data: Any) -> Any:
        """What ``loopgrad predict`` writes, as a DataFrame: ids, times and predictions."""
        return require("pandas", "data").DataFrame(self.predicted_columns(data, typed=True)[0])

    def predict_file(self, source: Source) -> tuple[dict[str, Any], list[str]]:
        return self.predicted_columns(source, typed=False)

    def evaluate_file(self, source: Source, target: Source | None = None, last: int | None = None) -> Score:
        if target is not None:
            raise ValueError("a series model is scored on one file, which holds its target column")
        return self.evaluate(source, last)

    def flow_case(self, source: str | Source) -> FlowCase:
        if isinstance(source, str):
            raise ValueError(f"a series model follows a table, and there is no file {source!r}")
        return self.flow_at_end(*self.read(source)[1:])

    def group_indices(self, timeline: Timeline) -> np.ndarray:
        """Each series' index into ``meta["groups"]``, negative if it is new to the model."""
        if not self.meta["group"]:
            return np.zeros(1, int)
        return level_codes(as_column("", timeline.names), self.meta["groups"])

    def fixed(self, name: str) -> np.ndarray:
        """An entry of the meta, as a float32 array."""
        if name not in self._arrays:
            self._arrays[name] = np.array(self.meta[name], np.float32)
        return self._arrays[name]

    @cached_property
    def _arrays(self) -> dict[str, np.ndarray]:
        return {}

    def last_rows(self, timeline: Timeline, actual: np.ndarray, last: int | None) -> np.ndarray:
        """Whether each step is among its series' ``last`` rows, not counting those after its last target."""
        rows = np.bincount(timeline.series[timeline.rows >= 0])
        if last is not None and not 1 <= last <= rows.max():
            raise ValueError(f"--last must be from 1 to the {rows.max():,} rows that a series here has")
        blank = (timeline.rows >= 0) & (
            np.arange(len(actual)) > last_known(timeline, actual)[timeline.series]
        )
        return timeline.last_rows((last or rows) + np.bincount(timeline.series, blank).astype(int))

    def note_overlap(self, table: Table, timeline: Timeline, actual: np.ndarray, chosen: np.ndarray) -> int:
        """Says how many of the scored steps training saw, and gives that number."""
        if self.meta["seen"] is None:
            return 0
        index, seen = self.group_indices(timeline), np.zeros(len(actual), bool)
        for series in np.flatnonzero(index >= 0):
            span, (first, last, opening) = timeline.spans[series], self.meta["seen"][index[series]]
            count = min(OPENING, int(last) + 1)
            if timeline.clock.roles or opening == _digest(actual[span][:count]):
                seen[span] = (first <= timeline.times[span]) & (timeline.times[span] <= last)
        scored = chosen & ~np.isnan(actual)
        if overlap := int(np.sum(seen & scored)):
            table.note(
                f"training saw {overlap:,} of the {counted(int(scored.sum()), 'scored row')}, so the score "
                "flatters the model; for a clean one, score only later rows, with --last"
            )
        return overlap


def timeline_inputs(table: Table, timeline: Timeline, features: Any, noting_unseen: bool) -> np.ndarray:
    values = timeline.spread(feature_matrix(table, features, noting_unseen))
    return np.concatenate([values, timeline.clock.calendar(timeline.times)], axis=1)


def latest_known(timeline: Timeline, values: np.ndarray) -> np.ndarray:
    """For ``values`` (steps, ...), the latest step of the same series where each was known, or -1."""
    shape = (-1,) + (1,) * (values.ndim - 1)
    latest = np.maximum.accumulate(np.where(np.isnan(values), -1, np.arange(len(values)).reshape(shape)))
    return np.where(latest >= timeline.starts[timeline.series].reshape(shape), latest, -1)


def filled(timeline: Timeline, values: np.ndarray, before: float = np.nan) -> np.ndarray:
    """A missing value becomes the latest known one, never a later one; with none yet, ``before``."""
    latest = latest_known(timeline, values)
    return np.where(latest >= 0, np.take_along_axis(values, latest, axis=0), before)


def last_known(timeline: Timeline, actual: np.ndarray) -> np.ndarray:
    """Each series' last step with a target, or -1."""
    return latest_known(timeline, actual)[timeline.starts[1:] - 1]


def periods_seen(timeline: Timeline, actual: np.ndarray, steps: np.ndarray) -> list[list[float]]:
    """For ``meta["seen"]``: each series' first and last time among the steps, and a digest of its opening."""
    ends = np.maximum(last_known(timeline, np.where(steps, actual, np.nan)), timeline.starts[:-1])
    return [
        [timeline.times[start], timeline.times[end], _digest(actual[start : min(start + OPENING, end + 1)])]
        for start, end in zip(timeline.starts, ends)
    ]


def _digest(values: np.ndarray) -> int:
    return zlib.crc32(np.nan_to_num(values, nan=np.inf).astype("<f4").tobytes())


def series_moments(
    timeline: Timeline, values: np.ndarray, steps: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each series' mean and standard deviation, (series, columns), over those steps. Never a scale of 0."""
    known = steps[:, None] & ~np.isnan(values)
    count = np.maximum(np.add.reduceat(known, timeline.starts[:-1], dtype=int), 1)
    mean = np.add.reduceat(np.where(known, values, 0), timeline.starts[:-1]) / count
    squares = np.where(known, values - mean[timeline.series], 0) ** 2
    spread = np.sqrt(np.add.reduceat(squares, timeline.starts[:-1]) / count)
    return mean, np.where(spread > 1e-12 * np.abs(mean), spread, np.where(mean == 0, 1, np.abs(mean)))


def mean_change(timeline: Timeline, values: np.ndarray, steps: np.ndarray, lag: int) -> np.ndarray:
    """Each series' mean absolute change over ``lag`` steps, among those steps; 0 where it has none."""
    later = np.flatnonzero(steps & (timeline.age >= lag))
    changes = np.abs(values[later] - values[later - lag])
    series, count = timeline.series[later[~np.isnan(changes)]], len(timeline.names)
    summed = np.bincount(series, changes[~np.isnan(changes)], count)
    return summed / np.maximum(np.bincount(series, minlength=count), 1)
