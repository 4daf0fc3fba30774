"""The batched decoder behind generation, replay, rollouts and edits."""

import ctypes
import functools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from hedgelens.backend.context import BatchRow, Context
from hedgelens.backend.limits import check_layers, check_request, plan_slots
from hedgelens.backend.loaded_model import Model
from hedgelens.backend.prefix_cache import PrefixCache, split_into_batches
from hedgelens.backend.requests import (
    SELECTOR_CONTEXT_LENGTH,
    HookPoint,
    Output,
    Request,
    TargetSelector,
)
from hedgelens.backend.row_edits import EditCompiler, EditSchedule
from hedgelens.backend.sampling import BatchSoftmax, Distribution
from hedgelens.backend.saved_prefix import find_saved_prefix, restore_prefix, save_prefix
from hedgelens.errors import HedgelensError
from hedgelens.threads import get_thread_count


def decode_requests(
    model: Model,
    requests: Sequence[Request],
    hook_points: Sequence[HookPoint] = (),
    *,
    target_token_ids: Sequence[int] | TargetSelector | None = None,
    summarize_logits: Callable[[np.ndarray], object] | None = None,
    stop_layer: int | None = None,
    max_slot_count: int | None = None,
    reuses_prefix: bool = False,
    on_tokens: Callable[[int], object] = lambda count: None,
) -> Iterator[Output]:
    """Decode `requests` in batches, and yield each output as it finishes.

    Args:
        model: The loaded model.
        requests: The sequences to decode. `Output.index` is an index into these.
        hook_points: The layers or tensor names whose activations are captured.
        target_token_ids: The ids, or a function that selects them at each position. Unless it is
            `None`, outputs include probabilities, which cost a softmax per token.
        summarize_logits: Maps each row of logits, shape `(vocabulary_size,)`, to an element of
            `Output.logit_summaries`. The row is valid only during the call.
        stop_layer: The layer after which the model stops. All tokens must then be forced.
        max_slot_count: The maximum number of concurrent sequences. By default, as many as fit.
        reuses_prefix: Whether to start from the KV cells of the model's last such call, and to
            save this one's. Outputs are the same either way.
        on_tokens: Called after each batch with the number of tokens that it decoded.
    """
    check_layers(model, (point for point in hook_points if isinstance(point, int)))
    for request in requests:
        check_request(model, request)
    if not requests:
        return
    planned_slot_count, cell_count = plan_slots(model, requests, len(hook_points))
    slot_count = min(max_slot_count or planned_slot_count, planned_slot_count)
    max_length = max(len(request.prompt) + request.max_output_length for request in requests)
    first_prefix = requests[0].prompt[:-1]
    if saved_prefix := find_saved_prefix(model, first_prefix if reuses_prefix else ()):
        cell_count = max(cell_count, len(saved_prefix.token_ids))
    with (
        Context(model, slot_count, cell_count, stop_layer) as context,
        BatchSoftmax(get_thread_count()) as softmax,
    ):
        prefix_cache = PrefixCache(context, slot_count, max_length, model.is_recurrent)
        decoder = _Decoder(
            model,
            context,
            softmax,
            prefix_cache,
            hook_points,
            target_token_ids,
            summarize_logits,
            on_tokens,
        )
        if saved_prefix:
            restore_prefix(saved_prefix, first_prefix, context, prefix_cache)
        waiting = deque(enumerate(requests))
        while waiting or decoder.running:
            for slot in range(slot_count):
                if waiting and slot not in decoder.running:
                    decoder.admit(slot, *waiting.popleft())
            decoder.run_step()
            yield from decoder.pop_finished_outputs()
        if reuses_prefix and stop_layer is None:
            save_prefix(model, first_prefix, context, prefix_cache)


def decode_in_order(
    model: Model, requests: Sequence[Request], hook_points: Sequence[HookPoint] = (), **options: Any
) -> list[Output]:
    """Return the outputs of `decode_requests`, with the same arguments, in request order."""
    outputs = decode_requests(model, requests, hook_points, **options)
    return sorted(outputs, key=lambda output: output.index)


class _Sequence:
    """The decoding state of one request."""

    def __init__(
        self,
        index: int,
        request: Request,
        schedule: EditSchedule,
        hook_points: Sequence[HookPoint],
        width: int,
    ) -> None:
        self.request = request
        self._schedule = schedule
        shape = request.max_output_length, width
        buffers = {point: np.empty(shape, np.float32) for point in hook_points}
        self.output = Output(index, activations=buffers)
        self.rng = np.random.default_rng(request.seed)
        self.is_finished = request.max_output_length == 0

    def get_next_rows(self, slot: int) -> list[BatchRow]:
        """Return the last prompt token and the forced tokens at first, then one token per step."""
        request = self.request
        if self.output.tokens:
            input_tokens = self.output.tokens[-1:]
        else:
            input_tokens = [request.prompt[-1], *request.forced_tokens][: request.max_output_length]
        anchor_0_position = len(request.prompt) - 1
        return [
            BatchRow(slot, anchor_0_position + anchor, token, self._schedule.get_row_edits(anchor))
            for anchor, token in enumerate(input_tokens, len(self.output.tokens))
        ]

    def get_anchor(self, row: BatchRow) -> int:
        """Return the anchor of `row`, which is 0 for the last prompt token."""
        return row.position - len(self.request.prompt) + 1


class _Decoder:
    def __init__(
        self,
        model: Model,
        context: Context,
        softmax: BatchSoftmax,
        prefix_cache: PrefixCache,
        hook_points: Sequence[HookPoint],
        target_token_ids: Sequence[int] | TargetSelector | None,
        summarize_logits: Callable[[np.ndarray], object] | None,
        on_tokens: Callable[[int], object],
    ) -> None:
        self._model = model
        self._context = context
        self._softmax = softmax
        self._prefix_cache = prefix_cache
        self._hook_points = hook_points
        self._target_token_ids = target_token_ids
        self._to_c_array = functools.cache(lambda ids: (ctypes.c_int64 * len(ids))(*ids))
        self._summarize_logits = summarize_logits
        self._edit_compiler = EditCompiler()
        self._on_tokens = on_tokens
        self.running: dict[int, _Sequence] = {}  # by slot

    def admit(self, slot: int, index: int, request: Request) -> None:
        """Start decoding `request` in the free `slot`."""
        schedule = self._edit_compiler.compile_schedule(request.edits)
        self.running[slot] = _Sequence(
            index, request, schedule, self._hook_points, self._model.width
        )
        self._prefix_cache.assign_prefix(slot, request.prompt[:-1], schedule)

    def run_step(self) -> None:
        """Decode the next rows of every running sequence.

        Forced tokens and single-token steps go in separate batches, which makes attention faster.
        """
        self._prefix_cache.flush_queue()
        forced_rows = []
        step_rows = []
        for slot, sequence in sorted(self.running.items()):
            if sequence.is_finished:
                continue
            rows = sequence.get_next_rows(slot)
            if len(rows) > 1:
                forced_rows += rows
            else:
                step_rows += rows
        for batch in split_into_batches(forced_rows, one_slot_per_batch=self._model.is_recurrent):
            self._decode_groups([[row] for row in batch])
        if step_rows:
            self._decode_groups(self._group_identical_rows(step_rows))

    def pop_finished_outputs(self) -> Iterator[Output]:
        """Yield the output of each finished sequence, and free its slot."""
        finished_slots = [slot for slot, sequence in self.running.items() if sequence.is_finished]
        for slot in finished_slots:
            output = self.running.pop(slot).output
            length = len(output.tokens)
            output.activations = {
                point: rows[:length] for point, rows in output.activations.items()
            }
            output.is_exact = self._context.is_exact
            yield output

    def _group_identical_rows(self, rows: list[BatchRow]) -> list[list[BatchRow]]:
        """Group the `rows` with the same prefix, token and edits, such as a rollout's samples."""
        groups: dict[object, list[BatchRow]] = {}
        for row in rows:
            key: object
            if self._model.is_recurrent:
                key = row.slot
            else:
                key = self._prefix_cache.get_prefix_key(row), row.input_id
            groups.setdefault(key, []).append(row)
        return list(groups.values())

    def _decode_groups(self, groups: list[list[BatchRow]]) -> None:
        """Decode the first row of each group in one batch, and share its result with the rest."""
        batch = [group[0] for group in groups]
        logits, activations = self._context.forward(batch, self._hook_points)
        for hook_point, values in activations.items():
            non_finite_indices = np.flatnonzero(~np.isfinite(values).all(axis=1))
            if len(non_finite_indices):
                first_row = batch[non_finite_indices[0]]
                raise self._create_non_finite_error(first_row, f"layer {hook_point}")
        distributions = []
        if logits is not None:
            temperatures = [self._get_temperatures(group) for group in groups]
            distributions = self._softmax.compute_distributions(logits, temperatures)
        for index, group in enumerate(groups):
            computed_row = batch[index]
            distribution = distributions[index] if distributions else None
            if distribution and not distribution.is_finite:
                raise self._create_non_finite_error(computed_row, "the logits")
            for row in group:
                if row is not computed_row:
                    self._context.share_cells(
                        computed_row.slot, row.slot, row.position, row.position + 1
                    )
                self._prefix_cache.record_row(row)
                sequence = self.running[row.slot]
                for hook_point, buffer in sequence.output.activations.items():
                    buffer[sequence.get_anchor(row)] = activations[hook_point][index]
                self._extend(sequence, distribution)
                if self._summarize_logits and logits is not None and not sequence.output.ended:
                    sequence.output.logit_summaries.append(self._summarize_logits(logits[index]))
        self._on_tokens(sum(map(len, groups)))

    def _get_temperatures(self, group: list[BatchRow]) -> set[float]:
        """Return the temperatures at which the rows of `group` are sampled or scored."""
        temperatures = set() if self._target_token_ids is None else {1.0}
        for row in group:
            sequence = self.running[row.slot]
            if sequence.get_anchor(row) >= len(sequence.request.forced_tokens):
                temperatures.add(sequence.request.temperature)
        return temperatures

    def _extend(self, sequence: _Sequence, distribution: Distribution | None) -> None:
        """Append the next forced or sampled token to `sequence`, with its scores."""
        request, output = sequence.request, sequence.output
        is_sampled = len(output.tokens) >= len(request.forced_tokens)
        if is_sampled:
            assert distribution
            candidates = distribution
            if request.excluded_first_token is not None and not output.tokens:
                candidates = distribution.exclude_token(request.excluded_first_token)
            token = candidates.sample_token(request.temperature, sequence.rng)
            if self._model.is_end_of_turn(token):
                output.ended = sequence.is_finished = True
                return
        else:
            token = request.forced_tokens[len(output.tokens)]
        if distribution:
            self._append_scores(sequence, distribution, token)
        output.tokens.append(token)
        is_stopped = (
            is_sampled and request.should_stop is not None and request.should_stop(output.tokens)
        )
        sequence.is_finished = is_stopped or len(output.tokens) == request.max_output_length

    def _append_scores(self, sequence: _Sequence, distribution: Distribution, token: int) -> None:
        """Score `token`, which has not been appended to `sequence` yet."""
        output = sequence.output
        output.logit_gap.append(distribution.compute_logit_gap(token))
        output.margin.append(distribution.margin)
        if self._target_token_ids is None:
            return
        length = SELECTOR_CONTEXT_LENGTH
        preceding_ids = [*sequence.request.prompt[-length:], *output.tokens[-length:]][-length:]
        if callable(self._target_token_ids):
            target_ids = self._target_token_ids(preceding_ids)
        else:
            target_ids = tuple(self._target_token_ids)
        output.log_probability.append(distribution.compute_log_probability(token))
        output.entropy.append(distribution.compute_entropy())
        output.target_probability.append(
            distribution.sum_probabilities(self._to_c_array(target_ids))
        )
        output.is_target.append(token in target_ids)
        for select_targets in sequence.request.other_target_selectors:
            target_ids = select_targets(preceding_ids)
            probability = distribution.sum_probabilities(self._to_c_array(target_ids))
            output.other_target_scores += probability, token in target_ids

    def _create_non_finite_error(self, row: BatchRow, tensor_description: str) -> HedgelensError:
        sequence = self.running[row.slot]
        cause = (
            "An edit may be too large." if sequence.request.edits else "The weights may be corrupt."
        )
        return HedgelensError(
            f"Prompt {sequence.request.name} gave a NaN or an infinity in {tensor_description}, "
            f"at position {sequence.get_anchor(row) + 1}. {cause}"
        )
