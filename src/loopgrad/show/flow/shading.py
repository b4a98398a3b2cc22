"""Steps' labels, shaded by how much gradient reaches each. Pages, pictures and the terminal share this."""

from collections.abc import Sequence

import numpy as np

from loopgrad.show.flow.result import Flow

DECADES = 3
CAPTION = "Darker is more: the shade runs on a log scale from 0.1% of the largest norm up to the largest."
_PALE, _DARK = np.array([255, 255, 255]), np.array([16, 78, 155])


def checked_labels(flows: Sequence[Flow], labels: Sequence[str] | None) -> list[str] | None:
    """The labels as they can be printed."""
    if labels is None:
        return None
    for flow in flows:
        if len(labels) != len(flow.norms):
            raise ValueError(
                f"there are {len(labels):,} labels, but {flow.title} has {len(flow.norms):,} steps"
            )
    return [printable(str(label)) for label in labels]


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else "↵" if c == "\n" else "�" if c.strip() else " " for c in text)


def relative(norms: np.ndarray) -> np.ndarray:
    """Each norm as a share of the largest finite one."""
    return norms / (np.max(norms, where=np.isfinite(norms), initial=0) or 1)


def colours(norms: np.ndarray) -> list[tuple[str, str]]:
    """A background for each step, and a colour of text that can be read on it."""
    with np.errstate(divide="ignore"):
        depth = np.clip(1 + np.log10(np.nan_to_num(relative(norms), nan=1)) / DECADES, 0, 1)
    shades = np.rint(_PALE + depth[:, None] ** 1.5 * (_DARK - _PALE)).astype(int)
    return [
        ("#{:02x}{:02x}{:02x}".format(*shade), "#ffffff" if d > 0.77 else "#000000")
        for shade, d in zip(shades, depth)
    ]
