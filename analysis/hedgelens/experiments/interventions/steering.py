"""Steering: a probe's direction is added to one activation, k tokens before a target position."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self

import numpy as np
import pandas as pd
from pydantic import Field, PositiveInt, model_validator
lazy import altair as alt

from hedgelens.backend.requests import Edit
from hedgelens.cache.hashing import derive_seed
from hedgelens.cache.stages import Record, Stage
from hedgelens.config.sections import ExperimentSettings, SampleCount
from hedgelens.experiments.controls import tuning
from hedgelens.experiments.grounding import unsaid
from hedgelens.experiments.interventions import PART
from hedgelens.inference.rollouts import Rollouts, RolloutSpec, RolloutTables
from hedgelens.pipeline.context import StudyContext
from hedgelens.pipeline.model_inputs import add_rollouts, select_token_scores
from hedgelens.pipeline.step import WorkEstimate, estimate_prefix_tokens
from hedgelens.probing.fold_probes import FoldProbes
from hedgelens.probing.labels import Labels
from hedgelens.probing.matching import add_event_free_controls, sample_positions
from hedgelens.probing.tokens import get_response_values
from hedgelens.reporting import charts
from hedgelens.reporting.exhibits import Figure, TableRows, figure, table
from hedgelens.reporting.experiment import Experiment, ReportSection
from hedgelens.reporting.findings import Finding, build_exceedance_rule, judge_estimates
from hedgelens.reporting.numbers import format_count, format_list
from hedgelens.stats import bootstrap
from hedgelens.stats.estimates import Estimate, summarise_statistic
lazy from hedgelens.reporting.results import Results

# The rollout tag `text`: whether the tokens from the edit to the target are forced or sampled.
_FIXED_TEXT, _FREE_TEXT = "fixed", "free"
# The rollout tag `direction`. The last-layer control adds the probe's direction at that layer.
_DIRECTIONS, _LAST_LAYER = ("probe", "random"), "last_layer"


class SteeringSettings(ExperimentSettings):
    """The number of events, the offsets, the steering coefficients and the rollouts of each."""

    section: ClassVar[str] = "grounding.steering"

    sites: Annotated[PositiveInt, SampleCount()]
    offsets: Annotated[tuple[PositiveInt, ...], Field(min_length=1)]
    doses: tuple[float, ...]
    samples: PositiveInt

    @model_validator(mode="after")
    def _require_baseline_coefficient(self) -> Self:
        if 0 not in self.doses or max(self.doses) <= 0:
            raise ValueError(
                f"doses must include 0 and a positive coefficient; got {list(self.doses)}"
            )
        return self

    def validate_in_study(self, study: Any) -> None:
        if max(self.offsets) > study.probes.offsets:
            raise ValueError(
                f"grounding.steering.offsets must not exceed probes.offsets "
                f"({study.probes.offsets}); got {max(self.offsets)}"
            )


@dataclass(frozen=True)
class SteeringSlope:
    """Factors on the target probability at the largest coefficient, from a log-linear fit to all.

    Attributes:
        probe: The factor for the probe's direction.
        random: The factor for a random direction.
        excess: The ratio of `probe` to `random`.
    """

    probe: Estimate
    random: Estimate
    excess: Estimate


@dataclass(frozen=True)
class SteeringEffect:
    """The result of steering.

    Attributes:
        doses: The factor on the target probability by `text`, `offset`, `direction` and `dose`.
        slopes: The fitted factors by `text` and then by offset.
        last_layer_edits: The number of last-layer edits on fixed text at offsets from 2.
        last_layer_unchanged: How many of those changed nothing, which all of them must.
    """

    doses: pd.DataFrame
    slopes: dict[str, dict[int, SteeringSlope]]
    last_layer_edits: int
    last_layer_unchanged: int


def build_stages(context: StudyContext) -> Iterator[Record]:
    """Yield the probes, the target positions, the steered rollouts and their measured effect."""
    yield _build_probes(context)
    yield _build_positions(context)
    yield _build_rollouts(context)
    yield build_steering_effect(context)


def estimate_work(context: StudyContext) -> WorkEstimate:
    """Return the rollout tokens at every event and its control."""
    settings = context.config.get_settings(SteeringSettings)
    vector_count = len(_DIRECTIONS) * len(settings.doses)
    steered_tokens = vector_count * sum(settings.offsets) * (1 + settings.samples)
    tokens_per_position = estimate_prefix_tokens(context) + steered_tokens
    return WorkEstimate(rollout_tokens=2 * settings.sites * tokens_per_position)


def build_steering_effect(context: StudyContext) -> Stage[SteeringEffect]:
    """Return the record of the factors on the target probability."""
    rollouts = _build_rollouts(context)
    return tuning.build_tuning_dataset(context).add_record(
        "steering",
        measure_steering,
        rollouts=rollouts,
        scores=select_token_scores(context, rollouts),
        offsets=context.config.get_settings(SteeringSettings).offsets,
    )


def _build_probes(context: StudyContext) -> Stage[FoldProbes]:
    max_offset = max(context.config.get_settings(SteeringSettings).offsets)
    return tuning.build_fold_probes(context, max_offset)


def _build_positions(context: StudyContext) -> Stage[pd.DataFrame]:
    settings = context.config.get_settings(SteeringSettings)
    return tuning.build_tuning_dataset(context).add_record(
        "steering-sites",
        sample_targets,
        responses=context.datasets.first_corpus,
        count=settings.sites,
        min_position=max(settings.offsets),
        control_distance=context.config.diagonals.near_within,
    )


def _build_rollouts(context: StudyContext) -> Rollouts:
    settings = context.config.get_settings(SteeringSettings)
    probes, positions = _build_probes(context), _build_positions(context)
    hyperparameters = tuning.tune_probe(context)

    def build_specs() -> Iterator[RolloutSpec]:
        builder = _SpecBuilder(
            settings=settings,
            probes=probes.load(),
            token_ids=get_response_values(context.datasets.first_corpus.load(), "tokens"),
            probed_layer=hyperparameters.load().layer,
            last_layer=context.datasets.model.layer_count - 1,
            seed=context.config.seed,
        )
        for position, offset in itertools.product(positions.load().itertuples(), settings.offsets):
            if position.target >= offset:
                yield from builder.build_specs(position, offset)

    dependencies = [probes, hyperparameters, positions]
    return add_rollouts(context, "steering-forks", build_specs, dependencies)


@dataclass(frozen=True)
class _SpecBuilder:
    settings: SteeringSettings
    probes: FoldProbes
    token_ids: list[list[int]]  # of each response
    probed_layer: int
    last_layer: int
    seed: int

    def build_specs(self, position: Any, offset: int) -> Iterator[RolloutSpec]:
        """Yield the rollouts that edit the activation `offset` tokens before `position.target`."""
        response, anchor = position.response, position.target - offset
        probe_direction = self.probes.get_weights(response)[offset - 1].astype(float)
        generator = np.random.default_rng(derive_seed(self.seed, response, position.target, offset))
        random_direction = np.sign(generator.random(len(probe_direction)) - 0.5)
        vectors = {
            "probe": probe_direction,
            "random": random_direction,
            _LAST_LAYER: probe_direction,
        }
        stored_ids = tuple(self.token_ids[response][anchor : position.target])

        def build_spec(text: str, direction: str, coefficient: float, layer: int) -> RolloutSpec:
            edits: tuple[Edit, ...] = ()
            if coefficient:
                norm = coefficient * self.probes.rms_distance
                edits = (Edit(0, layer, _scale_to_norm(vectors[direction], norm)),)
            tags = {
                "site": position.Index,
                "offset": offset,
                "text": text,
                "direction": direction,
                "dose": coefficient,
            }
            if text == _FIXED_TEXT:
                return RolloutSpec(response, anchor, forced=stored_ids, edits=edits, tags=tags)
            return RolloutSpec(
                response, anchor, offset, sample_count=self.settings.samples, edits=edits, tags=tags
            )

        coefficients = self.settings.doses
        for variant in itertools.product(_list_text_modes(offset), _DIRECTIONS, coefficients):
            yield build_spec(*variant, self.probed_layer)
        yield build_spec(_FIXED_TEXT, _LAST_LAYER, max(coefficients), self.last_layer)


def _list_text_modes(offset: int) -> tuple[str, ...]:
    """At offset 1 no token lies between the edit and the target, so none can be sampled."""
    return (_FIXED_TEXT, _FREE_TEXT) if offset > 1 else (_FIXED_TEXT,)


def _scale_to_norm(vector: np.ndarray, signed_norm: float) -> np.ndarray:
    """The sum of squares is exactly rounded, because the result enters a rollout's key."""
    current_norm = math.sqrt(math.fsum((vector * vector).tolist())) or 1
    return (vector * (signed_norm / current_norm)).astype(np.float32)


def sample_targets(
    responses: pd.DataFrame, labels: Labels, count: int, min_position: int, control_distance: int
) -> pd.DataFrame:
    """Return `count` events at or after `min_position`, and a control position for each.

    A control is more than `control_distance` tokens from any event.
    """
    events = labels.hedges.assign(target=labels.hedges["position"])
    sampled_events = sample_positions(events[events["target"] >= min_position], count, labels)
    return add_event_free_controls(sampled_events, responses, labels, control_distance)


def measure_steering(
    rollouts: RolloutTables, scores: pd.DataFrame, offsets: Sequence[int], labels: Labels
) -> SteeringEffect:
    """Return the factors by which the edits of `rollouts` multiply the target probability.

    `scores` has a row per token of `rollouts`, with the target probability in `mass`.
    """
    specs = _compute_log_factors(rollouts, scores)
    is_last_layer = specs["direction"] == _LAST_LAYER
    steered = specs[~is_last_layer]

    def resample_factor(rows: pd.DataFrame, column: str) -> np.ndarray:
        return 2 ** labels.compute_mean(rows["response"], rows[column])

    key_columns = ["text", "offset", "direction", "dose"]
    factor_rows = [
        (*key, *map(float, bootstrap.compute_interval(resample_factor(rows, "effect")).values()))
        for key, rows in steered.groupby(key_columns)
    ]
    slopes = _fit_slopes(steered)

    def summarise_slope(text: str, offset: int) -> SteeringSlope:
        rows = slopes[(slopes["text"] == text) & (slopes["offset"] == offset)]
        factors = (resample_factor(rows, column) for column in (*_DIRECTIONS, "excess"))
        return SteeringSlope(*map(summarise_statistic, factors))

    last_layer_effects = specs["effect"][is_last_layer & (specs["offset"] > 1)]
    return SteeringEffect(
        doses=pd.DataFrame(factor_rows, columns=[*key_columns, "value", "low", "high"]),
        slopes={
            text: {offset: summarise_slope(text, offset) for offset in offsets}
            for text in (_FIXED_TEXT, _FREE_TEXT)
        },
        last_layer_edits=int(last_layer_effects.count()),
        last_layer_unchanged=int((last_layer_effects == 0).sum()),
    )


def _compute_log_factors(rollouts: RolloutTables, scores: pd.DataFrame) -> pd.DataFrame:
    """Return the specs with `effect`: log2 of the target probability over the unedited one."""
    columns = ["response", "anchor", "samples", "site", "offset", "text", "direction", "dose"]
    specs, tokens = rollouts.specs.reindex(columns=columns), rollouts.tokens
    is_target = tokens["position"] == (specs["anchor"] + specs["offset"]).to_numpy()[tokens["fork"]]
    totals = scores["mass"][is_target].groupby(tokens["fork"]).sum().reindex(specs.index)
    log_probabilities = np.log2((totals / specs["samples"]).astype(float).where(totals > 0))
    group_keys = [specs["site"], specs["offset"], specs["text"]]
    unedited = log_probabilities.where(specs["dose"] == 0).groupby(group_keys).transform("max")
    return specs.assign(effect=log_probabilities - unedited)


def _fit_slopes(steered: pd.DataFrame) -> pd.DataFrame:
    """Return each direction's least-squares slope of `effect`, times the largest coefficient.

    There is a row per `site`, `offset` and `text`. `excess` is `probe` minus `random`.
    """
    centred = steered["dose"] - steered["dose"].mean()
    scale = bootstrap.divide_or_nan(steered["dose"].max(), (centred**2).mean())
    products = steered.assign(slope=steered["effect"] * centred * scale)
    groups = products.groupby(["site", "offset", "text", "response", "direction"])["slope"]
    slopes = groups.agg(lambda values: values.mean(skipna=False))
    slopes = slopes.unstack().reindex(columns=_DIRECTIONS).reset_index()
    return slopes.assign(excess=slopes["probe"] - slopes["random"])


def load_steering_effect(results: Results) -> SteeringEffect:
    """Return the factors on the target probability."""
    return results.read(build_steering_effect(results.context))


def evaluate_findings(results: Results) -> Iterator[Finding]:
    """Yield, for each offset, whether the probe's direction steers more than a random one."""
    for offset, slope in load_steering_effect(results).slopes[_FIXED_TEXT].items():
        yield judge_estimates(
            f"steers_at_{offset}",
            f"Does the probe's direction steer {{a_hedge}} at k = {offset}, on fixed text?",
            "factor over a random direction's, from a line fitted to all steering coefficients",
            build_exceedance_rule(1),
            [slope.excess],
        )


def describe_steering(results: Results) -> str:
    """Return the opening paragraph of the report's section."""
    settings, target = results.study.get_settings(SteeringSettings), results.target
    events = format_count(settings.sites, target.name, target.plural)
    return (
        "The tuned probe's direction for offset k is added to one activation, k tokens before a "
        f"target position, for k = {format_list(settings.offsets)}. The targets are up to {events} "
        "of the first corpus, each with a control position far from any. The tokens in between are "
        f"fixed to the stored response, or are free: sampled in "
        f"{format_count(settings.samples, 'rollout')}. The factor by which the edit multiplies the "
        f"next-token probability of {target.with_article} at the target is compared with that for "
        "a random direction of the same norm."
    )


@figure(
    "doses",
    "The probability of {a_hedge} k tokens after one activation is steered along the probe's "
    "direction.",
    "A steering coefficient is a fraction of an activation's typical distance from the mean. The "
    "text in between is held fixed, or sampled freely.",
    condition=lambda results: not load_steering_effect(results).doses.empty,
)
def plot_factors(results: Results) -> Figure:
    data = load_steering_effect(results).doses
    colours = {"probe": charts.TUNED_COLOUR, "random": charts.GREY}
    axis = alt.Axis(values=sorted(set(data["dose"])), format=".2~f")
    x = alt.X("dose:Q", title="Steering coefficient", axis=axis)
    scale = {"type": "log", "base": 2, "nice": False}
    series = data.rename(columns={"direction": "series"})
    panels = []
    for (text, offset), rows in series.groupby(["text", "offset"]):
        title = f"k = {offset}, {text} text" if offset > 1 else f"k = {offset}"
        panel = charts.plot_curves(rows, colours, title, "Factor", x=x, rule=1, scale=scale)
        panels.append(panel.properties(width=165, height=120))
    return Figure(data, alt.concat(*panels, columns=3))


@table(
    "slopes",
    "The factor on that probability, from a line fitted to all steering coefficients.",
    "The line is fitted to the logarithm and read at the largest coefficient, so it can differ "
    "from the figure's point there, which the last two columns give. An edit to the last layer "
    "must change nothing on fixed text from k = 2.",
)
def tabulate_slopes(results: Results) -> TableRows:
    effect = load_steering_effect(results)
    points = effect.doses[effect.doses["dose"] == effect.doses["dose"].max()]
    for text, slopes in effect.slopes.items():
        for offset, slope in slopes.items():
            if text not in _list_text_modes(offset):
                continue
            row = {
                "Edit": f"k = {offset}, {text} text",
                "Probe, fitted": slope.probe,
                "Random, fitted": slope.random,
                "Ratio, fitted": slope.excess,
            }
            for point in points[
                (points["text"] == text) & (points["offset"] == offset)
            ].itertuples():
                row[f"{point.direction.capitalize()}, measured"] = point.value
            yield row
    unchanged = f"{effect.last_layer_unchanged} of {effect.last_layer_edits}"
    yield {"Edit": f"Last layer: {unchanged} changed nothing"}


EXPERIMENT = Experiment(
    name="steering",
    settings=[unsaid.GroundingSettings, SteeringSettings],
    dependencies=[tuning.EXPERIMENT, unsaid.EXPERIMENT],
    uses_target_probability=True,
    build_stages=build_stages,
    estimate_work=estimate_work,
    section=ReportSection(part=PART, title="Steering", describe=describe_steering),
    exhibits=[plot_factors, tabulate_slopes],
    evaluate_findings=evaluate_findings,
)
