"""A function of NumPy arrays as one operation of PyTorch's autograd."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from loopgrad.compiler.launch.team import OpenMP
from loopgrad.jitted.closed import Closed
from loopgrad.jitted.function import static_arguments
from loopgrad.jitted.staging import Staging

_THREADS = OpenMP(torch._C.__file__, torch.get_num_threads)


def wrap(
    f: Callable[..., Any], static_argnums: int | Sequence[int] = (), static_argnames: str | Sequence[str] = ()
) -> "Wrapped":
    """``f``, a function of nests of NumPy arrays, as a function of tensors that autograd differentiates.

    ``f`` is traced and compiled as ``lg.jit`` would, and the static arguments mean the same.
    """
    return Wrapped(f, static_arguments("wrap", f, static_argnums, static_argnames))


class Wrapped(Staging):
    """What ``wrap`` gives."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._call)(args, kwargs)
        return self._call(args, kwargs)

    def _call(self, args: Any, kwargs: Any) -> Any:
        if torch.jit.is_tracing():
            raise NotImplementedError(unrecordable("torch.jit.trace"))
        staged, values = self.stage(args, kwargs, _stand_in)
        # An array is copied, since no change to it before the backward pass would be noticed.
        tensors = [x if isinstance(x, torch.Tensor) else torch.from_numpy(np.array(x)) for x in values]
        return staged.nested(_apply(staged.function, tensors), torch.from_numpy)


def unrecordable(tool: str) -> str:
    return (
        f"{tool} cannot record loopgrad's machine code; load the state_dict into PyTorch's own layer, "
        "or use lg.export"
    )


def _stand_in(x: Any) -> Any:
    if not isinstance(x, torch.Tensor):
        return x
    if not x.is_cpu:
        raise ValueError(f"loopgrad runs on the CPU, but this tensor is on {x.device}; move it with .cpu()")
    if x.layout is not torch.strided or x.is_nested:
        raise TypeError(f"loopgrad takes dense tensors, not {'nested' if x.is_nested else x.layout} ones")
    try:
        return x.numpy(force=True)
    except TypeError:
        raise TypeError(f"loopgrad cannot compute in {x.dtype}; use .float(), outside any autocast") from None
    except RuntimeError as error:
        raise NotImplementedError(
            "loopgrad needs tensors that have values, which those of torch.func, torch.export and "
            "vectorize=True lack; use lg.vmap, lg.jvp or lg.grad inside the wrapped function"
        ) from error


def _apply(function: Closed, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    recording = torch.is_grad_enabled()
    wanted = tuple([recording and x.requires_grad for x in tensors])
    return _Function.apply(function, wanted, *tensors) if function.outputs else ()


def _run(function: Closed, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    arrays = [_stand_in(x.contiguous()) for x in tensors]
    return [torch.from_numpy(y) for y in function(*arrays, host=_THREADS)]


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Closed, wanted: tuple[bool, ...], *args: torch.Tensor) -> Any:
        if not any(wanted):
            return tuple(_run(function, args))
        ctx.pair = vjp = function.vjp(wanted)
        outputs = _run(vjp.forward, args)
        ctx.save_for_backward(*args, *[outputs[i] for i in vjp.residuals])
        results = outputs[: len(function.outputs)]
        ctx.mark_non_differentiable(*[y for i, y in enumerate(results) if i not in vjp.seeded])
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gs: torch.Tensor) -> Any:
        vjp, saved = ctx.pair, ctx.saved_tensors
        count, seeds = len(vjp.forward.inputs), [gs[i] for i in vjp.seeded]
        if torch.is_grad_enabled():  # create_graph
            found = _apply(vjp.whole, [*saved[:count], *seeds])
        else:
            found = _run(vjp.backward, [*saved, *seeds])
        grads = dict(zip(vjp.reached, found))
        return None, None, *map(grads.get, range(count))

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise NotImplementedError("PyTorch's forward mode cannot pass through loopgrad; wrap lg.jvp instead")
