"""Tells when PyTorch must run its own code, since a native call would be wrong or would go unnoticed."""

import torch

PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)


def is_recorded() -> bool:
    """Whether a tool is recording or transforming PyTorch's operations, and so must see each of them.

    Those are ``torch.export``, ``torch.jit.trace``, ``torch.func``, and any dispatch mode, such as that of
    fake tensors, of a FLOP counter, or of ``loopgrad.torch.jit``.
    """
    return bool(
        torch.compiler.is_exporting()
        or torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
    )


def unsupported_mode() -> str | None:
    """The mode of PyTorch that is on and that changes what its operations compute, if there is one."""
    if torch.is_autocast_enabled("cpu"):
        return "autocast"
    if torch.autograd.forward_ad._current_level >= 0:
        return "forward-mode autograd"
    return None


def unsupported_tensor(x: torch.Tensor) -> str | None:
    """Why machine code cannot read this tensor, in words that can follow "is". None if it can."""
    if not x.is_cpu:
        return f"on the device {x.device}"
    if type(x) not in PLAIN_TENSORS:
        return f"a {type(x).__name__}, which is a subclass of Tensor"
    if x.layout is not torch.strided or x.is_nested:
        return "not dense"
    return None
