"""The parts of the job for steering, ablation, patching by position and top tokens."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from hedgelens.backend.requests import Ablation, AnyEdit, Edit, Request, Steering
from hedgelens.inference.behaviour.workspace import PROMPTS, Workspace, list_outputs
from hedgelens.inference.corpus import Corpus
from hedgelens.inference.position_patching import compute_patching_grid
from hedgelens.inference.rollouts import Rollouts, RolloutSpec
from hedgelens.inference.teacher_forcing import PromptSequences
from hedgelens.inference.top_tokens import compute_top_tokens
from hedgelens.models.random_models import WIDTH

_VECTOR = np.arange(WIDTH, dtype=np.float32) / 8 - 3
_DIRECTION = np.arange(WIDTH, dtype=np.float32) % 7 - 2
_EDIT_LISTS: list[tuple[AnyEdit, ...]] = [
    (),
    (Steering(1, _VECTOR),),
    (Ablation(1, _VECTOR),),
    (Edit(-2, 0, _VECTOR), Edit(-1, 2, _VECTOR), Edit(2, 0, _VECTOR, replaces=True)),
    (Edit(-3, 0, _VECTOR), Ablation(0, _DIRECTION, (-3, 1)), Steering(2, _VECTOR, (3,))),
    (Steering(0, _VECTOR), Ablation(0, _DIRECTION), Steering(0, _DIRECTION, (-1, 0, 2))),
    (Steering(1, _VECTOR),),
]


def run_steering(workspace: Workspace) -> Iterator[Any]:
    """Generate, replay and continue responses that have one prompt and differ in their edits."""
    for responses in (None, ["a b may"] * len(_EDIT_LISTS)):
        corpus = _create_edited_corpus(workspace, ["Why?"] * len(_EDIT_LISTS), responses)
        yield corpus.load(), corpus.get_activations(0).load(), corpus.get_activations(2).load()
    yield PromptSequences(corpus, ()).get_activations(1).load()
    specs = [RolloutSpec(0, 1, 3, (64,), 2.0, 2, edits=edits) for edits in _EDIT_LISTS]
    specs += [RolloutSpec(index, index % 3, 2, sample_count=2) for index in range(1, 6)]
    specs.append(RolloutSpec(5, 1, 2, edits=_EDIT_LISTS[2]))
    rollouts = Rollouts("job", corpus, 0, lambda: specs, [2])
    yield rollouts.load().tokens, rollouts.get_activations(2).load()
    yield rollouts.get_activations(1).load()
    requests = [Request("edit", range(12), (), 5, edits=edits) for edits in _EDIT_LISTS * 2]
    with corpus.model_handle.load() as model:
        yield from list_outputs(model, requests, [2], max_slot_count=3)


def run_position_patching(workspace: Workspace) -> Iterator[Any]:
    """Patch between prompts with and without edits."""
    corpus = _create_edited_corpus(workspace, ["Is it?", "Is he?", "Is it?"])
    for grid in (
        compute_patching_grid(corpus, 0, 1, ("a", 65)),
        compute_patching_grid(corpus, 2, 0, (66, " b"), "so"),
    ):
        yield vars(grid)


def run_top_tokens(workspace: Workspace) -> Iterator[Any]:
    """Rank tokens by the logits and by the logit lens, for responses with and without edits."""
    corpus = _create_edited_corpus(workspace, ["Why?", "How?"], ["a b", "may a"])
    yield compute_top_tokens(corpus, 0, 999, None), compute_top_tokens(corpus, 1, 3, None)
    yield compute_top_tokens(corpus, 0, 2, 0), compute_top_tokens(corpus, 1, 3, 1)


def _create_edited_corpus(
    workspace: Workspace, texts: Sequence[str], responses: Sequence[str] | None = None
) -> Corpus:
    """Return a corpus in a new cache, whose prompt i has the edits `_EDIT_LISTS[i]`."""
    prompts = PROMPTS[: len(texts)].assign(prompt=texts)
    edits = _EDIT_LISTS[: len(texts)]
    return workspace.create_corpus(
        workspace.create_cache(), prompts, responses=responses, edits=edits
    )
