"""Inserted cues: the lag from a forced phrase of uncertainty to the probe's rise, and to events."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, ClassVar

import numpy as np
import pandas as pd
from pydantic import Field, PositiveInt
lazy import altair as alt

from hedgelens.cache.stages import Record, Stage
from hedgelens.config.sections import ExperimentSettings, SampleCount
from hedgelens.config.settings import Settings
from hedgelens.experiments.controls import tuning
from hedgelens.experiments.grounding import unsaid
from hedgelens.experiments.interventions import PART
from hedgelens.inference.rollouts import Rollouts, RolloutSpec, RolloutTables
from hedgelens.pipeline.context import StudyContext
from hedgelens.pipeline.continuations import read_continuations
from hedgelens.pipeline.model_inputs import add_rollouts, select_activations, select_token_scores
from hedgelens.pipeline.step import WorkEstimate, estimate_prefix_tokens
from hedgelens.probing.fold_probes import FoldProbes
from hedgelens.probing.labels import Labels
from hedgelens.probing.matching import POSITION_COLUMNS, sample_positions
from hedgelens.probing.offset_ranges import LAST_OFFSET
from hedgelens.probing.tokens import get_response_values
from hedgelens.reporting import charts
from hedgelens.reporting.exhibits import Figure, TableRows, figure, stack_tables, table
from hedgelens.reporting.experiment import Experiment, ReportSection
from hedgelens.reporting.findings import Finding, build_exceedance_rule, judge_estimates
from hedgelens.reporting.numbers import format_count
from hedgelens.stats import bootstrap
from hedgelens.stats.estimates import Estimate, summarise_statistic
lazy from hedgelens.reporting.results import Results

_MIN_SENTENCE_TOKENS = 8  # excludes the full stop of a leading "1." in a list


class CuePair(Settings):
    """A phrase of uncertainty, and the neutral phrase that it is compared with."""

    cue: str = Field(min_length=1)
    neutral: str = Field(min_length=1)


class CueSettings(ExperimentSettings):
    """The number of positions, the rollouts after each phrase and their length, and the phrases."""

    section: ClassVar[str] = "grounding.cue"

    sites: Annotated[PositiveInt, SampleCount()]
    samples: PositiveInt
    tokens: int = Field(ge=3)
    pairs: Annotated[tuple[CuePair, ...], Field(min_length=1)]


@dataclass(frozen=True)
class CueLags:
    """What follows the cue minus what follows the neutral phrase.

    Lag 0 is the activation at the phrase's last token, and lag 1 is the token sampled from it.

    Attributes:
        probe: The change in the probes' mean logit, by `lag`.
        hedge: The cumulative number of extra events, by `lag`.
        position_count: The number of positions at which the phrases were inserted.
        excess: The total number of extra events per position.
        probe_lag: The first of two consecutive lags at which the interval of `probe` is above 0.
        event_lag: The lag by which half of `excess` has occurred.
    """

    probe: pd.DataFrame
    hedge: pd.DataFrame
    position_count: int
    excess: Estimate
    probe_lag: float
    event_lag: Estimate


def build_stages(context: StudyContext) -> Iterator[Record]:
    """Yield the probes, the insertion positions, the rollouts and their lags."""
    yield tuning.build_fold_probes(context)
    yield _build_positions(context)
    yield _build_rollouts(context)
    yield build_cue_lags(context)


def estimate_work(context: StudyContext) -> WorkEstimate:
    """Return the rollout tokens after both phrases at every position."""
    settings = context.config.get_settings(CueSettings)
    tokens_per_position = estimate_prefix_tokens(context) + 2 * settings.samples * settings.tokens
    return WorkEstimate(rollout_tokens=settings.sites * tokens_per_position)


def build_cue_lags(context: StudyContext) -> Stage[CueLags]:
    """Return the record of the changes in the probes and the events after the cue."""
    rollouts = _build_rollouts(context)
    return tuning.build_tuning_dataset(context).add_record(
        "cue",
        measure_lags,
        rollouts=rollouts,
        scores=select_token_scores(context, rollouts),
        activations=select_activations(rollouts, tuning.get_tuned_layer(context)),
        probes=tuning.build_fold_probes(context),
        responses=context.datasets.first_corpus,
        words=context.datasets.event_spec.words,
        lag_count=context.config.get_settings(CueSettings).tokens,
    )


def _build_positions(context: StudyContext) -> Stage[pd.DataFrame]:
    return tuning.build_tuning_dataset(context).add_record(
        "cue-sites",
        sample_sentence_ends,
        responses=context.datasets.first_corpus,
        count=context.config.get_settings(CueSettings).sites,
    )


def _build_rollouts(context: StudyContext) -> Rollouts:
    settings, positions = context.config.get_settings(CueSettings), _build_positions(context)

    def build_specs() -> Iterator[RolloutSpec]:
        for position in positions.load().itertuples():
            pair = settings.pairs[position.Index % len(settings.pairs)]
            for kind, phrase in (("cue", pair.cue), ("neutral", pair.neutral)):
                yield RolloutSpec(
                    position.response,
                    position.anchor,
                    max_tokens=settings.tokens,
                    forced=phrase,
                    sample_count=settings.samples,
                    tags={"site": position.Index, "arm": kind},
                )

    layers = [tuning.get_tuned_layer(context)]
    return add_rollouts(context, "cue-forks", build_specs, [positions], layers)


def sample_sentence_ends(responses: pd.DataFrame, labels: Labels, count: int) -> pd.DataFrame:
    """Return the position after the first sentence, for a sample of `count` responses."""
    pieces_and_lengths = zip(get_response_values(responses, "pieces"), labels.lengths, strict=True)
    rows = []
    for response_index, (pieces, length) in enumerate(pieces_and_lengths):
        for anchor in range(_MIN_SENTENCE_TOKENS, length):
            if _is_sentence_end(pieces, anchor):
                rows.append((response_index, anchor, anchor + 1))
                break
    positions = pd.DataFrame(rows, columns=POSITION_COLUMNS, dtype=np.int64)
    return sample_positions(positions, count, labels)


def _is_sentence_end(pieces: Sequence[bytes], anchor: int) -> bool:
    """Return whether `pieces[:anchor]` ends in a full stop, after no number and before a space."""
    return (
        pieces[anchor - 1].endswith(b".")
        and not pieces[anchor - 2].strip().isdigit()
        and pieces[anchor][:1].isspace()
    )


def measure_lags(
    rollouts: RolloutTables,
    scores: pd.DataFrame,
    activations: np.ndarray,
    probes: FoldProbes,
    responses: pd.DataFrame,
    words: Sequence[str],
    lag_count: int,
    labels: Labels,
) -> CueLags:
    """Return the differences between the rollouts after the cue and after the neutral phrase.

    Args:
        rollouts: Two specs for each `site`, whose `arm` is "cue" or "neutral".
        scores: A row per token of `rollouts`, with the target probability in `mass`.
        activations: The tuned layer at those tokens, shape `(token_count, width)`.
        probes: The tuned probes of each fold.
        responses: The corpus that the rollouts continue.
        words: The event words.
        lag_count: The most tokens that are sampled after a phrase.
        labels: The groups of `responses`, which the bootstrap resamples.
    """
    specs = rollouts.specs.reindex(columns=["response", "anchor", "samples", "site", "arm"])
    tokens = rollouts.tokens
    phrase_lengths = tokens[tokens["sample"] == 0].groupby("fork")["forced"].sum()
    specs["last"] = specs["anchor"] + phrase_lengths.reindex(specs.index) + lag_count
    rollouts = RolloutTables(specs, tokens)
    mean_logits = _compute_mean_logits(rollouts, activations, probes, lag_count)
    event_probabilities = np.reshape(
        [
            continuations.estimate_probabilities()[:, -lag_count:].mean(axis=0)
            for _, continuations in read_continuations(rollouts, scores, responses, words)
        ],
        (-1, lag_count),
    )
    cue_rows, neutral_rows = (
        specs[specs["arm"] == kind].sort_values("site").index for kind in ("cue", "neutral")
    )

    def resample_difference(values: np.ndarray) -> np.ndarray:
        """Map `(spec_count, lag_count)` to `(1 + resample_count, lag_count)`."""
        differences, response_indices = values[cue_rows] - values[neutral_rows], specs["response"]
        return np.column_stack(
            [labels.compute_mean(response_indices[cue_rows], column) for column in differences.T]
        )

    logit_interval = bootstrap.compute_interval(resample_difference(mean_logits))
    probe_curve = pd.DataFrame({"lag": range(lag_count), **logit_interval})
    is_above_zero = probe_curve["low"].to_numpy() > 0
    rising_lags = np.flatnonzero(is_above_zero[:-1] & is_above_zero[1:])

    excess = resample_difference(event_probabilities).cumsum(axis=1)
    median_lags = (excess >= excess[:, -1:] / 2).argmax(axis=1) + 1
    return CueLags(
        probe=probe_curve,
        hedge=pd.DataFrame({"lag": range(1, lag_count + 1), **bootstrap.compute_interval(excess)}),
        position_count=len(cue_rows),
        excess=summarise_statistic(excess[:, -1]),
        probe_lag=float(rising_lags[0]) if len(rising_lags) else np.nan,
        event_lag=summarise_statistic(np.where(excess[:, -1] > 0, median_lags, np.nan)),
    )


def _compute_mean_logits(
    rollouts: RolloutTables, activations: np.ndarray, probes: FoldProbes, lag_count: int
) -> np.ndarray:
    """Return the logit without its intercept, shape `(spec_count, lag_count)`.

    It is averaged over the samples, and over the probes for offsets 2 to `LAST_OFFSET`.
    """
    specs, tokens = rollouts.specs, rollouts.tokens.assign(logit=0.0)
    for spec_index, rows in tokens.groupby("fork").indices.items():
        weights = probes.get_weights(specs["response"][spec_index])[1:LAST_OFFSET].mean(axis=0)
        tokens.loc[rows, "logit"] = activations[rows] @ weights.astype(float)
    sampled = tokens[~tokens["forced"]]
    phrase_ends = (specs["last"] - lag_count).to_numpy()
    lags = sampled["position"] - 1 - phrase_ends[sampled["fork"]]
    means = sampled.groupby(["fork", lags])["logit"].mean().unstack()
    return means.reindex(index=specs.index, columns=range(lag_count)).to_numpy(float)


def load_cue_lags(results: Results) -> CueLags:
    """Return the changes in the probes and the events after the cue."""
    return results.read(build_cue_lags(results.context))


def evaluate_findings(results: Results) -> Iterator[Finding]:
    """Yield whether the cue is followed by more events than the neutral phrase."""
    yield judge_estimates(
        "cue_works",
        "Does an inserted cue cause more {hedges}?",
        "extra {hedges}",
        build_exceedance_rule(0),
        [load_cue_lags(results).excess],
    )


def describe_cues(results: Results) -> str:
    """Return the opening paragraph of the report's section."""
    settings = results.study.get_settings(CueSettings)
    pair, rollouts = settings.pairs[0], format_count(settings.samples, "rollout")
    return (
        f"After the first sentence of up to {format_count(settings.sites, 'response')}, we force a "
        f"cue of uncertainty, such as “{pair.cue.strip()}”, or a neutral phrase, such as "
        f"“{pair.neutral.strip()}”. Each is followed by {rollouts} of up to {settings.tokens} "
        "tokens. The lag is the number of tokens since the phrase. At each lag, the tuned probes' "
        f"mean logit and the expected number of {results.target.plural} so far are compared "
        "between the cue and the neutral phrase."
    )


@figure(
    "cue-lags", "What follows an inserted cue of uncertainty, minus what follows a neutral phrase."
)
def plot_lags(results: Results) -> Figure:
    lags = load_cue_lags(results)
    data = stack_tables({"probe": lags.probe, "word": lags.hedge})
    x = alt.X("lag:Q", title="Tokens since the cue", scale=alt.Scale(nice=False))
    probe_panel = charts.plot_curves(
        data, {"probe": charts.TUNED_COLOUR}, "The probe", "Change in mean logit", x=x, rule=0
    )
    y_title = f"Extra {results.target.plural} so far"
    word_panel = charts.plot_curves(
        data, {"word": charts.EVENT_COLOUR}, "The word", y_title, x=x, rule=0
    )
    return Figure(data, charts.concatenate_horizontally(probe_panel, word_panel))


@table(
    "gap-a",
    "Gap A: the tokens from an inserted cue to the probe's rise, and to the word.",
    "The second lag means little unless the cue clearly causes more {hedges}.",
)
def tabulate_lags(results: Results) -> TableRows:
    lags = load_cue_lags(results)
    yield {"What": "Sampled positions", "Value": lags.position_count}
    yield {"What": f"Extra {results.target.plural} per position", "Value": lags.excess}
    yield {"What": "Lag to the probe's first clear rise", "Value": lags.probe_lag}
    yield {"What": "Lag by which half of the extra have occurred", "Value": lags.event_lag}


EXPERIMENT = Experiment(
    name="inserted_cues",
    settings=[unsaid.GroundingSettings, CueSettings],
    dependencies=[tuning.EXPERIMENT, unsaid.EXPERIMENT],
    uses_target_probability=True,
    build_stages=build_stages,
    estimate_work=estimate_work,
    section=ReportSection(part=PART, title="Inserted cues", describe=describe_cues),
    exhibits=[plot_lags, tabulate_lags],
    evaluate_findings=evaluate_findings,
)
