"""Saving and loading activation directories, and using one as the model of a study."""

import csv
import io
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, strategies

import hedgelens
from hedgelens import HedgelensError, Run
from hedgelens.datasets.csv_output import escape_formula, format_csv, is_formula, unescape_formula
from hedgelens.reporting.pages.report import render_report, render_report_exhibits

RELEASED_DIRECTORY = Path(__file__).with_name("saved-by-0.3")
DIRECTORY_STUDY = 'extends = "tiny"\nmodel = { name = "../../states" }\n'


@given(strategies.text("'=+-@\t\r a"))
def test_formula_escape_is_safe_and_reversible(text):
    assert not is_formula(escape_formula(text))
    assert unescape_formula(escape_formula(text)) == text


def test_column_names_are_escaped():
    assert format_csv(pd.DataFrame({"=a": [1]})) == '"\'=a"\n1\n'


def test_pieces_ids_and_rows_survive_a_round_trip(tmp_path):
    pieces = [b"=", b"'=", b"''=", b"\xc3", b"\r\n", b"\0", b"", b"NA", "Ġa".encode()]
    ids = ["=", "'=", "''=", "007", "NA", "-1", "1.0", "a\nb", "é"]
    rows = np.arange(18, dtype=np.float32).reshape(9, 2)
    tokens = pd.DataFrame({"id": ids, "piece": pieces, "group": "@g"})
    run = Run.from_arrays(tokens, {16: rows}, model="mine")
    run.save(tmp_path)
    loaded = Run.from_folder(tmp_path)
    assert loaded.tokens["piece"].tolist() == pieces and loaded.prompts["id"].tolist() == ids
    pd.testing.assert_frame_equal(loaded.prompts, run.prompts)
    assert isinstance(loaded.activations(16), np.memmap) and loaded.model == {"name": "mine"}
    np.testing.assert_array_equal(loaded.activations(16), rows)
    for file in tmp_path.glob("*.csv"):
        cells = [cell for row in csv.reader(io.StringIO(file.read_text())) for cell in row]
        assert not any(map(is_formula, cells))


def test_captured_run_keeps_its_types_order_groups_and_empty_responses(tiny_gguf_path, tmp_path):
    last_turn = {"role": "user", "content": "=Why?"}
    prompts = pd.DataFrame(
        {
            "id": ["3", "01", "2"],
            "messages": [[{"role": "system", "content": text}, last_turn] for text in "abc"],
            "count": [-1, 2, 3],
            "score": [0.1, np.nan, -np.inf],
            "mixed": ["1", 1, None],
            "note": ["", "-x", None],
            "date": pd.to_datetime(["2025-01-02", None, "2025-03-04"]),
        }
    )
    run = hedgelens.capture(
        tiny_gguf_path, prompts, 1, responses=["", "a\r\n", "b"], cache=tmp_path
    )
    run.save(tmp_path / "saved")
    loaded = Run.from_folder(tmp_path / "saved")
    pd.testing.assert_frame_equal(loaded.prompts, run.prompts)
    pd.testing.assert_frame_equal(loaded.tokens, run.tokens)
    rebuilt = Run.from_arrays(run.tokens, {1: run.activations(1)}, prompts=run.prompts)
    assert rebuilt.prompts["id"].tolist() == ["3", "01", "2"]


def test_directories_of_version_0_3_open_whole():
    captured = Run.from_folder(RELEASED_DIRECTORY / "captured")
    assert captured.prompts[["id", "prompt", "group", "response"]].to_numpy().tolist() == [
        ["007", "=1+1?", "@g", ""],
        ["=id", "Why?", "h", "=é"],
        ["''=id", "-How?", "h", "a"],
    ]
    assert isinstance(captured.prompts["prompt_tokens"][0], list)
    assert captured.prompts["unclosed_thought"].tolist() == [False] * 3
    expected = np.load(RELEASED_DIRECTORY / "captured/layer-1.npy")
    np.testing.assert_array_equal(captured.activations(1), expected)

    imported = Run.from_folder(RELEASED_DIRECTORY / "imported")
    expected_pieces = [b"'=", b"=", "Ġa".encode(), b"\xc3", b"</s>", b"</s>"]
    assert imported.tokens["piece"].tolist() == expected_pieces
    assert imported.activations(2).ravel().tolist() == list(range(12))


def test_cells_of_another_tool_are_literal(tmp_path):
    np.save(tmp_path / "layer-1.npy", np.eye(3))
    (tmp_path / "tokens.csv").write_text("```\nid,piece\na,'=\n  \na, may\na,'-\n```\n")
    assert Run.from_folder(tmp_path).tokens["piece"].tolist() == [b"'=", b" may", b"'-"]
    (tmp_path / "tokens.csv").write_text("id, piece\na, It\na,  may\na, .\n")
    with pytest.raises(HedgelensError, match="a space after each ','"):
        Run.from_folder(tmp_path)


def test_study_of_a_directory_matches_the_model_and_lists_omitted_sections(
    project, run_command, monkeypatch
):
    corpora = project.load_pipeline().corpora
    prompts = pd.concat(
        corpus.prompts for corpus in corpora if corpus.name in ("corpus", "confirmation")
    )
    hedgelens.capture("model.gguf", prompts, [1, 2], 80).save("states")
    shutil.move("model.gguf", "gone.gguf")
    (project.directory / "paper/studies/mine.toml").write_text(DIRECTORY_STUDY)
    outcome = run_command("run", "mine")
    assert not outcome.error and "`grounding` is left out" in outcome.err
    imported, direct = project.load_results("mine"), project.load_results("tiny")
    assert imported.auc.curve.equals(direct.auc.curve)
    assert imported.added.over_text.curve.equals(direct.added.over_text.curve)
    monkeypatch.setattr("hedgelens.reporting.pictures.write_picture", lambda *_: "x.svg")
    monkeypatch.setattr("hedgelens.reporting.pictures.read_svg_width", lambda _: 1)
    report = render_report(imported, render_report_exhibits(imported))
    assert "#fig-chains" in report and "#tbl-sweep" not in report
    assert "`grounding` is left out" in report

    model_file = Path("states/model.json")
    original_text = model_file.read_text()
    model_file.write_text(original_text.replace("{", '{"alignment": "reads",', 1))
    assert project.find_stale_reasons("mine")
    model_file.write_text(original_text)
    assert not project.find_stale_reasons("mine")

    activations = np.load("states/layer-2.npy")
    activations[7, 3] = np.nan
    np.save("states/layer-2.npy", activations)
    assert (
        project.find_stale_reasons("mine")
        and "NaN or an infinity in row 7" in run_command("run", "mine").error
    )
    project.edit("paper/prompts/small.csv", "f001,", "new,")
    assert "no tokens for the id new" in run_command("run", "mine").error


@pytest.mark.parametrize("row", ["a,,", "a,1,000"])
def test_row_with_unquoted_delimiter_is_rejected(tmp_path, row):
    np.save(tmp_path / "layer-0.npy", np.eye(2))
    (tmp_path / "tokens.csv").write_text(f"id,piece\na,So\n{row}\n")
    with pytest.raises(HedgelensError, match=r"row 3: it has 3 cells; expected at most .* 2"):
        Run.from_folder(tmp_path)
    (tmp_path / "tokens.csv").write_text(f'id,piece,\na,So,\na,"{row[2:]}",\n')
    assert Run.from_folder(tmp_path).tokens["piece"].tolist() == [b"So", row[2:].encode()]
