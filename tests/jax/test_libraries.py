"""Models from JAX's libraries, unedited: all their loops are taken, and their gradients are JAX's."""

import numpy as np
import pytest

jax = pytest.importorskip("jax")

import loopgrad.jax  # noqa: E402
from benchmarks import jax_models  # noqa: E402


@pytest.mark.slow
@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    "name", ["flax_lstm", "equinox_gru", "dynamax_hmm", "dynamax_kalman", "numpyro_holt"]
)
def test_a_librarys_model(name):
    pytest.importorskip(name.split("_")[0])
    loss, params = getattr(jax_models, name)()
    ours, theirs = (jax.jit(jax.value_and_grad(f)) for f in (loopgrad.jax.jit(loss), loss))
    assert "custom_call @loopgrad_" in ours.lower(params).as_text()
    for a, b in zip(jax.tree.leaves(ours(params)), jax.tree.leaves(theirs(params)), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-4 * abs(b).max(), equal_nan=False)


@pytest.mark.slow
def test_a_flax_module_may_change_inside():
    nnx = pytest.importorskip("flax.nnx")

    def run(jit):
        model = nnx.RNN(nnx.GRUCell(3, 4, rngs=nnx.Rngs(0)))  # its call draws from its own generator
        return jit(lambda model, xs: model(xs))(model, jax_models.noise(2, 5, 3))

    np.testing.assert_allclose(run(loopgrad.jax.jit), run(jax.jit), atol=1e-6)
