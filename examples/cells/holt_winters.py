"""Additive Holt-Winters smoothing of many monthly series with gaps, each with its own three rates."""

import numpy as np

import loopgrad as lg

from .training import fit

SERIES, MONTHS = 100, 12


def weights(rng):
    """The logits of the rates, and each series' initial level, trend and season."""
    p = {name: rng.normal(-2, 0.1, SERIES) for name in ("alpha", "beta", "gamma")}
    p |= {"level": np.zeros(SERIES), "trend": np.zeros(SERIES), "season": np.zeros((SERIES, MONTHS))}
    return {name: w.astype(np.float32) for name, w in p.items()}


def batch(rng, T=240):
    """Series whose levels wander, from hardly at all in the first to widely in the last."""
    level = np.cumsum(0.05 + np.linspace(0, 1, SERIES) * rng.standard_normal((T, SERIES)), axis=0)
    season = 2 * rng.standard_normal((MONTHS, SERIES))[np.arange(T) % MONTHS]
    ys = level + season + 0.5 * rng.standard_normal((T, SERIES))
    return (np.where(rng.random(ys.shape) < 0.05, np.nan, ys).astype(np.float32),)


def errors(p, ys):
    """The errors of the forecasts one month ahead, (T, SERIES); 0 where the value is missing."""
    alpha, beta, gamma = (lg.sigmoid(p[name]) for name in ("alpha", "beta", "gamma"))

    def step(state, y):
        level, trend, season = state  # season[:, 0] is this month's
        error = np.where(np.isnan(y), 0, y - (level + trend + season[:, 0]))
        next_year = season[:, 0] + gamma * (1 - alpha) * error
        season = np.concatenate([season[:, 1:], next_year[:, None]], axis=1)
        return (level + trend + alpha * error, trend + alpha * beta * error, season), error

    return lg.scan(step, (p["level"], p["trend"], p["season"]), ys)[1]


def loss(p, ys):
    return np.sum(errors(p, ys) ** 2) / np.sum(~np.isnan(ys))


def main():
    rng = np.random.default_rng(0)
    (ys,) = batch(rng)
    first = weights(rng)
    p = fit(loss, first, lambda: (ys[:-48],), steps=200, lr=0.1)
    held_out = np.sum(~np.isnan(ys[-48:]))
    before, after = (np.sqrt(np.sum(errors(q, ys)[-48:] ** 2) / held_out) for q in (first, p))
    alpha = lg.sigmoid(p["alpha"])
    print(f"error on the last four years, which were held out: {before:.2f} at first, {after:.2f} fitted")
    print(f"alpha: {alpha[:10].mean():.2f} for steady series, {alpha[-10:].mean():.2f} for restless ones")
    return before, after, alpha


if __name__ == "__main__":
    main()
