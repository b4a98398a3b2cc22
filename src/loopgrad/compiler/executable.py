"""``Executable``: takes a graph through all the compiler's stages, and runs it as one native call.

Every program that reaches machine code comes through here: those of ``jit``, of the optimizers, of the
PyTorch and JAX bridges, and of eager scans. So this is where graphs are checked, before the passes and after
them.
"""

import math
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from loopgrad.compiler import tuning
from loopgrad.compiler.codegen.native import forbidden_reason
from loopgrad.compiler.launch import team
from loopgrad.compiler.launch.commands import Command
from loopgrad.compiler.launch.driver import as_callable, driver
from loopgrad.compiler.launch.plan import Plan, canonical
from loopgrad.compiler.lowering.instructions import Convention, View
from loopgrad.compiler.lowering.lower_graph import LoweredGraph, lower_graph
from loopgrad.compiler.lowering.units import KernelCall, Repeat, Unit
from loopgrad.compiler.passes.absorb import absorb
from loopgrad.compiler.passes.expand import expand
from loopgrad.compiler.passes.prune import prune
from loopgrad.graph.check import check_graph
from loopgrad.graph.core import Graph, Shape
from loopgrad.graph.pairs import as_real_pairs, has_complex, is_complex
from loopgrad.runtime import pool, threads

BYTE = np.dtype(np.uint8)


class _Runnable(NamedTuple):
    """A plan, with the function, shape and dtype by which to allocate each of its fresh outputs."""

    plan: Plan
    allocations: list[tuple[Callable[[Shape, np.dtype], np.ndarray], Shape, np.dtype]]


def get_ready() -> None:
    """Start compiling the driver in the background, while the caller is still tracing its function."""
    if not forbidden_reason():
        driver(tuning.host_tuning().target)


class Executable:
    """A compiled graph. Calling it gives what the graph gives, to rounding, as arrays that the caller owns.

    ``str(executable)`` shows its plan. A graph with complex values, or a system that forbids machine code,
    gets an instance of a subclass.

    Args:
        graph: The program. Its inputs fix the shape and dtype of each argument.
        fuse: Whether to fuse the work round each scan into its kernel.

    Raises:
        InvalidGraph: If the graph, or what the passes make of it, is malformed. That is a bug in loopgrad.
    """

    def __new__(cls, graph: Graph | None = None, *args: object, **options: object) -> "Executable":
        if graph is None:  # `copy` is making an empty one
            return super().__new__(cls)
        if forbidden_reason():
            return super().__new__(_Evaluated)
        return super().__new__(_Paired if has_complex(graph) else cls)

    def __init__(self, graph: Graph, fuse: bool = True) -> None:
        check_graph(graph)
        self._tuning = tuning.host_tuning()
        run, worker = driver(self._tuning.target)  # first, so that it compiles in the background
        graph = expand(graph)
        if fuse:
            graph = absorb(prune(graph))
        check_graph(graph)
        self._lowered = lower_graph(graph, self._tuning)
        self._input_count = len(graph.inputs)
        self._to_convert: tuple[int, ...] = ()  # the inputs that have come in a form that the driver refused
        self._plans: dict[int, _Runnable] = {}  # by the number of threads
        self._make_plan: Callable[[int], Plan] = partial(Plan, self._lowered, self._tuning)
        first = self.runnable()
        self._run, self._worker_address = as_callable(run.address), worker.address
        if any(_calls_lapack(x.unit) for x in first.plan.commands if isinstance(x, Command)):
            self._run = threads.serial_blas()(self._run)  # our own threads share the rows
        # A small program has one plan for any number of threads, so its calls need not look that number up.
        self._only_plan = None if first.plan.wants_threads else first

    def shortened(self, steps: int, inputs: Sequence[int], outputs: Sequence[int]) -> "Executable | None":
        """Derive the executable for fewer steps of this program's one scan, which is quicker than planning.

        ``inputs`` and ``outputs`` are the numbers of those that have a time axis. Returns None unless a
        single call of a single kernel is all that touches them.
        """
        whole = self._lowered
        timed = {whole.inputs[i].base for i in inputs} | {whole.outputs[i].base for i in outputs}
        calls = [unit for unit in whole.units if isinstance(unit, KernelCall)]
        if len(calls) != 1 or any(isinstance(unit, Repeat) for unit in whole.units):
            return None
        (call,) = calls
        touched_elsewhere = [x for unit in whole.units if unit is not call for x in unit.args + unit.targets]
        touched_elsewhere += [total.view for total in call.totals]  # other commands clear and add these
        if any(view.base in timed for view in touched_elsewhere):
            return None
        if call.kernel.schedule.cycles * call.rows * call.steps >= self._tuning.call_cycles:
            return None  # it may be run in several calls

        def cut(views: list[View]) -> list[View]:
            return [replace(x, shape=(steps, *x.shape[1:])) if x.base in timed else x for x in views]

        short, lowered = copy(self), LoweredGraph(cut(whole.inputs), cut(whole.outputs), whole.units)
        short._lowered, short._plans = lowered, {}
        short._make_plan = lambda _: self.runnable().plan.shortened(lowered, steps)
        short._only_plan = short.runnable() if self._only_plan else None
        return short

    def runnable(self, host: team.OpenMP | None = None) -> _Runnable:
        """Return the plan for the present number of threads, making it on first use."""
        count = min(threads.get_threads(), host.count()) if host else threads.get_threads()
        if count not in self._plans:
            runnable = _Runnable(self._make_plan(count), [])
            for y in runnable.plan.outputs:
                is_large = math.prod(y.shape) * y.base.dtype.itemsize >= pool.SMALLEST
                runnable.allocations.append((pool.aligned if is_large else np.empty, y.shape, y.base.dtype))
            self._plans[count] = runnable
        return self._plans[count]

    def __call__(self, *args: np.ndarray, host: team.OpenMP | None = None) -> list[np.ndarray]:
        """Run the program on one array or scalar for each input, on the threads of ``host`` if that is given.

        Raises:
            ValueError: If an argument has another shape or dtype than its input.
        """
        # Every jitted call comes through here, so the usual path makes as few Python calls as it can.
        plan, allocations = self._only_plan or self.runnable(host)
        if len(args) != self._input_count:
            raise TypeError(f"this program takes {self._input_count} arrays, not {len(args)}")
        if self._to_convert:
            args = self._converted(args)
        outputs = [allocate(shape, dtype) for allocate, shape, dtype in allocations]
        idle = host.idle if host else team.IDLE
        try:
            crew = idle.pop()
        except IndexError:
            crew = host.new_team() if host else team.Team()
        try:
            if crew.size < plan.tasks:
                crew.grow(plan.tasks, self._worker_address)
            objects = (plan.words, crew.boxes, workspace(plan, crew.workspace), *args, *outputs)
            position = self._run(objects, 0)
            while position < 0:  # the driver has refused an input: convert it, now and in later calls
                self._to_convert += (-1 - position,)
                args = self._converted(args)
                objects = (*objects[:3], *args, *outputs)
                position = self._run(objects, 0)
            while position and (position := plan.attend(position, objects[2:])):
                position = self._run(objects, position)
        finally:
            idle.append(crew)
        return outputs

    def _converted(self, args: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
        """The arguments, with those that the driver has refused before made contiguous, aligned arrays.

        The driver takes only that form. The others are left alone, so that the usual call converts nothing.
        """
        converted = list(args)
        for i in self._to_convert:
            converted[i] = as_operand(args[i], self._lowered.inputs[i])
        return tuple(converted)

    def __str__(self) -> str:
        plan = self.runnable().plan
        head = f"{len(plan.commands)} commands, {plan.tasks} threads, {plan.bytes:,} bytes of workspace"
        return "\n".join([head, *map(str, self._lowered.units)])


class _Paired(Executable):
    """Compiles a graph with complex values. The machine code sees pairs of reals, in the same memory."""

    def __init__(self, graph: Graph, fuse: bool = True) -> None:
        check_graph(graph)
        super().__init__(as_real_pairs(graph), fuse)
        self._complex_inputs = [
            (i, x.dtype, np.finfo(x.dtype).dtype) for i, x in enumerate(graph.inputs) if is_complex(x)
        ]
        self._complex_outputs = [(i, y.dtype) for i, y in enumerate(graph.outputs) if is_complex(y)]

    def __call__(self, *args: np.ndarray, host: team.OpenMP | None = None) -> list[np.ndarray]:
        arrays = list(args)
        for i, complex_dtype, real_dtype in self._complex_inputs:
            arrays[i] = np.asarray(args[i], complex_dtype)[..., None].view(real_dtype)
        outputs = super().__call__(*arrays, host=host)
        for i, complex_dtype in self._complex_outputs:
            outputs[i] = outputs[i].view(complex_dtype)[..., 0]
        return outputs


class _Evaluated(Executable):
    """Evaluates the graph in NumPy, on a system where no machine code may run."""

    def __init__(self, graph: Graph, fuse: bool = True) -> None:
        self._graph = graph

    def __call__(self, *args: np.ndarray, host: team.OpenMP | None = None) -> list[np.ndarray]:
        arrays = [np.asarray(x, node.dtype) for x, node in zip(args, self._graph.inputs, strict=True)]
        with np.errstate(all="ignore"):
            return [np.array(y) for y in self._graph(*arrays)]

    def __str__(self) -> str:
        return f"in NumPy, because {forbidden_reason()}"


def _calls_lapack(unit: Unit) -> bool:
    """Whether a unit is a scan's kernel that calls LAPACK. BLAS is then held to one thread."""
    return isinstance(unit, KernelCall) and Convention.FORTRAN in unit.kernel.schedule.conventions


def workspace(plan: Plan, kept: np.ndarray) -> np.ndarray:
    """Return the memory for one call: the team's ``kept`` workspace, if that is large enough."""
    return kept if plan.bytes <= team.KEPT_BYTES else pool.aligned((plan.bytes,), BYTE)


def as_operand(x: object, like: View) -> np.ndarray:
    """Convert an argument to what the driver accepts: a contiguous, aligned array with the canonical dtype.

    Raises:
        ValueError: If its shape or dtype is not that of the input ``like``. Only Python's numbers are cast.
    """
    dtype = canonical(like.base.dtype)
    array = np.asarray(x, dtype if type(x) in (bool, int, float, complex) else None)
    if array.shape != like.shape or array.dtype != dtype:
        raise ValueError(
            f"a kernel takes {dtype} of shape {like.shape}, but got {array.dtype} of shape {array.shape}"
        )
    if not (array.flags.c_contiguous and array.flags.aligned):
        array = pool.copy(array)
    return array if array.dtype is dtype else array.view(dtype)
