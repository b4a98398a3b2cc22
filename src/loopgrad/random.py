"""Random numbers from explicit keys, as in JAX. They work in a compiled step, under ``jit`` and under
``vmap``.

A *key* is an array of two ``uint32``. The same key always gives the same numbers, so split it, and use each
part once. Keys and uniform numbers have the same bits as JAX's.

Each entry of a draw is a hash of the key and the entry's own index, by Threefry-2x32 with 20 rounds (Salmon,
Moraes, Dror and Shaw, 2011). From there on only exactly rounded arithmetic is used, so NumPy and compiled
code give the same bits. In a graph, a whole draw is one node of the elementwise primitive ``DRAW``.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeGuard

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from loopgrad.autodiff.scanning import fused
from loopgrad.graph import ops
from loopgrad.graph.core import Op, Shape, Shaped
from loopgrad.graph.mathematics import polynomial
from loopgrad.graph.numpy_api.operands import cast, floating, is_weak, operand, weak_operand
from loopgrad.graph.tracer import Tracer
from loopgrad.graph.types import Array

__all__ = ["bernoulli", "categorical", "fold_in", "key", "normal", "split", "uniform"]

_UINT32, _UINT64, _FLOAT32 = np.dtype(np.uint32), np.dtype(np.uint64), np.dtype(np.float32)
Sampler = Callable[..., Array]
"""``sampler(k0, k1, index, dtype)`` turns the two words of a key into one number for each index."""

_KEY_PARITY = 0x1BD11BDA  # this and the rotations are Threefry's published constants
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_LARGE = 1 << 15  # from so many numbers on, an eager draw runs as a compiled loop
_ROW = 256  # the numbers in each row of that loop


def key(seed: ArrayLike) -> Array:
    """Make a key from a seed.

    Args:
        seed: One whole number of up to 64 bits.

    Returns:
        A key: ``uint32`` of shape ``(2,)``.

    Raises:
        TypeError: If ``seed`` is not one such number.

    Examples:
        >>> lg.random.key(42).tolist()
        [0, 42]
    """
    bits = operand(np.uint64(seed) if type(seed) is int and 2**63 <= seed < 2**64 else seed)
    if bits.shape or bits.dtype.kind not in "iu":
        raise TypeError(f"a seed is one whole number, not {seed!r}")
    return _as_keys(_as_uint64(bits))


def is_key(x: object) -> TypeGuard[Array]:
    """Whether ``x`` has the shape and dtype of one key."""
    return isinstance(x, np.ndarray | Tracer) and x.shape == (2,) and x.dtype == _UINT32


def split(key: Array, num: int | Sequence[int] = 2) -> Array:
    """Make new keys from one. The usual form is ``key, used = split(key)``.

    Args:
        key: A key, which should not be used again.
        num: How many keys to make, or a shape of them.

    Returns:
        Keys of shape ``(num, 2)``.

    Raises:
        TypeError: If ``key`` is not one key.

    Examples:
        >>> lg.random.split(lg.random.key(0), 3).shape
        (3, 2)
    """
    return _as_keys(_draw(_bits, key, num, _UINT64))


def fold_in(key: Array, data: ArrayLike) -> Array:
    """Make a new key from a key and a whole number, such as the number of a step.

    Args:
        key: A key.
        data: One whole number of up to 64 bits, which may be traced. Each gives another key.

    Returns:
        A key.

    Raises:
        TypeError: If ``key`` is not one key, or ``data`` is not one such number.

    Examples:
        >>> key = lg.random.key(0)
        >>> np.array_equal(lg.random.fold_in(key, 1), lg.random.fold_in(key, 2))
        False
    """
    number = operand(data)
    if number.shape or number.dtype.kind not in "iu":
        raise TypeError(f"fold_in takes one whole number, not {data!r}")
    return _as_keys(DRAW(*_key_words(key), _as_uint64(number), of=_folded_bits, dtype=_UINT64))


def uniform(
    key: Array,
    shape: int | Sequence[int] = (),
    dtype: DTypeLike = np.float32,
    minval: Array | float = 0,
    maxval: Array | float = 1,
) -> Array:
    """Draw numbers evenly from ``[minval, maxval)``.

    Args:
        key: A key.
        shape: The shape of the result.
        dtype: float32 or float64.
        minval: The lowest value. It broadcasts against ``shape``, and can be differentiated.
        maxval: The bound that no value reaches, likewise.

    Returns:
        An array of that shape and dtype.

    Raises:
        TypeError: If ``key`` is not one key, or ``dtype`` is another.
        ValueError: If the shape has over ``2**31`` entries.

    Examples:
        >>> u = lg.random.uniform(lg.random.key(0), 100, minval=2, maxval=3)
        >>> bool(2 <= u.min() and u.max() < 3)
        True
    """
    u = _draw(_uniform, key, shape, _float_dtype(dtype))
    if type(minval) is type(maxval) is int and (minval, maxval) == (0, 1):
        return u
    # In halves, since the width of the range may overflow.
    x = ((minval / 2 + u * (maxval / 2 - minval / 2)) * 2).astype(dtype)
    # Rounding takes the last half of a spacing up to maxval. Those draws go to minval, which lacks that half.
    low = cast(weak_operand(minval), x.dtype)
    return ops.PATCH((x >= maxval) & (x > low), low, x)[()]


def normal(key: Array, shape: int | Sequence[int] = (), dtype: DTypeLike = np.float32) -> Array:
    """Draw numbers from the normal distribution with mean 0 and variance 1.

    Args:
        key: A key.
        shape: The shape of the result.
        dtype: float32 or float64.

    Returns:
        An array of that shape and dtype.

    Raises:
        TypeError: If ``key`` is not one key, or ``dtype`` is another.
        ValueError: If the shape has over ``2**31`` entries.

    Examples:
        >>> z = lg.random.normal(lg.random.key(0), (10, 100))
        >>> z.shape, round(float(z.std()))
        ((10, 100), 1)
    """
    return _draw(_normal, key, shape, _float_dtype(dtype))


def bernoulli(key: Array, p: ArrayLike = 0.5, shape: int | Sequence[int] | None = None) -> Array:
    """Draw booleans that are true with probability ``p``.

    Args:
        key: A key.
        p: Probabilities, which broadcast against ``shape``. Small ones count down to about 1e-16.
        shape: The shape of the result. By default it is that of ``p``.

    Returns:
        Booleans of that shape.

    Raises:
        TypeError: If ``key`` is not one key.
        ValueError: If a probability is NaN, or is not between 0 and 1.

    Examples:
        >>> lg.random.bernoulli(lg.random.key(0), np.array([0.0, 1.0])).tolist()
        [False, True]
    """
    dtype = _FLOAT32 if is_weak(p) else np.result_type(floating(p).dtype, _FLOAT32)
    p = floating(p).astype(dtype)
    p = ops.CHECK((p >= 0) & (p <= 1), p, error=(ValueError, "a probability must lie between 0 and 1"))
    sampler = _finely_uniform if dtype == _FLOAT32 else _uniform
    u = _draw(sampler, key, p.shape if shape is None else shape, _float_dtype(dtype))
    return u < np.broadcast_to(p, u.shape)


def categorical(key: Array, logits: ArrayLike, axis: int = -1) -> Array:
    """Draw class numbers with the probabilities ``softmax(logits)``.

    Args:
        key: A key.
        logits: Log-probabilities, which need not be normalized. A class of -inf is never drawn.
        axis: The axis of the classes.

    Returns:
        Integers shaped like ``logits`` without that axis.

    Raises:
        TypeError: If ``key`` is not one key.
        ValueError: If a logit is NaN, or all those of one draw are -inf.

    Examples:
        >>> lg.random.categorical(lg.random.key(0), [[0, -np.inf], [-np.inf, 0]]).tolist()
        [0, 1]
    """
    logits = ops.STOP_GRADIENT(floating(logits))
    largest = np.max(logits, axis, keepdims=True)
    error = ValueError, "logits to draw from may not hold NaN, or be -inf for every class"
    largest = ops.CHECK(largest > -np.inf, largest, error=error)
    with np.errstate(invalid="ignore"):  # subtracting keeps large logits from rounding the noise away
        shifted = np.where(logits == largest, 0, logits - largest)
    noise = _draw(_gumbel, key, logits.shape, np.result_type(logits.dtype, _FLOAT32))
    return np.argmax(shifted + noise, axis)


def _key_words(key: Array) -> tuple[Array, Array]:
    """The two words of a key, or an error that says how to make one."""
    if not is_key(key):
        what = f"{key.dtype} of shape {key.shape}" if hasattr(key, "shape") else f"a {type(key).__name__}"
        raise TypeError(
            f"a key is uint32 of shape (2,), not {what}; make one with lg.random.key(seed), "
            "and map over several with lg.vmap"
        )
    return key[0], key[1]


def _float_dtype(dtype: DTypeLike) -> np.dtype:
    """The dtype that the user asked for, or an error if it is neither float32 nor float64."""
    if np.dtype(dtype) not in (np.float32, np.float64):
        raise TypeError(f"random numbers are float32 or float64, not {np.dtype(dtype)}")
    return np.dtype(dtype)


def _as_uint64(x: Array) -> Array:
    """The 64 bits of an integer. Under ``jit`` a negative Python integer may not be cast to them directly."""
    return (x.astype(np.int64) if x.dtype.kind == "i" else x).astype(_UINT64)


def _as_keys(pairs: Array) -> Array:
    """Split each ``uint64`` into the two words of a key, along a new last axis."""
    return np.stack([(pairs >> _UINT64.type(32)).astype(_UINT32), pairs.astype(_UINT32)], axis=-1)


def _draw(of: Sampler, key: Array, shape: int | Sequence[int], dtype: np.dtype) -> Array:
    """An array of ``shape`` in which the sampler ``of`` has made each entry from the key and the entry's
    index.
    """
    words, shape = _key_words(key), np.broadcast_shapes(shape)
    if (size := math.prod(shape)) > 2**31:
        raise ValueError(f"one key gives at most 2**31 numbers, not {size:,}; split it")
    if size < _LARGE or type(key) is Tracer:
        return DRAW(*words, np.arange(size, dtype=_UINT32).reshape(shape), of=of, dtype=dtype)[()]
    starts = np.arange(0, size, _ROW, dtype=_UINT32)[None]
    return fused(_row_sampler(of, dtype), key[None], starts).ravel()[:size].reshape(shape)


@functools.cache
def _row_sampler(of: Sampler, dtype: np.dtype) -> Callable[[Array, Array], Array]:
    """The step of the loop that makes a large draw. It is cached, so that the loop is traced once."""

    def rows(key: Array, starts: Array) -> Array:
        index = starts[..., None] + np.arange(_ROW, dtype=_UINT32)
        return DRAW(key[..., 0], key[..., 1], index, of=of, dtype=dtype)

    return rows


# Samplers, and their parts. They run on NumPy arrays, and on traced ones as the decomposition of DRAW.


def threefry(k0: Array, k1: Array, index: Array, stream: Array | int = 0) -> tuple[Array, Array]:
    """Hash the counter ``(stream, index)`` under the key ``(k0, k1)`` into two random words."""
    keys = k0, k1, k0 ^ k1 ^ _KEY_PARITY
    a, b = k0 + stream, k1 + index
    for i in range(1, 6):
        for bits in _ROTATIONS[(i - 1) % 2]:
            a = a + b
            b = a ^ ((b << bits) | (b >> (32 - bits)))
        a, b = a + keys[i % 3], b + (keys[(i + 1) % 3] + i)
    return a, b


def _bits(k0: Array, k1: Array, index: Array, dtype: np.dtype, stream: Array | int = 0) -> Array:
    """As many random bits as ``dtype`` has, as an unsigned integer."""
    a, b = threefry(k0, k1, index, stream)
    return a ^ b if dtype.itemsize == 4 else (a.astype(_UINT64) << 32) | b.astype(_UINT64)


def _folded_bits(k0: Array, k1: Array, number: Array, dtype: np.dtype) -> Array:
    """The sampler of ``fold_in``: hashes a key with a ``uint64`` into the 64 bits of a new key.

    The number's lower word is the counter's index, and its upper word picks the stream.
    """
    return _bits(k0, k1, number.astype(_UINT32), dtype, stream=(number >> _UINT64.type(32)).astype(_UINT32))


def _fraction(bits: Array, dtype: np.dtype, digits: int, offset: float = 0) -> Array:
    """Turns random bits into a float from 0 to 1: ``(n + offset) / 2**digits``, for their first ``digits``.

    An ``offset`` keeps the result above 0, as a logarithm needs.
    """
    n = (bits >> (8 * dtype.itemsize - digits)).astype(f"i{dtype.itemsize}").astype(dtype)
    return (n + offset if offset else n) * 2.0**-digits


def _uniform(k0: Array, k1: Array, index: Array, dtype: np.dtype, offset: float = 0) -> Array:
    """A multiple of the dtype's epsilon from ``[0, 1)``, moved up by ``offset`` such steps."""
    return _fraction(_bits(k0, k1, index, dtype), dtype, np.finfo(dtype).nmant, offset)


def _finely_uniform(k0: Array, k1: Array, index: Array, dtype: np.dtype) -> Array:
    """The float32 of ``_uniform``, plus a random share of its step of ``2**-23``.

    That step is too coarse for small probabilities: 0 itself would come up once in 8 million draws.
    """
    a, b = threefry(k0, k1, index)
    digits = np.finfo(dtype).nmant
    u = _fraction(a ^ b, dtype, digits) + _fraction(a, dtype, 31) * 2.0**-digits
    return np.minimum(u, 1 - 2.0 ** -(digits + 1))  # the sum may round up to 1


def _normal(k0: Array, k1: Array, index: Array, dtype: np.dtype) -> Array:
    """A normal number, by Box and Muller's method: a random radius times the sine of a random angle."""
    single = dtype == _FLOAT32
    a, b = threefry(k0, k1, index) if single else [_bits(k0, k1, index, dtype, stream) for stream in (0, 1)]
    radius = np.sqrt(-2 * _log(_fraction(a, dtype, 8 * dtype.itemsize - 1, 1)))
    angle = (_fraction(b, dtype, np.finfo(dtype).nmant, 0.5) - 0.5) * math.pi
    sine = [(-1) ** k / math.factorial(2 * k + 1) for k in range(7 if single else 11)]
    return radius * _odd_series(angle, sine)


def _gumbel(k0: Array, k1: Array, index: Array, dtype: np.dtype) -> Array:
    """Noise that makes an ``argmax`` of logits a categorical draw: ``-log(-log(u))``. It is shifted by
    ``log(64)``, which changes no ``argmax`` and keeps the outer logarithm's argument below 1.
    """
    return -_log(_log(_uniform(k0, k1, index, dtype, 0.5)) * (-1 / 64))


def _log(x: Array) -> Array:
    """The logarithm of a number from ``2**-31`` (in float64, ``2**-63``) to 1, with the same bits on every
    back end.

    ``x`` is doubled until it is near 1, where ``log(x) = 2 atanh((x - 1) / (x + 1))`` is a short series.
    """
    single, doublings = x.dtype == _FLOAT32, x.dtype.type(0)
    for k in (16, 8, 4, 2, 1) if single else (32, 16, 8, 4, 2, 1):
        small = x < 2.0 ** (0.5 - k)
        x, doublings = np.where(small, x * 2.0**k, x), np.where(small, doublings + k, doublings)
    twice_atanh = [2 / (2 * k + 1) for k in range(5 if single else 11)]
    return _odd_series((x - 1) / (x + 1), twice_atanh) - doublings * math.log(2)


def _odd_series(x: Array, coefficients: list[float]) -> Array:
    """The sum of ``coefficients[k] * x**(2k + 1)``.

    Sine and logarithm are written with it, since the library's own differ between back ends in the last bit.
    """
    return x * polynomial(x * x, coefficients)


def _run(*args: Array, of: Sampler, dtype: np.dtype) -> Array:
    """Applies the sampler ``of`` to a key's words and the indices. ``DRAW`` is evaluated by this."""
    with np.errstate(over="ignore"):  # NumPy's scalars warn where integers wrap round
        return of(*args, dtype)


def _infer(*args: Shaped, of: Sampler, dtype: np.dtype) -> tuple[Shape, np.dtype]:
    """The shape rule of ``DRAW``: its operands broadcast together, in the dtype that was asked for."""
    return np.broadcast_shapes(*[x.shape for x in args]), dtype


DRAW = Op("random", _run, _infer, elementwise=True, save_for_backward=True, decompose=_run)
