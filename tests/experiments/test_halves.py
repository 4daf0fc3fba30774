"""The halves' spread and the `adds_to_` verdicts, on synthetic scores with a known gain."""

from dataclasses import replace

import pytest
from scipy.special import logit

from hedgelens.experiments.controls.halves import compute_spread, judge_information_gains
from hedgelens.experiments.controls.information_gain import measure_information_gain
from hedgelens.pipeline.probe_stages import fit_probes, stack_scores
from hedgelens.probing.labels import select_half
from hedgelens.reporting.findings import Verdict
from tests.probing.synthetic import build_random_corpus, sample_informative_scores, sample_noise

EVENT_RATE = 0.04


@pytest.fixture(scope="module")
def labels():
    return build_random_corpus(120, rate=EVENT_RATE)[1]


def list_samples(labels):
    """Return the labels of all data, and of each half."""
    return [labels, select_half(labels, 0), select_half(labels, 1)]


def measure_optimal_gain(labels, strength, offset_count=5, seed=0):
    """Return the gain of Bayes-optimal logits over the base rate, for a signal of `strength`."""
    signal = sample_informative_scores(labels, strength, offset_count, seed)
    base_logits = 0 * signal + logit(EVENT_RATE)
    logits = base_logits + strength * signal - strength**2 / 2
    return measure_information_gain({"text": base_logits, "text_and_state": logits}, labels)


def measure_fitted_gain(labels, strength):
    """Return the gain of fitted probes, for a signal of `strength`, over a baseline of noise."""
    features = {
        "text": sample_noise(labels, 5, seed=1),
        "state": sample_informative_scores(labels, strength, 5),
    }
    fits = {name: fit_probes(X, labels, [1.0] * 5, False, True) for name, X in features.items()}
    scores = {
        "text": stack_scores({"text": fits["text"]}, labels),
        "text_and_state": stack_scores(fits, labels),
    }
    return measure_information_gain(scores, labels)


def test_halves_partition_groups_and_keep_every_fold(labels):
    _, first, second = list_samples(labels)
    assert (first.lengths + second.lengths).tolist() == labels.lengths.tolist()
    assert set(first.row_groups).isdisjoint(second.row_groups)
    assert set(first.row_folds) == set(second.row_folds) == set(range(5))


def test_spread_is_near_1_only_for_halves_with_equal_signal(labels):
    _, first, second = list_samples(labels)
    first_gain = measure_optimal_gain(first, 1.5, 50, seed=0)
    assert 0.5 < compute_spread(first_gain, measure_optimal_gain(second, 1.5, 50, seed=1)) < 1.5
    assert compute_spread(first_gain, measure_optimal_gain(second, 0.3, 50, seed=1)) > 3


def test_adds_to_text_is_yes_in_both_halves_for_signal(labels):
    gains = [measure_fitted_gain(sample, 2) for sample in list_samples(labels)]
    (finding,) = judge_information_gains(gains)
    assert (finding.name, finding.verdict) == ("adds_to_text", Verdict.YES)
    assert finding.holds_in_both_halves
    assert finding.estimate == gains[0].over_text.over(2, 5)


def test_adds_to_text_is_not_yes_for_noise(labels):
    gains = [measure_fitted_gain(sample, 0) for sample in list_samples(labels)]
    (finding,) = judge_information_gains(gains)
    assert len(finding.halves) == 2
    assert {finding.verdict, *finding.halves} <= {Verdict.NO, Verdict.UNDECIDED}


def test_adds_to_text_is_too_few_for_three_events(labels):
    rare_labels = replace(labels, hedges=labels.hedges.drop_duplicates("response")[::20][:3])
    gains = [measure_optimal_gain(sample, 2) for sample in list_samples(rare_labels)]
    (finding,) = judge_information_gains(gains)
    assert {finding.verdict, *finding.halves} == {Verdict.TOO_FEW}


def test_signal_in_one_half_does_not_hold_in_both(labels):
    whole, first, second = list_samples(labels)
    gains = [measure_optimal_gain(whole, 1), measure_optimal_gain(first, 2)]
    (finding,) = judge_information_gains([*gains, measure_optimal_gain(second, 0)])
    assert (finding.verdict, finding.halves) == (Verdict.YES, (Verdict.YES, Verdict.UNDECIDED))
    assert not finding.holds_in_both_halves


def test_each_finding_reads_its_own_baseline(labels):
    gain = measure_optimal_gain(labels, 2, offset_count=3)  # shorter than the near offsets
    zero_curve = gain.over_text - gain.over_text
    gain = replace(gain, over_observer=zero_curve, over_both=zero_curve - gain.over_text)
    verdicts = {finding.name: finding.verdict for finding in judge_information_gains([gain])}
    assert verdicts == {
        "adds_to_text": Verdict.YES,
        "adds_to_observer": Verdict.UNDECIDED,
        "adds_to_both": Verdict.NO,
    }
