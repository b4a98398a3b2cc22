"""Optimizers with PyTorch's formulas and defaults, a learning-rate schedule, and gradient clipping.

The usual step is ``params = optimizer.step(params, grads)``, for any pytree of weights. It works eagerly and
under ``jit``. ``base`` has what all optimizers share, and ``algorithms`` the update rule of each.
"""

from loopgrad.optim.algorithms import SGD, Adam, AdamW, RMSprop
from loopgrad.optim.base import Optimizer
from loopgrad.optim.clipping import clip_by_global_norm, global_norm
from loopgrad.optim.clipping import clipped as clipped
from loopgrad.optim.schedules import CosineSchedule

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "CosineSchedule",
    "Optimizer",
    "RMSprop",
    "clip_by_global_norm",
    "global_norm",
]
