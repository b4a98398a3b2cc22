import numpy as np
import pytest

from loopgrad import pytree
from loopgrad.readers import as_table
from loopgrad.tasks.series import series_task, train_series

QUICK = {"hidden": 8, "epochs": 2}
TRAIN = "train series a.csv --out m --hidden 8 --epochs 2 --json"


def noise(n, seed=0):
    return np.random.default_rng(seed).standard_normal(n)


def monthly(t):
    return 100 + 2 * t + 20 * np.sin(2 * np.pi * t / 12)


def months(n):
    return np.datetime64("2000-01") + np.arange(n).astype("m8[M]")


def task(data, horizon=1, group=None):
    return series_task(as_table(data), QUICK, horizon=horizon, group=group)


def test_a_trend_and_a_season_are_continued_in_the_files_units(command, write, predict):
    values = monthly(np.arange(120)) + 0.3 * noise(120)
    order = np.random.default_rng(0).permutation(120)
    write("a.csv", {"month": months(120)[order], "sales": values[order]})
    trained = command(TRAIN, "--horizon", 6).json
    assert trained["value"] < 2 and trained["season"] == 12
    assert trained["seasonal_baseline"] == pytest.approx(24, abs=1)
    columns = predict("a.csv")
    assert columns["month"] == [f"2010-0{m}" for m in range(1, 7)]
    np.testing.assert_allclose(np.array(columns["prediction"], float), monthly(np.arange(120, 126)), atol=2)


def test_the_score_is_that_of_the_predictions_and_skips_missing_targets():
    values = np.cumsum(noise(80))
    values[[0, 1, 40, 74, 79]] = np.nan
    model = train_series(values, **QUICK).model
    score = model.evaluate(values, last=5)
    rows = np.array([75, 76, 77, 78])
    errors = [
        model.forward(model.weights, np.float32(values[:t, None, None]))[0][-1] - values[t] for t in rows
    ]
    assert score.count == 4
    assert score.value == pytest.approx(np.sqrt(np.mean(np.square(errors))), rel=1e-4)
    rules = {
        "the last value": values[[73, 75, 76, 77]],
        "the mean of the last 12 steps": [np.nanmean(values[t - 12 : t]) for t in rows],
        "the mean so far": [np.nanmean(values[:t]) for t in rows],
    }
    expected = {name: np.sqrt(np.mean((values[rows] - rule) ** 2)) for name, rule in rules.items()}
    assert score.extra["baselines"] == pytest.approx(expected)
    assert score.baseline == pytest.approx(min(expected.values()))
    assert score.baseline_name == min(expected, key=expected.get)


def test_another_columns_past_is_used_but_not_its_present():
    cause = noise(400)
    late = train_series({"cause": cause, "y": np.roll(cause, 1)}, **QUICK).score
    at_once = train_series({"cause": cause, "y": cause}, **QUICK).score
    assert late.value < 0.1 and at_once.value > 0.8


def test_the_net_learns_what_the_linear_path_cannot():
    values = [0.3]
    for shock in noise(1200):
        values.append(1 - 1.8 * abs(values[-1]) + 0.01 * shock)
    run = train_series(np.array(values), hidden=8, epochs=8, window=8, lr=0.02, dropout=0)
    assert run.score.value < 0.4 * run.history[0].score.value


def test_the_validation_part_reaches_neither_scales_nor_training_batches():
    data = {"x": noise(200, 1), "kind": np.array(["a", "b"] * 100), "y": np.cumsum(noise(200))}
    data["y"][165:170] = np.nan
    first = task(data)
    later = ~first.data.training
    second = task(
        {"x": data["x"] + 50 * later, "kind": np.where(later, "c", data["kind"]), "y": data["y"] - 99 * later}
    )
    for name in ("center", "scale", "quiet", "shown", "features", "negative"):
        assert first.model.meta[name] == second.model.meta[name]
    # Validation does choose the linear form, so the second is given the first's.
    second._fit(second.model.settings, first.model.meta, second.data.training)
    for one, other in zip(*(each.batches(np.random.default_rng(0)) for each in (first, second))):
        np.testing.assert_equal((one.steps, one.rows), (other.steps, other.rows))


@pytest.mark.slow
def test_forward_streams_and_agrees_with_the_tables_path():
    data = {
        "day": np.datetime64("2020-01-01") + np.arange(90).astype("m8[D]"),
        "x": noise(90),
        "y": np.exp(np.arange(90) / 20),
    }
    data["y"] *= 1 + 0.02 * noise(90, 1)
    data["y"][50] = np.nan
    data["y"][[0, -3, -2, -1]] = data["x"][[0, 1, 70]] = np.nan
    data["z"] = noise(90, 2)
    model = train_series(data, "y", horizon=3, known="x", **QUICK).model
    model.meta["net_share"] = 1.0
    model.weights = pytree.map_leaves(lambda w: w + 0.1, model.weights)
    inputs = model.lay_out(data)[2][:, None].astype(np.float32)
    _, state = model.forward(model.weights, inputs[:51], model.initial_state(1))
    streamed, _ = model.with_quantiles().forward(model.weights, inputs[51:], state)
    np.testing.assert_allclose(streamed[-4, 0], model.predict_frame(data).iloc[:, 1:], rtol=1e-3)
    early = {name: cells[:9] for name, cells in data.items()} | {"y": np.r_[data["y"][:6], [np.nan] * 3]}
    np.testing.assert_allclose(
        model.forward(model.weights, inputs[:6])[0][-1, 0], model.predict(early), rtol=1e-3
    )


def stores(sizes):
    days = np.datetime64("2024-01-01") + np.arange(70).astype("m8[D]")
    week = 1 + 0.3 * (np.arange(70) % 7 == 1)
    return {
        "date": np.repeat(days, len(sizes)),
        "store": list(sizes) * 70,
        "sales": (np.outer(week, list(sizes.values()))).ravel() * (1 + 0.005 * noise(70 * len(sizes))),
    }


def test_groups_are_scaled_and_forecast_apart(command, write, predict):
    write("a.csv", stores({"big": 1e6, "small": 1}))
    refused = command(TRAIN)
    assert refused.status == 1
    assert "2024-01-01 (date) is repeated, on line 2 and line 3" in refused.err and "--group" in refused.err
    trained = command(TRAIN, "--group", "store", "--horizon", 2).json
    assert trained["value"] < trained["baseline"]
    write("b.csv", stores({"big": 1e6, "new": 500, "small": 1}))
    columns = predict("b.csv")
    assert columns["store"] == ["big", "big", "new", "new", "small", "small"]
    assert columns["date"] == ["2024-03-11", "2024-03-12"] * 3
    expected = [1e6, 1.3e6, 500, 650, 1, 1.3]
    np.testing.assert_allclose(np.array(columns["prediction"], float), expected, rtol=0.03)
    assert command("evaluate m b.csv --last 7 --json").json["count"] == 21


DAYS = np.datetime64("2023-12-01") + np.arange(60).astype("m8[D]")
HOURS = [moment.tolist() for moment in np.datetime64("2023-12-29T12") + np.arange(60).astype("m8[h]")]


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(
    ("times", "following"),
    [
        ({"d": [f"{day.tolist():%d/%m/%Y}" for day in DAYS]}, {"d": "30/01/2024"}),
        ({"d": np.busday_offset("2024-01-01", np.arange(60))}, {"d": "2024-03-25"}),
        ({"d": months(50)[1:] - np.timedelta64(1, "D")}, {"d": "2004-02-29"}),
        ({"d": [f"{2000 + i // 4}Q{i % 4 + 1}" for i in range(42)]}, {"d": "2010Q3"}),
        ({"date": [f"{day.tolist():%Y%m%d}" for day in DAYS]}, {"date": "20240130"}),
        ({"date": np.arange(45_261, 45_321)}, {"date": "2024-01-30"}),
        ({"t": HOURS}, {"t": "2024-01-01 00:00:00"}),
        (
            {"d": [t.date() for t in HOURS], "t": [t.time() for t in HOURS]},
            {"d": "2024-01-01", "t": "00:00:00"},
        ),
        (
            {part: [getattr(t, part) for t in HOURS] for part in ("year", "month", "day", "hour")},
            {"year": "2024", "month": "1", "day": "1", "hour": "0"},
        ),
        ({"year": np.arange(1960, 2020)}, {"year": "2020"}),
        ({"time": np.round(np.arange(60) * 0.1, 1)}, {"time": "6"}),
        ({}, {"row": "61"}),
    ],
)
def test_times_are_continued_as_they_were_written(command, write, predict, times, following):
    write("a.csv", times | {"y": noise(len(next(iter(times.values()), DAYS)))})
    assert command(TRAIN).status == 0
    assert {name: cells[0] for name, cells in list(predict("a.csv").items())[:-4]} == following


def test_an_absent_date_is_a_missing_value():
    values = noise(60)
    absent = task({"d": np.delete(DAYS, [10, 11]), "y": np.delete(values, [10, 11])})
    values[[10, 11]] = np.nan
    np.testing.assert_array_equal(absent.data.inputs, task({"d": DAYS, "y": values}).data.inputs)


def test_a_mistyped_year_does_not_fill_the_memory():
    assert len(task({"t": [HOURS[0].replace(year=1023), *HOURS[1:]], "y": noise(60)}).data.inputs) <= 180


@pytest.mark.parametrize(
    "values", [np.full(40, 5.0), np.zeros(40), np.arange(40.0), 1e9 + np.arange(40.0) % 2]
)
def test_exact_series_are_continued(values):
    assert train_series(values[:-1], **QUICK).model.predict(values[:-1])[0] == pytest.approx(
        values[-1], abs=0.02
    )


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ({"x": noise(6), "y": noise(6)}, {"horizon": 0}, "too short"),
        (noise(30), {"season": 10**9}, "too long"),
        (noise(30), {"horizon": -1}, "horizon must be"),
        (noise(60), {"quantiles": [10, 90]}, "between 0 and 1"),
        (noise(60), {"season": 0}, "season= must be"),
        ({"x": noise(60), "y": noise(60)}, {"known": "y"}, "does not read"),
        ({"x": noise(60), "y": noise(60)}, {"horizon": 0, "known": "x"}, "not for horizon=0"),
        (noise(60), {"horizon": 0}, "no other column"),
        ({"y": noise(60), "d": DAYS}, {}, "no numbers to forecast"),
        ({"date": ["the first"] * 60, "y": noise(60)}, {}, "date_format="),
    ],
)
def test_mistakes_name_the_cause(data, options, message):
    with pytest.raises(ValueError, match=message):
        train_series(data, **options)


def test_a_comma_that_training_never_saw_is_not_guessed_at(command, write, tmp_path):
    write("a.csv", {"d": DAYS, "y": np.round(5 + noise(60), 3)})
    (tmp_path / "b.csv").write_text("d;y\n" + "".join(f"{day};5,125\n" for day in DAYS))
    command(TRAIN)
    assert "may mark decimals or thousands" in command("predict m b.csv").err


def test_another_step_is_refused():
    model = train_series({"d": DAYS, "y": noise(60)}, **QUICK).model
    with pytest.raises(ValueError, match="steps of 1 hour, but the model learned steps of 1 day"):
        model.predict({"d": HOURS, "y": noise(60)})


@pytest.mark.parametrize("spelling", ["%d/%m/%Y %H:%M", "%Y%m%d_%Hh"])
def test_a_date_format_with_hours_is_remembered(command, write, predict, spelling):
    *times, after = [
        t.strftime(spelling)
        for t in (np.datetime64("2020-01-01T00") + np.arange(61).astype("m8[h]")).tolist()
    ]
    write("a.csv", {"when": times, "y": noise(60)})
    assert command(TRAIN, "--date-format", spelling).status == 0
    assert predict("a.csv")["when"] == [after]


@pytest.mark.parametrize(
    "name, spelling, unit, option",
    [
        ("month", "%Y.%m", "M", ""),
        ("OrderDate", "%Y%m", "M", ""),
        ("observed", "%Y%m%d", "D", ""),
        ("observed", "%Y%m", "M", "--time observed"),
    ],
)
def test_dates_that_look_like_numbers_are_ordered_and_continued(
    command, write, predict, name, spelling, unit, option
):
    days = np.datetime64("2020-01", unit) + np.arange(61).astype(f"m8[{unit}]")
    *times, after = [day.strftime(spelling) for day in days.tolist()]
    write("a.csv", {name: times[::-1], "y": np.arange(60)[::-1]})
    assert command(f"{TRAIN} {option}").status == 0
    forecast = predict("a.csv")
    assert forecast[name] == [after]
    assert float(forecast["prediction"][0]) == pytest.approx(60, abs=0.1)


def test_a_date_format_that_fits_no_column_is_refused(command, write):
    write("a.csv", {"when": [f"week {i}" for i in range(60)], "y": noise(60)})
    assert "no column of times fits --date-format" in command(f"{TRAIN} --date-format %d/%m/%Y").err


@pytest.mark.parametrize("day", [28, 30, 31])
def test_monthly_dates_keep_their_day_after_february(command, write, predict, day):
    each, one = months(65), np.timedelta64(1, "D")
    dates = np.minimum(each[:-1] + (day - 1) * one, each[1:] - one).astype(str)
    write("a.csv", {"date": dates[:-2], "y": noise(62)})
    assert command(f"{TRAIN} --horizon 2").status == 0
    assert predict("a.csv")["date"] == list(dates[-2:])


def test_an_hour_of_the_day_that_is_taken_for_the_time_says_what_to_do(command, write):
    write("a.csv", {"hour": np.arange(60) % 24, "y": noise(60)})
    assert "if hour is not the time, leave it out with --ignore" in command(TRAIN).err
    assert command(f"{TRAIN} --ignore hour").status == 0


def test_dates_are_not_continued_past_the_year_9999(command, write):
    dates = list((np.datetime64("2020-01-01") + np.arange(60).astype("m8[D]")).astype(str))
    write("a.csv", {"date": dates, "y": noise(60)})
    write("b.csv", {"date": [*dates[1:], "9999-12-31"], "y": noise(60)})
    assert command(TRAIN).status == 0
    assert "past the year 9999" in command("predict m b.csv").err
