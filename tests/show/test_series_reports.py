"""Reports on series, long class names, and a ``Run`` in a notebook, in real browsers."""

import functools
import re

import numpy as np
import pytest

from loopgrad.tasks.pictures import Confusion
from loopgrad.tasks.run import Epoch, Run
from loopgrad.tasks.score import Score
from loopgrad.tasks.series import train_series
from loopgrad.tasks.terms import with_definitions
from tests.show import looks
from tests.show.test_reports import CELLS, command, made_up
from tests.support.browsers import LAPTOP, PHONE

pytestmark = pytest.mark.slow
NAMES = [
    f"a complaint about {x} that was passed on to the regional office" for x in ("bills", "delays", "staff")
]
# Where the validation part starts in the first plot, and how many baselines are drawn in it.
PLOT = """() => {
  const paths = [...document.querySelector("figure svg").querySelectorAll("path[clip-path]")];
  const stroked = (colour) =>
    paths.filter((x) => getComputedStyle(x).stroke === colour).map((x) => x.getBBox());
  const [[actual], [start], [ahead]] =
    ["34, 34, 34", "102, 102, 102", "0, 158, 115"].map((x) => stroked(`rgb(${x})`));
  const baselines = stroked("rgb(160, 80, 154)").filter((box) => box.width > 0).length;
  return { history: (start.x - actual.x) / (ahead.x + ahead.width - actual.x), baselines };
}"""
# For each learning curve with a dot on the kept epoch: how far that dot is above the curve's lowest point.
KEPT = """() => [...document.querySelectorAll("figure.half")].flatMap((figure) => {
  const heights = (colour) => [...figure.querySelectorAll("[clip-path] > use")]
    .filter((x) => getComputedStyle(x).fill === colour).map((x) => x.y.baseVal.value);
  const lowest = Math.max(...heights("rgb(0, 114, 178)"));
  return heights("rgb(230, 159, 0)").map((y) => [figure.firstChild.textContent, lowest - y]);
})"""
FIRST_USE = """(term) => {
  const blocks = [...document.querySelector(".lg").children];
  const next = blocks.slice(blocks.findIndex((x) => x.textContent.includes(term))).slice(0, 4);
  return next.flatMap((x) => [...x.querySelectorAll("dt")]).some((x) => x.textContent === term);
}"""


def shops(folder, path, horizon=7):
    """Three shops whose sales follow a price two days later, which only the net can learn."""
    rng, rows = np.random.default_rng(0), ["day,shop,price,sales"]
    for size, shop in enumerate(["east", "north", "west"], 1):
        price = rng.normal(size=400)
        sales = 9000 * size * (1 + 0.1 * np.sin(np.arange(400) * 2 * np.pi / 7) - 0.1 * np.roll(price, 2))
        days = np.datetime64("2024-01-01") + np.arange(400)
        rows += [f"{day},{shop},{p:.3f},{x:.1f}" for day, p, x in zip(days, price, sales)]
    path.with_suffix(".csv").write_text("\n".join(rows))
    options = ["--group", "shop", "--horizon", horizon, "--hidden", 8, "--epochs", 3, "--report", path]
    command("train", "series", path.with_suffix(".csv"), *options, "--out", folder / path.stem)


def noise(folder, path):
    """A random walk, of which a net can learn nothing."""
    walk = 1634 + 40 * np.random.default_rng(1).normal(size=90).cumsum()
    path.with_suffix(".csv").write_text("\n".join(["level", *map(str, walk)]))
    options = ["--horizon", 3, "--hidden", 4, "--epochs", 3, "--report", path]
    command("train", "series", path.with_suffix(".csv"), *options, "--out", folder / path.stem)


def long_names(folder, path):
    actual, predicted = (
        np.repeat([0, 0, 1, 2, 2], [30, 4, 25, 3, 28]),
        np.repeat([0, 2, 1, 1, 2], [30, 4, 25, 3, 28]),
    )
    made_up(
        path,
        Score("accuracy", 83 / 90, 34 / 90, 90, "the commonest class"),
        Confusion(NAMES, actual, predicted),
    )


PAGES = {
    "shops": functools.partial(shops, horizon=2),
    "steps": functools.partial(shops, horizon=0),
    "noise": noise,
    "names": long_names,
}


@pytest.fixture(scope="session")
def pages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("series-reports")

    @functools.cache
    def page(name):
        PAGES[name](folder, folder / f"{name}.html")
        return folder / f"{name}.html"

    return page


@pytest.mark.parametrize("size", [LAPTOP, PHONE], ids=["laptop", "phone"])
@pytest.mark.parametrize("name", ["shops", "names"])
def test_all_can_be_read_and_reached(name, size, tab, pages):
    looks.assert_readable(tab.open(pages(name), size))


@pytest.mark.parametrize("name", ["shops", "noise"])
def test_the_chart_has_a_baseline_and_little_history_and_the_kept_epoch_is_lowest(name, tab, pages):
    plot = tab.open(pages(name)).run(PLOT)
    assert plot["baselines"] == 1 and 0 < plot["history"] < 0.3
    assert tab.run(KEPT) == [["Validation loss, which chose the epoch", 0]]
    text = tab.text(".lg")
    assert "the lowest validation loss. That is the errors of the net alone" in text
    assert not re.search(r"\d\.\.|\d\.[;,)]|\d\. on |\de\+0", text)
    assert all(tab.run(FIRST_USE, term) for term in ["RMSE", "MASE", "quantile", "baseline", "epoch"])


def test_only_a_net_that_is_used_gets_a_gradient_analysis(tab, pages):
    assert "Gradient flow" in tab.open(pages("shops")).text(".lg")
    text = tab.open(pages("noise")).text(".lg")
    assert "net earned no part" in text and "Gradient flow" not in text


@pytest.mark.parametrize("name", ["shops", "steps"])
def test_each_series_has_a_score_and_together_they_make_the_whole(name, tab, pages):
    own = tab.open(pages(name)).run(
        "() => [...document.querySelectorAll('.score')].map((x) => x.textContent)"
    )
    patterns = {
        r"RMSE ([\d,.]*\d)": r"Validation RMSE ([\d,.]*\d)",
        r"baseline ([\d,.]*\d)": r", gives ([\d,.]*\d)",
    }
    for of_one, of_all in patterns.items():
        parts = [float(re.search(of_one, text)[1].replace(",", "")) for text in own]
        whole = float(re.search(of_all, tab.text(".lg"))[1].replace(",", ""))
        assert len(set(parts)) == 3 and np.sqrt(np.mean(np.square(parts))) == pytest.approx(whole, rel=0.01)


def test_mistakes_among_long_names_fit_on_a_phone(tab, pages):
    heading, *rows = tab.open(pages("names"), PHONE).run(CELLS)
    assert [cell["text"] for cell in heading[1:]] == ["1", "2", "3"]
    assert [cell["text"] for cell in rows[0]] == [f"1. {NAMES[0]}", "30", "", "4"]
    assert "230, 159, 0" in rows[0][3]["colour"] and "86, 180, 233" in rows[0][1]["colour"]
    assert tab.run(
        "() => { const x = document.querySelector('.table'); return x.scrollWidth <= x.clientWidth; }"
    )
    assert tab.run("() => getComputedStyle(document.querySelector('td')).printColorAdjust") == "exact"


def test_a_run_shows_itself_in_a_notebook_and_changes_nothing_else(tab, tmp_path):
    model = train_series([7.0, 7.0, 7.0]).model
    history = [
        Epoch(n, 1 / n, Score("rmse", 1633 + abs(n - 2), 2000, 50, "the mean"), 0.0) for n in (1, 2, 3)
    ]
    run = Run(model, history, None)
    assert len(repr(run)) < 120 and {"model", "history", "score", "best_epoch"} <= set(dir(run))
    (tmp_path / "n.html").write_text(
        f'<!doctype html><h1>Notes</h1><div class="lg">{run._repr_html_()}</div>', "utf-8"
    )
    tab.open(tmp_path / "n.html").until("() => document.querySelector('iframe').clientHeight > 400")
    assert tab.run("() => document.styleSheets.length") == 0
    inside = tab.run("() => document.querySelector('iframe').contentDocument.querySelector('.lg').innerText")
    assert "Validation RMSE 1,633 on 50 items" in inside and "kept: epoch 2" in inside


def test_a_term_is_defined_once_with_those_that_its_definition_uses():
    html = with_definitions(["<p>plain</p>", "<p>an 80% band</p>", "<p>a band and a quantile</p>"])
    assert re.findall("<dt>(.*?)</dt>|<p>", html) == ["", "", "band", "quantile", ""]
