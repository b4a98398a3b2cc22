"""Marking, on the three worked examples. Each slip is made here by hand, in a backward pass of its own."""

from fractions import Fraction

import numpy as np
import pytest

import loopgrad as lg
from loopgrad.show.marking import diagnosis
from loopgrad.show.marking.chain import Chain

X, Y = np.array([1.0, 0.0, -1.0]), np.array([1.0, 0.0, 0.5])
WEIGHTS = {"w_x": 0.5, "w_H": 0.8, "b1": 0.1, "w2": 1.5, "b2": -0.2}
DELTAS = [-0.6344, -0.0698, -1.0768]
W = np.array([[0.1, 0.2, -0.1], [0.3, -0.2, 0.4]])
Q, LABEL = np.array([0.424779, 0.190865, 0.384356]), np.array([0, 1, 0])


def circuit(x, y, z):
    p = x + y
    q = p * z
    return np.exp(q)


def written_out(x, W, b):
    f = x @ W + b
    s = np.exp(f)
    q = s / np.sum(s)
    return -np.log(q[1])


def built_in(x, W, b):
    f = x @ W + b
    return lg.cross_entropy(f, 1)


def scanned(w_x, w_H, b1, w2, b2):
    def step(H, data):
        x, y = data
        a = w_x * x + w_H * H + b1
        H = np.tanh(a)
        out = w2 * H + b2
        return H, (out - y) ** 2 / 2

    _, losses = lg.scan(step, 0.0, (X, Y))
    return np.sum(losses)


def by_hand(carry=lambda t: 1, slope=lambda h: 1 - h**2, error=lambda e: e, steps=(0, 1, 2)):
    """The gradients of ``scanned``. The arguments let a slip in."""
    H = [0.0]
    for x in X:
        H.append(np.tanh(0.5 * x + 0.8 * H[-1] + 0.1))
    delta, a, later = np.zeros(3), np.zeros(3), 0.0
    for t in (2, 1, 0):
        delta[t] = error(1.5 * H[t + 1] - 0.2 - Y[t]) * 1.5 + carry(t) * 0.8 * later
        later = a[t] = delta[t] * slope(H[t + 1])
    found = {"H": delta, "a": a, "w_H": sum(a[t] * H[t] for t in steps), "b1": sum(a[t] for t in steps)}
    return {name: np.round(g, 4) for name, g in found.items()}


@pytest.fixture(scope="module")
def small():
    return lg.explain(circuit, 3, -1, 3)


@pytest.fixture(scope="module")
def bptt():
    return lg.explain(scanned, **WEIGHTS)


def test_four_digits_or_four_decimals_pass_and_fewer_do_not(small):
    marks = small.check({"x": 1210, "y": 1210.3, "z": 806.9, "q": Fraction(4034, 10)})
    assert marks and marks.passed and marks.wrong == [] and marks.first_slip is None
    assert small.check({"x": 1200, "z": 806.9, "q": 403}).wrong == ["x", "q"]
    assert small.check({"x": 1200}, rtol=0.01).passed and not small.check({"x": 1210.3}, rtol=1e-6).passed
    assert lg.explain(circuit, 3, -1, 8).check({"x": 1210.3, "z": 806.9}).wrong == ["x", "z"]
    tiny = lg.explain(lambda x: 0.00123456 * x, 1.0)
    assert tiny.check({"x": 0.0012}).passed and not tiny.check({"x": 0.0012}, rtol=1e-3).passed


def test_later_answers_follow_from_the_first_slip(small):
    marks = small.check({"x": 1000, "y": 1000, "z": 806.9, "p": 1000, "q": 403.4})
    assert (marks.wrong, marks.first_slip) == (["x", "y", "p"], "p")
    assert "None of the usual" in marks.comments["p"] and "follows from the slip at p" in marks.comments["x"]
    assert "follows" not in small.check({"p": 1000, "x": 990}).comments["x"]


@pytest.mark.parametrize(
    ("answers", "words"),
    [
        ({"z": -806.9}, "sign is wrong"),
        ({"q": 6}, "the value of q"),
        ({"z": 403.4}, "local slope of q with respect to z is left out"),
        ({"z": 2, "x": 3}, "local slope of f with respect to q is left out"),
        ({"q": 403.4, "z": 2}, "local slope of q is not multiplied by the gradient of q"),
    ],
)
def test_slips_in_a_circuit(small, answers, words):
    assert words in " ".join(small.check(answers).comments.values())


def test_a_missing_branch():
    def f(x):
        u = np.sin(x)
        v = x**2
        return u * v

    comment = lg.explain(f, 2.0).check({"x": 4 * np.cos(2)}).comments["x"]
    assert "branch of the sum" in comment and "through v" in comment


def test_the_slope_of_a_sigmoid_that_is_written_out():
    def f(w, x):
        a = w * x
        s = 1 / (1 + np.exp(-a))
        return np.sum(s**2)

    w, x = np.array([0.3, -0.7]), np.array([2.0, 1.5])
    comment = lg.explain(f, w, x).check({"w": 2 / (1 + np.exp(-w * x)) * x}).comments["w"]
    assert "local slope of s with respect to a" in comment


@pytest.mark.parametrize("f", [written_out, built_in])
def test_the_sign_of_the_label_in_a_softmax(f):
    x = np.array([1.0, 2.0])
    work = lg.explain(f, x, W, np.array([0, 0.1, -0.1]))
    assert work.check({"f": Q - LABEL, "W": np.outer(x, Q - LABEL)}).passed
    marks = work.check({"W": np.outer(x, Q + LABEL), "f": Q + LABEL})
    assert marks.first_slip == "f" and "minus 1(y = k)" in marks.comments["f"]
    assert "follows" in marks.comments["W"]
    assert "minus 1(y = k)" in work.check({"W": np.outer(x, Q + LABEL)}).comments["W"]
    assert "transpose" in work.check({"W": np.outer(Q - LABEL, x)}).comments["W"]


def test_a_transposed_matrix():
    def f(A, x):
        y = A @ x
        return np.sum(y**2)

    A, x = W[:, :2], np.array([1.0, 2.0])
    marks = lg.explain(f, A, x).check({"x": A @ (2 * A @ x), "A": np.outer(x, 2 * A @ x)})
    assert "matrix A is transposed" in marks.comments["x"] and "the transpose of" in marks.comments["A"]


def test_deltas_in_every_form(bptt):
    first = 0.8 * by_hand()["a"][0]
    forms = [DELTAS, np.array(DELTAS), [first, *DELTAS], dict(enumerate(DELTAS, 1)), {0: first, 3: DELTAS[2]}]
    assert all(bptt.check({"H": form}).passed for form in forms)
    assert bptt.check(by_hand() | {"w_x": 0.6253, "losses": {2: 1}}).passed
    assert "reverse order" in bptt.check({"H": DELTAS[::-1]}).comments["H"]
    assert "counted from 1" in bptt.check({"H": dict(enumerate(DELTAS))}).comments["H"]


@pytest.mark.parametrize(
    ("slip", "first", "words"),
    [
        ({"carry": lambda t: 0}, "H, at step 2", "nothing is carried back through time"),
        ({"carry": lambda t: t != 0}, "H, at step 1", "only at step 1"),
        ({"slope": lambda h: 1}, "a, at step 2", "slope of H with respect to a"),
        ({"error": lambda e: -e}, "H, at step 3", "sign"),
        ({"steps": [2]}, "b1", "step 3 alone"),
    ],
)
def test_slips_through_time(bptt, slip, first, words):
    marks = bptt.check(by_hand(**slip))
    assert f"is at {first}." in marks.summary
    comments = marks.comments
    assert words in comments.pop(marks.first_slip)
    assert comments and all("follows" in comment for comment in comments.values())


def test_a_weight_alone_shows_that_nothing_was_carried(bptt):
    assert "carried back" in bptt.check({"b1": by_hand(carry=lambda t: 0)["b1"]}).comments["b1"]


def test_a_plain_loop_has_deltas_too():
    def plain(w_x, w_H, b1, w2, b2):
        H, loss = 0.0, 0.0
        for x, y in zip(X, Y):
            a = w_x * x + w_H * H + b1
            H = np.tanh(a)
            loss = loss + (w2 * H + b2 - y) ** 2 / 2
        return loss

    work = lg.explain(plain, **WEIGHTS)
    assert work.check(by_hand()).passed
    marks = work.check(by_hand(carry=lambda t: 0))
    assert "is at H, at step 2." in marks.summary and "carried back" in marks.comments["H"]


def test_a_state_that_is_an_argument_and_is_kept_in_a_list():
    def plain(w_x, w_H, b1, w2, b2, H):
        Hs = []
        for x in X:
            H = np.tanh(w_x * x + w_H * H + b1)
            Hs.append(H)
        return np.sum((w2 * np.stack(Hs) + b2 - Y) ** 2) / 2

    work, first = lg.explain(plain, **WEIGHTS, H=0.0), 0.8 * by_hand()["a"][0]
    assert all(work.check({"H": form, "Hs": DELTAS}).passed for form in (first, DELTAS, [first, *DELTAS]))
    marks = work.check({"Hs": by_hand(carry=lambda t: 0)["H"]})
    assert marks.first_slip == "Hs[1]" and "carried back" in marks.comments["Hs[1]"]


@pytest.mark.parametrize(
    ("answers", "words"),
    [
        ({"wx": 1}, "Did you mean w_x?"),
        ({7: 1}, "It has w_x, w_H"),
        ({"w_x": None}, "not filled in"),
        ({"H": [DELTAS[0], ..., None]}, "not filled in"),
        ({"H": {}}, "not filled in"),
        ({"w_x": np.nan}, "NaN"),
        ({"w_x": "0.6253"}, "must be a number"),
        ({"H": [1, [2, 3], 4]}, "must be a number"),
        ({"w_x": [0.6253, 0.6253]}, "shape (2,)"),
        ({"H": DELTAS[2]}, "each of the 3 steps"),
        ({"H": {4: 0}}, "no step 4"),
        ({"w_x": {1: 0.6253}}, "no steps"),
    ],
)
def test_what_cannot_be_compared_never_passes(bptt, answers, words):
    marks = bptt.check(answers | {"b2": -0.5846})
    assert not marks.passed and marks.wrong == list(answers) and words in " ".join(str(marks).split())


def test_no_answers_and_bad_arguments(small):
    assert not small.check({}).passed and "no answers" in str(small.check({}))
    assert "no answers" in small.check({})._repr_html_()
    with pytest.raises(TypeError, match="takes a dict"):
        small.check((1210.3, 1210.3, 806.9))
    with pytest.raises(ValueError, match="rtol"):
        small.check({"x": 1}, rtol=np.nan)


def test_pytrees_and_indices():
    work = lg.explain(lambda p, i: p["a"][i] * p["b"], {"a": np.array([2.0, 3.0]), "b": 5.0}, 1)
    assert work.check({"p": {"a": [0, 5], "b": 3}, "p['b']": 3}).passed
    marks = work.check({"p": {"a": [0, 5], "b": -3}, "i": 0})
    assert marks.wrong == ["p", "i"] and list(marks.comments) == ["p['b']", "i"]
    assert "nested" in work.check({"p": {"b": 3}}).comments["p"]


def test_the_table_hides_blanks_and_keeps_text_as_text(small):
    marks = small.check({"<b>": 1, "z": ..., "x": -1210.3})
    for text in (str(marks), marks._repr_html_()):
        assert "1210.286380" in text and "806" not in text and "first slip" in text
    assert "&lt;b&gt;" in marks._repr_html_() and "<style" not in marks._repr_html_()


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"reverse": True}, {"truncate": 2}, {"lengths": np.array([5, 2])}], ids=str
)
def test_the_chain_without_slips_is_the_engines_backward_pass(options):
    rng = np.random.default_rng(0)

    def f(cell, xs):
        def step(state, x):
            h, c = state
            c = lg.sigmoid(x @ cell["U"] + h @ cell["V"]) * c + np.maximum(x, 0)
            h = np.tanh(c)
            return (h, c), lg.softmax(h)[:, 0]

        (h, _), ys = lg.scan(step, (np.zeros((2, 3)), np.ones((2, 3))), xs, **options)
        return np.sum(ys**2) + np.linalg.slogdet(h @ h.T + np.eye(2))[1]

    work = lg.explain(
        f, {"U": rng.normal(size=(3, 3)), "V": rng.normal(size=(3, 3))}, rng.normal(size=(5, 2, 3))
    )
    chain = Chain(work._wiring)
    assert any(place.t is not None for place in chain.true)
    for (gate, t), g in chain.true.items():
        if gate in work._circuit.of and work._circuit.of[gate].has_gradient:
            np.testing.assert_allclose(g, work._circuit.grad(gate, t), atol=1e-12)
    assert work.check({name: work[name].grad for name in work if work[name].grad is not None}).passed
    assert "None of the usual" in work.check({"c": work["c"].grad * 1.7 + 1}).comments["c"]


def test_a_search_that_is_cut_short_says_so(bptt, monkeypatch):
    monkeypatch.setattr(diagnosis, "MOST_EFFORT", 0)
    assert "could not be searched" in bptt.check({"b1": 3}).comments["b1"]


def test_check_grad_takes_a_gradient_for_each_argument_or_says_how():
    def claimed(x, y, z):
        f = np.exp((x + y) * z)
        return f * z, f * z, f * (x + y)

    lg.check_grad(circuit, 3.0, -1.0, 3.0, claimed=claimed, argnums=(0, 1, 2))
    with pytest.raises(TypeError, match=r"only x is checked.*argnums=\(0, 1, 2\)"):
        lg.check_grad(circuit, 3.0, -1.0, 3.0, claimed=claimed)
    with pytest.raises(AssertionError, match="wrong gradient for x"):
        lg.check_grad(circuit, 3, -1, 8, claimed=lambda *_: (1210.3, 1210.3, 806.9), argnums=(0, 1, 2))


def test_a_comment_that_several_answers_get_is_shown_once():
    marks = lg.explain(lambda x, y: x * y, 2.0, 5.0).check({"x": ..., "y": ...})
    assert list(marks.comments) == ["x", "y"]
    assert str(marks).endswith("\nx, y: This answer is not filled in yet.")
