import numpy as np
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from hedgelens import OffsetProbes
from hedgelens.probing import crossfit
from hedgelens.probing.logistic import DesignMatrix, fit_logistic


def build_dataset(row_count, width, seed=0):
    """Return correlated features, one constant and one duplicated, and partly masked labels."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, width))
    X += rng.normal(size=(row_count, 3)) @ rng.normal(size=(3, width))
    X[:, 0], X[:, 1] = 3.0, X[:, 2]
    signal = X @ rng.normal(size=(width, 5)) / np.sqrt(width) + rng.normal(size=(row_count, 5))
    rates = np.array([0.5, 0.1, 0.02, 3 / row_count, 0.5 / row_count])
    Y = (signal > np.diag(np.quantile(signal, 1 - rates, axis=0))).astype(float)
    Y[(rng.random(Y.shape) < 0.2) & (Y == 0)] = np.nan
    return X, Y


def fit_reference_model(X, y, C):
    is_labelled = ~np.isnan(y)
    model = LogisticRegression(solver="newton-cholesky", tol=1e-10, max_iter=500)
    return model.fit(X[is_labelled], y[is_labelled], sample_weight=np.full(is_labelled.sum(), C))


def compute_objective(X, y, C, weights, intercept):
    margins = (1 - 2 * y) * (X @ weights + intercept)
    return weights @ weights / 2 + C * np.logaddexp(0, margins[~np.isnan(y)]).sum()


@pytest.mark.parametrize(
    ("row_count", "width", "C"),
    [(1500, 20, 1.0), (1500, 20, 0.002), (600, 60, 100.0), (40, 100, 1.0)],
)
def test_probes_match_converged_scikit_learn(row_count, width, C):
    X, Y = build_dataset(row_count, width)
    probes = OffsetProbes(C=C).fit(X, Y)
    assert probes.coef_.shape == (5, width)
    for column, y in enumerate(Y.T):
        reference = fit_reference_model(X, y, C)
        actual = compute_objective(X, y, C, probes.coef_[column], probes.intercept_[column])
        assert (
            actual
            <= compute_objective(X, y, C, reference.coef_[0], reference.intercept_[0]) * 1.0002
        )
        assert np.linalg.norm(probes.coef_[column] - reference.coef_[0]) <= 0.03 * np.linalg.norm(
            reference.coef_
        )
        np.testing.assert_allclose(
            probes.predict_proba(X)[:, column], reference.predict_proba(X)[:, 1], atol=0.02
        )


def test_wide_and_sparse_designs_converge(monkeypatch):
    monkeypatch.setattr("hedgelens.probing.logistic._MAX_EXACT_EIGEN_WIDTH", 32)
    X, Y = build_dataset(500, 80)
    indicators = (X > 2).astype(np.float32)
    for matrix, dense in ((X.astype(np.float32), X), (sparse.csr_array(indicators), indicators)):
        weights, intercepts = fit_logistic(DesignMatrix(matrix), Y[:, :2], np.array([1.0, 0.1]))
        for column, C in enumerate([1.0, 0.1]):
            reference = fit_reference_model(dense.astype(float), Y[:, column], C)
            optimum = compute_objective(
                dense, Y[:, column], C, reference.coef_[0], reference.intercept_[0]
            )
            assert (
                compute_objective(dense, Y[:, column], C, weights[column], intercepts[column])
                <= optimum * 1.0002
            )


def test_column_with_one_class_or_no_labels_is_constant():
    X, Y = build_dataset(100, 5)
    Y[:, 0], Y[:, 1], Y[:, 2] = 0, 1, np.nan
    probes = clone(OffsetProbes()).fit(X, Y)
    assert not probes.coef_[:3].any()
    np.testing.assert_allclose(probes.predict_proba(X)[:, :3], [[0, 1, 0]] * 100, atol=1e-6)


@pytest.mark.parametrize(
    ("C", "corrupt_input", "message"),
    [
        (0, lambda X, Y: (X, Y), "positive"),
        (1, lambda X, Y: (X, Y[1:]), "shape"),
        (1, lambda X, Y: (X, 2 * Y), "only 0, 1"),
        (1, lambda X, Y: (X * np.nan, Y), "NaN"),
    ],
)
def test_invalid_input_is_rejected(C, corrupt_input, message):
    with pytest.raises(ValueError, match=message):
        OffsetProbes(C=C).fit(*corrupt_input(*build_dataset(50, 4)))


@pytest.mark.parametrize(
    ("fit", "options"),
    [
        (crossfit.make_logistic_fit(1.0), {"tol": 1e-9}),
        (crossfit.make_early_stopping_fit([1.0]), {}),
    ],
)
def test_out_of_fold_scores_match_a_scikit_learn_pipeline(fit, options):
    X, Y = build_dataset(600, 8)
    X, folds = (100 * X + 7).astype(np.float32), np.arange(600) * 7 % 3
    scores = crossfit.cross_fit(X, Y[:, :1], folds, fit)
    is_training = (folds != 1) & ~np.isnan(Y[:, 0])
    scaler = StandardScaler().fit(X[folds != 1].astype(float))
    model = LogisticRegression(**options).fit(scaler.transform(X[is_training]), Y[is_training, 0])
    expected = make_pipeline(scaler, model).decision_function(X[folds == 1])
    np.testing.assert_allclose(scores[folds == 1, 0], expected, atol=0.03)
