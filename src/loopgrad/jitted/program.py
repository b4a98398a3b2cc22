"""A ``Program``: one trace, compiled, behind the guards that say whether it is right for a call.

The cost of a call matters for small models, so each program gets a Python function of its own, written as
straight-line code. In outline it is::

    def guarded(args, kwargs):
        [params, xs] = args                        # take the arguments apart, checking shapes and types
        if not (what the function read is unchanged): return MISSING
        with lock:
            out = executable(constants, params["w"], xs, *optimizer_state.read())
            optimizer_state.write(out[2:4])
        return {"w": out[0]}, out[1][()]           # put the result together
"""

import time
import weakref
from collections.abc import Callable, Hashable, Iterator

import numpy as np

from loopgrad import compiler, outside
from loopgrad.graph.core import Graph, Value
from loopgrad.graph.source import warn
from loopgrad.graph.trace import unchanged
from loopgrad.graph.tracer import Tracer, is_array
from loopgrad.jitted.signature import Args, Kwargs, Tree
from loopgrad.jitted.tracing import Traced
from loopgrad.outside import Source
from loopgrad.outside.reads import Kind
from loopgrad.pytree import PyTree

LARGE = 1 << 22  # bytes of outside arrays from which comparing them may be what takes the time
_WORTH_SHARING = 1 << 16  # bytes from which an outside array is passed itself, in place of a copy
_SLOW_CALLS_IN_A_ROW = 3

_executables: weakref.WeakValueDictionary[Hashable, compiler.Executable] = weakref.WeakValueDictionary()


def executable_for(graph: Graph) -> compiler.Executable:
    """The compiled graph. Equal graphs share one executable, for as long as any of their programs lives."""
    known = _executables.get(graph.key)
    return known or _executables.setdefault(graph.key, compiler.Executable(graph))


def compared_bytes(traced: Traced) -> dict[str, int]:
    """The size of each outside array whose contents every call must compare, by its name."""
    return {read.name: read.value.nbytes for read in traced.reads if read.look.kind is Kind.CONTENTS}


class Program:
    """A jitted function, compiled for arguments of certain shapes and types. Printing it shows all below.

    Attributes:
        graph: Its operations. The first inputs are the values that the function closes over.
        watched: The names outside the function that are checked on each call.
        arrays: The size in bytes of each array among those.
        blind_spot: Why the function is traced on every call, or None if its program is kept.
    """

    def __init__(self, traced: Traced, call: Tree) -> None:
        self.graph = traced.graph
        self.reads = traced.reads
        self.watched = sorted({read.name for read in self.reads if read.holder and read.name})
        self.arrays = compared_bytes(traced)
        self.blind_spot = traced.blind_spot
        self._executable = executable_for(self.graph)
        self.run: Callable[[Args, Kwargs], PyTree] = self._write_run(traced, call)

    @property
    def plan(self) -> str:
        """The kernels and passes over memory that make up the native call, as text."""
        return str(self._executable)

    def __str__(self) -> str:
        if self.blind_spot is None:
            checks = f"checked on each call: {', '.join(self.watched) or 'nothing'}"
        else:
            checks = f"traced on each call, since it {self.blind_spot}"
        return f"{self.graph!r}\n\n{self.plan}\n\n{checks}"

    def _write_run(self, traced: Traced, call: Tree) -> Callable[[Args, Kwargs], PyTree]:
        """The function of the module's outline. It gives MISSING for a call that this program is not for."""
        source = Source()
        inputs = [source.constant(x) for x in _constants_to_pass(traced)]
        inputs += call.write_taking_call(source)

        is_timed = sum(self.arrays.values()) >= LARGE
        now = f"{source.constant(time.perf_counter)}()"
        started = source.variable(now) if is_timed else ""
        outside.require_unchanged(traced.reads, source)
        source.catch_errors()
        checked = source.variable(now) if is_timed else ""

        self._write_call(source, traced, inputs)
        if is_timed:
            source.lines.append(f"{source.constant(_SlowCheckWarning(self.arrays))}({started}, {checked})")

        positions = iter(range(len(self.graph.outputs)))
        result = traced.result.write_making(source, lambda x: _result_leaf(x, positions, source))
        source.lines.append(f"return {result}")
        return source.function("args, kwargs")

    def _write_call(self, source: Source, traced: Traced, inputs: list[str]) -> None:
        """Write the native call, with each state read before it and written back after it."""
        inputs = inputs + [f"*{source.constant(state.read)}()" for state in traced.states]
        lines = [f"out = {source.constant(self._executable)}({', '.join(inputs)})"]
        stop = len(self.graph.outputs)
        for state in reversed(traced.states):
            start = stop - len(state.outputs)
            lines.append(f"{source.constant(state.write)}(out[{start}:{stop}])")
            stop = start
        # All programs take their locks in one order, so that no two can wait for each other.
        for turn in sorted([state.turn for state in traced.states], key=id):
            lines = [f"with {source.constant(turn)}.lock:", *[f" {line}" for line in lines]]
        source.lines += lines


def _result_leaf(x: Value, positions: Iterator[int], source: Source) -> str:
    """The expression for one array or number of the result, in the type that the plain function gives."""
    if type(x) is not Tracer:  # it does not depend on the arguments
        if isinstance(x, np.generic | int | float | complex):
            return source.constant(x)
        return f"{source.constant(np.array(x))}.copy()"
    output = f"out[{next(positions)}]"
    if x.weak:
        return f"{output}.item()"
    return output if is_array(x) else f"{output}[()]"


def _constants_to_pass(traced: Traced) -> list[np.ndarray]:
    """The values that the function closed over, as contiguous arrays.

    The trace made copies of them. Where a large copy equals an array that the guards compare anyway, that
    array is passed itself, which saves memory and keeps one array in the cache and not two.
    """
    compared = [read.holder.value for read in traced.reads if read.holder and read.look.kind is Kind.CONTENTS]
    originals = [
        x for x in compared if type(x) is np.ndarray and x.nbytes >= _WORTH_SHARING and x.flags.c_contiguous
    ]
    constants = []
    for copy in traced.constants:
        equal = (x for x in originals if x.shape == copy.shape and unchanged(x, copy))
        constants.append(next(equal, np.ascontiguousarray(copy)))
    return constants


class _SlowCheckWarning:
    """Says once that an array should be an argument, if comparing it takes longer than the program does."""

    def __init__(self, arrays: dict[str, int]) -> None:
        self._largest = max(arrays, key=arrays.__getitem__)
        self._slow_calls = 0

    def __call__(self, started: float, checked: float) -> None:
        """Called at the end of a call, with the times at which its guards started and finished."""
        if self._slow_calls == _SLOW_CALLS_IN_A_ROW:
            return
        is_slow = checked - started > time.perf_counter() - checked
        self._slow_calls = self._slow_calls + 1 if is_slow else 0
        if self._slow_calls == _SLOW_CALLS_IN_A_ROW:
            warn(
                f"checking that {self._largest} has not changed takes longer than this jitted function does; "
                "pass it as an argument"
            )
