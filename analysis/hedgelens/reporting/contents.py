"""Looking up the figures and tables of a study's experiments."""

from hedgelens.errors import InputError
from hedgelens.reporting.exhibits import Exhibit
from hedgelens.reporting.results import Results


def list_figures(results: Results) -> dict[str, Exhibit]:
    """Return the figures that have something to show, by name, in the report's order."""
    return {
        exhibit.name: exhibit
        for experiment in results.experiments
        for exhibit in experiment.exhibits
        if exhibit.kind == "fig" and exhibit.is_available(results)
    }


def collect_exhibits(results: Results) -> dict[str, Exhibit]:
    """Return the exhibits of the enabled experiments by label, whether available or not."""
    return {
        exhibit.label: exhibit
        for experiment in results.experiments
        for exhibit in experiment.exhibits
    }


def list_disabled_labels(results: Results) -> set[str]:
    """Return the labels of the exhibits whose experiments the study does not enable."""
    steps = results.pipeline.registry.steps
    labels = {exhibit.label for experiment in steps for exhibit in experiment.exhibits}
    return labels - collect_exhibits(results).keys()


def get_exhibit(results: Results, label: str) -> Exhibit:
    """Return the exhibit `label`, such as `fig-auc`, or raise InputError."""
    exhibits = collect_exhibits(results)
    if label not in exhibits:
        raise InputError(
            f"This study has no figure or table {label!r}. There are: {', '.join(exhibits)}."
        )
    return exhibits[label]
