import numpy as np
import pytest
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.utils.estimator_checks import estimator_checks_generator

from hedgelens import HedgelensError, OffsetProbes

EXPECTED_FAILURES = {
    "check_estimators_dtypes": "It uses the labels 1 and 2; Y holds only 0, 1 and NaN.",
    "check_fit2d_1feature": "It uses the labels 1 and 2; Y holds only 0, 1 and NaN.",
    "check_dtype_object": "It expects TypeError; invalid input raises InputError, a ValueError.",
}


def list_estimator_checks():
    parameters = []
    for estimator, check in estimator_checks_generator(OffsetProbes()):
        name, marks = check.func.__name__, []
        if name in EXPECTED_FAILURES:
            marks.append(pytest.mark.xfail(reason=EXPECTED_FAILURES[name], strict=True))
        parameters.append(pytest.param(estimator, check, id=name, marks=marks))
    return parameters


@pytest.mark.parametrize(("estimator", "check"), list_estimator_checks())
def test_scikit_learn_check(estimator, check):
    check(estimator)


@pytest.fixture
def dataset():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((200, 4))
    Y = (X[:, :3] + rng.standard_normal((200, 3)) > 1).astype(float)
    Y[::5, 1] = np.nan
    return X, Y


def test_score_is_the_mean_auc_of_the_columns_that_have_one(dataset):
    X, Y = dataset
    Y[:100, 2] = 0  # one class in training
    probes = OffsetProbes().fit(X[:100], Y[:100])
    logits, is_labelled = probes.decision_function(X[100:]), ~np.isnan(Y[100:, 1])
    expected = [
        roc_auc_score(Y[100:, 0], logits[:, 0]),
        roc_auc_score(Y[100:, 1][is_labelled], logits[is_labelled, 1]),
    ]
    assert probes.score(X[100:], Y[100:]) == pytest.approx(np.mean(expected))
    with pytest.raises(HedgelensError, match="no column of Y has both classes"):
        probes.score(X, np.zeros_like(Y))
    with pytest.raises(HedgelensError, match=r"Y has shape \(200, 2\); expected \(200, 3\)"):
        probes.score(X, Y[:, :2])


def test_grid_search_uses_score(dataset):
    search = GridSearchCV(OffsetProbes(), {"C": [0.01, 1]}, cv=KFold(3)).fit(*dataset)
    assert 0.75 < search.best_score_ < 0.95
