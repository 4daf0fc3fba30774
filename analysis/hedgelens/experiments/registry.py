"""Every experiment, in the order in which they run and appear in the report."""

from hedgelens.experiments import paper_tables
from hedgelens.experiments.controls import (
    calibration,
    halves,
    information_gain,
    nulls,
    placebos,
    synthetic_signals,
    tuning,
    word_lists,
)
from hedgelens.experiments.extensions import (
    alternative_devices,
    conditions,
    cross_model,
    model_sizes,
    personas,
    sublayers,
)
from hedgelens.experiments.grounding import forced_events, rollout_heatmap, unsaid, withdrawals
from hedgelens.experiments.interventions import activation_patching, inserted_cues, steering
from hedgelens.experiments.replication import (
    examples,
    original_claims,
    probes,
    recursive_probes,
    temperature_sweep,
    text_baselines,
)

EXPERIMENTS = (
    probes.EXPERIMENT,
    text_baselines.EXPERIMENT,
    temperature_sweep.EXPERIMENT,
    recursive_probes.EXPERIMENT,
    examples.EXPERIMENT,
    original_claims.EXPERIMENT,
    tuning.EXPERIMENT,
    information_gain.EXPERIMENT,
    halves.EXPERIMENT,
    calibration.EXPERIMENT,
    nulls.EXPERIMENT,
    placebos.EXPERIMENT,
    word_lists.EXPERIMENT,
    synthetic_signals.EXPERIMENT,
    unsaid.EXPERIMENT,
    rollout_heatmap.EXPERIMENT,
    withdrawals.EXPERIMENT,
    forced_events.EXPERIMENT,
    activation_patching.EXPERIMENT,
    steering.EXPERIMENT,
    inserted_cues.EXPERIMENT,
    conditions.EXPERIMENT,
    cross_model.EXPERIMENT,
    personas.EXPERIMENT,
    model_sizes.EXPERIMENT,
    alternative_devices.EXPERIMENT,
    sublayers.EXPERIMENT,
    paper_tables.EXPERIMENT,
)
