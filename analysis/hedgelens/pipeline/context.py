"""What an experiment builds its stages from: the settings, the data sets and the stage graph."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from hedgelens.cache.entries import Cache
from hedgelens.cache.source import SourceIndex
from hedgelens.config.capabilities import omit_unsupported_parts
from hedgelens.config.sections import Capability, ExperimentSettings
from hedgelens.config.study_files import load_study_config, reduce_to_trial
from hedgelens.config.study_schema import StudyConfig, build_study_schema
from hedgelens.pipeline.datasets import Datasets
from hedgelens.pipeline.graph import StageGraph


@dataclass(frozen=True, eq=False)
class StudyContext:
    """One study, joined to a cache. Create it with `load_study_context`.

    Attributes:
        path: The study file.
        config: Its settings, without the omitted parts.
        datasets: Its models, corpora and events.
        graph: Its stages.
        missing_capabilities: Why the study lacks each of these.
        omitted_parts: Why each of these keys of the study file is ignored.
    """

    path: Path
    config: StudyConfig
    datasets: Datasets
    graph: StageGraph
    missing_capabilities: Mapping[Capability, str] = field(default_factory=dict)
    omitted_parts: Mapping[str, str] = field(default_factory=dict)

    @property
    def name(self) -> str:
        """The study's name, which is also its Quarto profile."""
        return self.path.stem

    def has_capability(self, capability: Capability) -> bool:
        """Return whether the study's model, responses and events provide `capability`."""
        return capability not in self.missing_capabilities

    def remove_capabilities(self, reasons: Mapping[Capability, str]) -> StudyContext:
        """Return a copy without the capabilities in `reasons`, and the parts that need them."""
        config, omitted_parts = omit_unsupported_parts(self.config, reasons)
        return replace(
            self,
            config=config,
            graph=StageGraph(self.graph.cache, self.graph.source_index),
            missing_capabilities={**reasons, **self.missing_capabilities},
            omitted_parts={**self.omitted_parts, **omitted_parts},
        )


def load_study_context(
    path: Path,
    cache: Cache,
    settings_classes: tuple[type[ExperimentSettings], ...],
    source_index: SourceIndex,
    prompt_limit: int | None,
    before_first_model_load: Callable[[], None],
) -> StudyContext:
    """Read and validate the study file `path`.

    Args:
        path: The study file.
        cache: Where its results are stored.
        settings_classes: The keys that experiments add to the study file.
        source_index: The source that stages are keyed by.
        prompt_limit: The number of prompts per corpus in a trial, or None.
        before_first_model_load: Called once, before any model is downloaded or loaded.
    """
    config = load_study_config(path, build_study_schema(settings_classes))
    if prompt_limit:
        config = reduce_to_trial(config, prompt_limit)
    datasets = Datasets(path, config, cache, prompt_limit, functools.cache(before_first_model_load))
    context = StudyContext(path, config, datasets, StageGraph(cache, source_index))
    return context.remove_capabilities(datasets.missing_capabilities)
