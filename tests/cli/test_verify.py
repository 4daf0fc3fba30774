"""The exit status and the options of `hedgelens verify`."""

import pytest

from hedgelens.reporting import recomputation
from hedgelens.reporting.checks import Check


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"verdicts": [("Q? yes", "Q? no")]}, "Verdicts that changed: 1"),
        ({"outside": [("auc: 0.7 [0.6, 0.8]", "0.9")]}, "left their intervals: 1"),
    ],
)
def test_changed_conclusion_fails_after_saving(run_command, project, monkeypatch, changes, message):
    check = Check("", 1, {"corpus": None}, **changes)
    monkeypatch.setattr(recomputation, "check_results", lambda *_, **__: check)
    assert message in run_command("verify", "lite", "--recompute", "everything", "--save").error
    assert (project.directory / "paper/checks/lite-everything.json").exists()
    assert not run_command("verify", "lite", "--recompute", "everything", "--adopt").error


@pytest.mark.parametrize(
    ("second_checksums", "is_error"),
    [({"a.svg": "1"}, False), ({"a.svg": "2"}, True), ({"a.svg": "1", "b.svg": "1"}, True)],
)
def test_differing_figures_fail(run_command, monkeypatch, second_checksums, is_error):
    renders = iter([{"a.svg": "1"}, second_checksums])
    monkeypatch.setattr(recomputation, "_render_figures", lambda *_: next(renders))
    assert bool(run_command("verify", "lite", "--recompute", "figures").error) == is_error


def test_options_without_an_effect_are_refused(run_command):
    assert (
        "--adopt needs" in run_command("verify", "lite", "--recompute", "figures", "--adopt").error
    )
    assert (
        "--shared needs" in run_command("verify", "lite", "--recompute", "replay", "--shared").error
    )
