"""A whole graph as one native call."""

import math
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from loopgrad.compiler import tuning
from loopgrad.compiler.codegen.native import forbidden_reason
from loopgrad.compiler.launch import team
from loopgrad.compiler.launch.driver import as_callable, driver
from loopgrad.compiler.launch.link import Linked, canonical
from loopgrad.compiler.lowering.instructions import View
from loopgrad.compiler.lowering.lower_graph import Lowered, lower_graph
from loopgrad.compiler.lowering.units import KernelCall, Repeat
from loopgrad.compiler.passes.absorb import absorbed
from loopgrad.compiler.passes.expand import expanded
from loopgrad.graph.core import Graph
from loopgrad.graph.pairs import has_complex, is_complex, paired
from loopgrad.runtime import pool, threads

BYTE = np.dtype(np.uint8)


def workspace(plan: Linked, kept: np.ndarray) -> np.ndarray:
    return kept if plan.bytes <= team.KEPT_BYTES else pool.aligned((plan.bytes,), BYTE)


def get_ready() -> None:
    """Have the driver compiled in the background, while the caller is still tracing."""
    if not forbidden_reason():
        driver(tuning.host_tuning().target)


class Executable:
    """Gives what the graph gives, to rounding, as arrays that the caller owns.

    ``donate`` maps inputs that are private to the caller to the outputs that may be written into them.
    Without ``fuse``, no work is moved into loops.
    """

    def __new__(cls, *args: Any, **options: Any) -> "Executable":
        if not args:
            return super().__new__(cls)
        return super().__new__(_Evaluated if forbidden_reason() else _Paired if has_complex(args[0]) else cls)

    def __init__(self, graph: Graph, donate: dict[int, int] | None = None, fuse: bool = True) -> None:
        self._tuning, self._donate = tuning.host_tuning(), donate or {}
        run, serve = driver(self._tuning.target)
        graph = expanded(graph)
        self._lowered = lower_graph(absorbed(graph) if fuse else graph, self._tuning)
        self._count = len(graph.inputs)
        self._loose: tuple[int, ...] = ()  # the inputs that have come in a form that the driver does not read
        self._plans: dict[int, tuple[Linked, list[Any]]] = {}
        self._link: Callable[[int], Linked] = partial(Linked, self._lowered, self._donate, self._tuning)
        first = self._plan()
        self._run, self._serve = as_callable(run.address), serve.address
        self._serial = None if first[0].wants_threads else first

    def shortened(self, steps: int, inputs: Sequence[int], outputs: Sequence[int]) -> "Executable | None":
        """The same with only the first steps of these inputs and outputs, which takes no planning.

        None unless one call of one kernel is all that touches them.
        """
        whole = self._lowered
        timed = {whole.inputs[i].base for i in inputs} | {whole.outputs[i].base for i in outputs}
        calls = [x for x in whole.units if isinstance(x, KernelCall)]
        others = [view for x in whole.units if x not in calls for view in x.args + x.targets]
        if len(calls) != 1 or Repeat in map(type, whole.units):
            return None
        if any(x.base in timed for x in others + [total for total, _ in calls[0].sums]):
            return None
        if calls[0].kernel.plan.cycles * calls[0].rows * calls[0].steps >= self._tuning.call_cycles:
            return None

        def cut(views: list[View]) -> list[View]:
            return [replace(x, shape=(steps, *x.shape[1:])) if x.base in timed else x for x in views]

        short, lowered = copy(self), Lowered(cut(whole.inputs), cut(whole.outputs), whole.units)
        short._lowered, short._plans = lowered, {}
        short._link = lambda _: self._plan()[0].shortened(lowered, steps)
        short._serial = self._serial and short._plan()
        return short

    def _plan(self, host: team.OpenMP | None = None) -> tuple[Linked, list[Any]]:
        """For the present number of threads, with the way to make each output."""
        count = min(threads.get_threads(), host.count()) if host else threads.get_threads()
        if count not in self._plans:
            plan = self._link(count)
            large = [math.prod(y.shape) * y.base.dtype.itemsize >= pool.SMALLEST for y in plan.fresh]
            makers = [
                (pool.aligned if big else np.empty, y.shape, y.base.dtype)
                for y, big in zip(plan.fresh, large)
            ]
            self._plans[count] = plan, makers
        return self._plans[count]

    def __call__(self, *args: Any, host: team.OpenMP | None = None) -> list[np.ndarray]:
        plan, makers = self._serial or self._plan(host)
        if len(args) != self._count:
            raise TypeError(f"this program takes {self._count} arrays, not {len(args)}")
        if self._loose:
            args = self._as_operands(args)
        outputs = [make(shape, dtype) for make, shape, dtype in makers]
        idle = host.idle if host else team.IDLE
        try:
            crew = idle.pop()
        except IndexError:
            crew = host.team() if host else team.Team()
        try:
            if crew.size < plan.tasks:
                crew.grow(plan.tasks, self._serve)
            objects = (plan.words, crew.boxes, workspace(plan, crew.space), *args, *outputs)
            position = self._run(objects, 0)
            while position < 0:
                self._loose += (-1 - position,)
                args = self._as_operands(args)
                position = self._run(objects := (*objects[:3], *args, *outputs), 0)
            while position and (position := plan.attend(position, objects[2:])):
                position = self._run(objects, position)
        finally:
            idle.append(crew)
        if plan.donated:
            for j, i in sorted(plan.donated.items()):
                outputs.insert(j, args[i])
        return outputs

    def _as_operands(self, args: Sequence[Any]) -> tuple[Any, ...]:
        args = list(args)
        for i in self._loose:
            args[i] = as_operand(args[i], self._lowered.inputs[i])
        return tuple(args)

    def __str__(self) -> str:
        plan, _ = self._plan()
        head = f"{len(plan.commands)} commands, {plan.tasks} threads, {plan.bytes:,} bytes of workspace"
        return "\n".join([head, *map(str, self._lowered.units)])


class _Paired(Executable):
    """For a graph with complex values. The machine code sees the two real parts, in the same memory."""

    def __init__(self, graph: Graph, donate: Any = None, fuse: bool = True) -> None:
        super().__init__(paired(graph), donate, fuse)
        self._takes = [
            (i, x.dtype, np.finfo(x.dtype).dtype) for i, x in enumerate(graph.inputs) if is_complex(x)
        ]
        self._gives = [(i, y.dtype) for i, y in enumerate(graph.outputs) if is_complex(y)]

    def __call__(self, *args: Any, host: team.OpenMP | None = None) -> list[np.ndarray]:
        arrays = list(args)
        for i, whole, part in self._takes:
            arrays[i] = np.asarray(args[i], whole)[..., None].view(part)
        outputs = super().__call__(*arrays, host=host)
        for i, whole in self._gives:
            outputs[i] = outputs[i].view(whole)[..., 0]
        return outputs


class _Evaluated(Executable):
    """Where no machine code may run."""

    def __init__(self, graph: Graph, donate: Any = None, fuse: bool = True) -> None:
        self._graph = graph

    def __call__(self, *args: Any, host: Any = None) -> list[np.ndarray]:
        arrays = [np.asarray(x, node.dtype) for x, node in zip(args, self._graph.inputs, strict=True)]
        with np.errstate(all="ignore"):
            return [np.array(y) for y in self._graph(*arrays)]

    def __str__(self) -> str:
        return f"in NumPy, because {forbidden_reason()}"


def as_operand(x: Any, like: View) -> np.ndarray:
    """``x`` as the driver reads it. Nothing of another shape or type gets past this."""
    dtype = canonical(like.base.dtype)
    x = np.asarray(x, dtype if type(x) in (bool, int, float, complex) else None)
    if x.shape != like.shape or x.dtype != dtype:
        raise ValueError(
            f"a kernel takes {dtype} of shape {like.shape}, but got {x.dtype} of shape {x.shape}"
        )
    x = x if x.flags.c_contiguous and x.flags.aligned else pool.copy(x)
    return x if x.dtype is dtype else x.view(dtype)
