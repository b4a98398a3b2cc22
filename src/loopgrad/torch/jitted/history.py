"""Reads PyTorch's own autograd graph of a recorded run, for what one compiled node cannot show.

In ``return loss, hs``, the loss is computed from ``hs``. A compiled call makes both in one node, so the
gradient that flows from the loss to the weights never passes the tensor ``hs``. The weights' gradients are
right, but that of ``hs`` would lack a part. ``Dependencies`` makes the backward pass raise an error if anyone
is looking at such a gradient.

A set of positions is kept here as the bits of an integer, since a result may be a list of all time steps.
"""

import sys
import weakref
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.utils._pytree import tree_leaves

from loopgrad.torch.jitted.effects import CannotRepeat
from loopgrad.torch.recording.log import storage_id

Edge = tuple[Any, int]
_OURS = -1  # the key of our hook among a tensor's; the user's count from 0
_GRAD = torch.autograd.grad.__code__


def _edge(x: torch.Tensor | None) -> Edge | None:
    """Where a tensor's gradient arrives in autograd's graph. None if it has no gradient."""
    if x is None or not x.requires_grad or x.is_inference() or torch.is_inference_mode_enabled():
        return None
    return get_gradient_edge(x)[:2]


def positions(bits: int) -> Iterator[int]:
    """The members of a set, from the highest down."""
    while bits:
        yield (position := bits.bit_length() - 1)
        bits ^= 1 << position


def ancestors(
    tensors: Sequence[torch.Tensor | None],
    among: Sequence[torch.Tensor | None],
    inputs: Sequence[torch.Tensor],
    through_functions: bool,
) -> list[int]:
    """For each tensor, the set of positions in ``among`` to which PyTorch's derivatives lead back from it.

    The search stops at the run's ``inputs``. Unless ``through_functions``, it also stops at an
    ``autograd.Function``, whose backward may give None.
    """
    bits = {edge: 1 << i for i, x in enumerate(among) if (edge := _edge(x))}
    ends, starts = set(map(_edge, inputs)), list(map(_edge, tensors))
    found: dict[Any, int] = {}  # by node
    waiting = [edge[0] for edge in starts if edge]
    while waiting:
        node = waiting.pop()
        if node in found:
            continue
        is_open = through_functions or not isinstance(node, BackwardCFunction)
        edges = [edge for edge in node.next_functions if edge[0] is not None] if is_open else []
        if unseen := [edge[0] for edge in edges if edge not in ends and edge[0] not in found]:
            waiting += [node, *unseen]
            continue
        found[node] = 0
        for edge in edges:
            found[node] |= bits.get(edge, 0) | (0 if edge in ends else found[edge[0]])
    return [found[edge[0]] if edge else 0 for edge in starts]


class Dependencies:
    """Which results of a run were computed from which others.

    Args:
        results: The tensors that the run made, and returned or stored.
        inputs: The outside tensors that it used and did not change.
        direct: The positions of the results that a compiled call takes straight from its node.

    Raises:
        CannotRepeat: If a look at some result's gradient could go unnoticed.
    """

    def __init__(
        self, results: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor], direct: Collection[int]
    ) -> None:
        found = ancestors(results, results, inputs, through_functions=True)
        order = sorted(range(len(results)), key=lambda i: found[i].bit_count())  # ancestors first
        in_storage: Counter[int] = Counter()
        for i, x in enumerate(results):
            in_storage[storage_id(x)] |= 1 << i
        # A view of another result is made from it again, so all its gradient does pass through that one.
        self._sources = [0 if bits & in_storage[storage_id(x)] else bits for x, bits in zip(results, found)]
        self._watched = 0
        for bits in self._sources:
            self._watched |= bits
        # Hooks run in this order, and ours must raise before the user's hook is given a wrong gradient.
        self._hooked = [i for i in reversed(order) if self._sources[i] or self._watched >> i & 1]

        # autograd.grad visits only the nodes on the way to its inputs. If such an input has a node of its
        # own, as a view has, the results that came from it need an edge to that node.
        self._links: list[tuple[int, list[int]]] = []
        indirect = sum(1 << i for i in range(len(results)) if i not in direct)
        for i in order:
            unlinked, parents = self._sources[i] & indirect, []
            while unlinked:
                parents.append(parent := unlinked.bit_length() - 1)
                unlinked &= ~(1 << parent | found[parent])
            if parents:
                if in_storage[storage_id(results[i])] != 1 << i:
                    raise CannotRepeat(
                        "it gives out two views of a tensor that it computed from another view"
                    )
                self._links.append((i, parents))
                indirect |= 1 << i

    def protect(self, results: list[torch.Tensor]) -> list[torch.Tensor]:
        """The results of a compiled call, with the hooks that notice a look at an incomplete gradient."""
        if not self._watched:
            return results
        for i, parents in self._links:
            results[i] = _Link.apply(results[i], *[results[parent] for parent in parents])
        lookout = _Lookout()
        for i in self._hooked:
            if (node := (y := results[i]).grad_fn) is not None:
                # As register_hook does, but with no handle, and no hook on a result that is only watched.
                hooks = y._backward_hooks = OrderedDict()
                node._register_hook_dict(y)
                if self._sources[i]:
                    hooks[_OURS] = _Alarm(lookout, self._sources[i])
                if self._watched >> i & 1:
                    lookout.add(i, y)
        return results


class _Link(torch.autograd.Function):
    """Its first argument, with edges to the others along which no gradient flows."""

    @staticmethod
    def forward(ctx: Any, y: torch.Tensor, *parents: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return y.detach()

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return cotangents[0], *[None] * (len(ctx.needs_input_grad) - 1)


class _Lookout:
    """Tells which results of one call have a gradient that someone is looking at. It keeps none alive."""

    def __init__(self) -> None:
        self._results: list[tuple[int, weakref.ref[Any], weakref.ref[Any], int]] = []
        self._latest = (-1, 0)  # a backward pass, and the answer for it

    def add(self, position: int, y: torch.Tensor) -> None:
        """Watches a result that has a dict of hooks. The user's will go into that, and outlive the tensor."""
        self._results.append((position, weakref.ref(y), weakref.ref(y._backward_hooks), y._version))

    def observed(self) -> int:
        """The set of results that have a hook, retain their gradient, or are inputs of ``autograd.grad``."""
        task = torch._C._current_graph_task_id()
        if self._latest[0] == task:
            return self._latest[1]
        bits, asked = 0, _edges_asked_for()
        for position, tensor, hooks, version in self._results:
            y = tensor()
            is_read = False
            if y is not None and y._version == version:  # or it is a later value, from which nothing came
                is_read = y.retains_grad or (bool(asked) and _edge(y) in asked)
            if is_read or ((keys := hooks()) and len(keys) > (_OURS in keys)):
                bits |= 1 << position
        self._latest = task, bits
        return bits


def _edges_asked_for() -> set[Edge | None]:
    """The inputs of the ``autograd.grad`` that is running, if one is.

    The engine does not tell a node what it captures. But it runs the CPU's nodes on the caller's thread.
    """
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not _GRAD:
        frame = frame.f_back
    if frame is None:
        return set()
    inputs = tree_leaves(frame.f_locals["inputs"], lambda x: isinstance(x, GradientEdge))
    return {x[:2] if isinstance(x, GradientEdge) else _edge(x) for x in inputs} - {None}


class _Alarm:
    """The hook on a result that was computed from the set ``sources`` of other results."""

    __torch_unserializable__ = True  # or torch.save would warn that it leaves the hook out

    def __init__(self, lookout: _Lookout, sources: int) -> None:
        self._lookout, self._sources = lookout, sources

    def __call__(self, gradient: torch.Tensor | None) -> None:
        if gradient is not None and self._sources & self._lookout.observed():
            raise RuntimeError(
                "a hook, retain_grad or autograd.grad asks for the gradient of a result of "
                "loopgrad.torch.jit from which the same call computed another result, and the compiled "
                "backward pass does not keep that gradient; for this call use the original: "
                "model.forward.__wrapped__(x) for a module, or f.__wrapped__(x) for a function"
            )
