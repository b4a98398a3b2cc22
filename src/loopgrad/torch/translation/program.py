"""``translate``, and its result: a graph, with what must happen before and after each call of it.

The graph is pure. Its outputs are, in order: the new entries of the inputs that the run changes; the entries
of the wanted tensors; the values that Python read; and the results of operations that may raise an error and
would otherwise be dropped.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from loopgrad.graph import ops
from loopgrad.graph.core import Graph, Node, Shape, Value
from loopgrad.graph.numpy_api.operands import reshaped, transposed
from loopgrad.graph.trace import Trace, unchanged
from loopgrad.graph.tracer import Tracer
from loopgrad.torch.recording import NotCompiled, Recording
from loopgrad.torch.recording.events import Call, CustomGradient, Line, Operator, Variable
from loopgrad.torch.recording.log import storage_id
from loopgrad.torch.translation.draws import Draws
from loopgrad.torch.translation.memory import Memory
from loopgrad.torch.translation.rules import slice_along, stopped, without_writes
from loopgrad.torch.translation.translator import Annotate, Translator


class _Update(NamedTuple):
    """A change that the run makes to one of its inputs."""

    position: int
    has_new_history: bool
    has_new_version: bool


class _Expected(NamedTuple):
    """The values that one line read, which the graph's output at ``position`` must have again."""

    position: int
    value: np.ndarray
    line: Line


class _ViewStep(NamedTuple):
    """A view operator to apply after the graph has run, to the tensor at position ``source``.

    The positions count the inputs, the graph's outputs, and then the results of each step.
    """

    source: int
    operator: Operator
    args: Sequence[Any]
    grad_enabled: bool


@dataclass
class Translation:
    """A run of PyTorch code as a graph. It holds none of that run's tensors.

    A later call is ``outputs = graph(*inputs, *draw())`` and then, if ``agrees(outputs)``, ``finish``. If the
    graph raises an error or does not agree, nothing but the generator has changed, and PyTorch can take over.

    Attributes:
        graph: Its inputs are the recording's, and then the random draws.
        order: Its nodes in the order in which they ran, with the unused ones. Loops repeat only in this
            order: in the graph's own, the first iteration holds whatever it is the first to read.
        requires_grad: For each output of the graph, whether it requires a gradient in PyTorch.
        originals: By the position of an output, a weak reference to the run's tensor that it stands for.
        check_line: The user's line whose read last made ``agrees`` false, or None if none has.
    """

    graph: Graph
    order: list[Node]
    requires_grad: list[bool]
    originals: dict[int, Callable[[], torch.Tensor | None]]
    _draws: Draws
    _updates: list[_Update]
    _expected: list[_Expected]
    _steps: list[_ViewStep]
    _results: list[int]
    check_line: str | None = None

    @property
    def written(self) -> list[int]:
        """The positions of the inputs that the run changes in place."""
        return [update.position for update in self._updates]

    @property
    def has_draws(self) -> bool:
        return bool(self._draws.groups)

    @property
    def has_checks(self) -> bool:
        return bool(self._expected)

    def output_of(self, result: int) -> int | None:
        """The position of the output that ``finish`` gives as this result, if it gives one as it is."""
        position = self._results[result] - (len(self.graph.inputs) - len(self._draws.groups))
        return position if 0 <= position < len(self.graph.outputs) else None

    def draw(self) -> list[torch.Tensor]:
        """The last inputs of the graph, drawn from PyTorch's generator just as the run would draw them."""
        return self._draws.draw() if self._draws.groups else []

    def agrees(self, outputs: Sequence[torch.Tensor]) -> bool:
        """Whether Python would have read the values that it read in the recorded run."""
        for position, value, line in self._expected:
            if not unchanged(outputs[position].numpy(force=True), value):
                self.check_line = str(line)
                return False
        return True

    def finish(self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Make the run's changes to its inputs, and give the tensors that ``translate`` was asked for."""
        for (position, has_new_history, has_new_version), new in zip(self._updates, outputs):
            with torch.set_grad_enabled(has_new_history):
                (inputs[position] if has_new_version else inputs[position].data).copy_(new)
        tensors = [*inputs, *outputs]
        for source, operator, args, grad_enabled in self._steps:
            with torch.set_grad_enabled(grad_enabled):
                result = operator(tensors[source], *args)
            tensors += result if isinstance(result, list | tuple) else [result]
        return [tensors[i] for i in self._results]


def translate(
    recording: Recording, tensors: Sequence[torch.Tensor], annotate: Annotate | None = None
) -> Translation:
    """Translate a recorded run into the graph that computes ``tensors``.

    Args:
        recording: The run. An outside tensor among ``tensors`` that it never used is added to its inputs.
        tensors: Any tensors, as they were when the run ended.
        annotate: Called for each operator that has a note from the recording's watcher.

    Raises:
        NotCompiled: If anything in the run is not on the allow-list.
    """
    if recording.refusal is not None:
        raise recording.refusal
    wanted = {recording.variable(x): x for x in tensors}
    _check_wanted(recording, list(wanted.values()))
    draws = Draws(recording.events, recording.random_states)
    has_gradients = any(
        type(event) is CustomGradient or (type(event) is Call and event.is_differentiated)
        for event in recording.events
    )
    with Trace(fixed=True, keeps_loops=True) as trace, np.errstate(all="ignore"):
        trace.watcher = None
        translator = Translator(trace, has_gradients, annotate)
        inputs = [trace.input(x.shape, x.dtype) for x in recording.input_variables]
        for variable, tensor, value in zip(recording.input_variables, recording.inputs, inputs):
            translator.define(variable, value)
            if has_gradients and tensor.requires_grad:
                translator.tensors.sources.add(value.node)
        stacks = [trace.input((count, *fill.shape), fill.dtype) for fill, count in draws.groups]
        translator.draws = (_row(stacks[group], row) for group, row in draws.rows)
        translator.run(recording.events, wanted)
        if not draws.explain_the_state:
            raise NotCompiled("it seeds PyTorch's random generator, or sets its state")

        outputs = _Outputs(translator, recording)
        updates = outputs.add_updates()
        positions = outputs.add_results(wanted)
        expected = outputs.add_reads()
        outputs.add_unused_checks()
    steps, results = outputs.view_steps([positions[recording.variable(x)] for x in tensors])
    graph = Graph([x.node for x in (*inputs, *stacks)], outputs.nodes)
    return Translation(
        graph, trace.nodes, outputs.requires_grad, outputs.originals, draws, updates, expected, steps, results
    )


def _row(stack: Value, i: int) -> Value:
    return reshaped(slice_along(stack, 0, range(i, i + 1)), stack.shape[1:])


def _check_wanted(recording: Recording, tensors: Sequence[torch.Tensor]) -> None:
    """Refuse results whose gradient would go to a tensor that the run itself made to require one."""
    made = [x for x in tensors if x.requires_grad and recording.made(x)]
    if any(x.is_leaf for x in made) or (made and not any(x.requires_grad for x in recording.inputs)):
        raise NotCompiled("it gives out a tensor that it has itself made to require a gradient")


def _memory_order(x: Variable) -> Shape:
    """A tensor's axes from the slowest in memory to the fastest. Those that tell nothing keep their place."""
    telling = [i for i, (n, stride) in enumerate(zip(x.shape, x.strides)) if n > 1 and stride]
    by_stride = iter(sorted(telling, key=lambda i: -x.strides[i]))
    return tuple(next(by_stride) if i in telling else i for i in range(len(x.shape)))


def _stacked(values: Sequence[Value]) -> Value:
    return ops.CONCATENATE(*[reshaped(x, (1, *x.shape)) for x in values], axis=0)


class _Place(NamedTuple):
    """Where a tensor is after a call: among the inputs, the outputs or the results of the view steps."""

    among: str
    position: int


class _Outputs:
    """Collects the outputs of the graph, and the view steps that make the wanted tensors of them."""

    def __init__(self, translator: Translator, recording: Recording) -> None:
        self.translator, self.recording = translator, recording
        self.nodes: list[Node] = []
        self.requires_grad: list[bool] = []
        self.originals: dict[int, Callable[[], torch.Tensor | None]] = {}
        self._places = {x: _Place("inputs", i) for i, x in enumerate(recording.input_variables)}
        self._steps: list[tuple[_Place, _ViewStep]] = []  # each with its source, whose position comes later
        self._view_count = 0

    def _add(self, value: Value, requires_grad: bool = False) -> _Place:
        if not requires_grad and self.translator.tensors.has_history(value):
            value = stopped(value)
        self.nodes.append(self.translator.trace.node(value))
        self.requires_grad.append(requires_grad)
        return _Place("outputs", len(self.nodes) - 1)

    def _memory(self, variable: Variable) -> Memory:
        return self.translator.view(variable).array.memory

    def add_updates(self) -> list[_Update]:
        updates = []
        sharers = Counter(map(storage_id, self.recording.inputs))
        for i, (variable, tensor) in enumerate(zip(self.recording.input_variables, self.recording.inputs)):
            memory = self._memory(variable)
            if memory.writes:
                overlaps = any(n > 1 and not stride for n, stride in zip(variable.shape, variable.strides))
                if sharers[storage_id(tensor)] > 1 or overlaps:
                    raise NotCompiled("it changes an outside tensor that shares its memory with another")
                place = self._add(self.translator.read(variable), memory.has_new_history)
                self.originals[place.position] = variable.tensor
                updates.append(_Update(i, memory.has_new_history, memory.has_new_version))
        return updates

    def add_results(self, wanted: dict[Variable, torch.Tensor]) -> dict[Variable, _Place]:
        """Tensors that share memory with an input or each other must do so again. Others are copies."""
        sharers = Counter(map(self._memory, {*wanted, *self.recording.input_variables}))
        requiring_grad = {self._memory(variable) for variable, x in wanted.items() if x.requires_grad}
        for variable, tensor in wanted.items():
            if sharers[self._memory(variable)] == 1 and variable not in self._places:
                self._add_tensor(variable, tensor.requires_grad)
        for variable in wanted:
            for step in reversed(list(self._ancestry(variable))):
                if step not in self._places:
                    self._add_shared(step, self._memory(step) in requiring_grad)
        return self._places

    def _ancestry(self, variable: Variable) -> Iterator[Variable]:
        """A variable, the one that it is a view of, and so on, as far as they have no place yet."""
        while variable not in self._places:
            yield variable
            origin = self.translator.origins.get(variable)
            if type(origin) is not Call:
                return
            variable = origin.args[0]

    def _add_tensor(self, variable: Variable, requires_grad: bool) -> None:
        """An output is contiguous, so a tensor with other strides leaves in the order of its memory."""
        order = _memory_order(variable)
        place = self._add(transposed(self.translator.read(variable), order), requires_grad)
        self.originals[place.position] = variable.tensor
        if order != tuple(sorted(order)):
            (place,) = self._add_step(
                place, torch.ops.aten.permute.default, [np.argsort(order).tolist()], True
            )
            # The original may take detach_(), which a view refuses.
            if requires_grad and (original := variable.tensor()) is not None and original._base is None:
                (place,) = self._add_step(place, torch.ops.aten.clone.default, [], True)
        self._places[variable] = place

    def _add_shared(self, variable: Variable, requires_grad: bool) -> None:
        """Give a place to the owner of some memory, or to a view of a tensor that has a place."""
        origin = self.translator.origins.get(variable)
        array = self.translator.view(variable).array
        if origin is None:
            self._add_tensor(variable, requires_grad)
            return
        if type(origin) is CustomGradient:
            # The result of a Function stands in for the owner, unless that is wanted as well.
            source = origin.values[origin.results.index(variable)]
            memory = self._memory(variable)
            if source in self.translator.origins or any(self._memory(x) is memory for x in self._places):
                raise NotCompiled("it gives out a view that an autograd.Function has returned", origin.line)
            self._add_tensor(variable, requires_grad)
            return
        assert type(origin) is Call
        is_detached = array.parent is not None and array.derivation is None
        has_own_history = is_detached and self.translator.tensors.has_history(self.translator.read(variable))
        is_detaching = not origin.grad_enabled or origin.operator is torch.ops.aten.detach.default
        if (is_detaching and has_own_history) or any(type(x) is Variable for x in origin.args[1:]):
            raise NotCompiled("it gives out a view that loopgrad cannot make again", origin.line)
        source_place, operator = self._places[origin.args[0]], without_writes(origin.operator)
        places = self._add_step(
            source_place, operator, origin.args[1:], origin.grad_enabled, len(origin.results)
        )
        for result, place in zip(origin.results, places):
            if result is not None:
                self._places.setdefault(result, place)

    def _add_step(
        self, source: _Place, operator: Operator, args: Sequence[Any], grad_enabled: bool, count: int = 1
    ) -> list[_Place]:
        self._steps.append((source, _ViewStep(-1, operator, args, grad_enabled)))
        self._view_count += count
        return [_Place("views", i) for i in range(self._view_count - count, self._view_count)]

    def add_reads(self) -> list[_Expected]:
        """The reads of one line are stacked into one output, so that those in a loop roll with it."""
        groups: dict[tuple[Line, Shape, np.dtype], list[tuple[Value, np.ndarray]]] = defaultdict(list)
        for value, read in {value.node: (value, read) for value, read in self.translator.reads}.values():
            groups[read.line, value.shape, value.dtype].append((stopped(value), read.value))
        expected = []
        for (line, _, _), group in groups.items():
            values, seen = zip(*group)
            expected.append(_Expected(self._add(_stacked(values)).position, np.stack(seen), line))
        return expected

    def add_unused_checks(self) -> None:
        """A bad index is an error in PyTorch even if what it finds is never used."""
        trace = self.translator.trace
        groups: dict[Hashable, list[Value]] = defaultdict(list)
        for check in trace.unused_checks(self.nodes):
            node = check.results[0]
            groups[check.name, node.shape, node.dtype].append(stopped(Tracer(trace, node)))
        for values in groups.values():
            self._add(_stacked(values))

    def view_steps(self, results: Sequence[_Place]) -> tuple[list[_ViewStep], list[int]]:
        """The steps and the results' places, as positions in the one list that ``finish`` keeps."""
        input_count = len(self.recording.inputs)
        starts = {"inputs": 0, "outputs": input_count, "views": input_count + len(self.nodes)}
        steps = [step._replace(source=starts[place.among] + place.position) for place, step in self._steps]
        return steps, [starts[place.among] + place.position for place in results]
