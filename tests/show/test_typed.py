"""``loopgrad explain``."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from loopgrad.cli import main
from loopgrad.show.typed import FormulaError, parse
from loopgrad.show.work import Work

CIRCUIT = "p = x + y; q = p * z; f = exp(q)", "x=3", "y=-1", "z=3"


@pytest.fixture
def run(capsys):
    def explain(*args):
        with pytest.raises(SystemExit) as stop:
            main(["explain", *map(str, args)])
        return stop.value.code, *capsys.readouterr()

    return explain


def test_the_table_and_the_chain_rule(run):
    code, out, _ = run(*CIRCUIT)
    assert code == 0
    assert "806.857587" in out and "exp(q) · z · 1" in out


def test_json_and_a_file(run, tmp_path):
    code, out, _ = run(*CIRCUIT, "--json", "--out", tmp_path / "work.svg")
    result = json.loads(out)
    assert code == 0
    assert result["values"] == pytest.approx({"x": 3, "y": -1, "z": 3, "p": 2, "q": 6, "f": 403.428793})
    assert result["grads"] == pytest.approx(
        {"x": 1210.28638, "y": 1210.28638, "z": 806.857587, "p": 1210.28638, "q": 403.428793, "f": 1}
    )
    assert "1210.286380" in (tmp_path / "work.svg").read_text("utf-8")


def test_a_worksheet_and_digits(run, tmp_path):
    code, out, _ = run(*CIRCUIT, "--worksheet", "--out", tmp_path / "sheet.tex")
    assert code == 0 and "____" in out and "403" not in out + (tmp_path / "sheet.tex").read_text("utf-8")
    assert "= 806.9\n" in run(*CIRCUIT, "--digits", 4)[1]
    for options in (["--digits", 0], ["--worksheet", "--json"]):
        code, out, error = run(*CIRCUIT, *options)
        assert code != 0 and not out and options[0] in error


def test_arrays_and_a_class(run):
    formula = "f = x @ W + b; s = exp(f); q = s / sum(s); L = -log(q[y])"
    values = "x=[1,", "2]", "W=[[0.1,0.2,-0.1],[0.3,-0.2,0.4]]", "b", "=", "[0,0.1,-0.1]", "y=1"
    assert "= q[k] - 1(y = k)" in run(formula, *values)[1]
    result = json.loads(run(formula, *values, "--json")[1])
    assert_allclose(result["grads"]["W"][1], [0.849558, -1.618269, 0.768712], atol=1e-6)
    assert result["values"]["y"] == 1 and "y" not in result["grads"]


@pytest.mark.parametrize(
    ("formula", "value", "grad"),
    [
        ("2*x^2 + 1", 19, 12),
        ("-x^2", -9, -6),
        ("2^-1 * x", 1.5, 0.5),
        ("f = x² − 2×x;", 3, 4),
        ("k = 2\n  f = np.square(k * x)  # a comment; with a semicolon\n", 36, 24),
        ("x = 2 * x; x = x * x", 36, 24),
        ("가중치 = ln(e) * x; 손실 = max(가중치, 0) + (x > 1)", 4, 1),
        ("100000 * 100000 * 100000 * 100000 + 0 * x", 1e20, 0),
        ("y = x; f = y", 3, 1),
    ],
)
def test_ways_to_write_a_formula(formula, value, grad, run):
    result = json.loads(run("--json", formula, "x=3")[1])
    assert (result["value"], result["grads"]["x"]) == pytest.approx((value, grad))


@pytest.mark.parametrize(
    ("args", "message", "marked"),
    [
        (["p = x + 1; f = exq(p)", "x=1"], "no function exq; did you mean exp?", "exq"),
        (["f = x * wieght", "x=1", "weight=2"], "wieght has no value; did you mean weight?", "wieght"),
        (["f = x^2 + y", "x=1"], "as in y=1", "y"),
        (["f = x + * 2", "x=1"], "not expected", "*"),
        (["f = (x + 2", "x=1"], "never closed", "("),
        (["f = 2x", "x=1"], "a product needs *", "2"),
        (["f = x (x + 1)", "x=1"], "a product needs *", "x"),
        (["f = x +", "x=1"], "ends too early", ""),
        (["f = exp(x, x)", "x=1"], "takes 1", "exp"),
        (["f = x @ w", "x=[1,2]", "w=[1,2,3]"], "do not fit", "x @ w"),
        (["f = 2 * x", "x=[1,2]"], "must be one number", "2 * x"),
        (["f = x", "x=1,5"], "decimal with a point", "1,5"),
        (["f = x", "x=abc"], "abc has no value", "abc"),
        (["f = x", "3"], "name=number", "3"),
    ],
)
def test_a_typo_is_pointed_at(args, message, marked, run):
    code, out, err = run(*args)
    assert (code, out) == (1, "")
    first, text, mark = err.splitlines()
    assert message in first
    assert text[mark.index("^") : len(mark)] == marked


def test_the_mark_allows_for_wide_letters(run):
    assert run("손실 = 값 * 없음", "값=1")[2].splitlines()[2] == " " * (4 + 12) + "^^^^"


@pytest.mark.parametrize(
    "formula",
    [
        "__import__('pathlib').Path('{}').touch()",
        "open('{}', 'w')",
        "np.save('{}', x)",
        "x.__class__",
        "(lambda: x)()",
        "[x for x in (1, 2)]",
        "import os",
        "-" * 5000 + "x",
        "(" * 500 + "x" + ")" * 500,
        "x+" * 20_000 + "x",
        "",
    ],
    ids=lambda formula: formula[:20],
)
def test_python_is_never_run(formula, run, tmp_path):
    code, _, err = run("--", formula.format(tmp_path / "made"), "x=1")
    assert code == 1 and err.startswith("Error: ") and len(err) < 500
    assert list(tmp_path.iterdir()) == []


def test_a_result_that_is_not_finite(run):
    code, out, err = run("u = x - 2; f = log(u) + 9^9^9", "x=1", "--json")
    assert (code, json.loads(out)["value"]) == (0, None)
    assert "NaN began in log(-1)" in err


@given(
    st.lists(st.sampled_from([*"xy12.()[]+-*/^@,=;< ", "exp", "sum", ".T", "max"]), max_size=12).map("".join)
)
def test_any_text_is_explained_or_refused(formula):
    try:
        work = Work(*parse(formula, ["x=2", "y=[1,2]"]), title=formula)
    except FormulaError:
        return
    assert "Backward" in work.text()
