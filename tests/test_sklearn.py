import pickle
import subprocess
import sys

import numpy as np
import pytest

pytest.importorskip("sklearn")
from sklearn.base import clone, is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.estimator_checks import parametrize_with_checks

from loopgrad.sklearn import SequenceClassifier


def waves(count):
    """(cases, 2, 30): the second channel's frequency gives the label."""
    rng, slow = np.random.default_rng(0), np.arange(count) % 2 == 0
    X = 0.2 * rng.standard_normal((count, 2, 30))
    X[:, 1] += np.sin(np.where(slow, 0.3, 0.9)[:, None] * np.arange(30) + rng.uniform(0, 7, (count, 1)))
    return X, slow


def test_arrays_in_a_pipeline_under_cross_validation():
    pipeline = make_pipeline(FunctionTransformer(np.negative), SequenceClassifier(hidden=4, epochs=1))
    assert cross_val_score(pipeline, *waves(40), cv=2, scoring="roc_auc", error_score="raise").min() > 0.95


def test_labels_come_back_as_given_from_any_form_of_cases():
    X, slow = waves(24)
    y = np.where(slow, "NA", np.where(np.arange(24) % 4 == 1, "Fast", "fast"))
    X[y == "Fast", 0] += 3
    estimator = SequenceClassifier(hidden=4, epochs=1).fit([x[:, i % 3 :] for i, x in enumerate(X)], y)
    assert estimator.classes_.tolist() == ["Fast", "NA", "fast"] and estimator.predict(X).tolist() == list(y)
    again = pickle.loads(pickle.dumps(estimator))
    np.testing.assert_array_equal(again.predict_proba(X), estimator.predict_proba(X))
    with pytest.raises(ValueError, match="1 channel, but the model reads 2"):
        estimator.predict(X[:, 1])


def test_texts_as_a_series_a_list_or_one_column():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"text": ["so good", "good", "bad", "so bad"] * 10}, index=range(40, 0, -1))
    estimator = SequenceClassifier(hidden=8, epochs=10, lr=0.03).fit(frame["text"], [7, 7, -999, -999] * 10)
    for X in (frame[1:3], ["good", "bad"], [["good"], ["bad"]], np.array(["good", "bad"])):
        assert estimator.predict(X).tolist() == [7, -999]
    with pytest.raises(ValueError, match="2 columns"):
        estimator.predict(frame.assign(stars=1))


@pytest.mark.slow
@parametrize_with_checks([SequenceClassifier(hidden=4, epochs=1)])
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


def test_a_table_keeps_its_columns_and_a_list_may_have_any_lengths():
    X, y = waves(24)
    table = X[:, 1]
    estimator = SequenceClassifier(hidden=4, epochs=1).fit(table, y)
    assert estimator.n_features_in_ == 30
    with pytest.raises(ValueError, match=r"(?s)expecting 30 features.*list\(X\)"):
        estimator.predict(table[:, :28])
    with pytest.raises(ValueError, match="Reshape your data"):
        estimator.predict(table[0].tolist())
    for shorter in (list(table[:, :28]), table[:, :28].tolist(), table[:, None, :28]):
        assert estimator.predict(shorter).tolist() == y.tolist()
    assert not hasattr(estimator.fit(list(table), y), "n_features_in_")


def test_the_convolutions_can_be_left_out():
    assert (
        not SequenceClassifier(hidden=4, epochs=1, convolutions=False).fit(*waves(8)).model_.has_convolutions
    )


def test_parameters_and_mistakes():
    estimator = clone(SequenceClassifier(hidden=-1).set_params(lr=0.1))
    assert is_classifier(estimator) and repr(estimator) == "SequenceClassifier(hidden=-1, lr=0.1)"
    X, y = waves(8)
    with pytest.raises(ValueError, match="hidden must be"):
        estimator.fit(X, y)
    with pytest.raises(ValueError, match="continuous"):
        estimator.fit(X, X[:, 0, 0])
    with pytest.raises(NotFittedError):
        estimator.predict(X)


@pytest.mark.slow
def test_loopgrad_does_not_import_scikit_learn():
    code = "import sys, loopgrad, loopgrad.cli.app; sys.exit('sklearn' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
