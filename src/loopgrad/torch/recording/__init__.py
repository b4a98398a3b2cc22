"""Records one real run of PyTorch code, as a list of events that ``torch.translation`` turns into a graph.

The run is PyTorch's own, so its results and side effects are the original's whether or not it can be
compiled. Three things listen to it:

- ``operators``: the dispatcher, through which every ATen operator passes;
- ``python_calls``: PyTorch's Python interface, for what goes round the dispatcher, such as ``tolist``;
- ``functions``: each ``autograd.Function``, whose backward is recorded too.

They write into one ``Recording`` (``log``), in the records of ``events``.
"""

from collections.abc import Callable, Mapping, Sequence

import torch

from loopgrad.torch.recording.events import NotCompiled
from loopgrad.torch.recording.functions import recording_functions
from loopgrad.torch.recording.log import MOST_CALLS, Recording, Watcher
from loopgrad.torch.recording.operators import Operators
from loopgrad.torch.recording.python_calls import PythonCalls

__all__ = ["MOST_CALLS", "NotCompiled", "Recording", "record"]


def record(
    f: Callable[..., object],
    args: Sequence[object] = (),
    kwargs: Mapping[str, object] | None = None,
    watcher: Watcher | None = None,
) -> Recording:
    """Run ``f(*args, **kwargs)`` once, and record what it does to tensors.

    What cannot be recorded does not stop the run: it becomes the recording's ``refusal``.

    Args:
        f: Any function of tensors. Its exceptions pass through.
        args: Its arguments.
        kwargs: Its keyword arguments.
        watcher: Called after each operator with the resulting tensors, while the user's frames are on the
            stack. What it returns is kept as that call's ``note``.
    """
    recording = Recording(watcher)
    grad_enabled = torch.is_grad_enabled()
    with recording_functions(recording), PythonCalls(recording), Operators(recording):
        recording.result = f(*args, **(kwargs or {}))
    if torch.is_grad_enabled() != grad_enabled:
        recording.refuse("it leaves PyTorch's grad mode changed")
    recording.close()
    return recording
