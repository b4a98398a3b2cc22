"""Gradient flow: how much of a loss's gradient reaches the state at each step of each scan."""

from loopgrad.show.flow.follow import Flow, gradient_flow

__all__ = ["Flow", "gradient_flow"]
