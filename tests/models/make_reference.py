"""Writes reference.npz from transformers in float32. Run it with `make reference`."""

import tempfile
from pathlib import Path

import numpy as np

from tests import hub, tiny
from tests.models import tokenizer_directories

REFERENCE_PATH = Path(__file__).with_name("reference.npz")
PROMPTS = ["Will it rain in Zürich on 14 May 2031?", "Give the odds of a recession, and why."]
LAYERS = {"small": [0, 15, 29], "gpt2": [0, 6, 11], "tiny": [0, 1, 2]}
EDIT = {"anchor": 2, "layer": 1, "vector": np.linspace(-2, 2, tiny.WIDTH, dtype=np.float32)}

FAMILY_CONFIGS = {
    "biased": {"attention_bias": True},
    "mistral": {"model_type": "mistral", "sliding_window": 128},
    "qwen2": {"model_type": "qwen2"},
    "qwen3": {"model_type": "qwen3", "head_dim": tiny.WIDTH // 4},
    "tied, with another head": {"tie_word_embeddings": True},
    "smollm3": {  # layer 3 has no rotary embedding, and the embeddings are tied by default
        "model_type": "smollm3",
        "num_hidden_layers": 5,
        "rope_theta": 2e6,
        "pad_token_id": None,
        "edit_weights": lambda weights: weights.pop("lm_head"),
    },
}


def run_model(model, prompt, layers, tokens=None, edit=None):
    """Return reference arrays, using hooks since the last of `hidden_states` is normalised."""
    import torch

    if tokens is None:
        ids = model.generate(torch.tensor([prompt]), max_new_tokens=12, do_sample=False)
        tokens = ids[0, len(prompt) :].tolist()
    blocks = model.transformer.h if hasattr(model, "transformer") else model.model.layers
    activations = {}

    def register_hook(layer):
        def capture_output(module, inputs, output):
            if edit and edit["layer"] == layer:
                output[0, len(prompt) - 1 + edit["anchor"]] += torch.tensor(edit["vector"])
            activations[layer] = output[0, len(prompt) - 1 :].numpy().copy()

        return blocks[layer].register_forward_hook(capture_output)

    hooks = [register_hook(layer) for layer in layers]
    with torch.no_grad():
        logits = model(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :]
    for hook in hooks:
        hook.remove()
    return {
        "prompt": prompt,
        "tokens": tokens,
        "states": np.stack([activations[layer] for layer in layers]),
        "log_probability": logits.log_softmax(-1)[range(len(tokens)), tokens].numpy(),
    }


def main():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    cases = {}
    for name, repo in (("small", hub.SMOLLM2_135M), ("gpt2", hub.GPT2)):
        revision = hub.REVISIONS[repo]
        tokenizer = AutoTokenizer.from_pretrained(repo, revision=revision)
        model = AutoModelForCausalLM.from_pretrained(repo, revision=revision, dtype="float32")
        for index, text in enumerate(PROMPTS):
            if tokenizer.chat_template:
                messages = [{"role": "user", "content": text}]
                text = tokenizer.apply_chat_template(
                    messages, add_generation_prompt=True, tokenize=False
                )
            cases[f"{name}-{index}"] = run_model(model, tokenizer(text).input_ids, LAYERS[name])
    with tempfile.TemporaryDirectory() as directory:
        tiny.write_tiny_model(Path(directory), rope_scaling=tiny.LLAMA3_ROPE)
        model = AutoModelForCausalLM.from_pretrained(directory, dtype="float32")
        prompt, tokens = list(range(30, 130)), list(range(140, 152))
        cases["tiny-0"] = run_model(model, prompt, LAYERS["tiny"], tokens)
        cases["tiny-edited"] = run_model(model, prompt, LAYERS["tiny"], tokens, EDIT)
    for name, options in FAMILY_CONFIGS.items():
        with tempfile.TemporaryDirectory() as directory:
            tiny.write_tiny_model(Path(directory), **options)
            model = AutoModelForCausalLM.from_pretrained(directory, dtype="float32")
            cases[name] = run_model(model, prompt, range(model.config.num_hidden_layers), tokens)
    for name, write_directory in tokenizer_directories.DIRECTORY_WRITERS.items():
        with tempfile.TemporaryDirectory() as directory:
            tokenizer = AutoTokenizer.from_pretrained(write_directory(Path(directory)))
            if tokenizer.chat_template:
                options = {"add_generation_prompt": True, "return_dict": True}
                encoded = tokenizer.apply_chat_template(tokenizer_directories.MESSAGES, **options)
            else:
                encoded = tokenizer(tokenizer_directories.MESSAGES[0]["content"])
            cases[name] = {"prompt": encoded.input_ids}
    arrays = {f"{case}-{key}": value for case in cases for key, value in cases[case].items()}
    np.savez_compressed(REFERENCE_PATH, **arrays)


if __name__ == "__main__":
    main()
