"""Drawing small dense layers as neurons, with a weight on each edge."""

from dataclasses import dataclass
from typing import Any

from loopgrad.show.circuit.variables import Circuit, Variable
from loopgrad.show.derivation.numbers import entry
from loopgrad.show.formulas.expressions import (
    Counter,
    Expr,
    Index,
    Multiply,
    Ref,
    Sum,
    free_counters,
    refs_in,
    substitute,
    terms_of,
    walk,
)
from loopgrad.show.formulas.lifting import squeezed
from loopgrad.show.formulas.styles import MARKED, Style
from loopgrad.show.pictures.circuits import draw
from loopgrad.show.pictures.drawing import Arrow, Block, Box, Drawing, Text, note, numbers
from loopgrad.show.pictures.wording import Wording

MOST_NEURONS, MOST_WEIGHTS = 8, 36  # of a layer


@dataclass
class _Layer:
    """``out = sum of source * weight over inner, plus bias``, for the first row."""

    out: Ref
    source: Ref
    weight: Ref
    bias: Ref | None
    inner: Counter


def _units(variable: Any) -> int | None:
    """The axis along which a variable's neurons lie: the last, or for a batch of columns the first."""
    spread = [axis for axis, n in enumerate(variable.shape) if n != 1]
    return None if variable.times or len(spread) > 2 else spread[-1] if spread else -1


def _first_row(variable: Variable) -> tuple[Ref, Expr] | None:
    if len(variable.pieces) != 1 or (axis := _units(variable)) is None:
        return None
    (piece,) = variable.pieces
    rows: Any = {x.terms[0][0]: Index() for k, x in enumerate(piece.indices) if k != axis and x.terms}
    piece = piece.moved(rows)
    return Ref(variable, piece.indices), piece.expr


def _layer(variable: Variable) -> _Layer | None:
    if (found := _first_row(variable)) is None:
        return None
    out, expr = found
    sums = [term for term in terms_of(expr) if isinstance(term, Sum)]
    rest = [term for term in terms_of(expr) if term not in sums]
    if len(sums) != 1 or len(rest) > 1 or not isinstance(sums[0].body, Multiply):
        return None
    factors: Any = sorted(sums[0].body.factors, key=lambda x: (len(free_counters(x)), _is_weight(x)))
    if len(factors) != 2 or not all(isinstance(x, Ref) for x in factors + rest):
        return None
    inner, width = sums[0].counter, max((counter.size for counter in free_counters(out)), default=1)
    source, axis = factors[0], _units(factors[0].symbol)
    if axis is None or source.indices[axis] != Index.of(inner) or factors[1].symbol.times:
        return None
    if max(inner.size, width) > MOST_NEURONS or inner.size * width > MOST_WEIGHTS:
        return None
    bias: Any = rest[0] if rest else None
    return _Layer(out, source, factors[1], bias, inner)


def _is_weight(expr: Expr) -> bool:
    return isinstance(expr, Ref) and expr.symbol.name[:1] in ("w", "W")


def has_layers(circuit: Circuit) -> bool:
    return any(map(_layer, circuit.variables))


def draw_neurons(circuit: Circuit, style: Style = MARKED) -> Drawing:
    layers = {variable: layer for variable in circuit.variables if (layer := _layer(variable))}
    if not layers:
        raise ValueError(
            f"neurons=True needs a dense layer outside a scan, such as x @ W + b, of up to {MOST_NEURONS} "
            f"inputs and outputs and {MOST_WEIGHTS} weights"
        )
    painter = _Painter(circuit, draw(circuit, style=style), Wording(circuit, style))
    runs: list[list[Any]] = []
    for variable in circuit.variables:
        source = layers[variable].source.symbol if variable in layers else _follows(variable)
        run = next((run for run in runs if run[-1] is source), None)
        if run is None and variable in layers:
            runs.append(run := [source])
        if run is not None and (variable in layers or variable.shape == source.shape != ()):
            run.append(variable)
    return painter.paint(runs, layers)


def _neurons(variable: Any) -> list[Ref]:
    axis = _units(variable)
    count = variable.shape[axis] if variable.shape else 1
    return [
        Ref(variable, tuple(Index((), i * (k == axis)) for k in range(len(variable.shape))))
        for i in range(count)
    ]


def _follows(variable: Variable) -> Any:
    """The one variable of which this one is a function, entry by entry."""
    if (found := _first_row(variable)) is None or any(isinstance(part, Sum) for part in walk(found[1])):
        return None
    refs = set(refs_in(found[1]))
    return next((ref.symbol for ref in refs if len(refs) == 1 and ref.indices == found[0].indices), None)


class _Painter:
    """Each run of layers and activations becomes a panel, in place of their boxes."""

    def __init__(self, circuit: Circuit, drawing: Drawing, words: Wording) -> None:
        self.circuit, self.drawing, self.words = circuit, drawing, words

    def paint(self, runs: list[list[Variable]], layers: dict[Variable, _Layer]) -> Drawing:
        drawing = self.drawing
        whole, drawing.arrows = drawing.arrows, []
        moved: dict[Any, Any] = {}
        for panel, run in enumerate(runs):
            drawing.groups[panel], drawing.panels[panel] = {}, ("columns",)
            for column, variable in enumerate(run):
                self._column(panel, column, variable)
                moved.setdefault((variable.gate, None), (panel, variable))
                if column and variable in layers:
                    self._weights(panel, column, layers[variable])
                elif column:
                    pairs = zip(_neurons(run[column - 1]), _neurons(variable))
                    drawing.arrows += [Arrow((panel, a), (panel, b)) for a, b in pairs]
        computed = {(variable.gate, None) for run in runs for variable in run[1:]}
        fed = {arrow.target for arrow in whole}
        for arrow in whole:  # a weight that is itself computed keeps its box
            if arrow.target not in computed or (arrow.source in fed and arrow.source not in moved):
                arrow.source, arrow.target = (moved.get(key, key) for key in (arrow.source, arrow.target))
                drawing.arrows.append(arrow)
        linked = {key for arrow in drawing.arrows for key in (arrow.source, arrow.target)}
        drawing.boxes = {
            key: box for key, box in drawing.boxes.items() if key in linked or box.kind == "heading"
        }
        drawing.captions[2] = Block("slope", [["weights, each with its gradient"]])
        if any(len(squeezed(variable.shape)) > 1 for run in runs for variable in run):
            drawing.captions.append(note("The neurons show row 0. The weights' gradients sum over all rows."))
        return drawing

    def _column(self, panel: int, column: int, variable: Variable) -> None:
        position, title = self.circuit.variables.index(variable), self.words.title(variable.gate, None)
        place: Any = {"group": panel, "is_given": not variable.pieces, "column": column}
        self.drawing.add(Box((panel, variable), position, "heading", title, {}, **place))
        for ref in _neurons(variable):
            text: Text = {None: self._numbers(ref)}
            self.drawing.add(Box((panel, ref), position, "neuron", [self.words.write(ref)], text, **place))

    def _weights(self, panel: int, column: int, layer: _Layer) -> None:
        sources = [
            ((panel, ref), substitute(layer.weight, {layer.inner: Index((), i)}))
            for i, ref in enumerate(_neurons(layer.source.symbol))
        ]
        if layer.bias:
            sources.append(((panel, layer.bias), layer.bias))
            self.drawing.add(Box(sources[-1][0], -1, "neuron", ["1"], {}, panel, True, column - 1))
        for k, target in enumerate(_neurons(layer.out.symbol)):
            for source, weights in sources:
                weight: Any = substitute(weights, dict.fromkeys(free_counters(layer.out), Index((), k)))
                value, *grad = self._numbers(weight)
                blocks = [Block("slope", [[f"{self.words.write(weight)} = {value.rows[0][0]}"]]), *grad]
                position = self.circuit.variables.index(weight.symbol)
                self.drawing.arrows.append(Arrow(source, (panel, target), {None: blocks}, variable=position))

    def _numbers(self, ref: Any) -> list[Block]:
        blocks = [numbers("value", entry(self.circuit, ref))]
        if ref.symbol.has_gradient:
            blocks.append(numbers("grad", entry(self.circuit, Ref(ref.symbol, ref.indices, grad=True))))
        return blocks
