"""A Mamba block (Gu and Dao, 2023), which learns to recall the symbol that followed the last cue.

h[t] = exp(Δ[t] A) h[t-1] + Δ[t] B[t] u[t],    y[t] = C[t] h[t],    with Δ, B and C made from u[t]
"""

import numpy as np

import loopgrad as lg

from .training import draw, fit

SYMBOLS, D, E, N, RANK, TAPS = 8, 32, 64, 16, 2, 4  # the model's width, the block's, and each channel's state


def weights(rng):
    p = draw(rng, w_in=(D, 2 * E), taps=(TAPS, E), bias=E, select=(E, RANK + 2 * N), w_delta=(RANK, E))
    p |= draw(rng, w_out=(E, D), embedding=(SYMBOLS, D), read_out=(D, SYMBOLS))
    delta = np.exp(rng.uniform(np.log(0.001), np.log(0.1), E))
    p |= {"b_delta": np.log(np.expm1(delta)), "log_A": np.log(np.tile(np.arange(1, N + 1), (E, 1)))}
    return {name: w.astype(np.float32) for name, w in (p | {"skip": np.ones(E)}).items()}


def batch(rng, T=128, B=8):
    """Symbols (T, B), of which 0 is the cue, and at each step the one that came after the last cue."""
    ids = rng.integers(SYMBOLS, size=(T, B))
    ids[0] = 0
    after_cue = np.maximum.accumulate(np.arange(T)[:, None] * (np.roll(ids, 1, axis=0) == 0))
    return ids, np.take_along_axis(ids, after_cue, axis=0)


def silu(x):
    return x * lg.sigmoid(x)


def selective_scan(us, deltas, A, Bs, Cs):
    """The state is (batch, E, N), and exists for one step at a time."""

    def step(h, inputs):
        u, delta, B, C = inputs
        h = np.exp(delta[..., None] * A) * h + (delta * u)[..., None] * B[:, None]
        return h, np.einsum("ben,bn->be", h, C)

    return lg.scan(step, np.zeros((us.shape[1], E, N), us.dtype), (us, deltas, Bs, Cs))[1]


def block(p, xs):
    """RMS norm, a causal depthwise convolution, the selective scan, a gate and a residual connection."""
    normed = xs / np.sqrt(np.mean(xs**2, axis=-1, keepdims=True) + 1e-5)
    us, gates = np.split(normed @ p["w_in"], 2, axis=-1)
    padded = np.pad(us, ((TAPS - 1, 0), (0, 0), (0, 0)))
    us = silu(sum(padded[k : k + len(xs)] * p["taps"][k] for k in range(TAPS)) + p["bias"])
    low, Bs, Cs = np.split(us @ p["select"], [RANK, RANK + N], axis=-1)
    deltas = lg.softplus(low @ p["w_delta"] + p["b_delta"])
    ys = selective_scan(us, deltas, -np.exp(p["log_A"]), Bs, Cs) + p["skip"] * us
    return xs + (ys * silu(gates)) @ p["w_out"]


def logits(p, ids):
    return block(p, lg.take(p["embedding"], ids)) @ p["read_out"]


def loss(p, ids, targets):
    return np.mean(lg.cross_entropy(logits(p, ids), targets))


def main():
    rng = np.random.default_rng(0)
    p = fit(loss, weights(rng), lambda: batch(rng, T=64), steps=400, lr=0.02)
    ids, targets = batch(rng, T=256)
    accuracy = np.mean(lg.jit(logits)(p, ids).argmax(axis=-1) == targets)
    print(f"right on sequences four times as long: {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main()
