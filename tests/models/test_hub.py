import shutil

import pytest

import hedgelens
from hedgelens.errors import InputError
from hedgelens.models.gguf_names import choose_gguf
from tests import architectures, tiny
from tests.loopback_hub import serve_hub
from tests.project import Project

OLD_COMMIT, NEW_COMMIT = "a" * 40, "b" * 40
FILENAMES = ["m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m-Q8_0.gguf", "mmproj-m-Q8_0.gguf", "README.md"]
FILENAMES += [
    "mtp-m-Q8_0.gguf",
    "dflash-m-Q8_0.gguf",
    "a-F16.gguf",
    "b-F16.gguf",
    "imatrix-Q5_0.gguf",
]
FILENAMES += [f"BF16/m-BF16-0000{part}-of-00002.gguf" for part in (1, 2)]


@pytest.fixture
def hub(monkeypatch, tmp_path, tiny_gguf_path):
    with serve_hub(monkeypatch, tmp_path) as hub:
        hub.repos["org/m-GGUF"] = {
            OLD_COMMIT: dict.fromkeys(FILENAMES, tiny_gguf_path.read_bytes())
        }
        yield hub


def capture_tokens(model, prompt="hi", **options):
    return hedgelens.capture(model, [prompt], [1], 4, **options).tokens


def serve_safetensors(hub, directory, **config):
    files = {
        path.name: path.read_bytes()
        for path in tiny.write_tiny_model(directory, **config).iterdir()
    }
    hub.repos["org/safetensors"] = {
        OLD_COMMIT: files | {"model.fp16.safetensors": b"another variant"}
    }


@pytest.mark.parametrize(
    ("quant", "expected"),
    [
        ("q8_0", FILENAMES[2:3]),
        ("q4_k_m", FILENAMES[:1]),
        ("ud-q4_k_m", FILENAMES[1:2]),
        ("a-f16.gguf", ["a-F16.gguf"]),
        ("mtp-m-q8_0", ["mtp-m-Q8_0.gguf"]),
        ("bf16", FILENAMES[-2:]),
    ],
)
def test_quant_selects_one_model_and_skips_auxiliary_files(quant, expected):
    assert choose_gguf("org/m-GGUF", quant, FILENAMES) == expected


@pytest.mark.parametrize(("quant", "message"), [("q5_0", "no GGUF"), ("f16", "several GGUF")])
def test_names_suggested_by_error_are_valid(hub, quant, message):
    with pytest.raises(InputError, match=message) as error:
        capture_tokens(f"org/m-GGUF:{quant}")
    for name in str(error.value).rpartition(": ")[2].removesuffix(".").split(", "):
        assert choose_gguf("org/m-GGUF", name, FILENAMES)[0].startswith(name)


def test_unpinned_repo_keeps_first_revision(hub):
    capture_tokens("org/m-GGUF:Q8_0")
    hub.repos["org/m-GGUF"][NEW_COMMIT] = {"m-Q8_0.gguf": b"another model"}
    capture_tokens("org/m-GGUF:Q8_0", "another")
    assert hub.downloads == ["m-Q8_0.gguf"]


@pytest.mark.parametrize("name", ["org/m-GGUF:Q8_0", "org/safetensors"])
@pytest.mark.parametrize("keeps_user_cache", [True, False])
def test_downloaded_model_works_offline_in_new_cache(hub, tmp_path, name, keeps_user_cache):
    serve_safetensors(hub, tmp_path / "source")
    expected = capture_tokens(name, revision=OLD_COMMIT)
    assert "model.fp16.safetensors" not in hub.downloads
    hub.stop()
    if not keeps_user_cache:
        shutil.rmtree(tmp_path / "home")
    assert capture_tokens(name, cache="new").equals(expected)
    with pytest.raises(InputError, match=r"org/other is not a local path.* failed: .*refused"):
        capture_tokens("org/other")


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("org/m-GGUF:Q8_0", {}, "is gated. Accept its terms .* `hf auth login`"),
        ("org/absent", {}, "or a public repository.*`hf auth login`"),
        ("org/m-GGUF:Q8_0", {"revision": "v9"}, "has no revision v9"),
    ],
)
def test_hub_error_names_remedy(hub, name, options, message):
    hub.gated.add("org/m-GGUF")
    with pytest.raises(InputError, match=message):
        capture_tokens(name, **options)


def test_unsupported_model_is_rejected_before_weight_download(hub, tmp_path):
    serve_safetensors(hub, tmp_path / "source", model_type="gemma4")
    with pytest.raises(InputError, match=r"architecture gemma4.*Give a GGUF.*REPO:QUANT"):
        capture_tokens("org/safetensors")
    assert hub.downloads == ["config.json"]


@pytest.mark.parametrize(
    ("study", "write_model", "quant"),
    [
        ("gemma-4-26b", architectures.write_gemma4, "Q4_K_M"),
        ("qwen3", architectures.write_qwen3, "Q4_K_M"),
    ],
)
def test_shipped_study_plans_without_download_and_starts(
    hub, tmp_path, tiny_gguf_path, make_command_runner, study, write_model, quant
):
    project = Project.create(tmp_path / "project")
    project.edit("paper/studies/main.toml", "max_tokens = 200", "max_tokens = 8")
    config = project.load_pipeline(study, may_compute=False).context.config
    command = make_command_runner(project)
    options = {"layer_count": 30} if "gemma" in study else {}
    model = write_model(tmp_path / "m.gguf", tiny_gguf_path, **options)
    condition_models = [condition.model for condition in config.conditions.values()]
    for source in filter(None, [config.model, *condition_models]):
        repo, _, tag = source.name.partition(":")
        stem = repo.split("/")[1].removesuffix("-GGUF")
        auxiliary_files = {
            f"{prefix}-{stem}-Q8_0.gguf": b"" for prefix in ("mtp", "dflash", "mmproj")
        }
        files = auxiliary_files | {f"{stem}-{tag or 'Q8_0'}.gguf": model.read_bytes()}
        hub.repos[repo] = {source.revision: files, NEW_COMMIT: auxiliary_files}
        hub.sizes[f"{stem}-{quant}.gguf"] = 2_500_000_000

    plan_output = command("plan", study).out
    assert f"{quant}.gguf, 2.5 GB" in plan_output and "Download  2.5 GB" in plan_output
    assert "of width 64, 2.5 GB, on the CPU" in plan_output and " in rollouts" in plan_output
    assert "`hedgelens plan`" in command("status", study).out and not hub.downloads
    datasets = project.load_pipeline(study).context.datasets
    assert len(datasets.first_corpus.load()) == 240
    observer = datasets.load_condition_corpus(config.controls.observer)
    assert observer.model_handle.metadata["width"] == 64 and len(hub.downloads) == 2
