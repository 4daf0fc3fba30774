"""What an edit recomputes, and what it must not."""

import re
import shutil
import sys

import numpy as np
import pandas as pd
import pytest

from hedgelens.api.studies import load_results
from hedgelens.cache.stages import Stage
from hedgelens.cli import main
from hedgelens.pipeline.comparison import describe_table_change, pair_estimates
from hedgelens.pipeline.spot_check import _regenerate_and_compare
from hedgelens.reporting.checks import load_check


@pytest.fixture
def clone(project):
    project.drop_arrays()
    return project


def run_and_list_new_namespaces(project, study="tiny"):
    before = project.list_entries()
    project.load_pipeline(study).run()
    assert not project.find_stale_reasons(study)
    return {entry.rpartition("/")[0] for entry in project.list_entries() - before}


def test_moved_clone_is_fresh_without_model_or_llama_cpp(clone):
    (clone.directory / "model.gguf").unlink()
    script = "import hedgelens; hedgelens.results('tiny').truth"
    check = "import sys; sys.exit('llama_cpp' in sys.modules)"
    process = clone.run_process("python", "-c", f"{script}; {check}")
    assert process.returncode == 0, process.stderr
    assert run_and_list_new_namespaces(clone) == set()


def test_new_threshold_recomputes_only_diagonals(clone):
    (clone.directory / "model.gguf").unlink()
    clone.edit("paper/studies/main.toml", "\nthreshold = 0.15", "\nthreshold = 0.1")
    assert clone.find_stale_reasons()["layer-2-diagonals"] == "detector.threshold changed"
    new_namespaces = run_and_list_new_namespaces(clone)
    assert new_namespaces and all(
        namespace.startswith("records/") and namespace.endswith("-diagonals")
        for namespace in new_namespaces
    )


def test_new_sweep_threshold_samples_only_new_positions(clone, decode_counts):
    def list_rollout_keys():
        return set(clone.load_pipeline().records["sweep-rollouts"].keys)

    before = list_rollout_keys()
    clone.edit("paper/studies/main.toml", "sweep_threshold = 0.15", "sweep_threshold = 0.13")
    run_and_list_new_namespaces(clone)
    assert list_rollout_keys() & before and list_rollout_keys() - before
    rollouts = clone.load_pipeline().records["sweep-rollouts"]
    new = {
        key: spec.sample_count
        for key, spec in zip(rollouts.keys, rollouts.specs, strict=True)
        if key not in before
    }
    assert decode_counts["generated"] == sum(new.values())


def test_new_word_list_replays_without_generating(clone, decode_counts):
    clone.edit("paper/words/letters.txt", "m", "m\nn\no\np\nq")
    assert clone.find_stale_reasons("lite")["corpus-labels"] == "event_spec.words changed"
    new_namespaces = run_and_list_new_namespaces(clone, "lite")
    assert decode_counts == {"generated": 0, "replayed": 24}
    assert "records/layer-2-auc" in new_namespaces


def test_absent_word_refits_no_probe(clone, decode_counts):
    clone.edit("paper/words/letters.txt", "m", "m\nsupposedly")
    assert run_and_list_new_namespaces(clone, "lite") == {
        "records/corpus-labels",
        "records/first-12-labels",
        "records/position-auc",  # the text features match the word list against each prefix
        "records/text-auc",
    }
    assert decode_counts == {"generated": 0, "replayed": 0}


def test_edited_prompt_generates_only_that_response(project, decode_counts):
    project.edit("paper/prompts/small.csv", "Mars", "Venus")
    assert project.find_stale_reasons()["corpus"] == "1 of 24 sequences are missing"
    run_and_list_new_namespaces(project, "lite")
    assert decode_counts == {"generated": 1, "replayed": 0}


def test_confirmation_corpus_does_not_affect_tuning(project):
    project.edit("paper/prompts/small-confirmation.csv", "Explain", "Give")
    stale = project.find_stale_reasons()
    assert "controlled-bits" in stale
    assert not [name for name in stale if name.endswith("choices") or name.startswith("tuning")]


def test_damaged_record_is_detected_and_rebuilt(project, monkeypatch):
    [table] = project.directory.glob("cache/records/layer-2-diagonals/*/diagonals.parquet")
    intact = table.read_bytes()
    table.write_bytes(intact[:-9])
    assert project.find_stale_reasons()["layer-2-diagonals"] == "its files are damaged"
    monkeypatch.chdir(project.directory)
    with pytest.raises(SystemExit, match=r"Damaged.*layer-2-diagonals"):
        main(["verify", "tiny"])
    project.load_pipeline().run()
    assert table.read_bytes() == intact


@pytest.mark.parametrize(("level", "generated"), [("replay", 0), ("everything", 24)])
def test_verify_changes_records_only_with_adopt(
    clone, monkeypatch, capsys, decode_counts, level, generated
):
    def read_record_files():
        return {p: p.read_bytes() for p in (clone.directory / "cache/records").rglob("*.*")}

    monkeypatch.chdir(clone.directory)
    before = read_record_files()
    with pytest.raises(SystemExit) as exit_info:
        main(["verify", "lite", "--recompute", level, "--save"])
    assert exit_info.value.code == 0
    report = capsys.readouterr().out
    assert "corpus: identical" in report and "results moved" in report
    assert (decode_counts["generated"], read_record_files()) == (generated, before)
    check = load_check(load_results("lite"), level)
    assert check.moved["corpus"] is None and not check.other_processor and not check.verdicts
    with pytest.raises(SystemExit, match="Choose one"):
        main(["verify", "lite", "--recompute", level, "--adopt", "--save"])
    with pytest.raises(SystemExit) as exit_info:
        main(["verify", "lite", "--recompute", level, "--adopt"])
    assert exit_info.value.code == 0
    assert read_record_files() != before and not clone.find_stale_reasons("lite")
    clone.edit("paper/studies/main.toml", "\nthreshold = 0.15", "\nthreshold = 0.1")
    clone.load_pipeline("lite").run()
    assert not load_check(load_results("lite"), level)


@pytest.mark.parametrize(
    ("column", "new", "description"),
    [
        ("value", [1.0, 2.0], None),
        ("value", [1.5, 2.1], "a moved most, from 1 to 1.5"),
        ("value", [1.5, np.nan], "b moved most, from 2 to undefined"),
        ("anchor", [1.0, 9.0], "1 of 2 rows differ"),
    ],
)
def test_table_change_is_described(column, new, description):
    old = pd.DataFrame({"name": ["a", "b"], column: [1.0, 2.0]})
    assert describe_table_change(old, old.assign(**{column: new})) == description


def test_estimates_are_paired_by_record_and_statistic(project, tmp_path):
    other = project.copy(tmp_path / "other")
    other.edit("paper/studies/main.toml", "\nthreshold = 0.15", "\nthreshold = 0.1")
    old, new = project.load_pipeline("lite"), other.load_pipeline("lite")
    old.run()
    new.run()
    estimates = pair_estimates(old, new)
    counts = [
        pipeline.records["layer-2-diagonals"].load().hit.count.value for pipeline in (old, new)
    ]
    assert counts[0] != counts[1] and estimates["low"].notna().all()
    assert (
        estimates.loc[("layer-2-diagonals", "hit.count"), ["value", "recomputed_value"]].tolist()
        == counts
    )
    assert estimates.loc["corpus-statistics"].eval("recomputed_value == value").all()


def test_interrupted_verification_resumes(clone, make_command_runner, monkeypatch, decode_counts):
    command, arguments = make_command_runner(clone), ("verify", "lite", "--recompute", "everything")
    with monkeypatch.context() as patch:
        patch.setattr("hedgelens.probing.crossfit.cross_fit", lambda *_: sys.exit("stopped"))
        assert command(*arguments).error == "stopped"
    assert not command(*arguments).error and decode_counts["generated"] == 24
    assert not list(clone.directory.glob("cache/arrays/.verify/*"))


def test_status_without_cache_computes_nothing(project):
    shutil.rmtree(project.directory / "cache")
    assert project.find_stale_reasons()["corpus"] == "24 of 24 sequences are missing"
    assert not (project.directory / "cache").exists()


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("studies/tiny.toml", "../../model.gguf", "absent.gguf", "Model not found.*absent.gguf"),
        ("studies/tiny.toml", "../../model.gguf", "../../cut.gguf", "cut.gguf: it is truncated"),
        ("studies/tiny.toml", "[1, 2]", "[1, 3]", "layer 3 is out of range.*0 to 2"),
        ("prompts/small.csv", "Mars", "Mars " * 500, "Prompt f001 is too long.*2048"),
        ("studies/main.toml", "min_length =", "min_lenght =", "diagonals.min_lenght.*min_length"),
        ("studies/main.toml", "samples = 5", "sample = 5", "sweep.0.sample.*samples"),
        ("studies/main.toml", "\nthreshold = 0.15", "\nthreshold = 0.01", "threshold.*0.02"),
        ("studies/main.toml", "share =", "shares =", "margins.shares.*share"),
        ("studies/tiny.toml", "[model]", "[model", "not valid TOML"),
        ("studies/tiny.toml", '"small"', '"tiny"', "extends itself"),
        ("studies/tiny.toml", "letters", "absent", "Cannot read.*absent.txt"),
    ],
)
def test_invalid_study_gives_one_message_and_keeps_cache(
    project, monkeypatch, capfd, name, old, new, message
):
    (project.directory / "cut.gguf").write_bytes(
        (project.directory / "model.gguf").read_bytes()[:-5000]
    )
    project.edit(f"paper/{name}", old, new)
    before = project.list_entries()
    monkeypatch.chdir(project.directory)
    with pytest.raises(SystemExit, match=message) as exit_info:
        main(["run", "tiny"])
    printed = re.sub("(This run needs|Running) .*\n", "", "".join(capfd.readouterr()))
    assert "\n" not in str(exit_info.value) and not printed
    assert project.list_entries() == before


def test_unknown_profile_stops_quarto(project):
    process = project.run_process("quarto", "render", "--profile", "tinny")
    assert (
        process.returncode and "Unknown study or profile 'tinny'. There are: tiny" in process.stderr
    )
    assert "Traceback" not in process.stderr


def test_status_counts_every_result_and_times_only_the_stale_ones(run_command, project):
    record_count = len(project.load_pipeline().records)
    assert f"0 of {record_count} results are stale" in run_command("status", "tiny").out
    project.edit("paper/studies/small.toml", "probe_C = [0.002, 0.032]", "probe_C = [0.002, 0.03]")
    stale_reasons = project.find_stale_reasons()
    assert (
        stale_reasons["controlled-bits"].startswith("waits for") and "corpus" not in stale_reasons
    )
    summary = run_command("status", "tiny").out.splitlines()[-1]
    assert summary.startswith(f"{len(stale_reasons)} of {record_count} results are stale")
    assert "The stale ones took" in summary
    assert run_command("status", "tiny", "--check").error == 1


def test_building_the_stages_loads_no_result(project, monkeypatch):
    shutil.rmtree(project.directory / "cache")
    monkeypatch.setattr(Stage, "load", lambda stage: pytest.fail(f"{stage.name} was loaded"))
    statuses = project.load_pipeline(may_compute=False).get_statuses()
    assert len(statuses) > 100 and all(status.stale_reason for status in statuses.values())


def test_renamed_local_in_the_package_recomputes_nothing(clone):
    clone.copy_package_source()
    path = clone.directory / "analysis/hedgelens/pipeline/probe_stages.py"
    source = path.read_text()
    assert "arrays = list(fits.values())" in source
    path.write_text(re.sub(r"\barrays\b", "held_out_logits", source))
    process = clone.run_process("hedgelens", "status", "tiny", "--check")
    assert process.returncode == 0, process.stdout


def test_sample_is_verified_while_the_tuning_is_stale(project):
    project.edit("paper/studies/small.toml", "probe_C = [0.002, 0.032]", "probe_C = [0.002, 0.03]")
    pipeline = project.load_pipeline(may_compute=False)
    result = _regenerate_and_compare(pipeline.records["confirmation"], [0, 1])
    assert (result.sample_size, result.differing_keys) == (2, [])
