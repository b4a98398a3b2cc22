"""The page, in a real browser with no network."""

import pytest

import loopgrad as lg
from examples import bptt, circuit
from tests.show.functions import CASES

VISIBLE = """(root) => [...root.querySelectorAll("text, math")]
  .filter((item) => item.checkVisibility({ visibilityProperty: true }) && item.getClientRects().length)
  .map((item) => item.textContent.replaceAll("−", "-")).join(" ")"""


@pytest.fixture
def show(tab, tmp_path):
    def open_page(work):
        work.save(tmp_path / "work.html")
        tab.goto((tmp_path / "work.html").as_uri())
        return tab

    return open_page


def visible(tab, selector):
    return tab.locator(selector).evaluate(VISIBLE)


def test_keys_and_buttons_step_through_both_passes(show):
    tab = show(lg.explain(circuit.circuit, 3, -1, 3))
    assert tab.is_disabled("#back")
    assert "403.428793" not in visible(tab, "#picture")
    for _ in range(3):
        tab.keyboard.press("ArrowRight")
    assert tab.inner_text("#status") == "Forward, 3 of 3"
    assert "403.428793" in visible(tab, "#picture") and "1210.286380" not in visible(tab, "#picture")
    assert "=exp(q)=exp(6)" in visible(tab, ".entry.now")

    for _ in range(3):
        tab.click("#next")
    assert tab.inner_text("#status") == "Backward, 3 of 6"
    assert "exp(6)·3=1210.286380" in visible(tab, ".entry.now")
    assert visible(tab, ".box.now").startswith("p = x + y")
    assert visible(tab, "#picture").count("1210.286380") == 1

    tab.keyboard.press("ArrowLeft")
    assert "1210.286380" not in visible(tab, "#picture")
    tab.keyboard.press("End")
    assert visible(tab, "#picture").count("1210.286380") == 3
    assert tab.is_disabled("#next")
    tab.click("#first")
    assert tab.inner_text("#status") == "The inputs"


def test_the_time_step_changes_the_picture_and_the_derivation(show):
    tab = show(lg.explain(bptt.rnn, **bptt.WEIGHTS))
    tab.keyboard.press("End")
    tab.locator("[data-view=circuit] .box", has_text="tanh").click()
    assert "carried" in visible(tab, ".entry.now")
    for step, delta in enumerate(["-0.634360", "-0.069837", "-1.076809"], 1):
        tab.select_option("#step", str(step))
        assert visible(tab, ".entry.now").endswith(delta)
        assert delta in visible(tab, "#picture") and f"at step {step} of 3" in visible(tab, "#picture")
    tab.keyboard.press("ArrowUp")
    assert "at step 2 of 3" in visible(tab, "#picture")
    tab.select_option("#view", "unrolled")
    assert "H3 = tanh(a3)" in visible(tab, "#picture")


def test_mathematics_is_typeset_in_the_pages_own_font(show):
    tab = show(lg.explain(*CASES["softmax_built_in"]))
    top, bottom = (part.bounding_box() for part in tab.locator("mfrac").first.locator("> *").all())
    assert top["y"] + top["height"] <= bottom["y"]
    assert tab.evaluate("document.fonts.ready.then((fonts) => [...fonts][0].status)") == "loaded"
    assert "\\" not in tab.inner_text("article")


def test_users_text_stays_text(show):
    attack = '</text></math><script>document.title = "run"</script>$title\\input{x}'

    def f(p):
        return p[attack] ** 2

    f.__name__ = attack
    tab = show(lg.explain(f, {attack: 2.0}))
    assert tab.title() == f"The gradient of {attack}"
    assert tab.locator("script").count() == 1
