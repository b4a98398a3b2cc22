"""How well a model did."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Score:
    """A model's measure on some data, beside that of a plain rule."""

    metric: str
    value: float
    baseline: float
    count: int
    baseline_name: str
    loss: float | None = None
    """What early stopping minimises, where that is not the value itself."""
    extra: dict[str, Any] = field(default_factory=dict)
    """More entries for ``--json``."""
    remarks: Sequence[str] = ()
    """More lines for people."""

    @property
    def _sign(self) -> int:
        return -1 if self.metric == "accuracy" else 1

    @property
    def objective(self) -> float:
        """Lower is better."""
        return self._sign * self.value if self.loss is None else self.loss

    @property
    def beats_baseline(self) -> bool:
        return bool(self._sign * self.value < self._sign * self.baseline)

    def summary(self) -> dict[str, Any]:
        return {
            "metric": self.metric,
            "value": float(self.value),
            "baseline": float(self.baseline),
            "count": int(self.count),
            "baseline_name": self.baseline_name,
            "beats_baseline": self.beats_baseline,
            **self.extra,
        }
