"""The noun that the pages use for the study's events."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from hedgelens.config.study_schema import TargetSettings
from hedgelens.probing.word_lists import HEDGES

_MIN_HEDGE_OVERLAP = 0.5  # of the shorter list, for a word list to be called hedges


class TargetName(NamedTuple):
    """The forms of the noun, such as "hedge", "hedges" and "a hedge"."""

    name: str
    plural: str
    with_article: str

    @property
    def is_hedge(self) -> bool:
        """Whether the events are hedges, and so comparable with the original study's."""
        return self.name == "hedge"

    @property
    def heading(self) -> str:
        """The plural in sentence case."""
        return sentence_case(self.plural)

    def fill_placeholders(self, text: str, **values: object) -> str:
        """Return `text` with `{hedge}`, `{hedges}`, `{a_hedge}`, `{Hedges}` and `values` filled in.

        Other braces are kept, since `text` may quote a user's labels.
        """
        values |= {
            "hedge": self.name,
            "hedges": self.plural,
            "a_hedge": self.with_article,
            "Hedges": self.heading,
        }
        return re.sub(r"\{(\w+)\}", lambda match: str(values.get(match[1], match[0])), text)


def build_target_name(given: TargetSettings | None, words: Sequence[str]) -> TargetName:
    """Return the noun of the `[target]` table `given`, or else a default for the list `words`."""
    settings = given or TargetSettings(name=_choose_default_noun(words))
    name = settings.name
    article = settings.article or ("an" if name[0].lower() in "aeiou" else "a")
    return TargetName(name, settings.plural or _pluralise_noun(name), f"{article} {name}")


def sentence_case(text: str) -> str:
    """Return `text` with its first character in upper case, and the rest unchanged."""
    return text[:1].upper() + text[1:]


def _choose_default_noun(words: Sequence[str]) -> str:
    if not words:
        return "event"
    overlap = len(set(words).intersection(HEDGES)) / min(len(words), len(HEDGES))
    return "hedge" if overlap >= _MIN_HEDGE_OVERLAP else "target word"


def _pluralise_noun(noun: str) -> str:
    if re.search(r"([sx]|[cs]h)$", noun):
        return f"{noun}es"
    return re.sub(r"(?<=[^aeiou])y$", "ie", noun) + "s"
