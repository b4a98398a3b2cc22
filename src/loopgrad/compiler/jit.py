"""From LLVM text to a function that Python can call."""

import ctypes
import hashlib
import os
import threading
from functools import cache

import llvmlite
import llvmlite.binding as llvm

from loopgrad.compiler import disk
from loopgrad.compiler.target import Target

# Held round all use of LLVM. A fork waits for it, so that no child inherits LLVM in the middle of a call.
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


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
    with _lock:
        machine = _machine(target)
        module = _optimized(text, machine)
        return machine.emit_assembly(module).encode() if assembly else machine.emit_object(module)


class NativeFunction:
    """``kernel`` of this text, compiled or read from the disk cache. Its code is freed with it."""

    def __init__(self, text: str, target: Target) -> None:
        versions = (llvmlite.__version__, llvm.llvm_version_info)
        key = hashlib.sha256(f"{target}{versions}{text}".encode()).hexdigest()
        code = disk.read(key)
        if code is None:
            code = machine_code(text, target)
            disk.write(key, code)
        with _lock:
            self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(target))
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            self._engine.finalize_object()
            address = self._engine.get_function_address("kernel")
        assert address
        self.call = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)
