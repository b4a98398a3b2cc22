"""Problems of any size. A step comes as a loss, its weights and its other arguments."""

import numpy as np

import loopgrad as lg

T, B, H = 20, 8, 16


def operations(count):
    """A state that passes through ``count`` elementwise operations in each step."""
    # In a regular order they would be rolled into an inner loop, and the step would be small.
    choices = np.random.default_rng(0).integers(3, size=count // 5).tolist()

    def loss(p, xs):
        def step(h, x):
            for k in choices:
                h = (np.tanh, np.sin, lg.sigmoid)[k](h * p["a"] + x) * p["b"] + h
            return h, h

        _, ys = lg.scan(step, np.zeros_like(xs[0]), xs)
        return np.sum(ys * ys)

    rng = np.random.default_rng(0)
    p = {"a": rng.standard_normal(H, np.float32), "b": np.full(H, 0.1 / count, np.float32)}
    return loss, p, (rng.standard_normal((T, B, H), np.float32),)


def states(count):
    """A chain of ``count`` scalar stores, each with its own rate of leaking into the next."""

    def loss(p, xs):
        def step(stores, flow):
            levels = []
            for k, store in enumerate(stores):
                filled = store + flow
                flow = p[f"rate{k}"] * np.maximum(filled, 0)
                levels.append(filled - flow)
            return levels, flow

        _, ys = lg.scan(step, [np.ones_like(xs[0])] * count, xs)
        return np.sum(ys * ys)

    rng = np.random.default_rng(0)
    p = {f"rate{k}": np.float32(rng.uniform(0.2, 0.8)) for k in range(count)}
    return loss, p, (rng.random((T, B), np.float32),)


def four_arrays(count):
    """A function that does next to nothing, and its arguments."""
    return (lambda a, b, c, d: a * b + c * d), list(np.random.default_rng(0).random((4, count), np.float32))
