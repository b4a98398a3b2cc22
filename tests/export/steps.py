"""Steps for every format. Those in ``STEPS`` give ``(step, init, xs)``, without a batch axis."""

import itertools

import numpy as np

import loopgrad as lg
from tests.engine.numpy_calls import NAMES
from tests.engine.random_steps import generate


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(dtype)


def echo():
    def step(state, x):
        line, at = state[0].copy(), state[1]
        oldest = line[at]
        line[at] = x[0] + 0.5 * oldest
        return (line, (at + 1) % len(line)), np.stack([oldest, line[at - 2]])

    return step, (np.zeros(7, np.float32), np.int64(0)), normal(20, 1)


def read_after_writing():
    def step(old, x):
        new = old.copy()
        new[np.argmax(x)] = x[0]
        return new, new - old

    return step, normal(3), normal(9, 3)


def swap():
    return lambda s, x: ((s[1][::-1], s[0], x), s[0] - s[2]), (normal(3), -normal(3), normal(3)), normal(6, 3)


def nested():
    w = 0.3 * normal(4, 4)

    def step(h, x):
        h, ys = lg.scan(lambda h, c: (np.tanh(h @ w + c * x), h[0]), h, normal(3000), reverse=True)
        return h, ys[::700]

    return step, normal(4), normal(3, 4)


STEPS = {f.__name__: f for f in (echo, read_after_writing, swap, nested)}


def random_step(seed):
    """A random trial without keys, which ONNX lacks, its step and that step's arguments."""
    trial = next(x for x in map(generate, itertools.count(seed, 100)) if "lg.random" not in x.source)
    scope = NAMES | {"float32": np.float32, "float64": np.float64}
    exec(trial.code, scope)
    w, r, h, x = (dict(sorted((trial.weights[kind] | trial.fixed[kind]).items())) for kind in "wrhx")
    return trial, scope["step"], w, r, h, x
