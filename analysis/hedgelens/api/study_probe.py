"""A study's tuned probe as a file. `make probe` writes the paper's."""

from hedgelens.api.probe_curves import build_curve_table
from hedgelens.api.probe_files import BUNDLED_PROBE_PATHS, TrainedProbe, write_probe
from hedgelens.api.studies import load_results
from hedgelens.experiments.controls import tuning
from hedgelens.reporting.results import Results


def load_study_probe(results: Results) -> TrainedProbe:
    """Return the tuned probe of `results`, fitted on all rows, with its held-out AUC curve."""
    context = results.context
    probe = tuning.build_tuned_probe(context)
    curve = build_curve_table(
        results.read(probe.predictions.auc),
        results.read(tuning.build_text_baseline(probe).predictions.auc),
        results.read(probe.dataset.labels),
    )
    metadata = context.datasets.model.metadata
    return TrainedProbe(
        results.read(tuning.build_final_probe(context)),
        results.read(tuning.tune_probe(context)).layer,
        {key: metadata[key] for key in ("name", "identity", "layers")},
        context.datasets.event_spec,
        curve,
    )


if __name__ == "__main__":
    write_probe(load_study_probe(load_results("main")), BUNDLED_PROBE_PATHS["paper"])
