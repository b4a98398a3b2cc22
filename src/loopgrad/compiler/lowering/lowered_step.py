"""``LoweredStep``: what ``lower_step.py`` makes of a step program, for the scheduler to take further."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from loopgrad.compiler.lowering.instructions import Instruction, Product, Value, View, Write

TableSource = np.ndarray | Callable[[], int]
"""What to pass for one of a kernel's tables: an array, or a way to get the address of a function."""


@dataclass
class Packing:
    """A request to the caller: pack the weights in input number ``source`` into the panels of ``product``."""

    source: int
    view: View
    """The part of that input to pack, with its axes in the order (depth..., width...)."""
    product: Product


class Flush(NamedTuple):
    """What runs after each chunk for a total that is summed in two levels, which keeps float32 accurate."""

    add_to_total: Write
    clear_partial_sum: Write


@dataclass
class LoweredStep:
    """A step program as instructions."""

    instructions: list[Instruction] = field(default_factory=list)
    """One step, in an order in which they can run. The writes to states come last."""
    load_states: list[Write] = field(default_factory=list)
    """Run before a block of rows: they copy the states from their operands to scratch memory."""
    store_states: list[Write] = field(default_factory=list)
    """Run after a block of rows: they copy the states back."""
    flushes: list[Flush] = field(default_factory=list)
    zero_padding: list[Write] = field(default_factory=list)
    """Run for each step past a row's length: they write zeros into the stacked outputs."""
    inputs: list[Value] = field(default_factory=list)
    outputs: list[View] = field(default_factory=list)
    """The kernel's operand for each input and output of the program. A state has one for both."""
    packings: list[Packing] = field(default_factory=list)
    tables: dict[Value, TableSource] = field(default_factory=dict)
    """Further operands: constants, and the addresses of the functions that the kernel calls."""
