"""Running the model over one shard, and publishing the activations and scores that it captures."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from hedgelens.backend.capture_targets import CaptureTarget, TokenScores, get_capture_file_name
from hedgelens.backend.chat_tokenizer import ChatTokenizer
from hedgelens.backend.limits import plan_slots
from hedgelens.backend.loaded_model import Model
from hedgelens.backend.recorder import record_capture_targets
from hedgelens.backend.requests import Output, Request, TargetSelector
from hedgelens.cache.entries import ACTIVATIONS_NAMESPACE, Cache
from hedgelens.cache.hashing import hash_json
from hedgelens.inference.code_keys import Part, get_part_keys, get_sublayer_part, list_model_parts
from hedgelens.inference.model_handle import ModelHandle
from hedgelens.inference.target_tokens import TargetTokens


@dataclass(frozen=True)
class CaptureSession:
    """A loaded model, and the `targets` that each of its runs captures into `cache`."""

    cache: Cache
    model_handle: ModelHandle
    model: Model
    chat: ChatTokenizer
    targets: Sequence[CaptureTarget]
    on_tokens: Callable[[int], object]

    def capture_shard(
        self,
        requests: Sequence[Request],
        hash_sequence: Callable[[Output], str],
        audit: Callable[[list[Output]], dict[str, Any]] = lambda outputs: {},
        **options: Any,
    ) -> tuple[list[Output], dict[str, Any]]:
        """Decode `requests`, and publish the captured rows as one shard.

        Args:
            requests: The sequences to decode.
            hash_sequence: Returns the hash under which an output's rows are stored.
            audit: Returns extra manifest fields, or raises to keep the shard out of the cache.
            options: Passed to `record_capture_targets`.

        Returns:
            The outputs in the order of `requests`, and the manifest fields that describe the run.
        """
        model, targets, conversion = self.model, self.targets, self.model.shape.conversion
        # Any kind of request may read these rows later, and checks the keys of its own parts.
        request_parts = [part for part in Part if part.startswith("request/")]
        model_keys = get_part_keys(list_model_parts(conversion))
        request_keys = get_part_keys([*request_parts, get_sublayer_part(conversion)])
        behaviour = {"model": model_keys, "requests": request_keys}
        code_hash = hash_json(behaviour)
        if self._target_tokens:
            options["target_token_ids"] = self._target_tokens.select
        if selectors := self._other_target_selectors:
            requests = [replace(item, other_target_selectors=selectors) for item in requests]
        with self.cache.publish_entry(ACTIVATIONS_NAMESPACE) as entry:
            recorded = record_capture_targets(
                model, requests, targets, entry.path, self.on_tokens, **options
            )
            outputs = [output for output, _ in recorded]
            row_ranges = {
                hash_sequence(output): [start, start + len(output.tokens)]
                for output, start in recorded
            }
            layer_count = sum(isinstance(target, int) for target in targets)
            batch_size, _ = plan_slots(model, requests, layer_count)
            manifest = {**self.model_handle.build_manifest(model), "batch_size": batch_size}
            manifest["exact"] = all(output.is_exact for output in outputs)
            entry.key = hash_json(
                [code_hash, row_ranges, sorted(map(get_capture_file_name, targets))]
            )
            entry.manifest = {**manifest, **audit(outputs), "code": code_hash, "items": row_ranges}
            entry.manifest["behaviour"] = behaviour
            if self._target_tokens:
                entry.manifest["unscorable_words"] = self._target_tokens.unscorable_words
        return outputs, manifest

    @cached_property
    def _other_target_selectors(self) -> list[TargetSelector]:
        return [
            TargetTokens(self.chat.vocabulary, words).select
            for target in self.targets
            if isinstance(target, TokenScores)
            for words in target.other_word_lists
        ]

    @cached_property
    def _target_tokens(self) -> TargetTokens | None:
        for target in self.targets:
            if isinstance(target, TokenScores):
                return TargetTokens(self.chat.vocabulary, target.words)
        return None
