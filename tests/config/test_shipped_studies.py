import pytest

from tests.project import ROOT, read_study_config

STUDIES = {path.stem: read_study_config(path) for path in sorted(ROOT.glob("paper/studies/*.toml"))}


# `small` runs the family's smallest model alone, so it has no second model to observe it.
@pytest.mark.parametrize(
    "name", [name for name, study in STUDIES.items() if study.controls and name != "small"]
)
def test_study_with_controls_has_observer(name):
    study = STUDIES[name]
    assert study.controls.observer == study.grounding.observer
    assert study.conditions[study.controls.observer].model != study.model
