"""Files of series as people publish them: where the times are, and how they go on."""

import numpy as np
import pandas as pd
import pytest

from loopgrad.readers import as_table, read_table
from loopgrad.readers.source import Source
from loopgrad.readers.times.series import read_series, read_series_like


def wave(n):
    return np.round(50 + 10 * np.sin(np.arange(n)), 2)


@pytest.fixture
def read(tmp_path):
    def read(data, wide=False, **options):
        text = data if isinstance(data, str) else pd.DataFrame(data).to_csv(index=False)
        (tmp_path / "t.csv").write_text(text, "utf-8")
        return read_series(read_table(tmp_path / "t.csv", wide=wide), wide=wide, **options)

    return read


def values(data):
    return data.timeline.spread(data.table.numbers(data.target)[:, None])[:, 0]


def following(timeline, count=1):
    """The keys and times of the steps after the first series."""
    times = timeline.after(np.full(count, timeline.starts[1] - 1), 1 + np.arange(count))
    return {
        name: list(map(str, cells)) for name, cells in timeline.written(np.zeros(count, int), times).items()
    }


def open_hours(days, hours):
    return pd.DatetimeIndex([day + pd.Timedelta(hours=h) for day in days for h in hours])


WEEKS = pd.date_range("2019-01-07", periods=112, freq="W-MON")  # through 2020-W53
DAYS = pd.date_range("2020-10-01", periods=94)
MONTHS = pd.date_range("2015-01-01", periods=50, freq="MS")
CALENDARS = {
    "weekdays east of UTC": {"date": pd.bdate_range("2023-01-02", periods=52, tz="Asia/Seoul")},
    "weekdays in UTC": {"date": pd.bdate_range("2023-01-02", periods=52, tz="Asia/Seoul").tz_convert("UTC")},
    "days across summer time": {"date": pd.date_range("2023-02-01", periods=80, tz="Europe/Berlin")},
    "hours across summer time": {
        "date": pd.date_range("2023-10-27", periods=99, freq="h", tz="Europe/Berlin")
    },
    "sunday to thursday": {"d": pd.bdate_range("2023-01-01", periods=52, freq="C", weekmask="1111001")},
    "opening hours": {"t": open_hours(pd.bdate_range("2023-01-02", periods=21), [9, 9.5])},
    "opening hours of a week": {"t": open_hours(pd.date_range("2023-01-02", periods=8), [9, 10, 11])[:-1]},
    "last weekday": {"d": pd.date_range("2015-01-01", periods=64, freq="BME")},
    "first weekday": {"d": pd.date_range("2015-01-01", periods=63, freq="BMS")},
    "last weekday of a quarter": {"d": pd.date_range("2010-01-01", periods=35, freq="BQE")},
    "twice a month": {"d": pd.date_range("2020-01-01", periods=28, freq="SME")},
    "every tenth day": {"d": open_hours(MONTHS[:9], [0, 240, 480])[:-1]},
    "third friday": {"d": pd.date_range("2015-01-01", periods=40, freq="WOM-3FRI")},
    "last thursday": {
        "d": pd.date_range("2015-01-01", periods=40, freq=pd.offsets.LastWeekOfMonth(1, weekday=3))
    },
    "before 1678": {"d": np.arange("1659-01", "1690-01", dtype="M8[M]").astype(str)},
    "after 2261": {"d": np.arange("2262-03-01", "2262-05-01", dtype="M8[D]").astype(str)},
    "iso weeks": {"week": WEEKS[:105].strftime("%G-W%V")},
    "weeks as digits": {"yw": WEEKS[:105].strftime("%G%V")},
    "weeks with a dash": {"year_week": WEEKS[:105].strftime("%G-%V")},
    "year and week": {
        "year": WEEKS[:105].isocalendar().year.values,
        "week": WEEKS[:105].isocalendar().week.values,
    },
    # 2014 has 53 weeks that begin on Sunday, and 52 of ISO.
    "weeks from sunday": {"year": [2014] * 53 + [2015] * 5, "week": [*range(1, 54), *range(1, 6)]},
    "day of the year": {"year": DAYS.year, "doy": DAYS.day_of_year},
    "a day above 31": {"Year": DAYS.year, "Day": DAYS.day_of_year},
    "days and hours": {"Day": np.arange(98) // 24, "Hour": np.arange(98) % 24},
    "no year": {
        "Month": [2] * 48 + [3] * 2,
        "Day": [27] * 24 + [28] * 24 + [1] * 2,
        "Hour": np.arange(50) % 24,
    },
    "parts and a clock": {
        "year": 2020,
        "month": 1,
        "day": np.arange(50) // 2 + 1,
        "at": ["00:00:00", "12:00:00"] * 25,
    },
    "month codes": {"year": MONTHS.year, "period": MONTHS.strftime("M%m")},
    "korean": {"날짜": [f"{day.year}년 {day.month:02}월 {day.day:02}일" for day in DAYS]},
}


@pytest.mark.quick_cases(25)
@pytest.mark.parametrize("name", CALENDARS)
def test_times_go_on_as_their_calendar_does(read, name):
    frame = pd.DataFrame(CALENDARS[name])
    frame["y"] = wave(len(frame))
    data = read(frame[:-2])
    np.testing.assert_array_equal(values(data), frame["y"][:-2])
    assert not data.table.notes and not data.others
    expected = {name: list(cells[-2:].astype(str)) for name, cells in frame.drop(columns="y").items()}
    assert following(data.timeline, 2) == expected
    assert following(read_series_like(frame[-14:-2], data.meta)[1], 2) == expected


@pytest.mark.parametrize(
    "times, message",
    [
        ({"when": DAYS.strftime("%a %b %d %H:%M:%S %Y")}, "--date-format"),
        ({"date": DAYS[:47].repeat(2), "hour": [0, 1200] * 47}, "write 1330 as 13:30"),
    ],
)
def test_times_that_cannot_be_read_are_asked_about(read, times, message):
    with pytest.raises(ValueError, match=message):
        read(times | {"y": wave(94)})


def test_one_sunday_opens_no_others(read):
    days = pd.bdate_range("2023-01-02", periods=100).union(pd.to_datetime(["2023-01-15"]))
    assert following(read({"d": days, "y": wave(101)}).timeline) == {"d": ["2023-05-22"]}


def test_a_file_from_another_zone_is_moved_into_the_models(read):
    hours = pd.date_range("2023-01-02", periods=60, freq="h", tz="Asia/Seoul")
    data = read({"t": hours, "y": wave(60)})
    _, timeline = read_series_like({"t": hours.tz_convert("UTC"), "y": wave(60)}, data.meta)
    np.testing.assert_array_equal(timeline.times, data.timeline.times)


@pytest.mark.parametrize("step, order", [("h", 1), ("15min", 1), ("30min", -1)])
@pytest.mark.parametrize("zone, day", [("Europe/Berlin", "2023-10-28"), ("America/Sao_Paulo", "2018-02-17")])
def test_the_hour_that_comes_twice_keeps_its_order(read, step, order, zone, day):
    times = pd.date_range(day, periods=150, freq=step, tz=zone).tz_localize(None)
    data = read(pd.DataFrame({"t": times, "y": np.arange(150)})[::order])
    np.testing.assert_array_equal(values(data), np.arange(150))
    assert any("comes twice" in note for note in data.table.notes)


def test_any_other_repeated_hour_is_refused(read):
    times = list(pd.date_range("2023-06-01", periods=50, freq="h"))
    with pytest.raises(ValueError, match="is repeated, on line 4 and line 52"):
        read({"t": [*times, times[2]], "y": wave(51)})


@pytest.mark.parametrize("code", [-999, -9999.0, -99.9, 9999, 999.9, -32768, 1e20, 9.96921e36])
def test_a_sentinel_is_missing_in_training_and_later(read, code):
    y = wave(60)
    y[[5, 59]] = code
    data = read({"t": np.arange(60), "y": y})
    assert np.flatnonzero(np.isnan(values(data))).tolist() == [5, 59] and "missing" in data.table.notes[0]
    table, _ = read_series_like({"t": [1, 2], "y": [50, code]}, data.meta)
    np.testing.assert_array_equal(table.numbers(table.column("y")), [50, np.nan])


def test_nines_among_their_like_are_values(read):
    for y in (np.arange(-999, 1000, 37), np.r_[np.arange(100, 900, 20), 999, 999]):
        np.testing.assert_array_equal(values(read({"y": y})), y)


def test_a_code_of_ones_own_is_asked_about_and_can_be_named(read):
    frame = {
        "t": np.arange(60) - 200,
        "x": np.arange(60) % 3,
        "y": np.where(np.arange(60) % 9, wave(60), -200),
    }
    with pytest.raises(ValueError, match="--missing -200"):
        read(frame)
    assert np.nanmin(values(read(frame, missing=[""]))) == -200
    data = read(frame, missing=["-200", "x=0"])
    assert len(values(data)) == 60 and np.isnan(values(data)).sum() == 7
    assert np.isnan(data.table.numbers(data.table.column("x"))).sum() == 20


def test_series_may_have_several_keys(read):
    rows = [(s, i, t, 10 * t + i) for t in range(3) for s in ("EU", "NA") for i in (1, 2)]
    frame = pd.DataFrame(rows, columns=["region", "item", "t", "y"])
    with pytest.raises(ValueError, match=r"repeated for region EU.*--group"):
        read(frame, group="region")
    data = read(frame, group=["region", "item"])
    assert values(data).tolist() == [1, 11, 21, 2, 12, 22] * 2
    assert following(data.timeline) == {"region": ["EU"], "item": ["1"], "t": ["3"]}


def test_absent_rows_may_mean_zero_up_to_the_tables_end(read):
    text = "day,item,y\n2024-01-01,a,1\n2024-01-04,a,2\n2024-01-07,a,\n2024-01-07,b,4\n2024-01-08,b,5\n"
    data = read(text, group="item", gaps="zero")
    np.testing.assert_array_equal(values(data), [1, 0, 0, 2, 0, 0, np.nan, 0, 4, 5])
    assert following(data.timeline) == {"item": ["a"], "day": ["2024-01-09"]}
    table, _ = read_series_like(
        {"day": ["2024-02-01", "2024-02-03"], "item": ["a", "a"], "y": [7, 8]}, data.meta
    )
    assert table.numbers(table.column("y")).tolist() == [7, 0, 8]


WIDE = {
    "years": ("land,2001,2002,2003\nb,4,5,6\na,1,2,3\n", {"land": ["a"], "time": ["2004"]}),
    "every fifth year": ("land,1990,1995,2000\nb,4,5,6\na,1,2,3\n", {"land": ["a"], "time": ["2005"]}),
    "months": ("part,Nov-99,Dec-99,Jan-00\n7,1,2,3\n8,4,5,6\n", {"part": ["7"], "time": ["Feb-00"]}),
    "a spreadsheet's days": ("a,45322,45351,45382\nb,1,2,3\nc,4,5,6\n", {"a": ["b"], "date": ["2024-04-30"]}),
    "months of one year": ("shop,Jan,Feb,Mar\na,1,2,3\nb,4,5,6\n", {"shop": ["a"], "step": ["4"]}),
    "newest first": ("land,2003,2002,2001\na,3,2,1\nb,6,5,4\n", {"land": ["a"], "time": ["2004"]}),
    "more names, and totals": (
        "Source,A bank\n\nland,code,2000,2001,2002,2003,Total\na,A,..,1,2,3,6\nb,B,,4,5,6,15\nc,C,,,,,\n",
        {"land": ["a"], "time": ["2004"]},
    ),
    "in order, padded": ("V1,V2,V3,V4,V5\na,1,2,3,\nb,4,5,6,\n", {"V1": ["a"], "step": ["4"]}),
    "in order, ragged": ("a,1,2,3\nb,4,5,6,,\n", {"column 1": ["a"], "step": ["4"]}),
}


@pytest.mark.parametrize("name", WIDE)
def test_a_wide_table_has_a_series_in_each_row(read, tmp_path, name):
    data = read(WIDE[name][0], wide=True)
    assert values(data).tolist() == [1, 2, 3, 4, 5, 6]
    assert following(data.timeline) == WIDE[name][1]
    assert following(read_series_like(Source(tmp_path / "t.csv"), data.meta)[1]) == WIDE[name][1]


@pytest.mark.parametrize("header", [range(1980, 1988), "abcdefgh"])
@pytest.mark.parametrize("corner", ["name", ""])
def test_a_series_that_counts_is_no_header(read, header, corner):
    rows = [[corner, *header], ["up", *range(1, 9)], ["down", *range(100, 84, -2)]]
    data = read("".join(",".join(map(str, row)) + "\n" for row in rows), wide=True)
    assert data.timeline.names == ["down", "up"]


def test_a_matrix_has_no_names_and_a_files_rows_need_their_own(read):
    assert values(read_series(as_table(np.arange(6).reshape(2, 3)), wide=True)).tolist() == list(range(6))
    text = "a,x,1,2\na,y,3,4\n"
    with pytest.raises(ValueError, match="rows share a name"):
        read(text, wide=True)
    assert read(text, wide=True, group=[1, 2]).timeline.names == ["a / x", "a / y"]


def test_years_down_and_months_across_are_one_series(read):
    months = pd.date_range("2000-01", periods=12, freq="MS").strftime("%b")
    frame = pd.DataFrame(np.arange(36).reshape(3, 12), columns=months)
    frame.insert(0, "Year", [2000, 2001, 2002])
    with pytest.raises(ValueError, match="--wide"):
        read(frame)
    data = read(frame, wide=True)
    assert values(data).tolist() == list(range(36))
    assert following(data.timeline) == {"Year": ["2003"], "month": ["1"]}


@pytest.mark.parametrize(
    "names", [range(2000, 2010), [f"V{i}" for i in range(10)], MONTHS[:10].strftime("%b-%y")]
)
def test_a_wide_table_is_not_forecast_down_its_rows(read, names):
    frame = pd.DataFrame(wave(200).reshape(20, 10), columns=names)
    frame.insert(0, "name", [f"n{i}" for i in range(20)])
    with pytest.raises(ValueError, match="--wide"):
        read(frame)


@pytest.mark.parametrize(
    "index", [DAYS, DAYS.tz_localize("Asia/Seoul"), DAYS.to_period(), pd.Index(range(94), name="t")]
)
def test_an_index_is_a_column(index):
    series = pd.Series(wave(94), index)
    for given in (series, series[::-1], series.to_frame("y")[::-1]):
        data = read_series(as_table(given))
        np.testing.assert_array_equal(values(data), wave(94))
        assert next(iter(following(data.timeline).values()))[0][:10] in ("2021-01-03", "94")
        np.testing.assert_array_equal(read_series_like(given, data.meta)[1].times, data.timeline.times)


def test_every_level_of_an_index_is_a_column():
    index = pd.MultiIndex.from_product([DAYS[:3], ["b", "a"]], names=["day", "shop"])
    data = read_series(as_table(pd.DataFrame({"y": range(6)}, index)), group="shop")
    assert values(data).tolist() == [1, 3, 5, 0, 2, 4]


def test_a_model_of_a_bare_vector_reads_a_series_with_an_index():
    table, _ = read_series_like(pd.Series(wave(94), DAYS), read_series(as_table(wave(94))).meta)
    np.testing.assert_array_equal(table.numbers(table.column("column 1")), wave(94))
