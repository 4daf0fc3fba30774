"""What the report and the explorer show of activation patching."""

from collections.abc import Iterator
from typing import Any

from scipy.special import expit

from hedgelens.experiments.controls.tuning import build_tuning_dataset
from hedgelens.experiments.interventions import PART
from hedgelens.experiments.interventions.activation_patching.measures import ALL_LAYERS
from hedgelens.experiments.interventions.activation_patching.results import (
    find_strongest_choice,
    load_patching_effects,
    measure_written_prefixes,
)
from hedgelens.experiments.interventions.activation_patching.settings import (
    DEFAULT_CHOICE,
    PatchingSettings,
    list_event_choices,
    load_design,
)
from hedgelens.experiments.interventions.activation_patching.stages import (
    build_weights_comparison,
    open_check_model,
)
from hedgelens.reporting import charts
from hedgelens.reporting.exhibits import Figure, TableRows, figure, stack_tables, table
from hedgelens.reporting.experiment import ReportSection
from hedgelens.reporting.numbers import format_list
lazy from hedgelens.reporting.explorer.contributions import ExplorerData
lazy from hedgelens.reporting.results import Results

SHARE_SCALE = {"domain": [-0.1, 1.1], "nice": False}

_EVENT_COLOURS = (charts.EVENT_COLOUR, charts.WINE, charts.ORANGE)
_CONTROL_COLOURS = (charts.BLUE, charts.GREY, charts.GREEN)
_TABULATED_OFFSET_COUNT = 3


def describe_patching(results: Results) -> str:
    """Return the opening paragraph of the report's section."""
    context = results.context
    offsets = format_list(sorted(context.config.get_settings(PatchingSettings).offsets))
    text = (
        "Two prompts differ in a short cue, and both responses start with the same forced prefix, "
        f"after which {results.target.with_article} could come. Activation patching replaces one "
        "run's activations with the other's, from the last prompt token until k tokens before that "
        f"word choice, for k = {offsets}. The share is the fraction of the cue's effect on the log "
        "odds that the patch transfers, averaged over both directions, and its intervals resample "
        "the cues and the prefixes."
    )
    controls = [name for name in load_design(context) if name not in list_event_choices(context)]
    if controls:
        text += f" The controls apply the same design to other words: {format_list(controls)}."
    return text


@figure(
    "transplant",
    "The share of a cue's effect that earlier activations transfer.",
    "Two prompts differ in a cue and are followed by the same forced prefix. One run's "
    "activations, from the last prompt token until k tokens before the choice, are patched into "
    "the other. The prefixes are those written for the test. A cue with no clear effect is "
    "omitted, unless none has one.",
    explorer_view=lambda results: "pair=1",
)
def plot_shares(results: Results) -> Figure:
    all_curves = {name: effect.written for name, effect in load_patching_effects(results).items()}
    clear_curves = {name: curve for name, curve in all_curves.items() if curve.has_clear_effect}
    curves = clear_curves or all_curves
    labels = {choice: _format_choice_label(results, choice) for choice in curves}
    data = stack_tables({labels[choice]: curve.curve for choice, curve in curves.items()})
    event_choices = list_event_choices(results.context)
    event_labels = [labels[choice] for choice in curves if choice in event_choices]
    control_labels = [labels[choice] for choice in curves if choice not in event_choices]
    colours = dict(zip(event_labels, _EVENT_COLOURS, strict=False))
    colours |= dict(zip(control_labels, _CONTROL_COLOURS, strict=False))
    chart = charts.plot_curves(
        data,
        colours,
        "",
        "Share of the cue's effect transferred",
        x=charts.build_offset_axis("Activations patched: k or more tokens before"),
        rule=0,
        scale=SHARE_SCALE,
        dots=True,
    )
    return Figure(data.rename(columns={"series": "choice"}), chart.properties(width=480))


@table(
    "transplant-shares",
    "Each cue's effect, and the shares that activation patching transfers.",
    "The effect is the first cue's on the log odds, against the second's. \"Toward\" patches the "
    "first cue's activations into the second's run. All rows but \"the model's own\" are for the "
    "forced prefixes written for the test. No share is given where the cue has no clear effect.",
)
def tabulate_shares(results: Results) -> TableRows:
    for choice in load_design(results.context):
        effect = measure_written_prefixes(results, choice)
        curves = {_format_choice_label(results, choice): effect.overall}
        if choice in list_event_choices(results.context):
            curves["… the model's own"] = effect.own
            for number, half in enumerate(effect.halves, 1):
                curves[f"… half {number}"] = half
            curves |= {"… toward": effect.toward, "… away": effect.away}
        for label, curve in curves.items():
            row = {"Choice": label, "Pairs": curve.pairs, "Effect": curve.effect}
            if curve.has_clear_effect:
                for offset in curve.curve["offset"][:_TABULATED_OFFSET_COUNT]:
                    row[f"k ≥ {offset}"] = curve.at(offset)
            yield row


@table(
    "transplant-checks",
    "Activation patching by thirds of the model's depth, and its checks.",
    "When one third is patched, the other layers keep the recipient's own activations. Shares by "
    "depth are for the forced prefixes written for the test.",
)
def tabulate_checks(results: Results) -> TableRows:
    rows: dict[str, dict[str, Any]] = {}
    for choice in list_event_choices(results.context):
        column = _format_choice_label(results, choice)
        for label, value in _list_checks(results, choice):
            rows.setdefault(label, {"What": label})[column] = value
    return rows.values()


def add_explorer_data(results: Results, data: ExplorerData) -> None:
    """Add the file "pairs": each pair's event probability under each cue, unpatched and patched.

    The pairs are those with a prefix from the design file, as in the report's shares.
    """
    choice = find_strongest_choice(results)
    effect = measure_written_prefixes(results, choice)
    cues = load_design(results.context)[choice].cues
    pairs = []
    for _, patches in effect.pairs[effect.pairs["kind"] == ALL_LAYERS].groupby("pair"):
        pair = next(patches.itertuples())
        sides = [
            {
                "cue": cue,
                "alone": expit(getattr(pair, column)),
                "given": expit(patches[f"{column}_given"]).tolist(),
            }
            for cue, column in zip(cues[pair.cue], ("first", "second"), strict=True)
        ]
        pairs.append({"question": pair.question, "leadIn": pair.text, "sides": sides})
    if pairs:
        data.files["pairs"] = {
            "pairs": pairs,
            "offsets": effect.overall.curve["offset"].tolist(),
            "shares": effect.overall.curve["value"].tolist(),
        }


def _list_checks(results: Results, choice: str) -> Iterator[tuple[str, Any]]:
    """Yield the label and the value of each row of `tabulate_checks` for `choice`."""
    context, settings = results.context, results.study.get_settings(PatchingSettings)
    effect = measure_written_prefixes(results, choice)
    for band, share in effect.bands.items():
        yield f"Share at k ≥ {min(settings.offsets)}, {band} layers", share
    yield "Log odds changed by a run's own activations, at most", effect.self_patch_error
    yield "Log odds not transferred by all of the other's, at most", effect.full_patch_error
    yield "Pairs omitted for their lengths", effect.omitted_pair_count
    if check_model := open_check_model(context):
        stage = build_weights_comparison(build_tuning_dataset(context), choice, check_model)
        comparison = results.read(stage)
        max_change = (comparison.shares["own"] - comparison.shares["other"]).abs().max()
        yield f"Largest change of a share in {settings.check_weights}", max_change
        yield "… on this many pairs", comparison.pair_count


def _format_choice_label(results: Results, choice: str) -> str:
    if choice not in list_event_choices(results.context):
        return choice.capitalize()
    if choice == DEFAULT_CHOICE:
        return results.target.heading
    return f"{results.target.heading}, {choice}"


SECTION = ReportSection(part=PART, title="Activation patching", describe=describe_patching)
EXHIBITS = (plot_shares, tabulate_shares, tabulate_checks)
