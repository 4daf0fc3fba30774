"""Experiments in a project's own `analysis/*.py`."""

import io
import re
import shutil

import numpy as np
import pandas as pd
import pytest

import hedgelens
from hedgelens.api.studies import load_results
from hedgelens.cache.response_store import ResponseStore

EXPERIMENTS = """
import numpy as np
import pandas as pd

import hedgelens
from my_helpers import scale_norm


@hedgelens.experiment
def measure_norms(run: hedgelens.Run) -> pd.DataFrame:
    norms = np.linalg.norm(run.activations(1), axis=1)
    return run.tokens[["id"]].assign(norm=scale_norm(norms)).groupby("id").mean()


@hedgelens.experiment
def sample_continuations(run: hedgelens.Run) -> list[int]:
    edit = hedgelens.Edit(0, 1, np.full(run.activations(1).shape[1], 0.5))
    plain = run.fork("f001", 2, 4, samples=3, words=["a"])
    edited = run.fork("f002", 1, 3, forced=[97], edits=[edit], words=["a"])
    forced = run.fork("f002", 1, 2, forced="ab", temperature=0, words=["a"])
    return [*plain["token"], *edited["token"], *forced["token"]]


@hedgelens.experiment
def find_largest_norm(measure_norms) -> float:
    return float(measure_norms["norm"].max())
"""
NAMES = {"measure_norms", "sample_continuations", "find_largest_norm"}


@pytest.fixture
def project(project):
    (project.directory / "analysis").mkdir()
    (project.directory / "analysis/mine.py").write_text(EXPERIMENTS)
    helpers = "def scale_norm(norms):\n    doubled = 2 * norms\n    return doubled\n"
    (project.directory / "analysis/my_helpers.py").write_text(helpers)
    return project


@pytest.fixture
def computed(project, run_command):
    assert not run_command("run", "lite").error
    return project


def list_stale_experiments(project):
    return project.find_stale_reasons("lite").keys() & NAMES


def test_result_is_cached_and_read_without_the_model(project, run_command, decode_counts):
    assert list_stale_experiments(project) == NAMES
    assert not run_command("run", "lite").error
    prompts = hedgelens.read_prompts("paper/prompts/small.csv")
    run = hedgelens.capture("model.gguf", prompts, [1], 80)
    norms = pd.Series(2 * np.linalg.norm(run.activations(1), axis=1))
    expected = norms.groupby(run.tokens["id"]).mean()

    project.drop_arrays()
    (project.directory / "model.gguf").unlink()
    assert not run_command("status", "lite", "--check").error
    results = load_results("lite")
    np.testing.assert_allclose(results["measure_norms"]["norm"], expected)
    assert results["find_largest_norm"] == pytest.approx(expected.max())
    exported = pd.read_csv(io.StringIO(run_command("export", "measure_norms", "lite").out))
    assert exported["id"].tolist() == expected.index.tolist()


def test_edit_to_helper_recomputes_only_results_that_reach_it(computed):
    previous_norm = load_results("lite")["find_largest_norm"]
    computed.edit("analysis/my_helpers.py", "2 * norms", "3 * norms")
    assert list_stale_experiments(computed) == {"measure_norms", "find_largest_norm"}
    computed.load_pipeline("lite").run()
    assert load_results("lite")["find_largest_norm"] == pytest.approx(1.5 * previous_norm)


def test_renamed_local_recomputes_nothing(computed):
    path = computed.directory / "analysis/my_helpers.py"
    path.write_text(path.read_text().replace("doubled", "scaled"))
    assert not computed.find_stale_reasons("lite")


def test_new_seed_recomputes_rollouts(computed):
    computed.edit("paper/studies/main.toml", "seed = 0", "seed = 1")
    assert "sample_continuations" in list_stale_experiments(computed)


def test_prune_keeps_requested_rollouts_until_the_experiment_is_removed(computed, run_command):
    def count_stored_rollouts():
        store = ResponseStore(computed.load_pipeline("lite").context.graph.cache, "records/forks")
        return len(store.locate_keys(keys))

    assert not run_command("run", "tiny").error
    keys = computed.load_pipeline("lite").records["sample_continuations-rollouts"].keys
    run_command("prune", "--yes", "--transcripts")
    assert count_stored_rollouts() == 3 and not computed.find_stale_reasons("lite")
    shutil.rmtree(computed.directory / "analysis")
    run_command("prune", "--yes", "--transcripts")
    assert count_stored_rollouts() == 0


def test_verify_covers_requested_rollouts(computed, run_command, decode_counts):
    output = run_command("verify", "lite", "--recompute", "sample").out
    assert "sample_continuations-rollouts: 3 of 3 have the same bytes" in output
    generated_count = decode_counts["generated"]
    output = run_command("verify", "lite", "--recompute", "replay").out
    assert "sample_continuations: identical" in output
    assert decode_counts["generated"] == generated_count


def test_result_is_stale_once_its_rollouts_are_replaced(computed):
    pipeline = computed.load_pipeline("lite")
    rollouts = pipeline.records["sample_continuations-rollouts"]
    namespace, shard = rollouts.list_entries()[0]
    table = pd.read_parquet(shard.path / "transcripts.parquet")
    store = ResponseStore(rollouts.cache, namespace)
    store.remove_keys(shard, shard.manifest["items"])
    store.add_shard(table, ["other tokens"] * len(table), shard.manifest)
    assert list_stale_experiments(computed) == {"sample_continuations"}


def test_script_without_experiments_is_not_run(project):
    (project.directory / "analysis/plot things.py").write_text("raise SystemExit('ran')")
    assert list_stale_experiments(project) == NAMES


def test_experiment_on_imported_activations_sees_only_the_first_corpus(project, run_command):
    prompts = hedgelens.read_prompts("paper/prompts/small.csv")
    run = hedgelens.capture("model.gguf", prompts, [1], 80)
    run.save("exported")
    prompts[::-2].to_csv("paper/prompts/subset.csv", index=False)
    project.edit("analysis/mine.py", "@hedgelens.experiment\ndef sample", "def sample")
    (project.directory / "paper/studies/imported.toml").write_text(
        'model = { name = "../../exported" }\nprobes = { offsets = 3 }\n'
        'corpus = { prompts = "../prompts/subset.csv", words = "../words/letters.txt" }\n'
    )
    assert not run_command("run", "imported").error
    norms = pd.Series(2 * np.linalg.norm(run.activations(1), axis=1))
    expected = norms.groupby(run.tokens["id"]).mean()[sorted(prompts["id"][::-2])]
    np.testing.assert_allclose(load_results("imported")["measure_norms"]["norm"], expected)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('["norm"].max()', '["nrom"].max()', r"mine.py, line 26: KeyError: 'nrom'"),
        ("activations(1), axis", "activations(9), axis", r"mine.py, line 11: Layer 9 was not"),
        ("import pandas as pd", "import panda", r"mine.py, line 3: ModuleNotFoundError"),
        ("-> float:", "-> float", r"mine.py, line 25: SyntaxError"),
        (" -> float:", ":", r"find_largest_norm.*annotation"),
        ("(measure_norms)", "(norms)", r"parameter 'norms'; expected .* run, measure_norms"),
        ("find_largest_norm", "transcripts", r"'transcripts' is reserved"),
        ("find_largest_norm", "depth", r"named 'depth'"),
        ("find_largest_norm", "corpus", r"named 'corpus'"),
    ],
)
def test_mistake_is_reported_with_its_location(project, run_command, old, new, message):
    project.edit("analysis/mine.py", old, new)
    assert re.search(message, run_command("run", "lite").error)


def test_module_named_like_an_installed_one_is_refused(project, run_command):
    (project.directory / "analysis/statistics.py").write_text("")
    assert "installed module statistics" in run_command("status", "lite").error
