"""The forecaster's linear path: a ridge regression from a window to every lead, solved directly.

The net learns what this path leaves. A path's *form* says what it reads and how strongly it is shrunk, and
validation chooses the form. ``View.regressors`` lists what there is to read.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypedDict

import numpy as np

from loopgrad.tasks.series.forecast.forecaster import Forecaster
from loopgrad.tasks.series.forecast.past import Past
from loopgrad.tasks.series.forecast.seasons import LONGEST_SEASON
from loopgrad.tasks.series.forecast.windows import CONTEXT, DRIFT, INTERCEPT, LEVEL, TO_MEAN
from loopgrad.tasks.series.steps import leads_of, whole_origins

RIDGES = (1e-7, 1e-4, 1e-3, 1e-2, 1e-1, 1.0)
"""The penalties that are tried, each as a share of a regressor's mean square."""
MOST_REGRESSORS = 600
MOST_ORIGINS = 30_000
"""A fit of a few hundred weights gains nothing from more."""
WILD_ROW = 4
"""A row of the regression counts for no more than this many usual ones."""
LONG_SERIES = 500
"""Among many series, the level is read only if they usually have this many steps."""
EARLIER_ROWS = 200
"""With ``--from``, the earlier model's path counts as much as this many new rows."""


class Rows(NamedTuple):
    """The rows of a regression, one for each origin."""

    x: np.ndarray
    """(origins, n), ending in the target's changes, the latest last."""
    y: np.ndarray
    """(origins, horizon): each lead's value, less the last one."""
    age: np.ndarray
    """(origins,): how many of those changes the series is old enough to have."""


class Form(TypedDict):
    """What the linear path reads, as the meta stores it."""

    extras: list[int]  # the columns of ``View.regressors`` that are read beside the changes
    lags: int  # how many of the target's latest changes are read
    ridge: float


class _Moments(NamedTuple):
    """The means over some rows of x xᵀ, x yᵀ and yᵀy, from which any ridge fit and its error follow."""

    xx: np.ndarray
    xy: np.ndarray
    yy: float


def rows_of(model: Forecaster, past: Past, part: np.ndarray, lags: int) -> Rows:
    """The regression on the origins whose leads all lie in the mask ``part``.

    Each row is in its own window's size, so that calm spells count as much as wild ones.
    """
    origins = whole_origins(past.timeline, past.adjusted, part, past.horizon)
    origins = np.sort(np.random.default_rng(0).permutation(origins)[:MOST_ORIGINS])
    xs, ys = [], []
    for some in model.chunks(origins):
        view, steps = model.view(past, some), leads_of(past.timeline, some, past.horizon)[0]
        xs.append(view.regressors(lags) / view.size)
        ys.append((past.target[steps] - view.last) / view.size)
    x, y = np.concatenate(xs), np.concatenate(ys)
    moves = np.abs(np.c_[x[:, -lags:], y]).max(axis=1, keepdims=True)
    calming = np.maximum(1, moves / (WILD_ROW * np.quantile(moves, 0.75) + 1))
    return Rows(x / calming, y / calming, past.timeline.age[origins])


def choose_form(model: Forecaster, past: Past, training: np.ndarray, seasons: Sequence[int]) -> Form:
    """The form that does best on the steps outside the mask ``training``, when it is fitted inside."""
    lengths = np.bincount(past.timeline.series, training)
    longest = min(model.shape.length - 1, LONGEST_SEASON, lengths.max() // 2)
    orders = {1, 2, 4, 8, 16, 32}
    for season in seasons:
        orders |= {season, season + 1, 2 * season + 1, 7 * season + 1}
    orders = {order for order in orders if order <= longest}
    fitted, held_out = (rows_of(model, past, part, max(orders)) for part in (training, ~training))
    return _best_form(fitted, held_out, orders, _sets_of_extras(model, lengths))


def _sets_of_extras(model: Forecaster, lengths: np.ndarray) -> list[list[int]]:
    """The sets of extras to try: every way to read the level, with every choice of context.

    *Extras* are the regressors beside the target's own changes, as column indices. The *context* is the
    calendar and the other columns. ``lengths`` has each series' number of training steps.
    """
    others = len(model.meta["pooled"]) - 1
    waves_end = CONTEXT + model.meta["waves"]
    levels_end = waves_end + others
    changes_end = levels_end + others * model.shape.other_lags
    contexts = [
        [],
        [*range(CONTEXT, waves_end)],
        [*range(CONTEXT, levels_end), *range(changes_end - others, changes_end)],  # with the latest change
        [*range(CONTEXT, changes_end)],
    ]
    levels = [[], [DRIFT], [TO_MEAN], [DRIFT, TO_MEAN]]
    # The mean of a short series holds much of each window's future, which only the real future lacks.
    if model.meta["shown"][0] and (len(lengths) == 1 or np.median(lengths) >= LONG_SERIES):
        levels.append([INTERCEPT, LEVEL])
    sets = {(*level, *context) for level in levels for context in contexts}
    return [list(extras) for extras in sorted(sets)]


def _best_form(training: Rows, validation: Rows, orders: Iterable[int], sets: Sequence[list[int]]) -> Form:
    """Tries every number of lags, set of extras and ridge.

    A short validation part would pick a lucky one, so the training error, by generalised cross-validation,
    has a say too: half of it at first, and less as the validation part grows.
    """
    say = 0.5 * 2000 / (2000 + len(validation.x))
    sets = [extras for extras in sets if len(extras) <= min(MOST_REGRESSORS, len(training.x))]
    every_extra = sorted(set().union(*sets))
    best, least = Form(extras=[], lags=1, ridge=RIDGES[-1]), np.inf
    for lags in sorted(orders):
        rows = _old_enough(training, lags)
        fitted, held_out = (_moments(part, _columns(every_extra, lags)) for part in (rows, validation))
        for extras, ridge in itertools.product(sets, RIDGES):
            weights, freedom = _solve(fitted, _columns(np.searchsorted(every_extra, extras), lags), ridge)
            if freedom > 0.6 * len(rows.x):
                continue
            crossed = _error(fitted, weights) / (1 - freedom / len(rows.x)) ** 2
            error = crossed**say * _error(held_out, weights) ** (1 - say)
            if error < least:
                best, least = Form(extras=extras, lags=lags, ridge=ridge), error
    return best


def fit(rows: Rows, form: Form) -> np.ndarray:
    """The weights (n, horizon), which are 0 for what the form does not read."""
    used = _columns(form["extras"], form["lags"])
    weights = np.zeros((rows.x.shape[1], rows.y.shape[1]))
    moments = _moments(_old_enough(rows, form["lags"]), used)
    weights[used] = _solve(moments, np.arange(len(used)), form["ridge"])[0]
    return weights


def update(earlier: np.ndarray, rows: Rows, form: Form) -> np.ndarray:
    """Moves ``earlier`` weights towards new rows, by a ridge regression on what they leave of those."""
    ridge = form["ridge"] + EARLIER_ROWS / len(_old_enough(rows, form["lags"]).x)
    residuals = rows._replace(y=rows.y - rows.x @ earlier)
    return earlier + fit(residuals, Form(extras=form["extras"], lags=form["lags"], ridge=ridge))


def known_effects(past: Past, chosen: np.ndarray) -> np.ndarray:
    """What a unit of each known column adds to the target, from their changes at the ``chosen`` steps.

    ``past`` must have been made with effects of 0. Both units are standard scores.
    """
    later = np.flatnonzero(chosen & (past.timeline.age > 0))
    target, known = (values[later] - values[later - 1] for values in (past.adjusted, past.in_advance))
    usable, columns = ~np.isnan(target), np.arange(known.shape[1])
    if not usable.any():
        return np.zeros(len(columns))
    moments = _moments(Rows(known[usable], target[usable, None], later[usable]), columns)
    return _solve(moments, columns, len(columns) / usable.sum())[0][:, 0]


def _columns(extras: Sequence[int] | np.ndarray, lags: int) -> np.ndarray:
    """The indices of the regressors that a form reads: its ``extras``, then the latest ``lags`` changes.

    The changes are the last columns, so their indices are negative.
    """
    return np.r_[extras, -lags:0].astype(int)


def _old_enough(rows: Rows, lags: int) -> Rows:
    """The rows that have ``lags`` real changes, or as many as any row has.

    Near a series' start the earlier changes are only padding, which would bias the fit.
    """
    kept = rows.age >= min(lags, rows.age.max())
    return Rows(*(part[kept] for part in rows))


def _moments(rows: Rows, used: np.ndarray) -> _Moments:
    """The second moments of the ``used`` regressors and the leads, from which many ridge fits are cheap."""
    x, y = rows.x[:, used].astype(float), rows.y.astype(float)
    return _Moments(x.T @ x / len(x), x.T @ y / len(x), float(np.sum(y**2)) / len(x))


def _solve(moments: _Moments, used: np.ndarray, ridge: float) -> tuple[np.ndarray, float]:
    """The ridge weights, which are 0 outside ``used``, and their effective degrees of freedom."""
    gram = moments.xx[np.ix_(used, used)]
    inverse = np.linalg.inv(gram + np.diag(ridge * np.diag(gram) + 1e-9))
    weights = np.zeros_like(moments.xy)
    weights[used] = inverse @ moments.xy[used]
    return weights, float(np.sum(inverse * gram))


def _error(moments: _Moments, weights: np.ndarray) -> float:
    """The mean squared error of those weights, summed over the leads, and kept above rounding."""
    xx, xy, yy = moments
    return max(float(yy + np.sum(weights * (xx @ weights - 2 * xy))), 1e-10 * yy)
