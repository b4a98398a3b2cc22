"""``Work``, the result of ``lg.explain``: values and gradients by name, with the circuit and the derivation.

The function is run when a ``Work`` is created. The circuit is built on first use, and a derivation for each
output, under that output's settings.

A *gate* is a node of the recorded run with its value, as the circuit holds it.
"""

import difflib
import shutil
import textwrap
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from loopgrad import pytree
from loopgrad.graph.core import CONSTANT, Node
from loopgrad.graph.tracer import Tracer
from loopgrad.pytree import PyTree
from loopgrad.show import latex, notebook, page, running
from loopgrad.show.circuit.gates import is_float
from loopgrad.show.circuit.variables import Circuit
from loopgrad.show.circuit.wiring import MOST_STATES, Wiring
from loopgrad.show.formulas.styles import MARKED, PLAIN, Style
from loopgrad.show.loops.scans import as_scans
from loopgrad.show.marking.checking import check
from loopgrad.show.marking.marks import Marks
from loopgrad.show.nonfinite.origin import search
from loopgrad.show.pictures.cells import compact, is_crowded
from loopgrad.show.pictures.circuits import draw
from loopgrad.show.pictures.dot import dot
from loopgrad.show.pictures.drawing import Drawing, note
from loopgrad.show.pictures.neurons import draw_neurons
from loopgrad.show.pictures.svg import Picture
from loopgrad.show.settings import DEFAULTS, Settings, current, presenting
from loopgrad.show.table import table
from loopgrad.show.worksheet import derive
from loopgrad.storage import PathLike, write_atomically

SUFFIXES = (".svg", ".html", ".tex", ".dot", ".txt")
CAPTION_WIDTH = 110  # characters in a line of a picture's caption


@dataclass(frozen=True, eq=False)
class Quantity:
    """A variable's value and gradient, as ``work[name]`` gives them.

    Attributes:
        value: A number, an array or a pytree. For a variable in a scan's step, arrays have time as their
            first axis.
        grad: The gradient of the function's result with respect to ``value``, with the same structure and
            shapes. It is None for what is not differentiated: constants, indices, booleans and text.

    Examples:
        >>> x = lg.explain(lambda x: x**2, 3.0)["x"]
        >>> print(x.value, x.grad)
        3.0 6.0
    """

    value: PyTree
    grad: PyTree


class Work(Mapping[str, Quantity]):
    """The values and gradients of one run of a function, with their circuit and derivation.

    ``lg.explain`` returns it. It is a read-only mapping from the names of the function's arguments and
    variables to a ``Quantity`` each. ``print(work)`` shows a table of formulas, values and gradients, and a
    notebook shows the page that steps through both passes.

    Each output takes ``worksheet`` and ``digits``. Where they are left out, they are those given to
    ``lg.explain``.

    Attributes:
        value: The function's result.
        origin: A sentence that says where a NaN or an infinity began, or None if the result and the gradients
            are finite. The table, the pictures, the page and the LaTeX repeat it.
        title: The heading of the page.

    Examples:
        >>> def f(x, y):
        ...     p = x + y
        ...     return p * x
        >>> work = lg.explain(f, 3.0, -1.0)
        >>> list(work)
        ['x', 'y', 'p']
        >>> print(work["x"].grad)
        5.0
    """

    def __init__(
        self, f: running.Function, arguments: running.Arguments, title: str, settings: Settings = DEFAULTS
    ) -> None:
        self.title = title
        self._settings = settings
        self._run = as_scans(running.run_for_all(f, arguments), most_states=MOST_STATES)
        self._wiring = Wiring(self._run)
        self.value = _copied(self._run.output.value)
        origin = search(self._run)
        self.origin = str(origin) if origin else None
        if origin and origin.step is not None:
            self.origin = f"{origin} Counted from 1, as the steps are shown, that is step {origin.step + 1}."

    # Values and gradients by name

    @property
    def output(self) -> str:
        """The name of the result: the function's own variable, or else the derivation's letter for it.

        Examples:
            >>> lg.explain(lambda x: x**2, 3.0).output
            'f'
        """
        output = self._circuit.output
        return output.gate.name if output.gate.name and output.gate.name.isidentifier() else output.name

    @cached_property
    def _gates_by_name(self) -> dict[str, list[Node]]:
        """The gates that each name has held, in order, in the outermost function that uses the name."""
        gates: dict[str, list[Node]] = {}
        depths: dict[str, int] = {}
        # A transformation such as vmap records a copy of each node, which keeps the original's line.
        copies = {gate.line.order: gate for gate in self._wiring.gates if gate.line}
        for name, depth, node in self._run.names.bindings:
            gate = self._wiring.of.get(node) or (node.line and copies.get(node.line.order))
            if not gate:
                continue
            if name not in gates or depth < depths[name]:
                gates[name], depths[name] = [gate], depth
            elif depth == depths[name] and gate is not gates[name][-1]:
                gates[name].append(gate)
        return gates

    @cached_property
    def _pytrees(self) -> dict[str, tuple[list[object], pytree.Structure]]:
        """The flattened variables of the function that hold several computed values, such as ``(h, c)``."""
        found = {}
        for name, tree in self._run.names.pytrees.items():
            with suppress(RecursionError):  # a list that holds itself
                leaves, structure = pytree.flatten(tree)
                nodes = [x.node for x in leaves if type(x) is Tracer]
                is_own = name != "_" and name not in self._wiring.by_step
                if is_own and nodes and all(node in self._wiring.of for node in nodes):
                    found[name] = leaves, structure
        return found

    def __iter__(self) -> Iterator[str]:
        """The names of the arguments, and then of the function's own variables."""
        arguments = [argument.name for argument in self._run.arguments]
        variables = [*filter(str.isidentifier, self._gates_by_name), *self._wiring.by_step]
        variables += [*self._pytrees, *self._run.names.plain]
        return iter(dict.fromkeys(arguments + variables))

    def _ipython_key_completions_(self) -> list[str]:
        return list(self)

    @cached_property
    def grads(self) -> dict[str, PyTree]:
        """The gradient of each argument and variable that has one, by name.

        Examples:
            >>> print(lg.explain(lambda x, y: x * y, 2.0, 5.0).grads["x"])
            5.0
        """
        return {name: x.grad for name, x in self.items() if x.grad is not None}

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, name: str) -> Quantity:
        """The value and the gradient of an argument or a variable.

        An argument gives its value as it was passed. A variable gives the last value that it held; if several
        functions use the name, the outermost one's counts. A variable in a scan's step, or in a ``for`` loop
        that is shown as a scan, gives arrays with time as the first axis, and the gradient of a state is its
        delta. So does "h" for a state that the loop keeps in ``hs[t]``, and "H" for one in ``H[t]``.

        Args:
            name: A name in the function or in one that it calls, or one that the derivation shows, such as
                "h#2".

        Returns:
            The value and the gradient. Both are pytrees if the name holds a list, a tuple, a dict or a layer.

        Raises:
            KeyError: If there is no such name.

        Examples:
            >>> work = lg.explain(lambda p: p["a"] * p["b"], {"a": 2.0, "b": 5.0})
            >>> print(work["p"].grad["a"])
            5.0
        """
        for argument in self._run.arguments:
            if argument.name == name:
                return self._argument_quantity(argument)
        if name in self._run.names.plain and name not in self._wiring.by_step:
            return Quantity(_copied(self._run.names.plain[name]), None)
        if name in self._pytrees:
            leaves, structure = self._pytrees[name]
            parts = list(map(self._leaf_quantity, leaves))
            values, grads = [x.value for x in parts], [x.grad for x in parts]
            return Quantity(structure.unflatten(values), structure.unflatten(grads))
        return self._quantity(self._gates(name)[-1])

    def _argument_quantity(self, argument: running.Argument) -> Quantity:
        """An argument as it was passed. Its gradient is None as a whole if no leaf was differentiated."""
        value = pytree.unflatten(argument.structure, map(_copied, argument.leaves))
        if not any(argument.nodes):
            return Quantity(value, None)
        grads = [self._quantity(self._wiring.of[node]).grad if node else None for node in argument.nodes]
        return Quantity(value, pytree.unflatten(argument.structure, grads))

    def _leaf_quantity(self, leaf: object) -> Quantity:
        """One leaf of a variable that holds a pytree. Only a traced leaf has a gradient."""
        if type(leaf) is Tracer:
            return self._quantity(self._wiring.of[leaf.node])
        return Quantity(_copied(leaf), None)

    def history(self, name: str) -> list[Quantity]:
        """Every value that a variable held, as one that is reassigned in a Python loop holds many.

        Args:
            name: The variable's name.

        Returns:
            The value and the gradient for each assignment, in order.

        Raises:
            KeyError: If there is no such name.

        Examples:
            >>> def f(w):
            ...     h = 1.0
            ...     for _ in range(3):
            ...         h = w * h
            ...     return h
            >>> [float(h.value) for h in lg.explain(f, 2.0).history("h")]
            [2.0, 4.0, 8.0]
        """
        if name not in self._gates_by_name and name in list(self):
            return [self[name]]
        return list(map(self._quantity, self._gates_by_name.get(name) or self._gates(name)))

    def _gates(self, name: str) -> list[Node]:
        """The gates that a name has held: one of the user's names, or one that the derivation made up."""
        if name in self._wiring.by_step:
            return [self._wiring.by_step[name]]
        if name in self._gates_by_name:
            return self._gates_by_name[name]
        if shown := [x.gate for x in self._circuit.variables if name in (x.name, f"{x.name}#{x.version}")]:
            return shown
        near = difflib.get_close_matches(str(name), list(self), 1)
        hint = f"did you mean {near[0]}?" if near else f"it has {', '.join(list(self)[:20])}"
        raise KeyError(f"the function has no variable {name}; {hint}")

    def _quantity(self, gate: Node) -> Quantity:
        """A gate's value and gradient; for a gate in a scan, at every step."""
        cell = self._wiring.cell.get(gate)
        value, grad = cell.whole(gate) if cell else (gate.value, self._wiring.grads.get(gate))
        if not is_float(gate) or gate.op is CONSTANT:
            return Quantity(_copied(value), None)
        return Quantity(_copied(value), _copied(np.zeros(gate.shape, gate.dtype) if grad is None else grad))

    # Compare by identity. A Mapping would compare its items, and would not be hashable.
    __eq__, __hash__ = object.__eq__, object.__hash__

    # Marking

    def check(self, answers: Mapping[str, PyTree], rtol: float | None = None) -> Marks:
        """Mark gradients that were derived by hand, and find the first slip in the backward pass.

        A usual slip, such as a sign or a term that was not carried back through time, is named only if the
        backward pass gives the claimed numbers when it is run again with that slip made.

        Args:
            answers: A dict from the names of any arguments or variables to their claimed gradients. For a
                state, give its delta at each step: a list or an array in time order, with or without the
                initial state's, or a dict by step, counted from 1. None and ``...`` are blanks.
            rtol: The share of a gradient by which an answer may be off. By default, an answer passes if it is
                right to four significant digits or to four decimals.

        Returns:
            The marks, with ``passed`` and the names that are ``wrong``. They display as a table.

        Raises:
            TypeError: If ``answers`` is not a dict.
            ValueError: If ``rtol`` is negative or not finite.

        Examples:
            >>> work = lg.explain(lambda x, y: np.exp(x * y), 1.0, 2.0)
            >>> work.check({"x": 14.78, "y": 7.389}).passed
            True
        """
        return check(self, answers, rtol)

    # Tables, derivations and pictures

    @cached_property
    def _circuit(self) -> Circuit:
        return Circuit(self._wiring)

    def _presenting(self, **options: object) -> AbstractContextManager[None]:
        """A block in which an output is written with these options, and with the defaults for the rest."""
        return presenting(self._settings.changed(**options))

    @property
    def _warnings(self) -> list[str]:
        """The sentence on where a NaN or an infinity began, if any, as a list to add to an output's notes.

        A worksheet has none, since it would give answers away.
        """
        return [self.origin] if self.origin and not current().worksheet else []

    def __str__(self) -> str:
        width = max(shutil.get_terminal_size(fallback=(130, 0)).columns, 100)
        with self._presenting():
            return "\n".join([table(self._circuit, width), *self._warnings])

    __repr__ = __str__

    def text(
        self,
        sections: Collection[str] = ("Given", "Forward", "Backward"),
        *,
        matrix: bool = False,
        worksheet: bool | None = None,
        digits: int | None = None,
    ) -> str:
        """The derivation as plain text.

        Args:
            sections: Which of "Given", "Forward" and "Backward" to include.
            matrix: Write whole arrays in place of entries where a formula allows it, as in ``dL/dx = dL/df
                Wᵀ``, and leave out the local slopes there.
            worksheet: Leave blanks for the computed values and the gradients.
            digits: The significant digits of each number, from 1 to 17.

        Returns:
            The sections under their headings, wrapped to about 100 columns.

        Examples:
            >>> print(lg.explain(lambda x, y: x * y, 2.0, 5.0).text(["Forward"]))
            Forward
                f = x y = 2 · 5 = 10
        """
        with self._presenting(worksheet=worksheet, digits=digits):
            return derive(self._circuit, matrix).text(sections)

    def latex(
        self,
        document: bool = True,
        *,
        matrix: bool = False,
        worksheet: bool | None = None,
        digits: int | None = None,
    ) -> str:
        """The derivation as LaTeX.

        Args:
            document: Give a whole document for pdfLaTeX. If False, give only the body, which needs amsmath.
            matrix: Write whole arrays in place of entries where a formula allows it, as for ``text``.
            worksheet: Leave blanks for the computed values and the gradients.
            digits: The significant digits of each number, from 1 to 17.

        Returns:
            The LaTeX source.

        Examples:
            >>> "f &= x^{2}" in lg.explain(lambda x: x**2, 3.0).latex(document=False)
            True
        """
        with self._presenting(worksheet=worksheet, digits=digits):
            body = latex.body(derive(self._circuit, matrix), self._warnings + self._circuit.notes)
        return latex.document(body) if document else body

    def svg(
        self,
        *,
        unroll: bool = False,
        neurons: bool = False,
        step: int | None = None,
        worksheet: bool | None = None,
        digits: int | None = None,
    ) -> str:
        """The circuit as an SVG picture, with its values and gradients. It needs the ``explain`` extra.

        Args:
            unroll: Draw each step of a scan, under the weights that the steps share. The default is one cell
                with a loop.
            neurons: Draw dense layers outside scans as neurons, with a weight on each edge.
            step: The time step, from 1, whose numbers a cell shows. The default is the step before the last.
                A cell that holds arrays or over 8 variables shows only its formulas unless a step is given.
            worksheet: Leave blanks for the computed values and the gradients.
            digits: The significant digits of each number, from 1 to 17.

        Returns:
            The SVG text, with its font embedded.

        Raises:
            ValueError: If ``unroll`` finds no scan or one of over 6 steps, if ``step`` is no step of a scan,
                or if ``neurons`` is combined with either or finds no layer of up to 8 neurons a side and 36
                weights.
            ImportError: If the ``explain`` extra is not installed.

        Examples:
            >>> lg.explain(lambda x: x**2, 3.0).svg()[:4]
            '<svg'
        """
        is_compact = is_crowded(self._circuit) and not unroll and not neurons and step is None
        with self._presenting(worksheet=worksheet, digits=digits):
            drawing = self._drawing(unroll, neurons, step, MARKED, matrix=is_compact)
            return str(Picture(compact(self._circuit, drawing, still=True) if is_compact else drawing))

    def dot(
        self,
        *,
        unroll: bool = False,
        neurons: bool = False,
        step: int | None = None,
        worksheet: bool | None = None,
        digits: int | None = None,
    ) -> str:
        """The circuit in Graphviz's DOT language, always with its numbers.

        Args:
            unroll: Draw each step of a scan, as for ``svg``.
            neurons: Draw dense layers as neurons, as for ``svg``.
            step: The time step, from 1, whose numbers a cell shows.
            worksheet: Leave blanks for the computed values and the gradients.
            digits: The significant digits of each number, from 1 to 17.

        Returns:
            The DOT source.

        Raises:
            ValueError: If an option does not apply to this function, as for ``svg``.

        Examples:
            >>> lg.explain(lambda x: x**2, 3.0).dot().splitlines()[0]
            'digraph circuit {'
        """
        with self._presenting(worksheet=worksheet, digits=digits):
            return dot(self._drawing(unroll, neurons, step, PLAIN))

    def html(
        self,
        *,
        unroll: bool = False,
        neurons: bool = False,
        step: int | None = None,
        worksheet: bool | None = None,
        digits: int | None = None,
    ) -> str:
        """A page that steps through the forward and the backward pass. It needs the ``explain`` extra.

        The page has every picture that applies. The options choose what it shows first.

        Args:
            unroll: Start with the unrolled scan.
            neurons: Start with the picture of neurons.
            step: The time step, from 1, to start with. Of a scan of over 12 steps, the page has the first 4
                and the last 6.
            worksheet: Leave blanks for the computed values and the gradients.
            digits: The significant digits of each number, from 1 to 17.

        Returns:
            One HTML document that works offline.

        Raises:
            ValueError: If the picture that is asked for does not apply, as for ``svg``, or the page lacks
                ``step``.
            ImportError: If the ``explain`` extra is not installed.

        Examples:
            >>> lg.explain(lambda x: x**2, 3.0).html().splitlines()[0]
            '<!doctype html>'
        """
        view = "circuit"
        if unroll:
            view = "unrolled"
        elif neurons:
            view = "neurons"
        with self._presenting(worksheet=worksheet, digits=digits):
            notes = self._warnings + self._circuit.notes
            return page.page(self._circuit, self.title, notes, view, step)

    def _drawing(
        self, unroll: bool, neurons: bool, step: int | None, style: Style, matrix: bool = False
    ) -> Drawing:
        """The boxes and arrows that the options of ``svg`` ask for, with any warning as a caption."""
        if neurons and (unroll or step is not None):
            raise ValueError("neurons=True draws layers outside a scan, and takes neither unroll nor step")
        drawing = (
            draw_neurons(self._circuit, style)
            if neurons
            else draw(self._circuit, unroll, step, style, matrix)
        )
        for warning in self._warnings:
            drawing.captions += map(note, textwrap.wrap(warning, CAPTION_WIDTH))
        return drawing

    def save(self, path: PathLike, **options: object) -> None:
        """Write a picture, the page or the derivation to a file, replacing any that is there.

        Args:
            path: The file. Its suffix chooses the method: .svg, .html, .tex (``latex``), .dot or .txt
                (``text``).
            **options: Passed on to that method, such as ``worksheet=True`` or ``digits=3``.

        Raises:
            ValueError: If the suffix is none of these, or the method refuses an option.

        Examples:
            >>> lg.explain(lambda x: x**2, 3.0).save("square.tex", document=False)
        """
        methods: list[Callable[..., str]] = [self.svg, self.html, self.latex, self.dot, self.text]
        render = methods[SUFFIXES.index(checked_suffix(path))]
        write_atomically(path, render(**options).encode())

    # Without the explain extra these give None, and a notebook shows the table.

    def _repr_svg_(self) -> str | None:
        with suppress(ImportError):
            return self.svg()
        return None

    def _repr_html_(self) -> str | None:
        """What a notebook shows: the page, or where that may not run, the table and the backward pass."""
        with suppress(ImportError):
            return notebook.inline(self.html(), self.title, f"{self}\n\n{self.text(['Backward'])}")
        return None


def checked_suffix(path: PathLike) -> str:
    """The suffix of ``path`` in lower case. Raises ``ValueError`` unless ``Work.save`` can write it."""
    if (suffix := Path(path).suffix.lower()) not in SUFFIXES:
        raise ValueError(
            f"cannot tell what to write to {path}; end its name with one of {', '.join(SUFFIXES)}"
        )
    return suffix


def _copied(x: PyTree) -> PyTree:
    """A copy of an array that the caller may change freely. A 0-d array becomes a scalar."""
    return np.array(x)[()] if isinstance(x, np.ndarray | np.generic) else x
