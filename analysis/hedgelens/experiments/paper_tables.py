"""The paper's own tables, which condense the report's.

Each has a row for every finding that the study has, so no other experiment needs to be enabled.
"""

from collections.abc import Mapping

from hedgelens.experiments.controls import calibration
from hedgelens.experiments.grounding import unsaid
from hedgelens.experiments.replication import original_claims, probes, temperature_sweep
from hedgelens.experiments.replication.original import ORIGINAL_MODEL
from hedgelens.reporting.exhibits import TableRows, table
from hedgelens.reporting.experiment import Experiment
from hedgelens.reporting.findings import Finding, collect_findings
lazy from hedgelens.reporting.results import Results

# The label of each row, by the name of its finding.
CLAIM_LABELS = {
    "Hedges per token": "Hedges per token",
    "AUC at k = 1": "AUC at k = 1",
    "AUC at k = 3": "AUC at k = 3",
    "AUC at k = 5": "AUC at k = 5",
    "AUC at k = 7–10": "AUC at k = 7–10",
    "Direct diagonals that are cancellations": "Share of diagonals that are cancellations",
    "Hedges with no diagonal": "Share of hedges with no diagonal",
    "Gap B: a hit's mean lead, in tokens": "Mean lead of a hit, in tokens",
    "Rollouts from hits that hedge, T = 0.7": "Hits that hedge again, sampled at temperature 0.7",
}
TEST_LABELS = {
    "adds_to_text": "Bits added to n-grams and a bag of words",
    "adds_to_both": "Bits added to those and the cross-model probe",
    "foresees_unsaid": "AUC added to the text baseline, for unsaid hedges",
    "is_stored_instructed": "Share of an instruction's effect in earlier activations",
    "cancellations_point_at_mass": "Hedge probability at cancellations, over controls",
    "cancellations_from_2_point_at_mass": "… without those that need the probe for k = 1",
    "recursive_point_at_mass": "Hedge probability at recursive-only diagonals, over controls",
}


def _select_findings(results: Results, labels: Mapping[str, str]) -> dict[str, Finding]:
    """Return those findings named in `labels` that the study has, by label."""
    findings = collect_findings(results)
    return {label: findings[name] for name, label in labels.items() if name in findings}


def _format_claims_caption(results: Results) -> str:
    if temperature_sweep.EXPERIMENT not in results.experiments:
        return ""
    threshold = temperature_sweep.get_sweep_threshold(results.context)
    return f"Sampled rollouts start from the diagonals at threshold {threshold:g}."


@table(
    "beside-theirs",
    f"The original's main figures for {ORIGINAL_MODEL}, and ours by the same method.",
    _format_claims_caption,
    condition=lambda results: bool(_select_findings(results, CLAIM_LABELS)),
)
def tabulate_main_claims(results: Results) -> TableRows:
    for claim in original_claims.load_claims(results):
        if claim.name in CLAIM_LABELS:
            yield {
                "Measure": CLAIM_LABELS[claim.name],
                "Theirs": f"{claim.reported:.3g}",
                "Ours": claim.estimate,
                "Verdict": str(claim.verdict),
            }


def _format_tests_caption(results: Results) -> str:
    if unsaid.EXPERIMENT not in results.experiments:
        return ""
    threshold = unsaid.get_grounding_threshold(results.study)
    return f"The ratios of next-token probability use the diagonals at threshold {threshold:g}."


@table(
    "main-tests",
    "The main tests, on all of their data and on each half of it.",
    _format_tests_caption,
    condition=lambda results: bool(_select_findings(results, TEST_LABELS)),
)
def tabulate_main_tests(results: Results) -> TableRows:
    for label, finding in _select_findings(results, TEST_LABELS).items():
        overall, *half_estimates = finding.estimates
        halves = {f"Half {number}": half for number, half in enumerate(half_estimates, start=1)}
        yield {"Test": label, "All": overall, **halves}


@table(
    "promises",
    "Each probe's diagonals, and how many of those formed from k = 2 had {a_hedge} exactly at "
    "their target.",
    condition=lambda results: calibration.EXPERIMENT in results.experiments,
)
def tabulate_diagonal_calibration(results: Results) -> TableRows:
    summaries = {
        "Untuned, first corpus": probes.load_diagonals(results),
        "Tuned, first corpus": calibration.load_tuned_diagonals(results),
        "Tuned, confirmation corpus": calibration.load_confirmation_diagonals(results),
    }
    for label, summary in summaries.items():
        yield {
            "Probe": label,
            "Hits": summary.hit.count.value,
            "Cancellations": summary.cancellation.count.value,
            "Expected": summary.formed_further.expected,
            "Observed": summary.formed_further.observed,
        }


EXPERIMENT = Experiment(
    name="paper_tables",
    dependencies=[probes.EXPERIMENT],
    exhibits=[tabulate_main_claims, tabulate_main_tests, tabulate_diagonal_calibration],
)
