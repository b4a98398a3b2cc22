"""How well a model did."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

SLIGHT = 0.02  # of a baseline's error: a smaller gain may well be chance
_METRIC_NAMES = {"nats_per_char": "nats per character", "rmse": "RMSE", "esr": "error to signal"}


@dataclass(frozen=True)
class Verdict:
    """Whether a model is worth using, as the first sentence of a report: ``headline: reason``."""

    is_good: bool
    headline: str
    reason: str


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

    @property
    def metric_name(self) -> str:
        """The metric in words."""
        return _METRIC_NAMES.get(self.metric, self.metric)

    @property
    def warning(self) -> str | None:
        """The line that the commands print under a score that does not beat its baseline."""
        return None if self.beats_baseline else "This model is no better than the baseline."

    def verdict(self) -> Verdict:
        """Compares the model's error with the baseline's, in words."""
        own, rule, error = self.value, self.baseline, "error"
        if self.metric == "accuracy":
            own, rule, error = 1 - own, 1 - rule, "error rate"
        if not self.beats_baseline:
            times = f"{own / rule:,.1f} times" if rule > 0 and own > 1.05 * rule else "no lower than"
            reason = f"its {error} is {times} that of {self.baseline_name}."
            return Verdict(False, "This model is not worth using", reason)
        gain = 1 - own / rule
        percent = min(100 * gain, 99.9) if own else 100
        reason = f"its {error} is {percent:.3g}% lower than that of {self.baseline_name}."
        if gain < SLIGHT:
            return Verdict(False, "This model is hardly worth using", reason)
        return Verdict(True, "This model is worth using", reason)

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
