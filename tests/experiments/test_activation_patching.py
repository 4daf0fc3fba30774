"""Activation patching: its estimates and verdicts on synthetic log odds, and a whole study."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy.special import logit

from hedgelens.errors import InputError
from hedgelens.experiments.interventions.activation_patching import (
    PatchingSettings,
    findings,
    report,
)
from hedgelens.experiments.interventions.activation_patching.measures import (
    build_pair_table,
    compare_weights,
    measure_patching_effect,
)
from hedgelens.experiments.interventions.activation_patching.settings import read_design
from hedgelens.reporting.explorer.contributions import ExplorerData
from tests.probing.synthetic import build_response_table, label_words
from tests.project import Project
from tests.tiny import write_tiny_model

OFFSETS = [2, 5]
SETTINGS = PatchingSettings(design="", offsets=OFFSETS, own_lead_ins=0, cues_per_lead_in=4)
SHARES = {
    ("all_layers", 2): 0.8,
    ("all_layers", 5): 0.25,
    ("lower", 2): 0.1,
    ("middle", 2): 0.6,
    ("upper", 2): 0,
    ("from_itself", 2): 0,
    ("from_all", 1): 1,
}
NULL_SHARES = SHARES | {("all_layers", 2): 0.02, ("all_layers", 5): 0.02}


def build_pairs(cue_count=8, own_prefix_count=0):
    responses = build_response_table([[*range(1, 4 + index), 0, 1, 0] for index in range(12)])
    return build_pair_table(
        responses,
        label_words(responses),
        cues=[(f"{index}a", f"{index}b") for index in range(cue_count)],
        written_prefixes=[("Q?", f"L{index}") for index in range(24)],
        own_prefix_count=own_prefix_count,
        cues_per_prefix=4,
        offsets=OFFSETS,
        include_bands=True,
    )


def simulate_log_odds(pairs, shares=SHARES, *, effect_scale=1, shift=0):
    """Return log odds with known `shares`. A partial patch adds `shift` in both directions."""
    rows = []
    for row in pairs.itertuples():
        baseline, effect = row.lead_in / 3, effect_scale * (1 + row.cue / 4)
        share = shares[row.kind, row.offset]
        patched_baseline = baseline + shift if 0 < share < 1 else baseline
        rows += [
            (row.pair, 0, -1, baseline + effect),
            (row.pair, 1, -1, baseline),
            (row.pair, 0, row.arm, patched_baseline + effect * (1 - share)),
            (row.pair, 1, row.arm, patched_baseline + effect * share),
        ]
    return pd.DataFrame(rows, columns=["pair", "recipient", "arm", "log_odds"]).drop_duplicates()


def simulate_effect(shares=SHARES, cue_count=8, **options):
    pairs = build_pairs(cue_count)
    return measure_patching_effect(pairs, simulate_log_odds(pairs, shares, **options), OFFSETS, 0)


def judge_instructed_choice(effect, control=None):
    controls = {"number": control.written} if control else {}
    choice_findings = findings.judge_event_choice("instructed", effect, controls, SETTINGS)
    return {finding.name: finding for finding in choice_findings}


@pytest.fixture(scope="module")
def pairs():
    return build_pairs(own_prefix_count=99)


@pytest.fixture(scope="module")
def results(finished_project):
    return finished_project.load_results()


def test_own_prefixes_end_before_the_first_event(pairs):
    own_prefixes = pairs[pairs["own"]].drop_duplicates("lead_in")["tokens"].tolist()
    assert sorted(own_prefixes, key=len) == [list(range(1, length + 1)) for length in range(5, 15)]
    assert pairs.groupby("lead_in")["cue"].nunique().tolist() == [4] * 34
    assert pairs["cue"].nunique() == 8


def test_known_shares_are_recovered_despite_a_common_shift(pairs):
    effect = measure_patching_effect(pairs, simulate_log_odds(pairs, shift=0.5), OFFSETS, 0)
    for curve in (effect.overall, effect.own, effect.written, *effect.halves):
        assert curve.curve["value"].tolist() == approx([0.8, 0.25])
    assert effect.toward.at(5).is_above(0.25) and effect.away.at(5).is_below(0.25)
    assert [share.value for share in effect.bands.values()] == approx([0.1, 0.6, 0])
    assert (effect.self_patch_error, effect.full_patch_error) == approx((0, 0))
    assert effect.omitted_pair_count == 0
    cue_effect = effect.overall.effect
    assert cue_effect.value == approx(1.875)
    assert 0.3 < cue_effect.high - cue_effect.low < 1  # the sampling error of 8 cues


def test_weights_are_compared_on_the_pairs_that_both_ran(pairs):
    check_log_odds = simulate_log_odds(pairs, NULL_SHARES, shift=1).query("pair < 9")
    comparison = compare_weights(pairs, simulate_log_odds(pairs), check_log_odds)
    assert comparison.pair_count == 9
    assert comparison.shares["own"].tolist() == approx([0.8, 0.25])
    assert comparison.shares["other"].tolist() == approx([0.02, 0.02])


@pytest.mark.parametrize(
    ("options", "cue_verdict", "share_verdict"),
    [
        ({}, "yes", "yes"),
        ({"shares": NULL_SHARES}, "yes", "no"),
        ({"effect_scale": 0}, "undecided", "undecided"),
        ({"effect_scale": -1}, "no", "undecided"),
        ({"cue_count": 2}, "too few events", "undecided"),
    ],
)
def test_headline_verdicts_on_known_effects(options, cue_verdict, share_verdict):
    by_name = judge_instructed_choice(simulate_effect(**options))
    cue_finding, share_finding = by_name["cue_matters_instructed"], by_name["is_stored_instructed"]
    assert (cue_finding.verdict, share_finding.verdict) == (cue_verdict, share_verdict)
    assert cue_finding.holds_in_both_halves and share_finding.holds_in_both_halves


def test_share_is_judged_at_the_first_offset_from_3():
    finding = judge_instructed_choice(simulate_effect())["is_stored_instructed"]
    assert [estimate.value for estimate in finding.estimates] == approx([0.25] * 3)


def test_share_in_one_half_only_is_no_headline():
    pairs = build_pairs()
    is_first_half = pairs["lead_in"] % 4 < 2
    halves = [
        simulate_log_odds(pairs[is_first_half], SHARES | {("all_layers", 5): 0.9}),
        simulate_log_odds(pairs[~is_first_half], NULL_SHARES),
    ]
    effect = measure_patching_effect(pairs, pd.concat(halves), OFFSETS, 0)
    finding = judge_instructed_choice(effect)["is_stored_instructed"]
    assert (finding.verdict, finding.halves) == ("yes", ("yes", "no"))


@pytest.mark.parametrize(
    ("shares", "control_shares", "verdict"),
    [(SHARES, NULL_SHARES, "yes"), (NULL_SHARES, SHARES, "no")],
)
def test_verdicts_against_a_control_choice(shares, control_shares, verdict):
    by_name = judge_instructed_choice(simulate_effect(shares), simulate_effect(control_shares))
    excess = by_name["stored_more_than_number_instructed"]
    decline = by_name["excess_over_number_declines_instructed"]
    assert (excess.verdict, decline.verdict) == (verdict, verdict)
    assert (abs(excess.estimate.value), abs(decline.estimate.value)) == approx((0.23, 0.55))


@pytest.mark.parametrize(
    ("self_patch_error", "full_patch_error", "verdict"),
    [(0, 1e-5, "yes"), (0.01, 0, "no"), (np.nan, 0.01, "no"), (np.nan, np.nan, "too few events")],
)
def test_control_patch_verdict(self_patch_error, full_patch_error, verdict):
    effect = replace(
        simulate_effect(), self_patch_error=self_patch_error, full_patch_error=full_patch_error
    )
    assert findings.judge_control_patches([effect]).verdict == verdict


def test_choice_without_prefixes_inherits_the_default_choices(tmp_path):
    path = tmp_path / "design.toml"
    path.write_text(
        '[choices.hedge]\ncues = [["a", "b"]]\nlead_ins = [["Q?", "So"]]\n'
        '[choices.other]\ncues = [["c", "d"]]\n'
    )
    assert read_design(path)["other"].lead_ins == (("Q?", "So"),)


@pytest.mark.parametrize(
    ("old_text", "new_text", "message"),
    [
        ("[choices.hedge]", "[choices.first]", "one choice must be hedge"),
        ('against = "y"', "", "choices.other needs both word and against"),
        ("lead_ins", "leadins", "choices.hedge.leadins"),
    ],
)
def test_invalid_design_is_refused_when_stages_are_built(project, old_text, new_text, message):
    project.edit("paper/prompts/tiny.toml", old_text, new_text)
    with pytest.raises(InputError, match=message):
        list(project.load_pipeline(may_compute=False).records)


def test_every_tenth_pair_is_rerun_in_the_check_weights(tmp_path, tiny_gguf_path):
    project = Project.create(tmp_path, tiny_gguf_path)
    write_tiny_model(tmp_path / "convertible", seed=1)
    project.edit("paper/studies/tiny.toml", "model.gguf", "convertible")
    project.edit(
        "paper/studies/tiny.toml", "transplant = {", 'transplant = { check_weights = "f32",'
    )
    records = project.load_pipeline().records

    check_log_odds = records["transplant-hedge-in-other-weights-odds"].load()
    comparison = records["transplant-hedge-weights"].load()

    assert (sorted(set(check_log_odds["pair"])), comparison.pair_count) == ([0, 10], 2)
    study_log_odds = records["transplant-hedge-odds"].load()
    both = check_log_odds.merge(study_log_odds, on=["pair", "recipient", "arm"])
    assert 0 < (both["log_odds_x"] - both["log_odds_y"]).abs().max() < 0.1


def test_study_passes_both_control_patches(results):
    effect = results.transplants["other"]
    assert effect.overall.pairs == 12
    assert effect.self_patch_error < 1e-3 and effect.full_patch_error < 1e-3


def test_findings_exclude_the_models_own_prefixes(results):
    rows = results.transplants["hedge"].pairs.query("kind == 'all_layers' and offset == 5")
    assert rows["own"].any()
    rows = rows[~rows["own"]]
    subsets = [rows, rows[rows["lead_in"] % 4 < 2], rows[rows["lead_in"] % 4 >= 2]]
    effect = results.measure_written_prefixes("hedge")
    shares = [curve.at(5).value for curve in (effect.overall, *effect.halves)]
    expected_shares = [subset["both"].sum() / subset["effect"].sum() for subset in subsets]
    assert shares == approx(expected_shares, abs=1e-4)
    by_name = {finding.name: finding for finding in findings.evaluate_findings(results)}
    cue_effects = [estimate.value for estimate in by_name["cue_matters"].estimates]
    assert cue_effects == approx([subset["effect"].mean() for subset in subsets])


def test_explorer_pairs_have_the_recorded_log_odds(results):
    data = ExplorerData()
    report.add_explorer_data(results, data)
    rows = results.transplants["hedge"].pairs.query("kind == 'all_layers' and not own")
    first_sides = [pair["sides"][0] for pair in data.files["pairs"]["pairs"]]
    assert len(first_sides) == 12
    patched_log_odds = logit([side["given"] for side in first_sides]).ravel()
    assert patched_log_odds == approx(rows["first_given"].to_numpy())


def test_figure_shows_the_shares_of_the_written_prefixes(results):
    data = report.plot_shares.build(results).data
    curve = data[data["choice"] == "Hedges"].drop(columns="choice")
    pd.testing.assert_frame_equal(curve, results.transplants["hedge"].written.curve)
