"""C99 for one row of a stream: a header, and a source file with the weights inside.

``lowering`` makes the graph of one step, ``statements`` prints it, and ``library`` has what that calls.
"""

import math
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from string import Template
from typing import Any

import numpy as np

from loopgrad import nn
from loopgrad.export import streams
from loopgrad.export.c.library import c_type, definitions, string
from loopgrad.export.c.lowering import one_step, remembering
from loopgrad.export.c.statements import Array, Formula, Printer, array
from loopgrad.export.program import Refused, exporting
from loopgrad.storage import PathLike, write_atomically

MAX_STEPS = 1024

_HEADER = Template("""\
/* Written by loopgrad. The code allocates nothing, takes no lock, and needs only libm. */
#ifndef ${name}_H_INCLUDED
#define ${name}_H_INCLUDED

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

$macros

/* All that changes. Each stream needs its own, and ${name}_reset before its first step. */
typedef struct {
$fields
    int error; /* not 0 once an index was out of range or a check failed, until the next reset */
} ${name}_state;

void ${name}_reset(${name}_state *state);
/* Reads one x and writes one y. They may be the same array. */
void ${name}_step(${name}_state *state, const $x *x, $y *y);
/* The same for many steps, whose xs and ys lie one after another. */
void ${name}_run(${name}_state *state, const $x *xs, $y *ys, size_t steps);
$more
#ifdef __cplusplus
}
#endif

#endif
""")
_SOURCE = Template("""\
/* Written by loopgrad. For speed, compile with -O3 and for your processor (-march=native). */
#include "$header"

#include <float.h>
#include <math.h>
#include <string.h>

/* A decaying state reaches subnormal numbers, on which an x86 stalls. It is told to take them as 0 during
   each call. Elsewhere the state is flushed after each step. */
#if defined(__SSE2_MATH__) || (defined(_M_X64) && !defined(_M_ARM64EC))
#include <xmmintrin.h>
#define FLUSHES_ITSELF 0x8040u
#endif

#ifdef __GNUC__
#define ALIGNED __attribute__((aligned(64)))
#else
#define ALIGNED
#endif

$functions

$constants

static void advance(${name}_state *state, const $x *x, $y *y) {
    (void)state, (void)x, (void)y;
$step
}

void ${name}_reset(${name}_state *state) {
$reset
}

void ${name}_run(${name}_state *state, const $x *xs, $y *ys, size_t steps) {
#ifdef FLUSHES_ITSELF
    const unsigned mode = _mm_getcsr();
    _mm_setcsr(mode | FLUSHES_ITSELF);
#endif
    for (size_t t = 0; t < steps; t++)
        advance(state, xs + t * ${name}_INPUTS, ys + t * ${name}_OUTPUTS);
#ifdef FLUSHES_ITSELF
    _mm_setcsr(mode);
#endif
}

void ${name}_step(${name}_state *state, const $x *x, $y *y) {
    ${name}_run(state, x, y, 1);
}
$more""")
_CLASSIFY = Template("void ${name}_classify(${name}_state *state, const $x *xs, $y *y, size_t steps)")
_CLASSIFY_BODY = Template(""" {
    ${name}_reset(state);
    if (steps >= 1 && steps <= ${name}_MAX_STEPS) {
        memcpy(state->state_seen, xs, (steps - 1) * ${name}_INPUTS * sizeof *xs);
        state->state_count = (int64_t)steps - 1;
        ${name}_step(state, xs + (steps - 1) * ${name}_INPUTS, y);
    } else {
        state->error = 1;
        for (int i = 0; i < ${name}_OUTPUTS; i++)
            y[i] = NAN;
    }
}
""")


def to_c(model: Any, path: PathLike, *, max_steps: int = MAX_STEPS) -> None:
    """Writes ``NAME.c`` and ``NAME.h`` for a trained model or a recurrent layer; ``path`` is ``NAME.c``.

    A model that classifies whole sequences gets room for ``max_steps``.
    """
    with exporting("C"):
        if isinstance(model, nn.Recurrent) and model.bidirectional:
            raise Refused("a bidirectional layer needs the whole sequence, so it cannot take one step")
        if not 1 <= max_steps <= 100_000:
            raise ValueError(f"max_steps must be from 1 to 100,000, not {max_steps:,}")
        stream = streams.of_model(model, "c")
        if stream.whole:
            _write(remembering(stream, max_steps), Path(path), {"MAX_STEPS": max_steps})
        else:
            _write(stream, Path(path), {})


def step_to_c(
    step: Callable[[Any, Any], Any], init: Any, xs: Any, path: PathLike, *, batched: bool = True
) -> None:
    """As ``to_c``, for one row of ``scan(step, init, xs)``, whose arguments are as for ``step_to_onnx``.

    ``NAME_reset`` gives the state in the first row of ``init``.
    """
    with exporting("C"):
        _write(streams.of_step(step, init, xs, False, batched), Path(path), {})


def files(path: PathLike) -> tuple[Path, Path]:
    """The source and the header."""
    path = Path(path)
    if path.suffix != ".c" or not re.fullmatch(r"[A-Za-z][\w .+-]*", path.stem, re.ASCII):
        raise ValueError(
            f"the file's name gives the functions theirs, so it must be such as my_model.c, not {path.name!r}"
        )
    return path, path.with_suffix(".h")


def _identifiers(names: Iterable[str]) -> list[str]:
    plain = [re.sub(r"[\W_]+", "_", name, flags=re.ASCII).strip("_") for name in names]
    return plain if len(set(plain)) == len(plain) else [f"{name}_{i}" for i, name in enumerate(plain)]


def _flat(name: str, leaves: list[Any], dtype: np.dtype) -> tuple[list[Array], int]:
    """Each leaf's place in the one array that holds them all, and that array's size."""
    starts = np.cumsum([0, *[math.prod(x.shape) for x in leaves]]).tolist()
    return [array(name, Formula(x.shape, dtype, str), start) for x, start in zip(leaves, starts)], starts[-1]


def _layout(names: Iterable[str], places: list[Array]) -> str:
    sizes = [
        f"{name} {[n for n in x.shape if n != 1] or [1]}" for name, x in zip(_identifiers(names), places)
    ]
    return ": " + ", then ".join(sizes) if len(sizes) > 1 else ""


def _write(stream: streams.Stream, path: Path, macros: dict[str, Any]) -> None:
    source, header = files(path)
    (name,) = _identifiers([path.stem])
    graph, first, x_leaves, y_names = one_step(stream)
    inputs, outputs = list(x_leaves.values()), graph.outputs[len(first) :]
    x_type = np.result_type(*[x.dtype for x in inputs])
    y_type = x_type if x_type.kind == "f" else np.result_type(bool, *[y.dtype for y in outputs])
    (xs, reads), (ys, writes) = _flat("x", inputs, x_type), _flat("y", outputs, y_type)

    printer, fields, state = Printer(), [], []
    for field, leaf in zip(_identifiers(first), first.values()):
        size = f"[{max(leaf.size, 1)}]" if leaf.ndim else ""
        fields.append(f"{c_type(leaf.dtype)} {field}{size};")
        state.append(array(f"state->{field}", leaf, is_scalar=not leaf.ndim))
        printer.assign(state[-1], printer.constant(leaf))
    printer.line("state->error = 0;")
    reset = printer.taken()

    own = list(map(printer.variable, inputs, xs))  # a copy, since y may overwrite x
    printer.step(graph, [*state, *own], state, ys)
    step = printer.taken()
    if y_type.kind == "f" and "&state->error" in step:
        printer.each((writes,), lambda index: f"if (state->error) y[{index[0]}] = NAN")
        step += "\n" + printer.taken()
    if printer.fields:
        fields += [
            "struct { /* what is too large for the stack */",
            *[f"    {x}" for x in printer.fields],
            "} work;",
        ]

    words = {"name": name, "x": c_type(x_type), "y": c_type(y_type), "header": header.name}
    macros = {
        "INPUTS": f"{reads} /* numbers in one x{_layout(x_leaves, xs)} */",
        "OUTPUTS": f"{writes} /* numbers in one y{_layout(y_names, ys)} */",
        **macros,
        **{key.upper(): n for key, n in stream.meta.items() if type(n) is int},
    }
    defines = [f"#define {name}_{key} {value}" for key, value in macros.items()]
    defines += [f"#define {name.upper()}_{key} {name}_{key}" for key in macros if name != name.upper()]
    declared, defined = [], []
    if stream.whole:
        declared.append(
            "/* Resets, and gives the y of a whole sequence. A step gives that of all steps so far. */"
        )
        declared.append(_CLASSIFY.substitute(words) + ";")
        defined.append(_CLASSIFY.substitute(words) + _CLASSIFY_BODY.substitute(words))
    for key, texts in stream.meta.items():
        if isinstance(texts, list) and texts and all(isinstance(text, str) for text in texts):
            head = f"const char *const {name}_{key}[{len(texts)}]"
            declared.append(f"extern {head}; /* UTF-8 */")
            defined.append(f"{head} = {{\n" + "".join(f"    {string(text)},\n" for text in texts) + "};\n")

    words |= {"macros": "\n".join(defines), "fields": "\n".join(f"    {x}" for x in fields)}
    words |= {"functions": "\n\n".join(definitions(step).values()), "step": step, "reset": reset}
    words |= {"constants": "\n\n".join(printer.constants(step + reset))}
    write_atomically(header, _HEADER.substitute(words, more="".join(f"{x}\n" for x in declared)).encode())
    write_atomically(source, _SOURCE.substitute(words, more="".join(f"\n{x}" for x in defined)).encode())
