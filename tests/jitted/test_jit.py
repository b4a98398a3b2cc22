import collections
import concurrent.futures
import contextlib
import copy
import ctypes
import dataclasses
import functools
import importlib
import numbers
import operator
import os
import pickle
import signal
import sys
import threading
import types
import warnings

import numpy as np
import pytest

import loopgrad as lg
from loopgrad import compiler, pytree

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


@pytest.fixture
def executables(monkeypatch):
    made, original = [], compiler.Executable
    monkeypatch.setattr(compiler, "Executable", lambda *a, **k: made.append(a) or original(*a, **k))
    return made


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
    with pytest.raises((ValueError, ArithmeticError), match=r"Python integer|by zero"):
        jitted(300)


def test_a_python_number_behaves_as_one():
    def f(x):
        return round(x), round(x, 1), x == "auto", x not in (None, "auto"), np.sum(x) * X

    assert_same(lg.jit(f)(2.56), f(2.56))


def test_text_made_from_a_run_time_value_is_refused():
    with pytest.raises(TypeError, match="format it outside"):
        lg.jit(lambda x: (x, f"loss {x.sum():.3f}"))(ONES)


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


class Settings:
    shared = 1.0

    def __init__(self):
        self.scale, self.calls, self.inner = 1.0, 0, types.SimpleNamespace(table=np.ones(3))

    @property
    def twice(self):
        return 2 * self.scale

    def __call__(self, x):
        return x * self.scale * self.shared


@dataclasses.dataclass(slots=True)
class Slotted:
    scale: float = 1.0


def scaled(x):
    return x * SCALE


@functools.cache
def cached_settings():
    return Settings()


def stale_cases():
    s, slotted, d, items, array = Settings(), Slotted(), {"a": {"b": 1.0}}, [1.0, 2.0], np.ones(3)
    long, view, module, cell = [1.0] * 100, array[:], types.ModuleType("helper"), 1.0
    view.flags.writeable, module.rate, big, name = False, 1.0, np.ones((100, 60)).T, "scale"
    layer, queue, optimizer = lg.nn.Linear(3, 3), collections.deque([1.0]), lg.optim.SGD(1.0)

    wide, frozen, huge, shared = np.ones((100, 100)), np.ones(3), np.ones(1 << 16), (ctypes.c_double * 1)(1)
    frozen.flags.writeable = huge.flags.writeable = False
    spaces = [types.SimpleNamespace(n=n) for n in (0, 0, 1, 2)]

    named, pairs, lookup = types.ModuleType("logging_helpers"), d["a"].items(), {"k": 1.0}
    exec("K = 1\ndef scaled(x): return x * K", vars(named))
    kind = type("Meta", (type,), {"scale": 1.0})("Kind", (), {})
    tagged, other = type("Tagged", (float,), {})(1), Settings()
    tagged.scale, ufunc = 1.0, np.frompyfunc(lambda v: v * lookup["k"], 1, 1)
    once = functools.cache(lambda: SCALE)

    class Cell(lg.nn.Cell):
        def __init__(self, *sizes):
            pass

        def initial_state(self, batch_size):
            return np.zeros((batch_size, 3))

        def step(self, h, x):
            return h, x

    recurrent = lg.nn.Recurrent(Cell, 3, 3)

    def replace_step():
        scale = RNG.normal()
        Cell.step = lambda self, h, x: (h, x * scale)

    def refill():
        add(globals(), "SCALE")()
        once.cache_clear()
        once()

    def thawed(a):
        def change():
            a.flags.writeable = True
            a[:] += 1
            a.flags.writeable = False

        return change

    def in_a_thread(x):
        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            return x * sum(pool.map(lambda i: scaled(i) * s.scale, range(3)))

    def rebind():
        nonlocal cell
        cell += 1

    def default(x, a=array):
        return x * a.sum()

    def bump(holder, key):
        return lambda: setattr(holder, key, getattr(holder, key) + 1)

    def add(holder, key):
        return lambda: holder.__setitem__(key, holder[key] + 1)

    def through(holder):
        return holder.scale

    def optional(x):
        holder = s
        return x * getattr(holder, "later", 0)

    def in_a_step(x):
        return lg.scan(lambda h, _: (s(h), None), x, steps=2)[0]

    return {
        "global in a helper": (lambda x: scaled(x), add(globals(), "SCALE")),
        "cell": (lambda x: x * cell, rebind),
        "attribute": (lambda x: x * s.scale, bump(s, "scale")),
        "property": (lambda x: x * s.twice, bump(s, "scale")),
        "callable object": (s, bump(s, "scale")),
        "class attribute": (lambda x: s(x), bump(Settings, "shared")),
        "class of a new object": (lambda x: Settings()(x), bump(Settings, "shared")),
        "shadowed class attribute": (lambda x: s(x), bump(s, "shared")),
        "passed on": (lambda x: x * through(s), bump(s, "scale")),
        "in a new list": (lambda x: x * sum(y.scale for y in [s]), bump(s, "scale")),
        "getattr": (lambda x: x * getattr(s, name), bump(s, "scale")),
        "absent attribute": (optional, lambda: setattr(s, "later", getattr(s, "later", 0) + 1)),
        "attrgetter": (lambda x, get=operator.attrgetter(name): x * get(s), bump(s, "scale")),
        "key": (lambda x, d={s: 0}: x * sum(key.scale for key in d), bump(s, "scale")),
        "vars": (lambda x: x * vars(s)["scale"], bump(s, "scale")),
        "copy": (lambda x: x * copy.deepcopy(s).scale, bump(s, "scale")),
        "asdict": (lambda x: x * dataclasses.asdict(slotted)["scale"], bump(slotted, "scale")),
        "equal namespace": (lambda x: x * spaces.index(spaces[0], 1), bump(spaces[0], "n")),
        "repr": (lambda x: x * float(repr(spaces[0])[-2]), bump(spaces[0], "n")),
        "pickle": (lambda x: x * pickle.loads(pickle.dumps(slotted)).scale, bump(slotted, "scale")),
        "pickled bytes": (lambda x: x * sum(pickle.dumps(slotted)), bump(slotted, "scale")),
        "getattr renamed": (lambda x, get=getattr: x * get(s, name), bump(s, "scale")),
        "ctypes": (lambda x: x * shared[0], add(shared, 0)),
        "read-only array": (lambda x: x * frozen.sum(), thawed(frozen)),
        "large read-only array": (lambda x: x * huge.sum(), thawed(huge)),
        "global in a thread": (in_a_thread, add(globals(), "SCALE")),
        "attribute in a thread": (in_a_thread, bump(s, "scale")),
        "module named like a logger": (lambda x: named.scaled(x), bump(named, "K")),
        "import_module": (lambda x: x * importlib.import_module(__name__).SCALE, add(globals(), "SCALE")),
        "dataclass's repr": (lambda x: x * float(repr(slotted)[-4:-1]), bump(slotted, "scale")),
        "items": (lambda x: x * sum(v for _, v in pairs), add(d["a"], "b")),
        "metaclass": (lambda x: x * kind.scale, bump(type(kind), "scale")),
        "class": (
            lambda x: x * other.shared,
            lambda: setattr(other, "__class__", type("New", (Settings,), {"shared": other.shared + 1})),
        ),
        "number with attributes": (lambda x: x * tagged.scale, bump(tagged, "scale")),
        "frompyfunc": (lambda x: x * ufunc(1.0), add(lookup, "k")),
        "refilled cache": (lambda x: x * once(), refill),
        "cell's step": (lambda x: recurrent(x[None] * 1)[0][0], replace_step),
        "slot": (lambda x: x * slotted.scale, bump(slotted, "scale")),
        "cached": (lambda x: x * cached_settings().scale, lambda: bump(cached_settings(), "scale")()),
        "module": (lambda x: x * module.rate, bump(module, "rate")),
        "dict": (lambda x: x * d["a"]["b"], add(d["a"], "b")),
        "dict.get": (lambda x: x * d.get("c", 0), lambda: d.update(c=d.get("c", 0) + 1)),
        "list": (lambda x: x * items[-1], lambda: items.append(items[-1] + 1)),
        "length": (lambda x: x * len(items), lambda: items.append(0)),
        "long list": (lambda x: x * sum(long), add(long, 77)),
        "deque": (lambda x: x * sum(queue), add(queue, 0)),
        "array": (lambda x: x * array, add(array, 1)),
        "computed array": (lambda x: x * np.exp(s.inner.table).sum(), add(s.inner.table, 1)),
        "large array": (lambda x: x * big.sum(), add(big, (59, 99))),
        "large operand": (lambda x: (x[0] * wide)[-1, :3], add(wide, (99, 0))),
        "read-only view": (lambda x: x * view.sum(), add(array, 1)),
        "default": (default, add(array, 1)),
        "partial": (functools.partial(np.multiply, array), add(array, 1)),
        "layer": (lambda x: layer(x), add(layer.bias, 0)),
        "step": (in_a_step, bump(s, "scale")),
        "grad": (lg.grad(lambda x: np.sum(s(x))), bump(s, "scale")),
        "jit": (lambda x, inner=lg.jit(s): x * inner(ONES), bump(s, "scale")),  # noqa: B008
        "optimizer's rate": (lambda x: x * optimizer.lr, bump(optimizer, "lr")),
        "optimizer's steps": (lambda x: x * optimizer.steps, lambda: optimizer.step(ONES, ONES)),
    }


@pytest.mark.parametrize("case", stale_cases())
def test_it_is_never_stale_and_a_change_compiles_nothing(case, executables):
    f, change = stale_cases()[case]
    jitted = lg.jit(f)
    before = jitted(ONES)
    jitted(ONES)
    traces = jitted.traces
    assert traces == 1
    for _ in range(2):
        change()
        after = jitted(ONES)
        with lg.interpreted():
            assert_same(after, f(ONES))
        assert not np.array_equal(before, after)
        before = after
    assert len(executables) <= 1 or case == "cell's step"


def test_a_function_that_is_replaced_is_seen(monkeypatch):
    jitted = lg.jit(lambda x: scaled(x))
    assert_same(jitted(ONES), ONES * SCALE)
    monkeypatch.setattr(scaled, "__code__", (lambda x: -x).__code__)
    assert_same(jitted(ONES), -ONES)
    monkeypatch.setitem(globals(), "scaled", np.exp)
    assert_same(jitted(ONES), np.exp(ONES))


def test_what_is_not_read_may_change():
    class Trainer:
        def __init__(self):
            self.rate, self.step, self.history, self.config = 2.0, 0, [], {"a": 1.0, "epoch": 0}

        def helper(self, x):
            return x * self.rate * self.config["a"] + len(data) + data.shape[0]

        @lg.jit
        def forward(self, x):
            return self.helper(x)

    trainer, data = Trainer(), np.ones(3)
    for _ in range(3):
        trainer.history.append(trainer.forward(ONES))
        trainer.step, trainer.config["epoch"], data[0] = trainer.step + 1, trainer.step, trainer.step
    assert Trainer.forward.traces == 1
    trainer.rate = 3.0
    assert_same(trainer.forward(ONES), ONES * 9)


def test_a_switch_keeps_both_programs():
    state = {"training": True}
    jitted = lg.jit(lambda x: x * 2 if state["training"] else -x)
    for training in (True, False) * 3:
        state["training"] = training
        assert jitted(ONES)[0] == (2 if training else -1)
    assert jitted.traces == 2


def test_a_data_frame_that_changes_is_seen():
    frame = pytest.importorskip("pandas").DataFrame({"a": [1.0, 2, 3], "b": [0, 1, 2]})
    jitted = lg.jit(lambda x: x * frame["a"].to_numpy())
    assert jitted(ONES).tolist() == [1, 2, 3]
    frame.loc[1, "a"] = 7
    assert jitted(ONES).tolist() == [1, 7, 3]
    frame["a"] = [4.0, 5, 6]
    assert jitted(ONES).tolist() == [4, 5, 6]
    with pytest.raises(TypeError, match="Series of pandas has arithmetic of its own"):
        lg.jit(lambda x: x.std())(frame["a"])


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
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_forked_during_another_threads_step_can_step():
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
    data.flags.writeable = False
    assert not jitted.program(ONES).arrays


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


@pytest.mark.parametrize("make", OPTIMIZERS)
@pytest.mark.parametrize("lr", [lg.optim.CosineSchedule(0.1, 4, 1), stairs])
def test_the_pure_form_works_anywhere(make, lr):
    optimizer, expected = make(lr), trained(make(lr), 5)

    def step(carry, _=None):
        return optimizer.update(carry[0], gradients(carry[0]), carry[1]), None

    first = PARAMS, optimizer.init(PARAMS)
    for f in (step, lg.jit(step)):
        assert_same(functools.reduce(lambda carry, _: f(carry)[0], range(5), first)[0], expected)
    with (
        pytest.warns(match="learning rate has no machine code") if lr is stairs else contextlib.nullcontext()
    ):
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
