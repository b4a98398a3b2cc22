"""A plain Python loop is exported as a scan."""

import numpy as np
import pytest

import loopgrad as lg
from loopgrad.export import function_to_onnx, step_to_c, step_to_onnx
from tests.export.compilers import run_c
from tests.export.runtime import assert_matches, operators, run
from tests.export.steps import normal

pytestmark = pytest.mark.slow
W, U = normal(4, 4) / 2, normal(3, 4)
AXES = {"xs": ("time", "batch")}


def in_a_list(xs):
    h, hs = np.zeros((xs.shape[1], 4), np.float32), []
    for x in xs:
        h = np.tanh(h @ W + x @ U)
        hs.append(h)
    return np.stack(hs), h


def in_an_array(xs):
    hs = np.zeros_like(xs, shape=(*xs.shape[:2], 4))
    hs[0] = xs[0] @ U
    for t in range(1, len(xs)):
        hs[t] = np.tanh(hs[t - 1] @ W + xs[t] @ U)
    return hs


def with_the_time(xs):
    total = np.zeros_like(xs[0])
    for t in range(len(xs)):
        total = total + (xs[t] - total) / (t + 1)
    return total


def backwards(xs):
    h = 0.0
    for x in xs[::-1]:
        h = 0.5 * h + x
    return h


def counting_down(xs):
    h, hs = 0.0, []
    for t in reversed(range(len(xs))):
        h = np.sin(h + xs[t])
        hs.append(h)
    return np.stack(hs[::-1], axis=1)


@pytest.mark.parametrize("f", [in_a_list, in_an_array, with_the_time, backwards, counting_down])
def test_a_loop_over_time_takes_any_length(f):
    model = function_to_onnx(f, {"xs": normal(5, 2, 3)}, axes=AXES)
    assert operators(model).count("Scan") == 1
    for xs in (normal(1, 1, 3), normal(2, 3, 3), normal(50, 5, 3)):
        assert_matches(run(model, xs), f(xs))


def test_a_loop_whose_ends_both_differ_is_refused():
    def f(xs):
        h = np.zeros_like(xs[0])
        for t in range(len(xs)):
            h = np.sin(h + xs[t]) if 0 < t < len(xs) - 1 else h + xs[t]
        return h

    with pytest.raises(ValueError, match="would not hold for T = 1"):
        function_to_onnx(f, {"xs": normal(5, 2, 3)}, axes=AXES)


def substeps(h, x):
    for _ in range(400):
        h = h + np.float32(0.01) * (x - np.tanh(h))
    return h, h


def test_a_long_loop_in_a_step_is_not_written_out(tmp_path):
    h, xs = np.zeros((1, 3), np.float32), normal(4, 1, 3)
    with lg.interpreted():
        final, ys = lg.scan(substeps, h, xs)
    model = step_to_onnx(substeps, h, xs)
    assert model.ByteSize() < 10_000
    assert_matches(run(model, xs, h), (ys, final))
    step_to_c(substeps, h, xs, tmp_path / "net.c")
    assert (tmp_path / "net.c").read_text().count("tanh") < 20
    assert_matches(run_c(tmp_path / "net.c", xs), ys[:, 0], 1e-4)


@pytest.mark.parametrize(
    ("is_apart", "steps"), [(lambda t, T: 3 < T < 16, 5), (lambda t, T: t % 1100 == 1099, 1200)]
)
def test_a_branch_that_only_a_short_sequence_or_the_example_takes_is_refused(is_apart, steps):
    def f(xs):
        h = np.zeros_like(xs[0])
        for t, x in enumerate(xs):
            h = x if is_apart(t, len(xs)) else np.sin(h + x)
        return h

    with pytest.raises(ValueError, match="cannot export"):
        function_to_onnx(f, {"xs": normal(steps, 2, 3)}, axes=AXES)


def test_an_example_may_be_long():
    model = function_to_onnx(in_a_list, {"xs": normal(40, 2, 3)}, axes=AXES)
    xs = normal(9, 3, 3)
    assert_matches(run(model, xs), in_a_list(xs))


def test_a_loop_takes_no_more_steps_than_were_traced():
    def with_a_late_branch(xs):
        h = np.zeros_like(xs[0])
        for t, x in enumerate(xs):
            h = 0.5 * h + x if t < 1200 else -h
        return h

    xs = normal(1300, 2, 3)
    model = function_to_onnx(with_a_late_branch, {"xs": xs[:1100]}, axes=AXES)
    assert_matches(run(model, {"xs": xs[:1100]}), [with_a_late_branch(xs[:1100])])
    with pytest.raises(Exception, match="checked for up to 1100 steps"):
        run(model, {"xs": xs})
