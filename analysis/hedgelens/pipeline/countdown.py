"""The time left in a run, from the rates at which it has decoded and fitted so far."""

import time
from collections.abc import Mapping

from hedgelens.pipeline.step import PipelineStep, WorkEstimate

_INITIAL_SECONDS_PER_FITTED_ROW = 4e-4  # used until a fit has been timed


class Countdown:
    """Tracks a run of `remaining_work`, whose probes are fitted to `row_count` rows."""

    def __init__(self, remaining_work: Mapping[PipelineStep, WorkEstimate], row_count: int) -> None:
        self._remaining_work, self._row_count = dict(remaining_work), row_count
        self._start_time = time.monotonic()
        self._decoded_tokens = self._tokens_in_experiment = 0
        self._model_seconds = self._fit_seconds = self._finished_fits = 0.0
        self._tokens_left_in_stage = 0.0

    def record_tokens(self, token_count: int, seconds: float, remaining_count: float) -> None:
        """Record that `token_count` tokens took `seconds`, and how many the stage has left."""
        self._decoded_tokens += token_count
        self._tokens_in_experiment += token_count
        self._model_seconds += seconds
        self._tokens_left_in_stage = remaining_count

    def finish_step(self, step: PipelineStep) -> None:
        """Record that all of the experiment `step` is computed."""
        self._finished_fits += self._remaining_work.pop(step, WorkEstimate()).probe_fits
        self._fit_seconds = time.monotonic() - self._start_time - self._model_seconds
        self._tokens_in_experiment, self._tokens_left_in_stage = 0, 0

    def format_progress(self) -> str:
        """Return the share that is done and the time left, for a progress line."""
        current, *later = list(self._remaining_work.values()) or [WorkEstimate()]
        tokens_left = max(
            current.token_count - self._tokens_in_experiment, self._tokens_left_in_stage
        )
        tokens_left += sum(work.token_count for work in later)
        if tokens_left and not self._decoded_tokens:
            return f"study: {len(self._remaining_work)} experiments left"

        elapsed = time.monotonic() - self._start_time
        seconds_per_fit = _INITIAL_SECONDS_PER_FITTED_ROW * self._row_count
        if self._finished_fits:
            seconds_per_fit = self._fit_seconds / self._finished_fits
        current_fit_seconds = elapsed - self._model_seconds - self._fit_seconds
        seconds_left = max(current.probe_fits * seconds_per_fit - current_fit_seconds, 0)
        seconds_left += sum(work.probe_fits for work in later) * seconds_per_fit
        seconds_left += tokens_left * self._model_seconds / max(self._decoded_tokens, 1)

        time_left = f"about {seconds_left / 60:,.0f} min" if seconds_left > 60 else "under a minute"
        return f"study: {elapsed / (elapsed + seconds_left + 1e-9):.0%} done, {time_left} left"
