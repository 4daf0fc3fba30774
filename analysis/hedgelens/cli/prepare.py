from hedgelens.cli.options import StudyArgument
lazy from hedgelens.api.studies import open_study
lazy from hedgelens.config.project import find_project
lazy from hedgelens.pipeline.running import run_study
lazy from hedgelens.reporting.results import Results
lazy from hedgelens.reporting.site.preparing import prepare_site


def prepare_render(study: StudyArgument = "main") -> None:
    """Run, then write the generated pages and the explorer's data. Quarto calls this."""
    pipeline = open_study(study, may_compute=True)
    run_study(pipeline)
    prepare_site(Results(pipeline, find_project() / "paper"))
