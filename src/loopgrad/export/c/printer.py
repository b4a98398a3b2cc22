"""Collects C statements, and the variables and constants that they use. It knows nothing of graphs.

``statements`` and ``products`` call it to print a graph's operations, and ``source`` puts what it has
collected into the files. Variables are named ``v1``, ``v2``... and constant tables ``w0``, ``w1``...

A ``View`` refers to an array that is stored in a C variable, and a ``Formula`` to one whose entries are
computed where they are read. An *operand* is either.
"""

import math
import re
import textwrap
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from loopgrad.export.c.expressions import elementwise
from loopgrad.export.c.library import c_type
from loopgrad.export.c.views import Index, Operand, Shaped, View
from loopgrad.graph.core import Op, Shape

MOST_ON_STACK = 2048  # bytes of one array; larger ones lie in the state
INDENT = "    "
_LINE_WIDTH = 120
_COUNTER_NAMES = "ijklmn"
_DECLARATION = re.compile(r"\w+ (?P<name>v\d+)(\[\d+\])?;$", re.MULTILINE)


class Field(NamedTuple):
    """A member of a C struct: an array of ``size`` entries, or a plain number if that is None."""

    name: str
    dtype: np.dtype
    size: int | None

    def declaration(self) -> str:
        brackets = "" if self.size is None else f"[{self.size}]"
        return f"{c_type(self.dtype)} {self.name}{brackets};"


class Table(NamedTuple):
    """A constant array of the source file, such as a weight."""

    name: str
    values: np.ndarray


class Printer:
    """The statements of a function that is being printed.

    Attributes:
        work_fields: The variables that are too large for the stack, and so lie in ``state->work``.
        depth: How many ``loop`` blocks are open.
    """

    def __init__(self) -> None:
        self.work_fields: list[Field] = []
        self.depth = 0
        self._lines: list[str] = []
        self._tables: dict[Hashable, Table] = {}
        self._variable_count = 0

    # Statements

    def line(self, text: str) -> None:
        """Adds one line of C, indented for the loops that are open."""
        self._lines.append(INDENT * (self.depth + 1) + text)

    @contextmanager
    def loop(self, head: str) -> Iterator[None]:
        """Puts the statements of a ``with`` block inside ``for (head) { }``."""
        self.line(f"for ({head}) {{")
        self.depth += 1
        yield
        self.depth -= 1
        self.line("}")

    def for_each(self, shape: Shape, statement: Callable[[Index], str]) -> None:
        """Prints a loop nest that runs ``statement(index)`` for every index of a shape, in row-major order.

        An axis of size 1 gets no loop.
        """
        if 0 in shape:
            return
        index, loops = [], 0
        for size in shape:
            if size == 1:
                index.append("0")
                continue
            i = _COUNTER_NAMES[loops] if loops < len(_COUNTER_NAMES) else f"i{loops + 1}"
            self.line(INDENT * loops + f"for (int {i} = 0; {i} < {size}; {i}++)")
            index.append(i)
            loops += 1
        self.line(INDENT * loops + statement(index) + ";")

    def assign(self, target: View, source: Operand, combine: Op | None = None) -> None:
        """Prints ``target[...] = source``, or ``target[...] = combine(target, source)``."""

        def statement(index: Index) -> str:
            entry, new = target.at(index), source.at(index)
            return f"{entry} = {elementwise(combine, target.dtype, entry, new) if combine else new}"

        self.for_each(target.shape, statement)

    def take_code(self) -> str:
        """The statements so far, with long lines wrapped. The next statement starts a new function."""
        code, self._lines = "\n".join(self._lines), []
        # A variable that is only ever assigned to would draw a warning, unless it is cast to void.
        without_assignments = re.sub(r"(?m)^ *v\d+", "", code)
        mentions = Counter(re.findall(r"\bv\d+\b", without_assignments))

        def silenced(declaration: re.Match[str]) -> str:
            is_read = mentions[declaration["name"]] > 1
            return declaration[0] if is_read else f"{declaration[0]} (void){declaration['name']};"

        return "\n".join(map(_wrapped, _DECLARATION.sub(silenced, code).splitlines()))

    # Variables and constants

    def variable(self, like: Shaped, source: Operand | None = None) -> View:
        """Declares a variable with the shape and dtype of ``like``, and assigns any ``source`` to it."""
        self._variable_count += 1
        name, size = f"v{self._variable_count}", math.prod(like.shape)
        field = Field(name, like.dtype, None if size == 1 else max(size, 1))  # C has no empty arrays
        if size * like.dtype.itemsize > MOST_ON_STACK:
            self.work_fields.append(field)
            name = f"state->work.{name}"
        else:
            self.line(field.declaration())
        view = View.contiguous(name, like, is_scalar=size == 1)
        if source is not None:
            self.assign(view, source)
        return view

    def copy(self, source: Operand) -> View:
        """A new, contiguous variable with the entries of ``source``."""
        return self.variable(source, source)

    def zeros(self, like: Shaped) -> View:
        """Declares a variable with the shape and dtype of ``like``, and fills it with zeros."""
        return self.variable(like, self.constant(like.dtype.type(0)))

    def stored(self, x: Operand) -> View:
        """``x`` in memory: a view as it is, or a formula computed into a new variable.

        Callers use it before they slice an operand, or read its entries more than once.
        """
        return x if isinstance(x, View) else self.copy(x)

    def constant(self, value: ArrayLike) -> View:
        """A view of a constant. Equal arrays share a table, and an array of one repeated number needs none:
        that number is written wherever it is used."""
        array = np.asarray(value)
        entries, content = array.ravel(), array.tobytes()
        key = (array.shape, c_type(array.dtype), content)
        if content == entries[:1].tobytes() * array.size:
            return View("", array.dtype, np.broadcast_to(0, array.shape), values=entries[:1])
        table = self._tables.setdefault(key, Table(f"w{len(self._tables)}", array))
        return replace(View.contiguous(table.name, array), values=entries)

    def tables_read_by(self, code: str) -> list[Table]:
        """The tables that some code reads. Others may have been made, and then laid out anew or inlined."""
        return [table for table in self._tables.values() if f"{table.name}[" in code]


def _wrapped(line: str) -> str:
    """A line of C, broken at spaces to fit ``_LINE_WIDTH``, but never inside a subscript."""
    unbreakable_space = "\0"
    line = re.sub(r"\[.*?\]", lambda subscript: subscript[0].replace(" ", unbreakable_space), line)
    indent = " " * (len(line) - len(line.lstrip())) + INDENT
    lines = textwrap.fill(
        line, _LINE_WIDTH, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )
    return lines.replace(unbreakable_space, " ")
