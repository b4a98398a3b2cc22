"""From LLVM text to a function in memory: the one place where LLVM compiles and loads code.

Each kernel, and the driver, is a ``NativeFunction``. Making one looks in the disk cache, and otherwise emits
its text and queues it. A helper thread starts on the queue while Python goes on lowering the program. Asking
for an ``address`` makes the calling thread compile too, until the queue is empty.
"""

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

from loopgrad.compiler.codegen import disk_cache
from loopgrad.compiler.target import Target, host
from loopgrad.runtime import threads

IS_LLVM_15 = llvm.llvm_version_info[0] == 15  # llvmlite 0.44, the oldest that we support

# Two threads may compile at once: whoever asked, and the helper. LLVM's target machines are not thread-safe,
# so each of these two compilers has machines of its own, and a lock that guards them.
CALLER, HELPER = range(2)
_compiler_locks = (threading.Lock(), threading.Lock())
_helper_running = threading.Lock()
_queue: deque["NativeFunction"] = deque()
# llvmlite holds its own lock in each call. A fork waits for all, so that no child inherits LLVM in mid-call.
threads.FORK_LOCKS.extend([*_compiler_locks, llvm.ffi.lib._lock._lock])


def forbidden_reason() -> str | None:
    """Say why this process may run no machine code, as under SELinux or systemd's hardening, or None."""
    try:
        llvm.check_jit_execution()
    except OSError:
        return "this system forbids executable memory"
    return None


@cache
def _initialize(triple: str) -> None:
    """Load LLVM's back end for this architecture. Only the tests ask for another than the host's."""
    if triple == host().triple:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
    else:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()


def new_machine(target: Target, level: int = 2) -> llvm.TargetMachine:
    """Make LLVM's code generator for a CPU, at an optimization level from 0 to 3."""
    _initialize(target.triple)
    architecture = llvm.Target.from_triple(target.triple)
    return architecture.create_target_machine(
        target.cpu, target.features, opt=level, codemodel="jitdefault", jit=True
    )


@cache
def _machine(target: Target, level: int, compiler: int) -> llvm.TargetMachine:
    """Return the code generator that is kept for one of the two compilers, ``CALLER`` or ``HELPER``."""
    return new_machine(target, level)


def _parse(text: str, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    """Parse and verify LLVM text, and make it ready for code generation."""
    module = llvm.parse_assembly(text, _new_context())
    # Leave the module for its context to free. If both became garbage in one cycle, as after Ctrl-C, Python
    # could finalize the context first, and the module would then be freed twice.
    module._owned = True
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
    """Compile a module to an object file.

    This is ``machine.emit_object(module)`` without llvmlite's global lock, which would let only one thread
    compile at a time. Each module has its own context, so none is needed.
    """
    lib, error, as_object = llvm.ffi.lib, ctypes.c_char_p(), 1
    buffer = lib.LLVMPY_TargetMachineEmitToMemory._cfn(machine, module, as_object, ctypes.byref(error))
    if not buffer:
        raise RuntimeError(error.value)
    code = ctypes.string_at(lib.LLVMPY_GetBufferStart(buffer), lib.LLVMPY_GetBufferSize(buffer))
    lib.LLVMPY_DisposeMemoryBuffer(buffer)
    return code


@cache
def _compiler_digest() -> bytes:
    """Hash LLVM's version and this package's source, so that a change to either misses the disk cache."""
    versions = repr((llvmlite.__version__, llvm.llvm_version_info)).encode()
    sources = [path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))]
    return hashlib.sha256(versions + b"".join(sources)).digest()


class NativeFunction:
    """The machine code of the function named ``kernel`` in some LLVM text. It is freed with this object.

    Args:
        identity: The key for the disk cache. Equal identities must mean equal text.
        emit: Returns the text. It is not called if the cache has the code.
        target: The CPU to compile for.
        hastily: Compile without optimizing, in a quarter of the time. For code with no hot loop.

    Raises:
        PermissionError: If this process may not run machine code.
    """

    def __init__(self, identity: str, emit: Callable[[], str], target: Target, hastily: bool = False) -> None:
        if reason := forbidden_reason():  # LLVM would not say so, and the first call would crash
            raise PermissionError(reason)
        self._key = hashlib.sha256(_compiler_digest() + f"{target}{identity}".encode()).hexdigest()
        self._target, self._level = target, 0 if hastily else 2
        self._lock = threading.Lock()
        self._address = 0
        self._code = disk_cache.read(self._key)
        if self._code is None:
            self._text = emit()
            with _compiler_locks[CALLER]:
                self._module = _parse(self._text, _machine(target, self._level, CALLER))
            _queue.append(self)
            if threads.get_threads() > 1 and _helper_running.acquire(blocking=False):
                with suppress(RuntimeError):  # no more threads are allowed
                    threading.Thread(target=_run_helper, name="loopgrad compiler").start()

    def _compile(self, compiler: int) -> None:
        """Generate the code unless that has been done. If the other compiler is at it, wait for that."""
        with _compiler_locks[compiler], self._lock:
            if self._code is None:
                machine = _machine(self._target, self._level, compiler)
                # Code generation changes the module, so one that Ctrl-C has interrupted is parsed anew.
                module, self._module = self._module, None
                self._code = machine_code(module or _parse(self._text, machine), machine)
                self._text = ""
                disk_cache.write(self._key, self._code)

    @property
    def address(self) -> int:
        """The function's address. The first use waits for it to be compiled, and loads it."""
        if not self._address:
            _compile_queue(CALLER)
            self._compile(CALLER)
            with _compiler_locks[CALLER]:
                self._address = self._address or self._load()
        return self._address

    def _load(self) -> int:
        """Put the object code into executable memory, which ``self._engine`` owns."""
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), new_machine(host()))
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(self._code))
        self._engine.finalize_object()
        address = self._engine.get_function_address("kernel")
        assert address
        return address


def _compile_queue(compiler: int) -> None:
    """Compile queued functions until none is left."""
    with suppress(IndexError):
        while True:
            _queue.popleft()._compile(compiler)


def _run_helper() -> None:
    """The helper thread: compile what is queued, and then allow another helper to be started."""
    try:
        _compile_queue(HELPER)
    finally:
        _helper_running.release()
