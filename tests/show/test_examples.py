"""The three worked examples: their figures, their formulas, their scripts and their tutorial pages."""

import re
from pathlib import Path
from xml.etree import ElementTree

import pytest

import loopgrad as lg
from examples import bptt, circuit, softmax
from tests.show.reader import check

DOCS = Path(__file__).parents[2] / "docs"
WORKS = {
    "circuit": lambda: lg.explain(circuit.circuit, x=3, y=-1, z=3),
    "circuit at 8": lambda: lg.explain(circuit.circuit, 3, -1, 8),
    "softmax": lambda: lg.explain(softmax.classifier, W=softmax.W, b=softmax.b, x=softmax.x, y=1),
    "bptt": lambda: lg.explain(bptt.rnn, **bptt.WEIGHTS),
}
# Computed with JAX in float64.
FIGURES = {
    "circuit": "403.428793 1210.286380 806.857587",
    "circuit at 8": "8886110.520508 71088884.164063 17772221.041016",
    "softmax": "2.013753 0.904837 1.822119 0.424779 0.190865 0.384356 -0.809135 0.849558 -1.618269 0.768712"
    " 1.656187",
    "bptt": "0.537050 0.485106 -0.011915 0.605574 0.527658 -0.217872 -0.634360 -0.069837 -1.076809 0.474668"
    " 0.625259 -0.550972 -1.581455 0.052697 -0.584640",
}
FORMULAS = {
    "circuit": ["df/dx = ∂f/∂q · ∂q/∂p · ∂p/∂x = exp(q) · z · 1 = exp(6) · 3 · 1 = 1210.286380"],
    "softmax": [
        "∂q[j]/∂s[k] = (δ[j,k] Σ_l s[l] - s[j]) / (Σ_l s[l])²",
        "· s[k] = q[k] - 1(y = k)",
        "= (q[k] - 1(y = k)) x[i]",
    ],
    "bptt": [
        "= O[t] - Y[t]",
        "δ[t] = [own loss: dL/dO[t] · ∂O[t]/∂H[t]] + [carried back: δ[t+1] · ∂H[t+1]/∂H[t]]",
        "= dL/dO[t] · w2 + δ[t+1] · (1 - H[t+1]²) w_H",
        "= Σ_t δ[t] (1 - H[t]²) H[t-1]",
    ],
}


def tutorial(name):
    """The text that goes with an example. That of bptt.py goes on to a second page, for its LSTM."""
    pages = [name, "vanishing"] if name == "bptt" else [name]
    return "".join((DOCS / f"tutorial-{page}.md").read_text("utf-8") for page in pages)


def words(svg):
    return "".join(
        x for text in ElementTree.fromstring(svg).findall(".//{*}text") for x in text.itertext()
    ).replace("−", "-")


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("name", WORKS)
def test_every_output_has_every_figure(name):
    work = WORKS[name]()
    options = {"unroll": True} if name == "bptt" else {}
    page = re.sub("<.*?>", "", work.html()).replace("−", "-")
    for output in (str(work), work.text(), work.latex(), words(work.svg(**options)), page):
        assert [x for x in FIGURES[name].split() if x not in output] == []
    assert all(x in work.dot(**options).replace("−", "-") for x in FIGURES[name].split())
    assert check(work)[1] == 0


@pytest.mark.parametrize("name", FORMULAS)
def test_the_derivation_reaches_the_textbook_form(name):
    text = " ".join(WORKS[name]().text().split())
    assert [formula for formula in FORMULAS[name] if formula not in text] == []


def test_the_slips_are_caught():
    assert re.search(r"v\['x'\]: claimed 1210.3, but differences give 7108888", circuit.slip())
    assert re.search(
        r"W at index \[0, 1\]: claimed 1.19086\d+, but differences give -0.80913", softmax.slip()
    )


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("example", "printed"), [(circuit, "71088884.164063"), (softmax, "to 1.113666"), (bptt, "2.656e-05")]
)
def test_a_script_makes_the_pictures_in_the_docs(example, printed, tmp_path, capsys):
    example.main(tmp_path)
    assert printed in capsys.readouterr().out
    name = example.__name__.rpartition(".")[2]
    pictures = re.findall(r"\(images/(.*?\.svg)\)", tutorial(name))
    assert sorted(pictures) == sorted(path.name for path in tmp_path.glob("*.svg"))
    for picture in pictures:
        made, kept = (words((folder / picture).read_text("utf-8")) for folder in (tmp_path, DOCS / "images"))
        if "lstm" in picture:  # the last digits of a float32 depend on the CPU
            made, kept = (re.sub(r"[\d.]+", "", text) for text in (made, kept))
        assert made == kept


@pytest.mark.parametrize("name", FORMULAS)
def test_a_tutorial_quotes_the_derivation(name):
    def bare(latex):
        return re.sub(r"\s|&|\\\\|\\(begin|end)\{(aligned|align\*)\}", "", latex)

    works = [WORKS[name]()]
    works += {
        "circuit": lambda: [lg.explain(circuit.used_twice, 3, -1)],
        "softmax": lambda: [lg.explain(softmax.batch, softmax.W, softmax.b, softmax.X, softmax.Y)],
        "bptt": lambda: [bptt.lstm()],
    }[name]()
    printed = bare("".join(work.latex() for work in works))
    quoted = re.findall(r"```math\n(.*?)```", tutorial(name), re.S)
    assert len(quoted) > 2
    assert [block for block in quoted if bare(block) not in printed] == []
