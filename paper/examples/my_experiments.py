"""This project's own experiments. Each result is cached, and recomputed when its code changes."""

import numpy as np
import pandas as pd

import hedgelens


@hedgelens.experiment
def count_response_tokens(run: hedgelens.Run) -> pd.DataFrame:
    """Return the number of tokens in each response of the study's first corpus."""
    return run.tokens.groupby("id", as_index=False).size()


@hedgelens.experiment
def measure_activation_norms(run: hedgelens.Run) -> pd.DataFrame:
    """Return the mean norm of the activations at each probed layer."""
    norms = [np.linalg.norm(run.activations(layer), axis=1).mean() for layer in run.layers]
    return pd.DataFrame({"layer": run.layers, "mean_norm": norms})
