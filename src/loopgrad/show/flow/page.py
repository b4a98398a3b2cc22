"""Flows as a self-contained page, or as one picture."""

import os
from collections.abc import Collection, Sequence
from html import escape
from pathlib import Path

import numpy as np

from loopgrad.show import plots
from loopgrad.show.flow import panels, shading
from loopgrad.show.flow.panels import Labels
from loopgrad.show.flow.result import FlowData
from loopgrad.storage import write_atomically

SUFFIXES = (".html", ".svg", ".png")
MOST_LABELS, MOST_FLOWS = 2000, 8
_TERMS = {
    "state": "What a cell hands from one step to the next: its memory. Each of its numbers is a unit.",
    "delta": "The gradient of the loss for the state after a step: how much a change there would matter.",
    "norm": "The size of many numbers as one: the root of the sum of their squares.",
    "own loss, carried back": "The parts of a delta: from that step's outputs, and from the steps after it.",
    "reach": "The most steps back at which the gradient keeps 1% of its size, or has levelled off. What "
    "happened before that teaches the weights almost nothing.",
    "gate": "Numbers from 0 (shut) to 1 (open) that the cell computes, and multiplies a signal by.",
    "share": "A weight's gradient is a sum over the steps. A step's share is the norm of its term, over the "
    "sum of those norms.",
}


def check_suffix(path: Path) -> None:
    if path.suffix.lower() not in SUFFIXES:
        raise ValueError(f"gradient flow is saved as .html, .svg or .png, but the name given is {path}")


def save(
    path: str | os.PathLike[str],
    flows: Sequence[FlowData],
    labels: Labels = None,
    description: str = "",
    *,
    details: bool = True,
    unseen: Collection[str] = (),
) -> None:
    """``description`` says which loss this is, and ``unseen`` which labels the model does not know.

    Without ``details`` the inside of each flow is not shown.
    """
    path = Path(path)
    check_suffix(path)
    about = f"The gradient of {shading.printable(description)}." * bool(description)
    if path.suffix.lower() == ".html":
        content = plots.document(
            "Gradient flow", f"<p>{escape(about)}</p>{body(flows, labels, details, unseen)}"
        )
    else:
        labels, drawn = shading.checked_labels(flows, labels), flows[:MOST_FLOWS]
        verdicts = [f"{flow.title}: {flow.verdict}" for flow in drawn]
        stack = [panels.words(x) for x in (about, *verdicts, _folded(flows), shading.unknown(unseen)) if x]
        stack += [*panels.shaded(drawn, labels), panels.distance(drawn)]
        if details:
            stack += [part for flow in drawn for part in panels.parts(flow, labels)]
        if details and len(flows) == 1:
            stack += panels.heat_maps(flows[0], labels)
            stack += [panels.words(x) for x in [panels.not_drawn(flows[0])] if x]
        content = plots.picture(stack, path.suffix.lower()[1:])
    write_atomically(path, content)


def _folded(flows: Sequence[FlowData]) -> str:
    return f"Only the first {MOST_FLOWS} of {len(flows)} flows are drawn." * (len(flows) > MOST_FLOWS)


def _note(words: str) -> str:
    return f'<p class="note">{escape(words)}</p>' * bool(words)


def body(
    flows: Sequence[FlowData], labels: Labels = None, unfolded: bool = False, unseen: Collection[str] = ()
) -> str:
    """HTML for ``plots.fragment`` or ``plots.document``. Details open on a click, unless ``unfolded``."""
    places = {t for t, label in enumerate(() if labels is None else labels) if label in unseen}
    labels, drawn = shading.checked_labels(flows, labels), flows[:MOST_FLOWS]
    parts = [f'<p class="warning">{escape(shading.unknown(unseen))}</p>'] * bool(unseen)
    for flow in flows:
        parts.append(f"<p><b>{escape(flow.title)}.</b> {escape(flow.verdict)}</p>")
        parts += [_shaded(flow, labels, places)] if labels else []
    if labels:
        key = "".join(
            f'<span style="background:{back};color:{ink}">{share * 100:g}%</span>'
            for share, (back, ink) in zip(shading.KEY, shading.colours(np.array(shading.KEY)))
        )
        key += ' <span class="unseen">unknown</span>' * bool(places)
        parts.append(f'<p class="note key">The gradient at a step, as a share of the largest: {key}</p>')
        parts.append(_note(f"The last {MOST_LABELS:,} steps are shown." * (len(labels) > MOST_LABELS)))
    parts += [_note(_folded(flows)), plots.figures([panels.distance(drawn)])]
    for flow in drawn:
        gates = [f"<li><b>{escape(name)}.</b> {escape(words)}</li>" for name, words in flow.effects.items()]
        parts += [
            f'<p><b>The gates of {escape(flow.title)}</b></p><ul class="gates">{"".join(gates)}</ul>'
        ] * bool(gates)
        inside = plots.figures(panels.parts(flow, labels) + panels.heat_maps(flow, labels))
        summary = f"<summary>Inside {escape(flow.title)}</summary>"
        parts.append(
            f"<details{' open' * unfolded}>{summary}{inside}{_note(panels.not_drawn(flow))}</details>"
        )
    terms = "".join(f"<dt>{term}</dt><dd>{meaning}</dd>" for term, meaning in _TERMS.items())
    return "\n".join(
        [*parts, f"<details{' open' * unfolded}><summary>The terms</summary><dl>{terms}</dl></details>"]
    )


def _shaded(flow: FlowData, labels: Sequence[str], unseen: Collection[int]) -> str:
    spans, cells = [], zip(labels, shading.colours(flow.norms), flow.norms)
    for t, (label, (back, ink), norm) in list(enumerate(cells))[-MOST_LABELS:]:
        look = ' class="unseen"' * (t in unseen) + f' style="background:{back};color:{ink}"'
        spans.append(f'<span{look} title="step {t}: {norm:.3g}">{escape(label)}</span>')
    kind = "words" if max(map(len, labels)) > 1 else "few" if len(labels) <= 40 else "many"
    return f'<p class="shaded {kind}">{"".join(spans)}</p>'
