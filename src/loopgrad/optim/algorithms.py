"""The update rules: SGD, RMSprop, Adam and AdamW, each as PyTorch defines it.

A rule is written once, for one weight, in NumPy operations. ``Optimizer`` runs it on plain arrays, compiles
it for large ones, and traces it under ``jit``. In the rules ``p`` is a weight and ``g`` its gradient.

``_rule`` returns the new weight and then its new running ``averages``. Its ``factors`` are the numbers that
all weights share in one step, such as the rate; ``_factors`` computes them.
"""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from loopgrad.graph.core import Value
from loopgrad.optim.base import LARGE, Optimizer, Rate, check_range
from loopgrad.runtime import pool, threads

_HUGE = 1 << 19  # entries from which plain descent waits for memory, and is quicker in blocks


class SGD(Optimizer):
    """Stochastic gradient descent, with optional momentum.

    Args:
        lr: The learning rate, or a function from the number of steps taken so far to the rate.
        momentum: How much of the last step's velocity is kept. With 0 there is no velocity.
        dampening: The share of each gradient, after the first, that is left out of the velocity.
        weight_decay: The multiple of each weight that is added to its gradient.
        nesterov: Whether to use Nesterov's momentum, which looks one step ahead.

    Raises:
        ValueError: A setting is negative, or ``nesterov`` comes with dampening or without momentum.

    Examples:
        >>> optimizer = lg.optim.SGD(0.1)
        >>> optimizer.step({"w": np.array([1.0, 2.0])}, {"w": np.array([10.0, 10.0])})
        {'w': array([0., 1.])}
    """

    _watched = ("weight_decay", "momentum", "dampening", "nesterov")

    def __init__(
        self,
        lr: Rate = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
    ) -> None:
        check_range(math.inf, momentum=momentum, dampening=dampening)
        if nesterov and (dampening or not momentum):
            raise ValueError("nesterov needs a momentum and no dampening")
        super().__init__(lr, weight_decay, ["momentum_buffer"] if momentum else [])
        self.momentum, self.dampening, self.nesterov = float(momentum), float(dampening), nesterov

    def _factors(self, lr: Value, steps: Value) -> tuple[Value, ...]:
        """The rate, and the share of the gradient that enters the velocity at step number ``steps``."""
        return lr, 1 - self.dampening * (steps > 1)  # the first gradient is not damped

    def _rule(self, factors: Sequence[Value], p: Value, g: Value, *averages: Value) -> tuple[Value, ...]:
        """One weight after a step of SGD, followed by its new velocity if there is momentum."""
        lr, undamped = factors
        g = self._with_decay(p, g)
        if not averages:
            return (p - lr * g,)
        velocity = averages[0] * self.momentum + (g * undamped if self.dampening else g)
        change = g + self.momentum * velocity if self.nesterov else velocity
        return p - lr * change, velocity

    def _update_large(self, factors: Sequence[float], arrays: list[np.ndarray]) -> list[np.ndarray]:
        """Updates a large weight. Huge plain descent waits for memory, so threads do it in blocks."""
        if arrays[0].size < _HUGE or type(self) is not SGD or self.momentum or self.weight_decay:
            return super()._update_large(factors, arrays)
        result = pool.empty(arrays[0].shape, arrays[0].dtype)
        threads.apply(partial(_descend, factors[0]), *arrays, out=result)
        return [result]


def _descend(lr: float, p: np.ndarray, g: np.ndarray, out: np.ndarray) -> None:
    """Write ``p - lr * g`` into ``out``, in blocks that stay in the cache between the two operations."""
    for start in range(0, len(p), LARGE):
        block = slice(start, start + LARGE)
        np.multiply(g[block], lr, out=out[block])
        np.subtract(p[block], out[block], out=out[block])


class RMSprop(Optimizer):
    """Descent that divides each gradient by the root of a running mean of its squares.

    Args:
        lr: The learning rate, or a function from the number of steps taken so far to the rate.
        alpha: How much of the running mean is kept at each step.
        eps: What is added to the root, so that the division is safe.
        weight_decay: The multiple of each weight that is added to its gradient.
        momentum: How much of the last step's change is kept.
        centered: Whether to divide by the gradient's standard deviation in place of its root mean square.

    Raises:
        ValueError: A setting is negative, or ``alpha`` is not below 1.

    Examples:
        >>> lg.optim.RMSprop(0.01).step(np.array([1.0]), np.array([5.0])).round(3)
        array([0.9])
    """

    _watched = ("weight_decay", "alpha", "eps", "momentum", "centered")

    def __init__(
        self,
        lr: Rate = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
    ) -> None:
        check_range(1, alpha=alpha)
        check_range(math.inf, eps=eps, momentum=momentum)
        averages = ["square_avg"]
        if centered:
            averages.append("grad_avg")
        if momentum:
            averages.append("momentum_buffer")
        super().__init__(lr, weight_decay, averages)
        self.alpha, self.eps = float(alpha), float(eps)
        self.momentum, self.centered = float(momentum), centered

    def _rule(self, factors: Sequence[Value], p: Value, g: Value, *averages: Value) -> tuple[Value, ...]:
        """One weight after a step of RMSprop, followed by its new averages.

        Those are the mean square, then the mean gradient if ``centered``, then the velocity if there is
        momentum.
        """
        (lr,) = factors
        g = self._with_decay(p, g)
        variance = averages[0] * self.alpha + g * g * (1 - self.alpha)
        new_averages = [variance]
        if self.centered:
            mean = averages[1] * self.alpha + g * (1 - self.alpha)
            new_averages.append(mean)
            variance = variance - mean * mean
        change = g / (np.sqrt(variance) + self.eps)
        if self.momentum:
            change = averages[-1] * self.momentum + change
            new_averages.append(change)
        return p - lr * change, *new_averages


class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015): descent along a running mean of the gradient, scaled by that of its square.

    Args:
        lr: The learning rate, or a function from the number of steps taken so far to the rate.
        betas: How much of the two running means, of the gradient and of its square, is kept at each step.
        eps: What is added to the root of the second mean, so that the division is safe.
        weight_decay: The multiple of each weight that is added to its gradient.

    Raises:
        ValueError: A setting is negative, or a beta is not below 1.

    Examples:
        >>> optimizer = lg.optim.Adam(0.1)
        >>> w = np.array([1.0, -1.0])
        >>> for _ in range(3):
        ...     w = optimizer.step(w, lg.grad(lambda w: np.sum(w**2))(w))
        >>> w.round(1), optimizer.steps
        (array([ 0.7, -0.7]), 3)
    """

    _watched = ("weight_decay", "betas", "eps")
    _decays_weights_directly = False

    def __init__(
        self,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
    ) -> None:
        check_range(1, beta1=betas[0], beta2=betas[1])
        check_range(math.inf, eps=eps)
        super().__init__(lr, weight_decay, ["exp_avg", "exp_avg_sq"])
        self.betas, self.eps = (float(betas[0]), float(betas[1])), float(eps)

    def _factors(self, lr: Value, steps: Value) -> tuple[Value, ...]:
        """The bias-corrected rate and eps at step number ``steps``, and the factor of AdamW's decay."""
        # The means start at 0, which biases them. Both corrections are folded into the rate and eps.
        beta1, beta2 = self.betas
        root = (1 - beta2**steps) ** 0.5
        return lr * root / (1 - beta1**steps), self.eps * root, 1 - lr * self.weight_decay

    def _rule(self, factors: Sequence[Value], p: Value, g: Value, *averages: Value) -> tuple[Value, ...]:
        """One weight after a step of Adam or AdamW, followed by the new means of ``g`` and of its square."""
        rate, eps, kept_by_decay = factors
        beta1, beta2 = self.betas
        if not self._decays_weights_directly:
            g = self._with_decay(p, g)
        elif self.weight_decay:
            p = p * kept_by_decay
        m = averages[0] * beta1 + g * (1 - beta1)
        v = averages[1] * beta2 + g * g * (1 - beta2)
        return p - m / (np.sqrt(v) + eps) * rate, m, v


class AdamW(Adam):
    """Adam whose weight decay shrinks the weights directly, and is not added to the gradient.

    Args:
        lr: The learning rate, or a function from the number of steps taken so far to the rate.
        betas: How much of the two running means, of the gradient and of its square, is kept at each step.
        eps: What is added to the root of the second mean, so that the division is safe.
        weight_decay: Each step first multiplies the weights by ``1 - lr * weight_decay``.

    Raises:
        ValueError: A setting is negative, or a beta is not below 1.

    Examples:
        >>> lg.optim.AdamW(0.1, weight_decay=0.5).step(np.array([1.0]), np.array([0.0]))
        array([0.95])
    """

    _decays_weights_directly = True

    def __init__(
        self,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        super().__init__(lr, betas, eps, weight_decay)
