"""Teaches the watcher of ``outside`` to follow PyTorch's objects.

To ``lg.jit`` a tensor is a blind spot. Here it is a run-time input, of which only the shape, the type and the
like count as read. The recorder sees every operation on tensors, so PyTorch's operators are trusted. So are
the few functions by which a module is called and finds its attributes; this file reads what they read. All
other Python code of PyTorch, such as ``Linear.forward``, is followed like the user's own.
"""

import dis
import functools
import re
from collections.abc import Callable, Mapping
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any

import torch
from torch.nn.modules import module as module_code

from loopgrad.graph.source import user_frame, user_line
from loopgrad.outside import trust
from loopgrad.outside.contents import COLLECTIONS, ENTRY, looks_into
from loopgrad.outside.hook import Role
from loopgrad.outside.objects import ATTRIBUTE, OWN_ATTRIBUTE
from loopgrad.outside.paths import ANY_NAME, Path, Step, Via
from loopgrad.outside.reach import Namespace, Reach
from loopgrad.outside.reads import Kind, Look, Read
from loopgrad.outside.snapshots import Entries
from loopgrad.outside.trust import is_a
from loopgrad.torch.patches import TENSOR_CLASSES, is_foreign, names_used_by, patches_of

VALUES = (torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size, torch.finfo, torch.iinfo)
"""PyTorch's immutable objects, which are compared by ``==``."""

_OPERATOR_MODULES = frozenset(
    """torch._tensor torch.functional torch.nn.functional torch._VF torch._ops torch.overrides
    torch.nn.parameter torch._functorch.utils torch.utils._python_dispatch
    torch.autograd.variable torch._library.simple_registry""".split()  # noqa: SIM905
)
"""Their functions only call operators, which the recorder sees. The hook ignores all that runs in them."""
_WRAPPER_MODULES = frozenset(
    "torch.autograd.function torch.autograd.grad_mode torch.utils._contextlib torch._jit_internal".split()  # noqa: SIM905
)
"""Their functions read nothing that could change, but they call the user's."""
_TRUSTED_FUNCTIONS = {
    "torch": {"is_tensor", "typename", "_assert"},
    "torch.compiler": {"is_compiling", "is_dynamo_compiling", "is_exporting"},
    "torch.jit": {"annotate"},
    "torch.jit._trace": {"is_tracing"},
    module_code.__name__: {
        *("_wrapped_call_impl", "_call_impl", "inner", "__init__", "__getattr__", "__setattr__"),
        *("remove_from", "register_buffer", "register_parameter"),
    },
}
_RECORDER_FUNCTIONS = ("__torch_function__", "__torch_dispatch__")
_OPERATOR_HOMES = (torch._C._nn, torch._C._linalg, torch._C._special, torch._C._fft)  # type: ignore[attr-defined]
_HARMLESS_BUILT_INS = [
    getattr(torch._C, name)
    for name in (
        *("is_grad_enabled", "is_inference_mode_enabled", "get_default_dtype", "is_autocast_enabled"),
        *("_has_torch_function", "_has_torch_function_unary", "_has_torch_function_variadic"),
        *("_get_tracing_state", "_infer_size", "_log_api_usage_once", "_is_any_autocast_enabled"),
    )
]
"""Those of ``torch._C`` whose answer is fixed by ``_settings``, or is the same wherever a program may run."""
_STATELESS = (
    *VALUES,
    *(type(torch._VF), type(torch.ops), type(torch.ops.aten), type(torch.FloatTensor)),
    *(torch._ops.OpOverloadPacket, torch._ops.OpOverload),
)
_AUTOGRAD_FUNCTION = torch._C._FunctionBase
_APPLY = vars(torch.autograd.Function)["apply"].__func__

_MODULE_ATTRIBUTES = frozenset(dir(torch.nn.Module()))
_REGISTRIES = ("_parameters", "_buffers", "_modules")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GLOBAL_HOOKS = [name for name in vars(module_code) if re.fullmatch(r"_global_\w+_hooks", name)]
TENSOR_CHANGED = "'s shape or type"
_TENSOR = Look(
    Kind.STATE,
    "({0}.shape, {0}.stride(), {0}.dtype, {0}.requires_grad, {0}.is_cpu, {0}.layout, *{0}.__dict__)",
    suffix=TENSOR_CHANGED,
)


def _settings() -> tuple[object, ...]:
    """PyTorch's global settings, as far as they can differ between calls that may run a program."""
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.get_default_dtype(),
        torch.is_autocast_enabled(),
        torch._C._is_any_autocast_enabled(),
    )


class TorchReach(Reach):
    """All that one call of a PyTorch function can read outside itself.

    Args:
        f: The function that is about to be called.
        args: Its positional arguments.
        kwargs: Its keyword arguments.
    """

    def __init__(self, f: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        super().__init__()
        self.blind_line = ""
        """The line of the user's code that has the blind spot, if there is one."""
        self.output: str | None = None
        """The first line of the user's code that printed or logged, if one did."""
        self.has_lazy_weights = False
        """Whether it reaches a lazy module that has not run yet, and so has yet to make its weights."""
        self._read_whole: set[Read] = set()  # objects of which code computes the names of attributes
        self.roots = {name: self.root(x, name) for name, x in (("f", f), ("args", args), ("kwargs", kwargs))}
        """The reads at which each call starts afresh, by the names that the guards give them."""
        self.take(self.root(_settings, "PyTorch's grad mode or default dtype"), Look(Kind.STATE, "{0}()"))

        # A Python function's own paths say what it reads of its arguments. Any other may read all of them.
        code = f.__func__ if is_a(f, MethodType) else f  # type: ignore[attr-defined]
        is_heard = is_a(code, FunctionType) and not self._is_unheard(code)
        for root in (self.roots["args"], self.roots["kwargs"]):
            for look in self._looks_into(root.value):
                argument = self.take(root, look)
                if look.kind is Kind.OBJECT and not is_heard:
                    self.add(argument)
            self.work()  # now, so that the guards test the arguments first

        self._read_hooks(self.root(module_code, "torch.nn.modules.module"), _GLOBAL_HOOKS)
        for cls in TENSOR_CLASSES:
            self._read_tensor_class(cls)
        self.add(self.roots["f"])
        self.work()

    def _read_tensor_class(self, cls: type) -> None:
        """Reads which methods a class has, and follows those added to it, since no path leads to them."""
        read = self.root(cls, f"torch's {cls.__name__}")
        self.take(read, Look(Kind.STATE, "(*{0}.__dict__.values(),)", suffix=" class"))
        for name in patches_of(cls):
            self.add(self.take(read, Look(Kind.OBJECT, "{0}.__dict__[{1}]", name, f".{name}")))

    def _read_functions_used_by(self, function: str) -> None:
        """Reads what a function of ``torch.nn.functional`` may call, so that a later patch is noticed."""
        for module in (torch, torch.nn.functional):
            names = sorted(name for name in names_used_by(function) if callable(vars(module).get(name)))
            for name in names:
                if is_foreign(vars(module)[name]):
                    self.cannot_follow(f"reaches {module.__name__}.{name}, which other code has replaced")
            if names:
                entries = "".join(f"{{0}}.{name}, " for name in names)
                self.take(self.root(module, module.__name__), Look(Kind.STATE, f"({entries})"))

    def role_of(self, module: str, function: str) -> Role | None:
        """The role of a function of PyTorch or of the recorder that the hook need not report."""
        if module == "torch.nn.functional":
            self._read_functions_used_by(function)
        if module in _OPERATOR_MODULES or (module, function) == ("torch.cuda", "is_available"):
            return Role.MACHINERY
        if module == "typing":  # code that TorchScript can take is full of annotate(List[Tensor], [])
            return Role.MACHINERY
        if function in _RECORDER_FUNCTIONS and trust.is_trusted(module):
            return Role.MACHINERY
        if module in _WRAPPER_MODULES or function in _TRUSTED_FUNCTIONS.get(module, ()):
            return Role.TRUSTED
        if (module, function) == ("torch.random", "get_rng_state"):  # which the recorder calls for itself
            return Role.IMPURE
        return None

    def _is_unheard(self, function: Any) -> bool:
        """Whether the hook keeps silent about the calls of this Python function."""
        module = str(function.__globals__.get("__name__"))
        return trust.is_pure(module) or self.role_of(module, function.__code__.co_name) is not None

    def is_harmless_call(self, function: Any) -> bool:
        """Whether a compiled function is pure, or is an operator, whose call the recorder will see."""
        owner, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
        kind: Any = getattr(function, "__objclass__", None) or (owner if is_a(owner, type) else type(owner))
        return (
            issubclass(kind, (torch._C.TensorBase, _AUTOGRAD_FUNCTION, *VALUES))
            or getattr(torch._C._VariableFunctions, name, None) is function
            or any(owner is home for home in _OPERATOR_HOMES)
            or _is_stateless(function)
            or super().is_harmless_call(function)
        )

    def cannot_follow(self, what: str, module: str = "") -> None:
        """Records a blind spot, with the line that the user's code is at."""
        if self.blind_spot is None:
            frame = user_frame()
            while frame.f_back is not None and trust.is_output(str(frame.f_globals.get("__name__"))):
                frame = frame.f_back  # out of a progress bar or a logger
            self.blind_spot, self.blind_line = what, f"{frame.f_code.co_filename}:{frame.f_lineno}"

    def output_made(self, caller: FrameType | None = None) -> None:
        """Notes the line, since a compiled call would put out nothing."""
        if self.output is None:
            self.output = user_line() if caller is None else f"{caller.f_code.co_filename}:{caller.f_lineno}"

    def enter(self, code: CodeType, namespace: Namespace, arguments: Mapping[str, object] | None) -> bool:
        """Reads all that ``code`` can reach. After a blind spot PyTorch will run, so nothing more is read."""
        if self.blind_spot is not None:
            return False
        is_followed = super().enter(code, namespace, arguments)
        if self.blind_spot is not None:  # the code has not started, so the frame's line is that of its def
            self.blind_line = self.line_naming(self.blind_spot.partition(",")[0]) or self.blind_line
        return is_followed

    def enter_all(self, until_blind: bool = False) -> None:
        """Does nothing, since it is called only after a blind spot."""

    def line_naming(self, expression: str) -> str | None:
        """A line of the code that has run which names the last part of ``expression`` that any line names.

        An assignment is preferred. This serves only to word a warning.
        """
        for name in reversed(re.findall(r"\w+", expression)):
            uses = [
                (
                    not instruction.opname.startswith("STORE"),
                    f"{code.co_filename}:{instruction.positions.lineno}",
                )
                for code, scope in reversed(self.entered.items())
                if scope.is_followed and name in code.co_names + code.co_freevars
                for instruction in dis.get_instructions(code)
                if instruction.argval == name and instruction.positions
            ]
            if uses:
                return min(uses, key=lambda use: use[0])[1]
        return None

    def is_only_overwritten(self, read: Read) -> bool:
        """Whether the run replaced a module's attribute that no code reads, as by ``self.last = ys``."""
        holder, name = read.holder, read.look.key
        if holder is None or read.look.expression != ATTRIBUTE or holder in self._read_whole:
            return False
        if not is_a(holder.value, torch.nn.Module) or name in _MODULE_ATTRIBUTES:
            return False
        if any(trust.is_trusted(cls.__module__) for cls in type(holder.value).__mro__) or read.is_unchanged():
            return False
        return not any(
            instruction.argval == name and instruction.opname != "STORE_ATTR"
            for code in self.entered
            if name in code.co_names + code.co_consts
            for instruction in dis.get_instructions(code)
        )

    def _read_every_attribute(self, read: Read) -> None:
        self._read_whole.add(read)
        super()._read_every_attribute(read)

    def take(self, holder: Read, look: Look) -> Read:
        """The read of ``look``. A tensor that it gives is read at once, whatever the code does with it."""
        read = super().take(holder, look)
        if is_a(read.value, torch.Tensor):
            self.add(read)
        return read

    def _step(self, read: Read, path: Path) -> bool:
        """Takes the first step of a path. What PyTorch itself provides of an object needs no further read."""
        x, (via, key) = read.value, path[0]
        if is_a(x, torch.Tensor):
            if via is Via.ATTRIBUTE and key in vars(x):
                return self._go_on(read, Look(Kind.OBJECT, OWN_ATTRIBUTE, key, f".{key}"), path[1:])
            return True
        if _is_stateless(x):
            return True
        if key == "apply" and _is_autograd_function(x) and getattr(x.apply, "__func__", None) is _APPLY:
            return False  # the recorder replaces this in a base class for a while, which is no side effect
        if is_a(x, torch.nn.Module) and via is not Via.IDENTITY:
            self.add(read)  # its escape guards the names of its attributes, and those of its classes
            if via is Via.LEND:
                return True
            if via is Via.ATTRIBUTE and key != ANY_NAME and self._step_in_module(read, key, path[1:]):
                return True
        return super()._step(read, path)

    def _step_in_module(self, read: Read, key: str, rest: Path) -> bool:
        """Steps to a parameter, buffer or submodule, as ``Module.__getattr__`` does. False if it is none."""
        x = read.value
        owner = next((cls for cls in type(x).__mro__ if key in vars(cls)), None)
        if key in vars(x) or owner is not None:
            # Module has some sixty methods, and each is read from the class if it runs.
            return key not in vars(x) and owner is torch.nn.Module and is_a(vars(owner)[key], FunctionType)
        if type(x).__getattr__ is not torch.nn.Module.__getattr__:
            return False
        for registry in _REGISTRIES:
            if type(vars(x).get(registry)) is dict and key in vars(x)[registry]:
                entries = self.first[id(self._own(read, registry).value)]
                return self._go_on(entries, Look(Kind.OBJECT, ENTRY, key, f"[{key!r}]"), rest)
        return False

    def _own(self, read: Read, name: str) -> Read:
        """The read of an attribute that an object stores."""
        return self.take(read, Look(Kind.OBJECT, OWN_ATTRIBUTE, name, f".{name}"))

    def _escape(self, read: Read) -> None:
        """Reads all that PyTorch's unheard code could get from an object."""
        x = read.value
        if is_a(x, torch.Tensor):
            if x.layout is not torch.strided or x.is_nested:
                self.cannot_follow(f"reads {read.name}, which is not a dense tensor")
            self.has_lazy_weights |= is_a(x, torch.nn.UninitializedParameter | torch.nn.UninitializedBuffer)
            self.take(read, _TENSOR)
            for name in vars(x):
                self.add(self._own(read, name))
        elif type(x) is functools.partial and x.func is print:  # whose call the hook would not hear
            self.output_made()
        elif _is_autograd_function(x) and not _is_stateless(x):
            self._escape_class(read)  # autograd's compiled code looks these up
            for name in ("forward", "setup_context", "backward", "vjp"):
                self.add(read, (Step(Via.ATTRIBUTE, name),))
        elif not _is_stateless(x):
            super()._escape(read)
            if is_a(x, torch.nn.Module):
                self._escape_module(read)

    def _escape_module(self, read: Read) -> None:
        """Reads what calling a module reads, and all its parameters, buffers and submodules."""
        x = read.value
        for name in (*_REGISTRIES, "_compiled_call_impl"):
            if name in vars(x):
                self.add(self._own(read, name))
        self.add(read, (Step(Via.ATTRIBUTE, "forward"),))
        self._read_hooks(read, _HOOKS)
        self.take(read, Look(Kind.STATE, "len({0}._non_persistent_buffers_set)", suffix="'s buffers"))
        # A class of ours, such as GRU, leads the watcher to none of its bases.
        for cls in filter(trust.is_users_class, type(x).__mro__):
            self.add(self.root(cls, cls.__name__))

    def _read_hooks(self, read: Read, names: Any) -> None:
        """Reads the dicts of hooks with these names. As a rule all are empty, which one look can tell."""
        used = [name for name in names if getattr(read.value, name, None)]
        empty = " or ".join(f"{{0}}.{name}" for name in names if name not in used)
        self.take(read, Look(Kind.STATE, f"(not ({empty}))", suffix="'s hooks"))
        for name in used:
            if "backward" in name:
                self.cannot_follow(f"reaches {read.name}, which has a backward hook")
            self.add(self._own(read, name))

    def _looks_into(self, x: Any) -> list[Look]:
        """The looks at an object's contents. Even in a long list, each tensor gets its own."""
        if type(x) is not set and is_a(x, (dict, *COLLECTIONS)):
            entries = dict.values(x) if is_a(x, dict) else x if type(x) in COLLECTIONS else ()
            if Entries(entries).others:
                return looks_into(x, few=len(entries))
        return looks_into(x)


def _is_autograd_function(x: object) -> bool:
    return is_a(x, type) and issubclass(x, torch.autograd.Function)  # type: ignore[arg-type]


def _is_stateless(x: Any) -> bool:
    """Whether ``x`` is a class, function or value of PyTorch's that holds nothing to be read."""
    if not is_a(x, type):
        is_annotation = type(x).__module__ == "typing"
        return is_annotation or is_a(x, _STATELESS) or any(x is function for function in _HARMLESS_BUILT_INS)
    if x in (torch.Tensor, torch._C.TensorBase, _AUTOGRAD_FUNCTION, *VALUES) or is_a(x, _STATELESS):
        return True
    if issubclass(x, torch.autograd.function.BackwardCFunction):  # the class of a ctx
        return True
    return x.__module__ in _OPERATOR_MODULES | _WRAPPER_MODULES and trust.is_in_its_module(x)


def readable(name: str) -> str:
    """The name of a read as the user would write it: ``self.cell.bias``, not the way through the dicts."""
    name = re.sub(rf"\.(?:{'|'.join(_REGISTRIES)})\['(\w+)'\]", r".\1", name)
    return re.sub(r"\bf\.__self__", "self", name)
