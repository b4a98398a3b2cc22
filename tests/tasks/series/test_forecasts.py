"""What a forecast holds and how it is scored. Times and layouts are in test_series.py."""

import numpy as np
import pandas as pd
import pytest

from loopgrad import pytree, storage
from loopgrad.tasks import loop
from loopgrad.tasks.model_file import load_model
from loopgrad.tasks.series import train_series

QUICK = {"hidden": 8, "epochs": 2}
TRAIN = "train series a.csv --out m --hidden 8 --epochs 2 --json"
DAYS = np.datetime64("2024-01-01") + np.arange(400).astype("m8[D]")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.slow
def test_the_prediction_is_the_mean_and_the_quantiles_are_the_distributions(command, write, predict, rng):
    write("a.csv", {"y": 5 + rng.exponential(size=3000)})
    assert 0.85 < command(TRAIN, "--quantiles", "0.95,0.05").json["coverage"] < 0.95
    assert list(predict("a.csv")) == ["row", "prediction", "q0.05", "q0.95"]
    command(TRAIN, "--force")
    found = {name: float(cells[0]) - 5 for name, cells in predict("a.csv").items() if name != "row"}
    assert found == pytest.approx(
        {"prediction": 1, "q0.1": 0.105, "q0.5": 0.693, "q0.9": 2.3}, rel=0.25, abs=0.15
    )


def test_with_any_weights_quantiles_never_cross_and_only_a_series_that_was_negative_goes_below_zero(rng):
    units = rng.poisson(0.3, 100) * rng.integers(1, 20, 100)
    data = {"id": ["never"] * 100 + ["once"] * 100, "y": np.r_[units, -1, units[1:]]}
    model = train_series(data, horizon=6, group="id", quantiles=[0.01, 0.2, 0.3, 0.9], **QUICK).model
    model.meta["net_share"] = 0.75
    model.weights = pytree.map_leaves(lambda w: rng.standard_normal(w.shape, np.float32), model.weights)
    later = {"id": np.repeat(["never", "new", "once"], 50), "y": np.tile(units[50:], 3)}
    frame = model.predict_frame(later).set_index("id").drop(columns="row")
    assert (np.diff(frame.iloc[:, 1:], axis=1) >= 0).all()
    assert frame.loc[["never", "new"]].min().min() == 0 and frame.loc["once"].min().min() < 0


def test_a_known_column_is_read_from_the_rows_after_the_last_target(command, write, predict, rng):
    promo = (rng.random(400) < 0.3).astype(int)
    promo[-3:] = 1, 0, 1
    sales = list(50 + 30 * promo + rng.normal(size=400))
    write("a.csv", {"day": DAYS, "promo": promo, "sales": sales[:-3] + [""] * 3})
    assert command(TRAIN, "--horizon", 4, "--known", "promo").json["value"] < 1.5
    columns = predict("a.csv")
    assert columns["day"] == list(DAYS[-3:].astype(str))
    np.testing.assert_allclose(np.array(columns["prediction"], float), [80, 50, 80], atol=1.5)
    write("b.csv", {"day": DAYS, "promo": promo, "sales": sales})
    assert "must be followed by a row for each step" in command("predict m b.csv").err


@pytest.mark.slow
def test_the_net_learns_a_known_columns_bent_effect(rng):
    heat = rng.uniform(-2, 2, 1500)
    data = {"heat": heat, "load": np.abs(heat) + 0.05 * rng.normal(size=1500)}
    assert train_series(data, horizon=2, known="heat", hidden=8, epochs=5, lr=0.01).score.value < 0.2


def test_blank_targets_at_the_end_are_the_steps_to_forecast(command, write, predict):
    write("a.csv", {"day": DAYS[:64], "y": [*range(60), *[""] * 4]})
    command(TRAIN, "--horizon", 3)
    columns = predict("a.csv")
    assert columns["day"] == list(DAYS[60:63].astype(str))
    np.testing.assert_allclose(np.array(columns["prediction"], float), [60, 61, 62], atol=0.05)
    assert "--horizon 4" in command("predict m a.csv").err
    assert command("evaluate m a.csv --last 5 --json").json["count"] == 5


def test_a_column_that_is_constant_in_each_series_tells_them_apart(rng):
    slopes = rng.uniform(-1, 1, 60)
    values = np.cumsum(slopes[:, None] + 0.3 * rng.normal(size=(60, 30)), axis=1)
    data = {"id": np.repeat(np.arange(60), 30), "slope": np.repeat(slopes, 30), "y": values.ravel()}
    model = train_series(data, group="id", **QUICK).model
    model.meta["net_share"] = 1.0
    twins = {"id": np.repeat([100, 101], 30), "slope": np.repeat([-1, 1], 30), "y": np.tile(values[0], 2)}
    down, up = model.predict(twins)[:, 0]
    assert up - down > 0.1


def test_the_last_fit_learns_what_only_the_validation_rows_show(rng):
    cause = np.r_[np.zeros(339), rng.normal(size=61)] + 0.01 * rng.normal(size=400)
    effect = np.where(np.arange(400) < 340, 0, 3 * cause) + 0.1 * rng.normal(size=400)
    run = train_series({"cause": cause, "y": effect}, known="cause", **QUICK)
    assert run.model.evaluate({"cause": cause, "y": effect}, last=60).value < 0.3 * run.score.value


@pytest.mark.slow
@pytest.mark.parametrize("horizon", [0, 2])
@pytest.mark.slow
def test_a_run_cut_short_anywhere_resumes_to_the_same_model(horizon, tmp_path, monkeypatch, rng):
    data = {"x": (x := rng.normal(size=150)), "y": np.abs(x) + np.abs(np.roll(x, 1))}
    options = {"horizon": horizon, "hidden": 4, "schedule": "constant", "out": tmp_path / "m", "lr": 0.01}
    whole = train_series(data, **options | {"out": None}, epochs=3).model
    train_series(data, **options, epochs=2)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(loop, "_last_fit", lambda *args: 1 / 0)
        train_series(data, **options, epochs=3, resume=True)
    for _ in range(2):
        train_series(data, **options, resume=True)
        resumed = load_model(tmp_path / "m")
        np.testing.assert_equal(*(storage.named_arrays(model.weights) for model in (resumed, whole)))
        np.testing.assert_array_equal(resumed.predict(data), whole.predict(data))


def shops(rng, days):
    values = np.array([[10], [500], [70]]) * (2 + np.sin(np.arange(days)) + 0.1 * rng.normal(size=(3, days)))
    keys = {"city": np.repeat(["a", "a", "b"], days), "shop": np.repeat(["x", "y", "x"], days)}
    return pd.DataFrame(keys | {"day": np.tile(DAYS[:days], 3), "sales": values.ravel()})


def test_scores_by_lead_and_by_series_are_those_of_the_frames(rng, command, tmp_path):
    data = shops(rng, 90)
    model = train_series(
        data[data.day < DAYS[86]], horizon=2, group=["city", "shop"], season=6, **QUICK
    ).model
    frames = [model.predict_frame(data[data.day < DAYS[t]]).assign(lead=[1, 2] * 3) for t in range(83, 90)]
    both = pd.concat(frames).merge(data[data.day >= DAYS[84]])
    assert list(frames[0])[:-1] == ["city", "shop", "day", "prediction", "q0.1", "q0.5", "q0.9"]
    units = data[data.day < DAYS[84]].groupby(["city", "shop"]).sales.apply(lambda y: y.diff(6).abs().mean())
    mase = (both["q0.5"] - both.sales).abs().groupby([both.city, both.shop]).mean() / units
    rmse = ((both.prediction - both.sales) ** 2).groupby(both.lead).mean() ** 0.5

    model.save("m")
    data.to_csv("a.csv", index=False)
    result = command("evaluate m a.csv --last 6 --json --by series")
    assert result.json["mase"] == pytest.approx(mase.mean(), rel=1e-3)
    assert result.json["coverage"] == pytest.approx(both.sales.between(both["q0.1"], both["q0.9"]).mean())
    assert [row["mase"] for row in result.json["by_series"]] == pytest.approx(list(mase), rel=1e-3)
    assert "training saw 6 of the 18 scored rows" in result.err and "could be from" in result.err
    assert result.json["interval"][0] < result.json["value"] < result.json["interval"][1]
    header, *rows = (
        line.split() for line in command("evaluate m a.csv --last 6 --by lead").out.splitlines()[-3:]
    )
    assert [float(row[header.index("rmse")]) for row in rows] == pytest.approx(list(rmse), rel=2e-3)
    assert "training saw" not in command("evaluate m a.csv --last 4").out


def test_training_rows_are_known_again_without_times(rng):
    values = rng.normal(size=80)
    model = train_series(values[:70], **QUICK).model
    assert model.evaluate(values, last=15).extra["seen_in_training"] == 5
    assert model.evaluate(values[::-1], last=15).extra["seen_in_training"] == 0


def test_a_wide_file_gives_long_rows(command, write, predict):
    write("a.csv", {"name": ["up", "down"]} | {str(1980 + t): [t + 1.5, 100 - 2 * t] for t in range(40)})
    assert command(TRAIN, "--wide", "--horizon", 2).status == 0
    names, times, means, *_ = predict("a.csv").values()
    assert names == ["down", "down", "up", "up"] and times == ["2020", "2021"] * 2
    np.testing.assert_allclose(np.array(means, float), [20, 18, 41.5, 42.5], atol=0.1)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("horizon", [0, 1])
def test_a_batch_larger_than_the_data_is_the_data(horizon, rng):
    data = {"x": rng.normal(size=40), "y": rng.normal(size=40)}
    run = train_series(data, horizon=horizon, batch=10**9, window=10**9, hidden=2, epochs=1)
    assert run.history[-1].number == 1


def test_one_absurd_value_long_ago_does_not_spoil_the_forecast(rng):
    values = 50 + rng.normal(size=300)
    values[100] = 1e12
    forecast = train_series(values, **QUICK).model.predict_frame(values).iloc[0, 1:]
    assert forecast.between(46, 54).all() and forecast["q0.9"] - forecast["q0.1"] > 1
