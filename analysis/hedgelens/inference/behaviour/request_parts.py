"""The parts of the job for each kind of request, run through the cache on the shared model."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save_file

from hedgelens.backend.capture_targets import CaptureTarget, TokenScores
from hedgelens.backend.chat_tokenizer import ChatTokenizer
from hedgelens.backend.loaded_model import Model
from hedgelens.backend.requests import Edit, Request
from hedgelens.cache.deferred import DeferredSetting
from hedgelens.cache.entries import ACTIVATIONS_NAMESPACE, Cache
from hedgelens.inference.activation_patching import PatchedRuns, PatchSpec, PromptPair, WordChoice
from hedgelens.inference.activations import SequenceSource
from hedgelens.inference.behaviour.workspace import PROMPTS, SHARED_MODEL, Workspace, list_outputs
from hedgelens.inference.rollouts import Rollouts, RolloutSpec
from hedgelens.inference.target_tokens import TargetTokens
from hedgelens.inference.teacher_forcing import PromptSequences, TeacherForcing
from hedgelens.models.model_directory import WEIGHTS_FILE
from hedgelens.models.random_models import WIDTH
from hedgelens.models.reasoning import ReasoningParser

_WORDS = ("a", "b", "may", "might")
_SCORES = TokenScores(_WORDS)
_TURNS = "{% for m in messages %}<s>{{ m.role }}\n{{ m.content | trim }}</s>{% endfor %}"
_HEADER = (
    "{% if add_generation_prompt %}<s>assistant\n{{ '<think>' if enable_thinking }}{% endif %}"
)


def run_generation(workspace: Workspace) -> Iterator[Any]:
    """Generate, extend and replay corpora that share a cache and differ in one setting."""
    cache = workspace.create_cache()
    greedy = workspace.create_corpus(cache, PROMPTS[4:0:-2], targets=[1])
    greedy.compute_shard([1])
    greedy.compute_shard([0, 1])
    yield greedy.load(), greedy.get_activations(1).load(), greedy.read_stored_rows([1])["tokens"][0]
    greedy = workspace.create_corpus(cache, targets=[0, 1])
    yield from _load_rows(greedy, 2, 0)
    yield greedy.load(), greedy.get_prefix_ids(2, 3), len(greedy.find_uncaptured_hashes())
    yield len(greedy.find_exact_indices())
    with cache.disable_computing():
        yield workspace.create_corpus(cache).load()

    sampled = workspace.create_corpus(cache, temperature=1.5, system="Be brief.")
    yield sampled.load()
    activations = sampled.get_activations(1)
    for shard in activations.list_missing_shards()[::-1] * 2:
        activations.compute_shard(shard)
    yield activations.list_missing_shards(), activations.load()

    messages = [{"role": "system", "content": "Hm."}, {"role": "user", "content": "So?"}]
    conversation = PROMPTS[:1].assign(messages=[messages])
    base: dict[str, Any] = {"temperature": 1.0, "max_tokens": 4}
    earlier = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    changes: list[dict[str, Any]] = [
        {},
        {"seed": 4},
        {"temperature": 0.2},
        {"max_tokens": 2},
        {"system": "No."},
        {"earlier": earlier},
        {"temperature": 0.0},
    ]
    for change in changes:
        corpus = workspace.create_corpus(cache, conversation, **base | change)
        yield corpus.load()
    yield corpus.get_activations(0).load()

    # Each of these models differs from the shared one in its weights, template or width.
    other_template = {**SHARED_MODEL, "tokenizer_config.json": {"chat_template": _TURNS + _HEADER}}
    other_weights = workspace.write_model("llama", SHARED_MODEL)
    tensors = load_file(other_weights / WEIGHTS_FILE)
    save_file({name: -values for name, values in tensors.items()}, other_weights / WEIGHTS_FILE)
    other_template_file = workspace.convert_model(workspace.write_model("llama", other_template))
    for model_path in (
        other_weights,
        workspace.write_model("llama", other_template),
        other_template_file,
        workspace.write_model("llama", {"config.json": {"rope_scaling": None, "hidden_size": 128}}),
    ):
        corpus = workspace.create_corpus(cache, PROMPTS[:1], model_path=model_path, targets=[1])
        yield corpus.get_activations(1).load()


def run_given_responses(workspace: Workspace) -> Iterator[Any]:
    """Teacher-force given texts, and locate them in templates that alter or drop them."""
    cache = workspace.create_cache()
    responses = ["It may.", "", " a b\ne\u0301 ", "May", "b</s>a", "a", "x\u200b▁"]
    corpus = workspace.create_corpus(cache, responses=responses, targets=[0])
    yield corpus.load()
    yield from _load_rows(corpus, 0, 2)

    # The header of the second template depends on the response, and that of the third on a message.
    templates = [
        _TURNS + _HEADER,
        "{% for m in messages %}{{ '<think></think>' if m.role == 'assistant' "
        "and '</think>' not in m.content }}{{ m.content }} {% endfor %}",
        "{% for m in messages if m.role == 'user' %}{{ m.content }}:"
        "{{ m.content | length }}{% endfor %}",
        "{% for m in messages %}{{ m.content.split('</think>')[-1] }}\n{% endfor %}"
        "<think>{{ '</think>' if not enable_thinking }}",
        "{% for m in messages %}{{ m.content }}{% endfor %}a",
        "{% for m in messages %}{{ m.content }}{% endfor %}<think>",
        None,
    ]
    for template in templates:
        overrides = {**SHARED_MODEL, "tokenizer_config.json": {"chat_template": template}}
        directory = workspace.write_model("llama", overrides)
        if template == templates[0]:
            trimmed = workspace.create_corpus(
                cache, PROMPTS[:2], model_path=directory, responses=[" b ", "a <think>"]
            )
            yield trimmed.load()
        with Model(workspace.convert_model(directory)) as model:
            chat = ChatTokenizer(model)
            for prompt in ("Why ", " "):
                for response in ("a b ", "", "<think>b</think> a", "b</think>a"):
                    for thinking in (False, True):
                        yield chat.encode_conversation(
                            [{"role": "user", "content": prompt}], response, thinking
                        )


def run_reasoning(workspace: Workspace) -> Iterator[Any]:
    """Load responses that follow closed and unclosed reasoning blocks, and continue them."""
    cache = workspace.create_cache()
    generated = workspace.create_corpus(
        cache, thinking=True, temperature=2.0, max_thought_tokens=12, max_tokens=4, targets=[0]
    )
    responses = ["<think>\nb\n</think>\n\nIt may.", "<think>a", "b a"]
    given = workspace.create_corpus(cache, PROMPTS[:3], responses=responses, targets=[_SCORES])
    for corpus in (generated, given):
        yield corpus.load(), corpus.get_scores(_WORDS).load()
        yield from _load_rows(corpus, 0, 2)
    yield workspace.create_corpus(
        cache, PROMPTS[:2], temperature=2.0, max_thought_tokens=12, max_tokens=4
    ).load()
    yield workspace.create_corpus(
        cache, PROMPTS[:2], thinking=True, temperature=2.0, max_thought_tokens=2, max_tokens=4
    ).load()
    yield from _load_rows(TeacherForcing(generated, given), 1)
    specs = [RolloutSpec(0, 2, 3, sample_count=2, stops_at_stored_token=True), RolloutSpec(2, 1, 2)]
    yield from _load_rollouts(Rollouts("job", given, 1, lambda: specs, []), 1)

    markers = [
        (["<think>", "</think>"], "<think>", "</think>"),
        ([], "[THINK]", "[/THINK]"),
        ([], "<think>", "</think>"),
        (
            ["<|START_THINKING|>", "<|END_THINKING|>", "<s>"],
            "<|START_THINKING|>",
            "<|END_THINKING|>",
        ),
        (["<|channel|>", "<|end|>"], "<|channel|>", "<|channel|>final<|message|>"),
    ]
    for control_tokens, opener, closer in markers:
        for template, thinking in (("", False), (opener, False), ("text", True)):
            parser = ReasoningParser(control_tokens, template, thinking)
            yield parser.expects_reasoning, sorted(parser.unknown_markers)
            for header in ("", opener, opener + closer):
                yield parser.has_closed_block(header.encode())
                for texts in (
                    [opener, "a", closer, "b"],
                    ["a", opener],
                    ["a", closer, "b", closer],
                    [closer],
                    [" ", opener[:2]],
                    [],
                ):
                    pieces = [text.encode() for text in texts]
                    yield parser.find_response_start(header.encode(), pieces)
                    yield (
                        parser.is_opener_prefix(b"".join(pieces)),
                        parser.find_leading_opener("".join(texts)),
                    )


def run_scores(workspace: Workspace) -> Iterator[Any]:
    """Score two word lists, during generation and by replay."""
    cache = workspace.create_cache()
    corpus = workspace.create_corpus(cache, temperature=1.5, targets=[_SCORES, 1])
    yield corpus.get_scores(_WORDS).load(), corpus.get_unscorable_words(_WORDS).load()
    yield corpus.get_scores(["B", "c"], strict=True).load()
    yield corpus.get_activations(1, _SCORES, 0).load()
    with corpus.model_handle.load() as model:
        vocabulary = ChatTokenizer(model).vocabulary
        for words in (
            ["A", "a b", "7", " ", "é", "s", "think", "."],
            ["may"],
            ["MAY", "perhaps"],
            [],
        ):
            target_tokens = TargetTokens(vocabulary, words)
            yield target_tokens.unscorable_words
            for text in ("", "a", "a ", "é", "a.", "7", "_", "中"):
                yield target_tokens.select(vocabulary.tokenize_continuation(text))


def run_teacher_forcing(workspace: Workspace) -> Iterator[Any]:
    """Force one model's responses on another model, and on other prompts."""
    cache = workspace.create_cache()
    responses = workspace.create_corpus(cache, temperature=1.5)
    other_model = workspace.create_corpus(
        cache,
        PROMPTS[:5],
        model_path=workspace.write_model(
            "llama", {"config.json": {"rope_scaling": None, "num_hidden_layers": 2}}
        ),
    )
    forcing = TeacherForcing(other_model, responses, [DeferredSetting(int, [0]), 0, _SCORES])
    yield forcing.get_activations(1, 0).load(), forcing.get_scores(_WORDS).load()
    settings: list[dict[str, Any]] = [{}, {"system": "Hm."}, {"thinking": True}]
    for decoding in settings:
        prompts = workspace.create_corpus(cache, PROMPTS[:2], **decoding)
        yield TeacherForcing(prompts, responses).get_activations(1).load()
    other_responses = workspace.create_corpus(cache, PROMPTS[:2])
    yield TeacherForcing(prompts, other_responses).get_activations(1).load()


def run_prompts(workspace: Workspace) -> Iterator[Any]:
    """Load the activations at prompt positions."""
    corpus = workspace.create_corpus(workspace.create_cache(), targets=[1])
    yield from _load_rows(PromptSequences(corpus, [2]), 1, 2)


def run_rollouts(workspace: Workspace) -> Iterator[Any]:
    """Sample rollouts that differ in one field each, in several shards, and replay them."""
    cache = workspace.create_cache()
    corpus = workspace.create_corpus(
        cache, PROMPTS[:3], responses=["a b may a", "b a. May", "a a a"]
    )
    specs = [
        RolloutSpec(1, 3, 5, sample_count=4, tags={"n": 0}),
        RolloutSpec(1, 3, 5, sample_count=4, sample_set=1, tags={"n": 1}),
        RolloutSpec(1, 3, 5, sample_count=2, tags={"n": 2}),
        RolloutSpec(1, 3, 2, sample_count=4, tags={"n": 3}),
        RolloutSpec(1, 3, 5, temperature=0.3, sample_count=4, tags={"n": 4}),
        RolloutSpec(1, 3, 5, " may", sample_count=4, tags={"n": 5}),
        RolloutSpec(0, 0, 3, (97, 98), 0.0, tags={"n": 6}),
        RolloutSpec(0, 4, 0, " a b", tags={"n": 7}),
        *(
            RolloutSpec(2, anchor, 3, sample_count=4, stops_at_stored_token=True, tags={"n": 8})
            for anchor in (0, 1, 2)
        ),
        RolloutSpec(1, 3, 5, sample_count=4, tags={"n": 9}),
    ]
    rollouts = Rollouts("job", corpus, 5, lambda: specs, [_SCORES])
    yield from _load_rollouts(rollouts, 2)
    yield rollouts.get_scores(_WORDS).load()
    yield from _load_rollouts(
        Rollouts("job", corpus, 6, lambda: specs[:1], [0], truncate_to_context=False), 0
    )
    yield from _load_rollouts(Rollouts("job", corpus, 5, list, []), 0)

    config = {"rope_scaling": None, "max_position_embeddings": 36}
    short_model = workspace.write_model("llama", {"config.json": config})
    corpus = workspace.create_corpus(cache, PROMPTS[:1], model_path=short_model, max_tokens=3)
    long_specs = [RolloutSpec(0, 2, 40, (9, 8), sample_count=2)]
    yield from _load_rollouts(Rollouts("job", corpus, 5, lambda: long_specs, [0]), 0)


def run_edits(workspace: Workspace) -> Iterator[Any]:
    """Add and replace activations, beside unedited requests with the same tokens."""
    vector = np.arange(WIDTH, dtype=np.float32) / 8 - 3
    edit_lists = [
        (),
        (Edit(0, 1, vector),),
        (Edit(0, 1, -vector),),
        (Edit(0, 0, vector),),
        (Edit(1, 1, vector),),
        (Edit(0, 1, vector, replaces=True),),
        (Edit(1, 0, vector), Edit(1, 0, vector[::-1]), Edit(0, 2, vector), Edit(11, 1, vector)),
        (Edit(2, 1, vector, replaces=True), Edit(2, 1, vector[::-1]), Edit(3, 0, vector)),
        (),
    ]
    cache = workspace.create_cache()
    corpus = workspace.create_corpus(cache, PROMPTS[:1], responses=["a b may"])
    specs = [RolloutSpec(0, 2, 10, (64, 65), 2.0, 2, edits=edits) for edits in edit_lists]
    rollouts = Rollouts("job", corpus, 0, lambda: specs, [1])
    yield from _load_rollouts(rollouts, 1, 2)
    _remove_activations(cache)
    yield rollouts.get_activations(1, _SCORES).load()
    requests = [Request("edit", [1, 2], [3, 4], 10, edits=edits) for edits in edit_lists[::-1]]
    requests.append(Request("continuation", [1, 2, 3, 4, 5], [6]))
    with corpus.model_handle.load() as model:
        yield from list_outputs(model, requests, [2], max_slot_count=2)


def run_patching(workspace: Workspace) -> Iterator[Any]:
    """Patch several batches of pairs, some of which are unusable."""
    patches = PatchSpec(1), PatchSpec(3), PatchSpec(2, (0.3, 0.7)), PatchSpec(2, is_self_patch=True)
    designs: list[tuple[str, str, str | tuple[int, ...], tuple[PatchSpec, ...]]] = [
        ("Yes?", "No!?", "It is", patches),
        ("Long", "Longer", "It is", patches),
        ("Yes?", "Eh!?", (97, 32, 98), patches[::-1]),
        ("A", "B", "x", patches),
        ("C", "D", "x.", patches[1:3]),
        ("E", "F", "So ", (PatchSpec(1, (0.6, 1.0)), PatchSpec(1, (0.0, 0.5)))),
        ("G", "H", "", ()),
    ]
    pairs = [
        PromptPair(
            ([{"role": "user", "content": first}], [{"role": "user", "content": second}]),
            prefix,
            specs,
        )
        for first, second, prefix, specs in designs
    ]
    model_handle = workspace.create_corpus(workspace.create_cache()).model_handle
    for choice in (WordChoice(("a", "b")), WordChoice(("a",), " b"), WordChoice(("z",))):
        # The logarithm comes from libm, so its last digits may vary by machine.
        yield PatchedRuns("job", model_handle, choice, lambda: pairs).load().round(5)


def _load_rows(source: SequenceSource, *targets: CaptureTarget) -> Iterator[np.ndarray]:
    yield source.get_activations(*targets).load()
    yield source.get_activations(targets[0], include_reasoning=True).load()


def _load_rollouts(rollouts: Rollouts, *targets: CaptureTarget) -> Iterator[Any]:
    tables = rollouts.load()
    yield tables.specs, tables.tokens, rollouts.get_activations(*targets).load()


def _remove_activations(cache: Cache) -> None:
    for shard in list(cache.list_entries(ACTIVATIONS_NAMESPACE)):
        cache.remove_entry(ACTIVATIONS_NAMESPACE, shard)
