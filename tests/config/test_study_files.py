import shutil

import pytest

from hedgelens.errors import InputError
from tests.project import ROOT, read_study_config


@pytest.fixture
def extend_main(tmp_path):
    shutil.copy(ROOT / "paper/studies/main.toml", tmp_path)

    def load_extension(text):
        (tmp_path / "mine.toml").write_text(f'extends = "main"\n{text}')
        return read_study_config(tmp_path / "mine.toml")

    return load_extension


def test_gemma_study_has_original_settings_and_every_section():
    study = read_study_config(ROOT / "paper/studies/gemma-4-26b.toml")
    assert study.probes.layers == (5, 10, 15, 20, 25, 28)
    assert (study.decoding.thinking, study.decoding.max_tokens) == (False, 200)
    assert len(study.model.revision) == 40 and "gemma" in study.grounding.observer
    assert all(value for name, value in study if name not in ("seed", "target"))


def test_reported_gemma_study_has_gemma_settings_and_reported_sections():
    study, gemma, reported = (
        read_study_config(ROOT / f"paper/studies/{name}.toml")
        for name in ("gemma-4-26b-reported", "gemma-4-26b", "reported")
    )
    assert (study.model, study.decoding, study.probes) == (
        gemma.model,
        gemma.decoding,
        gemma.probes,
    )
    assert {name for name, value in study if not value} == {
        name for name, value in reported if not value
    }


def test_disabling_section_disables_its_dependents(extend_main):
    study = extend_main("followup = false")
    assert study.grounding is None and study.conditions
    study = extend_main("controls = false")
    assert (study.grounding, study.conditions, study.extensions) == (None, {}, None)
    study = extend_main("conditions = false\n[grounding]\ncue = false")
    assert (study.grounding.observer, study.grounding.cue) == (None, None)


def test_overriding_model_drops_inherited_observer(extend_main):
    assert extend_main('[model]\nname = "x.gguf"').grounding.observer is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("controls = false\n[grounding]\nsites = 3", r"\[grounding\] needs \[controls\]"),
        ("[grounding.steering]\ndose = [1]", r"grounding.steering.dose: unknown.* doses"),
        ("[grounding.steering]\ndoses = [1]", "must include 0"),
        ("[grounding]\nobserver = 'medical'", "observer must be false, or name"),
        ("[conditions.gpt2]\ntemprature = 1", r"conditions.gpt2.temprature.* temperature"),
        ("[conditions.gpt2.model]\nrevison = 'x'", r"model.revison.* revision"),
        ("[conditions.gpt2]\nreread = true", "reread cannot be combined"),
        ("[conditions]\nterms = false", "inoculated.against must name another"),
        ("[conditions.'../x']\nlabel = 'x'\nkind = 'domain'", "should match pattern"),
        ("[targt]\nname = 'x'", "targt: unknown.* target"),
    ],
)
def test_invalid_study_error_names_key(extend_main, text, message):
    with pytest.raises(InputError, match=message):
        extend_main(text)
