"""A jitted module against a copy of the original, over several calls between which something changes."""

import copy
import dataclasses
import functools
import io
import logging
import random
import sys
import time
import types
import warnings
from collections import namedtuple

import numpy as np
import pytest

from loopgrad.compiler.codegen import native
from loopgrad.jitted import closed

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.nn.utils import parametrize  # noqa: E402
from torch.nn.utils.rnn import PackedSequence  # noqa: E402
from torch.utils._pytree import tree_leaves  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

import loopgrad.torch as lt  # noqa: E402
from loopgrad.torch.jitted import function, program  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:.*not compiled")
GAIN = 1.0


def close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)


def inputs(T=12, seed=0):
    return torch.randn(T, 2, 3, generator=torch.Generator().manual_seed(seed))


class Loop(nn.Module):
    leak = 0.5

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.read, self.mix, self.act = nn.Linear(3, 3), nn.Linear(3, 3), nn.Tanh()
        self.register_buffer("offset", torch.zeros(3))
        self.options, self.table = {"scale": 1.0}, np.ones(3, np.float32)

    def step(self, h, x):
        return self.leak * h + self.act(self.read(x) + self.mix(h) + self.offset)

    def run(self, xs, h=None):
        h = xs.new_zeros(xs.shape[1:]) if h is None else h
        ys = []
        for x in xs:
            h = self.step(h, x)
            ys.append(h)
        return torch.stack(ys), h

    def forward(self, xs):
        scale = GAIN * self.options["scale"] * (2 if self.training else 1) * getattr(self, "extra", 1)
        return self.run(xs)[0] * scale * torch.tensor(self.table)


def outcome(module, *args, seed=0):
    """All that a forward and backward pass leaves: results, gradients, buffers and the generator's state."""
    torch.manual_seed(seed)
    module.zero_grad()
    results = [y for y in tree_leaves(module(*args)) if y is not None]
    losses = [y.square().sum() for y in results if isinstance(y, torch.Tensor) and y.requires_grad]
    if losses:
        sum(losses).backward()
    gradients = {name: w.grad for name, w in module.named_parameters()}
    return results, len(losses), gradients, dict(module.named_buffers()), torch.get_rng_state()


def agree(ours, theirs, calls=3):
    for seed in range(calls):
        close(outcome(ours, inputs(seed=seed), seed=seed), outcome(theirs, inputs(seed=seed), seed=seed))


def served(jitted):
    return [entry.calls for entry in lt.report(jitted) if entry.reason is None]


def test_a_loop_becomes_a_scan_and_its_program_is_reused():
    ours = lt.jit(Loop())
    agree(ours, Loop())
    (entry,) = lt.report(ours)
    assert entry.calls == 3 and len(entry.loops) == 1 and entry.loops[0] >= 10
    assert "compiled, with a loop" in str(lt.report(ours))


class Doubled(nn.Module):
    def forward(self, w):
        return 2 * w


def tie(m):
    m.mix.weight = m.read.weight


def patch_step(m):
    m.step = types.MethodType(lambda self, h, x: h + self.read(x), m)


CHANGES = {
    "a weight in place": lambda m: m.mix.weight.data.mul_(2),
    "eval": lambda m: m.eval(),
    "a weight's data": lambda m: setattr(m.mix.weight, "data", torch.eye(3)),
    "a parameter": lambda m: setattr(m.mix, "weight", nn.Parameter(torch.eye(3))),
    "no bias": lambda m: setattr(m.mix, "bias", None),
    "a buffer": lambda m: setattr(m, "offset", torch.ones(3)),
    "a frozen weight": lambda m: m.mix.weight.requires_grad_(False),
    "tied weights": tie,
    "a submodule": lambda m: setattr(m, "act", nn.Sigmoid()),
    "an attribute over the class's": lambda m: setattr(m, "leak", 0.1),
    "a new attribute": lambda m: setattr(m, "extra", 3),
    "an entry of a dict": lambda m: m.options.update(scale=3.0),
    "an array": lambda m: m.table.fill(2),
    "a method": patch_step,
    "a submodule's forward": lambda m: setattr(m.act, "forward", torch.sigmoid),
    "forward": lambda m: setattr(m, "forward", m.run),
    "a hook": lambda m: m.mix.register_forward_hook(lambda module, args, y: -y),
    "a pre-hook": lambda m: m.mix.register_forward_pre_hook(lambda module, args: 2 * args[0]),
    "a hook of its own": lambda m: m.register_forward_hook(lambda module, args, y: -y),
    "a parametrization": lambda m: parametrize.register_parametrization(m.mix, "weight", Doubled()),
    "a parametrization of its own": lambda m: parametrize.register_parametrization(m, "offset", nn.Sigmoid()),
}


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_the_original_is_followed(change):
    original, theirs = Loop(), Loop()
    ours = lt.jit(original)
    outcome(ours, inputs())
    CHANGES[change](original), CHANGES[change](theirs)
    agree(ours, theirs, calls=2)
    assert served(ours)[0] >= 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "change", ["eval", "a buffer", "a method", "forward", "a parametrization of its own"]
)
def test_a_change_to_the_jitted_module_reaches_the_original(change):
    original, theirs = Loop(), Loop()
    ours = lt.jit(original)
    CHANGES[change](ours), CHANGES[change](theirs)
    agree(ours, theirs, calls=1)
    agree(original, theirs, calls=1)


@pytest.mark.slow
def test_globals_classes_and_pytorchs_settings_are_followed(monkeypatch):
    ours, theirs = lt.jit(Loop()), Loop()
    agree(ours, theirs, calls=1)
    monkeypatch.setitem(globals(), "GAIN", 3.0)
    agree(ours, theirs, calls=1)
    with torch.no_grad():
        agree(ours, theirs, calls=2)
    monkeypatch.setattr(Loop, "leak", 0.25)
    agree(ours, theirs, calls=2)
    monkeypatch.setattr(nn.Tanh, "forward", lambda self, x: torch.sin(x))
    agree(ours, theirs, calls=2)
    with nn.modules.module.register_module_forward_hook(lambda module, args, y: y / 2):
        agree(ours, theirs, calls=2)
    with torch.inference_mode():
        agree(ours, theirs, calls=2)
    close(outcome(ours.double(), inputs().double()), outcome(theirs.double(), inputs().double()))


@pytest.mark.slow
def test_what_a_custom_backward_reads_is_followed():
    slope = 1.0

    class Spike(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return (x > 0).float()

        @staticmethod
        def backward(ctx, g):
            return g / (1 + slope * ctx.saved_tensors[0].abs())

    ours, theirs = lt.jit(Loop()), Loop()
    ours.act.forward = theirs.act.forward = Spike.apply
    agree(ours, theirs, calls=2)
    slope = 5.0
    agree(ours, theirs, calls=2)
    assert served(ours) == [2, 2]
    loss, slope = ours(inputs()).sum(), 2.0
    with pytest.raises(RuntimeError, match="slope has changed since the forward pass"):
        loss.backward()


def test_arguments_that_are_one_tensor_get_a_program_of_their_own():
    f = lt.jit(lambda a, b: a - 2 * b)
    a, b = torch.ones(3), torch.arange(3.0)
    for pair in [(a, a), (a, b), (b, b), (b, a)]:
        close(f(*pair), pair[0] - 2 * pair[1])
    assert served(f) == [2, 2]


class Stateful(Loop):
    def __init__(self):
        super().__init__()
        self.state, self.history = None, []
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, xs):
        ys, h = self.run(xs, None if self.state is None else self.state[0])
        self.state = (h.detach(), {"first": ys[0].detach()})
        self.batch_size, self.offset = xs.shape[1], 0.1 * h.detach().mean(0)
        self.steps += len(xs)
        self.history.append(h.detach())
        return nn.functional.dropout(ys, 0.3)


@pytest.mark.slow
def test_assignments_buffer_updates_and_draws_are_repeated():
    ours, theirs = lt.jit(Stateful()), Stateful()
    agree(ours, theirs, calls=5)
    close([ours.state, ours.history, ours.batch_size], [theirs.state, theirs.history, theirs.batch_size])
    assert served(ours) == [4, 1]


class Keeping(Loop):
    def __init__(self, reads):
        super().__init__()
        self.last, self.reads = torch.zeros(1), reads

    def gain(self):
        return len(self.last)

    def forward(self, xs):
        ys = xs * self.mix.bias * (self.gain() if self.reads else 1)
        self.last = ys.detach()
        return ys


@pytest.mark.slow
@pytest.mark.parametrize(("reads", "programs"), [(False, 2), (True, 4)])
def test_the_old_value_of_an_attribute_matters_only_if_it_is_read(reads, programs):
    ours, theirs = lt.jit(Keeping(reads)), Keeping(reads)
    for T in (2, 3, 3, 2):
        close([outcome(ours, inputs(T)), ours.last], [outcome(theirs, inputs(T)), theirs.last])
    assert len(served(ours)) == programs


def test_a_cause_that_holds_for_two_shapes_spares_recording_a_third(monkeypatch):
    f = lt.jit(lambda x: x * (time.time() > 0))
    with pytest.warns(UserWarning, match="not compiled"):
        f(torch.ones(1)), f(torch.ones(2))
    monkeypatch.delattr(function, "record")
    close(f(torch.ones(3)), torch.ones(3))


class Counting(Loop):
    calls = 0

    def forward(self, xs):
        self.calls += 1
        return self.run(xs)[0] * self.calls


class Popping(Loop):
    def __init__(self):
        super().__init__()
        self.gains = list(range(9))

    def forward(self, xs):
        return self.run(xs)[0] * self.gains.pop()


class Tossing(Loop):
    def __init__(self):
        super().__init__()
        self.coin = random.Random(0)

    def forward(self, xs):
        return self.run(xs)[0] * self.coin.random()


class Timed(Loop):
    def forward(self, xs):
        return self.run(xs)[0] * (time.time() > 0)


class Reading(Loop):
    def forward(self, xs):
        return self.run(xs)[0] * xs.sum().item()


class Learning(Loop):
    def forward(self, xs):
        self.run(xs)[0].sum().backward()
        with torch.no_grad():
            self.mix.weight -= 0.01 * self.mix.weight.grad
        return self.run(xs)[0]


class Wrapping(Loop):
    def forward(self, xs):
        return lt.wrap(np.sin)(self.run(xs)[0])


class Hooked(Loop):
    def __init__(self):
        super().__init__()
        self.mix.register_full_backward_pre_hook(lambda module, grads: (2 * grads[0],))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "words"),
    [
        (Counting, r"self\.calls in every call"),
        (Popping, r"changes self\.gains"),
        (Tossing, "random numbers"),
        (Timed, r"time\.time"),
        (Reading, "value keeps changing"),
        (Learning, "gradients"),
        (Wrapping, "."),
        (Hooked, "hook"),
    ],
)
def test_what_cannot_be_compiled_runs_in_pytorch_with_one_warning(kind, words, monkeypatch):
    ours, theirs = lt.jit(kind()), kind()
    with pytest.warns(UserWarning, match=rf"not compiled.*{words}.*\.py:\d+") as caught:
        agree(ours, theirs, calls=5)
    assert sum("not compiled" in str(warning.message) for warning in caught) == 1
    monkeypatch.delattr(function, "record")
    agree(ours, theirs, calls=2)


@pytest.mark.slow
def test_a_branch_on_a_value_gives_the_originals_result_and_draws():
    def f(x):
        noise = torch.rand(3)
        return x + noise if x.sum() > 0 else x * torch.rand(3)

    ours = lt.jit(f)
    for sign in (1, 1, -1, 1, -1, -1):
        results = []
        for g in (ours, f):
            torch.manual_seed(0)
            results.append((g(sign * torch.ones(3)), torch.rand(1)))
        close(*results)
    assert served(ours) == [3, 3]


@pytest.mark.slow
def test_an_attribute_that_keeps_changing_stops_being_recorded():
    ours, theirs = lt.jit(Loop()), Loop()
    with pytest.warns(UserWarning, match=r"self\.leak keeps changing"):
        for call in range(12):
            ours.leak = theirs.leak = 1 / (2 + call)
            agree(ours, theirs, calls=1)
    assert len(served(ours)) == 5


@pytest.mark.slow
def test_new_shapes_stop_being_recorded_until_they_recur():
    f = lt.jit(lambda x: x + 1)
    with pytest.warns(UserWarning, match="new in most calls"):
        for size in range(1, 50):
            close(f(torch.zeros(size)), torch.ones(size))
    assert len(served(f)) < 15
    for size in range(1, 50):  # they do recur after all
        f(torch.zeros(size))
    assert len(served(f)) == 49


@pytest.mark.slow
def test_a_new_length_makes_no_machine_code(monkeypatch):
    ours, theirs = lt.jit(Loop()), Loop()
    outcome(ours, inputs(20))
    monkeypatch.setattr(native.NativeFunction, "__init__", None)
    close(outcome(ours, inputs(33)), outcome(theirs, inputs(33)))
    assert served(ours) == [1, 1]


def test_a_long_trace_that_does_not_roll_points_to_scan(monkeypatch):
    monkeypatch.setattr(program, "MOST_UNROLLED", 2)
    with pytest.warns(UserWarning, match=r"not compiled.*lg\.scan"):
        close(lt.jit(lambda x: x.exp().sin().cos())(torch.ones(2)), torch.ones(2).exp().sin().cos())


@pytest.mark.slow
@pytest.mark.parametrize("where", ["argument", "weights"])
def test_another_device_runs_in_pytorch(where):
    weight = torch.ones(3, device="meta")
    f = lt.jit(lambda x: x * weight)
    with pytest.warns(UserWarning, match="not compiled.*meta") as caught:
        for _ in range(3):
            assert f(weight if where == "argument" else 2).is_meta
    assert len(caught) == 1


@pytest.mark.slow
def test_pytorchs_modes_and_tools_get_the_originals_results():
    ours, theirs, xs = lt.jit(Loop()), Loop(), inputs()
    agree(ours, theirs, calls=1)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with torch.autocast("cpu"):
            close(ours(xs), theirs(xs))
        close(torch.func.vmap(ours)(xs[None]), theirs(xs)[None])
        close(torch.func.jvp(ours, (xs,), (xs,)), torch.func.jvp(theirs, (xs,), (xs,)))
        close(torch.jit.trace(ours, xs)(2 * xs), theirs(2 * xs))
        close(torch.export.export(lt.jit(nn.Tanh()), (xs,), strict=True).module()(xs), xs.tanh())
        for reentrant in (True, False):
            x, y = xs.clone().requires_grad_(), xs.clone().requires_grad_()
            checkpoint(ours, x, use_reentrant=reentrant).sum().backward()
            theirs(y).sum().backward()
            close(x.grad, y.grad)


Pair = namedtuple("Pair", "first second")


@dataclasses.dataclass
class Batch:
    xs: object
    note: object = None


def test_arguments_and_results_may_be_any_structure():
    def f(batch, *, more):
        y = batch.xs * more["w"][0]
        rows = PackedSequence(y, torch.tensor([2, 1]))
        return {"pair": Pair(y, y), "batch": Batch(y + 1, 2.5), "same": batch.xs, "rows": rows, "none": None}

    ours = lt.jit(f)
    for seed in range(3):
        batch, more = Batch(inputs(3, seed), note=str(seed)), {"w": [torch.rand(3)], "unread": seed}
        result, expected = ours(batch, more=more), f(batch, more=more)
        assert result["same"] is batch.xs and result["pair"].first is result["pair"].second
        assert [type(x) for x in result.values()] == [type(x) for x in expected.values()]
        close(vars(result.pop("batch")), vars(expected.pop("batch")))
        close(result, expected)
    assert served(ours) == [3]


@pytest.mark.slow
def test_a_long_list_of_tensors_is_found_again():
    f = lt.jit(lambda xs: sum(xs))
    for _ in range(2):
        xs = [torch.rand(2) for _ in range(20)]
        close(f(xs), sum(xs))
    assert served(f) == [2]


class TwoHeads(Loop):
    def __init__(self):
        super().__init__()
        self.other = nn.Linear(3, 1)

    def forward(self, xs):
        return self.run(xs)[0], self.other(xs)


@pytest.mark.slow
def test_an_unused_result_leaves_gradients_none_and_may_have_a_backward_pass_of_its_own():
    ours, theirs = lt.jit(TwoHeads()), TwoHeads()
    results = ours(inputs()), theirs(inputs())
    for head in (0, 1):
        for result in results:
            result[head].sum().backward()
        close([w.grad for w in ours.parameters()], [w.grad for w in theirs.parameters()])
        assert (ours.other.weight.grad is None) == (head == 0)
    with pytest.raises(RuntimeError, match="second time"):
        results[0][0].sum().backward()


@pytest.mark.slow
def test_a_weight_with_a_slope_of_zero_gets_zeros_and_a_detached_one_none():
    class Flat(Loop):
        def forward(self, xs):
            return xs * self.read.bias.sign() + self.mix.bias.detach()

    agree(lt.jit(Flat()), Flat())


@pytest.mark.slow
def test_only_the_result_that_is_used_gives_zeros():
    w, v = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    first, second = lt.jit(lambda: (2 * w, v.sign()))()
    first.sum().backward()
    assert v.grad is None
    second.sum().backward()
    close(v.grad, torch.zeros(2))


@pytest.mark.slow
def test_gradients_that_the_function_turns_on_are_kept():
    w = torch.ones(2, requires_grad=True)
    f = lt.jit(torch.enable_grad()(lambda: 2 * w))
    with pytest.warns(UserWarning, match="turns gradients on"), torch.no_grad():
        y = f(), f()
    (y[0] + y[1]).sum().backward()
    close(w.grad, torch.full((2,), 4.0))


@pytest.mark.slow
def test_a_result_that_is_no_view_can_be_detached_in_place():
    y = lt.jit(lambda w: 2 * w.t())(torch.ones(2, 3, requires_grad=True))
    assert y.stride() == (1, 3) and not y.detach_().requires_grad


@pytest.mark.slow
def test_a_module_that_uses_addresses_is_compiled():
    class Keyed(nn.Module):
        def forward(self, x):
            return x * {id(self): 2}[id(self)]

    ours, xs = lt.jit(Keyed()), inputs()
    close([ours(xs), ours(xs)], [2 * xs, 2 * xs])
    assert served(ours) == [2]


LOGGER = logging.getLogger("model")
PRINT = functools.partial(print, flush=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "say",
    [
        lambda x: print("called"),
        lambda x: print("called", x.sum().item()),
        lambda x: print("called", x),
        lambda x: PRINT("called"),
        lambda x: sys.stdout.write("called"),
        lambda x: LOGGER.warning("called"),
    ],
)
def test_every_call_prints_and_logs(say, capsys, caplog):
    f = lt.jit(lambda x: (say(x), 2 * x)[1])
    with pytest.warns(UserWarning, match="not compiled"):
        for _ in range(4):
            f(torch.ones(2))
    assert (capsys.readouterr().out + caplog.text).count("called") == 4


@pytest.mark.slow
def test_output_that_is_switched_off_is_compiled_until_it_is_switched_on(capsys, caplog):
    notes = ["first"]

    @lt.jit
    def f(x):
        if notes:
            print(notes.pop())
        LOGGER.debug("called")
        return 2 * x

    for _ in range(3):
        f(torch.ones(2))
    with pytest.warns(UserWarning, match=r"logs.*test_jit\.py"), caplog.at_level(logging.DEBUG, "model"):
        for _ in range(3):
            f(torch.ones(2))
    f(torch.ones(2))
    assert (capsys.readouterr().out, caplog.text.count("called"), served(f)) == ("first\n", 3, [3])


@pytest.mark.slow
def test_a_failure_to_compile_the_backward_pass_still_gives_the_gradients(monkeypatch):
    ours, theirs = lt.jit(Loop()), Loop()
    loss = ours(inputs()).square().sum()
    monkeypatch.setattr(closed, "executable_for", None)
    monkeypatch.setattr(native.NativeFunction, "__init__", None)
    loss.backward()
    close({name: w.grad for name, w in ours.named_parameters()}, outcome(theirs, inputs())[2])
    with pytest.warns(UserWarning, match="not compiled.*backward pass"):
        agree(ours, theirs)


@pytest.mark.slow
def test_a_state_that_only_inference_mode_may_change_is_changed():
    with torch.inference_mode():
        total = torch.zeros(2)
    add = lt.jit(torch.inference_mode()(lambda x: total.add_(x) * 2))
    with pytest.warns(UserWarning, match="inference mode"):
        for _ in range(3):
            add(torch.ones(2))
    close(total, torch.full((2,), 3.0))


@pytest.mark.slow
def test_a_relative_import_in_the_function_is_followed(tmp_path, monkeypatch):
    (package := tmp_path / "gains").mkdir()
    (package / "__init__.py").write_text("GAIN = 2\ndef f(x):\n from . import GAIN\n return GAIN * x\n")
    monkeypatch.syspath_prepend(tmp_path)
    import gains

    f, xs = lt.jit(gains.f), inputs()
    for gains.GAIN in (2, 2, 3):
        close(f(xs), gains.GAIN * xs)
    assert served(f) == [1, 2]


def lazy():
    torch.manual_seed(0)
    return nn.Sequential(nn.LazyLinear(3))


class Standard(Loop):
    def __init__(self):
        super().__init__()
        self.rnn, self.gains = lt.GRU(3, 3), nn.ParameterList([torch.ones(3)])

    def forward(self, xs):
        start = torch.autograd.Variable(torch.zeros(2, 3, device=next(self.parameters()).device))
        ys = nn.Softmax(-1)(self.rnn(self.run(xs, start)[0])[0])
        return torch.distributions.Normal(ys, self.gains[0]).log_prob(xs)


def of_library(module, make):
    def made():
        torch.manual_seed(0)
        return make(pytest.importorskip(module))

    return made


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lazy,
        Standard,
        of_library("torchrecurrent", lambda library: library.LiGRU(3, 4, num_layers=2, dropout=0.2)),
        of_library("ncps.torch", lambda library: library.CfC(3, 4, batch_first=False)),
        of_library("snntorch", lambda library: library.Leaky(0.9, learn_beta=True)),
    ],
)
def test_pytorchs_own_parts_and_other_libraries_are_followed(make):
    ours, theirs = lt.jit(make()), make()
    for module in (ours, theirs):
        if hasattr(module, "reset_mem"):
            module.register_forward_pre_hook(lambda module, args: (*args, torch.zeros(12, 2, 3)))
    agree(ours, theirs, calls=4)
    assert served(ours)[0] >= 2


def test_a_failure_of_the_compiler_leaves_the_call_to_pytorch(monkeypatch):
    monkeypatch.setattr(program, "roll", None)
    with pytest.warns(UserWarning, match="not compiled.*failed to compile"):
        close(lt.jit(lambda x: 2 * x)(torch.ones(2)), torch.full((2,), 2.0))


@pytest.mark.slow
def test_second_derivatives_retained_graphs_and_changes_before_the_backward_pass():
    results = []
    for module in (lt.jit(Loop()), Loop()):
        xs = inputs().requires_grad_()
        ys = module(xs)
        module.offset.add_(1)
        ys.mul_(2)
        (slope,) = torch.autograd.grad(ys.sum(), xs, create_graph=True)
        slope.square().sum().backward(retain_graph=True)
        ys.sum().backward()
        results.append([xs.grad, *[w.grad for w in module.parameters()]])
    close(*results)


@pytest.mark.slow
def test_a_state_whose_history_was_freed_is_left_alone():
    class Resetting(Loop):
        state = torch.zeros(2, 3)

        def forward(self, xs):
            ys, self.state = self.run(xs, self.state.detach())
            return ys

    agree(lt.jit(Resetting()), Resetting(), calls=4)


def test_the_jitted_module_is_like_the_original():
    original = Loop()
    ours = lt.jit(original)
    assert isinstance(ours, Loop) and repr(ours) == repr(original) and lt.jit(ours) is ours
    assert list(nn.Sequential(ours).state_dict()) == list(nn.Sequential(original).state_dict())
    assert all(a is b for a, b in zip(ours.parameters(), original.parameters(), strict=True))
    close(ours.run(inputs()), original.run(inputs()))
    assert ours.double() is ours and original.offset.dtype == torch.float64


def saved_and_loaded(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.slow
@pytest.mark.parametrize("copied", [copy.deepcopy, saved_and_loaded])
def test_a_copy_is_jitted_and_independent(copied):
    ours = lt.jit(nn.Sequential(nn.Linear(3, 3), nn.Tanh()))
    expected, twin = ours(inputs()), copied(ours)
    ours[0].weight.data.zero_()
    close(twin(inputs()), expected)
    assert served(twin) == [1]


@pytest.mark.slow
def test_methods_and_nested_jits():
    class Decorated(Loop):
        forward = lt.jit(Loop.forward)

    first, second, theirs = Decorated(), Decorated(), Loop()
    agree(first, theirs, calls=1)
    for module in (second, theirs):
        module.mix.weight.data.mul_(2)
    agree(second, theirs, calls=1)
    assert served(first.forward) == [2]

    inner = Loop()
    outer, theirs = lt.jit(nn.Sequential(lt.jit(inner), first)), nn.Sequential(Loop(), Loop())
    agree(outer, theirs, calls=2)
    inner.leak = theirs[0].leak = 0.1
    agree(outer, theirs, calls=2)
    assert served(outer) == [2, 2]


@pytest.mark.slow
def test_under_torch_compile_and_distributed_data_parallel(tmp_path):
    ours = lt.jit(Loop())
    xs = inputs()
    for _ in range(2):
        close(torch.compile(nn.Sequential(ours, nn.Tanh()), backend="eager")(xs), Loop()(xs).tanh())
    assert served(ours) == [2]
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        agree(nn.parallel.DistributedDataParallel(ours), nn.parallel.DistributedDataParallel(Loop()))
    finally:
        torch.distributed.destroy_process_group()
    assert sum(served(ours)) == 5


@pytest.mark.parametrize("f", [3, Loop])
def test_jit_refuses_what_is_no_function(f):
    with pytest.raises(TypeError, match="module or a function"):
        lt.jit(f)
    with pytest.raises(TypeError, match="report takes"):
        lt.report(f)


@pytest.mark.slow
def test_a_call_that_is_mostly_convolutions_runs_in_pytorch():
    theirs = nn.Conv1d(64, 64, 5)
    ours = lt.jit(theirs)
    with pytest.warns(UserWarning, match="convolutions outside any loop") as caught:
        for length in (400, 400, 500):
            x = torch.ones(8, 64, length)
            assert torch.equal(ours(x), theirs(x))
    assert len(caught) == 1 and not served(ours)
    small = torch.ones(1, 64, 6)
    close(ours(small), theirs(small))
    assert served(ours) == [1]


@pytest.mark.slow
def test_the_warning_about_a_progress_bar_names_the_users_line():
    tqdm = pytest.importorskip("tqdm").tqdm

    def f(h):
        for _ in tqdm(range(3)):
            h = h + 1
        return h

    ours = lt.jit(f)
    with pytest.warns(UserWarning, match=rf"test_jit.py:{f.__code__.co_firstlineno + 1}\)"):
        for _ in range(3):
            close(ours(torch.zeros(2)), torch.full((2,), 3.0))
