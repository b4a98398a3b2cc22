"""Every printed equation is worked out from its LaTeX, and compared with the engine's numbers."""

import re
import shutil
import subprocess

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import loopgrad as lg
from loopgrad.graph.core import Op
from tests.show import reader
from tests.show.functions import CASES, XS, layer, normal, squares
from tests.show.reader import check
from tests.support.numpy_calls import FAMILIES, function

CALLS = [call for calls in FAMILIES.values() for call in calls if not re.search(r"\dj|fft2?\(", call)]
NO_FORMULA = (
    "bincount",
    "linalg.qr",
    *("eigh", "svd", "pinv", "lstsq", "'nuc'", "norm(a, 2, ("),
    *("sort(", "partition(", "median(", "put(a, np.argmax"),  # whose order or index a step cannot know
    "2, 6)",
    "(2, -1)",
    *("s[..., ids", "s[..., keep]", "put(a, ids", "s[..., np.argmax"),  # an update by arrays of indices
)


def text(f, *args):
    return " ".join(lg.explain(f, *args).text().split())


@pytest.mark.quick_cases(4)
@pytest.mark.parametrize("name", CASES)
def test_every_equation_holds(name):
    work = lg.explain(*CASES[name])
    for matrix in (False, True):
        true, unstated = check(work, work.latex(matrix=matrix))
        assert true > (5 if matrix else 10)
        assert unstated == 0


@pytest.mark.quick_cases(19)
@pytest.mark.parametrize("call", CALLS)
def test_every_numpy_call(call):
    g = function(call, np.float64)

    def f(a, b):
        z = g(a, b)
        return np.sum(np.sin(z * 1.0)) + np.sum(a)

    work = lg.explain(f, *np.random.default_rng(0).uniform(0.5, 1.5, (2, 3, 4)))
    true, unstated = check(work)
    assert true > 4 and check(work, work.latex(matrix=True))[0] > 3
    assert unstated == 0 or any(part in call for part in NO_FORMULA)


@pytest.mark.quick_cases(14)
@pytest.mark.parametrize("call", [call for calls in FAMILIES.values() for call in calls if call not in CALLS])
def test_a_complex_call_has_numbers_only(call):
    def f(a, b):
        return np.sum(abs(function(call, np.float64)(a, b)) ** 2)

    args = np.random.default_rng(0).uniform(0.5, 1.5, (2, 3, 4))
    work = lg.explain(f, *args)
    np.testing.assert_allclose([work["a"].grad, work["b"].grad], lg.grad(f, (0, 1))(*args))
    assert "Complex values have numbers only" in str(work) or not work["a"].grad.any()
    assert "is not written out" in work.text() or not work["a"].grad.any()


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("call", CALLS[::16])
def test_numpy_calls_in_a_step(call):
    g = function(call, np.float64)

    def f(h0, xs):
        def step(h, x):
            z = g(h, x)
            return 1 + np.sin(h + np.mean(z * 1.0)) / 3, z * 1.0

        h, zs = lg.scan(step, h0, xs)
        return np.sum(np.sin(zs)) + np.sum(h)

    h0, *xs = np.random.default_rng(0).uniform(0.5, 1.5, (3, 3, 4))
    true, unstated = check(lg.explain(f, h0, np.array(xs)))
    assert true > 10
    assert unstated == 0 or any(part in call for part in NO_FORMULA)


FORMS = (
    "{} + {}|{} - {}|{} * {}|{} / (2 + np.cos({}))|np.tanh({}) * {}|np.exp(-({})**2) - {}|np.maximum({}, {})"
)
FORMULAS = st.recursive(
    st.sampled_from(["a", "b", "0.5", "3"]),
    lambda part: st.builds(
        lambda form, x, y: f"({form.format(x, y)})", st.sampled_from(FORMS.split("|")), part, part
    ),
    max_leaves=8,
)


@given(FORMULAS, FORMULAS, st.sampled_from([(), (3,)]))
def test_random_formulas(first, second, shape):
    scope = {"np": np}
    exec(f"def f(a, b):\n a = np.sin(a * {first})\n return np.sum(b * {second})", scope)
    assert check(lg.explain(scope["f"], normal(*shape) + 0.1, 0.7), rounded=3e-3)[1] == 0


@pytest.mark.quick_cases(4)
@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [
        ("softmax_built_in", r"q_{k} - \mathbf{1}", r"q_{k} + \mathbf{1}"),
        ("softmax_of_a_batch", r"s_{n,l} - s_{n,j}", r"s_{n,l} + s_{n,j}"),
        ("lstm", r"\cdot f_{t+1,n,k}", r"\cdot f_{t,n,k}"),
        ("gru", r"_{j+2,k}", r"_{j+4,k}"),
        ("두번", "12.909297", "12.919297"),
    ],
)
def test_a_planted_slip_is_found(name, right, wrong):
    work = lg.explain(*CASES[name])
    assert right in work.latex()
    with pytest.raises(AssertionError, match="is not"):
        check(work, work.latex().replace(right, wrong))


def new_operation(name, run, *rules, elementwise=True):
    vjp = lambda i, *args: rules[i](*args)  # noqa: E731
    return Op(name, run, lambda *args: (args[0].shape, args[0].dtype), vjp, elementwise)


def test_a_new_elementwise_operation_is_written_with_its_own_rule(monkeypatch):
    def run(a, b):
        return a * b / (a + b)

    mix = new_operation("mix", run, lambda g, y, a, b: g * (y / a) ** 2, lambda g, y, a, b: g * (y / b) ** 2)
    monkeypatch.setitem(reader.FUNCTIONS, "mix", run)
    work = lg.explain(lambda a, b: np.sum(np.sin(mix(a, b))), np.array([1.0, 2]), np.array([3.0, 5]))
    assert "mix(a[k], b[k])² / a[k]²" in work.text()
    true, unstated = check(work)
    assert true > 8 and unstated == 0


@pytest.mark.parametrize("elementwise", [False, True])
def test_an_operation_that_cannot_be_written_has_numbers_only(elementwise):
    twice = new_operation(
        "twice",
        lambda x: 2 * x,
        lambda g, y, x: 2 * np.ravel(g[None][::-1]).reshape(x.shape),
        elementwise=elementwise,
    )
    work = lg.explain(lambda a: np.sum(twice(a) ** 2), np.array([1.0, 2]))
    assert "u = twice(a)" in work.text() and "The slope of u is not written out" in work.text()
    assert work["a"].grad.tolist() == [8, 16]


@pytest.mark.quick_cases(12)
@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("softmax_of_a_batch", "∂q[n,j]/∂s[n,k] = (δ[j,k] Σ_l s[n,l] - s[n,j]) / (Σ_l s[n,l])²"),
        ("softmax_of_a_batch", "= (1/4) Σ_n (q[n,k] - 1(y[n] = k)) x[n,i]"),
        ("softmax_less_its_maximum", "= q[n,k] - 1(y[n] = k)"),
        ("softmax_built_in", "= q[k] - 1(y = k)"),
        ("softmax_against_a_distribution", "= q[k] Σ_j p[j] - p[k]"),
        ("characters", "= (1/6) Σ_t Σ_n (q[t,n,k] - 1(y[t,n] = k)) h[t,n,i]"),
        ("lstm", "= δ_h[t,n,k] · o[t,n,k] (1 - tanh(c[t,n,k])²) + δ_c[t+1,n,k] · f[t+1,n,k]"),
        ("lstm", "each step only multiplies the gradient by f[t+1]"),
        ("own_lstm", "∂c[t+1,k]/∂c[t,k] = f#2[t+1,k]"),
        ("softmax_of_a_fixed_class", "= q[k] - 1(k = 1)"),
        ("time_in_the_names", "H[t] = tanh(w H[t-1] + X[t])"),
        ("time_in_the_names", "O[t] = 2 H[t]"),
        ("vector_of_weights", "dL/dp[2] ="),
    ],
)
def test_it_reads_as_a_textbook(name, form):
    assert form in text(*CASES[name])


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("name", "form", "slip"),
    [
        ("lstm", "c[t] = f[t] ⊙ c[t-1] + i[t] ⊙ g[t]", (r"f_{t} \odot", r"f_{t}\,")),
        ("lstm", "f[t] = σ(a[t,:,2:4])", (":,2:4", ":,4:6")),
        ("lstm", "dL/dW_hh = Σ_t (dL/da[t])ᵀ h[t-1]", ("h_{t-1}", "h_{t}")),
        ("gru", "[carried back: dL/dfrom_h[t+1] W_hh + δ[t+1] ⊙ z[t+1]]", ("z_{t+1}", "z_{t}")),
        ("characters", "(δ[t+1] ⊙ (1 - h[t+1]²)) Uᵀ", (r"U^{\top}", "U")),
        ("two_layers", "dL/dW1 = xᵀ dL/da", ("x^{", "b^{(1)}_{0:2}^{")),
    ],
)
def test_matrix_form(name, form, slip):
    work = lg.explain(*CASES[name])
    assert form in " ".join(work.text(matrix=True).split())
    assert "⊙" not in work.text() and "ᵀ" not in work.text()
    with pytest.raises(AssertionError, match="is not"):
        check(work, work.latex(matrix=True).replace(*slip))


def test_what_needs_indices_keeps_them_in_matrix_form():
    found = " ".join(lg.explain(*CASES["softmax_of_a_batch"]).text(matrix=True).split())
    assert "f = x W + b" in found and "dL/dW = xᵀ dL/df" in found
    assert "q[n,k] = s[n,k] / (Σ_j s[n,j])" in found and "∂q[n,j]/∂s[n,k]" in found


def parts_of_delta(work):
    """For each step but the last, from the end: the figures under "own" and under "carried back"."""
    return re.findall(r"\[own: (.*?)\] \+ \[carried back: (.*?)\]", " ".join(work.text().split()))


def test_the_own_part_of_delta_is_exactly_0_without_a_loss_at_that_step():
    def last_only(net):
        return np.sum(net(XS[:, :1].astype(np.float32))[0][-1] ** 2)

    for kind in (lg.nn.RNN, lg.nn.GRU):
        parts = parts_of_delta(lg.explain(last_only, kind(3, 4)))
        assert [own for own, _ in parts] == ["(0, 0, 0, 0)"] * 3
        assert all(carried != "(0, 0, 0, 0)" for _, carried in parts)


def test_the_final_state_is_part_of_a_short_rows_own_gradient():
    def f(w):
        return np.sum(lg.scan(lambda h, _: (w * h, None), np.ones(2), steps=3, lengths=[3, 2])[0])

    assert parts_of_delta(lg.explain(f, 0.5)) == [("(0, 1)", "(0.5, 0)"), ("(0, 0)", "(0.25, 0.5)")]


def test_carried_back_labels_one_number():
    work = lg.explain(lambda w: lg.scan(lambda h, _: (w * h, None), 1.0, steps=3)[0], 0.5)
    assert [carried for _, carried in parts_of_delta(work)] == ["0.5", "0.25"]
    assert "0.25" in work.dot(step=2) and "carried back" not in work.dot(step=2)  # that is what step 1 gets


def test_another_function_gives_another_derivation():
    def tempered(f, tau, y):
        s = np.exp(f / tau)
        q = s / np.sum(s)
        return -np.log(q[y])

    def rnn(w):
        def step(h, x):
            h = np.sin(w * h + x)
            return h, None

        return lg.scan(step, 0.1, np.arange(3.0))[0]

    assert "= (q[k] - 1(y = k)) / tau" in text(tempered, normal(3), 2.0, 1)
    assert "∂h[t+1]/∂h[t] = cos(w h[t] + x[t+1]) w" in text(rnn, 0.5)


def test_rows_of_their_own_length():
    work = lg.explain(lambda net: squares(net, lengths=[4, 2]), layer(lg.nn.RNN))
    assert "its own length" in work.latex()
    backward = work.latex().partition("Backward")[2]  # the forward formulas stop at each row's length
    assert check(work, backward)[0] > 10


def test_truncation_is_written_with_the_rows_letter():
    def f(w):
        return np.sum(
            lg.scan(lambda h, _: (w * h, h), np.ones((2, 3)), steps=4, lengths=[4, 3], truncate=2)[1]
        )

    assert "kept[t+1,n] is 0 where truncation" in text(f, 0.5)


def test_what_has_no_formula_says_so():
    work = lg.explain(lambda A: np.sum(np.linalg.qr(A).R ** 2), normal(2, 2))
    assert "is not written out" in work.text()
    assert check(work)[0] > 4


@pytest.mark.quick_cases(2)
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex on PATH")
@pytest.mark.parametrize(
    "arguments",
    [
        CASES["softmax_less_its_maximum"],
        CASES["두번"],
        CASES["ties_and_branches"],
        CASES["stacked_both_ways"],
        (squares, lg.nn.GRU(XS.shape[-1], 40)),
        (
            lambda p: np.log(-sum(p.values())),
            {r"\input{x}$%&#^~": 1e-30, "é_β": 2.0, "漢字": 3.0, "α": 4, "9": 5},
        ),
    ],
    ids=["softmax", "korean", "ties", "stacked", "large", "odd names and a NaN"],
)
def test_the_latex_compiles(arguments, tmp_path):
    lg.explain(*arguments).save(tmp_path / "work.tex", matrix=arguments is CASES["stacked_both_ways"])
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "-no-shell-escape", "work.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout[-1000:]
