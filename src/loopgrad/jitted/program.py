"""One traced call, compiled, behind the checks that it is still what the function would do."""

import time
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from loopgrad import compiler, outside
from loopgrad.graph.core import Graph
from loopgrad.graph.source import warn
from loopgrad.graph.trace import unchanged
from loopgrad.graph.tracer import Tracer
from loopgrad.jitted.signature import Tree
from loopgrad.jitted.tracing import Traced
from loopgrad.outside import Source
from loopgrad.outside.reach import CONTENTS, FROZEN

LARGE = 1 << 22  # bytes of outside arrays from which comparing them may be what takes the time


class _Shared:
    """An executable, kept while any program with its graph is."""

    def __init__(self, graph: Graph, donate: dict[int, int]) -> None:
        self.executable = compiler.Executable(graph, donate=donate)


_executables: weakref.WeakValueDictionary[Any, _Shared] = weakref.WeakValueDictionary()


def shared(graph: Graph, donate: dict[int, int]) -> _Shared:
    key = graph.key, tuple(donate.items())
    return _executables.get(key) or _executables.setdefault(key, _Shared(graph, donate))


def compared_bytes(traced: Traced) -> dict[str, int]:
    """The outside arrays whose contents each call must compare."""
    return {read.name: read.value.size for read in traced.watch.reach.reads if read.expression == CONTENTS}


def write_taking(source: Source, call: Tree) -> list[str]:
    """Write the conditions that ``args`` and ``kwargs`` are like this call's. Gives their run-time values."""
    args, kwargs = call.children
    return args.write_taking(source, "args") + kwargs.write_taking(source, "kwargs")


class Program:
    """A jitted function for arguments of some shapes and types. Printing it shows ``graph`` and ``plan``."""

    def __init__(self, traced: Traced, call: Tree) -> None:
        self.graph = traced.graph
        """Its operations. The first inputs are what the function closes over."""
        reads = traced.watch.reach.reads
        self.watched = sorted({read.name for read in reads if read.holder and read.name})
        """The names outside the function that are checked on each call."""
        self.arrays = compared_bytes(traced)
        """The bytes of the arrays among those."""
        donate, i, j = dict[int, int](), len(self.graph.inputs), len(self.graph.outputs)
        for state in reversed(traced.states):
            donate |= {i - k: j - k for k in range(1, len(state.outputs) + 1)}
            i, j = i - len(state.inputs), j - len(state.outputs)
        self._shared = shared(self.graph, donate)
        self.run: Callable[[tuple[Any, ...], dict[str, Any]], Any] = self._written(traced, call)
        """Gives the function's result for ``(args, kwargs)``, or MISSING if this program is not for them."""

    @property
    def plan(self) -> str:
        """How it runs."""
        return str(self._shared.executable)

    def __str__(self) -> str:
        return (
            f"{self.graph!r}\n\n{self.plan}\n\nchecked on each call: {', '.join(self.watched) or 'nothing'}"
        )

    def _written(self, traced: Traced, call: Tree) -> Any:
        source = Source()
        constant = source.constant
        timed = sum(self.arrays.values()) >= LARGE
        inputs = [*map(constant, _passed(traced)), *write_taking(source, call)]
        start = source.variable(f"{constant(time.perf_counter)}()") if timed else ""
        outside.unchanged(traced.watch.reach, source)
        source.guarded()
        checked = source.variable(f"{constant(time.perf_counter)}()") if timed else ""

        inputs += [f"*{constant(state.read)}()" for state in traced.states]
        lines = [f"out = {constant(self._shared.executable)}({', '.join(inputs)})"]
        stop = len(self.graph.outputs)
        for state in reversed(traced.states):
            lines.append(f"{constant(state.write)}(out[{stop - len(state.outputs)}:{stop}])")
            stop -= len(state.outputs)
        for turn in sorted([state.turn for state in traced.states], key=id):
            lines = [f"with {constant(turn)}.lock:", *[f" {line}" for line in lines]]
        source.lines += lines
        if timed:
            source.lines.append(f"{constant(_Advice(self.arrays))}({start}, {checked})")

        outputs = iter(range(stop))

        def leaf(x: Any) -> str:
            if type(x) is Tracer:
                return f"out[{next(outputs)}]" + (".item()" if x.weak else "" if x.shape else "[()]")
            return (
                constant(x)
                if isinstance(x, np.generic | int | float | complex)
                else f"{constant(np.array(x))}.copy()"
            )

        source.lines.append(f"return {traced.result.write_making(source, leaf)}")
        return source.function("args, kwargs")


def _passed(traced: Traced) -> list[np.ndarray]:
    """The constants, in C's order. A large one that copies a watched array gives way to that array."""
    found = [
        read.holder.value
        for read in traced.watch.reach.reads
        if read.holder and read.expression in (CONTENTS, FROZEN)
    ]
    watched = [x for x in found if type(x) is np.ndarray and x.nbytes >= 1 << 16 and x.flags.c_contiguous]
    return [
        next((x for x in watched if x.shape == copy.shape and unchanged(x, copy)), np.ascontiguousarray(copy))
        for copy in traced.constants
    ]


class _Advice:
    """Says once that an array should be an argument, if comparing it takes longer than the program does."""

    def __init__(self, arrays: dict[str, int]) -> None:
        self.name, self.streak = max(arrays, key=arrays.__getitem__), 0

    def __call__(self, start: float, checked: float) -> None:
        if self.streak < 3:
            self.streak = self.streak + 1 if checked - start > time.perf_counter() - checked else 0
            if self.streak == 3:
                warn(
                    f"checking that {self.name} has not changed takes longer than this jitted function does; "
                    "pass it as an argument, or set its flags.writeable to False"
                )
