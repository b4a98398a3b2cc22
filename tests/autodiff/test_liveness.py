"""A zero cancels an infinite slope only where a choice made it zero. Elsewhere the result is true, or NaN."""

from functools import cache

import numpy as np
import pytest

import loopgrad as lg
from loopgrad.graph.trace import to_graph
from tests.support.oracle import assert_same, normal

nan = np.nan
W = np.array([[1.0, -2.0], [0.5, 3.0]])
KEEP = np.array([0.0, 1.0])


@lg.custom_vjp
def square(x):
    return x * x


square.defvjp(lambda x: (x * x, x), lambda x, g: (2 * x * g,))

# An expression in x of shape (rows, 2), and the slope of its sum for the first column at x = (0, 4).
# Where the slope is in a list, a zero that no choice made meets an infinite slope: NaN is right too.
CASES = {
    "(np.sqrt(x) * 3) ** 2": [9],
    "np.cos(np.sqrt(x))": [-0.5],
    "np.cbrt(x) ** 3": [1],
    "np.cbrt(x**3)": [1],
    "(x**0.25) ** 4": [1],
    "np.exp(np.log(x))": [1],
    "1 / (1 / x + 1)": [1],
    "np.sin(np.arccos(1 - x)) ** 2": [2],
    "square(np.sqrt(x))": [1],
    "abs(np.sqrt(x + 0j) * 2) ** 2": [4],
    "((np.sqrt(x) * KEEP[::-1]) @ W) ** 2": [5],
    "np.where(x < 1, np.cos(np.sqrt(x)), 0)": [-0.5],
    "np.where(x > 0, np.sqrt(x), 0) + np.cos(np.sqrt(x))": [-0.5],
    "np.where(x > 0, (y := np.sqrt(x)), np.cos(y))": [-0.5],
    "np.where(x > 0, np.cos(np.sqrt(x)), 0)": 0,
    "np.where(x > 0, square(np.sqrt(x)), 0)": 0,
    "np.where(x > 0, abs(np.sqrt(x + 0j) * 2) ** 2, 0)": 0,
    "np.maximum(np.sqrt(x), 1) ** 2": 0,
    "np.clip(np.log(x), -1, 9) ** 2": 0,
    "lg.relu(np.sqrt(x) - 1) ** 2": 0,
    "np.cos(np.maximum(x - 1, 0) ** 0.7)": 0,
    "np.max(np.sqrt(x), -1) ** 2": 0,
    "np.cos(np.sqrt(x)) * KEEP": 0,
    "np.cos(np.sqrt(x * (x > 0)) * (x > 0))": 0,
    "np.cos(np.sqrt(x) @ KEEP)": 0,
    "np.cos(np.sqrt(x)[:, 1])": 0,
    "np.cos(np.sqrt(x)[:, [1, 1]])": 0,
    "np.cos(np.concatenate([x, np.sqrt(x)], -1).reshape(-1, 2, 2).mT[:, 1])": 0,
    "np.cos(np.cumsum(np.sqrt(x)[:, ::-1], -1)[:, 0])": 0,
    "np.where(x > 0, np.tanh(np.sqrt(x)[:, :, None] @ W[:1]).sum(-1), 0)": 0,
    "np.where(x > 0, (y := np.sqrt(x)), np.floor(y))": 0,
}
FUNCTIONS = [eval(f"lambda x: {call}") for call in CASES]
X = np.array([[0.0, 4.0]] * 3)


def outside(xs):
    return [f(x) for f, x in zip(FUNCTIONS, xs)]


def in_a_step(xs):
    return lg.scan(lambda xs, _: (xs, outside(xs)), xs, steps=1)[1]


def total(run):
    return lambda xs: sum(np.sum(y) for y in run(xs))


def first_column():
    return [np.array([[1.0, 0.0]] * 3) for _ in CASES]


def forward(run):
    return lambda xs: [np.sum(t) / 3 for t in lg.jvp(run, (xs,), (first_column(),))[1]]


def reverse(run):
    return lambda xs: [g[0, 0] for g in lg.grad(total(run))(xs)]


WAYS = {
    "grad": reverse(outside),
    "grad of a step": reverse(in_a_step),
    "jit": lg.jit(reverse(outside)),
    "vmap": lambda xs: [g[1] for g in lg.vmap(reverse(outside))([np.stack([x, x]) for x in xs])],
    "jvp": forward(outside),
    "jvp of a step": forward(in_a_step),
}


@cache
@np.errstate(all="ignore")
def slopes(way):
    return WAYS[way]([X] * len(CASES))


def assert_right(found, right):
    if not isinstance(right, list):
        assert found == pytest.approx(right)
    elif not np.isnan(found):
        assert found == pytest.approx(right[0])


@pytest.mark.quick_cases(21)
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("k", range(len(CASES)), ids=list(CASES))
def test_first_derivatives(k, way):
    call, right = list(CASES.items())[k]
    if "jvp" in way and call in ("np.cos(np.sqrt(x)) * KEEP", "np.cos(np.sqrt(x) @ KEEP)"):
        right = [right]  # forwards, the tangent is infinite before it meets the factor of 0
    assert_right(slopes(way)[k], right)


SECOND = {
    "np.cos(np.sqrt(x @ x))": [-1],
    "np.cos(np.cbrt(x**3)).sum()": [-1],
    "abs(x**2).sum()": [2],
    "np.linalg.norm(x**2)": [2],
    "(np.sqrt(x @ x) * 2) ** 2": [8],
    "(abs(x) * x).sum()": [nan],
    "abs(lg.relu(x - 1)).sum()": 0,
    "((np.exp(x) - 1) ** 2).sum()": 2,
    "np.where(x > 0, np.tanh(np.sqrt(x)) ** 3, x**2).sum()": 2,
    "np.where(x[0] > 0, np.cos(np.sqrt(x) @ W), x**2).sum()": 2,
    "np.cos(np.maximum(x - 1, 0) ** 0.7).sum()": 0,
    "np.cos(np.sqrt(lg.relu(x))).sum()": 0,
    "np.cos(np.sqrt(x + KEEP))[1] + x @ x": 2,
}


@pytest.mark.parametrize(
    "stepped", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["outside", "inside"]
)
@pytest.mark.parametrize("call", SECOND)
@np.errstate(all="ignore")
def test_second_derivatives_in_every_order_of_modes(call, stepped):
    f, zero, v = eval(f"lambda x: {call}"), np.zeros(2), np.array([1.0, 0.0])
    loss = (lambda x: lg.scan(lambda x, _: (x, f(x)), x, steps=1)[1][0]) if stepped else f
    modes = (lambda f: lambda x: lg.grad(f)(x)[0]), (lambda f: lambda x: lg.jvp(f, (x,), (v,))[1])
    assert_right(lg.hessian(loss)(zero)[0, 0], SECOND[call])
    for inner in modes:
        for outer in modes:
            assert_right(outer(inner(loss))(zero), SECOND[call])


def roots_of(place, v, **options):
    """The states and outputs of a scan that adds up ``sqrt(v)``, which it takes at one place or another."""
    h, xs = np.zeros((3, 2)), np.ones((4, 3, 2))
    if place == "in the step":
        return lg.scan(lambda h, x: (h + np.sqrt(x),) * 2, h, xs * v, **options)
    if place == "as an x":
        return lg.scan(lambda h, x: (h + x,) * 2, h, np.sqrt(xs * v), **options)
    if place == "as a const":
        root = np.sqrt(v)
        return lg.scan(lambda h, x: (h + x * root,) * 2, h, xs, **options)
    return lg.scan(lambda h, x: (h * x,) * 2, np.sqrt(v), xs, **options)


OPTIONS = [{}, {"lengths": np.array([4, 2, 3])}, {"truncate": 3, "memory": 0, "reverse": True}]


@pytest.mark.quick_cases(5)
@pytest.mark.parametrize("options", OPTIONS, ids=["plain", "lengths", "truncated in stretches"])
@pytest.mark.parametrize("place", ["in the step", "as an x", "as a const", "as the first state"])
@np.errstate(all="ignore")
def test_a_choice_outside_a_scan_counts_for_its_own_entries_only(place, options):
    v, used = np.array([[0.0, 0], [0, 1], [1, 0]]), np.array([[False, True], [False, True], [True, False]])

    def loss(v):
        return np.sum(np.where(used, np.cos(roots_of(place, v, **options)[1]), 0))

    right = lg.grad(loss)(np.where(v == 0, 1.0, v))
    right[0, 1] = nan
    assert_same(lg.grad(loss)(v), right)
    if not options:
        assert_same(lg.jit(lg.grad(loss))(v), right)


@pytest.mark.parametrize("memory", [None, 0])
@np.errstate(all="ignore")
def test_padding_and_unused_outputs_are_choices(memory):
    lengths = np.array([3, 1])
    xs = np.where(lg.mask(lengths, 3), 2.0, 0)

    def padded(xs):
        step = lambda h, x: (np.sin(h + x),) * 2  # noqa: E731
        return np.sqrt(lg.scan(step, np.zeros(2), np.log(xs), lengths=lengths, memory=memory)[1]).sum()

    def last_state_unused(xs):
        return lg.scan(lambda h, x: (np.cos(h + np.sqrt(x)), h), np.ones(2), xs, memory=memory)[1].sum()

    assert_same(lg.grad(padded)(xs), lg.grad(padded)(np.full((3, 2), 2.0)))
    assert lg.jvp(padded, (xs,), (np.ones((3, 2)),))[1] == pytest.approx(lg.grad(padded)(xs).sum())
    xs = np.array([[1.0, 1], [1, 1], [0, 0]])
    assert_same(lg.grad(last_state_unused)(xs), lg.grad(last_state_unused)(np.ones((3, 2))))


@np.errstate(all="ignore")
def test_a_zero_tangent_is_followed_from_one_step_to_the_next():
    def f(x):
        return lg.scan(lambda h, _: (h**3, np.cbrt(h)), x, steps=2)[1][1]

    assert np.isnan(lg.jvp(f, (np.zeros(2),), (KEEP,))[1]).tolist() == [False, True]


@np.errstate(all="ignore")
def test_a_jacobian_keeps_its_rows_apart():
    assert lg.jacobian(np.sqrt)(np.array([0.0, 4.0])).tolist() == [[np.inf, 0], [0, 0.25]]


def test_a_loss_without_choices_adds_no_mask_to_the_backward_loop():
    def carried_masks(loss):
        def step(h, x):
            h = np.tanh(h + x)
            return (h / np.sqrt(np.sum(h * h, -1, keepdims=True) + 1),) * 2

        gradient = lg.grad(lambda xs: loss(lg.scan(step, np.zeros((3, 5)), xs)[1]))
        graph, _ = to_graph(lambda xs: [gradient(xs)], [normal(4, 3, 5)], keeps_loops=True)
        back = [node.params["loop"] for node in graph.nodes if "loop" in node.params][-1]
        return [x.shape for x in back.step.inputs if x.dtype == bool]

    assert carried_masks(lambda ys: np.mean(lg.cross_entropy(ys, np.zeros((4, 3), int)))) == []
    assert carried_masks(lambda ys: np.sum(ys.sum(-1) * lg.mask([4, 1, 2], 4))) == [(3, 1), (3, 1)]


def test_a_ring_buffer_needs_no_mask_and_hides_no_infinite_slope():
    def loss(xs, f):
        def step(state, x):
            buffer, t = state
            buffer = buffer.copy()
            y = np.cos(buffer[t % 50])
            buffer[(t + 1) % 50] = f(x)
            return (buffer, t + 1), y

        return np.sum(lg.scan(step, (np.zeros(50), 0), xs)[1][1:])

    xs = np.array([0.0, 4.0, 1.0])
    slope = -np.sin(2) / 4
    np.testing.assert_allclose(lg.grad(loss)(xs, np.sqrt), [np.nan, slope, 0])
    np.testing.assert_allclose(lg.grad(loss)(xs, lambda x: np.where(x > 0, np.sqrt(x), 0)), [0, slope, 0])
    assert "loop over (50,): cast" not in lg.jit(lg.grad(loss)).program(xs, np.sqrt).plan
