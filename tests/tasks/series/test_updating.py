"""``train series --from``."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from loopgrad import storage
from loopgrad.tasks.model_file import load_model
from loopgrad.tasks.series import Forecaster, Smoother, train_series

DAYS = np.datetime64("2024-01-01") + np.arange(400).astype("m8[D]")
OLDER = Path(__file__).parents[1]


def shops(names, first, end, effect=3):
    """Each day's sales follow the visits of the day before."""
    frames = []
    for name in names:
        visits, noise = np.random.default_rng(ord(name)).normal(size=(2, 400))
        sales = ord(name) + effect * np.roll(visits, 1) + 0.1 * noise
        frames.append(pd.DataFrame({"shop": name, "day": DAYS, "visits": visits, "sales": sales})[first:end])
    return pd.concat(frames)


@pytest.fixture(scope="module")
def earlier():
    return train_series(shops("bd", 0, 150), group="shop", hidden=8, epochs=2).model


def test_a_few_new_rows_keep_what_was_learned_and_add_a_series(earlier):
    run = train_series(shops("ab", 150, 162), start_from=earlier)
    assert run.model.meta["groups"] == ["b", "d", "a"] and run.history[0].score.value < 1
    later = run.model.evaluate(shops("abd", 0, 250), last=88, by="series")
    assert later.extra["seen_in_training"] == 0 and max(row["rmse"] for row in later.extra["by_series"]) < 0.6
    assert run.model.evaluate(shops("b", 100, 170)).extra["seen_in_training"] == 61


def test_a_changed_world_is_learned(earlier):
    model = train_series(shops("bd", 150, 350, effect=6), start_from=earlier).model
    test = shops("bd", 300, 400, effect=6)
    assert model.evaluate(test, last=50).value < 0.6 * earlier.evaluate(test, last=50).value


def test_only_rows_that_the_earlier_model_never_saw_are_evidence(earlier):
    assert train_series(shops("bd", 0, 155), start_from=earlier).score.count == 10
    again = train_series(shops("bd", 0, 150), start_from=earlier).score
    assert not again.beats_baseline and "flatters" in again.remarks[-1]


def test_an_update_resumes(earlier, tmp_path):
    data, options = shops("ab", 100, 200), {"schedule": "constant", "start_from": earlier}
    whole = train_series(data, epochs=2, **options).model
    train_series(data, epochs=1, out=tmp_path / "m", **options)
    resumed = train_series(data, epochs=2, out=tmp_path / "m", resume=True).model
    np.testing.assert_equal(*(storage.named_arrays(model.weights) for model in (resumed, whole)))


def test_smoothing_gains_a_net_once_the_rows_allow_one():
    model = train_series(shops("b", 0, 6), group="shop", hidden=8, epochs=2).model
    model = train_series(shops("b", 0, 9), start_from=model).model
    assert type(model) is Smoother
    run = train_series(shops("b", 0, 200), start_from=model)
    assert isinstance(run.model, Forecaster) and run.score.value < 0.3


@pytest.mark.parametrize(
    "option",
    [
        {"horizon": 2},
        {"season": 5},
        {"quantiles": [0.2]},
        {"known": "visits"},
        {"target": "visits"},
        {"group": "visits"},
        {"time": "visits"},
        {"ignore": ["visits"]},
        {"gaps": "zero"},
        {"freq": "W"},
        {"wide": True},
        {"window": 11},
    ],
    ids=str,
)
def test_an_option_that_contradicts_the_model_is_refused(earlier, option):
    with pytest.raises(ValueError, match=f"{next(iter(option))}="):
        train_series(shops("b", 150, 200), start_from=earlier, **option)


def test_older_forecasters(command):
    shutil.copy(OLDER / "format-2/shops.csv", "a.csv")
    repeated = "--horizon 3 --group shop --known promo --gaps missing"
    result = command(
        f"train series a.csv --out m {repeated} --from", OLDER / "format-2/forecast-many.safetensors"
    )
    assert result.status == 0, result.err
    assert load_model("m").meta["gaps"] == "missing" and command("predict m a.csv").status == 0
    assert "format 1" in command("train series a.csv --from", OLDER / "format-1/shops.safetensors").err


@pytest.mark.slow
@pytest.mark.parametrize("classes", [False, True])
def test_a_target_at_each_step_gains_series_and_classes(classes):
    def table(names, first, end, top):
        data = shops(names, first, end)
        labels = np.select([data.visits < 0, data.visits < top], ["low", "mid"], "high")
        return data.assign(sales=labels if classes else 2 * data.visits)

    options = {"group": "shop", "hidden": 8, "epochs": 2, "window": 8}
    start = train_series(table("bd", 0, 100, top=9), horizon=0, **options).model
    new = table("ab", 100, 300, top=1)
    run = train_series(new, start_from=start, epochs=4)
    assert run.model.meta["groups"] == ["b", "d", "a"]
    assert run.history[0].score.value == pytest.approx(start.evaluate(new, last=30).value, rel=0.05)
    score = run.model.evaluate(table("abd", 300, 400, top=1))
    assert score.beats_baseline
    if classes:
        assert list(run.model.labels) == ["low", "mid", "high"] and score.value > 0.88
