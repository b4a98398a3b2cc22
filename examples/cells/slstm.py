"""The sLSTM (Beck et al.), with exponential gates. It recalls the value of the highest priority so far."""

import numpy as np

import loopgrad as lg

from .training import draw, fit


def weights(rng, H=32):
    return draw(rng, wx=(2, 4 * H), wh=(H, 4 * H), b=4 * H, out=(H, 1))


def batch(rng, T=50, B=32):
    """Returns priorities and values, (T, B, 2), and the value of the highest priority so far, (T, B, 1)."""
    xs = rng.standard_normal((T, B, 2), np.float32)
    priorities, values = xs[..., :1], xs[..., 1:]
    is_record = priorities == np.maximum.accumulate(priorities)
    best = np.maximum.accumulate(np.arange(T)[:, None, None] * is_record)
    return xs, np.take_along_axis(values, best, axis=0)


def loss(p, xs, targets):
    def step(state, x):
        h, c, n, m = state
        log_i, log_f, z, o = np.split(x @ p["wx"] + p["b"] + h @ p["wh"], 4, axis=-1)
        # c and n are kept divided by exp(m), so that neither gate can overflow.
        m_new = np.maximum(log_f + m, log_i)
        i, f = np.exp(log_i - m_new), np.exp(log_f + m - m_new)
        c, n = f * c + i * np.tanh(z), f * n + i
        h = lg.sigmoid(o) * c / n
        return (h, c, n, m_new), h @ p["out"]

    zeros = np.zeros((xs.shape[1], len(p["out"])), xs.dtype)
    _, ys = lg.scan(step, (zeros, zeros, zeros, zeros - np.inf), xs)
    return np.mean((ys - targets) ** 2)


def main():
    rng = np.random.default_rng(0)
    p = fit(loss, weights(rng), lambda: batch(rng), steps=600, lr=0.02)
    error = loss(p, *batch(rng, B=512))
    print(f"squared error on new sequences {error:.3f}; that of answering 0 is 1")
    return error


if __name__ == "__main__":
    main()
