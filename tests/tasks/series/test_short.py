"""Short, flat and new series: which model they get, and what the summary claims of it."""

import dataclasses
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from loopgrad.tasks.model_file import load_model
from loopgrad.tasks.series import Forecaster, Smoother, train_series
from loopgrad.tasks.series.evidence import is_conclusive

QUICK = {"hidden": 8, "epochs": 2}
DAYS = np.datetime64("2024-01-01") + np.arange(400).astype("m8[D]")
MONTHS = np.datetime64("2020-01") + np.arange(60).astype("m8[M]")
OLDER = Path(__file__).parents[1]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def with_share(model, share):
    return dataclasses.replace(model, meta=model.meta | {"net_share": share})


def shop(name, sales):
    return pd.DataFrame({"shop": name, "day": DAYS[: len(sales)], "sales": sales})


@pytest.fixture(scope="module")
def shops():
    """The net alone, trained on five shops with a weekly pattern, and one that never changed."""
    rng, week = np.random.default_rng(0), np.resize([1, 0.6, 0.7, 1, 1.2, 1.9, 1.6], 200)
    frames = [shop(f"s{i}", 20 * i * week * rng.normal(1, 0.05, 200)) for i in range(1, 6)]
    data = pd.concat([*frames, shop("still", [900.0] * 200)])
    return with_share(train_series(data, horizon=7, group="shop", **QUICK).model, 1.0)


@pytest.mark.parametrize("name", ["new", "s1", "still"])
@pytest.mark.parametrize("value", [5000, 0.002, -7])
def test_a_flat_series_stays_flat_and_few_rows_give_a_wide_band(shops, name, value):
    for rows, least, most in ((200, 0.001, 0.05), (2, 0.2, 2), (1, 0.4, 2.5)):
        frame = shops.predict_frame(shop(name, [value] * rows))
        np.testing.assert_allclose(frame["q0.5"], value, rtol=1e-4)
        np.testing.assert_allclose(frame["prediction"], value, rtol=1e-4)
        assert ((frame["q0.9"] - frame["q0.1"]) / abs(value)).between(least, most).all()


def test_a_series_that_was_flat_in_training_does_not_get_the_others_pattern(shops, rng):
    assert np.allclose(shops.predict(shop("still", 900 + rng.normal(size=60))), 900, atol=3)


@pytest.mark.parametrize("file", ["format-1/shops", "format-2/forecast-many"])
def test_older_models_too_keep_a_new_flat_series_flat(file):
    model = load_model(OLDER / f"{file}.safetensors")
    data = pd.read_csv(OLDER / Path(file).parent / "shops.csv")
    (key,), target = model.meta["group"], model.meta["layout"]["target"]
    data = data[data[key] == data[key][0]].assign(**{key: "new"})
    data[target] = np.where(data[target].isna(), np.nan, 5000)
    np.testing.assert_allclose(model.predict(data), 5000, rtol=0.001)


def test_a_rise_long_ago_does_not_outweigh_a_recent_fall(rng):
    values = np.r_[np.geomspace(1500, 7400, 32), np.linspace(7400, 4800, 9)] * rng.normal(1, 0.03, 41)
    run = train_series(values, horizon=6)
    assert run.score.extra["net_share"] == 0 and not run.score.beats_baseline
    assert np.allclose(run.model.predict(values), values[-1], rtol=0.2)


@pytest.mark.parametrize("rows", [1, 2, 3, 13, 25, 42])
def test_any_number_of_rows_is_forecast_and_the_model_is_named(command, write, predict, rng, rows):
    values = 100 + 20 * np.sin(np.arange(60) * np.pi / 6) + rng.normal(size=60)
    write("a.csv", {"month": MONTHS[:rows], "y": values[:rows]})
    result = command("train series a.csv --horizon 18 --out m --json")
    assert result.json["method"] == "exponential smoothing and Theta" and result.json["method"] in result.err
    assert (result.json["verdict"] == "cannot tell") == ("cannot tell" in result.err)
    columns = predict("a.csv")
    means = np.array(columns["prediction"], float)
    assert len(means) == 18 and np.allclose(means, values[rows : rows + 18], atol=5 if rows > 24 else 60)
    assert columns["month"] == list(MONTHS[rows : rows + 18].astype(str))
    assert "has finished training" in command("train series a.csv --horizon 18 --out m --resume").err


def test_a_short_series_uses_its_known_columns(rng):
    promo = np.resize([0, 1, 0, 0, 1], 16)
    sales = np.r_[(50 + 30 * promo + rng.normal(size=16))[:12], [np.nan] * 4]
    model = train_series({"promo": promo, "sales": sales}, horizon=4, known="promo", season=1).model
    assert type(model) is Smoother
    assert np.allclose(model.predict({"promo": promo, "sales": sales}), 50 + 30 * promo[12:], atol=4)


def test_a_series_that_cannot_be_forecast_is_left_out_with_a_note(command, predict, rng):
    frames = [shop("a", [*rng.normal(9, 1, 5), None]), shop("b", [None] * 6), shop("c", rng.normal(9, 1, 5))]
    data = pd.concat(frames)
    data.insert(1, "price", rng.uniform(size=17))
    data.to_csv("a.csv", index=False)
    assert "no value of the target to learn from: b" in command("train series a.csv --group shop --out m").err
    assert predict("a.csv")["shop"] == ["a", "c"] and "target: b" in command("predict m a.csv").err
    assert np.isnan(load_model("m").predict(data)[:, 0]).tolist() == [False, True, False]
    command("train series a.csv --group shop --known price --out m --force")
    assert predict("a.csv")["shop"] == ["a"] and "not forecast: c" in command("predict m a.csv").err
    frames[1].assign(price=1).to_csv("b.csv", index=False)
    assert "has no value of the target" in command("predict m b.csv").err


def test_the_net_gains_weight_only_on_evidence(rng):
    walk = train_series(rng.normal(size=60).cumsum(), horizon=2, **QUICK)
    waves = train_series(np.sin(np.arange(60) / 3) + np.sin(np.arange(60) * 1.3), horizon=2, **QUICK)
    assert (walk.model.meta["net_share"], waves.model.meta["net_share"]) == (0, 1)
    assert isinstance(walk.model, Forecaster) and walk.model.description == walk.score.extra["method"]
    assert walk.score.summary()["verdict"] == "cannot tell" and "cannot tell" in walk.score.verdict().headline
    assert waves.score.beats_baseline and "net" in waves.model.description


@pytest.mark.parametrize("count", [3, 8, 30, 300])
@pytest.mark.parametrize("overlap", [1, 6])
def test_equal_models_are_seldom_told_apart_and_a_far_better_one_is(count, overlap, rng):
    shocks = rng.normal(size=(400, 2, count + overlap - 1))
    errors = np.abs(np.lib.stride_tricks.sliding_window_view(shocks, overlap, axis=2).sum(axis=3))
    assert np.mean([is_conclusive(own, rule, True) for own, rule in errors]) < 0.12
    assert count < 30 or np.mean([is_conclusive(own / 10, rule, True) for own, rule in errors]) > 0.85


def test_a_narrow_win_needs_many_horizons(rng):
    values = 100 + rng.normal(size=240)
    values += 3 * np.resize(rng.normal(size=4), 240)
    many, few = (train_series(values, horizon=horizon, season=4, **QUICK).score for horizon in (1, 40))
    assert many.value < 0.85 * many.baseline and few.value < 0.85 * few.baseline
    assert many.beats_baseline and few.summary()["verdict"] == "cannot tell"


def test_absent_rows_count_as_zero_in_predict_too():
    data = {"day": DAYS[:90:3].tolist() + DAYS[90:100].tolist(), "y": [6.0] * 40}
    model = train_series(data, gaps="zero", season=1, **QUICK).model
    assert model.evaluate(data).count == 99


@pytest.fixture(scope="module", params=["smoothing", 0.0, 0.5])
def each_kind(request):
    """A table with a known column and gaps, and a model of it."""
    rng, rows = np.random.default_rng(0), 16 if request.param == "smoothing" else 60
    price = rng.uniform(1, 2, rows)
    sales = 50 + 10 * (np.arange(rows) % 7 == 2) - 9 * price + rng.normal(size=rows)
    sales[[0, 9, -3, -2, -1]] = np.nan
    data = {"day": DAYS[:rows], "price": price, "sales": sales}
    model = train_series(data, horizon=3, known="price", **QUICK).model
    assert (type(model) is Smoother) == (request.param == "smoothing")
    return data, with_share(model, request.param) if model.weights else model


def test_forward_streams_what_predict_gives(each_kind):
    data, model = each_kind
    inputs = model.lay_out(data)[2][:, None].astype(np.float32)
    early, state = model.forward(model.weights, inputs[:5], model.initial_state(1))
    late, _ = model.with_quantiles().forward(model.weights, inputs[5:], state)
    np.testing.assert_allclose(late[-4, 0], model.predict_frame(data).iloc[:, 1:], rtol=1e-3)
    start = {name: cells[:6] for name, cells in data.items()} | {"sales": [*data["sales"][:3], *[np.nan] * 3]}
    np.testing.assert_allclose(early[2, 0], model.predict(start), rtol=1e-3)


@pytest.mark.slow
def test_the_export_gives_what_forward_does(each_kind, command):
    onnx = pytest.importorskip("onnx")
    from tests.export.runtime import assert_matches, run

    data, model = each_kind
    model.save("m")
    for out in ("m.onnx", "m.c"):
        assert command(f"export m {out} --quantiles").status == 0
    inputs = model.lay_out(data)[2][:, None].astype(np.float32)
    expected = model.with_quantiles().forward(model.weights, inputs)
    assert_matches(run(onnx.load("m.onnx"), inputs, model.initial_state(1)), expected)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 9, 60])
def test_the_report_and_flow_show_smoothing(command, write, rng, rows):
    write("a.csv", {"y": 50 + rng.normal(size=rows).cumsum()})
    assert command("train series a.csv --out m --epochs 2 --report r.html").status == 0
    page = Path("r.html").read_text("utf-8")
    assert "exponential smoothing and Theta" in page and "80% band" in page and "nan" not in page.split()
    assert "by exponential smoothing and Theta" in command("flow m a.csv").out
