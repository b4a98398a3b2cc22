"""What the plan of a whole graph is made of. Each unit reads its ``args`` and writes its ``targets``."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from loopgrad.compiler.codegen.kernel import Kernel
from loopgrad.compiler.lowering.instructions import Compute, Value, View, Write
from loopgrad.compiler.scheduling.plan import instruction_name


@dataclass(eq=False)
class Unit:
    targets: list[View]
    args: list[View]


@dataclass(eq=False)
class Region(Unit):
    """Instructions that run in one pass over one shape."""

    body: list[Compute | Write]

    def __str__(self) -> str:
        return f"loop over {self.body[0].target.shape}: {', '.join(map(instruction_name, self.body))}"


@dataclass(eq=False)
class MatMul(Unit):
    """A stack of matrix products. All three views have three axes, and the target is dense."""

    guard: tuple[int, ...]

    def __str__(self) -> str:
        return f"product {self.args[0].shape} by {self.args[1].shape}"


@dataclass(eq=False)
class KernelCall(Unit):
    """A loop through time. ``operands`` gives the array for each of the kernel's own."""

    kernel: Kernel
    operands: dict[Value, View]
    states: list[tuple[View, View]]  # each state's result, and its first value
    sums: list[tuple[View, bool]]  # and whether each task needs one of its own
    lengths: View | None
    steps: int
    rows: int

    def __str__(self) -> str:
        return f"{self.steps} steps of {self.rows} rows, in {self.kernel.plan}".replace("\n", "\n  ")


@dataclass(eq=False)
class NumPyCall(Unit):
    """An operation with no machine code, for which the driver returns to Python."""

    name: str
    run: Callable[..., list[Any]]

    def __str__(self) -> str:
        return f"in NumPy: {self.name}"


@dataclass(eq=False)
class Repeat(Unit):
    """``body``, so many times. ``turn`` counts them."""

    times: int
    turn: Value
    before: list[Unit] = field(default_factory=list)
    body: list[Unit] = field(default_factory=list)

    def __str__(self) -> str:
        return "\n".join([f"{self.times} times:", *map(str, self.body)]).replace("\n", "\n  ")
