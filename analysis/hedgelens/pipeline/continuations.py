"""The model's own probability of an event ahead, estimated from rollouts at temperature 1."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from hedgelens.inference.rollouts import RolloutTables
from hedgelens.probing.tokens import get_response_values
from hedgelens.probing.word_lists import find_word_tokens

_PREFIX_TOKEN_COUNT = 40  # tokens before a rollout that can affect whether its word is an event


@dataclass(frozen=True)
class Continuations:
    """The rollouts from one anchor. Each array has shape `(sample_count, offset_count)`.

    `is_event` is an unbiased but noisy estimate of an event's probability. `target_probability`
    minus `is_target_token` has mean zero, and is added as a control variate. The sum is the target
    probability wherever a single token is an event, and the indicator for every other event.

    Attributes:
        anchor: The number of response tokens before the rollouts.
        is_event: Whether an event starts at the offset.
        is_target_token: Whether the sampled token is a target token.
        target_probability: The total next-token probability of the target tokens.
        texts: The text of each sample.
    """

    anchor: int
    is_event: np.ndarray
    is_target_token: np.ndarray
    target_probability: np.ndarray
    texts: list[bytes]

    def estimate_probabilities(self) -> np.ndarray:
        """Return each sample's estimate of the probability of an event at each offset."""
        return self.is_event + self.target_probability - self.is_target_token

    def estimate_window_probability(self, first_position: int, last_position: int) -> np.ndarray:
        """Return each sample's estimate of the probability of any event in an inclusive window.

        Positions up to the anchor are excluded. The result has shape `(sample_count,)`.
        """
        window = slice(max(first_position - self.anchor - 1, 0), last_position - self.anchor)
        is_target_token = self.is_target_token[:, window]
        has_no_earlier_target = is_target_token.cumsum(axis=1) - is_target_token == 0
        control_variates = self.target_probability[:, window] - is_target_token
        correction = (has_no_earlier_target * control_variates).sum(axis=1)
        return self.is_event[:, window].any(axis=1) + correction


def read_continuations(
    rollouts: RolloutTables,
    token_scores: pd.DataFrame,
    responses: pd.DataFrame,
    words: Sequence[str],
) -> Iterator[tuple[pd.Series, Continuations]]:
    """Yield each row of `rollouts.specs` with its continuations.

    Args:
        rollouts: Specs in descending order of anchor, tagged with their sampled position (`site`)
            and their `last` position. With the tag `joins`, a sample that drew the stored token
            has stopped there. Its remainder has the distribution of the next anchor's rollouts,
            so it is completed with the sample of the same index from that anchor.
        token_scores: A row per token of `rollouts`, with `watched` and `mass`.
        responses: The corpus that the rollouts continue.
        words: The words that are events.
    """
    stored_pieces = get_response_values(responses, "pieces")
    stored_token_ids = get_response_values(responses, "tokens")
    steps_by_sample: dict[tuple[int, int], list] = {}
    for step in rollouts.tokens.join(token_scores).itertuples():
        steps_by_sample.setdefault((step.fork, step.sample), []).append(step)

    completed_steps: dict[tuple, list] = {}
    for spec_index, spec in rollouts.specs.iterrows():
        response, anchor = int(spec["response"]), int(spec["anchor"])
        samples = []
        for sample_index in range(spec["samples"]):
            steps = steps_by_sample.get((spec_index, sample_index), [])
            token_ids = [step.token for step in steps]
            if spec.get("joins") and token_ids == [stored_token_ids[response][anchor]]:
                steps = steps + completed_steps[spec["site"], anchor + 1, sample_index]
            completed_steps[spec["site"], anchor, sample_index] = steps
            samples.append(steps)
        prefix = stored_pieces[response][max(anchor - _PREFIX_TOKEN_COUNT, 0) : anchor]
        yield spec, _build_continuations(samples, prefix, anchor, spec["last"] - anchor, words)


def _build_continuations(
    samples: Sequence[list],
    prefix: Sequence[bytes],
    anchor: int,
    offset_count: int,
    words: Sequence[str],
) -> Continuations:
    """Convert `samples`, each a list of token rows after the pieces `prefix`, to arrays."""
    is_event, is_target_token, target_probability = np.zeros((3, len(samples), offset_count))
    texts = []
    for sample_index, steps in enumerate(samples):
        pieces = [step.piece for step in steps]
        is_target_token[sample_index, : len(steps)] = [step.watched for step in steps]
        target_probability[sample_index, : len(steps)] = [step.mass for step in steps]
        for position, _ in find_word_tokens([*prefix, *pieces], words):
            if position > len(prefix):
                is_event[sample_index, position - len(prefix) - 1] = 1
        texts.append(b"".join(pieces))
    return Continuations(anchor, is_event, is_target_token, target_probability, texts)
