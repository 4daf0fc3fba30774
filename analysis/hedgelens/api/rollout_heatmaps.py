"""`ModelRun.estimate_heatmap`: the model's own probability of an event, by anchor and offset."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from hedgelens.api.rollout_sampling import RolloutSampler
from hedgelens.api.run_arguments import ResponseId
from hedgelens.arguments import validate_arguments
from hedgelens.errors import InputError
from hedgelens.inference.branches import Branches
from hedgelens.inference.corpus import Corpus
from hedgelens.probing.branch_estimator import BranchEstimator, ProbabilityEstimates, mark_events
from hedgelens.probing.events import EventSpec, find_event_positions
from hedgelens.probing.tokens import get_response_values
lazy from hedgelens.backend.chat_tokenizer import ChatTokenizer
lazy from hedgelens.reporting import notebook

MAX_LOOKAHEAD = 64
_MIN_PATTERN_LOOKAHEAD = 4


class RolloutHeatmap:
    """The probability of an event at temperature 1, at every anchor of some responses.

    Attributes:
        offsets: The largest offset.
        lookahead: The number of tokens after an event's first on which it is matched.
    """

    def __init__(
        self, estimators: dict[str, BranchEstimator], event_spec: EventSpec, lookahead: int
    ) -> None:
        self._estimators, self._event_spec = estimators, event_spec
        self.offsets, self.lookahead = next(iter(estimators.values())).max_offset, lookahead

    @functools.cached_property
    def cells(self) -> pd.DataFrame:
        """A row per `id`, `anchor` and `offset`, with `probability` and `standard_error`."""
        tables = []
        for prompt_id, estimator in self._estimators.items():
            estimates = estimator.estimate_heatmap()
            anchors, columns = np.indices(estimates.probability.shape).reshape(2, -1)
            tables.append(_build_table(estimates, id=prompt_id, anchor=anchors, offset=columns + 1))
        return pd.concat(tables, ignore_index=True)

    @validate_arguments
    def estimate_window(
        self, first_offset: int = 1, last_offset: int | None = None
    ) -> pd.DataFrame:
        """Return the probability of any event from `first_offset` to `last_offset`, inclusive.

        The default is all offsets. The result has a row per `id` and `anchor`, with `probability`
        and `standard_error`.
        """
        if last_offset is None:
            last_offset = self.offsets
        if not 1 <= first_offset <= last_offset <= self.offsets:
            raise InputError(
                f"estimate_window: the offsets are {first_offset} to {last_offset}; expected a "
                f"range within 1 to {self.offsets}."
            )
        tables = []
        for prompt_id, estimator in self._estimators.items():
            estimates = estimator.estimate_window(first_offset, last_offset)
            anchors = np.arange(len(estimates.probability))
            tables.append(_build_table(estimates, id=prompt_id, anchor=anchors))
        return pd.concat(tables, ignore_index=True)

    @validate_arguments
    def plot(self, id: ResponseId) -> Any:
        """Return an Altair chart of the heatmap of response `id` over its text."""
        if id not in self._estimators:
            raise InputError(f"plot: this heatmap has no response with the id {id!r}.")
        estimator = self._estimators[id]
        pieces = estimator.response.pieces
        return notebook.plot_response_heatmap(
            estimator.estimate_heatmap().probability.clip(0, 1),
            pieces,
            find_event_positions(pieces, self._event_spec),
            pd.DataFrame(columns=["target", "anchor", "length"], dtype=int),
        )

    def __repr__(self) -> str:
        return f"<RolloutHeatmap of {len(self._estimators)} responses, offsets 1 to {self.offsets}>"


def estimate_rollout_heatmap(
    sampler: RolloutSampler,
    ids: Sequence[str] | None,
    event_spec: EventSpec,
    *,
    offsets: int,
    branch_count: int,
    lookahead: int | None,
    sample_set: int,
) -> RolloutHeatmap:
    """Sample or read the branches of the responses `ids`. See `ModelRun.estimate_heatmap`."""
    corpus = sampler.corpus
    all_ids, lengths = corpus.prompts["id"].tolist(), corpus.get_row_counts(include_reasoning=False)
    selected_indices = sampler.find_response_indices(all_ids if ids is None else ids)
    indices = [index for index in dict.fromkeys(selected_indices) if lengths[index]]
    if not indices:
        raise InputError("estimate_heatmap: the selected responses have no tokens; expected some.")
    create_branches = functools.partial(
        Branches,
        "heatmap",
        corpus,
        sampler.seed,
        indices,
        [event_spec.words],
        branch_count=branch_count,
        sample_set=sample_set,
    )
    if lookahead is None and event_spec.pattern:
        lookahead = _find_pattern_lookahead(corpus, indices, event_spec)
    elif lookahead is None:
        stored_paths = create_branches(branch_length=offsets).stored_paths
        unscorable_words = stored_paths.get_unscorable_words(event_spec.words).load()
        lookahead = _count_max_tokens(corpus, unscorable_words)
    branches = create_branches(branch_length=offsets + lookahead)
    responses = branches.load()
    for rollouts in branches.records:
        sampler.on_rollouts(rollouts)
    estimators = {
        all_ids[index]: BranchEstimator(responses[index], event_spec, lookahead)
        for index in indices
    }
    return RolloutHeatmap(estimators, event_spec, lookahead)


def _build_table(estimates: ProbabilityEstimates, **columns: Any) -> pd.DataFrame:
    values = {name: array.ravel() for name, array in estimates._asdict().items()}
    return pd.DataFrame(columns | values)


def _count_max_tokens(corpus: Corpus, words: Sequence[str]) -> int:
    """Return the most tokens of a usual spelling of one of `words`.

    As a lookahead, that also covers the token which shows that the word has ended.
    """
    if not words:
        return 0
    spellings = [
        space + spelling
        for word in map(str.strip, words)
        for spelling in (word, word[0].upper() + word[1:])
        for space in ("", " ")
    ]
    with corpus.model_handle.load() as model:
        vocabulary = ChatTokenizer(model).vocabulary
        return max(len(vocabulary.tokenize_continuation(text)) for text in spellings)


def _find_pattern_lookahead(corpus: Corpus, indices: Sequence[int], event_spec: EventSpec) -> int:
    """Return the smallest lookahead from the minimum up that finds every stored match."""
    stored_pieces = get_response_values(corpus.load(), "pieces")
    lookahead = _MIN_PATTERN_LOOKAHEAD
    for pieces in (stored_pieces[index] for index in indices):
        for position in find_event_positions(pieces, event_spec):
            while not mark_events(pieces, range(position, position + 1), event_spec, lookahead)[0]:
                lookahead += 1
    if lookahead > MAX_LOOKAHEAD:
        raise InputError(
            f"estimate_heatmap: a match of `pattern` in the responses needs {lookahead} tokens "
            f"after its first; expected at most {MAX_LOOKAHEAD}. Match only the event's start."
        )
    return lookahead
