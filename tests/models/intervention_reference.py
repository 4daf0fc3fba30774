"""Interventions through transformers hooks, in float32. Run it in the PyTorch environment.

It reads a job from stdin, and writes its arrays to the `.npz` file `job["output"]`.
"""

import json
import sys

import numpy as np
import torch
from transformers import AutoModelForCausalLM

job = json.load(sys.stdin)
model = AutoModelForCausalLM.from_pretrained(
    job["model"], revision=job["revision"], dtype="float32"
).eval()
layers = model.model.layers


def run_model(token_ids, edit_layer=None, edit_rows=None):
    """Return the logits and each layer's output. `edit_rows` changes one output in place."""
    outputs = []

    def edit_and_record(module, inputs, output):
        if len(outputs) == edit_layer:
            edit_rows(output[0])
        outputs.append(output[0].clone())

    handles = [layer.register_forward_hook(edit_and_record) for layer in layers]
    logits = model(torch.tensor([token_ids])).logits[0]
    for handle in handles:
        handle.remove()
    return logits, torch.stack(outputs)


def compute_edit_arrays():
    vector, anchor_0 = torch.tensor(job["vector"]), len(job["prompt"]) - 1
    unit = vector / vector.norm()
    edits = {
        "unedited": lambda rows: None,
        "steering": lambda rows: rows[anchor_0:].add_(vector),
        "ablation": lambda rows: rows[anchor_0:].sub_(torch.outer(rows[anchor_0:] @ unit, unit)),
        "prompt edit": lambda rows: rows[anchor_0 + job["prompt_anchor"]].add_(vector),
    }
    for name, edit_rows in edits.items():
        logits, _ = run_model(job["prompt"] + job["response"][:-1], job["layer"], edit_rows)
        yield name, logits[anchor_0:].softmax(-1)


def compute_lens_arrays():
    _, outputs = run_model(job["prompt"] + job["response"][:-1])
    for layer in job["lens_layers"]:
        rows = outputs[layer, len(job["prompt"]) - 1 :]
        yield f"lens {layer}", model.lm_head(model.model.norm(rows)).softmax(-1)


def compute_patched_differences():
    _, source = run_model(job["source"])
    first_id, second_id = job["tokens"]
    for layer, position in job["cells"]:

        def patch_row(rows, layer=layer, position=position):
            rows[position] = source[layer, position]

        logits, _ = run_model(job["target"], layer, patch_row)
        yield float(logits[-1, first_id] - logits[-1, second_id])


with torch.no_grad():
    arrays = {name: rows.numpy() for name, rows in (*compute_edit_arrays(), *compute_lens_arrays())}
    np.savez(job["output"], patching=list(compute_patched_differences()), **arrays)
