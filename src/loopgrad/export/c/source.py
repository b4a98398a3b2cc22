"""Puts together the text of ``NAME.h`` and ``NAME.c`` for a stream. It is the last stage of a C export.

A *stream* (``export.streams``) is a model as a function that carries a state from call to call.
"""

import math
import re
import textwrap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from loopgrad.export.c import templates
from loopgrad.export.c.guards import ERROR_BITS, accepts_samples, guarded_step
from loopgrad.export.c.library import c_type, definitions, literal, string
from loopgrad.export.c.lowering import trace_one_step
from loopgrad.export.c.printer import INDENT, Field, Printer, Table
from loopgrad.export.c.statements import print_step
from loopgrad.export.c.views import ArrayType, View
from loopgrad.export.streams import Stream
from loopgrad.graph.core import Node

_NUMBERS_IN_A_LINE = 8


@dataclass(frozen=True)
class Footprint:
    """The memory that exported C needs for its data. Its machine code and its stack come on top.

    Attributes:
        weight_bytes: The constant arrays, which can stay in flash memory.
        state_bytes: ``sizeof(NAME_state)``, the RAM of one stream, with the large working arrays in it.

    Examples:
        >>> lg.export.to_c(lg.nn.GRU(3, 8), "gru.c")
        Footprint(weight_bytes=1248, state_bytes=36)
    """

    weight_bytes: int
    state_bytes: int


class Files(NamedTuple):
    """The text of an export's two files, and the memory that they need."""

    header: str
    source: str
    footprint: Footprint


class _Packed:
    """The leaves of x or of y, which lie one after another in one C array.

    Attributes:
        views: Each leaf's part of the array.
        size_macro: The value of the macro that counts the array's entries, with a comment on their order.
    """

    def __init__(self, name: str, leaves: Mapping[str, Node], dtype: np.dtype) -> None:
        self.views: list[View] = []
        size, parts = 0, []
        for leaf_name, leaf in zip(_identifiers(leaves), leaves.values()):
            self.views.append(View.contiguous(name, ArrayType(leaf.shape, dtype), first=size))
            size += math.prod(leaf.shape)
            parts.append(f"{leaf_name} {[n for n in leaf.shape if n != 1] or [1]}")
        order = ": " + ", then ".join(parts) if len(parts) > 1 else ""
        self.size_macro = f"{size} /* numbers in one {name}{order} */"


def make_files(stream: Stream, header_path: Path, macros: Mapping[str, int]) -> Files:
    """The C of one row of a stream. The header's name prefixes all that it declares, with any ``macros``."""
    (name,) = _identifiers([header_path.stem])
    step = trace_one_step(stream)
    x_type = np.result_type(*[x.dtype for x in step.x.values()])
    y_type = x_type if x_type.kind == "f" else np.result_type(bool, *[y.dtype for y in step.y.values()])
    x, y = _Packed("x", step.x, x_type), _Packed("y", step.y, y_type)

    printer = Printer()
    state, state_views = {}, []
    for field_name, first in zip(_identifiers(step.initial_state), step.initial_state.values()):
        state[Field(field_name, first.dtype, max(first.size, 1) if first.ndim else None)] = first
        state_views.append(View.contiguous(f"state->{field_name}", first, is_scalar=first.ndim == 0))
        printer.assign(state_views[-1], printer.constant(first))
    printer.line("state->error = 0;")
    reset_code = printer.take_code()

    # x is copied first, since the caller may pass the same array as y.
    x_copies = [printer.variable(node, view) for node, view in zip(step.x.values(), x.views)]
    print_step(printer, step.graph, [*state_views, *x_copies], state_views, y.views)
    step_code = guarded_step(printer.take_code(), name, stream.accepts, x_type, y_type, state)

    words = {"name": name, "x": c_type(x_type), "y": c_type(y_type)}
    more_declared, more_defined = _string_arrays(name, stream.meta)
    if stream.needs_whole_sequence:
        head = templates.CLASSIFY_HEAD.substitute(words)
        accepted = accepts_samples(stream.accepts, x_type, "xs", f"steps * {name}_INPUTS")
        comment = "/* Resets, and gives the y of a whole sequence. A step gives that of all steps so far. */"
        more_declared.insert(0, f"{comment}\n{head};")
        more_defined.insert(0, head + templates.CLASSIFY_BODY.substitute(words, accepted=accepted))

    whole_numbers = {key.upper(): n for key, n in stream.meta.items() if type(n) is int}
    all_macros = {"INPUTS": x.size_macro, "OUTPUTS": y.size_macro, **macros, **whole_numbers, **ERROR_BITS}
    header = templates.HEADER.substitute(
        words,
        macros=_macro_lines(name, all_macros),
        fields=_field_lines(list(state), printer.work_fields),
        more="".join(f"{text}\n" for text in more_declared),
    )
    tables = printer.tables_read_by(step_code + reset_code)
    source = templates.SOURCE.substitute(
        words,
        header=header_path.name,
        functions="\n\n".join(definitions(step_code)),
        constants="\n\n".join(map(_table_definition, tables)),
        step=step_code,
        reset=reset_code,
        more="".join(f"\n{text}" for text in more_defined),
    )
    weight_bytes = sum(table.values.nbytes for table in tables)
    return Files(header, source, Footprint(weight_bytes, _state_bytes(list(state), printer.work_fields)))


def _identifiers(names: Iterable[str]) -> list[str]:
    """Users' names as distinct C identifiers, with only ASCII letters, digits and single underscores.

    If any two would then be equal, all are numbered.
    """
    plain = [re.sub(r"[\W_]+", "_", name, flags=re.ASCII).strip("_") for name in names]
    return plain if len(set(plain)) == len(plain) else [f"{name}_{i}" for i, name in enumerate(plain)]


def _macro_lines(name: str, macros: Mapping[str, object]) -> str:
    """A ``#define`` for each macro, such as ``amp_INPUTS``, and another in capitals, ``AMP_INPUTS``."""
    lines = [f"#define {name}_{key} {value}" for key, value in macros.items()]
    if name != name.upper():
        lines += [f"#define {name.upper()}_{key} {name}_{key}" for key in macros]
    return "\n".join(lines)


def _field_lines(state: list[Field], work: list[Field]) -> str:
    """The C declarations of the members of the struct ``NAME_state``, all but its last, ``error``.

    ``state`` has the stream's own fields. ``work`` has the temporary arrays that are too large for the stack,
    which go in a nested struct.
    """
    lines = [field.declaration() for field in state]
    if work:
        lines.append("struct { /* what is too large for the stack */")
        lines += [INDENT + field.declaration() for field in work]
        lines.append("} work;")
    return textwrap.indent("\n".join(lines), INDENT)


def _state_bytes(state: list[Field], work: list[Field]) -> int:
    """``sizeof(NAME_state)`` with its padding, for the ``Footprint`` that an export reports.

    ``state`` has the stream's own fields, and ``work`` the arrays that are too large for the stack. No C
    compiler is needed, since NumPy aligns a structured dtype as C does.
    """

    def struct(fields: list[Field]) -> np.dtype:
        return np.dtype([(field.name, field.dtype, (field.size or 1,)) for field in fields], align=True)

    return struct(
        [*state, Field("work", struct(work), None), Field("error", np.dtype(np.intc), None)]
    ).itemsize


def _table_definition(table: Table) -> str:
    """The definition of a constant array, with its shape in a comment."""
    values = table.values
    numbers = [literal(x) for x in values.ravel()]
    rows = [
        ", ".join(numbers[i : i + _NUMBERS_IN_A_LINE]) for i in range(0, len(numbers), _NUMBERS_IN_A_LINE)
    ]
    head = (
        f"static const {c_type(values.dtype)} {table.name}[{values.size}] ALIGNED = {{ /* {values.shape} */"
    )
    return "\n".join([head, textwrap.indent(",\n".join(rows), INDENT), "};"])


def _string_arrays(name: str, meta: Mapping[str, object]) -> tuple[list[str], list[str]]:
    """The declarations and definitions of each list of texts in a model's meta, such as ``NAME_labels``."""
    declared, defined = [], []
    for key, texts in meta.items():
        if isinstance(texts, list) and texts and all(isinstance(text, str) for text in texts):
            head = f"const char *const {name}_{key}[{len(texts)}]"
            declared.append(f"extern {head}; /* UTF-8 */")
            defined.append(
                f"{head} = {{\n" + "".join(f"{INDENT}{string(text)},\n" for text in texts) + "};\n"
            )
    return declared, defined
