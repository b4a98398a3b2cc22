import math
import pickle

import numpy as np
import pytest
import torch

import loopgrad as lg
from loopgrad import pytree

CASES = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    ("SGD", {"momentum": 0.9, "nesterov": True}),
    ("RMSprop", {}),
    ("RMSprop", {"momentum": 0.5, "centered": True, "weight_decay": 0.1, "alpha": 0.9}),
    ("Adam", {}),
    ("Adam", {"lr": 0.1, "betas": (0.5, 0.8), "eps": 0.01, "weight_decay": 0.1}),
    ("AdamW", {}),
    ("AdamW", {"lr": 0.1, "weight_decay": 0.3}),
]


def draw(seed):
    """One leaf is transposed, and large enough to be updated by machine code."""
    rng = np.random.default_rng(seed)
    return {"b": rng.normal(size=3), "w": rng.normal(size=(300, 250)).T, "z": np.array(rng.normal())}


@pytest.mark.parametrize(("name", "options"), CASES)
def test_steps_follow_pytorch(name, options):
    params, ours = draw(0), getattr(lg.optim, name)(**options)
    tensors = [torch.tensor(leaf) for leaf in params.values()]
    theirs = getattr(torch.optim, name)(tensors, **options)
    for seed in range(1, 6):
        grads, before = draw(seed), params
        kept = pytree.map_leaves(np.copy, (params, grads))
        params = ours.step(params, grads)
        np.testing.assert_equal((before, grads), kept)
        for tensor, grad in zip(tensors, grads.values()):
            tensor.grad = torch.tensor(grad)
        theirs.step()
    for leaf, tensor in zip(params.values(), tensors):
        np.testing.assert_allclose(leaf, tensor.numpy(), rtol=1e-11, atol=1e-13)


@pytest.mark.parametrize(("name", "options"), CASES[1::2])
def test_state_survives_a_file_and_a_pickle(name, options, tmp_path):
    first, second = (getattr(lg.optim, name)(**options) for _ in range(2))
    params = first.step(draw(0), draw(1))
    lg.save(tmp_path / "state", first.state_dict())
    second.load_state_dict(lg.load(tmp_path / "state"))
    third = pickle.loads(pickle.dumps(first))
    expected = first.step(params, draw(2))
    np.testing.assert_equal([second.step(params, draw(2)), third.step(params, draw(2))], [expected] * 2)


def test_the_rate_may_be_a_function_of_the_step():
    optimizer, x = lg.optim.SGD(lambda step: 10.0**step), 0
    for _ in range(3):
        x = optimizer.step(x, 1.0)
    assert x == -111 and type(x) is float


def test_cosine_schedule():
    schedule = lg.optim.CosineSchedule(3.0, steps=12, warmup=2)
    assert [schedule(step) for step in (0, 1, 2, 7, 12, 99)] == pytest.approx([1, 2, 3, 1.5, 0, 0])


def test_float32_stays_float32():
    new = lg.optim.Adam(np.float64(0.1)).step([np.ones(2, np.float32), np.float32(1)], [np.ones(2), 1.0])
    assert [leaf.dtype for leaf in new] == [np.float32] * 2


def test_averages_do_not_linger_as_subnormals():
    optimizer, x = lg.optim.Adam(), np.ones(1, np.float32)
    for step in range(1100):
        x = optimizer.step(x, x * (step == 0))
    assert optimizer.state_dict()["exp_avg"][0] == 0


def test_mistakes_name_the_cause():
    optimizer = lg.optim.Adam()
    with pytest.raises(ValueError, match=r"params\['w'\] has shape \(2,\).*\(1,\)"):
        optimizer.step({"w": np.ones(2)}, {"w": np.ones(1)})
    with pytest.raises(ValueError, match="nested as params"):
        optimizer.step({"w": np.ones(2)}, {"v": np.ones(2)})
    with pytest.raises(TypeError, match="fixed"):
        optimizer.step(np.ones(2, bool), np.ones(2))
    optimizer.step(np.ones(2), np.ones(2))
    with pytest.raises(ValueError, match="one optimizer serves one model"):
        optimizer.step(np.ones(3), np.ones(3))
    with pytest.raises(ValueError, match="lr"):
        lg.optim.SGD(-1)


@pytest.mark.parametrize(("scale", "dtype"), [(1, np.float32), (1e30, np.float32), (1e200, np.float64)])
def test_clipping_at_any_magnitude(scale, dtype):
    clipped = lg.optim.clip_by_global_norm([np.array([3 * scale], dtype), np.array([[4 * scale]], dtype)], 2)
    assert [leaf.item() for leaf in clipped] == pytest.approx([1.2, 1.6])
    assert clipped[0].dtype == dtype


def test_clipping_leaves_small_gradients_and_nans():
    assert lg.optim.clip_by_global_norm([3.0, 4.0], 6) == [3.0, 4.0]
    assert math.isnan(lg.optim.clip_by_global_norm([math.nan, 4.0], 1)[0])


@pytest.mark.parametrize("scale", [0, 1e-30, 1, 1e30])
def test_the_norm_of_many_float32s_is_accurate(scale):
    assert lg.optim.global_norm(np.full(10**6, scale, np.float32)) == pytest.approx(1000 * scale, 1e-5, 0)


def test_plain_descent_on_a_huge_weight():
    p, g = np.random.default_rng(0).random((2, 1001, 700), np.float32)
    np.testing.assert_array_equal(lg.optim.SGD(0.1).step(p.T, g.T), (p - 0.1 * g).T, strict=True)
