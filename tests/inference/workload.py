"""A workload that shares no model, prompt or size with the behaviour job, to judge that job.

Each case yields results. Their keys must change whenever their values do.
"""

import hashlib
import json
import pickle
from functools import cached_property

import ml_dtypes
import numpy as np
import pandas as pd
from safetensors.numpy import save_file

from hedgelens.backend.capture_targets import Sublayer, TokenScores
from hedgelens.backend.requests import Edit
from hedgelens.cache.entries import Cache
from hedgelens.config.settings import Decoding, ModelSettings
from hedgelens.datasets.activations.directories import ActivationDirectory
from hedgelens.inference.activation_patching import PatchedRuns, PatchSpec, PromptPair, WordChoice
from hedgelens.inference.corpus import Corpus
from hedgelens.inference.imported import ImportedCorpus, ImportedModel
from hedgelens.inference.model_handle import ModelHandle
from hedgelens.inference.rollouts import Rollouts, RolloutSpec
from hedgelens.inference.teacher_forcing import PromptSequences, TeacherForcing
from hedgelens.models.convert import convert_to_gguf
from hedgelens.models.random_models import write_random_model
from tests import architectures, tiny
from tests.models.tokenizer_directories import DIRECTORY_WRITERS, write_tokenizer_model

WORDS = ("e", "k", "Q", "x", "perhaps", "3")
VOCABULARY = ["rain", " a", " May", " may", ",", " né", "\n", " 12", "<|im_end|>", " 雨", " it"]


def write_inputs(directory):
    """Write the models and activation directories once, with unmodified code."""

    def prefer_closing_marker(weights):
        weights["model.embed_tokens"][:, 0] = 1
        weights["lm_head"][-1, 0] = 2.5

    tiny.write_tiny_model(directory / "main", seed=11)
    tiny.write_tiny_model(directory / "observer", seed=12, num_hidden_layers=4)
    tiny.write_tiny_model(
        directory / "reasoning",
        template=tiny.TEMPLATE + "{{ '<think>\n' if enable_thinking }}",
        has_reasoning_tokens=True,
        edit_weights=prefer_closing_marker,
    )
    configs = {
        "llama-3": {"rope_scaling": tiny.LLAMA3_ROPE, "attention_bias": True},
        "mistral": {"model_type": "mistral", "sliding_window": 700},
        "qwen2": {"model_type": "qwen2"},
        "qwen3": {"model_type": "qwen3", "head_dim": 16},
        "smollm3": {"model_type": "smollm3", "num_hidden_layers": 5},
    }
    for name, config in configs.items():
        tiny.write_tiny_model(directory / name, seed=13, **config)
    write_random_model("gpt2", directory / "gpt2", {"config.json": {"n_embd": 96, "n_head": 3}})
    for index, write_directory in enumerate(DIRECTORY_WRITERS.values()):
        write_directory(directory / f"tokenizer-{index}")
    write_tokenizer_model(
        directory / "with-bos", {"chat_template": tiny.TEMPLATE, "add_bos_token": True}
    )
    for name, source, write_model in (
        ("gemma4", "tokenizer-1", architectures.write_gemma4),
        ("mamba", "with-bos", architectures.write_mamba),
    ):
        convert_to_gguf(directory / source, directory / "vocabulary.gguf", "f32")
        write_model(directory / f"{name}.gguf", directory / "vocabulary.gguf")
    for index, alignment in enumerate(("predicts", "reads", "reads")):
        _write_activation_directory(directory / f"imported-{index}", index, alignment)


def _write_activation_directory(directory, seed, alignment):
    rng = np.random.default_rng(seed)
    words = [
        ["The", " sky", " could", " clear", ",", " naïve", "\n"],
        ["The", "Ġsky", "Ġcould", "Ġclear", ",", "ĠnaÃ¯ve", "Ċ"],
        ["The", "▁sky", "▁could", "▁clear", ",", "▁naïve", "<0x0A>"],
    ][seed]
    rows = []
    for index in range(90):
        context_length, length = rng.integers(0, 3), rng.integers(40, 60)
        pieces = [*rng.choice(words, length), *["<|im_end|>"] * (seed == 1) * (index % 4)]
        for position, piece in enumerate(pieces):
            rows.append((f"r{index}", piece, position >= context_length, f"g{index % 7}"))
    directory.mkdir()
    table = pd.DataFrame(rows, columns=["id", "piece", "in_response", "group"])
    table.to_csv(directory / "tokens.csv", index=False)
    (directory / "model.json").write_text(json.dumps({"alignment": alignment}))
    values = rng.normal(size=(2, len(rows), 6))
    np.save(directory / "layer-4.npy", values[0].astype(np.float16))
    save_file({"x": values[1].astype(ml_dtypes.bfloat16)}, directory / "layer-11.safetensors")


def sample_texts(count, seed, vocabulary=VOCABULARY):
    rng = np.random.default_rng(seed)
    return ["W" + "".join(rng.choice(vocabulary, rng.integers(1, 9))) for _ in range(count)]


class Workload:
    """Each `list_...` method yields the results of one case."""

    def __init__(self, input_directory, scratch_directory):
        self.input_directory, self.scratch_directory = input_directory, scratch_directory
        self.cache = Cache(scratch_directory / "cache")

    def create_corpus(self, model, count, *, weights="q8_0", responses=None, **decoding):
        settings = ModelSettings(name=model, weights=weights)
        model_handle = ModelHandle(settings, self.input_directory, self.cache)
        ids = [f"id{index}" for index in range(count)]
        prompts = pd.DataFrame({"id": ids, "prompt": sample_texts(count, 1), "group": ids})
        decoding = Decoding(**{"max_tokens": 14, "max_thought_tokens": 8} | decoding)
        corpus = Corpus("workload", model_handle, self.cache, prompts, decoding, 77, responses)
        return corpus.with_capture_targets(lambda: [1, TokenScores(WORDS)])

    @cached_property
    def main_corpus(self):
        return self.create_corpus("main", 131, temperature=0.9, system="Guess.")

    def list_generation(self):
        for corpus in (self.main_corpus, self.create_corpus("main", 9, max_tokens=40)):
            yield from (corpus, corpus.get_activations(2, 1), corpus.get_scores(WORDS))

    def list_given_responses(self):
        corpus = self.create_corpus("main", 20, responses=[*sample_texts(19, 2), ""])
        yield from (corpus, corpus.get_activations(0), corpus.get_scores(["a", "i"]))

    def list_reasoning(self):
        corpus = self.create_corpus(
            "reasoning", 16, thinking=True, temperature=1.0, max_thought_tokens=10, max_tokens=6
        )
        yield from (corpus, corpus.get_activations(1), corpus.get_scores(WORDS))
        yield corpus.get_activations(2, include_reasoning=True)
        responses = [f"<think>{text}</think>{text[::-1]}" for text in sample_texts(5, 3)]
        corpus = self.create_corpus("reasoning", 5, thinking=True, responses=responses)
        yield from (corpus, corpus.get_activations(1))

    def list_teacher_forcing(self):
        forcing = TeacherForcing(self.create_corpus("observer", 25), self.main_corpus, [3, 0])
        yield forcing.get_activations(3, 0)
        yield PromptSequences(self.create_corpus("main", 9), [0]).get_activations(2)

    def list_rollouts(self):
        corpus = self.create_corpus("main", 9, max_tokens=40)
        vectors = np.random.default_rng(5).normal(size=(2, tiny.WIDTH)).astype(np.float32)
        edits = Edit(2, 0, vectors[0]), Edit(0, 1, vectors[1], replaces=True)
        plain_specs = [
            RolloutSpec(index, anchor, 4, forced, 0.6, 7, index % 2, not forced, tags={"k": anchor})
            for index in (5, 0, 3)
            for anchor, forced in ((0, ()), (1, " a k"), (3, ()), (2, (40, 41, 42)))
        ]
        edited_specs = [RolloutSpec(4, 1, 6, sample_count=3, edits=edits[:n]) for n in range(3)]
        for specs in (plain_specs, edited_specs):
            rollouts = Rollouts("workload", corpus, 8, specs.copy, [TokenScores(WORDS)])
            yield from (rollouts, rollouts.get_scores(WORDS), rollouts.get_activations(2))

    def list_patching(self):
        patches = PatchSpec(2), PatchSpec(4, (0.0, 0.4)), PatchSpec(1, (0.5, 1.0), True)
        pairs = [
            PromptPair(
                tuple([{"role": "user", "content": f"{n}{cue}"}] for cue in ("k", str(n))),
                "Well, "[: 2 + n % 5],
                patches,
            )
            for n in (*range(10), *range(12))
        ]
        for choice in (WordChoice(("e", "k")), WordChoice(("x",), "y")):
            yield PatchedRuns("workload", self.main_corpus.model_handle, choice, pairs.copy)

    def list_architectures(self):
        for model in ("llama-3", "mistral", "qwen2", "qwen3", "smollm3", "gpt2"):
            corpus = self.create_corpus(model, 3)
            yield corpus.get_activations(1)
            yield corpus.get_activations(Sublayer(2, "attention"), Sublayer(1, "feed_forward"))

    def list_weights(self):
        for weights in ("bf16", "f16", "f32"):
            yield self.create_corpus("main", 2, weights=weights).get_activations(1)

    def list_tokenizers(self):
        for index in range(len(DIRECTORY_WRITERS)):
            corpus = self.create_corpus(f"tokenizer-{index}", 2, max_tokens=5)
            yield corpus.get_scores(WORDS)

    def list_other_gguf_files(self):
        for model in ("gemma4.gguf", "mamba.gguf"):
            yield self.create_corpus(model, 5, max_tokens=20).get_scores(WORDS)
        corpus = self.create_corpus("gemma4.gguf", 4, responses=sample_texts(4, 6))
        yield corpus.get_activations(Sublayer(1, "attention"))

    def list_imported(self):
        for index in range(3):
            directory = ActivationDirectory(self.input_directory / f"imported-{index}")
            prompts = directory.prompts.sample(frac=0.97, random_state=0).reset_index(drop=True)
            corpus = ImportedCorpus("", ImportedModel(directory), prompts, self.scratch_directory)
            yield from (corpus, corpus.get_activations(11, 4))


CASES = [name for name in vars(Workload) if name.startswith("list_")]


def run_workload(input_directory, scratch_directory, cases):
    """Return the value's hash and the key's parts of each result. A case stops at an exception."""
    workload, results = Workload(input_directory, scratch_directory), {}
    for case in cases:
        try:
            for index, result in enumerate(getattr(workload, case)()):
                parts = sorted(result.get_identity()["behaviour"])
                results[f"{case}/{index}"] = _hash_value(result.load()), parts
        except Exception as error:
            results[case] = None, repr(error)
    return results


def _hash_value(value):
    if hasattr(value, "specs"):
        return _hash_value(value.specs) + _hash_value(value.tokens)
    if isinstance(value, pd.DataFrame):
        value = value.map(lambda cell: cell.tolist() if isinstance(cell, np.ndarray) else cell)
        return hashlib.sha256(value.to_csv().encode()).hexdigest()
    return hashlib.sha256(pickle.dumps((value.shape, value.tobytes()))).hexdigest()
