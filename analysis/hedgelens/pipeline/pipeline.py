"""A study's enabled experiments in order: their records, their statuses, and computing them."""

import difflib
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from hedgelens.cache.entries import Cache
from hedgelens.cache.source import SourceIndex
from hedgelens.cache.stages import Record, Status
from hedgelens.config.sections import Capability, ExperimentSettings
from hedgelens.datasets.spans import check_span_ids
from hedgelens.errors import InputError
from hedgelens.inference.corpus import Corpus
from hedgelens.inference.imported import ImportedCorpus
from hedgelens.inference.model_handle import ModelHandle
from hedgelens.pipeline.context import StudyContext, load_study_context
from hedgelens.pipeline.resources import require_resources
from hedgelens.pipeline.staleness import StalenessChecker
from hedgelens.pipeline.step import PipelineStep
from hedgelens.pipeline.word_check import build_word_check, find_unscorable_reason


@dataclass(frozen=True)
class Registry[S: PipelineStep]:
    """The experiments in the order in which they run, and the index of their source."""

    steps: Sequence[S]
    source_index: SourceIndex

    def list_settings_classes(self) -> tuple[type[ExperimentSettings], ...]:
        """Return the distinct settings classes of all experiments."""
        classes = (settings_class for step in self.steps for settings_class in step.settings)
        return tuple(dict.fromkeys(classes))


@dataclass(frozen=True, eq=False)
class Pipeline[S: PipelineStep]:
    """The experiments of `registry` on one study. Create it with `load_pipeline`."""

    context: StudyContext
    registry: Registry[S]
    word_check: Record | None = None

    @cached_property
    def steps(self) -> list[S]:
        """The experiments that the study enables."""
        return [step for step in self.registry.steps if step.is_enabled(self.context)]

    @cached_property
    def records_by_step(self) -> dict[S, list[Record]]:
        """Each record under the first experiment that yields it."""
        records_by_name: dict[str, Record] = {}
        records_by_step: dict[S, list[Record]] = {}
        for step in self.steps:
            records = list(step.build_stages(self.context))
            if self.word_check and step.uses_target_probability:
                records.insert(0, self.word_check)
            records_by_step[step] = []
            for record in records:
                if record.name not in records_by_name:
                    records_by_name[record.name] = record
                    records_by_step[step].append(record)
                elif type(record) is not type(records_by_name[record.name]):
                    raise InputError(
                        f"Two results are named {record.name!r}; expected a distinct name for each."
                    )
        _check_span_ids(self.context, records_by_step.values())
        return records_by_step

    @cached_property
    def records(self) -> dict[str, Record]:
        """Every record of the study by name, in the order in which they are computed."""
        return {
            record.name: record for records in self.records_by_step.values() for record in records
        }

    @cached_property
    def corpora(self) -> list[Corpus]:
        """The corpora whose model can be run."""
        return [record for record in self.records.values() if isinstance(record, Corpus)]

    def get_record(self, name: str) -> Record:
        """Return the record `name`, or raise InputError that lists the nearest names."""
        if name not in self.records:
            nearest_names = ", ".join(difflib.get_close_matches(str(name), self.records, 3, 0))
            raise InputError(f"There is no result {name!r}. The nearest are {nearest_names}.")
        return self.records[name]

    def has_begun(self) -> bool:
        """Return whether the study's model has been run. If not, its stages need the hub."""
        model = self.context.datasets.model
        return not isinstance(model, ModelHandle) or model.has_been_run()

    def load_other_study(self, path: Path, cache: Cache) -> Pipeline[S]:
        """Return the same experiments on the study file `path` and on `cache`."""
        return load_pipeline(path, cache, self.registry, self.context.datasets.prompt_limit)

    def run(self, on_step_finished: Callable[[S], None] = lambda step: None) -> None:
        """Compute every stale record. In a read-only cache, raise StaleError at the first."""
        for step, records in self.records_by_step.items():
            for record in records:
                record.get_identity()
            on_step_finished(step)
        for model in {corpus.model_handle for corpus in self.corpora}:
            model.check_and_record_identity()

    def get_statuses(self) -> dict[str, Status]:
        """Return the status of every record by name. Nothing is computed."""
        checker = StalenessChecker()
        return {name: checker.get_status(record) for name, record in self.records.items()}


def load_pipeline[S: PipelineStep](
    path: Path, cache: Cache, registry: Registry[S], prompt_limit: int | None = None
) -> Pipeline[S]:
    """Read the study file `path` and its first corpus, and return its pipeline.

    With a `prompt_limit` the study is a trial: each corpus has that many prompts, and every
    count of sampled positions is reduced to match.
    """
    context = load_study_context(
        path,
        cache,
        registry.list_settings_classes(),
        registry.source_index,
        prompt_limit,
        before_first_model_load=lambda: require_resources(pipeline.context, pipeline.corpora),
    )
    pipeline = Pipeline(context, registry)
    needs_word_check = any(step.uses_target_probability for step in pipeline.steps)
    if needs_word_check and context.has_capability(Capability.TARGET_PROBABILITY):
        word_check = build_word_check(context)
        if reason := find_unscorable_reason(context, word_check):
            context = context.remove_capabilities({Capability.TARGET_PROBABILITY: reason})
        pipeline = Pipeline(context, registry, word_check)
    return pipeline


def _check_span_ids(context: StudyContext, record_lists: Iterable[list[Record]]) -> None:
    """Every span must belong to a response of some corpus, unless the study is a trial."""
    if context.datasets.prompt_limit:
        return
    prompt_ids = set(context.datasets.first_corpus.prompts["id"])
    for record in itertools.chain.from_iterable(record_lists):
        if isinstance(record, Corpus | ImportedCorpus):
            prompt_ids.update(record.prompts["id"])
    check_span_ids(context.datasets.event_spec.spans, prompt_ids)
