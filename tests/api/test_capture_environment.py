"""Where `capture` caches, where it logs, and how many threads it uses."""

import shutil

import nbclient
import nbformat
import pytest

import hedgelens
from hedgelens.backend.context import Context
from hedgelens.cli import main
from hedgelens.threads import get_thread_count


@pytest.fixture
def paper_directory(tmp_path, monkeypatch):
    (tmp_path / "paper/studies").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "paper")
    return tmp_path / "paper"


def test_default_cache_is_the_project_cache(tiny_gguf_path, paper_directory, decode_counts, capsys):
    hedgelens.capture(tiny_gguf_path, ["Why?"], 0, 3, cache=paper_directory.parent / "cache")
    hedgelens.capture(tiny_gguf_path, ["Why?"], 0, 3)
    (paper_directory / "p.txt").write_text("Why?")
    with pytest.raises(SystemExit):
        main(["capture", str(tiny_gguf_path), "p.txt", "--layer=0", "--max-tokens=3"])
    assert decode_counts["generated"] == 1 and not (paper_directory / "cache").exists()
    assert str(paper_directory.parent / "cache") in capsys.readouterr().out


def test_default_cache_outside_a_project_is_local(tiny_gguf_path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    hedgelens.capture(tiny_gguf_path, ["Why?"], 0, 3)
    assert (tmp_path / "cache/records/transcripts").is_dir()


def test_existing_local_cache_is_used_until_merged(
    tiny_gguf_path, paper_directory, decode_counts, capsys
):
    hedgelens.capture(tiny_gguf_path, ["Why?"], 0, 3, cache="cache")
    hedgelens.capture(tiny_gguf_path, ["Why?"], 0, 3)
    assert "already holds responses" in capsys.readouterr().err
    shutil.move("cache", "../cache")
    hedgelens.capture(tiny_gguf_path, ["Why?"], 0, 3)
    assert decode_counts == {"generated": 1, "replayed": 0}


@pytest.mark.parametrize("is_quarto", [True, False])
def test_cell_logs_into_a_notebook_but_not_into_a_page(
    tiny_gguf_path, paper_directory, monkeypatch, is_quarto
):
    monkeypatch.delenv("PYTEST_CURRENT_TEST")  # with it, ipykernel captures no file descriptors
    monkeypatch.setenv("JUPYTER_PREFER_ENV_PATH", "1")
    if is_quarto:
        monkeypatch.setenv("QUARTO_DOCUMENT_PATH", str(paper_directory))
    code = f"import hedgelens\nrun = hedgelens.capture({str(tiny_gguf_path)!r}, ['Why?'], 0, 3)\n"
    cell = nbformat.v4.new_code_cell(code + "rollouts = run.fork('1', 0, 2)")
    notebook = nbclient.execute(nbformat.v4.new_notebook(cells=[cell]), kernel_name="python3")
    outputs = notebook.cells[0].outputs
    if is_quarto:
        assert outputs == []
    else:
        assert "Generating" in str(outputs)


def test_threads_apply_to_capture_rollouts_and_replays(tiny_gguf_path, tmp_path, monkeypatch):
    thread_counts, create_context = [], Context.__init__

    def record_thread_count(*args, **kwargs):
        thread_counts.append(get_thread_count())
        create_context(*args, **kwargs)

    monkeypatch.setattr(Context, "__init__", record_thread_count)
    monkeypatch.setenv("HEDGELENS_THREADS", "2")
    run = hedgelens.capture(tiny_gguf_path, ["Why?"], 0, 3, cache=tmp_path, threads=1)
    run.fork("1", 0, 2)
    run.prompt_activations(0)
    for read_activations in (run.activations, run.get_response_activations):
        shutil.rmtree(tmp_path / "arrays/activations")
        read_activations(0)
    assert thread_counts == [1] * 5 and get_thread_count() == 2
    with pytest.raises(hedgelens.HedgelensError, match="threads"):
        hedgelens.capture(tiny_gguf_path, ["Why?"], 0, 3, cache=tmp_path, threads=0)
