"""Sending a study's shards and fits to a Dask cluster that shares its directories.

A task only names its work. A worker loads the study itself, and stores its result in the cache.
"""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from hedgelens.cache.entries import Cache
from hedgelens.cache.stages import Input
from hedgelens.errors import HedgelensError
from hedgelens.pipeline.pipeline import Pipeline, Registry, load_pipeline
from hedgelens.pipeline.staleness import StalenessChecker
from hedgelens.pipeline.step import PipelineStep
from hedgelens.progress import create_progress_bar

_CONNECT_TIMEOUT_SECONDS = 10


class Task(NamedTuple):
    """One missing shard of a record, or of an input behind it.

    Attributes:
        record_name: The record.
        input_path: The index of the input to follow at each step from the record.
        shard: The item indices to compute.
    """

    record_name: str
    input_path: tuple[int, ...]
    shard: list[int]


class _StudyLocation(NamedTuple):
    study_path: Path
    cache_root: Path
    prompt_limit: int | None
    load_registry: Callable[[], Registry]

    def load_pipeline(self, *, may_compute: bool) -> Pipeline:
        cache = Cache(self.cache_root, may_compute=may_compute)
        return load_pipeline(self.study_path, cache, self.load_registry(), self.prompt_limit)


def run_on_cluster(pipeline: Pipeline, address: str, load_registry: Callable[[], Registry]) -> None:
    """Compute every stale record of `pipeline` on the workers, in waves of independent tasks.

    Args:
        pipeline: The study.
        address: The Dask scheduler's address.
        load_registry: A picklable function that gives a worker the same experiments.
    """
    try:
        from distributed import Client, KilledWorker, as_completed
    except ImportError:
        raise HedgelensError("--scheduler needs hedgelens's `dask` extra installed.") from None
    try:
        client = Client(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise HedgelensError(f"No Dask scheduler answers at {address}: {error}") from None

    context = pipeline.context
    cache_root = context.graph.cache.root.absolute()
    location = _StudyLocation(
        context.path.absolute(), cache_root, context.datasets.prompt_limit, load_registry
    )
    previous_tasks: list[Task] = []
    with client:
        for corpus in pipeline.corpora:  # so that every worker uses the same revision
            corpus.model_handle.check_and_record_identity()
        while tasks := find_ready_tasks(location.load_pipeline(may_compute=False)):
            if tasks == previous_tasks:
                raise HedgelensError(
                    f"The workers' {tasks[0].record_name} did not appear in {cache_root}. They "
                    "need the same hedgelens as this machine, and the project at the same path."
                )
            futures = [client.submit(_run_task, location, task, pure=False) for task in tasks]
            completed = as_completed(futures, loop=client.loop)
            try:
                for future in create_progress_bar(
                    "On the cluster", completed, total=len(tasks), unit="task"
                ):
                    future.result()
            except KilledWorker as error:
                raise HedgelensError(f"Workers keep dying, perhaps of memory: {error}") from None
            previous_tasks = tasks
    location.load_pipeline(may_compute=False).run()  # raises if any record is still stale


def find_ready_tasks(pipeline: Pipeline) -> list[Task]:
    """Return the missing shards whose inputs are all cached.

    An experiment waits for those that it depends on, whose results choose what its runs capture.
    """
    checker = StalenessChecker()
    is_cached: dict[Input, bool] = {}
    tasks_by_name: dict[str, list[Task]] = {}  # by name, since one replay gives all its layers

    def visit(node: Input, record_name: str, input_path: tuple[int, ...]) -> bool:
        if node in is_cached:
            return is_cached[node]
        is_blocked = checker.find_blocker(node) is not None
        shards = [] if is_blocked else node.list_missing_shards()
        is_cached[node] = not (is_blocked or shards)
        if not is_cached[node]:
            inputs_are_cached = [
                visit(source, record_name, (*input_path, index))
                for index, source in enumerate(node.list_inputs())
            ]
            if shards and all(inputs_are_cached):
                tasks = [Task(record_name, input_path, shard) for shard in shards]
                tasks_by_name.setdefault(node.name, tasks)
        return is_cached[node]

    finished_steps: set[PipelineStep] = set()
    for step, records in pipeline.records_by_step.items():
        if finished_steps.issuperset(step.dependencies):
            records_are_cached = [visit(record, record.name, ()) for record in records]
            if all(records_are_cached):
                finished_steps.add(step)
    return [task for tasks in tasks_by_name.values() for task in tasks]


def _run_task(location: _StudyLocation, task: Task) -> None:
    node: Input = location.load_pipeline(may_compute=True).records[task.record_name]
    for index in task.input_path:
        node = node.list_inputs()[index]
    node.compute_shard(task.shard)
