"""Worksheets, and the digits shown."""

import re
import shutil
import subprocess

import numpy as np
import pytest

import loopgrad as lg
from examples import bptt, circuit
from loopgrad.show.figures import BLANK, format_number
from loopgrad.show.settings import Settings, presenting
from tests.show.functions import CASES


def outputs(work, **options):
    found = [work.text(**options), work.text(matrix=True, **options), work.latex(**options)]
    return [*found, work.dot(**options), work.svg(**options), work.html(**options)]


def test_a_worksheet_has_the_inputs_and_formulas_and_its_solution_the_answers():
    work = lg.explain(circuit.circuit, 3, -1, 3)
    sheet = work.text(worksheet=True)
    assert "y = -1" in sheet and f"f = exp(q) = {BLANK}\n" in sheet and f"∂p/∂x = {BLANK}\n" in sheet
    assert "403" not in sheet and "1210" not in sheet
    assert "f = exp(q) = exp(6) = 403.4\n" in work.text(digits=4)
    assert "403.428793" in work.text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "picture"),
    [
        ("one_line", {}),
        ("two_layers", {"neurons": True}),
        ("time_in_the_names", {"unroll": True}),
        ("own_lstm", {"step": 2}),
    ],
)
def test_no_byte_of_a_worksheet_depends_on_an_answer(name, picture, monkeypatch):
    f, *args = CASES[name]

    def sheets(work):
        return [*outputs(work, worksheet=True), work.svg(worksheet=True, **picture)]

    honest = lg.explain(f, *args)
    expected, solution = sheets(honest), honest.text()

    # Change the sign and the length of every computed number, and leave the inputs alone.
    def scrambled(method, spares_inputs=False):
        def scramble(self, gate, *rest):
            x = method(self, gate, *rest)
            variable = self.of.get(gate)
            is_input = not variable.pieces if variable else gate.op.name == "current"
            return x if spares_inputs and is_input else x * -1234.56789 - 1e-3

        return scramble

    kind = type(honest._circuit)
    monkeypatch.setattr(kind, "value", scrambled(kind.value, spares_inputs=True))
    monkeypatch.setattr(kind, "grad", scrambled(kind.grad))
    assert honest.text() != solution
    assert sheets(honest) == expected


def test_a_worksheet_tells_of_no_constant_gradient_and_no_nan():
    sheet = lg.explain(lambda x, unused: 7 * x, 2.0, 5.0, worksheet=True)
    assert not re.search(r"= [07]\b|No gradient", sheet.text(["Backward"]))
    assert "= 7\\n" not in sheet.dot() and "14" not in str(sheet)
    with np.errstate(all="ignore"):
        broken = lg.explain(lambda x: np.log(x), -1.0, worksheet=True)
    assert broken.origin and "nan" not in f"{broken} {broken.latex()} {broken.dot()}".lower()


def test_the_parts_of_a_delta_are_blanks():
    sheet = lg.explain(bptt.rnn, **bptt.WEIGHTS).text(worksheet=True)
    assert f"δ[t=2] = [own: {BLANK}] + [carried back: {BLANK}] = {BLANK}" in sheet
    assert not re.search(r"\.\d\d", sheet)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_latex_of_a_worksheet_compiles(tmp_path):
    work = lg.explain(lambda x, W: np.sum(np.tanh(x) ** 2) * np.sum(W), np.arange(8.0), np.ones((2, 6)))
    work.save(tmp_path / "sheet.tex", worksheet=True)
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "sheet.tex"]
    assert "Overfull" not in subprocess.check_output(command, cwd=tmp_path, text=True)


@pytest.mark.parametrize(
    ("x", "digits", "text"),
    [
        (0.069837, 3, "0.0698"),
        (1210.286, 2, "1210"),
        (0.5, 4, "0.5"),
        (0.49999, 3, "0.500"),
        (2.125, 3, "2.13"),
        (-7.383e-8, 2, "-7.4e-8"),
        (1234567.8, 3, "1.23e6"),
        (np.float32(0.1), 12, "0.1"),
        (1 / 3, 10, "0.3333333333"),
        (1 + 2.3456j, 2, "1+2.3i"),
        (np.inf, 2, "inf"),
    ],
)
def test_digits(x, digits, text):
    with presenting(Settings(digits=digits)):
        assert format_number(x) == text


@pytest.mark.slow
def test_digits_reach_every_output():
    work = lg.explain(circuit.circuit, 3, -1, 3)
    for text in [*outputs(work, digits=5), str(lg.explain(circuit.circuit, 3, -1, 3, digits=5))]:
        assert "1210.3" in text and "1210.28" not in text


@pytest.mark.parametrize("digits", [0, -1, 18, 2.5, "3", True])
def test_bad_digits_are_refused(digits):
    with pytest.raises((TypeError, ValueError), match="digits must be a whole number from 1 to 17"):
        lg.explain(lambda x: x, 1.0).text(digits=digits)


def test_explain_takes_the_settings_unless_the_function_does():
    work = lg.explain(lambda x: x / 3, 1.0, worksheet=True, digits=2)
    assert BLANK in str(work) and "= 0.33\n" in work.text(worksheet=False)
    assert lg.explain(lambda digits: digits**2, digits=3.0).grads == {"digits": 6}
    assert lg.explain(lambda **named: named["digits"] ** 2, digits=3.0).value == 9
