"""An LSTM with one dropout mask for the whole sequence (Gal and Ghahramani). It denoises sine waves."""

import numpy as np

import loopgrad as lg

from .training import draw, fit

H = 64


def weights(rng):
    return draw(rng, wx=(1, 4 * H), wh=(H, 4 * H), b=4 * H, out=(H, 1))


def batch(rng, T=100, B=32, dropout=0.2):
    """Returns noisy and clean waves, each (T, B, 1), and each sequence's dropout mask, (B, H)."""
    clean = np.sin(np.arange(T)[:, None, None] * rng.uniform(0.1, 0.4, (B, 1)) + rng.uniform(0, 7, (B, 1)))
    noisy = clean + 0.5 * rng.standard_normal(clean.shape)
    keep = (rng.random((B, H)) >= dropout) / (1 - dropout)
    return noisy.astype(np.float32), clean.astype(np.float32), keep.astype(np.float32)


def loss(p, xs, targets, keep):
    def step(state, x):
        h, c = state
        # The step closes over `keep`, (B, H): each row loses the same units at every step.
        i, f, g, o = np.split(x @ p["wx"] + p["b"] + (h * keep) @ p["wh"], 4, axis=-1)
        c = lg.sigmoid(f + 1) * c + lg.sigmoid(i) * np.tanh(g)
        h = lg.sigmoid(o) * np.tanh(c)
        return (h, c), h @ p["out"]

    _, ys = lg.scan(step, (np.zeros_like(keep), np.zeros_like(keep)), xs)
    return np.mean((ys - targets) ** 2)


def main():
    rng = np.random.default_rng(0)
    p = fit(loss, weights(rng), lambda: batch(rng), steps=200, lr=0.02)
    error = loss(p, *batch(rng, B=256, dropout=0))
    print(f"squared error on new waves {error:.3f}; that of the noisy input is 0.25")
    return error


if __name__ == "__main__":
    main()
