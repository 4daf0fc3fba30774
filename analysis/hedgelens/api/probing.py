"""`hedgelens.probe`: tuned, calibrated probes and a text baseline for any run."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pandas as pd
from pydantic import AfterValidator, InstanceOf, NonNegativeInt, PositiveInt
from scipy.special import expit

from hedgelens.api.probe_arguments import (
    FoldCount,
    OffsetCount,
    build_event_spec,
    check_event_labels,
    check_prompts,
    resolve_layer,
)
from hedgelens.api.probe_curves import (
    build_curve_table,
    evaluate_activations,
    evaluate_text_baseline,
)
from hedgelens.api.probe_files import TrainedProbe, read_probe, write_probe
from hedgelens.api.runs import Run
from hedgelens.arguments import Pattern, Text, Words, validate_arguments
from hedgelens.config.study_schema import Detector
from hedgelens.errors import InputError
from hedgelens.probing.categories import summarise_diagonals
from hedgelens.probing.events import EventSpec
from hedgelens.probing.fitted_probe import fit_calibrated_probe
from hedgelens.probing.heatmaps import build_sparse_heatmap
from hedgelens.probing.labels import Labels, build_labels, list_offsets
from hedgelens.probing.metrics import compute_auc_curve
from hedgelens.probing.nested_cv import score_with_final_penalties
from hedgelens.probing.tokens import add_token_columns, get_response_values
from hedgelens.progress import create_progress_bar
from hedgelens.threads import limit_threads
lazy from hedgelens.reporting import notebook

ResponseId = Annotated[str | int, AfterValidator(str)]
# A mean squared z-score above this, or below its inverse, indicates another layer or model.
_MAX_SQUARED_Z_SCORE = 3
_DIAGONAL_COLUMNS = [
    "id",
    "anchor",
    "offset",
    "length",
    "target",
    "category",
    "anchor_token",
    "target_token",
]


@dataclass(frozen=True)
class _ScoredRun:
    run: Run
    labels: Labels
    logits: np.ndarray  # `(row_count, offset_count)`


class Probe:
    """A probe and its predictions on one run. A loaded probe has no run until `apply` is called."""

    def __init__(
        self, trained: TrainedProbe, curve: pd.DataFrame, scored_run: _ScoredRun | None = None
    ) -> None:
        self._trained, self._scored_run, self.curve = trained, scored_run, curve
        self.layer, self.model = trained.layer, trained.model

    @cached_property
    def events(self) -> pd.DataFrame:
        """Return a row per event: `id`, `position`, `word` and `token`."""
        scored = self._require_scored_run()
        return add_token_columns(scored.labels.hedges, scored.run.responses).drop(
            columns="response"
        )

    @cached_property
    def diagonals(self) -> pd.DataFrame:
        """Return a row per diagonal that the default detector finds, with its category."""
        scored = self._require_scored_run()
        heatmap = build_sparse_heatmap(scored.logits)
        diagonals = summarise_diagonals(heatmap, scored.labels, Detector(), censor=True).diagonals
        if self._trained.event_spec == EventSpec():
            diagonals["category"] = "unlabelled"
        return add_token_columns(diagonals, scored.run.responses)[_DIAGONAL_COLUMNS]

    @validate_arguments
    def heatmap(self, id: ResponseId) -> np.ndarray:
        """Return the event probabilities of response `id`, shape `(token_count, offset_count)`.

        Row t covers positions t + 1, t + 2, .... Rows are NaN from where the response was
        truncated by `cut_at_repeat`.
        """
        scored, index = self._require_scored_run(), self._get_response_index(id)
        response = scored.run.responses.iloc[index]
        token_count = len(response["tokens"]) - response["response_start"]
        probabilities = expit(scored.logits[scored.labels.row_responses == index])
        padding = [(0, token_count - len(probabilities)), (0, 0)]
        return np.pad(probabilities, padding, constant_values=np.nan)

    @validate_arguments
    def plot(self, id: ResponseId | None = None) -> Any:
        """Return an Altair chart of the heatmap of response `id` or, with no `id`, of the curve."""
        if id is None:
            return notebook.plot_auc_curve(self.curve)
        run = self._require_scored_run().run
        pieces = get_response_values(run.responses, "pieces")[self._get_response_index(id)]
        event_positions = self.events["position"][self.events["id"] == id]
        diagonals = self.diagonals[self.diagonals["id"] == id]
        return notebook.plot_response_heatmap(self.heatmap(id), pieces, event_positions, diagonals)

    @validate_arguments
    def get_direction(self, offset: PositiveInt) -> np.ndarray:
        """Return the direction in which the logit at `offset` rises fastest, shape `(width,)`.

        It is in the units of the raw activations, ready to be added to them. Its norm is the root
        mean square distance of a training activation from their mean.
        """
        fitted = self._trained.fitted
        if offset > len(fitted.parameters):
            raise InputError(
                f"get_direction: `offset` is {offset}; expected 1 to {len(fitted.parameters)}."
            )
        weights = fitted.parameters[offset - 1, :-1]
        if not weights.any():
            raise InputError(
                f"get_direction: offset {offset} has no direction, since its training rows have "
                "one class or constant activations."
            )
        return weights * (np.linalg.norm(fitted.deviation) / np.linalg.norm(weights))

    @validate_arguments
    def save(self, path: Text | Path) -> None:
        """Write the probe to `path` atomically. An existing file must itself be a probe."""
        write_probe(self._trained, Path(path).expanduser())

    @validate_arguments
    def apply(self, run: InstanceOf[Run], *, spans: Any = None) -> Probe:
        """Score `run`, which must be from the same model and layer, and return a new `Probe`.

        The probe keeps its words or pattern. `spans` labels `run` in their place.
        """
        if spans is None:
            event_spec = replace(self._trained.event_spec, spans=())
        else:
            event_spec = build_event_spec(run, spans=spans)
        logits = self._trained.fitted.compute_logits(_load_matching_activations(self._trained, run))
        labels = build_labels(run.responses, event_spec, cut_at_repeat=None, fold_count=1, seed=0)
        curve = build_curve_table(compute_auc_curve(logits, labels), None, labels)
        trained = replace(self._trained, event_spec=event_spec)
        return Probe(trained, curve, _ScoredRun(run, labels, logits))

    def _require_scored_run(self) -> _ScoredRun:
        if self._scored_run is None:
            raise InputError("A saved probe holds no text. Call its `apply` with a run first.")
        return self._scored_run

    def _get_response_index(self, response_id: str | int) -> int:
        response_ids = self._require_scored_run().run.prompts["id"].tolist()
        if response_id not in response_ids:
            raise InputError(f"The run has no response with the id {response_id!r}.")
        return response_ids.index(response_id)

    def __repr__(self) -> str:
        curve = self.curve.round(3).to_string(index=False, max_rows=10)
        return f"<Probe of layer {self.layer}>\n{curve}"


@validate_arguments
def probe(
    run: InstanceOf[Run],
    layer: int | None = None,
    *,
    words: Words | None = None,
    pattern: Pattern | None = None,
    spans: Any = None,
    offsets: OffsetCount = 30,
    folds: FoldCount = 5,
    seed: NonNegativeInt = 0,
    cut_at_repeat: PositiveInt | None = 12,
    threads: PositiveInt | None = None,
) -> Probe:
    """Fit calibrated probes for events 1 to `offsets` tokens ahead, and a text baseline.

    Args:
        run: The responses and their activations.
        layer: The layer to probe. Optional if `run` has one layer.
        words, pattern, spans: At most one definition of the events. The default is the hedges.
        offsets: The largest offset.
        folds: The number of cross-validation folds. A group is never split between folds.
        seed: Seeds the folds and the bootstrap.
        cut_at_repeat: Truncate a response where it first repeats this many tokens.
        threads: The BLAS thread count. The default is `HEDGELENS_THREADS`, or the available cores.

    Returns:
        A `Probe` whose scores are all out of fold. Each fold's penalty and calibration are fitted
        on the other folds.
    """
    layer = resolve_layer(run, layer, "probe")
    event_spec = build_event_spec(run, words, pattern, spans)
    labels = build_labels(run.responses, event_spec, cut_at_repeat, folds, seed)
    check_event_labels(labels, event_spec, "probe")
    activations = labels.select_anchor_rows(run.get_response_activations(layer))
    has_prompts = check_prompts(run.responses)
    Y = labels.build_label_matrix(list_offsets(offsets))
    with (
        limit_threads(threads),
        create_progress_bar("Probing", total=3, unit="step", delay=5) as bar,
    ):
        text_auc = evaluate_text_baseline(run.responses, labels, event_spec, offsets)
        bar.update()
        evaluation = evaluate_activations(activations, labels, offsets)
        bar.update()
        nested = evaluation.nested
        calibration_scores = score_with_final_penalties(activations, Y, labels.row_folds, nested)
        fitted = fit_calibrated_probe(activations, calibration_scores, labels, nested.C)
        bar.update()
    curve = build_curve_table(evaluation.auc, text_auc, labels, has_prompts=has_prompts)
    trained = TrainedProbe(fitted, layer, run.model, event_spec, curve)
    return Probe(trained, curve, _ScoredRun(run, labels, evaluation.logits))


@validate_arguments
def load_probe(path: Text | Path) -> Probe:
    """Load the probe that `Probe.save` wrote to `path`, or the paper's if `path` is "paper"."""
    trained = read_probe(path)
    return Probe(trained, trained.curve)


def _load_matching_activations(trained: TrainedProbe, run: Run) -> np.ndarray:
    """Return the activations of `run` at the probe's layer, or raise `InputError` on a mismatch.

    If the probe or the run does not name its model, the scale of the activations is compared.
    """
    keys = [key for key in ("identity", "name") if trained.model.get(key) and run.model.get(key)]
    if keys and trained.model[keys[0]] != run.model[keys[0]]:
        raise InputError(
            f"This probe is for the model {trained.model[keys[0]]}, and the run is from "
            f"{run.model[keys[0]]}."
        )
    if trained.layer not in run.layers:
        raise InputError(
            f"This probe is for layer {trained.layer}, and the run has layers {run.layers}."
        )
    activations, expected_width = (
        run.get_response_activations(trained.layer),
        len(trained.fitted.mean),
    )
    if activations.shape[1] != expected_width:
        raise InputError(
            f"The run's activations have width {activations.shape[1]}; the probe expects "
            f"{expected_width}."
        )
    if not keys and len(activations):
        squared_z_score = trained.fitted.compute_mean_squared_z_score(activations)
        if not 1 / _MAX_SQUARED_Z_SCORE < squared_z_score < _MAX_SQUARED_Z_SCORE:
            raise InputError(
                f"The run's activations have a mean squared z-score of {squared_z_score:.3g}; "
                "expected about 1. They seem to be from another model or layer. If they are not, "
                "give both runs the same `model` name."
            )
    return activations
