"""Sampling the rollouts of `ModelRun.fork` and `ModelRun.sample_rollouts`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np
import pandas as pd
from pydantic import BeforeValidator, Field, GetPydanticSchema

from hedgelens.api.run_arguments import ResponseId
from hedgelens.arguments import build_tuple_schema
from hedgelens.backend.capture_targets import CaptureTarget, TokenScores
from hedgelens.errors import InputError
from hedgelens.inference.corpus import Corpus
from hedgelens.inference.rollouts import Rollouts, RolloutSpec
from hedgelens.inference.target_tokens import describe_unscorable_words
from hedgelens.probing.events import EventSpec, find_event_positions
from hedgelens.probing.word_lists import HEDGES
from hedgelens.progress import log_once

MAX_ROLLOUTS = 1_000_000  # in one call
NO_TOKEN = -1  # in the one row of a rollout that ended before its first token


def _convert_to_pairs(anchors: Any) -> Any:
    if not isinstance(anchors, pd.DataFrame | Mapping):
        return anchors
    if missing_columns := [name for name in ("id", "anchor") if name not in anchors]:
        raise ValueError(f"the column {missing_columns[0]!r} is missing; expected id and anchor")
    columns = pd.DataFrame({name: anchors[name] for name in ("id", "anchor")})
    return list(zip(columns["id"].tolist(), columns["anchor"].tolist(), strict=True))


# A frame with the columns `id` and `anchor`, or such pairs.
Anchors = Annotated[
    Any,
    GetPydanticSchema(
        lambda _, handler: handler(
            Annotated[list[tuple[ResponseId, int]], BeforeValidator(_convert_to_pairs)]
        )
    ),
]
ResponseIds = Annotated[Iterable[str], build_tuple_schema(ResponseId, str, int)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]


def build_event_spec(caller: str, words: Iterable[str] | None, pattern: str | None) -> EventSpec:
    """Return the events that `words` or `pattern` define, by default the hedges."""
    if pattern is None:
        sorted_words = tuple(sorted(set(HEDGES if words is None else words)))
        if not any(map(str.strip, sorted_words)):
            raise InputError(f"{caller}: `words` is empty; expected at least one word.")
        return EventSpec(sorted_words)
    if words is not None:
        raise InputError(f"{caller}: both `words` and `pattern` are set; expected at most one.")
    return EventSpec(pattern=pattern)


@dataclass(frozen=True)
class RolloutSampler:
    """Samples rollouts from `corpus` for the public function `caller`, which errors name.

    `on_rollouts` is called with every set of rollouts that is used.
    """

    caller: str
    corpus: Corpus
    seed: int
    on_rollouts: Callable[[Rollouts], None]

    def find_response_indices(self, ids: Sequence[str]) -> list[int]:
        """Return the index in the corpus of each of `ids`."""
        indices = {prompt_id: index for index, prompt_id in enumerate(self.corpus.prompts["id"])}
        for prompt_id in ids:
            if prompt_id not in indices:
                raise InputError(f"{self.caller}: there is no prompt with the id {prompt_id!r}.")
        return [indices[prompt_id] for prompt_id in ids]

    def fork(
        self,
        id: str,
        anchor: int,
        template: RolloutSpec,
        words: Sequence[str],
        layers: Sequence[int],
    ) -> pd.DataFrame:
        """Return the table of `ModelRun.fork`. `template` has the fields other than the anchor."""
        rollouts = self._create_rollouts([(id, anchor)], template, words, layers)
        tokens, reason = self._load_tokens(rollouts, words, layers)
        if reason and set(words) != set(HEDGES):
            raise InputError(f"fork: `words`: {reason}. Remove those entries.")
        if reason:
            log_once(f"fork: `mass` is NaN, because {reason}.")
        return tokens.drop(columns="fork")

    def sample(
        self,
        anchors: Sequence[tuple[str, int]],
        template: RolloutSpec,
        event_spec: EventSpec,
        layers: Sequence[int],
    ) -> pd.DataFrame:
        """Return the table of `ModelRun.sample_rollouts`, with one `template` for all `anchors`."""
        distinct_anchors = list(dict.fromkeys(anchors))
        rollout_count = len(distinct_anchors) * template.sample_count
        if not 1 <= rollout_count <= MAX_ROLLOUTS:
            raise InputError(
                f"{self.caller}: `anchors` times `samples` is {rollout_count:,}; expected 1 to "
                f"{MAX_ROLLOUTS:,} rollouts."
            )
        if not (template.max_tokens or template.forced):
            raise InputError(f"{self.caller}: `max_tokens` is 0; expected more, or `forced`.")
        rollouts = self._create_rollouts(distinct_anchors, template, event_spec.words, layers)
        tokens, reason = self._load_tokens(rollouts, event_spec.words, layers)
        if reason:
            log_once(f"{self.caller}: `mass` is NaN, because {reason}.")
        if event_spec.pattern:
            tokens["mass"] = np.float32(np.nan)
        tokens["event"] = self._mark_events(rollouts, tokens["piece"].tolist(), event_spec)

        ids = self.corpus.prompts["id"].tolist()
        samples = pd.DataFrame(
            (ids[spec.response_index], spec.anchor, sample, spec_index, spec.tags["order"])
            for spec_index, spec in enumerate(rollouts.specs)
            for sample in range(spec.sample_count)
        ).set_axis(["id", "anchor", "sample", "fork", "order"], axis=1)
        table = samples.merge(tokens, "left", ["fork", "sample"])
        is_empty = table["token"].isna()
        table = table.fillna({"position": table["anchor"] + 1, "token": NO_TOKEN})
        table.loc[is_empty, ["piece", "forced", "event"]] = [b"", False, False]
        table = table.astype({"position": int, "token": int, "forced": bool, "event": bool})
        is_sampled = ~(table["forced"] | is_empty)
        sampled_counts = is_sampled.groupby([table["fork"], table["sample"]]).transform("sum")
        table["ended"] = sampled_counts < template.max_tokens
        table = table.sort_values("order", kind="stable", ignore_index=True)
        return table.drop(columns=["fork", "order"])

    def _create_rollouts(
        self,
        anchors: Sequence[tuple[str, int]],
        template: RolloutSpec,
        words: Sequence[str],
        layers: Sequence[int],
    ) -> Rollouts:
        response_indices = self.find_response_indices([prompt_id for prompt_id, _ in anchors])
        lengths = self.corpus.get_row_counts(include_reasoning=False)
        specs = []
        for order, (prompt_id, anchor) in enumerate(anchors):
            index = response_indices[order]
            if not 0 <= anchor <= lengths[index]:
                raise InputError(
                    f"{self.caller}: the anchor must be from 0 to {lengths[index]}, and is "
                    f"{anchor}, for the id {prompt_id!r}."
                )
            specs.append(
                replace(template, response_index=index, anchor=anchor, tags={"order": order})
            )
        targets: list[CaptureTarget] = [TokenScores(tuple(words)), *dict.fromkeys(layers)]
        return Rollouts(
            self.caller, self.corpus, self.seed, lambda: specs, targets, truncate_to_context=False
        )

    def _load_tokens(
        self, rollouts: Rollouts, words: Sequence[str], layers: Sequence[int]
    ) -> tuple[pd.DataFrame, str | None]:
        """Return a row per sample and token, and the reason if `mass` is undefined."""
        tokens = rollouts.load().tokens
        self.on_rollouts(rollouts)
        tokens = tokens.join(rollouts.get_scores(words).load()[["log_probability", "mass"]])
        for layer in layers:
            tokens[f"layer_{layer}"] = list(rollouts.get_activations(layer).load())
        if unscorable_words := rollouts.get_unscorable_words(words).load():
            reason = describe_unscorable_words(unscorable_words, self.corpus.model_handle.name)
            return tokens.assign(mass=np.nan), reason
        return tokens, None

    def _mark_events(
        self, rollouts: Rollouts, pieces: list[bytes], event_spec: EventSpec
    ) -> np.ndarray:
        """Return whether an event starts at each of `pieces`, the tokens of `rollouts`."""
        responses = self.corpus.load()
        lengths = iter(rollouts.get_row_counts(include_reasoning=True).tolist())
        is_event, start = np.zeros(len(pieces), bool), 0
        for spec in rollouts.specs:
            response = responses.iloc[spec.response_index]
            prefix = response["pieces"][response["response_start"] :][: spec.anchor].tolist()
            for _ in range(spec.sample_count):
                stop = start + next(lengths)
                for position in find_event_positions(prefix + pieces[start:stop], event_spec):
                    if position > spec.anchor:
                        is_event[start + position - spec.anchor - 1] = True
                start = stop
        return is_event
