"""Gradient flow: how much of a loss's gradient reaches the state at each step of each scan."""

from loopgrad.show.flow.follow import gradient_flow
from loopgrad.show.flow.result import Flow

__all__ = ["Flow", "gradient_flow"]
