"""Files in which the header is hard to find, and ``--header-line``, which states it."""

import shutil
from pathlib import Path

import numpy as np
import openpyxl
import pytest

from loopgrad.readers import read_table
from loopgrad.readers.cleaning import cleaned

FILES = Path(__file__).parent / "files"
QUICK = "--out m --hidden 2 --epochs 1"
ROWS = "".join(f"2024-03-{day:02},{day}.5,{2 * day}\n" for day in range(1, 31))


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        (tmp_path / "t.csv").write_text(text, "utf-8")
        return read_table(tmp_path / "t.csv", **options)

    return read


@pytest.mark.parametrize("header_line", [None, 136])
def test_a_header_below_a_long_preamble(header_line):
    table = read_table(FILES / "long_preamble.csv", header_line=header_line)
    assert table.names == ["Line", "Date", "Time", "Activity", "Status"]
    assert len(table) == 500 and table.numbers(table.column("Activity"))[:3].tolist() == [100, 103, 110]
    assert read_table(FILES / "long_preamble.csv", expected=table.names).names == table.names


def test_the_lowest_row_of_a_stacked_header_names_columns_that_begin_late():
    table = read_table(FILES / "stacked_header.xlsx")
    assert table.names == ["Date", "P", "B", "SA", "RPI"]
    assert len(table) == 300 and table.numbers(table.column("P"))[0] == 100.08


@pytest.mark.parametrize("line, name", [(1, "Loaves baked ; North ;"), (9, "X100A")])
def test_rows_of_metadata_are_asked_about_and_then_left_out(line, name):
    with pytest.raises(ValueError, match="--header-line 9"):
        read_table(FILES / "metadata_rows.xlsx")
    table = read_table(FILES / "metadata_rows.xlsx", header_line=line)
    assert len(table) == 80 and table.numbers(table.column(name))[0] == 906.8
    assert "left out" in table.notes[0]


@pytest.mark.slow
def test_a_model_remembers_the_stated_header(command, predict, tmp_path):
    shutil.copy(FILES / "metadata_rows.xlsx", tmp_path)
    result = command(f"train series metadata_rows.xlsx --target X100A --header-line 9 {QUICK}")
    assert result.status == 0, result.err
    assert predict("metadata_rows.xlsx")["Series ID"] == ["2020-03-01"]
    assert command("evaluate m metadata_rows.xlsx --last 4 --json").json["count"] == 4


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("task", ["table", "sequences"])
@pytest.mark.parametrize("preamble", ["", 'Site,"Roof\n', "a;b\n" * 300])
def test_a_stated_header_is_found_again_under_another_preamble(command, predict, tmp_path, task, preamble):
    rows = "".join(f"{i % 7}.5,{i % 5}.25,{i % 3}.5,{'ab'[i % 2]}\n" for i in range(40))
    table = "400,410,450,kind\nGain,1,1,-\n" + rows
    (tmp_path / "a.csv").write_text("x,y,z,w\n1,2,3,a\n" + table)
    (tmp_path / "b.csv").write_text(preamble + table)
    result = command(f"train {task} a.csv --header-line 3 {QUICK}")
    assert result.status == 0, result.err
    assert len(predict("a.csv")["prediction"]) == 40 and predict("b.csv") == predict("a.csv")


def test_a_workbooks_empty_rows_count_as_lines(tmp_path):
    book = openpyxl.Workbook()
    for number, row in enumerate([["Title"], [1, 2], [5, 6], [7, 9]], 3):
        for position, value in enumerate(row, 2):
            book.active.cell(number, position, value)
    book.save(tmp_path / "a.xlsx")
    table = read_table(tmp_path / "a.xlsx", header_line=4)
    assert (table.names, table.lines.tolist()) == (["1", "2"], [5, 6])


@pytest.mark.parametrize(
    "under",
    [
        "TS,degC,mm\n,Avg,Tot\n",
        "10d,14n,14n\n",
        "Unit,000,000\n,3,3\nNo. Obs,30,30\n",
        "Ticker,AB,AB\nDay,,\n",
    ],
)
def test_metadata_under_a_stated_header_is_left_out(read, under):
    table = read("Logger,7\nday,a,b\n" + under + ROWS, header_line=2)
    assert (table.names, len(table), table.column(2).cell(0)) == (["day", "a", "b"], 30, "1.5")


@pytest.mark.parametrize("first", ["2024-02-29,trace,NA", "2024-02-29,---,---", ",1.5,2"])
def test_a_first_row_with_a_stray_is_no_metadata(read, first):
    assert len(read(f"day,a,b\n{first}\n{ROWS}", header_line=1)) == 31


def test_without_a_header_the_stated_line_ends_the_preamble(read):
    table = read("Station 7\nyear  mean flow\n2020 1.5\n2021 2.5\n", header_line=2, header=False)
    assert (table.names, table.column(1).cells()) == (["column 1", "column 2"], ["2020", "2021"])
    assert read("#\n#  yr  flow\n2020 1.5\n2021 2.5\n", header_line=2).names == ["yr", "flow"]


@pytest.mark.parametrize(
    "text, line",
    [
        ("day,low,high\n2024-01-01,1,2\n2024-01-02,3,4\n\nday,rain,wind\n" + ROWS, 5),
        ("Title,Bread,Cake\nUnit,kg,kg\nCode,AB1,AB2\n" + ROWS, 3),
    ],
)
def test_a_second_row_of_names_is_asked_about(read, text, line):
    with pytest.raises(ValueError, match=f"--header-line {line}"):
        read(text)
    assert len(read(text, header_line=line)) == 30


def test_an_absent_column_suggests_another_header_line(read):
    with pytest.raises(ValueError, match=r"no column 'P'.*--header-line"):
        read("When,Wheat,Barley\nday,P,B\n" + ROWS).column("P")


@pytest.mark.parametrize("line, message", [(0, "counted from 1"), (2, "with text is 3"), (99, "is empty")])
def test_a_header_line_without_text_is_refused(read, line, message):
    with pytest.raises(ValueError, match=message):
        read("Title\n\nday,a,b\n" + ROWS, header_line=line)


def test_a_remark_after_the_last_column_is_left_out():
    table = read_table(FILES / "trailing_flag.txt")
    assert (table.names, len(table)) == (["yyyy", "mm", "tmax", "rain"], 96)
    assert table.numbers(table.column("tmax"))[-1] == 10.1 and "'Provisional'" in table.notes[-1]


@pytest.mark.parametrize("separator", ["  ", ",", "\t"])
@pytest.mark.parametrize("remarks, remark", [(3, "Change of site"), (30, "Provisional")])
def test_a_weather_stations_marks_and_remarks(read, separator, remarks, remark):
    rows = [[str(1980 + i), f"{i}.5" + "*" * (i % 5 < 2), f"{i}.25#" if i > 2 else "---"] for i in range(40)]
    for row in rows[-remarks:]:
        row += remark.split()
    lines = ["Hilltop", *map(separator.join, [["yyyy", "tmax", "sun"], *rows]), "Site closed"]
    table = cleaned(read("\n".join(lines)))
    assert table.numbers(table.column("tmax")).tolist() == [i + 0.5 for i in range(40)]
    np.testing.assert_array_equal(table.numbers(table.column("sun"))[2:], [np.nan, *np.arange(3, 40) + 0.25])


def test_rows_may_end_before_named_columns_of_remarks(read):
    table = read("day,a,b,opened,closed\n" + ROWS + "2024-03-31,1,2,Logged\n2024-04-01,3,4,,Logged\n")
    assert table.column("closed").cells() == [""] * 31 + ["Logged"]


@pytest.mark.parametrize("first", ["1.5 e,2.5 e", "<0.5,<0.5"])
def test_a_first_row_of_marked_numbers_is_data(read, first):
    assert len(read(f"land,a,b\nAT,{first}\nBE,1,2\nCZ,3,4\nDE,5,6\n")) == 4


def test_a_preamble_longer_than_the_sample_is_asked_about(read):
    text = (
        "Name,Value,\n" + "".join(f"s{i},{i},\n" for i in range(1200)) + "n,day,a\n" + "1,2024-03-01,5\n" * 50
    )
    with pytest.raises(ValueError, match="--header-line"):
        read(text)
    assert len(read(text, header_line=1202)) == 50


@pytest.mark.parametrize("row", ["3,Lee, Ann,5", "3,Lee,5,25"])
def test_a_row_that_an_unquoted_comma_has_shifted_is_still_refused(read, row):
    with pytest.raises(ValueError, match="line 4 has 4 fields"):
        read(f"n,name,v\n1,a,2\n2,b,4\n{row}\n4,d,6\n")
