"""`hedgelens.capture`: responses and activations without a study."""

from pathlib import Path
from typing import Any

from hedgelens.api.model_runs import ModelRun, configure_inference
from hedgelens.api.run_arguments import EditsById, LayersOrAll, list_prompt_edits
from hedgelens.arguments import Text, validate_arguments
from hedgelens.cache.entries import RESPONSES_NAMESPACE, Cache
from hedgelens.config.project import find_project
from hedgelens.config.settings import Decoding, ModelSettings, validate_settings
from hedgelens.datasets.prompts import convert_prompts, resolve_given_responses
from hedgelens.errors import InputError
from hedgelens.inference.corpus import Corpus
from hedgelens.inference.model_handle import ModelHandle
from hedgelens.progress import log_once


@validate_arguments
def capture(
    model: Text | Path,
    prompts: Any,
    layers: LayersOrAll,
    max_tokens: int = 200,
    *,
    responses: Any = None,
    edits: EditsById | None = None,
    weights: str = "q8_0",
    temperature: float = 0.0,
    seed: int = 0,
    cache: Text | Path | None = None,
    revision: str | None = None,
    system: Text | None = None,
    thinking: bool = False,
    max_thought_tokens: int = 1024,
    threads: int | None = None,
) -> ModelRun:
    """Generate a response to each prompt, and capture its activations. Cached ones are reused.

    Args:
        model: A hub repository, `REPO:QUANT`, a `.gguf` file or a directory of safetensors.
        prompts: A list of texts or conversations, a dict of them by id, or a table like that of
            `read_prompts`.
        layers: The layers to capture, or "all".
        max_tokens: The most response tokens to generate, without the reasoning block.
        responses: Texts, or the name of a column, to teacher-force in place of generating.
        edits: `Edit`, `Steering` and `Ablation` objects for every prompt, or a dict of them by id.
            They also apply in the run's replays and rollouts.
        weights: The weight type to which a safetensors model is converted.
        temperature: The sampling temperature; 0 is greedy.
        seed: The seed of sampled responses and of rollouts.
        cache: The cache directory. The default is the project's, or `./cache` outside a project.
        revision: The revision of a hub repository.
        system: A system message for every prompt.
        thinking: Whether the chat template enables a reasoning block.
        max_thought_tokens: The most tokens of a reasoning block.
        threads: The number of CPU threads, for this call and for the run's rollouts and replays.
    """
    model_options = {"name": str(model), "revision": revision, "weights": weights}
    decoding_options = {
        "max_tokens": max_tokens,
        "temperature": temperature,
        "system": system,
        "thinking": thinking,
        "max_thought_tokens": max_thought_tokens,
    }
    with configure_inference(threads):
        store = Cache(resolve_cache_directory(cache))
        model_handle = ModelHandle(
            validate_settings(ModelSettings, model_options, "capture"), Path.cwd(), store
        )
        decoding = validate_settings(Decoding, decoding_options, "capture")
        table = convert_prompts(prompts, responses if isinstance(responses, str) else None)
        texts = resolve_given_responses(table, responses, "`responses`")
        prompt_edits = list_prompt_edits(edits, table["id"].tolist())
        if isinstance(layers, str):
            sorted_layers = list(range(model_handle.layer_count))
        else:
            sorted_layers = sorted(set(layers))
        corpus = Corpus("answers", model_handle, store, table, decoding, seed, texts, prompt_edits)
        corpus = corpus.with_capture_targets(lambda: sorted_layers)
        run = ModelRun(corpus, sorted_layers, seed, threads)
        corpus.get_activations(*sorted_layers).ensure_cached()
        model_handle.check_and_record_identity()
    return run


def resolve_cache_directory(cache: str | Path | None) -> Path:
    """Return `cache` as an absolute path or, for `None`, the default cache directory.

    The default is the project's cache, or `./cache` outside a project. A `./cache` that already
    holds responses takes precedence, because a model may not generate the same text again.
    """
    if cache is not None:
        return Path(cache).expanduser().absolute()
    local_cache = Path.cwd() / "cache"
    try:
        project_cache = find_project() / "cache"
    except InputError:
        return local_cache
    if local_cache.resolve() == project_cache.resolve() or not Cache(local_cache).list_entries(
        RESPONSES_NAMESPACE
    ):
        return project_cache
    log_once(
        f"Using {local_cache}, which already holds responses, and not the project's cache. To "
        f"merge them, copy its contents into {project_cache} without overwriting, then remove it."
    )
    return local_cache
