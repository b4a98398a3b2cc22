import collections
import functools
import numbers
import os
import signal
import sys
import threading
import warnings

import numpy as np
import pytest

import loopgrad as lg
from loopgrad import pytree

RNG = np.random.default_rng(0)
T, B, H = 5, 3, 4
X = RNG.normal(size=(T, B, H)).astype(np.float32)
P = {"w": RNG.normal(size=(H, H)).astype(np.float32) / 2, "b": np.zeros(H, np.float32)}
LENGTHS = np.array([5, 0, 2])
ONES = np.ones(3)
SCALE = 2.0


def loss(p, xs, lengths=None, **options):
    def step(h, x):
        h = np.tanh(h @ p["w"] + x + p["b"])
        return h, h

    _, ys = lg.scan(step, np.zeros(xs.shape[1:], xs.dtype), xs, lengths=lengths, **options)
    return np.mean(ys**2)


def assert_same(got, expected):
    (got, structure), (expected, other) = pytree.flatten(got), pytree.flatten(expected)
    assert structure == other
    for a, b in zip(got, expected):
        assert type(a) is type(b) and np.shape(a) == np.shape(b) and np.result_type(a) == np.result_type(b)
        np.testing.assert_allclose(a, b, rtol=2e-4, atol=1e-6)


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("options", [{}, {"truncate": 2}, {"reverse": True, "memory": 300}])
def test_a_gradient_is_the_eager_one_at_any_lengths(options):
    eager = lg.value_and_grad(functools.partial(loss, **options))
    jitted = lg.jit(eager)
    for lengths in (LENGTHS, LENGTHS[::-1]):
        assert_same(jitted(P, X, lengths), eager(P, X, lengths))
    assert jitted.traces == 1


@pytest.mark.parametrize("f", [lambda n: loss(P, X, n), lambda n: lg.mask(n, T)])
@pytest.mark.parametrize("bad", [-1, T + 1])
def test_lengths_are_checked_on_each_call(f, bad):
    jitted = lg.jit(f)
    assert_same(jitted(LENGTHS), f(LENGTHS))
    with pytest.raises(ValueError, match=rf"lengths\[1\] is {bad}"):
        jitted(np.array([1, bad, 1]))


Pair = collections.namedtuple("Pair", "a b")


@pytest.mark.parametrize(
    "nest",
    [
        (ONES, [2.0, 3], {"z": np.float32(1), "a": ONES[::2]}, None),
        Pair(ONES, collections.OrderedDict(y=1.0, x=ONES.astype(">f8"))),
        {1: ONES > 0, 2: np.ones((2, 3), order="F")},
        lg.nn.GRU(3, 2, 2),
    ],
)
def test_nests_go_in_and_come_out(nest):
    f = functools.partial(pytree.map_leaves, lambda x: x * 2)
    jitted = lg.jit(f)
    for _ in range(2):
        assert_same(jitted(nest), f(nest))
    assert jitted.traces == 1


def test_the_order_of_a_dict_and_a_layers_fixed_fields_count():
    joined = lg.jit(lambda d: np.stack(list(d.values())))
    for kind in (dict, collections.OrderedDict, functools.partial(collections.defaultdict, None)):
        assert joined(kind(a=1.0, b=2.0)).tolist() == [1, 2]
        assert joined(kind(b=2.0, a=1.0)).tolist() == [2, 1]
    apply = lg.jit(lambda layer, x: layer(x))
    for eps in (1.0, 2.0):
        layer = lg.nn.LayerNorm(H, eps)
        assert_same(apply(layer, X), layer(X))


def test_results_belong_to_the_caller():
    jitted = lg.jit(lambda x: (x, x, ONES, np.zeros(3)))
    x = np.ones(3)
    for result in jitted(x):
        result += 1
    assert [y.tolist() for y in (x, ONES, *jitted(x))] == [[1] * 3] * 5 + [[0] * 3]


def test_python_numbers_do_not_widen():
    jitted = lg.jit(lambda x, a, n: x * a + n)
    for a, n in ((2.0, 1), (3.0, 5)):
        assert_same(jitted(X, a, n), X * a + n)
    assert jitted.traces == 1


@pytest.mark.parametrize("x", [2, 2.0, np.float32(2), np.float64(2), np.int8(2), np.array(2.0), ONES])
def test_a_run_time_value_passes_the_tests_of_its_type(x):
    kinds = (int, float, np.ndarray, np.generic, np.floating, numbers.Integral, numbers.Real, list)
    which = functools.singledispatch(lambda x: 0)
    which.register(float, lambda x: 1)

    def f(x):
        ys = x, x * 2, x > 1, np.sum(x), x * ONES
        return [[np.isscalar(y), which(y) == 1, *[isinstance(y, kind) for kind in kinds]] for y in ys]

    assert lg.jit(f)(x) == f(x)


def test_a_branch_on_a_type_goes_the_same_way_under_grad_and_in_a_step():
    def f(x):
        return np.sum(x * (2 if isinstance(x, np.ndarray) else 3 if isinstance(x, float) else 4))

    assert lg.grad(f)(ONES).tolist() == [2] * 3 and lg.grad(f)(1.0) == 3
    assert lg.scan(lambda h, x: (h + f(x), None), 0.0, np.ones((2, 3)))[0] == 12


@pytest.mark.parametrize(
    "f",
    [
        lambda n: n * 2**62,
        lambda n: 1 << n,
        lambda n: n**9,
        lambda n: 7 // (n - 300),
        lambda n: np.arange(2, dtype=np.uint8) + n,
        lambda n: np.minimum(np.arange(2, dtype=np.int8), n),
    ],
)
def test_a_python_integer_does_not_wrap_round(f):
    jitted = lg.jit(f)
    assert_same(jitted(1), f(1))
    try:
        expected = f(300)
    except ArithmeticError as error:
        with pytest.raises(type(error)):
            jitted(300)
    else:
        assert jitted(300) == expected


def test_a_python_number_behaves_as_one():
    def f(x):
        return round(x), round(x, 1), x == "auto", x not in (None, "auto"), np.sum(x) * X

    assert_same(lg.jit(f)(2.56), f(2.56))


def test_a_function_that_returns_text_made_from_a_value_runs_plainly():
    jitted = lg.jit(lambda x: f"loss {x.sum():.1f}")
    with pytest.warns(match="format it outside") as caught:
        assert [jitted(ONES), jitted(2 * ONES)] == ["loss 3.0", "loss 6.0"]
    assert len(caught) == 1


def test_static_arguments():
    def f(x, n, mode="add", act=None, flag=False):
        y = x[:n] + n if mode == "add" else x[:n] * n
        return -y if flag else y if act is None else act(y)

    for jitted in (lg.jit(f, static_argnums=1), lg.jit(f, static_argnames="n"), lg.jit(static_argnums=-4)(f)):
        for args, kwargs in [
            ((2,), {}),
            ((), {"n": 1}),
            ((2, "mul", np.exp), {}),
            ((2,), {"flag": True}),
        ] * 2:
            assert_same(jitted(ONES, *args, **kwargs), f(ONES, *args, **kwargs))
        assert jitted.traces == 4
    typed = lg.jit(lambda x, a: x * a, static_argnums=1)
    assert [typed(np.arange(2), a).dtype.kind for a in (1, 1.0)] == ["i", "f"]
    with pytest.raises(ValueError, match="static_argnames has 'm'"):
        lg.jit(f, static_argnames="m")


@pytest.mark.parametrize(
    "f",
    [
        lambda x, n: x if n > 0 else -x,
        lambda x, n: x[:n],
        lambda x, n: x.reshape(1, 1, 1, 3).sum(axis=n),
        lambda x, n: np.zeros(n),
        lambda x, n: [2.0] * n,
        lambda x, n: np.zeros((n, 2)),
        lambda x, n: x.reshape(n, -1),
        lambda x, n: sum(x for _ in range(n)),
        lambda x, n: lg.scan(lambda h, _: (h, None), x, steps=n),
    ],
)
def test_a_run_time_value_is_no_switch_and_no_size(f):
    with pytest.raises(
        TypeError, match=rf"test_jit.py:{f.__code__.co_firstlineno}\b.*np.where.*static_argnums"
    ):
        lg.jit(f)(ONES, 3)
    assert_same(lg.jit(f, static_argnums=1)(ONES, 3), f(ONES, 3))


def in_place(x, p):
    x += 1
    return x


def assigns(x, p):
    p["w"] = x
    return p


@pytest.mark.parametrize("f", [in_place, assigns])
def test_changing_an_argument_is_refused(f):
    with pytest.raises(TypeError, match="changes an argument in place"):
        lg.jit(f)(ONES, {"w": ONES})


def scaled(x):
    return x * SCALE


def test_a_pandas_argument_is_refused():
    series = pytest.importorskip("pandas").Series([1.0, 2.0])
    with pytest.raises(TypeError, match="Series of pandas has arithmetic of its own"):
        lg.jit(lambda x: x.std())(series)


def test_effects_are_refused_but_print_and_caches_are_not(capsys):
    kept, table = [], {}
    for f in (lambda x: kept.append(x), lambda x: x + RNG.normal(), lambda x: table.update(last=x)):
        with pytest.raises(TypeError, match=r"the jitted function (changes|draws)"):
            lg.jit(f)(ONES)
    assert_same(lg.jit(lambda x: x * table.setdefault("ones", np.ones(3)))(ONES), ONES)
    jitted = lg.jit(lambda x: print("traced") or x)
    jitted(ONES), jitted(ONES)
    assert capsys.readouterr().out == "traced\n"
    with lg.interpreted():
        jitted(ONES)
    assert capsys.readouterr().out == "traced\n"


def test_it_composes():
    jitted = lg.jit(loss)
    expected = lg.grad(loss)(P, X)
    assert_same(jitted(P, X), loss(P, X))
    assert_same(lg.grad(jitted)(P, X), expected)
    assert_same(lg.jit(lg.jit(lg.grad(jitted)))(P, X), expected)
    assert_same(lg.grad(lambda p: lg.jit(lambda xs: loss(p, xs))(X))(P), expected)
    assert_same(lg.jit(lambda: lg.grad(loss)(P, X))(), expected)
    cell = lg.jit(lambda h, x: (np.tanh(h + x), None))
    assert_same(lg.scan(cell, X[0], X)[0], lg.scan(cell.__wrapped__, X[0], X)[0])
    xs = np.stack([X, 2 * X])
    for f in (lg.vmap(jitted, (None, 0)), lg.jit(lg.vmap(loss, (None, 0)))):
        assert_same(f(P, xs), np.array([loss(P, x) for x in xs]))
    assert str(lg.explain(lg.jit(scaled), x=3.0)) == str(lg.explain(scaled, x=3.0))
    assert str(lg.gradient_flow(jitted, P, X)) == str(lg.gradient_flow(loss, P, X))


def test_an_export_sees_through_it():
    pytest.importorskip("onnx")
    plain, jitted = (lg.export.function_to_onnx(f, {"x": X}, axes={}) for f in (scaled, lg.jit(scaled)))
    assert plain.graph.node == jitted.graph.node


def test_the_program_can_be_printed():
    program = lg.jit(lambda p, xs: SCALE * loss(p, xs)).program(P, X)
    assert "scan" in repr(program.graph) and "SCALE" in program.watched
    assert program.plan in str(program)


def test_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(sys.modules["loopgrad.jitted.function"], "MOST_SIGNATURES", 2)
    jitted = lg.jit(lambda x: x + 1)
    for n in (2, 3, 2, 4, 2):
        jitted(np.ones(n))
    assert jitted.traces == 3
    jitted(np.ones(3))
    assert jitted.traces == 4


def test_threads_share_a_function_and_an_optimizer():
    optimizer, wrong = lg.optim.SGD(1.0), []
    functions = [lg.jit(lambda p, g: optimizer.step(p, g)) for _ in range(2)]

    def work(n):
        jitted = functions[n % 2]
        wrong.extend(i for i in range(50) if jitted(ONES, ONES * (n + i)).tolist() != [1 - n - i] * 3)

    threads = [threading.Thread(target=work, args=(n,)) for n in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not wrong and optimizer.steps == 200


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_forked_during_another_threads_step_can_step():
    warnings.filterwarnings("ignore", ".*fork")  # Python, and JAX if it is loaded, warn of it
    inside, forked = threading.Event(), threading.Event()

    def rate(step):
        if threading.current_thread() is thread:
            inside.set()
            forked.wait()
        return 1.0

    optimizer = lg.optim.SGD(rate)
    jitted = lg.jit(lambda p: optimizer.step(p, p))
    thread = threading.Thread(target=jitted, args=(ONES,))
    jitted(ONES)
    thread.start()
    inside.wait()
    if not (child := os.fork()):
        signal.alarm(20)
        os._exit(int(jitted(ONES).any()))
    forked.set()
    thread.join()
    assert os.waitpid(child, 0)[1] == 0


def test_an_optimizers_rate_is_set_outside():
    optimizer = lg.optim.SGD(0.5)

    def step(p, lr):
        optimizer.lr = lr
        return optimizer.step(p, p)

    with pytest.raises(TypeError, match=r"set optimizer\.lr outside"):
        lg.jit(step)(ONES, 0.1)
    assert optimizer.lr == 0.5


def test_a_small_batch_and_a_large_one_have_the_same_program():
    jitted = lg.jit(lg.grad(lambda x: np.mean((x - 1) ** 2)))
    small, large = (jitted.program(np.ones((n, 9))).graph for n in (2, 9000))
    assert [node.op for node in small.nodes] == [node.op for node in large.nodes]


def test_a_large_array_that_is_compared_gets_one_warning():
    data = np.ones(1 << 21)
    jitted = lg.jit(lambda x: x * data[0])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(30):
            jitted(ONES)
    assert ["checking that data has not changed" in str(w.message) for w in caught] == [True]


OPTIMIZERS = [
    lambda lr: lg.optim.SGD(lr),
    lambda lr: lg.optim.SGD(lr, momentum=0.9, dampening=0.3, weight_decay=0.1),
    lambda lr: lg.optim.RMSprop(lr, momentum=0.5, centered=True),
    lambda lr: lg.optim.AdamW(lr),
]
PARAMS = {"w": P["w"], "wide": np.linspace(1, 2, 3), "number": 0.5}


def gradients(p):
    return lg.optim.clip_by_global_norm(pytree.map_leaves(lambda x: x * x - 0.3, p), 2.0)


def stairs(step):
    return 0.1 if step < 2 else [0.01, 0.02][step % 2]


def trained(optimizer, steps):
    return functools.reduce(lambda p, _: optimizer.step(p, gradients(p)), range(steps), PARAMS)


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("make", OPTIMIZERS)
def test_an_optimizer_steps_inside_as_it_does_outside(make):
    optimizer, eager = make(stairs), make(stairs)
    jitted = lg.jit(lambda p: optimizer.step(p, gradients(p)))
    twice = lg.jit(lambda p: jitted(jitted(p)))
    p = jitted(PARAMS)
    saved, checkpoint = p, optimizer.state_dict()
    for _ in range(2):
        p = jitted(twice(jitted(saved)))
        p = optimizer.step(p, gradients(p))
        assert_same(p, trained(eager := make(stairs), 6))
        assert_same(optimizer.state_dict(), eager.state_dict())
        optimizer.load_state_dict(checkpoint)
    optimizer.lr = 0.0
    assert_same(jitted(saved), saved)
    assert jitted.traces == 1


@pytest.mark.quick_cases(7)
@pytest.mark.parametrize("make", OPTIMIZERS)
@pytest.mark.parametrize("lr", [lg.optim.CosineSchedule(0.1, 4, 1), stairs])
def test_the_pure_form_works_anywhere(make, lr):
    optimizer, expected = make(lr), trained(make(lr), 5)

    def step(carry, _=None):
        return optimizer.update(carry[0], gradients(carry[0]), carry[1]), None

    first = PARAMS, optimizer.init(PARAMS)
    for f in (step, lg.jit(step)):
        assert_same(functools.reduce(lambda carry, _: f(carry)[0], range(5), first)[0], expected)
    (p, state), _ = lg.scan(step, first, steps=5)
    assert_same(p | {"number": float(p["number"])}, expected)
    assert (state["steps"], optimizer.steps) == (5, 0)
    assert not any(np.any(x) for x in pytree.leaves(first[1]))


def test_an_optimizer_made_inside_starts_anew_and_one_in_a_step_is_refused():
    jitted = lg.jit(lambda p: lg.optim.Adam(0.1).step(p, p))
    assert_same([jitted(ONES), jitted(ONES)], [ONES * 0.9] * 2)
    optimizer = lg.optim.Adam()

    def fit(p):
        return lg.scan(lambda p, _: (optimizer.step(p, p), None), p, steps=2)

    for f in (fit, lg.jit(fit), lg.jit(lg.grad(lambda p: optimizer.step(p, p).sum()))):
        with pytest.raises(TypeError, match=r"optimizer\.update"):
            f(ONES)


@pytest.mark.parametrize(
    "x", [np.float32(3e38), np.float32(1e-30), np.float64(1e300), np.float64(1e-300), 0.0, np.nan, np.inf]
)
def test_a_traced_norm_overflows_only_if_it_must(x):
    nest = [np.full(3, x), np.full((2, 2), x)]
    np.testing.assert_allclose(lg.jit(lg.optim.global_norm)(nest), float(x) * 7**0.5, rtol=1e-6)
    with np.errstate(all="ignore"):
        assert_same(lg.jit(lg.optim.clip_by_global_norm)(nest, 1.0), lg.optim.clip_by_global_norm(nest, 1.0))
