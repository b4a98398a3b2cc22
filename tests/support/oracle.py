"""What the engine is held to: the plain Python loop, and finite differences."""

from contextlib import contextmanager

import numpy as np
import pytest

import loopgrad as lg
from loopgrad import pytree
from loopgrad.pytree import map_leaves


def loop(step, init, xs=None, *, steps=None, reverse=False, truncate=None, memory=None):
    """``lg.scan`` as the manual defines it. Gradients of this come from the eager engine alone."""
    T = steps if xs is None else len(pytree.leaves(xs)[0])
    if T == 0:
        _, y = step(init, map_leaves(lambda x: np.zeros(x.shape[1:], x.dtype), xs))
        return init, map_leaves(lambda y: np.zeros((0, *y.shape), y.dtype), y)
    state, ys = init, [None] * T
    for done, t in enumerate(reversed(range(T)) if reverse else range(T)):
        if truncate and done and done % truncate == 0:
            state = map_leaves(lg.stop_gradient, state)
        state, ys[t] = step(state, map_leaves(lambda x, t=t: x[t], xs))
    return state, map_leaves(lambda *steps: np.stack(steps), *ys)


def loop_by_rows(step_for, init, xs, lengths, **options):
    """Each row alone, for its own length. ``step_for(rows)`` is the step for a slice of the rows."""
    T = len(pytree.leaves(xs)[0])

    def alone(b, length):
        row = slice(b, b + 1)
        own = map_leaves(lambda h: h[row], init), map_leaves(lambda x: x[:length, row], xs)
        final, ys = loop(step_for(row), *own, **options)
        return final, map_leaves(
            lambda y: np.concatenate([y, np.zeros((T - length, *y.shape[1:]), y.dtype)]), ys
        )

    finals, ys = zip(*(alone(b, length) for b, length in enumerate(lengths)))
    join = np.concatenate
    return map_leaves(lambda *rows: join(rows), *finals), map_leaves(lambda *rows: join(rows, axis=1), *ys)


def score(tree):
    """A number in which every entry counts differently, and which has curvature."""
    total = 0.0
    for k, y in enumerate(pytree.leaves(tree)):
        y = np.stack([y.real, y.imag]) if y.dtype.kind == "c" else y
        if y.dtype.kind == "f":
            w = np.cos(k + 1.7 * np.arange(y.size)).reshape(y.shape).astype(y.dtype)
            total = total + np.sum(w * y * (1 + 0.25 * y))
    return total


def results_and_gradients(f, x):
    """``f(x)`` as it was computed under ``grad``, and the gradient of its score."""

    def scored(x):
        results = f(x)
        return score(results), results

    gradients, results = lg.grad(scored, has_aux=True)(x)
    return results, gradients


def dot(a, b):
    return sum(np.sum(x * y) for x, y in zip(pytree.leaves(a), pytree.leaves(b), strict=True))


def direction(x, seed=0):
    rng = np.random.default_rng(seed)
    return map_leaves(lambda leaf: rng.standard_normal(np.shape(leaf)).astype(leaf.dtype), x)


def curvature(f, x, v):
    """The Hessian of a scalar function times v, as a gradient of a gradient."""
    return lg.grad(lambda x: dot(lg.grad(f)(x), v))(x)


def cast(tree, dtype):
    return map_leaves(lambda a: a.astype(dtype) if a.dtype.kind == "f" else a, tree)


def slope(f, x, v, h=1e-6):
    """The central difference of f, which may give any pytree, along v."""
    above, below = (f(map_leaves(lambda a, d, s=s: a + s * d, x, v)) for s in (h, -h))
    return map_leaves(lambda a, b: np.asarray((a - b) / (2 * h)), above, below)


def forward_slope(f, x, v):
    """As ``slope``, with zeros for results that are not floats."""
    inexact = lambda y: np.asarray(y).dtype.kind in "fc"  # noqa: E731
    found = slope(lambda x: map_leaves(lambda y: y if inexact(y) else 0.0, f(x)), x, v)
    return map_leaves(lambda y, t: t if inexact(y) else np.zeros_like(y), f(x), found)


def one_by_one(f, in_axes=0):
    """``lg.vmap`` as a Python loop, for one axis, 0 or None, for each argument."""

    def mapped(*args):
        axes = in_axes if isinstance(in_axes, tuple) else [in_axes] * len(args)
        size = len(pytree.leaves(args[axes.index(0)])[0])
        each = [
            f(*[x if axis is None else map_leaves(lambda a, i=i: a[i], x) for x, axis in zip(args, axes)])
            for i in range(size)
        ]
        return map_leaves(lambda *ys: np.stack(ys), *each)

    return mapped


def named_leaves(tree):
    leaves, structure = pytree.flatten(tree)
    return dict(zip(pytree.leaf_names(structure, "result"), leaves))


def assert_same(actual, expected, tolerance=1e-10):
    """The same pytree, shapes and types, and the same values to a share of each leaf's size."""
    assert pytree.flatten(actual)[1] == pytree.flatten(expected)[1]
    for (name, a), e in zip(named_leaves(actual).items(), pytree.leaves(expected)):
        assert issubclass(type(a), np.ndarray | np.generic), f"{name} is a {type(a)}"
        e = np.asarray(e)
        assert (a.shape, a.dtype) == (e.shape, e.dtype), f"{name}: {a.dtype}{a.shape}, not {e.dtype}{e.shape}"
        if e.dtype.kind in "fc":
            size = np.max(np.abs(e[np.isfinite(e)]), initial=1)
            np.testing.assert_allclose(a, e, rtol=0, atol=tolerance * size, err_msg=name)
        else:
            np.testing.assert_array_equal(a, e, err_msg=name)


def assert_slopes(f, x, gradients, tolerance=1e-6):
    """Each leaf's gradient against a float64 central difference of f, along a random direction."""
    x = cast(x, np.float64)
    v, structure = pytree.flatten(direction(x))
    for k, (name, gradient) in enumerate(named_leaves(gradients).items()):
        alone = pytree.unflatten(structure, [d * (j == k) for j, d in enumerate(v)])
        margin = tolerance * (0.01 + float(np.linalg.norm(gradient)))
        assert np.sum(gradient * v[k]) == pytest.approx(slope(f, x, alone), abs=margin), name


def assert_like_loop(run, x, tolerance=1e-10):
    """``run(scan, x)`` gives the loop's results, with and without ``grad``, and the loop's gradients."""
    expected = run(loop, x)
    assert_same(run(lg.scan, x), expected, tolerance)
    results, gradients = results_and_gradients(lambda x: run(lg.scan, x), x)
    assert_same(results, expected, tolerance)
    assert_same(gradients, results_and_gradients(lambda x: run(loop, x), x)[1], tolerance)
    return gradients


def refused(pattern):
    """A deliberate error, whose message matches."""
    return pytest.raises((TypeError, ValueError, RuntimeError), match=f"(?s){pattern}")


@contextmanager
def threads(n):
    before = lg.get_threads()
    lg.set_threads(n)
    try:
        yield
    finally:
        lg.set_threads(before)


def normal(*shape, seed=0, dtype=np.float64):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def plain_while(cond_fun, body_fun, state, max_steps=None):
    while cond_fun(state):
        state = body_fun(state)
    return state


def plain_cond(pred, true_fun, false_fun, *operands):
    return true_fun(*operands) if pred else false_fun(*operands)


PLAIN_CONTROL_FLOW = {"while_loop": plain_while, "cond": plain_cond, "each": one_by_one}
