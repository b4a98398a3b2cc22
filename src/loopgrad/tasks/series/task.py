"""Trains the forecaster. Until the last fit, nothing that is fitted sees the validation part."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from loopgrad import pytree
from loopgrad.readers.features import Feature, choose_features, input_names, number_inputs
from loopgrad.readers.table import counted, listed
from loopgrad.readers.times.series import SeriesData
from loopgrad.readers.times.time_columns import as_dates
from loopgrad.readers.times.timeline import Timeline
from loopgrad.tasks.model import FlowCase, Model, Weights
from loopgrad.tasks.score import Score
from loopgrad.tasks.series import linear
from loopgrad.tasks.series.data import (
    LARGEST_BATCH,
    LAST_FIT_SHARE,
    describe_split,
    dropout_mask,
    group_input,
    shared_scales,
    training_steps,
    trending,
)
from loopgrad.tasks.series.forecaster import HEAD, Forecaster, Past, series_scales
from loopgrad.tasks.series.model import last_known, periods_seen, timeline_inputs
from loopgrad.tasks.series.report import Forecast, Forecasts
from loopgrad.tasks.series.scores import Scorer, leads_of, origins_of, pinball
from loopgrad.tasks.series.seasons import LONGEST_SEASON, find_seasons
from loopgrad.tasks.series.windows import RECENT, Shape
from loopgrad.tasks.settings import Settings
from loopgrad.tasks.task import Batch, Task, fingerprint

if TYPE_CHECKING:
    from loopgrad.parallel import World

QUANTILES = (0.1, 0.5, 0.9)
MOST_QUANTILES = 99
LINEAR_ORIGINS = 30_000  # a fit of a few hundred weights gains nothing from more
VALIDATION_ORIGINS = 4000
MEAN_WEIGHT = 0.25  # of the mean's squared error in the loss, beside the quantiles' pinball loss
WILD = 50  # usual errors, beyond which the mean's loss grows no faster than the error
WILD_ROW = 4  # in the linear fit, a row counts no more than this many times most others
FORGIVEN = 0.97  # of how far a quantile lies below 0, where the actual value is above it
LONG_SERIES = 500
EPOCH_BATCHES = 150  # at most
RECENCY = 2.0  # the logarithm of how much likelier the last window of a series, among many, is than its first
PICTURED = 6


class ForecastTask(Task):
    model: Forecaster
    has_last_fit = True
    starts_fitted = True  # the head starts at 0, so epoch 0 is the linear path alone

    def __init__(
        self,
        data: SeriesData,
        horizon: int,
        season: int | None,
        known: Iterable[str | int],
        quantiles: Sequence[float] | None,
        choices: dict[str, Any],
    ) -> None:
        table, column, self.timeline, self.horizon = data.table, data.target, data.timeline, horizon
        if column.holds != "numbers":
            raise ValueError(
                f"{table.origin}: column {column.name!r} has no numbers to forecast; use --target, "
                "or --horizon 0 for a class at each step"
            )
        timeline = self.timeline
        self.actual = actual = timeline.spread(table.numbers(column)[:, None])[:, 0]
        self.training = training = training_steps(timeline, actual, horizon)
        if len(self._whole_origins(training)) < 8 or not len(self._whole_origins(~training)):
            values = counted(np.sum(~np.isnan(actual)), "value")
            raise ValueError(
                f"{table.origin} is too short: {values} of {column.name!r} "
                f"cannot both train and validate a forecast {counted(horizon, 'step')} ahead"
            )
        meta, readings = self._read(data, known)
        written = _checked_quantiles(QUANTILES if quantiles is None else quantiles)
        self.seasons = find_seasons(timeline, actual, training) if season is None else [season] * (season > 1)
        if season is not None and 1 < season >= (
            longest := int(np.bincount(timeline.series, training).max())
        ):
            raise ValueError(
                f"--season {season} is too long: no series has more than {longest} steps to train on"
            )
        meta |= {"written": written, "quantiles": sorted({0.5, *written})}
        meta["season"] = self.seasons[0] if self.seasons else None
        self.fingerprint = fingerprint(self.inputs, timeline.times, meta)

        window, shape = self._shape(choices.get("window"), season, len(meta["pooled"]) - 1)
        origins = len(origins_of(timeline, actual, training & ~np.isnan(actual), horizon))
        width = shape.width(len(meta["pooled"]) - 1)
        settings, self.steps_per_epoch = _recipe(origins, horizon, window, width, choices)
        if min(settings.batch, origins) * width > LARGEST_BATCH:
            raise ValueError(
                f"a batch of {min(settings.batch, origins):,} windows of {shape.length:,} steps would take "
                f"gigabytes: it may hold {LARGEST_BATCH:,} values at most; lower --batch or --window"
            )
        self._fit(settings, meta | {"shape": dataclasses.asdict(shape)}, training)
        self.scorer = Scorer(timeline, actual, ~training, horizon, meta["season"], VALIDATION_ORIGINS)
        self.notes = [*table.notes, *readings, describe_split(timeline, actual, training), self._describe()]

    def _read(self, data: SeriesData, known: Iterable[str | int]) -> tuple[dict[str, Any], list[str]]:
        """Sets the inputs; gives the meta that describes them, and notes on the columns."""
        table, column, timeline = data.table, data.target, self.timeline
        rows = timeline.rows[self.training & (timeline.rows >= 0)]
        features, _, readings = choose_features(table, data.others, rows)
        in_advance = list(dict.fromkeys(table.column(name).name for name in known))
        for name in in_advance:
            if name not in [feature["name"] for feature in features]:
                why = next(
                    (line for line in readings if name in line), "it is the target, a time, a key or ignored"
                )
                raise ValueError(
                    f"{table.origin}: --known names {name!r}, which the model does not read ({why})"
                )
        is_known = [f["name"] in in_advance for f in features for _ in input_names([f])]
        names = np.array(input_names(features), object)[is_known]

        own = Feature(name=column.name, kind="number", spelling=table.decimal_to_keep(column), levels=[])
        features, waves = [own, *features], timeline.clock.calendar_names()
        self.inputs = timeline_inputs(table, timeline, features, noting_unseen=False)
        measured = self.inputs[:, : self.inputs.shape[1] - len(waves)]
        pooled = shared_scales(timeline, measured, self.training, number_inputs(features))
        ahead = [f"{name} +{lead}" for lead in range(1, self.horizon + 1) for name in names]
        meta = data.meta | {
            "variant": Forecaster.variant,
            "features": features,
            "inputs": input_names(features) + waves + ahead + group_input(data.meta),
            "waves": len(waves),
            "known": np.flatnonzero(is_known).tolist(),
            "known_columns": in_advance,
            "pooled": [None, *pooled[1:]],
            # The future would hold levels that training never saw, so only such a column's changes are read.
            "shown": (~trending(timeline, measured, self.training)).astype(int).tolist(),
            "groups": timeline.names,
            "horizon": self.horizon,
        }
        missing = int(np.isnan(self.actual[timeline.rows >= 0]).sum())
        notes = [f"{column.name}: the target" + (f", {missing:,} missing" if missing else "")]
        notes += [*data.notes, *readings]
        return meta, notes + ([f"{listed(in_advance, 100)}: known in advance"] if in_advance else [])

    def _shape(self, window: int | None, season: int | None, others: int) -> tuple[int, Shape]:
        """Eight seasons or seven horizons, unless the series are shorter; never less than two patches."""
        lengths = np.bincount(self.timeline.series, self.training)
        season = min((s for s in self.seasons if s <= LONGEST_SEASON or season), default=None)
        wanted = max(min(8 * season, 2 * season + 2400) if season else 32, 7 * self.horizon + (season or 0))
        length = min(window, lengths.max()) if window else min(wanted, np.quantile(lengths, 0.75))
        length = max(int(length), RECENT + 1)
        patch = season or max(1, length // 16)
        lag = patch if 2 * self.horizon >= patch else 1
        other_lags = int(np.clip(min(max(RECENT, self.horizon), 128 // max(others, 1)), 1, length - 1))
        return length, Shape(patch, max(2, math.ceil(length / patch)), self.horizon, lag, other_lags)

    def _whole_origins(self, part: np.ndarray) -> np.ndarray:
        """The origins whose whole horizon lies in that part of their own series, before its last target."""
        origins = origins_of(self.timeline, self.actual, part & ~np.isnan(self.actual), 1)
        ends = last_known(self.timeline, self.actual)[self.timeline.series[origins]]
        origins = origins[origins + self.horizon <= ends]
        return origins[part[origins + self.horizon]]

    def _fit(self, settings: Settings, meta: dict[str, Any], steps: np.ndarray) -> None:
        """Sets the model, with its scales and linear path fitted to those steps, and what batches draw on."""
        timeline, meta = self.timeline, dict(meta)
        meta |= {name: x.tolist() for name, x in series_scales(timeline, self.inputs, steps, meta).items()}
        meta |= {"seen": periods_seen(timeline, self.actual, steps), "effects": [0.0] * len(meta["known"])}
        past = Past(Forecaster(settings, meta), timeline, self.inputs, steps)
        if meta["known"]:
            later = np.flatnonzero(steps & (timeline.age > 0))
            changes = (values[later] - values[later - 1] for values in (past.plain, past.known))
            meta["effects"] = linear.known_effects(*changes).tolist()
            past = Past(Forecaster(settings, meta), timeline, self.inputs, steps)

        if "form" not in meta:
            meta["form"] = self._choose_form(past)
            meta["shown"] = [int(3 in meta["form"]["extras"]), *meta["shown"][1:]]
        rows = _rows(past, self._whole_origins(steps), meta["form"]["lags"])
        weights = linear.fit(rows, meta["form"])
        errors = rows.y - rows.x @ weights
        error = np.maximum(np.abs(errors).mean(axis=0), 1e-4)
        levels = np.quantile(errors, meta["quantiles"], axis=0).T
        meta |= {
            "linear": weights.tolist(),
            "error": error.tolist(),
            "median": levels[:, meta["quantiles"].index(0.5)].tolist(),
            "gaps": np.maximum(np.diff(levels), np.diff(meta["quantiles"]) * error[:, None]).tolist(),
        }
        self.model = past.model = Forecaster(settings, meta)
        self.past, self.targets = past, np.where(steps, past.plain, np.nan)

        # As in MASE, a series' errors count by its seasonal changes, and short series as much as long.
        seasonal, single = (_changes_so_far(timeline, self.targets, lag) for lag in (meta["season"] or 1, 1))
        self.units = np.where(seasonal > 0, seasonal, single)
        self.origins = origins_of(timeline, self.actual, ~np.isnan(self.targets), self.horizon)
        series = timeline.series[self.origins]
        counts = np.bincount(series)[series]
        place = (np.arange(len(series)) - np.searchsorted(series, series)) / counts
        chances = np.exp(RECENCY * place * (len(timeline.names) > 1)) / np.maximum(
            counts, np.median(counts) / 4
        )
        self.chances = np.cumsum(chances) / chances.sum()

    def _choose_form(self, past: Past) -> linear.Form:
        shape, meta = past.model.shape, past.model.meta
        lengths = np.bincount(self.timeline.series, self.training)
        longest = min(shape.length - 1, LONGEST_SEASON, lengths.max() // 2)
        orders = {
            1,
            2,
            4,
            8,
            16,
            32,
            *(lag for s in self.seasons for lag in (s, s + 1, 2 * s + 1, 7 * s + 1)),
        }
        orders = {order for order in orders if order <= longest}
        parts = [
            _rows(past, self._whole_origins(part), max(orders)) for part in (self.training, ~self.training)
        ]
        # The places of ``View.regressors``.
        others, calendar = len(meta["pooled"]) - 1, 4 + meta["waves"]
        ends = calendar + others * (1 + shape.other_lags)
        now = [*range(calendar + others), *range(ends - others, ends)]
        contexts = [[], list(range(4, calendar)), now[4:], list(range(4, ends))]
        # The mean of a short series holds much of each window's future, which only the real future lacks.
        has_level = meta["shown"][0] and (len(lengths) == 1 or np.median(lengths) >= LONG_SERIES)
        levels = [[], [0], [1], [0, 1], *([[2, 3]] if has_level else [])]
        sets = sorted({(*level, *context) for level in levels for context in contexts})
        return linear.choose_form(parts[0], parts[1], orders, [list(extras) for extras in sets])

    def _describe(self) -> str:
        shape, season = self.model.shape, self.model.meta["season"]
        return (
            f"{f'the season is {season} steps' if season else 'no season was found or named (--season)'}; "
            f"the net reads the last {shape.length:,} steps, {shape.patch} at a time"
        )

    def first_weights(self, rng: np.random.Generator) -> Weights:
        weights = self.model.fresh_weights(rng)
        outputs = {name: weights[name] for name in ("head", "gates", "lead_head") if name in weights}
        return weights | pytree.map_leaves(np.zeros_like, outputs)

    def batches(self, rng: np.random.Generator) -> Iterator[Batch]:
        """Random windows, later ones more often, each with its targets as the net is to give them."""
        settings, rate = self.model.settings, self.model.settings.dropout
        for _ in range(self.steps_per_epoch):
            origins = self.origins
            if settings.batch < len(origins):
                origins = origins[np.searchsorted(self.chances[:-1], rng.random(settings.batch))]
            view = self.past.view(origins)
            base, rows = self.model.net_inputs(view)
            steps, exist = leads_of(self.timeline, origins, self.horizon)
            counting = exist & ~np.isnan(self.targets[steps])
            units = self.units[origins, None]
            weight = np.minimum(view.size / np.where(units > 0, units, np.inf), 4) + 0.05
            rows["target"] = np.where(counting, (self.targets[steps] - base) / view.size, 0).astype(
                np.float32
            )
            rows["weight"] = (counting * weight / self.model.fixed("error").mean()).astype(np.float32)
            # The target, less the actual value in sizes, is where 0 lies.
            above = self.actual[steps] / (self.past.scale[self.timeline.series[origins], None] * view.size)
            rows["floor"] = (rows["target"] - np.where(counting, above, 0)).astype(np.float32)
            has_floor = self.past.floor[origins, None] == 0
            rows["forgiven"] = (has_floor * np.where(above > 0, FORGIVEN, 1)).astype(np.float32)
            rows["keep read"] = dropout_mask(
                rng, rate, len(origins), settings.hidden + rows["latest"].shape[1]
            )
            rows["keep hidden"] = dropout_mask(rng, rate, len(origins), HEAD * settings.hidden)
            yield Batch({"patches": rows.pop("patches")}, rows, counting.sum(axis=1))

    def loss(self, weights: Weights, batch: Batch, state: Any) -> tuple[Any, Any]:
        outputs = self.model.net(weights, batch, (batch["keep read"], batch["keep hidden"]))
        errors = batch["target"][..., None] - outputs
        usual, off = self.model.fixed("error"), abs(errors[..., 0])
        held = np.minimum(off, WILD * usual)
        squared = held * (off - held / 2) * (MEAN_WEIGHT / usual)
        # A quantile below 0 will be given as 0, and is judged nearly so; that lets it be exactly 0.
        below = np.minimum(outputs[..., 1:] - batch["floor"][..., None], 0) * batch["forgiven"][..., None]
        quantiles = np.mean(pinball(errors[..., 1:] + below, self.model.fixed("quantiles")), axis=2)
        return np.sum(batch["weight"] * (2 * quantiles + squared)), None

    def validate(self, weights: Weights, world: "World") -> Score:
        return self.scorer.score(lambda origins: self.past.forecasts(weights, origins), self.model.quantiles)

    def use_all_rows(self, best: Score) -> None:
        self._fit(self.model.settings, self.model.meta, np.ones_like(self.training))

    def last_fit_epochs(self, best_epoch: int, scores: Mapping[int, Score]) -> float:
        return LAST_FIT_SHARE * best_epoch

    def pictures(self, model: Model, validated: Weights) -> list[Forecasts]:
        """The validation part as the ``validated`` weights forecast it, and the final model's forecast."""
        assert isinstance(model, Forecaster)
        timeline, horizon, ends = self.timeline, self.horizon, last_known(self.timeline, self.actual)
        axis = as_dates if timeline.clock.spelling else np.asarray
        final = model.forecasting(timeline, self.inputs, np.ones_like(self.training))
        pictures = []
        for series in np.unique(timeline.series[self.scorer.origins])[:PICTURED]:
            steps = np.arange(timeline.starts[series], ends[series] + 1)
            shown, checked = min(len(steps) - 1, max(500, 3 * horizon) + horizon), {}
            forecasts = self.past.forecasts(validated, steps[-shown - 1 :])
            for lead in sorted({1, horizon}):
                made = np.r_[np.full(len(steps) + lead, np.nan), forecasts[:, lead - 1, 0]][:-lead][
                    -len(steps) :
                ]
                checked[lead] = np.where(self.training[steps], np.nan, made)
            ahead = final(steps[-1:])[0]
            pictures.append(
                Forecast(
                    name=timeline.names[series],
                    among=len(timeline.names),
                    time_label=", ".join(timeline.clock.roles.values()) or "row",
                    target=model.meta["layout"]["target"],
                    times=axis(timeline.times[steps]),
                    actual=self.actual[steps],
                    validation_start=int(self.training[steps].sum()),
                    checked=checked,
                    ahead=axis(timeline.after(np.full(horizon, steps[-1]), np.arange(1, horizon + 1))),
                    mean=ahead[:, 0],
                    low=ahead[:, 1],
                    high=ahead[:, -1],
                    band=(model.quantiles[0], model.quantiles[-1]),
                )
            )
        return [Forecasts(pictures)]

    def flow_example(self, model: Model) -> FlowCase:
        assert isinstance(model, Forecaster)
        return model.flow_at_end(self.timeline, self.inputs)


def _rows(past: Past, origins: np.ndarray, lags: int) -> linear.Rows:
    """The linear path's regression, in each window's own size, so that calm spells count as much as wild."""
    origins = np.sort(np.random.default_rng(0).permutation(origins)[:LINEAR_ORIGINS])
    xs, ys = [], []
    for some in past.chunks(origins):
        view, steps = past.view(some), leads_of(past.timeline, some, past.model.shape.horizon)[0]
        xs.append(view.regressors(lags) / view.size)
        ys.append((past.steps[0][steps] - view.last) / view.size)
    x, y = np.concatenate(xs), np.concatenate(ys)
    moves = np.abs(np.c_[x[:, -lags:], y]).max(axis=1, keepdims=True)
    calming = np.maximum(1, moves / (WILD_ROW * np.quantile(moves, 0.75) + 1))
    return linear.Rows(x / calming, y / calming, past.timeline.age[origins])


def _changes_so_far(timeline: Timeline, values: np.ndarray, lag: int) -> np.ndarray:
    """At each step, its series' mean absolute change over ``lag`` steps up to there; 0 with none yet."""
    changes = np.where(timeline.age >= lag, np.abs(values - np.roll(values, lag)), np.nan)
    summed, count = (np.cumsum(x) for x in (np.nan_to_num(changes), ~np.isnan(changes)))
    first = timeline.starts[timeline.series]
    return (summed - summed[first]) / np.maximum(count - count[first], 1)


def _checked_quantiles(quantiles: Sequence[float]) -> list[float]:
    levels = sorted({float(f"{level:g}") for level in quantiles})
    if not 0 < len(levels) <= MOST_QUANTILES or not all(0 < level < 1 for level in levels):
        raise ValueError(
            f"--quantiles takes 1 to {MOST_QUANTILES} numbers between 0 and 1, such as 0.05,0.5,0.95, "
            f"not {listed([f'{level:g}' for level in levels]) or 'none'}"
        )
    return levels


def _recipe(
    origins: int, horizon: int, window: int, width: int, choices: dict[str, Any]
) -> tuple[Settings, int]:
    """The settings, and the batches in an epoch. A small file gets a small net, held back more."""
    batch = int(np.clip(2 ** round(math.log2(min(origins / 128, 2**20 / width))), 32, 256))
    # From 0 for 50,000 target values or fewer, to 1 for a million: more of them teach a larger net, faster.
    plenty = float(np.clip(math.log(origins * horizon / 50_000, 20), 0, 1))
    recipe: dict[str, Any] = {
        "hidden": 16 + 16 * round(2 * plenty),
        "batch": batch,
        "window": window,
        "weight_decay": 0.05,
    }
    recipe |= {"lr": round(0.001 + 0.002 * plenty, 4), "dropout": round(0.3 - 0.2 * plenty, 2)}
    recipe |= {"epochs": 14, "patience": 7, "average": 0.99}
    settings = Settings(**recipe | choices)
    return settings, int(np.clip(origins // settings.batch, 4, EPOCH_BATCHES))
