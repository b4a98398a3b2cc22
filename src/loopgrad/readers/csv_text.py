"""Writes the output of ``loopgrad predict`` as CSV in which a spreadsheet takes no text for a formula."""

import csv
import io
import math
from collections.abc import Iterable, Mapping

import numpy as np

from loopgrad.readers.numbers import parse_number

_FORMULA_STARTS = ("=", "+", "-", "@", "＝", "＋", "－", "＠")


def csv_text(columns: Mapping[str, Iterable[object]]) -> str:
    """The columns as CSV, with their names as the header."""
    file = io.StringIO()
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(map(_cell, columns))
    writer.writerows(zip(*(map(_cell, values) for values in columns.values())))
    return file.getvalue()


def _cell(value: object) -> str:
    """One value's text. NaN is an empty cell, and a float32 shows only the digits that it has."""
    if isinstance(value, float | np.floating):
        digits = 7 if isinstance(value, np.float32) else 10
        return "" if math.isnan(value) else f"{value:.{digits}g}"
    text = str(value).replace("\r", "\n")
    # A leading apostrophe is how spreadsheets mark text. A number such as -1 is no formula and needs none.
    opens_formula = text.lstrip().startswith(_FORMULA_STARTS)
    return f"'{text}" if opens_formula and not math.isfinite(parse_number(text)) else text
