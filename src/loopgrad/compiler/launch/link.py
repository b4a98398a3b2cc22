"""A plan as the words that the driver reads, with every array in its place."""

import math
from copy import copy
from functools import cache
from typing import Any

import numpy as np

from loopgrad.compiler.codegen.elementwise import error_of
from loopgrad.compiler.codegen.table import Header
from loopgrad.compiler.launch import workspace
from loopgrad.compiler.launch.commands import Address, Command, Commands, Jump
from loopgrad.compiler.launch.driver import IN_PYTHON, JUMP, Head, Order
from loopgrad.compiler.lowering.instructions import Value, View
from loopgrad.compiler.lowering.lower_graph import Lowered
from loopgrad.compiler.lowering.units import KernelCall, NumPyCall, Region
from loopgrad.compiler.passes.expand import is_native
from loopgrad.compiler.tuning import Tuning

ABSOLUTE, WORKSPACE = 0, 1  # the numbers of the first arrays; the inputs and the outputs follow
OVERHEAD = 50  # cycles of a command


class Linked:
    """The commands of a lowered graph for a number of threads."""

    def __init__(self, lowered: Lowered, donate: dict[int, int], tuning: Tuning, threads: int) -> None:
        made = Commands(lowered.units, tuning, threads)
        self.commands, self.wants_threads = made.commands, made.wants_threads
        calls = [x for x in self.commands if isinstance(x, Command)]
        self.tasks = max([x.tasks for x in calls], default=1)
        spans = workspace.lifetimes(self.commands)
        self.donated = {
            j: i for i, j in donate.items() if self._may_reuse(lowered.inputs[i], lowered.outputs[j], spans)
        }
        self.fresh = [y for j, y in enumerate(lowered.outputs) if j not in self.donated]
        arrays = [x.base for x in lowered.inputs + self.fresh]
        turns = [x.turn for x in self.commands if isinstance(x, Jump)]

        self.places = {x: (WORKSPACE + 1 + i, 0) for i, x in enumerate(arrays)}
        self.places |= {
            lowered.outputs[j].base: self.places[lowered.inputs[i].base] for j, i in self.donated.items()
        }
        self.places |= {x: (WORKSPACE, 8 * (len(arrays) + 2 + i)) for i, x in enumerate(turns)}
        self.constants = {x: np.asarray(x.literal) for x in spans if x.literal is not None}
        self.places |= {x: (ABSOLUTE, data.ctypes.data) for x, data in self.constants.items()}
        self._tables = _lines(len(arrays) + 2 + len(turns))
        self._apart = _lines(len(Header) + max([len(x.words) for x in calls], default=0))
        inner = {x: span for x, span in spans.items() if x not in self.places}
        offsets, self.bytes = workspace.offsets(inner, made.bytes_of, self._tables + self._apart * self.tasks)
        self.places |= {x: (WORKSPACE, offset) for x, offset in offsets.items()}

        words = [len(arrays) + 1, len(lowered.inputs), len(turns), self._tables, self._apart]
        words += tuning.call_cycles, 0, id(np.ndarray)
        self._shapes_at = []
        for x in lowered.inputs:
            dtype = canonical(x.base.dtype)
            scalar = id(dtype.type) if not x.shape and is_native(dtype) else 0
            words += id(dtype), scalar, id(float) if scalar and dtype == np.float64 else 0, len(x.shape)
            self._shapes_at.append(len(words))
            words += x.shape
        # Once an input is being overwritten, Ctrl-C waits for the end.
        point_of_no_return = min([spans[lowered.outputs[j].base][0] for j in self.donated], default=math.inf)
        self._at = self._encode(words, point_of_no_return)
        self.words = np.array(words, np.int64)

    def shortened(self, lowered: Lowered, steps: int) -> "Linked":
        """For fewer steps of its one kernel, and the shorter arrays that ``lowered`` takes and gives."""
        plan = copy(self)
        plan.words, plan.fresh = self.words.copy(), lowered.outputs
        for at, x in zip(self._shapes_at, lowered.inputs):
            plan.words[at : at + len(x.shape)] = x.shape
        for at, x in self._at.items():
            if isinstance(x.unit, KernelCall) and x.function is x.unit.kernel.native:
                plan.words[at + Order.WORDS + 1] = steps
        return plan

    def _may_reuse(self, old: View, new: View, spans: dict[Value, list[int]]) -> bool:
        """Whether a region makes ``new`` after all else has read ``old``, and nothing later can fail."""
        if (
            not old.shape
            or (old.shape, old.base.dtype) != (new.shape, new.base.dtype)
            or new.base not in spans
        ):
            return False
        first = spans[new.base][0]
        rest: list[Any] = self.commands[first:]
        if any(isinstance(x, Jump) or x.checks or not x.function for x in rest) or len(new.base.makers) > 1:
            return False
        unit = rest[0].unit
        if not isinstance(unit, Region) or spans.get(old.base, [0, 0])[1] > first:
            return False
        same = (new.base.makers[0].target.strides, 0)
        looks_up = any("stride" in x.params for x in unit.body)
        return not looks_up and all((x.strides, x.offset) == same for x in unit.args if x.base is old.base)

    def _encode(self, words: list[int], last_pause: float) -> dict[int, Any]:
        """Add the commands to ``words``, and say which of them is where."""
        starts = [len(words)]
        for x in self.commands:
            starts.append(starts[-1] + Order.WORDS + (3 * len(x.words) if isinstance(x, Command) else 0))
        starts[-1] = 0
        words[Head.START] = starts[0]
        for i, x in enumerate(self.commands):
            if isinstance(x, Jump):
                words += JUMP, x.times, self.places[x.turn][1] // 8, starts[x.start], starts[i + 1]
                continue
            cycles = int(min(x.cycles, 1 << 60)) + OVERHEAD if i < last_pause else 0
            words += (
                x.function.address if x.function else IN_PYTHON,
                x.tasks,
                len(x.words),
                cycles,
                starts[i + 1],
            )
            for word in x.words:
                if type(word) is Address:
                    array, offset = self.places[word.base]
                    words += array, offset + word.offset, word.apart
                else:
                    words += ABSOLUTE, word, 0  # type: ignore[arg-type]
        return dict(zip(starts, self.commands))

    def attend(self, position: int, arrays: tuple[Any, ...]) -> int:
        """Do what the driver has stopped for, and say where it goes on. The workspace is the first array."""
        if position not in self._at:
            raise self._error(self._at[position - 1], arrays[0])
        unit = self._at[position].unit
        if not isinstance(unit, NumPyCall):
            return position
        with np.errstate(all="ignore"):
            results = unit.run(*[self._array(view, arrays) for view in unit.args])
        for view, result in zip(unit.targets, results, strict=True):
            self._array(view, arrays)[...] = result
        return int(self.words[position + Order.NEXT])

    def _array(self, view: View, arrays: tuple[Any, ...]) -> np.ndarray:
        (number, start), dtype = self.places[view.base], view.base.dtype
        if 0 in view.shape:
            return np.empty(view.shape, dtype)
        memory, start = (
            (self.constants[view.base], 0) if number == ABSOLUTE else (np.asarray(arrays[number - 1]), start)
        )
        strides = [stride * dtype.itemsize for stride in view.strides]
        return np.ndarray(view.shape, dtype, memory, start + view.offset * dtype.itemsize, strides)

    def _error(self, command: Command, space: np.ndarray) -> Exception:
        tables = np.ndarray((command.tasks, Header.TASK), np.int64, space, self._tables, (self._apart, 8))
        program = command.unit.kernel.plan.program if isinstance(command.unit, KernelCall) else None
        sign = -1 if program and program.reverse else 1
        check, value, step, row = min((x for x in tables.tolist() if x[0]), key=lambda x: (sign * x[2], x[3]))
        where = "" if program is None else f" (at step {step}{'' if program.one_row else f', row {row}'})"
        return error_of(command.checks[check - 1], value, where)


@cache
def canonical(dtype: np.dtype) -> np.dtype:
    """The one object that NumPy uses for this type, which the driver knows it by."""
    return np.dtype(dtype.name)


def _lines(words: int) -> int:
    return 8 * words + -8 * words % workspace.LINE
