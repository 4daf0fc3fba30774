"""Conditions: their comparison on synthetic data, their stages, and their part of the report."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from hedgelens.errors import InputError
from hedgelens.experiments.controls.tuning import tune_probe
from hedgelens.experiments.extensions.conditions import SIDES, build_condition_probe
from hedgelens.experiments.extensions.conditions.matched_events import sample_training_responses
from hedgelens.experiments.extensions.conditions.measures import compare_sides
from hedgelens.experiments.extensions.conditions.report import (
    describe_condition,
    tabulate_behaviour,
)
from hedgelens.experiments.extensions.conditions.stages import (
    build_condition_comparison,
    build_stages,
    scale_layer,
)
from hedgelens.probing.labels import truncate_after_first_event
from hedgelens.reporting.results import Results
from hedgelens.stats.estimates import Estimate
from tests.probing.synthetic import (
    build_random_corpus,
    compute_expected_auc,
    label_texts,
    sample_informative_scores,
)


def key_by_side(*values):
    return dict(zip(SIDES, values, strict=True))


def compare_corpora(reference_corpus, condition_corpus):
    """The reference's probe and baseline have the strengths 2 and 0.5, and the condition's 1."""
    responses, (reference, condition) = zip(reference_corpus, condition_corpus, strict=True)
    return compare_sides(
        key_by_side(
            sample_informative_scores(reference, 2), sample_informative_scores(condition, 1)
        ),
        key_by_side(
            sample_informative_scores(reference, 0.5, seed=1),
            sample_informative_scores(condition, 1, seed=1),
        ),
        key_by_side(reference, condition),
        key_by_side(*responses),
    )


def test_comparison_recovers_higher_rate_and_lower_auc():
    reference_corpus = build_random_corpus(200, rate=0.02)
    comparison = compare_corpora(reference_corpus, build_random_corpus(200, 50, 0.05, 1))
    assert comparison.rate.change.value == approx(30, abs=6)
    assert comparison.length.change.value == -10
    expected_auc_change = compute_expected_auc(1) - compute_expected_auc(2)
    assert comparison.auc.change.value == approx(expected_auc_change, abs=0.02)
    expected_gain_change = compute_expected_auc(0.5) - compute_expected_auc(2)
    assert comparison.gain.change.value == approx(expected_gain_change, abs=0.03)
    assert comparison.matched_events == len(reference_corpus[1].hedges)
    assert comparison.changed_share == 1


def test_sides_are_paired_only_if_they_share_prompts():
    responses, labels = build_random_corpus(60)
    paired = compare_corpora((responses, labels), (responses, labels))
    assert (paired.changed_share, paired.rate.change) == (0, Estimate(0, 0, 0))
    unpaired = compare_corpora((responses, labels), (responses.assign(prompt="Other"), labels))
    assert math.isnan(unpaired.changed_share)
    assert unpaired.rate.change.low < unpaired.rate.change.value == 0 < unpaired.rate.change.high


@given(st.lists(st.integers(0, 3), min_size=1, max_size=12), st.integers(0, 20))
def test_training_responses_have_at_most_max_event_count(event_counts, max_event_count):
    labels = label_texts(["a " + "x " * count for count in event_counts])
    is_selected = sample_training_responses(labels, max_event_count)
    selected_count = np.dot(is_selected, event_counts)
    assert min(max_event_count - 2, sum(event_counts)) <= selected_count <= max_event_count
    assert is_selected.all() or sum(event_counts) > max_event_count


def test_uptake_response_is_truncated_after_first_event():
    labels = truncate_after_first_event(label_texts(["a x b x", "a b", "x"]))
    assert labels.lengths.tolist() == [2, 2, 1]
    assert labels.build_label_matrix([1])[:, 0].tolist() == [0, 1, 0, 0, 1]
    assert labels.stored_rows.tolist() == [0, 1, 4, 5, 6]


@pytest.mark.parametrize(
    ("layer", "source_count", "target_count", "expected"),
    [(7, 24, 24, 7), (12, 24, 30, 15), (23, 24, 3, 2), (0, 24, 12, 0)],
)
def test_scaled_layer_keeps_relative_depth(layer, source_count, target_count, expected):
    assert scale_layer(layer, source_count, target_count) == expected


def test_condition_captures_one_layer_and_sends_its_earlier_turns(finished_project):
    context = finished_project.load_results().context
    probe = build_condition_probe(context, "inoculated")
    shards = probe.features.list_directories()
    file_names = {path.name for shard in shards for path in shard.glob("*.f32")}
    assert file_names == {f"layer-{tune_probe(context).load().layer}.f32"}
    prompt_ids = probe.dataset.corpus.load()["prompt_tokens"][0]
    prompt = bytes(token_id for token_id in prompt_ids if token_id < 256)
    assert prompt.startswith(b"user\nNo new words.\nassistant\nFine.\nuser\nI have")


def test_invalid_word_list_is_rejected_when_stages_are_built(project):
    (project.directory / "paper/words/empty.txt").write_text("")
    project.edit("paper/studies/tiny.toml", '"Terms",', '"Terms", words = "../words/empty.txt",')
    context = project.load_pipeline(may_compute=False).context
    with pytest.raises(InputError, match=r"empty\.txt"):
        list(build_stages(context))


def test_description_gives_inputs_and_reference_of_each_condition(finished_project):
    context = finished_project.load_results().context
    assert describe_condition(context, "inoculated") == (
        "“Warned” uses 18 prompts from terms.csv, earlier turns (user: “No new words.”; "
        "assistant: “Fine.”) and only the first event of each response, and is compared with "
        "“Terms”."
    )
    persona = describe_condition(context, "anti-hedge")
    assert "12 prompts of the first corpus and the system prompt “You are a confident" in persona
    assert persona.endswith("is compared with the first corpus on the same prompts.")
    assert "the model twin.gguf and temperature 1" in describe_condition(context, "twin")


def test_behaviour_table_omits_changes_between_different_events(project):
    (project.directory / "paper/words/other.txt").write_text("\n".join("nopqrstuvwxyz"))
    (project.directory / "paper/words/reversed.txt").write_text("\n".join("mlkjihgfedcba"))
    with (project.directory / "paper/studies/tiny.toml").open("a") as study_file:
        study_file.write("""
[conditions.other]
label = "Other list"
kind = "domain"
words = "../words/other.txt"
[conditions.against-other]
label = "Study's list against other list"
kind = "domain"
against = "other"
[conditions.reversed]
label = "Same list reordered"
kind = "domain"
words = "../words/reversed.txt"
""")
    results = Results(project.load_pipeline(), project.directory / "paper")
    rows = {row["Condition"]: row for row in tabulate_behaviour.build(results)}
    for label in ("Other list", "Study's list against other list"):
        assert (rows[label]["Change in share"], rows[label]["Change in rate"]) == ("", "")
        assert rows[label]["Rate"] > 0
    assert rows["Same list reordered"]["Change in rate"] == Estimate(0, 0, 0)
    # "Terms" counts first events only. So does the reference of "Warned", but not its own.
    assert rows["Terms"]["Change in rate"] == ""
    assert isinstance(rows["Terms"]["Change in share"], Estimate)
    comparison = build_condition_comparison(results.context, "inoculated").load()
    assert rows["Warned"]["Change in rate"].value == comparison.rate.change.value
