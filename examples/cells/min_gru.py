"""minGRU (Feng et al.), whose gates see only the input. It learns to hold the last marked value."""

import numpy as np

import loopgrad as lg

from .training import draw, fit


def weights(rng, H=64):
    return draw(rng, wz=(2, H), bz=H, wh=(2, H), bh=H, out=(H, 1))


def batch(rng, T=200, B=32):
    """Returns values with their marks, (T, B, 2), and at each step the last marked value, (T, B, 1)."""
    values, marked = rng.standard_normal((T, B)), rng.random((T, B)) < 0.1
    marked[0] = True
    last_marked = np.maximum.accumulate(np.arange(T)[:, None] * marked)
    held = np.take_along_axis(values, last_marked, axis=0)
    return np.stack([values, 2 * marked - 1], axis=-1).astype(np.float32), held[..., None].astype(np.float32)


def loss(p, xs, targets):
    def step(h, x):
        z = lg.sigmoid(x @ p["wz"] + p["bz"])
        h = (1 - z) * h + z * (x @ p["wh"] + p["bh"])
        return h, h @ p["out"]

    _, ys = lg.scan(step, np.zeros((xs.shape[1], len(p["bz"])), xs.dtype), xs)
    return np.mean((ys - targets) ** 2)


def main():
    rng = np.random.default_rng(0)
    p = fit(loss, weights(rng), lambda: batch(rng), steps=300, lr=0.05)
    error = loss(p, *batch(rng, T=2000))
    print(f"squared error on sequences ten times as long {error:.4f}; that of answering 0 is 1")
    return error


if __name__ == "__main__":
    main()
