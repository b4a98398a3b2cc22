"""Points at which a derivative is a convention, or at which a careless one is NaN."""

from functools import cache

import numpy as np
import pytest

import loopgrad as lg
from tests.support.oracle import assert_same, curvature, loop, normal

inf, nan = np.inf, np.nan
SCANS = pytest.mark.parametrize("scan", [loop, lg.scan], ids=["outside", "inside"])

# An expression, the x at which it is taken, and the gradient of its sum there.
EDGES = [
    ("x[..., [0, 0, 2, 0]]", [1, 2, 3], [3, 0, 1]),
    ("np.maximum(x[..., 0], x[..., 1])", [2, 2], [0.5, 0.5]),
    ("np.minimum(x[..., 0], x[..., 1])", [2, 2], [0.5, 0.5]),
    ("np.maximum(x, x)", [2], [1]),
    ("np.max(x, axis=-1)", [2, 1, 2, 2], [1 / 3, 0, 1 / 3, 1 / 3]),
    ("np.min(x, axis=-1)", [1, 1, 2], [0.5, 0.5, 0]),
    ("lg.relu(x)", [-1, 0, 1], [0, 0, 1]),
    ("np.abs(x)", [-1, 0, 1], [-1, 0, 1]),
    ("np.where(x > 0, np.sqrt(x), 0)", [-1, 0, 4], [0, 0, 0.25]),
    ("np.where(x <= 0, 0, np.tanh(np.exp(np.log(x) * 2) / x - 1))", [-1, 0, 1], [0, 0, 1]),
    ("np.where(x != 0, np.sin(x) / x, 1)", [0], [0]),
    ("np.where(x[..., 1] == x[..., 1], (x[..., 0] - x[..., 1])**2, 0)", [1, nan], [0, 0]),
    ("np.where(np.isfinite(x), x * x, 0)", [nan, inf, 3], [0, 0, 6]),
    ("np.maximum(x, 0)**0.7", [-1, 1], [0, 0.7]),
    ("np.sqrt(np.clip(x, 0, 4))", [-1, 1, 9], [0, 0.5, 0]),
    ("np.sqrt(lg.relu(x))", [-1, 0, 1], [0, 0, 0.5]),
    ("lg.relu(np.log(x))", [0, 2], [0, 0.5]),
    ("np.minimum(np.exp(x), 5)", [1000, 0], [0, 1]),
    ("np.clip(1 / x, -2, 2)", [0, 1], [0, -1]),
    ("x**0", [0, 2], [0, 0]),
    ("x**1", [0], [1]),
    ("x**2", [0], [0]),
    ("x[..., 0]**x[..., 1]", [0, 2.5], [0, 0]),
    ("x[..., 0]**x[..., 1]", [0, 1], [1, 0]),
    ("0.0**x", [0.5, 2], [0, 0]),
    ("np.linalg.norm(x, axis=-1)", [0, 0, 0], [0, 0, 0]),
    ("np.prod(x, axis=-1)", [2, 0, 3], [0, 6, 0]),
    ("np.prod(x, axis=-1)", [0, 0, 3], [0, 0, 0]),
    ("1 / (1 + np.exp(-x))", [-100, 0, 100], [0, 0.25, 0]),
    ("lg.sigmoid(x)", [-1e30, -1e4, 0, 1e4, 1e30], [0, 0, 0.25, 0, 0]),
    ("np.tanh(x)", [-inf, -1e4, 1e4, inf], [0, 0, 0, 0]),
    ("lg.softplus(x)", [-1e4, 0, 1e4], [0, 0.5, 1]),
    ("lg.softmax(x)[..., 0]", [1e4, 1e4, -inf], [0.25, -0.25, 0]),
    ("lg.log_softmax(x)[..., 0]", [-1e4, 1e4], [1, -1]),
    ("lg.logsumexp(x)", [-inf, 1], [0, 1]),
    ("lg.logsumexp(x)", [-inf, -inf], [0, 0]),
    ("lg.logsumexp(x)", [1e4, 1e4], [0.5, 0.5]),
    ("np.logaddexp(x[..., 0], x[..., 1])", [-inf, 1], [0, 1]),
    ("lg.cross_entropy(x, np.argmax(-x, axis=-1))", [1e4, -1e4, 0], [1, -1, 0]),
    ("lg.binary_cross_entropy(x, np.ones_like(x))", [-1e4, 0, 1e4], [-1, -0.5, 0]),
    ("np.sqrt(x)", [0], [inf]),
    *((f, [nan], [nan]) for f in ("np.exp(x)", "np.tanh(x)", "lg.sigmoid(x)", "np.sin(x)", "lg.softplus(x)")),
    ("np.log(x) * x", [-1], [nan]),
    ("lg.logsumexp(x)", [nan, 1], [nan, nan]),
]
# NaN must come out of these, whatever their gradients are.
CLAMPS = [
    "np.maximum(x, 0)",
    "np.maximum(0, x)",
    "np.minimum(x, 0)",
    "np.clip(x, 0, 1)",
    "lg.relu(x)",
    "0 * x",
]
CLAMPS += [
    "np.max(x, axis=-1)",
    "np.min(x, axis=-1)",
    "np.abs(x)",
    "np.sign(x)",
    "lg.softmax(x)",
    "np.log(x)",
]
CASES = EDGES + [(clamp, [1, nan, 2], None) for clamp in CLAMPS]
FUNCTIONS = [eval(f"lambda x: {call}") for call, _, _ in CASES]


@cache
def evaluate(scan, dtype):
    """Every case in one step, on three equal rows: its values, and the gradient of their sum."""

    def total(xs):
        _, ys = scan(lambda xs, _: (xs, tuple(f(x) for f, x in zip(FUNCTIONS, xs))), xs, steps=1)
        return sum(np.sum(y) for y in ys), ys

    return lg.grad(total, has_aux=True)(tuple(np.array([x] * 3, dtype) for _, x, _ in CASES))


@pytest.mark.quick_cases(35)
@SCANS
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("k", range(len(CASES)), ids=[f"{call} at {x}" for call, x, _ in CASES])
def test_value_and_gradient(k, dtype, scan):
    _, x, expected = CASES[k]
    gradients, values = evaluate(scan, dtype)
    np.testing.assert_allclose(values[k][0], FUNCTIONS[k](np.array([x] * 3, dtype)), rtol=1e-6, atol=1e-7)
    if expected is None:
        assert np.isnan(values[k]).any()
    else:
        np.testing.assert_allclose(gradients[k], [expected] * 3, rtol=1e-6, atol=1e-30)


def test_stable_functions_on_plain_arrays():
    x = np.float32([-1e4, 0, 1e4])
    with np.errstate(over="raise", invalid="raise", divide="raise"):
        np.testing.assert_allclose(lg.sigmoid(x), [0, 0.5, 1])
        np.testing.assert_allclose(lg.relu(x), [0, 0, 1e4])
        np.testing.assert_allclose(lg.softplus(x), [0, np.log(2), 1e4], rtol=1e-6)
        np.testing.assert_allclose(lg.softmax(x), [0, 0, 1])
        np.testing.assert_allclose(lg.log_softmax(x), [-2e4, -1e4, 0])
        np.testing.assert_allclose(lg.cross_entropy(np.stack([x] * 3), np.arange(3)), [2e4, 1e4, 0])
        np.testing.assert_allclose(lg.binary_cross_entropy(x, np.ones(3)), [1e4, np.log(2), 0], rtol=1e-6)
        assert lg.logsumexp(x) == 1e4
    assert lg.logsumexp(np.array([-inf, -inf])) == -inf
    np.testing.assert_allclose([lg.sigmoid(-50.0), lg.softplus(-50.0)], np.exp(-50), rtol=1e-12)


def test_an_index_taken_twice_adds_with_any_number_of_threads(thread_count):
    ids = np.random.default_rng(0).integers(3, size=(400, 64))

    def loss(table):
        final, _ = lg.scan(lambda h, i: (h + table[i], None), np.zeros((64, 256), np.float32), ids)
        return np.sum(final)

    counts = np.bincount(ids.ravel(), minlength=4)
    np.testing.assert_array_equal(
        lg.grad(loss)(np.ones((4, 256), np.float32)), np.outer(counts, np.ones(256))
    )


@SCANS
def test_missing_targets_add_nothing_to_the_weights(scan):
    xs, known = normal(5, 2, 3), normal(5, 2, 3, seed=1) > 0

    def loss(w, targets):
        def step(h, inputs):
            x, target, known = inputs
            h = np.tanh(h @ w + x)
            return h, np.where(known, (h - target) ** 2, 0)

        return np.sum(scan(step, np.zeros((2, 3)), (xs, targets, known))[1])

    with_nans, with_zeros = (lg.grad(loss)(normal(3, 3), np.where(known, 1, gap)) for gap in (nan, 0))
    assert np.all(with_zeros != 0)
    np.testing.assert_array_equal(with_nans, with_zeros)


@SCANS
def test_second_derivative_where_the_first_is_zero(scan):
    def f(x):
        return scan(lambda h, _: ((np.exp(h) - 1) ** 2, None), x, steps=1)[0]

    assert lg.grad(f)(0.0) == 0
    assert lg.grad(lg.grad(f))(0.0) == pytest.approx(2)


@SCANS
def test_a_pullback_called_twice(scan):
    def f(w):
        def step(h, x):
            h = np.tanh(h @ w + x) * lg.sigmoid(h)
            return h, h

        return scan(step, np.zeros((3, 8)), normal(20, 3, 8))[1]

    ys, pullback = lg.vjp(f, normal(8, 8))
    before, g = ys.copy(), normal(20, 3, 8, seed=1)
    (first,) = pullback(g)
    kept = first.copy()
    lg.vjp(f, normal(8, 8, seed=2))[1](g)  # another call in between must not reuse what is still needed
    np.testing.assert_allclose(pullback(2 * g)[0], 2 * kept)
    np.testing.assert_array_equal(pullback(g)[0], kept)
    np.testing.assert_array_equal(first, kept)
    np.testing.assert_array_equal(ys, before)
    np.testing.assert_array_equal(g, normal(20, 3, 8, seed=1))


@pytest.mark.slow
def test_a_hundred_thousand_operations():
    def f(x):
        for _ in range(100_000):
            x = x * 1.00001
        assert repr(x) and str(x)
        return x

    assert lg.grad(f)(1.0) == pytest.approx(1.00001**100_000)


@pytest.mark.parametrize("bad", [5, -6, 2**40])
@pytest.mark.parametrize(
    "look_up",
    [
        lambda table, h, i: lg.take(table, i),
        lambda table, h, i: np.take_along_axis(h, i[:, None], axis=1),
        lambda table, h, i: lg.cross_entropy(h, i)[:, None],
    ],
    ids=["take", "take_along_axis", "cross_entropy"],
)
@SCANS
def test_an_index_out_of_range(scan, look_up, bad):
    def loss(table, ids):
        return np.sum(scan(lambda h, i: (h + look_up(table, h, i), None), np.ones((2, 5)), ids)[0])

    ids = np.array([[0, 4], [1, 2], [3, bad]])
    for f in (loss, lg.grad(loss)):
        with pytest.raises(IndexError):
            f(normal(5, 5), ids)
    assert loss(normal(5, 5), ids[:2]) != 0  # and the kernel is none the worse


@SCANS
def test_a_negative_index_counts_from_the_end_but_a_negative_label_is_an_error(scan):
    table, ids = normal(5, 5), np.array([[-1, -5]])
    np.testing.assert_array_equal(
        scan(lambda h, i: (lg.take(table, i), None), table[:2], ids)[0], table[[4, 0]]
    )
    with pytest.raises(IndexError):
        scan(lambda h, i: (h, lg.cross_entropy(h, i)), table[:2], ids)


@SCANS
def test_a_decaying_state(scan):
    slope = lg.grad(lambda h: scan(lambda h, _: (0.9 * h, None), h, steps=100)[0])(1.0)
    assert slope == pytest.approx(2.656e-5, rel=1e-4)


def test_subnormals_survive_outside_a_scan():
    lg.scan(lambda h, _: (0.5 * h, None), np.ones((2, 4), np.float32), steps=200)
    assert np.float32(1e-38) * np.float32(0.01) > 0


PRODUCTS = {
    "x @ w": lambda x, w: x @ w,
    "transposed": lambda x, w: (w.T @ x.T).T,
    "a vector": lambda x, w: np.dot(x, w[:, 0])[:, None],
    "one feature": lambda x, w: x[:, :1] @ w[:1],
    "stacked": lambda x, w: np.einsum("bi,bij->bj", x, np.broadcast_to(w, (len(x), *w.shape))),
    "two layers": lambda x, w: np.tanh(x @ w) @ w.T @ w,
}


@pytest.mark.quick_cases(1)
@SCANS
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_masked_rows_add_nothing_through_products(scan, dtype):
    xs, w, ok = normal(6, 5, 7, dtype=dtype), normal(7, 19, dtype=dtype) / 4, normal(6, 5, 1) > -0.5

    def loss(ws, xs, ok):
        def step(_, inputs):
            x, ok = inputs
            return None, [np.where(ok, np.sin(f(x, w)), 0) for f, w in zip(PRODUCTS.values(), ws)]

        return sum(np.sum(y) for y in scan(step, None, (xs, ok))[1])

    def derivatives(xs, ok):
        ws = [w] * len(PRODUCTS)
        second = curvature(lambda ws: loss(ws, xs, ok), ws, ws) if dtype == np.float64 else []
        return lg.grad(loss, (0, 1))(ws, xs, ok), second

    for gap in (nan, inf):
        holed = np.where(ok, xs, dtype(gap))
        assert_same(derivatives(holed, ok), derivatives(xs, ok), 1e-5)
        assert all(np.isnan(g).any() for g in derivatives(holed, np.ones_like(ok))[0][0])


@SCANS
def test_masked_rows_of_a_shared_matrix_add_nothing(scan):
    known = normal(9) > 0

    def loss(h, table):
        return scan(lambda h, _: (h / 2, np.where(known, h @ table.T, 0)), h, steps=3)[1].sum()

    holed, right = np.where(known[:, None], normal(9, 4), nan), 1.75 * normal(9, 4)[known].sum(0)
    np.testing.assert_allclose(lg.grad(loss)(normal(3, 4), holed), [right] * 3)


@pytest.mark.parametrize("shape", [(1_280_000, 1), (2_000, 640), (1, 1_280_000)], ids=str)
def test_many_look_ups_of_one_row_add_up_in_float32(shape):
    def loss(table):
        if shape[1] == 1:  # outside a scan
            return (0.1 * lg.take(table, np.zeros(shape, int))).sum()
        with lg.interpreted():
            return lg.scan(lambda _, i: (None, 0.1 * lg.take(table, i)), None, np.zeros(shape, int))[1].sum()

    assert lg.grad(loss)(np.ones(3, np.float32))[0] == pytest.approx(128_000, rel=1e-6)


def test_bincount_takes_traced_ids_below_minlength():
    def counted(ids):
        def step(_, x):
            return None, (np.bincount(x, np.array([1, 2, 4], np.float32), 4), np.bincount(x, minlength=3))

        return lg.scan(step, None, np.array([ids]))[1]

    sums, counts = counted([2, 0, 2])
    np.testing.assert_array_equal(sums, np.array([[2.0, 0, 5, 0]]), strict=True)
    np.testing.assert_array_equal(counts, np.array([[1, 0, 2]]), strict=True)
    for wrong in (-1, 3):
        with pytest.raises(ValueError, match="from 0 to minlength - 1"):
            counted([2, wrong, 2])
    with pytest.warns(UserWarning, match="give it minlength"):
        assert lg.scan(lambda _, x: (None, np.bincount(x)), None, np.array([[2, 0]]))[1].tolist() == [
            [1, 0, 1]
        ]
