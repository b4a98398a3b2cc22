"""A scikit-learn estimator. It needs the ``sklearn`` extra, and ``import loopgrad`` does not import it."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike

from loopgrad import nn
from loopgrad.runtime.extras import require
from loopgrad.tasks.sequences import train_sequences
from loopgrad.tasks.sequences.examples import checked, time_first

if not TYPE_CHECKING:
    require("sklearn", "sklearn")

from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

__all__ = ["SequenceClassifier"]


class SequenceClassifier(ClassifierMixin, BaseEstimator):
    """The classifier of ``loopgrad train sequences``, for pipelines and cross-validation.

    ``X`` has one case for each label, in any of these forms. NaN is a missing number.

    - Texts: a list, a Series or a table of one column.
    - An array (cases, channels, time), which is aeon's layout.
    - A list of arrays (channels, time) or (time,), of any lengths.
    - A table (cases, time), for one channel. As everywhere in scikit-learn, a table to predict from must have
      the columns of the table that was fitted. For other lengths, pass ``list(X)``.

    A parameter that is left at None is chosen from the data.

    Args:
        cell: ``"gru"``, ``"lstm"``, ``"rnn"``, or a subclass of ``lg.nn.Cell``.
        hidden: The units of each layer and direction.
        layers: How many recurrent layers are stacked.
        epochs: The most passes over the training cases.
        batch: The cases in one update.
        window: The most steps that a gradient flows back through.
        lr: The learning rate.
        dropout: The rate of dropout.
        weight_decay: The optimizer's weight decay.
        convolutions: Whether a model of numbers also reads them with random convolutions, as it does by
            default. False gives a far smaller model.
        random_state: The seed, or a ``RandomState`` to draw it from. None draws it from NumPy's global one.

    Attributes:
        classes_: The labels, sorted.
        model_: The loopgrad model. Its labels are indices into ``classes_``.
        validation_score_: The accuracy on the cases that ``fit`` held out.
        n_features_in_: The number of columns, if ``X`` was a table of numbers.
        feature_names_in_: Their names, if that table was a DataFrame.

    Examples:
        >>> from loopgrad.sklearn import SequenceClassifier
        >>> texts, labels = ["so good", "so bad"] * 20, ["yes", "no"] * 20
        >>> classifier = SequenceClassifier(hidden=8, epochs=10, lr=0.03).fit(texts, labels)
        >>> classifier.predict(["so good"]).tolist()
        ['yes']
        >>> classifier.predict_proba(["so good", "so bad"]).shape
        (2, 2)
    """

    def __init__(
        self,
        *,
        cell: str | Callable[[int, int, np.random.Generator], nn.Cell] = "gru",
        hidden: int | None = None,
        layers: int | None = None,
        epochs: int | None = None,
        batch: int | None = None,
        window: int | None = None,
        lr: float | None = None,
        dropout: float | None = None,
        weight_decay: float | None = None,
        convolutions: bool | None = None,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.cell, self.hidden, self.layers = cell, hidden, layers
        self.epochs, self.batch, self.window = epochs, batch, window
        self.lr, self.dropout, self.weight_decay = lr, dropout, weight_decay
        self.convolutions, self.random_state = convolutions, random_state

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Trains a new model. It holds out some of the cases to choose the best epoch.

        Args:
            X: The cases, in one of the forms that the class describes.
            y: One label for each case, of any type.

        Returns:
            This estimator.

        Raises:
            ValueError: If the labels are continuous or all alike, a case is empty or has an infinite value,
                or a parameter is out of range.
            TypeError: If ``X`` is sparse, or is one text.
        """
        y = column_or_1d(y, warn=True)
        check_classification_targets(y)
        cases = self._validated_cases(X, fitting=True)
        classes, codes = np.unique(y, return_inverse=True)
        if len(classes) == 1:
            raise ValueError(f"y has only one class, {classes[0]}; a classifier needs at least two")
        settings = self.get_params(deep=False)
        seed = settings.pop("random_state")
        if not isinstance(seed, int | np.integer):
            seed = check_random_state(seed).randint(2**31 - 1)
        run = train_sequences(cases, codes, classes=True, channels_first=True, seed=int(seed), **settings)
        self.classes_, self.model_, self.validation_score_ = classes, run.model, run.score.value
        return self

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """The probability of each class for each case.

        Args:
            X: Cases of the kind that ``fit`` saw: texts, or numbers with as many channels.

        Returns:
            A float32 array (cases, classes), with its columns in the order of ``classes_``.

        Raises:
            NotFittedError: Before ``fit``.
            ValueError: If the cases are of another kind.
        """
        check_is_fitted(self, "model_")
        cases = self._validated_cases(X, fitting=False)
        # A matrix product rounds a row's last bit by its place in the batch. Running the cases in sorted
        # order gives the same bits however X is shuffled, as scikit-learn expects.
        keys = [x if isinstance(x, str) else x.tobytes() for x in checked(time_first(cases, True))]
        order = sorted(range(len(cases)), key=keys.__getitem__)
        probabilities = self.model_.probabilities([cases[i] for i in order])
        return probabilities[np.argsort(order)]

    def predict(self, X: ArrayLike) -> np.ndarray:
        """The likeliest label of each case.

        Args:
            X: As for ``predict_proba``, whose errors it raises too.

        Returns:
            An array (cases,) of entries of ``classes_``.
        """
        likeliest = self.predict_proba(X).argmax(axis=1)
        return self.classes_[likeliest]

    def _validated_cases(self, X: Any, fitting: bool) -> list[Any]:
        """``X`` as a list of texts or of arrays. A table of numbers goes through scikit-learn's own checks,
        which record its columns when ``fitting`` and compare them otherwise."""
        if isinstance(X, str) or hasattr(X, "toarray"):
            kind = "one text" if isinstance(X, str) else "a sparse matrix"
            raise TypeError(f"X is {kind}; pass a list of texts, with no vectorizer before, or dense arrays")
        if fitting:  # forget the columns of an earlier fit
            self.__dict__.pop("n_features_in_", None)
            self.__dict__.pop("feature_names_in_", None)
        is_array = hasattr(X, "__array__")
        cases = list(np.asarray(X) if is_array else X)
        if (texts := _texts(cases)) is not None:
            return texts
        if not _is_table(cases, is_array):
            return cases
        if not fitting and not is_array and np.ndim(cases[0]) == 1:
            return cases  # a list may always have other lengths
        try:
            return list(validate_data(self, X, reset=fitting, ensure_all_finite="allow-nan"))
        except ValueError as error:
            error.add_note("Each row of a table is one sequence. For sequences of any length, pass list(X).")
            raise

    def __sklearn_tags__(self) -> Tags:
        """Tells scikit-learn's checks and pipelines that 3-D arrays and NaN are valid input."""
        # Texts are taken too. But scikit-learn reads `one_d_array` as "numbers come in one dimension" and
        # `string` as "entries are never converted to numbers", and neither holds here.
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        tags.input_tags.allow_nan = True
        return tags


def _texts(cases: list[Any]) -> list[str] | None:
    """The texts, from a list of them or from the rows of a one-column table. None if there are no texts."""
    if any(isinstance(case, str) for case in cases):
        return cases
    rows = [case for case in cases if isinstance(case, list | tuple | np.ndarray) and len(case)]
    if not any(isinstance(row[0], str) or isinstance(row[-1], str) for row in rows):
        return None
    if (width := max(map(len, rows))) > 1:
        raise ValueError(f"X has {width} columns, with text among them; pass the one column of texts")
    return [case[0] for case in cases]


def _is_table(cases: list[Any], from_array: bool) -> bool:
    """Whether scikit-learn should check these cases as a table: rows of one length, from an array or from
    Python's lists. Bare numbers count too, so that it refuses them in its usual words."""
    shapes = {np.shape(case) for case in cases}
    if len(shapes) != 1 or len(shapes.pop()) > 1:
        return False
    return from_array or not isinstance(cases[0], np.ndarray)
