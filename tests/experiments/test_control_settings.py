"""The `[controls]` keys that several experiments declare, and the controls' result members."""

import shutil

import pytest

from hedgelens.errors import InputError
from hedgelens.reporting.probe_views import collect_probe_views
from tests.project import ROOT, read_study_config


@pytest.mark.parametrize(
    ("table", "key"), [("controls", "placebo_offsets"), ("controls.planted", "leads")]
)
def test_offset_must_not_exceed_probe_offsets(tmp_path, table, key):
    shutil.copy(ROOT / "paper/studies/main.toml", tmp_path)
    path = tmp_path / "extension.toml"
    path.write_text(f'extends = "main"\n[probes]\noffsets = 40\n[{table}]\n{key} = [2, 40]')
    assert read_study_config(path).probes.offsets == 40
    path.write_text(path.read_text().replace("[2, 40]", "[2, 41]"))
    with pytest.raises(InputError, match=rf"{table}\.{key} has 41; .* probes\.offsets \(40\)"):
        read_study_config(path)


def test_empty_lists_disable_their_experiments(project):
    project.edit("paper/studies/tiny.toml", 'named = "../words/letters.txt"', "named = false")
    project.edit("paper/studies/tiny.toml", "[controls]", "[controls]\nplanted = { leads = [] }")
    names = {step.name for step in project.load_pipeline(may_compute=False).steps}
    assert "placebos" in names
    assert names.isdisjoint({"word_lists", "synthetic_signals"})


def test_tuned_probe_is_default_view(finished_project):
    assert next(iter(collect_probe_views(finished_project.load_results()))) == "calibrated"


def test_observer_name_is_none_without_observer(project):
    assert "twin" in project.load_results().observer_name
    project.edit("paper/studies/tiny.toml", 'observer = "twin"', "observer = false")
    assert project.load_results().observer_name is None


def test_recovered_rejects_unknown_probe(finished_project):
    with pytest.raises(InputError, match=r"`probe` is 'best'; expected one of \['untuned', 'tuned"):
        finished_project.load_results().recovered("best")
