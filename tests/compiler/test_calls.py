"""Operations that a scan's kernel calls: LAPACK, the FFT, the long sort, and NumPy itself."""

import numpy as np
import pytest
from threadpoolctl import ThreadpoolController

import loopgrad as lg
from loopgrad.compiler.codegen.kernel import kernel_for
from loopgrad.compiler.lowering import lapack
from loopgrad.graph.core import Op
from loopgrad.graph.linalg import LARGEST
from loopgrad.runtime import threads

pytestmark = pytest.mark.filterwarnings("error")  # such as "not compiled"
N = LARGEST + 3


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def positive(a):
    return a @ a.mT + np.eye(a.shape[-2], dtype=a.dtype)


def each_step(f, xs, **options):
    """``f`` of each x, in a compiled loop whose first axis is the rows."""
    return lg.scan(lambda h, x: (h + 1, f(x)), np.zeros(xs.shape[1]), xs, **options)[1]


def plan_of(f, xs):
    return str(lg.jit(lambda xs: each_step(f, xs)).program(xs).plan)


MATRIX_FUNCTIONS = {
    "getrs": lambda a: np.linalg.solve(a, a[..., :3] ** 2),
    "getri": np.linalg.inv,
    "getrf": lambda a: np.stack([np.linalg.det(a / 4), *np.linalg.slogdet(a)], -1),
    "potrf": lambda a: np.linalg.cholesky(positive(a)),
    "trsm": lambda a: (
        lg.solve_triangular(positive(a), a, lower=True) + lg.solve_triangular(positive(a), a, "T")
    ),
    "orgqr": lambda a: np.concatenate(np.linalg.qr(a[..., :-2]), -2),
    "syevd": lambda a: np.linalg.eigh(a)[1] ** 2 + np.linalg.eigh(a, "U")[0][..., None],
    "gesdd": lambda a: (
        np.linalg.svd(a[..., :3], False)[0] ** 2 + np.linalg.svd(a[..., :3, :], False)[2].mT ** 2
    ),
    "NumPy's linalg.pinv": lambda a: np.linalg.pinv(a[..., :3]),
    "NumPy's linalg.solve": lambda a: abs(np.linalg.solve(a + 1j * a.mT, a[..., :2])),
}


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("routine", MATRIX_FUNCTIONS)
def test_a_factorization_and_its_gradient_match_numpy(routine):
    pytest.importorskip("scipy")
    f, xs = MATRIX_FUNCTIONS[routine], normal(2, 3, 2, N, N)
    assert routine in plan_of(f, xs)
    np.testing.assert_allclose(each_step(f, xs), f(xs), 1e-8, 1e-10)
    weights = normal(*f(xs).shape, seed=1)
    found = lg.grad(lambda xs: np.sum(each_step(f, xs) * weights))(xs)
    np.testing.assert_allclose(found, lg.grad(lambda xs: np.sum(f(xs) * weights))(xs), 1e-6, 1e-8)


@pytest.mark.parametrize("routine", ["getrs", "getrf", "trsm", "syevd"])
def test_float32_stays_float32(routine):
    f, xs = MATRIX_FUNCTIONS[routine], (normal(2, 2, N, N) + 6 * np.eye(N)).astype(np.float32)
    found = each_step(f, xs)
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, f(xs), 1e-3, 1e-3)


@pytest.mark.parametrize("routine", ["getrs", "NumPy's linalg.pinv"])
def test_rows_that_have_ended_are_never_factored(routine):
    f, xs, lengths = MATRIX_FUNCTIONS[routine], normal(4, 3, N, N), np.array([2, 0, 4])
    running = np.arange(4)[:, None] < lengths
    padded = np.where(running[..., None, None], xs, 0 if routine == "getrs" else np.nan)
    value, slope = lg.jit(lg.value_and_grad(lambda xs, n: each_step(f, xs, lengths=n).sum()))(padded, lengths)
    expected = lg.value_and_grad(lambda xs: np.sum(f(xs) * running[..., None, None]))(xs)
    np.testing.assert_allclose(value, expected[0], 1e-9)
    np.testing.assert_allclose(slope, expected[1], 1e-7, 1e-9)


def test_calls_in_a_recurrence_under_vmap_and_inside_another_scan():
    def run(scan, a):
        def inner(h, _):
            h = np.linalg.solve(a + np.diag(h), np.sin(h) + 1)
            return h + np.linalg.pinv(np.stack([h, h * h]))[:, 0] / 10, None

        return scan(lambda h, _: (scan(inner, h, np.zeros(150))[0], None), np.arange(N) / N, np.zeros(2))[0]

    def plain(step, h, xs):
        for x in xs:
            h, _ = step(h, x)
        return h, None

    stack = normal(2, N, N) / N + 2 * np.eye(N)
    found = lg.vmap(lambda a: run(lg.scan, a))(stack)
    np.testing.assert_allclose(found, [run(plain, a) for a in stack], 1e-7)


@pytest.mark.slow
def test_a_loop_that_holds_a_loop_or_stops_does_not_return_to_numpy():
    pytest.importorskip("scipy")

    def improve(a, h):
        h = np.linalg.solve(
            a + np.diag(h), np.fft.irfft(np.fft.rfft(h) ** 2, N) / N + np.sort(np.tile(h, 3))[::3]
        )
        return lg.scan(lambda h, _: (h + np.sin(h) / 200, None), h, steps=150)[0]

    def loss(a):
        h, _ = lg.scan(lambda h, _: (improve(a, h), None), np.arange(N) / N, steps=2)
        return lg.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, improve(a, s[1])), (0, h))[1].sum()

    a, jitted = normal(N, N) / N + 2 * np.eye(N), lg.jit(lg.grad(loss))
    plan = str(jitted.program(a).plan)
    assert "getrs" in plan and "NumPy" not in plan
    with lg.interpreted():
        expected = lg.grad(loss)(a)
    np.testing.assert_allclose(jitted(a), expected, 1e-7, 1e-12 * abs(expected).max())


@pytest.mark.parametrize(
    ("f", "bad", "message"),
    [
        (lambda a: np.linalg.solve(a, a + 1), 1.0, "Singular matrix"),
        (np.linalg.inv, 1.0, "Singular matrix"),
        (lambda a: lg.solve_triangular(a, a + 1), 0.0, "Singular matrix"),
        (np.linalg.cholesky, -1.0, "Matrix is not positive definite"),
        (np.linalg.svdvals, np.nan, "SVD did not converge"),
        (np.linalg.pinv, np.nan, "SVD did not converge"),
    ],
)
def test_errors_are_numpys(f, bad, message):
    xs = positive(normal(3, 2, N, N))
    spoiled = xs.copy()
    spoiled[1, 1] = bad
    with pytest.raises(np.linalg.LinAlgError, match=message):
        each_step(f, spoiled)
    np.testing.assert_allclose(each_step(f, xs), f(xs), 1e-8, 1e-10)


def test_a_singular_matrix_has_a_determinant():
    found = each_step(MATRIX_FUNCTIONS["getrf"], np.ones((1, 2, N, N)))
    assert found.tolist() == [[[0, 0, -np.inf]] * 2]


def test_one_factorization_serves_a_steps_solves_and_determinant():
    pytest.importorskip("scipy")
    plan = plan_of(
        lambda a: np.linalg.solve(a, np.linalg.inv(a)).sum((1, 2)) + np.linalg.det(a), normal(2, 2, N, N)
    )
    assert plan.count("getrf") == 1


def test_without_scipy_numpy_is_called_back(monkeypatch):
    monkeypatch.setattr(lapack, "addresses", dict)
    kernel_for.cache_clear()
    xs = normal(2, 3, N + 1, N + 1)
    assert "NumPy's linalg.inv" in plan_of(np.linalg.inv, xs)
    np.testing.assert_allclose(each_step(np.linalg.inv, xs), np.linalg.inv(xs), 1e-9)


def test_an_unknown_operation_is_called_for_each_row_and_blas_is_held_to_one_thread():
    pytest.importorskip("scipy.linalg")
    threads.find_blas_again()
    blas, blas_threads = ThreadpoolController().select(user_api="blas"), set()

    def run(a):
        blas_threads.update(library.get_num_threads() for library in blas.lib_controllers)
        if a[0, 0] > 1e6:
            raise KeyboardInterrupt
        return np.trace(a)

    trace = Op("trace", run, lambda a: ((), a.dtype))
    xs = normal(2, N, N)

    def traces(xs):
        return lg.scan(lambda h, x: (h, trace(np.linalg.inv(x))), 0.0, xs)[1]

    with blas.limit(limits=2):
        found = traces(xs)
    np.testing.assert_allclose(found, np.trace(np.linalg.inv(xs), axis1=1, axis2=2), 1e-9)
    assert blas_threads <= {1}
    with pytest.raises(KeyboardInterrupt):
        traces(np.stack([np.eye(N) / 1e9] * 2))


@pytest.mark.parametrize(
    ("n", "dtype"), [(1, "f8"), (12, "f8"), (128, "f8"), (128, "f4"), (154, "f8"), (251, "f8")]
)
def test_ffts_match_numpy(n, dtype):
    def f(x):
        return np.fft.irfft(np.fft.rfft(x) ** 2, n) + np.fft.ifft(x[:, ::-1] + 1j * x).imag

    xs, tolerance = normal(2, 3, 2, n).astype(dtype), 100 * n * np.finfo(dtype).eps
    assert ("NumPy" in plan_of(f, xs)) == (n == 251)
    np.testing.assert_allclose(each_step(f, xs), np.stack([f(x) for x in xs]), 0, tolerance)


@pytest.mark.parametrize("dtype", ["f8", "f4", "i8", "u8", "i1", "?"])
def test_a_long_sort_is_stable_and_puts_nan_last(dtype):
    whole = np.random.default_rng(0).integers(-40, 40, (2, 3, 2, 101))
    xs = (whole > 0 if dtype == "?" else whole).astype(dtype)
    if xs.dtype.kind == "f":
        xs[..., :70:10] = np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-30
    assert np.array_equal(each_step(np.argsort, xs), np.argsort(xs, kind="stable"))


def test_a_large_product_of_varying_matrices_is_a_call():
    def f(a):
        return a[..., :33] @ np.tanh(a[..., :35, :33]).mT

    xs = normal(2, 3, 2, 37, 37)
    assert "call matmul" in plan_of(f, xs)
    found, expected = (
        lg.grad(lambda xs, g=g: np.sum(g(xs) ** 2))(xs) for g in (lambda x: each_step(f, x), f)
    )
    np.testing.assert_allclose(found, expected, 1e-9, 1e-9)
