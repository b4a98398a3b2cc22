import bz2
import csv
import gzip
import io
import lzma
import zipfile
from datetime import datetime

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from loopgrad.readers import as_table, read_table
from loopgrad.readers.csv_text import csv_text
from loopgrad.readers.dates import write_date

CLEAN = "name,size,kind\nann,1.5,cat\nbob,2.25,dog\ncy,NA,cat\ndee,-4,dog\n"
SIZES = [1.5, 2.25, np.nan, -4]


@pytest.fixture
def read(tmp_path):
    def read(text, codec="utf-8", **options):
        (tmp_path / "t.csv").write_bytes(text.encode(codec))
        return read_table(tmp_path / "t.csv", **options)

    return read


def cells(table):
    return [list(row) for row in zip(*(column.cells() for column in table.columns))]


SAVED_AS = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "byte-order mark": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n,,\n  \n"),
    "title": "Pets of the street\n\n" + CLEAN,
    "padded title": "Pets,,\n,,\n" + CLEAN,
    "title with a comma": "Pets, by owner\n" + CLEAN,
    "comments": "# made: 2024-01-01\n# by: us\n" + CLEAN,
    "sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "header of two rows": "owner,pet,\n" + CLEAN,
    "units": CLEAN.replace("kind\n", "kind\n,kg,\n"),
    "spaces": CLEAN.replace(",", " , "),
    "quoted": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators below the header": CLEAN.replace("t\n", "t,\n").replace("g\n", "g,\n"),
    "padded preamble": "Pets,,\nStreet:,Elm,\nNumber:,39.7,\nFloor:,2,\nLift:,1,\n,,\n" + CLEAN,
    "footnote with a comma": CLEAN + "\nSource: a survey, 2020\n",
    "totals": CLEAN + "Total,-0.25,\n",
    "footnote": CLEAN + "Source: a survey\n",
    "header again": CLEAN.replace("cy,", "name,size,kind\ncy,"),
    "other spellings": CLEAN.replace("NA", "#N/A").replace("-4", "(4)").replace("1.5", "１.５"),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_every_form_gives_the_clean_table(read, form):
    table = read(SAVED_AS[form])
    assert table.names == ["name", "size", "kind"]
    assert table.column("name").cells() == ["ann", "bob", "cy", "dee"]
    assert table.column(3).cells() == ["cat", "dog", "cat", "dog"]
    np.testing.assert_array_equal(table.numbers(table.column("SIZE")), SIZES)


@pytest.mark.parametrize("form", ["title", "units", "totals", "footnote", "header again"])
def test_a_line_that_is_left_out_is_noted(read, form):
    (note,) = read(SAVED_AS[form]).notes
    assert "left out" in note


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("1,2,a\n3,4,b\n5,6,a\n", 3),
        ("NA,NA,a\n3,4,b\n5,6,a\n", 3),
        ("1,5;2,5\n3,5;4,5\n", 2),
        ("ham\thi there\nspam\twin\nham\tok\nspam\tfree\n", 4),
        ("rare\tsee you at the station tonight\nham\tok\nham\tno\nham\tyes\n", 4),
        ("2020-01-01,1\n2020-01-02,2\n", 2),
        ("1\n2\n3\n", 3),
        ("1  2   3.5\n4  5   6.5\n", 2),
    ],
)
def test_without_a_header_the_first_row_is_data(read, text, rows):
    table = read(text)
    assert (len(table), table.has_header, table.names[0]) == (rows, False, "column 1")


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("label\ttext\nham\thi\nspam\twin\nham\tok\n", ["label", "text"]),
        ("0,1,2\n0.5,0.1,1\n0.7,0.3,0\n", ["0", "1", "2"]),
        ("city,2021,2022,2023\nx,1,5,2\ny,4,1,6\n", ["city", "2021", "2022", "2023"]),
        (",v\n0,1.5\n1,2.5\n", ["column 1", "v"]),
        ('"a","b"\n"1",5,6\n"2",7,8\n', ["column 1", "a", "b"]),
        ("a,a\n1,2\n3,4\n", ["a", "a (2)"]),
        ("level\n1,5\n2,25\n3\n", ["level"]),
    ],
)
def test_unusual_headers(read, text, names):
    assert read(text).names == names


def test_the_header_can_be_declared(read):
    assert read("7,3\n1,2\n", header=True).names == ["7", "3"]
    assert len(read("a,b\nc,d\ne,f\n", header=False)) == 3


def test_a_models_names_find_the_header_of_a_lone_text_column(read):
    table = read("Text\nwell, no\nyes, yes\n", expected=["text", "label"])
    assert cells(table) == [["well, no"], ["yes, yes"]]


def test_a_quoted_blank_in_one_column_is_a_missing_value(read):
    table = read('v\n1\n""\n3\n\n')
    np.testing.assert_array_equal(table.numbers(table.column()), [1, np.nan, 3])


def test_literal_quotes_swallow_no_rows(read):
    rows = [
        ["a", '"never closed'],
        ["b", "plain"],
        ["a", 'closed here"'],
        ["b", '"half" quoted'],
        ["a", '"end'],
    ]
    assert cells(read("".join("\t".join(row) + "\n" for row in rows))) == rows


texts = st.text('ab ,;"\n\t한', min_size=1, max_size=12).map(lambda text: f"x{text}x")


@pytest.mark.slow
@given(st.lists(texts, min_size=3, max_size=8), st.sampled_from(",;\t"))
def test_what_a_csv_writer_wrote_comes_back(tmp_path_factory, texts, separator):
    rows = [[str(7 * i), text, f"{i}.5", "k"] for i, text in enumerate(texts)]
    file = io.StringIO()
    csv.writer(file, delimiter=separator).writerows([["n", "text", "v", "c"], *rows])
    path = tmp_path_factory.mktemp("csv") / "t.csv"
    path.write_text(file.getvalue(), "utf-8", newline="")
    assert cells(read_table(path)) == rows


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("a,b\n", "no rows"),
        ("a,b,c\n1,2,3\n4,5\n6,7,8\n", "line 3 has 2 fields"),
        ("a,b\n1,2\n3,4,5\n6,7\n", "line 3 has 3 fields"),
        ("a,b\n1,2,9\n3,4\n6,7\n", "line 2 has 3 fields"),
        ("1,2,9\n3,4\n6,7\n", "line 1 has 3 fields"),
        ("1,2\n3,4,5\n6,7,8\n", "line 1 has 2 fields"),
        ("a,b,c\n1,2,3\n4,5,6\n7\n", "line 4 has 1 field"),
    ],
)
def test_a_broken_table_names_the_cause(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


@pytest.mark.parametrize("codec", ["cp949", "utf-16"])
def test_another_encoding_is_asked_for(read, codec):
    with pytest.raises(ValueError, match="--encoding"):
        read("이름,값\n가,1\n", codec)
    assert read("이름,값\n가,1\n", codec, encoding=codec).names == ["이름", "값"]


def test_a_stray_word_is_missing_and_named(read):
    table = read(CLEAN.replace("2.25", "about 2"))
    np.testing.assert_array_equal(table.numbers(table.column("size")), [1.5, np.nan, np.nan, -4])
    assert "'about 2' on line 3" in table.notes[0]


def test_infinity_is_refused(read):
    table = read(CLEAN.replace("2.25", "inf"))
    with pytest.raises(ValueError, match=r"line 3.*infinite"):
        table.numbers(table.column("size"))


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ('v,w\n"1,234",1\n"12,345.5",2\n', [1234, 12345.5]),
        ("v;w\n1.234;1,5\n12.345;2\n", [1234, 12345]),
        ("v;w\n1,234;1,5\n12,345;2\n", [1.234, 12.345]),
        ("v;w\n1 234,5;1\n7;2\n", [1234.5, 7]),
        ("v,w\n$5,1\n-$7.50,2\n", [5, -7.5]),
        ("v,w\n5%,1\n1e-3,2\n", [5, 0.001]),
    ],
)
def test_numbers_as_written(read, text, values):
    table = read(text)
    assert table.numbers(table.column("v")).tolist() == values


def test_a_comma_that_could_be_either_is_asked_about(read):
    table = read("v;w\n1,234;1\n5,678;2\n")
    with pytest.raises(ValueError, match=r"line 2.*--decimal"):
        table.numbers(table.column("v"))
    table = read("v;w\n1,234;1\n5,678;2\n", decimal=",")
    assert table.numbers(table.column("v")).tolist() == [1.234, 5.678]


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("2024-03-25", "2024-03-25"),
        ("2024/3/25", "2024-03-25"),
        ("25/03/2024", "2024-03-25"),
        ("3/25/24", "2024-03-25"),
        ("05.03.2024", "2024-03-05"),
        ("25 Mar 2024", "2024-03-25"),
        ("March 25, 2024", "2024-03-25"),
        ("2024년 3월 25일", "2024-03-25"),
        ("2024. 3. 25. 오후 2:30", "2024-03-25T14:30"),
        ("2024-03", "2024-03-01"),
        ("2024Q2", "2024-04-01"),
        ("2024-03-25T14:30:05.5", "2024-03-25T14:30:05.5"),
        ("3/25/2024 12:30 AM", "2024-03-25T00:30"),
        ("2024-03-25 14:30+09:00", "2024-03-25T05:30"),
    ],
)
def test_dates_as_written(read, written, meant):
    table = read(f"when;v\n{written};1\n{written};2\n")
    assert table.column("when").holds == "dates"
    assert table.dates(table.column("when")).values[0] == np.datetime64(meant)


def test_day_or_month_first_is_asked_about(read):
    text = "when,v\n01/02/2024,1\n01/03/2024,2\n"
    table = read(text)
    with pytest.raises(ValueError, match=r"'01/02/2024'.*--date-format '%d/%m/%Y'"):
        table.dates(table.column(1))
    assert table.dates(table.column(1), "%m/%d/%Y").values[1] == np.datetime64("2024-01-03")
    table = read(text, date_format="%d/%m/%Y")
    assert table.dates(table.column(1)).values[1] == np.datetime64("2024-03-01")


def test_spellings_may_be_mixed_but_not_the_order_of_day_and_month(read):
    table = read("when,v\n2024-03-24,1\n2024-03-25,2\n26 Mar 2024,3\n")
    assert table.dates(table.column(1)).values[2] == np.datetime64("2024-03-26")
    table = read("when,v\n24/03/2024,1\n25/03/2024,2\n01/02/2024,3\n03/26/2024,4\n")
    with pytest.raises(ValueError, match="some the month, such as '03/26/2024'"):
        table.dates(table.column(1))


def test_an_unknown_column_lists_the_known(read):
    with pytest.raises(ValueError, match="no column 'age'; it has name, size, kind"):
        read(CLEAN).column("age")


def test_arrays_and_frames_are_tables():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame(
        {"v": [1.5, None], "k": ["a", None], "t": pandas.to_datetime(["2024-01-02", None])}
    )
    table = as_table(frame)
    assert [column.holds for column in table.columns] == ["numbers", "words", "dates"]
    assert table.column("k").cells() == ["a", ""]
    assert table.dates(table.column("t")).values[0] == np.datetime64("2024-01-02")
    assert as_table(np.arange(3.0)).numbers(as_table([[1, 2], [3, 4]]).column()).tolist() == [2, 4]


def test_written_texts_stay_text():
    text = csv_text({"=name": ["=1+1", "@x", "-1", "- a", "a,b"], "p": np.array([0.5, -2, np.nan, 1, 1e-9])})
    assert text == "'=name,p\n'=1+1,0.5\n'@x,-2\n-1,\n'- a,1\n\"a,b\",1e-09\n"


@pytest.mark.parametrize(
    ("name", "rows", "width", "header"),
    [
        ("labelled/sms.tsv", 5574, 2, False),
        ("labelled/nsmc_test_5k.tsv", 5000, 3, True),
        ("tables/penguins-raw.csv", 344, 17, True),
        ("tables/winequality-red.csv", 1599, 12, True),
        ("tables/digits.csv", 1797, 65, False),
        ("camels/01022500_lump_cida_forcing_leap.txt", 1461, 11, True),
    ],
)
def test_public_files(data, name, rows, width, header):
    table = read_table(data(name))
    assert (len(table), len(table.columns), table.has_header) == (rows, width, header)


@pytest.mark.parametrize(
    "first, last", [(1949, 1960), (1960, 1968), (1960, 1980), (1930, 2005), (2024, 2024)]
)
def test_two_digit_years_run_on_without_a_jump_of_a_century(read, first, last):
    years = range(first, last + 1)
    table = read("day,x\n" + "".join(f"25/03/{year % 100:02},1\n" for year in years))
    assert [day.year for day in table.dates(table.column("day")).values.tolist()] == list(years)


@pytest.mark.parametrize("cell", ["Mon, 25 Mar 2024", "Monday, March 25, 2024", "Mon Mar 25 2024"])
def test_a_date_may_begin_with_its_weekday(read, cell):
    table = read(f"day;x\n{cell};1\n")
    assert table.column("day").holds == "dates"
    assert table.dates(table.column("day")).values[0] == np.datetime64("2024-03-25")


@pytest.mark.parametrize("separator", [",", ";", "|", "\t", " "])
def test_a_lone_column_that_the_model_names_is_not_split(read, separator):
    texts = [f"{i}{separator}{i + 1}" for i in range(3)]
    table = read("\n".join(["Text", *texts]), expected=["text", "label"])
    assert table.column("text").cells() == texts


def test_a_title_may_be_the_name_of_a_column(read):
    table = read("Sales\nday,sales\n1,5\n2,7\n", expected=["day", "sales"])
    assert cells(table) == [["1", "5"], ["2", "7"]]


def test_a_model_of_one_column_reads_its_commas_as_decimals(read):
    table = read("1,5\n2,25\n", expected=["column 1"])
    assert table.numbers(table.column(1)).tolist() == [1.5, 2.25]


@pytest.mark.parametrize(
    "top", ["Site,Roof\nLat,39.7\n\n", "Site:,Roof\nLat:,39.7\n", "Solar,\n", "Site,Lat\nRoof,39.7\n"]
)
def test_a_preamble_as_wide_as_the_table_is_no_header(read, top):
    table = read(top + "day,kwh\n2020-01-01,1\n2020-01-02,2\nSource: us, 2020\n")
    assert (table.names, len(table)) == (["day", "kwh"], 2)


def test_quoted_lines_that_look_like_rows_are_one_cell(read):
    assert cells(read('text,label\nfine,a\n"well, yes\nno",b\nbad,a\n'))[1] == ["well, yes\nno", "b"]


def test_unquoted_decimal_commas_are_asked_about(read):
    text = "100,59\n103,55\n107,8\n"
    with pytest.raises(ValueError, match="--decimal , for one column"):
        read(text)
    assert [len(read(text, decimal=mark).columns) for mark in ",."] == [1, 2]
    with pytest.raises(ValueError, match="decimal commas in quotes"):
        read("2020-01-01,100,05\n2020-01-02,103,75\n")
    assert len(read("1,112\n2,118\n3,132\n").columns) == 2
    with pytest.raises(ValueError, match="line 2 has 3 fields where the table has 2"):
        read("day,y\n2020-01-01,100,59\n2020-01-02,103,55\n")


def test_a_two_digit_year_that_may_be_first_is_asked_about(read):
    table = read("day,x\n24/03/10,1\n24/03/11,2\n24/03/12,3\n")
    with pytest.raises(ValueError, match="--date-format '%y/%m/%d'"):
        table.dates(table.column(1))


@pytest.mark.parametrize("suffix", ["csv.gz", "csv.bz2", "CSV.XZ", "zip", "parquet", "xlsx"])
def test_other_formats_give_the_clean_table(read, tmp_path, suffix):
    import pandas

    path, frame = tmp_path / f"a.{suffix}", pandas.read_csv(io.StringIO(CLEAN))
    if suffix == "parquet":
        frame.set_index("name").to_parquet(path)
    elif suffix == "xlsx":
        with pandas.ExcelWriter(path) as book:
            pandas.DataFrame(["About"]).to_excel(book, sheet_name="notes")
            frame.to_excel(book, sheet_name="pets", index=False, startrow=2, startcol=1)
    elif suffix == "zip":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("folder/a.csv", CLEAN)
    else:
        path.write_bytes({"gz": gzip, "z2": bz2, "XZ": lzma}[suffix[-2:]].compress(CLEAN.encode()))
    table = read_table(path)
    assert table.names == ["name", "size", "kind"] and table.column(3).cells() == ["cat", "dog"] * 2
    np.testing.assert_array_equal(table.numbers(table.column("size")), SIZES)
    path.write_bytes(path.read_bytes()[:40])
    with pytest.raises(ValueError, match=f"a.{suffix} cannot be"):
        read_table(path)


@pytest.mark.parametrize("suffix, name", [("tsf", "Monash"), ("arff", "Weka")])
def test_a_format_that_is_not_read_is_named(tmp_path, suffix, name):
    (tmp_path / f"a.{suffix}").write_text("@relation a\n@data\n1,2\n")
    with pytest.raises(ValueError, match=name):
        read_table(tmp_path / f"a.{suffix}")


def test_the_limits_are_stated(read):
    table = read(CLEAN.replace("2.25", "1" * 100_000 + "x"))
    assert np.isnan(table.numbers(table.column("size"))[1])
    for text in (CLEAN.replace("bob", "b" * 250_001), "1," * 100_001):
        with pytest.raises(ValueError, match=r"limit of 100,000 columns, or of 250,000 characters"):
            read(text)


def test_korean_dates_are_written_in_any_locale():
    class OnWindows(datetime):
        def strftime(self, spelling):
            return super().strftime(spelling.encode("cp1252").decode("cp1252"))

    assert write_date(OnWindows(2024, 3, 5), "%Y년 %m월 %d일") == "2024년 03월 05일"
