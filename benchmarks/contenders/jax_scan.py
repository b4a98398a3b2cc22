"""JAX's jitted ``lax.scan``, running the very source that loopgrad runs.

While JAX traces a loss, its module's ``np`` is ``jax.numpy`` and its ``lg`` is the few functions below.
"""

from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from .. import cells
from . import joined, trained

# Every call is waited for, so handing it to another thread would only add to its time.
jax.config.update("jax_cpu_enable_async_dispatch", False)


def hoisted_scan(step, init, xs, length, unroll):
    """``lax.scan`` with whatever does not depend on the state, such as the input product, done beforehand."""
    traced, shapes = jax.make_jaxpr(step, return_shape=True)(init, jax.tree.map(lambda x: x[0], xs))
    graph, carried = traced.jaxpr, len(jax.tree.leaves(init))

    def variables(atoms):
        return [atom for atom in atoms if not isinstance(atom, Literal)]

    def split(equations, sources):
        """The equations that depend on ``sources``, the others, and every variable that does."""
        reached, dependent, others = set(sources), [], []
        for equation in equations:
            if reached.intersection(variables(equation.invars)):
                reached.update(equation.outvars)
                dependent.append(equation)
            else:
                others.append(equation)
        return dependent, others, reached

    late, others, _ = split(graph.eqns, graph.invars[:carried])
    early, fixed, from_x = split(others, graph.invars[carried:])
    needed = variables([atom for equation in late for atom in equation.invars] + list(graph.outvars))
    passed = [variable for variable in dict.fromkeys(needed) if variable in from_x]

    if jax.__version_info__ < (0, 5):  # which checks the names of the inputs against their number
        graph = graph.replace(debug_info=None)

    def function(inputs, equations, outputs):
        part = graph.replace(invars=inputs, eqns=fixed + equations, outvars=outputs)
        return partial(jax.core.eval_jaxpr, part, traced.consts)

    before = function(graph.invars[carried:], early, passed)
    inside = function(graph.invars[:carried] + passed, late, graph.outvars)

    def rest(state, x):
        return jax.tree.unflatten(jax.tree.structure(shapes), inside(*jax.tree.leaves(state), *x))

    return jax.lax.scan(rest, init, jax.vmap(before)(*jax.tree.leaves(xs)), length, unroll=unroll)


def logsumexp(a, axis=-1):
    """With a gradient of 0, not NaN, where every term is -inf."""
    empty = jnp.all(a == -jnp.inf, axis)
    return jnp.where(empty, -jnp.inf, jax.nn.logsumexp(jnp.where(jnp.expand_dims(empty, axis), 0, a), axis))


def cross_entropy(logits, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], axis=-1)[..., 0]


def translated(module, hoist=False, unroll=1):
    """A context in which the module's functions are JAX functions."""

    def scan(step, init, xs=None, *, steps=None):
        if hoist and xs is not None:
            return hoisted_scan(step, init, xs, steps, unroll)
        return jax.lax.scan(step, init, xs, steps, unroll=unroll)

    same = {name: getattr(jax.nn, name) for name in ("sigmoid", "softplus", "softmax", "log_softmax")}
    lg = SimpleNamespace(
        scan=scan, logsumexp=logsumexp, cross_entropy=cross_entropy, take=partial(jnp.take, axis=0), **same
    )
    return patch.multiple(module, np=jnp, lg=lg)


def on_device(nest):
    return jax.block_until_ready(jax.tree.map(jnp.array, nest))


def call(case, **_):
    function, arrays = case.problem()
    compiled, arrays = jax.jit(function), on_device(arrays)
    return lambda: compiled(*arrays).block_until_ready(), lambda y: {"y": y}


def gradient(case, **form):
    loss, p, data = case.problem()
    p, data = on_device((p, data))

    @jax.jit
    def compiled(p, *data):
        with translated(case.module, **form):
            return jax.value_and_grad(loss)(p, *data)

    def run():
        value, grads = compiled(p, *data)
        return value.block_until_ready(), grads  # one program's results are ready together

    return run, lambda result: {"loss": result[0], **result[1]}


def model_loss(case, model, ids, labels):
    embedding, rnn, readout = model
    ys = embedding["weight"][ids]
    for k in range(case.layers):
        wx, wh, b, bh = (rnn[f"{part}_l{k}"] for part in ("weight_ih", "weight_hh", "bias_ih", "bias_hh"))
        biases = {"b": b, "bh": bh} if case.cell == "gru" else {"b": b + bh}
        _, ys = cells.unroll(case.cell, {"wx": wx.T, "wh": wh.T, **biases}, ys)
    return cross_entropy(ys @ readout["weight"].T + readout["bias"], labels).mean()


def training_step(case, **form):
    if case.family == "model":
        (first, *data), loss, named = case.problem(), partial(model_loss, case), joined
    else:
        (loss, first, data), named = case.problem(), dict
    zeros = jax.tree.map(np.zeros_like, first)
    state, data = on_device(((first, zeros, zeros, np.float32(0)), data))

    @partial(jax.jit, donate_argnums=0)
    def compiled(state, *data):
        p, m, v, t = state
        with translated(case.module, **form):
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
