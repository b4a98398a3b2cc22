"""JAX's jitted ``lax.scan``, running the very source that loopgrad runs: see ``jax_source``."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from . import joined, streamed, trained
from .jax_source import cross_entropy, translated

# Every call is waited for, so handing it to another thread would only add to its time.
jax.config.update("jax_cpu_enable_async_dispatch", False)


def on_device(nest):
    """Also switches JAX's float64 on for a problem that has any, and off for the others."""
    jax.config.update("jax_enable_x64", any(array.dtype == np.float64 for array in jax.tree.leaves(nest)))
    return jax.block_until_ready(jax.tree.map(jnp.array, nest))


def call(case, **_):
    function, arrays = case.problem()
    compiled, arrays = jax.jit(function), on_device(arrays)
    return lambda: compiled(*arrays).block_until_ready(), lambda y: {"y": y}


def forward_pass(case, **form):
    function, p, data = case.problem(translated(case.module, **form))
    compiled, arrays = jax.jit(function), on_device((p, *data))
    return lambda: jax.block_until_ready(compiled(*arrays)), dict


def stream(case, hoist=False, **_):
    """There is no loop to hoist from, so the two forms have the weights as constants and as arguments."""
    _, p, (xs,) = case.problem()
    source = translated(case.module)
    step = source.STEPS[case.cell]
    p, first = on_device((p, case.module.first_state(case.cell, case.B, case.H)))
    return streamed(jax.jit(partial(step, p)) if hoist else partial(jax.jit(step), p), first, xs)


def gradient(case, **form):
    loss, p, data = case.problem(translated(case.module, **form))
    p, data = on_device((p, data))
    compiled = jax.jit(jax.value_and_grad(loss))

    def run():
        value, grads = compiled(p, *data)
        return value.block_until_ready(), grads  # one program's results are ready together

    return run, lambda result: {"loss": result[0], **result[1]}


def model_loss(case, cells, model, ids, labels):
    embedding, rnn, readout = model
    ys = embedding["weight"][ids]
    for k in range(case.layers):
        wx, wh, b, bh = (rnn[f"{part}_l{k}"] for part in ("weight_ih", "weight_hh", "bias_ih", "bias_hh"))
        biases = {"b": b, "bh": bh} if case.cell == "gru" else {"b": b + bh}
        _, ys = cells.unroll(case.cell, {"wx": wx.T, "wh": wh.T, **biases}, ys)
    return cross_entropy(ys @ readout["weight"].T + readout["bias"], labels).mean()


def training_step(case, **form):
    source = translated(case.module, **form)
    if case.family == "model":
        (first, *data), loss, named = case.problem(), partial(model_loss, case, source), joined
    else:
        (loss, first, data), named = case.problem(source), dict
    zeros = jax.tree.map(np.zeros_like, first)
    state, data = on_device(((first, zeros, zeros, np.float32(0)), data))

    @partial(jax.jit, donate_argnums=0)
    def compiled(state, *data):
        p, m, v, t = state
        value, grads = jax.value_and_grad(loss)(p, *data)
        if case.clip:
            scale = jnp.minimum(1, case.clip / jnp.sqrt(sum(jnp.sum(g * g) for g in jax.tree.leaves(grads))))
            grads = jax.tree.map(lambda g: scale * g, grads)
        m = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, m, grads)
        v = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, v, grads)
        t = t + 1
        root = jnp.sqrt(1 - 0.999**t)
        rate = case.lr * root / (1 - 0.9**t)
        p = jax.tree.map(lambda w, m, v: w - rate * m / (jnp.sqrt(v) + 1e-8 * root), p, m, v)
        return value, (p, m, v, t)

    def run():
        nonlocal state
        value, state = compiled(state, *data)
        return value.block_until_ready()

    return run, lambda value: trained(value, named(first), named(state[0]), named(state[1]))
