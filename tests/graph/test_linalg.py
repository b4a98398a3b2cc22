"""Linear algebra: compiled code against LAPACK on hard matrices, and NumPy's errors."""

import warnings

import numpy as np
import pytest
import scipy.linalg
from numpy.linalg import LinAlgError

import loopgrad as lg
from loopgrad.graph.factorizations import TINY
from loopgrad.graph.linalg import LARGEST
from tests.support.oracle import assert_like_loop, assert_same, normal, refused


def in_a_step(f):
    return lambda *xs: lg.scan(lambda _, x: (None, f(*x)), None, xs)[1]


def hard(n, dtype):
    """Matrices that are ill-conditioned, need pivots, or have entries whose squares overflow."""
    (u, _), (v, _), a = np.linalg.qr(normal(n, n)), np.linalg.qr(normal(n, n, seed=1)), normal(n, n, seed=2)
    eps, huge = np.finfo(dtype).eps, np.finfo(dtype).max ** 0.6
    swapped = np.eye(n)[::-1] + eps * a
    graded = u * np.geomspace(1, 100 * eps, n) @ v
    return np.array([a, graded, swapped, np.roll(np.eye(n), 1, 0), -np.triu(a), a * huge, a / huge], dtype)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("n", "dtype", "compiled"),
    [(1, "d", lg.jit), (2, "f", in_a_step), (4, "d", lg.jit), (TINY + 1, "d", in_a_step)],
)
def test_backward_errors_are_those_of_lapack(n, dtype, compiled):
    a, b, bound = hard(n, dtype), normal(7, n, 2, dtype=dtype), 4 * n * np.finfo(dtype).eps
    unit = a / abs(a).max((1, 2), keepdims=True)
    positive = unit @ unit.mT + 10 * bound * np.eye(n, dtype=dtype)

    def f(a, b, positive):
        factors = np.linalg.cholesky(positive + np.triu(positive, 1)), *np.linalg.qr(a)
        return np.linalg.solve(a, b), *np.linalg.slogdet(a), *factors

    results = compiled(f)(a, b, positive)
    assert all(x.dtype == dtype for x in results)
    x, sign, logarithm, root, q, r = (x.astype(float) for x in results)

    def largest(x):
        return abs(x).max((1, 2))

    assert (largest(a @ x - b) <= bound * largest(a) * largest(x)).all()
    assert sign.tolist() == np.linalg.slogdet(a)[0].tolist()
    assert (abs(logarithm - np.linalg.slogdet(a)[1]) <= bound * (np.linalg.cond(unit) + abs(logarithm))).all()
    assert (largest(root @ root.mT - positive) <= bound * largest(positive)).all()
    assert (largest(q @ r - a) <= bound * largest(a)).all() and (largest(q.mT @ q - np.eye(n)) <= bound).all()
    assert not np.triu(root, 1).any() and not np.tril(r, -1).any()
    assert (np.sign(r.diagonal(0, 1, 2)) == np.sign(np.linalg.qr(a).R.diagonal(0, 1, 2))).all()


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("n", [TINY + 1, LARGEST + 1])
def test_a_batch_of_larger_matrices_with_its_gradient(n):
    def step(h, a):
        return np.tanh(np.linalg.solve(a, h)), np.linalg.slogdet(a)[1]

    assert_like_loop(lambda scan, x: scan(step, *x), (normal(3, n, 1), normal(2, 3, n, n)), 1e-9)


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda a: np.linalg.solve(a, np.ones(2)), "Singular matrix"),
        (np.linalg.inv, "Singular matrix"),
        (np.linalg.cholesky, "Matrix is not positive definite"),
        (lambda a: lg.solve_triangular(a - 4 * np.eye(2), a), "Singular matrix"),
    ],
)
def test_a_bad_matrix_is_named_by_step_and_row_unless_it_is_padding(f, message):
    xs = np.tile(np.eye(2), (5, 3, 1, 1))
    xs[3, 1] = [[1, 2], [2, 4]]

    def loss(xs, lengths):
        return lg.scan(lambda h, a: (h + 1, f(a)), np.zeros(3), xs, lengths=lengths)[1].sum()

    for run in (lg.grad(loss), lg.jit(lg.grad(loss))):
        with pytest.raises(LinAlgError, match=rf"^{message} \(at step 3, row 1\)"):
            run(xs, np.array([5, 4, 5]))
        assert np.isfinite(run(xs, np.array([5, 3, 5]))).all()
    with pytest.raises(LinAlgError, match=message):
        lg.jit(f)(xs)


def test_determinants_of_singular_and_empty_matrices():
    a = np.array([[[1.0, 2], [2, 4]], [[0, 1], [0, 2]], [[0, 0], [0, 0]]])
    for x in (a, np.zeros((3, 0, 0))):
        both = lambda a: (np.linalg.det(a), *np.linalg.slogdet(a))  # noqa: E731
        assert_same(lg.jit(both)(x), both(x))
    assert_same(lg.grad(np.linalg.det)(a[0]), np.array([[4.0, -2], [-2, 1]]))
    assert lg.hessian(np.linalg.det)(a[2])[0, 0].tolist() == [[0, 0], [0, 1]]
    lg.check_grad(np.linalg.det, normal(5, 5))


def test_a_missing_observation_adds_nothing_through_a_solve():
    def loss(a, v):
        return np.where(np.isnan(v), 0, np.linalg.solve(a, v) + lg.solve_triangular(a, v)).sum()

    assert not lg.grad(loss)(normal(2, 2), np.full(2, np.nan)).any()


@pytest.mark.parametrize("trans", [0, "T"])
@pytest.mark.parametrize("lower", [False, True])
@pytest.mark.parametrize("unit_diagonal", [False, True])
def test_solve_triangular_is_scipys(trans, lower, unit_diagonal):
    a, options = normal(4, 4), (trans, lower, unit_diagonal)
    for b in (normal(4), normal(4, 2)):
        assert_same(lg.solve_triangular(a, b, *options), scipy.linalg.solve_triangular(a, b, *options), 1e-13)
    lg.check_grad(lambda x: np.sin(lg.solve_triangular(x[0] + 3 * np.eye(4), x[1], *options)).sum(), (a, b))


def test_expm_is_scipys():
    warnings.filterwarnings("ignore", "numpy.isfortran")  # which SciPy itself calls
    a = normal(3, 3)
    lopsided = np.diag([1.0, -1, 0]) + 1e8 * np.eye(3, k=2)
    stack = np.array([0 * a, 1e-9 * a, a, 30 * a, a - 90 * np.eye(3), 900 * (a - a.T), lopsided])
    for f in (lg.expm, in_a_step(lg.expm)):
        for found, x in zip(f(stack), stack):
            shift = np.trace(x) / 3  # without which SciPy's own error is the larger
            right = np.exp(shift) * scipy.linalg.expm(x - shift * np.eye(3))
            assert abs(found - right).max() <= 1e-14 * (1 + min(abs(x).max(), 1e3)) * abs(right).max()
    assert_same(lg.jvp(lg.expm, (9 * a,), (a.T,)), scipy.linalg.expm_frechet(9 * a, a.T), 1e-13)
    assert_same(lg.expm(-1e9 * np.eye(3)), np.zeros((3, 3)))
    with refused(r"norm of up to 2\*\*20.*step 0"):
        in_a_step(lg.expm)(np.broadcast_to(-1e9 * np.eye(3), stack.shape))


def test_bad_shapes_and_modes_are_refused():
    for f, pattern in [
        (np.linalg.det, "square"),
        (lg.expm, "square"),
        (lambda a: np.linalg.qr(a, "complete"), "mode 'reduced' or 'r'"),
        (lambda a: lg.solve_triangular(a[:2], a), "do not fit"),
        (lambda a: lg.solve_triangular(a[:2], a[0], "X"), "trans"),
    ]:
        with refused(pattern):
            lg.vjp(f, normal(3, 2))


def test_ties_and_lost_rank():
    assert_same(lg.grad(lambda a: np.linalg.eigvalsh(a).sum())(np.eye(3)), np.eye(3))
    assert_same(lg.grad(lambda a: np.linalg.norm(a, "nuc"))(np.eye(3, 2)), np.eye(3, 2))
    assert_same(lg.jvp(np.linalg.pinv, (np.eye(3),), (normal(3, 3),))[1], -normal(3, 3))
    lg.check_grad(lambda x: np.sin(np.linalg.pinv(x[0] @ x[1], 1e-13)).sum(), (normal(4, 2), normal(2, 3)))
    for a in (normal(5, 3), normal(2, 3), np.ones((5, 3))):
        assert_same(lg.vjp(np.linalg.lstsq, a, a[:, 0] ** 2)[0], np.linalg.lstsq(a, a[:, 0] ** 2))
    assert_same(lg.jit(lambda a: np.linalg.lstsq(a, a)[0])(a), np.full((3, 3), 1 / 3))
    with pytest.raises(LinAlgError, match="full rank"):
        lg.vmap(np.linalg.lstsq)(np.stack([a, a]), np.stack([a, a]))
    with refused("full_matrices=False"):
        lg.vjp(np.linalg.svd, a)


def test_what_runs_in_numpy_does_so_under_jit_too():
    def loss(a):
        return (
            np.fft.irfft(np.fft.rfft(a) ** 2).std() + np.linalg.eigh(a @ a.T)[0][0] + np.linalg.pinv(a).sum()
        )

    assert_same(lg.jit(lg.value_and_grad(loss))(normal(3, 4)), lg.value_and_grad(loss)(normal(3, 4)))


@pytest.mark.parametrize(
    "f", [lambda a: np.linalg.solve(a, a[..., :1] + 1), np.linalg.cholesky, lambda a: np.linalg.qr(a)[1]]
)
def test_a_masked_matrix_of_nan_adds_nothing_to_a_gradient(f):
    def loss(w, x):
        return np.where(np.isnan(x), 0, np.sin(f(w @ w.T + x * np.eye(2)))).sum()

    w, x = normal(2, 2), np.array([1, np.nan])[:, None, None]
    for gradient in (lg.grad(loss), lg.jit(lg.grad(loss))):
        np.testing.assert_allclose(gradient(w, x), lg.grad(loss)(w, x[:1]))


def gradients(f, a):
    """The gradient of ``f`` eagerly, under jit and through a step."""
    stepped = lg.grad(lambda a: in_a_step(f)(a[None])[0])(a)
    return lg.grad(f)(a), lg.jit(lg.grad(f))(a), stepped


def through_eigh(f, a):
    w, v = np.linalg.eigh(a)
    return (v * f(w)) @ v.T


def through_svd(f, a):
    u, s, vh = np.linalg.svd(a, full_matrices=False)
    return (u * f(s)) @ vh


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("through", [through_eigh, through_svd])
@pytest.mark.parametrize(
    ("f", "a"), [(np.sqrt, np.eye(3) + 1), (np.log, np.eye(3))], ids=["up to rounding", "with no cotangent"]
)
def test_vectors_of_tied_values_have_a_gradient_of_nan(f, a, through, dtype):
    def loss(a):
        return through(f, a)[1, 0]

    a = a.astype(dtype)
    assert all(np.isnan(np.tril(g)).any() for g in gradients(loss, a))
    assert np.isnan(lg.jvp(loss, (a,), (normal(3, 3, dtype=dtype),))[1])


def test_values_and_other_vectors_keep_their_gradients_beside_a_tie():
    def loss(a):
        w, v = np.linalg.eigh(a)
        return np.sum(w**2) + v[0, 2] ** 2 + np.linalg.svd(a).U[1, 0] ** 2

    a = np.eye(3) + 1
    lg.check_grad(loss, a)
    assert_same(gradients(loss, a), (lg.grad(loss)(a),) * 3)
    lg.check_grad(lambda a: through_eigh(np.sqrt, a)[1, 0], a + np.diag([0, 1e-3, 3e-3]))


@pytest.mark.parametrize("UPLO", "LU")
def test_eigenvectors_have_numpys_signs(UPLO):
    def f(a):
        return tuple(np.linalg.eigh(a, UPLO))

    a = normal(6, 4, 4)
    assert_same((lg.vjp(f, a)[0], lg.jit(f)(a)), (f(a), f(a)))


@pytest.mark.parametrize(
    "f",
    [
        np.linalg.pinv,
        lambda a: np.linalg.lstsq(a, np.arange(4.0))[0][:2],
        lambda a: np.linalg.qr(a).Q,
        lambda a: np.linalg.svd(a, False).U,
    ],
    ids=["pinv", "lstsq", "qr", "svd"],
)
def test_a_result_that_jumps_where_rank_is_lost_has_a_gradient_of_nan(f):
    a = np.arange(1.0, 13).reshape(4, 3) / 7
    assert np.isnan(lg.grad(lambda a: np.sin(f(a)).sum())(a)).all()
    assert np.isnan(lg.jit(lg.grad(lambda a: np.sin(f(a)).sum()))(a)).all()


def test_a_pseudo_inverse_with_a_cutoff_has_its_true_gradient_where_rank_is_lost():
    lg.check_grad(lambda a: np.sin(np.linalg.pinv(a, 1e-2)).sum(), np.outer([1.0, 2, 3, 4], [1, -1, 2]))


def test_a_large_determinant_that_is_zero_but_for_rounding():
    a = normal(6, 5) @ normal(5, 6, seed=1)
    minors = [[np.linalg.det(np.delete(np.delete(a, i, 0), j, 1)) for j in range(6)] for i in range(6)]
    cofactors = np.array(minors) * (-1) ** np.indices((6, 6)).sum(0)
    assert_same(gradients(np.linalg.det, a), (cofactors,) * 3)
    assert np.isnan(lg.hessian(np.linalg.det)(a)).all()
    lg.check_grad(lambda a: np.sum(lg.grad(np.linalg.det)(a) ** 2), normal(5, 5))
