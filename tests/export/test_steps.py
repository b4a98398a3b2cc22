"""Layers, steps and functions in ONNX Runtime, at other sizes than the export saw."""

import dataclasses
import json
from functools import partial

import numpy as np
import onnx
import pytest

import loopgrad as lg
from examples.own_cell import MinimalGatedUnit
from loopgrad import pytree
from loopgrad.export import function_to_onnx, step_to_onnx, to_onnx
from loopgrad.graph import ops
from tests.export.runtime import assert_matches, operators, run
from tests.export.steps import STEPS, normal, random_step, rounding_once
from tests.support.numpy_calls import MIXING, ROWWISE, function

LAYERS = {
    "RNN": lg.nn.RNN,
    "RNN relu": partial(lg.nn.RNN, nonlinearity="relu"),
    "GRU": lg.nn.GRU,
    "GRU without bias": partial(lg.nn.GRU, bias=False),
    "LSTM": lg.nn.LSTM,
    "LSTM batch first": partial(lg.nn.LSTM, batch_first=True),
    "Scan of own cell": partial(lg.nn.Recurrent, MinimalGatedUnit),
    "Scan in float64": partial(lg.nn.LSTM, dtype=np.float64),
}


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("both_ways", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_layers(name, both_ways):
    layer = LAYERS[name](3, 5, num_layers=2, bidirectional=both_ways)
    plain, ragged = to_onnx(layer), to_onnx(layer, lengths=True)
    kind = name.split()[0]
    assert operators(plain).count(kind) == len(layer.cells)
    assert kind == "Scan" or "Scan" not in operators(plain)
    for T, lengths in ((1, [1]), (20, [20, 0, 7, 1, 19])):
        B, axes = len(lengths), (1, 0, 2) if layer.batch_first else (0, 1, 2)
        xs = normal(T, B, 3, dtype=layer.dtype)
        state = pytree.map_leaves(lambda x: normal(*x.shape, dtype=x.dtype), layer.initial_state(B))
        assert_matches(run(plain, xs.transpose(axes), state), layer(xs.transpose(axes), state))
        xs[~lg.mask(lengths, T)] = np.nan
        args = xs.transpose(axes), state, np.array(lengths)
        assert_matches(run(ragged, *args), layer(*args))


def test_equal_constants_that_are_small_at_only_some_sizes():
    def f(xs):
        T, B, _ = xs.shape
        return (xs + np.ones((B, 200), np.float32)) * np.ones((B, 200), np.float32) + np.arange(T)[
            :, None, None
        ]

    model, xs = (
        function_to_onnx(f, {"xs": normal(4, 2, 200)}, axes={"xs": ("time", "batch")}),
        normal(6, 9, 200),
    )
    assert_matches(run(model, xs), f(xs))


def test_a_fourier_transform_is_refused_by_name():
    with pytest.raises(ValueError, match="fft"):
        step_to_onnx(lambda h, x: (h, abs(np.fft.rfft(x))), None, normal(3, 2, 4))


def test_a_complex_state_has_a_last_axis_of_two_parts():
    pole, xs, lengths = np.exp(-0.1 + 1j * normal(3)).astype(np.complex64), normal(9, 2, 3), np.array([4, 9])
    init = normal(2, 3, 2)

    def step(h, x):
        return pole * h + x, abs(h)

    model = step_to_onnx(step, init.view(np.complex64)[..., 0], xs, lengths=True)
    final, ys = lg.scan(step, init.view(np.complex64)[..., 0], xs, lengths=lengths)
    assert_matches(run(model, xs, init, lengths), (ys, np.stack([final.real, final.imag], -1)))
    with pytest.raises(ValueError, match="starts real and turns complex"):
        step_to_onnx(step, init[..., 0], xs)


@pytest.mark.parametrize("runtime", ["reference", "openvino"])
@pytest.mark.parametrize("name", ["RNN", "GRU", "LSTM"])
def test_other_run_times_with_and_without_lengths(name, runtime):
    layer, xs, lengths = LAYERS[name](3, 5, bidirectional=True), normal(6, 4, 3), np.array([6, 0, 2, 5])
    state = layer(xs)[1]
    assert_matches(run(to_onnx(layer), xs, state, runtime=runtime), layer(xs, state))
    ragged = to_onnx(layer, lengths=True)
    assert_matches(run(ragged, xs, state, lengths, runtime=runtime), layer(xs, state, lengths))


def test_the_scan_of_a_layer_with_lengths_reads_only_constants_from_outside():
    """OpenVINO cannot load any other."""
    graph = to_onnx(lg.nn.LSTM(3, 5, bidirectional=True), lengths=True).graph
    scans = [node for node in graph.node if node.op_type == "Scan"]
    assert len(scans) == 2
    for scan in scans:
        body = onnx.helper.get_node_attr_value(scan, "body")
        known = {x.name for x in (*graph.initializer, *body.input)}
        known |= {name for node in body.node for name in node.output}
        assert {name for node in body.node for name in node.input} <= known


@pytest.mark.parametrize("name", ["LSTM", "Scan of own cell"])
def test_streaming_step_by_step(name, tmp_path):
    layer, xs = LAYERS[name](3, 5), normal(6, 2, 3)
    to_onnx(layer, tmp_path / "m.onnx")
    model, state, ys = onnx.load(tmp_path / "m.onnx"), layer.initial_state(2), []
    for x in xs:
        y, *state = run(model, x[None], state)
        ys.append(y)
    assert_matches((np.concatenate(ys), state), layer(xs))
    assert [axis.dim_param for axis in model.graph.output[0].type.tensor_type.shape.dim] == [
        "time",
        "batch",
        "",
    ]


@pytest.mark.quick_cases(4)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("family", [*ROWWISE, *MIXING])
def test_every_numpy_call_in_a_step(family, dtype):
    batched = family in ROWWISE
    calls = [function(call, np.dtype(dtype)) for call in (ROWWISE | MIXING)[family]]

    def step(h, x):
        return h, [call(*x) for call in calls]

    def arrays(T, *rows):
        return np.zeros(rows, dtype), tuple(
            np.random.default_rng(0).uniform(0.5, 1.5, (2, T, *rows, 3, 4)).astype(dtype)
        )

    model = step_to_onnx(step, *arrays(2, *[4] * batched), batched=batched)
    h, xs = arrays(5, *[1] * batched)
    expected = [np.stack(ys) for ys in zip(*[step(h, x)[1] for x in zip(*xs)])]
    for call, a, e in zip((ROWWISE | MIXING)[family], run(model, xs, h), expected):
        print(call)
        assert_matches(a, e)


@pytest.mark.parametrize(
    "f",
    [
        lg.sigmoid,
        lg.softplus,
        np.expm1,
        np.sinh,
        np.tanh,
        lambda x: np.log1p(abs(x)),
        lambda x: np.logaddexp(x, -np.inf),
    ],
)
def test_small_values_keep_their_relative_precision(f):
    x = np.float32([0, 1e-20, 1e-8, 1e-4, 0.5, 3, 20, 80, np.inf, np.nan])
    x = np.concatenate([x, -x])
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(run(function_to_onnx(f, {"x": x}, axes={}), x)[0], f(x), rtol=1e-5)


CHOICES = [
    *("a.max(-1)", "a.min(-1)", "a.max()", "a.min(0)", "np.ptp(a, -1)", "a.argmax(-1)", "a.argmin(-1)"),
    *("np.maximum(a, b)", "np.minimum(b, a)", "np.maximum(0, a)", "np.clip(a, -1, 1)", "np.clip(b, a, 1)"),
    *("lg.relu(a)", "np.sign(a)", "np.sort(a)", "np.argsort(a, stable=True)", "np.median(a, -1)"),
    *("np.nanmax(a, -1)", "np.nanmin(a, -1)", "np.linalg.norm(a, np.inf, -1)", "lg.softmax(a)"),
    *("lg.log_softmax(a)", "np.cumsum(a, -1)", "np.fmax(a, b)", "np.where(a > 0, a, b)"),
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_nan_passes_through_reductions_and_choices_as_in_numpy(dtype):
    calls = [function(call, np.dtype(dtype)) for call in CHOICES]
    a, b = normal(2, 8, 5, dtype=dtype)
    a[range(5), range(5)] = np.nan  # at each place in a row
    a[5, 1:3], a[6] = (np.inf, -np.inf), -np.inf
    model = function_to_onnx(lambda a, b: [f(a, b) for f in calls], {"a": a, "b": b}, axes={})
    for call, f, found in zip(CHOICES, calls, run(model, a, b)):
        np.testing.assert_allclose(found, f(a, b), rtol=1e-5, atol=1e-6, err_msg=call)


def test_a_scatter_keeps_nan_and_infinity_at_their_own_ids():
    ids, g = np.array([0, 1, 1, 2, 2, 3, 4]), np.float32([np.nan, np.inf, 1, np.inf, -np.inf, -np.inf, 2])

    def added(g, ids):
        return lg.vjp(lambda table: lg.take(table, ids), np.zeros(6, np.float32))[1](g)[0]

    found = run(function_to_onnx(added, {"g": g, "ids": ids}, axes={}), g, ids)[0]
    np.testing.assert_array_equal(found, [np.nan, np.inf, np.nan, -np.inf, 2, 0])


@pytest.mark.parametrize("name", ["RNN relu", "GRU", "LSTM"])
def test_onnxs_own_recurrent_operators_keep_nan(name):
    layer, xs = LAYERS[name](3, 5, bidirectional=True), normal(6, 3, 3)
    state, model = layer.initial_state(3), to_onnx(layer)
    xs[2, 0, 1] = pytree.leaves(state)[0][0, 1, 4] = np.nan
    expected = layer(xs, state)
    assert 0 < np.isnan(expected[0]).mean() < 0.5
    assert_matches(run(model, xs, state), expected)
    diverged = pytree.map_leaves(lambda w: np.full_like(w, np.nan), layer)
    assert np.isnan(run(to_onnx(diverged), normal(6, 3, 3), layer.initial_state(3))[0]).all()


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("seed", [1, 2, 3, 9, 15])
def test_random_steps(seed):
    trial, step, w, r, h, x = random_step(seed)
    options = {key: value for key, value in trial.options.items() if key in ("lengths", "reverse")}
    if not len(pytree.leaves(x)[0]):
        x = pytree.map_leaves(lambda a: np.ones((1, *a.shape[1:]), a.dtype), x)
    leaves, structure = pytree.flatten(
        (r, h, x, np.array(options.pop("lengths")) if "lengths" in options else None)
    )

    def f(*leaves):
        r, h, x, lengths = structure.unflatten(leaves)
        return lg.scan(partial(step, w, r), h, x, lengths=lengths, **options)

    model = function_to_onnx(f, {f"v{i}": leaf for i, leaf in enumerate(leaves)}, axes={})
    with np.errstate(all="ignore"):
        assert_matches(run(model, leaves), f(*leaves), 1e-4, least=0.1)


def test_step_with_look_ups_a_custom_rule_and_a_gradient():
    table, w = normal(6, 4), normal(4, 4)

    @lg.custom_vjp
    def rounded(x):
        return np.floor(x + 0.5)

    rounded.defvjp(lambda x: (rounded(x), None), lambda _, g: (g,))

    def step(state, i):
        force = lg.grad(lambda h: np.sum(np.cos(h[:, 1:3]) + h[:, np.array([0, 0])] ** 2))(state["h"])
        h = np.tanh(lg.take(table, i) + rounded(state["h"]) @ w + force) + np.zeros((len(i), 4), np.float32)
        return {"h": h, "n": state["n"] + 1}, h

    def first(B):
        return {"h": np.ones((B, 4), np.float32), "n": np.zeros(B, np.int64)}

    model = step_to_onnx(step, first(2), np.zeros((3, 2), np.int64), lengths=True, reverse=True)
    assert [value.name for value in model.graph.input] == ["inputs", "state_h", "state_n", "lengths"]
    assert json.loads(model.metadata_props[0].value) == {"state_h": [[1, 1, 1, 1]]}
    ids, lengths = np.array([[0, -1, 99], [5, 2, 99], [3, 99, 99], [1, 99, 99]]), np.array([4, 2, 0])
    assert_matches(
        run(model, ids, first(3), lengths), lg.scan(step, first(3), ids, lengths=lengths, reverse=True)[::-1]
    )
    for bad in (6, -7):
        with pytest.raises(Exception, match="out of data bounds"):
            run(model, np.full((1, 3), bad), first(3), np.ones(3, int))


def test_sizes_inside_a_function_stay_free():
    def f(x, lengths):
        T, B, _ = x.shape
        kept = np.where(lg.mask(lengths, T)[..., None], x, 0)
        return x.mean(0), x.var(), x[::-1][1:], x[-1], x[::2], x.reshape(T * B, 3), kept, x.argmax(0)

    inputs, axes = (
        {"x": normal(4, 2, 3), "lengths": np.ones(2, int)},
        {"x": ("time", "batch"), "lengths": ("batch",)},
    )
    model = function_to_onnx(f, inputs, axes=axes)
    for args in ((normal(2, 1, 3), np.array([1])), (normal(50, 3, 3), np.array([3, 50, 0]))):
        assert_matches(run(model, *args), f(*args))


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x / np.sqrt(len(x)),
        lambda x: sum(row * np.sqrt(t) for t, row in enumerate(x)),
        lambda x: x[-50:].mean(0),
        lambda x: x.T * np.sin(np.arange(len(x))),
    ],
)
def test_size_that_cannot_stay_free_is_refused(f):
    with pytest.raises(ValueError, match="cannot be left free"):
        function_to_onnx(f, {"x": normal(4, 3)}, axes={"x": ("time",)})


@pytest.mark.parametrize(
    ("call", "name"),
    [
        ("np.linalg.inv(np.eye(30, dtype=a.dtype) * a.sum())", "linalg.inv"),
        ("np.sum(a[b > 1])", "boolean indexing"),
        ("a.astype(np.float16)", "float16"),
        ("a.astype(np.uint32).max()", "max on uint32"),
    ],
)
def test_what_onnx_lacks_is_refused_by_name(call, name, tmp_path):
    f = function(call, np.dtype(np.float32))
    with pytest.raises(ValueError, match=f"cannot export.*{name}"):
        step_to_onnx(lambda h, x: (h, f(x, x)), normal(2), normal(3, 2, 3, 4), tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


def test_mistakes():
    with pytest.raises(ValueError, match="sum over the rows"):
        step_to_onnx(lambda h, x: (h, x.sum()), normal(2, 3), normal(4, 2, 3), lengths=True)
    with pytest.raises(ValueError, match="batched=False"):
        step_to_onnx(lambda h, x: (h, x), normal(5), normal(4, 3))
    with pytest.raises(ValueError, match="must work for any number"):
        step_to_onnx(lambda h, x: (h * normal(4, 3), x), normal(4, 3), normal(2, 4, 3))
    with pytest.raises(ValueError, match="dtype changes what the first step computes"):
        step_to_onnx(rounding_once, np.ones(2, np.int64), normal(4, 2), batched=False)
    with pytest.raises(TypeError, match="function_to_onnx"):
        to_onnx(lg.nn.Linear(2, 2))


@pytest.mark.parametrize("reverse", [False, True])
def test_an_input_gradient_stays_truncated(reverse):
    def total(xs):
        step = lambda h, x: (np.tanh(0.9 * h + x), None)  # noqa: E731
        return np.sum(lg.scan(step, np.zeros_like(xs[0]), xs, truncate=3, reverse=reverse)[0])

    model = function_to_onnx(lg.grad(total), {"xs": normal(7, 2)}, axes={"xs": ("time", "batch")})
    xs = normal(8, 3)
    assert np.count_nonzero(lg.grad(total)(xs)) == 2 * 3
    assert_matches(run(model, xs), lg.grad(total)(xs))


@pytest.mark.quick_cases(5)
@pytest.mark.parametrize("name", STEPS)
def test_steps_with_state_of_every_kind(name):
    step, init, xs = STEPS[name]()
    model = step_to_onnx(step, init, xs[:2], batched=False)
    assert_matches(run(model, xs, init), lg.scan(step, init, xs)[::-1])


def test_a_gradient_for_weights_through_jit():
    def loss(w, xs):
        return np.sum(lg.scan(lambda h, x: (np.tanh(h @ w + x), None), np.zeros_like(xs[0]), xs)[0])

    w, xs, f = normal(3, 3), normal(5, 4, 3), lg.jit(lg.grad(loss))
    model = function_to_onnx(f, {"w": w, "xs": xs[:2, :1]}, axes={"xs": ("time", "batch")})
    assert_matches(run(model, w, xs), lg.grad(loss)(w, xs))


def test_a_new_operation_is_decomposed_or_refused():
    cube = dataclasses.replace(ops.TANH, name="cube", run=lambda x: x**3, decompose=lambda x: x * x * x)
    x = normal(4)
    assert_matches(run(function_to_onnx(cube, {"x": x}, axes={}), x), x**3)
    with pytest.raises(ValueError, match="no operator for cube"):
        function_to_onnx(dataclasses.replace(cube, decompose=None), {"x": x}, axes={})
