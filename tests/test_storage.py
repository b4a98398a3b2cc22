import collections
import os

import numpy as np
import pytest
import scipy.optimize
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import loopgrad as lg
from loopgrad import pytree

Pair = collections.namedtuple("Pair", "left right")

arrays = hnp.arrays(
    st.sampled_from([np.float32, np.float64, np.int32, bool]),
    hnp.array_shapes(min_dims=0, min_side=0, max_side=3),
)
leaves = st.one_of(
    arrays, arrays.map(np.transpose), st.floats(), st.integers(-9, 9), st.just(np.float32(2)), st.none()
)
keys = st.sampled_from(["a", "a.b", "b", "", "__metadata__", "가", 1, "1", (1, "x")])
any_nest = st.recursive(
    leaves,
    lambda part: st.one_of(
        st.lists(part, max_size=3),
        st.tuples(part),
        st.builds(Pair, part, part),
        st.dictionaries(keys, part, max_size=3),
    ),
    max_leaves=8,
)


@given(any_nest)
def test_any_nest_comes_back(tmp_path_factory, nest):
    path = tmp_path_factory.mktemp("nest") / "file"
    lg.save(path, nest)
    for back in (lg.load(path), lg.load(path, like=nest)):
        assert repr(back) == repr(nest)
        np.testing.assert_equal(back, nest)


def test_views_and_clashing_names(tmp_path):
    block = np.arange(24.0).reshape(4, 6)
    nest = {"a.b": block.T, "a": {"b": block[::-2, 1::2]}, "c": np.broadcast_to(block[0], (2, 6))}
    lg.save(tmp_path / "file", nest)
    back = lg.load(tmp_path / "file")
    np.testing.assert_equal(back, nest)
    assert back["c"].flags.writeable


def test_a_relu_layer_stays_one(tmp_path):
    lg.save(tmp_path / "file", {"net": lg.nn.RNN(2, 3, nonlinearity="relu")})
    for like in (None, {"net": lg.nn.RNN(2, 3)}):
        assert lg.load(tmp_path / "file", like)["net"].cells[0].nonlinearity == "relu"


def test_a_fixed_function_comes_from_like(tmp_path):
    class Squashed(lg.nn.Layer):
        w: np.ndarray
        f: object = lg.nn.fixed()

    lg.save(tmp_path / "file", Squashed(np.ones(2), np.tanh))
    with pytest.raises(ValueError, match="like="):
        lg.load(tmp_path / "file")
    back = lg.load(tmp_path / "file", like=Squashed(np.zeros(2), np.tanh))
    assert back.f is np.tanh and back.w.all()


@pytest.mark.parametrize(
    ("like", "message"),
    [
        ({"w": np.ones(3)}, r"w has shape \(2,\).*\(3,\)"),
        ({"v": np.ones(2)}, "missing keys: v; unused keys: w"),
    ],
)
def test_a_file_that_does_not_fit_is_refused(tmp_path, like, message):
    lg.save(tmp_path / "file", {"w": np.ones(2)})
    with pytest.raises(ValueError, match=message):
        lg.load(tmp_path / "file", like=like)


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    lg.save(tmp_path / "file", [1.0])
    with pytest.raises(TypeError, match=r"cannot store 0 \(SGD\)"):
        lg.save(tmp_path / "file", [lg.optim.SGD()])
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match=r"No space.*file"):
        lg.save(tmp_path / "file", [2.0])
    assert lg.load(tmp_path / "file") == [1.0]
    assert os.listdir(tmp_path) == ["file"]


def test_saving_keeps_a_link_and_the_permissions(tmp_path):
    (tmp_path / "file").touch(0o600)
    (tmp_path / "link").symlink_to("file")
    lg.save(tmp_path / "link", [1.0])
    assert lg.load(tmp_path / "file") == [1.0]
    assert (tmp_path / "file").stat().st_mode & 0o777 == 0o600


def test_flatten_gives_back_the_types():
    nest = {"layer": lg.nn.Linear(2, 3), "k": 2, "w": np.arange(6.0).reshape(2, 3).T}
    vector, unflatten = lg.flatten(nest)
    back = unflatten(vector)
    assert vector.dtype == np.float64 and vector.shape == (16,)
    assert back["layer"].weight.dtype == np.float32 and type(back["k"]) is float
    np.testing.assert_equal(pytree.leaves(back), pytree.leaves(nest))
    with pytest.raises(ValueError, match=r"\(16,\)"):
        unflatten(vector[1:])


def test_flatten_serves_scipy():
    start, unflatten = lg.flatten({"a": 0.0, "b": np.zeros(2)})

    def loss(vector):
        p = unflatten(vector)
        return (p["a"] - 1) ** 2 + np.sum((p["b"] - np.array([2, 3])) ** 2)

    found = scipy.optimize.minimize(lg.value_and_grad(loss), start, jac=True, method="L-BFGS-B")
    np.testing.assert_allclose(found.x, [1, 2, 3], atol=1e-6)


def test_a_file_from_before_a_field_with_a_default(tmp_path, monkeypatch):
    layer = lg.nn.GRU(2, 3)
    monkeypatch.setattr(lg.nn.GRU, "fixed_fields", tuple(set(layer.fixed_fields) - {"recurrent_dropout"}))
    lg.save(tmp_path / "old", layer)
    monkeypatch.undo()
    assert b"recurrent_dropout" not in (tmp_path / "old").read_bytes()
    assert lg.flatten(lg.load(tmp_path / "old"))[0].tolist() == lg.flatten(layer)[0].tolist()
    assert repr(lg.load(tmp_path / "old")) == repr(layer)
