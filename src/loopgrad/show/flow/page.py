"""Flows as a self-contained page, or as one picture."""

import os
from collections.abc import Sequence
from html import escape
from pathlib import Path

from loopgrad.show.flow import panels, picture, shading
from loopgrad.show.flow.panels import Labels
from loopgrad.show.flow.result import Flow
from loopgrad.storage import write_atomically

SUFFIXES = (".html", ".svg", ".png")
MOST_LABELS = 2000
_STYLE = """
.lg-flow { font: 16px/1.5 system-ui, sans-serif; color: #111; background: #fff }
.lg-flow { max-width: 960px; margin: auto }
.lg-flow svg { max-width: 100%; height: auto } .lg-flow p { overflow-wrap: anywhere }
.lg-flow .shaded { font-size: 1.3em; line-height: 1.9; white-space: break-spaces }
.lg-flow .shaded span { padding: .12em .06em } .lg-flow .note { color: #555; font-size: .875em }
.lg-flow .few { font-size: 2em; margin: .3em 0 } .lg-flow .few span { padding: .12em .2em }
.lg-flow .words { font-size: .75em } .lg-flow .words span { display: inline-block; padding: 0 .4em }
.lg-flow summary { cursor: pointer; font-weight: 600; margin: .6em 0 }
"""


def check_suffix(path: Path) -> None:
    if path.suffix.lower() not in SUFFIXES:
        raise ValueError(f"gradient flow is saved as .html, .svg or .png, but the name given is {path}")


def save(
    path: str | os.PathLike[str],
    flows: Sequence[Flow],
    labels: Labels = None,
    description: str = "",
    *,
    details: bool = True,
) -> None:
    """``description`` says which loss this is. Without ``details`` the inside of each flow is not shown."""
    path = Path(path)
    check_suffix(path)
    about = f"The gradient of {description}." * bool(description)
    if path.suffix.lower() == ".html":
        content = (
            '<!doctype html>\n<html lang="en"><meta charset="utf-8"><title>Gradient flow</title>\n'
            '<meta name="viewport" content="width=device-width, initial-scale=1">\n<body>'
            f'<div class="lg-flow"><h1>Gradient flow</h1><p>{escape(shading.printable(about))}</p></div>\n'
            f"{fragment(flows, labels, unfolded=details)}</body></html>\n"
        ).encode()
    else:
        labels, drawn = shading.checked_labels(flows, labels), flows[: picture.MOST_FLOWS]
        texts = [about, *[f"{flow.title}: {flow.verdict}" for flow in drawn], _folded(flows)]
        stack = [panels.words(text) for text in texts if text]
        stack += [*panels.shaded(drawn, labels), panels.distance(drawn)]
        if details:
            stack += [part for flow in drawn for part in panels.parts(flow, labels)]
            stack += panels.heat_maps(flows[0], labels) if len(flows) == 1 else []
        content = picture.drawn(stack, path.suffix.lower()[1:])
    write_atomically(path, content)


def _folded(flows: Sequence[Flow]) -> str:
    return f"Only the first {picture.MOST_FLOWS} of {len(flows)} flows are drawn." * (
        len(flows) > picture.MOST_FLOWS
    )


def fragment(flows: Sequence[Flow], labels: Labels = None, unfolded: bool = False) -> str:
    """HTML to put in another page. Each flow's details open on a click, unless they are ``unfolded``."""
    labels, drawn = shading.checked_labels(flows, labels), flows[: picture.MOST_FLOWS]
    parts = [f"<style>{_STYLE}</style>"]
    for flow in flows:
        parts.append(f"<p><b>{escape(flow.title)}.</b> {escape(flow.verdict)}</p>")
        parts += [_shaded(flow, labels)] if labels else []
    folded = f" The last {MOST_LABELS:,} steps are shown." * (len(labels or ()) > MOST_LABELS)
    parts += [f'<p class="note">{shading.CAPTION * bool(labels)}{folded} {_folded(flows)}</p>']
    parts.append(picture.inline([panels.distance(drawn)]))
    for flow in drawn:
        inside = picture.inline(panels.parts(flow, labels) + panels.heat_maps(flow, labels))
        summary = f"<summary>Inside {escape(flow.title)}</summary>"
        parts.append(f"<details{' open' * unfolded}>{summary}{inside}</details>")
    return '<div class="lg-flow">' + "\n".join(parts) + "</div>"


def _shaded(flow: Flow, labels: Sequence[str]) -> str:
    cells = list(zip(labels, shading.colours(flow.norms), flow.norms))
    spans = [
        f'<span style="background:{back};color:{ink}" title="step {t}: {norm:.3g}">{escape(label)}</span>'
        for t, (label, (back, ink), norm) in list(enumerate(cells))[-MOST_LABELS:]
    ]
    kind = "words" if max(map(len, labels)) > 1 else "few" if len(labels) <= 40 else "many"
    return f'<p class="shaded {kind}">{"".join(spans)}</p>'
