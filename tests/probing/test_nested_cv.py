import numpy as np
import pytest

from hedgelens.probing import crossfit, metrics
from hedgelens.probing.nested_cv import cross_fit_nested, score_with_final_penalties
from tests.probing.synthetic import build_random_corpus, sample_informative_scores, sample_noise

GRID = (0.0001, 0.003, 0.1)


@pytest.fixture(scope="module")
def dataset():
    labels = build_random_corpus()[1]
    X = np.hstack(
        [
            sample_informative_scores(labels, np.array([3, 0.5, 0.3, 0], np.float32), 4),
            sample_noise(labels, 8, 1),
        ]
    )
    return X, labels.build_label_matrix(range(1, 5)), labels.row_folds


def test_nested_fits_match_a_separate_inner_search_for_each_fold(dataset):
    X, Y, folds = dataset
    nested = cross_fit_nested(X, Y, folds, GRID)
    assert len(np.unique(nested.C_by_fold)) == len(GRID)
    for fold in range(5):
        is_training = folds != fold
        path_scores = crossfit.cross_fit(
            X[is_training], Y[is_training], folds[is_training], crossfit.make_path_fit(GRID)
        )
        C = crossfit.select_best_penalties(
            crossfit.sum_path_losses(path_scores, Y[is_training]), GRID
        )
        assert tuple(nested.C_by_fold[fold]) == C
        expected = crossfit.cross_fit_twice(X, Y, folds, crossfit.make_logistic_fit(C))[fold]
        np.testing.assert_allclose(nested.scores[fold], expected, atol=0.05)
    np.testing.assert_allclose(
        score_with_final_penalties(X, Y, folds, nested),
        crossfit.cross_fit(X, Y, folds, crossfit.make_logistic_fit(nested.C)),
        atol=1e-3,
    )


def test_held_out_labels_affect_neither_penalty_nor_calibrated_scores(dataset):
    X, Y, folds = dataset
    shuffled = Y.copy()
    shuffled[folds == 1] = np.random.default_rng(0).permutation(Y[folds == 1])
    original, changed = (
        crossfit.stack_predictions([cross_fit_nested(X, labels, folds, GRID).scores], labels, folds)
        for labels in (Y, shuffled)
    )
    np.testing.assert_array_equal(original[folds == 1], changed[folds == 1])
    assert not np.allclose(original[folds != 1], changed[folds != 1])


@pytest.mark.parametrize("C", [1e-6, 1.0])
def test_calibration_keeps_the_ranking_of_uninformative_scores(C):
    labels = build_random_corpus()[1]
    X, Y = sample_noise(labels, 2), labels.build_label_matrix(range(1, 9))
    fits = crossfit.cross_fit_twice(X, Y, labels.row_folds, crossfit.make_logistic_fit(C))
    raw_scores = crossfit.cross_fit(X, Y, labels.row_folds, crossfit.make_logistic_fit(C))
    raw_auc, calibrated_auc = (
        metrics.evaluate_metric_by_column(metrics.compute_auc, scores, labels)[0]
        for scores in (raw_scores, crossfit.stack_predictions([fits], Y, labels.row_folds))
    )
    np.testing.assert_allclose(calibrated_auc, raw_auc, atol=0.001)
    assert (raw_auc != 0.5).all()
