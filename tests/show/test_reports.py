"""Reports and flow pages, in real browsers: what they say, and that it can be read."""

import functools
import re
from types import SimpleNamespace

import numpy as np
import pytest

from loopgrad.cli import main
from loopgrad.tasks.pictures import Confusion
from loopgrad.tasks.report import write_report
from loopgrad.tasks.run import Epoch, Run
from loopgrad.tasks.score import Score
from loopgrad.tasks.table import train_table
from tests.show import looks
from tests.support.browsers import LAPTOP, PHONE

LONG = "sales_of_the_northern_region_" * 3
DAYS = np.datetime64("2024-01-01") + np.arange(150).astype("m8[D]")
SALES = (500 + 80 * np.sin(np.arange(150) * 2 * np.pi / 7) + np.arange(150) % 5).round(1)
CELLS = """() => [...document.querySelectorAll(".table tr")].map((row) => [...row.children].map((cell) => {
  const range = document.createRange();
  range.selectNodeContents(cell);
  return { text: cell.textContent, lines: range.getClientRects().length, colour: cell.style.background };
}))"""


def command(*words):
    with pytest.raises(SystemExit, match="0"):
        main(list(map(str, words)))


def series(folder, path, shops):
    """At a horizon of 1. Day 100 is known, between two that are missing."""
    rows = [
        f"{day},{shop},{'' if i in (99, 101) else x * (1 + shop)}"
        for shop in range(shops)
        for i, (day, x) in enumerate(zip(DAYS, SALES))
    ]
    (data := folder / f"{path.stem}.csv").write_text("\n".join(["day,shop,sales", *rows]))
    options = ["--group", "shop"] if shops > 1 else ["--ignore", "shop"]
    options += ["--hidden", 4, "--epochs", 1, "--out", folder / f"{LONG}{shops}", "--report", path]
    command("train", "series", data, *options)


def flow(folder, path):
    (folder / "text.txt").write_text("the cat eats a fish. " * 100)
    command("train", "text", folder / "text.txt", "--hidden", 4, "--epochs", 1, "--out", folder / "text")
    command("flow", folder / "text", "the Zebra eats a cat", "--out", path)


def made_up(path, score, *pictures):
    model = train_table(SALES[:40, None], np.arange(40) // 20, epochs=1).model
    task = SimpleNamespace(
        notes=[],
        pictures=lambda *_: list(pictures),
        flow_example=lambda model: None,
        describe_result=lambda *_: "weights",
    )
    write_report(path, Run(model, [Epoch(1, 1.0, score, 0.0)], None), task)


def classes(folder, path):
    """24 common classes are right 119 times each. Of 6 rarer ones, 1 is right and 5 are not."""
    common = np.repeat(np.arange(24), 119)
    actual, predicted = np.r_[common, 24:30], np.r_[common, 24, 26, 27, 28, 29, 25]
    score = Score("accuracy", 0.998, 0.04, len(actual), "the commonest class")
    made_up(path, score, Confusion([f"class{i}" for i in range(30)], actual, predicted))


PAGES = {
    "series": functools.partial(series, shops=1),
    "groups": functools.partial(series, shops=8),
    "flow": flow,
    "classes": classes,
    "beaten": lambda _, path: made_up(path, Score("rmse", 17.0, 1.0, 30, "the seasonal rule")),
}


@pytest.fixture(scope="session")
def pages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reports")

    @functools.cache
    def page(name):
        PAGES[name](folder, folder / f"{name}.html")
        return folder / f"{name}.html"

    return page


@pytest.mark.slow
@pytest.mark.parametrize("size", [LAPTOP, PHONE], ids=["laptop", "phone"])
@pytest.mark.parametrize("name", ["series", "flow", "classes"])
def test_all_can_be_read_and_reached(name, size, tab, pages):
    tab.open(pages(name), size).run(
        "() => document.querySelectorAll('details').forEach((x) => (x.open = true))"
    )
    looks.assert_readable(tab)


def test_a_forecast_of_one_step_is_stated_with_its_date_and_band(tab, pages):
    heading, row = ([cell["text"] for cell in row] for row in tab.open(pages("series")).run(CELLS))
    assert heading == ["day", "forecast", "low", "high"] and row[0] == "2024-05-30"
    out = pages("series").with_suffix(".out.csv")
    command("predict", out.with_name(f"{LONG}1"), out.with_name("series.csv"), "--out", out, "--force")
    predicted = dict(zip(*[line.split(",") for line in out.read_text().splitlines()]))["prediction"]
    value, low, high = (float(x.replace(",", "")) for x in row[1:])
    assert value == pytest.approx(float(predicted), abs=(high - low) / 100) and low < high
    text = tab.text(".lg")
    assert "validation starts" in tab.text("svg")
    assert re.search(r"Validation starts at 2024-0[2-5]-\d\d\.", text)
    assert ("worth using" in text or "cannot tell" in text) and "Shown are" not in text


def test_a_known_value_between_missing_ones_is_drawn(tab, pages):
    dots = """() => [...document.querySelector("figure").querySelectorAll("[clip-path] > use")]
      .filter((x) => x.getClientRects().length && getComputedStyle(x).fill === "rgb(34, 34, 34)").length"""
    assert tab.open(pages("series")).run(dots) == 1


@pytest.mark.quick_cases(1)
def test_a_grouped_report_says_how_many_series_it_shows(tab, pages):
    shown = tab.open(pages("groups")).run("() => document.querySelectorAll('.table').length")
    assert f"Shown are {shown} of the 8 series" in tab.text(".lg")


def test_a_better_rule_is_a_warning(tab, pages):
    warning = "This model is not worth using: its error is 17.0 times that of the seasonal rule."
    assert tab.open(pages("beaten")).text(".warning") == warning
    assert "the value a season" in tab.open(pages("series")).text(".lead, .warning")


def test_mistakes_among_rarer_classes_are_mistakes_and_numbers_do_not_break(tab, pages):
    _, first, *_, rarer = tab.open(pages("classes"), PHONE).run(CELLS)
    right, wrong = rarer[-2:]
    assert (right["text"], wrong["text"]) == ("1", "5")
    assert "86, 180, 233" in right["colour"] and "230, 159, 0" in wrong["colour"]
    assert (first[1]["text"], first[1]["lines"]) == ("119", 1)
    tab.press("Tab", "ArrowRight")
    tab.until("() => document.querySelector('.table').scrollLeft > 0")


@pytest.mark.slow
def test_a_flow_page_explains_itself_and_marks_unknown_characters(tab, pages):
    tab.open(pages("flow"))
    assert "never saw 'Z', 'b', 'r'" in tab.text(".warning")
    assert tab.text(".shaded .unseen").split() == ["Z", "b", "r"]
    assert re.search(r"forget gate f\. Mean level 0\.\d+\. .* under 1% after \d+ steps", tab.text(".gates"))
    assert "0.1%" in tab.text(".key") and "reach" in tab.text("dl")
    reach = re.search(r"reaches (\d+) step", tab.text(".lg"))[1]
    assert f"LSTMCell: reach {reach} 1%" in tab.text("svg")
