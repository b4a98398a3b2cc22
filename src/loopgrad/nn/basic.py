"""Layers without a state (``Linear``, ``Embedding``, ``LayerNorm``), dropout, and weight initialization.

The weights have the layouts and the initial distributions of PyTorch's layers of the same names.
"""

from typing import Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from loopgrad import random
from loopgrad.functions import take
from loopgrad.graph.types import Array
from loopgrad.nn.checks import (
    StateDict,
    as_array,
    check_features,
    check_rate,
    check_sizes,
    checked_weight_and_bias,
    checked_weights,
    shape_of,
    under,
)
from loopgrad.nn.layer import Layer, fixed

Seed: TypeAlias = int | np.random.Generator
DropoutSource: TypeAlias = Seed | Array | None
"""Where dropout draws its masks from: a seed, a NumPy generator or a key of ``lg.random``. None is off."""


def as_generator(rng: Seed | Array) -> np.random.Generator:
    """Makes a NumPy generator from a seed. A generator is returned as it is, so layers can share one."""
    # PyTorch has `bias` or `training` in the position where we have `rng`, and True would pass for a seed.
    if isinstance(rng, bool | np.bool_):
        raise TypeError(f"rng must be a seed or a NumPy generator, not {rng}; pass other options by keyword")
    return np.random.default_rng(rng)


def uniform(
    rng: Seed, shape: int | tuple[int, ...], fan_in: int, dtype: DTypeLike = np.float32
) -> np.ndarray:
    """Draws initial weights uniformly between ``-1 / sqrt(fan_in)`` and ``1 / sqrt(fan_in)``.

    Args:
        rng: A seed or a NumPy generator.
        shape: The shape of the result.
        fan_in: The number of inputs that each unit sums over.
        dtype: The type of the result.

    Returns:
        A new array of that shape and type.

    Raises:
        TypeError: If ``rng`` is a bool.

    Examples:
        >>> w = lg.nn.uniform(0, (4, 3), fan_in=4)
        >>> w.shape, bool(np.abs(w).max() <= 0.5)
        ((4, 3), True)
    """
    bound = fan_in**-0.5
    return as_generator(rng).uniform(-bound, bound, shape).astype(dtype)


def dropout(x: Array, rate: float, rng: DropoutSource) -> Array:
    """Sets each entry to zero with probability ``rate``, and scales the others by ``1 / (1 - rate)``.

    Args:
        x: An array of any shape.
        rate: The probability of dropping an entry, from 0 to 1.
        rng: A NumPy generator, a seed, or a key of ``lg.random``. Under ``lg.jit`` and in a scan's step, pass
            a new key each time. With None there is no dropout, as when evaluating a model.

    Returns:
        An array of the shape of ``x``, with the same expected value.

    Raises:
        ValueError: If ``rate`` is not from 0 to 1.
        TypeError: If ``rng`` is a bool, such as PyTorch's ``training`` flag.

    Examples:
        >>> np.unique(lg.nn.dropout(np.ones(100), 0.5, np.random.default_rng(0)))
        array([0., 2.])
        >>> lg.nn.dropout(np.ones(3), 0.5, None)
        array([1., 1., 1.])
    """
    check_rate(rate)
    if rng is None or rate == 0:
        return x
    u = random.uniform(rng, x.shape) if random.is_key(rng) else as_generator(rng).random(x.shape, np.float32)
    # A NumPy scalar of x's precision, since a bool times a Python float would be float64.
    scale = np.result_type(x.dtype, np.float32).type(1 / (1 - rate) if rate < 1 else 0)
    return x * ((u >= rate) * scale)


class Linear(Layer):
    """A fully connected layer: ``x @ weight.T + bias``.

    Args:
        in_features: The size of the input's last axis.
        out_features: The size of the output's last axis.
        bias: Whether to add a bias.
        rng: A seed or a NumPy generator for the initial weights. Layers of the same shape and seed start
            equal, so share one generator among a model's layers.
        dtype: The type of the weights.

    Attributes:
        weight: ``(out_features, in_features)``.
        bias: ``(out_features,)``, or None.

    Raises:
        ValueError: If a size is not a positive integer.

    Examples:
        >>> layer = lg.nn.Linear(3, 2)
        >>> layer(np.ones((5, 3))).shape
        (5, 2)
    """

    weight: Array
    bias: Array | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        rng: Seed = 0,
        dtype: DTypeLike = np.float32,
    ) -> None:
        check_sizes(in_features=in_features, out_features=out_features)
        rng = as_generator(rng)
        self.weight = uniform(rng, (out_features, in_features), in_features, dtype)
        self.bias = uniform(rng, out_features, in_features, dtype) if bias else None

    def __call__(self, x: ArrayLike) -> Array:
        """Applies the layer to the last axis.

        Args:
            x: ``(..., in_features)``.

        Returns:
            ``(..., out_features)``.

        Raises:
            ValueError: If the last axis has another size.
        """
        x = as_array(x)
        check_features(self, x, self.weight.shape[1])
        y = x @ self.weight.T
        return y if self.bias is None else y + self.bias

    @classmethod
    def from_state_dict(cls, arrays: StateDict, *, prefix: str = "") -> Self:
        """Builds the layer from the weights of a ``torch.nn.Linear``, or from ``state_dict()``.

        Args:
            arrays: ``weight``, ``(out_features, in_features)``, and optionally ``bias``, by name.
            prefix: Picks one layer out of a whole model's weights, such as ``"head."``.

        Returns:
            A layer with copies of the weights.

        Raises:
            ValueError: If a key is missing or unused, or a weight has the wrong shape or is not a float.

        Examples:
            >>> layer = lg.nn.Linear.from_state_dict({"head.weight": [[1.0, 2.0]]}, prefix="head.")
            >>> layer([3.0, 4.0])
            array([11.])
        """
        return cls.from_fields(checked_weight_and_bias(cls, under(prefix, arrays), ndim=2))


class Embedding(Layer):
    """A table of vectors that is looked up by integer ids. It starts as standard normal noise.

    Args:
        num_embeddings: The number of ids.
        embedding_dim: The size of each vector.
        rng: A seed or a NumPy generator for the initial weights.
        dtype: The type of the weights.

    Attributes:
        weight: ``(num_embeddings, embedding_dim)``.

    Raises:
        ValueError: If a size is not a positive integer.

    Examples:
        >>> layer = lg.nn.Embedding(10, 4)
        >>> layer([[1, 2, 3], [4, 5, 6]]).shape
        (2, 3, 4)
    """

    weight: Array

    def __init__(
        self, num_embeddings: int, embedding_dim: int, *, rng: Seed = 0, dtype: DTypeLike = np.float32
    ) -> None:
        check_sizes(num_embeddings=num_embeddings, embedding_dim=embedding_dim)
        self.weight = as_generator(rng).standard_normal((num_embeddings, embedding_dim)).astype(dtype)

    def __call__(self, ids: ArrayLike) -> Array:
        """Looks up the vector of each id.

        Args:
            ids: Integers, in an array of any shape.

        Returns:
            ``(*ids.shape, embedding_dim)``.

        Raises:
            IndexError: If an id is outside the table.
        """
        return take(self.weight, as_array(ids))

    @classmethod
    def from_state_dict(cls, arrays: StateDict, *, prefix: str = "") -> Self:
        """Builds the layer from the weights of a ``torch.nn.Embedding``, or from ``state_dict()``.

        Args:
            arrays: ``weight``, ``(num_embeddings, embedding_dim)``, by name.
            prefix: Picks one layer out of a whole model's weights, such as ``"embedding."``.

        Returns:
            A layer with a copy of the table.

        Raises:
            ValueError: If a key is missing or unused, or the table is not a matrix of floats.

        Examples:
            >>> lg.nn.Embedding.from_state_dict({"weight": np.eye(3)})(1)
            array([0., 1., 0.])
        """
        arrays = under(prefix, arrays)
        shapes = {"weight": shape_of(cls, arrays, "weight", ndim=2)}
        return cls.from_fields(checked_weights(cls, arrays, shapes))


class LayerNorm(Layer):
    """Normalizes the last axis to mean 0 and variance 1, then scales it by ``weight`` and adds ``bias``.

    Args:
        normalized_shape: The size of the last axis.
        eps: Added to the variance, to avoid a division by zero.
        bias: Whether to add a bias.
        rng: Unused. It is accepted so that every layer can be built in the same way.
        dtype: The type of the weights.

    Attributes:
        weight: ``(normalized_shape,)``, at first ones.
        bias: ``(normalized_shape,)``, at first zeros; or None.

    Raises:
        ValueError: If the size is not a positive integer.

    Examples:
        >>> lg.nn.LayerNorm(2)([10.0, 20.0]).round(3)
        array([-1.,  1.])
    """

    weight: Array
    bias: Array | None
    eps: float = fixed()

    def __init__(
        self,
        normalized_shape: int,
        eps: float = 1e-5,
        *,
        bias: bool = True,
        rng: Seed = 0,
        dtype: DTypeLike = np.float32,
    ) -> None:
        check_sizes(normalized_shape=normalized_shape)
        self.weight = np.ones(normalized_shape, dtype)
        self.bias = np.zeros(normalized_shape, dtype) if bias else None
        self.eps = float(eps)

    def __call__(self, x: ArrayLike) -> Array:
        """Normalizes each vector along the last axis.

        Args:
            x: ``(..., normalized_shape)``.

        Returns:
            An array of the same shape.

        Raises:
            ValueError: If the last axis has another size.
        """
        x = as_array(x)
        check_features(self, x, self.weight.shape[0])
        centred = x - np.mean(x, axis=-1, keepdims=True)
        variance = np.mean(centred * centred, axis=-1, keepdims=True)
        y = centred * (1 / np.sqrt(variance + self.eps)) * self.weight
        return y if self.bias is None else y + self.bias

    @classmethod
    def from_state_dict(cls, arrays: StateDict, *, prefix: str = "", eps: float = 1e-5) -> Self:
        """Builds the layer from the weights of a ``torch.nn.LayerNorm``, or from ``state_dict()``.

        Args:
            arrays: ``weight``, ``(normalized_shape,)``, and optionally ``bias``, by name.
            prefix: Picks one layer out of a whole model's weights, such as ``"norm."``.
            eps: The original layer's ``eps``, which a state dict does not hold.

        Returns:
            A layer with copies of the weights.

        Raises:
            ValueError: If a key is missing or unused, or a weight has the wrong shape or is not a float.

        Examples:
            >>> lg.nn.LayerNorm.from_state_dict({"weight": [3.0, 3.0]})([10.0, 20.0]).round(3)
            array([-3.,  3.])
        """
        weights = checked_weight_and_bias(cls, under(prefix, arrays), ndim=1)
        return cls.from_fields({**weights, "eps": float(eps)})
