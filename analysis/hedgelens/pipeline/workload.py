"""The work that a study has left, estimated from its settings before any of it is done."""

from hedgelens.inference.corpus import Corpus
from hedgelens.inference.rollouts import Rollouts
from hedgelens.pipeline.pipeline import Pipeline
from hedgelens.pipeline.resources import (
    CHARACTERS_PER_TOKEN,
    count_missing_responses,
    estimate_response_tokens,
    lacks_activations,
)
from hedgelens.pipeline.step import PipelineStep, WorkEstimate

_CHAT_TEMPLATE_TOKENS = 10
_MIN_STALE_FRACTION_TO_REPLAY = 0.5  # below it, the stale records are taken to need no activations


def estimate_remaining_work(pipeline: Pipeline) -> dict[PipelineStep, WorkEstimate]:
    """Return an estimate for each experiment that has a stale record, in order."""
    statuses = pipeline.get_statuses()
    remaining_work = {}
    for step, records in pipeline.records_by_step.items():
        stale_records = [record for record in records if statuses[record.name].stale_reason]
        if not stale_records:
            continue
        stale_fraction = len(stale_records) / len(records)
        full_work = step.estimate_work(pipeline.context)
        corpora = [record for record in records if isinstance(record, Corpus)]
        teacher_forced_tokens = full_work.teacher_forced_tokens
        if stale_fraction > _MIN_STALE_FRACTION_TO_REPLAY:
            teacher_forced_tokens += sum(map(_estimate_replay_tokens, corpora))
        lacks_rollouts = any(isinstance(record, Rollouts) for record in stale_records)
        remaining_work[step] = WorkEstimate(
            response_tokens=sum(map(_estimate_generation_tokens, corpora)),
            teacher_forced_tokens=teacher_forced_tokens,
            rollout_tokens=full_work.rollout_tokens if lacks_rollouts else 0,
            probe_fits=full_work.probe_fits * stale_fraction,
        )
    return remaining_work


def _estimate_generation_tokens(corpus: Corpus) -> int:
    prompt_count = len(corpus.prompts)
    prompt_tokens = corpus.prompts["prompt"].str.len().sum() / CHARACTERS_PER_TOKEN
    prompt_tokens += prompt_count * _CHAT_TEMPLATE_TOKENS
    missing_fraction = count_missing_responses(corpus) / prompt_count
    return int((prompt_tokens + estimate_response_tokens(corpus)) * missing_fraction)


def _estimate_replay_tokens(corpus: Corpus) -> int:
    if count_missing_responses(corpus) or not lacks_activations(corpus):
        return 0
    return estimate_response_tokens(corpus)
