"""Traced calls give NumPy's value and type where composing them carelessly would not."""

import warnings

import numpy as np
import pytest
import scipy.special
import scipy.stats

import loopgrad as lg
from loopgrad.graph.trace import to_graph
from tests.support.numpy_calls import FAMILIES, function
from tests.support.oracle import assert_same, normal

inf, nan = np.inf, np.nan


def traced(f, *args):
    graph, _ = to_graph(lambda *args: [f(*args)], args, fixed=True)
    return graph(*args)[0]


def compiled(f, *args):
    return lg.scan(lambda _, x: (None, f(*x)), None, tuple(x[None] for x in args))[1]


def expectations(calls, dtype):
    """Arguments of this type, and what NumPy gives for each call that it takes."""
    rng = np.random.default_rng(0)
    args = [(rng.permutation(12).reshape(3, 4) + 1) / (8 if np.dtype(dtype).kind == "f" else 1) for _ in "ab"]
    args, found = [x > 4 if dtype is bool else x.astype(dtype) for x in args], {}
    for call in calls:
        f = function(call, dtype if np.dtype(dtype).kind == "f" else np.float64)
        try:
            with warnings.catch_warnings(action="ignore"):
                found[call] = f, f(*args)
        except (TypeError, ValueError, OverflowError, IndexError):
            pass
    return args, found


NUMPYS = {name: calls for name, calls in FAMILIES.items() if name != "boolean indexing"}


@pytest.mark.quick_cases(90)
@pytest.mark.parametrize("dtype", [np.float16, np.int8, np.uint8, np.int32, np.int64, bool])
@pytest.mark.parametrize("family", NUMPYS)
def test_each_call_in_each_type(family, dtype):
    args, found = expectations(NUMPYS[family], dtype)
    for call, (f, expected) in found.items():
        tolerance = 8 * np.finfo(expected.dtype).eps if expected.dtype.kind == "f" else 0
        assert_same({call: traced(f, *args)}, {call: expected}, tolerance)


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("family", [name for name in NUMPYS if name not in ("spectra", "Fourier")])
def test_each_call_compiled_on_integers(family):
    args, found = expectations(NUMPYS[family], np.int32)
    found = {call: pair for call, pair in found.items() if pair[1].dtype != np.float16}
    results = compiled(lambda a, b: {call: f(a, b) for call, (f, _) in found.items()}, *args)
    for call, (_, expected) in found.items():
        assert_same(
            {call: results[call][0]}, {call: expected}, 1e-5 if expected.dtype == np.float32 else 1e-13
        )


@pytest.mark.parametrize("family", NUMPYS)
def test_a_write_to_a_result_reaches_the_argument_where_numpys_does(family):
    args, found = expectations(NUMPYS[family], np.float64)
    for call, (f, expected) in found.items():

        def written(a, b, f=f):
            a, b = a.copy(), b.copy()
            f(a, b)[...] = 0
            return a + b

        if expected.shape and "broadcast" not in call and expected.flags.writeable:
            try:
                assert_same({call: traced(written, *args)}, {call: written(*args)})
            except TypeError as error:
                assert "across a reshape" in str(error) and any(
                    np.shares_memory(expected, x) for x in args
                ), call


EXACT = [
    ("np.log10(x)", "10.0 ** np.arange(-10, 11)"),
    ("np.log10(x)", "10.0 ** np.arange(-30, 31)"),
    ("np.log2(x)", "2.0 ** np.arange(-120, 121)"),
    ("np.exp2(x)", "np.arange(-120.0, 121)"),
    ("10**x", "np.arange(0.0, 11)"),
    ("x**5", "np.arange(-20.0, 21)"),
    ("np.cbrt(x)", "np.arange(-200.0, 201) ** 3"),
    ("np.hypot(3 * x, 4 * x)", "np.append(np.arange(50.0), [2.0**100, 2.0**-100])"),
    ("np.round(x, -1)", "np.arange(-100.0, 100, 2.5)"),
    ("np.round(x, np.int64(2))", "np.arange(-100.0, 100) / 7"),
    ("np.round(x, -5)", "np.arange(-1000, 1000) * 50_000"),
    ("np.std(np.stack([x, -x, x, -x], -1), -1)", "np.arange(50.0)"),
    ("np.nanstd(np.stack([x, -x], -1), -1)", "np.arange(50.0)"),
    ("np.mean(x, dtype=int)", "np.array([1.5, 2.5, 4.75])"),
    ("np.var(x, dtype=int)", "np.array([1, 2, 8])"),
    ("np.prod(x)", "np.array([2.0**100, 2.0**-100] * 2)"),
    ("(1 << x) + (-7 >> x)", "np.array([0, 5, 62, 63, 64, 100, -1])"),
    ("np.interp(x, [0, 1, 3], [0.1, inf, 0.3])", "np.array([-1, 0, 1, 3, 4, nan])"),
    ("np.sort(x)", "np.array([2, nan, -inf, 2, inf, 0, nan])"),
    ("np.median(x)", "np.array([2, nan, 1])"),
    ("np.searchsorted([0, 1, 1, nan], x, 'right')", "np.array([-inf, 0, 1, inf, nan])"),
    ("np.arctan2(x[:, None], x)", "np.array([-inf, -0.0, 0.0, inf, nan])"),
    ("np.stack([np.ceil(x), np.trunc(x), np.rint(x), np.nan_to_num(x)])", "np.array([-inf, -1.5, 2.5, nan])"),
    ("np.stack([np.hypot(x, inf), np.heaviside(x, 0.5), np.fmin(x, 1)])", "np.array([-inf, 0, 2.5, nan])"),
]
if np.lib.NumpyVersion(np.__version__) >= "2.1.0":  # before which NumPy itself refuses such bounds
    EXACT.append(("np.clip(x.astype(np.uint8), -1, 300)", "np.arange(5)"))


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("run", [traced, compiled])
def test_exact_values(run, dtype):
    xs = [eval(x) for _, x in EXACT]
    xs = [x.astype(dtype) if x.dtype.kind == "f" else x for x in xs]
    fs = [eval(f"lambda x: {call}") for call, _ in EXACT]
    if run is compiled:
        found = [y[0] for y in compiled(lambda *xs: [f(x) for f, x in zip(fs, xs)], *xs)]
    else:
        found = list(map(traced, fs, xs))
    for (call, _), f, x, y in zip(EXACT, fs, xs, found):
        whole = run is compiled and any(name in call for name in ("log", "cbrt"))  # NumPy's may be an ulp off
        assert_same({call: y}, {call: np.rint(f(x)) if whole else f(x)}, 0)


@pytest.mark.parametrize("f", [np.mean, np.nanmean, np.var, np.std, np.median, np.average])
@pytest.mark.parametrize(
    "x", [np.full(1000, 100), np.tile([0.25, -0.25, 0.5], 30_000)], ids=["large", "many"]
)
def test_float16_statistics(f, x):
    x = x.astype(np.float16)
    assert_same(lg.vjp(f, x)[0], f(x), 1e-3)


@pytest.mark.parametrize("mode", ["full", "same", "valid"])
@pytest.mark.parametrize("sizes", [(300, 50), (37, 100), (5, 5), (1, 4)], ids=str)
@pytest.mark.parametrize("f", [np.convolve, np.correlate])
def test_long_windows(f, sizes, mode):
    a, v = normal(sizes[0]), normal(sizes[1], seed=1)
    assert_same(lg.vjp(lambda a, v: f(a, v, mode), a, v)[0], f(a, v, mode))


@pytest.mark.parametrize(
    "call", ["np.sort(x)", "np.partition(x, [3, 50])", "np.argsort(x)", "np.median(x, 0)"]
)
def test_long_sorts(call):
    f, x = eval(f"lambda x: {call}"), normal(100, 700)
    assert_same(traced(f, x), f(x), 0)


@pytest.mark.parametrize(
    ("message", "f"),
    [
        (r"scipy\.special\.j0 does not", lambda x: scipy.special.j0(x)),
        (r"scipy\.special\.logsumexp.*write lg\.logsumexp", lambda x: scipy.special.logsumexp(x)),
        (r"scipy\.stats\..*logpdf", lambda x: scipy.stats.norm.logpdf(x)),
        (r"scipy\.stats\.skew", lambda x: scipy.stats.skew(x)),
        (r"np\.full", lambda x: np.full(3, x[0])),
        (r"x = x\.copy\(\), then x\[i\] = v", lambda x: x.at[0].set(1)),
    ],
)
def test_a_refusal_names_what_the_user_wrote(message, f):
    with pytest.raises((TypeError, AttributeError), match=message) as caught:
        lg.grad(lambda x: np.sum(f(x)))(np.ones(3))
    assert f"{__file__}:{f.__code__.co_firstlineno})" in str(caught.value)


@pytest.mark.quick_cases(5)
@pytest.mark.parametrize("stepped", [False, True], ids=["outside", "inside"])
@pytest.mark.parametrize(
    ("call", "right"),
    [
        ("np.linalg.norm(x)**2", 2 * np.eye(2)),
        ("np.std(x)**2", np.eye(2) - 0.5),
        ("np.sum(abs(x)**2)", 2 * np.eye(2)),
        ("np.cos(np.linalg.norm(x))", nan),
        ("np.linalg.norm(x, 3)**2", nan),
        ("np.sqrt(x @ x)**2", 2 * np.eye(2)),
        ("np.hypot(*x)**2", 2 * np.eye(2)),
        ("np.where(x[0] > 1, np.cos(np.linalg.norm(x)), 0)", 0),
    ],
)
def test_second_derivatives_at_the_tip_of_a_norm(call, right, stepped):
    f = eval(f"lambda x: {call}")
    loss = (lambda x: lg.scan(lambda x, _: (x, f(x)), x, steps=1)[1][0]) if stepped else f
    assert not lg.grad(loss)(np.zeros(2)).any()
    np.testing.assert_allclose(lg.hessian(loss)(np.zeros(2)), np.broadcast_to(right, (2, 2)))
    assert lg.jvp(loss, (np.zeros(2),), (np.eye(2)[0],))[1] == 0
    if "where" not in call:
        _, column = lg.jvp(lg.grad(loss), (np.zeros(2),), (np.eye(2)[0],))
        np.testing.assert_allclose(column[0], np.ravel(right)[0])


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("stepped", [False, True], ids=["outside", "inside"])
@pytest.mark.parametrize("size", [np.linalg.norm, np.std, lambda x: np.hypot(*x), lambda x: abs(x).sum()])
def test_no_order_of_modes_hides_the_curvature_of_a_smooth_function_at_a_tip(size, stepped):
    zero, v = np.zeros(2), np.array([1.0, 2.0])
    f = lambda x: np.cos(size(x))  # noqa: E731
    loss = (lambda x: lg.scan(lambda x, _: (x, f(x)), x, steps=1)[1][0]) if stepped else f
    modes = (lambda f: lambda x: lg.grad(f)(x) @ v), (lambda f: lambda x: lg.jvp(f, (x,), (v,))[1])
    for inner in modes:
        assert inner(loss)(zero) == 0
        assert all(np.isnan(outer(inner(loss))(zero)) for outer in modes)
    assert not lg.hessian(lambda x: abs(x).sum())(zero).any()


def test_weights_that_sum_to_zero_are_refused():
    for f in (lg.grad(np.average, 2), lg.jit(np.average)):
        with pytest.raises(ZeroDivisionError, match="Weights sum to zero"):
            f(np.ones(2), None, np.array([1.0, -1.0]))
