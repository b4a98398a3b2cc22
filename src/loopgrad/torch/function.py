"""Runs a function of NumPy arrays as one operation of PyTorch's autograd.

``jitted.staging`` traces the function on NumPy views of the tensors, and gives a ``Closed`` program: flat
arrays in, flat arrays out, one native call. This module calls that program from a
``torch.autograd.Function``. The *residuals*, which are the intermediate values that the backward pass reads,
come out of the forward program as extra outputs, and PyTorch keeps them.
"""

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any, NoReturn

import numpy as np
import torch

from loopgrad import outside
from loopgrad.compiler.launch.team import OpenMP
from loopgrad.jitted.closed import Closed
from loopgrad.jitted.function import static_arguments
from loopgrad.jitted.staging import Staging
from loopgrad.pytree import PyTree

OnFailure = Callable[[Exception], None] | None
_PYTORCH_THREADS = OpenMP(torch._C.__file__, torch.get_num_threads)
intercepted: ContextVar[Callable[..., PyTree] | None] = ContextVar("intercepted", default=None)
"""While ``gradient_flow`` records: what runs a wrapped function, given ``(wrapped, args, kwargs)``."""


def wrap(
    f: Callable[..., PyTree],
    static_argnums: int | Sequence[int] = (),
    static_argnames: str | Sequence[str] = (),
) -> "Wrapped":
    """Turns a function of NumPy arrays into a function of tensors that autograd can differentiate.

    ``f`` is traced and compiled as by ``lg.jit``, whose rules hold. Pass every tensor as an argument. The
    forward and the backward pass are one native call each.

    Args:
        f: Takes and returns pytrees of NumPy arrays.
        static_argnums: The positions of arguments that ``f`` needs as Python values, as in ``lg.jit``.
        static_argnames: The names of such arguments.

    Returns:
        A function with the arguments and results of ``f``, with CPU tensors in place of the arrays.

    Raises:
        TypeError: If ``f`` is not callable; or on a call, for a sparse or bfloat16 tensor.
        RuntimeError: On a call, for a tensor that is not on the CPU.
        NotImplementedError: On a call under ``torch.func``, ``torch.jit.trace`` or forward-mode autograd.

    Examples:
        >>> import torch, loopgrad.torch
        >>> energy = loopgrad.torch.wrap(lambda x: np.sum(x**2))
        >>> x = torch.tensor([1.0, 2.0], requires_grad=True)
        >>> energy(x).backward()
        >>> x.grad
        tensor([2., 4.])
    """
    return Wrapped(f, static_arguments("wrap", f, static_argnums, static_argnames))


class Wrapped(Staging):
    """The function of tensors that ``wrap`` returns."""

    def __call__(self, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        if torch.compiler.is_compiling():  # torch.compile must run this call, not trace into it
            return torch.compiler.disable(self._call)(args, kwargs)
        return self._call(args, kwargs)

    def _call(self, args: tuple[PyTree, ...], kwargs: dict[str, PyTree]) -> PyTree:
        """Finds or traces the program for these arguments, and runs it as one node of autograd's graph.

        The results come back as tensors, in the pytree that the wrapped function returns. This is apart from
        ``__call__`` so that it can be hidden from ``torch.compile``.
        """
        if (runner := intercepted.get()) is not None:
            return runner(self, args, kwargs)
        if torch.jit.is_tracing():
            refuse_recording("torch.jit.trace")
        if watch := outside.current():  # loopgrad.torch.jit would take the results for constants
            watch.reach.cannot_follow("calls a function of NumPy arrays, through wrap or Recurrent")
        staged, leaves = self.stage(args, kwargs, _as_numpy)
        # A NumPy array is copied, since autograd would not notice a change to it before the backward pass.
        tensors = [x if isinstance(x, torch.Tensor) else torch.from_numpy(np.array(x)) for x in leaves]
        return staged.unflatten(run_with_autograd(staged.function, tensors), torch.from_numpy)


def refuse_recording(tool: str) -> NoReturn:
    """Raises the error for a ``tool`` that records PyTorch's operations, and would miss our native call."""
    raise NotImplementedError(
        f"{tool} cannot record loopgrad's machine code; load the state_dict into PyTorch's own layer, "
        "or use lg.export"
    )


def _as_numpy(leaf: object) -> object:
    """A tensor as a NumPy array on the same memory. Any other leaf is returned as it is."""
    if not isinstance(leaf, torch.Tensor):
        return leaf
    if not leaf.is_cpu:
        raise RuntimeError(
            f"loopgrad runs on the CPU, but this tensor is on {leaf.device}; move it with .cpu()"
        )
    if leaf.layout is not torch.strided or leaf.is_nested:
        raise TypeError(
            f"loopgrad takes dense tensors, not {'nested' if leaf.is_nested else leaf.layout} ones"
        )
    try:
        return leaf.numpy(force=True)
    except TypeError:
        raise TypeError(
            f"loopgrad cannot compute in {leaf.dtype}; use .float(), outside any autocast"
        ) from None
    except RuntimeError as error:
        raise NotImplementedError(
            "loopgrad needs tensors that have values, which those of torch.func, torch.export and "
            "vectorize=True lack; use lg.vmap, lg.jvp or lg.grad inside the wrapped function"
        ) from error


def _run(program: Closed, tensors: Sequence[torch.Tensor], on_failure: OnFailure) -> list[torch.Tensor]:
    """Calls a program on PyTorch's threads. Autograd does not see the call."""
    arrays = [_as_numpy(x.contiguous()) for x in tensors]
    if on_failure is not None:
        try:
            program.compile()
        except Exception as error:
            on_failure(error)
            return [torch.from_numpy(y) for y in program.in_numpy(*arrays)]
    return [torch.from_numpy(y) for y in program(*arrays, host=_PYTORCH_THREADS)]


def run_with_autograd(
    program: Closed, tensors: Sequence[torch.Tensor], on_failure: OnFailure = None
) -> Sequence[torch.Tensor]:
    """Calls a program, and records the call in autograd's graph.

    A backward program is compiled when it is first needed. If that fails, the error is raised. But if there
    is an ``on_failure``, that gets the error, and NumPy computes the gradients.
    """
    if not program.outputs:
        return ()
    grad_enabled = torch.is_grad_enabled()
    needs_grad = tuple([grad_enabled and x.requires_grad for x in tensors])
    return _NativeCall.apply(program, (needs_grad, on_failure), *tensors)


class _Spare:
    """The arguments of a call, kept after a backward pass that used only some of its results.

    In plain PyTorch, ``a.backward()`` and then ``b.backward()`` work if ``a`` and ``b`` were computed apart.
    Here they share one node, whose residuals the first pass frees, so the second computes them again.
    """

    def __init__(self, args: Sequence[torch.Tensor]) -> None:
        self.args, self._versions = args, [x._version for x in args]
        self.used: set[int] = set()

    def can_serve(self, results: Iterable[int]) -> bool:
        """Whether these results have had no backward pass yet, and no argument was changed in place."""
        return self.used.isdisjoint(results) and self._versions == [x._version for x in self.args]


class _NativeCall(torch.autograd.Function):
    """A program as a node of autograd's graph."""

    @staticmethod
    def forward(
        ctx: Any, program: Closed, options: tuple[tuple[bool, ...], OnFailure], *args: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        """Runs the program, and saves its arguments and residuals if any argument needs a gradient."""
        needs_grad, on_failure = options
        if not any(needs_grad):
            return tuple(_run(program, args, on_failure))
        vjp = program.vjp(needs_grad)
        ctx.program, ctx.needs_grad, ctx.on_failure, ctx.spare = program, needs_grad, on_failure, None
        ctx.set_materialize_grads(False)
        outputs = _run(vjp.forward, args, on_failure)
        ctx.save_for_backward(*args, *[outputs[i] for i in vjp.residuals])
        results = outputs[: len(program.outputs)]
        # Which results are residuals too is our own choice. The caller gets copies of those, and so may
        # change any result in place.
        for i in vjp.residuals:
            if i < len(results):
                results[i] = results[i].clone()
        ctx.mark_non_differentiable(*[y for i, y in enumerate(results) if i not in vjp.seeded])
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        """The gradient of each argument of ``forward``, from the cotangents of the results that were used.

        An argument that none of those results depends on gets None, so that optimizers pass it over.
        """
        vjp, arg_count = ctx.program.vjp(ctx.needs_grad), len(ctx.needs_grad)
        seeds = {i: g for i in vjp.seeded if (g := cotangents[i]) is not None}
        if not seeds:
            return (None,) * (2 + arg_count)
        try:
            saved, has_residuals = ctx.saved_tensors, True
        except RuntimeError:
            if ctx.spare is None or not ctx.spare.can_serve(seeds):
                raise
            saved, has_residuals = ctx.spare.args, False
        if len(seeds) < len(vjp.seeded):
            vjp = ctx.program.vjp_of_some(ctx.needs_grad, tuple(seeds))
            ctx.spare = ctx.spare or _Spare(saved[:arg_count])
            ctx.spare.used.update(seeds)

        if torch.is_grad_enabled() or not has_residuals:
            # With create_graph, the gradient is differentiated in its turn. Autograd does not know how the
            # residuals depend on the arguments, so this runs the program that computes them again.
            gradients = run_with_autograd(vjp.whole, [*saved[:arg_count], *seeds.values()], ctx.on_failure)
        else:
            gradients = _run(vjp.backward, [*saved, *seeds.values()], ctx.on_failure)
        by_position = dict(zip(vjp.reached, gradients))
        return None, None, *map(by_position.get, range(arg_count))

    @staticmethod
    def jvp(ctx: object, *tangents: torch.Tensor) -> NoReturn:
        """Refuses PyTorch's forward-mode autograd, which calls this, and says what to do instead."""
        raise NotImplementedError("PyTorch's forward mode cannot pass through loopgrad; wrap lg.jvp instead")
