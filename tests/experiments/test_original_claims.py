"""The comparison with the original study's reported values."""

from dataclasses import replace

import pytest

from hedgelens.experiments.replication import original_claims
from hedgelens.experiments.replication.original import load_reported_auc_curve
from hedgelens.experiments.replication.original_claims.comparisons import (
    ReportedValue,
    compare_reported_values,
)
from hedgelens.stats.estimates import Estimate


@pytest.mark.parametrize(
    ("estimate", "expected_verdict"),
    [
        (Estimate(4, 2, 6), "replicates"),
        (Estimate(1, 0.5, 1.5), "differs: lower"),
        (Estimate(7, 6.5, 7.5), "differs: higher"),
        (Estimate(4, 1, 5), "underpowered"),
        (Estimate(why="not run"), "underpowered"),
    ],
)
def test_claim_becomes_unlisted_finding_with_its_verdict(monkeypatch, estimate, expected_verdict):
    claim = ReportedValue("Lead", 4.0, estimate, margin=2)
    monkeypatch.setattr(original_claims, "load_claims", lambda _: [claim])
    [finding] = original_claims.evaluate_findings(None)
    assert (finding.name, finding.verdict, finding.is_listed) == ("Lead", expected_verdict, False)
    assert original_claims.count_claims(None, "replicates") == (expected_verdict == "replicates")


def test_every_reported_value_has_an_estimate(finished_project):
    results = finished_project.load_results()
    assert len({claim.name for claim in results.claims}) == len(results.claims) == 31
    values = compare_reported_values(results)
    assert [value.name for value in values if value.estimate.why == "not run"] == [
        "AUC past k = 10 (chance), 60 prompts",
        "AUC at k = 7–15, 120 prompts",
        "AUC at k = 7–15, 240 prompts",
    ]


def test_study_without_followup_omits_its_claims(finished_project):
    results = finished_project.load_results("lite")
    assert len(results.claims) == 19
    assert "rollout" not in original_claims.tabulate_claims.format_caption(results)[1]


def test_study_without_margins_compares_values_without_verdicts(project):
    project.edit("paper/studies/lite.toml", "controls = false", "controls = false\nmargins = false")
    results = project.load_results("lite")
    rows = original_claims.tabulate_claims.build(results)
    assert {tuple(row) for row in rows} == {("Statistic", "Theirs", "Ours")}
    assert results.claims == []


def test_study_of_other_events_has_no_claims(project):
    project.edit("paper/studies/tiny.toml", 'name = "hedge"', 'name = "apology"')
    results = project.load_results("lite")
    assert original_claims.EXPERIMENT not in results.experiments
    assert original_claims.load_claims(results) == []


@pytest.mark.parametrize(
    ("reach", "expected_verdict"), [(4, "differs: lower"), (5, "underpowered")]
)
def test_reach_at_last_offset_decides_no_claim(
    finished_project, monkeypatch, reach, expected_verdict
):
    results, estimate = finished_project.load_results("lite"), Estimate(reach, reach, reach)
    comparison = replace(results["depth"], best_reach=estimate, pair_reach=estimate)
    monkeypatch.setattr(results.records["depth"], "load", lambda: comparison)
    verdicts = {claim.name: claim.verdict for claim in results.claims}
    assert verdicts["Best single layer's reach at AUC 0.6"] == expected_verdict


def test_reported_auc_range_is_placed_at_its_mean_offset(finished_project):
    curve = load_reported_auc_curve(finished_project.load_results("lite"))
    assert curve == {1: 0.999, 3: 0.81, 5: 0.77, 8.5: 0.6, 15: 0.5}
