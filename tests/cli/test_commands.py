import csv
import io
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import hedgelens
from hedgelens.datasets.csv_output import format_csv
from hedgelens.models.shapes import ModelShape
from hedgelens.models.weights import Footprint
from hedgelens.pipeline.export import export_table, list_export_tables
from tests.project import ROOT, read_study_config


def test_init_creates_starter_study_and_keeps_the_others(run_command, tmp_path):
    directory = tmp_path / "my paper"
    assert not run_command("init", directory).error
    studies = {path.stem: read_study_config(path) for path in directory.glob("paper/studies/*")}
    assert studies["main"] == read_study_config(ROOT / "paper/studies/starter.toml")
    assert studies["full"] == read_study_config(ROOT / "paper/studies/main.toml")
    assert studies["qwen3"] == read_study_config(ROOT / "paper/studies/qwen3.toml")
    assert not re.search("author:|is-paper", (directory / "paper/index.qmd").read_text())

    assert "@hedgelens.experiment" in (directory / "analysis/my_experiments.py").read_text()
    (directory / "_quarto.yml").write_text("mine")
    assert "Nothing was changed" in run_command("init", directory).error
    assert (directory / "_quarto.yml").read_text() == "mine"


def test_export_writes_every_table_of_every_result(run_command, project):
    pipeline = project.load_pipeline(may_compute=False)
    records = pipeline.records
    for name, record in records.items():
        for table_name, table in list_export_tables(record).items():
            exported = export_table(pipeline, f"{name}/{table_name}")
            assert (
                len(exported) == len(table)
                and len(format_csv(exported[:9]).splitlines()) > len(exported[:9]) - 1
            )
            has_positions = len(table) and {"response", "row", "fork"} & {*table}
            assert "id" in exported or not has_positions, name
    curve = pd.read_csv(io.StringIO(run_command("export", "layer-2-auc/curve", "tiny").out))
    pd.testing.assert_frame_equal(curve, records["layer-2-auc"].load().curve)


def test_exported_rows_have_prompt_id_and_token(project):
    pipeline = project.load_pipeline("lite", may_compute=False)
    hedges = export_table(pipeline, "corpus-labels/hedges")
    assert hedges["token"].str.strip().str.lower().equals(hedges["word"])
    responses, cells = (
        export_table(pipeline, "corpus").set_index("id"),
        export_table(pipeline, "layer-2-heatmap"),
    )
    for cell in cells[cells["anchor"] > 0][::50].itertuples():
        assert (
            responses["pieces"][cell.id][cell.anchor - 1].decode(errors="replace")
            == cell.anchor_token
        )


def test_figure_is_drawn_by_name(run_command, monkeypatch):
    monkeypatch.setenv("QUARTO_PROFILE", "tiny")
    assert "\nbits " in run_command("figure").out
    assert (
        not run_command("figure", "auc", "lite").error and "Position" in Path("auc.svg").read_text()
    )
    assert "no figure 'bits'" in run_command("figure", "bits", "lite").error
    assert "suffix is '.gif'" in run_command("figure", "auc", "lite", "-o", "auc.gif").error


def test_export_lists_valid_names_and_never_overwrites(run_command):
    assert "corpus-labels/hedges" in run_command("export", "corpus-labels", "tiny").error
    assert "nearest are layer-2-auc" in run_command("export", "layer2-auc", "tiny").error
    assert "exists" in run_command("export", "corpus", "tiny", "-o", "_quarto.yml").error


def test_exported_text_is_never_a_formula():
    texts = ["=1+1", " =A1", "@x", "+x", "-x", 'a"|\n</script>', b"=\xff"]
    table = pd.DataFrame({"text": texts, "n": -1.5})
    rows = list(csv.reader(io.StringIO(format_csv(table))))[1:]
    expected = ["'=1+1", "' =A1", "'@x", "'+x", "'-x", texts[5], "'=\\xff"]
    assert rows == [[text, "-1.5"] for text in expected]


def test_capture_writes_activation_directory(run_command, project):
    (project.directory / "p.json").write_text('[{"ask": "Why?"}, {"ask": "How?"}]')
    options = ["--layer=1", "--max-tokens=5", "--column=Ask", "--system=Hush", "-o", "out"]
    assert not run_command("capture", "model.gguf", "p.json", *options).error
    run = hedgelens.capture("model.gguf", ["Why?", "How?"], [1], 5, system="Hush")
    np.testing.assert_array_equal(np.load("out/layer-1.npy"), run.activations(1))
    assert pd.read_csv("out/tokens.csv")["token"].tolist() == run.tokens["token"].tolist()
    assert "not empty" in run_command("capture", "model.gguf", "p.json", *options).error


def test_prune_removes_only_unreferenced_entries(run_command, project, decode_counts):
    referenced_entries = project.list_entries()
    assert run_command("prune").out.startswith("0 entries")
    project.edit("paper/studies/tiny.toml", "min_length = 1", "min_length = 2")
    project.load_pipeline("lite").run()
    project.edit("paper/studies/tiny.toml", "min_length = 2", "min_length = 1")
    hedgelens.capture("model.gguf", ["No study asks this."], [0], 3)
    extra_entries = project.list_entries() - referenced_entries
    [response_entry] = (entry for entry in extra_entries if "transcripts" in entry)

    listing = run_command("prune").out
    assert (
        all(entry in listing for entry in extra_entries - {response_entry})
        and project.list_entries() > referenced_entries
    )
    run_command("prune", "--yes")
    assert project.list_entries() == referenced_entries | {response_entry}
    run_command("prune", "--yes", "--transcripts")
    assert project.list_entries() == referenced_entries and not project.find_stale_reasons()


def test_prune_keeps_entries_of_stale_study(run_command, project):
    before = project.list_entries()
    project.edit("paper/prompts/small.csv", "Mars", "Venus")
    assert "tiny is stale" in run_command("prune", "--yes", "--transcripts").err
    assert project.list_entries() == before


def test_prune_refuses_invalid_study_and_busy_cache(run_command, project):
    with project.load_pipeline().context.graph.cache.acquire_compute_lock("anything"):
        assert "Another run" in run_command("prune", "--yes").error
    (project.directory / "paper/studies/broken.toml").write_text("[model")
    assert "not valid TOML" in run_command("prune", "--yes").error


def test_trial_runs_every_experiment_on_few_prompts(run_command, project):
    shutil.rmtree("cache")
    outcome = run_command("run", "tiny", "--limit", 6)
    assert not outcome.error and "truth-forks" in outcome.out and "0 of" in outcome.out
    assert "This run needs about 0.0 GB more disk" in outcome.err
    percentages = [
        int(percentage)
        for percentage in re.findall(r"Computing .*study: (\d+)% done, .* left", outcome.err)
    ]
    assert len(percentages) > 100 and percentages[0] < 50 < percentages[-1]
    assert project.find_stale_reasons()["corpus"] == "18 of 24 sequences are missing"
    assert "fewer than probes.folds" in run_command("run", "tiny", "--limit", 2).error


@pytest.mark.parametrize(
    ("weights", "disk", "message"),
    [(10**15, 1, "of memory is free"), (1, 10**18, "of disk is free")],
)
def test_insufficient_resources_stop_run_before_download(
    run_command, project, monkeypatch, decode_counts, weights, disk, message
):
    project.edit("paper/prompts/small.csv", "Mars", "Venus")
    footprint = Footprint(
        ModelShape(3, 64, 1, weights, "llama"),
        {project.directory / "a": 17 * 10**9},
        {project.directory / "b": disk},
    )
    monkeypatch.setattr("hedgelens.inference.model_handle.estimate_footprint", lambda *_: footprint)
    outcome = run_command("run", "lite")
    assert "a download of 17.0 GB" in outcome.err and message in outcome.error
    assert decode_counts["generated"] == 0
    monkeypatch.setenv("HEDGELENS_SKIP_CHECK", "1")
    assert not run_command("run", "lite").error


def test_run_logs_unmatched_word_list_entries(run_command, project):
    project.edit("paper/words/letters.txt", "m", "m\nmight could perhaps\napolog\\w*")
    assert re.search(
        "match nothing: .*'might could perhaps'.* as `pattern`", run_command("run", "lite").err
    )
