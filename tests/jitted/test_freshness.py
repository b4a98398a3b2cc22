"""``jit`` is never stale: it follows all that a function reads, or else traces each call and says so."""

import argparse
import collections
import concurrent.futures
import contextvars
import copy
import ctypes
import dataclasses
import functools
import importlib
import json
import logging
import operator
import os
import pickle
import subprocess
import sys
import threading
import time
import types
import typing
import warnings

import numpy as np
import pytest

import loopgrad as lg
from loopgrad import compiler
from tests.jitted.test_jit import assert_same
from tests.support.oracle import threads

RNG = np.random.default_rng(0)
ONES = np.ones(3)
SCALE = 2.0


@pytest.fixture
def executables(monkeypatch):
    made, original = [], compiler.Executable
    monkeypatch.setattr(compiler, "Executable", lambda *a, **k: made.append(a) or original(*a, **k))
    return made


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


def bump(holder, key):
    return lambda: setattr(holder, key, getattr(holder, key) + 1)


def add(holder, key):
    return lambda: holder.__setitem__(key, holder[key] + 1)


def passing_on(method):
    return lambda *args: method(*args) * args[0].scale


def followed_cases():
    """Functions that the watcher can follow completely, each with a change to something that it reads."""
    s, slotted, d, items, array = Settings(), Slotted(), {"a": {"b": 1.0}}, [1.0, 2.0], np.ones(3)
    long, view, module, cell = [1.0] * 100, array[:], types.ModuleType("helper"), 1.0
    view.flags.writeable, module.rate, big, name = False, 1.0, np.ones((100, 60)).T, "scale"
    layer, queue, optimizer = lg.nn.Linear(3, 3), collections.deque([1.0]), lg.optim.SGD(1.0)

    wide, frozen, huge = np.ones((100, 100)), np.ones(3), np.ones(1 << 16)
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

    def rebind():
        nonlocal cell
        cell += 1

    def default(x, a=array):
        return x * a.sum()

    def through(holder):
        return holder.scale

    def optional(x):
        holder = s
        return x * getattr(holder, "later", 0)

    def in_a_step(x):
        return lg.scan(lambda h, _: (s(h), None), x, steps=2)[0]

    class Base:
        default = 1.0

    class Child(Base):
        def __getitem__(self, key):
            return SCALE

    child, inherited, later = Child(), "default", "later"
    variable, event, logger = contextvars.ContextVar("variable"), threading.Event(), logging.Logger("made up")
    local, rows, stack = threading.local(), [[np.ones(2)] for _ in range(50)], [Settings()]
    local.scale, template, arguments = 1.0, "{0.scale}", argparse.Namespace(scale=1.0)

    def swapped(x):
        first = stack[0]
        stack[0] = other
        y = x * stack[0].scale
        stack[0] = first
        return y

    def aliased(x):
        inner = d["a"]
        return x * inner["b"]

    def matched(x):
        match s:
            case Settings(scale=scale):
                return x * scale

    class Overriding(Base):
        default = 0.0

        def get(self):
            return super().default

        @passing_on
        def decorated(self):
            return 1

        def renamed(self):
            self = [self][0]
            return self.scale

    class Defaults(typing.NamedTuple):
        table: object = array

    class Clipping(lg.optim.SGD):
        clip = 0

    overriding, optimizers, bounded = Overriding(), [Clipping()], functools.lru_cache(lambda n: np.ones(n))
    overriding.scale = optimizers[0].clip = 1.0
    made, functions = dataclasses.make_dataclass("Made", [], namespace={"scale": 1.0}), [lambda: 0]
    ids, ones = np.zeros(1, int), functools.lru_cache(np.ones)
    pick, named_logger = operator.itemgetter(ids), logging.getLogger("switched")
    named_logger.setLevel(30)

    def in_one_entry():
        huge.flags.writeable = True
        huge[12345] += 1
        huge.flags.writeable = False

    return {
        "inherited default by name": (lambda x: x * getattr(child, inherited), bump(Base, "default")),
        "attribute added later by name": (
            lambda x: x * getattr(child, later, 0),
            lambda: setattr(child, later, getattr(child, later, 0) + 1),
        ),
        "class attribute added later by name": (
            lambda x: x * getattr(child, later, 0),
            lambda: setattr(Base, later, getattr(Base, later, 0) + 1),
        ),
        "super": (lambda x: x * overriding.get(), bump(Base, "default")),
        "self in *args": (lambda x: x * overriding.decorated(), bump(overriding, "scale")),
        "self reassigned": (lambda x: x * overriding.renamed(), bump(overriding, "scale")),
        "__self__": (lambda x: x * [overriding.get][0].__self__.scale, bump(overriding, "scale")),
        "named tuple's default": (lambda x: x * Defaults().table, add(array, 1)),
        "optimizer's own attribute": (
            lambda x: x * sum(o.clip for o in optimizers),
            bump(optimizers[0], "clip"),
        ),
        "bounded cache": (lambda x: x * bounded(3), lambda: add(bounded(3), 0)()),
        "cache round NumPy": (lambda x: x * ones(3), lambda: add(ones(3), 0)()),
        "make_dataclass": (lambda x: x * made().scale, bump(made, "scale")),
        "itemgetter": (lambda x: x * pick(np.arange(9.0)), add(ids, 0)),
        "function's new attribute": (
            lambda x: x * sum(getattr(f, "k", 0) for f in functions),
            lambda: setattr(functions[0], "k", getattr(functions[0], "k", 0) + 1),
        ),
        "isEnabledFor": (
            lambda x: x * named_logger.isEnabledFor(20),
            lambda: named_logger.setLevel(10 if named_logger.level != 10 else 30),
        ),
        "special method": (lambda x: x * child[0], add(globals(), "SCALE")),
        "context variable": (lambda x: x * variable.get(0), lambda: variable.set(variable.get(0) + 1)),
        "event": (lambda x: x * event.is_set(), lambda: event.clear() if event.is_set() else event.set()),
        "logger's level": (lambda x: x * logger.level, lambda: logger.setLevel(logger.level + 1)),
        "logger by name": (
            lambda x: x * logging.getLogger("made up").level,
            lambda: logging.getLogger("made up").setLevel(logging.getLogger("made up").level + 1),
        ),
        "environment": (
            lambda x: x * len(os.environ.get("MADE_UP", "")),
            lambda: os.environ.update(MADE_UP=os.environ.get("MADE_UP", "") + "x"),
        ),
        "thread-local": (lambda x: x * local.scale, bump(local, "scale")),
        "argparse": (lambda x: x * vars(arguments)["scale"], bump(arguments, "scale")),
        "array in a long list": (lambda x: x * sum(row[0].sum() for row in rows), add(rows[31][0], 1)),
        "one entry of a large read-only array": (lambda x: x * huge.sum(), in_one_entry),
        "base of a view": (lambda x, part=array[:1]: x * part.base.sum(), add(array, 2)),
        "swapped in for a while": (swapped, bump(other, "scale")),
        "alias": (aliased, add(d["a"], "b")),
        "match": (matched, bump(s, "scale")),
        "in": (lambda x: x * ("c" in d), lambda: d.pop("c") if "c" in d else d.update(c=1)),
        "literal template": (lambda x: x * float("{0.scale}".format(s)), bump(s, "scale")),  # noqa: UP030, UP032
        "template": (lambda x: x * float(template.format(s)), bump(s, "scale")),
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
        "getattr renamed": (lambda x, get=getattr: x * get(s, name), bump(s, "scale")),
        "read-only array": (lambda x: x * frozen.sum(), thawed(frozen)),
        "large read-only array": (lambda x: x * huge.sum(), thawed(huge)),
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


@pytest.mark.quick_cases(69)
@pytest.mark.parametrize("case", followed_cases())
def test_a_change_is_seen_and_compiles_nothing(case, executables, monkeypatch):
    monkeypatch.setenv("MADE_UP", "")
    f, change = followed_cases()[case]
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


def of_a_series(read):
    series = pytest.importorskip("pandas").Series([1.0, 2.0], ["a", "b"])
    return lambda x: x * read(series), add(series, "a")


def of_a_frame(folder):
    frame = pytest.importorskip("pandas").DataFrame({"a": [1.0, 2, 3], "b": [0, 1, 2]})
    return lambda x: x * frame["a"].to_numpy(), add(frame.loc, (1, "a"))


def of_a_query(folder):
    frame = pytest.importorskip("pandas").DataFrame({"a": np.arange(1000.0)})
    return lambda x: x * len(frame.query("a > @SCALE")), add(globals(), "SCALE")


def of_a_module(folder):
    torch = pytest.importorskip("torch")
    module = torch.nn.Linear(3, 1)
    optimizer = torch.optim.SGD(module.parameters(), 0.5)
    module(torch.ones(3)).backward()
    return lambda x: x * module.weight.detach().numpy()[0], optimizer.step


def of_a_model(folder):
    config = pytest.importorskip("pydantic").create_model("Config", scale=(float, 1.0))()
    return lambda x: (lambda scale: x * scale)(**config.model_dump()), bump(config, "scale")


def of_a_proxy(folder):
    settings = Settings()
    proxy = pytest.importorskip("wrapt").ObjectProxy(settings)
    return lambda x: x * proxy.scale, bump(settings, "scale")


def under_a_bar(module, name, **options):
    bar = getattr(pytest.importorskip(module), name)

    def scales():
        yield SCALE

    return lambda x: x * sum(bar(scales(), **options)), add(globals(), "SCALE")


def of_a_file(path, save, load):
    numbers = iter(range(1, 99))
    save(path, next(numbers))
    return lambda x: x * load(path), lambda: save(path, next(numbers))


def of_a_map(folder):
    np.save(folder / "x.npy", np.ones(1 << 16))
    read, written = (np.load(folder / "x.npy", mmap_mode=mode) for mode in ("r", "r+"))
    return lambda x: x * read[12345], add(written, 12345)


def in_a_thread(x):
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        return x * sum(pool.map(scaled, range(3)))


def of_a_kept_pool(folder):
    pool = concurrent.futures.ThreadPoolExecutor(1)
    return lambda x: x * pool.submit(scaled, 1).result(), add(globals(), "SCALE")


def closing(x, read, change):
    return lambda y: y * read(x), change(x)


def read_json(path):
    with open(path) as file:
        return json.load(file)


def of_a_level(folder):
    logger = logging.Logger("made up", 1)
    return lambda x: x * logger.getEffectiveLevel(), lambda: logger.setLevel(logger.level + 1)


BLIND = {
    "entry of a Series": lambda _: of_a_series(lambda s: s["a"]),
    "mean of a Series": lambda _: of_a_series(lambda s: s.mean()),
    "array of a Series": lambda _: of_a_series(lambda s: np.asarray(s).sum()),
    "DataFrame": of_a_frame,
    "query": of_a_query,
    "PyTorch module": of_a_module,
    "pydantic": of_a_model,
    "wrapt": of_a_proxy,
    "tqdm": lambda _: under_a_bar("tqdm", "tqdm"),
    "rich": lambda _: under_a_bar("rich.progress", "track", total=1),
    "np.load": lambda folder: of_a_file(folder / "x.npy", np.save, np.load),
    "np.loadtxt": lambda folder: of_a_file(str(folder / "x"), lambda p, n: np.savetxt(p, [n]), np.loadtxt),
    "np.fromfile": lambda folder: of_a_file(
        str(folder / "x"), lambda p, n: np.float64(n).tofile(p), np.fromfile
    ),
    "json.load": lambda folder: of_a_file(folder / "x", lambda p, n: p.write_text(str(n)), read_json),
    "read_text": lambda folder: of_a_file(
        folder / "x", lambda p, n: p.write_text(str(n)), lambda p: int(p.read_text())
    ),
    "lg.load": lambda folder: of_a_file(
        str(folder / "x"), lambda p, n: lg.save(p, {"n": ONES * n}), lambda p: lg.load(p)["n"]
    ),
    "memory map": of_a_map,
    "globals": lambda _: (lambda x, name="SCALE": x * globals().get(name), add(globals(), "SCALE")),
    "a function's globals": lambda _: (lambda x: x * scaled.__globals__["SCALE"], add(globals(), "SCALE")),
    "eval": lambda _: (lambda x: x * eval("SCALE"), add(globals(), "SCALE")),
    "thread pool": lambda _: (in_a_thread, add(globals(), "SCALE")),
    "kept thread pool": of_a_kept_pool,
    "logger's method": of_a_level,
    "ctypes": lambda _: closing((ctypes.c_double * 1)(1), lambda a: a[0], lambda a: add(a, 0)),
    "pickle": lambda _: closing(Slotted(), lambda s: sum(pickle.dumps(s)), lambda s: bump(s, "scale")),
    "weak proxy": lambda _: closing(
        (s := Settings(), __import__("weakref").proxy(s)),
        lambda pair: pair[1].scale,
        lambda _: bump(s, "scale"),
    ),
}


def caught_warnings(calls):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        calls()
    return [str(warning.message) for warning in caught if warning.category is UserWarning]


@pytest.mark.quick_cases(12)
@pytest.mark.parametrize("case", BLIND)
def test_what_cannot_be_followed_is_traced_on_each_call_with_one_warning(case, tmp_path, executables):
    f, change = BLIND[case](tmp_path)
    jitted, results = lg.jit(f), []

    def calls():
        for _ in range(5):
            results.append(jitted(ONES))
            np.testing.assert_allclose(results[-1], f(ONES))
            change()

    (message,) = caught_warnings(calls)
    assert "traced again on every call" in message and "pass the values in as arguments" in message
    assert len({result.tobytes() for result in results}) == 5
    assert len(executables) <= 1


def test_the_warning_names_the_object_and_the_program_says_it_too():
    prices = pytest.importorskip("pandas").Series([1.0, 2.0])
    jitted = lg.jit(lambda x: x * prices.mean())
    with pytest.warns(match=r"<lambda> is traced again on every call.*pandas.* on prices"):
        jitted(ONES)
    assert "traced on each call, since it calls pandas" in str(jitted.program(ONES))


def test_a_clock_is_read_on_each_call():
    jitted = lg.jit(lambda x: x * time.perf_counter())
    with pytest.warns(match="time.perf_counter"):
        for _ in range(4):
            assert time.perf_counter() <= jitted(ONES)[0] <= time.perf_counter()


def test_a_setting_of_loopgrad_itself_is_read_on_each_call():
    jitted = lg.jit(lambda x: x * lg.get_threads())
    with pytest.warns(match="get_threads"):
        for count in (1, 2, 3):
            with threads(count):
                assert jitted(ONES)[0] == count


def test_a_file_that_is_read_into_a_cache_leaves_the_fast_path_open(tmp_path):
    np.save(tmp_path / "x.npy", ONES * 2)
    table = functools.cache(lambda: np.load(str(tmp_path / "x.npy")))
    jitted = lg.jit(lambda x: x * table())
    assert [jitted(ONES)[0] for _ in range(3)] == [2, 2, 2]
    assert jitted.traces == 1


def test_an_optimizer_steps_once_a_call_when_each_call_is_traced():
    series, optimizer = pytest.importorskip("pandas").Series([1.0]), lg.optim.SGD(1.0, momentum=0.5)
    jitted, p = lg.jit(lambda p: optimizer.step(p, ONES * series[0])), 0 * ONES
    with pytest.warns(match="traced again"):
        for _ in range(3):
            p = jitted(p)
    assert (p[0], optimizer.steps) == (-(1 + 1.5 + 1.75), 3)


def test_a_frozen_dataclass_counts_with_all_its_attributes():
    @dataclasses.dataclass(frozen=True)
    class Config:
        name: str
        gain: dataclasses.InitVar[float]

        def __post_init__(self, gain):
            object.__setattr__(self, "scale", gain)

    jitted = lg.jit(lambda x, config: x * config.scale)
    assert [jitted(ONES, Config("a", gain))[0] for gain in (1.0, 2.0, 1.0)] == [1, 2, 1]
    assert jitted.traces == 2


def test_an_installed_package_is_followed_like_any_other(tmp_path, monkeypatch):
    folder = tmp_path / "site-packages"
    folder.mkdir()
    (folder / "installed.py").write_text(
        "import functools\nrate = 1\nsetting = functools.cache(lambda: rate)"
    )
    monkeypatch.syspath_prepend(folder)
    monkeypatch.delitem(sys.modules, "installed", raising=False)
    installed = importlib.import_module("installed")
    jitted = lg.jit(lambda x, name: x * getattr(installed, name) + 10 * installed.setting())
    assert jitted(ONES, "rate")[0] == 11
    installed.rate = 2
    assert jitted(ONES, "rate")[0] == 12
    installed.setting.cache_clear()
    assert jitted(ONES, "rate")[0] == 22


BEHIND_A_LINK = """
import concurrent.futures, random, warnings, numpy as np, loopgrad as lg
warnings.simplefilter("ignore")
def f(x):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return x * pool.submit(lambda: K).result()
jitted = lg.jit(f)
for K in (1, 2):
    assert jitted(1.0) == K
try:
    lg.scan(lambda h, _: (h + (random.Random().random() < 1e-9), None), 0.0, steps=2)
except TypeError as error:
    print(error)
"""


def test_the_standard_library_is_known_behind_a_symbolic_link(tmp_path):
    (tmp_path / "linked").symlink_to(os.path.dirname(os.__file__))
    code = f"import sys; sys.path.insert(0, {str(tmp_path / 'linked')!r})\n{BEHIND_A_LINK}"
    assert "draws random numbers" in subprocess.check_output([sys.executable, "-c", code], text=True)


@pytest.mark.slow
def test_autoreload_reaches_a_function_that_was_imported_by_name(tmp_path):
    pytest.importorskip("IPython")
    source = "import loopgrad as lg\n@lg.jit\ndef f(x):\n    return x * {}\n"
    (tmp_path / "edited.py").write_text(source.format(2))
    cells = [
        "%load_ext autoreload",
        "%autoreload 2",
        "import os, time; from edited import f; print(f(1.0))",
        f"open('edited.py', 'w').write({source.format(30)!r}); os.utime('edited.py', (time.time() + 9,) * 2)",
        "print(f(1.0))",
    ]
    code = (
        "from IPython import InteractiveShell; shell = InteractiveShell.instance()\n"
        f"for cell in {cells!r}: shell.run_cell(cell).raise_error()"
    )
    environment = os.environ | {"IPYTHONDIR": str(tmp_path)}
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=environment, text=True)
    assert printed.split() == ["2.0", "30.0"]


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


@dataclasses.dataclass
class Options:
    gain: float = 2.0
    epoch: int = 0


class Trainer:
    """Keeps a history, a counter and much else that changes and that its loss does not depend on."""

    def __init__(self, extra):
        self.history, self.step, self.act, self.template = [], 0, "tanh", "{}"
        self.extra, self.cells = types.MethodType(extra, self), [types.SimpleNamespace(step=abs)]
        self.config, self.options = {"gain": 2.0, "step": 0, "sizes": {"h": 3}}, Options()
        self.args = argparse.Namespace(gain=2.0, step=0)
        self.optimizer, self.rng = lg.optim.Adam(0.01), np.random.default_rng(0)
        self.logger, self.started = logging.getLogger("trainer"), time.time()
        self.file = sys.stdin

    def loss(self, layer, xs):
        config = self.config

        def step(h, x):
            return h * self.extra() / 4 + x * config["gain"], None

        return np.sum(lg.scan(step, np.zeros((1, 3), np.float32), layer(xs)[0])[0] ** 2)

    @lg.jit
    def train(self, layer, xs):
        value, grads = lg.value_and_grad(self.loss)(layer, xs)
        return self.optimizer.step(layer, grads), value


def logs(self):
    self.logger.debug("tracing %s", self.act)
    print(f"gain {self.args.gain}", file=sys.stderr)
    return 1


ORDINARY = {
    "format": lambda self: len("{} {:.2f}".format(self.act, 1.0)),  # noqa: UP032
    "getattr of NumPy": lambda self: float(getattr(np, self.act)(1.0)),
    "getattr with a default": lambda self: getattr(self, "scale", 1),
    "dict": lambda self: self.config["sizes"]["h"],
    "dict.get": lambda self: self.config.get("scale", 1) + ("gain" in self.config),
    "defaults": lambda self: self.config.get("z", None) or self.config.get("y", {}).get("z", 1),
    "another object's step": lambda self: sum(cell.step(1) for cell in self.cells),
    "copy": lambda self: copy.deepcopy([1])[0] * dataclasses.replace(Options(), gain=1).gain,
    "template": lambda self: len(self.template.format(1)),
    "is None": lambda self: 1 if self.file is not None and self.history is not None else 0,
    "argparse": lambda self: self.args.gain,
    "dataclass": lambda self: self.options.gain,
    "isinstance": lambda self: isinstance(self.act, (str, types.GeneratorType, ctypes.Array)),
    "logging": logs,
    "seeded generators": lambda self: np.random.RandomState(0).rand() + np.random.default_rng(0).random(),
}


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("case", ORDINARY)
def test_an_ordinary_training_loop_is_traced_once(case):
    trainer, layer, xs = Trainer(ORDINARY[case]), lg.nn.RNN(2, 3), np.ones((4, 1, 2), np.float32)
    before = Trainer.train.traces
    for step in range(1, 8):
        layer, value = trainer.train(layer, xs)
        trainer.history.append(value)
        trainer.step = trainer.config["step"] = trainer.args.step = trainer.options.epoch = step
        trainer.rng.permutation(5)
    assert Trainer.train.traces == before + 1


@pytest.mark.parametrize(
    "call, words",
    [
        (lambda f, state, n: state.update(n=n) or f(ONES, None), r"state\['n'\] keeps changing"),
        (lambda f, state, n: state.update(n=n) or [f(ONES, None), f(ONES, None)], "keeps changing"),
        (lambda f, state, n: f(ONES, lambda: n), "a static argument, a function, is another each time"),
        (lambda f, state, n: f(np.ones(n + 2), None), "shapes"),
    ],
)
def test_a_function_that_keeps_being_traced_gets_one_warning(call, words):
    state = {"n": 0}
    jitted = lg.jit(lambda x, _: x * state["n"])
    with pytest.warns(match=words) as caught:
        for n in range(40):
            call(jitted, state, n)
    assert len(caught) == 1


def test_a_change_now_and_then_gets_no_warning():
    state = {"n": 0}
    jitted = lg.jit(lambda x: x * state["n"])
    for state["n"] in range(12):
        assert [jitted(ONES)[0] for _ in range(4)] == [state["n"]] * 4
