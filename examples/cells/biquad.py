"""A biquad filter with learned coefficients. It recovers a resonant low-pass from its input and output."""

import numpy as np

import loopgrad as lg

from .training import fit

TRUE_B, TRUE_A = (0.1, 0.2, 0.1), (-1.3, 0.7)


def weights(rng):
    return {"b": 0.1 * rng.standard_normal(3, np.float32), "a": np.zeros(2, np.float32)}


def batch(rng, T=2048, B=8):
    """Noise, and the same noise through the true filter's frequency response."""
    xs, n = rng.standard_normal((T, B), np.float32), 2 * T + 256
    response = np.fft.rfft(TRUE_B, n) / np.fft.rfft((1, *TRUE_A), n)
    return xs, np.fft.irfft(np.fft.rfft(xs, n, axis=0) * response[:, None], axis=0)[:T].astype(np.float32)


def denominator(p):
    """a1 and a2, kept inside the triangle in which the filter is stable."""
    a2 = np.tanh(p["a"][1])
    return (1 + a2) * np.tanh(p["a"][0]), a2


def run_filter(b, a, xs):
    """Transposed direct form II. The state is two scalars for each channel."""

    def step(state, x):
        s1, s2 = state
        y = b[0] * x + s1
        return (b[1] * x - a[0] * y + s2, b[2] * x - a[1] * y), y

    return lg.scan(step, (np.zeros_like(xs[0]), np.zeros_like(xs[0])), xs)[1]


def loss(p, xs, targets):
    return np.mean((run_filter(p["b"], denominator(p), xs) - targets) ** 2)


def main():
    rng = np.random.default_rng(0)
    data = batch(rng)
    p = fit(loss, weights(rng), lambda: data, steps=400, lr=0.05)
    b, a = p["b"], np.array(denominator(p))
    print(f"b = {b.round(3)}, truly {TRUE_B}\na = {a.round(3)}, truly {TRUE_A}")
    return b, a


if __name__ == "__main__":
    main()
