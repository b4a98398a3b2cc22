"""``gradient_flow``: one run of a loss in float64, and a look inside every scan."""

import inspect
import os
from collections.abc import Callable, Sequence
from typing import Any

from loopgrad import nn
from loopgrad.autodiff.record import Scanned
from loopgrad.graph.core import Node
from loopgrad.graph.loop import Loop
from loopgrad.show import running
from loopgrad.show.flow.result import FlowData
from loopgrad.show.flow.scans import Tapped, Unrolled


class Flow(FlowData):
    """The gradient's way back through one scan, which can draw itself. Drawing is loaded on first use."""

    def save(self, path: str | os.PathLike[str], labels: Sequence[str] | None = None) -> None:
        """Writes an .html page, or an .svg or .png picture. ``labels`` name the steps."""
        from loopgrad.show.flow import page

        page.save(path, [self], labels)

    def _repr_html_(self) -> str:
        from loopgrad.show import plots
        from loopgrad.show.flow import page

        return plots.fragment(page.body([self]))


def gradient_flow(loss: Callable[..., Any], /, *args: Any, **kwargs: Any) -> tuple[Flow, ...]:
    """One ``Flow`` for each scan that ``loss(*args, **kwargs)`` runs, in order, computed in float64.

    ``loss`` returns one number, or a pair ``(number, anything)``. Its first argument holds the weights.
    """
    if not args and kwargs:
        bound = inspect.signature(loss).bind(**kwargs)
        args, kwargs = bound.args, bound.kwargs
    f, given = running.by_name(loss, args, kwargs)
    run = running.run(f, given, running.numbers(given, "fc", list(given)[: len(args[:1])]), wide=True)
    titles = _numbered([_title(scanned) for scanned in run.scans])
    grads = run.grads if any(x.plain for x in run.scans) else _grads_of_scans(run)
    return tuple(Flow(_opened(x, run, grads, title), x.request, title) for x, title in zip(run.scans, titles))


def _grads_of_scans(run: running.Run) -> dict[Node, Any]:
    """What reaches each scan's results. This is the run's last backward pass."""
    scans = {x.node for x in run.scans}
    places = [i for i, node in enumerate(run.nodes) if node in scans]
    if not places:
        return {}
    grads = run.grads_until(run.nodes[places[0] + 1 :], [run.nodes[places[0]]])
    for i in places:
        run.nodes[i].value = None  # its pullback holds all that the loop saved
    return {node: g for node, g in grads.items() if node in scans}


def _opened(scanned: Scanned, run: running.Run, grads: dict[Node, Any], title: str) -> Tapped | Unrolled:
    node, request = scanned.node, scanned.request
    if scanned.plain:
        return Unrolled(scanned, run)
    if node is None or not _is_as_written(request, **node.params):
        raise TypeError(
            f"gradient_flow cannot follow the {title}, since a transformation inside the loss, such as jvp "
            "or vmap with lengths, has given it other states or rows; pass a loss that calls the scan itself"
        )
    return Tapped(node, run, grads.get(node, ()))


def _is_as_written(request: Any, loop: Loop, steps: int, **options: Any) -> bool:
    rows_first = not loop.masked or not any(map(loop.axis, loop.carries))
    return rows_first and (len(loop.carries), steps) == (len(request.init), request.steps)


def _title(scanned: Scanned) -> str:
    request = scanned.request
    owner = getattr(request.step, "__self__", None)
    step = getattr(request.step, "__name__", "")
    name = (
        type(owner).__name__ if isinstance(owner, nn.Cell) else "scan" + f" of {step}" * step.isidentifier()
    )
    return name + ", reverse" * request.reverse


def _numbered(titles: list[str]) -> list[str]:
    """Titles that repeat, as those of stacked layers do, with a count from 1."""
    numbered = []
    for i, title in enumerate(titles):
        name, comma, direction = title.partition(",")
        count = f" {titles[: i + 1].count(title)}" * (titles.count(title) > 1)
        numbered.append(name + count + comma + direction)
    return numbered
