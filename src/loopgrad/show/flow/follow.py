"""The public function ``gradient_flow``, which runs a loss once and gives a ``Flow`` for each scan."""

import inspect
import os
from collections.abc import Callable, Sequence
from contextlib import suppress

from loopgrad.autodiff.record import Scanned
from loopgrad.autodiff.scan_args import Request
from loopgrad.graph.loop import Loop
from loopgrad.graph.source import warn
from loopgrad.pytree import PyTree
from loopgrad.show import running
from loopgrad.show.flow.result import FlowData
from loopgrad.show.flow.scans import Tapped, Unrolled
from loopgrad.show.flow.titles import Title, titles_of
from loopgrad.show.loops.scans import as_scans
from loopgrad.show.settings import Settings, presenting, split_off

_NO_LOOP = (
    "gradient_flow found no loop to follow. It needs a scan, a recurrent layer, or a Python loop of two or "
    "more similar iterations, each of which hands the next a state that depends on the weights"
)
_NOT_FOLLOWED = (
    "gradient_flow has no flow for a loop in {owner}, since its iterations make no one step, as when each "
    "reads all the earlier states or a state's shape changes"
)


class Flow(FlowData):
    """How the gradient of a loss flows back through one scan of T steps, as ``lg.gradient_flow`` gives it.

    It prints as its title and its verdict, and in a notebook it displays itself as a page. Its numbers
    (``states``, ``deltas``, ``norms``, ``values``, ``verdict`` and the rest) are those of its base class,
    ``FlowData``.

    Examples:
        >>> def loss(w):
        ...     return lg.scan(lambda h, _: (w * h, None), 1.0, steps=3)[0]
        >>> (flow,) = lg.gradient_flow(loss, 0.5)
        >>> flow.deltas
        array([0.25, 0.5 , 1.  ])
        >>> flow.save("flow.svg", labels=["a", "b", "c"])
    """

    def save(
        self,
        path: str | os.PathLike[str],
        labels: Sequence[str] | None = None,
        *,
        language: str | None = None,
    ) -> None:
        """Write the flow as a page or a picture. It needs the ``explain`` extra.

        Args:
            path: The file, which ends in .html, .svg or .png.
            labels: A name for each of the T steps, such as the words of a sentence. They are shaded by the
                gradient.
            language: "en" or "ko". By default it is the one given to ``lg.gradient_flow``.

        Raises:
            ValueError: If the suffix is none of these, if there is not one label for each step, or if a PNG
                picture in Korean finds no font.
            ImportError: If the ``explain`` extra is not installed.
        """
        from loopgrad.show.flow import page

        page.save(path, [self], labels, language=language)

    def _repr_html_(self) -> str | None:
        return Flows([self])._repr_html_()


class Flows(tuple[Flow, ...]):
    """A tuple of flows, which a notebook displays as one page."""

    def _repr_html_(self) -> str | None:
        """The page, if there is one. The imports wait until now, to keep ``import loopgrad`` quick."""
        from loopgrad.show.flow import page

        with suppress(ImportError):
            return page.inline(self) if self else None
        return None


def gradient_flow(loss: Callable[..., object], /, *args: PyTree, **kwargs: PyTree) -> tuple[Flow, ...]:
    """Measure how much of a loss's gradient reaches the state at each step of each loop.

    The loss is called with the weights and every scan in float64; a cast to float32 on the gradient's
    way is skipped. Norms therefore hold down to 1e-300 for a float32 model too, where training would see 0
    below 1e-38.

    Args:
        loss: A function that returns one real number, or a pair ``(number, anything)``.
        *args: The arguments of ``loss``. The first holds the weights: a layer, an array, or a pytree of them.
        **kwargs: Its keyword arguments. Unless ``loss`` can take it, ``language`` ("en" or "ko") is instead
            the language of the flows' verdicts and pages.

    Returns:
        A ``Flow`` for each scan that the loss runs, in order: one for each layer and direction. A Python
        loop that hands a state from step to step counts as a scan. If there is none, a warning says so.

    Raises:
        TypeError: If ``loss`` does not return one real number, or it runs a scan under ``jvp``, or under
            ``vmap`` with ``lengths`` for several rows.

    Examples:
        >>> def loss(w):
        ...     h = 1.0
        ...     for _ in range(20):
        ...         h = w * h
        ...     return h
        >>> (flow,) = lg.gradient_flow(loss, 0.5)
        >>> flow.trend, flow.reach
        ('vanishes', 6)
    """
    settings, kwargs = split_off(loss, kwargs, ["language"])
    if not args and kwargs:  # find out which keyword argument is the first
        bound = inspect.signature(loss).bind(**kwargs)
        args, kwargs = bound.args, bound.kwargs
    f, given = running.by_name(loss, args, kwargs)
    weights = running.numbers(given, "fc", names=list(given)[:1] if args else [])
    return flows_of(running.run(f, given, weights, wide=True), settings)


def flows_of(run: running.Run, settings: Settings) -> tuple[Flow, ...]:
    """A ``Flow`` for each loop of a run that was recorded in float64, or a warning if it has none."""
    run = as_scans(run)
    if not run.scans:
        run = as_scans(run, any_state=True)
    if not run.scans:
        warn(_NO_LOOP)
    else:
        for owner in dict.fromkeys(run.unrolled):
            warn(_NOT_FOLLOWED.format(owner=owner))
    titles = titles_of(run.scans)
    has_python_loop = any(scanned.plain for scanned in run.scans)
    grads = run.grads if has_python_loop else _cotangents_of_scans(run)
    readers = [_reader(scanned, run, grads, title) for scanned, title in zip(run.scans, titles)]
    with presenting(settings):
        return Flows(
            Flow(reader, scanned.request, title) for reader, scanned, title in zip(readers, run.scans, titles)
        )


def _cotangents_of_scans(run: running.Run) -> running.Cotangents:
    """The cotangents of each scan's results, from a backward pass that stops at the first scan.

    This frees the scans' residuals, so the run can have no further backward pass.
    """
    scans = {scanned.node for scanned in run.scans}
    positions = [i for i, node in enumerate(run.nodes) if node in scans]
    if not positions:
        return {}
    first = positions[0]
    grads = run.grads_until(run.nodes[first + 1 :], [run.nodes[first]])
    for i in positions:
        run.nodes[i].value = None  # a scan's value is its pullback, which holds all that the loop saved
    return {node: g for node, g in grads.items() if node in scans}


def _reader(scanned: Scanned, run: running.Run, grads: running.Cotangents, title: Title) -> Tapped | Unrolled:
    """The reader of one scan's states and deltas.

    Raises ``TypeError`` if a transformation has hidden them.
    """
    node, request = scanned.node, scanned.request
    if scanned.plain:
        return Unrolled(scanned, run)
    if node is None or not _is_as_written(request, **node.params):
        raise TypeError(
            f"gradient_flow cannot follow the {title}, since a transformation inside the loss, such as jvp "
            "or vmap with lengths, has given it other states or rows; pass a loss that calls the scan itself"
        )
    return Tapped(node, run, grads.get(node, ()))


def _is_as_written(request: Request, loop: Loop, steps: int, **options: object) -> bool:
    """Whether the recorded loop still has the states, steps and batch axis of the user's call.

    ``jvp`` and ``vmap`` rewrite a loop. Its deltas would then not match the user's states, so it is refused.
    """
    rows_first = not loop.masked or not any(map(loop.axis, loop.carries))
    return rows_first and (len(loop.carries), steps) == (len(request.init), request.steps)
