"""``Work``, the result of ``lg.explain``: values and gradients by name, with the circuit and the derivation.

The function is run when a ``Work`` is created. The circuit is built on first use, and a derivation for each
output, under that output's settings.
"""

import shutil
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Unpack

from loopgrad.pytree import PyTree
from loopgrad.show import latex, notebook, page, running
from loopgrad.show.circuit.wiring import MOST_STATES
from loopgrad.show.formulas.styles import MARKED, PLAIN, Style
from loopgrad.show.language import message, translate, wrap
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
from loopgrad.show.quantities import Quantities, Quantity
from loopgrad.show.settings import DEFAULTS, Options, Settings, current, presenting
from loopgrad.show.table import table
from loopgrad.show.worksheet import derive
from loopgrad.storage import PathLike, write_atomically

__all__ = ["Quantity", "Work", "checked_suffix"]

SUFFIXES = (".svg", ".html", ".tex", ".dot", ".txt")
CAPTION_WIDTH = 110  # characters in a line of a picture's caption


class Work(Quantities):
    """The values and gradients of one run of a function, with their circuit and derivation.

    ``lg.explain`` returns it. It is a read-only mapping from the names of the function's arguments and
    variables to a ``Quantity`` each. ``print(work)`` shows a table of formulas, values and gradients, and a
    notebook shows the page that steps through both passes.

    Each output takes three settings. Where they are left out, they are those given to ``lg.explain``.

    - ``worksheet=True`` leaves blanks for the computed values and the gradients.
    - ``digits`` is the number of significant digits of each number, from 1 to 17.
    - ``language`` is that of our own words: "en" for English, which is the default, or "ko" for Korean.

    Attributes:
        value: The function's result.
        origin: A sentence that says where a NaN or an infinity began, or None if the result and the gradients
            are finite. The table, the pictures, the page and the LaTeX repeat it.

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
        self,
        f: running.Function,
        arguments: running.Arguments,
        title: str | None = None,
        settings: Settings = DEFAULTS,
        name: str | None = None,
    ) -> None:
        super().__init__(as_scans(running.run_for_all(f, arguments), most_states=MOST_STATES))
        self._title, self._settings, self._name = title, settings, name
        self._origins: dict[str, str | None] = {}
        """The sentence on where a NaN began, in each language that has been asked for."""
        with self._presenting():
            self.origin = self._origin()

    def _presenting(self, **settings: Unpack[Options]) -> AbstractContextManager[None]:
        """A block in which an output is written with these settings, and with the defaults for the rest."""
        return presenting(self._settings.changed(**settings))

    @property
    def title(self) -> str:
        """The heading of the page. It may be set."""
        with self._presenting():
            return self._heading()

    @title.setter
    def title(self, title: str) -> None:
        self._title = title

    def _heading(self) -> str:
        """The title that was given, or else one in the current language."""
        if self._title is not None:
            return self._title
        if self._name in (None, "<lambda>"):
            return translate("The gradient of a function")
        return translate("The gradient of {name}", name=self._name)

    def _origin(self) -> str | None:
        """Where a NaN or an infinity began, in the current language; None if there is none."""
        language = current().language
        if language not in self._origins:
            origin = search(self._run)
            words = str(origin) if origin else None
            if origin and origin.step is not None:
                recount = message("Counted from 1, as the steps are shown, that is step {step}.")
                words = f"{origin} {translate(recount, step=origin.step + 1)}"
            self._origins[language] = words
        return self._origins[language]

    # Marking

    def check(
        self, answers: Mapping[str, PyTree], rtol: float | None = None, *, language: str | None = None
    ) -> Marks:
        """Mark gradients that were derived by hand, and find the first slip in the backward pass.

        A usual slip, such as a sign or a term that was not carried back through time, is named only if the
        backward pass gives the claimed numbers when it is run again with that slip made.

        Args:
            answers: A dict from the names of any arguments or variables to their claimed gradients. For a
                state, give its delta at each step: a list or an array in time order, with or without the
                initial state's, or a dict by step, counted from 1. None and ``...`` are blanks.
            rtol: The share of a gradient by which an answer may be off. By default, an answer passes if it is
                right to four significant digits or to four decimals, or to the ``digits`` of ``lg.explain``.
            language: That of the marks and the comments. By default it is the one given to ``lg.explain``.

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
        # Not the digits of a handout, with which a wrong answer could look like the right one.
        with presenting(Settings(language=self._settings.language).changed(language=language)):
            return check(self, answers, rtol, self._settings.digits)

    # Tables, derivations and pictures

    @property
    def _warnings(self) -> list[str]:
        """The sentence on where a NaN or an infinity began, if any, as a list to add to an output's notes.

        A worksheet has none, since it would give answers away.
        """
        origin = self.origin and not current().worksheet and self._origin()
        return [origin] if origin else []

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
        **settings: Unpack[Options],
    ) -> str:
        """The derivation as plain text.

        Args:
            sections: Which of "Given", "Forward" and "Backward" to include, by these names in any language.
            matrix: Write whole arrays in place of entries where a formula allows it, as in ``dL/dx = dL/df
                Wᵀ``, and leave out the local slopes there.
            **settings: Any of ``worksheet``, ``digits`` and ``language``, as the class describes them.

        Returns:
            The sections under their headings, wrapped to about 100 columns.

        Examples:
            >>> print(lg.explain(lambda x, y: x * y, 2.0, 5.0).text(["Forward"]))
            Forward
                f = x y = 2 · 5 = 10
        """
        with self._presenting(**settings):
            return derive(self._circuit, matrix).text(sections)

    def latex(
        self,
        document: bool = True,
        *,
        matrix: bool = False,
        **settings: Unpack[Options],
    ) -> str:
        """The derivation as LaTeX.

        Args:
            document: Give a whole document for pdfLaTeX. If False, give only the body, which needs amsmath.
                Korean needs kotex too.
            matrix: Write whole arrays in place of entries where a formula allows it, as for ``text``.
            **settings: Any of ``worksheet``, ``digits`` and ``language``, as the class describes them.

        Returns:
            The LaTeX source.

        Examples:
            >>> "f &= x^{2}" in lg.explain(lambda x: x**2, 3.0).latex(document=False)
            True
        """
        with self._presenting(**settings):
            body = latex.body(derive(self._circuit, matrix), self._warnings + self._circuit.notes)
            return latex.document(body) if document else body

    def svg(
        self,
        *,
        unroll: bool = False,
        neurons: bool = False,
        step: int | None = None,
        **settings: Unpack[Options],
    ) -> str:
        """The circuit as an SVG picture, with its values and gradients. It needs the ``explain`` extra.

        Args:
            unroll: Draw each step of a scan, under the weights that the steps share. The default is one cell
                with a loop.
            neurons: Draw dense layers outside scans as neurons, with a weight on each edge.
            step: The time step, from 1, whose numbers a cell shows. The default is the step before the last.
                A cell that holds arrays or over 8 variables shows only its formulas unless a step is given.
            **settings: Any of ``worksheet``, ``digits`` and ``language``, as the class describes them.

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
        with self._presenting(**settings):
            drawing = self._drawing(unroll, neurons, step, MARKED, matrix=is_compact)
            return str(Picture(compact(self._circuit, drawing, still=True) if is_compact else drawing))

    def dot(
        self,
        *,
        unroll: bool = False,
        neurons: bool = False,
        step: int | None = None,
        **settings: Unpack[Options],
    ) -> str:
        """The circuit in Graphviz's DOT language, always with its numbers.

        Args:
            unroll: Draw each step of a scan, as for ``svg``.
            neurons: Draw dense layers as neurons, as for ``svg``.
            step: The time step, from 1, whose numbers a cell shows.
            **settings: Any of ``worksheet``, ``digits`` and ``language``, as the class describes them.

        Returns:
            The DOT source.

        Raises:
            ValueError: If an option does not apply to this function, as for ``svg``.

        Examples:
            >>> lg.explain(lambda x: x**2, 3.0).dot().splitlines()[0]
            'digraph circuit {'
        """
        with self._presenting(**settings):
            return dot(self._drawing(unroll, neurons, step, PLAIN))

    def html(
        self,
        *,
        unroll: bool = False,
        neurons: bool = False,
        step: int | None = None,
        **settings: Unpack[Options],
    ) -> str:
        """A page that steps through the forward and the backward pass. It needs the ``explain`` extra.

        The page has every picture that applies. The options choose what it shows first.

        Args:
            unroll: Start with the unrolled scan.
            neurons: Start with the picture of neurons.
            step: The time step, from 1, to start with. Of a scan of over 12 steps, the page has the first 4
                and the last 6.
            **settings: Any of ``worksheet``, ``digits`` and ``language``, as the class describes them.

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
        with self._presenting(**settings):
            notes = self._warnings + self._circuit.notes
            return page.page(self._circuit, self._heading(), notes, view, step)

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
            drawing.captions += map(note, wrap(warning, CAPTION_WIDTH))
        return drawing

    def save(self, path: PathLike, **options: object) -> None:
        """Write a picture, the page or the derivation to a file, replacing any that is there.

        Args:
            path: The file. Its suffix chooses the method: .svg, .html, .tex (``latex``), .dot or .txt
                (``text``).
            **options: Passed on to that method, such as ``worksheet=True`` or ``language="ko"``.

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
