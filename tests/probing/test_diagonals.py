import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.special import expit

from hedgelens import find_diagonals
from hedgelens.config.study_schema import Detector
from hedgelens.probing.categories import compute_extents, find_corpus_diagonals, summarise_diagonals
from hedgelens.probing.diagonals import mask_active_cells, trace_diagonals
from hedgelens.probing.heatmaps import (
    build_dense_heatmap,
    build_rate_matched_heatmap,
    build_sparse_heatmap,
)
from tests.probing.synthetic import build_response_table, label_words

heatmap_strategy = arrays(
    np.float32,
    st.tuples(st.integers(0, 12), st.integers(1, 8)),
    elements=st.sampled_from([0.0, 0.125, 0.25, 0.5, 0.5, np.nan]),
    fill=st.nothing(),
)
detector_options_strategy = st.fixed_dictionaries(
    {
        "threshold": st.sampled_from([0.125, 0.15, 0.3]),
        "min_length": st.integers(1, 4),
        "peaks_only": st.booleans(),
        "max_gaps": st.integers(0, 2),
    }
)


def find_diagonals_by_brute_force(heatmap, threshold, min_length, peaks_only, max_gaps):
    def get_probability(t, k):
        is_in_bounds = 0 <= t < heatmap.shape[0] and 1 <= k <= heatmap.shape[1]
        return heatmap[t, k - 1] if is_in_bounds and not np.isnan(heatmap[t, k - 1]) else -1

    def is_active(t, k):
        probability = get_probability(t, k)
        is_peak = probability >= max(get_probability(t, k - 1), get_probability(t, k + 1))
        return probability > threshold and (is_peak or not peaks_only)

    diagonals, visited_cells = [], set()
    for t, k in np.ndindex(heatmap.shape[0], heatmap.shape[1] + 1):
        if is_active(t, k) and (t, k) not in visited_cells:
            steps, gaps = [0], 0
            while True:
                if is_active(t + steps[-1] + 1, k - steps[-1] - 1):
                    steps.append(steps[-1] + 1)
                elif gaps < max_gaps and is_active(t + steps[-1] + 2, k - steps[-1] - 2):
                    steps, gaps = [*steps, steps[-1] + 2], gaps + 1
                else:
                    break
            visited_cells |= {(t + step, k - step) for step in steps}
            if len(steps) >= min_length:
                diagonals.append([t, k, len(steps), t + k])
    return diagonals


@given(heatmap_strategy, detector_options_strategy)
def test_detector_agrees_with_brute_force(heatmap, options):
    diagonals = find_diagonals(heatmap, **options)
    assert list(diagonals) == ["anchor", "offset", "length", "target"]
    assert diagonals.to_numpy().tolist() == find_diagonals_by_brute_force(heatmap, **options)


@given(heatmap_strategy, st.integers(0, 12), detector_options_strategy)
def test_no_diagonal_crosses_from_one_response_to_the_next(heatmap, split_row, options):
    parts = heatmap[:split_row], heatmap[split_row:]
    labels = label_words(build_response_table([[1] * len(part) for part in parts]))
    diagonals = find_corpus_diagonals(heatmap, labels, Detector(**options))
    expected = [
        [index, *row]
        for index, part in enumerate(parts)
        for row in find_diagonals_by_brute_force(part, **options)
    ]
    assert diagonals.drop(columns=["formed", "forecast"]).to_numpy().tolist() == expected


@given(heatmap_strategy, detector_options_strategy)
def test_diagonal_ends_at_its_extent(heatmap, options):
    labels = label_words(build_response_table([[1] * len(heatmap)]))
    diagonals = find_corpus_diagonals(heatmap, labels, Detector(**options))
    is_active = mask_active_cells(heatmap, options["threshold"], options["peaks_only"])
    runs = trace_diagonals(is_active, options["min_length"], options["max_gaps"])
    expected = [run[-1] - run[0] + 1 for _, run in runs]
    assert compute_extents(diagonals, heatmap, labels, Detector(**options)).tolist() == expected


@pytest.mark.parametrize("threshold", [0.02, 0.15])
def test_sparse_heatmap_preserves_diagonals(threshold):
    logits = np.random.default_rng(0).normal(-3, 3, (300, 10)).astype(np.float32)
    round_tripped = build_dense_heatmap(build_sparse_heatmap(logits), 300)
    diagonals = find_diagonals(round_tripped, threshold, 2)
    assert len(diagonals)
    assert diagonals.equals(find_diagonals(expit(logits), threshold, 2))


def test_matched_heatmap_activates_the_same_number_of_top_cells_in_each_fold():
    labels = label_words(build_response_table([[1] * 20] * 10))
    probe_logits, text_logits = np.random.default_rng(0).normal(-4, 2, (2, 200, 5))
    text_logits += 3 * labels.row_folds[:, None]
    matched = build_rate_matched_heatmap(text_logits, build_sparse_heatmap(probe_logits), labels)
    for fold in range(labels.fold_count):
        in_fold = labels.row_folds == fold
        is_active = build_dense_heatmap(matched, 200)[in_fold] > 0.15
        assert is_active.sum() == (expit(probe_logits[in_fold]) > 0.15).sum()
        assert text_logits[in_fold][is_active].min() > text_logits[in_fold][~is_active].max()


@pytest.mark.parametrize(
    ("censor", "ended", "last_category"),
    [(False, False, "cancellation"), (True, False, "censored"), (True, True, "cancellation")],
)
def test_categories_by_distance_to_a_hedge(censor, ended, last_category):
    tokens = [1] * 100
    tokens[9] = tokens[59] = 0  # positions 10 and 60
    labels = label_words(build_response_table([tokens, [1] * 5], ended=ended))
    targets = [8, 10, 13, 30, 31, 90]
    cells = [(t - k, k, 0.5 + k / 10) for t in targets for k in (4, 3, 2)]
    heatmap = pd.DataFrame(cells, columns=["row", "offset", "p"])
    summary = summarise_diagonals(heatmap, labels, Detector(peaks_only=False), censor)
    expected = ["hit", "hit", "near_miss", "near_miss", "cancellation", last_category]
    assert summary.diagonals["category"].tolist() == expected
    assert (summary.hit.count.value, summary.non_diagonal) == (2, 1)
    assert summary.formed_further.expected == pytest.approx(6 * 0.7)
    assert (summary.formed_further.observed, summary.formed_at_1.count) == (1, 0)
