"""Running a study with progress messages, and warnings of likely mistakes in its word lists."""

from hedgelens.cache.deferred import resolve_setting
from hedgelens.config.sections import Capability
from hedgelens.pipeline.countdown import Countdown
from hedgelens.pipeline.pipeline import Pipeline
from hedgelens.pipeline.probe_stages import LabelStage
from hedgelens.pipeline.step import estimate_first_corpus_rows
from hedgelens.pipeline.workload import estimate_remaining_work
from hedgelens.probing.events import EventSpec, describe_unmatched
from hedgelens.progress import current_tracker, log_message


def run_study(pipeline: Pipeline) -> None:
    """Compute every stale record of `pipeline`, and log the time left as it goes."""
    _log_omitted_parts(pipeline)
    remaining_work = estimate_remaining_work(pipeline)
    countdown = Countdown(remaining_work, estimate_first_corpus_rows(pipeline.context))
    reset_token = current_tracker.set(countdown)
    try:
        pipeline.run(on_step_finished=countdown.finish_step)
    finally:
        current_tracker.reset(reset_token)
    if remaining_work:
        _log_unmatched_words(pipeline)


def _log_omitted_parts(pipeline: Pipeline) -> None:
    context = pipeline.context
    for key, reason in context.omitted_parts.items():
        log_message(f"`{key}` is left out, because {reason}.")
    probability_reason = context.missing_capabilities.get(Capability.TARGET_PROBABILITY)
    if probability_reason and any(step.uses_target_probability for step in pipeline.steps):
        log_message(f"Next-token probabilities are left out, because {probability_reason}.")


def _log_unmatched_words(pipeline: Pipeline) -> None:
    matched_words: dict[EventSpec, set[str]] = {}
    for record in pipeline.records.values():
        if isinstance(record, LabelStage):
            event_spec = resolve_setting(record.dataset.event_spec)
            matched_words.setdefault(event_spec, set()).update(record.load().hedges["word"])
    for event_spec, words in matched_words.items():
        if message := describe_unmatched(event_spec, words):
            log_message(message)
