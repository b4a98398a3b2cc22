"""The titles of flows, such as "LSTMCell 2, reverse". They can be worded in any language."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from loopgrad import nn
from loopgrad.autodiff.record import Scanned
from loopgrad.show.language import message, translate


@dataclass(frozen=True)
class Title:
    """What a scan is called. ``str`` gives that in the current language."""

    name: str
    """That of the cell's class or of the user's function."""
    template: str | None = None
    """The words round the name, if it has any."""
    is_reverse: bool = False
    number: int | None = None

    def __str__(self) -> str:
        words = translate(self.template, name=self.name) if self.template else self.name
        if self.number is not None:
            words = f"{words} {self.number}"
        return translate("{title}, reverse", title=words) if self.is_reverse else words


def titles_of(scans: Sequence[Scanned]) -> list[Title]:
    """A title for each scan. Those that repeat, as for stacked layers, are numbered from 1."""
    titles = list(map(_title, scans))
    return [
        replace(title, number=titles[: i + 1].count(title)) if titles.count(title) > 1 else title
        for i, title in enumerate(titles)
    ]


def _title(scanned: Scanned) -> Title:
    """A scan is named after its cell's class or its step function, and a Python loop after its function."""
    if scanned.loop_owner:
        return Title(scanned.loop_owner, message("loop in {name}"))
    step, is_reverse = scanned.request.step, scanned.request.reverse
    owner, step_name = getattr(step, "__self__", None), getattr(step, "__name__", "")
    if isinstance(owner, nn.Cell):
        return Title(type(owner).__name__, None, is_reverse)
    if step_name.isidentifier():
        return Title(step_name, message("scan of {name}"), is_reverse)
    return Title("", message("scan"), is_reverse)
