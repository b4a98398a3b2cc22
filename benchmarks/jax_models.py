"""Models from JAX's libraries, used as they are installed, for ``benchmarks.jax_programs``.

Each function builds one model and returns ``(loss, params)``. The data are seeded noise, which the loss
closes over: the time of these loops does not depend on the values.
"""

import jax
import jax.numpy as jnp
import numpy as np


def noise(*shape):
    return jnp.asarray(np.random.default_rng(shape).normal(size=shape), jnp.float32)


def _flax_rnn(cell, batch, steps):
    import flax.linen as nn

    model, xs = nn.RNN(cell), noise(batch, steps, 8)
    return lambda params: jnp.mean(model.apply(params, xs) ** 2), jax.jit(model.init)(jax.random.key(0), xs)


def flax_lstm():
    import flax.linen as nn

    return _flax_rnn(nn.OptimizedLSTMCell(48), 24, 150)


def flax_gru():
    import flax.linen as nn

    return _flax_rnn(nn.GRUCell(32), 8, 300)


def _equinox_rnn(cell, state, output, xs):
    def loss(cell):
        def step(state, x):
            state = cell(x, state)
            return state, output(state)

        return jnp.mean(jax.vmap(lambda sequence: jax.lax.scan(step, state, sequence)[1])(xs) ** 2)

    return loss, cell


def equinox_gru():
    import equinox as eqx

    cell = eqx.nn.GRUCell(8, 24, key=jax.random.key(0))
    return _equinox_rnn(cell, jnp.zeros(24), lambda h: h, noise(32, 200, 8))


def equinox_lstm():
    import equinox as eqx

    cell = eqx.nn.LSTMCell(4, 16, key=jax.random.key(0))
    return _equinox_rnn(cell, (jnp.zeros(16), jnp.zeros(16)), lambda state: state[0], noise(1, 1000, 4))


def dynamax_hmm():
    from dynamax.hidden_markov_model import hmm_filter

    def loss(params):
        transitions, log_likelihoods = params
        return -hmm_filter(jnp.ones(5) / 5, jax.nn.softmax(transitions), log_likelihoods).marginal_loglik

    return loss, (noise(5, 5), noise(2000, 5))


def kalman_likelihood(steps):
    """The log likelihood of dynamax's Kalman filter with 4 states, as a function of three log scales."""
    from dynamax.linear_gaussian_ssm import LinearGaussianSSM, lgssm_filter

    params, _ = LinearGaussianSSM(4, 2).initialize(jax.random.key(0))
    ys = noise(steps, 2)

    def log_likelihood(logs):
        dynamics = params.dynamics._replace(
            weights=jax.nn.sigmoid(logs[0]) * jnp.eye(4), cov=jnp.exp(logs[1]) * jnp.eye(4)
        )
        emissions = params.emissions._replace(cov=jnp.exp(logs[2]) * jnp.eye(2))
        return lgssm_filter(params._replace(dynamics=dynamics, emissions=emissions), ys).marginal_loglik

    return log_likelihood


def dynamax_kalman():
    return kalman_likelihood(500), jnp.zeros(3)


def dynamax_extended_kalman():
    from dynamax.nonlinear_gaussian_ssm import ParamsNLGSSM, extended_kalman_filter

    ys = noise(400, 1)

    def loss(logs):
        def swing(x):
            return jnp.array([x[0] + 0.02 * x[1], x[1] - 0.02 * jnp.exp(logs[0]) * jnp.sin(x[0])])

        params = ParamsNLGSSM(
            initial_mean=jnp.array([1.0, 0.0]),
            initial_covariance=jnp.eye(2),
            dynamics_function=swing,
            dynamics_covariance=0.01 * jnp.exp(logs[1]) * jnp.eye(2),
            emission_function=lambda x: jnp.sin(x[:1]),
            emission_covariance=jnp.exp(logs[2]) * jnp.eye(1),
        )
        return -extended_kalman_filter(params, ys).marginal_loglik

    return loss, jnp.zeros(3)


def holt_likelihood(steps):
    """The log likelihood of Holt's smoothing in NumPyro's ``scan``, as a function of three real numbers."""
    import numpyro
    import numpyro.distributions as dist
    from numpyro.contrib.control_flow import scan
    from numpyro.infer.util import log_density

    ys = jnp.cumsum(noise(steps)) + noise(steps, 1)[:, 0]

    def model(raw):
        level_rate, trend_rate = jax.nn.sigmoid(raw[:2])

        def step(state, y):
            level, trend = state
            numpyro.sample("y", dist.Normal(level + trend, jnp.exp(raw[2])), obs=y)
            new_level = level_rate * y + (1 - level_rate) * (level + trend)
            return (new_level, trend_rate * (new_level - level) + (1 - trend_rate) * trend), None

        scan(step, (ys[0], 0.0), ys)

    return lambda raw: log_density(model, (raw,), {}, {})[0]


def numpyro_holt():
    return holt_likelihood(1000), jnp.zeros(3)


def numpyro_holt_tiny():
    return holt_likelihood(20), jnp.zeros(3)


MODELS = [
    flax_lstm,
    flax_gru,
    equinox_gru,
    equinox_lstm,
    dynamax_hmm,
    dynamax_kalman,
    dynamax_extended_kalman,
    numpyro_holt,
    numpyro_holt_tiny,
]
