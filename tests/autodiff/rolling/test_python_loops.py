"""Python loops under ``jit``: that they become scans, and give what the plain function gives."""

import cProfile
import pstats
import random

import numpy as np
import pytest

import loopgrad as lg
from loopgrad import compiler
from loopgrad.autodiff.rolling import roll
from loopgrad.autodiff.rolling.repeats import Repeat, find_repeats
from loopgrad.compiler.codegen import native
from loopgrad.graph import trace
from loopgrad.graph.core import Graph, ancestors
from loopgrad.graph.loop import evaluate
from loopgrad.graph.trace import Trace, to_graph
from loopgrad.jitted import tracing
from tests.support import oracle, python_loops, random_loops
from tests.support.python_loops import LOOPS, B, H, arguments, cell
from tests.support.random_loops import loss_of, rolled


def scans(graph):
    return [node.params["loop"] for node in graph.nodes if node.op.name == "scan"]


def assert_like_plain(f, *args):
    """Compiles ``f``, compares it with the plain function, and gives its graph."""
    jitted = lg.jit(f)
    with np.errstate(all="ignore"):
        oracle.assert_same(jitted(*args), f(*args), 1e-9)
    return jitted.program(*args).graph


@pytest.mark.quick_cases(4)
@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_becomes_scans_with_its_value_and_gradient(name):
    f, count = LOOPS[name]
    with np.errstate(all="ignore"):
        graph, of_gradient = random_loops.check(f, 24, 30)
    assert (len(scans(graph)), len(scans(of_gradient))) == (count, 2 * count)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("seed", range(30))
def test_random_loops(seed):
    random_loops.check(random_loops.function(seed))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(100, 104))
def test_random_loops_compiled(seed):
    assert scans(assert_like_plain(lg.value_and_grad(loss_of(random_loops.function(seed))), *arguments(39)))


@pytest.mark.parametrize(
    "name", ["stacked_list", "batch_first", "buffer", "layers_in_time", "time_in_examples"]
)
def test_the_batch_axis_is_found(name):
    (loop,) = scans(rolled(LOOPS[name][0], *arguments(12))[0])
    assert loop.rows.size == (9 if name == "time_in_examples" else B)


def test_nothing_is_left_round_a_textbook_loop():
    graph, _ = rolled(python_loops.stacked_list, *arguments(20))
    assert [node.op.name for node in graph.nodes] == ["transpose", "scan", "item"]


def test_a_loop_that_runs_backwards_is_a_reversed_scan():
    graph, _ = rolled(python_loops.bidirectional, *arguments(10))
    assert [loop.reverse for loop in scans(graph)] == [False, True]
    assert "slice" not in [node.op.name for node in graph.nodes]


def test_three_steps_from_a_state_of_zeros_roll_on_request():
    p, x = arguments(3)

    def run(w, x):
        return [python_loops.stacked_list(p | {"W": w}, x)]

    graph, _ = to_graph(run, [p["W"], x], fixed=True)
    assert roll(graph).graph is graph
    before = repr(graph)
    result = roll(graph, least_steps=2)
    assert [loop.steps for loop in result.loops] == [3]
    assert repr(graph) == before


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["running_loss", "buffer", "lags", "changing_numbers", "plain_ids", "time_in_examples"]
)
def test_a_new_t_makes_no_new_machine_code(name, monkeypatch):
    gradient = lg.jit(lg.value_and_grad(loss_of(LOOPS[name][0])))
    gradient(*arguments(40))
    monkeypatch.setattr(native.NativeFunction, "__init__", lambda self, identity, *_: pytest.fail(identity))
    args = arguments(53)
    oracle.assert_same(gradient(*args), lg.value_and_grad(loss_of(LOOPS[name][0]))(*args), 1e-9)


def kept_views(p, x):
    h, views = np.zeros_like(p["W"], shape=(len(x) + 1, B, H)), []
    for t in range(len(x)):
        views.append(h[t + 1])  # it must see the write that follows
        h[t + 1] = cell(p, h[t], x[t])
    h[3:5] = 0.0
    return np.stack(views)


def test_views_of_a_buffer_see_later_writes():
    p, x = arguments(20)
    oracle.assert_same(rolled(kept_views, p, x)[1], [kept_views(p, x)])


@pytest.mark.slow
@pytest.mark.parametrize(
    "f",
    [python_loops.buffer_of_layers, kept_views, python_loops.growing_array, python_loops.window_of_states],
)
def test_the_work_of_tracing_and_rolling_is_linear(f):
    def calls(steps):
        with cProfile.Profile() as profile:
            random_loops.traced(lg.grad(loss_of(f)), *arguments(steps))
        return pstats.Stats(profile).total_calls

    calls(20)  # the derivative of the step is then cached
    assert calls(120) < 4.2 * calls(30)


TRANSFORMATIONS = {
    "vmap": lambda f: lambda p, x: lg.vmap(f, (None, 1))(p, np.stack([x, -x], 1)),
    "gradient of vmap": lambda f: lg.grad(lambda p, x: lg.vmap(f, (None, 0))(p, np.stack([x, -x])).sum()),
    "vmap of gradient": lambda f: lambda p, x: lg.vmap(lg.grad(f), (None, 0))(p, np.stack([x, -x])),
    "jvp": lambda f: lambda p, x: lg.jvp(f, (p, x), (p, None)),
    "second gradient": lambda f: lg.grad(lambda p, x: np.sum(lg.grad(f)(p, x)["W"] ** 2)),
    "jvp of gradient": lambda f: lambda p, x: lg.jvp(lg.grad(f), (p, x), (p, None)),
    "jacobian": lambda f: lambda p, x: lg.jacobian(lambda b: f(p | {"b": b}, x) * b)(p["b"]),
}


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_under_other_transformations(name):
    def f(p, x):
        h, loss = np.zeros((B, H)), 0.0
        for x_t in x:
            h = cell(p, h, x_t)
            h = np.where(h > 0.5, 0.5 * h, h)
            loss = loss + np.sum(h**2)
        return loss

    random_loops.check_one(TRANSFORMATIONS[name](f), 36, 48)


@pytest.mark.slow
def test_a_training_step_that_carries_its_state_on():
    def loss(p, h, x):
        hs = []
        for x_t in x:
            h = cell(p, h, x_t)
            hs.append(h)
        return np.mean(np.stack(hs) ** 2), (lg.stop_gradient(h), np.argmax(h))

    def train(wrap):
        optimizer = lg.optim.SGD(0.1, momentum=0.9)

        @wrap
        def step(p, h, x):
            grads, (h, best) = lg.grad(loss, has_aux=True)(p, h, x)
            return optimizer.step(p, grads), h, best

        (p, x), h = arguments(20), np.zeros((B, H))
        for _ in range(3):
            p, h, best = step(p, h, x)
        return step, (p, h, x), best

    (step, state, best), (_, expected, expected_best) = train(lg.jit), train(lambda f: f)
    oracle.assert_same((state, best), (expected, expected_best))
    assert (step.traces, len(scans(step.program(*state).graph))) == (1, 2)


@pytest.mark.slow
def test_a_wrapped_loop_is_differentiated_by_pytorch():
    torch = pytest.importorskip("torch")
    from loopgrad.torch import wrap

    p, x = arguments(20)
    tensors = {name: torch.tensor(w, requires_grad=True) for name, w in p.items()}
    wrap(python_loops.running_loss)(tensors, torch.tensor(x)).backward()
    oracle.assert_same(tensors["W"].grad.numpy(), lg.grad(python_loops.running_loss)(p, x)["W"])


def test_a_weight_that_is_also_closed_over_gets_no_gradient_from_there():
    def f(p, x):
        def loss(w):
            h = x[0]
            for x_t in x:
                h = np.tanh(h @ w + x_t @ p["W"]) * (p["W"][0] > 0)
            return h.sum()

        return lg.grad(loss)(p["W"])

    random_loops.check_one(f, 10, 12)


def test_custom_rules_keep_the_variables_of_their_own_iteration():
    def f(p, x):
        h, scale = x[0], None

        @lg.custom_vjp
        def scaled(h):
            return scale * h

        scaled.defvjp(lambda h: (scale * h, scale), lambda saved, g: (2 * saved * g,))
        for t in range(len(x)):
            scale = np.cos(t)
            h = scaled(np.tanh(h @ p["W"] + x[t]))
        return h

    random_loops.check(f, 10, 12)


def test_a_custom_rule_on_a_weight_is_applied_in_each_independent_iteration():
    random_loops.check(lambda p, x: [sum(y @ python_loops.clip_gradient(p["W"]) for y in x)], 10, 12)


def test_a_custom_rule_is_not_called_for_an_unused_iteration():
    normalized = lg.custom_vjp(lambda h: h)
    normalized.defvjp(lambda h: (h, None), lambda _, g: (g / np.sqrt(np.sum(g * g)),))

    def f(p, x):
        h, ys = x[0], []
        for x_t in x:
            h = cell(p, h, x_t)
            ys.append(np.sin(h))
            h = normalized(h)
        return np.stack(ys)

    random_loops.check(f, 12, 14)


@pytest.mark.slow
def test_an_unused_look_up_in_a_loop_still_raises():
    @lg.jit
    def f(table, ids):
        h = table[0]
        for i in ids:
            table[i]
            h = np.sin(h)
        return h

    ids = np.zeros(20, int)
    f(np.ones(3), ids)
    ids[11] = 3
    with pytest.raises(IndexError):
        f(np.ones(3), ids)


def deep_net(weights, x):
    for w in weights:
        x = np.tanh(x @ w)
    return x


@pytest.mark.parametrize(
    "f, args",
    [
        (deep_net, (list(oracle.normal(40, 4, 4)), np.ones((3, 4)))),
        (deep_net, (oracle.normal(12, 32, 32), np.ones((3, 32)))),
        (lambda ws: [w - 0.1 * w for w in ws], (list(oracle.normal(40, 4)),)),
        (lambda ws: sum(np.sum(w * w) for w in ws), (list(oracle.normal(40, 4)),)),
        (lambda w, x: sum(w[k] * x[k : k + 90] for k in range(10)), (np.ones(10), np.ones(100))),
        (python_loops.final_state, arguments(7)),
    ],
    ids=["layers", "stacked layers", "leaves", "norm", "taps", "short"],
)
def test_what_is_faster_unrolled_stays_so(f, args):
    names = {node.op.name for node in random_loops.traced(f, *args).graph.nodes}
    assert not names & {"scan", "concatenate", "gather"}


def test_inputs_in_a_list_are_stacked():
    p, x = arguments(32)
    graph, (y,) = rolled(python_loops.stacked_list, p, list(x))
    oracle.assert_same(y, python_loops.stacked_list(p, x))
    assert len(scans(graph)) == 1


@pytest.mark.slow
def test_a_long_loop_in_a_step_becomes_an_inner_scan():
    def f(p, x, scan=lg.scan):
        def step(h, x_t):
            for k in range(200):
                h = h + 0.01 * (np.tanh(h @ p["W"] + x_t) - np.cos(k) * h)
            return h, None

        return np.sum(scan(step, x[0], x)[0])

    args = arguments(3)
    oracle.assert_same(lg.value_and_grad(f)(*args), lg.value_and_grad(f)(*args, scan=oracle.loop))
    (loop,) = scans(rolled(f, *args)[0])
    assert len(scans(loop.step)) == 1 and len(ancestors(loop.step.outputs)) < 20


def test_a_trace_past_the_limit_points_to_scan(monkeypatch):
    monkeypatch.setattr(trace, "MOST_OPERATIONS", 10)
    monkeypatch.setattr(trace, "MOST_TRACED", 50)
    with pytest.raises(TypeError, match=r"at most 50 operations.*lg\.scan.*python_loops\.py"):
        lg.jit(python_loops.final_state)(*arguments(20))


def test_a_long_trace_that_does_not_repeat_points_to_scan(monkeypatch):
    monkeypatch.setattr(tracing, "SLOW_TO_COMPILE", 50)
    with pytest.warns(UserWarning, match=r"do not repeat.*lg\.scan"):
        random_loops.traced(lambda x: [x[:t].sum() for t in range(1, 30)], np.ones(30))


def shuffling(seed):
    """A function that slices, writes and joins at random, in loops, so that most repeats are accidents."""

    def f(x, w):
        rng = random.Random(seed)
        arrays, found = [x.copy(), np.zeros_like(x), x * w], []

        def index(t, kinds):
            parts = [
                (t % n, slice(None), slice(t % (n - 1), t % (n - 1) + 2), -1 - t % n, slice(t % 2, None, -2))
                for n in x.shape
            ]
            return tuple(options[kind] for options, kind in zip(parts, kinds))

        for _ in range(rng.randint(1, 4)):
            kinds = [rng.randrange(5) for _ in x.shape]
            a, b, lag, form, odd = (rng.randrange(n) for n in (3, 3, 3, 5, 12))
            read = []
            for t in range(rng.randint(2, 9)):
                if form == 0:
                    arrays[a] = np.sin(arrays[a] + arrays[b][index(t, kinds)].mean())
                elif form == 1 and read and read[-1].shape == x[index(t, kinds)].shape:
                    arrays[a][index(t, kinds)] = read[-1] * w
                else:
                    place = index(t, kinds)
                    arrays[a][place] = np.cos(arrays[b][index(t - 2 * lag, kinds)] + (t == odd)).T.T
                read.append(arrays[a][index(t + 2 * lag, kinds)].copy())
            found.append(np.concatenate([np.atleast_1d(y).ravel() for y in read[:: rng.choice([1, -1, 2])]]))
        return [*arrays, *[np.cos(y[1:]) for y in found]]

    return f


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("seed", range(40))
def test_random_reads_and_writes(seed, monkeypatch):
    monkeypatch.setattr(compiler, "run", evaluate)
    f, args = shuffling(seed), (oracle.normal(8, 4, 6), np.float64(0.7))
    with Trace(fixed=True, keeps_loops=True) as traced:
        inputs = [traced.input(x.shape, x.dtype) for x in args]
        graph = Graph([x.node for x in inputs], [traced.node(y) for y in f(*inputs)])
    oracle.assert_same(roll(graph, traced.nodes, least_steps=2).graph(*args), f(*args))


def test_repeats_are_found_among_others():
    items = np.array([9, *[1, 1, 2, 2] * 3, 1, 8, *[5] * 4, 7])
    assert find_repeats(items, 3) == [Repeat(15, 19, 1), Repeat(1, 14, 4)]
