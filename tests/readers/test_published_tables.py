"""Tables in the forms that statistics offices, weather services, R, Stata and spreadsheets give them."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from loopgrad.readers import as_table, read_table
from loopgrad.readers.cleaning import cleaned
from loopgrad.readers.source import Source
from loopgrad.readers.times.series import read_series, read_series_like
from loopgrad.tasks.series import train_series

N = 48
Y = np.round(20 + 10 * np.sin(np.arange(N)), 2)
YEARS = range(1970, 1970 + N)
QUARTERS = pd.period_range("2000Q1", periods=N, freq="Q")
MONTHS = pd.date_range("2010-01-01", periods=N, freq="MS")
DAYS = pd.date_range("2020-01-01", periods=N)
HOURS = pd.date_range("2020-03-13", periods=N, freq="h")
TENS = pd.date_range("2020-01-01 20:00", periods=N, freq="10min")
WEEKS = [(2015, week) for week in range(30, 53)] + [(2016, week) for week in range(1, 26)]
GERMAN = "Januar Februar März April Mai Juni Juli August September Oktober November Dezember"


def text(header, times, form="{}", values=Y, order=1):
    rows = [f"{form.format(time)},{value}\n" for time, value in zip(times, values, strict=True)]
    return f"{header},y\n" + "".join(rows[::order])


@pytest.fixture
def read(tmp_path):
    def read(text, wide=False, date_format=None, decimal=None, **options):
        """The target at each step and the next time, which a model must find again in the same file."""
        (path := tmp_path / "t.csv").write_text(text, "utf-8")
        data = read_series(
            read_table(path, None, date_format, wide=wide, decimal=decimal), wide=wide, **options
        )
        timeline = data.timeline
        np.testing.assert_array_equal(read_series_like(Source(path), data.meta)[1].times, timeline.times)
        data.table.decimal_to_keep(data.target)
        later = timeline.written(np.zeros(1, int), timeline.after(timeline.starts[1:2] - 1, [1]))
        values = timeline.spread(data.table.numbers(data.target)[:, None])[:, 0]
        return values, "|".join(str(cells[0]) for cells in later.values())

    return read


READ = {
    "hours with dots": (text("Date,Time", HOURS, "{0:%d/%m/%Y,%H.%M.%S}"), "15/03/2020|00:00:00"),
    "dots after a date": (text("Date", HOURS, "{:%d.%m.%Y %H.%M}"), "15.03.2020 00:00:00"),
    "dots that could be dates": (text("Time", [f"10.{i // 6:02}.{i % 6}0" for i in range(N)]), "10:08:00"),
    "a clock past midnight": (text("time", TENS, "{:%H:%M}"), "4:00:00"),
    "mm for minutes": (text("#YY,MM,DD,hh,mm", TENS, "{:%Y,%m,%d,%H,%M}"), "2020|1|2|4|0"),
    "few days as digits": (text("YYYYMMDD,HH", HOURS, "{:%Y%m%d,%H}", order=-1), "20200315|0"),
    "days with five decimals": (text("date", 43831 + np.arange(N) / 24, "{:.5f}"), "2020-01-03 00:00:00"),
    "52 weeks": (text("year,week", WEEKS, "{0[0]},{0[1]}"), "2016|26"),
    "52 weeks as digits": (text("yearweek", WEEKS, "{0[0]}{0[1]:02}"), "201626"),
    "stata's quarters": (text("qdate", QUARTERS, "{0.year}q{0.quarter}", order=-1), "2012q1"),
    "stata's months": (text("mdate", MONTHS, "{0.year}m{0.month}", order=-1), "2014m01"),
    "october as a number": (text("Date", MONTHS.year + MONTHS.month / 100, "{:.6g}"), "2014.01"),
    "decimal years": (text("time", 1949 + np.arange(N) / 12, "{:.15g}"), "1953"),
    "month 13": (text("date", MONTHS, "{:%Y%m}").replace("201101", "201013,5\n201101"), "201401"),
    "years under any name": (text("Année", YEARS, order=-1), "2018"),
    "a date of saving": (text("LAST UPDATE,TIME_PERIOD", YEARS, "14/03/24 23:00:00,{}"), "2018"),
    "a date of release": (
        text("released,date", zip(MONTHS + pd.Timedelta(days=40), MONTHS), "{0[0]:%Y-%m-%d},{0[1]:%Y-%m-%d}"),
        "2014-01-01",
    ),
    "german months": (
        "Preise: 61111\ny,,\n"
        + text("Jahr,Monat", [f"{m.year},{GERMAN.split()[m.month - 1]}" for m in MONTHS]),
        "2014|1",
    ),
    "provisional months": (text("Month", MONTHS, "{:%Y-%m}").replace("2013-12", "2013-12 (p)"), "2014-01"),
    "provisional years": (text("Year", YEARS).replace("2017,", "2017*,"), "2018"),
    "mostly estimates": (text("Year", YEARS, values=[*Y[:9], *(f"{y} e" for y in Y[9:])]), "2018"),
    "flagged values": (text("Year", YEARS, values=[*Y[:-2], f"{Y[-2]} ep", f"{Y[-1]} p"]), "2018"),
}


@pytest.mark.parametrize("name", READ)
def test_every_value_takes_its_place_in_time(read, name):
    values, later = read(READ[name][0])
    assert (values.tolist(), later) == (Y.tolist(), READ[name][1])


def test_a_year_of_52_weeks_is_followed_by_week_1(read):
    weeks = [f"{year}-W{week:02}" for year in range(2015, 2021) for week in range(1, 53)]
    assert read(text("week", weeks, values=range(312)))[1] == "2021-W01"
    assert read(text("week", [*weeks, "2015-W53"], values=range(313)))[1] == "2020-W53"


@pytest.mark.parametrize(
    "form, date_format, later",
    [
        ("{0.year}.{0.quarter}", "%Y.%q", "2012.1"),
        ("{0.year}{0.quarter}", "%Y%q", "20121"),
        ("{0.year}-{0.quarter}", "%Y-%q", "2012-1"),
        ("{0.year}.{0.quarter}/4", "%Y.%q/4", "2012.1/4"),
        ("{0.quarter}Q{0.year}", "%qQ%Y", "1Q2012"),
    ],
)
def test_quarters_without_a_leading_q_are_asked_about(read, form, date_format, later):
    table = text("quarter", QUARTERS, form, order=-1)
    with pytest.raises(ValueError, match=f"--date-format.*'{date_format[:4]}"):
        read(table)
    values, found = read(table, date_format=date_format)
    assert (values.tolist(), found) == (Y.tolist(), later)


ASKED = {
    "day first, as digits": (text("Date", DAYS, "{:%d%m%Y}"), "--date-format"),
    "short years, as digits": (text("Date", DAYS, "{:%y%m%d}"), "--date-format"),
    "month first, as a number": (text("Month", MONTHS, "{:%m.%Y}"), "--date-format"),
    "digits and a colon": (text("time", HOURS, "{:%Y%m%d:%H%M}"), "--date-format"),
    "swapped up to the 12th": (
        text("Date", [day.strftime("%Y-%d-%m" if day.day < 13 else "%d/%m/%Y") for day in DAYS]),
        "some the month",
    ),
    "halves": (text("period", [f"{1990 + i // 2}H{i % 2 + 1}" for i in range(N)]), "--date-format"),
    "fiscal years": (text("FY", YEARS, "FY{}"), "--date-format"),
    "days, then months": (text("Day", DAYS, "{0.day}-{0:%b}"), "--date-format"),
    "months, then days": (text("Day", DAYS, "{:%b-%d}"), "'%b-%d' or --date-format '%b-%y'"),
    "one month of days": (text("Day", range(1, 29), "Jan-{:02}", Y[:28]), "--date-format '%b-%y'"),
    "two years": (
        text("Year", [f"{y}-{y - 1999:02}" for y in range(2000, 2012)], values=Y[:12]),
        "two years",
    ),
    "water years": (
        text("year,month", [f"{m.year + (m.month > 9)},{m.month}" for m in MONTHS]),
        "water years",
    ),
    "a year written once": (
        text("Year,Month", [f"{m.year if m.month == 1 else ''},{m:%b}" for m in MONTHS]),
        "44 rows of 48 have no time",
    ),
    "months of another language": (
        text("mois", [f"{m:%b %Y}".replace("Feb", "févr").replace("Aug", "août") for m in MONTHS]),
        "8 rows of 48 have no time",
    ),
    "quarters above months": (text("date", [*QUARTERS[:12], *MONTHS[:36].strftime("%Y %b")]), "one kind"),
    "weeks from sunday": (text("epiweek", [*range(201420, 201454), *range(201501, 201515)]), "a column each"),
    "dots for thousands": (
        text("Year", YEARS, values=[f"{y * 50:_.0f}".replace("_", ".") for y in Y]),
        "--decimal ,",
    ),
    "-1 among amounts": (
        text("Year", YEARS, values=np.where(np.arange(N) % 9, (Y - 20) ** 2, -1)),
        "--missing -1",
    ),
    "99.9": (text("Year", YEARS, values=np.where(np.arange(N) % 9, Y + 5, 99.9)), "--missing 99.9"),
}


@pytest.mark.parametrize("name", ASKED)
def test_what_cannot_be_told_is_asked(read, name):
    with pytest.raises(ValueError, match=ASKED[name][1]):
        read(ASKED[name][0])


@pytest.mark.parametrize("code", [-888, -6999, 65535, -3.4028235e38])
def test_the_codes_of_loggers_are_missing(read, code):
    values, _ = read(text("Year", YEARS, values=[*Y[:5], code, *Y[6:]]))
    assert np.flatnonzero(np.isnan(values)).tolist() == [5]


@pytest.mark.parametrize("form", ["{}", "X{}", "Y{}", "{0} [YR{0}]"])
def test_the_years_of_a_wide_header_are_found(read, form):
    rows = [["name", *map(form.format, range(2019, 1979, -1))], ["a", *range(40)], ["b", *range(100, 20, -2)]]
    values, later = read("".join(",".join(map(str, row)) + "\n" for row in rows), wide=True)
    assert (values.tolist(), later) == ([*range(39, -1, -1), *range(22, 102, 2)], "a|2020")


@pytest.mark.parametrize(
    "header, names, later",
    [
        (["Year", *range(1, 13)], range(2000, 2008), "2008|1"),
        (["", *MONTHS[:12].strftime("%b")], range(2000, 2008), "2008|1"),
        (["Year", "Q1", "Q2", "Q3", "Q4"], range(2000, 2008), "2008|1"),
        (["", "Qtr1", "Qtr2", "Qtr3", "Qtr4"], range(2000, 2008), "2008|1"),
        (["year,month", *(f"d{day}" for day in range(1, 32))], ["2020,7", "2020,8"], "2020|9|1"),
        (["date", *(f"h{hour}" for hour in range(24))], DAYS[:3].date, "2020-01-04|0"),
    ],
)
def test_a_series_that_is_folded_into_rows_is_one(read, header, names, later):
    values = np.arange(len(names) * (len(header) - 1)) * 1.5
    rows = [header, *([name, *row] for name, row in zip(names, values.reshape(len(names), -1)))]
    table = "".join(",".join(map(str, row)) + "\n" for row in rows)
    found = read(table, wide=True)
    assert (found[0].tolist(), found[1]) == (values.tolist(), later)
    if header[0] != "date":  # Columns of sensors beside a date look the same.
        with pytest.raises(ValueError, match="--wide"):
            read(table)


def test_a_number_before_the_numbered_columns_is_no_value(read):
    values, _ = read("id,size,d_1,d_2,d_3,d_4\na,900,1,2,4,:\nb,800,:,5,7,6\n", wide=True)
    assert values.tolist() == [1, 2, 4, 5, 7, 6]


def test_a_grade_or_a_key_keeps_its_star_and_a_fraction_is_no_date():
    grades = ["1", "2", "2*", "3"]
    assert cleaned(as_table({"grade": grades})).column().cells() == grades
    keys = [*map(str, range(20)), "2*"]
    assert len(read_series(as_table({"key": keys, "y": Y[:21]}), group="key").timeline.names) == 21
    assert as_table({"size": ["12 1/2", "14 1/4"]}).column().holds == "words"


@pytest.mark.parametrize(
    "index", [pd.to_timedelta(range(N), "h"), pd.Index(np.arange(N) / 8), pd.Index(YEARS)]
)
def test_an_unnamed_index_puts_the_newest_last(index):
    data = read_series(as_table(pd.Series(Y, index)[::-1]))
    assert data.target.numbers[data.timeline.rows].tolist() == Y.tolist()


@pytest.mark.parametrize("beside", [HOURS.hour, HOURS.time])
def test_a_frames_midnights_may_have_the_hour_beside_them(beside):
    frame = pd.DataFrame({"date": HOURS.normalize(), "hour": beside, "y": Y})
    timeline = read_series(as_table(frame)).timeline
    cells = timeline.written(timeline.series, timeline.times, typed=True)
    assert timeline.clock.describe_step() == "1 hour" and (cells["date"] == frame["date"]).all()


def test_lakhs_are_numbers():
    table = as_table({"y": ["1,23,456", "99,000.5", "1,00,00,000"]})
    assert table.numbers(table.column()).tolist() == [123456, 99000.5, 1e7]


def test_one_of_several_keys_may_be_blank(read):
    table = "State,Land,2001,2002,2003\n,A,1,2,3\n,B,4,5,6\nx,C,7,8,9\n"
    with pytest.raises(ValueError, match=r"no group.*--group"):
        read(table, wide=True)
    values, later = read(table, wide=True, group=[1, 2])
    assert (values.tolist(), later) == (list(range(1, 10)), "|A|2004")


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("start, step", [("2023-02-05", "D"), ("2023-10-27 01:00", "h"), ("2023-03-24", "h")])
def test_a_frames_forecast_keeps_its_zone(start, step):
    times = pd.date_range(start, periods=N + 4, freq=step, tz="Europe/Berlin", name="t")
    series = pd.Series(Y, times[:N])
    model = train_series(series, horizon=4, hidden=2, epochs=1).model
    later = model.predict_frame(series)["t"]
    assert str(later.dt.tz) == "Europe/Berlin" and later.tolist() == times[N:].tolist()


@pytest.mark.slow
def test_each_row_is_written_with_its_own_offset():
    times = pd.date_range("2023-10-28", periods=N, freq="h", tz="Europe/Berlin")
    data = {"t": times.astype(str).tolist(), "x": Y, "y": 2 * Y}
    model = train_series(data, horizon=0, hidden=2, epochs=1).model
    assert model.predicted_columns(data, typed=False)[0]["t"] == data["t"]
    assert model.predict_frame(data)["t"].tolist() == times.tolist()


def test_a_format_may_read_the_offset_and_today_is_no_date():
    table = as_table({"t": ["Mar 25 14:30:00 +0900 2024", "Mar 26 14:30:00 -0130 2024", "today"]})
    dates = table.dates(table.column(), "%b %d %H:%M:%S %z %Y")
    assert dates.values.astype("M8[m]").astype(str).tolist() == [
        "2024-03-25T05:30",
        "2024-03-26T16:00",
        "NaT",
    ]
    assert dates.offsets[:2].tolist() == [32400, -5400]


def test_only_dates_need_pandas(tmp_path):
    (tmp_path / "a.csv").write_text(text("Year", YEARS))
    (tmp_path / "b.csv").write_text(text("Day", DAYS))
    program = (
        "import sys; sys.modules['pandas'] = None; from loopgrad.readers import read_table;"
        "from loopgrad.readers.times.series import read_series;"
        "print(len(read_series(read_table('a.csv')).table)); read_table('b.csv')"
    )
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert (
        done.stdout.strip() == "48"
        and "needs pandas, which comes with loopgrad's 'data' extra" in done.stderr
    )
