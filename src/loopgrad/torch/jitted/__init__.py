"""``loopgrad.torch.jit``: runs unedited PyTorch code as one native call forward and one backward.

``torch.recording`` and ``torch.translation`` turn one real run into a graph. This package decides when that
graph stands for a later call, and makes that call do all that the original would.

- ``api`` has ``jit`` and ``report``.
- ``function`` finds or makes the program for each call.
- ``module`` has the module that ``jit`` returns.
- ``watching`` teaches the watcher of ``outside`` to follow PyTorch's objects.
- ``guards`` writes what the run read as a quick check, which also finds the tensors again.
- ``effects`` writes the function that builds the result and repeats the run's assignments.
- ``program`` joins those two to the native call.
- ``pacing`` limits the time that goes into recording a function whose programs are seldom used again.
"""
