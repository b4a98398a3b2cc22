"""Rewrites ``x[mask] = f(y[mask])`` as ``where(mask, f(y), x)``, so that the mask is free to change.

The size of a *selection* ``y[mask]`` depends on the mask's entries, which would tie the whole graph to them.
But if selections only meet in elementwise operators, and end in assignments through the same mask, their size
shows nowhere. They can then be computed for all entries. Any other use leaves the events as they are.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from loopgrad.graph.core import Shape
from loopgrad.graph.rows import reachable
from loopgrad.torch.recording.events import Call, CustomGradient, Event, Operator, Read, Variable
from loopgrad.torch.translation.rules import name_of, without_writes

aten = torch.ops.aten
_ALSO_ELEMENTWISE = {"detach", "_to_copy", "zeros_like", "ones_like", "full_like"}


def _variables(x: Any) -> Iterator[Variable]:
    """All the variables that an event uses."""
    if type(x) is Variable:
        yield x
    elif type(x) is Read:
        yield x.variable
    elif type(x) is Call:
        yield from _variables([*x.args, *x.kwargs.values()])
    elif type(x) is CustomGradient:
        yield from _variables([x.inputs, x.values, x.backward, x.gradients])
    elif type(x) is list:
        for item in x:
            yield from _variables(item)


def _mask_of(event: Event, name: str) -> Read | None:
    """The mask, if this is a call of the indexing operator ``name`` with a mask as its whole index."""
    if type(event) is not Call or name_of(without_writes(event.operator)) != name:
        return None
    index = event.args[1]
    is_one_mask = len(index) == 1 and type(index[0]) is Read and index[0].variable.dtype == bool
    return index[0] if is_one_mask and index[0].value.ndim else None


def _same(a: Read, b: Read) -> bool:
    return np.array_equal(a.value, b.value)


@dataclass
class _Selection:
    mask: Read
    rest: Shape
    """The shape of each selected entry."""


def _find_selections(events: Sequence[Event], wanted: Collection[Variable]) -> dict[Variable, _Selection]:
    """The selections, and the tensors computed from them, whose size shows nowhere."""
    found: dict[Variable, _Selection] = {}
    linked: dict[Variable, list[Variable]] = {}
    shown = list(wanted)
    for event in events:
        used = [x for x in _variables(event) if x in found] if found else []
        result = event.results[0] if type(event) is Call and len(event.results) == 1 else None
        if result is None or type(event) is not Call:
            shown += used
        elif not used:
            if (mask := _mask_of(event, "index.Tensor")) is not None:
                found[result] = _Selection(mask, result.shape[1:])
        elif _is_elementwise(event, used, found):
            found[result] = _Selection(found[used[0]].mask, result.shape[1:])
            for x in used:
                linked.setdefault(x, []).append(result)
                linked.setdefault(result, []).append(x)
        elif _is_dropping_ones(event):
            found[result] = found[used[0]]
            linked.setdefault(used[0], []).append(result)
            linked.setdefault(result, []).append(used[0])
        elif not _is_assignment(event, used, found):
            shown += used
    fixed = reachable([*shown, *[x for x in found if x.is_measured]], linked)
    return {x: selection for x, selection in found.items() if x not in fixed}


def _is_elementwise(call: Call, used: Sequence[Variable], found: dict[Variable, _Selection]) -> bool:
    """Whether a call treats each selected entry apart, and its other operands are the same for all."""
    operator, first = without_writes(call.operator), found[used[0]]
    if torch.Tag.pointwise not in operator.tags and name_of(operator) not in _ALSO_ELEMENTWISE:
        return False
    rank = len(first.rest)
    agree = all(_same(found[x].mask, first.mask) and len(x.shape) == rank + 1 for x in used)
    return agree and all(x in found or len(x.shape) <= rank for x in _variables(call))


def _is_dropping_ones(call: Call) -> bool:
    """Whether this is the view by which PyTorch drops the leading ones of a value, before it assigns it."""
    source, result = call.args[0], call.results[0]
    if name_of(call.operator) != "view" or result is None or source.shape[0] != 1:
        return False
    return len(result.shape) < len(source.shape) and result.shape == source.shape[1:][-len(result.shape) :]


def _is_assignment(call: Call, used: Sequence[Variable], found: dict[Variable, _Selection]) -> bool:
    """Whether a call is ``x[mask] = selection``, through a mask with the selection's entries."""
    mask = _mask_of(call, "index_put")
    if mask is None or not call.operator._schema.is_mutable or used != [call.args[2]] or any(call.args[3:]):
        return False
    selection = found[used[0]]
    return _same(mask, selection.mask) and len(selection.rest) == len(call.args[0].shape) - mask.value.ndim


def without_selections(events: list[Event], wanted: Collection[Variable]) -> list[Event]:
    """The events, with whole tensors in place of the selections that allow it.

    ``wanted`` are the variables that are used after these events.
    """
    if not any(type(event) is Call and event.operator is aten.index.Tensor for event in events):
        return events
    rewriter = _Rewriter(_find_selections(events, wanted))
    for event in events:
        rewriter.add(event)
    return rewriter.events


class _Rewriter:
    """Makes the new events. ``whole`` has, for each selection, the tensor for all entries and its mask."""

    def __init__(self, selections: dict[Variable, _Selection]) -> None:
        self.selections = selections
        self.whole: dict[Variable, tuple[Variable, Variable]] = {}
        self.events: list[Event] = []

    def _call(self, like: Call, operator: Operator, args: list[Any], shape: Shape, dtype: Any) -> Variable:
        result = replace(args[0], shape=shape, dtype=np.dtype(dtype), is_data=False)
        self.events.append(replace(like, operator=operator, args=args, kwargs={}, results=[result]))
        return result

    def _require_equal(self, call: Call, a: Variable, b: Variable) -> None:
        answer = self._call(call, aten.equal.default, [a, b], (), bool)
        self.events.append(Read(call.line, answer, np.array(True)))

    def add(self, event: Event) -> None:
        used = [x for x in _variables(event) if x in self.selections]
        if type(event) is not Call or not (used or any(y in self.selections for y in event.results)):
            self.events.append(event)
            return
        result = event.results[0]
        assert result is not None
        if not used:
            # Both are copied, since either may change before the selection is used.
            x, mask = event.args[0], event.args[1][0].variable
            copies = [self._call(event, aten.clone.default, [y], y.shape, y.dtype) for y in (x, mask)]
            self.whole[result] = copies[0], copies[1]
        elif result not in self.selections:
            self._assign(event)
        elif name_of(event.operator) == "view":
            self.whole[result] = self.whole[used[0]]
        else:
            self._compute(event, used, result)

    def _compute(self, call: Call, used: Sequence[Variable], result: Variable) -> None:
        mask = self.whole[used[0]][1]
        for x in used[1:]:
            self._require_equal(call, mask, self.whole[x][1])
        if result not in self.whole:
            self.whole[result] = replace(result, shape=mask.shape + self.selections[result].rest), mask

        def whole(x: Any) -> Any:
            return self.whole[x][0] if type(x) is Variable and x in self.whole else x

        args, kwargs = list(map(whole, call.args)), {key: whole(x) for key, x in call.kwargs.items()}
        self.events.append(replace(call, args=args, kwargs=kwargs, results=[whole(result)]))

    def _assign(self, call: Call) -> None:
        target, (new, mask) = call.args[0], self.whole[call.args[2]]
        self._require_equal(call, mask, call.args[1][0].variable)
        shape = mask.shape + (1,) * (len(target.shape) - len(mask.shape))
        mask = self._call(call, aten.view.default, [mask, shape], shape, bool)
        chosen = self._call(call, aten.where.self, [mask, new, target], target.shape, target.dtype)
        self.events.append(replace(call, operator=aten.copy_.default, args=[target, chosen]))
