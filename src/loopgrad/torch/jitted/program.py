"""A ``Program``: one recorded run, rolled and compiled, behind the guards that say which calls it fits."""

from collections.abc import Sequence
from typing import Any

import torch

from loopgrad.autodiff.rolling import roll
from loopgrad.graph.core import Graph
from loopgrad.jitted.closed import Closed
from loopgrad.outside import MISSING, Watch
from loopgrad.torch.function import run_with_autograd
from loopgrad.torch.jitted.effects import CannotRepeat, Effects
from loopgrad.torch.jitted.gain import is_dominated_by_convolutions
from loopgrad.torch.jitted.guards import write_guards
from loopgrad.torch.jitted.history import Dependencies, ancestors, positions
from loopgrad.torch.jitted.late_reads import check_in_backward, late_reads
from loopgrad.torch.jitted.watching import TorchReach
from loopgrad.torch.recording import Recording
from loopgrad.torch.translation import translate

MOST_UNROLLED = 4000  # operations outside any scan, which take a few seconds to compile
MOSTLY_CONVOLUTIONS = "most of its work is in convolutions outside any loop"
_FAILED_CHECKS = (IndexError, ValueError, ArithmeticError)  # LinAlgError is a ValueError
_MOST_COPIED = 1 << 18  # entries of an input that is copied for the backward pass


class Program:
    """What a call does if its guards hold: one native call, and then the run's assignments.

    Attributes:
        guards: Gives the objects that ``run`` takes, for a call that this program fits.
        objects: Those of the recorded call itself. The caller takes them away, so that they can be freed.
        graph: Its operations, with each loop that was found as a scan.
        loops: The number of steps of each of those loops.
        calls: How many calls it has served.
        failure: Why its backward pass could not be compiled, if so. It must then run no more.

    Raises:
        NotCompiled: If the run has no translation.
        CannotRepeat: If it cannot be compiled for another reason.
    """

    def __init__(self, recording: Recording, watch: Watch, reach: TorchReach, effects: Effects) -> None:
        self._translation = translation = translate(recording, effects.tensors)
        inputs = list(recording.inputs)
        if any(translation.requires_grad) and not torch.is_grad_enabled():
            raise CannotRepeat("it turns gradients on, although it is called with gradients off")
        if not torch.is_inference_mode_enabled() and any(
            inputs[i].is_inference() for i in translation.written
        ):
            raise CannotRepeat("it turns inference mode on to change a tensor; turn that on outside")
        for x in inputs:
            if not watch.knows(x):
                raise CannotRepeat(
                    f"it gets a tensor of shape {tuple(x.shape)} by a way that loopgrad cannot follow"
                )
        rolled = roll(translation.graph, translation.order)
        self.graph, self.loops = rolled.graph, [loop.steps for loop in rolled.loops]
        if len(self.graph.nodes) > MOST_UNROLLED:
            raise CannotRepeat(
                f"{len(self.graph.nodes):,} of its operations are in no loop that repeats, and the limit is "
                f"{MOST_UNROLLED:,}; write the loop with lg.scan, under loopgrad.torch.wrap"
            )
        if is_dominated_by_convolutions(self.graph):
            raise CannotRepeat(
                f"{MOSTLY_CONVOLUTIONS}, where PyTorch is faster; jit only the part that holds the loop"
            )

        used = {arg for node in self.graph.nodes for arg in node.args}.union(self.graph.outputs)
        self._used = [i for i, node in enumerate(self.graph.inputs) if node in used]
        self._closed = Closed(Graph([self.graph.inputs[i] for i in self._used], self.graph.outputs), [])
        unwritten = [x for i, x in enumerate(inputs) if i not in translation.written]
        self._plan_gradients(inputs, unwritten)
        as_they_are = set(range(len(self.graph.outputs))) - self._get_zeros.keys()
        direct = {i for i in range(len(effects.tensors)) if translation.output_of(i) in as_they_are}
        self._dependencies = Dependencies(effects.tensors, unwritten, direct)
        self._late_reads = late_reads(reach)

        self.objects: Sequence[Any] = [*inputs, *effects.objects]
        self.guards = write_guards(reach, self.objects)
        self._input_count, self._finish = len(inputs), effects.finish
        self.numbers = effects.numbers
        self.is_idempotent = not (translation.written or effects.appends)
        """Whether running it for the recorded call, after that call's real run, changes nothing twice."""
        self.calls = 0
        self.failure: str | None = None

    @property
    def check_line(self) -> str | None:
        """The line at which Python would have read another value, in the last call that failed so."""
        return self._translation.check_line

    def _plan_gradients(self, inputs: Sequence[torch.Tensor], unwritten: Sequence[torch.Tensor]) -> None:
        """Decides which inputs autograd's node gets as they are, which detached, and which as copies.

        It also compiles the forward program, so that a failure comes while PyTorch's results can still serve.
        """
        translation = self._translation
        given = {position: inputs[i] for position, i in enumerate(self._used) if i < len(inputs)}
        wanted = [position for position, x in given.items() if x.requires_grad]
        reached: Sequence[int] = ()
        if wanted and any(translation.requires_grad):
            reached = self._closed.vjp(tuple(i in wanted for i in range(len(self._used)))).reached
        needs_grad = tuple(i in reached for i in range(len(self._used)))
        (self._closed.vjp(needs_grad).forward if reached else self._closed).compile()
        # Autograd would go on into the history of any input of its node, and that may have been freed.
        self._detached = [position for position in wanted if position not in reached]

        # Through sign(w) we give w no gradient, while PyTorch gives zeros. An optimizer tells the two apart.
        with_gradient = {self._used[position] for position in reached}
        others = [x if x.requires_grad and i not in with_gradient else None for i, x in enumerate(inputs)]
        self._get_zeros: dict[int, list[int]] = {}  # by the position of an output, those of the inputs
        if any(x is not None for x in others):
            originals = {i: y() for i, y in translation.originals.items() if translation.requires_grad[i]}
            found = ancestors(list(originals.values()), others, unwritten, through_functions=False)
            self._get_zeros = {i: list(positions(bits)) for i, bits in zip(originals, found) if bits}

        # The node saves all its inputs, where PyTorch may have saved none of them. So that the caller can
        # still change a state or a buffer before the backward pass, the node gets a copy.
        self._copied = [
            position
            for position, x in given.items()
            if self._used[position] in translation.written
            or (reached and type(x) is not torch.nn.Parameter and x.numel() <= _MOST_COPIED)
        ]

    def run(self, objects: Sequence[Any]) -> Any:
        """The result of a call whose guards gave ``objects``.

        It is MISSING if the call fails a check, as when Python would read another value from a tensor.
        Nothing has then been changed, and no random number has been used up.
        """
        translation, inputs = self._translation, objects[: self._input_count]
        if translation.written and _share_memory(inputs, translation.written):
            return MISSING
        state = torch.get_rng_state() if translation.has_draws else None
        everything = [*inputs, *translation.draw()]
        arguments = [everything[i] for i in self._used]
        for position in self._detached:
            arguments[position] = arguments[position].detach()
        for position in self._copied:
            arguments[position] = arguments[position].clone()
        try:
            outputs = list(run_with_autograd(self._closed, arguments, self._note_failure))
            is_right = not translation.has_checks or translation.agrees(outputs)
        except _FAILED_CHECKS:
            is_right = False
        if not is_right:
            if state is not None:
                torch.set_rng_state(state)
            return MISSING

        if self._late_reads:
            check_in_backward(self._late_reads, outputs)
        for i, requires_grad in enumerate(translation.requires_grad):
            for position in self._get_zeros.get(i, ()):
                outputs[i] = outputs[i] - inputs[position].flatten()[:0].sum().to(outputs[i].dtype)
            if outputs[i].requires_grad != requires_grad:
                outputs[i] = outputs[i].detach().requires_grad_(requires_grad)
        self.calls += 1
        results = self._dependencies.protect(translation.finish(inputs, outputs))
        return self._finish(objects[self._input_count :], results)

    def _note_failure(self, error: Exception) -> None:
        self.failure = f"loopgrad failed to compile its backward pass, with {type(error).__name__}: {error}"


def _share_memory(inputs: Sequence[torch.Tensor], written: Sequence[int]) -> bool:
    """Whether an input that is changed in place lies in the same storage as another."""
    addresses = [x.untyped_storage().data_ptr() for x in inputs]
    return any(addresses[i] and addresses.count(addresses[i]) > 1 for i in written)
