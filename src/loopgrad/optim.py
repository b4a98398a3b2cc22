"""Optimizers with PyTorch's formulas and defaults: ``params = optimizer.step(params, grads)``."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from loopgrad import pytree

Rate = float | Callable[[int], float]
"""A learning rate, or a function of the number of steps taken so far."""

_BLOCK = 1 << 15  # Entries updated at once: the passes over a block stay in the cache.
_FLUSH_EVERY, _FLUSH_BELOW = 64, 1e-32


class Optimizer(ABC):
    """It keeps running averages for one model. A step changes those in place, and nothing of the caller's."""

    def __init__(self, lr: Rate, weight_decay: float, slots: list[str]) -> None:
        _check_range(math.inf, lr=0 if callable(lr) else lr, weight_decay=weight_decay)
        self.lr, self.weight_decay = lr, float(weight_decay)
        self.steps = 0
        self._slots: dict[str, list[np.ndarray]] = {name: [] for name in slots}

    def step(self, params: Any, grads: Any) -> Any:
        """New parameters, in the same nest and float types."""
        leaves, structure = pytree.flatten(params)
        weights = [_as_floats(leaf) for leaf in leaves]
        gradients = _matching(grads, structure, weights)
        self._prepare(weights)
        lr = float(self.lr(self.steps) if callable(self.lr) else self.lr)
        self.steps += 1
        results = []
        for leaf, weight, gradient, *slots in zip(leaves, weights, gradients, *self._slots.values()):
            result = np.empty(weight.shape, weight.dtype)
            flat = [array.reshape(-1) for array in (result, weight, gradient, *slots)]
            for start in range(0, weight.size, _BLOCK):
                self._update(lr, *(array[start : start + _BLOCK] for array in flat))
            results.append(result if isinstance(leaf, np.ndarray) else _like_number(leaf, result))
        if self.steps % _FLUSH_EVERY == 0:
            self._flush()
        return pytree.unflatten(structure, results)

    def state_dict(self) -> dict[str, Any]:
        """A copy of the state, as a nest that ``save`` can write."""
        return {"steps": self.steps} | pytree.map_leaves(np.copy, self._slots)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if set(state) != {"steps", *self._slots}:
            raise ValueError(
                f"this {type(self).__name__}'s state has keys {['steps', *self._slots]}, not {list(state)}"
            )
        self._slots = {name: [np.array(array, order="C") for array in state[name]] for name in self._slots}
        self.steps = int(state["steps"])

    @abstractmethod
    def _update(self, lr: float, out: np.ndarray, p: np.ndarray, g: np.ndarray, *slots: np.ndarray) -> None:
        """Writes the new ``p`` to ``out``, which serves as scratch until then."""

    def _decayed(self, p: np.ndarray, g: np.ndarray) -> np.ndarray:
        return g + self.weight_decay * p if self.weight_decay else g

    def _prepare(self, weights: list[np.ndarray]) -> None:
        shapes = [weight.shape for weight in weights]
        for slot in self._slots.values():
            if self.steps == 0 and not slot:
                slot.extend(np.zeros(weight.shape, weight.dtype) for weight in weights)
            elif (known := [array.shape for array in slot]) != shapes:
                raise ValueError(
                    f"one optimizer serves one model: it knows weights shaped {known}, not {shapes}"
                )

    def _flush(self) -> None:
        # Where the gradient stays 0, as for a rare word, averages decay into slow subnormal numbers and stay.
        for array in pytree.leaves(self._slots):
            if array.dtype == np.float32:
                array[np.abs(array) < _FLUSH_BELOW] = 0


class SGD(Optimizer):
    def __init__(
        self,
        lr: Rate = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
    ) -> None:
        _check_range(math.inf, momentum=momentum, dampening=dampening)
        if nesterov and (dampening or not momentum):
            raise ValueError("nesterov needs a momentum and no dampening")
        super().__init__(lr, weight_decay, ["momentum_buffer"] if momentum else [])
        self.momentum, self.dampening, self.nesterov = float(momentum), float(dampening), nesterov

    def _update(self, lr: float, out: np.ndarray, p: np.ndarray, g: np.ndarray, *slots: np.ndarray) -> None:
        g = self._decayed(p, g)
        if slots:
            (velocity,) = slots
            velocity *= self.momentum
            velocity += (1 - self.dampening) * g if self.dampening and self.steps > 1 else g
            g = g + self.momentum * velocity if self.nesterov else velocity
        np.subtract(p, np.multiply(g, lr, out=out), out=out)


class RMSprop(Optimizer):
    def __init__(
        self,
        lr: Rate = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
    ) -> None:
        _check_range(1, alpha=alpha)
        _check_range(math.inf, eps=eps, momentum=momentum)
        slots = ["square_avg"] + ["grad_avg"] * bool(centered) + ["momentum_buffer"] * bool(momentum)
        super().__init__(lr, weight_decay, slots)
        self.alpha, self.eps, self.momentum, self.centered = (
            float(alpha),
            float(eps),
            float(momentum),
            centered,
        )

    def _update(self, lr: float, out: np.ndarray, p: np.ndarray, g: np.ndarray, *slots: np.ndarray) -> None:
        g, variance = self._decayed(p, g), slots[0]
        _average(variance, np.square(g, out=out), self.alpha, out)
        if self.centered:
            _average(slots[1], g, self.alpha, out)
            variance = np.subtract(variance, np.square(slots[1], out=out), out=out)
        np.sqrt(variance, out=out)
        out += self.eps
        change = np.divide(g, out, out=out)
        if self.momentum:
            velocity = slots[-1]
            velocity *= self.momentum
            change = np.add(velocity, change, out=velocity)
        np.subtract(p, np.multiply(change, lr, out=out), out=out)


class Adam(Optimizer):
    _decoupled = False

    def __init__(
        self,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
    ) -> None:
        _check_range(1, beta1=betas[0], beta2=betas[1])
        _check_range(math.inf, eps=eps)
        super().__init__(lr, weight_decay, ["exp_avg", "exp_avg_sq"])
        self.betas, self.eps = (float(betas[0]), float(betas[1])), float(eps)

    def _update(self, lr: float, out: np.ndarray, p: np.ndarray, g: np.ndarray, *slots: np.ndarray) -> None:
        (m, v), (beta1, beta2) = slots, self.betas
        if not self._decoupled:
            g = self._decayed(p, g)
        elif self.weight_decay:
            p = p * (1 - lr * self.weight_decay)
        _average(m, g, beta1, out)
        _average(v, np.square(g, out=out), beta2, out)
        # Both corrections for the averages' start at 0 are folded into scalars.
        root = math.sqrt(1 - beta2**self.steps)
        np.sqrt(v, out=out)
        out += self.eps * root
        np.divide(m, out, out=out)
        out *= lr * root / (1 - beta1**self.steps)
        np.subtract(p, out, out=out)


class AdamW(Adam):
    """Adam whose decay shrinks the weights themselves, and is not added to the gradient."""

    _decoupled = True

    def __init__(
        self,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        super().__init__(lr, betas, eps, weight_decay)


@dataclass(frozen=True)
class CosineSchedule:
    """A rate that rises to ``lr`` over ``warmup`` steps, then falls by half a cosine to 0 at ``steps``."""

    lr: float
    steps: int
    warmup: int = 0

    def __call__(self, step: int) -> float:
        if step < self.warmup:
            return self.lr * (step + 1) / (self.warmup + 1)
        done = min(1, (step - self.warmup) / max(1, self.steps - self.warmup))
        return self.lr * (1 + math.cos(math.pi * done)) / 2


def global_norm(nest: Any) -> float:
    """The Euclidean norm of all the leaves together. It overflows only if the result itself must."""
    return math.hypot(*(_norm(_as_floats(leaf).ravel(order="K")) for leaf in pytree.leaves(nest)))


def clip_by_global_norm(grads: Any, limit: float) -> Any:
    """``grads``, scaled down together if their global norm is above ``limit``. A NaN stays a NaN."""
    if not limit > 0:
        raise ValueError(f"limit must be above 0, not {limit!r}")
    norm = global_norm(grads)
    if not norm > limit:
        return grads
    return pytree.map_leaves(lambda leaf: leaf * (float(limit) / norm), grads)


def _norm(vector: np.ndarray) -> float:
    vector = vector.astype(np.promote_types(vector.dtype, np.float32), copy=False)
    # Short blocks keep the sum accurate, and BLAS from waking threads that would slow the next kernel.
    blocks = (vector[start : start + 8192] for start in range(0, len(vector), 8192))
    with np.errstate(over="ignore", under="ignore"):
        total = sum(float(block @ block) for block in blocks)
    if not 1e-20 < total < math.inf and 0 < (largest := float(np.abs(vector).max(initial=0))) < math.inf:
        return largest * _norm(vector / largest)  # The squares have left the type's range.
    return math.sqrt(total)


def _average(mean: np.ndarray, value: np.ndarray, decay: float, scratch: np.ndarray) -> None:
    mean *= decay
    mean += np.multiply(value, 1 - decay, out=scratch)


def _as_floats(leaf: Any) -> np.ndarray:
    array = np.asarray(leaf)
    if array.dtype.kind not in "fiu":
        raise TypeError(
            f"an array of {array.dtype} is no weight: close over it, pass it apart, "
            "or keep it in a layer's lg.nn.fixed() field"
        )
    return array if array.dtype.kind == "f" else array.astype(np.float64)


def _like_number(leaf: Any, result: np.ndarray) -> Any:
    # A Python number stays one, so that it does not widen the float32 arrays that it meets.
    return result[()] if isinstance(leaf, np.generic) or result.ndim else result.item()


def _matching(grads: Any, structure: pytree.Structure, weights: list[np.ndarray]) -> list[np.ndarray]:
    leaves, own = pytree.flatten(grads)
    if own != structure:
        names, given = pytree.leaf_names(structure, "params"), pytree.leaf_names(own, "grads")
        raise ValueError(
            f"grads must be nested as params are, with the same fixed fields: {names}, but {given} came"
        )
    for index, (weight, leaf) in enumerate(zip(weights, leaves)):
        if np.shape(leaf) != weight.shape:
            name = pytree.leaf_names(structure, "params")[index]
            raise ValueError(f"{name} has shape {weight.shape}, but its gradient has shape {np.shape(leaf)}")
    return [np.asarray(leaf, weight.dtype) for weight, leaf in zip(weights, leaves)]


def _check_range(below: float, **values: float) -> None:
    for name, value in values.items():
        if not 0 <= value < below:
            raise ValueError(f"{name} must be at least 0 and below {below}, not {value!r}")
