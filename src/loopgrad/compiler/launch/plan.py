"""Encodes a lowered graph as a plan: the words that the driver reads, with every array in its place.

``Executable`` makes one ``Plan`` for each number of threads, and calls it back whenever the driver returns
early. ``driver.py`` defines the layout of the words. A call's workspace holds, in this order:

- the address of each array (the driver fills these in), and the counters, of jumps and kept tables;
- a table for each task, and then those that commands in loops keep for themselves;
- the temporary arrays, as ``workspace.py`` places them.
"""

from collections.abc import Sequence
from copy import copy
from functools import cache
from typing import NamedTuple

import numpy as np

from loopgrad.compiler.codegen.argument_table import Header
from loopgrad.compiler.codegen.elementwise import error_of
from loopgrad.compiler.codegen.frame import Slot
from loopgrad.compiler.launch import workspace
from loopgrad.compiler.launch.commands import LINE_PAIR, Address, Command, CommandList, Jump
from loopgrad.compiler.launch.driver import IN_PYTHON, JUMP, WORDS_PER_ARGUMENT, CommandWord, PlanWord
from loopgrad.compiler.lowering.instructions import Value, View
from loopgrad.compiler.lowering.lower_graph import LoweredGraph
from loopgrad.compiler.lowering.units import KernelCall, NumPyCall
from loopgrad.compiler.passes.compilable import is_native
from loopgrad.compiler.tuning import Tuning, round_up

WORD = 8  # bytes
# The arrays of a call are numbered. The first starts at address 0, so that its offsets are plain numbers or
# addresses. The inputs follow the workspace, and the outputs follow those.
ABSOLUTE, WORKSPACE, FIRST_INPUT = range(3)
COMMAND_CYCLES = 50  # the driver's own time for each command
MOST_CYCLES = 1 << 60  # so that the driver's count cannot overflow


class Place(NamedTuple):
    """Where a value lies: in which array of the call, and how many bytes into it."""

    array: int
    offset: int = 0


class OwnTable(NamedTuple):
    """Where in the workspace a command keeps its table, and the word that says whether it is filled."""

    offset: int
    counter: int


class Plan:
    """The commands of a lowered graph for a number of threads, ready for the driver.

    Attributes:
        words: What the driver reads.
        commands: The same commands, as objects.
        tasks: The most threads that any command uses, for its tasks and their helpers.
        wants_threads: Whether more threads could make another plan.
        outputs: The results, which the caller must allocate.
        bytes: The size of the workspace.
    """

    def __init__(self, lowered: LoweredGraph, tuning: Tuning, threads: int) -> None:
        listed = CommandList(lowered.units, tuning, threads)
        self.commands, self.wants_threads = listed.commands, listed.wants_threads
        calls = [x for x in self.commands if isinstance(x, Command)]
        self.tasks = max([x.tasks * (1 + x.helpers) for x in calls], default=1)
        lives = workspace.lifetimes(self.commands)
        self.outputs = lowered.outputs
        self._place_arrays(lowered, listed, lives)

        words = self._encode_head(lowered, tuning)
        self._command_at = self._encode_commands(words)
        self.words = np.array(words, np.int64)

    def shortened(self, lowered: LoweredGraph, steps: int) -> "Plan":
        """Copy the plan for fewer steps of its one kernel, and the shorter arrays that ``lowered`` has."""
        plan = copy(self)
        plan.words, plan.outputs = self.words.copy(), lowered.outputs
        for position, x in zip(self._shape_positions, lowered.inputs):
            plan.words[position : position + len(x.shape)] = x.shape
        steps_word = CommandWord.ARGUMENTS + WORDS_PER_ARGUMENT * (Slot.STEPS - len(Header)) + 1  # its offset
        for position, command in self._command_at.items():
            if isinstance(command.unit, KernelCall) and command.function is command.unit.kernel.native:
                plan.words[position + steps_word] = steps
        return plan

    # Memory

    def _place_arrays(
        self, lowered: LoweredGraph, listed: CommandList, lives: dict[Value, workspace.Lifetime]
    ) -> None:
        """Give every value its ``Place``, and lay out the workspace."""
        given = [x.base for x in lowered.inputs + self.outputs]
        self.places = {value: Place(FIRST_INPUT + i) for i, value in enumerate(given)}
        self._constants = {x: np.asarray(x.literal) for x in lives if x.literal is not None}
        self.places |= {value: Place(ABSOLUTE, data.ctypes.data) for value, data in self._constants.items()}

        addresses = FIRST_INPUT + len(given)
        counters = [x.counter for x in self.commands if isinstance(x, Jump)]
        self.places |= {value: Place(WORKSPACE, WORD * (addresses + i)) for i, value in enumerate(counters)}
        calls = [x for x in self.commands if isinstance(x, Command)]
        keepers = [x for x in calls if x.keeps_table]
        self._counter_count = len(counters) + len(keepers)
        longest_table = max([len(x.words) for x in calls], default=0)
        self._tables = round_up(WORD * (addresses + self._counter_count), LINE_PAIR)
        self._table_bytes = round_up(WORD * (len(Header) + longest_table), LINE_PAIR)

        start = self._tables + self._table_bytes * self.tasks
        self._own_tables: dict[Command, OwnTable] = {}
        for i, command in enumerate(keepers):
            self._own_tables[command] = OwnTable(start, counter=addresses + len(counters) + i)
            start += WORD * (len(Header) + len(command.words))
        start = round_up(start, LINE_PAIR)

        temporaries = {value: life for value, life in lives.items() if value not in self.places}
        offsets, self.bytes = workspace.offsets(temporaries, listed.bytes_of, start)
        self.places |= {value: Place(WORKSPACE, offset) for value, offset in offsets.items()}

    # Encoding

    def _encode_head(self, lowered: LoweredGraph, tuning: Tuning) -> list[int]:
        """Return the plan's first words, and the specification of each input."""
        head = {
            PlanWord.ARRAYS: 1 + len(lowered.inputs) + len(self.outputs),
            PlanWord.INPUTS: len(lowered.inputs),
            PlanWord.COUNTERS: self._counter_count,
            PlanWord.TABLES: self._tables,
            PlanWord.TABLE_BYTES: self._table_bytes,
            PlanWord.BUDGET: tuning.call_cycles,
            PlanWord.START: 0,  # `_encode_commands` fills it in
            PlanWord.NDARRAY: id(np.ndarray),
        }
        words = list(head.values())
        self._shape_positions = []
        for x in lowered.inputs:
            dtype = canonical(x.base.dtype)
            may_be_scalar = not x.shape and is_native(dtype)
            numpy_type = id(dtype.type) if may_be_scalar else 0
            python_type = id(float) if may_be_scalar and dtype == np.float64 else 0
            words += id(dtype), numpy_type, python_type, len(x.shape)
            self._shape_positions.append(len(words))
            words += x.shape
        return words

    def _encode_commands(self, words: list[int]) -> dict[int, Command]:
        """Append the commands to ``words``, and return those that are no jumps by their positions."""
        positions = [len(words)]
        for x in self.commands:
            arguments = len(x.words) if isinstance(x, Command) else 0
            positions.append(positions[-1] + CommandWord.ARGUMENTS + WORDS_PER_ARGUMENT * arguments)
        positions[-1] = 0  # which ends the run
        words[PlanWord.START] = positions[0]
        for i, x in enumerate(self.commands):
            if isinstance(x, Jump):
                counter = self.places[x.counter].offset // WORD
                words += JUMP, x.times, counter, positions[x.start], 0, 0, 0, positions[i + 1]
                continue
            function = x.function.address if x.function else IN_PYTHON
            cycles = int(min(x.cycles, MOST_CYCLES)) + COMMAND_CYCLES
            own_table = self._own_tables.get(x, OwnTable(0, 0))
            words += function, x.tasks, len(x.words), cycles, x.helpers, *own_table, positions[i + 1]
            for word in x.words:
                if isinstance(word, Address):
                    array, offset = self.places[word.base]
                    words += array, offset + word.offset, word.per_task
                else:
                    words += ABSOLUTE, word, 0
        return {position: x for position, x in zip(positions, self.commands) if isinstance(x, Command)}

    # While it runs

    def attend(self, position: int, arrays: Sequence[np.ndarray]) -> int:
        """Do what the driver has returned early for, and say at which position it goes on (0 for the end).

        ``position`` is what it returned. ``arrays`` are the workspace, the inputs and the outputs.
        """
        if position not in self._command_at:  # a check has failed, in the command just before
            raise self._error(self._command_at[position - 1], arrays[0])
        unit = self._command_at[position].unit
        if not isinstance(unit, NumPyCall):  # it has only paused, so that Python can see Ctrl-C
            return position
        with np.errstate(all="ignore"):
            results = unit.run(*[self._as_array(view, arrays) for view in unit.args])
        for view, result in zip(unit.targets, results, strict=True):
            self._as_array(view, arrays)[...] = result
        return int(self.words[position + CommandWord.NEXT])

    def _as_array(self, view: View, arrays: Sequence[np.ndarray]) -> np.ndarray:
        """Make a NumPy array over a view's memory in the running call."""
        (number, start), dtype = self.places[view.base], view.base.dtype
        if 0 in view.shape:
            return np.empty(view.shape, dtype)
        if number == ABSOLUTE:
            memory, start = self._constants[view.base], 0
        else:
            memory = np.asarray(arrays[number - WORKSPACE])
        strides = [stride * dtype.itemsize for stride in view.strides]
        return np.ndarray(view.shape, dtype, memory, start + view.offset * dtype.itemsize, strides)

    def _error(self, command: Command, space: np.ndarray) -> Exception:
        """Build the exception for a failed command. Of its tasks' failures, it names the first in time."""
        shape, strides = (command.tasks, Header.ROW + 1), (self._table_bytes, WORD)
        first = self._own_tables[command].offset if command.keeps_table else self._tables
        headers = np.ndarray(shape, np.int64, space, first, strides).tolist()
        failures = [header for header in headers if header[Header.FAULT]]
        program = command.unit.kernel.schedule.program if isinstance(command.unit, KernelCall) else None
        direction = -1 if program and program.reverse else 1
        check, value, step, row = min(failures, key=lambda x: (direction * x[Header.STEP], x[Header.ROW]))
        if program is None or not (isinstance(command.unit, KernelCall) and command.unit.names_steps):
            where = ""
        else:
            where = f" (at step {step})" if program.one_row else f" (at step {step}, row {row})"
        return error_of(command.checks[check - 1], value, where)


@cache
def canonical(dtype: np.dtype) -> np.dtype:
    """Return the object that NumPy normally uses for this dtype. The driver compares dtypes by address."""
    return np.dtype(dtype.name)
