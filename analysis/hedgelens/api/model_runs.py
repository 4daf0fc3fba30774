"""A run whose model is available for rollouts and replays."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stderr
from typing import Annotated

import numpy as np
import pandas as pd
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from hedgelens.api.patched_activations import PatchedActivations
from hedgelens.api.rollout_heatmaps import MAX_LOOKAHEAD, RolloutHeatmap, estimate_rollout_heatmap
from hedgelens.api.rollout_sampling import (
    Anchors,
    ResponseIds,
    RolloutSampler,
    Seed,
    build_event_spec,
)
from hedgelens.api.run_arguments import Edits, Forced, Layers, ResponseId
from hedgelens.api.runs import Run
from hedgelens.arguments import Pattern, Text, Words, validate_arguments
from hedgelens.inference.corpus import Corpus
from hedgelens.inference.position_patching import compute_patching_grid
from hedgelens.inference.rollouts import Rollouts, RolloutSpec
from hedgelens.inference.teacher_forcing import PromptSequences
from hedgelens.inference.top_tokens import compute_top_tokens
from hedgelens.probing.word_lists import HEDGES
from hedgelens.progress import get_log_stream
from hedgelens.threads import limit_threads

MAX_SAMPLES = 100_000


@contextmanager
def configure_inference(thread_count: int | None) -> Iterator[None]:
    """Limit the threads, and send libraries' messages, such as download bars, to the log stream."""
    with limit_threads(thread_count), redirect_stderr(get_log_stream()):
        yield


class _CachedActivations(Mapping[int, np.ndarray]):
    """Activations by layer. Each lookup reads the cache, and replays what is missing."""

    def __init__(self, corpus: Corpus, layers: list[int], thread_count: int | None) -> None:
        self._corpus, self._layers, self._thread_count = corpus, layers, thread_count

    def __getitem__(self, layer: int) -> np.ndarray:
        with configure_inference(self._thread_count):
            return self._corpus.get_activations(layer, include_reasoning=True).load()

    def __iter__(self) -> Iterator[int]:
        return iter(self._layers)

    def __len__(self) -> int:
        return len(self._layers)


class ModelRun(Run):
    """The result of `capture`. Every later use of the model runs with `thread_count` threads.

    `on_rollouts` is called with every set of rollouts that a method uses.
    """

    def __init__(
        self,
        corpus: Corpus,
        layers: list[int],
        seed: int,
        thread_count: int | None = None,
        on_rollouts: Callable[[Rollouts], None] = lambda rollouts: None,
    ) -> None:
        self._corpus, self._seed, self._thread_count = corpus, seed, thread_count
        self._on_rollouts = on_rollouts
        responses = corpus.load()
        prompts = corpus.prompts.assign(
            prompt_tokens=[tokens.tolist() for tokens in responses["prompt_tokens"]],
            response="",
            unclosed_thought=responses["unclosed_thought"],
        )
        model = {key: corpus.model_handle.metadata[key] for key in ("name", "identity", "layers")}
        activations = _CachedActivations(corpus, layers, thread_count)
        super().__init__(prompts, responses, activations, model)

    def get_response_activations(self, layer: int) -> np.ndarray:
        self._check_layer(layer)
        with configure_inference(self._thread_count):
            return self._corpus.get_activations(layer).load()

    @validate_arguments
    def prompt_activations(self, layer: int) -> np.ndarray:
        """Return float32 of shape `(prompt_token_count, width)`, in the order of `prompts`.

        Row i has read prompt token i.
        """
        self._check_layer(layer)
        with configure_inference(self._thread_count):
            return PromptSequences(self._corpus, self.layers).get_activations(layer).load()

    @validate_arguments
    def get_top_tokens(
        self, id: ResponseId, count: PositiveInt = 10, layer: int | None = None
    ) -> pd.DataFrame:
        """Return the most probable tokens at each position of a response, at temperature 1.

        Args:
            id: The id of the prompt.
            count: The number of tokens for each position.
            layer: Any layer of the model. Its output is decoded by the final norm and the output
                matrix, which is the logit lens. By default, the model's own logits are used.

        Returns:
            The columns `position` (as in `tokens`), `rank` (from 1), `token`, `piece` and
            `probability`.
        """
        with self._open_sampler("get_top_tokens") as sampler:
            [index] = sampler.find_response_indices([str(id)])
            return compute_top_tokens(self._corpus, index, count, layer)

    @validate_arguments
    def patch_activations(
        self,
        source: ResponseId,
        target: ResponseId,
        tokens: tuple[Text | int, Text | int],
        *,
        forced: Forced = "",
    ) -> PatchedActivations:
        """Copy each activation of one prompt into another, one layer and position at a time.

        Args:
            source: The id of the prompt that supplies the activations.
            target: The id of the prompt that is patched. It must have as many tokens as `source`.
            tokens: The texts or ids of two tokens that could come next. A patch is measured by the
                logit of the first minus that of the second.
            forced: Text, pieces or token ids that follow both prompts, before `tokens`.
        """
        with self._open_sampler("patch_activations") as sampler:
            source_index, target_index = sampler.find_response_indices([str(source), str(target)])
            grid = compute_patching_grid(self._corpus, source_index, target_index, tokens, forced)
        return PatchedActivations(grid)

    @validate_arguments
    def fork(
        self,
        id: ResponseId,
        anchor: int,
        max_tokens: NonNegativeInt = 0,
        *,
        forced: Forced = "",
        samples: Annotated[int, Field(ge=1, le=MAX_SAMPLES)] = 1,
        temperature: NonNegativeFloat = 1.0,
        edits: Edits = (),
        words: Words = HEDGES,
        layers: Layers = (),
    ) -> pd.DataFrame:
        """Sample rollouts that continue a response.

        Args:
            id: The id of the prompt.
            anchor: The number of response tokens to keep.
            max_tokens: The most tokens to generate after `forced`.
            forced: Text, pieces or token ids that start each rollout.
            samples: The number of rollouts.
            temperature: The sampling temperature; 0 is greedy.
            edits: Activation edits, whose anchors count from `anchor`.
            words: The words whose total probability is the column `mass`.
            layers: Each adds a column `layer_N` with the activation that predicted the token.

        Returns:
            A row per sample and token.
        """
        template = RolloutSpec(0, 0, max_tokens, forced, temperature, samples, edits=tuple(edits))
        with self._open_sampler("fork") as sampler:
            return sampler.fork(str(id), anchor, template, sorted(words), list(layers))

    @validate_arguments
    def sample_rollouts(
        self,
        anchors: Anchors,
        max_tokens: NonNegativeInt = 8,
        *,
        samples: Annotated[int, Field(ge=1, le=MAX_SAMPLES)] = 32,
        seed: Seed = 0,
        forced: Forced = "",
        temperature: NonNegativeFloat = 1.0,
        edits: Edits = (),
        words: Words | None = None,
        pattern: Pattern | None = None,
        layers: Layers = (),
    ) -> pd.DataFrame:
        """Sample rollouts from many anchors in one batch.

        Args:
            anchors: A frame with the columns `id` and `anchor`, or such pairs.
            max_tokens, samples, forced, temperature, edits, layers: As for `fork`, at each anchor.
            seed: Another value gives independent samples. With 0 they are those of `fork`.
            words, pattern: At most one definition of the events. The default is the hedges.

        Returns:
            A row per anchor, sample and token: `id`, `anchor`, the columns of `fork`, `event` (an
            event starts at the token) and `ended` (the model ended its turn in this rollout). A
            rollout that ended before its first token has one row, whose `token` is -1.
        """
        event_spec = build_event_spec("sample_rollouts", words, pattern)
        template = RolloutSpec(
            0, 0, max_tokens, forced, temperature, samples, sample_set=seed, edits=tuple(edits)
        )
        with self._open_sampler("sample_rollouts") as sampler:
            return sampler.sample(anchors, template, event_spec, list(layers))

    @validate_arguments
    def estimate_heatmap(
        self,
        ids: ResponseIds | None = None,
        *,
        words: Words | None = None,
        pattern: Pattern | None = None,
        offsets: Annotated[int, Field(ge=1, le=200)] = 8,
        branch_count: Annotated[int, Field(ge=1, le=MAX_SAMPLES)] = 8,
        lookahead: Annotated[int, Field(ge=0, le=MAX_LOOKAHEAD)] | None = None,
        seed: Seed = 0,
    ) -> RolloutHeatmap:
        """Estimate the probability of an event at every anchor and offset, at temperature 1.

        Args:
            ids: The responses. The default is all.
            words, pattern: At most one definition of the events. The default is the hedges.
            offsets: The largest offset.
            branch_count: An anchor has this many branches, times the probability of departing from
                the stored token. Four times as many halve the standard errors.
            lookahead: The number of tokens after an event's first on which it is matched. The
                default is 0 if each of `words` is one token, and else the longest one's token
                count. For a pattern it is 4, or as many as a match in the responses needs.
            seed: Another value gives independent branches.
        """
        event_spec = build_event_spec("estimate_heatmap", words, pattern)
        with self._open_sampler("estimate_heatmap") as sampler:
            return estimate_rollout_heatmap(
                sampler,
                None if ids is None else list(ids),
                event_spec,
                offsets=offsets,
                branch_count=branch_count,
                lookahead=lookahead,
                sample_set=seed,
            )

    @contextmanager
    def _open_sampler(self, caller: str) -> Iterator[RolloutSampler]:
        with configure_inference(self._thread_count):
            yield RolloutSampler(caller, self._corpus, self._seed, self._on_rollouts)
