"""JAX's jitted ``lax.scan``, running the very source that loopgrad runs.

While JAX traces a loss, its module's ``np`` is ``jax.numpy`` and its ``lg`` is the few functions below.
"""

from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import jax
import jax.numpy as jnp
from jax.extend.core import Literal

from .. import cells


def hoisted_scan(step, init, xs, length):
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

    def function(inputs, equations, outputs):
        part = graph.replace(invars=inputs, eqns=fixed + equations, outvars=outputs)
        return partial(jax.core.eval_jaxpr, part, traced.consts)

    before = function(graph.invars[carried:], early, passed)
    inside = function(graph.invars[:carried] + passed, late, graph.outvars)

    def rest(state, x):
        return jax.tree.unflatten(jax.tree.structure(shapes), inside(*jax.tree.leaves(state), *x))

    return jax.lax.scan(rest, init, jax.vmap(before)(*jax.tree.leaves(xs)), length)


def logsumexp(a, axis=-1):
    """With a gradient of 0, not NaN, where every term is -inf."""
    empty = jnp.all(a == -jnp.inf, axis)
    return jnp.where(empty, -jnp.inf, jax.nn.logsumexp(jnp.where(jnp.expand_dims(empty, axis), 0, a), axis))


def cross_entropy(logits, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], axis=-1)[..., 0]


def translated(module, hoist):
    """A context in which the module's functions are JAX functions."""

    def scan(step, init, xs=None, *, steps=None):
        if hoist and xs is not None:
            return hoisted_scan(step, init, xs, steps)
        return jax.lax.scan(step, init, xs, steps)

    same = {name: getattr(jax.nn, name) for name in ("sigmoid", "softplus", "softmax", "log_softmax")}
    lg = SimpleNamespace(
        scan=scan, logsumexp=logsumexp, cross_entropy=cross_entropy, take=partial(jnp.take, axis=0), **same
    )
    return patch.multiple(module, np=jnp, lg=lg)


def gradient(case, hoist):
    loss, p, data = case.problem()
    p, data = jax.block_until_ready(jax.device_put((p, data)))
    context = translated(case.module, hoist)

    @jax.jit
    def compiled(p, data):
        with context:
            value, grads = jax.value_and_grad(loss)(p, *data)
        return {"loss": value, **grads}

    return lambda: jax.block_until_ready(compiled(p, data))


def training_step(case, hoist):
    model, ids, labels = jax.device_put(case.problem())
    zeros = jax.tree.map(jnp.zeros_like, model)
    state = model, zeros, zeros, jnp.zeros(())

    def loss(model, ids, labels):
        embedding, rnn, readout = model
        ys = embedding["weight"][ids]
        for k in range(case.layers):
            wx, wh, b, bh = (rnn[f"{part}_l{k}"] for part in ("weight_ih", "weight_hh", "bias_ih", "bias_hh"))
            biases = {"b": b, "bh": bh} if case.cell == "gru" else {"b": b + bh}
            with translated(cells, hoist):
                _, ys = cells.unroll(case.cell, {"wx": wx.T, "wh": wh.T, **biases}, ys)
        return cross_entropy(ys @ readout["weight"].T + readout["bias"], labels).mean()

    @jax.jit
    def compiled(state, ids, labels):
        model, m, v, t = state
        value, grads = jax.value_and_grad(loss)(model, ids, labels)
        scale = jnp.minimum(1, case.clip / jnp.sqrt(sum(jnp.sum(g * g) for g in jax.tree.leaves(grads))))
        m = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * scale * g, m, grads)
        v = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * (scale * g) ** 2, v, grads)
        t = t + 1

        def adam(w, m, v):
            return w - case.lr * m / (1 - 0.9**t) / (jnp.sqrt(v / (1 - 0.999**t)) + 1e-8)

        return value, (jax.tree.map(adam, model, m, v), m, v, t)

    def run():
        nonlocal state
        value, state = jax.block_until_ready(compiled(state, ids, labels))
        return {"loss": value, "read-out": state[0][2]["weight"]}

    return run
