import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import loopgrad as lg
from loopgrad import pytree

WORKED = {"wx": 0.5, "wh": 0.8, "b1": 0.1, "w2": 1.5, "b2": -0.2}


def worked(p, X, Y):
    def step(H, x):
        a = p["wx"] * x + p["wh"] * H + p["b1"]
        H = np.tanh(a)
        return H, p["w2"] * H + p["b2"]

    return np.sum((lg.scan(step, 0.0, X)[1] - Y) ** 2) / 2


def decay(rate, steps, every=False, dtype=np.float32, **options):
    def loss(h):
        last, ys = lg.scan(lambda h, _: (dtype(rate) * h,) * 2, h, steps=steps, **options)
        return np.sum(ys if every else last)

    return lg.gradient_flow(loss, np.ones((2, 2), dtype))[0]


def test_worked_example():
    X, Y = np.array([1.0, 0, -1]), np.array([1, 0, 0.5])
    (flow,) = lg.gradient_flow(worked, WORKED, X, Y)
    assert_allclose(flow.states, [0.537050, 0.485106, -0.011915], atol=1e-6)
    assert_allclose(flow.deltas, [-0.634360, -0.069837, -1.076809], atol=1e-6)
    assert_allclose(flow.norms, np.abs(flow.deltas))
    assert_allclose(flow.own, (np.array([0.605574, 0.527658, -0.217872]) - Y) * 1.5, atol=1e-5)
    assert_allclose(flow.carried, [*(flow.deltas * 0.8 * (1 - flow.states**2))[1:], 0])
    sums = [flow.terms(f"p['{name}']").sum() for name in WORKED]
    assert_allclose(sums, [0.625259, -0.550972, -1.581455, 0.052697, -0.584640], atol=1e-6)
    assert_allclose(flow.shares["p['wx']"], np.abs(flow.deltas * (1 - flow.states**2) * X))
    assert list(flow.values) == ["a", "H"]
    assert_allclose(np.tanh(flow.values["a"]), flow.states)


def test_weights_may_be_passed_by_name():
    (flow,) = lg.gradient_flow(worked, Y=np.array([1, 0, 0.5]), X=np.array([1.0, 0, -1]), p=WORKED)
    assert_allclose(flow.terms("p['wh']").sum(), -0.550972, atol=1e-6)


def torch_lstm(cell, xs, targets, reverse, truncate):
    """One row's states and their gradients, in input order, from a loop with ``retain_grad``."""
    wi, wh, bi, bh = (torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in pytree.leaves(cell))
    h = c = torch.zeros(wh.shape[1], dtype=torch.float64)
    kept, loss = {}, 0
    for k, t in enumerate(range(len(xs))[:: -1 if reverse else 1]):
        if truncate and k % truncate == 0:
            h, c = h.detach(), c.detach()
        i, f, g, o = (wi @ torch.tensor(xs[t]).double() + bi + wh @ h + bh).chunk(4)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        kept[t] = h, c
        h.retain_grad(), c.retain_grad()
        loss = loss + (h * torch.tensor(targets[t])).sum()
    (loss + (c**2).sum()).backward()
    return (
        np.array([[get(kept[t][i]).numpy() for t in sorted(kept)] for i in (0, 1)])
        for get in (torch.detach, lambda x: x.grad)
    )


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(
    ("lengths", "reverse", "truncate"),
    [(None, False, None), (None, True, 3), ([7, 0, 4], False, 2), ([2, 7, 5], True, 3), ([4], False, None)],
)
def test_lstm_agrees_with_pytorch(lengths, reverse, truncate):
    rng, rows = np.random.default_rng(0), len(lengths or "...")
    cell = lg.nn.LSTM(2, 3).cells[0]
    xs, targets = rng.normal(size=(7, rows, 2)).astype(np.float32), rng.normal(size=(7, rows, 3))
    real = lg.mask(lengths or [7] * rows, 7)
    xs[~real] = np.nan

    def loss(cell):
        options = {"lengths": lengths, "reverse": reverse, "truncate": truncate}
        (_, c), ys = lg.scan(cell.step, cell.initial_state(rows), xs, **options)
        return np.sum(ys * targets) + np.sum(c**2)

    (flow,) = lg.gradient_flow(loss, cell)
    for row, n in enumerate(real.sum(0)):
        if n:
            states, deltas = torch_lstm(cell, xs[:n, row], targets[:n, row], reverse, truncate)
            assert_allclose(np.array(flow.states)[:, :n, row], states, atol=1e-7)
            assert_allclose(np.array(flow.deltas)[:, :n, row], deltas, atol=1e-7)
            still = 0 if reverse else states[:, -1:]
            assert_allclose(np.array(flow.states)[:, n:, row] - still, 0, atol=1e-7)
    assert not np.array(flow.deltas)[:, ~real].any()
    assert_allclose(flow.norms, np.sqrt((np.array(flow.deltas) ** 2).sum((0, 2, 3))))
    assert_allclose(np.array(flow.own) + flow.carried, flow.deltas, atol=1e-12)
    assert_allclose(flow.own[0], targets * real[..., None], atol=1e-12)
    assert_allclose(
        flow.values["o"] * np.tanh(flow.values["c"]), flow.states[0] * real[..., None], atol=1e-12
    )
    assert flow.gates == ["i", "f", "g", "o"]
    grads = lg.grad(loss)(cell)
    for name in ("weight_ih", "weight_hh", "bias_hh"):
        terms = flow.terms(f"cell.{name}")
        assert_allclose(terms.sum(0), getattr(grads, name), atol=1e-5)
        assert_allclose(flow.shares[f"cell.{name}"], np.linalg.norm(terms.reshape(7, -1), axis=1))
    assert flow.trend in ("holds", "vanishes")


@pytest.mark.slow
def test_one_flow_for_each_layer_and_direction():
    layer = lg.nn.GRU(2, 3, num_layers=2, bidirectional=True)
    xs = np.random.default_rng(0).normal(size=(5, 2, 2)).astype(np.float32)
    flows = lg.gradient_flow(lambda layer: np.sum(layer(xs)[0] ** 2), layer)
    assert [f.title for f in flows] == ["GRUCell 1", "GRUCell 1, reverse", "GRUCell 2", "GRUCell 2, reverse"]
    ys = layer(xs)[0]
    assert_allclose(np.concatenate([flows[2].states, flows[3].states], -1), ys, atol=1e-6)
    assert_allclose(flows[3].own, 2 * ys[..., 3:], atol=1e-6)
    grads = lg.grad(lambda layer: np.sum(layer(xs)[0] ** 2))(layer)
    assert_allclose(flows[1].terms("layer.cells[1].weight_hh").sum(0), grads.cells[1].weight_hh, atol=1e-5)


def test_norms_are_true_down_to_1e_300_for_float32():
    flow = decay(0.5, 1000)
    assert flow.deltas.dtype == np.float64
    assert_allclose(flow.norms, 2 * 0.5 ** np.arange(1000)[::-1], rtol=1e-12)
    assert flow.norms[0] < 1e-300
    assert_allclose(decay(2, 1000).norms[0], 2.0**1000, rtol=1e-12)


def test_no_cast_narrows_the_gradient():
    @lg.custom_vjp
    def same(x):
        return x.astype(np.float32)

    same.defvjp(lambda x: (same(x), None), lambda _, g: (g.astype(np.float32),))

    def loss(rate):
        _, lower = lg.scan(lambda h, x: (x, x), np.float32(0), np.ones(300, np.float32))
        step = lambda h, x: (same((rate * h + x).astype(np.float32)), None)  # noqa: E731
        return lg.scan(step, np.float32(0), lower.astype(np.float32))[0]

    for flow in lg.gradient_flow(loss, np.float32(0.25)):
        assert_allclose(flow.norms, 0.25 ** np.arange(300)[::-1], rtol=1e-12)


def test_scan_that_reads_no_weight_and_counts_in_integers():
    def loss():
        step = lambda s, x: ({"h": 0.5 * s["h"] + x, "n": s["n"] + 1}, s["n"])  # noqa: E731
        return lg.scan(step, {"h": 0, "n": 0}, np.ones(3))[0]["h"], "anything"

    (flow,) = lg.gradient_flow(loss)
    assert flow.deltas["h"].tolist() == [0.25, 0.5, 1]
    assert flow.deltas["n"].tolist() == [0, 0, 0]
    assert flow.states["n"].tolist() == [1, 2, 3]
    assert flow.shares == {}


@pytest.mark.parametrize("options", [{}, {"lengths": [4, 2], "reverse": True, "truncate": 3}])
def test_step_that_is_not_compiled_gives_the_same_flow(options):
    rng = np.random.default_rng(0)
    table, w, ids = rng.normal(size=(5, 3)), rng.normal(size=(3, 3)), rng.integers(5, size=(4, 2))

    def loss(w, look_up):
        def step(state, i):
            c = state[1] * 0.5 + np.tanh(look_up(i) + state[0] @ w)
            return (np.sin(c), c), c**2

        (h, _), ys = lg.scan(step, (np.zeros((2, 3)),) * 2, ids, **options)
        return np.sum(ys) + np.sum(h)

    (fast,) = lg.gradient_flow(loss, w, lambda i: lg.take(table, i))
    with pytest.warns(UserWarning, match="not compiled"):
        (slow,) = lg.gradient_flow(loss, w, lambda i: table[i])
    for name in ("states", "deltas", "own", "carried", "norms", "echo"):
        assert_allclose(getattr(slow, name), getattr(fast, name), atol=1e-12)


@np.errstate(over="ignore")
def test_verdicts():
    fading = decay(0.5, 50)
    assert (fading.trend, fading.reach) == ("vanishes", 6)
    assert "reaches 6 steps back" in fading.verdict and "about 0.5 on average" in fading.verdict
    assert decay(1.5, 50).trend == "explodes"
    assert (decay(1, 50).trend, decay(1, 50).reach) == ("holds", 49)
    assert "would vanish within 7 steps" in decay(0.5, 4).verdict
    assert decay(0, 5).trend == "vanishes"
    assert "NaN or infinite from 31 steps back" in decay(1e10, 50).verdict
    cut = decay(1, 50, truncate=10)
    assert (cut.trend, cut.reach) == ("holds", 9) and "truncate=10" in cut.verdict
    assert decay(1, 0).trend == "none"


def test_a_small_part_that_is_carried_all_the_way_has_not_vanished():
    def loss(weight):
        last, _ = lg.scan(lambda h, _: (np.array([0.1, 1]) * h, None), np.ones(2), steps=30)
        return last[0] + weight * last[1]

    (flow,) = lg.gradient_flow(loss, 1e-3)
    assert (flow.trend, flow.reach) == ("holds", 29) and "but then holds" in flow.verdict
    assert "vanish" not in lg.gradient_flow(loss, 0.2)[0].verdict
    assert lg.gradient_flow(loss, 1e-9)[0].trend == "vanishes"


def test_loss_at_every_step_hides_no_vanishing_and_feigns_no_explosion():
    flow = decay(0.5, 50, every=True)
    assert flow.norms.min() >= 2
    assert (flow.trend, flow.reach) == ("vanishes", 6)
    assert decay(1, 500, every=True).trend == "holds"

    def after_warm_up(h):
        return np.sum(lg.scan(lambda h, _: (0.5 * h,) * 2, h, steps=100)[1][30:])

    (flow,) = lg.gradient_flow(after_warm_up, 1.0)
    assert flow.reach == 6 and "the total reaches 76 steps back" in flow.verdict


@pytest.mark.parametrize("reverse", [False, True])
def test_distance_counts_from_each_rows_own_end(reverse):
    flow = decay(0.5, 30, lengths=[30, 12], reverse=reverse)
    assert_allclose(flow.by_distance, 0.5 ** np.arange(30) * np.where(np.arange(30) < 12, 2, 2**0.5))


def test_mistakes():
    with pytest.raises(TypeError, match="one number"):
        lg.gradient_flow(lambda h: lg.scan(lambda h, _: (h, h), h, steps=2)[1], np.ones(3))
    with pytest.raises(ValueError, match="rows of this step interact"):
        mixing = lambda h, _: (h - h.mean(0), None)  # noqa: E731
        lg.gradient_flow(lambda h: lg.scan(mixing, h, steps=2, lengths=[1, 2])[0].sum(), np.ones((2, 3)))
    with pytest.raises(KeyError, match="reads no weight"):
        decay(1, 2).terms("w")


@pytest.mark.parametrize("seed", range(10))
def test_the_stated_rate_gives_the_stated_reach(seed):
    rng = np.random.default_rng(seed)
    factors = np.concatenate([rng.uniform(0.7, 0.85, 60), rng.uniform(0.1, 1.1, seed)])

    def loss(h):
        return lg.scan(lambda h, factor: (factor * h, None), h, factors)[0]

    (flow,) = lg.gradient_flow(loss, 1.0)
    rate = float(flow.verdict.partition("by about ")[2].split()[0])
    assert rate**flow.reach >= 0.01 > rate ** (flow.reach + 1)


def test_a_step_that_a_flow_met_first_is_still_compiled_in_training(monkeypatch):
    def loss(w):
        return lg.scan(lambda h, x: (np.tanh(0.8137 * w * h + x), None), 0.0, np.ones(5))[0]

    lg.gradient_flow(loss, np.float64(0.5))
    monkeypatch.setattr("loopgrad.compiler.eager.evaluate", lambda *_: pytest.fail("the loop ran in NumPy"))
    assert lg.grad(loss)(np.float64(0.5)) > 0
