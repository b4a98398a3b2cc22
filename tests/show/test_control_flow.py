"""``explain``, ``gradient_flow`` and the search for a NaN, on programs with ``while_loop`` and ``cond``."""

import numpy as np
import pytest

import loopgrad as lg
from loopgrad.show.nonfinite import find_origin
from tests.support.oracle import plain_while

XS = np.array([1.0, 2.0, 3.0])


def root(a, loop=lg.while_loop):
    return loop(lambda x: abs(x * x - a) > 0.1, lambda x: (x + a / x) / 2, a)


def in_a_step(w, f=root):
    return lg.scan(lambda h, x: (f(h * w + x), None), 1.0, XS)[0]


def test_explain_shows_each_operation_of_a_loop_outside_a_step():
    text = str(lg.explain(root, 2.0))
    assert "while_loop" not in text and f"{lg.grad(root)(2.0, plain_while):.6f}" in text


def test_explain_names_a_loop_in_a_step():
    text = str(lg.explain(in_a_step, 2.0))
    assert "= while_loop(" in text and f"{lg.grad(in_a_step)(2.0):.6f}" in text


def test_gradient_flow_passes_through_a_loop_in_a_step():
    (flow,) = lg.gradient_flow(in_a_step, 2.0)
    first = root(3.0, plain_while)
    expected = lg.grad(lambda h: root(2 * root(2 * h + 2, plain_while) + 3, plain_while))(first)
    assert flow.deltas[0] == pytest.approx(expected)


def logs(a):
    return lg.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, np.log(s[1])), (0, a))[1]


def steep(a):
    return lg.while_loop(lambda s: s[0] < a / 2, lambda s: (s[0] + 1, np.sqrt(s[1] - 1)), (0, a))[1]


@pytest.mark.parametrize(
    ("f", "words"),
    [
        (lambda w: logs(2 * w), "in log("),
        (lambda w: in_a_step(w, logs), "in while_loop"),
        (lambda w: lg.vmap(steep)(w * XS[:2]).sum(), "in the derivative of while_loop"),
    ],
)
def test_a_nan_is_traced_to_its_operation_or_its_loop(f, words):
    assert words in str(find_origin(f, 1.0))
