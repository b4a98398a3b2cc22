"""Jitted functions while PyTorch's own classes and functions are monkeypatched."""

import pytest

torch = pytest.importorskip("torch")
import torch.nn.functional as F  # noqa: E402

import loopgrad.torch as lt  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:.*not compiled")


def layer(x):
    return F.softmax(x.tanh(), 0) * x.norm() + F.relu(x)


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.parametrize(
    ("owner", "name"),
    [(torch.Tensor, "tanh"), (torch.Tensor, "softmax"), (torch.Tensor, "norm"), (F, "relu")],
)
def test_a_replaced_function_runs_in_pytorch(monkeypatch, owner, name, is_late):
    ours, x, gain, original = lt.jit(layer), torch.arange(3.0), [2.0], getattr(owner, name)
    if is_late:
        ours(x)
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, lambda *args, **kwargs: gain[0] * original(*args, **kwargs))
        with pytest.warns(UserWarning, match=f"{name} has been replaced"):
            torch.testing.assert_close(ours(x), layer(x))
        gain[0] = 3.0
        torch.testing.assert_close(ours(x), layer(x))
    torch.testing.assert_close(ours(x), layer(x))
    assert lt.report(ours)[0].reason is None


@pytest.mark.slow
@pytest.mark.parametrize("cls", [torch.Tensor, torch.nn.Parameter])
def test_an_added_method_is_followed(monkeypatch, cls):
    ours, x, gain = lt.jit(lambda x: x.scaled() + 1), torch.nn.Parameter(torch.arange(3.0)), [2.0]
    monkeypatch.setattr(cls, "scaled", lambda x: gain[0] * x, raising=False)
    for gain[0] in (2.0, 2.0, 3.0):
        torch.testing.assert_close(ours(x), gain[0] * x + 1)
    monkeypatch.setattr(cls, "scaled", lambda x: -x)
    torch.testing.assert_close(ours(x), 1 - x)
    assert [entry.calls for entry in lt.report(ours)] == [1, 1, 2]


@pytest.mark.slow
def test_an_added_constant_is_followed(monkeypatch):
    ours, x = lt.jit(lambda x: x * x.gain), torch.arange(3.0)
    for gain in (2.0, 3.0):
        monkeypatch.setattr(torch.Tensor, "gain", gain, raising=False)
        torch.testing.assert_close(ours(x), gain * x)


@pytest.mark.slow
@pytest.mark.parametrize(("owner", "name"), [(torch, "relu"), (torch, "layer_norm")])
def test_a_late_patch_of_what_only_pytorch_calls_is_noticed(monkeypatch, owner, name):
    model = torch.nn.Sequential(torch.nn.LayerNorm(3), torch.nn.ReLU())
    ours, x, gain, original = lt.jit(model), torch.arange(3.0), [2.0], getattr(owner, name)
    ours(x)
    monkeypatch.setattr(owner, name, lambda *args: gain[0] * original(*args))
    with pytest.warns(UserWarning, match=f"torch.{name}, which other code has replaced"):
        for gain[0] in (2.0, 2.0, 3.0):
            torch.testing.assert_close(ours(x), model(x))


@pytest.mark.slow
@pytest.mark.parametrize(("owner", "name"), [(torch.Tensor, "tanh"), (F, "relu")])
def test_a_patch_inside_the_call_is_refused(owner, name):
    def patching(x):
        original = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: 2 * original(*args, **kwargs))
        try:
            return layer(x)
        finally:
            setattr(owner, name, original)

    with pytest.raises(RuntimeError, match=f"{name} is replaced during a call"):
        lt.jit(patching)(torch.arange(3.0))
