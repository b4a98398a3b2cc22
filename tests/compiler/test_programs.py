"""Whole functions as one native call."""

import numpy as np
import pytest

import loopgrad as lg
from loopgrad.compiler import Executable
from loopgrad.compiler.codegen import native
from loopgrad.compiler.codegen.kernel import kernel_for
from loopgrad.compiler.codegen.matmul import matmul_function
from loopgrad.compiler.codegen.matvec import matvec_function
from loopgrad.compiler.codegen.region_kernel import region_function
from loopgrad.compiler.passes.expand import expand
from loopgrad.graph import ops
from loopgrad.graph.core import Op
from loopgrad.graph.trace import to_graph
from tests.support import harness, random_programs
from tests.support.oracle import threads


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("seed", harness.seeds(range(24), quick=5))
def test_random_training_steps_give_what_they_give_eagerly(seed):
    random_programs.check(seed)


@pytest.fixture
def loaded(monkeypatch):
    """What machine code is compiled or read from the disk. None that earlier tests made is remembered."""
    for remembered in (kernel_for, region_function, matmul_function, matvec_function):
        remembered.cache_clear()
    found, real = [], native.NativeFunction.__init__
    monkeypatch.setattr(
        native.NativeFunction,
        "__init__",
        lambda self, *args, **more: found.append(args[0]) or real(self, *args, **more),
    )
    return found


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("seed", harness.seeds(range(100, 112), quick=2))
def test_a_new_t_or_b_makes_no_new_code(seed, loaded):
    trial = random_programs.Trial(seed)
    if "memory=" in trial.writer.source:
        pytest.skip("past its budget a scan runs again, which is another loop")
    if "lg.jvp" in trial.writer.source:
        pytest.skip(
            "its arrays of zeros are stored while small and broadcast once large, which is other code"
        )
    with threads(2):
        trial.trained(6, 3, jit=True)
        assert loaded, "the first size must be seen to make code"
        loaded.clear()
        for T, B in ((16, 16), (50, 21), (21, 130)):
            trial.trained(T, B, jit=True)
    assert not loaded


@pytest.mark.parametrize("n", [3, 9])
def test_matrices_are_factored_once_by_code_for_any_number_of_them(n, loaded):
    both = lg.jit(lambda a: (np.linalg.solve(a, a[..., :2]), np.linalg.slogdet(a)[1]))
    for count in (5, 11, 70):
        loaded.clear()
        both(a := np.random.default_rng(0).normal(size=(count, n, n)))
        assert bool(loaded) == (count == 5), "only the first number of matrices makes code"
    divisions = [node for node in expand(both.program(a).graph).nodes if node.op.name == "divide"]
    assert len(divisions) == n + (n * (n - 1) // 2 if n == 3 else n - 1)


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("target", harness.runnable())
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_one_row_times_a_matrix_in_either_layout(target, dtype):
    def products(x, w, v):
        return x[:, ::2] @ w, x[:, 1::2] @ v.T, v[::-1] @ x[0, ::2], x[0, 2::2] @ w[1:, :-1]

    for seed, (depth, width) in enumerate([(3, 3), (16, 128), (37, 131), (300, 17), (1100, 700)]):
        rng, shapes = np.random.default_rng(seed), [(1, 2 * depth), (depth, width), (width, depth)]
        args = [rng.integers(-9, 9, shape).astype(dtype) for shape in shapes]
        with harness.strain(seed, harness.runnable()[target]), threads(3):
            executable = Executable(to_graph(products, args, fixed=True)[0])
            found = executable(*args)
        assert str(executable).count("product") == 4
        for a, b in zip(found, products(*args)):
            np.testing.assert_array_equal(a, b, strict=True)


def classifier_loss(p, ids, labels, lengths):
    def step(h, x):
        h = np.tanh(x + h @ p["w"])
        return h, h

    _, ys = lg.scan(step, np.zeros((ids.shape[1], 16)), lg.take(p["table"], ids), lengths=lengths)
    losses = lg.cross_entropy(ys @ p["out"], labels)
    return np.sum(np.where(lg.mask(lengths, len(ids)), losses, 0)) / np.sum(lengths)


def test_the_look_up_and_the_loss_move_into_the_loops():
    rng, (T, B, V) = np.random.default_rng(0), (300, 7, 400)
    p = {
        "w": rng.normal(size=(16, 16)) / 4,
        "table": rng.normal(size=(V, 16)),
        "out": rng.normal(size=(16, V)),
    }
    args = p, *rng.integers(V, size=(2, T, B)), rng.integers(T, size=B)
    f = lg.jit(lg.value_and_grad(classifier_loss))
    (value, grads), (right, right_grads) = f(*args), lg.value_and_grad(classifier_loss)(*args)
    np.testing.assert_allclose([value, *grads["out"].flat], [right, *right_grads["out"].flat], atol=1e-12)
    plan = f.program(*args).plan
    assert f"{T}, {B}, " not in plan and f"{T * B}," not in plan, "something outside the loops has a width"


@pytest.mark.parametrize(
    "total",
    [
        lambda a, b, mask: np.where(mask.T, np.cos(b).sum(-1), 0).sum(),
        lambda a, b, mask: np.where(mask, np.cos(b), 0).sum(),
        lambda a, b, mask: np.sum((b + a.sum(0, keepdims=True)) ** 2),
        lambda a, b, mask: np.tanh(b + a.sum(1, keepdims=True)),
        lambda a, b, mask: np.sum(b + a.sum((0, 1), keepdims=True)),
    ],
)
def test_zeros_along_other_axes_are_no_padding(total):
    def f(xs, lengths):
        _, a = lg.scan(lambda h, x: (np.sin(h + x),) * 2, xs[0], xs, lengths=lengths)
        _, b = lg.scan(lambda h, x: (np.tanh(h + x),) * 2, xs[0], a, lengths=lengths)
        return total(a, b, lg.mask(lengths, 4))

    args = np.random.default_rng(0).normal(size=(4, 4, 4)), np.array([4, 0, 3, 1])
    np.testing.assert_allclose(lg.jit(f)(*args), f(*args), rtol=1e-10)


@pytest.mark.parametrize("wrap", [lambda f: f, lg.jit], ids=["eager", "jit"])
def test_a_scan_with_lengths_may_hold_a_complex_scan(wrap):
    def step(h, x):
        z, _ = lg.scan(lambda c, _: (1j * c, None), h + 1j * x, steps=1001)  # too long to be unrolled
        return z.imag - z.real, None

    final = wrap(lambda xs, lengths: lg.scan(step, np.zeros((2, 3)), xs, lengths=lengths)[0])
    assert final(np.ones((4, 2, 3)), np.array([4, 1])).tolist() == [[4] * 3, [1] * 3]


def test_what_is_not_masked_counts_on_padded_steps():
    def loss(w, xs, targets, lengths):
        _, ys = lg.scan(lambda h, x: (h + w * x,) * 2, np.zeros(2), xs, lengths=lengths)
        return np.sum(lg.mask(lengths, 3) * (ys - targets) ** 2), np.sum((ys - 1) ** 2)

    targets = np.array([[0, 0], [0, np.nan], [0, np.nan]])
    masked, plain = lg.jit(loss)(1.0, np.ones((3, 2)), targets, np.array([3, 1]))
    assert np.isnan(masked) and plain == 0 + 1 + 4 + 0 + 1 + 1


@pytest.mark.parametrize("way", ["in a step", "outside", "eagerly"])
def test_very_many_look_ups_of_one_row_add_up(way):
    def loss(table, ids):
        if way == "outside":
            return np.sum(0.1 * lg.take(table, ids))
        return np.sum(
            lg.scan(lambda h, i: (h + 0.1 * lg.take(table, i), None), np.zeros((128, 2), "f4"), ids)[0]
        )

    f = lg.grad(loss) if way == "eagerly" else lg.jit(lg.grad(loss))
    found = f(np.ones((3, 2), "f4"), np.ones((10_000, 128), int))
    np.testing.assert_allclose(found, [[0, 0], [128_000, 128_000], [0, 0]], rtol=1e-6)


def test_a_long_float32_sum_is_accurate():
    sums = lg.jit(lambda x: (x.sum(), x.sum(0)))(np.full((1_000_000, 4), 0.1, "f4"))
    np.testing.assert_allclose([sums[0], *sums[1]], [400_000] + [100_000] * 4, rtol=1e-6)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_products_of_any_layout_and_size(dtype):
    rng = np.random.default_rng(0)
    f = lg.jit(lambda a, b: (a @ b, (b.mT @ a.mT), a[..., ::-1] @ b[..., ::-1], a[0].T @ a[1]))
    for stack, height, depth, width in ((2, 2, 3, 2), (3, 13, 300, 33), (2, 70, 17, 400)):
        a, b = (
            rng.normal(size=(stack, height, depth)).astype(dtype),
            rng.normal(size=(stack, depth, width)).astype(dtype),
        )
        for found, right in zip(f(a, b), f.__wrapped__(a, b), strict=True):
            np.testing.assert_allclose(found, right, atol=1e-4 if dtype == "f4" else 1e-12, strict=True)


UNKNOWN = Op("largest", lambda x: np.sort(x)[..., -1:], lambda x: ((*x.shape[:-1], 1), x.dtype))


def test_an_operation_that_the_compiler_does_not_know_runs_in_numpy():
    x = np.array([[1.0, 5, 2], [7, 0, 3]])
    final, _ = lg.scan(lambda h, _: (h + UNKNOWN(h), None), x, steps=1)
    assert final.tolist() == lg.jit(lambda h: h + UNKNOWN(h + 0))(x).tolist() == [[6, 10, 7], [14, 7, 10]]


@pytest.mark.parametrize("lengths", [None, [9] * 39 + [3]])
def test_a_failed_check_names_the_first_step_and_its_row(lengths):
    def step(h, x):
        return h + ops.CHECK(x > 0, x, error=(ArithmeticError, "not positive")), None

    xs = np.ones((9, 40))
    xs[4:, 21] = xs[6, 2] = -1
    with pytest.raises(ArithmeticError, match=r"not positive \(at step 4, row 21\)"):
        lg.scan(step, np.zeros(40), xs, lengths=lengths)


def test_only_arrays_of_the_right_shape_and_type_reach_the_kernels():
    x = np.arange(6.0).reshape(2, 3)
    double = Executable(to_graph(lambda x: [x + x], [x])[0])
    for wrong in (x.T, x[0], x.astype("f4"), 1.0, x.astype(">f8")):
        with pytest.raises(ValueError, match=r"takes float64 of shape \(2, 3\)"):
            double(wrong)
    for odd in (np.asfortranarray(x), x[::-1, ::-1], np.broadcast_to(1.0, (2, 3))):
        assert (double(odd)[0] == 2 * odd).all()


@pytest.mark.parametrize("lengths", [None, [3, 1]])
def test_a_boolean_carry_is_computed_only_if_it_is_used_or_may_raise(lengths):
    def run(xs, wanted, checked=False):
        def step(state, x):
            h, seen, odd = state
            tested = ops.CHECK(x < 9, x, error=(ArithmeticError, "too large")) if checked else x
            return (np.where(odd, h + x, h), seen | (tested > 1), ~odd), (h > 0, h)

        flags = np.zeros(2, bool)
        (h, seen, _), (_, hs) = lg.scan(step, (np.zeros(2), flags, ~flags), xs, lengths=lengths)
        return (h, hs, seen) if wanted else (h, hs)

    xs, jitted = np.arange(6.0).reshape(3, 2), lg.jit(run, static_argnums=(1, 2))
    for wanted in (False, True):
        np.testing.assert_equal(jitted(xs, wanted), run(xs, wanted))
        assert (" or," in str(jitted.program(xs, wanted).plan)) == wanted
    with pytest.raises(ArithmeticError):
        jitted(xs + 9, False, True)
