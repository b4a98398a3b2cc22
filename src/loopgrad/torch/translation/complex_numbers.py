"""The rules for complex numbers, as in a diagonal state-space model, and which other rules hold for them."""

import numpy as np

from loopgrad.graph import ops
from loopgrad.graph.core import Shaped, Value
from loopgrad.torch.translation.memory import Derivation, View, derive
from loopgrad.torch.translation.patchwork import Patchwork
from loopgrad.torch.translation.rules import reshape, rule
from loopgrad.torch.translation.views import Shapes, view_rule


@rule("complex")
def _from_parts(out: Shaped, real: Value, imag: Value) -> Value:
    return ops.COMPLEX(real, imag)


@rule("polar")
def _from_angle(out: Shaped, size: Value, angle: Value) -> Value:
    return ops.COMPLEX(size * np.cos(angle), size * np.sin(angle))


def _as_pairs(z: Value) -> Patchwork:
    """The real and imaginary parts along a new last axis. Kept apart, ``z.real`` reads only the one."""
    parts = [reshape(op(z), (*z.shape, 1)) for op in (ops.REAL, ops.IMAG)]
    pairs = Patchwork(ops.zeros((*z.shape, 2), parts[0].dtype), len(z.shape))
    pairs.starts, pairs.parts = [0, 1], parts
    return pairs


def _from_pairs(x: Value) -> Value:
    return ops.COMPLEX(x[..., 0], x[..., 1])


@view_rule("view_as_real")
def _view_as_real(view: View, shapes: Shapes) -> list[View]:
    return [derive(view, shapes[0], Derivation(_as_pairs, lambda new, old: _from_pairs(new)))]


@view_rule("view_as_complex")
def _view_as_complex(view: View, shapes: Shapes) -> list[View]:
    def back(new: Value, old: object) -> Value:
        return np.stack([ops.REAL(new), ops.IMAG(new)], -1)

    return [derive(view, shapes[0], Derivation(_from_pairs, back))]


@view_rule("_conj")
def _conjugate(view: View, shapes: Shapes) -> list[View]:
    return [derive(view, shapes[0], Derivation(ops.CONJ, lambda new, old: ops.CONJ(new)))]


@view_rule("_neg_view")
def _negative(view: View, shapes: Shapes) -> list[View]:
    """The imaginary part of a conjugate is such a view."""
    return [derive(view, shapes[0], Derivation(ops.NEGATIVE, lambda new, old: ops.NEGATIVE(new)))]


TAKE_COMPLEX = {
    *("complex", "polar", "abs", "neg", "exp", "log", "sqrt", "sin", "cos", "tanh", "reciprocal"),
    *("add.Tensor", "sub.Tensor", "rsub.Scalar", "mul.Tensor", "div.Tensor", "pow.Tensor_Scalar"),
    *("sum", "sum.dim_IntList", "mean", "mean.dim", "cumsum", "mm", "mv", "dot", "bmm", "addmm"),
    *("clone", "_to_copy", "copy", "zero", "fill.Scalar", "fill.Tensor", "cat", "stack", "flip", "repeat"),
    *("zeros", "zeros_like", "new_zeros", "ones", "ones_like", "new_ones", "empty.memory_format"),
    *("empty_like", "new_empty", "where.self", "scalar_tensor", "diag_embed", "index.Tensor"),
    *("_fft_c2c", "_fft_r2c", "_fft_c2r"),
}  # fmt: skip
"""The rules that may meet a complex value. All the rules of views may."""
