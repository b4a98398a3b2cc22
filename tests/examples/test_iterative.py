"""The examples whose loops stop by themselves, each against SciPy's answer, and one against diffrax's."""

import numpy as np
import pytest

import loopgrad as lg

optimize = pytest.importorskip("scipy.optimize")

from examples.cells import levenberg_marquardt, pharmacokinetics, robertson  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error", "ignore::DeprecationWarning")  # such as "not compiled"


def test_the_adaptive_solver_and_its_jacobian_are_scipys():
    theta, times = pharmacokinetics.TYPICAL, np.geomspace(0.25, 24, 6)
    expected = pharmacokinetics.in_scipy(theta, 200.0, times)
    np.testing.assert_allclose(pharmacokinetics.concentrations(theta, 200.0, times), expected, rtol=1e-5)

    direction = 1e-4 * theta * np.array([1, -1, 2, 1, -2, 1])
    up, down = (pharmacokinetics.in_scipy(theta + sign * direction, 200.0, times) for sign in (1, -1))
    _, slope = lg.jvp(
        lambda theta: pharmacokinetics.concentrations(theta, 200.0, times), (theta,), (direction,)
    )
    np.testing.assert_allclose(slope, (up - down) / 2, rtol=1e-3)


@pytest.mark.slow
def test_the_drug_models_gradient_is_diffraxs():
    jax = pytest.importorskip("jax")
    pytest.importorskip("diffrax")
    from benchmarks.contenders.jax_source import translated

    rng, theirs = np.random.default_rng(0), translated(pharmacokinetics)
    arguments = pharmacokinetics.weights(rng), *pharmacokinetics.batch(rng)
    with jax.enable_x64(True):
        expected = jax.jit(jax.grad(lambda *args: theirs.loss(*args, solve=theirs.in_diffrax)))(*arguments)
    for name, gradient in lg.grad(pharmacokinetics.loss)(*arguments).items():
        np.testing.assert_allclose(gradient, expected[name], atol=1e-4 * np.abs(gradient).max())


@pytest.mark.slow
def test_the_drugs_typical_parameters_are_found():
    np.testing.assert_allclose(pharmacokinetics.main(), pharmacokinetics.TYPICAL, rtol=0.3)


def test_the_stiff_solver_agrees_with_scipys():
    arguments = robertson.RATES, np.array([1.0, 0, 0]), np.diff(np.geomspace(1e-5, 1e3, 2000), prepend=0)
    errors = robertson.trajectory(*arguments) - robertson.in_scipy(*arguments)
    assert np.all(np.abs(errors) < 3e-3 * robertson.SCALES)


@pytest.mark.slow
def test_the_stiff_systems_rates_are_found():
    np.testing.assert_allclose(robertson.main(), robertson.RATES, rtol=0.05)


def test_the_fit_and_its_standard_errors_are_scipys():
    rng = np.random.default_rng(0)
    p, (counts,) = levenberg_marquardt.weights(rng), levenberg_marquardt.batch(rng, T=200)
    ours = lg.jit(levenberg_marquardt.run)(p, counts)
    estimates, covariance = optimize.curve_fit(
        lambda _, *theta: levenberg_marquardt.populations(np.array(theta), 200).ravel(),
        None,
        counts.ravel(),
        p["theta"],
    )
    np.testing.assert_allclose(ours["estimates"], estimates, rtol=1e-5)
    np.testing.assert_allclose(ours["errors"], np.sqrt(np.diag(covariance)), rtol=1e-3)
