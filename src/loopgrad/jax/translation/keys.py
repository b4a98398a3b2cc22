"""Rules for JAX's default random keys, which give the same bits as in XLA.

A key's two uint32 words are held as one uint64, with the first word in the low half, as they lie in memory.
"""

import math

import jax
import numpy as np

from loopgrad.graph import ops
from loopgrad.graph.core import CONSTANT, Node, Shape, Value
from loopgrad.graph.numpy_api.operands import cast
from loopgrad.graph.tracer import Tracer
from loopgrad.jax.translation.layout import integers
from loopgrad.jax.translation.rules import Unsupported, rule
from loopgrad.random import threefry

UINT32, UINT64 = np.dtype(np.uint32), np.dtype(np.uint64)


def _words(key: Value) -> tuple[Value, Value]:
    return cast(key, UINT32), cast(key >> 32, UINT32)


def _joined(low: Value, high: Value) -> Value:
    return cast(low, UINT64) | (cast(high, UINT64) << 32)


@rule("random_wrap", ignores=["impl"])  # the result's type names it
def _wrap(data: Value) -> Value:
    return _joined(data[..., 0], data[..., 1])


@rule("random_unwrap")
def _unwrap(key: Value) -> Value:
    return np.stack(_words(key), -1)


def _hashed_positions(key: Value, shape: Shape) -> tuple[Value, Value]:
    """Two random words for each key and each position in an array of this shape."""
    if not jax.config.values["jax_threefry_partitionable"] or math.prod(shape) > np.iinfo(UINT32).max:
        raise Unsupported("loopgrad only translates the random bits of jax_threefry_partitionable=True")
    positions = np.arange(math.prod(shape), dtype=UINT32).reshape(integers(shape))
    return threefry(*_words(np.reshape(key, key.shape + (1,) * len(shape))), positions)


@rule("random_split")
def _split(key: Value, *, shape: Shape) -> Value:
    return _joined(*_hashed_positions(key, shape))


@rule("random_fold_in")
def _fold_in(key: Value, data: Value) -> Value:
    return _joined(*threefry(*_words(key), cast(data, UINT32)))


@rule("random_bits")
def _bits(key: Value, *, bit_width: int, shape: Shape) -> Value:
    first, second = _hashed_positions(key, shape)
    if bit_width == 64:
        return _joined(second, first)
    return cast(first ^ second, np.dtype(f"uint{bit_width}"))


@rule("bitcast_convert_type")
def _bitcast(x: Value, *, new_dtype: np.dtype) -> Value:
    """Our graph cannot reinterpret bits as floats, but can compute the one case that samplers use."""
    if x.dtype.itemsize == new_dtype.itemsize:
        if type(x) is not Tracer:
            return np.asarray(x).view(new_dtype)
        if x.dtype == new_dtype or (x.dtype.kind in "iu" and new_dtype.kind in "iu"):
            return cast(x, new_dtype)
        if x.dtype.kind == "u" and new_dtype.kind == "f" and _is_between_1_and_2(x.node, new_dtype):
            digits = np.finfo(new_dtype).nmant
            mantissa = cast(x & ((1 << digits) - 1), np.dtype(f"i{x.dtype.itemsize}"))
            return 1 + cast(mantissa, new_dtype) * 2.0**-digits
    raise Unsupported(f"loopgrad has no translation of a bitcast from {x.dtype} to {new_dtype}")


def _is_between_1_and_2(node: Node, dtype: np.dtype) -> bool:
    """Whether a node is ``(bits >> n) | bits_of(1.0)``, where the shift leaves only the mantissa's bits."""

    def has_constant(node: Node, op: object, number: int) -> bool:
        return node.op is op and node.args[1].op is CONSTANT and bool(np.all(node.args[1].value == number))

    one = int(dtype.type(1).view(node.dtype))
    shift = 8 * dtype.itemsize - np.finfo(dtype).nmant
    return has_constant(node, ops.OR, one) and has_constant(node.args[0], ops.RIGHT_SHIFT, shift)
