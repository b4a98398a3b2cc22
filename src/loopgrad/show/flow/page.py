"""Rendering flows as a self-contained page or as one picture, for ``Flow.save``, the command and reports."""

import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from html import escape
from pathlib import Path

import numpy as np

from loopgrad.show import notebook, plots
from loopgrad.show.flow import messages, panels, shading
from loopgrad.show.flow.panels import Labels
from loopgrad.show.flow.result import FlowData
from loopgrad.show.language import message, translate
from loopgrad.show.settings import DEFAULTS, presenting
from loopgrad.storage import write_atomically

SUFFIXES = (".html", ".svg", ".png")
MOST_LABELS, MOST_FLOWS = 2000, 8
MOST_LARGE_LETTERS = 40
TITLE = message("Gradient flow")


def check_suffix(path: Path) -> None:
    """Raise ``ValueError`` unless ``save`` can write this kind of file."""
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
    language: str | None = None,
) -> None:
    """Write several flows to one page or picture, to compare them. It needs the ``explain`` extra.

    Args:
        path: The file, which ends in .html, .svg or .png.
        flows: Results of ``lg.gradient_flow``. The first 8 are plotted.
        labels: A name for each of the T steps, such as the words of a sentence. They are shaded by the
            gradient.
        description: Which loss this is, in words that complete "The gradient of ...".
        details: Whether to show each flow's inner plots. If False, a picture omits them and a page folds
            them.
        unseen: The labels that are not in the model's vocabulary. They get a warning.
        language: "en" or "ko". By default it is that of the first flow.

    Raises:
        ValueError: If the suffix is none of these, if a flow does not have one step for each label, or if a
            PNG picture in Korean finds no font.

    Examples:
        >>> def loss(w):
        ...     return lg.scan(lambda h, _: (w * h, None), 1.0, steps=3)[0]
        >>> flows = lg.gradient_flow(loss, 0.5) + lg.gradient_flow(loss, 2.0)
        >>> from loopgrad.show.flow import page
        >>> page.save("both.svg", flows, ["a", "b", "c"], details=False)
    """
    path = Path(path)
    check_suffix(path)
    kind = path.suffix.lower().removeprefix(".")
    with _in_one_language(flows, language) as flows:
        if kind == "html":
            page = f"<p>{escape(about(description))}</p>{body(flows, labels, details, unseen)}"
            content = plots.document(translate(TITLE), page)
        else:
            content = plots.picture(_picture_panels(flows, labels, description, details, unseen), kind)
    write_atomically(path, content)


def inline(flows: Sequence[FlowData]) -> str:
    """The HTML that a notebook shows for these flows: their page in a frame, or else their verdicts."""
    with _in_one_language(flows) as flows:
        title = translate(TITLE)
        return notebook.inline(
            plots.document(title, body(flows)).decode(), title, "\n".join(map(repr, flows))
        )


@contextmanager
def _in_one_language(flows: Sequence[FlowData], language: str | None = None) -> Iterator[list[FlowData]]:
    """A block that writes in ``language``, or else in that of the first flow. It gives the flows in it."""
    if language is None and flows:
        language = flows[0].language
    with presenting(DEFAULTS.changed(language=language)):
        yield [flow._translated() for flow in flows]


def about(description: str) -> str:
    """A sentence that says which gradient is shown; empty if there is no description."""
    if not description:
        return ""
    return translate("The gradient of {description}.", description=shading.printable(description))


def _picture_panels(
    flows: Sequence[FlowData], labels: Labels, description: str, details: bool, unseen: Collection[str]
) -> list[plots.Panel]:
    """The panels of a picture, from top to bottom: sentences, shaded labels, and then the plots."""
    labels, drawn = shading.checked_labels(flows, labels), flows[:MOST_FLOWS]
    verdicts = [f"{flow.title}: {flow.verdict}" for flow in drawn]
    sentences = [about(description), *verdicts, _omitted_flows(flows), shading.unknown(unseen)]
    stack = [panels.text_panel(sentence) for sentence in sentences if sentence]
    stack += [*panels.shaded_labels(drawn, labels), panels.distance_panel(drawn)]
    if details:
        stack += [panel for flow in drawn for panel in panels.detail_panels(flow, labels)]
    if details and len(flows) == 1:
        stack += panels.heat_maps(flows[0], labels)
        if omitted := panels.omitted_values(flows[0]):
            stack.append(panels.text_panel(omitted))
    return stack


def _omitted_flows(flows: Sequence[FlowData]) -> str:
    """A sentence that says how many flows are not drawn; empty if all are."""
    if len(flows) <= MOST_FLOWS:
        return ""
    return translate("Only the first {shown} of {count} flows are drawn.", shown=MOST_FLOWS, count=len(flows))


def _note(words: str) -> str:
    """A paragraph in the page's small print, or nothing if there are no words."""
    return f'<p class="note">{escape(words)}</p>' if words else ""


def body(
    flows: Sequence[FlowData], labels: Labels = None, unfolded: bool = False, unseen: Collection[str] = ()
) -> str:
    """The HTML that shows these flows, to go inside ``plots.fragment`` or ``plots.document``.

    It has each flow's verdict, the steps' ``labels`` shaded by the gradient, and the plots. A flow's inner
    plots open on a click, or are open from the start if ``unfolded``. ``unseen`` holds the labels that are
    not in the model's vocabulary: they are outlined and get a warning, since the model reads them all as one
    unknown.
    """
    unseen_steps = set() if labels is None else {t for t, label in enumerate(labels) if label in unseen}
    labels, drawn = shading.checked_labels(flows, labels), flows[:MOST_FLOWS]
    parts = []
    if unseen:
        parts.append(f'<p class="warning">{escape(shading.unknown(unseen))}</p>')
    for flow in flows:
        parts.append(f"<p><b>{escape(flow.title)}.</b> {escape(flow.verdict)}</p>")
        if labels:
            parts.append(_shaded_labels(flow, labels, unseen_steps))
    if labels:
        is_finite = all(np.isfinite(flow.norms).all() for flow in flows)
        parts.append(_colour_key(has_unseen=bool(unseen_steps), is_finite=is_finite))
        if len(labels) > MOST_LABELS:
            parts.append(_note(translate("The last {count:,} steps are shown.", count=MOST_LABELS)))
    parts += [_note(_omitted_flows(flows)), plots.figures([panels.distance_panel(drawn)])]
    for flow in drawn:
        gates = [f"<li><b>{escape(name)}.</b> {escape(words)}</li>" for name, words in flow.effects.items()]
        if gates:
            heading = translate("The gates of {title}", title=flow.title)
            parts.append(f'<p><b>{escape(heading)}</b></p><ul class="gates">{"".join(gates)}</ul>')
        figures = plots.figures(panels.detail_panels(flow, labels) + panels.heat_maps(flow, labels))
        summary = translate("Inside {title}", title=flow.title)
        parts.append(_details(summary, figures + _note(panels.omitted_values(flow)), unfolded))
    terms = "".join(
        f"<dt>{translate(term)}</dt><dd>{translate(meaning)}</dd>" for term, meaning in messages.TERMS
    )
    parts.append(_details(translate("The terms"), f"<dl>{terms}</dl>", unfolded))
    return "\n".join(parts)


def _details(summary: str, content: str, is_open: bool) -> str:
    """HTML ``content`` that a click on its ``summary`` folds and unfolds."""
    tag = "<details open>" if is_open else "<details>"
    return f"{tag}<summary>{escape(summary)}</summary>{content}</details>"


def _colour_key(has_unseen: bool, is_finite: bool) -> str:
    """A paragraph with a sample of each shade, and the share of the gradient that it stands for."""
    key = "".join(
        f'<span style="background:{background};color:{ink}">{share * 100:g}%</span>'
        for share, (background, ink) in zip(shading.KEY, shading.colours(np.array(shading.KEY)))
    )
    if not is_finite:
        background, ink = shading.NOT_FINITE
        key += f' <span style="background:{background};color:{ink}">{translate("NaN or infinite")}</span>'
    if has_unseen:
        key += f' <span class="unseen">{translate("unknown")}</span>'
    words = translate("The gradient at a step, as a share of the largest:")
    return f'<p class="note key">{words} {key}</p>'


def _shaded_labels(flow: FlowData, labels: Sequence[str], unseen_steps: Collection[int]) -> str:
    """A paragraph with the steps' labels, each shaded by the gradient that reaches its step."""
    colours = shading.colours(flow.norms)
    spans = []
    for t in range(len(labels))[-MOST_LABELS:]:
        background, ink = colours[t]
        mark = ' class="unseen"' if t in unseen_steps else ""
        hint = translate("step {step}: {norm:.3g}", step=t, norm=flow.norms[t])
        attributes = f'style="background:{background};color:{ink}" title="{hint}"'
        spans.append(f"<span{mark} {attributes}>{escape(labels[t])}</span>")
    if max(map(len, labels)) > 1:
        kind = "words"
    elif len(labels) <= MOST_LARGE_LETTERS:
        kind = "few"
    else:
        kind = "many"
    return f'<p class="shaded {kind}">{"".join(spans)}</p>'
