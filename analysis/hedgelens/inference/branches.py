"""Cached branches off stored responses, for `hedgelens.probing.branch_estimator`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from hedgelens.backend.capture_targets import SCORE_COLUMNS, TokenScores
from hedgelens.cache.deferred import (
    DeferredInput,
    Setting,
    derive_setting,
    describe_argument,
    resolve_setting,
)
from hedgelens.cache.hashing import derive_seed
from hedgelens.cache.stages import Input
from hedgelens.inference.code_keys import Part, get_part_keys
from hedgelens.inference.corpus import Corpus
from hedgelens.inference.rollouts import Rollouts, RolloutSpec
from hedgelens.probing.branch_estimator import BranchedResponse, TargetScores, draw_branch_counts
from hedgelens.probing.tokens import get_response_values

type _WordList = tuple[str, ...]

_PLACEHOLDER_TOKEN_ID = 0  # forced last, to score the step before it; it is never read


class _Path(NamedTuple):
    """One sample of a `Rollouts`. `rows` indexes its scores."""

    response_index: int
    anchor: int
    token_ids: tuple[int, ...]
    pieces: list[bytes]
    rows: slice


class Branches(Input[dict[int, BranchedResponse]]):
    """The branches off some responses of `corpus`, by response index. Empty ones are omitted.

    One run of the model scores all of `word_lists`. The branches' tokens depend neither on those
    nor on which other responses are selected, so other lists cost only a replay.

    Args:
        name: The prefix of the names of its records.
        corpus: The responses.
        seed: The seed of the corpus's rollouts.
        response_indices: The responses to branch off.
        word_lists: The word lists whose target tokens are scored.
        branch_length: The number of tokens of a branch: the largest offset plus the lookahead.
        branch_count: The number of branches of an anchor whose stored token has probability 0.
        sample_set: Another value gives independent branches.

    Attributes:
        stored_paths: The responses, as forced rollouts.
        records: All of its rollouts, in the order in which they are computed.
    """

    def __init__(
        self,
        name: str,
        corpus: Corpus,
        seed: int,
        response_indices: Setting[Sequence[int]],
        word_lists: Setting[Sequence[_WordList]],
        *,
        branch_length: int,
        branch_count: int = 8,
        sample_set: int = 0,
    ) -> None:
        self.name, self._corpus, self._seed = name, corpus, seed
        self._response_indices = response_indices
        self._target_setting = derive_setting(_build_target, word_lists)
        self._branch_length, self._branch_count = branch_length, branch_count
        # Independent of the plain rollouts with the same `sample_set`.
        self._sample_set = derive_seed("branches", sample_set)
        self.stored_paths = self._create_rollouts(
            "stored", self._build_stored_specs, response_indices
        )
        self._sampled = self._create_rollouts("sampled", self._build_specs, self.stored_paths)
        self._endings = self._create_rollouts("endings", self._build_ending_specs, self._sampled)
        self.records = self.stored_paths, self._sampled, self._endings

    def get_identity(self) -> dict[str, Any]:
        return {
            "behaviour": get_part_keys([Part.BRANCHES]),
            "settings": [self._branch_length, self._branch_count],
            "rollouts": [rollouts.get_identity() for rollouts in self.records],
            "scores": self._sampled.get_activations(self._target).get_identity(),
        }

    def get_signature(self) -> tuple[Any, ...]:
        deferred = map(describe_argument, (self._response_indices, self._target_setting))
        sampling = self._branch_length, self._branch_count, self._sample_set
        return *super().get_signature(), *deferred, *sampling

    def list_stored_inputs(self) -> list[Input]:
        scores = [
            DeferredInput(f"{item.name}-scores", self._target_setting, item.get_activations, [item])
            for item in self.records
        ]
        return [*self.records, *scores]

    def load(self) -> dict[int, BranchedResponse]:
        stored_scores, sampled_scores, ending_scores = map(self._load_scores, self.records)
        final_scores = {
            (path.response_index, path.anchor, path.token_ids[:-1]): ending_scores[path.rows][-1]
            for path in _list_paths(self._endings)
        }
        paths_by_response: dict[int, list[_Path]] = {}
        for path in _list_paths(self._sampled):
            paths_by_response.setdefault(path.response_index, []).append(path)

        responses = {}
        for stored_path in _list_paths(self.stored_paths):
            paths = paths_by_response[stored_path.response_index]
            scores = np.zeros((len(paths), self._branch_length, self._target.column_count))
            for index, path in enumerate(paths):
                length = len(path.token_ids)
                scores[index, :length] = sampled_scores[path.rows]
                if length < self._branch_length:
                    final_row = final_scores[path.response_index, path.anchor, path.token_ids]
                    columns = self._target.probability_columns
                    scores[index, length, columns] = final_row[columns]
            responses[stored_path.response_index] = BranchedResponse(
                stored_path.pieces,
                _compute_token_probabilities(stored_scores[stored_path.rows]),
                self._branch_count,
                self._branch_length,
                np.array([path.anchor for path in paths]),
                [path.pieces for path in paths],
                self._split_scores(stored_scores[stored_path.rows]),
                self._split_scores(scores),
            )
        return responses

    @property
    def _target(self) -> TokenScores:
        return resolve_setting(self._target_setting)

    def _create_rollouts(
        self, suffix: str, build_specs: Callable[[], Iterable[RolloutSpec]], dependency: object
    ) -> Rollouts:
        return Rollouts(
            f"{self.name}-{suffix}",
            self._corpus,
            self._seed,
            build_specs,
            [self._target_setting],
            dependencies=[dependency] if isinstance(dependency, Input) else [],
            truncate_to_context=False,
        )

    def _build_stored_specs(self) -> Iterator[RolloutSpec]:
        token_ids = get_response_values(self._corpus.load(), "tokens")
        for response_index in sorted(set(resolve_setting(self._response_indices))):
            if token_ids[response_index]:
                yield RolloutSpec(response_index, 0, forced=tuple(token_ids[response_index]))

    def _build_specs(self) -> Iterator[RolloutSpec]:
        scores = self._load_scores(self.stored_paths)
        for path in _list_paths(self.stored_paths):
            prompt_id = self._corpus.prompts["id"][path.response_index]
            rng = np.random.default_rng(derive_seed(self._seed, prompt_id, self._sample_set))
            probabilities = _compute_token_probabilities(scores[path.rows])
            counts = draw_branch_counts(probabilities, self._branch_count, rng)
            for anchor in np.flatnonzero(counts).tolist():
                yield RolloutSpec(
                    path.response_index,
                    anchor,
                    self._branch_length,
                    sample_count=int(counts[anchor]),
                    sample_set=self._sample_set,
                    excludes_stored_token=anchor < len(path.token_ids),
                )

    def _build_ending_specs(self) -> Iterator[RolloutSpec]:
        """Force each branch that ended, since a rollout stores no scores for its ending step."""
        endings = {
            (path.response_index, path.anchor, path.token_ids)
            for path in _list_paths(self._sampled)
            if len(path.token_ids) < self._branch_length
        }
        for response_index, anchor, token_ids in sorted(endings):
            yield RolloutSpec(response_index, anchor, forced=(*token_ids, _PLACEHOLDER_TOKEN_ID))

    def _load_scores(self, rollouts: Rollouts) -> np.ndarray:
        return rollouts.get_activations(self._target).load()

    def _split_scores(self, scores: np.ndarray) -> dict[_WordList, TargetScores]:
        target = self._target
        word_lists = target.words, *target.other_word_lists
        return {
            words: TargetScores(scores[..., column], scores[..., column + 1].astype(bool))
            for words, column in zip(word_lists, target.probability_columns, strict=True)
        }


def _build_target(word_lists: Sequence[_WordList]) -> TokenScores:
    first_list, *other_lists = word_lists or [()]
    return TokenScores(first_list, tuple(other_lists))


def _compute_token_probabilities(scores: np.ndarray) -> np.ndarray:
    """Round to float32, so that the last bit of a machine's `exp` does not reach the result."""
    log_probabilities = scores[:, SCORE_COLUMNS.index("log_probability")].astype(float)
    return np.exp(log_probabilities.clip(max=0)).astype(np.float32).astype(float)


def _list_paths(rollouts: Rollouts) -> Iterator[_Path]:
    tokens, lengths = rollouts.load().tokens, iter(rollouts.get_row_counts(True).tolist())
    token_ids, pieces = tokens["token"].tolist(), tokens["piece"].tolist()
    start = 0
    for spec in rollouts.specs:
        for _ in range(spec.sample_count):
            rows = slice(start, start + next(lengths))
            yield _Path(
                spec.response_index, spec.anchor, tuple(token_ids[rows]), pieces[rows], rows
            )
            start = rows.stop
