"""The machine code of a region: one pass over arrays whose sizes and strides it is given when it runs."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from loopgrad.compiler.codegen import elementwise
from loopgrad.compiler.codegen.ir import F32, F64, I32, I64, POINTER, Module, Register, Type, Variable
from loopgrad.compiler.codegen.native import NativeFunction
from loopgrad.compiler.codegen.table import Words, report, share
from loopgrad.compiler.lowering.instructions import Compute, Value, View, Write
from loopgrad.compiler.lowering.lower import neutral
from loopgrad.compiler.target import Target
from loopgrad.graph import ops
from loopgrad.graph.core import Op, Shape

GRAIN = 64  # entries of a single axis that go to one task together
MOST_MAPS = 2048
_GIVEN = ("size", "stride")  # the parameters that are words of the table, since T or B may set them


class Line(NamedTuple):
    """One value of a map. With a ``step`` it is a load, or a store of the first of ``args``; the next is an
    index. Else it is ``op(*args)``."""

    dtype: np.dtype
    args: tuple[int, ...] = ()
    op: Op | None = None  # of a store: how it combines with what is there
    params: tuple[tuple[str, Any], ...] = ()
    step: int | None = None  # of its array along the inner axis: 0, 1, or 2 for any other
    stores: bool = False
    given: tuple[str, ...] = ()


@dataclass
class Map:
    """A region as its code, which is ``lines`` in so many loops, and what that code is called with."""

    shape: Shape
    lines: list[Line]
    arrays: list[View]  # one for each load and store
    numbers: list[int]
    checks: list[Compute]
    fills: list[Write]
    """The reductions whose targets must first be set to their neutral value."""


def as_map(body: Sequence[Compute | Write], stored: set[Value]) -> Map:
    """Of what ``body`` computes, only ``stored`` goes to memory."""
    axes = _loops(body)
    result = Map(tuple(size for _, size in axes), [], [], [], [], [])
    known: dict[Any, int] = {}

    def add(line: Line, params: dict[str, Any], view: View | None = None) -> int:
        given = tuple(name for name in _GIVEN if name in params)
        result.numbers += [params[name] for name in given]
        fixed = tuple(item for item in params.items() if item[0] not in (*_GIVEN, "error"))
        step = None
        if view is not None:
            strides = tuple(view.strides[axis] for axis, _ in axes)
            result.arrays.append(View(view.base, result.shape, strides, view.offset))
            step = 0 if not axes else strides[-1] if strides[-1] in (0, 1) else 2
        result.lines.append(line._replace(params=fixed, step=step, given=given))
        return len(result.lines) - 1

    def read(view: View) -> int:
        if view not in known or view.base.literal is not None:  # equal numbers must not change the code
            known[view] = add(Line(view.base.dtype), {}, view)
        return known[view]

    stores: list[tuple[Line, dict[str, Any], View]] = []
    for x in body:
        dtype = x.target.base.dtype
        if isinstance(x, Write):
            once = x.fresh and len(x.args) == 1 and all(x.target.strides[axis] for axis, _ in axes[:-1])
            once = once and (not axes or not x.target.strides[axes[-1][0]])
            result.fills += [x] if x.fresh and not once else []
            line = Line(dtype, tuple(map(read, x.args)), x.combine, stores=True)
            stores.append((line, x.params | ({"fresh": True} if once else {}), x.target))
            continue
        if x.op is ops.GATHER:
            known[x.target] = add(Line(dtype, (read(x.args[1]),)), x.params, x.args[0])
        else:
            args = tuple(map(read, x.args))
            known[x.target] = add(Line(dtype, args, x.op), x.params) if x.op else args[0]
            result.checks += [x] if elementwise.may_fail(x) else []
        if x.target.base in stored:
            stores.append((Line(dtype, (known[x.target],), stores=True), {}, x.target))
    for store in stores:  # after every load, so that a result may take the place of an input
        add(*store)
    return result


def _loops(body: Sequence[Compute | Write]) -> list[tuple[int, int]]:
    """Each loop's axis and length, merged where all allow. The last has the most arrays side by side."""
    shape = body[0].target.shape
    if len(shape) < 2:
        return list(enumerate(shape))
    views = [view for x in body for view in (x.target, *x.args)]
    order = list(range(len(shape)))
    if not any("stride" in x.params for x in body):
        inner = min(order[::-1], key=lambda axis: sum(view.strides[axis] not in (0, 1) for view in views))
        order.append(order.pop(inner))
    axes: list[tuple[int, int]] = []
    for axis in order:
        size = shape[axis]
        if axes and all(view.strides[axes[-1][0]] == view.strides[axis] * size for view in views):
            size *= axes.pop()[1]
        axes.append((axis, size))
    return axes


def cycles(code: Map, target: Target) -> float:
    """A rough count of the whole pass."""
    vectors = math.prod(code.shape[:-1]) * math.ceil(math.prod(code.shape[-1:]) / target.lanes(F32))
    return vectors * sum(
        elementwise.cost_of(x) / 2 if x.step is None else 1 + 3 * x.step**2 for x in code.lines
    )


@lru_cache(MOST_MAPS)
def map_function(rank: int, lines: tuple[Line, ...], target: Target) -> NativeFunction:
    """Its table has the sizes, then each array's address and strides, then the numbers."""

    def emit() -> str:
        return str(_Emitter(rank, lines, target).f.module)

    return NativeFunction(f"map{rank}{lines}", emit, target, hastily=not rank)


class _Emitter:
    """What is the same all along the inner axis is computed before that loop, on single numbers."""

    def __init__(self, rank: int, lines: tuple[Line, ...], target: Target) -> None:
        self.f = f = Module(target.vector_bytes).function("kernel", [POINTER])
        self.lines, self.table, self.masks_freely = lines, f.parameters[0], target.vector_bytes == 64
        words = Words(self.table)
        sizes = words.numbers(rank)
        arrays = {
            i: (words.pointer(), words.numbers(rank)) for i, x in enumerate(lines) if x.step is not None
        }
        self.params = [dict(x.params) | dict(zip(x.given, words.numbers(len(x.given)))) for x in lines]
        self.steps = {i: strides[-1] for i, (_, strides) in arrays.items() if rank}
        self.checks = [
            i for i, x in enumerate(lines) if x.step is None and elementwise.can_fail(x.op, x.dtype)
        ]
        self.varying: set[int] = set()
        for i, x in enumerate(lines):
            if x.step or not self.varying.isdisjoint(x.args) or (x.stores and rank):
                self.varying.add(i)
        # The lanes of a scatter could hit one address.
        self.serial = any(
            x.stores and (not self.varying.isdisjoint(x.args[1:]) or not (x.step or x.op)) for x in lines
        )
        narrow = any(x.dtype.itemsize <= 4 and x.dtype.kind != "b" for x in lines)
        self.lanes = 1 if self.serial or not rank else target.lanes(F32 if narrow else F64)
        spans: list[Any] = [(0, size) for size in sizes]
        spans[:1] = [share(self.table, sizes[0], GRAIN if rank == 1 else 1)] if rank else []
        for pointers in self._rows(arrays, spans[:-1]):
            self.pointers = pointers
            self.values: dict[int, Register] = {}
            for i in range(len(lines)):
                if i not in self.varying:
                    self._line(i, 0, 1, None)
            if rank:
                self._inner(*spans[-1])

    def _rows(self, arrays: dict[int, Any], spans: list[Any]) -> Iterator[dict[int, Register]]:
        if not spans:
            yield {i: pointer for i, (pointer, _) in arrays.items()}
            return
        for k in self.f.loop(*spans[0]):
            moved = {i: (p.at(k * s[0], self.lines[i].dtype), s[1:]) for i, (p, s) in arrays.items()}
            yield from self._rows(moved, spans[1:])

    def _inner(self, start: Any, stop: Register) -> None:
        f, lanes, uniform = self.f, self.lanes, self.values
        self.sums = {
            i: Variable(f.constant(neutral(x.op, x.dtype), Type(x.dtype, lanes)))
            for i, x in enumerate(self.lines)
            if x.stores and x.op and not x.step and self.varying.isdisjoint(x.args[1:])
        }
        read = {arg for i in self.varying for arg in self.lines[i].args} - self.varying
        self.spread = {i: uniform[i].spread(lanes) for i in read}
        whole = stop if lanes == 1 else stop - (stop - start & lanes - 1)
        parts = [(start, whole, False), (whole, stop, True)][: 1 + (lanes > 1)]
        for first, last, masked in [(start, stop, True)] if self.masks_freely and lanes > 1 else parts:
            for j in f.loop(first, last, lanes):
                mask = f.vector(range(lanes), I32) < (stop - j).at_most(lanes).astype(I32) if masked else None
                for i in sorted(self.varying):
                    self._line(i, j, lanes, mask)
        for i, total in self.sums.items():
            self._store(i, total.get().fold(partial(elementwise.combined, self.lines[i].op)), 0, None)  # type: ignore[arg-type]

    def _line(self, i: int, j: Any, lanes: int, mask: Register | None) -> None:
        x = self.lines[i]
        inner = i in self.varying
        args = [self.spread[k] if inner and k not in self.varying else self.values[k] for k in x.args]
        if x.step is None:

            def fail(bad: Register, value: Register | None) -> None:
                if i in self.checks:
                    report(self.table, self.checks.index(i), bad if mask is None else bad & mask, value)

            self.values[i] = elementwise.emit(x.op, fail, args, self.params[i])  # type: ignore[arg-type]
        elif not x.stores:
            self.values[i] = self._pointer(i, j, lanes).load(Type(x.dtype, lanes), mask)
        elif inner and i in self.sums:
            term = args[0] if mask is None else mask.choose(args[0], neutral(x.op, x.dtype))  # type: ignore[arg-type]
            self.sums[i].set(elementwise.combined(x.op, self.sums[i].get(), term))  # type: ignore[arg-type]
        else:
            self._store(i, args[0], j, mask)

    def _store(self, i: int, value: Register, j: Any, mask: Register | None) -> None:
        x, pointer = self.lines[i], self._pointer(i, j, value.lanes)
        if x.op and "fresh" not in self.params[i]:
            value = elementwise.combined(x.op, pointer.load(value.type, mask), value)
        pointer.store(value, mask)

    def _pointer(self, i: int, j: Any, lanes: int) -> Register:
        """To the first lane if the lanes lie side by side, and else to each. No index leaves its table."""
        x, pointer, params = self.lines[i], self.pointers[i], self.params[i]
        if x.step:
            pointer = pointer.at(j if x.step == 1 else self.steps[i] * j, x.dtype)
        ids = self.values[x.args[-1]] if "stride" in params else None
        if lanes > 1 and (x.step == 2 or (x.step and ids is not None and ids.lanes > 1)):
            pointer = pointer.at(self.f.vector(range(lanes), I64) * self.steps[i], x.dtype)
        if ids is not None:
            pointer = pointer.at(ids.at_least(0).at_most(params["size"] - 1) * params["stride"], x.dtype)
        return pointer
