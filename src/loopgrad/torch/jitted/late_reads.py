"""Checks, in the backward pass, the Python values that the backward of an ``autograd.Function`` reads.

PyTorch runs that code in the backward pass, so it sees a global or a class attribute as it is then. A program
has the values built in that held in the forward pass.
"""

from collections.abc import Sequence
from functools import partial
from types import CodeType

import torch

from loopgrad.outside.reach import Reach
from loopgrad.outside.reads import Kind, Read
from loopgrad.outside.snapshots import same
from loopgrad.outside.trust import is_a

_PLAIN = (int, float, str, type(None))


def late_reads(reach: Reach) -> list[Read]:
    """The numbers, flags and strings that a run's backward functions reach by their globals and closures."""
    own = Reach()
    for code in reach.entered:
        if code.co_name in ("backward", "vjp"):
            for function in reach.functions.get(code, ()):
                own.add(own.root(function.value, code.co_qualname))
    own.work()
    done: set[CodeType] = set()
    while waiting := (own.functions.keys() & reach.entered.keys()) - done:
        for code in waiting:
            own.enter(code, reach.entered[code].namespace, {})
        done |= waiting
    return [
        read
        for read in own.reads
        if read.holder is not None and read.look.kind is Kind.OBJECT and is_a(read.value, _PLAIN)
    ]


def check_in_backward(reads: Sequence[Read], outputs: Sequence[torch.Tensor]) -> None:
    """Makes the backward pass of a call's outputs raise an error, if one of ``reads`` has changed by then."""
    node = next((y.grad_fn for y in outputs if y.grad_fn is not None), None)
    if node is not None:
        node.register_prehook(partial(_check, [(read, read.now()) for read in reads]))


def _check(reads: Sequence[tuple[Read, object]], gradients: object) -> None:
    for read, before in reads:
        if not same(read.now(), before):
            raise RuntimeError(
                f"{read.name} has changed since the forward pass, and the backward of an autograd.Function "
                "reads it; under loopgrad.torch.jit, set it before the forward pass"
            )
