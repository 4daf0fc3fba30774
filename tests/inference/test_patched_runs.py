"""Activation patching on small models whose attention pattern is known."""

import numpy as np
import pytest
from pytest import approx

from hedgelens.cache.entries import Cache
from hedgelens.config.settings import ModelSettings
from hedgelens.inference.activation_patching import PatchedRuns, PatchSpec, PromptPair, WordChoice
from hedgelens.inference.model_handle import ModelHandle


@pytest.mark.parametrize(("attention_layers", "is_transferred"), [({0, 1, 2}, True), ({1}, False)])
def test_patch_transfers_a_cue_only_if_a_later_layer_attends(
    write_tiny_gguf, tmp_path, attention_layers, is_transferred
):
    """With one attention layer, a token reads the cue directly and never via another token."""

    def zero_other_attention_layers(weights):
        for layer in {0, 1, 2} - attention_layers:
            weights[f"model.layers.{layer}.self_attn.o_proj"][:] = 0

    model_path = write_tiny_gguf("q8_0", edit_weights=zero_other_attention_layers)
    model_handle = ModelHandle(ModelSettings(name=str(model_path)), tmp_path, Cache(tmp_path))
    prompts = tuple([{"role": "user", "content": letter * 9}] for letter in "xy")
    unequal_prompts = (prompts[0], [{"role": "user", "content": "y"}])
    patches = PatchSpec(1), PatchSpec(2, is_self_patch=True), PatchSpec(2), PatchSpec(2, (2 / 3, 1))
    pairs = [
        PromptPair(prompts, "So it", patches),
        PromptPair(unequal_prompts, "So it", patches),
        PromptPair(prompts, "S", (PatchSpec(3),)),  # the prefix is too short for the offset
    ]

    log_odds = PatchedRuns("", model_handle, WordChoice(("a",)), lambda: pairs).load()

    assert set(log_odds["pair"]) == {0}
    by_patch = log_odds.pivot(index="arm", columns="recipient", values="log_odds").to_numpy()
    unpatched, full_patch, self_patch, earlier_patch, last_layer_patch = by_patch
    assert abs(unpatched[0] - unpatched[1]) > 0.01
    assert full_patch[::-1] == approx(unpatched, abs=1e-3)
    assert self_patch == approx(unpatched, abs=1e-3)
    assert last_layer_patch == approx(unpatched, abs=1e-3)
    assert (np.abs(earlier_patch - unpatched) > 1e-3).tolist() == [is_transferred] * 2
