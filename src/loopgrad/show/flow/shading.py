"""Steps' labels, shaded by how much gradient reaches each. Pages, pictures and the terminal share this."""

from collections.abc import Collection, Sequence

import numpy as np

from loopgrad.show.flow.result import FlowData

DECADES = 3
KEY = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0)  # shares of the largest norm
_PALE, _DARK = np.array([255, 255, 255]), np.array([16, 78, 155])


def checked_labels(flows: Sequence[FlowData], labels: Sequence[str] | None) -> list[str] | None:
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


def unknown(unseen: Collection[str]) -> str:
    """A warning about the characters that a model has no entry for; empty if there are none."""
    listed = ", ".join(map(repr, sorted(unseen)[:20])) + f" and {len(unseen) - 20:,} more" * (
        len(unseen) > 20
    )
    return bool(unseen) * (
        f"The model never saw {listed} in training, or too seldom to learn. It reads all such characters as "
        "one unknown, so the gradient there tells about the position, not about the character."
    )


def relative(norms: np.ndarray) -> np.ndarray:
    """Each norm as a share of the largest finite one."""
    return norms / (np.max(norms, where=np.isfinite(norms), initial=0) or 1)


def colours(norms: np.ndarray) -> list[tuple[str, str]]:
    """A background for each step, and a colour of text that can be read on it."""
    with np.errstate(divide="ignore"):
        depth = np.clip(1 + np.log10(np.nan_to_num(relative(norms), nan=1)) / DECADES, 0, 1)
    shades = np.rint(_PALE + depth[:, None] ** 1.5 * (_DARK - _PALE)).astype(int)
    luminance = ((shades / 255 + 0.055) / 1.055) ** 2.4 @ [0.2126, 0.7152, 0.0722]
    return [  # at 0.179, black and white have the same contrast: 4.58 to 1
        ("#{:02x}{:02x}{:02x}".format(*shade), "#ffffff" if light < 0.179 else "#000000")
        for shade, light in zip(shades, luminance)
    ]
