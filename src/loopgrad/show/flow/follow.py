"""``gradient_flow``: one run of a loss in float64, with probes in every scan."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from loopgrad import nn, pytree
from loopgrad.autodiff.scan_args import Request
from loopgrad.autodiff.scan_op import warn_not_compiled
from loopgrad.autodiff.scanning import compiled, intercept
from loopgrad.autodiff.step_tracing import trace_step
from loopgrad.autodiff.tape import Tape, backward_pass
from loopgrad.graph.rows import RowsInteract
from loopgrad.graph.source import NeedsValues, call_user
from loopgrad.graph.tracer import Tracer
from loopgrad.show.flow.inside import Inside
from loopgrad.show.flow.probes import Compiled, Probed, Unrolled, filled
from loopgrad.show.flow.result import Flow
from loopgrad.show.flow.wide import WideTape, wide
from loopgrad.show.names import Names


def gradient_flow(loss: Callable[..., Any], /, *args: Any, **kwargs: Any) -> tuple[Flow, ...]:
    """One ``Flow`` for each scan that ``loss(*args, **kwargs)`` runs, in order, computed in float64.

    ``loss`` returns one number, or a pair ``(number, anything)``. Its first argument holds the weights.
    """
    if not args and kwargs:
        bound = inspect.signature(loss).bind(**kwargs)
        args, kwargs = bound.args, bound.kwargs
    names, scans, titles = Names(), [], []  # type: Names, list[Probed], list[str]

    def runner(request: Request) -> tuple[Any, Any]:
        with intercept(None):  # a scan inside a step is part of that step
            scans.append(_probed(request, tape))
        titles.append(_title(request))
        return scans[-1].result

    with names.watching(), intercept(runner), WideTape() as tape:
        leaves, structure = pytree.flatten(args[:1])
        leaves = [tape.input(wide(x)) if _is_weight(x) else x for x in leaves]
        paths = pytree.leaf_names(pytree.flatten(args[0])[1], _first_parameter(loss)) if args else []
        weights = {x.node: path for x, path in zip(leaves, paths) if tape.owns(x)}
        result = call_user(loss, *structure.unflatten(leaves), *args[1:], **kwargs)
    value = result[0] if isinstance(result, tuple | list) and len(result) == 2 else result
    if not isinstance(value, Tracer | np.ndarray | np.generic | float | int) or np.shape(value):
        came = f"an array of shape {value.shape}" if hasattr(value, "shape") else f"a {type(value).__name__}"
        raise TypeError(
            f"gradient_flow needs a loss that returns one number, but this returned {came}; sum it"
        )

    insides = [Inside(scan, names, weights) if isinstance(scan, Compiled) else None for scan in scans]
    probes = [probe for scan in scans for probe in scan.probes]
    seeds = [(value.node, np.float64(1))] if type(value) is Tracer and tape.owns(value) else []
    cotangents = iter(filled(probes, backward_pass(tape.nodes, seeds, probes)))
    for scan in scans:
        scan.read(cotangents)
    return tuple(map(Flow, scans, insides, _numbered(titles)))


def _probed(request: Request, tape: Tape) -> Probed:
    request = replace(request, init=[*map(wide, request.init)], xs=[*map(wide, request.xs)])
    try:
        return Compiled(request, tape, trace_step(request, fresh=True))
    except RowsInteract:
        compiled(request)  # which refuses it in the usual words
        raise
    except NeedsValues as error:
        if request.steps == 0:
            raise
        reason = str(error)
    warn_not_compiled(reason)
    return Unrolled(request, tape)


def _is_weight(x: Any) -> bool:
    return isinstance(x, float) or (isinstance(x, np.ndarray | np.generic) and x.dtype.kind == "f")


def _first_parameter(f: Callable[..., Any]) -> str:
    return next(iter(inspect.signature(f).parameters), "weights")


def _title(request: Request) -> str:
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
