"""Lining up a claimed gradient with the variable that it names, entry by entry and step by step.

A name can be *read* in several ways. In ``h, ys = scan(step, h0, xs)``, h is the final state, but a list of T
gradients for it means the state's delta at each step. The answer's shape chooses among the readings.
"""

import difflib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import NamedTuple, Protocol

import numpy as np

from loopgrad import pytree
from loopgrad.graph.core import CONSTANT, Node, Shape
from loopgrad.graph.tracer import Tracer
from loopgrad.pytree import PyTree
from loopgrad.show.circuit import gates as kinds
from loopgrad.show.circuit.gates import Cell, is_float
from loopgrad.show.circuit.variables import Circuit
from loopgrad.show.circuit.wiring import Wiring
from loopgrad.show.language import translate
from loopgrad.show.marking import messages
from loopgrad.show.marking.chain import Place
from loopgrad.show.marking.tolerance import Tolerance

MOST_NAMES = 20  # that a message lists


class Named(Protocol):
    """What marking reads of a ``Work``."""

    _wiring: Wiring

    @property
    def _circuit(self) -> Circuit: ...

    @property
    def _pytrees(self) -> dict[str, tuple[list[object], pytree.Structure]]: ...

    def _gates(self, name: str) -> list[Node]: ...

    def __iter__(self) -> Iterator[str]: ...


class Slot(NamedTuple):
    """One true gradient. ``step`` counts from 1, as all pages do. ``part`` picks a step of a sequence."""

    place: Place
    value: np.ndarray
    grad: np.ndarray
    step: int | None = None
    part: tuple[int, ...] = ()


@dataclass(eq=False)
class Answer:
    """The gradients that are claimed for one array, each beside its slot; or why they cannot be compared.

    ``name`` is the key of the answers, and ``label`` also has the path to the leaf if that holds a pytree.
    """

    name: object
    label: str
    slots: Sequence[Slot] = ()
    claims: Sequence[np.ndarray] = ()
    problem: str = ""
    all_slots: Sequence[Slot] = field(default=(), repr=False)
    """Those of every step, also where only some were answered."""

    def agrees(self, gradients: Sequence[np.ndarray], tolerance: Tolerance) -> bool:
        """Whether the claims are these gradients."""
        return all(tolerance.holds(x, g).all() for x, g in zip(self.claims, gradients, strict=True))

    def is_right(self, tolerance: Tolerance) -> bool:
        return not self.problem and self.agrees([slot.grad for slot in self.slots], tolerance)


class _Unfit(Exception):
    """An answer cannot be compared with a reading. The message says why."""


class _Reading(NamedTuple):
    """One meaning of a name: a single slot, or one for each step, in time order."""

    slots: list[Slot]
    initial: Slot | None = None
    """The initial state's, which an answer may include."""

    @property
    def every_slot(self) -> list[Slot]:
        if self.initial is None:
            return self.slots
        return [self.initial, *self.slots] if self.initial.step == 0 else [*self.slots, self.initial]


def read_answers(work: Named, name: object, given: PyTree, tolerance: Tolerance) -> list[Answer]:
    """The answer under one key: an ``Answer`` for each array in the variable that it names."""
    label = str(name)
    try:
        leaves = _leaves(work, label, given)
    except _Unfit as unfit:
        return [Answer(name, label, problem=str(unfit))]
    answers = []
    for path, gates, claimed in leaves:
        fitted = [_fit(Answer(name, path), claimed, reading) for reading in _readings(work, path, gates)]
        fitted.sort(key=lambda answer: (not answer.is_right(tolerance), bool(answer.problem)))
        answers.append(fitted[0] if fitted else Answer(name, path, problem=translate(messages.NO_GRADIENT)))
    return answers or [Answer(name, label, problem=translate(messages.NO_GRADIENT))]


def _leaves(work: Named, name: str, given: PyTree) -> list[tuple[str, list[Node], PyTree]]:
    """For each array of a variable: its path, the gates that it has been, and its part of the answer.

    The last of the gates is the one that ``work[name]`` gives.
    """
    wiring = work._wiring
    try:
        held = work._gates(name)
    except KeyError:
        held = [wiring.of[node] for node, path in wiring.run.weights.items() if path == name]
    nodes: list[Node | None]
    is_plain = name in wiring.run.names.plain and name not in wiring.run.by_step
    if argument := next((x for x in wiring.run.arguments if x.name == name), None):
        structure, nodes = argument.structure, argument.nodes
    elif name in work._pytrees and not is_plain:
        leaves, structure = work._pytrees[name]
        nodes = [leaf.node if type(leaf) is Tracer else None for leaf in leaves]
    elif is_plain:  # such as h = 0.0, which may be the start of a state of that name
        return [(name, [], given)]
    elif held:
        return [(name, held, given)]
    else:
        names = list(work)
        if near := difflib.get_close_matches(name, names, 1):
            raise _Unfit(translate(messages.UNKNOWN_NEAR, near=near[0]))
        raise _Unfit(translate(messages.UNKNOWN, names=", ".join(names[:MOST_NAMES])))

    paths = pytree.leaf_names(structure, name)
    if paths == [name]:
        return [(name, [*held, wiring.of[nodes[0]]] if nodes[0] else held, given)]
    if given is None or given is ...:
        raise _Unfit(translate(messages.NOT_FILLED))
    try:
        parts = structure.flatten_up_to(given)
    except ValueError:
        # A list, a tuple and an array all serve for a flat sequence.
        is_sequence = isinstance(given, list | tuple) or np.ndim(given) > 0
        if not is_sequence or paths != [f"{name}[{i}]" for i in range(len(given))]:
            raise _Unfit(translate(messages.WRONG_STRUCTURE, names=", ".join(paths[:MOST_NAMES]))) from None
        parts = list(given)
    return [(path, [wiring.of[node]], part) for path, node, part in zip(paths, nodes, parts) if node]


def _readings(work: Named, name: str, gates: list[Node]) -> list[_Reading]:
    """The meanings of a name that has held those gates, the likeliest first."""
    circuit = work._circuit
    gates = [gate for gate in gates if is_float(gate) and gate.op is not CONSTANT]
    # An argument that a loop goes on to assign to, like h in f(w, h), is both itself and that loop's state.
    in_steps = [x for x in (_state_behind(circuit, gate) for gate in gates) if circuit.cell(x)][-1:]
    states = [x.gate for x in circuit.variables if x.is_state and x.name == name]
    if len(states) == 1:
        in_steps += states
    in_steps = [gate for gate in dict.fromkeys(in_steps) if circuit.cell(gate) and is_float(gate)]
    readings = [_reading_of(circuit, gate) for gate in dict.fromkeys(in_steps + gates[-1:])]
    if gates and gates[-1] in work._wiring.run.replaced:
        readings[-1] = _Reading([_in_its_step(circuit, *readings[-1].slots)])
    if history := _history(circuit, gates):
        readings.append(history)
    if gates and _is_sequence(circuit, gates[-1]):
        (whole,) = _reading_of(circuit, gates[-1]).slots
        steps = range(len(whole.grad))
        readings.append(
            _Reading([Slot(whole.place, whole.value[t], whole.grad[t], t + 1, (t,)) for t in steps])
        )
    return readings


def _in_its_step(circuit: Circuit, slot: Slot) -> Slot:
    """For a value that a plain loop put in a list: its slot in the scan that the loop is shown as.

    That is the one with the same value and gradient. Without one, it is marked but its slips are not found.
    """
    for variable in sorted(circuit.variables, key=lambda x: not x.is_state):
        gate = variable.gate
        if variable.cell is None or gate.shape != slot.grad.shape or not variable.has_gradient:
            continue
        for t in variable.cell.shown:
            pairs = (circuit.value(gate, t), slot.value), (circuit.grad(gate, t), slot.grad)
            if all(np.allclose(x, y, rtol=1e-6, atol=0) for x, y in pairs):
                return slot._replace(place=Place(gate, t))
    return slot


def _state_behind(circuit: Circuit, gate: Node) -> Node:
    """The state that a gate is the entering or the final value of; any other gate as it is."""
    if gate.op in (kinds.PREVIOUS, kinds.FINAL):
        cell = circuit.cell(gate) or circuit.cell(gate.args[0])
        assert cell is not None
        return cell.states[gate.params["state"]]
    return gate


def _is_sequence(circuit: Circuit, gate: Node) -> bool:
    """Whether a gate is the whole of a scan's input or output, with time as its first axis."""
    return gate.op is kinds.STACKED or any(x.args[0] is gate for cell in circuit.cells for x in cell.currents)


def _reading_of(circuit: Circuit, gate: Node) -> _Reading:
    """The gradient of one gate; for one in a cell, at each step."""
    cell = circuit.cell(gate)
    if cell is None:
        return _Reading([Slot(Place(gate), np.asarray(gate.value), np.asarray(circuit.grad(gate)))])
    values, grads = cell.whole(gate)
    slots = [Slot(Place(gate, t), values[t], grads[t], t + 1) for t in range(cell.steps)]
    return _Reading(slots, _initial_slot(cell, cell.states.index(gate)) if gate in cell.states else None)


def _initial_slot(cell: Cell, state: int) -> Slot:
    start, step = cell.starts[state], cell.first - cell.direction + 1
    return Slot(Place(start), np.asarray(start.value), np.asarray(cell.tap.first_cotangents[state]), step)


def _history(circuit: Circuit, gates: list[Node]) -> _Reading | None:
    """All the values that a name has held, as steps. This serves a loop that is not, or not all, one scan."""
    last_of: dict[Node | Cell, Node] = {}  # of a step's several values under one name, the last counts
    for gate in gates:
        gate = _state_behind(circuit, gate)
        last_of[circuit.cell(gate) or gate] = gate
    if len(last_of) < 2 or len({gate.shape for gate in last_of.values()}) > 1:
        return None
    slots = [slot for gate in last_of.values() for slot in _reading_of(circuit, gate).slots]
    initial = None
    if slots[0].place.gate.op in kinds.LEAVES:
        initial = slots.pop(0)._replace(step=0)
    return _Reading([slot._replace(step=step) for step, slot in enumerate(slots, 1)], initial)


def _fit(answer: Answer, given: PyTree, reading: _Reading) -> Answer:
    """Fill in an answer's slots and claims under one reading, or else its problem."""
    try:
        if isinstance(given, Mapping):
            answer.slots, answer.claims = _by_step(given, reading)
        else:
            answer.slots, answer.claims = _as_array(_numbers(given), reading)
    except _Unfit as unfit:
        answer.problem = str(unfit)
    answer.all_slots = reading.every_slot
    return answer


def _by_step(given: Mapping[object, PyTree], reading: _Reading) -> tuple[list[Slot], list[np.ndarray]]:
    """The slots and the claims of a dict from steps to gradients, which may leave steps out."""
    slots = {slot.step: slot for slot in reading.every_slot if slot.step is not None}
    if not given:
        raise _Unfit(translate(messages.NOT_FILLED))
    if not slots:
        raise _Unfit(translate(messages.NO_STEPS))
    for step in given:
        if not isinstance(step, Integral) or step not in slots:
            raise _Unfit(translate(messages.NO_SUCH_STEP, step=repr(step), first=min(slots), last=max(slots)))
    chosen, claims = [slot for step, slot in slots.items() if step in given], []
    for slot in chosen:
        claim, shape = _numbers(given[slot.step]), slot.grad.shape
        if not _has_shape(claim, shape):
            raise _Unfit(translate(messages.WRONG_STEP_SHAPE, step=slot.step, given=claim.shape, shape=shape))
        claims.append(claim.reshape(shape))
    return chosen, claims


def _as_array(claim: np.ndarray, reading: _Reading) -> tuple[list[Slot], list[np.ndarray]]:
    """The slots and the claims of an array, whose first axis is time if the reading has steps."""
    first = reading.slots[0]
    shape = first.grad.shape
    if first.step is None:
        if _has_shape(claim, shape):
            return reading.slots, [claim.reshape(shape)]
        if claim.T.shape == shape and np.allclose(claim.T, first.grad, 1e-3, 1e-4):
            raise _Unfit(translate(messages.TRANSPOSED_ANSWER))
        raise _Unfit(translate(messages.WRONG_SHAPE, given=claim.shape, shape=shape))
    for slots in (reading.slots, reading.every_slot):
        if _has_shape(claim, (len(slots), *shape)):
            return slots, list(claim.reshape(len(slots), *shape))
    steps = len(reading.slots)
    raise _Unfit(translate(messages.WRONG_STEPS, given=claim.shape, steps=steps, shape=(steps, *shape)))


def _has_shape(claim: np.ndarray, shape: Shape) -> bool:
    """Whether a claim has this shape. It may leave out axes of size 1, such as a batch of one."""
    remaining = iter(shape)
    return claim.size == math.prod(shape) and all(size in remaining for size in claim.shape)


def _numbers(given: PyTree) -> np.ndarray:
    """An answer as an array of floats."""
    if isinstance(given, np.ndarray) and given.dtype == object:
        given = given.tolist()
    if _has_blank(given):
        raise _Unfit(translate(messages.NOT_FILLED))
    if any(isinstance(leaf, str | bytes | bool) for leaf in pytree.leaves(given)):
        raise _Unfit(translate(messages.NOT_NUMBERS))
    try:
        array = np.asarray(given)
        if array.dtype.kind not in "fciuO":
            raise _Unfit(translate(messages.NOT_NUMBERS))
        array = array.astype(complex if array.dtype.kind == "c" else float)
    except (TypeError, ValueError, OverflowError):
        raise _Unfit(translate(messages.NOT_NUMBERS)) from None
    if np.isnan(array).any():
        raise _Unfit(translate(messages.IS_NAN))
    return array


def _has_blank(given: PyTree) -> bool:
    """Whether an answer is None or ``...``, or has one among its entries, or is an empty list."""
    if isinstance(given, list | tuple):
        return not given or any(map(_has_blank, given))
    return given is None or given is ...
