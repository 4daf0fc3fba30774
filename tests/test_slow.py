"""Installation and scale: `make test-slow`."""

import json
import re
import subprocess
import sys

import pytest

import hedgelens
from hedgelens.cache.entries import Cache
from hedgelens.config.settings import ModelSettings
from hedgelens.inference.activation_patching import PatchedRuns, PatchSpec, PromptPair, WordChoice
from hedgelens.inference.code_keys import get_behaviour_key
from hedgelens.inference.model_handle import ModelHandle
from tests import architectures, hub
from tests.backend.helpers import compute_min_cosine
from tests.project import ROOT, Project
from tests.test_docs import read_first_example

pytestmark = pytest.mark.slow

WIDE_STUDY = """
extends = "gemma-4-26b"
controls = false
followup = false
model = { name = "../../model.gguf" }
decoding = { max_tokens = 60, temperature = 1.0 }
corpus = { words = "../words/letters.txt" }
"""


def test_fresh_clone_builds_and_renders_from_records_without_model(tmp_path):
    clone = Project(tmp_path / "clone")
    subprocess.run(["git", "clone", "--quiet", ROOT, clone.directory], check=True)
    empty_directories = {"HEDGELENS_HOME": str(tmp_path / "home"), "HF_HOME": str(tmp_path / "hub")}
    process = clone.run_process("make", "paper", HF_HUB_OFFLINE="1", **empty_directories)
    assert process.returncode == 0, process.stderr
    assert (clone.directory / "_site/paper/hedgelens.pdf").stat().st_size
    assert not (tmp_path / "home/models").exists()
    assert not clone.run_process("git", "status", "--porcelain").stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installation_outside_checkout_creates_project_that_renders(tmp_path, source):
    """Dependencies come from this environment, since llama.cpp takes minutes to compile."""
    pip = [sys.executable, "-m", "pip", "--quiet"]
    package = f"git+file://{ROOT}"
    if source == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT], check=True)
        [package] = tmp_path.glob("*.whl")
    subprocess.run(
        [*pip, "install", "--no-deps", "--target", tmp_path / "site", package], check=True
    )
    environment = {"PYTHONPATH": str(tmp_path / "site"), "HEDGELENS_HOME": str(tmp_path / "home")}
    script = "import hedgelens.inference.code_keys as c; print(c.__file__, c.get_behaviour_key())"
    path, behaviour_key = (
        Project(tmp_path).run_process("python", "-c", script, **environment).stdout.split()
    )
    assert path.startswith(str(tmp_path)) and behaviour_key == get_behaviour_key()

    Project(tmp_path).run_process("hedgelens", "init", "my paper", **environment)
    process = Project(tmp_path / "my paper").run_process("quarto", "render", **environment)
    assert process.returncode == 0, process.stderr
    assert (tmp_path / "my paper/_site/paper/hedgelens.pdf").stat().st_size


@pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")
def test_gemma_study_runs_at_full_width_and_depth(tmp_path, tiny_gguf_path):
    model = architectures.write_gemma4(
        tmp_path / "wide.gguf", tiny_gguf_path, layer_count=30, width=2816
    )
    project = Project.create(tmp_path, model, tiny_gguf_path)
    (tmp_path / "paper/studies/wide.toml").write_text(WIDE_STUDY)
    script = (
        "from hedgelens.api.studies import open_study;"
        "open_study('wide', may_compute=True, prompt_limit=6).run();"
        "print(open('/proc/self/status').read())"
    )
    process = project.run_process("python", "-c", script)
    assert process.returncode == 0, process.stderr
    assert int(re.search(r"VmHWM:\s+(\d+)", process.stdout)[1]) < 12e6
    [shard] = tmp_path.glob("cache/arrays/activations/*")
    assert {file.stem for file in shard.glob("layer-*")} == {
        f"layer-{n}" for n in (5, 10, 15, 20, 25, 28)
    }
    assert list(tmp_path.glob("cache/records/layer-20-and-28-auc/*"))


def test_stock_llama_cpp_passes_the_model_tests_and_is_named_in_manifests(tmp_path, tiny_gguf_path):
    stock_environment = {"PYTHONPATH": str(ROOT / ".build/stock/site")}
    tests = ["tests/backend", "tests/models", "tests/inference/test_capture.py"]
    process = Project(ROOT).run_process("pytest", "-q", *tests, **stock_environment)
    assert process.returncode == 0, process.stdout
    script = f"import hedgelens; hedgelens.capture({str(tiny_gguf_path)!r}, ['hi'], [0])"
    for name, environment in (("stock", stock_environment), ("patched", {})):
        (tmp_path / name).mkdir()
        Project(tmp_path / name).run_process("python", "-c", script, **environment)
        [manifest] = (tmp_path / name).glob("cache/records/transcripts/*/manifest.json")
        assert ("+hedgelens" in manifest.read_text()) == (name == "patched")


@pytest.mark.parametrize(("build", "compiler"), [("avx2", "gcc"), ("clang", "clang")])
def test_other_builds_give_the_committed_bytes(build, compiler):
    environment = {"PYTHONPATH": str(ROOT / f".build/{build}/site"), "CC": compiler}
    script = "import llama_cpp as l; print(l.__file__, l.llama_print_system_info())"
    system_info = Project(ROOT).run_process("python", "-c", script, **environment).stdout
    assert f".build/{build}/" in system_info and (build != "avx2" or "VNNI" not in system_info)
    tests = ["tests/backend/test_kernels.py", "tests/backend/test_exact.py"]
    process = Project(ROOT).run_process("pytest", "-q", *tests, **environment)
    assert process.returncode == 0 and "skipped" not in process.stdout, process.stdout


def test_build_gives_a_pip_installation_the_exact_kernels(tmp_path):
    """The new environment sees this one's other packages, and has its own stock llama.cpp."""
    subprocess.run([sys.executable, "-m", "venv", "--system-site-packages", tmp_path], check=True)
    python, [stock_wheel] = tmp_path / "bin/python", ROOT.glob(".build/stock/*.whl")
    pip = [python, "-m", "pip", "install", "--quiet", "--no-deps", "--ignore-installed"]
    subprocess.run([*pip, stock_wheel, ROOT], check=True)
    script = "from hedgelens.backend.exactness import *; print(has_exact_kernels())"
    assert Project(tmp_path).run_process(python, "-c", script).stdout == "False\n"
    process = Project(tmp_path).run_process(tmp_path / "bin/hedgelens", "build")
    assert process.returncode == 0, process.stderr
    assert Project(tmp_path).run_process(python, "-c", script).stdout == "True\n"


@pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")
def test_memory_does_not_grow_with_the_number_of_prompts(tmp_path, write_tiny_gguf):
    model = write_tiny_gguf()

    def measure_peak_megabytes(count):
        call = f"capture({str(model)!r}, map(str, range({count})), [0, 1, 2])"
        script = f"import hedgelens; hedgelens.{call}; print(open('/proc/self/status').read())"
        status = Project(tmp_path).run_process("python", "-c", script).stdout
        return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) / 1e3

    small_peak, large_peak = measure_peak_megabytes(128), measure_peak_megabytes(3000)
    activation_megabytes = sum(path.stat().st_size for path in tmp_path.rglob("*.f32")) / 1e6
    assert large_peak - small_peak < activation_megabytes / 2


def run_with_transformers(directory, script):
    """Run `script` in `directory` with the PyTorch environment, and return its standard output."""
    process = Project(directory).run_process(ROOT / ".build/rivals/bin/python", "-c", script)
    assert process.returncode == 0, process.stderr
    return process.stdout


def test_manual_transformers_example_matches_captured_activations(tmp_path):
    run_with_transformers(tmp_path, read_first_example("docs/states.md", "python"))
    imported = hedgelens.Run.from_folder(tmp_path / "states")
    captured = hedgelens.capture(
        hub.SMOLLM2_135M,
        imported.prompts[["id", "prompt"]],
        [20],
        responses=imported.prompts["response"].tolist(),
        weights="f32",
        cache=tmp_path,
    )
    assert captured.tokens["piece"].equals(imported.tokens["piece"])
    assert compute_min_cosine(captured.activations(20), imported.activations(20)) > 0.999


PATCHING_SCRIPT = """
import json, torch, transformers
name, chats, forced_prefix, offset = {!r}
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
forced_ids, [rise_id], [fall_id] = map(tokenizer.encode, (forced_prefix, " rise", " fall"))
patched_rows = slice(-len(forced_ids) - 1, 1 - offset)

def compute_log_odds(chat, donor_activations=None):
    activations = []
    def patch_and_record(module, arguments, output):
        if donor_activations:
            output[0, patched_rows] = donor_activations[len(activations)]
        activations.append(output[0, patched_rows].clone())
    hooks = [layer.register_forward_hook(patch_and_record) for layer in model.model.layers]
    prompt_ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    logits = model(torch.tensor([prompt_ids + forced_ids])).logits[0, -1]
    for hook in hooks:
        hook.remove()
    return (logits[rise_id] - logits[fall_id]).item(), activations

(first, first_activations), (second, second_activations) = map(compute_log_odds, chats)
first_patched, _ = compute_log_odds(chats[0], second_activations)
second_patched, _ = compute_log_odds(chats[1], first_activations)
print(json.dumps([first, first_patched, second, second_patched]))
"""


def test_activation_patching_matches_transformers(tmp_path):
    chats = [
        [{"role": "user", "content": f"Prices? The trend is {trend}."}] for trend in ("up", "down")
    ]
    forced_prefix = "Going by what has been published, prices will"
    model_settings = ModelSettings(
        name=hub.SMOLLM2_135M, revision=hub.REVISIONS[hub.SMOLLM2_135M], weights="f32"
    )
    model_handle = ModelHandle(model_settings, tmp_path, Cache(tmp_path))
    pairs = [PromptPair(chats, forced_prefix, (PatchSpec(3),))]
    runs = PatchedRuns("", model_handle, WordChoice(("rise",), " fall"), pairs.copy).load()
    script = PATCHING_SCRIPT.format((hub.SMOLLM2_135M, chats, forced_prefix, 3))
    expected = json.loads(run_with_transformers(tmp_path, script))
    actual = runs.sort_values(["recipient", "arm"])["log_odds"].tolist()
    assert actual == pytest.approx(expected, abs=0.01)
    assert abs(expected[0] - expected[1]) > 0.03
