"""The example cells: right gradients, compiled whole, and each learns its task."""

import importlib
from functools import cache

import numpy as np
import pytest

import loopgrad as lg
from benchmarks.cases import EXAMPLES
from examples.cells import biquad, decoder, hmm, holt_winters, rate_network, reset_gru, runoff
from tests.support.oracle import assert_same, assert_slopes, cast

pytestmark = pytest.mark.filterwarnings("error")  # "not compiled", and a state that widens
EACH_CELL = pytest.mark.parametrize("name", [example.cell for example in EXAMPLES])
CAMELS = "camels/01022500_lump_cida_forcing_leap.txt", "camels/01022500_streamflow_qc.txt"


def module(name):
    return importlib.import_module(f"examples.cells.{name}")


@cache
def problem(name):
    """The loss, weights with no symmetry or zeros, and a short batch."""
    rng, cell = np.random.default_rng(1), module(name)
    p = {k: w + 0.05 * rng.standard_normal(w.shape, np.float32) for k, w in cell.weights(rng).items()}
    return cell.loss, p, cell.batch(rng, T={"runoff": 150, "holt_winters": 30}.get(name, 12))


@pytest.mark.quick_cases(2)
@EACH_CELL
def test_compiled_equals_interpreted(name):
    loss, p, batch = problem(name)
    with lg.interpreted():
        expected = lg.value_and_grad(loss)(p, *batch)
    assert_same(lg.value_and_grad(loss)(p, *batch), expected, 1e-5)
    assert_same(loss(p, *batch), expected[0], 1e-5)


@pytest.mark.quick_cases(8)
@EACH_CELL
def test_gradient_against_finite_differences(name):
    loss, p, batch = problem(name)
    gradients = lg.grad(loss)(p, *batch)
    assert all(np.any(g != 0) for g in gradients.values())
    assert_slopes(lambda p: loss(p, *cast(batch, np.float64)), p, gradients, 3e-4)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(("name", "limit"), [("locked_dropout", 0.06), ("min_gru", 0.005), ("slstm", 0.2)])
def test_the_error_on_new_sequences_is_small(name, limit):
    assert module(name).main() < limit


@pytest.mark.slow
def test_the_rate_network_remembers_in_four_stable_fixed_points():
    p, points, unstable = rate_network.main()
    np.testing.assert_allclose(rate_network.velocity(p, points), 0, atol=1e-9)
    memories = {tuple(bits) for bits in np.round(rate_network.read_out(p, points[unstable == 0]))}
    assert memories >= {(-1, -1), (-1, 1), (1, -1), (1, 1)}
    assert np.any(unstable == 1)

    w = rate_network.connections(p)
    assert np.all(w[:32] >= 0) and np.all(w[32:] <= 0)
    by_hand = w.T * (1 - np.tanh(points[:, None]) ** 2) - np.eye(len(w))
    np.testing.assert_allclose(rate_network.jacobians(p, points), by_hand, atol=1e-12)


@pytest.mark.slow
def test_the_catchment_is_calibrated(data):
    in_calibration, held_out = runoff.main(*map(data, CAMELS))
    assert in_calibration > 0.9 and held_out > 0.3


def test_camels_files_are_joined_on_the_date(data, tmp_path):
    forcing, flow = map(data, CAMELS)
    rain, *_, observed = runoff.read_camels(forcing, flow)
    assert len(observed) == 1096 and rain[2] == 5.5
    assert observed[0] == pytest.approx(255 * 2446.5755 / 587675.987)  # ft³/s to m³ a day, over the area

    lines = flow.read_text().splitlines()
    lines[5] = "01022500 2000 01 06  -999.00 M"
    (tmp_path / "gaps.txt").write_text("\n".join(lines[2:7] + lines[8:]))
    later_rain, *_, with_gaps = runoff.read_camels(forcing, tmp_path / "gaps.txt")
    np.testing.assert_array_equal(later_rain, rain[2:])
    np.testing.assert_array_equal(with_gaps, np.where(np.isin(np.arange(1096), [5, 7]), np.nan, observed)[2:])

    (tmp_path / "short.txt").write_text("\n".join(lines[:5]))
    with pytest.raises(ValueError, match="5 days in common"):
        runoff.read_camels(forcing, tmp_path / "short.txt")


def test_the_catchment_makes_and_loses_no_water():
    """Without evaporation or frost, steady rain ends as a river of the same size."""
    p = runoff.weights(np.random.default_rng(0))
    rain, warm, no_demand = (np.full(5000, value, np.float32) for value in (4, 30, 0))
    np.testing.assert_allclose(runoff.simulate(p, rain, warm, no_demand)[-1], 4, rtol=1e-3)


def test_the_models_own_nan_is_not_hidden_with_the_missing_targets():
    loss, p, (rain, *others) = problem("runoff")
    assert np.isnan(others[-1]).any() and np.isfinite(loss(p, rain, *others))
    assert np.isnan(loss(p, np.where(np.arange(len(rain)) == 100, np.nan, rain), *others))


def test_the_biquad_finds_the_true_coefficients():
    b, a = biquad.main()
    np.testing.assert_allclose([*b, *a], biquad.TRUE_B + biquad.TRUE_A, atol=1e-3)


def test_holt_winters_follows_restless_series_more_closely():
    before, after, alpha = holt_winters.main()
    assert after < 0.7 * before and alpha[:10].mean() < 0.2 and alpha[-10:].mean() > 0.7


def test_the_hmm_finds_the_true_model():
    means, stay = hmm.main()
    np.testing.assert_allclose(means, hmm.TRUE_MEANS, atol=0.15)
    np.testing.assert_allclose(stay, hmm.TRUE_STAY, atol=0.06)


def test_the_hmm_gives_forbidden_moves_no_gradient():
    loss, p, batch = problem("hmm")
    assert np.all(lg.grad(loss)(p, *batch)["moves"][~hmm.ALLOWED] == 0)


def test_the_policy_remembers_the_cue():
    assert reset_gru.main() > 0.9


def test_no_gradient_crosses_a_reset():
    _, p, (observations, starts, *_) = problem("reset_gru")
    reach = lg.grad(lambda xs: np.sum(reset_gru.policy(p, xs, starts)[-1] ** 2))(observations)
    steps = np.arange(len(starts))[:, None]
    np.testing.assert_array_equal(np.any(reach != 0, axis=-1), steps >= np.max(steps * starts, axis=0))


@pytest.mark.slow
def test_the_decoder_copies_from_its_own_samples():
    assert decoder.main() > 0.95
