"""Shading the steps' labels by how much gradient reaches each, for pages, pictures and the terminal."""

from collections.abc import Collection, Sequence

import numpy as np

from loopgrad.show.flow.result import FlowData
from loopgrad.show.language import translate

DECADES = 3  # powers of ten between the palest shade and the darkest
MOST_LISTED = 20  # unknown characters that a warning names
_LUMINANCE_WEIGHTS = [0.2126, 0.7152, 0.0722]  # of linear red, green and blue
_MIDDLE_LUMINANCE = 0.179  # here black and white text have the same contrast, 4.58 to 1
KEY = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0)  # shares of the largest norm
NOT_FINITE = ("#b42318", "#ffffff")
_PALE, _DARK = np.array([255, 255, 255]), np.array([16, 78, 155])


def checked_labels(flows: Sequence[FlowData], labels: Sequence[str] | None) -> list[str] | None:
    """The labels made printable. Raises ``ValueError`` unless every flow has one step for each."""
    if labels is None:
        return None
    for flow in flows:
        if len(labels) != len(flow.norms):
            raise ValueError(
                f"there are {len(labels):,} labels, but {flow.title} has {len(flow.norms):,} steps"
            )
    return [printable(str(label)) for label in labels]


def printable(text: str) -> str:
    """``text`` with ↵ for a newline, a space for other whitespace, and � for anything else unprintable."""

    def visible(character: str) -> str:
        if character.isprintable():
            return character
        if character == "\n":
            return "↵"
        return " " if character.isspace() else "�"

    return "".join(map(visible, text))


def unknown(unseen: Collection[str]) -> str:
    """A warning about the characters that are not in a model's vocabulary; empty if there are none."""
    if not unseen:
        return ""
    listed = ", ".join(map(repr, sorted(unseen)[:MOST_LISTED]))
    if len(unseen) > MOST_LISTED:
        listed = translate("{listed} and {count:,} more", listed=listed, count=len(unseen) - MOST_LISTED)
    return translate(
        "The model never saw {listed} in training, or too seldom to learn. It reads all such characters as "
        "one unknown, so the gradient there tells about the position, not about the character.",
        listed=listed,
    )


def relative(norms: np.ndarray) -> np.ndarray:
    """Each norm as a share of the largest finite one."""
    return norms / (np.max(norms, where=np.isfinite(norms), initial=0) or 1)


def colours(norms: np.ndarray) -> list[tuple[str, str]]:
    """For each norm, a background on a log scale from white to dark blue, and a text colour to go on it.

    A norm that is NaN or infinite has a colour of its own, since it is no share of anything.
    """
    with np.errstate(divide="ignore"):
        depth = np.clip(1 + np.log10(np.nan_to_num(relative(norms), nan=1)) / DECADES, 0, 1)
    shades = np.rint(_PALE + depth[:, None] ** 1.5 * (_DARK - _PALE)).astype(int)
    linear = ((shades / 255 + 0.055) / 1.055) ** 2.4  # sRGB without its gamma
    pairs = [
        ("#{:02x}{:02x}{:02x}".format(*shade), "#ffffff" if luminance < _MIDDLE_LUMINANCE else "#000000")
        for shade, luminance in zip(shades, linear @ _LUMINANCE_WEIGHTS)
    ]
    return [pair if is_finite else NOT_FINITE for pair, is_finite in zip(pairs, np.isfinite(norms))]
