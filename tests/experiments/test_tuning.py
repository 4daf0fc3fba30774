"""The choice of the layer and the penalties, on losses and activations with a known optimum."""

import numpy as np

from hedgelens.experiments.controls.tuning import Hyperparameters, choose_hyperparameters
from hedgelens.probing.crossfit import compute_held_out_losses
from tests.probing.synthetic import build_random_corpus, sample_activations_with_signal


def test_layer_choice_ignores_offset_1():
    losses = {3: np.array([[0, 9, 9], [0, 8, 9.5]]), 7: np.array([[50, 7, 9], [40, 8, 8]])}
    assert choose_hyperparameters(losses, [0.1, 1.0]) == Hyperparameters(7, (1.0, 0.1, 1.0), 3)


def test_edge_count_omits_interior_penalties():
    losses = {0: np.array([[1, 9, 9], [2, 8, 8], [3, 9, 7]])}
    assert choose_hyperparameters(losses, [0.1, 1, 10]) == Hyperparameters(0, (0.1, 1, 10), 2)


def test_tuning_selects_informative_layer_and_regularises_noise():
    _, labels = build_random_corpus()
    grid = [0.001, 1.0]
    activations = {
        10: sample_activations_with_signal(labels, [1], strength=9),
        20: sample_activations_with_signal(labels, [2]),
    }
    losses = {
        layer: compute_held_out_losses(X, labels, grid, offset_count=8)
        for layer, X in activations.items()
    }
    hyperparameters = choose_hyperparameters(losses, grid)
    assert hyperparameters.layer == 20
    assert (hyperparameters.C[1], np.median(hyperparameters.C)) == (1.0, 0.001)
