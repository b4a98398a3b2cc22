"""With ``language="ko"``, no output holds an English word of ours, and the Korean really renders."""

import html
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import loopgrad as lg
from loopgrad.show.flow import page
from loopgrad.show.language import columns
from tests.show import looks
from tests.show.filters import FILTERS
from tests.show.functions import CASES, XS, layer
from tests.show.language.templates import templates
from tests.support.browsers import LAPTOP, PHONE

# Mathematics, code and keys, which Korean books also write in Latin letters.
LATIN = {"NaN", "tanh", "exp", "log", "sin", "cos", "sqrt", "max", "min", "det", "chol", "diag", "tril"}
LATIN |= {"softmax", "logsumexp", "sign", "relu", "inf", "truncate", "float", "Home", "End", "Esc"}


def readable(markup):
    """All the text of a page or a picture that a person or a screen reader gets, hidden or not."""
    markup = re.sub(r"<(style|script)\b.*?</\1>", " ", markup, flags=re.DOTALL)
    labels = re.findall(r'(?:title|aria-label|data-status)="([^"]*)"', markup)
    return html.unescape(" ".join([re.sub("<[^>]*>", " ", markup), *labels]))


def english_in(text, names=()):
    """The Latin words in ``text``, other than mathematics and the parts of these names of the user's."""
    text = re.sub(r"\S+\.py:\d+ \(`.*?`\)", "", text, flags=re.DOTALL)  # the user's line of source
    theirs = set(re.findall("[A-Za-z]+", " ".join(names)))
    words = set(re.findall("[A-Za-z]{2,}", text)) - LATIN - theirs
    ours = set(re.findall("[a-z]{2,}", " ".join(templates())))  # shorter words than 4 may be dL or Wx
    return {x for x in words if x in ours or (len(x) > 3 and x.removeprefix("d") not in theirs)}


def names_in(work, f):
    paths = [f"{x.name} {x.gate.name}" for x in work._circuit.variables]
    return [*work, *paths, f.__name__, "LSTM", "RNN"]


def in_latex(source):
    return re.sub(r"\\(begin|end|rule)(\[.*?\])?(\{.*?\})+|\\[A-Za-z]+", " ", source)


def long_chain(x):
    def nested(y, depth):
        z = np.sin(y)
        return nested(z, depth - 1) if depth else z

    return np.sum(nested(x, 70))


def spoiled(w, xs):
    h = 0.0
    for x in xs:
        h = w * h + np.log(x)
    return h


def shrinking(w):
    return lg.scan(lambda h, _: (w * h, None), 1.0, steps=20)[0]


def squares(net):
    return np.sum(net(XS)[0] ** 2)


EXPLAINED = {name: CASES[name] for name in ("one_line", "python_loop", "softmax_of_a_batch", "두번")}
EXPLAINED |= {name: CASES[name] for name in ("ties_and_branches", "delay_line", "no_inputs", "truncated")}
EXPLAINED |= {
    "lstm": (squares, layer(lg.nn.LSTM)),
    "kalman": FILTERS["cholesky"],
    "folded": (long_chain, np.linspace(0, 1, 12)),
    "nan": (spoiled, 0.5, np.array([1.0, -2.0, 3.0])),
}


def test_english_is_found_where_there_is_some():
    work = lg.explain(*CASES["one_line"])
    assert {"Forward", "slope", "variable"} <= english_in(f"{work} {work.text()}", work)
    assert english_in(readable('<b title="Zoom">값</b><style>p { color: red }</style>')) == {"Zoom"}


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("name", EXPLAINED)
def test_tables_and_derivations_hold_no_english(name):
    work = lg.explain(*EXPLAINED[name], language="ko")
    texts = [str(work), work.title, work.text(), work.text(matrix=True, worksheet=True)]
    texts.append(in_latex(work.latex(document=False, worksheet=True)))
    assert english_in(" ".join(texts), names_in(work, EXPLAINED[name][0])) == set()
    assert name != "folded" or ("묶음(" in texts[2] and "하나로 묶은 부분은 연산" in texts[0])
    assert all(word in texts[2] for word in ("순전파", "역전파"))
    assert not re.search(r"은\(는\)|이\(가\)|을\(를\)|과\(와\)|\(으\)로", " ".join(texts))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["one_line", "python_loop", "lstm", "folded", "nan"])
def test_pictures_and_pages_hold_no_english(name):
    work = lg.explain(*EXPLAINED[name], language="ko", worksheet=name == "python_loop")
    shown = work._repr_html_()
    whole = html.unescape(re.search('srcdoc="([^"]*)"', shown)[1])
    texts = [readable(shown), readable(whole), readable(work.svg()), *re.findall('label="(.*?)"', work.dot())]
    names = names_in(work, EXPLAINED[name][0])
    assert english_in(" ".join(texts).replace("\\n", " "), names) == set()
    assert '<html lang="ko">' in whole and 'lang="ko"' in work.svg()


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("name", ["nan", "folded"])
def test_an_output_may_have_another_language_than_its_work(name):
    english, korean = lg.explain(*EXPLAINED[name]), lg.explain(*EXPLAINED[name], language="ko")
    before = english.latex()
    assert english.latex(language="ko") == korean.latex() != before
    assert korean.latex(language="en") == before == english.latex()


def test_a_function_gets_its_own_argument_called_language():
    work = lg.explain(lambda x, language: x * len(language), 2.0, language="abc")
    assert work.value == 6 and "Forward" in work.text()


@pytest.mark.slow
def test_an_unknown_language_is_refused(command):
    work, (flow,) = lg.explain(np.sin, 1.0), lg.gradient_flow(shrinking, 0.5)
    for call in (
        lambda **x: lg.explain(lambda x: x, 1.0, **x),
        lambda **x: lg.gradient_flow(shrinking, 0.5, **x),
        lambda **x: work.check({}, **x),
        lambda **x: flow.save("flow.html", **x),
        work.text,
    ):
        with pytest.raises(ValueError, match=r'"en" \(English\) or "ko" \(Korean\), not \'kr\''):
            call(language="kr")
    with pytest.raises(TypeError, match="'lang'; the settings are worksheet, digits, language"):
        work.text(lang="ko")
    result = command("explain x^2 x=3 --language kr")
    assert result.status != 0 and '"ko" (Korean)' in result.err


def test_a_table_lines_up_in_a_terminal():
    assert len(set(map(columns, str(lg.explain(*CASES["두번"], language="ko")).splitlines()))) == 1


@pytest.mark.slow
def test_marks_hold_no_english():
    work = lg.explain(*CASES["python_loop"], language="ko")
    answers = {"h": [1, 2, 3, 4, 5], "w": -work["w"].grad, "u": work["u"].grad, "{q}": 1, "L": ..., "l": [1]}
    marks = work.check(answers)
    assert english_in(f"{marks} {readable(marks._repr_html_())}") == set()
    assert marks.comments["w"].startswith("부호가 틀렸다.") and "{q}: " in str(marks)
    in_english = work.check(answers, language="en")
    assert marks.wrong == in_english.wrong and "The sign is wrong" in str(in_english)
    tints = [re.findall('background: ([^"]*)', x._repr_html_()) for x in (marks, in_english)]
    assert tints[0] == tints[1]


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(
    ("w", "trend", "words"),
    [
        (0.5, "vanishes", "기울기 소실이 일어난다. 기울기는 6단계 전까지"),
        (2.0, "explodes", "기울기 폭발이 일어난다."),
        (1.0, "holds", "기울기가 유지된다."),
        (np.nan, "not finite", "NaN이거나 무한대이다."),
    ],
)
def test_verdicts(w, trend, words):
    (flow,) = lg.gradient_flow(shrinking, w, language="ko")
    assert flow.trend == trend and words in flow.verdict and english_in(repr(flow)) == set()


@pytest.mark.slow
def test_pages_and_plots_of_flows_hold_no_english(tmp_path):
    flows = lg.gradient_flow(squares, layer(lg.nn.LSTM, bidirectional=True))[1:]
    flows += lg.gradient_flow(spoiled, np.nan, np.ones(4))
    verdicts = [flow.verdict for flow in flows]
    names = ["LSTMCell", "spoiled", *flows[0].shares]
    for suffix in ("html", "svg"):
        path = tmp_path / f"flow.{suffix}"
        page.save(path, flows, list("가{나}"), "손실", unseen="가", details=suffix == "html", language="ko")
        text = readable(path.read_text("utf-8"))
        assert english_in(text, names) == set() and "LSTMCell, 역방향" in text
    assert [flow.verdict for flow in flows] == verdicts and "forget gate f" in flows[0].effects

    flows[1].title = "scan"  # the user's own title, though it is one of our words too
    flows[1].save(tmp_path / "own.svg", language="ko")
    assert "scan: " in readable((tmp_path / "own.svg").read_text("utf-8"))
    shown = lg.gradient_flow(shrinking, 2.0, language="ko")._repr_html_()
    assert english_in(readable(html.unescape(re.search('srcdoc="([^"]*)"', shown)[1]))) == set()


@pytest.mark.slow
def test_flows_of_jax():
    jax = pytest.importorskip("jax")
    import loopgrad.jax

    def loss(w):
        return jax.lax.scan(lambda h, _: (w * h, None), 1.0, length=20)[0]

    assert "기울기 소실" in loopgrad.jax.gradient_flow(loss, 0.5, language="ko")[0].verdict


@pytest.mark.slow
def test_flows_of_a_pytorch_module():
    torch = pytest.importorskip("torch")
    import loopgrad.torch

    class Net(torch.nn.Module):
        def forward(self, w):
            h = torch.ones(())
            for _ in range(20):
                h = w * h
            return h

    (flow,) = loopgrad.torch.gradient_flow(Net(), torch.tensor(2.0, requires_grad=True), language="ko")
    assert repr(flow).startswith("Net의 반복문: 기울기 폭발")


@pytest.mark.slow
@pytest.mark.usefixtures("text_file")
def test_the_commands(command):
    result = command("explain exp(x*y) x=1 y=2 --language ko --worksheet --out 1.tex")
    assert english_in(result.out + result.err) == set() and "빈칸" in Path("1.tex").read_text("utf-8")
    command("train text in.txt --cell gru --hidden 4 --layers 1 --batch 32 --window 16 --epochs 1")
    result = command("flow in.safetensors 나는☃간다 --language ko --out 1.svg")
    assert result.status == 0 and "마지막 문자 '다'를" in result.out
    texts = [result.out, result.err, readable(Path("1.svg").read_text("utf-8"))]
    assert english_in(" ".join(texts), ["GRUCell weight_ih weight_hh bias svg"]) == set()


@pytest.mark.slow
@pytest.mark.filterwarnings("error:Glyph")
def test_a_png_has_its_letters_or_an_error(tmp_path, monkeypatch):
    font_manager = pytest.importorskip("matplotlib.font_manager")
    (flow,) = lg.gradient_flow(shrinking, 0.5, language="ko")
    with monkeypatch.context() as patch:
        patch.setattr(font_manager, "get_font_names", lambda: ["DejaVu Sans"])
        with pytest.raises(ValueError, match=r"needs a font with Hangul.*Save it as \.svg"):
            flow.save(tmp_path / "flow.png")
    if not any("CJK" in name or "Nanum" in name for name in font_manager.get_font_names()):
        pytest.skip("needs a font with Hangul")
    flow.save(tmp_path / "flow.png")
    assert (tmp_path / "flow.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["truncated", "두번"])
def test_the_latex_compiles(name, tmp_path):
    if (
        not shutil.which("pdflatex")
        or subprocess.run(["kpsewhich", "kotex.sty"], capture_output=True).returncode
    ):
        pytest.skip("needs pdflatex and kotex")
    lg.explain(*EXPLAINED[name], language="ko").save(tmp_path / "work.tex", worksheet=name == "두번")
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "work.tex"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    assert not re.search(b"Overfull|Missing character", (tmp_path / "work.log").read_bytes())


@pytest.mark.slow
def test_the_words_of_a_page_fit(tab, tmp_path):
    lg.explain(*CASES["python_loop"], language="ko").save(tmp_path / "work.html")
    for size in (LAPTOP, PHONE):
        tab.open(tmp_path / "work.html", size).press("End")
        assert tab.run(looks.CLASHES) == tab.run(looks.OUT_OF_REACH) == tab.run(looks.CUT_WITHOUT_CUE) == []
    assert tab.run("() => getComputedStyle(document.querySelector('article p')).wordBreak") == "keep-all"
    assert "전달받은 기울기" in tab.text("math").replace("\xa0", " ")
