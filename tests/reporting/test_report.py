"""The generated report, for studies with different experiments and events."""

import re

import pytest

from hedgelens.reporting.findings import Verdict, collect_findings
from hedgelens.reporting.markdown import escape_markdown
from hedgelens.reporting.pages.report import render_report, render_report_exhibits
from tests import architectures
from tests.project import Project

NUMBER = r"(−?[\d,]*\d(?:\.\d+)?)"
ESTIMATE = re.compile(rf"{NUMBER} \[{NUMBER},\s{NUMBER}\]")


def run_study(project, study="tiny"):
    project.load_pipeline(study).run()
    return project.load_results(study)


@pytest.fixture
def render_valid_report(chart_specifications):
    """A function that returns a report's Markdown, after checks that every report must pass."""

    def render(results):
        text = render_report(results, render_report_exhibits(results))
        unescaped_text = text.replace("\\", "")
        for numbers in ESTIMATE.findall(unescaped_text):
            value, low, high = (float(n.replace("−", "-").replace(",", "")) for n in numbers)
            assert low <= value <= high
        assert re.findall(r"\bnan\b|\bNone\b|np\.", unescaped_text) == []
        assert re.findall(r"\\\{\w+\\\}", text.replace("\\_", "_")) == []  # unfilled placeholders
        return text

    return render


def test_each_experiment_has_a_section_under_its_part(project, render_valid_report):
    results = project.load_results()
    text = render_valid_report(results)
    experiments = [experiment for experiment in results.experiments if experiment.section]
    parts = list(dict.fromkeys(experiment.section.part for experiment in experiments))
    headings = re.findall(r"^## (.+?)(?: \{.*)?$", text, re.MULTILINE)
    assert len(parts) > 1
    assert headings == ["Summary of findings", "Terms", *parts, "Provenance"]

    summary, *sections = text.split("\n### ")
    fill = results.target.fill_placeholders
    for experiment, section in zip(experiments, sections, strict=True):
        assert escape_markdown(fill(experiment.section.describe(results))) in section
        labels = [item.label for item in experiment.exhibits if item.is_available(results)]
        assert re.findall(r"^::: \{#(.+)\}", section, re.MULTILINE) == labels
        for finding in experiment.evaluate_findings(results):
            question = escape_markdown(fill(finding.question))
            assert (question in summary) == (question in section) == finding.is_listed
    assert len(ESTIMATE.findall(text.replace("\\", ""))) > 100


def test_study_without_events_reports_too_few(project, render_valid_report):
    (project.directory / "paper/words/letters.txt").write_text("supposedly")
    project.edit("paper/studies/tiny.toml", "cues_per_lead_in = 2", "cues_per_lead_in = 1")
    results = run_study(project)
    text = render_valid_report(results)
    assert "contain 0 hedges" in text and "nothing to estimate it from" in text
    assert "## Too few events" in text
    findings = collect_findings(results).values()
    assert {item.verdict for item in findings if not item.is_listed} == {Verdict.UNDERPOWERED}
    # Interventions measure the model's own probability, which needs no written event.
    interventions = ("transplant_", "cue_", "is_stored", "stored_", "excess_over_", "steers_")
    verdicts = {
        finding.verdict
        for finding in findings
        if finding.is_listed and not finding.name.startswith(interventions)
    }
    assert verdicts == {Verdict.TOO_FEW}


def test_disabled_experiments_are_not_mentioned(project, render_valid_report):
    text = render_valid_report(run_study(project, "lite"))
    assert "#fig-auc" in text and "#tbl-claims" in text
    assert re.findall("(?i)recursive|fork|rollout|placebo|confirmation|cross-model", text) == []


def test_other_event_noun_replaces_hedge_and_omits_the_comparison(
    project, render_valid_report, chart_specifications
):
    project.edit("paper/studies/tiny.toml", 'name = "hedge"', 'name = "apology"')
    project.edit("paper/studies/tiny.toml", "anti-hedge = { first = 12 }", "anti-hedge = false")
    text = render_valid_report(run_study(project))
    charts = "".join(chart_specifications)
    assert " an apology" in text and " apologies" in text and "an apology" in charts
    assert re.findall(r"(?i).{0,30}(?:hedg(?!elens)|gemma|tbl-claims).{0,30}", text + charts) == []


def test_exhibits_at_a_fixed_threshold_state_it(project, chart_specifications):
    def has_fixed_threshold(node):
        is_fixed = node.name.endswith(("-grounded-diagonals", "-swept-diagonals"))
        return is_fixed or any(map(has_fixed_threshold, node.list_inputs()))

    project.edit("paper/studies/tiny.toml", "[diagonals]", "[diagonals]\nthreshold = 0.25")
    results = run_study(project)
    captions = {}
    for experiment in results.experiments:
        for exhibit in experiment.exhibits:
            if not exhibit.is_available(results):
                continue
            with results.track_reads() as record_names:
                list(exhibit.build(results))
            records = [results.records[name] for name in record_names & results.records.keys()]
            if any(map(has_fixed_threshold, records)):
                captions[exhibit.label] = exhibit.format_caption(results)[1]
    assert {"fig-cancellations", "tbl-sweep", "tbl-forced", "tbl-main-tests"} <= captions.keys()
    assert [label for label, text in captions.items() if "threshold 0.15" not in text] == []
    assert "threshold 0.15" in collect_findings(results)["cancellations_point_at_mass"].measure


@pytest.mark.slow
@pytest.mark.parametrize("write_model", [architectures.write_gemma4, architectures.write_qwen3])
def test_every_stage_runs_on_the_architectures_of_the_bundled_studies(
    tmp_path, tiny_gguf_path, write_model
):
    model_path = write_model(tmp_path / "random.gguf", tiny_gguf_path)
    project = Project.create(tmp_path, model_path, tiny_gguf_path)
    project.edit("paper/studies/tiny.toml", "[decoding]", "[decoding]\ntemperature = 1.0")
    project.edit("paper/studies/tiny.toml", "terms = {", "terms = false\n#")
    project.edit("paper/studies/tiny.toml", 'against = "terms"', "")
    results = run_study(project)
    assert {"sublayers", "diagonal-targets", "observer"} <= results.records.keys()
    assert results.truth.sites["anchor"].max() > architectures.SLIDING_WINDOW
    effect = results.transplants["other"]
    assert effect.overall.pairs and max(effect.self_patch_error, effect.full_patch_error) < 0.02
