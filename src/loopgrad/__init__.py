"""Backpropagation through time for plain NumPy: compiled, and shown."""

from loopgrad import export, nn, optim, parallel, random
from loopgrad.autodiff import (
    check_grad,
    cond,
    custom_vjp,
    grad,
    hessian,
    interpreted,
    jacfwd,
    jacobian,
    jacrev,
    jvp,
    scan,
    stop_gradient,
    value_and_grad,
    vjp,
    vmap,
    while_loop,
)
from loopgrad.functions import (
    binary_cross_entropy,
    cross_entropy,
    log_softmax,
    logsumexp,
    mask,
    relu,
    sigmoid,
    softmax,
    softplus,
    take,
)
from loopgrad.graph.numpy_api.linalg import expm, solve_triangular
from loopgrad.jitted import jit
from loopgrad.runtime.threads import get_threads, set_threads
from loopgrad.show.explaining import explain
from loopgrad.show.flow import gradient_flow
from loopgrad.storage import flatten, load, save

__all__ = [
    "binary_cross_entropy",
    "check_grad",
    "cond",
    "cross_entropy",
    "custom_vjp",
    "explain",
    "expm",
    "export",
    "flatten",
    "get_threads",
    "grad",
    "gradient_flow",
    "hessian",
    "interpreted",
    "jacfwd",
    "jacobian",
    "jacrev",
    "jit",
    "jvp",
    "load",
    "log_softmax",
    "logsumexp",
    "mask",
    "nn",
    "optim",
    "parallel",
    "random",
    "relu",
    "save",
    "scan",
    "set_threads",
    "sigmoid",
    "softmax",
    "softplus",
    "solve_triangular",
    "stop_gradient",
    "take",
    "value_and_grad",
    "vjp",
    "vmap",
    "while_loop",
]
