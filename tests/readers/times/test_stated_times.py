"""A repeated ``--time`` and ``--freq``, and the questions that lead to them."""

import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from loopgrad.readers import as_table
from loopgrad.readers.source import Source
from loopgrad.readers.times.series import read_series, read_series_like
from loopgrad.tasks.series import train_series

FILES = Path(__file__).parents[1] / "files"
QUICK = "--out m --hidden 2 --epochs 1"


def with_target(times):
    frame = pd.DataFrame(times)
    return frame.assign(y=np.round(50 + 10 * np.sin(np.arange(len(frame))), 2))


def following(timeline, count):
    """The time's cells for the steps after the first series."""
    times = timeline.after(np.full(count, timeline.starts[1] - 1), 1 + np.arange(count))
    written = timeline.written(np.zeros(count, int), times)
    return {name: list(map(str, cells)) for name, cells in written.items()}


def read(frame, **options):
    """Reads a table, and checks that a model's file would let it be read again in the same way."""
    data = read_series(as_table(frame), **options)
    again = read_series_like(frame, json.loads(json.dumps(data.meta)))[1]
    np.testing.assert_array_equal(again.times, data.timeline.times)
    return data


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    "name, asked, options, expected",
    [
        (
            "event_rows.csv",
            None,
            "--target Temp",
            {"Date Time": [f"2024-03-11 0{h}:00:00" for h in (3, 4, 5)]},
        ),
        ("trailing_flag.txt", None, "--target tmax", {"yyyy": ["2023"] * 3, "mm": ["1", "2", "3"]}),
        ("twice_monthly.csv", "--freq SMS", "", {"date": ["2021-01-14", "2021-01-28", "2021-02-14"]}),
        (
            "headerless_parts.csv",
            "--time 'column 1' --time 'column 2'",
            "",
            {"column 1": ["2017"] * 3, "column 2": ["1", "2", "3"]},
        ),
        (
            "day_period.csv",
            "--time SETTLEMENT_DATE --time SETTLEMENT_PERIOD",
            "",
            {"SETTLEMENT_DATE": ["2023-01-15"] * 3, "SETTLEMENT_PERIOD": ["1", "2", "3"]},
        ),
    ],
)
def test_the_advice_of_a_question_gives_the_right_times(
    command, predict, tmp_path, name, asked, options, expected
):
    shutil.copy(FILES / name, tmp_path)
    train = f"train series {name} --horizon 3 {options} {QUICK}"
    if asked:
        assert asked in command(train).err
    result = command(train, *shlex.split(asked or ""))
    assert result.status == 0, result.err
    predicted = predict(name)
    assert {column: predicted[column] for column in expected} == expected
    assert command(f"evaluate m {name} --last 6").status == 0


def parts(times, *names):
    return {f"c{i}": getattr(times, name) for i, name in enumerate(names)}


DAYS = pd.date_range("2019-11-20", periods=409)
HOURS = pd.date_range("2020-02-25", periods=121, freq="h")
TENS = pd.date_range("2020-02-28", periods=289, freq="10min")
QUARTERS = pd.date_range("2020-02-28", periods=193, freq="15min")
MONTHS = pd.date_range("2010-01-01", periods=49, freq="MS")
WEEKS = pd.date_range("2019-01-07", periods=106, freq="W-MON").isocalendar().reset_index(drop=True)
PARTS = {
    "year, month and day": (parts(DAYS, "year", "month", "day"), "1 day"),
    "down to seconds": (
        parts(
            pd.date_range("2020-01-01", periods=41, freq="15s"),
            "year",
            "month",
            "day",
            "hour",
            "minute",
            "second",
        ),
        "15 s",
    ),
    "year and quarter": (parts(MONTHS[::3], "year", "quarter"), "3 months"),
    "year and week": ({"a": WEEKS.year.astype(int), "b": WEEKS.week.astype(int)}, "1 week"),
    "year and day of the year": (parts(DAYS, "year", "day_of_year"), "1 day"),
    "some days of one year": (parts(DAYS[50:150], "year", "day_of_year"), "1 day"),
    "year, day and hour": (parts(HOURS, "year", "day_of_year", "hour"), "1 hour"),
    "year, day and hhmm": (
        parts(TENS, "year", "day_of_year") | {"t": TENS.hour * 100 + TENS.minute},
        "10 minutes",
    ),
    "date and clock": ({"d": HOURS.strftime("%d/%m/%Y"), "t": HOURS.strftime("%H:%M:%S")}, "1 hour"),
    "digits and period": ({"d": TENS.strftime("%Y%m%d"), "p": np.arange(289) % 144}, "10 minutes"),
    "hours from 1 to 24": ({"d": HOURS.strftime("%F"), "hour": HOURS.hour + 1}, "1 hour"),
    "every third hour": ({"d": HOURS[::3].strftime("%F"), "h": HOURS[::3].hour}, "3 hours"),
    "hour and interval": (
        {"d": QUARTERS.strftime("%F"), "h": QUARTERS.hour + 1, "i": QUARTERS.minute // 15 + 1},
        "15 minutes",
    ),
    "seven lessons a day": (
        {"d": DAYS[:9].repeat(7).strftime("%F")[:-6], "p": np.arange(57) % 7 + 1},
        "12342.9 s",
    ),
    "halves of a year": ({"a": 2000 + np.arange(21) // 2, "b": np.arange(21) % 2 + 1}, "1"),
    "a count and its periods": ({"a": np.arange(41) // 5, "b": np.arange(41) % 5 + 1}, "1"),
}


@pytest.mark.parametrize("name", PARTS)
def test_the_parts_of_a_time_are_put_in_order_and_continued(name):
    times, step = PARTS[name]
    frame = with_target(times)
    data = read(frame[:-2][::-1].reset_index(drop=True), time=list(times))
    assert data.target.numbers[data.timeline.rows].tolist() == frame["y"][:-2].tolist()
    assert data.timeline.clock.describe_step() == step and not data.others
    assert following(data.timeline, 2) == {name: list(frame[name][-2:].astype(str)) for name in times}


def test_named_parts_may_be_given_in_any_order():
    frame = with_target({"Month": MONTHS.strftime("%b"), "Year": MONTHS.year})
    assert following(read(frame, time=["Month", "Year"]).timeline, 1) == {"Year": ["2014"], "Month": ["2"]}


@pytest.mark.parametrize("lengths", [(48, 46, 48, 50, 48), (48, 48, 50)])
def test_days_on_which_clocks_change_keep_their_periods(lengths):
    periods = np.concatenate([np.arange(1, length + 1) for length in lengths])
    frame = with_target({"d": DAYS[: len(lengths)].repeat(lengths), "p": periods})
    timeline = read(frame, time=["d", "p"]).timeline
    is_row = timeline.rows >= 0
    assert timeline.rows[is_row].tolist() == list(range(len(frame))) and timeline.clock.seasons()[0] == 48
    assert timeline.written(timeline.series[is_row], timeline.times[is_row])["p"] == periods.tolist()
    assert following(timeline, 49)["p"] == [*map(str, range(1, 49)), "1"]


def test_periods_and_the_step_are_stated_in_python_too():
    frame = with_target({"d": DAYS[:6].repeat(10), "p": np.arange(60) % 10 + 17})
    model = train_series(frame, time=["d", "p"], freq="30min", horizon=2, hidden=2, epochs=1).model
    assert model.meta["clock"]["periods"] == 48
    with pytest.raises(ValueError, match="from 1 to 48"):
        model.predict(frame.assign(p=frame["p"] + 40))


@pytest.mark.parametrize(
    "times, message",
    [
        (parts(MONTHS, "month", "year"), "name it first"),
        (parts(DAYS, "day", "month", "year"), "name it first"),
        ({"a": MONTHS.strftime("%Y-%m"), "b": 1}, "has no day"),
        ({"a": TENS.strftime("%F"), "b": TENS.hour * 60 + TENS.minute}, "count up by one"),
        ({"a": (97 + np.arange(60) // 12) % 100, "b": np.arange(60) % 12 + 1}, "four digits"),
        (parts(DAYS[50:80], "year", "day_of_year"), "weeks or days"),
        ({"a": DAYS, "b": 0.5}, "whole numbers"),
    ],
)
def test_parts_that_make_no_time_are_refused(times, message):
    with pytest.raises(ValueError, match=message):
        read(with_target(times), time=list(times))


@pytest.mark.parametrize(
    "times",
    [
        parts(MONTHS[::-1], "year", "month"),
        parts(DAYS[50:150], "year", "month", "day"),
        {"a": MONTHS.year % 100, "b": MONTHS.month},
        {"a": MONTHS.year + MONTHS.month / 12},
        {"a": 1.7e9 + 600 * np.arange(40)},
        {"a": 45000 + np.arange(40)},
    ],
)
def test_numbers_that_move_like_a_time_are_asked_about(times):
    with pytest.raises(ValueError, match=" ".join(f"--time {name}" for name in times)):
        read(with_target(times))
    assert not read(with_target(times), ignore=list(times)).timeline.clock.roles


def test_amounts_in_the_range_of_times_are_no_question():
    rng = np.random.default_rng(0)
    amounts = {"level": rng.normal(1800, 5, 60), "total": 20_000 + rng.integers(0, 90, 60).cumsum()}
    assert len(read(with_target(amounts | {"n": np.arange(60)})).others) == 3


@pytest.mark.parametrize(
    "alias",
    ["30min", "2h", "D", "B", "bh", "W-FRI", "2W", "SMS", "SME", "MS", "ME", "BME", "QS", "YE", "WOM-3FRI"],
)
def test_a_stated_step_goes_on_as_pandas_does_and_shows_the_gaps(alias):
    times = pd.date_range("2020-01-01", periods=22, freq=alias)
    kept = [0, 1, 3, 5, 7, 9, 11, 12, 14, 16, 18]  # The commonest distance is two steps.
    data = read(with_target({"t": times[kept]}), freq=alias)
    assert np.flatnonzero(data.timeline.rows >= 0).tolist() == kept
    assert list(pd.to_datetime(following(data.timeline, 3)["t"])) == list(times[19:])


@pytest.mark.parametrize("alias, same", [("H", "h"), ("30T", "30min"), ("M", "ME"), ("A", "YE"), ("d", "D")])
def test_the_aliases_of_older_pandas_are_taken(alias, same):
    frame = with_target({"t": pd.date_range("2020-01-01", periods=9, freq=same)})
    assert read(frame, freq=alias).timeline.clock.seconds == read(frame).timeline.clock.seconds


@pytest.mark.parametrize(
    "times, alias, message",
    [
        (HOURS, "D", "does not resample"),
        (DAYS, "h", "most steps empty"),
        (DAYS, "30m", "not a step"),
        (DAYS, "fortnight", "not a step"),
        (DAYS, "0D", "forward"),
        (np.arange(30), "D", "needs dates"),
    ],
)
def test_a_step_that_does_not_fit_is_refused(times, alias, message):
    with pytest.raises(ValueError, match=message):
        read(with_target({"t": times}), freq=alias)


@pytest.mark.parametrize("days, after", [((14, 28), ["14", "28"]), ((15, 30), ["15", "30"])])
def test_two_fixed_days_stay_two_though_one_is_sometimes_the_last(days, after):
    times = [
        month + pd.Timedelta(days=min(day, month.days_in_month) - 1) for month in MONTHS[:24] for day in days
    ]
    timeline = read(with_target({"t": times})).timeline
    assert len(timeline.rows) == 48 and following(timeline, 2)["t"] == [f"2012-01-{day}" for day in after]


def test_dates_round_the_turn_of_the_month_are_asked_about():
    frame = with_target({"t": MONTHS + pd.to_timedelta(np.resize([0, 0, -1, 0, 2, 0, -2], 49), "D")})
    with pytest.raises(ValueError, match="--freq MS"):
        read(frame)
    timeline = read(frame, freq="MS").timeline
    assert len(timeline.rows) == 49 and following(timeline, 1)["t"] == ["2014-02-01"]


def test_every_second_week_is_no_question():
    times = pd.date_range("2020-01-03", periods=30, freq="2W") + pd.to_timedelta(
        np.resize([0, 0, 1, 0, 0, 0, 0], 30), "D"
    )
    assert read(with_target({"t": times})).timeline.clock.describe_step() == "2 weeks"


@pytest.mark.parametrize(
    "time, after",
    [
        ("2024-03-01", "2024-03-02"),
        ("2024-03", "2024-04"),
        ("2024Q4", "2025Q1"),
        ("2024-W09", "2024-W10"),
        ("2024-03-01 05:00", "2024-03-01 06:00:00"),
    ],
)
def test_a_single_row_steps_by_the_finest_unit_that_it_shows(time, after):
    data = read({"date": [time], "y": [5000]})
    assert following(data.timeline, 1) == {"date": [after]} and "--freq" in data.table.notes[0]


@pytest.mark.parametrize("gaps", ["missing", "zero"])
def test_events_between_the_readings_are_no_steps(gaps):
    readings = with_target({"t": HOURS[:40]})
    readings.loc[20, "y"] = np.nan
    offsets = pd.to_timedelta(["-13min", "3s", "5h58min", "9h30min", "9h30min", "39h7min", "40h2s"])
    frame = pd.concat([readings, pd.DataFrame({"t": HOURS[0] + offsets})], ignore_index=True)
    data = read(frame, gaps=gaps)
    np.testing.assert_array_equal(data.target.numbers[data.timeline.rows], readings["y"])
    assert following(data.timeline, 1)["t"] == [str(HOURS[40])] and "7 rows" in data.table.notes[0]


def test_rows_to_forecast_that_lie_on_the_steps_are_kept():
    frame = with_target({"t": HOURS[:40]})
    frame.loc[37:, "y"] = np.nan
    assert read(frame).timeline.rows.tolist() == list(range(40))


def test_a_clock_has_its_newer_fields_only_when_they_are_used():
    assert not {"freq", "periods"} & read_series(Source(FILES / "dashes.csv")).meta["clock"].keys()
