"""Generated programs whose surroundings change between calls: ``jit`` must give the plain function's result.

Each program reads one number through a random chain of holders, such as ``outer.held["key"][0]``, in a random
style. Between calls a random link of the chain is replaced, or nothing is.
"""

import random
import types
import warnings
from itertools import pairwise

import numpy as np
import pytest

import loopgrad as lg

PRELUDE = """
import argparse, collections, contextvars, copy, dataclasses, functools, operator, threading, types, weakref
import numpy as np
import loopgrad as lg

NAME = "held"
class Plain:
    def __init__(self, held): self.held, self.history = held, []
    def method(self): return self.held
    def __getitem__(self, key): return self.held
    def __call__(self): return self.held
    def __iter__(self): yield self.held
    @property
    def through(self): return self.held
    @staticmethod
    def static(other): return other.held
class Slots:
    __slots__ = ("held",)
    def __init__(self, held): self.held = held
@dataclasses.dataclass
class Data:
    held: object
class Forwarding:
    def __init__(self, held): self.entries = {"held": held}
    def __getattr__(self, name):
        if name == "held": return self.entries[name]
        raise AttributeError(name)
class Intercepting(Plain):
    def __getattribute__(self, name): return super().__getattribute__(name)
class AttributeDict(dict):
    __getattr__ = dict.__getitem__
def inheriting(held): return type("Child", (type("Base", (), {"held": held}),), {})()
def module(held):
    new = types.ModuleType("made_up"); new.held = held; return new
def closure(held):
    def get(): return held
    return get
def variable(held):
    new = contextvars.ContextVar("new"); new.set(held); return new
def local(held):
    new = threading.local(); new.held = held; return new
def boxed(held):
    new = np.empty(1, object); new[0] = held; return new
def same(x): return x
"""
BY_ATTRIBUTE = [
    "{}.held",
    "getattr({}, NAME)",
    "getattr({}, 'held', None)",
    "getattr({}, NAME.lower())",
    "operator.attrgetter(NAME)({})",
    "same({}).held",
    "[x.held for x in [{}]][0]",
    "list(map(getattr, [{}], [NAME]))[0]",
]
BY_DICT = ["vars({})[NAME]", "{}.__dict__['held']"]
BY_KEY = ["{}['held']", "{}[NAME]", "{}.get('held')", "dict({})[NAME]", "(lambda held, **_: held)(**{})"]
BY_INDEX = ["{}[0]", "list({})[0]", "next(iter({}))", "{}[-len({})]", "[*{}][0]"]
BY_METHOD = [
    "{}.method()",
    "{}.through",
    "{}[0]",
    "{}()",
    "[*{}][0]",
    "Plain.static({})",
    "copy.copy({}).held",
]
SET_ATTRIBUTE, SET_KEY, SET_INDEX = "holder.held = new", "holder['held'] = new", "holder[0] = new"
# How a holder of `new` is made, the ways to read from it, and how to put another `new` into it.
HOLDERS = [
    ("Plain(new)", BY_ATTRIBUTE + BY_DICT + BY_METHOD, SET_ATTRIBUTE),
    ("Intercepting(new)", BY_ATTRIBUTE + BY_METHOD, SET_ATTRIBUTE),
    ("Slots(new)", BY_ATTRIBUTE, SET_ATTRIBUTE),
    ("Data(new)", [*BY_ATTRIBUTE, *BY_DICT, "dataclasses.replace({}).held"], SET_ATTRIBUTE),
    ("argparse.Namespace(held=new)", BY_ATTRIBUTE + BY_DICT, SET_ATTRIBUTE),
    ("types.SimpleNamespace(held=new)", BY_ATTRIBUTE + BY_DICT, SET_ATTRIBUTE),
    ("module(new)", BY_ATTRIBUTE + BY_DICT, SET_ATTRIBUTE),
    ("local(new)", BY_ATTRIBUTE + BY_DICT, SET_ATTRIBUTE),
    ("type('Class', (), {'held': new})", BY_ATTRIBUTE + BY_DICT, SET_ATTRIBUTE),
    ("inheriting(new)", [*BY_ATTRIBUTE, "type({}).held"], "type(holder).__base__.held = new"),
    ("Forwarding(new)", BY_ATTRIBUTE, "holder.entries['held'] = new"),
    ("AttributeDict(held=new)", BY_ATTRIBUTE + BY_KEY, SET_KEY),
    ("{'held': new}", BY_KEY, SET_KEY),
    ("{'held': new} | {f'k{i}': [i] for i in range(20)}", BY_KEY, SET_KEY),
    ("collections.OrderedDict(held=new)", BY_KEY, SET_KEY),
    ("collections.UserDict(held=new)", BY_KEY, SET_KEY),
    ("collections.ChainMap({}, {'held': new})", BY_KEY, "holder.maps[1]['held'] = new"),
    ("[new]", BY_INDEX, SET_INDEX),
    ("[new] + [0] * 30", BY_INDEX, SET_INDEX),
    ("collections.deque([new])", BY_INDEX, SET_INDEX),
    ("boxed(new)", BY_INDEX, SET_INDEX),
    ("closure(new)", ["{}()", "functools.partial(same({}))()"], "holder.__closure__[0].cell_contents = new"),
    ("functools.partial(same, x=new)", ["{}()"], "holder.keywords['x'] = new"),
    ("variable(new)", ["{}.get()"], "holder.set(new)"),
]
INNERMOST = [("np.array([new])", ["{}[0]", "{}.sum()", "np.max({})"], SET_INDEX)]
STYLES = [
    "def f(x):\n{lines}\n    return x * value",
    "def helper():\n{lines}\n    return value\ndef f(x): return x * helper()",
    "def step(h, _):\n{lines}\n    return h * value, None\ndef f(x): return lg.scan(step, x, steps=1)[0]",
    "def loss(x):\n{lines}\n    return np.sum(x * value)\nf = lg.grad(loss)",
    "def make(outer):\n  def f(x):\n{lines}\n    return x * value\n  return f\nf = make(outer)",
    "def f(x, outer=outer):\n{lines}\n    return x * value",
]


def wrapped(links, new, namespace):
    """``new`` inside holders of these kinds. Gives the holders, outermost first, and then ``new``."""
    chain = [new]
    for make, _, _ in reversed(links):
        chain.insert(0, eval(make, namespace | {"new": chain[0]}))
    return chain


def generate(rng):
    links = [rng.choice(HOLDERS) for _ in range(rng.randint(1, 3))] + INNERMOST * rng.randint(0, 1)
    if any(
        a[0].startswith(("type(", "inh")) and b[0].startswith(("clos", "func")) for a, b in pairwise(links)
    ):
        return generate(rng)  # a function in a class would become a method
    lines, expression = [], "outer"
    for i, (_, reads, _) in enumerate(links):
        expression = rng.choice(reads).replace("{}", expression)
        if rng.random() < 0.3:
            lines.append(f"    part{i} = {expression}")
            expression = f"part{i}"
    return links, rng.choice(STYLES).format(lines="\n".join([*lines, f"    value = {expression}"]))


def check(seed):
    """Returns whether the program stayed on the fast path."""
    rng = random.Random(seed)
    links, source = generate(rng)
    namespace = vars(types.ModuleType("generated"))
    exec(PRELUDE, namespace)
    chain = wrapped(links, 1.0, namespace)
    namespace["outer"] = chain[0]
    exec(source, namespace)
    jitted, x, expected = lg.jit(namespace["f"]), np.ones(2), 1.0
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(4):
            assert jitted(x).tolist() == [expected] * 2, source
            traces = jitted.traces
            assert jitted(x).tolist() == [expected] * 2, source
            assert jitted.traces == traces or caught, source
            expected += 1
            i = rng.randrange(len(links))
            chain[i + 1 :] = wrapped(links[i + 1 :], expected, namespace)
            exec(links[i][2], {"holder": chain[i], "new": chain[i + 1]})
    assert len(caught) <= 1, source
    return not caught


@pytest.mark.parametrize(
    "first", [0, *[pytest.param(n, marks=pytest.mark.slow) for n in range(150, 1500, 150)]]
)
def test_none_is_stale_and_none_is_traced_on_every_call_without_a_warning(first):
    fast = [check(seed) for seed in range(first, first + 150)]
    assert np.mean(fast) > 0.8  # tracing everything anew would pass the rest
