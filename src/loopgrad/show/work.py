"""``explain``: a function's values and gradients by name, with its circuit and its derivation."""

import difflib
import shutil
import textwrap
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from loopgrad import pytree
from loopgrad.graph.core import CONSTANT, Node
from loopgrad.graph.tracer import Tracer
from loopgrad.show import latex, page, running
from loopgrad.show.circuit.gates import is_float
from loopgrad.show.circuit.variables import Circuit
from loopgrad.show.circuit.wiring import Wiring
from loopgrad.show.derivation.writing import Derivation
from loopgrad.show.formulas.styles import MARKED, PLAIN, Style
from loopgrad.show.nonfinite.origin import search
from loopgrad.show.pictures.cells import closed, is_crowded
from loopgrad.show.pictures.circuits import draw
from loopgrad.show.pictures.dot import dot
from loopgrad.show.pictures.drawing import Block, Drawing
from loopgrad.show.pictures.neurons import draw_neurons
from loopgrad.show.pictures.svg import Picture
from loopgrad.show.table import table
from loopgrad.storage import PathLike, write_atomically

SUFFIXES = (".svg", ".html", ".tex", ".dot", ".txt")


@dataclass(frozen=True, eq=False)
class Quantity:
    """A variable's value, and the gradient of the function for it: None if it is not differentiated."""

    value: Any
    grad: Any


class Work(Mapping[str, Quantity]):
    """Maps the names of the function's arguments and variables to their values and gradients.

    A name means the argument, or else the last value that it held. A variable of a scan's step has time as
    its first axis.
    """

    def __init__(self, f: running.Function, arguments: dict[str, Any], title: str) -> None:
        self.title = title
        self._run = running.run_for_all(f, arguments)
        self._wiring = Wiring(self._run)
        self.value = _owned(self._run.output.value)
        origin = search(self._run)
        self.origin = str(origin) if origin else None
        """Where a NaN or an infinity began, in words; None if the value and the gradients are finite."""
        if origin and origin.step is not None:
            self.origin = f"{origin} Counted from 1, as the steps are shown, that is step {origin.step + 1}."

    # By name

    @property
    def output(self) -> str:
        """The name of the result: the function's own variable, or the letter that the derivation gives it."""
        output = self._circuit.output
        return output.gate.name if output.gate.name and output.gate.name.isidentifier() else output.name

    @cached_property
    def _named(self) -> dict[str, list[Node]]:
        """The gates that each name has held, in the outermost function that uses it."""
        found: dict[str, tuple[int, list[Node]]] = {}
        copies = {gate.line.order: gate for gate in self._wiring.gates if gate.line}  # such as vmap makes
        for name, depth, node in self._run.names.bindings:
            if gate := self._wiring.of.get(node) or (node.line and copies.get(node.line.order)):
                if name not in found or depth < found[name][0]:
                    found[name] = depth, [gate]
                elif depth == found[name][0] and gate is not found[name][1][-1]:
                    found[name][1].append(gate)
        return {name: gates for name, (_, gates) in found.items()}

    @cached_property
    def _nests(self) -> dict[str, tuple[list[Any], pytree.Structure]]:
        """The function's variables that hold several computed values, such as a state ``(h, c)``."""
        found = {}
        for name, nest in self._run.names.nests.items():
            with suppress(RecursionError):  # a list that holds itself
                leaves, structure = pytree.flatten(nest)
                nodes = [x.node for x in leaves if type(x) is Tracer]
                if name != "_" and nodes and all(node in self._wiring.of for node in nodes):
                    found[name] = leaves, structure
        return found

    def __iter__(self) -> Iterator[str]:
        arguments = [argument.name for argument in self._run.arguments]
        variables = [*filter(str.isidentifier, self._named), *self._nests, *self._run.names.plain]
        return iter(dict.fromkeys(arguments + variables))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, name: str) -> Quantity:
        for argument in self._run.arguments:
            if argument.name == name:
                grads = [node and self._quantity(self._wiring.of[node]).grad for node in argument.nodes]
                values = pytree.unflatten(argument.structure, map(_owned, argument.leaves))
                return Quantity(
                    values, pytree.unflatten(argument.structure, grads) if any(argument.nodes) else None
                )
        if name in self._run.names.plain:
            return Quantity(_owned(self._run.names.plain[name]), None)
        if name in self._nests:
            leaves, structure = self._nests[name]
            parts = [
                self._quantity(self._wiring.of[x.node]) if type(x) is Tracer else Quantity(_owned(x), None)
                for x in leaves
            ]
            return Quantity(
                structure.unflatten([x.value for x in parts]), structure.unflatten([x.grad for x in parts])
            )
        return self._quantity(self._gates(name)[-1])

    def history(self, name: str) -> list[Quantity]:
        """Every value that a variable held, in order, as in a Python loop."""
        if name not in self._named and name in list(self):
            return [self[name]]
        return list(map(self._quantity, self._gates(name)))

    def _gates(self, name: str) -> list[Node]:
        if name in self._named:
            return self._named[name]
        if shown := [x.gate for x in self._circuit.variables if name in (x.name, f"{x.name}#{x.version}")]:
            return shown
        near = difflib.get_close_matches(str(name), list(self), 1)
        hint = f"did you mean {near[0]}?" if near else f"it has {', '.join(list(self)[:20])}"
        raise KeyError(f"the function has no variable {name}; {hint}")

    def _quantity(self, gate: Node) -> Quantity:
        cell = self._wiring.cell.get(gate)
        value, grad = cell.whole(gate) if cell else (gate.value, self._wiring.grads.get(gate))
        if not is_float(gate) or gate.op is CONSTANT:
            return Quantity(_owned(value), None)
        return Quantity(_owned(value), _owned(np.zeros(gate.shape, gate.dtype) if grad is None else grad))

    __eq__, __hash__ = object.__eq__, object.__hash__

    # Shown

    @cached_property
    def _circuit(self) -> Circuit:
        return Circuit(self._wiring)

    @cached_property
    def _derivation(self) -> Derivation:
        return Derivation(self._circuit)

    @property
    def _warnings(self) -> list[str]:
        return [self.origin] if self.origin else []

    def __str__(self) -> str:
        return "\n".join(
            [table(self._circuit, max(shutil.get_terminal_size((130, 0)).columns, 100)), *self._warnings]
        )

    __repr__ = __str__

    def text(
        self, sections: Collection[str] = ("Given", "Forward", "Backward"), *, matrix: bool = False
    ) -> str:
        """The derivation in plain text. With ``matrix``, formulas are on whole arrays where they allow it."""
        return self._written(matrix).text(sections)

    def _written(self, matrix: bool) -> Derivation:
        return Derivation(self._circuit, matrix=True) if matrix else self._derivation

    def latex(self, document: bool = True, *, matrix: bool = False) -> str:
        """The derivation as a LaTeX document, or only its body, which needs amsmath."""
        body = latex.body(self._written(matrix), self._warnings + self._circuit.notes)
        return latex.document(body) if document else body

    def svg(self, *, unroll: bool = False, neurons: bool = False, step: int | None = None) -> str:
        """The circuit. A cell is drawn once, with the numbers of ``step`` (from 1), or unrolled.

        A cell of arrays, or of many variables, has only its formulas unless a ``step`` is named.
        """
        small = is_crowded(self._circuit) and not unroll and not neurons and step is None
        drawing = self._drawing(unroll, neurons, step, MARKED, small)
        return str(Picture(closed(drawing, still=True) if small else drawing))

    def dot(self, *, unroll: bool = False, neurons: bool = False, step: int | None = None) -> str:
        """The circuit for Graphviz, with the options of ``svg``."""
        return dot(self._drawing(unroll, neurons, step, PLAIN))

    def html(self, *, unroll: bool = False, neurons: bool = False, step: int | None = None) -> str:
        """A page that steps through both passes. The options of ``svg`` say what it shows first."""
        view = "unrolled" if unroll else "neurons" if neurons else "circuit"
        notes = self._warnings + self._circuit.notes
        return page.page(self._circuit, self._derivation, self.title, notes, view, step)

    def _drawing(
        self, unroll: bool, neurons: bool, step: int | None, style: Style, matrix: bool = False
    ) -> Drawing:
        if neurons and (unroll or step is not None):
            raise ValueError("neurons=True draws layers outside a scan, and takes neither unroll nor step")
        drawing = (
            draw_neurons(self._circuit, style)
            if neurons
            else draw(self._circuit, unroll, step, style, matrix)
        )
        drawing.captions += [
            Block("note", [[line]]) for x in self._warnings for line in textwrap.wrap(x, 110)
        ]
        return drawing

    def save(self, path: PathLike, **options: Any) -> None:
        """Write a picture (.svg, .dot), the page (.html) or the derivation (.tex, .txt)."""
        writers = dict(zip(SUFFIXES, (self.svg, self.html, self.latex, self.dot, self.text)))
        write: Any = writers[checked_suffix(path)]
        write_atomically(path, write(**options).encode())

    def _repr_svg_(self) -> str:
        return self.svg()

    def _repr_html_(self) -> str:
        picture = self.svg().replace("<svg ", '<svg style="max-width:100%;height:auto" ', 1)
        mathematics = page.mathematics(self._derivation)
        return f"{picture}<details><summary>The derivation</summary>{mathematics}</details>"


def checked_suffix(path: PathLike) -> str:
    if (suffix := Path(path).suffix.lower()) not in SUFFIXES:
        raise ValueError(
            f"cannot tell what to write to {path}; end its name with one of {', '.join(SUFFIXES)}"
        )
    return suffix


def _owned(x: Any) -> Any:
    return np.array(x)[()] if isinstance(x, np.ndarray | np.generic) else x
