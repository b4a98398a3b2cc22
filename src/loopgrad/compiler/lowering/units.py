"""The units of work that a whole graph is lowered to. Each reads its ``args`` and writes its ``targets``.

``lower_graph.py`` and ``scheduling/regions.py`` make them, and ``launch/commands.py`` turns each into calls
of machine code. Their ``str`` is what a printed plan shows.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from loopgrad.compiler.codegen.kernel import Kernel
from loopgrad.compiler.lowering.instructions import Compute, Statement, Value, View, Write


@dataclass(eq=False)
class Unit(Statement):
    targets: list[View]
    args: list[View]


@dataclass(eq=False)
class Region(Unit):
    """Fused instructions, which run in one pass over one shape."""

    body: list[Compute | Write]

    def __str__(self) -> str:
        return f"loop over {self.body[0].target.shape}: {', '.join(x.name for x in self.body)}"


@dataclass(eq=False)
class MatMul(Unit):
    """A stack of matrix products. All three views have three axes, and the target is contiguous."""

    guard: tuple[int, ...]
    """As in ``Product``."""

    def __str__(self) -> str:
        return f"product {self.args[0].shape} by {self.args[1].shape}"


class Total(NamedTuple):
    """A result that a scan's kernel adds to, and that must therefore be cleared first."""

    view: View
    per_task: bool
    """Whether it is summed over rows. Each task then adds to a copy of its own, and those are added after."""


@dataclass(eq=False)
class KernelCall(Unit):
    """A run of a scan's kernel, for T ``steps`` and B ``rows``."""

    kernel: Kernel
    steps: int
    rows: int
    lengths: View | None
    operands: dict[Value, View] = field(default_factory=dict)
    """The array to pass for each of the kernel's operands, its results included."""
    initial_states: dict[View, View] = field(default_factory=dict)
    """For the result of each carry, the initial value to copy there. The kernel updates it in place."""
    totals: list[Total] = field(default_factory=list)
    names_steps: bool = True
    """Whether an error may name its step. In a loop that stops, the steps count from the start of a pass."""

    def __str__(self) -> str:
        return f"{self.steps} steps of {self.rows} rows, in {self.kernel.schedule}".replace("\n", "\n  ")


@dataclass(eq=False)
class NumPyCall(Unit):
    """An operation with no machine code, for which the driver returns to Python."""

    name: str
    run: Callable[..., list[np.ndarray]]

    def __str__(self) -> str:
        return f"in NumPy: {self.name}"


@dataclass(eq=False)
class Repeat(Unit):
    """A scan whose step holds other scans: the driver runs ``before`` once, and ``body`` so many times."""

    times: int
    counter: Value
    """One int64, which the driver sets to the number of passes so far."""
    before: list[Unit] = field(default_factory=list)
    body: list[Unit] = field(default_factory=list)
    starts: Value | None = None
    """For a loop that stops: one int64, which ``before`` sets to 1, or to 0 if ``body`` is to be skipped."""

    def __str__(self) -> str:
        head = f"at most {self.times} times:" if self.starts else f"{self.times} times:"
        return "\n".join([head, *map(str, self.body)]).replace("\n", "\n  ")
