"""Layers and steps as C: compiled strictly, run under the sanitizers, and compared with our own outputs."""

import dataclasses
import itertools
import re
import shutil
import subprocess
from functools import partial

import numpy as np
import pytest

import loopgrad as lg
from examples.own_cell import MinimalGatedUnit
from loopgrad import pytree
from loopgrad.export import step_to_c, to_c
from loopgrad.export.c.library import string
from loopgrad.graph import check, ops
from tests.export.compilers import SANITIZED, compile_c, run_c
from tests.export.runtime import assert_matches
from tests.export.steps import STEPS, normal, random_step, rounding_once
from tests.support.numpy_calls import MIXING, ROWWISE, function

FAST = ["-O3", "-march=native"]
LAYERS = {
    "RNN": partial(lg.nn.RNN, nonlinearity="relu"),
    "GRU": partial(lg.nn.GRU, batch_first=True),
    "LSTM": partial(lg.nn.LSTM, dtype=np.float64),
    "own cell": partial(lg.nn.Recurrent, MinimalGatedUnit),
}


@pytest.fixture
def source(tmp_path):
    return tmp_path / "net.c"


def check_calls(source, calls, xs, compare=assert_matches, **options):
    """Each call on each of the xs, which are tuples of arrays, against NumPy."""

    def step(_, x):
        return None, [call(*x) for call in calls.values()]

    step_to_c(step, None, xs, source, batched=False)
    found = run_c(source, np.hstack([x.reshape(len(x), -1) for x in xs]), **options)
    with np.errstate(all="ignore"):
        expected = [np.stack(ys) for ys in zip(*[step(None, x)[1] for x in zip(*xs)])]
    ends = np.cumsum([ys[0].size for ys in expected])
    assert ends[-1] == found.shape[1]
    for name, a, e in zip(calls, np.split(found, ends, axis=1), expected):
        print(name)
        compare(a.reshape(e.shape), e.astype(a.dtype))


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("name", LAYERS)
def test_layers(name, source):
    layer = LAYERS[name](3, 21, num_layers=2)
    to_c(layer, source)
    assert_matches(run_c(source, normal(30, 3)), layer(normal(30, 3))[0])


@pytest.mark.parametrize(("compiler", "more"), [("gcc", []), ("clang", []), ("gcc", ["-ffast-math"])])
def test_optimised(compiler, more, source):
    layer, xs = lg.nn.LSTM(1, 40), normal(500, 1)
    to_c(layer, source)
    assert_matches(run_c(source, xs, compiler=compiler, flags=FAST + more), layer(xs)[0])


def test_a_complex_input_state_and_output_are_pairs_of_numbers(source):
    pole, xs = np.exp(-0.1 + 1j * normal(3)).astype(np.complex64), normal(9, 2, 6).view(np.complex64)
    init = np.full((2, 3), 1 - 2j, np.complex64)

    def step(h, x):
        return pole * h + x, h.conj()

    step_to_c(step, init, xs, source)
    expected = lg.scan(step, init, xs)[1].view(np.float32)
    assert_matches(run_c(source, xs.view(np.float32)[:, 0]), expected[:, 0])


def test_links_for_a_cortex_m4_and_calls_nothing_that_allocates(source):
    to_c(lg.nn.GRU(1, 8), source)
    main, program = source.with_name("main.c"), source.with_name("main.elf")
    main.write_text(
        '#include "net.h"\nnet_state s;\nfloat x[NET_INPUTS], y[NET_OUTPUTS];\n'
        "int main(void) { net_reset(&s); net_step(&s, x, y); return 0; }\n"
    )
    chip = ["-mcpu=cortex-m4", "-mthumb", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16", "-Wdouble-promotion"]
    compile_c(
        "arm-none-eabi-gcc", *chip, "-O2", "-nostartfiles", "-e", "main", main, source, "-lm", "-o", program
    )
    symbols = subprocess.run(["arm-none-eabi-nm", program], capture_output=True, text=True).stdout
    assert "net_step" in symbols
    assert not [word for word in ("alloc", "lock", "__aeabi_d") if word in symbols]


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("family", [*ROWWISE, *MIXING])
def test_every_numpy_call(family, source):
    dtype = np.dtype(np.float64 if "whole" in family or "more" in family else np.float32)
    calls = {call: function(call, dtype) for call in (ROWWISE | MIXING)[family]}
    check_calls(source, calls, tuple(np.random.default_rng(0).uniform(0.5, 1.5, (2, 3, 3, 4)).astype(dtype)))
    if shutil.which("clang"):
        compile_c("clang", "-fsyntax-only", source)


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32, np.uint64, np.int64])
def test_integers_wrap_round_as_in_numpy(dtype, source):
    info = np.iinfo(dtype)
    edges = np.array([info.min, info.max, 0, 1, 3, 7, 64, *[-1, -7] * (info.min < 0)], dtype)
    texts = ["a + b", "a - b", "a * b", "-a", "a // b", "a % b", "a << b", "a >> b", "~a", "a ^ b", "abs(a)"]
    texts += ["np.sign(a)", "a ** (b & 7)", "np.maximum(a, b)"]
    calls = {call: function(call, np.dtype(dtype)) for call in texts}
    xs = tuple(x.reshape(-1, 1) for x in np.meshgrid(edges, edges))
    check_calls(source, calls, xs, np.testing.assert_array_equal)


def test_our_own_functions_keep_their_relative_precision(source):
    x = np.float32([0, 1e-20, 1e-8, *np.geomspace(1e-4, 87, 2000), 88.7, 100, np.inf, np.nan])
    calls = {f.__name__: f for f in (np.exp, np.tanh, lg.sigmoid, lg.softplus)}
    close = partial(np.testing.assert_allclose, rtol=6e-7, atol=1e-37)
    check_calls(source, calls, (np.concatenate([x, -x]),), close)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("name", STEPS)
def test_steps_with_state_of_every_kind(name, source):
    step, init, xs = STEPS[name]()
    step_to_c(step, init, xs, source, batched=False)
    assert_matches(run_c(source, xs), lg.scan(step, init, xs)[1])
    if name == "echo":
        assert "< 7" not in source.read_text().split("void net_reset")[0]  # the line is not copied


def test_one_row_of_a_batched_step_under_jit_and_in_place(source):
    @lg.jit
    def step(state, x):
        force = lg.grad(lambda h: np.sum(np.cos(h @ normal(2, 2))))(state["h"])
        return {"h": np.tanh(force + state["x"]), "x": x}, state["h"]

    init, xs = {"h": normal(5, 2), "x": normal(5, 2)}, normal(9, 5, 2)
    step_to_c(step, init, xs, source)
    again = "net_reset(&state); net_run(&state, xs, xs, steps); for (int i = 0; i < 18; i++) ys[i] = xs[i];"
    assert_matches(run_c(source, xs[:, 0], again), lg.scan(step, init, xs)[1][:, 0])


@pytest.mark.parametrize("flags", [[], ["-U__SSE2_MATH__"]])
def test_a_decaying_state_never_becomes_subnormal(flags, source):
    step_to_c(lambda h, x: (0.75 * h + x, h), np.ones((1, 2), np.float32), normal(1, 1, 2), source)
    untouched = "{ volatile float tiny = 1e-38f; if (tiny / 4 == 0) return 1; }"
    ys = run_c(source, np.zeros((400, 2)), untouched, flags=flags)
    assert ys[-1, 0] == 0
    assert 0 < ys[ys > 0].min() / np.finfo(np.float32).tiny - 1 < 1


def test_a_bad_index_is_reported_and_reads_nothing(source):
    table = normal(4, 3)
    step_to_c(lambda h, i: (h, lg.take(table, i)), None, np.zeros((1, 1), int), source)
    ys = run_c(source, [1, -4, 4, 0, -(2**63)], only_error("CHECK_FAILED"))
    np.testing.assert_array_equal(ys, [table[1], table[0], *np.full((3, 3), np.nan)])


def only_error(bit):
    return f"if (state.error != net_{bit}) return 1;"


@pytest.mark.parametrize(("dtype", "flags"), [(np.float64, SANITIZED), (np.float32, [*FAST, "-ffast-math"])])
def test_a_layer_reports_and_skips_samples_that_are_not_finite(dtype, flags, source):
    layer, xs, bad = lg.nn.LSTM(2, 5, dtype=dtype), normal(12, 2, dtype=dtype), [3, 4, 8]
    to_c(layer, source)
    xs[bad, 1] = np.nan, np.inf, -np.inf
    ys = run_c(source, xs, only_error("NOT_FINITE"), flags=flags)
    assert np.isnan(ys[bad]).all()
    assert_matches(np.delete(ys, bad, 0), layer(np.delete(xs, bad, 0))[0])


def test_a_layer_that_overflows_starts_again(source):
    layer, xs = lg.nn.RNN(1, 3, nonlinearity="relu"), normal(8, 1)
    layer = pytree.map_leaves(lambda w: np.full_like(w, 2), layer)
    to_c(layer, source)
    xs[2] = 3e38
    ys = run_c(source, xs, only_error("NOT_FINITE"))
    assert np.isnan(ys[2]).all()
    assert_matches(ys[3:], layer(xs[3:])[0])


@pytest.mark.parametrize("bad", [np.nan, -np.inf])
def test_a_step_starts_again_once_a_sample_has_spoiled_its_state(bad, source):
    def step(state, x):
        level, peak = 0.9 * state[0] + x, np.maximum(state[1], x[0])
        # NaN also fails the check in this factorization, which must not silence the stream for good.
        return (level, peak), np.linalg.cholesky(1 + level[:1, None] ** 2)[0] + peak

    init, xs = (normal(2), np.float32(-np.inf)), normal(9, 2)
    step_to_c(step, init, xs, source, batched=False)
    xs[4, 0] = bad
    ys = run_c(source, xs, only_error("NOT_FINITE"))
    assert np.isnan(ys[4]).all()
    assert_matches([ys[:4], ys[5:]], [lg.scan(step, init, part)[1] for part in (xs[:4], xs[5:])])


def test_a_step_without_a_state_reports_nan_too(source):
    step_to_c(lambda h, x: (h, 2 * x), None, normal(1, 1), source, batched=False)
    ys = run_c(source, [[1], [np.nan], [3]], only_error("NOT_FINITE"))
    np.testing.assert_array_equal(ys[:, 0], [2, np.nan, 6])


@pytest.mark.parametrize(
    ("step", "check_finite"),
    [
        (lambda h, x: (np.where(np.isfinite(x), h + x, h), h), True),
        (lambda h, x: (x, np.where(np.isfinite(h), h, 0)), False),
    ],
)
def test_a_step_may_deal_with_missing_samples_itself(step, check_finite, source):
    init, xs = normal(1), np.float32([[1], [np.nan], [2], [-np.inf], [3], [4]])
    step_to_c(step, init, xs, source, batched=False, check_finite=check_finite)
    assert_matches(run_c(source, xs, "if (state.error) return 1;"), lg.scan(step, init, xs)[1])


@pytest.mark.parametrize("name", ["nested", "echo", "noisy"])
def test_the_footprint_is_what_the_compiler_lays_out(name, source):
    step, init, xs = STEPS[name]()
    footprint = step_to_c(step, init, xs, source, batched=False)
    tables = re.findall(r"static const \w+ (w\d+)\[", source.read_text())
    total, sizes = " + ".join(["0", *[f"sizeof {w}" for w in tables]]), source.with_name("sizes.c")
    sizes.write_text(
        '#include "net.c"\n'
        f"typedef char state[sizeof(net_state) == {footprint.state_bytes} ? 1 : -1];\n"
        f"typedef char weights[{total} == {footprint.weight_bytes} ? 1 : -1];\n"
    )
    compile_c("gcc", "-fsyntax-only", sizes)


def test_names_from_users_stay_text(source):
    names = ["*/ #error x", "a\n#error", "큰", "작은", "int", '"??/']
    init, xs = dict.fromkeys(names, normal(1, 1)), dict.fromkeys(names, normal(2, 1, 1))
    step_to_c(lambda h, x: (x, h), init, xs, source)
    same = " || ".join(
        f"sizeof {string(name)} != {len(name.encode()) + 1} || {string(name)}[1] != (char){name.encode()[1]}"
        for name in names
    )
    assert_matches(run_c(source, normal(2, 6), f"if ({same}) return 1;")[1], normal(2, 6)[0])
    assert "#error" not in source.read_text() + source.with_suffix(".h").read_text()
    to_c(lg.nn.RNN(1, 1), source.with_name("my-amp 2.c"))
    assert "void my_amp_2_step(" in source.with_name("my-amp 2.h").read_text()
    for name in ('a"b.c', "2.c", "net.cpp"):
        with pytest.raises(ValueError, match=r"my_model\.c"):
            to_c(lg.nn.RNN(1, 1), source.with_name(name))


@pytest.mark.parametrize(
    ("f", "name"),
    [
        (dataclasses.replace(ops.TANH, name="cube"), "cube"),
        (lambda x: np.sum(x[x > 0]), "boolean indexing"),
        (lambda x: x.astype(np.float16), "float16"),
    ],
)
def test_what_c_lacks_is_refused_by_name(f, name, source):
    with pytest.raises(ValueError, match=f"cannot export to C.*{name}"):
        step_to_c(lambda h, x: (h, f(x)), None, normal(2, 1, 3), source)
    assert not list(source.parent.iterdir())


def test_an_integer_state_may_turn_to_float_only_where_that_changes_nothing(source):
    init, xs = np.ones(2, np.int64), normal(4, 2, dtype=np.float64)
    with pytest.raises(ValueError, match="dtype changes what the first step computes"):
        step_to_c(rounding_once, init, xs, source, batched=False)

    def leaky(h, x):
        return 0.9 * h + x, h + x

    step_to_c(leaky, init, xs, source, batched=False)
    assert_matches(run_c(source, xs), lg.scan(leaky, init, xs)[1])


def test_a_malformed_graph_is_never_written(source, monkeypatch):
    monkeypatch.setattr(check, "checks_every_rewrite", False)  # as for users
    narrow_add = dataclasses.replace(ops.ADD, infer=lambda a, b: (a.shape, a.dtype))
    with pytest.raises(check.InvalidGraph):
        step_to_c(lambda h, x: (h, narrow_add(x[:1], x)), None, normal(2, 3), source, batched=False)
    assert not list(source.parent.iterdir())


def test_a_bidirectional_layer_is_refused(source):
    with pytest.raises(ValueError, match="whole sequence"):
        to_c(lg.nn.GRU(1, 2, bidirectional=True), source)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("seed", range(6))
def test_random_steps(seed, source):
    """Of the trials with inputs and no padding, with the state among the outputs."""
    trials = map(random_step, itertools.count(100 * seed))
    _, given, w, r, h, x = next(
        t for t in trials if "lengths" not in t[0].options and len(pytree.leaves(t[5])[0])
    )

    def step(h, x):
        return (after := given(w, r, h, x))[0], after

    step_to_c(step, h, x, source, batched=False)
    with np.errstate(all="ignore"):
        xs, ys = (
            np.hstack([a.reshape(len(a), -1) for a in pytree.leaves(tree)])
            for tree in (x, lg.scan(step, h, x)[1])
        )
    found = run_c(source, xs)
    assert_matches(found, ys.astype(found.dtype), 1e-4, least=0.1)
