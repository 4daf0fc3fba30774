"""Stages whose functions and settings are defined in a user's project."""

import importlib
import sys

import pandas as pd
import pytest

from hedgelens.cache.entries import Cache
from hedgelens.cache.source import SourceIndex
from hedgelens.cache.stages import Stage
from hedgelens.errors import InputError
from hedgelens.locations import PACKAGE_DIRECTORY

EXPERIMENT = """
import enum
from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd
from pydantic import BaseModel

class Base(BaseModel):
    @property
    def limit(self): return 111
class Settings(Base):
    size: int = 1
class Outer(BaseModel):
    inner: tuple[Settings, ...] = (Settings(),)
@dataclass
class Wrapper:
    settings: object
class Pair(NamedTuple):
    size: int
    def get_limit(self): return 111
class Mode(enum.Enum):
    FAST = 1
    def get_limit(self): return 111

def use(setting) -> int: return 1
def make_pair() -> Pair: return Pair(1)
def make_list() -> list[int]: return [1]
def make_table() -> pd.DataFrame | None: return pd.DataFrame({"a": [1, 2]}, index=[7, 3])
def make_wrong() -> int: return "1"
def make_set() -> set[int]: raise AssertionError
def make_unannotated(): raise AssertionError
"""


@pytest.fixture
def load_experiment(tmp_path, monkeypatch):
    """Import the experiment after a replacement. Return it, and a function that builds stages."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def load(old="", new=""):
        (tmp_path / "my_experiment.py").write_text(EXPERIMENT.replace(old, new))
        sys.modules.pop("my_experiment", None)
        importlib.invalidate_caches()
        cache, source = Cache(tmp_path / "cache"), SourceIndex(PACKAGE_DIRECTORY, [tmp_path])

        def build_stage(function, **arguments):
            return Stage(cache, source, "records", function.__name__, function, arguments)

        return importlib.import_module("my_experiment"), build_stage

    yield load
    sys.modules.pop("my_experiment", None)


SETTINGS = {
    "pydantic": lambda module, build: module.Settings(),
    "in pydantic": lambda module, build: module.Outer(),
    "in tuple": lambda module, build: (1, [module.Settings()]),
    "in dict": lambda module, build: {"a": module.Settings()},
    "in dataclass": lambda module, build: module.Wrapper(module.Settings()),
    "named tuple": lambda module, build: module.Pair(1),
    "enum": lambda module, build: frozenset([module.Mode.FAST]),
    "upstream result": lambda module, build: build(module.make_pair),
}


@pytest.mark.parametrize("setting", [*SETTINGS, None])
def test_key_covers_methods_of_given_classes_only(load_experiment, setting):
    def get_code(*replacement):
        module, build = load_experiment(*replacement)
        argument = SETTINGS[setting](module, build) if setting else 1
        return build(module.use, setting=argument).recipe["code"]

    assert (get_code() != get_code("111", "112")) == (setting is not None)


def test_return_annotation_enters_own_and_downstream_keys(load_experiment):
    def get_codes(*replacement):
        module, build = load_experiment(*replacement)
        upstream = build(module.make_list)
        return {upstream.recipe["code"], build(module.use, setting=upstream).recipe["code"]}

    assert get_codes().isdisjoint(get_codes("list[int]", "list[float]"))


def test_project_table_keeps_its_index(load_experiment):
    module, build = load_experiment()
    pd.testing.assert_frame_equal(build(module.make_table).load(), module.make_table())


@pytest.mark.parametrize(
    ("name", "message"), [("make_set", r"set\[int\]"), ("make_unannotated", "no return annotation")]
)
def test_unsupported_annotation_is_refused_before_computing(load_experiment, name, message):
    module, build = load_experiment()
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        build(getattr(module, name))


def test_mismatched_result_is_refused_and_not_stored(load_experiment, tmp_path):
    module, build = load_experiment()
    with pytest.raises(InputError, match=r"make_wrong.*'str'.*'int'"):
        build(module.make_wrong).load()
    assert Cache(tmp_path / "cache").list_entries("records/make_wrong") == []
