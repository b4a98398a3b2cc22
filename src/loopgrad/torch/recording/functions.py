"""Records each ``autograd.Function`` with its own backward, such as a spiking neuron's surrogate gradient.

The forward needs nothing special: its operators are recorded, with gradients off. Straight after it we run
the backward once ourselves, on zeros and a stand-in for ``ctx``, and record that apart. It may not read a
value in Python, so what it does for zeros it does for any cotangent.

PyTorch has no hook for these calls. While any recording runs, ``apply`` is therefore overridden in a private
base class of ``Function``, which also reaches a ``MyFunction.apply`` that was looked up long before.
"""

import dis
import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import torch
from torch.autograd.function import _SingleLevelFunction

from loopgrad.torch.recording.events import CustomGradient, Event, NotCompiled, Variable
from loopgrad.torch.recording.log import LeaveBackward, Recording, storage_id, unrecorded, user_line

_STORES = {"STORE_ATTR", "STORE_GLOBAL", "DELETE_ATTR"}
_NAMES_WITH_EFFECTS = {"print", "append", "extend", "update", "pop", "backward", "enable_grad"}

_thread = threading.local()
_lock = threading.Lock()
_running: list[Recording] = []  # on all threads


@contextmanager
def recording_functions(recording: Recording) -> Iterator[None]:
    """A context in which this thread's calls of any ``autograd.Function`` go into ``recording``."""
    outer, _thread.recording = getattr(_thread, "recording", None), recording
    if outer is not None:
        outer.refuse("it runs another function that is being recorded")
    with _lock:
        _running.append(recording)
        _SingleLevelFunction.apply = classmethod(_apply)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        _thread.recording = outer
        with _lock:
            _running.remove(recording)
            if not _running:
                del _SingleLevelFunction.apply  # type: ignore[attr-defined]


def _apply(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """``Function.apply``, followed by a recording of the backward if the results have one."""
    apply = super(_SingleLevelFunction, function).apply
    recording: Recording | None = getattr(_thread, "recording", None)
    if recording is None:
        return apply(*args, **kwargs)
    recording.open_functions += 1
    try:
        result = apply(*args, **kwargs)
    finally:
        recording.open_functions -= 1
    if recording.refusal is None and torch.is_grad_enabled():
        try:
            if kwargs:
                raise NotCompiled(f"it calls {function.__name__}.apply with keyword arguments")
            _record_gradient(recording, function, args, result if isinstance(result, tuple) else (result,))
        except NotCompiled as refusal:
            recording.refuse(refusal.cause)
    return result


@lru_cache(256)
def _shows_side_effects(backward: Callable[..., Any]) -> bool:
    """Whether a backward function plainly changes something in Python, so that we should not even try it.

    This only spares the user a stray call. The watcher of ``torch.jit`` finds side effects of every kind.
    """
    code = inspect.unwrap(backward).__code__
    stores = any(instruction.opname in _STORES for instruction in dis.get_instructions(code))
    return stores or not _NAMES_WITH_EFFECTS.isdisjoint(code.co_names)


def _check_function(function: Any, backward: Callable[..., Any], result_count: int) -> None:
    """Refuse a function whose backward may do something else than in our run of it."""
    name = function.__name__
    if not inspect.isfunction(inspect.unwrap(backward)) or getattr(function, "boxed_grads_call", False):
        raise NotCompiled(f"the backward of {name} is not a plain Python function")
    if _shows_side_effects(backward):
        raise NotCompiled(f"the backward of {name} has side effects, or uses autograd itself")
    if result_count > 1:
        for method in (function.forward, function.setup_context):
            if "set_materialize_grads" in inspect.unwrap(method).__code__.co_names:
                raise NotCompiled(f"the backward of {name} may depend on which of its results are used")


def _record_gradient(
    recording: Recording, function: Any, args: Sequence[Any], outputs: Sequence[Any]
) -> None:
    """Add the ``CustomGradient`` of a call that has just returned ``outputs``."""
    with unrecorded():
        results = [y for y in outputs if isinstance(y, torch.Tensor) and y.grad_fn is not None]
        if not results:
            return
        if any(y is x for y in results for x in args) or len(set(map(id, results))) < len(results):
            raise NotCompiled(f"{function.__name__} changes an argument in place, or returns a tensor twice")
        ctx: Any = results[0].grad_fn
        if type(ctx) is not function._backward_cls or any(y.grad_fn is not ctx for y in results):
            raise NotCompiled(f"{function.__name__} returns a tensor that has a history of its own")
        backward = ctx._get_user_fn()
        _check_function(function, backward, len(results))
        for y in results:
            if not recording.made(y):
                raise NotCompiled(f"{function.__name__} returns a tensor that it did not compute in PyTorch")
        values = [variable for y in results if (variable := recording.find(y))]
        inputs = [recording.variable(x) for x, needed in zip(args, ctx.needs_input_grad) if needed]
        result_variables = [recording.define(y) for y in results]
        stand_in = _stand_in(ctx, results)
        zeros = {id(y): torch.zeros_like(y) for y in results}

    events: list[Event] = []
    with _in_backward(recording, events, function.__name__), torch.no_grad():
        with unrecorded():
            cotangents = [recording.define(g) for g in zeros.values()]
            recording.backward_storages = set(map(storage_id, zeros.values()))
        grads = [_cotangent_of(y, zeros) for y in outputs]
        gradients = _gradients(recording, backward(stand_in, *grads), args, ctx.needs_input_grad)
    if recording.refusal is None:
        recording.events.append(
            CustomGradient(
                user_line(),
                function.__name__,
                inputs,
                values,
                result_variables,
                cotangents,
                events,
                gradients,
            )
        )


def _stand_in(ctx: Any, results: Sequence[torch.Tensor]) -> SimpleNamespace:
    """What a backward function may read of its ``ctx``. The real one is left as it is for the real pass."""
    try:
        saved = ctx.saved_tensors
    except RuntimeError:
        raise NotCompiled("an autograd.Function changes a tensor that it has saved") from None
    # Autograd hands a saved result back as another object.
    saved = tuple(results[_position(x, results)] if x is not None and x.grad_fn is ctx else x for x in saved)
    attributes = {**vars(ctx), "saved_tensors": saved, "saved_variables": saved}
    return SimpleNamespace(**attributes, needs_input_grad=ctx.needs_input_grad)


def _position(saved: torch.Tensor, results: Sequence[torch.Tensor]) -> int:
    return [y.output_nr for y in results].index(saved.output_nr)


def _cotangent_of(output: object, zeros: dict[int, torch.Tensor]) -> torch.Tensor | None:
    """What autograd passes to a backward function for one of the forward's results."""
    if id(output) in zeros:
        return zeros[id(output)]
    return torch.zeros(output.shape, dtype=output.dtype) if isinstance(output, torch.Tensor) else None


@contextmanager
def _in_backward(recording: Recording, events: list[Event], name: str) -> Iterator[None]:
    """A context whose events go into ``events``, and which any refusal or error ends quietly."""
    recording.events, recording.backward_storages = events, set()
    cause = None
    try:
        yield
    except LeaveBackward:
        pass
    except NotCompiled as refusal:
        cause = refusal.cause
    except Exception as error:
        cause = f"the backward of {name} could not be recorded ({type(error).__name__}: {error})"
    finally:
        recording.events, recording.backward_storages = recording.forward_events, None
    if cause is not None:
        recording.refuse(cause)


def _gradients(
    recording: Recording, returned: Any, args: Sequence[Any], needed: Sequence[bool]
) -> list[Variable | None]:
    """The gradient of each argument that needs one, summed and cast to fit it as autograd does."""
    returned = returned if isinstance(returned, tuple) else (returned,)
    if len(returned) < len(args) or any(g is not None for g in returned[len(args) :]):
        raise NotCompiled("the backward of an autograd.Function returns the wrong number of gradients")
    gradients = [
        None if g is None else g.sum_to_size(x.shape).to(x.dtype)
        for g, x, is_needed in zip(returned, args, needed)
        if is_needed
    ]
    with unrecorded():
        return [None if g is None else recording.variable(g) for g in gradients]
