"""A ``Work`` in a notebook. A plain page stands for that, and gets outputs as Jupyter adds them."""

import json
import sys

import pytest

import loopgrad as lg
from examples import circuit

LOOK = """() => ["html", "body", "h1", "p", "button"].map((name) => {
  const style = getComputedStyle(document.querySelector(name));
  return [style.font, style.color, style.backgroundColor, style.margin, style.display, style.colorScheme];
}).concat(document.title, document.onkeydown === null, scrollY)"""
ADD = """(html) => {
  const output = document.body.appendChild(document.createElement("div"));
  output.append(document.createRange().createContextualFragment(html));
}"""
FRAMES = "[...document.querySelectorAll('iframe')]"
STATUS = f"() => {FRAMES}.map((x) => x.contentDocument.getElementById('status')?.textContent)"


@pytest.fixture
def host(tab, tmp_path):
    page = "<!doctype html><title>Host</title><body style='color:#eee;background:#111'><h1>A</h1><p>b<button>"
    (tmp_path / "host.html").write_text(f"{page}c</button></p>")
    return tab.open(tmp_path / "host.html")


@pytest.mark.slow
def test_pages_step_by_themselves_and_leave_the_notebook_alone(host):
    work, before = lg.explain(circuit.circuit, 3, -1, 3), host.run(LOOK)
    for html in (work._repr_html_(), work.html(), work.html(), lg.explain(lambda x: x, 1.0)._repr_html_()):
        host.run(ADD, html)
    host.until(f"() => JSON.stringify(({STATUS})()) === JSON.stringify({json.dumps(['The inputs'] * 4)})")
    host.run(f"() => {FRAMES}[2].contentDocument.getElementById('last').click()")
    host.run(f"() => {FRAMES}[0].contentDocument.getElementById('next').click()")
    assert host.run(STATUS) == ["Forward, 1 of 3", "The inputs", "Backward, 6 of 6", "The inputs"]
    slack = "Math.abs(x.offsetHeight - x.contentDocument.body.offsetHeight)"
    host.until(f"() => {FRAMES}.every((x) => {slack} <= 1)")
    heights = host.run(f"() => {FRAMES}.map((x) => x.offsetHeight)")
    assert 300 < heights[3] < heights[0] < 700
    assert host.run(LOOK) == before and host.text("pre") == ""


@pytest.mark.slow
def test_without_iframes_the_text_shows_in_the_notebooks_colours(host):
    html = lg.explain(circuit.circuit, 3, -1, 3)._repr_html_()
    host.run(ADD, html[html.index("</iframe>") :])
    assert "exp(6) · 3 = 1210.286380" in host.text("pre")
    assert host.run("() => getComputedStyle(document.querySelector('pre')).color") == "rgb(238, 238, 238)"


@pytest.mark.slow
def test_a_pasted_page_whose_script_does_not_run_says_so(host):
    before = host.run(LOOK)
    paste = "(html) => { document.body.appendChild(document.createElement('div')).innerHTML = html; }"
    host.run(paste, lg.explain(circuit.circuit, 3, -1, 3).html())
    assert host.text("body > div") == "To see this page, trust the notebook or run the cell again."
    assert host.run(LOOK) == before


def test_without_the_extra_a_notebook_gets_the_table(monkeypatch):
    monkeypatch.setitem(sys.modules, "latex2mathml.converter", None)
    assert lg.explain(lambda uncached_name: uncached_name**2, 1.0)._repr_html_() is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("typed", "name"), [('work["pr', "product"), ('work.grads["we', "weight"), ("work.lat", "latex")]
)
def test_names_complete_on_tab(typed, name):
    completer = pytest.importorskip("IPython.core.completer")

    def f(weight):
        product = 2 * weight
        return product**2

    ours = completer.IPCompleter(namespace={"work": lg.explain(f, 1.0)}, use_jedi=False)
    with completer.provisionalcompleter():
        assert any(name in found.text for found in ours.completions(typed, len(typed)))
