"""Lowers the operations of a step that have no instructions of their own to calls from inside its kernel.

The rest of the step stays compiled round each call, and keeps its rows, lengths and threads. In order of
preference, such an operation is:

- a call of LAPACK (``lapack.py``), or instructions with tables of constants (``fourier.py``);
- a call of a function of our own, such as the merge sort;
- a *callback*: a return to Python, where NumPy computes that one operation for a whole block of rows.
"""

import ctypes
import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from loopgrad.compiler.codegen import argsort
from loopgrad.compiler.codegen.argument_table import Header
from loopgrad.compiler.codegen.ir import I32, I64
from loopgrad.compiler.codegen.matmul import MatMulCode, SharedAxis, matmul_function
from loopgrad.compiler.lowering.common import Lowering, MatrixForm, new_array
from loopgrad.compiler.lowering.instructions import (
    ArrayAt,
    Call,
    Convention,
    Parameter,
    Scratch,
    Value,
    View,
    literal,
)
from loopgrad.compiler.lowering.lowered_step import TableSource
from loopgrad.compiler.passes.step_program import Scope
from loopgrad.compiler.tuning import Tuning
from loopgrad.graph import ops
from loopgrad.graph.core import Node, axis_labels, make_node, placeholder

CALLBACK_CYCLES = 20_000  # Python's part of a callback
CYCLES_PER_ENTRY = 100  # a guess at the work of an operation of which we know nothing
MERGE_CYCLES = 10  # for each entry in each pass of a sort

Callback = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_int64))

_last_failure = threading.local()  # its `error` is what a callback on this thread has last raised


class Written(NamedTuple):
    """Marks an array among a call's parameters as one that the call writes to."""

    view: View


class CallLowering(Lowering):
    """A lowering that can add calls. The first axis of each array in a call is a stack of problems.

    Attributes:
        tables: The further operands that the kernel needs, and what to pass for each.
    """

    def __init__(self, tuning: Tuning) -> None:
        super().__init__()
        self.tuning = tuning
        self.tables: dict[Value, TableSource] = {}

    def table(self, data: np.ndarray) -> View:
        """View an array of constants, which becomes an operand that all rows and steps share."""
        view = new_array(data.shape, data.dtype, Scope.SHARED)
        self.tables[view.base] = np.ascontiguousarray(data)
        return view

    def work(self, size: int, dtype: np.dtype) -> Written:
        """Make work memory for a call. All rows and problems of a task use it in turn."""
        return Written(View(Value(size, dtype, Scratch.TASK), (1, size), (0, 1)))

    def as_stack(self, view: View, own_axes: int) -> View:
        """Merge all axes but the last ``own_axes`` into one."""
        return self.reshape(view, (math.prod(view.shape[:-own_axes]), *view.shape[-own_axes:]))

    def in_memory(self, view: View) -> View:
        """Return the view, or a copy if it is a literal, which has no address."""
        return view if view.base.literal is None else self.copy(view)

    def call(
        self,
        name: str,
        address: Callable[[], int],
        convention: Convention,
        parameters: Sequence[Parameter | View | Written],
        cycles: float,
    ) -> Call:
        """Add a call. It runs after whatever has written to its arrays so far, and its first result is the
        first array that is ``Written``. ``cycles`` estimates its time for one problem.
        """
        function = new_array((1,), I64, Scope.SHARED)
        self.tables[function.base] = address
        results = [x.view for x in parameters if isinstance(x, Written)]
        args = [x for x in parameters if isinstance(x, View)]
        numbered: list[Parameter] = []
        for x in parameters:
            if isinstance(x, Written):
                numbered.append(ArrayAt(results.index(x.view)))
            elif isinstance(x, View):
                numbered.append(ArrayAt(len(results) + args.index(x)))
            else:
                numbered.append(x)
        call = Call(name, function, convention, results, args, numbered, cycles * results[0].shape[0])
        call.after = [producer for result in results for producer in result.base.producers]
        if convention is not Convention.FORTRAN:
            call.table = self.work(len(Header) + len(parameters), I64).view
        for result in results:
            result.base.producers.append(call)
        self.statements.append(call)
        return call

    def require_zero(
        self, status: View, result: View, error: tuple[Callable[[str], BaseException], str]
    ) -> None:
        """Make any use of ``result`` raise ``error``, as ``CHECK`` does, unless ``status`` is 0."""
        is_zero = self.compute(ops.EQUAL, [status, literal(np.zeros((), I32))], status.shape, ops.BOOL)
        checked = self.compute(ops.CHECK, [is_zero, status], status.shape, I32, error=error)
        result.base.producers += checked.base.producers

    def call_argsort(self, node: Node) -> View:
        """Lower a sort along the last axis. A stable sort serves as a partition too."""
        x = self.as_stack(self.views[node.args[0]], 1)
        x = x if x.strides[1] == 1 else self.copy(x)
        n, order = x.shape[1], new_array(x.shape, I64)
        function = argsort.argsort_function(x.base.dtype, self.tuning.target)
        parameters: list[Parameter | View | Written] = [
            n,
            x,
            Written(order),
            self.work(argsort.work_size(n), I64),
        ]
        cycles = MERGE_CYCLES * n * math.log2(n)
        self.call("argsort", lambda: function.address, Convention.TABLE, parameters, cycles)
        return self.reshape(order, node.shape)

    def call_matmul(self, form: MatrixForm) -> View:
        """Lower an einsum to the kernel of ``codegen/matmul.py``, which packs its factors as a BLAS does."""
        a, b = (self.in_memory(view) for view in self.as_matrices(form))
        c = new_array((a.shape[0], form.height, form.width), a.base.dtype)
        code = MatMulCode.for_factors(a, b, form.guard, self.tuning)
        function = matmul_function(code)
        parameters: list[Parameter | View | Written] = [
            1,
            form.height,
            form.depth,
            form.width,
            SharedAxis.HEIGHT,
        ]
        parameters += (
            a,
            *a.strides,
            b,
            *b.strides,
            Written(c),
            self.work(code.scratch_for(form.depth, form.width), code.dtype),
        )
        cycles = form.height * form.depth * form.width / code.tile.lanes
        call = self.call("matmul", lambda: function.address, Convention.TABLE, parameters, cycles)
        call.most_tasks = form.height // code.tile.rows
        return form.result(c)

    def call_numpy(self, node: Node) -> View:
        """Lower any operation with one result to a callback. Its arrays are copied to scratch memory."""
        args = [self.views[arg] for arg in node.args]
        args = [self.copy(x.broadcast(node.shape) if node.op.elementwise else x) for x in args]
        result, status = new_array(node.shape, node.dtype), new_array((), I32)
        self.fill(status, np.ones((), I32))  # only a callback that runs to its end clears this
        callback = Callback(_NumPyOperation(node, args, result, status))
        result_stack, status_stack, *stacks = (x.broadcast((1, *x.shape)) for x in (result, status, *args))
        self.call(
            f"NumPy's {node.op.name}",
            lambda: ctypes.cast(callback, ctypes.c_void_p).value or 0,
            Convention.WHOLE_BLOCK,
            [Written(result_stack), Written(status_stack), *stacks],
            CALLBACK_CYCLES + CYCLES_PER_ENTRY * sum(x.base.size for x in args),
        )
        self.require_zero(status, result, (_callback_error, ""))
        return result


def _callback_error(where: str) -> BaseException:
    """Take the exception that made a callback fail. If it left none, Ctrl-C came as it began."""
    return vars(_last_failure).pop("error", None) or KeyboardInterrupt()


class _NumPyOperation:
    """The Python side of a callback. It is given the number of rows, and the address of each array."""

    def __init__(self, node: Node, args: list[View], result: View, status: View) -> None:
        self.op, self.params, self.views = node.op, node.params, [result, status, *args]
        self.takes_all_rows = node.op.elementwise or _takes_leading_axis(node)

    def __call__(self, words: Sequence[int]) -> None:
        try:
            rows = words[0]
            result, status, *args = (_as_array(x, rows, words[i + 1]) for i, x in enumerate(self.views))
            with np.errstate(all="ignore"):
                if self.takes_all_rows:
                    result[...] = self.op.run(*args, **self.params)
                else:
                    for r in range(rows):
                        result[r] = self.op.run(*[x[r, ...] for x in args], **self.params)
            status[...] = 0
        except BaseException as error:  # it cannot pass through machine code, so it is raised afterwards
            _last_failure.error = error


def _takes_leading_axis(node: Node) -> bool:
    """Whether the node's operation, given one more leading axis, runs the same for each entry of it.

    If so, a callback computes a whole block of rows in one NumPy call, and not row by row.
    """
    if node.op.axes is None:
        return False
    stacked = make_node(node.op, *[placeholder((2, *x.shape), x.dtype) for x in node.args], **node.params)
    (of_args, of_result), (were_args, was_result) = axis_labels(stacked), axis_labels(node)
    if stacked.shape != (2, *node.shape) or of_result[0] is None:
        return False
    for labels, before in zip([of_result, *of_args], [was_result, *were_args]):
        if labels[0] != of_result[0] or [x is None for x in labels[1:]] != [x is None for x in before]:
            return False
    return True


def _as_array(view: View, rows: int, address: int) -> np.ndarray:
    """Make a NumPy array, with the rows first, over a contiguous value in a kernel's scratch memory."""
    base = view.base
    all_rows = replace(view, shape=(rows, *view.shape), strides=(base.row_stride, *view.strides))
    size = (max(rows - 1, 0) * base.row_stride + base.size) * base.dtype.itemsize
    memory = (ctypes.c_char * size).from_address(address)
    strides = [stride * base.dtype.itemsize for stride in all_rows.strides]
    return np.ndarray(all_rows.shape, base.dtype, memoryview(memory), 0, strides)
