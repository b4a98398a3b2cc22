"""Noting the user's line, loops and variables for each operator of a recorded run, as ``show.names`` does."""

import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FrameType

import torch

import loopgrad
from loopgrad.graph.core import Node
from loopgrad.show.loops.naming import PASSING_NAMES
from loopgrad.show.loops.places import Places
from loopgrad.show.names import Line

_OURS, _PYTORCHS = (os.path.dirname(str(package.__file__)) + os.sep for package in (loopgrad, torch))
_LAST_ENTRIES = 4  # of a list or a tuple, which are named by their positions if no variable holds them


@dataclass(eq=False)
class Result:
    """A tensor that an operator gave. It is kept alive, so that its id stays its own."""

    tensor: torch.Tensor
    order: int
    name: str | None = None
    rank: tuple[bool, bool, int] = (True, True, sys.maxsize)
    """How good the name is. The lowest wins: a variable, a telling name, an outer function."""
    node: Node | None = None
    """Its node, once the run is translated. A tensor that depends on no input has none."""


@dataclass
class Notes:
    """The ``watcher`` of a recording and the ``annotate`` of its translation.

    Attributes:
        base: The frame that calls the user's function.
        results: By the id of each tensor that the run made, its latest entries.
        paths: By the id of each outside tensor that a variable or a module holds, a name for it.
        nodes: Those to replay even if the loss does not need them: named ones, and results of layers.
    """

    base: FrameType
    results: dict[int, Result] = field(default_factory=dict)
    paths: dict[int, str] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)
    _places: Places = field(default_factory=Places)
    _frames: dict[FrameType, tuple[int, int]] = field(default_factory=dict)  # each one's depth and start
    _modules: set[int] = field(default_factory=set)
    _count: int = 0

    def watch(self, tensors: list[torch.Tensor]) -> tuple[Line, list[Result]] | None:
        """Note an operator that has just given these tensors. None if they are only parts of others."""
        stack, frame = [], sys._getframe(1)
        while frame is not self.base and frame.f_back is not None:
            if not frame.f_code.co_filename.startswith(_OURS):
                stack.append(frame)
            frame = frame.f_back
        stack.reverse()
        users = [frame for frame in stack if not frame.f_code.co_filename.startswith(_PYTORCHS)]
        self.read_variables()
        for frame in stack:
            if frame not in self._frames:
                self._find_weights(frame)
        self._frames = {x: self._frames.get(x, (depth, self._count)) for depth, x in enumerate(stack)}
        where = (users[-1].f_code.co_filename, users[-1].f_lineno) if users else ("<unknown>", 0)
        line = Line(*where, self._count, place=self._places.now(stack))
        results = [Result(tensor, self._count) for tensor in tensors]
        self.results.update({id(result.tensor): result for result in results})
        self._count += 1
        # To find the node of out[t], the translation would have to put all of out together at each step.
        if tensors and all(x.untyped_storage().nbytes() > x.nbytes for x in tensors):
            return None
        return line, results

    def read_variables(self) -> None:
        """Name tensors after the variables of the frames that were running at the last operator."""
        for frame, (depth, start) in self._frames.items():
            if frame.f_code.co_filename.startswith(_PYTORCHS):
                continue
            for name, value in _variables(frame):
                result, rank = (
                    self.results.get(id(value)),
                    (not name.isidentifier(), name in PASSING_NAMES, depth),
                )
                # A function's parameters do not rename what is passed to it.
                if result is not None and result.order >= start and rank < result.rank:
                    result.name, result.rank = name, rank

    def _find_weights(self, frame: FrameType) -> None:
        """Name the weights that a new frame can see, unless an outer one has."""
        variables = dict(frame.f_locals)
        if not frame.f_code.co_filename.startswith(_PYTORCHS):
            variables |= {x: frame.f_globals[x] for x in frame.f_code.co_names if x in frame.f_globals}
        for name, value in variables.items():
            if isinstance(value, torch.nn.Module) and id(value) not in self._modules:
                self._modules.update(map(id, value.modules()))
                prefix = type(value).__name__ if name == "self" else name
                for path, weight in value.named_parameters(prefix):
                    self.paths.setdefault(id(weight), path)
            elif isinstance(value, torch.Tensor):
                self.paths.setdefault(id(value), name)

    def annotate(
        self, nodes: list[Node], result_nodes: list[Node | None], note: tuple[Line, list[Result]]
    ) -> None:
        """Give the nodes of an operator their line, and its results their names."""
        line, results = note
        for new in nodes:
            new.line = line
        for result, node in zip(results, result_nodes):
            result.node = node
            if node is not None and result.name and not (node.name and node.name.isidentifier()):
                node.name = result.name
                self.nodes.append(node)


def _variables(frame: FrameType) -> Iterator[tuple[str, object]]:
    """A frame's variables, the last entries of its lists and tuples, and what its module keeps."""
    for name, value in frame.f_locals.items():
        if isinstance(value, list | tuple):
            for i in range(len(value))[-_LAST_ENTRIES:]:
                yield f"{name}[{i}]", value[i]
        elif name == "self" and isinstance(value, torch.nn.Module):
            yield from ((f"self.{key}", x) for key, x in (vars(value) | value._buffers).items())
        elif name != "_":
            yield name, value
