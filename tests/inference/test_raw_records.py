"""Generated tokens are never silently lost, replaced or attributed to another model."""

import shutil
from dataclasses import replace

import pandas as pd
import pytest

import hedgelens
from hedgelens import HedgelensError
from hedgelens.cache.entries import RESPONSES_NAMESPACE, Cache
from hedgelens.cache.response_store import ResponseStore
from hedgelens.pipeline.probe_stages import build_untuned_probe


@pytest.fixture
def lite_project(project):
    """Return the project with a cache that holds only the `lite` study."""
    shutil.rmtree(project.directory / "cache")
    project.load_pipeline("lite").run()
    return project


@pytest.fixture
def truncate_generation(monkeypatch):
    """Return a function after which the model generates other tokens, as on another machine."""

    def patch_decoder():
        from hedgelens.backend import decoder

        extend = decoder._Decoder._extend

        def extend_and_truncate(self, sequence, *rest):
            extend(self, sequence, *rest)
            sequence.is_finished |= (
                len(sequence.output.tokens) == 70 and not sequence.request.forced_tokens
            )

        monkeypatch.setattr(decoder._Decoder, "_extend", extend_and_truncate)

    return patch_decoder


def get_response_hashes(project, study="lite"):
    return project.load_pipeline(
        study, may_compute=False
    ).context.datasets.first_corpus.content_hashes


def read_all_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_prune_and_verify_ignore_foreign_files(run_command, project):
    cache = project.directory / "cache"
    [entry] = cache.glob("records/approach/*")
    shutil.copytree(entry, cache / "records/backup" / entry.name)
    shutil.copytree(cache / "records/transcripts", cache / "records/old-transcripts")
    for name in ("datasets/survey/raw", "records/mine/v1", "arrays/x/y", f"records/x/{'a' * 20}"):
        (cache / name).mkdir(parents=True)
        (cache / name / "notes.txt").write_text("mine")
    hedgelens.capture("model.gguf", ["Why?"], [0], 3, cache="cache/nested")
    (project.directory / "p.txt").write_text("How?")
    options = "--layer=0", "--cache=elsewhere", "--output=cache/exports/a/b"
    assert not run_command("capture", "model.gguf", "p.txt", *options).error
    before = read_all_files(cache)
    assert run_command("prune", "--yes", "--transcripts").out.startswith("0 entries")
    assert not run_command("verify", "tiny").error and read_all_files(cache) == before


def test_prune_keeps_foreign_file_inside_entry(run_command, project):
    hedgelens.capture("model.gguf", ["Why?"], [0], 3)
    shard = Cache(project.directory / "cache").list_entries(RESPONSES_NAMESPACE)[0].path
    (shard / "notes.txt").write_text("mine")
    run_command("prune", "--yes", "--transcripts")
    assert [path.name for path in shard.iterdir()] == ["notes.txt"]
    assert not run_command("verify", "tiny").error


@pytest.mark.parametrize("namespace", ["transcripts", "forks"])
@pytest.mark.parametrize("file_name", ["transcripts.parquet", "manifest.json"])
def test_corrupt_raw_record_stops_run_until_restored(
    run_command, project, decode_counts, namespace, file_name
):
    path = min(project.directory.glob(f"cache/records/{namespace}/*/{file_name}"))
    original_bytes = path.read_bytes()
    path.write_bytes(original_bytes[:-2])
    for arguments in (("status", "tiny"), ("run", "tiny"), ("prune", "--yes", "--transcripts")):
        error = run_command(*arguments).error
        assert f"{path.parent.name} is damaged" in error and "delete the directory" in error
    assert decode_counts["generated"] == 0
    path.write_bytes(original_bytes)
    assert not project.find_stale_reasons()


def test_deleted_raw_record_is_regenerated(lite_project, decode_counts):
    shutil.rmtree(next(lite_project.directory.glob("cache/records/transcripts/*")))
    lite_project.load_pipeline("lite").run()
    assert decode_counts["generated"] == 24


@pytest.mark.parametrize("selected", ["local", "remote"])
def test_conflicting_shards_stop_run_until_one_is_selected(
    lite_project, run_command, tmp_path, truncate_generation, selected
):
    copies = {
        "local": lite_project.copy(tmp_path / "local"),
        "remote": lite_project.copy(tmp_path / "remote"),
    }
    shutil.rmtree(copies["remote"].directory / "cache")
    truncate_generation()
    copies["remote"].load_pipeline("lite").run()
    assert get_response_hashes(copies["remote"]) != get_response_hashes(lite_project)
    shutil.copytree(
        copies["remote"].directory / "cache/records", "cache/records", dirs_exist_ok=True
    )
    assert "hold different text" in run_command("run", "lite").error
    [shard] = copies[selected].directory.glob("cache/records/transcripts/*")
    assert not run_command("keep", f"cache/records/transcripts/{shard.name}").error
    assert get_response_hashes(lite_project) == get_response_hashes(
        copies[selected]
    ) and not lite_project.find_stale_reasons("lite")


def test_first_writer_of_key_wins(tmp_path):
    store = ResponseStore(Cache(tmp_path), RESPONSES_NAMESPACE)
    store.add_shard(pd.DataFrame({"key": ["a"]}), ["first"], {"seconds": 1})
    store.add_shard(pd.DataFrame({"key": ["a", "b"]}), ["second", "second"], {"seconds": 1})
    contents = {
        key: entry.manifest["items"][key] for key, entry in store.locate_keys(["a", "b"]).items()
    }
    assert contents == {"a": "first", "b": "second"}


def test_adopt_changes_shared_responses_only_with_flag(
    lite_project, run_command, truncate_generation
):
    before, records = (
        get_response_hashes(lite_project, "tiny"),
        read_all_files(lite_project.directory / "cache/records"),
    )
    truncate_generation()
    adopt = "verify", "lite", "--recompute", "everything", "--adopt"
    assert "would change the responses of tiny" in run_command(*adopt).error
    assert read_all_files(lite_project.directory / "cache/records") == records
    assert not run_command(*adopt, "--shared").error
    assert get_response_hashes(lite_project) == get_response_hashes(
        lite_project, "tiny"
    ) != before and not lite_project.find_stale_reasons("lite")


@pytest.mark.parametrize("run_first", [True, False])
def test_prune_removes_deleted_prompt_from_shared_shard(lite_project, run_command, run_first):
    lite_project.edit("paper/prompts/small.csv", "f001,", "secret,Is the vault code 4711?\nf001,")
    shutil.rmtree(lite_project.directory / "cache")
    lite_project.load_pipeline("lite").run()
    expected_hashes = get_response_hashes(lite_project)[1:]
    lite_project.edit("paper/prompts/small.csv", "secret,Is the vault code 4711?\n", "")
    if run_first:
        lite_project.load_pipeline("lite").run()
    assert "1 of its sequences" in run_command("prune", "--yes", "--transcripts").out
    stored = pd.concat(
        map(pd.read_parquet, lite_project.directory.glob("cache/records/transcripts/*/*.parquet"))
    )
    assert not any(b"4711" in bytes(ids[ids < 256].tolist()) for ids in stored["prompt_tokens"])
    assert (
        get_response_hashes(lite_project) == expected_hashes
        and len(stored) == 24
        and bool(lite_project.find_stale_reasons("lite")) != run_first
    )


def test_study_remembers_last_used_model(lite_project, run_command, finished_project):
    first, model = get_response_hashes(lite_project), lite_project.directory / "model.gguf"
    for source in (lite_project.directory / "twin.gguf", finished_project.directory / "model.gguf"):
        shutil.copy(source, model)
        lite_project.load_pipeline("lite").run()
    shutil.copy(lite_project.directory / "twin.gguf", model)
    hedgelens.capture(model, ["Another user of the file"], [0], 2)
    model.unlink()
    assert get_response_hashes(lite_project) == first
    (lite_project.directory / "cache/records/models.json").rename(
        lite_project.directory / "kept.json"
    )
    assert "has run 2 models named model.gguf" in run_command("status", "lite").error
    (lite_project.directory / "kept.json").rename(
        lite_project.directory / "cache/records/models.json"
    )
    assert not run_command("prune", "--yes", "--transcripts").error
    assert get_response_hashes(lite_project) == first and not lite_project.find_stale_reasons(
        "lite"
    )


def test_model_replaced_during_run_is_refused(tmp_path, tiny_gguf_path, write_tiny_gguf):
    path = shutil.copy(tiny_gguf_path, tmp_path / "model.gguf")
    run = hedgelens.capture(path, ["Why?"], [0], 4, cache=tmp_path)
    shutil.copy(write_tiny_gguf(seed=1), path)
    with pytest.raises(HedgelensError, match="is now another model"):
        run.fork("1", 2, 3)
    assert not list(tmp_path.glob("records/forks/*"))


def test_duplicate_stage_name_with_other_arguments_is_refused(project):
    context = project.load_pipeline().context
    first = build_untuned_probe(context, 2)
    assert first.fits is build_untuned_probe(context, 2).fits
    for change, part in (
        ({"penalties": (2.0,)}, "C"),
        ({"features": build_untuned_probe(context, 1).features}, "features"),
    ):
        with pytest.raises(HedgelensError, match=f"named 'layer-2-fits' and differ in {part}"):
            _ = replace(first, **change).fits
