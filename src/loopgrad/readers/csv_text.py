"""Columns to CSV that a spreadsheet shows and does not evaluate."""

import csv
import io
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from loopgrad.readers.numbers import parse_number


def csv_text(columns: Mapping[str, Any]) -> str:
    file = io.StringIO()
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(map(_cell, columns))
    writer.writerows(zip(*(map(_cell, values) for values in columns.values())))
    return file.getvalue()


def _cell(value: Any) -> str:
    if isinstance(value, float | np.floating):
        return "" if math.isnan(value) else f"{value:.{7 if isinstance(value, np.float32) else 10}g}"
    text = str(value).replace("\r", "\n")
    # A leading apostrophe is how spreadsheets mark text. A number such as -1 is no formula and needs none.
    opens_formula = text.lstrip().startswith(("=", "+", "-", "@", "＝", "＋", "－", "＠"))
    return f"'{text}" if opens_formula and not math.isfinite(parse_number(text)) else text
