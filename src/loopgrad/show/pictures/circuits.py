"""Drawing a circuit: a box for each variable, with each cell drawn once or unrolled."""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from loopgrad.graph.core import CONSTANT, Node
from loopgrad.show.circuit import gates as kinds
from loopgrad.show.circuit.gates import Cell
from loopgrad.show.circuit.variables import Circuit
from loopgrad.show.figures import figure
from loopgrad.show.formulas.styles import MARKED, Style, unmarked
from loopgrad.show.pictures.drawing import Arrow, Block, Box, Drawing, Text, note, numbers
from loopgrad.show.pictures.wording import Wording

MOST_UNROLLED = 6
MOST_NAMED_SLOPES = 12  # arrows of a picture that has room to say which slope each is
MOST_ADDED = 6
SHORT_LABEL = 14
SHARED = "shared"  # the group of what every unrolled step uses
Place = tuple[Node, int | None]
"""A gate, and which of its unrolled copies."""


def draw(
    circuit: Circuit,
    unroll: bool = False,
    step: int | None = None,
    style: Style = MARKED,
    matrix: bool = False,
) -> Drawing:
    """``step``, counted from 1, is the one whose numbers a cell shows."""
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
    def __init__(self, circuit: Circuit, unroll: bool, step: int | None, words: Wording) -> None:
        self.circuit, self.unroll, self.words, self.style = circuit, unroll, words, words.style
        self.drawing = Drawing(ways=("TB",)) if unroll else Drawing()
        self.pull = functools.cache(self._pull)
        self.steps: dict[Cell | None, Sequence[int | None]] = {None: [None]}
        for cell in circuit.cells:
            self._frame(cell, cell.typical if step is None else min(step, cell.steps) - 1)

        everything = dict.fromkeys([*[x.gate for x in circuit.variables], *circuit.sources])
        gates = [gate for gate in everything if self._is_drawn(gate)]
        self.wires = [wire for gate in gates for wire in self._wires_to(gate) if wire[0][0] in gates]
        self.uses: dict[Place, list[Place]] = defaultdict(list)
        for start, end in self.wires:
            self.uses[start].append(end)
        for gate in gates:
            for t in self._copies(gate):
                self.drawing.add(self._box(gate, t))
        folded = circuit.grouping.folded
        self.drawing.arrows = [self._arrow(start, end) for start, end in self.wires if end[0] not in folded]
        self._fold([(start, end) for start, end in self.wires if end[0] in folded])
        self._caption()

    def _frame(self, cell: Cell, shown: int) -> None:
        drawing = self.drawing
        self.steps[cell] = steps = sorted({*cell.shown, shown})
        if self.unroll:
            drawing.groups[SHARED] = {None: [note("shared by all steps; a gradient is the sum of theirs")]}
            drawing.groups |= {(cell, t): {None: [note(f"step {t + 1}")]} for t in steps}
            drawing.panels |= {SHARED: ("TB",)} | {(cell, t): ("TB",) for t in steps}
            drawing.rows.append([(cell, t) for t in steps])
        else:
            drawing.shown[cell] = shown
            of = f"of {cell.steps:,}" + ", in reverse" * cell.reverse
            drawing.groups[cell] = {t: [note(f"one cell, at step {t + 1:,} {of}")] for t in steps}

    def _is_drawn(self, gate: Node) -> bool:
        """A plain sequence shows only inside its cell, a step at a time."""
        users = (user for user, (stops, _) in self.circuit.sources.items() if gate in stops)
        return gate.op is not CONSTANT or any(user.op is not kinds.CURRENT for user in users)

    def _copies(self, gate: Node) -> Sequence[int | None]:
        return self.steps[self.circuit.cell(gate)] if self.unroll else [None]

    def _moments(self, gate: Node, t: int | None) -> list[tuple[int | None, int | None]]:
        """For each text of a box or an arrow: its key, and the step whose numbers it has."""
        return [(None, t)] if self.unroll else [(t, t) for t in self.steps[self.circuit.cell(gate)]]

    def _wires_to(self, target: Node) -> list[tuple[Place, Place]]:
        if target.op is kinds.PREVIOUS:
            cell = self.circuit.cell_of(target)
            start, state = cell.starts[target.params["state"]], cell.states[target.params["state"]]
            if not self.unroll:
                return [((start, None), (target, None)), ((state, None), (target, None))]
            before = {t: (state, t - cell.direction) for t in range(cell.steps)}
            return [((start, None) if t == cell.first else place, (target, t)) for t, place in before.items()]
        sources = self.circuit.sources[target][0] if target in self.circuit.sources else []
        if target.op is kinds.STACKED:
            return [((sources[0], t), (target, None)) for t in self._copies(sources[0])]
        if target.op is kinds.FINAL:
            return [
                ((sources[0], self.circuit.cell_of(target).last if self.unroll else None), (target, None))
            ]
        return [
            ((x, t if self.circuit.cell(x) else None), (target, t))
            for t in self._copies(target)
            for x in sources
        ]

    def _pull(self, gate: Node, t: int | None, unit: bool) -> dict[Node, Any]:
        seed = np.ones(gate.shape, gate.dtype) if unit else self.circuit.grad(gate, t)
        return (self.circuit.pull(gate, t, seed) if kinds.is_float(gate) else None) or {}

    def _back(self, source: Node, end: Place, shown: int | None) -> Any:
        """What goes back along an arrow while step ``shown`` is; None if that is not one array."""
        (target, t), circuit = end, self.circuit
        cell: Any = self.circuit.cell(source)
        if target.op is kinds.PREVIOUS:
            return cell and cell.carried(target.params["state"], shown)
        if target.op is kinds.STACKED:
            return cell.live(shown, circuit.grad(target)[shown])
        if target.op is kinds.FINAL:
            return None if cell.lengths else circuit.grad(target) * (shown == cell.last)
        t = t if self.unroll else shown if self.circuit.cell(target) else None
        return None if self.circuit.cell(target) and t is None else self.pull(target, t, False).get(source)

    def _box(self, gate: Node, t: int | None) -> Box:
        circuit, variable = self.circuit, self.words.variable(gate)
        has_gradient = variable is not None and variable.has_gradient
        text: Text = {}
        for key, at in self._moments(gate, t):
            text[key] = [numbers("value", circuit.value(gate, at), "value")]
            text[key] += [self._gradient(gate, t, at)] if has_gradient else []
        is_computed = variable is not None and bool(variable.pieces)
        kind: Any = "computed" if is_computed else "input" if has_gradient else "constant"
        kind = "output" if gate is circuit.output.gate else kind
        group: Any = self.circuit.cell(gate) and (
            (self.circuit.cell(gate), t) if self.unroll else self.circuit.cell(gate)
        )
        if (
            self.unroll
            and not group
            and any(circuit.cell(user) and user.op not in kinds.PORTS for user, _ in self.uses[gate, t])
        ):
            group = SHARED
        position = circuit.variables.index(variable) if variable else -1
        is_given = gate.op is kinds.PREVIOUS or not is_computed
        return Box(
            (gate, t),
            position,
            kind,
            self.words.title(gate, t),
            text,
            group,
            is_given,
            name=self.words.name(gate, t),
        )

    def _gradient(self, gate: Node, t: int | None, at: int | None) -> Block:
        """A number that is used several times shows its gradient as the sum that it is."""
        block = numbers("grad", self.circuit.grad(gate, at), self.words.gradient_name(gate, t))
        uses = sorted(self.uses[gate, t], key=lambda use: use[0].op is kinds.PREVIOUS)
        if math.prod(gate.shape) == 1 and 1 < len(uses) <= MOST_ADDED:
            parts = [self._back(gate, use, at) for use in uses]
            if all(part is not None for part in parts):
                first, *rest = map(self._figure, parts)
                rest = [f"{x[0]} {x[1:]}" if x[0] == self.style.minus else f"+ {x}" for x in rest]
                block.rows = [[row] for row in (first, *rest, f"= {block.rows[0][0]}")]
        return block

    def _figure(self, x: Any) -> str:
        return self.style.figure(figure(np.ravel(x)[0]))

    def _arrow(self, start: Place, end: Place) -> Arrow:
        (source, before), (target, t) = start, end
        arrow = Arrow(start, end)
        if target.op is kinds.PREVIOUS and self.circuit.cell(source):
            arrow.is_state, arrow.is_loop = True, not self.unroll
            arrow.text = {
                None: [
                    Block("formula", [[self.words.name(source, before)]])
                    if self.unroll
                    else note("next step")
                ]
            }
            arrow.summary = arrow.text[None]
        variable, user = self.words.variable(source), self.circuit.of.get(target)
        if target.op in kinds.PORTS or not (
            variable and user and variable.has_gradient and user.has_gradient
        ):
            return arrow
        arrow.is_state = source.op is kinds.PREVIOUS and user.is_state
        name, formula = self.words.slope(source, target, t)
        is_real = "c" not in source.dtype.kind + target.dtype.kind  # what goes back is else the conjugate
        is_number = is_real and math.prod(source.shape + target.shape) == 1
        is_roomy = len(self.wires) <= MOST_NAMED_SLOPES
        adds = len(self.uses[start]) > 1 and math.prod(source.shape) <= 4
        for key, at in self._moments(target, t):
            slope = self.pull(target, at, True).get(source) if is_number else None
            number = "" if slope is None else self._figure(slope)
            forms = [name, formula, number] if is_roomy else [number or formula or name]
            arrow.text[key] = _slope(list(dict.fromkeys(filter(None, forms))))
            if adds and (back := self._back(source, end, at)) is not None:
                arrow.text[key].append(numbers("grad", back, "back"))
                if self.unroll and not self.circuit.cell(source) and self.circuit.cell(target):
                    arrow.summary = [numbers("grad", back, f"to {self.words.name(source, None)}")]
        return arrow

    def _fold(self, wires: list[tuple[Place, Place]]) -> None:
        """What was folded is one box, through which these wires pass."""
        folded = self.circuit.grouping.folded
        ends: dict[Any, None] = {}
        for start, (target, t) in wires:
            fold, after = folded[target], self.drawing.boxes[target, t]
            text: Text = {None: [note(str(fold)), note("folded")]}
            self.drawing.add(hub := Box((fold, t), after.variable, "fold", ["⋯"], text, after.group))
            ends |= {(hub.key, after.key): None} | (
                {} if folded.get(start[0]) is fold else {(start, hub.key): None}
            )
        self.drawing.arrows += [Arrow(*pair) for pair in ends]

    def _caption(self) -> None:
        output = self.words.name(self.circuit.output.gate, None)
        self.drawing.captions = [
            Block("value", [["values, forward"]]),
            Block("grad", [[f"gradients of {output}, backward"]]),
            Block("slope", [["local slopes"]]),
        ]
        if self.circuit.cells and not self.unroll:
            self.drawing.captions.append(
                note("All steps share the weights, whose gradients are sums over time.")
            )
        self.drawing.captions += map(note, self.circuit.notes)


def _slope(forms: list[str]) -> list[Block]:
    if len(forms) > 1 and len(unmarked("".join(forms))) > SHORT_LABEL:
        return [Block("slope", [[" = ".join(forms[:-1])], [f"= {forms[-1]}"]])]
    return [Block("slope", [[" = ".join(forms)]])] if forms else []
