"""What the pipeline needs of an experiment: its settings, its stages and their cost."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from hedgelens.cache.stages import Record
from hedgelens.config.sections import ExperimentSettings
from hedgelens.pipeline.context import StudyContext

TYPICAL_ROLLOUT_TOKENS = 8  # from a sampled position to its target


@dataclass(frozen=True)
class WorkEstimate:
    """The approximate cost of computing all of an experiment's results.

    Attributes:
        response_tokens: Prompt and response tokens of corpora, if every response runs to its
            limit. The pipeline adds these itself for each corpus that an experiment yields.
        teacher_forced_tokens: Tokens that a model reads and does not generate.
        rollout_tokens: Tokens of rollouts, including the prefixes that are read before them.
        probe_fits: Fitting time, in multiples of one layer's probes on the first corpus.
    """

    response_tokens: int = 0
    teacher_forced_tokens: int = 0
    rollout_tokens: int = 0
    probe_fits: float = 0

    @property
    def token_count(self) -> int:
        """All tokens that pass through a model."""
        return self.response_tokens + self.teacher_forced_tokens + self.rollout_tokens


@dataclass(frozen=True, kw_only=True, eq=False)
class PipelineStep:
    """The part of an experiment that computes.

    Attributes:
        name: A unique identifier.
        build_stages: Yields every record that the experiment commits. It loads no result.
        settings: The study-file keys that the experiment owns or reads.
        dependencies: The experiments whose stages it builds on. They come earlier in the registry.
        condition: A further requirement for running, given that the study has all `settings` and
            enables all `dependencies`.
        uses_target_probability: Whether it reads the model's own probability of an event. The
            study then checks that each of its words is one token, before its stages are built.
        estimate_work: Returns the cost from the settings alone.
    """

    name: str
    build_stages: Callable[[StudyContext], Iterable[Record]] = lambda context: ()
    settings: Sequence[type[ExperimentSettings]] = ()
    dependencies: Sequence[PipelineStep] = ()
    condition: Callable[[StudyContext], bool] = lambda context: True
    uses_target_probability: bool = False
    estimate_work: Callable[[StudyContext], WorkEstimate] = lambda context: WorkEstimate()

    def is_enabled(self, context: StudyContext) -> bool:
        """Return whether the study of `context` runs this experiment."""
        return (
            all(map(context.config.has_settings, self.settings))
            and all(dependency.is_enabled(context) for dependency in self.dependencies)
            and self.condition(context)
        )


def estimate_first_corpus_rows(context: StudyContext) -> int:
    """Return the first corpus's response tokens, if every response runs to its limit."""
    return len(context.datasets.first_corpus.prompts) * context.config.decoding.max_tokens


def estimate_prefix_tokens(context: StudyContext) -> int:
    """Return the typical number of response tokens that are read again before a rollout."""
    return context.config.decoding.max_tokens // 2
