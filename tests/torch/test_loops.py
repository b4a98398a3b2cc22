"""Loops as people write them become one scan, with no iteration left outside it."""

import pytest

torch = pytest.importorskip("torch")
import torch.nn.functional as F  # noqa: E402

import loopgrad.torch as lt  # noqa: E402
from loopgrad.autodiff.rolling import roll  # noqa: E402
from tests.support.torch_oracle import translated  # noqa: E402

T, B, H = 10, 5, 3
LAYER = torch.nn.LSTM(H, H)


def gate_made_before_the_loop(xs, w):
    gate, h = xs.mean(0).sigmoid(), xs.new_zeros(B, H)
    for x in xs:
        h = torch.tanh(h @ w + x) * gate
    return h


def loss_that_starts_as_a_number(xs, w):
    h, loss = xs.new_zeros(B, H), 0
    for x in xs:
        h = torch.tanh(h @ w + x)
        loss += h.square().mean()
    return loss


def covariance_that_starts_as_the_identity(xs, w):
    p = torch.eye(H).repeat(B, 1, 1)
    for x in xs:
        p = torch.tanh(p @ w + x[:, None])
    return p


def warm_up_without_gradients(xs, w):
    with torch.no_grad():
        h, wide = xs.new_zeros(B, H), xs[..., :1].expand(T, B, H)
        for t in range(T):
            h = torch.tanh(h @ w + wide[t])
    return h @ w


def layer_called_for_each_step(xs, w):
    state = xs.new_zeros(1, B, H), xs.new_zeros(1, B, H)
    for x in xs:
        y, state = LAYER(x[None], state)
    return y


def convolution_of_the_state(xs, w):
    h, kernel = xs.new_zeros(B, 1, H, H), w[None, None]
    for x in xs:
        h = F.max_pool2d(F.conv2d(h, kernel, padding=1) + x[:, None, None], 3, 1, 1).tanh()
    return h


def heads_with_a_matrix_each(xs, w):
    memory = xs.new_zeros(B, 2, H, H)
    for x in xs:
        keys = torch.stack([x, x @ w], 1)
        memory = memory + (keys[..., None, :] @ memory + 1).tanh() * keys[..., None]
    return memory


LOOPS = [
    heads_with_a_matrix_each,
    gate_made_before_the_loop,
    loss_that_starts_as_a_number,
    covariance_that_starts_as_the_identity,
    warm_up_without_gradients,
    layer_called_for_each_step,
    convolution_of_the_state,
]


def arguments():
    torch.manual_seed(0)
    return torch.randn(T, B, H, requires_grad=True), torch.randn(H, H, requires_grad=True)


@pytest.mark.parametrize("f", LOOPS)
def test_every_iteration_is_in_the_scan(f):
    translation = translated(f, *arguments()).translation
    ((loop, steps),) = roll(translation.graph, translation.order).loops
    assert (steps, loop.rows.size) == (T, B)


def test_one_row_with_large_weights_is_a_scan_too():
    def f(xs, w):
        h = xs[0]
        for x in xs:
            h = torch.tanh(F.linear(h, w) + x)
        return h

    translation = translated(f, torch.ones(T, 1, 512), torch.ones(512, 512, requires_grad=True)).translation
    assert [loop.steps for loop in roll(translation.graph, translation.order).loops] == [T]


@pytest.mark.slow
def test_a_state_with_an_axis_of_layers_has_rows():
    gru = torch.nn.GRU(4, 4)

    def f(h):
        y, ys = 2 * h, []
        for _ in range(T):
            y, h = gru(y.tanh(), h)
            ys.append(y)
        return torch.cat(ys)

    def outcome(f, h):
        y = f(h)
        return y, torch.autograd.grad(y.square().sum(), [h, *gru.parameters()])

    ours = lt.jit(f)
    for size in (5, 4, 70):
        h = torch.randn(1, size, 4, generator=torch.Generator().manual_seed(0), requires_grad=True)
        torch.testing.assert_close(outcome(ours, h), outcome(f, h), rtol=1e-3, atol=1e-3)
        loops = [node.params["loop"] for node in lt.report(ours)[0].graph.nodes if "loop" in node.params]
        assert [loop.rows.size for loop in loops] == [size]


def convolution_before_the_loop(xs, w):
    return gate_made_before_the_loop(F.conv2d(xs[:, None], w[None, None], padding=1)[:, 0], w)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*not compiled")
@pytest.mark.parametrize("f", [*LOOPS, convolution_before_the_loop])
def test_the_compiled_loop_has_pytorchs_value_and_derivatives(f):
    def outcome(f):
        args = arguments()
        y = f(*args)
        first = torch.autograd.grad(y.square().sum(), args, create_graph=True, materialize_grads=True)
        return (
            y,
            first,
            torch.autograd.grad(sum(g.square().sum() for g in first), args, materialize_grads=True),
        )

    torch.testing.assert_close(outcome(lt.jit(f)), outcome(f), rtol=1e-3, atol=1e-3)
