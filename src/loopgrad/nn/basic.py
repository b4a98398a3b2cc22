"""Layers without a state. Their weights are laid out and first drawn as PyTorch's are."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from loopgrad import random
from loopgrad.functions import take
from loopgrad.nn.checks import as_array, check_features, check_sizes, checked_weights, shape_of, under
from loopgrad.nn.layer import Layer, fixed

Seed = int | np.random.Generator


def generator(rng: Any) -> np.random.Generator:
    if isinstance(rng, bool | np.bool_):  # PyTorch has bias or training where we have rng
        raise TypeError(f"rng must be a seed or a NumPy generator, not {rng}; pass other options by keyword")
    return np.random.default_rng(rng)


def uniform(
    rng: Seed, shape: int | tuple[int, ...], fan_in: int, dtype: DTypeLike = np.float32
) -> np.ndarray:
    """Weights drawn evenly from ±1/sqrt(fan_in)."""
    bound = fan_in**-0.5
    return generator(rng).uniform(-bound, bound, shape).astype(dtype)


def check_rate(rate: float, name: str = "dropout") -> None:
    if not 0 <= rate <= 1:
        raise ValueError(f"{name} must be from 0 to 1, not {rate!r}")


def dropout(x: Any, rate: float, rng: Seed | np.ndarray | None) -> Any:
    """Zeroes a share ``rate`` of the entries and scales up the rest.

    ``rng`` is a generator, a seed or a key of ``lg.random``. Without one it does nothing.
    """
    check_rate(rate)
    if rng is None or rate == 0:
        return x
    u = random.uniform(rng, x.shape) if random.is_key(rng) else generator(rng).random(x.shape, np.float32)
    scale = np.result_type(x.dtype, np.float32).type(1 / (1 - rate) if rate < 1 else 0)
    return x * ((u >= rate) * scale)


class Linear(Layer):
    """``x @ weight.T + bias``, with ``weight`` shaped ``(out_features, in_features)``."""

    weight: np.ndarray
    bias: np.ndarray | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        rng: Seed = 0,
        dtype: DTypeLike = np.float32,
    ) -> None:
        check_sizes(in_features=in_features, out_features=out_features)
        rng = generator(rng)
        self.weight = uniform(rng, (out_features, in_features), in_features, dtype)
        self.bias = uniform(rng, out_features, in_features, dtype) if bias else None

    def __call__(self, x: Any) -> Any:
        x = as_array(x)
        check_features(self, x, self.weight.shape[1])
        y = x @ self.weight.T
        return y if self.bias is None else y + self.bias

    @classmethod
    def from_state_dict(cls, arrays: Mapping[str, Any], *, prefix: str = "") -> Self:
        arrays = under(prefix, arrays)
        shape = shape_of(cls, arrays, "weight", 2)
        shapes = {"weight": shape} | ({"bias": shape[:1]} if "bias" in arrays else {})
        return cls.from_fields({"bias": None} | checked_weights(cls, arrays, shapes))


class Embedding(Layer):
    """A row of ``weight``, ``(num_embeddings, embedding_dim)``, for each integer id."""

    weight: np.ndarray

    def __init__(
        self, num_embeddings: int, embedding_dim: int, *, rng: Seed = 0, dtype: DTypeLike = np.float32
    ) -> None:
        check_sizes(num_embeddings=num_embeddings, embedding_dim=embedding_dim)
        self.weight = generator(rng).standard_normal((num_embeddings, embedding_dim)).astype(dtype)

    def __call__(self, ids: Any) -> Any:
        return take(self.weight, as_array(ids))

    @classmethod
    def from_state_dict(cls, arrays: Mapping[str, Any], *, prefix: str = "") -> Self:
        arrays = under(prefix, arrays)
        return cls.from_fields(checked_weights(cls, arrays, {"weight": shape_of(cls, arrays, "weight", 2)}))


class LayerNorm(Layer):
    """Brings the last axis to mean 0 and variance 1, then scales and shifts it."""

    weight: np.ndarray
    bias: np.ndarray | None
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
        """``rng`` is taken as by every layer, though nothing here is random."""
        check_sizes(normalized_shape=normalized_shape)
        self.weight = np.ones(normalized_shape, dtype)
        self.bias = np.zeros(normalized_shape, dtype) if bias else None
        self.eps = float(eps)

    def __call__(self, x: Any) -> Any:
        x = as_array(x)
        check_features(self, x, self.weight.shape[0])
        centred = x - np.mean(x, axis=-1, keepdims=True)
        variance = np.mean(centred * centred, axis=-1, keepdims=True)
        y = centred * (1 / np.sqrt(variance + self.eps)) * self.weight
        return y if self.bias is None else y + self.bias

    @classmethod
    def from_state_dict(cls, arrays: Mapping[str, Any], *, prefix: str = "", eps: float = 1e-5) -> Self:
        arrays = under(prefix, arrays)
        shape = shape_of(cls, arrays, "weight", 1)
        shapes = {"weight": shape} | ({"bias": shape} if "bias" in arrays else {})
        return cls.from_fields({"bias": None, "eps": float(eps)} | checked_weights(cls, arrays, shapes))
