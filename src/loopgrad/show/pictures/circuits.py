"""Building the ``Drawing`` of a circuit: a box for each variable and port, and an arrow for each use.

A cell is drawn once, with a loop arrow for each state and a version of its text for each time step. When it
is *unrolled*, each step gets its own copy of the boxes.

A *gate* is a graph node with its value, and a *cell* is a scan whose step is shown. *Ports* are the gates by
which values enter and leave that step. A *fold* stands for the hidden middle of a long computation.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from loopgrad.graph.core import CONSTANT, Node
from loopgrad.graph.types import Array
from loopgrad.show.circuit import gates as kinds
from loopgrad.show.circuit.gates import Cell
from loopgrad.show.circuit.variables import Circuit
from loopgrad.show.figures import BLANK, answer, format_number
from loopgrad.show.formulas.styles import MARKED, Style, unmarked
from loopgrad.show.language import message, translate
from loopgrad.show.pictures.drawing import (
    NO_VARIABLE,
    Arrow,
    Block,
    Box,
    BoxKind,
    Drawing,
    Text,
    array_block,
    note,
)
from loopgrad.show.pictures.wording import Wording, cell_title

MOST_UNROLLED = 6  # steps
MOST_NAMED_SLOPES = 12  # with more arrows than this, each has only the shortest form of its slope
MOST_ADDED = 6  # terms of a gradient that a box shows as a sum
MOST_ON_ARROW = 4  # entries of a gradient that is written beside an arrow
SHORT_LABEL = 14  # characters of a slope that fit on one line
SHARED = "shared"  # the key of the group of boxes that every unrolled step uses
SHARED_WEIGHTS = message("All steps share the weights, whose gradients are sums over time.")


class Place(NamedTuple):
    """The key of a gate's box. ``step`` says which copy it is in an unrolled cell, and is otherwise None."""

    gate: Node
    step: int | None = None


class _Wire(NamedTuple):
    """One use of a value, which becomes an arrow."""

    start: Place
    end: Place


def draw(
    circuit: Circuit,
    unroll: bool = False,
    step: int | None = None,
    style: Style = MARKED,
    matrix: bool = False,
) -> Drawing:
    """The drawing of a circuit. Its cells show the numbers of ``step``, counted from 1, unless unrolled."""
    longest = max((cell.steps for cell in circuit.cells), default=0)
    if unroll and not 0 < longest <= MOST_UNROLLED:
        has = f"one of {longest:,} steps" if longest else "none"
        raise ValueError(
            f"only a scan of at most {MOST_UNROLLED} steps can be unrolled, but this function has {has}"
        )
    if step is not None and step not in range(1, longest + 1):
        raise ValueError(f"step must be from 1 to {longest}, not {step}" if longest else "step= needs a scan")
    return _Painter(circuit, unroll, step, Wording(circuit, style, matrix)).drawing


class _Painter:
    """Builds ``self.drawing`` for one circuit."""

    def __init__(self, circuit: Circuit, unroll: bool, step: int | None, words: Wording) -> None:
        self.circuit, self.unroll, self.words, self.style = circuit, unroll, words, words.style
        self.drawing = Drawing(ways=("TB",)) if unroll else Drawing()
        self.pull = functools.cache(self._pull)
        self.steps: dict[Cell | None, Sequence[int | None]] = {None: [None]}
        """The time steps that the picture holds for each cell."""
        for cell in circuit.cells:
            self._add_frames(cell, cell.typical if step is None else min(step, cell.steps) - 1)

        variables_and_ports = dict.fromkeys([*[x.gate for x in circuit.variables], *circuit.sources])
        gates = [gate for gate in variables_and_ports if self._is_drawn(gate)]
        self.wires = [wire for gate in gates for wire in self._wires_to(gate) if wire.start.gate in gates]
        self.uses: dict[Place, list[Place]] = defaultdict(list)
        for start, end in self.wires:
            self.uses[start].append(end)
        for gate in gates:
            for place in self._copies(gate):
                self.drawing.add(self._box(place))
        folded = circuit.grouping.folded
        self.drawing.arrows = [self._arrow(*wire) for wire in self.wires if wire.end.gate not in folded]
        self._add_folds([wire for wire in self.wires if wire.end.gate in folded])
        self._add_captions()

    def _add_frames(self, cell: Cell, visible: int) -> None:
        """Add a cell's group, which shows step ``visible`` first; or if unrolled, a panel for each step."""
        drawing = self.drawing
        self.steps[cell] = steps = sorted({*cell.shown, visible})
        if self.unroll:
            drawing.groups[SHARED] = {
                None: [note(translate("shared by all steps; a gradient is the sum of theirs"))]
            }
            drawing.panels[SHARED] = ("TB",)
            for t in steps:
                title = cell_title(self.circuit, cell, translate("step {step}", step=t + 1))
                drawing.groups[cell, t] = {None: [note(title)]}
                drawing.panels[cell, t] = ("TB",)
            drawing.rows.append([(cell, t) for t in steps])
        else:
            drawing.shown[cell] = visible
            drawing.groups[cell] = {
                t: [note(cell_title(self.circuit, cell, _cell_caption(cell, t)))] for t in steps
            }

    def _is_drawn(self, gate: Node) -> bool:
        """Whether a gate gets a box. A constant input sequence gets none: its port in the cell shows it."""
        users = (user for user, sources in self.circuit.sources.items() if gate in sources.stops)
        return gate.op is not CONSTANT or any(user.op is not kinds.CURRENT for user in users)

    def _copies(self, gate: Node) -> list[Place]:
        """The boxes of a gate: one for each step of an unrolled cell, and otherwise just one."""
        steps = self.steps[self.circuit.cell(gate)] if self.unroll else [None]
        return [Place(gate, t) for t in steps]

    def _text_versions(self, place: Place) -> dict[int | None, int | None]:
        """The versions of a box's text: each key of its ``Text``, with the step whose numbers go there.

        A box in a cell has one for each step that is shown, among which the page switches. An unrolled box
        has one.
        """
        if self.unroll:
            return {None: place.step}
        return {t: t for t in self.steps[self.circuit.cell(place.gate)]}

    def _wires_to(self, target: Node) -> list[_Wire]:
        """The wires that end at any copy of ``target``."""
        if target.op is kinds.PREVIOUS:
            return self._wires_to_old_state(target)
        sources = self.circuit.sources[target].stops if target in self.circuit.sources else []
        if target.op is kinds.STACKED:
            return [_Wire(start, Place(target)) for start in self._copies(sources[0])]
        if target.op is kinds.FINAL:
            last = self.circuit.cell_of(target).last if self.unroll else None
            return [_Wire(Place(sources[0], last), Place(target))]
        return [
            _Wire(Place(source, end.step if self.circuit.cell(source) else None), end)
            for end in self._copies(target)
            for source in sources
        ]

    def _wires_to_old_state(self, port: Node) -> list[_Wire]:
        """The wires into a ``PREVIOUS`` port: from the initial state, and from the step before."""
        cell = self.circuit.cell_of(port)
        initial, state = Place(cell.starts[port.params["state"]]), cell.states[port.params["state"]]
        if not self.unroll:
            return [_Wire(initial, Place(port)), _Wire(Place(state), Place(port))]
        return [
            _Wire(initial if t == cell.first else Place(state, t - cell.direction), Place(port, t))
            for t in range(cell.steps)
        ]

    def _pull(self, gate: Node, t: int | None, unit: bool) -> dict[Node, Array]:
        """The gradient that ``gate`` passes to each of its sources; with ``unit``, its local slopes."""
        if not kinds.is_float(gate):
            return {}
        cotangent = np.ones(gate.shape, gate.dtype) if unit else self.circuit.grad(gate, t)
        return self.circuit.pull(gate, t, cotangent)

    def _gradient_along(self, source: Node, end: Place, t: int | None) -> Array | None:
        """The part of the source's gradient at step ``t`` that ``end`` gives, if that is one array."""
        target, circuit = end.gate, self.circuit
        if target.op in (kinds.PREVIOUS, kinds.STACKED, kinds.FINAL):
            cell = circuit.cell(source)
            if cell is None or t is None:  # the source is an initial state
                return None
            if target.op is kinds.PREVIOUS:
                return cell.carried(target.params["state"], t)
            if target.op is kinds.STACKED:
                return cell.mask_padding(t, circuit.grad(target)[t])
            return None if cell.lengths else circuit.grad(target) * (t == cell.last)
        if not circuit.cell(target):
            return self.pull(target, None, unit=False).get(source)
        step = end.step if self.unroll else t
        return None if step is None else self.pull(target, step, unit=False).get(source)

    def _box(self, place: Place) -> Box:
        """The box for one copy of a gate, with its formula, its value and its gradient."""
        gate, circuit = place.gate, self.circuit
        variable = self.words.variable(gate)
        has_gradient = variable is not None and variable.has_gradient
        is_computed = variable is not None and bool(variable.pieces)
        is_answer = gate.op is kinds.PREVIOUS or is_computed
        text: Text = {}
        for key, t in self._text_versions(place).items():
            value = circuit.value(gate, t)
            text[key] = [array_block("value", answer(value) if is_answer else value, translate("value"))]
            if has_gradient:
                text[key].append(self._gradient_block(place, t))
        kind: BoxKind
        if gate is circuit.output.gate:
            kind = "output"
        elif is_computed:
            kind = "computed"
        else:
            kind = "input" if has_gradient else "constant"
        return Box(
            key=place,
            variable=circuit.variables.index(variable) if variable else NO_VARIABLE,
            kind=kind,
            title=self.words.title(*place),
            text=text,
            group=self._group(place),
            is_given=gate.op is kinds.PREVIOUS or not is_computed,
            name=self.words.name(*place),
        )

    def _group(self, place: Place) -> Hashable | None:
        """The key of the frame that a box lies in: its cell's, its unrolled step's, or the shared one."""
        cell = self.circuit.cell(place.gate)
        if not self.unroll:
            return cell
        if cell:
            return cell, place.step
        users = [use.gate for use in self.uses[place]]
        return (
            SHARED if any(self.circuit.cell(user) and user.op not in kinds.PORTS for user in users) else None
        )

    def _gradient_block(self, place: Place, t: int | None) -> Block:
        """A box's gradient at step ``t``. A single number with several uses is shown as the sum over them."""
        gate = place.gate
        block = array_block("grad", answer(self.circuit.grad(gate, t)), self.words.gradient_name(*place))
        uses = sorted(
            self.uses[place], key=lambda use: use.gate.op is kinds.PREVIOUS
        )  # the carried part last
        if math.prod(gate.shape) != 1 or not 1 < len(uses) <= MOST_ADDED:
            return block
        parts = [self._gradient_along(gate, use, t) for use in uses]
        terms = [self._number(part) for part in parts if part is not None]
        if len(terms) == len(uses):
            minus, total = self.style.minus, block.rows[0][0]
            signed = [f"{minus} {x[1:]}" if x.startswith(minus) else f"+ {x}" for x in terms[1:]]
            block.rows = [[row] for row in (terms[0], *signed, f"= {total}")]
        return block

    def _number(self, x: Array) -> str:
        """The text of a slope or a gradient that has one entry."""
        return self.style.figure(format_number(answer(x).flat[0]))

    def _arrow(self, start: Place, end: Place) -> Arrow:
        """The arrow for a wire. It is labelled if it carries a state onward, or a gradient back."""
        source, target = start.gate, end.gate
        arrow = Arrow(start, end)
        if target.op is kinds.PREVIOUS and self.circuit.cell(source):
            arrow.is_state, arrow.is_loop = True, not self.unroll
            label = (
                Block("formula", [[self.words.name(*start)]]) if self.unroll else note(translate("next step"))
            )
            arrow.text, arrow.summary = {None: [label]}, [label]
        variable, user = self.words.variable(source), self.circuit.of.get(target)
        if target.op not in kinds.PORTS and variable and user and variable.has_gradient and user.has_gradient:
            arrow.is_state = source.op is kinds.PREVIOUS and user.is_state
            self._label_with_slope(arrow, start, end)
        return arrow

    def _label_with_slope(self, arrow: Arrow, start: Place, end: Place) -> None:
        """Write the local slope on an arrow, and the gradient along it if that is one term of a sum."""
        source, target = start.gate, end.gate
        name, formula = self.words.slope(source, target, end.step)
        # For complex numbers the pullback gives the conjugate of the slope, so no number is shown.
        is_real = "c" not in source.dtype.kind + target.dtype.kind
        is_number = is_real and math.prod(source.shape + target.shape) == 1
        is_roomy = len(self.wires) <= MOST_NAMED_SLOPES
        shows_term = len(self.uses[start]) > 1 and math.prod(source.shape) <= MOST_ON_ARROW
        for key, t in self._text_versions(end).items():
            slope = self.pull(target, t, unit=True).get(source) if is_number else None
            number = "" if slope is None else self._number(slope)
            shortest = number or formula or name
            short_forms = [name, BLANK] if shortest == BLANK else [shortest]  # a blank says what it asks for
            arrow.text[key] = _slope_blocks([name, formula, number] if is_roomy else short_forms)
            if shows_term and (term := self._gradient_along(source, end, t)) is not None:
                arrow.text[key].append(array_block("grad", answer(term), translate("back")))
                if self.unroll and not self.circuit.cell(source) and self.circuit.cell(target):
                    words = translate("to {name}", name=self.words.name(source, None))
                    arrow.summary = [array_block("grad", answer(term), words)]

    def _add_folds(self, wires: list[_Wire]) -> None:
        """Add one box for each fold, and route through it these wires, which end at folded gates."""
        folded = self.circuit.grouping.folded
        edges: list[tuple[Hashable, Hashable]] = []
        for start, end in wires:
            fold, after = folded[end.gate], self.drawing.boxes[end]
            key = fold, end.step
            text: Text = {None: [note(str(fold)), note(translate("folded"))]}
            self.drawing.add(Box(key, after.variable, "fold", ["⋯"], text, after.group))
            edges.append((key, end))
            if folded.get(start.gate) is not fold:
                edges.append((start, key))
        self.drawing.arrows += [Arrow(*edge) for edge in dict.fromkeys(edges)]

    def _add_captions(self) -> None:
        """Add the legend of colours, and the circuit's notes."""
        output = self.words.name(self.circuit.output.gate, None)
        self.drawing.captions = [
            Block("value", [[translate("values, forward")]]),
            Block("grad", [[translate("gradients of {output}, backward", output=output)]]),
            Block("slope", [[translate("local slopes")]]),
        ]
        if self.circuit.cells and not self.unroll:
            self.drawing.captions.append(note(translate(SHARED_WEIGHTS)))
        self.drawing.captions += map(note, self.circuit.notes)


def _cell_caption(cell: Cell, t: int) -> str:
    """The title of a cell's frame while it shows step ``t``."""
    if cell.reverse:
        return translate("one cell, at step {step:,} of {count:,}, in reverse", step=t + 1, count=cell.steps)
    return translate("one cell, at step {step:,} of {count:,}", step=t + 1, count=cell.steps)


def _slope_blocks(forms: list[str]) -> list[Block]:
    """An arrow's label from the equal forms of its slope, on two lines if long. Empty forms are skipped."""
    forms = list(dict.fromkeys(filter(None, forms)))
    if not forms:
        return []
    if len(forms) > 1 and len(unmarked("".join(forms))) > SHORT_LABEL:
        return [Block("slope", [[" = ".join(forms[:-1])], [f"= {forms[-1]}"]])]
    return [Block("slope", [[" = ".join(forms)]])]
