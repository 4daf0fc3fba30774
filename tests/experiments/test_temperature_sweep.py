"""The temperature sweep, on rollouts whose events are known."""

from types import SimpleNamespace

import pandas as pd

from hedgelens.experiments.replication import temperature_sweep
from hedgelens.inference.rollouts import RolloutTables
from hedgelens.reporting.explorer.contributions import ExplorerData
from tests.probing.synthetic import HEDGE_TOKEN_ID, build_response_table


def build_rollouts(outcomes_by_diagonal):
    """Return a greedy and two sampled rollouts from anchor 2 for each triple of outcomes.

    The event of a true outcome is at position 5, and that of a false one at position 6.
    """
    specs, tokens = [], []
    for index, outcomes in enumerate(outcomes_by_diagonal):
        for temperature, sample_outcomes in ((0.0, outcomes[:1]), (1.5, outcomes[1:])):
            for sample_index, outcome in enumerate(sample_outcomes):
                steps = [(1, b" wb")] * 4
                steps[2 if outcome else 3] = HEDGE_TOKEN_ID, b" might"
                tokens += [(len(specs), sample_index, *step) for step in steps]
            specs.append((index, index, 2, len(sample_outcomes), temperature))
    return RolloutTables(
        pd.DataFrame(specs, columns=["site", "response", "anchor", "samples", "temperature"]),
        pd.DataFrame(tokens, columns=["fork", "sample", "token", "piece"]),
    )


def test_diagonals_are_classified_by_which_rollouts_have_an_event():
    diagonals = pd.DataFrame({"category": ["hit"] * 2 + ["cancellation"] * 6, "target": 4})
    rollouts = build_rollouts([(1, 1, 1), (1, 1, 0), (0, 0, 0), *[(1, 0, 0)] * 2, *[(0, 0, 1)] * 3])
    outcomes = temperature_sweep.measure_sweep(
        SimpleNamespace(diagonals=diagonals),
        rollouts,
        rollouts.tokens.assign(margin=0.25),
        build_response_table([[1] * 12] * 8),
        words=["might"],
        max_distance=1,
        temperatures=[0.0, 1.5],
    )
    assert (outcomes.stable.count, outcomes.softening.count) == (1, 1)
    subsets = outcomes.stable_zero, outcomes.greedy_hedges, outcomes.only_sampling_hedges
    assert [subset.count for subset in subsets] == [1, 2, 3]
    assert outcomes.only_sampling_hedges.share.value == 0.5
    assert [rate.value for rate in outcomes.rates["hit"].values()] == [1, 0.75]
    assert outcomes.rollouts.dropna(subset="margin")["temperature"].tolist() == [0] * 8


def test_sweep_keeps_and_states_its_own_threshold(project):
    threshold = temperature_sweep.get_sweep_threshold(project.load_results().context)
    project.edit("paper/studies/tiny.toml", "[diagonals]", "[diagonals]\nthreshold = 0.45")
    results = project.load_results()
    assert threshold != results.study.diagonals.threshold
    assert f"threshold {threshold}." in temperature_sweep.tabulate_sweep.format_caption(results)[1]
    assert not results["sweep"].rollouts.empty


def test_empty_sweep_disables_only_this_experiment(project):
    project.edit("paper/studies/tiny.toml", "[diagonals]", "[followup]\nsweep = []\n[diagonals]")
    names = {step.name for step in project.load_pipeline(may_compute=False).steps}
    assert "temperature_sweep" not in names and "recursive_probes" in names


def test_explorer_gets_rollouts_from_each_diagonal(finished_project):
    results, data = finished_project.load_results(), ExplorerData()
    temperature_sweep.add_explorer_data(results, data)
    specs = results["sweep-rollouts"].specs
    expected_origins = set(
        zip(specs["response"], specs["anchor"], specs["temperature"], strict=True)
    )
    assert expected_origins and data.rollout_texts.keys() == expected_origins
