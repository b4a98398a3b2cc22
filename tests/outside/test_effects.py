"""A step with side effects or random draws is refused, every time, and a harmless one is not."""

import collections
import cProfile
import functools
import gc
import io
import itertools
import logging
import operator
import pstats
import queue
import random
import subprocess
import sys
import threading
import time
import types

import numpy as np
import pytest

import loopgrad as lg
from loopgrad import outside

XS = np.ones((6, 2))
COUNT = 0


def run(step):
    return lg.scan(step, np.zeros(2), XS)[0].tolist()


def adding(extra):
    return lambda h, x: (h + x * extra(), None)


def helper_module(text):
    module = types.ModuleType("helper")
    exec(text, vars(module))
    return module


class Coin:
    rng = np.random.default_rng(0)

    def __call__(self):
        return self.rng.random() < 1e-9


class Slotted:
    __slots__ = ("calls", "rng")

    def __init__(self):
        self.rng, self.calls = np.random.RandomState(0), 0

    def count(self):
        self.calls += 1
        return self.calls > 3


def count():
    global COUNT
    COUNT += 1
    return COUNT > 1e9


def importing():
    import random as r

    return r.random() < 1e-9


def scipy_coin():
    stats = pytest.importorskip("scipy.stats")
    return lambda: stats.bernoulli.rvs(1e-9, size=2)


def frozen_scipy_coin():
    return pytest.importorskip("scipy.stats").bernoulli(1e-9, 0).rvs


def torch_coin(own):
    torch = pytest.importorskip("torch")
    generator = torch.Generator() if own else None
    return lambda: torch.rand(2, generator=generator).numpy() < 1e-9


def closing(x, use):
    return lambda: use(x)


def decay(buffer):
    buffer[1:] *= 0.9
    return buffer[0]


def first_of(items):
    for item in items:
        return item


DRAWS = {
    "helper module": lambda: closing(
        helper_module(
            "import numpy\nrng = numpy.random.default_rng(0)\ndef coin(): return rng.random() < 1e-9"
        ),
        lambda helper: helper.coin(),
    ),
    "class attribute": lambda: lambda: Coin()(),
    "slot": lambda: closing(Slotted(), lambda x: x.rng.rand() < 1e-9),
    "fresh generator": lambda: lambda: np.random.default_rng().random() < 1e-9,
    "fresh RandomState": lambda: lambda: np.random.RandomState().rand() < 1e-9,
    "spawned": lambda: closing(np.random.default_rng(0), lambda rng: rng.spawn(1)[0].random() < 1e-9),
    "RandomState(None)": lambda: (
        lambda: np.random.RandomState(0).rand() + np.random.RandomState(None).rand() < 0
    ),
    "by name": lambda: closing("rand", lambda name: getattr(np.random, name)() < 1e-9),
    "global NumPy": lambda: lambda: np.random.rand() < 1e-9,
    "dropout": lambda: closing(np.random.default_rng(0), lambda rng: lg.nn.dropout(XS[0], 1e-9, rng)),
    "random": lambda: lambda: random.uniform(0, 1) < 1e-9,
    "fresh Random": lambda: lambda: random.Random().random() < 1e-9,
    "SystemRandom": lambda: closing(random.SystemRandom(), lambda rng: rng.random() < 1e-9),
    "import inside": lambda: importing,
    "scipy": scipy_coin,
    "frozen scipy": frozen_scipy_coin,
    "torch": lambda: torch_coin(False),
    "torch generator": lambda: torch_coin(True),
    "spawned seed": lambda: closing(np.random.SeedSequence(0), lambda seeds: len(seeds.spawn(1))),
    "seeded by a clock": lambda: lambda: np.random.default_rng(time.time_ns()).random() < 1e-9,
    "clock": lambda: time.perf_counter,
}
CHANGES = {
    "count": lambda: closing(itertools.count(), lambda t: next(t) > 3),
    "iterator": lambda: closing(iter([1] * 20), next),
    "array iterator": lambda: closing(iter(np.ones(20)), first_of),
    "flat": lambda: closing(np.ones(20).flat, next),
    "cycle": lambda: closing(itertools.cycle([1, 1, 1, 2]), next),
    "zip": lambda: closing(zip(range(20), range(20)), lambda pairs: next(pairs)[0] > 3),
    "generator": lambda: closing((x for x in [1] * 20), next),
    "mapped generator": lambda: closing(map(abs, (x for x in [1] * 20)), next),
    "__next__": lambda: iter([1] * 20).__next__,
    "stream": lambda: closing(io.StringIO("1" * 20), lambda text: int(text.read(1))),
    "queue": lambda: closing(queue.SimpleQueue(), lambda items: items.put(1) or 1),
    "global": lambda: count,
    "slot": lambda: Slotted().count,
    "append": lambda: closing([], lambda items: items.append(1) or len(items) > 3),
    "pop": lambda: [1, 1, 1, 1, 1, 2, 1, 1].pop,
    "deque": lambda: closing(collections.deque([1, 1, 1, 2]), lambda d: d.rotate() or d[1]),
    "Counter": lambda: closing(collections.Counter(), lambda c: c.update("a") or 1),
    "buffer": lambda: closing(np.ones(3), decay),
    "out": lambda: closing(np.ones(2), lambda b: np.multiply(b, 0.9, b)),
}


@pytest.mark.parametrize("case", [*DRAWS.values(), *CHANGES.values()], ids=[*DRAWS, *CHANGES])
def test_a_step_with_an_effect_is_refused_every_time(case):
    assert run(adding(lambda: 1)) == [6, 6]
    for _ in range(2):
        with pytest.raises(TypeError, match="draws random" if case in DRAWS.values() else "outside itself"):
            run(adding(case()))
    extra = case()
    # A jitted function, unlike a step, can be traced for each call, and so can read a clock.
    reads_a_clock = case in (DRAWS["clock"], DRAWS["seeded by a clock"])
    with (
        pytest.warns(match="traced again on every call")
        if reads_a_clock
        else pytest.raises(TypeError, match=r"the jitted function (draws|changes)")
    ):
        lg.jit(lambda x: x * extra())(XS)


def test_a_step_that_reads_back_what_it_appended_is_refused():
    history = [np.zeros(2)] * 3

    def step(h, x):
        history.append(h)
        return history[-3] + x, None

    with pytest.raises(TypeError, match=r"changes something outside itself \(history\)"):
        run(step)


def test_an_effect_that_begins_in_a_later_call_is_seen():
    def make(buffer, counter, by):
        def step(h, x):
            buffer[:] *= 0.5
            counter["n"] += by
            return h + x + buffer + counter["n"], None

        return step

    for _ in range(2):
        assert run(make(np.zeros(2), {"n": 0}, 0)) == [6, 6]
    for step in (make(np.ones(2), {"n": 0}, 0), make(np.zeros(2), {"n": 0}, 1)):
        with pytest.raises(TypeError, match="outside itself"):
            run(step)

    def sometimes(flags):
        return lambda h, x: (h + x * (count() if flags[0] else False), None)

    assert run(sometimes(np.array([False]))) == [0, 0]
    with pytest.raises(TypeError, match="outside itself"):
        run(sometimes(np.array([True])))


def decay_one(buffer):
    buffer[7] *= 0.5


def decay_all(buffer):
    view = buffer[1:]
    view *= 0.5


@pytest.mark.parametrize(
    "make, effect",
    [
        (lambda v: np.eye(1, 50_000, 7)[0] * v, decay_all),
        (lambda v: np.eye(1, 50_000, 7)[0] * v, decay_one),
        (lambda v: np.eye(1, 50_000, 7)[0] * v, lambda buffer: np.multiply(buffer, 0.5, buffer)),
        (lambda v: np.full(3, v), lambda buffer: operator.itruediv(buffer, 2)),
        (lambda v: np.full(3, v), lambda buffer: buffer.__imul__(0.5)),
        (lambda v: [0.0] * 7 + [v] + [0.0] * 50, decay_one),
        (lambda v: [0.0] * 7 + [v] + [0.0] * 50, lambda items: items.append(items.pop(0))),
        (lambda v: dict.fromkeys(range(50), 0.0) | {7: v}, decay_one),
        (lambda v: [np.full(8, v) for _ in range(50)], lambda items: decay_one(items[3 + len(items) // 2])),
        (lambda v: [0] * 10_000 + [[v] * 8], lambda items: decay_one(items[len(items) - 1])),
    ],
)
def test_an_effect_that_changed_nothing_at_first_is_seen_in_large_things(make, effect):
    def step(v):
        return adding(closing(make(v), lambda x: (effect(x), 1)[1]))

    assert run(step(0.0)) == [6, 6]
    with pytest.raises(TypeError, match="outside itself"):
        run(step(1.0))


@functools.cache
def cached(n):
    return np.ones(n)


def local_things():
    items, numbers = [], iter(range(9))
    items.extend(x for x, _ in zip(numbers, itertools.count()))
    buffer = np.zeros(2)
    buffer += len(items) / 9
    return buffer


HARMLESS = {
    "local lists and iterators": lambda: local_things,
    "seeded generator": lambda: lambda: np.random.default_rng(0).random() < 2,
    "seeded RandomState": lambda: lambda: np.random.RandomState(0).rand(),
    "seeded Random": lambda: lambda: random.Random(0).random() < 2,
    "cache": lambda: lambda: cached(2),
    "own cache": lambda: closing({}, lambda cache: cache.setdefault("ones", np.ones(2))),
    "print": lambda: lambda: print("step", file=sys.stderr) or 1,
    "print to a string": lambda: closing(io.StringIO(), lambda log: print("step", file=log) or 1),
    "logging": lambda: lambda: logging.getLogger("step").error("step") or 1,
    "unused generator": lambda: closing((np.random.default_rng(), iter([1])), len),
    "scipy": lambda: closing(pytest.importorskip("scipy.stats"), lambda stats: stats.norm.cdf(np.inf)),
}


@pytest.mark.parametrize("case", HARMLESS)
def test_a_harmless_step_compiles(case):
    extra = HARMLESS[case]()
    for _ in range(2):
        assert run(adding(extra)) == [6 * np.max(extra())] * 2


def test_a_step_like_one_that_was_watched_is_not_watched_again(monkeypatch):
    layer, xs = lg.nn.LSTM(2, 3), np.ones((4, 1, 2), np.float32)

    def loss(p, rate):
        return lg.scan(lambda h, x: (np.tanh(h * p["w"] + x * rate), None), np.zeros(2), XS)[0].sum()

    def calls(rate):
        lg.grad(loss)({"w": np.ones(2)}, rate)
        lg.grad(lambda layer: layer(xs)[0].sum())(layer)

    calls(1.0)
    watches = []
    run_watch = outside.Watch.run
    monkeypatch.setattr(outside.Watch, "run", lambda watch, f: watches.append(f) or run_watch(watch, f))
    calls(2.0)
    assert not watches
    run(lambda h, x: (h - x, None))
    assert len(watches) == 1


def test_another_threads_draws_are_not_the_steps():
    def extra():
        asked.set()
        drawn.wait()
        return 1

    def draw():
        asked.wait()
        np.random.rand(), random.random(), np.random.default_rng()
        drawn.set()

    asked, drawn = threading.Event(), threading.Event()
    thread = threading.Thread(target=draw)
    thread.start()
    assert run(adding(extra)) == [6, 6]
    thread.join()


def test_the_garbage_collectors_callbacks_are_not_the_steps():
    gc.callbacks.append(callback := lambda phase, info: count())
    try:
        assert run(adding(lambda: len([[] for _ in range(9999)]) > 0)) == [6, 6]
    finally:
        gc.callbacks.remove(callback)
    assert gc.isenabled()


def test_profilers_go_on():
    def after():
        pass

    with cProfile.Profile() as profile:
        with pytest.raises(TypeError, match="outside itself"):
            run(adding(count))
        after()
    assert "after" in [name for _, _, name in pstats.Stats(profile).stats]

    seen, previous = [], sys.getprofile()
    sys.setprofile(hook := lambda frame, event, arg: seen.append(frame.f_code.co_name))
    try:
        assert run(lambda h, x: (h + local_things(), None)) == [6, 6]
        assert sys.getprofile() is hook
    finally:
        sys.setprofile(previous)
    assert "local_things" in seen


def test_it_sees_at_a_debuggers_prompt():
    errors, previous = [], sys.gettrace()

    def prompt(frame, event, arg):
        try:
            run(adding(count))
        except TypeError as error:
            errors.append(str(error))

    sys.settrace(prompt)
    try:
        (lambda: None)()
    finally:
        sys.settrace(previous)
    assert len(errors) == 1 and "COUNT" in errors[0]


class Counting:
    def __init__(self):
        self.value = count()

    def __call__(self):
        return count()


class Inheriting(Counting):
    def another(self):
        return type(self)().value


@pytest.mark.parametrize(
    "extra",
    [
        Counting(),
        lambda: Inheriting().value,
        Inheriting().another,
        closing(lg.optim.SGD(), lambda optimizer: optimizer.step(1.0, 1.0)),
        closing("default_rng", lambda name: getattr(np.random, name)().random() < 1e-9),
    ],
)
def test_an_effect_on_a_branch_that_was_not_taken_at_first_is_seen(extra):
    def sometimes(flags):
        return lambda h, x: (h + x * (extra() if flags[0] else False), None)

    assert run(sometimes(np.array([False]))) == [0, 0]
    with pytest.raises(TypeError, match=r"outside itself|draws|changes the optimizer"):
        run(sometimes(np.array([True])))


def test_a_scan_runs_at_pdbs_prompt():
    code = "import numpy as np, loopgrad as lg\nbreakpoint()\nprint('went on')"
    typed = "p float(lg.scan(lambda h, x: (h + x, None), 0.0, np.ones(7))[0])\np 6 * 7\nc\n"
    done = subprocess.run(
        [sys.executable, "-c", code], input=typed, text=True, capture_output=True, check=True
    )
    assert all(words in done.stdout for words in ("7.0", "42", "went on"))
