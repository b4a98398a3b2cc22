"""Takes out of a table what stands in the way of its numbers: units, flags, and codes for a missing value.

A *flag* marks a value as provisional or estimated, as in ``2018*``. A *sentinel* is a number such as -999
that stands for a missing value. A task calls ``cleaned`` on its training table, which makes a *plan* for
each column. The model keeps the plans, and ``cleaned_like`` applies them to later tables. A plan has:

- ``codes``: the cells that mean missing, whether the user named them or they were found as sentinels;
- ``unit``: the texts before and after each number, or None;
- ``guesses``: whether sentinels are looked for;
- ``flags``: whether flags are dropped.
"""

import re
from collections import Counter
from collections.abc import Container, Iterable
from dataclasses import replace

import numpy as np

from loopgrad.readers.arguments import option
from loopgrad.readers.numbers import parse_number
from loopgrad.readers.table import CleaningPlan, Column, Table, counted, kind_of, listed
from loopgrad.runtime.activity import tracked

FEW_VALUES = 12
"""A column with no more distinct cells than this may hold labels or grades, and not measurements."""

FLAG = re.compile(r"(?<=\d)( ?[*#]+| ?[(\[][a-zA-Z][)\]]| [bdepru]{1,3})$")
_SENTINEL = re.compile(
    r"-?99+(\.9+)?|-(6{3,}|7{3,}|8{3,}|[67]999|32768)|-?(32767|65535|1e\+[23]0|3\.4\d*e\+38)|9\.9692\d*e\+36"
)
# A number with what stands before and after it, as in "USD 2.50" and "1.63 kg".
_MEASURE = re.compile(
    r"(?P<before>[^\d\s.,+-]{1,4}\.? ?)?(?P<number>[-+]?\d[\d.,]{0,30})(?P<after> ?[^\d\s.,:/-]\D{0,11}\d?)?"
)


def cleaned(
    table: Table,
    missing: str | float | Iterable[str | float] | None = (),
    spare: Container[str] = (),
    labels: str = "",
    times: Container[str] = (),
) -> Table:
    """Makes a plan for each column of a training table, and gives the table as the plans clean it.

    Args:
        table: The table as it was read.
        missing: The user's ``--missing``, each ``CODE`` or ``COLUMN=CODE``. An empty code says that no number
            is a sentinel.
        spare: Columns in which nothing is guessed, and only a code that names the column applies.
        labels: The target's name. If it has few values, none of them is a sentinel.
        times: Columns that lose their flags even though they are spared.

    Raises:
        ValueError: If a number may or may not be a sentinel, or a column mixes units.
    """
    given = []  # pairs of a column's name (None for every column) and a code
    for entry in np.atleast_1d(np.array(missing, object)):
        if entry is not None:
            name, _, code = str(entry).rpartition("=")
            given.append((table.column(name).name if name else None, code))

    plans = {}
    for column in table.columns:
        is_spared = column.name in spare
        codes = [code for name, code in given if name == column.name or (name is None and not is_spared)]
        holds_labels = column.name == labels and len(column.distinct) <= FEW_VALUES
        is_text = not is_spared and column.floats is None
        flags = column.name in times or (is_text and _may_have_flags(column))
        # Where flags are what makes the cells words, "1.5 e" must not be read as 1.5 of the unit e.
        unit = _find_unit(table, column) if is_text and not (flags and column.holds == "words") else None
        guesses = not is_spared and not holds_labels and "" not in codes
        plans[column.name] = {"codes": codes, "unit": unit, "guesses": guesses, "flags": flags}
    return cleaned_like(table, plans, asks=True)


def cleaned_like(table: Table, plans: dict[str, CleaningPlan], asks: bool = False) -> Table:
    """The table as ``plans`` clean it. Its ``cleaning`` has the plans, with any sentinels that were found.

    With ``asks``, a number that may or may not be a sentinel is a question. Only training asks.
    """
    applied, new_columns = {}, {}
    doubts: list[tuple[str, float, int]] = []
    for name, plan in tracked(plans.items(), "Reading the columns", len(plans)):
        original = table.find(name)
        if original is None:
            continue
        column, codes = _without_unit_or_flags(table, original, plan), plan["codes"]
        if plan["guesses"] and column.holds == "numbers":
            values = _Values(column.numbers)
            if asks:
                named = [parse_number(code) for code in codes]
                doubts += [(name, value, values.count(value)) for value in values.doubtful(named)]
            codes = list(dict.fromkeys(codes + [f"{value:.17g}" for value in values.sentinels]))
        applied[name] = plan | {"codes": codes}
        new_columns[original.name] = _with_codes_blanked(table, column, codes)
    if doubts:
        raise ValueError(_question(table, doubts))
    return replace(table, columns=[new_columns.get(c.name, c) for c in table.columns], cleaning=applied)


def _without_unit_or_flags(table: Table, column: Column, plan: CleaningPlan) -> Column:
    """The column without the plan's unit (``1.5 kg``) or flags (``2018*``), so it reads as numbers."""
    if plan["unit"]:
        before, after = plan["unit"]
        table.note(f"column {column.name!r} is read as numbers of {before}{after}")
        return Column(
            column.name, (c.removeprefix(before).removesuffix(after).strip() for c in column.cells())
        )
    if plan.get("flags") and column.floats is None and (flagged := [*filter(FLAG.search, column.distinct)]):
        table.note(f"column {column.name!r}: the flags are dropped from {listed(flagged, 3)}")
        return Column(column.name, column.each(lambda cell: FLAG.sub("", cell), object))
    return column


def _with_codes_blanked(table: Table, column: Column, codes: list[str]) -> Column:
    """The column with a blank for each cell that equals a code, as text or as a number."""
    texts = {code for code in codes if code}
    if not texts:
        return column
    is_code = np.isin(column.numbers, [parse_number(code) for code in texts])
    if column.floats is None:
        is_code |= column.each(lambda cell: cell in texts, bool)
    if not is_code.any():
        return column
    found = listed([column.distinct[code] for code in np.unique(column.codes[is_code])])
    table.note(f"column {column.name!r}: {found} is taken as missing, in {counted(is_code.sum(), 'row')}")
    return column.filled(is_code)


class _Values:
    """A column's numbers, split into *suspects* (extreme values that look like sentinels) and the rest."""

    def __init__(self, values: np.ndarray) -> None:
        self.values = values
        distinct = np.unique(values[np.isfinite(values)])
        extremes = np.unique(np.r_[distinct[:3], distinct[-2:]]).tolist()
        self.suspects = [value for value in extremes if _SENTINEL.fullmatch(f"{value:.7g}")]
        self.rest = distinct[~np.isin(distinct, self.suspects)]  # sorted
        self.low = float(self.rest[0]) if len(self.rest) else 0.0
        self.high = float(self.rest[-1]) if len(self.rest) else np.inf
        self.span = self.high - self.low
        self.sentinels = [value for value in self.suspects if self._is_far(value)]

    def count(self, value: float) -> int:
        """How many rows hold this value. A code for a missing value tends to be repeated."""
        return int(np.sum(self.values == value))

    def _is_far(self, value: float) -> bool:
        """Whether a suspect lies so far from the rest that it is taken as a sentinel."""
        if value < 0:
            return self.low >= 0 or self.low - value > self.span
        if len(self.values) < 20 or len(self.rest) <= 2:
            return False
        # A price or a count can be 99 or 999, so a positive suspect has to stand out more.
        if self.count(value) > 1:
            stands_out = value >= 999 or value > 3 * self.high
        else:
            stands_out = value >= max(999, 10 * self.high)
        return stands_out and value - self.high > max(self.span, self.high / 2)

    def doubtful(self, named: list[float]) -> list[float]:
        """The values that could as well be sentinels as real, but for those that the user ``named``.

        Training stops and asks about these, since either guess could silently spoil the data.
        """
        doubts = [value for value in self.sentinels if self._may_be_real(value)]
        if len(self.rest) > FEW_VALUES:
            doubts += [
                value for value in self.suspects if value not in self.sentinels and self._is_apart(value)
            ]
            if self._has_own_negative_code():
                doubts.append(self.low)
        return [value for value in doubts if value not in named]

    def _may_be_real(self, value: float) -> bool:
        """Whether a far value is common and of a size that a real one could have, as a price of 999 is."""
        is_nines = f"{value:.7g}".strip("9.") == ""
        is_common = self.count(value) > max(2, len(self.values) / 20)
        return is_nines and is_common and value <= 100 * self.high

    def _is_apart(self, value: float) -> bool:
        """Whether a suspect that is not far still stands apart, as -99 does among -12 to 90."""
        gap = max(self.low - value, value - self.high)
        if gap <= (self.span / 4 if value < 0 else self.span):
            return False
        # Where the rest thin out into a long tail, one or two more values beyond it are no surprise.
        return self.count(value) > 2 or gap > 2 * np.diff(self.rest).max()

    def _has_own_negative_code(self) -> bool:
        """Whether the only negative value is repeated and odd, as -200 or -1 is among amounts."""
        lowest, second, third = self.rest[:3]
        if not lowest < 0 <= second or self.count(lowest) <= 2:
            return False
        is_far = lowest <= -99 or second - lowest > self.high - second
        is_whole_among_fractions = lowest == -1 and (second % 1 or third % 1)
        return bool(is_far or is_whole_among_fractions)


def _question(table: Table, doubts: list[tuple[str, float, int]]) -> str:
    """Asks about each doubt, which is a column's name, a value and its number of rows."""
    found = [f"column {name!r} has {value:.10g} in {counted(rows, 'row')}" for name, value, rows in doubts]
    name, value, _ = doubts[0]
    code = f"{value:.10g}"
    return (
        f"{table.origin}: {'; '.join(found[:20])}, unlike the other values. Pass "
        f"{option('missing', [code])} if that means missing, or {option('missing', [''])} if it is a value. "
        f"To answer for one column alone, pass {option('missing', [name + '=' + code])} or "
        f"{option('missing', [name + '='])}"
    )


def _may_have_flags(column: Column) -> bool:
    """Whether a column has many numbers or dates, flags aside. Among a few, ``2*`` is a grade of its own."""
    if len(column.distinct) <= FEW_VALUES:
        return False
    if column.holds != "words":
        return True
    kinds = Counter(kind_of(FLAG.sub("", cell)) for cell in column.distinct[:100])
    return kinds["words"] < kinds.total() / 10


def _find_unit(table: Table, column: Column) -> list[str] | None:
    """What stands before and after each number, as in ``1.63 kg``, if they are too many to be categories."""
    sample = column.distinct[:: max(1, len(column.distinct) // 200)]
    measures = [match for cell in sample if (match := _MEASURE.fullmatch(cell))]
    with_unit = [m for m in measures if (m["before"] or m["after"]) and kind_of(m[0]) == "words"]
    units = Counter(((m["before"] or "").strip(), (m["after"] or "").strip()) for m in with_unit)
    if len(with_unit) <= FEW_VALUES or len(measures) < 0.8 * len(sample) or len(units) > 6:
        return None
    # A fraction, or a space before the unit, tells an amount from a code such as the seat 12A.
    is_amount = any(re.search("[.,]", m["number"]) or (m["after"] or "").startswith(" ") for m in with_unit)
    bare = len(measures) - len(with_unit)
    if len(units) == 1 and bare <= 1:  # 0 needs no unit
        ((before, after),) = units
        return [before, after] if is_amount or not before else None
    if is_amount and not all(FLAG.search(m[0]) for m in with_unit):
        names = [before + after for before, after in units] + (["none"] if bare else [])
        raise ValueError(
            f"{table.origin}: column {column.name!r} has numbers in several units ({listed(names)}); write "
            f"them in one, or leave the column out with {option('ignore')}"
        )
    return None
