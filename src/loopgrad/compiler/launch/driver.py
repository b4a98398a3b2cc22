"""The machine code that runs a plan: it checks the arrays, calls kernels in turn and wakes the other threads.

It is the same for every plan, which is data. It alone reads Python's objects; kernels get plain addresses.
"""

import ctypes
from enum import IntEnum
from functools import cache
from typing import Any

import numpy as np

from loopgrad.compiler.codegen.ir import (
    BOOL,
    I8,
    I32,
    I64,
    POINTER,
    Function,
    Module,
    Register,
    Type,
    Variable,
)
from loopgrad.compiler.codegen.native import NativeFunction
from loopgrad.compiler.codegen.table import Header, Words
from loopgrad.compiler.target import Target

SPINS = 4096  # of a waiting thread before it sleeps: about a tenth of a millisecond

Head = IntEnum("Head", "ARRAYS INPUTS TURNS TABLES APART BUDGET START NDARRAY SPECS", start=0)
"""The first words of a plan. An input's spec is its dtype, two types of single number, its rank and shape."""
Order = IntEnum("Order", "FUNCTION TASKS COUNT CYCLES NEXT WORDS", start=0)
"""The words of a command. Each word of its table is an array's number, an offset, and more for each task."""
IN_PYTHON, JUMP = 0, 1  # in place of a function. A jump has its times, its counter and its target next.
Box = IntEnum(
    "Box", "STATE ASLEEP LOCK CALLER_ASLEEP CALLER_LOCK COMMAND SPACE TABLE TASK WAIT WAKE", start=0
)
"""The words through which a worker is given a task."""
Host = IntEnum("Host", "PARALLEL THREAD TASKS", start=0)
"""The words of box 0, which has no worker: two functions of OpenMP, if its threads stand in for ours."""
BOX_WORDS = 16
IDLE, POSTED, RUNNING = range(3)

# The fields of an array, as NumPy's C interface fixes them. A single number's value is where DATA is.
TYPE, DATA, ITEMS = object.__basicsize__ - 8, object.__basicsize__, tuple.__basicsize__
RANK, SHAPE, DTYPE, FLAGS = (DATA + offset for offset in (8, 16, 40, 48))
DENSE = 0x101  # C-contiguous and aligned


def _has_usual_layout() -> bool:
    array, number = np.empty(1), np.float64(1.5)
    words = [ctypes.c_void_p.from_address(id(array) + offset).value for offset in (TYPE, DATA, DTYPE)]
    value = ctypes.c_double.from_address(id(number) + DATA).value
    return words == [id(np.ndarray), array.ctypes.data, id(array.dtype)] and value == number


if not _has_usual_layout():
    raise ImportError("loopgrad needs 64-bit CPython, with NumPy's usual layout of arrays")


def _word(words: Register, index: Any, dtype: np.dtype = I64) -> Register:
    return words.at(index, I64).load(Type(dtype))


def _put(words: Register, index: Any, value: Any) -> None:
    words.at(index, I64).store(value if isinstance(value, Register) else words.function.constant(value))


def _field(pointer: Register, offset: int, dtype: np.dtype = I64) -> Register:
    return pointer.at(offset, I8).load(Type(dtype))


def _peek(box: Register, index: int) -> Register:
    return box.function.emit(Type(I64), f"load atomic i64, {box.at(index, I64)} seq_cst, align 8")


def _swap(box: Register, index: int, value: int) -> Register:
    return box.function.emit(Type(I64), f"atomicrmw xchg {box.at(index, I64)}, i64 {value} seq_cst")


def _claim(box: Register, state: int) -> Register:
    """Whether this thread was the one to take the posted task."""
    f = box.function
    pair = f.emit(Type(I64), f"cmpxchg {box.at(Box.STATE, I64)}, i64 {POSTED}, i64 {state} seq_cst seq_cst")
    return f.emit(Type(BOOL), f"extractvalue {{ i64, i1 }} {pair.name}, 1")


def _call(function: Register, *args: Register) -> None:
    function.function.statement(f"call void {function.name}({', '.join(map(str, args))})")


def _wait(box: Register, state: int, asleep: int, target: Target) -> None:
    """Until the box is in this state. The lock after the word ``asleep`` is held: to take it is to sleep."""
    f, spins = box.function, Variable(box.function.constant(0))
    with f.until() as leave:
        leave(_peek(box, Box.STATE).equals(state))
        if target.is_x86:
            f.call(None, "llvm.x86.sse2.pause")
        elif target.is_arm:
            f.call(None, "llvm.aarch64.isb", f.constant(15, Type(I32)))
        spins.set(spins.get() + 1)
        with f.when(spins.get() > SPINS):
            _swap(box, asleep, 1)
            with f.when(_peek(box, Box.STATE).equals(state)):
                leave(_swap(box, asleep, 0).equals(1))  # else the other side is about to release the lock
            _call(_word(box, Box.WAIT, POINTER), _word(box, asleep + 1, POINTER), f.constant(1, Type(I32)))
            spins.set(f.constant(0))


def _set_state(box: Register, state: int, asleep: int) -> None:
    _swap(box, Box.STATE, state)
    with box.function.when(_swap(box, asleep, 0).equals(1)):
        _call(_word(box, Box.WAKE, POINTER), _word(box, asleep + 1, POINTER))


def _module(target: Target) -> Module:
    """With ``task(command, space, table, task)``, which fills in a table and calls the command's kernel."""
    module = Module(target.vector_bytes)
    f = module.function("task", [POINTER, POINTER, POINTER, I64])
    command, space, table, task = f.parameters
    for slot, value in ((Header.FAULT, 0), (Header.TASK, task), (Header.TASKS, _word(command, Order.TASKS))):
        _put(table, slot, value)
    for i in f.loop(0, _word(command, Order.COUNT)):
        array, offset, apart = Words(command.at(i * 3, I64), Order.WORDS).numbers(3)
        _put(table, i + len(Header), _word(space, array) + offset + task * apart)
    _call(_word(command, Order.FUNCTION, POINTER), table)
    return module


def _take(box: Register) -> None:
    """Do the posted task, unless another thread has taken it."""
    with box.function.when(_claim(box, RUNNING)):
        words = [_word(box, i, POINTER) for i in (Box.COMMAND, Box.SPACE, Box.TABLE)]
        box.function.call(None, "task", *words, _word(box, Box.TASK))
        _set_state(box, IDLE, Box.CALLER_ASLEEP)


def _emit_share(module: Module) -> None:
    """``share(boxes)``, for each thread of OpenMP: the task of its own number, and then any that are left."""
    f = module.function("share", [POINTER])
    (boxes,) = f.parameters
    thread = f.emit(Type(I32), f"call i32 {_word(boxes, Host.THREAD, POINTER).name}()").astype(I64)
    tasks = _word(boxes, Host.TASKS)
    for i in f.loop(0, tasks):
        _take(boxes.at(((thread + i).modulo(tasks) + 1) * BOX_WORDS, I64))


def _emit_worker(target: Target) -> str:
    module = _module(target)
    f = module.function("kernel", [POINTER])
    (box,) = f.parameters
    with f.until():
        _wait(box, POSTED, Box.ASLEEP, target)
        _take(box)
    return str(module)


def _bind(f: Function, items: Register, plan: Register, space: Register) -> None:
    """Note the address of each array at the start of the workspace, after a 0 and the workspace's own.

    Return ``-1 - i`` if input ``i`` is not as the plan has it.
    """
    _put(space, 0, 0)
    spec = Variable(f.constant(Head.SPECS))
    for i in f.loop(0, _word(plan, Head.ARRAYS)):
        item, words = _word(items, i + 2, POINTER), plan.at(spec.get(), I64)
        address = Variable(_word(items, i + 2) + DATA)
        given, kind = (i > 0) & (i <= _word(plan, Head.INPUTS)), _field(item, TYPE)
        with f.until() as leave:
            with f.when(given):
                dtype, scalar, number, rank = Words(words, 0).numbers(4)
                spec.set(spec.get() + rank + 4)
                leave(kind.equals(scalar) | kind.equals(number))
                with f.when(kind.differs(_word(plan, Head.NDARRAY))):
                    f.finish(0 - i)
                odd = _field(item, DTYPE).differs(dtype) | (_field(item, FLAGS, I32) & DENSE).differs(DENSE)
                with f.when(odd | _field(item, RANK, I32).astype(I64).differs(rank)):
                    f.finish(0 - i)
                for axis in f.loop(0, rank):
                    with f.when(_word(_field(item, SHAPE, POINTER), axis).differs(_word(words, axis + 4))):
                        f.finish(0 - i)
            address.set(_field(item, DATA))
            leave(f.constant(True, Type(BOOL)))
        _put(space, i + 1, address.get())
    for i in f.loop(0, _word(plan, Head.TURNS)):
        _put(space, _word(plan, Head.ARRAYS) + i + 1, 0)


def _emit_driver(target: Target) -> str:
    """``kernel((plan, boxes, workspace, *inputs, *outputs), position)`` starts at 0, or goes on.

    It returns 0 at the end, the position of the next command to pause, or 1 more than that of a failed one.
    """
    module = _module(target)
    _emit_share(module)
    f = module.function("kernel", [POINTER, I64], gives=True)
    items = f.parameters[0].at(ITEMS, I8)
    plan, boxes, space = (_field(_word(items, i, POINTER), DATA, POINTER) for i in range(3))
    position, spent = Variable(f.parameters[1]), Variable(f.constant(0))
    with f.when(position.get().equals(0)):
        _bind(f, items, plan, space)
        position.set(_word(plan, Head.START))

    def table(task: Any) -> Register:
        return space.at(_word(plan, Head.TABLES) + _word(plan, Head.APART) * task, I8)

    with f.until() as leave:
        leave((here := position.get()).equals(0))
        command = plan.at(here, I64)
        function, tasks, count, cycles, following = Words(command, 0).numbers(Order.WORDS)
        position.set(following)
        with f.when(function.equals(JUMP)):
            turn = _word(space, count) + 1
            _put(space, count, (turn < tasks).choose(turn, 0))
            position.set((turn < tasks).choose(cycles, following))
        with f.when(function.differs(JUMP)):
            with f.when(
                function.equals(IN_PYTHON) | ((spent.get() > _word(plan, Head.BUDGET)) & (cycles > 0))
            ):
                f.finish(here)
            spent.set(spent.get() + cycles)
            hosted = _word(boxes, Host.PARALLEL).differs(0) & (tasks > 1)
            own = hosted.choose(f.constant(0), 1)  # the tasks that this thread keeps for itself
            for task in f.loop(own, tasks):
                box = boxes.at((task + 1 - own) * BOX_WORDS, I64)
                for slot, value in zip(range(Box.COMMAND, Box.WAIT), (command, space, table(task), task)):
                    _put(box, slot, value)
                _set_state(box, POSTED, Box.ASLEEP)
            with f.when(hosted):
                # The whole team is asked for, since GNU's ends the threads that a smaller one leaves out.
                _put(boxes, Host.TASKS, tasks)
                parallel = _word(boxes, Host.PARALLEL, POINTER).name
                f.statement(f"call void {parallel}(ptr @share, {boxes}, i32 0, i32 0)")
            with f.when(own.equals(1)):
                f.call(None, "task", command, space, table(0), 0)
            fault = Variable(_word(table(0), Header.FAULT))
            for task in f.loop(1, tasks):
                box = boxes.at(task * BOX_WORDS, I64)
                with f.when(_claim(box, IDLE)):  # its worker is late, or gone
                    f.call(None, "task", command, space, table(task), task)
                _wait(box, IDLE, Box.CALLER_ASLEEP, target)
                fault.set(fault.get() | _word(table(task), Header.FAULT))
            with f.when(fault.get().differs(0)):
                f.finish(here + 1)
    return str(module)


def _emit_sort(target: Target) -> str:
    """Deal rows to tasks, longest first, back and forth, which is fair. The sort is by one bit at a time."""
    module = Module(target.vector_bytes)
    f = module.function("kernel", [POINTER])
    words = Words(f.parameters[0])
    rows, steps, tasks = words.numbers(3)
    lengths, order, by_length, ranked, spare = (words.pointer() for _ in range(5))

    def length(row: Register) -> Register:
        return _word(lengths, row).at_least(0).at_most(steps)

    for i in f.loop(0, rows):
        _put(ranked, i, i)
    bit = Variable(f.constant(0))
    with f.until() as leave:
        leave((steps >> bit.get()).equals(0))
        place = Variable(f.constant(0))
        for zeros in f.loop(0, 2):
            for i in f.loop(0, rows):
                with f.when((length(row := _word(ranked, i)) >> bit.get() & 1).differs(zeros)):
                    _put(spare, place.get(), row)
                    place.set(place.get() + 1)
        for i in f.loop(0, rows):
            _put(ranked, i, _word(spare, i))
        bit.set(bit.get() + 1)
    each, more = rows.quotient(tasks), rows.modulo(tasks)
    for i in f.loop(0, rows):
        turn, seat, row = i.quotient(tasks), i.modulo(tasks), _word(ranked, i)
        task = ((turn & 1).equals(1) & (turn < each)).choose(tasks - 1 - seat, seat)
        _put(order, at := task * each + task.at_most(more) + turn, row)
        _put(by_length, at, length(row))
    return str(module)


@cache
def sort_function(target: Target) -> NativeFunction:
    return NativeFunction("sort", lambda: _emit_sort(target), target, hastily=True)


@cache
def driver(target: Target) -> tuple[NativeFunction, NativeFunction]:
    """The driver, and the workers' endless loop."""
    run = NativeFunction(f"driver{TYPE, DATA, ITEMS}", lambda: _emit_driver(target), target)
    serve = NativeFunction("worker", lambda: _emit_worker(target), target, hastily=True)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(serve))  # workers outlive the interpreter
    return run, serve


as_callable = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.py_object, ctypes.c_int64)
