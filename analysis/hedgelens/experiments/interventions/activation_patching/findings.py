"""The findings of activation patching."""

import math
from collections.abc import Iterable, Iterator, Mapping

from hedgelens.experiments.interventions.activation_patching.measures import (
    PatchingEffect,
    ShareCurve,
)
from hedgelens.experiments.interventions.activation_patching.results import (
    load_patching_effects,
    measure_written_prefixes,
)
from hedgelens.experiments.interventions.activation_patching.settings import (
    DEFAULT_CHOICE,
    PatchingSettings,
    list_event_choices,
)
from hedgelens.reporting.findings import (
    LOOKAHEAD_OFFSET,
    DecisionRule,
    Finding,
    Verdict,
    build_exceedance_rule,
    judge_estimates,
)
from hedgelens.stats.estimates import Estimate, summarise_statistic
lazy from hedgelens.reporting.results import Results

_CONTROL_TOLERANCE = 1e-3  # the rounding error in log odds that a control patch may have
_UNDEFINED_SHARE = Estimate(why="undefined, since the cue has no clear effect")


def evaluate_findings(results: Results) -> Iterator[Finding]:
    """Yield the findings of each choice of the event words, and that of the control patches."""
    settings = results.study.get_settings(PatchingSettings)
    effects, event_choices = load_patching_effects(results), list_event_choices(results.context)
    controls = {
        choice: effect.written for choice, effect in effects.items() if choice not in event_choices
    }
    for choice in event_choices:
        effect = measure_written_prefixes(results, choice)
        yield from judge_event_choice(choice, effect, controls, settings)
    yield judge_control_patches(effects.values())


def judge_event_choice(
    choice: str,
    effect: PatchingEffect,
    controls: Mapping[str, ShareCurve],
    settings: PatchingSettings,
) -> Iterator[Finding]:
    """Yield the findings of one choice of the event words.

    Args:
        choice: The name of the choice.
        effect: Its effect, from `measure_written_prefixes`.
        controls: The shares of each control choice by name, over the design's prefixes.
        settings: The offsets, and the smallest share that counts.
    """
    suffix, cue = "", "cue"
    if choice != DEFAULT_CHOICE:
        suffix, cue = f"_{choice}", f"“{choice}” cue"
    distant_offsets = [offset for offset in settings.offsets if offset >= LOOKAHEAD_OFFSET]
    offset = min(distant_offsets or settings.offsets)
    curves = (effect.written, *effect.halves)
    yield judge_estimates(
        f"cue_matters{suffix}",
        f"In activation patching, does the {cue} make {{a_hedge}} likelier?",
        "log odds, after the forced prefixes written for the test",
        build_exceedance_rule(0),
        [curve.effect for curve in curves],
    )
    yield judge_estimates(
        f"cue_matters_on_own{suffix}",
        f"Does the {cue} do so after prefixes of the model's own responses?",
        "log odds",
        build_exceedance_rule(0),
        [effect.own.effect],
    )
    yield judge_estimates(
        f"is_stored{suffix}",
        f"Does the {cue} act partly through activations {offset} or more tokens earlier?",
        "the share that patching them transfers, after the forced prefixes written for the test",
        _build_share_rule(settings.smallest_share),
        [_require_clear_effect(curve, curve.at(offset)) for curve in curves],
    )
    for control_name, control in controls.items():
        yield judge_estimates(
            f"stored_more_than_{control_name}{suffix}",
            f"Is the {cue}'s share larger than that for the choice of {control_name}?",
            "the difference",
            _build_share_rule(0),
            [_require_clear_effect(effect.written, effect.written.less(control, offset))],
        )
        decline = _estimate_excess_decline(effect.written, control)
        yield judge_estimates(
            f"excess_over_{control_name}_declines{suffix}",
            f"Does the {cue}'s excess over the choice of {control_name} shrink with distance?",
            f"its decrease from k = {min(settings.offsets)} to {max(settings.offsets)}",
            _build_share_rule(0),
            [_require_clear_effect(effect.written, decline)],
        )


def judge_control_patches(effects: Iterable[PatchingEffect]) -> Finding:
    """Return whether every self-patch changed nothing and every full patch transferred all."""
    errors = [
        error
        for effect in effects
        for error in (effect.self_patch_error, effect.full_patch_error)
        if not math.isnan(error)
    ]
    if not errors:
        verdict = Verdict.TOO_FEW
    elif max(errors) < _CONTROL_TOLERANCE:
        verdict = Verdict.YES
    else:
        verdict = Verdict.NO
    return Finding(
        "transplant_is_sound",
        "Do a run's own activations transfer nothing, and all of the other run's everything?",
        "the largest error in log odds",
        [Estimate(max(errors, default=math.nan))],
        verdict,
    )


def _require_clear_effect(curve: ShareCurve, estimate: Estimate) -> Estimate:
    """Return `estimate`, or `_UNDEFINED_SHARE` if the cue of `curve` has no clear effect."""
    return estimate if curve.has_clear_effect else _UNDEFINED_SHARE


def _build_share_rule(level: float) -> DecisionRule:
    """Return the exceedance rule for `level`, under which `_UNDEFINED_SHARE` is undecided."""
    rule = build_exceedance_rule(level)
    return lambda estimate: Verdict.UNDECIDED if estimate is _UNDEFINED_SHARE else rule(estimate)


def _estimate_excess_decline(curve: ShareCurve, control: ShareCurve) -> Estimate:
    """Return `curve` minus `control` at the nearest offset, minus the same at the furthest."""
    excess = curve.resamples.astype(float) - control.resamples
    return summarise_statistic(excess[:, 0] - excess[:, -1])
