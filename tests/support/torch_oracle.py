"""Compares the translation of a PyTorch function with PyTorch, on other values than it was recorded on."""

import numpy as np
import torch

from loopgrad.graph.check import check_graph
from loopgrad.jitted.closed import Closed
from loopgrad.torch.recording import record
from loopgrad.torch.translation import translate


class Disagrees(Exception):
    """Python would have read other values than in the recorded run."""


def leaves(result):
    if isinstance(result, torch.Tensor):
        return [result]
    return [leaf for item in result for leaf in leaves(item)] if isinstance(result, list | tuple) else []


class _Evaluated(torch.autograd.Function):
    """A graph as a node of autograd's graph, run by NumPy or, if ``compiled``, as machine code."""

    @staticmethod
    def forward(ctx, translation, compiled, *tensors):
        ctx.arrays = [x.detach().numpy().copy() for x in tensors]
        ctx.program, ctx.compiled = Closed(translation.graph, []), compiled
        outputs = _run(ctx.program, ctx.arrays, compiled)
        ctx.mark_non_differentiable(
            *[y for y, wanted in zip(outputs, translation.requires_grad) if not wanted]
        )
        return tuple(outputs)

    @staticmethod
    def backward(ctx, *cotangents):
        vjp = ctx.program.vjp(ctx.needs_input_grad[2:])
        seeds = [cotangents[i].numpy().copy() for i in vjp.seeded]
        gradients = dict(zip(vjp.reached, _run(vjp.whole, ctx.arrays + seeds, ctx.compiled)))
        return None, None, *map(gradients.get, range(len(ctx.arrays)))


def _run(program, arrays, compiled):
    with np.errstate(all="ignore"):
        outputs = (program if compiled else program.traced)(*arrays) if program.outputs else []
    return [torch.from_numpy(np.array(y, order="C")) for y in outputs]


def translated(f, *args, compiled=False):
    """``f`` as recorded on ``args``: a function of other such tensors, that gives a flat list of results."""
    recording = record(f, args)
    translation = translate(recording, leaves(recording.result))
    check_graph(translation.graph)
    positions = {id(x): i for i, x in enumerate(args)}

    def call(*new):
        inputs = [new[positions[id(x)]] if id(x) in positions else x for x in recording.inputs]
        outputs = _Evaluated.apply(translation, compiled, *inputs, *translation.draw())
        if not translation.agrees(outputs):
            raise Disagrees
        return translation.finish(inputs, outputs)

    call.translation, call.args = translation, args
    return call


def _fresh(args):
    """Leaves with the arguments' values, and copies of those that a function may change in place."""
    sources = [x.detach().clone().requires_grad_(x.requires_grad) for x in args]
    return sources, [x.clone() for x in sources]


def outcome(f, args, parameters=(), seed=0):
    """All that a call leaves: its results, its arguments, their gradients and the generator's state."""
    sources, args = _fresh(args)
    torch.manual_seed(seed)
    results = leaves(f(*args)) + args
    state = torch.get_rng_state()
    wanted = [x for x in (*sources, *parameters) if x.requires_grad]
    seeded = [y for y in results if y.requires_grad]
    seeds = [torch.rand(y.shape, dtype=y.dtype) + 0.5 for y in seeded]
    gradients = (
        torch.autograd.grad(seeded, wanted, seeds, materialize_grads=True) if seeded and wanted else []
    )
    flags = torch.tensor([y.requires_grad for y in results], dtype=torch.bool)
    return {"results": [y.detach() for y in results], "requires_grad": flags, "state": state}, list(gradients)


def assert_translates(f, *args, recorded_on=None, parameters=(), compiled=False, tolerance=None):
    """Checks values and gradients. Where PyTorch's gradient is NaN, ours may be anything."""
    call = translated(f, *_fresh(recorded_on or args)[1], compiled=compiled)
    found, found_gradients = outcome(call, args, parameters, seed=1)
    expected, expected_gradients = outcome(f, args, parameters, seed=1)
    options = {"equal_nan": True, "rtol": tolerance, "atol": tolerance}
    torch.testing.assert_close(found, expected, **options)
    for i, (ours, theirs) in enumerate(zip(found_gradients, expected_gradients, strict=True)):
        ours = torch.where(theirs.isnan() | (theirs.isinf() & ours.isnan()), theirs, ours)
        torch.testing.assert_close(ours, theirs, **options, msg=f"gradient {i}: {ours} is not {theirs}")
    return call
