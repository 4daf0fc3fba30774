"""What the cells of a written page call: its exhibits, its numbers and its guards."""

import ast
import atexit
import gc
import os
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

import altair as alt
import pandas as pd
from IPython import display, get_ipython

from hedgelens.errors import InputError
from hedgelens.reporting.checks import Check, load_check, load_substudy_checks
from hedgelens.reporting.contents import get_exhibit
from hedgelens.reporting.detector_text import describe_cell_rules
from hedgelens.reporting.findings import Finding, Verdict, collect_findings
from hedgelens.reporting.markdown import escape_markdown
from hedgelens.reporting.numbers import (
    format_count,
    format_estimate,
    format_interval,
    format_list,
    format_number,
    format_percent,
)
from hedgelens.reporting.pages.assets import embed_user_chart, format_source_links, link_data
from hedgelens.reporting.pages.rendered_exhibits import render_exhibit
from hedgelens.reporting.results import Results
from hedgelens.stats.estimates import Estimate

_INLINE_EXPRESSION = re.compile(r"`\{python\} (.+?)`")
_GUARD_CALL = re.compile(r"paper\.(assumes|headline)\(")
_EMPTY_SPAN = "[]{}"
_NUMBER_COLUMNS = ["printed", "value", "low", "high", "expression", "records"]
_ROUNDING_FUNCTIONS = (format_number, format_percent, format_interval)


def enable_chart_rendering(results: Results) -> None:
    """Make every Altair chart in a cell appear in HTML and in the PDF, with no network access."""
    atexit.register(gc.freeze)  # Quarto waits for its kernel's garbage collection at exit

    def render_chart(specification: dict[str, Any]) -> dict[str, str]:
        chart = alt.Chart.from_dict(specification, validate=False)
        return {"text/markdown": embed_user_chart(results.paper_directory, chart)}

    alt.data_transformers.disable_max_rows()
    alt.renderers.register("hedgelens", render_chart)
    alt.renderers.enable("hedgelens")


def enable_estimate_rendering() -> None:
    """Make an `Estimate` in a cell or an inline expression appear as "VALUE [LOW, HIGH]"."""
    if shell := get_ipython():
        formatter = shell.display_formatter.formatters["text/markdown"]
        formatter.for_type(Estimate, lambda value: str(escape_markdown(format_estimate(value))))


class _MarkdownOutput(display.Markdown):
    """Markdown that a cell renders under any `output` option, and that prints as its source."""

    def __repr__(self) -> str:
        return str(self.data)


def _display_markdown(*blocks: str) -> None:
    display.display(_MarkdownOutput("\n\n".join(blocks) + "\n"))


class Paper:
    """A written page, in which each conclusion names the finding and verdict that it assumes.

    The page must assign it to the variable `paper`, since its source is searched for that name.

    Args:
        results: The value of `hedgelens.results()`.
        source: The path of the page's own `.qmd` file.
    """

    format_number = staticmethod(format_number)
    format_percent = staticmethod(format_percent)
    format_interval = staticmethod(format_interval)
    format_count = staticmethod(format_count)
    format_list = staticmethod(format_list)

    def __init__(self, results: Results, source: str | os.PathLike[str]) -> None:
        self._results, self._findings = results, collect_findings(results)
        expressions = _INLINE_EXPRESSION.findall(Path(source).read_text(encoding="utf-8"))
        self._guards = [text for text in expressions if _GUARD_CALL.match(text)]
        self._value_expressions = [text for text in expressions if not _GUARD_CALL.match(text)]

    def get_finding(self, name: str) -> Finding:
        """Return the finding `name`, or raise InputError with the names of all findings."""
        if name not in self._findings:
            raise InputError(
                f"There is no finding {name!r}. There are: {', '.join(self._findings)}."
            )
        return self._findings[name]

    def assumes(
        self,
        name: str,
        verdict: str,
        *,
        in_halves: bool = False,
        half_verdicts: tuple[str, ...] = (),
    ) -> display.Markdown:
        """Return nothing visible while finding `name` has `verdict`, and otherwise a warning.

        `in_halves` requires `verdict` in both halves too. `half_verdicts` requires one for each.
        """
        finding = self.get_finding(name)
        if verdict not in Verdict:
            raise InputError(
                f"The guard on {name!r} has verdict {verdict!r}; expected one of "
                f"{', '.join(repr(member.value) for member in Verdict)}."
            )
        if finding.verdict != verdict:
            change = f"the answer is now “{finding.verdict}”, and not “{verdict}”"
        elif in_halves and not finding.holds_in_both_halves:
            change = "the answer is not the same in both halves"
        elif half_verdicts and finding.halves != half_verdicts:
            change = f"the answers in the halves are now {format_list(finding.halves)}"
        else:
            return display.Markdown(_EMPTY_SPAN)
        question = escape_markdown(self._results.target.fill_placeholders(finding.question))
        warning = f"[**No longer supported.** {question} On these results {change}.]{{.tripped}}"
        return display.Markdown(f"{_EMPTY_SPAN} {warning}")  # the span preserves the space

    def headline(self, name: str, verdict: str) -> display.Markdown:
        """Like `assumes`, but `verdict` must also hold in both halves of the data."""
        return self.assumes(name, verdict, in_halves=True)

    def list_warnings(self) -> list[str]:
        """Return the distinct Markdown warnings of the page's failing guards."""
        outputs = [eval(guard, {"paper": self}).data for guard in self._guards]
        return [output for output in dict.fromkeys(outputs) if output != _EMPTY_SPAN]

    def notice(self) -> None:
        """Print a callout with every failing guard, for the top of the page."""
        if warnings := self.list_warnings():
            _display_markdown(
                "::: {.callout-warning icon=false}",
                "## These results no longer support all of the text",
                *(f"- {warning}" for warning in warnings),
                ":::",
            )

    def show(self, label: str) -> None:
        """Print the figure or table `label`. Call it in a div that has that label and a caption."""
        _display_markdown(render_exhibit(self._results, get_exhibit(self._results, label)).body)

    def describe_cell_rules(self) -> str:
        """Return the sentences that complete the definition of a diagonal after its threshold."""
        return describe_cell_rules(self._results.study.diagonals)

    def recomputed(self) -> str:
        """Return what changed in the saved regeneration of the study, or else of its substudies."""
        if check := load_check(self._results, "everything"):
            return self._describe_regeneration("the study", check)
        descriptions = [
            self._describe_regeneration(f"a part of the study (named “{name}”)", check)
            for name, check in load_substudy_checks(self._results).items()
        ]
        return " ".join(descriptions) or "No regeneration of these records has been saved."

    def numbers(self, names: dict[str, Any]) -> None:
        """Print a link to a CSV file of every inline value, unrounded, with its expression.

        `names` is the page's `globals()`.
        """
        expressions = dict.fromkeys(self._value_expressions)
        rows = [self._evaluate_expression(expression, names) for expression in expressions]
        table = pd.DataFrame(rows, columns=_NUMBER_COLUMNS)
        directory = self._results.paper_directory
        _display_markdown(
            format_source_links(link_data(directory, "numbers", table, "Every number in the text"))
        )

    def _evaluate_expression(self, expression: str, names: dict[str, Any]) -> dict[str, Any]:
        """Return the row of `numbers.csv` for the inline `expression`."""
        node = ast.parse(expression, mode="eval").body
        with self._results.track_reads() as record_names:
            printed = value = eval(expression, names)
        if (
            isinstance(node, ast.Call)
            and eval(ast.unparse(node.func), names) in _ROUNDING_FUNCTIONS
        ):
            value = eval(ast.unparse(node.args[0]), names)
        return {
            "printed": format_estimate(printed) if isinstance(printed, Estimate) else str(printed),
            **(asdict(value) if isinstance(value, Estimate) else {"value": value}),
            "expression": expression,
            "records": ", ".join(sorted(record_names)),
        }

    def _describe_regeneration(self, subject: str, check: Check) -> str:
        processor = ", with other instruction sets" if check.other_processor else ""
        sentences = [
            f"We regenerated {subject} from its prompts{processor}.",
            check.describe_coverage(self._results),
            f"Of {format_count(len(check.moved), 'result')}, {len(check.differences)} moved "
            "in some digit or count.",
            f"Of {format_count(check.estimates, 'estimate')}, "
            f"{len(check.outside) or 'none'} left the interval given, and "
            f"{len(check.verdicts) or 'none'} of its verdicts changed.",
        ]
        sentences += [f"“{old}” became “{new}”." for old, new in check.verdicts]
        return " ".join(sentences)
