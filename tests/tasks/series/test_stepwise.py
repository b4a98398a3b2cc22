"""``train series --horizon 0``."""

import numpy as np
import pandas as pd
import pytest

from loopgrad.tasks.series import train_series

TRAIN = "train series a.csv --horizon 0 --out m --hidden 8 --epochs 4 --window 24 --batch 16 --json"


def tanks():
    """Each tank holds its rain, and lets a share of it out at every step."""
    rain = np.random.default_rng(0).exponential(size=(2, 300))
    flow = [np.convolve(fall, (1 - k) * k ** np.arange(50))[:300] for fall, k in zip(rain, (0.3, 0.8))]
    days = np.tile(np.datetime64("2020-01-01") + np.arange(300).astype("m8[D]"), 2)
    frame = pd.DataFrame({"tank": np.repeat(["a", "b"], 300), "day": days, "rain": rain.ravel()})
    return frame.assign(flow=np.ravel(flow)).sample(frac=1, random_state=0).reset_index(drop=True)


@pytest.mark.slow
def test_a_number_at_each_step_comes_from_the_inputs_so_far_alone(command, predict):
    data = tanks()
    data.to_csv("a.csv", index=False)
    assert command(TRAIN, "--group", "tank").json["nse"] > 0.85
    data.drop(columns="flow").to_csv("b.csv", index=False)
    columns = predict("b.csv")
    assert columns == predict("a.csv") and list(columns) == ["tank", "day", "prediction"]
    assert columns["day"] == list(data.day.astype(str)) and columns["tank"] == list(data.tank)

    data["prediction"] = np.array(columns["prediction"], float)
    early = data[data.day < "2020-05-01"]
    early[["tank", "day", "rain"]].to_csv("c.csv", index=False)
    np.testing.assert_allclose(np.array(predict("c.csv")["prediction"], float), early.prediction, atol=1e-4)
    late = data.sort_values("day").groupby("tank").tail(50).groupby("tank")
    nse = [1 - np.mean((tank.prediction - tank.flow) ** 2) / tank.flow.var(ddof=0) for _, tank in late]
    score = command("evaluate m a.csv --last 50 --by series --json").json
    assert [row["nse"] for row in score["by_series"]] == pytest.approx(nse) and score["count"] == 100
    assert score["nse"] == pytest.approx(np.mean(nse)) and score["seen_in_training"] == 100


@pytest.mark.slow
@pytest.mark.parametrize("labels", [("off", "on"), ("0", "1")])
@pytest.mark.slow
def test_labels_give_a_class_at_each_step(command, write, predict, labels):
    x = np.random.default_rng(0).choice([-1.0, 1.0], 400)
    actual = np.array(labels)[(np.roll(x, 2) > 0).astype(int)]
    write("a.csv", {"x": x, "state": actual})
    result = command(TRAIN, "--report", "r.html").json
    assert result["metric"] == "accuracy" and result["value"] > 0.95
    columns = predict("a.csv")
    assert list(columns) == ["row", "prediction", *(f"p({label})" for label in labels)]
    assert np.mean(columns["prediction"] == actual) > 0.95
    assert command("flow m a.csv --out f.svg").status == 0


def test_forward_streams_and_agrees_with_the_tables_path():
    data = tanks().sort_values(["tank", "day"]).reset_index(drop=True)
    data.loc[[300, 320], "rain"] = np.nan
    data.loc[300:, "flow"] *= 1000
    model = train_series(data, horizon=0, group="tank", hidden=4, epochs=1, window=8).model
    inputs = np.c_[model.lay_out(data)[2][300:], np.ones(300)][:, None].astype(np.float32)
    _, state = model.forward(model.weights, inputs[:20], model.initial_state(1))
    streamed = model.forward(model.weights, inputs[20:], state)[0]
    np.testing.assert_allclose(streamed[:, 0, 0], model.predict(data)[320:], rtol=1e-3)
    assert np.isfinite(model.predict_frame(data[:50].assign(tank="new")).prediction).all()
