"""The part of the job for the branches of a rollout heatmap."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from hedgelens.inference.behaviour.workspace import PROMPTS, Workspace
from hedgelens.inference.branches import Branches


def run_branches(workspace: Workspace) -> Iterator[Any]:
    """Branch off responses, of which one is empty, and score several word lists or none."""
    corpus = workspace.create_corpus(
        workspace.create_cache(), PROMPTS[:3], responses=["a b may a", "", "b a."]
    )
    for word_lists, sample_set in ([("a",), ("b", "may")], 0), ([], 0), ([("a",)], 1):
        options = {"branch_length": 3, "branch_count": 3, "sample_set": sample_set}
        responses = Branches("job", corpus, 5, [2, 1, 0], word_lists, **options).load()
        yield {index: asdict(response) for index, response in responses.items()}
