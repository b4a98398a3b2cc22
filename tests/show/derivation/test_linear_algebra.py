"""Solves, inverses, determinants and Cholesky factors, written out and checked against the engine."""

import functools
import re
import shutil
import subprocess

import numpy as np
import pytest

import loopgrad as lg
from examples.cells import extended_kalman, kalman
from loopgrad.graph import linalg
from loopgrad.show import latex as latex_output
from loopgrad.show.formulas import linear_algebra
from tests.show.filters import FILTERS, by_solve, likelihood
from tests.show.reader import check

RNG = np.random.default_rng(0)
A, B = 3 * np.eye(3) + RNG.uniform(-1, 1, (2, 3, 3))


@functools.cache
def explained(name):
    return lg.explain(*FILTERS[name])


def text(work, matrix=True):
    return " ".join(work.text(matrix=matrix).split())


def assert_holds(work):
    for matrix in (False, True):
        true, unstated = check(work, work.latex(matrix=matrix))
        assert true > 3 and unstated == 0
        assert "not written out" not in text(work, matrix)


@pytest.mark.slow
@pytest.mark.parametrize("name", FILTERS)
def test_a_filter_is_followed_from_its_loss_to_its_weights(name):
    assert_holds(explained(name))
    assert not re.search(r"∂[SCKP]", text(explained(name))) or name == "one observation"  # whose S is 1×1


@pytest.mark.slow
def test_the_filters_of_the_examples():
    rng = np.random.default_rng(0)
    ys = rng.normal(size=(3, kalman.N))
    work = lg.explain(lambda p: kalman.loss(p, ys), {**kalman.weights(rng), "ar": np.array([0.5, 0.2])})
    assert check(work, work.latex(matrix=True))[1] == 0 and "not written out" not in text(work)
    starts, ys = (x.astype(float) for x in extended_kalman.batch(rng, T=2, B=2))
    work = lg.explain(lambda p: extended_kalman.loss(p, starts, ys), {"log_sd": np.log([0.2, 0.5, 1, 0.1])})
    assert "log det S" in text(work) and "not written out" not in text(work)


FUNCTIONS = {
    "inverse": lambda A, B: np.sum(np.sin(np.linalg.inv(A.T) @ B)),
    "inverse of an inverse": lambda A, B: np.sum(B * np.linalg.inv(np.linalg.inv(A))),
    "negative determinant": lambda A, B: np.linalg.slogdet(-A)[1] * np.linalg.det(B),
    "sign": lambda A, B: np.prod(np.stack(np.linalg.slogdet(-A))) * np.trace(B),
    "factor in a formula": lambda A, B: np.sum(np.sin(np.linalg.cholesky(A) @ B)),
    "upper factor": lambda A, B: np.sum(np.sin(np.linalg.cholesky(A, upper=True)) * B),
    "diagonal of an inverse": lambda A, B: np.trace(np.linalg.inv(A)) + np.diag(np.linalg.inv(B)) @ A[0],
    "upper triangle": lambda A, B: np.sum(np.sin(lg.solve_triangular(A, B))),
    "transposed triangle": lambda A, B: np.sum(np.sin(lg.solve_triangular(A, B[0], "T"))),
    "plain right side": lambda A, B: np.sum(lg.solve_triangular(A, np.arange(3.0), lower=True) * B),
    "scaled rows": lambda A, B: np.linalg.det(A * B[0] + B[1][:, None] * A + B[2]),
    "a sequence of matrices": lambda A, B: lg.scan(
        lambda h, X: (np.linalg.solve(X.T, h), None), B[0], np.stack([A, B], 2).transpose(2, 1, 0)
    )[0].sum(),
}


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_equation_holds(name):
    assert_holds(lg.explain(FUNCTIONS[name], A, B))


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("solve", "S[t] = H P_pred[t] Hᵀ + R"),
        ("solve", "nll[t] = (1/2) (log det S[t] + v[t]ᵀ S[t]⁻¹ v[t])"),
        ("solve", "δ_P[t] = [carried back: Aᵀ dL/dP_pred[t+1] A]"),
        ("solve", "dL/dq = tr(dL/dQ)"),
        ("inverse", "K[t] = P_pred[t] Hᵀ S[t]⁻¹"),
        ("joseph", "J[t] = I - K[t] H"),
        ("cholesky", "C[t] = chol(S[t])"),
        ("cholesky", "C[t]⁻ᵀ Φ(C[t]ᵀ tril(dL/dC[t])) C[t]⁻¹"),
        ("one observation", "S[t] = H P_pred[t] Hᵀ + R"),
        ("vmap", "z[t] = v[t] tril(C[t])⁻ᵀ"),
        ("stacks", "K[t,n] = P_pred[t,n] Hᵀ S[t,n]⁻¹"),
    ],
)
def test_it_reads_as_a_textbook(name, form):
    assert form in text(explained(name))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [
        ("cholesky", r"\Phi", r"\text{tril}"),
        ("cholesky", r"C_{t}^{-\top}", "C_{t}^{-1}"),
        ("inverse", r"\det S_{t}", r"\det R"),
    ],
)
def test_a_planted_slip_is_found(name, right, wrong):
    latex = explained(name).latex(matrix=True)
    assert right in latex
    with pytest.raises(AssertionError, match="is not"):
        check(explained(name), latex.replace(right, wrong))


def test_the_slopes_are_the_engines_own(monkeypatch):
    def f(A):
        return np.linalg.slogdet(A)[1]

    assert "= A⁻ᵀ" in text(lg.explain(f, A))
    monkeypatch.setattr(linear_algebra, "_vjp_graph", linear_algebra._vjp_graph.__wrapped__)
    monkeypatch.setitem(vars(linalg.LOGDET), "vjp", lambda i, g, y, a: 3 * g * linalg.INV(a))
    assert "= 3 A⁻¹" in text(lg.explain(f, A))


def test_a_negative_determinant_has_its_absolute_value():
    assert "log |det A|" in text(lg.explain(lambda A: np.linalg.slogdet(A)[1], -A))


def test_the_identity_gives_way_to_the_users_own_name():
    assert "I + Id" in text(lg.explain(lambda I: np.linalg.det(I + np.eye(3)), A))  # noqa: E741


@pytest.mark.slow
def test_a_step_never_reads_as_an_entry():
    work = lg.explain(*likelihood(by_solve, steps=12))
    assert "S_{t=11}" in work.latex() and "S[t=11]" in work.text() and "P[t=0]" in str(work)
    assert not re.search(r"\b[SPKmv]_\{\d", work.latex())


def test_no_figure_runs_into_the_one_before():
    def f(w):
        return np.sum(2 * lg.scan(lambda h, _: (w * h, None), np.ones(2), steps=30)[0])

    work = lg.explain(f, 0.9)
    assert "2 · 1(t = T)" in work.text() and r"2 \cdot \mathbf{1}(t = T)" in work.latex()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex on PATH")
def test_the_latex_compiles(tmp_path):
    works = [explained("cholesky"), lg.explain(FUNCTIONS["sign"], A, B)]
    bodies = [work.latex(document=False, matrix=matrix) for work in works for matrix in (False, True)]
    (tmp_path / "work.tex").write_text(latex_output.document("\n".join(bodies)), "utf-8")
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "-no-shell-escape", "work.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout[-1000:]
