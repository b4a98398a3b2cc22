"""What a translated run keeps of PyTorch's meaning, beyond single operators, and what it refuses."""

import collections
import copy
import random

import numpy as np
import pytest

torch = pytest.importorskip("torch")
import torch.nn.functional as F  # noqa: E402
from torch import nn  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from loopgrad.graph import ops  # noqa: E402
from loopgrad.torch.recording import NotCompiled, operators, record  # noqa: E402
from loopgrad.torch.translation import translate  # noqa: E402
from loopgrad.torch.translation.convolution import CONVOLUTION  # noqa: E402
from tests.support.torch_oracle import Disagrees, assert_translates, leaves, translated  # noqa: E402


def normal(*shape, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float64).requires_grad_()


def check(f, *shapes, **options):
    """Records ``f`` on some values, and compares it with PyTorch on others."""
    first, second = ([normal(*shape, seed=seed + i) for i, shape in enumerate(shapes)] for seed in (0, 10))
    return assert_translates(f, *second, recorded_on=first, **options)


def count(call, op):
    return sum(node.op is op for node in call.translation.graph.nodes)


# Views and writes


def random_view(rng, x):
    dim = rng.randrange(x.ndim) if x.ndim else None
    kind = rng.choice(["select", "slice", "slice", "step", "permute", "view", "new", "detach", "diagonal"])
    if dim is None or kind == "new":
        return x[None]
    size = x.shape[dim]
    start = rng.randrange(size)
    if kind == "select":
        return x.select(dim, start - rng.choice([0, size]))
    if kind in ("slice", "step"):
        part = slice(start, rng.randint(start + 1, size), 1 if kind == "slice" else 2)
        return x[(*[slice(None)] * dim, part)]
    if kind == "permute":
        return x.permute(rng.sample(range(x.ndim), x.ndim))
    if kind == "diagonal" and x.ndim > 1:
        return x.diagonal()
    return x.detach() if kind == "detach" else x.reshape(rng.choice([(-1,), (-1, size)]))


ACTIONS = ["view"] * 4 + ["copy", "add", "scale", "mask", "select", "no_grad", "data", "read"]


def random_program(seed):
    """Views of views, and writes through them, some of which autograd does not see."""

    def program(x, w):
        rng = random.Random(seed)
        tensors = [x, x * 2, torch.zeros(4, 3, 4, dtype=x.dtype)]
        for _ in range(rng.randint(5, 25)):
            target, other, action = rng.choice(tensors), rng.choice(tensors), rng.choice(ACTIONS)
            new = (other + 0).sin().sum() * w[: target.numel()].view(target.shape).clone()
            if action == "view":
                tensors.append(random_view(rng, target))
            elif action == "copy":
                target[...] = new
            elif action == "add":
                target += new
            elif action == "scale":
                target.mul_(0.5)
            elif action == "mask":
                target[new > 0] = 1.5
            elif action == "select" and target.ndim:
                target[new > 0] += new[new > 0].tanh()
            elif action == "no_grad":
                with torch.no_grad():
                    random_view(rng, target).mul_(-2)
            elif action == "data":
                target.data.sub_(new.detach())
            else:
                tensors.append(target * 3)
        return [y + 0 for y in tensors]

    return program


def is_allowed(program):
    """PyTorch forbids some writes, such as those through an old view of a detached tensor."""
    try:
        program(normal(4, 3, 4).clone(), normal(48))
    except RuntimeError:
        return False
    return True


@pytest.mark.quick_cases(4)
@pytest.mark.parametrize("seed", range(60))
def test_random_views_and_writes(seed):
    while not is_allowed(random_program(seed)):
        seed += 1000
    check(random_program(seed), (4, 3, 4), (48,))


@pytest.mark.slow
def test_a_long_chain_of_views_needs_no_recursion():
    def f(x):
        for _ in range(600):
            x = x.detach()
        return x * 2

    check(f, (2,))


def test_empty_tensors_may_be_filled_by_index():
    def f(x):
        a, b = torch.empty_like(x), torch.empty_like(x)
        a[x > 0], a[x <= 0] = x[x > 0] * 2, x[x <= 0]
        b[torch.tensor([2, 0, 1])] = x
        return a, b

    check(f, (3, 4))


def test_filling_a_buffer_makes_the_graph_of_a_stack():
    def filled(x):
        out = x.new_zeros(2, 6, 3)
        out[:, 0] = x[:, 0]
        for t in range(1, 6):
            out[:, t] = torch.tanh(out[:, t - 1] + x[:, t])
        return out

    call = check(filled, (2, 6, 3))
    assert (count(call, ops.CONCATENATE), count(call, ops.SLICE)) == (1, 6)


def test_results_share_memory_and_have_strides_as_in_pytorch():
    def f(x):
        y = x * 2
        return y, y[-1], x[1], x, (x + 1).t(), y.detach()

    x = normal(3, 4).clone()
    y, last, row, same, turned, detached = translated(f, normal(3, 4, seed=1).clone())(x)
    assert last._base is y and row._base is x and same is x
    assert turned.stride() == (1, 4) and detached.data_ptr() == y.data_ptr() and not detached.requires_grad


def straight_through(x):
    h = x + 1
    h.data.clamp_(0, 1)
    with torch.no_grad():
        h[0] += x[1]
        row = x[1]
    g = h.detach()
    g += x * 3
    return h * x, g * 1, row * x[0], (x * 2).detach_() * x


def with_fresh_leaves(x):
    return torch.zeros(3, 4, dtype=x.dtype).requires_grad_() + x, torch.ones(4, requires_grad=True) * x


def changes_its_argument(x):
    x[1:] *= 2
    x.data[0] = 7
    return x[0], x.sum()


def indexes_by_tensors(x):
    best = x.argmax(0)
    y = x * 1
    y[best[0], best[1]] = 0
    y[best[2]] += x[best[3]]
    return y


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("f", [straight_through, with_fresh_leaves, changes_its_argument, indexes_by_tensors])
def test_history_and_entries_part_as_in_pytorch(f):
    check(f, (3, 4))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_run_without_gradients(mode):
    layer = nn.Sequential(nn.Linear(4, 3), nn.LayerNorm(3), nn.Flatten()).double()
    with mode():
        call, x = translated(layer, normal(2, 5, 4)), normal(2, 5, 4, seed=1)
        torch.testing.assert_close(call(x), [layer(x)])
    assert count(call, ops.STOP_GRADIENT) == 0


# Modules

MODULES = {
    "lstm": lambda: nn.LSTM(4, 3, 2, bidirectional=True, batch_first=True, dropout=0.5),
    "lstm without biases": lambda: nn.LSTM(4, 3, bias=False),
    "projected lstm": lambda: nn.LSTM(4, 3, proj_size=2),
    "gru": lambda: nn.GRU(4, 3, bidirectional=True),
    "rnn": lambda: nn.RNN(4, 3, nonlinearity="relu"),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("name", MODULES)
def test_pytorchs_recurrent_layers(name):
    module = MODULES[name]()
    check(lambda x: module(x.float()), (3, 2, 4), parameters=list(module.parameters()), tolerance=1e-5)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_pytorchs_cells_make_no_copies(kind):
    cell = kind(4, 3).double()
    call = check(lambda x: cell(x[1], cell(x[0])), (2, 5, 4), parameters=list(cell.parameters()))
    assert count(call, ops.CONCATENATE) == 0


CONVOLUTIONS = [
    (F.conv1d, (2, 3, 6), (4, 3, 3), {"padding": 2}),
    (F.conv1d, (2, 3, 6), (3, 1, 2), {"groups": 3, "dilation": 2}),
    (F.conv1d, (2, 3, 6), (2, 3, 5), {"stride": 2, "padding": 1}),
    (F.conv2d, (2, 3, 5, 4), (2, 3, 3, 2), {"padding": 1, "stride": (1, 2)}),
    (F.conv2d, (4, 5, 4), (6, 2, 2, 2), {"groups": 2, "dilation": 2}),
    (F.conv3d, (1, 2, 3, 3, 4), (2, 2, 2, 1, 2), {"padding": (0, 1, 0)}),
]


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("calls", [1, 8])
@pytest.mark.parametrize(("convolve", "x", "kernel", "options"), CONVOLUTIONS)
def test_a_convolution_is_pytorchs_own_unless_it_is_in_a_loop(convolve, x, kernel, options, calls):
    def f(xs, w, b):
        return [convolve(x, w, b, **options) for x in xs]

    call = check(f, (calls, *x), kernel, kernel[:1])
    assert any(node.op is CONVOLUTION for node in call.translation.graph.nodes) == (calls == 1)


def test_a_linear_layer_keeps_the_batch_axis_apart():
    layer = nn.Linear(4, 3).double()
    assert count(check(layer, (2, 5, 4)), ops.RESHAPE) == 0


def test_buffers_change_only_when_the_call_is_finished():
    norm = nn.BatchNorm1d(4).double()
    call = translated(lambda x: norm(norm(x)), normal(5, 4))
    twin, x = copy.deepcopy(norm), normal(5, 4, seed=1)
    torch.testing.assert_close(call(x), [twin(twin(x))])
    torch.testing.assert_close(norm.state_dict(), twin.state_dict())
    assert norm.num_batches_tracked == 4


def test_the_draws_of_a_loop_are_one_input():
    def noisy(x):
        return [F.dropout(row) + torch.randn_like(row) for row in x]

    assert len(check(noisy, (6, 20)).translation.graph.inputs) == 3


# Values that Python reads

READS = {
    "bool": lambda x, n: x * 2 if n[0] > 1 else x,
    "item": lambda x, n: x * n.max().item(),
    "slice": lambda x, n: x[: n[0]] * 1,
    "size": lambda x, n: x.sum() * torch.ones(n[0]),
    "tolist": lambda x, n: x * n.tolist()[0],
    "tolist of floats": lambda x, n: x * (n + x[0, :3] * 0).tolist()[0],
    "float": lambda x, n: x * float((n + x[0, :3] * 0).detach()[0]),
    "deque": lambda x, n: x * torch.tensor(collections.deque(n))[0],
    "numpy": lambda x, n: x * int(n.numpy()[0]),
    "asarray": lambda x, n: x * int(np.asarray(n)[0]),
    "list of tensors": lambda x, n: x * torch.tensor([n[0], n[1]]).sum(),
    "old constructor": lambda x, n: x * torch.Tensor([n[0]]),
    "list as an index": lambda x, n: x[:, [n[0], n[1]]],
    "split": lambda x, n: torch.tensor_split(x, n[:1])[0] * 1,
    "mask": lambda x, n: x[n > 1],
    "equal": lambda x, n: x * torch.equal(n, torch.tensor([2, 1, 0])),
    "in": lambda x, n: x * (2 in n),
    "classes": lambda x, n: F.one_hot(n) * x.sum(),
}


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("name", READS)
def test_a_value_that_python_reads_is_checked(name):
    n = torch.tensor([2, 1, 0])
    call = assert_translates(READS[name], normal(3, 4), n, recorded_on=[normal(3, 4, seed=1), n])
    with pytest.raises(Disagrees):
        call(normal(3, 4), torch.tensor([1, 1, 0]))
    assert call.translation.check_line.startswith(__file__)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("f", "bad"),
    [
        (lambda x, i: x[i], 3),
        (lambda x, i: (x[i], x * 1)[1], -4),
        (lambda x, i: x[i[0]] * 1, 3),
        (lambda x, i: F.embedding(i, x), -1),
        (lambda x, i: x.index_select(0, i), -1),
        (lambda x, i: x[0].gather(0, i), -1),
        (lambda x, i: F.one_hot(i, 3), -1),
        (lambda x, i: 4 // i, 0),
    ],
)
def test_what_is_an_error_in_pytorch_is_one_in_the_graph(f, bad):
    call = translated(f, normal(3, 4), torch.tensor([1]))
    with pytest.raises((IndexError, RuntimeError)):
        f(normal(3, 4), torch.tensor([bad]))
    with pytest.raises((IndexError, ValueError)):
        call(normal(3, 4), torch.tensor([bad]))


def resets(x, w):
    y = x * 1
    for row in w:
        fires = y > row
        y[fires] -= 1
        y[y < -0.5] = (x[y < -0.5].abs().log() * w[0, 0]).tanh() + y[y < -0.5]
        y[y[:, 0] > 0] *= row.detach()
        y[y[:, 1] > 0] = row
    return y


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("shift", [-9, -1.5, -1, 0, 1, 1.5, 9])
def test_a_mask_that_only_selects_what_to_change_may_differ(shift):
    """The shifts make masks with no entries, with one, and with all."""
    assert_translates(
        resets,
        normal(3, 4, seed=2),
        normal(3, 4, seed=3),
        recorded_on=[normal(3, 4) + shift, normal(3, 4, seed=1)],
    )


def assigns(f):
    def program(x, n):
        y = x * 1
        y[n > 0] = f(x[n > 0], x, n)
        return y

    return program


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    "f",
    [
        lambda part, x, n: part * len(part),
        lambda part, x, n: part - part.mean(0),
        lambda part, x, n: part + x[:2],
        lambda part, x, n: part + x[n < 2],
        lambda part, x, n: part + x[(n > 0) & (n < 5)],
        lambda part, x, n: F.dropout(part),
        lambda part, x, n: spike(part, 1.0),
    ],
)
def test_a_mask_whose_count_or_order_shows_is_checked(f):
    n = torch.tensor([2, 1, 0])
    call = assert_translates(assigns(f), normal(3, 4), n, recorded_on=[normal(3, 4, seed=1), n])
    with pytest.raises(Disagrees):
        call(normal(3, 4), torch.tensor([7, 0, 1]))


# autograd.Function


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, slope):
        ctx.save_for_backward(x)
        ctx.slope = slope
        return (x > 0).to(x.dtype)

    @staticmethod
    def backward(ctx, g):
        (x,) = ctx.saved_tensors
        g = g.clone()
        g[x < -1] = 0
        g[g > 1] *= 2
        return g / (1 + ctx.slope * x.abs()) ** 2, None


class Pair(torch.autograd.Function):
    """In the newer style, with a saved result, a result with no gradient, and a gradient to be summed."""

    @staticmethod
    def forward(x, w):
        return (x * w).tanh(), x > 0, x + w

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[1], output[0])
        ctx.mask = output[1]

    @staticmethod
    def backward(ctx, g, _, h):
        w, y = ctx.saved_tensors
        return g * y * w + h * ctx.mask, (h * y).float() if ctx.needs_input_grad[1] else None


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, g):
        return -g.clamp(-1, 1)


spike = Spike.apply


def with_functions(x, w):
    h = torch.zeros_like(x[0])
    for row in x:
        y, mask, total = Pair.apply(row + spike(h, 2.0), w)
        h = Reverse.apply(y) * mask + total
        h += spike(h * 1, w.detach().abs())
    return h, spike(h, 1.0), Pair.apply(h, w.detach())


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_function_keeps_its_own_backward(compiled):
    check(with_functions, (3, 2, 4), (4,), compiled=compiled, tolerance=1e-6)
    assert "apply" not in vars(torch.autograd.function._SingleLevelFunction)


@pytest.mark.slow
def test_a_second_derivative_passes_through_the_backward():
    import loopgrad as lg

    def f(x):
        return (Pair.apply(x, x * 2)[0] * spike(x, 2.0)).sum()

    x = normal(4)
    (gradient,) = torch.autograd.grad(f(x), x, create_graph=True)
    (expected,) = torch.autograd.grad(gradient.sum(), x)
    graph = translated(f, x).translation.graph
    found = lg.grad(lambda x: lg.grad(lambda x: graph(x)[0])(x).sum())(x.detach().numpy())
    np.testing.assert_allclose(found, expected)


def with_backward(backward):
    def forward(ctx, x):
        ctx.x = x
        return x * 1

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("Odd", (torch.autograd.Function,), methods).apply


def changes_a_saved_tensor(x):
    y = x.tanh()
    y.data.mul_(2)
    return y


def changes_what_backward_reads(x):
    y = x * 1
    return with_backward(lambda ctx, g: g * ctx.x)(y), y.mul_(2)


def changes_through_numpy(x):
    y = x.detach() * 1
    y.numpy()[0] = 1
    return y


def catches_an_error(x):
    try:
        return torch.linalg.cholesky(-x[:1, :1].abs())
    except RuntimeError:
        return x


def hooked(x):
    y = x * 1
    y.register_hook(lambda g: 2 * g)
    return y


class Tagged(torch.Tensor):
    pass


GRADIENTS = []
REFUSED = [
    ("register_hook", hooked),
    ("retain_grad", lambda x: [(x * 1).retain_grad(), x]),
    ("grad_fn", lambda x: [(x * 1).grad_fn, x]),
    ("data_ptr", lambda x: x * (x.data_ptr() > 0)),
    ("untyped_storage", lambda x: [x.untyped_storage(), x]),
    ("data = ", lambda x: [setattr(x, "data", x.data + 0), x]),
    ("gradients", lambda x: torch.autograd.grad(x.sum(), x)),
    pytest.param(
        "checkpointing", lambda x: checkpoint(torch.tanh, x, use_reentrant=False), marks=pytest.mark.slow
    ),
    pytest.param(
        "uses autograd itself",
        lambda x: checkpoint(torch.tanh, x, use_reentrant=True),
        marks=pytest.mark.slow,
    ),
    ("prints", lambda x: [f"{x}", x]),
    ("torch.func", lambda x: torch.vmap(torch.tanh)(x)),
    ("subclass", lambda x: x.as_subclass(Tagged) * 1),
    ("nn.Parameter", lambda x: nn.Parameter(x * 1) * x),
    ("no operator has filled", lambda x: torch.empty(2).isnan() & False),
    ("bfloat16", lambda x: x.bfloat16()),
    ("on meta", lambda x: [x.to("meta"), x]),
    ("not dense", lambda x: x.to_sparse().to_dense()),
    ("operator i0", torch.i0),
    ("seeds", lambda x: [torch.default_generator.manual_seed(5), F.dropout(x)]),
    ("generator of its own", lambda x: torch.empty(2).uniform_(generator=torch.Generator())),
    ("requires a gradient", lambda x: x.requires_grad_(False)),
    ("itself made", lambda x: torch.zeros(2, requires_grad=True)),
    (r"through \.data", changes_a_saved_tensor),
    ("shares with NumPy", changes_through_numpy),
    ("shares with NumPy", lambda x: torch.from_numpy(np.zeros(2)).mul_(2)),
    ("catches an error", catches_an_error),
    ("Function reads", changes_what_backward_reads),
    ("reads the value", with_backward(lambda ctx, g: g if g.sum() > 0 else -g)),
    ("draws random", with_backward(lambda ctx, g: F.dropout(g))),
    ("did not make", with_backward(lambda ctx, g: g * ctx.x.detach().mul_(2))),
    ("side effects", with_backward(lambda ctx, g: GRADIENTS.append(g))),
]


@pytest.mark.quick_cases(6)
@pytest.mark.parametrize(("cause", "f"), REFUSED)
def test_what_cannot_be_followed_is_refused_and_runs_as_before(cause, f):
    x, twin = normal(3, 4), normal(3, 4)
    torch.manual_seed(0)
    recording = record(f, [x])
    state = torch.get_rng_state()
    with pytest.raises(NotCompiled, match=cause):
        translate(recording, leaves(recording.result))
    torch.manual_seed(0)
    torch.testing.assert_close([x, *leaves(recording.result)], [twin, *leaves(f(twin))])
    assert torch.equal(state, torch.get_rng_state()) and not GRADIENTS


@pytest.mark.slow
def test_an_operator_that_runs_functions_is_refused():
    def f(x):
        return torch.ops.higher_order.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    recording = record(f, [torch.ones(2)])
    assert "cond" in recording.refusal.cause and torch.equal(recording.result, torch.ones(2).sin())


@pytest.mark.parametrize("key", ["CompositeImplicitAutograd", "AutogradCPU"])
def test_a_registered_operator_is_refused_even_if_it_is_made_of_others(key):
    library = torch.library.Library(f"tests_{key}", "DEF")
    library.define("scaled(Tensor x) -> Tensor")
    library.impl("scaled", lambda x: x * 2, key)  # it could as well read a global, unseen
    packet = getattr(torch.ops, f"tests_{key}").scaled
    for operator in (packet, packet.default):
        recording = record(operator, [torch.ones(2)])
        assert "torch.library" in recording.refusal.cause and recording.result.tolist() == [2, 2]


def test_a_history_that_was_made_unseen_is_refused():
    unseen = torch._C._functions.DelayedError("no backward", 1)
    with pytest.raises(NotCompiled, match=r"not written in Python|does not show it"):
        translated(lambda x: unseen(x * 1) * 2, normal(2))


def test_a_refusal_names_the_users_line():
    line = hooked.__code__.co_firstlineno + 2
    assert record(hooked, [normal(2)]).refusal.line == f"{__file__}:{line}"


def test_writing_to_inputs_that_overlap_is_refused():
    x = torch.zeros(3)
    with pytest.raises(NotCompiled, match="shares its memory"):
        translated(lambda a, b: a.add_(1) + b.sum(), x, x[1:])


def test_a_very_long_run_points_to_scan(monkeypatch):
    monkeypatch.setattr(operators, "MOST_CALLS", 10)
    recording = record(lambda x: sum(x * i for i in range(10)), [torch.ones(())])
    assert "lg.scan" in recording.refusal.cause and recording.result == 45
