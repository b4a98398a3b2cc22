"""Pictures, pages and ``loopgrad flow``."""

import re
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest

import loopgrad as lg
from tests.export.models import OWN_CELL


def shrinking(rate, steps):
    def loss(rate):
        def step(h, _):
            gate = lg.sigmoid(h)
            return rate * h, gate

        return np.sum(lg.scan(step, np.ones((2, 3)), steps=steps)[0])

    with np.errstate(all="ignore"):
        return lg.gradient_flow(loss, rate)[0]


def texts(path):
    return ["".join(node.itertext()) for node in ElementTree.parse(path).findall(".//{*}text")]


@pytest.mark.slow
def test_labels_stay_text(tmp_path):
    flow, labels = shrinking(0.5, 4), ["<script>", "$x^$", "나\x00", "&amp;"]
    for name in ("f.html", "f.svg", "f.PNG"):
        flow.save(tmp_path / name, labels)
    assert {"<script>", "$x^$", "나�", "&amp;", "scan of step: gate, row 0"} <= set(texts(tmp_path / "f.svg"))
    html = (tmp_path / "f.html").read_text(encoding="utf-8")
    assert "<script" not in html and "&lt;script&gt;" in html and flow.verdict in html
    assert not re.search(r'(src|href)="(?!#|data:)', html)
    assert (tmp_path / "f.PNG").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(ValueError, match="3 labels"):
        flow.save(tmp_path / "g.svg", labels[:3])
    with pytest.raises(ValueError, match=r"\.html, \.svg or \.png"):
        flow.save(tmp_path / "g.pdf")


@pytest.mark.quick_cases(1)
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("rate", "steps"), [(0.5, 0), (0.0, 1), (np.nan, 3), (2.0, 1100), (0.999, 100_000)])
def test_extreme_flows_give_a_picture_of_bounded_size(rate, steps, tmp_path):
    shrinking(rate, steps).save(tmp_path / "f.svg")
    assert any(text.startswith("steps back") for text in texts(tmp_path / "f.svg"))
    assert (tmp_path / "f.svg").stat().st_size < 300_000


@pytest.mark.slow
def test_characters_are_shaded_by_their_norms(trained, command, tmp_path):
    result = command("flow", trained("text"), "나는 밥을 먹는다")
    assert "LSTMCell 2: The gradient" in result.out and "Wrote text-flow.html" in result.err
    html = (tmp_path / "text-flow.html").read_text(encoding="utf-8")
    spans = re.findall(r'background:#(\w\w)\w+;[^>]*step \d+: ([^"]+)">(.)<', html)[:8]
    assert "".join(letter for _, _, letter in spans) == "나는 밥을 먹는"
    reds = [int(red, 16) for red, _, _ in sorted(spans, key=lambda span: float(span[1]))]
    assert reds == sorted(reds, reverse=True) and reds[0] > reds[-1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [
        ("own cell", "text.txt", "MinimalGatedUnit: "),
        ("series", "series.csv", "2020-04-29"),
        ("texts", "the cat", ", reverse: "),
        ("signals", "signals.ts", ", reverse: "),
        ("audio", "in.wav", "loudest sample"),
    ],
)
def test_each_kind_of_model(name, given, expected, trained, command, tmp_path):
    file, cell = trained(name).parent / given, ["--cell", OWN_CELL] * (name == "own cell")
    result = command("flow", trained(name), file if file.exists() else given, "--out", "f.svg", *cell)
    assert expected in result.out, result.err
    assert "steps back" in texts(tmp_path / "f.svg")


@pytest.mark.slow
def test_characters_that_the_model_never_saw_are_named(trained, command, tmp_path):
    for kind in ("text", "texts"):
        out = command("flow", trained(kind), "the Zebra", "--out", "f.svg").out
        assert "never saw 'Z', 'r' in training" in out and re.findall(r"(\S) +unknown +\d", out) == ["Z", "r"]
        assert any("never saw 'Z', 'r'" in text for text in texts(tmp_path / "f.svg"))
    assert "never saw" not in command("flow", trained("text"), "the cat", "--out", "f.svg").out


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (lg.nn.LSTM, ["input gate i", "forget gate f", "candidate g", "output gate o"]),
        (lg.nn.GRU, ["reset gate r", "update gate z", "candidate n"]),
        (lg.nn.RNN, []),
    ],
)
def test_gates_are_named_by_what_they_do(layer, expected):
    xs = np.random.default_rng(0).normal(size=(5, 2, 3)).astype(np.float32)
    (flow,) = lg.gradient_flow(lambda net: np.sum(net(xs, lengths=np.array([5, 2]))[0]), layer(3, 4))
    assert list(flow.effects) == expected
    if layer is lg.nn.LSTM:
        live = np.concatenate([flow.values["f"][:, 0], flow.values["f"][:2, 1]])
        assert flow.effects["forget gate f"].startswith(f"Mean level {live.mean():.3g}.")


def test_a_gates_effect_is_the_one_that_is_measured():
    def loss(b):
        def step(h, x):
            f = lg.sigmoid(b + x)  # despite its letter, it lets in the new
            return (1 - f) * h + f * x, None

        return lg.scan(step, 1.0, np.zeros(30))[0]

    (flow,) = lg.gradient_flow(loss, np.log(1 / 4))
    words = flow.effects["update gate f"]
    assert "Mean level 0.2." in words and "by 1 − f" in words and "0.8 a step" in words
    assert f"under 1% after {flow.reach + 1} steps" in words


def test_mistakes(trained, command, tmp_path):
    (tmp_path / "page.html").write_text("my text")
    assert "is an input" in command("flow", trained("text"), "page.html", "--out", "page.html").err
    assert "no time steps" in command("flow", trained("table"), "x").err
    assert "no file" in command("flow", trained("audio"), "missing.wav").err
    assert "two characters" in command("flow", trained("text"), "x").err
    assert [path.name for path in tmp_path.iterdir()] == ["page.html"]


def test_importing_loads_no_optional_package():
    code = "import sys, loopgrad; sys.exit(bool({'matplotlib', 'sympy', 'onnx'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
