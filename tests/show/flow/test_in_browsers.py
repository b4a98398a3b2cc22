"""Flow pages in real browsers: gradients that explode or turn NaN, paper, and a notebook."""

import functools

import numpy as np
import pytest

import loopgrad as lg
from tests.show import looks
from tests.show.test_notebook import ADD, FRAMES, LOOK, host  # noqa: F401
from tests.support.browsers import LAPTOP, PHONE, Chromium

pytestmark = pytest.mark.slow
WORDS = ["the", "cat", "that", "the", "dog", "had", "chased", "all", "over", "our", "garden", "was", "asleep"]
SHADES = """() => [...document.querySelectorAll(".shaded span")].map((x) => {
  const style = getComputedStyle(x);
  return [style.backgroundColor, style.printColorAdjust ?? style.webkitPrintColorAdjust];
})"""


def exploding(w):
    h = np.full(2, 1e-30)
    for _ in WORDS:
        h = w * 30 * h
    return np.sum(h)


def not_a_number(w):
    h = np.ones(2)
    for t in range(len(WORDS)):
        h = np.tanh(w * h + np.sqrt(h * h * (t != 5)))  # at 0 the root has an infinite slope
    return np.sum(h)


def nan_everywhere(w):
    h = np.ones(2)
    for t in range(len(WORDS)):
        h = np.tanh(w * h + np.log(w * (8.5 - t)))
    return np.sum(h**2)


SAYS = {
    exploding: "The gradient explodes: each step back multiplies it by about 27,",
    not_a_number: "It is NaN or infinite from 8 steps back.",
    nan_everywhere: "The gradient is NaN or infinite where it arrives.",
}


@pytest.fixture(scope="session")
def page_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flows")

    @functools.cache
    def page(loss):
        lg.gradient_flow(loss, 0.9)[0].save(path := folder / f"{loss.__name__}.html", WORDS)
        return path

    return page


@pytest.mark.parametrize("loss", SAYS)
def test_a_gradient_that_goes_wrong_can_be_read(loss, tab, page_of):
    for size in (LAPTOP, PHONE):
        tab.open(page_of(loss), size)
        looks.assert_readable(tab)
    assert SAYS[loss] in tab.text(".lg")
    assert tab.text(".shaded").replace(" ", "") == "".join(WORDS)
    assert (
        ("NaN or infinite" in tab.text(".key"))
        == ("NaN or infinite" in tab.text("svg"))
        == (loss is not exploding)
    )


def test_paper_keeps_the_shading(tab, page_of):
    if not isinstance(tab, Chromium):
        pytest.skip("only Chromium can be told to lay a page out for paper")
    on_screen = tab.open(page_of(exploding)).run(SHADES)
    with tab.printing():
        assert tab.run(SHADES) == on_screen
    assert {adjust for _, adjust in on_screen} == {"exact"} and on_screen[0][0] != on_screen[-1][0]


def test_flows_in_a_notebook_leave_it_alone(host):  # noqa: F811
    flows, before = lg.gradient_flow(exploding, 0.9), host.run(LOOK)
    host.run(ADD, flows._repr_html_())
    host.run(ADD, flows[0]._repr_html_())
    host.until(f"() => {FRAMES}.length === 2 && {FRAMES}.every((x) => x.offsetHeight > 300)")
    assert host.run(f"() => {FRAMES}.every((x) => x.contentDocument.body.innerText.includes('explodes'))")
    assert host.run(LOOK) == before and host.text("pre") == ""


def test_the_names_of_a_flow_complete_on_tab():
    completer = pytest.importorskip("IPython.core.completer")
    (flow,) = lg.gradient_flow(exploding, 0.9)
    ours = completer.IPCompleter(namespace={"flow": flow}, use_jedi=False)
    with completer.provisionalcompleter():
        for typed, name in (('flow.values["', "h"), ('flow.shares["', "w"), ("flow.verd", "verdict")):
            assert any(found.text.endswith(name) for found in ours.completions(typed, len(typed)))
