"""Times unedited JAX programs under ``loopgrad.jax.jit``, beside ``jax.jit``.

    python -m benchmarks.jax_programs

For each model of ``jax_models.py`` it times the value and gradient, with ``jax.grad`` inside our ``jit`` and
outside it, and then NumPyro's NUTS on two likelihoods and two whole jobs. It prints Markdown tables.
The contenders take turns, and must agree. Every first call is made with JAX's caches cleared and loopgrad's
disk cache empty.
"""

import argparse
import os
import statistics
import tempfile
import time

ROUNDS = 15
ROUND_SECONDS = 0.02
TOLERANCE = 1e-3  # of the largest entry of each gradient, in float32


def seconds(f, *args, calls=1):
    """The mean time of some calls, each of which is waited for."""
    import jax

    start = time.perf_counter()
    for _ in range(calls):
        jax.block_until_ready(f(*args))
    return (time.perf_counter() - start) / calls


def gradient_times(loss, params):
    """For JAX, for grad inside and for grad outside: the seconds of the first call, and of a later one."""
    import jax
    import numpy as np

    import loopgrad.jax

    contenders = [
        jax.jit(jax.value_and_grad(loss)),
        loopgrad.jax.jit(jax.value_and_grad(loss)),
        jax.jit(jax.value_and_grad(loopgrad.jax.jit(loss))),
    ]
    jax.eval_shape(loss, params)  # so that no contender pays for the library's own imports
    first, results, calls = [], [], []
    for f in contenders:
        jax.clear_caches()
        first.append(seconds(f, params))
        results.append(jax.tree.leaves(f(params)))
    for f, leaves in zip(contenders, results):
        for ours, theirs in zip(leaves, results[0], strict=True):
            np.testing.assert_allclose(ours, theirs, atol=TOLERANCE * abs(theirs).max(), equal_nan=False)
        seconds(f, params)  # it is compiled again, since the caches were cleared
        calls.append(max(1, round(ROUND_SECONDS / seconds(f, params, calls=3))))
    rounds = [[seconds(f, params, calls=n) for f, n in zip(contenders, calls)] for _ in range(ROUNDS)]
    return first, [statistics.median(times) for times in zip(*rounds)]


def nuts_rate(log_likelihood, samples):
    """The gradients a second of NUTS, once it is compiled and adapted. The prior is normal."""
    import jax
    from numpyro.infer.hmc import hmc

    init, sample = hmc(lambda x: (x**2).sum() / 2 - log_likelihood(x), algo="NUTS")

    @jax.jit
    def chain(state):
        def step(state, _):
            state = sample(state)
            return state, state.num_steps

        return jax.lax.scan(step, state, length=samples)

    state = jax.jit(lambda x: init(x, num_warmup=samples, rng_key=jax.random.key(0)))(jax.numpy.zeros(3))
    state, _ = chain(state)
    gradients = int(chain(state)[1].sum())
    return gradients / min(seconds(chain, state) for _ in range(3))


def print_gradients(models):
    print("| model | JAX, ms | `jit(grad(f))` | `grad(jit(f))` | first call, JAX | first call, ours |")
    print("|---|---|---|---|---|---|")
    gains = []
    for model in models:
        first, (theirs, inside, outside) = gradient_times(*model())
        gains.append((theirs / inside, theirs / outside))
        speeds = " | ".join(f"{gain:.1f}x" for gain in gains[-1])
        # The third contender finds the second's machine code in memory, so its first call says nothing.
        print(
            f"| {model.__name__} | {theirs * 1e3:.3g} | {speeds} | {first[0]:.2f} s | {first[1]:.2f} s |",
            flush=True,
        )
    for name, summary in [("geometric mean", statistics.geometric_mean), ("worst", min)]:
        print(f"| **{name}** | | {' | '.join(f'{summary(column):.1f}x' for column in zip(*gains))} | | |")


def print_nuts():
    import loopgrad.jax
    from benchmarks import jax_models

    print("\n| NUTS, gradients a second | JAX | loopgrad | |\n|---|---|---|---|")
    for name, log_likelihood, samples in [
        ("dynamax's Kalman filter, 500 steps", jax_models.kalman_likelihood(500), 30),
        ("Holt's smoothing in NumPyro, 300 steps", jax_models.holt_likelihood(300), 500),
    ]:
        theirs, ours = (nuts_rate(f, samples) for f in (log_likelihood, loopgrad.jax.jit(log_likelihood)))
        print(f"| {name} | {theirs:,.0f} | {ours:,.0f} | {ours / theirs:.1f}x |", flush=True)


def optax_step(jit):
    """A whole step of Adam on Flax's GRU, as a function of no arguments."""
    import jax
    import optax

    from benchmarks import jax_models

    (loss, params), optimizer = jax_models.flax_gru(), optax.adam(0.01)
    state = optimizer.init(params)

    @jit
    def step(params, state):
        value, grads = jax.value_and_grad(loss)(params)
        updates, state = optimizer.update(grads, state)
        return value, optax.apply_updates(params, updates), state

    return lambda: step(params, state)


def dynamax_fit(jit):
    """A whole ``fit_sgd`` of a hidden Markov model, which traces and compiles in every call."""
    import jax
    from dynamax.hidden_markov_model import GaussianHMM

    hmm = GaussianHMM(num_states=5, emission_dim=2)
    start, properties = hmm.initialize(jax.random.key(0))
    _, emissions = hmm.sample(start, jax.random.key(1), 2000)
    hmm.marginal_log_prob = jit(hmm.marginal_log_prob)
    return lambda: (hmm.fit_sgd(start, properties, emissions, num_epochs=1000)[1][-1],)


def print_recipes():
    import jax
    import numpy as np

    import loopgrad.jax

    print("\n| a whole job | JAX, ms | loopgrad, ms | |\n|---|---|---|---|")
    for name, make, rounds in [
        ("An Optax step of `flax_gru`", optax_step, 50),
        ("dynamax's `fit_sgd`: 5 states, T = 2,000, 1,000 epochs, compilation included", dynamax_fit, 2),
    ]:
        jobs = [make(jit) for jit in (jax.jit, loopgrad.jax.jit)]
        np.testing.assert_allclose(*[job()[0] for job in jobs], rtol=TOLERANCE, equal_nan=False)
        theirs, ours = map(statistics.median, zip(*[[seconds(job) for job in jobs] for _ in range(rounds)]))
        print(f"| {name} | {theirs * 1e3:,.1f} | {ours * 1e3:,.1f} | {theirs / ours:.1f}x |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the models to run, or nuts or recipes; by default all")
    names = parser.parse_args().names
    with tempfile.TemporaryDirectory() as cache:
        os.environ["LOOPGRAD_CACHE"] = cache
        from benchmarks.jax_models import MODELS

        if unknown := set(names) - {"nuts", "recipes", *[model.__name__ for model in MODELS]}:
            parser.error(f"there is no model named {min(unknown)}")
        if models := [model for model in MODELS if not names or model.__name__ in names]:
            print_gradients(models)
        if not names or "nuts" in names:
            print_nuts()
        if not names or "recipes" in names:
            print_recipes()


if __name__ == "__main__":
    main()
