"""Drawing small dense layers as neurons, with a weight on each edge, for ``neurons=True``.

A layer is recognised by its formula, ``out[k] = Σ_i source[i] weight[i,k] + bias[k]``. A *network* is a list
of variables, each of which is a layer or an elementwise function of the one before. In the usual drawing of
the circuit, each network's boxes are replaced by a panel with a column of neurons for each variable.
"""

import itertools
from collections.abc import Hashable
from dataclasses import dataclass, replace

from loopgrad.show.circuit.variables import Circuit, Variable, variable_of
from loopgrad.show.derivation.numbers import entry_value
from loopgrad.show.figures import answer
from loopgrad.show.formulas.expressions import (
    Counter,
    Index,
    Multiply,
    Ref,
    Sum,
    Symbol,
    as_ref,
    free_counters,
    refs_in,
    substitute,
    terms_of,
    walk,
)
from loopgrad.show.formulas.lifting import squeezed
from loopgrad.show.formulas.simplify import Piece
from loopgrad.show.formulas.styles import MARKED, Style
from loopgrad.show.language import translate
from loopgrad.show.pictures.circuits import Place, draw
from loopgrad.show.pictures.drawing import NO_VARIABLE, Arrow, Block, Box, Drawing, Text, array_block, note
from loopgrad.show.pictures.wording import Wording

MOST_NEURONS, MOST_WEIGHTS = 8, 36  # of a layer


@dataclass
class _Layer:
    """The parts of ``out = Σ_inner source · weight + bias``, for the first row of a batch."""

    out: Ref
    source: Ref
    weight: Ref
    bias: Ref | None
    inner: Counter


def _neuron_axis(symbol: Symbol) -> int | None:
    """The axis along which a variable's neurons lie: its last that is not of size 1, or -1 if all are.

    None if the variable cannot be drawn as neurons, since it has a time axis or over two others.
    """
    axes = [axis for axis, size in enumerate(symbol.shape) if size != 1]
    if symbol.times or len(axes) > 2:
        return None
    return axes[-1] if axes else -1


def _first_row(variable: Variable) -> Piece | None:
    """The variable's definition for row 0 of the batch; None if it cannot be drawn as neurons."""
    neuron_axis = _neuron_axis(variable)
    if len(variable.pieces) != 1 or neuron_axis is None:
        return None
    (piece,) = variable.pieces
    rows = [index.counter for axis, index in enumerate(piece.indices) if axis != neuron_axis and index.terms]
    return piece.substituted(dict.fromkeys(rows, Index()))


def _as_layer(variable: Variable) -> _Layer | None:
    """The dense layer that computes ``variable``, if its formula is one and it is small enough to draw."""
    piece = _first_row(variable)
    if piece is None:
        return None
    match sorted(terms_of(piece.expr), key=lambda term: not isinstance(term, Sum)):
        case [Sum(inner, Multiply([Ref() as a, Ref() as b]))]:
            bias: Ref | None = None
        case [Sum(inner, Multiply([Ref() as a, Ref() as b])), Ref() as added]:
            bias = added
        case _:
            return None
    # The weight has more indices than the source. With a single output it has not, and its name decides.
    source, weight = sorted((a, b), key=lambda ref: (len(free_counters(ref)), _is_named_like_a_weight(ref)))
    axis = _neuron_axis(source.symbol)
    if axis is None or source.indices[axis] != Index.of(inner) or weight.symbol.times:
        return None
    out = Ref(variable, piece.indices)
    outputs = max((counter.size for counter in free_counters(out)), default=1)
    if max(inner.size, outputs) > MOST_NEURONS or inner.size * outputs > MOST_WEIGHTS:
        return None
    return _Layer(out, source, weight, bias, inner)


def _is_named_like_a_weight(ref: Ref) -> bool:
    """Whether a name starts with w, which tells the weights from the inputs of a layer with one output."""
    return ref.symbol.name.startswith(("w", "W"))


def has_layers(circuit: Circuit) -> bool:
    """Whether ``draw_neurons`` would find a layer to draw."""
    return any(map(_as_layer, circuit.variables))


def draw_neurons(circuit: Circuit, style: Style = MARKED) -> Drawing:
    """The drawing of a circuit, with its small dense layers as neurons.

    Raises ``ValueError`` if it has none.
    """
    layers = {variable: layer for variable in circuit.variables if (layer := _as_layer(variable))}
    if not layers:
        raise ValueError(
            f"neurons=True needs a dense layer outside a scan, such as x @ W + b, of up to {MOST_NEURONS} "
            f"inputs and outputs and {MOST_WEIGHTS} weights"
        )
    painter = _Painter(circuit, draw(circuit, style=style), Wording(circuit, style))
    return painter.paint(_networks(circuit, layers), layers)


def _networks(circuit: Circuit, layers: dict[Variable, _Layer]) -> list[list[Variable]]:
    """Chain layers and their activations into networks. Each starts with the input of its first layer."""
    networks: list[list[Variable]] = []
    for variable in circuit.variables:
        is_layer = variable in layers
        source = variable_of(layers[variable].source) if is_layer else _activation_input(variable)
        if source is None:
            continue
        network = next((network for network in networks if network[-1] is source), None)
        if network is not None:
            network.append(variable)
        elif is_layer:
            networks.append([source, variable])
    return networks


def _neurons(symbol: Symbol) -> list[Ref]:
    """The entries of a variable that are drawn as neurons: those of its first row."""
    neuron_axis = _neuron_axis(symbol)
    assert neuron_axis is not None
    count = symbol.shape[neuron_axis] if symbol.shape else 1
    axes = range(len(symbol.shape))
    return [
        Ref(symbol, tuple(Index((), i if axis == neuron_axis else 0) for axis in axes)) for i in range(count)
    ]


def _activation_input(variable: Variable) -> Variable | None:
    """The one array of which ``variable`` is an elementwise function, if there is such an array."""
    piece = _first_row(variable)
    if piece is None or not variable.shape or any(isinstance(part, Sum) for part in walk(piece.expr)):
        return None
    match list(set(refs_in(piece.expr))):
        case [ref] if ref.indices == piece.indices and ref.symbol.shape == variable.shape:
            return variable_of(ref)
    return None


class _Painter:
    """Changes a circuit's drawing in place. A new box's key pairs its panel's number with what it shows."""

    def __init__(self, circuit: Circuit, drawing: Drawing, words: Wording) -> None:
        self.circuit, self.drawing, self.words = circuit, drawing, words

    def paint(self, networks: list[list[Variable]], layers: dict[Variable, _Layer]) -> Drawing:
        """Replace the boxes of each network by a panel of neurons, and return the drawing."""
        drawing = self.drawing
        old_arrows, drawing.arrows = drawing.arrows, []
        for panel, network in enumerate(networks):
            self._add_panel(panel, network, layers)
        self._reconnect(old_arrows, networks)
        linked = {key for arrow in drawing.arrows for key in (arrow.source, arrow.target)}
        drawing.boxes = {
            key: box for key, box in drawing.boxes.items() if key in linked or box.kind == "heading"
        }
        legend = Block("slope", [[translate("weights, each with its gradient")]])
        drawing.captions = [legend if block.role == "slope" else block for block in drawing.captions]
        if any(len(squeezed(variable.shape)) > 1 for network in networks for variable in network):
            words = translate("The neurons show row 0. The weights' gradients sum over all rows.")
            drawing.captions.append(note(words))
        return drawing

    def _add_panel(self, panel: int, network: list[Variable], layers: dict[Variable, _Layer]) -> None:
        """Add a column of neurons for each variable of a network, and the edges between the columns."""
        self.drawing.groups[panel], self.drawing.panels[panel] = {}, ("columns",)
        self._add_column(panel, 0, network[0])
        for column, (previous, variable) in enumerate(itertools.pairwise(network), 1):
            self._add_column(panel, column, variable)
            if variable in layers:
                self._add_weights(panel, column, layers[variable])
            else:
                pairs = zip(_neurons(previous), _neurons(variable))
                self.drawing.arrows += [Arrow((panel, a), (panel, b)) for a, b in pairs]

    def _reconnect(self, old_arrows: list[Arrow], networks: list[list[Variable]]) -> None:
        """Restore the arrows that no panel has replaced.

        Those of a network's variables move to its headings.
        """
        headings: dict[Hashable, Hashable] = {}
        for panel, network in enumerate(networks):
            for variable in network:
                headings.setdefault(Place(variable.gate), (panel, variable))
        computed_in_panels = {Place(variable.gate) for network in networks for variable in network[1:]}
        computed = {arrow.target for arrow in old_arrows}
        for arrow in old_arrows:
            is_computed_weight = arrow.source in computed and arrow.source not in headings  # it keeps its box
            if arrow.target not in computed_in_panels or is_computed_weight:
                arrow.source = headings.get(arrow.source, arrow.source)
                arrow.target = headings.get(arrow.target, arrow.target)
                self.drawing.arrows.append(arrow)

    def _add_column(self, panel: int, column: int, variable: Variable) -> None:
        """Add a heading with the variable's formula, and a neuron for each of its entries."""
        position, is_given = self.circuit.variables.index(variable), not variable.pieces
        title = self.words.title(variable.gate, None)
        self.drawing.add(Box((panel, variable), position, "heading", title, {}, panel, is_given, column))
        for ref in _neurons(variable):
            title = [self.words.write(ref)]
            text: Text = {None: self._value_and_gradient(ref)}
            self.drawing.add(Box((panel, ref), position, "neuron", title, text, panel, is_given, column))

    def _add_weights(self, panel: int, column: int, layer: _Layer) -> None:
        """Add an edge for each weight of a layer. The bias comes from one more neuron, which is always 1."""
        # Each source neuron's key, and the weights that leave it, still with a counter for the target.
        sources = [
            ((panel, ref), substitute(layer.weight, {layer.inner: Index((), i)}))
            for i, ref in enumerate(_neurons(layer.source.symbol))
        ]
        if layer.bias:
            key = panel, layer.bias
            sources.append((key, layer.bias))
            self.drawing.add(
                Box(key, NO_VARIABLE, "neuron", ["1"], {}, panel, is_given=True, column=column - 1)
            )
        for k, target in enumerate(_neurons(layer.out.symbol)):
            to_target = dict.fromkeys(free_counters(layer.out), Index((), k))
            for source, weights in sources:
                weight = as_ref(substitute(weights, to_target))
                value, *grad = self._value_and_gradient(weight)
                blocks = [Block("slope", [[f"{self.words.write(weight)} = {value.rows[0][0]}"]]), *grad]
                position = self.circuit.variables.index(variable_of(weight))
                self.drawing.arrows.append(Arrow(source, (panel, target), {None: blocks}, variable=position))

    def _value_and_gradient(self, ref: Ref) -> list[Block]:
        """A block with one entry's value, and one with its gradient if it has any."""
        variable, value = variable_of(ref), entry_value(self.circuit, ref)
        blocks = [array_block("value", answer(value) if variable.pieces else value)]
        if variable.has_gradient:
            blocks.append(array_block("grad", answer(entry_value(self.circuit, replace(ref, grad=True)))))
        return blocks
