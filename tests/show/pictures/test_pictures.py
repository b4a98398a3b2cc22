"""What pictures say, and that in a real browser no two labels overlap."""

import functools
import json
import re
import subprocess
import sys
from xml.etree import ElementTree

import pytest

import loopgrad as lg
from examples import bptt, circuit, softmax
from loopgrad.show.pictures.layout import graphviz
from tests.show.functions import CASES, squares
from tests.show.looks import CLASHES, TEXT_SIZES

SOFTMAX = softmax.classifier, softmax.W, softmax.b, softmax.x, softmax.y
BPTT = bptt.rnn, *bptt.WEIGHTS.values()
PICTURES = {
    "circuit": ((circuit.circuit, 3, -1, 8), {}),
    "softmax": (SOFTMAX, {}),
    "neurons": (SOFTMAX, {"neurons": True}),
    "two layers of neurons": (CASES["two_layers"], {"neurons": True}),
    "a batch of neurons": (CASES["softmax_of_a_batch"], {"neurons": True}),
    "bptt": (BPTT, {}),
    "unrolled": (BPTT, {"unroll": True}),
    "unrolled in reverse": (CASES["delay_line"], {"unroll": True}),
    "lstm": (CASES["lstm"], {}),
    "lstm with its numbers": (CASES["lstm"], {"step": 2}),
    "unrolled lstm": ((squares, lg.nn.LSTM(3, 16)), {"unroll": True}),
    "gru": (CASES["gru"], {}),
    "korean": (CASES["두번"], {}),
    "stacked": (CASES["stacked_both_ways"], {}),
}


@functools.cache
def picture(name):
    """With a wide font in place of the viewer's, which thus plays no part."""
    arguments, options = PICTURES[name]
    return lg.explain(*arguments).svg(**options).replace("'Times New Roman',Times,serif", "monospace")


def clashes(svg, tab, folder):
    (folder / "picture.html").write_text(f'<meta charset="utf-8">{svg}', "utf-8")
    assert len(tab.open(folder / "picture.html").run(TEXT_SIZES)) > 20
    return tab.run(CLASHES)


def lines(svg):
    return [
        "".join(x.itertext()).replace("−", "-") for x in ElementTree.fromstring(svg).findall(".//{*}text")
    ]


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("name", PICTURES)
def test_no_label_overlaps_another(name, tab, tmp_path):
    assert clashes(picture(name), tab, tmp_path) == []


def test_an_overlap_would_be_seen(tab, tmp_path):
    assert clashes(picture("korean").replace('font-size="16"', 'font-size="30"'), tab, tmp_path)
    assert clashes(re.sub("<style>.*</style>", "", picture("softmax")), tab, tmp_path)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on address space")
def test_a_picture_is_drawn_in_little_address_space(tmp_path):
    command = 'ulimit -v 4000000 && "$0" -m loopgrad explain "f = x * y" x=2 y=3 --out "$1"'
    done = subprocess.run(["sh", "-c", command, sys.executable, tmp_path / "f.svg"], capture_output=True)
    assert done.returncode == 0 and b"Traceback" not in done.stderr
    assert "∂f/∂x = y = 3" in lines((tmp_path / "f.svg").read_text("utf-8"))


def test_edges_have_slopes_and_gradients_add():
    found = lines(lg.explain(circuit.used_twice, 3, -1).svg())
    assert {"∂f/∂p = x = 3", "∂f/∂x = p = 2", "∂p/∂x = 1", "∂p/∂y = 1"} <= set(found)
    start = found.index("+ 2")
    assert found[start - 1 : start + 2] == ["3", "+ 2", "= 5"]


def test_small_arrays_show_entries_and_large_ones_their_norm():
    net = lg.nn.LSTM(3, 16)
    found = lines(lg.explain(squares, net).svg())
    assert {"64×16", f"norm {(net.cells[0].weight_hh.astype(float) ** 2).sum() ** 0.5:.5g}"} <= set(found)
    assert "-1.618269" in lines(lg.explain(*SOFTMAX).svg())


def test_each_weight_is_on_its_edge():
    work = lg.explain(*SOFTMAX)
    found = lines(work.svg(neurons=True))
    for (i, k), grad in zip([(i, k) for i in range(2) for k in range(3)], work["W"].grad.flat):
        assert found[found.index(f"W{i},{k} = {softmax.W[i, k]}") + 1] == f"{grad:.6f}"


def test_a_cell_is_drawn_once_or_unrolled():
    work = lg.explain(*BPTT)
    once, unrolled = lines(work.svg(step=1)), lines(work.svg(unroll=True))
    assert once.count("Ht = tanh(at)") == once.count("next step") == 1
    assert "= -0.634360" in once and "= -0.069837" not in once
    assert [unrolled.count(x) for x in ("Ht=1 = tanh(at=1)", "Ht=3 = tanh(at=3)", "wH", "to wH")] == [
        1,
        1,
        1,
        3,
    ]


@pytest.mark.slow
def test_graphviz_reads_the_dot():
    graph = json.loads(graphviz().render(lg.explain(*CASES["두번"]).dot(), format="json0"))
    assert any(node["label"].startswith("곱 = 가중치 · 입력") for node in graph["objects"])
    assert len(graph["edges"]) == 8
