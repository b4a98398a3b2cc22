"""Calendar arithmetic on arrays of *times*, which are float seconds since 1970 on the local clock."""

import numpy as np

from loopgrad.runtime.extras import require

MINUTE = 60.0
HOUR = 3600.0
DAY = 86_400.0
WEEK = 7 * DAY
YEAR = 365.2425 * DAY
MONTH = YEAR / 12

LAST_DAY = 30
"""Days of the month count from 0, and this one stands for the last day of any month."""
MONDAY_TO_FRIDAY = (0, 1, 4, 5, 6)
"""Days of the week count from Thursday, on which 1970 began."""

ANCHORS = ["ME", "BME", "BMS"] + [
    week + day
    for week in ("LWOM-", "WOM-1", "WOM-2", "WOM-3", "WOM-4")
    for day in ("MON", "TUE", "WED", "THU", "FRI")
]
"""Days of the month that move, by pandas' names: its end, its last or first weekday, its last Monday..."""


def seconds(dates: np.ndarray) -> np.ndarray:
    """From datetime64 to times. NaT becomes NaN."""
    return (dates.astype("datetime64[us]") - np.datetime64(0, "us")) / np.timedelta64(1, "s")


def as_dates(times: np.ndarray) -> np.ndarray:
    """From times to datetime64[us]."""
    return np.round(times * 1e6).astype(np.int64).astype("datetime64[us]")


def months_of(times: np.ndarray) -> np.ndarray:
    """Each time's month, as datetime64[M]."""
    return as_dates(times).astype("datetime64[M]")


def days_into_month(times: np.ndarray) -> np.ndarray:
    """Each time's day of the month, from 0."""
    return ((times - seconds(months_of(times))) // DAY).astype(int)


def days_or_last(times: np.ndarray) -> np.ndarray:
    """Each time's day of the month from 0, or ``LAST_DAY`` if it is the month's last."""
    is_last = months_of(times + DAY) != months_of(times)
    return np.where(is_last, LAST_DAY, days_into_month(times))


def day_in_months(months: np.ndarray, day: int | np.ndarray) -> np.ndarray:
    """The midnight of that day (from 0) in each month, or of the last day where the month is too short."""
    last = seconds(months + np.timedelta64(1, "M")) - DAY
    return np.minimum(seconds(months) + day * DAY, last)


def anchor_in_months(months: np.ndarray, anchor: str) -> np.ndarray:
    """The midnight of one of the ``ANCHORS`` in each month."""
    first = months.astype("datetime64[D]")
    last = (months + np.timedelta64(1, "M")) - np.timedelta64(1, "D")
    if anchor == "ME":
        return seconds(last)
    weekdays = anchor[-3:].title() if "WOM" in anchor else "Mon Tue Wed Thu Fri"
    if anchor.startswith(("BME", "LWOM")):
        return seconds(np.busday_offset(last, 0, "backward", weekdays))
    later = 0 if anchor == "BMS" else int(anchor.removeprefix("WOM-")[0]) - 1
    return seconds(np.busday_offset(first, later, "forward", weekdays))


def iso_weeks(times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each time's ISO year, and its week of that year from 1."""
    calendar = require("pandas", "data").DatetimeIndex(as_dates(times)).isocalendar()
    return calendar["year"].to_numpy(int), calendar["week"].to_numpy(int)


def week_start(year: np.ndarray, week: np.ndarray, weekday: int = 0) -> np.ndarray:
    """The time at which each numbered week begins. Week 1 holds the 4th of January.

    ISO's weeks begin on Monday, which is ``weekday`` 0 here, and epidemiologists' on Sunday, which is 6.
    """
    fourth = seconds((year - 1970).astype("datetime64[Y]")) + 3 * DAY
    days_into_week = (fourth / DAY + 3 - weekday) % 7  # 1970 began 3 days after a Monday
    return fourth - days_into_week * DAY + WEEK * (week - 1)
