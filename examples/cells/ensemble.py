"""An ensemble by ``vmap``: 32 small forecasters, each with its own weights, trained in one compiled loop.

The model is written for one member and one series. Where a member fills the cores alone, give each a process
instead, as ``examples/ensemble.py`` does.
"""

import numpy as np

import loopgrad as lg

from .training import draw, fit

MEMBERS, H = 32, 16


def weights(rng):
    members = [draw(rng, w_in=(1, H), w=(H, H), b=H, out=(H, 1)) for _ in range(MEMBERS)]
    return {name: np.stack([member[name] for member in members]) for name in members[0]}


def batch(rng, T=400):
    """A noisy sum of two waves, (T + 1, 1)."""
    t = np.arange(T + 1)[:, None] + rng.uniform(0, 1000)
    return ((np.sin(t / 3) + 0.5 * np.sin(t / 1.3) + 0.2 * rng.standard_normal(t.shape)).astype(np.float32),)


def forecast(member, ys):
    def step(h, y):
        h = np.tanh(y @ member["w_in"] + h @ member["w"] + member["b"])
        return h, h @ member["out"]

    return lg.scan(step, np.zeros(H, ys.dtype), ys)[1]


def errors(p, ys):
    """Each member's error one step ahead, (MEMBERS, T, 1)."""
    return lg.vmap(forecast, (0, None))(p, ys[:-1]) - ys[1:]


def loss(p, ys):
    return np.mean(errors(p, ys) ** 2)


def main():
    rng = np.random.default_rng(0)
    data = batch(rng)
    new = errors(fit(loss, weights(rng), lambda: data, steps=200, lr=0.01), *batch(rng))
    alone, together = np.mean(new**2, axis=(1, 2)), np.mean(new.mean(axis=0) ** 2)
    print(f"new squared error: {alone.min():.3f} to {alone.max():.3f} alone, {together:.3f} together")
    return alone, together


if __name__ == "__main__":
    main()
