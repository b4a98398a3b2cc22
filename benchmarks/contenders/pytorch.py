"""PyTorch's fused layers and fused Adam."""

import importlib

import torch

from . import joined, trained

NAMES = {"wx": "weight_ih_l0", "wh": "weight_hh_l0", "b": "bias_ih_l0", "bh": "bias_hh_l0"}


def load(layer, arrays):
    layer.load_state_dict({name: torch.from_numpy(w) for name, w in arrays.items()})
    return layer


def recurrent(case, layers=1):
    return getattr(torch.nn, case.cell.upper())(case.inputs, case.H, layers)


def standard(case):
    """The loss and its weights, which are the case's transposed."""
    _, p, (xs,) = case.problem()
    layer = load(recurrent(case), {"bias_hh_l0": 0 * p["b"]} | {NAMES[k]: w.T for k, w in p.items()})
    layer.bias_hh_l0.requires_grad_("bh" in p)
    xs = torch.from_numpy(xs)

    def loss():
        ys, _ = layer(xs)
        return (ys * ys).sum()

    return loss, {k: getattr(layer, NAMES[k]) for k in p}


def model(case):
    parts, ids, labels = case.problem()
    embedding = load(torch.nn.Embedding(case.symbols, case.inputs), parts[0])
    rnn = load(recurrent(case, case.layers), parts[1])
    readout = load(torch.nn.Linear(case.H, case.symbols), parts[2])
    ids, labels = torch.from_numpy(ids), torch.from_numpy(labels).flatten()

    def loss():
        ys, _ = rnn(embedding(ids))
        return torch.nn.functional.cross_entropy(readout(ys).flatten(0, 1), labels)

    return loss, joined(dict(layer.named_parameters()) for layer in (embedding, rnn, readout))


def arrays(case, names, tensors):
    """Copies, in the case's layout."""
    copies = (tensor.detach().numpy().copy() for tensor in tensors)
    return {name: copy if case.family == "model" else copy.T for name, copy in zip(names, copies)}


def gradient(case):
    loss, named = standard(case)
    weights = list(named.values())

    def run():
        value = loss()
        return value, torch.autograd.grad(value, weights)

    return run, lambda result: {"loss": result[0].item()} | arrays(case, named, result[1])


def sandwich(case, home="torch.nn"):
    """A training step of a recurrent layer from ``home`` between two linear ones."""
    torch.manual_seed(0)
    rnn = getattr(importlib.import_module(home), case.cell.upper())(case.H, case.H)
    first, last = torch.nn.Linear(case.inputs, case.H), torch.nn.Linear(case.H, case.inputs)
    named = joined(dict(layer.named_parameters()) for layer in (first, rnn, last))
    xs, targets = torch.randn(2, case.T, case.B, case.inputs)
    before, optimizer = arrays(case, named, named.values()), torch.optim.Adam(named.values(), case.lr)

    def run():
        optimizer.zero_grad()
        value = torch.nn.functional.mse_loss(last(rnn(first(xs))[0]), targets)
        value.backward()
        optimizer.step()
        return value

    def read(value):
        means = arrays(case, named, (optimizer.state[w]["exp_avg"] for w in named.values()))
        return trained(value.item(), before, arrays(case, named, named.values()), means)

    return run, read


def training_step(case):
    loss, named = model(case) if case.family == "model" else standard(case)
    weights = list(named.values())
    first, optimizer = arrays(case, named, weights), torch.optim.Adam(weights, case.lr, fused=True)

    def run():
        optimizer.zero_grad()
        value = loss()
        value.backward()
        if case.clip:
            torch.nn.utils.clip_grad_norm_(weights, case.clip, foreach=True)
        optimizer.step()
        return value

    def read(value):
        means = arrays(case, named, (optimizer.state[w]["exp_avg"] for w in weights))
        return trained(value.item(), first, arrays(case, named, weights), means)

    return run, read
