import copy
import dataclasses
import pickle

import numpy as np
import pytest

import loopgrad as lg
from loopgrad import pytree


class Masked(lg.nn.Cell):
    """A leaky cell with fixed connections. Its weights and state are float64, as careless NumPy gives."""

    w_in: np.ndarray
    w: np.ndarray
    norm: lg.nn.LayerNorm
    mask: np.ndarray = lg.nn.fixed()
    leak: float = lg.nn.fixed(0.5)

    def __init__(self, input_size, hidden_size, rng):
        self.w_in = rng.normal(size=(input_size, hidden_size))
        self.w = rng.normal(size=(hidden_size, hidden_size))
        self.w /= 2
        self.norm = lg.nn.LayerNorm(hidden_size)
        self.mask = rng.random(self.w.shape) < 0.5

    def initial_state(self, batch_size):
        return {"h": np.zeros((batch_size, len(self.w))), "age": np.zeros(batch_size)}

    def step(self, state, x):
        h = self.leak * state["h"] + np.tanh(self.norm(x @ self.w_in + state["h"] @ (self.w * self.mask)))
        return {"h": h, "age": state["age"] + 1}, h


XS = np.random.default_rng(0).normal(size=(6, 3, 2)).astype(np.float32)
LENGTHS = np.array([4, 0, 6])


@pytest.fixture
def layer():
    return lg.nn.Recurrent(Masked, 2, 4, num_layers=2, bidirectional=True, dropout=0.5)


def by_hand(cell, xs):
    state, ys = cell.initial_state(1), np.zeros((len(xs), 4))
    for t, x in enumerate(xs):
        state, ys[t : t + 1] = cell.step(state, x[None])
    return ys


def test_own_cell_is_stacked_and_run_both_ways_on_each_row_alone(layer):
    ys, state = layer(XS, lengths=LENGTHS)
    assert ys.dtype == state["h"].dtype == np.float32
    np.testing.assert_array_equal(state["age"], np.tile(LENGTHS, (4, 1)))
    for row, length in enumerate(LENGTHS):
        xs = XS[:length, row]
        for forward, backward in (layer.cells[:2], layer.cells[2:]):
            xs = np.hstack([by_hand(forward, xs), by_hand(backward, xs[::-1])[::-1]])
        np.testing.assert_allclose(ys[:length, row], xs, atol=1e-4)
        assert not ys[length:, row].any()


def test_stepping_all_layers_in_one_scan_equals_the_call(layer):
    stack = lg.nn.Recurrent(Masked, 2, 4, num_layers=3)
    states, ys = lg.scan(stack.step, stack.cell_states(3), XS)
    np.testing.assert_allclose(ys, stack(XS)[0], atol=1e-5)
    assert not stack.step(states, XS[0], masks=[1, 1, 0])[1].any()
    with pytest.raises(ValueError, match="bidirectional"):
        layer.step(layer.cell_states(3), XS[0])


def test_own_cell_has_the_right_gradient():
    layer = lg.nn.Recurrent(Masked, 2, 3, dtype=np.float64)
    lg.check_grad(lambda layer: np.sum(layer(XS, lengths=LENGTHS)[0] ** 2), layer)


def test_fixed_fields_are_left_alone(layer):
    grads = lg.grad(lambda layer: np.sum(layer(XS)[0] ** 2))(layer)
    after = lg.optim.AdamW(0.1).step(layer, grads)
    assert grads.cells[1].mask is after.cells[1].mask is layer.cells[1].mask
    assert after.cells[1].leak == 0.5
    assert (after.cells[1].w != layer.cells[1].w).all()
    with pytest.raises(ValueError, match="read-only"):
        layer.cells[0].mask[:] = True


def through_a_file(layer, folder, **options):
    lg.save(folder / "layer", layer)
    return lg.load(folder / "layer", **options)


@pytest.mark.parametrize(
    "duplicate",
    [
        lambda layer, _: pickle.loads(pickle.dumps(layer)),
        lambda layer, _: copy.deepcopy(layer),
        through_a_file,
        lambda layer, folder: through_a_file(
            layer, folder, like=lg.nn.Recurrent(Masked, 2, 4, 2, bidirectional=True, rng=9)
        ),
    ],
    ids=["pickle", "deepcopy", "load", "load-like"],
)
def test_copies_have_the_same_structure_masks_included(layer, duplicate, tmp_path):
    twin = duplicate(layer, tmp_path)
    assert pytree.flatten(twin)[1] == pytree.flatten(layer)[1]
    assert hash(pytree.flatten(twin)[1]) == hash(pytree.flatten(layer)[1])
    assert all(pytree.leaves(pytree.map_leaves(np.array_equal, twin, layer)))


def test_another_mask_is_another_structure(layer):
    cell = layer.cells[0]
    assert pytree.flatten(cell.replace(mask=~cell.mask))[1] != pytree.flatten(cell)[1]


def test_names(layer):
    assert {"w_l0", "mask_l1_reverse", "norm.bias_l1"} < set(layer.state_dict())
    assert pytree.leaf_names(pytree.flatten(layer)[1], "p")[0] == "p.cells[0].w_in"


def test_dropout_acts_between_layers_and_only_with_an_rng():
    layer = lg.nn.GRU(2, 4, num_layers=2, dropout=0.5)
    plain, plain_state = layer(XS)
    dropped, dropped_state = layer(XS, rng=1)
    np.testing.assert_array_equal(plain, layer.replace(dropout=0.0)(XS, rng=1)[0])
    np.testing.assert_array_equal(dropped, layer(XS, rng=1)[0])
    np.testing.assert_array_equal(plain_state[0], dropped_state[0])
    assert dropped.all() and not np.allclose(plain, dropped)


def test_dropout_keeps_the_mean_and_the_type():
    y = lg.nn.dropout(np.ones((300, 300), np.float32), 0.25, rng=0)
    assert y.dtype == np.float32
    assert (y == 0).mean() == pytest.approx(0.25, abs=0.01) and y.mean() == pytest.approx(1, abs=0.01)


@pytest.mark.filterwarnings("error")
def test_types_follow_the_widest_without_a_warning():
    layer = lg.nn.GRU(2, 4)
    assert layer(XS.astype(float))[1].dtype == np.float64
    assert layer(np.ones((5, 3, 2), int))[1].dtype == np.float32
    assert layer.astype(np.float64)(XS)[0].dtype == np.float64


def test_truncation_reaches_the_scan():
    layer = lg.nn.GRU(2, 4)
    g = lg.grad(lambda xs: np.sum(layer(xs, truncate=4)[1]))(XS)
    assert g[4:].all() and not g[:4].any()


def test_a_layer_of_layers_gets_an_init_and_cannot_be_changed():
    class Net(lg.nn.Layer):
        rnn: lg.nn.GRU
        head: lg.nn.Linear
        name: str = lg.nn.fixed("net")

    net = Net(lg.nn.GRU(2, 4), lg.nn.Linear(4, 1))
    assert list(net.state_dict())[3:] == ["rnn.bias_hh_l0", "head.weight", "head.bias"]
    with pytest.raises(dataclasses.FrozenInstanceError, match="replace"):
        net.name = "other"
    assert (net.replace(name="other").name, net.name) == ("other", "net")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"w": np.ones(2), "size": 2}, "no field 'size'.*fixed"),
        ({"w": np.ones(2, bool)}, "holds bool.*fixed"),
        ({"w": 3}, "holds int.*fixed"),
        ({}, "did not set the field 'w'"),
    ],
)
def test_mistakes_in_a_class_say_the_fix(fields, message):
    class Mistaken(lg.nn.Layer):
        w: np.ndarray

        def __init__(self):
            for name, value in fields.items():
                setattr(self, name, value)

    with pytest.raises((AttributeError, TypeError), match=message):
        Mistaken()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lg.nn.LSTM(3, 4)(XS), r"3 features.*\(6, 3, 2\)"),
        (lambda: lg.nn.LSTM(2, 4)(XS[0, 0]), r"\(T, B, input_size\)"),
        (lambda: lg.nn.LSTM(2, 4)(XS, np.zeros((1, 3, 4))), r"state\[0\] and state\[1\]"),
        (lambda: lg.nn.GRU(2, 4)(XS, np.zeros((3, 4))), r"\(1, 3, 4\).*\(3, 4\)"),
        (lambda: lg.nn.GRU(2, 0), "hidden_size"),
        (lambda: lg.nn.GRU(2, 4, dropout=2), "dropout"),
        (lambda: lg.nn.RNN(2, 4, nonlinearity="gelu"), "gelu"),
        (lambda: lg.nn.LSTM(2, 4, proj_size=2), "proj_size"),
        (lambda: lg.nn.Linear(3, 4)(XS), "3 features"),
    ],
)
def test_mistakes_in_a_call_name_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    "call",
    [
        lambda: lg.nn.RNN(3, 4, 1, "relu"),
        lambda: lg.nn.LSTM(3, 4, 2, False, True),
        lambda: lg.nn.Recurrent(Masked, 3, 4, 2, True),
        lambda: lg.nn.GRUCell(3, 4, False),
        lambda: lg.nn.Embedding(10, 4, 0),
        lambda: lg.nn.LayerNorm(4, 1e-5, False),
        lambda: lg.nn.dropout(XS, 0.5, False),
    ],
)
def test_positions_that_mean_something_else_in_pytorch_are_refused(call):
    with pytest.raises(TypeError, match=r"positional|keyword"):
        call()


def test_a_key_gives_each_layer_its_own_masks():
    layer, key = lg.nn.GRU(2, 4, 2, dropout=0.5, recurrent_dropout=0.5), lg.random.key(0)
    keys = lg.random.split(key, 3)
    each = np.stack([layer(XS, rng=key)[0] for key in keys])
    np.testing.assert_allclose(lg.vmap(lambda key: layer(XS, rng=key)[0])(keys), each, atol=1e-6)
    assert np.array_equal(layer(XS, rng=keys[0])[0], each[0]) and not np.allclose(each[0], each[1])
    y = lg.nn.dropout(np.ones((100, 100), np.float32), 0.25, key)
    assert y.dtype == np.float32 and y.max() == np.float32(4 / 3) and y.mean() == pytest.approx(1, abs=0.03)


def test_recurrent_dropout_needs_a_cell_that_takes_the_mask():
    class Echo(lg.nn.Cell):
        def __init__(self, input_size, hidden_size, rng):
            pass

        def initial_state(self, batch_size):
            return np.ones((batch_size, 4))

        def step(self, h, x):
            return np.ones_like(h), h

    class Masked(Echo):
        def step(self, h, x, mask=None):
            return h, h * mask

    with pytest.raises(ValueError, match=r"Echo.step\(self, state, x, mask=None\)"):
        lg.nn.Recurrent(Echo, 2, 4, recurrent_dropout=0.5)(XS, rng=0)
    ys, _ = lg.nn.Recurrent(Masked, 2, 4, recurrent_dropout=0.5)(XS, rng=0)
    assert set(ys.flat) == {0, 2} and (ys == ys[0]).all() and (ys[0] != ys[0, 0]).any()


def test_convolution_does_not_read_past_a_rows_length():
    layer, lengths = lg.nn.Conv1d(2, 4, 3, padding="same"), [6, 2, 4]
    ys = layer(np.where(lg.mask(lengths, 6)[..., None], XS, np.nan), lengths)
    for b, n in enumerate(lengths):
        np.testing.assert_allclose(ys[:n, b], layer(XS[:n, b]), atol=1e-6)


@pytest.mark.parametrize(
    ("call", "pattern"),
    [
        (lambda: lg.nn.Conv1d(3, 4, 2, groups=2), "groups"),
        (lambda: lg.nn.Conv1d(2, 4, 2, 2, "same"), "stride 1"),
        (lambda: lg.nn.Conv1d(2, 4, 2, padding=1, causal=True), "causal"),
        (lambda: lg.nn.Conv1d(2, 4, 7)(XS), "spans 7 steps"),
        (lambda: lg.nn.Conv1d(3, 4, 2)(XS), "3 features"),
        (lambda: lg.nn.Conv1d(2, 4, 2)(XS, [1]), "1 rows"),
        (lambda: lg.nn.GRU(2, 4, recurrent_dropout=2), "recurrent_dropout"),
    ],
)
def test_mistakes_in_convolution_and_recurrent_dropout(call, pattern):
    with pytest.raises(ValueError, match=pattern):
        call()
