"""Prints a product of two arrays (an einsum) as loops that a C compiler can vectorise.

A compiler may not reorder a floating-point sum, so the innermost loop never runs along a summed axis. It runs
along the result, and adds a few terms to each entry. For ``out = x @ w``, with w of shape (9, 8):

    for (int i = 0; i < 8; i++)
        out[i] = x[0] * w[i];
    for (int i = 0; i < 2; i++)
        for (int j = 0; j < 8; j++)
            out[j] = out[j] + x[4 * i + 1] * w[32 * i + j + 8] + ... + x[4 * i + 4] * w[32 * i + j + 32];
"""

from dataclasses import replace

import numpy as np

from loopgrad.export.c.expressions import multiply_add
from loopgrad.export.c.printer import Printer
from loopgrad.export.c.views import Index, View
from loopgrad.graph.core import Node
from loopgrad.graph.numerics import labels

TERMS = 4  # that are added to an entry between loading and storing it


def print_product(printer: Printer, node: Node, a: View, b: View) -> View:
    """Prints the einsum ``node`` of ``a`` and ``b``, and gives its result."""
    a_labels, b_labels, out_labels = labels(node.params["spec"])
    loops = _loop_sizes(dict(zip(a_labels + b_labels, a.shape + b.shape)), out_labels)
    summed_axes = [i for i, (label, n) in enumerate(loops.items()) if label not in out_labels and n > 1]

    # The first terms overwrite the result where they can: a call of memset would cost more than they do.
    overwrites = len(summed_axes) < 2
    result = printer.variable(node) if overwrites and a.positions.size else printer.zeros(node)
    a = _along_loops(printer, a, a_labels, loops)
    b = _along_loops(printer, b, b_labels, loops)
    out = _along_loops(printer, result, out_labels, loops)
    if not summed_axes:
        _add_terms(printer, out, [(a, b)], overwrites)
        return result

    axis = summed_axes[-1]

    def add_slices(parts: list[slice], overwrite: bool) -> None:
        factors = [(a.sliced(axis, part), b.sliced(axis, part)) for part in parts]
        _add_terms(printer, out.sliced(axis, parts[0]), factors, overwrite)

    # One loop nest takes the first 1 to TERMS terms, and another takes the rest, TERMS at a time.
    term_count = out.shape[axis]
    first_count = term_count % TERMS or TERMS
    add_slices([slice(k, k + 1) for k in range(first_count)], overwrites)
    if term_count > first_count:
        add_slices([slice(first_count + k, None, TERMS) for k in range(TERMS)], overwrite=False)
    return result


def _loop_sizes(sizes: dict[str, int], out_labels: str) -> dict[str, int]:
    """The labels' sizes in the order of the loops: the result's other axes, the summed axes, and innermost
    the result's last axis of more than one entry."""
    innermost = [label for label in out_labels if sizes[label] > 1][-1:] or list(out_labels[-1:])
    outer = [label for label in out_labels if label not in innermost]
    summed = [label for label in sizes if label not in out_labels]
    return {label: sizes[label] for label in outer + summed + innermost}


def _along_loops(printer: Printer, x: View, own_labels: str, loops: dict[str, int]) -> View:
    """A view of ``x`` with one axis for each loop, in their order. It repeats along those that x lacks."""
    order = [own_labels.index(label) for label in loops if label in own_labels]
    x = replace(x, positions=x.positions.transpose(order))
    if x.values is not None and not x.offset:  # a weight is stored in the order in which it is read
        x = printer.constant(x.values[x.positions])
    lacking = [i for i, label in enumerate(loops) if label not in own_labels]
    return replace(x, positions=np.expand_dims(x.positions, lacking)).broadcast_to(list(loops.values()))


def _add_terms(printer: Printer, out: View, factors: list[tuple[View, View]], overwrite: bool) -> None:
    """Prints one loop nest that adds the product of each pair of factors to ``out``, or stores their sum."""

    def statement(index: Index) -> str:
        total = None if overwrite else out.at(index)
        for x, y in factors:
            total = multiply_add(x.at(index), y.at(index), total, out.dtype)
        return f"{out.at(index)} = {total}"

    printer.for_each(out.shape, statement)
