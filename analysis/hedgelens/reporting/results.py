"""A study's results, read-only. docs/site.md lists the members that authors use."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hedgelens.cache.stages import Record
from hedgelens.pipeline.pipeline import Pipeline
from hedgelens.reporting.target import build_target_name
lazy from hedgelens.reporting.experiment import Experiment


class Results:
    """Any record is `results[name]` or `results.read(stage)`. Reading a stale one is an error.

    Each enabled experiment adds its `result_members` as attributes.

    Attributes:
        pipeline: The study's experiments and records.
        context: The study's settings, data sets and stages.
        study: The study's settings.
        paper_directory: The project's `paper/` directory.
        target: The study's noun for an event.
    """

    def __init__(self, pipeline: Pipeline[Experiment], paper_directory: Path) -> None:
        self.pipeline, self.context = pipeline, pipeline.context
        self.study, self.paper_directory = self.context.config, paper_directory
        self.target = build_target_name(self.study.target, self.context.datasets.event_spec.words)
        self._read_names: set[str] = set()

    @property
    def experiments(self) -> list[Experiment]:
        """The experiments that the study enables, in order."""
        return self.pipeline.steps

    @property
    def records(self) -> dict[str, Record]:
        """Every record of the study by name."""
        return self.pipeline.records

    @property
    def model(self) -> str:
        """The model's name, without its publisher."""
        return self.context.datasets.model.name.rpartition("/")[2]

    @property
    def event_words(self) -> tuple[str, ...]:
        """The study's word list. It is empty if the events are a pattern or spans."""
        return self.context.datasets.event_spec.words

    def read[T](self, record: Record[T]) -> T:
        """Return the value of `record`."""
        self._read_names.add(record.name)
        return record.load()

    @contextmanager
    def track_reads(self) -> Iterator[set[str]]:
        """Collect the names of the records that are read inside the block."""
        self._read_names = set()
        yield self._read_names
        self._read_names = set()

    def __getitem__(self, name: str) -> Any:
        return self.read(self.pipeline.get_record(name))

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and name != "pipeline":
            for experiment in self.pipeline.registry.steps:
                if name not in experiment.result_members:
                    continue
                if experiment not in self.experiments:
                    raise AttributeError(
                        f"results.{name} is from the experiment {experiment.name!r}, which the "
                        f"study {self.context.name!r} does not enable."
                    )
                return experiment.result_members[name](self)
        raise AttributeError(f"results has no member {name!r}.")
