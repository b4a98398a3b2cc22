"""Reverse-mode differentiation: the backward sweep, ``grad`` and its kin, ``scan`` and its derivative."""

from loopgrad.autodiff.check import check_grad
from loopgrad.autodiff.custom import custom_vjp, stop_gradient
from loopgrad.autodiff.scanning import interpreted, scan
from loopgrad.autodiff.transforms import grad, hessian, jacobian, jvp, value_and_grad, vjp, vmap

__all__ = [
    "check_grad",
    "custom_vjp",
    "grad",
    "hessian",
    "interpreted",
    "jacobian",
    "jvp",
    "scan",
    "stop_gradient",
    "value_and_grad",
    "vjp",
    "vmap",
]
