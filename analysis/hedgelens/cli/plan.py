from collections.abc import Iterator

from hedgelens.cli.options import StudyArgument
lazy from hedgelens.api.studies import open_study
lazy from hedgelens.pipeline.pipeline import Pipeline
lazy from hedgelens.pipeline.resources import ResourceNeeds, estimate_resources, format_gigabytes
lazy from hedgelens.pipeline.workload import estimate_remaining_work


def show_plan(study: StudyArgument = "main") -> None:
    """Say what a run would download and need. Fetches nothing large."""
    print(*_describe_plan(open_study(study, may_compute=False)), sep="\n")


def _describe_plan(pipeline: Pipeline) -> Iterator[str]:
    remaining_work = estimate_remaining_work(pipeline)
    if not remaining_work:
        yield "Nothing is stale, so a run needs no model, download or disk."
        return
    needs = estimate_resources(pipeline.context, pipeline.corpora)
    yield from _describe_resources(needs)

    estimates = remaining_work.values()
    response_tokens = round(sum(work.response_tokens for work in estimates), -2)
    forced_tokens = round(sum(work.teacher_forced_tokens for work in estimates), -2)
    rollout_tokens = round(sum(work.rollout_tokens for work in estimates), -2)
    yield (
        f"Tokens    up to {response_tokens:,} to generate and {forced_tokens:,} to replay; about "
        f"{rollout_tokens:,} in rollouts"
    )
    for step, work in remaining_work.items():
        if work.token_count:
            yield f"  {step.name:<22}{round(work.token_count, -2):>11,}"
    for shortage in needs.describe_shortages():
        yield f"Too little: only {shortage}."


def _describe_resources(needs: ResourceNeeds) -> Iterator[str]:
    for name, (footprint, placement) in needs.models.items():
        shape = footprint.shape
        weight_size = format_gigabytes(shape.weight_bytes)
        yield name
        dimensions = f"{shape.layer_count} layers of width {shape.width:,}"
        yield f"  {dimensions}, {weight_size}, on {placement}"
        for path, byte_count in footprint.downloads.items():
            yield f"  fetch {path.name}, {format_gigabytes(byte_count)}"
    disk_bytes = sum(needs.disk_bytes.values())
    conversion_bytes = disk_bytes - needs.download_bytes - needs.array_bytes
    yield f"\nDownload  {format_gigabytes(needs.download_bytes)}"
    yield (
        f"Disk      {format_gigabytes(disk_bytes)}: the download, "
        f"{format_gigabytes(conversion_bytes)} of converted models and "
        f"{format_gigabytes(needs.array_bytes)} of arrays"
    )
    memory = f"Memory    {format_gigabytes(needs.memory_bytes)}"
    if needs.gpu_memory_bytes:
        memory += f", and {format_gigabytes(needs.gpu_memory_bytes)} on the GPU"
    yield memory
