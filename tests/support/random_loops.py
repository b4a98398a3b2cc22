"""Random Python loops, written as source text, with the arguments of those in ``python_loops``.

``python -m tests.support.random_loops 0 1000`` compares many of them with their unrolled form.
"""

import random
import sys
from unittest import mock

import numpy as np

import loopgrad as lg
from loopgrad import compiler
from loopgrad.graph.loop import evaluate
from loopgrad.graph.tracer import Tracer
from loopgrad.jitted.signature import Tree
from loopgrad.jitted.tracing import trace_unwatched
from loopgrad.pytree import leaves
from tests.support import oracle, python_loops

INPUTS = [
    "x[t]",
    "x[T - 1 - t]",
    "x[t // 2]",
    "by_row[:, t]",
    "by_row[:, t : t + 1].sum(axis=1)",
    "x[t - 2 : t + 1].mean(axis=0)",
    "listed[t]",
    "plain[t]",
    "p['E'][tokens[t]]",
    "p['E'][plain_tokens[t]]",
    "np.cos(0.1 * t) * x[0]",
    "lg.random.normal(lg.random.fold_in(key, t), (B, H), np.float64)",
]
# Each has a usual form, and forms that differ slightly: by a constant, an operand, an index or an operation.
UPDATES = [
    ("np.tanh({a} @ p['W'] + {b})", "np.tanh({a} @ p['V'] + {b})", "np.sin({a} @ p['W'] + {b})"),
    ("0.5 * {a} + 0.25 * {b}", "0.5 * {a} + 0.26 * {b}", "0.5 * {a} - 0.25 * {b}", "0.5 * {b} + 0.25 * {b}"),
    ("lg.sigmoid({a} @ p['U'].T) * {b}", "lg.sigmoid({a} @ p['U']) * {b}"),
    ("np.sin({a} * {b}[:, :1])", "np.sin({a} * {b}[:, 1:2])", "np.sin({a} * {b}[:, ::-1])"),
    ("np.where({a} > 0.1, {b}, 0.5 * {a})", "np.where({a} > 0.2, {b}, 0.5 * {a})"),
    ("np.tanh(lg.softplus(p['b']) * {a} - {b})", "np.tanh(lg.softplus(p['a']) * {a} - {b})"),
    ("np.tanh({a} + lg.stop_gradient({b}))", "np.tanh({a} + {b})"),
    ("0.5 * {a} + spike({b} - 0.1)", "0.5 * {a} + clip_gradient({b} - 0.1)"),
    ("np.tanh(np.concatenate([{a}, {b}], 1)[:, 2:6])", "np.tanh(np.concatenate([{a}, {b}], 1)[:, 1:5])"),
    ("np.tanh({a} - {b}.mean(axis=0))", "np.tanh({a} - {b}.mean(axis=1, keepdims=True))"),
    ("0.9**t * {a} + np.sin({b})", "0.9**t * {a} + np.sin(x[0])"),
]
# How to make a state, read it ``lag`` iterations ago, write it, and get it afterwards.
STORES = [
    ("{s} = {init}", "{s}", "{s} = {new}", "{s}"),
    ("{s} = [{init}] * 3", "{s}[-{lag}]", "{s}.append({new})", "np.stack({s}, axis=1)"),
    ("{s} = dict.fromkeys(range(3), {init})", "{s}[t - {lag}]", "{s}[t] = {new}", "{s}[T - 5] * {s}[T - 1]"),
    ("{s} = np.ones_like(p['W'], shape=x.shape)", "{s}[t - {lag}]", "{s}[t] = {new}", "{s}[2:]"),
    ("{s} = np.ones_like(p['W'], shape=(B, T, H))", "{s}[:, t - {lag}]", "{s}[:, t] += {new}", "{s}"),
    ("{s} = x[:3]", "{s}[-{lag}]", "{s} = np.concatenate([{s}, ({new})[None]])", "{s}"),
]
INITS = ["np.zeros((B, H))", "x[1]", "np.tanh(x[0] @ p['V'])", "np.ones_like(x[0])"]
ODD = ["t == 3", "t == 4", "t == T // 2", "t == T - 1", "t % 2", "t % 3 == 0", "t > T // 3"]
PREAMBLE = """def f(p, x):
    T, results = len(x), []
    by_row, listed, tokens = x.transpose(1, 0, 2), list(x), np.argmax(x, axis=-1)
    plain, plain_tokens = np.sin(np.arange(T * H)).reshape(T, 1, H) + np.zeros((B, 1)), np.array(ids(T))
    plain_tokens = np.stack([plain_tokens] * B, axis=1) if T % 2 else plain_tokens.tolist()
    key = lg.random.key(tokens[0, 0])"""


def source(seed):
    """The text of a function ``f(p, x)`` with one or two loops, which returns a list of arrays."""
    rng = random.Random(seed)
    lines, inputs = [PREAMBLE], INPUTS
    for number in range(rng.choice([1, 1, 2])):
        stores = {f"s{number}{i}": rng.choice(STORES) for i in range(rng.randint(1, 3))}
        lines += [f"    {store[0]}".format(s=s, init=rng.choice(INITS)) for s, store in stores.items()]
        lines += ["    total, ys = 0.0, []", "    for t in range(3, T):"]
        lines += [f"        {line}" for line in _body(rng, stores, inputs)]
        lines += [f"    results.append({store[3]})".format(s=s) for s, store in stores.items()]
        lines.append(f"    results.append({rng.choice(_AFTERWARDS)})")
        lines.append("    earlier = ys")
        inputs = [*INPUTS[:2], "earlier[t - 3]", "earlier[2 - t]"]
    return "\n".join([*lines, "    return results"])


_AFTERWARDS = [
    "total",
    "total + ys[-1]",
    "np.stack(ys[::2]) @ p['V']",
    "np.concatenate(ys[::-1], axis=1)",
    "sum([np.sum(y @ p['V']) for y in ys])",
]


def _body(rng, stores, inputs):
    lines = [f"u = np.zeros((B, H)) + {rng.choice(inputs)}"]
    values = ["u"]
    for s, store in stores.items():
        lines.append(f"old_{s} = " + store[1].format(s=s, lag=rng.choice([1, 1, 2, 3])))
        values.append(f"old_{s}")
    odd_one = rng.choice([None, *stores])
    for s, store in stores.items():
        forms = rng.choice(UPDATES)
        operands = {"a": f"old_{s}", "b": rng.choice(values)}
        new = forms[0].format(**operands)
        if s == odd_one:
            new = f"{rng.choice(forms[1:]).format(**operands)} if {rng.choice(ODD)} else {new}"
        lines.append(f"new_{s} = {new}")
        if rng.random() < 0.15:
            lines.append(f"for _ in range({rng.choice([2, 9])}): new_{s} = np.sin(new_{s} + p['b'] * u)")
        lines.append(store[2].format(s=s, new=f"new_{s}"))
        values.append(f"new_{s}")
    term = rng.choice(["np.sum({y} ** 2)", "{y}", "{y}[0, t % H]"]).format(y=values[-1])
    return [*lines, f"ys.append({values[-1]} * p['a'])", f"total = total + {term}"]


def function(seed):
    scope = dict(vars(python_loops))
    exec(source(seed), scope)
    return scope["f"]


def loss_of(f):
    return lambda p, x: sum(np.sum(np.sin(y)) for y in leaves(f(p, x)))


def traced(f, *args):
    return trace_unwatched(f, Tree.of_call(args, {}, frozenset()))


def rolled(f, *args):
    """The graph that ``jit`` makes of ``f``, and the leaves of its result by the NumPy evaluator."""
    found = traced(f, *args)
    with mock.patch.object(compiler, "run", evaluate), np.errstate(all="ignore"):
        outputs = iter(found.graph(*found.constants, *map(np.asarray, Tree(args).leaves())))
    results = [np.asarray(next(outputs) if type(y) is Tracer else y) for y in found.result.leaves()]
    return found.graph, leaves(found.result.filled(iter(results)))


def check_one(f, steps, more_steps):
    """Compares a function with its unrolled form, and sees that its graph does not grow. Gives the graph."""
    args = python_loops.arguments(steps)
    graph, results = rolled(f, *args)
    with mock.patch.object(compiler, "run", evaluate):
        oracle.assert_same(results, list(map(np.asarray, leaves(f(*args)))), 1e-9)
    longer = traced(f, *python_loops.arguments(more_steps)).graph
    assert len(longer.nodes) <= len(graph.nodes) + 4, f"{len(graph.nodes)} nodes become {len(longer.nodes)}"
    return graph


def check(f, steps=39, more_steps=51):
    """The same for a function and for its gradient."""
    return [check_one(g, steps, more_steps) for g in (f, lg.value_and_grad(loss_of(f), (0, 1)))]


if __name__ == "__main__":
    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        try:
            check(function(seed))
        except Exception as error:
            print(seed, repr(error)[:200], flush=True)
