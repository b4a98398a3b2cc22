"""A look at the gradient of one result of a jitted call gives PyTorch's value, or an error."""

import gc
import io
import itertools
import weakref

import pytest

torch = pytest.importorskip("torch")

import loopgrad.torch as lt  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error")]


def states(w, xs):
    return list(itertools.accumulate(xs, lambda h, x: torch.tanh(w * h + x)))[1:]


def loss_and_states(w, xs):
    hs = torch.stack(states(w, xs))
    return hs.square().sum(), hs


def all_and_last(w, xs):
    hs = states(w, xs)
    return torch.stack(hs), hs[-1]


def loss_and_batch_first(w, xs):
    hs = torch.stack(states(w, xs)).transpose(0, 1)
    return hs.square().sum(), hs


def loss_and_view(w, xs):
    hs = torch.stack(states(w, xs))
    last = hs[-1]
    return last.square().sum(), last, hs


def last_and_first(w, xs):
    return states(w, xs)[::-1]


def view_and_base(w, xs):
    hs = torch.stack(states(w, xs))
    return hs[-1], hs


def unrelated(w, xs):
    hs = states(w, xs)
    return torch.stack(hs), 2 * hs[-1]


def by_retain_grad(loss, y, w):
    y.retain_grad()
    loss.backward()
    return y.grad


def by_hook(loss, y, w):
    y.register_hook(lambda g: g if g is None else 2 * g)
    loss.backward()
    return w.grad


def by_grad(loss, y, w):
    return torch.autograd.grad(loss, y, allow_unused=True)


def by_grad_with_weight(loss, y, w):
    return torch.autograd.grad(loss, [w, torch.autograd.graph.get_gradient_edge(y)], allow_unused=True)


def by_backward_inputs(loss, y, w):
    loss.backward(inputs=[y])
    return y.grad


def by_weights_alone(loss, y, w):
    return torch.autograd.grad(loss, w)


LOOKS = [by_retain_grad, by_hook, by_grad, by_grad_with_weight, by_backward_inputs]
DEPENDENT = [loss_and_states, all_and_last, loss_and_batch_first, loss_and_view, last_and_first]


def call(f):
    w = torch.tensor([0.5, -1.0, 2.0], requires_grad=True)
    return f(w, torch.linspace(-1, 1, 24).reshape(4, 2, 3)), w


def look(f, how, used):
    """What ``how`` finds of the second result, with a loss of the results at the positions ``used``."""
    results, w = call(f)
    return how(sum(results[i].sin().sum() for i in used), results[1], w)


@pytest.mark.parametrize("f", [*DEPENDENT, view_and_base, unrelated])
def test_a_gradient_is_whole_or_refused(f):
    ours = lt.jit(f)
    for how, used in itertools.product([*LOOKS, by_weights_alone], [(0,), (1,), (0, 1)]):
        if f in DEPENDENT and how in LOOKS and 0 in used:
            with pytest.raises(RuntimeError, match="use the original"):
                look(ours, how, used)
        else:
            torch.testing.assert_close(look(ours, how, used), look(f, how, used))
    assert [entry.calls for entry in lt.report(ours)] == [18]


def test_a_hook_counts_from_when_it_is_added_until_it_is_removed():
    (hs, h), _ = call(lt.jit(all_and_last))
    hs.sum().backward(retain_graph=True)
    handle = h.register_hook(torch.neg)
    del h
    with pytest.raises(RuntimeError, match="use the original"):
        hs.sum().backward(retain_graph=True)
    handle.remove()
    hs.sum().backward()


def test_watched_results_can_be_saved_and_are_freed_at_once():
    ours = lt.jit(loss_and_batch_first)
    call(ours)
    gc.disable()
    try:
        results, _ = call(ours)
        torch.save(results, io.BytesIO())
        references = [weakref.ref(y) for y in results]
        del results
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()
