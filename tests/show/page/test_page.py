"""The page of ``explain``, in real browsers with no network."""

import functools
import re

import numpy as np
import pytest

import loopgrad as lg
from examples import bptt, circuit
from examples.cells import slstm
from tests.show import looks
from tests.show.functions import CASES, squares
from tests.support.browsers import LAPTOP, PHONE, Chromium

ATTACK = '</text></math><script>document.title = "run"</script>$title\\input{x}' + "_long" * 20
FOCUS = "() => document.activeElement.id || document.activeElement.getAttribute('class')"
SCALE = "() => document.querySelector('#picture svg').getBoundingClientRect().width"


def attacked():
    def f(p):
        return p[ATTACK] ** 2

    f.__name__ = ATTACK
    return lg.explain(f, {ATTACK: 2.0})


def own_cell():
    rng = np.random.default_rng(0)
    return lg.explain(slstm.loss, slstm.weights(rng), *slstm.batch(rng, T=7, B=2))


def last_state(w):
    xs = np.float32([0.3, -0.7, 0.9, 0.1, 0.6])
    return lg.scan(lambda h, x: (np.tanh(w * h + x), None), np.float32(0.1), xs)[0] ** 2


WORKS = {
    "last state": lambda: lg.explain(last_state, np.float32(0.7)),
    "circuit": lambda: lg.explain(circuit.circuit, 3, -1, 3),
    "softmax": lambda: lg.explain(*CASES["softmax_built_in"]),
    "bptt": lambda: lg.explain(bptt.rnn, **bptt.WEIGHTS),
    "lstm": bptt.lstm,
    "gru": lambda: lg.explain(squares, lg.nn.GRU(3, 16)),
    "own cell": own_cell,
    "attack": attacked,
    "wide": lambda: lg.explain(lambda x: np.sum(x**2), -np.arange(1, 9) / 7e7),
    "worksheet": lambda: lg.explain(bptt.rnn, **bptt.WEIGHTS, worksheet=True),
}


@pytest.fixture(scope="session")
def pages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages")

    @functools.cache
    def page(name):
        WORKS[name]().save(folder / f"{name}.html")
        return folder / f"{name}.html"

    return page


def is_off(tab, button):
    return tab.run("(id) => document.getElementById(id).ariaDisabled", button) == "true"


@pytest.mark.slow
def test_keys_and_buttons_step_through_both_passes(tab, pages):
    tab.open(pages("circuit"))
    assert is_off(tab, "back")
    assert "403.428793" not in tab.text("#picture")
    tab.press(*["ArrowRight"] * 3)
    assert tab.text("#status") == "Forward, 3 of 3"
    assert "403.428793" in tab.text("#picture") and "1210.286380" not in tab.text("#picture")
    assert "=exp(q) =exp(6)" in tab.text(".entry.now")

    for _ in range(3):
        tab.click("#next")
    assert tab.text("#status") == "Backward, 3 of 6"
    assert "exp(6)·3 =1210.286380" in tab.text(".entry.now")
    assert tab.text(".box.now").startswith("p = x + y")
    assert tab.text("#picture").count("1210.286380") == 1

    tab.press("ArrowLeft")
    assert "1210.286380" not in tab.text("#picture")
    tab.press("End")
    assert tab.text("#picture").count("1210.286380") == 3
    assert is_off(tab, "next") and tab.run(FOCUS) == "next"
    tab.click("#first")
    assert tab.text("#status") == "The inputs"


@pytest.mark.quick_cases(1)
def test_the_time_step_changes_the_picture_and_the_derivation(tab, pages):
    tab.open(pages("bptt")).press("End")
    tab.click(".box", "tanh")
    for step, delta in enumerate(["-0.634360", "-0.069837", "-1.076809"], 1):
        tab.choose("#step", step)
        assert tab.text(".entry.now").endswith(delta)
        assert delta in tab.text("#picture") and f"at step {step} of 3" in tab.text("#picture")
    tab.press("ArrowUp")
    assert "at step 2 of 3" in tab.text("#picture")
    assert "carried back" in tab.text(".entry.now") and "carried back" not in tab.text("#picture")
    tab.choose("#view", "unrolled")
    assert "Ht=3 = tanh(at=3)" in tab.text("#picture")


@pytest.mark.quick_cases(1)
def test_a_step_without_a_loss_has_an_own_part_of_exactly_0(tab, pages):
    tab.open(pages("last state")).press("End")
    for step in range(1, 5):
        tab.choose("#step", step)
        assert re.findall(r"=(\S+?)own \+\S+carried back =", tab.text(".moment")) == ["0"]


def test_mathematics_is_typeset_in_the_pages_own_font(tab, pages):
    parts = """() => [...[...document.querySelectorAll("mfrac")]
      .find((x) => x.getClientRects().length).children].map((x) => x.getBoundingClientRect().toJSON())"""
    top, bottom = tab.open(pages("softmax")).run(parts)
    assert top["bottom"] <= bottom["top"]
    assert tab.run("() => [...document.fonts].map((x) => x.status)") == ["loaded"] * 3
    assert "\\" not in tab.text("article")


def test_users_text_stays_text(tab, pages):
    tab.open(pages("attack"), PHONE)
    assert tab.run("() => [document.title, document.scripts.length]") == [f"The gradient of {ATTACK}", 1]
    assert tab.run(looks.OUT_OF_REACH) == []


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("name", ["lstm", "gru", "own cell"])
def test_a_cell_opens_whole_on_a_laptop(name, tab, pages):
    tab.open(pages(name), LAPTOP)
    assert tab.run(looks.INSIDE, "#picture svg", "#picture")
    assert name == "own cell" or "⊙" in tab.text("#picture")
    looks.assert_readable(tab)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("name", ["lstm", "gru", "bptt", "softmax"])
def test_on_a_phone_all_can_be_read_and_the_current_box_is_in_view(name, tab, pages):
    looks.assert_readable(tab.open(pages(name), PHONE))
    steps = f"""() => [...document.querySelectorAll(".entry")].slice(1).map(() => {{
      document.getElementById("next").click();
      const box = ".box.now:not([data-given])";
      return ({looks.INSIDE})(document.querySelector(box) ? box : ".box.now", "#picture");
    }})"""
    assert all(tab.run(steps))


@pytest.mark.quick_cases(1)
def test_the_cell_state_runs_straight_through(tab, pages):
    tab.open(pages("lstm"))
    boxes = tab.run(
        """() => [...document.querySelectorAll(".matrix .box")].map((x) =>
          [x.querySelector("text").textContent.replace("−", "-"), x.getBoundingClientRect().toJSON()])"""
    )
    inside = [box for text, box in boxes if text.startswith("ct") and text != "ct=0"]
    lane = sorted((box["x"], box["y"] + box["height"] / 2) for box in inside)
    assert len(lane) == 3 and np.ptp([y for _, y in lane]) < 4
    assert lane[-1][0] - lane[0][0] > 500


@pytest.mark.quick_cases(1)
def test_matrix_form_and_index_notation_are_a_click_apart(tab, pages):
    tab.open(pages("lstm"))
    assert "ct = ft ⊙ ct-1" in tab.text("#picture") and "⊙" in tab.text("article")
    tab.click("#indices")
    assert "ct,k = ft,k ct-1,k" in tab.text("#picture") and "⊙" not in tab.text("main")
    assert tab.run(looks.INSIDE, "#picture svg", "#picture")
    looks.assert_readable(tab)


@pytest.mark.slow
def test_a_box_gives_its_numbers_to_the_mouse_and_to_the_keys(tab, pages):
    forget = bptt.lstm()["f"].value
    tab.open(pages("lstm"))
    assert "norm" not in tab.text("#pane")
    tab.click(".box", "ft = σ")
    assert f"norm {np.linalg.norm(forget[18]):.4g}"[:-1] in tab.text("#card")
    tab.press("ArrowDown")
    assert f"norm {np.linalg.norm(forget[19]):.4g}"[:-1] in tab.text("#card") and "step 20" in tab.text(
        "#card"
    )
    tab.press("Escape")
    assert tab.text("#card") == ""

    tab.run("() => document.getElementById('picture').focus()")
    tab.press("Tab", "Enter")
    assert "box" in tab.run(FOCUS) and "norm" in tab.text("#card")


@pytest.mark.quick_cases(1)
def test_zoom_and_pan(tab, pages):
    scroll = "() => document.getElementById('picture').scrollLeft"
    whole = tab.open(pages("lstm")).run(SCALE)
    tab.click("#in")
    tab.press("+", "+")
    assert tab.run(SCALE) == pytest.approx(whole * 1.25**3, 0.01)
    before = tab.run(scroll)
    tab.drag((400, 400), (350, 400))
    assert tab.run(scroll) == pytest.approx(before + 50, abs=2) and tab.text("#status") == "The inputs"
    tab.run("() => document.getElementById('picture').focus()")
    tab.press("ArrowRight")
    tab.until(f"() => ({scroll})() > {before + 55}")
    tab.press("0")
    assert tab.run(SCALE) == pytest.approx(whole, 0.01) and tab.text("#status") == "The inputs"


@pytest.mark.quick_cases(1)
def test_a_cut_off_equation_scrolls_by_key(tab, pages):
    tab.open(pages("wide"), PHONE).run("() => document.querySelector('article').focus()")
    tab.press("Tab")
    assert tab.run(FOCUS) == "term cut"
    assert "▸" in tab.run("() => getComputedStyle(document.activeElement, '::after').content")
    tab.press("ArrowRight")
    tab.until("() => document.activeElement.scrollLeft > 0")
    assert tab.text("#status") == "The inputs"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["circuit", "lstm", "wide"])
def test_on_a_phone_no_result_is_cut_off_without_a_cue(name, tab, pages):
    tab.open(pages(name), PHONE)
    assert tab.run(looks.CUT_WITHOUT_CUE) == []
    assert bool(tab.text(".cut")) == (name == "wide")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_a_page_names_its_cell(name, tab, pages):
    assert name.upper() in tab.open(pages(name)).text("h1")
    assert f"{name.upper()}: one cell" in tab.text("#picture")


@pytest.mark.slow
def test_a_change_of_step_or_notation_keeps_the_place(tab, pages):
    entry = "document.querySelectorAll('[data-phase=backward]')[4]"
    place = f"() => [{entry}.getBoundingClientRect().top, document.getElementById('picture').scrollLeft]"
    tab.open(pages("lstm")).press("+", "+", "+")
    tab.run(f"() => {entry}.scrollIntoView()")
    tab.run("() => document.getElementById('picture').scrollTo(150, 0)")
    before = tab.run(place)
    tab.choose("#step", 2)
    assert tab.run(place) == pytest.approx(before, abs=2)
    tab.click("#indices")
    assert tab.run(place) == pytest.approx(before, abs=2)


@pytest.mark.slow
def test_a_printed_worksheet_has_every_step_and_no_controls(tab, pages):
    if not isinstance(tab, Chromium):
        pytest.skip("only Chromium can be told to lay a page out for print")
    tab.open(pages("worksheet"), (718, 1000))
    with tab.printing():
        assert "Name:" in tab.text("header") and "Next" not in tab.text("header")
        assert all(f"δt={t} =" in tab.text("article") for t in (1, 2, 3))
        assert tab.run("() => document.documentElement.scrollHeight") > 2000
        assert tab.run(looks.OUT_OF_REACH) == tab.run(looks.CUT_WITHOUT_CUE) == []
        blank = tab.run("() => document.querySelector('.blank').getBoundingClientRect().toJSON()")
        assert blank["width"] > 70 and blank["height"] > 20
    tab.open(pages("wide"), (718, 1000)).run("() => dispatchEvent(new Event('beforeprint'))")
    with tab.printing():
        assert tab.run("() => document.documentElement.scrollWidth") == 718


@pytest.mark.slow
def test_after_back_the_menus_agree_with_the_content(tab, pages):
    tab.open(pages("bptt")).press("End")
    tab.choose("#step", 1)
    tab.choose("#view", "unrolled")
    before = tab.text("main")
    tab.leave_and_return(pages("circuit"))
    assert tab.run("() => [...document.querySelectorAll('select')].map((x) => x.value)") == ["1", "unrolled"]
    assert tab.text("main") == before and "Ht=3 = tanh(at=3)" in before


@pytest.mark.slow
def test_faults_of_looks_would_be_seen(tab, pages):
    tab.open(pages("lstm"), PHONE).press("0")
    assert min(tab.run(looks.TEXT_SIZES)) < 9
    tab.run("() => document.querySelectorAll('.later').forEach((x) => (x.style.opacity = 0.8))")
    assert tab.run(looks.FAINT)
    tab.open(pages("wide"), PHONE)
    tab.run("() => document.querySelectorAll('.cut').forEach((x) => x.removeAttribute('tabindex'))")
    assert tab.run(looks.OUT_OF_REACH)
    tab.run("() => document.querySelectorAll('.cut').forEach((x) => x.classList.remove('cut'))")
    assert tab.run(looks.CUT_WITHOUT_CUE)
