"""The schedule of a scan's kernel: its loops and memory as plain data, for ``codegen/kernel.py`` to emit.

The terms that the later stages use:

- A *task* is the rows that one thread runs. If threads are left over, they are its *helpers*, and each takes
  a *share* of every large loop nest and product.
- A *block* is the rows of a task that go through time together, few enough to stay in the cache.
- A *chunk* is a run of steps of one block. An *item* is one row at one step of it.
- A *stage* is a part of the step that runs for the whole chunk before the next stage starts.
- A *hoisted* part of a stage runs once on all items of the chunk. A *stepped* part runs step by step.

Printing a schedule shows its loops. For ``h = tanh(x @ w + h @ u)``, in outline::

    stage 0, each step: loop over (8,): write              (copies x to scratch memory)
    stage 1, for a chunk: product (1, 8) by (8, 32)        (x @ w)
    stage 1, each step: product (1, 32) by (32, 32)        (h @ u)
    stage 1, each step: loop over (32,): add, tanh, write
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from loopgrad.compiler.codegen.elementwise import can_fail
from loopgrad.compiler.lowering.instructions import Call, Compute, Convention, Product, Value, Write
from loopgrad.compiler.lowering.lowered_step import LoweredStep
from loopgrad.compiler.passes.step_program import StepProgram
from loopgrad.compiler.tuning import Tuning
from loopgrad.graph.core import Op, Shape, cached_property

PRODUCT_CALL_COST = 20  # instructions that a product or call adds to its caller, beside its own function
MULTIPLY_ADDS_PER_CYCLE = 2  # vectors
FETCHED_BYTES_PER_CYCLE = 32  # from the second-level cache
ACROSS_ROWS_PENALTY = 2  # a vector of rows takes about twice the time of one along a row


@dataclass(eq=False)
class LoopNest:
    """Fused instructions, which run in one set of loops over ``shape``, for each row."""

    shape: Shape
    serial: bool = False
    """Whether it may not use vectors, because it has a scatter whose lanes could hit one address."""
    body: list[Compute | Write] = field(default_factory=list)
    cost: int = 0
    """Roughly how many machine instructions the body takes."""


Part = LoopNest | Product | Call


class OwnCopy(NamedTuple):
    """A value that all shares would write to, and where its copy lies in the memory of a share."""

    base: Value
    combine: Op | None
    """For a reduction, how the copies are combined afterwards. None for the work memory of a call."""
    start: int
    end: int


@dataclass
class Sharing:
    """How a large part is divided among the threads of a task."""

    cycles: float
    """The estimated time of one row."""
    worth: float
    """The number of shares that the work of one row is worth."""
    most: int
    """The most shares that it can usefully be cut into."""
    axis: int = 0
    """For a loop nest, the axis that they divide."""
    copies: list[OwnCopy] = field(default_factory=list)


@dataclass
class Stage:
    hoisted: list[Part] = field(default_factory=list)
    """Run first, once for the whole chunk."""
    stepped: list[Part] = field(default_factory=list)
    """Run next, once for each step of the chunk."""


@dataclass
class Schedule:
    """All that is needed to emit a kernel. Its four lists of nests are those of ``LoweredStep``, fused."""

    program: StepProgram
    lowered: LoweredStep
    tuning: Tuning
    stages: list[Stage]
    load_states: list[LoopNest]
    store_states: list[LoopNest]
    zero_padding: list[LoopNest]
    flushes: list[LoopNest]
    # `layout.py` fills in the next five.
    values: list[Value] = field(default_factory=list)
    """The values that are in memory, as operands or in scratch memory."""
    operands: list[Value] = field(default_factory=list)
    """The operands that the kernel uses, in the order of its table."""
    block_rows: int = 1
    """The most rows in a block."""
    chunk_items: int = 1
    """The most items in a chunk."""
    scratch_bytes: int = 0
    """The scratch memory of each task."""
    cycles: float = 0
    """The estimated time of one step of one row."""
    # `sharing.py` fills in these two.
    shared: dict[Part, Sharing] = field(default_factory=dict)
    share_bytes: int = 0
    """The memory that each share but the first needs for itself."""

    def parts(self) -> Iterator[Part]:
        """Yield the loop nests and products of all stages, in running order."""
        for stage in self.stages:
            yield from (*stage.hoisted, *stage.stepped)

    def cycles_of(self, part: Part) -> float:
        """Estimate a part's time for one row and step. It decides how many threads to use, and is rough."""
        lanes = self.tuning.target.lanes(np.dtype(np.float32))
        if isinstance(part, Call):
            return part.cycles
        if isinstance(part, Product):
            terms = math.prod(part.args[0].shape) * part.args[1].shape[1]
            if part.tile.rows == 1 and not part.outer:  # each weight is fetched for a single use
                return terms * part.target.base.dtype.itemsize / FETCHED_BYTES_PER_CYCLE
            return terms / lanes / MULTIPLY_ADDS_PER_CYCLE
        if not part.shape and not self.program.one_row:
            return part.cost * (ACROSS_ROWS_PENALTY / lanes)
        return part.cost * math.ceil(math.prod(part.shape) / lanes)

    @cached_property
    def values_in_shares(self) -> set[Value]:
        """The values that the shared loop nests read or write."""
        nests = [part for part in self.shared if isinstance(part, LoopNest)]  # the others have no scalars
        return {view.base for nest in nests for x in nest.body for view in (x.target, *x.args)}

    @cached_property
    def checks(self) -> list[Compute]:
        """The instructions that may fail, in the order in which the kernel numbers them."""
        instructions = [x for part in self.parts() if isinstance(part, LoopNest) for x in part.body]
        return [x for x in instructions if isinstance(x, Compute) and can_fail(x.op, x.target.base.dtype)]

    @cached_property
    def row_grain(self) -> int:
        """The fewest rows that are worth a thread. In a step of scalars, one vector holds several rows."""
        is_scalar = all(
            isinstance(part, LoopNest) and not part.shape and not part.serial for part in self.parts()
        )
        return self.tuning.target.lanes(np.dtype(np.float64)) if is_scalar else 1

    @cached_property
    def conventions(self) -> set[Convention]:
        """The kinds of call that the kernel makes."""
        return {part.convention for part in self.parts() if isinstance(part, Call)}

    @cached_property
    def is_outlined(self) -> bool:
        """Whether the kernel is so large that each part becomes a function, to keep compile time linear."""
        costs = [part.cost if isinstance(part, LoopNest) else PRODUCT_CALL_COST for part in self.parts()]
        return sum(costs) > self.tuning.inline_cost

    def __str__(self) -> str:
        sizes = f"blocks of {self.block_rows} rows, chunks of {self.chunk_items}"
        lines = [f"{sizes}, {self.scratch_bytes} bytes of scratch"]
        for number, stage in enumerate(self.stages):
            for when, parts in (("for a chunk", stage.hoisted), ("each step", stage.stepped)):
                for part in parts:
                    how = ", in shares" if part in self.shared else ""
                    lines.append(f"stage {number}, {when}{how}: {_describe(part)}")
        return "\n".join(lines)


def _describe(part: Part) -> str:
    if isinstance(part, Call):
        return f"call {part.name} on {', '.join(str(view.shape) for view in part.arrays)}"
    if isinstance(part, Product):
        name = "outer product" if part.outer else "product"
        return f"{name} {part.args[0].shape} by {part.args[1].shape} in {part.tile}"
    return f"loop over {part.shape}: {', '.join(x.name for x in part.body)}"
