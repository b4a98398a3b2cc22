"""Asks about times that would be misread, or passed over, without a word from the user."""

import re
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from loopgrad.readers import Column, Table
from loopgrad.readers.table import counted

_YEAR = r"(?:1[89]|20)\d\d"
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
_LIKE_A_TIME = re.compile(
    rf"(^|\D){_YEAR}(\d{{4}})?(\D|$)|\d\W?{_MONTH}|{_MONTH}[a-z]*\W?\d|^\d\d?\W?[qh]\W?\d\d?$", re.IGNORECASE
)


def ask_about_unread(table: Table, column: Column) -> None:
    """Taking the rows in their order would run backwards in a file that has the newest first."""
    raise ValueError(
        f"{table.origin}: cannot read {column.cell(0)!r} in column {column.name!r} as a date; "
        "give its form with --date-format (such as '%d/%m/%Y', or '%qQ%y' for 1Q24), or --ignore the "
        "column to take the rows in their order"
    )


def looks_like_times(column: Column) -> bool:
    """Whether most rows have a text of their own, with a year, a month or a quarter in it."""
    cells = column.distinct[:50]
    timely = sum(len(cell) <= 60 and bool(_LIKE_A_TIME.search(cell)) for cell in cells)
    return 2 * len(column.distinct) > len(column) and timely > 0.8 * len(cells)


def ask_about_periods(table: Table, column: Column) -> None:
    """Quarters, spans of two years and days without a year can all pass for months."""
    cells = [cell for cell in column.distinct[:500] if cell]
    if table.date_format or len(cells) < 8:
        return
    where = f"{table.origin}: {cells[0]!r} in column {column.name!r} may be"
    if all(re.fullmatch(rf"{_YEAR}[-./ ]?[1-4](/4)?", cell) for cell in cells):
        form = re.sub(r"^\d{4}(\D?)\d", r"%Y\1%q", cells[0])
        raise ValueError(f"{where} a quarter; say so with --date-format '{form}', or put %m for a month")
    if all(re.fullmatch(rf"{_YEAR}[-/]\d\d", c) and (int(c[:4]) + 1) % 100 == int(c[5:]) for c in cells):
        raise ValueError(f"{where} a span of two years; write one of the years, or --ignore the column")
    if all(re.fullmatch(rf"{_MONTH}-([0-2]\d|3[01])", cell, re.IGNORECASE) for cell in cells):
        changes = sum(a[:3] != b[:3] for a, b in pairwise(cells))
        if changes < len(cells) / 2:
            raise ValueError(f"{where} a day or a month; pass --date-format '%b-%d' or --date-format '%b-%y'")


def ask_about_digits(table: Table, column: Column) -> None:
    """Dates such as ``25032024``, ``240325`` and ``03.2024`` would be sorted and continued as numbers."""
    cells = [cell for cell in column.distinct[:500] if cell]
    steps = np.diff(np.unique(column.numbers[~np.isnan(column.numbers)]))
    is_jumpy = len(steps) > 7 and steps.max() > 50 * steps.min()
    if is_jumpy and all(re.fullmatch(rf"\d{{3,8}}|\d\d?\.{_YEAR}", cell) for cell in cells):
        ask_about_unread(table, column)


def ask_about_years(table: Table, year: np.ndarray, month: np.ndarray) -> None:
    """Fiscal years and water years turn in another month than January, so sorting would scramble them."""
    turns = np.flatnonzero(np.abs(np.diff(year)) == 1)
    turns_early = np.diff(month)[turns] == np.diff(year)[turns]
    if 2 * turns_early.sum() > max(2, len(turns)):
        raise ValueError(
            f"{table.origin}, {table.place(turns[turns_early][0] + 1)}: the year turns in another month "
            "than January, as fiscal and water years do; write the calendar's years, or in a long table "
            "--ignore the columns of the date, to take the rows in their order"
        )


def ask_about_lacking(table: Table, lacking: np.ndarray, what: str, columns: Sequence[Column]) -> None:
    """A few rows may lack a time or a key. Many mean that the table was misunderstood."""
    if lacking.sum() > max(3, len(lacking) / 10):
        row = int(lacking.argmax())
        cells = ", ".join(f"{column.name} {column.cell(row)!r}" for column in columns)
        fix = "give the form of the dates with --date-format" if what == "time" else "add keys with --group"
        raise ValueError(
            f"{table.origin}: {counted(lacking.sum(), 'row')} of {len(lacking):,} have no {what}, such as "
            f"{table.place(row)} ({cells}); {fix}, fill in every row, or remove those rows"
        )
