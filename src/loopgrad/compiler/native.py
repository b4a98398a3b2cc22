"""From LLVM text to a function in memory."""

import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm

from loopgrad import threads
from loopgrad.compiler import disk
from loopgrad.compiler.target import Target, host

# llvmlite holds this lock in each call. A fork waits for it, so that no child inherits LLVM in mid-call.
threads.FORK_LOCKS.append(llvm.ffi.lib._lock._lock)


def forbidden_reason() -> str | None:
    """Why no machine code can run in this process, if none can, as under SELinux or systemd's hardening."""
    try:
        llvm.check_jit_execution()
    except OSError:
        return "this system forbids executable memory"
    return None


@cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def _machine(target: Target) -> llvm.TargetMachine:
    _initialize()
    kind = llvm.Target.from_triple(target.triple)
    return kind.create_target_machine(target.cpu, target.features, opt=2, codemodel="jitdefault", jit=True)


def _optimized(text: str, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    module = llvm.parse_assembly(text, llvm.create_context())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()  # a failed assertion inside LLVM would abort Python
    # The text is already vectorized and tiled. Further passes cost time, and may bring in memset.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1)))
    return module


def machine_code(text: str, target: Target, assembly: bool = False) -> bytes:
    """An object file for any target, or its assembly text."""
    machine = _machine(target)
    module = _optimized(text, machine)
    return machine.emit_assembly(module).encode() if assembly else machine.emit_object(module)


@cache
def _versions() -> bytes:
    """A digest of all that turns a program into machine code: LLVM, and this package's own source."""
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    return hashlib.sha256(
        repr((llvmlite.__version__, llvm.llvm_version_info)).encode() + b"".join(sources)
    ).digest()


class NativeFunction:
    """``kernel`` of the text that ``emit`` gives, or from the disk cache. Its code is freed with it.

    ``identity`` must determine the text.
    """

    def __init__(self, identity: str, emit: Callable[[], str], target: Target) -> None:
        if reason := forbidden_reason():  # LLVM would not say so, and the first call would crash
            raise PermissionError(reason)
        key = hashlib.sha256(_versions() + f"{target}{identity}".encode()).hexdigest()
        code = disk.read(key)
        if code is None:
            code = machine_code(emit(), target)
            disk.write(key, code)
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(host()))
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        self.address = self._engine.get_function_address("kernel")
        assert self.address
