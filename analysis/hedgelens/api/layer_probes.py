"""`hedgelens.probe_layers`: the curve of `probe` at every layer of a run."""

from typing import Any, Literal

import pandas as pd
from pydantic import InstanceOf, NonNegativeInt, PositiveInt

from hedgelens.api.probe_arguments import (
    FoldCount,
    OffsetCount,
    build_event_spec,
    check_event_labels,
    check_prompts,
)
from hedgelens.api.probe_curves import (
    build_curve_table,
    evaluate_activations,
    evaluate_text_baseline,
)
from hedgelens.api.runs import Run
from hedgelens.arguments import Pattern, Words, validate_arguments
from hedgelens.errors import InputError
from hedgelens.probing.labels import build_labels
from hedgelens.progress import create_progress_bar
from hedgelens.threads import limit_threads
lazy from hedgelens.reporting import notebook


class LayerSweep:
    """The held-out scores of probes at several layers.

    Attributes:
        curve: A row per `layer` and `offset`, with the columns of `Probe.curve`.
    """

    def __init__(self, curve: pd.DataFrame) -> None:
        self.curve = curve

    @validate_arguments
    def plot(self, column: Literal["auc", "gain"] = "auc") -> Any:
        """Return an Altair heatmap of `column` of the curve, by layer and offset."""
        return notebook.plot_layer_sweep(self.curve, column)

    def __repr__(self) -> str:
        auc = self.curve.set_index(["layer", "offset"])["auc"].unstack().round(3)
        return f"<LayerSweep: AUC by layer and offset>\n{auc.to_string(max_cols=10)}"


@validate_arguments
def probe_layers(
    run: InstanceOf[Run],
    *,
    words: Words | None = None,
    pattern: Pattern | None = None,
    spans: Any = None,
    offsets: OffsetCount = 30,
    folds: FoldCount = 5,
    seed: NonNegativeInt = 0,
    cut_at_repeat: PositiveInt | None = 12,
    threads: PositiveInt | None = None,
) -> LayerSweep:
    """Score probes at every layer of `run`, against one text baseline.

    The arguments are those of `probe`. The activations of one layer are loaded at a time.

    Returns:
        A `LayerSweep`, whose rows for a layer are `probe(run, layer, ...).curve`.
    """
    if not run.layers:
        raise InputError("probe_layers: the run has no layers; expected at least one.")
    event_spec = build_event_spec(run, words, pattern, spans)
    labels = build_labels(run.responses, event_spec, cut_at_repeat, folds, seed)
    check_event_labels(labels, event_spec, "probe_layers")
    has_prompts = check_prompts(run.responses)
    curves = {}
    with (
        limit_threads(threads),
        create_progress_bar("Probing", total=len(run.layers), unit="layer", delay=5) as bar,
    ):
        text_auc = evaluate_text_baseline(run.responses, labels, event_spec, offsets)
        for layer in run.layers:
            activations = labels.select_anchor_rows(run.get_response_activations(layer))
            auc = evaluate_activations(activations, labels, offsets).auc
            del activations
            curves[layer] = build_curve_table(auc, text_auc, labels, has_prompts=has_prompts)
            bar.update()
    curve = pd.concat(curves, names=["layer"]).reset_index("layer")
    return LayerSweep(curve.reset_index(drop=True))
