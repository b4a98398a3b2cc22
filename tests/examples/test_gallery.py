"""The gallery: each model is compiled whole, equals JAX's, and gives its field's own answer."""

import numpy as np
import pytest

import loopgrad as lg
from benchmarks.cases import GALLERY, SCIENCE
from tests.support.oracle import assert_same, cast, loop

stats = pytest.importorskip("scipy.stats")

from examples.cells import (  # noqa: E402
    ensemble,
    ensemble_kalman,
    extended_kalman,
    garch,
    kalman,
    lru,
    lyapunov,
    mamba,
    particle,
    rtrl,
    seasonal,
    spectral,
    spiking,
    wave,
)

pytestmark = pytest.mark.filterwarnings("error", "ignore::DeprecationWarning")  # such as "not compiled"


def problem(module, T):
    """Weights with no symmetry or zeros, and a short batch."""
    rng = np.random.default_rng(1)
    p = {k: (w + 0.05 * rng.standard_normal(w.shape)).astype(w.dtype) for k, w in module.weights(rng).items()}
    return p, *module.batch(rng, T=T)


def with_marks(case):
    """JAX takes long to compile the gradients of the loops that stop."""
    is_slow = case.cell in ("pharmacokinetics", "robertson")
    return pytest.param(case, id=case.cell, marks=[pytest.mark.slow] if is_slow else [])


@pytest.mark.slow
@pytest.mark.parametrize("case", [with_marks(case) for case in GALLERY + SCIENCE])
def test_values_and_gradients_equal_jaxs(case):
    jax = pytest.importorskip("jax")
    from benchmarks.contenders.jax_source import translated

    def whole(module, library):
        return library.value_and_grad(module.loss) if hasattr(module, "loss") else module.run

    arguments = problem(
        case.module,
        T={"seasonal": 400, "spiking": 40, "wave": 180, "levenberg_marquardt": 200}.get(case.cell, 25),
    )
    double = any(w.dtype == np.float64 for w in arguments[0].values())
    with jax.enable_x64(double):
        expected = jax.jit(whole(translated(case.module, **case.jax_forms[-1]), jax))(*arguments)
    ours = lg.jit(whole(case.module, lg))(*arguments)
    tolerance = 1e-10 if double else 5e-4
    if case.cell == "levenberg_marquardt":  # rounding decides whether its last, tiny step is accepted
        tolerance = case.module.TOLERANCE
    for a, e in zip(jax.tree.leaves(ours), map(np.asarray, jax.tree.leaves(expected)), strict=True):
        assert a.dtype == e.dtype and np.any(e != 0)
        np.testing.assert_allclose(a, e, rtol=0, atol=tolerance * np.max(np.abs(e)))


@pytest.mark.slow
def test_the_kalman_fit_and_its_standard_errors_are_statsmodels():
    pytest.importorskip("statsmodels")
    likelihood, found, errors, theirs = kalman.main(T=300)
    assert likelihood == pytest.approx(theirs.model.loglike(found), abs=1e-6)
    assert likelihood > theirs.llf - 1e-4
    np.testing.assert_allclose(found, theirs.params, atol=1e-3)
    np.testing.assert_allclose(errors, theirs.bse, rtol=2e-3)


def test_the_extended_filter_finds_the_true_noise():
    np.testing.assert_allclose(extended_kalman.main(), extended_kalman.TRUE_SD, rtol=0.1)


def test_garch_has_scipys_density_and_covers_the_truth():
    p, returns = problem(garch, T=50)
    mu, omega, alpha, beta, nu = garch.report(p)
    _, hs = loop(lambda h, r: (omega + alpha * (r - mu) ** 2 + beta * h, h), np.var(returns), returns)
    densities = stats.t.logpdf(returns, nu, mu, np.sqrt(hs * (nu - 2) / nu))
    assert garch.loss(p, returns) == pytest.approx(-densities.mean(), rel=1e-12)

    found, errors = garch.main()
    truth = np.array(list(garch.TRUE.values()))
    assert np.all(np.abs(found - truth) < 3 * errors) and np.all(errors < truth / 3)


def test_the_seasons_beat_repeating_the_last_hour():
    error, naive = seasonal.main()
    assert error < 0.6 * naive


def test_the_lru_learns_a_delay():
    assert lru.main() < 0.1


@pytest.mark.slow
def test_mamba_recalls_on_longer_sequences():
    assert mamba.main() > 0.9


def test_the_spiking_net_tells_which_came_first():
    assert spiking.main() > 0.95


def test_a_spike_arrives_after_its_own_delay():
    p, xs, key, _ = problem(spiking, T=60)
    spikes = spiking.trial(p, xs[:, 0], key)
    for neuron in np.flatnonzero(spikes[:40].any(axis=0))[:4]:
        loud = p | {"w": p["w"] + np.float32(1000) * (np.arange(spiking.H) == neuron)[:, None]}
        differs = np.any(spiking.trial(loud, xs[:, 0], key) != spikes, axis=1)
        assert np.argmax(differs) == np.argmax(spikes[:, neuron]) + spiking.DELAYS[neuron]
    assert spikes[:40].any()


def test_the_lorenz_spectrum():
    exponents = lyapunov.main()
    np.testing.assert_allclose(exponents, [0.906, 0, -14.572], atol=0.02)
    assert exponents.sum() == pytest.approx(-(10 + 1 + 8 / 3), abs=1e-3)  # the flow's divergence


def test_rtrl_sums_to_the_gradient_through_time():
    p, xs, targets = cast(problem(rtrl, T=20), np.float64)

    def loss(W):
        _, hs = loop(lambda h, x: (rtrl.cell(W, h, x),) * 2, np.zeros(rtrl.H), xs)
        return np.sum((hs[:, 0] - targets) ** 2) / 2

    change = p["W"] - rtrl.run(p, xs, targets, lr=1e-8)["W"]
    assert_same(change / 1e-8, lg.grad(loss)(p["W"]), 1e-5)
    assert rtrl.main()[-1] < 0.01


def test_the_ensemble_beats_its_members():
    alone, together = ensemble.main()
    assert len(set(alone)) == ensemble.MEMBERS and together < 0.9 * np.median(alone) and together < 0.06


@pytest.mark.slow
def test_the_ensemble_filter_finds_the_forcing_and_the_noise():
    truth = ensemble_kalman.FORCING, ensemble_kalman.NOISE
    np.testing.assert_allclose(ensemble_kalman.main(), truth, rtol=0.05)


def test_the_spectral_fit_finds_both_coefficients():
    np.testing.assert_allclose(spectral.main(), (spectral.VISCOSITY, spectral.DISPERSION), rtol=0.02)


def test_the_inversion_finds_the_lens():
    explained, correlation = wave.main()
    assert explained > 0.95 and correlation > 0.9


@pytest.mark.slow
def test_the_particle_filter_finds_the_volatilitys_parameters():
    truth = particle.LEVEL, particle.PERSISTENCE, particle.SHOCK
    assert np.all(np.abs(particle.main() - truth) < [0.5, 0.06, 0.15])
