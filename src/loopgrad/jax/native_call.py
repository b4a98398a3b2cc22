"""Runs a compiled graph as one operation of an XLA program, on XLA's own buffers.

``wrap`` and ``jit`` both end here. ``native_call(graph)`` compiles a graph, and calling the result on JAX's
arrays stages a foreign function call of ``handler.py``. When that runs, Python is entered only to report a
failed check, or for an operation that has no machine code.
"""

import ctypes
import itertools
import math
import threading
import uuid
from collections.abc import Sequence
from functools import cache

import jax
import numpy as np

from loopgrad.compiler import tuning
from loopgrad.compiler.codegen.native import NativeFunction
from loopgrad.compiler.launch.commands import Command
from loopgrad.compiler.launch.driver import PlanWord, driver
from loopgrad.compiler.launch.team import Team
from loopgrad.graph.core import Graph, Node
from loopgrad.jax import abi
from loopgrad.jax.handler import WORKSPACE_ALIGNMENT, WRONG_VERSION, Record, emit_handler
from loopgrad.jitted.program import executable_for
from loopgrad.runtime import threads

_lock = threading.Lock()
_calls: dict[tuple[Graph, int], "NativeCall"] = {}
"""By graph and number of threads. They are never freed: XLA runs a program in the background, perhaps after
Python has dropped it, and does not say when it has finished."""
_by_record: dict[int, "NativeCall"] = {}


def native_call(graph: Graph) -> "NativeCall":
    """Compile a graph for the present number of threads, or find an equal one that has been compiled."""
    key = graph, threads.get_threads()
    with _lock:
        if key not in _calls:
            _calls[key] = NativeCall(graph)
        return _calls[key]


def jax_has(dtype: np.dtype) -> bool:
    """Whether JAX can store this type. Without x64 it has none of 64 bits."""
    return jax.dtypes.canonicalize_dtype(dtype) == dtype


def buffer_type(node: Node, as_words: bool = False) -> jax.ShapeDtypeStruct:
    """How JAX holds a node's value: as it is, or as raw uint32 words along a new last axis."""
    if jax_has(node.dtype) and not as_words:
        return jax.ShapeDtypeStruct(node.shape, node.dtype)
    return jax.ShapeDtypeStruct((*node.shape, node.dtype.itemsize // 4), np.uint32)


def _byte_count(x: Node | jax.Array | np.ndarray) -> int:
    return math.prod(x.shape) * x.dtype.itemsize


class NativeCall:
    """A compiled graph that XLA can call.

    Attributes:
        graph: What it computes.
        executable: The compiler's form of it, which prints as its plan.
        may_enter_python: Whether it has a check that can fail, or an operation that NumPy runs.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph, self._registered = graph, _registered()
        self.executable = executable_for(graph)
        self._plan = self.executable.runnable().plan
        commands = [x for x in self._plan.commands if isinstance(x, Command)]
        self.may_enter_python = any(x.checks or not x.function for x in commands)
        self._words = self._plan.words.copy()
        self._words[PlanWord.INPUTS] = 0  # `__call__` checks them, once
        self._words[PlanWord.BUDGET] = np.iinfo(np.int64).max  # XLA's threads have no Ctrl-C to pause for

        run, worker = driver(tuning.host_tuning().target)
        team = self._registered.team
        if team.size < self._plan.tasks:
            team.grow(self._plan.tasks, worker.address)
        record = {
            Record.DRIVER: run.address,
            Record.ATTEND: ctypes.cast(_attend, ctypes.c_void_p).value,
            Record.PLAN: self._words.ctypes.data,
            Record.TASKS: self._plan.tasks,
            Record.BOXES: team.boxes.ctypes.data,
            Record.BUSY: self._registered.busy.ctypes.data,
        }
        self._record = np.array([record[word] for word in Record], np.int64)
        _by_record[self._record.ctypes.data] = self
        # A call may still be running while the interpreter shuts down.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((self, run, _attend)))

    def __call__(self, *args: jax.Array | np.ndarray, as_words: Sequence[bool] = ()) -> list[jax.Array]:
        """Stage the call. Each argument and result has a ``buffer_type`` of its node.

        ``as_words`` says of each result whether it is wanted as raw words, even if JAX has its type.
        """
        for x, node in zip(args, self.graph.inputs, strict=True):
            is_words = x.dtype == np.uint32 and x.shape[:-1] == node.shape
            is_same = (x.shape, x.dtype) == (node.shape, node.dtype)
            if _byte_count(x) != _byte_count(node) or not (is_same or is_words):
                raise ValueError(f"a kernel takes {node.dtype}{node.shape}, but got {x.dtype}{x.shape}")
        workspace = jax.ShapeDtypeStruct((self._plan.bytes + WORKSPACE_ALIGNMENT,), np.uint8)
        results = map(buffer_type, self.graph.outputs, as_words or itertools.repeat(False))
        call = jax.ffi.ffi_call(self._registered.name, [*results, workspace])
        return list(call(*args, record=np.int64(self._record.ctypes.data))[:-1])

    def attend(self, frame: abi.CallFrame, position: int) -> int:
        """Do what the driver has stopped for, on the buffers of a running call, as ``Plan.attend`` does."""
        result_count = len(self.graph.outputs)
        memory = frame.rets.rets[result_count].contents.data
        arrays = [_bytes_at(memory + -memory % WORKSPACE_ALIGNMENT, self._plan.bytes)]
        sides: list[tuple[Sequence[Node], ctypes._Pointer]] = [
            (self.graph.inputs, frame.args.args),
            (self.graph.outputs, frame.rets.rets),
        ]
        for nodes, buffers in sides:
            arrays += [_bytes_at(buffers[i].contents.data, _byte_count(x)) for i, x in enumerate(nodes)]
        return self._plan.attend(position, arrays)


def _bytes_at(address: int | None, count: int) -> np.ndarray:
    """An array over memory that XLA owns. An empty buffer may have no address."""
    return np.asarray((ctypes.c_uint8 * count).from_address(address or 0))


@ctypes.CFUNCTYPE(
    ctypes.c_int64,
    ctypes.c_void_p,
    ctypes.POINTER(abi.CallFrame),
    ctypes.c_int64,
    ctypes.POINTER(ctypes.c_void_p),
)
def _attend(record: int, frame: "ctypes._Pointer", position: int, error: "ctypes._Pointer") -> int:
    """The handler's way into Python. It gives the next position, or 0 with any exception put in ``error``."""
    try:
        if position == WRONG_VERSION:
            raise RuntimeError("this jaxlib has a foreign function interface that loopgrad does not know")
        return _by_record[record].attend(frame.contents, position)
    except BaseException as exception:  # ctypes would only print it, and XLA would go on with wrong results
        error[0] = abi.new_error(frame.contents, f"{type(exception).__name__}: {exception}")
        return 0


class _Registered:
    """The handler, made known to XLA, and the team of threads that its calls share."""

    def __init__(self) -> None:
        target = tuning.host_tuning().target
        text = emit_handler(target)
        self._handler = NativeFunction(text, lambda: text, target, hastily=True)
        self.team, self.busy = Team(), np.zeros(1, np.int64)
        # Calls hold addresses. Under a name of this process's own, no other can load and run them.
        self.name = f"loopgrad_{uuid.uuid4().hex}"
        function = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(self._handler.address)
        jax.devices("cpu")  # so that XLA checks our version now, and not when it starts
        jax.ffi.register_ffi_target(self.name, jax.ffi.pycapsule(function), platform="cpu")


_registered = cache(_Registered)
