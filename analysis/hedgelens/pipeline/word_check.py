"""Whether the model can give a next-token probability for every word of a study's list."""

from typing import Any

from hedgelens.cache.stages import Input, Stage
from hedgelens.inference.code_keys import Part
from hedgelens.inference.model_handle import ModelHandle
from hedgelens.inference.target_tokens import TargetTokens, describe_unscorable_words
from hedgelens.pipeline.context import StudyContext
from hedgelens.pipeline.datasets import require_runnable_model
lazy from hedgelens.backend.chat_tokenizer import ChatTokenizer


class _UnscorableWords(Input[list[str]]):
    """Those of `words` that are not one token in the tokenizer of `model_handle`."""

    def __init__(self, model_handle: ModelHandle, words: tuple[str, ...]) -> None:
        self.name, self._model_handle, self._words = "tokenizer", model_handle, words

    def get_identity(self) -> dict[str, Any]:
        part_keys = self._model_handle.get_run_keys([Part.SCORES])
        return {"behaviour": part_keys, "model": self._model_handle.identity, "words": self._words}

    def load(self) -> list[str]:
        with self._model_handle.load() as model:
            return TargetTokens(ChatTokenizer(model).vocabulary, self._words).unscorable_words


def build_word_check(context: StudyContext) -> Stage[list[str]]:
    """Return the record of the study's words that have no next-token probability."""
    datasets = context.datasets
    model_handle = require_runnable_model(datasets.first_corpus).model_handle
    words = _UnscorableWords(model_handle, datasets.event_spec.words)
    return context.graph.add_record("unscorable-words", store_words, words=words)


def find_unscorable_reason(context: StudyContext, word_check: Stage[list[str]]) -> str | None:
    """Return why the study's target probability is undefined, or None if it is not known to be.

    A stale `word_check` is computed, unless the cache is read-only.
    """
    model_handle = require_runnable_model(context.datasets.first_corpus).model_handle
    if not context.graph.cache.may_compute and (
        not model_handle.has_been_run() or word_check.get_status().stale_reason
    ):
        return None
    if words := word_check.load():
        return describe_unscorable_words(words, model_handle.name)
    return None


def store_words(words: list[str]) -> list[str]:
    """Return `words` unchanged, so that they are stored as a record."""
    return words
