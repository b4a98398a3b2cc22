import copy
import io
import multiprocessing
import os
import subprocess
import sys

import numpy as np
import pytest

import loopgrad as lg
from loopgrad import pytree
from loopgrad.compiler.codegen import native
from loopgrad.compiler.executable import Executable

torch = pytest.importorskip("torch")
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

import loopgrad.torch as lt  # noqa: E402
from loopgrad.torch import layers, sequences  # noqa: E402

close = torch.testing.assert_close


def pair(kind, *args, **options):
    """Ours and PyTorch's, each made from the same seed."""
    made = []
    for home in (lt, torch.nn):
        torch.manual_seed(0)
        made.append(getattr(home, kind)(*args, **options))
    return made


def outcome(module, xs, state=None, pack=None):
    """The outputs, and the gradients of a random weighting of them."""
    torch.manual_seed(1)
    given = pytree.map_leaves(lambda x: x.detach().requires_grad_(), (xs, state))
    ys, final = module(pack(given[0]) if pack else given[0], given[1])
    indices = [*ys[1:]] if isinstance(ys, PackedSequence) else []
    outputs = [ys.data if pack else ys, *pytree.leaves(final)]
    loss = sum((y * torch.randn(y.shape, dtype=y.dtype)).sum() for y in outputs)
    return outputs, torch.autograd.grad(loss, [*pytree.leaves(given), *module.parameters()]), indices


def first_state(module, *rows):
    sizes = [module.proj_size or module.hidden_size, module.hidden_size]
    count, dtype = module.num_layers * (1 + module.bidirectional), module.weight_hh_l0.dtype
    h, c = (torch.randn(count, *rows, size, dtype=dtype) for size in sizes)
    return (h, c) if module.mode == "LSTM" else h


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    ("kind", "args", "options"),
    [
        ("RNN", (3, 5, 2, "relu", False, True), {}),
        ("RNN", (3, 5), {"dtype": torch.float64}),
        ("GRU", (3, 5, 2, True, True, 0.4, True), {}),
        ("LSTM", (3, 5, 2), {"dropout": 0.5}),
        ("LSTM", (3, 5, 1, False, False, 0.0, True, 2), {}),
    ],
)
def test_outputs_and_gradients_are_pytorchs(kind, args, options):
    ours, theirs = pair(kind, *args, **options)
    close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert isinstance(ours, type(theirs)) and repr(ours) == repr(theirs)
    xs = torch.randn(9, 4, 3, dtype=options.get("dtype"))
    batch = xs.transpose(0, 1) if ours.batch_first else xs
    calls = [
        (batch, None),
        (batch, first_state(ours, 4)),
        (xs[:, 0], first_state(ours)),
        (xs, first_state(ours, 4), lambda xs: pack_padded_sequence(xs, [3, 9, 1, 5], enforce_sorted=False)),
        (xs, first_state(ours, 4), lambda xs: pack_padded_sequence(xs, [9, 4, 4, 2])),
    ]
    for call in calls:
        close(outcome(ours, *call), outcome(theirs, *call), rtol=1e-4, atol=1e-5)
    with torch.no_grad():
        close(ours.eval()(batch), theirs.eval()(batch))


def test_many_lengths_share_few_programs(monkeypatch):
    monkeypatch.setattr(sequences, "MOST_EXACT", 1)
    ours, theirs = pair("GRU", 3, 5, 2, True, True, 0.4, True)
    for T in (40, 33, 34, 39):
        call = torch.randn(4, T, 3), first_state(ours, 4)
        close(outcome(ours, *call), outcome(theirs, *call), rtol=1e-4, atol=1e-5)
    assert layers._runners[ours].run.traces == 2


def test_a_warm_step_is_two_native_calls_and_a_new_size_makes_no_code(monkeypatch):
    layer = lt.LSTM(3, 5, 2)
    layer(torch.randn(9, 4, 3))[0].sum().backward()
    monkeypatch.setattr(native.NativeFunction, "__init__", None)
    layer(torch.randn(13, 6, 3))[0].sum().backward()
    calls, call = [], Executable.__call__
    monkeypatch.setattr(Executable, "__call__", lambda *args, **more: calls.append(1) or call(*args, **more))
    monkeypatch.setattr(lg.graph.trace.Trace, "__init__", None)
    layer(torch.randn(9, 4, 3))[0].sum().backward()
    assert len(calls) == 2


def test_training_follows_pytorchs():
    xs, models = torch.randn(9, 4, 3), pair("LSTM", 3, 5, 2)
    for model in models:
        model.bias_hh_l0.requires_grad_(False)
        optimizer, state = torch.optim.Adam(model.parameters(), 0.01), None
        for _ in range(4):
            optimizer.zero_grad()
            ys, state = model(xs, state)
            state = tuple(x.detach() for x in state)
            (ys - 1).square().sum().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        assert model.bias_hh_l0.grad is None
    close(*[model.state_dict() for model in models], rtol=1e-4, atol=1e-5)


def test_autograd_keeps_its_rules():
    (ours, theirs), xs = pair("GRU", 3, 5), torch.randn(9, 4, 3)
    for layer in (ours, theirs):
        loss = layer(xs)[0].relu_().sum()  # an output may be changed in place
        layer(2 * xs)  # another call leaves the residuals alone
        loss.backward(retain_graph=True)
        loss.backward()
        with pytest.raises(RuntimeError, match="a second time"):
            loss.backward()
        checkpoint(layer, xs, use_reentrant=False)[1].sum().backward()
    close(ours.weight_hh_l0.grad, theirs.weight_hh_l0.grad)
    for changed in (xs, ours.weight_hh_l0):
        loss = ours(xs)[0].sum()
        changed.detach().mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    with torch.inference_mode():
        assert not ours(xs)[0].requires_grad


def test_a_gradient_penalty_is_pytorchs():
    xs, found = torch.randn(9, 4, 3, requires_grad=True), []
    for layer in pair("GRU", 3, 5):
        (slope,) = torch.autograd.grad(layer(xs)[0].square().sum(), xs, create_graph=True)
        found.append(torch.autograd.grad(slope.square().sum(), [xs, *layer.parameters()]))
    close(*found, rtol=1e-4, atol=1e-4)


def test_weights_may_be_computed_or_swapped():
    xs, found = torch.randn(9, 4, 3), []
    for layer in pair("GRU", 3, 5):
        halved = {name: w / 2 for name, w in layer.named_parameters()}
        swapped = torch.func.functional_call(layer, halved, xs)
        torch.nn.utils.parametrizations.weight_norm(layer, "weight_hh_l0")
        found.append([swapped, outcome(layer, xs)])
    close(*found, rtol=1e-4, atol=1e-5)


class Sparse(lg.nn.Cell):
    read: lg.nn.Linear
    w: np.ndarray
    leak: float
    connected: np.ndarray = lg.nn.fixed()

    def __init__(self, input_size, hidden_size, rng):
        self.read, self.leak = lg.nn.Linear(input_size, hidden_size, rng=rng), 0.75
        self.w = lg.nn.uniform(rng, (hidden_size, hidden_size), hidden_size)
        self.connected = rng.random(self.w.shape) < 0.5

    def initial_state(self, batch_size):
        return {"h": np.zeros((batch_size, len(self.w)), np.float32)}

    def step(self, state, x):
        h = self.leak * state["h"] + np.tanh(self.read(x) + state["h"] @ (self.w * self.connected))
        return {"h": h}, h


@pytest.mark.slow
def test_a_users_cell():
    torch.manual_seed(0)
    module, xs = lt.Recurrent(Sparse, 3, 5, bidirectional=True), torch.randn(9, 4, 3)
    other = lt.Recurrent(Sparse, 3, 5, bidirectional=True)
    assert not torch.equal(other(xs)[0], module(xs)[0])
    other.load_state_dict(module.state_dict())
    close(other(xs), module(xs), rtol=0, atol=0)

    arrays = {name: x.numpy() for name, x in module.state_dict().items()}
    layer = lg.storage.fill(lg.nn.Recurrent(Sparse, 3, 5, bidirectional=True), arrays)
    expected = lg.storage.named_arrays(lg.grad(lambda layer: np.sum(layer(xs.numpy())[0] ** 2))(layer))
    module(xs)[0].square().sum().backward()
    assert len(list(module.parameters())) == 8 and len(list(module.buffers())) == 2
    for name, weight in module.named_parameters():
        np.testing.assert_allclose(weight.grad, expected[name], rtol=1e-4, atol=1e-4)

    ys, state = module(xs[:5, 1])
    _, packed = module(pack_padded_sequence(xs, [2, 5, 9, 1], enforce_sorted=False))
    close(packed["h"][:, 1], state["h"])
    close(module.double()(xs[:5, 1].double())[0].float(), ys)


@pytest.mark.parametrize("make", [lambda: lt.GRU(3, 5), lambda: lt.Recurrent(Sparse, 3, 5)])
def test_copies_and_pickles_have_weights_of_their_own(make):
    module, xs, file = make(), torch.randn(9, 4, 3), io.BytesIO()
    expected = module(xs)
    torch.save(module, file)
    copies = copy.deepcopy(module), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for x in module.state_dict().values():
        x.zero_()
    assert not module(xs)[0].any()
    for other in copies:
        close(other(xs), expected, rtol=0, atol=0)


def test_wrap_takes_pytrees_and_differentiates_twice():
    @lt.wrap
    def f(p, xs, lengths, gain=1.0, square=False):
        h, hs = lg.scan(lambda h, x: (np.tanh(x + h @ p["w"]),) * 2, p["h"], xs, lengths=lengths)
        return {
            "hs": gain * hs**2 if square else hs,
            "last": np.exp(h),
            "best": h.argmax(-1),
            "two": np.ones(2),
        }

    w, h, xs = (torch.randn(s, dtype=torch.float64, requires_grad=True) for s in [(2, 2), (3, 2), (4, 3, 2)])

    def call(w, h, xs):
        out = f({"w": w, "h": h}, xs, torch.tensor([4, 0, 2]), gain=0.5, square=True)
        assert out["best"].dtype == torch.int64 and out["two"].tolist() == [1, 1]
        return out["hs"], out["last"]

    assert torch.autograd.gradcheck(call, (w, h, xs), fast_mode=True)
    assert torch.autograd.gradgradcheck(call, (w, h, xs), fast_mode=True)
    assert f.traces == 1
    with pytest.raises(ValueError, match="lengths must lie between"):
        f({"w": w, "h": h}, xs, np.array([5, 0, 2]))


def test_wrap_is_never_stale_and_a_gradient_is_that_of_its_call():
    gain, shift = np.full(2, 2.0, np.float32), np.ones(2, np.float32)
    f, x = lt.wrap(lambda x, shift, unused: gain * shift * x**3), torch.ones(2, requires_grad=True)
    unused = torch.ones(1, requires_grad=True)
    first = f(x, shift, unused).sum()
    gain[:], shift[:] = 5, 3
    assert f(x, shift, unused).tolist() == [15, 15]
    slope, none = torch.autograd.grad(first, (x, unused), create_graph=True, allow_unused=True)
    assert slope.tolist() == [6, 6] and none is None
    assert torch.autograd.grad(slope.sum(), x)[0].tolist() == [12, 12]


def test_wrap_follows_a_custom_rule_and_what_it_reads():
    settings = {"slope": 3.0}
    rounded = lg.custom_vjp(lambda x: np.round(x))
    rounded.defvjp(lambda x: (np.round(x), None), lambda _, g: (settings["slope"] * g,))
    f, x = lt.wrap(lambda x: rounded(x) + lg.stop_gradient(x)), torch.ones(1, requires_grad=True)
    for settings["slope"] in (3.0, 4.0):
        assert torch.autograd.grad(f(x), x)[0].item() == settings["slope"]


def test_complex_gradients_follow_pytorch():
    z = torch.randn(3, dtype=torch.complex128, requires_grad=True)
    assert torch.autograd.gradcheck(lt.wrap(lambda z: np.exp(z) * np.conj(z)), z, fast_mode=True)


def test_every_result_of_a_function_may_be_changed_in_place():
    def f(x, exp):
        y = exp(x)  # the backward pass reads this
        return x, y, y, y[::2]

    found = []
    for function in (lt.wrap(lambda x: f(x, np.exp)), lambda x: [y.clone() for y in f(x, torch.exp)]):
        x = torch.linspace(0, 1, 4, requires_grad=True)
        results = [y.mul_(2 + i) for i, y in enumerate(function(x))]
        found.append([x, results, torch.autograd.grad(sum(y.sum() for y in results), x)])
    close(*found)


@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM"])
def test_a_layers_output_and_state_may_be_changed_in_place(kind):
    xs, found = torch.randn(9, 4, 3), []
    for layer, change in zip(pair(kind, 3, 5), (torch.relu_, torch.relu)):
        loss = sum(change(y).sum() for y in pytree.leaves(layer(xs)))
        found.append(torch.autograd.grad(loss, list(layer.parameters())))
    close(*found, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("batch_first", [False, True])
def test_outputs_can_be_viewed_and_changed_once_padding_starts(batch_first, monkeypatch):
    monkeypatch.setattr(sequences, "MOST_EXACT", 0)
    xs, found = torch.randn(9, 9, 3), []
    ours, theirs = pair("RNN", 3, 5, batch_first=batch_first)
    for layer, flat in ((ours, lambda y: y.view(-1).relu_()), (theirs, lambda y: y.reshape(-1).relu())):
        outputs = [flat(y) for y in (*layer(xs), *layer(xs[0]))]
        found.append([outputs, torch.autograd.grad(sum(y.sum() for y in outputs), list(layer.parameters()))])
    close(*found, rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["GRU", "LSTM"])
def test_quantize_dynamic_treats_our_layers_as_pytorchs(kind):
    quantize, xs = torch.ao.quantization.quantize_dynamic, torch.randn(9, 4, 3)
    models = [torch.nn.Sequential(layer) for layer in pair(kind, 3, 5)]
    for which in (None, {getattr(torch.nn, kind)}, {getattr(lt, kind)}, {"0"}):
        ours, theirs = (quantize(model, which) for model in models)
        assert type(ours[0]) is type(theirs[0]) is getattr(torch.ao.nn.quantized.dynamic, kind)
        close(ours(xs), theirs(xs), rtol=0, atol=0)
    assert type(quantize(models[0], {torch.nn.Linear})[0]) is getattr(lt, kind)


def test_only_our_own_classes_pass_for_pytorchs():
    class Mine(lt.GRU):
        pass

    assert torch.nn.GRU == lt.GRU and torch.nn.LSTM != lt.GRU and Mine not in {torch.nn.GRU, lt.GRU}
    assert not isinstance(torch.nn.GRU(1, 1), lt.GRU)


MISTAKES = {
    "too many layers": lambda layer, xs, state: layer(xs, state(2, 4, 5)),
    "other rows": lambda layer, xs, state: layer(xs, state(1, 3, 5)),
    "other units": lambda layer, xs, state: layer(xs, state(1, 4, 6)),
    "no batch in the state": lambda layer, xs, state: layer(xs, state(1, 5)),
    "no batch in the input": lambda layer, xs, state: layer(xs[:, 0], state(1, 1, 5)),
    "an integer state": lambda layer, xs, state: layer(xs, state(1, 4, 5, dtype=torch.int64)),
    "a wider state": lambda layer, xs, state: layer(xs, state(1, 4, 5, dtype=torch.float64)),
    "a wider input": lambda layer, xs, state: layer(xs.double()),
    "other features": lambda layer, xs, state: layer(xs[..., :2]),
    "four axes": lambda layer, xs, state: layer(xs[None]),
    "no steps": lambda layer, xs, state: layer(xs[:0]),
    "packed with more axes": lambda layer, xs, state: layer(pack_padded_sequence(xs[..., None], [9] * 4)),
}


@pytest.mark.parametrize("kind", ["GRU", "LSTM"])
@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_raises_pytorchs_type_of_exception(mistake, kind):
    def state(*shape, dtype=None):
        h = torch.zeros(shape, dtype=dtype)
        return (h, h) if kind == "LSTM" else h

    raised = []
    for layer in pair(kind, 3, 5):
        with pytest.raises((RuntimeError, ValueError)) as caught:
            MISTAKES[mistake](layer, torch.randn(9, 4, 3), state)
        raised.append(caught.type)
    assert raised[0] is raised[1]


def test_a_packed_sequence_needs_a_state_for_each_row():
    packed, h = pack_padded_sequence(torch.randn(9, 4, 3), [9] * 4), torch.zeros(1, 3, 5)
    with pytest.raises(RuntimeError, match=r"state\[0\] should have shape \(1, 4, 5\)"):
        lt.LSTM(3, 5)(packed, (h, h))


def dual(layer, xs):
    with torch.autograd.forward_ad.dual_level(), torch.no_grad():
        ys, _ = layer(torch.autograd.forward_ad.make_dual(xs, xs))
        return torch.autograd.forward_ad.unpack_dual(ys).tangent


def custom():
    return lt.Recurrent(lg.nn.GRUCell, 3, 5)


def under_autocast(layer, xs):
    with torch.autocast("cpu"):
        return layer(xs)


def on_meta(layer, xs):
    ys, h = layer.to("meta")(xs.to("meta"))
    return torch.tensor([ys.is_meta, *ys.shape, *h.shape])


def functional_gradient(layer, xs):
    def loss(weights):
        return torch.func.functional_call(layer, weights, xs)[0].sum()

    return torch.func.grad(loss)(dict(layer.named_parameters()))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.quick_cases(3)
@pytest.mark.parametrize(
    "use",
    [
        on_meta,
        under_autocast,
        lambda layer, xs: layer.bfloat16()(xs.bfloat16()),
        dual,
        functional_gradient,
        lambda layer, xs: torch.jit.trace(layer, xs)(2 * xs),
        lambda layer, xs: torch.export.export(layer, (xs,)).module()(2 * xs),
    ],
)
def test_pytorchs_own_code_runs_where_machine_code_cannot(use):
    xs = torch.randn(9, 4, 3)
    ours, theirs = pair("GRU", 3, 5)
    close(use(ours, xs), use(theirs, xs), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("misuse", "words"),
    [
        (lambda layer, xs: layer.to("meta")(xs), "CPU.*meta"),
        (lambda layer, xs: custom().to("meta")(xs.to("meta")), "CPU.*meta"),
        (lambda layer, xs: custom().half()(xs.half()), "float16"),
        (lambda layer, xs: lt.Recurrent(torch.nn.GRUCell, 3, 5), r"GRUCell.*loopgrad\.torch\.jit"),
        (lambda layer, xs: lt.Recurrent(torch.nn.GRUCell(3, 5), 3, 5), r"loopgrad\.torch\.jit"),
        (lambda layer, xs: lt.Recurrent(lambda *_: torch.nn.GRUCell(3, 5), 3, 5), r"loopgrad\.torch\.jit"),
        (lambda layer, xs: layer(xs.double()), "float64.*float32"),
        (lambda layer, xs: layer(xs[..., :2]), "input_size of 3"),
        (lambda layer, xs: layer(xs[None]), "2 or 3 axes"),
        (lambda layer, xs: layer(xs[:0]), "at least one step"),
        (lambda layer, xs: layer(xs.numpy()), "ndarray"),
        (lambda layer, xs: layer(xs, torch.zeros(1, 1, 5)), r"\(1, 4, 5\)"),
        (lambda layer, xs: layer(xs[:, 0], torch.zeros(1, 1, 5)), "shape"),
        (lambda layer, xs: layer(xs, torch.zeros(1, 4, 5).double()), "float64"),
        (lambda layer, xs: lt.wrap(np.sum)(xs.bfloat16()), "bfloat16"),
        (lambda layer, xs: lt.wrap(np.sum)(xs.to_sparse()), "sparse"),
        (lambda layer, xs: lt.wrap(lambda x: x * layer.bias_hh_l0[0])(xs), "Tensor|torch"),
        (lambda layer, xs: torch.func.vmap(custom())(xs), r"torch\.func"),
        (lambda layer, xs: torch.jit.trace(custom(), xs), r"torch\.jit\.trace"),
        (lambda layer, xs: torch.jit.script(torch.nn.Sequential(layer)), r"torch\.jit\.script"),
        (lambda layer, xs: torch.autograd.functional.jacobian(layer, xs, vectorize=True), "vectorize"),
        (lambda layer, xs: dual(custom(), xs), "forward mode"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(misuse, words):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=words):
        misuse(lt.GRU(3, 5), torch.randn(9, 4, 3))


@pytest.fixture
def large():
    """A layer and an input that are shared among threads."""
    before = torch.get_num_threads()
    lg.set_threads(3)
    yield *pair("GRU", 8, 32), torch.randn(30, 64, 8)
    torch.set_num_threads(before)
    lg.set_threads(None)


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_tasks_run_on_pytorchs_threads(large):
    ours, theirs, xs = large
    torch.set_num_threads(1)
    expected = outcome(theirs, xs)
    close(outcome(ours, xs), expected, rtol=1e-3, atol=1e-4)
    for count in (2, 4):
        torch.set_num_threads(count)
        torch.ones(1 << 20).sum()
        before = set(os.listdir("/proc/self/task"))
        close(outcome(ours, xs), expected, rtol=1e-3, atol=1e-4)
        assert set(os.listdir("/proc/self/task")) <= before
    node = ours(xs.requires_grad_())[0].grad_fn
    forward = node.program.vjp(node.needs_grad).forward._executable
    assert {count: plan.tasks for count, (plan, _) in forward._plans.items()} == {1: 1, 2: 2, 3: 3}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_in_a_forked_worker(large):
    ours, _, xs = large
    torch.set_num_threads(2)
    expected = ours.requires_grad_(False)(xs)[1]

    def collate(_):
        torch.set_num_threads(2)  # which DataLoader had set to 1
        return ours(xs)[1]

    options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 60}
    close(next(iter(torch.utils.data.DataLoader([0], collate_fn=collate, **options))), expected)


def test_loopgrad_alone_imports_no_framework():
    code = "import sys, loopgrad; assert not {'torch', 'jax'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
