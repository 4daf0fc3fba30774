"""The parts of the job, by name."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple, get_args

from hedgelens.cache.native_source import fingerprint_native_source
from hedgelens.config.settings import Weights
from hedgelens.inference.behaviour import (
    branches_part,
    decoder_part,
    imported_part,
    intervention_parts,
    model_parts,
    request_parts,
    tokenizer_parts,
)
from hedgelens.inference.behaviour.workspace import Workspace
from hedgelens.inference.code_keys import EXACT_WEIGHTS, Part
from hedgelens.locations import get_native_directory


class JobPart(NamedTuple):
    """One part of the job.

    Attributes:
        run: Yields the values that make up the part's output digest.
        roots: The definitions that only results with this part's key may execute. What they reach
            and the job does not fully execute enters this part's key by source.
        is_exact: Whether its digest has a model's output, which must then come from exact kernels.
    """

    run: Callable[[Workspace], Iterable[Any]]
    roots: tuple[str, ...] = ()
    is_exact: bool = True


JOB_PARTS: dict[str, JobPart] = {
    Part.DECODER: JobPart(decoder_part.run_decoder, ("inference.corpus.Corpus",)),
    Part.GENERATION: JobPart(request_parts.run_generation),
    Part.GIVEN_RESPONSES: JobPart(
        request_parts.run_given_responses,
        (
            "models.given_responses.balance_reasoning_markers",
            "models.given_responses.render_assistant_turn",
            "models.given_responses.split_token_ids",
        ),
    ),
    Part.REASONING: JobPart(request_parts.run_reasoning),
    Part.SCORES: JobPart(request_parts.run_scores, ("inference.target_tokens.TargetTokens",)),
    Part.TEACHER_FORCING: JobPart(
        request_parts.run_teacher_forcing, ("inference.teacher_forcing.TeacherForcing",)
    ),
    Part.PROMPTS: JobPart(
        request_parts.run_prompts, ("inference.teacher_forcing.PromptSequences",)
    ),
    Part.ROLLOUTS: JobPart(
        request_parts.run_rollouts,
        ("inference.rollouts.Rollouts", "inference.rollouts.RolloutSpec"),
    ),
    Part.BRANCHES: JobPart(branches_part.run_branches, ("inference.branches.Branches",)),
    Part.EDITS: JobPart(request_parts.run_edits),
    Part.PATCHING: JobPart(
        request_parts.run_patching, ("inference.activation_patching.PatchedRuns",)
    ),
    Part.STEERING: JobPart(intervention_parts.run_steering),
    Part.POSITION_PATCHING: JobPart(
        intervention_parts.run_position_patching,
        ("inference.position_patching.compute_patching_grid",),
    ),
    Part.TOP_TOKENS: JobPart(
        intervention_parts.run_top_tokens, ("inference.top_tokens.compute_top_tokens",)
    ),
    Part.IMPORTED: JobPart(
        imported_part.run_imported,
        ("inference.imported.ImportedCorpus", "inference.imported.ImportedModel"),
    ),
    Part.CONVERTED_TOKENIZER: JobPart(
        tokenizer_parts.run_converted_tokenizer,
        ("backend.tokenization.HuggingFaceTokenizer", "models.convert.convert_to_gguf"),
    ),
    Part.GGUF_TOKENIZER: JobPart(
        tokenizer_parts.run_gguf_tokenizer,
        (
            "backend.tokenization.GgufTokenizer",
            "models.gguf_names.choose_gguf",
            "models.gguf_names.is_model_file",
            "models.gguf_names.is_unambiguous_choice",
            "models.gguf_names.list_split_files",
        ),
    ),
    **{
        f"architecture/{name}": JobPart(partial(model_parts.run_architecture, name))
        for name in model_parts.VARIANTS_BY_ARCHITECTURE
    },
    **{
        f"sublayers/{name}": JobPart(partial(model_parts.run_sublayers, name))
        for name in model_parts.VARIANTS_BY_ARCHITECTURE
    },
    "sublayers/gguf": JobPart(model_parts.run_gguf_sublayers),
    **{
        f"weights/{name}": JobPart(
            partial(model_parts.run_weights, name), is_exact=name == EXACT_WEIGHTS
        )
        for name in get_args(Weights)
    },
    Part.NATIVE_SOURCE: JobPart(
        lambda workspace: [fingerprint_native_source(get_native_directory())]
    ),
    # Its roots are all public inference code. Only `get_behaviour_key` includes it.
    Part.OTHER_SOURCE: JobPart(lambda workspace: []),
}
