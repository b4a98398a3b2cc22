"""The driver: the machine code that runs a plan. It is the same for every program, since a plan is data.

``Executable`` calls ``driver((plan, mailboxes, workspace, *inputs, *outputs), position)``, without the GIL.
From position 0 it first checks the inputs and notes every array's address. It then runs the commands in turn.
Only the driver reads Python's objects; kernels get plain addresses. It returns:

- 0 at the end;
- ``-1 - i`` if input ``i`` is not a contiguous array of the planned shape and dtype;
- the position of the next command, if that is for NumPy or if it is time to let Python see Ctrl-C;
- one more than the position of a command in which a check has failed.

A plan (see ``plan.py``) is the words of ``PlanWord``, a specification of each input, and then the commands.
"""

import ctypes
from enum import IntEnum
from functools import cache
from typing import NamedTuple

import numpy as np

from loopgrad.compiler.codegen.argument_table import Header, TableReader, load_word, store_word
from loopgrad.compiler.codegen.ir import BOOL, I8, I32, I64, POINTER, Int, Module, Register, Type, Variable
from loopgrad.compiler.codegen.native import NativeFunction
from loopgrad.compiler.launch import mailbox
from loopgrad.compiler.launch.mailbox import Box, HostWord
from loopgrad.compiler.target import Target


class PlanWord(IntEnum):
    """The first words of a plan."""

    ARRAYS = 0  # how many there are: the workspace, the inputs and the outputs
    INPUTS = 1
    COUNTERS = 2  # how many there are, for the jumps and for the tables that are kept
    TABLES = 3  # the offset in the workspace of the first task's table
    TABLE_BYTES = 4  # from one task's table to the next
    BUDGET = 5  # the cycles after which to pause
    START = 6  # the position of the first command
    NDARRAY = 7  # the address of the type np.ndarray
    SPECS = 8  # here the inputs' specifications start


SPEC_WORDS = 4
"""An input's specification is the address of its dtype, those of two scalar types that may stand in for an
array (or 0), and its rank. Its shape follows."""


class CommandWord(IntEnum):
    """The words of a command. A jump has ``JUMP``, its times, its counter, its target and ``NEXT``."""

    FUNCTION = 0  # the kernel's address, or IN_PYTHON
    TASKS = 1
    ARGUMENT_COUNT = 2
    CYCLES = 3
    HELPERS = 4  # of each task
    OWN_TABLE = 5  # 0, or the offset in the workspace of a table that it keeps
    IS_FILLED = 6  # with such a table: the counter that says whether this call has filled it
    NEXT = 7  # the position of the next command, or 0
    ARGUMENTS = 8  # here the arguments start


IN_PYTHON, JUMP = 0, 1  # in place of a kernel's address
WORDS_PER_ARGUMENT = 3
"""Each word of a kernel's table is an array's number, an offset, and a further offset for each task."""

# The offsets of fields in CPython's objects and NumPy's arrays, which their C interfaces fix. A scalar object
# has its value where an array has the pointer to its DATA.
TYPE, DATA, TUPLE_ITEMS = object.__basicsize__ - 8, object.__basicsize__, tuple.__basicsize__
RANK, SHAPE, DTYPE, FLAGS = (DATA + offset for offset in (8, 16, 40, 48))
CONTIGUOUS_AND_ALIGNED = 0x101


def _has_usual_layout() -> bool:
    """Whether those offsets hold in this process, as a real array and a real scalar show."""
    array, number = np.empty(1), np.float64(1.5)
    words = [ctypes.c_void_p.from_address(id(array) + offset).value for offset in (TYPE, DATA, DTYPE)]
    value = ctypes.c_double.from_address(id(number) + DATA).value
    return words == [id(np.ndarray), array.ctypes.data, id(array.dtype)] and value == number


if not _has_usual_layout():
    raise ImportError("loopgrad needs 64-bit CPython, with NumPy's usual layout of arrays")


class Driver(NamedTuple):
    run: NativeFunction
    """The driver itself. ``as_callable`` turns its address into a Python function."""
    worker: NativeFunction
    """The endless loop of a worker thread."""


as_callable = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.py_object, ctypes.c_int64)


@cache
def driver(target: Target) -> Driver:
    """Start compiling the driver, once for the process."""
    run = NativeFunction(f"driver{TYPE, DATA, TUPLE_ITEMS}", lambda: _Emitter(target).emit(), target)
    worker = NativeFunction("worker", lambda: _emit_worker(target), target, hastily=True)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(worker))  # workers outlive the interpreter
    return Driver(run, worker)


def _field(pointer: Register, offset: int, dtype: np.dtype = I64) -> Register:
    """Emit a load of the field that lies ``offset`` bytes into a Python object."""
    return pointer.at(offset, I8).load(Type(dtype))


def _define_task(module: Module) -> None:
    """Define ``task(command, workspace, table, task)``, which fills a table and runs the kernel on it."""
    f = module.function("task", [POINTER, POINTER, POINTER, I64])
    command, workspace, table, task = f.parameters
    tasks = load_word(command, CommandWord.TASKS)
    store_word(table, Header.FAULT, 0)
    store_word(table, Header.TASK, task)
    store_word(table, Header.TASKS, tasks)
    for i in f.loop(0, load_word(command, CommandWord.ARGUMENT_COUNT)):
        argument = TableReader(command.at(i * WORDS_PER_ARGUMENT, I64), CommandWord.ARGUMENTS)
        array, offset, per_task = argument.integers(WORDS_PER_ARGUMENT)
        store_word(table, i + len(Header), load_word(workspace, array) + offset + task * per_task)
    f.call_pointer(load_word(command, CommandWord.FUNCTION, POINTER), table)


def _emit_worker(target: Target) -> str:
    module = Module(target.vector_bytes)
    mailbox.define_worker(module, target)
    return str(module)


class _Emitter:
    """Writes the driver's LLVM text."""

    def __init__(self, target: Target) -> None:
        self.target, module = target, Module(target.vector_bytes)
        _define_task(module)
        mailbox.define_run_shares(module, target)
        mailbox.define_openmp_body(module, target)
        self.f = module.function("kernel", [POINTER, I64], returns_int=True)
        self.objects = self.f.parameters[0].at(TUPLE_ITEMS, I8)
        self.plan, self.boxes, self.workspace = (
            _field(load_word(self.objects, i, POINTER), DATA, POINTER) for i in range(3)
        )

    def emit(self) -> str:
        """Emit the driver's loop over the plan, which follows jumps, runs kernels, or returns to Python."""
        f, plan = self.f, self.plan
        position, spent = Variable(f.parameters[1]), Variable(f.constant(0))
        with f.when(position.get().equals(0)):
            self._note_addresses()
            position.set(load_word(plan, PlanWord.START))
        with f.forever() as break_if:
            here = position.get()
            break_if(here.equals(0))
            command = plan.at(here, I64)
            words = TableReader(command, 0).integers(CommandWord.ARGUMENTS)
            function, tasks, _, cycles, helpers, own_table, is_filled, following = words
            position.set(following)
            with f.when(function.equals(JUMP)):
                _, times, counter, start, *_ = words
                passes = load_word(self.workspace, counter) + 1
                store_word(self.workspace, counter, (passes < times).select(passes, 0))
                position.set((passes < times).select(start, following))
            with f.when(function.differs(JUMP)):
                for_numpy = function.equals(IN_PYTHON)
                time_to_pause = (spent.get() > load_word(plan, PlanWord.BUDGET)) & (cycles > 0)
                with f.when(for_numpy | time_to_pause):
                    f.return_early(here)
                spent.set(spent.get() + cycles)
                fault = Variable(f.constant(0))
                with f.when(own_table.equals(0)):
                    fault.set(self._run_command(command, tasks, helpers))
                with f.when(own_table.differs(0)):
                    fault.set(self._run_with_own_table(command, self.workspace.at(own_table, I8), is_filled))
                with f.when(fault.get().differs(0)):
                    f.return_early(here + 1)
        return str(f.module)

    def _note_addresses(self) -> None:
        """Emit the start of a call: check the inputs, and write the first words of the workspace.

        Those are a 0, the address of each array, and a 0 for each counter.
        """
        f, plan, workspace = self.f, self.plan, self.workspace
        store_word(workspace, 0, 0)
        spec_position = Variable(f.constant(PlanWord.SPECS))
        for i in f.dynamic_loop(0, load_word(plan, PlanWord.ARRAYS)):  # array 0 is the workspace itself
            array, spec = load_word(self.objects, i + 2, POINTER), plan.at(spec_position.get(), I64)
            address = Variable(load_word(self.objects, i + 2) + DATA)  # right for a scalar
            is_input, kind = (i > 0) & (i <= load_word(plan, PlanWord.INPUTS)), _field(array, TYPE)
            with f.forever() as done_if:  # this runs once; it is only a block that can be left early
                with f.when(is_input):
                    dtype, numpy_scalar, python_scalar, rank = TableReader(spec, 0).integers(SPEC_WORDS)
                    spec_position.set(spec_position.get() + rank + SPEC_WORDS)
                    done_if(kind.equals(numpy_scalar) | kind.equals(python_scalar))
                    self._check_array(i, array, kind, dtype, rank, spec)
                address.set(_field(array, DATA))
                done_if(f.constant(True, Type(BOOL)))
            store_word(workspace, i + 1, address.get())
        for i in f.dynamic_loop(0, load_word(plan, PlanWord.COUNTERS)):
            store_word(workspace, load_word(plan, PlanWord.ARRAYS) + i + 1, 0)

    def _check_array(
        self, i: Register, array: Register, kind: Register, dtype: Register, rank: Register, spec: Register
    ) -> None:
        """Emit a return of ``-i`` unless array ``i``, of Python type ``kind``, meets its specification."""
        f = self.f

        def refuse_if(wrong: Register) -> None:
            with f.when(wrong):
                f.return_early(0 - i)

        refuse_if(kind.differs(load_word(self.plan, PlanWord.NDARRAY)))
        wrong_dtype = _field(array, DTYPE).differs(dtype)
        wrong_layout = (_field(array, FLAGS, I32) & CONTIGUOUS_AND_ALIGNED).differs(CONTIGUOUS_AND_ALIGNED)
        refuse_if(wrong_dtype | wrong_layout | _field(array, RANK, I32).astype(I64).differs(rank))
        for axis in f.loop(0, rank):
            refuse_if(
                load_word(_field(array, SHAPE, POINTER), axis).differs(load_word(spec, axis + SPEC_WORDS))
            )

    def _table(self, task: Int) -> Register:
        """Emit the address of a task's table."""
        offset = load_word(self.plan, PlanWord.TABLES) + load_word(self.plan, PlanWord.TABLE_BYTES) * task
        return self.workspace.at(offset, I8)

    def _run_with_own_table(self, command: Register, table: Register, is_filled: Register) -> Register:
        """Emit code that runs a command of one task, and fills its table only the first time in a call."""
        f, was_filled = self.f, load_word(self.workspace, is_filled).differs(0)
        with f.when(was_filled):
            f.call_pointer(load_word(command, CommandWord.FUNCTION, POINTER), table)
        with f.when(~was_filled):
            f.call_void("task", command, self.workspace, table, 0)
            store_word(self.workspace, is_filled, 1)
        return load_word(table, Header.FAULT)

    def _run_command(self, command: Register, tasks: Register, helpers: Register) -> Register:
        """Emit code that runs a command's tasks and waits for them. Its result is 0 unless a check failed.

        Normally this thread runs task 0, and mailbox ``i`` gets task ``i``. Under OpenMP every task is
        posted, one mailbox further on, and this thread takes one as a member of OpenMP's team. The mailboxes
        of the tasks' helpers follow.
        """
        f, boxes, workspace = self.f, self.boxes, self.workspace
        task_function, run_shares = (
            f.module.functions[name].address_in(f) for name in ("task", "run_shares")
        )
        uses_openmp = load_word(boxes, HostWord.PARALLEL).differs(0) & (tasks + helpers > 1)
        kept = uses_openmp.select(f.constant(0), 1)  # the tasks that are not posted
        first_helper = tasks + 1 - kept
        with f.when(helpers > 0):
            for task in f.loop(0, tasks):
                table = self._table(task)
                table.at(Header.HELPERS, I64).store(mailbox.box_at(boxes, first_helper + task * helpers))
                table.at(Header.RUN_SHARES, I64).store(run_shares)
        for task in f.dynamic_loop(kept, tasks):
            box = mailbox.box_at(boxes, task + 1 - kept)
            mailbox.post(box, task_function, [command, workspace, self._table(task), task])
        with f.when(uses_openmp):
            # The whole team is asked for, since GNU's OpenMP ends the threads that a smaller one leaves out.
            store_word(boxes, HostWord.TASKS, tasks)
            store_word(boxes, HostWord.HELPERS, helpers)
            parallel = load_word(boxes, HostWord.PARALLEL, POINTER)
            f.statement(f"call void {parallel.name}(ptr @in_team, {boxes}, i32 0, i32 0)")
            for i in f.loop(0, tasks * helpers):
                store_word(mailbox.box_at(boxes, first_helper + i), Box.STATE, mailbox.IDLE)
        with f.when(kept.equals(1)):
            f.call_void("task", command, workspace, self._table(0), 0)
        fault = Variable(load_word(self._table(0), Header.FAULT))
        for task in f.loop(1, tasks):
            box = mailbox.box_at(boxes, task)
            with f.when(mailbox.claim(box, mailbox.IDLE)):  # its worker is late, or gone
                f.call_void("task", command, workspace, self._table(task), task)
            mailbox.wait_until_idle(box, self.target)
            fault.set(fault.get() | load_word(self._table(task), Header.FAULT))
        return fault.get()
