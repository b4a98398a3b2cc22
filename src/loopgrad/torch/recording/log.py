"""``Recording``: the events of a run so far, and which ``Variable`` stands for each tensor."""

import os
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import numpy as np
import torch

import loopgrad
from loopgrad.graph.trace import unchanged
from loopgrad.torch.recording.events import DTYPES, Event, Line, NotCompiled, Read, Variable

MOST_CALLS = 200_000
"""The most operators in one run. A longer loop is better written as a scan."""

Watcher = Callable[[list[torch.Tensor]], Any]
storage_id = torch._C._storage_id  # type: ignore[attr-defined]
_LIBRARIES = tuple(os.path.dirname(str(package.__file__)) + os.sep for package in (torch, loopgrad))
_is_library: dict[str, bool] = {}


class LeaveBackward(BaseException):
    """Ends our own run of a user's backward function, before it does what cannot be recorded or undone."""


def user_line() -> Line:
    """The innermost line that is neither PyTorch's nor loopgrad's. This runs for every operator."""
    frame: FrameType = sys._getframe(2)
    while True:
        file = frame.f_code.co_filename
        if file not in _is_library:
            _is_library[file] = file.startswith(_LIBRARIES)
        if not _is_library[file] or frame.f_back is None:
            return Line(file, frame.f_lineno)
        frame = frame.f_back


@contextmanager
def unrecorded() -> Iterator[None]:
    """A context for our own work on tensors, which no listener sees."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


def snapshot(tensor: torch.Tensor) -> np.ndarray:
    """A copy of a tensor's entries."""
    with unrecorded():
        return tensor.detach().clone(memory_format=torch.contiguous_format).numpy()


def _check_kind(tensor: torch.Tensor) -> None:
    """Refuse any tensor but a plain, dense one on the CPU, of a dtype that we compute in."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        raise NotCompiled(f"it uses a {type(tensor).__name__}, which is a subclass of Tensor")
    if not tensor.is_cpu:
        raise NotCompiled(f"it uses a tensor on {tensor.device}, and loopgrad runs on the CPU")
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise NotCompiled("it uses a tensor that is not dense")
    if tensor.dtype not in DTYPES:
        raise NotCompiled(f"it uses {tensor.dtype}, which loopgrad does not translate")


class Recording:
    """One run of a function.

    Attributes:
        result: What the function returned.
        refusal: The first reason why the run cannot be translated, or None. Nothing is recorded after it.
        events: What happened, in order.
        inputs: The *outside* tensors that the run used, which are those that it did not make.
        input_variables: The variable of each.
        random_states: The state of PyTorch's generator before the run, and after it.
    """

    def __init__(self, watcher: Watcher | None = None) -> None:
        self.result: Any = None
        self.refusal: NotCompiled | None = None
        self.events: list[Event] = []
        self.inputs: list[torch.Tensor] = []
        self.input_variables: list[Variable] = []
        self.random_states = [torch.get_rng_state()]
        self.watcher = watcher
        self.call_count = 0
        self.has_selections = False
        """Whether a mask has indexed a tensor."""
        self.open_functions = 0
        """How many calls of an ``autograd.Function`` have begun and not returned."""
        self.forward_events = self.events
        """The run's own list of events. ``events`` is another while a backward function is recorded."""
        self.backward_storages: set[int] | None = None
        """While a backward function is recorded: the memory that it has made, and so may write to."""
        self.index_reads_from: int | None = None
        """During ``x[i]`` with a tensor ``i`` of no axes: how many events there were before it."""
        self.shared: dict[int, tuple[torch.Tensor, np.ndarray, Line]] = {}
        """By storage, the tensors whose memory NumPy shares, with their entries at that time."""
        self.storages: set[int] = set()
        """The addresses of the storages of all results."""
        self._input_storages: set[int] = set()
        self._variables: dict[int, Variable] = {}

    def refuse(self, cause: str) -> None:
        """Give up recording, at the user's present line. The run itself goes on."""
        if self.refusal is None:
            self.refusal = NotCompiled(cause, user_line())
        if self.backward_storages is not None:
            raise LeaveBackward

    def find(self, tensor: torch.Tensor) -> Variable | None:
        """The variable of a tensor that the run has met."""
        variable = self._variables.get(id(tensor))
        return variable if variable is not None and variable.tensor() is tensor else None

    def made(self, tensor: torch.Tensor) -> bool:
        """Whether the run made this tensor, even if only as a view of an outside one."""
        variable = self.find(tensor)
        return variable is not None and variable not in self.input_variables

    def variable(self, tensor: torch.Tensor) -> Variable:
        """The variable of a tensor. One that is met for the first time becomes an input."""
        variable = self._variables.get(id(tensor))
        if variable is None or variable.tensor() is not tensor:
            return self._add_input(tensor)
        if not variable.may_have_grad_fn and not self.open_functions and torch.is_grad_enabled():
            self._check_history(tensor)
        return variable

    def _check_history(self, tensor: torch.Tensor) -> None:
        """Refuse a tensor that got a history unseen, from TorchScript or an ``autograd.Function`` in C++."""
        try:
            history = tensor.grad_fn
        except RuntimeError:
            raise NotCompiled("it uses a view made under no_grad, whose base has changed since") from None
        if history is None:
            return
        base = None if tensor._base is None else self.find(tensor._base)
        if base is None or not base.has_been_given_history:
            raise NotCompiled(f"it uses {history.name()}, whose derivative is not written in Python")

    def _add_input(self, tensor: torch.Tensor) -> Variable:
        _check_kind(tensor)
        if tensor.is_conj() or tensor.is_neg():
            raise NotCompiled("it is given a lazy conjugate; call resolve_conj() on it first")
        storage = storage_id(tensor)
        # An outside tensor's storage has been there all along, so no result of the run had its address.
        if storage in self.storages and storage not in self._input_storages:
            raise NotCompiled("it makes a tensor where PyTorch does not show it, as nn.Parameter(x) does")
        self._input_storages.add(storage)
        variable = self.define(tensor)
        variable.in_backward = False
        self.inputs.append(tensor)
        self.input_variables.append(variable)
        return variable

    def define(self, tensor: torch.Tensor) -> Variable:
        """A new variable, which stands for the tensor from now on."""
        if tensor.dtype not in DTYPES or not tensor.is_cpu or type(tensor) is not torch.Tensor:
            _check_kind(tensor)
        variable = self._variables[id(tensor)] = Variable(
            (*tensor.shape,),
            tensor.stride(),
            DTYPES[tensor.dtype],
            weakref.ref(tensor),
            self.backward_storages is not None,
        )
        return variable

    def read(self, tensor: torch.Tensor) -> np.ndarray:
        """Note that the rest of the run depends on this tensor's entries, and give them."""
        variable, value = self.variable(tensor), snapshot(tensor)
        if variable.in_backward:
            raise NotCompiled("the backward of an autograd.Function reads the value of a tensor in Python")
        self.forward_events.append(Read(user_line(), variable, value))
        return value

    def share(self, tensor: torch.Tensor, value: np.ndarray) -> None:
        """Note that a NumPy array shares this tensor's memory, where we could see no read or write."""
        self.shared.setdefault(storage_id(tensor), (tensor, value, user_line()))

    def close(self) -> None:
        """Make the checks that need the whole run."""
        self.random_states.append(torch.get_rng_state())
        for tensor, value, line in self.shared.values():
            if self.refusal is None and not unchanged(snapshot(tensor), value):
                self.refusal = NotCompiled("it changes memory that a tensor shares with NumPy", line)
        self.shared.clear()
