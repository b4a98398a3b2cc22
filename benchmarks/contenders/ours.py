"""loopgrad, called as a user calls it: tracing and allocation are inside the timed call."""

import numpy as np

import loopgrad as lg

from .. import cells


def timed_gradient(loss, p, *data, **options):
    def run():
        value, grads = lg.value_and_grad(lambda p: loss(p, *data, **options))(p)
        return {"loss": value, **grads}

    return run


def gradient(case):
    loss, p, data = case.problem()
    return timed_gradient(loss, p, *data)


def uneven_gradient(case):
    loss, p, data = case.problem()
    lengths = np.random.default_rng(0).permutation(np.linspace(0, case.T, case.B).round().astype(int))
    return timed_gradient(loss, p, *data, lengths=lengths)


def final_state_gradient(case, memory=None):
    """The loss is on the last state alone, so the gradient fades to nothing on its way back."""
    _, p, (xs,) = case.problem()

    def loss(p):
        def step(h, x):
            return cells.STEPS[case.cell](p, h, x)[0], None

        h, _ = lg.scan(step, np.zeros((case.B, case.H), xs.dtype), xs, memory=memory)
        return np.sum(h * h)

    return timed_gradient(loss, p)


def subnormal_gradient(case):
    """A loss so small that the gradient of the state is a subnormal float32 at every step."""
    loss, p, data = case.problem()
    return timed_gradient(lambda p: loss(p, *data) * 1e-40, p)


def prediction(case):
    _, p, (xs,) = case.problem()
    return lambda: {"ys": cells.unroll(case.cell, p, xs)[1]}


def training_step(case):
    parts, ids, labels = case.problem()
    kinds = lg.nn.Embedding, getattr(lg.nn, case.cell.upper()), lg.nn.Linear
    model = tuple(kind.from_state_dict(arrays) for kind, arrays in zip(kinds, parts))
    optimizer = lg.optim.Adam(case.lr)

    def loss(model):
        embedding, rnn, readout = model
        ys, _ = rnn(embedding(ids))
        return np.mean(lg.cross_entropy(readout(ys), labels))

    def run():
        nonlocal model
        value, grads = lg.value_and_grad(loss)(model)
        model = optimizer.step(model, lg.optim.clip_by_global_norm(grads, case.clip))
        return {"loss": value, "read-out": model[2].weight}

    return run
