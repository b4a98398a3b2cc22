"""Complex values: NumPy's results, PyTorch's gradients, and the same from compiled code."""

import re

import numpy as np
import pytest

import loopgrad as lg
from loopgrad.graph.source import TracingError
from loopgrad.show.nonfinite import find_origin
from tests.support.numpy_calls import FAMILIES, function
from tests.support.oracle import (
    assert_like_loop,
    assert_same,
    loop_by_rows,
    normal,
    refused,
    results_and_gradients,
    score,
    slope,
)


def complex_normal(*shape, seed=0, dtype=complex):
    return (normal(*shape, seed=seed) + 1j * normal(*shape, seed=seed + 100)).astype(dtype)


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_call_is_right_or_refused_for_complex_arguments(family):
    x, v = (1 + complex_normal(2, 3, 4, seed=1) / 3), complex_normal(2, 3, 4, seed=2)
    taken = {}
    for call in FAMILIES[family]:
        f = lambda x, g=function(call, np.float64): g(*x)  # noqa: E731, B008
        try:
            expected = f(x)
        except (TypeError, ValueError, np.exceptions.ComplexWarning):  # NumPy's own, or ours from lg
            continue
        try:
            result, gradient = results_and_gradients(f, x)
        except TracingError as error:
            assert "does not take complex values" in str(error), call
            continue
        assert_same({call: result}, {call: expected}, 1e-13)
        along = slope(lambda x, f=f: score(f(x)), x, v)
        assert np.vdot(gradient, v).real == pytest.approx(along, 1e-5, 1e-7), call
        if not re.search("arg[msp]|searchsorted", call):  # which need values to order complex numbers
            taken[call] = f
    everything = lambda x: {call: f(x) for call, f in taken.items()}  # noqa: E731
    if family != "boolean indexing":
        assert_same(lg.jit(everything)(x), everything(x), 1e-13)


def lru(scan, p, xs, **options):
    def step(h, x):
        h = np.exp(-np.exp(p["nu"]) + 1j * p["theta"]) * h + x @ p["B"]
        return h, (h @ p["C"]).real

    return scan(step, p["h0"], xs, **options)


def lru_weights(real, B=3):
    whole = np.promote_types(real, np.complex64)
    shapes = {"B": (2, 5), "C": (5, 2), "h0": (B, 5)}
    weights = {name: complex_normal(*shape, dtype=whole) for name, shape in shapes.items()}
    return weights | {"nu": normal(5, dtype=real), "theta": normal(5, seed=1, dtype=real)}


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float64, 1e-12)])
def test_a_complex_state_with_lengths_eagerly_and_jitted(dtype, tolerance):
    p, xs, lengths = lru_weights(dtype), normal(6, 3, 2, dtype=dtype), np.array([6, 0, 4])

    def by_rows(p):
        step = lru(lambda step, *_: step, p, xs)
        return loop_by_rows(lambda _: step, p["h0"], xs, lengths, truncate=4)

    expected = results_and_gradients(by_rows, p)
    compiled = lambda p: results_and_gradients(lambda p: lru(lg.scan, p, xs, lengths=lengths, truncate=4), p)  # noqa: E731
    assert_same(compiled(p), expected, tolerance)
    assert_same((jitted := lg.jit(compiled))(p), expected, tolerance)
    assert "numpy" not in str(jitted.program(p).plan).lower()


def test_second_derivatives_jvp_and_vmap_through_a_scan():
    p, xs = lru_weights(np.float64), normal(4, 3, 2)
    v = {name: np.cos(x) for name, x in p.items()}
    f = lambda p: lru(lg.scan, p, xs)  # noqa: E731
    gradient = lg.grad(lambda p: score(f(p)))
    assert_same(lg.jvp(f, (p,), (v,))[1], slope(f, p, v), 1e-7)
    curvature = lg.grad(lambda p: sum(np.vdot(g, v[name]).real for name, g in gradient(p).items()))(p)
    assert_same(curvature, slope(gradient, p, v), 1e-7)
    both = lg.vmap(gradient)({name: np.stack([p[name], v[name]]) for name in p})
    assert_same({name: g[1] for name, g in both.items()}, gradient(v))


def test_a_state_that_becomes_complex_and_a_scan_in_a_step():
    def run(scan, w):
        def step(h, x):
            return scan(lambda c, _: (np.tanh(c * w + x), None), h, steps=300)[0], None

        return scan(step, 0.0, normal(2))[0]

    assert_like_loop(run, np.array(0.3 + 0.2j))


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(
    ("T", "B", "options"), [(0, 2, {}), (5, 1, {"reverse": True}), (5, 2, {"memory": 300})]
)
def test_assignment_and_a_custom_rule_in_a_complex_step(T, B, options):
    square = lg.custom_vjp(lambda z: z * z)
    square.defvjp(lambda z: (z * z, z), lambda z, g: (2 * g * z.conj(),))

    def run(scan, x):
        def step(state, x):
            ring, t = state[0].copy(), state[1]
            ring[:, t % 3] = square(x) / 4 + ring[:, (t + 1) % 3] * 0.5j
            return (ring, t + 1), abs(ring)

        return scan(step, (x[0], np.int64(0)), x[1], **options)

    x = complex_normal(B, 3), complex_normal(T, B)
    gradients = assert_like_loop(run, x)
    assert_same(lg.jit(lambda x: results_and_gradients(lambda x: run(lg.scan, x), x)[1])(x), gradients)
    lg.check_grad(lambda x: score(run(lg.scan, x)), x)


def test_python_numbers_widen_nothing_under_jit():
    f = lambda a, b, z: (a * z, a.real * z, b.imag * z, abs(a) * z, b * 1j * z)  # noqa: E731
    assert_same(lg.jit(f)(*(args := (1 + 2j, 3.0, np.ones(2, np.complex64)))), f(*args))


def test_only_live_rows_count_in_a_sum():
    xs, lengths = normal(3, 2), np.array([3, 1])
    _, ys = lg.scan(lambda h, x: (h + x, x + 2j), np.zeros(2, complex), xs, lengths=lengths)
    assert ys.imag.tolist() == [[2, 2], [2, 0], [2, 0]]
    total = lambda c: lg.scan(lambda h, x: (h, (x + c).imag), np.zeros(2), xs, lengths=lengths)[1].sum()  # noqa: E731
    assert lg.grad(total)(1j) == 4j


def test_compiled_functions_on_the_axes_and_at_extremes():
    parts = np.array([0.0, -0.0, 1e-200, -1e-9, 1, -2.5, 1e200])
    z = np.empty((7, 7), complex)
    z.real, z.imag = parts[:, None], parts
    f = lambda z: [np.sqrt(z), np.log(z), abs(z), np.angle(z), (2 + 1j) / z, z**1.5, z / z.T, z == z.T]  # noqa: E731
    for actual, expected in zip(lg.jit(f)(z), f(z)):
        known = np.isfinite(expected)
        np.testing.assert_allclose(actual[known], expected[known], 1e-12, 1e-17 * (abs(z[known]).min() < 1))
        assert not np.isfinite(actual[~known]).any()


@pytest.mark.quick_cases(6)
@pytest.mark.parametrize(
    ("name", "options"),
    [("Adam", {}), ("AdamW", {}), ("RMSprop", {"centered": True}), ("SGD", {"momentum": 0.9})],
)
@pytest.mark.parametrize("mode", ["eager", "large", "jit"])
def test_training_is_pytorchs(name, options, mode):
    torch = pytest.importorskip("torch")
    w, x = complex_normal(40_000 if mode == "large" else 4), complex_normal(1, seed=1)

    def loss(np, w, x):
        y = np.sqrt(w) * x / (3 + w.conj()) + np.exp(w * 1j) + np.log(w) ** 2
        return (abs(y) + np.angle(y) * y.imag).sum()

    optimizer = getattr(lg.optim, name)(0.01, **options)
    step = lambda w: optimizer.step(w, lg.optim.clip_by_global_norm(lg.grad(loss, 1)(np, w, x), 1))  # noqa: E731
    step, theirs = lg.jit(step) if mode == "jit" else step, torch.tensor(w, requires_grad=True)
    other = getattr(torch.optim, name)([theirs], 0.01, **options)
    for _ in range(3):
        w = step(w)
        other.zero_grad()
        loss(torch, theirs, torch.tensor(x)).backward()
        theirs.grad /= max(1, theirs.grad.norm())
        other.step()
    assert_same(w, theirs.detach().numpy(), 1e-9)


def test_checking_saving_and_flattening(tmp_path):
    class Rotation(lg.nn.Layer):
        w: np.ndarray

        def __init__(self):
            self.w = complex_normal(3, 2).T

    nest = {"layer": Rotation().astype(np.float32), "z": 1 + 2j, "real": normal(2), "w": complex_normal(2)}
    assert nest["layer"].w.dtype == np.complex64
    lg.save(tmp_path / "z", nest)
    vector, unflatten = lg.flatten(nest)
    for back in (lg.load(tmp_path / "z"), unflatten(vector)):
        assert type(back.pop("z")) is complex
        assert_same(back, {name: x for name, x in nest.items() if name != "z"}, 0)
    loss = lambda p: abs(np.sum(p["layer"].w) * p["z"] + p["w"] @ p["real"])  # noqa: E731
    lg.check_grad(loss, nest)
    assert_same(lg.grad(lambda v: loss(unflatten(v)))(vector), lg.flatten(lg.grad(loss)(nest))[0], 1e-6)
    with pytest.raises(AssertionError, match="imaginary part of z"):
        lg.check_grad(lambda z: abs(z) ** 2, 1 + 2j, claimed=lambda z: 2 * z.conj())


def test_jacobians_and_the_curvature_of_a_squared_size_at_0():
    assert_same(lg.jacobian(lambda x: np.exp(1j * x))(np.ones(2)), np.eye(2) * 1j * np.exp(1j))
    assert_same(lg.hessian(lambda x: abs(x[0] + 1j * x[1]) ** 2)(np.zeros(2)), 2 * np.eye(2))
    assert lg.grad(lambda z: abs(z) + np.angle(z))(0j) == 0


@pytest.mark.parametrize(
    ("pattern", "f"),
    [
        ("real loss", lambda z: z.sum()),
        ("maximum does not take complex", lambda z: np.maximum(z, 0)),
        ("less does not take complex", lambda z: z < 0),
        ("max does not take complex", lambda z: z.max()),
        ("sort does not take complex", lambda z: np.sort(z)),
        ("sigmoid does not take complex", lambda z: lg.sigmoid(z)),
        ("relu does not take complex", lambda z: lg.relu(z)),
        ("astype does not take complex", lambda z: np.astype(z, float)),
        ("setitem__ does not take complex", lambda z: abs(z).__setitem__(0, z[0])),
        ("drop the gradient", lambda z: complex(z[0])),
        ("complex to complex", lambda z: lg.jacobian(np.exp)(z)),
        ("another name", lambda z: ((y := z.copy()).real.fill(0), y.sum())),
    ],
)
def test_what_would_lose_a_part_is_refused(pattern, f):
    with refused(pattern):
        lg.grad(f)(complex_normal(2))


def test_a_large_complex_solve_leaves_the_rest_of_its_step_compiled():
    step = lambda h, a: (np.linalg.solve(a, h), None)  # noqa: E731
    x = complex_normal(30), complex_normal(2, 30, 30)
    assert_like_loop(lambda scan, x: scan(step, *x)[0], x)
    jitted = lg.jit(lambda x: lg.scan(step, *x))
    assert_same(jitted(x), lg.scan(step, *x))
    assert "call NumPy's linalg.solve" in str(jitted.program(x).plan)


@pytest.mark.slow
def test_flow_and_the_search_for_a_nan_take_a_complex_state(tmp_path):
    p, xs = lru_weights(np.float64), normal(6, 3, 2)
    loss = lambda p, xs: np.sum(lru(lg.scan, p, xs)[1] ** 2)  # noqa: E731
    (flow,), gradient = lg.gradient_flow(loss, p, xs), lg.grad(loss)(p, xs)
    assert_same(flow.terms("p['B']").sum(0), gradient["B"])
    assert_same(flow.deltas[0] * np.exp(-np.exp(p["nu"]) - 1j * p["theta"]), gradient["h0"])
    assert_same(flow.norms, np.linalg.norm(flow.deltas, axis=(1, 2)))
    assert "gradient" in flow.verdict
    xs[4, 1, 0], p["B"][0, 0] = 1e300, 1e300j
    origin = find_origin(loss, p, xs)
    assert (origin.step, origin.row) == (4, 1) and "x @" in str(origin)
    pytest.importorskip("matplotlib")
    flow.save(tmp_path / "flow.html")


@pytest.mark.slow
@pytest.mark.parametrize("way", ["eager", "jit", "in a step"])
def test_a_hessian_whose_complex_parts_differ_in_shape(way):
    w, v = np.array([1.0, 2, 3]), np.array([0.3, 0.7])
    hessian = lg.hessian(lambda v: np.sum(abs(v[1] / (v[0] + 1j * w)) ** 2))
    if way == "in a step":
        found = lg.scan(lambda v, _: (hessian(v)[0], hessian(v)), v, steps=1)[1][0]
    else:
        found = (lg.jit(hessian) if way == "jit" else hessian)(v)
    np.testing.assert_allclose(found, lg.hessian(lambda v: np.sum(v[1] ** 2 / (v[0] ** 2 + w**2)))(v))
    assert found.round(2).ravel().tolist() == [-0.62, -0.77, -0.77, 2.54]
