"""Double seasonal Holt-Winters smoothing (Taylor, 2003) of hourly demand, with a daily and a weekly index.

Each hour reads and rewrites one entry of each index. The smoother is written for one series.
"""

import numpy as np

import loopgrad as lg

from .training import fit

SERIES, DAY, WEEK = 16, 24, 168


def weights(rng):
    """The logits of each series' four rates."""
    return {"rates": rng.normal([-2, -5, -2, -2], 0.1, (SERIES, 4)).astype(np.float32)}


def batch(rng, T=8 * WEEK):
    """Demand (T, SERIES), with a peak in each day, low weekends and a wandering level."""
    t = np.arange(T)[:, None]
    day = 1 + 0.3 * np.sin(2 * np.pi * (t / DAY + rng.random(SERIES)))
    week = np.where(t % WEEK < 5 * DAY, 1, 0.7)
    drift, noise = rng.standard_normal((2, T, SERIES))
    return ((day * week * np.exp(np.cumsum(0.003 * drift, axis=0) + 0.02 * noise)).astype(np.float32),)


def forecasts(rates, ys):
    """Each hour's forecast from the hour before, (T,)."""
    alpha, gamma, delta, omega = lg.sigmoid(rates)

    def step(state, inputs):
        (level, trend, daily, weekly), (t, y) = state, inputs
        d, w = daily[t % DAY], weekly[t % WEEK]
        new_level = alpha * y / (d * w) + (1 - alpha) * (level + trend)
        new_trend = gamma * (new_level - level) + (1 - gamma) * trend
        daily, weekly = daily.copy(), weekly.copy()
        daily[t % DAY] = delta * y / (new_level * w) + (1 - delta) * d
        weekly[t % WEEK] = omega * y / (new_level * d) + (1 - omega) * w
        return (new_level, new_trend, daily, weekly), (level + trend) * d * w

    init = ys[0], np.zeros((), ys.dtype), np.ones(DAY, ys.dtype), np.ones(WEEK, ys.dtype)
    return lg.scan(step, init, (np.arange(len(ys)), ys))[1]


def errors(p, ys):
    return lg.vmap(forecasts, (0, 1), 1)(p["rates"], ys) - ys


def loss(p, ys):
    return np.mean(errors(p, ys)[len(ys) // 2 :] ** 2)  # In the first half, the seasonal indices warm up.


def main():
    rng = np.random.default_rng(0)
    (ys,) = batch(rng, T=10 * WEEK)
    p = fit(loss, weights(rng), lambda: (ys[: -2 * WEEK],), steps=100, lr=0.1)
    error = np.sqrt(np.mean(errors(p, ys)[-2 * WEEK :] ** 2))
    naive = np.sqrt(np.mean(np.diff(ys, axis=0)[-2 * WEEK :] ** 2))
    print(f"error on two held-out weeks: {error:.3f}; of repeating the last hour: {naive:.3f}")
    return error, naive


if __name__ == "__main__":
    main()
