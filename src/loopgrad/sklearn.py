"""An estimator for scikit-learn. ``import loopgrad`` does not import this."""

from typing import TYPE_CHECKING, Any, Self

import numpy as np

from loopgrad.runtime.extras import require
from loopgrad.tasks.sequences import train_sequences

if not TYPE_CHECKING:
    require("sklearn", "sklearn")

from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d

__all__ = ["SequenceClassifier"]


class SequenceClassifier(ClassifierMixin, BaseEstimator):
    """The classifier of ``loopgrad train sequences``. A parameter left at None is chosen from the data.

    X is texts (a list, a Series or one column), or numbers in aeon's layout: an array (cases, channels,
    time), a list of arrays (channels, time) of any lengths, or (cases, time) for one channel. NaN is missing.

    After ``fit``, ``model_`` is the loopgrad model, whose labels are indices into ``classes_``.
    """

    def __init__(
        self,
        *,
        cell: Any = "gru",
        hidden: int | None = None,
        layers: int | None = None,
        epochs: int | None = None,
        batch: int | None = None,
        window: int | None = None,
        lr: float | None = None,
        dropout: float | None = None,
        weight_decay: float | None = None,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.cell, self.hidden, self.layers = cell, hidden, layers
        self.epochs, self.batch, self.window = epochs, batch, window
        self.lr, self.dropout, self.weight_decay = lr, dropout, weight_decay
        self.random_state = random_state

    def fit(self, X: Any, y: Any) -> Self:
        y = column_or_1d(y, warn=True)
        check_classification_targets(y)
        classes, codes = np.unique(y, return_inverse=True)
        settings = self.get_params(deep=False)
        seed = settings.pop("random_state")
        if not isinstance(seed, int | np.integer):
            seed = check_random_state(seed).randint(2**31 - 1)
        run = train_sequences(_cases(X), codes, classes=True, channels_first=True, seed=int(seed), **settings)
        self.classes_, self.model_, self.validation_score_ = classes, run.model, run.score.value
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """(cases, classes), in the order of ``classes_``."""
        check_is_fitted(self)
        chances = self.model_.probabilities(_cases(X)).astype(float)  # type: ignore[attr-defined]
        return chances / chances.sum(axis=1, keepdims=True)

    def predict(self, X: Any) -> np.ndarray:
        likeliest = self.predict_proba(X).argmax(axis=1)
        return self.classes_[likeliest]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        inputs = tags.input_tags
        inputs.one_d_array = inputs.three_d_array = inputs.string = inputs.allow_nan = True
        return tags


def _cases(X: Any) -> list[Any]:
    if isinstance(X, str) or hasattr(X, "toarray"):
        kind = "one text" if isinstance(X, str) else "a sparse matrix"
        raise TypeError(f"X is {kind}; pass a list of texts, with no vectorizer before, or dense arrays")
    cases = list(np.asarray(X) if hasattr(X, "columns") else X)
    rows = [case for case in cases if isinstance(case, list | tuple | np.ndarray) and len(case)]
    if not any(isinstance(row[0], str) or isinstance(row[-1], str) for row in rows):
        return cases
    if (width := max(map(len, rows))) > 1:
        raise ValueError(f"X has {width} columns, with text among them; pass the one column of texts")
    return [case[0] for case in cases]
