"""``loopgrad.torch.gradient_flow``, against the gradients that PyTorch retains."""

import numpy as np
import pytest

import loopgrad as lg

torch = pytest.importorskip("torch")
import loopgrad.torch  # noqa: E402
from loopgrad.torch import gradient_flow  # noqa: E402

pytestmark = pytest.mark.slow
nn = torch.nn
T, B, D, H = 6, 2, 3, 4
XS = torch.randn(T, B, D, generator=torch.Generator().manual_seed(0))


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v):
        ctx.save_for_backward(v)
        return (v > 0).to(v.dtype)

    @staticmethod
    def backward(ctx, g):
        return g / (1 + 5 * ctx.saved_tensors[0].abs()) ** 2


class Net(nn.Module):
    """Each loop gives its states to ``keep``, by the names that a flow should have for them."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.read, self.mix, self.cell, self.gru = (
            nn.Linear(D, H),
            nn.Linear(H, H),
            nn.LSTMCell(D, H),
            nn.GRU(D, H),
        )
        self.single, self.norm = nn.LSTM(D, H), nn.BatchNorm1d(H)
        self.register_buffer("level", torch.ones(H))

    def plain(self, keep):
        h, hs = torch.zeros(B, H), []
        for x in XS:
            h = torch.tanh(self.read(x) + self.mix(h))
            keep(h=h)
            hs.append(h)
        return torch.stack(hs, 1).square().mean()

    def in_a_buffer(self, keep):
        h, out = torch.zeros(B, H), torch.zeros(B, T, H)
        for t in range(T):
            h = 0.9 * h + self.read(XS[t]).sin()
            keep(h=h)
            out[:, t] = h
        return out.square().sum()

    def read_from_a_buffer(self, keep):
        out = torch.zeros(T + 1, B, H)
        for t in range(T):
            h = torch.tanh(self.read(XS[t]) + self.mix(out[t].clone()))
            keep(h=h)
            out[t + 1] = h
        return out.square().sum()

    def with_a_cell(self, keep):
        state, loss = None, 0
        for x in XS:
            h, c = state = self.cell(x, state)
            keep(h=h, c=c)
            loss = loss + h.square().sum()
        return loss

    def a_layer_as_a_cell(self, keep):
        h = None
        for x in XS:
            _, h = self.gru(x[None], h)
            keep(h=h)
        return h.square().sum()

    def truncated(self, keep, every=2):
        h, loss = torch.zeros(B, H), 0
        for t, x in enumerate(XS):
            h = torch.tanh(self.read(x) + self.mix(h))
            keep(h=h)
            loss = loss + h.sum()
            if t % every == 0:
                h = h.detach()
        return loss

    def always_detached(self, keep):
        return self.truncated(keep, every=1)

    def spiking(self, keep):
        mem, spk, spikes = torch.zeros(B, H), torch.zeros(B, H), []
        for x in XS:
            mem = 0.8 * mem + self.read(x) + self.mix(spk) - spk.detach()
            spk = Spike.apply(mem - 0.3)
            keep(mem=mem, spk=spk)
            spikes.append(spk)
        return (torch.stack(spikes).mean(0) - 0.5).square().sum()

    def random_and_changing(self, keep):
        h = torch.zeros(B, H)
        self.level.mul_(0.5)
        for x in XS:
            h = torch.tanh(nn.functional.dropout(self.read(x) + self.mix(h), 0.3) * self.level)
            keep(h=h)
        return self.norm(h)[0].sum() + h.sum()


LOOPS = [name for name in vars(Net) if not name.startswith("_")]


def retained(loss):
    """The states and their gradients, as PyTorch finds them."""
    kept = {}

    def keep(**states):
        for name, state in states.items():
            state.retain_grad()
            kept.setdefault(name, []).append(state)

    loss(keep).backward()
    states = {name: torch.stack(xs).detach().numpy() for name, xs in kept.items()}
    grads = {
        name: [torch.zeros_like(x) if x.grad is None else x.grad for x in xs] for name, xs in kept.items()
    }
    return states, {name: torch.stack(gs).numpy() for name, gs in grads.items()}


def assert_close(found, expected):
    found = found if isinstance(found, dict) else {"h": found}
    assert found.keys() == expected.keys()
    for name, x in found.items():
        np.testing.assert_allclose(x.reshape(expected[name].shape), expected[name], rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("name", LOOPS)
def test_deltas_are_the_gradients_that_pytorch_retains(name):
    states, deltas = retained(getattr(Net(), name))
    after = torch.get_rng_state()
    net = Net()
    (flow,) = gradient_flow(getattr(net, name), lambda **_: None)
    assert_close(flow.states, states)
    assert_close(flow.deltas, deltas)
    assert flow.title == "loop in Net"
    assert all(weight.grad is None for weight in net.parameters())
    assert torch.equal(torch.get_rng_state(), after)


def test_terms_add_up_to_a_weights_gradient_and_gates_have_names():
    gate, candidate = nn.Linear(H, H), nn.Linear(D, H)

    def loss():
        h = torch.ones(B, H)
        for x in XS:
            z = torch.sigmoid(gate(h))
            h = z * h + (1 - z) * torch.tanh(candidate(x))
        return h.sum()

    (flow,) = gradient_flow(loss)
    loss().backward()
    np.testing.assert_allclose(flow.terms("gate.weight").sum(0), gate.weight.grad, rtol=1e-4, atol=1e-6)
    assert flow.called("z") == "update gate z"


@pytest.mark.parametrize("library", [nn, loopgrad.torch])
@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN"])
def test_a_layer_has_the_flows_of_its_twin(kind, library):
    layer = getattr(library, kind)(D, H, 2, bidirectional=True, batch_first=True)
    twin = getattr(lg.nn, kind)(D, H, 2, bidirectional=True)
    twin = lg.storage.fill(twin, {name: x.numpy() for name, x in layer.state_dict().items()})
    flows = gradient_flow(lambda: layer(XS.transpose(0, 1))[0].square().sum())
    expected = lg.gradient_flow(lambda twin: np.sum(twin(XS.numpy())[0] ** 2), twin)
    assert [flow.title for flow in flows] == [flow.title for flow in expected]
    for flow, other in zip(flows, expected):
        np.testing.assert_allclose(flow.deltas, other.deltas, atol=1e-9)
        assert flow.gates == other.gates
    assert "layer.weight_hh_l0" in flows[0].shares


def test_packed_rows_stop_at_their_lengths():
    layer, xs = nn.LSTM(D, H, proj_size=2), torch.randn(9, B, D)
    packed = nn.utils.rnn.pack_padded_sequence(xs, [9, 4])
    (flow,) = gradient_flow(lambda: layer(packed)[1][0].sum())
    np.testing.assert_allclose(flow.states[0][-1], layer(packed)[1][0][0].detach(), atol=1e-6)
    assert flow.deltas[0].shape == (9, B, 2)
    assert (flow.deltas[0][3, 1] == 1).all() and not flow.deltas[0][4:, 1].any()


def test_a_layer_of_our_own_cell_feeds_a_python_loop():
    layer, net = loopgrad.torch.Recurrent(lg.nn.GRUCell, D, H), Net()

    def loss(keep):
        h = layer(XS)[1][0]
        for _ in range(3):
            h = torch.tanh(net.mix(h))
            keep(h=h)
        return h.sum()

    encoder, decoder = gradient_flow(loss, lambda **_: None)
    assert (encoder.title, encoder.deltas.shape) == ("GRUCell", (T, B, H)) and encoder.norms.all()
    assert_close(decoder.deltas, retained(loss)[1])


def test_mistakes():
    net = Net()
    with pytest.raises(
        TypeError, match=r"one real number, but this returned torch.float32 of shape \(2, 4\)"
    ):
        gradient_flow(net.read, XS[0])
    with pytest.raises(TypeError, match=r"cannot follow this function, because .*test_flow.py"):
        gradient_flow(lambda: torch.special.airy_ai(net.read(XS)).sum())
    with pytest.warns(UserWarning, match="found no loop"):
        assert gradient_flow(lambda: net.read(XS).sum()) == ()


@pytest.mark.filterwarnings("error")
def test_a_module_that_is_compiled_is_followed_as_it_is_written():
    class Plain(Net):
        forward = Net.plain

    (flow,) = gradient_flow(loopgrad.torch.jit(Plain()), lambda **_: None)
    assert_close(flow.deltas, retained(Plain())[1])


def test_chunks_with_a_detach_between_them_are_one_loop_through_time():
    cell, xs, hs = torch.nn.RNNCell(3, 4).double(), torch.randn(7, 2, 3, dtype=torch.float64), []

    def loss():
        h, total = torch.zeros(2, 4, dtype=torch.float64), 0
        for chunk in xs.split(3):
            h = h.detach()
            for x in chunk:
                h = cell(x, h)
                hs.append(h)
                total = total + h.square().sum()
        return total

    deltas = torch.stack(torch.autograd.grad(loss(), hs))
    (flow,) = gradient_flow(loss)
    np.testing.assert_allclose(flow.deltas, deltas, atol=1e-12)
