"""Does a language model commit to a hedge before it writes it?"""

# The API is imported lazily, so that `hedgelens --help` loads neither pandas nor scikit-learn.
from hedgelens.threads import set_default_blas_timeout
lazy from hedgelens.api.capturing import capture
lazy from hedgelens.api.experiment_decorator import experiment
lazy from hedgelens.api.layer_probes import probe_layers
lazy from hedgelens.api.probing import Probe, load_probe, probe
lazy from hedgelens.api.response_probes import probe_responses
lazy from hedgelens.api.runs import Run
lazy from hedgelens.api.studies import results
lazy from hedgelens.backend.requests import Ablation, Edit, Steering
lazy from hedgelens.datasets.prompts import read_prompts
lazy from hedgelens.errors import HedgelensError
lazy from hedgelens.inference.resident_models import release_models
lazy from hedgelens.probing.diagonals import find_diagonals
lazy from hedgelens.probing.estimator import OffsetProbes
lazy from hedgelens.probing.word_lists import find_hedges
lazy from hedgelens.reporting.authoring import Paper

set_default_blas_timeout()

__all__ = [
    "Ablation",
    "Edit",
    "HedgelensError",
    "OffsetProbes",
    "Paper",
    "Probe",
    "Run",
    "Steering",
    "capture",
    "experiment",
    "find_diagonals",
    "find_hedges",
    "load_probe",
    "probe",
    "probe_layers",
    "probe_responses",
    "read_prompts",
    "release_models",
    "results",
]
