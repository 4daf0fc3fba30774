"""Experiments that a project defines with `@hedgelens.experiment`, as steps of the pipeline."""

import functools
import inspect
from annotationlib import Format
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from hedgelens.api.project_modules import import_experiment_functions
from hedgelens.api.study_runs import StudyRun
from hedgelens.cache.entries import TOKEN_NAMESPACES
from hedgelens.cache.source import SourceIndex
from hedgelens.cache.stages import Record
from hedgelens.errors import InputError
from hedgelens.experiments.registry import EXPERIMENTS
from hedgelens.inference.code_keys import INERT_MODULES, SOURCE_INDEX
from hedgelens.inference.corpus import Corpus
from hedgelens.inference.rollouts import Rollouts
from hedgelens.locations import PACKAGE_DIRECTORY
from hedgelens.pipeline.context import StudyContext
from hedgelens.pipeline.pipeline import Registry
from hedgelens.pipeline.project_stages import ProjectStage
from hedgelens.reporting.experiment import Experiment

_RUN_PARAMETER = "run"

type _Function = Callable[..., Any]


def load_registry(project: Path) -> Registry[Experiment]:
    """Return the package's experiments, followed by those in `project`'s `analysis/*.py`."""
    directory = project.absolute() / "analysis"
    functions: dict[str, _Function] = {}
    for function in import_experiment_functions(directory):
        _validate_function(function, functions)
        functions[function.__name__] = function
    if not functions:
        return Registry(EXPERIMENTS, SOURCE_INDEX)
    project_experiments = [
        Experiment(name=name, build_stages=functools.partial(_build_stages, functions, name))
        for name in functions
    ]
    sources = tuple((path, path.read_bytes()) for path in sorted(directory.rglob("*.py")))
    return Registry((*EXPERIMENTS, *project_experiments), _build_source_index(directory, sources))


@functools.lru_cache(maxsize=1)
def _build_source_index(directory: Path, sources: tuple[tuple[Path, bytes], ...]) -> SourceIndex:
    """`sources` is only the cache key: an index stays valid until a project file changes."""
    return SourceIndex(PACKAGE_DIRECTORY, [directory], inert=INERT_MODULES)


def _validate_function(function: _Function, earlier_functions: dict[str, _Function]) -> None:
    name, source = function.__name__, f"analysis/{function.__module__}.py"
    if not inspect.isfunction(function) or function.__qualname__ != name or name == "<lambda>":
        raise InputError(f"{source}: @hedgelens.experiment expects a top-level function.")
    if name in earlier_functions:
        other_source = f"analysis/{earlier_functions[name].__module__}.py"
        raise InputError(f"{source} and {other_source} both define the experiment {name!r}.")
    if name == _RUN_PARAMETER or f"records/{name}" in TOKEN_NAMESPACES:
        raise InputError(f"{source}: the name {name!r} is reserved. Rename the function.")
    expected_names = [_RUN_PARAMETER, *earlier_functions]
    for parameter in _list_required_parameters(function):
        if parameter not in expected_names:
            raise InputError(
                f"{source}: {name} has the parameter {parameter!r}; expected a default value, or "
                f"one of: {', '.join(expected_names)}."
            )


def _list_required_parameters(function: _Function) -> list[str]:
    parameters = inspect.signature(function, annotation_format=Format.FORWARDREF).parameters
    return [
        name
        for name, parameter in parameters.items()
        if parameter.default is parameter.empty or name == _RUN_PARAMETER
    ]


def _build_stages(
    functions: dict[str, _Function], name: str, context: StudyContext
) -> Iterator[Record]:
    stage = _build_project_stage(functions, name, context)
    yield stage
    corpus = context.datasets.first_corpus
    if isinstance(corpus, Corpus) and _RUN_PARAMETER in stage.arguments:
        yield Rollouts(
            f"{name}-rollouts",
            corpus,
            context.config.seed,
            stage.load_rollout_specs,
            default_targets=(),
            dependencies=[stage],
            truncate_to_context=False,
        )


def _build_project_stage(
    functions: dict[str, _Function], name: str, context: StudyContext
) -> ProjectStage:
    def build_stage() -> ProjectStage:
        arguments: dict[str, Any] = {}
        stage = ProjectStage(context.graph, functions[name], arguments)
        for parameter in _list_required_parameters(functions[name]):
            if parameter == _RUN_PARAMETER:
                arguments[parameter] = StudyRun(context, stage.add_requested_rollouts)
            else:
                arguments[parameter] = _build_project_stage(functions, parameter, context)
        return context.graph.add_stage(stage)

    return context.graph.share_input(f"project/{name}", build_stage)
