"""Rules for rarer operators, made from PyTorch's own decompositions into commoner ones.

A decomposition is a Python function, so it is recorded and translated like any other. It is written to give
the operator's values, and at a kink or a tie its derivative may differ. So only the operators that are
listed here are decomposed, and the tests compare the gradients of each.
"""

from collections.abc import Hashable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch

from loopgrad.graph.core import Graph, Shape, Shaped, Value
from loopgrad.torch.recording import NotCompiled, record
from loopgrad.torch.translation.program import translate
from loopgrad.torch.translation.rules import RULES, operator_named

DECOMPOSED = (
    "heaviside", "logit", "sinc", "hardshrink", "softshrink", "deg2rad", "rad2deg", "logaddexp2", "addr",
    "block_diag", "rot90", "select_scatter", "index_fill.int_Tensor", "isin.Tensor_Tensor",
    "bucketize.Tensor", "_safe_softmax", "soft_margin_loss", "upsample_linear1d", "upsample_nearest1d",
)  # fmt: skip


class _Tensor(NamedTuple):
    """A tensor among the arguments, as far as a decomposition may depend on it."""

    shape: Shape
    dtype: str


def _described(x: Any, values: list[Value]) -> Any:
    """An argument in a hashable form. Its arrays are added to ``values``."""
    if hasattr(x, "shape"):
        values.append(x)
        return _Tensor(x.shape, x.dtype.name)
    return tuple(_described(item, values) for item in x) if isinstance(x, list | tuple) else (type(x), x)


def _example(x: Any, tensors: list[torch.Tensor]) -> Any:
    """The inverse of ``_described``, with ones for entries."""
    if type(x) is _Tensor:
        tensors.append(torch.ones(x.shape, dtype=getattr(torch, x.dtype), device="cpu"))
        return tensors[-1]
    return x[1] if x and isinstance(x[0], type) else [_example(item, tensors) for item in x]


@lru_cache(256)
def _graph(name: str, described: Hashable, keywords: tuple[str, ...], default: torch.dtype) -> Graph:
    """The decomposition's graph, from the tensors among the arguments to the one result."""
    tensors: list[torch.Tensor] = []
    args, options = _example(described, tensors)
    decomposition = torch._decomp.decomposition_table[operator_named(name)]

    def run() -> torch.Tensor:
        for tensor in tensors:
            tensor.detach()  # so that each is an input, in this order
        return decomposition(*args, **dict(zip(keywords, options))).clone(
            memory_format=torch.contiguous_format
        )

    recording = record(run)
    translation = translate(recording, [recording.result])
    if len(translation.graph.inputs) != len(tensors) or len(translation.graph.outputs) != 1:
        raise NotCompiled(f"loopgrad has no translation of {name} with these arguments")
    return translation.graph


def _decomposed(name: str, out: Shaped, *args: Any, **kwargs: Any) -> Value:
    values: list[Value] = []
    described = _described([args, list(kwargs.values())], values)
    try:
        graph = _graph(name, described, tuple(kwargs), torch.get_default_dtype())
    except (NotCompiled, RuntimeError) as error:
        raise ValueError(f"the decomposition of {name} could not be translated") from error
    return graph(*values)[0]


RULES.update({name: partial(_decomposed, name) for name in DECOMPOSED})
