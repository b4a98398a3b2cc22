"""Each supported call gives NumPy's value and type, and the derivatives that finite differences give."""

import warnings

import numpy as np
import pytest

import loopgrad as lg
from tests.support.numpy_calls import FAMILIES, ROWWISE, function
from tests.support.oracle import (
    assert_same,
    assert_slopes,
    cast,
    curvature,
    direction,
    forward_slope,
    loop,
    loop_by_rows,
    one_by_one,
    results_and_gradients,
    score,
    slope,
)

T, B = 2, 4  # B equals a feature size, so the batch axis cannot be told by its size
ROWS = pytest.mark.parametrize("rows", [(), (B,)], ids=["unbatched", "batched"])


def near_one(rng, *shape):
    return rng.uniform(0.5, 1.5, (*shape, 3, 4))


@pytest.mark.quick_cases(59)
@ROWS
@pytest.mark.parametrize("call", [call for calls in FAMILIES.values() for call in calls])
def test_eagerly(call, rows):
    x = tuple(near_one(np.random.default_rng(0), 2, *rows))

    def f(x):
        y = function(call, x[0].dtype)(*x)
        return y, x[0] * np.sum(y).astype(x[0].dtype)  # the second keeps a gradient flowing if y is no float

    results, gradients = results_and_gradients(f, x)
    assert_same(results, f(x), 1e-13)
    assert_slopes(lambda x: score(f(x)), x, gradients)

    v = direction(x)
    expected = slope(lambda x: results_and_gradients(f, x)[1], x, v)
    assert_same(curvature(lambda x: score(f(x)), x, v), expected, 1e-6)

    assert_same(lg.jvp(f, (x,), (v,)), (f(x), forward_slope(f, x, v)), 1e-6)

    single = cast(x, np.float32)
    results, single_gradients = results_and_gradients(f, single)
    assert_same(results, f(single), 1e-5)
    assert_same(single_gradients, cast(gradients, np.float32), 1e-4)


@pytest.mark.quick_cases(130)
@pytest.mark.parametrize("axes", [(0, 0), (0, None), (None, 0)], ids=str)
@pytest.mark.parametrize("call", [c for calls in FAMILIES.values() for c in calls if "[b > 1]" not in c])
def test_under_vmap(call, axes):
    rng, f = np.random.default_rng(0), function(call, np.float64)
    x = tuple(near_one(rng) if axis is None else near_one(rng, B) for axis in axes)
    actual, expected = (
        results_and_gradients(lambda x, m=m: m(f, axes)(*x), x) for m in (lg.vmap, one_by_one)
    )
    assert_same(actual, expected, 1e-12)


def packed(family, rows, dtype):
    """A step in which each call has a state and an input of its own, and feeds that state."""
    rng = np.random.default_rng(1)
    calls = {call: function(call, dtype) for call in FAMILIES[family]}
    kept = len(rows) if family in ROWWISE else 0

    def step(state, x):
        ys = {call: f(state[call], x[call]) for call, f in calls.items()}
        totals = {call: np.sum(y.astype(dtype), axis=tuple(range(kept, y.ndim))) for call, y in ys.items()}
        return {call: x[call] + 0.1 * np.sin(totals[call] / 8)[..., None, None] for call in calls}, ys

    init, xs = ({call: near_one(rng, *lead) for call in calls} for lead in (rows, (T, *rows)))
    if family == "boolean indexing":
        warnings.filterwarnings("ignore", ".*not compiled")
    return step, cast((init, xs), dtype)


@pytest.mark.slow
@ROWS
@pytest.mark.parametrize("family", FAMILIES)
def test_in_a_step(family, rows):
    step, x = packed(family, rows, np.float64)
    results, gradients = results_and_gradients(lambda x: lg.scan(step, *x), x)
    assert_same(results, loop(step, *x), 1e-12)
    assert_same(gradients, results_and_gradients(lambda x: loop(step, *x), x)[1])
    assert_slopes(lambda x: score(loop(step, *x)), x, gradients, 1e-5)

    v = direction(x)
    expected = slope(lg.grad(lambda x: score(loop(step, *x))), x, v)
    assert_same(curvature(lambda x: score(lg.scan(step, *x)), x, v), expected, 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("family", ROWWISE)
def test_in_a_float32_step_with_lengths(family):
    step, x = packed(family, (B,), np.float32)
    lengths = np.array([1, 2, 0, 2])
    actual = results_and_gradients(lambda x: lg.scan(step, *x, lengths=lengths), x)
    assert_same(actual, results_and_gradients(lambda x: loop_by_rows(lambda _: step, *x, lengths), x), 2e-5)
