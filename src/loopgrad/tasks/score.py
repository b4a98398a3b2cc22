"""How well a model did on some data, beside a plain rule, and whether the difference is more than chance.

Every task scores each epoch with a ``Score``, and ``evaluate`` returns one. The commands print it, the report
opens with its ``verdict``, and the model file keeps each epoch's.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

SLIGHT = 0.02
"""A gain of less than this share of the baseline's error is hardly worth a model."""
_METRIC_NAMES = {"nats_per_char": "nats per character", "rmse": "RMSE", "esr": "error to signal"}


def figure(value: float) -> str:
    """A number for people: four significant digits, and no exponent for everyday sizes."""
    return f"{value:,.0f}" if 999.95 <= abs(value) < 1e12 else f"{value:#.4g}"


@dataclass(frozen=True)
class Verdict:
    """Whether a model is worth using, as the first sentence of a report: ``headline: reason``."""

    is_good: bool
    headline: str
    reason: str


@dataclass(frozen=True)
class Score:
    """A model's measure on some data, beside that of a plain rule, the baseline.

    Attributes:
        metric: ``"accuracy"``, ``"rmse"``, ``"nats_per_char"`` or ``"esr"`` (error to signal).
        value: The model's measure. It is NaN if there was nothing to score.
        baseline: The plain rule's measure on the same data.
        count: The rows, steps, characters or samples that were scored.
        baseline_name: The rule in words, such as "the last value".
        loss: What early stopping minimises, where that is not ``value`` itself.
        extra: The task's further entries for ``--json``, such as a forecast's ``mase``.
        remarks: Further lines for people.

    Examples:
        >>> from loopgrad.tasks.score import Score
        >>> score = Score("rmse", 2.0, 5.0, count=100, baseline_name="the last value")
        >>> score.beats_baseline, score.summary()["verdict"]
        (True, 'better')
    """

    metric: str
    value: float
    baseline: float
    count: int
    baseline_name: str
    loss: float | None = None
    extra: dict[str, Any] = field(default_factory=dict)
    remarks: Sequence[str] = ()

    @property
    def _sign(self) -> int:
        """The factor that makes lower better."""
        return -1 if self.metric == "accuracy" else 1

    @property
    def objective(self) -> float:
        """What chooses the best epoch. Lower is better."""
        return self._sign * self.value if self.loss is None else self.loss

    @property
    def is_conclusive(self) -> bool:
        """False if the difference from the baseline may be chance. Only the series tasks test for that."""
        return self.extra.get("conclusive", True)

    @property
    def beats_baseline(self) -> bool:
        """Whether the model did better than the baseline, conclusively."""
        return self.is_conclusive and bool(self._sign * self.value < self._sign * self.baseline)

    @property
    def metric_name(self) -> str:
        """The metric in words."""
        return _METRIC_NAMES.get(self.metric, self.metric)

    @property
    def warning(self) -> str | None:
        """The line that the commands print under a score that does not beat its baseline."""
        if not self.is_conclusive:
            return "These rows cannot tell whether this model beats the baseline."
        return None if self.beats_baseline else "This model is no better than the baseline."

    def verdict(self) -> Verdict:
        """Compares the model's error with the baseline's, in words.

        Returns:
            The first sentence of a report.
        """
        own, rule, error = self.value, self.baseline, "error"
        if self.metric == "accuracy":
            own, rule, error = 1 - own, 1 - rule, "error rate"
        if not self.is_conclusive:
            rules = f"that of {self.baseline_name} {figure(rule)}"
            reason = f"its {error} is {figure(own)}, and {rules}, which may be chance."
            headline = "These rows cannot tell whether this model beats the baseline"
            return Verdict(False, headline, reason if self.count else "none is left to test it on.")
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
        """The score as plain data.

        Returns:
            What ``--json`` prints, with the entries of ``extra``. Its ``verdict`` is ``"better"``,
                ``"no better"`` or ``"cannot tell"``.
        """
        verdict = "better" if self.beats_baseline else "no better"
        return {
            "metric": self.metric,
            "value": float(self.value),
            "baseline": float(self.baseline),
            "count": int(self.count),
            "baseline_name": self.baseline_name,
            "beats_baseline": self.beats_baseline,
            "verdict": verdict if self.is_conclusive else "cannot tell",
            **self.extra,
        }
