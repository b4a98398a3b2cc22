"""Listens to PyTorch's Python interface, for what the dispatcher never sees.

A function that returns tensors does its work in operators, with a few exceptions that are listed here. Any
other result may carry a tensor's entries or its history into Python. Such a function must be known to read
only shapes and types, or be recorded as a ``Read``. All others are refused, and hooks are among those.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch._ops import OpOverload, OpOverloadPacket
from torch.overrides import TorchFunctionMode

from loopgrad.torch.patches import refuse_replacement
from loopgrad.torch.recording.events import Call, NotCompiled, Read
from loopgrad.torch.recording.log import Recording, unrecorded, user_line

_SIZES = {"shape", "size", "numel", "nelement", "__len__", "stride", "nbytes", "is_same_size"}
_METADATA = {
    *_SIZES,
    *("dim", "ndim", "ndimension", "is_contiguous", "requires_grad", "result_type", "layout", "device"),
    *("dtype", "is_floating_point", "is_complex", "is_signed", "element_size", "itemsize", "get_device"),
    *("is_cpu", "is_cuda", "is_mps", "is_xpu", "is_meta", "is_sparse", "is_nested", "is_mkldnn"),
    *("is_quantized", "is_conj", "is_neg", "__hash__", "_set_grad_enabled", "cudnn_is_acceptable"),
}
"""The functions and attributes that read only what is the same on every call with one signature."""
_READ_ONE_NUMBER = {"item", "__bool__", "__int__", "__float__", "__index__", "__complex__", "tolist"}
_SHARE_WITH_NUMPY = {"numpy", "__array__"}
_READ_BY_OPERATORS = {"equal", "allclose", "is_nonzero", "__contains__", "_assert", "_assert_async"}
_GIVE_NO_ENTRIES = {"__setitem__", "type", "_linalg_check_errors"}
_READ_LISTS = {"tensor", "as_tensor", "asarray", "new_tensor", "new"}
"""The functions that copy numbers out of the tensors in a list, unseen by the dispatcher."""
_READ_INTEGERS = {"tensor_split", "tensordot", "_pad_packed_sequence", "lstm", "gru", "rnn_tanh", "rnn_relu"}
"""The functions that read sizes straight from the memory of an integer tensor."""
_NEED_A_LOOK = {"data", "detach_", "one_hot"}
"""The functions that give a tensor, and of which the dispatcher tells too little or too much."""
_OWN_NAMESPACES = ("aten.", "prims.", "profiler.")
_FOREIGN = "an operator from any other namespace"
"""Such an operator may be made of PyTorch's own, which are recorded, but what else it reads is unseen."""
_REFUSED = {
    **dict.fromkeys(["backward", "grad"], "it computes or reads gradients while it runs"),
    **dict.fromkeys(["__repr__", "__format__"], "it prints a tensor, or turns one into text"),
    **dict.fromkeys(["apply_", "map_", "map2_"], "it calls a Python function for each entry of a tensor"),
    **dict.fromkeys(["__deepcopy__", "share_memory_", "_base"], "it works on the memory behind a tensor"),
    "as_subclass": "it uses a subclass of Tensor",
    _FOREIGN: "it calls an operator of torch.library or of an extension, whose code loopgrad cannot follow",
}

_names: dict[object, str] = {}


def _name_of(function: Any) -> str:
    """A function's own name. The getter of an attribute has its name, and the setter that with ``=``."""
    if isinstance(function, OpOverload | OpOverloadPacket) and not str(function).startswith(_OWN_NAMESPACES):
        return _FOREIGN
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__"):
        descriptor = function.__self__
        attribute = getattr(descriptor, "fget", descriptor).__name__
        return attribute if name == "__get__" else f"{attribute}="
    return name


def _tensors_in(x: object) -> Iterator[torch.Tensor]:
    """The tensors in nested lists, tuples and the like."""
    if isinstance(x, torch.Tensor):
        yield x
    elif isinstance(x, Sequence) and not isinstance(x, str | bytes | range):
        for item in x:
            if type(item) not in (int, float):
                yield from _tensors_in(item)


class PythonCalls(TorchFunctionMode):
    """Runs each of PyTorch's functions as it is, and records or refuses what goes round the dispatcher."""

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self.recording = recording

    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        recording, kwargs = self.recording, kwargs or {}
        if function not in _names:
            refuse_replacement(function)
            _names[function] = _name_of(function)
        name = _names[function]
        if recording.has_selections and name in _SIZES:
            for variable in filter(None, map(recording.find, _tensors_in(args))):
                variable.is_measured = True
        if name in _METADATA or recording.refusal is not None:
            return function(*args, **kwargs)
        if torch._C._are_functorch_transforms_active():
            recording.refuse("it uses a transformation of torch.func")
        elif name in _BEFORE:
            try:
                _BEFORE[name](recording, name, args, kwargs)
            except NotCompiled as refusal:
                recording.refuse(refusal.cause)
        event_count = len(recording.forward_events)
        try:
            result = function(*args, **kwargs)
        finally:
            recording.index_reads_from = None
        if recording.refusal is None and (result.__class__ is not torch.Tensor or name in _NEED_A_LOOK):
            try:
                self._after(name, [*args, *kwargs.values()], result, event_count)
            except NotCompiled as refusal:
                recording.refuse(refusal.cause)
        return result

    def _after(self, name: str, args: Sequence[Any], result: Any, event_count: int) -> None:
        """Account for a call that gave something other than a new tensor with its ordinary history."""
        recording = self.recording
        if name == "data":
            recording.variable(result).is_data = True
        elif name == "detach_":
            if recording.made(result):
                detach, old = torch.ops.aten.detach.default, recording.variable(result)
                new = recording.define(result)
                recording.events.append(Call(user_line(), detach, [old], {}, [new], True, False))
        elif name == "one_hot":
            # Given the number of classes, it reads the labels only to check them, as the graph does too.
            if len(args) > 1 and type(args[1]) is int and args[1] > 0:
                events = recording.forward_events
                events[event_count:] = [event for event in events[event_count:] if type(event) is not Read]
        elif name in _READ_ONE_NUMBER:
            if Read not in map(type, recording.forward_events[event_count:]):  # the dispatcher saw none
                recording.read(args[0])
        elif name in _SHARE_WITH_NUMPY:
            recording.share(args[0], recording.read(args[0]))
        elif name in _READ_BY_OPERATORS or name in _GIVE_NO_ENTRIES or name == "requires_grad=":
            pass
        elif _has_tensors(args) and not _has_tensors(result) and not _is_nothing(result):
            raise NotCompiled(f"it uses Tensor.{name.replace('=', ' = ...')}, which loopgrad cannot follow")


def _has_tensors(x: object) -> bool:
    return next(_tensors_in(x), None) is not None


def _is_nothing(result: object) -> bool:
    """Whether an operator has declined its other operand, or has split an empty tensor into no parts."""
    return result is NotImplemented or (isinstance(result, tuple) and not result)


def _refuse(recording: Recording, name: str, args: Sequence[Any], kwargs: Any) -> None:
    raise NotCompiled(_REFUSED[name])


def _read_lists(recording: Recording, name: str, args: Sequence[Any], kwargs: Any) -> None:
    for x in (*args, *kwargs.values()):
        if isinstance(x, Sequence):
            for tensor in _tensors_in(x):
                recording.read(tensor)
        elif hasattr(x, "__getitem__") and not isinstance(x, torch.Tensor | np.ndarray | np.generic):
            raise NotCompiled(f"it makes a tensor from a {type(x).__name__}")


def _read_integers(recording: Recording, name: str, args: Sequence[Any], kwargs: Any) -> None:
    for x in (*args[1:], *kwargs.values()):
        if isinstance(x, torch.Tensor) and not x.is_floating_point():
            recording.read(x)


def _look_at_index(recording: Recording, name: str, args: Sequence[Any], kwargs: Any) -> None:
    """Read the tensors in lists within an index, and tell the dispatcher's listener of those with no axes."""
    index = args[1]
    has_single_ids, has_other_reads = False, False
    for item in index if index.__class__ is tuple else (index,):
        kind = item.__class__
        if kind is slice:
            bounds = {item.start.__class__, item.stop.__class__, item.step.__class__}
            has_other_reads |= not bounds <= {int, type(None)}
        elif kind is int or item is None or item is ...:
            pass
        elif isinstance(item, torch.Tensor):
            if item.dim() == 0:
                has_single_ids = True
                has_other_reads |= item.dtype in (torch.bool, torch.uint8)
        else:
            has_other_reads = True
            _read_lists(recording, name, [item], {})
    if len(args) > 2:
        _read_lists(recording, name, args[2:], {})
    if has_single_ids and not has_other_reads:
        recording.index_reads_from = len(recording.events)


def _keep_outside_history(recording: Recording, name: str, args: Sequence[Any], kwargs: Any) -> None:
    """Refuse to change whether an outside tensor requires a gradient: a graph cannot repeat that."""
    tensor = args[0]
    wanted = name != "detach_" and (args[1] if len(args) > 1 else kwargs.get("requires_grad", True))
    with unrecorded():
        recording.variable(tensor)  # so that a later call must agree on requires_grad
    if not recording.made(tensor) and tensor.requires_grad != wanted:
        raise NotCompiled("it changes whether an outside tensor requires a gradient")


_BEFORE = {
    **dict.fromkeys(_REFUSED, _refuse),
    **dict.fromkeys(_READ_LISTS, _read_lists),
    **dict.fromkeys(_READ_INTEGERS, _read_integers),
    **dict.fromkeys(["__getitem__", "__setitem__"], _look_at_index),
    **dict.fromkeys(["detach_", "requires_grad_", "requires_grad="], _keep_outside_history),
}
"""What to do before a function of this name runs."""
