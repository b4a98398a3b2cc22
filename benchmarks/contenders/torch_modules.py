"""Modules from installed, unedited PyTorch libraries, as they are or under ``loopgrad.torch.jit``."""

import importlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode

ALL_THREADS = torch.get_num_threads()


class SpikingNet(torch.nn.Module):
    """Two layers of snnTorch's neurons. That library leaves the loop over time to its user."""

    def __init__(self, inputs, H, first, second):
        super().__init__()
        self.read, self.write = torch.nn.Linear(inputs, H), torch.nn.Linear(H, inputs)
        self.first, self.second = first, second

    def forward(self, xs):
        hidden, output = self.first.reset_mem(), self.second.reset_mem()
        hidden = hidden if isinstance(hidden, tuple) else (hidden,)
        potentials = []
        for x in xs:
            spikes, *state = self.first(self.read(x), *hidden)
            hidden = (spikes, *state)[-len(hidden) :]  # a recurrent neuron takes its own spikes too
            _, output = self.second(self.write(spikes), output)
            potentials.append(output)
        return torch.stack(potentials), hidden


def recurrent_layer(case):
    layer = getattr(importlib.import_module("torchrecurrent"), case.cell)
    return layer(case.inputs, case.H, num_layers=case.layers)


def liquid_net(case):
    layer = getattr(importlib.import_module("ncps.torch"), case.cell)
    return layer(case.inputs, case.H, batch_first=False)


def spiking_net(case):
    import snntorch

    options = {"RSynaptic": {"alpha": 0.8, "linear_features": case.H}}.get(case.cell, {})
    neurons = getattr(snntorch, case.cell)(beta=0.9, **options)
    return SpikingNet(case.inputs, case.H, neurons, snntorch.Leaky(beta=0.9))


def problem(case):
    """The module, its arguments, and the loss as a function of its result."""
    torch.manual_seed(0)
    xs = torch.randn(case.T, case.B, case.inputs)
    if case.library == "pytorch-crf":
        tags = torch.randint(case.H, (case.T, case.B))
        mask = torch.arange(case.T)[:, None] < torch.randint(case.T // 2, case.T + 1, (case.B,))
        return importlib.import_module("torchcrf").CRF(case.H), (xs.requires_grad_(), tags, mask), torch.neg
    make = {"torchrecurrent": recurrent_layer, "ncps": liquid_net, "snnTorch": spiking_net}[case.library]
    return make(case), (xs,), lambda result: result[0].square().mean()


def gradient(case, jit=False, threads=None):
    """A forward and a backward pass. ``threads`` of None leaves PyTorch all cores."""
    module, args, loss = problem(case)
    if jit:
        module = importlib.import_module("loopgrad.torch").jit(module)
    learned = {name: w for name, w in module.named_parameters() if w.requires_grad}
    if args[0].requires_grad:
        learned["input"] = args[0]
    threads = threads or ALL_THREADS

    def run():
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        for w in learned.values():
            w.grad = None
        value = loss(module(*args))
        value.backward()
        return value

    def read(value):
        gradients = {name: w.grad.numpy() for name, w in learned.items() if w.grad is not None}
        return {"loss": value.item()} | gradients

    return run, read


class Counter(TorchDispatchMode):
    calls = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.calls += 1
        return operator(*args, **(kwargs or {}))


def operator_calls(case):
    """The number of ATen operators that one forward pass calls."""
    module, args, _ = problem(case)

    def run():
        with Counter() as counter:
            module(*args)
        return counter.calls

    return run, lambda calls: {"calls": calls}
