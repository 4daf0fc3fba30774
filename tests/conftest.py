import contextlib
import itertools
import os
from types import SimpleNamespace

import pytest
from filelock import FileLock
from hypothesis import settings

from hedgelens.backend.loaded_model import Model
from hedgelens.cache.entries import Cache
from hedgelens.cli import main
from hedgelens.config.settings import ModelSettings
from hedgelens.inference.model_handle import ModelHandle
from hedgelens.inference.resident_models import release_models
from hedgelens.models.convert import convert_to_gguf
from tests import hub, tiny
from tests.project import Project

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=150
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def release_models_after_test():
    """A test may patch a loaded model, which must not reach the next test."""
    yield
    release_models()


@pytest.fixture(scope="session")
def write_tiny_gguf(tmp_path_factory):
    """A function that writes a random GGUF model, with the options of `tiny.write_llama`."""
    model_indices = itertools.count()
    directory = tmp_path_factory.mktemp("models")

    def write_gguf(weights="f32", **options):
        model_directory = tiny.write_tiny_model(directory / str(next(model_indices)), **options)
        convert_to_gguf(model_directory, model_directory.with_suffix(".gguf"), weights)
        return model_directory.with_suffix(".gguf")

    return write_gguf


@pytest.fixture(scope="session")
def tiny_gguf_path(write_tiny_gguf):
    return write_tiny_gguf()


@pytest.fixture
def load_model(tmp_path):
    """A function that loads a GGUF path or a pinned hub repo, and frees it after the test."""
    with contextlib.ExitStack() as stack:

        def load_by_name(name, weights="q8_0"):
            if name not in hub.REVISIONS:
                return stack.enter_context(Model(name))
            model_settings = ModelSettings(name=name, revision=hub.REVISIONS[name], weights=weights)
            return stack.enter_context(
                ModelHandle(model_settings, tmp_path, Cache(tmp_path)).load()
            )

        yield load_by_name


@pytest.fixture
def model(load_model, tiny_gguf_path):
    return load_model(tiny_gguf_path)


@pytest.fixture
def decode_counts(monkeypatch):
    """Counts the requests that reach the decoder, as generated or replayed."""
    from hedgelens.backend import decoder

    counts = {"generated": 0, "replayed": 0}
    admit = decoder._Decoder.admit

    def count_and_admit(self, slot, index, request):
        counts["generated" if request.max_tokens else "replayed"] += 1
        admit(self, slot, index, request)

    monkeypatch.setattr(decoder._Decoder, "admit", count_and_admit)
    return counts


@pytest.fixture(scope="session")
def finished_project(tmp_path_factory, write_tiny_gguf):
    """A project in which every experiment has run on a random model. Modify only a copy."""
    directory = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        directory = directory.parent
    directory /= "finished"
    with FileLock(directory.with_suffix(".lock")):  # xdist workers share the project
        if not directory.exists():
            Project.create(
                directory, write_tiny_gguf("q8_0", seed=1), write_tiny_gguf("q8_0", seed=2)
            )
        Project(directory).load_pipeline().run()
    return Project(directory)


@pytest.fixture
def project(finished_project, tmp_path):
    return finished_project.copy(tmp_path / "moved checkout")


@pytest.fixture
def make_command_runner(monkeypatch, capfd):
    def run_command(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            main(list(map(str, arguments)))
        output = capfd.readouterr()
        return SimpleNamespace(error=exit_info.value.code, out=output.out, err=output.err)

    def enter_project(project):
        monkeypatch.chdir(project.directory)
        return run_command

    return enter_project


@pytest.fixture
def run_command(project, make_command_runner):
    return make_command_runner(project)
