"""Random numbers from explicit keys, as in JAX. A key is two ``uint32``; split it, and use each part once.

An entry is a hash of the key and its own index, by Threefry-2x32 with 20 rounds (Salmon, Moraes, Dror and
Shaw, 2011). From there on only exactly rounded arithmetic is used, so NumPy and kernels give the same bits.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from loopgrad.autodiff.scanning import fused
from loopgrad.graph.core import Op, Shape, Value
from loopgrad.graph.numpy_api.operands import floating, is_weak, operand
from loopgrad.graph.tracer import Tracer

__all__ = ["bernoulli", "categorical", "fold_in", "key", "normal", "split", "uniform"]

_WORD, _PAIR, _SINGLE = np.dtype(np.uint32), np.dtype(np.uint64), np.dtype(np.float32)
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_ROW = 256  # a large draw runs as a compiled loop, over rows of this many numbers
_LARGE = 1 << 15


def key(seed: Any) -> Value:
    """The key for a whole number."""
    bits = operand(np.uint64(seed) if type(seed) is int and 2**63 <= seed < 2**64 else seed)
    if bits.shape or bits.dtype.kind not in "iu":
        raise TypeError(f"a seed is one whole number, not {seed!r}")
    return _words(bits.astype(_PAIR))


def is_key(x: Any) -> bool:
    return isinstance(x, np.ndarray | Tracer) and x.shape == (2,) and x.dtype == _WORD


def split(key: Any, num: int | Sequence[int] = 2) -> Value:
    """``num`` new keys, shaped ``(num, 2)``. Write ``key, used = split(key)``."""
    return _words(_drawn(_bits, key, num, _PAIR))


def fold_in(key: Any, data: Any) -> Value:
    """A new key for each whole number from 0 to 2**32 - 1, such as the number of a step."""
    if (index := operand(data)).shape or index.dtype.kind not in "iu":
        raise TypeError(f"fold_in takes one whole number, not {data!r}")
    return _words(DRAW(*_checked(key), index.astype(_WORD), of=_bits, dtype=_PAIR))


def uniform(
    key: Any, shape: int | Sequence[int] = (), dtype: DTypeLike = np.float32, minval: Any = 0, maxval: Any = 1
) -> Value:
    """Numbers drawn evenly from ``[minval, maxval)``."""
    u = _drawn(_uniform, key, shape, _float(dtype))
    if type(minval) is type(maxval) is int and (minval, maxval) == (0, 1):
        return u
    return (minval + u * (maxval - minval)).astype(dtype)


def normal(key: Any, shape: int | Sequence[int] = (), dtype: DTypeLike = np.float32) -> Value:
    """Numbers with mean 0 and variance 1."""
    return _drawn(_normal, key, shape, _float(dtype))


def bernoulli(key: Any, p: Any = 0.5, shape: int | Sequence[int] | None = None) -> Value:
    """Booleans that are true with probability ``p``. They are shaped like ``p`` unless ``shape`` is given."""
    dtype = _SINGLE if is_weak(p) else np.result_type(floating(p).dtype, _SINGLE)
    p = floating(p).astype(dtype)
    if type(p) is not Tracer and not np.all((p >= 0) & (p <= 1)):
        raise ValueError("a probability must lie between 0 and 1")
    u = uniform(key, p.shape if shape is None else shape, dtype)
    return u < np.broadcast_to(p, u.shape)


def categorical(key: Any, logits: Any, axis: int = -1) -> Value:
    """Indices along ``axis``, drawn with the probabilities ``softmax(logits)``."""
    logits = floating(logits)
    return np.argmax(logits + _drawn(_gumbel, key, logits.shape, np.result_type(logits.dtype, _SINGLE)), axis)


def _checked(key: Any) -> tuple[Value, Value]:
    if not is_key(key):
        what = f"{key.dtype} of shape {key.shape}" if hasattr(key, "shape") else f"a {type(key).__name__}"
        raise TypeError(
            f"a key is uint32 of shape (2,), not {what}; make one with lg.random.key(seed), "
            "and map over several with lg.vmap"
        )
    return key[0], key[1]


def _float(dtype: DTypeLike) -> np.dtype:
    if np.dtype(dtype) not in (np.float32, np.float64):
        raise TypeError(f"random numbers are float32 or float64, not {np.dtype(dtype)}")
    return np.dtype(dtype)


def _words(pairs: Value) -> Value:
    return np.stack([(pairs >> _PAIR.type(32)).astype(_WORD), pairs.astype(_WORD)], axis=-1)


def _drawn(of: Callable[..., Value], key: Any, shape: Any, dtype: np.dtype) -> Value:
    words, shape = _checked(key), np.broadcast_shapes(shape)
    if (size := math.prod(shape)) > 2**31:
        raise ValueError(f"one key gives at most 2**31 numbers, not {size:,}; split it")
    if size < _LARGE or type(key) is Tracer:
        return DRAW(*words, np.arange(size, dtype=_WORD).reshape(shape), of=of, dtype=dtype)[()]
    starts = np.arange(0, size, _ROW, dtype=_WORD)[None]
    return fused(_rows(of, dtype), key[None], starts).ravel()[:size].reshape(shape)


@functools.cache
def _rows(of: Callable[..., Value], dtype: np.dtype) -> Callable[[Value, Value], Value]:
    def rows(key: Value, starts: Value) -> Value:
        index = starts[..., None] + np.arange(_ROW, dtype=_WORD)
        return DRAW(key[..., 0], key[..., 1], index, of=of, dtype=dtype)

    return rows


# From a key's two words and an index to a number


def _threefry(k0: Value, k1: Value, index: Value, stream: int = 0) -> tuple[Value, Value]:
    keys = k0, k1, k0 ^ k1 ^ 0x1BD11BDA
    a, b = k0 + stream, k1 + index
    for i in range(1, 6):
        for bits in _ROTATIONS[(i - 1) % 2]:
            a = a + b
            b = a ^ ((b << bits) | (b >> (32 - bits)))
        a, b = a + keys[i % 3], b + (keys[(i + 1) % 3] + i)
    return a, b


def _bits(k0: Value, k1: Value, index: Value, dtype: np.dtype, stream: int = 0) -> Value:
    a, b = _threefry(k0, k1, index, stream)
    return a ^ b if dtype.itemsize == 4 else (a.astype(_PAIR) << 32) | b.astype(_PAIR)


def _fraction(bits: Value, dtype: np.dtype, digits: int, offset: float = 0) -> Value:
    """``(n + offset) / 2**digits``, where n has the first ``digits`` of the bits."""
    n = (bits >> (8 * dtype.itemsize - digits)).astype(f"i{dtype.itemsize}").astype(dtype)
    return (n + offset if offset else n) * 2.0**-digits


def _uniform(k0: Value, k1: Value, index: Value, dtype: np.dtype, offset: float = 0) -> Value:
    return _fraction(_bits(k0, k1, index, dtype), dtype, np.finfo(dtype).nmant, offset)


def _normal(k0: Value, k1: Value, index: Value, dtype: np.dtype) -> Value:
    """Box and Muller's method."""
    single = dtype == _SINGLE
    a, b = _threefry(k0, k1, index) if single else [_bits(k0, k1, index, dtype, stream) for stream in (0, 1)]
    radius = np.sqrt(-2 * _log(_fraction(a, dtype, 8 * dtype.itemsize - 1, 1)))
    angle = (_fraction(b, dtype, np.finfo(dtype).nmant, 0.5) - 0.5) * math.pi
    sine = [(-1) ** k / math.factorial(2 * k + 1) for k in range(7 if single else 11)]
    return radius * _odd_series(angle, sine)


def _gumbel(k0: Value, k1: Value, index: Value, dtype: np.dtype) -> Value:
    """Gumbel's distribution, shifted by log(64), which keeps the outer logarithm's argument below 1."""
    return -_log(_log(_uniform(k0, k1, index, dtype, 0.5)) * (-1 / 64))


def _log(x: Value) -> Value:
    """The logarithm of a number from 2**-31 (in float64, 2**-63) to 1."""
    single, doublings = x.dtype == _SINGLE, x.dtype.type(0)
    for k in (16, 8, 4, 2, 1) if single else (32, 16, 8, 4, 2, 1):
        small = x < 2.0 ** (0.5 - k)
        x, doublings = np.where(small, x * 2.0**k, x), np.where(small, doublings + k, doublings)
    twice_atanh = [2 / (2 * k + 1) for k in range(5 if single else 11)]
    return _odd_series((x - 1) / (x + 1), twice_atanh) - doublings * math.log(2)


def _odd_series(x: Value, coefficients: list[float]) -> Value:
    square = x * x
    return x * functools.reduce(lambda total, c: total * square + c, reversed(coefficients))


def _run(*args: Value, of: Callable[..., Value], dtype: np.dtype) -> Value:
    with np.errstate(over="ignore"):  # NumPy's scalars warn where integers wrap round
        return of(*args, dtype)


def _infer(*args: Any, of: Callable[..., Value], dtype: np.dtype) -> tuple[Shape, np.dtype]:
    return np.broadcast_shapes(*[x.shape for x in args]), dtype


DRAW = Op("random", _run, _infer, elementwise=True, save_for_backward=True, decompose=_run)
