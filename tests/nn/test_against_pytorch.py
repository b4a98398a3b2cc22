"""From the same weights, layers give PyTorch's outputs and gradients, and the weights travel both ways."""

import numpy as np
import pytest
import safetensors.torch
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import loopgrad as lg
from loopgrad import pytree

T, B, INPUTS, H = 7, 4, 3, 5
LENGTHS = np.array([3, 7, 1, 5])
KINDS = [
    ("RNN", {}),
    ("RNN", {"nonlinearity": "relu"}),
    ("RNN", {"bias": False}),
    ("GRU", {}),
    ("GRU", {"bias": False}),
    ("LSTM", {}),
    ("LSTM", {"bias": False}),
]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_close(ours, theirs, tolerance=2e-5):
    for mine, other in zip(pytree.leaves(ours), pytree.leaves(theirs), strict=True):
        other = other.detach().numpy()
        assert (mine.shape, mine.dtype) == (other.shape, other.dtype)
        np.testing.assert_allclose(mine, other, rtol=tolerance, atol=tolerance)


def unknowable(options):
    """The options that weights cannot tell."""
    return {name: value for name, value in options.items() if name != "bias"}


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(("kind", "options"), KINDS)
@pytest.mark.parametrize("deep", [False, True], ids=["plain", "stacked-bidirectional-ragged"])
def test_outputs_and_every_gradient(kind, options, deep):
    theirs = getattr(torch.nn, kind)(INPUTS, H, num_layers=1 + deep, bidirectional=deep, **options)
    layer = getattr(lg.nn, kind).from_state_dict(theirs.state_dict(), **unknowable(options))
    xs = torch.randn(T, B, INPUTS, requires_grad=True)
    first = pytree.map_leaves(
        lambda leaf: torch.randn(leaf.shape, requires_grad=True), layer.initial_state(B)
    )

    def total(ys, state):
        return (ys * ys).sum() + sum((k + 1) * (leaf**3).sum() for k, leaf in enumerate(pytree.leaves(state)))

    packed = pack_padded_sequence(xs, LENGTHS, enforce_sorted=False) if deep else xs
    ys, state = theirs(packed, first)
    ys = pad_packed_sequence(ys)[0] if deep else ys
    total(ys, state).backward()

    def loss(layer, xs, first):
        outputs = layer(xs, first, LENGTHS if deep else None)
        return total(*outputs), outputs

    arguments = pytree.map_leaves(lambda tensor: tensor.detach().numpy(), (xs, first))
    (layer_grads, *other_grads), outputs = lg.grad(loss, (0, 1, 2), has_aux=True)(layer, *arguments)
    assert_close(outputs, (ys, state))
    assert_close(other_grads, pytree.map_leaves(lambda tensor: tensor.grad, (xs, first)))
    assert type(layer_grads) is type(layer)
    assert_close(layer_grads.state_dict(), {name: weight.grad for name, weight in theirs.named_parameters()})


@pytest.mark.parametrize("shape", [(B, T, INPUTS), (T, INPUTS)], ids=["batch-first", "unbatched"])
def test_layouts_in_float64(shape):
    theirs = torch.nn.LSTM(INPUTS, H, 2, batch_first=True).double()
    layer = lg.nn.LSTM.from_state_dict(theirs.state_dict(), batch_first=True)
    xs = torch.randn(shape, dtype=torch.float64)
    _, state = layer(xs.numpy())
    assert_close(layer(xs.numpy(), state), theirs(xs, theirs(xs)[1]), 1e-12)


@pytest.mark.parametrize(("kind", "options"), KINDS)
def test_files_travel_both_ways(kind, options, tmp_path):
    theirs = getattr(torch.nn, kind)(INPUTS, H, num_layers=2, bidirectional=True, **options)
    safetensors.torch.save_file(theirs.state_dict(), tmp_path / "theirs")
    arrived = getattr(lg.nn, kind).from_state_dict(lg.load(tmp_path / "theirs"), **unknowable(options))
    assert list(arrived.state_dict()) == list(theirs.state_dict())
    assert_close(arrived.state_dict(), dict(theirs.state_dict()), 0)

    ours = getattr(lg.nn, kind)(INPUTS, H, 2, bidirectional=True, rng=5, **options)
    for nest in (ours, ours.state_dict()):
        lg.save(tmp_path / "ours", nest)
        theirs.load_state_dict(safetensors.torch.load_file(tmp_path / "ours"), strict=True)
        assert_close(ours.state_dict(), dict(theirs.state_dict()), 0)


def test_weights_are_copied_in_and_out():
    theirs = torch.nn.GRU(INPUTS, H)
    layer = lg.nn.GRU.from_state_dict(theirs.state_dict())
    theirs.weight_hh_l0.data.zero_()
    layer.state_dict()["weight_hh_l0"][:] = 0
    assert layer.cells[0].weight_hh.all()


@pytest.mark.parametrize(
    ("name", "arguments", "options"),
    [
        ("Linear", (INPUTS, H), {}),
        ("Linear", (INPUTS, H), {"bias": False}),
        ("LayerNorm", (INPUTS,), {}),
        ("Embedding", (3, H), {}),
    ],
)
def test_layers_without_state(name, arguments, options):
    theirs = getattr(torch.nn, name)(*arguments, **options)
    for weight in theirs.parameters():
        torch.nn.init.normal_(weight)
    layer = getattr(lg.nn, name).from_state_dict(theirs.state_dict())
    x = torch.randint(3, (T, B)) if name == "Embedding" else torch.randn(T, B, INPUTS)
    theirs(x).sin().sum().backward()
    assert_close(layer(x.numpy()), theirs(x))
    grads = lg.grad(lambda layer: np.sin(layer(x.numpy())).sum())(layer)
    assert_close(grads.state_dict(), {name: weight.grad for name, weight in theirs.named_parameters()})


def changed(**changes):
    arrays = lg.nn.LSTM(INPUTS, H, 2).state_dict() | changes
    return {name: array for name, array in arrays.items() if array is not None}


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (torch.nn.LSTM(INPUTS, H, proj_size=2).state_dict(), "weight_hr_l0.*proj_size"),
        (torch.nn.GRU(INPUTS, H).state_dict(), "weights of a GRU, not of an LSTM"),
        (changed(bias_hh_l1=None), "missing keys: bias_hh_l1"),
        (changed(extra=np.zeros(1)), "unused keys: extra"),
        (changed(weight_ih_l1=np.zeros((20, 3))), r"weight_ih_l1.*\(20, 5\), not \(20, 3\)"),
        (changed(bias_ih_l0=np.zeros(20, np.int8)), "bias_ih_l0 is int8"),
        ({f"rnn.{name}": array for name, array in changed().items()}, "prefix='rnn.'"),
        ({}, "weight_ih_l0"),
    ],
)
def test_what_cannot_be_represented_is_refused_by_name(arrays, message):
    with pytest.raises(ValueError, match=message):
        lg.nn.LSTM.from_state_dict(arrays)


def test_files_that_numpy_cannot_read_say_what_to_do(tmp_path):
    state = torch.nn.GRU(INPUTS, H).bfloat16().state_dict()
    safetensors.torch.save_file(state, tmp_path / "half")
    torch.save(state, tmp_path / "pickled")
    with pytest.raises(ValueError, match=r"BF16.*float32"):
        lg.load(tmp_path / "half")
    with pytest.raises(ValueError, match=r"torch\.save"):
        lg.load(tmp_path / "pickled")


@pytest.mark.parametrize(
    ("outputs", "size", "options"),
    [
        (4, 1, {}),
        (4, 3, {"stride": 2, "padding": 2, "bias": False}),
        (4, 2, {"padding": "same", "dilation": 3}),
        (4, 3, {"groups": 2, "stride": 3}),
        (6, 4, {"groups": 6, "causal": True}),
        (12, 3, {"groups": 6, "dilation": 2, "causal": True}),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_convolution(outputs, size, options):
    causal = options.get("causal")
    theirs = torch.nn.Conv1d(6, outputs, size, **{k: v for k, v in options.items() if k != "causal"})
    layer = lg.nn.Conv1d.from_state_dict(theirs.state_dict(), **unknowable(options))
    xs = torch.randn(T, B, 6, requires_grad=True)
    before = (size - 1) * options.get("dilation", 1) if causal else 0
    ys = theirs(torch.nn.functional.pad(xs.permute(1, 2, 0), (before, 0))).permute(2, 0, 1)
    ys.sin().sum().backward()

    x = xs.detach().numpy()
    grads = lg.grad(lambda layer, x: np.sin(layer(x)).sum(), (0, 1))(layer, x)
    assert_close((layer(x), grads), (ys, [p.grad for p in theirs.parameters()], xs.grad))
    assert_close(layer(x[:, 1]), ys[:, 1])
    assert_close(layer.replace(batch_first=True)(x.swapaxes(0, 1)), ys.swapaxes(0, 1))
    fresh = lg.nn.Conv1d(6, outputs, size, **options).state_dict()
    assert {k: v.shape for k, v in fresh.items()} == {k: v.shape for k, v in theirs.state_dict().items()}


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM"])
def test_recurrent_dropout_drops_columns_of_the_recurrent_weights_for_a_whole_sequence(kind):
    theirs = getattr(torch.nn, kind)(INPUTS, H)
    layer = getattr(lg.nn, kind).from_state_dict(theirs.state_dict(), recurrent_dropout=0.5)
    masks = torch.tensor(lg.nn.dropout(np.ones((B, H), np.float32), 0.5, 7))
    xs, weights = torch.randn(T, B, INPUTS), dict(theirs.named_parameters())
    rows = [
        torch.func.functional_call(theirs, {"weight_hh_l0": weights["weight_hh_l0"] * masks[b]}, xs[:, b])[0]
        for b in range(B)
    ]
    torch.stack(rows).sin().sum().backward()
    assert_close(layer(xs.numpy(), rng=7)[0], torch.stack(rows, 1))
    grads = lg.grad(lambda layer: np.sin(layer(xs.numpy(), rng=7)[0]).sum())(layer)
    assert_close(grads.state_dict(), {name: p.grad for name, p in weights.items()})
    assert_close(layer(xs.numpy())[0], theirs(xs)[0])
