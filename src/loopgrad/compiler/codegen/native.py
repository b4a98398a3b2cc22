"""From LLVM text to a function in memory."""

import ctypes
import hashlib
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm

from loopgrad.compiler.codegen import disk
from loopgrad.compiler.target import Target, host
from loopgrad.runtime import threads

IS_LLVM_15 = llvm.llvm_version_info[0] == 15  # llvmlite 0.44, the oldest that we support

# Two threads compile at once: whoever asked, and a helper. Each has target machines of its own, and a lock.
CALLER, HELPER = range(2)
_seats, _helping = (threading.Lock(), threading.Lock()), threading.Lock()
_waiting: deque["NativeFunction"] = deque()
# llvmlite holds its own lock in each call. A fork waits for all, so that no child inherits LLVM in mid-call.
threads.FORK_LOCKS.extend([*_seats, llvm.ffi.lib._lock._lock])


def forbidden_reason() -> str | None:
    """Why no machine code can run in this process, if none can, as under SELinux or systemd's hardening."""
    try:
        llvm.check_jit_execution()
    except OSError:
        return "this system forbids executable memory"
    return None


@cache
def _initialize(triple: str) -> None:
    if triple == host().triple:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
    else:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()


def new_machine(target: Target, level: int = 2) -> llvm.TargetMachine:
    _initialize(target.triple)
    kind = llvm.Target.from_triple(target.triple)
    return kind.create_target_machine(
        target.cpu, target.features, opt=level, codemodel="jitdefault", jit=True
    )


@cache
def _machine(target: Target, level: int, seat: int) -> llvm.TargetMachine:
    return new_machine(target, level)


def _prepared(text: str, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    module = llvm.parse_assembly(text, _new_context())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()  # a failed assertion inside LLVM would abort Python
    _promote_variables(module, machine)
    return module


def _new_context() -> llvm.ContextRef:
    """An LLVM context that accepts the untyped pointers (``ptr``) of our text."""
    if IS_LLVM_15:
        # llvmlite's own switch for them holds for the whole process, and would break Numba.
        return llvm.ContextRef(llvm.ffi.lib.LLVMPY_ContextCreate(True))
    return llvm.create_context()


def _promote_variables(module: llvm.ModuleRef, machine: llvm.TargetMachine) -> None:
    """Move stack slots into registers (LLVM's SROA). This is the only optimization pass that we run.

    The text is already vectorized and tiled. Further passes cost time, and may bring in calls of memset.
    """
    if IS_LLVM_15:  # there, only the older pass manager offers this pass
        passes = llvm.create_module_pass_manager()
        passes.add_sroa_pass()
        passes.run(module)
        return
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1)))


def machine_code(module: llvm.ModuleRef, machine: llvm.TargetMachine) -> bytes:
    """``machine.emit_object(module)`` without llvmlite's lock, which separate contexts do not need."""
    lib, error = llvm.ffi.lib, ctypes.c_char_p()
    buffer = lib.LLVMPY_TargetMachineEmitToMemory._cfn(machine, module, 1, ctypes.byref(error))
    if not buffer:
        raise RuntimeError(error.value)
    code = ctypes.string_at(lib.LLVMPY_GetBufferStart(buffer), lib.LLVMPY_GetBufferSize(buffer))
    lib.LLVMPY_DisposeMemoryBuffer(buffer)
    return code


@cache
def _versions() -> bytes:
    """A digest of all that turns a program into machine code: LLVM, and this package's own source."""
    sources = [path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))]
    return hashlib.sha256(
        repr((llvmlite.__version__, llvm.llvm_version_info)).encode() + b"".join(sources)
    ).digest()


class NativeFunction:
    """``kernel`` of the text that ``emit`` gives, or from the disk cache. Its code is freed with it.

    ``identity`` must determine the text. Compiling goes on in the background until an address is asked for.
    What has no loop worth optimizing is compiled ``hastily``, in a quarter of the time.
    """

    def __init__(self, identity: str, emit: Callable[[], str], target: Target, hastily: bool = False) -> None:
        if reason := forbidden_reason():  # LLVM would not say so, and the first call would crash
            raise PermissionError(reason)
        self._key = hashlib.sha256(_versions() + f"{target}{identity}".encode()).hexdigest()
        self._settings, self._lock, self._address = (target, 0 if hastily else 2), threading.Lock(), 0
        self._code = disk.read(self._key)
        if self._code is None:
            self._text = emit()
            with _seats[CALLER]:
                self._module = _prepared(self._text, _machine(*self._settings, CALLER))
            _waiting.append(self)
            if threads.get_threads() > 1 and _helping.acquire(blocking=False):
                with suppress(RuntimeError):  # no more threads are allowed
                    threading.Thread(target=_help, name="loopgrad compiler").start()

    def _compile(self, seat: int) -> None:
        with _seats[seat], self._lock:
            if self._code is None:
                # Code generation changes the module, so one that Ctrl-C has interrupted is made anew.
                machine, module, self._module = _machine(*self._settings, seat), self._module, None
                self._code = machine_code(module or _prepared(self._text, machine), machine)
                self._text = ""
                disk.write(self._key, self._code)

    @property
    def address(self) -> int:
        if not self._address:
            _compile_waiting(CALLER)
            self._compile(CALLER)
            with _seats[CALLER]:
                self._address = self._address or self._load()
        return self._address

    def _load(self) -> int:
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), new_machine(host()))
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(self._code))
        self._engine.finalize_object()
        address = self._engine.get_function_address("kernel")
        assert address
        return address


def _compile_waiting(seat: int) -> None:
    with suppress(IndexError):
        while True:
            _waiting.popleft()._compile(seat)


def _help() -> None:
    try:
        _compile_waiting(HELPER)
    finally:
        _helping.release()
