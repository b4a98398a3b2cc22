"""Real-time recurrent learning (Williams and Zipser, 1989): the weights change at every step of one stream.

The state carries P = dh/dW forwards, so nothing is kept of the past. The first unit learns to give the
exclusive or of the bits that came two and three steps before.
"""

import numpy as np

import loopgrad as lg

H = 16


def weights(rng):
    return {"W": (rng.standard_normal((H, H + 2)) / np.sqrt(H)).astype(np.float32)}


def batch(rng, T=1000):
    """Returns a stream of bits as ±1, (T,), and its delayed exclusive or as ±0.8."""
    bits = rng.choice([-1, 1], T + 3).astype(np.float32)
    return bits[3:], -0.8 * bits[1:-2] * bits[:-3]


def cell(W, h, x):
    return np.tanh(W @ np.hstack([h, x, np.ones_like(x)]))


def run(p, xs, targets, lr=0.03):
    """The weights at the end of the stream, and the error at each step."""

    def step(state, inputs):
        (W, h, P), (x, target) = state, inputs
        direct, J = lg.jacobian(cell, argnums=(0, 1))(W, h, x)
        h, P = cell(W, h, x), direct + np.tensordot(J, P, 1)
        error = h[0] - target
        return (W - lr * error * P[0], h, P), error

    init = p["W"], np.zeros(H, xs.dtype), np.zeros((H, *p["W"].shape), xs.dtype)
    (W, _, _), errors = lg.scan(step, init, (xs, targets))
    return {"W": W, "errors": errors}


def main():
    rng = np.random.default_rng(0)
    errors = lg.jit(run)(weights(rng), *batch(rng, T=20_000))["errors"]
    by_stretch = np.mean(errors.reshape(10, -1) ** 2, axis=1)
    print("mean squared error in each tenth of the stream:", *(f"{error:.3f}" for error in by_stretch))
    return by_stretch


if __name__ == "__main__":
    main()
