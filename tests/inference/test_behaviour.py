"""An edit of the inference code changes the keys of only the results that it can change."""

import json
import random
import shutil

import pandas as pd
import pytest

from hedgelens.backend.capture_targets import Sublayer, TokenScores
from hedgelens.cache.entries import Cache
from hedgelens.config.settings import Decoding, ModelSettings
from hedgelens.inference import code_keys
from hedgelens.inference.activation_patching import PatchedRuns, WordChoice
from hedgelens.inference.behaviour.table import compute_table
from hedgelens.inference.behaviour.tokenizer_parts import remove_converter_metadata
from hedgelens.inference.corpus import Corpus
from hedgelens.inference.model_handle import ModelHandle
from hedgelens.inference.teacher_forcing import TeacherForcing
from tests import tiny
from tests.backend.helpers import requires_exact_kernels
from tests.cache.source_edits import rename_identifiers
from tests.project import ROOT, Project

PACKAGE = "analysis/hedgelens"
COMMAND = "python", "-c", "from hedgelens.cli import main; main(['behaviour'])"
PRINT_KEY = "from hedgelens.inference.code_keys import get_behaviour_key as get; print(get())"
PRINT_STALE_RESULTS = f"""
import pathlib, sys
sys.path.append({str(ROOT)!r})
from tests.project import Project
print(*Project(pathlib.Path.cwd()).find_stale_reasons())
"""
PROMPTS = pd.DataFrame({"id": ["a", "b"], "prompt": ["Why?", "How?"], "group": ["a", "b"]})


@pytest.fixture
def package_copy(tmp_path):
    project = Project(tmp_path)
    project.copy_package_source()
    return project


def apply_edits(project, *edits):
    for path, old, new in edits:
        project.edit(path if path.startswith("native/") else f"{PACKAGE}/{path}", old, new)


def read_behaviour_key(project):
    return project.run_process("python", "-c", PRINT_KEY).stdout.strip()


def find_changed_parts(project):
    """Run `hedgelens behaviour`, and return what it says of each changed part."""
    process = project.run_process(*COMMAND)
    assert (process.returncode, process.stderr) == (0, "")
    return dict(line.strip().split(": ") for line in process.stdout.splitlines()[1:])


def create_corpus(directory, model_path, *, weights="q8_0", may_compute=True, **options):
    cache = Cache(directory / "cache", may_compute=may_compute)
    settings = ModelSettings(name=str(model_path), weights=weights)
    model_handle = ModelHandle(settings, directory, cache)
    return Corpus("corpus", model_handle, cache, PROMPTS, Decoding(max_tokens=4), 0, **options)


def list_parts(result):
    return set(result.get_identity()["behaviour"])


@requires_exact_kernels
def test_committed_table_matches_source_and_job():
    """If this fails, run `hedgelens behaviour` and commit the table."""
    committed, actual = json.loads(code_keys.BEHAVIOUR_FILE.read_bytes()), compute_table()
    assert (committed["source"], committed["parts"]) == (actual["source"], actual["parts"])


@requires_exact_kernels
@pytest.mark.parametrize(
    ("edit", "changed_parts", "unchanged_parts"),
    [
        pytest.param(
            (
                "inference/activations.py",
                "map_file(shard.path /",
                "map_file(max(shards_by_hash.values(), key=lambda other: "
                "max(other.manifest['items'].values())[1]).path /",
            ),
            {"request/generation", "request/given-responses", "request/rollouts"},
            {"request/imported", "request/patching"},
            id="activations from the wrong shard",
        ),
        pytest.param(
            (
                "inference/activation_patching.py",
                "run_keys.append((pair_index,",
                "run_keys.append((pair_index - batch[0][0],",
            ),
            {"request/patching"},
            {"decoder", "request/generation", "request/edits"},
            id="pairs misnumbered after the first batch",
        ),
        pytest.param(
            (
                "inference/activations.py",
                "_, stop = shard.manifest",
                "stop = row_count + shard.manifest['items'][sequence_hash][0]; _ = shard.manifest",
            ),
            {"request/reasoning"},
            {"decoder", "request/rollouts", "request/prompts"},
            id="reasoning rows as response rows",
        ),
        pytest.param(
            (
                "backend/tokenization.py",
                "return self.prefix_ids + self.encode",
                "return self.encode",
            ),
            {"tokenizer/gguf"},
            {"decoder", "tokenizer/converted", "request/generation"},
            id="no BOS token",
        ),
        pytest.param(
            ("backend/context.py", "stop_layer = None  #", "stop_layer = 0  #"),
            {"decoder"},
            {"request/imported"},
            id="a branch that the job does not take",
        ),
    ],
)
def test_edit_that_changes_a_number_changes_its_parts(
    package_copy, edit, changed_parts, unchanged_parts
):
    apply_edits(package_copy, edit)
    assert read_behaviour_key(package_copy).startswith("unchecked-")
    changes = find_changed_parts(package_copy)
    assert changed_parts <= changes.keys()
    assert unchanged_parts.isdisjoint(changes)


@requires_exact_kernels
def test_unbuilt_llama_cpp_stays_unchecked(package_copy):
    apply_edits(package_copy, ("native/source.txt", "==0.3.", "==0.4."))
    process = package_copy.run_process(*COMMAND)
    assert process.returncode and "not built from native/" in process.stderr
    assert read_behaviour_key(package_copy).startswith("unchecked-")


def test_renames_messages_and_downloads_change_no_key_without_the_job(package_copy):
    apply_edits(
        package_copy,
        ("backend/limits.py", "is out of range", "does not exist"),
        ("backend/limits.py", "layers: Iterable[int]", "layers: Sequence[int]"),
        ("models/hub_client.py", "(HTTP 429)", "(HTTP 429, too many requests)"),
        ("native/activation_hook.c", "// values captured", "/* a remark */ // values"),
    )
    rng = random.Random(0)
    for subpackage in ("models", "backend", "inference"):
        for path in sorted((package_copy.directory / PACKAGE / subpackage).glob("*.py")):
            path.write_text(rename_identifiers(path.read_text(), rng))
    assert read_behaviour_key(package_copy) == code_keys.get_behaviour_key()


@requires_exact_kernels
def test_new_architecture_and_harmless_edits_keep_other_parts(package_copy):
    apply_edits(
        package_copy,
        (
            "models/families.py",
            '    "qwen2": {',
            '    "qwen9": {"max_position_embeddings": 512},\n    "qwen2": {',
        ),
        (
            "models/families.py",
            'model_type == "mistral" else',
            'model_type in ("mistral", "qwen9") else',
        ),
        (
            "models/random_models.py",
            '    "mistral":',
            '    "qwen9": _LLAMA_CONFIG,\n    "mistral":',
        ),
        (
            "inference/behaviour/model_parts.py",
            '    "qwen2": [',
            '    "qwen9": [("qwen9", {})],\n    "qwen2": [',
        ),
        ("backend/devices.py", "_WORKSPACE_BYTES = 1.5e9", "_WORKSPACE_BYTES = 2e9"),
        ("models/hub.py", "_GGUF_HEADER_BYTES = 2**25", "_GGUF_HEADER_BYTES = 2**26"),
        (
            "backend/loaded_model.py",
            "            self.close()\n",
            "            self.close()\n            gc = 1\n",
        ),
        (
            "backend/prefix_cache.py",
            "_MIN_EARLY_PREFILL_TOKENS = 8",
            "_MIN_EARLY_PREFILL_TOKENS = 9",
        ),
        ("native/activation_hook.c", "if (strcmp(name,", "if (*name && strcmp(name,"),
    )
    (package_copy.directory / PACKAGE / "inference/feature.py").write_text("def run(): return 1")
    rng = random.Random(1)
    for name in ("inference/corpus.py", "backend/context.py", "probing/word_lists.py"):
        path = package_copy.directory / PACKAGE / name
        source = rename_identifiers(path.read_text(), rng)
        path.write_text(source.replace("_find_version_1_shards", "_list_old_shards"))
    assert find_changed_parts(package_copy) == {
        "architecture/qwen9": "new",
        "sublayers/qwen9": "new",
        "source/native": "its output changed",
        "source/other": "code that is keyed by source changed",
    }


@requires_exact_kernels
def test_edit_is_stale_everywhere_until_checked_and_then_only_where_used(project):
    def find_stale_results():
        process = project.run_process("python", "-c", PRINT_STALE_RESULTS)
        assert process.returncode == 0, process.stderr
        return set(process.stdout.split())

    project.copy_package_source()
    apply_edits(
        project, ("inference/activation_patching.py", "outputs[1 - recipient]", "outputs[0]")
    )
    unchecked = find_stale_results()
    assert "layer-2-auc" in unchecked and "corpus" not in unchecked
    assert find_changed_parts(project) == {"request/patching": "its output changed"}
    checked = find_stale_results()
    assert checked and all("transplant" in name for name in checked)


def test_key_holds_only_the_parts_that_a_result_uses(tmp_path, write_tiny_gguf):
    model_directory = tiny.write_tiny_model(tmp_path / "model", model_type="qwen2")
    corpus = create_corpus(tmp_path, model_directory)
    request_parts = {"decoder", "request/generation"}
    parts = request_parts | {"architecture/qwen2", "weights/q8_0", "tokenizer/converted"}
    assert list_parts(corpus) == request_parts
    assert list_parts(corpus.get_activations(1)) == parts
    assert list_parts(corpus.get_scores(["a"])) == parts | {"request/scores"}
    assert list_parts(corpus.get_activations(Sublayer(1, "attention"))) == parts | {
        "sublayers/qwen2"
    }

    corpus = create_corpus(
        tmp_path, model_directory, weights="bf16", responses=["<think>a</think>b", "c"]
    )
    parts = {"decoder", "request/given-responses", "request/reasoning", "tokenizer/converted"}
    assert list_parts(corpus.get_activations(1)) == parts | {
        "architecture/qwen2",
        "weights/bf16",
        "source/native",
    }

    corpus = create_corpus(tmp_path, remove_converter_metadata(write_tiny_gguf()))
    assert list_parts(corpus.get_activations(1)) == request_parts | {
        "tokenizer/gguf",
        "source/native",
    }


def test_key_is_the_same_before_a_run_after_it_and_without_the_model(tmp_path, write_tiny_gguf):
    """The second model generates nothing, so no record of responses describes it."""

    def compute_identities(may_compute):
        corpus = create_corpus(tmp_path, tmp_path / "0.gguf", may_compute=may_compute)
        observer = create_corpus(tmp_path, tmp_path / "1.gguf", may_compute=may_compute)
        observer.model_handle.check_and_record_identity()
        patching = PatchedRuns("patching", observer.model_handle, WordChoice(("a",)), list)
        activations = TeacherForcing(observer, corpus).get_activations(1)
        identities = [patching.get_identity(), activations.get_identity()]
        if may_compute:
            activations.load()
        return identities

    for seed in (0, 1):
        shutil.copy(write_tiny_gguf("q8_0", seed=seed), tmp_path / f"{seed}.gguf")
    create_corpus(tmp_path, tmp_path / "0.gguf").load()
    expected = compute_identities(may_compute=False)
    assert "weights/q8_0" in expected[0]["behaviour"]
    assert compute_identities(may_compute=True) == expected
    for seed in (0, 1):
        (tmp_path / f"{seed}.gguf").unlink()
    shutil.rmtree(tmp_path / "cache/arrays")
    assert compute_identities(may_compute=False) == expected


def test_status_of_a_clone_needs_neither_model_nor_llama_cpp(project):
    project.drop_arrays()
    for path in project.directory.glob("*.gguf"):
        path.unlink()
    process = project.run_process(
        "python", "-c", PRINT_STALE_RESULTS + "print('llama_cpp' in sys.modules)"
    )
    assert process.stdout.split() == ["False"], process.stderr


@pytest.mark.parametrize(
    ("part", "expected_missing"),
    [
        ("architecture/gpt2", []),
        ("request/rollouts", []),
        ("request/scores", ["scores"]),
        ("sublayers/llama", ["sublayer"]),
        ("request/generation", ["layer", "scores", "sublayer"]),
        ("weights/f32", ["layer", "scores", "sublayer"]),
    ],
)
def test_changed_part_invalidates_only_the_stored_rows_that_use_it(
    tmp_path, tiny_gguf_path, monkeypatch, part, expected_missing
):
    targets = {"layer": 1, "scores": TokenScores(("a",)), "sublayer": Sublayer(1, "attention")}
    corpus = create_corpus(tmp_path, tiny_gguf_path)
    corpus.get_activations(*targets.values()).load()
    changed_keys = code_keys._read_checked_keys() | {part: "changed"}
    monkeypatch.setattr(code_keys, "_read_checked_keys", lambda: changed_keys)
    missing = [
        name
        for name, target in targets.items()
        if corpus.get_activations(target).list_missing_shards()
    ]
    assert missing == expected_missing


def test_method_of_a_stage_argument_is_in_that_key_only(project):
    project.copy_package_source()
    apply_edits(project, ("probing/fold_probes.py", ":, :-1]\n", ":, 1:]\n"))
    stale = set(project.run_process("python", "-c", PRINT_STALE_RESULTS).stdout.split())
    assert {"cue", "condition-anti-hedge-reread"} <= stale and "layer-2-auc" not in stale
