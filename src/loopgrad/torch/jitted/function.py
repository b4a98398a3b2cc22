"""A function under ``loopgrad.torch.jit``, which finds the program for each call or makes one.

A call takes the first of these ways that applies:

1. While another tool records PyTorch's operators, or in a mode such as autocast, it runs the plain function.
2. It runs the first program whose guards hold, and whose checks of the values that Python read agree.
3. If it is much like a call that could not be compiled, it runs the plain function.
4. It runs the plain function under the recorder and the watcher, and makes a program of that run.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._device import DeviceContext

from loopgrad import compiler
from loopgrad.graph.core import Graph
from loopgrad.graph.source import user_line, warn
from loopgrad.jitted.function import Decorated
from loopgrad.jitted.retracing import MOST_TRACES
from loopgrad.jitted.signature import Args, Kwargs
from loopgrad.outside import MISSING, Watch
from loopgrad.torch import modes
from loopgrad.torch.jitted.effects import CannotRepeat, Effects
from loopgrad.torch.jitted.guards import Guards, write_rough_guards
from loopgrad.torch.jitted.pacing import Allowance
from loopgrad.torch.jitted.program import MOSTLY_CONVOLUTIONS, Program
from loopgrad.torch.jitted.watching import TENSOR_CHANGED, TorchReach, readable
from loopgrad.torch.patches import replaced_function
from loopgrad.torch.recording import NotCompiled, Recording, record

MOST_PROGRAMS = 256
_MOST_REFUSALS = 16
_FEWEST_BRANCHES, _MOST_BRANCHES = 2, 8  # programs that one call may try in vain, before it is given up
_FIRST_PATIENCE = 128  # calls after which a refusal is looked at again; it doubles each time

Function = Callable[..., Any]


@dataclass
class Outcome:
    """What became of one recorded call.

    Attributes:
        arguments: The shapes of the tensors among its arguments.
        reason: Why it runs in PyTorch, or None if it is compiled.
        loops: The number of steps of each loop that became a scan.
        calls: How many calls like it have run in this way.
        graph: The operations that are compiled, to be printed; None if there are none.
    """

    arguments: str
    reason: str | None = None
    loops: list[int] = field(default_factory=list)
    calls: int = 0
    graph: Graph | None = field(default=None, repr=False)

    def __str__(self) -> str:
        if self.reason is not None:
            return f"({self.arguments}): not compiled, because {self.reason}"
        loops = ", ".join(f"a loop of {steps} steps" for steps in self.loops) or "no loop"
        return f"({self.arguments}): compiled, with {loops}; calls so far: {self.calls}"


@dataclass(eq=False)
class _Refusal:
    """Calls that run in PyTorch, until there have been ``patience`` of them."""

    guards: Guards
    outcome: Outcome
    patience: int


@dataclass
class _Miss:
    """Why no program served a call."""

    changed: str | None = None
    """The name of the read at which the guards of the latest program failed."""
    disagreeing: list[Program] = field(default_factory=list)
    """The programs whose guards held, but whose checks failed."""


class Programs:
    """The programs of one function or module, and its calls that could not be compiled.

    The function comes with each call, since a module's ``forward`` may be replaced.
    """

    _watched = ()  # nothing of it matters to a recorded function, in which ``call`` runs the plain one

    def __init__(self, name: str) -> None:
        self._name = name
        # These are replaced and never changed in place, so a race between threads only costs a recording.
        self._programs: dict[Program, str] = {}  # the latest first, each with a description of its arguments
        self._refusals: list[_Refusal] = []
        self._unrecorded: dict[str, Outcome] = {}  # by the reason
        self._allowance = Allowance()
        self._patience = _FIRST_PATIENCE
        self._changes: list[str | None] = []  # why each call was recorded, since a program last served one
        self._may_be_warming_up = True
        self._has_warned = False

    def outcomes(self) -> list[Outcome]:
        """What became of each kind of call, with the program that was used last in front."""
        compiled = [
            Outcome(arguments, None, program.loops, program.calls, program.graph)
            for program, arguments in self._programs.items()
        ]
        return [*compiled, *[refusal.outcome for refusal in self._refusals], *self._unrecorded.values()]

    def call(self, f: Function, /, *args: Any, **kwargs: Any) -> Any:
        """``f(*args, **kwargs)``, by one of the ways that the module's docstring lists."""
        if modes.is_recorded():
            return f(*args, **kwargs)
        if torch.compiler.is_compiling():  # torch.compile must run this call, not trace into it
            return torch.compiler.disable(self._call)(f, args, kwargs)
        return self._call(f, args, kwargs)

    def _call(self, f: Function, args: Args, kwargs: Kwargs) -> Any:
        """The work of ``call``, apart from it so that it can be hidden from ``torch.compile``."""
        if reason := _obstacle(args, kwargs):
            return self._run_unrecorded(reason, f, args, kwargs)

        miss = _Miss()
        for position, program in enumerate(self._programs):
            objects = program.guards(f, args, kwargs)
            if type(objects) is not tuple:
                if position == 0 and objects is not MISSING:
                    miss.changed = objects
            elif program.failure is not None:
                return self._run_unrecorded(program.failure, f, args, kwargs)
            elif (result := program.run(objects)) is MISSING:
                miss.disagreeing.append(program)
            else:
                self._note_hit(program, position)
                return result

        for refusal in self._refusals:
            if type(refusal.guards(f, args, kwargs)) is tuple:
                refusal.outcome.calls += 1
                if refusal.outcome.calls >= refusal.patience:  # the cause may have gone since
                    self._refusals = [other for other in self._refusals if other is not refusal]
                    self._patience *= 2
                return f(*args, **kwargs)

        if name := replaced_function():
            return self._run_unrecorded(f"{name} has been replaced by other code", f, args, kwargs)
        if self._allowance.spend(_describe(args, kwargs)):
            return self._record(f, args, kwargs, miss)
        if self._allowance.is_mostly_missing:
            what = readable(miss.changed or "what it reads")
            reason = (
                f"{what} is new in most calls, and each needs a new trace; pad sequences to a few lengths"
            )
            return self._run_unrecorded(reason, f, args, kwargs)
        return f(*args, **kwargs)

    def _note_hit(self, program: Program, position: int) -> None:
        """Notes that a program served a call, and has it tried first in the next."""
        self._allowance.hit()
        self._changes.clear()
        if position:
            self._programs = {program: ""} | self._programs

    def _run_unrecorded(self, reason: str, f: Function, args: Args, kwargs: Kwargs) -> Any:
        """Runs the plain function, for a reason that was clear without recording it."""
        if reason not in self._unrecorded:
            outcome = Outcome(_describe(args, kwargs), f"{reason} (at {_first_line(f)})")
            self._unrecorded = dict([*self._unrecorded.items(), (reason, outcome)][-_MOST_REFUSALS:])
            self._warn(outcome)
        self._unrecorded.get(reason, Outcome("")).calls += 1
        return f(*args, **kwargs)

    def _record(self, f: Function, args: Args, kwargs: Kwargs, miss: _Miss) -> Any:
        """Runs the plain function under the recorder and the watcher, and keeps a program or a refusal."""
        compiler.get_ready()
        arguments, random_state = _describe(args, kwargs), torch.get_rng_state()
        reach = TorchReach(f, args, kwargs)
        watch = Watch([], reach)
        recording = watch.run(lambda: record(f, args, kwargs))
        self._changes.append(miss.changed)
        ignored = None
        try:
            if self._keeps_changing(miss, reach):
                ignored = miss.changed
                raise CannotRepeat(
                    f"{readable(str(ignored))} keeps changing, and each value needs a new trace; "
                    "keep a number that changes in a tensor",
                    str(ignored),
                )
            program = self._make_program(recording, watch, reach, miss)
            if program is None:
                return recording.result
            result = _first_result(program, recording, random_state)
        except CannotRepeat as refusal:
            line = refusal.line or reach.line_naming(refusal.name) or _first_line(f)
            reason = f"{refusal.cause} (at {line})"
        except NotCompiled as refusal:
            reason = f"{refusal.cause} (at {refusal.line or _first_line(f)})"
        except Exception as error:  # the real run has succeeded, so this is no fault of the user's
            reason = (
                f"loopgrad failed to compile it, with {type(error).__name__}: {error} (at {_first_line(f)})"
            )
        else:
            self._programs = dict([(program, arguments), *self._programs.items()][:MOST_PROGRAMS])
            self._may_be_warming_up = True
            return result

        outcome = Outcome(arguments, reason, calls=1)
        # A cause that comes again is unlikely to depend on the shapes, unless it is the amount of work.
        is_about_size = "lg.scan" in reason or MOSTLY_CONVOLUTIONS in reason
        any_shape = not is_about_size and any(other.outcome.reason == reason for other in self._refusals)
        refused = _Refusal(write_rough_guards(reach, ignored, any_shape), outcome, self._patience)
        self._refusals = [refused, *self._refusals][:_MOST_REFUSALS]
        # Each call would go on trying these, although none has served a second call.
        useless = [program for program in miss.disagreeing if program.calls == 1]
        self._programs = {key: x for key, x in self._programs.items() if key not in useless}
        self._changes.clear()
        self._warn(outcome)
        return recording.result

    def _keeps_changing(self, miss: _Miss, reach: TorchReach) -> bool:
        """Whether one and the same thing was the cause of several recordings, and is not likely to recur.

        Sizes do recur: a tensor's shape, and among the arguments an integer or the length of a list.
        """
        name = miss.changed
        if name is None or name.endswith(TENSOR_CHANGED):
            return False
        if self._changes[-MOST_TRACES:] != [name] * MOST_TRACES:
            return False
        is_argument = name.startswith(("args", "kwargs"))
        return not (
            is_argument and any(read.name == name and type(read.value) is int for read in reach.reads)
        )

    def _make_program(
        self, recording: Recording, watch: Watch, reach: TorchReach, miss: _Miss
    ) -> Program | None:
        """The program of a run. None if the run may only have filled a cache, so that the next will tell.

        Raises:
            NotCompiled, CannotRepeat: If calls like this one must run in PyTorch.
        """
        if reach.has_lazy_weights and self._may_be_warming_up:
            self._may_be_warming_up = False
            return None
        if watch.blind_spot is not None:
            raise CannotRepeat(f"it {readable(watch.blind_spot)}", line=reach.blind_line)
        if recording.refusal is not None:
            raise recording.refusal
        if watch.drawn:
            raise CannotRepeat(f"it draws random numbers that are not PyTorch's (from {watch.drawn})")
        # Each branch costs a native call to try, so only a function whose programs get used may have many.
        reuses = sum(program.calls - 1 for program in miss.disagreeing)
        if len(miss.disagreeing) >= min(_FEWEST_BRANCHES + reuses, _MOST_BRANCHES):
            raise _value_keeps_changing(miss.disagreeing[0])
        if watch.imported_something:
            return None

        try:
            if reach.output is not None:  # a message may be for the first call alone
                raise CannotRepeat("it prints, logs or writes to a file", line=reach.output, may_pass=True)
            effects = Effects(watch, recording.result)
        except CannotRepeat as refusal:
            if not (refusal.may_pass and self._may_be_warming_up):
                raise
            self._may_be_warming_up = False
            return None
        latest = next(iter(self._programs), None)
        if latest is not None and miss.changed in effects.numbers & latest.numbers:
            name = str(miss.changed)
            raise CannotRepeat(f"it changes {readable(name)} in every call; keep a counter in a tensor", name)
        return Program(recording, watch, reach, effects)

    def _warn(self, outcome: Outcome) -> None:
        """Says why a call runs in PyTorch, unless that has been said of an earlier call."""
        if not self._has_warned:
            self._has_warned = True
            warn(f"{self._name} is not compiled, and runs in PyTorch, because {outcome.reason}")


def _first_result(program: Program, recording: Recording, random_state: torch.Tensor) -> Any:
    """The result of the call that was recorded, from the new program if that can run it a second time.

    The first call then gives the very bits of later ones, and its backward pass is compiled too.
    """
    objects, program.objects = program.objects, ()
    if not program.is_idempotent:
        program.calls += 1
        return recording.result
    after = torch.get_rng_state()
    torch.set_rng_state(random_state)
    try:
        result = program.run(objects)
    finally:
        torch.set_rng_state(after)
    if result is MISSING:  # a value that Python read differs by rounding, as it will in most calls
        raise _value_keeps_changing(program)
    return result


def _value_keeps_changing(program: Program) -> CannotRepeat:
    """The refusal of a function in which Python reads values that are seldom the same twice."""
    if program.check_line is None:
        return CannotRepeat(
            "its program fails a check that PyTorch does not make, as of an index or a matrix"
        )
    return CannotRepeat(
        "Python reads a value from a tensor, and that value keeps changing", line=program.check_line
    )


def _obstacle(args: Args, kwargs: Kwargs) -> str | None:
    """Why no program may run, if PyTorch's modes or a glance at the arguments tell."""
    if mode := modes.unsupported_mode():
        return f"it is called under {mode}"
    for x in (*args, *kwargs.values()):
        if isinstance(x, torch.Tensor) and (what := modes.unsupported_tensor(x)):
            return f"an argument is {what}"
    if torch.is_anomaly_enabled():
        return "anomaly detection is on"
    # Checkpointing runs a function twice, and needs both runs to save the same tensors.
    if torch.is_grad_enabled() and torch._C._autograd._top_saved_tensors_default_hooks(True) is not None:
        return "hooks for saved tensors are on, as in checkpoint without use_reentrant=True"
    for position in range(torch._C._len_torch_function_stack()):
        active = torch._C._get_function_stack_at(position)
        if type(active) is not DeviceContext:
            return f"it is called under {type(active).__name__}, a TorchFunctionMode"
        if active.device.type != "cpu":
            return f"the default device is {active.device}"
    return None


def _describe(args: Args, kwargs: Kwargs) -> str:
    """The shapes of the tensors among a call's arguments, as text."""
    leaves = torch.utils._pytree.tree_leaves((args, kwargs))
    return ", ".join(
        f"tensor{list(x.shape)}" for x in leaves if type(x) in modes.PLAIN_TENSORS and not x.is_nested
    )


def _first_line(f: Function) -> str:
    """The line at which a function is defined, or else the one that calls it."""
    code = getattr(f, "__code__", None)
    return user_line() if code is None else f"{code.co_filename}:{code.co_firstlineno}"


class JittedFunction(Decorated):
    """A function under ``jit``. Call it as you would the function."""

    def __init__(self, f: Function) -> None:
        super().__init__(f)
        self._programs = Programs(getattr(f, "__qualname__", type(f).__name__))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._programs.call(self.__wrapped__, *args, **kwargs)
