"""loopgrad, called as a user calls it, with NumPy arrays in and out. Without ``jit`` every call traces."""

from functools import partial

import numpy as np

import loopgrad as lg
from examples.cells.training import minimize
from loopgrad import pytree

from .. import cells
from . import joined, streamed, trained


def timed_gradient(loss, p, data, jit):
    function = lg.jit(lg.value_and_grad(loss)) if jit else lg.value_and_grad(loss)
    return partial(function, p, *data), lambda result: {"loss": result[0], **result[1]}


def gradient(case, jit=True):
    return timed_gradient(*case.problem(), jit)


def uneven_gradient(case, jit=True):
    loss, p, (xs,) = case.problem()
    lengths = np.random.default_rng(0).permutation(np.linspace(0, case.T, case.B).round().astype(int))
    return timed_gradient(lambda p, xs, lengths: loss(p, xs, lengths=lengths), p, (xs, lengths), jit)


def final_state_gradient(case, memory=None, jit=True):
    """The loss is on the last state alone, so the gradient fades to nothing on its way back."""
    _, p, data = case.problem()

    def loss(p, xs):
        def step(h, x):
            return cells.STEPS[case.cell](p, h, x)[0], None

        h, _ = lg.scan(step, np.zeros((case.B, case.H), xs.dtype), xs, memory=memory)
        return np.sum(h * h)

    return timed_gradient(loss, p, data, jit)


def subnormal_gradient(case, jit=True):
    """A loss so small that the gradient of the state is a subnormal float32 at every step."""
    loss, p, data = case.problem()
    return timed_gradient(lambda p, xs: loss(p, xs) * 1e-40, p, data, jit)


def prediction(case):
    _, p, (xs,) = case.problem()
    return partial(lg.jit(lambda p, xs: cells.unroll(case.cell, p, xs)[1]), p, xs), lambda ys: {"ys": ys}


def stream(case):
    _, p, (xs,) = case.problem()
    step = partial(lg.jit(cells.STEPS[case.cell]), p)
    return streamed(step, cells.first_state(case.cell, case.B, case.H), xs)


def call(case):
    function, arrays = case.problem()
    return partial(lg.jit(function), *arrays), lambda y: {"y": y}


def forward_pass(case):
    function, p, data = case.problem()
    return partial(lg.jit(function), p, *data), dict


def maximum_likelihood(case):
    loss, p, (ys,) = case.problem()

    def read(found):
        return {"estimates": case.module.report(found[0]), "log-likelihood": -len(ys) * found[1]}

    return partial(minimize, lg.jit(lg.value_and_grad(loss)), p, ys), read


def model_loss(model, ids, labels):
    embedding, rnn, readout = model
    ys, _ = rnn(embedding(ids))
    return np.mean(lg.cross_entropy(readout(ys), labels))


def training_step(case, jit=True):
    if case.family == "model":
        parts, *data = case.problem()
        kinds = lg.nn.Embedding, getattr(lg.nn, case.cell.upper()), lg.nn.Linear
        loss, p = model_loss, tuple(kind.from_state_dict(arrays) for kind, arrays in zip(kinds, parts))
    else:
        loss, p, data = case.problem()
    first, optimizer, clip = p, lg.optim.Adam(case.lr), case.clip

    def step(p, *data):
        value, grads = lg.value_and_grad(loss)(p, *data)
        return optimizer.step(p, lg.optim.clip_by_global_norm(grads, clip) if clip else grads), value

    function = lg.jit(step) if jit else step

    def run():
        nonlocal p
        p, value = function(p, *data)
        return value

    def named(p):
        return joined(layer.state_dict() for layer in p) if case.family == "model" else p

    def read(value):
        means = pytree.unflatten(pytree.flatten(p)[1], optimizer.state_dict()["exp_avg"])
        return trained(value, named(first), named(p), named(means))

    return run, read
