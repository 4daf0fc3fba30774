"""The rollout heatmap's sampling in transformers. Loading is not timed.

All rollouts of a response are one batch, and share its KV cache through an attention mask. A target
token counts by its probability, as in hedgelens.
"""

import json
import sys
import time

import torch

from tests.benchmarks.with_transformers import load_model


def sample_rollouts(model, job, prompt_ids, response_ids, uses_branches):
    """Return the target probabilities along each rollout, shape `(rollout_count, offset_count)`."""
    anchor_count = len(response_ids) + 1
    output = model(torch.tensor([prompt_ids + response_ids]), logits_to_keep=anchor_count)
    probabilities, cache = output.logits[0].float().softmax(-1), output.past_key_values
    first_scores = probabilities[:, job["target_ids"]].sum(-1)
    if uses_branches:
        probabilities[range(len(response_ids)), response_ids] = 0
        counts = (job["branch_count"] * probabilities.sum(-1) + torch.rand(anchor_count)).long()
    else:
        counts = torch.tensor([job["sample_count"]] * len(response_ids) + [0])
    anchors = torch.arange(anchor_count).repeat_interleave(counts)
    probabilities, scores = probabilities[anchors], [first_scores[anchors]]
    positions = len(prompt_ids) + anchors
    is_visible = torch.arange(len(prompt_ids) + len(response_ids)) < positions[:, None]
    is_running = torch.ones(len(anchors), dtype=torch.bool)
    for step in range(job["tokens"] - 1):
        totals = probabilities.cumsum(-1)  # far faster than torch.multinomial on the CPU
        tokens = torch.searchsorted(totals, torch.rand(len(anchors), 1) * totals[:, -1:])[:, 0]
        is_running &= tokens != model.config.eos_token_id
        is_visible = torch.cat([is_visible, torch.eye(len(anchors), dtype=torch.bool)], dim=1)
        output = model(
            tokens[None],
            attention_mask=is_visible[None, None],
            position_ids=positions[None] + step,
            past_key_values=cache,
        )
        probabilities = output.logits[0].float().softmax(-1)
        scores.append(probabilities[:, job["target_ids"]].sum(-1) * is_running)
    return torch.stack(scores, dim=1)


def measure_heatmaps(job):
    _, model = load_model(job)
    torch.manual_seed(0)
    results = {}
    for name in ("branch", "plain"):
        start_time = time.perf_counter()
        scores = [sample_rollouts(model, job, *ids, name == "branch") for ids in job["sequences"]]
        results[f"{name}_seconds"] = time.perf_counter() - start_time
    samples = torch.cat(scores).reshape(-1, job["sample_count"], job["tokens"])
    return results | {"plain_variance": samples.var(dim=1).mean().item() / job["sample_count"]}


if __name__ == "__main__":
    with torch.inference_mode():
        print(json.dumps(measure_heatmaps(json.load(sys.stdin))))
