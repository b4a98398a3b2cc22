"""Listens to PyTorch's dispatcher, below autograd, and records each ATen operator as a ``Call``.

This code runs for every operator, so it only takes notes. Whether an operator has a translation is found out
afterwards.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from loopgrad.torch.recording.events import Call, Constant, NotCompiled, Operator, Read, Variable
from loopgrad.torch.recording.log import MOST_CALLS, Recording, snapshot, storage_id, user_line

aten = torch.ops.aten
_DETACH = aten.detach.default
_MASK_DTYPES = (torch.bool, torch.uint8)
_TAKE_MASKS = {"index", "index_put", "index_put_", "_index_put_impl_"}
_COUNTING = {"nonzero", "repeat_interleave", "_unique2", "unique_consecutive", "bincount"}
"""The operators whose results, and even their shapes, are fixed only once their arguments' entries are."""
_SPECIAL = {"_local_scalar_dense", "lift_fresh", "equal", "allclose", "masked_select", "select", "clone"}


class _Traits(NamedTuple):
    """What recording needs to know of an operator."""

    name: str
    composite_key: torch._C.DispatchKey | None
    """If it is made of other operators, which are recorded in its place: the key of that kernel."""
    writes: bool
    changes_shape: bool
    """Whether it turns its argument into a view of itself, as ``unsqueeze_`` does."""
    is_special: bool


_traits: dict[int, _Traits] = {}  # by id, since an operator's hash is slow; operators are never freed


def _composite_key(operator: Operator) -> torch._C.DispatchKey | None:
    """ATen's composites reach us whole only in inference mode. ``prims`` are what decompositions call."""
    keys, has_kernel = torch._C.DispatchKey, operator.has_kernel_for_dispatch_key
    key = keys.CompositeExplicitAutograd if operator.namespace == "prims" else keys.CompositeImplicitAutograd
    return key if has_kernel(key) and not has_kernel(keys.CPU) else None


def _find_traits(operator: Operator) -> _Traits:
    name = operator.overloadpacket.__name__
    _traits[id(operator)] = traits = _Traits(
        name,
        _composite_key(operator),
        operator._schema.is_mutable,
        torch.Tag.inplace_view in operator.tags,
        name in _SPECIAL | _TAKE_MASKS | _COUNTING,
    )
    return traits


def _written(operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[torch.Tensor]:
    """The tensors that a call is about to change."""
    for i, argument in enumerate(operator._schema.arguments):
        if argument.is_write:
            value = args[i] if i < len(args) else kwargs.get(argument.name)
            yield from value if isinstance(value, list | tuple) else [] if value is None else [value]


class Operators(TorchDispatchMode):
    """Runs each operator as it is, and adds it to the recording."""

    supports_higher_order_operators = True  # or PyTorch would raise an error for torch.cond

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self.recording = recording
        self._requires_grad = False
        self._resolved: set[Variable] = set()
        """The copies of lazy conjugates that PyTorch makes below autograd, whose originals need gradients."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or PyTorch would import its compiler, which takes seconds

    def __torch_dispatch__(
        self, operator: Operator, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        recording, kwargs = self.recording, kwargs or {}
        if operator.__class__ is not OpOverload and not isinstance(operator, OpOverload):
            recording.refuse(f"it uses the operator {operator}, which runs other functions")
        if recording.refusal is not None:
            return operator(*args, **kwargs)
        traits = _traits[id(operator)] if id(operator) in _traits else _find_traits(operator)
        if traits.composite_key is not None:
            with self:
                return operator._op_dk(traits.composite_key, *args, **kwargs)
        with torch._C.DisableTorchFunction():
            try:
                call = self._begin(operator, traits, args, kwargs)
            except NotCompiled as refusal:
                recording.refuse(refusal.cause)
            try:
                result = operator._op(*args, **kwargs)
            except Exception:
                # If the run goes on all the same, it has branched on this error.
                recording.refuse(f"it catches an error of {operator}")
                raise
            if recording.refusal is None:
                try:
                    self._end(call, traits, args, result)
                except NotCompiled as refusal:
                    recording.refuse(refusal.cause)
        return result

    def _variables(self, values: Any) -> list[Any]:
        """The values, with a variable in place of each tensor, in lists too."""
        found = [*values]
        for i, x in enumerate(found):
            kind = x.__class__
            if kind is int or kind is float:
                continue
            if kind is torch.Tensor or isinstance(x, torch.Tensor):
                found[i] = self.recording.variable(x)
                self._requires_grad |= x.requires_grad or found[i] in self._resolved
            elif kind is list or kind is tuple:
                found[i] = self._variables(x)
        return found

    def _begin(self, operator: Operator, traits: _Traits, args: Sequence[Any], kwargs: Any) -> Call:
        """The record of a call that is about to run, without its results."""
        recording = self.recording
        recording.call_count += 1
        if recording.call_count > MOST_CALLS:
            raise NotCompiled(
                f"it runs more than {MOST_CALLS:,} operators; write the loop with lg.scan, and call it "
                "through loopgrad.torch.wrap"
            )
        self._requires_grad = False
        arg_variables = [] if traits.name == "lift_fresh" else self._variables(args)
        kwarg_variables = dict(zip(kwargs, self._variables(kwargs.values()))) if kwargs else {}
        grad_enabled = torch.is_grad_enabled()
        is_differentiated = grad_enabled and self._requires_grad
        if is_differentiated and torch._C._autograd._top_saved_tensors_default_hooks(True) is not None:
            raise NotCompiled("it uses checkpointing, or other hooks for saved tensors")
        call = Call(
            user_line(), operator, arg_variables, kwarg_variables, [], grad_enabled, is_differentiated
        )
        if recording.backward_storages is not None:
            self._check_in_backward(call, traits, args, kwargs)
        is_at_risk = traits.writes and recording.shared
        if is_at_risk and any(storage_id(x) in recording.shared for x in _written(operator, args, kwargs)):
            raise NotCompiled("it changes memory that a tensor shares with NumPy")
        if traits.changes_shape and not recording.made(args[0]):
            raise NotCompiled(f"it changes the shape or memory of an outside tensor, by {traits.name}")
        if traits.is_special:
            self._read_arguments(call, traits.name, args)
        return call

    def _check_in_backward(self, call: Call, traits: _Traits, args: Sequence[Any], kwargs: Any) -> None:
        """Our own run of a backward function must leave no trace, since the real one is yet to come."""
        own = self.recording.backward_storages or ()
        if torch.Tag.nondeterministic_seeded in call.operator.tags:
            raise NotCompiled("the backward of an autograd.Function draws random numbers")
        if call.is_differentiated:
            raise NotCompiled("the backward of an autograd.Function turns gradients on")
        if traits.writes and any(storage_id(x) not in own for x in _written(call.operator, args, kwargs)):
            raise NotCompiled("the backward of an autograd.Function changes a tensor that it did not make")
        call.grad_enabled = True  # as it is when a second derivative is wanted

    def _read_arguments(self, call: Call, name: str, args: Sequence[Any]) -> None:
        """Fix the entries of those arguments on which a shape or a Python number depends."""
        recording = self.recording
        if name == "_local_scalar_dense" or name in _COUNTING:
            if call.is_differentiated and name in _COUNTING - {"nonzero"}:
                raise NotCompiled(f"loopgrad has no derivative of {name}")
            for x in args:
                if isinstance(x, torch.Tensor):
                    recording.read(x)
        elif name == "masked_select":
            call.args[1] = Read(call.line, call.args[1], snapshot(args[1]))
        elif name in _TAKE_MASKS:
            for i, x in enumerate(args[1]):
                if x is not None and x.dtype in _MASK_DTYPES:
                    call.args[1][i] = Read(call.line, call.args[1][i], snapshot(x))
                    recording.has_selections = True
        elif name == "select" and recording.index_reads_from is not None:
            # PyTorch has just read the tensor `i` of `x[i]` as a number, which Python never sees.
            last = recording.events[-1] if len(recording.events) > recording.index_reads_from else None
            if type(last) is Read:
                call.args[2] = last.variable
                recording.events.pop()

    def _end(self, call: Call, traits: _Traits, args: Sequence[Any], result: Any) -> None:
        """Complete the record of a call that has run, and add it to the events."""
        recording = self.recording
        kind = result.__class__
        tensors = result if kind is list or kind is tuple else [result]
        for tensor in tensors:
            if not isinstance(tensor, torch.Tensor):
                call.results.append(None)
            elif traits.writes and not traits.changes_shape and (written := recording.find(tensor)):
                if written.shape != tensor.shape:
                    raise NotCompiled("it resizes a tensor, by out=")
                call.results.append(written)
            else:
                call.results.append(self._define_result(tensor, call))
        if recording.watcher is not None:
            call.note = recording.watcher([x for x in tensors if isinstance(x, torch.Tensor)])
        if traits.writes and call.is_differentiated:
            self._give_history(call.results)
        if not traits.is_special or not self._add_special(call, traits.name, args, tensors):
            recording.events.append(call)

    def _define_result(self, tensor: torch.Tensor, call: Call) -> Variable:
        recording = self.recording
        if tensor.layout is not torch.strided or tensor.is_nested:
            raise NotCompiled("it uses a tensor that is not dense")
        variable, storage = recording.define(tensor), storage_id(tensor)
        recording.storages.add(storage)
        if recording.backward_storages is not None:
            arguments = [x.tensor() for x in call.args if type(x) is Variable]
            if all(x is None or storage_id(x) != storage for x in arguments):
                recording.backward_storages.add(storage)
        elif not call.is_differentiated or call.operator is _DETACH:
            variable.may_have_grad_fn = False
        return variable

    def _give_history(self, written: Sequence[Variable | None]) -> None:
        """Note that an in-place operator has given these tensors a history, and their bases with them."""
        for variable in written:
            if variable is not None and (tensor := variable.tensor()) is not None:
                base = None if tensor._base is None else self.recording.find(tensor._base)
                for changed in (variable, base or variable):
                    changed.may_have_grad_fn = changed.has_been_given_history = True

    def _add_special(self, call: Call, name: str, args: Sequence[Any], results: Sequence[Any]) -> bool:
        """Add the events of an operator that is more or less than a ``Call``. False if this one is not."""
        recording = self.recording
        if name == "lift_fresh" or name in _COUNTING:
            for tensor, variable in zip(results, call.results):
                if variable is not None:
                    value = snapshot(tensor)
                    recording.events.append(Constant(call.line, variable, value))
                    if not tensor.untyped_storage().resizable():  # it came from torch.from_numpy
                        recording.share(tensor, value)
            return True
        if name == "clone" and call.is_differentiated and (args[0].is_conj() or args[0].is_neg()):
            self._resolved.update(filter(None, call.results))
        if name in ("equal", "allclose"):
            if recording.backward_storages is not None:
                raise NotCompiled("the backward of an autograd.Function compares tensors in Python")
            answer = Variable((), (), np.dtype(bool), lambda: None)
            call.results = [answer]
            recording.events += [call, Read(call.line, answer, np.array(results[0]))]
            return True
        return name == "_local_scalar_dense"
